"""`genfromtxt`. Input that the kernel does not support is passed to NumPy."""

import io
import itertools
import math
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

import numpy as np

from .._kernels.formatting import FieldParser
from .._typing import AnyArray, Floats
from .._utils.threads import get_thread_count, run_tasks
from .fallback import get_original
from .text import (
    ASCII_COMPATIBLE,
    PLAIN_SYMBOLS,
    get_offset,
    is_float_dtype,
    is_plain_file,
    read_chunks,
    squeeze_table,
)

_CHUNK_BYTES = 1 << 17  # small enough for malloc to reuse the memory, without page faults
_MAX_THREADS = 4  # the reading and copying between two chunks are serial
_DELETED_CHARACTERS = " !#$%&'()*+,-./:;<=>?@[\\]^{|}~"
_NAME_TRANSLATION = str.maketrans(" ", "_", _DELETED_CHARACTERS[1:] + '"')
_RESERVED_NAMES = frozenset(["", "return", "file", "print"])
_DEFAULT_NAMING = (None, _DELETED_CHARACTERS, "_", True)


class _UnsupportedInputError(Exception):
    """The message is the reason for the fallback to NumPy."""


def genfromtxt(
    fname: Any,
    dtype: Any = float,
    comments: str | None = "#",
    delimiter: Any = None,
    skip_header: int = 0,
    skip_footer: int = 0,
    converters: Any = None,
    missing_values: Any = None,
    filling_values: Any = None,
    usecols: Any = None,
    names: Any = None,
    excludelist: Any = None,
    deletechars: str = _DELETED_CHARACTERS,
    replace_space: str = "_",
    autostrip: bool = False,
    case_sensitive: bool | str = True,
    defaultfmt: str = "f%i",
    unpack: bool | None = None,
    usemask: bool = False,
    loose: bool = True,
    invalid_raise: bool = True,
    max_rows: int | None = None,
    encoding: str | None = None,
    *,
    ndmin: int = 0,
    like: Any = None,
) -> Any:
    """Read a text table with missing values, with the result of `numpy.genfromtxt` to the last bit.

    Floats from a path or an open file are parsed by a compiled kernel, on several threads for
    large files. Other dtypes, converters, masks, fixed widths, compressed files and rows of
    unequal length are passed to NumPy.

    Parameters
    ----------
    fname : path, file or iterable of str
        The text to read.
    dtype : data-type or None
        The type of the result. None infers the type of each column.
    comments : str or None
        The text that starts a comment.
    delimiter : str, int or sequence of int, optional
        The field separator, or field widths. By default, any run of whitespace.
    skip_header, skip_footer : int
        The number of lines to skip at the start, and of rows at the end.
    converters : dict, optional
        Functions that convert fields to values, by column index or name.
    missing_values : str, sequence or dict, optional
        The fields that mark a missing value.
    filling_values : scalar, sequence or dict, optional
        The values of fields that are missing or invalid. By default NaN, for floats.
    usecols : int, str or sequence, optional
        The indices, from 0, or the names of the columns to read. By default, all.
    names : True, str or sequence of str, optional
        The field names of a structured result. True reads them from the first line.
    excludelist : sequence of str, optional
        Names that get a trailing underscore.
    deletechars : str
        The characters to remove from names.
    replace_space : str
        The replacement for a space in a name.
    autostrip : bool
        Whether to strip whitespace from fields.
    case_sensitive : bool, "upper" or "lower"
        Whether names keep their case, or the case to convert them to.
    defaultfmt : str
        The format of a generated name.
    unpack : bool, optional
        Whether to transpose the result, or to return one array for each name.
    usemask : bool
        Whether to return a masked array.
    loose : bool
        Whether an invalid field is filled instead of raising an error.
    invalid_raise : bool
        Whether a row of the wrong length raises an error instead of being skipped.
    max_rows : int, optional
        The maximum number of rows to read.
    encoding : str, optional
        The encoding of the file.
    ndmin : {0, 1, 2}
        The minimum number of dimensions of the result.
    like : array_like, optional
        An object whose ``__array_function__`` creates the result.

    Returns
    -------
    ndarray, shape (n_rows, n_columns), or (n_rows,) with `names`
        The values in file order. Axes of length 1 are removed, down to `ndmin`.
    """
    offset = None
    if type(fname) is list:
        reason = "a list of lines"
    elif dtype is not float and not is_float_dtype(dtype):
        reason = "a dtype other than float64 or float32"
    elif converters is not None or usemask or not loose or like is not None:
        reason = "converters, usemask, loose or like"
    elif not (_is_plain_symbol(delimiter) and _is_plain_symbol(comments)) or (
        comments is not None and comments in (delimiter, " ", "\t")
    ):
        reason = "a delimiter or comment mark that is not one symbol"
    elif not (
        (filling_values is None or isinstance(filling_values, float) or type(filling_values) is int)
        and (missing_values is None or isinstance(missing_values, (str, list, tuple)))
    ):
        reason = "missing_values or filling_values by column"
    elif (excludelist, deletechars, replace_space, case_sensitive) != _DEFAULT_NAMING:
        reason = "excludelist, deletechars, replace_space or case_sensitive"
    elif not (
        type(skip_header) is type(skip_footer) is int
        and skip_header >= 0 <= skip_footer
        and (max_rows is None or (type(max_rows) is int and max_rows > 0 == skip_footer))
        and ndmin in (0, 1, 2)
        and encoding in ASCII_COMPATIBLE
    ):
        reason = "an unsupported line count, ndmin or encoding"
    elif not is_plain_file(fname) and (max_rows or (offset := get_offset(fname)) is None):
        reason = "not an uncompressed file or a seekable stream that is read to its end"
    else:
        fill_value = math.nan if filling_values is None else filling_values
        try:
            with io.FileIO(os.fspath(fname)) if offset is None else nullcontext(fname) as file:
                chunks = _validate_chunks(file, encoding)
                if skip_footer:
                    chunks = _drop_footer(chunks, skip_footer, delimiter, comments)
                size_hint = os.fstat(file.fileno()).st_size if offset is None else 0
                table, field_names = _read_table(
                    chunks, size_hint, delimiter, comments, skip_header, names, usecols,
                    fill_value, max_rows,
                )  # fmt: skip
            if len(table):
                return _build_result(table.astype(dtype, copy=False), field_names, ndmin, unpack)
            reason = "no rows"
        except _UnsupportedInputError as error:
            reason = str(error)
        if offset is not None:
            fname.seek(offset)
    return get_original("numpy", "genfromtxt", reason)(
        fname, dtype, comments, delimiter, skip_header, skip_footer, converters, missing_values,
        filling_values, usecols, names, excludelist, deletechars, replace_space, autostrip,
        case_sensitive, defaultfmt, unpack, usemask, loose, invalid_raise, max_rows, encoding,
        ndmin=ndmin, like=like,
    )  # fmt: skip


