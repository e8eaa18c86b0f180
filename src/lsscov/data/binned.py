"""`BinnedData`, which gives `select`, `cut` and `rebin`; and `Measurement`, its simplest case."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from .._typing import AnyArray, Floats, Indices
from .._utils.notebook import format_html
from .._utils.validation import as_finite_array, as_real_array, normalize_indices
from .alignment import align_bins
from .bins import Bins, is_same_axis, resolve_bins
from .edges import FLOAT32_ROUNDING
from .rebinning import Rebinning, Weight, plan_rebinning

type Interval = tuple[float | None, float | None]
type BlockCuts = Mapping[Any, Interval]

# Blocks whose ranges of x are further apart than this factor have different coordinates.
_DISJOINT_RATIO = 3


class HasBins:
    """Shortcuts to the attributes of `bins`."""

    bins: Bins

    @property
    def n_bins(self) -> int:
        """The length of the data vector."""
        return len(self.bins)

    @property
    def x(self) -> Floats | None:
        """The coordinates of every bin, block after block; None if unknown."""
        return self.bins.x

    @property
    def edges(self) -> Floats | None:
        """The n + 1 edges that all blocks share; otherwise (lower, upper) for each bin, or None."""
        return self.bins.edges

    @property
    def unit(self) -> str | None:
        """The unit of x, if it is known and all blocks share it."""
        return self.bins.unit

    @property
    def labels(self) -> AnyArray | None:
        """The name of every bin's block, shape (n_bins,); None if unknown."""
        return self.bins.labels


class BinnedData(HasBins, ABC):
    """Values on bins. Every method returns a new object."""

    @abstractmethod
    def _take(self, indices: Indices, bins: Bins) -> Self:
        """Return the elements at `indices`, which `bins` describe."""

    @abstractmethod
    def _apply_rebinning(self, rebinning: Rebinning) -> Self:
        """Return the weighted averages that `rebinning` defines."""

    def select(self, indices: ArrayLike | slice) -> Self:
        """Keep some bins, by position.

        Parameters
        ----------
        indices : array_like of int, array_like of bool or slice
            The bins to keep, in the order of the result; or a mask of shape (n_bins,).

        Returns
        -------
        Self
        """
        kept = normalize_indices(indices, self.n_bins)
        return self._take(kept, self.bins.take(kept))

    def cut(self, lo: float | BlockCuts | None = None, hi: float | None = None) -> Self:
        """Keep the bins whose coordinates all lie in [lo, hi].

        Parameters
        ----------
        lo : float, dict or None
            The lower limit, in the unit of x, or None for no limit. A single range is an error if
            the blocks have different coordinates, as P(k) and xi(s) do. A dict gives (lo, hi) for
            each block, by its number or its label, as in ``{"P0": (0.02, 0.2)}``. The first or
            last parts of a label such as "pre:P0" select every block that has them. Blocks that
            are not named are kept whole.
        hi : float or None
            The upper limit.

        Returns
        -------
        Self
        """
        return self.select(find_cut_indices(self.bins, lo, hi))

    def rebin(self, n: int, *, weight: Weight, offset: int = 0) -> Self:
        """Average each `n` adjacent bins of every block.

        Parameters
        ----------
        n : int
            The number of bins to merge. A remainder at the end of a block is dropped.
        weight : {"x^2", "x", "uniform"}, callable or array_like
            "x^2" (for s and k) and "x" (for theta) are integrated over each bin. A callable takes
            x. An array, such as mode counts, has a value for every bin, or for those of one block.
        offset : int
            The number of bins to skip at the start of each block.

        Returns
        -------
        Self
        """
        return self._apply_rebinning(plan_rebinning(self.bins, n, weight, offset))

    def with_bins(self, bins: Bins) -> Self:
        """Return the same values with another description, for example to attach x.

        Parameters
        ----------
        bins : Bins
            A description of the same length.

        Returns
        -------
        Self
        """
        if len(bins) != self.n_bins:
            raise ValueError(f"bins describes {len(bins)} bins, but the data have {self.n_bins}.")
        return self._take(np.arange(self.n_bins), bins)


