"""`lsscov invert`, from w(theta) to P(k), and `fit-cdm`, `turnover` and `forecast`."""

import dataclasses
import functools
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from . import angular_options as options
from . import arguments, common
from .parsing import Argument, Option

if TYPE_CHECKING:
    from .._typing import Floats
    from ..angular.geometry import Survey, ThetaBins
    from ..angular.limber import Limber
    from ..covariance.base import Covariance
    from ..inference.cdm_surface import CDMFit
    from ..inference.inversion import Inversion

_FIGURES = ("w", "power", "modes", "added_modes")


def run_invert(
    w: Annotated[str, Argument(help=f"theta and w, in any format: {arguments.TABLE_HELP}")],
    annuli: options.Annuli,
    projection: options.Projection,
    footprint: options.Footprint,
    four_point: options.FourPoint,
    origin: common.CovarianceOptions,
    p2: options.P2 = None,
    covariance: Annotated[Path | None, Option(help="The covariance of w, in any format.")] = None,
    k_edges: Annotated[
        str | None,
        Option(help=f"Edges of the bands, from 0, in h/Mpc: {arguments.GRID_HELP}"),
    ] = None,
    p_norm: Annotated[
        str | None,
        Option(help="A table of k and P_norm: invert as the paper does, fitting no spectrum."),
    ] = None,
    n_modes: Annotated[int | None, Option(help="By default, those with W > 1.")] = None,
    sv_floor: Annotated[float, Option(help="Raise singular values to this.")] = 0.5,
    free_offset: Annotated[
        bool | None,
        Option(help="Marginalise over a constant in w; the default, except with --p-norm."),
    ] = None,
    output: Annotated[
        list[Path] | None,
        Option(
            "--output",
            "-o",
            is_output=True,
            help="Save the result (.npz) or a text table; repeatable.",
        ),
    ] = None,
    figures: Annotated[
        Path | None, Option(is_output=True, help="Draw four figures in this directory.")
    ] = None,
    as_json: common.AsJson = False,
    overwrite: common.Overwrite = False,
    threads: common.Threads = None,
) -> None:
    """Invert w(theta) to band powers P(k), with their covariance."""
    from ..angular.trispectrum import total_w_covariance
    from ..inference import inversion
    from ..inference.deprojection import deproject
    from ..io.matrices import check_text_suffix

    outputs = {path: path.suffix.lower() == ".npz" for path in output or []}
    for path in (path for path, is_npz in outputs.items() if not is_npz):
        check_text_suffix(path, ".npz or .txt")
    figure_paths = (
        [figures / f"{name}.png" for name in _FIGURES] if figures and figures.exists() else []
    )
    common.check_outputs([*outputs, *figure_paths], None, overwrite)

    bins, values = annuli.read_w(w)
    survey, terms = footprint.build_survey(), four_point.read_terms()
    if p_norm is None:
        limber, description = _choose_projection(projection, bins, survey)
    else:
        limber, description = projection.choose_projection(projection.read_distributions(1), None)
    bands = None if k_edges is None else arguments.parse_grid(k_edges, "--k-edges")
    matrix: Floats | Covariance | None = None
    if covariance is not None:
        if p2 is not None or terms:
            raise ValueError("--covariance is used as it is; drop --p2 and the four-point options.")
        matrix = _read_w_covariance(covariance, origin, w, bins)
    elif any(origin):
        common.reject_unused([origin], "describes a matrix, which --covariance gives")
    elif p2 is not None:
        spectrum = arguments.read_two_columns(p2, "--p2")
        with common.show_progress("steps on the mask") as progress:
            matrix = total_w_covariance(
                bins, spectrum, survey, **terms, threads=threads, progress=progress
            )
        terms = {}
    keyword_arguments: dict[str, Any] = {"n_modes": n_modes, "sv_floor": sv_floor}
    if free_offset is not None:
        keyword_arguments["free_offset"] = free_offset
    if p_norm is None:
        with common.show_progress("steps on the mask") as progress:
            result = deproject(
                values, bins, limber, survey, k_edges=bands, covariance=matrix, threads=threads,
                progress=progress, **keyword_arguments, **terms,
            )  # fmt: skip
    elif matrix is None or bands is None:
        raise ValueError("--p-norm needs --k-edges, and either --p2 or --covariance.")
    else:
        kernel, norm = limber.matrix(bins, bands), arguments.read_two_columns(p_norm, "--p-norm")
        result = inversion.invert(values, matrix, kernel, bands, p_norm=norm, **keyword_arguments)

    for path, is_npz in outputs.items():
        if is_npz:
            result.save(path, overwrite=overwrite)
        else:
            _write_table(path, result)
    if figures is not None:
        from ..plot.angular import plot_inversion_figures

        figures.mkdir(parents=True, exist_ok=True)
        for name, figure in plot_inversion_figures(result, bins).items():
            common.save_figure(figure, figures / f"{name}.png")
    fields = {f"annuli_{bins.unit}": [bins.edges[0], bins.edges[-1]], "projection": description}
    common.print_report(fields | build_inversion_fields(result), as_json)


