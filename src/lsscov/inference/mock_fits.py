"""Fitting a model to every mock."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._typing import Floats
from .._utils.notebook import format_html
from .._utils.threads import limit_blas_threads
from ..covariance.base import Covariance, find_training_mocks
from ..covariance.corrections import Corrections
from ..covariance.estimate import combine_overlapping
from ..covariance.screening import find_extreme_outliers
from ..data.alignment import align_bins
from ..mocks.mockset import MockSet
from ..models.protocol import Model
from .grid import Posteriors
from .least_squares import (
    FitCalibration,
    FitInputs,
    WhitenedLeastSquares,
    apply_logarithm,
    prepare_inputs,
)
from .search import needs_profile, search_posteriors

type Mocks = MockSet | tuple[MockSet, MockSet]

# This fraction of the fitted mocks may differ from the others in having given the covariance.
_MIXTURE_TOLERANCE = 0.05


@dataclass(frozen=True, eq=False)
class MockFits:
    """The result of `fit_mocks`. A fit that did not converge is NaN, and is in no average.

    Parameters
    ----------
    value : dict of str to ndarray, shape (n_mocks,)
        Each mock's result, by parameter: `mean` or `best`, as in `Fit`.
    interval : dict of str to ndarray, shape (n_mocks, 2)
        Its 68% interval, as in `Fit` but always finite.
    best, mean : dict of str to ndarray, shape (n_mocks,)
        The peak and the mean of each mock's likelihood, by parameter.
    error, raw_error : dict of str to ndarray, shape (n_mocks,)
        Its standard deviation, with and without `error_factor`.
    scatter, raw_scatter : dict of str to float
        The standard deviation of `value` over the mocks, with and without `scatter_factor`.
    error_factor, scatter_factor : float
        The factors on those variances: m1_exact, and m2_exact or 1. For a regularised covariance,
        each parameter has its own error factor, and this is the first one's.
    corrections : Corrections or None
        All the factors for these fits; None for a regularised covariance.
    chi2 : ndarray, shape (n_mocks,)
        Each fit's minimum.
    no_peak, converged : ndarray of bool, shape (n_mocks,)
        As in `Fit`. A fit without a peak is kept.
    """

    best: dict[str, Floats]
    mean: dict[str, Floats]
    error: dict[str, Floats]
    raw_error: dict[str, Floats]
    scatter: dict[str, float]
    raw_scatter: dict[str, float]
    error_factor: float
    scatter_factor: float
    corrections: Corrections | None
    chi2: Floats
    no_peak: NDArray[np.bool_]
    converged: NDArray[np.bool_]
    value: dict[str, Floats]
    interval: dict[str, Floats]

    @property
    def average(self) -> dict[str, float]:
        """The mean over the mocks of `value`."""
        return {name: float(values[self.converged].mean()) for name, values in self.value.items()}

    @property
    def median_error(self) -> dict[str, float]:
        """The median half-width of `interval`, to compare with `scatter`."""
        return {
            name: float(np.median((bounds[:, 1] - bounds[:, 0])[self.converged])) / 2
            for name, bounds in self.interval.items()
        }

    @property
    def n_no_peak(self) -> int:
        """The number of fits without a peak."""
        return int(self.no_peak.sum())

    @property
    def n_failed(self) -> int:
        """The number of fits that did not converge."""
        return int((~self.converged).sum())

    def __repr__(self) -> str:
        values = [
            f"{name}={self.average[name]:.5g} +- {self.scatter[name]:.2g}" for name in self.mean
        ]
        counts = f"{len(self.chi2)} mocks, {self.n_no_peak} without a peak, {self.n_failed} failed"
        return f"MockFits({', '.join(values)}; {counts})"

    def _repr_html_(self) -> str:
        fields = {"n_mocks": len(self.chi2), "n_no_peak": self.n_no_peak, "n_failed": self.n_failed}
        columns = {
            name: getattr(self, name).values() for name in ("average", "scatter", "median_error")
        }
        return format_html("MockFits", fields, parameters={"name": self.value} | columns)


def fit_mocks(
    model: Model,
    mocks: Mocks,
    covariance: Covariance | MockSet | None = None,
    *,
    overlap: float | None = None,
    same_mocks: bool | None = None,
    threads: int | None = None,
) -> MockFits:
    """Fit every mock, and correct the errors and the scatter (section 7 of Percival et al. 2014).

    Parameters
    ----------
    model : Model
        Such as `XiBAO`, or your own.
    mocks : MockSet or (MockSet, MockSet)
        The mocks to fit: one set, or two overlapping sets of equal size (eq. 23).
    covariance : Covariance or MockSet, optional
        By default, the sample covariance of `mocks`. A regularised covariance of these same mocks
        fits each with the weights of the other folds, so that their scatter needs no factor.
    overlap : float, optional
        The correlation r of two sets, if they give the covariance.
    same_mocks : bool, optional
        Whether `covariance` was estimated from the fitted mocks, whose scatter then needs
        m2_exact. It is required where the covariance's record of its mocks cannot decide.
    threads : int, optional
        The number of threads.

    Returns
    -------
    MockFits
    """
    sets = validate_mock_sets(mocks, overlap, covariance is None)
    if covariance is None:
        if same_mocks is False:
            raise ValueError("same_mocks is False, but these mocks give the covariance. Drop it.")
        inputs, same_mocks = prepare_own_covariance(model, sets, overlap, threads), True
    else:
        inputs = prepare_inputs(model, sets, covariance, threads)
        same_mocks = decide_same_rows(inputs.source, inputs.source_rows, same_mocks)
    return fit_inputs(model, inputs, len(sets), same_mocks, threads).fits


class SolvedProblem(NamedTuple):
    """The fits to some mocks, with the problem that they solve and its calibration."""

    fits: MockFits
    problem: WhitenedLeastSquares
    calibration: FitCalibration


def fit_inputs(
    model: Model, inputs: FitInputs, n_sets: int, same_mocks: bool, threads: int | None
) -> SolvedProblem:
    """Fit the rows of `inputs`, which are `n_sets` sets of equal size."""
    with limit_blas_threads(1):
        problem = WhitenedLeastSquares(model, inputs.rows, inputs.bins, inputs.covariance)
        posteriors = search_posteriors(problem, threads)
        if same_mocks and inputs.covariance.noise.needs_derivatives:
            _refit_folds(model, inputs, posteriors, threads)
    factors, converged = problem.factors, posteriors.converged
    posteriors.best[~converged] = posteriors.chi2[~converged] = np.nan
    estimates = posteriors.best if needs_profile(problem.parameters) else posteriors.mean
    groups = [rows[~np.isnan(rows[:, 0])] for rows in np.split(estimates, n_sets)]
    if min(map(len, groups)) < 2:
        raise ValueError(
            f"only {converged.sum()} of {len(converged)} fits converged; a scatter needs 2. "
            "Check that the model is smooth, and that no two parameters are degenerate; for one "
            "vector, use fit."
        )
    raw_errors = np.sqrt(posteriors.covariance.diagonal(0, 1, 2))
    raw_scatter = np.sqrt(np.mean([rows.var(axis=0, ddof=1) for rows in groups], axis=0))
    fiducial = np.sort(posteriors.best[converged], axis=0)[converged.sum() // 2]
    calibration = problem.calibrate(fiducial, problem.mean)
    scatter_factor = factors.m2_exact if same_mocks else 1.0
    names = [parameter.name for parameter in problem.parameters]

    def split_parameters(values: Floats) -> dict[str, Floats]:
        return dict(zip(names, values.swapaxes(0, 1).copy(), strict=True))

    fits = MockFits(
        value=split_parameters(estimates),
        interval=split_parameters(calibration.scale_intervals(posteriors.interval, estimates)),
        best=split_parameters(posteriors.best),
        mean=split_parameters(posteriors.mean),
        error=split_parameters(raw_errors * np.sqrt(calibration.variance_factors)),
        raw_error=split_parameters(raw_errors),
        scatter=dict(zip(names, (raw_scatter * math.sqrt(scatter_factor)).tolist(), strict=True)),
        raw_scatter=dict(zip(names, raw_scatter.tolist(), strict=True)),
        error_factor=float(calibration.variance_factors[0]),
        scatter_factor=scatter_factor,
        corrections=calibration.corrections,
        chi2=posteriors.chi2,
        no_peak=posteriors.no_peak,
        converged=converged,
    )
    return SolvedProblem(fits, problem, calibration)


def _refit_folds(
    model: Model, inputs: FitInputs, posteriors: Posteriors, threads: int | None
) -> None:
    """Replace each mock's fit by that under the covariance of the folds that exclude it."""
    mock_indices = find_training_mocks(inputs.source, inputs.source_rows)
    assert mock_indices is not None
    for fold, matrix in inputs.covariance.noise.build_fold_matrices():
        rows = np.flatnonzero((fold.start <= mock_indices) & (mock_indices < fold.stop))
        if rows.size:
            problem = WhitenedLeastSquares(
                model, inputs.rows[rows], inputs.bins, Covariance(matrix)
            )
            held_out = search_posteriors(problem, threads)
            for name in ("best", "mean", "covariance", "interval", "chi2", "no_peak", "converged"):
                getattr(posteriors, name)[rows] = getattr(held_out, name)


