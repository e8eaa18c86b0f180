"""Readers for arrays of many mocks: in memory, in files, or from an iterable."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..._kernels import simd
from ..._typing import AnyArray
from ..._utils.validation import as_real_array
from ...covariance.accumulator import BUFFER_ROWS
from ...covariance.provenance import Batch
from ...data.bins import Bins
from ...io.batch import TableRequest
from ...io.table import Table
from ..selection import ColumnSelection, SourceOptions
from .base import SAMPLE_SIZE, IndexRanges, MockReader, choose_batch_size

# Arrays that need no copy are passed on as views, of about this many operations and rows at most.
_VIEW_OPERATIONS, _VIEW_ROWS = 1 << 35, 1 << 17


@dataclass(frozen=True, eq=False)
class ArraySource:
    """A (mocks, bins) or (mocks, rows, columns) array. `name` is empty if it has no file."""

    name: str
    open_array: Callable[[], AbstractContextManager[Any]]


class VectorExtractor:
    """Extracts data vectors from mocks like those of `sample`, the first few.

    A mock is a vector after `index_count` indices, or a table whose columns may have `names`.
    """

    def __init__(
        self,
        sample: AnyArray,
        name: str,
        options: SourceOptions,
        bins: Bins | None = None,
        index_count: int = 0,
        names: tuple[str, ...] = (),
    ) -> None:
        self.first_mock = first_mock = np.array(sample[0])
        if first_mock.ndim == 1:
            vector = options.select_from_vector(len(first_mock) - index_count, name, bins)
            request = TableRequest(vector.flat_indices + index_count)
            self.selection = ColumnSelection(request, vector.bins)
        else:
            self._table = Table(name, first_mock.astype(np.float64), names)
            self.selection = options.select_from_table(self._table, lambda: sample)
        is_contiguous = bool((np.diff(self.selection.flat_indices) == 1).all())
        self.returns_views = first_mock.ndim == 1 and is_contiguous
        self.identity = self.compute_identity(first_mock)

    def compute_identity(self, mock: AnyArray) -> int:
        """Return the fingerprint of a mock's data vector."""
        return int(
            simd.digest.compute_fingerprints(mock.ravel()[None, self.selection.flat_indices])[0]
        )

    def extract_batch(self, mocks: AnyArray, name: str, first_row: int, identity: int) -> Batch:
        """Return the data vectors of consecutive mocks."""
        indices = self.selection.flat_indices
        if self.returns_views:
            return Batch(mocks[:, indices[0] : indices[-1] + 1], [name], first_row, identity)
        rows = mocks.reshape(len(mocks), self.first_mock.size).take(indices, axis=1)
        batch = Batch(rows, [name], first_row, identity)
        if self.first_mock.ndim == 2:
            self.selection.request.check_tables(mocks, self._table, batch.format_name)
        return batch


