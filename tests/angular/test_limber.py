import pickle

import dense
import numpy as np
import pytest
from helpers import compute_chi2_error, load_reference
from scipy import integrate, special

import lsscov
from lsscov.inference import apm

pytestmark = pytest.mark.kernels

C_OVER_H0 = 2997.92458
Z = np.linspace(0, 2, 801)
BINS = lsscov.ThetaBins([0, 2, 5, 20, 60, 200], unit="arcmin")


def compute_row_error(matrix, expected):
    return (np.abs(matrix - expected).max(axis=1) / np.abs(expected).max(axis=1)).max()


def compute_kernel_weights(nz, lo, hi, omega_m, omega_lambda, evolution=0):
    """Return r and f dr from their definitions."""
    omega_k = 1 - omega_m - omega_lambda

    def E(z):
        return np.sqrt(omega_m * (1 + z) ** 3 + omega_k * (1 + z) ** 2 + omega_lambda)

    z, dz = dense.build_panels(np.linspace(lo, hi, 201), 8)
    t, dt = dense.build_panels(np.array([0.0, 1]), 30)
    radial, root = z * (dt / E(z[:, None] * t)).sum(axis=1), np.sqrt(omega_k + 0j)
    r = C_OVER_H0 * (radial if abs(omega_k) < 1e-9 else (np.sinh(root * radial) / root).real)
    return r, (nz(z) / (nz(z) @ dz)) ** 2 * E(z) / C_OVER_H0 * (1 + z) ** -evolution * dz


def bimodal_nz(z):
    return 7 * np.exp(-(((z - 0.5) / 0.08) ** 2) / 2) + 3 * np.exp(-(((z - 1.2) / 0.1) ** 2) / 2)


def test_apm_reference():
    limber = apm.build_limber()
    assert (
        compute_row_error(
            limber.matrix(apm.BINS, apm.build_k_edges()), load_reference("apm_kernel_matrix.txt")
        )
        < 1e-4
    )
    assert limber.effective_redshift == pytest.approx(0.11, abs=0.01)


@pytest.mark.parametrize("cosmology", [(0.3, 0.7, 0), (0.3, 0, 1.5), (0.6, 0.9, -1)])
def test_curvature_matches_direct_integration(cosmology):
    options = dict(zip(("omega_m", "omega_lambda", "evolution"), cosmology, strict=True))
    limber = pickle.loads(pickle.dumps(lsscov.Limber(Z, 1e6 * bimodal_nz(Z), **options)))
    r, f_dr = compute_kernel_weights(bimodal_nz, 0, 2, *cosmology)
    k, K = np.r_[0, np.geomspace(0.003, 2, 12)], np.geomspace(0.5, 1e5, 9)
    assert (
        compute_row_error(
            limber.matrix(BINS, k), dense.compute_limber_matrix(BINS.radians, k, r, f_dr)
        )
        < 1e-5
    )
    expected = apm.compute_p_norm(K[:, None] / r) @ (f_dr / r**2)
    np.testing.assert_allclose(limber.p2(apm.compute_p_norm, K), expected, rtol=1e-5)
    assert integrate.simpson(limber.kernel(r), x=r) == pytest.approx(f_dr.sum(), rel=1e-5)
    assert limber.kernel([-1, 1e5]).tolist() == [0, 0]


def test_w_of_a_power_law():
    """P = k^-1.2 projects to a power law in theta, by the Mellin transform of J0."""
    r, f_dr = compute_kernel_weights(bimodal_nz, 0, 2, 0.3, 0.7)
    amplitude = (f_dr @ r**-0.8) * 2**-0.2 * special.gamma(0.4) / special.gamma(0.6) / (2 * np.pi)
    expected = amplitude * 2 * np.pi * np.diff(BINS.radians**1.2) / 1.2 / BINS.areas
    result = lsscov.Limber(Z, bimodal_nz, omega_m=0.3).w(lambda k: k**-1.2, BINS)
    np.testing.assert_allclose(result, expected, rtol=1e-5)


