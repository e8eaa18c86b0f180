"""chi2 on a grid of parameters, for many data vectors per call."""

from libc.math cimport INFINITY, fabs, sqrt
from libc.stdint cimport int64_t

import numpy as np

include "elementary.pxi"

cdef enum:
    MAX_AXES = 3
    MAX_ITERATIONS = 30
    CHUNK_SIZE = 128
    NEGLIGIBLE_CHI2 = 36  # a chunk whose minimum is this far above the global one is skipped


cdef double find_minimum(
    const double* chi2, const Py_ssize_t* indices, Py_ssize_t n
) noexcept nogil:
    cdef int64_t minimum = bits_of(INFINITY)
    cdef Py_ssize_t i
    for i in range(n):
        minimum = min(minimum, <int64_t>bits_of(chi2[indices[i]]))
    return from_bits(minimum)


cdef struct Surface:
    const double* chi2
    const Py_ssize_t* shape
    int n_axes


cdef double minimise_quadratic(
    const Surface* surface, double* position, int fixed_axis, double tolerance, double* roughness
) noexcept nogil:
    """Minimise, within the grid, the quadratic through the points around `position`.

    `position`, in grid steps, moves by up to 3 along each axis but `fixed_axis`. `roughness`
    receives the largest second difference. Return the minimum chi2.
    """
    cdef Py_ssize_t strides[MAX_AXES]
    cdef Py_ssize_t index[MAX_AXES]
    cdef double slope[MAX_AXES]
    cdef double step[MAX_AXES]
    cdef double curvature[MAX_AXES][MAX_AXES]
    cdef const Py_ssize_t* shape = surface.shape
    cdef Py_ssize_t stride = 1, nearest_offset = 0, a, b, grid_index
    cdef const double* centre = surface.chi2
    cdef double gradient, max_change, updated_step, minimum
    cdef int n_axes = surface.n_axes, i, j, _
    for i in range(n_axes - 1, -1, -1):
        grid_index = min(max(<Py_ssize_t>(position[i] + 0.5), 0), shape[i] - 1)
        strides[i], index[i] = stride, min(max(grid_index, 1), shape[i] - 2)
        step[i] = position[i] - index[i]
        centre += index[i] * stride
        nearest_offset += grid_index * stride
        stride *= shape[i]
    roughness[0] = fabs(surface.chi2[nearest_offset] - centre[0])
    for i in range(n_axes):
        a = strides[i]
        slope[i] = (centre[a] - centre[-a]) / 2
        curvature[i][i] = centre[a] + centre[-a] - 2 * centre[0]
        roughness[0] = max(roughness[0], curvature[i][i])
        for j in range(i):
            b = strides[j]
            curvature[i][j] = curvature[j][i] = (
                centre[a + b] + centre[-a - b] - centre[a - b] - centre[b - a]
            ) / 4
    for _ in range(200):
        max_change = 0
        for i in range(n_axes):
            if i != fixed_axis and curvature[i][i] > 0:
                gradient = slope[i]
                for j in range(n_axes):
                    gradient += curvature[i][j] * step[j]
                updated_step = step[i] - gradient / curvature[i][i]
                updated_step = min(
                    max(updated_step, -3.0, <double>-index[i]), 3.0,
                    <double>(shape[i] - 1 - index[i])
                )
                max_change, step[i] = max(max_change, fabs(updated_step - step[i])), updated_step
        if max_change < tolerance:
            break
    minimum = centre[0]
    for i in range(n_axes):
        minimum += slope[i] * step[i]
        for j in range(n_axes):
            minimum += curvature[i][j] * step[i] * step[j] / 2
        position[i] = index[i] + step[i]
    return max(minimum, 0.0)


cdef double compute_profile_chi2(const Surface* surface, double* position, int axis) noexcept nogil:
    """Return the minimum chi2 at fixed position[axis], and move `position` to it."""
    cdef double start[MAX_AXES]
    cdef double chi2 = 0, distance, roughness
    cdef int i, _
    for _ in range(MAX_ITERATIONS):
        for i in range(surface.n_axes):
            start[i] = <Py_ssize_t>(position[i] + 0.5)
        chi2, distance = minimise_quadratic(surface, position, axis, 1e-2, &roughness), 0
        for i in range(surface.n_axes):
            distance = max(distance, fabs(position[i] - start[i]))
        if distance < 0.75:
            break
    return chi2


