"""From an angular power spectrum to the correlation function, averaged over discs and annuli."""

import math

import numpy as np

from .._kernels import simd
from .._typing import Floats
from ..models.spectrum import Spectrum
from .geometry import ThetaBins, validate_theta_bins
from .integration import EMPTY_WINDOW, OctaveSamples, PiecewiseChebyshev

_TOLERANCE = 1e-7


class DiscMean:
    """The mean within a radius s of int K dK / (2 pi) P2^exponent J0(K theta).

    `min_scale` is the smallest angle to resolve and `max_radius` the largest radius, in radians.
    `cancellation` is as for `OctaveSamples`.
    """

    def __init__(
        self,
        spectrum: Spectrum,
        min_scale: float,
        max_radius: float,
        exponent: int = 1,
        cancellation: float = 0.5,
    ) -> None:
        def evaluate_integrand(K: Floats) -> Floats:
            return spectrum(K) ** exponent

        # Truncating P2 at K changes the result by P2(K) / sqrt(K), the integral of F / K^1.5.
        self._octaves = octaves = OctaveSamples(
            evaluate_integrand, spectrum, max_radius, math.pi / min_scale, 1.5, 0, cancellation
        )
        scale = _TOLERANCE * octaves.estimate_tail(math.pi / min_scale)

        def tolerance(lo: Floats, hi: Floats, magnitude: Floats) -> Floats:
            smoothing_factor = np.maximum(1, np.minimum(lo, 1 / max_radius) / (hi - lo))
            return np.maximum(
                _TOLERANCE * magnitude * smoothing_factor, _compute_tail_tolerance(scale, lo, hi)
            )

        self._integrand = PiecewiseChebyshev(
            evaluate_integrand, octaves.edges, octaves.values, tolerance, spectrum.name
        )

    def __call__(self, radii: Floats) -> Floats:
        """Return int dK P2^exponent J1(K s) / (pi s), for positive radii s of any shape."""
        flat_radii = radii.ravel()
        sums = np.empty(len(flat_radii))
        groups = np.floor(np.log(flat_radii / flat_radii.min()) / math.log(4))
        for group in np.unique(groups):
            in_group = groups == group
            sums[in_group] = self._compute_sums(flat_radii[in_group])
        return ((sums / flat_radii + self._octaves.low_remainder / 2) / math.pi).reshape(
            radii.shape
        )

    def average_over_annuli(self, bins: ThetaBins) -> Floats:
        """Return the mean over each annulus, from the means over its two bounding discs."""
        theta = bins.radians
        enclosed = np.zeros(len(theta))
        enclosed[theta > 0] = self(theta[theta > 0])
        return np.diff(math.pi * theta**2 * enclosed) / bins.areas

    def _compute_sums(self, radii: Floats) -> Floats:
        min_radius = float(radii.min())
        scale = _TOLERANCE * self._octaves.estimate_tail(1 / min_radius)
        window = self._integrand.find_nonsmooth_window(
            min_radius,
            lambda lo, hi, magnitude: _compute_tail_tolerance(scale * min_radius, lo, hi) * lo,
            EMPTY_WINDOW,
        )
        sums = np.empty(len(radii))
        simd.bessel.compute_j1_sums(
            *self._integrand.compute_nodes(window, EMPTY_WINDOW, radii.max()), radii, sums
        )
        return sums


def _compute_tail_tolerance(scale: float, lo: Floats, hi: Floats) -> Floats:
    return scale * np.sqrt(lo) * np.maximum(1, 1e-4 * lo / (hi - lo))


def compute_correlation(spectrum: Spectrum, bins: ThetaBins) -> Floats:
    """Return w(theta) of eq. 2, averaged over annuli."""
    theta = validate_theta_bins(bins).radians
    return DiscMean(spectrum, theta[theta > 0][0], theta[-1], cancellation=2).average_over_annuli(
        bins
    )
