import numpy as np
import pytest
from pytest import approx
from scipy.interpolate import CubicSpline
from scipy.special import spherical_jn

import lsscov
from lsscov.mocks import synthetic
from lsscov.models import linear

EDGES = np.linspace(1, 3, 25)
X = (EDGES[1:] + EDGES[:-1]) / 2
SPECTRUM = synthetic.build_linear_power()


class SlopeModel:
    """A linear model, whose fits have a closed form."""

    def __init__(self, limits=(-30, 30), prior=None):
        self.parameters = [lsscov.Parameter("slope", *limits, prior)]

    def prepare(self, bins, reference):
        x = bins.average(lambda x: x, power=0)
        return lsscov.Templates(lambda slope: np.outer(slope, x), broadband=np.ones(len(x)))


def simulate_lines(rng, n=200, noise=1.0):
    return lsscov.MockSet(2 * X + 5 + noise * rng.normal(size=(n, 24)), edges=EDGES)


@pytest.mark.kernels
@pytest.mark.parametrize("noise", [3, 1, 1e-2, 1e-4])
def test_linear_model_matches_closed_form(rng, noise):
    mocks, design = simulate_lines(rng, noise=noise), np.array([X, np.ones(24)])
    precision, factors = mocks.estimate().precision(), lsscov.corrections(200, 24, 2)
    covariance = np.linalg.inv(design @ precision @ design.T)
    slopes, sigma = (covariance @ design @ precision @ mocks.values.T)[0], covariance[0, 0] ** 0.5
    fits = lsscov.fit_mocks(SlopeModel(), mocks)
    assert np.abs([fits.best["slope"] - slopes, fits.mean["slope"] - slopes]).max() < 2e-3 * sigma
    assert fits.error["slope"] == approx(sigma * factors.m1_exact**0.5, rel=2e-3)
    assert fits.scatter["slope"] == approx(slopes.std(ddof=1) * factors.m2_exact**0.5, rel=1e-3)
    single_fit = lsscov.fit(SlopeModel(prior=(2, sigma)), mocks.values[0] + noise, mocks)
    assert single_fit.mean["slope"] == approx((slopes[0] + 2) / 2, abs=2e-3 * sigma)
    assert (single_fit.raw_error["slope"], single_fit.dof) == (approx(sigma / 2**0.5, rel=2e-3), 23)


def test_scatter_factor_depends_on_covariance_source(rng):
    mocks, independent_mocks = simulate_lines(rng), simulate_lines(rng)
    m2 = lsscov.corrections(200, 24, 2).m2_exact
    assert lsscov.fit_mocks(SlopeModel(), mocks, independent_mocks).scatter_factor == 1
    assert lsscov.fit_mocks(SlopeModel(), mocks, mocks.estimate()).scatter_factor == m2
    overlapping = lsscov.fit_mocks(SlopeModel(), (mocks, independent_mocks), overlap=0.49)
    assert overlapping.scatter_factor == lsscov.corrections(200, 24, 2, overlap=0.49).m2_exact
    assert len(overlapping.chi2) == 400


def test_mocks_in_covariance_are_detected(rng):
    mocks, m2 = simulate_lines(rng), lsscov.corrections(200, 24, 2).m2_exact
    assert lsscov.fit_mocks(SlopeModel(), mocks.drop(range(150)), mocks).scatter_factor == m2
    assert lsscov.fit_mocks(SlopeModel(), mocks.drop([3, 8]), mocks.estimate()).scatter_factor == m2
    for _ in range(20):
        assert (
            lsscov.fit_mocks(SlopeModel(), mocks, simulate_lines(rng).estimate()).scatter_factor
            == 1
        )
    with pytest.raises(ValueError, match="50% of the mocks fitted also gave the covariance"):
        lsscov.fit_mocks(SlopeModel(), mocks, mocks.drop(range(100)))


def test_no_peak_and_converged_flags(rng):
    mocks = simulate_lines(rng)
    assert lsscov.fit_mocks(SlopeModel((1.9, 2.1)), mocks).n_no_peak == 200

    class RandomModel(SlopeModel):
        def prepare(self, bins, reference):
            return lsscov.Templates(lambda p: 2 * X + 5 + 30 * rng.normal(size=(len(p), 24)))

    assert not lsscov.fit(RandomModel(), 2 * X + 5, mocks).converged
    with pytest.raises(ValueError, match="fits converged"):
        lsscov.fit_mocks(RandomModel(), mocks)


def test_scan_reports_unsupported_widths():
    mocks, model = synthetic.simulate_correlation_functions(60), lsscov.XiBAO(*SPECTRUM, sigma_nl=5)
    scan = lsscov.scan_binning(model, mocks, widths=[2, 6, 8, 40], offsets=True)
    assert "60 mocks are too few for 75 bins" in scan.notes[0]
    assert "5 parameters cannot be fitted to 2 bins" in scan.notes[-1]
    assert scan.best_width in (6, 8)
    direct_fits = lsscov.fit_mocks(model, mocks.rebin(3, weight="x^2", offset=1))
    assert (scan.width[2], scan.offset[2], scan.scatter[2]) == (6, 2, direct_fits.scatter["alpha"])


def predict_blocks(model, edges, n_columns, *values):
    n = len(edges) - 1
    bins = lsscov.Binning(
        *np.tile([edges[:-1], edges[1:]], n_columns), np.arange(n_columns).repeat(n)
    )
    return model.prepare(bins, None).predict(*np.array(values)[:, None]).reshape(n_columns, n)


