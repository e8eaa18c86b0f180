# J0 and J1 in blocks, without a branch inside any loop so that the compiler vectorises them.

from libc.math cimport M_PI, copysign, fabs, sqrt

cdef extern from "bessel_coefficients.h" nogil:
    const double SPLIT
    const double* near0
    const double* near1
    const double* modulus0
    const double* modulus1
    const double* phase0
    const double* phase1
    enum:
        NEAR0_SIZE, NEAR1_SIZE, MODULUS0_SIZE, MODULUS1_SIZE, PHASE0_SIZE, PHASE1_SIZE

include "trigonometric.pxi"

cdef enum Function:
    J0
    J1
    ONE_MINUS_J0  # avoids cancellation at small x

cdef enum:
    BLOCK = 128


cdef inline double evaluate_series(Function function, double x) noexcept nogil:
    cdef double t = x * x * (2 / (SPLIT * SPLIT)) - 1
    if function == J1:
        return x * evaluate_polynomial(near1, NEAR1_SIZE, t)
    t = x * x * evaluate_polynomial(near0, NEAR0_SIZE, t)
    return 1 - t if function == J0 else t


cdef inline void evaluate_asymptotic_block(
    Function function, const double* x, double scale, Py_ssize_t count, double* out
) noexcept nogil:
    """Valid to x = 4e8. Reduces x modulo pi before subtracting pi / 4, to limit rounding.

    The stages are separate loops, since short dependency chains overlap better.
    """
    cdef double inverses[BLOCK]
    cdef double angles[BLOCK]
    cdef double phase_offset = 0.75 if function == J1 else 0.25
    cdef double size, half_periods, angle, t, value
    cdef Py_ssize_t i
    for i in range(count):
        size = fabs(scale * x[i])
        inverses[i] = 1 / size
        half_periods = round_to_integer(size * (1 / M_PI) - phase_offset)
        angle = (size - half_periods * PI_HIGH) - half_periods * PI_MIDDLE
        angles[i] = angle - (half_periods * PI_LOW + phase_offset * M_PI)
        out[i] = compute_parity_sign(half_periods)
    for i in range(count):
        t = inverses[i] * inverses[i] * (2 * SPLIT * SPLIT) - 1
        if function == J1:
            value = copysign(1, scale * x[i]) * evaluate_polynomial(modulus1, MODULUS1_SIZE, t)
        else:
            value = evaluate_polynomial(modulus0, MODULUS0_SIZE, t)
        out[i] *= value * sqrt(inverses[i])
    for i in range(count):
        t = inverses[i] * inverses[i] * (2 * SPLIT * SPLIT) - 1
        if function == J1:
            angles[i] += inverses[i] * evaluate_polynomial(phase1, PHASE1_SIZE, t)
        else:
            angles[i] += inverses[i] * evaluate_polynomial(phase0, PHASE0_SIZE, t)
    for i in range(count):
        value = out[i] * evaluate_cosine(angles[i])
        out[i] = 1 - value if function == ONE_MINUS_J0 else value


cdef inline void evaluate_bessel_block(
    Function function, const double* x, double scale, Py_ssize_t count, double* out
) noexcept nogil:
    """out = function(scale * x), for at most BLOCK values. `out` must not overlap `x`."""
    cdef Py_ssize_t i, series_count = 0
    cdef double value
    for i in range(count):
        series_count += fabs(scale * x[i]) < SPLIT
    if series_count < count:
        evaluate_asymptotic_block(function, x, scale, count, out)
    if series_count == count:
        for i in range(count):
            out[i] = evaluate_series(function, scale * x[i])
    elif series_count:
        for i in range(count):
            value = evaluate_series(function, scale * x[i])
            out[i] = value if fabs(scale * x[i]) < SPLIT else out[i]


cdef inline double sum_bessel(
    Function function, const double* x, const double* weights, Py_ssize_t n, double scale
) noexcept nogil:
    """The sum of weights * function(scale * x)."""
    cdef double values[BLOCK]
    cdef Py_ssize_t start = 0, count
    cdef double total = 0
    while start < n:
        count = min(n - start, <Py_ssize_t>BLOCK)
        evaluate_bessel_block(function, x + start, scale, count, values)
        total += dot(values, weights + start, count)
        start += count
    return total
