"""lsscov's own matrix files: text, .npy or HDF5, with a record of the content and the bins."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from io import BytesIO
from urllib.parse import quote, unquote

import numpy as np

from .._kernels.formatting import RowFormat
from .._typing import AnyArray, Floats, PathLike
from .._utils.formatting import format_rows
from .._utils.validation import import_optional
from ..data.bins import Bins, decode_bins, encode_bins
from .files import Document, open_atomic, translate_read_errors
from .formats.text import parse_text

_TITLE = r"lsscov ((?:sample |effective |calibrated )?covariance|(?:calibrated )?precision)"
_NON_TEXT_SUFFIXES = (
    ".npy", ".npz", ".h5", ".hdf5", ".fits", ".sacc", ".gz", ".json", ".png", ".pdf", ".svg",
)  # fmt: skip
# The arrays in a text header. Strings are percent-encoded, so that they contain no blank.
_ARRAY_TYPES = {
    "mean": float, "x": float, "limits": float, "column": int, "runs": int,
    "labels": str, "unit": str, "axes": str,
}  # fmt: skip
_EMPTY_STRING = "%"


@dataclass(frozen=True, eq=False)
class Matrix:
    """A matrix with its bins and mean. `record` is empty unless lsscov wrote the file."""

    values: Floats
    record: dict[str, str] = field(default_factory=dict)
    bins: Bins | None = None
    mean: Floats | None = None


def get_suffix(path: PathLike) -> str:
    """Return the suffix of `path` in lower case."""
    return os.path.splitext(path)[1].lower()


def check_text_suffix(path: PathLike, formats: str = ".txt") -> None:
    """Raise if the suffix of `path` is that of a format other than text."""
    if get_suffix(path) in _NON_TEXT_SUFFIXES:
        raise ValueError(
            f"cannot write {os.fspath(path)} in that format; end its name in {formats}."
        )


def write_text(path: PathLike, rows: Floats, header: Iterable[str], overwrite: bool) -> None:
    """Write `rows` at full precision. Each `header` entry is escaped to one comment line."""
    lines = [line.encode("unicode_escape").decode() for line in header]
    number_format, delimiter = ("%.16e", ",") if get_suffix(path) == ".csv" else ("% .16e", " ")
    rows = np.reshape(rows, (len(rows), -1))
    row_format = RowFormat(delimiter.join([number_format] * rows.shape[1]) + "\n", rows.shape[1])
    with open_atomic(path, overwrite) as file:
        file.write("".join(f"# {line}\n" for line in lines).encode())
        file.writelines(format_rows(rows, row_format))


def write_matrix(path: PathLike, matrix: Matrix, overwrite: bool) -> None:
    """Write .npy, HDF5 or text, by the suffix of `path`."""
    fields = {"mean": matrix.mean} | ({} if matrix.bins is None else encode_bins(matrix.bins))
    arrays = {name: np.asarray(array) for name, array in fields.items() if array is not None}
    if get_suffix(path) == ".npy":
        with open_atomic(path, overwrite) as file:
            np.save(file, matrix.values)
            # numpy.load reads only the first array. The second prevents a repeated correction.
            if matrix.record["factors_applied"] != "none":
                np.save(file, np.strings.encode("\n".join(_format_header(matrix.record, arrays))))
    elif get_suffix(path) in (".h5", ".hdf5"):
        h5py, image = import_optional("h5py", f"writing {os.fspath(path)}"), BytesIO()
        with h5py.File(image, "w") as stored:
            stored.attrs.update(matrix.record | {"written_by": "lsscov"})
            stored["matrix"] = matrix.values
            for name, array in arrays.items():
                stored[name] = np.strings.encode(array) if array.dtype.kind == "U" else array
        with open_atomic(path, overwrite) as file:
            file.write(image.getbuffer())
    else:
        check_text_suffix(path, ".npz, .npy, .h5 or .txt; SACC and 2pt files need like=")
        write_text(path, matrix.values, _format_header(matrix.record, arrays), overwrite)


def _format_header(record: dict[str, str], arrays: dict[str, AnyArray]) -> list[str]:
    lines = [f"lsscov {record['content']}"]
    lines += [
        f"{key.replace('factors_applied', 'factors applied')}: {value}"
        for key, value in record.items()
        if key != "content"
    ]
    for name, array in arrays.items():
        words = map(str, array.ravel().tolist())
        if array.dtype.kind == "U":
            words = map(lambda word: quote(word, "/:()=") or _EMPTY_STRING, words)  # noqa: C417
        lines.append(f"{name}: {' '.join(words)}")
    return lines


def read_own_matrix(document: Document) -> Matrix | None:
    """Return the matrix and its record, or None if `write_matrix` recorded nothing in the file."""
    file = document.handle
    if document.file_type == "hdf5" and file.attrs.get("written_by") == "lsscov":
        arrays = {name: np.asarray(file[name][()]) for name in file}
        arrays |= {k: np.strings.decode(v) for k, v in arrays.items() if v.dtype.kind == "S"}
        return _build_matrix(arrays["matrix"], dict(file.attrs), arrays, document.name)
    if document.file_type == "npy" and b"factors applied: " in document.content:
        with translate_read_errors(document.name, "a NumPy file"):
            stream = BytesIO(document.content)
            values, header = np.load(stream), np.load(stream).item().decode()
    elif document.file_type == "text" and re.search(r"(?i)factors applied:", file.header):
        values, header = parse_text(document).values, file.header
    else:
        return None
    # Users add comments, and spreadsheets add quotes and separators.
    lines = [line.strip('#" \t,;') for line in header.splitlines()]
    titles = [i for i, line in enumerate(lines) if re.fullmatch(_TITLE, line, re.IGNORECASE)]
    if not titles:
        raise ValueError(
            f"{document.name} records factors, but has no line such as '# lsscov precision' that "
            "says which matrix it is. Restore that line, or write the covariance again."
        )
    entries = (line.partition(": ") for line in lines[titles[-1] + 1 :])
    record = {key.lower().replace(" ", "_"): text for key, separator, text in entries if separator}
    record["content"] = lines[titles[-1]].lower().removeprefix("lsscov ")
    arrays = {}
    with translate_read_errors(document.name, "a covariance file"):
        for name in filter(record.__contains__, _ARRAY_TYPES):
            words = [unquote(w) if w != _EMPTY_STRING else "" for w in record.pop(name).split()]
            arrays[name] = np.array(words, _ARRAY_TYPES[name])
    return _build_matrix(values, record, arrays, document.name)


def _build_matrix(
    values: Floats, record: dict[str, str], arrays: dict[str, AnyArray], name: str
) -> Matrix:
    sizes = {values.shape[-1], *(len(arrays[key]) for key in ("mean", "column") if key in arrays)}
    sizes |= {int(record["n_bins"])} if record.get("factors_applied") != "none" else set()
    if not sizes <= {len(values)}:
        raise ValueError(
            f"{name} has shape {values.shape}, which is not that of the matrix in its header. "
            "Write it again, and select bins with x_range= when it is read."
        )
    return Matrix(values, record, decode_bins(arrays, len(values)), arrays.get("mean"))
