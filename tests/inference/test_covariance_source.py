"""Fits and the origin, the order and the labels of their covariance."""

import numpy as np
import pytest
import simulated_fits as simulated
from pytest import approx

import lsscov
from lsscov.exceptions import OutlierError
from lsscov.mocks import synthetic

EDGES = np.linspace(1, 3, 25)
X = (EDGES[1:] + EDGES[:-1]) / 2
DESIGN = np.array([X, np.ones(24)])
# The error on the slope with the true covariance, which is the identity.
SIGMA = np.linalg.inv(DESIGN @ DESIGN.T)[0, 0] ** 0.5
M2 = lsscov.corrections(60, 24, 2).m2_exact


class SlopeModel:
    parameters = (lsscov.Parameter("slope", -30, 30),)

    def prepare(self, bins, reference):
        x = (bins.lower + bins.upper) / 2
        return lsscov.Templates(lambda slope: np.outer(slope, x), broadband=np.ones(len(x)))


MODEL = SlopeModel()


def simulate_lines(rng, n_mocks=60):
    return lsscov.MockSet(2 * X + 5 + rng.normal(size=(n_mocks, 24)), edges=EDGES)


def test_provenance_decides_scatter_factor(rng, tmp_path):
    mocks = simulate_lines(rng)
    estimate = mocks.estimate()
    assert lsscov.fit_mocks(MODEL, mocks.drop(range(30)), estimate).scatter_factor == M2
    estimate.save(tmp_path / "estimate.npz")
    loaded = lsscov.load(tmp_path / "estimate.npz")
    assert lsscov.fit_mocks(MODEL, mocks, loaded).scatter_factor == M2
    assert lsscov.fit_mocks(MODEL, simulate_lines(rng), loaded).scatter_factor == 1
    cut_fits = lsscov.fit_mocks(MODEL, mocks.cut(1.5, 3), estimate.cut(1.5, 3))
    assert cut_fits.scatter_factor == lsscov.corrections(60, 18, 2).m2_exact
    with pytest.raises(ValueError, match="same_mocks is False, but"):
        lsscov.fit_mocks(MODEL, mocks, estimate, same_mocks=False)


def test_same_mocks_is_required_without_provenance(rng):
    mocks = simulate_lines(rng)
    estimate = mocks.estimate()
    for fitted, covariance in [
        (mocks, lsscov.Estimate(estimate.covariance, 60, edges=EDGES)),
        (mocks.rebin(2, weight="x^2"), estimate.rebin(2, weight="x^2")),
        (mocks.with_values(mocks.values + 0.5), estimate),
    ]:
        with pytest.raises(ValueError, match="same_mocks=True or same_mocks=False"):
            lsscov.fit_mocks(MODEL, fitted, covariance)
        fits = lsscov.fit_mocks(MODEL, fitted, covariance, same_mocks=True)
        assert fits.scatter_factor == lsscov.corrections(60, fitted.n_bins, 2).m2_exact


def test_corrected_scatter_of_half_set_matches_independent_fits(rng):
    variances = []
    for _ in range(200):
        mocks = simulate_lines(rng)
        estimate = mocks.estimate()
        fitted_sets = (mocks.drop(range(30)), simulate_lines(rng))
        fits = (lsscov.fit_mocks(MODEL, fitted, estimate) for fitted in fitted_sets)
        variances.append([result.scatter["slope"] ** 2 for result in fits])
    expected = lsscov.corrections(60, 24, 2).V * SIGMA**2
    assert np.mean(variances, axis=0) == approx([expected, expected], rel=0.07)


def test_data_that_are_one_of_the_mocks_raise(rng):
    mocks = simulate_lines(rng)
    for covariance in (mocks, mocks.estimate()):
        with pytest.raises(ValueError, match="row 7, one of the mocks"):
            lsscov.fit(MODEL, mocks.values[7], covariance)


