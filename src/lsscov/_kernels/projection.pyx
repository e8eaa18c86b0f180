"""The line-of-sight integrals of Limber's equation, and of the exact projection.

The kernel f(r) dr is handled as weights at points. Moving those weights onto the nodes of an
interpolating polynomial integrates any smooth function against f, even if f is not smooth.
"""

from libc.math cimport ceil, cos, floor, log
from libc.stdlib cimport free, malloc

import numpy as np

include "bessel.pxi"

cdef enum:
    ORDER = 32

# ORDER Chebyshev points interpolate an oscillation of this phase per half panel to 1e-7.
cdef double PANEL_PHASE = 16
cdef double points[ORDER]
cdef double moment_matrix[ORDER][ORDER]


cdef void tabulate_interpolation() noexcept:
    cdef int i, degree
    for i in range(ORDER):
        points[i] = -cos(M_PI * (i + 0.5) / ORDER)
        for degree in range(ORDER):
            moment_matrix[i][degree] = (
                (2.0 - (degree == 0)) / ORDER * cos(degree * M_PI * (1 - (i + 0.5) / ORDER))
            )


tabulate_interpolation()


def evaluate_hermite(
    const double[::1] knots, const double[:, ::1] coefficients, const double[::1] x
):
    """A piecewise cubic at increasing x. Each row of `coefficients` is (y0, y1, h y0', h y1')."""
    result = np.empty(x.shape[0])
    cdef double[::1] out = result
    cdef Py_ssize_t piece, i = 0, j, stop, last = coefficients.shape[0] - 1
    cdef double t, start, scale, y, slope, increment, square, cube
    with nogil:
        for piece in range(last + 1):
            stop = x.shape[0] if piece == last else i
            while stop < x.shape[0] and x[stop] < knots[piece + 1]:
                stop += 1
            start, scale = knots[piece], 1 / (knots[piece + 1] - knots[piece])
            y, slope = coefficients[piece, 0], coefficients[piece, 2]
            increment = coefficients[piece, 1] - y
            square = 3 * increment - 2 * slope - coefficients[piece, 3]
            cube = slope + coefficients[piece, 3] - 2 * increment
            for j in range(i, stop):
                t = (x[j] - start) * scale
                out[j] = y + t * (slope + t * (square + t * cube))
            i = stop
    return result


cdef void compress_weights(
    const double* r, const double* weights, Py_ssize_t n, double lo, double hi,
    Py_ssize_t n_panels, double* new_r, double* new_weights,
) noexcept nogil:
    """Move weights at increasing r onto Chebyshev points in equal panels of [lo, hi]."""
    cdef double half = (hi - lo) / (2 * n_panels), centre, value
    cdef double t[BLOCK]
    cdef double current[BLOCK]
    cdef double previous[BLOCK]
    cdef double moments[ORDER]
    cdef Py_ssize_t panel, start = 0, count, i, degree
    for panel in range(n_panels):
        centre = lo + (2 * panel + 1) * half
        for degree in range(ORDER):
            moments[degree] = 0
        while True:
            count = 0
            while count < BLOCK and start + count < n and (
                r[start + count] < centre + half or panel == n_panels - 1
            ):
                count += 1
            if count == 0:
                break
            for i in range(count):
                t[i] = (r[start + i] - centre) / half
                current[i], previous[i] = 1, t[i]
            for degree in range(ORDER):
                moments[degree] += dot(current, weights + start, count)
                for i in range(count):
                    value = 2 * t[i] * current[i] - previous[i]
                    previous[i], current[i] = current[i], value
            start += count
        for i in range(ORDER):
            new_r[panel * ORDER + i] = centre + half * points[i]
            new_weights[panel * ORDER + i] = dot(moment_matrix[i], moments, ORDER)


