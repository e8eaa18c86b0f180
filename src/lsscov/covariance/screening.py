"""The screen for extreme outliers, which every mock passes before it is accumulated.

A kernel scores each mock against a robust centre and scale. Only if a score is high are the mocks
examined: the skewness of each bin is removed, and chi2 is taken under a shrunk correlation matrix.
Neither step needs more mocks than bins.
"""

from typing import Literal

import numpy as np

from .._kernels import simd
from .._typing import AnyArray, Floats, Indices
from .._utils.threads import choose_task_count, run_slices

type OutlierPolicy = Literal["raise", "drop", "keep"]

REFERENCE_SIZE = 64
_MIN_MOCKS = 5
_MAX_SAMPLE_ROWS, _MAX_CORRELATION_ROWS = 512, 200
_CONVERTED_VALUES = 1 << 16
# A mock is extreme if chi2 > _CHI2_RATIO * (that of a typical mock) + _CHI2_OFFSET, or if one bin
# exceeds both _BIN_Z_LIMIT and, after its skewness is removed, _GAUSSIANIZED_Z_LIMIT.
_CHI2_RATIO, _CHI2_OFFSET = 18, 100
_BIN_Z_LIMIT, _GAUSSIANIZED_Z_LIMIT = 30, 12
# It must also exceed the next mock by this factor in chi2, which a heavy tail rarely does.
_GAP_RATIO = 3


def validate_outlier_policy(outliers: str) -> OutlierPolicy:
    """Return `outliers`, if it is a known policy."""
    if outliers == "raise" or outliers == "drop" or outliers == "keep":
        return outliers  # type: ignore[return-value]
    raise ValueError(f"outliers is {outliers!r}; use 'raise', 'drop' or 'keep'.")


