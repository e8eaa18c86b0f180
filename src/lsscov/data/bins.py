"""`Bins`: the block, coordinates, edges and unit of each element of a data vector."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from .._typing import AnyArray, Floats, Indices
from .._utils.validation import as_real_array
from .edges import (
    FLOAT32_ROUNDING,
    compute_centres,
    find_enclosing_limits,
    infer_limits,
    parse_edges,
)

# The rows of an analytic covariance of w are labelled w:a:b, for redshift bins a and b.
W_LABEL = "w"

_ARRAYS = ("coordinates", "bounds", "blocks", "runs", "labels", "units", "axes")
# A step in ln x above this, and 5 times the adjacent steps, separates blocks such as P and xi.
_BLOCK_LOG_STEP = 2.3


class Bins:
    """The description of a data vector, element by element.

    A block is a group of elements that hold one quantity, such as a multipole or a pair of
    redshift bins. A description of one block is repeated for every block.

    Parameters
    ----------
    x : array_like, shape (n,) or (n, n_coordinates), optional
        The coordinate of each element, or several, such as k1, k2 and k3 of a bispectrum. By
        default, the centres of `edges`. A new block starts where a single coordinate restarts.
    edges : array_like, shape (n + 1,) or (n, 2), optional
        The bin edges, in the unit of `x`. By default they are inferred from three or more centres
        that are evenly spaced in x or ln x.
    labels : sequence of str, optional
        The name of each block, or of each element's block.
    unit : str, optional
        The unit of `x`. Angles are "rad", "deg", "arcmin" or "arcsec".
    axis : str, optional
        The name of the coordinate, such as "k", "s", "theta" or "ell"; or of several, as in
        "k1,k2,k3". A cut applies to those that differ from the first name only in their digits.
    n_bins : int, optional
        The length of the vector, if it is a multiple of the length that is described.
    blocks : array_like of int, shape (n_bins,), optional
        The block number of each element, in place of that which `labels` or `x` imply.

    Attributes
    ----------
    coordinates : ndarray, shape (n_bins, n_coordinates)
        NaN where an element has fewer coordinates, or none.
    bounds : ndarray, shape (n_bins, n_coordinates, 2)
        The lower and upper edge of each coordinate; NaN where they are unknown.
    blocks, runs : ndarray of int, shape (n_bins,)
        The number of each element's block, and of its run of adjacent bins within that block.
    labels, units, axes : ndarray of str, shape (n_bins,), or None
        An empty string marks a value that is unknown.
    """

    coordinates: Floats
    bounds: Floats
    blocks: Indices
    runs: Indices
    labels: AnyArray | None
    units: AnyArray | None
    axes: AnyArray | None

    def __init__(
        self,
        x: ArrayLike | None = None,
        *,
        edges: ArrayLike | None = None,
        labels: Sequence[str] | AnyArray | None = None,
        unit: str | AnyArray | None = None,
        axis: str | AnyArray | None = None,
        n_bins: int | None = None,
        blocks: ArrayLike | None = None,
    ) -> None:
        limits = None if edges is None else parse_edges(edges)
        names = None if labels is None else np.array(labels, dtype=str, ndmin=1)
        if n_bins is None and blocks is not None:
            n_bins = np.size(blocks)
        coordinates = _parse_coordinates(x, limits, n_bins or (0 if names is None else len(names)))
        if n_bins is None:
            is_one_block = names is not None and len(names) != len(coordinates)
            is_one_block = is_one_block and not _detect_blocks(coordinates).any()
            n_bins = len(coordinates) * (np.size(names) if is_one_block else 1)  # type: ignore[arg-type]
        period = len(coordinates)
        if not period or n_bins % period:
            raise ValueError(
                f"{'edges' if x is None else 'x'} describes {period} bins, but the data have "
                f"{n_bins}. Describe all of them, or one of several equal blocks; and check that "
                "rows are mocks."
            )
        if blocks is not None:
            block_ids = np.array(blocks, dtype=np.intp)
        elif names is not None and len(names) == n_bins:
            block_ids = _number_by_first_occurrence(names)
        else:
            within = _detect_blocks(coordinates)
            block_ids = (within + (within[-1] + 1) * np.arange(n_bins // period)[:, None]).ravel()
        if names is not None and len(names) != n_bins:
            if len(names) != block_ids.max() + 1:
                raise ValueError(
                    f"labels has {len(names)} names; give one for each of the "
                    f"{block_ids.max() + 1} block(s), or for each of the {n_bins} bins."
                )
            names = names[block_ids]
        coordinates = np.tile(coordinates, (n_bins // period, 1))
        units, axes = (None if text is None else np.full(n_bins, text) for text in (unit, axis))
        self._assign(
            coordinates=coordinates, bounds=_find_bounds(coordinates, limits, block_ids),
            blocks=block_ids, runs=block_ids, labels=names, units=units, axes=axes,
        )  # fmt: skip

    def _assign(self, **arrays: AnyArray | None) -> None:
        for name, array in arrays.items():
            is_unknown = array is None or (array.dtype.kind == "U" and (array == "").all())
            if array is not None:
                array.flags.writeable = False
            setattr(self, name, None if is_unknown else array)

    def replace(self, **arrays: AnyArray | None) -> Self:
        """Return a copy in which some attributes are replaced.

        Parameters
        ----------
        **arrays : ndarray or None
            New values of the attributes, with one row for each bin. They become read-only.

        Returns
        -------
        Bins
        """
        result = copy.copy(self)
        Bins._assign(result, **arrays)
        return result

    def take(self, indices: Indices) -> Self:
        """Return the bins at `indices`.

        Parameters
        ----------
        indices : ndarray of int, shape (n,)
            Positions in this vector, in the order of the result.

        Returns
        -------
        Bins
        """
        known = (name for name in _ARRAYS if getattr(self, name) is not None)
        arrays = {name: getattr(self, name)[indices] for name in known}
        is_break = np.diff(arrays["runs"]) != 0
        # Known edges show a gap themselves.
        is_break |= (np.diff(indices) != 1) & np.isnan(arrays["bounds"][1:, 0, 0])
        if np.isnan(arrays["bounds"]).any():
            arrays["runs"] = np.append(0, np.cumsum(is_break))
        return self.replace(**arrays)

    @property
    def x(self) -> Floats | None:
        """The coordinates, shape (n_bins,) or (n_bins, n_coordinates); None if unknown."""
        if np.isnan(self.coordinates).all():
            return None
        return self.coordinates[:, 0] if self.coordinates.shape[1] == 1 else self.coordinates

    @property
    def limits(self) -> Floats | None:
        """(lower, upper) of each bin, shape (n_bins, 2), if all are known along one coordinate."""
        if self.bounds.shape[1] > 1 or np.isnan(self.bounds).any():
            return None
        return self.bounds[:, 0]

    @property
    def edges(self) -> Floats | None:
        """The n + 1 edges that all blocks share; otherwise (lower, upper) for each bin."""
        if (limits := self.limits) is None:
            return None
        first = limits[self.blocks == self.blocks[0]]
        tiled = np.tile(first, (len(limits) // len(first), 1))
        is_shared = tiled.shape == limits.shape and np.allclose(tiled, limits, FLOAT32_ROUNDING, 0)
        if is_shared and np.allclose(first[1:, 0], first[:-1, 1], FLOAT32_ROUNDING, 0):
            return np.append(first[:, 0], first[-1, 1])
        return limits.copy()

    @property
    def unit(self) -> str | None:
        """The unit of x, if all blocks have the same one."""
        if self.units is None or (self.units != self.units[0]).any():
            return None
        return str(self.units[0])

    def split_blocks(self) -> list[Indices]:
        """Return the indices of each block's elements.

        Returns
        -------
        list of ndarray of int
            One array for each block, in order of first occurrence.
        """
        return _group_indices(self.blocks)

    def format_element(self, index: int) -> str:
        """Describe an element for a message, as in "P2 at x = 0.105".

        Parameters
        ----------
        index : int
            The position of the element.

        Returns
        -------
        str
            Empty if neither its label nor its coordinates are known.
        """
        values = [f"{value:.7g}" for value in self.coordinates[index] if not np.isnan(value)]
        unit = "" if self.units is None else self.units[index]
        parts = ["" if self.labels is None else str(self.labels[index])]
        parts.append(f"x = {', '.join(values)} {unit}".strip() if values else "")
        return " at ".join(filter(None, parts))

    def __len__(self) -> int:
        return len(self.blocks)

    def __repr__(self) -> str:
        descriptions = []
        for indices in self.split_blocks()[:8]:
            label = "" if self.labels is None else f"{self.labels[indices[0]]}: "
            x = self.coordinates[indices][np.isfinite(self.coordinates[indices])]
            extent = f" from x = {x.min():g} to {x.max():g}" if x.size else ""
            descriptions.append(f"{label}{len(indices)} bins{extent}")
        return f"Bins({'; '.join(descriptions)}{'; ...' if self.blocks.max() > 7 else ''})"


def resolve_bins(
    bins: Bins | None, x: ArrayLike | None, edges: ArrayLike | None, n_bins: int
) -> Bins:
    """Return the bins that a caller's `bins=`, or `x=` and `edges=`, describe."""
    if bins is None:
        return Bins(x, edges=edges, n_bins=n_bins)
    if not isinstance(bins, Bins) or x is not None or edges is not None:
        raise ValueError(
            f"bins is a {type(bins).__name__}; give either a lsscov.Bins, or x= and edges=."
        )
    if len(bins) != n_bins:
        raise ValueError(f"bins describes {len(bins)} bins, but the data have {n_bins}.")
    return bins


