import numpy as np
import pytest
import simulated_fits as simulated
from helpers import compute_scaled_error

import lsscov
from lsscov.inference import apm

Z = np.linspace(0, 1.5, 301)
NZ = np.exp(-(((Z - 0.55) / 0.06) ** 2) / 2)
LIMBER = lsscov.Limber(Z, NZ, omega_m=0.3)
BINS = lsscov.ThetaBins(np.geomspace(5, 300, 17), unit="arcmin")
FINE_BINS = lsscov.ThetaBins(np.geomspace(5, 300, 31), unit="arcmin")
SURVEY = lsscov.Survey(area_deg2=2000, density_arcmin2=0.1)


def compute_cdm_power(k):
    return lsscov.cdm_power(k, 0.18, 1.0)


@pytest.mark.parametrize("power", [compute_cdm_power, lambda k: 500 * (k + 1e-4) ** -1.0])
def test_amplitude_is_unbiased_with_calibrated_error(power, rng):
    pulls = simulated.simulate_amplitude_pulls(rng, power, BINS, LIMBER, SURVEY, 30)
    assert abs(np.mean(pulls)) < 0.3
    assert 0.7 < np.std(pulls) < 1.3


def test_guard_bands_and_constant_offset_are_marginalised():
    w = LIMBER.w(compute_cdm_power, BINS)
    result = lsscov.deproject(w, BINS, LIMBER, SURVEY)
    assert len(result.all_edges) > len(result.k_edges)
    assert compute_scaled_error(result.precision, np.linalg.inv(result.covariance)) < 1e-8
    shifted = lsscov.deproject(w - 0.01, BINS, LIMBER, SURVEY)
    assert (np.abs(shifted.power - result.power) < 0.01 * result.sigma).all()


def test_small_scale_power_does_not_bias_precise_survey():
    bins = lsscov.ThetaBins(np.geomspace(6, 400, 25), unit="arcmin")
    z = np.linspace(0, 3, 601)
    limber = lsscov.Limber(z, np.exp(-(((z - 1.1) / 0.12) ** 2) / 2), omega_m=0.31)
    survey = lsscov.Survey(area_deg2=14000, density_arcmin2=3)
    for power in (lambda k: lsscov.cdm_power(k, 0.3, 1.1), lambda k: 350 * (k + 3e-4) ** -1.15):
        result = lsscov.deproject(limber.w(power, bins), bins, limber, survey)
        offset = result.power - power(result.k)
        assert offset @ result.precision @ offset < 0.2 * len(offset)


def test_expected_includes_oscillations_narrower_than_band():
    def compute_oscillating_power(k):
        return compute_cdm_power(k) * (1 + 0.1 * np.sin(105 * k) * np.exp(-((k / 0.2) ** 2)))

    result = lsscov.deproject(LIMBER.w(compute_oscillating_power, BINS), BINS, LIMBER, SURVEY)
    offsets = (
        result.power - model
        for model in (
            result.expected(compute_oscillating_power),
            compute_oscillating_power(result.k),
        )
    )
    exact, at_centres = (offset @ result.precision @ offset for offset in offsets)
    assert exact < 0.01 < at_centres


def test_custom_bands_covariance_and_four_point_terms():
    arguments = (apm.reconstruct_w(), apm.BINS, apm.build_limber(), apm.SURVEY)
    gaussian = lsscov.deproject(*arguments, k_edges=[0, 0.05, 0.1, 0.2])
    assert gaussian.k_edges.tolist() == [0, 0.05, 0.1, 0.2]
    mocks = lsscov.deproject(*arguments, covariance=lsscov.Estimate(gaussian.w_covariance, 200))
    assert mocks.m1 == lsscov.corrections(200, 40, mocks.n_modes + 1).m1_exact
    for terms in ({"r_a": 1, "r_b": 1, "q": 1}, {"rank_one": 0.0025}):
        non_gaussian = lsscov.deproject(*arguments, **terms)
        assert non_gaussian.w_covariance[0, 0] > 1.1 * gaussian.w_covariance[0, 0]


def test_invalid_input_raises():
    w = LIMBER.w(compute_cdm_power, BINS)
    for values, options, message in [
        (w[:-1], {}, "15 values and there are 16 annuli"),
        (-w, {}, "does not fall with angle"),
        (w, {"k_edges": [0.01, 0.1]}, "Start them at 0"),
    ]:
        with pytest.raises(ValueError, match=message):
            lsscov.deproject(values, BINS, LIMBER, SURVEY, **options)


