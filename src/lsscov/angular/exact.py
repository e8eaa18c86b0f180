"""The projection of P(k) onto the sky without Limber's approximation, with linear RSD."""

import dataclasses
import math
from collections.abc import Callable
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from .._kernels import lapack
from .._kernels.spline import Spline
from .._typing import Floats
from .._utils.validation import as_finite_array
from ..models.spectrum import SpectrumLike, as_spectrum
from .exact_spectra import ExactSpectra
from .fftlog import BesselTransform
from .geometry import ThetaBins, validate_theta_bins
from .hankel import compute_correlation
from .limber import Limber, validate_band_edges, validate_wavenumbers
from .modes import CurvedSky, FlatSky
from .radial import GrowthHistory

# The kernel is truncated where this fraction of the integral of nz^2 lies nearer, and at this
# fraction of the largest redshift.
_MIN_KERNEL_FRACTION, _MIN_REDSHIFT_FRACTION = 1e-9, 1e-5
# Limits on the multipoles that correct w and the band matrices.
_MIN_CORRECTED_ELL, _MAX_CORRECTED_ELL = 64, 4095
# Sums over a band in k need a finer grid than sums over all k.
_BAND_LOG_STEP, _BAND_OVERSAMPLING = 1 / 200, 3
_NODES_PER_WIDTH = 6