def find_cut_indices(
    bins: Bins, lo: float | BlockCuts | None = None, hi: float | None = None
) -> Indices:
    """Return the indices that `BinnedData.cut` keeps."""
    if not isinstance(lo, Mapping):
        if lo is not None or hi is not None:
            _check_same_coordinate(bins, bins.split_blocks())
        return np.flatnonzero(_test_interval(_get_cut_coordinates(bins), (lo, hi), "bin"))
    if hi is not None:
        raise ValueError(f"hi is {hi!r}, but a dict of cuts gives both limits of each block.")
    is_kept = np.ones(len(bins), dtype=bool)
    for key, interval in lo.items():
        blocks = find_blocks(bins, key)
        _check_same_coordinate(bins, blocks)
        indices = np.concatenate(blocks)
        is_kept[indices] &= _test_interval(
            _get_cut_coordinates(bins)[indices], interval, f"bin of {key!r}"
        )
    return np.flatnonzero(is_kept)


def find_blocks(bins: Bins, key: str | int) -> list[Indices]:
    """Return the indices of each block that `key` names: a number, a label, or part of one."""
    blocks = bins.split_blocks()
    labels = [] if bins.labels is None else [str(bins.labels[block[0]]) for block in blocks]
    if isinstance(key, str):
        matches = [block for block, label in zip(blocks, labels, strict=False) if label == key] or [
            block
            for block, label in zip(blocks, labels, strict=False)
            if _is_part_of_label(key.casefold(), label.casefold())
        ]
    else:
        matches = [block for number, block in enumerate(blocks) if number == key]
    if not matches:
        raise ValueError(
            f"there is no block {key!r}. Give a number from 0 to {len(blocks) - 1}"
            + (f", or a label from {labels[:60]}." if labels else "; the blocks have no labels.")
        )
    return matches


def _is_part_of_label(key: str, label: str) -> bool:
    """Test whether `key` is the first or last parts of `label`, ignoring a suffix such as (k)."""
    return any(
        f"{text}:".startswith(f"{key}:") or f":{text}".endswith(f":{key}")
        for text in (label, label.partition("(")[0])
    )


def _get_cut_coordinates(bins: Bins) -> Floats:
    """Return the coordinates that a cut applies to: all of "k1,k2,k3", but only s of "s,mu"."""
    if bins.axes is None or bins.coordinates.shape[1] == 1:
        return bins.coordinates
    scales = bins.coordinates.copy()
    for axis in set(bins.axes.tolist()):
        stems = [name.rstrip("0123456789_") for name in axis.split(",")]
        others = [column for column, stem in enumerate(stems) if stem != stems[0]]
        scales[np.ix_(bins.axes == axis, others)] = np.nan
    return scales


def _test_interval(coordinates: Floats, interval: Any, subject: str) -> AnyArray:
    """Return whether all the coordinates of each element lie in `interval`."""
    is_unknown = np.isnan(coordinates)
    if is_unknown.all():
        raise ValueError(
            "these bins have no x, so they cannot be cut by it. Give x= or edges= (x_column= for "
            "files), or select them by index."
        )
    if np.array(interval, dtype=object).shape != (2,):
        raise ValueError(f"a cut takes two numbers, as in cut(30, 150), not {interval!r}.")
    lo, hi = (
        default if limit is None else as_real_array(limit, "a cut")
        for limit, default in zip(interval, (-np.inf, np.inf), strict=True)
    )
    if np.ndim(lo) or np.ndim(hi):
        raise ValueError(f"a cut takes two numbers, as in cut(30, 150), not {interval!r}.")
    tolerance = FLOAT32_ROUNDING * np.abs(coordinates)
    is_inside = (coordinates + tolerance >= lo) & (coordinates - tolerance <= hi)
    is_kept: AnyArray = (is_inside | is_unknown).all(axis=1) & is_inside.any(axis=1)
    if not is_kept.any():
        raise ValueError(
            f"no {subject} lies between {lo:g} and {hi:g}: x runs from {np.nanmin(coordinates):g} "
            f"to {np.nanmax(coordinates):g}. Widen the cut, or check its unit."
        )
    return is_kept