def _choose_projection(
    projection: options.Projection, bins: ThetaBins, survey: Survey
) -> tuple[Limber, str]:
    """Choose the projection by its effect on the errors of w, for a typical CDM spectrum."""
    from ..angular.gaussian import w_covariance
    from ..models.cdm import cdm_power

    def compute_sigma(limber: Limber) -> Floats:
        spectrum = limber.spectrum(lambda k: cdm_power(k, gamma=0.2, sigma8=0.8))
        matrix = w_covariance(bins, spectrum, survey.drop_mask(), curved=limber.curved)
        return matrix.diagonal() ** 0.5

    return projection.choose_projection(projection.read_distributions(1), compute_sigma)


def _read_w_covariance(
    path: Path, origin: common.CovarianceOptions, w: str, bins: ThetaBins
) -> Covariance:
    """Read the block of a covariance that belongs to the measurement `w` on the annuli `bins`."""
    from ..angular.geometry import build_annulus_bins
    from ..covariance.base import align_covariance

    w_path, columns = arguments.split_file_and_columns(w)
    is_same_file = path.exists() and path.samefile(w_path)
    series = columns[-1:] if is_same_file or ":" in str(columns[-1:]) else []
    # A measurement's own file holds the covariance that its authors use as it is.
    origin = origin._replace(exact=origin.exact or (is_same_file and origin.n_mocks is None))
    covariance = origin.read_covariance(path, {"columns": series or None})
    if covariance.x is None and covariance.n_bins != len(bins):
        raise ValueError(
            f"{w_path} has {len(bins)} annuli, and {path} has {covariance.n_bins} rows. Select "
            "its block for this w with --rows."
        )
    return align_covariance(covariance, build_annulus_bins(bins), (str(path), w_path), subset=True)


def build_inversion_fields(result: Inversion) -> dict[str, Any]:
    """Return the report fields of an inversion."""
    names = ["effective_redshift", "n_modes", *(["chi2"] if result.dof > 0 else []), "dof"]
    names += ["p_value", "implied_bias"]
    names += ["hartlap", "m1"] if result.hartlap != 1 else []
    mode_slice = slice(result.n_modes + 3)
    return {name: getattr(result, name) for name in names} | {
        "bands": {
            "k_from": result.k_edges[:-1],
            "k_to": result.k_edges[1:],
            "power": result.power,
            "sigma": result.sigma,
            "sigma_conditional": result.sigma_conditional,
        },
        "modes": {
            "singular_value": result.singular_values[mode_slice],
            "overlap": result.overlaps[mode_slice],
            "bias_significance": result.bias_significance[mode_slice],
        },
    }


def _write_table(path: Path, result: Inversion) -> None:
    import numpy as np

    from ..io.matrices import write_text

    factors = f"hartlap = {result.hartlap:.10g}, m1_exact = {result.m1:.10g}"
    if result.hartlap == 1:
        factors = "none" if result.calibrated_p_value is None else "calibrated on held-out mocks"
    header = [
        "lsscov band powers; k in h/Mpc, P in (Mpc/h)^3",
        f"factors applied: {factors}",
        f"chi2 = {result.chi2:.6g}, dof = {result.dof}, p_value = {result.p_value:.3g}",
        "columns: k_from, k_to, k, P, sigma, and then the band's row of the covariance",
    ]
    edges = result.k_edges
    columns = [edges[:-1], edges[1:], result.k, result.power, result.sigma, result.covariance]
    write_text(path, np.column_stack(columns), header, overwrite=True)


InversionPath = Annotated[Path, Argument(help="An .npz from 'lsscov invert'.")]
KMax = Annotated[float, Option(help="Use the scales below this k, in h/Mpc.")]
Nonlinear = Annotated[bool, Option(help="Apply Peacock & Dodds (1996).")]
Range = Annotated[tuple[float, float] | None, Option(metavar="LO HI", help="The range searched.")]


def run_fit_cdm(
    inversion: InversionPath,
    annuli: options.Annuli,
    projection: options.Projection,
    footprint: options.Footprint,
    k_max: KMax = 0.2,
    nonlinear: Nonlinear = True,
    gamma_range: Range = None,
    sigma8_range: Range = None,
    compare_diagonal: Annotated[
        bool, Option("--compare-diagonal", help="Also fit with a diagonal covariance of w.")
    ] = False,
    own_covariance: Annotated[
        bool,
        Option(
            "--own-covariance",
            help="Let each model supply its covariance; needs the survey, as for 'invert'.",
        ),
    ] = False,
    plot: common.Plot = None,
    as_json: common.AsJson = False,
    overwrite: common.Overwrite = False,
    threads: common.Threads = None,
) -> None:
    """Fit Gamma and sigma8 to inverted band powers."""
    from ..inference import cdm
    from ..inference.inversion import Inversion

    common.check_outputs([], plot, overwrite)
    bands = common.load_result(inversion, Inversion)
    keyword_arguments: dict[str, Any] = {"nonlinear": nonlinear, "threads": threads}
    keyword_arguments |= _collect_ranges(gamma_range, sigma8_range)
    fields: dict[str, Any] = {}
    if own_covariance:
        bins, survey = annuli.build_bins(), footprint.build_survey()
        limber, fields["projection"] = _choose_projection(projection, bins, survey)
        keyword_arguments["own_covariance"] = (bins, limber, survey)
    else:
        common.reject_unused(
            [annuli, projection, footprint],
            "is only for --own-covariance; the bias and n(z) enter in 'lsscov invert'",
        )
    with common.show_progress("models") as progress:
        fits = {
            "full covariance": cdm.fit_cdm(bands, k_max, progress=progress, **keyword_arguments)
        }
    fields |= {"n_bands": fits["full covariance"].n_bands} | build_fit_fields(
        fits["full covariance"]
    )
    if compare_diagonal:
        fit = fits["diagonal covariance"] = cdm.fit_cdm(
            bands, k_max, diagonal=True, **keyword_arguments
        )
        fields |= {f"diagonal_{name}": value for name, value in build_fit_fields(fit).items()}
    _report_fits(fits, fields, plot, as_json)


