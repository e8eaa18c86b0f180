"""`MockSet`: mocks in memory, and the checks on them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from .._kernels import simd
from .._typing import Floats, Indices
from .._utils.linalg import compute_row_chi2
from .._utils.notebook import format_html
from .._utils.validation import as_read_only, as_real_array, normalize_indices
from ..covariance import diagnostics
from ..covariance.accumulator import AccumulationState, check_finite_rows
from ..covariance.diagnostics import FALSE_ALARM, Convergence
from ..covariance.estimate import Estimate
from ..covariance.provenance import Batch
from ..covariance.screening import OutlierPolicy, find_extreme_outliers, validate_outlier_policy
from ..data.binned import BinnedData
from ..data.bins import Bins, resolve_bins
from ..data.rebinning import Rebinning


class MockSet(BinnedData):
    """Mocks in memory, one a row. Every method returns a new object.

    Parameters
    ----------
    values : array_like, shape (n_mocks, n_bins)
        The data vectors, which are not copied if they are float64. An empty bin may hold NaN, if
        it is cut before anything is estimated.
    x, edges, bins
        The bins of each mock, as for `Covariance`.
    names : sequence of str, optional
        A name for each mock, such as its file; by default, its row.
    outliers : {"raise", "drop", "keep"}
        What `estimate`, and so the fits, do by default if a mock is an extreme outlier.
    """

    def __init__(
        self,
        values: ArrayLike,
        *,
        x: ArrayLike | None = None,
        edges: ArrayLike | None = None,
        names: Sequence[str] | None = None,
        bins: Bins | None = None,
        outliers: OutlierPolicy = "raise",
    ) -> None:
        array = np.asarray(as_real_array(values, "values"), dtype=np.float64)
        if array.ndim != 2 or not array.size:
            raise ValueError(f"values must be a (mocks, bins) array, not of shape {array.shape}.")
        if names is not None and len(names) != len(array):
            raise ValueError(f"there are {len(names)} names for {len(array)} mocks; give one each.")
        self._values = array
        # A tuple is taken as it is, so that derived sets share it.
        self._names = names if names is None or isinstance(names, tuple) else tuple(map(str, names))
        self.bins = resolve_bins(bins, x, edges, array.shape[1])
        self.outlier_policy = validate_outlier_policy(outliers)

    @property
    def values(self) -> Floats:
        """The read-only array of shape (n_mocks, n_bins)."""
        return as_read_only(self._values)

    @property
    def names(self) -> list[str]:
        """Each mock's file, or else its row."""
        return [self.get_name(index) for index in range(len(self))]

    @property
    def n_mocks(self) -> int:
        """The number of mocks."""
        return len(self._values)

    def get_name(self, index: int) -> str:
        """Return the name of one mock.

        Parameters
        ----------
        index : int
            Its row.

        Returns
        -------
        str
        """
        return f"row {index}" if self._names is None else str(self._names[index])

    def with_values(self, values: ArrayLike, bins: Bins | None = None) -> Self:
        """Return the same mocks with other values, such as their logarithms.

        Parameters
        ----------
        values : array_like, shape (n_mocks, n_new_bins)
            One row for each of these mocks.
        bins : Bins, optional
            The new bins; by default, the current ones.

        Returns
        -------
        MockSet
        """
        bins = self.bins if bins is None else bins
        return type(self)(values, names=self._names, bins=bins, outliers=self.outlier_policy)

    def estimate(
        self, *, threads: int | None = None, outliers: OutlierPolicy | None = None
    ) -> Estimate:
        """Return the mean and the sample covariance (eqs. 3 and 4 of Percival et al. 2014).

        Parameters
        ----------
        threads : int, optional
            The number of threads.
        outliers : {"raise", "drop", "keep"}, optional
            As for `lsscov.estimate`; by default, the policy of this set.

        Returns
        -------
        Estimate
        """
        state = AccumulationState(self.bins, outliers or self.outlier_policy, threads)
        if self._names is None:
            identity = int(simd.digest.compute_fingerprints(self._values[:1])[0])
            state.add_batch(Batch(self._values, [""], 0, identity))
        else:
            state.add_batch(Batch(self._values, self._names))
        return state.build_estimate(in_place=True)

    def drop(self, indices: ArrayLike) -> Self:
        """Return the set without some mocks, such as its `outliers()`.

        Parameters
        ----------
        indices : array_like of int or bool
            The rows to remove, or a mask of shape (n_mocks,).

        Returns
        -------
        MockSet
        """
        kept = np.arange(len(self))
        if np.size(indices) and (np.asarray(indices).dtype != bool or np.any(indices)):
            kept = np.delete(kept, normalize_indices(indices, len(self)))
        if not kept.size:
            raise ValueError("indices list every mock; keep at least one.")
        names = tuple(map(self.get_name, kept.tolist()))
        return type(self)(
            self._values[kept], names=names, bins=self.bins, outliers=self.outlier_policy
        )

    def leave_one_out_chi2(self, *, threads: int | None = None) -> Floats:
        """Return each mock's chi2 against the mean and sample covariance of all the others.

        Parameters
        ----------
        threads : int, optional
            The number of threads.

        Returns
        -------
        ndarray, shape (n_mocks,)
        """
        estimate = self.estimate(threads=threads, outliers="keep")
        return diagnostics.compute_leave_one_out_chi2(self._values, estimate, threads)

    def outliers(self, false_alarm: float = FALSE_ALARM, *, threads: int | None = None) -> Indices:
        """Find outliers by the exact distribution of leave-one-out chi2. Nothing is dropped.

        Parameters
        ----------
        false_alarm : float
            The probability that a set of Gaussian mocks, of any size, has any mock flagged.
        threads : int, optional
            The number of threads.

        Returns
        -------
        ndarray of int
            Their rows, in increasing order.
        """
        check_finite_rows(self._values, self.bins, self.get_name)
        extreme = find_extreme_outliers(self._values, threads)
        inliers = self.drop(extreme) if extreme.size else self
        found = diagnostics.find_outliers(
            lambda: [self._values], inliers.estimate(threads=threads, outliers="keep"),
            false_alarm, threads, excluded=extreme.tolist(),
        )  # fmt: skip
        return np.union1d(extreme, np.fromiter(found, dtype=np.intp))

    def _take(self, indices: Indices, bins: Bins) -> Self:
        return self.with_values(self._values.take(indices, axis=1), bins)

    def _apply_rebinning(self, rebinning: Rebinning) -> Self:
        return self.with_values(rebinning.apply(self._values), rebinning.bins)

    def __len__(self) -> int:
        return self.n_mocks

    def __repr__(self) -> str:
        return f"MockSet(n_mocks={self.n_mocks}, n_bins={self.n_bins})"

    def _repr_html_(self) -> str:
        fields = {"n_mocks": self.n_mocks, "n_bins": self.n_bins, "unit of x": self.unit}
        fields |= {"first mock": self.get_name(0), "last mock": self.get_name(self.n_mocks - 1)}
        elements = {"block": self.labels, "x": self.x, "first mock": self._values[0]}
        return format_html("MockSet", fields, bins=elements)


