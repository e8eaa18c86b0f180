"""Fits of a linear model under simulated sample covariances, by BLAS for large models."""

from libc.math cimport sqrt
from scipy.linalg.cython_blas cimport blas_int, dsyrk, dtrsm
from scipy.linalg.cython_lapack cimport dpotrf

import numpy as np


cdef double sum_squares(const double* values, Py_ssize_t length) noexcept nogil:
    cdef double total = 0
    cdef Py_ssize_t i
    for i in range(length):
        total += values[i] * values[i]
    return total


def compute_fit_variances(
    const double[:, ::1] chi_squares, const double[:, ::1] normals, const double[::1, :] design,
    double[:, ::1] out,
):
    """As `wishart.compute_fit_variances`, with the deviates below the diagonal in `normals`."""
    cdef blas_int n = design.shape[0], p = design.shape[1], info
    cdef double one = 1, zero = 0
    cdef double[::1, :] T = np.zeros((n, n), order="F"), Y = np.empty((n, p), order="F")
    cdef double[::1, :] R = np.zeros((p, p), order="F")
    cdef const double* source
    cdef Py_ssize_t run, i, j
    with nogil:
        for run in range(out.shape[0]):
            source = &normals[run, 0]
            for j in range(n):
                T[j, j] = sqrt(chi_squares[run, j])
                for i in range(j + 1, n):
                    T[i, j] = source[i - j - 1]
                source += n - j - 1
            for j in range(p):
                for i in range(n):
                    Y[i, j] = design[i, j]
            # Y = T^-1 X is the whitened model, and R' R = Y' Y its curvature.
            dtrsm("L", "L", "N", "N", &n, &p, &one, &T[0, 0], &n, &Y[0, 0], &n)
            dsyrk("U", "T", &p, &n, &one, &Y[0, 0], &n, &zero, &R[0, 0], &p)
            dpotrf("U", &p, &R[0, 0], &p, &info)
            # Y (Y' Y)^-1 maps whitened data to the best fit; T^-T times it maps raw data.
            dtrsm("R", "U", "N", "N", &n, &p, &one, &R[0, 0], &p, &Y[0, 0], &n)
            dtrsm("R", "U", "T", "N", &n, &p, &one, &R[0, 0], &p, &Y[0, 0], &n)
            out[run, 1] = sum_squares(&Y[0, 0], n * p)
            dtrsm("L", "L", "T", "N", &n, &p, &one, &T[0, 0], &n, &Y[0, 0], &n)
            out[run, 0] = sum_squares(&Y[0, 0], n * p)
