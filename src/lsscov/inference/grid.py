"""A model tabulated on a grid of parameters, and the likelihoods of data vectors on that grid."""

import functools
import itertools
import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from .._kernels import simd
from .._kernels.lapack import multiply_matrices
from .._typing import Floats
from .._utils.threads import choose_task_count, run_slices
from .least_squares import WhitenedLeastSquares

# The trapezoid rule integrates a Gaussian to 1e-4 if its sigma is 0.7 of a step or more.
_MAX_CURVATURE = 2 / 0.7**2
NEGLIGIBLE_CHI2 = 14.0
# The preferred and the maximum number of chi2 values in one batch.
_BATCH_SIZE, _MAX_BATCH_SIZE = 1 << 16, 1 << 23
# The maximum interpolation error, in units of the data's standard deviations.
_INTERPOLATION_TOLERANCE = 0.02
# The maximum as a fraction of the model's total variation, for a table used only to locate peaks.
_COARSE_TOLERANCE = 0.05
_PREDICTION_BATCH_SIZE = 1 << 14
_MAX_CACHED_POINTS = 1 << 14
# The end corrections of Gregory's rule, since the likelihood need not vanish at a limit.
_GREGORY_WEIGHTS = np.array([9, 28, 23, 23, 28, 9]) / 24


@dataclass(frozen=True, eq=False)
class ModelTable:
    """A model on a grid: `templates` has one whitened row for each grid point.

    `required_node_counts` exceeds the counts used along each axis whose interpolation error is too
    large. Along an `undersampled` axis, the nodes do not even resolve the model's shape.
    """

    templates: Floats
    required_node_counts: list[int]
    undersampled: list[bool]


