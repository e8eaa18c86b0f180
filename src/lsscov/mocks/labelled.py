"""pandas and xarray objects and astropy tables, converted to tables or to vectors on `Bins`.

The names of columns and dimensions are read as those in a file's header are. None of the three
libraries is imported here: an object of theirs implies that it is loaded already.
"""

import dataclasses
import math
import sys
from typing import Any, NamedTuple

import numpy as np

from .._typing import AnyArray
from .._utils.validation import as_real_array
from ..data.alignment import GRID_TOLERANCE
from ..data.binned import Measurement
from ..data.bins import Bins, concatenate_bins
from ..exceptions import AlignmentError
from ..io.columns import GRID_ROLES, ColumnInfo, Role, classify_name, split_unit
from ..io.schema import build_schema
from ..io.table import Table, TableSchema
from .selection import SourceOptions

_CLASSES = {"pandas": "DataFrame Series", "xarray": "DataArray Dataset", "astropy.table": "Table"}
# These coordinates label blocks if there is another one, as the multipole of P(k) does.
_LABEL_AXES = ("z", "ell")


class _Variable(NamedTuple):
    """An array with named dimensions. `name` includes any unit, in brackets."""

    name: str
    dims: tuple[str, ...]
    values: Any
    is_coordinate: bool = False

    @property
    def is_text(self) -> bool:
        return bool(self.values.dtype.kind not in "fiubc")

    @property
    def numbers_mocks(self) -> bool:
        return classify_name(self.name)[:2] == (Role.INDEX, "mock") and self.values.ndim == 1

    @property
    def axis(self) -> str | None:
        """The quantity of which it is a coordinate, "" if unknown; None if it is not one."""
        if (info := classify_name(self.name)).role in GRID_ROLES:
            return None if self.is_text else info.quantity
        is_index = self.is_coordinate and (info.role is Role.UNKNOWN or not self.name)
        return "" if is_index and self.values.dtype.kind == "f" else None


class LabelledVectors(NamedTuple):
    """`values`, which may be lazy, has shape (n_mocks, n_bins). `options` remain to be applied."""

    values: Any
    bins: Bins
    options: SourceOptions
    names: tuple[str, ...]
    description: str


def is_labelled(source: Any) -> bool:
    """Return whether `source` is one of those objects, and not a column of paths."""
    classes = tuple(
        getattr(sys.modules[module], name)
        for module, names in _CLASSES.items()
        if module in sys.modules
        for name in names.split()
    )
    if not isinstance(source, classes):
        return False
    if not hasattr(type(source), "dtype") or hasattr(type(source), "colnames"):
        return True
    is_bare = hasattr(type(source), "dims") and not source.coords and source.dims[:1] == ("dim_0",)
    return source.dtype.kind not in "USO" and not (is_bare and source.ndim > 1)


def _describe_source(source: Any) -> str:
    """Name `source` for a message."""
    return f"the {type(source).__name__}"


def convert_table(source: Any) -> tuple[Table, AnyArray | None] | None:
    """Return named columns of numbers as a table, with any keys of its rows; otherwise None."""
    if not hasattr(type(source), "colnames") and not _has_named_columns(source):
        return None
    columns, keys = [], None
    for one in _list_variables(source):
        if one.values.ndim > 1 or ((one.is_text or one.numbers_mocks) and _has_repeats(one)):
            return None  # vectors in cells, text that labels blocks, or one mock under another
        is_key = one.is_text or (one.is_coordinate and one.axis is None and not _has_repeats(one))
        if keys is None and (is_key or (one.numbers_mocks and one.values.dtype.kind != "f")):
            keys = one.values
        if not is_key and (one.name or one.axis is not None):
            columns.append(one)
    name = _describe_source(source)
    if not columns or not columns[0].values.size:
        raise ValueError(f"{name} has no column of numbers.")
    values = [as_real_array(one.values, f"column {one.name!r}") for one in columns]
    names = tuple(one.name or "x" for one in columns)
    return Table(name, np.array(values, np.float64).T, names, format_name=name[4:]), keys


