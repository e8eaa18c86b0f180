"""The 2pt FITS format of CosmoSIS and DES. Its redshift bins count from 1."""

from collections.abc import Mapping, Sequence
from io import BytesIO
from typing import Any

import numpy as np

from ..._typing import Floats, Indices
from ..._utils.validation import import_optional
from ...data.edges import convert_angles
from ..columns import classify_name
from ..files import Document, open_fits, read_fits_columns
from ..schema import build_point_table
from ..table import Table, TableCovariance

_PREFIX = "LSSCOV "


def is_match(document: Document) -> bool:
    """Return whether an extension is marked as a statistic or as n(z)."""
    return any(hdu.header.get("2PTDATA") or hdu.header.get("NZDATA") for hdu in document.handle)


def read_table(document: Document) -> Table:
    """Return the points in file order, with all angles in the unit of the first statistic."""
    statistics = _get_extensions(document.handle, "2PTDATA")
    if not statistics:
        raise ValueError(f"{document.name} is a 2pt file with n(z) and no data points.")
    units, parts = list(map(_get_unit, statistics)), []
    target = next(filter(None, units), "")
    for hdu, unit in zip(statistics, units, strict=True):
        rows, size = read_fits_columns(hdu), hdu.header["NAXIS2"]
        scale = convert_angles(1.0, unit, target) if unit else 1.0
        first, second = (np.rint(rows[name]).astype(int).astype(str) for name in ("BIN1", "BIN2"))
        bounds = np.full((size, 2), np.nan)
        if "ANGLEMIN" in rows and (rows["ANGLEMAX"] > rows["ANGLEMIN"]).all():
            bounds = np.column_stack([rows["ANGLEMIN"], rows["ANGLEMAX"]])
        is_real_space = bool(unit) or str(hdu.header.get("QUANT1", "")).endswith("R")
        parts.append((
            hdu.header["EXTNAME"] + ":" + first + ":" + second, rows["VALUE"],
            scale * rows["ANG"], scale * bounds,
            np.full(size, "theta" if is_real_space else "ell"), np.full(size, unit and target),
        ))  # fmt: skip
    series, values, x, bounds, axes, row_units = map(np.concatenate, zip(*parts, strict=True))
    return build_point_table(document.name, series, values, x, bounds, axis=axes, unit=row_units)


def read_covariance(document: Document) -> TableCovariance | None:
    """Return the extension with COVDATA that `key` names, or else COVMAT or the only one."""
    candidates = {hdu.name.upper(): hdu for hdu in _get_extensions(document.handle, "COVDATA")}
    if not candidates:
        return None
    name = document.key or (next(iter(candidates)) if len(candidates) == 1 else "COVMAT")
    if name.upper() not in candidates:
        raise ValueError(
            f"{document.name} has the covariances {list(candidates)}. Choose one with key=."
        )
    table, header = read_table(document), candidates[name.upper()].header
    starts = {header[key].upper(): header[f"STRT_{key[5:]}"] for key in header["NAME_*"]}
    # The matrix row of each point; negative for a statistic that the matrix does not cover.
    rows = np.concatenate([
        np.arange(len(hdu.data)) + starts.get(hdu.name.upper(), -len(hdu.data))
        for hdu in _get_extensions(document.handle, "2PTDATA")
    ])  # fmt: skip
    points = np.flatnonzero(rows >= 0)
    matrix = np.array(candidates[name.upper()].data, np.float64)[np.ix_(rows[points], rows[points])]
    entries = ((key, value) for key, value in header.items() if key.startswith(_PREFIX))
    record = {key.removeprefix(_PREFIX).lower(): str(value) for key, value in entries}
    return TableCovariance(matrix, table, points * table.values.shape[1], record)


