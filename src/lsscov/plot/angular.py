"""Figures of w(theta) and its inversion. Numbers refer to Eisenstein & Zaldarriaga (2001)."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from .._typing import Floats
from .._utils.linalg import Whitener
from ..angular.geometry import Survey, ThetaBins, WPoints
from ..angular.trispectrum import compute_unchecked_p2_covariance, p2_covariance, t4bar
from ..inference.cdm import Turnover
from ..inference.cdm_surface import CDMFit
from ..inference.inversion import Inversion, whiten_rows
from ..models.spectrum import SpectrumLike, as_spectrum
from .figure import create_figure, disable_math_text

K_LABEL = r"$k$  [$h$/Mpc]"
POWER_LABEL = r"$P(k)$  [(Mpc/$h$)$^3$]"
_MASK_IMAGE_SIZE = 600


def plot_inversion_figures(
    inversion: Inversion, bins: ThetaBins, title: str = ""
) -> dict[str, Figure]:
    """Draw all four figures of an inversion.

    Parameters
    ----------
    inversion : Inversion
        The result of `invert` or `deproject`.
    bins : ThetaBins
        The annuli.
    title : str, optional
        Figure title, drawn as plain text.

    Returns
    -------
    dict of str to matplotlib.figure.Figure
        The keys are 'w', 'power', 'modes' and 'added_modes'.
    """
    measured = (inversion.w, inversion.w_covariance * inversion.hartlap)
    return {
        "w": plot_w(bins, *measured, model=inversion.w_fit, title=title),
        "power": plot_power(inversion, title),
        "modes": plot_modes(inversion, bins),
        "added_modes": plot_added_modes(inversion),
    }


def plot_w(
    bins: ThetaBins,
    w: ArrayLike,
    covariance: Floats,
    *,
    model: Floats | None = None,
    title: str = "",
) -> Figure:
    """Draw theta w with its errors, and their correlation matrix.

    Parameters
    ----------
    bins : ThetaBins
        The annuli.
    w : array_like, shape (n_annuli,)
        The measured correlation function.
    covariance : ndarray, shape (n_annuli, n_annuli)
        The covariance of `w`.
    model : ndarray, shape (n_annuli,), optional
        A model of `w`, drawn as a line.
    title : str, optional
        Figure title, drawn as plain text.

    Returns
    -------
    matplotlib.figure.Figure
        Two panels and a colour bar.
    """
    figure, ((left, right),) = create_figure(1, 2, (9.5, 4), width_ratios=[1.25, 1])
    theta, sigma = bins.centres, np.sqrt(covariance.diagonal())
    left.errorbar(theta, theta * np.asarray(w), theta * sigma, fmt="o", ms=3, label="w")
    if model is not None:
        left.plot(theta, theta * model, label="from the band powers")
        left.legend()
    left.axhline(0, color="0.7", lw=0.8)
    left.set(xlabel=_format_theta_label(bins), ylabel=rf"$\theta\,w(\theta)$  [{bins.unit}]")
    left.set_xscale(_choose_theta_scale(bins))
    disable_math_text(left.set_title(title))
    image = right.imshow(
        covariance / np.outer(sigma, sigma), cmap="RdBu_r", vmin=-1, vmax=1, origin="lower"
    )
    right.set(xlabel="annulus", ylabel="annulus")
    figure.colorbar(image, label="correlation")
    return figure


def plot_mask_effect(
    survey: Survey, points: WPoints, covariance: Floats, area_only_covariance: Floats
) -> Figure:
    """Draw a survey's mask, and the errors of w against those from its area alone.

    Parameters
    ----------
    survey : Survey
        A survey with a mask.
    points : WPoints
        The rows of the two matrices.
    covariance, area_only_covariance : ndarray, shape (n_points, n_points)
        `w_covariance` for `survey` and for `survey.drop_mask()`.

    Returns
    -------
    matplotlib.figure.Figure
        Three panels: the mask in an equal-area projection, both errors, and their ratio.
    """
    if survey.mask is None:
        raise ValueError("survey has no mask to draw; create it with mask=.")
    figure, ((mask_axes, sigma_axes, ratio_axes),) = create_figure(1, 3, (14, 4.2))
    image, radius, (longitude, latitude) = survey.mask.project_image(_MASK_IMAGE_SIZE)
    artist = mask_axes.imshow(image, vmin=0, vmax=1, origin="lower", extent=(-radius, radius) * 2)
    mask_axes.invert_xaxis()
    mask_axes.set(xlabel="east  [deg]", ylabel="north  [deg]")
    area = np.degrees(np.degrees(survey.area_sr))
    mask_axes.set_title(rf"{area:.4g} deg$^2$ around ({longitude:.1f}, {latitude:.1f}) deg")
    figure.colorbar(artist, label="coverage")

    theta = np.asarray(points.x)
    sigma, area_only = (np.sqrt(matrix.diagonal()) for matrix in (covariance, area_only_covariance))
    for index in np.unique(points.pair):
        rows, (a, b) = points.pair == index, points.pairs[index]
        (line,) = sigma_axes.plot(theta[rows], sigma[rows])
        sigma_axes.plot(theta[rows], area_only[rows], "--", color=line.get_color())
        ratio_axes.plot(theta[rows], sigma[rows] / area_only[rows], label=f"bins {a}, {b}")
    ratio_axes.axhline(1, color="0.7", lw=0.8)
    for axes in (sigma_axes, ratio_axes):
        axes.set_xlabel(rf"$\theta$  [{points.unit}]")
        axes.set_xscale("log" if theta.max() > 30 * theta.min() else "linear")
    sigma_axes.set(yscale="log", ylabel=r"$\sigma(w)$")
    sigma_axes.legend(sigma_axes.lines[:2], ["on the mask", "area only"])
    ratio_axes.set(ylabel=r"$\sigma$ on the mask / area only")
    if 1 < len(points.pairs) <= 10:
        ratio_axes.legend()
    return figure


def plot_power(inversion: Inversion, title: str = "") -> Figure:
    """Draw the band powers with their marginal and conditional errors.

    Parameters
    ----------
    inversion : Inversion
        The result of `invert` or `deproject`.
    title : str, optional
        Figure title, drawn as plain text.

    Returns
    -------
    matplotlib.figure.Figure
        One panel, P in (Mpc/h)^3 against k in h/Mpc.
    """
    figure, ((axes,),) = create_figure()
    k, P = inversion.k, inversion.power
    axes.errorbar(k, P, inversion.sigma, fmt="o", ms=4, lw=2, label="other bands free")
    conditional = inversion.sigma_conditional
    axes.errorbar(k, P, conditional, fmt="none", color="k", lw=0.8, capsize=3, label="others fixed")
    p_norm_values = inversion.p_norm[: len(k)]
    axes.plot(k, p_norm_values, ":", color="k", label=r"$P_\mathrm{norm}$")
    axes.set(xscale="log", yscale="log", xlabel=K_LABEL, ylabel=POWER_LABEL)
    axes.set_ylim(p_norm_values.min() / 8, p_norm_values.max() * 6)
    axes.legend()
    disable_math_text(axes.set_title(title))
    return figure


def plot_modes(inversion: Inversion, bins: ThetaBins) -> Figure:
    """Draw matching columns of U and V for up to five modes (Fig. 1).

    Parameters
    ----------
    inversion : Inversion
        The result of `invert` or `deproject`.
    bins : ThetaBins
        The annuli.

    Returns
    -------
    matplotlib.figure.Figure
        One row of two panels per mode.
    """
    last = min(inversion.n_modes + 2, int((inversion.singular_values > 1e-6).sum())) - 1
    mode_indices = np.unique(np.linspace(0, last, 5).round().astype(int))
    # The paper whitens with the symmetric root of C, so rotate from the Cholesky basis to that.
    whitener = Whitener(inversion.w_covariance)
    responses = inversion.modes[mode_indices] * inversion.p_norm @ inversion.kernel.T
    left, _, right = np.linalg.svd(whitener.matrix)
    U = whiten_rows(whitener, responses, inversion.free_offset) @ left @ right
    figure, axes = create_figure(
        len(mode_indices), 2, (8, 1.4 * len(mode_indices) + 0.6), sharex="col"
    )
    k = (inversion.all_edges[1:] + inversion.all_edges[:-1]) / 2
    for (theta_axes, k_axes), index, row in zip(axes, mode_indices, U, strict=True):
        W = inversion.singular_values[index]
        theta_axes.plot(bins.centres, row / W)
        k_axes.plot(k, inversion.modes[index], "o-", ms=3)
        theta_axes.set(ylabel=f"$U_{{{index + 1}}}$", xscale=_choose_theta_scale(bins))
        k_axes.set(ylabel=f"$V_{{{index + 1}}}$", xscale="log")
        k_axes.text(0.02, 0.8, f"W = {W:.3g}", transform=k_axes.transAxes)
    axes[-1, 0].set_xlabel(_format_theta_label(bins))
    axes[-1, 1].set_xlabel(K_LABEL)
    return figure


def plot_added_modes(inversion: Inversion) -> Figure:
    """Draw the power for increasing numbers of modes (Fig. 2).

    Where the two curves coincide, the result does not depend on `p_bias`.

    Parameters
    ----------
    inversion : Inversion
        The result of `invert` or `deproject`.

    Returns
    -------
    matplotlib.figure.Figure
        One panel per mode count, up to six.
    """
    n = inversion.n_modes
    counts = sorted(
        {min(max(n + step, 1), len(inversion.p_norm)) for step in (-6, -4, -2, 0, 2, 4)}
    )
    biased_inversions = [inversion.repeated(p_bias=scale * inversion.p_norm) for scale in (0, 1)]
    figure, grid = create_figure(2, 3, (10, 6), sharex=True, sharey=True)
    p_norm_values = inversion.p_norm[: len(inversion.k)]
    for axes, count in zip(grid.flat, counts, strict=False):
        for result, style, target in zip(
            biased_inversions, ["-", "--"], ["0", r"P_\mathrm{norm}"], strict=True
        ):
            axes.plot(
                result.k, result.power_with(count), style, label=rf"$P_\mathrm{{bias}} = {target}$"
            )
        axes.set(
            xscale="log", yscale="log", ylim=(p_norm_values.min() / 8, p_norm_values.max() * 4)
        )
        label = "1 mode" if count == 1 else f"{count} modes"
        axes.set_title(f"{label} (kept)" if count == n else label)
    for axes in grid.flat[len(counts) :]:
        axes.set_visible(False)
    grid[0, 0].legend()
    figure.supxlabel(K_LABEL)
    figure.supylabel(POWER_LABEL)
    return figure


def _format_theta_label(bins: ThetaBins) -> str:
    return rf"$\theta$  [{bins.unit}]"


def _choose_theta_scale(bins: ThetaBins) -> str:
    widths = np.diff(bins.edges)
    return "log" if widths[-1] > 3 * widths[0] else "linear"


def plot_contours(fits: Mapping[str, CDMFit]) -> Figure:
    """Draw the joint 68% and 95% regions of CDM fits (Figs. 3, 4, 8 and 9).

    Parameters
    ----------
    fits : mapping of str to CDMFit
        The fits, keyed by legend label.

    Returns
    -------
    matplotlib.figure.Figure
        One panel, sigma8 against Gamma.
    """
    figure, ((axes,),) = create_figure()
    corners = []
    for label, fit in fits.items():
        gammas, sigma8s = (np.geomspace(a[0], a[-1], 900) for a in (fit.gammas, fit.sigma8s))
        surface = fit.chi2_on(gammas, sigma8s)
        (marker,) = axes.plot(fit.gamma, fit.sigma8, "+", ms=9, label=label)
        levels = [fit.contour_level(0.6827), fit.contour_level(0.95)]
        axes.contour(
            gammas, sigma8s, surface.T, levels, colors=marker.get_color(), linestyles=["-", "--"]
        )
        rows, columns = np.nonzero(surface <= max(levels[1] + 0.5, surface.min()))
        corners += [(gammas[f(rows)], sigma8s[f(columns)]) for f in (np.min, np.max)]
    (left, bottom), (right, top) = np.min(corners, axis=0), np.max(corners, axis=0)
    axes.set(xlim=(left * 0.98, right * 1.02), ylim=(bottom * 0.98, top * 1.02))
    axes.set(xlabel=r"$\Gamma$", ylabel=r"$\sigma_8$", title="68% and 95% regions")
    disable_math_text(*axes.legend().get_texts())
    return figure


def plot_turnover(inversion: Inversion, test: Turnover) -> Figure:
    """Draw the band powers and the constant spectrum that was tested.

    Parameters
    ----------
    inversion : Inversion
        The result of `invert` or `deproject`.
    test : Turnover
        The result of `turnover_test`.

    Returns
    -------
    matplotlib.figure.Figure
        The figure of `power`, with the tested level.
    """
    figure = plot_power(inversion, f"Test of a flat spectrum: p-value {test.p_value:.3g}")
    (axes,) = figure.axes
    span = [inversion.k[0], inversion.k_edges[test.n_bands]]
    axes.plot(span, [test.level] * 2, color="C3", label="no turnover")
    axes.legend()
    return figure


def plot_four_point(
    K_edges: ArrayLike,
    p2: SpectrumLike,
    survey: Survey,
    amplitudes: Sequence[tuple[float, float]],
    q: float | None = None,
) -> Figure:
    """Draw the hierarchical four-point term in bands of P2 (Figs. 5 to 7).

    Parameters
    ----------
    K_edges : array_like, shape (n_bands + 1,)
        Increasing band edges in angular wavenumber, 1/rad.
    p2 : callable or tuple of array_like
        Angular power spectrum in sr, without shot noise: a vectorised function of K, or a table (K,
        P2).
    survey : Survey
        The area and the density of galaxies.
    amplitudes : sequence of (float, float)
        The (r_a, r_b) of each curve.
    q : float, optional
        Hierarchical three-point amplitude. Required with `r_a` and `r_b` if there is shot noise.

    Returns
    -------
    matplotlib.figure.Figure
        Three panels: T4bar / P2^3, the correlations of bands, and the ratio of four-point to
        Gaussian variance.
    """
    edges, spectrum = np.asarray(K_edges, dtype=np.float64), as_spectrum(p2, "p2", "K")
    K = (edges[1:] + edges[:-1]) / 2
    gaussian = p2_covariance(edges, spectrum, survey).diagonal()
    figure, ((diagonal, correlations, ratio),) = create_figure(1, 3, (12, 3.8), sharex=True)
    for r_a, r_b in amplitudes:
        total = compute_unchecked_p2_covariance(edges, spectrum, survey, r_a, r_b, q)
        reduced = t4bar(spectrum, K, K, r_a=r_a, r_b=r_b) / spectrum(K) ** 3
        (line,) = diagonal.plot(K, reduced, label=f"$r_a$ = {r_a:g}, $r_b$ = {r_b:g}")
        for band in (len(K) // 3, 5 * len(K) // 6):
            coefficients = total[band] / np.sqrt(np.abs(total.diagonal() * total[band, band]))
            correlations.plot(K, coefficients, color=line.get_color())
        ratio.plot(K, total.diagonal() / gaussian - 1)
    for axes in (correlations, ratio):
        axes.axhline(1, color="0.7", lw=0.8)
    diagonal.set(xscale="log", xlabel="$K$", ylabel=r"$\bar T_4(K, K) / P_2^3$")
    correlations.set(xlabel="$K$", ylabel="correlation with the band at 1")
    ratio.set(xlabel="$K$", yscale="log", ylabel="four-point over Gaussian variance")
    diagonal.legend()
    return figure
