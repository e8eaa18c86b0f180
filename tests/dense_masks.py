"""Direct NumPy versions of the covariance on a mask: references for tests, baselines for bench."""

import dense
import ducc0
import numpy as np
from numpy.polynomial import legendre
from scipy import special


def get_pixel_angles(nside):
    """Return the colatitude and longitude of each RING pixel, in degrees."""
    healpix = ducc0.healpix.Healpix_Base(nside, "RING")
    return np.degrees(healpix.pix2ang(np.arange(healpix.npix())).T)


def upsample_mask(mask, factor):
    """Return the same piecewise constant RING map at `factor` times the nside."""
    nside = round((len(mask) / 12) ** 0.5)
    angles = np.radians(get_pixel_angles(factor * nside).T)
    return mask[ducc0.healpix.Healpix_Base(nside, "RING").ang2pix(angles)]


class Transforms:
    """Full-sky HEALPix transforms in double precision."""

    def __init__(self, nside, max_ell, threads=1):
        self.pixel_area = np.pi / (3 * nside**2)
        self.options = ducc0.healpix.Healpix_Base(nside, "RING").sht_info()
        self.options |= {"lmax": max_ell, "spin": 0, "nthreads": threads}
        self.m, self.ell = np.triu_indices(max_ell + 1)

    def analyse(self, values):
        return self.pixel_area * ducc0.sht.adjoint_synthesis(map=values[None], **self.options)[0]

    def synthesise(self, alm):
        return ducc0.sht.synthesis(alm=alm[None], **self.options)[0]

    def sum_over_m(self, first, second):
        return np.bincount(self.ell, (first * second.conj()).real * (1 + (self.m > 0)))


def compute_dense_trace(mask, theta, c_ell, noise):
    """Return the covariance of w from matrices over pairs of pixel centres, to l = 3 nside."""
    nside, pixels = round((len(mask) / 12) ** 0.5), np.flatnonzero(mask)
    vectors = ducc0.healpix.Healpix_Base(nside, "RING").pix2vec(pixels)
    separations = np.arccos((vectors @ vectors.T).clip(-1, 1))
    grid = np.linspace(0, separations.max(), 20_000)

    def evaluate_series(spectrum):
        coefficients = spectrum * (2 * np.arange(len(spectrum)) + 1) / (4 * np.pi)
        return np.interp(separations, grid, legendre.legval(np.cos(grid), coefficients))

    weights = mask[pixels] * np.pi / (3 * nside**2)
    area, S = weights.sum(), evaluate_series(c_ell)
    S -= (S @ weights / area)[:, None]
    S -= weights @ S / area
    QS, QN, pair_weights = [], [], []
    for response in dense.compute_legendre_means(theta, 3 * nside):
        Q = evaluate_series(response) * np.outer(weights, weights)
        pair_weights.append(Q.sum())
        Q /= Q.sum()
        QS.append(Q @ S)
        QN.append(noise * (Q / weights - Q.sum(axis=1, keepdims=True) / area))
    signal = np.array([[np.einsum("pq,qp", a, b) for b in QS] for a in QS])
    mixed = np.array([[np.einsum("pq,qp", a, b) for b in QN] for a in QS])
    annuli = -2 * np.pi * np.diff(np.cos(theta))
    return 2 * signal + 2 * (mixed + mixed.T) + np.diag(2 * noise**2 / (annuli * pair_weights))


def compute_closed_form_geometry(mask, theta, threads=1):
    """Return the terms of the closed form that do not depend on the spectrum."""
    nside = round((len(mask) / 12) ** 0.5)
    max_ell, transforms = 2 * nside, Transforms(nside, 2 * nside, threads)
    area, B = transforms.pixel_area * mask.sum(), dense.compute_legendre_means(theta, max_ell)
    counts = (2 * np.arange(max_ell + 1) + 1) / (4 * np.pi)
    nodes = np.cos(ducc0.misc.GL_thetas(3 * nside))
    P = special.legendre_p_all(max_ell, nodes)[0]
    to_harmonic = (P * ducc0.misc.GL_weights(3 * nside, 1)).T
    alm = transforms.analyse(mask)
    W = transforms.sum_over_m(alm, alm) / area
    products = (mask * transforms.synthesise(row[transforms.ell] * alm) for row in B)
    X = np.array([transforms.sum_over_m(transforms.analyse(u), alm) / area for u in products])
    R, f = np.sqrt((W @ P).clip(0)) @ to_harmonic, B @ W
    g = (X @ P / np.maximum(np.sqrt(f)[:, None] * ((B * R * counts) @ P), 0.01)).clip(0, 1)
    return area, (mask**2).sum() / mask.sum(), B, counts, P, to_harmonic, W, f, g


def compute_closed_form(geometry, theta, c_ell, noise, responses):
    """Return the closed form for one spectrum; `responses` is B_il for every l of `c_ell`."""
    area, f0, B, counts, P, to_harmonic, W, f, g = geometry
    C, ell = c_ell[: len(W)], np.arange(len(W))
    taper = np.cos(np.pi * np.maximum(ell / ell[-1] - 0.5, 0)) ** 2
    xi = (taper * C * counts) @ P - W @ C / area
    E = (xi * g) @ to_harmonic + f0 * (1 - taper) * C + noise
    measure, annuli = np.arange(len(c_ell)) + 0.5, -2 * np.pi * np.diff(np.cos(theta))
    spectra = f0 * c_ell[None, None]
    K = dense.compute_binned_covariance(
        responses, measure, spectra, [noise], [(0, 0)], area, annuli
    )
    K += 2 / area * ((B * E * counts) @ (B * E).T - (B * counts * (f0 * C + noise) ** 2) @ B.T)
    return K / np.sqrt(np.outer(f, f))
