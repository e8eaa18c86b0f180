"""Which mocks a result was accumulated from."""

import copy
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from .._typing import AnyArray, Floats, Indices
from ..exceptions import OutlierError

# The columns of `entries`: rows START to STOP of the file or array whose first mock has the
# fingerprint IDENTITY. CHECKSUM is the sum of their fingerprints.
IDENTITY, START, STOP, CHECKSUM = range(4)
_SAMPLE_SIZE = 4096
_PROBE_COUNT = 16
# Equal mocks are duplicates if chance would give fewer equal pairs than this.
_CHANCE_PAIRS = 1e-5


@dataclass(frozen=True, eq=False)
class Batch:
    """Consecutive mocks, one a row. `rows` is valid only until the next batch is read.

    For one mock a file, `names` has each row's file. For rows of an array, it has the array's file
    name or "", `first_row` is the index of the first row, and `identity` is the fingerprint of the
    array's first mock.
    """

    rows: AnyArray
    names: Sequence[str]
    first_row: int | None = None
    identity: int = 0

    def format_name(self, row: int) -> str:
        """Name one of the rows for a message."""
        if self.first_row is None:
            return self.names[row]
        return f"row {self.first_row + row}" + (f" of {self.names[0]}" if self.names[0] else "")


class ProvenanceRecord:
    """A name and an entry for each file or range of rows, and a sample of the mocks.

    The sample holds the 4096 mocks with the smallest fingerprints, so the samples of two sets
    that share mocks share them too. `sample` has the columns (fingerprint, IDENTITY, row), and
    `probe_values` has those mocks' values in `probe_bins`, which identify them after a cut.
    `parts` has a row (index, part count, mock count) for each part of a source that is included.
    """

    def __init__(self, n_bins: int) -> None:
        self.names: list[str] = []
        self.dropped: list[str] = []
        self.parts: AnyArray = np.empty((0, 3), dtype=np.int64)
        self.sample: AnyArray = np.empty((0, 3), dtype=np.uint64)
        self.probe_bins: Indices = np.linspace(0, n_bins - 1, min(n_bins, _PROBE_COUNT), dtype=int)
        self.probe_values: Floats = np.empty((0, len(self.probe_bins)))
        self._chunks: list[AnyArray] = [np.empty((0, 4), dtype=np.uint64)]

    @property
    def entries(self) -> AnyArray:
        """One row for each of `names`."""
        if len(self._chunks) > 1:
            self._chunks = [np.concatenate(self._chunks)]
        return self._chunks[0]

    def add_batch(self, batch: Batch, fingerprints: AnyArray, dropped: Indices) -> None:
        """Record `batch`, of which the rows at the indices `dropped` were not accumulated."""
        self.dropped = list(
            dict.fromkeys([*self.dropped, *map(batch.format_name, dropped.tolist())])
        )
        # The margin is ten standard deviations of the number of fingerprints below the limit.
        limit = 2**64 * min(1, 1.15 * _SAMPLE_SIZE / len(fingerprints)) - 1
        if len(self.sample) == _SAMPLE_SIZE:
            limit = min(limit, int(self.sample[-1, 0]))
        is_sampled = fingerprints <= np.uint64(int(limit))
        is_sampled[dropped] = False
        rows = np.flatnonzero(is_sampled)
        sample = np.zeros((len(rows), 3), dtype=np.uint64)
        sample[:, 0] = sample[:, 1] = fingerprints[rows]
        if batch.first_row is None:
            entries = np.zeros((len(fingerprints), 4), dtype=np.uint64)
            entries[:, IDENTITY], entries[:, STOP] = fingerprints, 1
            entries[:, CHECKSUM], names = fingerprints, list(batch.names)
            for index in dropped[::-1].tolist():
                del names[index]
            self.append_entries(names, np.delete(entries, dropped, axis=0))
        else:
            sample[:, 1], sample[:, 2] = batch.identity, batch.first_row + rows
            stop = batch.first_row + len(fingerprints)
            entry = [batch.identity, batch.first_row, stop, int(fingerprints.sum())]
            self.append_entries([batch.names[0]], np.array([entry], dtype=np.uint64))
        sampled_rows = slice(None) if len(rows) == len(fingerprints) else rows[:, None]
        self._add_to_sample(sample, batch.rows[sampled_rows, self.probe_bins])

    def append_entries(self, names: list[str], entries: AnyArray) -> None:
        """Append entries. The first extends the last one here, if it continues its rows."""
        last = self._chunks[-1][-1:]
        is_same_item = bool(names) and self.names[-1:] == names[:1]
        if is_same_item and (last[0, [IDENTITY, STOP]] == entries[0, [IDENTITY, START]]).all():
            last[:, STOP] = entries[0, STOP]
            last[:, CHECKSUM] += entries[:1, CHECKSUM]
            names, entries = names[1:], entries[1:]
        if names:
            self.names += names
            self._chunks.append(entries)

    def merge(self, other: Self) -> None:
        """Record the mocks of `other` too."""
        self.append_entries(other.names, other.entries.copy())
        self.dropped = list(dict.fromkeys([*self.dropped, *other.dropped]))
        self.parts = np.concatenate([self.parts, other.parts])
        if not len(self.sample):
            self.probe_bins, self.probe_values = other.probe_bins, other.probe_values[:0]
        if len(other.sample):
            self.probe_bins, own, theirs = np.intersect1d(
                self.probe_bins, other.probe_bins, return_indices=True
            )
            self.probe_values = self.probe_values[:, own]
            self._add_to_sample(other.sample, other.probe_values[:, theirs])

    def _add_to_sample(self, sample: AnyArray, values: AnyArray) -> None:
        if len(sample):
            sample = np.concatenate([self.sample, sample])
            order = np.argsort(sample[:, 0])[:_SAMPLE_SIZE]
            self.sample = sample.take(order, axis=0)
            self.probe_values = np.concatenate([self.probe_values, values]).take(order, axis=0)

    def select_bins(self, indices: Indices) -> Self:
        """Return the record for the bins at `indices`; with none, for a transformed vector."""
        result = copy.copy(self)
        _, result.probe_bins, kept = np.intersect1d(indices, self.probe_bins, return_indices=True)
        result.probe_values = self.probe_values[:, kept]
        return result

    def format_entry(self, index: int) -> str:
        """Describe an entry for a message."""
        start, stop = self.entries[index, [START, STOP]].tolist()
        name = self.names[index] or "an array"
        return name if (start, stop) == (0, 1) else f"rows {start} to {stop - 1} of {name}"

    def format_sampled_mock(self, index: int, occurrence: int = 0) -> str:
        """Name a mock of the sample. `occurrence` chooses among files with equal values."""
        identity, row = self.sample[index, 1:]
        entries = self.entries
        contains = (entries[:, IDENTITY] == identity) & (entries[:, START] <= row)
        found = np.flatnonzero(contains & (row < entries[:, STOP]))
        if not found.size:
            return "one of the mocks"
        entry = int(found[min(occurrence, len(found) - 1)])
        if self.names[entry] and entries[entry, [START, STOP]].tolist() == [0, 1]:
            return self.names[entry]
        return f"row {row}" + (f" of {self.names[entry]}" if self.names[entry] else "")

    def find_repeated_entries(self) -> list[tuple[int, int]]:
        """Return the pairs of entries that have the same identity and overlapping rows."""
        identities = np.sort(self.entries[:, IDENTITY])
        if (identities[1:] != identities[:-1]).all():
            return []
        order = np.lexsort((self.entries[:, START], self.entries[:, IDENTITY]))
        first, second = self.entries[order[:-1]], self.entries[order[1:]]
        overlap = (first[:, IDENTITY] == second[:, IDENTITY]) & (second[:, START] < first[:, STOP])
        return list(zip(order[:-1][overlap].tolist(), order[1:][overlap].tolist(), strict=True))

    def check_listed_once(self) -> None:
        """Raise if one file was read twice, under any names."""
        for pair in self.find_repeated_entries():
            first, second = (self.names[index] for index in pair)
            both_exist = os.path.exists(first) and os.path.exists(second)
            if both_exist and os.path.samefile(first, second):
                raise ValueError(f"{first} is listed twice (also as {second}). List each once.")

    def check_duplicates(self, n_mocks: int, n_bins: int) -> None:
        """Raise if two mocks are equal, unless their values are so discrete that it is chance."""
        repeats = np.flatnonzero(self.sample[1:, 0] == self.sample[:-1, 0])
        pairs = self.find_repeated_entries()
        if (pairs or repeats.size) and self.is_identifying(n_mocks**2 / 2, n_bins):
            if pairs:
                first, second = map(self.format_entry, pairs[0])
            else:
                first, second = (self.format_sampled_mock(repeats[0] + i, i) for i in (0, 1))
            raise OutlierError(
                f"{second} has the same values as {first}; at least "
                f"{max(len(pairs), len(repeats))} mock(s) would be counted twice. Remove the "
                "duplicates, or pass outliers='keep' if they are intended, as in a bootstrap."
            )

    def is_identifying(self, pair_count: float, n_bins: int | None = None) -> bool:
        """Test whether none of `pair_count` pairs of mocks should be equal by chance.

        The mocks are compared in `n_bins` bins; by default, in the probe bins alone.
        """
        if not self.probe_bins.size:
            return n_bins is not None
        distinct = self.probe_values[np.unique(self.sample[:, 0], return_index=True)[1]]
        log_chance, count = 0.0, len(distinct)
        for values in distinct.T:
            counts = np.unique(values, return_counts=True)[1]
            tie_count = (counts * (counts - 1)).sum()
            # Without ties, the resolution of the values bounds the chance.
            resolution = 1.0 if (values == values.round()).all() else 1e-6 * np.abs(values).max()
            chance = min(resolution / max(np.ptp(values), 1e-300), 2 / count**2, 1)
            log_chance += np.log(max(tie_count / count**2, chance, 1e-300))
        # The other bins count for less than the probes, since they may be correlated with them.
        log_chance *= np.sqrt(max(1, (n_bins or 0) / len(self.probe_bins)))
        return bool(log_chance + np.log(max(pair_count, 1)) < np.log(_CHANCE_PAIRS))

    def find_sampled_mocks(self, rows: Floats) -> Indices | None:
        """Return the index in the sample of each of `rows`, or -1; None if it cannot be decided.

        With three or more probe bins, a mock is recognised after rounding to six digits.
        """
        if not self.probe_values.size:
            return None
        values, probes = rows[:, self.probe_bins], self.probe_values
        tolerance = np.minimum(1e-5 * np.abs(values), 1e-3 * probes.std(axis=0))
        tolerance *= len(self.probe_bins) > 2
        column = int(np.argmax(np.ptp(probes, axis=0) > 0))
        order = np.argsort(probes[:, column])
        start = np.searchsorted(probes[order, column], (values - tolerance)[:, column], "left")
        stop = np.searchsorted(probes[order, column], (values + tolerance)[:, column], "right")
        found = np.full(len(rows), -1)
        for offset in range((stop - start).max()):
            pending = np.flatnonzero(start + offset < stop)
            candidates = order[start[pending] + offset]
            is_equal = (np.abs(probes[candidates] - values[pending]) <= tolerance[pending]).all(1)
            found[pending[is_equal]] = candidates[is_equal]
        return found if found.max() < 0 or self.is_identifying(len(probes)) else None

    def __getstate__(self) -> dict[str, Any]:
        # One string pickles far faster than a list of them.
        return self.__dict__ | {"names": "\0".join(self.names), "_chunks": [self.entries]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ = state | {"names": state["names"].split("\0")[: len(state["_chunks"][0])]}

    def encode(self, *, full_paths: bool) -> dict[str, Any]:
        """Return the arrays to store. Without `full_paths`, names omit the directories above."""
        names, dropped = self.names, self.dropped
        if not full_paths:
            # With one directory for each mock, the directory's name distinguishes them.
            depth = 1 if len({name.rpartition(os.sep)[2] for name in names}) == len(names) else 2
            names, dropped = (
                [os.sep.join(name.rsplit(os.sep, depth)[-depth:]) for name in paths]
                for paths in (names, dropped)
            )
        return {
            "counted": self.entries,
            "counted_names": np.frombuffer(os.fsencode("\0".join(names)), dtype=np.uint8),
            "counted_sample": self.sample[:, 0],
            "sample_rows": self.sample[:, 1:],
            "probe_bins": self.probe_bins,
            "probe_values": self.probe_values,
            "parts": self.parts,
            "dropped": np.array(dropped, dtype=str),
        }

    @classmethod
    def decode(cls, fields: Mapping[str, AnyArray]) -> Self | None:
        """Return the record that `encode` stored in `fields`, if any."""
        if "counted" not in fields:
            return None
        record, entries, fingerprints = cls(0), fields["counted"], fields["counted_sample"]
        names = os.fsdecode(fields["counted_names"].tobytes()).split("\0")[: len(entries)]
        if entries.shape != (len(names), 4):
            raise ValueError("its list of mocks is inconsistent")
        record.append_entries(names, entries.astype(np.uint64))
        # Format version 1 has only the fingerprints of the sample.
        rows = fields.get("sample_rows", np.zeros((len(fingerprints), 2), dtype=np.uint64))
        record.sample = np.column_stack([fingerprints, rows])
        record.probe_bins = fields.get("probe_bins", record.probe_bins)
        record.probe_values = fields.get("probe_values", np.empty((len(fingerprints), 0)))
        record.parts = fields.get("parts", record.parts)
        record.dropped = fields["dropped"].tolist() if "dropped" in fields else []
        return record
