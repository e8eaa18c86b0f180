import pickle

import numpy as np
import protocol
import pytest
from helpers import compute_scaled_error
from scipy import stats

import lsscov

X = np.arange(30) + 0.5
TRUE_MATRIX = (0.7 ** np.abs(np.subtract.outer(X, X)) + 0.2) / np.sqrt(np.outer(X, X))
TEMPLATES = np.cos(np.outer(np.arange(8), X) * np.pi / 30) / np.sqrt(X)
DERIVATIVES, NUISANCE = TEMPLATES[:2] + 0.7 * TEMPLATES[2:4] + 0.5 * TEMPLATES[6:], TEMPLATES[2:]
ESTIMATORS = {
    "exact": lambda mocks: lsscov.Covariance(TRUE_MATRIX, x=X),
    "sample": lsscov.estimate,
    "regularized": lsscov.regularize_covariance,
}


def draw_mocks(rng, n_mocks):
    return lsscov.MockSet(
        rng.multivariate_normal(0 * X, TRUE_MATRIX, n_mocks, method="cholesky"), x=X
    )


def test_exact_covariance_gives_the_fisher_matrix_with_priors():
    sigma = np.array([0, 0.01, 0.3, 2, 10, 100])
    errors = lsscov.Covariance(TRUE_MATRIX).calibrate_errors(
        DERIVATIVES, nuisance_derivatives=NUISANCE, nuisance_sigma=sigma
    )
    weights = np.linalg.solve(TRUE_MATRIX + NUISANCE.T * sigma**2 @ NUISANCE, DERIVATIVES.T)
    expected = np.linalg.inv(DERIVATIVES @ weights)
    assert compute_scaled_error(errors.parameter_covariance, expected) < 1e-9
    np.testing.assert_allclose(errors.compression_matrix, expected @ weights.T, atol=1e-9)
    np.testing.assert_allclose(errors.compute_intervals(0.95), 1.959964 * errors.sigma, rtol=1e-6)
    assert errors.dof == np.inf


def test_estimate_gives_the_exact_factors(rng):
    estimate = draw_mocks(rng, 50).estimate()
    errors = estimate.calibrate_errors(DERIVATIVES)
    fisher = DERIVATIVES @ estimate.precision() @ DERIVATIVES.T
    expected = estimate.corrections(2).m1_exact * np.linalg.inv(fisher)
    assert compute_scaled_error(errors.parameter_covariance, expected) < 1e-10
    assert errors.dof == 50 - 30 + 2 - 1
    np.testing.assert_allclose(errors.compute_intervals(0.9), stats.t.ppf(0.95, 21) * errors.sigma)


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_intervals_and_p_values_cover(rng, estimator):
    scores = protocol.run_protocol(
        draw_mocks(rng, 3000), TEMPLATES[:5], 50, 150, ESTIMATORS[estimator]
    )
    assert scores.coverage_68 == pytest.approx(0.6827, abs=0.02)
    assert scores.coverage_95 == pytest.approx(0.95, abs=0.012)
    assert scores.joint_coverage_95 == pytest.approx(0.95, abs=0.025)
    assert scores.rejection_rate == pytest.approx(0.05, abs=0.015)


@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize("sigma", [0.003, 0.5, 300])
def test_intervals_cover_with_priors_of_any_width(rng, estimator, sigma):
    priors, rates = {"nuisance_derivatives": NUISANCE, "nuisance_sigma": sigma}, []
    for _ in range(100):
        covariance = ESTIMATORS[estimator](draw_mocks(rng, 50))
        errors = covariance.calibrate_errors(DERIVATIVES, **priors)
        residuals = draw_mocks(rng, 200).values + rng.normal(0, sigma, (200, 6)) @ NUISANCE
        offsets = residuals @ errors.compression_matrix.T
        log_like = covariance.likelihood(0 * X, derivatives=DERIVATIVES, **priors)
        p_values = log_like.compute_p_value(offsets @ DERIVATIVES - residuals)
        rates.append(
            [np.mean(np.abs(offsets) < errors.compute_intervals()), np.mean(p_values < 0.05)]
        )
    coverage, rejection_rate = np.mean(rates, axis=0)
    assert coverage == pytest.approx(0.6827, abs=0.025)
    assert rejection_rate == pytest.approx(0.05, abs=0.02)