class ArrayReader(MockReader):
    """Reads the rows of arrays, one array after another."""

    def __init__(
        self,
        sources: list[ArraySource],
        options: SourceOptions,
        bins: Bins | None = None,
        *,
        index_count: int = 0,
        names: tuple[str, ...] = (),
        description: str = "mocks along axis 0",
    ) -> None:
        self.key, self.description = options.key, description
        self._sources, self._lengths, self._identities = sources, list[int](), list[int]()
        for source in sources:
            name = source.name or "the array"
            with source.open_array() as array:
                shape = tuple(array.shape)
                if len(shape) not in (2, 3) or 0 in shape:
                    raise ValueError(
                        f"{name} has shape {shape}. Give (mocks, bins) or (mocks, rows, columns), "
                        "with at least 2 mocks."
                    )
                count = SAMPLE_SIZE if len(shape) == 3 and not self._lengths else 1
                sample = np.array(as_real_array(array[0:count], name))
                first_mock = sample[0]
            if not self._lengths:
                self.extractor = VectorExtractor(sample, name, options, bins, index_count, names)
            if first_mock.shape != self.extractor.first_mock.shape:
                raise ValueError(
                    f"the mocks of {name} have shape {first_mock.shape}, but those of "
                    f"{sources[0].name} have {self.extractor.first_mock.shape}. Write it again, "
                    "or remove it."
                )
            self._lengths.append(shape[0])
            self._identities.append(self.extractor.compute_identity(first_mock))
        self.selection, self.n_mocks = self.extractor.selection, sum(self._lengths)
        view_rows = max(BUFFER_ROWS, _VIEW_OPERATIONS // (len(self.selection.bins) + 50) ** 2)
        self._view_rows, self.round_size = min(view_rows, _VIEW_ROWS), max(2048, 2 * view_rows)

    def read_batches(self, ranges: IndexRanges | None, threads: int | None) -> Iterator[Batch]:
        ranges, offset = self.get_full_range() if ranges is None else ranges, 0
        for source, length, identity in zip(
            self._sources, self._lengths, self._identities, strict=True
        ):
            local_ranges = [
                range(max(r.start - offset, 0), min(r.stop - offset, length)) for r in ranges
            ]
            offset += length
            if not any(local_ranges):
                continue
            with source.open_array() as array:
                is_view = self.extractor.returns_views and isinstance(array, np.ndarray)
                step = self._view_rows if is_view else choose_batch_size(math.prod(array.shape[1:]))
                for rows in local_ranges:
                    for start in rows[::step]:
                        mocks = as_real_array(array[start : min(start + step, rows.stop)], "source")
                        yield self.extractor.extract_batch(mocks, source.name, start, identity)

    def get_memory_array(self) -> Any:
        """Return the array, with the mocks along axis 0; None if it is in files."""
        if self._sources[0].name:
            return None
        with self._sources[0].open_array() as array:
            return array

    def list_items(self) -> list[tuple[str, int]]:
        return [(source.name, n) for source, n in zip(self._sources, self._lengths, strict=True)]


class IterableReader(MockReader):
    """Reads items once: each is a mock like those of `sample`, or an array of such mocks."""

    n_mocks, description = None, "an iterable of mocks, or of blocks of them"

    def __init__(
        self,
        items: Iterable[Any],
        sample: AnyArray,
        options: SourceOptions,
        bins: Bins | None = None,
    ) -> None:
        self._items, self._extractor = items, VectorExtractor(sample, "the blocks", options, bins)
        self.selection = self._extractor.selection

    def read_batches(self, ranges: IndexRanges | None, threads: int | None) -> Iterator[Batch]:
        row_count = 0
        for mocks in self._group_items():
            yield self._extractor.extract_batch(mocks, "", row_count, self._extractor.identity)
            row_count += len(mocks)

    def _group_items(self) -> Iterator[AnyArray]:
        """Yield large items as they are, and copy small ones into a buffer."""
        shape = self._extractor.first_mock.shape
        buffer, count = np.empty((BUFFER_ROWS, *shape)), 0
        for index, item in enumerate(self._items):
            mocks = as_real_array(item, f"block {index}")
            if shape not in (mocks.shape, mocks.shape[1:]):
                raise ValueError(
                    f"block {index} has shape {mocks.shape}; each must be one mock of shape "
                    f"{shape}, or several, one a row."
                )
            mocks = mocks[None] if mocks.shape == shape else mocks
            if count and count + len(mocks) > BUFFER_ROWS:
                yield buffer[:count]
                count = 0
            if len(mocks) >= BUFFER_ROWS:
                yield mocks
            else:
                buffer[count : count + len(mocks)] = mocks
                count += len(mocks)
        if count:
            yield buffer[:count]

    def list_items(self) -> list[tuple[str, int]]:
        raise ValueError(
            "an iterable can be neither partitioned nor resumed. Give files or an array; or fill "
            "an Accumulator on each rank, and call its reduce."
        )
