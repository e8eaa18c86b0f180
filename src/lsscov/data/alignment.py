"""Matching the elements of two data vectors by block label and coordinate."""

import itertools
import re
from typing import NamedTuple

import numpy as np

from .._typing import AnyArray, Floats, Indices
from .._utils.validation import find_first_true
from ..exceptions import AlignmentError
from .bins import W_LABEL, Bins, is_same_axis
from .edges import RADIANS

# Grids printed to seven digits agree to this; a mean separation that varies by mock does not.
GRID_TOLERANCE = 1e-6

# Tolerances, as fractions of a bin: of edges, and of coordinates whose edges are unknown.
_EDGE_TOLERANCE = 0.02
_COORDINATE_TOLERANCE = 0.2
# Edges inferred from mean coordinates are shifted by up to this times (width / x) of a bin.
_MEAN_SHIFT = 0.3

_REMEDY = "Choose the same columns, and cut and rebin both in the same way."
_POSITIONAL_LABEL = re.compile(r"(column \d+|block \d+|value|)")
_MULTIPOLE_LABEL = re.compile(r"(?:p|pk|xi|corr|power|ell|l)?[_ =]*(?:ell|l)?[_ =]*(\d)")
_MULTIPOLE_NAMES = {"mono": "0", "quad": "2", "hexa": "4"}
# Names for "the measurement", which identify no component of it.
_GENERIC_NAMES = {"p", "pk", "power", "xi", "corr", "w", "wtheta", "w_theta", "omega", "data", "y"}


class _BlockKey(NamedTuple):
    """A label such as "pre:P2" as (prefix, name), and the block's rank within its prefix."""

    prefix: str
    name: str
    rank: int


def align_bins(
    bins: Bins, reference: Bins, names: tuple[str, str], *, subset: bool = False
) -> Indices:
    """Return the index in `bins` of each element of `reference`, or raise `AlignmentError`.

    Blocks are paired by label, or in order if they have no distinct labels. Within a block, an
    element matches the bin that contains its coordinates; without coordinates, the order counts.
    `names` describe the two for the message. With `subset`, `bins` may have further elements.
    """
    is_bare = bins.labels is None and len(bins) == len(reference) and bins.x is None
    if bins is reference or is_bare:
        return np.arange(len(bins))
    if len(bins) < len(reference) or (len(bins) > len(reference) and not subset):
        raise AlignmentError(
            f"there are {len(bins)} bins in {names[0]} and {len(reference)} in {names[1]}: "
            f"{bins!r} and {reference!r}. {_REMEDY}"
        )
    indices = np.full(len(reference), -1)
    pairs = _pair_blocks(bins, reference, names)
    for candidates, targets in pairs:
        matches = match_coordinates(bins.take(candidates), reference.take(targets))
        # Mean coordinates that skip bins belong to wider bins than these.
        has_gaps = len(matches) > 2 and np.diff(np.sort(matches)).min() > 1
        if has_gaps and np.isnan(reference.bounds[targets, 0]).all():
            matches[:] = -1
        indices[targets] = np.where(matches < 0, -1, candidates[matches])
    if (indices < 0).any():
        (index,) = find_first_true(indices < 0)
        candidates, targets = next(pair for pair in pairs if index in pair[1])
        counterpart = candidates[min(np.flatnonzero(targets == index)[0], len(candidates) - 1)]
        raise AlignmentError(
            f"bin {index} of {names[1]} ({_format_bin(reference, index)}) matches no bin of "
            f"{names[0]}, which has {_format_bin(bins, counterpart)} there. {_REMEDY}"
        )
    return indices


def check_same_bins(bins: Bins, reference: Bins, names: tuple[str, str]) -> None:
    """Raise unless the bins are identical and in the same order, as sums over mocks require."""
    if bins is reference:
        return
    differs = align_bins(bins, reference, names) != np.arange(len(bins))
    if bins.labels is not None and reference.labels is not None:
        differs |= np.strings.lower(bins.labels) != np.strings.lower(reference.labels)
    if differs.any():
        (index,) = find_first_true(differs)
        raise AlignmentError(
            f"bin {index} is {bins.format_element(index)} in {names[0]}, but "
            f"{reference.format_element(index)} in {names[1]}. {_REMEDY}"
        )


