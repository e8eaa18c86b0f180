"""Fits of a linear model under simulated sample covariances, one run in each vector lane.

Every matrix element is a vector of LANES runs, so the small factorisations need no shuffles.
"""

from libc.math cimport M_PI, sqrt
from libc.stdlib cimport free, malloc

include "trigonometric.pxi"

cdef enum:
    WIDTH = 8  # columns of a product that are kept in registers
    DRAW_ROWS = 64  # pairs of deviates drawn at once

cdef extern from * nogil:
    """
    typedef uint64_t bit_vec __attribute__((vector_size(8 * LANES), aligned(8), may_alias));
    """
    # Declared to Cython as a scalar; the C compiler applies its operators elementwise.
    ctypedef uint64_t bit_vec


cdef inline bit_vec draw_bits(bit_vec* state) noexcept nogil:
    """Advance SFC64 in every lane. `state` has the layout of `numpy.random.SFC64`."""
    cdef bit_vec bits = state[0] + state[1] + state[3]
    state[3] += 1
    state[0] = state[1] ^ (state[1] >> 11)
    state[1] = state[2] + (state[2] << 3)
    state[2] = ((state[2] << 24) | (state[2] >> 40)) + bits
    return bits


cdef inline double convert_to_uniform(uint64_t bits) noexcept nogil:
    """A number in (0, 1], from the highest 52 bits."""
    return 2 - from_bits((bits >> 12) | 0x3FF0000000000000ULL)


