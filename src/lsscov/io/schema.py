"""The schema of a table: the coordinates and edges of its rows, from the roles of its columns."""

from collections.abc import Sequence

import numpy as np

from .._typing import AnyArray, Floats
from ..data.edges import compute_centres, infer_limits
from .columns import GRID_ROLES, ColumnInfo, Role, classify_name, classify_names
from .table import Grid, Table, TableSchema

# Between mocks, a mean coordinate may differ by this fraction of the spacing of the bins.
_MEAN_TOLERANCE = 0.2
# Two edges are the same within this fraction of a bin.
_EDGE_TOLERANCE = 0.01
# Rounding to more than this fraction of a bin could hide an irregular grid.
_MAX_ROUNDING = 0.06
# These are x only if the table has no other coordinate.
_SECONDARY_AXES = ("z", "x", "mu", "pi", "phi", "ell", "mass", "log")
_MEASUREMENT = ColumnInfo(Role.MEASUREMENT)

type RoleColumns = dict[Role, int]


def get_schema(table: Table) -> TableSchema:
    """Return the schema of the table's format, or else the one that its header implies."""
    return table.schema or build_schema(table, classify_columns(table))


def classify_columns(table: Table) -> list[ColumnInfo]:
    """Return the role of each column: by name, or by position if the header names none."""
    values = table.values
    if table.labels:
        numeric = [column for column in range(values.shape[1]) if column not in table.labels]
        names = tuple(table.names[column] for column in numeric) if table.has_names else ()
        others = iter(classify_columns(Table(table.path, values[:, numeric], names)))
        indices = range(values.shape[1])
        return [ColumnInfo(Role.INDEX) if i in table.labels else next(others) for i in indices]
    if table.has_names:
        is_integer = (values == np.round(values)).all(axis=0).tolist()
        return classify_names(table.names, is_integer)
    infos = _classify_positions(values)
    # Prose that mentions errors does not say which columns they are, unless it ends with one.
    lines = table.text.layout.header.split("\n") if table.text else []
    lines = [line for line in lines if any(map(str.isalpha, line))][-2:]
    data = [column for column, info in enumerate(infos) if info.role is Role.MEASUREMENT]
    for line in lines if len(data) > 1 else []:
        roles = [classify_name(word.strip(",;")).role for word in line.split()[:50]]
        if Role.ERROR in roles and "=" not in line:
            if len(data) == 2 and roles[-1] is Role.ERROR and data[1] == len(infos) - 1:
                infos[-1] = classify_name(line.split()[-1])
            elif Role.MEASUREMENT in roles:
                infos = [ColumnInfo(Role.UNKNOWN) if i in data else c for i, c in enumerate(infos)]
    return infos


def _classify_positions(values: Floats) -> list[ColumnInfo]:
    """Column 0 is x and the others are data, except where the values make that impossible."""
    n_rows, width = values.shape
    roles = [Role.COORDINATE] * (width > 1) + [Role.MEASUREMENT] * max(1, width - 1)
    if width < 3 or n_rows < 2:
        return list(map(ColumnInfo, roles))
    # Row numbers, before a regular grid.
    is_index = values[0, 0] in (0, 1) and n_rows > 4 and (np.diff(values[:, 0]) == 1).all()
    if is_index and infer_limits(values[:, 1]) is not None and not are_adjacent(*values.T[:2]):
        roles[:2] = Role.INDEX, Role.COORDINATE
    # Two columns of edges, with or without one of centres.
    start = roles.index(Role.COORDINATE)
    for lower, upper in [(start, start + 2), (start + 1, start + 2), (start, start + 1)]:
        if upper < width and are_adjacent(low := values[:, lower], high := values[:, upper], 0.8):
            for column in range(start, min(start + 3, width - 1)):
                if ((low <= values[:, column]) & (values[:, column] <= high)).all():
                    roles[column] = Role.COORDINATE
            roles[lower], roles[upper] = Role.LOWER_EDGE, Role.UPPER_EDGE
            break
    # Beside other data: a mean, which is within half a bin of x; and counts of modes or pairs.
    x = values[:, roles.index(Role.COORDINATE) if Role.COORDINATE in roles else start]
    half_widths = compute_tolerances(x) / (2 * _MEAN_TOLERANCE)
    is_mean_coordinate = (np.abs(values[:, :8].T - x) <= half_widths).mean(axis=1) > 0.9
    is_integer = (values == np.round(values)).all(axis=0)
    for column in range(min(width, 8)):
        data = [index for index, role in enumerate(roles) if role is Role.MEASUREMENT]
        if column not in data or len(data) < 2:
            continue
        if n_rows > 4 and is_mean_coordinate[column]:
            roles[column] = Role.MEAN_COORDINATE
        elif n_rows > 7 and is_integer[column] and not is_integer[data].all():
            roles[column] = Role.COUNT if (np.diff(values[:, column]) > 0).all() else roles[column]
    return list(map(ColumnInfo, roles))


