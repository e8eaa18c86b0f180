"""The search for outliers by leave-one-out chi2, and tests of Gaussianity and convergence.

With d2 a mock's chi2 against the whole set, its leverage h = n d2 / (n - 1)^2 follows a beta
distribution (Wilks 1963), and its chi2 against the other mocks is n (n - 2) / (n - 1) h / (1 - h).
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from .._kernels import simd
from .._typing import AnyArray, Floats, Indices
from .._utils.linalg import Whitener, check_nonconstant, compute_row_chi2
from .._utils.notebook import format_html
from ..exceptions import SingularError
from .accumulator import Accumulator
from .corrections import check_mock_count
from .estimate import Estimate

FALSE_ALARM = 0.01
_MIN_MOCKS_FOR_SHAPE = 20
_CONVERGENCE_STEPS = 8


@dataclass(frozen=True, eq=False)
class Convergence:
    """Estimates from the first `n_mocks` mocks, compared with that from all of them.

    Parameters
    ----------
    n_mocks : ndarray of int, shape (n_steps,)
        The number of mocks at each step.
    sigma_change : ndarray, shape (n_steps,)
        The rms fractional difference of the bins' standard deviations.
    expected_change : ndarray, shape (n_steps,)
        Its expectation for independent Gaussian mocks.
    held_out_chi2 : ndarray, shape (n_steps,)
        The mean chi2 of the remaining mocks over its expectation; NaN if the first are too few.
    """

    n_mocks: Indices
    sigma_change: Floats
    expected_change: Floats
    held_out_chi2: Floats

    def _repr_html_(self) -> str:
        return format_html("Convergence", {}, steps=vars(self))


def compute_leave_one_out_chi2(rows: AnyArray, estimate: Estimate, threads: int | None) -> Floats:
    """Return the chi2 of `rows`, which are mocks of `estimate`, each against all the others."""
    check_mock_count(estimate.n_mocks, estimate.n_bins, 2, "leave-one-out chi2")
    kernel = simd.chi2.Chi2(estimate.whitener.matrix, np.asarray(estimate.mean))
    return _convert_to_chi2(
        _compute_leverage(kernel, rows, estimate.n_mocks, threads), estimate.n_mocks
    )


def compute_chi2_limit(n_mocks: int, n_bins: int, false_alarm: float) -> float:
    """Return the leave-one-out chi2 that any Gaussian mock exceeds with chance `false_alarm`."""
    from scipy.special import betainccinv

    chance = _compute_chance_per_mock(false_alarm, n_mocks)
    leverage = betainccinv(n_bins / 2, (n_mocks - n_bins - 1) / 2, chance)
    return float(_convert_to_chi2(np.asarray(leverage), n_mocks))


def find_outliers(
    read_rows: Callable[[], Iterable[AnyArray]],
    estimate: Estimate,
    false_alarm: float,
    threads: int | None,
    *,
    excluded: Iterable[int] = (),
    max_rounds: int = 100,
    avoid_scipy: bool = False,
) -> dict[int, float]:
    """Return the index and leave-one-out chi2 of each outlier among the mocks of `estimate`.

    `read_rows` yields the mocks in batches, together with those at the indices `excluded`, which
    are not in `estimate`. Outliers are removed and the search is repeated, since one can mask
    others. `avoid_scipy` is as for `Whitener`.
    """
    n_mocks, n_bins, mean = estimate.n_mocks, estimate.n_bins, np.asarray(estimate.mean)
    check_mock_count(n_mocks, n_bins, 2, "leave-one-out chi2")
    check_nonconstant(estimate.covariance.diagonal(), mean)
    matrix, skipped, outliers = estimate.covariance, set(excluded), dict[int, float]()
    for _ in range(max_rounds):
        try:
            kernel = simd.chi2.Chi2(Whitener(matrix, avoid_scipy=avoid_scipy).matrix, mean)
        except SingularError:
            if not outliers:
                raise
            break
        found, offset = list[Floats](), 0
        for rows in read_rows():
            leverage = _compute_leverage(kernel, rows, n_mocks, threads)
            for row in _find_significant(leverage, n_mocks, n_bins, false_alarm).tolist():
                if offset + row not in skipped and offset + row not in outliers:
                    outliers[offset + row] = float(_convert_to_chi2(leverage[row], n_mocks))
                    found.append(rows[row] - mean)
            offset += len(rows)
        remaining = n_mocks - len(found)
        if not found or remaining <= n_bins + 2:
            break
        shift, removed = np.sum(found, axis=0) / remaining, np.array(found)
        products = (n_mocks - 1) * matrix - removed.T @ removed - remaining * np.outer(shift, shift)
        matrix, mean, n_mocks = products / (remaining - 1), mean - shift, remaining
    return dict(sorted(outliers.items()))


def _compute_leverage(
    kernel: simd.chi2.Chi2, rows: AnyArray, n: int, threads: int | None
) -> Floats:
    return compute_row_chi2(kernel, rows, threads) * (n / (n - 1) ** 2)


def _convert_to_chi2(leverage: Floats, n: int) -> Floats:
    return n * (n - 2) / (n - 1) * leverage / np.maximum(1 - leverage, 1e-15)


def _compute_chance_per_mock(false_alarm: float, n_mocks: int) -> float:
    if not 0 < false_alarm < 1:
        raise ValueError(f"false_alarm is a probability such as 0.01, not {false_alarm!r}.")
    return -math.expm1(math.log1p(-false_alarm) / n_mocks)


def _find_significant(leverage: Floats, n_mocks: int, n_bins: int, false_alarm: float) -> Indices:
    """Return the indices whose chi2 exceeds `compute_chi2_limit`.

    Importing SciPy takes longer than reading 2000 mocks, so bounds decide where they can. The tail
    of the beta distribution is a series whose ratios change monotonically (DLMF 8.17.8), so it
    lies between two geometric series.
    """
    a, b = n_bins / 2, (n_mocks - n_bins - 1) / 2
    log_chance = math.log(_compute_chance_per_mock(false_alarm, n_mocks))
    indices = np.flatnonzero(leverage > a / (a + b))
    h = leverage[indices].clip(max=1 - 1e-15)
    log_beta = math.lgamma(a) + math.lgamma(b) - math.lgamma(a + b)
    log_first_term = a * np.log(h) + b * np.log1p(-h) - math.log(b) - log_beta
    first_ratio = (1 - h) * (a + b) / (b + 1)
    term_count = np.ceil(3 / (1 - first_ratio))
    ratio = np.minimum((1 - h) * (a + b + term_count) / (b + 1 + term_count), first_ratio)
    lower = log_first_term + np.log((1 - ratio**term_count) / (1 - ratio))
    upper = log_first_term - np.log1p(-np.maximum(first_ratio, 1 - h))
    if ((lower < log_chance) & (log_chance <= upper)).any():
        limit = compute_chi2_limit(n_mocks, n_bins, false_alarm)
        return np.flatnonzero(_convert_to_chi2(leverage, n_mocks) > limit)
    return np.compress(upper < log_chance, indices)


def compute_mean_difference(first: Floats, second: Floats) -> tuple[int, float]:
    """Return the bin in which two samples' means differ most, and that significance in sigmas."""
    dof = len(first) + len(second) - 2
    variance = (len(first) * first.var(axis=0) + len(second) * second.var(axis=0)) / dof
    difference = first.mean(axis=0) - second.mean(axis=0)
    floor = np.maximum((1e-6 * first.mean(axis=0)) ** 2, 1e-200)  # the rounding of a constant bin
    t_squared = difference**2 / np.maximum(variance, floor) / (1 / len(first) + 1 / len(second))
    index = int(np.nan_to_num(t_squared).argmax())
    return index, math.sqrt(dof * math.log1p(t_squared[index] / dof))


