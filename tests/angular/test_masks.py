import pickle
from pathlib import Path

import dense
import numpy as np
import pytest
from helpers import compute_chi2_error

import lsscov
from lsscov.angular import mask_covariance

ducc0 = pytest.importorskip("ducc0")
dense_masks = pytest.importorskip("dense_masks")

COLATITUDE, LONGITUDE = dense_masks.get_pixel_angles(32)
LATITUDE = 90 - COLATITUDE
CHECK_MASK = (1 - np.sin(np.radians(LONGITUDE)) ** 2 / 2) * (COLATITUDE < 40) * (LONGITUDE < 270)
CHECK_BINS = lsscov.ThetaBins([4, 8, 12, 16, 20], "deg")
BINS = lsscov.ThetaBins(np.linspace(2, 16, 6), "deg")
FOOTPRINTS = {
    "L shape": ((abs(LATITUDE) < 5) & (LONGITUDE < 45))
    | ((LONGITUDE < 10) & (abs(LATITUDE - 15) < 20)),
    "three patches": (abs(LATITUDE) < 8) & (LONGITUDE % 120 < 14),
    "ring": (COLATITUDE > 12) & (COLATITUDE < 19),
    "gradient": (abs(LATITUDE - 30) < 12) * (LONGITUDE < 40) * (0.1 + 0.9 * LONGITUDE / 40),
    "two stripes": (abs(abs(LATITUDE) - 7) < 3) & (LONGITUDE < 70),
}  # fmt: skip


def check_p2(ell):
    return 1e-4 * np.exp(-((ell / 20) ** 2))


def smooth_p2(ell):
    return 3e-4 / (1 + (ell / 25) ** 2) ** 0.75 * np.exp(-((ell / 45) ** 4))


def sample_pairs(rng, mask, count, separations):
    """Return the mask at random points in it, displaced by `separations` in random directions."""
    healpix = ducc0.healpix.Healpix_Base(round((len(mask) / 12) ** 0.5), "RING")
    points = rng.normal(size=(count, 3))
    points = points[rng.random(count) < mask[healpix.vec2pix(points)]]
    points /= np.linalg.norm(points, axis=1, keepdims=True)
    tangents = np.cross(points, rng.normal(size=points.shape))
    tangents /= np.linalg.norm(tangents, axis=1, keepdims=True)
    angles = separations(len(points))[:, None]
    return mask[healpix.vec2pix(np.cos(angles) * points + np.sin(angles) * tangents)]


@pytest.mark.parametrize(
    ("name", "tolerance"), [("des_outline_with_holes", 0.03), ("cap", 0.03), ("stripe", 0.05)]
)
def test_reference_footprints(name, tolerance):
    file = np.load(Path(__file__).parents[1] / f"reference/masks/{name}.npz")
    survey = lsscov.Survey(mask=file["mask"], density_sr=file["density_sr"])
    bins, p2 = lsscov.ThetaBins(file["edges_deg"], "deg"), (file["ell"], file["c_ell"])
    assert compute_chi2_error(lsscov.w_covariance(bins, p2, survey), file["covariance"]) < tolerance
    area_only = lsscov.w_covariance(bins, p2, survey.drop_mask(), curved=True)
    assert compute_chi2_error(area_only, file["covariance"]) > 0.12


def test_check_values():
    survey = lsscov.Survey(mask=CHECK_MASK, density_sr=1e5)
    assert survey.area_sr == pytest.approx(0.807641, abs=1e-6)
    # The published values sample the mask at pixel centres; lsscov integrates over the pixels.
    expected = [0.67728, 0.60602, 0.53663, 0.47017]
    np.testing.assert_allclose(survey.compute_pair_fractions(CHECK_BINS), expected, rtol=2e-3)
    sigma = np.sqrt(lsscov.w_covariance(CHECK_BINS, check_p2, survey).diagonal())
    np.testing.assert_allclose(1e4 * sigma, [4.30727, 3.17262, 2.68446, 2.44656], rtol=3e-3)


def test_numpy_references_reproduce_check_values():
    theta, c_ell = CHECK_BINS.radians, check_p2(np.arange(65.0))
    geometry = dense_masks.compute_closed_form_geometry(CHECK_MASK, theta)
    responses = dense.compute_legendre_means(theta, 64)
    closed_form = dense_masks.compute_closed_form(geometry, theta, c_ell, 1e-5, responses)
    sigma = np.sqrt(closed_form.diagonal())
    np.testing.assert_allclose(1e4 * sigma, [4.30325, 3.23014, 2.76131, 2.52018], rtol=1e-5)
    sigma = np.sqrt(dense_masks.compute_dense_trace(CHECK_MASK, theta, c_ell, 1e-5).diagonal())
    np.testing.assert_allclose(1e4 * sigma, [4.30727, 3.17262, 2.68446, 2.44656], rtol=4e-3)


