import dense
import numpy as np
import pytest
from helpers import compute_chi2_error, compute_scaled_error, load_reference
from scipy import special

import lsscov
from lsscov.inference import apm

pytestmark = pytest.mark.kernels

NO_NOISE = lsscov.Survey(area_sr=1, density_sr=np.inf)


def test_apm_reference():
    result = lsscov.w_covariance(apm.BINS, apm.compute_p2, apm.SURVEY)
    assert compute_chi2_error(result, load_reference("apm_w_covariance.txt")) < 1e-5
    assert np.array_equal(result, result.T)


def test_white_noise():
    bins = lsscov.ThetaBins([1, 2], unit="arcmin")
    survey = lsscov.Survey(area_deg2=1000, density_arcmin2=1)
    assert lsscov.w_covariance(bins, lambda K: 0, survey)[0, 0] == pytest.approx(5.895e-8, rel=1e-4)
    # The same noise, given as a flat spectrum, tests the oscillating integral and its slow tail.
    bins = lsscov.ThetaBins([0, 1, 1.5, 7, 7.2, 300], unit="arcmin")
    flat = lsscov.w_covariance(bins, lambda K: 1e-7 + 0 * K, NO_NOISE)
    assert compute_chi2_error(flat, np.diag(2e-14 / bins.areas)) < 1e-6


def test_webers_integral():
    bins, width = lsscov.ThetaBins([0, 0.5, 1, 2, 3, 5], unit="deg"), 0.01
    theta, weights = dense.build_panels(bins.radians, 40)
    a, b = theta[:, None], theta
    points = np.exp(-((a - b) ** 2) / (4 * width**2)) * special.i0e(a * b / (2 * width**2))
    average = np.repeat(np.eye(5), 40, axis=1) * 2 * np.pi * theta * weights / bins.areas[:, None]
    expected = average @ points @ average.T / (2 * np.pi * width**2)
    result = lsscov.w_covariance(bins, lambda K: np.exp(-((width * K) ** 2) / 2), NO_NOISE)
    assert compute_chi2_error(result, expected) < 1e-6


@pytest.mark.parametrize("slope", [-0.9, -0.4, 0.3])
def test_power_laws(slope):
    """Weber and Schafheitlin's integral of K^-m J1(K a) J1(K b)."""
    bins, m = lsscov.ThetaBins(np.geomspace(1, 1000, 16), unit="arcmin"), 1 - 2 * slope
    small = np.minimum.outer(bins.radians, bins.radians)
    large = np.maximum.outer(bins.radians, bins.radians)
    edges = (
        small**2
        * large ** (m - 1)
        * special.hyp2f1((3 - m) / 2, (1 - m) / 2, 2, (small / large) ** 2)
    )
    edges *= special.gamma((3 - m) / 2) / (2**m * special.gamma((1 + m) / 2))
    expected = (
        4 * np.pi * np.diff(np.diff(edges, axis=0), axis=1) / np.outer(bins.areas, bins.areas)
    )
    assert (
        compute_chi2_error(lsscov.w_covariance(bins, lambda K: K**slope, NO_NOISE), expected) < 1e-5
    )


BINNINGS = {
    "linear": np.linspace(20, 200, 10),
    "logarithmic": np.geomspace(4, 120, 8),
    "irregular from zero": [0, 3, 20, 22, 60, 150, 153],
}
TABLE_K = np.geomspace(1e-3, 1e9, 200)
SPECTRA = {
    "high-K slope breaks": (
        lambda K: apm.compute_p2(K) * np.clip(K / 7321, 1, 6) ** 1.5,
        [20, 7321, 6 * 7321],
    ),
    "step": (lambda K: apm.compute_p2(K) * np.where(K < 31_415, 1, 0.2), [20, 31_415]),
    "truncated": (lambda K: apm.compute_p2(K) * (K > 3) * (K < 9000), [3, 20, 9000]),
    "resonant oscillation": (lambda K: apm.compute_p2(K) * (1 + 0.5 * np.sin(K * 0.011636)), [20]),
    "high-K peak": (
        lambda K: apm.compute_p2(K) + 1e-6 * np.exp(-(((K - 40_000) / 900) ** 2)),
        [20],
    ),
    "slow tail": (lambda K: 1e-5 * (1 + K) ** -0.1, [0.1, 1, 10]),
    "piecewise linear": (
        lambda K: np.interp(K, TABLE_K, apm.compute_p2(TABLE_K), right=0),
        TABLE_K[:125],
    ),
    "float32": (lambda K: apm.compute_p2(K).astype(np.float32), [20]),
}


@pytest.mark.parametrize("density", [1e6, np.inf])
@pytest.mark.parametrize("spectrum", SPECTRA)
@pytest.mark.parametrize("binning", BINNINGS)
def test_against_direct_quadrature(binning, spectrum, density):
    bins, (p2, kinks) = lsscov.ThetaBins(BINNINGS[binning], unit="arcmin"), SPECTRA[spectrum]
    kinks = [*kinks, *np.geomspace(1, 300, 12)]
    expected = dense.compute_w_covariance(bins.radians, p2, 1, density, 6e5, 8, kinks, tail=True)
    result = lsscov.w_covariance(bins, p2, lsscov.Survey(area_sr=1, density_sr=density))
    assert compute_chi2_error(result, expected) < 1e-5


