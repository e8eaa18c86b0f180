"""Centred sums of products: the inner loop of every sample covariance.

Rows are copied in cache-sized blocks, centred, and merged into the running sums by the update of
Chan, Golub & LeVeque (1983). The copy is stored as panels of LANES variables, the layout that the
product reads, which avoids the second packing pass of a BLAS call.
"""

from libc.math cimport fabs
from libc.stdlib cimport calloc, free, malloc

from lsscov._kernels.vector cimport prefetch

include "gram_packing.pxi"

ctypedef void (*syrk_function)(int n, int k, double* rows, int ld, double* out) noexcept nogil

cdef enum:
    TILE = 3  # panels multiplied at once: TILE * LANES sums fill the registers
    MIRROR_ROWS = 32
    BLOCK_ROWS = 126
    WIDE_BLOCK_ROWS = 382  # above WIDE_VARIABLES, each pass over the products misses the cache
    WIDE_VARIABLES = 400
    SYRK_BLOCK_ROWS = 511


cdef struct Product:
    double* out
    Py_ssize_t n_rows
    double merge_sign  # of the outer product of the row that follows the `n_rows`
    bint is_first  # whether `out` is overwritten instead of incremented
    double final_scale  # if not 0, the scaled sums are written to both triangles
    # The next block's input is prefetched evenly over the product, to hide the memory latency:
    # along `prefetch_address` if it is row-major, else some variables in each tile.
    const char* prefetch_address
    Py_ssize_t prefetch_step
    const Variable* prefetch_variable
    const Variable* prefetch_end
    Py_ssize_t prefetch_count, next_start


