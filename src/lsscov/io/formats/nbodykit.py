"""nbodykit's JSON, in which each array is wrapped with its dtype and shape."""

import json
from typing import Any

import numpy as np

from ..._typing import Floats
from ..columns import ColumnInfo, Role, classify_name
from ..files import Document, translate_read_errors
from ..table import Grid, Table, TableSchema

_INFOS = {role: ColumnInfo(role) for role in Role}
# The results that a file can hold, in order of preference.
_RESULTS = ("poles", "wp", "power", "corr")


def is_match(document: Document) -> bool:
    """Return whether the JSON has a wrapped array."""
    return b'"__dtype__"' in document.content


def read_table(document: Document) -> Table:
    """Return the result that `key` names, or else the multipoles if there are any.

    nbodykit leaves the shot noise in the power. The columns P0, P2... are added, without it.
    """
    with translate_read_errors(document.name, "an nbodykit result"):
        state = json.loads(document.content)
        available = [name for name in _RESULTS if state.get(name)]
        if (document.key is not None and document.key not in available) or "pairs" in state:
            raise ValueError(
                f"{document.name} has the results {available}, and no {document.key or 'corr'!r}. "
                "Choose one with key=; pair counts alone are not a measurement."
            )
        result = state[document.key or available[0]] if available else state
        # Pair-count results and versions before 0.3.5 keep the edges beside the array.
        if "__data__" in result:
            result = state | {"data": result}
        return _build_table(document.name, result, state.get("attrs", {}) | result.get("attrs", {}))


def read_covariance(document: Document) -> None:
    """Return None: nbodykit stores no covariance."""


def _build_table(path: str, result: dict[str, Any], attributes: dict[str, Any]) -> Table:
    cells, shape = result["data"]["__data__"], list(map(int, result["data"]["__shape__"]))
    for _ in shape[1:]:
        cells = [cell for row in cells for cell in row]
    axes = result.get("dims", ["k"])[: len(shape)]
    all_edges = result["edges"] if isinstance(result["edges"], list) else [result["edges"]]
    bounds = np.empty((*shape, len(shape), 2))
    for index, edges in enumerate(map(_unwrap, all_edges[: len(shape)])):
        limits = bounds[..., index, :].swapaxes(index, -2)
        limits[..., 0], limits[..., 1] = edges[:-1], edges[1:]
    bounds = bounds.reshape(-1, len(shape), 2)
    centres = (bounds[..., 0] + bounds[..., 1]) / 2
    columns = dict(zip(["mid", *(f"{axis}_mid" for axis in axes[1:])], centres.T, strict=True))
    roles, subtracted = [Role.COORDINATE] * len(axes), {}
    fields = zip(result["data"]["__dtype__"], zip(*cells, strict=True), strict=True)
    for (name, *_), column in fields:
        statistic, _, digits = name.partition("_")
        is_statistic = statistic in ("power", "corr") and (digits.isdigit() or not digits)
        ell = int(digits or 0) if is_statistic else 0
        if isinstance(column[0], dict):
            column = tuple([cell["__complex__"][ell % 2] for cell in column])
        columns[name] = np.array(column, dtype=np.float64)
        if is_statistic and statistic == "power" and "shotnoise" in attributes:
            label = f"P{ell}" if len(axes) == 1 else "P"
            subtracted[label] = columns[name] if ell else columns[name] - attributes["shotnoise"]
            roles.append(Role.AUXILIARY)
        elif is_statistic or name in axes:
            roles.append(Role.MEASUREMENT if is_statistic else Role.MEAN_COORDINATE)
        else:
            roles.append(Role.COUNT if classify_name(name).role is Role.COUNT else Role.AUXILIARY)
    infos = tuple(map(_INFOS.__getitem__, roles + [Role.MEASUREMENT] * len(subtracted)))
    unit, means = "deg" if axes == ["theta"] else "", columns.get(axes[0])
    grid = Grid(centres, bounds, tuple(range(len(axes))), ",".join(axes), unit, means)
    columns |= subtracted
    values = np.array(list(columns.values())).T.copy()
    return Table(path, values, tuple(columns), TableSchema(infos, grid))


def _unwrap(array: Any) -> Floats:
    return np.array(array["__data__"] if isinstance(array, dict) else array, dtype=np.float64)
