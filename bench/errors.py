"""The Monte Carlo, the likelihood and the outlier test, against NumPy."""

import math

import numpy as np
from harness import compare_times, measure_seconds

import lsscov

rng = np.random.default_rng(0)


def simulate_with_numpy(n_mocks, design, run_count):
    """Return the variances of `monte_carlo` for each run, from Bartlett's Wishart factors."""
    n_bins, n_params = design.shape
    generator = np.random.Generator(np.random.SFC64(rng.integers(2**63)))
    diagonal = np.sqrt(generator.chisquare(n_mocks - 1.0 - np.arange(n_bins), (run_count, n_bins)))
    # Row i of every factor. Substitution in all runs at once is faster than a solver for each.
    rows = [generator.standard_normal((run_count, 1, i)) for i in range(n_bins)]
    whitened = np.empty((run_count, n_bins, n_params))
    for i, row in enumerate(rows):
        whitened[:, i] = (design[i] - (row @ whitened[:, :i])[:, 0]) / diagonal[:, i, None]
    covariance = np.linalg.inv(whitened.mT @ whitened)
    weights = whitened @ covariance
    if n_params == 1:  # back substitution by rows is faster for one parameter, else by columns
        for i in reversed(range(n_bins)):
            weights[:, i] /= diagonal[:, i, None]
            weights[:, :i] -= rows[i].mT * weights[:, None, i]
    else:
        lower = np.empty((run_count, n_bins, n_bins))
        for i, row in enumerate(rows):
            lower[:, i, :i] = row[:, 0]
        for i in reversed(range(n_bins)):
            weights[:, i] -= (lower[:, None, i + 1 :, i] @ weights[:, i + 1 :])[:, 0]
            weights[:, i] /= diagonal[:, i, None]
    variances = np.einsum("rip,rip->r", weights, weights), np.einsum("rpp->r", covariance)
    return np.transpose(variances) / [n_params, n_params * (n_mocks - 1)]


def benchmark_monte_carlo(n_mocks, n_bins, n_params, runs=10_000):
    design = np.linalg.qr(rng.standard_normal((n_bins, n_params)))[0]

    def run_numpy():
        return np.concatenate(
            [simulate_with_numpy(n_mocks, design, 250) for _ in range(runs // 250)]
        )

    def run_lsscov():
        return lsscov.monte_carlo(n_mocks, n_bins, n_params, runs=runs, rng=1)

    variances, result = run_numpy(), run_lsscov()
    errors = np.hypot(
        variances.std(axis=0) / math.sqrt(runs), [result.independent_error, result.same_mocks_error]
    )
    deviation = np.max(
        np.abs(variances.mean(axis=0) - [result.independent, result.same_mocks]) / errors
    )
    assert deviation < 4, deviation
    job = f"`monte_carlo`, {runs:,} runs of {n_mocks} x {n_bins}, {n_params} parameter(s)"
    compare_times(job, run_numpy, run_lsscov, "3x", f"differ by {deviation:.1f} standard errors")


def benchmark_likelihood(n_bins, n_models, goals=("", "")):
    estimate = lsscov.estimate(rng.standard_normal((10 * n_bins, n_bins)))
    data, models = rng.standard_normal(n_bins), rng.standard_normal((n_models, n_bins))
    log_like, P, model = estimate.likelihood(data, 5), np.linalg.inv(estimate.covariance), models[0]
    scale, dof = -log_like.m / 2, estimate.n_mocks - 1

    def evaluate_single(model):
        r = model - data
        return scale * math.log1p(r @ P @ r / dof)

    def evaluate_stack():
        r = models - data
        return scale * np.log1p(np.einsum("ij,ij->i", r @ P, r) / dof)

    np.testing.assert_allclose(log_like(models), evaluate_stack(), rtol=1e-12)
    times = (
        measure_seconds(lambda f=f: [f(model) for _ in range(1000)]) / 1000
        for f in (evaluate_single, log_like)
    )
    compare_times(f"one likelihood call, {n_bins} bins", *times, goals[0])
    compare_times(
        f"a stack of {n_models:,} models, {n_bins} bins",
        evaluate_stack,
        lambda: log_like(models),
        goals[1],
    )


def benchmark_leave_one_out(n, n_bins, goal=""):
    values = rng.standard_normal((n, n_bins))

    def compute_closed_form():
        r = values - values.mean(axis=0)
        h = np.einsum("ij,ij->i", r @ np.linalg.inv(r.T @ r), r) * n / (n - 1)
        return n * (n - 2) / (n - 1) * h / (1 - h)

    def run_lsscov():
        return lsscov.MockSet(values).leave_one_out_chi2()

    np.testing.assert_allclose(run_lsscov(), compute_closed_form(), rtol=1e-10)
    compare_times(f"leave-one-out chi2, {n:,} x {n_bins}", compute_closed_form, run_lsscov, goal)


def run():
    for n_params in (1, 5, 11):
        benchmark_monte_carlo(600, 70, n_params)
    benchmark_likelihood(100, 100_000, ("1x", "2x"))
    benchmark_likelihood(613, 10_000)
    benchmark_leave_one_out(2048, 234, "2x")
    benchmark_leave_one_out(20_001, 57)
