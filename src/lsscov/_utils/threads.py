"""Python threads for kernels that release the GIL. OpenMP would hang in a forked child."""

import functools
import itertools
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import Any

from .resources import get_cpu_limit
from .validation import validate_integer

MAX_THREADS = 256


class _ProcessState:
    """State that a forked child must reset, since its workers are gone and its lock may be held."""

    def __init__(self) -> None:
        self.pool = ThreadPoolExecutor(MAX_THREADS, thread_name_prefix="lsscov")
        self.lock = threading.Lock()
        self.blas_users = 0
        self.blas_defaults: list[int] = []


_state = _ProcessState()
os.register_at_fork(after_in_child=lambda: _ProcessState.__init__(_state))


def get_thread_count(threads: int | None) -> int:
    """Return `threads`; by default OMP_NUM_THREADS, or else the number of available CPUs."""
    if threads is not None:
        return min(validate_integer(threads, "threads"), MAX_THREADS)
    setting = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if setting.isdecimal() and int(setting) > 0:
        return min(int(setting), MAX_THREADS)
    return min(get_cpu_limit(os.process_cpu_count() or 1), MAX_THREADS)


def choose_task_count(threads: int | None, microseconds: float) -> int:
    """Return the useful number of threads for a job of this duration; waking one takes 50 us."""
    useful_count = int(microseconds / 100)
    if useful_count < 2 and threads is None:
        return 1
    return max(1, min(get_thread_count(threads), useful_count))


def run_tasks[T](task: Callable[[int], T], count: int) -> list[T]:
    """Return [task(0), ..., task(count - 1)], each on its own thread."""
    if count == 1:
        return [task(0)]
    futures = [_state.pool.submit(task, index) for index in range(1, count)]
    try:
        first = task(0)
    finally:
        wait(futures)
    return [first, *(future.result() for future in futures)]


def run_slices[T](task: Callable[[slice], T], length: int, count: int) -> list[T]:
    """Partition range(length) among at most `count` threads, and return the results in order."""
    count = max(1, min(count, length))
    boundaries = [length * index // count for index in range(count + 1)]
    slices = list(itertools.starmap(slice, itertools.pairwise(boundaries)))
    return run_tasks(lambda index: task(slices[index]), count)


@functools.cache
def _find_blas_libraries() -> list[Any]:
    import scipy.linalg  # noqa: F401 (threadpoolctl sees only the libraries already loaded)
    from threadpoolctl import ThreadpoolController

    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


@contextmanager
def limit_blas_threads(count: int) -> Iterator[None]:
    """Limit BLAS to `count` threads. The setting is process-wide, so the last user restores it."""
    libraries = _find_blas_libraries()
    with _state.lock:
        if not _state.blas_users:
            _state.blas_defaults = [library.get_num_threads() for library in libraries]
        _state.blas_users += 1
        for library, default in zip(libraries, _state.blas_defaults, strict=True):
            library.set_num_threads(min(count, default))
    try:
        yield
    finally:
        with _state.lock:
            _state.blas_users -= 1
            if not _state.blas_users:
                for library, default in zip(libraries, _state.blas_defaults, strict=True):
                    library.set_num_threads(default)
