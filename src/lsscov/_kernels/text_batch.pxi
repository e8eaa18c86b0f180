# Parse many files of one layout into the rows of an array. Included at the end of text.pyx.

from libc.math cimport fabs
from libc.string cimport memchr, memcmp, memcpy, strlen, strncmp, strrchr
from posix.fcntl cimport AT_FDCWD, O_CLOEXEC, O_DIRECTORY, O_NONBLOCK, O_RDONLY, openat
from posix.unistd cimport close, pread

import re

cdef extern from "string.h" nogil:
    void* memmem(const void* text, size_t size, const void* pattern, size_t pattern_size)


cdef struct Directory:
    int descriptor
    const char* path
    Py_ssize_t length


cdef int open_in_directory(Directory* directory, const char* path) noexcept nogil:
    """Open a file, reusing the previous file's directory descriptor if possible."""
    cdef const char* slash = strrchr(path, c"/")
    cdef Py_ssize_t length = 0 if slash == NULL else slash + 1 - path
    cdef char name[4096]
    cdef bint is_same = length == directory.length and memcmp(path, directory.path, length) == 0
    if is_same and directory.descriptor < 0 and 0 < length < 4096:
        memcpy(name, path, length)
        name[length] = 0
        directory.descriptor = openat(AT_FDCWD, name, O_RDONLY | O_CLOEXEC | O_DIRECTORY)
    elif not is_same and directory.descriptor >= 0:
        close(directory.descriptor)
        directory.descriptor = -1
    directory.path, directory.length = path, length
    if directory.descriptor < 0:
        return openat(AT_FDCWD, path, O_RDONLY | O_CLOEXEC | O_NONBLOCK)
    return openat(directory.descriptor, path + length, O_RDONLY | O_CLOEXEC | O_NONBLOCK)


cdef bint match_line(const char* p, const char* expected) noexcept nogil:
    """Compare the line at `p` with `expected`, treating each run of blanks as one blank."""
    while expected[0] and p[0] == expected[0]:
        if p[0] == c" ":
            while p[1] == c" ":
                p += 1
        p, expected = p + 1, expected + 1
    while p[0] == c" ":
        p += 1
    return not expected[0] and p[0] in b"\r\n"