def test_fine_bins_merge_into_coarse_ones():
    fine = lsscov.ThetaBins(np.geomspace(0.01, 10, 101), unit="deg")
    coarse = lsscov.ThetaBins(fine.edges[::10], unit="deg")
    merge = np.repeat(np.eye(10), 10, axis=1) * fine.areas / coarse.areas[:, None]
    merged = merge @ lsscov.w_covariance(fine, apm.compute_p2, apm.SURVEY) @ merge.T
    assert (
        compute_chi2_error(
            merged, lsscov.w_covariance(coarse, apm.compute_p2, apm.SURVEY, threads=1)
        )
        < 1e-6
    )


def smooth_p2(K):
    return 2e-4 * (1 + (K / 20) ** 2) ** -0.7


def test_tables_match_function():
    expected = lsscov.w_covariance(apm.BINS, smooth_p2, apm.SURVEY)
    K = np.geomspace(0.01, 1e6, 300)
    ells = np.arange(100_000.0)
    for table in [(K, smooth_p2(K)), np.column_stack([K, smooth_p2(K)]), (ells, smooth_p2(ells))]:
        assert compute_chi2_error(lsscov.w_covariance(apm.BINS, table, apm.SURVEY), expected) < 1e-4
    knots = np.array([1e-3, 20, 1e7])
    broken_power_law = lsscov.w_covariance(apm.BINS, (knots, apm.compute_p2(knots)), apm.SURVEY)
    assert compute_chi2_error(broken_power_law, load_reference("apm_w_covariance.txt")) < 1e-5
    with pytest.warns(UserWarning, match="K below 2"):
        from_two = lsscov.w_covariance(apm.BINS, (ells[2:], smooth_p2(ells[2:])), apm.SURVEY)
    assert compute_scaled_error(from_two, expected) < 0.01


@pytest.mark.parametrize("limits", [(10, 1e6), (0.01, 2000)])
def test_suggested_table_range_is_sufficient(limits):
    K = np.geomspace(*limits, 200)
    with pytest.raises(ValueError, match="Extend the table to cover") as error_info:
        lsscov.w_covariance(apm.BINS, (K, smooth_p2(K)), apm.SURVEY)
    low, _, high = str(error_info.value).rstrip(".").split()[-3:]
    K = np.geomspace(float(low) / 1.1, float(high) * 1.1, 400)
    result = lsscov.w_covariance(apm.BINS, (K, smooth_p2(K)), apm.SURVEY)
    assert compute_chi2_error(result, lsscov.w_covariance(apm.BINS, smooth_p2, apm.SURVEY)) < 1e-5


@pytest.mark.parametrize(
    ("p2", "message"),
    [
        (lambda K: apm.compute_p2(K) - 1e-7, "finite and not negative"),
        (lambda K: np.where(K < 500, 1e-4, np.nan), "p2 is nan at K = 5"),
        (lambda K: K**-1.2, r"diverges.*small K, where it goes as K\^-1.20"),
        (lambda K: K**0.5, "diverges.*large K"),
        (lambda K: K**2, r"l \(l \+ 1\)"),
        (lambda K: K[:3], "returned shape"),
        (lambda K: np.random.default_rng(0).uniform(1, 2, K.shape), "too noisy"),
        (([1, 2, 3], [1, 2]), "3 wavenumbers"),
        (([1, 3, 2], [1, 2, 3]), "must increase"),
        (3.0, "function or a table"),
    ],
)
def test_invalid_spectra_raise(p2, message):
    with pytest.raises(ValueError, match=message):
        lsscov.w_covariance(apm.BINS, p2, apm.SURVEY)


def test_invalid_geometry_raises():
    for action, message in [
        (lambda: lsscov.ThetaBins([2.5, 250], unit="deg"), "250 deg, beyond pi"),
        (lambda: lsscov.ThetaBins([1, 3, 2], unit="deg"), r"edges\[2\] = 2 follows 3"),
        (lambda: lsscov.ThetaBins([1, 2], unit="degrees"), "unit is 'degrees'"),
        (lambda: lsscov.Survey(area_sr=5000, density_sr=1), "more than the sphere"),
        (lambda: lsscov.Survey(area_sr=1), "density_sr and density_arcmin2"),
        (lambda: lsscov.Survey(area_sr=1, density_sr=0), "above 0"),
        (
            lambda: lsscov.w_covariance(lsscov.ThetaBins([1, 60], "deg"), smooth_p2, NO_NOISE),
            "30 deg",
        ),
    ]:
        with pytest.raises(ValueError, match=message):
            action()


def test_zero_padded_short_table_raises():
    K = np.arange(0.0, 200)
    with pytest.raises(ValueError, match="Extend the table"):
        lsscov.w_covariance(apm.BINS, (K, apm.compute_p2(K) * (K < 199)), apm.SURVEY)


def test_coarse_smooth_table_uses_spline():
    def p2(K):
        return 2e-4 * (1 + (K / 20) ** 2) ** -0.675

    K = np.geomspace(0.01, 1e7, 30)
    exact, tabulated = (lsscov.w_covariance(apm.BINS, p, apm.SURVEY) for p in (p2, (K, p2(K))))
    assert compute_chi2_error(tabulated, exact) < 3e-3