def test_regularized_likelihood_matches_its_formula(rng):
    covariance, (data, *models) = (
        lsscov.regularize_covariance(draw_mocks(rng, 40)),
        draw_mocks(rng, 6).values,
    )
    errors, log_like = (
        covariance.calibrate_errors(DERIVATIVES),
        covariance.likelihood(data, derivatives=DERIVATIVES),
    )
    residuals = data - np.array(models)
    offsets = residuals @ errors.compression_matrix.T
    misfit = residuals - offsets @ DERIVATIVES
    expected = stats.multivariate_t(shape=errors.parameter_covariance, df=errors.dof)
    chi2 = np.vecdot(misfit @ np.linalg.inv(covariance.covariance), misfit)
    values = expected.logpdf(offsets) - expected.logpdf([0, 0]) - chi2 / (2 * log_like.chi2_scale)
    np.testing.assert_allclose(log_like(models), values, rtol=1e-10)
    assert 0.8 < log_like.chi2_scale < 1.2
    assert pickle.loads(pickle.dumps(log_like))(models[0]) == pytest.approx(values[0], rel=1e-10)
    assert log_like(np.full(30, 1e200)) == -np.inf
    assert isinstance(log_like.compute_p_value(models[0]), float)


def test_model_function_gives_the_likelihood_of_its_derivatives(rng):
    covariance, (data, other) = (
        lsscov.regularize_covariance(draw_mocks(rng, 40)),
        draw_mocks(rng, 2).values,
    )
    fiducial = np.array([2e-9, 0, 1e-13, 3e5])

    def compute_model(p):
        return 1e9 * p[0] * np.sin(X * (1 + p[1])) + p[2] * TEMPLATES[1] + p[3] ** 2 * 1e-11 / X

    derivatives = [1e9 * np.sin(X), 2 * X * np.cos(X), TEMPLATES[1], 6e-6 / X]
    expected = covariance.likelihood(data, derivatives=derivatives)(other)
    log_like = covariance.likelihood(data, model=compute_model, fiducial=fiducial)
    assert log_like(other) == pytest.approx(expected, rel=1e-5)


def test_derivatives_give_the_parameter_count_of_an_estimate(rng):
    estimate, (data, model) = draw_mocks(rng, 50).estimate(), draw_mocks(rng, 2).values
    assert estimate.likelihood(data, derivatives=DERIVATIVES)(model) == estimate.likelihood(
        data, 2
    )(model)
    with pytest.raises(ValueError, match=r"n_params is 3, but .* 2 parameters"):
        estimate.likelihood(data, 3, derivatives=DERIVATIVES)


def test_p_value_of_an_exact_covariance_is_that_of_chi2(rng):
    covariance, (data,) = lsscov.Covariance(TRUE_MATRIX), draw_mocks(rng, 1).values
    expected = stats.chi2.sf(data @ np.linalg.solve(TRUE_MATRIX, data), 27)
    assert covariance.likelihood(data, 3).compute_p_value(0 * X) == pytest.approx(expected)
    with pytest.raises(ValueError, match="n_params"):
        covariance.likelihood(data).compute_p_value(0 * X)


def test_effective_matrix_gives_the_calibrated_errors_in_a_gaussian_fit(rng):
    covariance = lsscov.regularize_covariance(draw_mocks(rng, 25))
    errors = covariance.calibrate_errors(DERIVATIVES)
    effective = covariance.effective_covariance(derivatives=DERIVATIVES)
    weights = np.linalg.solve(effective.matrix, DERIVATIVES.T)
    fitted_covariance = np.linalg.inv(DERIVATIVES @ weights)
    expected = errors.parameter_covariance * errors.dof / (errors.dof - 2)
    assert compute_scaled_error(fitted_covariance, expected) < 1e-9
    np.testing.assert_allclose(fitted_covariance @ weights.T, errors.compression_matrix, atol=1e-9)
    precision = covariance.precision(derivatives=DERIVATIVES)
    np.testing.assert_allclose(precision @ effective.matrix, np.eye(30), atol=1e-9)
    with pytest.raises(ValueError, match="already includes"):
        lsscov.Covariance(effective)


@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize(
    ("derivatives", "options", "message"),
    [
        (DERIVATIVES.T, {}, r"shape \(30, 2\).*\(n_params, 30\).*Transpose"),
        (DERIVATIVES[:, :29], {}, r"shape \(2, 29\).*same cuts"),
        (np.ones((31, 30)), {}, "31 parameters.*30 bins"),
        ([X, 0 * X], {}, r"rows \[1\] of derivatives are zero"),
        ([X, X**2, X**3, 1e9 * X], {}, r"rank 3 for 4 parameters: rows \[0, 3\]"),
        ([np.nan * X], {}, "finite"),
        (DERIVATIVES, {"nuisance_sigma": 1}, "both nuisance_derivatives and nuisance_sigma"),
        (DERIVATIVES, {"nuisance_derivatives": NUISANCE, "nuisance_sigma": [1, 2]}, "the 6 rows"),
    ],
)
def test_invalid_derivatives_raise(rng, estimator, derivatives, options, message):
    with pytest.raises(ValueError, match=message):
        ESTIMATORS[estimator](draw_mocks(rng, 40)).calibrate_errors(derivatives, **options)
