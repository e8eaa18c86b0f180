"""The entry points that read a source: `estimate`, `read_mocks`, `read_data`, `inspect_source`."""

import dataclasses
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict, Unpack

import numpy as np
from numpy.typing import ArrayLike

from .._kernels import simd
from .._kernels.ordering import compute_natural_key
from .._typing import Floats, PathLike, Progress
from .._utils.validation import check_memory
from ..covariance.accumulator import check_finite_rows
from ..covariance.estimate import Estimate
from ..covariance.provenance import Batch, ProvenanceRecord
from ..covariance.screening import OutlierPolicy, find_extreme_outliers, validate_outlier_policy
from ..data.binned import BlockCuts, Interval, Measurement
from ..data.bins import Bins
from ..io.registry import read_table
from ..io.reporting import format_bins, report_interpretation
from ..io.table import Column
from .column_roles import ColumnUse
from .detection import open_reader
from .labelled import read_measurement
from .mockset import MockSet
from .readers.base import MockReader
from .readers.files import ArchiveReader
from .row_statistics import SingleTableError
from .runner import Backend, RunConfig, consume_batches, run_estimation
from .selection import SourceOptions

type Source = PathLike | Iterable[PathLike] | MockSet | ArrayLike | Iterable[ArrayLike]


class ReadOptions(TypedDict, total=False):
    """The options of `read_mocks`."""

    x_column: Column | Sequence[Column] | None
    columns: Column | Sequence[Column] | None
    x_range: Interval | BlockCuts | None
    x: ArrayLike | None
    edges: ArrayLike | None
    key: str | None
    stacked: bool | None
    mock_axis: int | str | None


def estimate(
    source: Source,
    *,
    threads: int | None = None,
    progress: Progress | None = None,
    checkpoint: PathLike | None = None,
    checkpoint_seconds: float = 30.0,
    part: tuple[int, int] | None = None,
    comm: Any = None,
    client: Any = None,
    outliers: OutlierPolicy | None = None,
    **options: Unpack[ReadOptions],
) -> Estimate:
    """Stream mocks into their mean and sample covariance (eqs. 3 and 4 of Percival et al. 2014).

    Parameters
    ----------
    source, threads, progress, **options
        As for `read_mocks`.
    checkpoint : str or os.PathLike, optional
        A file in which to save the running sums. A later run resumes from it, and reads only the
        mocks that are new.
    checkpoint_seconds : float
        The time between saves, in seconds. The sums are also saved at the end.
    part : (int, int), optional
        (index from 0, number of parts), to accumulate one part for `merge_estimates`.
    comm : mpi4py.MPI.Comm, optional
        All its ranks must call this function. They partition the source, and all get the result.
    client : dask.distributed.Client, optional
        Its workers read the files, or the chunks of an array.
    outliers : {"raise", "drop", "keep"}, optional
        What to do with an extreme outlier, such as a summary file or an unfilled row; by default
        "raise", or the policy of a `MockSet`. Duplicates, and groups of files with different
        means, raise unless it is "keep".

    Returns
    -------
    Estimate
    """
    policy = _resolve_outlier_policy(outliers, source)
    config = RunConfig(threads, progress, checkpoint, checkpoint_seconds, part, policy)
    if comm is not None and client is not None:
        raise ValueError("give comm or client, not both.")
    if comm is not None:
        from .backends.mpi import estimate_with_mpi

        return estimate_with_mpi(source, SourceOptions(**options), config, comm)
    if client is not None:
        from .backends.dask import estimate_with_dask

        return estimate_with_dask(source, SourceOptions(**options), config, client)
    reader = open_reader(source, SourceOptions(**options), policy, absolute=checkpoint is not None)
    return run_estimation(reader, config, Backend())


def read_mocks(
    source: Source,
    *,
    threads: int | None = None,
    progress: Progress | None = None,
    outliers: OutlierPolicy | None = None,
    **options: Unpack[ReadOptions],
) -> MockSet:
    """Read mocks into memory.

    Parameters
    ----------
    source : str, os.PathLike, iterable, array_like or MockSet
        A glob, a directory, paths or an archive, with one mock a file, read in natural order; an
        array, or a file that holds one, of shape (mocks, bins) or (mocks, rows, columns); or an
        iterable of mocks or of blocks of them. The labels of a pandas or xarray object or an
        astropy table give the bins, and the axis of the mocks.
    threads : int, optional
        The number of threads; by default OMP_NUM_THREADS, or else every available CPU.
    progress : callable, optional
        Called with the number of mocks read, and their total or None.
    outliers : {"raise", "drop", "keep"}, optional
        The set's policy for extreme outliers. "drop" removes them now. With "raise", the default,
        they are read so that they can be examined, and raise when a covariance is estimated.
    x_column : int, str, sequence of those or None, optional
        The column of each mock's table that holds x, a list of several, or None if there is none.
        By default the format or the header decides, and otherwise it is column 0.
    columns : int, str or sequence of those, optional
        The columns to join as blocks, by number from 0 or by name. By default, the measurements.
    x_range : (float, float) or dict, optional
        A cut, in the unit of x, as for `MockSet.cut`.
    x, edges : array_like, optional
        The bins before the cut, for a source that does not hold them; see `Bins`. For an .npz or
        HDF5 file, `x` may name one of its arrays.
    key : str, optional
        The array to read from an .npz or HDF5 file that has several.
    stacked : bool, optional
        Whether each row of a two-dimensional file, or of each array in a list, is a mock.
    mock_axis : int or str, optional
        The axis of an array or a stack along which the mocks lie; 1 if each column is a mock. For
        xarray, it may be the name of a dimension.

    Returns
    -------
    MockSet
    """
    policy = _resolve_outlier_policy(outliers, source)
    reader = open_reader(source, SourceOptions(**options), policy)
    collector = _MockCollector(reader, threads)
    for _ in consume_batches(collector, reader, None):
        if progress is not None:
            progress(collector.n_mocks, reader.n_mocks)
    collector.record.check_listed_once()
    values, names = collector.get_values(), collector.names
    if isinstance(reader, ArchiveReader):
        order = sorted(range(len(names)), key=lambda index: compute_natural_key(names[index]))
        values, names = values[order], [names[index] for index in order]
    names = source.names if isinstance(source, MockSet) else names or list(reader.mock_names)
    mocks = MockSet(values, names=tuple(names) or None, bins=reader.selection.bins, outliers=policy)
    return mocks.drop(find_extreme_outliers(values, threads)) if policy == "drop" else mocks


