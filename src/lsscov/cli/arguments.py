"""Parsers for option values: lists, grids, cuts, and files with a choice of columns."""

import os
import re
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .._typing import Floats

GRID_HELP = "a list 1,2,5; linear:LO:HI:N or log:LO:HI:N for N bins; FILE, or FILE:LOW,HIGH."
TABLE_HELP = "FILE, or FILE:Y or FILE:X,Y to choose columns."

_MAX_GRID = 100_000


def parse_columns(text: str) -> list[int | str]:
    """Parse a list of column numbers and names."""
    names = [name.strip() for name in text.split(",")] if text else []
    return [int(name) if name.removeprefix("-").isdecimal() else name for name in names]


def parse_numbers(text: str, option: str) -> list[float]:
    """Parse a list such as 0.1,0.2."""
    try:
        return [float(item) for item in text.split(",")]
    except ValueError:
        raise ValueError(f"{option} is {text!r}; give numbers separated by commas.") from None


def parse_scalar_or_list(text: str | None, option: str) -> Any:
    """Parse a number or a list of numbers; None stays None."""
    values = [None] if text is None else parse_numbers(text, option)
    return values[0] if len(values) == 1 else values


def parse_grid(text: str, option: str) -> Floats:
    """Parse bin edges; segments may be joined, as in 0,log:0.01:1:10."""
    import numpy as np

    is_range = re.match(r"(linear|log):[^:]+:", text)
    if not is_range and os.path.isfile(split_file_and_columns(text)[0]):
        return _read_grid(text, option)
    segments = []
    for segment in text.split(","):
        try:
            if ":" not in segment:
                segments.append(np.array([float(segment)]))
                continue
            kind, *limits, count = segment.split(":")
            lo, hi = map(float, limits)
            if not 0 < int(count) <= _MAX_GRID or (kind == "log" and min(lo, hi) <= 0):
                raise ValueError
            space: Any = {"linear": np.linspace, "log": np.geomspace}[kind]
            segments.append(space(lo, hi, int(count) + 1))
        except ValueError, KeyError:
            raise ValueError(f"cannot read {segment!r} in {option}; give {GRID_HELP}") from None
    return np.concatenate(segments)


def _read_grid(text: str, option: str) -> Floats:
    import numpy as np

    from ..io.registry import read_table

    path, columns = split_file_and_columns(text)
    table = read_table(path)
    values = table.values[:, list(map(table.index, columns))] if columns else table.values
    if len(columns) == 2 and np.allclose(values[1:, 0], values[:-1, 1], rtol=1e-5, atol=0):
        return np.append(values[:, 0], values[-1, 1])
    if not columns and min(values.shape) > 1:
        from ..io.columns import Role
        from ..io.schema import are_adjacent, classify_columns

        roles = [info.role for info in classify_columns(table)]
        if Role.LOWER_EDGE in roles and Role.UPPER_EDGE in roles:
            lower, upper = (values[:, roles.index(r)] for r in (Role.LOWER_EDGE, Role.UPPER_EDGE))
            if are_adjacent(lower, upper):
                return np.append(lower, upper[-1])
    if min(values.shape) > 1:
        raise ValueError(
            f"{text} gives {values.shape[1]} columns; {option} takes one, or FILE:LOW,HIGH for "
            "adjacent bins."
        )
    return values.ravel()


def split_file_and_columns(text: str) -> tuple[str, list[int | str]]:
    """Split FILE:COLUMNS. Either part may contain colons."""
    path = text
    while ":" in path and not os.path.exists(path):
        path = path.rpartition(":")[0]
    return (path, parse_columns(text[len(path) + 1 :])) if os.path.exists(path) else (text, [])


def parse_block_cut(text: str) -> tuple[int | str, tuple[float, float]]:
    """Parse BLOCK=LO,HI, where the block is a label or a number."""
    block, _, limits = text.rpartition("=")
    values = parse_numbers(limits, "--cut")
    if not block or len(values) != 2:
        raise ValueError(f"--cut is {text!r}; give BLOCK=LO,HI, such as P2=0.02,0.15.")
    return int(block) if block.isdecimal() else block, (values[0], values[1])


def read_coordinates(path: str) -> Floats:
    """Read x from a table, or from a file that has only x."""
    from ..io.registry import read_table
    from ..io.schema import get_schema

    table = read_table(path)
    if min(table.values.shape) == 1:
        return table.values.ravel()
    if (grid := get_schema(table).grid) is None:
        raise ValueError(f"{path} has no coordinate among its columns {list(table.names)}.")
    return grid.coordinates[:, 0] if grid.coordinates.shape[1] == 1 else grid.coordinates


def read_window(text: str) -> tuple[Floats, Floats, Floats]:
    """Read (edges, k, matrix) from a file that has all three, or from FILE,edges=GRID,k=GRID."""
    from ..io.registry import is_array_file, read_table

    path, *parts = re.split(r",(edges|k)=", text)
    arrays = {key: parse_grid(grid, key) for key, grid in zip(parts[::2], parts[1::2], strict=True)}
    has_keys = is_array_file(path, "matrix") and not path.endswith(".npy")
    matrix = read_table(path, "matrix" if has_keys and len(arrays) < 2 else None).values
    for key in sorted({"edges", "k"} - arrays.keys()):
        if not has_keys:
            raise ValueError(
                f"{path} is a window matrix of shape {matrix.shape}, without its {key}. Give the "
                f"output bins and the input k, as in window={path},edges=GRID,k=GRID. A GRID is "
                f"{GRID_HELP}"
            )
        arrays[key] = read_table(path, key).values.ravel()
    k = arrays["k"]
    # linear:LO:HI:N gives the edges of N bins.
    return arrays["edges"], (k[1:] + k[:-1]) / 2 if len(k) == matrix.shape[1] + 1 else k, matrix


def read_two_columns(text: str, option: str) -> tuple[Floats, Floats]:
    """Read x and y from FILE, FILE:Y or FILE:X,Y."""
    from ..io.columns import Role
    from ..io.registry import read_table
    from ..io.reporting import report_interpretation
    from ..io.schema import get_schema

    path, requested = split_file_and_columns(text)
    table = read_table(path)
    columns = list(map(table.index, requested))
    if len(columns) < 2:
        schema = get_schema(table)
        roles = [info.role for info in schema.columns]
        data = [i for i, role in enumerate(roles) if role in (Role.MEASUREMENT, Role.UNKNOWN)]
        columns = columns or data
    if len(columns) == 2 and requested:
        x, x_label = table.values[:, columns[0]], table.get_label(columns[0])
    elif len(columns) == 1 and schema.grid is not None:
        x, x_label = schema.grid.coordinates[:, 0], table.get_label(schema.grid.columns[0])
    else:
        raise ValueError(
            f"{path} has {table.values.shape[1]} column(s), and {option} needs two. Choose them, "
            f"counting from 0, as in {path}:0,1."
        )
    y_label = table.get_label(columns[-1])
    report_interpretation(path, lambda: f"{len(x)} rows; x from {x_label}; using {y_label}")
    return x.copy(), table.values[:, columns[-1]].copy()
