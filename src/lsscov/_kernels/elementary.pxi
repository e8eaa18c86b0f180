# Small arithmetic helpers, written so that loops over them vectorise.

from libc.math cimport M_LN2, M_LOG2E
from libc.stdint cimport uint64_t
from libc.string cimport memcpy

from lsscov._kernels.vector cimport LANES, load, splat, store, vec


cdef inline double round_to_integer(double x) noexcept nogil:
    """Round to the nearest integer, for |x| < 2^51."""
    return (x + 6755399441055744.0) - 6755399441055744.0


cdef inline uint64_t bits_of(double x) noexcept nogil:
    cdef uint64_t bits
    memcpy(&bits, &x, 8)
    return bits


cdef inline double from_bits(uint64_t bits) noexcept nogil:
    cdef double x
    memcpy(&x, &bits, 8)
    return x


cdef inline double fast_exp(double x) noexcept nogil:
    """e^x to a relative 5e-15, with x clamped to [-700, 700]."""
    return exp_series(min(max(x, -700.0), 700.0), 12)


cdef inline double exp_series(double x, int n_terms) noexcept nogil:
    """e^x for |x| <= 700. Seven terms give a relative error of 1e-8."""
    cdef double shifted = x * M_LOG2E + 6755399441055744.0
    cdef double r = x - (shifted - 6755399441055744.0) * M_LN2, series = 1
    cdef int term
    for term in range(n_terms, 0, -1):
        series = 1 + series * (r * (1.0 / term))
    return series * from_bits((bits_of(shifted) + 1023) << 52)


cdef inline double fast_log(double x) noexcept nogil:
    """ln x to rounding, for a positive normal x."""
    # Adding this carries into the exponent from sqrt(2) up, leaving a mantissa around 1.
    cdef uint64_t exponent = (bits_of(x) + 0x00095F619980C433ULL) >> 52
    cdef double mantissa = from_bits(bits_of(x) - ((exponent - 1023) << 52))
    cdef double s = (mantissa - 1) / (mantissa + 1), series = 2.0 / 19
    cdef int term
    for term in range(8, -1, -1):
        series = 2.0 / (2 * term + 1) + s * s * series
    return s * series + M_LN2 * (from_bits(exponent | 0x4330000000000000ULL) - 4503599627371519.0)


cdef inline double evaluate_polynomial(
    const double* coefficients, int size, double t
) noexcept nogil:
    """Horner's rule on even and odd terms separately, which halves the dependency chain."""
    cdef double square = t * t, first = coefficients[size - 1], second = coefficients[size - 2]
    cdef int i
    for i in range(1, (size + 1) // 2):
        first = first * square + coefficients[size - 1 - 2 * i]
    for i in range(1, size // 2):
        second = second * square + coefficients[size - 2 - 2 * i]
    return first + t * second if size % 2 else second + t * first


cdef inline double dot(const double* a, const double* b, Py_ssize_t n) noexcept nogil:
    cdef vec sums = splat(0)
    cdef double lanes[LANES]
    cdef double total = 0
    cdef Py_ssize_t i
    for i in range(n // LANES):
        sums += load(a + i * LANES) * load(b + i * LANES)
    store(lanes, sums)
    for i in range(LANES):
        total += lanes[i]
    for i in range(n - n % LANES, n):
        total += a[i] * b[i]
    return total
