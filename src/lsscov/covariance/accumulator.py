"""The running mean and covariance of mocks that are never all in memory."""

import copy
from collections.abc import Callable, Iterable
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from .._kernels import simd
from .._typing import AnyArray, Floats
from .._utils.moments import Moments
from .._utils.validation import as_real_array, check_memory, find_first_true
from ..data.alignment import check_same_bins
from ..data.bins import Bins, resolve_bins
from ..exceptions import OutlierError, TooFewMocksError
from .estimate import Estimate
from .noise import WishartNoise
from .provenance import Batch, ProvenanceRecord
from .screening import REFERENCE_SIZE, OutlierPolicy, OutlierScreen, validate_outlier_policy

# Updating the matrix costs as much for one row as for dozens, so small blocks are buffered.
BUFFER_ROWS = 254


class AccumulationState:
    """The moments of some mocks and the record of those mocks, which change together."""

    def __init__(self, bins: Bins, outliers: OutlierPolicy, threads: int | None) -> None:
        check_covariance_memory(len(bins))
        self.bins, self.outliers, self.threads = bins, validate_outlier_policy(outliers), threads
        self.moments: Moments | None = None
        self.provenance, self.screen = ProvenanceRecord(len(bins)), OutlierScreen(len(bins))

    @property
    def n_mocks(self) -> int:
        """The number of mocks accumulated."""
        return 0 if self.moments is None else int(self.moments.weight)

    def add_batch(self, batch: Batch) -> None:
        """Screen and accumulate `batch`. If it is rejected, the sums do not change."""
        rows, extreme = batch.rows, np.arange(0)
        if not len(rows):
            return
        if self.outliers != "keep":
            self.screen.extend_reference(rows)
        fingerprints, scores = self.screen.scan(rows, self.threads)
        if not np.isfinite(scores.max()):
            check_finite_rows(rows, self.bins, batch.format_name)
        if self.outliers != "keep":
            extreme, sigmas = self.screen.find_extreme_rows(rows, scores)
            if extreme.size and self.outliers == "raise":
                raise build_outlier_error(list(map(batch.format_name, extreme.tolist())), sigmas[0])
        kept = np.delete(rows, extreme, axis=0) if extreme.size else rows
        if len(kept):
            self.moments = self.moments or Moments(np.array(kept[0], dtype=np.float64))
            self.moments.add([kept], threads=self.threads)
        self.provenance.add_batch(batch, fingerprints, extreme)

    def merge_sums(self, moments: Moments | None, provenance: ProvenanceRecord) -> None:
        """Add other mocks. `moments` may be adopted, so the caller must not use it again."""
        if self.moments is None:
            self.moments = moments
        elif moments is not None:
            self.moments.merge(moments)
        self.provenance.merge(provenance)

    def reduce_ranks(self, comm: Any, *, broadcast: bool) -> None:
        """Move every rank's mocks to rank 0; with `broadcast`, give every rank a copy of all."""
        from .._utils import mpi

        mpi.reduce_moments(comm, lambda: (self.moments, self.provenance), self.merge_sums)
        if comm.rank:
            self.moments, self.provenance = None, ProvenanceRecord(len(self.bins))
        if broadcast:
            self.moments, self.provenance = mpi.broadcast_moments(
                comm, self.moments, self.provenance
            )

    def build_estimate(self, *, in_place: bool) -> Estimate:
        """Return the estimate. `in_place` reuses the memory of the sums, which ends their use."""
        if self.moments is None or self.n_mocks < 2:
            raise _build_count_error(self.n_mocks)
        self.provenance.check_listed_once()
        if self.outliers != "keep":
            self.provenance.check_duplicates(self.n_mocks, len(self.bins))
        noise, moments = WishartNoise(self.n_mocks), self.moments
        matrix = moments.compute_covariance(
            moments.weight - 1, in_place=in_place, threads=self.threads
        )
        if not np.isfinite(matrix.diagonal()).all():
            (index,) = find_first_true(~np.isfinite(matrix.diagonal()))
            raise ValueError(f"the variance of bin {index} overflows float64. Rescale the mocks.")
        provenance = self.provenance if in_place else copy.deepcopy(self.provenance)
        mean = moments.origin + moments.offset
        return Estimate.from_validated(matrix, mean, self.bins, noise, provenance)


