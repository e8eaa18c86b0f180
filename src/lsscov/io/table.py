"""`Table`: the numbers of one file, and what its format or header says about them."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from .._typing import AnyArray, Floats, Indices
from .columns import ColumnInfo, is_prose, normalize_name, split_unit
from .layout import TextForm

type Column = int | str


@dataclass(frozen=True, eq=False)
class Grid:
    """The coordinates of the rows of a table.

    `coordinates` has shape (n_rows, n_axes), and `bounds` (n_rows, n_axes, 2), with NaN where an
    edge is unknown. `axis` and `unit` are one string, or one for each row. `columns` are those
    that must agree between mocks: to rounding, or within `tolerances`, shape (n_rows,), if they
    are means. `means` is the mean of the first coordinate in each bin.
    """

    coordinates: Floats
    bounds: Floats
    columns: tuple[int, ...]
    axis: str | AnyArray = ""
    unit: str | AnyArray = ""
    means: Floats | None = None
    tolerances: Floats | None = None


@dataclass(frozen=True, eq=False)
class TableSchema:
    """The role of each column, and the grid of the rows.

    A file that lists points has the values in column 0, and names the `series` of each row, such
    as statistic:tracer:tracer. In other tables, `groups` labels rows that repeat the grid, such as
    ell0 and ell2. A row with 0 in `count_column` is an empty bin, and its measurements are NaN.
    """

    columns: tuple[ColumnInfo, ...]
    grid: Grid | None
    series: AnyArray | None = None
    groups: AnyArray | None = None
    count_column: int | None = None


@dataclass(frozen=True, eq=False)
class Table:
    """`values` has shape (n_rows, n_columns). `schema` is None unless the format defines one.

    `labels` has the columns that contain words. In `values`, each word is an integer checksum.
    """

    path: str
    values: Floats
    names: tuple[str, ...] = ()
    schema: TableSchema | None = None
    text: TextForm | None = None
    format_name: str = "array"
    labels: dict[int, AnyArray] = field(default_factory=dict)

    @cached_property
    def has_names(self) -> bool:
        """Whether `names` are those of columns, and not the words of a title."""
        if self.text is None or self.schema is not None or not self.names:
            return bool(self.names)
        separator, line = self.text.layout.dialect.separator, self.text.layout.names_text
        return bool(separator and separator in line) or not is_prose(self.names)

    def get_label(self, column: int) -> str:
        """Return the name of a column without its unit, or 'column n' if it has no name."""
        return (split_unit(self.names[column])[0] if self.names else "") or f"column {column}"

    def format_cell(self, row: int, column: int) -> str:
        """Return the word in a cell, or its column's name and number, as in ell2 or bin1=3."""
        if column in self.labels:
            return str(self.labels[column][row])
        label = self.get_label(column)
        return f"{label}{'=' if label[-1].isdigit() else ''}{self.values[row, column]:g}"

    def index(self, column: Column) -> int:
        """Return the index of a column given by number, or by name in any spelling."""
        width = self.values.shape[1]
        if isinstance(column, str):
            return self._find_name(column)
        if not isinstance(column, int | np.integer) or not -width <= column < width:
            raise ValueError(
                f"{self.path} has {width} column(s), so there is no column {column!r}. "
                "Columns count from 0."
            )
        return int(column) % int(width)

    def _find_name(self, requested: str) -> int:
        names, key = list(enumerate(self.names)), normalize_name(requested)
        matches = (
            [index for index, name in names if name == requested]
            or [index for index, name in names if name.casefold() == requested.casefold()]
            or [index for index, name in names if normalize_name(name) == key]
            or [index for index, name in names if normalize_name(name.partition("(")[0]) == key]
        )
        if len(matches) != 1:
            known = f"its columns are {list(self.names)}" if names else "its columns have no names"
            raise ValueError(
                f"{self.path} has {'several columns' if matches else 'no column'} named "
                f"{requested!r}; {known}. Give the column's number, counting from 0."
            )
        return matches[0]


@dataclass(frozen=True, eq=False)
class TableCovariance:
    """A covariance in another program's file, and what lsscov may have recorded with it.

    Row i of `values` belongs to `table.values.flat[flat_indices[i]]`. `table` is None if the file
    does not describe the rows. `description` says how the matrix was read.
    """

    values: Floats
    table: Table | None = None
    flat_indices: Indices | None = None
    record: dict[str, str] = field(default_factory=dict)
    description: str = "matrix"
