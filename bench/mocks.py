"""The covariance of mock files and the streaming covariance, against NumPy."""

import glob
import tempfile
from pathlib import Path

import numpy as np
from harness import compare_times, unpack_patchy

import lsscov

rng = np.random.default_rng(0)


def benchmark_patchy(directory):
    pattern = unpack_patchy(directory)

    def run_numpy_script():
        mocks = [np.loadtxt(name)[:, 1:].T.ravel() for name in sorted(glob.glob(pattern))]
        return np.cov(mocks, rowvar=False)

    np.testing.assert_allclose(lsscov.estimate(pattern).covariance, run_numpy_script(), rtol=1e-8)
    compare_times(
        "2048 Patchy files to a covariance",
        run_numpy_script,
        lambda: lsscov.estimate(pattern),
        "10x",
    )


def benchmark_single_updates(shape):
    values = rng.normal(size=shape)

    def collect_mocks():
        mocks = []
        for mock in values:
            mocks.append(mock.copy())
        return np.cov(mocks, rowvar=False)

    def accumulate_mocks():
        accumulator = lsscov.Accumulator()
        for mock in values:
            accumulator.update(mock)
        return accumulator.estimate()

    np.testing.assert_allclose(accumulate_mocks().covariance, collect_mocks(), atol=1e-13)
    compare_times(
        f"`update` with one mock, {shape[0]:,} x {shape[1]:,}", collect_mocks, accumulate_mocks
    )


def run():
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        benchmark_patchy(directory)
    benchmark_single_updates((20_000, 500))
