"""Simulated interval coverage of the default likelihood and of `deproject`."""

import multiprocessing
import sys
from pathlib import Path

import numpy as np
from harness import get_data_directory

import lsscov

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from simulated import measure_coverage

LIKELIHOOD_RUNS, SURVEY_RUNS = 20_000, 200
Z = np.linspace(0, 3, 601)


def compute_likelihood_row(counts):
    kinds = ("exact", "percival2022", "sellentin-heavens")
    rates = measure_coverage(np.random.default_rng(counts), *counts, LIKELIHOOD_RUNS, kinds)
    cells = [
        f"{100 * coverage_68:.1f}, {100 * coverage_95:.1f}" for coverage_68, coverage_95 in rates
    ]
    return "| {}, {}, {} | {} | {} | {} |".format(*counts, *cells)


def build_surveys():
    """Return survey configurations that were not used to choose the priors of `deproject`."""

    def build_survey(edges, unit, nz, area, density):
        survey = lsscov.Survey(area_deg2=area, density_arcmin2=density)
        return lsscov.ThetaBins(edges, unit), lsscov.Limber(Z, nz, omega_m=0.31), survey

    def evaluate_gaussian(mean, width):
        return np.exp(-(((Z - mean) / width) ** 2) / 2)

    return {
        "shallow, 3000 deg2": build_survey(
            np.geomspace(0.15, 10, 16), "deg", Z**2 * evaluate_gaussian(0, 0.2), 3000, 1
        ),
        "deep, 18000 deg2": build_survey(
            np.geomspace(4, 250, 21), "arcmin", evaluate_gaussian(0.9, 0.09), 18000, 4
        ),
        "sparse, 9000 deg2": build_survey(
            np.linspace(0.1, 3, 16), "deg", evaluate_gaussian(1.8, 0.3), 9000, 0.03
        ),
        "two peaks, 800 deg2": build_survey(
            np.geomspace(3, 180, 13),
            "arcmin",
            evaluate_gaussian(0.35, 0.05) + evaluate_gaussian(0.9, 0.1),
            800,
            0.3,
        ),
    }


def build_spectra():
    k, linear = np.loadtxt(get_data_directory() / "linear_pk/mgs.txt").T

    def compute_bao_power(x):
        return 1.5 * (np.exp(np.interp(np.log(x), np.log(k), np.log(linear))) + 200 / (1 + x**1.6))

    return {
        "BAO and a one-halo term": compute_bao_power,
        "CDM, Gamma = 0.13": lambda x: lsscov.cdm_power(x, 0.13, 0.8),
        "k^-1.2 from k = 5e-4": lambda x: 350 * (x**2 + 5e-4**2) ** -0.6,
    }


def compute_survey_row(names):
    (bins, limber, survey), power = build_surveys()[names[0]], build_spectra()[names[1]]
    w, C = limber.w(power, bins), lsscov.w_covariance(bins, limber.spectrum(power), survey)
    pulls = []
    for noise in np.random.default_rng(7).multivariate_normal(
        0 * w, C, SURVEY_RUNS, method="cholesky"
    ):
        try:
            result = lsscov.deproject(w + noise, bins, limber, survey, threads=1)
        except ValueError as error:
            print(error, file=sys.stderr)
            continue
        truth = power(result.k)
        weights = np.linalg.solve([result.covariance, result.statistical_covariance], truth)
        offsets = result.power - [truth, result.expected(power)]
        pulls.append(np.vecdot(offsets, weights) / np.sqrt(weights @ truth))
    cells = list(names)
    for column in np.transpose(pulls):
        coverages = (f"{100 * np.mean(np.abs(column) < limit):.0f}" for limit in (1, 1.96))
        cells.append(f"{column.mean():+.2f}; {', '.join(coverages)}")
    cells.append(str(SURVEY_RUNS - len(pulls)))
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    grid = [(n_s, 20, n_p) for n_s in (26, 40, 200) for n_p in (1, 3, 10)]
    pairs = [(survey, spectrum) for spectrum in build_spectra() for survey in build_surveys()]
    with multiprocessing.Pool() as pool:
        if "deproject" not in sys.argv:
            print("| n_s, n_b, n_p | exact | percival2022 | sellentin-heavens |\n|---|---|---|---|")
            print(
                *pool.map(
                    compute_likelihood_row, [*grid, (100, 50, 2), (60, 40, 8), (50, 40, 10)], 1
                ),
                sep="\n",
            )
        print(
            "\n| survey | spectrum | against P(k) | against `expected` | rejected |",
            "|---" * 5 + "|",
            sep="\n",
        )
        print(*pool.map(compute_survey_row, pairs, 1), sep="\n")