def compute_shape_statistics(standardized: Floats) -> tuple[Floats, Floats]:
    """Return the skewness and the excess kurtosis of each column of centred values."""
    squares = standardized * standardized
    variance, count = squares.mean(axis=0), len(standardized)
    skewness = np.einsum("ij,ij->j", squares, standardized) / count / variance**1.5
    return skewness, np.einsum("ij,ij->j", squares, squares) / count / variance**2 - 3


def find_non_gaussian_bins(
    values: Floats, skewness: Floats, kurtosis: Floats, chance: float
) -> Indices:
    """Test skewness and kurtosis separately; SciPy's joint test is too liberal in its far tail."""
    from scipy import special, stats

    n = len(values)
    # The tests are slow, and bins within about a standard error are certain to pass.
    candidates = np.flatnonzero((skewness**2 > 12 / n) | (kurtosis**2 > 24 / n) | (chance > 0.01))
    if n < _MIN_MOCKS_FOR_SHAPE or not candidates.size:
        return candidates[:0]
    is_skewed = np.asarray(stats.skewtest(values[:, candidates]).pvalue) < chance / 2
    z = np.asarray(stats.kurtosistest(values[:, candidates]).statistic)
    # The test for light tails rejects up to four times too often, so it gets a smaller fraction.
    return candidates[is_skewed | (special.ndtr(-z) < chance / 4) | (special.ndtr(z) < chance / 16)]


def find_duplicates(values: Floats) -> list[list[int]]:
    """Return the groups of identical rows."""
    groups: dict[bytes, list[int]] = {}
    for index, row in enumerate(values):
        groups.setdefault(row.tobytes(), []).append(index)
    return [group for group in groups.values() if len(group) > 1]


def measure_convergence(values: Floats, final_sigma: Floats, threads: int | None) -> Convergence:
    """Compare the estimates from the first rows of `values` with that from all of them."""
    total, n_bins = values.shape
    counts = np.unique(
        np.geomspace(max(3, total // 32), 0.8 * total, _CONVERGENCE_STEPS).astype(int)
    )
    change, held_out = np.empty(len(counts)), np.full(len(counts), math.nan)
    accumulator = Accumulator(threads=threads, outliers="keep")
    for step, count in enumerate(counts.tolist()):
        estimate = accumulator.update(values[accumulator.n_mocks : count]).estimate()
        change[step] = math.sqrt(np.mean((estimate.sigma / final_sigma - 1) ** 2))
        if count > n_bins + 10:
            try:
                likelihood = estimate.likelihood(np.asarray(estimate.mean), kind="gaussian")
            except ValueError:  # duplicates can make the covariance of the first mocks singular
                continue
            held_out[step] = -2 * likelihood(values[count:]).mean() / (n_bins * (1 + 1 / count))
    return Convergence(counts, change, np.sqrt((1 / (counts - 1) - 1 / (total - 1)) / 2), held_out)
