"""TreeCorr's two- and three-point results, as text, FITS or HDF5."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..._typing import Floats
from ..columns import ColumnInfo, Role, classify_name
from ..files import Document, read_dataset, read_fits_columns, translate_read_errors
from ..table import Grid, Table, TableCovariance, TableSchema
from .text import parse_text

_COORDINATES = ("r_nom", "u_nom", "v_nom", "d2_nom", "d3_nom", "phi_nom", "n")
# The first component of each correlation, in the order of TreeCorr's covariance.
_MEASUREMENTS = (
    "xi", "xip", "xim", "kappa", "gamt", "kgamt", "vr", "tr", "qr", "z_real", "zeta", "zetar",
    "gam0r", "gam1r", "gam2r", "gam3r",
)  # fmt: skip
# The first of these that a file has is the denominator of its estimator.
_DENOMINATORS = ("rr", "rrr", "weight")
_COVARIANCE = rb"[\r\n]## cov\s+([^#]*)"
# The settings are the repr of a dict. They are matched, and never evaluated.
_SETTING = r"'(\w+)': (?:np\.\w+\()?'?([^,')}]*)"


def is_match(document: Document) -> bool:
    """Return whether the main table has a nominal and a mean separation."""
    handle = document.handle
    if document.file_type == "hdf5":
        return _find_group(handle) is not None
    if document.file_type == "text":
        names = handle.names[:2]
    else:
        names = [hdu.header.get(f"TTYPE{index}", "") for hdu in handle[1:2] for index in (1, 2)]
    return " ".join(names).casefold() in ("r_nom meanr", "r_nom u_nom", "d2_nom d3_nom")


def _find_group(file: Any) -> str | None:
    """Return the prefix of the main table, which is a group if there are several tables."""
    paths = (f"{group}{name}" for group in ("", "main/") for name in ("r_nom", "d2_nom"))
    return next((path[: path.find("/") + 1] for path in paths if path in file), None)


def read_table(document: Document) -> Table:
    """Return the main table. TreeCorr writes 0 for the correlation in a bin without pairs."""
    if document.file_type == "text":
        header = document.handle.header
        marker = "".join(re.findall(r"'sep_units': '\w+'", header)[:1]).encode()
        table = parse_text(document, has_blocks=True, marker=marker)
    else:
        if document.file_type == "fits":
            columns = read_fits_columns(document.handle[1])
        else:
            prefix = _find_group(document.handle)
            group = document.handle[prefix or "/"]
            order = [*_COORDINATES, "meanr", "meanlogr", *_MEASUREMENTS]
            names = sorted(
                group, key=lambda n: order.index(n.lower()) if n.lower() in order else 99
            )
            columns = {name: read_dataset(document.handle, f"{prefix}{name}") for name in names}
        values = np.column_stack(list(columns.values())).astype(np.float64)
        table = Table(document.name, values, tuple(columns))
    names = [name.casefold() for name in table.names]
    infos = tuple(map(_classify_column, names))
    count_column = next((names.index(name) for name in _DENOMINATORS if name in names), None)
    grid = _build_grid(table, names, _read_settings(document))
    schema = TableSchema(infos, grid, count_column=count_column)
    return dataclasses.replace(table, schema=schema)


def read_covariance(document: Document) -> TableCovariance | None:
    """Return the block named cov, or else the diagonal covariance in the sigma columns."""
    table, handle, matrix = read_table(document), document.handle, None
    if document.file_type == "fits" and "cov" in handle:
        matrix = np.array(handle["cov"].data, dtype=np.float64)
    elif document.file_type == "hdf5" and "cov/data" in handle:
        matrix = read_dataset(handle, "cov/data")
    elif document.file_type == "text" and (block := re.search(_COVARIANCE, document.content)):
        lines = block[1].splitlines()
        with translate_read_errors(document.name, "TreeCorr text"):
            matrix = np.loadtxt(lines, complex if b"j" in block[1] else float, ndmin=2)
    if matrix is None:
        from ..elements import read_error_columns

        return read_error_columns(table)
    assert table.schema is not None
    n_rows, width = table.values.shape
    data = [i for i, info in enumerate(table.schema.columns) if info.role is Role.MEASUREMENT]
    if np.iscomplexobj(matrix) or matrix.shape != (n_rows * len(data),) * 2:
        raise ValueError(
            f"{document.name} has a {matrix.dtype} covariance of shape {matrix.shape}, which is "
            f"not that of its {n_rows * len(data)} real values. Save the real part's covariance "
            "with numpy.savetxt."
        )
    settings, record = _read_settings(document), {}
    if settings.get("var_method") == "jackknife":
        record["noise"] = "jackknife"
        if patch_count := max(int(settings.get(key, 0)) for key in ("npatch1", "npatch2")):
            record["n_mocks"] = str(patch_count)
    return TableCovariance(matrix, table, (np.c_[data] + width * np.arange(n_rows)).ravel(), record)


def _read_settings(document: Document) -> dict[str, Any]:
    handle = document.handle
    if document.file_type == "text":
        return dict(re.findall(_SETTING, handle.header))
    is_fits = document.file_type == "fits"
    metadata = handle[1].header if is_fits else handle[_find_group(handle) or "/"].attrs
    return {key.casefold(): value for key, value in metadata.items()}


def _classify_column(name: str) -> ColumnInfo:
    if name in _COORDINATES:
        return ColumnInfo(Role.COORDINATE)
    if name in _MEASUREMENTS:
        return ColumnInfo(Role.MEASUREMENT)
    if name.startswith("mean"):
        return ColumnInfo(Role.MEAN_COORDINATE)
    info = classify_name(name)
    is_known = info.role in (Role.ERROR, Role.COUNT, Role.WEIGHT)
    return info if is_known else ColumnInfo(Role.AUXILIARY)


def _build_grid(table: Table, names: list[str], settings: Mapping[str, Any]) -> Grid:
    """Return the coordinates, edges and unit that the settings imply."""
    unit = str(settings.get("sep_units", "")).casefold()
    if not unit and (settings.get("coords") == "spherical" or settings.get("metric") == "Arc"):
        unit = "rad"
    unit = next((u for u in ("rad", "deg", "arcmin", "arcsec") if unit.startswith(u)), unit)
    columns = tuple(index for index, name in enumerate(names) if name in _COORDINATES)
    coordinates, n_rows = table.values[:, columns], len(table.values)
    if len(columns) > 1:
        axis = ",".join(names[column].removesuffix("_nom") for column in columns)
        return Grid(coordinates, np.full((*coordinates.shape, 2), np.nan), columns, axis, unit)
    bin_type = str(settings.get("bin_type", "Log"))
    n_bins = round(n_rows**0.5) if bin_type == "TwoD" else n_rows
    expected = int(settings.get("nbins", n_bins)) ** (2 if bin_type == "TwoD" else 1)
    if expected != n_rows:
        raise ValueError(
            f"{table.path} has {n_rows} rows, but its settings give {expected} bins. It is "
            "truncated. Regenerate it."
        )
    low, high, step = (float(settings.get(k, "nan")) for k in ("min_sep", "max_sep", "bin_size"))
    if bin_type == "TwoD":
        edges = np.linspace(-1, 1, n_bins + 1) * (n_bins * step / 2 if np.isnan(high) else high)
        dy, dx = np.divmod(np.arange(n_rows), n_bins)
        bounds = edges[np.stack([dx, dy], axis=1)[..., None] + [0, 1]]
        return Grid(bounds.mean(axis=2), bounds, columns, "x1,x2", unit)
    limits = _compute_limits(low, high, step, n_rows, bin_type == "Log")
    means = table.values[:, names.index("meanr")]
    return Grid(coordinates, limits[:, None], columns, "theta" if unit else "r", unit, means)


def _compute_limits(low: float, high: float, step: float, n_bins: int, is_log: bool) -> Floats:
    """Any two of min_sep, max_sep and bin_size suffice. Older versions wrote none, giving NaN."""
    if is_log:
        low, high = np.log([low, high])
    start = high - n_bins * step if np.isnan(low) else low
    edges = np.linspace(start, low + n_bins * step if np.isnan(high) else high, n_bins + 1)
    limits = np.column_stack([edges[:-1], edges[1:]])
    return np.exp(limits) if is_log else limits
