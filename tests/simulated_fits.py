"""Simulations of the scan, the RSD intervals and `deproject`, for tests and benchmarks."""

import numpy as np

import lsscov
from lsscov.mocks import synthetic
from lsscov.models import linear

SPECTRUM = synthetic.build_linear_power()
B_SIGMA8, F_SIGMA8 = 1.16, 0.44


def simulate_power_spectra(rng, n_mocks, shot_noise, volume=1e9):
    """Return mocks of P(k) in 64 bins of 0.005 h/Mpc, with Gaussian errors in ln P."""
    k = np.arange(0.0225, 0.34, 0.005)
    power = 2 * np.interp(k, linear.K, linear.LinearPower(*SPECTRUM).damp_wiggles(6.0**2))
    n_modes = volume * k**2 * 0.005 / (2 * np.pi**2)
    sigma = (1 + shot_noise / power) * np.sqrt(2 / n_modes)
    return lsscov.MockSet(power * np.exp(sigma * rng.normal(size=(n_mocks, len(k)))), x=k)


def simulate_scans(rng, n_trials, n_mocks, shot_noise):
    """Return the scans of independent sets of mocks, over widths from 64 down to 8 bins."""
    model = lsscov.PkBAO(*SPECTRUM, sigma_nl=6)
    return [
        lsscov.scan_binning(model, simulate_power_spectra(rng, n_mocks, shot_noise))
        for _ in range(n_trials)
    ]


def predict_rsd(model, edges, sigma_fog):
    """Return the true xi0 and xi2."""
    blocks = np.repeat([0, 1], len(edges) - 1)
    bins = lsscov.Binning(*np.tile([edges[:-1], edges[1:]], 2), blocks)
    parameters = np.array([[B_SIGMA8], [F_SIGMA8], [sigma_fog**2]])
    return model.prepare(bins, None).predict(*parameters)[0]


def simulate_rsd_coverage(rng, model, covariance, edges, sigma_fog, n_sets, n_mocks, n_fits):
    """Return how often `interval`, and `mean` +- `error`, contain the true f sigma8.

    Each of `n_sets` sample covariances, from `n_mocks` mocks, is used for `n_fits` measurements.
    """
    truth, covered = predict_rsd(model, edges, sigma_fog), []
    for _ in range(n_sets):
        mocks, measurements = (
            lsscov.MockSet(rng.multivariate_normal(truth, covariance, count), edges=edges)
            for count in (n_mocks, n_fits)
        )
        fits = lsscov.fit_mocks(model, measurements, mocks)
        lower, upper = fits.interval["f_sigma8"].T
        offsets = np.abs(fits.mean["f_sigma8"] - F_SIGMA8)
        covered.append([(lower < F_SIGMA8) & (upper > F_SIGMA8), offsets < fits.error["f_sigma8"]])
    return np.mean(covered, axis=(0, 2))


def build_deep_survey():
    """Return the annuli, the projection and the survey of 18,000 deg2 at z = 0.9."""
    z = np.linspace(0, 3, 601)
    limber = lsscov.Limber(z, np.exp(-(((z - 0.9) / 0.09) ** 2) / 2), omega_m=0.31)
    survey = lsscov.Survey(area_deg2=18000, density_arcmin2=4)
    return lsscov.ThetaBins(np.geomspace(4, 250, 21), "arcmin"), limber, survey


def build_galaxy_power(k, linear_power, dilation=1.0):
    """Return P(k) of galaxies: a tabulated spectrum, dilated in k, plus a one-halo term."""

    def compute_power(x):
        log_power = np.interp(np.log(x * dilation), np.log(k), np.log(linear_power))
        return 1.5 * (np.exp(log_power) + 200 / (1 + x**1.6))

    return compute_power


def simulate_amplitude_pulls(rng, power, bins, limber, survey, n_pairs):
    """Return the offsets of the amplitude of the bands from P(k), in units of their errors.

    The noise comes in pairs of opposite sign, so that the mean offset needs few realisations.
    """
    w, covariance = limber.w(power, bins), lsscov.w_covariance(bins, limber.spectrum(power), survey)
    noise = rng.multivariate_normal(0 * w, covariance, n_pairs, method="cholesky")
    pulls = []
    for offset in (*noise, *-noise):
        result = lsscov.deproject(w + offset, bins, limber, survey, threads=1)
        truth = power(result.k)
        weights = result.precision @ truth
        pulls.append(weights @ (result.power - truth) / np.sqrt(weights @ truth))
    return np.array(pulls)
