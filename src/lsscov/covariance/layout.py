"""What the regularised estimator uses of the bins: an element order, and smoothness in x."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from .._kernels import simd
from .._typing import Floats, Indices
from ..data.bins import Bins

_MIN_BLOCK_SIZE = 4  # smaller blocks are concatenated into one block without coordinates
_MAX_GRID_BLOCKS = 16  # a regression has 4 features per block, and its cost is cubic in them
_GRID_TOLERANCE = 0.3  # in bin spacings; the mean x of one bin can differ between blocks
_MAX_KNOTS = 96  # spline modes beyond these have under 1e-7 of the first one's prior variance
# Prior variances of ln(variance), in half decades: of the first spline mode, and of each element.
_SPLINE_VARIANCES = np.append(0, np.logspace(-3, 4, 15))
_NUGGET_VARIANCES = np.append(0, np.logspace(-3, 2, 11))


@dataclass(frozen=True)
class Block:
    """The elements of one statistic.

    `coordinates` has shape (len(indices), n_coordinates), or is None if unknown. Only blocks with
    equal `axis` can share a grid.
    """

    indices: Indices
    coordinates: Floats | None = None
    axis: object = None


class Layout:
    """The elements ordered by grid, then by position, then by block.

    `order[j]` is the index in the data vector of element j. Each table in `grids` has shape
    (n_positions, n_blocks) and contains j, or -1 where a block lacks a position.
    """

    def __init__(self, blocks: Sequence[Block]) -> None:
        blocks = _normalize_blocks(blocks)
        tables = [table for grid in _assign_grids(blocks) for table in grid.build_tables()]
        self.order: Indices = np.concatenate([table[table >= 0] for table in tables])
        self.inverse_order: Indices = np.argsort(self.order)
        self.grids = [np.where(table >= 0, self.inverse_order[table], -1) for table in tables]
        members: dict[tuple[int, bytes], list[Block]] = {}
        for block in blocks:
            members.setdefault((len(block.indices), _get_points(block).tobytes()), []).append(block)
        self._smoothers = [
            (
                self.inverse_order[np.array([block.indices for block in group])],
                _LogSmoother(_get_points(group[0])),
            )
            for group in members.values()
        ]

    def smooth_variances(
        self, variances: Floats, dof: float, template: Floats | None = None
    ) -> Floats:
        """Shrink sample `variances` with `dof` degrees of freedom to a smooth curve per block.

        The last axis is the element. A block is smoothed as a ratio to `template` if that has the
        higher marginal likelihood.
        """
        log_variances = np.log(variances)
        result = np.empty(variances.shape)
        for rows, smoother in self._smoothers:
            smoothed, deviances = smoother.smooth(log_variances[..., rows], dof)
            if template is not None:
                offset = np.log(template[rows])
                ratio, ratio_deviances = smoother.smooth(log_variances[..., rows] - offset, dof)
                prefers_ratio = ratio_deviances.min(axis=-1) < deviances.min(axis=-1)
                smoothed = np.where(prefers_ratio[..., None], ratio + offset, smoothed)
            result[..., rows] = smoothed
        return np.exp(result)


def build_layout(bins: Bins, residuals: Floats) -> Layout:
    """Return the layout of `bins`. If they describe nothing, infer blocks from the `residuals`."""
    if bins.x is None and not bins.blocks.any():
        rows = np.arange(len(bins)).reshape(_infer_block_count(residuals), -1)
        return Layout([Block(indices) for indices in rows])
    blocks = []
    for indices in bins.split_blocks():
        coordinates = bins.coordinates[indices]
        coordinates = coordinates[:, np.isfinite(coordinates).all(axis=0)]
        axis = tuple(
            None if names is None else names[indices[0]] for names in (bins.axes, bins.units)
        )
        blocks.append(Block(indices, coordinates if coordinates.size else None, axis))
    return Layout(blocks)


def _infer_block_count(residuals: Floats) -> int:
    """Return the number of equal, concatenated blocks whose regression has the lowest BIC.

    The count affects only how good the weights are. One choice among a few is too little freedom
    to bias the cross-fitted errors.
    """
    n_mocks, n_bins = residuals.shape
    standardized = np.ascontiguousarray((residuals / residuals.std(axis=0)).T)
    innovations = np.empty((2, n_bins, n_mocks))

    def compute_bic(n_blocks: int) -> float:
        grid = np.arange(n_bins).reshape(n_blocks, -1).T.copy()
        decay = compute_tail_decay(len(grid))
        coefficients = simd.regression.fit_pooled(standardized, grid, decay, np.array([math.inf]))
        simd.regression.apply_pooled(coefficients, grid, decay, standardized, innovations)
        variances = np.maximum((innovations[1] ** 2).mean(axis=1), 1e-30)
        n_coefficients = 3.5 * n_blocks**2
        return float(n_mocks * np.log(variances).sum() + n_coefficients * math.log(residuals.size))

    max_count = min(_MAX_GRID_BLOCKS, n_bins // (2 * _MIN_BLOCK_SIZE))
    counts = [count for count in range(2, max_count + 1) if n_bins % count == 0]
    return min([1, *counts], key=compute_bic) if counts else 1


def compute_tail_decay(n_positions: int) -> float:
    """Return the factor by which the tail feature's weight falls per position."""
    return math.exp(-4 / n_positions)


