"""Exact angular spectra at every l: interpolated between nodes, and continued with Limber's."""

import itertools
import math
from collections.abc import Callable

import numpy as np

from .._kernels import simd
from .._kernels.spline import Spline
from .._typing import Floats
from ..exceptions import AccuracyError
from ..models.spectrum import Spectrum
from .fftlog import GROUP_LIMITS, BesselTransform
from .limber import clip_spectra

# Relative to the auto spectra: the error at which Limber's equation takes over, and the error of a
# spline through every second node, which is about 16 times that of the spline through all.
_LIMBER_TOLERANCE, _SPLINE_TOLERANCE = 1e-3, 6e-3
# The largest misfit of the continuation, over the last factor of 3 in l that is tabulated.
_CONTINUATION_TOLERANCE = 5e-4
_LOG_NODE_SPACING = 0.05
# A step in ln k that resolves the baryon oscillations, and the fourth difference of ln P at that
# step above which P(k) has sharper features.
_LOG_K_STEP, _MAX_FOURTH_DIFFERENCE = 1 / 40, 0.02
_MAX_OVERSAMPLING = 64
_MAX_BISECTIONS = 6
# Auto spectra below this fraction of their maximum are resolved only in absolute terms.
_DYNAMIC_RANGE = 1e-9
# The spectra are always exact up to here, which costs less than to test Limber's.
_MIN_HANDOVER_ELL = 1023