def read_measurement(source: Any, options: SourceOptions) -> Measurement:
    """Return the one data vector of `source`."""
    name = _describe_source(source)
    if not is_labelled(source):
        raise ValueError(
            f"path is a {type(source).__name__}; give a file, a pandas or xarray object or an "
            "astropy table. A plain array needs no reading."
        )
    if (converted := convert_table(source)) is not None:
        table, keys = converted
        if table.values.shape[1] > 1 or not are_labels(keys, len(table.values)):
            return options.select_from_table(table).extract_measurement(name, table.values)
    vectors = convert_vectors(source, options, has_mocks=False)
    selection = vectors.options.select_from_vector(len(vectors.bins), name, vectors.bins)
    return selection.extract_measurement(name, as_real_array(vectors.values, name))


def are_labels(keys: AnyArray | None, n_bins: int) -> bool:
    """Return whether `keys` name `n_bins` bins, and do not merely count them."""
    if keys is None or keys.dtype.kind != "U" or len(set(keys.tolist())) != n_bins:
        return False
    return not np.strings.isdigit(keys).all()


def format_mock_names(keys: AnyArray | None) -> tuple[str, ...]:
    """Return a name for each mock from its key; none if the keys only count the rows."""
    if keys is None or np.array_equal(keys, np.arange(len(keys))):
        return ()
    return tuple(key if isinstance(key, str) else f"mock {key}" for key in keys.tolist())


def has_mock_dimension(source: Any) -> bool:
    """Return whether an object that is not a table can have several mocks."""
    variables = _list_variables(source)
    dims = max((one.dims for one in variables), key=len)
    return any(one.numbers_mocks for one in variables) or bool(
        _list_mock_dims(dims, variables) and (len(dims) > 1 or _names_mocks(dims[0]))
    )


def convert_vectors(source: Any, options: SourceOptions, *, has_mocks: bool) -> LabelledVectors:
    """Return the mocks of an object that is not a table, or its one measurement as one row."""
    name, variables = _describe_source(source), _list_variables(source)
    if sum(not one.is_coordinate for one in variables) > 1:
        variables = [
            one._replace(is_coordinate=True)
            if one.is_text or one.axis is not None or (one.numbers_mocks and _is_integer(one))
            else one
            for one in variables
        ]
    variables = _split_by_mock(variables, name)
    coordinates = [one for one in variables if one.is_coordinate]
    data, options = _select_data([one for one in variables if not one.is_coordinate], options, name)
    dims = max((one.dims for one in data), key=len)
    named = [dim for dim in dims if _is_mock_dim(dim, coordinates)]
    if named and not has_mocks:
        raise ValueError(f"{name} has mocks along {named[0]!r}. Select one, or use read_mocks.")
    mock_dim = _find_mock_dim(dims, coordinates, options.mock_axis, name) if has_mocks else None
    data = [one for one in data if mock_dim is None or mock_dim in one.dims]
    # Beside vectors, one number for each mock is metadata.
    data = [one for one in data if one.dims not in ((), (mock_dim,))] or data
    parts = [_flatten_variable(one, coordinates, mock_dim, len(data) > 1, name) for one in data]
    keys = [one.values for one in coordinates if one.dims == (mock_dim,) and one.axis is None]
    return LabelledVectors(
        parts[0][0] if len(parts) == 1 else np.concatenate([part[0] for part in parts], axis=1),
        concatenate_bins([part[1] for part in parts]),
        dataclasses.replace(options, mock_axis=None),
        format_mock_names(keys[0] if keys else None),
        f"mocks along {mock_dim!r}",
    )


def _has_named_columns(source: Any) -> bool:
    return hasattr(type(source), "columns") and all(isinstance(c, str) for c in source.columns)


def _has_repeats(variable: _Variable) -> bool:
    return len(set(variable.values.tolist())) < len(variable.values)


def _is_integer(variable: _Variable) -> bool:
    return bool(variable.values.dtype.kind in "iu")


def _names_mocks(name: str) -> bool:
    return classify_name(name).quantity == "mock"