class OutlierScreen:
    """The robust centre and scale of each bin, from the first `REFERENCE_SIZE` mocks."""

    def __init__(self, n_bins: int) -> None:
        self.reference: Floats = np.empty((0, n_bins))
        self._centre, self._inverse_scale = np.zeros(n_bins), np.zeros(n_bins)

    def extend_reference(self, rows: AnyArray) -> None:
        """Add the first of `rows` to the reference, unless it is complete."""
        if len(self.reference) < REFERENCE_SIZE:
            added = rows[: REFERENCE_SIZE - len(self.reference)]
            self.reference = np.concatenate([self.reference, added[np.isfinite(added).all(axis=1)]])
            if len(self.reference) >= _MIN_MOCKS:
                self._centre, self._inverse_scale = _compute_scales(_sort_bins(self.reference))

    def scan(self, rows: AnyArray, threads: int | None) -> tuple[AnyArray, Floats]:
        """Return each row's fingerprint and score. A row that is not finite has no finite score."""
        fingerprints, scores = np.empty(len(rows), dtype=np.uint64), np.empty(len(rows))
        is_float = rows.dtype in (np.float64, np.float32)
        is_native = is_float and rows.strides[1] == rows.itemsize and rows.flags.aligned
        step = len(rows) if is_native else 1 + _CONVERTED_VALUES // rows.shape[1]

        def scan_slice(part: slice) -> None:
            for start in range(part.start, part.stop, step):
                chunk = slice(start, min(start + step, part.stop))
                values = rows[chunk] if is_native else np.array(rows[chunk], np.float64, order="C")
                simd.digest.scan_rows(
                    values, self._centre, self._inverse_scale, fingerprints[chunk], scores[chunk]
                )

        run_slices(scan_slice, len(rows), choose_task_count(threads, rows.size * 4e-4))
        return fingerprints, scores

    def find_extreme_rows(self, rows: AnyArray, scores: Floats) -> tuple[Indices, Floats]:
        """Return the indices of extreme outliers, and the sigmas of their most deviant bins."""
        # A sum of z^4 below this cannot reach the thresholds.
        candidates = np.flatnonzero(~(scores <= 1e4 + 100 * rows.shape[1]))
        if not candidates.size or len(self.reference) < _MIN_MOCKS:
            return candidates[:0], np.empty(0)
        sample = self.reference if len(rows) < len(self.reference) else rows
        sample = np.asarray(sample[:: 1 + (len(sample) - 1) // _MAX_SAMPLE_ROWS], dtype=np.float64)
        with np.errstate(over="ignore", invalid="ignore"):
            test = _ExtremenessTest(sample)
            chunks = np.array_split(candidates, 1 + len(candidates) * rows.shape[1] // (1 << 20))
            excess, sigmas = np.concatenate([test.evaluate(rows[chunk]) for chunk in chunks], 1)
        order = np.argsort(-excess)
        following = np.append(excess[order[1:]], 0).clip(min=test.inlier_excess)
        is_gap = (excess[order] > 1) & (excess[order] > _GAP_RATIO * following)
        extreme = np.sort(order[: np.flatnonzero(is_gap).max(initial=-1) + 1])
        return candidates[extreme], sigmas[extreme]


def find_extreme_outliers(rows: AnyArray, threads: int | None) -> Indices:
    """Return the indices of the extreme outliers among finite mocks in memory."""
    screen = OutlierScreen(rows.shape[1])
    screen.extend_reference(rows)
    return screen.find_extreme_rows(rows, screen.scan(rows, threads)[1])[0]


class _ExtremenessTest:
    """The distribution of a sample of mocks, robust to outliers in up to a quarter of them."""

    def __init__(self, sample: Floats) -> None:
        ordered = _sort_bins(sample)
        self._centre, self._inverse_scale = _compute_scales(ordered)
        # The width of the lognormal distribution that has the bin's quantiles, if it is clearly
        # skewed; and, for a positive bin, that of one with its relative scatter.
        low, high = ordered[:, [len(sample) // 8, -1 - len(sample) // 8]].T
        above, below = high - self._centre, self._centre - low
        skew = np.log(np.where((above > 0) & (below > 0), above / below.clip(1e-300), 1)) / 1.15
        skew[np.abs(skew) < 0.4] = 0
        is_positive = (ordered[:, 0] > 0) & (self._inverse_scale > 0)
        scatter = np.where(is_positive, 1 / (self._centre * self._inverse_scale).clip(1e-300), 0)
        self._upper_skew, self._lower_skew = np.maximum(skew, scatter), -skew
        # Few mocks give noisy scales.
        self._inflation = 1 + 30 / (len(sample) - 3)

        z = self._standardize(sample[:: 1 + (len(sample) - 1) // _MAX_CORRELATION_ROWS])[1]
        mean_square = (z**2).mean(axis=1)
        inliers = z[mean_square <= max(9, np.median(mean_square))].clip(-5, 5)
        count = len(inliers)
        # chi2 depends only on the inliers' Gram matrix, which a triangular factor shares.
        self._basis = np.linalg.qr(inliers, "r") if inliers.shape[1] < count else inliers
        gram = self._basis @ self._basis.T
        self._inverse = np.linalg.inv(gram + count * np.eye(len(gram)))
        chi2 = self._compute_chi2(inliers)
        leave_one_out_chi2 = chi2 / (1 - chi2 / count)
        self._chi2_limit = _CHI2_RATIO * leave_one_out_chi2.mean() + _CHI2_OFFSET
        self.inlier_excess = float(leave_one_out_chi2.max() / self._chi2_limit / self._inflation)

    def _standardize(self, rows: AnyArray) -> tuple[Floats, Floats]:
        """Return the deviations in units of the scale, before and after removing the skewness."""
        z = ((rows - self._centre) * self._inverse_scale).clip(-1e100, 1e100)
        skew = np.where(z > 0, self._upper_skew, self._lower_skew).clip(1e-12)
        return z, np.sign(z) * np.log1p(skew * np.abs(z)) / skew

    def _compute_chi2(self, z: Floats) -> Floats:
        overlaps = z @ self._basis.T
        return np.asarray(np.vecdot(z, z) - np.vecdot(overlaps @ self._inverse, overlaps))

    def evaluate(self, rows: AnyArray) -> Floats:
        """Return each row's chi2 over its threshold, and the sigmas of its most deviant bin."""
        raw, z = self._standardize(rows)
        chi2 = self._compute_chi2(z)
        by_bin = np.minimum(np.abs(raw) / _BIN_Z_LIMIT, np.abs(z) / _GAUSSIANIZED_Z_LIMIT)
        excess = np.maximum(chi2 / self._chi2_limit, by_bin.max(axis=1) ** 2) / self._inflation
        return np.array([excess, np.abs(raw).max(axis=1)])


def _sort_bins(rows: Floats) -> Floats:
    """Return each bin's values in increasing order, shape (n_bins, n_rows)."""
    ordered = rows.T.copy()
    ordered.sort(axis=1)
    return ordered


def _compute_scales(ordered: Floats) -> tuple[Floats, Floats]:
    """Return each bin's median and 1 / sigma, from the upper quartile of absolute deviations.

    For counts, sigma is at least their spacing. A constant bin has 1 / sigma = 0.
    """
    count = ordered.shape[1]
    centre = ordered[:, (count - 1) // 2] / 2 + ordered[:, count // 2] / 2
    deviations = np.abs(ordered - centre[:, None])
    deviations.sort(axis=1)
    scale = deviations[:, (3 * count - 1) // 4] / 1.15
    if (has_ties := deviations[:, 2] == 0).any():
        nonzero = np.where(deviations[has_ties] > 0, deviations[has_ties], np.inf)
        scale[has_ties] = np.maximum(scale[has_ties], nonzero.min(axis=1))
    return centre, 1 / np.maximum(scale, np.maximum(1e-13 * np.abs(centre), 1e-300))
