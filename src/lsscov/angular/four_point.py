"""The hierarchical four-point term of the covariance of w(theta) (section 5.3).

The double Bessel integral of eq. 30 collapses to single integrals over the sky. With w and x the
transforms of P2 and P2^2, and M1(i, r) and M2(i, r) their means over annulus i as seen from a
point at radius r, every term is one integral over r.
"""

import itertools
import math
from dataclasses import dataclass

import numpy as np

from .._kernels import lapack, simd
from .._kernels.quadrature import compute_gauss_legendre
from .._typing import Floats
from .._utils.threads import choose_task_count, limit_blas_threads, run_slices
from .._utils.validation import validate_float
from ..exceptions import AccuracyError
from ..models.spectrum import SpectrumLike, as_spectrum
from .geometry import Survey, ThetaBins, validate_theta_bins
from .hankel import DiscMean

# Relative change between successive resolutions; the error of the finer is several times less.
_TOLERANCE = 1e-5
_MAX_REFINEMENTS = 6
_MAX_ANNULI = 500
# Limits of the radial integral, in units of the smallest edge spacing and of theta_max.
_MIN_RADIUS, _MAX_RADIUS = 1e-4, 30.0


@dataclass(frozen=True)
class Amplitudes:
    """The hierarchical amplitudes, and the shot noise in sr that multiplies `q`."""

    r_a: float
    r_b: float
    q: float
    noise: float

    @classmethod
    def from_arguments(cls, r_a: float, r_b: float, q: float | None, noise: float) -> Amplitudes:
        """Validate the amplitudes; `q` is required if `noise` is not 0."""
        if q is None and noise:
            raise ValueError(
                "a survey with shot noise needs q, the hierarchical three-point amplitude (about "
                "1). Give it, or use a density of inf."
            )
        return cls(
            validate_float(r_a, "r_a"),
            validate_float(r_b, "r_b"),
            validate_float(q or 0, "q"),
            noise,
        )


def four_point_covariance(
    bins: ThetaBins,
    p2: SpectrumLike,
    survey: Survey,
    *,
    r_a: float,
    r_b: float,
    q: float | None = None,
    threads: int | None = None,
) -> Floats:
    """Compute the T4bar term of eq. 30 under the ansatz of eq. 29, averaged over annuli.

    Add it to `w_covariance`; see `t4bar` for the terms. It is accurate to 1e-5 of the largest
    element. Neither it nor the total is necessarily positive definite.

    Parameters
    ----------
    bins : ThetaBins
        The annuli.
    p2 : callable or tuple of array_like
        Angular power spectrum in sr, without shot noise: a vectorised function of K, or a table (K,
        P2).
    survey : Survey
        The area and the density of galaxies.
    r_a, r_b : float
        Dimensionless hierarchical four-point amplitudes of eq. 29.
    q : float, optional
        Hierarchical three-point amplitude. Required with `r_a` and `r_b` if there is shot noise.
    threads : int, optional
        Thread count. By default OMP_NUM_THREADS, or else the available CPUs.

    Returns
    -------
    ndarray, shape (n_annuli, n_annuli)
        The dimensionless four-point term.
    """
    validate_theta_bins(bins).require_flat_sky()
    if len(bins) > _MAX_ANNULI:
        raise ValueError(f"the four-point term takes up to {_MAX_ANNULI} annuli, not {len(bins)}.")
    amplitudes = Amplitudes.from_arguments(r_a, r_b, q, survey.shot_noise)
    spectrum, theta = as_spectrum(p2, "p2", "K"), bins.radians
    first_edge = float(theta[theta > 0][0])
    disc_means = [DiscMean(spectrum, first_edge, 2 * theta[-1], power) for power in (1, 2)]
    previous = None
    for resolution in range(_MAX_REFINEMENTS):
        with limit_blas_threads(1):
            result = _integrate_terms(bins, disc_means, amplitudes, resolution, threads)
        if previous is not None:
            change = np.abs(result - previous).max()
            if change <= _TOLERANCE * np.abs(result).max():
                return result / survey.area_sr
        previous = result
    raise AccuracyError(
        f"the four-point term changes by {change / np.abs(result).max():.1g} at the finest "
        "resolution, above the tolerance of 1e-5. Smooth the steps or oscillations of p2."
    )


