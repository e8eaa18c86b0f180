"""The covariance of w(theta) from any T4bar(K, K'): the double integral of eq. 30."""

import functools
import math
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from .._kernels import lapack, simd
from .._kernels.quadrature import Window, compute_windowed_nodes
from .._typing import Floats
from .._utils.threads import choose_task_count, limit_blas_threads, run_slices
from .._utils.validation import as_finite_array, as_real_array, find_first_true, validate_increasing
from ..exceptions import AccuracyError
from ..models.spectrum import check_table_range
from .geometry import Survey, ThetaBins, validate_theta_bins
from .integration import EMPTY_WINDOW, FULL_WINDOW

type Trispectrum = Callable[[Floats, Floats], ArrayLike] | tuple[ArrayLike, ArrayLike]

_STENCIL_SIZE = 6
_TOLERANCE = 1e-4
_MAX_KNOTS = 6000
_MAX_NODES = 3e7


def t4bar_covariance(
    bins: ThetaBins, t4bar: Trispectrum, survey: Survey, *, threads: int | None = None
) -> Floats:
    """Compute the covariance of w(theta) from a trispectrum (eq. 30).

        C_ij = int int K dK K' dK' T4bar(K, K') Jbar_i(K) Jbar_j(K') / (4 pi^2 A)

    The result is divided by the area, so multiply a covariance of band powers by the area that it
    was computed for.

    Parameters
    ----------
    bins : ThetaBins
        The annuli.
    t4bar : callable or tuple of array_like
        T4bar in sr^3: a symmetric function of two arrays that broadcast, or a table (K, T) with T
        shaped (len(K), len(K)), which is interpolated in ln K. A function is tabulated on finer
        grids until the result converges to 1e-4 of its largest element.
    survey : Survey
        The area and the density of galaxies.
    threads : int, optional
        Thread count. By default OMP_NUM_THREADS, or else the available CPUs.

    Returns
    -------
    ndarray, shape (n_annuli, n_annuli)
        The dimensionless four-point term.
    """
    validate_theta_bins(bins).require_flat_sky()
    if callable(t4bar):
        return _integrate_function(bins, t4bar, threads) / survey.area_sr
    if not isinstance(t4bar, tuple | list) or len(t4bar) != 2:
        raise ValueError("t4bar must be a function of (K, K'), or a table (K, T).")
    K = validate_increasing(t4bar[0], "t4bar's K")
    table = np.ascontiguousarray(as_real_array(t4bar[1], "t4bar"), dtype=np.float64)
    if table.shape != (len(K), len(K)) or len(K) < _STENCIL_SIZE:
        raise ValueError(
            f"t4bar has {len(K)} wavenumbers and a table of shape {table.shape}; give at least "
            f"{_STENCIL_SIZE}, and a square table of that size."
        )
    result, half_product = _contract_table(bins, K, table, FULL_WINDOW, threads)
    _check_table_limits(bins, K, half_product, np.abs(result).max() or 1)
    return result / survey.area_sr


def _integrate_function(
    bins: ThetaBins, function: Callable[[Floats, Floats], ArrayLike], threads: int | None
) -> Floats:
    theta = bins.radians
    K_min, K_taper = 0.02 / theta[-1], 40 / theta[theta > 0][0]
    step, previous = 0.16, None
    while math.log(2.5 * K_taper / K_min) / step < _MAX_KNOTS:
        K = np.exp(np.arange(math.log(K_min), math.log(2.5 * K_taper) + step, step))
        with np.errstate(all="ignore"):
            values = as_real_array(function(K[:, None], K[None, :]), "the result of t4bar")
        if values.shape != (len(K), len(K)):
            raise ValueError(
                f"t4bar returned shape {values.shape} for arguments of shapes {(len(K), 1)} and "
                f"{(1, len(K))}; it must broadcast them."
            )
        taper = Window(np.array([[0, K_taper]]), 1.5 * K_taper)
        result, _ = _contract_table(
            bins, K, np.ascontiguousarray(values, np.float64), taper, threads
        )
        if (
            previous is not None
            and np.abs(result - previous).max() <= _TOLERANCE * np.abs(result).max()
        ):
            return result
        # Each iteration also widens the K range, so the comparison tests the step and the range.
        step, K_min, K_taper, previous = step / 2, K_min / 3, K_taper * 1.5, result
    raise AccuracyError(
        "the integral over t4bar does not converge. Check that it is finite at K = 0 and has "
        "no steps, or pass it as a table."
    )