def compute_enclosed_kernel(
    const double[::1] r, const double[::1] weights, const double[::1] k, const double[::1] theta,
    double[:, ::1] out,
):
    """out[j, i] = H(k[j] theta[i]) = the sum of weights (1 - J0(k theta r)) / r^2.

    All three of r, k and theta increase. Each k gets only as many nodes as it needs.
    """
    cdef Py_ssize_t n = r.shape[0], i, j, n_panels
    cdef double lo = r[0], hi = r[n - 1]
    cdef double panels_per_k = theta[theta.shape[0] - 1] * (hi - lo) / 2 / PANEL_PHASE
    cdef double* memory = <double*>malloc(5 * n * sizeof(double))
    cdef double* scratch = memory + n
    cdef const double* nodes = &r[0]
    cdef const double* node_weights = &weights[0]
    if memory == NULL:
        raise MemoryError
    with nogil:
        for j in range(k.shape[0] - 1, -1, -1):
            n_panels = <Py_ssize_t>max(1.0, ceil(k[j] * panels_per_k))
            if n_panels * ORDER < n:
                compress_weights(
                    nodes, node_weights, n, lo, hi, n_panels, scratch, scratch + r.shape[0]
                )
                nodes, node_weights, n = scratch, scratch + r.shape[0], n_panels * ORDER
                scratch = memory + (3 if scratch == memory + r.shape[0] else 1) * r.shape[0]
            for i in range(n):
                memory[i] = node_weights[i] / (nodes[i] * nodes[i])
            for i in range(theta.shape[0]):
                out[j, i] = sum_bessel(ONE_MINUS_J0, nodes, memory, n, k[j] * theta[i])
    free(memory)


cdef inline void compute_cubic_weights(double t, double* out) noexcept nogil:
    """Lagrange's weights at t in [0, 1) for the points -1, 0, 1 and 2."""
    out[0], out[1] = -t * (t - 1) * (t - 2) / 6, (t + 1) * (t - 1) * (t - 2) / 2
    out[2], out[3] = -(t + 1) * t * (t - 2) / 2, (t + 1) * t * (t - 1) / 6


def deposit_on_log_grid(const double[::1] r, const double[:, ::1] weights, double step):
    """Move each row of weights at increasing r onto ln r = (first + i) step.

    Returns first, and the rows on that grid.
    """
    cdef Py_ssize_t first = <Py_ssize_t>floor(log(r[0]) / step) - 1, i, j, row, cell
    cdef Py_ssize_t size = <Py_ssize_t>floor(log(r[r.shape[0] - 1]) / step) + 4 - first
    result = np.zeros((weights.shape[0], size))
    cdef double[:, ::1] out = result
    cdef double stencil_weights[4]
    cdef double position, weight
    with nogil:
        for i in range(r.shape[0]):
            position = log(r[i]) / step
            cell = max(<Py_ssize_t>floor(position), first + 1)
            compute_cubic_weights(position - cell, stencil_weights)
            for row in range(weights.shape[0]):
                weight = weights[row, i]
                for j in range(4):
                    out[row, cell - first - 1 + j] += stencil_weights[j] * weight
    return first, result


def convolve_at_positions(
    const double[::1] values, const double[::1] taps, const double[::1] positions
):
    """The sum over i of taps[i] values[position + i], interpolated between integers >= 1."""
    result = np.zeros(positions.shape[0])
    cdef double[::1] out = result, cache = np.full(values.shape[0], np.nan)
    cdef double stencil_weights[4]
    cdef Py_ssize_t i, j, cell
    with nogil:
        for i in range(positions.shape[0]):
            cell = <Py_ssize_t>positions[i] - 1
            compute_cubic_weights(positions[i] - cell - 1, stencil_weights)
            for j in range(4):
                if cache[cell + j] != cache[cell + j]:
                    cache[cell + j] = dot(&values[cell + j], &taps[0], taps.shape[0])
                out[i] += stencil_weights[j] * cache[cell + j]
    return result


cdef inline double compute_gamma_phase(double x, double y) noexcept nogil:
    """Im ln Gamma(x + i y) by Stirling's series, to 2e-8 for x >= 4."""
    cdef double norm = x * x + y * y, tangent = y / (x + sqrt(norm)), series = 0
    cdef int term
    # Two more halvings bring the argument below pi / 16, where the arctangent's series is short.
    tangent /= 1 + sqrt(1 + tangent * tangent)
    tangent /= 1 + sqrt(1 + tangent * tangent)
    for term in range(8, -1, -1):
        series = 1.0 / (2 * term + 1) - tangent * tangent * series
    # Im z^-n for n = 1, 3 and 5, by the recurrence of Chebyshev polynomials.
    cdef double inverse = 1 / norm, factor = 2 * (x * x - y * y) * inverse * inverse
    cdef double first = -y * inverse, third = (factor + inverse) * first
    cdef double fifth = factor * third - inverse * inverse * first
    return (
        (x - 0.5) * 8 * tangent * series + y * (0.5 * fast_log(norm) - 1)
        + first * (1.0 / 12) - third * (1.0 / 360) + fifth * (1.0 / 1260)
    )


