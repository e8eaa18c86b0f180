"""The Dask backend: workers accumulate tasks, and only their sums are transferred."""

import copy
import itertools
from collections import deque
from collections.abc import Generator, Iterator
from typing import Any

from ..._utils.validation import as_real_array, import_optional
from ...covariance.accumulator import AccumulationState
from ...covariance.estimate import Estimate
from ...covariance.screening import OutlierScreen
from ..detection import open_reader
from ..readers.arrays import ArrayReader, VectorExtractor
from ..readers.base import IndexRanges, MockReader, count_indices, partition_ranges, subtract_ranges
from ..runner import Backend, RunConfig, consume_batches, run_estimation
from ..selection import SourceOptions

# Tasks a round for each thread of the cluster, so that a slow worker delays little.
_TASKS_PER_THREAD = 2
# A round has at least this many tasks, so that workers that join during it find some.
_MIN_TASKS = 8
_POLL_SECONDS = 0.25


class DaskBackend(Backend):
    """Submits rounds of tasks to `client`. `array` is the source, if that is an array in memory."""

    is_distributed = True

    def __init__(self, client: Any, array: Any) -> None:
        self._client, self._array = client, array

    def accumulate(
        self, state: AccumulationState, reader: MockReader, ranges: IndexRanges | None
    ) -> Generator[int]:
        assert ranges is not None
        rounds = self._submit_rounds(state, reader, ranges)
        # The next round is queued while this one finishes, so that no worker is idle.
        running = deque(itertools.islice(rounds, 2))
        try:
            while running:
                future, count = running[0]
                try:
                    result = future.result(timeout=_POLL_SECONDS)
                except TimeoutError:
                    if future.status == "error":
                        raise
                    yield 0
                    continue
                running.popleft()
                running.extend(itertools.islice(rounds, 1))
                result = copy.deepcopy(result)  # workers in this process return the original
                state.merge_sums(result.moments, result.provenance)
                yield count
        finally:
            self._client.cancel([future for future, _ in running])

    def _submit_rounds(
        self, state: AccumulationState, reader: MockReader, pending: IndexRanges
    ) -> Iterator[tuple[Any, int]]:
        """Yield each round's future and size. Workers are counted again for every round."""
        client, settings = self._client, (state.outliers, state.screen)
        while total := count_indices(pending):
            task_count = max(1, sum(client.nthreads().values()))
            ranges = pending
            if reader.round_size is not None:
                task_count = max(_MIN_TASKS, _TASKS_PER_THREAD * task_count)
                ranges = partition_ranges(pending, -(-total // (task_count * reader.round_size)))[0]
            pending = subtract_ranges(pending, ranges)
            if self._array is None:
                tasks = map(reader.restrict_to, filter(None, partition_ranges(ranges, task_count)))
                futures = [
                    client.submit(_accumulate_ranges, *task, *settings, pure=False)
                    for task in tasks
                ]
            else:
                assert isinstance(reader, ArrayReader)
                chunk_tasks = self._build_chunk_tasks(ranges, reader.extractor, settings)
                futures = client.compute(list(chunk_tasks))
            while len(futures) > 1:
                futures = [
                    client.submit(_merge_states, *pair, pure=False) if pair[1:] else pair[0]
                    for pair in itertools.batched(futures, 2, strict=False)
                ]
            yield futures[0], count_indices(ranges)

    def _build_chunk_tasks(
        self, ranges: IndexRanges, extractor: VectorExtractor, settings: tuple[Any, ...]
    ) -> Iterator[Any]:
        delayed, array = import_optional("dask", "a cluster").delayed, self._array
        for indices in ranges:
            rows = array[indices.start : indices.stop].rechunk(
                dict.fromkeys(range(1, array.ndim), -1)
            )
            starts = itertools.accumulate(rows.chunks[0], initial=indices.start)
            for chunk, start in zip(rows.to_delayed().ravel(), starts, strict=False):
                yield delayed(_accumulate_chunk)(chunk, start, extractor, *settings)


def estimate_with_dask(
    source: Any, options: SourceOptions, config: RunConfig, client: Any
) -> Estimate:
    """Run `estimate` on the workers of `client`."""
    if not hasattr(client, "nthreads"):
        raise ValueError(f"client is a {type(client).__name__}; give a dask.distributed.Client.")
    reader, array = open_reader(source, options, config.outliers, absolute=True), None
    if isinstance(reader, ArrayReader) and (values := reader.get_memory_array()) is not None:
        array = import_optional("dask.array", "an array on a cluster").asarray(values)
    return run_estimation(reader, config, DaskBackend(client, array))


def _accumulate_ranges(
    reader: MockReader, ranges: IndexRanges, outliers: Any, screen: OutlierScreen
) -> AccumulationState:
    state = AccumulationState(reader.selection.bins, outliers, 1)
    state.screen = copy.copy(screen)
    sum(consume_batches(state, reader, ranges))
    return state


def _accumulate_chunk(
    mocks: Any, start: int, extractor: VectorExtractor, outliers: Any, screen: OutlierScreen
) -> AccumulationState:
    state = AccumulationState(extractor.selection.bins, outliers, 1)
    state.screen = copy.copy(screen)
    rows = as_real_array(mocks, "source")
    state.add_batch(extractor.extract_batch(rows, "", start, extractor.identity))
    return state


def _merge_states(first: AccumulationState, second: AccumulationState) -> AccumulationState:
    """Merge without changing the inputs, since a task runs again if its worker is lost."""
    merged = copy.deepcopy(first)
    merged.merge_sums(
        second.moments if merged.moments else copy.deepcopy(second.moments), second.provenance
    )
    return merged