def validate_mock_sets(mocks: Mocks, overlap: float | None, needs_overlap: bool) -> list[MockSet]:
    """Return one set, or two of the same shape, without the outliers that they are set to drop."""
    sets = list(mocks) if isinstance(mocks, tuple | list) else [mocks]
    if len(sets) not in (1, 2) or not all(isinstance(entry, MockSet) for entry in sets):
        raise ValueError("mocks must be a MockSet, or a pair of them; see lsscov.read_mocks.")
    if (overlap is not None) != (len(sets) == 2 and needs_overlap):
        raise ValueError("give overlap, their correlation r, when two sets make the covariance.")
    if sets[0].values.shape != sets[-1].values.shape:
        raise ValueError(f"the two sets must have equal sizes, not {sets[0]!r} and {sets[1]!r}.")
    outliers = [
        index
        for mock_set in sets
        if mock_set.outlier_policy == "drop"
        for index in find_extreme_outliers(mock_set.values, None).tolist()
    ]
    return [mock_set.drop(sorted(set(outliers))) for mock_set in sets] if outliers else sets


def prepare_own_covariance(
    model: Model,
    sets: list[MockSet],
    overlap: float | None,
    threads: int | None,
    is_screened: bool = False,
) -> FitInputs:
    """Return the mocks of `sets` with the covariance that they give.

    `is_screened` skips the test for extreme outliers, for mocks that have passed it.
    """
    sets = [apply_logarithm(model, mocks) for mocks in sets]
    estimates = [
        mocks.estimate(threads=threads, outliers="keep" if is_screened else None) for mocks in sets
    ]
    estimate = estimates[0] if len(sets) == 1 else combine_overlapping(*estimates, r=overlap)
    rows = sets[0].values if len(sets) == 1 else np.concatenate([mocks.values for mocks in sets])
    rows = np.ascontiguousarray(rows)
    return FitInputs(rows, estimate.bins, estimate, estimate, rows)


