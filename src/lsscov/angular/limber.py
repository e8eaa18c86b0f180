"""Limber's projection of P(k) onto the sky (section 2)."""

import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from .._kernels import simd
from .._typing import Floats
from .._utils.threads import choose_task_count, run_tasks
from .._utils.validation import as_finite_array, as_real_array, validate_float, validate_increasing
from ..models.spectrum import WARNING_FRACTION, CrossSpectra, Spectrum, SpectrumLike, as_spectrum
from .geometry import ThetaBins, validate_theta_bins
from .hankel import compute_correlation
from .radial import HUBBLE_DISTANCE, Distances, GrowthHistory, MeanSquare, SquaredDistribution

MAX_BANDS = 5000

_GAUSS_POINTS = 0.5 + np.array([-1, 0, 1]) * math.sqrt(0.15)
_GAUSS_WEIGHTS = np.array([5, 8, 5]) / 18
# P2 is a convolution in ln k, done on a grid of this step.
_LOG_STEP = 1 / 400
_MIN_WEIGHT_FRACTION = 1e-12
_MAX_OMEGA_M = 5
_MIN_K = 1e-30
_MAX_INTERVALS = 5e6


class Limber:
    """Limber's projection of P(k, z) = bias^2 P(k) / (1 + z)^evolution (section 2).

    k is in h/Mpc and lengths are in Mpc/h. For n redshift bins, spectra are shaped (n, n, len(K)),
    and `limber[i]` selects one bin.

    Parameters
    ----------
    z : array_like, shape (n_z,)
        Increasing redshifts.
    nz : array_like or callable
        dN/dz in any normalisation: at each `z`, between each two, or as a function over the range
        of `z`. For several redshift bins, a row or a function for each.
    omega_m : float
        Matter density parameter.
    omega_lambda : float, optional
        Density parameter of the cosmological constant; by default 1 - `omega_m`.
    evolution : float or "linear", optional
        Exponent of (1 + z), or "linear" to scale P with the square of the linear growth factor.
        With 0, P refers to `effective_redshift`; otherwise to z = 0.
    bias : float or array_like, shape (n,), optional
        Linear bias of each redshift bin.

    Attributes
    ----------
    curved : bool
        The `curved` argument of `w_covariance` that suits these spectra. They are functions of the
        flat-sky wavenumber, so it is False.
    """

    curved = False

    def __init__(
        self,
        z: ArrayLike,
        nz: ArrayLike | Callable[[Floats], ArrayLike],
        *,
        omega_m: float,
        omega_lambda: float | None = None,
        evolution: float | Literal["linear"] = 0.0,
        bias: ArrayLike = 1.0,
    ) -> None:
        self.omega_m = validate_float(omega_m, "omega_m", 0)
        if self.omega_m > _MAX_OMEGA_M:
            raise ValueError(f"omega_m is {omega_m:g}; give a fraction, such as 0.3.")
        flat = 1 - self.omega_m
        self.omega_lambda = validate_float(
            flat if omega_lambda is None else omega_lambda, "omega_lambda"
        )
        if isinstance(evolution, str) and evolution != "linear":
            raise ValueError(f"evolution is {evolution!r}; give a number or 'linear'.")
        self.evolution = (
            evolution if isinstance(evolution, str) else validate_float(evolution, "evolution")
        )
        self._z, self._rows, self._is_single = z, *_split_redshift_bins(z, nz)
        self._distributions = [SquaredDistribution(z, row) for row in self._rows]
        self._squared = (
            self._distributions[0] if self._is_single else MeanSquare(self._distributions)
        )
        self.bias = as_finite_array(bias, "bias")
        if self.bias.shape not in ((), (len(self),)) or not (self.bias > 0).all():
            raise ValueError(f"bias is {bias!r}; give one above 0, or one for each row of nz.")
        self._distances = Distances(self.omega_m, self.omega_lambda, self._squared.knots[-1])
        self._growth = GrowthHistory(self._distances) if self.evolution == "linear" else None

    def __len__(self) -> int:
        return len(self._distributions)

    def __getitem__(self, index: int) -> Limber:
        return Limber(**self._get_bin_arguments(index))

    @property
    def effective_redshift(self) -> float:
        """The mean redshift of the signal, for a spectrum that falls as k^-1.3 (section 5.1)."""
        z, r, weights = self._fine_quadrature
        return float(np.average(z, weights=weights * r**-0.7))

    @property
    def mean_distance(self) -> float:
        """The mean r under the kernel, in Mpc/h."""
        _, r, weights = self._fine_quadrature
        return float(np.average(r, weights=weights))

    @property
    def max_distance(self) -> float:
        """The r at the upper limit of n(z), in Mpc/h."""
        return float(self._distances.compute_distance(self._squared.knots[-1:])[0])

    @property
    def log_width(self) -> float:
        """The rms of ln r under the kernel, which is the projection's resolution in ln k."""
        _, r, weights = self._fine_quadrature
        offsets = np.log(r) - np.average(np.log(r), weights=weights)
        return math.sqrt(np.average(offsets**2, weights=weights))

    def kernel(self, r: ArrayLike) -> Floats:
        """Evaluate f(r) = (dN/dz / N dz/dr)^2 F / (1 + z)^a (eq. 5), for one redshift bin.

        dz/dr = (H0 / c) E / F; eq. 6 as printed omits the F.

        Parameters
        ----------
        r : array_like
            Comoving angular diameter distances in Mpc/h.

        Returns
        -------
        ndarray
            f in (h/Mpc)^2, with the shape of `r`.
        """
        distance = as_finite_array(r, "r")
        self._check_single_bin()
        sorted_r, inverse = np.unique(distance, return_inverse=True)
        r_min, r_max = self._distances.compute_distance(self._squared.knots[[0, -1]])
        clipped_r = sorted_r.clip(r_min, r_max)
        z = self._distances.compute_redshift(clipped_r)
        f = self._compute_kernel_density(z) * self._distances.compute_inverse_hubble_length(z)
        f *= (clipped_r == sorted_r) / self._distances.compute_volume_factor(clipped_r)
        return f[inverse].reshape(distance.shape)

    def spectrum(self, power: SpectrumLike) -> Any:
        """Return P2 as a function of K, for `w_covariance`.

        Parameters
        ----------
        power : callable or tuple of array_like
            P(k) in (Mpc/h)^3: a vectorised function of k in h/Mpc, or a table (k, P).

        Returns
        -------
        callable
            Maps K to P2 in sr, as `p2` does. It records the range of a tabulated `power`, so that
            integrals can check it.
        """
        power_spectrum = as_spectrum(power, "power", "k")
        name, table_range = "the projected power", power_spectrum.table_range
        if table_range != (0, math.inf):
            _, r, weights = self._fine_quadrature
            r_min, r_max = np.interp([0.01, 0.99], np.cumsum(weights) / weights.sum(), r)
            name += f" (k = K / r, for r from {r_min:.0f} to {r_max:.0f})"
            table_range = (table_range[0] * r_max, table_range[1] * r_min)
        if self._is_single:
            return Spectrum(partial(self._project_power, power_spectrum), name, "K", table_range)
        return CrossSpectra(
            partial(self._project_power, power_spectrum), len(self), name, table_range
        )

    def p2(self, power: SpectrumLike, K: ArrayLike) -> Floats:
        """Compute P2(K) = int dk P(k) f(K / k) / K (eq. 4).

        Parameters
        ----------
        power : callable or tuple of array_like
            P(k) in (Mpc/h)^3: a vectorised function of k in h/Mpc, or a table (k, P).
        K : array_like
            Non-negative angular wavenumbers in 1/rad.

        Returns
        -------
        ndarray
            P2 in sr, with the shape of `K`, or `(n, n, *K.shape)` for n redshift bins.
        """
        power_spectrum, wavenumbers = as_spectrum(power, "power", "k"), validate_wavenumbers(K)
        result = self._project_power(power_spectrum, wavenumbers.ravel())
        self._check_power_range(power_spectrum, wavenumbers.ravel(), result)
        return result.reshape(result.shape[:-1] + wavenumbers.shape)

    def w(self, power: SpectrumLike, bins: ThetaBins) -> Floats:
        """Compute w(theta) averaged over each annulus (eq. 8).

        Parameters
        ----------
        power : callable or tuple of array_like
            P(k) in (Mpc/h)^3: a vectorised function of k in h/Mpc, or a table (k, P).
        bins : ThetaBins
            The annuli.

        Returns
        -------
        ndarray, shape (n_annuli,) or (n, n_annuli)
            The auto-correlation of each redshift bin.
        """
        if not self._is_single:
            return np.array([self[index].w(power, bins) for index in range(len(self))])
        return compute_correlation(self.spectrum(power), bins)

    def matrix(self, bins: ThetaBins, k_edges: ArrayLike, *, threads: int | None = None) -> Floats:
        """Compute G of w = G P (eq. 22), integrated over annuli and bands, for one redshift bin.

        G_ij = Delta_i Delta_j H(k theta) / area_i, with H(x) = int dr f (1 - J0(x r)) / r^2.

        Parameters
        ----------
        bins : ThetaBins
            The annuli.
        k_edges : array_like, shape (n_bands + 1,)
            Increasing band edges in h/Mpc.
        threads : int, optional
            Thread count. By default OMP_NUM_THREADS, or else the available CPUs.

        Returns
        -------
        ndarray, shape (n_annuli, n_bands)
            G in (h/Mpc)^3.
        """
        k, theta = validate_band_edges(k_edges), validate_theta_bins(bins).radians
        self._check_single_bin()
        knots = self._squared.knots
        # Three Gauss points resolve 2 rad of phase, and dr/dz is at most about c / H0.
        interval_count = (knots[-1] - knots[0]) * HUBBLE_DISTANCE * k[-1] * theta[-1]
        if interval_count > _MAX_INTERVALS:
            raise ValueError(
                f"k_edges reach {k[-1]:g} h/Mpc, far beyond what angles of {bins.edges[-1]:g} "
                f"{bins.unit} can measure. Check the units, or drop the last bands."
            )
        is_coarse = (knots[1:] - knots[:-1]).max() * (interval_count + 64) > 2 * (
            knots[-1] - knots[0]
        )
        extra_breaks = (
            np.linspace(knots[0], knots[-1], int(interval_count) + 65) if is_coarse else None
        )
        _, r, weights = self._make_quadrature(extra_breaks)
        task_count = min(
            len(k), choose_task_count(threads, (interval_count + 32) * len(k) * len(theta) * 1e-4)
        )
        enclosed = np.empty((len(k), len(theta)))

        def fill_rows(task: int) -> None:
            rows = np.empty_like(enclosed[task::task_count])
            simd.projection.compute_enclosed_kernel(
                r, weights, k[task::task_count].copy(), theta, rows
            )
            enclosed[task::task_count] = rows

        run_tasks(fill_rows, task_count)
        annuli = enclosed[:, 1:] - enclosed[:, :-1]
        return np.ascontiguousarray(((annuli[1:] - annuli[:-1]) / bins.areas).T)

    def p2_matrix(self, K: ArrayLike, k_edges: ArrayLike) -> Floats:
        """Compute the matrix from band powers to P2, for `invert` and one redshift bin.

        Parameters
        ----------
        K : array_like, shape (n_K,)
            Positive angular wavenumbers in 1/rad.
        k_edges : array_like, shape (n_bands + 1,)
            Increasing band edges in h/Mpc.

        Returns
        -------
        ndarray, shape (n_K, n_bands)
            The matrix in sr (h/Mpc)^3.
        """
        wavenumbers, k = as_finite_array(K, "K", 1), validate_band_edges(k_edges)
        self._check_single_bin()
        if not wavenumbers.size or wavenumbers.min() <= 0:
            raise ValueError("K must hold at least one wavenumber, and all must be positive.")
        with np.errstate(divide="ignore"):
            limits, inverse = np.unique(wavenumbers[:, None] / k, return_inverse=True)
        extra_breaks = self._distances.compute_redshift(limits)
        z, r, weights = self._make_quadrature(
            np.concatenate([extra_breaks, self._make_log_breaks()])
        )
        tail_sums = np.append(np.cumsum((weights / r**2)[::-1])[::-1], 0)
        return np.asarray(
            np.diff(
                tail_sums[np.searchsorted(z, extra_breaks)][inverse].reshape(-1, len(k)), axis=1
            )
        )

    def _get_bin_arguments(self, index: int) -> dict[str, Any]:
        """Return the constructor's arguments for one redshift bin."""
        return {
            "z": self._z, "nz": self._rows[index], "omega_m": self.omega_m,
            "omega_lambda": self.omega_lambda, "evolution": self.evolution,
            "bias": np.broadcast_to(self.bias, len(self))[index],
        }  # fmt: skip

    def _check_power_range(self, power: Spectrum, K: Floats, spectra: Floats | None = None) -> None:
        """Warn or raise if `spectra`, the projection at `K`, depend on extrapolating `power`."""
        k_min, k_max = power.table_range
        if (k_min, k_max) == (0, math.inf):
            return
        spectra = self._project_power(power, K) if spectra is None else spectra
        extrapolated = self._project_power(lambda k: power(k) * ((k < k_min) | (k > k_max)), K)
        _, r, weights = self._fine_quadrature
        fractions = np.cumsum(weights / r**2) / (weights / r**2).sum()
        r_min, r_max = np.interp([WARNING_FRACTION, 1 - WARNING_FRACTION / 30], fractions, r)
        ratios = extrapolated / np.maximum(spectra, 1e-300)
        fraction = (ratios if self._is_single else np.einsum("aak->ak", ratios)).max()
        power.check_range(fraction, (K.min() / r_max, K.max() / r_min))

    def _check_single_bin(self) -> None:
        if len(self) > 1:
            raise ValueError(f"this takes one redshift bin, not {len(self)}. Use limber[i].")

    def _compute_kernel_density(self, z: Floats) -> Floats:
        """Return f dr / dz."""
        density = self._squared(z) * self._distances.compute_inverse_hubble_length(z)
        density *= self.bias.mean() ** 2
        return density * self._compute_power_growth(z) if self.evolution else density

    def _compute_power_growth(self, z: Floats) -> Floats:
        """Return P(k, z) / P(k) at increasing redshifts."""
        if self.evolution == "linear" and self._growth is not None:
            return self._growth.compute_factor(z) ** 2
        return (1 + z) ** -float(self.evolution)

    def _make_quadrature(self, extra_breaks: Floats | None) -> tuple[Floats, Floats, Floats]:
        """Return z, r and f dr at the nodes of `_make_redshift_nodes`."""
        z, dz = self._make_redshift_nodes(extra_breaks)
        return z, self._distances.compute_distance(z), dz * self._compute_kernel_density(z)

    def _make_redshift_nodes(self, extra_breaks: Floats | None) -> tuple[Floats, Floats]:
        """Return Gauss nodes and weights in z, between the knots and `extra_breaks`."""
        breaks = self._squared.knots
        if extra_breaks is not None:
            breaks = np.union1d(breaks, extra_breaks.clip(breaks[0], breaks[-1]))
        steps = breaks[1:] - breaks[:-1]
        z, weights = np.empty((2, len(steps), 3))
        for i in range(3):
            z[:, i] = breaks[:-1] + steps * _GAUSS_POINTS[i]
            weights[:, i] = steps * _GAUSS_WEIGHTS[i]
        return z.ravel(), weights.ravel()

    def _make_log_breaks(self) -> Floats:
        first, last = self._squared.knots[[0, -1]]
        span = math.log(last / max(first, _MIN_WEIGHT_FRACTION * last))
        extra_breaks: Floats = last * np.exp(-np.arange(0, span, _LOG_STEP))
        return extra_breaks

    @cached_property
    def _fine_quadrature(self) -> tuple[Floats, Floats, Floats]:
        z, r, weights = self._make_quadrature(self._make_log_breaks())
        start = np.searchsorted(np.cumsum(weights), _MIN_WEIGHT_FRACTION * weights.sum())
        return z[start:], r[start:], weights[start:]

    @cached_property
    def _filter_taps(self) -> tuple[int, Floats]:
        """The largest grid index in ln r, and f dr / r^2 on the grid in decreasing order of r.

        There is a row for each pair of redshift bins, in the order of numpy.triu_indices.
        """
        z, r, weights = self._fine_quadrature
        rows = (weights / r**2)[None]
        if not self._is_single:
            roots = np.array(
                [distribution.evaluate_root(z) for distribution in self._distributions]
            )
            norms = np.sqrt(np.maximum(np.mean(roots**2, axis=0), 1e-300))
            roots *= np.reshape(self.bias / self.bias.mean(), (-1, 1)) / norms
            a, b = np.triu_indices(len(self))
            rows = roots[a] * roots[b] * rows
        first, deposits = simd.projection.deposit_on_log_grid(r, rows, _LOG_STEP)
        return first + deposits.shape[1] - 1, deposits[:, ::-1].copy()

    def _project_power(self, power: Callable[[Floats], Floats], K: Floats) -> Floats:
        max_index, taps = self._filter_taps
        positions = np.log(np.maximum(K, _MIN_K)) / _LOG_STEP - max_index
        start = math.floor(positions.min()) - 1
        stop = math.floor(positions.max()) + taps.shape[1] + 3
        values = power(np.exp(np.arange(start, stop) * _LOG_STEP))
        rows = [
            simd.projection.convolve_at_positions(values, row, positions - start) for row in taps
        ]
        if self._is_single:
            return np.maximum(rows[0], 0)
        spectra, (a, b) = np.empty((len(self), len(self), len(K))), np.triu_indices(len(self))
        spectra[a, b] = spectra[b, a] = rows
        return clip_spectra(spectra)

    def __repr__(self) -> str:
        values = f"omega_m={self.omega_m:g}, effective_redshift={self.effective_redshift:.3g}"
        return f"{type(self).__name__}({values})"


