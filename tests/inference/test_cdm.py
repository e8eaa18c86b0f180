import dataclasses

import dense
import numpy as np
import pytest
from scipy import optimize

import lsscov
from lsscov.inference import apm

INVERSION = apm.invert_reconstructed_w()


def compute_half_width(fit):
    return np.diff(fit.gamma_interval(0.68))[0] / 2


def make_noiseless_survey(area):
    return lsscov.Survey(area_sr=area, density_sr=np.inf)


def test_fit_matches_paper():
    fit = lsscov.fit_cdm(INVERSION, k_max=0.2)
    assert fit.gamma == pytest.approx(0.26, abs=0.012)
    assert fit.sigma8 == pytest.approx(0.92, abs=0.015)
    assert fit.chi2 == pytest.approx(0.5, abs=0.07)
    assert fit.gamma_interval(0.68) == pytest.approx((0.19, 0.37), abs=0.012)
    assert fit.gamma_interval(0.95).low == pytest.approx(0.15, abs=0.012)
    assert fit.gamma_interval(0.95).high == pytest.approx(0.58, abs=0.04)
    assert fit.contour_level(0.95) - fit.chi2 == pytest.approx(5.99, abs=0.005)
    assert (
        0.035
        < compute_half_width(lsscov.fit_cdm(INVERSION.repeated(n_modes=7), diagonal=True))
        < 0.045
    )
    assert compute_half_width(fit) == pytest.approx(0.09, abs=0.005)


@pytest.mark.parametrize("variance_scale", [1, 1e-4])
def test_fit_matches_optimiser_below_grid_step(variance_scale):
    inversion = dataclasses.replace(INVERSION, m1=variance_scale)
    fit, precision = lsscov.fit_cdm(inversion), np.linalg.inv(inversion.covariance[:13, :13])

    def chi2(gamma, sigma8):
        residual = (
            dense.compute_cdm_power(inversion.k[:13], gamma, sigma8, n_points=5000)
            - inversion.power[:13]
        )
        return residual @ precision @ residual

    best = optimize.minimize(lambda p: chi2(*p), [0.3, 1], method="Nelder-Mead", tol=1e-6)
    assert (fit.gamma, fit.sigma8) == pytest.approx(best.x, rel=1e-4)
    for end in fit.sigma8_interval(0.95):
        profile = optimize.minimize_scalar(
            chi2, bounds=(0.1, 1), args=(end,), options={"xatol": 1e-8}
        )
        assert profile.fun - best.fun == pytest.approx(3.841, abs=0.02)


def test_intervals_that_reach_the_edge_are_open():
    interval = lsscov.fit_cdm(INVERSION, k_max=0.1).gamma_interval(0.95)
    assert interval.is_open
    assert 0.05 < interval.low < interval.high == np.inf
    assert lsscov.fit_cdm(INVERSION, sigma8_range=(0.5, 0.95)).gamma_interval(0.95).high == np.inf
    assert lsscov.fit_cdm(INVERSION, gamma_range=(0.4, 1)).at_edge
    with pytest.raises(ValueError, match="leaves 1 band"):
        lsscov.fit_cdm(INVERSION, k_max=0.013)


def test_model_dependent_covariance():
    setup = (apm.BINS, apm.build_limber(), apm.SURVEY)
    fit = lsscov.fit_cdm(INVERSION, own_covariance=setup)
    assert fit.gamma == pytest.approx(0.26, abs=0.02)
    p2 = apm.build_limber().spectrum(lambda k: lsscov.cdm_power(k, fit.gammas[9], fit.sigma8s[14]))
    fixed = lsscov.fit_cdm(
        INVERSION.repeated(lsscov.w_covariance(apm.BINS, p2, apm.SURVEY)), grid=24
    )
    assert fit.chi2_grid[9, 14] == pytest.approx(fixed.chi2_grid[9, 14])


def test_rank_one_term_changes_gamma_interval_under_one_percent():
    matrix = lsscov.total_w_covariance(apm.BINS, apm.compute_p2, apm.SURVEY, rank_one=0.05**2)
    ratio = compute_half_width(lsscov.fit_cdm(INVERSION.repeated(matrix))) / compute_half_width(
        lsscov.fit_cdm(INVERSION)
    )
    assert ratio == pytest.approx(1, abs=0.01)


def test_turnover():
    test = lsscov.turnover_test(INVERSION, level=15000)
    assert (test.error_fixed, test.error) == pytest.approx((4500, 5200), rel=0.02)
    assert (test.significance_fixed, test.significance) == pytest.approx((1.25, 1.21), abs=0.01)
    assert lsscov.turnover_test(INVERSION).significance < test.significance


def test_forecasts():
    bound = lsscov.forecast_cdm(apm.build_limber(), make_noiseless_survey(1.31))
    assert bound.gamma_interval(0.68) == pytest.approx((0.19, 0.35), abs=0.015)
    assert bound.gamma_interval(0.95).low == pytest.approx(0.15, abs=0.015)
    assert bound.gamma_interval(0.95).high == pytest.approx(0.56, abs=0.03)
    for z_min, expected in [(0, 0.020), (0.45, 0.011)]:
        sdss = lsscov.forecast_cdm(apm.build_limber(0.35, z_min), make_noiseless_survey(3.1))
        assert compute_half_width(sdss) == pytest.approx(expected, rel=0.1)
    sparse = lsscov.forecast_cdm(apm.build_limber(), lsscov.Survey(area_sr=1.31, density_sr=1e4))
    assert compute_half_width(sparse) > 1.3 * compute_half_width(bound)


def test_the_bound_against_gauss_legendre():
    limber = apm.build_limber()
    edges = [0, 0.1, 0.2]
    K, weights = dense.build_panels(np.geomspace(1, 500, 40), 8)
    rows = limber.p2_matrix(K, edges).T / limber.p2(apm.compute_p_norm, K)
    expected = 2 / (4 * np.pi) * (rows * K * weights) @ rows.T
    np.testing.assert_allclose(
        lsscov.best_precision(limber, make_noiseless_survey(2), apm.compute_p_norm, edges),
        expected,
        rtol=1e-3,
    )


def test_turnover_reports_slope():
    limber, survey = apm.build_limber(), lsscov.Survey(area_sr=10, density_sr=1e8)
    w = limber.w(lambda k: 8000 * (k**2 / 0.01 + 1e-5) ** -0.6, apm.BINS)
    bands = lsscov.deproject(w, apm.BINS, limber, survey)
    test = lsscov.turnover_test(bands, 0.1)
    tested_bands = slice(test.n_bands)
    design = np.vander(bands.k[tested_bands], 2)
    weighted = np.linalg.solve(bands.covariance[tested_bands, tested_bands], design).T
    covariance = np.linalg.inv(weighted @ design)
    assert test.slope == pytest.approx((covariance @ weighted @ bands.power[tested_bands])[0])
    assert test.slope_error == pytest.approx(covariance[0, 0] ** 0.5)
    assert test.slope < -2 * test.slope_error
