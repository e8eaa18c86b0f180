"""Unit lower triangular decorrelating transforms, fitted and applied without dense matrices.

Every array of vectors has one row per element and one column per vector. The matrix products are
small enough that packing would dominate a BLAS call, so `multiply_add` computes them in place.
"""

from libc.math cimport exp, isinf
from libc.stdint cimport uint64_t
from libc.string cimport memcpy, memmove, memset

from lsscov._kernels.vector cimport LANES, load, splat, store, vec

import numpy as np

cdef double RIDGE = 1e-9  # fraction of the diagonal that is added to a pooled Gram matrix
cdef double WINDOW_RADIUS = 6.5  # in bandwidths; the pooling weight there is 7e-10

cdef enum:
    TILE_ROWS = 4
    TILE_VECTORS = 3
    KALMAN_ROWS = 12  # elements per step of the Kalman filter
    KALMAN_STRIDE = 16  # KALMAN_ROWS, padded for every vector width


cdef struct Strided:
    const double* data
    Py_ssize_t row_stride, column_stride


cdef inline Py_ssize_t pad_to_lanes(Py_ssize_t n) noexcept nogil:
    return (n + LANES - 1) // LANES * LANES


cdef double* allocate_zeros(list buffers, Py_ssize_t count) except NULL:
    """Return `count` zeros aligned to a cache line, which stay valid as long as `buffers` does."""
    cdef char* address
    buffers.append(bytearray(count * sizeof(double) + 64))
    address = buffers[len(buffers) - 1]
    return <double*>((<size_t>address + 63) & ~<size_t>63)


cdef inline void multiply_tile(
    int n_rows, int n_vectors, double scale, Strided a, const double* b, Py_ssize_t depth,
    Py_ssize_t stride, double* out,
) noexcept nogil:
    """`n_rows` and `n_vectors` are compile-time constants after inlining."""
    cdef vec sums[TILE_ROWS][TILE_VECTORS]
    cdef vec factors[TILE_VECTORS]
    cdef double* target
    cdef Py_ssize_t k
    cdef int i, j
    for i in range(n_rows):
        for j in range(n_vectors):
            sums[i][j] = splat(0)
    for k in range(depth):
        for j in range(n_vectors):
            factors[j] = load(b + k * stride + j * LANES)
        for i in range(n_rows):
            for j in range(n_vectors):
                sums[i][j] += splat(a.data[i * a.row_stride + k * a.column_stride]) * factors[j]
    for i in range(n_rows):
        for j in range(n_vectors):
            target = out + i * stride + j * LANES
            store(target, load(target) + splat(scale) * sums[i][j])


cdef inline void multiply_strip(
    int n_vectors, double scale, Strided a, const double* b, Py_ssize_t n_rows, Py_ssize_t depth,
    Py_ssize_t stride, double* out,
) noexcept nogil:
    while n_rows >= TILE_ROWS:
        multiply_tile(TILE_ROWS, n_vectors, scale, a, b, depth, stride, out)
        a.data += TILE_ROWS * a.row_stride
        out += TILE_ROWS * stride
        n_rows -= TILE_ROWS
    if n_rows == 3:
        multiply_tile(3, n_vectors, scale, a, b, depth, stride, out)
    elif n_rows == 2:
        multiply_tile(2, n_vectors, scale, a, b, depth, stride, out)
    elif n_rows == 1:
        multiply_tile(1, n_vectors, scale, a, b, depth, stride, out)


cdef void multiply_add(
    double scale, Strided a, const double* b, Py_ssize_t n_rows, Py_ssize_t depth,
    Py_ssize_t n_columns, Py_ssize_t stride, double* out,
) noexcept nogil:
    """Add scale a b to `out`. The rows of `b` and `out` are padded to whole vectors."""
    cdef Py_ssize_t start = 0
    while n_columns - start > 2 * LANES:
        multiply_strip(3, scale, a, b + start, n_rows, depth, stride, out + start)
        start += 3 * LANES
    if n_columns - start > LANES:
        multiply_strip(2, scale, a, b + start, n_rows, depth, stride, out + start)
    elif n_columns > start:
        multiply_strip(1, scale, a, b + start, n_rows, depth, stride, out + start)


cdef void transpose_rows(
    const double* rows, Py_ssize_t n_rows, Py_ssize_t n_columns, Py_ssize_t stride, double* out,
    Py_ssize_t out_stride,
) noexcept nogil:
    cdef Py_ssize_t i, j
    for i in range(n_rows):
        for j in range(n_columns):
            out[j * out_stride + i] = rows[i * stride + j]


