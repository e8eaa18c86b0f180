"""Angular spectra beyond Limber, against CCL and against FFTLog in SciPy."""

import itertools
from functools import partial

import dense
import numpy as np
from harness import compare_times, get_data_directory, print_row, time_call
from scipy import fft, special
from scipy.interpolate import CubicSpline

import lsscov

OMEGA_M, HUBBLE = 0.31, 0.676
BIAS = np.array([1.789, 1.729, 1.875, 2.020, 2.148, 2.457])
ELL = np.arange(2, 1001)
TOLERANCE = 1e-3
SIZES = (384, 512, 768, 1024, 2048)


def load_inputs():
    """Return z, the six dN/dz of DES Y6, and P(k)."""
    table = np.loadtxt(next((get_data_directory() / "des_y6").glob("nz_*")))
    return table[:, 0], table[:, 1:].T, np.loadtxt(get_data_directory() / "linear_pk/patchy.txt").T


def compute_error(spectra, expected):
    roots = np.sqrt(np.einsum("aak->ak", expected))
    return np.abs((spectra - expected) / (roots[:, None] * roots)).max()


def transform_with_fht(kernels, log_r, log_k, nodes):
    """Return k^(3/2) Delta sqrt(2 / pi) from `scipy.fft.fht`, which takes one order per call."""
    density, velocity = kernels
    step, offset, rows = log_r[1] - log_r[0], log_k[0] + log_r[-1], []
    for ell in nodes:
        # j_l'' is a combination of j_(l-2), j_l and j_(l+2).
        lower = ell * (ell - 1) / ((2 * ell - 1) * (2 * ell + 1))
        middle = (2 * ell**2 + 2 * ell - 1) / ((2 * ell - 1) * (2 * ell + 3))
        upper = (ell + 1) * (ell + 2) / ((2 * ell + 1) * (2 * ell + 3))
        rows.append(
            fft.fht(density + middle * velocity, step, ell + 0.5, offset)
            - lower * fft.fht(velocity, step, ell - 1.5, offset)
            - upper * fft.fht(velocity, step, ell + 2.5, offset)
        )
    return np.array(rows)


def transform_with_rfft(kernels, log_r, log_k, nodes):
    """Return the same from an FFTLog written out for all multipoles at once."""
    density, velocity = fft.rfft(kernels)
    eta, ell = 2 * np.pi * fft.rfftfreq(len(log_r), log_r[1] - log_r[0]), nodes[:, None]
    s = 1.5 + 1j * eta
    phases = 2 * special.loggamma((ell + s) / 2).imag + eta * (np.log(2) - log_r[0] - log_k[0])
    ratios = (s - 1) * (s - 2) / ((ell + s - 2) * (ell + 3 - s))
    products = np.exp(1j * phases)[:, None] * (density - ratios[:, None] * velocity)
    return fft.irfft(products.conj(), len(log_r))


def compute_with_scipy(z, nz, power, transform, nodes, size, min_log_kr):
    """Return the spectra from FFTLog on `size` points at `nodes`, interpolated to every l."""
    distances, (D, f) = dense.compute_distance(z, OMEGA_M), dense.compute_growth(z, OMEGA_M)
    weights = nz * (D / np.gradient(distances, z)) / np.trapezoid(nz, z)[:, None]
    log_r_max = np.log(distances[-1])
    log_r, step = np.linspace(log_r_max - 10.5 + min_log_kr, log_r_max, size, retstep=True)
    r, log_k = np.exp(log_r), min_log_kr - log_r_max + step * np.arange(size)
    kernels = CubicSpline(distances, [weights * BIAS[:, None], weights * f], axis=2)(r)
    y = transform(kernels * (r >= distances[0]) / np.sqrt(r), log_r, log_k, nodes)
    P = np.exp(np.interp(log_k, *np.log(power)))
    spectra = ((y * (P * step)) @ y.swapaxes(1, 2)).transpose(1, 2, 0)
    return CubicSpline(np.log(nodes), spectra, axis=2)(np.log(ELL))


def prepare_ccl(z, nz, power):
    """Return a function of the multipoles and of CCL's accuracy settings."""
    import pyccl

    a, k, P = np.linspace(0.3, 1, 60), power[0] * HUBBLE, power[1] / HUBBLE**3
    table = {"a": a, "k": k}
    table["delta_matter:delta_matter"] = np.outer(
        dense.compute_growth(1 / a - 1, OMEGA_M)[0] ** 2, P
    )
    cosmology = pyccl.CosmologyCalculator(
        Omega_c=OMEGA_M - 0.048, Omega_b=0.048, h=HUBBLE, n_s=0.97, sigma8=0.8, Neff=0,
        T_CMB=1e-3, pk_linear=table, pk_nonlin=table,
    )  # fmt: skip

    # CCL's result depends on how finely n(z) is sampled.
    fine_z = np.linspace(z[0], z[-1], 4 * len(z))
    z, nz = fine_z, CubicSpline(z, nz, axis=1)(fine_z).clip(0)

    def compute_spectra(nodes, **settings):
        tracers = [
            pyccl.NumberCountsTracer(cosmology, has_rsd=True, dndz=(z, row), bias=(z, 0 * z + b))
            for row, b in zip(nz, BIAS, strict=True)
        ]
        spectra = np.empty((6, 6, len(nodes)))
        for i, j in zip(*np.triu_indices(6), strict=True):
            spectra[i, j] = spectra[j, i] = pyccl.angular_cl(
                cosmology, tracers[i], tracers[j], nodes, l_limber=int(ELL[-1]) + 1, **settings
            )
        return CubicSpline(np.log(nodes), spectra, axis=2)(np.log(ELL))

    return compute_spectra


def run():
    z, nz, power = load_inputs()

    def run_lsscov():
        projection = lsscov.ExactProjection(z, nz, omega_m=OMEGA_M, bias=BIAS, evolution="linear")
        return projection.p2(tuple(power), ELL)

    result = run_lsscov()
    job = "21 spectra of 6 bins with RSD, l = 2 to 1000"
    node_sets = [np.unique(np.geomspace(2, 1000, count).round()) for count in (100, 110, 130)]
    for name, transform, goal in [
        ("`scipy.fft.fht`", transform_with_fht, "2x"),
        ("FFTLog written out in NumPy", transform_with_rfft, ""),
    ]:
        # The baseline gets the fewest FFT points and multipoles that agree with the result.
        for size, nodes, min_log_kr in itertools.product(SIZES, node_sets, (-0.5, 0, -2)):
            run_baseline = partial(
                compute_with_scipy, z, nz, power, transform, nodes, size, min_log_kr
            )
            if (error := compute_error(run_baseline(), result)) < TOLERANCE:
                break
        notes = f"{len(nodes)} multipoles, interpolated; {size} points; differ by {error:.0e}"
        compare_times(f"{job}; {name}", run_baseline, run_lsscov, goal, notes)
    try:
        compute_with_ccl = prepare_ccl(z, nz, power)
    except ModuleNotFoundError:
        print_row(f"{job}; CCL", "", "", "", "20x", "not run: pyccl is not installed")
        return
    spectra, elapsed = time_call(lambda: compute_with_ccl(nodes, fkem_Nchi=2000, fkem_chi_min=0.1))
    notes = f"{len(nodes)} multipoles, interpolated; differ by {compute_error(spectra, result):.0e}"
    compare_times(f"{job}; CCL's non-Limber `angular_cl`", elapsed, run_lsscov, "20x", notes)
