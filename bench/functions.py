"""The other public functions, against NumPy if it has a counterpart, and at ten times the size."""

import re
import tempfile
import tracemalloc
from functools import partial
from pathlib import Path

import dense
import numpy as np
from harness import format_duration, measure_seconds, print_row
from scipy import stats

import lsscov
from lsscov.inference import apm
from lsscov.mocks import synthetic

COLUMNS = ["job", "size n", "NumPy", "lsscov", "ratio", "time at 10 n", "memory at n, 10 n"]
SPECTRUM, TERMS = synthetic.build_linear_power(), {"r_a": 0.3, "r_b": 1.0, "q": 1.0}
rng = np.random.default_rng(0)


def measure_peak_memory(function):
    tracemalloc.start()
    function()
    size = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return f"{size / 1e6:.2g}" if size < 1e7 else f"{size / 1e6:.0f}"


def benchmark_scaling(job, unit, n, build_calls):
    """`build_calls(n)` returns lsscov's call, and NumPy's or None. Their results must agree."""
    (run_lsscov, run_numpy), (run_larger, _) = build_calls(n), build_calls(10 * n)
    lsscov_time, cells = measure_seconds(run_lsscov, 0.3), ["", ""]
    if run_numpy is not None:
        expected = run_numpy()
        np.testing.assert_allclose(
            run_lsscov(), expected, rtol=2e-4, atol=1e-5 * np.abs(expected).max()
        )
        elapsed = measure_seconds(run_numpy, 0.3)
        cells = [format_duration(elapsed), f"{elapsed / lsscov_time:.1f}x"]
    time_ratio = f"{measure_seconds(run_larger, 0.3) / lsscov_time:.1f}x"
    print_row(
        job,
        f"{n:,} {unit}",
        cells[0],
        format_duration(lsscov_time),
        cells[1],
        time_ratio,
        f"{measure_peak_memory(run_lsscov)}, {measure_peak_memory(run_larger)} MB",
    )


def make_annuli(n):
    """Return `n` irregular annuli, different from those that the code was tuned on."""
    edges = np.geomspace(0.13, 7.7, n + 1)
    return lsscov.ThetaBins(edges * (1 + np.sin(np.arange(n + 1)) / n), "deg")


def benchmark_mock_functions(directory):
    def make_mocks(n, n_bins=83):
        return lsscov.MockSet(rng.normal(size=(n, n_bins)), x=np.arange(n_bins) + 0.5)

    def make_estimate(n_bins):
        return make_mocks(3 * n_bins, n_bins).estimate()

    def build_estimate(n):
        values = rng.normal(size=(n, 83)).astype(np.float32)
        return lambda: lsscov.estimate(values).covariance, lambda: np.cov(values.T)

    def build_precision(n):
        instance = make_estimate(n)
        compute_precision = lambda: lsscov.Estimate(instance.covariance, 3 * n).precision()  # noqa: E731
        return compute_precision, lambda: np.linalg.inv(instance.covariance) * instance.hartlap

    def build_rebin(n):
        instance = make_mocks(n, 84)
        return lambda: instance.rebin(3, weight="uniform").values, lambda: instance.values.reshape(
            n, -1, 3
        ).mean(axis=2)

    def build_checks(n):
        instance = make_mocks(n)
        return lambda: lsscov.check_mocks(instance).skewness, lambda: (
            stats.normaltest(instance.values),
            stats.kurtosis(instance.values),
            np.linalg.inv(np.cov(instance.values.T)) @ instance.values.T,
            stats.skew(instance.values),
        )[-1]

    def build_merge(n):
        values = rng.normal(size=(100 * n, 83))
        parts = [lsscov.estimate(values, part=(i, n)) for i in range(n)]
        return lambda: lsscov.merge_estimates(parts), None

    def build_overlap(n):
        first, second = make_estimate(n), make_estimate(n)
        return lambda: lsscov.combine_overlapping(
            first, second, r=lsscov.overlap_from_areas(6, 2, 2)
        ), None

    def build_save_load(n):
        instance, path = make_estimate(n), directory / f"{n}.npz"
        return lambda: (instance.save(path), lsscov.load(path)), None

    def build_text_round_trip(n):
        instance, path = make_estimate(n), directory / f"{n}.txt"

        def run_lsscov():
            lsscov.write_covariance(path, instance, overwrite=True)
            return lsscov.read_covariance(path).covariance

        return run_lsscov, lambda: (
            np.savetxt(directory / "np.txt", instance.covariance),
            np.loadtxt(directory / "np.txt"),
        )[1]

    def build_table_reads(n):
        np.savetxt(
            path := directory / f"table{n}", np.column_stack([np.arange(n) + 0.5, rng.random(n)])
        )
        return lambda: [lsscov.read_data(path).values, lsscov.read_nz(path)[1]], lambda: [
            np.loadtxt(path)[:, 1] for _ in range(2)
        ]

    def build_factors(n):
        return lambda: (
            lsscov.corrections(n, 70, 5).m1,
            lsscov.mocks_needed(n, 5, 2),
            lsscov.bins_allowed(n, 5, 2),
        ), None

    def build_scan(n):
        instance, model = (
            synthetic.simulate_correlation_functions(n),
            lsscov.XiBAO(*SPECTRUM, sigma_nl=5),
        )
        return lambda: lsscov.scan_binning(model, instance), None

    benchmark_scaling("`estimate`, float32", "mocks", 30_011, build_estimate)
    benchmark_scaling("`Estimate.precision`", "bins", 211, build_precision)
    benchmark_scaling("`MockSet.rebin`", "mocks", 3001, build_rebin)
    benchmark_scaling("`check_mocks`; NumPy does less", "mocks", 2003, build_checks)
    benchmark_scaling("`merge_estimates`", "parts", 30, build_merge)
    benchmark_scaling("`combine_overlapping`, `overlap_from_areas`", "bins", 211, build_overlap)
    benchmark_scaling("`save` and `load`", "bins", 211, build_save_load)
    benchmark_scaling(
        "`write_covariance` and `read_covariance`, text", "bins", 101, build_text_round_trip
    )
    benchmark_scaling("`read_data` and `read_nz`", "rows", 997, build_table_reads)
    benchmark_scaling("`corrections`, `mocks_needed`, `bins_allowed`", "mocks", 600, build_factors)
    benchmark_scaling("`scan_binning`", "mocks", 499, build_scan)


