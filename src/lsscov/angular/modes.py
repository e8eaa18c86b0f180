"""The modes of the flat and the curved sky: quadrature, annulus response and variance."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .._kernels import simd
from .._kernels.quadrature import Window
from .._typing import Floats, Indices
from ..exceptions import AccuracyError
from ..models.spectrum import Spectrum, as_cross_spectra, as_spectrum, is_cross_spectra
from .integration import EMPTY_WINDOW, MAX_NODES, PiecewiseChebyshev, ToleranceFunction

# Takes increasing wavenumbers and a factor for each, and fills (annuli, wavenumbers).
type RowFiller = Callable[[Floats, Floats, Floats], None]

_MAX_MULTIPOLE = 3e8


class FlatSky:
    """An integral over K, in which an edge contributes theta J1(K theta) / K."""

    # Offset of the mode density: the measure is (K + shift) dK.
    shift = 0.0
    max_angle = math.inf

    def compute_areas(self, theta: Floats) -> Floats:
        """Return the areas of the annuli in sr."""
        return math.pi * np.diff(theta) * (theta[1:] + theta[:-1])

    def compute_radii(self, theta: Floats) -> Floats:
        """Return each edge's circumference divided by 2 pi."""
        return theta

    def make_row_filler(self, edges: Floats) -> RowFiller:
        """Return the function that fills the annulus responses. An edge of 0 contributes 0."""
        return lambda K, factors, out: simd.bessel.fill_annulus_rows(K, factors, edges, out)

    def compute_nodes(
        self,
        integrand: PiecewiseChebyshev,
        outer: Window,
        inner: Window,
        theta_max: float,
        _: ToleranceFunction,
    ) -> tuple[Floats, Floats]:
        """Return nodes and weights under (outer - inner), for the integrand times two edges."""
        return integrand.compute_nodes(outer, inner, 2 * theta_max, weights_only=True)