def _list_variables(source: Any) -> list[_Variable]:
    """Return the coordinates and the data of `source`, with NaN for missing values."""

    def build_variable(
        name: Any, dims: Any, values: Any, unit: Any = None, is_coordinate: bool = False
    ) -> _Variable:
        text = name if isinstance(name, str) else ""
        variable = _Variable(f"{text} [{unit}]" if text and unit else text, tuple(dims), values)
        values = np.asarray(values).astype(str) if variable.is_text else values
        return variable._replace(values=values, is_coordinate=is_coordinate)

    if hasattr(type(source), "colnames"):
        variables = []
        for name, column in source.columns.items():
            values = np.asarray(column.value if hasattr(column, "unit") else column)
            if np.any(mask := getattr(column, "mask", False)) and values.dtype.kind in "fiu":
                values = np.where(mask, np.nan, values)
            dims = ["row", *(f"cell{i} ({n})" for i, n in enumerate(values.shape[1:]))]
            variables.append(build_variable(name, dims, values, getattr(column, "unit", None)))
        return variables
    if hasattr(type(source), "coords"):
        data = source.data_vars if hasattr(type(source), "data_vars") else {source.name: source}
        # A stacked dimension has a coordinate of tuples, and one for each of its levels.
        stacked = {dim for dim, index in source.indexes.items() if index.nlevels > 1} & {
            *source.dims
        }
        coordinates = {k: v for k, v in source.coords.items() if v.ndim and k not in stacked}
        ordered = sorted(coordinates.items(), key=lambda item: item[0] not in source.dims)
        return [
            build_variable(name, one.dims, one.values, one.attrs.get("units"), True)
            for name, one in ordered
        ] + [build_variable(k, v.dims, v.data, v.attrs.get("units")) for k, v in data.items()]
    is_table = _has_named_columns(source)
    indexes = dict(zip(("index", "columns"), source.axes[: 1 if is_table else 2], strict=False))
    return [
        build_variable(name, [dim], index.get_level_values(level).to_numpy(), None, True)
        for dim, index in indexes.items()
        for level, name in enumerate(index.names)
    ] + [
        build_variable(name, indexes, _convert_pandas(values))
        for name, values in (
            source.items() if is_table else [(source.name if source.ndim == 1 else "", source)]
        )
    ]


def _convert_pandas(values: Any) -> AnyArray:
    """Return a NumPy array. Nullable dtypes would otherwise give one of objects."""
    array: AnyArray = values.to_numpy()
    dtypes = values.dtypes if values.ndim == 2 else [values.dtype]
    if array.dtype == object and all(dtype.kind in "fiub" for dtype in dtypes):
        array = values.to_numpy(dtype=np.float64, na_value=np.nan)
    return array


def _split_by_mock(variables: list[_Variable], name: str) -> list[_Variable]:
    """If the mocks are listed one under another, give them a dimension of their own."""
    keys = [one for one in variables if one.is_coordinate and one.numbers_mocks]
    if not keys or not _has_repeats(keys[0]):
        return variables
    key = keys[0]
    numbers, counts = np.unique(key.values, return_counts=True)
    if counts.min() != counts.max():
        raise ValueError(
            f"{name} has {counts.min()} rows for {key.name} {numbers[counts.argmin()]}, and "
            f"{counts.max()} for {numbers[counts.argmax()]}. Give each mock the same bins."
        )
    rows = np.argsort(key.values, kind="stable").reshape(len(numbers), -1)
    result = [_Variable(key.name, (key.name,), numbers, True)] if len(numbers) > 1 else []
    for one in variables:
        if one is key or (one.is_coordinate and not one.name and _is_integer(one)):
            continue
        if key.dims[0] in one.dims and len(numbers) > 1:
            axis = one.dims.index(key.dims[0])
            dims = (*one.dims[:axis], key.name, *one.dims[axis:])
            one = one._replace(dims=dims, values=np.take(np.asarray(one.values), rows, axis))
        result.append(one)
    return result