@pytest.mark.parametrize("name", FOOTPRINTS)
def test_footprints_against_dense_trace(name):
    mask = FOOTPRINTS[name]
    result = lsscov.w_covariance(BINS, smooth_p2, lsscov.Survey(mask=mask, density_sr=2e5))
    coarse, fine = (
        dense_masks.compute_dense_trace(values, BINS.radians, smooth_p2(np.arange(97.0)), 5e-6)
        for values in (mask, dense_masks.upsample_mask(mask, 2))
    )
    # The error from sampling at pixel centres scales about as the cube of the pixel size.
    assert compute_chi2_error(result, fine + (fine - coarse) / 7) < 0.03


def compute_two_bin_spectra(ell):
    """Return spectra of different shapes, whose correlation changes sign."""
    autos = np.array([smooth_p2(ell), 1e-4 * np.exp(-((ell / 35) ** 2))])
    cross = 0.8 * np.cos(ell / 12) * np.sqrt(autos.prod(axis=0))
    return np.array([[autos[0], cross], [cross, autos[1]]])


def test_probes_match_dense_trace_and_are_reproducible(monkeypatch):
    survey, steps = lsscov.Survey(mask=FOOTPRINTS["two stripes"], density_sr=[2e5, 1e5]), []
    arguments = (BINS, compute_two_bin_spectra, survey)
    expected = lsscov.w_covariance(*arguments, cross=True)
    monkeypatch.setattr(mask_covariance, "_MAX_DENSE_BYTES", 0)
    result = lsscov.w_covariance(*arguments, cross=True, progress=lambda n, _: steps.append(n))
    assert 1e-4 < compute_chi2_error(result, expected) < 0.04
    assert len(steps) > 4
    assert np.array_equal(result, lsscov.w_covariance(*arguments, cross=True))


@pytest.mark.parametrize("radius", [25, 58], ids=["trace", "closed form"])
def test_cross_spectra_against_simulated_maps(rng, radius):
    """Measure w_00, w_01 and w_11 in Gaussian maps with white noise, at nside 16."""
    colatitude, longitude = dense_masks.get_pixel_angles(16)
    mask = (colatitude < radius) * (1 - 0.3 * np.sin(np.radians(longitude)) ** 2)
    bins, noise = lsscov.ThetaBins([8, 16, 24], "deg"), np.array([2e-5, 4e-5])

    def compute_spectra(ell):
        return compute_two_bin_spectra(3 * ell)

    survey = lsscov.Survey(mask=mask, density_sr=1 / noise)
    result = lsscov.w_covariance(bins, compute_spectra, survey, cross=True)

    pixels, ell, sample_count = np.flatnonzero(mask), np.arange(49.0), 20_000
    vectors = ducc0.healpix.Healpix_Base(16, "RING").pix2vec(pixels)
    cosines, weights = (vectors @ vectors.T).clip(-1, 1), mask[pixels] * np.pi / 768

    def evaluate_series(spectrum):
        return np.polynomial.legendre.legval(cosines, spectrum * (2 * ell + 1) / (4 * np.pi))

    blocks = np.block([[evaluate_series(C) for C in row] for row in compute_spectra(ell)])
    factor = np.linalg.cholesky(blocks + np.diag(np.outer(noise, 1 / weights).ravel()))
    maps = rng.standard_normal((sample_count, len(factor)), np.float32) @ np.float32(factor.T)
    maps = maps.reshape(sample_count, 2, -1).swapaxes(0, 1)
    maps -= (maps @ np.float32(weights / weights.sum()))[..., None]
    w = np.empty((sample_count, 3, 2))
    for annulus, (inner, outer) in enumerate(zip(bins.radians, bins.radians[1:], strict=False)):
        Q = ((np.cos(outer) < cosines) & (cosines <= np.cos(inner))) * np.outer(weights, weights)
        filtered = maps @ np.float32(Q / Q.sum())
        w[:, :, annulus] = np.vecdot(maps[[0, 0, 1]], filtered[[0, 1, 1]]).T
    simulated = np.cov(w.reshape(sample_count, 6).T)
    # 20,000 maps leave a chi2 error of about 4% in six dimensions.
    assert compute_chi2_error(result, simulated) < 0.07
    area_only = lsscov.w_covariance(bins, compute_spectra, survey.drop_mask(), cross=True)
    assert compute_chi2_error(area_only, simulated) > 0.15


