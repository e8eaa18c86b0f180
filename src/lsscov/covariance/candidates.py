"""Candidates for the unit lower triangular T that makes the elements of T y nearly independent.

Arrays of vectors have one row per element, in the order of the `Layout`, and one column per vector.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from .._kernels import lapack, simd
from .._typing import Floats, Indices
from .layout import Layout, compute_tail_decay

type Transform = Callable[[Floats, bool], Floats]  # (vectors, transposed)

_BANDWIDTHS = np.array([2, 6, math.inf])  # in positions
_N_POOLED = 2 * len(_BANDWIDTHS)
_BASE_REGRESSION = 3  # the index of bandwidth 6 with the tail
_N_TARGET_CANDIDATES = _N_POOLED + 3
_BASE_MIXTURE = np.eye(_N_POOLED)[_BASE_REGRESSION]
RIDGES = (0.3, 1e-2, 1e-4, 1e-8)  # fractions of the diagonal


class Target:
    """A fixed covariance, as its unit triangular factor and its conditional variances."""

    def __init__(self, matrix: Floats) -> None:
        self.variances = matrix.diagonal().copy()
        self.factor, self.conditional_variances = _factor_dense(matrix.copy())


class CandidateSet:
    """The candidates that one set of training mocks gives. Each is fitted on first use.

    In order: the identity; the pooled regressions; the shrunk covariance of the base regression's
    residuals; the sample covariance with each of `RIDGES`. With a target, they are preceded by the
    first three of these kinds applied after the target's factor, and by that factor rescaled.
    """

    def __init__(
        self, mocks: Floats, training: Indices, layout: Layout, target: Target | None
    ) -> None:
        self._mocks, self._training, self._layout, self._target = mocks, training, layout, target
        self.n_mocks = len(training)
        self._stages: list[_CandidateSet] = []

    def apply_each(self, vectors: Floats, n_ridges: int) -> Floats:
        """Return each candidate times `vectors`, up to the first `n_ridges` ridges."""
        outputs = [stage.apply_each(vectors, n_ridges) for stage in self._get_stages()]
        return outputs[0] if len(outputs) == 1 else np.concatenate(outputs)

    def apply_ridge(self, vectors: Floats, index: int) -> Floats:
        """Return the candidate for RIDGES[index] times `vectors`, with a leading axis of 1."""
        return self._get_stages()[-1].apply_ridge(vectors, index)[None]

    def apply_average(self, weights: Floats, vectors: Floats, *, transposed: bool) -> Floats:
        """Return the average of the first len(weights) candidates times `vectors`."""
        apply_sum = _CandidateSet.apply_transposed_sum if transposed else _CandidateSet.apply_sum
        *target_stages, stage = self._get_stages()
        count = _N_TARGET_CANDIDATES * len(target_stages)
        result = apply_sum(stage, weights[count:], vectors)
        for target_stage in target_stages:
            result += apply_sum(target_stage, weights[:count], vectors)
        return result

    def release(self) -> None:
        """Free the fitted candidates."""
        self._stages = []

    def _get_stages(self) -> list[_CandidateSet]:
        if not self._stages:
            residuals = np.take(self._mocks, self._training, axis=1)
            residuals -= residuals.mean(axis=1, keepdims=True)
            residuals /= math.sqrt(len(self._training) - 1)
            self._stages = [
                _CandidateSet(residuals, self._layout, self._target, after_target=after_target)
                for after_target in ([False] if self._target is None else [True, False])
            ]
        return self._stages


class _CandidateSet:
    """The candidates of either the mocks or the mocks decorrelated by the target.

    The product of `residuals`, which is overwritten, with its transpose is the sample covariance.
    Internally, vectors are divided by the smoothed standard deviations.
    """

    def __init__(
        self, residuals: Floats, layout: Layout, target: Target | None, *, after_target: bool
    ) -> None:
        self._layout, self._dof = layout, residuals.shape[1] - 1
        self._template = None if target is None else target.variances
        self._target_factor = None
        if after_target and target is not None:
            ratios = layout.smooth_variances(_sum_squares(residuals) / target.variances, self._dof)
            self._target_scale = np.sqrt(ratios)[:, None]
            self._target_factor, self._template = target.factor, target.conditional_variances
            residuals = _apply_dense(target.factor, residuals, False)
        sample_variances = _sum_squares(residuals)
        variances = layout.smooth_variances(sample_variances, self._dof, self._template)
        self._diagonal = sample_variances / variances
        self._sigma = np.sqrt(variances)[:, None]
        residuals *= 1 / self._sigma
        self._standardized_residuals = residuals
        self._coefficients = [
            simd.regression.fit_pooled(residuals, grid, compute_tail_decay(len(grid)), _BANDWIDTHS)
            for grid in layout.grids
        ]
        self._transforms: dict[int, Transform] = {}

    def apply_each(self, vectors: Floats, n_ridges: int) -> Floats:
        """Return each candidate times `vectors`, along a new first axis."""
        n_last = n_ridges if self._target_factor is None else 1
        out = np.empty((_N_POOLED + 2 + n_last, *vectors.shape))
        out[0] = self._standardize(vectors)
        self._apply_pooled(simd.regression.apply_pooled, None, out[0], out[1 : 1 + _N_POOLED])
        out[1 + _N_POOLED] = self._get_transform(0)(out[1 + _BASE_REGRESSION], False)
        if self._target_factor is None:
            for index in range(1, 1 + n_ridges):
                out[1 + _N_POOLED + index] = self._get_transform(index)(out[0], False)
        else:
            rescaled = _apply_dense(self._target_factor, vectors / self._target_scale, False)
            out[-1] = rescaled * (self._target_scale / self._sigma)
        out *= self._sigma
        return out

    def apply_ridge(self, vectors: Floats, index: int) -> Floats:
        """Return the candidate for RIDGES[index] times `vectors`."""
        return self._get_transform(1 + index)(self._standardize(vectors), False) * self._sigma

    def apply_sum(self, weights: Floats, vectors: Floats) -> Floats:
        """Return the sum of the candidates, with `weights`, times `vectors`."""
        standardized, out = self._standardize(vectors), np.empty((2, *vectors.shape))
        # A weighted sum of pooled regressions is one regression.
        mixtures = np.array([weights[1 : 1 + _N_POOLED], _BASE_MIXTURE])
        self._apply_pooled(simd.regression.apply_pooled, mixtures, standardized, out)
        result: Floats = out[0] + weights[0] * standardized
        for index, weight, transform in self._select_transforms(weights):
            result += weight * transform(standardized if index else out[1], False)
        result *= self._sigma
        if self._target_factor is not None and weights[-1]:
            rescaled = _apply_dense(self._target_factor, vectors / self._target_scale, False)
            result += rescaled * (weights[-1] * self._target_scale)
        return result

    def apply_transposed_sum(self, weights: Floats, vectors: Floats) -> Floats:
        """Return the transpose of the matrix of `apply_sum` times `vectors`."""
        inputs, result = np.zeros((2, *vectors.shape)), np.empty(vectors.shape)
        inputs[0] = vectors * self._sigma
        direct = weights[0] * inputs[0]
        for index, weight, transform in self._select_transforms(weights):
            destination = direct if index else inputs[1]
            destination += weight * transform(inputs[0], True)
        mixtures = np.array([weights[1 : 1 + _N_POOLED], _BASE_MIXTURE])
        self._apply_pooled(simd.regression.apply_pooled_transposed, mixtures, inputs, result)
        result += direct
        result /= self._sigma
        if self._target_factor is None:
            return result
        rescaled = _apply_dense(self._target_factor, vectors * self._target_scale, True)
        rescaled *= weights[-1] / self._target_scale
        return _apply_dense(self._target_factor, result, True) + rescaled

    def _standardize(self, vectors: Floats) -> Floats:
        if self._target_factor is not None:
            vectors = _apply_dense(self._target_factor, vectors, False)
        return np.divide(vectors, self._sigma, order="C")

    def _apply_pooled(
        self, kernel: Callable[..., None], mixtures: Floats | None, vectors: Floats, out: Floats
    ) -> None:
        """Run `kernel` with each pooled regression, or with their sums by rows of `mixtures`."""
        for table, grid in zip(self._coefficients, self._layout.grids, strict=True):
            if mixtures is not None:
                sums = mixtures @ table.reshape(len(table), _N_POOLED, -1)
                table = sums.reshape(len(table), len(mixtures), *table.shape[2:])
            kernel(table, grid, compute_tail_decay(len(grid)), vectors, out)

    def _select_transforms(self, weights: Floats) -> list[tuple[int, float, Transform]]:
        """Return the index, weight and function of each low-rank candidate that has weight."""
        own_weights = weights[1 + _N_POOLED : None if self._target_factor is None else -1].tolist()
        return [(i, w, self._get_transform(i)) for i, w in enumerate(own_weights) if w]

    def _get_transform(self, index: int) -> Transform:
        """Return the factor for the base regression's residuals (index 0), or for a ridge."""
        if index not in self._transforms:
            if index:
                loadings, diagonal = (
                    self._standardized_residuals,
                    RIDGES[index - 1] * self._diagonal,
                )
            else:
                loadings, variances = (
                    np.empty_like(self._standardized_residuals),
                    self._sigma[:, 0] ** 2,
                )
                kernel, mixtures = simd.regression.apply_pooled, _BASE_MIXTURE[None]
                self._apply_pooled(kernel, mixtures, self._standardized_residuals, loadings[None])
                diagonal = self._layout.smooth_variances(
                    _sum_squares(loadings) * variances, self._dof, self._template
                )
                diagonal /= variances
            self._transforms[index] = _factor_low_rank(loadings, diagonal)
        return self._transforms[index]


