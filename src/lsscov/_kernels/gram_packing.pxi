# Copying and centring of a block of rows, in the layout that the product reads.

from cython cimport floating
from libc.math cimport sqrt

from lsscov._kernels.vector cimport LANES, load, splat, store, vec

cdef enum:
    COPY_ROWS = 16  # rows of a row-major input that are copied before the next panel


cdef struct Block:
    double* data
    Py_ssize_t n_variables, n_panels
    Py_ssize_t panel_stride, row_stride


cdef struct Variable:
    const char* address
    Py_ssize_t stride


cdef struct Centre:
    # The point that is subtracted from each row, and the sums of the differences.
    const double* origin
    const double* offset
    double* sums


cdef inline vec load_lanes(const floating* source) noexcept nogil:
    cdef double values[LANES]
    cdef int lane
    for lane in range(LANES):
        values[lane] = source[lane]
    return load(values)


cdef inline vec gather_lanes(
    floating* type_tag, const char** source, Py_ssize_t byte_offset
) noexcept nogil:
    cdef double values[LANES]
    cdef int lane
    for lane in range(LANES):
        values[lane] = (<const floating*>(source[lane] + byte_offset))[0]
    return load(values)


cdef inline void copy_panel(
    floating* type_tag, const Variable* variables, Py_ssize_t start, Py_ssize_t n_rows,
    double* out, Py_ssize_t row_stride, Centre centre, Py_ssize_t first_variable,
) noexcept nogil:
    """Copy LANES variables from `first_variable`, minus the centre, and add them to its sums."""
    variables += first_variable
    cdef Py_ssize_t row, lane, stride = variables[0].stride
    cdef const char* source[LANES]
    cdef bint same_stride = True, contiguous = True
    cdef vec origin = load(centre.origin + first_variable), values, sums = splat(0)
    cdef vec offset = load(centre.offset + first_variable)
    for lane in range(LANES):
        source[lane] = variables[lane].address + start * variables[lane].stride
        same_stride &= variables[lane].stride == stride
        contiguous &= source[lane] == source[0] + lane * sizeof(floating)
    if same_stride and contiguous:
        for row in range(n_rows):
            values = (load_lanes(<const floating*>(source[0] + row * stride)) - origin) - offset
            store(out + row * row_stride, values)
            sums += values
    elif same_stride:
        for row in range(n_rows):
            values = (gather_lanes(type_tag, source, row * stride) - origin) - offset
            store(out + row * row_stride, values)
            sums += values
    else:
        for row in range(n_rows):
            values = (gather_lanes(type_tag, source, 0) - origin) - offset
            store(out + row * row_stride, values)
            sums += values
            for lane in range(LANES):
                source[lane] += variables[lane].stride
    store(centre.sums + first_variable, load(centre.sums + first_variable) + sums)


cdef void copy_block(
    floating* type_tag, Block* block, const Variable* variables, Py_ssize_t start,
    Py_ssize_t n_rows, Centre centre,
) noexcept nogil:
    """Copy rows from `start` in the input's memory order, minus the centre, and sum them."""
    cdef Py_ssize_t i, panel, row = 0
    cdef Py_ssize_t row_step = n_rows if -8 <= variables[0].stride <= 8 else <Py_ssize_t>COPY_ROWS
    for i in range(block.n_panels * LANES):
        centre.sums[i] = 0
    while row < n_rows:
        for panel in range(block.n_panels):
            copy_panel(
                type_tag, variables, start + row, min(row_step, n_rows - row),
                block.data + panel * block.panel_stride + row * block.row_stride,
                block.row_stride, centre, panel * LANES,
            )
        row += row_step


cdef void centre_block(
    Block* block, Py_ssize_t n_rows, const double* weights, double* sqrt_weights,
    const double* sums, double* offset, double* total_weight,
) noexcept nogil:
    """Centre a block of differences from the origin on its own mean, and update `offset`.

    The outer product of the row that is appended must be added to the block's products.
    """
    cdef Py_ssize_t panel, row, stride = block.row_stride
    cdef double weight = n_rows, weight_fraction
    cdef double* column
    cdef vec mean, shift
    if weights != NULL:
        weight = 0
        for row in range(n_rows):
            weight += weights[row]
            sqrt_weights[row] = sqrt(weights[row])
    weight_fraction = weight / (total_weight[0] + weight) if weight > 0 else 0
    for panel in range(block.n_panels):
        column = block.data + panel * block.panel_stride
        if weights == NULL:
            mean = load(sums + panel * LANES) / splat(weight)
            for row in range(n_rows):
                store(column + row * stride, load(column + row * stride) - mean)
        else:
            mean = splat(0)
            for row in range(n_rows):
                mean += splat(weights[row]) * load(column + row * stride)
            if weight > 0:
                mean /= splat(weight)
            for row in range(n_rows):
                store(
                    column + row * stride,
                    splat(sqrt_weights[row]) * (load(column + row * stride) - mean),
                )
        shift = mean - load(offset + panel * LANES)
        store(offset + panel * LANES, load(offset + panel * LANES) + splat(weight_fraction) * shift)
        store(column + n_rows * stride, splat(sqrt(total_weight[0] * weight_fraction)) * shift)
    total_weight[0] += weight


cdef void append_mean_correction(
    Block* block, Py_ssize_t n_rows, const double* sums, double* offset, double* total_weight
) noexcept nogil:
    """Update `offset` for a block of differences from the running mean, with no pass over it.

    The outer product of the row that is appended must be subtracted from the block's products.
    It is at most n_rows / total_weight of them, which bounds the cancellation.
    """
    cdef Py_ssize_t panel, i
    total_weight[0] += n_rows
    cdef vec inverse = splat(1 / total_weight[0]), inverse_root = splat(1 / sqrt(total_weight[0]))
    for panel in range(block.n_panels):
        i = panel * LANES
        store(offset + i, load(offset + i) + load(sums + i) * inverse)
        store(
            block.data + panel * block.panel_stride + n_rows * block.row_stride,
            load(sums + i) * inverse_root,
        )
