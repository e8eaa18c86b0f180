"""Opening a source: every decision on which axis of an array or table holds the mocks.

The arguments, the header and the format decide. The values decide only where the other reading is
impossible; otherwise they can only reject a reading.
"""

import collections
import dataclasses
import functools
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .._typing import AnyArray, Floats
from .._utils.validation import as_real_array
from ..covariance.screening import OutlierPolicy
from ..data.alignment import check_grid, check_same_bins
from ..data.bins import Bins
from ..io.columns import GRID_ROLES, Role, classify_name
from ..io.files import read_content
from ..io.paths import Archive, expand_paths, find_archive, is_archive
from ..io.registry import is_array_file, parse_table, read_table
from ..io.reporting import format_names
from ..io.schema import classify_columns
from ..io.table import Table
from . import labelled
from .mockset import MockSet
from .readers.arrays import ArrayReader, ArraySource, IterableReader
from .readers.base import SAMPLE_SIZE, MockReader
from .readers.files import ArchiveReader, FileReader
from .row_statistics import (
    MAX_TABLE_WIDTH,
    SAMPLE_ROWS,
    check_first_column,
    check_first_column_is_data,
    check_first_row,
    check_one_population,
    check_rows_are_mocks,
    check_rows_exchangeable,
    has_index,
    is_increasing,
    is_ordered,
    is_x_row,
)
from .selection import SourceOptions, check_not_covariance


class _Stack(NamedTuple):
    """The mocks of one file along axis 0, and what its other rows and columns say about them."""

    mocks: AnyArray
    x: Floats | None
    description: str
    bins: Bins | None = None
    names: tuple[str, ...] = ()


def open_reader(
    source: Any,
    options: SourceOptions,
    outliers: OutlierPolicy = "raise",
    *,
    absolute: bool = False,
) -> MockReader:
    """Return a reader for `source`, having read only enough to know the bins.

    With `absolute`, the reader has absolute paths, which are valid in other processes and runs.
    """
    if options.mock_axis is not None and options.stacked is False:
        raise ValueError("mock_axis is for a stack of mocks, but stacked is False. Drop one.")
    if isinstance(source, MockSet):
        return _open_memory(
            source.values, dataclasses.replace(options, mock_axis=None), source.bins
        )
    if labelled.is_labelled(source):
        return _open_labelled(source, options)
    if is_array(source):
        # Sliceable stores, such as HDF5 datasets and Dask arrays, are read a block at a time.
        is_lazy = not isinstance(source, np.ndarray) and hasattr(source, "chunks")
        return _open_memory(source if is_lazy else as_real_array(source, "source"), options)
    if not isinstance(source, Iterable | os.PathLike):
        raise ValueError(
            f"source is a {type(source).__name__}; give a glob, paths, an array, a MockSet or an "
            "iterable of blocks."
        )
    items = iter([source] if isinstance(source, str | os.PathLike) else source)
    first = next(items, None)
    if first is None:
        raise ValueError("source has no mocks. Check the list or the glob that it came from.")
    if labelled.is_labelled(first):
        return _open_labelled_items(first, items, options)
    if not isinstance(first, str | os.PathLike):
        return _open_iterable(first, items, source if isinstance(source, Sequence) else (), options)
    entries, paths = [os.fspath(entry) for entry in (first, *items)], []
    entries = [os.path.expanduser(entry) if entry[:1] == "~" else entry for entry in entries]
    if find_archive(entries[0]) is not None:
        reader = _open_archives(_resolve_paths(entries) if absolute else entries, options)
    else:
        paths = expand_paths(entries)
        repeated = [a for a, b in itertools.pairwise(paths) if a == b] if len(entries) > 1 else []
        if repeated:
            raise ValueError(f"{repeated[0]} is listed twice. List each mock once.")
        reader = _open_files(_resolve_paths(paths) if absolute else paths, options)
    if outliers != "keep":
        check_one_population(reader, entries, paths)
    reader.report(entries)
    return reader


def is_array(source: Any) -> bool:
    """Return whether `source` is an array of mocks, and not one of paths."""
    dtype = getattr(source, "dtype", np.dtype(float))
    return labelled.is_labelled(source) or (hasattr(source, "__array__") and dtype.kind not in "UO")


def _resolve_paths(paths: list[str]) -> list[str]:
    """Return absolute paths. Each directory is resolved once, since it may have a million files."""
    resolve = functools.cache(lambda head: os.path.join(os.path.realpath(head), ""))
    return [resolve(h + s) + name for h, s, name in (path.rpartition(os.sep) for path in paths)]


