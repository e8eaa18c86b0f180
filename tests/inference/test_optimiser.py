"""The grid search against direct implementations of the models and a general optimiser."""

import dense_fits as dense
import numpy as np
import pytest

import lsscov

N_COMPARED = 12


def get_bin_limits(source):
    return source.edges[:-1], source.edges[1:]


def assert_fits_match(fits, rows, dense_model, estimate, names, sigmas=0.02, chi2=0.03, **options):
    whitening = dense.compute_whitening(estimate)
    indices = np.flatnonzero(~fits.no_peak)[:N_COMPARED]
    assert len(indices) == N_COMPARED
    assert fits.n_failed == 0
    for index in indices:
        best, min_chi2 = dense.run_least_squares(*dense_model, rows[index], whitening, **options)
        for name, value in zip(names, best[: len(names)], strict=True):
            assert abs(fits.best[name][index] - value) < sigmas * fits.error[name][index]
        assert fits.chi2[index] == pytest.approx(min_chi2, abs=chi2)


def test_xi_bao_matches_least_squares(patchy_xi, linear):
    fits = lsscov.fit_mocks(lsscov.XiBAO(*linear["patchy"], sigma_nl=5), patchy_xi)
    dense_model = dense.build_xi_bao(*linear["patchy"], 5, *get_bin_limits(patchy_xi))
    assert_fits_match(fits, patchy_xi.values, dense_model, patchy_xi.estimate(), ["alpha"])


def test_pk_bao_matches_least_squares(patchy_pk, linear):
    fits = lsscov.fit_mocks(lsscov.PkBAO(*linear["patchy"], sigma_nl=8), patchy_pk)
    dense_model = dense.build_pk_bao(*linear["patchy"], *get_bin_limits(patchy_pk))
    log_power = np.log(patchy_pk.values)
    estimate = lsscov.estimate(log_power)
    assert_fits_match(fits, log_power, dense_model, estimate, ["alpha"], 0.05, 0.3, prior=(1, 8, 2))


def test_anisotropic_bao_matches_least_squares(dr12, linear, rng):
    model, _, estimate = dr12
    rows = rng.multivariate_normal(lsscov.fit(*dr12).prediction, estimate.covariance, 50)
    fits = lsscov.fit_mocks(model, lsscov.MockSet(rows, x=estimate.x), estimate, same_mocks=False)
    assert fits.scatter_factor == 1
    dense_model = dense.build_anisotropic_bao(*linear["patchy"], *get_bin_limits(estimate))
    assert_fits_match(fits, rows, dense_model, estimate, ["alpha_par", "alpha_perp"], 0.03)


@pytest.mark.parametrize("sigma_fog", [3, None])
def test_streaming_rsd_matches_least_squares(mgs, linear, sigma_fog):
    fits = lsscov.fit_mocks(lsscov.StreamingRSD(*linear["mgs"], sigma_fog=sigma_fog), mgs)
    dense_model = dense.build_streaming_rsd(*linear["mgs"], *get_bin_limits(mgs), sigma_fog)
    names, estimate = ["b_sigma8", "f_sigma8"], mgs.estimate()
    assert_fits_match(
        fits, mgs.values, dense_model, estimate, names, 0.05, 0.05, bounds=(0, np.inf)
    )
