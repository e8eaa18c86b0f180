"""`lsscov fit`, `fit-mocks` and `scan`: BAO and RSD fits, and the best bin width."""

import inspect
import math
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from . import arguments, common
from .mock_options import InputOptions, MockOptions, OutlierPolicy, Sources
from .parsing import Argument, Option

if TYPE_CHECKING:
    from ..covariance.base import Covariance
    from ..data.binned import Measurement
    from ..data.bins import Bins
    from ..inference.scan import BinningScan
    from ..inference.single_fit import Fit
    from ..mocks.mockset import MockSet
    from ..models.protocol import Model

_MAX_DATA_FILES = 8


CovariancePath = Annotated[Path | None, Option(help="A covariance, in any format.")]
RebinFactor = Annotated[int, Option("--rebin", help="Merge this many bins, by volume.")]


def run_fit(
    data: Annotated[list[str], Argument(help="The measurement; several files are joined.")],
    model_options: ModelOptions,
    inputs: InputOptions,
    sample: MockOptions,
    origin: common.CovarianceOptions,
    mocks: Annotated[str | None, Option(help="The mocks that give the covariance.")] = None,
    covariance: CovariancePath = None,
    drop_outliers: DropOutliers = False,
    regularize: common.Regularize = False,
    rebin: RebinFactor = 1,
    plot: common.Plot = None,
    as_json: common.AsJson = False,
    overwrite: common.Overwrite = False,
    threads: common.Threads = None,
) -> None:
    """Fit a BAO or RSD model to a measurement, with corrected errors."""
    from ..inference import single_fit

    common.check_outputs([], plot, overwrite)
    model, outliers = model_options.build_model(), dict[str, Any]()
    uncut = _read_measurement(data, inputs, sample)
    source: MockSet | Covariance
    if (mocks is not None or sample.join) and covariance is None and not any(origin):
        sets = [_read_mocks([mocks] if mocks else [], inputs, sample, drop_outliers, threads)]
        (source,), outliers = _screen_outliers(sets, drop_outliers, threads)
    elif covariance is not None and mocks is None and not drop_outliers and not sample.join:
        source = _read_covariance_for(uncut.bins, covariance, origin, inputs)
    else:
        raise ValueError(
            "give --mocks or --join, or else --covariance with any --n-mocks and --rows."
        )
    if regularize:
        source = _regularize_sets([source], threads)
    measurement = inputs.apply_cuts(uncut)
    result = single_fit.fit(
        model,
        _rebin_by_volume(measurement, rebin),
        _rebin_by_volume(source, rebin),
        threads=threads,
    )
    if plot is not None:
        from ..plot import fits

        common.save_figure(fits.plot_fit(result), plot)
    fields = _build_count_fields(result, source)
    fields["error_factor" if result.corrections is None else "m1_exact"] = result.factor
    fields |= {name: getattr(result, name) for name in ("chi2", "dof", "no_peak", "converged")}
    if result.no_peak or not result.converged:
        fields["note"] = "the likelihood has no isolated peak; check the units, columns and ranges"
    elif result.corrections is None:  # the chi2 of a regularised covariance is not calibrated
        fields["p_value"] = result.compute_p_value()
    common.print_report(fields | outliers | _build_result_table(result, as_json), as_json)


def _build_result_table(result: Fit, as_json: bool) -> dict[str, Any]:
    """Return the parameter table. As text, it has posterior moments only if they are the result."""
    has_moments = as_json or (result.value == result.mean and not result.no_peak)
    names = ["best", "mean", "error", "raw_error"] if has_moments else []
    intervals = [
        [bound if math.isfinite(bound) else None for bound in interval]
        for interval in result.interval.values()
    ]
    table = {
        "name": list(result.value),
        "value": list(result.value.values()),
        "interval": intervals,
    }
    return {"parameters": table | _build_parameter_table(result, names)["parameters"]}


