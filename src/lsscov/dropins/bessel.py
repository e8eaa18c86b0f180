"""Replacements for `j0`, `j1`, `jv`, `jn` and `spherical_jn` of `scipy.special`."""

import functools
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._kernels.simd import special as kernel
from .._typing import AnyArray
from .._utils.threads import choose_task_count, run_slices
from .fallback import get_original, listeners

_UNSUPPORTED_ORDER = f"an order that is not an integer, or is above {kernel.MAX_ORDER:,}"

_LOW_ORDER_DOC = """Evaluate the Bessel function J{0}, within 5e-15 of `scipy.special.j{0}`.

Parameters
----------
x : array_like
    Real arguments, of any shape.
out : ndarray, optional
    Output array.
where, casting, order, dtype, subok, signature : optional
    The keywords of every `numpy.ufunc`.

Returns
-------
scalar or ndarray
    J{0}(x), with the shape and dtype that SciPy returns.
"""

_ANY_ORDER_DOC = f"""Evaluate the Bessel function J_v, as `scipy.special.jv` and `jn` do.

For real arguments and integer orders up to {kernel.MAX_ORDER:,} in magnitude, the absolute error
is below 2e-14. SciPy evaluates all other elements.

Parameters
----------
x1 : array_like
    The orders v.
x2 : array_like
    The arguments, real or complex, broadcast against the orders.
out : ndarray, optional
    Output array.
where, casting, order, dtype, subok, signature : optional
    The keywords of every `numpy.ufunc`.

Returns
-------
scalar or ndarray
    J_v(x2), with the shape and dtype that SciPy returns.
"""


def _run_in_threads(call_address: int, length: int, microseconds: float) -> None:
    task = functools.partial(kernel.evaluate_slice, call_address)
    run_slices(task, length, choose_task_count(None, microseconds))


def _get_scipy_jv(is_complex: bool) -> Any:
    return get_original(
        "scipy.special", "jv", "complex input" if is_complex else _UNSUPPORTED_ORDER
    )


def _set_metadata(ufunc: np.ufunc, docstring: str) -> np.ufunc:
    """Set the docstring, and the names by which pickle finds `ufunc`."""
    vars(ufunc).update(__doc__=docstring, __module__=__name__, __qualname__=ufunc.__name__)
    return ufunc


_j0, _j1, _jv, _spherical_jn, _spherical_jn_derivative = kernel.create_ufuncs(
    _run_in_threads, _get_scipy_jv, listeners
)
j0 = _set_metadata(_j0, _LOW_ORDER_DOC.format(0))
j1 = _set_metadata(_j1, _LOW_ORDER_DOC.format(1))
jv = jn = _set_metadata(_jv, _ANY_ORDER_DOC)


def spherical_jn(n: ArrayLike, z: ArrayLike, derivative: bool = False) -> Any:
    """Evaluate the spherical Bessel function j_n, as `scipy.special.spherical_jn` does.

    For real arguments and integer orders from 0 to 10,000, the absolute error is below 2e-14.
    SciPy evaluates all other calls.

    Parameters
    ----------
    n : array_like of int
        The orders.
    z : array_like
        The arguments, real or complex, broadcast against the orders.
    derivative : bool, default False
        Whether to return the derivative with respect to `z`.

    Returns
    -------
    scalar or ndarray
        j_n(z) or j_n'(z), with the shape and dtype that SciPy returns.
    """
    z = np.asarray(z)
    if z.dtype.kind not in "fi" or z.itemsize > 8:
        reason = "an argument that is not a float or a signed integer"
    elif not _are_supported_orders(orders := np.asarray(n)):
        reason = "an order that is negative, not an integer, or above 10,000"
    else:
        ufunc = _spherical_jn_derivative if derivative else _spherical_jn
        return ufunc(orders, z, dtype=np.float64)
    return get_original("scipy.special", "spherical_jn", reason)(n, z, derivative)


def _are_supported_orders(orders: AnyArray) -> bool:
    if orders.dtype.kind not in "iuf" or not orders.size:
        return False
    low, high = (orders.min(), orders.max()) if orders.ndim else (orders.item(),) * 2
    if not 0 <= low <= float(high) <= kernel.MAX_ORDER:
        return False
    return orders.dtype.kind != "f" or bool((orders == np.rint(orders)).all())