def _is_plain_symbol(symbol: Any) -> bool:
    return symbol is None or (type(symbol) is str and symbol in PLAIN_SYMBOLS)


def _read_table(
    chunks: Iterator[bytes],
    size_hint: int,
    delimiter: str | None,
    comments: str | None,
    skip_header: int,
    names: Any,
    usecols: Any,
    fill_value: float,
    max_rows: int | None,
) -> tuple[Floats, list[str] | None]:
    """Return the selected columns, and their names if there are any. `size_hint` is in bytes."""
    text = next(chunks, b"")
    fields, start = _read_first_fields(text, delimiter, comments, skip_header, names is True)
    field_names = None if names is None else _normalize_names(fields if names is True else names)
    columns = None if usecols is None else _resolve_columns(usecols, field_names, len(fields))
    if field_names is not None:
        if columns is not None and len(field_names) > max(len(columns), *columns):
            field_names = [field_names[column] for column in columns]
        # NumPy converts a single named column by other rules.
        if not len(set(field_names)) == len(field_names) == len(columns or fields) > 1:
            raise _UnsupportedInputError("one name, or names that do not match the columns")
    mask = bytearray(b"\1" * len(fields) if columns is None else max(columns) + 1)
    for column in columns or ():
        mask[column] = 1
    parser = FieldParser(
        ord(delimiter or "\0"), ord(comments or "\0"), bytes(mask), columns is not None, fill_value
    )

    def parse_chunk(text: bytes, start: int = 0, max_rows: int = sys.maxsize) -> Floats:
        block = parser.parse_block(text, start, len(text), max_rows)
        if block is None:
            raise _UnsupportedInputError("rows of unequal length, or unusual characters")
        return block if columns is None else block.take(columns, axis=1)

    table = parse_chunk(text, start, max_rows or sys.maxsize)
    if max_rows is None:
        capacity = int(1.1 * len(table) * max(1, size_hint / len(text)))
        return _append_chunks(table, chunks, parse_chunk, capacity), field_names
    blocks = [table]
    while (max_rows := max_rows - len(blocks[-1])) and (text := next(chunks, b"")):
        blocks.append(parse_chunk(text, 0, max_rows))
    return np.concatenate(blocks), field_names


def _validate_chunks(file: Any, encoding: str | None) -> Iterator[bytes]:
    """Yield the chunks of `file`, and leave the error for one that does not decode to NumPy."""
    for text in read_chunks(file, _CHUNK_BYTES, _CHUNK_BYTES):
        if not text.isascii() and not isinstance(file, io.TextIOBase):
            try:
                io.TextIOWrapper(io.BytesIO(text), None if encoding == "bytes" else encoding).read()
            except UnicodeDecodeError:
                raise _UnsupportedInputError("text that does not decode") from None
        yield text


