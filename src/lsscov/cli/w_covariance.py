"""`lsscov w-covariance` and `lsscov p2-covariance`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from . import angular_options as options
from . import arguments, common
from .parsing import Option

if TYPE_CHECKING:
    from .._typing import Floats
    from ..angular.geometry import Survey, ThetaBins, WPoints
    from ..angular.limber import Limber
    from ..io.point_files import PointFile

_SACC_SUFFIXES = (".sacc", ".fits")

Output = Annotated[
    Path | None,
    Option("--output", "-o", is_output=True, help="Save the matrix: .txt, .npy or .h5."),
]


def run_w_covariance(
    annuli: options.Annuli,
    footprint: options.Footprint,
    projection: options.Projection,
    four_point: options.FourPoint,
    p2: Annotated[
        str | None,
        Option(
            "--p2",
            help=f"K and P2, without shot noise: {arguments.TABLE_HELP} For several redshift bins, "
            "K and then C_00, C_01, ... C_11, ...",
        ),
    ] = None,
    power: Annotated[
        str | None,
        Option(
            help=f"Or k and P(k), the same at every z unless --evolution: {arguments.TABLE_HELP}"
        ),
    ] = None,
    linear_power: Annotated[
        str | None, Option(help="The linear P(k), if --power is non-linear; in the same form.")
    ] = None,
    curved: Annotated[
        bool,
        Option("--curved", help="Sum on the sphere; implied by a mask or the exact projection."),
    ] = False,
    cross: Annotated[bool, Option("--cross", help="Add the cross-correlations.")] = False,
    cuts: Annotated[
        str | None, Option(help="LO,HI for each redshift bin or pair, one after another.")
    ] = None,
    pair_fraction: Annotated[
        str, Option(help="Without --mask, each annulus's pair fraction: a list or a file.")
    ] = "1",
    w: Annotated[
        str | None, Option("--w", help="A measured w, to draw, and to take the annuli from.")
    ] = None,
    like: common.Like = None,
    tracers: Annotated[
        str | None,
        Option(help="The output's tracer for each redshift bin; by default in order."),
    ] = None,
    statistic: Annotated[str | None, Option(help="Its name for w, if it has several.")] = None,
    trim: common.Trim = False,
    keep_others: Annotated[
        bool, Option("--keep-others", help="Keep its other statistics, and their correlations.")
    ] = False,
    output: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
            is_output=True,
            help="Save the matrix: .txt, .npy, .h5, SACC (.sacc or .fits), or with --like.",
        ),
    ] = None,
    plot: common.Plot = None,
    as_json: common.AsJson = False,
    overwrite: common.Overwrite = False,
    threads: common.Threads = None,
) -> None:
    """The covariance of w(theta), averaged over annuli."""
    import numpy as np

    from ..angular.geometry import WPoints
    from ..angular.trispectrum import total_w_covariance
    from ..serialization import write_covariance

    is_new_sacc = like is None and output is not None and output.suffix.lower() in _SACC_SUFFIXES
    common.check_outputs([output], plot, overwrite)
    if output is not None and not is_new_sacc:
        common.check_matrix_suffix(output, like)
    survey, values, names, default_nz = footprint.build_survey(), None, None, None
    layout: dict[str, Any] = {"cross": cross}
    if like is not None:
        from ..io.point_files import PointFile

        file = PointFile(like)
        statistic = file.find_w_statistic(statistic)
        names = tracers.split(",") if tracers else file.list_tracers(statistic)
        layout["cross"] = _list_file_pairs(file, statistic, names, survey)
        default_nz = f"{like}:{','.join(names)}"
        limits = file.get_limits(statistic)
        bins = annuli.build_bins(limits, file.get_unit(statistic))
    else:
        bins, values = (annuli.build_bins(), None) if w is None else annuli.read_w(w)
    if cuts is not None:
        cut_limits = arguments.parse_numbers(cuts, "--cuts")
        layout["cuts"] = (
            cut_limits
            if len(cut_limits) == 2 or len(cut_limits) % 2
            else np.reshape(cut_limits, (-1, 2))
        )
    if (p2 is None) == (power is None):
        raise ValueError("give exactly one of --p2 and --power.")
    terms, points = four_point.read_terms(), WPoints(bins, survey, **layout)
    fields, distributions = _build_fields(survey, terms), None
    layout |= {"curved": curved or survey.mask is not None, "threads": threads}
    if p2 is not None:
        if linear_power is not None:
            raise ValueError("--linear-power is only for --power; --p2 is used as it is. Drop it.")
        common.reject_unused([projection], "is only for --power; --p2 is used as it is")
        spectrum = _read_spectra(p2, len(survey))
    else:
        distributions = projection.read_distributions(len(survey), default_nz)
        spectrum, fields["projection"], layout["curved"] = _project_power(
            projection, distributions, str(power), linear_power, bins, survey, layout
        )
    fractions = np.squeeze(arguments.parse_grid(pair_fraction, "--pair-fraction"))
    with common.show_progress("steps on the mask") as progress:
        matrix = total_w_covariance(
            bins, spectrum, survey, pair_fraction=fractions, progress=progress, **layout, **terms
        )
    fields |= {"sky": "curved" if layout["curved"] else "flat", "unit": bins.unit}
    if output is not None and is_new_sacc:
        names = tracers.split(",") if tracers else [f"lens{i}" for i in range(len(survey))]
        is_measured = values is not None and len(survey) == 1
        data = (
            values[points.annulus] if values is not None and is_measured else np.zeros(len(points))
        )
        _write_new_sacc(output, matrix, points, bins, names, distributions, data, overwrite)
        fields |= {"points_written": len(points), "tracers": names}
        fields["data_vector"] = "from --w" if is_measured else "zeros"
    elif output is not None:
        fields["points_written"] = write_covariance(
            output, matrix, points=points, like=like, tracers=names, statistic=statistic,
            trim=trim or cuts is not None, keep_others=keep_others, overwrite=overwrite,
        )  # fmt: skip
    if like is not None and output is not None:
        fields |= {"points_left_out": len(file.x) - fields["points_written"], "tracers": names}
    sigma, mask_columns = matrix.diagonal() ** 0.5, {}
    if survey.mask is not None:
        area_only = total_w_covariance(bins, spectrum, survey.drop_mask(), **layout, **terms)
        mask_columns["sigma_area_only"] = area_only.diagonal() ** 0.5
        mask_columns["pair_fraction"] = survey.compute_pair_fractions(bins)[points.annulus]
    if plot is not None:
        from ..plot import angular, mocks

        if survey.mask is not None:
            figure = angular.plot_mask_effect(survey, points, matrix, area_only)
        elif values is not None and len(values) == len(matrix):
            figure = angular.plot_w(bins, values, matrix)
        else:
            title = "covariance of w, before a file's cuts" if like else "covariance of w"
            figure = mocks.plot_correlation(matrix / np.outer(sigma, sigma), title)
        common.save_figure(figure, plot)
    table = {"pair": points.labels} if len(survey) > 1 else {}
    table |= {
        "from": bins.edges[points.annulus],
        "to": bins.edges[points.annulus + 1],
        "sigma": sigma,
        **mask_columns,
    }
    common.print_report(fields | ({} if like and output else {"bins": table}), as_json)


def run_p2_covariance(
    footprint: options.Footprint,
    p2: Annotated[str, Option("--p2", help=f"A table of K and P2: {arguments.TABLE_HELP}")],
    edges: Annotated[str, Option(help=f"Edges of the bands in K: {arguments.GRID_HELP}")],
    r_a: options.RA = None,
    r_b: options.RB = None,
    q: options.Q = None,
    output: Output = None,
    plot: Annotated[
        Path | None, Option(is_output=True, help="Draw the four-point term of --r-a and --r-b.")
    ] = None,
    as_json: common.AsJson = False,
    overwrite: common.Overwrite = False,
) -> None:
    """The covariance of bands of the angular power spectrum."""
    from ..angular import trispectrum
    from ..data.bins import Bins
    from ..serialization import write_covariance

    common.check_outputs([output], plot, overwrite)
    if output is not None:
        common.check_matrix_suffix(output, None)
    if (r_a is None) != (r_b is None) or (plot is not None and r_a is None):
        raise ValueError("the four-point term, and its figure, need both --r-a and --r-b.")
    K, spectrum = arguments.parse_grid(edges, "--edges"), arguments.read_two_columns(p2, "--p2")
    survey, terms = footprint.build_survey(), options.FourPoint(r_a, r_b, q).read_terms()
    if plot is not None and output is None:  # the figure also explains an indefinite total
        matrix = trispectrum.compute_unchecked_p2_covariance(
            K, spectrum, survey, r_a or 0, r_b or 0, q
        )
    else:
        matrix = trispectrum.p2_covariance(K, spectrum, survey, **terms)
    if plot is not None:
        from ..plot.angular import plot_four_point

        common.save_figure(plot_four_point(K, spectrum, survey, [(r_a or 0, r_b or 0)], q), plot)
    if output is not None:
        write_covariance(output, matrix, points=Bins(edges=K), overwrite=overwrite)
    table = {"from": K[:-1], "to": K[1:], "sigma": matrix.diagonal() ** 0.5}
    common.print_report(_build_fields(survey, terms) | {"bins": table}, as_json)


def _project_power(
    options_group: options.Projection,
    distributions: tuple[Floats, Floats],
    power: str,
    linear_power: str | None,
    bins: ThetaBins,
    survey: Survey,
    layout: dict[str, Any],
) -> tuple[Any, str, bool]:
    """Return the angular spectra, their description, and whether to sum them on the sphere."""
    from ..angular.exact import ExactProjection
    from ..angular.gaussian import w_covariance

    total, linear = arguments.read_two_columns(power, "--power"), None
    if linear_power is not None:
        linear = arguments.read_two_columns(linear_power, "--linear-power")

    def make_spectrum(projection: Limber) -> tuple[Any, bool]:
        if isinstance(projection, ExactProjection):
            return projection.spectrum(total, linear_power=linear), True
        return projection.spectrum(total), layout["curved"]

    def compute_sigma(projection: Limber) -> Floats:
        spectrum, curved = make_spectrum(projection)
        settings: dict[str, Any] = layout | {"curved": curved}
        matrix = w_covariance(bins, spectrum, survey.drop_mask(), **settings)
        return matrix.diagonal() ** 0.5

    projection, description = options_group.choose_projection(distributions, compute_sigma)
    spectrum, curved = make_spectrum(projection)
    return spectrum, description, curved


def _write_new_sacc(
    path: Path,
    matrix: Floats,
    points: WPoints,
    bins: ThetaBins,
    tracers: list[str],
    distributions: tuple[Floats, Floats] | None,
    values: Floats,
    overwrite: bool,
) -> None:
    from tempfile import TemporaryDirectory

    import numpy as np

    from ..data.edges import RADIANS
    from ..io.formats.sacc import write_sacc_template
    from ..serialization import write_covariance

    bin_count = int(points.pairs.max()) + 1
    if len(tracers) != bin_count or len(set(tracers)) != bin_count:
        raise ValueError(f"--tracers is {tracers}; give {bin_count} different names.")
    if distributions is not None:
        distributions = distributions[0], np.atleast_2d(distributions[1])
    limits = bins.radians[np.column_stack([points.annulus, points.annulus + 1])] / RADIANS["arcmin"]
    with TemporaryDirectory() as directory:
        like = f"{directory}/template.fits"
        write_sacc_template(like, tracers, distributions, points.pairs[points.pair], limits, values)
        write_covariance(
            path, matrix, points=points, like=like, tracers=tracers, overwrite=overwrite
        )


def _build_fields(survey: Survey, terms: dict[str, Any]) -> dict[str, Any]:
    import numpy as np

    extra_terms = [
        name if name == "t4bar" else f"{name} = {value:g}" for name, value in terms.items()
    ]
    density = np.asarray(survey.density_sr).tolist()
    return {"terms": ["Gaussian", *extra_terms], "area_sr": survey.area_sr, "density_sr": density}


def _list_file_pairs(file: PointFile, statistic: str, names: list[str], survey: Survey) -> Any:
    if len(names) != len(survey) or not set(names) <= set(file.list_tracers(statistic)):
        raise ValueError(
            f"{file.path} has w for {file.list_tracers(statistic)}, and there are {len(survey)} "
            "densities. Give one for each, or choose among them with --tracers."
        )
    pairs = [pair for pair in file.list_pairs(statistic) if set(pair) <= set(names)]
    found = {tuple(sorted(map(names.index, pair))) for pair in pairs}
    return sorted(found | {(index, index) for index in range(len(names))})


def _read_spectra(text: str, n: int) -> Any:
    """Return (K, P2) for one redshift bin, or (K, C) from a column for each pair."""
    import numpy as np

    from ..io.registry import read_table

    if n == 1:
        return arguments.read_two_columns(text, "--p2")
    path, columns = arguments.split_file_and_columns(text)
    table = read_table(path)
    rows = (table.values[:, list(map(table.index, columns))] if columns else table.values[:, 1:]).T
    (a, b), spectra = np.triu_indices(n), np.empty((n, n, rows.shape[1]))
    if len(rows) not in (len(a), n * n):
        raise ValueError(
            f"{path} gives {len(rows)} spectra, but {n} redshift bins need {len(a)}, in the order "
            f"C_00, C_01, ... C_11, ..., or all {n * n}. Cross spectra enter even the covariance "
            "of the auto-correlations."
        )
    if len(rows) == len(a):
        spectra[a, b] = spectra[b, a] = rows
    return table.values[:, 0], spectra if len(rows) == len(a) else rows.reshape(n, n, -1)