def _open_memory(array: Any, options: SourceOptions, bins: Bins | None = None) -> MockReader:
    if options.mock_axis:
        stack = _read_stack(Table("the array", np.asarray(array)), options)
        return _open_stacks([stack], [""], options, "array")
    if options.mock_axis is None and bins is None and isinstance(array, np.ndarray):
        check_first_column_is_data(array)
    return ArrayReader([ArraySource("", partial(nullcontext, array))], options, bins)


def _open_labelled(source: Any, options: SourceOptions) -> MockReader:
    """Open a pandas, xarray or astropy object. A table is read as a file with its header is."""
    if (converted := labelled.convert_table(source)) is None:
        vectors = labelled.convert_vectors(source, options, has_mocks=True)
        sources = [ArraySource("", partial(nullcontext, vectors.values))]
        reader = ArrayReader(sources, vectors.options, vectors.bins)
        reader.format_name, reader.description = type(source).__name__, vectors.description
        reader.mock_names = vectors.names
        return reader
    table, keys = converted
    stack, names = _read_stack(table, options), tuple[str, ...]()
    if stack.mocks.ndim == 2:
        is_transposed = not stack.names
        if not is_transposed:
            stack = _select_stack_columns(stack, table, options)
            options = dataclasses.replace(options, columns=None)
        labels = keys if is_transposed else np.array(stack.names)
        names = () if is_transposed else labelled.format_mock_names(keys)
        has_x = not (stack.x is None and options.x is None and options.edges is None)
        if not has_x and labelled.are_labels(labels, stack.mocks.shape[1]):
            stack = stack._replace(bins=Bins(labels=labels))
    table_reader = _open_stacks([stack], [""], options, table.format_name)
    table_reader.mock_names = names
    return table_reader


def _select_stack_columns(stack: _Stack, table: Table, options: SourceOptions) -> _Stack:
    """Apply `columns` to a table with one mock a row. Without it, only indices may be left out."""
    if options.requested_columns is None:
        infos = zip(table.names, classify_columns(table), strict=True)
        roles = (Role.ERROR, Role.WEIGHT, Role.AUXILIARY)
        if ignored := [name for name, info in infos if info.role in roles]:
            raise ValueError(
                f"{table.path} has the columns {ignored[:20]}, which may be data or may describe "
                "them, as errors and weights do. List the data in columns=."
            )
        return stack
    columns = list(map(table.index, options.requested_columns))
    names = tuple(table.names[column] for column in columns)
    x = None if stack.x is None else np.array(names, dtype=np.float64)
    return stack._replace(mocks=table.values[:, columns], x=x, names=names)


def _open_labelled_items(first: Any, rest: Iterator[Any], options: SourceOptions) -> MockReader:
    """Open such objects, of which each is one mock, or else a block of mocks."""
    if (converted := labelled.convert_table(first)) is None:
        is_block = labelled.has_mock_dimension(first)
    else:
        is_block = bool(_find_mock_columns(converted[0])) or not (
            _has_named_grid(converted[0]) or options.x_columns
        )
    if options.stacked is not None or options.mock_axis is not None:
        is_block = options.stacked is not False
    if is_block and converted is not None and not _has_named_grid(converted[0]):
        # The last block may be too short for any test of its values.
        options = dataclasses.replace(options, mock_axis=options.mock_axis or 0)

    def read_item(item: Any) -> tuple[Floats, Bins]:
        if not is_block:
            measurement = labelled.read_measurement(item, options)
            return measurement.values[None], measurement.bins
        reader = _open_labelled(item, options)
        return reader.read_rows(reader.get_full_range()), reader.selection.bins

    sample, bins = read_item(first)

    def generate_blocks() -> Iterator[Floats]:
        yield sample
        for index, item in enumerate(rest, 1):
            if not labelled.is_labelled(item):
                raise ValueError(f"item {index} is a {type(item).__name__}; give all one type.")
            rows, item_bins = read_item(item)
            check_same_bins(item_bins, bins, (f"item {index}", "item 0"))
            yield rows

    return IterableReader(generate_blocks(), sample, SourceOptions(), bins)


def _open_archives(entries: list[str], options: SourceOptions) -> MockReader:
    if options.stacked or options.mock_axis is not None:
        raise ValueError(f"{entries[0]} is an archive, with one mock a member. Extract its stacks.")
    return ArchiveReader([find_archive(entry) or Archive(entry) for entry in entries], options)


