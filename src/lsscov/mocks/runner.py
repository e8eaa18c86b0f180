"""The one loop that accumulates a reader's mocks, and the backend that runs it in this process."""

import bisect
import dataclasses
import os
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import numpy as np

from .._typing import AnyArray, PathLike, Progress
from .._utils.validation import validate_float, validate_integer
from ..covariance.accumulator import AccumulationState
from ..covariance.diagnostics import FALSE_ALARM, find_outliers
from ..covariance.estimate import Estimate
from ..covariance.provenance import Batch
from ..covariance.screening import REFERENCE_SIZE, OutlierPolicy
from .readers.base import CachingReader, IndexRanges, MockReader, count_indices, partition_ranges

if TYPE_CHECKING:
    from .checkpoint import Checkpoint


@dataclass(frozen=True)
class RunConfig:
    """The arguments of `estimate` that control a run."""

    threads: int | None = None
    progress: Progress | None = None
    checkpoint: PathLike | None = None
    checkpoint_seconds: float = 30.0
    part: tuple[int, int] | None = None
    outliers: OutlierPolicy = "raise"


class BatchConsumer(Protocol):
    """Whatever the loop adds batches to."""

    threads: int | None

    def add_batch(self, batch: Batch) -> None:
        """Add the mocks of `batch`, or raise and change nothing."""


def consume_batches(
    consumer: BatchConsumer, reader: MockReader, ranges: IndexRanges | None
) -> Generator[int]:
    """Add the mocks at `ranges` to `consumer`, yielding the size of each batch once it is added."""
    for batch in reader.read_batches(ranges, consumer.threads):
        consumer.add_batch(batch)
        yield len(batch.rows)


class Backend:
    """Decides which process accumulates which mocks. This one does all in the calling process."""

    is_root = True
    is_distributed = False

    def accumulate(
        self, state: AccumulationState, reader: MockReader, ranges: IndexRanges | None
    ) -> Generator[int]:
        """Accumulate the mocks at `ranges`, yielding the number that each step has added."""
        return consume_batches(state, reader, ranges)

    def run_step[T](self, step: Callable[[], T]) -> T:
        """Run `step` on every participating process; all raise if one does."""
        return step()

    def broadcast[T](self, value: T) -> T:
        """Return the root's `value` on every process."""
        return value

    def reduce_any(self, flag: bool) -> bool:
        """Return whether `flag` is true on any process."""
        return flag

    def reduce_state(self, state: AccumulationState, *, broadcast: bool) -> None:
        """Move all sums to the root; with `broadcast`, give every process a copy."""


def run_estimation(reader: MockReader, config: RunConfig, backend: Backend) -> Estimate:
    """Accumulate the mocks of `reader`, with progress reports and checkpoints, into an estimate."""
    state = backend.run_step(lambda: _create_state(reader, config))
    with ExitStack() as stack:
        checkpoint, ranges = backend.run_step(
            lambda: _plan_run(reader, config, backend, state, stack)
        )
        ranges, done, state.screen = backend.broadcast((ranges, state.n_mocks, state.screen))
        total = reader.n_mocks if ranges is None else done + count_indices(ranges)
        signals: list[int] = []
        if config.checkpoint is not None:
            from .checkpoint import defer_signals

            signals = stack.enter_context(defer_signals())

        def report_progress() -> None:
            if config.progress is not None:
                config.progress(done, total)

        def save_checkpoint() -> None:
            backend.reduce_state(state, broadcast=False)
            backend.run_step(checkpoint.save if checkpoint else lambda: None)

        try:
            for count in stack.enter_context(closing(backend.accumulate(state, reader, ranges))):
                done += count
                backend.run_step(report_progress)
                if backend.reduce_any(bool(signals)):
                    break
                if backend.reduce_any(checkpoint is not None and checkpoint.is_due):
                    save_checkpoint()
        except ValueError, OSError:
            # A rejected batch changes nothing, so the sums before it are still valid.
            if checkpoint is not None:
                with suppress(OSError):
                    checkpoint.save()
            raise
        if config.checkpoint is not None:
            save_checkpoint()
    if done < (total or 0):  # the caller's own handler received the signal, and returned
        raise InterruptedError(f"stopped at {done} of {total} mocks. Run again to resume.")
    backend.reduce_state(state, broadcast=True)
    if config.part is not None:
        state.provenance.parts = np.array([[*config.part, *map(len, reader.get_full_range())]], int)
    return backend.run_step(lambda: state.build_estimate(in_place=True))