cdef void factor_ldl(vec* matrix, int n, vec* column) noexcept nogil:
    """Overwrite the lower triangle of each lane's matrix with L and D of L D L'."""
    cdef int i, j, k
    cdef vec* row
    cdef vec inverse_pivot, multiplier
    for k in range(n - 1):
        inverse_pivot = splat(1) / matrix[k * n + k]
        for i in range(k + 1, n):
            row = matrix + i * n
            column[i] = row[k]
            row[k] = multiplier = row[k] * inverse_pivot
            for j in range(k + 1, i + 1):
                row[j] -= multiplier * column[j]


cdef void invert_row(const vec* lower, int n, int index, vec* out) noexcept nogil:
    """Write row `index` of the inverse of a unit lower triangular matrix to out[: index + 1]."""
    cdef int j, k
    cdef vec value
    for j in range(index):
        out[j] = -lower[index * n + j]
    out[index] = splat(1)
    for k in range(index - 1, 0, -1):
        value = out[k]
        for j in range(k):
            out[j] -= value * lower[k * n + j]


cdef void advance_features(
    double* features, const double* vectors, Py_ssize_t n_vectors, const Py_ssize_t* elements,
    Py_ssize_t n_blocks, double decay,
) noexcept nogil:
    """Shift `features` (tail, lag 2, lag 1, lag 0; n_blocks padded rows each) by one position."""
    cdef Py_ssize_t i, stride = pad_to_lanes(n_vectors), size = n_blocks * stride
    cdef double* row
    for i in range(size):
        features[i] = decay * features[i] + features[size + i]
    memmove(features + size, features + 2 * size, 2 * size * sizeof(double))
    for i in range(n_blocks):
        row = features + 3 * size + i * stride
        if elements[i] < 0:
            memset(row, 0, n_vectors * sizeof(double))
        else:
            memcpy(row, vectors + elements[i] * n_vectors, n_vectors * sizeof(double))


cdef void solve_regressions(
    const vec* gram, const vec* is_present, int first, int n_blocks, vec* work, double* out,
    int n_lanes, Py_ssize_t lane_stride,
) noexcept nogil:
    """Regress each lag-0 feature on the present features from `first` up to it.

    Each lane is one position. Row b of a lane's `out` receives the coefficients that map the
    features to block b's residual.
    """
    cdef int i, j, lane, n_features = 4 * n_blocks, n = n_features - first
    cdef vec* row = work + n * n
    gram, is_present = gram + first * (n_features + 1), is_present + first
    for i in range(n):
        for j in range(i + 1):
            work[i * n + j] = gram[i * n_features + j] * is_present[i] * is_present[j]
        work[i * n + i] = work[i * n + i] * splat(1 + RIDGE) + (splat(1) - is_present[i])
    factor_ldl(work, n, row)
    for i in range(n_blocks):
        invert_row(work, n, n - n_blocks + i, row)
        for lane in range(n_lanes):
            for j in range(n - n_blocks + i + 1):
                out[lane * lane_stride + i * n_features + first + j] = (<double*>(row + j))[lane]


