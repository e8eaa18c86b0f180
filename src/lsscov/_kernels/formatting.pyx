"""Rows of numbers to text as Python's % operator writes them, without the GIL."""

from cpython.bytearray cimport PyByteArray_AsString, PyByteArray_FromStringAndSize
from libc.math cimport fabs, isfinite, isnan, nextafter
from libc.stdlib cimport abs, atoi, calloc, free
from libc.string cimport memchr, memmove, memset

import numpy as np

include "decimal.pxi"
include "decimal_output.pxi"
include "fields.pxi"

cdef extern from "Python.h":
    int resize_bytearray "PyByteArray_Resize"(object, Py_ssize_t) except -1

cdef enum:
    MAX_WIDTH = 1000  # also the maximum precision
    # The 309 integer digits of the largest double, a sign, an exponent, and stores of 8 bytes.
    FIELD_MARGIN = 340


cdef struct Field:
    Py_ssize_t literal_length  # of the text before the conversion
    int width, precision
    char conversion  # d, e, f or g
    char positive_sign  # 0, a space or +
    bint is_upper_case, is_left_aligned, is_zero_padded, is_alternate


cdef const char* parse_count(const char* p, int* count) noexcept:
    count[0] = 0
    while is_digit(p[0]) and count[0] <= MAX_WIDTH:
        count[0] = 10 * count[0] + p[0] - c"0"
        p += 1
    return p


cdef const char* parse_conversion(const char* p, Field* field) noexcept:
    """Parse the specifier that follows a %. Return its end, or NULL if it is unsupported."""
    while p[0] in b"-+ 0#":
        field.is_left_aligned |= p[0] == c"-"
        field.is_zero_padded |= p[0] == c"0"
        field.is_alternate |= p[0] == c"#"
        if p[0] in b"+ " and field.positive_sign != c"+":
            field.positive_sign = p[0]
        p += 1
    p = parse_count(p, &field.width)
    field.precision = -1
    if p[0] == c".":
        p = parse_count(p + 1, &field.precision)
    p += p[0] in b"hlL"
    if p[0] not in b"diueEfFgG" or max(field.width, field.precision) > MAX_WIDTH:
        return NULL
    field.is_upper_case = p[0] in b"EFG"
    field.conversion = c"d" if p[0] in b"iu" else p[0] | 32
    if field.precision < 0:
        field.precision = 1 if field.conversion == c"d" else 6
    return p + 1


cdef inline char* pad_field(
    char* start, char* digits, char* end, const Field* field
) noexcept nogil:
    """Pad [start, end) to the field's width. `digits` is the position after the sign."""
    cdef Py_ssize_t padding = field.width - (end - start)
    if padding <= 0:
        return end
    if field.is_left_aligned:
        memset(end, c" ", padding)
    else:
        if field.is_zero_padded:
            start = digits
        memmove(start + padding, start, end - start)
        memset(start, c"0" if field.is_zero_padded else c" ", padding)
    return end + padding


cdef inline char* write_field(
    char* start, const Field* field, int64_t bits, bint is_integer
) noexcept nogil:
    """Write an int64, or the double with these `bits`."""
    cdef double value = bits
    cdef char* p
    if not is_integer:
        memcpy(&value, &bits, 8)
    cdef bint is_negative = (
        value <= -1 if field.conversion == c"d" else (bits < 0) & (not isnan(value))
    )
    # Signs are unpredictable, so this uses no branch.
    start[0] = field.positive_sign ^ (-<int>is_negative & (field.positive_sign ^ c"-"))
    cdef char* digits = start + (is_negative | (field.positive_sign != 0))
    value = fabs(value)
    if not isfinite(value):
        memcpy(digits, &(<const char*>b"infINFnanNAN")[6 * (value != value)
                                                       + 3 * field.is_upper_case], 3)
        p = digits + 3
    elif field.conversion == c"f":
        p = write_fixed(digits, value, field.precision, field.is_alternate)
    elif field.conversion != c"d":
        p = write_significant(
            digits, value, field.precision, field.conversion == c"g", field.is_alternate,
            c"E" if field.is_upper_case else c"e",
        )
    elif is_integer:
        p = write_integer(
            digits, -<uint64_t>bits if is_negative else <uint64_t>bits, field.precision
        )
    elif value < 1e19:
        p = write_integer(digits, <uint64_t>value, field.precision)
    else:
        p = digits + snprintf(digits, MAX_WIDTH + FIELD_MARGIN, "%0*.0f", field.precision, value)
    return pad_field(start, digits, p, field)


cdef class RowFormat:
    """A compiled % format with `column_count` conversions, each of d, i, u, e, f, g, E, F or G.

    `is_supported` is False for any other format. Values under %d must be finite.
    """

    cdef Field* fields  # one for each column, and one for the text after the last
    cdef char* literals
    cdef Py_ssize_t column_count, literal_size
    cdef readonly bint is_supported, has_integer_field

    def __cinit__(self, str row_format not None, Py_ssize_t column_count):
        cdef bytes encoded = row_format.encode()
        cdef const char* p = encoded
        cdef const char* end = p + len(encoded)
        cdef Py_ssize_t index = 0
        self.column_count = column_count
        self.fields = <Field*>calloc(column_count + 1, sizeof(Field))
        self.literals = <char*>calloc(len(encoded) + 8, 1)
        if self.fields == NULL or self.literals == NULL:
            raise MemoryError
        while p < end:
            if p[0] != c"%" or p[1] == c"%":
                self.literals[self.literal_size] = p[0]
                self.literal_size += 1
                self.fields[index].literal_length += 1
                p += 1 + (p[0] == c"%")
                continue
            p = parse_conversion(p + 1, self.fields + index)
            if p == NULL or index == column_count:
                return
            self.has_integer_field |= self.fields[index].conversion == c"d"
            index += 1
        self.is_supported = index == column_count

    def __dealloc__(self):
        free(self.fields)
        free(self.literals)

    def format_rows(self, const int64_t[:, :] bits, bint is_integer):
        """Return the UTF-8 text of int64 rows, or of float64 rows that are viewed as int64."""
        if not self.is_supported or bits.shape[1] != self.column_count:
            raise ValueError(f"the row format does not support {bits.shape[1]} columns.")
        cdef Py_ssize_t row, column, column_count = self.column_count
        cdef Py_ssize_t margin = self.literal_size + MAX_WIDTH + FIELD_MARGIN
        cdef Py_ssize_t capacity = bits.shape[0] * (26 * column_count + 2), size
        output = PyByteArray_FromStringAndSize(NULL, capacity + margin)
        cdef char* text = PyByteArray_AsString(output)
        cdef char* p = text
        cdef const char* literal
        cdef const Field* field
        with nogil:
            for row in range(bits.shape[0]):
                literal, field = self.literals, self.fields
                for column in range(column_count + 1):
                    if p - text > capacity:
                        size = p - text
                        capacity = 2 * size
                        with gil:
                            resize_bytearray(output, capacity + margin)
                            text = PyByteArray_AsString(output)
                        p = text + size
                    memcpy(p, literal, 8)
                    if field.literal_length > 8:
                        memcpy(p, literal, field.literal_length)
                    p += field.literal_length
                    literal += field.literal_length
                    if column < column_count:
                        p = write_field(p, field, bits[row, column], is_integer)
                    field += 1
        resize_bytearray(output, p - text)
        return output