def is_same_axis(first: str, second: str) -> bool:
    """Test whether two names can be one coordinate. Files call any separation or angle "r"."""
    return first == second or {first, second} in ({"r", "s"}, {"r", "rp"}, {"r", "theta"})


def concatenate_bins(parts: Sequence[Bins]) -> Bins:
    """Return the bins of several vectors, one after another, with their blocks kept distinct."""
    width = max(part.coordinates.shape[1] for part in parts)
    arrays: dict[str, list[AnyArray]] = {name: [] for name in _ARRAYS}
    for part in parts:
        for name, collected in arrays.items():
            array = getattr(part, name)
            if name in ("blocks", "runs"):
                array = array + (collected[-1].max() + 1 if collected else 0)
            elif name in ("coordinates", "bounds"):
                padding = [(0, 0), (0, width - array.shape[1]), (0, 0)][: array.ndim]
                array = np.pad(array, padding, constant_values=np.nan)
            collected.append(np.full(len(part), "") if array is None else array)
    return parts[0].replace(**{name: np.concatenate(values) for name, values in arrays.items()})


def encode_bins(bins: Bins) -> dict[str, Any]:
    """Return the arrays that a stored file holds for `bins`; those that are unknown are None."""
    if bins.x is None and bins.labels is None and not bins.runs.any():
        return {}
    bounds = bins.bounds[:, 0] if bins.bounds.shape[1] == 1 else bins.bounds
    return {
        "x": bins.x,
        "limits": None if np.isnan(bounds).all() else bounds,
        "column": bins.blocks,
        "runs": None if np.array_equal(bins.runs, bins.blocks) else bins.runs,
        "labels": bins.labels,
        "unit": bins.unit or bins.units,
        "axes": bins.axes,
    }


