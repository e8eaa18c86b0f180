"""Reading binary files at the byte offsets at which a reference file has its values.

FITS and HDF5 libraries take milliseconds to open a file, and mocks of one campaign usually differ
only in their measured values. If all other bytes are equal, the library would find those values at
the same offsets. That holds only for values that are stored unchanged inside the file, so files
with scaled columns, links or virtual datasets are always read by the library.
"""

import math
import re
from collections.abc import Iterator
from io import BytesIO
from typing import Any, Self

import numpy as np

from .._typing import AnyArray, Floats, Indices
from .._utils.validation import import_optional
from .files import detect_file_type, open_fits, open_hdf5
from .table import Table

# Fields that identify a point, even if they are floats. They must be equal in every file.
_KEY_FIELD = re.compile(r"(?i).*_nom|anglem..|.*_edges|min|max|theta|ell|(ang)?bin\d?|tracer.*|id")
_MEAN_FIELD = re.compile(r"(?i)ang|k|r|s")
# FITS cards that do not affect the table.
_VARIABLE_CARD = re.compile(rb"(TOT|NGAL_\d+|DATE|CHECKSUM|DATASUM) *=")
_SCALING_KEYWORDS = (b"TSCAL", b"TZERO", b"BSCALE", b"BZERO")
_MAX_BYTES = 1 << 22

# The name of a field, the offsets of its values, and their dtype.
type Field = tuple[str, Indices, np.dtype[Any]]


class _IndirectStorageError(Exception):
    """The library transforms the stored values, or reads them from elsewhere."""


class BinaryLayout:
    """The offsets of the requested values, and the bytes that must equal the reference file's."""

    def __init__(
        self,
        content: bytes,
        is_variable: AnyArray,
        offsets: Indices,
        dtype: np.dtype[Any],
        n_values: int,
    ) -> None:
        self._size, self._dtype, self._n_values = len(content), dtype, n_values
        self._mask = np.where(is_variable, 0, 255).astype(np.uint8)
        self._fixed = np.frombuffer(content, np.uint8) & self._mask
        self._byte_offsets = (offsets[:, None] + np.arange(dtype.itemsize)).ravel()

    @classmethod
    def locate(cls, content: bytes, table: Table, values: Floats, fixed: Floats) -> Self | None:
        """Return the layout, or None unless each of `values` is stored unchanged, and only once.

        Stored values that equal one of `fixed`, such as coordinates, must not differ between files.
        """
        finders = {"fits": _find_fits_fields, "hdf5": _find_hdf5_fields, "npy": _find_npy_fields}
        find_fields = finders.get(detect_file_type(content))
        if find_fields is None or len(content) > _MAX_BYTES:
            return None
        try:
            fields = list(find_fields(content, table.path))
        except _IndirectStorageError:
            return None
        schema, counts = table.schema, np.empty(0)
        has_edges = bool(schema and schema.grid and not np.isnan(schema.grid.bounds).any())
        if schema is not None and schema.count_column is not None:
            counts = table.values[:, schema.count_column]
        fixed = np.append(np.sort(fixed[fixed != 0] if has_edges else fixed), np.nan)
        is_variable, raw = np.zeros(len(content), dtype=bool), np.frombuffer(content, np.uint8)
        by_dtype: dict[np.dtype[Any], list[tuple[Indices, AnyArray]]] = {}
        for name, offsets, dtype in fields:
            if _KEY_FIELD.fullmatch(name) or (not has_edges and _MEAN_FIELD.fullmatch(name)):
                continue
            byte_offsets = offsets[:, None] + np.arange(dtype.itemsize)
            stored = raw[byte_offsets].view(dtype).ravel()
            if dtype.kind == "f":
                is_free = fixed[np.searchsorted(fixed, stored).clip(max=len(fixed) - 1)] != stored
                by_dtype.setdefault(dtype, []).append((offsets[is_free], stored[is_free]))
                byte_offsets = byte_offsets[is_free]
            is_variable[byte_offsets] = True
        for dtype, parts in by_dtype.items():
            offsets, stored = map(np.concatenate, zip(*parts, strict=True))
            order = np.argsort(stored)
            start, stop = (np.searchsorted(stored[order], values, s) for s in ("left", "right"))
            if (stop - start == 1).all():
                count_offsets = offsets[np.isin(stored, counts[counts != 0])]
                extracted_fields = np.append(offsets[order[start]], count_offsets)
                return cls(content, is_variable, extracted_fields, dtype, len(values))
        return None

    def read(self, contents: list[bytes]) -> tuple[Floats, AnyArray]:
        """Return each file's values, and whether they are valid: same layout, and no empty bin."""
        zeros = bytes(self._size)
        joined = b"".join([one if len(one) == self._size else zeros for one in contents])
        raw = np.frombuffer(joined, np.uint8).reshape(-1, self._size)
        with np.errstate(invalid="ignore"):
            extracted_fields = (
                raw.take(self._byte_offsets, axis=1).view(self._dtype).astype(np.float64)
            )
        values, counts = np.split(extracted_fields, [self._n_values], axis=1)
        return values, (raw & self._mask == self._fixed).all(axis=1) & counts.all(axis=1)


def _get_float_fields(name: str, start: int, count: int, dtype: np.dtype[Any]) -> Iterator[Field]:
    """Yield an array of floats, or each float field of a record array."""
    rows = start + dtype.itemsize * np.arange(count)
    for field, (field_dtype, offset, *_) in (dtype.fields or {name: (dtype, 0)}).items():
        if field_dtype.kind == "f":
            yield field, rows + offset, field_dtype


def _find_fits_fields(content: bytes, name: str) -> Iterator[Field]:
    if any(keyword in content for keyword in _SCALING_KEYWORDS):
        raise _IndirectStorageError
    with open_fits(content, name) as hdus:
        for hdu in hdus:
            location = hdu.fileinfo()
            cards = range(location["hdrLoc"], location["datLoc"], 80)
            variable = [card + 10 for card in cards if _VARIABLE_CARD.match(content, card)]
            yield "", np.array(variable, dtype=np.intp), np.dtype("S70")
            if type(hdu).__name__ in ("BinTableHDU", "ImageHDU") and hdu.data is not None:
                array = np.asarray(hdu.data)
                yield from _get_float_fields("", location["datLoc"], array.size, array.dtype)


def _find_hdf5_fields(content: bytes, name: str) -> Iterator[Field]:
    h5py, is_indirect = import_optional("h5py", f"reading {name}"), False
    with open_hdf5(content, name) as file:
        links: list[tuple[bytes, int]] = []
        file.id.links.visit(lambda path, info: links.append((path, info.type)), info=True)
        for path, link_type in links:
            if link_type != h5py.h5l.TYPE_HARD:
                is_indirect = True
            elif hasattr(item := h5py.h5o.open(file.id, path), "dtype") and item.dtype.kind == "f":
                # Virtual, external and chunked datasets have no offset.
                offset, size = item.get_offset(), math.prod(item.shape or ())
                is_indirect |= size > 0 and offset is None
                field = path.decode().rpartition("/")[2]
                yield from _get_float_fields(field, offset or 0, size if offset else 0, item.dtype)
    if is_indirect:
        raise _IndirectStorageError


def _find_npy_fields(content: bytes, name: str) -> Iterator[Field]:
    array = np.load(BytesIO(content))
    start = content.index(b"\n", 10) + 1
    if start + array.nbytes == len(content):
        yield from _get_float_fields("", start, array.size, array.dtype)