def are_adjacent(lower: Floats, upper: Floats, fraction: float = 1) -> bool:
    """Return whether at least `fraction` of the bins end where the next one starts."""
    widths = upper - lower
    return bool(
        len(lower) > 1
        and (widths > 0).all()
        and np.mean(np.abs(upper[:-1] - lower[1:]) < _EDGE_TOLERANCE * widths[1:]) >= fraction
    )


def build_schema(table: Table, infos: Sequence[ColumnInfo]) -> TableSchema:
    """Return the schema of a table whose columns have the roles `infos`."""
    values, infos = table.values, list(infos)
    axes = _group_by_axis(table, infos)
    if not axes:
        return TableSchema(tuple(infos), None)
    first = min(axes, key=lambda axis: axis.startswith(_SECONDARY_AXES))
    names = [name for name in axes if name.rstrip("123456789") == first.rstrip("123456789")]
    parts = [_read_axis(table, axes[name]) for name in names]
    # Rows that repeat x are distinguished by further coordinates, or else by indices.
    label_columns = [i for i, info in enumerate(infos) if info.role is Role.INDEX]
    for name in (name for name in axes if name not in names):
        column = next(iter(axes[name].values()))
        if name.startswith(("ell", "z")):
            label_columns.append(column)
        elif _distinguishes_rows([part[0] for part in parts], values[:, column]):
            names.append(name)
            parts.append(_read_axis(table, axes[name]))
        elif len(np.unique(np.sign(np.diff(values[:, column])))) > 1 and len(axes[name]) == 1:
            # Neither a coordinate nor a function of one, despite its name.
            is_distinct = len(np.unique(values[:, column])) == len(values)
            infos[column] = ColumnInfo(Role.UNKNOWN) if is_distinct else infos[column]
    centres, limits, columns = zip(*parts, strict=True)
    label_columns = [
        column
        for column in sorted(label_columns)
        if _distinguishes_rows(centres, values[:, column])
        and len(np.unique(values[:, column])) <= len(values) / 2
    ]
    groups = None
    if label_columns:
        cells = ((table.format_cell(row, c) for c in label_columns) for row in range(len(values)))
        groups = np.array(list(map(":".join, cells)))
    mean_column = axes[first].get(Role.MEAN_COORDINATE)
    unit = next(filter(None, (infos[column].unit for column in axes[first].values())), "")
    is_mean_coordinate = columns[0] == (mean_column,)
    grid = Grid(
        np.column_stack(centres),
        np.stack(limits, axis=1),
        (*sum(columns, ()), *label_columns),
        ",".join(names),
        unit,
        None if mean_column is None else values[:, mean_column],
        compute_tolerances(centres[0]) if is_mean_coordinate else None,
    )
    return TableSchema(tuple(infos), grid, groups=groups)


def _group_by_axis(table: Table, infos: list[ColumnInfo]) -> dict[str, RoleColumns]:
    """Return the first column of each role for each coordinate, and correct `infos` to match."""
    axes: dict[str, RoleColumns] = {}
    default = next((i.quantity for i in infos if i.role in GRID_ROLES and i.quantity), "")
    for column, info in enumerate(infos):
        if info.role in GRID_ROLES:
            axes.setdefault(info.quantity or default, {}).setdefault(info.role, column)
    # theta1 and theta2 are edges if each row starts where the previous one ends.
    stem = default.removesuffix("1")
    lower, upper, third = (axes.get(stem + digit, {}).get(Role.COORDINATE) for digit in "123")
    if lower is None or upper is None or third is not None:
        return axes
    if are_adjacent(table.values[:, lower], table.values[:, upper]):
        del axes[stem + "1"], axes[stem + "2"]
        for role, column in [(Role.LOWER_EDGE, lower), (Role.UPPER_EDGE, upper)]:
            axes.setdefault(stem, {})[role] = column
            infos[column] = infos[column]._replace(role=role)
    return axes


def _distinguishes_rows(coordinates: Sequence[Floats], column: Floats) -> bool:
    rows = list(zip(*(one.tolist() for one in coordinates), strict=True))
    return len(set(zip(rows, column.tolist(), strict=True))) > len(set(rows))


def _read_axis(table: Table, columns: RoleColumns) -> tuple[Floats, Floats, tuple[int, ...]]:
    """Return the centres and limits of one coordinate, and the columns that define them."""
    centre, lower, upper, mean = (columns.get(role) for role in GRID_ROLES)
    values = table.values
    if lower is None and upper is None:
        column = mean if centre is None else centre
        assert column is not None
        return values[:, column], infer_rounded_limits(values[:, column]), (column,)
    edge_columns = tuple(column for column in (lower, upper) if column is not None)
    if len(edge_columns) == 2:
        limits = values[:, edge_columns]
    else:
        limits = complete_limits(values[:, edge_columns[0]], is_lower=upper is None)
    if (limits[:, 0] >= limits[:, 1]).any():
        raise ValueError(
            f"{table.path} has the edges {list(map(table.get_label, edge_columns))}, but in row "
            f"{np.argmax(limits[:, 0] >= limits[:, 1])} the lower is not below the upper. Correct "
            "that row, or the header."
        )
    if centre is None and not np.isnan(limits).any():
        return compute_centres(limits), limits, edge_columns
    column = mean if centre is None else centre
    if column is None:
        raise ValueError(
            f"{table.path} gives one edge of each bin, in {table.get_label(edge_columns[0])!r}, "
            "and the bins are irregular, so the outermost edge is unknown. Add a column with "
            "the other edge."
        )
    return values[:, column], limits, edge_columns


