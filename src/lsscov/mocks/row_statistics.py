"""Tests of whether rows can be independent mocks, and whether they are one sample."""

import os
import re
from collections.abc import Sequence

import numpy as np

from .._typing import AnyArray, Floats
from ..covariance.diagnostics import compute_mean_difference
from ..data.edges import infer_limits
from ..exceptions import OutlierError
from ..io.paths import expand_paths
from .readers.arrays import ArrayReader
from .readers.base import MockReader, count_indices
from .readers.files import ArchiveReader

SAMPLE_ROWS = 64
# The table of one mock seldom has more columns.
MAX_TABLE_WIDTH = 9
# The variance between row positions, relative to that within them, that independent rows exceed
# with a probability below 1e-4.
_MAX_VARIANCE_RATIO = 40


class SingleTableError(ValueError):
    """A file that was opened as a stack has the form of one mock's table."""


def check_rows_exchangeable(blocks: Sequence[AnyArray], name: str) -> None:
    """Raise if a row's values depend on its position in a block, as those of multipoles do."""
    if len({block.shape for block in blocks}) > 1:
        return
    values = np.array([block[:SAMPLE_ROWS, :32] for block in blocks], dtype=np.float64)
    if values.shape[1] < 2 or values.shape[1] * (len(values) - 1) < 12:
        return
    with np.errstate(invalid="ignore", over="ignore"):
        between = len(values) * values.mean(axis=0).var(axis=0, ddof=1)
        within = values.var(axis=0, ddof=1).mean(axis=0)
    if np.mean(between > _MAX_VARIANCE_RATIO * within) > 0.25:
        raise ValueError(
            f"the rows of {name} are not mocks: rows at one position agree with one another, and "
            "differ from those at other positions. Pass stacked=False if each array is one mock."
        )


def check_first_column(rows: AnyArray, name: str) -> None:
    """Raise if column 0 has distinct integers beside real numbers, as random seeds are."""
    first = rows[:, 0]
    is_distinct = len(first) > 9 and len(set(first.tolist())) == len(first) and first.min() >= 0
    if is_distinct and _is_integer(first) and not _is_integer(rows) and not is_ordered(first):
        raise ValueError(
            f"the first column of {name} has distinct integers, so it could number the mocks or "
            "be a bin. Name every column in a header, with 'mock' for mock numbers; or remove it."
        )


def check_first_column_is_data(array: AnyArray) -> None:
    """Raise if column 0 of an array in memory is a regular grid, and column 1 is not."""
    if array.ndim != 2 or len(array) < 16 or array.shape[1] < 2:
        return
    first, second = array[:SAMPLE_ROWS, :2].T
    if (
        is_increasing(first[:8])
        and infer_limits(first) is not None
        and infer_limits(second) is None
    ):
        raise ValueError(
            f"column 0 of the array, of shape {array.shape}, is a regular grid and not a bin. "
            "Remove it; the rows must be the mocks."
        )


def check_first_row(rows: Floats, name: str) -> None:
    """Raise if the first row of a text is far from all others, as an unmarked header is."""
    if len(rows) > 10:
        count = np.count_nonzero(
            np.abs(rows[0] - rows[1:].mean(axis=0)) > 30 * rows[1:].std(axis=0)
        )
        if count > rows.shape[1] / 4:
            raise ValueError(
                f"{name}: row 0 is more than 30 standard deviations from the mean in {count} of "
                f"{rows.shape[1]} columns. If it is a header or a bad mock, prefix it with '#'."
            )


def check_rows_are_mocks(values: AnyArray, name: str, *, is_strict: bool = False) -> None:
    """Raise if a column is a coordinate, or if adjacent rows are correlated as bins are."""
    rows, width = values[:SAMPLE_ROWS, :32].astype(np.float64), values.shape[1]
    ordered = [column for column in range(min(3, width)) if is_ordered(rows[:, column])]
    if is_strict and width <= MAX_TABLE_WIDTH and len(rows) < 8 and is_increasing(rows[:, 0]):
        raise SingleTableError(
            f"column 0 of {name} increases, so the file could be the table of one mock. Give the "
            "files of all mocks; or, if each row is a mock, pass stacked=True."
        )
    if ordered or (len(rows) > 3 and infer_limits(rows[:, 0]) is not None):
        cause = f"column {(*ordered, 0)[0]} is in order, as a coordinate is"
    elif len(rows) > 7 and _compute_serial_ratio(rows) < min(0.25, 1e-6 ** (2 / (len(rows) - 1))):
        cause = "adjacent rows are correlated, as bins are"
    elif width > 4 * len(rows) > 12 and _are_columns_alike(rows):
        cause = "the columns are alike and the rows differ, as for mocks in columns"
    else:
        return
    message = f"the rows of {name} are not mocks: {cause}."
    if width > MAX_TABLE_WIDTH:
        raise ValueError(f"{message} If each column is a mock, pass mock_axis=1.")
    if is_strict and has_index(values, is_stacked=True):
        message += " If column 0 numbers the mocks, pass stacked=True."
    raise SingleTableError(
        f"{message} If it is the table of the only mock, give the files of all mocks, or use "
        "read_data."
    )


def _are_columns_alike(rows: Floats) -> bool:
    with np.errstate(invalid="ignore", over="ignore"):
        return bool(rows.mean(axis=1).var() > 10 * rows.var(axis=1).mean())


