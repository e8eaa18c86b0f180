"""The integral of a radial function over a disc that is not centred on it."""

from libc.math cimport M_PI, fabs, sqrt

include "elementary.pxi"

cdef enum:
    BLOCK = 64


cdef inline double evaluate_cubic(const double* table, int cell, double t) noexcept nogil:
    return table[4 * cell] + t * (
        table[4 * cell + 1] + t * (table[4 * cell + 2] + t * table[4 * cell + 3])
    )


cdef inline double evaluate_sine(double x) noexcept nogil:
    """sin x to 1e-13, for |x| <= pi / 2."""
    cdef double series = 1
    cdef int term
    for term in range(8, 0, -1):
        series = 1 - series * (x * x * (1.0 / (2 * term * (2 * term + 1))))
    return x * series


def integrate_over_discs(
    const double[:, :, ::1] cubics, double log_first, double step,
    const double[::1] radii, const double[::1] r,
    const double[::1] points, const double[::1] weights, double[:, :, :] out,
):
    """out[m, b, i] = the integral of function m over a disc of radius radii[b], r[i] away.

    cubics[m] is the function's mean within s, as cubics in the cells of ln s that start at
    `log_first`; there are two functions. By the divergence theorem the integral is that of
    mean(s) a (a - r cos phi) over phi in [0, pi], s being the distance to the boundary at radius a.
    The rule (points, weights) on [0, 1] is mapped to concentrate nodes where s is smallest.
    """
    cdef double stretch[BLOCK]
    cdef double scale[BLOCK]
    cdef double position[BLOCK]
    cdef double factor[BLOCK]
    cdef double first[BLOCK]
    cdef double second[BLOCK]
    cdef const double* table = &cubics[0, 0, 0]
    cdef const double* table_2 = &cubics[1, 0, 0]
    cdef const double* offsets
    cdef double a, exponential, half_sine, versine, ratio, max_position = cubics.shape[1] - 1e-9
    cdef Py_ssize_t b, start, count, i, node
    cdef int cell
    with nogil:
        for b in range(radii.shape[0]):
            a, start = radii[b], 0
            while start < r.shape[0]:
                offsets, count = &r[start], min(r.shape[0] - start, <Py_ssize_t>BLOCK)
                for i in range(count):
                    # phi = scale sinh(stretch point), since s^2 vanishes at phi = i scale.
                    scale[i] = fabs(a - offsets[i]) / sqrt(a * offsets[i]) + 1e-5
                    ratio = M_PI / scale[i]
                    stretch[i] = fast_log(ratio + sqrt(ratio * ratio + 1))
                    first[i] = second[i] = 0
                for node in range(points.shape[0]):
                    for i in range(count):
                        exponential = fast_exp(stretch[i] * points[node])
                        half_sine = evaluate_sine(0.25 * scale[i] * (exponential - 1 / exponential))
                        versine = 2 * half_sine * half_sine
                        ratio = (a - offsets[i]) * (a - offsets[i]) + 2 * a * offsets[i] * versine
                        position[i] = min(
                            max((0.5 * fast_log(ratio) - log_first) / step, 0.0), max_position
                        )
                        factor[i] = (
                            weights[node] * stretch[i] * scale[i] * 0.5
                            * (exponential + 1 / exponential)
                            * a * (a - offsets[i] + offsets[i] * versine)
                        )
                    for i in range(count):
                        cell = <int>position[i]
                        first[i] += factor[i] * evaluate_cubic(table, cell, position[i] - cell)
                        second[i] += factor[i] * evaluate_cubic(table_2, cell, position[i] - cell)
                for i in range(count):
                    out[0, b, start + i], out[1, b, start + i] = first[i], second[i]
                start += count
