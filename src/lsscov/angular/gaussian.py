"""The Gaussian covariance of w(theta).

Each edge of an annulus contributes theta J1(K theta). The product of two edges oscillates at a
frequency equal to their separation. Where the spectrum is smooth on that scale the product
integrates to zero, and an edge adds only its mean square. Edges are grouped by separation, and each
group is integrated in full only under a window that covers small K and the intervals where the
spectrum is not smooth.
"""

import math
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._kernels import lapack, simd
from .._kernels.quadrature import Window
from .._typing import Floats, Progress
from .._utils.threads import choose_task_count, limit_blas_threads, run_slices
from .._utils.validation import as_finite_array, check_memory
from ..exceptions import AccuracyError
from .geometry import Cross, Cuts, Survey, ThetaBins, WPoints, validate_theta_bins
from .integration import (
    EMPTY_WINDOW,
    FULL_WINDOW,
    OctaveSamples,
    PiecewiseChebyshev,
    ToleranceFunction,
)
from .modes import CurvedSky, FlatSky, ModeVariance

_TOLERANCE = 2e-7
_GROUP_RATIO = 3.0
_CHUNK_VALUES = 1 << 16
_MAX_OPERATIONS = 5e13


def w_covariance(
    bins: ThetaBins,
    p2: Any,
    survey: Survey,
    *,
    curved: bool = False,
    cross: Cross = False,
    cuts: Cuts | None = None,
    pair_fraction: ArrayLike = 1.0,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Floats:
    """Compute the Gaussian covariance of w(theta), averaged over annuli (eq. 21).

        C_ij = int K dK (P2^2 + 2 P2 / n) Jbar_i Jbar_j / (pi A) + 2 delta_ij / (A n^2 area_i f_i)

    The divergent shot-noise term of eq. 21 is added in closed form. The result gives any chi2 to a
    relative 1e-5.

    If `survey` has a mask, the result is the covariance of the Landy-Szalay estimator on that mask,
    on the sphere and with the integral constraint. It then gives any chi2 to about 3%, and is
    reproducible.

    Parameters
    ----------
    bins : ThetaBins
        The annuli.
    p2 : callable or tuple of array_like
        Angular power spectrum in sr, without shot noise: a vectorised function of K, or a table (K,
        P2). For n redshift bins, P2 is shaped (n, n, len(K)).
    survey : Survey
        The area or mask, and the density of galaxies.
    curved : bool, optional
        Sum over multipoles on the sphere. Required for angles beyond 30 deg; implied by a mask.
    cross : bool or sequence of (int, int), optional
        True adds the cross-correlations, in the order of numpy.triu_indices. A sequence selects
        pairs of redshift bins.
    cuts : array_like or mapping, optional
        (lo, hi) in the unit of `bins`, for each pair or each redshift bin. Annuli whose centres lie
        in the range are kept.
    pair_fraction : array_like, optional
        f, the fraction of each annulus's pairs inside the footprint: a scalar, or shaped
        (n_annuli,) or (n_pairs, n_annuli). Only for a survey without a mask.
    threads : int, optional
        Thread count. By default OMP_NUM_THREADS, or else the available CPUs.
    progress : callable, optional
        With a mask, called as progress(completed, total) after each step; total may be None.

    Returns
    -------
    ndarray, shape (n_points, n_points)
        The covariance. The pair of redshift bins is the slow index; `WPoints` describes the rows.
    """
    points = WPoints(bins, survey, cross=cross, cuts=cuts)
    mask, curved = survey.mask, curved or survey.mask is not None
    if not curved:
        validate_theta_bins(bins).require_flat_sky("pass curved=True")
    n_pairs, n, theta = len(points.pairs), len(bins), bins.radians
    check_memory(24 * (n_pairs * n) ** 2, f"a covariance of {n_pairs * n:,} points", "Use fewer.")
    fractions = _validate_pair_fractions(pair_fraction, (n_pairs, n))
    noise = 1 / np.atleast_1d(survey.density_sr)
    if mask is not None:
        if (fractions != 1).any():
            raise ValueError("the mask determines the pair fractions; do not give pair_fraction.")
        noise /= mask.mean_coverage
    sky = CurvedSky() if curved else FlatSky()
    variance = ModeVariance(p2, noise, points.pairs, 3 / theta[n // 2 + 1], curved)
    blocks, low_remainder = _ModeIntegral(theta, sky, variance, threads).integrate_modes()

    areas, index = sky.compute_areas(theta), np.arange(n)
    blocks += np.triu(blocks, 1).transpose(0, 2, 1)
    blocks *= np.outer(2 * math.pi / areas, 2 * math.pi / areas)
    blocks += low_remainder[:, None, None]
    first, second = np.triu_indices(n_pairs)
    blocks[:, index, index] += (
        2 * math.pi * variance.white_noise[:, None] / areas / fractions[first]
    )
    blocks /= math.pi * survey.area_sr
    if mask is not None:
        from .mask_covariance import apply_mask

        # Annuli that the cuts remove from every pair need not contain any pairs of galaxies.
        used = slice(points.annulus.min(), points.annulus.max() + 1)
        used_bins = ThetaBins(bins.edges[used.start : used.stop + 1], bins.unit)
        blocks[:, used, used] = apply_mask(
            blocks[:, used, used], mask, used_bins, variance, threads, progress
        )
    covariance = np.empty((n_pairs * n, n_pairs * n))
    by_pair = covariance.reshape(n_pairs, n, n_pairs, n)
    by_pair[first, :, second] = by_pair[second, :, first] = blocks
    selected_rows = points.pair * n + points.annulus
    return (
        covariance
        if len(selected_rows) == len(covariance)
        else covariance[np.ix_(selected_rows, selected_rows)]
    )


def _validate_pair_fractions(value: ArrayLike, shape: tuple[int, int]) -> Floats:
    fractions = as_finite_array(value, "pair_fraction")
    if fractions.shape not in ((), shape[1:], shape):
        raise ValueError(
            f"pair_fraction has shape {fractions.shape}; give one value, one for each of the "
            f"{shape[1]} annuli, or an array shaped {shape}."
        )
    invalid = fractions[(fractions <= 0) | (fractions > 1.01)]
    if invalid.size:
        raise ValueError(f"pair_fraction contains {invalid[0]:g}; give values above 0 and up to 1.")
    return np.broadcast_to(fractions, shape)


class _ModeIntegral:
    """The integral of K F Delta_i Delta_j over K, for each row of the mode variance F.

    Delta_i is the difference between the contributions of the two edges of annulus i.
    """

    def __init__(
        self, theta: Floats, sky: FlatSky, variance: ModeVariance, threads: int | None
    ) -> None:
        self.theta, self.sky, self.variance, self.threads = theta, sky, variance, threads
        steps = np.diff(theta, prepend=0, append=sky.max_angle)
        self.gaps = np.minimum(steps[:-1], steps[1:]).clip(0)
        self.min_gap = float(self.gaps[self.gaps > 0].min(initial=math.pi))
        white_noise = variance.reference_noise**2
        self.octaves = octaves = OctaveSamples(
            variance.evaluate_reference,
            variance.reference,
            theta[-1],
            math.pi / self.min_gap,
            2,
            white_noise,
        )
        tail_tolerance = self._make_tail_tolerance(self.min_gap)

        def tolerance(lo: Floats, hi: Floats, magnitude: Floats) -> Floats:
            # The annuli cannot resolve anything narrower in K than 1 / theta_max.
            smoothing_factor = np.maximum(1, np.minimum(lo, 1 / theta[-1]) / (hi - lo))
            local: Floats = _TOLERANCE * (magnitude + white_noise) * smoothing_factor
            return np.maximum(local, tail_tolerance(lo, hi, magnitude), out=local)

        self.integrand = PiecewiseChebyshev(
            variance.evaluate_reference,
            octaves.edges,
            octaves.values,
            tolerance,
            variance.reference.name,
        )
        # If true, the Chebyshev series also gives F at the nodes, and p2 is not evaluated again.
        self.is_single = variance.is_single and not sky.shift
        self.triangles = np.zeros((len(variance.white_noise), len(theta) - 1, len(theta) - 1))

    def integrate_modes(self) -> tuple[Floats, Floats]:
        """Return the upper triangles, and the integral of K F below the lowest node."""
        theta, gaps, octaves = self.theta, self.gaps, self.octaves
        groups = np.floor(np.log(np.maximum(gaps / self.min_gap, 1)) / math.log(_GROUP_RATIO))
        groups[gaps == 0] = groups.max()
        low_remainder = np.array([octaves.low_remainder])
        high_remainder = np.array([octaves.high_remainder])
        if not self.is_single:
            low_remainder = (
                low_remainder
                * self.variance.compute_reference_ratio(octaves.edges[0])
                * (not self.sky.shift)
            )
            high_remainder = high_remainder * self.variance.compute_reference_ratio(
                octaves.edges[-1]
            )
        mean_squares, inner = np.zeros((len(self.triangles), len(theta))), EMPTY_WINDOW
        for group in np.unique(groups)[::-1]:
            in_group = (groups == group) & (gaps > 0)
            gap = float(gaps[in_group].min(initial=math.pi))
            tolerance = self._make_tail_tolerance(gap)
            outer = self.integrand.find_nonsmooth_window(gap, tolerance, inner)
            active_edges = np.where(groups <= group, theta, 0)
            if self.is_single:
                nodes = self.integrand.compute_nodes(outer, inner, 2 * active_edges.max())
            else:
                nodes = self.sky.compute_nodes(
                    self.integrand, outer, inner, active_edges.max(), tolerance
                )
            self._add_products(active_edges, *nodes)
            mean_squares[:, in_group] = self._integrate_mean_squares(
                outer, theta[in_group], high_remainder
            )
            inner = outer
        index = np.arange(len(theta) - 1)
        self.triangles[:, index, index] += mean_squares[:, :-1] + mean_squares[:, 1:]
        self.triangles[:, index[:-1], index[1:]] -= mean_squares[:, 1:-1]
        return self.triangles, low_remainder

    def _make_tail_tolerance(self, gap: float) -> ToleranceFunction:
        """Return a tolerance relative to one edge's variance from K > pi / `gap`."""
        scale = _TOLERANCE * self.octaves.estimate_tail(math.pi / gap)
        fraction = 1e-3 / len(self.theta)
        return lambda lo, hi, magnitude: scale * lo * np.maximum(1, lo / (hi - lo) * fraction)

    def _integrate_mean_squares(self, window: Window, theta: Floats, remainder: Floats) -> Floats:
        """Outside the window, J1(x)^2 -> (1 + 3 / (8 x^2) - 45 / (128 x^4)) / (pi x)."""
        K, weights = self.integrand.compute_nodes(
            FULL_WINDOW, window, 0, weights_only=not self.is_single
        )
        inverse = (K + self.sky.shift) ** -2
        first = weights / (1 / inverse - self.sky.shift**2)
        powers = np.array([first, first * inverse, first * inverse * inverse])
        sums = powers.sum(axis=1)[None] if self.is_single else np.zeros((len(self.triangles), 3))
        step = 1 + 4 * _CHUNK_VALUES // len(self.triangles)
        for start in range(0, 0 if self.is_single else len(K), step):
            chunk = slice(start, start + step)
            sums += lapack.multiply_matrices(self.variance(K[chunk]), powers[:, chunk].copy(), True)
        sums[:, 0] += remainder
        r = self.sky.compute_radii(theta)
        result: Floats = sums @ np.array([r, 3 / 8 / r, -45 / 128 / r**3]) / math.pi
        return result

    def _add_products(self, active_edges: Floats, K: Floats, weights: Floats) -> None:
        nonzero: list[int] = np.flatnonzero(active_edges).tolist()
        first, last = max(nonzero[0] - 1, 0), min(nonzero[-1] + 1, len(active_edges) - 1)
        edges, n = active_edges[first : last + 1], last - first
        operation_count = len(K) * n * (n * len(self.triangles) + 150)
        if operation_count > _MAX_OPERATIONS:
            raise AccuracyError(
                f"integrating over these {n} annuli accurately would take {len(K):.1e} nodes each. "
                "Widen the narrowest bins, or smooth the oscillations of p2."
            )
        weights = weights * (K + self.sky.shift)
        task_count = choose_task_count(self.threads, operation_count * 1e-5)
        if len(self.triangles) == 1:
            weights = weights if self.is_single or not len(K) else weights * self.variance(K)[0]
            self.triangles[0, first:last, first:last] += self._integrate_single_row(
                edges, K, weights, task_count
            )
        else:
            self._add_multiple_rows(edges, K, weights, self.triangles[:, first:last, first:last])

    def _integrate_single_row(
        self, edges: Floats, K: Floats, weights: Floats, task_count: int
    ) -> Floats:
        """Integrate one row of F as a symmetric product, by scaling with the root of `weights`."""
        n, factors = len(edges) - 1, np.sqrt(np.maximum(weights, 0))
        step = max(256, _CHUNK_VALUES // n)

        def integrate_slice(task_slice: slice) -> Floats:
            products = np.zeros((n, n))
            buffer = np.empty(n * step)
            fill_rows = self.sky.make_row_filler(edges)
            for start in range(task_slice.start, task_slice.stop, step):
                chunk = slice(start, min(start + step, task_slice.stop))
                rows = buffer[: n * (chunk.stop - start)].reshape(n, -1)
                fill_rows(K[chunk], factors[chunk], rows)
                lapack.add_outer_products(rows, products)
            return products

        with limit_blas_threads(1):
            return sum(run_slices(integrate_slice, len(K), task_count), start=np.zeros((n, n)))

    def _add_multiple_rows(
        self, edges: Floats, K: Floats, weights: Floats, triangles: Floats
    ) -> None:
        n, fill_rows = len(edges) - 1, self.sky.make_row_filler(edges)
        step = 128 * min(max(2 * _CHUNK_VALUES // (128 * len(triangles)), 2), 6)
        task_count = choose_task_count(self.threads, len(triangles) * n * n * step * 1e-5)

        def add_products(F: Floats, rows: Floats, task_slice: slice) -> None:
            simd.annuli.add_weighted_products(F[task_slice], rows, triangles[task_slice])

        for start in range(0, len(K), step):
            chunk = slice(start, start + step)
            rows = np.empty((n, len(K[chunk])))
            fill_rows(K[chunk], np.sqrt(np.maximum(weights[chunk], 0)), rows)
            run_slices(
                partial(add_products, self.variance(K[chunk]), rows),
                len(triangles),
                task_count,
            )
