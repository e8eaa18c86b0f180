import numpy as np
import pytest
from pytest import approx

import lsscov
from lsscov.mocks import synthetic
from lsscov.plot import fits

MODEL = lsscov.XiBAO(*synthetic.build_linear_power(), sigma_nl=5)


@pytest.fixture(scope="module")
def mocks():
    return synthetic.simulate_correlation_functions(150)


class LineModel:
    parameters = (lsscov.Parameter("$slope", -5, 5), lsscov.Parameter("intercept", -9, 9))

    def prepare(self, bins, reference):
        x = (bins.lower + bins.upper) / 2
        return lsscov.Templates(lambda slope, intercept: np.outer(slope, x) + intercept[:, None])


def test_fit_figure_shows_data_model_and_corrected_chi2(mocks):
    rebinned = mocks.rebin(3, weight="x^2")
    data = rebinned.values.mean(axis=0)
    result = lsscov.fit(MODEL, data, rebinned)
    data_axes, chi2_axes = fits.plot_fit(result).axes
    s = np.arange(33.0, 180, 6)
    points, _, (bars,) = data_axes.containers[0]
    assert points.get_xydata() == approx(np.column_stack([s, s**2 * data]))
    half_lengths = np.ptp(np.array(bars.get_segments())[..., 1], axis=1) / 2
    assert half_lengths == approx(s**2 * rebinned.values.std(axis=0, ddof=1))
    assert data_axes.lines[-1].get_ydata() == approx(s**2 * result.prediction)
    alpha, delta_chi2 = chi2_axes.lines[0].get_data()
    assert alpha[delta_chi2.argmin()] == approx(result.best["alpha"], abs=alpha[1] - alpha[0])
    assert np.ptp(alpha[delta_chi2 < 4]) / 4 == approx(result.error["alpha"], rel=0.1)


def test_fit_figure_contour_encloses_68_percent():
    x = np.arange(1.0, 9) / 4
    result = lsscov.fit(LineModel(), 2 * x + 1, lsscov.Estimate(np.eye(8), 10**6, x=x))
    chi2_axes = fits.plot_fit(result).axes[1]
    offsets = chi2_axes.collections[0].get_paths()[0].vertices - [2, 1]
    assert np.sum((offsets @ [x, np.ones(8)]) ** 2, axis=1) == approx(2.3, abs=0.3)
    assert (chi2_axes.get_xlabel(), chi2_axes.get_ylabel()) == ("$slope", "intercept")
    assert not chi2_axes.xaxis.label.get_parse_math()


def test_mock_fits_figure_shows_every_fit(mocks):
    result = lsscov.fit_mocks(MODEL, mocks.rebin(3, weight="x^2"))
    with_peak, without_peak, scatter = fits.plot_mock_fits(result).axes[0].lines
    points = np.column_stack([result.mean["alpha"], result.error["alpha"]])
    assert with_peak.get_xydata() == approx(points[~result.no_peak])
    assert len(without_peak.get_xdata()) == result.n_no_peak
    assert scatter.get_ydata()[0] == result.scatter["alpha"]


def test_scan_figure_shows_errors_and_bias(mocks):
    result = lsscov.scan_binning(MODEL, mocks, widths=[4, 8, 12], truth=1)
    error_axes, bias_axes = fits.plot_scan(result).axes
    curves = {line.get_label(): line.get_xydata() for line in error_axes.lines}
    assert curves["median likelihood error"] == approx(np.column_stack([[4, 8, 12], result.error]))
    assert curves["scatter of the mocks"][:, 1] == approx(result.scatter)
    assert error_axes.get_title() == f"best width {result.best_width:g}"
    assert bias_axes.containers[0][0].get_ydata() == approx(result.bias)