@dataclass(frozen=True, eq=False)
class MockChecks:
    """The findings of `check_mocks`. The bins' shapes and the convergence exclude the outliers.

    Parameters
    ----------
    outliers : ndarray of int
        The rows of the outliers.
    leave_one_out_chi2 : ndarray, shape (n_mocks,)
        Each mock's chi2 against the other mocks that are not outliers.
    chi2_limit : float
        The threshold for an outlier.
    duplicates : list of list of int
        Groups of identical mocks.
    non_gaussian_bins : ndarray of int
        The bins that fail a test of skewness or kurtosis, which needs 20 mocks.
    skewness, excess_kurtosis : ndarray, shape (n_bins,)
        The shape of each bin's distribution.
    convergence : Convergence
        Estimates from the first mocks, compared with that from all.
    """

    outliers: Indices
    leave_one_out_chi2: Floats
    chi2_limit: float
    duplicates: list[list[int]]
    non_gaussian_bins: Indices
    skewness: Floats
    excess_kurtosis: Floats
    convergence: Convergence

    def _repr_html_(self) -> str:
        names = ["outliers", "chi2_limit", "duplicates", "non_gaussian_bins"]
        fields = {name: getattr(self, name) for name in names}
        return format_html("MockChecks", fields, convergence=vars(self.convergence))


def check_mocks(
    mocks: MockSet, false_alarm: float = FALSE_ALARM, *, threads: int | None = None
) -> MockChecks:
    """Look for outliers, duplicates and non-Gaussian bins, and measure the convergence.

    Parameters
    ----------
    mocks : MockSet
        The mocks to check. There must be at least n_bins + 3.
    false_alarm : float
        The probability that Gaussian mocks have any mock flagged; likewise any bin.
    threads : int, optional
        The number of threads.

    Returns
    -------
    MockChecks
    """
    if not isinstance(mocks, MockSet):
        raise ValueError(f"mocks is a {type(mocks).__name__}; pass it through lsscov.read_mocks.")
    outliers = mocks.outliers(false_alarm, threads=threads)
    inliers = mocks.drop(outliers)
    estimate = inliers.estimate(threads=threads, outliers="keep")
    mean, chi2 = np.asarray(estimate.mean), np.empty(len(mocks))
    chi2[np.delete(np.arange(len(mocks)), outliers)] = diagnostics.compute_leave_one_out_chi2(
        inliers.values, estimate, threads
    )
    kernel = simd.chi2.Chi2(estimate.whitener.matrix, mean)
    chi2[outliers] = compute_row_chi2(kernel, mocks.values[outliers], threads)
    standardized = (inliers.values - mean) / estimate.sigma
    shapes = diagnostics.compute_shape_statistics(standardized)
    return MockChecks(
        outliers,
        chi2,
        diagnostics.compute_chi2_limit(len(inliers), mocks.n_bins, false_alarm),
        diagnostics.find_duplicates(mocks.values),
        diagnostics.find_non_gaussian_bins(standardized, *shapes, false_alarm / mocks.n_bins),
        *shapes,
        diagnostics.measure_convergence(inliers.values, estimate.sigma, threads),
    )