def decode_bins(fields: Mapping[str, AnyArray], n_bins: int) -> Bins:
    """Return the bins of `n_bins` elements that `encode_bins` stored in `fields`."""
    unknown = Bins(n_bins=n_bins)
    if "column" not in fields:
        return unknown
    if len(fields["column"]) != n_bins:
        raise ValueError(f"its bins have {len(fields['column'])} elements, and not {n_bins}")
    coordinates = np.array(fields.get("x", unknown.coordinates), float).reshape(n_bins, -1)
    shape = (*coordinates.shape, 2)
    bounds = np.reshape(fields["limits"], shape) if "limits" in fields else np.full(shape, np.nan)
    texts = {
        attribute: np.full(n_bins, fields[key]) if key in fields else None
        for attribute, key in [("labels", "labels"), ("units", "unit"), ("axes", "axes")]
    }
    blocks, runs = fields["column"], fields.get("runs", fields["column"])
    return unknown.replace(
        coordinates=coordinates, bounds=bounds, blocks=blocks, runs=runs, **texts
    )


def _parse_coordinates(x: ArrayLike | None, limits: Floats | None, n_bins: int) -> Floats:
    if x is None:
        return np.full((n_bins, 1), np.nan) if limits is None else compute_centres(limits)[:, None]
    coordinates = np.array(as_real_array(x, "x"), dtype=np.float64)
    if coordinates.ndim not in (1, 2):
        raise ValueError(
            f"x must have shape (bins,) or (bins, coordinates), not {coordinates.shape}."
        )
    return coordinates[:, None] if coordinates.ndim == 1 else coordinates