def complete_limits(edges: Floats, *, is_lower: bool) -> Floats:
    """Return (lower, upper) from one edge of each bin; NaN unless the edges are regular."""
    starts = np.flatnonzero(np.diff(edges) <= 0) + 1
    parts = []
    for run in np.split(edges, starts):
        if np.isnan(infer_rounded_limits(run)).any():
            return np.full((len(edges), 2), np.nan)
        steps = np.diff(run)
        is_linear = run[0] <= 0 or np.ptp(steps) / steps.mean() <= np.ptp(
            log_steps := np.diff(np.log(run))
        ) / np.mean(log_steps)
        end, sign = (run[-1], 1) if is_lower else (run[0], -1)
        outer = end + sign * steps.mean() if is_linear else end * np.exp(sign * log_steps.mean())
        complete = np.append(run, outer) if is_lower else np.append(outer, run)
        parts.append(np.column_stack([complete[:-1], complete[1:]]))
    return np.concatenate(parts)


def infer_rounded_limits(centres: Floats) -> Floats:
    """Return (lower, upper) if `centres` are regular in x or ln x to their printed digits.

    Otherwise return NaN: irregular centres do not determine edges.
    """
    if (limits := infer_limits(centres)) is not None:
        return limits
    unknown = np.full((len(centres), 2), np.nan)
    if not 4 <= len(centres) <= 10_000 or not (np.diff(centres) > 0).all() or centres[0] <= 0:
        return unknown
    mantissas, _, exponents = np.strings.partition(np.strings.mod("%.11e", centres), "e")
    digits = np.strings.str_len(np.strings.rstrip(mantissas, "0")) - 1
    powers = exponents.astype(int) + 1
    # The format has a fixed number of either significant digits or decimals.
    errors = 0.5 * 10.0 ** np.maximum(powers - digits.max(), (powers - digits).min())
    positions = np.arange(len(centres))
    for scaled, scaled_errors, is_log in [
        (centres, errors, False),
        (np.log(centres), errors / centres, True),
    ]:
        line = np.polyfit(positions, scaled, 1, w=1 / scaled_errors)
        residuals = np.abs(scaled - np.polyval(line, positions))
        is_precise = np.median(scaled_errors) <= _MAX_ROUNDING * line[0]
        if is_precise and (residuals <= 1.5 * scaled_errors).all():
            edges = np.polyval(line, np.arange(len(centres) + 1) - 0.5)
            edges = np.exp(edges) if is_log else edges
            if ((edges[:-1] < centres) & (centres < edges[1:])).all():
                return np.column_stack([edges[:-1], edges[1:]])
    return unknown


def compute_tolerances(means: Floats, series: AnyArray | None = None) -> Floats:
    """Return the difference between mocks that each mean coordinate may have within its bin."""
    steps = np.zeros(len(means) + 1)
    steps[1:-1] = np.abs(means[1:] - means[:-1])
    if series is not None:
        steps[1:-1][series[1:] != series[:-1]] = 0
    steps[~(steps > 0)] = np.inf
    spacing = np.minimum(steps[:-1], steps[1:])
    tolerances: Floats = _MEAN_TOLERANCE * np.where(np.isinf(spacing), np.abs(means) / 4, spacing)
    return tolerances


def build_point_table(
    path: str,
    series: AnyArray,
    values: Floats,
    means: Floats,
    bounds: Floats | None = None,
    *,
    axis: str | AnyArray = "",
    unit: str | AnyArray = "",
) -> Table:
    """Return a list of points with the mean coordinates `means`, shape (n,) or (n, n_axes).

    A point's coordinate is the centre of its `bounds` where they are known, and else its mean.
    """
    means = np.asarray(means, dtype=np.float64).reshape(len(values), -1)
    shape = (*means.shape, 2)
    bounds = np.full(shape, np.nan) if bounds is None else np.reshape(bounds, shape)
    centres, is_known = means.copy(), ~np.isnan(bounds[..., 0])
    for name in dict.fromkeys(series[is_known.any(axis=1)].tolist()):
        rows = np.flatnonzero(series == name)
        for index in np.flatnonzero(is_known[rows].all(axis=0)):
            centres[rows, index] = compute_centres(bounds[rows, index])
    order, tolerances = np.argsort(series, kind="stable"), np.empty(len(series))
    tolerances[order] = compute_tolerances(means[order, 0], series[order])
    tolerances[is_known[:, 0]] = 0
    columns = tuple(range(1, 1 + means.shape[1]))
    grid = Grid(centres, bounds, columns, axis, unit, means[:, 0], tolerances)
    infos = (_MEASUREMENT, *[ColumnInfo(Role.COORDINATE)] * len(columns))
    names = ("value", *(f"x{index}" for index in columns))
    return Table(path, np.column_stack([values, centres]), names, TableSchema(infos, grid, series))
