# Rows as numpy.genfromtxt reads them: a field that is not a number becomes a fill value.

# The classes of byte. Those from DELIMITER on end a field.
cdef enum:
    ORDINARY, PADDING, DELIMITER, ROW_END, UNSUPPORTED


cdef class FieldParser:
    """`delimiter` and `comment` are ASCII codes; 0 means runs of blanks, and no comments.

    Rows have one field for each byte of `column_mask`, or more if `allows_extra_fields`. Columns
    with a zero in `column_mask` are skipped, and their values are undefined.
    """

    cdef unsigned char classes[256]
    cdef char delimiter
    cdef bytes column_mask
    cdef bint allows_extra_fields
    cdef double fill_value

    def __cinit__(
        self, unsigned char delimiter, unsigned char comment, bytes column_mask not None,
        bint allows_extra_fields, double fill_value,
    ):
        cdef int byte
        for byte in range(256):
            self.classes[byte] = ORDINARY if 32 < byte < 127 else UNSUPPORTED
        self.classes[c" "] = self.classes[c"\t"] = PADDING if delimiter else DELIMITER
        self.classes[delimiter] = DELIMITER
        self.classes[comment] = self.classes[c"\n"] = self.classes[c"\r"] = ROW_END
        self.classes[0] = ROW_END
        self.delimiter, self.column_mask = delimiter, column_mask
        self.allows_extra_fields, self.fill_value = allows_extra_fields, fill_value

    def parse_block(self, bytes text, Py_ssize_t start, Py_ssize_t stop, Py_ssize_t max_rows):
        """Return the rows in the complete lines text[start:stop], or None if one is unsupported."""
        cdef const char* p = <const char*>text + start
        cdef const char* end = <const char*>text + stop
        cdef const char* line = p
        cdef const unsigned char* mask = self.column_mask
        cdef Py_ssize_t width = len(self.column_mask), capacity = 1, row_count = 0, count = 0
        with nogil:
            while line != NULL and line < end and capacity <= max_rows:
                line = <const char*>memchr(line + 1, c"\n", end - line - 1)
                capacity += 1
        # A row takes at least a byte a field, however many empty lines there are.
        capacity = min(capacity, max_rows, (stop - start) // width + 2)
        rows = np.empty((capacity, width))
        cdef double[:, ::1] out = rows
        with nogil:
            while p < end and row_count < capacity:
                count = read_fields(self, &p, end, &out[row_count, 0], width, mask)
                if count == width or (count > width and self.allows_extra_fields):
                    row_count += 1
                elif count:
                    row_count = -1
                    break
        return None if row_count < 0 else rows[:row_count]


cdef inline Py_ssize_t read_fields(
    FieldParser parser, const char** cursor, const char* end,
    double* row, Py_ssize_t width, const unsigned char* column_mask,
) noexcept nogil:
    """Parse one line, advance the cursor, and return the field count, or -1 if unsupported."""
    cdef const unsigned char* classes = parser.classes
    cdef const char* p = cursor[0]
    cdef const char* field
    cdef const char* after
    cdef char delimiter = parser.delimiter, separator = delimiter if delimiter else c" "
    cdef Py_ssize_t count = 0, nonempty_count = 0
    while p[0] == c" ":
        p += 1
    cdef bint is_empty = classes[<unsigned char>p[0]] == ROW_END
    while not is_empty:
        field, after = p, NULL
        while classes[<unsigned char>p[0]] == (PADDING if delimiter else DELIMITER):
            p += 1
        if not delimiter and classes[<unsigned char>p[0]] == ROW_END:
            break
        if count < width and column_mask[count]:
            after = read_number(p, end, c".", False, row + count)
            if after == NULL:
                row[count] = parser.fill_value
            elif after[0] == separator and classes[<unsigned char>after[1]] == ORDINARY:
                p, count = after + 1, count + 1  # nearly always what follows a number
                continue
            elif after[0] == c"_":  # Python's float accepts 1_000
                return -1
            else:
                p = after
        while classes[<unsigned char>p[0]] < DELIMITER:
            if after != NULL and classes[<unsigned char>p[0]] == ORDINARY:
                row[count] = parser.fill_value
            p += 1
        count += 1
        if p != field:
            nonempty_count = count
        if classes[<unsigned char>p[0]] == UNSUPPORTED:
            return -1
        if classes[<unsigned char>p[0]] == ROW_END:
            break
        p += 1
    while p < end and p[0] != c"\n":
        if p[0] == 0 or (p[0] == c"\r" and p[1] != c"\n"):
            return -1
        p += 1
    cursor[0] = p + (p < end)
    # Trailing spaces are stripped before the line is split.
    return nonempty_count if delimiter == c" " else count
