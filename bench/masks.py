"""The covariance of w on a mask, against the closed form in NumPy and ducc0."""

import tracemalloc
from pathlib import Path

import dense
import dense_masks
import numpy as np
from harness import compare_times, format_duration, print_row, time_call
from helpers import compute_chi2_error
from scipy.interpolate import CubicSpline
from surveys import load_des_y6

import lsscov
from lsscov._utils.threads import get_thread_count

REFERENCES = Path(__file__).parents[1] / "tests/reference/masks"
# The baseline's sum over l stops here, where it has converged to 1e-3 in chi2.
MAX_ELL = 5000


def make_des_mask():
    """Return the DES outline at nside 512, with 3% more of it removed by holes of one pixel."""
    mask = np.load(REFERENCES / "des_outline_with_holes.npz")["mask"].astype(np.float64)
    mask = dense_masks.upsample_mask(mask, 2)
    return mask * (np.random.default_rng(0).random(len(mask)) > 0.03)


def benchmark_des_y6():
    (ell, C, counts), mask = load_des_y6(), make_des_mask()
    bins = lsscov.ThetaBins(np.linspace(0.2, 5, 25), "deg")
    densities = counts / (4 * np.pi * mask.mean())

    def run_lsscov():
        survey = lsscov.Survey(mask=mask, density_sr=densities)
        return lsscov.w_covariance(bins, (ell, C), survey)

    def run_baseline(geometry_count):
        autos = CubicSpline(ell, np.einsum("aak->ak", C), axis=1)(np.arange(MAX_ELL + 1))
        responses, blocks = dense.compute_legendre_means(bins.radians, MAX_ELL), []
        for index, (c_ell, density) in enumerate(zip(autos, densities, strict=True)):
            if index < geometry_count:
                geometry = dense_masks.compute_closed_form_geometry(
                    mask, bins.radians, get_thread_count(None)
                )
            blocks.append(
                dense_masks.compute_closed_form(
                    geometry, bins.radians, c_ell, 1 / density, responses
                )
            )
        return blocks

    result = run_lsscov().reshape(6, 24, 6, 24)
    tracemalloc.start()
    run_lsscov()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    for geometry_count, job, goal in [
        (6, "DES Y6, 6 bins x 24 annuli, nside 512", "3x"),
        (1, "the same, if the baseline reuses the mask's transforms", ""),
    ]:
        blocks, elapsed = time_call(lambda count=geometry_count: run_baseline(count))
        error = max(compute_chi2_error(result[a, :, a], block) for a, block in enumerate(blocks))
        # The baseline neglects the coupling above l = nside, which costs it 3% on this mask.
        assert error < 0.05, error
        notes = f"chi2 differs by {error:.1%}; the baseline omits the 15 blocks between bins; "
        compare_times(job, elapsed, run_lsscov, goal, notes + f"peak {peak / mask.nbytes:.1f} maps")


def benchmark_references():
    for name in ("des_outline_with_holes", "cap", "stripe"):
        file = dict(np.load(REFERENCES / f"{name}.npz"))
        bins = lsscov.ThetaBins(file["edges_deg"], "deg")

        def run_lsscov(file=file, bins=bins):
            survey = lsscov.Survey(mask=file["mask"], density_sr=file["density_sr"])
            return lsscov.w_covariance(bins, (file["ell"], file["c_ell"]), survey)

        result, elapsed = time_call(run_lsscov)
        error = compute_chi2_error(result, file["covariance"])
        notes = f"chi2 error {error:.1%} against the exact trace"
        print_row(f"{name}, 12 annuli, nside 256", "", format_duration(elapsed), "", "", notes)


def run():
    benchmark_des_y6()
    benchmark_references()
