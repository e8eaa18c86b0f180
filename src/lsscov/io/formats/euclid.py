"""Euclid's FITS products: LE3 clustering measurements and covariances, and PHZ n(z)."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._typing import Floats
from ..columns import ColumnInfo, Role, classify_name
from ..elements import assemble_matrix, build_point_covariance
from ..files import Document, read_fits_columns
from ..schema import build_point_table, build_schema
from ..table import Table, TableCovariance

_ANGULAR = re.compile(r"(POSPOS|POSSHEAR|SHEARSHEAR)\w*?_(\d+)_(\d+)")
_ANGULAR_COLUMNS = ("WTHETA", "GAMMA_T", "XI_P", "XI_M")
# The columns that identify each product.
_SIGNATURES = (
    {"K", "PK0"},
    {"SCALE", "XI0"},
    {"SCALE_1D", "XI"},
    {"MULTIPOLE-I"},
    {"BIN_ID", "N_Z"},
)
# PHZ tabulates n(z) in equal bins from 0 to this redshift.
_MAX_REDSHIFT = 6.0


def _get_names(hdu: Any) -> set[str]:
    return set(hdu.header["TTYPE*"].values())


def is_match(document: Document) -> bool:
    """Return whether a table has the name or the columns of a Euclid product."""
    return any(
        _ANGULAR.fullmatch(hdu.name) or any(names <= _get_names(hdu) for names in _SIGNATURES)
        for hdu in document.handle[1:]
    )


def read_table(document: Document) -> Table:
    """Return the multipoles, the two-dimensional correlation or the angular correlations."""
    hdus = document.handle[1:]
    if any(_ANGULAR.fullmatch(hdu.name) for hdu in hdus):
        return _read_angular(document)
    hdu = next((h for h in hdus if any(s <= _get_names(h) for s in _SIGNATURES[:3])), None)
    if hdu is None:
        raise ValueError(
            f"{document.name} is a Euclid covariance or n(z), and has no measurement. Use "
            "read_covariance or read_nz."
        )
    columns = read_fits_columns(hdu)
    values = np.column_stack(list(columns.values())).astype(np.float64)
    table = Table(document.name, values, tuple(columns))
    is_polar = "POL" in str(hdu.header.get("STAT", ""))
    axes = {
        "SCALE": "s",
        "SCALE_1D": "s" if is_polar else "rp",
        "SCALE_2D": "mu" if is_polar else "pi",
    }
    infos = [
        ColumnInfo(Role.COORDINATE, axes[name]) if name in axes else classify_name(name)
        for name in columns
    ]
    infos[0] = infos[0]._replace(unit=classify_name(f"{infos[0].quantity} {_get_unit(hdu)}").unit)
    count_column = table.index("NUM_MOD") if np.any(columns.get("NUM_MOD", 0)) else None
    schema = dataclasses.replace(build_schema(table, infos), count_column=count_column)
    return dataclasses.replace(table, schema=schema)


def _get_unit(hdu: Any) -> str:
    """TUNIT is a description, which may end with the unit in square brackets."""
    return "".join(str(hdu.header.get("TUNIT1", "")).partition("[")[1:])


def _read_angular(document: Document) -> Table:
    """Return one series for each column and pair of redshift bins, such as WTHETA:1:2."""
    series, angles, values = [], [], []
    for hdu in document.handle[1:]:
        if match := _ANGULAR.fullmatch(hdu.name):
            columns = read_fits_columns(hdu)
            for name in filter(columns.__contains__, _ANGULAR_COLUMNS):
                series += [f"{name}:{match[2]}:{match[3]}"] * len(columns[name])
                angles.append(columns["THETA"])
                values.append(np.where(columns.get("WEIGHT", 1) == 0, np.nan, columns[name]))
    unit = classify_name(f"theta [{document.handle[0].header.get('THUNIT', '')}]").unit
    return build_point_table(
        document.name, np.array(series), np.concatenate(values), np.concatenate(angles),
        axis="theta", unit=unit,
    )  # fmt: skip


def read_covariance(document: Document) -> TableCovariance | None:
    """Return the covariance of the multipoles, labelled as the columns of the measurement."""
    hdu = next((hdu for hdu in document.handle[1:] if "MULTIPOLE-I" in _get_names(hdu)), None)
    if hdu is None:
        return None
    columns = read_fits_columns(hdu)
    axis, prefix = ("K", "PK") if "KI" in columns else ("S", "XI")
    left, right = (np.column_stack([columns[f"MULTIPOLE-{i}"], columns[axis + i]]) for i in "IJ")
    rows = np.isin(left[:, 0], range(5)) & np.isin(right[:, 0], range(5))
    matrix, elements = assemble_matrix(
        document.name, left[rows], right[rows], columns["COVARIANCE"][rows]
    )
    order = np.lexsort(elements.T[::-1])
    series = np.array([f"{prefix}{ell:g}" for ell in elements[order, 0]])
    return build_point_covariance(
        document.name, matrix[np.ix_(order, order)], series, elements[order, 1], axis.lower()
    )


def read_distributions(document: Document, tracers: Sequence[str]) -> list[tuple[Floats, Floats]]:
    """Return the bin centres and n(z) for each BIN_ID in `tracers`, or for all."""
    rows = next((h.data for h in document.handle[1:] if "N_Z" in _get_names(h)), None)
    histograms = {} if rows is None else {str(row["BIN_ID"]): row["N_Z"] for row in rows}
    if not histograms or not set(tracers) <= histograms.keys():
        raise ValueError(f"{document.name} has n(z) for {list(histograms)}, and not {tracers}.")
    edges = np.linspace(0, _MAX_REDSHIFT, rows["N_Z"].shape[1] + 1)  # type: ignore[index]
    z = (edges[1:] + edges[:-1]) / 2
    return [(z, np.array(histograms[name], np.float64)) for name in tracers or histograms]
