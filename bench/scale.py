"""Large sets of mocks, each in a separate process, and on MPI ranks."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from harness import format_duration, print_row, run_python

COLUMNS = ["job", "time", "peak memory beyond the start", "notes"]

SINGLE_PROCESS_SCRIPT = """
import json, sys, time
import numpy as np, lsscov
def read_memory_bytes(key):
    return 1024 * next(int(line.split()[1]) for line in open("/proc/self/status") if key in line)
source, options = json.loads(sys.argv[1])
if isinstance(source, list):
    n, n_bins = source
    n_rows = min(5000, 5 * 10**6 // n_bins)
    pool = np.random.default_rng(0).normal(size=n_rows * n_bins + n // n_rows)
    offsets = range(n // n_rows)
    source = (pool[i : i + n_rows * n_bins].reshape(n_rows, n_bins) for i in offsets)
    options = {"outliers": "keep"}  # the blocks share one pool of values, so rows repeat
lsscov.estimate(np.eye(300), outliers="keep")
initial_bytes, start = read_memory_bytes("VmRSS"), time.perf_counter()
result = lsscov.estimate(source, **options)
elapsed = time.perf_counter() - start
print(json.dumps([elapsed, read_memory_bytes("VmHWM") - initial_bytes, result.n_mocks]))
"""
MPI_SCRIPT = """
import sys, time
import numpy as np, lsscov
from mpi4py import MPI
comm, times = MPI.COMM_WORLD, []
if sys.argv[1].isdigit():
    mocks = np.random.default_rng(comm.rank).normal(size=(9, int(sys.argv[1])))
    accumulator = lsscov.Accumulator().update(mocks)
    job = lambda: accumulator.reduce(comm)
else:
    job = lambda: lsscov.estimate(sys.argv[1], comm=comm, threads=1)
for _ in range(5):
    comm.Barrier()
    start = time.perf_counter()
    job()
    times.append(time.perf_counter() - start)
if comm.rank == 0:
    print(min(times))
"""


def benchmark_in_subprocess(job, source, notes="", **options):
    runs = [
        json.loads(run_python("-c", SINGLE_PROCESS_SCRIPT, json.dumps([source, options])))
        for _ in range(1 if options else 2)
    ]
    elapsed, memory, _ = min(runs)
    print_row(job, format_duration(elapsed), f"{memory / 1e6:,.0f} MB", notes)


def time_on_mpi_ranks(rank_count, argument):
    launcher = [
        Path(sys.executable).with_name("mpiexec"),
        "-hosts",
        "127.0.0.1",
        "-n",
        str(rank_count),
    ]
    return float(subprocess.check_output([*launcher, sys.executable, "-c", MPI_SCRIPT, argument]))


def run():
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as directory:
        file_template = "".join(f"{0.005 * i + 0.0125:.4f} %.8e %.8e %.8e\n" for i in range(78))
        for count in (10**4, 10**5):
            Path(directory, str(count)).mkdir()
            for index in range(count):
                Path(directory, str(count), f"{index}.txt").write_text(
                    file_template % tuple(rng.normal(size=234).tolist())
                )
            benchmark_in_subprocess(f"{count:,} files of 78 x 4", f"{directory}/{count}")
        for job in ("with a checkpoint", "resuming with nothing new"):
            benchmark_in_subprocess(
                f"the same, {job}", f"{directory}/100000", checkpoint=f"{directory}/state.npz"
            )
        for count in (10**6, 10**7):
            benchmark_in_subprocess(f"{count:,} mocks x 100 bins, from an iterable", [count, 100])
        for count in (2000, 20_000):
            benchmark_in_subprocess(
                f"{count:,} mocks x 10,000 bins, the same", [count, 10_000], "a matrix is 800 MB"
            )
        np.save(f"{directory}/stack.npy", rng.standard_normal((400_000, 500), np.float32))
        for job, source in [("100,000 files", "100000"), ("a stack of 400,000 x 500", "stack.npy")]:
            one_rank_time, two_rank_time = np.min(
                [[time_on_mpi_ranks(n, f"{directory}/{source}") for n in (1, 2)] for _ in range(2)],
                axis=0,
            )
            print_row(
                f"{job}, 2 ranks of one thread",
                format_duration(two_rank_time),
                "",
                f"{one_rank_time / two_rank_time:.2f}x one rank",
            )
        for n_bins in (234, 2000):
            print_row(
                f"`reduce` of {n_bins:,} bins, 2 ranks",
                format_duration(time_on_mpi_ranks(2, str(n_bins))),
                "",
                "",
            )
