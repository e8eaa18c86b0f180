"""Rows of numbers from text, without the GIL. The caller reports what does not parse."""

from libc.stdlib cimport free, malloc

import numpy as np

include "decimal.pxi"

# The classes of byte. Those from COMMENT on end a row.
cdef enum:
    PRINTABLE, NON_PRINTABLE, BLANK, SEPARATOR, COMMENT, LINE_END, NUL


cdef struct Syntax:
    unsigned char classes[256]
    char decimal_mark
    bint separated, lenient, allows_complex
    uint64_t imaginary  # a bit for each column that is read as its imaginary part


cdef class Dialect:
    """The syntax of a table. An empty separator means runs of blanks.

    `lenient` accepts syntax that numpy.loadtxt rejects: Fortran
    exponents, quoted numbers, trailing separators, and rows of separators alone.
    """

    cdef Syntax syntax
    cdef readonly bytes separator

    def __init__(
        self, bytes separator, bytes comments, bytes decimal_mark=b".", bint lenient=False
    ):
        cdef int byte
        for byte in range(256):
            self.syntax.classes[byte] = PRINTABLE if 32 < byte < 127 else NON_PRINTABLE
        for members, byte_class in [
            (b" \t", BLANK), (separator, SEPARATOR), (comments, COMMENT),
            (b"\r\n", LINE_END), (b"\0", NUL),
        ]:
            for byte in members:
                self.syntax.classes[byte] = byte_class
        self.separator = separator
        self.syntax.decimal_mark = decimal_mark[0]
        self.syntax.separated = bool(separator)
        self.syntax.lenient = lenient

    def enable_complex(self, imaginary_columns):
        """This dialect, with fields such as 1+2j read as their real or imaginary part."""
        cdef Dialect other = Dialect.__new__(Dialect)
        other.syntax, other.separator = self.syntax, self.separator
        other.syntax.allows_complex = True
        other.syntax.imaginary = sum([2 ** int(i) for i in imaginary_columns if i < 64])
        return other


cdef inline unsigned char get_class(const Syntax* syntax, const char* p) noexcept nogil:
    return syntax.classes[<unsigned char>p[0]]


cdef inline const char* skip_blanks(const Syntax* syntax, const char* p) noexcept nogil:
    while get_class(syntax, p) == BLANK:
        p += 1
    return p


cdef inline const char* skip_padding(const Syntax* syntax, const char* p) noexcept nogil:
    while BLANK <= get_class(syntax, p) <= SEPARATOR:
        p += 1
    return p


cdef inline const char* find_next_line(const char* p, const char* end) noexcept nogil:
    if p[0] == c"\n":
        return p + 1
    while p < end and p[0] != c"\n" and p[0] != c"\r":
        p += 1
    if p == end:
        return end
    return p + 1 + (p[0] == c"\r" and p[1] == c"\n")


cdef const char* read_quoted(
    const Syntax* syntax, const char* p, const char* end, double* value
) noexcept nogil:
    if not syntax.lenient or p[0] != c'"':
        return NULL
    p = read_number(skip_blanks(syntax, p + 1), end, syntax.decimal_mark, True, value)
    return p + 1 if p != NULL and p[0] == c'"' else NULL


cdef const char* read_imaginary(
    const Syntax* syntax, const char* p, const char* end, double* value, Py_ssize_t column
) noexcept nogil:
    cdef double part
    cdef const char* after = read_number(p, end, syntax.decimal_mark, True, &part)
    if after == NULL or (after[0] | 32) != c"j":
        return p
    if column < 64 and syntax.imaginary >> column & 1:
        value[0] = part
    return after + 1


cdef inline Py_ssize_t read_row(
    const Syntax* syntax, const char** cursor, const char* end,
    double* row, Py_ssize_t width, const unsigned char* column_mask,
) noexcept nogil:
    """Count a line's fields, parse those in `column_mask` up to `width`, and advance the cursor.

    Returns -1 and leaves the cursor on a field that cannot be read.
    """
    cdef const char* p = cursor[0]
    cdef const char* after
    cdef char decimal_mark = syntax.decimal_mark
    cdef bint lenient = syntax.lenient
    cdef unsigned char delimiter_class = SEPARATOR if syntax.separated else BLANK
    cdef Py_ssize_t count = 0
    cdef const char* field
    cdef bint empty = get_class(syntax, p) >= COMMENT
    if get_class(syntax, p) != PRINTABLE and (lenient or not syntax.separated):
        empty = get_class(syntax, skip_padding(syntax, p)) >= COMMENT
    p = skip_padding(syntax, p) if empty else skip_blanks(syntax, p)
    while not empty:
        field = p
        if count < width and (column_mask == NULL or column_mask[count]):
            p = read_number(p, end, decimal_mark, lenient, row + count)
            if p == NULL:
                p = read_quoted(syntax, field, end, row + count)
                if p == NULL:
                    cursor[0] = field
                    return -1
            if syntax.allows_complex and p[0] in b"+-":
                p = read_imaginary(syntax, p, end, row + count, count)
        else:
            while get_class(syntax, p) == PRINTABLE or (
                syntax.separated and get_class(syntax, p) == BLANK
            ):
                p += 1
        count += 1
        # One separator and then the next field is nearly always what follows.
        if get_class(syntax, p) == delimiter_class and get_class(syntax, p + 1) == PRINTABLE:
            p += 1
            continue
        if p[0] == c"\n":
            cursor[0] = p + 1
            return count
        after = skip_blanks(syntax, p)
        if get_class(syntax, after) == SEPARATOR:
            p = skip_blanks(syntax, after + 1)
            if not lenient:
                continue
            after = skip_padding(syntax, p)
        elif get_class(syntax, after) < COMMENT:
            if syntax.separated or after == p:
                cursor[0] = field
                return -1
            p = after
        if get_class(syntax, after) >= COMMENT:
            p = after
            break
    if get_class(syntax, p) == NUL and p != end:
        cursor[0] = p
        return -1
    cursor[0] = find_next_line(p, end)
    return count