def _open_iterable(
    first: Any, rest: Iterator[Any], items: Sequence[Any], options: SourceOptions
) -> MockReader:
    """`items` is the whole source if it is a sequence, and empty otherwise."""
    if options.mock_axis:
        raise ValueError(
            "mock_axis is for an array or a file. Convert the source with numpy.array."
        )
    head = [np.array(as_real_array(first, "block 0"))]  # a generator may reuse its buffer
    mock = head[0]
    if not mock.ndim or not mock.shape[-1] or mock.ndim > 3:
        raise ValueError(f"block 0 has shape {mock.shape}; give mocks, or blocks of them.")
    if mock.ndim == 2:
        lookahead = itertools.islice(rest, SAMPLE_SIZE - 1 if mock.size < 1 << 16 else 1)
        head += [np.array(as_real_array(x, f"block {i}")) for i, x in enumerate(lookahead, 1)]
    is_block = mock.ndim == 3 or (mock.ndim == 2 and not _are_tables(head, items, options))
    sample = mock if is_block else np.array([item for item in head if item.shape == mock.shape])
    sample = sample if len(sample) else np.zeros((1, *mock.shape[1:]))
    return IterableReader(itertools.chain(head, rest), sample[:SAMPLE_SIZE], options)


def _are_tables(head: list[AnyArray], items: Sequence[Any], options: SourceOptions) -> bool:
    """Return whether each 2-D item is one mock's table; if not, each of its rows is a mock."""
    is_stacked = options.stacked or options.mock_axis == 0
    if options.stacked is False or (
        not is_stacked and (options.columns is not None or options.x_columns)
    ):
        return True
    shape = head[0].shape
    if len(head) < 2 or shape[0] < 2 or any(np.shape(item) != shape for item in items or head):
        return False
    # Different mocks never have equal values, as the x of their tables does.
    x = head[0][:, 0]
    if not is_stacked and is_increasing(x) and all(np.array_equal(x, one[:, 0]) for one in head):
        return True
    if options.mock_axis is None:
        check_rows_exchangeable(head, "the arrays")
    if not is_stacked and len(items) >= shape[0]:
        raise ValueError(
            f"source has {len(items)} arrays of shape {shape}. Pass stacked=False if each array is "
            "one mock, or stacked=True if each of their rows is."
        )
    return False


def _open_files(paths: list[str], options: SourceOptions) -> MockReader:
    is_stacked = bool(options.stacked) or options.mock_axis is not None
    # One file alone is a stack, unless an argument or its header says that it is a table.
    is_default_stack = len(paths) == 1 and options.stacked is None
    is_default_stack &= options.columns is None and not options.x_columns
    if is_array_file(paths[0], options.key):
        options = options.resolve_named_x(paths)
        if (
            reader := _open_array_files(paths, options, is_stacked or is_default_stack)
        ) is not None:
            return reader
    elif is_archive(paths[0]):
        return _open_archives(paths, options)
    content = read_content(paths[0])
    table = parse_table(content, paths[0], options.key)
    if table.schema is None and options.stacked is not False:
        is_numbered = len(table.names) > MAX_TABLE_WIDTH and table.names[-1].isdigit()
        is_default_stack &= min(table.values.shape) > 1 and (
            is_numbered or not _has_named_grid(table)
        )
        if is_stacked or is_default_stack or _find_mock_columns(table):
            tables = itertools.chain([table], (read_table(path, options.key) for path in paths[1:]))
            stacks = [_read_stack(one, options) for one in tables]
            return _open_stacks(stacks, paths, options, table.format_name)
        is_wide = table.values.shape[1] > MAX_TABLE_WIDTH and not _has_named_grid(table)
        if (
            is_wide
            and options.columns is None
            and not options.x_columns
            and has_index(table.values)
        ):
            raise ValueError(
                f"the first column of {paths[0]} counts its rows. Pass stacked=True if each row "
                "is a mock, or stacked=False if each file is."
            )
    elif is_stacked:
        raise ValueError(
            f"{paths[0]} is one {table.format_name} measurement; drop stacked and mock_axis."
        )
    return FileReader(paths, table, content, options)


