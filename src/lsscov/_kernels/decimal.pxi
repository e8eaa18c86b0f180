# Decimal text to the nearest double. The text must end in a byte that is not part of a number.

from libc.math cimport INFINITY, NAN, copysign
from libc.stdint cimport int64_t, uint64_t
from libc.stdio cimport snprintf
from libc.stdlib cimport strtod
from libc.string cimport memcpy

from lsscov._kernels.digits cimport is_digit

cdef extern from * nogil:
    ctypedef unsigned long long uint128 "unsigned __int128"
    int count_leading_zeros "__builtin_clzll"(uint64_t)
    int count_trailing_zeros "__builtin_ctzll"(uint64_t)

cdef enum:
    MIN_POWER = -326
    MAX_POWER = 308
    EXACT_DIGITS = 19  # as many as always fit in 64 bits
    MAX_SIGNIFICANT = 780  # no midpoint between two doubles has more

# 10^q lies in [mantissa, mantissa + 1) * 2^exponent, and the mantissa has its top bit set.
cdef uint64_t power_mantissa[MAX_POWER - MIN_POWER + 1]
cdef int power_exponent[MAX_POWER - MIN_POWER + 1]
cdef uint64_t small_powers[8]
cdef double exact_powers[23]


cdef tabulate_powers():
    cdef object scaled = (<object>1 << 1280) // <object>10 ** <object>(-MIN_POWER)
    cdef int index, excess
    for index in range(MAX_POWER - MIN_POWER + 1):
        if index == -MIN_POWER:
            scaled = <object>1 << 1280
        excess = scaled.bit_length() - 64
        power_mantissa[index] = scaled >> excess
        power_exponent[index] = excess - 1280
        scaled *= 10
    small_powers[:] = [<object>10 ** <object>power for power in range(8)]
    exact_powers[:] = [float(<object>10 ** <object>power) for power in range(23)]


tabulate_powers()


cdef inline uint64_t convert_eight_digits(uint64_t word) noexcept nogil:
    word = (word * 2561 >> 8) & 0x00FF00FF00FF00FFULL
    word = (word * 6553601 >> 16) & 0x0000FFFF0000FFFFULL
    return word * 42949672960001ULL >> 32


cdef inline const char* read_digits(
    const char* p, const char* end, uint64_t* digits
) noexcept nogil:
    """Append a run of digits, up to eight at once (little-endian)."""
    cdef uint64_t word, non_digits, total = digits[0]
    cdef int count
    while end - p >= 8:
        memcpy(&word, p, 8)
        word ^= 0x3030303030303030ULL
        non_digits = (word | (word + 0x0606060606060606ULL)) & 0xF0F0F0F0F0F0F0F0ULL
        if non_digits:
            count = count_trailing_zeros(non_digits) >> 3
            word = word << 8 << (56 - 8 * count)
            digits[0] = total * small_powers[count] + convert_eight_digits(word)
            return p + count
        total = total * 100000000 + convert_eight_digits(word)
        p += 8
        if not is_digit(p[0]):
            break
    while is_digit(p[0]):
        total = total * 10 + (p[0] - c"0")
        p += 1
    digits[0] = total
    return p


cdef inline bint round_product(
    uint64_t digits, int64_t power, uint64_t max_error, double* value
) noexcept nogil:
    """digits * 10^power, unless an error of `max_error` units makes the rounding ambiguous."""
    if not MIN_POWER <= power <= MAX_POWER:
        return False
    cdef int zeros = count_leading_zeros(digits)
    cdef uint64_t top = (<uint128>(digits << zeros) * power_mantissa[power - MIN_POWER]) >> 64
    cdef int discarded_bits = 10 + <int>(top >> 63)
    cdef uint64_t half = 1ULL << (discarded_bits - 1)
    cdef int64_t biased = power_exponent[power - MIN_POWER] - zeros + 64 + discarded_bits + 1075
    if half - (top & (2 * half - 1)) < max_error or not 0 < biased < 2046:
        return False
    # The mantissa's leading bit, and any carry out of it, are added to the exponent.
    top = ((biased - 1) << 52) + (((top >> (discarded_bits - 1)) + 1) >> 1)
    memcpy(value, &top, 8)
    return True


