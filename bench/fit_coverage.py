"""Simulated behaviour of the scan, of the RSD intervals, and of `deproject` with BAO.

Run `python bench/fit_coverage.py`, or name some of `scan`, `rsd` and `deproject`.
"""

import sys
from pathlib import Path

import numpy as np

import lsscov

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import simulated_fits as simulated
from harness import get_data_directory, print_header, print_row

N_SCANS, N_TEST_MOCKS, N_DEPROJECT_PAIRS = 100, 200, 150


def report_scan():
    """Count the choices of the scan, and of a ranking by the mocks' error and scatter."""
    bin_counts = "64, 32, 21, 16, 12, 10, 9, 8"
    print_header(
        "Widths chosen for 84 mocks",
        ["shot noise", "no peak, %", f"`best_width`: {bin_counts} bins", "error x scatter"],
    )
    for shot_noise in (3000, 10_000, 20_000):
        scans = simulated.simulate_scans(np.random.default_rng(1), N_SCANS, 84, shot_noise)
        choices = [
            [np.nanargmin(scan.true_error), np.nanargmin(scan.error * scan.scatter)]
            for scan in scans
        ]
        no_peak = np.mean([scan.fits[2].no_peak for scan in scans])
        counts = (
            ", ".join(map(str, np.bincount(column, minlength=8)))
            for column in np.transpose(choices)
        )
        print_row(shot_noise, f"{100 * no_peak:.0f}", *counts)


def report_rsd():
    """Measure the coverage of f sigma8, with the covariance of the MGS mocks."""
    data = get_data_directory()
    mocks = lsscov.read_mocks(
        data / "mgs_xi/mgs_xi.npz", key="pre_recon", columns=[2, 3], x_range=(24, 160)
    )
    model = lsscov.StreamingRSD(*np.loadtxt(data / "linear_pk/mgs.txt").T)
    covariance, rng = mocks.estimate().covariance, np.random.default_rng(2)
    settings = {"1000 mocks": (1, 1000), "100 mocks": (1, 100), "errors x 0.3": (0.3, 1000)}
    print_header(
        "Coverage of f sigma8 in %, by `interval` and by `mean` +- `error`",
        ["sigma_FOG", *settings],
    )
    for sigma_fog in range(6):
        rates = (
            simulated.simulate_rsd_coverage(
                rng, model, scale**2 * covariance, mocks.edges, sigma_fog, 40, n_mocks, N_TEST_MOCKS
            )
            for scale, n_mocks in settings.values()
        )
        print_row(sigma_fog, *("{:.0f}, {:.0f}".format(*100 * pair) for pair in rates))


def report_deproject():
    """Measure the bias and coverage of the amplitude, for three scales of the BAO."""
    table = np.loadtxt(get_data_directory() / "linear_pk/mgs.txt").T
    print_header(
        "Amplitude of P(k) from a deep survey",
        ["BAO scale", "mean offset / error", "within 1, %", "within 1.96, %"],
    )
    for seed, dilation in enumerate((0.9, 1.0, 1.1)):
        pulls = simulated.simulate_amplitude_pulls(
            np.random.default_rng(seed),
            simulated.build_galaxy_power(*table, dilation),
            *simulated.build_deep_survey(),
            N_DEPROJECT_PAIRS,
        )
        rates = (f"{100 * np.mean(np.abs(pulls) < limit):.0f}" for limit in (1, 1.96))
        print_row(dilation, f"{pulls.mean():+.2f}", *rates)


if __name__ == "__main__":
    reports = {"scan": report_scan, "rsd": report_rsd, "deproject": report_deproject}
    for section in sys.argv[1:] or reports:
        reports[section]()
