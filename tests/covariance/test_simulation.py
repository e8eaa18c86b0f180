import numpy as np
import pytest
from simulated import simulate_direct_run

import lsscov


def get_values_and_errors(result):
    names = ["independent", "likelihood", "same_mocks"]
    return (
        np.array([getattr(result, name + suffix) for name in names]) for suffix in ("", "_error")
    )


@pytest.mark.parametrize("counts", [(30, 12, 1), (50, 40, 10), (12, 3, 3), (9, 1, 1)])
def test_variances_match_direct_simulation_and_exact_factors(rng, counts):
    n_mocks, n_bins, n_params = counts
    values, errors = get_values_and_errors(lsscov.monte_carlo(*counts, runs=40_000, rng=1))
    design = np.linalg.qr(rng.standard_normal((n_bins, n_params)))[0]
    runs = np.array([simulate_direct_run(rng, n_mocks, design) for _ in range(4000)]) / n_params
    assert (
        np.abs(values - runs.mean(axis=0)) < 4 * np.hypot(errors, runs.std(axis=0) / 4000**0.5)
    ).all()
    factors = lsscov.corrections(*counts)
    assert (
        np.abs(values - [factors.V, factors.L, factors.L * factors.hartlap]) < 4 * errors + 1e-12
    ).all()


def test_standard_errors_match_the_scatter_between_seeds():
    runs = [
        list(get_values_and_errors(lsscov.monte_carlo(40, 10, 2, runs=500, rng=s)))
        for s in range(200)
    ]
    values, errors = np.transpose(runs, (1, 0, 2))
    np.testing.assert_allclose(values.std(axis=0), errors.mean(axis=0), rtol=0.2)


def test_seeded_result_is_independent_of_thread_count():
    first, *others = (lsscov.monte_carlo(90, 70, 2, runs=9000, rng=5, threads=n) for n in (1, 2, 3))
    assert others == [first, first]
    assert first != lsscov.monte_carlo(90, 70, 2, runs=9000, rng=6)


@pytest.mark.parametrize("counts", [(200, 70, 11), (200, 80, 60)])
def test_vectorised_and_blas_kernels_match_exact_factors(counts):
    values, errors = get_values_and_errors(lsscov.monte_carlo(*counts, runs=1001, rng=2))
    factors = lsscov.corrections(*counts)
    assert (np.abs(values - [factors.V, factors.L, factors.L * factors.hartlap]) < 4 * errors).all()
