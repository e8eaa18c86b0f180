"""Which columns of a table are data by default, and the reason for the use of each."""

from typing import NamedTuple

import numpy as np

from .._typing import Floats
from ..data.alignment import GRID_TOLERANCE
from ..io.columns import GRID_ROLES, Role, classify_name
from ..io.schema import compute_tolerances
from ..io.table import Grid, Table, TableSchema

# Clustering statistics vary by more than this fraction between mocks, in at least one bin.
_NEARLY_CONSTANT = 2e-3


class ColumnUse(NamedTuple):
    """How one column of a source is read.

    Parameters
    ----------
    name : str
        The name in the header, "column n" if there is none, or the name of a series of points.
    role : str
        Such as "coordinate", "lower edge", "measurement", "error" or "count".
    is_used : bool
        Whether its values are in the data vector.
    reason : str
        What decided its role or use.
    """

    name: str
    role: str
    is_used: bool
    reason: str


def describe_columns(table: Table, schema: TableSchema, x_columns: list[int]) -> list[ColumnUse]:
    """Return the role of each column, and what decided it. None is marked as used yet."""
    origin = "by format" if table.schema else "by name" if table.has_names else "by position"
    return [
        ColumnUse(table.get_label(column), str(Role.COORDINATE), False, "in x_column")
        if column in x_columns
        else ColumnUse(table.get_label(column), str(info.role), False, origin)
        for column, info in enumerate(schema.columns)
    ]


def mark_used_columns(
    uses: list[ColumnUse],
    used: list[int],
    constant: dict[int, str],
    grid: Grid | None,
    is_requested: bool,
) -> list[ColumnUse]:
    """Return `uses` after the choice of the columns `used`, by default or on request."""
    marked, used_set = [], set(used)
    for column, use in enumerate(uses):
        is_used, role, reason = column in used_set, use.role, use.reason
        if column in constant:
            is_axis = grid is not None and column in grid.columns
            role, reason = Role.COORDINATE if is_axis else Role.AUXILIARY, constant[column]
        elif is_requested and (is_used or role == Role.MEASUREMENT):
            reason = "in columns" if is_used else "not in columns"
        elif is_used:
            role = Role.MEASUREMENT
        marked.append(ColumnUse(use.name, str(role), is_used, reason))
    return marked


def find_default_columns(table: Table, schema: TableSchema, grid: Grid | None) -> list[int]:
    """Return the measurements, and the columns whose names say nothing."""
    roles, grid_columns = [info.role for info in schema.columns], grid.columns if grid else ()
    # Column 0 was x only by its position, and `x_column` has chosen otherwise.
    is_named = table.schema or (
        table.has_names and classify_name(table.names[0]).role in GRID_ROLES
    )
    if not is_named and roles[0] is Role.COORDINATE and Role.LOWER_EDGE not in roles:
        roles[0] = Role.UNKNOWN
    columns = [
        column
        for column, role in enumerate(roles)
        if role in (Role.MEASUREMENT, Role.UNKNOWN) and column not in grid_columns
    ]
    if not columns:
        described = [f"{table.get_label(i)} ({c.role})" for i, c in enumerate(schema.columns[:30])]
        raise ValueError(
            f"{table.path} has no measurement among its columns: {', '.join(described)}. Choose "
            "with columns=."
        )
    return columns


def find_constant_columns(sample: Floats, columns: list[int], table: Table) -> dict[int, str]:
    """Return the reason for each of `columns` that cannot be data in the tables of `sample`."""
    values = sample[:, :, columns].astype(np.float64).transpose(2, 0, 1)
    n_mocks, n_rows = values.shape[1:]
    with np.errstate(invalid="ignore", divide="ignore"):
        ranges = np.ptp(values, axis=1)
        # The largest relative range between mocks, over the rows of each column.
        spreads = np.fmax.reduce(ranges / np.abs(values).max(axis=1), axis=1, initial=0)
        is_increasing = ~(np.diff(values) <= 0).any(axis=(1, 2)) & (n_rows > 2)
    has_mixed_nan = (np.isnan(values) != np.isnan(values[:, :1])).any(axis=(1, 2))
    is_uniform = (values == values[..., :1]).all(axis=(1, 2)) & (n_rows > 4)
    reasons = {}
    for index, column in enumerate(columns):
        is_named = table.has_names and classify_name(table.names[column]).role is Role.MEASUREMENT
        is_nearly_constant = spreads[index] < min(_NEARLY_CONSTANT, spreads.max() / 30)
        if n_mocks > 1 and spreads[index] <= GRID_TOLERANCE and not has_mixed_nan[index]:
            reasons[column] = f"equal in the first {n_mocks} mocks"
        elif is_uniform[index]:
            reasons[column] = "the same in every row"
        elif n_mocks < 2 or is_named:
            continue
        elif is_nearly_constant and is_increasing[index]:
            reasons[column] = "increasing, and nearly constant across mocks"
        elif is_nearly_constant or (
            column == 0
            and is_increasing[index]
            and (ranges[index] < compute_tolerances(values[index, 0])).all()
        ):
            raise ValueError(
                f"{table.get_label(column)} of {table.path} varies by at most {spreads[index]:.1g} "
                "of its value between mocks, so it may not be data. List the measurements in "
                "columns=."
            )
    return reasons if len(reasons) < len(columns) else {}


def check_unknown_names(table: Table, uses: list[ColumnUse], columns: list[int]) -> None:
    """Raise if several columns could be data, and the name of one says nothing."""
    unknown = [uses[column].name for column in columns if uses[column].role == Role.UNKNOWN]
    if unknown and len(columns) > 1:
        described = ", ".join(f"{use.name} ({use.role})" for use in uses[:30])
        cause = f"The names {unknown[:10]} do not say whether they are measurements."
        if not table.has_names:
            cause = "Its header mentions errors, but does not name each column."
        raise ValueError(
            f"{table.path} has the columns {described}. {cause} List the measurements in columns=."
        )


def add_constant_coordinates(table: Table, grid: Grid, constant: list[int]) -> Grid:
    """Extend an x that repeats in adjacent rows, as a bispectrum's k1 does, by constant columns."""
    if np.mean(np.diff(grid.coordinates[:, 0]) == 0) < 0.25 or len(table.values) < 4:
        return grid
    columns = list(grid.columns)
    while (column := columns[-1] + 1) in constant:
        columns.append(column)
        coordinates = table.values[:, columns]
        if len(np.unique(coordinates, axis=0)) == len(coordinates):
            return Grid(coordinates, np.full((*coordinates.shape, 2), np.nan), tuple(columns))
    raise ValueError(
        f"{table.path} repeats x in adjacent rows, so it has further coordinates, and no header "
        "names them. List all coordinates in x_column=, by number from 0."
    )