def find_suspects(
    reader: CachingReader, estimate: Estimate, threads: int | None
) -> dict[str, float]:
    """Return the name and leave-one-out chi2 of each outlier among the mocks of `estimate`.

    A set too large for the reader's cache is read only once more, so one outlier may mask another.
    """
    headers: list[tuple[int, Batch]] = []

    def read_rows() -> Iterator[AnyArray]:
        offset, is_first_pass = 0, not headers
        for batch in reader.read_batches(None, threads):
            if is_first_pass:
                headers.append((offset, dataclasses.replace(batch, rows=np.empty(0))))
            offset += len(batch.rows)
            yield batch.rows

    def format_name(index: int) -> str:
        offset, batch = headers[bisect.bisect(headers, index, key=lambda header: header[0]) - 1]
        return batch.format_name(index - offset)

    dropped = set(estimate.dropped)
    row_count = sum(map(len, read_rows())) if dropped else 0
    outliers = find_outliers(
        read_rows, estimate, FALSE_ALARM, threads, avoid_scipy=True,
        excluded=[index for index in range(row_count) if format_name(index) in dropped],
        max_rounds=1 if reader.cache is None else 100,
    )  # fmt: skip
    return {format_name(index): chi2 for index, chi2 in outliers.items()}


def _create_state(reader: MockReader, config: RunConfig) -> AccumulationState:
    state = AccumulationState(reader.selection.bins, config.outliers, config.threads)
    if reader.n_mocks == 1:
        raise ValueError(
            f"{reader.list_items()[0][0] or 'row 0'} is the only mock, and a covariance needs at "
            "least 2. Give a glob or a list of files, one mock each; or stacked=True if each row "
            "is a mock."
        )
    return state


def _plan_run(
    reader: MockReader,
    config: RunConfig,
    backend: Backend,
    state: AccumulationState,
    stack: ExitStack,
) -> tuple[Checkpoint | None, IndexRanges | None]:
    """On the root, resume any checkpoint, and return it with the indices left; None means all."""
    is_plain = config.checkpoint is None and config.part is None and not backend.is_distributed
    if is_plain or not backend.is_root:
        return None, None
    checkpoint, ranges = None, _select_part(reader, config.part)
    if config.checkpoint is not None:
        from .checkpoint import Checkpoint, lock_checkpoint

        path = os.fspath(config.checkpoint)
        interval = validate_float(config.checkpoint_seconds, "checkpoint_seconds", 0)
        stack.enter_context(lock_checkpoint(path))
        checkpoint = Checkpoint(path, interval, reader, state)
        ranges = checkpoint.resume(ranges)
    if config.outliers != "keep":
        # A worker, a part or a resumed run may have too few mocks to screen them by itself.
        with suppress(ValueError):  # the run reports an invalid mock, after the valid ones
            state.screen.extend_reference(reader.read_rows([range(REFERENCE_SIZE)]))
    return checkpoint, ranges


def _select_part(reader: MockReader, part: tuple[int, int] | None) -> IndexRanges:
    ranges = reader.get_full_range()
    if part is None:
        return ranges
    if len(part) != 2 or validate_integer(part[0], "part's index", 0) >= part[1]:
        raise ValueError(f"part is {part!r}; give (index from 0, number of parts).")
    part_count = validate_integer(part[1], "the number of parts")
    if count_indices(ranges) < 2 * part_count:
        raise ValueError(
            f"{count_indices(ranges)} mocks cannot make {part_count} parts of 2 or more. Use "
            "fewer parts."
        )
    return partition_ranges(ranges, part_count)[int(part[0])]
