"""Legendre polynomials integrated over annuli, and products for pairs of annuli or spectra."""

from libc.string cimport memcpy, memset

from lsscov._kernels.vector cimport LANES, load, store, vec

import numpy as np


cdef inline double advance_difference(
    double difference, double value, double y, double ratio
) noexcept nogil:
    """Return P_(l+1) - P_l from P_l - P_(l-1) and P_l, at 1 - y; `ratio` is l / (l + 1)."""
    return ratio * difference - (1 + ratio) * y * value


cdef class LegendreRecurrence:
    """The upward recurrence in l, for edges at y = 1 - cos(theta).

    The state is P_l and P_l - P_(l-1), which avoids cancellation at small angles.
    """

    cdef double[::1] y, value, difference, previous
    cdef double ell

    def __init__(self, y):
        self.y, self.ell = np.array(y), 0
        self.value = np.ones(len(y))
        self.difference, self.previous = np.zeros(len(y)), np.empty(len(y))

    def fill_rows(self, const double[::1] ells, const double[::1] factors, double[:, ::1] out):
        """out[i] = factors * Delta_i[P_(l-1) - P_(l+1)] / (2l + 1); l increases across calls."""
        cdef Py_ssize_t n = self.y.shape[0], node, i
        cdef double* y = &self.y[0]
        cdef double* value = &self.value[0]
        cdef double* difference = &self.difference[0]
        cdef double* previous = &self.previous[0]
        cdef double ell = self.ell, ratio, scale
        with nogil:
            for node in range(ells.shape[0]):
                while ell <= ells[node]:
                    if ell == ells[node]:
                        for i in range(n):
                            previous[i] = difference[i]
                    ratio = ell / (ell + 1)
                    for i in range(n):
                        difference[i] = advance_difference(difference[i], value[i], y[i], ratio)
                        value[i] += difference[i]
                    ell += 1
                scale = factors[node] / (2 * ells[node] + 1)
                for i in range(n - 1):
                    out[i, node] = scale * (
                        (previous[i] + difference[i]) - (previous[i + 1] + difference[i + 1])
                    )
        self.ell = ell


def tabulate_legendre(const double[::1] y, Py_ssize_t max_ell):
    """Return P_l(1 - y) for l from 0 to `max_ell`, shaped (max_ell + 1, len(y))."""
    result = np.empty((max_ell + 1, y.shape[0]))
    result[0] = 1
    cdef double[:, ::1] out = result
    cdef double[::1] difference = np.zeros(y.shape[0])
    cdef Py_ssize_t ell, i
    cdef double ratio
    with nogil:
        for ell in range(max_ell):
            ratio = ell / (ell + 1.0)
            for i in range(y.shape[0]):
                difference[i] = advance_difference(difference[i], out[ell, i], y[i], ratio)
                out[ell + 1, i] = out[ell, i] + difference[i]
    return result


cdef enum:
    # A tile of rows of F and second annuli, whose sums fill the vector registers.
    HEIGHT = 3 + 3 * (LANES == 8)
    WIDTH = 3 + (LANES == 8)
    DEPTH = 128