def test_unresolved_bao_are_within_error_of_deep_survey(rng, linear):
    power = simulated.build_galaxy_power(*linear["mgs"])
    pulls = simulated.simulate_amplitude_pulls(rng, power, *simulated.build_deep_survey(), 15)
    assert abs(pulls.mean()) < 0.7
    assert np.mean(np.abs(pulls) < 1.96) > 0.85


def test_unresolved_bao_term_matches_its_definition():
    """The term is mean(d d'), where d is the error that the BAO add to the band powers."""
    result = lsscov.deproject(LIMBER.w(compute_cdm_power, BINS), BINS, LIMBER, SURVEY)
    offsets = [
        lsscov.invert(
            result.w + change, result.w_covariance, result.kernel, result.all_edges,
            p_norm=result.p_norm, p_bias=result.p_bias, free_offset=True,
        ).power[: len(result.k)] - result.power
        for change in result.unresolved_w
    ]  # fmt: skip
    expected = np.transpose(offsets) @ offsets
    assert compute_scaled_error(result.covariance - result.statistical_covariance, expected) < 1e-6
    assert compute_scaled_error(result.repeated().covariance, result.covariance) < 1e-10


def test_covariance_that_does_not_describe_w_raises(rng):
    w = LIMBER.w(compute_cdm_power, FINE_BINS)
    covariance = lsscov.w_covariance(FINE_BINS, LIMBER.spectrum(compute_cdm_power), SURVEY)
    noisy_w = w + 3 * rng.multivariate_normal(0 * w, covariance)
    with pytest.raises(ValueError, match=r"does not describe w: chi2 = .* covariance=.* r_a="):
        lsscov.deproject(noisy_w, FINE_BINS, LIMBER, SURVEY)
    assert (
        lsscov.deproject(noisy_w, FINE_BINS, LIMBER, SURVEY, covariance=9 * covariance).p_value
        > 0.01
    )
    assert (
        lsscov.deproject(noisy_w, FINE_BINS, LIMBER, SURVEY, covariance=covariance).p_value < 1e-6
    )


def test_wide_bands_do_not_reject_covariance():
    w = LIMBER.w(lambda k: compute_cdm_power(k) * (1 + 0.4 * np.sin(3 * np.log(k))), FINE_BINS)
    result = lsscov.deproject(w, FINE_BINS, LIMBER, SURVEY, k_edges=[0, 0.1, 0.5], n_modes=2)
    assert result.p_value < 1e-6
    assert result.chi2 > 2 * result.dof


def test_implied_bias_recovers_bias_and_reveals_wrong_unit():
    growth = 0.754  # D(z = 0.55) for Omega_m = 0.3, by integrating the growth equation
    w = 1.8**2 * LIMBER.w(lambda k: lsscov.cdm_power(k, 0.16, 0.81 * growth), BINS)
    assert lsscov.deproject(w, BINS, LIMBER, SURVEY).implied_bias == pytest.approx(1.8, rel=0.01)
    divided = lsscov.Limber(Z, NZ, omega_m=0.3, bias=3, evolution=2)
    assert lsscov.deproject(w, BINS, divided, SURVEY).implied_bias == pytest.approx(1.8, rel=0.01)
    in_arcsec = lsscov.ThetaBins(BINS.edges, "arcsec")
    assert lsscov.deproject(w, in_arcsec, LIMBER, SURVEY).implied_bias < 0.6


def test_covariance_object_is_exact_and_aligned():
    w = LIMBER.w(compute_cdm_power, BINS)
    matrix = lsscov.w_covariance(BINS, LIMBER.spectrum(compute_cdm_power), SURVEY)
    expected = lsscov.deproject(w, BINS, LIMBER, SURVEY, covariance=matrix)
    exact = lsscov.Covariance(matrix, edges=BINS.edges)
    result = lsscov.deproject(w, BINS, LIMBER, SURVEY, covariance=exact)
    assert (result.hartlap, result.m1) == (1, 1)
    np.testing.assert_array_equal(result.covariance, expected.covariance)
    misaligned = lsscov.Covariance(matrix, edges=2 * BINS.edges)
    with pytest.raises(ValueError, match="matches no bin"):
        lsscov.deproject(w, BINS, LIMBER, SURVEY, covariance=misaligned)
