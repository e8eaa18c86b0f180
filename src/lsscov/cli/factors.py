"""`lsscov factors`, `plan`, `overlap` and `monte-carlo`."""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from . import arguments, common
from .parsing import Argument, Option

if TYPE_CHECKING:
    from ..covariance.corrections import Corrections

NParams = Annotated[int, common.N_PARAMS]
Overlap = Annotated[
    float | None, Option(help="r of two overlapping sets; the mocks are then those of one.")
]
Areas = Annotated[
    tuple[float, float, float] | None,
    Option(metavar="NORTH SOUTH SHARED", help="Or the areas from which r follows."),
]


class Case(StrEnum):
    """Where an error came from."""

    independent = "independent"
    likelihood = "likelihood"
    same_mocks = "same_mocks"


def run_factors(
    n_mocks: Annotated[int, Option(help="The number of mocks.")],
    n_bins: Annotated[int, Option(help="Bins, after every cut.")],
    n_params: NParams,
    overlap: Overlap = None,
    areas: Areas = None,
    errors: Annotated[str | None, Option(help="Errors to correct, such as 0.016,0.02.")] = None,
    case: Annotated[
        Case | None,
        Option(
            help="They came from the scatter of independent mocks, from a Gaussian likelihood, or "
            "from the scatter of the mocks that gave the covariance."
        ),
    ] = None,
    hartlap_applied: Annotated[
        bool | None, Option(help="Whether the fits used Hartlap's factor.")
    ] = None,
    plot: common.Plot = None,
    as_json: common.AsJson = False,
    overwrite: common.Overwrite = False,
) -> None:
    """The correction factors, and errors corrected by them."""
    from ..covariance.corrections import corrections

    common.check_outputs([], plot, overwrite)
    factors = corrections(n_mocks, n_bins, n_params, overlap=_resolve_overlap(overlap, areas))
    fields = common.build_factor_fields(factors)
    if errors is not None:
        if case is None or hartlap_applied is None:
            raise ValueError(
                "--errors needs --case, and --hartlap-applied or --no-hartlap-applied."
            )
        raw = arguments.parse_numbers(errors, "--errors")
        corrected = factors.correct_errors(raw, case.value, hartlap_applied=hartlap_applied)
        fields["errors"] = {"raw": raw, "corrected": corrected}
    _report_factors(factors, None, fields, plot, as_json)


def run_plan(
    n_params: NParams,
    percent: Annotated[float, Option(help="The growth of the errors to stay under.")],
    n_bins: Annotated[int | None, Option(help="Find the mocks that these bins need.")] = None,
    n_mocks: Annotated[int | None, Option(help="Or the bins that these mocks support.")] = None,
    overlap: Overlap = None,
    areas: Areas = None,
    plot: common.Plot = None,
    as_json: common.AsJson = False,
    overwrite: common.Overwrite = False,
) -> None:
    """How many mocks are needed, or how many bins they support."""
    from ..covariance.corrections import bins_allowed, corrections, mocks_needed

    common.check_outputs([], plot, overwrite)
    r = _resolve_overlap(overlap, areas)
    if n_bins is not None and n_mocks is None:
        n_mocks = mocks_needed(n_bins, n_params, percent, overlap=r)
    elif n_mocks is not None and n_bins is None:
        n_bins = bins_allowed(n_mocks, n_params, percent, overlap=r)
    else:
        raise ValueError("give exactly one of --n-bins and --n-mocks.")
    factors = corrections(n_mocks, n_bins, n_params, overlap=r)
    fields = {"n_mocks": n_mocks, "n_bins": n_bins} | common.build_factor_fields(factors)
    _report_factors(factors, percent, fields, plot, as_json)


