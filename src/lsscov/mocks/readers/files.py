"""Readers for one mock a file, on disk or in an archive."""

import copy
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from typing import Any

import numpy as np

from ..._typing import Floats
from ...covariance.provenance import Batch
from ...io.batch import BatchTableReader, TableRequest
from ...io.files import decompress_gzip
from ...io.paths import Archive
from ...io.registry import parse_table
from ...io.table import Table
from ..selection import SourceOptions
from .base import SAMPLE_SIZE, IndexRanges, MockReader, choose_batch_size

# With this many files a batch, a slow file system still reaches a checkpoint or a Ctrl-C soon.
_MAX_FILES = 2048
_MAX_BUFFERED_BYTES = 1 << 24


class _TableReader(MockReader):
    """Reads files that must have the layout of the first."""

    def __init__(
        self,
        table: Table,
        content: bytes,
        options: SourceOptions,
        list_sample: Callable[[], tuple[list[str], list[bytes] | None]],
    ) -> None:
        """`list_sample` returns the first few file names, and their contents if in memory."""
        self.first_table, self._content, self.key = table, content, options.key
        self.format_name, self._name = table.format_name, table.path

        def read_sample() -> Floats:
            names, contents = list_sample()
            count = len(names) if table.text is not None else min(3, len(names))  # binary is slow
            sample = np.empty((count, table.values.size))
            request = TableRequest(np.arange(table.values.size), selector="number")
            reader = BatchTableReader(table, content, request, self.key, checks_endings=False)
            reader.read(names[:count], contents, sample, 1)
            return sample.reshape(count, *table.values.shape)

        self.selection = options.select_from_table(table, read_sample)
        self._batch_size = min(_MAX_FILES, choose_batch_size(len(self.selection.bins)))

    def _parse_batches(
        self, batches: Iterable[tuple[list[str], list[bytes] | None]], threads: int | None
    ) -> Iterator[Batch]:
        tables = BatchTableReader(self.first_table, self._content, self.selection.request, self.key)
        shape = min(self._batch_size, self.n_mocks or _MAX_FILES), len(self.selection.bins)
        buffer = np.empty(shape)
        for names, contents in batches:
            tables.read(names, contents, buffer[: len(names)], threads)
            yield Batch(buffer[: len(names)], names)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"first_table": None}  # its dialect is compiled, and does not pickle

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ = state
        self.first_table = parse_table(self._content, self._name, self.key)


class FileReader(_TableReader):
    """Reads files on disk, in the order of `paths`."""

    description = "one mock a file"

    def __init__(
        self, paths: list[str], first: Table, content: bytes, options: SourceOptions
    ) -> None:
        # A pipe can be read only once, so it is not sampled.
        sample = [path for path in paths[:SAMPLE_SIZE] if os.path.isfile(path)]
        super().__init__(first, content, options, lambda: (sample, None))
        self.paths, self.n_mocks = paths, len(paths)

    def read_batches(self, ranges: IndexRanges | None, threads: int | None) -> Iterator[Batch]:
        paths, size = self.paths if ranges is None else self._get_paths(ranges), self._batch_size
        batches = ((paths[start : start + size], None) for start in range(0, len(paths), size))
        return self._parse_batches(batches, threads)

    def list_items(self) -> list[tuple[str, int]]:
        return [(path, 1) for path in self.paths]

    def restrict_to(self, ranges: IndexRanges) -> tuple[MockReader, IndexRanges]:
        reader = copy.copy(self)
        reader.paths = self._get_paths(ranges)
        reader.n_mocks = len(reader.paths)
        return reader, [range(reader.n_mocks)]

    def _get_paths(self, ranges: IndexRanges) -> list[str]:
        return [path for indices in ranges for path in self.paths[indices.start : indices.stop]]


class ArchiveReader(_TableReader):
    """Reads the members of archives, in the order in which they are stored."""

    round_size, description = None, "one mock a member of the archive"

    def __init__(self, archives: list[Archive], options: SourceOptions) -> None:
        with closing(archives[0].members()) as members:
            sample = {name: read() for name, read in itertools.islice(members, SAMPLE_SIZE)}
        name = next(iter(sample))
        content = decompress_gzip(sample[name], name)
        first = parse_table(content, name, options.key)
        super().__init__(first, content, options, lambda: (list(sample), list(sample.values())))
        self.archives, self.n_mocks = archives, None
        self._items: list[tuple[str, int]] = []

    def read_batches(self, ranges: IndexRanges | None, threads: int | None) -> Iterator[Batch]:
        return self._parse_batches(self._extract_members(ranges), threads)

    def list_items(self) -> list[tuple[str, int]]:
        if not self._items:
            self._items = [(name, 1) for archive in self.archives for name, _ in archive.members()]
        return self._items

    def count_mocks(self) -> int:
        return len(self.list_items())

    def get_stat_signature(self, name: str) -> int:
        paths = (archive.path for archive in self.archives if name.startswith(f"{archive.path}/"))
        return super().get_stat_signature(next(paths))

    def _extract_members(
        self, ranges: IndexRanges | None
    ) -> Iterator[tuple[list[str], list[bytes]]]:
        requested = None if ranges is None else set(itertools.chain(*ranges))
        members = itertools.chain.from_iterable(archive.members() for archive in self.archives)
        stop = None if requested is None else max(requested, default=-1) + 1
        names, contents, buffered_bytes = list[str](), list[bytes](), 0
        for index, (name, read_member) in enumerate(itertools.islice(members, stop)):
            if requested is None or index in requested:
                names.append(name)
                contents.append(read_member())
                buffered_bytes += len(contents[-1])
                if len(names) == self._batch_size or buffered_bytes > _MAX_BUFFERED_BYTES:
                    yield names, contents
                    names, contents, buffered_bytes = [], [], 0
        if names:
            yield names, contents