def _get_points(block: Block) -> Floats:
    """Return the coordinates of `block`, or else its row numbers from 1, as columns."""
    if block.coordinates is None:
        return np.arange(1.0, len(block.indices) + 1)[:, None]
    return block.coordinates


def _normalize_blocks(blocks: Sequence[Block]) -> list[Block]:
    """Sort each block by its coordinate, if it has only one, and concatenate the short blocks."""
    result, short_indices = [], []
    for block in blocks:
        if len(block.indices) < _MIN_BLOCK_SIZE:
            short_indices.append(block.indices)
        elif block.coordinates is not None and block.coordinates.shape[1] == 1:
            order = np.argsort(block.coordinates[:, 0], kind="stable")
            result.append(Block(block.indices[order], block.coordinates[order], block.axis))
        else:
            result.append(block)
    if short_indices:
        result.append(Block(np.concatenate(short_indices), None, "short blocks"))
    return result


@dataclass
class _Grid:
    """Blocks that share positions. A position's key is its x, or its row number."""

    reference: Block
    keys: Floats
    members: list[tuple[Block, Floats]] = field(default_factory=list)

    def match_keys(self, block: Block) -> Floats | None:
        """Return the position key of each element of `block`, or None if it is on another grid."""
        points, reference_points = _get_points(block), _get_points(self.reference)
        if (
            block.axis != self.reference.axis
            or (block.coordinates is None) != (self.reference.coordinates is None)
            or points.shape[1] != reference_points.shape[1]
        ):
            return None
        if not _has_increasing_x(block) or not _has_increasing_x(self.reference):
            rows = {tuple(point): row for row, point in enumerate(reference_points.tolist())}
            matches = np.array([rows.get(tuple(point), -1) for point in points.tolist()])
            is_subset = matches[0] >= 0 and (np.diff(matches) > 0).all()
            return self.keys[matches] if is_subset else None
        x, keys = points[:, 0], self.keys
        nearest = np.searchsorted((keys[1:] + keys[:-1]) / 2, x)
        gaps = np.diff(keys)
        spacing = np.minimum(np.append(gaps, np.inf), np.append(np.inf, gaps))
        distances = np.abs(x - keys[nearest]) / spacing[nearest]
        is_matched = distances < _GRID_TOLERANCE
        result = np.where(is_matched, keys[nearest], x)
        # A new position must extend the grid, or fill a gap in it.
        is_new = (x < keys[0]) | (x > keys[-1]) | (distances > 1 - _GRID_TOLERANCE)
        is_compatible = (is_matched | is_new).all() and (np.diff(result) > 0).all()
        return result if is_compatible and 2 * is_matched.sum() >= len(x) else None

    def build_tables(self) -> list[Indices]:
        """Return (n_positions, n_blocks) tables of data vector indices, with -1 for gaps."""
        self.members.sort(key=lambda member: member[0].indices[0])
        table = np.full((len(self.keys), len(self.members)), -1, dtype=np.intp)
        for column, (block, keys) in enumerate(self.members):
            table[np.searchsorted(self.keys, keys), column] = block.indices
        tables = np.array_split(table, math.ceil(len(self.members) / _MAX_GRID_BLOCKS), axis=1)
        return [np.ascontiguousarray(part[(part >= 0).any(axis=1)]) for part in tables]


def _has_increasing_x(block: Block) -> bool:
    points = _get_points(block)
    return points.shape[1] == 1 and len(points) > 1 and bool((points[1:] > points[:-1]).all())


