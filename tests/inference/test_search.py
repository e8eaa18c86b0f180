import numpy as np
import pytest
from pytest import approx
from scipy.special import eval_legendre

import lsscov
from lsscov.mocks import synthetic

X = np.arange(0.0225, 0.3, 0.005)
IDENTITY_COVARIANCE = lsscov.Estimate(np.eye(len(X)), 10**8, x=X)


class FunctionModel:
    def __init__(self, function, *parameters):
        self.function, self.parameters = function, parameters

    def prepare(self, bins, reference):
        return lsscov.Templates(lambda *values: self.function(*(v[:, None] for v in values)))


def build_linear_model(covariance, prior=None):
    """A linear model whose posterior has this covariance."""
    n = len(covariance)
    design = np.linalg.cholesky(np.linalg.inv(covariance)) @ np.eye(n, len(X))
    parameters = [lsscov.Parameter(f"p{i}", 0, 1, prior if i == 1 else None) for i in range(n)]
    return FunctionModel(lambda *values: np.hstack(values) @ design, *parameters), design


@pytest.mark.parametrize(("n", "r", "width"), [(2, 0.999, None), (3, 0.98, None), (3, 0.9, 0.1)])
def test_correlated_parameters_converge(n, r, width):
    covariance, truth = np.eye(n) * 1e-4, np.array([0.513, 0.5, 0.6])[:n]
    covariance[0, 1] = covariance[1, 0] = r * 1e-4
    model, design = build_linear_model(covariance, width and (0.5, width))
    precision = np.linalg.inv(covariance)
    precision[1, 1] += width**-2 if width else 0
    result = lsscov.fit(model, truth @ design, IDENTITY_COVARIANCE)
    assert result.converged
    assert list(result.mean.values()) == approx(truth, abs=1e-5)
    assert result.covariance == approx(np.linalg.inv(precision), abs=2e-7)


@pytest.mark.parametrize("n", [1, 2, 3])
def test_precise_fit_at_limit_sets_no_peak(n):
    model, design = build_linear_model(np.eye(n) * 1e-6)
    for first, flagged in [(1.005, True), (0.999, True), (0.99, False), (0.001, True)]:
        assert (
            lsscov.fit(
                model, np.array([first, 0.477, 0.61])[:n] @ design, IDENTITY_COVARIANCE
            ).no_peak
            == flagged
        )


def test_model_oscillating_between_grid_points_converges():
    frequency, amplitude = lsscov.Parameter("w", 50, 620), lsscov.Parameter("A", -30, 30)
    model = FunctionModel(lambda w, A: A * np.sin(w * X), frequency, amplitude)
    for w in (105, 333.3, 582.034):
        result = lsscov.fit(model, 9 * np.sin(w * X), IDENTITY_COVARIANCE)
        assert result.converged
        assert result.best["w"] == approx(w, abs=0.01)


def test_upper_limit_of_nuisance_sets_no_peak():
    edges, spectrum = np.arange(24.0, 161, 8), synthetic.build_linear_power()
    bins = lsscov.Binning(*np.tile([edges[:-1], edges[1:]], 2), np.repeat([0, 1], 17))
    wide_model = lsscov.StreamingRSD(*spectrum, sigma_fog2_range=(0, 400))
    data = wide_model.prepare(bins, None).predict(*np.array([[1.2], [0.45], [200.0]]))[0]
    noise = lsscov.Estimate(np.eye(34) * 1e-6, 1000, edges=edges)
    assert lsscov.fit(lsscov.StreamingRSD(*spectrum), data, noise).no_peak
    result = lsscov.fit(wide_model, data, noise)
    assert (result.no_peak, result.best["f_sigma8"]) == (False, approx(0.45, abs=2e-3))


