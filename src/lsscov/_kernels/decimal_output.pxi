# A finite, non-negative double to correctly rounded decimal text. The digits come from the first
# of these whose error cannot change the rounding: a product of doubles, a 64 x 128-bit product
# (up to 19 digits), and snprintf.
# Every function may overwrite 8 bytes past the end that it returns.

cdef extern from * nogil:
    uint64_t swap_bytes "__builtin_bswap64"(uint64_t)

cdef enum:
    MIN_SCALE = -324
    MAX_SCALE = 343
    MAX_TEXT = 1320  # of one number from snprintf


cdef struct Scale:
    # 10^q lies in [mantissa, mantissa + 1) * 2^(exponent - 64), with mantissa = high * 2^64 + low.
    uint64_t high, low
    int exponent


cdef Scale scales[MAX_SCALE - MIN_SCALE + 1]
cdef double power_ceilings[MAX_SCALE - MIN_SCALE + 1]  # the least double that is at least 10^q
cdef uint64_t integer_powers[EXACT_DIGITS + 1]


cdef tabulate_scales():
    cdef object scaled = (<object>1 << 1408) // <object>10 ** <object>(-MIN_SCALE)
    cdef int index, excess
    cdef object ceiling
    for index in range(MAX_SCALE - MIN_SCALE + 1):
        if index == -MIN_SCALE:
            scaled = <object>1 << 1408
        excess = scaled.bit_length() - 64
        scales[index].high = scaled >> excess
        scales[index].low = (scaled >> (excess - 64)) & 0xFFFFFFFFFFFFFFFF
        scales[index].exponent = excess - 1408
        ceiling = float(f"1e{index + MIN_SCALE}")
        if ceiling < INFINITY:
            numerator, denominator = ceiling.as_integer_ratio()
            if numerator << 1408 < scaled * denominator:
                ceiling = nextafter(ceiling, INFINITY)
        power_ceilings[index] = ceiling
        scaled *= 10
    for index in range(EXACT_DIGITS + 1):
        integer_powers[index] = 10 * integer_powers[index - 1] if index else 1


tabulate_scales()


cdef inline int normalize_double(double value, uint64_t* mantissa) noexcept nogil:
    """Return e such that a positive `value` is mantissa * 2^e, with the mantissa's top bit set."""
    cdef uint64_t bits
    memcpy(&bits, &value, 8)
    if bits >> 52:
        mantissa[0] = bits << 11 | 1ULL << 63
        return <int>(bits >> 52) - 1086
    mantissa[0] = bits << count_leading_zeros(bits)
    return -1074 - count_leading_zeros(bits)


cdef inline int compute_decade(double value) noexcept nogil:
    """Return floor(log10(value)) for a positive `value`."""
    cdef uint64_t mantissa
    cdef int decade = (normalize_double(value, &mantissa) + 63) * 315653 >> 20  # n log10(2)
    return decade + (value >= power_ceilings[decade + 1 - MIN_SCALE])


cdef inline bint round_short(double value, int power, uint64_t* digits) noexcept nogil:
    """Round value * 10^power in double precision. Return False if that is ambiguous."""
    cdef double scaled = value * power_ceilings[power - MIN_SCALE]
    cdef double shifted = scaled + 4503599627370496.0  # 2^52 leaves no fractional bit
    memcpy(digits, &shifted, 8)
    digits[0] &= (1ULL << 52) - 1
    return fabs(shifted - 4503599627370496.0 - scaled) < 0.5 - scaled * 2e-15


cdef inline bint round_long(double value, int power, uint64_t* digits) noexcept nogil:
    """Round value * 10^power, in [0.1, 1e19), half to even. Return False if that is ambiguous."""
    cdef const Scale* scale = &scales[power - MIN_SCALE]
    cdef uint64_t mantissa
    cdef int exponent = normalize_double(value, &mantissa)
    cdef uint128 product = <uint128>mantissa * scale.high + (<uint128>mantissa * scale.low >> 64)
    # Fixed point with 62 fractional bits, too low by less than 2 units.
    product >>= -(exponent + scale.exponent) - 62
    cdef uint64_t fraction = <uint64_t>product & ((1ULL << 62) - 1)
    digits[0] = <uint64_t>(product >> 62)
    if (1ULL << 61) - fraction > 2:
        digits[0] += fraction >> 61
        return True
    digits[0] += digits[0] & 1
    return power >= 0 and count_trailing_zeros(mantissa) + exponent + power == -1


cdef inline uint64_t spread_eight_digits(uint64_t value) noexcept nogil:
    """Return the ASCII digits of a `value` below 10^8, the first in the lowest byte."""
    value += (value * 109951163 >> 40) * ((1ULL << 32) - 10000)
    value += (value * 5243 >> 19 & 0x7F0000007FULL) * ((1 << 16) - 100)
    value += (value * 103 >> 10 & 0x000F000F000F000FULL) * ((1 << 8) - 10)
    return swap_bytes(value) | 0x3030303030303030ULL