def fit_pooled(
    const double[:, ::1] mocks, const Py_ssize_t[:, ::1] elements, double decay,
    const double[::1] bandwidths,
):
    """Return regression coefficients of shape (n_positions, 2 n_bandwidths, n_blocks, 4 n_blocks).

    `elements[i, b]` is the row of `mocks` for block b at position i, or -1; n_blocks <= 16. Each
    bandwidth gives a regression without the tail and then one with it. Position i pools the Gram
    matrices of the positions that have every lagged element that i has.
    """
    cdef int n_positions = elements.shape[0], n_blocks = elements.shape[1]
    cdef int n_mocks = mocks.shape[1], mock_stride = pad_to_lanes(n_mocks)
    cdef int n_features = 4 * n_blocks, stride = pad_to_lanes(n_features)
    result = np.zeros((n_positions, 2 * bandwidths.shape[0], n_blocks, n_features))
    cdef double[:, :, :, ::1] out = result
    cdef Py_ssize_t gram_size = n_features * stride, out_stride = out.strides[0] // sizeof(double)
    buffers = []
    cdef double* grams = allocate_zeros(buffers, n_positions * gram_size)
    cdef double* features = allocate_zeros(buffers, n_features * mock_stride)
    cdef double* transposed = allocate_zeros(buffers, n_mocks * stride)
    cdef double* lag_weights = allocate_zeros(buffers, n_positions + LANES)
    cdef double* weights = allocate_zeros(buffers, n_positions * LANES)
    cdef double* is_present = allocate_zeros(buffers, n_features * LANES)
    cdef double* pooled = allocate_zeros(buffers, gram_size * LANES)
    cdef double* work = allocate_zeros(buffers, (gram_size + stride) * LANES)
    # Bit j of a position's mask is set if it has feature j. The tail does not restrict pooling.
    cdef uint64_t[::1] masks = np.zeros(n_positions, dtype=np.uint64)
    cdef uint64_t lag_mask
    cdef bint is_repeated
    cdef int i, j, h, chunk, lane, n_lanes, position, start, stop, radius
    with nogil:
        for i in range(n_positions):
            advance_features(features, &mocks[0, 0], n_mocks, &elements[i, 0], n_blocks, decay)
            transpose_rows(features, n_features, n_mocks, mock_stride, transposed, stride)
            multiply_add(1, Strided(features, mock_stride, 1), transposed, n_features, n_mocks,
                         n_features, stride, grams + i * gram_size)
            for j in range(n_features):
                masks[i] |= (<uint64_t>(grams[i * gram_size + j * (stride + 1)] > 0)) << j
        for h in range(bandwidths.shape[0]):
            radius = <int>min(<double>n_positions, WINDOW_RADIUS * bandwidths[h])
            for j in range(min(radius + LANES, n_positions)):
                lag_weights[j] = exp(-0.5 * (j / bandwidths[h]) ** 2)
            for chunk in range((n_positions + LANES - 1) // LANES):
                i = chunk * LANES
                n_lanes = min(<int>LANES, n_positions - i)
                is_repeated = isinf(bandwidths[h]) and i > 0
                for lane in range(n_lanes):
                    is_repeated = is_repeated and masks[i + lane] == masks[i - 1]
                if is_repeated:
                    for lane in range(n_lanes):
                        memcpy(&out[i + lane, 2 * h, 0, 0], &out[i - 1, 2 * h, 0, 0],
                               2 * n_blocks * n_features * sizeof(double))
                    continue
                start, stop = max(0, i - radius), min(n_positions, i + n_lanes + radius)
                for lane in range(LANES):
                    position = i + min(lane, n_lanes - 1)
                    lag_mask = masks[position] >> n_blocks << n_blocks
                    for j in range(start, stop):
                        weights[j * LANES + lane] = (
                            lag_weights[abs(position - j)] if masks[j] & lag_mask == lag_mask else 0
                        )
                    for j in range(n_features):
                        is_present[j * LANES + lane] = masks[position] >> j & 1
                memset(pooled, 0, gram_size * LANES * sizeof(double))
                for j in range(n_features):
                    multiply_add(1, Strided(grams + start * gram_size + j * stride, 1, gram_size),
                                 weights + start * LANES, (j // TILE_ROWS + 1) * TILE_ROWS,
                                 stop - start, LANES, LANES, pooled + j * n_features * LANES)
                for j in range(2):
                    solve_regressions(
                        <vec*>pooled, <vec*>is_present, 0 if j else n_blocks, n_blocks, <vec*>work,
                        &out[i, 2 * h + j, 0, 0], n_lanes, out_stride,
                    )
    return result


def apply_pooled(
    const double[:, :, :, ::1] coefficients, const Py_ssize_t[:, ::1] elements, double decay,
    const double[:, ::1] vectors, double[:, :, ::1] out,
):
    """Write regression c's residuals of `vectors` to the rows of out[c] that `elements` lists."""
    cdef int n_blocks = elements.shape[1], n_vectors = vectors.shape[1], n_features = 4 * n_blocks
    cdef int n_rows = coefficients.shape[1] * n_blocks, stride = pad_to_lanes(n_vectors)
    buffers = []
    cdef double* features = allocate_zeros(buffers, (n_features + n_rows) * stride)
    cdef double* residuals = features + n_features * stride
    cdef Py_ssize_t i, block, index
    with nogil:
        for i in range(elements.shape[0]):
            advance_features(
                features, &vectors[0, 0], n_vectors, &elements[i, 0], n_blocks, decay
            )
            memset(residuals, 0, n_rows * stride * sizeof(double))
            multiply_add(1, Strided(&coefficients[i, 0, 0, 0], n_features, 1), features, n_rows,
                         n_features, n_vectors, stride, residuals)
            for block in range(n_blocks):
                if elements[i, block] < 0:
                    continue
                for index in range(coefficients.shape[1]):
                    memcpy(&out[index, elements[i, block], 0],
                           &residuals[(index * n_blocks + block) * stride],
                           n_vectors * sizeof(double))


def apply_pooled_transposed(
    const double[:, :, :, ::1] coefficients, const Py_ssize_t[:, ::1] elements, double decay,
    const double[:, :, ::1] vectors, double[:, ::1] out,
):
    """Write the sum over c of regression c's transpose times vectors[c] to the rows `elements`."""
    cdef int n_blocks = elements.shape[1], n_vectors = out.shape[1], n_features = 4 * n_blocks
    cdef int n_rows = coefficients.shape[1] * n_blocks, stride = pad_to_lanes(n_vectors)
    cdef Py_ssize_t i, j, row, size = n_blocks * stride, row_bytes = n_vectors * sizeof(double)
    buffers = []
    cdef double* features = allocate_zeros(buffers, (n_features + n_rows) * stride)
    cdef double* rows = features + n_features * stride
    with nogil:
        for i in range(elements.shape[0] - 1, -1, -1):
            memset(rows, 0, n_rows * stride * sizeof(double))
            for row in range(n_rows):
                j = elements[i, row % n_blocks]
                if j >= 0:
                    memcpy(rows + row * stride, &vectors[row // n_blocks, j, 0], row_bytes)
            multiply_add(1, Strided(&coefficients[i, 0, 0, 0], 1, n_features), rows, n_features,
                         n_rows, n_vectors, stride, features)
            for row in range(n_blocks):
                if elements[i, row] >= 0:
                    memcpy(&out[elements[i, row], 0], features + 3 * size + row * stride, row_bytes)
            # The transpose of advance_features.
            memmove(features + size, features, 3 * size * sizeof(double))
            for j in range(size):
                features[j] *= decay


def factor_low_rank(const double[:, ::1] loadings, const double[::1] diagonal):
    """Factor diag(diagonal) + loadings loadings' by a Kalman filter; return (gains, factors).

    For each step of KALMAN_ROWS elements, `factors` has the unit triangular matrix that
    decorrelates their prediction errors, and `gains` the map from those innovations to the state.
    """
    cdef int n = loadings.shape[0], rank = loadings.shape[1], stride = pad_to_lanes(rank)
    result = np.zeros((n, stride)), np.zeros((n, KALMAN_ROWS))
    cdef double[:, ::1] gains = result[0], factors = result[1]
    buffers = []
    # Only the lower triangle is stored, in whole strips of KALMAN_ROWS rows.
    cdef double* state_covariance = allocate_zeros(buffers, rank * stride)
    cdef double* rows = allocate_zeros(buffers, (KALMAN_ROWS + 2 * KALMAN_STRIDE) * stride)
    cdef double* columns = rows + KALMAN_ROWS * stride
    cdef double* cross = columns + KALMAN_STRIDE * stride
    cdef double errors[KALMAN_ROWS * KALMAN_STRIDE]
    cdef vec factored[KALMAN_ROWS * KALMAN_ROWS]
    cdef vec work[KALMAN_ROWS]
    cdef double inverse_variance
    cdef int i, j, size, start, stop, step, strip
    cdef int n_strips = (rank + KALMAN_ROWS - 1) // KALMAN_ROWS
    with nogil:
        for i in range(rank):
            state_covariance[i * stride + i] = 1
        for step in range((n + KALMAN_ROWS - 1) // KALMAN_ROWS):
            start = step * KALMAN_ROWS
            size = min(<int>KALMAN_ROWS, n - start)
            # The covariance of the state with the prediction errors, and that of the errors.
            transpose_rows(&loadings[start, 0], size, rank, rank, columns, KALMAN_STRIDE)
            memset(cross, 0, rank * KALMAN_STRIDE * sizeof(double))
            for strip in range(n_strips):
                i, stop = strip * KALMAN_ROWS, min((strip + 1) * KALMAN_ROWS, rank)
                multiply_add(1, Strided(state_covariance + i * stride, stride, 1), columns,
                             stop - i, stop, size, KALMAN_STRIDE, cross + i * KALMAN_STRIDE)
                multiply_add(1, Strided(state_covariance + stop * stride + i, 1, stride),
                             columns + stop * KALMAN_STRIDE, stop - i, rank - stop, size,
                             KALMAN_STRIDE, cross + i * KALMAN_STRIDE)
            memset(errors, 0, sizeof(errors))
            multiply_add(1, Strided(&loadings[start, 0], rank, 1), cross, size, rank, size,
                         KALMAN_STRIDE, errors)
            for i in range(size):
                errors[i * KALMAN_STRIDE + i] += diagonal[start + i]
                for j in range(i + 1):
                    factored[i * size + j] = splat(errors[i * KALMAN_STRIDE + j])
            factor_ldl(factored, size, work)
            for i in range(size):
                invert_row(factored, size, i, work)
                for j in range(i + 1):
                    factors[start + i, j] = (<double*>&work[j])[0]
            transpose_rows(cross, rank, size, KALMAN_STRIDE, rows, stride)
            multiply_add(1, Strided(&factors[start, 0], KALMAN_ROWS, 1), rows, size, size, rank,
                         stride, &gains[start, 0])
            for i in range(size):
                inverse_variance = 1 / (<double*>&factored[i * size + i])[0]
                for j in range(rank):
                    rows[i * stride + j] = gains[start + i, j]
                    gains[start + i, j] *= inverse_variance
            for strip in range(n_strips):
                i, stop = strip * KALMAN_ROWS, min((strip + 1) * KALMAN_ROWS, rank)
                multiply_add(-1, Strided(&gains[start, i], 1, stride), rows, stop - i, size, stop,
                             stride, state_covariance + i * stride)
    return result


def apply_low_rank(
    const double[:, ::1] loadings, const double[:, ::1] gains, const double[:, ::1] factors,
    const double[:, ::1] vectors, bint transposed,
):
    """Return T vectors, or T' vectors, for the factor T that `factor_low_rank` represents."""
    cdef int n = loadings.shape[0], rank = loadings.shape[1], n_vectors = vectors.shape[1]
    cdef int stride = pad_to_lanes(n_vectors), n_steps = (n + KALMAN_ROWS - 1) // KALMAN_ROWS
    result = np.zeros((n, stride))
    cdef double[:, ::1] out = result
    buffers = []
    cdef double* state = allocate_zeros(buffers, (rank + KALMAN_ROWS) * stride)
    cdef double* errors = state + rank * stride
    # The transpose runs backwards, with the roles of the loadings and the gains exchanged.
    cdef const double[:, ::1] from_state = gains if transposed else loadings
    cdef const double[:, ::1] to_state = loadings if transposed else gains
    cdef Strided factor = Strided(NULL, KALMAN_ROWS, 1)
    cdef int step, size, start, i
    if transposed:
        factor = Strided(NULL, 1, KALMAN_ROWS)
    with nogil:
        for step in range(n_steps):
            start = (n_steps - 1 - step if transposed else step) * KALMAN_ROWS
            size, factor.data = min(<int>KALMAN_ROWS, n - start), &factors[start, 0]
            memset(errors, 0, size * stride * sizeof(double))
            for i in range(size):
                memcpy(errors + i * stride, &vectors[start + i, 0], n_vectors * sizeof(double))
            multiply_add(-1, Strided(&from_state[start, 0], from_state.shape[1], 1), state, size,
                         rank, n_vectors, stride, errors)
            multiply_add(1, factor, errors, size, size, n_vectors, stride, &out[start, 0])
            multiply_add(1, Strided(&to_state[start, 0], 1, to_state.shape[1]), &out[start, 0],
                         rank, size, n_vectors, stride, state)
    return result[:, :n_vectors]


def compute_training_grams(const double[:, :, ::1] outputs, const Py_ssize_t[::1] bounds):
    """Return each element's Gram matrix of the candidates, without each fold and then with all.

    `outputs` has shape (n_candidates, n_elements, n_mocks), and fold k is bounds[k]:bounds[k + 1].
    The result has shape (n_folds + 1, n_elements, n_candidates, n_candidates).
    """
    cdef int n = outputs.shape[0], n_mocks = outputs.shape[2], n_folds = bounds.shape[0] - 1
    cdef int stride = pad_to_lanes(n), size = n * stride, fold, i, j
    result = np.empty((n_folds + 1, outputs.shape[1], n, n))
    cdef double[:, :, :, ::1] out = result
    buffers = []
    cdef double* columns = allocate_zeros(buffers, n_mocks * stride)
    cdef double* grams = allocate_zeros(buffers, (n_folds + 2) * size)
    cdef double* total = grams + (n_folds + 1) * size
    cdef double* first
    cdef Py_ssize_t element
    with nogil:
        for element in range(outputs.shape[1]):
            transpose_rows(&outputs[0, element, 0], n, n_mocks, outputs.shape[1] * n_mocks, columns,
                           stride)
            memset(grams, 0, (n_folds + 2) * size * sizeof(double))
            for fold in range(n_folds):
                first = columns + bounds[fold] * stride
                multiply_add(1, Strided(first, 1, stride), first, n,
                             bounds[fold + 1] - bounds[fold], n, stride, grams + fold * size)
                for i in range(size):
                    total[i] += grams[fold * size + i]
            for fold in range(n_folds + 1):
                for i in range(n):
                    first = grams + fold * size + i * stride
                    for j in range(n):
                        out[fold, element, i, j] = total[i * stride + j] - first[j]
    return result