def test_full_sky_without_monopole_equals_area_only():
    ell = np.arange(2.0, 3000)
    p2, survey = (ell, 1e-4 / (1 + ell / 20) ** 3), lsscov.Survey(mask=np.ones(48), density_sr=1e6)
    bins = lsscov.ThetaBins(np.geomspace(0.5, 60, 9), "deg")
    expected = lsscov.w_covariance(bins, p2, survey.drop_mask(), curved=True)
    assert compute_chi2_error(lsscov.w_covariance(bins, p2, survey), expected) < 3e-3


@pytest.mark.parametrize("hole_fraction", [0, 0.3])
def test_annuli_narrower_than_a_pixel_against_random_pairs(rng, hole_fraction):
    mask = CHECK_MASK * (rng.random(len(CHECK_MASK)) >= hole_fraction)
    bins = lsscov.ThetaBins([0, 0.02, 0.2, 0.5, 1, 1.1, 3], "deg")  # a pixel is 1.8 deg wide
    survey = lsscov.Survey(mask=mask, density_sr=1e5)
    expected = [
        sample_pairs(rng, mask, 10**6, lambda n, x=x: np.arccos(rng.uniform(*x, n))).mean()
        for x in zip(np.cos(bins.radians[1:]), np.cos(bins.radians), strict=False)
    ]
    np.testing.assert_allclose(survey.compute_pair_fractions(bins), expected, rtol=0.01)
    # Without clustering, the variance is that of a Poisson count of pairs.
    pair_counts = survey.area_sr * 1e10 * bins.areas * np.array(expected) / 2
    variances = lsscov.w_covariance(bins, lambda ell: 0 * ell, survey).diagonal()
    np.testing.assert_allclose(variances, 1 / pair_counts, rtol=0.015)


def test_narrow_annuli_merge_into_wide_ones():
    def p2(ell):
        return 3e-4 / (1 + (ell / 25) ** 2) ** 0.75

    survey = lsscov.Survey(mask=CHECK_MASK, density_sr=1e6)
    fine = lsscov.ThetaBins(np.geomspace(0.05, 6, 25), "deg")
    coarse = lsscov.ThetaBins(fine.edges[::4], "deg")
    merge = np.repeat(np.eye(6), 4, axis=1) * fine.areas * survey.compute_pair_fractions(fine)
    merge /= merge.sum(axis=1, keepdims=True)
    merged = merge @ lsscov.w_covariance(fine, p2, survey) @ merge.T
    assert compute_chi2_error(merged, lsscov.w_covariance(coarse, p2, survey)) < 0.01


def test_small_holes_dilute_the_density():
    """Far above the size of the holes, only the number of galaxies changes."""
    mask = dense_masks.upsample_mask(CHECK_MASK > 0, 16)
    bins, holes = (
        lsscov.ThetaBins([2, 4, 6, 8], "deg"),
        np.random.default_rng(1).random(len(mask)) < 0.25,
    )
    result = lsscov.w_covariance(bins, smooth_p2, lsscov.Survey(mask=mask & ~holes, density_sr=1e5))
    expected = lsscov.w_covariance(bins, smooth_p2, lsscov.Survey(mask=mask, density_sr=0.75e5))
    assert compute_chi2_error(result, expected) < 0.015


def test_equivalent_maps_give_the_same_survey():
    nested = CHECK_MASK[ducc0.healpix.Healpix_Base(32, "NEST").nest2ring(np.arange(12288))]
    expected = lsscov.Survey(mask=CHECK_MASK, density_sr=1).compute_pair_fractions(CHECK_BINS)
    for options in [
        {"mask": nested, "nest": True},
        {"mask": np.where(CHECK_MASK > 0, CHECK_MASK, np.nan).tolist()},
        {"mask": np.where(CHECK_MASK > 0, CHECK_MASK, -1.6375e30).astype(">f4")},
        {"mask": np.ma.array(CHECK_MASK + (CHECK_MASK == 0), mask=CHECK_MASK == 0)},
        {"mask": dense_masks.upsample_mask(CHECK_MASK, 8)},
    ]:
        survey = pickle.loads(pickle.dumps(lsscov.Survey(**options, density_sr=[1, 2])))[1]
        np.testing.assert_allclose(survey.compute_pair_fractions(CHECK_BINS), expected, rtol=1e-6)
    survey = lsscov.Survey(mask=dense_masks.upsample_mask(CHECK_MASK, 3), density_sr=1)
    np.testing.assert_allclose(survey.compute_pair_fractions(CHECK_BINS), expected, rtol=1e-3)


