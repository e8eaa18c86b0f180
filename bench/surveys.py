"""Several redshift bins and the curved sky, against vectorised NumPy."""

import itertools
import tracemalloc

import dense
import numpy as np
from harness import compare_times, get_data_directory, time_call
from helpers import compute_chi2_error
from scipy.interpolate import CubicSpline

import lsscov

AREA = 4273.42 * (np.pi / 180) ** 2


def compute_with_numpy(bins, ell, C, densities, pairs, curved, K_max, order=3):
    upper = np.triu_indices(len(C))
    spline = CubicSpline(ell, C[upper], axis=1)
    if curved:
        K = np.arange(K_max + 1.0)
    else:
        K, weights = dense.build_panels(
            dense.build_half_period_panels(bins.radians, K_max, [2, 5, 10]), order
        )
    spectra = dict(zip(zip(*upper, strict=True), spline(K), strict=True))
    spectra |= {(b, a): values for (a, b), values in spectra.items()}
    if curved:
        B, measure = dense.compute_legendre_means(bins.radians, int(K_max)), K + 0.5
        annuli = -2 * np.pi * np.diff(np.cos(bins.radians))
    else:
        B, measure, annuli = dense.compute_jbar(bins.radians, K), K * weights, bins.areas
    return dense.compute_binned_covariance(B, measure, spectra, 1 / densities, pairs, AREA, annuli)


def benchmark_survey(job, bins, ell, C, densities, cross, goal=""):
    survey = lsscov.Survey(area_sr=AREA, density_sr=densities)
    pairs = lsscov.WPoints(bins, survey, cross=cross).pairs.tolist()
    orders = {True: [0], False: [4, 5, 6]}
    for curved in (False,) if cross else (True, False):

        def run_lsscov(curved=curved):
            return lsscov.w_covariance(bins, (ell, C), survey, curved=curved, cross=cross)

        result = run_lsscov()
        tracemalloc.start()
        run_lsscov()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        # The baseline uses the lowest K_max and order that agree to 5e-5.
        for K_max, order in itertools.product(
            ell[-1] * np.array([0.05, 0.1, 0.2, 0.4, 0.7, 1]), orders[curved]
        ):
            arguments = (bins, ell, C, densities, pairs, curved, round(K_max), order)
            baseline_result, elapsed = time_call(lambda a=arguments: compute_with_numpy(*a))
            if compute_chi2_error(baseline_result, result) < 5e-5:
                break
        notes = f"chi2 differs by {compute_chi2_error(baseline_result, result):.0e}"
        notes += f"; peak {peak / 1e6:.0f} MB for a result of {result.nbytes / 1e6:.0f}" * cross
        compare_times(
            f"`w_covariance`, {job}, {'curved' if curved else 'flat'}",
            elapsed,
            run_lsscov,
            goal,
            notes,
        )


def load_des_y6():
    table, (a, b) = np.loadtxt(get_data_directory() / "des_y6/model_cl.txt"), np.triu_indices(6)
    C = np.empty((6, 6, len(table)))
    C[a, b] = C[b, a] = table[:, 1:].T
    return table[:, 0], C, np.array([2854542, 3266097, 3898672, 3404744, 1752169, 761332])


def run():
    ell, C, counts = load_des_y6()
    bins = lsscov.ThetaBins(np.linspace(0.2, 5, 25), "deg")
    benchmark_survey("DES Y6", bins, ell, C, counts / AREA, False, "5x")

    z, ell = np.linspace(0, 2, 401), np.append(np.arange(30), np.geomspace(30, 6e5, 400))
    nz = np.exp(-(((z - np.linspace(0.3, 1.3, 10)[:, None]) / 0.06) ** 2) / 2)
    C = lsscov.Limber(z, nz, omega_m=0.3).p2(lambda k: lsscov.cdm_power(k, 0.2, 0.8), ell + 0.5)
    bins = lsscov.ThetaBins(np.geomspace(2.5, 250, 21), "arcmin")
    benchmark_survey("10 bins x 20 angles, all pairs", bins, ell, C, np.full(10, 1e7), True)
