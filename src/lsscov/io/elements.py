"""Covariances that are not stored as a square table: element lists, flat arrays, error columns."""

import math
from collections.abc import Sequence

import numpy as np

from .._typing import AnyArray, Floats, Indices
from .._utils.validation import check_memory
from .columns import GRID_ROLES, Role, classify_name, normalize_name, split_words
from .schema import build_point_table, get_schema
from .table import Table, TableCovariance

# Files print as few as four digits, and the two triangles may be rounded differently.
_SYMMETRY_TOLERANCE = 1e-3
_TOTAL_NAMES = ("cov", "covariance", "covtot", "covtotal", "total", "cij", "covij", "value")


def interpret_covariance(table: Table, key: str | None = None) -> TableCovariance:
    """Return the covariance in a table, or its values unchanged if it is in no known form.

    `key` names the column of values in an element list, or several joined by '+'.
    """
    if 0 in table.labels and table.text and table.text.layout.header.lstrip("# ").startswith("obs"):
        return _read_onecovariance(table, key)
    values = np.delete(table.values, list(table.labels), axis=1) if table.labels else table.values
    if is_symmetric(values):
        return TableCovariance(values)
    if is_symmetric(values[:, 1:]) and len(values) > 1:
        return _build_labelled_matrix(table.path, values[:, 1:], values[:, 0])
    if is_symmetric(values[1:]) and len(values) > 3:
        return _build_labelled_matrix(table.path, values[1:], values[0])
    return (
        read_element_list(table, key)
        or (reshape_flat_matrix(values.ravel()) if values.shape[0] != values.shape[1] else None)
        or read_error_columns(table)
        or TableCovariance(values)
    )


def is_symmetric(values: Floats) -> bool:
    """Return whether `values` is square and symmetric to the digits that files print."""
    if values.shape[0] != values.shape[1] or not values.size:
        return False
    errors = np.sqrt(np.abs(np.diag(values)))
    return all(
        (np.abs(row - column) <= _SYMMETRY_TOLERANCE * error * errors).all()
        for row, column, error in zip(values, values.T, errors, strict=True)
    )


def _build_labelled_matrix(path: str, matrix: Floats, x: Floats) -> TableCovariance:
    """`x` is a coordinate, or else row numbers or NaN, which describe no bins."""
    if np.isnan(x).any() or (x[0] in (0, 1) and (np.diff(x) == 1).all()):
        return TableCovariance(matrix, description="matrix with row labels")
    return _build_matrix_with_x(path, matrix, x, "matrix with x")


def _build_matrix_with_x(path: str, matrix: Floats, x: Floats, description: str) -> TableCovariance:
    """The blocks have no labels, and start where `x` restarts."""
    table = Table(path, np.column_stack([x, np.full(len(x), np.nan)]))
    return TableCovariance(matrix, table, 2 * np.arange(len(x)) + 1, description=description)


def reshape_flat_matrix(numbers: Floats) -> TableCovariance | None:
    """Return the symmetric matrix in n * n numbers, which may follow n, or n twice."""
    for start in range(3):
        size = math.isqrt(max(0, len(numbers) - start))
        if size > 1 and size**2 == len(numbers) - start and (numbers[:start] == size).all():
            matrix = numbers[start:].reshape(size, size)
            if is_symmetric(matrix):
                return TableCovariance(matrix, description="flattened matrix")
    return None


def read_error_columns(table: Table) -> TableCovariance | None:
    """Return the diagonal covariance of a table that has an error for each measurement."""
    infos = get_schema(table).columns
    data = [i for i, info in enumerate(infos) if info.role is Role.MEASUREMENT]
    errors = [i for i, c in enumerate(infos) if c.role is Role.ERROR and c.quantity != "limit"]
    data = data or [error - 1 for error in errors if infos[error - 1].role is Role.UNKNOWN]
    if not errors or not data:
        return None
    if table.names and len(data) > 1:
        # An error belongs to the measurement whose name, or else whose number, it contains.
        keys = {i: normalize_name(table.names[i].partition("(")[0]) for i in data + errors}
        numbers = {i: [w for w in split_words(keys[i]) if w.isdigit()] for i in keys}
        matches = [
            [e for e in errors if keys[d] in keys[e] and numbers[d] == numbers[e]]
            or [e for e in errors if numbers[d] and numbers[d] == numbers[e]]
            for d in data
        ]
        if all(len(match) <= 1 for match in matches) and any(matches):
            data = [d for d, match in zip(data, matches, strict=True) if match]
            errors = [match[0] for match in matches if match]
    if len(errors) != len(data):
        raise ValueError(
            f"{table.path} has the measurements {list(map(table.get_label, data))} and the errors "
            f"{list(map(table.get_label, errors))}, which do not pair up. Keep one error column "
            "for each measurement."
        )
    exponents = [1 if infos[column].quantity == "variance" else 2 for column in errors]
    variances = (table.values[:, errors] ** exponents).T.ravel()
    n_rows, width = table.values.shape
    flat_indices = (np.array(data)[:, None] + width * np.arange(n_rows)).ravel()
    check_memory(8 * len(variances) ** 2, f"the covariance of {table.path}", "Cut the table.")
    description = f"diagonal, from {', '.join(map(table.get_label, errors))}"
    return TableCovariance(np.diag(variances), table, flat_indices, description=description)