def test_exact_covariance_gets_no_factor(rng):
    exact = lsscov.Covariance(np.eye(24), edges=EDGES)
    result = lsscov.fit(MODEL, 2 * X + 5, exact)
    assert (result.factor, result.error["slope"]) == (1, approx(SIGMA, rel=1e-3))
    fits = lsscov.fit_mocks(MODEL, simulate_lines(rng), exact)
    assert (fits.scatter_factor, fits.median_error["slope"]) == (1, approx(SIGMA, rel=1e-3))


def test_bare_or_misaligned_covariance_raises(rng):
    with pytest.raises(ValueError, match="origin is unknown"):
        lsscov.fit(MODEL, 2 * X + 5, np.eye(24))
    shifted = lsscov.Covariance(np.eye(24), edges=EDGES + 0.5)
    with pytest.raises(ValueError, match="matches no bin"):
        lsscov.fit(MODEL, 2 * X + 5, shifted, x=X)
    with pytest.raises(ValueError, match="matches no bin"):
        lsscov.fit_mocks(MODEL, simulate_lines(rng), shifted)


def test_scan_raises_for_extreme_outlier(rng):
    values = simulate_lines(rng).values.copy()
    values[3] *= 50
    with pytest.raises(OutlierError, match="row 3"):
        lsscov.scan_binning(MODEL, lsscov.MockSet(values, edges=EDGES))


def test_dropped_outlier_is_not_fitted(rng):
    mocks = simulate_lines(rng)
    values = np.vstack([mocks.values, 5 * mocks.values[0]])
    fits = lsscov.fit_mocks(MODEL, lsscov.MockSet(values, edges=EDGES, outliers="drop"))
    assert fits.scatter == approx(lsscov.fit_mocks(MODEL, mocks).scatter)


def read_labelled_mocks(directory, s, blocks):
    directory.mkdir()
    for index, rows in enumerate(zip(*blocks.values(), strict=True)):
        table = np.column_stack([s, *rows])
        np.savetxt(directory / f"xi_{index}.txt", table, header=" ".join(["s", *blocks]))
    return lsscov.read_mocks(str(directory / "xi_*.txt"), columns=list(blocks))


@pytest.mark.parametrize("model_name", ["StreamingRSD", "AnisotropicBAO"])
def test_labels_determine_order_of_multipoles(rng, tmp_path, model_name):
    edges, rsd = np.arange(40.0, 141, 10), lsscov.StreamingRSD(*simulated.SPECTRUM)
    values = simulated.predict_rsd(rsd, edges, 3) + 1e-4 * rng.normal(size=(60, 20))
    xi0, xi2 = np.split(values, 2, axis=1)
    ordered = read_labelled_mocks(tmp_path / "a", edges[1:] - 5, {"xi0": xi0, "xi2": xi2})
    swapped = read_labelled_mocks(tmp_path / "b", edges[1:] - 5, {"xi2": xi2, "xi0": xi0})
    model_class, options = getattr(lsscov, model_name), {}
    if model_name == "AnisotropicBAO":
        options = {"beta": 0.4, "sigma_par": 8, "sigma_perp": 7, "sigma_s": 3}
        options["reconstructed"] = False
    model = model_class(*simulated.SPECTRUM, **options)
    expected = lsscov.fit_mocks(model, ordered).average
    assert lsscov.fit_mocks(model, swapped).average == approx(expected, rel=1e-6)
    for projection in ({"multipoles": [0, 4]}, {"wedges": [0, 0.5, 1]}):
        with pytest.raises(ValueError, match=r"labelled as multipoles \[0, 2\]"):
            lsscov.fit_mocks(model_class(*simulated.SPECTRUM, **options, **projection), ordered)


def test_monopole_model_rejects_quadrupole(tmp_path):
    mocks = synthetic.simulate_correlation_functions(60).rebin(5, weight="x^2")
    labelled = read_labelled_mocks(tmp_path / "a", mocks.x, {"xi2": mocks.values})
    with pytest.raises(ValueError, match=r"labelled as multipoles \[2\]"):
        lsscov.fit_mocks(lsscov.XiBAO(*simulated.SPECTRUM, sigma_nl=5), labelled)
