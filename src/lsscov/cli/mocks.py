"""`lsscov mocks`, `merge`, `export` and `check`: from mocks to a covariance and its factors."""

import dataclasses
import os
import re
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from . import common
from .mock_options import InputOptions, MockOptions, OutlierPolicy, OutputOptions, Sources
from .parsing import Argument, Option

if TYPE_CHECKING:
    from ..covariance.base import Covariance
    from ..covariance.estimate import Estimate
    from ..mocks.mockset import MockSet
    from ..mocks.runner import RunConfig


def run_mocks(
    sources: Sources,
    inputs: InputOptions,
    sample: MockOptions,
    outputs: OutputOptions,
    regularize: common.Regularize = False,
    jackknife: Annotated[
        bool, Option("--jackknife", help="The vectors are the delete-one estimates of a jackknife.")
    ] = False,
    forecast: Annotated[
        Path | None,
        Option(
            is_output=True,
            help="With --derivatives, draw the first error against the number of mocks.",
        ),
    ] = None,
    check: Annotated[
        bool, Option(help="Also list milder outliers; only in a complete run in one process.")
    ] = True,
    checkpoint: Annotated[
        Path | None, Option(help="Save the running sums here, and resume from them.")
    ] = None,
    checkpoint_seconds: Annotated[float, Option(help="The time between saves.")] = 30.0,
    part: Annotated[
        str | None, Option(metavar="I/N", help="Accumulate part I of N, from 0, for 'merge'.")
    ] = None,
    mpi: Annotated[bool, Option("--mpi", help="Distribute the work over MPI ranks.")] = False,
    scheduler: Annotated[
        str | None, Option(help="Use this Dask scheduler: its address, or its file.")
    ] = None,
    threads: common.Threads = None,
) -> None:
    """Estimate a covariance from mocks, with its correction factors."""
    from .._utils.mpi import get_launched_task_count
    from ..mocks.runner import RunConfig

    part_match = re.fullmatch(r"(\d+)/(\d+)", part or "0/1")
    if part_match is None:
        raise ValueError(f"--part is {part!r}; give I/N, such as 0/10 for the first of ten.")
    if mpi and scheduler:
        raise ValueError("give --mpi or --scheduler, not both.")
    if not mpi and not part and (task_count := get_launched_task_count()) > 1:
        raise ValueError(
            f"{task_count} tasks were launched, and each would do the whole job. Add --mpi, give "
            "each its --part, or launch one task."
        )
    if checkpoint and os.path.realpath(checkpoint) in map(os.path.realpath, outputs.output or []):
        raise ValueError(f"{checkpoint} is both the checkpoint and an output; use two names.")
    if sample.parse_parts(sources) and (mpi or scheduler or checkpoint):
        raise ValueError("--join holds the mocks in memory; drop --mpi, --scheduler, --checkpoint.")
    if regularize or jackknife or forecast:
        if (regularize and jackknife) or mpi or scheduler or checkpoint or part:
            raise ValueError(
                "--regularize, --jackknife and --forecast hold the mocks in memory; give one "
                "estimator, and drop --mpi, --scheduler, --checkpoint and --part."
            )
        if forecast and (jackknife or outputs.derivatives is None):
            raise ValueError("--forecast needs --derivatives, and mocks that are independent.")
        common.check_outputs(outputs.output or [], forecast, outputs.overwrite)
        outputs.check_outputs()
        mocks = (sample._replace(outliers=OutlierPolicy.KEEP) if jackknife else sample).read_mocks(
            sources, inputs, threads
        )
        covariance = _estimate_in_memory(mocks, regularize, jackknife, threads)
        outputs.write_results(covariance, {})
        if forecast and outputs.derivatives:
            from ..plot.mocks import plot_error_forecast

            common.save_figure(plot_error_forecast(mocks, outputs.read_derivatives()), forecast)
        return
    part_index = (int(part_match[1]), int(part_match[2])) if part else None
    fields: dict[str, Any] = {}
    with common.show_progress("mocks") as progress:
        policy: Any = sample.outliers.value
        config = RunConfig(threads, progress, checkpoint, checkpoint_seconds, part_index, policy)
        if mpi:
            result = _estimate_with_mpi(sources, inputs, outputs, config)
        else:
            outputs.check_outputs()
            source: Any = sources
            if sample.join:
                source, inputs = sample.join_parts(inputs, threads), InputOptions()
            result, fields = _estimate_without_mpi(source, inputs, config, scheduler, check)
    outputs.write_results(result, ({"dropped": result.dropped} if result.dropped else {}) | fields)


def run_merge(
    parts: Annotated[list[str], Argument(help="The .npz files of the parts, or a glob.")],
    outputs: OutputOptions,
    partial: Annotated[bool, Option("--partial", help="Allow parts to be missing.")] = False,
) -> None:
    """Merge the estimates from the parts of a job array."""
    from ..covariance.estimate import Estimate
    from ..covariance.merging import merge_estimates
    from ..io.paths import expand_paths

    paths = expand_paths(parts)
    outputs.check_outputs()
    estimates = (common.load_result(Path(path), Estimate) for path in paths)
    outputs.write_results(
        merge_estimates(estimates, paths, partial=partial), {"n_parts": len(paths)}
    )


