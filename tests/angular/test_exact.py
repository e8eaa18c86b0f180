import pickle

import dense
import numpy as np
import pytest
from helpers import compute_chi2_error

import lsscov

pytestmark = pytest.mark.kernels

Z = np.linspace(0.4, 1.2, 401)
NZ = np.exp(-(((Z - [[0.7], [0.8]]) / [[0.04], [0.05]]) ** 2) / 2)
OPTIONS = {"omega_m": 0.31, "evolution": "linear", "bias": [1.8, 2.0]}
BINS = lsscov.ThetaBins([0.1, 0.3, 1, 2, 4, 8], "deg")
# C_00, C_01 and C_11 at l = 2, 10, 30, 100 and 300, by direct integration.
CHECK_VALUES = {
    False: [
        [2.85692e-05, 1.30042e-06, 2.04797e-05],
        [3.63985e-05, 6.61950e-06, 2.67017e-05],
        [4.24176e-05, 1.16161e-05, 3.32536e-05],
        [1.94480e-05, 5.34579e-06, 1.61883e-05],
        [4.19099e-06, 1.18296e-06, 3.92636e-06],
    ],
    True: [
        [5.64690e-05, 5.17202e-07, 3.86581e-05],
        [5.53044e-05, 3.86124e-06, 3.90562e-05],
        [4.86929e-05, 9.90967e-06, 3.74994e-05],
        [1.98307e-05, 5.21681e-06, 1.64526e-05],
        [4.20070e-06, 1.17938e-06, 3.93391e-06],
    ],
}


def bao_power(k):
    smooth = 1e6 * k / (1 + (k / 0.02) ** 2) ** 1.4
    return smooth * (1 + 0.05 * np.sin(105 * k) * np.exp(-((k / 0.2) ** 2)))


def compute_error(spectra, expected):
    """Return the largest difference relative to the auto spectra."""
    roots = np.sqrt(np.einsum("aak->ak", expected))
    return np.abs((spectra - expected) / (roots[:, None] * roots)).max()


def integrate_directly(nz, z_range, power, multipoles, k_max):
    """Return C_l with RSD, for bias 1.5, Omega_m = 0.3 and linear growth."""
    r_min, r_max = dense.compute_distance(np.array(z_range), 0.3)
    z, dz = dense.build_panels(np.linspace(*z_range, int((r_max - r_min) * k_max / 8) + 3), 10)
    (D, f), r = dense.compute_growth(z, 0.3), dense.compute_distance(z, 0.3)
    weights = nz(z) * dz / (nz(z) @ dz) * D
    k, dk = dense.build_panels(np.linspace(0, k_max, int(k_max * r_max / 5) + 2), 8)
    kernels = [dense.compute_exact_kernels(n, k, r, 1.5 * weights, f * weights) for n in multipoles]
    return 2 / np.pi * np.square(kernels) @ (k**2 * dk * power(k))


@pytest.mark.parametrize("rsd", [False, True])
def test_check_values(data, rsd):
    projection = lsscov.ExactProjection(Z, NZ, **OPTIONS, rsd=rsd)
    spectra = projection.p2(np.loadtxt(data / "linear_pk/patchy.txt"), [2, 10, 30, 100, 300])
    expected = np.array(CHECK_VALUES[rsd]).T[[[0, 1], [1, 2]]]
    assert compute_error(spectra, expected) < 3e-4


def test_des_y6_model(data, des_y6):
    table = np.loadtxt(next((data / "des_y6").glob("nz_*")))
    options = OPTIONS | {"bias": [1.789, 1.729, 1.875, 2.020, 2.148, 2.457]}
    projection = lsscov.ExactProjection(table[:, 0], table[:, 1:].T, **options)
    ell, expected = des_y6[1]
    spectra = projection.p2(np.loadtxt(data / "linear_pk/patchy.txt"), ell[:10])
    # The model includes halofit, which changes these multipoles by 1e-3 and higher ones by more.
    assert compute_error(spectra, expected[..., :10]) < 2e-3


