"""Figures of covariances from mocks."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter
from numpy.typing import ArrayLike

from .._typing import Floats
from ..covariance.corrections import Corrections, corrections
from ..covariance.simulation import MonteCarlo
from ..mocks.estimators import forecast_errors
from ..mocks.mockset import MockChecks, MockSet
from .figure import create_figure, disable_math_text


def plot_correlation(matrix: Floats, title: str = "") -> Figure:
    """Plot a correlation matrix.

    Parameters
    ----------
    matrix : ndarray, shape (n_bins, n_bins)
        Correlation coefficients, such as `Estimate.correlation`.
    title : str, optional
        The title, drawn as literal text.

    Returns
    -------
    matplotlib.figure.Figure
        The figure, which is neither shown nor saved.
    """
    figure, ((axes,),) = create_figure(size=(5.6, 4.6))
    image = axes.imshow(matrix, cmap="RdBu_r", vmin=-1, vmax=1, origin="lower")
    axes.set(xlabel="bin", ylabel="bin")
    disable_math_text(axes.set_title(title))
    figure.colorbar(image, label="correlation")
    return figure


def plot_monte_carlo(results: Sequence[MonteCarlo]) -> Figure:
    """Plot Fig. 1 of Percival et al. (2014), with one panel per (n_bins, n_params).

    Parameters
    ----------
    results : sequence of MonteCarlo
        Results of `lsscov.monte_carlo`, in any order.

    Returns
    -------
    matplotlib.figure.Figure
        The figure, which is neither shown nor saved.
    """
    configurations = sorted({(result.n_bins, result.n_params) for result in results})
    figure, (axes_row,) = create_figure(
        1, len(configurations), (1 + 4 * len(configurations), 4), sharey=True
    )
    for axes, (n_bins, n_params) in zip(axes_row, configurations, strict=True):
        points = [r for r in results if (r.n_bins, r.n_params) == (n_bins, n_params)]
        mock_counts = [point.n_mocks for point in points]
        mock_grid = np.unique(
            np.geomspace(
                max(min(mock_counts) * 0.95, n_bins + 5), max(mock_counts) * 1.1 + 5
            ).astype(int)
        )
        theory = [corrections(int(n), n_bins, n_params) for n in mock_grid]
        series_expansion = np.array([1 + c.A + c.B * (n_params + 1) for c in theory])
        hartlap = np.array([c.hartlap for c in theory])
        curves = {
            "independent": ("o", [c.V for c in theory], series_expansion * [c.m1 for c in theory]),
            "likelihood": ("s", [c.L for c in theory], series_expansion),
            "same_mocks": ("^", hartlap * [c.L for c in theory], hartlap * series_expansion),
        }
        for color, (name, (marker, exact, published)) in zip(
            ["C0", "C1", "C2"], curves.items(), strict=True
        ):
            values, errors = ([getattr(p, key) for p in points] for key in (name, f"{name}_error"))
            axes.errorbar(
                mock_counts, values, errors, fmt=marker, color=color, label=name.replace("_", " ")
            )
            axes.plot(mock_grid, np.asarray(exact), color=color)
            axes.plot(mock_grid, published, "--", color=color)
        axes.axhline(1, color="0.7", lw=0.8)
        axes.set(xscale="log", xlabel="mocks", title=f"{n_bins} bins, {n_params} parameter(s)")
        axes.xaxis.set_minor_formatter(NullFormatter())
    axes_row[0].set_ylabel("variance over that with the true covariance")
    axes_row[-1].legend(title="solid: exact; dashed: eqs. 12, 17, 21", title_fontsize="small")
    return figure


def plot_factors(reference: Corrections, percent: float | None = None) -> Figure:
    """Plot the errors and their correction factors against the number of mocks.

    Parameters
    ----------
    reference : Corrections
        Sets n_bins and n_params; its n_mocks is marked by a vertical line.
    percent : float, optional
        An error increase in per cent, marked by a horizontal line.

    Returns
    -------
    matplotlib.figure.Figure
        The figure, which is neither shown nor saved.
    """
    figure, ((axes,),) = create_figure()
    max_mocks = max(4 * reference.n_mocks, 10 * reference.n_bins)
    mock_grid = np.unique(
        np.geomspace(min(reference.n_mocks, 1.3 * reference.n_bins + 3), max_mocks)
        .round()
        .astype(int)
    )
    for name, label in [
        ("V", "true error, over that with the true covariance"),
        ("m1_exact", r"$\sqrt{m_1}$, on errors from the likelihood"),
        ("m2_exact", r"$\sqrt{m_2}$, on the scatter of the same mocks"),
    ]:
        values = [getattr(dataclasses.replace(reference, n_mocks=int(n)), name) for n in mock_grid]
        axes.plot(mock_grid, 100 * (np.sqrt(values) - 1), label=label)
    axes.axvline(reference.n_mocks, color="0.5", ls=":")
    if percent is not None:
        axes.axhline(percent, color="0.5", ls=":")
    axes.set(xscale="log", xlabel="mocks", ylabel="growth of the error  [%]")
    axes.set_title(f"{reference.n_bins} bins, {reference.n_params} parameter(s)")
    axes.legend()
    return figure


def plot_checks(mock_checks: MockChecks) -> Figure:
    """Plot the leave-one-out chi2, the skewness and kurtosis of each bin, and the convergence.

    Parameters
    ----------
    mock_checks : MockChecks
        The result of `lsscov.check_mocks`.

    Returns
    -------
    matplotlib.figure.Figure
        The figure, which is neither shown nor saved.
    """
    figure, ((chi2_axes, moment_axes, convergence_axes),) = create_figure(1, 3, (13, 3.8))
    chi2_axes.plot(mock_checks.leave_one_out_chi2, ".", ms=3)
    chi2_axes.plot(
        mock_checks.outliers, mock_checks.leave_one_out_chi2[mock_checks.outliers], "o", color="C3"
    )
    chi2_axes.axhline(mock_checks.chi2_limit, color="C3", ls=":")
    chi2_axes.set(xlabel="mock", ylabel=r"leave-one-out $\chi^2$", yscale="log")
    moment_axes.plot(mock_checks.skewness, label="skewness")
    moment_axes.plot(mock_checks.excess_kurtosis, label="excess kurtosis")
    non_gaussian = mock_checks.non_gaussian_bins
    moment_axes.plot(
        non_gaussian,
        mock_checks.skewness[non_gaussian],
        "o",
        color="C3",
        ms=4,
        label="not Gaussian",
    )
    moment_axes.set_xlabel("bin")
    moment_axes.legend()
    convergence = mock_checks.convergence
    convergence_axes.loglog(convergence.n_mocks, convergence.sigma_change, "o", label="measured")
    convergence_axes.loglog(
        convergence.n_mocks, convergence.expected_change, label="independent Gaussian mocks"
    )
    convergence_axes.set(xlabel="first mocks", ylabel=r"rms fractional change of $\sigma$")
    convergence_axes.set_xticks(convergence.n_mocks, map(str, convergence.n_mocks), rotation=45)
    convergence_axes.set_xticks([], minor=True)
    convergence_axes.legend()
    return figure


def plot_error_forecast(
    mocks: MockSet, derivatives: ArrayLike, names: Sequence[str] | None = None
) -> Figure:
    """Plot parameter errors against the number of mocks, for sample and regularised covariances.

    The regularised points are measured on subsets of `mocks`. The sample covariance's curve is
    exact relative to the limit of infinitely many mocks, which is estimated from `mocks`. With
    fewer mocks than bins, the regularised error stands in for that limit, and is an upper bound.

    Parameters
    ----------
    mocks : MockSet
        The available mocks, on the bins of the fit.
    derivatives : array_like, shape (n_params, n_bins)
        As for `Covariance.calibrate_errors`.
    names : sequence of str, optional
        The names of the first parameters, which get one panel each. By default only the first
        parameter is drawn.

    Returns
    -------
    matplotlib.figure.Figure
        The figure, which is neither shown nor saved.
    """
    forecast, names = forecast_errors(mocks, derivatives), names or ["parameter 0"]
    if isinstance(names, str) or len(names) > len(forecast.limit):
        raise ValueError(f"names is {names!r}; give a list of at most {len(forecast.limit)} names.")
    figure, (axes_row,) = create_figure(1, len(names), (1.5 + 4.5 * len(names), 4.2))
    for index, (axes, name) in enumerate(zip(axes_row, names, strict=True)):
        regularized, limit = forecast.regularized[:, index], forecast.limit[index]
        axes.plot(forecast.regularized_counts, regularized, "o-", label="regularised")
        axes.plot(forecast.sample_counts, forecast.sample[:, index], label="sample covariance")
        axes.axhline(limit, color="0.5", ls=":", label="estimated limit")
        axes.set(xscale="log", xlabel="mocks", ylabel="half-width of the 95% interval")
        axes.set_ylim(0.8 * limit, max(2 * limit, 1.1 * regularized.max()))
        disable_math_text(axes.set_title(f"{name}: {mocks.n_bins} bins"))
    axes_row[-1].legend()
    return figure
