"""The hierarchical trispectrum itself, and the covariances that follow directly from it."""

import itertools
import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._kernels.quadrature import compute_gauss_legendre
from .._typing import Floats
from .._utils.linalg import Whitener
from .._utils.validation import as_finite_array, validate_float, validate_increasing
from ..exceptions import IndefiniteError
from ..models.spectrum import Spectrum, SpectrumLike, as_spectrum
from .double_bessel import Trispectrum, t4bar_covariance
from .four_point import Amplitudes, four_point_covariance
from .gaussian import w_covariance
from .geometry import Survey, ThetaBins
from .hankel import compute_correlation
from .integration import EMPTY_WINDOW, FULL_WINDOW, PiecewiseChebyshev, compute_panel_points

_PAIR_BATCH_SIZE = 1024
_MAX_BANDS = 200
# Panels narrower than this fraction of K, which occur at discontinuities, are merged into cells.
_MIN_CELL_WIDTH = 3e-4
_MAX_CELLS = 400


def t4bar(
    p2: SpectrumLike,
    K: ArrayLike,
    K_prime: ArrayLike,
    *,
    r_a: float,
    r_b: float,
    q: float | None = None,
    survey: Survey | None = None,
) -> Floats:
    """Evaluate the angle-averaged hierarchical trispectrum (eqs. 29 and 30).

        T4bar = 2 r_a (P + P')^2 <P> + 2 r_b P P' (P + P')

    <P> is the mean of `P2(|K + K'|)` over the angle between the wavevectors. Shot noise adds 4 q [P
    P' + (P + P') <P>] / n + 2 <P> / n^2, which corrects eq. 31. Terms in P2(0) and self-pairs are
    omitted.

    Parameters
    ----------
    p2 : callable or tuple of array_like
        Angular power spectrum in sr, without shot noise: a vectorised function of K, or a table (K,
        P2).
    K, K_prime : array_like
        Positive angular wavenumbers in 1/rad; the two broadcast.
    r_a, r_b : float
        Dimensionless hierarchical four-point amplitudes of eq. 29.
    q : float, optional
        Hierarchical three-point amplitude. Required with `r_a` and `r_b` if there is shot noise.
    survey : Survey, optional
        Supplies the density n. By default there is no shot noise.

    Returns
    -------
    ndarray
        T4bar in sr^3, with the broadcast shape of `K` and `K_prime`.
    """
    amplitudes = Amplitudes.from_arguments(
        r_a, r_b, q, 0.0 if survey is None else survey.shot_noise
    )
    first, second = as_finite_array(K, "K"), as_finite_array(K_prime, "K_prime")
    spectrum = as_spectrum(p2, "p2", "K")
    if not (first.size and second.size):
        raise ValueError("K and K_prime must each hold at least one wavenumber.")
    K_min, K_max = min(first.min(), second.min()), first.max() + second.max()
    if K_min <= 0:
        raise ValueError(f"K and K_prime must be positive, but reach {K_min:g}.")
    spectrum.require_range(K_min, K_max)
    if (first == second).any():
        _check_integrable(spectrum, K_min, 1)
    return _evaluate_hierarchical(spectrum, first, second, amplitudes)


def _evaluate_hierarchical(
    spectrum: Spectrum, first: Floats, second: Floats, amplitudes: Amplitudes
) -> Floats:
    P, P_prime = spectrum(first), spectrum(second)
    mean, total, product = _average_over_angle(spectrum, first, second), P + P_prime, P * P_prime
    clustering = 2 * total * (amplitudes.r_a * total * mean + amplitudes.r_b * product)
    noise = amplitudes.noise
    return clustering + 4 * amplitudes.q * noise * (product + total * mean) + 2 * noise**2 * mean


def p2_covariance(
    K_edges: ArrayLike,
    p2: SpectrumLike,
    survey: Survey,
    *,
    r_a: float = 0.0,
    r_b: float = 0.0,
    q: float | None = None,
) -> Floats:
    """Compute the covariance of P2 averaged over bands with weight K dK (Figs. 6 and 7).

    The Gaussian part is 8 pi <(P2 + 1/n)^2> / (A Delta[K^2]) on the diagonal. If any of `r_a`,
    `r_b` and `q` is given, the band average of `t4bar` / A is added, to about 1e-3. An indefinite
    total raises IndefiniteError.

    Parameters
    ----------
    K_edges : array_like, shape (n_bands + 1,)
        Increasing band edges in angular wavenumber, 1/rad.
    p2 : callable or tuple of array_like
        Angular power spectrum in sr, without shot noise: a vectorised function of K, or a table (K,
        P2).
    survey : Survey
        The area and the density of galaxies.
    r_a, r_b : float
        Dimensionless hierarchical four-point amplitudes of eq. 29.
    q : float, optional
        Hierarchical three-point amplitude. Required with `r_a` and `r_b` if there is shot noise.

    Returns
    -------
    ndarray, shape (n_bands, n_bands)
        The covariance in sr^2.
    """
    covariance = compute_unchecked_p2_covariance(K_edges, p2, survey, r_a, r_b, q)
    if r_a or r_b or q is not None:
        source = f"the hierarchical ansatz (r_a = {r_a:g}, r_b = {r_b:g})"
        check_positive_definite(covariance, source, "or exclude the highest bands")
    return covariance


