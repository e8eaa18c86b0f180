"""`lsscov demo`: each main job, on data that it makes."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

from . import common
from .fits import build_scan_fields
from .inversion import build_fit_fields, build_inversion_fields
from .mock_options import InputOptions, MockOptions, OutputOptions
from .mocks import run_mocks
from .parsing import Option


def run_demo(
    output_directory: Annotated[
        Path | None,
        Option(
            "--folder",
            is_output=True,
            help="A new directory for the results; by default lsscov-demo.",
        ),
    ] = None,
) -> None:
    """Run the main jobs on generated data, and draw their figures."""
    from ..mocks.synthetic import write_power_spectra

    output_directory = output_directory or _find_unused_path(Path("lsscov-demo"))
    output_directory.mkdir(parents=True, exist_ok=True)
    print("A covariance from 500 synthetic mock files of k, P0 and P2:")
    print("$ lsscov mocks 'pk_*.txt' --x-range 0.02 0.3 -p 5 -o cov.npz --plot correlation.png\n")
    with TemporaryDirectory() as mock_directory:
        write_power_spectra(Path(mock_directory), 500)
        outputs = OutputOptions(
            5, [output_directory / "cov.npz"], plot=output_directory / "correlation.png"
        )
        run_mocks([mock_directory], InputOptions(x_range=(0.02, 0.3)), MockOptions(), outputs)
    _demonstrate_few_mocks(output_directory)
    _demonstrate_scan(output_directory)
    _demonstrate_inversion(output_directory)
    print(f"\nThe results and figures are in {output_directory}")


def _demonstrate_few_mocks(output_directory: Path) -> None:
    from ..inference.mock_fits import fit_mocks
    from ..inference.single_fit import fit
    from ..mocks.estimators import regularize_covariance
    from ..mocks.synthetic import build_linear_power, simulate_correlation_functions
    from ..models.bao import XiBAO
    from ..plot import figure, mocks

    print("\nThe scatter of a BAO fit to 500 synthetic xi(s), by the covariance used:\n")
    model = XiBAO(*build_linear_power(), sigma_nl=1.5)
    simulated = simulate_correlation_functions(2500).rebin(2, weight="x^2")
    few_mocks, measurements = simulated.drop(range(50, 2500)), simulated.drop(range(2000))
    covariances = {
        "sample, 50 mocks": few_mocks.estimate(),
        "regularised, 50 mocks": regularize_covariance(few_mocks),
        "sample, 2000 mocks": simulated.drop(range(2000, 2500)).estimate(),
    }
    fits = [fit_mocks(model, measurements, covariance) for covariance in covariances.values()]
    table = {"covariance": list(covariances), "scatter": [entry.scatter["alpha"] for entry in fits]}
    table["quoted_error"] = [entry.median_error["alpha"] for entry in fits]
    common.print_report({"n_bins": simulated.n_bins, "alpha": table}, as_json=False)
    derivatives = fit(model, measurements.values.mean(axis=0), few_mocks, x=simulated.x).derivatives
    forecast = mocks.plot_error_forecast(simulated.drop(range(200, 2500)), derivatives, ["alpha"])
    figure.save_figure(forecast, output_directory / "forecast.png")


def _demonstrate_scan(output_directory: Path) -> None:
    from ..inference.scan import scan_binning
    from ..mocks.synthetic import build_linear_power, simulate_correlation_functions
    from ..models.bao import XiBAO
    from ..plot import figure, fits

    print("\nThe best bin width for a BAO fit, with 150 synthetic mocks of xi(s):\n")
    model = XiBAO(*build_linear_power(), sigma_nl=5)
    result = scan_binning(
        model, simulate_correlation_functions(150), widths=range(2, 22, 2), truth=1
    )
    common.print_report(build_scan_fields(result), as_json=False)
    figure.save_figure(fits.plot_scan(result), output_directory / "scan.png")


def _demonstrate_inversion(output_directory: Path) -> None:
    from ..inference import apm
    from ..inference.cdm import fit_cdm
    from ..plot import angular, figure

    print("\nP(k) for the APM survey, from a w(theta) reconstructed from Table 3 of")
    print("Eisenstein & Zaldarriaga (2001). It is not the measured w.\n")
    result = apm.invert_reconstructed_w()
    fit = fit_cdm(result)
    common.print_report(build_inversion_fields(result) | build_fit_fields(fit), as_json=False)
    result.save(output_directory / "apm.npz")
    figures = angular.plot_inversion_figures(result, apm.BINS, "APM, reconstructed w")
    figures["cdm"] = angular.plot_contours({"APM, reconstructed w": fit})
    for name, result_figure in figures.items():
        figure.save_figure(result_figure, output_directory / f"apm_{name}.png")


def _find_unused_path(output_directory: Path) -> Path:
    candidate, count = output_directory, 1
    while candidate.exists():
        count += 1
        candidate = output_directory.with_name(f"{output_directory.name}-{count}")
    return candidate