def _select_data(
    data: list[_Variable], options: SourceOptions, name: str
) -> tuple[list[_Variable], SourceOptions]:
    """Return the variables that are measurements, and the options that remain to be applied."""
    by_name, requested = {split_unit(one.name)[0]: one for one in data}, options.requested_columns
    if requested is not None and by_name.keys() >= set(requested):
        return [by_name[str(key)] for key in requested], dataclasses.replace(options, columns=None)
    if len(data) == 1:
        return data, options
    ndim = max((len(one.dims) for one in data), default=0)
    measured, unknown = (
        [one for one in data if classify_name(one.name).role is role]
        for role in (Role.MEASUREMENT, Role.UNKNOWN)
    )
    unknown = [one for one in unknown if len(one.dims) == ndim]
    # With one number for each mock, a name such as f_sigma8 need not be that of an error.
    has_scalars = all(_names_mocks(dim) for one in data for dim in one.dims)
    if bool(measured) == bool(unknown) or (has_scalars and len(measured or unknown) < len(data)):
        raise ValueError(f"{name} has the variables {list(by_name)}; list the data in columns=.")
    return measured or unknown, options


def _is_mock_dim(dim: str, coordinates: list[_Variable]) -> bool:
    return _names_mocks(dim) or any(v.dims == (dim,) and v.numbers_mocks for v in coordinates)


def _list_mock_dims(dims: tuple[str, ...], variables: list[_Variable]) -> list[str]:
    """Return the dimensions that are named as mocks, or else those that do not describe bins."""
    coordinates = [one for one in variables if one.is_coordinate and one.values.ndim == 1]

    def describes_bins(variable: _Variable) -> bool:
        if variable.is_text and variable.values.size:
            return classify_name(str(variable.values[0])).role is Role.MEASUREMENT
        return variable.axis is not None

    return [dim for dim in dims if _is_mock_dim(dim, coordinates)] or [
        dim
        for dim in dims
        if classify_name(dim).role not in GRID_ROLES
        and not dim.lower().endswith(("bin", "bins"))
        and not any(describes_bins(one) for one in coordinates if one.dims == (dim,))
    ]


def _find_mock_dim(
    dims: tuple[str, ...], coordinates: list[_Variable], axis: Any, name: str
) -> str:
    if axis in dims:
        return str(axis)
    if isinstance(axis, int) and -len(dims) <= axis < len(dims):
        return dims[axis]
    found = _list_mock_dims(dims, coordinates) if axis is None else []
    if len(dims) == 1 and not _is_mock_dim(dims[0], coordinates):
        raise ValueError(f"{name} is one vector. Give all the mocks, or use read_data.")
    # If no name distinguishes two dimensions, they are (mocks, bins), as those of any array are.
    if len(found) == 1 or (len(found) == len(dims) == 2):
        return found[0]
    raise ValueError(
        f"{name} has the dimensions {dims}, and mock_axis is {axis!r}. Give the name or the number "
        "of the dimension that lists the mocks as mock_axis, or name that dimension 'mock'. For a "
        "single measurement, use read_data."
    )


def _flatten_variable(
    data: _Variable, coordinates: list[_Variable], mock_dim: str | None, is_named: bool, name: str
) -> tuple[Any, Bins]:
    """Return one row for each mock, with the blocks one after another, and its bins."""
    if data.is_text:
        raise ValueError(f"{name} must hold real numbers, but has text or mixed types.")
    coordinates = [
        _remove_mock_dim(one, mock_dim, name)
        for one in coordinates
        if {*one.dims} <= {*data.dims}
        and one.dims != (mock_dim,)
        and (one.is_text or classify_name(one.name).role in (*GRID_ROLES, Role.INDEX, Role.UNKNOWN))
        and not (mock_dim in one.dims and classify_name(one.name).role is Role.MEAN_COORDINATE)
    ]
    ranks = {one.dims: _rank_axis(one) for one in sorted(coordinates, key=_rank_axis)}
    dims = sorted((dim for dim in data.dims if dim != mock_dim), key=lambda d: ranks.get((d,), 0))
    order = [data.dims.index(dim) for dim in (mock_dim, *dims) if dim is not None]
    shape = [data.values.shape[data.dims.index(dim)] for dim in dims]
    coordinates += [
        _Variable(dim, (dim,), np.arange(size), True)
        for dim, size in zip(dims[:-1], shape, strict=False)
        if (dim,) not in ranks
    ]
    if not (size := math.prod(shape)):
        raise ValueError(f"{name} has no bins.")
    grids = dict(zip(dims, np.indices(shape).reshape(len(dims), size), strict=True))
    levels = [
        one._replace(values=np.asarray(one.values)[tuple(grids[dim] for dim in one.dims)])
        for one in coordinates
    ]
    bins = _build_bins(levels, data.name, is_named, size, name)
    return data.values.transpose(order).reshape(-1, size), bins