def run_fit_mocks(
    sources: Sources,
    model_options: ModelOptions,
    inputs: InputOptions,
    sample: MockOptions,
    set_options: MockSetOptions,
    origin: common.CovarianceOptions,
    covariance: CovariancePath = None,
    same_mocks: Annotated[
        bool | None, Option(help="Whether these mocks gave --covariance, if its file cannot tell.")
    ] = None,
    regularize: common.Regularize = False,
    rebin: RebinFactor = 1,
    plot: common.Plot = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON, with every mock's fit.")] = False,
    overwrite: common.Overwrite = False,
    threads: common.Threads = None,
) -> None:
    """Fit every mock, and compare the corrected errors with the corrected scatter."""
    from ..inference import mock_fits

    common.check_outputs([], plot, overwrite)
    model, estimate = model_options.build_model(), None
    sets, outliers = set_options.read_sets(sources, inputs, sample, threads)
    if covariance is not None:
        uncut = sets[0]
        if origin.n_mocks or origin.exact:
            uncut = _read_mocks(
                sources, inputs._replace(x_range=None, cut=None), sample, True, threads
            )
        estimate = _read_covariance_for(uncut.bins, covariance, origin, inputs)
        if rebin != 1:  # rebinning removes the record of the mocks' values
            same_mocks = mock_fits.decide_same_mocks(estimate, sets, same_mocks)
        estimate = _rebin_by_volume(estimate, rebin)
    else:
        common.reject_unused([origin], "describes a matrix, which --covariance gives")
    if regularize:
        estimate = _rebin_by_volume(
            _regularize_sets([estimate] if estimate else sets, threads), rebin
        )
    rebinned: Any = [_rebin_by_volume(mock_set, rebin) for mock_set in sets]
    result = mock_fits.fit_mocks(
        model,
        rebinned,
        estimate,
        overlap=set_options.overlap,
        same_mocks=same_mocks,
        threads=threads,
    )
    if plot is not None:
        from ..plot import fits

        common.save_figure(fits.plot_mock_fits(result), plot)
    names = ("error_factor", "scatter_factor", "n_no_peak", "n_failed")
    fields = (
        _build_count_fields(result, estimate or sets[0])
        | {name: getattr(result, name) for name in names}
        | outliers
    )
    fields |= _build_parameter_table(result, ["average", "median_error", "scatter", "raw_scatter"])
    if as_json:
        per_mock = {
            name: getattr(result, name)
            for name in (
                "value",
                "interval",
                "best",
                "mean",
                "error",
                "chi2",
                "no_peak",
                "converged",
            )
        }
        fields["mocks"] = {
            "name": [name for mock_set in sets for name in mock_set.names]
        } | per_mock
    common.print_report(fields, as_json)


def run_scan(
    sources: Sources,
    model_options: ModelOptions,
    inputs: InputOptions,
    sample: MockOptions,
    set_options: MockSetOptions,
    widths: Annotated[
        str | None, Option(help="Such as 5,10,15; by default 1 to 8 times the mocks' own.")
    ] = None,
    offsets: Annotated[bool, Option("--offsets", help="Also shift the wider bins.")] = False,
    parameter: Annotated[str | None, Option(help="The parameter to rank by.")] = None,
    truth: Annotated[float | None, Option(help="Its true value, for the bias.")] = None,
    regularize: common.Regularize = False,
    plot: common.Plot = None,
    as_json: common.AsJson = False,
    overwrite: common.Overwrite = False,
    threads: common.Threads = None,
) -> None:
    """Find the bin width that gives the smallest true error with these mocks."""
    from ..inference.scan import scan_binning

    common.check_outputs([], plot, overwrite)
    model = model_options.build_model()
    sets: Any
    sets, outliers = set_options.read_sets(sources, inputs, sample, threads)
    with common.show_progress("binnings") as progress:
        result = scan_binning(
            model, sets, widths=arguments.parse_numbers(widths, "--widths") if widths else None,
            offsets=offsets, parameter=parameter, truth=truth, overlap=set_options.overlap,
            covariance=_regularize_sets(sets, threads) if regularize else None,
            threads=threads, progress=progress,
        )  # fmt: skip
    if plot is not None:
        from ..plot import fits

        common.save_figure(fits.plot_scan(result), plot)
    common.print_report(outliers | build_scan_fields(result), as_json)