def read_distributions(document: Document, tracers: Sequence[str]) -> list[tuple[Floats, Floats]]:
    """Return z and n(z) of `tracers`: a bin number, 'extension:number' or a whole extension.

    A bin number refers to the sample that has a w(theta), or else to the only one.
    """
    hdus = document.handle
    samples = {hdu.name.upper(): read_fits_columns(hdu) for hdu in _get_extensions(hdus, "NZDATA")}
    with_w = list(filter(_is_w_statistic, _get_extensions(hdus, "2PTDATA")))
    defaults = {hdu.header["KERNEL_1"].upper() for hdu in with_w} or set(samples)
    default = min(defaults) if len(defaults) == 1 else ""
    if not tracers and len(with_w) == 1:
        numbers = np.union1d(with_w[0].data["BIN1"], with_w[0].data["BIN2"])
        tracers = [str(round(number)) for number in numbers.tolist()]
    curves = []
    for tracer in tracers or [default]:
        sample, _, number = (f"{default}:{tracer}" if tracer.isdigit() else tracer).partition(":")
        columns = samples.get(sample.upper(), {})
        names = [n for n in columns if n == f"BIN{number}" or (not number and n.startswith("BIN"))]
        if not names:
            raise ValueError(
                f"{document.name} has n(z) in the extensions {list(samples)}. Choose in "
                f"columns= by an extension's name, or as 'name:bin' from 1, not {tracer!r}."
            )
        curves += [(columns["Z_MID"].astype(float), columns[name].astype(float)) for name in names]
    return curves


def _get_extensions(hdus: Any, keyword: str) -> list[Any]:
    return [hdu for hdu in hdus if hdu.header.get(keyword)]


def _get_unit(hdu: Any) -> str:
    """Return the unit of the angles, or an empty string for multipoles."""
    return classify_name(f"theta [{hdu.columns['ANG'].unit or ''}]").unit


def _is_w_statistic(hdu: Any) -> bool:
    header = hdu.header
    is_density = header.get("QUANT1") == header.get("QUANT2") == "GPR"
    return bool(is_density and header.get("KERNEL_1") == header.get("KERNEL_2"))


class TwoPointFile:
    """A 2pt file as a template, for writing a copy with another covariance."""

    def __init__(self, document: Document) -> None:
        self.table, self._content = read_table(document), document.content
        statistics = _get_extensions(document.handle, "2PTDATA")
        self.w_statistics = [h.header["EXTNAME"] for h in filter(_is_w_statistic, statistics)]

    def read_covariance(self) -> TableCovariance | None:
        """Return the covariance, if there is one, and what lsscov recorded with it."""
        with open_fits(self._content, self.table.path) as hdus:
            return read_covariance(Document(self.table.path, self._content, "fits", hdus, None))

    def encode_copy(
        self, kept: Indices, matrix: Floats, record: Mapping[str, str], name: str
    ) -> bytes:
        """Return the file with only the points `kept`, and `matrix` as their covariance."""
        if not name.lower().endswith(".fits"):
            raise ValueError(f"cannot write {name} as a 2pt file; end it in .fits.")
        fits = import_optional("astropy.io.fits", f"writing {name}")
        image = fits.ImageHDU(matrix, fits.Header({"COVDATA": True}), "COVMAT")
        image.header.update({f"HIERARCH {_PREFIX}{k.upper()}": v for k, v in record.items()})
        with open_fits(self._content, self.table.path) as hdus:
            copies, first, n_statistics = [], 0, 0
            for hdu in hdus:
                if hdu.header.get("2PTDATA"):
                    indices = kept[(first <= kept) & (kept < first + len(hdu.data))]
                    rows, first = hdu.data[indices - first], first + len(hdu.data)
                    if indices.size:
                        image.header[f"STRT_{n_statistics}"] = int(
                            np.searchsorted(kept, indices[0])
                        )
                        image.header[f"NAME_{n_statistics}"] = hdu.header["EXTNAME"]
                        copies.append(fits.BinTableHDU(rows, hdu.header))
                        n_statistics += 1
                elif not hdu.header.get("COVDATA"):
                    copies.append(hdu)
            buffer, has_checksum = BytesIO(), any("CHECKSUM" in hdu.header for hdu in hdus)
            fits.HDUList([copies[0], image, *copies[1:]]).writeto(buffer, checksum=has_checksum)
        return buffer.getvalue()