def benchmark_angular_functions():
    limber = apm.build_limber()

    def compute_power(k):
        return lsscov.cdm_power(k, 0.21, 0.83)

    def build_inversion(n):
        bins, edges = make_annuli(n), apm.build_k_edges()
        G, C = limber.matrix(bins, edges), lsscov.w_covariance(bins, apm.compute_p2, apm.SURVEY)
        norm = apm.compute_p_norm((edges[1:] + edges[:-1]) / 2)

        def run_numpy():
            whitened = np.linalg.solve(np.linalg.cholesky(C), np.column_stack([G * norm, G @ norm]))
            U, W, V = np.linalg.svd(whitened[:, :-1], full_matrices=False)
            return norm * ((whitened[:, -1] @ U / W)[:6] @ V[:6])

        return lambda: lsscov.invert(G @ norm, C, G, edges, p_norm=norm, n_modes=6).power, run_numpy

    def build_deprojection(n):
        w = limber.w(compute_power, bins := make_annuli(n))
        return lambda: lsscov.deproject(w, bins, limber, apm.SURVEY), None

    def build_trispectrum(n):
        K = np.geomspace(3, 900, n)

        def compute_p2(K):
            return 2e-4 * (1 + (K / 20) ** 2) ** -0.675

        return lambda: lsscov.t4bar(compute_p2, K, 77.0, r_a=1, r_b=2), lambda: dense.compute_t4bar(
            compute_p2, K, np.array(77.0), 1, 2
        )

    def build_cdm(n):
        k = np.geomspace(0.01, 1, n)
        return lambda: compute_power(k), lambda: dense.compute_cdm_power(k, 0.21, 0.83)

    def bind_annuli(function, **options):
        return lambda n: (
            partial(function, make_annuli(n), apm.compute_p2, apm.SURVEY, **options),
            None,
        )

    def bind_size(function):
        return lambda n: (lambda: function(n), None)

    result = apm.invert_reconstructed_w()
    benchmark_scaling("`w_covariance`, irregular", "annuli", 23, bind_annuli(lsscov.w_covariance))
    benchmark_scaling(
        "the same, curved", "annuli", 23, bind_annuli(lsscov.w_covariance, curved=True)
    )
    benchmark_scaling(
        "`total_w_covariance`, hierarchical",
        "annuli",
        23,
        bind_annuli(lsscov.total_w_covariance, **TERMS),
    )
    benchmark_scaling(
        "`rank_one_covariance`",
        "annuli",
        23,
        bind_annuli(lsscov.rank_one_covariance, strength=0.01),
    )
    benchmark_scaling(
        "`Limber.w`", "annuli", 23, bind_size(lambda n: limber.w(compute_power, make_annuli(n)))
    )
    benchmark_scaling("`invert`", "annuli", 23, build_inversion)
    benchmark_scaling("`deproject`", "annuli", 23, build_deprojection)
    benchmark_scaling("`t4bar`", "points", 1009, build_trispectrum)
    benchmark_scaling(
        "`p2_covariance`",
        "bands",
        13,
        bind_size(
            lambda n: lsscov.p2_covariance(
                np.geomspace(9, 900, n + 1), apm.compute_p2, apm.SURVEY, r_a=0.1, r_b=0.1, q=1
            )
        ),
    )
    benchmark_scaling("`cdm_power`", "points", 1009, build_cdm)
    benchmark_scaling(
        "`best_precision`",
        "bands",
        23,
        bind_size(
            lambda n: lsscov.best_precision(limber, apm.SURVEY, compute_power, apm.build_k_edges(n))
        ),
    )
    benchmark_scaling(
        "`forecast_cdm`",
        "models",
        2500,
        bind_size(lambda n: lsscov.forecast_cdm(limber, apm.SURVEY, grid=round(n**0.5))),
    )
    benchmark_scaling(
        "`turnover_test`",
        "call",
        1,
        bind_size(lambda n: [lsscov.turnover_test(result) for _ in range(n)]),
    )


def run():
    with tempfile.TemporaryDirectory() as name:
        benchmark_mock_functions(Path(name))
    benchmark_angular_functions()
    sources = "".join(path.read_text() for path in Path(__file__).parent.glob("*.py"))
    patterns = {name: rf'{name}`|lsscov\.{name}|"{name}"' for name in lsscov.__all__}
    untimed = [
        n for n, pattern in patterns.items() if n.islower() and not re.search(pattern, sources)
    ]
    print(f"\nNot timed in any section: {', '.join(untimed) or 'none'}.")
