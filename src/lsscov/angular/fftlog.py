"""Spherical Bessel transforms of radial kernels, by FFTLog (Hamilton 2000; Fang et al. 2020).

In u = ln r, k^(3/2) Delta_l(k) is a convolution of the kernel with (k r)^(3/2) j_l(k r), whose
Fourier transform has constant modulus. The result is therefore band-limited in ln k like the kernel
in u, and a component of frequency eta appears near k r = sqrt(l^2 + eta^2). Those two facts give
the smallest period and grid for each range of l.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from .._kernels import simd
from .._typing import AnyArray, Floats
from ..exceptions import AccuracyError

# Maps a step in ln r to increasing distances that resolve it, and to the quadrature weights there,
# shaped (terms, redshift bins, distances). The terms multiply j_l and, if there are two, -j_l''.
type KernelSampler = Callable[[float], tuple[Floats, Floats]]

# Multipoles between two of these limits share one grid in k.
GROUP_LIMITS = (-1, 15, 127, 1023, 4095, 16383, 65535, 262143, 1048575)
# The fraction of an auto spectrum that may come from above the band limit in eta.
_TRUNCATION_TOLERANCE = 2e-4
_INITIAL_STEP = 1 / 128
# P(k) is assumed not to decrease below this k in h/Mpc, and to fall at least as k^-1.5 above it.
_TURNOVER_K = 0.03
_MAX_GRID_VALUES = 1 << 24
_BATCH_VALUES = 1 << 17


class _Plan(NamedTuple):
    """The output grid of a group of multipoles, and the arguments of `apply_bessel_transfer`."""

    log_k: Floats
    eta: Floats
    log_offset: float
    density: AnyArray
    velocity: AnyArray


class BesselTransform:
    """Delta(l, k) = sum over r of weights[0] j_l(k r) - weights[1] j_l''(k r), for each bin."""

    def __init__(self, sample_kernel: KernelSampler) -> None:
        self._sample_kernel = sample_kernel
        # The kernel's Fourier coefficients at each step in ln r, from the coarsest.
        self._grids: list[_KernelGrid] = []
        self._plans: dict[tuple[int, float, int], _Plan] = {}

    def iterate_batches(
        self, ell: Floats, max_log_step: float, oversampling: int = 1
    ) -> Iterator[tuple[slice, Floats, AnyArray]]:
        """Yield (a slice of the increasing integers `ell`, ln k, y), with y shaped (l, bins, k).

        C_ab(l) = sum over k of P(k) y_a y_b, and y has single precision. ln k is uniform; its step
        is at most `max_log_step`, and at most the Nyquist step of y divided by `oversampling`.
        """
        limits = np.searchsorted(ell, GROUP_LIMITS, "right").tolist()
        for group, (start, stop) in enumerate(itertools.pairwise(limits)):
            if start == stop:
                continue
            key = (group, max_log_step, oversampling)
            if key not in self._plans:
                self._plans[key] = self._make_plan(*key)
            log_k, eta, log_offset, density, velocity = self._plans[key]
            batch_size = max(1, _BATCH_VALUES // (len(log_k) * len(density)))
            for first in range(start, stop, batch_size):
                batch = slice(first, min(first + batch_size, stop))
                spectra = simd.projection.apply_bessel_transfer(
                    ell[batch], eta, log_offset, density, velocity
                )
                yield batch, log_k, np.fft.irfft(spectra, len(log_k))

    def _make_plan(self, group: int, max_log_step: float, oversampling: int) -> _Plan:
        min_nu, max_nu = GROUP_LIMITS[group] + 1.5, GROUP_LIMITS[group + 1] + 0.5
        grid, max_eta = self._choose_grid(max_nu)
        # j_l(k r) is negligible this far in ln k below k r = l + 1/2.
        margin = 0.3 + 8 / (min_nu + 2) ** 0.8
        log_k_min = math.log(min_nu) - grid.log_r_max - margin
        log_k_max = math.log(math.hypot(max_nu, max_eta)) - grid.log_r_min + 0.3
        stride = max(1, int(grid.period / (log_k_max - log_k_min)))
        band = slice(0, int(np.searchsorted(grid.eta, max_eta)), stride)
        eta, period = grid.eta[band].copy(), grid.period / stride
        size = _round_fft_size(max(2 * oversampling * len(eta), period / max_log_step))
        taper = np.sin(math.pi / 2 * np.minimum(5 * (1 - eta / max_eta), 1)) ** 2
        terms = grid.coefficients[..., band] * (taper * math.sqrt(size / period))
        velocity = terms[1] if len(terms) > 1 else np.zeros_like(terms[0])
        log_k = log_k_min + period / size * np.arange(size, dtype=np.float64)
        return _Plan(log_k, eta, grid.log_origin + log_k_min, terms[0], velocity)

    def _choose_grid(self, max_nu: float) -> tuple[_KernelGrid, float]:
        """Return the coarsest grid that suffices for l < `max_nu`, and its band limit."""
        level, max_eta = -1, None
        while max_eta is None:
            level += 1
            if level == len(self._grids):
                step = _INITIAL_STEP / 4**level
                self._grids.append(_KernelGrid(*self._sample_kernel(step), step))
            max_eta = self._grids[level].find_band_limit(max_nu)
        return self._grids[level], max_eta


class _KernelGrid:
    """The Fourier coefficients in ln r of weights / r^(3/2), on a grid of this `step`."""

    def __init__(self, r: Floats, weights: Floats, step: float) -> None:
        self.log_r_min, self.log_r_max = math.log(r[0]), math.log(r[-1])
        # At l = 0, the transform extends from k r = e^-5 to the band limit.
        size = _round_fft_size((self.log_r_max - self.log_r_min + 6 - math.log(step)) / step)
        if size * weights[..., 0].size > _MAX_GRID_VALUES:
            raise AccuracyError(
                f"nz has structure finer than {4 * step:.1g} in ln r, which the exact projection "
                "cannot resolve over its range of z. Smooth nz, or use Limber."
            )
        self.period = size * step
        rows = (weights / (r * np.sqrt(r))).reshape(-1, len(r))
        first, deposits = simd.projection.deposit_on_log_grid(r, rows, step)
        self.log_origin = first * step
        # The last rows weight the density as a spectrum P = 1 / k does.
        distances = np.exp(step * np.arange(deposits.shape[1]))
        deposits = np.vstack([deposits, deposits[: weights.shape[1]] * np.sqrt(distances)])
        # Aliasing is small up to 5/8 of the Nyquist frequency, which includes the taper.
        self.eta: Floats = 2 * math.pi / self.period * np.arange(5 * size // 16, dtype=float)
        phases = self.eta * step
        cubic_response = np.sinc(phases / (2 * math.pi)) ** 4 * (1 + phases**2 / 6)
        transforms = np.fft.rfft(deposits, size)[:, : len(self.eta)] / cubic_response
        self.coefficients = transforms[: len(rows)].reshape(*weights.shape[:2], -1)
        self._power = transforms[len(rows) :].real ** 2 + transforms[len(rows) :].imag ** 2
        self._min_nu = _TURNOVER_K * r[-1]

    def find_band_limit(self, nu: float) -> float | None:
        """Return the eta at which to truncate for l < `nu`, or None if this grid is too coarse."""
        scales = np.sqrt(max(nu, self._min_nu) ** 2 + self.eta**2)
        power = self._power / (scales * np.sqrt(scales))
        tails = np.cumsum(power[:, ::-1], axis=1)[:, ::-1]
        # The power beyond the grid is at most that of its last octave, as it is for a step in nz.
        tails = tails + tails[:, len(self.eta) // 2, None]
        count = int((tails > _TRUNCATION_TOLERANCE * tails[:, :1]).sum(axis=1).max())
        index = 5 * count // 4 + 32
        return float(self.eta[index]) if index < len(self.eta) else None


def _round_fft_size(size: float) -> int:
    """Return the least 2^n, 5 * 2^n or 3 * 2^n that is at least `size`."""
    power = 1 << math.ceil(math.log2(size))
    return next(power * eighths // 8 for eighths in (5, 6, 8) if power * eighths >= 8 * size)