def run_overlap(
    first: Annotated[Path, Argument(help="One set's covariance, in any format.")],
    second: Annotated[Path, Argument(help="The other's.")],
    output: Annotated[
        Path, Option("--output", "-o", is_output=True, help="Save the average here (.npz).")
    ],
    overlap: Annotated[float | None, Option(help="The correlation r of the sets.")] = None,
    areas: Areas = None,
    n_mocks: Annotated[
        int | None, Option(help="The mocks in each, if the files do not say.")
    ] = None,
    as_json: common.AsJson = False,
    overwrite: common.Overwrite = False,
) -> None:
    """Average the estimates from two overlapping sets of mocks."""
    from ..covariance.estimate import combine_overlapping

    common.check_outputs([output], None, overwrite)
    r = _resolve_overlap(overlap, areas)
    if r is None or output.suffix.lower() != ".npz":
        raise ValueError("give --overlap or --areas, and an output that ends in .npz.")
    origin = common.CovarianceOptions(n_mocks)
    estimates: list[Any] = [origin.read_covariance(path, {}) for path in (first, second)]
    result = combine_overlapping(*estimates, r=r)
    result.save(output, overwrite=overwrite)
    names = ["n_mocks", "n_bins", "overlap", "n_effective"]
    common.print_report({name: getattr(result, name) for name in names}, as_json)


def run_monte_carlo(
    n_mocks: Annotated[str, Option(help="Numbers of mocks, such as 100,200,600.")],
    n_bins: Annotated[str, Option(help="Numbers of bins, such as 20,70.")],
    n_params: NParams = 1,
    runs: Annotated[int, Option(help="Simulated covariances for each pair.")] = 100_000,
    seed: Annotated[int, Option(help="The random seed.")] = 1,
    plot: common.Plot = None,
    as_json: common.AsJson = False,
    overwrite: common.Overwrite = False,
    threads: common.Threads = None,
) -> None:
    """Test the factors by simulation, as in Fig. 1 of Percival et al. (2014)."""
    import numpy as np

    from ..covariance import simulation
    from ..covariance.corrections import corrections

    common.check_outputs([], plot, overwrite)
    lists: Any = (
        arguments.parse_numbers(n_mocks, "--n-mocks"),
        arguments.parse_numbers(n_bins, "--n-bins"),
    )
    cases = [corrections(mocks, bins, n_params) for bins in lists[1] for mocks in lists[0]]
    rng, results = np.random.default_rng(seed), list[simulation.MonteCarlo]()
    with common.show_progress("runs") as progress:
        for c in cases:
            results.append(
                simulation.monte_carlo(
                    int(c.n_mocks), c.n_bins, n_params, runs=runs, rng=rng, threads=threads,
                    progress=lambda n, _: progress(len(results) * runs + n, len(cases) * runs),
                )
            )  # fmt: skip
    if plot is not None:
        from ..plot import mocks

        common.save_figure(mocks.plot_monte_carlo(results), plot)
    table = {name: [getattr(result, name) for result in results] for name in ("n_mocks", "n_bins")}
    exact = [(c.V, c.L, c.L * c.hartlap) for c in cases]
    for index, name in enumerate(Case):
        for column in (name.value, f"{name}_error"):
            table[column] = [getattr(result, column) for result in results]
        table[f"{name}_exact"] = [values[index] for values in exact]
    common.print_report({"n_params": n_params, "runs": runs, "variances": table}, as_json)


def _resolve_overlap(
    overlap: float | None, areas: tuple[float, float, float] | None
) -> float | None:
    from ..covariance.estimate import overlap_from_areas

    if overlap is not None and areas is not None:
        raise ValueError("give --overlap or --areas, not both.")
    return overlap if areas is None else overlap_from_areas(*areas)


def _report_factors(
    factors: Corrections,
    percent: float | None,
    fields: dict[str, Any],
    plot: Path | None,
    as_json: bool,
) -> None:
    if plot is not None:
        from ..plot import mocks

        common.save_figure(mocks.plot_factors(factors, percent), plot)
    common.print_report(fields, as_json)