def test_cuts_can_remove_annuli_without_pairs():
    survey, bins = (
        lsscov.Survey(mask=COLATITUDE < 12, density_sr=2e5),
        lsscov.ThetaBins([2, 5, 9, 26, 29], "deg"),
    )
    with pytest.raises(ValueError, match="annulus from 26 to 29 deg has no pairs"):
        lsscov.w_covariance(bins, smooth_p2, survey)
    result = lsscov.w_covariance(bins, smooth_p2, survey, cuts=(2, 9))
    expected = lsscov.w_covariance(lsscov.ThetaBins([2, 5, 9], "deg"), smooth_p2, survey)
    assert compute_chi2_error(result, expected) < 1e-4


def test_annuli_with_nearly_all_pairs_raise():
    """The integral constraint then makes the covariance singular."""
    survey = lsscov.Survey(mask=COLATITUDE < 11.5, density_sr=1e6)
    with pytest.raises(lsscov.AccuracyError, match="singular within its accuracy"):
        lsscov.w_covariance(lsscov.ThetaBins(np.linspace(0, 21, 8), "deg"), smooth_p2, survey)


def test_uniform_partial_coverage_only_dilutes_the_density():
    bins = lsscov.ThetaBins([1, 2, 4, 8], "deg")
    surveys = [lsscov.Survey(mask=(COLATITUDE < 40) * m, density_sr=1e5 / m) for m in (1, 0.01)]
    assert compute_chi2_error(*(lsscov.w_covariance(bins, smooth_p2, s) for s in surveys)) < 1e-3


def test_deproject_uses_the_mask():
    """Shot noise dominates, so the result does not depend on the fitted spectrum."""
    z, bins = np.linspace(0, 0.4, 101), lsscov.ThetaBins(np.linspace(1, 9, 9), "deg")
    limber = lsscov.Limber(z, np.exp(-(((z - 0.15) / 0.04) ** 2) / 2), omega_m=0.3)
    w = limber.w(lambda k: lsscov.cdm_power(k, 0.2, 0.9), bins)
    survey = lsscov.Survey(mask=FOOTPRINTS["L shape"], density_sr=1e3)
    masked, area_only = (
        lsscov.deproject(w, bins, limber, s, n_modes=1) for s in (survey, survey.drop_mask())
    )
    p2 = limber.spectrum(lambda k: lsscov.cdm_power(k, 0.2, 0.9))
    ratios = lsscov.w_covariance(bins, p2, survey) / lsscov.w_covariance(
        bins, p2, survey.drop_mask()
    )
    assert ratios[-1, -1] > 1.15
    np.testing.assert_allclose(
        (masked.w_covariance / area_only.w_covariance).diagonal(), ratios.diagonal(), rtol=0.02
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mask": np.ones(1000)}, "has 1000 pixels.*972 for nside 9"),
        ({"mask": np.ones((3, 48))}, r"shape \(3, 48\)"),
        ({"mask": np.arange(12) / 10}, r"is 1.1 at pixel 11.*\[0, 1\]"),
        ({"mask": np.arange(12) / 20 - 0.1}, "is -0.1 at pixel 0"),
        ({"mask": np.full(12, np.inf)}, "is inf at pixel 0"),
        ({"mask": np.full(12, -np.inf)}, "is -inf at pixel 0"),
        ({"mask": np.full(48, np.nan)}, "empty: all of its 48 pixels"),
        ({"mask": np.ones(108), "nest": True}, "nside 3.*power of 2"),
        ({"mask": np.ones(12), "area_sr": 1}, "exactly one of area_sr, area_deg2 and mask"),
        ({"area_sr": 1, "nest": True}, "give mask="),
    ],
)
def test_invalid_masks_raise(options, message):
    with pytest.raises(ValueError, match=message):
        lsscov.Survey(**options, density_sr=1)


def test_pair_fraction_with_a_mask_raises():
    survey = lsscov.Survey(mask=CHECK_MASK, density_sr=1)
    with pytest.raises(ValueError, match="do not give pair_fraction"):
        lsscov.w_covariance(BINS, smooth_p2, survey, pair_fraction=0.9)
