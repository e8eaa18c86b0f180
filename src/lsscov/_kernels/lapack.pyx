"""Wrappers of BLAS and LAPACK. Arrays are C-ordered, so LAPACK receives their transposes.

Every integer is a `blas_int`, which has 64 bits if SciPy was built with ILP64 BLAS.
"""

from scipy.linalg.cython_blas cimport blas_int, dgemm, dsyrk, dtrmm
from scipy.linalg.cython_lapack cimport dgesdd, dlauum, dpotrf, dtrtri

import numpy as np


cdef void add_row_products(
    int n_columns, int n_rows, double* rows, int stride, double* out
) noexcept nogil:
    cdef blas_int n = n_columns, k = n_rows, ld = stride
    cdef double one = 1
    dsyrk("L", "N", &n, &k, &one, rows, &ld, &one, out, &n)


def get_syrk_address():
    """Return the address of a C function that adds rows' @ rows to an upper triangle."""
    return <size_t>&add_row_products


def add_outer_products(const double[:, ::1] vectors, double[:, ::1] upper):
    """Add vectors vectors' to the upper triangle."""
    cdef blas_int n = vectors.shape[0], k = vectors.shape[1]
    cdef double one = 1
    with nogil:
        dsyrk("L", "T", &n, &k, &one, <double*>&vectors[0, 0], &k, &one, &upper[0, 0], &n)


def factor_cholesky(double[:, ::1] matrix):
    """Overwrite with L, where L L' = matrix. Returns 0, or 1 + the row at which it failed."""
    cdef blas_int n = matrix.shape[0], info
    cdef Py_ssize_t i, j
    with nogil:
        dpotrf("U", &n, &matrix[0, 0], &n, &info)
        for i in range(n):
            for j in range(i + 1, n):
                matrix[i, j] = 0
    return info


def invert_lower(double[:, ::1] lower):
    """Overwrite a lower triangular matrix with its inverse."""
    cdef blas_int n = lower.shape[0], info
    with nogil:
        dtrtri("U", "N", &n, &lower[0, 0], &n, &info)


def square_lower(double[:, ::1] lower):
    """Overwrite a lower triangular L with the symmetric L' L."""
    cdef blas_int n = lower.shape[0], info
    cdef Py_ssize_t i, j
    with nogil:
        dlauum("U", &n, &lower[0, 0], &n, &info)
        for i in range(n):
            for j in range(i):
                lower[j, i] = lower[i, j]


def apply_lower(const double[:, ::1] lower, double[:, ::1] rows):
    """Overwrite each row r with L r."""
    cdef blas_int n = lower.shape[0], n_rows = rows.shape[0]
    cdef double one = 1
    with nogil:
        dtrmm("L", "U", "T", "N", &n, &n_rows, &one, <double*>&lower[0, 0], &n, &rows[0, 0], &n)


def multiply_matrices(const double[:, ::1] a, const double[:, ::1] b, bint transpose_b=False):
    """Return a b, or a b', using SciPy's BLAS, whose thread pool would contend with NumPy's."""
    cdef blas_int m = a.shape[0], k = a.shape[1], ldb = b.shape[1]
    cdef blas_int n = b.shape[0] if transpose_b else b.shape[1]
    cdef double one = 1, zero = 0
    cdef char operation = b"T" if transpose_b else b"N"
    if k != (b.shape[1] if transpose_b else b.shape[0]):
        raise ValueError(f"cannot multiply: a has {k} columns, and b has shape {np.shape(b)}.")
    result = np.empty((m, n)) if k else np.zeros((m, n))
    cdef double[:, ::1] out = result
    if m and n and k:
        with nogil:
            dgemm(&operation, "N", &n, &m, &k, &one, <double*>&b[0, 0], &ldb,
                  <double*>&a[0, 0], &k, &zero, &out[0, 0], &n)
    return result


def compute_svd(matrix):
    """Return U, W and V' with matrix = U W V'. V' is square, and includes the null space."""
    cdef double[:, ::1] a = np.array(matrix, dtype=np.float64, order="C")
    cdef blas_int m = a.shape[0], n = a.shape[1], rank = min(m, n), info, work_size = -1
    cdef char job = b"S" if m >= n else b"A"
    cdef double optimal_size
    u, w, vt = np.empty((m, rank)), np.empty(rank), np.empty((n, n))
    cdef double[:, ::1] left_vectors = u, right_vectors = vt
    cdef double[::1] singular_values = w
    cdef blas_int[::1] integer_work = np.empty(8 * rank, dtype=f"i{sizeof(blas_int)}")
    dgesdd(&job, &n, &m, &a[0, 0], &n, &singular_values[0], &right_vectors[0, 0], &n,
           &left_vectors[0, 0], &rank, &optimal_size, &work_size, &integer_work[0], &info)
    work_size = <blas_int>optimal_size
    cdef double[::1] work = np.empty(work_size)
    with nogil:
        dgesdd(&job, &n, &m, &a[0, 0], &n, &singular_values[0], &right_vectors[0, 0], &n,
               &left_vectors[0, 0], &rank, &work[0], &work_size, &integer_work[0], &info)
    if info:
        raise ValueError(f"the SVD of a {m} x {n} matrix did not converge (dgesdd info={info}).")
    return u, w, vt