def compute_unchecked_p2_covariance(
    K_edges: ArrayLike, p2: SpectrumLike, survey: Survey, r_a: float, r_b: float, q: float | None
) -> Floats:
    """Compute `p2_covariance` without the definiteness check, as Fig. 6 requires."""
    edges, spectrum = validate_increasing(K_edges, "K_edges"), as_spectrum(p2, "p2", "K")
    spectrum.require_range(edges[0] or edges[1] / 100, edges[-1])
    if not edges[0]:
        _check_integrable(spectrum, edges[1], 1)

    def compute_variance(K: Floats) -> Floats:
        return (spectrum(K) + survey.shot_noise) ** 2

    K_min = edges[0] or 1e-5 * edges[1]
    root_edges = np.union1d(edges[1:], K_min * 2 ** np.arange(math.log2(edges[-1] / K_min) - 0.01))
    values = compute_variance(compute_panel_points(root_edges[:-1], root_edges[1:]))
    integrand = PiecewiseChebyshev(
        compute_variance, root_edges, values, lambda lo, hi, magnitude: 1e-8 * magnitude, "p2"
    )
    K, weights = integrand.compute_nodes(FULL_WINDOW, EMPTY_WINDOW, 0)
    areas = np.diff(edges**2) / 2
    sums = np.bincount(np.searchsorted(edges, K) - 1, K * weights, len(areas))
    covariance: Floats = np.diag(4 * math.pi * sums)
    if r_a or r_b or q is not None:
        if len(areas) > _MAX_BANDS:
            raise ValueError(
                f"the four-point term takes up to {_MAX_BANDS} bands, not {len(areas)}."
            )
        spectrum.require_range(edges[0] or edges[1] / 100, 2 * edges[-1])
        _check_integrable(spectrum, K_min, 2)
        breaks = integrand.breaks
        wide_panels = np.flatnonzero(np.diff(breaks) > _MIN_CELL_WIDTH * breaks[1:])
        cells = np.union1d(root_edges, breaks[wide_panels[:: 1 + len(wide_panels) // _MAX_CELLS]])
        membership = np.eye(len(areas))[np.searchsorted(edges, cells[1:]) - 1]
        amplitudes = Amplitudes.from_arguments(r_a, r_b, q, survey.shot_noise)
        half_matrix = membership.T @ _integrate_cells(spectrum, cells, amplitudes) @ membership
        covariance += half_matrix + half_matrix.T
    return covariance / np.outer(areas, areas) / survey.area_sr


def _integrate_cells(spectrum: Spectrum, cells: Floats, amplitudes: Amplitudes) -> Floats:
    """Integrate K K' T4bar over each pair of cells, for K' > K."""
    t, weights = compute_gauss_legendre(8)
    K = cells[:-1, None] + np.diff(cells)[:, None] * t
    node_weights = K * np.diff(cells)[:, None] * weights
    # T4bar peaks along K = K', so adjacent cells concentrate their nodes there.
    u, du = compute_gauss_legendre(16)
    u, du = u**3, 3 * u**2 * du
    result = np.zeros((len(K), len(K)))
    for i, (lo, hi) in enumerate(itertools.pairwise(cells)):
        if i + 2 < len(K):
            T = _evaluate_hierarchical(spectrum, K[i, :, None, None], K[i + 2 :], amplitudes)
            result[i, i + 2 :] = np.einsum("a,abj,bj->b", node_weights[i], T, node_weights[i + 2 :])
        first = (hi - (hi - lo) * u)[:, None]
        for j in range(i, min(i + 2, len(K))):
            start = np.maximum(first, cells[j])
            second, widths = start + (cells[j + 1] - start) * u, (cells[j + 1] - start) * du
            T = _evaluate_hierarchical(spectrum, first, second, amplitudes)
            result[i, j] = (hi - lo) * du @ (first * T * second * widths).sum(axis=1)
    return result


def check_positive_definite(total: Floats, source: str, remedy: str) -> None:
    """Raise IndefiniteError if the four-point term from `source` makes `total` indefinite."""
    try:
        Whitener(total)
    except IndefiniteError as error:
        raise IndefiniteError(
            f"the four-point term from {source} makes the total covariance indefinite: it "
            "correlates some scales by more than 1. No eigenvalue is clipped. Use smaller "
            f"amplitudes, {remedy}."
        ) from error


def _check_integrable(spectrum: Spectrum, K: float, max_slope: float) -> None:
    """Reject a spectrum whose slope towards K = 0 is close to K^-max_slope or steeper."""
    inner, outer = spectrum(np.array([1e-8, 1e-7]) * K)
    if inner > outer * 10 ** (max_slope - 0.45):
        raise ValueError(
            f"{spectrum.name} goes as K^{math.log10(outer / inner):.2f} at small K, where this "
            "integral then diverges, or converges too slowly. It must be finite at K = 0."
        )


def rank_one_covariance(
    bins: ThetaBins, p2: SpectrumLike, survey: Survey, *, strength: float
) -> Floats:
    """Compute strength w w' / A (eq. 32), the four-point term as a random overall amplitude.

    w is computed from `p2`, because the noise in a measured w would bias the inverted power low.

    Parameters
    ----------
    bins : ThetaBins
        The annuli.
    p2 : callable or tuple of array_like
        Angular power spectrum in sr, without shot noise: a vectorised function of K, or a table (K,
        P2).
    survey : Survey
        The area and the density of galaxies.
    strength : float
        R times the mean P2, in sr. The paper uses 0.05^2.

    Returns
    -------
    ndarray, shape (n_annuli, n_annuli)
        The dimensionless rank-one term.
    """
    w = compute_correlation(as_spectrum(p2, "p2", "K"), bins)
    return validate_float(strength, "strength", 0) / survey.area_sr * np.outer(w, w)


def _average_over_angle(spectrum: Spectrum, K: Floats, K_prime: Floats) -> Floats:
    t, weights = compute_gauss_legendre(128)
    first, second = (array.reshape(-1, 1) for array in np.broadcast_arrays(K, K_prime))
    mean, extrapolated = np.empty(len(first)), np.zeros(len(first))
    for start in range(0, len(mean), _PAIR_BATCH_SIZE):
        pairs = slice(start, start + _PAIR_BATCH_SIZE)
        a, b = first[pairs], second[pairs]
        # Concentrate the nodes at angles where K + K' is near zero.
        scale = np.abs(a - b) / np.sqrt(a * b) + 1e-7
        stretch = np.arcsinh(math.pi / scale)
        phi = scale * np.sinh(stretch * t)
        sums = np.sqrt((a - b) ** 2 + 4 * a * b * np.sin(phi / 2) ** 2)
        terms = spectrum(sums) * stretch * np.sqrt(scale**2 + phi**2) * (weights / math.pi)
        mean[pairs] = terms.sum(axis=1)
        if spectrum.table_range[0] > 2:  # a table from l = 2 cannot be extended downwards
            extrapolated[pairs] = (terms * (sums < spectrum.table_range[0])).sum(axis=1)
    spectrum.check_range(float((extrapolated / np.maximum(mean, 1e-300)).max()), (2, 0))
    return mean.reshape(np.broadcast_shapes(K.shape, K_prime.shape))


def total_w_covariance(
    bins: ThetaBins,
    p2: SpectrumLike,
    survey: Survey,
    *,
    r_a: float | None = None,
    r_b: float | None = None,
    q: float | None = None,
    t4bar: Trispectrum | None = None,
    rank_one: float | None = None,
    threads: int | None = None,
    **gaussian_options: Any,
) -> Floats:
    """Compute `w_covariance` plus the requested four-point terms.

    The four-point terms are for one redshift bin on the flat sky. An indefinite total raises
    IndefiniteError.

    Parameters
    ----------
    bins : ThetaBins
        The annuli.
    p2 : callable or tuple of array_like
        Angular power spectrum in sr, without shot noise: a vectorised function of K, or a table (K,
        P2).
    survey : Survey
        The area and the density of galaxies.
    r_a, r_b, q : float, optional
        Add `four_point_covariance` with these amplitudes.
    t4bar : callable or tuple of array_like, optional
        Add `t4bar_covariance` of this trispectrum, in sr^3.
    rank_one : float, optional
        Add `rank_one_covariance` with this strength, in sr.
    threads : int, optional
        Thread count. By default OMP_NUM_THREADS, or else the available CPUs.
    **gaussian_options : dict
        Further keyword arguments of `w_covariance`.

    Returns
    -------
    ndarray, shape (n_points, n_points)
        The total covariance, ordered as in `w_covariance`.
    """
    if all(term is None for term in (r_a, r_b, q, t4bar, rank_one)):
        return w_covariance(bins, p2, survey, threads=threads, **gaussian_options)
    if len(survey) > 1 or gaussian_options.get("cuts") is not None:
        raise ValueError("the four-point terms are for one redshift bin, with no cuts.")
    spectrum = as_spectrum(p2, "p2", "K")
    total, terms = w_covariance(bins, spectrum, survey, threads=threads, **gaussian_options), []
    if (r_a, r_b, q) != (None, None, None):
        if r_a is None or r_b is None:
            raise ValueError("the hierarchical term needs both r_a and r_b; either may be 0.")
        if rank_one is not None:
            raise ValueError("rank_one approximates the hierarchical term; give one, not both.")
        total += four_point_covariance(
            bins, spectrum, survey, r_a=r_a, r_b=r_b, q=q, threads=threads
        )
        terms.append(f"the hierarchical ansatz (r_a = {r_a:g}, r_b = {r_b:g})")
    if t4bar is not None:
        total += t4bar_covariance(bins, t4bar, survey, threads=threads)
        terms.append("t4bar")
    if rank_one is not None:
        total += rank_one_covariance(bins, spectrum, survey, strength=rank_one)
    if terms:
        check_positive_definite(
            total, " and ".join(terms), "exclude the smallest angles, or use rank_one"
        )
    return total