def check_grid(
    x: Floats, first_x: Floats, name: str, first_name: str, tolerance: float = GRID_TOLERANCE
) -> None:
    """Raise if a mock's `x` differs from the first mock's by more than the relative `tolerance`."""
    if np.array_equal(x, first_x):
        return
    is_close = np.isclose(x, first_x, rtol=tolerance, atol=0, equal_nan=True)
    if not is_close.all():
        (row,) = find_first_true(~is_close)
        raise AlignmentError(
            f"{name} has x = {x[row]:.9g} in row {row}, where {first_name} has "
            f"{first_x[row]:.9g}. Mocks must share one grid: remove it, or choose another "
            "x_column. Pass x_column=None if no column holds a common grid, or stacked=True if "
            "each row is a mock."
        )


def match_coordinates(candidates: Bins, targets: Bins) -> Indices:
    """Return the index in `candidates` of each of `targets`, or -1, ignoring their labels."""
    positions = np.arange(len(targets))
    unmatched = np.full(len(targets), -1)
    if candidates.x is None or targets.x is None:
        return positions if len(candidates) == len(targets) else unmatched
    axes = [set(bins.axes) - {""} for bins in (candidates, targets) if bins.axes is not None]
    if len(axes) == 2 and not any(itertools.starmap(is_same_axis, itertools.product(*axes))):
        return unmatched
    width = min(candidates.coordinates.shape[1], targets.coordinates.shape[1])
    if not all(np.isnan(bins.coordinates[:, width:]).all() for bins in (candidates, targets)):
        return unmatched
    results = []
    for scale in _list_unit_scales(candidates.unit, targets.unit):
        x, bounds = scale * candidates.coordinates[:, :width], scale * candidates.bounds[:, :width]
        target = targets.coordinates[:, :width], targets.bounds[:, :width]
        spacing = _compute_spacing(target[0] if len(targets) > 1 else x)
        if len(x) == len(targets) and _test_match(x, bounds, *target, spacing[positions]).all():
            return positions
        matches = unmatched.copy()
        for index in positions.tolist():
            one_target = (array[index] for array in (*target, spacing))
            if (found := np.flatnonzero(_test_match(x, bounds, *one_target))).size == 1:
                matches[index] = found[0]
        # Several targets in one bin mean that the bins are wider than theirs.
        matches[np.bincount(matches + 1)[matches + 1] > 1] = -1
        if (matches >= 0).all():
            return matches
        results.append(matches)
    return results[0]


def _list_unit_scales(unit: str | None, target_unit: str | None) -> list[float]:
    """List the factors from `unit` to `target_unit`; an unknown unit may be any unit of angle."""
    if unit in RADIANS and target_unit in RADIANS:
        return [RADIANS[str(unit)] / RADIANS[str(target_unit)]]
    if unit is None and target_unit in RADIANS:
        return [1.0, *(radians / RADIANS[str(target_unit)] for radians in RADIANS.values())]
    if target_unit is None and unit in RADIANS:
        return [1.0, *(RADIANS[str(unit)] / radians for radians in RADIANS.values())]
    return [1.0]


def _compute_spacing(coordinates: Floats) -> Floats:
    """Return the distance from each coordinate to the nearest distinct one in its column."""
    spacing = np.empty_like(coordinates)
    for column, x in enumerate(coordinates.T):
        values, inverse = np.unique(x, return_inverse=True)
        gaps = np.diff(values, prepend=np.nan, append=np.nan)
        spacing[:, column] = np.fmin(gaps[:-1], gaps[1:])[inverse]
    return np.where(np.isnan(spacing), 0.1 * np.abs(coordinates), spacing)


def _test_match(
    x: Floats, bounds: Floats, target_x: Floats, target_bounds: Floats, spacing: Floats
) -> AnyArray:
    """Test, with broadcasting, whether elements agree in every coordinate."""
    has_bounds, target_has_bounds = ~np.isnan(bounds[..., 0]), ~np.isnan(target_bounds[..., 0])
    widths = target_bounds[..., 1] - target_bounds[..., 0]
    magnitudes = np.maximum(np.abs(target_bounds).mean(axis=-1), widths / 2)
    tolerance = widths * (_EDGE_TOLERANCE + _MEAN_SHIFT * np.minimum(widths / magnitudes, 1))
    agrees = np.select(
        [has_bounds & target_has_bounds, has_bounds, target_has_bounds],
        [
            np.abs(bounds - target_bounds).max(axis=-1) <= tolerance,
            (bounds[..., 0] < target_x) & (target_x < bounds[..., 1]),
            (target_bounds[..., 0] < x) & (x < target_bounds[..., 1]),
        ],
        np.abs(x - target_x) <= _COORDINATE_TOLERANCE * spacing,
    )
    return np.asarray((agrees | (np.isnan(x) & np.isnan(target_x))).all(axis=-1))


