"""Running weight, mean and centred products of rows, computed on several threads."""

import functools
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Self

import numpy as np

from .._kernels import simd
from .._typing import AnyArray, Floats
from .threads import choose_task_count, limit_blas_threads, run_slices, run_tasks

# Above this many variables, a matrix for each thread costs more than it saves.
_MAX_BINS_FOR_ROW_PARTITION = 700
_CONVERTED_VALUES = 1 << 17
_PRODUCTS_BETWEEN_INTERRUPTS = 2e10


class Moments:
    """Moments of rows. The mean is kept as origin + offset, so a large one costs no digits."""

    def __init__(self, origin: Floats) -> None:
        self.origin = origin
        self.offset = np.zeros(len(origin))
        self.weight = 0.0
        self.products = np.zeros((len(origin), len(origin)))  # the upper triangle is meaningful

    def add(
        self, parts: list[AnyArray], weights: Floats | None = None, threads: int | None = None
    ) -> None:
        """Add the rows of `parts`: (rows, variables) arrays that are joined along their columns."""
        self._add_parts(parts, weights, threads, 0.0)

    def finish(self, parts: list[AnyArray], weights: Floats | None, divisor: float) -> Floats:
        """Add the last rows as `add` does, and return products / divisor, computed in place."""
        if self._add_parts(parts, weights, None, 1 / divisor):
            return self.products
        return self.compute_covariance(divisor, in_place=True)

    def _add_parts(
        self, parts: list[AnyArray], weights: Floats | None, threads: int | None, scale: float
    ) -> bool:
        """Return whether the kernel also mirrored `products` and multiplied it by `scale`."""
        n_rows, n = len(parts[0]), len(self.origin)
        task_count = choose_task_count(threads, n_rows * (n + 4) * (n + 60) * 1e-5)
        syrk = _get_syrk_address() if n > 16 else 0
        by_rows = task_count > 1 and n <= _MAX_BINS_FOR_ROW_PARTITION and n_rows >= n * task_count
        if not by_rows and not syrk:
            self._add_rows(parts, weights, slice(0, n_rows), task_count, 0, scale)
            return scale != 0

        def add_partition(rows: slice) -> Moments:
            moments = Moments(self.origin) if rows.start else self
            Moments._add_rows(moments, parts, weights, rows, 1, syrk, 0.0)
            return moments

        with limit_blas_threads(1 if by_rows else task_count) if syrk else nullcontext():
            for moments in run_slices(add_partition, n_rows, task_count if by_rows else 1)[1:]:
                self.merge(moments)
        return False

    def _add_rows(
        self,
        parts: list[AnyArray],
        weights: Floats | None,
        rows: slice,
        n_strips: int,
        syrk: int,
        scale: float,
    ) -> None:
        def add_strip(
            chunk_parts: list[AnyArray], chunk: slice, strip: int
        ) -> tuple[float, Floats]:
            offset = self.offset.copy()
            weight = simd.gram.accumulate(
                chunk_parts, chunk_parts[0].itemsize == 4,
                None if weights is None else weights[chunk], self.origin, offset, self.weight,
                self.products, strip, n_strips, syrk, scale if chunk.stop == rows.stop else 0.0,
            )  # fmt: skip
            return weight, offset

        for chunk_parts, chunk in _iterate_native_chunks(parts, rows, len(self.origin)):
            task = functools.partial(add_strip, chunk_parts, chunk)
            self.weight, self.offset = run_tasks(task, n_strips)[0]

    def merge(self, other: Self) -> None:
        """Add the rows that `other` has accumulated."""
        if not other.weight:
            return
        fraction = other.weight / (self.weight + other.weight)
        with np.errstate(invalid="ignore", over="ignore"):
            shift = (other.origin - self.origin) + (other.offset - self.offset)
            self.offset = self.offset + fraction * shift
        simd.gram.merge(self.products, other.products, shift, self.weight * fraction)
        self.weight += other.weight

    def compute_covariance(
        self, divisor: float, *, in_place: bool, threads: int | None = None
    ) -> Floats:
        """Return products / divisor as a full matrix; `in_place` overwrites `products`."""
        out = self.products if in_place else np.empty_like(self.products)
        task_count = choose_task_count(threads, out.size * 1e-3)
        run_tasks(
            lambda i: simd.gram.mirror(self.products, 1 / divisor, out, i, task_count), task_count
        )
        return out


@functools.cache
def _get_syrk_address() -> int:
    """Return the address of BLAS's syrk if our kernel has only two lanes; else 0."""
    if simd.LEVEL != "baseline":
        return 0
    from .._kernels import lapack

    return lapack.get_syrk_address()


def _iterate_native_chunks(
    parts: list[AnyArray], rows: slice, n: int
) -> Iterator[tuple[list[AnyArray], slice]]:
    """Yield the rows in chunks that the kernel can read, converting a few at a time if needed."""
    dtype = parts[0].dtype
    is_native = dtype.char in "fd" and dtype.isnative
    for part in parts:
        is_native = is_native and part.dtype == dtype and part.flags.aligned
    step = max(
        382, int(_PRODUCTS_BETWEEN_INTERRUPTS / n**2) if is_native else _CONVERTED_VALUES // n
    )
    for start in range(rows.start, rows.stop, step):
        chunk = slice(start, min(start + step, rows.stop))
        yield (
            [part[chunk] if is_native else part[chunk].astype(np.float64) for part in parts],
            chunk,
        )
