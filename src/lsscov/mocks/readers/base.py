"""The interface of a reader, and arithmetic on ranges of mock indices."""

import itertools
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator

import numpy as np

from ..._typing import Floats
from ...covariance.accumulator import BUFFER_ROWS
from ...covariance.provenance import Batch
from ...io.reporting import report_interpretation
from ..selection import ColumnSelection

# Mocks, by their indices in the source.
type IndexRanges = list[range]

# The number of mocks that are compared to find constant columns.
SAMPLE_SIZE = 8
_BATCH_VALUES = 1 << 19
_CACHE_BYTES = 1 << 28


class MockReader(ABC):
    """Yields the mocks of a source in batches. `n_mocks` is None if only reading would tell."""

    selection: ColumnSelection
    n_mocks: int | None
    key: str | None = None
    format_name: str = "array"
    description: str = "one mock a row"
    # The name of each mock of an array in memory, if it has labels.
    mock_names: tuple[str, ...] = ()
    # The mocks that a worker reads between reports; None if skipping is as slow as reading.
    round_size: int | None = 4096

    @abstractmethod
    def read_batches(self, ranges: IndexRanges | None, threads: int | None) -> Iterator[Batch]:
        """Yield the mocks at `ranges`, or all of them."""

    @abstractmethod
    def list_items(self) -> list[tuple[str, int]]:
        """Return the name of each file or array, in order, and its number of mocks."""

    def count_mocks(self) -> int | None:
        """Return the number of mocks, if it can be found without consuming the source."""
        return self.n_mocks

    def report(self, entries: list[str]) -> None:
        """Report in one line how the source with the paths or patterns `entries` is read."""

        def describe() -> str:
            count = "" if self.n_mocks is None else f"{self.n_mocks} mocks, "
            return (
                f"{self.format_name}, {count}{self.description}; {self.selection.format_summary()}"
            )

        more = f" and {len(entries) - 1} more" if len(entries) > 1 else ""
        report_interpretation(entries[0] + more, describe)

    def read_rows(self, ranges: IndexRanges) -> Floats:
        """Return the mocks at `ranges` as one array."""
        batches = self.read_batches(ranges, 1)
        return np.concatenate([batch.rows.astype(np.float64) for batch in batches])

    def get_stat_signature(self, name: str) -> int:
        """Return a number that changes when the item `name` may have; 0 if it has no file."""
        if not name:
            return 0
        status = os.stat(name)
        return hash((status.st_size, status.st_mtime_ns, status.st_ctime_ns)) % 2**63

    def restrict_to(self, ranges: IndexRanges) -> tuple[MockReader, IndexRanges]:
        """Return the smallest reader, and its ranges, with which a worker can read `ranges`."""
        return self, ranges

    def get_full_range(self) -> IndexRanges:
        """Return the indices of all the mocks."""
        return [range(self.n_mocks or sum(count for _, count in self.list_items()))]


class CachingReader(MockReader):
    """Keeps the batches of another reader for later passes, if they fit in 256 MiB."""

    def __init__(self, reader: MockReader) -> None:
        self._reader, self.selection, self.n_mocks = reader, reader.selection, reader.n_mocks
        self.cache: list[Batch] | None = None

    def read_batches(self, ranges: IndexRanges | None, threads: int | None) -> Iterator[Batch]:
        if self.cache is not None and ranges is None:
            yield from self.cache
            return
        fits = (self.n_mocks or 0) * len(self.selection.bins) * 8 < _CACHE_BYTES and ranges is None
        batches, size = list[Batch](), 0 if fits else _CACHE_BYTES
        for batch in self._reader.read_batches(ranges, threads):
            size += batch.rows.nbytes
            if size < _CACHE_BYTES:
                batches.append(Batch(batch.rows.copy(), batch.names, batch.first_row))
            yield batch
        if size < _CACHE_BYTES:
            self.cache = batches

    def list_items(self) -> list[tuple[str, int]]:
        return self._reader.list_items()


def count_indices(ranges: IndexRanges) -> int:
    """Return the number of mocks in `ranges`."""
    return sum(map(len, ranges))


def partition_ranges(ranges: IndexRanges, count: int) -> list[IndexRanges]:
    """Split `ranges` into `count` consecutive parts of nearly equal size, some perhaps empty."""
    total, remaining = count_indices(ranges), iter(ranges)
    current, parts = range(0), list[IndexRanges]()
    for start, stop in itertools.pairwise(total * index // count for index in range(count + 1)):
        parts.append([])
        while start < stop:
            current = current or next(remaining)
            head, current = current[: stop - start], current[stop - start :]
            parts[-1].append(head)
            start += len(head)
    return parts


def subtract_ranges(ranges: IndexRanges, removed: IndexRanges) -> IndexRanges:
    """Return the indices of `ranges` that are not in `removed`."""
    result, removed = [], sorted(removed, key=lambda gap: gap.start)
    for current in ranges:
        start = current.start
        for gap in removed:
            result.append(range(start, min(gap.start, current.stop)))
            start = max(start, gap.stop)
        result.append(range(start, current.stop))
    return list(filter(None, result))


def split_into_rounds(reader: MockReader, ranges: IndexRanges, workers: int) -> list[IndexRanges]:
    """Split `ranges` into rounds, after each of which the workers can save, stop or report."""
    if reader.round_size is None:
        return [ranges]
    round_count = -(-count_indices(ranges) // (workers * reader.round_size))
    return partition_ranges(ranges, max(1, round_count))


def choose_batch_size(n_values: int) -> int:
    """Return the number of mocks of `n_values` values to hold at once."""
    return max(BUFFER_ROWS, _BATCH_VALUES // n_values)