def _sum_squares(vectors: Floats) -> Floats:
    return np.asarray(np.vecdot(vectors, vectors))


def _factor_low_rank(loadings: Floats, diagonal: Floats) -> Transform:
    """Return the unit triangular factor of diag(diagonal) + loadings loadings'."""
    n_bins, rank = loadings.shape
    if 2 * rank > n_bins:
        matrix = np.diag(diagonal)
        lapack.add_outer_products(loadings, matrix)
        return partial(_apply_dense, _factor_dense(matrix.T.copy())[0])
    gains, factors = simd.regression.factor_low_rank(loadings, diagonal)
    return partial(_apply_low_rank, loadings, gains, factors)


def _apply_low_rank(
    loadings: Floats, gains: Floats, factors: Floats, vectors: Floats, transposed: bool
) -> Floats:
    """Call the kernel; unlike the kernel itself, this can be unpickled on any processor."""
    return simd.regression.apply_low_rank(loadings, gains, factors, vectors, transposed)


def _factor_dense(matrix: Floats) -> tuple[Floats, Floats]:
    """Overwrite `matrix`, whose lower triangle is M's, with T; return T and diag(T M T')."""
    if lapack.factor_cholesky(matrix):
        raise np.linalg.LinAlgError("a candidate covariance has no Cholesky factor.")
    sigma = matrix.diagonal().copy()
    lapack.invert_lower(matrix)
    matrix *= sigma[:, None]
    return matrix, sigma**2


def _apply_dense(factor: Floats, vectors: Floats, transposed: bool) -> Floats:
    if transposed:
        return lapack.multiply_matrices(vectors.T.copy(), factor).T
    return lapack.multiply_matrices(factor, np.ascontiguousarray(vectors))
