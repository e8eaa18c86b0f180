"""The reported `value` and `interval` of a fit."""

import re

import numpy as np
import pytest
import simulated_fits as simulated
from pytest import approx

import lsscov
from lsscov.mocks import synthetic

X = np.arange(1.0, 9)
DESIGN = np.array([[1.0, -0.8], [0.0, 0.6]]).T @ np.eye(2, len(X))


class BoundedNuisanceModel:
    """Two parameters with unit errors when the other is fixed, and a correlation of 0.8."""

    parameters = (lsscov.Parameter("a", -20, 20), lsscov.Parameter("b", 0, 20, nuisance=True))

    def prepare(self, bins, reference):
        return lsscov.Templates(lambda a, b: np.column_stack([a, b]) @ DESIGN)


def fit_bounded_model(a, b, n_mocks=10**9):
    estimate = lsscov.Estimate(np.eye(len(X)), n_mocks, x=X)
    return lsscov.fit(BoundedNuisanceModel(), np.array([a, b]) @ DESIGN, estimate)


@pytest.mark.kernels
def test_profile_interval_matches_closed_form():
    interior = fit_bounded_model(2, 10, n_mocks=30)
    error = lsscov.corrections(30, len(X), 2).m2_exact ** 0.5 / 0.6
    assert interior.interval["a"] == approx((2 - error, 2 + error), abs=0.01)
    assert interior.interval["b"] == approx((10 - error, 10 + error), abs=0.01)
    # A lower a needs a negative b, so there b is fixed at 0 and the error is the conditional one.
    at_bound = fit_bounded_model(2, 0)
    assert at_bound.value["a"] == approx(2, abs=0.01)
    assert at_bound.interval["a"] == approx((2 - 1, 2 + 1 / 0.6), abs=0.01)
    assert at_bound.interval["b"] == approx((0, 1 / 0.6), abs=0.01)


def test_limits_set_by_range_are_infinite():
    assert fit_bounded_model(-19.5, 10).interval["a"] == (
        -np.inf,
        approx(-19.5 + 1 / 0.6, abs=0.01),
    )
    assert fit_bounded_model(2, 30).interval["a"] == (-np.inf, np.inf)


def test_bao_fit_without_peak_reports_no_measurement():
    mocks = synthetic.simulate_correlation_functions(200).rebin(3, weight="x^2")
    mean, model = mocks.values.mean(axis=0), lsscov.XiBAO(*simulated.SPECTRUM, sigma_nl=5)
    narrow_model = lsscov.XiBAO(*simulated.SPECTRUM, sigma_nl=5, alpha_range=(0.8, 0.95))
    outside = lsscov.fit(narrow_model, mean, mocks)
    assert "alpha unconstrained" in repr(outside)
    assert outside.interval["alpha"] == (-np.inf, np.inf)
    inside = lsscov.fit(model, mean, mocks)
    value, error = inside.mean["alpha"], inside.error["alpha"]
    assert inside.value["alpha"] == value
    assert inside.interval["alpha"] == approx((value - error, value + error))


@pytest.mark.parametrize("sigma_fog", [0, 2.5, 5])
def test_rsd_repr_reports_true_growth_rate(mgs, linear, sigma_fog):
    model = lsscov.StreamingRSD(*linear["mgs"])
    result = lsscov.fit(model, simulated.predict_rsd(model, mgs.edges, sigma_fog), mgs)
    reported = float(re.search(r"f_sigma8=([\d.]+)", repr(result))[1])
    assert reported == approx(simulated.F_SIGMA8, abs=0.005)


@pytest.mark.parametrize("sigma_fog", [0, 2.5, 5])
def test_rsd_interval_covers(mgs, linear, rng, sigma_fog):
    model, covariance = lsscov.StreamingRSD(*linear["mgs"]), mgs.estimate().covariance
    coverage, _ = simulated.simulate_rsd_coverage(
        rng, model, covariance, mgs.edges, sigma_fog, n_sets=3, n_mocks=1000, n_fits=500
    )
    assert 0.64 < coverage < 0.75


def test_rsd_mock_summaries_use_best_fits(mgs, linear):
    fits = lsscov.fit_mocks(lsscov.StreamingRSD(*linear["mgs"]), mgs)
    best = fits.best["f_sigma8"]
    assert fits.average["f_sigma8"] == approx(best.mean())
    assert fits.raw_scatter["f_sigma8"] == approx(best.std(ddof=1))
    assert fits.median_error["f_sigma8"] == approx(
        np.median(np.diff(fits.interval["f_sigma8"])) / 2
    )