def _integrate_terms(
    bins: ThetaBins,
    disc_means: list[DiscMean],
    amplitudes: Amplitudes,
    resolution: int,
    threads: int | None,
) -> Floats:
    """Return the area times the four-point covariance, at one quadrature `resolution`."""
    from scipy.interpolate import CubicSpline

    theta, areas = bins.radians, bins.areas
    gaps = np.diff(theta, prepend=0)
    min_radius = _MIN_RADIUS * gaps[gaps > 0].min()
    r, ring_areas = _make_radial_grid(theta, min_radius, resolution)

    step = 0.08 / 2**resolution
    log_grid_start = math.log(min_radius / 10)
    n_cells = math.ceil((math.log((_MAX_RADIUS + 1) * theta[-1]) - log_grid_start) / step)
    s = np.exp(log_grid_start + step * np.arange(n_cells + 1))
    means = CubicSpline(np.arange(n_cells + 1), np.column_stack([mean(s) for mean in disc_means]))
    positions = (np.log(r) - log_grid_start) / step
    w = (means(positions) + means(positions, 1) / (2 * step))[:, 0]
    # The first ring is the whole innermost disc, where w may be singular.
    w[0] = means((math.log(min_radius) - log_grid_start) / step)[0]

    cubics = np.ascontiguousarray(means.c[::-1].transpose(2, 1, 0))
    quadrature_rule = compute_gauss_legendre(round(16 * 1.5**resolution))
    discs = np.zeros((2, len(theta), len(r)))
    nonempty_discs = discs[:, int(theta[0] == 0) :]

    def integrate_discs(radius_slice: slice) -> None:
        simd.discs.integrate_over_discs(
            cubics,
            log_grid_start,
            step,
            theta[theta > 0],
            r[radius_slice],
            *quadrature_rule,
            nonempty_discs[:, :, radius_slice],
        )

    run_slices(
        integrate_discs,
        len(r),
        choose_task_count(threads, discs.size * len(quadrature_rule[0]) * 2e-3),
    )
    M1, M2 = np.diff(discs, axis=1) / areas[:, None]
    w_mean, x_mean = (mean.average_over_annuli(bins) for mean in disc_means)
    in_annulus = (theta[:-1, None] < r) & (r < theta[1:, None])
    w_weights = in_annulus * (w * ring_areas) / areas[:, None]

    r_a, noise = amplitudes.r_a, amplitudes.noise
    three_point = 4 * amplitudes.q * noise
    # Half of a symmetric matrix, to which its transpose is added.
    half_matrix = np.outer(2 * amplitudes.r_b * x_mean + three_point / 2 * w_mean, w_mean)
    half_matrix += lapack.multiply_matrices(w_weights, 2 * r_a * M2 + three_point * M1, True)
    half_matrix += lapack.multiply_matrices(2 * r_a * w * ring_areas * M1, M1, True)
    half_matrix += np.diag(w_mean * noise**2 / areas)
    result: Floats = half_matrix + half_matrix.T
    return result


def _make_radial_grid(theta: Floats, min_radius: float, resolution: int) -> tuple[Floats, Floats]:
    """Return the radii and ring areas of the quadrature over r."""
    positive_edges = theta[theta > 0]
    limits = np.concatenate([[min_radius], positive_edges, [_MAX_RADIUS * theta[-1]]])
    breaks = [limits[:1]]
    for lo, hi in itertools.pairwise(limits):
        # No panel spans more than a factor of 3.
        panel_count = math.ceil(math.log(hi / lo) / math.log(3))
        breaks.append(lo * (hi / lo) ** (np.arange(1, panel_count + 1) / panel_count))
    panel_edges = np.concatenate(breaks)
    t, weights = compute_gauss_legendre(8 * 2 ** min(resolution, 4))
    if resolution > 4:
        panel_edges = np.union1d(panel_edges, (panel_edges[1:] + panel_edges[:-1]) / 2)
    # The annulus means have weak cusps at the edges, which this change of variable removes.
    t, weights = t * t * (3 - 2 * t), weights * 6 * t * (1 - t)
    widths = np.diff(panel_edges)[:, None]
    r = (panel_edges[:-1, None] + widths * t).ravel()
    areas = 2 * math.pi * r * (widths * weights).ravel()
    return np.append(min_radius / 2, r), np.append(math.pi * min_radius**2, areas)