def _open_array_files(
    paths: list[str], options: SourceOptions, is_stack: bool
) -> MockReader | None:
    """Return a reader that streams arrays; None if they are tables, or must be read whole."""
    from ..io.formats.arrays import open_array

    index_count, heads = 0, []
    for path in paths[:SAMPLE_SIZE]:
        with open_array(path, path, options.key) as array:
            if array.ndim > 2 and options.mock_axis:
                break
            if array.ndim > 2:
                sources = [ArraySource(p, partial(open_array, p, p, options.key)) for p in paths]
                return ArrayReader(sources, options)
            if array.ndim < 2 or not is_stack or options.mock_axis or array.dtype.names:
                return None
            if min(array.shape) < 2 and not options.stacked:
                return None
            heads.append(as_real_array(array[0:SAMPLE_ROWS], path))
            check_not_covariance(heads[-1], len(array), path)
            if len(heads) == 1:
                stack = _read_stack(Table(path, heads[0]), options)
                if not np.array_equal(stack.mocks[:, -1], heads[0][:, -1], equal_nan=True):
                    return None
                index_count = heads[0].shape[1] - stack.mocks.shape[1]
    else:
        if options.mock_axis is None:
            check_rows_exchangeable([head[:, index_count:] for head in heads], paths[0])
        sources = [
            ArraySource(path, partial(open_array, path, path, options.key)) for path in paths
        ]
        return ArrayReader(sources, options, index_count=index_count, description=stack.description)
    stacks = []
    for path in paths:
        with open_array(path, path, options.key) as array:
            stacks.append(_read_stack(Table(path, np.array(array[0 : len(array)])), options))
    return _open_stacks(stacks, paths, options, "array")


def _open_stacks(
    stacks: list[_Stack], paths: list[str], options: SourceOptions, format_name: str
) -> MockReader:
    first = stacks[0]
    grids = [
        (stack.x, path) for stack, path in zip(stacks, paths, strict=True) if stack.x is not None
    ]
    for x, path in grids:
        if x.shape == grids[0][0].shape:
            check_grid(x.ravel(), grids[0][0].ravel(), path, grids[0][1])
    for stack, path in zip(stacks, paths, strict=True):
        if stack.names != first.names and stack.names and first.names:
            raise ValueError(
                f"{path} has the columns {list(stack.names[:20])}, but {paths[0]} has "
                f"{list(first.names[:20])}. Write them in one order."
            )
    if options.mock_axis is None and first.mocks.ndim == 2:
        check_rows_exchangeable([stack.mocks for stack in stacks[:SAMPLE_SIZE]], paths[0])
    bins = first.bins or (Bins(grids[0][0]) if grids else None)
    if first.bins is not None:  # the columns of a transposed table are already chosen
        options = dataclasses.replace(options, x_column=None, columns=None)
    sources = [
        ArraySource(p, partial(nullcontext, s.mocks)) for p, s in zip(paths, stacks, strict=True)
    ]
    reader = ArrayReader(sources, options, bins, names=first.names, description=first.description)
    reader.format_name = format_name
    return reader


def _get_names(table: Table) -> tuple[str, ...]:
    return table.names if table.has_names else ()


def _has_named_grid(table: Table) -> bool:
    """Return whether the header names a coordinate. In k1, k2, k3... it may name bins instead."""
    columns = [
        i for i, name in enumerate(_get_names(table)) if classify_name(name).role in GRID_ROLES
    ]
    return 0 < len(columns) < table.values.shape[1] and any(
        is_increasing(x := table.values[:SAMPLE_ROWS, column])
        or is_ordered(x)
        or 1 < len(set(x.tolist())) <= len(x) / 2
        for column in columns
    )


def _find_mock_columns(table: Table) -> list[int]:
    """Return the column of mock numbers, or the columns that are mocks, that the header names."""
    columns = [
        i for i, name in enumerate(_get_names(table)) if classify_name(name).quantity == "mock"
    ]
    return columns if len(columns) > 1 or (columns and np.ptp(table.values[:, columns]) > 0) else []