def test_streaming_with_steep_tables_matches_direct_integration():
    def compute_tables(r):
        xi = (np.hypot(r, 0.5) / 6) ** -1.8 * np.exp(-((r / 150) ** 2))
        return xi, -0.3 * r / (1 + (r / 10) ** 1.7), 10 + 25 * r / (r + 20), 8 + 20 * r / (r + 20)

    radii = np.geomspace(0.1, 400, 600)
    model = lsscov.StreamingRSD.from_tables(
        radii, *compute_tables(radii), b_sigma8=1.2, f_sigma8=0.45
    )
    bins = lsscov.Binning(np.full(2, 10.0), np.full(2, 13.0), np.arange(2))
    (s, node_weights), angle = bins.nodes(), (np.arange(800) + 0.5) * np.pi / 1600
    mu, weights = np.cos(angle), np.sin(angle) * np.pi / 800
    s, offsets = s[0, :, None, None], np.linspace(-90, 90, 1801)
    y = s * mu[:, None] + offsets
    r = np.hypot(s * np.sqrt(1 - mu[:, None] ** 2), y)
    (xi, v, par, perp), m = compute_tables(r), y / r
    variance = m * m * par + (1 - m * m) * perp + 25
    integrand = (1 + xi) * np.exp(-((offsets + m * v) ** 2) / (2 * variance)) / variance**0.5
    xi_s = node_weights[0] @ integrand.sum(axis=-1) * 0.1 / np.sqrt(2 * np.pi) - 1
    expected = [(ell + 0.5) * xi_s @ (weights * eval_legendre(ell, mu)) for ell in (0, 2)]
    actual = model.prepare(bins, None).predict(*np.array([[1.2], [0.45], [25.0]]))[0]
    assert actual == approx(expected, rel=2e-3)


def test_scan_skips_width_with_negative_power(rng):
    k, power = synthetic.build_linear_power()
    values = np.interp(X, k, power) * (1 + 0.05 * rng.normal(size=(200, len(X))))
    values[7, 20] = -1
    model = lsscov.PkBAO(k, power, sigma_nl=8)
    scan = lsscov.scan_binning(model, lsscov.MockSet(values, x=X), widths=[0.005, 0.01])
    assert "no logarithm" in scan.notes[0]
    assert scan.best_width == 0.01


def build_two_peak_model(sharpness, slope, n_parameters):
    """Return a model whose chi2 has minima near +-p, which differ by (2 slope p)^2."""
    basis = np.eye(3, len(X))
    parameters = [lsscov.Parameter("p", -1.1, 1), lsscov.Parameter("q", 0, 1)]

    def predict(p, q=0.5):
        return sharpness * p**2 * basis[0] + slope * p * basis[1] + 30 * (q - 0.5) * basis[2]

    return FunctionModel(predict, *parameters[:n_parameters])


@pytest.mark.parametrize("n_parameters", [1, 2])
def test_lowest_of_two_narrow_minima_is_found(n_parameters):
    model = build_two_peak_model(1e4, 20, n_parameters)
    for p in np.linspace(0.3, 0.8, 12):
        result = lsscov.fit(model, model.function(p), IDENTITY_COVARIANCE)
        assert result.converged
        assert result.mean["p"] == approx(p, abs=1e-5)


@pytest.mark.parametrize("n_parameters", [1, 2])
def test_two_equal_narrow_minima_do_not_converge(n_parameters):
    model = build_two_peak_model(1e4, 0, n_parameters)
    result = lsscov.fit(model, model.function(0.537), IDENTITY_COVARIANCE)
    assert not result.converged
    assert np.isnan([result.value["p"], result.mean["p"], *result.interval["p"]]).all()


def test_unresolved_correlation_gives_no_error():
    model, design = build_linear_model(1e-6 * np.array([[1, 0.999999], [0.999999, 1]]))
    result = lsscov.fit(model, np.array([0.513, 0.5]) @ design, IDENTITY_COVARIANCE)
    assert np.isnan(result.error["p0"])
    assert "not converged" in repr(result)
