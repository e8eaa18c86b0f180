"""`loadtxt`, and helpers of the other text drop-ins. Unsupported input is passed to NumPy."""

import functools
import io
import itertools
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from .._kernels import text as kernel
from .._typing import AnyArray, Floats
from ..io.layout import parse_rows
from .fallback import get_original

_CHUNK_BYTES = 1 << 23
_PAGE_BYTES = 1 << 12
_FLOAT_DTYPES = {
    float, np.float64, np.float32, np.dtype("f8"), np.dtype("f4"),
    "float", "float64", "float32", "double", "single", "f8", "f4", "d", "f",
}  # fmt: skip
ASCII_COMPATIBLE = {None, "bytes", "ascii", "latin1", "latin-1", "utf-8", "utf8", "UTF-8"}
COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".lzma")
PLAIN_SYMBOLS = frozenset("\t ,;:|#%!@&$/*")


def loadtxt(
    fname: Any,
    dtype: DTypeLike = float,
    comments: Any = "#",
    delimiter: str | None = None,
    converters: Any = None,
    skiprows: int = 0,
    usecols: Any = None,
    unpack: bool = False,
    ndmin: int = 0,
    encoding: str | None = None,
    max_rows: int | None = None,
    *,
    quotechar: str | None = None,
    like: Any = None,
) -> Any:
    """Read a text table, with the result of `numpy.loadtxt` to the last bit.

    Floats from a path or an open file are parsed by a compiled kernel, on several threads for
    large files. Other dtypes, converters, quotes, compressed files and comment marks of several
    characters are passed to NumPy.

    Parameters
    ----------
    fname : path, file or iterable of str
        The text to read.
    dtype : data-type
        The type of the result.
    comments : str, sequence of str or None
        The characters that start a comment.
    delimiter : str, optional
        The field separator. By default, any run of whitespace.
    converters : dict or callable, optional
        Functions that convert fields to values, by column index.
    skiprows : int
        The number of initial lines to skip, comments included.
    usecols : int or sequence of int, optional
        The indices of the columns to read, from 0. By default, all.
    unpack : bool
        Whether to transpose the result.
    ndmin : {0, 1, 2}
        The minimum number of dimensions of the result.
    encoding : str, optional
        The encoding of the file.
    max_rows : int, optional
        The maximum number of rows to read after `skiprows`.
    quotechar : str, optional
        The character that encloses a quoted field.
    like : array_like, optional
        An object whose ``__array_function__`` creates the result.

    Returns
    -------
    ndarray, shape (n_rows, n_columns)
        The values in file order. Axes of length 1 are removed, down to `ndmin`.
    """
    offset = None
    if type(fname) is list:
        reason = "a list of lines"
    elif dtype is not float and not is_float_dtype(dtype):
        reason = "a dtype other than float64 or float32"
    elif converters is not None or quotechar is not None or like is not None:
        reason = "converters, quotechar or like"
    elif not (is_path := is_plain_file(fname)) and (
        max_rows is not None or (offset := get_offset(fname)) is None
    ):
        reason = "not an uncompressed file or a seekable stream that is read to its end"
    elif (dialect := _get_dialect(delimiter, comments)) is None:
        reason = "a delimiter or comment mark that is not one symbol"
    elif not (
        encoding in ASCII_COMPATIBLE
        and type(skiprows) is int and skiprows >= 0
        and (max_rows is None or (type(max_rows) is int and max_rows > 0))
        and ndmin in (0, 1, 2)
    ):  # fmt: skip
        reason = "an unsupported line count, ndmin or encoding"
    else:
        table: AnyArray | None
        if is_path:
            read_remainder = functools.partial(
                _read_remainder, comments, delimiter, usecols, encoding
            )
            with io.FileIO(fname) as file:
                table = _read_rows(file, dialect, skiprows, usecols, max_rows, read_remainder)
        elif (table := _read_rows(fname, dialect, skiprows, usecols, None, None)) is None:
            fname.seek(offset)
        if table is not None:
            if dtype is not float:
                with np.errstate(over="ignore"):
                    table = table.astype(dtype, copy=False)
            table = squeeze_table(table, ndmin)
            return table.T if unpack else table
        reason = "no rows, rows of unequal length, or a field that is not a number"
    return get_original("numpy", "loadtxt", reason)(
        fname, dtype, comments, delimiter, converters, skiprows, usecols, unpack, ndmin, encoding,
        max_rows, quotechar=quotechar, like=like,
    )  # fmt: skip


def is_float_dtype(dtype: Any) -> bool:
    """Return whether `dtype` is a common spelling of native float64 or float32."""
    return isinstance(dtype, (type, str, np.dtype)) and dtype in _FLOAT_DTYPES


def is_plain_file(source: Any) -> bool:
    """Return whether `source` is the path of a regular file that NumPy would not decompress."""
    path = os.fspath(source) if hasattr(source, "__fspath__") else source
    return isinstance(path, str) and not path.endswith(COMPRESSED_SUFFIXES) and os.path.isfile(path)


def squeeze_table(table: AnyArray, ndmin: int) -> AnyArray:
    """Remove the axes of length 1 from a 2D `table`, down to `ndmin` dimensions."""
    if ndmin == 2:
        return table
    return np.atleast_1d(table.squeeze()) if ndmin else table.squeeze()


def get_offset(file: Any) -> int | None:
    """Return the offset of a seekable file, to restore it before the fallback to NumPy."""
    try:
        return file.tell() if _is_stream_type(file.__class__) and file.seekable() else None
    except OSError:  # a text file that is being iterated over does not support tell()
        return None