def _contract_table(
    bins: ThetaBins, K: Floats, table: Floats, window: Window, threads: int | None
) -> tuple[Floats, Floats]:
    """Return B T B' and B T, where B integrates K Jbar / (2 pi) against each knot's weight."""
    theta = bins.radians
    breaks = np.append(0, K) if K[0] else K
    unit_series = np.zeros((len(breaks) - 1, _STENCIL_SIZE))
    unit_series[:, 0] = 1
    quadrature = compute_windowed_nodes(
        breaks, unit_series, window, EMPTY_WINDOW, theta[-1], _MAX_NODES
    )
    if quadrature is None:
        raise ValueError(
            f"t4bar reaches K = {K[-1]:.2g}, far beyond the range of these annuli. Truncate it "
            f"near {3000 / theta[theta > 0][0]:.1g}."
        )
    nodes, weights = quadrature
    # A table that starts at K = 0 has no logarithm there.
    u, knots = (np.log(x) if K[0] else np.arcsinh(x / K[1]) for x in (nodes, K))
    radii = np.resize(theta, -(-len(theta) // 8) * 8)  # pad to a multiple of the SIMD width

    def integrate_slice(node_slice: slice) -> Floats:
        partial_moments = np.zeros((len(K), len(radii)))
        simd.bessel.add_interpolation_moments(
            nodes[node_slice], weights[node_slice], u[node_slice], knots, radii, partial_moments
        )
        return partial_moments

    task_count = choose_task_count(threads, len(nodes) * len(radii) * 1e-3)
    moments = functools.reduce(np.add, run_slices(integrate_slice, len(nodes), task_count))[
        :, : len(theta)
    ]
    B = np.ascontiguousarray((np.diff(theta * moments) / bins.areas).T)
    with limit_blas_threads(choose_task_count(threads, table.size * len(B) * 2e-5)):
        half_product = lapack.multiply_matrices(B, table)
        result = lapack.multiply_matrices(half_product, B, True)
    if not np.isfinite(result).all():
        as_finite_array(table, "t4bar")
    if np.abs(result - result.T).max() > 1e-3 * np.abs(result).max():
        i, j = find_first_true(np.abs(table - table.T) == np.abs(table - table.T).max())
        raise ValueError(
            f"t4bar must be symmetric, but is {table[i, j]:.6g} at K = {K[i]:.4g}, K' = {K[j]:.4g} "
            f"and {table[j, i]:.6g} with K and K' exchanged."
        )
    return (result + result.T) / 2, half_product


def _check_table_limits(
    bins: ThetaBins, K: Floats, half_product: Floats, max_element: float
) -> None:
    """Check the error from truncating T above `K[-1]` and holding it constant below `K[0]`."""
    theta = bins.radians
    bessel_envelope = np.sqrt(2 / (math.pi * K[-1] * np.where(theta > 0, theta, np.inf)))
    high_fraction = (
        2
        * ((bessel_envelope[1:] + bessel_envelope[:-1]) / bins.areas).max()
        * np.abs(half_product[:, -1]).max()
        / max_element
    )
    low_fraction = 0.0
    if K[0]:
        slope = np.abs(half_product[:, 1] - half_product[:, 0]).max() / math.log(K[1] / K[0])
        low_fraction = K[0] ** 2 / (4 * math.pi) * slope / max_element
    required_range = (
        K[0] * min(1, math.sqrt(1e-5 / (low_fraction or 1e-5))),
        K[-1] * max(1, high_fraction / 1e-5) ** 0.55,
    )
    check_table_range("t4bar", "K", (K[0], K[-1]), max(low_fraction, high_fraction), required_range)