cdef inline char* write_group(char* p, uint64_t value, int count) noexcept nogil:
    cdef uint64_t word = spread_eight_digits(value) >> (64 - 8 * count)
    memcpy(p, &word, 8)
    return p + count


cdef inline char* write_digits(char* p, uint64_t value, int count) noexcept nogil:
    """Write a `value` below 10^count with leading zeros, for a `count` from 1 to 24."""
    cdef uint64_t upper
    if count <= 8:
        return write_group(p, value, count)
    upper = value // 100000000ULL
    if count <= 16:
        p = write_group(p, upper, count - 8)
    else:
        p = write_group(p, upper // 100000000ULL, count - 16)
        p = write_group(p, upper % 100000000ULL, 8)
    return write_group(p, value - upper * 100000000ULL, 8)


cdef inline char* write_integer(char* p, uint64_t value, int min_count) noexcept nogil:
    cdef int count = (64 - count_leading_zeros(value | 1)) * 1233 >> 12
    count += (value | 1) >= integer_powers[count]
    if min_count > count:
        memset(p, c"0", min_count - count)
        p += min_count - count
    return write_digits(p, value, count)


cdef inline char* write_decimal(
    char* p, double value, uint64_t digits, int decimals, bint keeps_point
) noexcept nogil:
    """Write digits / 10^decimals, the rounded `value`, for at most 24 `decimals`."""
    cdef uint64_t whole = <uint64_t>value
    if decimals <= EXACT_DIGITS:
        digits -= whole * integer_powers[decimals]
        if digits == integer_powers[decimals]:
            whole, digits = whole + 1, 0
    if whole < 10:
        p[0] = c"0" + whole
        p += 1
    else:
        p = write_integer(p, whole, 1)
    p[0] = c"."
    if decimals == 0:
        return p + keeps_point
    return write_digits(p + 1, digits, decimals)


cdef char* write_with_libc(
    char* p, double value, int decimals, bint keeps_point, int* decade
) noexcept nogil:
    """Write as %f, or the mantissa of %e if `decade` is not NULL, whatever the locale."""
    cdef char text[MAX_TEXT]
    cdef const char* source = text
    if decade == NULL:
        snprintf(text, MAX_TEXT, "%#.*f", decimals, value)
    else:
        snprintf(text, MAX_TEXT, "%#.*e", decimals, value)
    while is_digit(source[0]):
        p[0] = source[0]
        p += 1
        source += 1
    while source[0] and source[0] != c"e" and not is_digit(source[0]):
        source += 1
    p[0] = c"."
    memcpy(p + 1, source, decimals)
    if decade != NULL:
        decade[0] = atoi(source + decimals + 1)
    return p + decimals + (decimals > 0 or keeps_point)


cdef inline char* write_fixed(char* p, double value, int decimals, bint keeps_point) noexcept nogil:
    """Write as %f."""
    cdef uint64_t digits = 0
    if decimals <= 24 and (
        round_short(value, decimals, &digits)
        or (
            value < power_ceilings[EXACT_DIGITS - decimals - MIN_SCALE]
            and round_long(value, decimals, &digits)
        )
    ):
        return write_decimal(p, value, digits, decimals, keeps_point)
    return write_with_libc(p, value, decimals, keeps_point, NULL)


cdef inline char* write_significant(
    char* p, double value, int precision, bint is_general, bint is_alternate, char exponent_mark
) noexcept nogil:
    """Write as %e, or as %g if `is_general`. `is_alternate` is the # flag."""
    cdef int decimals = max(precision - is_general, 0), decade = 0
    cdef uint64_t digits = 0
    cdef char* end = p
    cdef bint is_rounded = decimals < EXACT_DIGITS
    if value != 0 and is_rounded:
        decade = compute_decade(value)
        is_rounded = (
            decimals < 13 and round_short(value, decimals - decade, &digits)
        ) or round_long(value, decimals - decade, &digits)
        if digits == integer_powers[decimals + 1]:
            digits = integer_powers[decimals]
            decade += 1
    if not is_rounded:
        end = write_with_libc(p, value, decimals, is_alternate, &decade)
    cdef bint is_fixed = is_general and -4 <= decade <= decimals
    if is_fixed:
        decimals -= decade
        if is_rounded:
            end = write_decimal(p, value, digits, decimals, is_alternate)
        else:
            end = write_with_libc(p, value, decimals, is_alternate, NULL)
    elif is_rounded:
        end = write_digits(p + 1, digits, decimals + 1) - (decimals == 0 and not is_alternate)
        p[0], p[1] = p[1], c"."
    if is_general and decimals and not is_alternate:
        while end[-1] == c"0":
            end -= 1
        end -= end[-1] == c"."
    if is_fixed:
        return end
    end[0], end[1] = exponent_mark, c"+" + 2 * (decade < 0)
    cdef unsigned int magnitude = abs(decade)
    if magnitude >= 100:
        return write_group(end + 2, magnitude, 3)
    end[2], end[3] = c"0" + magnitude // 10, c"0" + magnitude % 10
    return end + 4
