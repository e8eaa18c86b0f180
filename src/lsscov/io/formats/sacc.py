"""SACC, as FITS or HDF5.

The points are read from its tables, since `sacc` takes far longer to build its objects.
Covariances and n(z) go through `sacc`.
"""

import os
from collections.abc import Mapping, Sequence
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from ..._kernels.ordering import compute_natural_key
from ..._typing import AnyArray, Floats, Indices
from ..._utils.validation import import_optional
from ..files import Document, read_dataset, read_fits_columns, translate_read_errors
from ..schema import build_point_table
from ..table import Table, TableCovariance

_PREFIX = "lsscov_"
_W_STATISTIC = "galaxy_density_xi"
_COORDINATE_TAGS = ("theta", "ell", "k", "r", "s", "rp", "radius", "n")


def is_match(document: Document) -> bool:
    """Return whether the file has SACC's keywords or groups."""
    file = document.handle
    if document.file_type == "hdf5":
        return b"sacc_hdf5_version" in file.id or (b"data" in file.id and b"tracer" in file.id)
    return any("SACCTYPE" in hdu.header or "SACCFVER" in hdu.header for hdu in file)


def read_table(document: Document) -> Table:
    """Return the points in file order."""
    file, tables, windows = document.handle, [], []
    if document.file_type == "hdf5":
        for name in file["data"] if b"data" in file.id else ():
            rows = read_dataset(file, f"data/{name}")
            tables.append((name, {field: rows[field] for field in rows.dtype.names or ()}))
        windows = [
            w[()]
            for w in (file["window"].values() if b"window" in file.id else ())
            if "TopHat" in w.attrs["SACCCLSS"]
        ]
    else:
        for hdu in file:
            header = hdu.header
            if header.get("SACCTYPE") == "data":
                tables.append((header["SACCNAME"], read_fits_columns(hdu)))
            elif header.get("SACCTYPE") == "window" and "TopHat" in header["SACCCLSS"]:
                windows.append(read_fits_columns(hdu))
    if not tables:
        raise ValueError(f"{document.name} is a SACC file with no data points.")
    edges = {
        key: (lower, upper)
        for window in windows
        for key, lower, upper in zip(
            window["id"].tolist(), window["min"], window["max"], strict=True
        )
    }
    parts = [_read_points(statistic, columns, edges) for statistic, columns in tables]
    order, *arrays = map(np.concatenate, zip(*parts, strict=True))
    order = np.argsort(order, kind="stable")
    series, values, x, bounds, axes = (array[order] for array in arrays)
    # SACC stores no unit; arcmin is its convention for angles.
    units = np.where(axes == "theta", "arcmin", "")
    return build_point_table(document.name, series, values, x, bounds, axis=axes, unit=units)


def _read_points(
    statistic: str, columns: Mapping[str, AnyArray], edges: Mapping[Any, tuple[float, float]]
) -> tuple[AnyArray, ...]:
    """Return the position in the file, series, value, x, edges and axis of a statistic's points."""
    size = len(columns["value"])
    series = np.full(size, statistic)
    for name in filter(lambda name: name.startswith("tracer_"), columns):
        series = series + ":" + np.strings.strip(columns[name].astype(str))
    axis = next((name for name in _COORDINATE_TAGS if name in columns), "")
    bounds = np.full((size, 2), np.nan)
    if "window" in columns:
        bounds[:] = [edges.get(key, (np.nan, np.nan)) for key in columns["window"].tolist()]
    x = columns[axis] if axis else bounds.mean(axis=1)
    order = columns.get("sacc_ordering", np.zeros(size))
    return order, series, columns["value"], x, bounds, np.full(size, axis)


def read_covariance(document: Document) -> TableCovariance | None:
    """Return the covariance of all points, in file order."""
    return SaccFile(document).read_covariance()


