import numpy as np
import pytest
from scipy import stats

import lsscov
from lsscov.plot import mocks as mock_plots


def test_error_forecast_matches_the_errors_of_white_noise(rng):
    mocks = lsscov.MockSet(rng.normal(0, 2, (400, 25)), x=np.arange(25) + 0.5)
    derivatives = [np.ones(25), np.linspace(-1, 1, 25)]
    axes, _ = mock_plots.plot_error_forecast(mocks, derivatives, ["$mean", "slope"]).axes
    (counts, regularized), (sample_counts, sample), (_, limit) = (
        line.get_data() for line in axes.lines
    )
    assert limit[0] == pytest.approx(1.96 * 2 / 5, rel=0.08)
    assert (counts[0], counts[-1]) == (10, 400)
    np.testing.assert_allclose(
        regularized / limit[0], stats.t.ppf(0.975, counts - 1) / 1.96, rtol=0.1
    )
    inflation = (sample_counts - 2) / (sample_counts - 25)
    expected = limit[0] / 1.96 * np.sqrt(inflation) * stats.t.ppf(0.975, sample_counts - 24)
    np.testing.assert_allclose(sample, expected, rtol=1e-4)
    with pytest.raises(ValueError, match="at most 2 names"):
        mock_plots.plot_error_forecast(mocks.drop(np.arange(20, 400)), derivatives, ["a", "b", "c"])


def test_correlation_figure_shows_the_matrix():
    matrix = np.array([[1, -0.3], [-0.3, 1]])
    (image,) = mock_plots.plot_correlation(matrix).axes[0].images
    assert np.array_equal(image.get_array(), matrix)
    assert image.get_clim() == (-1, 1)


def test_factor_figure_shows_the_exact_error_growth():
    counts, growth = (
        mock_plots.plot_factors(lsscov.corrections(100, 20, 3)).axes[0].lines[0].get_data()
    )
    np.testing.assert_allclose(growth, 100 * (np.sqrt((counts - 2) / (counts - 19)) - 1))


def test_monte_carlo_figure_shows_the_simulated_variances():
    results = [lsscov.monte_carlo(n_mocks, 5, runs=100, rng=1) for n_mocks in (20, 40)]
    (axes,) = mock_plots.plot_monte_carlo(results).axes
    for container, name in zip(
        axes.containers, ["independent", "likelihood", "same_mocks"], strict=True
    ):
        assert list(container[0].get_ydata()) == [getattr(result, name) for result in results]


def test_check_figure_marks_the_outlier(rng):
    values = rng.normal(size=(100, 5))
    values[7] += 6
    figure = mock_plots.plot_checks(lsscov.check_mocks(lsscov.MockSet(values)))
    assert list(figure.axes[0].lines[1].get_xdata()) == [7]


def test_figures_display_in_a_notebook():
    from lsscov.plot.figure import create_figure

    assert create_figure()[0]._repr_png_().startswith(b"\x89PNG")