cdef Py_ssize_t read_rows(
    const Syntax* syntax, const char** cursor, const char* stop, const char* end,
    double* out, Py_ssize_t capacity, Py_ssize_t width, const unsigned char* column_mask,
) noexcept nogil:
    """Read up to `capacity` rows, or return -1 with the cursor on the invalid line."""
    cdef Py_ssize_t n_rows = 0, count
    cdef const char* p = cursor[0]
    cdef const char* line
    while p < stop and n_rows < capacity:
        line = p
        count = read_row(syntax, &p, end, out + n_rows * width, width, column_mask)
        if count != width and count != 0:
            cursor[0] = line
            return -1
        n_rows += count != 0
    cursor[0] = p
    return n_rows


def skip_lines(bytes text, Py_ssize_t start, Py_ssize_t count):
    """Return the offset of the line that is `count` lines after `start`."""
    cdef const char* first = text
    cdef const char* end = first + len(text)
    cdef const char* p = first + start
    while count > 0 and p < end:
        p = find_next_line(p, end)
        count -= 1
    return p - first


def inspect_row(bytes text, Py_ssize_t start, Dialect dialect, Py_ssize_t n_parsed):
    """Parse up to `n_parsed` fields of the first row from `start`.

    Returns its number of fields (0 if there is no row) and its end, or -1 and the invalid field.
    """
    cdef const char* first = text
    cdef const char* end = first + len(text)
    cdef const char* p = first + start
    cdef Py_ssize_t count = 0
    cdef double* row = <double*>malloc((n_parsed + 1) * sizeof(double))
    if row == NULL:
        raise MemoryError
    while count == 0 and p < end:
        count = read_row(&dialect.syntax, &p, end, row, n_parsed, NULL)
    free(row)
    return count, p - first


def parse_block(
    bytes text, Py_ssize_t start, Py_ssize_t stop, Dialect dialect,
    Py_ssize_t width, bytes column_mask, Py_ssize_t max_rows,
):
    """The rows in the complete lines text[start:stop], or the offset of the first invalid line.

    Columns with a zero in `column_mask` are skipped, and their values are undefined.
    """
    cdef const char* first = text
    cdef const char* end = first + len(text)
    cdef const char* p = first + start
    cdef const unsigned char* flags = NULL
    cdef Py_ssize_t i, n_rows, capacity = 1
    cdef unsigned char line_count
    if column_mask is not None:
        flags = column_mask
    with nogil:
        while start < stop:
            line_count = 0
            for i in range(start, min(start + 240, stop)):
                line_count += (first[i] == c"\n") | ((first[i] == c"\r") & (first[i + 1] != c"\n"))
            capacity += line_count
            start += 240
    # A row takes at least a byte a field, however many empty lines there are.
    capacity = min(capacity, max_rows, (first + stop - p) // width + 1)
    rows = np.empty((capacity, width))
    cdef double[:, ::1] out = rows
    with nogil:
        n_rows = read_rows(
            &dialect.syntax, &p, first + stop, end, &out[0, 0], capacity, width, flags
        )
    return p - first if n_rows < 0 else rows[:n_rows]


cpdef enum Ending:
    COMPLETE  # a line end follows the last number, or it is as long as all those above it
    UNCERTAIN  # no line end, and the numbers above differ in length
    TRUNCATED  # no line end, and shorter than all the numbers above it


cdef Ending classify_last_number(
    const Syntax* syntax, const char* body, const char* end
) noexcept nogil:
    """Detect truncation in the last number from the length of its fractional part."""
    cdef const char* p = end
    cdef Py_ssize_t length, last_length = -1, expected_length = -1, n_above = 0
    if end == body or get_class(syntax, end - 1) != PRINTABLE:
        return COMPLETE
    while p > body:
        length = 0
        while p > body and get_class(syntax, p - 1) == PRINTABLE and p[-1] != syntax.decimal_mark:
            p -= 1
            length += 1
        if p == body or p[-1] != syntax.decimal_mark:
            length = 0
        if last_length < 0:
            last_length = length
        elif n_above and length != expected_length:
            return UNCERTAIN
        else:
            expected_length = length
            n_above += 1
        while p > body and get_class(syntax, p - 1) != LINE_END:
            p -= 1
            if get_class(syntax, p) == COMMENT and not n_above:
                return COMPLETE
        while p > body and get_class(syntax, p - 1) >= BLANK:
            p -= 1
    if n_above < 3 or expected_length == 0 or last_length > expected_length:
        return UNCERTAIN
    return COMPLETE if last_length == expected_length else TRUNCATED


def classify_ending(bytes text, Py_ssize_t body, Dialect dialect):
    """Return whether the last number of the table at offset `body` may be truncated."""
    cdef const char* first = text
    return classify_last_number(&dialect.syntax, first + body, first + len(text))


include "text_batch.pxi"