def run_turnover(
    inversion: InversionPath,
    k_turn: Annotated[float, Option(help="Test the bands below this k, in h/Mpc.")] = 0.04,
    level: Annotated[
        float | None, Option(help="The flat power; by default the one that fits best.")
    ] = None,
    plot: common.Plot = None,
    as_json: common.AsJson = False,
    overwrite: common.Overwrite = False,
) -> None:
    """Test whether inverted band powers are flat on large scales, or turn over."""
    from ..inference.cdm import turnover_test
    from ..inference.inversion import Inversion

    common.check_outputs([], plot, overwrite)
    bands = common.load_result(inversion, Inversion)
    test = turnover_test(bands, k_turn, level)
    if plot is not None:
        from ..plot import angular

        common.save_figure(angular.plot_turnover(bands, test), plot)
    trend = (
        "unclear"
        if not abs(test.slope) > 2 * test.slope_error
        else "falls: a turnover"
        if test.slope > 0
        else "still rises"
    )
    common.print_report(dataclasses.asdict(test) | {"towards_large_scales": trend}, as_json)


def run_forecast(
    projection: options.Projection,
    footprint: options.Footprint,
    gamma: Annotated[float, Option(help="The true shape parameter.")] = 0.25,
    sigma8: Annotated[float, Option(help="The true amplitude.")] = 0.89,
    k_max: KMax = 0.2,
    nonlinear: Nonlinear = True,
    gamma_range: Range = None,
    sigma8_range: Range = None,
    plot: common.Plot = None,
    as_json: common.AsJson = False,
    overwrite: common.Overwrite = False,
    threads: common.Threads = None,
) -> None:
    """Forecast the tightest constraints on Gamma and sigma8 from an angular survey."""
    import numpy as np

    from ..inference.cdm import forecast_cdm

    common.check_outputs([], plot, overwrite)
    survey = footprint.build_survey()

    @functools.cache
    def compute_forecast(limber: Limber) -> CDMFit:
        return forecast_cdm(
            limber, survey, gamma=gamma, sigma8=sigma8, k_max=k_max, nonlinear=nonlinear,
            threads=threads, **_collect_ranges(gamma_range, sigma8_range),
        )  # fmt: skip

    def compute_sigma(limber: Limber) -> Floats:
        fit = compute_forecast(limber)
        # An open interval ends at the edge of the grid.
        gammas = np.clip(fit.gamma_interval(), fit.gammas[0], fit.gammas[-1])
        sigma8s = np.clip(fit.sigma8_interval(), fit.sigma8s[0], fit.sigma8s[-1])
        return np.diff([gammas, sigma8s])

    limber, description = projection.choose_projection(
        projection.read_distributions(1), compute_sigma
    )
    fit = compute_forecast(limber)
    fields = {"projection": description} | build_fit_fields(fit)
    del fields["cdm_chi2"]
    _report_fits({f"k < {k_max:g}": fit}, fields, plot, as_json)


def build_fit_fields(fit: CDMFit) -> dict[str, Any]:
    """Return the report fields of a CDM fit. An open end of an interval is None."""
    fields: dict[str, Any] = {"gamma": fit.gamma, "sigma8": fit.sigma8, "cdm_chi2": fit.chi2}
    for name, interval in [("gamma", fit.gamma_interval), ("sigma8", fit.sigma8_interval)]:
        for percent, level in [(68, 0.6827), (95, 0.95)]:
            fields[f"{name}_{percent}"] = [
                bound if abs(bound) < float("inf") else None for bound in interval(level)
            ]
    return fields | {"at_edge_of_range": fit.at_edge}


def _collect_ranges(
    gamma: tuple[float, float] | None, sigma8: tuple[float, float] | None
) -> dict[str, Any]:
    ranges = {"gamma_range": gamma, "sigma8_range": sigma8}
    return {name: limits for name, limits in ranges.items() if limits is not None}


def _report_fits(
    fits: dict[str, CDMFit], fields: dict[str, Any], plot: Path | None, as_json: bool
) -> None:
    if plot is not None:
        from ..plot.angular import plot_contours

        common.save_figure(plot_contours(fits), plot)
    common.print_report(fields, as_json)