def _check_same_coordinate(bins: Bins, blocks: list[Indices]) -> None:
    """Raise if one range cannot apply to all `blocks`, because their coordinates differ."""
    if len(blocks) < 2:
        return
    extents = {}  # one block for each distinct (axis, unit, lowest x, highest x)
    for indices in blocks:
        x = bins.coordinates[indices][np.isfinite(bins.coordinates[indices])]
        texts = ("" if array is None else array[indices[0]] for array in (bins.axes, bins.units))
        # Fewer than three values say too little of a block's range.
        extent = (x.min(), x.max()) if x.size > 2 else (0.0, np.inf) if x.size else None
        extents[(*texts, extent)] = indices[0]
    for first, second in itertools.combinations(extents, 2):
        if _are_different_coordinates(first, second):
            examples = (bins.format_element(extents[key]) or "no x" for key in (first, second))
            raise ValueError(
                "one range cannot cut blocks that have different coordinates, such as those that "
                f"start with {' and '.join(examples)}. Give a dict with (lo, hi) for each block, "
                "by its label or its number from 0."
            )


def _are_different_coordinates(first: tuple[Any, ...], second: tuple[Any, ...]) -> bool:
    if (first[2] is None) != (second[2] is None):
        return True
    stated = [(a, b) for a, b in zip(first[:2], second[:2], strict=True) if a and b]
    if stated or first[2] is None:
        return not all(itertools.starmap(is_same_axis, stated))
    lower, higher = sorted([first[2], second[2]])
    return bool(0 < _DISJOINT_RATIO * lower[1] < higher[0])


@dataclass(frozen=True, eq=False)
class Measurement(BinnedData):
    """A data vector with its bins, as `read_data` returns it. NumPy converts it to its values.

    Parameters
    ----------
    name : str
        The file that it was read from, for messages.
    values : ndarray, shape (n_bins,)
        The measurement, block after block. An empty bin holds NaN.
    mean_x : ndarray, shape (n_bins,), or None
        The mean separation or wavenumber in each bin, in the unit of x, if the file has it.
    bins : Bins
        The description of each element.
    """

    name: str
    values: Floats
    mean_x: Floats | None
    bins: Bins

    def __post_init__(self) -> None:
        values = np.asarray(as_real_array(self.values, "values"), dtype=np.float64)
        if values.ndim != 1:
            raise ValueError(f"values must be 1-dimensional, but its shape is {values.shape}.")
        object.__setattr__(self, "values", values)
        object.__setattr__(self, "bins", resolve_bins(self.bins, None, None, len(values)))

    def _take(self, indices: Indices, bins: Bins) -> Self:
        mean_x = None if self.mean_x is None else self.mean_x[indices]
        return type(self)(self.name, self.values[indices], mean_x, bins)

    def _apply_rebinning(self, rebinning: Rebinning) -> Self:
        return type(self)(self.name, rebinning.apply(self.values), None, rebinning.bins)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> AnyArray:
        return np.array(self.values, dtype=dtype, copy=copy)

    def _repr_html_(self) -> str:
        elements = {"block": self.labels, "x": self.x, "value": self.values}
        return format_html(
            "Measurement", {"name": self.name, "unit of x": self.unit}, bins=elements
        )


def align_vector(vector: ArrayLike, reference: Bins, names: tuple[str, str]) -> Floats:
    """Return the finite values of `vector` in the order of `reference`.

    A `Measurement` is aligned by its bins. A bare array has none, so only its length is checked.
    """
    values = as_finite_array(vector, names[0])
    if isinstance(vector, Measurement):
        return values[align_bins(vector.bins, reference, (vector.name, names[1]))]
    if values.shape != (len(reference),):
        raise ValueError(
            f"{names[0]} has shape {values.shape}, but {names[1]} has {len(reference)} bins. "
            "Give one vector, with the same cuts and the blocks one after another."
        )
    return values
