import tracemalloc

import dense
import numpy as np
import pytest
from helpers import compute_chi2_error

import lsscov
from lsscov.inference import apm

pytestmark = pytest.mark.kernels

BINS = lsscov.ThetaBins([0, 0.5, 1, 2, 4, 7], "deg")
DENSITIES = np.array([2e5, 5e5, 1e5])
SURVEY = lsscov.Survey(area_sr=1.2, density_sr=DENSITIES)
ALL_PAIRS = list(zip(*np.triu_indices(3), strict=True))


def compute_spectra(K, n=3):
    """Cross spectra that change sign, and a step at l = 300."""
    loadings = np.cos(np.arange(n)[:, None, None] * np.log(K + 5) / 2 + np.arange(2)[:, None])
    mixed = np.einsum("aik,bik->abk", loadings, loadings) + 0.3 * np.eye(n)[..., None]
    return (
        mixed * 1e-4 * (1 + (K / 30) ** 2) ** -0.7 * np.exp(-((K / 1500) ** 2)) * (1 + (K < 300.5))
    )


@pytest.mark.parametrize(("name", "tolerance"), [("curved", 1e-3), ("flat", 2e-3)])
def test_des_y6(des_y6, data, name, tolerance):
    result = lsscov.w_covariance(*des_y6, curved=name == "curved")
    reference = np.loadtxt(data.parent / f"reference/des_y6_w_covariance_{name}.txt")
    assert compute_chi2_error(result, reference) < tolerance


@pytest.mark.parametrize("cross", [False, True, [(2, 0), (1, 1)]])
def test_flat_sky_against_direct_quadrature(cross):
    pairs = {"False": [(0, 0), (1, 1), (2, 2)], "True": ALL_PAIRS}.get(str(cross), cross)
    K, weights = dense.build_panels(dense.build_half_period_panels(BINS.radians, 7000, [300.5]), 12)
    B = dense.compute_jbar(BINS.radians, K)
    exact = dense.compute_binned_covariance(
        B, K * weights, compute_spectra(K), 1 / DENSITIES, pairs, 1.2, BINS.areas
    )
    assert (
        compute_chi2_error(lsscov.w_covariance(BINS, compute_spectra, SURVEY, cross=cross), exact)
        < 1e-5
    )


@pytest.mark.parametrize(
    "edges",
    [BINS.edges, np.geomspace(0.1, 90, 14), np.linspace(0, 180, 19), [0, 180], [170, 175, 179]],
)
def test_the_sphere_against_a_sum_over_every_multipole(edges):
    bins, C = lsscov.ThetaBins(edges, "deg"), compute_spectra(np.arange(7000.0))
    exact = dense.compute_curved_covariance(bins.radians, C, 1 / DENSITIES, ALL_PAIRS, 1.2)
    assert (
        compute_chi2_error(
            lsscov.w_covariance(bins, compute_spectra, SURVEY, curved=True, cross=True), exact
        )
        < 1e-5
    )
    one = lsscov.w_covariance(bins, lambda K: compute_spectra(K)[0, 0], SURVEY[0], curved=True)
    assert compute_chi2_error(one, exact[: len(bins), : len(bins)]) < 1e-5


def test_curved_sky_with_power_law_tail_and_small_angles():
    bins, C = (
        lsscov.ThetaBins([5, 8, 20, 40, 60], "deg"),
        apm.compute_p2(np.arange(200_000.0))[None, None],
    )
    exact = dense.compute_curved_covariance(bins.radians, C, [1e-6], [(0, 0)], 1.31)
    assert (
        compute_chi2_error(
            lsscov.w_covariance(bins, apm.compute_p2, apm.SURVEY, curved=True), exact
        )
        < 1e-5
    )
    with pytest.raises(ValueError, match="curved=True"):
        lsscov.w_covariance(bins, apm.compute_p2, apm.SURVEY)
    small_bins = lsscov.ThetaBins(np.geomspace(10, 100, 8), "arcsec")
    flat = lsscov.w_covariance(small_bins, lambda K: apm.compute_p2(K - 0.5), apm.SURVEY)
    curved = lsscov.w_covariance(small_bins, apm.compute_p2, apm.SURVEY, curved=True)
    assert compute_chi2_error(curved, flat) < 2e-3


def test_a_table_from_l_2_has_no_monopole_or_dipole():
    ell = np.arange(7000.0)
    C = compute_spectra(ell) / (1 + (ell < 300.5)) * (ell >= 2)
    exact = dense.compute_curved_covariance(BINS.radians, C, 1 / DENSITIES, ALL_PAIRS, 1.2)
    for start in (0, 2):
        table = (ell[start:], C[..., start:])
        assert (
            compute_chi2_error(
                lsscov.w_covariance(BINS, table, SURVEY, curved=True, cross=True), exact
            )
            < 1e-5
        )


def test_cuts_and_pair_fraction():
    uncut = lsscov.w_covariance(BINS, compute_spectra, SURVEY, cross=True)
    cuts = [(0.5, None), (1, 4), (None, 4)]
    selected_rows = [1, 2, 3, 4, 7, 8, 11, 12, 13, 17, 18, 22, 23, 25, 26, 27, 28]
    cut = lsscov.w_covariance(BINS, compute_spectra, SURVEY, cross=True, cuts=cuts)
    assert np.array_equal(cut, uncut[np.ix_(selected_rows, selected_rows)])
    points = lsscov.WPoints(BINS, SURVEY, cross=True, cuts=cuts)
    assert (points.labels[4], points.x[4]) == ("w:0:1", 1.5)
    f = np.linspace(0.95, 0.6, 5)
    masked = lsscov.w_covariance(BINS, compute_spectra, SURVEY, cross=True, pair_fraction=f)
    pairs = np.array([(1 + (a == b)) / DENSITIES[a] / DENSITIES[b] for a, b in ALL_PAIRS])
    added = np.outer(pairs, (1 / f - 1) / BINS.areas).ravel() / 1.2
    np.testing.assert_allclose(masked - uncut, np.diag(added), atol=1e-20)