cdef double convert_long(const char* p, const char* end, int64_t power) noexcept nogil:
    """The digits in [p, end), ignoring a decimal mark, times 10^power."""
    cdef char text[MAX_SIGNIFICANT + 32]
    cdef int count = 0, index
    cdef uint64_t digits = 0
    cdef double value
    while p < end:
        if is_digit(p[0]) and (count or p[0] != c"0"):
            if count < MAX_SIGNIFICANT:
                text[count] = p[0]
                count += 1
            else:
                power += 1
                if p[0] != c"0":
                    text[count - 1] = c"1"
        p += 1
    if count == 0:
        return 0
    for index in range(min(count, <int>EXACT_DIGITS)):
        digits = digits * 10 + (text[index] - c"0")
    if round_product(digits, power + max(0, count - EXACT_DIGITS), 24, &value):
        return value
    # Without a decimal mark, strtod does not depend on the locale.
    snprintf(text + count, 32, "e%lld", <long long>power)
    return strtod(text, NULL)


cdef inline bint match_keyword(const char* p, const char* word) noexcept nogil:
    while word[0] and (p[0] | 32) == word[0]:
        p += 1
        word += 1
    return word[0] == 0


cdef inline bint is_bare_exponent(const char* p) noexcept nogil:
    """Fortran omits the E before an exponent of three digits, as in 0.12345-120."""
    return is_digit(p[0]) and is_digit(p[1]) and is_digit(p[2]) and (
        <unsigned char>p[3] <= c" " or p[3] in b',;"#'
    )


cdef inline const char* read_number(
    const char* p, const char* end, char mark, bint fortran, double* value
) noexcept nogil:
    """Read one number and return its end, or NULL if none starts here."""
    cdef double magnitude, sign = 1 - 2 * (p[0] == c"-")
    cdef uint64_t digits = 0
    cdef int64_t power = 0, exponent = 0, count, exponent_sign
    p += (p[0] == c"-") | (p[0] == c"+")
    cdef const char* first = p
    while is_digit(p[0]):
        digits = digits * 10 + (p[0] - c"0")
        p += 1
    count = p - first
    cdef const char* last = p
    if p[0] == mark:
        last = read_digits(p + 1, end, &digits)
        power = p + 1 - last
        count -= power
        p = last
    if count == 0:
        if match_keyword(first, "nan"):
            value[0] = copysign(NAN, sign)
            return first + 3
        if match_keyword(first, "inf"):
            value[0] = sign * INFINITY
            return first + (8 if match_keyword(first, "infinity") else 3)
        return NULL
    if (p[0] | 32) == c"e" or (fortran and (p[0] | 32) == c"d"):
        exponent_sign = 1 - 2 * (p[1] == c"-")
        p += 1 + ((p[1] == c"-") | (p[1] == c"+"))
        if not is_digit(p[0]):
            return NULL
        exponent = p[0] - c"0"
        p += 1
        while is_digit(p[0]):
            if exponent < 1LL << 50:
                exponent = exponent * 10 + (p[0] - c"0")
            p += 1
        power += exponent_sign * exponent
    elif p[0] in b"+-" and fortran and power < 0 and is_bare_exponent(p + 1):
        exponent = 100 * (p[1] - c"0") + 10 * (p[2] - c"0") + (p[3] - c"0")
        power += -exponent if p[0] == c"-" else exponent
        p += 4
    if count <= 15 and -22 <= power <= 0:
        # Both operands are exact, so the division rounds correctly.
        value[0] = sign * <int64_t>digits / exact_powers[-power]
        return p
    if count > EXACT_DIGITS or digits == 0 or not round_product(digits, power, 2, &magnitude):
        magnitude = convert_long(first, last, power)
    value[0] = sign * magnitude
    return p
