"""The entry points of the estimators other than the sample covariance."""

import math
from dataclasses import dataclass
from typing import Unpack

import numpy as np
from numpy.typing import ArrayLike

from .._typing import Floats, Indices, Progress
from ..covariance.base import Covariance
from ..covariance.corrections import corrections
from ..covariance.estimate import Estimate
from ..covariance.noise import JackknifeNoise
from ..covariance.regularized import (
    MIN_EXCESS_MOCKS,
    RegularizedCovariance,
    check_fold_count,
    find_held_out_outliers,
)
from ..covariance.screening import OutlierPolicy, find_extreme_outliers, validate_outlier_policy
from ..covariance.stacking import N_FOLDS
from ..exceptions import OutlierError
from .mockset import MockSet
from .reading import ReadOptions, Source, estimate, read_mocks

_MAX_SUBSETS = 32


def regularize_covariance(
    source: Source,
    *,
    target: Covariance | ArrayLike | None = None,
    outliers: OutlierPolicy | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
    **options: Unpack[ReadOptions],
) -> RegularizedCovariance:
    """Estimate a covariance from few mocks, which may be fewer than the bins.

    The precision matrix is a cross-validated average of regressions that are smooth in x and of
    shrunk sample covariances. Parameter errors come from fits to mocks that those weights did not
    use, so they cover even if the covariance is not smooth. There are no tuning parameters, and
    the result is deterministic. The guide to estimators gives the method and its evidence.

    Parameters
    ----------
    source : MockSet, or any source of `read_mocks`
        At least 10 independent mocks; 30 or more are recommended.
    target : Covariance or array_like, shape (n_bins, n_bins), optional
        A positive definite approximation, such as an analytic matrix or the covariance of cheap
        mocks, that does not depend on these mocks. Its normalisation does not matter, and it is
        used only as far as it predicts the mocks. A `Covariance` is aligned with their bins.
    outliers : {"raise", "drop", "keep"}, optional
        What to do if a mock is an extreme outlier, as for `estimate` or by its held-out chi2. The
        default is "raise", or the policy of a `MockSet`.
    threads, progress, **options
        As for `read_mocks`.

    Returns
    -------
    RegularizedCovariance
        In the order and the units of the mocks.
    """
    default_policy = source.outlier_policy if isinstance(source, MockSet) else "raise"
    policy = validate_outlier_policy(outliers or default_policy)
    if isinstance(source, MockSet) and not options:
        mocks = source
    else:
        mocks = read_mocks(source, threads=threads, progress=progress, outliers="raise", **options)
    dropped: list[str] = []
    while True:
        check_fold_count(len(mocks))
        # The sample estimate rejects NaN, duplicates and extreme outliers, and lists the mocks.
        provenance = mocks.estimate(threads=threads, outliers=policy).provenance
        if provenance is not None and provenance.dropped:
            indices = find_extreme_outliers(mocks.values, threads)
        else:
            result = RegularizedCovariance(
                mocks.values, mocks.bins, target=target, threads=threads, provenance=provenance
            )
            chi2 = result.held_out_chi2
            indices = find_held_out_outliers(chi2)
            if policy == "keep" or not indices.size:
                break
            if policy == "raise":
                raise OutlierError(
                    f"{len(indices)} mock(s) are outliers: {mocks.get_name(indices[0])} has a "
                    f"held-out chi2 of {chi2[indices[0]]:.0f}, and the median is "
                    f"{np.median(chi2):.0f}. Check them, and pass outliers='drop' to exclude them "
                    "or outliers='keep' to use them."
                )
        dropped += map(mocks.get_name, indices.tolist())
        mocks = mocks.drop(indices)
    if provenance is not None:
        provenance.dropped = dropped
    return result


def estimate_jackknife(
    source: Source,
    *,
    threads: int | None = None,
    progress: Progress | None = None,
    **options: Unpack[ReadOptions],
) -> Estimate:
    """Return the jackknife covariance C = (N - 1) / N sum (v_i - mean)(v_i - mean)'.

    Its correction factors are those of N mocks. That is approximate, because patches are neither
    independent nor Gaussian: in lognormal simulations, 68% intervals covered 65 to 67%, and 58 to
    62% with strong clustering.

    Parameters
    ----------
    source : any source of `read_mocks`
        The N delete-one vectors v_i: the statistic of the survey without patch i, for all patches.
    threads, progress, **options
        As for `read_mocks`.

    Returns
    -------
    Estimate
        Its `n_mocks` is N, and its `mean` is that of the vectors.
    """
    sample = estimate(source, threads=threads, progress=progress, outliers="keep", **options)
    n_patches = sample.n_mocks
    matrix = sample.covariance * ((n_patches - 1) ** 2 / n_patches)
    return Estimate.from_validated(matrix, sample.mean, sample.bins, JackknifeNoise(n_patches))


@dataclass(frozen=True, eq=False)
class ErrorForecast:
    """Half-widths of 95% intervals, with shape (n_counts, n_params), against numbers of mocks.

    `regularized` is measured on subsets of the mocks. `sample` is the exact expectation for a
    sample covariance, given `limit`, the estimated half-width for the true covariance.
    """

    regularized_counts: Indices
    regularized: Floats
    sample_counts: Indices
    sample: Floats
    limit: Floats


def forecast_errors(mocks: MockSet, derivatives: ArrayLike) -> ErrorForecast:
    """Return how the errors of the model of `derivatives` depend on the number of mocks."""
    from scipy.special import ndtri, stdtrit

    covariance = regularize_covariance(mocks)
    errors = covariance.calibrate_errors(derivatives)
    values = mocks.values[~np.isin(mocks.names, covariance.dropped)]
    (n_mocks, n_bins), n_params = values.shape, len(errors.sigma)

    def measure_intervals(count: int) -> Floats:
        # Disjoint subsets reuse the same mocks for every count, so their noise is mostly common.
        subsets = values[: n_mocks - n_mocks % count].reshape(-1, count, n_bins)[:_MAX_SUBSETS]
        intervals = [
            regularize_covariance(MockSet(subset, bins=mocks.bins, outliers="keep"))
            .calibrate_errors(derivatives)
            .compute_intervals(0.95)
            for subset in subsets
        ]
        return np.asarray(np.sqrt(np.mean(np.square(intervals), axis=0)))

    min_count = max(N_FOLDS, n_params + MIN_EXCESS_MOCKS)
    counts = np.unique(n_mocks // np.geomspace(1, n_mocks // min_count, 7).round().astype(np.intp))
    regularized = [*map(measure_intervals, counts[:-1].tolist()), errors.compute_intervals(0.95)]
    # The regularised errors bound those of the true covariance; enough mocks also estimate them.
    variances = errors.sigma**2
    if n_mocks > n_bins + 10:
        sample_errors = MockSet(values).estimate(outliers="keep").calibrate_errors(derivatives)
        inflation = corrections(n_mocks, n_bins, n_params).V
        variances = np.minimum(variances, sample_errors.sigma**2 / inflation)
    excess = np.geomspace(3, max(30 * n_bins, 4 * n_mocks), 200)
    sample_counts = n_bins + np.unique(excess.astype(np.intp))
    factors = [
        math.sqrt(corrections(n, n_bins, n_params).V) * stdtrit(n - n_bins + n_params - 1, 0.975)
        for n in sample_counts.tolist()
    ]
    sigma = np.sqrt(variances)
    return ErrorForecast(
        counts, np.array(regularized), sample_counts, np.outer(factors, sigma), ndtri(0.975) * sigma
    )
