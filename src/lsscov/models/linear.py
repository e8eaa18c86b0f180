"""A linear power spectrum, split into a smooth part and its BAO, and its transforms."""

import functools
import math
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from .._kernels.spline import Spline
from .._typing import AnyArray, Floats
from .spectrum import as_spectrum

LOG_STEP = math.log(1e8) / 1024
K = 1e-5 * np.exp(LOG_STEP * (np.arange(1024) + 0.5))
# The separations, in Mpc/h, over which a transform is accurate.
MIN_SEPARATION, MAX_SEPARATION = 0.05, 600.0

_FIT_RANGE = (0.01, 1.0)
_REQUIRED_RANGE = (1e-3, 2.0)
# The Gaussian cutoff suppresses ringing; its relative effect on xi is 1e-4 at 30 Mpc/h.
_FFTLOG_WEIGHTS = K**1.5 * np.exp(-((0.1 * K) ** 2))
_S = 1 / K[::-1]
_OUTPUT_MASK = (_S > MIN_SEPARATION / 2) & (_S < 1.1 * MAX_SEPARATION)
_FIT_MASK = (_FIT_RANGE[0] < K) & (_FIT_RANGE[1] > K)
_OCTAVES, _N_OCTAVES = (
    np.log2(K[_FIT_MASK] / _FIT_RANGE[0]),
    math.log2(_FIT_RANGE[1] / _FIT_RANGE[0]),
)
_POLYNOMIALS = np.linalg.qr(np.vander(2 * _OCTAVES / _N_OCTAVES - 1, 7))[0]
_TAPER = np.sin(np.pi / 2 * np.minimum(np.minimum(_OCTAVES, _N_OCTAVES - _OCTAVES), 1)) ** 2


class LinearPower:
    """A linear spectrum on the grid `K`, as ``power = smooth * (1 + wiggles)``.

    The smooth part is a polynomial of degree 6 in ln k, fitted to ln P over 0.01 to 1 h/Mpc, and
    tapered to P over an octave at each end.

    Parameters
    ----------
    k : array_like, shape (n,)
        Increasing wavenumbers in h/Mpc, covering at least 0.001 to 2.
    power : array_like, shape (n,)
        P(k) in (Mpc/h)^3.
    """

    def __init__(self, k: ArrayLike, power: ArrayLike) -> None:
        spectrum = as_spectrum((k, power), "linear_power", "k")
        spectrum.require_range(*_REQUIRED_RANGE)
        self.power = spectrum(K)
        if not self.power[_FIT_MASK].min() > 0:
            raise ValueError("linear_power must be positive from k = 0.01 to 1 h/Mpc.")
        log_power, self.wiggles = np.log(self.power[_FIT_MASK]), np.zeros(len(K))
        self.wiggles[_FIT_MASK] = np.expm1(
            (log_power - _POLYNOMIALS @ (log_power @ _POLYNOMIALS)) * _TAPER
        )
        self.smooth = self.power / (1 + self.wiggles)

    def damp_wiggles(self, sigma_squared: float | Floats) -> Floats:
        """Return P on the grid `K`, with its BAO multiplied by exp(-k^2 `sigma_squared` / 2)."""
        result: Floats = self.smooth * (1 + self.wiggles * np.exp(-0.5 * K**2 * sigma_squared))
        return result


def compute_correlation(power: Floats, ell: int = 0) -> tuple[Floats, Floats]:
    """Return s and xi_l = i^l int k^2 P j_l(k s) dk / (2 pi^2), by FFTLog of P on the grid `K`."""
    transform = np.fft.irfft(
        np.fft.rfft(power * _FFTLOG_WEIGHTS) * _compute_frequency_response(ell)
    )[::-1]
    return _S[_OUTPUT_MASK], (-1) ** (ell // 2) * transform[_OUTPUT_MASK] / (
        2 * math.pi * _S[_OUTPUT_MASK]
    ) ** 1.5


@functools.cache
def _compute_frequency_response(ell: int) -> AnyArray:
    """Return the FFT of FFTLog's impulse response, which defines it since it is a convolution."""
    from scipy.fft import fht

    return np.fft.rfft(fht(np.eye(1, len(K))[0], LOG_STEP, ell + 0.5)[::-1])


def build_radial_integral(
    s: Floats, columns: Floats, exponent: int = 2
) -> Callable[[Floats], Floats]:
    """Return the function r -> int_0^r s^exponent y(s) ds, for each column y of `columns`."""
    integrand = np.vstack([np.zeros(columns.shape[1]), columns * s[:, None] ** exponent])
    return Spline(np.append(0, s), integrand).integrate


def compute_shell_means(
    integral: Callable[[Floats], Floats], lower: Floats, upper: Floats, dilations: Floats
) -> Floats:
    """Return the volume average of xi(g s) in each bin, shaped (dilations g, bins, columns).

    `integral` is from `build_radial_integral`, with exponent 2.
    """
    edges = np.unique([lower, upper])
    # The dilation is the fast axis, so consecutive points usually share a spline interval.
    integrals = integral(np.outer(edges, dilations))
    volumes = np.outer(upper**3 - lower**3, dilations**3)[..., None] / 3
    means: Floats = (
        integrals[edges.searchsorted(upper)] - integrals[edges.searchsorted(lower)]
    ) / volumes
    return means.transpose(1, 0, 2)