def _drop_footer(
    chunks: Iterator[bytes], row_count: int, delimiter: str | None, comments: str | None
) -> Iterator[bytes]:
    """Yield the text before the last `row_count` lines that have fields, however many."""
    footer = b""
    for chunk in chunks:
        text = footer + chunk
        end, remaining = len(text), row_count
        while remaining and end:
            start = text.rfind(b"\n", 0, end - 1) + 1
            raw_line = text[start:end].removesuffix(b"\r\n")
            line = raw_line.decode("latin1").partition(comments or "\n")[0].strip(" \n")
            if b"\r" in raw_line or not line.isascii():
                raise _UnsupportedInputError("unusual characters in the footer")
            end, remaining = start, remaining - bool(line and line.split(delimiter))
        if end:
            yield text[:end]
        footer = text[end:]


def _read_first_fields(
    text: bytes, delimiter: str | None, comments: str | None, skip_count: int, is_header: bool
) -> tuple[list[str], int]:
    """Return the fields of the first line that has any, and the offset of the first row."""
    start = 0
    for index, raw_line in enumerate(io.BytesIO(text)):
        if b"\r" in raw_line.removesuffix(b"\r\n"):
            break
        if index >= skip_count:
            line = raw_line.decode("latin1")
            if comments is not None and comments in line:
                before, *after = line.split(comments)
                line = "".join(after) if is_header else before
            if not line.isascii():
                break
            if (line := line.strip(" \r\n")) and (fields := line.split(delimiter)):
                return fields, start + len(raw_line) if is_header else start
        start += len(raw_line)
    raise _UnsupportedInputError("no ASCII row near the start of the file")


def _normalize_names(names: Any) -> list[str]:
    names = names.split(",") if isinstance(names, str) else names
    if isinstance(names, (list, tuple)) and names and {str}.issuperset(map(type, names)):
        normalized = [name.strip().translate(_NAME_TRANSLATION) for name in names]
        if _RESERVED_NAMES.isdisjoint(normalized) and len(set(normalized)) == len(normalized):
            return normalized
    raise _UnsupportedInputError("empty, repeated or reserved names")


def _resolve_columns(usecols: Any, names: list[str] | None, field_count: int) -> list[int]:
    """Return the non-negative indices of the columns in `usecols`."""
    if isinstance(usecols, str):
        usecols = [name.strip() for name in usecols.split(",")]
    elif isinstance(usecols, np.ndarray) and usecols.ndim == 1:
        usecols = usecols.tolist()
    elif not isinstance(usecols, (list, tuple, range)):
        usecols = [usecols]
    columns = []
    for column in usecols:
        if isinstance(column, str) and names and column in names:
            column = names.index(column)
        if not (isinstance(column, (int, np.integer)) and -field_count <= column < field_count):
            raise _UnsupportedInputError("usecols that are not in the first row")
        columns.append(int(column) % field_count)
    if not columns:
        raise _UnsupportedInputError("empty usecols")
    return columns


def _append_chunks(
    table: Floats, chunks: Iterator[bytes], parse_chunk: Callable[[bytes], Floats], capacity: int
) -> Floats:
    """Return `table` and the rows of `chunks`. `capacity` estimates the total row count.

    One thread reads the next chunk while the others parse. Blocks are copied to the result and
    freed as soon as possible, because page faults in new memory cost as much as parsing.
    """
    first_chunks = list(itertools.islice(chunks, 2))
    if len(first_chunks) < 2:
        return np.concatenate([table, parse_chunk(*first_chunks)]) if first_chunks else table
    pending = enumerate(itertools.chain(first_chunks, chunks))
    read_lock, write_lock, failed = threading.Lock(), threading.Lock(), threading.Event()
    blocks: dict[int, Floats] = {}
    next_index, row_count = 0, len(table)

    def append_block(index: int, block: Floats) -> None:
        nonlocal table, next_index, row_count
        blocks[index] = block
        while next_index in blocks:
            block = blocks.pop(next_index)
            end = row_count + len(block)
            if end > len(table):
                previous = table[:row_count]
                table = np.empty((capacity if end <= capacity else 2 * end, block.shape[1]))
                table[:row_count] = previous
            table[row_count:end] = block
            next_index, row_count = next_index + 1, end

    def parse_pending(_: int) -> None:
        try:
            while not failed.is_set():
                with read_lock:
                    index, text = next(pending, (0, b""))
                if not text:
                    return
                block = parse_chunk(text)
                with write_lock:
                    append_block(index, block)
        except BaseException:
            failed.set()
            raise

    run_tasks(parse_pending, min(get_thread_count(None), _MAX_THREADS))
    return table[:row_count]


def _build_result(table: AnyArray, names: list[str] | None, ndmin: int, unpack: Any) -> Any:
    if names is None:
        table = squeeze_table(table, ndmin)
        return table.T if unpack else table
    records = squeeze_table(table.view([(name, table.dtype) for name in names]), ndmin)
    return [records[name] for name in names] if unpack else records
