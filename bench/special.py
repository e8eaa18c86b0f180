"""Bessel functions, against SciPy."""

from functools import partial

import numpy as np
from harness import compare_times
from scipy import special

from lsscov.dropins import bessel

rng = np.random.default_rng(0)


def benchmark_call(job, name, arguments, goal, call_count=1, tolerance=2e-14, **options):
    functions = [partial(getattr(m, name), *arguments, **options) for m in (special, bessel)]
    expected = np.copy(functions[0]())
    difference = np.max(np.abs(functions[1]() - expected))
    assert difference <= tolerance, (job, difference)

    def repeat_calls(function):
        for _ in range(call_count):
            function()

    loops = (partial(repeat_calls, function) for function in functions)
    compare_times(f"`{name}`, {job}", *loops, goal, f"differ by {difference:.0e}")


def run():
    for x_max in (5, 1000):
        x = rng.uniform(0, x_max, 10**6)
        job = f"1e6 values in [0, {x_max}]"
        benchmark_call(job, "j0", [x], "6x")
        benchmark_call(f"{job}, with `out=`", "j1", [x], "6x", out=np.empty_like(x))
    # From order 50, the difference is SciPy's error.
    for order, x_max in [(2, 100), (4, 1000), (10, 5), (10, 30), (50, 100), (1000, 3000)]:
        arguments = [order, rng.uniform(0, x_max, 200_000 if order < 1000 else 20_000)]
        job = f"order {order}, {len(arguments[1]):,} values in [0, {x_max}]"
        benchmark_call(job, "jv", arguments, "30x", tolerance=2e-14 if order < 50 else 1e-12)
        benchmark_call(job, "spherical_jn", arguments, "6x")
    x = rng.uniform(0, 100, 200_000)
    benchmark_call("derivative of order 2", "spherical_jn", [2, x], "6x", derivative=True)
    table = [np.arange(50)[:, None], x[:4000]]
    benchmark_call("50 orders x 4,000 values", "jv", table, "30x", tolerance=1e-13)
    benchmark_call("50 orders x 4,000 values", "spherical_jn", table, "6x")
    for job, name, arguments in [
        ("x = 1", "j0", [1.0]),
        ("x = 30", "j1", [30.0]),
        ("5 values", "j0", [np.arange(5.0)]),
        ("order 2, x = 1", "jv", [2, 1.0]),
        ("order 100, x = 90", "jv", [100, 90.0]),
        ("order 2.5, x = 3", "jv", [2.5, 3.0]),
        ("order 2, complex", "jv", [2, 3j]),
        ("order 2, x = 3", "spherical_jn", [2, 3.0]),
        ("order 2, complex", "spherical_jn", [2, 3j]),
    ]:
        benchmark_call(f"1,000 calls, {job}", name, arguments, "0.95x", 1000)
