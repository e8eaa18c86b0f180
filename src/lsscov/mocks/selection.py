"""Which values of a mock's table form its data vector, and on which bins."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._typing import AnyArray, Floats, Indices
from .._utils.validation import find_first_true
from ..data.alignment import check_grid
from ..data.binned import BlockCuts, Interval, Measurement, find_cut_indices
from ..data.bins import Bins
from ..data.edges import RADIANS, find_enclosing_limits
from ..io.batch import TableRequest
from ..io.columns import GRID_ROLES, Role, classify_name
from ..io.registry import is_array_file
from ..io.reporting import format_bins, format_names
from ..io.schema import get_schema, infer_rounded_limits
from ..io.table import Column, Grid, Table, TableSchema
from .column_roles import (
    ColumnUse,
    add_constant_coordinates,
    check_unknown_names,
    describe_columns,
    find_constant_columns,
    find_default_columns,
    mark_used_columns,
)

AUTO = "auto"
_AXIS_SYNONYMS = {"x": "", "radius": "r", "r,mu": "s,mu"}


@dataclass(frozen=True, eq=False)
class ColumnSelection:
    """The values to take from each mock, their bins, and the use of every column."""

    request: TableRequest
    bins: Bins
    columns: tuple[ColumnUse, ...] = ()

    @property
    def flat_indices(self) -> Indices:
        """The indices into a flattened mock, block after block."""
        return self.request.flat_indices

    def extract_measurement(self, name: str, values: Floats) -> Measurement:
        """Return the data vector in the `values` of one table."""
        means = None if self.request.grid is None else self.request.grid.means
        mean_x = None if means is None else means[self.flat_indices // values.shape[1]]
        return Measurement(name, values.ravel()[self.flat_indices], mean_x, self.bins)

    def format_summary(self) -> str:
        """Describe the bins, and the columns that are used and ignored, in one line."""
        used = [use.name for use in self.columns if use.is_used]
        ignored = [
            f"{use.name} ({use.role})"
            for use in self.columns
            if not use.is_used and use.role not in GRID_ROLES
        ]
        parts = [format_bins(self.bins)]
        parts += [
            f"{verb} {format_names(n)}" for verb, n in [("using", used), ("ignoring", ignored)] if n
        ]
        return "; ".join(parts)


@dataclass(frozen=True, eq=False)
class SourceOptions:
    """The arguments of `read_mocks` that say what to take from a source."""

    x_column: Column | Sequence[Column] | None = AUTO
    columns: Column | Sequence[Column] | None = None
    x_range: Interval | BlockCuts | None = None
    x: ArrayLike | None = None
    edges: ArrayLike | None = None
    key: str | None = None
    stacked: bool | None = None
    mock_axis: int | str | None = None

    @property
    def requested_columns(self) -> list[Column] | None:
        """`columns` as a list."""
        return None if self.columns is None else _list_columns(self.columns, "columns")

    @property
    def x_columns(self) -> list[Column]:
        """`x_column` as a list, which is empty for the default and for None."""
        if self.x_column is None or (isinstance(self.x_column, str) and self.x_column == AUTO):
            return []
        return _list_columns(self.x_column, "x_column")

    def resolve_named_x(self, paths: Sequence[str]) -> SourceOptions:
        """If `x` names an array, return options with that array, which all `paths` must share."""
        if not isinstance(self.x, str):
            return self
        if not is_array_file(paths[0], self.x):
            raise ValueError(f"x is {self.x!r}, but {paths[0]} has no named arrays; see x_column.")
        from ..io.formats.arrays import open_array

        grids = []
        for path in paths:
            with open_array(path, path, self.x) as array:
                grids.append(np.array(array[0 : len(array)]))
            if grids[-1].shape == grids[0].shape:  # otherwise the mocks' shapes differ too
                check_grid(grids[-1].ravel(), grids[0].ravel(), path, paths[0])
            del grids[1:]
        return dataclasses.replace(self, x=grids[0])

    def select_from_vector(
        self, n_bins: int, source: str, bins: Bins | None = None
    ) -> ColumnSelection:
        """Select from plain vectors, whose `bins` may have labels to select by."""
        labels, requested = None if bins is None else bins.labels, self.requested_columns
        if (requested is not None and labels is None) or self.x_columns not in ([], [0]):
            raise ValueError(
                f"each mock of {source} is a vector, so it has no columns to choose. Give x= and "
                "x_range=, or select bins by index afterwards."
            )
        indices = np.arange(n_bins)
        if bins is None or self.x is not None or self.edges is not None:
            x = bins.x if self.x is None and bins is not None else self.x
            described = Bins(x, edges=self.edges, n_bins=n_bins)
            bins = described if bins is None else described.replace(
                labels=labels, units=bins.units if self.x is None else None
            )  # fmt: skip
        if requested is not None and labels is not None:
            names = [c if isinstance(c, str) else f"column {c}" for c in requested]
            indices = _find_series_rows(names, labels, source)
            bins = bins.take(indices)
        return self._apply_cut(ColumnSelection(TableRequest(indices), bins), source)

    def select_from_table(
        self, table: Table, read_sample: Callable[[], Floats] | None = None
    ) -> ColumnSelection:
        """Select from mocks like `table`. `read_sample` returns the tables of the first few."""
        n_rows, width = table.values.shape
        if table.schema is not None and table.schema.series is not None:
            return self._select_points(table, table.schema)
        if table.schema is None and self.columns is None:
            has_axis = table.has_names and any(
                classify_name(n).role in GRID_ROLES for n in table.names
            )
            if width == 1 or (n_rows == 1 and not has_axis):
                return self.select_from_vector(table.values.size, table.path)
            check_not_covariance(table.values, n_rows, table.path)
            if not table.has_names and self._has_bins_along_rows(table):
                return self.select_from_vector(table.values.size, table.path)
        schema = get_schema(table)
        grid = self._choose_grid(table, schema)
        uses = describe_columns(table, schema, list(map(table.index, self.x_columns)))
        constant = dict[int, str]()
        if self.requested_columns is not None:
            columns = self._check_requested_columns(table, grid)
        else:
            columns = find_default_columns(table, schema, grid)
            if len(columns) > 1 and (read_sample is not None or not table.has_names):
                sample = table.values[None] if read_sample is None else read_sample()
                constant = find_constant_columns(sample, columns, table)
            columns = [column for column in columns if column not in constant]
            check_unknown_names(table, uses, columns)
            if not table.has_names and grid is not None and self.x is None and not self.x_columns:
                grid = add_constant_coordinates(table, grid, list(constant))
        uses = mark_used_columns(uses, columns, constant, grid, self.columns is not None)
        requested = [*(self.requested_columns or ()), *self.x_columns]
        is_by_name = any(isinstance(column, str) for column in requested)
        request = TableRequest(
            (np.array(columns)[:, None] + width * np.arange(n_rows)).ravel(),
            grid,
            tuple(column for column, reason in constant.items() if reason.startswith("equal")),
            "name" if is_by_name else "default" if self.columns is None else "number",
        )
        bins = self._build_bins(table, grid, columns, schema.groups)
        return self._apply_cut(ColumnSelection(request, bins, tuple(uses)), table.path)

    def _has_bins_along_rows(self, table: Table) -> bool:
        """Return whether `x` or `edges` show that each row is a block, such as a multipole."""
        n_rows, width = table.values.shape
        if self.x is not None or self.edges is not None:
            count = len(Bins(self.x, edges=self.edges))
            if count == width != n_rows and not self.x_columns:
                return True
        if n_rows <= 5 and width > max(9, 3 * n_rows):
            raise ValueError(
                f"{table.path} has tables of {n_rows} rows and {width} columns, but each row must "
                "be a bin. If each row is a block, such as a multipole, give its bins with x=. If "
                "each row is a mock, pass stacked=True. Otherwise list the data in columns=."
            )
        return False

    def _choose_grid(self, table: Table, schema: TableSchema) -> Grid | None:
        grid, columns = schema.grid, tuple(map(table.index, self.x_columns))
        if self.x_column is None or table.values.shape[1] == 1:
            return None
        if not columns or (grid is not None and columns in (grid.columns, grid.columns[:1])):
            return grid
        infos = [schema.columns[column] for column in columns]
        is_edge = len(infos) == 1 and infos[0].role in (Role.LOWER_EDGE, Role.UPPER_EDGE)
        if grid is not None and is_edge and infos[0].quantity in (grid.axis, ""):
            return grid
        coordinates = table.values[:, columns]
        bounds = np.stack([infer_rounded_limits(x) for x in coordinates.T], axis=1)
        names = [info.quantity if info.role in GRID_ROLES else "" for info in infos]
        axis = ",".join(names) if all(names) else ""
        return Grid(coordinates, bounds, columns, axis, infos[0].unit)

    def _check_requested_columns(self, table: Table, grid: Grid | None) -> list[int]:
        columns = list(map(table.index, self.requested_columns or ()))
        if len(set(columns)) < len(columns):
            raise ValueError(f"columns is {self.columns!r}; list each once.")
        if grid is not None and (shared := set(columns) & set(grid.columns)):
            raise ValueError(
                f"column {min(shared)} of {table.path} is both x, or its edges, and one of "
                "columns. Pass x_column=None if the files have no x, or name the column that does."
            )
        return columns

    def _build_bins(
        self, table: Table, grid: Grid | None, columns: list[int], groups: AnyArray | None
    ) -> Bins:
        n_rows, count = len(table.values), len(columns)
        if self.x is not None and np.shape(self.x)[:1] not in ((n_rows,), (n_rows * count,)):
            raise ValueError(f"x has shape {np.shape(self.x)}, but {table.path} has {n_rows} rows.")
        labels = np.repeat(list(map(table.get_label, columns)), n_rows)
        if groups is not None and grid is not None:
            labels = labels + ":" + np.tile(groups, count)
        if self.x is not None or grid is None:
            bins = Bins(self.x, edges=self.edges, n_bins=len(labels))
            if self.x is None and self.edges is None:
                blocks = np.arange(len(labels)) // n_rows
                bins = bins.replace(blocks=blocks, runs=blocks)
            return bins.replace(labels=labels)
        # Without groups, a column may list several blocks, which start where x restarts.
        is_known = self.edges is None and not np.isnan(grid.bounds).all()
        limits = grid.bounds[:, 0] if is_known and grid.bounds.shape[1] == 1 else None
        is_valid = (
            limits is not None
            and (limits[:, :1] < grid.coordinates).all()
            and (grid.coordinates < limits[:, 1:]).all()
        )
        bins = Bins(
            grid.coordinates, edges=limits if is_valid else self.edges, n_bins=len(labels),
            labels=None if groups is None else labels, unit=grid.unit, axis=_normalize_axis(grid),
        )  # fmt: skip
        if is_known and not is_valid:
            bins = bins.replace(bounds=np.tile(grid.bounds, (count, 1, 1)))
        return bins.replace(labels=labels)

    def _select_points(self, table: Table, schema: TableSchema) -> ColumnSelection:
        """Select series, each named in full or by its first parts, from a list of points."""
        series, grid = schema.series, schema.grid
        assert series is not None
        assert grid is not None
        if self.x is not None or self.x_columns not in ([], [0]):
            raise ValueError(f"{table.path} gives each point's x itself; drop x and x_column.")
        rows = _find_series_rows(self.requested_columns, series, table.path)
        width = max(1, np.count_nonzero(~np.isnan(grid.coordinates[rows]).all(axis=0)))
        x, bounds = grid.coordinates[rows, :width], grid.bounds[rows, :width]
        unit, axis = (
            np.broadcast_to(text, len(series))[rows] for text in (grid.unit, _normalize_axis(grid))
        )
        bins = Bins(x, labels=series[rows], unit=unit, axis=axis, n_bins=len(rows))
        if self.edges is not None:
            blocks = bins.blocks if width == 1 else None
            bounds = np.stack([find_enclosing_limits(self.edges, one, blocks) for one in x.T], 1)
        used, reason = (
            set(series[rows].tolist()),
            "by format" if self.columns is None else "in columns",
        )
        uses = tuple(
            ColumnUse(
                name,
                str(Role.MEASUREMENT),
                name in used,
                reason if name in used else "not in columns",
            )
            for name in dict.fromkeys(series.tolist())
        )
        request = TableRequest(
            rows * table.values.shape[1], None if self.x_column is None else grid
        )
        return self._apply_cut(
            ColumnSelection(request, bins.replace(bounds=bounds), uses), table.path
        )

    def _apply_cut(self, selection: ColumnSelection, source: str) -> ColumnSelection:
        if self.x_range is not None:
            cut: Any = [self.x_range] if isinstance(self.x_range, Mapping) else self.x_range
            if not isinstance(self.x_range, Mapping) and np.array(self.x_range).shape != (2,):
                raise ValueError(f"x_range must be (lo, hi) or a dict, not {self.x_range!r}.")
            kept = find_cut_indices(selection.bins, *cut)
            request = dataclasses.replace(
                selection.request, flat_indices=selection.flat_indices[kept]
            )
            selection = ColumnSelection(request, selection.bins.take(kept), selection.columns)
        is_finite = np.isfinite(selection.bins.coordinates[:, 0])
        for block in [] if is_finite.all() else selection.bins.split_blocks():
            x = selection.bins.coordinates[block, 0]
            if not is_finite[block].all() and not np.isnan(x).all():
                (index,) = find_first_true(~is_finite[block])
                raise ValueError(
                    f"{source} has x = {x[index]} in bin {block[index]}. Cut that bin with x_range."
                )
        return selection


def check_not_covariance(rows: AnyArray, n_rows: int, name: str) -> None:
    """Raise if `rows`, the first of `n_rows`, are those of a symmetric matrix."""
    if n_rows == rows.shape[1] > 2 and rows.dtype.kind == "f":
        corner = rows[:64, : min(64, len(rows))]
        if np.allclose(corner, corner.T, rtol=1e-4, atol=0):
            raise ValueError(
                f"{name} gives a symmetric matrix, and not measurements. Choose another array with "
                "key=, or use read_covariance."
            )


def _normalize_axis(grid: Grid) -> AnyArray:
    """Return the axis names by which bins are aligned. An angle is theta, and x is unknown."""
    axes = np.asarray(grid.axis)
    is_angle = np.isin(grid.unit, list(RADIANS))
    for name, replacement in _AXIS_SYNONYMS.items():
        axes = np.where(axes == name, replacement, axes)
    return np.where(is_angle & np.isin(axes, ("", "r")), "theta", axes)


def _list_columns(columns: Any, argument: str) -> list[Column]:
    listed: list[Column] = np.array(columns, dtype=object, ndmin=1).ravel().tolist()
    if not listed:
        raise ValueError(f"{argument} is empty; list at least one.")
    return listed


def _find_series_rows(requested: Sequence[Column] | None, series: AnyArray, path: str) -> Indices:
    """Return the rows of each requested series in turn, in file order within each."""
    if requested is None:
        return np.arange(len(series))
    names, groups = list(dict.fromkeys(series.tolist())), []
    for column in requested:
        if isinstance(column, str):
            prefix = f"{column}:".casefold()
            matches = [name for name in names if f"{name}:".casefold().startswith(prefix)]
            matches = matches or [
                n for n in names if f"{n.partition('(')[0]}:".casefold() == prefix
            ]
        else:
            matches = [name for index, name in enumerate(names) if index == column]
        if not matches:
            raise ValueError(
                f"{path} has no series {column!r}. Choose by number from 0, by name, or by the "
                f"start of a name up to a colon, from {names[:60]}."
            )
        groups.append(np.flatnonzero(np.isin(series, matches)))
    rows = np.concatenate(groups)
    if len(set(rows.tolist())) < len(rows):
        raise ValueError(f"columns is {requested!r}; list each series once.")
    return rows
