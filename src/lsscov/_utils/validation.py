"""Validation of callers' arguments and of optional libraries, and conversion to arrays."""

import importlib
import math
import operator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._typing import AnyArray, Floats, Indices
from ..exceptions import MissingExtraError
from .resources import get_memory_limit


def as_real_array(value: ArrayLike, name: str) -> AnyArray:
    """Return `value` as an array of real numbers, in its own dtype and without a copy."""
    if hasattr(value, "_mask") and np.ma.is_masked(value):
        raise ValueError(f"{name} has masked entries; fill or remove them.")
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} has rows of different lengths; make them equal.") from error
    if array.dtype.kind not in "fiub":
        raise ValueError(f"{name} must hold real numbers, but its dtype is {array.dtype}.")
    return array


def as_finite_array(value: ArrayLike, name: str, ndim: int | None = None) -> Floats:
    """Return `value` as a finite, contiguous float64 array with `ndim` dimensions."""
    array = np.asarray(as_real_array(value, name), dtype=np.float64, order="C")
    if ndim is not None and array.ndim != ndim:
        raise ValueError(f"{name} must be {ndim}-dimensional, but its shape is {array.shape}.")
    if not np.isfinite(array).all():
        index = find_first_true(~np.isfinite(array))
        location = f"{name}{list(index) or ''}"
        raise ValueError(f"{location} is {array[index]}; every value must be finite.")
    return array


def find_first_true(flags: NDArray[np.bool_]) -> tuple[int, ...]:
    """Return the index of the first true element."""
    return tuple(int(i) for i in np.unravel_index(flags.argmax(), flags.shape))


def validate_integer(value: Any, name: str, minimum: int = 1) -> int:
    """Return `value` as an int; 1e5 passes, 2.5 does not."""
    if isinstance(value, float) and math.isfinite(value) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < minimum:
        raise ValueError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")
    return operator.index(value)


def as_read_only(array: Floats) -> Floats:
    """Return a view through which `array` cannot be changed."""
    view = array.view()
    view.flags.writeable = False
    return view


def validate_increasing(value: ArrayLike, name: str) -> Floats:
    """Return a copy of `value`, which must be two or more increasing, non-negative numbers."""
    array = as_finite_array(value, name, 1).copy()
    if len(array) < 2:
        raise ValueError(f"{name} needs at least 2 values, and has {len(array)}.")
    is_increasing = array[1:] > array[:-1]
    if not is_increasing.all():
        (i,) = find_first_true(~is_increasing)
        raise ValueError(
            f"{name} must increase, but {name}[{i + 1}] = {array[i + 1]:g} follows {array[i]:g}. "
            "Sort the values, and remove repeats."
        )
    if array[0] < 0:
        raise ValueError(f"{name} must not be negative, but starts at {array[0]:g}.")
    return array


def validate_float(
    value: Any, name: str, minimum: float = -math.inf, *, strict: bool = False
) -> float:
    """Return `value` as a finite float of at least `minimum`, or above it if `strict`."""
    number = float(value if isinstance(value, float | int) else as_finite_array(value, name, 0))
    if not math.isfinite(number) or number < minimum or (strict and number == minimum):
        relation = "above" if strict else "of at least"
        bound = f" {relation} {minimum:g}" if math.isfinite(minimum) else ""
        raise ValueError(f"{name} must be a finite number{bound}, not {value!r}.")
    return number


def normalize_indices(indices: ArrayLike | slice, length: int) -> Indices:
    """Return distinct indices below `length`, from integers, a boolean mask or a slice."""
    try:
        key = indices if isinstance(indices, slice) else np.asarray(indices)
        result = np.atleast_1d(np.arange(length)[key])
    except IndexError as error:
        raise ValueError(
            f"indices must be integers below {length}, a mask of that length, or a slice: {error}."
        ) from None
    if result.ndim != 1 or not result.size:
        raise ValueError(f"indices must list at least one, but their shape is {result.shape}.")
    counts = np.bincount(result)
    if counts.max() > 1:
        raise ValueError(f"indices list {counts.argmax()} twice. List each once.")
    return result


def check_memory(n_bytes: float, subject: str, remedy: str) -> None:
    """Raise if `subject` needs more than the memory that this process may use."""
    if n_bytes > 1e8 and n_bytes > (limit := get_memory_limit()):
        raise ValueError(
            f"{subject} needs {n_bytes / 1e9:,.1f} GB of memory, and this process is limited to "
            f"{limit / 1e9:,.1f} GB. {remedy}"
        )


_EXTRAS = {"h5py": "formats", "astropy": "formats", "sacc": "formats", "ducc0": "masks"}


def import_optional(module: str, purpose: str) -> Any:
    """Import `module`, or raise an error that names the extra that installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        library = module.partition(".")[0]
        extra = _EXTRAS.get(library, "cluster")
        raise MissingExtraError(
            f'{purpose} needs {library}. In the source tree, run: pip install ".[{extra}]"'
        ) from error
