"""`regularize_covariance` and `calibrate_errors`, against the same method in dense NumPy."""

import sys

import numpy as np
from dense_regularization import DenseRegularization
from estimators import compute_nercome
from harness import (
    compare_times,
    format_duration,
    measure_seconds,
    print_row,
    run_python,
    time_call,
)
from sklearn.covariance import LedoitWolf

import lsscov

MEMORY_SCRIPT = """
import sys
sys.path[:0] = sys.argv[3:]
import regularization
def read_memory_kb(key):
    return next(int(line.split()[1]) for line in open("/proc/self/status") if key in line)
function = getattr(regularization, sys.argv[1])
function(*regularization.make_problem(20, 3, 10))
problem = regularization.make_problem(*map(int, sys.argv[2].split(",")))
initial_kb = read_memory_kb("VmRSS")
function(*problem)
print((read_memory_kb("VmHWM") - initial_kb) * 1024e-6)
"""


def make_problem(n_mocks, n_blocks, n_positions):
    """Return mocks with neighbour, cross-block and long-range correlations; x; and derivatives."""
    rng, x = np.random.default_rng(0), np.arange(n_positions) + 0.5
    white = rng.standard_normal((n_mocks, n_blocks, n_positions + 1))
    noise = white[..., 1:] + 0.4 * white[..., :-1]
    noise[:, 1:] += 0.6 * noise[:, :1]
    noise += 0.2 * rng.standard_normal((n_mocks, 1, 1))
    derivatives = rng.standard_normal((10, n_blocks, n_positions)) / x
    return (noise / x).reshape(n_mocks, -1), x, derivatives.reshape(10, -1)


def run_numpy(values, x, derivatives):
    return DenseRegularization(values, x).calibrate(derivatives)[1]


def run_lsscov(values, x, derivatives):
    covariance = lsscov.regularize_covariance(values, x=x)
    return covariance.calibrate_errors(derivatives).parameter_covariance


def measure_memory(function, shape):
    arguments = function.__name__, ",".join(map(str, shape)), *sys.path
    return f"{float(run_python('-c', MEMORY_SCRIPT, *arguments)):.0f} MB"


def run():
    for shape, goal in [((50, 3, 38), "5x"), ((100, 4, 250), "20x, 150 MB"), ((400, 3, 38), "")]:
        problem = make_problem(*shape)
        expected, baseline_time = time_call(lambda p=problem: run_numpy(*p))
        np.testing.assert_allclose(run_lsscov(*problem).diagonal(), expected.diagonal(), rtol=1e-4)
        notes = " against ".join(measure_memory(f, shape) for f in (run_lsscov, run_numpy))
        baseline = baseline_time if baseline_time > 2 else lambda p=problem: run_numpy(*p)
        job = f"{shape[0]} mocks x {shape[1] * shape[2]:,} bins"
        compare_times(job, baseline, lambda p=problem: run_lsscov(*p), goal, notes)
    problem = make_problem(100, 4, 1250)
    elapsed, memory = (
        time_call(lambda: run_lsscov(*problem))[1],
        measure_memory(run_lsscov, (100, 4, 1250)),
    )
    print_row("100 mocks x 5,000 bins", "", format_duration(elapsed), "", "runs", memory)
    problem = make_problem(50, 3, 38)
    for name, function in [("Ledoit-Wolf", LedoitWolf().fit), ("NERCOME", compute_nercome)]:
        elapsed = measure_seconds(lambda f=function: f(problem[0]))
        print_row(
            f"for scale, {name}, 50 x 114", format_duration(elapsed), "", "", "", "less accurate"
        )
