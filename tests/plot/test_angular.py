import numpy as np
import pytest

import lsscov
from lsscov.inference import apm
from lsscov.plot import angular

INVERSION = apm.invert_reconstructed_w()


def get_error_bars(container):
    """Return the centres and half-lengths of vertical error bars."""
    segments = np.array(container.lines[2][0].get_segments())
    return segments.mean(axis=1), (segments[:, 1, 1] - segments[:, 0, 1]) / 2


def test_w_figure_shows_theta_w_errors_and_correlation():
    figure = angular.plot_inversion_figures(INVERSION, apm.BINS, "$title")["w"]
    theta, sigma = apm.BINS.centres, np.sqrt(INVERSION.w_covariance.diagonal())
    centres, errors = get_error_bars(figure.axes[0].containers[0])
    np.testing.assert_allclose(centres, np.column_stack([theta, theta * INVERSION.w]))
    np.testing.assert_allclose(errors, theta * sigma)
    np.testing.assert_allclose(
        figure.axes[1].images[0].get_array() * np.outer(sigma, sigma), INVERSION.w_covariance
    )
    assert not figure.axes[0].title.get_parse_math()


def test_power_figure_shows_both_errors_and_tested_level():
    test = lsscov.turnover_test(INVERSION, level=15000)
    (axes,) = angular.plot_turnover(INVERSION, test).axes
    expected_errors = [INVERSION.sigma, INVERSION.sigma_conditional]
    for container, expected in zip(axes.containers, expected_errors, strict=True):
        centres, errors = get_error_bars(container)
        np.testing.assert_allclose(centres, np.column_stack([INVERSION.k, INVERSION.power]))
        np.testing.assert_allclose(errors, expected)
    assert list(axes.lines[-1].get_ydata()) == [15000, 15000]


def test_modes_figure_shows_orthonormal_singular_vectors():
    figure = angular.plot_modes(INVERSION, apm.BINS)
    for first_axes in (0, 1):
        vectors = np.array([axes.lines[0].get_ydata() for axes in figure.axes[first_axes::2]])
        np.testing.assert_allclose(vectors @ vectors.T, np.eye(5), atol=1e-8)


def test_added_modes_figure_marks_retained_count():
    figure = angular.plot_added_modes(INVERSION)
    (axes,) = (axes for axes in figure.axes if axes.get_title() == "8 modes (kept)")
    np.testing.assert_allclose(axes.lines[0].get_ydata(), INVERSION.power)


def test_contours_follow_confidence_levels():
    fit = lsscov.fit_cdm(INVERSION)
    (axes,) = angular.plot_contours({"APM": fit}).axes
    assert axes.lines[0].get_xydata().tolist() == [[fit.gamma, fit.sigma8]]
    for path, delta_chi2 in zip(axes.collections[0].get_paths(), [2.296, 5.991], strict=True):
        chi2 = [fit.chi2_on([gamma], [sigma8]).item() for gamma, sigma8 in path.vertices[::20]]
        assert chi2 == pytest.approx([fit.chi2 + delta_chi2] * len(chi2), abs=0.01)


def test_four_point_figure_shows_variance_ratio():
    edges, survey = np.geomspace(5, 500, 7), lsscov.Survey(area_sr=1.31, density_sr=np.inf)
    figure = angular.plot_four_point(edges, apm.compute_p2, survey, [(0.1, 0.2)])
    total = lsscov.p2_covariance(edges, apm.compute_p2, survey, r_a=0.1, r_b=0.2).diagonal()
    gaussian = lsscov.p2_covariance(edges, apm.compute_p2, survey).diagonal()
    np.testing.assert_allclose(figure.axes[2].lines[0].get_ydata(), total / gaussian - 1)


def test_mask_figure_preserves_area_and_shows_sigma_ratio():
    colatitude, longitude = pytest.importorskip("dense_masks").get_pixel_angles(32)
    mask = (abs(colatitude - 120) < 15) * (abs(longitude - 200) < 30) * (longitude - 170) / 60
    survey, bins = lsscov.Survey(mask=mask, density_sr=[1, 2]), lsscov.ThetaBins([1, 2, 3], "deg")
    points = lsscov.WPoints(bins, survey)
    figure = angular.plot_mask_effect(survey, points, np.diag([4.0, 9, 16, 25]), np.eye(4))
    image = figure.axes[0].images[0]
    coverage, width = image.get_array(), np.radians(2 * image.get_extent()[1])
    assert coverage.mean() * width**2 == pytest.approx(survey.area_sr, rel=0.01)
    west, east = np.hsplit(coverage, 2)
    assert east.sum() > 2 * west.sum()
    assert [line.get_ydata().tolist() for line in figure.axes[2].lines[:2]] == [[2, 3], [4, 5]]