def read_data(path: PathLike | ArrayLike, **options: Unpack[ReadOptions]) -> Measurement:
    """Read one measurement, in any format that mocks may have.

    Parameters
    ----------
    path : str, os.PathLike or labelled array
        The file; or a pandas or xarray object or an astropy table.
    **options
        As for `read_mocks`.

    Returns
    -------
    Measurement
    """
    if not isinstance(path, str | os.PathLike):
        return read_measurement(path, SourceOptions(**options))
    settings = SourceOptions(**options).resolve_named_x([os.fspath(path)])
    table = read_table(path, settings.key)
    selection = settings.select_from_table(table)
    report_interpretation(table.path, lambda: f"{table.format_name}; {selection.format_summary()}")
    return selection.extract_measurement(os.fspath(path), table.values)


def _resolve_outlier_policy(outliers: OutlierPolicy | None, source: Source) -> OutlierPolicy:
    default = source.outlier_policy if isinstance(source, MockSet) else "raise"
    return validate_outlier_policy(default if outliers is None else outliers)


class _MockCollector:
    """Copies batches into one array, which is allocated at once if its size is known."""

    def __init__(self, reader: MockReader, threads: int | None) -> None:
        self.threads, self._bins = threads, reader.selection.bins
        self.n_mocks, self.names, self.record = 0, list[str](), ProvenanceRecord(0)
        total = reader.n_mocks or 0
        check_memory(8 * total * len(self._bins), f"{total:,} mocks", "estimate streams them.")
        self._chunks, self._is_allocated = [np.empty((total, len(self._bins)))], bool(total)

    def add_batch(self, batch: Batch) -> None:
        check_finite_rows(batch.rows, self._bins, batch.format_name)
        if batch.names[0]:
            self.names += map(batch.format_name, range(len(batch.rows)))
            self.record.add_batch(batch, simd.digest.compute_fingerprints(batch.rows), np.arange(0))
        if self._is_allocated:
            self._chunks[0][self.n_mocks : self.n_mocks + len(batch.rows)] = batch.rows
        else:
            self._chunks.append(batch.rows.astype(np.float64))
        self.n_mocks += len(batch.rows)

    def get_values(self) -> Floats:
        return self._chunks[0] if self._is_allocated else np.concatenate(self._chunks)


@dataclass(frozen=True, eq=False)
class SourceReport:
    """The interpretation of a source. `str` gives it as a table.

    Parameters
    ----------
    format : str
        The format of the first file, such as "text" or "TreeCorr".
    n_mocks : int or None
        The number of mocks; None for an iterable, which can be read only once.
    arrangement : str
        Where the mocks are, such as "one mock a file" or "one mock a row".
    bins : Bins
        The label, coordinates, edges and unit of each element of the data vector.
    columns : tuple of ColumnUse
        The name, role, use and reason of each column or series; empty for plain vectors.
    """

    format: str
    n_mocks: int | None
    arrangement: str
    bins: Bins
    columns: tuple[ColumnUse, ...]

    def __str__(self) -> str:
        count = "unknown" if self.n_mocks is None else self.n_mocks
        lines = [f"format: {self.format}", f"mocks: {count} ({self.arrangement})"]
        lines.append(f"bins: {format_bins(self.bins)}")
        names, roles = ([use.name for use in self.columns], [use.role for use in self.columns])
        widths = [max(map(len, texts), default=0) for texts in (names, roles)]
        lines += [
            f"  {use.name:{widths[0]}}  {use.role:{widths[1]}}  "
            f"{'used' if use.is_used else 'not data':8}  {use.reason}"
            for use in self.columns
        ]
        return "\n".join(lines)


def inspect_source(source: Source, **options: Unpack[ReadOptions]) -> SourceReport:
    """Report how `read_mocks` interprets a source, or `read_data` a single table.

    Only the first few mocks are read, so errors in later ones are not found.

    Parameters
    ----------
    source : str, os.PathLike, iterable, array_like or MockSet
        As for `read_mocks`. The first items of an iterator are consumed.
    **options
        As for `read_mocks`.

    Returns
    -------
    SourceReport
        The format, the number of mocks, the bins, and each column with its role and the reason.
    """
    settings = SourceOptions(**options)
    try:
        reader = open_reader(source, settings, "keep")
    except SingleTableError:
        if settings.stacked or not isinstance(source, str | os.PathLike | list | tuple):
            raise
        reader = open_reader(source, dataclasses.replace(settings, stacked=False), "keep")
    selection = reader.selection
    return SourceReport(
        reader.format_name,
        reader.count_mocks(),
        reader.description,
        selection.bins,
        selection.columns,
    )