@pytest.mark.kernels
def test_streaming_matches_kaiser_at_large_separation():
    b, f, edges = 1.0, 0.4, np.array([179.9, 180.1, 249.9, 250.1])
    xi = predict_blocks(
        lsscov.StreamingRSD(*SPECTRUM, sigma_fog=0, multipoles=[0, 2]), edges, 2, b, f
    )
    k = np.arange(1e-4, 6, 2e-4)
    spectrum = linear.LinearPower(*SPECTRUM)
    p, undamped = (
        CubicSpline(linear.K, P)(k) for P in (spectrum.damp_wiggles(7.5**2), spectrum.power)
    )
    p *= np.exp(-(k**2)) * k**2 / (undamped @ (3 * spherical_jn(1, 8 * k) / 8) ** 2)
    monopole, quadrupole = (spherical_jn(ell, np.outer([180, 250], k)) @ p for ell in (0, 2))
    assert xi[0, ::2] == approx((b * b + 2 * b * f / 3 + f * f / 5) * monopole, rel=1e-3)
    assert xi[1, ::2] == approx(-(4 * b * f / 3 + 4 * f * f / 7) * quadrupole, rel=1e-3)


def test_streaming_tables_match_convolved_gaussian():
    r, edges = np.linspace(0.1, 200, 2000), np.arange(10.0, 42, 2)
    model = lsscov.StreamingRSD.from_tables(
        r, np.exp(-(r**2) / 800), 0 * r, 0 * r + 16, 0 * r + 16,
        b_sigma8=1, f_sigma8=0.5, sigma_fog=3, wedges=[0, 0.5, 1],
    )  # fmt: skip
    bins = lsscov.Binning(edges[:-1], edges[1:], np.zeros(15, dtype=int))
    for row, mu in zip(
        predict_blocks(model, edges, 2, 1, 0.5),
        (np.arange(1000) / 1000 + 5e-4).reshape(2, -1),
        strict=True,
    ):
        decay = (1 - mu**2) / 800 + mu**2 / 850
        exact = bins.average(lambda s, a=decay: np.exp(-(s[..., None] ** 2) * a).mean(axis=-1))
        assert row == approx(exact * (400 / 425) ** 0.5, rel=1e-4)


def test_wedges_are_consistent_with_multipoles():
    edges, options = np.arange(50.0, 155, 5), {"beta": 0.4, "sigma_par": 9, "sigma_perp": 5}
    options |= {"sigma_s": 3, "reconstructed": False}
    multipoles = predict_blocks(
        lsscov.AnisotropicBAO(*SPECTRUM, multipoles=[0, 2, 4], **options), edges, 3, 1.04, 1.04
    )
    wedges = predict_blocks(
        lsscov.AnisotropicBAO(*SPECTRUM, wedges=[0, 0.5, 1], **options), edges, 2, 1.04, 1.04
    )
    means = np.array([[1, -3 / 8, 15 / 128], [1, 3 / 8, -15 / 128]])
    np.testing.assert_allclose(wedges, means @ multipoles, atol=1e-9)


def test_window_is_applied_before_logarithm(rng):
    edges, k = np.linspace(0.02, 0.3, 57), np.arange(0.0055, 0.36, 0.001)
    window = np.exp(-0.5 * ((k - edges[:-1, None] - 0.0025) / 0.01) ** 2)
    window /= window.sum(axis=1, keepdims=True)
    spectrum = linear.LinearPower(*SPECTRUM)
    wiggles = np.interp(k / 1.03, linear.K, spectrum.wiggles) * np.exp(-18 * k**2)
    power = window @ (np.interp(k, linear.K, spectrum.smooth) * (1 + wiggles))
    mocks = lsscov.MockSet(power * (1 + 3e-3 * rng.normal(size=(500, 56))), edges=edges).rebin(
        2, weight="x^2"
    )
    model = lsscov.PkBAO(*SPECTRUM, sigma_nl=6, window=(edges, k, window))
    fit = lsscov.fit(model, mocks.values.mean(axis=0), mocks)
    assert fit.best == {"alpha": approx(1.03, abs=1e-3), "sigma_nl": approx(6, abs=0.2)}
    from_zero = (edges, np.append(0, k), np.column_stack([np.zeros(56), window]))
    model = lsscov.PkBAO(*SPECTRUM, sigma_nl=6, window=from_zero)
    assert lsscov.fit(model, mocks.values.mean(axis=0), mocks).best == approx(fit.best)


def test_invalid_input_raises():
    mocks, model = (
        synthetic.simulate_correlation_functions(200),
        lsscov.XiBAO(*SPECTRUM, sigma_nl=5),
    )
    power = lsscov.MockSet(mocks.values, x=np.arange(75) * 0.004 + 0.02)
    k, P = SPECTRUM
    for call, message in [
        (
            lambda: lsscov.fit(model, mocks.values[0, 1:], mocks),
            "74 bins in the data and 75 in the covariance",
        ),
        (lambda: lsscov.fit(model, mocks.values[0], mocks, x=mocks.x + 3), "matches no bin"),
        (lambda: lsscov.XiBAO(k[k < 0.5], P[k < 0.5], sigma_nl=5), "Extend the table"),
        (
            lambda: lsscov.fit_mocks(model, lsscov.MockSet(mocks.values, x=5 * mocks.x)),
            "covers only",
        ),
        (lambda: lsscov.fit_mocks(lsscov.PkBAO(k, P, sigma_nl=8), power), "has no logarithm"),
        (lambda: lsscov.fit_mocks(model, mocks.cut(30, 38)), "5 parameters cannot be fitted to 4"),
        (lambda: lsscov.fit_mocks(model, power), "use PkBAO"),
        (lambda: lsscov.fit_mocks(model, lsscov.MockSet(mocks.values)), "edges are not known"),
        (lambda: lsscov.scan_binning(model, mocks, widths=[5]), "multiples of"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