@pytest.mark.parametrize(
    ("nz", "z_range"),
    [
        (np.ones_like, (0.3, 0.36)),
        (np.ones_like, (0.3, 0.302)),
        (lambda z: z**2 * np.exp(-((z / 0.03) ** 1.5)), (0, 0.15)),
        (lambda z: np.exp(-((z / 0.05) ** 2)), (0, 0.15)),
        (lambda z: 1 + np.sin(300 * z), (0.1, 0.2)),
    ],
    ids=["top hat", "thin shell", "broad", "finite at z = 0", "oscillating"],
)
def test_against_direct_integration(nz, z_range):
    def power(k):
        return bao_power(k) * np.exp(-((k / 0.2) ** 2))

    multipoles = [0, 1, 2, 7, 23, 61]
    projection = lsscov.ExactProjection(z_range, nz, omega_m=0.3, bias=1.5, evolution="linear")
    expected = integrate_directly(nz, z_range, power, multipoles, 0.7)
    np.testing.assert_allclose(projection.p2(power, multipoles), expected, rtol=1e-3)


def test_power_with_a_step():
    def nz(z):
        return np.exp(-(((z - 0.3) / 0.02) ** 2) / 2)

    def power(k):
        return bao_power(k) * (k < 0.05)

    multipoles = [5, 30, 37, 41]
    projection = lsscov.ExactProjection([0.2, 0.4], nz, omega_m=0.3, bias=1.5, evolution="linear")
    expected = integrate_directly(nz, (0.2, 0.4), power, multipoles, 0.05)
    np.testing.assert_allclose(projection.p2(power, multipoles), expected, atol=2e-3 * expected[0])


@pytest.mark.parametrize("is_top_hat", [False, True])
def test_interpolation_and_continuation_match_band_sums(is_top_hat):
    """`p2_matrix` transforms each l, with neither the spline nor the fit to Limber's spectra."""
    z, nz = ([0.3, 0.34], [1]) if is_top_hat else (Z, NZ[0])
    projection = lsscov.ExactProjection(z, nz, omega_m=0.3, bias=1.5)
    ell = np.unique(np.geomspace(2, 4000, 37).round())
    edges = np.append(0, np.geomspace(1e-4, 300, 3000))
    expected = projection.p2_matrix(ell, edges) @ bao_power((edges[1:] + edges[:-1]) / 2)
    np.testing.assert_allclose(projection.p2(bao_power, ell), expected, rtol=1e-3)


def test_limber_holds_above_the_multipole_found():
    projection, limber = lsscov.ExactProjection(Z, NZ, **OPTIONS), lsscov.Limber(Z, NZ, **OPTIONS)
    multipole = projection.find_limber_multipole(bao_power)
    ell = np.geomspace(1.05 * multipole, 1e5, 200)
    assert compute_error(projection.p2(bao_power, ell), limber.p2(bao_power, ell + 0.5)) < 1e-3
    ell = np.arange(0.9 * multipole, multipole)
    assert compute_error(projection.p2(bao_power, ell), limber.p2(bao_power, ell + 0.5)) > 1e-3


def test_nonlinear_difference_uses_limber():
    def compute_excess(k):
        return 500 * k**2 / (0.01 + k**3.5)

    projection, ell = lsscov.ExactProjection(Z, NZ, **OPTIONS), np.geomspace(2, 3e4, 30)
    expected = projection.p2(bao_power, ell)
    expected += lsscov.Limber(Z, NZ, **OPTIONS).p2(compute_excess, ell + 0.5)
    arguments = {"power": lambda k: bao_power(k) + compute_excess(k), "linear_power": bao_power}
    assert compute_error(projection.p2(K=ell, **arguments), expected) < 1e-4
    assert compute_error(projection.spectrum(**arguments)(ell), expected) < 1e-4


def test_linear_growth_in_limber():
    z, dz = dense.build_panels(np.linspace(0.4, 1.2, 41), 8)
    r, (D, _) = dense.compute_distance(z, 0.31), dense.compute_growth(z, 0.31)
    nz = np.exp(-(((z - 0.7) / 0.04) ** 2) / 2)
    weights = (nz / (nz @ dz) * D / r) ** 2 * dz * np.sqrt(0.31 * (1 + z) ** 3 + 0.69) / 2997.92458
    limber = lsscov.Limber(Z, NZ[0], omega_m=0.31, evolution="linear")
    assert limber.p2(bao_power, 100) == pytest.approx(weights @ bao_power(100 / r), rel=1e-5)