cdef void draw_normals(const uint64_t* seeds, Py_ssize_t count, double* out) noexcept nogil:
    """Fill `count` vectors, rounded up to even, by the method of Box & Muller (1958)."""
    cdef uint64_t bits[2][DRAW_ROWS * LANES]
    cdef double radii[DRAW_ROWS * LANES]
    cdef bit_vec state[4]
    cdef Py_ssize_t i, pair_count
    cdef double angle
    memcpy(state, seeds, sizeof(state))
    while count > 0:
        pair_count = min((count + 1) // 2, <Py_ssize_t>DRAW_ROWS)
        for i in range(pair_count):
            (<bit_vec*>bits[0])[i] = draw_bits(state)
            (<bit_vec*>bits[1])[i] = draw_bits(state)
        for i in range(pair_count * LANES):
            radii[i] = -2 * fast_log(convert_to_uniform(bits[0][i]))
        for i in range(pair_count * LANES):  # separate loops keep the dependency chains short
            radii[i] = from_bits(bits_of(sqrt(radii[i])) ^ (bits[1][i] << 63))
        for i in range(pair_count * LANES):
            # The angle covers half of the circle, and the lowest bit selects the half.
            angle = M_PI * (convert_to_uniform(bits[1][i]) - 0.5)
            out[i] = radii[i] * evaluate_cosine(angle)
            out[pair_count * LANES + i] = radii[i] * evaluate_sine(angle)
        out += 2 * pair_count * LANES
        count -= 2 * pair_count


cdef struct Line:
    # A row or column. The stride grows by `increment` at each element of a packed column.
    const vec* address
    Py_ssize_t stride, increment


cdef inline void multiply_columns(
    Line line, Py_ssize_t length, const vec* matrix, Py_ssize_t row_stride, int width, vec* out
) noexcept nogil:
    """out = line @ matrix[:length, :width]. `width` is a constant after inlining."""
    cdef vec sums[WIDTH]
    cdef Py_ssize_t _
    # Narrow products are summed in several parts, to hide the latency of the additions.
    cdef int column, part, part_count = 4 if width <= 2 else 2 if width <= 4 else 1
    for column in range(width * part_count):
        sums[column] = splat(0)
    for _ in range(length // part_count):
        for part in range(part_count):
            for column in range(width):
                sums[part * width + column] += line.address[0] * matrix[column]
            matrix += row_stride
            line.address += line.stride
            line.stride += line.increment
    for _ in range(length % part_count):
        for column in range(width):
            sums[column] += line.address[0] * matrix[column]
        matrix += row_stride
        line.address += line.stride
        line.stride += line.increment
    for column in range(width):
        for part in range(1, part_count):
            sums[column] += sums[part * width + column]
        out[column] = sums[column]


cdef void multiply_line(
    Line line, Py_ssize_t length, const vec* matrix, Py_ssize_t row_stride, Py_ssize_t width,
    vec* out,
) noexcept nogil:
    """out = line @ matrix[:length, :width], for any `width`."""
    while width > WIDTH:
        multiply_columns(line, length, matrix, row_stride, WIDTH, out)
        matrix, out, width = matrix + WIDTH, out + WIDTH, width - WIDTH
    if width == 1:
        multiply_columns(line, length, matrix, row_stride, 1, out)
    elif width == 2:
        multiply_columns(line, length, matrix, row_stride, 2, out)
    elif width == 3:
        multiply_columns(line, length, matrix, row_stride, 3, out)
    elif width == 4:
        multiply_columns(line, length, matrix, row_stride, 4, out)
    elif width == 5:
        multiply_columns(line, length, matrix, row_stride, 5, out)
    elif width == 6:
        multiply_columns(line, length, matrix, row_stride, 6, out)
    elif width == 7:
        multiply_columns(line, length, matrix, row_stride, 7, out)
    else:
        multiply_columns(line, length, matrix, row_stride, 8, out)


cdef void solve_triangular(
    const vec* lower, const vec* inverse_diagonal, Py_ssize_t n, bint is_transposed, vec* matrix,
    Py_ssize_t p,
) noexcept nogil:
    """Overwrite the (n, p) `matrix` with T^-1 or T^-T times it; `lower` packs T's strict rows."""
    cdef vec sums[WIDTH]
    cdef Py_ssize_t step, i, j, width, first = 0
    cdef Line line
    while first < p:
        width = min(p - first, <Py_ssize_t>WIDTH)
        for step in range(n):
            i = n - 1 - step if is_transposed else step
            if is_transposed:
                line = Line(lower + i * (i + 1) // 2 + i, i + 1, 1)
            else:
                line = Line(lower + i * (i - 1) // 2, 1, 0)
            multiply_line(
                line, step, matrix + first + ((i + 1) * p if is_transposed else 0), p, width, sums
            )
            for j in range(width):
                matrix[i * p + first + j] = (
                    (matrix[i * p + first + j] - sums[j]) * inverse_diagonal[i]
                )
        first += WIDTH


cdef void compute_fit_weights(vec* matrix, Py_ssize_t n, Py_ssize_t p, vec* work) noexcept nogil:
    """Overwrite the (n, p) Y with Y (Y' Y)^-1. `work` has space for p (p + 1) elements."""
    cdef vec* inverse = work + p
    cdef vec pivot, factor
    cdef Py_ssize_t i, j, k
    for i in range(p):
        multiply_line(Line(matrix + i, p, 0), n, matrix + i, p, p - i, inverse + i * p + i)
    # The sweep operator (Goodnight 1979) turns the upper triangle into that of -(Y' Y)^-1.
    for k in range(p):
        pivot = splat(1) / inverse[k * p + k]
        for i in range(p):
            work[i] = inverse[min(i, k) * p + max(i, k)]
        for i in range(p):
            factor = work[i] * pivot
            for j in range(i, p):
                inverse[i * p + j] -= factor * work[j]
        for i in range(p):
            inverse[min(i, k) * p + max(i, k)] = work[i] * pivot
        inverse[k * p + k] = -pivot
    for i in range(p):
        for j in range(i, p):
            inverse[j * p + i] = inverse[i * p + j] = -inverse[i * p + j]
    for i in range(n):
        multiply_line(Line(matrix + i * p, 1, 0), p, inverse, p, p, work)
        for j in range(p):
            matrix[i * p + j] = work[j]


cdef void sum_squares(const vec* values, Py_ssize_t length, double* out) noexcept nogil:
    multiply_line(Line(values, 1, 0), length, values, 1, 1, <vec*>out)


def compute_fit_variances(
    const double[:, ::1] chi_squares, const uint64_t[:, ::1] seeds, const double[:, ::1] design,
    double[:, ::1] out,
):
    """For each run, compute two sums of variances over the parameters of the model design @ p.

    The run's scatter matrix (n_s - 1) S is T T', with T lower triangular (Bartlett 1933): roots
    of chi_squares[run] on its diagonal, and below it normal deviates from the SFC64 state
    seeds[run]. out[run] is set to the variance of fits to unit white noise, and to that from the
    curvature of r' (T T')^-1 r. The second also equals the sum of squared fits to T's columns.
    """
    cdef Py_ssize_t n = design.shape[0], p = design.shape[1], normal_count = n * (n - 1) // 2
    cdef Py_ssize_t first_run = 0, run, lane, i
    cdef uint64_t state[4 * LANES]
    cdef double variances[2][LANES]
    cdef void* memory = malloc((normal_count + 1 + (n + p) * (p + 1)) * sizeof(vec) + 64)
    if memory == NULL:
        raise MemoryError
    cdef vec* lower = <vec*>((<size_t>memory + 63) & ~<size_t>63)
    cdef vec* inverse_diagonal = lower + normal_count + 1
    cdef vec* model = inverse_diagonal + n
    cdef double* diagonal_values = <double*>inverse_diagonal
    with nogil:
        while first_run < out.shape[0]:
            for lane in range(LANES):
                run = min(first_run + lane, out.shape[0] - 1)
                for i in range(4):
                    state[i * LANES + lane] = seeds[run, i]
                for i in range(n):
                    diagonal_values[i * LANES + lane] = chi_squares[run, i]
            for i in range(n * LANES):
                diagonal_values[i] = 1 / sqrt(diagonal_values[i])
            draw_normals(state, normal_count, <double*>lower)
            for i in range(n * p):
                model[i] = splat((&design[0, 0])[i])
            # Y = T^-1 X is the whitened model. Y (Y' Y)^-1 maps whitened data to the best fit,
            # and T^-T times it maps raw data.
            solve_triangular(lower, inverse_diagonal, n, False, model, p)
            compute_fit_weights(model, n, p, model + n * p)
            sum_squares(model, n * p, variances[1])
            solve_triangular(lower, inverse_diagonal, n, True, model, p)
            sum_squares(model, n * p, variances[0])
            for lane in range(min(<Py_ssize_t>LANES, out.shape[0] - first_run)):
                for i in range(2):
                    out[first_run + lane, i] = variances[i][lane]
            first_run += LANES
    free(memory)