def test_peak_memory_is_proportional_to_result():
    bins = lsscov.ThetaBins(np.geomspace(2.5, 250, 21), "arcmin")
    survey = lsscov.Survey(area_deg2=18000, density_arcmin2=np.ones(10))
    lsscov.w_covariance(BINS, compute_spectra, SURVEY)
    tracemalloc.start()
    result = lsscov.w_covariance(
        bins, lambda K: compute_spectra(K, 10), survey, cross=True, curved=True
    )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result.shape == (1100, 1100)
    assert peak < 5 * result.nbytes
    assert np.linalg.eigvalsh(result)[0] > 0


def test_limber_cross_spectra():
    z, K, bias = np.linspace(0, 1.5, 301), np.array([10.0, 100, 1000]), np.array([1.2, 1.5, 2])
    nz = np.exp(-(((z - np.array([[0.4], [0.55], [0.8]])) / 0.07) ** 2) / 2)
    limber = lsscov.Limber(z, nz * [[1], [7], [0.1]], omega_m=1, bias=bias)
    r, per_length = 2 * 2997.92458 * (1 - (1 + z[1:]) ** -0.5), (1 + z[1:]) ** 1.5 / 2997.92458
    W = bias[:, None] * nz[:, 1:] / (nz.sum(axis=1, keepdims=True) * z[1])
    exact = np.einsum(
        "az,bz,kz->abk", W, W, apm.compute_p_norm(K[:, None] / r) * per_length / r**2 * z[1]
    )
    np.testing.assert_allclose(
        limber.p2(apm.compute_p_norm, K), exact, rtol=1e-4, atol=1e-5 * exact[2, 2, -1]
    )
    np.testing.assert_allclose(limber[1].p2(apm.compute_p_norm, K), exact[1, 1], rtol=1e-4)
    joint = lsscov.w_covariance(BINS, limber.spectrum(apm.compute_p_norm), SURVEY)
    single_bin = lsscov.w_covariance(BINS, limber[2].spectrum(apm.compute_p_norm), SURVEY[2])
    assert compute_chi2_error(joint[10:, 10:], single_bin) < 1e-5


def test_invalid_arguments_raise():
    K = np.arange(7000.0)
    C = compute_spectra(K)
    for p2, options, message in [
        ((K, C[:2, :2]), {}, "3 redshift bins"),
        ((K, np.triu(C.T).T), {}, "must equal"),
        ((K, C + 1e-3 * (1 - np.eye(3))[..., None]), {}, "must not exceed"),
        ((K[:200], C[..., :200]), {}, "Extend the table"),
        (compute_spectra, {"cross": [(0, 1), (1, 0)]}, "twice"),
        (compute_spectra, {"cuts": [(1, 2)] * 2}, "cuts has shape"),
        (compute_spectra, {"pair_fraction": 0}, "above 0"),
    ]:
        with pytest.raises(ValueError, match=message):
            lsscov.w_covariance(BINS, p2, SURVEY, **options)
    with pytest.raises(ValueError, match=r"survey\[i\]"):
        lsscov.four_point_covariance(BINS, apm.compute_p2, SURVEY, r_a=1, r_b=1, q=1)


def power_law_spectra(K):
    return np.eye(3)[..., None] * 1e-4 / (1 + K) ** 1.2


def test_cuts_by_bin_or_by_pair():
    bins = lsscov.ThetaBins(np.arange(1.0, 8), "deg")
    survey = lsscov.Survey(area_sr=1, density_sr=[1e6, 2e6, 3e6])
    cuts, crosses = [(1, 3), (4, 7), (None, 5)], [(0, 1), (0, 2), (1, 2)]
    points = lsscov.WPoints(bins, survey, cross=True, cuts=cuts)
    assert np.bincount(points.pair).tolist() == [2, 0, 2, 3, 1, 4]
    assert lsscov.w_covariance(bins, power_law_spectra, survey, cross=True, cuts=cuts).shape == (
        12,
        12,
    )
    with pytest.raises(ValueError, match="could be for the redshift bins or for the pairs"):
        lsscov.WPoints(bins, survey, cross=crosses, cuts=cuts)
    for keys, counts in [(range(3), [0, 2, 1]), (crosses, [2, 3, 4])]:
        points = lsscov.WPoints(
            bins, survey, cross=crosses, cuts=dict(zip(keys, cuts, strict=True))
        )
        assert np.bincount(points.pair).tolist() == counts


def test_zeros_in_one_spectrum_do_not_affect_others():
    bins, K = lsscov.ThetaBins(np.linspace(0.2, 5, 13), "deg"), np.geomspace(0.01, 1e6, 40)
    survey, table = lsscov.Survey(area_sr=1, density_sr=[1e7] * 3), power_law_spectra(K)
    single_bin = lsscov.w_covariance(
        bins, (K, table[0, 0]), lsscov.Survey(area_sr=1, density_sr=[1e7])
    )
    assert (
        compute_chi2_error(lsscov.w_covariance(bins, (K, table[:1, :1]), survey[0]), single_bin)
        < 1e-5
    )
    table[1, 1, K > 300] = 0
    with pytest.raises(ValueError, match="Extend the table"):
        lsscov.w_covariance(bins, (K, table), survey)
    table[1, 1] = 0
    assert (
        compute_chi2_error(lsscov.w_covariance(bins, (K, table), survey)[:12, :12], single_bin)
        < 1e-5
    )