def tabulate_model(
    problem: WhitenedLeastSquares, axes: list[Floats], node_counts: list[int], amplitude: float
) -> ModelTable:
    """Tabulate the model on the grid `axes`.

    Axis i is interpolated from ``node_counts[i]`` Chebyshev nodes, or evaluated directly if the
    grid has no more points than that. `amplitude` is the expected norm of a scaled template.
    """
    is_direct = [
        node_count >= len(axis) for axis, node_count in zip(axes, node_counts, strict=True)
    ]
    nodes = [
        axis
        if uses_grid
        else axis[0] + (axis[-1] - axis[0]) * _build_chebyshev_rule(node_count, len(axis))[0]
        for axis, node_count, uses_grid in zip(axes, node_counts, is_direct, strict=True)
    ]
    points = [values.ravel() for values in np.meshgrid(*nodes, indexing="ij")]
    table = np.concatenate(
        [
            problem.reduce(
                problem.predict([p[start : start + _PREDICTION_BATCH_SIZE] for p in points])
            )
            for start in range(0, len(points[0]), _PREDICTION_BATCH_SIZE)
        ]
    )
    mean_square, mean = np.einsum("ij,ij", table, table) / len(table), table.mean(axis=0)
    scale = amplitude / max(math.sqrt(mean_square), 1e-300) if problem.scaled else 1.0
    max_mean_square = max(
        _COARSE_TOLERANCE**2 * (mean_square - mean @ mean),
        (_INTERPOLATION_TOLERANCE / max(scale, 1e-100)) ** 2,
    )
    table = table.reshape(*map(len, nodes), -1)

    required_node_counts, undersampled = list(node_counts), []
    for index, (axis, node_count, uses_grid) in enumerate(
        zip(axes, node_counts, is_direct, strict=True)
    ):
        if uses_grid:
            errors = np.diff(table, 2, axis=index) / 8
        else:
            errors = _multiply_along_axis(
                _build_chebyshev_rule(node_count, len(axis))[1], table, index
            )
        squared_errors = np.einsum("...i,...i", errors, errors)
        undersampled.append(bool(squared_errors.mean() > max_mean_square))
        if not uses_grid and scale * math.sqrt(squared_errors.max()) > _INTERPOLATION_TOLERANCE:
            required_node_counts[index] = node_count + max(2, node_count // 2)
    for index in reversed([index for index, uses_grid in enumerate(is_direct) if not uses_grid]):
        table = _multiply_along_axis(
            _build_chebyshev_rule(node_counts[index], len(axes[index]))[2], table, index
        )
    return ModelTable(
        np.ascontiguousarray(table).reshape(-1, table.shape[-1]), required_node_counts, undersampled
    )


def _multiply_along_axis(matrix: Floats, table: Floats, axis: int) -> Floats:
    transposed = np.ascontiguousarray(table.swapaxes(axis, 0))
    result = multiply_matrices(matrix, transposed.reshape(len(transposed), -1))
    return result.reshape(len(matrix), *transposed.shape[1:]).swapaxes(0, axis)


@functools.lru_cache(maxsize=64)
def _build_chebyshev_rule(node_count: int, grid_size: int) -> tuple[Floats, Floats, Floats]:
    """Return nodes in (0, 1), and matrices from values there to error terms and a uniform grid."""
    angles = np.pi * (np.arange(node_count)[::-1] + 0.5) / node_count
    to_series = np.cos(np.outer(np.arange(node_count), angles)) * (2 / node_count)
    to_series[0] /= 2
    to_grid = np.cos(np.outer(np.arccos(np.linspace(-1, 1, grid_size)), np.arange(node_count)))
    # The error is the first omitted term, estimated from the last two terms of the series.
    to_error_terms = to_series[-2:] * np.array([[0.25], [1.0]])
    return (1 + np.cos(angles)) / 2, to_error_terms, to_grid @ to_series


@dataclass(eq=False)
class Posteriors:
    """Posterior summaries, with one row for each data vector.

    `interval` has shape (rows, parameters, 2). `axes` is the last grid evaluated, and `surface`
    the chi2 of its first data vector.
    """

    best: Floats
    mean: Floats
    covariance: Floats
    interval: Floats
    chi2: Floats
    no_peak: NDArray[np.bool_]
    converged: NDArray[np.bool_]
    axes: list[Floats]
    surface: Floats


@dataclass(frozen=True, eq=False)
class GridEvaluation:
    """The result on one grid.

    `chi2_at_limits` is the minimum chi2 on the limits of the prior. `resolved` is false where the
    peak is too narrow for the grid step.
    """

    posteriors: Posteriors
    chi2_at_limits: Floats
    resolved: NDArray[np.bool_]


def evaluate_likelihoods(
    problem: WhitenedLeastSquares,
    data: Floats,
    templates: Floats,
    axes: list[Floats],
    prior_box: Floats,
    threads: int | None,
    delta_chi2: float = 0.0,
) -> GridEvaluation:
    """Summarise the likelihood of each row of `data` on the grid `axes`, inside `prior_box`.

    `interval` is computed only if `delta_chi2` > 0, as the profile interval at that level.
    """
    n_axes, shape = len(axes), tuple(len(axis) for axis in axes)
    norms, sizes = np.einsum("ij,ij->i", templates, templates), np.array(shape)
    if problem.scaled:
        templates = templates / np.sqrt(np.maximum(norms, 1e-300))[:, None]
    offsets = (0 * norms if problem.scaled else norms).reshape(shape)
    limit_mask, boundary_mask = np.zeros((2, *shape), dtype=bool)
    for index, (parameter, axis) in enumerate(zip(problem.parameters, axes, strict=True)):
        if parameter.prior is not None:
            prior_chi2 = ((axis - parameter.prior[0]) / parameter.prior[1]) ** 2
            offsets.swapaxes(index, -1)[...] += prior_chi2
        for end in (0, -1):
            if axis[end] != prior_box[index, end]:
                boundary_mask.swapaxes(index, 0)[end] = True
            elif not parameter.nuisance:
                limit_mask.swapaxes(index, 0)[end] = True
    is_cacheable = len(norms) <= _MAX_CACHED_POINTS
    moment_weights = (_get_moment_weights if is_cacheable else _build_moment_weights)(shape)

    minima, moments = np.empty((len(data), 4 + n_axes)), np.zeros((len(data), len(moment_weights)))
    boundaries, surface = (
        (np.flatnonzero(limit_mask), np.flatnonzero(boundary_mask)),
        np.empty(len(norms)),
    )
    bounds = np.zeros((len(data), n_axes, 2))
    data_norms = np.einsum("ij,ij->i", data, data)
    rows_per_batch = min(max(64, _BATCH_SIZE // len(norms)), _MAX_BATCH_SIZE // len(norms))

    def summarise_rows(task_rows: slice) -> None:
        for start in range(task_rows.start, task_rows.stop, rows_per_batch):
            rows = slice(start, min(start + rows_per_batch, task_rows.stop))
            chi2 = multiply_matrices(data[rows], templates, True)
            simd.grid.summarise_likelihoods(
                chi2,
                data_norms[rows],
                offsets.ravel(),
                problem.scaled,
                sizes,
                *boundaries,
                moment_weights,
                minima[rows],
                moments[rows],
                delta_chi2,
                bounds[rows],
            )
            if start == 0:
                surface[:] = chi2[0]

    run_slices(summarise_rows, len(data), choose_task_count(threads, len(data) * len(norms) * 3e-3))
    moments /= moments[:, :1]
    steps = np.array([axis[1] - axis[0] for axis in axes])
    origins, means = np.array([axis[0] for axis in axes]), moments[:, 1 : 1 + n_axes]
    covariance = np.empty((len(data), n_axes, n_axes))
    pairs = itertools.combinations_with_replacement(range(n_axes), 2)
    for column, (i, j) in enumerate(pairs, 1 + n_axes):
        central = moments[:, column] - means[:, i] * means[:, j]
        covariance[:, i, j] = covariance[:, j, i] = central * steps[i] * steps[j]
    covariance[:, range(n_axes), range(n_axes)] = np.abs(covariance.diagonal(0, 1, 2))
    posteriors = Posteriors(
        origins + steps * minima[:, 4:],
        origins + steps * (means + sizes // 2),
        covariance,
        origins[:, None] + steps[:, None] * bounds,
        minima[:, 2].copy(),
        np.zeros(len(data), dtype=bool),
        minima[:, 1] - minima[:, 2] > NEGLIGIBLE_CHI2,
        axes,
        surface.reshape(shape),
    )
    return GridEvaluation(posteriors, minima[:, 0], minima[:, 3] < _MAX_CURVATURE)


def _build_moment_weights(shape: tuple[int, ...]) -> Floats:
    """Return quadrature weights times 1, each centred grid index, and each product of two."""
    quadrature = np.ones(shape)
    for index in range(len(shape)):
        quadrature.swapaxes(index, -1)[..., [0, 1, 2, -3, -2, -1]] *= _GREGORY_WEIGHTS
    indices = np.indices(shape).reshape(len(shape), -1) - np.array(shape)[:, None] // 2
    products = [a * b for a, b in itertools.combinations_with_replacement(indices, 2)]
    return np.array([np.ones(quadrature.size), *indices, *products]) * quadrature.ravel()


_get_moment_weights = functools.lru_cache(maxsize=8)(_build_moment_weights)