cdef inline double compute_cosine(double angle) noexcept nogil:
    cdef double half_periods = round_to_integer(angle * (1 / M_PI))
    cdef double square = (angle - half_periods * M_PI) * (angle - half_periods * M_PI)
    cdef double sign = 1 - 4 * fabs(0.5 * half_periods - round_to_integer(0.5 * half_periods))
    return sign * (1 + square * evaluate_polynomial(cosine, COSINE_SIZE, square))


def apply_bessel_transfer(
    const double[::1] ell, const double[::1] eta, double log_offset,
    const double complex[:, ::1] density, const double complex[:, ::1] velocity,
):
    """Return conj[(U_l density - U_l'' velocity) exp(-i eta log_offset)] / sqrt(pi / 2).

    U_l and U_l'' are the Mellin transforms of j_l and j_l'' at s = 3/2 + i eta. With
    z = (l + s) / 2, U_l = sqrt(pi / 2) 2^(i eta) Gamma(z) / Gamma(z*), and
    U_l'' = U_l (s - 1)(s - 2) / ((l + s - 2)(l + 3 - s)). The result has single precision
    and the shape (l, rows, eta).
    """
    cdef Py_ssize_t size = eta.shape[0], i, row, m
    result = np.empty((ell.shape[0], density.shape[0], size), np.complex64)
    cdef float complex[:, :, ::1] out = result
    cdef double[:, ::1] factors = np.empty((4, size))
    cdef float* target
    cdef const double* d
    cdef const double* v
    cdef double x, y, angle, re, im, shift_re, shift_im, scale, ratio, order
    cdef int shift
    with nogil:
        for i in range(ell.shape[0]):
            order = ell[i]
            x = 0.5 * order + 0.75
            for m in range(size):
                # Gamma(z) = Gamma(z + 4) / (z (z + 1) (z + 2) (z + 3)).
                y, shift_re, shift_im = 0.5 * eta[m], 1, 0
                for shift in range(4):
                    shift_re, shift_im = (
                        shift_re * (x + shift) + shift_im * y, shift_im * (x + shift) - shift_re * y
                    )
                scale = 1 / (shift_re * shift_re + shift_im * shift_im)
                shift_re, shift_im = (
                    (shift_re * shift_re - shift_im * shift_im) * scale,
                    2 * shift_re * shift_im * scale,
                )
                angle = 2 * compute_gamma_phase(x + 4, y) + eta[m] * (M_LN2 - log_offset)
                re, im = compute_cosine(angle), compute_cosine(angle - 0.5 * M_PI)
                factors[0, m] = re * shift_re - im * shift_im
                factors[1, m] = re * shift_im + im * shift_re
            for m in range(size):
                # -U_l'' / U_l = (1/4 + eta^2) / (re + i im).
                re, im = (order - 0.5) * (order + 1.5) + eta[m] * eta[m], 2 * eta[m]
                ratio = (0.25 + eta[m] * eta[m]) / (re * re + im * im)
                factors[2, m], factors[3, m] = ratio * re, -ratio * im
            for row in range(density.shape[0]):
                target = <float*>&out[i, row, 0]
                d, v = <const double*>&density[row, 0], <const double*>&velocity[row, 0]
                for m in range(size):
                    re = d[2 * m] + factors[2, m] * v[2 * m] - factors[3, m] * v[2 * m + 1]
                    im = d[2 * m + 1] + factors[2, m] * v[2 * m + 1] + factors[3, m] * v[2 * m]
                    target[2 * m] = <float>(factors[0, m] * re - factors[1, m] * im)
                    target[2 * m + 1] = <float>(-factors[0, m] * im - factors[1, m] * re)
    return result
