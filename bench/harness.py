"""Interleaved timing of a baseline and lsscov, and Markdown output."""

import os
import platform
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import numpy as np
import scipy
import threadpoolctl

from lsscov._kernels.simd import LEVEL
from lsscov._utils.threads import get_thread_count


def measure_seconds(function, time_budget=0.6):
    """Return the minimum time in seconds over at least three calls, filling `time_budget`."""
    time.sleep(0.15)  # wait until the BLAS threads of the previous call stop spinning
    times, deadline = [], time.perf_counter() + time_budget
    while len(times) < 3 or time.perf_counter() < deadline:
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return min(times)


def time_call(function):
    """Return the result and the time in seconds. A call slower than 2 s is not repeated."""
    start = time.perf_counter()
    result = function()
    elapsed = time.perf_counter() - start
    return result, elapsed if elapsed > 2 else measure_seconds(function)


def print_machine():
    kernels = {library["architecture"] for library in threadpoolctl.threadpool_info()}
    versions = (
        f"Python {platform.python_version()}, NumPy {np.__version__}, SciPy {scipy.__version__}"
    )
    print(f"{versions}; {get_thread_count(None)} threads; kernels {LEVEL}; BLAS kernels {kernels}")


def print_header(title, columns=None):
    columns = columns or ["job", "baseline", "lsscov", "ratio", "goal", "notes"]
    print(f"\n{title}\n")
    print_row(*columns)
    print("|---" * len(columns) + "|")


def print_row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def compare_times(job, baseline, candidate, goal="", notes=""):
    """Print one row. `baseline` and `candidate` are functions, or times in seconds."""
    implementations = [baseline, candidate]
    # Interleave the measurements, so that drift in the CPU's speed affects both equally.
    rounds = [
        [measure_seconds(s, 0.25) if callable(s) else s for s in implementations] for _ in range(3)
    ]
    baseline_time, candidate_time = np.min(rounds, axis=0)
    ratio = baseline_time / candidate_time
    ratio_text = f"{ratio:,.{1 if ratio < 99 else 0}f}x"
    print_row(
        job,
        format_duration(baseline_time),
        format_duration(candidate_time),
        ratio_text,
        goal,
        notes,
    )


def format_duration(elapsed):
    scale, unit = (1, "s") if elapsed >= 1 else (1e3, "ms") if elapsed >= 1e-3 else (1e6, "us")
    return f"{elapsed * scale:.3g} {unit}"


def get_data_directory():
    if "LSSCOV_DATA" not in os.environ:
        raise SystemExit("Set LSSCOV_DATA to the directory of public data.")
    return Path(os.environ["LSSCOV_DATA"])


def unpack_patchy(directory):
    """Extract the Patchy mocks into `directory`, and return their glob pattern."""
    with tarfile.open(get_data_directory() / "patchy_pk/patchy_ngc_z3.tar.gz") as archive:
        archive.extractall(directory, filter="data")
    return f"{directory}/patchy_ngc_z3/pk_*.txt"


def run_python(*arguments, cwd=None):
    return subprocess.check_output(
        [sys.executable, *map(str, arguments)], text=True, cwd=cwd, stderr=subprocess.PIPE
    )