def _read_stack(table: Table, options: SourceOptions) -> _Stack:
    """Return the mocks in a table or array, without its rows and columns of x or mock numbers."""
    values, name, axis = table.values, table.path, options.mock_axis
    if axis is not None and (not isinstance(axis, int) or not -values.ndim <= axis < values.ndim):
        raise ValueError(f"mock_axis is {axis!r}, but {name} has shape {values.shape}.")
    if values.ndim != 2:
        return _Stack(np.moveaxis(values, axis or 0, 0), None, f"mocks along axis {axis}")
    check_not_covariance(values[:SAMPLE_ROWS], len(values), name)
    names, mock_columns = _get_names(table), _find_mock_columns(table)
    roles = [info.role for info in classify_columns(table)] if names else []
    numbers = [column for column in mock_columns if roles[column] is Role.INDEX]
    if axis in (1, -1) or (axis is None and len(mock_columns) > len(numbers) + 1):
        if _has_named_grid(table) or options.x_columns or options.columns is not None:
            excluded = (*GRID_ROLES, Role.INDEX, Role.ERROR, Role.COUNT, Role.WEIGHT)
            default = mock_columns or [i for i, role in enumerate(roles) if role not in excluded]
            columns = options.columns if options.columns is not None else default or None
            if columns is None:
                columns = sorted({*range(values.shape[1])} - {*map(table.index, options.x_columns)})
            selection = SourceOptions(options.x_column, columns).select_from_table(table)
            bins = selection.bins.take(np.arange(len(values))).replace(labels=None)
            mocks = values.ravel()[selection.flat_indices].reshape(-1, len(values))
            return _Stack(mocks, bins.x, "one mock a column", bins)
        stack = _split_index_and_x(Table(name, values.T), options, is_checked=False)
        return stack._replace(description=stack.description.replace("row", "column"))
    if numbers and _has_named_grid(table):
        return _group_by_mock(table, numbers[0])
    if not names:
        numeric = np.delete(values, list(table.labels), axis=1) if table.labels else values
        table = Table(name, numeric, text=table.text)
        return _split_index_and_x(table, options, is_checked=axis is None)
    # Indices that differ only in their numbers, such as bin1 and bin2, are bins of counts.
    stems = collections.Counter(one.rstrip("0123456789") for one in names)
    columns = [
        column
        for column, (one, role) in enumerate(zip(names, roles, strict=True))
        if role not in (Role.INDEX, Role.ERROR, Role.WEIGHT, Role.AUXILIARY)
        or (role is Role.INDEX and one and stems[one.rstrip("0123456789")] > 1)
    ]
    columns = sorted({*columns, *_find_sigma_parameters(names)})
    if columns[:1] == [0] and has_index(values) and not any(map(str.isdigit, names[0])):
        del columns[0]
    if not columns:
        raise ValueError(f"{name} has no measurement among its columns {list(names[:20])}.")
    if axis is None:
        check_rows_are_mocks(values[:, columns], name)
    ignored = [table.get_label(column) for column in sorted({*range(len(names))} - {*columns})]
    x, names = None, tuple(names[column] for column in columns)
    if all(one.replace(".", "", 1).isdigit() for one in names):
        x = np.array(names, dtype=np.float64)
        x = None if np.array_equal(x, range(len(x))) else x
    description = "one mock a row" + (f", ignoring {format_names(ignored)}" if ignored else "")
    return _Stack(values[:, columns], x, description, names=names)


def _find_sigma_parameters(names: Sequence[str]) -> list[int]:
    """Return the columns such as f_sigma8, whose name is not "sigma" plus another column's."""
    stems = [re.sub(r"[\W_]", "", name.lower()) for name in names]
    remainders = [re.sub("sig(ma)?", "", stem) for stem in stems]
    return [
        column
        for column, (stem, remainder) in enumerate(zip(stems, remainders, strict=True))
        if remainder not in (stem, "", *stems) and not re.search("err|std", remainder)
    ]


def _group_by_mock(table: Table, column: int) -> _Stack:
    """Return the tables of a file that lists its mocks one under another."""
    numbers, first, inverse, counts = np.unique(table.values[:, column], True, True, True)
    if counts.min() != counts.max():
        raise ValueError(
            f"{table.path} has {counts.min()} rows for "
            f"{table.format_cell(first[counts.argmin()], column)}, and {counts.max()} for "
            f"{table.format_cell(first[counts.argmax()], column)}. Give each mock the same bins."
        )
    values = table.values[np.argsort(first[inverse], kind="stable")]
    description = f"mocks numbered by {table.names[column]!r}"
    return _Stack(values.reshape(len(numbers), counts[0], -1), None, description, names=table.names)


def _split_index_and_x(table: Table, options: SourceOptions, *, is_checked: bool) -> _Stack:
    """Remove a first row of x and a first column of mock numbers, neither of which can be data."""
    values, x, description = table.values, None, "one mock a row"
    is_stacked = bool(options.stacked) or options.mock_axis is not None
    count = int(has_index(values[1:], is_stacked))
    sample = values[:SAMPLE_ROWS, count:].astype(np.float64)
    if len(values) > 2 and any(is_x_row(sign * sample[0], sign * sample[1:]) for sign in (1, -1)):
        x = None if np.array_equal(sample[0], range(sample.shape[1])) else sample[0]
        values, description = values[1:], f"{description}, after a first row of x"
    elif (count := int(has_index(values, is_stacked))) == 0 and is_checked:
        check_first_column(values[:SAMPLE_ROWS], table.path)
    if not count and has_index(values[:, ::-1]):
        values, description = values[:, :-1], f"{description}, before a column of mock numbers"
    if is_checked:
        check_rows_are_mocks(values[:, count:], table.path, is_strict=not is_stacked)
        if x is None and table.text is not None:
            check_first_row(values[:SAMPLE_ROWS, count:], table.path)
    return _Stack(values[:, count:], x, description + (", with mock numbers" if count else ""))
