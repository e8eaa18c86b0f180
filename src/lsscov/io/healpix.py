"""Reading HEALPix maps from FITS and .npy files."""

import os
import re
import warnings
from typing import Any, NamedTuple

import numpy as np

from .._typing import AnyArray, PathLike
from .._utils.validation import import_optional

_ORDERINGS = {"RING": False, "NEST": True, "NESTED": True}
_COVERAGE_COLUMN = re.compile("FRAC|COVER|MASK", re.IGNORECASE)


class HealpixMap(NamedTuple):
    """A full-sky map, or the `values` at `pixels` of a partial-sky map with this `nside`."""

    values: AnyArray
    nest: bool
    pixels: AnyArray | None = None
    nside: int | None = None


def read_healpix_map(path: PathLike, nest: bool | None) -> HealpixMap:
    """Read a map. `nest` gives the ordering where the file does not state it."""
    name = os.fspath(path)
    if name.lower().endswith(".npy"):
        try:
            return HealpixMap(np.load(name, allow_pickle=False), bool(nest))
        except (ValueError, EOFError) as error:
            raise ValueError(f"{name} is not a valid .npy array of numbers.") from error
    fits = import_optional("astropy.io.fits", f"reading {name}")
    with open(name, "rb") as file, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # astropy warns of a truncated file before it raises
        try:
            with fits.open(file, memmap=False) as hdus:
                hdu = next((hdu for hdu in hdus if hdu.header.get("NAXIS")), hdus[0])
                header, data = {**hdus[0].header, **hdu.header}, hdu.data
        except (OSError, TypeError, ValueError, EOFError) as error:
            raise ValueError(
                f"{name} is truncated or is not a FITS file. Give a HEALPix map as FITS or .npy."
            ) from error
    return _parse_fits_map(name, header, data, nest)


def _parse_fits_map(name: str, header: dict[str, Any], data: Any, nest: bool | None) -> HealpixMap:
    pixel_type, ordering, scheme = (
        str(header.get(key, "")).strip().upper() for key in ("PIXTYPE", "ORDERING", "INDXSCHM")
    )
    if data is None:
        raise ValueError(f"{name} contains no data.")
    if pixel_type not in ("", "HEALPIX") or ordering not in ("", *_ORDERINGS):
        raise ValueError(
            f"{name} has PIXTYPE = {pixel_type!r} and ORDERING = {ordering!r}. Convert it to a "
            "HEALPix map in RING or NESTED order."
        )
    if not ordering and nest is None:
        raise ValueError(f"{name} has no ORDERING in its header. Give nest=True or nest=False.")
    if ordering == "RING" and nest:
        raise ValueError(f"{name} has ORDERING = 'RING', which contradicts nest=True.")
    nest, nside = _ORDERINGS.get(ordering, bool(nest)), header.get("NSIDE")
    if not data.dtype.names:
        return HealpixMap(data, nest, None, nside)

    columns, pixels = list(data.dtype.names), None
    is_index = data[columns[0]].dtype.kind in "iu" and "PIX" in columns[0].upper()
    if scheme == "EXPLICIT" or (is_index and scheme != "IMPLICIT"):
        if nside is None:
            raise ValueError(f"{name} is a partial-sky map, and needs NSIDE in its header.")
        pixels = np.ravel(data[columns.pop(0)])
        if not columns:
            return HealpixMap(np.ones(len(pixels)), nest, pixels, nside)
    candidates = columns if len(columns) == 1 else list(filter(_COVERAGE_COLUMN.search, columns))
    if len(candidates) != 1:
        raise ValueError(
            f"{name} has the columns {columns}, and the coverage could be any of them. Save it "
            "as the only column, or pass it as an array."
        )
    values = np.ravel(data[candidates[0]])
    if header.get("BAD_DATA") is not None:
        values = np.where(values == header["BAD_DATA"], 0, values)
    return HealpixMap(values, nest, pixels, nside)