def clip_spectra(spectra: Floats) -> Floats:
    """Enforce C_aa >= 0 and C_ab^2 <= C_aa C_bb, which interpolating a step in P(k) can violate."""
    roots = np.sqrt(np.einsum("aak->ak", spectra).clip(0))
    return spectra.clip(-roots[:, None] * roots, roots[:, None] * roots)


def validate_wavenumbers(K: ArrayLike) -> Floats:
    """Return `K` as a non-empty array of non-negative numbers."""
    wavenumbers = as_finite_array(K, "K")
    if not wavenumbers.size or wavenumbers.min() < 0:
        raise ValueError("K must contain at least one wavenumber, and none that is negative.")
    return wavenumbers


def _split_redshift_bins(z: ArrayLike, nz: Any) -> tuple[list[Any], bool]:
    """Return the n(z) of each redshift bin, and whether `nz` is a single distribution."""
    if isinstance(nz, list | tuple) and nz and callable(nz[0]):
        return list(nz), False
    if callable(nz) or (table := as_real_array(nz, "nz")).ndim != 2:
        return [nz], True
    by_rows = table.shape[1] in (np.size(z), np.size(z) - 1)
    return list(table if by_rows else table.T), False


def validate_band_edges(k_edges: ArrayLike) -> Floats:
    """Return `k_edges` as an increasing array of at most MAX_BANDS bands."""
    k = validate_increasing(k_edges, "k_edges")
    if len(k) > MAX_BANDS + 1:
        raise ValueError(f"there are {len(k) - 1} bands, and the limit is {MAX_BANDS}.")
    return k
