"""The text that `save_txt` writes in pycorr and pypower."""

import dataclasses
import itertools
import re

import numpy as np

from ..._typing import Floats
from ..columns import ColumnInfo, Role, classify_name
from ..files import Document
from ..schema import build_schema, infer_rounded_limits
from ..table import Table, TableCovariance
from .text import parse_text

_MEASUREMENT = r"(?i)(?:corr|p|xi|w)(\d*)(?:,\d)?\(.+\)"


def is_match(document: Document) -> bool:
    """Return whether the header has a centre and a mean, such as smid savg, and a measurement."""
    names = [name.casefold() for name in document.handle.names]
    return any(
        first.endswith("mid") and second.endswith("avg")
        for first, second in itertools.pairwise(names)
    ) and any(re.fullmatch(_MEASUREMENT, name) for name in names)


def read_table(document: Document) -> Table:
    """Return the table. An odd multipole is the imaginary part of its column, if complex."""
    matches = [re.fullmatch(_MEASUREMENT, name) for name in document.handle.names]
    odd = [index for index, match in enumerate(matches) if match and int(match[1] or 0) % 2]
    table = parse_text(document, imaginary_columns=odd)
    infos = [
        ColumnInfo(Role.MEASUREMENT) if match else classify_name(name)
        for name, match in zip(table.names, matches, strict=True)
    ]
    schema = build_schema(table, infos)
    assert schema.grid is not None
    bounds = np.empty_like(schema.grid.bounds)
    for index, column in enumerate(schema.grid.coordinates.T):
        midpoints, inverse = np.unique(column, return_inverse=True)
        bounds[:, index] = _compute_limits(midpoints)[inverse]
    unit = "deg" if schema.grid.axis == "theta" else ""
    grid = dataclasses.replace(schema.grid, bounds=bounds, unit=unit)
    return dataclasses.replace(table, schema=dataclasses.replace(schema, grid=grid))


def read_covariance(document: Document) -> TableCovariance | None:
    """Return the diagonal covariance in the std columns of a jackknife result."""
    from ..elements import read_error_columns

    return read_error_columns(read_table(document))


def _compute_limits(midpoints: Floats) -> Floats:
    """Each value is the arithmetic mean of its edges, so one regular run determines all edges."""
    if len(midpoints) > 2 and (midpoints > 0).all():
        steps, ratios = np.diff(midpoints), midpoints[1:] / midpoints[:-1]
        for spacing, lower in [
            (steps, midpoints[:-1] - steps / 2),
            (ratios, 2 * midpoints[:-1] / (1 + ratios)),
        ]:
            is_regular = np.abs(np.diff(spacing)) < 1e-8 * spacing[1:]
            # Three regular midpoints occur by chance in an irregular grid.
            starts = np.flatnonzero(is_regular & np.append(is_regular[1:], is_regular.all()))
            if starts.size:
                signs = (-1.0) ** np.arange(len(midpoints) + 1)
                sums = np.append(0, np.cumsum(2 * midpoints * signs[1:]))
                edges = signs * (sums - sums[starts[0]] + signs[starts[0]] * lower[starts[0]])
                edges[np.abs(edges) < 1e-9 * midpoints[0]] = 0
                if edges[0] >= 0 and (np.diff(edges) > 0).all():
                    return np.column_stack([edges[:-1], edges[1:]])
    # The midpoints are rounded. These limits are centred geometrically if they are logarithmic.
    limits = infer_rounded_limits(midpoints)
    if np.ptp(limits[:, 1] - limits[:, 0]) > 1e-6 * (limits[0, 1] - limits[0, 0]):
        limits *= np.sqrt(limits[0].prod()) / limits[0].mean()
    return limits