def _pair_blocks(
    bins: Bins, reference: Bins, names: tuple[str, str]
) -> list[tuple[Indices, Indices]]:
    """Return the indices in `bins` and in `reference` of each pair of corresponding blocks."""
    blocks, reference_blocks = bins.split_blocks(), reference.split_blocks()
    keys, reference_keys = _build_keys(bins, blocks), _build_keys(reference, reference_blocks)
    whole = [(np.arange(len(bins)), np.arange(len(reference)))]
    if keys is None or reference_keys is None:
        if len(blocks) == len(reference_blocks) and bins.x is not None and reference.x is not None:
            return list(zip(blocks, reference_blocks, strict=True))
        return whole
    if len(keys) == len(reference_keys) == 1 and _are_compatible(keys[0], reference_keys[0]):
        return whole
    pairs = []
    for key, targets in zip(reference_keys, reference_blocks, strict=True):
        matches = [i for i, other in enumerate(keys) if other[:2] == key[:2]]
        if not matches or _POSITIONAL_LABEL.fullmatch(key.name):
            matches = [i for i, other in enumerate(keys) if _are_synonyms(other, key)]
        if len(matches) != 1:
            labels = [str(bins.labels[block[0]]) for block in blocks if bins.labels is not None]
            raise AlignmentError(
                f"bin {targets[0]} of {names[1]} is {reference.format_element(targets[0])}, but "
                f"the blocks of {names[0]} are {labels[:20]}. {_REMEDY} If only the names differ, "
                "pass the values as a plain array."
            )
        pairs.append((blocks[matches[0]], targets))
    if len({candidates[0] for candidates, _ in pairs}) < len(pairs):
        raise AlignmentError(
            f"several blocks of {names[1]} match one of {names[0]}: {reference!r} and {bins!r}. "
            f"{_REMEDY}"
        )
    return pairs


def _build_keys(bins: Bins, blocks: list[Indices]) -> list[_BlockKey] | None:
    """Parse each block's label; None if the labels do not identify the blocks."""
    if bins.labels is None:
        return None
    keys: list[_BlockKey] = []
    for block in blocks:
        prefix, _, name = str(bins.labels[block[0]]).casefold().rpartition(":")
        keys.append(_BlockKey(prefix, name, sum(key.prefix == prefix for key in keys)))
    is_positional = all(not key.prefix and _POSITIONAL_LABEL.fullmatch(key.name) for key in keys)
    return None if is_positional or len({key[:2] for key in keys}) < len(keys) else keys


def parse_multipole(name: str) -> str | None:
    """Return the order of the multipole that a lower-case label names, as a digit."""
    match = _MULTIPOLE_LABEL.fullmatch(name.partition("(")[0])
    return match[1] if match and not name.isdecimal() else _MULTIPOLE_NAMES.get(name[:4])


def _are_synonyms(first: _BlockKey, second: _BlockKey) -> bool:
    """Test whether two labels name one block, as xi2, corr2(s), ell2 and quadrupole do."""
    if first.prefix != second.prefix:  # "pre" and "pre:P0" are one part of a joint vector
        return ("", first.prefix) == second[:2] or ("", second.prefix) == first[:2]
    if _POSITIONAL_LABEL.fullmatch(first.name) or _POSITIONAL_LABEL.fullmatch(second.name):
        return first.rank == second.rank
    stems = {key.name.partition("(")[0] for key in (first, second)}
    multipoles = {parse_multipole(key.name) for key in (first, second)}
    return len(stems) == 1 or stems <= _GENERIC_NAMES or (len(multipoles) == 1 and any(multipoles))


def _are_compatible(first: _BlockKey, second: _BlockKey) -> bool:
    """Test whether the only blocks of two vectors can be the same quantity."""
    for key, other in [(first, second), (second, first)]:
        if not key.prefix and key.name.partition("(")[0] in _GENERIC_NAMES:
            return parse_multipole(other.name) in (None, "0")
    # Libraries number tracers differently, so only the labels of one statistic are comparable.
    statistics = {key.prefix.partition(":")[0] for key in (first, second)}
    return W_LABEL in statistics and len(statistics) == 2


def _format_bin(bins: Bins, index: int) -> str:
    lower, upper = bins.bounds[index, 0]
    extent = "" if np.isnan(lower) else f", from {lower:.5g} to {upper:.5g}"
    return f"{bins.format_element(index) or 'a block of another length'}{extent}"