def test_w_and_matrix_match_a_legendre_sum():
    def power(k):
        return bao_power(k) * np.exp(-((k / 2) ** 2))

    projection, ell = lsscov.ExactProjection(Z, NZ, **OPTIONS), np.arange(15_000.0)
    autos = np.einsum("aak->ak", projection.p2(power, ell))
    expected = (
        autos * (2 * ell + 1) / (4 * np.pi) @ dense.compute_legendre_means(BINS.radians, 14_999).T
    )
    np.testing.assert_allclose(projection.w(power, BINS), expected, rtol=1e-4, atol=2e-7)
    edges = np.append(0, np.geomspace(1e-4, 8, 900))
    from_bands = projection[1].matrix(BINS, edges) @ power((edges[1:] + edges[:-1]) / 2)
    np.testing.assert_allclose(from_bands, expected[1], rtol=2e-4, atol=5e-7)


def test_covariance_matches_a_sum_over_every_multipole():
    projection = pickle.loads(pickle.dumps(lsscov.ExactProjection(Z, NZ, **OPTIONS)))
    survey, k = lsscov.Survey(area_sr=1.3, density_sr=[3e6, 2e6]), np.geomspace(1e-4, 50, 1000)
    spectrum = projection.spectrum((k, bao_power(k)))
    result = lsscov.w_covariance(BINS, spectrum, survey, curved=projection.curved, cross=True)
    spectra, pairs = projection.p2(bao_power, np.arange(20_000.0)), [(0, 0), (0, 1), (1, 1)]
    expected = dense.compute_curved_covariance(
        BINS.radians, spectra, 1 / survey.density_sr, pairs, 1.3
    )
    assert compute_chi2_error(result, expected) < 1e-4


def test_deproject_removes_the_bias_of_limber():
    def power(k):
        return lsscov.cdm_power(k, 0.18, 0.8)

    options = OPTIONS | {"bias": 1.8}
    projection, survey = (
        lsscov.ExactProjection(Z, NZ[0], **options),
        lsscov.Survey(area_sr=5, density_sr=1e7),
    )
    bins = lsscov.ThetaBins(np.linspace(0.2, 8, 27), "deg")
    w, chi2 = projection.w(power, bins), []
    for kernel in (projection, lsscov.Limber(Z, NZ[0], **options)):
        inversion = lsscov.deproject(w, bins, kernel, survey)
        residuals = inversion.power - power(inversion.k)
        chi2.append(residuals @ inversion.precision @ residuals)
        assert inversion.implied_bias == pytest.approx(1.8, rel=0.15)
    assert chi2[0] < 1
    assert chi2[1] > 5


def test_forecast_matches_a_sum_over_multipoles():
    projection, edges = (
        lsscov.ExactProjection(Z, NZ[0], omega_m=0.31, bias=1.8),
        [0, 0.02, 0.05, 0.1],
    )
    ell = np.arange(1.0, 400)
    rows = projection.p2_matrix(ell, edges).T / (projection.p2(bao_power, ell) + 1e-6)
    expected = 2 / (4 * np.pi) * (rows * (ell + 0.5)) @ rows.T
    survey = lsscov.Survey(area_sr=2, density_sr=1e6)
    assert (
        compute_chi2_error(lsscov.best_precision(projection, survey, bao_power, edges), expected)
        < 2e-3
    )


def test_rsd_default_follows_bias():
    assert lsscov.ExactProjection(Z, NZ, omega_m=0.3, bias=2)[1].rsd
    assert not lsscov.ExactProjection(Z, NZ, omega_m=0.3)[1].rsd


def test_invalid_input_raises():
    for options, message in [
        ({"rsd": True}, "needs bias"),
        ({"omega_lambda": 0.5}, "flat universe"),
        ({"evolution": "growth"}, "a number or 'linear'"),
        ({"omega_m": 0, "evolution": "linear"}, "growth is not defined"),
    ]:
        with pytest.raises(ValueError, match=message):
            lsscov.ExactProjection(Z, NZ, **{"omega_m": 0.3} | options)
    projection = lsscov.ExactProjection(Z, NZ, **OPTIONS)
    for k_range, ell in [((1e-4, 0.01), 2), ((0.01, 10), 2), ((1e-4, 1), 3000)]:
        k = np.geomspace(*k_range, 200)
        with pytest.raises(ValueError, match="Extend the table"):
            projection.p2((k, bao_power(k)), ell)
    with pytest.raises(ValueError, match="negative"):
        projection.p2(bao_power, [-1])
    assert projection.p2(lambda k: 0 * k, [3, 3000]) == pytest.approx(
        np.zeros((2, 2, 2)), abs=1e-100
    )