def _rank_axis(variable: _Variable) -> int:
    """Rank a coordinate by its claim to be x."""
    if variable.axis is None:
        return 0
    return (*_LABEL_AXES, "").index(variable.axis) + 1 if variable.axis in (*_LABEL_AXES, "") else 4


def _remove_mock_dim(variable: _Variable, mock_dim: str | None, name: str) -> _Variable:
    """Return a coordinate that is stored for each mock, which all must share."""
    if mock_dim not in variable.dims:
        return variable
    values = np.moveaxis(np.asarray(variable.values), variable.dims.index(mock_dim), 0)
    if variable.is_text:
        agrees = values == values[0]
    else:
        agrees = np.isclose(values, values[0], GRID_TOLERANCE, 0, equal_nan=True)
    if not agrees.all():
        index = tuple(np.argwhere(~agrees)[0])
        raise AlignmentError(
            f"{name} has {variable.name} = {values[index]} in mock {index[0]}, where the first has "
            f"{values[0][index[1:]]}. Give every mock the same bins, in the same order."
        )
    return variable._replace(
        dims=tuple(d for d in variable.dims if d != mock_dim), values=values[0]
    )


def _build_bins(
    levels: list[_Variable], quantity: str, is_named: bool, size: int, name: str
) -> Bins:
    """Describe `size` elements of `quantity`, given each coordinate's value for each of them."""
    parts = [one.values for one in levels if one.is_text]
    numeric = [one for one in levels if not one.is_text]
    best = max(map(_rank_axis, numeric), default=0)
    axes = [one for one in numeric if _rank_axis(one) == best > 0]
    # Any other numbers label blocks, if they repeat and are not merely a property of x.
    x = list(zip(*(one.values.tolist() for one in axes), *parts, strict=True)) or range(size)
    for one in numeric:
        is_label = _rank_axis(one) < best or (not best and one is not numeric[-1])
        if (
            is_label
            and _has_repeats(one)
            and len({*zip(x, one.values, strict=True)}) > len({*x}) * bool(best)
        ):
            stem = one.name or "ell" * (best == 4 and {*one.values.tolist()} <= {0, 2, 4, 6})
            parts.append(np.array([f"{stem}{value:g}" for value in one.values.tolist()]))
    if is_named or (not parts and classify_name(quantity).role is Role.MEASUREMENT):
        parts.insert(0, np.full(size, split_unit(quantity)[0]))
    labels = np.array([":".join(row) for row in zip(*parts, strict=True)] or [""] * size)
    if not axes:
        return Bins(labels=labels, n_bins=size)
    infos = [classify_name(one.name) if one.axis else ColumnInfo(Role.COORDINATE) for one in axes]
    values = np.array([one.values for one in axes], np.float64).T
    grid = build_schema(Table(name, values, tuple(one.name for one in axes)), infos).grid
    schema = TableSchema((ColumnInfo(Role.MEASUREMENT),), grid, labels)
    bins = SourceOptions().select_from_table(Table(name, np.zeros((size, 1)), schema=schema)).bins
    blocks = bins.blocks if bins.blocks.any() else Bins(bins.x).blocks
    bounds = Bins(bins.x, blocks=blocks).bounds if np.isnan(bins.bounds).all() else bins.bounds
    return bins.replace(blocks=blocks, runs=blocks, bounds=bounds)