def run_export(
    covariance: Annotated[Path, Argument(help="A covariance, in any format.")],
    inputs: InputOptions,
    origin: common.CovarianceOptions,
    outputs: OutputOptions,
) -> None:
    """Cut a covariance, or write it in another format or with other factors."""
    outputs.check_outputs()
    if origin.rows is not None:
        common.reject_unused([inputs._replace(key=None)], "cannot be combined with --rows")
    outputs.write_results(origin.read_covariance(covariance, inputs.build_arguments()), {})


def run_check(
    sources: Sources,
    inputs: InputOptions,
    sample: MockOptions,
    false_alarm: Annotated[
        float, Option(help="The chance that Gaussian mocks have any mock, or any bin, flagged.")
    ] = 0.01,
    plot: common.Plot = None,
    as_json: common.AsJson = False,
    overwrite: common.Overwrite = False,
    threads: common.Threads = None,
) -> None:
    """Look for outliers, duplicates, non-Gaussian bins and slow convergence."""
    from ..mocks.mockset import check_mocks

    common.check_outputs([], plot, overwrite)
    mocks = sample.read_mocks(sources, inputs, threads)
    checks, names = check_mocks(mocks, false_alarm, threads=threads), mocks.names
    if plot is not None:
        from ..plot import mocks as figures

        common.save_figure(figures.plot_checks(checks), plot)
    indices = checks.non_gaussian_bins
    copies = [(names[index], names[first]) for first, *rest in checks.duplicates for index in rest]
    fields = {
        "n_mocks": mocks.n_mocks,
        "n_bins": mocks.n_bins,
        "n_outliers": len(checks.outliers),
        "chi2_limit": checks.chi2_limit,
        "n_duplicates": len(copies),
        "n_non_gaussian_bins": len(indices),
        "outliers": {
            "mock": [names[index] for index in checks.outliers],
            "leave_one_out_chi2": checks.leave_one_out_chi2[checks.outliers],
        },
        "duplicates": {
            "mock": [pair[0] for pair in copies],
            "same_as": [pair[1] for pair in copies],
        },
        "non_gaussian_bins": {
            "bin": indices,
            "x": [None] * len(indices) if mocks.x is None else mocks.x[indices].tolist(),
            "skewness": checks.skewness[indices],
            "excess_kurtosis": checks.excess_kurtosis[indices],
        },
        "convergence": dataclasses.asdict(checks.convergence),
    }
    common.print_report(fields, as_json)


def _estimate_in_memory(
    mocks: MockSet, regularize: bool, jackknife: bool, threads: int | None
) -> Covariance:
    from ..mocks.estimators import estimate_jackknife, regularize_covariance

    if regularize:
        return regularize_covariance(mocks, threads=threads)
    return (
        estimate_jackknife(mocks, threads=threads) if jackknife else mocks.estimate(threads=threads)
    )


def _estimate_without_mpi(
    source: Any, inputs: InputOptions, config: RunConfig, scheduler: str | None, check: bool
) -> tuple[Estimate, dict[str, Any]]:
    """Return the estimate, and what to print of its milder outliers."""
    from ..exceptions import SingularError, TooFewMocksError
    from ..mocks.detection import open_reader
    from ..mocks.readers.base import CachingReader
    from ..mocks.runner import Backend, find_suspects, run_estimation
    from ..mocks.selection import SourceOptions

    options = SourceOptions(**inputs.build_arguments())
    if scheduler is not None:
        from .._utils.validation import import_optional
        from ..mocks.backends.dask import estimate_with_dask

        location = {"scheduler_file" if os.path.isfile(scheduler) else "address": scheduler}
        with import_optional("distributed", "--scheduler").Client(**location) as client:
            return estimate_with_dask(source, options, config, client), {}
    reader = open_reader(source, options, config.outliers, absolute=config.checkpoint is not None)
    if not check or config.checkpoint or config.part:
        return run_estimation(reader, config, Backend()), {}
    cached = CachingReader(reader)
    result = run_estimation(cached, config, Backend())
    try:
        suspects = find_suspects(cached, result, config.threads)
    except (TooFewMocksError, SingularError) as error:
        return result, {"suspects_not_checked": str(error)}
    table = {"mock": list(suspects), "leave_one_out_chi2": list(suspects.values())}
    return result, {"n_suspects": len(suspects), "suspects": table}


def _estimate_with_mpi(
    sources: list[str], inputs: InputOptions, outputs: OutputOptions, config: RunConfig
) -> Estimate:
    """Return the estimate on rank 0. The other ranks exit, and print nothing."""
    from .._utils.mpi import run_collectively
    from .._utils.validation import import_optional
    from ..mocks.backends.mpi import estimate_with_mpi
    from ..mocks.selection import SourceOptions

    comm = import_optional("mpi4py.MPI", "--mpi").COMM_WORLD
    if comm.rank:
        warnings.simplefilter("ignore")
        config = dataclasses.replace(config, progress=None)
    try:
        run_collectively(comm, lambda: None if comm.rank else outputs.check_outputs())
        options = SourceOptions(**run_collectively(comm, inputs.build_arguments))
        result = estimate_with_mpi(sources, options, config, comm)
    except ValueError, OSError:
        if comm.rank:
            raise SystemExit(1) from None
        raise
    if comm.rank:
        raise SystemExit
    return result