cdef inline void prefetch_variables(Product* product) noexcept nogil:
    cdef const Variable* end = product.prefetch_variable + product.prefetch_count
    cdef const Variable* variable = product.prefetch_variable
    cdef Py_ssize_t line
    while variable < end and variable < product.prefetch_end:
        for line in range(product.n_rows * variable.stride // 64 + 1):
            prefetch(variable.address + product.next_start * variable.stride + 64 * line, 0, 2)
        variable += 1
    product.prefetch_variable = variable


cdef void write_tile(
    const Product* product, const double* tile, Py_ssize_t n, Py_ssize_t first_row,
    Py_ssize_t first_column, Py_ssize_t column_count,
) noexcept nogil:
    """Add a tile that crosses the edge of the matrix or must be mirrored."""
    cdef Py_ssize_t i, j, row, column
    cdef double value
    for i in range(min(<Py_ssize_t>LANES, n - first_row)):
        row = first_row + i
        for j in range(max(0, row - first_column), min(column_count, n - first_column)):
            column, value = first_column + j, tile[i * TILE * LANES + j]
            if not product.is_first:
                value += product.out[row * n + column]
            if product.final_scale != 0:
                value *= product.final_scale
                product.out[column * n + row] = value
            product.out[row * n + column] = value


cdef inline void multiply_tile(
    const Block* block, Product* product, Py_ssize_t row_panel, Py_ssize_t column_panel,
    int panel_count,
) noexcept nogil:
    """Add the product of panel `row_panel` and `panel_count` panels from `column_panel`.

    `panel_count` is a compile-time constant after inlining.
    """
    cdef vec sums[LANES][TILE]
    cdef vec factors[TILE]
    cdef double tile[LANES * TILE * LANES]
    cdef const double* a = block.data + row_panel * block.panel_stride
    cdef const double* b = block.data + column_panel * block.panel_stride
    cdef const char* prefetch_address = product.prefetch_address
    cdef Py_ssize_t row = product.n_rows, n = block.n_variables, stride = block.panel_stride
    cdef double* out = product.out + (row_panel * n + column_panel) * LANES
    cdef double* transposed = product.out + (column_panel * n + row_panel) * LANES
    cdef int i, j
    prefetch_variables(product)
    for i in range(LANES):
        for j in range(panel_count):
            sums[i][j] = (
                splat(product.merge_sign * a[row * LANES + i]) * load(b + j * stride + row * LANES)
            )
            prefetch(out + i * n + j * LANES, 1, 3)
    for row in range(product.n_rows):
        prefetch(prefetch_address, 0, 2)
        prefetch_address += product.prefetch_step
        for j in range(panel_count):
            factors[j] = load(b + j * stride + row * LANES)
        for i in range(LANES):
            for j in range(panel_count):
                sums[i][j] += splat(a[row * LANES + i]) * factors[j]
    product.prefetch_address = prefetch_address
    for i in range(LANES):
        for j in range(panel_count):
            store(tile + (i * TILE + j) * LANES, sums[i][j])
    if (column_panel + panel_count) * LANES > n or (
        product.final_scale != 0 and row_panel == column_panel
    ):
        write_tile(product, tile, n, row_panel * LANES, column_panel * LANES, panel_count * LANES)
        return
    for i in range(LANES):
        for j in range(panel_count):
            if not product.is_first:
                sums[i][j] += load(out + i * n + j * LANES)
            if product.final_scale != 0:
                sums[i][j] *= splat(product.final_scale)
                store(tile + (i * TILE + j) * LANES, sums[i][j])
            store(out + i * n + j * LANES, sums[i][j])
    if product.final_scale != 0:
        for j in range(panel_count * LANES):
            for i in range(LANES):
                transposed[j * n + i] = tile[i * TILE * LANES + j]


cdef void multiply_block(
    const Block* block, Product* product, Py_ssize_t strip_index, Py_ssize_t n_strips
) noexcept nogil:
    """Add block' block to the upper triangle, in every n_strips-th strip of columns."""
    cdef Py_ssize_t i, end = block.n_panels - strip_index * TILE
    while end > 0:
        for i in range(end - 2):
            # Adjacent strips share cache lines and pages, so they run in opposite directions.
            multiply_tile(block, product, end - 3 - i if strip_index % 2 else i, end - 3, 3)
        if end >= 2:
            multiply_tile(block, product, end - 2, end - 2, 2)
        multiply_tile(block, product, end - 1, end - 1, 1)
        end -= n_strips * TILE


cdef void plan_prefetch(
    Product* product, const Block* block, const Variable* variables, Py_ssize_t start,
    bint is_last,
) noexcept nogil:
    """Spread the prefetch of the rows from `start` over the tiles of the block."""
    cdef Py_ssize_t n = block.n_variables, row_bytes = variables[0].stride
    cdef Py_ssize_t tile_count = (block.n_panels + 1) * (block.n_panels + 2) // (2 * TILE)
    product.prefetch_address = variables[0].address + (0 if is_last else start * row_bytes)
    product.prefetch_variable, product.prefetch_end = variables, variables + n
    product.prefetch_step = product.prefetch_count = 0
    product.next_start = start
    if is_last or row_bytes <= 0:
        return
    if row_bytes <= 8 and n > 8:
        product.prefetch_count = (n + tile_count - 1) // tile_count
    elif row_bytes <= 16 * n:
        product.prefetch_step = (row_bytes + tile_count - 1) // tile_count


cdef Py_ssize_t fill_variables(const floating[:, :] array, Variable* variables) noexcept:
    cdef Py_ssize_t j
    for j in range(array.shape[1]):
        variables[j] = Variable(<const char*>&array[0, j], array.strides[0])
    return array.shape[1]


def accumulate(
    list arrays, bint is_float32, const double[::1] weights, const double[::1] origin,
    double[::1] offset, double total_weight, double[:, ::1] products,
    Py_ssize_t strip_index=0, Py_ssize_t n_strips=1, size_t syrk=0, double final_scale=0,
):
    """Add rows to running moments, and return the new total weight.

    `arrays` have equal row counts and are concatenated along the columns; all are float32 if
    `is_float32`, else float64. The mean is origin + offset. `offset` and the upper triangle of
    `products` are updated. `syrk`, if not 0, is the address of the BLAS routine for the products.
    Without it, a `final_scale` other than 0 turns `products` into the full, scaled matrix.
    """
    cdef Py_ssize_t n = origin.shape[0], n_rows = len(arrays[0]), j = 0, start = 0, row_count
    cdef Py_ssize_t n_panels = (n + LANES - 1) // LANES, padded_size = n_panels * LANES
    cdef Py_ssize_t block_rows = min(
        n_rows, SYRK_BLOCK_ROWS if syrk else WIDE_BLOCK_ROWS if n > WIDE_VARIABLES else BLOCK_ROWS
    )
    cdef const double* weight = NULL if weights is None else &weights[0]
    cdef Variable* variables = <Variable*>malloc(padded_size * sizeof(Variable))
    cdef double* vectors = <double*>calloc(4 * padded_size + block_rows, sizeof(double))
    cdef void* buffer = malloc((block_rows + 1) * padded_size * sizeof(double) + 64)
    cdef Block block = Block(
        <double*>((<size_t>buffer + 63) & ~<size_t>63), n, n_panels,
        LANES if syrk else (block_rows + 1) * LANES, padded_size if syrk else LANES,
    )
    cdef double* mean = vectors + padded_size
    cdef double* zeros = vectors + 2 * padded_size
    cdef Centre centre = Centre(vectors, zeros, vectors + 3 * padded_size)
    cdef Product product
    cdef bint uses_running_mean
    try:
        if variables == NULL or vectors == NULL or buffer == NULL:
            raise MemoryError
        for array in arrays:
            if is_float32:
                j += fill_variables[float](array, variables + j)
            else:
                j += fill_variables[double](array, variables + j)
        for j in range(n):
            vectors[j], mean[j] = origin[j], offset[j]
        for j in range(n, padded_size):
            variables[j] = variables[n - 1]
        product.out = &products[0, 0]
        with nogil:
            while start < n_rows:
                product.n_rows = row_count = min(block_rows, n_rows - start)
                product.is_first = total_weight == 0 and weight == NULL
                uses_running_mean = total_weight >= row_count and weight == NULL and not syrk
                centre.offset = mean if uses_running_mean else zeros
                if is_float32:
                    copy_block(<float*>NULL, &block, variables, start, row_count, centre)
                else:
                    copy_block(<double*>NULL, &block, variables, start, row_count, centre)
                if uses_running_mean:
                    append_mean_correction(&block, row_count, centre.sums, mean, &total_weight)
                else:
                    centre_block(
                        &block, row_count, weight + start if weight else NULL,
                        vectors + 4 * padded_size, centre.sums, mean, &total_weight,
                    )
                start += row_count
                if syrk:
                    (<syrk_function>syrk)(n, row_count + 1, block.data, padded_size, product.out)
                    continue
                product.merge_sign = -1 if uses_running_mean else 1
                product.final_scale = final_scale if start == n_rows else 0
                plan_prefetch(&product, &block, variables, start, start == n_rows)
                multiply_block(&block, &product, strip_index, n_strips)
        for j in range(n):
            offset[j] = mean[j]
    finally:
        free(variables)
        free(vectors)
        free(buffer)
    return total_weight


def is_within_limit(const double[:, ::1] covariance, const double[::1] origin, double limit):
    """Whether every variance and squared element of `origin` is below `limit`; False for NaN."""
    cdef Py_ssize_t i
    for i in range(origin.shape[0]):
        if not fabs(covariance[i, i]) + origin[i] * origin[i] < limit:
            return False
    return True


cdef bint find_large_value(const floating[:, :] array, double limit) noexcept:
    cdef Py_ssize_t i, j, large_count = 0
    cdef int outer = abs(array.strides[0]) < abs(array.strides[1])
    cdef Py_ssize_t stride = array.strides[1 - outer]
    cdef const char* line
    for i in range(array.shape[outer]):
        line = <const char*>&array[0, 0] + i * array.strides[outer]
        for j in range(array.shape[1 - outer]):
            large_count += fabs((<const floating*>(line + j * stride))[0]) >= limit
        if large_count:
            return True
    return False


def has_large_value(array, bint is_float32, double limit):
    """Whether the magnitude of any element is at least `limit`. NaN does not count."""
    if is_float32:
        return find_large_value[float](array, limit)
    return find_large_value[double](array, limit)


def merge(
    double[:, ::1] products, const double[:, ::1] other, const double[::1] shift, double factor
):
    """Add other + factor * shift shift' to the upper triangle of `products`."""
    cdef Py_ssize_t i, j, n = shift.shape[0]
    cdef double scaled
    with nogil:
        for i in range(n):
            scaled = factor * shift[i]
            for j in range(i, n):
                products[i, j] += other[i, j] + scaled * shift[j]


def mirror(
    const double[:, ::1] upper, double scale, double[:, ::1] out,
    Py_ssize_t strip_index=0, Py_ssize_t n_strips=1,
):
    """Fill both triangles of `out`, which may be `upper` itself, with scale * upper."""
    cdef Py_ssize_t i, j, row, first_row = strip_index * MIRROR_ROWS, n = upper.shape[0]
    with nogil:
        while first_row < n:
            for i in range(first_row, min(first_row + MIRROR_ROWS, n)):
                for j in range(i, n):
                    out[i, j] = scale * upper[i, j]
            for row in range(first_row, n):
                for i in range(first_row, min(first_row + MIRROR_ROWS, row)):
                    out[row, i] = out[i, row]
            first_row += n_strips * MIRROR_ROWS
