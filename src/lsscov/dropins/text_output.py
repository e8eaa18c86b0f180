"""`savetxt`. Input that the kernel does not support is passed to NumPy."""

import os
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from .._kernels.formatting import RowFormat
from .._typing import AnyArray
from .._utils.formatting import format_rows
from .fallback import get_original
from .text import ASCII_COMPATIBLE, COMPRESSED_SUFFIXES

_NUMPY_OVERRIDE = np.ndarray.__array_function__
_FORMAT_REASON = "a format other than one %e, %f, %g or %d for each column"
_TYPE_CODES = "dfe?bhilqBHI"


def savetxt(
    fname: Any,
    X: Any,
    fmt: str | Sequence[str] = "%.18e",
    delimiter: str = " ",
    newline: str = "\n",
    header: str = "",
    footer: str = "",
    comments: str = "# ",
    encoding: str | None = None,
) -> None:
    """Write an array as a text table, with the same bytes as `numpy.savetxt`.

    Real arrays with %e, %f, %g and %d formats are written by a compiled kernel, on several threads
    for large arrays. Other dtypes, other conversions and compressed files are passed to NumPy.

    Parameters
    ----------
    fname : path or file
        The destination. An existing file is replaced.
    X : array_like, shape (n_rows, n_columns) or (n_rows,)
        The values.
    fmt : str or sequence of str
        A % format for every value, one for each column, or one for a whole row.
    delimiter : str
        The text between columns, unless `fmt` describes a whole row.
    newline : str
        The text after each row.
    header, footer : str
        Text to write before and after the rows.
    comments : str
        The prefix of each line of `header` and `footer`.
    encoding : str, optional
        The encoding of the file.
    """
    if type(fmt) is str and "%s" in fmt:
        reason = _FORMAT_REASON
    elif getattr(type(X), "__array_function__", _NUMPY_OVERRIDE) is not _NUMPY_OVERRIDE:
        reason = "an array type that overrides NumPy functions"
    elif (X := np.asarray(X)).dtype.char not in _TYPE_CODES:
        reason = "a dtype that is not a real number of at most 64 bits"
    elif not (0 < X.ndim < 3 and X.size):
        reason = "an array that is empty, or not 1D or 2D"
    elif not (type(newline) is type(header) is type(footer) is type(comments) is str):
        reason = "newline, header, footer or comments is not a str"
    elif (row_format := _compile_format(fmt, delimiter, newline, X)) is None:
        reason = _FORMAT_REASON
    elif row_format.has_integer_field and X.dtype.kind == "f" and not np.isfinite(X).all():
        reason = "%d with NaN or infinity in the array"
    elif (is_path := isinstance(fname, (str, os.PathLike))) and not _is_plain_path(fname):
        reason = "a compressed file or a URL"
    elif not is_path and not (hasattr(fname, "write") and encoding in ASCII_COMPATIBLE):
        reason = "an unsupported stream or encoding"
    else:
        blocks = format_rows(X[:, None] if X.ndim == 1 else X, row_format)
        file: Any
        with open(fname, "w", encoding=encoding) if is_path else nullcontext(fname) as file:
            _write_comment(file, header, comments, newline, encoding)
            is_utf8_file = is_path and file.encoding.lower() == "utf-8" and os.linesep == "\n"
            if is_utf8_file and header:
                file.flush()
            for block in blocks:
                if is_utf8_file:
                    file.buffer.write(block)
                else:
                    _write_text(file, block.decode(), encoding)
            _write_comment(file, footer, comments, newline, encoding)
        return
    get_original("numpy", "savetxt", reason)(
        fname, X, fmt, delimiter, newline, header, footer, comments, encoding
    )


def _compile_format(fmt: Any, delimiter: Any, newline: str, array: AnyArray) -> RowFormat | None:
    """Return the format of a row and its `newline`, or None if it is unsupported or invalid."""
    column_count = array.shape[1] if array.ndim == 2 else 1
    if type(delimiter) is not str:
        return None
    if type(fmt) is str and fmt.count("%") == 1:
        fmt = (fmt + delimiter) * (column_count - 1) + fmt
    elif type(fmt) in (list, tuple) and len(fmt) == column_count:
        fmt = delimiter.join(fmt)
    elif type(fmt) is not str or fmt.count("%") != column_count:
        return None
    # NumPy appends `newline` after formatting, so it must not complete a specifier of `fmt`.
    if newline != "\n" and not RowFormat(fmt, column_count).is_supported:
        return None
    row_format = RowFormat(fmt + newline.replace("%", "%%"), column_count)
    return row_format if row_format.is_supported else None


def _is_plain_path(source: Any) -> bool:
    path = os.fspath(source)
    return isinstance(path, str) and not path.endswith(COMPRESSED_SUFFIXES) and "://" not in path


def _write_comment(file: Any, text: str, prefix: str, newline: str, encoding: str | None) -> None:
    if text:
        _write_text(file, prefix + text.replace("\n", "\n" + prefix) + newline, encoding)


def _write_text(file: Any, text: str, encoding: str | None) -> None:
    try:
        file.write(text)
    except TypeError:  # a binary stream
        file.write(text.encode(encoding or "latin1"))