def build_scan_fields(result: BinningScan) -> dict[str, Any]:
    """Return the report fields of a scan."""
    fields = {
        name: getattr(result, name)
        for name in ("parameter", "best_width", "best_offset", "good_range")
    }
    fitted = [index for index, fits in enumerate(result.fits) if fits is not None]
    names = [
        "width",
        "offset",
        "n_bins",
        "raw_error",
        "error",
        "raw_scatter",
        "scatter",
        "true_error",
        "bias",
        "good",
    ]
    table = {name: [getattr(result, name)[index] for index in fitted] for name in names}
    for name in ("n_no_peak", "n_failed"):
        table[name] = [getattr(result.fits[index], name) for index in fitted]
    skipped = [index for index, note in enumerate(result.notes) if note]
    notes = {"width": result.width[skipped], "why": [result.notes[index] for index in skipped]}
    return fields | {"binnings": table, "not_fitted": notes}


def _regularize_sets(sources: list[Any], threads: int | None) -> Covariance:
    """Apply --regularize, which needs one set of mocks."""
    from ..mocks.estimators import regularize_covariance
    from ..mocks.mockset import MockSet

    if len(sources) > 1 or not isinstance(sources[0], MockSet):
        raise ValueError("--regularize needs one set of mocks; drop --covariance and --second.")
    return regularize_covariance(sources[0], threads=threads)


def _build_count_fields(result: Any, source: Any) -> dict[str, Any]:
    """Return the counts of a fit whose covariance is, or comes from, `source`."""
    if result.corrections is None:
        return {"n_mocks": source.n_mocks, "estimator": "regularized"}
    names = ("n_mocks", "n_bins", "n_params", "hartlap")
    return {name: getattr(result.corrections, name) for name in names}


def _build_parameter_table(result: Any, names: list[str]) -> dict[str, Any]:
    table = {name: list(getattr(result, name).values()) for name in names}
    return {"parameters": {"name": list(result.mean)} | table}


class ModelName(StrEnum):
    """The models available to the commands."""

    XiBAO = "xi-bao"
    PkBAO = "pk-bao"
    AnisotropicBAO = "anisotropic-bao"
    StreamingRSD = "streaming-rsd"


class ModelOptions(NamedTuple):
    """The model, and its settings."""

    model: Annotated[ModelName | None, Option(help="The model to fit.")] = None
    linear_power: Annotated[
        str | None, Option(help=f"k in h/Mpc and the linear P(k): {arguments.TABLE_HELP}")
    ] = None
    settings: Annotated[
        list[str] | None,
        Option("--set", help="An argument of the model, such as sigma_nl=5; repeatable."),
    ] = None

    def build_model(self) -> Model:
        """Return the model that these options describe."""
        import lsscov

        if self.model is None or self.linear_power is None:
            raise ValueError("give --model and --linear-power.")
        model_class = getattr(lsscov, self.model.name)
        accepted = dict(list(inspect.signature(model_class).parameters.items())[2:])
        arguments_given = dict(map(_parse_setting, self.settings or []))
        required = [
            name for name, parameter in accepted.items() if parameter.default is parameter.empty
        ]
        if not set(required) <= set(arguments_given) <= set(accepted):
            raise ValueError(
                f"{self.model} needs --set NAME=VALUE for {required or 'nothing'}, and also takes "
                f"{[name for name in accepted if name not in required]}; it was given "
                f"{list(arguments_given)}."
            )
        model: Model = model_class(
            *arguments.read_two_columns(self.linear_power, "--linear-power"), **arguments_given
        )
        return model


DropOutliers = Annotated[
    bool, Option("--drop-outliers", help="Drop every outlier, mild or extreme.")
]