class CurvedSky(FlatSky):
    """A sum over l, in which an edge contributes (P_(l-1) - P_(l+1)) / (2l + 1)."""

    shift = 0.5
    max_angle = math.pi

    def compute_areas(self, theta: Floats) -> Floats:
        return 4 * math.pi * np.sin(np.diff(theta) / 2) * np.sin((theta[1:] + theta[:-1]) / 2)

    def compute_radii(self, theta: Floats) -> Floats:
        return np.sin(theta)

    def make_row_filler(self, edges: Floats) -> RowFiller:
        return simd.annuli.LegendreRecurrence(2 * np.sin(edges / 2) ** 2).fill_rows

    def compute_responses(self, theta: Floats, max_ell: int) -> Floats:
        """Return B_il, the mean of P_l over each annulus, shaped (annuli, max_ell + 1)."""
        ell, rows = np.arange(max_ell + 1.0), np.empty((len(theta) - 1, max_ell + 1))
        self.make_row_filler(theta)(ell, np.ones(len(ell)), rows)
        return rows * (2 * math.pi / self.compute_areas(theta)[:, None])

    def compute_nodes(
        self,
        integrand: PiecewiseChebyshev,
        outer: Window,
        inner: Window,
        theta_max: float,
        tolerance: ToleranceFunction,
    ) -> tuple[Floats, Floats]:
        """Return every l where the spectrum is not smooth, and strided l elsewhere."""
        stride = max(1, int(math.pi / (2 * theta_max)))
        nonsmooth = EMPTY_WINDOW
        if stride > 1:
            nonsmooth = integrand.find_nonsmooth_window(
                2 * math.pi / stride - 2 * theta_max, tolerance, EMPTY_WINDOW
            )
        max_ell = outer.intervals[-1, 1] + outer.width
        ell_ranges = [
            range(
                int(max(lo - window.width, 0) // step * step),
                int(min(hi + window.width, max_ell)) + 1,
                step,
            )
            for window, step in [(outer, stride), (nonsmooth, 1)]
            for lo, hi in window.intervals
        ]
        if max_ell > _MAX_MULTIPOLE or sum(map(len, ell_ranges)) > MAX_NODES:
            raise AccuracyError(
                f"these annuli would need multipoles up to {max_ell:.1g} on the sphere. Widen the "
                "narrowest, or use the flat sky for the small angles."
            )
        ells = np.sort(np.concatenate([np.arange(r.start, r.stop, r.step) for r in ell_ranges]))
        ells = ells[np.diff(ells, prepend=-1) > 0]
        points = ells.astype(np.float64)
        dense_weights = nonsmooth.evaluate(points)
        weights = dense_weights + (1 - dense_weights) * stride * (ells % stride == 0)
        weights *= outer.evaluate(points) - inner.evaluate(points)
        return points[weights != 0], weights[weights != 0]


class ModeVariance:
    """F = [(C_ac + N_ac)(C_bd + N_bd) + (C_ad + N_ad)(C_bc + N_bc)] / 2, less its N N terms.

    F has a row for each combination of two pairs (a, b) and (c, d), in the order of
    numpy.triu_indices. `white_noise` contains the N N terms. `reference` is a linear combination of
    the spectra, with noise `reference_noise`, that determines the quadrature nodes; for one
    redshift bin it is the spectrum itself.

    `terms[t, :, f]` are the two rows of `evaluate_spectra` and `noise` in term t of row f.
    """

    def __init__(
        self, p2: Any, noise: Floats, pairs: Indices, typical_K: float, curved: bool
    ) -> None:
        n = len(noise)
        self._spectra: Any
        self.is_single = n == 1 and not is_cross_spectra(p2, typical_K)
        if self.is_single:
            self._spectra = self.reference = as_spectrum(p2, "p2", "K")
            self.reference_noise = float(noise[0])
        else:
            self._spectra = as_cross_spectra(p2, n)
            scales = self._spectra(np.array([typical_K]))[range(n), range(n), 0] + noise
            scales[scales == 0] = 1
            mixing_weights = np.cos(np.arange(n)) / 2 + 1  # unequal, so that features do not cancel
            mixing_weights = (np.eye(n) + np.outer(mixing_weights, mixing_weights) / n) / np.sqrt(
                np.outer(scales, scales)
            )
            self.reference = self._spectra.combine_spectra(mixing_weights)
            self.reference_noise = float((noise * mixing_weights.diagonal()).min()) * n
        # Tables from CAMB and CLASS start at l = 2; their monopole and dipole are zero.
        min_K = self.reference.table_range[0]
        self._min_K = min_K if curved and min_K <= 2 else 0.0
        if curved:
            self.reference = _clamp_below(
                self.reference, max(self._min_K, 1), is_complete=min_K <= 2
            )
        (a, b), (c, d) = (pairs[side].T for side in np.triu_indices(len(pairs)))
        self._upper = np.ravel_multi_index(np.triu_indices(n), (n, n))
        rows = np.zeros((n, n), dtype=np.intp)
        rows.flat[self._upper] = np.arange(len(self._upper))
        rows = np.maximum(rows, rows.T)
        terms = np.array([(rows[a, c], rows[b, d]), (rows[a, d], rows[b, c])])
        # For auto-correlations the two terms are the same.
        self.terms: Indices = terms[: 2 - np.array_equal(a, b)]
        self.auto_rows: Indices = rows.diagonal()
        self.noise: Floats = np.diag(noise).ravel()[self._upper]
        self.white_noise: Floats = self.noise[self.terms].prod(axis=1).mean(axis=0)

    def evaluate_spectra(self, K: Floats) -> Floats:
        """Return C_ab for a <= b, shaped (n (n + 1) / 2, len(K))."""
        C: Floats = self._spectra(np.maximum(K, self._min_K)).reshape(-1, len(K))[self._upper]
        if self._min_K:
            C[:, self._min_K > K] = 0
        return C

    def evaluate_reference(self, K: Floats) -> Floats:
        """Return F for the reference spectrum."""
        power = self.reference(K)
        result: Floats = power * (power + 2 * self.reference_noise)
        return result

    def __call__(self, K: Floats) -> Floats:
        """Return F, shaped (rows, len(K))."""
        return simd.annuli.compute_mode_variances(self.evaluate_spectra(K), self.noise, self.terms)

    def compute_reference_ratio(self, K: float) -> Floats:
        """Return each row of F divided by the reference's, to scale the remainder beyond `K`."""
        wavenumbers = np.array([K])
        return self(wavenumbers)[:, 0] / (
            float(self.evaluate_reference(wavenumbers)[0]) or math.inf
        )


def _clamp_below(spectrum: Spectrum, K: float, is_complete: bool) -> Spectrum:
    """Hold `spectrum` constant below `K`, where the sphere has no modes to integrate."""
    min_K = 0.0 if is_complete else spectrum.table_range[0]
    return dataclasses.replace(
        spectrum,
        function=lambda x: spectrum.function(np.maximum(x, K)),
        table_range=(min_K, spectrum.table_range[1]),
    )
