# Sine and cosine of a reduced angle, written so that loops over them vectorise.

from libc.math cimport fabs

cdef extern from "bessel_coefficients.h" nogil:
    const double PI_HIGH, PI_MIDDLE, PI_LOW
    const double* cosine
    const double* sine
    enum:
        COSINE_SIZE, SINE_SIZE

include "elementary.pxi"


cdef inline double evaluate_cosine(double angle) noexcept nogil:
    """cos(angle), for |angle| <= 1.65."""
    cdef double square = angle * angle
    return 1 + square * evaluate_polynomial(cosine, COSINE_SIZE, square)


cdef inline double evaluate_sine(double angle) noexcept nogil:
    """sin(angle), for |angle| <= 1.65."""
    cdef double square = angle * angle
    return angle + angle * square * evaluate_polynomial(sine, SINE_SIZE, square)


cdef inline double compute_parity_sign(double integer) noexcept nogil:
    """(-1)^integer."""
    return 1 - 4 * fabs(0.5 * integer - round_to_integer(0.5 * integer))
