"""The true scatter of a BAO fit to the Patchy P0, by the number of mocks in its covariance.

`python bench/few_mocks.py` prints the table, and draws docs/few_mocks.png.
"""

import tempfile
from pathlib import Path

import numpy as np
from harness import get_data_directory, print_header, print_row, unpack_patchy

import lsscov
from lsscov.plot.figure import create_figure, save_figure

MOCK_COUNTS, N_SUBSETS, N_TEST_MOCKS = (20, 30, 50, 70, 100, 200, 500, 1000), 100, 500
ESTIMATORS = {"sample": lsscov.estimate, "regularised": lsscov.regularize_covariance}


def compute_scores(model, mocks, all_fits, estimator, n_mocks):
    """Return the rms of alpha relative to `all_fits`, and the coverage of its 68% interval."""
    rng, truth, scores = np.random.default_rng(n_mocks), all_fits.average["alpha"], []
    for _ in range(N_SUBSETS):
        order = rng.permutation(len(mocks))
        training, test = order[:n_mocks], order[n_mocks : n_mocks + N_TEST_MOCKS]
        subsets = [lsscov.MockSet(mocks.values[rows], bins=mocks.bins) for rows in (training, test)]
        fits = lsscov.fit_mocks(model, subsets[1], estimator(subsets[0]), same_mocks=False)
        offsets = np.array([fits.value["alpha"], all_fits.value["alpha"][test]]) - truth
        is_covered = np.abs(offsets[0]) < fits.error["alpha"]
        scores.append([*np.nanmean(offsets**2, axis=1), is_covered.mean()])
    variance, reference_variance, coverage = np.mean(scores, axis=0)
    return np.sqrt(variance / reference_variance / all_fits.scatter_factor), coverage


def main():
    with tempfile.TemporaryDirectory() as directory:
        mocks = lsscov.read_mocks(unpack_patchy(directory), columns="P0", x_range=(0.02, 0.3))
    model = lsscov.PkBAO(*np.loadtxt(get_data_directory() / "linear_pk/patchy.txt").T, sigma_nl=8)
    all_fits = lsscov.fit_mocks(model, mocks)
    offsets = np.abs(all_fits.value["alpha"] - all_fits.average["alpha"])
    coverage = np.mean(offsets * all_fits.scatter_factor**0.5 < all_fits.error["alpha"])
    title = (
        f"All {len(mocks)} mocks: scatter {all_fits.scatter['alpha']:.4f}, {coverage:.0%} covered"
    )
    print_header(title, ["mocks", *ESTIMATORS])
    curves = {name: {} for name in ESTIMATORS}
    for n_mocks in MOCK_COUNTS:
        cells = []
        for name, estimator in ESTIMATORS.items():
            if name == "sample" and n_mocks < mocks.n_bins + 3:
                cells.append("singular")
                continue
            curves[name][n_mocks], coverage = compute_scores(
                model, mocks, all_fits, estimator, n_mocks
            )
            cells.append(f"{curves[name][n_mocks]:.3f}; {100 * coverage:.0f}")
        print_row(n_mocks, *cells)

    figure, ((axes,),) = create_figure(size=(6, 3.2))
    for label, curve in zip(
        ("sample covariance", "lsscov, regularised"), curves.values(), strict=True
    ):
        axes.plot(list(curve), list(curve.values()), "o-", label=label)
    axes.axvspan(15, mocks.n_bins, color="0.93", label="sample covariance is singular")
    axes.axhline(1, color="0.5", ls=":")
    axes.set(xscale="log", xlim=(17, 1150), xlabel="mocks used for the covariance")
    axes.set_ylabel(f"BAO error / that with {len(mocks)} mocks")
    axes.set_xticks(MOCK_COUNTS, map(str, MOCK_COUNTS))
    axes.minorticks_off()
    axes.legend()
    save_figure(figure, Path(__file__).parents[1] / "docs/few_mocks.png", overwrite=True)


if __name__ == "__main__":
    main()
