from functools import partial

import dense
import numpy as np
import pytest
from helpers import load_reference

import lsscov
from lsscov.inference import apm

pytestmark = pytest.mark.kernels

BINS = lsscov.ThetaBins([0.25, 0.5, 1, 2, 3, 5, 8], unit="deg")
NO_NOISE = lsscov.Survey(area_sr=1.31, density_sr=np.inf)
APM = {"r_a": 1.15, "r_b": 5.3}


def gaussian_p2(K):
    return 2e-4 * np.exp(-((0.02 * K) ** 2) / 2)


def oscillating_p2(K):
    return 1e-4 * (K / 40) ** 2 * np.exp(-((K / 60) ** 2)) * (1 + 0.3 * np.cos(K / 9))


def compute_relative_error(matrix, expected):
    return np.abs(matrix - expected).max() / np.abs(expected).max()


def test_every_method_matches_reference():
    expected = load_reference("four_point_gaussian_spectrum.txt")
    assert (
        compute_relative_error(
            lsscov.four_point_covariance(BINS, gaussian_p2, NO_NOISE, **APM), expected
        )
        < 1e-5
    )
    function = partial(dense.compute_t4bar, gaussian_p2, **APM, n_angles=24)
    assert (
        compute_relative_error(lsscov.t4bar_covariance(BINS, function, NO_NOISE), expected) < 1e-5
    )
    for K in (np.geomspace(0.1, 400, 200), np.linspace(0, 400, 200)):
        table = lsscov.t4bar(gaussian_p2, K[:, None] + 1e-9, K + 1e-9, **APM)
        assert (
            compute_relative_error(lsscov.t4bar_covariance(BINS, (K, table), NO_NOISE), expected)
            < 1e-5
        )


@pytest.mark.parametrize("edges", [BINS.edges, [0, 0.3, 2, 2.1, 6]])
@pytest.mark.parametrize(("r_a", "r_b", "q"), [(3, -3, 0), (0, 0, 1.3), (1, 0, 0.5)])
def test_against_brute_force_with_shot_noise(edges, r_a, r_b, q):
    bins, survey = lsscov.ThetaBins(edges, unit="deg"), lsscov.Survey(area_sr=2, density_sr=3e4)
    options = {"r_a": r_a, "r_b": r_b, "q": q}
    K, weights = dense.build_panels(np.linspace(0, 520, 27), 10)
    expected = dense.compute_four_point(
        bins.radians, oscillating_p2, 2, K, weights, density=3e4, **options
    )
    # The term 2 <P> / n^2 never converges in K; it is the pair count's own variance.
    expected -= dense.compute_four_point(
        bins.radians, oscillating_p2, 2, K, weights, density=3e4, r_a=0, r_b=0
    )
    w = dense.compute_jbar(bins.radians, K) @ (K * weights * oscillating_p2(K)) / (2 * np.pi)
    expected += np.diag(2 * w / (3e4**2 * bins.areas * 2))
    assert (
        compute_relative_error(
            lsscov.four_point_covariance(bins, oscillating_p2, survey, **options), expected
        )
        < 1e-5
    )


def test_apm_power_law_variance_ratios():
    result = lsscov.four_point_covariance(apm.BINS, apm.compute_p2, NO_NOISE, **APM)
    ratios = result.diagonal() / load_reference("apm_w_covariance.txt").diagonal()
    np.testing.assert_allclose(ratios[[0, 1, 9]], [0.73, 0.42, 0.03], rtol=0, atol=0.005)
    K = np.geomspace(0.05, 3e5, 700)
    table = lsscov.t4bar(apm.compute_p2, K[:, None], K, **APM)
    assert (
        compute_relative_error(lsscov.t4bar_covariance(apm.BINS, (K, table), NO_NOISE), result)
        < 5e-5
    )


