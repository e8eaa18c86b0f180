"""The regularised precision matrix: a cross-validated average of the candidates, fold by fold."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from .._kernels import lapack, simd
from .._typing import Floats
from .._utils.linalg import SINGULAR_THRESHOLD
from .._utils.threads import choose_task_count, limit_blas_threads, run_slices
from .._utils.validation import check_memory
from ..exceptions import SingularError
from .candidates import RIDGES, CandidateSet, Target
from .layout import Layout

N_FOLDS, _MAX_FOLDS = 10, 50
_REWEIGHTING_STEPS = 2
CACHE_BYTES = 500e6  # fold factors larger than this in total are recomputed for each calibration
_COLUMNS_PER_CHUNK = 128


def split_folds(n_mocks: int, n_folds: int = N_FOLDS) -> list[slice]:
    """Return contiguous folds, so that adjacent mocks from one simulation mostly share a fold."""
    bounds = [n_mocks * index // n_folds for index in range(n_folds + 1)]
    return list(itertools.starmap(slice, itertools.pairwise(bounds)))


@dataclass(frozen=True)
class StackedWhitener:
    """W = T / sigma, where T is the average of `candidates` with `weights`.

    `held_out` has W r for each mock r of `fold`, which the candidates were not trained on.
    Unless `is_cached`, the candidates are fitted again for each call, to save memory.
    """

    layout: Layout
    candidates: CandidateSet
    weights: Floats
    sigma: Floats
    fold: slice
    held_out: Floats
    is_cached: bool

    @property
    def is_nearly_sample_covariance(self) -> bool:
        """Whether there are more mocks than bins, and the small ridges have most of the weight."""
        is_invertible = self.candidates.n_mocks > len(self.sigma)
        return is_invertible and bool(self.weights[2 - len(RIDGES) :].sum() > 0.5)

    def whiten(self, vectors: Floats) -> Floats:
        """Return W v for each row v of `vectors`; the columns are in the layout's order."""
        result = self._whiten_columns(vectors.T[self.layout.order]).T
        self._release_candidates()
        return result

    def apply_transpose(self, whitened: Floats) -> Floats:
        """Return W' z for each row z of `whitened`, in the order of the data vector."""
        result = self.candidates.apply_average(
            self.weights, whitened.T / self.sigma, transposed=True
        )
        self._release_candidates()
        return result[self.layout.inverse_order].T

    def build_covariance(self) -> Floats:
        """Return (W' W)^-1, in the order of the data vector."""
        n_bins = len(self.sigma)
        # With both axes reversed, W' is lower triangular, as LAPACK's triangular product requires.
        matrix = np.empty((n_bins, n_bins))
        with limit_blas_threads(1):
            for start in range(0, n_bins, _COLUMNS_PER_CHUNK):
                columns = np.eye(n_bins, min(_COLUMNS_PER_CHUNK, n_bins - start), -start)
                rows = matrix[::-1, ::-1][start : start + _COLUMNS_PER_CHUNK]
                rows[:] = self._whiten_columns(columns).T
        self._release_candidates()
        lapack.invert_lower(matrix)
        lapack.square_lower(matrix)
        order = n_bins - 1 - self.layout.inverse_order
        return matrix[np.ix_(order, order)]

    def _whiten_columns(self, columns: Floats) -> Floats:
        result = self.candidates.apply_average(self.weights, columns, transposed=False)
        result /= self.sigma
        return result

    def _release_candidates(self) -> None:
        if not self.is_cached:
            self.candidates.release()


