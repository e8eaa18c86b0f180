"""The call counts of ``lsscov run --report``, summed over a program's processes.

Each counter is a memory-mapped file, because pool workers are killed or leave through `os._exit`.
A file holds the count as 8 bytes, then the function's name and the fallback's reason.
"""

import atexit
import functools
import mmap
import os
import shutil
import sys
import tempfile
import threading
from collections import Counter
from pathlib import Path
from typing import Any

from . import fallback, patching


class _CallState(threading.local):
    reason = ""  # of the current call's fallback


def start_report(directory: str, main_pid: int) -> None:
    """Count this process's calls in `directory`. The process `main_pid` prints them at exit."""
    state, counters = _CallState(), {}

    def count_calls(name: str, drop_in: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            outer_reason, state.reason = state.reason, ""
            try:
                return drop_in(*args, **kwargs)
            finally:
                key, state.reason = (name, state.reason), outer_reason
                if key not in counters:
                    counters[key] = _create_counter(directory, *key)
                counters[key][0] += 1

        return call

    patching.decorators.append(count_calls)
    fallback.listeners.append(functools.partial(setattr, state, "reason"))
    os.register_at_fork(after_in_child=counters.clear)
    atexit.register(_print_report, directory, main_pid)


def _create_counter(directory: str, name: str, reason: str) -> Any:
    try:
        descriptor, _ = tempfile.mkstemp(dir=directory)
    except FileNotFoundError:  # the main process has exited, and printed the report
        return [0]
    with open(descriptor, "r+b", buffering=0) as file:
        file.write(bytes(8) + f"{name}\t{reason}".encode())
        return memoryview(mmap.mmap(descriptor, 8, trackfd=False)).cast("q")


def _print_report(directory: str, main_pid: int) -> None:
    if os.getpid() != main_pid:
        return
    counts: Counter[bytes] = Counter()
    for content in map(Path.read_bytes, Path(directory).iterdir()):
        counts[content[8:]] += int.from_bytes(content[:8], sys.byteorder)
    shutil.rmtree(directory, ignore_errors=True)
    lines = []
    for key, count in sorted((+counts).items()):
        name, reason = key.decode().split("\t")
        outcome = f"fell back: {reason}" if reason else "accelerated"
        lines.append(f"{count:>11,}  {name:<26}  {outcome}")
    title = f"lsscov: calls of patched functions: {counts.total():,}"
    print(title, *lines, sep="\n", file=sys.__stderr__)
