"""Checks on a covariance matrix, its factorisation, and chi2."""

from contextlib import nullcontext

import numpy as np

from .._kernels import simd
from .._typing import AnyArray, Floats
from ..exceptions import IndefiniteError, SingularError
from .threads import choose_task_count, limit_blas_threads, run_slices
from .validation import find_first_true

_MAX_BINS_WITHOUT_SCIPY = 1000


class Whitener:
    """W = L^-1 / sigma, where L L' is the correlation matrix: W C W' = 1 and C^-1 = W' W.

    Scaling to unit diagonal first lets bins span any number of decades. Importing SciPy's LAPACK
    doubles the time of `lsscov mocks` on 2048 files, so `avoid_scipy` uses NumPy's instead.
    """

    def __init__(
        self, covariance: Floats, name: str = "the covariance", *, avoid_scipy: bool = False
    ) -> None:
        variance = covariance.diagonal()
        if not (variance > 0).all():
            (index,) = find_first_true(~(variance > 0))
            if variance[index] == 0:
                raise SingularError(
                    f"{name} cannot be inverted: bin {index} is constant (its variance is 0). "
                    "Remove that bin."
                )
            raise IndefiniteError(
                f"{name} is indefinite: bin {index} has the negative variance "
                f"{variance[index]:.6g}. Check how the matrix was made."
            )
        self.sigma = np.sqrt(variance)
        lower = self._compute_correlation(covariance, name)
        failed = _invert_cholesky_factor(
            lower, avoid_scipy and len(lower) < _MAX_BINS_WITHOUT_SCIPY
        )
        # The trace of the inverse is little more than its largest eigenvalue, if that is huge.
        if failed or not np.einsum("ij,ij", lower, lower) < 1 / SINGULAR_THRESHOLD:
            raise _build_inversion_error(self._compute_correlation(covariance, name), name)
        lower *= 1 / self.sigma
        self.matrix = lower

    def _compute_correlation(self, covariance: Floats, name: str) -> Floats:
        correlation = covariance * (1 / self.sigma)
        correlation *= 1 / self.sigma[:, None]
        if not np.array_equal(covariance, covariance.T):
            check_symmetric(covariance, name)
            correlation = (correlation + correlation.T) / 2
        return correlation

    def whiten(self, vectors: Floats) -> Floats:
        """Return W v for each vector v along the last axis."""
        from .._kernels import lapack

        result = np.array(vectors, dtype=np.float64, order="C")
        lapack.apply_lower(self.matrix, result.reshape(-1, len(self.sigma)))
        return result

    def compute_inverse(self) -> Floats:
        """Return C^-1."""
        from .._kernels import lapack

        result = self.matrix.copy()
        lapack.square_lower(result)
        return result


def _invert_cholesky_factor(matrix: Floats, with_numpy: bool) -> bool:
    """Overwrite `matrix` with its inverse Cholesky factor; return True if that fails."""
    if with_numpy:
        try:
            matrix[:] = np.tril(np.linalg.inv(np.linalg.cholesky(matrix)))
        except np.linalg.LinAlgError:
            return True
        return False
    from .._kernels import lapack

    # BLAS threads gain nothing on small matrices, and then spin on the cores that ours need.
    with limit_blas_threads(1) if 64 < len(matrix) < 600 else nullcontext():
        failed_row = lapack.factor_cholesky(matrix)
        lapack.invert_lower(matrix)
    return bool(failed_row)


def _build_inversion_error(correlation: Floats, name: str) -> ValueError:
    from scipy.linalg import eigh

    values, vectors = eigh(correlation, subset_by_index=(0, 0))
    size = np.abs(vectors[:, 0])
    involved = sorted(int(i) for i in np.argsort(-size)[:8] if size[i] > 0.02 * size.max())
    if values[0] < -1e-9:
        return IndefiniteError(
            f"{name} is indefinite: its correlation matrix has the eigenvalue {values[0]:.3g}, "
            f"mostly in bins {involved}. Check how it was made, and that it was stored with "
            "enough digits."
        )
    return SingularError(
        f"{name} is singular to rounding: bins {involved} depend linearly on one another "
        f"(its correlation matrix has the eigenvalue {values[0]:.3g}). Remove the bins that "
        "are computed from others, or use wider ones."
    )


# In units of sigma_i sigma_j. Six printed digits, rounded apart, differ by up to this.
_SYMMETRY_TOLERANCE = 1e-5
# A combination of bins with less variance than this, in the same units, is only rounding error.
SINGULAR_THRESHOLD = 1e-11
_ROUNDING = 8 * np.finfo(np.float64).eps


def check_symmetric(matrix: Floats, name: str) -> None:
    """Raise if the triangles differ by more than rounding to six digits explains."""
    sigma = np.sqrt(np.abs(matrix.diagonal()))
    is_asymmetric = np.abs(matrix - matrix.T) > _SYMMETRY_TOLERANCE * np.outer(sigma, sigma)
    if is_asymmetric.any():
        i, j = find_first_true(is_asymmetric)
        raise ValueError(
            f"{name} is asymmetric: element ({i}, {j}) is {matrix[i, j]:.8g} but ({j}, {i}) is "
            f"{matrix[j, i]:.8g}. Supply both triangles of a covariance."
        )


def check_nonconstant(variance: Floats, mean: Floats) -> None:
    """Raise if the scatter of a bin is only the rounding of its value."""
    is_constant = (variance > 0) & (np.sqrt(np.abs(variance)) < _ROUNDING * np.abs(mean))
    if is_constant.any():
        (index,) = find_first_true(is_constant)
        raise SingularError(
            f"the covariance cannot be inverted: bin {index} is constant to rounding, at "
            f"{mean[index]:.8g}. Remove that bin."
        )


_CONVERTED_VALUES = 1 << 16


def compute_row_chi2(kernel: simd.chi2.Chi2, rows: AnyArray, threads: int | None) -> Floats:
    """Return chi2 of rows of any real dtype and layout, converting a few at a time."""
    n = rows.shape[1]
    result = np.empty(len(rows))
    is_native = rows.dtype == np.float64 and rows.flags.c_contiguous
    step = len(rows) + 1 if is_native else max(48, _CONVERTED_VALUES // n)

    def fill_slice(part: slice) -> None:
        for start in range(part.start, part.stop, step):
            chunk = slice(start, min(start + step, part.stop))
            kernel.compute_rows(np.ascontiguousarray(rows[chunk], dtype=np.float64), result[chunk])

    run_slices(fill_slice, len(rows), choose_task_count(threads, rows.size * (n + 50) * 1e-5))
    return result
