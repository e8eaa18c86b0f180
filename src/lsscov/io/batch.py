"""Reading many tables of one layout into the rows of an array. Text is parsed on threads."""

import itertools
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from .._kernels import text as kernel
from .._typing import AnyArray, Floats, Indices
from .._utils.threads import choose_task_count, run_slices
from ..data.alignment import GRID_TOLERANCE
from ..exceptions import AlignmentError
from .columns import normalize_name, split_unit, split_words
from .files import decompress_gzip, read_content
from .registry import parse_table
from .table import Grid, Table

if TYPE_CHECKING:
    from .binary_layout import BinaryLayout

_NOT_PARSED = -1
_MIN_BINARY_BATCH = 4


@dataclass(frozen=True, eq=False)
class TableRequest:
    """What to take from each table, and what must equal the first table's.

    `flat_indices` index the flattened table. The columns of `grid`, and `constant_columns`, must
    agree between tables. `selector` says how the columns were chosen: "default", "name" or
    "number". Headers may differ only in columns that were not requested.
    """

    flat_indices: Indices
    grid: Grid | None = None
    constant_columns: tuple[int, ...] = ()
    selector: str = "default"

    def build_checks(self, first: Floats) -> tuple[Indices, Floats, Floats]:
        """Return the flat indices to check, their values in `first`, and absolute tolerances."""
        columns = [*(self.grid.columns if self.grid else ()), *self.constant_columns]
        expected = first[:, columns].T.astype(np.float64)
        tolerances = GRID_TOLERANCE * np.abs(expected)
        if self.grid is not None and self.grid.tolerances is not None:
            tolerances[0] = np.fmax(tolerances[0], self.grid.tolerances)
        indices = np.array(columns, np.intp)[:, None] + first.shape[1] * np.arange(len(first))
        return indices.ravel(), expected.ravel(), tolerances.ravel()

    def check_tables(self, tables: Floats, first: Table, get_name: Callable[[int], str]) -> None:
        """Raise if a checked value in `tables`, shape (n, rows, columns), differs from `first`."""
        indices, expected, tolerances = self.build_checks(first.values)
        actual = tables.reshape(len(tables), first.values.size)[:, indices]
        is_equal = (np.abs(actual - expected) <= tolerances) | (actual == expected)
        is_equal |= np.isnan(actual) & np.isnan(expected)
        if is_equal.all():
            return
        index, position = np.argwhere(~is_equal)[0]
        row, column = divmod(int(indices[position]), first.values.shape[1])
        name = "x" if self.grid and column == self.grid.columns[0] else first.get_label(column)
        cause = (
            f"{get_name(index)} has {name} = {actual[index, position]:.9g} in row {row}, where "
            f"{first.path} has {expected[position]:.9g}."
        )
        if column in self.constant_columns:
            raise ValueError(
                f"{cause} That column is constant in the first mocks, so it was not taken as "
                "data. List the measurements in columns=."
            )
        x = first.values[:, column]
        remedy = "If each row is a mock, pass stacked=True."
        if np.mean(x[1:] >= x[:-1]) > 0.8 or np.mean(x[1:] <= x[:-1]) > 0.8:
            remedy = (
                "Exclude that mock; or, if this is a mean that varies by mock, pass x_column=None "
                "and list the measurements in columns=."
            )
        raise AlignmentError(f"{cause} Mocks must share one grid. {remedy}")


