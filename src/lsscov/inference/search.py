"""Adaptive grid search: each grid is shrunk, expanded or refined until it resolves its peaks."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import numpy as np
from numpy.typing import NDArray

from .._typing import Floats, Indices
from ..models.protocol import Parameter
from .grid import (
    NEGLIGIBLE_CHI2,
    GridEvaluation,
    ModelTable,
    Posteriors,
    evaluate_likelihoods,
    tabulate_model,
)
from .least_squares import WhitenedLeastSquares

# Points along each axis, by the number of parameters; an axis with a Gaussian prior needs fewer.
_GRID_SIZES = {1: 161, 2: 61, 3: 25}
_GRID_SIZE_WITH_PRIOR = 15
_INITIAL_NODE_COUNTS = {1: 32, 2: 8, 3: 5}
_MAX_AXIS_SIZE, _MAX_POINTS, _MAX_VALUES = 6000, 1e6, 6.4e7
_MIN_PEAK_DELTA_CHI2 = 4.0
_MAX_DEPTH = 60
_SAMPLE_SIZE = 24
_MIN_RELATIVE_WIDTH = 1e-10
# The half-width, in grid steps, of the box that is searched around a secondary minimum.
_BOX_STEPS = 2
# Two results describe the same peak if their best fits differ by fewer standard deviations.
_SAME_PEAK_SIGMAS = 3.0
_PATH_FRACTIONS = np.array([0.0, 0.13, 0.31, 0.5, 0.74, 1.0])


@dataclass(frozen=True, eq=False)
class _Region:
    """A grid of `sizes` points over `box` for the data `rows`, interpolated from `node_counts`."""

    rows: Indices
    box: Floats
    sizes: list[int]
    node_counts: list[int]
    depth: int = 0

    @cached_property
    def axes(self) -> list[Floats]:
        return [np.linspace(lo, hi, n) for (lo, hi), n in zip(self.box, self.sizes, strict=True)]

    def refine_grid(self, n_values: int, axis_mask: list[bool] | None = None) -> Self | None:
        """Halve the step along the axes in `axis_mask`; return None if that exceeds the limits."""
        sizes_and_mask = zip(self.sizes, axis_mask or [True] * len(self.sizes), strict=True)
        sizes = [2 * size - 1 if selected else size for size, selected in sizes_and_mask]
        if max(sizes) > _MAX_AXIS_SIZE or math.prod(sizes) > min(
            _MAX_POINTS, _MAX_VALUES / n_values
        ):
            return None
        axis_sizes = zip(self.node_counts, self.sizes, sizes, strict=True)
        node_counts = [
            node_count if node_count < old_size else new_size
            for node_count, old_size, new_size in axis_sizes
        ]
        return replace(self, sizes=sizes, node_counts=node_counts)


def needs_profile(parameters: Sequence[Parameter]) -> bool:
    """Test whether results must come from the profile likelihood rather than the posterior.

    Marginalising over a nuisance parameter with a flat prior biases the other parameters by an
    amount that depends on its range and its parametrisation. The profile depends on neither.
    """
    return any(parameter.nuisance and parameter.prior is None for parameter in parameters)


def search_posteriors(problem: WhitenedLeastSquares, threads: int | None) -> Posteriors:
    """Compute best fits, means and covariances (eqs. 13 and 14), with the linear terms profiled.

    `interval` is the 68% interval, and includes the finite-mock factor; `covariance` does not.
    They and `mean` are NaN where a fit did not converge.
    """
    data, parameters = problem.reduce(problem.rows), problem.parameters
    prior_box = np.array([(parameter.low, parameter.high) for parameter in parameters], dtype=float)
    n_axes, factor = len(parameters), problem.factors.m1_exact
    sizes = [
        _GRID_SIZE_WITH_PRIOR if parameter.prior and n_axes > 1 else _GRID_SIZES[n_axes]
        for parameter in parameters
    ]
    node_counts = [
        max(parameter.nodes or 0, _INITIAL_NODE_COUNTS[n_axes]) for parameter in parameters
    ]
    delta_chi2 = factor if needs_profile(parameters) else 0.0
    search_region = partial(_search_region, problem, data, prior_box, delta_chi2, threads)
    root = _Region(np.arange(len(data)), prior_box, sizes, node_counts)
    result, chi2_at_limits, first_grid = search_region(root)
    if first_grid is not None:
        for box in _find_secondary_minima(problem, data[0], *first_grid):
            _merge_posteriors(result, search_region(replace(root, box=box))[0])
    result.no_peak = chi2_at_limits - result.chi2 < _MIN_PEAK_DELTA_CHI2
    for parameter, best in zip(parameters, result.best.T, strict=True):
        margin = _MIN_RELATIVE_WIDTH * (parameter.high - parameter.low)
        result.no_peak |= best > parameter.high - margin
        result.no_peak |= (best < parameter.low + margin) & (not parameter.nuisance)
    if not delta_chi2:
        errors = np.sqrt(factor * result.covariance.diagonal(0, 1, 2))
        result.interval = np.stack([result.mean - errors, result.mean + errors], axis=-1)
    for values in (result.mean, result.covariance, result.interval):
        values[~result.converged] = np.nan
    return result


def _search_region(
    problem: WhitenedLeastSquares,
    data: Floats,
    prior_box: Floats,
    delta_chi2: float,
    threads: int | None,
    root: _Region,
) -> tuple[Posteriors, Floats, tuple[list[Floats], Floats] | None]:
    """Follow the lowest minimum in `root` for each row of `data`, until a grid resolves it.

    Also return the minimum chi2 on the limits of the prior and, if further grids were needed, the
    axes and the chi2 surface of the first.
    """
    amplitude = math.sqrt(np.einsum("ij,ij", data, data) / len(data))
    result, first_grid, chi2_at_limits = None, None, np.full(len(data), np.inf)
    pending_regions = [root]
    while pending_regions:
        region = pending_regions.pop()
        rows, region_data = region.rows, data[region.rows]
        region, table = _tabulate_region(problem, region, region_data, prior_box, amplitude)
        node_counts, is_undersampled = table.required_node_counts, any(table.undersampled)
        is_accurate = node_counts == region.node_counts and not is_undersampled
        evaluation = evaluate_likelihoods(
            problem, region_data, table.templates, region.axes, prior_box, threads,
            delta_chi2 if is_accurate else 0.0,
        )  # fmt: skip
        chi2_at_limits[rows] = np.minimum(chi2_at_limits[rows], evaluation.chi2_at_limits)
        if region.depth < _MAX_DEPTH and not is_undersampled:
            pending_regions += [
                replace(subregion, depth=region.depth + 1)
                for subregion in _plan_subregions(
                    region, evaluation, node_counts, prior_box, data.shape[1]
                )
                if (np.diff(subregion.box) > _MIN_RELATIVE_WIDTH * np.diff(prior_box)).all()
            ]
        if result is None:
            result = evaluation.posteriors
            first_grid = (result.axes, result.surface) if pending_regions else None
        _store_evaluation(result, rows, evaluation, is_accurate)
    assert result is not None
    return result, chi2_at_limits, first_grid


def _tabulate_region(
    problem: WhitenedLeastSquares,
    region: _Region,
    data: Floats,
    prior_box: Floats,
    amplitude: float,
) -> tuple[_Region, ModelTable]:
    """Tabulate the model to full accuracy, or stop early if a smaller box contains the peaks."""
    shrink_tested = False
    while True:
        table = tabulate_model(problem, region.axes, region.node_counts, amplitude)
        if table.required_node_counts != region.node_counts:
            if not shrink_tested and not any(table.undersampled):
                if _can_shrink_box(problem, region, data, table.templates, prior_box):
                    return region, table
                shrink_tested = True
            region = replace(region, node_counts=table.required_node_counts)
        elif any(table.undersampled) and (
            refined := region.refine_grid(data.shape[1], table.undersampled)
        ):
            region = refined
        else:
            return region, table


def _can_shrink_box(
    problem: WhitenedLeastSquares,
    region: _Region,
    data: Floats,
    templates: Floats,
    prior_box: Floats,
) -> bool:
    """Test on a sample of `data` whether the peaks lie in under half of the box's volume."""
    if problem.scaled or len(prior_box) == 1:
        return False
    sample = data[:: 1 + len(data) // _SAMPLE_SIZE].copy()
    posteriors = evaluate_likelihoods(
        problem, sample, templates, region.axes, prior_box, 1
    ).posteriors
    box = _compute_bounding_box(_compute_peak_boxes(posteriors, region, prior_box))
    return bool(np.prod(np.diff(box) / np.diff(region.box)) < 0.5)


def _store_evaluation(
    result: Posteriors, rows: Indices, evaluation: GridEvaluation, is_accurate: bool
) -> None:
    result.converged[rows] = evaluation.posteriors.converged & evaluation.resolved & is_accurate
    for name in ("best", "mean", "covariance", "interval", "chi2"):
        getattr(result, name)[rows] = getattr(evaluation.posteriors, name)
    result.axes, result.surface = evaluation.posteriors.axes, evaluation.posteriors.surface


def _plan_subregions(
    region: _Region,
    evaluation: GridEvaluation,
    required_node_counts: list[int],
    prior_box: Floats,
    n_values: int,
) -> list[_Region]:
    """Return the regions to evaluate next, for the fits that have not converged on this grid."""
    if (
        required_node_counts == region.node_counts
        and (evaluation.resolved & evaluation.posteriors.converged).all()
    ):
        return []
    boxes, spans = (
        _compute_peak_boxes(evaluation.posteriors, region, prior_box),
        np.diff(region.box),
    )
    if required_node_counts != region.node_counts:
        box = _compute_bounding_box(boxes)
        is_smaller = np.prod(np.diff(box) / spans) < 0.5
        return [
            replace(
                region,
                box=box,
                node_counts=region.node_counts if is_smaller else required_node_counts,
            )
        ]

    def make_subregion(selected: NDArray[np.bool_] | Indices, box: Floats) -> _Region:
        return replace(region, rows=region.rows[selected], box=box)

    regions: list[_Region | None] = []
    if (truncated := evaluation.resolved & ~evaluation.posteriors.converged).any():
        expanded_box = (region.box + spans * [-0.5, 0.5]).clip(prior_box[:, :1], prior_box[:, 1:])
        regions.append(make_subregion(truncated, expanded_box).refine_grid(n_values))
    if len(unresolved := np.flatnonzero(~evaluation.resolved)):
        box = _compute_bounding_box(boxes[unresolved])
        if (np.diff(box) / spans).min() < 0.8:
            regions.append(make_subregion(unresolved, box))
        elif (np.median(np.diff(boxes[unresolved]), axis=0) / spans).min() < 0.4:
            split_axis = (
                np.ptp(evaluation.posteriors.mean[unresolved], axis=0) / spans.ravel()
            ).argmax()
            halves = np.array_split(
                unresolved[np.argsort(evaluation.posteriors.mean[unresolved, split_axis])], 2
            )
            regions += [make_subregion(half, _compute_bounding_box(boxes[half])) for half in halves]
        else:  # a strong correlation, or a narrow peak with wide tails
            regions.append(make_subregion(unresolved, box).refine_grid(n_values))
    return [subregion for subregion in regions if subregion is not None]


def _compute_peak_boxes(posteriors: Posteriors, region: _Region, prior_box: Floats) -> Floats:
    """Return a box around each peak, shaped (rows, parameters, 2)."""
    steps = np.diff(region.box).ravel() / (np.array(region.sizes) - 1)
    half_widths = 7 * np.maximum(np.sqrt(posteriors.covariance.diagonal(0, 1, 2)), 0.5 * steps)
    lower_bounds = np.minimum(posteriors.mean - half_widths, posteriors.best - 2 * steps)
    upper_bounds = np.maximum(posteriors.mean + half_widths, posteriors.best + 2 * steps)
    boxes: Floats = np.stack([lower_bounds, upper_bounds], axis=-1).clip(
        prior_box[:, :1], prior_box[:, 1:]
    )
    return boxes


def _compute_bounding_box(boxes: Floats) -> Floats:
    return np.column_stack([boxes[..., 0].min(axis=0), boxes[..., 1].max(axis=0)])


def _find_secondary_minima(
    problem: WhitenedLeastSquares, data: Floats, axes: list[Floats], surface: Floats
) -> list[Floats]:
    """Return a box, shaped (parameters, 2), around each local minimum that may rival the lowest.

    `surface` is the chi2 of the whitened vector `data` on the grid `axes`. Between grid points,
    chi2 can fall by about 1/8 of its second differences; a fall of their whole sum is allowed for.
    """
    padded = np.pad(surface, 1, mode="reflect")
    indices = np.argwhere(_mark_axial_minima(padded))
    offsets = np.array(list(itertools.product(range(3), repeat=len(axes))))
    neighbours = padded[*(indices[:, None] + offsets).transpose(2, 0, 1)]
    chi2 = surface[*indices.T]
    is_axial = np.abs(offsets - 1).sum(axis=1) == 1
    lower_bounds = chi2 - (neighbours[:, is_axial] - chi2[:, None]).sum(axis=1)
    minimum_index = indices[chi2.argmin()]
    is_candidate = (chi2 <= neighbours.min(axis=1)) & (lower_bounds < chi2.min() + NEGLIGIBLE_CHI2)
    indices = indices[is_candidate & (indices != minimum_index).any(axis=1)]
    if not len(indices):
        return []

    # A diagonal valley also has local minima on a grid, but no barrier lies between them.
    low, high = np.array([(axis[0], axis[-1]) for axis in axes]).T
    steps = (high - low) / (np.array(surface.shape) - 1)
    paths = low + steps * (indices + _PATH_FRACTIONS[:, None, None] * (minimum_index - indices))
    path_chi2 = _compute_chi2(problem, data, paths.reshape(-1, len(axes)).clip(low, high))
    path_chi2 = path_chi2.reshape(len(paths), -1)
    has_barrier = path_chi2[1:-1].max(axis=0) > path_chi2[[0, -1]].max(axis=0) + 1
    half_widths = np.outer(steps, [-_BOX_STEPS, _BOX_STEPS])
    return list((paths[0, has_barrier, :, None] + half_widths).clip(low[:, None], high[:, None]))


def _merge_posteriors(result: Posteriors, other: Posteriors) -> None:
    """Update `result` with the peaks in `other`, where those are distinct and not negligible.

    A row takes the lower minimum. With two comparable peaks, no single interval describes the
    likelihood, so the row is marked as not converged.
    """
    sigmas = np.sqrt(np.maximum(result.covariance, other.covariance).diagonal(0, 1, 2))
    is_distinct = (np.abs(other.best - result.best) > _SAME_PEAK_SIGMAS * sigmas).any(axis=1)
    is_tied = is_distinct & (np.abs(other.chi2 - result.chi2) < NEGLIGIBLE_CHI2)
    is_lower = is_distinct & (other.chi2 < result.chi2)
    for name in ("best", "mean", "covariance", "interval", "chi2", "converged"):
        getattr(result, name)[is_lower] = getattr(other, name)[is_lower]
    result.converged &= ~is_tied
    if is_lower[0]:
        result.axes, result.surface = other.axes, other.surface


def _mark_axial_minima(padded: Floats) -> NDArray[np.bool_]:
    """Mark the interior points of `padded` that are minima along every axis."""
    interior = (slice(1, -1),) * padded.ndim
    is_minimum = np.ones(padded[interior].shape, dtype=bool)
    for axis, shift in itertools.product(range(padded.ndim), (slice(None, -2), slice(2, None))):
        is_minimum &= padded[interior] <= padded[*interior[:axis], shift, *interior[axis + 1 :]]
    return is_minimum


def _compute_chi2(problem: WhitenedLeastSquares, data: Floats, points: Floats) -> Floats:
    """Return chi2, with the priors, of the whitened vector `data` at each row of `points`."""
    templates = problem.reduce(problem.predict(list(points.T)))
    if problem.scaled:
        norms = np.einsum("ij,ij->i", templates, templates)
        templates *= ((templates @ data).clip(0) / norms.clip(1e-300))[:, None]
    chi2: Floats = ((templates - data) ** 2).sum(axis=1)
    for parameter, values in zip(problem.parameters, points.T, strict=True):
        if parameter.prior is not None:
            chi2 += ((values - parameter.prior[0]) / parameter.prior[1]) ** 2
    return chi2
