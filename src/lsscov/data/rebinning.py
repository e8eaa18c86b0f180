"""Weighted averages of adjacent bins."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from .._typing import Floats, Indices
from .._utils.validation import as_finite_array, validate_integer
from ..exceptions import TooFewBinsError
from .bins import Bins

type Weight = Literal["x^2", "x", "uniform"] | ArrayLike | Callable[[Floats], ArrayLike]

_POWERS = {"x^2": 2, "x**2": 2, "x": 1, "uniform": 0}


@dataclass(frozen=True, eq=False)
class Rebinning:
    """New bin j is the sum over i of weights[j, i] times old bin members[j, i]."""

    members: Indices
    weights: Floats
    bins: Bins

    def apply(self, values: Floats) -> Floats:
        """Rebin `values` along their last axis."""
        # An empty bin often holds NaN, which must not propagate if its weight is zero.
        substitutes = np.take_along_axis(self.members, self.weights.argmax(axis=1)[:, None], 1)
        members = np.where(self.weights > 0, self.members, substitutes)
        merged: Floats = np.einsum("...ji,ji->...j", values.take(members, axis=-1), self.weights)
        return merged


def plan_rebinning(bins: Bins, n: int, weight: Weight, offset: int) -> Rebinning:
    """Group each `n` adjacent bins of every block, after skipping the first `offset`."""
    n, offset = validate_integer(n, "n"), validate_integer(offset, "offset", 0)
    if bins.coordinates.shape[1] > 1:
        raise ValueError(
            f"these bins have {bins.coordinates.shape[1]} coordinates, and only bins along one "
            "can be merged. Rebin before joining, or apply a matrix with transform."
        )
    groups = []
    for block in bins.split_blocks():
        for run in np.split(block, np.flatnonzero(np.diff(bins.runs[block])) + 1):
            group_count = (len(run) - offset) // n
            if group_count < 1:
                raise TooFewBinsError(
                    f"cannot merge {n} bins after an offset of {offset}: a block has only "
                    f"{len(run)} adjacent bins. Merge fewer."
                )
            groups.append(run[offset : offset + group_count * n].reshape(group_count, n))
    members = np.concatenate(groups)
    weights = _compute_weights(bins, weight)[members]
    totals = weights.sum(axis=1, keepdims=True)
    if (weights < 0).any() or not (totals > 0).all():
        raise ValueError(
            f"weight must not be negative, nor zero throughout a merged bin; its minimum is "
            f"{weights.min():g}. Cut empty bins first."
        )
    return Rebinning(members, weights / totals, _merge_bins(bins, members))


def _compute_weights(bins: Bins, weight: Weight) -> Floats:
    if isinstance(weight, str):
        if weight not in _POWERS:
            raise ValueError(
                f"weight is {weight!r}; use 'x^2' (for s and k), 'x' (for theta), 'uniform', "
                "or an array such as the mode counts."
            )
        integrals: Floats = np.diff(bins.bounds[:, 0] ** (_POWERS[weight] + 1), axis=1).ravel()
        if _POWERS[weight] and np.isnan(integrals).any():
            raise ValueError(
                f"weight={weight!r} is integrated over each bin, and these bins' edges are not "
                "known. Give edges=, or an array of weights."
            )
        return np.nan_to_num(integrals, nan=1.0)
    if callable(weight):
        if bins.x is None:
            raise ValueError("weight is a function of x, but these bins have no x. Give x=.")
        weight = weight(bins.x)
    values = as_finite_array(weight, "weight", 1)
    block_size = np.count_nonzero(bins.blocks == bins.blocks[0])
    if len(values) not in (len(bins), block_size) or len(bins) % len(values):
        raise ValueError(
            f"weight has {len(values)} values; give one for each of the {len(bins)} bins, or for "
            f"the {block_size} of one block."
        )
    return np.tile(values, len(bins) // len(values))


def _merge_bins(bins: Bins, members: Indices) -> Bins:
    """Keep geometric centres for bins that had them, and arithmetic centres for the others."""
    centres = bins.coordinates[members, 0]
    lower, upper = bins.bounds[members, 0, 0], bins.bounds[members, 0, 1]
    if (np.abs(lower[:, 1:] - upper[:, :-1]) > 1e-6 * np.abs(upper[:, :-1])).any():
        raise ValueError("bins with gaps between them cannot be merged. Rebin before selecting.")
    x, blocks = (lower[:, 0] + upper[:, -1]) / 2, bins.blocks[members[:, 0]]
    geometric_error = np.abs(centres - np.sqrt(np.abs(lower * upper))) + np.where(
        lower > 0, 0, np.inf
    )
    excess = (geometric_error - np.abs(centres - (lower + upper) / 2)).sum(axis=1)
    is_geometric = np.bincount(blocks, excess)[blocks] < 0
    x[is_geometric] = np.sqrt(lower[is_geometric, 0] * upper[is_geometric, -1])
    return bins.take(members[:, 0]).replace(
        coordinates=np.where(np.isnan(x), centres.mean(axis=1), x)[:, None],
        bounds=np.column_stack([lower[:, 0], upper[:, -1]])[:, None],
        runs=bins.runs[members[:, 0]],
    )