def test_band_matrices_agree_with_the_projection():
    limber, k, K = (
        apm.build_limber(),
        np.r_[0, np.geomspace(1e-4, 30, 2000)],
        np.geomspace(1, 300, 7),
    )
    bands = apm.compute_p_norm((k[1:] + k[:-1]) / 2)
    np.testing.assert_allclose(
        limber.p2_matrix(K, k) @ bands, limber.p2(apm.compute_p_norm, K), rtol=1e-4
    )
    np.testing.assert_allclose(
        limber.matrix(apm.BINS, k) @ bands, limber.w(apm.compute_p_norm, apm.BINS), rtol=1e-4
    )


@pytest.mark.parametrize(
    ("z", "nz"),
    [
        ([0.5, 0.501], [4]),
        ([0.5, 0.501], [1, 1]),
        (np.arange(0.0005, 1, 0.001), np.arange(1000) == 500),
    ],
)
def test_a_single_bin_is_a_top_hat(z, nz):
    r, f_dr = compute_kernel_weights(np.ones_like, 0.5, 0.501, 0.3, 0.7)
    limber, k = lsscov.Limber(z, nz, omega_m=0.3), np.linspace(0, 0.3, 7)
    assert (
        compute_row_error(
            limber.matrix(BINS, k), dense.compute_limber_matrix(BINS.radians, k, r, f_dr)
        )
        < 1e-4
    )
    assert limber.p2(apm.compute_p_norm, 100) == pytest.approx(
        apm.compute_p_norm(100 / r) @ (f_dr / r**2), rel=1e-5
    )


def test_a_very_narrow_peak_on_an_uneven_grid():
    z = np.r_[0, np.linspace(0.6994, 0.7006, 200), 3]

    def nz(z):
        return np.exp(-(((z - 0.7) / 1e-4) ** 2) / 2)

    r, f_dr = compute_kernel_weights(nz, 0.699, 0.701, 0.3, 0.7)
    z[[1, -2]] = 0.699, 0.701
    result = lsscov.Limber(z, nz, omega_m=0.3).p2(apm.compute_p_norm, 100)
    assert result == pytest.approx(apm.compute_p_norm(100 / r) @ (f_dr / r**2), rel=1e-4)


def test_a_tabulated_power_is_not_silently_extrapolated():
    limber, k = apm.build_limber(), np.geomspace(1e-5, 1e3, 500)
    short = (k[k < 1], apm.compute_p_norm(k[k < 1]))
    for action in (
        lambda: limber.p2(short, [300]),
        lambda: limber.w(short, apm.BINS),
        lambda: lsscov.w_covariance(apm.BINS, limber.spectrum(short), apm.SURVEY),
    ):
        with pytest.raises(ValueError, match="Extend the table"):
            action()
    table, function = (
        lsscov.w_covariance(apm.BINS, limber.spectrum(power), apm.SURVEY)
        for power in ((k, apm.compute_p_norm(k)), apm.compute_p_norm)
    )
    assert compute_chi2_error(table, function) < 1e-5


@pytest.mark.parametrize(
    ("z", "nz", "options", "message"),
    [
        ([0.5], [1], {}, "two edges"),
        ([0, 1, 2], [1], {}, "nz has shape"),
        ([0, 1, 2], [0, 0, 0], {}, "must be positive"),
        ([0, 1, 2], [1, -1, 1], {}, "must be positive"),
        ([0, 1, 2], [1, np.nan, 1], {}, r"nz\[1\] is nan"),
        ([0, 2, 1], [1, 1, 1], {}, "z must increase"),
        ([0, 3], [1], {"omega_lambda": 3}, "does not reach"),
    ],
)
def test_invalid_input_raises(z, nz, options, message):
    with pytest.raises(ValueError, match=message):
        lsscov.Limber(z, nz, omega_m=0.3, **options)


def test_callable_nz_is_sampled_adaptively():
    def nz(z):
        return np.exp(-(((z - 0.6) / 0.01) ** 2) / 2)

    z = np.linspace(0.5, 0.7, 2001)
    coarse, fine = lsscov.Limber([0, 1, 2], nz, omega_m=0.3), lsscov.Limber(z, nz(z), omega_m=0.3)
    np.testing.assert_allclose(
        coarse.p2(apm.compute_p_norm, [30, 300]), fine.p2(apm.compute_p_norm, [30, 300]), 1e-5
    )
