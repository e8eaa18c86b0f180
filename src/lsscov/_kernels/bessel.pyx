"""The rows and sums of Bessel functions that Hankel integrals need."""

include "bessel.pxi"


def fill_annulus_rows(
    const double[::1] K, const double[::1] factors, const double[::1] edges, double[:, ::1] out
):
    """out[i] = factors * Delta_i[theta J1(K theta)] / K. An edge of 0 contributes 0."""
    cdef double first[BLOCK]
    cdef double second[BLOCK]
    cdef double scaled[BLOCK]
    cdef double* inner_values = first
    cdef double* outer_values = second
    cdef Py_ssize_t start = 0, count, edge, i
    cdef double inner, outer
    with nogil:
        while start < K.shape[0]:
            count = min(K.shape[0] - start, <Py_ssize_t>BLOCK)
            for i in range(count):
                scaled[i] = factors[start + i] / K[start + i]
            for edge in range(edges.shape[0]):
                evaluate_bessel_block(J1, &K[start], edges[edge], count, outer_values)
                if edge:
                    inner, outer = edges[edge - 1], edges[edge]
                    for i in range(count):
                        out[edge - 1, start + i] = scaled[i] * (
                            outer * outer_values[i] - inner * inner_values[i]
                        )
                inner_values, outer_values = outer_values, inner_values
            start += count


cdef enum:
    STENCIL = 6


cdef inline double multiply_offsets(
    const double* knots, Py_ssize_t skipped, double x
) noexcept nogil:
    cdef double product = 1
    cdef Py_ssize_t i
    for i in range(STENCIL):
        product *= 1 if i == skipped else x - knots[i]
    return product


def add_interpolation_moments(
    const double[::1] K, const double[::1] weights, const double[::1] u, const double[::1] knots,
    const double[::1] radii, double[:, ::1] out,
):
    """Add to out[m, b] the sum of weights J1(K radii[b]) L_m(u).

    L_m is the weight of knot m in six-point Lagrange interpolation, held constant below the
    first knot. `u` is the increasing interpolation coordinate of each K.
    """
    cdef double scales[STENCIL]
    cdef double basis[STENCIL]
    cdef double values[BLOCK]
    cdef Py_ssize_t cell = 0, n = knots.shape[0], first = -1, i, start, count, m, b
    cdef double position
    with nogil:
        for i in range(K.shape[0]):
            position = max(u[i], knots[0])
            while cell < n - 2 and position >= knots[cell + 1]:
                cell += 1
            if first != min(max(cell - 2, 0), n - STENCIL):
                first = min(max(cell - 2, 0), n - STENCIL)
                for m in range(STENCIL):
                    scales[m] = 1 / multiply_offsets(&knots[first], m, knots[first + m])
            for m in range(STENCIL):
                basis[m] = weights[i] * scales[m] * multiply_offsets(&knots[first], m, position)
            start = 0
            while start < radii.shape[0]:
                count = min(radii.shape[0] - start, <Py_ssize_t>BLOCK)
                evaluate_bessel_block(J1, &radii[start], K[i], count, values)
                for m in range(STENCIL):
                    for b in range(count):
                        out[first + m, start + b] += basis[m] * values[b]
                start += count


def compute_j1_sums(
    const double[::1] K, const double[::1] weights, const double[::1] radii, double[::1] out
):
    """out[i] = the sum of weights * J1(K radii[i])."""
    cdef Py_ssize_t i
    with nogil:
        for i in range(radii.shape[0]):
            out[i] = sum_bessel(J1, &K[0], &weights[0], K.shape[0], radii[i])