class ExactSpectra:
    """C_l for l up to `max_ell`, with the difference `total - linear` projected by `limber`.

    The exact spectra are tabulated up to `max_exact_ell`. Beyond it, their relative difference from
    Limber's is A / l + B / l^2. `is_single` drops the two axes of redshift bins.
    """

    def __init__(
        self,
        transform: BesselTransform,
        limber: Callable[[Spectrum, Floats], Floats],
        total: Spectrum,
        linear: Spectrum,
        max_ell: float,
        is_single: bool,
    ) -> None:
        self._transform, self._limber, self._is_single = transform, limber, is_single
        self._total, self._linear = total, linear
        self._log_step = _choose_log_step(linear)
        # The nodes, and at each the fraction of an auto spectrum from outside the table of P(k).
        self._ell, self._extrapolated = np.empty(0), np.empty(0)
        self._spectra: Floats
        self.limber_multipole = 0
        limits = [-1, *(limit for limit in GROUP_LIMITS if limit >= _MIN_HANDOVER_ELL)]
        for low, high in itertools.pairwise(limits):
            high = int(min(high, max(1.3 * max_ell, 15)))
            count = math.ceil(math.log((high + 1) / (low + 2)) / _LOG_NODE_SPACING)
            nodes = np.unique(np.geomspace(low + 2, high + 1, count + 1).round()) - 1
            self._add_nodes(nodes)
            if max_ell <= self._ell[-1] or self._find_handover():
                break
        else:
            raise AccuracyError(
                f"Limber's equation is not accurate even at l = {self._ell[-1]:.0f}, so the exact "
                "spectra cannot be continued. Widen nz, or smooth power."
            )
        self.max_exact_ell = float(self._ell[-1])
        self._fit_spline()

    def __call__(self, ell: Floats) -> Floats:
        """Return the spectra, shaped (n, n, len(ell)) or (len(ell),)."""
        is_high = ell > self.max_exact_ell
        nu = ell[~is_high] + 0.5
        values = self._spline(np.log(nu))
        roots = np.sqrt((np.exp(values[:, : len(self._floors)]) - self._floors).clip(0))
        ratios = values[:, len(self._floors) :].clip(-1, 1)
        spectra = simd.annuli.assemble_cross_spectra(roots, ratios)
        if self._total is not self._linear and len(nu):
            spectra += self._project(self._total, nu) - self._project(self._linear, nu)
            spectra = clip_spectra(spectra)
        if is_high.any():
            low_spectra, spectra = spectra, np.empty((*spectra.shape[:2], len(ell)))
            nu = ell[is_high] + 0.5
            limber = self._project(self._total, nu)
            (A, B), x = self._residual_coefficients, (self.max_exact_ell + 0.5) / nu
            limber += (A + B * x) * x * _compute_scales(limber)
            spectra[..., ~is_high], spectra[..., is_high] = low_spectra, clip_spectra(limber)
        return spectra[0, 0] if self._is_single else spectra

    def check_table_range(self, min_ell: float, max_ell: float) -> None:
        """Warn or raise if the spectra between these multipoles depend on extrapolated P(k)."""
        start = int(np.searchsorted(self._ell, min_ell, "right")) - 1
        fractions = self._extrapolated[start : int(np.searchsorted(self._ell, max_ell)) + 1]
        if min_ell <= self.max_exact_ell:
            k_min, k_max = self._linear.table_range
            self._linear.check_range(float(fractions.max()), (min(k_min, 1e-5), 10 * k_max))

    def _project(self, power: Spectrum, nu: Floats) -> Floats:
        spectra = self._limber(power, nu)
        return spectra[None, None] if self._is_single else spectra

    def _add_nodes(self, ell: Floats) -> None:
        """Compute the exact linear spectra at increasing integers `ell`, and store them."""
        batches, extrapolated, previous_log_k = [], np.zeros(len(ell)), None
        for batch, log_k, y in self._transform.iterate_batches(ell, self._log_step):
            if log_k is not previous_log_k:
                previous_log_k, k = log_k, np.exp(log_k)
                power = self._linear(k)
                scale = power.max() + 1e-300  # keeps single precision in range
                roots = np.sqrt(power / scale).astype(np.float32)
                start, stop = np.searchsorted(k, self._linear.table_range)
            y *= roots
            batches.append(scale * np.vecdot(y[:, :, None], y[:, None]))
            outside = sum(np.vecdot(tail, tail) for tail in (y[..., :start], y[..., stop:]))
            autos = np.einsum("laa->la", batches[-1])
            extrapolated[batch] = (scale * outside / np.maximum(autos, 1e-300)).max(axis=1)
        if len(self._ell):
            batches.append(self._spectra)
        self._ell, order = np.unique(np.append(ell, self._ell), return_index=True)
        self._spectra = np.concatenate(batches)[order]
        self._extrapolated = np.append(extrapolated, self._extrapolated)[order]

    def _find_handover(self) -> bool:
        """Fit the relative difference from Limber's spectra; return whether it can be continued."""
        limber = self._project(self._linear, self._ell + 0.5)
        total = (
            limber if self._total is self._linear else self._project(self._total, self._ell + 0.5)
        )
        scales = _compute_scales(total)
        scales += _DYNAMIC_RANGE * scales.max(axis=2, keepdims=True) + 1e-300
        residuals = (self._spectra.transpose(1, 2, 0) - limber) / scales
        # Fit A x + B x^2 at the last node and an octave below; a step in nz gives the first term.
        x = (self._ell[-1] + 0.5) / (self._ell + 0.5)
        middle = int(np.abs(x - 2).argmin())
        B = (residuals[..., middle] / x[middle] - residuals[..., -1]) / (x[middle] - 1)
        A = residuals[..., -1] - B
        self._residual_coefficients = A[..., None], B[..., None]
        errors = np.abs(residuals - (A[..., None] + B[..., None] * x) * x)[..., x < 3]
        # Continue the residuals, to find where they fall below the tolerance.
        extended_x = np.geomspace(1, 1e-3, 100)
        extended = (A[..., None] + B[..., None] * extended_x) * extended_x
        sizes = np.abs(np.concatenate([residuals, extended], axis=2)).max(axis=(0, 1))
        ell = np.append(self._ell, self._ell[-1] / extended_x)
        self.limber_multipole = int(ell[sizes > _LIMBER_TOLERANCE].max(initial=-1)) + 1
        return bool(
            self.limber_multipole <= self._ell[-1] / 2 or errors.max() < _CONTINUATION_TOLERANCE
        )

    def _fit_spline(self) -> None:
        """Interpolate ln C_aa and the correlation coefficients, adding nodes where necessary."""
        a, b = np.triu_indices(self._spectra.shape[1])
        for bisection in range(_MAX_BISECTIONS + 1):
            autos = np.einsum("laa->la", self._spectra)
            self._floors = _DYNAMIC_RANGE * autos.max(axis=0) + 1e-150
            autos = autos + self._floors
            ratios = self._spectra[:, a, b] / np.sqrt(autos[:, a] * autos[:, b])
            ratios[:, a == b] = 1
            x, values = np.log(self._ell + 0.5), np.hstack([np.log(autos), ratios])
            is_coarse = np.arange(len(x)) % 2 == 0
            is_coarse[-1] = True
            errors = np.abs(Spline(x[is_coarse], values[is_coarse])(x) - values).max(axis=1)
            is_unresolved = np.maximum(errors[1:], errors[:-1]) > _SPLINE_TOLERANCE
            is_unresolved &= np.diff(self._ell) > 1
            if bisection == _MAX_BISECTIONS or not is_unresolved.any():
                break
            self._add_nodes((self._ell[1:] + self._ell[:-1])[is_unresolved] // 2)
        self._spline = Spline(x, values)


def _choose_log_step(power: Spectrum) -> float:
    """Return a step in ln k that resolves `power`; it is smaller if that has discontinuities."""
    values = power(np.exp(np.arange(math.log(1e-4), math.log(30), _LOG_K_STEP)))
    roughness = np.abs(np.diff(np.log(values + 1e-4 * values.max() + 1e-300), 4)).max()
    oversampling = 1 << max(0, math.ceil(math.log2(roughness / _MAX_FOURTH_DIFFERENCE + 1e-9)))
    return _LOG_K_STEP / min(oversampling, _MAX_OVERSAMPLING)


def _compute_scales(spectra: Floats) -> Floats:
    """Return sqrt(C_aa C_bb), for spectra shaped (n, n, l)."""
    roots: Floats = np.sqrt(np.einsum("aak->ak", spectra))
    return roots[:, None] * roots
