"""`cov` and `corrcoef`, against NumPy and JAX. Shapes are mocks x bins."""

import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np
from harness import compare_times, measure_seconds, run_python

import lsscov

rng = np.random.default_rng(0)

# Resident memory, which includes the kernels' allocations outside Python.
MEMORY_SCRIPT = """
import sys
import numpy as np, lsscov
def read_memory_kb(key):
    return next(int(line.split()[1]) for line in open("/proc/self/status") if key in line)
cov = (lsscov if sys.argv[1] == "lsscov" else np).cov
values = np.load(sys.argv[2], mmap_mode="r")
values.sum(), cov(values[:999, :99], rowvar=False)
initial_kb = read_memory_kb("VmRSS")
cov(values, rowvar=False)
print((read_memory_kb("VmHWM") - initial_kb) * 1024e-6)
"""


def measure_dgemm_rate():
    """Return the flops per second of a large matrix product."""
    matrix = rng.normal(size=(2000, 2000))
    return 2 * len(matrix) ** 3 / measure_seconds(lambda: matrix @ matrix)


def measure_memory(values):
    with tempfile.TemporaryDirectory() as directory:
        np.save(path := Path(directory, "stack.npy"), values)
        baseline, candidate = (
            float(run_python("-c", MEMORY_SCRIPT, m, path)) for m in ("", "lsscov")
        )
    return f"allocates {candidate:.1f} MB against {baseline:.0f}"


def benchmark_cov(shape, goal="", dtype=float):
    values = rng.normal(size=shape).astype(dtype)
    job = f"`cov`, {shape[0]:,} x {shape[1]:,}{'' if dtype is float else ', float32'}"
    for array, rowvar in [(values, False), (values.T.copy(), True)]:
        baseline, candidate = (partial(module.cov, array, None, rowvar) for module in (np, lsscov))
        np.testing.assert_allclose(candidate(), baseline(), atol=1e-13)
        notes = []
        if shape[1] >= 50:
            rate = values.size * (shape[1] + 1) / measure_seconds(candidate)
            notes.append(f"{rate / measure_dgemm_rate():.0%} of the `dgemm` rate")
        if shape in [(900_000, 23), (25_000, 1000)] and not rowvar:
            notes.append(measure_memory(values))
        compare_times(
            f"{job}, transposed" if rowvar else job, baseline, candidate, goal, "; ".join(notes)
        )


def benchmark_layouts():
    values, weights = rng.normal(size=(90_001, 134)), rng.uniform(size=90_001)
    for job, name, array, options in [
        ("Fortran order", "cov", np.asfortranarray(values[:, :67]), {}),
        ("every other column", "cov", values[:, ::2], {}),
        ("with `aweights`", "cov", values[:, :67], {"aweights": weights}),
        ("integers", "cov", (1000 * values[:, :67]).astype(np.int32), {}),
        ("a slice", "corrcoef", values[:, :67], {}),
    ]:
        baseline, candidate = (
            partial(getattr(m, name), array, rowvar=False, **options) for m in (np, lsscov)
        )
        np.testing.assert_allclose(candidate(), baseline(), rtol=1e-9, atol=1e-13)
        compare_times(f"`{name}`, 90,001 x 67, {job}", baseline, candidate)


def benchmark_small_calls():
    values = rng.normal(size=(3, 10))
    for job, name, array, options in [
        ("10 x 3", "cov", values, {}),
        ("10 x 3", "corrcoef", values, {}),
        ("a list of 3 values", "cov", [1.0, 2.0, 4.0], {}),
        ("10 x 3 with `aweights`", "cov", values, {"aweights": rng.uniform(size=10)}),
        ("10 x 3 with NaN", "cov", np.where(values == values.max(), np.nan, values), {}),
        ("10 x 3 with infinity", "cov", np.where(values == values.max(), np.inf, values), {}),
        ("10 x 3, complex", "cov", values * 1j, {}),
        ("10 x 3, complex", "corrcoef", values * 1j, {}),
    ]:
        functions = [partial(getattr(module, name), array, **options) for module in (np, lsscov)]
        with warnings.catch_warnings(action="ignore"):
            np.testing.assert_allclose(functions[1](), functions[0](), rtol=1e-12)
            loops = (lambda f=function: [f() for _ in range(100)] for function in functions)
            compare_times(f"100 calls of `{name}`, {job}", *loops, "0.95x")


def benchmark_jax(shapes):
    import jax

    jax.config.update("jax_enable_x64", True)
    jax_cov = jax.jit(partial(jax.numpy.cov, rowvar=False))
    for shape in shapes:
        values = rng.normal(size=shape)
        device_values = jax.device_put(values)
        np.testing.assert_allclose(
            lsscov.cov(values, rowvar=False), jax_cov(device_values), atol=1e-13
        )
        compare_times(
            f"`cov`, {shape[0]:,} x {shape[1]:,}, against JAX",
            lambda v=device_values: jax_cov(v).block_until_ready(),
            partial(lsscov.cov, values, rowvar=False),
            "2x", "compilation and transfer excluded",
        )  # fmt: skip


def run():
    goals = {
        (900_000, 23): "5x",
        (170_000, 90): "3x",
        (14_000, 310): "1.8x",
        (1000, 200): "2x",
        (300, 3000): "1.5x",
    }
    for shape, goal in goals.items():
        benchmark_cov(shape, goal)
    benchmark_cov((300_000, 50))
    benchmark_cov((170_001, 113), "3x", np.float32)
    benchmark_cov((25_000, 1000), "1.05x")
    benchmark_layouts()
    benchmark_small_calls()
    benchmark_jax(goals)