def test_t4bar_and_its_band_covariance():
    survey, options = lsscov.Survey(area_sr=2, density_sr=3e4), {"r_a": 1, "r_b": 2, "q": 0.7}
    edges = np.array([0, 20, 50, 120.0])
    K, weights = dense.build_panels(edges, 24)
    expected = dense.compute_t4bar(gaussian_p2, K[:, None], K, density=3e4, **options)
    result = lsscov.t4bar(gaussian_p2, K[:, None], K, survey=survey, **options)
    np.testing.assert_allclose(result, expected, rtol=1e-8)
    average = np.repeat(np.eye(3), 24, axis=1) * 2 * K * weights / np.diff(edges**2)[:, None]
    n_modes = survey.area_sr * np.pi * np.diff(edges**2) / (2 * np.pi) ** 2
    bands = average @ expected @ average.T / 2 + np.diag(
        2 * average @ (gaussian_p2(K) + 1 / 3e4) ** 2 / n_modes
    )
    np.testing.assert_allclose(
        lsscov.p2_covariance(edges, gaussian_p2, survey, **options), bands, rtol=1e-8
    )


def test_the_rank_one_form_is_a_separable_t4bar():
    result = lsscov.rank_one_covariance(BINS, gaussian_p2, NO_NOISE, strength=0.0025)
    separable = lsscov.t4bar_covariance(
        BINS, lambda a, b: 0.0025 * gaussian_p2(a) * gaussian_p2(b), NO_NOISE
    )
    assert compute_relative_error(result, separable) < 1e-5


def test_indefinite_total_raises_with_cause():
    bins = lsscov.ThetaBins(np.geomspace(1, 300, 15), unit="arcmin")
    with pytest.raises(ValueError, match=r"hierarchical ansatz .* indefinite"):
        lsscov.total_w_covariance(bins, lambda K: 100 * apm.compute_p2(K), NO_NOISE, r_a=0, r_b=5)


def test_invalid_input_raises():
    K = np.geomspace(0.1, 100, 50)
    table = np.outer(gaussian_p2(K), gaussian_p2(K))
    for action, message in [
        (lambda: lsscov.four_point_covariance(BINS, gaussian_p2, apm.SURVEY, **APM), "needs q"),
        (lambda: lsscov.total_w_covariance(BINS, gaussian_p2, NO_NOISE, r_a=1), "both r_a and r_b"),
        (lambda: lsscov.t4bar_covariance(BINS, (K, table), NO_NOISE), "Extend the table"),
        (lambda: lsscov.t4bar_covariance(BINS, (K, np.tril(table)), NO_NOISE), "symmetric"),
        (lambda: lsscov.t4bar_covariance(BINS, (K, table * np.nan), NO_NOISE), "is nan"),
        (lambda: lsscov.t4bar_covariance(BINS, (K, table[1:]), NO_NOISE), "square"),
    ]:
        with pytest.raises(ValueError, match=message):
            action()


@pytest.mark.parametrize("p2", [apm.compute_p2, lambda K: apm.compute_p2(K) * (1 + (K < 333))])
def test_band_covariance_against_random_pairs_of_wavevectors(p2, rng):
    edges, survey = np.geomspace(10, 3000, 9), lsscov.Survey(area_sr=1, density_sr=np.inf)
    added = lsscov.p2_covariance(edges, p2, survey, r_a=0.01) - lsscov.p2_covariance(
        edges, p2, survey
    )
    for bands in [(4, 4), (4, 5), (1, 6)]:
        a, b = (np.sqrt(rng.uniform(*edges[i : i + 2] ** 2, 10**6)) for i in bands)
        u = rng.uniform(size=10**6)
        sums = np.sqrt((a - b) ** 2 + 4 * a * b * np.sin(np.pi * u**3 / 2) ** 2)
        samples = 0.02 * (p2(a) + p2(b)) ** 2 * p2(sums) * 3 * u**2
        assert abs(added[bands] - samples.mean()) < 4 * samples.std() / 1000


def test_band_covariance_rejects_invalid_input():
    survey, K = lsscov.Survey(area_sr=1, density_sr=np.inf), np.geomspace(50, 1e4, 40)
    with pytest.raises(ValueError, match="indefinite"):
        lsscov.p2_covariance(np.geomspace(10, 3000, 20), apm.compute_p2, survey, r_a=0, r_b=40)
    with pytest.raises(ValueError, match="Extend the table"):
        lsscov.t4bar((K, 1e-2 * K**-0.5), 100, 110, r_a=1, r_b=0)
    with pytest.raises(ValueError, match="diverges"):
        lsscov.t4bar(lambda K: K**-1.35, 100, 100, r_a=1, r_b=0)
