"""The tables and figures of Eisenstein & Zaldarriaga (2001), written to ./apm-paper.

The APM's measured w is not available, so this inverts a w reconstructed from Table 3. That cannot
give Table 2 beyond row 8, the chi2 of the data, the panels of Figs. 2 and 4 with more than 8
modes, or the left panel of Fig. 9.
"""

from pathlib import Path

import numpy as np

import lsscov
from lsscov.inference import apm
from lsscov.plot import angular, figure

output_directory = Path("apm-paper")
output_directory.mkdir(exist_ok=True)


def save_table(name, header, rows, number_format="%10.4g"):
    np.savetxt(output_directory / f"{name}.txt", rows, fmt=number_format, header=header)
    print(f"\n{name}\n{(output_directory / f'{name}.txt').read_text()}", end="")


def save_figure(name, result_figure):
    figure.save_figure(result_figure, output_directory / f"{name}.png", overwrite=True)


limber, edges, w = apm.build_limber(), apm.build_k_edges(), apm.reconstruct_w()
C = lsscov.w_covariance(apm.BINS, apm.compute_p2, apm.SURVEY)
G = limber.matrix(apm.BINS, edges)
inversion = lsscov.invert(w, C, G, edges, p_norm=apm.compute_p_norm, n_modes=8)

scaled = [
    apm.invert_reconstructed_w(n).singular_values[:12] * np.sqrt(n / 19) for n in (13, 19, 25)
]
save_table("table1", "singular values for 13, 19 and 25 bands, scaled to 19", np.transpose(scaled))
W, overlaps = inversion.singular_values[:8], inversion.overlaps[:8]
save_table("table2", "W, U'w, U'w / W, for the reconstructed w", np.c_[W, overlaps, overlaps / W])
columns = np.c_[
    edges[:-1], edges[1:], inversion.power, inversion.sigma, inversion.sigma_conditional
]
save_table(
    "table3",
    "k range, P from the reconstructed w, marginal and conditional error",
    columns,
    "%10.5g",
)
correlation = inversion.covariance / np.outer(inversion.sigma, inversion.sigma)
inverse = inversion.precision * np.outer(inversion.sigma_conditional, inversion.sigma_conditional)
triangles = np.triu(correlation) + np.tril(inverse, -1)
save_table("table4", "reduced covariance above the diagonal, and inverse below", triangles, "%5.2f")

save_figure("fig1", angular.plot_modes(inversion, apm.BINS))
save_figure("fig2", angular.plot_added_modes(inversion))
fit = lsscov.fit_cdm(inversion)
save_figure("fig3", angular.plot_contours({"reconstructed w": fit}))
variants = {
    f"SV_C = {sv_floor}, k < {k_max}": lsscov.fit_cdm(inversion.repeated(sv_floor=sv_floor), k_max)
    for k_max in (0.2, 0.1)
    for sv_floor in (0.5, 0.1)
}
save_figure("fig4", angular.plot_contours(variants))
no_noise = lsscov.Survey(area_sr=1.31, density_sr=np.inf)
amplitudes = [(1.15, 5.3), (1, 1), (3, -3)]
save_figure(
    "figs5to7",
    angular.plot_four_point(np.geomspace(5, 1000, 19), apm.compute_p2, no_noise, amplitudes),
)
bounds = {f"k < {k}": lsscov.forecast_cdm(limber, no_noise, k_max=k) for k in (0.1, 0.2, 0.3)}
save_figure("fig8", angular.plot_contours(bounds))
diagonal = lsscov.fit_cdm(inversion.repeated(n_modes=7), diagonal=True)
save_figure(
    "fig9", angular.plot_contours({"full covariance": fit, "diagonal covariance": diagonal})
)

print(f"\n{fit}\n{lsscov.turnover_test(inversion, level=15000)}")
sdss = lsscov.Survey(area_sr=3.1, density_sr=np.inf)
for name, result in {
    "APM": fit,
    "APM, diagonal covariance": diagonal,
    "APM at best": bounds["k < 0.2"],
    "SDSS at best": lsscov.forecast_cdm(apm.build_limber(0.35), sdss),
    "SDSS at best, z > 0.45": lsscov.forecast_cdm(apm.build_limber(0.35, 0.45), sdss),
}.items():
    limits = [*result.gamma_interval(0.6827), *result.gamma_interval(0.95)]
    print("{:26} Gamma {:.3f} to {:.3f} (68%), {:.3f} to {:.3f} (95%)".format(name, *limits))