class ExactProjection(Limber):
    """The projection of P(k) with spherical Bessel functions, in a flat universe.

        C_ab(l) = (2 / pi) int k^2 dk P(k) Delta_a Delta_b
        Delta_a(l, k) = int dz (dN_a/dz) D(z) [b_a j_l(k r) - f(z) j_l''(k r)]

    It replaces `Limber` wherever that is accepted, with the same units and shapes. Spectra are
    accurate to 1e-3 of the auto spectra. Above the multipole that `find_limber_multipole` returns,
    they tend to Limber's at K = l + 1/2.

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
        Must be 1 - `omega_m`, the default.
    evolution : float or "linear", optional
        D^2 = (1 + z)^-evolution, or "linear" for the linear growth factor. With 0, P refers to
        `effective_redshift`; otherwise to z = 0. The growth rate f is always the linear one.
    bias : float or array_like, shape (n,), optional
        Linear bias of each redshift bin. Without it, P is the spectrum of the galaxies.
    rsd : bool, optional
        Include linear redshift-space distortions. By default they are included if `bias` is given.

    Attributes
    ----------
    curved : bool
        The `curved` argument of `w_covariance` that suits these spectra. They are functions of the
        multipole, so it is True.
    """

    curved = True

    def __init__(
        self,
        z: ArrayLike,
        nz: ArrayLike | Callable[[Floats], ArrayLike],
        *,
        omega_m: float,
        omega_lambda: float | None = None,
        evolution: float | Literal["linear"] = 0.0,
        bias: ArrayLike | None = None,
        rsd: bool | None = None,
    ) -> None:
        super().__init__(
            z, nz, omega_m=omega_m, omega_lambda=omega_lambda, evolution=evolution,
            bias=1.0 if bias is None else bias,
        )  # fmt: skip
        if not is_flat(self.omega_m, self.omega_lambda):
            raise ValueError(
                f"the exact projection needs a flat universe, but omega_m = {self.omega_m:g} and "
                f"omega_lambda = {self.omega_lambda:g}. Omit omega_lambda, or use Limber."
            )
        if rsd and bias is None:
            raise ValueError("rsd=True needs bias, since the distortion depends on f / bias.")
        self.rsd = bias is not None if rsd is None else bool(rsd)
        if self.rsd and self._growth is None:
            self._growth = GrowthHistory(self._distances)

    def __getitem__(self, index: int) -> ExactProjection:
        return ExactProjection(**self._get_bin_arguments(index), rsd=self.rsd)

    def find_limber_multipole(self, power: SpectrumLike) -> int:
        """Find the multipole above which Limber's spectra are accurate to 1e-3 of the auto spectra.

        Parameters
        ----------
        power : callable or tuple of array_like
            The linear P(k) in (Mpc/h)^3: a vectorised function of k in h/Mpc, or a table (k, P).

        Returns
        -------
        int
            The multipole, for Limber's spectra at K = l + 1/2 and without RSD.
        """
        return self._make_spectra(power, None, math.inf).limber_multipole

    def spectrum(self, power: SpectrumLike, *, linear_power: SpectrumLike | None = None) -> Any:
        """Return C_l as a function of l, for `w_covariance`.

        Parameters
        ----------
        power : callable or tuple of array_like
            P(k) in (Mpc/h)^3: a vectorised function of k in h/Mpc, or a table (k, P).
        linear_power : callable or tuple of array_like, optional
            The linear part of a non-linear `power`; see `p2`.

        Returns
        -------
        callable
            Maps l to C_l in sr, as `p2` does. It records the range of a tabulated `power`, so that
            integrals can check it.
        """
        spectra, limber_spectrum = self._make_spectra(power, linear_power), super().spectrum(power)
        spectra.check_table_range(2, 15)
        table_range = (0.0, limber_spectrum.table_range[1])
        return dataclasses.replace(limber_spectrum, function=spectra, table_range=table_range)

    def p2(
        self, power: SpectrumLike, K: ArrayLike, *, linear_power: SpectrumLike | None = None
    ) -> Floats:
        """Compute the angular power spectra C_l at l = K.

        Parameters
        ----------
        power : callable or tuple of array_like
            P(k) in (Mpc/h)^3: a vectorised function of k in h/Mpc, or a table (k, P).
        K : array_like
            Non-negative multipoles. Values between integers are interpolated.
        linear_power : callable or tuple of array_like, optional
            The linear part of a non-linear `power`. It is projected exactly, and the difference
            `power - linear_power` by Limber's equation, without RSD.

        Returns
        -------
        ndarray
            C_l in sr, with the shape of `K`, or `(n, n, *K.shape)` for n redshift bins.
        """
        multipoles = validate_wavenumbers(K)
        ell = multipoles.ravel()
        spectra = self._make_spectra(power, linear_power, ell.max())
        spectra.check_table_range(ell.min(), ell.max())
        uses_limber = (ell > spectra.max_exact_ell) | (linear_power is not None)
        if uses_limber.any():
            self._check_power_range(as_spectrum(power, "power", "k"), ell[uses_limber] + 0.5)
        result = spectra(ell)
        return result.reshape(result.shape[:-1] + multipoles.shape)

    def w(
        self, power: SpectrumLike, bins: ThetaBins, *, linear_power: SpectrumLike | None = None
    ) -> Floats:
        """Compute w(theta), the sum of (2l + 1) C_l P_l / (4 pi), averaged over each annulus.

        Parameters
        ----------
        power : callable or tuple of array_like
            P(k) in (Mpc/h)^3: a vectorised function of k in h/Mpc, or a table (k, P).
        bins : ThetaBins
            The annuli.
        linear_power : callable or tuple of array_like, optional
            The linear part of a non-linear `power`; see `p2`.

        Returns
        -------
        ndarray, shape (n_annuli,) or (n, n_annuli)
            The auto-correlation of each redshift bin.
        """
        if not self._is_single:
            rows = (self[i].w(power, bins, linear_power=linear_power) for i in range(len(self)))
            return np.array(list(rows))
        limber_spectrum = super().spectrum(power)
        ell, ell_weights, K, K_weights = self._make_correction_weights(bins)
        correction = ell_weights @ self.spectrum(power, linear_power=linear_power)(ell)
        correction -= K_weights @ limber_spectrum(K)
        result: Floats = compute_correlation(limber_spectrum, bins) + correction
        return result

    def matrix(self, bins: ThetaBins, k_edges: ArrayLike, *, threads: int | None = None) -> Floats:
        """Compute G of w = G P (eq. 22), integrated over annuli and bands, for one redshift bin.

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
        result, k = super().matrix(bins, k_edges, threads=threads), validate_band_edges(k_edges)
        ell, ell_weights, K, K_weights = self._make_correction_weights(bins)
        # A band's contribution varies with ln l on the scale of the kernel's width in ln r.
        node_count = math.ceil(_NODES_PER_WIDTH * math.log(len(ell)) / min(self.log_width, 0.1))
        nodes = np.unique(np.geomspace(1, len(ell), min(node_count, 10 * len(ell))).round()) - 1
        result += lapack.multiply_matrices(
            ell_weights, Spline(nodes, self._integrate_bands(nodes, k))(ell)
        )
        return result - lapack.multiply_matrices(K_weights, super().p2_matrix(K, k))

    def p2_matrix(self, K: ArrayLike, k_edges: ArrayLike) -> Floats:
        """Compute the matrix from band powers to C_l, for `invert` and one redshift bin.

        Parameters
        ----------
        K : array_like, shape (n_K,)
            Non-negative multipoles. Values between integers are interpolated linearly.
        k_edges : array_like, shape (n_bands + 1,)
            Increasing band edges in h/Mpc.

        Returns
        -------
        ndarray, shape (n_K, n_bands)
            The matrix in sr (h/Mpc)^3.
        """
        multipoles, k = (
            validate_wavenumbers(as_finite_array(K, "K", 1)),
            validate_band_edges(k_edges),
        )
        result = super().p2_matrix(multipoles + 0.5, k)
        is_exact = multipoles < self._max_corrected_ell
        lower, fractions = np.divmod(multipoles[is_exact, None], 1)
        ell = np.union1d(lower, lower + 1)
        rows, indices = self._integrate_bands(ell, k), np.searchsorted(ell, lower[:, 0])
        result[is_exact] = (1 - fractions) * rows[indices] + fractions * rows[indices + 1]
        return result

    @cached_property
    def _transform(self) -> BesselTransform:
        return BesselTransform(self._sample_kernel)

    @cached_property
    def _max_corrected_ell(self) -> int:
        """Twice the multipole at which Limber's equation holds for a typical spectrum."""
        multipole = self.find_limber_multipole(lambda k: 1 / np.hypot(k, 0.02) ** 1.5)
        return min(max(2 * multipole, _MIN_CORRECTED_ELL), _MAX_CORRECTED_ELL)

    def _make_spectra(
        self, power: SpectrumLike, linear_power: SpectrumLike | None, max_ell: float = math.inf
    ) -> ExactSpectra:
        total = as_spectrum(power, "power", "k")
        linear = total if linear_power is None else as_spectrum(linear_power, "linear_power", "k")
        return ExactSpectra(
            self._transform, self._project_power, total, linear, max_ell, self._is_single
        )

    def _sample_kernel(self, step: float) -> tuple[Floats, Floats]:
        """Return r and the weights of the density and velocity terms; see `KernelSampler`."""
        first, last = self._squared.knots[[0, -1]]
        first = max(first, _MIN_REDSHIFT_FRACTION * last)
        z, dz = self._make_redshift_nodes(np.exp(np.arange(math.log(first), math.log(last), step)))
        counts = np.array([distribution.evaluate_root(z) for distribution in self._distributions])
        cumulative = np.cumsum(counts**2 * dz, axis=1)
        is_included = (cumulative > _MIN_KERNEL_FRACTION * cumulative[:, -1:]).any(axis=0)
        start = int((is_included & (z > first)).argmax())
        z = z[start:]
        weights = counts[:, start:] * (dz[start:] * np.sqrt(self._compute_power_growth(z)))
        terms = [weights * self.bias.reshape(-1, 1)]
        if self.rsd and self._growth is not None:
            terms.append(weights * self._growth.compute_rate(z))
        return self._distances.compute_distance(z), np.array(terms)

    def _integrate_bands(self, ell: Floats, k_edges: Floats) -> Floats:
        """Return dC_l / dP for each band, shaped (len(ell), bands), at increasing integer `ell`."""
        result = np.empty((len(ell), len(k_edges) - 1))
        log_edges = np.log(np.maximum(k_edges, 1e-300))
        for batch, log_k, y in self._transform.iterate_batches(
            ell, _BAND_LOG_STEP, _BAND_OVERSAMPLING
        ):
            density = np.square(y[:, 0], dtype=np.float64)
            cumulative = np.cumsum(density, axis=1) - density / 2
            positions = np.interp(log_edges, log_k, np.arange(len(log_k)))
            cells = np.minimum(positions.astype(np.intp), len(log_k) - 2)
            t, left, right = positions - cells, density[:, cells], density[:, cells + 1]
            result[batch] = np.diff(cumulative[:, cells] + t * (left + t / 2 * (right - left)))
        return result

    def _make_correction_weights(self, bins: ThetaBins) -> tuple[Floats, Floats, Floats, Floats]:
        """Return (l, weights, K, weights): the terms of w to add, and Limber's to subtract.

        Both are tapered to zero at `_max_corrected_ell`.
        """
        theta, max_ell = validate_theta_bins(bins).radians, self._max_corrected_ell
        ell = np.arange(max_ell + 1.0)
        ell_weights = CurvedSky().compute_responses(theta, max_ell) * (ell + 0.5)
        # The nodes are uniform in ln K up to `scale`, to resolve the kernel, and then in K.
        scale = min(max(2 / self.log_width, 10), 100)
        t = np.arange(-8, max_ell / scale, 1 / scale)
        K, K_weights = scale * np.logaddexp(0, t), np.empty((len(bins), len(t)))
        FlatSky().make_row_filler(theta)(K, K / (1 + np.exp(-t)), K_weights)
        K_weights *= 2 * math.pi / bins.areas[:, None]
        for weights, nu in [(ell_weights, ell + 0.5), (K_weights, K)]:
            weights *= np.cos(math.pi * (nu / max_ell - 0.5).clip(0, 0.5)) ** 2 / (2 * math.pi)
        return ell, ell_weights, K, K_weights


def is_flat(omega_m: float, omega_lambda: float | None) -> bool:
    """Return whether the curvature is zero to within 1e-3."""
    return omega_lambda is None or abs(1 - omega_m - omega_lambda) <= 1e-3
