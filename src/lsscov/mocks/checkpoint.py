"""A run's state on disk, so that it can resume after a kill, or when more mocks arrive."""

import errno
import fcntl
import os
import signal
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

import numpy as np

from .._kernels import simd
from .._typing import AnyArray
from .._utils.moments import Moments
from ..covariance.accumulator import AccumulationState
from ..covariance.provenance import CHECKSUM, START, STOP, ProvenanceRecord
from ..data.alignment import check_same_bins
from ..data.bins import decode_bins, encode_bins
from ..io.files import check_writable
from ..io.stored import read_result, write_result
from .readers.base import IndexRanges, MockReader, count_indices, subtract_ranges

KIND = "checkpoint"


class Checkpoint:
    """Saves `state` to `path`, at most once in `interval` seconds, and resumes from it."""

    def __init__(
        self, path: str, interval: float, reader: MockReader, state: AccumulationState
    ) -> None:
        self._path, self._interval, self._reader, self._state = path, interval, reader, state
        items = reader.list_items()
        starts = np.cumsum([0, *(count for _, count in items)]).tolist()
        self._ranges = {name: range(starts[i], starts[i + 1]) for i, (name, _) in enumerate(items)}
        # Taken before anything is read, so that the next run detects a change during this one.
        self._signatures = {name: reader.get_stat_signature(name) for name, _ in items}
        self._saved_count, self._deadline = 0, time.monotonic() + interval

    @property
    def is_due(self) -> bool:
        """Whether the interval since the last save has passed."""
        return time.monotonic() >= self._deadline

    def save(self) -> None:
        """Replace the file, if there are new mocks. On failure, the old file remains."""
        state, start = self._state, time.monotonic()
        if state.moments is None or state.n_mocks == self._saved_count:
            return
        fields = {name: getattr(state.moments, name) for name in ("origin", "offset", "products")}
        fields |= {"n_mocks": state.n_mocks, "picks": self._reader.selection.flat_indices}
        fields |= {"key": self._reader.key, "outliers": state.outliers} | encode_bins(state.bins)
        fields |= state.provenance.encode(full_paths=True)
        fields["stamps"] = np.array([self._signatures[n] for n in state.provenance.names], np.int64)
        write_result(self._path, KIND, fields, True, f"{os.path.realpath(self._path)}.partial")
        # Saving a large matrix must take no more than a tenth of the run.
        self._saved_count, now = state.n_mocks, time.monotonic()
        self._deadline = now + (self._interval and max(self._interval, 10 * (now - start)))

    def resume(self, requested: IndexRanges) -> IndexRanges:
        """Merge the file's sums into the state, and return the indices not yet accumulated."""
        if not os.path.exists(self._path):
            return requested
        kind, fields = read_result(self._path)
        if kind != KIND:
            raise ValueError(
                f"{self._path} holds a stored {kind}, not a checkpoint. Choose another name."
            )
        try:
            record, moments = ProvenanceRecord.decode(fields), Moments(fields["origin"])
            moments.offset, moments.products = fields["offset"], fields["products"]
            moments.weight, signatures = float(fields["n_mocks"]), fields["stamps"].tolist()
            self._check_same_options(fields)
            if record is None:
                raise KeyError("counted")
        except KeyError as error:
            raise ValueError(f"{self._path} is corrupt: it lacks {error}. Delete it.") from error
        accumulated = [self._locate_entry(record, index) for index in range(len(record.names))]
        modified = [
            index
            for index, (name, signature) in enumerate(zip(record.names, signatures, strict=True))
            if not signature or signature != self._signatures[name]
        ]
        self._check_unchanged(record, modified, [accumulated[index] for index in modified])
        pending = subtract_ranges(requested, accumulated)
        if count_indices(requested) - count_indices(pending) < moments.weight:
            raise ValueError(
                f"{self._path} includes mocks outside this part of the source. Give each part its "
                "own checkpoint, and restart the parts if the source has grown."
            )
        self._state.merge_sums(moments, record)
        self._saved_count = self._state.n_mocks
        return pending

    def _check_same_options(self, fields: Mapping[str, AnyArray]) -> None:
        selection, bins = self._reader.selection, decode_bins(fields, len(fields["picks"]))
        remedy = "Use the same options, or another checkpoint."
        if (key := str(fields["key"]) if "key" in fields else None) != self._reader.key:
            raise ValueError(
                f"{self._path} was made with key={key!r}, and this run has {self._reader.key!r}. "
                f"{remedy}"
            )
        if not np.array_equal(fields["picks"], selection.flat_indices):
            raise ValueError(
                f"{self._path} was made with other cuts or columns: it has {bins!r}, and this run "
                f"has {selection.bins!r}. {remedy}"
            )
        check_same_bins(selection.bins, bins, ("this run", self._path))
        policy = str(fields.get("outliers", "raise"))
        depends_on_outlier_policy = policy == "keep" or len(fields.get("dropped", ()))
        if depends_on_outlier_policy and policy != self._state.outliers:
            raise ValueError(f"{self._path} was made with outliers={policy!r}. {remedy}")

    def _locate_entry(self, record: ProvenanceRecord, index: int) -> range:
        """Return the current indices in the source of an accumulated entry."""
        start, stop = record.entries[index, START : STOP + 1].tolist()
        indices = self._ranges.get(record.names[index], range(0))[start:stop]
        if len(indices) != stop - start:
            raise ValueError(
                f"{self._path} includes {record.format_entry(index)}, which the source no longer "
                "holds, and a mock cannot be removed from it. Restore it, or delete the checkpoint."
            )
        return indices

    def _check_unchanged(
        self, record: ProvenanceRecord, modified: list[int], ranges: IndexRanges
    ) -> None:
        """Compare checksums, so that a copied file or an extended array is still accepted."""
        differences = dict.fromkeys((record.names[index] for index in modified), 0)
        for index in modified:
            differences[record.names[index]] -= int(record.entries[index, CHECKSUM])
        ranges = sorted(ranges, key=lambda indices: indices.start)
        for batch in self._reader.read_batches(ranges, self._state.threads):
            fingerprints = simd.digest.compute_fingerprints(batch.rows)
            sums = fingerprints if batch.first_row is None else [fingerprints.sum()]
            for name, checksum in zip(batch.names, sums, strict=True):
                differences[name] += int(checksum)
        if changed := [name for name, difference in differences.items() if difference % 2**64]:
            raise ValueError(
                f"{changed[0] or 'the array'} has changed since {self._path} accumulated it, and "
                "a mock cannot be removed from it. Restore it, or delete the checkpoint."
            )


