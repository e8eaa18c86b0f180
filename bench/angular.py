"""The covariance of w, Limber's kernel and the CDM fits, against NumPy."""

import dense
import numpy as np
from harness import compare_times, time_call
from helpers import compute_chi2_error
from scipy import integrate, linalg, special

import lsscov
from lsscov.inference import apm

AREA, DENSITY = 1.31, 1e6
NO_NOISE = lsscov.Survey(area_sr=AREA, density_sr=np.inf)
APM = {"r_a": 1.15, "r_b": 5.3}


def compute_element_error(matrix, exact):
    return np.abs(matrix - exact).max() / np.abs(exact).max()


def benchmark_gaussian(job, edges, unit, goal):
    def run_lsscov():
        survey = lsscov.Survey(area_sr=AREA, density_sr=DENSITY)
        return lsscov.w_covariance(lsscov.ThetaBins(edges, unit), apm.compute_p2, survey)

    exact, theta = run_lsscov(), lsscov.ThetaBins(edges, unit).radians
    # Choose the lowest K_max from the asymptotic truncation error, then the lowest order.
    steps = 2 * np.diff(np.eye(len(theta)), axis=0) / np.diff(theta**2)[:, None]
    max_eigenvalue = linalg.eigvalsh((steps * theta) @ steps.T, exact).max() / (np.pi**2 * AREA)
    K = np.geomspace(1e3, 1e10, 2000)
    truncation_error = np.cumsum((apm.compute_p2(K) * (apm.compute_p2(K) + 2 / DENSITY) / K)[::-1])[
        ::-1
    ] * np.log(K[1] / K[0])
    K_max = K[np.argmax(max_eigenvalue * truncation_error < 0.9e-5)]
    for order in range(2, 12):
        arguments = (theta, apm.compute_p2, AREA, DENSITY, K_max, order, [20])
        result, elapsed = time_call(lambda a=arguments: dense.compute_w_covariance(*a))
        if compute_chi2_error(result, exact) < 1e-5:
            break
    notes = f"baseline: {order} nodes a panel to K = {K_max:.1e}"
    compare_times(
        job,
        elapsed,
        run_lsscov,
        goal,
        f"{notes}; chi2 differs by {compute_chi2_error(result, exact):.0e}",
    )
    return K_max


def benchmark_quad_script(K_max):
    theta = apm.BINS.radians
    scale = (
        lsscov.w_covariance(apm.BINS, apm.compute_p2, apm.SURVEY).diagonal().min() * np.pi * AREA
    )

    def jbar(K, i):
        a, b = theta[i], theta[i + 1]
        return 2 * (b * special.j1(K * b) - a * special.j1(K * a)) / (K * (b * b - a * a))

    def integrand(K, i, j):
        P = 2e-4 * max(K / 20, 1) ** -1.35
        return K * P * (P + 2 / DENSITY) * jbar(K, i) * jbar(K, j)

    def run_script():
        C = np.diag(2 / (DENSITY**2 * np.diff(theta**2)))
        for i, j in zip(*np.triu_indices(40), strict=True):
            options = {"points": [20], "limit": 9999, "epsabs": 1e-9 * scale, "epsrel": 0}
            C[j, i] = C[i, j] = C[i, j] + integrate.quad(integrand, 0, K_max, (i, j), **options)[0]
        return C / (np.pi * AREA)

    def run_lsscov():
        return lsscov.w_covariance(apm.BINS, apm.compute_p2, apm.SURVEY)

    result, elapsed = time_call(run_script)
    notes = f"chi2 differs by {compute_chi2_error(result, run_lsscov()):.0e}"
    compare_times("C_w, APM, against a `quad` script", elapsed, run_lsscov, "", notes)


def benchmark_limber():
    theta, k, z = apm.BINS.radians, apm.build_k_edges(), np.linspace(0, 0.8, 400)

    def nz(z):
        return z**2 * np.exp(-((z * 1.412 / 0.129138) ** 1.5))

    def run_lsscov():
        return lsscov.Limber(z, nz(z), omega_m=1).matrix(apm.BINS, k)

    def run_baseline(r_max, order):
        r, dr = dense.build_panels(np.arange(0, r_max, np.pi / (theta[-1] * k[-1])), order)
        redshift = (1 - r / (2 * 2997.92458)) ** -2 - 1
        total = (0.129138 / 1.412) ** 3 / 1.5
        f = (nz(redshift) / total * (1 + redshift) ** 1.5 / 2997.92458) ** 2
        return dense.compute_limber_matrix(theta, k, r, f * dr)

    def compute_error(G):
        return (np.abs(G - exact).max(axis=1) / np.abs(exact).max(axis=1)).max()

    exact = run_baseline(2000, 10)
    options = sorted(np.ndindex(40, 6), key=lambda o: (o[0] + 20) * (o[1] + 1))
    best = next(
        o
        for o in ((25 * (a + 20), b + 1) for a, b in options)
        if compute_error(run_baseline(*o)) < 1e-4
    )
    notes = f"baseline: {best[1]} nodes a panel to r = {best[0]}"
    notes += f"; our error {compute_error(run_lsscov()):.0e}"
    compare_times("`Limber` and G, 40 x 19", lambda: run_baseline(*best), run_lsscov, "10x", notes)
    job = "the same, against 4 nodes a panel"
    compare_times(
        job,
        lambda: run_baseline(best[0], 4),
        run_lsscov,
        "10x",
        "a typical untuned order",
    )


