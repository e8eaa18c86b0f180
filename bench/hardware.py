"""Each kernel's rate, against the machine's measured memory, FLOP or file system limit."""

import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from harness import measure_seconds, print_row, unpack_patchy

import lsscov
from lsscov._utils.threads import get_thread_count
from lsscov.inference import apm
from lsscov.mocks import synthetic

COLUMNS = ["kernel", "limit", "its rate", "lsscov's rate", "share"]
rng = np.random.default_rng(0)


def run():
    square_matrix, tall_matrix = rng.normal(size=(3000, 3000)), rng.normal(size=(4_000_000, 20))
    chunks = np.array_split(tall_matrix.ravel(), get_thread_count(None))

    def read_memory():
        with ThreadPoolExecutor(len(chunks)) as pool:
            list(pool.map(np.max, chunks))

    limits = {
        "memory": (tall_matrix.nbytes, read_memory, "GB/s"),
        "flops": (2 * len(square_matrix) ** 3, lambda: square_matrix @ square_matrix, "Gflop/s"),
    }

    def report_rate(kernel, limit, amount, function):
        reference_amount, reference_function, unit = limits[limit]
        # The limit is timed alternately with each kernel, because the CPU's speed drifts.
        times = np.min(
            [
                [measure_seconds(reference_function, 0.25), measure_seconds(function, 0.25)]
                for _ in range(3)
            ],
            0,
        )
        peak_rate, rate = [reference_amount, amount] / times / 1e9
        print_row(
            kernel, limit, f"{peak_rate:.0f} {unit}", f"{rate:.0f}", f"{rate / peak_rate:.0%}"
        )

    report_rate(
        "`cov`, 20 bins",
        "memory",
        tall_matrix.nbytes,
        lambda: lsscov.cov(tall_matrix, rowvar=False),
    )
    for n in (100, 1000):
        values = tall_matrix.reshape(-1, n)[: 4 * 10**7 // n]
        report_rate(
            f"`cov`, {n} bins",
            "flops",
            values.size * (n + 1),
            lambda v=values: lsscov.cov(v, rowvar=False),
        )
    log_like, models = (
        lsscov.estimate(tall_matrix.reshape(-1, 400)[:999]).likelihood(np.zeros(400), 3),
        tall_matrix.reshape(-1, 400)[:30_000],
    )
    report_rate("chi2 of a stack, 400 bins", "flops", models.size * 401, lambda: log_like(models))
    x = np.linspace(20, 1000, 200_000)
    report_rate("`j1`, at 90 flops a value", "flops", 90 * x.size, lambda: lsscov.j1(x))
    K = np.linspace(0, 6000, 2000)
    table = np.exp(-((K[:, None] ** 2 + K**2) / 1e6))
    report_rate(
        "`t4bar_covariance`, its product",
        "flops",
        80 * table.size,
        lambda: lsscov.t4bar_covariance(apm.BINS, (K, table), apm.SURVEY),
    )
    mocks, model = (
        synthetic.simulate_correlation_functions(20_000),
        lsscov.XiBAO(*synthetic.build_linear_power(), sigma_nl=5),
    )
    flop_count = 20_000 * (75 * 76 + 2 * 72 * 75 + 161 * (2 * 72 + 30))
    report_rate(
        "`fit_mocks`, 20,000 mocks", "flops", flop_count, lambda: lsscov.fit_mocks(model, mocks)
    )

    with tempfile.TemporaryDirectory() as directory:
        paths = lsscov.read_mocks(pattern := unpack_patchy(directory)).names

        def read_files():
            for path in paths:
                os.read(descriptor := os.open(path, os.O_RDONLY), 1 << 16)
                os.close(descriptor)

        raw_read_time, lsscov_time = (
            measure_seconds(read_files),
            measure_seconds(lambda: lsscov.read_mocks(pattern, threads=1)),
        )
        rates = (f"{len(paths) / time / 1e3:.0f}" for time in (raw_read_time, lsscov_time))
        print_row(
            "text files, one thread",
            "file system",
            f"{next(rates)},000 files/s",
            f"{next(rates)},000",
            f"{raw_read_time / lsscov_time:.0%}",
        )
        np.savetxt(path := Path(directory, "long.txt"), tall_matrix[:100_000])
        with path.open("rb", buffering=0) as file:
            buffer = bytearray(path.stat().st_size)
            raw_read_time = measure_seconds(lambda: (file.seek(0), file.readinto(buffer)))
        lsscov_time = measure_seconds(lambda: lsscov.loadtxt(path))
        size = path.stat().st_size / 1e9
        print_row(
            "`loadtxt`, 50 MB",
            "file system",
            f"{size / raw_read_time:.1f} GB/s",
            f"{size / lsscov_time:.1f}",
            f"{raw_read_time / lsscov_time:.0%}",
        )
