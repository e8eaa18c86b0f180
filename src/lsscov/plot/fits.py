"""Figures of BAO and RSD fits, and of the scan over bin widths."""

import numpy as np
from matplotlib.figure import Figure

from ..inference.mock_fits import MockFits
from ..inference.scan import BinningScan
from ..inference.single_fit import Fit, format_result
from .figure import create_figure, disable_math_text


def plot_fit(result: Fit) -> Figure:
    """Plot the data with the best model, and the corrected likelihood.

    Parameters
    ----------
    result : Fit
        The result of `lsscov.fit`.

    Returns
    -------
    matplotlib.figure.Figure
        Left, the data. Right, Delta chi2 of one parameter, or the 68% and 95% contours of the
        first two.
    """
    figure, ((data_axes, chi2_axes),) = create_figure(1, 2, (10, 4))
    x = (result.bins.lower + result.bins.upper) / 2
    is_xi = x.max() > 10
    scale = x**2 if is_xi else np.ones(len(x))
    for column in np.unique(result.bins.column):
        in_block = result.bins.column == column
        data, sigma, model = (
            (scale * y)[in_block] for y in (result.data, result.sigma, result.prediction)
        )
        if result.logarithmic:  # subtract the broadband, which is much larger than the BAO
            smooth = np.polynomial.Polynomial.fit(
                np.log(x[in_block]), model, min(4, len(model) // 3), w=1 / sigma
            )
            data, model = (y - smooth(np.log(x[in_block])) for y in (data, model))
        error_bars = data_axes.errorbar(
            x[in_block], data, sigma, fmt="o", ms=3, label=f"column {column}"
        )
        data_axes.plot(x[in_block], model, color=error_bars[0].get_color())
    if result.bins.column.any():
        data_axes.legend()
    if result.logarithmic:
        data_axes.set(xlabel="k", ylabel="ln P minus a smooth curve")
    else:
        data_axes.set(xlabel="s" if is_xi else "x", ylabel=r"$s^2\,\xi$" if is_xi else "data")
    data_axes.set_title(rf"$\chi^2$ = {result.chi2:.1f} for {result.dof} degrees of freedom")
    names, grid_axes = list(result.axes), list(result.axes.values())
    delta_chi2 = (
        result.chi2_grid.min(axis=tuple(range(2, len(grid_axes)))) - result.chi2
    ) / result.factor
    if len(grid_axes) == 1:
        chi2_axes.plot(grid_axes[0], delta_chi2)
        chi2_axes.set(
            ylabel=r"corrected $\Delta\chi^2$", ylim=(0, min(30, 1.05 * delta_chi2.max() + 0.1))
        )
    else:
        chi2_axes.contourf(
            *grid_axes[:2], delta_chi2.T.clip(0), [0, 2.3, 6.18], colors=["C0", "lightblue"]
        )
        chi2_axes.plot(*(result.best[name] for name in names[:2]), "k+")
        disable_math_text(chi2_axes.set_ylabel(names[1]))
    title = "\n".join(format_result(result, name) for name in names[:2])
    disable_math_text(chi2_axes.set_xlabel(names[0]), chi2_axes.set_title(title))
    return figure


def plot_mock_fits(result: MockFits) -> Figure:
    """Plot each mock's corrected error against its estimate, with the corrected scatter.

    Parameters
    ----------
    result : MockFits
        The result of `lsscov.fit_mocks`.

    Returns
    -------
    matplotlib.figure.Figure
        One panel for each parameter.
    """
    figure, (panels,) = create_figure(1, len(result.mean), (1 + 4 * len(result.mean), 4))
    for axes, name in zip(panels, result.mean, strict=True):
        half_widths = np.ptp(result.interval[name], axis=1) / 2
        for mask, label in [(~result.no_peak, "mocks"), (result.no_peak, "no peak")]:
            axes.plot(result.value[name][mask], half_widths[mask], ".", ms=3, label=label)
        axes.axhline(result.scatter[name], color="k", ls=":", label="scatter")
        disable_math_text(axes.set_xlabel(name), axes.set_ylabel(f"error on {name}"))
    panels[0].legend()
    return figure


def plot_scan(result: BinningScan) -> Figure:
    """Plot errors and bias against bin width, as in Figs. 2 to 5 of Percival et al. (2014).

    Parameters
    ----------
    result : BinningScan
        The result of `lsscov.scan_binning`.

    Returns
    -------
    matplotlib.figure.Figure
        Top, the errors and the scatter. Bottom, the bias.
    """
    figure, ((error_axes,), (bias_axes,)) = create_figure(
        2, 1, (6, 6), sharex=True, height_ratios=[2.2, 1]
    )
    unshifted = result.offset == 0
    for color, label, corrected, raw in [
        ("C0", "median likelihood error", result.error, result.raw_error),
        ("C1", "scatter of the mocks", result.scatter, result.raw_scatter),
    ]:
        error_axes.plot(
            result.width[unshifted], corrected[unshifted], "o-", color=color, label=label
        )
        error_axes.plot(
            result.width[~unshifted], corrected[~unshifted], ".", color=color, alpha=0.5
        )
        error_axes.plot(result.width[unshifted], raw[unshifted], "--", color=color)
    error_axes.plot(
        result.width[unshifted], result.true_error[unshifted], "k-", lw=2, label="true error"
    )
    lacks_peak = [
        row_fits is not None and row_fits.n_no_peak > 0.1 * len(row_fits.chi2)
        for row_fits in result.fits
    ]
    if any(lacks_peak):
        error_axes.plot(
            result.width[lacks_peak],
            result.scatter[lacks_peak],
            "kx",
            ms=10,
            label="over 10% have no peak",
        )
    low, high = result.good_range
    padding = result.width.min() / 4
    error_axes.axvspan(
        low - padding, high + padding, color="0.92", zorder=0, label="within noise of the minimum"
    )
    error_axes.set_ylim(top=min(error_axes.get_ylim()[1], 1.7 * np.nanmin(result.true_error)))
    error_axes.set_ylim(bottom=0.93 * np.nanmin([result.raw_error, result.raw_scatter]))
    error_axes.legend(title="solid: corrected; dashed: raw", title_fontsize="small")
    error_axes.set_title(f"best width {result.best_width:g}")
    bias_axes.errorbar(result.width, result.bias, result.bias_error, fmt="o", ms=3)
    bias_axes.axhline(0, color="0.7", lw=0.8)
    bias_axes.set(xlabel="bin width", ylabel="offset of the mean")
    disable_math_text(error_axes.set_ylabel(f"error on {result.parameter}"))
    return figure