cdef class TextBatchParser:
    """A parser for files with the layout of a reference file.

    An initial `prefix` and `header_lines` lines are skipped; the last must not be numeric. `names`,
    the line that names the columns, and `marker` must be above the rows. If `marker` is None,
    nothing may be. With `has_blocks`, the rows end at a line that starts with ##.

    The indices refer to the flattened table. `flat_indices` are copied to the output. The values
    at `check_indices` must be within `tolerances` of `expected`; those at `count_indices` nonzero.
    """

    cdef Syntax syntax
    cdef Py_ssize_t header_lines, n_rows, width, prefix_size
    cdef bytes prefix, names, marker
    cdef const char* prefix_text
    cdef const char* names_text
    cdef const char* marker_text
    cdef bint has_blocks, allows_header
    cdef const double[::1] expected, tolerances
    cdef const Py_ssize_t[::1] flat_indices, check_indices, count_indices

    def __init__(
        self, Dialect dialect, bytes prefix, header_lines, bytes names, bytes marker, has_blocks,
        shape, flat_indices, check_indices, expected, tolerances, count_indices,
    ):
        self.syntax, self.header_lines, self.has_blocks = dialect.syntax, header_lines, has_blocks
        self.names, self.marker = re.sub(b" +", b" ", names).rstrip(b" "), marker or b""
        self.prefix, self.prefix_size, self.allows_header = prefix, len(prefix), marker is not None
        self.prefix_text, self.names_text, self.marker_text = self.prefix, self.names, self.marker
        self.n_rows, self.width = shape
        self.flat_indices, self.count_indices = flat_indices, count_indices
        self.check_indices, self.expected, self.tolerances = check_indices, expected, tolerances

    cdef const char* skip_header(self, const char* text, const char* end) noexcept nogil:
        """Return the first row, or NULL if the header differs from the reference file's."""
        cdef const char* p = text
        cdef const char* first
        cdef bint has_returns = memchr(text, c"\r", end - text) != NULL
        cdef bint has_names = not self.names_text[0]
        cdef Py_ssize_t line = 0
        if strncmp(text, self.prefix_text, self.prefix_size) == 0:
            p += self.prefix_size
        while line < self.header_lines or COMMENT <= get_class(&self.syntax, p) <= LINE_END:
            line += 1
            first = skip_padding(&self.syntax, p)
            if line == self.header_lines and (is_digit(first[0]) or first[0] in b"+-."):
                return NULL
            has_names = has_names or match_line(p, self.names_text)
            if not has_returns:
                p = <const char*>memchr(p, c"\n", end - p)
                if p == NULL:
                    return NULL
            p = find_next_line(p, end)
        if self.marker_text[0]:
            has_names &= memmem(text, p - text, self.marker_text, strlen(self.marker_text)) != NULL
        return p if has_names and (self.allows_header or line == 0) else NULL

    cdef int extract_values(
        self, const char* text, Py_ssize_t size, double* table, double* out
    ) noexcept nogil:
        cdef const char* end = text + size
        cdef const char* body = self.skip_header(text, end)
        cdef const char* p = body
        cdef const char* block
        cdef Py_ssize_t i
        cdef double value
        if body == NULL:
            return -1
        if self.has_blocks:
            block = <const char*>memmem(body, end - body, b"\n##", 3)
            end = end if block == NULL else block + 1
        i = read_rows(&self.syntax, &p, end, end, table, self.n_rows + 1, self.width, NULL)
        if i != self.n_rows:
            return -1
        for i in range(self.check_indices.shape[0]):
            value = table[self.check_indices[i]]
            if not fabs(value - self.expected[i]) <= self.tolerances[i]:
                if value == value or self.expected[i] == self.expected[i]:
                    return -1
        for i in range(self.count_indices.shape[0]):
            if table[self.count_indices[i]] == 0:
                return -1
        for i in range(self.flat_indices.shape[0]):
            out[i] = table[self.flat_indices[i]]
        return classify_last_number(&self.syntax, body, end)

    def read_texts(self, list texts, double[:, ::1] out, signed char[::1] endings):
        """As `read_files`, for files already in memory."""
        cdef double[::1] table = np.empty((self.n_rows + 1) * self.width)
        cdef size_t[:, ::1] spans = np.empty((len(texts), 2), dtype=np.uintp)
        cdef bytes text
        cdef Py_ssize_t i
        for i, text in enumerate(texts):
            spans[i, 0], spans[i, 1] = <size_t><const char*>text, len(text)
        with nogil:
            for i in range(spans.shape[0]):
                endings[i] = self.extract_values(
                    <char*>spans[i, 0], spans[i, 1], &table[0], &out[i, 0]
                )

    def read_files(
        self, bytes paths, double[:, ::1] out, signed char[::1] endings, Py_ssize_t buffer_size
    ):
        """Read the NUL-separated paths into the rows of `out`.

        `endings` gets each file's Ending, or -1 for another layout or a file over `buffer_size`.
        """
        cdef const char* path = paths
        cdef double* table = <double*>malloc((self.n_rows + 1) * self.width * sizeof(double))
        cdef char* text = <char*>malloc(buffer_size)
        cdef Py_ssize_t i, size
        cdef int descriptor
        cdef Directory directory = Directory(-1, path, 0)
        if table == NULL or text == NULL:
            free(table)
            free(text)
            raise MemoryError
        with nogil:
            for i in range(out.shape[0]):
                endings[i] = -1
                descriptor = open_in_directory(&directory, path)
                path += strlen(path) + 1
                if descriptor < 0:
                    continue
                # pread fails on a pipe, whose text would otherwise be lost to the caller.
                size = pread(descriptor, text, buffer_size, 0)
                if 0 <= size < buffer_size:
                    text[size] = 0
                    endings[i] = self.extract_values(text, size, table, &out[i, 0])
                close(descriptor)
        if directory.descriptor >= 0:
            close(directory.descriptor)
        free(text)
        free(table)