def _assign_grids(blocks: Sequence[Block]) -> list[_Grid]:
    """Add each block, longest first, to the first grid that it matches."""
    grids: list[_Grid] = []
    for block in sorted(blocks, key=lambda block: -len(block.indices)):
        matches = ((grid, grid.match_keys(block)) for grid in grids)
        match = next(((grid, keys) for grid, keys in matches if keys is not None), None)
        if match is None:
            row_numbers = np.arange(len(block.indices), dtype=np.float64)
            keys = _get_points(block)[:, 0] if _has_increasing_x(block) else row_numbers
            grids.append(_Grid(block, keys, [(block, keys)]))
        else:
            grid, keys = match
            grid.members.append((block, keys))
            grid.keys = np.union1d(grid.keys, keys)
    return sorted(grids, key=lambda grid: grid.reference.indices.min())


class _LogSmoother:
    """An empirical Bayes smoothing spline for ln(variance), with a free power law in `points`."""

    def __init__(self, points: Floats) -> None:
        axes = np.column_stack(
            [np.log(x) if x.min() > 0 else 3 * x / (np.ptp(x) or 1) for x in points.T]
        )
        axes -= axes.mean(axis=0)
        trend, _ = _split_linear_space(axes, complete=False)
        # With every point as a knot this is the exact spline; with fewer, its leading modes.
        knots = np.unique(axes, axis=0)
        if len(knots) > _MAX_KNOTS:
            # The modes' wavenumber scales as the fourth root of the density of points.
            phases = np.append(0, np.cumsum(np.linalg.norm(np.diff(knots, axis=0), axis=1) ** 0.75))
            knots = knots[
                np.unique(np.searchsorted(phases, np.linspace(0, phases[-1], _MAX_KNOTS)))
            ]
        _, contrasts = _split_linear_space(knots, complete=True)
        energies, vectors = np.linalg.eigh(contrasts.T @ _cube_distances(knots, knots) @ contrasts)
        is_resolved = energies > 1e-13 * energies.max(initial=0)
        coefficients = contrasts @ (vectors[:, is_resolved] / np.sqrt(energies[is_resolved]))
        features = _cube_distances(axes, knots) @ coefficients
        features -= trend @ (trend.T @ features)
        self._modes, amplitudes, _ = np.linalg.svd(features, full_matrices=False)
        self._eigenvalues = (amplitudes / amplitudes.max(initial=0)) ** 2
        self._trend = trend
        self._n_remaining = len(axes) - trend.shape[1] - len(amplitudes)
        self._tables: dict[float, tuple[Floats, Floats, float, float]] = {}

    def smooth(self, log_variances: Floats, dof: float) -> tuple[Floats, Floats]:
        """Return the smoothed rows of `log_variances`, and -2 ln L per row and prior."""
        if dof not in self._tables:
            self._tables[dof] = self._tabulate_priors(dof)
        precisions, log_determinants, noise_variance, bias = self._tables[dof]
        residuals = log_variances - log_variances @ self._trend @ self._trend.T
        amplitudes = residuals @ self._modes
        residuals -= amplitudes @ self._modes.T
        deviances = amplitudes**2 @ precisions[:-1] + log_determinants
        deviances += np.vecdot(residuals, residuals)[..., None] * precisions[-1]
        shrinkage = noise_variance * precisions.T[deviances.argmin(axis=-1)]
        noise = (amplitudes * shrinkage[..., :-1]) @ self._modes.T + residuals * shrinkage[..., -1:]
        return log_variances - noise - bias, deviances

    def _tabulate_priors(self, dof: float) -> tuple[Floats, Floats, float, float]:
        """Return 1 / variance per mode and prior, ln det per prior, and ln v's noise and bias."""
        from scipy.special import digamma, zeta

        noise_variance = float(zeta(2, dof / 2))  # the trigamma function
        # The last row stands for all modes beyond the knots.
        eigenvalues = np.append(self._eigenvalues, 0)
        totals = eigenvalues[:, None, None] * _SPLINE_VARIANCES[:, None] + _NUGGET_VARIANCES
        totals = totals.reshape(len(eigenvalues), -1) + noise_variance
        multiplicities = np.append(np.ones(len(self._eigenvalues)), self._n_remaining)
        bias = float(digamma(dof / 2)) - math.log(dof / 2)
        return 1 / totals, multiplicities @ np.log(totals), noise_variance, bias


def _split_linear_space(points: Floats, *, complete: bool) -> tuple[Floats, Floats]:
    """Return orthonormal bases of the affine functions of `points` and of their complement."""
    vectors, values, _ = np.linalg.svd(
        np.column_stack([np.ones(len(points)), points]), full_matrices=complete
    )
    rank = int((values > 1e-10 * values[0]).sum())
    return vectors[:, :rank], vectors[:, rank:]


def _cube_distances(points: Floats, knots: Floats) -> Floats:
    squared: Floats = ((points[:, None] - knots) ** 2).sum(axis=2)
    return squared * np.sqrt(squared)