@contextmanager
def lock_checkpoint(path: str) -> Iterator[None]:
    """Exclude other runs from a checkpoint. The system releases the lock if this one is killed."""
    check_writable(path, overwrite=True)
    lock_path = f"{os.path.realpath(path)}.lock"
    with open(lock_path, "a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # A run that has just ended removes the file, and a lock on that inode excludes nobody.
            if not os.path.samestat(os.fstat(file.fileno()), os.stat(lock_path)):
                raise BlockingIOError
        except BlockingIOError, FileNotFoundError:
            raise OSError(
                f"another run is using {path}. Wait for it, or give this one its own checkpoint."
            ) from None
        except OSError as error:
            os.unlink(lock_path)
            raise OSError(
                f"cannot lock {path}: its file system does not support flock "
                f"({errno.errorcode.get(error.errno or 0)}). Put the checkpoint on another file "
                "system; Lustre needs the mount option 'flock'."
            ) from error
        try:
            yield
        finally:
            with suppress(FileNotFoundError):
                os.unlink(lock_path)


@contextmanager
def defer_signals() -> Iterator[list[int]]:
    """Defer SIGTERM and the first SIGINT until exit, and yield the list of those received."""
    received: list[int] = []
    if threading.current_thread() is not threading.main_thread():
        yield received
        return

    def record_signal(number: int, _: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    previous_handlers = {
        number: signal.signal(number, record_signal)
        for number in (signal.SIGINT, signal.SIGTERM)
        if signal.getsignal(number) not in (None, signal.SIG_IGN)
    }
    try:
        yield received
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
    if received:
        signal.raise_signal(received[0])