cdef double find_profile_bound(
    const Surface* surface, const double* best, double minimum, double delta_chi2, int axis,
    int direction,
) noexcept nogil:
    """Return the position along `axis` at which the profile chi2 has risen by `delta_chi2`.

    This is regula falsi on the root of the rise, which is linear for a Gaussian likelihood. The
    search goes from `best` in `direction`, +1 or -1, and stops at the end of the grid.
    """
    cdef double position[MAX_AXES]
    cdef double last = surface.shape[axis] - 1
    cdef double max_distance = last - best[axis] if direction > 0 else best[axis]
    cdef double inner = 0, inner_root = 0, outer = 0, outer_root = 0, distance = 1.5, root
    cdef int i, _
    for i in range(surface.n_axes):
        position[i] = best[i]
    for _ in range(MAX_ITERATIONS):
        position[axis] = min(max(best[axis] + direction * distance, 0.0), last)
        distance = min(distance, max_distance)
        root = sqrt(max(compute_profile_chi2(surface, position, axis) - minimum, 0.0) / delta_chi2)
        if root < 1 and distance == max_distance:
            return last if direction > 0 else 0
        if root < 1:
            inner, inner_root = distance, root
        else:
            outer, outer_root = distance, root
        if outer_root:
            distance = inner + (outer - inner) * (1 - inner_root) / (outer_root - inner_root)
        else:
            distance /= max(root, 0.4)
        if fabs(root - 1) < 0.01:
            break
    return min(max(best[axis] + direction * distance, 0.0), last)


cdef void add_moments(
    const double* chi2, double minimum, Py_ssize_t n, const double* weights, Py_ssize_t stride,
    Py_ssize_t n_moments, double* out,
) noexcept nogil:
    """out[k] += the sum of weights[k] exp(-(chi2 - minimum) / 2), for n <= CHUNK_SIZE."""
    cdef double likelihood[CHUNK_SIZE]
    cdef Py_ssize_t i
    for i in range(n):
        likelihood[i] = exp_series(max(0.5 * (minimum - chi2[i]), -100.0), 7)
    for i in range(n_moments):
        out[i] += dot(likelihood, weights + i * stride, n)


def summarise_likelihoods(
    double[:, ::1] rows, const double[::1] data_norms, const double[::1] offsets, bint scaled,
    const Py_ssize_t[::1] shape, const Py_ssize_t[::1] limit_indices,
    const Py_ssize_t[::1] boundary_indices, const double[:, ::1] weights, double[:, ::1] minima,
    double[:, ::1] moments, double delta_chi2, double[:, :, ::1] bounds,
):
    """Convert the products d . t in `rows` to chi2 in place, and compute minima and moments.

    chi2 is |d|^2 + offsets - 2 d . t; or, if `scaled`, with t a unit vector whose amplitude is
    fitted but not negative, |d|^2 + offsets - max(d . t, 0)^2. Each row of `minima` receives the
    minimum chi2 over `limit_indices`, that over `boundary_indices`, the global minimum, the
    largest second difference there, and its position in grid steps. The likelihood summed with
    each row of `weights` is added to `moments`. If `delta_chi2` > 0, `bounds` (rows, axes, 2)
    receives the profile intervals at that level, in grid steps.
    """
    cdef Py_ssize_t n = rows.shape[1], n_chunks = (n + CHUNK_SIZE - 1) // CHUNK_SIZE
    cdef Py_ssize_t m, i, chunk, argmin
    cdef int64_t[::1] chunk_minima = np.empty(n_chunks, dtype=np.int64)
    cdef double* row
    cdef double norm, product
    cdef int64_t minimum
    cdef Surface surface = Surface(NULL, &shape[0], shape.shape[0])
    cdef double* best
    cdef int axis, side
    with nogil:
        for m in range(rows.shape[0]):
            row, norm, argmin = &rows[m, 0], data_norms[m], 0
            for chunk in range(n_chunks):
                # Non-negative doubles order like their bit patterns, and integer min vectorises.
                minimum = bits_of(INFINITY)
                for i in range(chunk * CHUNK_SIZE, min((chunk + 1) * CHUNK_SIZE, n)):
                    product = max(row[i], 0.0) * row[i] if scaled else 2 * row[i]
                    product = fabs(norm + offsets[i] - product)
                    row[i], minimum = product, min(minimum, <int64_t>bits_of(product))
                chunk_minima[chunk] = minimum
                argmin = chunk if minimum < chunk_minima[argmin] else argmin
            minimum, argmin = chunk_minima[argmin], argmin * CHUNK_SIZE
            while argmin < n - 1 and <int64_t>bits_of(row[argmin]) != minimum:
                argmin += 1
            for chunk in range(n_chunks):
                if from_bits(chunk_minima[chunk]) < row[argmin] + NEGLIGIBLE_CHI2:
                    i = chunk * CHUNK_SIZE
                    add_moments(
                        row + i, row[argmin], min(n - i, <Py_ssize_t>CHUNK_SIZE), &weights[0, i],
                        n, weights.shape[0], &moments[m, 0],
                    )
            minima[m, 0] = find_minimum(row, &limit_indices[0], limit_indices.shape[0])
            minima[m, 1] = find_minimum(row, &boundary_indices[0], boundary_indices.shape[0])
            surface.chi2, best = row, &minima[m, 4]
            for axis in range(surface.n_axes - 1, -1, -1):
                best[axis], argmin = argmin % shape[axis], argmin // shape[axis]
            minima[m, 2] = minimise_quadratic(&surface, best, -1, 1e-4, &minima[m, 3])
            if delta_chi2 > 0:
                for axis in range(surface.n_axes):
                    for side in range(2):
                        bounds[m, axis, side] = find_profile_bound(
                            &surface, best, minima[m, 2], delta_chi2, axis, 2 * side - 1
                        )