class Accumulator:
    """The running mean and covariance of mocks, in float64.

    Its memory does not grow with the number of mocks. It pickles, and merges with others.

    Parameters
    ----------
    x, edges, bins
        The bins of each mock, as for `Covariance`.
    threads : int, optional
        The number of threads; by default OMP_NUM_THREADS, or else every available CPU.
    outliers : {"raise", "drop", "keep"}
        What `estimate` does if a mock is an extreme outlier. Duplicates raise unless it is "keep".

    Attributes
    ----------
    state : AccumulationState or None
        The sums over all mocks but `buffered_rows`.
    """

    def __init__(
        self,
        *,
        x: ArrayLike | None = None,
        edges: ArrayLike | None = None,
        threads: int | None = None,
        bins: Bins | None = None,
        outliers: OutlierPolicy = "raise",
    ) -> None:
        self._description, self._threads = (bins, x, edges), threads
        self._outliers = validate_outlier_policy(outliers)
        self.state: AccumulationState | None = None
        self._buffer: Floats = np.empty((0, 0))
        self._buffered_count = self._row_count = self._first_fingerprint = 0

    @property
    def n_mocks(self) -> int:
        """The number of mocks added so far."""
        return self._buffered_count + (0 if self.state is None else self.state.n_mocks)

    @property
    def n_bins(self) -> int | None:
        """The length of a mock, once one has been added."""
        return None if self.state is None else len(self.state.bins)

    @property
    def buffered_rows(self) -> Floats:
        """The most recent mocks, at most 254, which are not yet in the sums."""
        return self._buffer[: self._buffered_count]

    def update(self, block: ArrayLike) -> Self:
        """Add mocks. If the block is rejected, nothing changes.

        Parameters
        ----------
        block : array_like, shape (n_bins,) or (n_mocks, n_bins)
            One mock, or several with one a row. It is copied or consumed before this returns.

        Returns
        -------
        Self
        """
        rows = as_real_array(block, "block")
        if rows.shape == self._buffer.shape[1:] and self._buffered_count < len(self._buffer):
            # The fast path for a single mock; the general path takes three times as long.
            self._buffer[self._buffered_count] = rows
            if np.isfinite(rows).all():
                self._buffered_count += 1
                return self
        if rows.ndim not in (1, 2) or not rows.shape[-1]:
            raise ValueError(
                f"block must be one mock or a (mocks, bins) array, but its shape is {rows.shape}."
            )
        rows = np.atleast_2d(rows)
        if len(rows):
            state = self._get_or_create_state(rows.shape[1], "the block")
            check_finite_rows(rows, state.bins, lambda row: f"row {row} of the block")
            self.state = state
            self._add_rows(state, rows)
        return self

    def merge(self, other: Accumulator) -> Self:
        """Add the mocks of another accumulator.

        Parameters
        ----------
        other : Accumulator
            One with the same bins. It does not change.

        Returns
        -------
        Self
        """
        if not isinstance(other, Accumulator):
            raise ValueError(f"other is a {type(other).__name__}; only accumulators merge.")
        if other is self:
            raise ValueError("merging an accumulator with itself would count every mock twice.")
        if other.state is not None:
            state = self._get_or_create_state(len(other.state.bins), "the other accumulator")
            check_same_bins(other.state.bins, state.bins, ("the other accumulator", "this one"))
            state.bins = other.state.bins if state.bins.x is None else state.bins
            state.merge_sums(copy.deepcopy(other.state.moments), other.state.provenance)
            self.state = state
            if len(other.buffered_rows):
                self._add_rows(state, other.buffered_rows)
        return self

    def reduce(self, comm: Any) -> Accumulator:
        """Combine the accumulators of all MPI ranks. Every rank must call this.

        Parameters
        ----------
        comm : mpi4py.MPI.Comm
            The communicator.

        Returns
        -------
        Accumulator
            A new one with the mocks of every rank, on every rank.
        """
        from .._utils.mpi import duplicate_communicator

        result = Accumulator(threads=self._threads, outliers=self._outliers)
        with duplicate_communicator(comm) as own_comm:
            # A rank may have too few mocks to screen them by itself.
            sample = self.buffered_rows[: 1 + REFERENCE_SIZE // own_comm.size]
            found = own_comm.allgather(self.state and (self.state.bins, sample))
            if not (found := list(filter(None, found))):
                return result
            if len(sizes := sorted({len(bins) for bins, _ in found})) > 1:
                raise ValueError(f"the ranks have mocks of {sizes} bins. Give all the same bins.")
            state = result.state = self._create_state(found[0][0])
            for bins, rows in found:
                check_same_bins(bins, state.bins, ("one rank", "another"))
                state.screen.extend_reference(rows.reshape(-1, sizes[0]))
            if self.state is not None:
                state.merge_sums(copy.deepcopy(self.state.moments), self.state.provenance)
                state.add_batch(self._build_batch(self.buffered_rows))
            state.reduce_ranks(own_comm, broadcast=True)
        if self._outliers != "keep":
            state.provenance.check_duplicates(state.n_mocks, sizes[0])
        return result

    def estimate(self) -> Estimate:
        """Return the estimate from the mocks so far. More can be added afterwards.

        Returns
        -------
        Estimate
        """
        if self.state is None:
            raise _build_count_error(0)
        self._flush(self.state)
        if self._outliers == "raise" and self.state.provenance.dropped:
            raise build_outlier_error(self.state.provenance.dropped)
        return self.state.build_estimate(in_place=False)

    def _get_or_create_state(self, n_bins: int, name: str) -> AccumulationState:
        if self.state is None:
            check_covariance_memory(n_bins)
            return self._create_state(resolve_bins(*self._description, n_bins))
        if n_bins != self.n_bins:
            raise ValueError(
                f"{name} has {n_bins} bins, but the mocks so far have {self.n_bins}. Give every "
                "mock the same bins, one mock a row."
            )
        return self.state

    def _create_state(self, bins: Bins) -> AccumulationState:
        """Outliers are excluded at once, and `estimate` raises if the policy is "raise"."""
        return AccumulationState(
            bins, "keep" if self._outliers == "keep" else "drop", self._threads
        )

    def _add_rows(self, state: AccumulationState, rows: AnyArray) -> None:
        if len(rows) >= BUFFER_ROWS:
            state.screen.extend_reference(rows)
        if self._buffered_count + len(rows) > BUFFER_ROWS:
            self._flush(state)
        if len(rows) >= BUFFER_ROWS:
            self._accumulate(state, rows)
            return
        if not self._buffer.size:
            self._buffer = np.empty((BUFFER_ROWS, rows.shape[1]))
        self._buffer[self._buffered_count : self._buffered_count + len(rows)] = rows
        self._buffered_count += len(rows)

    def _flush(self, state: AccumulationState) -> None:
        if self._buffered_count:
            self._accumulate(state, self.buffered_rows)
            self._buffered_count = 0

    def _accumulate(self, state: AccumulationState, rows: AnyArray) -> None:
        batch = self._build_batch(rows)
        state.add_batch(batch)
        self._first_fingerprint, self._row_count = batch.identity, self._row_count + len(rows)

    def _build_batch(self, rows: AnyArray) -> Batch:
        identity = self._first_fingerprint or int(simd.digest.compute_fingerprints(rows[:1]).sum())
        return Batch(rows, [""], self._row_count, identity)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_buffer": self.buffered_rows}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ = state | {"_buffer": np.empty((0, 0)), "_buffered_count": 0}
        if self.state is not None and state["_buffered_count"]:
            self._add_rows(self.state, state["_buffer"])

    def __repr__(self) -> str:
        return f"Accumulator(n_mocks={self.n_mocks}, n_bins={self.n_bins})"


def check_covariance_memory(n_bins: int) -> None:
    """Raise unless two matrices of `n_bins` bins fit in memory."""
    check_memory(16 * n_bins**2, f"a covariance of {n_bins:,} bins", "Check that rows are mocks.")


def check_finite_rows(rows: AnyArray, bins: Bins, format_name: Callable[[int], str]) -> None:
    """Raise on NaN or infinity, naming the mock and the bin."""
    step = 1 + (1 << 18) // rows.shape[1]
    for start in range(0, len(rows), step):
        is_finite = np.isfinite(rows[start : start + step])
        if not is_finite.all():
            row, index = find_first_true(~is_finite)
            element = bins.format_element(index)
            raise ValueError(
                f"{format_name(start + row)} has {rows[start + row, index]} in bin {index}"
                f"{element and f' ({element})'}. Cut that bin with x_range, or remove the mock."
            )


def build_outlier_error(names: Iterable[str], sigmas: float | None = None) -> OutlierError:
    """Return the error for extreme outliers, the first of which deviates by `sigmas`."""
    first, *others = names
    size = "" if sigmas is None else f", up to {sigmas:.3g} standard deviations from the median"
    also = f" So are {len(others)} more: {', '.join(others[:8])}." if others else ""
    return OutlierError(
        f"{first} is an extreme outlier{size}, and would distort the covariance.{also} If it is a "
        "summary file, an unfilled row or a failed mock, remove it or pass outliers='drop'; if it "
        "is valid, pass outliers='keep'."
    )


def _build_count_error(n_mocks: int) -> TooFewMocksError:
    return TooFewMocksError(
        f"a covariance needs at least 2 mocks, and there is {n_mocks or 'none'}. Each mock is one "
        "file, or one row of an array."
    )
