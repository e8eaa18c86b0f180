"""Rows of numbers as text, on several threads."""

from collections.abc import Iterator

import numpy as np

from .._kernels.formatting import RowFormat
from .._typing import AnyArray
from .threads import choose_task_count, run_tasks

_BLOCK_VALUES = 1 << 15


def format_rows(rows: AnyArray, row_format: RowFormat) -> Iterator[bytearray]:
    """Yield the UTF-8 text of a 2D array in blocks of rows, so that memory use is bounded.

    The dtype must convert safely to int64 or float64.
    """
    is_integer = rows.dtype.kind != "f"
    block_rows = max(1, _BLOCK_VALUES // max(1, rows.shape[1]))

    def format_block(start: int) -> bytearray:
        block = rows[start : start + block_rows]
        block = block.astype(np.int64 if is_integer else np.float64, copy=not block.flags.aligned)
        return row_format.format_rows(block.view(np.int64), is_integer)

    starts = range(0, len(rows), block_rows)
    task_count = choose_task_count(None, rows.size * 0.02)
    for index in range(0, len(starts), task_count):
        batch = starts[index : index + task_count]
        yield from run_tasks(lambda i: format_block(batch[i]), len(batch))  # noqa: B023