cdef inline void add_tile(
    const double* weights, const double* first, const double* second_rows, double* sums
) noexcept nogil:
    cdef vec totals[HEIGHT][WIDTH]
    cdef vec products[WIDTH]
    cdef int f, j, k
    for f in range(HEIGHT):
        for j in range(WIDTH):
            totals[f][j] = load(sums + (f * WIDTH + j) * LANES)
    for k in range(DEPTH // LANES):
        for j in range(WIDTH):
            products[j] = load(first + k * LANES) * load(second_rows + j * DEPTH + k * LANES)
        for f in range(HEIGHT):
            for j in range(WIDTH):
                totals[f][j] += load(weights + f * DEPTH + k * LANES) * products[j]
    for f in range(HEIGHT):
        for j in range(WIDTH):
            store(sums + (f * WIDTH + j) * LANES, totals[f][j])


cdef allocate_aligned(Py_ssize_t block_count, Py_ssize_t count):
    """Allocate on a cache-line boundary, so that no vector load spans two lines."""
    cdef double[::1] memory = np.empty(block_count * count * DEPTH + 8)
    cdef Py_ssize_t start = (-<size_t>&memory[0] & 63) // 8
    return memory.base[start:][:block_count * count * DEPTH].reshape(block_count, count, DEPTH)


cdef void pack_rows(
    const double[:, ::1] rows, Py_ssize_t first, Py_ssize_t count, double[:, :, ::1] out
) noexcept nogil:
    """Copy `count` rows from `first` into zero-padded blocks of DEPTH columns."""
    cdef Py_ssize_t block, i, size
    for block in range(out.shape[0]):
        size = min(rows.shape[1] - block * DEPTH, <Py_ssize_t>DEPTH)
        memset(&out[block, 0, 0], 0, out.shape[1] * DEPTH * sizeof(double))
        for i in range(min(count, rows.shape[0] - first)):
            memcpy(&out[block, i, 0], &rows[first + i, block * DEPTH], size * sizeof(double))


def add_weighted_products(const double[:, ::1] F, const double[:, ::1] rows, double[:, :, :] out):
    """out[f, i, j] += the sum over k of F[f, k] rows[i, k] rows[j, k], for i <= j."""
    cdef Py_ssize_t n = rows.shape[0], block_count = (rows.shape[1] + DEPTH - 1) // DEPTH
    cdef double[:, :, ::1] annuli = allocate_aligned(block_count, n + WIDTH)
    cdef double[:, :, ::1] weights = allocate_aligned(block_count, HEIGHT)
    cdef double sums[HEIGHT * WIDTH * LANES]
    cdef Py_ssize_t first_row = 0, column, block, i, f, j, lane
    cdef double total
    with nogil:
        pack_rows(rows, 0, n, annuli)
        while first_row < F.shape[0]:
            pack_rows(F, first_row, HEIGHT, weights)
            for i in range(n):
                column = i
                while column < n:
                    memset(sums, 0, sizeof(sums))
                    for block in range(block_count):
                        add_tile(
                            &weights[block, 0, 0], &annuli[block, i, 0], &annuli[block, column, 0],
                            sums,
                        )
                    for f in range(min(F.shape[0] - first_row, <Py_ssize_t>HEIGHT)):
                        for j in range(min(n - column, <Py_ssize_t>WIDTH)):
                            total = 0
                            for lane in range(LANES):
                                total += sums[(f * WIDTH + j) * LANES + lane]
                            out[first_row + f, i, column + j] += total
                    column += WIDTH
            first_row += HEIGHT


def assemble_cross_spectra(const double[:, ::1] roots, const double[:, ::1] ratios):
    """C[a, b, k] = ratios[k, pair] roots[k, a] roots[k, b], in the order of numpy.triu_indices."""
    cdef Py_ssize_t n = roots.shape[1], size = roots.shape[0], start, a, b, k, pair
    result = np.empty((n, n, size))
    cdef double[:, :, ::1] out = result
    with nogil:
        for start in range(0, size, 64):
            pair = 0
            for a in range(n):
                for b in range(a, n):
                    for k in range(start, min(start + 64, size)):
                        out[a, b, k] = out[b, a, k] = ratios[k, pair] * roots[k, a] * roots[k, b]
                    pair += 1
    return result


def compute_mode_variances(
    const double[:, ::1] C, const double[::1] N, const Py_ssize_t[:, :, ::1] terms
):
    """For each row f, the mean over t of C_i (C_j + N_j) + N_i C_j, where i, j = terms[t, :, f]."""
    result = np.zeros((terms.shape[2], C.shape[1]))
    cdef double[:, ::1] out = result
    cdef Py_ssize_t f, t, i, j, k
    cdef double term_weight = 1.0 / terms.shape[0], first, second
    with nogil:
        for f in range(terms.shape[2]):
            for t in range(terms.shape[0]):
                i, j = terms[t, 0, f], terms[t, 1, f]
                first, second = N[i], N[j]
                for k in range(C.shape[1]):
                    out[f, k] += term_weight * (C[i, k] * (C[j, k] + second) + first * C[j, k])
    return result