def read_element_list(table: Table, key: str | None) -> TableCovariance | None:
    """Return the matrix whose rows each give two elements and their covariance, or None."""
    values, width = table.values, table.values.shape[1]
    is_integer = (values == np.round(values)).all(axis=0)
    if width == 10 and is_integer[[0, 1, 4, 5, 6, 7]].all() and not is_integer[8]:
        # CosmoCov: i j x_i x_j, four redshift bins, and the Gaussian and non-Gaussian terms.
        total = _sum_columns(table, key or "8+9")
        matrix, elements = assemble_matrix(table.path, values[:, :1], values[:, 1:2], total)
        order = np.argsort(elements[:, 0])
        return TableCovariance(matrix[np.ix_(order, order)], description="CosmoCov list")
    # The keys come first, unless the header names an earlier column as the covariance.
    is_total = [normalize_name(name) in _TOTAL_NAMES for name in table.names or [""] * width]
    order = np.argsort(is_total, kind="stable") if is_total[0] else np.arange(width)
    for count in range(min(6, (width - 1) // 2), 0, -1):
        columns = order[: 2 * count]
        for left, right in [(columns[::2], columns[1::2]), (columns[:count], columns[count:])]:
            if _are_element_pairs(values[:, left], values[:, right]):
                total = _sum_columns(
                    table, key or _find_total_column(table, order[2 * count :].tolist())
                )
                matrix, elements = assemble_matrix(
                    table.path, values[:, left], values[:, right], total
                )
                names = [table.names[i] if table.names else "" for i in left]
                words = [
                    dict(zip(values[:, i].tolist(), table.labels[i].tolist(), strict=True))
                    if i in table.labels
                    else {}
                    for i in left
                ]
                return _describe_elements(table.path, matrix, elements, names, words)
    return None


def _are_element_pairs(left: Floats, right: Floats) -> bool:
    """Return whether most elements are paired with themselves, as on a matrix's diagonal."""
    diagonal = left[(left == right).all(axis=1)]
    count = len(np.unique(diagonal, axis=0))
    return count > 1 and all(
        np.isin(side[:, column], diagonal[:, column]).mean() > 0.5
        for side in (left, right)
        for column in range(left.shape[1])
    ) and count**2 >= len(left) / 4  # fmt: skip


def _find_total_column(table: Table, candidates: list[int]) -> str:
    if len(candidates) > 1 and table.names:
        named = [i for i in candidates if normalize_name(table.names[i]) in _TOTAL_NAMES]
        candidates = named or candidates
    if len(candidates) > 1:
        raise ValueError(
            f"{table.path} lists matrix elements with several values, in "
            f"{list(map(table.get_label, candidates))}. Name the covariance with key=, by its "
            "column's name or number; join terms that add up with '+'."
        )
    return str(candidates[0])


def _sum_columns(table: Table, key: str) -> Floats:
    columns = [table.index(int(term) if term.isdigit() else term) for term in key.split("+")]
    total: Floats = table.values[:, columns].sum(axis=1)
    return total


def assemble_matrix(
    path: str, left: Floats, right: Floats, values: Floats
) -> tuple[Floats, Floats]:
    """Return the matrix and its elements' keys, from `values` at the keys `left` and `right`.

    The keys have shape (n_values, n_keys), and are ordered by first occurrence. One triangle is
    sufficient, and so is the diagonal alone.
    """
    keys = np.concatenate([left, right])
    codes: Indices = np.zeros(len(keys), dtype=np.intp)
    for column in keys.T:
        levels, inverse = np.unique(column, return_inverse=True)
        _, first, codes = np.unique(codes * len(levels) + inverse, True, True)
    rows, columns = np.argsort(np.argsort(first))[codes].reshape(2, -1)
    elements, size = keys[np.sort(first)], len(first)
    check_memory(8 * size**2, f"the covariance in {path}", "Check that it lists matrix elements.")
    matrix = np.full((size, size), 0.0 if (rows == columns).all() else np.nan)
    matrix[columns, rows] = values
    matrix[rows, columns] = values

    def format_pair(row: int, column: int) -> str:
        return " and ".join(" ".join(f"{k:g}" for k in elements[i]) for i in (row, column))

    if np.isnan(matrix).any():
        raise ValueError(
            f"{path} has no value for the elements {format_pair(*np.argwhere(np.isnan(matrix))[0])}"
            ". List one full triangle of the matrix, zeros included."
        )
    if (conflicts := ~np.isclose(matrix[rows, columns], values, _SYMMETRY_TOLERANCE, 0)).any():
        index = conflicts.argmax()
        raise ValueError(
            f"{path} has different values for the elements "
            f"{format_pair(rows[index], columns[index])}. List one matrix in a file."
        )
    return matrix, elements


def _describe_elements(
    path: str, matrix: Floats, elements: Floats, names: Sequence[str], words: list[dict[float, str]]
) -> TableCovariance:
    """Split the keys into row numbers, labels such as the multipole, and coordinates.

    `words` maps the checksums in each key column to its words, if it has any.
    """
    infos = [classify_name(name.rstrip("iIjJ1'_-") or name) for name in names]
    counts = np.array([len(np.unique(column)) for column in elements.T])
    is_integer = (elements == np.round(elements)).all(axis=0)
    is_row_index = is_integer & (counts == len(elements)) & (np.ptp(elements, axis=0) == counts - 1)
    is_row_index &= [info.role not in GRID_ROLES for info in infos]
    if is_row_index.any():
        order = np.argsort(elements[:, is_row_index.argmax()])
        matrix, elements = matrix[np.ix_(order, order)], elements[order]
    is_numeric = ~is_row_index & np.logical_not(list(map(bool, words)))
    is_coordinate = is_numeric & (~is_integer | (counts == counts[is_numeric].max(initial=0)))
    # Integers from 0 or 1 are indices, even with gaps that cuts have left.
    is_named = any(info.role in GRID_ROLES for info in infos)
    if is_integer.all() and not is_named and (elements.min(axis=0) <= 1).all():
        order = np.lexsort(elements.T[::-1])
        return TableCovariance(matrix[np.ix_(order, order)], description="element list")
    if not is_coordinate.any():
        return TableCovariance(matrix, description="element list")
    label_columns = np.flatnonzero(~is_row_index & ~is_coordinate)
    series = [
        ":".join(
            words[i].get(row[i], f"{infos[i].quantity or 'block'}{row[i]:g}") for i in label_columns
        )
        or "value"
        for row in elements
    ]
    info = infos[is_coordinate.argmax()]
    if not label_columns.size and is_coordinate.sum() == 1:
        return _build_matrix_with_x(
            path, matrix, elements[:, is_coordinate.argmax()], "element list"
        )
    return build_point_covariance(
        path, matrix, np.array(series), elements[:, is_coordinate], info.quantity, info.unit
    )


def build_point_covariance(
    path: str, matrix: Floats, series: AnyArray, x: Floats, axis: str = "", unit: str = ""
) -> TableCovariance:
    """Return the covariance of labelled points, with the points of each series made contiguous."""
    _, first, inverse = np.unique(series, return_index=True, return_inverse=True)
    order = np.argsort(first[inverse], kind="stable")
    values = np.full(len(order), np.nan)
    table = build_point_table(path, series[order], values, x[order], axis=axis, unit=unit)
    flat_indices = table.values.shape[1] * np.arange(len(order))
    matrix = matrix[np.ix_(order, order)]
    return TableCovariance(matrix, table, flat_indices, description="element list")


def _read_onecovariance(table: Table, key: str | None) -> TableCovariance:
    """The columns are obs, x_i, x_j, two samples, four redshift bins if any, and the terms."""
    names, pairs = (
        table.text.layout.header.lstrip("# ").split() if table.text else [],
        table.labels[0],
    )
    if "cov" not in names:
        raise ValueError(
            f"{table.path} starts with obs, as OneCovariance does, but has no cov column."
        )
    # obs joins the names of two observables. Each occurs doubled, in its diagonal block.
    unique_pairs, first, inverse = np.unique(pairs, return_index=True, return_inverse=True)
    ordered = unique_pairs[np.argsort(first)].tolist()
    observables = [one[: len(one) // 2] for one in ordered if one[: len(one) // 2] * 2 == one]
    lookup = {a + b: (i, j) for i, a in enumerate(observables) for j, b in enumerate(observables)}
    if unknown := [pair for pair in ordered if pair not in lookup]:
        raise ValueError(
            f"{table.path} has the block {unknown[0]!r}, whose observables have no diagonal "
            "block. Read the matrix file that OneCovariance also writes."
        )
    codes = np.array([lookup[pair] for pair in unique_pairs.tolist()])[inverse]
    sides = [[1, 3, 5, 6], [2, 4, 7, 8]] if "tomoi" in names else [[1, 3], [2, 4]]
    left, right = (np.column_stack([codes[:, i], table.values[:, sides[i]]]) for i in (0, 1))
    total = _sum_columns(table, key or str(names.index("cov")))
    matrix, elements = assemble_matrix(table.path, left, right, total)
    has_samples = elements[:, 2].max() > 1
    series = [
        ":".join([observables[int(row[0])], *(f"{v:g}" for v in row[2 if has_samples else 3 :])])
        for row in elements
    ]
    axis = classify_name(names[1].rstrip("1")).quantity
    unit = "arcmin" if axis == "theta" else ""
    return build_point_covariance(table.path, matrix, np.array(series), elements[:, 1], axis, unit)
