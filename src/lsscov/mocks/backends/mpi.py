"""The MPI backend: each rank accumulates a partition of every round."""

import dataclasses
from collections.abc import Callable, Generator
from functools import partial
from typing import Any

from ..._utils.mpi import choose_threads_per_rank, duplicate_communicator, run_collectively
from ...covariance.accumulator import AccumulationState
from ...covariance.estimate import Estimate
from ..detection import is_array, open_reader
from ..mockset import MockSet
from ..readers.arrays import ArrayReader
from ..readers.base import (
    IndexRanges,
    MockReader,
    count_indices,
    partition_ranges,
    split_into_rounds,
)
from ..runner import Backend, RunConfig, consume_batches, run_estimation
from ..selection import SourceOptions


class MPIBackend(Backend):
    """Runs on every rank of `comm`. Rank 0 is the root, and holds the checkpoint."""

    is_distributed = True

    def __init__(self, comm: Any) -> None:
        self._comm, self.is_root = comm, comm.rank == 0

    def accumulate(
        self, state: AccumulationState, reader: MockReader, ranges: IndexRanges | None
    ) -> Generator[int]:
        assert ranges is not None
        for round_ranges in split_into_rounds(reader, ranges, self._comm.size):
            own_ranges = partition_ranges(round_ranges, self._comm.size)[self._comm.rank]
            self.run_step(partial(sum, consume_batches(state, reader, own_ranges)))
            yield count_indices(round_ranges)

    def run_step[T](self, step: Callable[[], T]) -> T:
        return run_collectively(self._comm, step)

    def broadcast[T](self, value: T) -> T:
        result: T = self._comm.bcast(value)
        return result

    def reduce_any(self, flag: bool) -> bool:
        return any(self._comm.allgather(flag))

    def reduce_state(self, state: AccumulationState, *, broadcast: bool) -> None:
        state.reduce_ranks(self._comm, broadcast=broadcast)


def estimate_with_mpi(
    source: Any, options: SourceOptions, config: RunConfig, comm: Any
) -> Estimate:
    """Run `estimate` on every rank of `comm`."""
    with duplicate_communicator(comm) as own_comm:
        threads = config.threads or choose_threads_per_rank(own_comm)
        open_source = partial(open_reader, source, options, config.outliers, absolute=True)
        is_local = any(own_comm.allgather(isinstance(source, MockSet) or is_array(source)))
        reader = (_open_on_every_rank if is_local else _open_on_root)(open_source, own_comm)
        config = dataclasses.replace(config, threads=threads)
        return run_estimation(reader, config, MPIBackend(own_comm))


def _open_on_root(open_source: Callable[[], MockReader], comm: Any) -> MockReader:
    """List the files once for all ranks, since more may be arriving."""

    def list_source() -> MockReader:
        reader = open_source()
        reader.get_full_range()  # lists an archive, and rejects an iterable
        return reader

    reader: MockReader = comm.bcast(run_collectively(comm, lambda: comm.rank or list_source()))
    return reader


def _open_on_every_rank(open_source: Callable[[], MockReader], comm: Any) -> MockReader:
    reader = run_collectively(comm, open_source)
    identity = reader.extractor.identity if isinstance(reader, ArrayReader) else 0
    if len(set(comm.allgather((reader.n_mocks, identity)))) > 1:
        raise ValueError(
            "the ranks hold different arrays, but with comm they partition the rows of one. To "
            "combine each rank's own mocks, use Accumulator().update(mocks).reduce(comm)."
        )
    return reader
