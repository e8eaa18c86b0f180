"""The CDM spectrum, as functions of q = k (T_CMB / 2.7 K)^2 / Gamma."""

from libc.math cimport M_E, fabs

include "elementary.pxi"

cdef enum:
    BLOCK = 64
    MAX_ITERATIONS = 60


cdef struct Transfer:
    double value, slope  # T and d ln T / d ln q


cdef inline Transfer evaluate_transfer(double q) noexcept nogil:
    """Eisenstein & Hu (1998), eq. 29, for no baryons: T = L / (L + C q^2)."""
    cdef double L = fast_log(2 * M_E + 1.8 * q), damping = 1 / (1 + 62.5 * q)
    cdef double C = 14.2 + 731 * damping, T = L / (L + C * q * q)
    cdef double slope_C = -731 * 62.5 * q * damping * damping / C
    cdef double slope_L = 1.8 * q / ((2 * M_E + 1.8 * q) * L)
    return Transfer(T, (T - 1) * (2 + slope_C - slope_L))


cdef inline double evaluate_nonlinear(double log_q, double amplitude) noexcept nogil:
    """Peacock & Dodds (1996), eqs. 21 to 27 with g = 1: the non-linear Delta^2 of a linear mode."""
    cdef double q = fast_exp(log_q), T = evaluate_transfer(q).value
    cdef double linear = amplitude * (q * q * T) * (q * q * T), log_linear = fast_log(linear)
    cdef double log_y = fast_log(1 + (1 + 2 * evaluate_transfer(0.5 * q).slope) / 3)
    cdef double log_A = fast_log(0.482) - 0.947 * log_y, B = 0.226 * fast_exp(-1.778 * log_y)
    cdef double alpha = 3.310 * fast_exp(-0.244 * log_y), beta = 0.862 * fast_exp(-0.287 * log_y)
    cdef double log_V = fast_log(11.55) - 0.423 * log_y, log_growth = alpha * (log_A + log_linear)
    cdef double ratio = (1 + B * beta * linear + fast_exp(beta * log_growth)) / (
        1 + fast_exp(beta * (log_growth - log_V - 0.5 * log_linear))
    )
    return linear * fast_exp(fast_log(ratio) / beta)


def fill_transfer(const double[::1] q, double[::1] out):
    """T(q)."""
    cdef Py_ssize_t i
    with nogil:
        for i in range(q.shape[0]):
            out[i] = evaluate_transfer(q[i]).value


cdef bint solve_block(
    const double* q, const double* amplitude, Py_ssize_t count, double* out
) noexcept nogil:
    """Find the linear mode that collapses to each q, q_L (1 + Delta^2)^(1/3) = q, by secants."""
    cdef double target[BLOCK]
    cdef double log_q_linear[BLOCK]
    cdef double step[BLOCK]
    cdef double residual[BLOCK]
    cdef double result[BLOCK]
    cdef double new_residual, slope
    cdef Py_ssize_t i, unconverged_count = 1, _
    for i in range(count):
        log_q_linear[i] = target[i] = fast_log(q[i])
        step[i] = residual[i] = 0
    for _ in range(MAX_ITERATIONS):
        for i in range(count):
            result[i] = evaluate_nonlinear(log_q_linear[i], amplitude[i])
        unconverged_count = 0
        for i in range(count):
            new_residual = log_q_linear[i] + fast_log(1 + result[i]) / 3 - target[i]
            slope = (new_residual - residual[i]) / step[i] if step[i] != 0 else 1.5
            step[i] = -new_residual / min(max(slope, 0.7), 5.0)
            log_q_linear[i] += step[i]
            residual[i] = new_residual
            unconverged_count += not fabs(new_residual) < 1e-12
        if not unconverged_count:
            break
    for i in range(count):
        out[i] = result[i]
    return not unconverged_count


def solve_nonlinear(const double[::1] q, const double[::1] amplitude, double[::1] out):
    """Delta^2 at q, where the linear one is amplitude q^4 T^2. Returns whether all converged."""
    cdef Py_ssize_t start = 0
    cdef bint converged = True
    with nogil:
        while start < q.shape[0]:
            converged &= solve_block(
                &q[start], &amplitude[start], min(q.shape[0] - start, <Py_ssize_t>BLOCK),
                &out[start],
            )
            start += BLOCK
    return converged