@functools.lru_cache(maxsize=64)
def _is_stream_type(file_type: type) -> bool:
    return issubclass(file_type, io.IOBase)


def _get_dialect(delimiter: Any, comments: Any) -> kernel.Dialect | None:
    if delimiter is not None and type(delimiter) is not str:
        return None
    if type(comments) is str:
        return _build_dialect(delimiter, (comments,))
    if comments is None:
        return _build_dialect(delimiter, ())
    if type(comments) in (list, tuple) and {str}.issuperset(map(type, comments)):
        return _build_dialect(delimiter, tuple(comments))
    return None


@functools.lru_cache(maxsize=64)
def _build_dialect(delimiter: str | None, comment_marks: tuple[str, ...]) -> kernel.Dialect | None:
    if not PLAIN_SYMBOLS.issuperset(comment_marks) or not {delimiter, " ", "\t"}.isdisjoint(
        comment_marks
    ):
        return None
    if delimiter is not None and delimiter not in PLAIN_SYMBOLS:
        return None
    return kernel.Dialect((delimiter or "").encode(), "".join(comment_marks).encode())


def read_chunks(file: Any, size: int, later_size: int) -> Iterator[bytes]:
    """Yield chunks that end at a line end, so that memory use is bounded.

    The first read is of `size` bytes, which avoids allocating a full chunk for a small file.
    """
    remainder = b""
    while chunk := file.read(size):
        text = chunk.encode(errors="surrogatepass") if isinstance(chunk, str) else chunk
        end = text.rfind(b"\n") + 1
        if end:
            yield (
                text
                if end == len(text) and not remainder
                else b"".join([remainder, memoryview(text)[:end]])
            )
        remainder = text[end:] if end else remainder + text
        if len(chunk) == size:
            size = max(later_size, len(remainder))
    if remainder:
        yield remainder


def _read_rows(
    file: Any,
    dialect: kernel.Dialect,
    skiprows: int,
    usecols: Any,
    max_rows: int | None,
    read_remainder: Callable[[Iterable[bytes]], Floats | None] | None,
) -> Floats | None:
    """Return the table, or None if it is empty or contains a field that is not a number.

    `read_remainder` is None for a stream. For a path, it parses chunks that the kernel rejects.
    """
    blocks: list[Floats] = []
    remaining = max_rows or sys.maxsize
    width, columns, column_mask = 0, None, None
    if remaining + skiprows <= 32:
        chunks = read_chunks(file, _PAGE_BYTES, 4 * _PAGE_BYTES)
    else:
        chunks = read_chunks(file, _CHUNK_BYTES // 64, _CHUNK_BYTES)
    for index, text in enumerate(chunks):
        # NumPy treats a lone CR as a line end only in files that it opens itself.
        if not read_remainder and b"\r" in text and text.count(b"\r") != text.count(b"\r\n"):
            return None
        start = kernel.skip_lines(text, 0, skiprows) if skiprows and index == 0 else 0
        if start == len(text):
            return None
        if not width:
            width, _ = kernel.inspect_row(text, start, dialect, 0)
            if width <= 0:
                return None
            if usecols is not None:
                if (columns := _list_columns(usecols, width)) is None:
                    return None
                flags = bytearray(width)
                for column in columns:
                    flags[column] = 1
                column_mask = bytes(flags)
        if len(text) < _PAGE_BYTES:
            block = kernel.parse_block(
                text, start, len(text), dialect, width, column_mask, remaining
            )
            parsed = block if isinstance(block, int) else [block]
        else:
            parsed = parse_rows(
                text, start, dialect, width, column_mask=column_mask, max_rows=remaining
            )
        if isinstance(parsed, int):
            # With usecols, NumPy accepts rows of unequal length. Keep the work done so far.
            is_early = index == 0 and parsed < _PAGE_BYTES
            if columns is None or read_remainder is None or max_rows or is_early:
                return None
            head = kernel.parse_block(text, start, parsed, dialect, width, column_mask, remaining)
            tail = read_remainder(itertools.chain([text[parsed:]], chunks))
            if tail is None or isinstance(head, int):
                return None
            return np.concatenate([*blocks, head.take(columns, axis=1), tail])
        blocks += parsed if columns is None else [block.take(columns, axis=1) for block in parsed]
        remaining -= sum(map(len, parsed))
        if not remaining:
            break
    if not blocks:
        return None
    return blocks[0] if len(blocks) == 1 else np.concatenate(blocks)


def _list_columns(usecols: Any, width: int) -> list[int] | None:
    """Return the indices in `usecols`, or None unless they are integers within `width`."""
    if isinstance(usecols, np.ndarray):
        usecols = usecols.tolist()
    columns = list(usecols) if isinstance(usecols, (tuple, list, range)) else [usecols]
    for column in columns:
        if not (type(column) is int or isinstance(column, np.integer)):
            return None
        if not -width <= column < width:
            return None
    return columns or None


def _read_remainder(
    comments: Any, delimiter: str | None, usecols: Any, encoding: Any, chunks: Iterable[bytes]
) -> Floats | None:
    """Parse `chunks` with NumPy. Return None on an error, whose row number would be wrong."""
    encoding = None if encoding == "bytes" else encoding
    lines = itertools.chain.from_iterable(
        io.TextIOWrapper(io.BytesIO(chunk), encoding) for chunk in chunks
    )
    numpy_loadtxt = get_original("numpy", "loadtxt", "rows of unequal length")
    try:
        table: Floats = numpy_loadtxt(lines, float, comments, delimiter, usecols=usecols, ndmin=2)
    except ValueError:
        return None
    return table