def benchmark_four_point():
    def run_lsscov():
        return lsscov.four_point_covariance(apm.BINS, apm.compute_p2, NO_NOISE, **APM)

    exact, theta = run_lsscov(), apm.BINS.radians
    # The baseline uses a smooth cut-off, which converges faster than a sharp one.
    for K_max, order, n_angles in [
        (2e3, 3, 16),
        (4e3, 3, 24),
        (5e3, 4, 32),
        (7e3, 4, 48),
        (9e3, 5, 64),
    ]:
        K, weights = dense.build_panels(dense.build_half_period_panels(theta, K_max, [20]), order)
        weights *= special.erfc((K / K_max - 0.55) * 7) / 2
        arguments = (theta, apm.compute_p2, AREA, K, weights)
        result, elapsed = time_call(
            lambda a=arguments, n=n_angles: dense.compute_four_point(*a, **APM, n_angles=n)
        )
        if compute_element_error(result, exact) < 1e-5:
            break
    notes = (
        f"{len(K)}^2 / 2 x {n_angles} points; differ by {compute_element_error(result, exact):.0e}"
    )
    compare_times("four-point matrix, APM", elapsed, run_lsscov, "200x", notes)


def benchmark_linear_table(size):
    """Use a uniform grid, on which the baseline needs no interpolation."""
    K = np.linspace(0, 3 * size, size)
    power = 1e-4 * (1 + (K / 60) ** 2) ** -0.7 * np.exp(-((4 * K / K[-1]) ** 2))
    table = np.outer(power, power) * (power[:, None] + power)
    weights = np.full(size, K[1])
    weights[1:5] *= [317 / 240, 23 / 30, 793 / 720, 157 / 160]  # Gregory's end correction

    def run_baseline():
        B = dense.compute_jbar(apm.BINS.radians, K[1:]) * (K * weights)[1:] / (2 * np.pi)
        return B @ table[1:, 1:] @ B.T / AREA

    def run_lsscov():
        return lsscov.t4bar_covariance(apm.BINS, (K, table), NO_NOISE)

    notes = f"differ by {compute_element_error(run_baseline(), run_lsscov()):.0e}"
    compare_times(f"T4bar table, {size} x {size}, even in K", run_baseline, run_lsscov, "2x", notes)


def benchmark_logarithmic_table(size):
    from scipy.interpolate import CubicSpline

    K = np.geomspace(0.1, 3000, size)
    power = 1e-4 * (1 + (K / 60) ** 2) ** -0.7 * np.exp(-((4 * K / K[-1]) ** 2))
    table = np.outer(power, power) * (power[:, None] + power)

    def run_baseline():
        fine, weights = dense.build_panels(
            dense.build_half_period_panels(apm.BINS.radians, K[-1]), 3
        )
        basis = CubicSpline(np.log(K), np.eye(size))(np.log(fine))
        B = (dense.compute_jbar(apm.BINS.radians, fine) * fine * weights / (2 * np.pi)) @ basis
        return B @ table @ B.T / AREA

    def run_lsscov():
        return lsscov.t4bar_covariance(apm.BINS, (K, table), NO_NOISE)

    notes = f"differ by {compute_element_error(run_baseline(), run_lsscov()):.0e}"
    compare_times(
        f"T4bar table, {size} x {size}, even in ln K", run_baseline, run_lsscov, "2x", notes
    )


def benchmark_cdm_grid():
    inversion = apm.invert_reconstructed_w()
    fit = lsscov.fit_cdm(inversion)

    def run_loop():
        precision, chi2 = np.linalg.inv(inversion.covariance[:13, :13]), np.empty((100, 100))
        k, power = inversion.k[:13], inversion.power[:13]
        for i, j in np.ndindex(100, 100):
            residual = (
                dense.compute_cdm_power(k, fit.gammas[i], fit.sigma8s[j], n_points=300) - power
            )
            chi2[i, j] = residual @ precision @ residual
        return chi2

    notes = f"chi2 differs by {np.abs(run_loop() / fit.chi2_grid - 1).max():.0e}"
    compare_times(
        "100 x 100 CDM grid and fit", run_loop, lambda: lsscov.fit_cdm(inversion), "10x", notes
    )


def run():
    K_max = benchmark_gaussian("C_w, APM, 40 bins", apm.BINS.edges, "deg", "10x")
    benchmark_gaussian(
        "C_w, 20 bins, 2.5 to 250 arcmin", np.geomspace(2.5, 250, 21), "arcmin", "10x"
    )
    benchmark_limber()
    for size in (500, 2000):
        benchmark_linear_table(size)
    benchmark_logarithmic_table(200)
    benchmark_cdm_grid()
    benchmark_gaussian("C_w, 100 bins, 0.01 to 10 deg", np.geomspace(0.01, 10, 101), "deg", "50x")
    benchmark_four_point()
    benchmark_quad_script(K_max)