def _compute_serial_ratio(rows: Floats) -> float:
    """Return the median von Neumann ratio of each column's ranks, scaled to 1 for independence."""
    finite = rows[:, np.isfinite(rows).all(axis=0)][:, :: 1 + rows.shape[1] // 9]
    ranks = np.sign(finite[:, None] - finite).sum(axis=1)
    ranks = ranks[:, ranks.any(axis=0)]
    ratios = np.sort((np.diff(ranks, axis=0) ** 2).mean(axis=0) / (2 * ranks.var(axis=0)))
    return float(ratios[len(ratios) // 2]) if ratios.size else 1.0


def _is_integer(values: AnyArray) -> bool:
    return bool((values == np.round(values)).all())


def is_increasing(values: AnyArray) -> bool:
    """Return whether there are several values, in strictly increasing order."""
    return len(values) > 1 and bool((values[1:] > values[:-1]).all())


def is_ordered(column: AnyArray) -> bool:
    """Return whether a column is sorted, in runs, more nearly than 1 random order in 20,000."""
    steps = np.diff(column.astype(np.float64))
    if len(set(column.tolist())) < (5 if _is_integer(column) else 2) or np.isnan(steps).any():
        return False
    fewer, more = sorted([int((steps < 0).sum()), int((steps > 0).sum())])
    return fewer <= (fewer + more - 7) // 6 or (fewer == 0 and len(column) > 15)


def has_index(values: AnyArray, is_stacked: bool = False) -> bool:
    """Return whether column 0 numbers the rows: from 0 or 1, unless they are known to be mocks."""
    first = values[:SAMPLE_ROWS, 0].astype(np.float64)
    if len(first) < 3 or values.shape[1] < 2 or not _is_integer(first):
        return False
    is_from_start = values[:, 0].min() in (0, 1)
    is_consecutive = (np.diff(np.sort(values[:, 0]) if len(first) > 9 else first) == 1).all()
    if (is_consecutive or (np.diff(first) == 1).all()) and (is_from_start or is_stacked):
        return len(first) > 7 or not _is_integer(values[:SAMPLE_ROWS])
    has_gaps = len(first) > 7 and is_increasing(first) and np.ptp(np.diff(first)) > 0
    return bool(has_gaps and (is_stacked or (is_from_start and np.mean(np.diff(first) == 1) > 0.8)))


def is_x_row(first: Floats, others: Floats) -> bool:
    """Return whether a row consists of grids, which repeat exactly or increase as no mock does."""
    is_rising = np.diff(first) > 0
    runs = np.split(first, np.flatnonzero(~is_rising) + 1)
    if min(map(len, runs)) < 3:
        return False
    distinct_count = len(set(first.tolist()))
    if distinct_count < len(first) - 2 and not _is_integer(others):
        return all(len(set(row)) > distinct_count for row in others[:8].tolist())
    is_extreme = (first < others.min(axis=0)) | (first > others.max(axis=0))
    if len(first) > 5 * len(runs) and not (np.diff(others)[:, is_rising] > 0).all(axis=1).any():
        return bool(is_rising.sum() > 9 * len(runs) or is_extreme.mean() > 0.5)
    is_regular = [infer_limits(row) is not None for row in (first, *others[:2])]
    return is_regular == [True, False, False] and (len(first) > 4 or bool(is_extreme.mean() > 0.5))


_DIGITS = re.compile(r"\d+")
# At most this many groups of files are compared, on this many mocks each.
_MAX_GROUPS, _GROUP_SAMPLE = 16, 512
_MAX_MEAN_SIGMAS = 6


def _label_groups(reader: MockReader, entries: list[str], paths: list[str]) -> list[str]:
    """Label each of the reader's items by its pattern, or else by its name without digits.

    The list is empty if there is only one group.
    """
    if isinstance(reader, ArchiveReader):
        archives = reader.archives if len(reader.archives) > 1 else []
        return [os.path.join(a.path, a.pattern) for a in archives for _ in a.members()]
    if isinstance(reader, ArrayReader) and len(paths) <= _MAX_GROUPS:
        return paths if len(paths) > 1 else []
    if 1 < len(entries) <= _MAX_GROUPS and len(entries) < len(paths):
        patterns = {path: entry for entry in entries for path in expand_paths([entry])}
        return [patterns[path] for path in paths]
    # In natural order, names that differ in more than their digits show in an even sample.
    if len({_DIGITS.sub("*", path) for path in [*paths[:: 1 + len(paths) // 32], paths[-1]]}) == 1:
        return []
    return [_DIGITS.sub("*", path) for path in paths]


def check_one_population(reader: MockReader, entries: list[str], paths: list[str]) -> None:
    """Raise if two groups of mocks clearly differ in their means, as NGC and SGC do."""
    labels = _label_groups(reader, entries, paths)
    groups: dict[str, list[range]] = {}
    start = 0
    for label, (_, count) in zip(labels, reader.list_items() if labels else [], strict=True):
        ranges = groups.setdefault(label, [])
        if len(ranges) < _GROUP_SAMPLE:
            ranges.append(range(start, start + min(count, _GROUP_SAMPLE - count_indices(ranges))))
        start += count
    compared = [label for label, ranges in groups.items() if count_indices(ranges) > 2]
    if len(compared) < 2:
        return
    first = reader.read_rows(groups[compared[0]])
    for label in compared[1:_MAX_GROUPS]:
        other = reader.read_rows(groups[label])
        index, sigmas = compute_mean_difference(first, other)
        if sigmas > _MAX_MEAN_SIGMAS:
            raise OutlierError(
                f"{compared[0]} and {label} are not one sample: their means in bin {index} are "
                f"{first[:, index].mean():.5g} and {other[:, index].mean():.5g}, which differ by "
                f"{sigmas:.0f} sigma. For a joint vector, use join_vectors; to pool them as they "
                "are, pass outliers='keep'."
            )
