"""Bin edges and centres along one coordinate, and units of angle."""

import math
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from .._typing import Floats, Indices
from .._utils.validation import as_real_array, find_first_true

type Unit = Literal["rad", "deg", "arcmin", "arcsec"]

RADIANS = {"rad": 1.0, "deg": math.pi / 180, "arcmin": math.pi / 10800, "arcsec": math.pi / 648000}
# The relative rounding error of a coordinate that was stored as float32.
FLOAT32_ROUNDING = 1e-7
# Centres are evenly spaced if they are within this fraction of a bin of a regular grid.
_SPACING_TOLERANCE = 2e-3


def convert_angles[T: (float, Floats)](angles: T, unit: str | None, target: str | None) -> T:
    """Convert `angles` from `unit` to `target`."""
    if unit == target:
        return angles
    if unit not in RADIANS or target not in RADIANS:
        raise ValueError(f"cannot convert {unit!r} to {target!r}; the units are {list(RADIANS)}.")
    return angles * (RADIANS[str(unit)] / RADIANS[str(target)])


def parse_edges(edges: ArrayLike) -> Floats:
    """Return (lower, upper) for each bin, from `edges` of shape (n + 1,) or (n, 2)."""
    array = np.array(as_real_array(edges, "edges"), dtype=np.float64)
    limits = np.column_stack([array[:-1], array[1:]]) if array.ndim == 1 else array
    if limits.ndim != 2 or limits.shape[1] != 2 or not limits.size:
        raise ValueError(f"edges must have shape (n + 1,) or (n, 2), not {array.shape}.")
    is_ordered = (limits[:, 1] > limits[:, 0]) & np.isfinite(limits).all(axis=1)
    if not is_ordered.all():
        (index,) = find_first_true(~is_ordered)
        raise ValueError(
            f"edges must be finite and increase, but bin {index} runs from {limits[index, 0]:g} "
            f"to {limits[index, 1]:g}."
        )
    return limits


def compute_centres(limits: Floats) -> Floats:
    """Return geometric centres for logarithmic bins, and arithmetic centres otherwise."""
    lower, upper = limits.T
    if len(limits) > 1 and (lower > 0).all():
        log_widths, widths = np.log(upper / lower), upper - lower
        if np.ptp(log_widths) / log_widths[0] < min(_SPACING_TOLERANCE, np.ptp(widths) / widths[0]):
            return np.sqrt(limits[:, 0] * limits[:, 1])
    return (limits[:, 0] + limits[:, 1]) / 2


def infer_limits(centres: Floats) -> Floats | None:
    """Return (lower, upper) for each bin, if `centres` are evenly spaced in x or in ln x."""
    if len(centres) < 3 or not (centres[1:] > centres[:-1]).all() or np.isinf(centres).any():
        return None
    deviation, edges = _fit_regular_edges(centres)
    if centres[0] > 0:
        log_deviation, log_edges = _fit_regular_edges(np.log(centres))
        if log_deviation < deviation:
            deviation, edges = log_deviation, np.exp(log_edges)
    return np.column_stack([edges[:-1], edges[1:]]) if deviation <= _SPACING_TOLERANCE else None


def _fit_regular_edges(centres: Floats) -> tuple[float, Floats]:
    """Return the largest deviation of `centres` from a regular grid, in bins, and its edges."""
    step = (centres[-1] - centres[0]) / (len(centres) - 1)
    edges = centres[0] + step * (np.arange(len(centres) + 1) - 0.5)
    edges[np.abs(edges) < FLOAT32_ROUNDING * step] = 0
    return float(np.abs(edges[1:] - step / 2 - centres).max() / step), edges


def find_enclosing_limits(edges: ArrayLike, x: Floats, blocks: Indices | None = None) -> Floats:
    """Return the (lower, upper) of the bin of `edges` that contains each value of `x`.

    If `blocks` is given, consecutive elements of one block must lie in different bins.
    """
    limits = parse_edges(edges)
    indices = np.searchsorted(limits[:, 1], x).clip(0, len(limits) - 1)
    is_invalid = (x < limits[indices, 0]) | (x > limits[indices, 1])
    if blocks is not None:
        is_invalid[1:] |= (np.diff(indices) == 0) & (np.diff(blocks) == 0)
    if is_invalid.any():
        raise ValueError(
            f"x = {x[is_invalid][0]:g} lies outside its edges, or in the same bin as another x. "
            f"The edges run from {limits[0, 0]:g} to {limits[-1, 1]:g}; give those of the "
            "measurement, in its unit."
        )
    enclosing: Floats = limits[indices]
    return enclosing
