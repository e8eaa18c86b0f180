"""`cov` and `corrcoef`. Rare and invalid inputs are delegated to NumPy, to match its behaviour."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from .._kernels.simd import gram
from .._typing import AnyArray, Floats
from .._utils.moments import Moments
from .fallback import get_original

_NUMPY_DISPATCH = np.ndarray.__array_function__
_KERNEL_DTYPES = (np.dtype(np.float64), np.dtype(np.float32))
_MAX_PRESCANNED_SIZE = 2000
_LARGE_VALUES = "infinite or very large values"
_UNSUPPORTED_TYPE = "input that is complex, long double, or not a NumPy array"
_UNSUPPORTED_SHAPE = "input that is empty, a single observation, or of an invalid shape"


def cov(
    m: ArrayLike,
    y: ArrayLike | None = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    fweights: ArrayLike | None = None,
    aweights: ArrayLike | None = None,
    *,
    dtype: DTypeLike | None = None,
) -> Any:
    """Compute a sample covariance as `numpy.cov` does, threaded and without copying the input.

    No correction for the number of mocks is applied.

    Parameters
    ----------
    m : array_like, shape (n_variables, n_observations) or (n_observations,)
        The observations, in any units.
    y : array_like, optional
        Additional variables, in the layout of `m`. They follow those of `m` in the result.
    rowvar : bool, default True
        Whether rows are variables. Pass False for an array with one mock per row.
    bias : bool, default False
        Whether to divide by n_observations instead of n_observations - 1.
    ddof : int, optional
        Divide by n_observations - `ddof`. Overrides `bias`.
    fweights : array_like of int, shape (n_observations,), optional
        The number of times that each observation is repeated.
    aweights : array_like, shape (n_observations,), optional
        The relative weight of each observation.
    dtype : dtype, optional
        The dtype of the result. Sums are accumulated in at least float64.

    Returns
    -------
    ndarray, shape (n_variables, n_variables)
        The covariance, in the squared units of `m`; 0-dimensional for one variable.
    """
    m, y = _convert_array(m), y if y is None else _convert_array(y)
    matrix = _compute_covariance(m, y, rowvar, bias, ddof, fweights, aweights, dtype)
    if isinstance(matrix, str):
        numpy_cov = get_original("numpy", "cov", matrix)
        return numpy_cov(m, y, rowvar, bias, ddof, fweights, aweights, dtype=dtype)
    return (matrix if dtype is None else matrix.astype(dtype, copy=False)).squeeze()


def corrcoef(
    x: ArrayLike,
    y: ArrayLike | None = None,
    rowvar: bool = True,
    *,
    dtype: DTypeLike | None = None,
) -> Any:
    """Compute correlations as `numpy.corrcoef` does, threaded and without copying the input.

    Parameters
    ----------
    x : array_like, shape (n_variables, n_observations) or (n_observations,)
        The observations, in any units.
    y : array_like, optional
        Additional variables, in the layout of `x`. They follow those of `x` in the result.
    rowvar : bool, default True
        Whether rows are variables. Pass False for an array with one mock per row.
    dtype : dtype, optional
        The dtype of the result. Sums are accumulated in at least float64.

    Returns
    -------
    ndarray, shape (n_variables, n_variables)
        Pearson's coefficients, dimensionless and in [-1, 1]; a scalar for one variable.
    """
    x, y = _convert_array(x), y if y is None else _convert_array(y)
    matrix = _compute_covariance(x, y, rowvar, False, None, None, None, dtype)
    if isinstance(matrix, str):
        return get_original("numpy", "corrcoef", matrix)(x, y, rowvar, dtype=dtype)
    sigma = np.sqrt(matrix.diagonal())
    matrix /= sigma[:, None]
    matrix /= sigma
    matrix.clip(-1, 1, out=matrix)
    return (matrix if dtype is None else matrix.astype(dtype, copy=False)).squeeze()[()]


def _compute_covariance(
    m: ArrayLike,
    y: ArrayLike | None,
    rowvar: bool,
    bias: bool,
    ddof: int | None,
    fweights: ArrayLike | None,
    aweights: ArrayLike | None,
    dtype: DTypeLike | None,
) -> Floats | str:
    """Return the float64 covariance, or the reason why the call must be delegated to NumPy."""
    if type(m) is not np.ndarray or m.dtype.kind not in "fiub":
        return _UNSUPPORTED_TYPE
    if y is not None and (type(y) is not np.ndarray or y.dtype.kind not in "fiub"):
        return _UNSUPPORTED_TYPE
    is_weighted = fweights is not None or aweights is not None
    is_float32 = dtype is not None and np.dtype(dtype) != np.float64
    if is_float32 and (is_weighted or np.dtype(dtype) != np.float32):
        return "a dtype other than float64, or float32 without weights"
    if ddof is None:
        ddof = int(bias == 0)
    elif not isinstance(ddof, int | np.integer):
        return "a ddof that is not an int"
    arrays = []
    for array in (m,) if y is None else (m, y):
        if array.itemsize > 8:
            return _UNSUPPORTED_TYPE
        # NumPy versions differ in how they interpret a single row with rowvar=False.
        if not array.size or not (
            array.ndim == 1 or (array.ndim == 2 and (rowvar or len(array) > 1))
        ):
            return _UNSUPPORTED_SHAPE
        arrays.append(array[:, None] if array.ndim == 1 else array.T if rowvar else array)
    n_rows = len(arrays[0])
    if len(arrays[-1]) != n_rows:
        return _UNSUPPORTED_SHAPE

    weights, divisor, origin_index = None, float(n_rows - int(ddof)), 0
    total_weight = float(n_rows)
    if is_weighted:
        combined = _combine_weights(fweights, aweights, n_rows, int(ddof))
        if combined is None:
            return "invalid weights"
        weights, total_weight, divisor = combined
        origin_index = int(weights.argmax())
    if not divisor > 0:
        return "no degrees of freedom"
    if is_float32:
        # NumPy casts its input first, which changes the result if the mean is large.
        with np.errstate(over="ignore"):
            arrays = [array.astype(np.float32, copy=False) for array in arrays]

    # NumPy cannot overflow or warn if every square is below `limit` or NaN. A small input is
    # checked first; a large one only if its result shows that it may fail.
    limit = (1e37 if is_float32 else 1e307) * min(divisor, 1.0) / max(total_weight, 1.0)
    is_small = m.size <= _MAX_PRESCANNED_SIZE
    if is_small and _has_large_square(arrays, limit):
        return _LARGE_VALUES
    origin = np.concatenate([array[origin_index] for array in arrays], dtype=np.float64)
    matrix = Moments(origin).finish(arrays, weights, divisor)
    if is_small or gram.is_within_limit(matrix, origin, limit / max(divisor, 1.0)):
        return matrix
    return _LARGE_VALUES if _has_large_square(arrays, limit) else matrix


def _has_large_square(arrays: list[AnyArray], limit: float) -> bool:
    for array in arrays:
        if array.dtype.kind != "f" and limit > 2.0**128:  # the largest square of an integer
            continue
        if array.dtype not in _KERNEL_DTYPES or not array.flags.aligned:
            array = array.astype(np.float64)
        if gram.has_large_value(array, array.itemsize == 4, math.sqrt(limit)):
            return True
    return False


def _convert_array(value: Any) -> Any:
    """Return `value` as an ndarray, or unchanged if it overrides `numpy.cov`."""
    if type(value) is np.ndarray:
        return value
    override = getattr(type(value), "__array_function__", _NUMPY_DISPATCH)
    return np.asarray(value) if override is _NUMPY_DISPATCH else value


def _combine_weights(
    fweights: ArrayLike | None, aweights: ArrayLike | None, n_rows: int, ddof: int
) -> tuple[Floats, float, float] | None:
    """Return the row weights, their sum and the divisor, or None if the weights are invalid."""
    weight_arrays = [
        np.asarray(weights, dtype=np.float64, order="C")
        for weights in (fweights, aweights)
        if weights is not None
    ]
    if any(weights.shape != (n_rows,) or not weights.min() >= 0 for weights in weight_arrays):
        return None
    if fweights is not None and (weight_arrays[0] != weight_arrays[0].round()).any():
        return None
    weights = weight_arrays[0] if len(weight_arrays) == 1 else weight_arrays[0] * weight_arrays[1]
    total_weight = float(weights.sum())
    if not 0 < total_weight < np.inf:
        return None
    if aweights is None:
        return weights, total_weight, total_weight - ddof
    mean_weight = float(np.einsum("i,i", weights, weight_arrays[-1])) / total_weight
    return weights, total_weight, total_weight - ddof * mean_weight
