cdef inline bint is_digit(char byte) noexcept nogil:
    return <unsigned char>(byte - c"0") < 10