def fit_whiteners(
    residuals: Floats, layout: Layout, target: Floats | None, threads: int | None
) -> list[StackedWhitener]:
    """Return the whitener of each fold, fitted without its mocks, and then that of all mocks.

    `residuals` has shape (n_mocks, n_bins) and zero mean. `target` is positive definite.
    """
    n_mocks, n_bins = residuals.shape
    check_memory(
        8 * n_bins * (4 * n_bins + 60 * n_mocks + 6000),
        f"regularising {n_mocks:,} mocks of {n_bins:,} bins",
        "Cut or rebin the mocks.",
    )
    mocks = np.ascontiguousarray(residuals.T[layout.order])
    factored_target = None if target is None else Target(target[np.ix_(layout.order, layout.order)])
    with limit_blas_threads(1):
        whiteners = _cross_fit(mocks, N_FOLDS, layout, factored_target, threads)
        # With barely more mocks than bins, the sample covariance of 90% of them is much worse than
        # that of all. If the weights rely on it, smaller folds keep them from underrating it.
        n_folds = min(n_mocks, _MAX_FOLDS, 4 * n_mocks // max(n_mocks - n_bins, 1))
        if n_folds > N_FOLDS and whiteners[-1].is_nearly_sample_covariance:
            del whiteners
            whiteners = _cross_fit(mocks, n_folds, layout, factored_target, threads)
    return whiteners


def _cross_fit(
    mocks: Floats, n_folds: int, layout: Layout, target: Target | None, threads: int | None
) -> list[StackedWhitener]:
    """Stack the candidates of each fold. `mocks` has one row per element of `layout`."""
    n_bins, n_mocks = mocks.shape
    folds = [*split_folds(n_mocks, n_folds), slice(n_mocks, n_mocks)]
    trainings = [np.delete(np.arange(n_mocks), fold) for fold in folds]
    candidate_sets = [CandidateSet(mocks, rows, layout, target) for rows in trainings]
    is_cached = 8 * n_folds * n_bins * (2 * n_mocks + 6 * min(n_mocks, n_bins)) < CACHE_BYTES
    # The tasks alternate between Python and short kernels, so they contend for the GIL if small.
    task_count = choose_task_count(threads, 1e-4 * n_bins * n_mocks * min(n_bins, n_mocks))

    def evaluate_folds(apply_candidates: Callable[[CandidateSet, Floats], Floats]) -> Floats:
        """Return candidates applied to held-out mocks, with shape (n_candidates, *mocks.shape)."""

        def evaluate_fold(index: int) -> Floats:
            outputs = apply_candidates(candidate_sets[index], mocks[:, folds[index]])
            if not is_cached:
                candidate_sets[index].release()
            return outputs

        chunks = run_slices(
            lambda part: list(map(evaluate_fold, range(n_folds)[part])), n_folds, task_count
        )
        return np.concatenate(list(itertools.chain.from_iterable(chunks)), axis=2)

    # Without more mocks than bins, a small ridge gives huge coefficients to element n_mocks. That
    # element differs between folds, so cross-validation cannot detect it. Each smaller ridge is
    # therefore tried only while the score improves.
    n_ridges = len(RIDGES) if n_mocks > n_bins else 2
    outputs = evaluate_folds(partial(CandidateSet.apply_each, n_ridges=n_ridges))
    for index in range(n_ridges, len(RIDGES)):
        previous_loss, loss = np.log(np.vecdot(outputs[-2:], outputs[-2:])).sum(axis=1)
        if loss > previous_loss:
            break
        outputs = np.vstack(
            [outputs, evaluate_folds(partial(CandidateSet.apply_ridge, index=index))]
        )
    grams = simd.regression.compute_training_grams(outputs, np.array([f.start for f in folds]))
    weights, sums_of_squares = _solve_weights(grams)
    _check_independent((sums_of_squares / grams[:, :, 0, 0]).min(axis=0), layout)
    template = None if target is None else target.conditional_variances
    sizes, variances = np.array(list(map(len, trainings))), np.empty_like(sums_of_squares)
    for size in set(sizes.tolist()):
        dof, rows = size * (n_mocks - 1) / n_mocks, sizes == size
        variances[rows] = layout.smooth_variances(sums_of_squares[rows] / dof, dof, template)
    sigmas = np.sqrt(variances)[..., None]
    stacked = np.einsum("cjm,mc->jm", outputs, np.repeat(weights, n_mocks - sizes, axis=0))
    return [
        StackedWhitener(layout, candidates, w, sigma, fold, (stacked[:, fold] / sigma).T, is_cached)
        for candidates, w, sigma, fold in zip(candidate_sets, weights, sigmas, folds, strict=True)
    ]


def _solve_weights(grams: Floats) -> tuple[Floats, Floats]:
    """Minimise the sum over elements j of ln(w' G_j w) on the simplex; return w and w' G_j w.

    `grams` has shape (n_problems, n_bins, n_candidates, n_candidates).
    """
    from scipy.optimize import nnls

    n_problems, n_bins, n_candidates, _ = grams.shape
    flat_grams = grams.reshape(n_problems, n_bins, -1)
    # The floor applies only to linearly dependent elements, which the caller then rejects.
    floor = 1e-3 * SINGULAR_THRESHOLD * flat_grams[..., 0]
    diagonals = np.maximum(flat_grams[..., :: n_candidates + 1], floor[..., None])
    best_candidates = np.log(diagonals).sum(axis=1).argmin(axis=1)
    sums_of_squares = diagonals[np.arange(n_problems), :, best_candidates]
    designs = np.ones((n_problems, n_candidates + 1, n_candidates))
    response = np.eye(n_candidates + 1)[-1]
    for _ in range(_REWEIGHTING_STEPS):
        hessians = np.vecmat(1 / (n_bins * sums_of_squares), flat_grams)
        hessians[:, :: n_candidates + 1] *= 1 + 1e-10
        # Up to normalisation, min w' H w on the simplex is min w' H w + (sum w - 1)^2 for w >= 0.
        designs[:, :-1] = np.linalg.cholesky(hessians.reshape(grams[:, 0].shape), upper=True)
        weights = np.array([nnls(rows, response, maxiter=50 * n_candidates)[0] for rows in designs])
        weights /= weights.sum(axis=1, keepdims=True)
        products = (weights[:, :, None] * weights[:, None]).reshape(n_problems, -1)
        sums_of_squares = np.maximum(np.matvec(flat_grams, products), floor)
    return weights, sums_of_squares


def _check_independent(variance_fractions: Floats, layout: Layout) -> None:
    """Raise if the other elements predict one element of the held-out mocks to rounding error."""
    dependent = np.sort(layout.order[variance_fractions < SINGULAR_THRESHOLD])
    if len(dependent):
        raise SingularError(
            f"the covariance is singular: at least {len(dependent)} bin(s), from "
            f"{dependent[:8].tolist()}, are linear combinations of other bins to a variance "
            f"fraction below {SINGULAR_THRESHOLD:g}. Remove the bins that are computed from others."
        )