def _detect_blocks(coordinates: Floats) -> Indices:
    """Number the blocks of a single coordinate, which start where it restarts or jumps."""
    if coordinates.shape[1] > 1 or len(coordinates) < 2 or np.isnan(coordinates).all():
        return np.zeros(len(coordinates), dtype=np.intp)
    x = coordinates[:, 0]
    steps = np.diff(x)
    is_decreasing = np.count_nonzero(steps < 0) > max(1, int(np.count_nonzero(steps > 0)))
    is_start = steps >= 0 if is_decreasing else steps <= 0
    if len(x) > 5 and (x > 0).all():
        log_steps = np.abs(np.diff(np.log(x)))
        adjacent = np.maximum(log_steps[:-2], log_steps[2:])
        is_start[1:-1] |= log_steps[1:-1] > np.maximum(_BLOCK_LOG_STEP, 5 * adjacent)
    return np.append(0, np.cumsum(is_start))


def _find_bounds(coordinates: Floats, limits: Floats | None, blocks: Indices) -> Floats:
    """Assign the stated `limits` to the elements, or else infer those of each block."""
    n_bins, width = coordinates.shape
    bounds = np.full((n_bins, width, 2), np.nan)
    if limits is None:
        if width == 1 and not np.isnan(coordinates).all():
            for indices in _group_indices(blocks):
                if (inferred := infer_limits(coordinates[indices, 0])) is not None:
                    bounds[indices, 0] = inferred
        return bounds
    if width == 1 and n_bins % len(limits) == 0:
        bounds[:, 0] = np.tile(limits, (n_bins // len(limits), 1))
        if not ((coordinates < bounds[..., 0]) | (coordinates > bounds[..., 1])).any():
            return bounds
    for column, x in enumerate(coordinates.T):
        bounds[:, column] = find_enclosing_limits(limits, x, blocks if width == 1 else None)
    bounds[np.isnan(coordinates)] = np.nan
    return bounds


def _number_by_first_occurrence(values: AnyArray) -> Indices:
    _, first, inverse = np.unique(values, return_index=True, return_inverse=True)
    numbers: Indices = np.argsort(np.argsort(first))[inverse]
    return numbers


def _group_indices(ids: Indices) -> list[Indices]:
    if (ids == ids[0]).all():
        return [np.arange(len(ids))]
    order = np.argsort(ids, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(ids[order])) + 1)
    return sorted(groups, key=lambda group: group[0])