def decide_same_mocks(covariance: Covariance, sets: list[MockSet], stated: bool | None) -> bool:
    """Return whether the mocks of `sets` gave `covariance`, as `fit_mocks` decides it."""
    names = ("the mocks", "the covariance")
    rows = [mocks.values[:, align_bins(mocks.bins, covariance.bins, names)] for mocks in sets]
    return decide_same_rows(covariance, np.concatenate(rows), stated)


def decide_same_rows(covariance: Covariance, rows: Floats, stated: bool | None) -> bool:
    """Return whether `rows` gave `covariance`, by its provenance or else as the caller `stated`."""
    n_mocks, record = covariance.noise.n_mocks, covariance.provenance
    if n_mocks is None:
        return False
    if (indices := find_training_mocks(covariance, rows)) is not None:
        is_same = bool((indices >= 0).any())  # only those rows are refitted, so a mixture is valid
        if stated not in (None, is_same):
            raise ValueError(
                f"same_mocks is {stated}, but {np.count_nonzero(indices >= 0)} of these mocks are "
                "among the covariance's. Drop it, and pass the mocks with their values unchanged."
            )
        return is_same
    matches = None if record is None else record.find_sampled_mocks(rows)
    if record is not None and matches is not None:
        # The record may hold only a sample of the covariance's mocks.
        rate = min(
            1, len(record.sample) / (n_mocks * (1 if covariance.noise.overlap is None else 2))
        )
        count, expected = np.count_nonzero(matches >= 0), rate * len(rows)
        tolerance = _MIXTURE_TOLERANCE * expected + 4 * math.sqrt(expected * (1 - rate))
        if count and count >= expected - tolerance:
            if stated is False:
                raise ValueError("same_mocks is False, but these mocks gave the covariance.")
            return True
        if count > _MIXTURE_TOLERANCE * expected:
            raise ValueError(
                f"{count / expected:.0%} of the mocks fitted also gave the covariance, and their "
                "scatter needs a correction that the others' does not. Fit the two groups apart."
            )
        if stated is None and expected > tolerance and not _has_in_sample_chi2(covariance, rows):
            return False
    if stated is None:
        raise ValueError(
            "it cannot be decided whether these mocks gave the covariance, which makes their "
            "scatter too small by m2_exact. Pass same_mocks=True or same_mocks=False."
        )
    return stated


def _has_in_sample_chi2(covariance: Covariance, rows: Floats) -> bool:
    """Test for the low chi2 of the covariance's own mocks, which a shift of all does not hide."""
    whitened = covariance.whitener.whiten(rows - rows.mean(axis=0))
    ratio = float(np.einsum("ij,ij", whitened, whitened)) / (len(rows) - 1) / covariance.n_bins
    factors = covariance.corrections(1)
    independent = 1 / factors.hartlap
    variance = 2 / covariance.n_bins * (1 / len(rows) + independent / factors.n_effective)
    is_significant = math.log(independent / max(ratio, 1e-300)) > 4 * math.sqrt(variance)
    return is_significant and abs(ratio - 1) < (independent - 1) / 2
