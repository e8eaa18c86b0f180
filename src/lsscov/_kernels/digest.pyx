"""One pass over mocks: a fingerprint of each for duplicates, and a score for outliers."""

from cython cimport floating
from libc.stdint cimport uint64_t
from libc.string cimport memcpy

from lsscov._kernels.vector cimport LANES, load, splat, store, vec

import numpy as np


cdef inline uint64_t mix_bits(uint64_t x) noexcept nogil:
    x = (x ^ (x >> 32)) * 0x9E3779B97F4A7C15ULL
    return x ^ (x >> 29)


cdef inline uint64_t hash_row(const double* row, Py_ssize_t n) noexcept nogil:
    """Hash float64 values, in order. The hashes are part of the stored file format."""
    cdef uint64_t bits, hash_sum = 0
    cdef Py_ssize_t j
    for j in range(n):
        memcpy(&bits, row + j, 8)
        hash_sum += mix_bits(bits + (j + 1) * 0xD1B54A32D192ED03ULL)
    return mix_bits(mix_bits(hash_sum))


cdef inline double score_row(
    const double* row, Py_ssize_t n, const double* centre, const double* inverse_scale
) noexcept nogil:
    cdef vec z, sums = splat(0)
    cdef double lanes[LANES]
    cdef double value, total = 0
    cdef Py_ssize_t j, vector_count = n // LANES
    for j in range(vector_count):
        z = (load(row + j * LANES) - load(centre + j * LANES)) * load(inverse_scale + j * LANES)
        z *= z
        sums += z * z
    store(lanes, sums)
    for j in range(LANES):
        total += lanes[j]
    for j in range(vector_count * LANES, n):
        value = (row[j] - centre[j]) * inverse_scale[j]
        value *= value
        total += value * value
    return total


def compute_fingerprints(rows):
    """Return a 64-bit hash of each row."""
    cdef const double[:, ::1] values = np.ascontiguousarray(rows, dtype=np.float64)
    result = np.empty(values.shape[0], dtype=np.uint64)
    cdef uint64_t[::1] out = result
    cdef Py_ssize_t i
    with nogil:
        for i in range(values.shape[0]):
            out[i] = hash_row(&values[i, 0], values.shape[1])
    return result


def scan_rows(
    const floating[:, :] rows, const double[::1] centre, const double[::1] inverse_scale,
    uint64_t[::1] fingerprints, double[::1] scores,
):
    """Store each row's hash, and its sum of ((row - centre) * inverse_scale)^4.

    Each row must be contiguous in memory.
    """
    cdef Py_ssize_t i, j, n = rows.shape[1]
    cdef double[::1] buffer = np.empty(n)
    cdef double* converted = &buffer[0]
    cdef const floating* source
    cdef const double* row
    with nogil:
        for i in range(rows.shape[0]):
            source = &rows[i, 0]
            if floating is double:
                row = source
            else:
                for j in range(n):
                    converted[j] = source[j]
                row = converted
            fingerprints[i] = hash_row(row, n)
            scores[i] = score_row(row, n, &centre[0], &inverse_scale[0])