class MockSetOptions(NamedTuple):
    """The mocks to fit."""

    second: Annotated[str | None, Option(help="A second, overlapping set of mocks.")] = None
    overlap: Annotated[float | None, Option(help="The correlation r of the two sets.")] = None
    drop_outliers: DropOutliers = False

    def read_sets(
        self, sources: list[str], inputs: InputOptions, sample: MockOptions, threads: int | None
    ) -> tuple[list[MockSet], dict[str, Any]]:
        """Return one set or both, and the report fields of their outliers."""
        sets = [_read_mocks(sources, inputs, sample, self.drop_outliers, threads)]
        if self.second:
            sets.append(_read_mocks([self.second], inputs, sample, self.drop_outliers, threads))
        return _screen_outliers(sets, self.drop_outliers, threads)


def _parse_setting(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    name = name.replace("-", "_")
    if name == "window":
        return name, arguments.read_window(value)
    if value.lower() in ("true", "false"):
        return name, value.lower() == "true"
    values = arguments.parse_numbers(value, f"--set {name}")
    if name == "multipoles":
        return name, [int(ell) if ell.is_integer() else ell for ell in values]
    return name, values[0] if len(values) == 1 else values


def _read_mocks(
    sources: list[str], inputs: InputOptions, sample: MockOptions, keep: bool, threads: int | None
) -> MockSet:
    """Read mocks. `keep` overrides --outliers, for a caller that handles the outliers itself."""
    options = sample._replace(outliers=OutlierPolicy.KEEP) if keep else sample
    return options.read_mocks(sources, inputs, threads)


def _screen_outliers(
    sets: list[MockSet], drop: bool, threads: int | None
) -> tuple[list[MockSet], dict[str, Any]]:
    """Find the outliers and, with `drop`, remove their indices from every set."""
    try:
        outlier_indices = [mock_set.outliers(threads=threads).tolist() for mock_set in sets]
    except ValueError:  # too many bins for the test, but a fit is still possible after rebinning
        if drop:
            raise
        return sets, {}
    names = [
        mock_set.names[index]
        for mock_set, indices in zip(sets, outlier_indices, strict=True)
        for index in indices
    ]
    if drop and names:
        sets = [mock_set.drop(sorted(set().union(*outlier_indices))) for mock_set in sets]
    return sets, {"outliers_dropped" if drop else "outliers_kept": names[:20]} if names else {}


def _read_measurement(paths: list[str], inputs: InputOptions, sample: MockOptions) -> Measurement:
    """Read and join the data files, without cuts. With --join, there is one for each part."""
    from ..mocks.joining import concatenate_measurements, join_vectors
    from ..mocks.reading import read_data

    if len(paths) > _MAX_DATA_FILES:
        raise ValueError(f"there are {len(paths)} data files; put the glob of --mocks in quotes.")
    parts = [read_data(path, **inputs.build_arguments() | {"x_range": None}) for path in paths]
    names = list(sample.parse_parts([])) if sample.join else []
    if len(names) not in (0, len(parts)):
        raise ValueError(f"--join has the parts {names}; give one data file for each, in order.")
    return (
        join_vectors(dict(zip(names, parts, strict=True)))
        if names
        else concatenate_measurements(parts)
    )


def _read_covariance_for(
    uncut: Bins, path: Path, origin: common.CovarianceOptions, inputs: InputOptions
) -> Covariance:
    """Read and cut a covariance. A bare matrix is on the bins of the data before their cuts."""
    covariance = origin.read_covariance(path, {})
    if origin.rows is None and inputs.columns and covariance.labels is not None:
        names = [] if uncut.labels is None else list(dict.fromkeys(uncut.labels.tolist()))
        if names and set(names) <= set(covariance.labels.tolist()):
            covariance = origin.read_covariance(path, {"columns": names})
    if covariance.x is None:
        if covariance.n_bins != len(uncut):
            return covariance  # it may be cut already; if not, the fit reports the mismatch
        covariance = covariance.with_bins(uncut)
    return inputs.apply_cuts(covariance)


def _rebin_by_volume(source: Any, factor: int) -> Any:
    """Apply --rebin."""
    return source if factor == 1 else source.rebin(factor, weight="x^2")
