"""Plain arrays and tables in .npy, .npz, HDF5 and FITS files."""

import math
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from io import BytesIO
from typing import IO, Any

import numpy as np

from ..._typing import AnyArray
from ..._utils.validation import as_real_array
from ..columns import GRID_ROLES, classify_name
from ..files import (
    MAX_EXPANDED_BYTES,
    Document,
    build_pickle_error,
    check_size,
    check_virtual_sources,
    detect_file_type,
    open_hdf5,
    read_fits_columns,
    read_head,
    translate_read_errors,
)
from ..table import Table, TableCovariance


@contextmanager
def open_array(source: str | bytes, name: str, key: str | None) -> Iterator[Any]:
    """Open an array in a .npy, .npz or HDF5 file, to be read by slicing its first axis."""
    file_type = detect_file_type(source if isinstance(source, bytes) else read_head(source))
    with ExitStack() as stack:
        if file_type == "hdf5":
            file = stack.enter_context(open_hdf5(source, name))
            arrays = _list_datasets(file, key)
            dimensions = {path: len(dataset.shape or ()) for path, dataset in arrays.items()}
            dataset = arrays[_select_array(dimensions, key, name)]
            check_virtual_sources(dataset, name)
            yield dataset
            return
        with translate_read_errors(name, "a NumPy file"):
            raw = BytesIO(source) if isinstance(source, bytes) else open(source, "rb")  # noqa: SIM115
            stack.enter_context(raw)
            if file_type == "zip":
                archive = stack.enter_context(zipfile.ZipFile(raw))
                members = {
                    member.removesuffix(".npy"): _NpyStream(
                        stack.enter_context(archive.open(member)), name
                    )
                    for member in archive.namelist()
                    if key is None
                    or member == f"{key}.npy"
                    or f"{key}.npy" not in archive.namelist()
                }
                array: Any = members[
                    _select_array({k: m.ndim for k, m in members.items()}, key, name)
                ]
            else:
                array = _NpyStream(raw, name)
            if array.dtype.hasobject:
                raise build_pickle_error(name)
            if file_type == "npy" and isinstance(source, str):
                array = np.lib.format.open_memmap(source, mode="r")
        yield array


def _list_datasets(file: Any, key: str | None) -> dict[str, Any]:
    """Return the datasets of an HDF5 file by path, including those behind links."""
    if key is not None and hasattr(file.get(key), "dtype"):
        return {key: file[key]}
    paths: list[str] = []
    file.visit_links(paths.append)
    return {path: item for path in paths if hasattr(item := file.get(path), "dtype")}


def is_match(document: Document) -> bool:
    """Return True: a container that no other format matches has plain arrays."""
    return True


def find_named_columns(document: Document) -> dict[str, Any]:
    """Return the vectors of an HDF5 or .npz file that has only those, if one is a coordinate."""
    if document.key is not None or document.file_type not in ("hdf5", "zip"):
        return {}
    if document.file_type == "hdf5":
        arrays = _list_datasets(document.handle, None)
    else:
        with translate_read_errors(document.name, "a NumPy file"):
            archive = zipfile.ZipFile(BytesIO(document.content))
            arrays = {
                member.removesuffix(".npy"): _NpyStream(archive.open(member), document.name)
                for member in archive.namelist()
            }
    arrays = {name: array for name, array in arrays.items() if array.shape}
    shapes = {array.shape for array in arrays.values()}
    is_table = len(arrays) > 1 and len(shapes) == 1 and len(min(shapes)) == 1
    is_table = is_table and all(array.dtype.kind in "fiu" for array in arrays.values())
    has_coordinate = any(classify_name(name).role in GRID_ROLES for name in arrays)
    return arrays if is_table and has_coordinate else {}


def read_table(document: Document) -> Table:
    """Return one mock's table, or its vector as a column."""
    name = document.name
    if columns := find_named_columns(document):
        values = np.column_stack([array[0 : len(array)] for array in columns.values()])
        return Table(name, values.astype(np.float64), tuple(columns))
    array, names = _read_array(document), ()
    if isinstance(array, dict) or array.dtype.names:
        fields = array if isinstance(array, dict) else array.dtype.names or ()
        names = tuple(f for f in fields if array[f].ndim == 1 and array[f].dtype.kind in "fiuc")
        if not names:
            raise ValueError(f"{name} has no column of scalar numbers among {list(fields)[:20]}.")
        array = np.column_stack([array[field] for field in names])
    if array.ndim not in (1, 2) or not array.size:
        raise ValueError(
            f"{name} has shape {array.shape}; one mock is a vector or a (rows, columns) table."
        )
    return Table(name, as_real_array(array, name).astype(np.float64).reshape(len(array), -1), names)


def read_covariance(document: Document) -> TableCovariance:
    """Return the matrix, the element list or the error columns."""
    from ..elements import interpret_covariance

    return interpret_covariance(read_table(document))


def _read_array(document: Document) -> Any:
    """Return the selected array, or the columns of the selected FITS table."""
    name, key = document.name, document.key
    if document.file_type == "fits":
        hdus = {
            hdu.name.upper() or str(index): hdu
            for index, hdu in enumerate(document.handle)
            if hdu.size
        }
        hdu = hdus[_select_array(dict.fromkeys(hdus, 2), key and key.upper(), name)]
        return np.array(hdu.data) if hdu.is_image else read_fits_columns(hdu)
    is_on_disk = document.file_type == detect_file_type(read_head(name)) == "hdf5"
    with open_array(name if is_on_disk else document.content, name, key) as stored:
        check_size(name, 8 * math.prod(stored.shape), MAX_EXPANDED_BYTES)
        return np.asarray(stored[0 : len(stored)] if stored.shape else [])


def _select_array(dimensions: dict[str, int], key: str | None, name: str) -> str:
    """Return `key`, or else the only array that is not a vector, or else the only vector."""
    min_ndim = min(2, max(dimensions.values(), default=0))
    candidates = [k for k, n in dimensions.items() if k == key or (key is None and n >= min_ndim)]
    if len(candidates) != 1:
        raise ValueError(
            f"{name} has the arrays {list(dimensions)[:20]}{f', and no {key!r}' if key else ''}. "
            "Choose one with key=."
        )
    return candidates[0]


class _NpyStream:
    """A .npy stream, which may be compressed and so cannot be mapped."""

    def __init__(self, file: IO[bytes], name: str) -> None:
        version = np.lib.format.read_magic(file)
        header = (
            np.lib.format.read_array_header_1_0
            if version[0] == 1
            else np.lib.format.read_array_header_2_0
        )
        self.shape, self._is_fortran_order, self.dtype = header(file)
        self.ndim, self._file, self._name, self._start = len(self.shape), file, name, file.tell()
        self._cached_array: AnyArray | None = None

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> AnyArray:
        start, stop, _ = rows.indices(len(self))
        if not self._is_fortran_order:
            return self._read_rows(start, (stop - start, *self.shape[1:]))
        if self._cached_array is None:
            self._cached_array = self._read_rows(0, self.shape[::-1]).T
        return self._cached_array[rows]

    def _read_rows(self, first: int, shape: tuple[int, ...]) -> AnyArray:
        size = math.prod(shape) * self.dtype.itemsize
        check_size(self._name, size, MAX_EXPANDED_BYTES)
        with translate_read_errors(self._name, "a NumPy file"):
            self._file.seek(self._start + first * math.prod(shape[1:]) * self.dtype.itemsize)
            return np.frombuffer(self._file.read(size), self.dtype).reshape(shape)
