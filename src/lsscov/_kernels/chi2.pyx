"""|W (model - data)|^2 for a lower triangular W, without intermediate arrays."""

from cpython.buffer cimport PyBUF_C_CONTIGUOUS, PyBUF_FORMAT, PyBuffer_Release, PyObject_GetBuffer
from libc.math cimport NAN
from libc.stdlib cimport free, malloc
from libc.string cimport strcmp

from lsscov._kernels.vector cimport LANES, load, splat, store, vec

import numpy as np

cdef object ndarray = np.ndarray

cdef enum:
    STRIP = 2 * LANES  # rows of W that are applied together
    TILE = 6  # models that share each load of W
    BLOCK = 8 * TILE


cdef inline void accumulate_strip(
    const double* strip, Py_ssize_t n_columns, const double* residuals, Py_ssize_t n, int n_models,
    vec* chi2_sums,
) noexcept nogil:
    """Add the squared outputs of one strip of W. `n_models` is a constant after inlining."""
    cdef vec low_sums[TILE]
    cdef vec high_sums[TILE]
    cdef vec value
    cdef Py_ssize_t k
    cdef int i
    for i in range(n_models):
        low_sums[i] = high_sums[i] = splat(0)
    for k in range(n_columns):
        for i in range(n_models):
            value = splat(residuals[i * n + k])
            low_sums[i] += value * load(strip + k * STRIP)
            high_sums[i] += value * load(strip + k * STRIP + LANES)
    for i in range(n_models):
        chi2_sums[i] += low_sums[i] * low_sums[i] + high_sums[i] * high_sums[i]


cdef class Chi2:
    """Stores W packed in strips of STRIP rows, in the order of access."""

    cdef object storage
    cdef double* packed
    cdef double* data
    cdef Py_ssize_t n

    def __init__(self, const double[:, ::1] lower, const double[::1] data):
        cdef Py_ssize_t n = data.shape[0], first_row, k, row
        self.storage = np.zeros((n + 2 * STRIP) * (n + 2 * STRIP) // 2 + n + 8)
        cdef double[::1] buffer = self.storage
        self.n, self.data = n, &buffer[0]
        self.packed = <double*>((<size_t>&buffer[n] + 63) & ~<size_t>63)
        cdef double* out = self.packed
        buffer[:n] = data
        for first_row in range(0, n, STRIP):
            for row in range(first_row, min(first_row + STRIP, n)):
                for k in range(row + 1):
                    out[k * STRIP + row - first_row] = lower[row, k]
            out += min(first_row + STRIP, n) * STRIP

    cdef bint compute_chi2(
        self, const double* models, Py_ssize_t n_models, double* out
    ) noexcept nogil:
        cdef Py_ssize_t n = self.n, block_size, first_row, n_columns, i, k
        cdef double* residuals = <double*>malloc(
            min(n_models, <Py_ssize_t>BLOCK) * n * sizeof(double)
        )
        cdef const double* strip
        cdef vec chi2_sums[BLOCK]
        cdef double lanes[LANES]
        if residuals == NULL:
            return False
        while n_models > 0:
            block_size = min(n_models, <Py_ssize_t>BLOCK)
            for i in range(block_size):
                chi2_sums[i] = splat(0)
                for k in range(n):
                    residuals[i * n + k] = models[i * n + k] - self.data[k]
            strip, first_row = self.packed, 0
            while first_row < n:
                first_row += STRIP
                n_columns = min(first_row, n)
                for i in range(block_size // TILE):
                    accumulate_strip(
                        strip, n_columns, residuals + i * TILE * n, n, TILE, chi2_sums + i * TILE
                    )
                for i in range(block_size - block_size % TILE, block_size):
                    accumulate_strip(strip, n_columns, residuals + i * n, n, 1, chi2_sums + i)
                strip += n_columns * STRIP
            for i in range(block_size):
                store(lanes, chi2_sums[i])
                out[i] = 0
                for k in range(LANES):
                    out[i] += lanes[k]
            models, out, n_models = models + block_size * n, out + block_size, n_models - block_size
        free(residuals)
        return True

    def compute_one(self, model):
        """Return chi2 of a contiguous float64 `model` of length n, or NaN for other input."""
        cdef Py_buffer view
        cdef double result = NAN
        if type(model) is not ndarray:  # a masked array's buffer exposes masked values
            return result
        try:
            PyObject_GetBuffer(model, &view, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT)
        except (ValueError, BufferError):
            return result
        if view.ndim == 1 and view.shape[0] == self.n and strcmp(view.format, "d") == 0:
            self.compute_chi2(<const double*>view.buf, 1, &result)
        PyBuffer_Release(&view)
        return result

    def compute_rows(self, const double[:, ::1] models, double[::1] out):
        """Write chi2 of each row of `models` to `out`."""
        cdef bint succeeded
        with nogil:
            succeeded = self.compute_chi2(&models[0, 0], models.shape[0], &out[0])
        if not succeeded:
            raise MemoryError