class BatchTableReader:
    """Reads the values of a `TableRequest` from files like `first`, whose bytes are `content`.

    The kernel parses each text that has the layout of the first, and a `BinaryLayout` reads each
    such binary file. Any other file goes through the registry, which returns its table or raises.
    """

    def __init__(
        self,
        first: Table,
        content: bytes,
        request: TableRequest,
        key: str | None,
        *,
        checks_endings: bool = True,
    ) -> None:
        self._checks_endings = checks_endings
        self._first, self._content, self._request, self._key = first, content, request, key
        self._checks = request.build_checks(first.values)
        self._named = first if _get_keys(first) else None
        self._parser, self._file_count, self._unterminated = None, 0, list[str]()
        if (form := first.text) is None or first.labels:
            return
        layout, width = form.layout, first.values.shape[1]
        self._check_endings([first.path], np.array([form.ending == kernel.Ending.UNCERTAIN]))
        count_indices = np.empty(0, np.intp)
        if first.schema is not None and first.schema.count_column is not None:
            count_indices = request.flat_indices // width * width + first.schema.count_column
        names_text = layout.names_text if self._named else b""
        is_block = b"\n" in names_text
        marker = (names_text if is_block else form.marker) if layout.header else None
        self._parser = kernel.TextBatchParser(
            layout.dialect, layout.prefix, layout.header_lines, b"" if is_block else names_text,
            marker, form.has_blocks, first.values.shape, request.flat_indices,
            *self._checks, count_indices,
        )  # fmt: skip

    def read(
        self, names: list[str], contents: list[bytes] | None, out: Floats, threads: int | None
    ) -> None:
        """Fill the rows of `out` from the files `names`, or from their `contents` if given."""
        endings = np.full(len(names), _NOT_PARSED, dtype=np.int8)

        def get_content(index: int) -> bytes:
            if contents is None:
                return read_content(names[index])
            return decompress_gzip(contents[index], names[index])

        def parse_slice(rows: slice) -> None:
            assert self._parser is not None
            if contents is None and not names[rows.start].endswith(".gz"):
                paths = os.fsencode("\0".join(names[rows]))
                if paths.count(0) != len(names[rows]) - 1:
                    raise ValueError("a file name contains a zero byte; check the list of paths.")
                buffer_size = 2 * len(self._content) + (1 << 16)
                self._parser.read_files(paths, out[rows], endings[rows], buffer_size)
                return
            step = 1 + (1 << 16) // self._first.values.size
            for start in range(rows.start, rows.stop, step):
                chunk = slice(start, min(start + step, rows.stop))
                texts = list(map(get_content, range(chunk.start, chunk.stop)))
                self._parser.read_texts(texts, out[chunk], endings[chunk])

        if self._parser is not None:
            microseconds = len(names) * (4 + self._first.values.size * 0.01)
            run_slices(parse_slice, len(names), choose_task_count(threads, microseconds))
        elif len(names) >= _MIN_BINARY_BATCH and self._binary_layout is not None:
            step = 1 + (1 << 19) // len(self._content)
            for batch in itertools.batched(range(len(names)), step, strict=False):
                rows = slice(batch[0], batch[-1] + 1)
                out[rows], is_valid = self._binary_layout.read(list(map(get_content, batch)))
                endings[rows][is_valid] = kernel.Ending.COMPLETE
        is_pending = (endings == _NOT_PARSED) | (endings == kernel.Ending.TRUNCATED)
        for index in np.flatnonzero(is_pending).tolist():
            table = parse_table(get_content(index), names[index], self._key)
            out[index] = self._align_table(table).ravel()[self._request.flat_indices]
            endings[index] = kernel.Ending.COMPLETE if table.text is None else table.text.ending
        self._check_endings(names, endings == kernel.Ending.UNCERTAIN)

    @cached_property
    def _binary_layout(self) -> BinaryLayout | None:
        from .binary_layout import BinaryLayout

        first, request = self._first, self._request
        values, fixed = first.values.ravel()[request.flat_indices], self._checks[1]
        if first.schema is not None and first.schema.series is not None and request.grid:
            fixed = np.where(
                np.isnan(request.grid.bounds),
                request.grid.coordinates[..., None],
                request.grid.bounds,
            )
        return BinaryLayout.locate(self._content, first, values, fixed.ravel())

    def _align_table(self, table: Table) -> Floats:
        """Return the values of `table`, with its rows and columns in the order of the first."""
        first, values = self._first, table.values
        if values.shape != first.values.shape:
            shorter = min(table, first, key=lambda table: table.values.size).path
            raise ValueError(
                f"{table.path} has {len(values)} rows of {values.shape[1]} columns, but "
                f"{first.path} has {len(first.values)} of {first.values.shape[1]}. {shorter} has "
                "another binning or layout, or lacks lines. Regenerate it, or exclude it."
            )
        if table.names != first.names:
            values = values[:, self._match_columns(table)]
        values = values[self._match_rows(table)]
        if not self._is_same_grid(values):
            self._request.check_tables(values[None], first, lambda _: table.path)
        return values

    def _is_same_grid(self, values: Floats) -> bool:
        indices, expected, tolerances = self._checks
        return bool(
            indices.size and (np.abs(values.ravel()[indices] - expected) <= tolerances).all()
        )

    def _match_columns(self, table: Table) -> list[int]:
        order, keys = list(range(table.values.shape[1])), _get_keys(table)
        self._named = reference = self._named or (table if keys else None)
        selector = self._request.selector
        if reference is None or not (keys or selector == "name"):
            return order
        reference_keys = _get_keys(reference)
        if keys != reference_keys and sorted(keys) == sorted(set(reference_keys)):
            if reference is self._first:
                order = list(map(keys.index, reference_keys))
        elif keys != reference_keys and selector == "name":
            grid_columns = self._request.grid.columns if self._request.grid else ()
            for column in {*(self._request.flat_indices % len(order)).tolist()}:
                order[column] = table.index(reference.names[column])
            for column in (one for one in grid_columns if reference_keys[one] in keys):
                order[column] = keys.index(reference_keys[column])
        if selector == "default" and [keys[column] for column in order] != reference_keys:
            raise ValueError(
                f"{table.path} has the columns {list(table.names)}, but {reference.path} has "
                f"{list(reference.names)}. Exclude it, or name the common ones in columns=."
            )
        for name, column in zip(reference.names, order, strict=True):
            units = split_unit(name)[1], split_unit(table.names[column])[1]
            if all(units) and split_words(units[0]) != split_words(units[1]):
                raise ValueError(
                    f"{table.path} has the column {table.names[column]!r}, but {reference.path} "
                    f"has {name!r}. Convert it to the same unit, or exclude it."
                )
        return order

    def _match_rows(self, table: Table) -> Indices | slice:
        first, expected, actual = self._first, self._first.schema, table.schema
        if expected is None or expected.grid is None:
            return slice(None)
        units = [s and s.grid and set(np.ravel(s.grid.unit).tolist()) for s in (expected, actual)]
        if actual is None or table.format_name != first.format_name or units[0] != units[1]:
            raise ValueError(
                f"{table.path} has another format or unit than {first.path}, which is "
                f"{first.format_name} with the unit {str(np.ravel(expected.grid.unit)[0])!r}. "
                "Regenerate it, or exclude it."
            )
        if expected.series is None or actual.series is None:
            return slice(None)
        if (actual.series == expected.series).all() and self._is_same_grid(table.values):
            return slice(None)
        ranks = np.lexsort((*first.values.T[:0:-1], expected.series))
        order = np.empty_like(ranks)
        order[ranks] = np.lexsort((*table.values.T[:0:-1], actual.series))
        if (differs := actual.series[order] != expected.series).any():
            raise ValueError(
                f"{table.path} has a point of {actual.series[order][differs][0]} where "
                f"{first.path} has {expected.series[differs][0]}. Give every mock the same cuts."
            )
        return order

    def _check_endings(self, names: list[str], is_unterminated: AnyArray) -> None:
        """A missing final newline indicates truncation only if most files have one."""
        self._file_count += len(names)
        self._unterminated += [names[index] for index in np.flatnonzero(is_unterminated)]
        if self._checks_endings and 0 < len(self._unterminated) <= self._file_count / 2:
            raise ValueError(
                f"{self._unterminated[0]} seems truncated: unlike the other files, it has no final "
                "newline. Regenerate it; if it is complete, append a newline."
            )


def _get_keys(table: Table) -> list[str]:
    """Return the normalised column names; none if the header is only a title."""
    return list(map(normalize_name, table.names)) if table.has_names else []
