import multiprocessing
import pickle
from functools import partial

import emcee
import numpy as np
import pytest
from simulated import measure_coverage

import lsscov


@pytest.mark.kernels
@pytest.mark.parametrize("n_bins", [1, 15, 16, 17, 100])
def test_every_kind_matches_dense_numpy(rng, n_bins):
    mocks = rng.normal(size=(300, n_bins)) @ (
        np.eye(n_bins) + rng.uniform(size=(n_bins, n_bins)) / 9
    )
    estimate, data, models = (
        lsscov.estimate(mocks),
        rng.normal(size=n_bins),
        rng.normal(size=(2003, n_bins)),
    )
    chi2 = (
        (models - data) * np.linalg.solve(np.atleast_2d(np.cov(mocks.T)), (models - data).T).T
    ).sum(axis=1)
    b = (n_bins - 1) * (298 - n_bins) / (299 - n_bins) / (296 - n_bins)
    exponents = {
        "exact": 301 - n_bins,
        "percival2022": 3 + (299 + b) / (1 + b),
        "sellentin-heavens": 300,
    }
    expected = {kind: -m / 2 * np.log(1 + chi2 / 299) for kind, m in exponents.items()}
    for kind, values in (expected | {"gaussian": -(298 - n_bins) / 299 * chi2 / 2}).items():
        likelihood = pickle.loads(pickle.dumps(estimate.likelihood(data, n_params=1, kind=kind)))
        for stack in (models, np.asfortranarray(models)):
            np.testing.assert_allclose(likelihood(stack), values, rtol=1e-10, atol=1e-12)
            assert likelihood(stack[7]) == likelihood(stack[7].tolist()) == pytest.approx(values[7])
        assert likelihood(models[3].astype(">f8")) == pytest.approx(values[3])


def test_list_and_array_give_identical_results(rng):
    likelihood = lsscov.estimate(rng.normal(size=(300, 16))).likelihood(np.zeros(16), n_params=1)
    models = rng.normal(size=(1000, 16))
    assert [likelihood(row) for row in models] == [likelihood(row) for row in models.tolist()]


def test_exponent_matches_the_published_value():
    estimate = lsscov.Estimate(np.eye(100), n_mocks=1000)
    assert round(estimate.likelihood(np.zeros(100), 10, kind="percival2022").m, 4) == 919.9968


@pytest.mark.parametrize("counts", [(16, 10, 1), (18, 12, 10), (100, 10, 3)])
def test_default_kind_has_nominal_coverage(rng, counts):
    ((coverage_68, coverage_95),) = measure_coverage(rng, *counts, runs=3000)
    assert coverage_68 == pytest.approx(0.6827, abs=3 * np.sqrt(0.6827 * 0.3173 / 3000))
    assert coverage_95 == pytest.approx(0.95, abs=3 * np.sqrt(0.95 * 0.05 / 3000))


def test_other_kinds_miscover_with_few_mocks(rng):
    rates = measure_coverage(rng, 50, 40, 10, 2000, ("exact", "percival2022", "sellentin-heavens"))
    assert [rate[0] for rate in rates] == pytest.approx([0.682, 0.797, 0.506], abs=0.035)


def compute_log_probability(likelihood, parameters):
    return likelihood(np.full(5, parameters[0]))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_emcee_with_a_pool(rng):
    likelihood = lsscov.Estimate(np.eye(5), n_mocks=1000).likelihood(np.full(5, 3.0), n_params=1)
    with multiprocessing.get_context("fork").Pool(2) as pool:
        sampler = emcee.EnsembleSampler(
            16, 1, partial(compute_log_probability, likelihood), pool=pool
        )
        start = emcee.State(
            rng.normal(3, 0.4, (16, 1)), random_state=np.random.RandomState(1).get_state()
        )
        sampler.run_mcmc(start, 500)
    assert (sampler.get_chain().mean(), sampler.get_chain().std()) == pytest.approx(
        (3, 5**-0.5), abs=0.08
    )


def test_an_effective_covariance_is_marked_and_cannot_be_corrected_again():
    estimate = lsscov.Estimate(2 * np.eye(10), n_mocks=30)
    effective, factors = estimate.effective_covariance(2), estimate.corrections(2)
    assert effective.factors == {"hartlap": 18 / 29, "m1_exact": factors.m1_exact}
    np.testing.assert_allclose(np.linalg.inv(effective), estimate.precision() / factors.m1_exact)
    with pytest.raises(ValueError, match="already includes"):
        lsscov.Estimate(effective, n_mocks=30)
    with pytest.raises(ValueError, match="already includes"):
        factors.correct_covariance(effective, "likelihood", hartlap_applied=True)


def test_invalid_input_raises():
    estimate = lsscov.Estimate(np.eye(3), n_mocks=30)
    likelihood = estimate.likelihood([0, 0, 0], 1)
    for action, message in [
        (lambda: estimate.likelihood([0, 0, 0]), "Give n_params"),
        (lambda: estimate.likelihood([0, 0], 1), "data has shape"),
        (lambda: estimate.likelihood([0, 0, 0], 1, kind="t"), "kind is 't'"),
        (lambda: likelihood(np.zeros(4)), r"shape \(4,\)"),
        (lambda: likelihood(np.zeros((3, 5))), "one a row"),
        (lambda: likelihood.compute_p_value([0, np.nan, 0]), r"best_fit_model\[1\] is nan"),
        (lambda: likelihood.discount_parameters(1.5), "count is 1.5"),
        (lambda: likelihood.discount_parameters(-1), "count must be"),
    ]:
        with pytest.raises(ValueError, match=message):
            action()
    assert likelihood(np.full(3, 1e200)) == -np.inf


def test_discounted_parameters_give_the_likelihood_of_fewer(rng):
    estimate, models = lsscov.Estimate(np.eye(10), n_mocks=30), rng.normal(size=(5, 10))
    likelihood = estimate.likelihood(np.zeros(10), 4)
    discounted = pickle.loads(pickle.dumps(likelihood.discount_parameters(3)))
    np.testing.assert_array_equal(discounted(models), estimate.likelihood(np.zeros(10), 1)(models))
    assert likelihood.m == 30 - 10 + 2 * 4 - 1
    published = estimate.likelihood(np.zeros(10), 4, kind="sellentin-heavens")
    assert published.discount_parameters(3).m == 30


def test_discounting_restores_coverage_under_tight_priors(rng):
    """Priors fix 7 of 8 parameters."""
    grid, probabilities = np.linspace(-8, 8, 800), []
    for _ in range(1500):
        estimate = lsscov.Estimate(np.cov(rng.normal(size=(8, 30))), n_mocks=30)
        likelihood = estimate.likelihood(rng.normal(size=8), 8)
        for one in (likelihood, likelihood.discount_parameters(7)):
            posterior = np.exp(one(np.outer(grid, np.eye(8)[0])))
            probabilities.append(posterior[:400].sum() / posterior.sum())
    rates = (np.abs(np.reshape(probabilities, (-1, 2)) - 0.5) < 0.6827 / 2).mean(axis=0)
    assert rates == pytest.approx([0.565, 0.6827], abs=3 * np.sqrt(0.25 / 1500))