def read_distributions(document: Document, tracers: Sequence[str]) -> list[tuple[Floats, Floats]]:
    """Return z and n(z) of `tracers`; by default of those with a w(theta), or else of all."""
    data = _load_sacc(document)
    available = [name for name, tracer in data.tracers.items() if hasattr(tracer, "nz")]
    with_w = {t for point in data.data if point.data_type == _W_STATISTIC for t in point.tracers}
    names = tracers or sorted(with_w or available, key=compute_natural_key)
    if not names or not set(names) <= set(available):
        raise ValueError(f"{document.name} has n(z) for {available}, and not for {list(names)}.")
    return [(data.tracers[name].z, data.tracers[name].nz) for name in names]


def _load_sacc(document: Document) -> Any:
    sacc = import_optional("sacc", f"reading {document.name}")
    with translate_read_errors(document.name, "a SACC file"), TemporaryDirectory() as directory:
        # sacc reads only paths, and takes the container from their suffix.
        path = os.path.join(directory, f"copy.{document.file_type}")
        with open(path, "wb") as file:
            file.write(document.content)
        return sacc.Sacc.load(path)


class SaccFile:
    """A SACC file as a template, for writing a copy with another covariance."""

    w_statistics = (_W_STATISTIC,)

    def __init__(self, document: Document) -> None:
        self.table, self._file_type = read_table(document), document.file_type
        self._sacc = _load_sacc(document)

    def read_covariance(self) -> TableCovariance | None:
        """Return the covariance, if there is one, and what lsscov recorded with it."""
        if not self._sacc.has_covariance():
            return None
        entries = self._sacc.metadata.items()
        record = {k.removeprefix(_PREFIX): str(v) for k, v in entries if k.startswith(_PREFIX)}
        flat_indices = np.arange(len(self.table.values)) * self.table.values.shape[1]
        return TableCovariance(self._sacc.covariance.dense, self.table, flat_indices, record)

    def encode_copy(
        self, kept: Indices, matrix: Floats, record: Mapping[str, str], name: str
    ) -> bytes:
        """Return the file with the points `kept` and `matrix`, as FITS or HDF5 by `name`."""
        copy = self._sacc.copy()
        copy.keep_indices(kept)
        copy.add_covariance(matrix, overwrite=True)
        copy.metadata = {k: v for k, v in copy.metadata.items() if not k.startswith(_PREFIX)}
        copy.metadata |= {_PREFIX + key: value for key, value in record.items()}
        suffix = os.path.splitext(name)[1].lower()
        file_type = {".fits": "fits", ".hdf5": "hdf5", ".h5": "hdf5", ".sacc": self._file_type}.get(
            suffix
        )
        if file_type is None:
            raise ValueError(f"cannot write {name} as SACC; end it in .fits, .hdf5 or .sacc.")
        with TemporaryDirectory() as directory:
            path = os.path.join(directory, "copy")
            (copy.save_fits if file_type == "fits" else copy.save_hdf5)(path)
            with open(path, "rb") as file:
                return file.read()


def write_sacc_template(
    path: str,
    tracers: Sequence[str],
    distributions: tuple[Floats, Floats] | None,
    pairs: Indices,
    limits_arcmin: Floats,
    values: Floats,
) -> None:
    """Write one point for each row of `pairs`, `limits_arcmin` and `values`, as FITS.

    `distributions` is z and a row of dN/dz for each tracer; z may be the edges of histogram bins.
    """
    sacc = import_optional("sacc", "writing a SACC file")
    file = sacc.Sacc()
    for index, name in enumerate(tracers):
        if distributions is None:
            file.add_tracer("Misc", name, quantity="galaxy_density")
            continue
        z, nz = distributions[0], distributions[1][index]
        centres = z if len(z) == len(nz) else (z[1:] + z[:-1]) / 2
        file.add_tracer("NZ", name, centres, nz, quantity="galaxy_density")
    for (a, b), (lower, upper), value in zip(pairs, limits_arcmin.tolist(), values, strict=True):
        file.add_data_point(
            "galaxy_density_xi", (tracers[a], tracers[b]), value,
            theta=(lower + upper) / 2, window=sacc.TopHatWindow(lower, upper),
        )  # fmt: skip
    file.save_fits(path)
