"""The Gaussian covariance of the Landy-Szalay estimator on a mask, and the choice of method.

The closed form of `mask_coupling` covers every multipole. Where the mask removes many pairs, the
difference between the exact trace and the closed form is added. That difference comes from large
scales, so it is computed for band-limited problems, at doubling resolution until it converges.
"""

import itertools
import math
import warnings

import numpy as np

from .._typing import Floats, Progress
from .._utils.threads import get_thread_count, limit_blas_threads
from .._utils.validation import find_first_true
from ..exceptions import AccuracyError
from .geometry import ThetaBins
from .mask import Mask
from .mask_coupling import (
    MAX_NSIDE,
    ModeCoupling,
    choose_grid,
    compute_pair_fractions,
    compute_taper,
)
from .mask_trace import MULTIPOLES_PER_NSIDE, BandLimitedProblem, draw_phases
from .modes import CurvedSky, ModeVariance

_MAX_ANNULI = 500
# The closed form is accurate to 3% in chi2 while f(theta) / f(0) and f(theta) / f(theta / 3) are
# above these values in every annulus, where f is the pair fraction.
_MIN_RELATIVE_FRACTION, _MIN_DECLINE = 0.6, 0.83
# Below this, a pair fraction cannot be distinguished from 0.
_MIN_FRACTION = 2e-3
# Errors in chi2: the change at which refinement stops, the standard error of the probes, and the
# estimated error above which to warn.
_REFINEMENT_TOLERANCE, _PROBE_TOLERANCE, _WARNING_ERROR = 0.04, 0.012, 0.04
# The error of the correction relative to the closed form, and the error in chi2 at which to raise.
_CORRECTION_ERROR, _MAX_ERROR = 2e-3, 0.3
# The product of the band limit and an annulus's width, above which that annulus is resolved.
_RESOLVED_PHASE = 5
# Pixels in the footprint: at most this many at first, and at least this many to resolve its shape.
_INITIAL_PIXEL_COUNT, _RESOLVED_PIXEL_COUNT = 550, 2000
_MAX_DENSE_BYTES = 3e8
_MAX_PROBE_NSIDE = 512
_MIN_PROBES, _MAX_PROBES = 4, 400
# Limit on the transforms of one refinement, each weighted by its cost, (nside / 256)^3.
_MAX_PROBE_WORK = 20_000
_SEED = 2001


class _MaskGeometry:
    """The terms that depend only on the mask and the annuli."""

    def __init__(
        self, mask: Mask, bins: ThetaBins, threads: int | None, progress: Progress | None
    ) -> None:
        if len(bins) > _MAX_ANNULI:
            raise ValueError(f"a mask takes up to {_MAX_ANNULI} annuli, not {len(bins)}.")
        self.theta = theta = bins.radians
        grid = choose_grid(mask, theta, threads)
        self.fractions = compute_pair_fractions(mask, grid, theta)
        relative_fractions = self.fractions / mask.mean_coverage
        if relative_fractions.min() < _MIN_FRACTION:
            (i,) = find_first_true(relative_fractions < _MIN_FRACTION)
            raise ValueError(
                f"the annulus from {bins.edges[i]:g} to {bins.edges[i + 1]:g} {bins.unit} has no "
                f"pairs in the mask, or too few: its pair fraction is "
                f"{max(self.fractions[i], 0):.1g}, and at least "
                f"{_MIN_FRACTION * mask.mean_coverage:.1g} is needed. Check the unit, or "
                "exclude it."
            )
        # Unlike a boundary, small holes remove the same fraction of pairs at theta and theta / 3.
        decline = self.fractions / compute_pair_fractions(mask, grid, theta / 3).clip(1e-9)
        self.is_depleted = relative_fractions < _MIN_RELATIVE_FRACTION
        self.needs_trace = self.is_depleted | (decline < _MIN_DECLINE)
        centres = None if self.needs_trace.any() else (theta[1:] + theta[:-1]) / 2
        responses = CurvedSky().compute_responses(theta, 2 * grid.max_ell)
        self.coupling = ModeCoupling(
            grid, responses, self.fractions / 3, mask.mean_coverage, centres, progress
        )


def apply_mask(
    blocks: Floats,
    mask: Mask,
    bins: ThetaBins,
    variance: ModeVariance,
    threads: int | None,
    progress: Progress | None,
) -> Floats:
    """Return the blocks of the covariance on `mask`, from the area-only `blocks`.

    `variance` and `blocks` are for the shot noise divided by the mask's `mean_coverage`.
    """
    geometry: _MaskGeometry | None = mask.cache.get(bins.radians.tobytes())
    if geometry is None:
        with limit_blas_threads(1):
            geometry = _MaskGeometry(mask, bins, threads, progress)
        mask.cache = {bins.radians.tobytes(): geometry}
    coupling, mean_coverage = geometry.coupling, mask.mean_coverage
    spectra = variance.evaluate_spectra(np.arange(coupling.max_ell + 1.0))
    tapered = spectra * compute_taper(coupling.max_ell)
    scales = mean_coverage / np.sqrt(geometry.fractions)[:, None]
    uncoupled = (spectra + variance.noise[:, None])[:, None] * scales
    with limit_blas_threads(1):
        effective = coupling.couple_spectra(tapered) + uncoupled - tapered[:, None] * scales
        blocks = blocks * (scales * scales.T) - coupling.sum_modes(uncoupled, variance.terms)
        blocks += coupling.sum_modes(effective, variance.terms)
    if geometry.needs_trace.any():
        with limit_blas_threads(get_thread_count(threads)):
            blocks += _TraceCorrection(blocks, mask, geometry, variance, threads, progress).refine()
    return blocks


class _TraceCorrection:
    """The exact trace less the closed form, whose `blocks` set the scale of the errors."""

    def __init__(
        self,
        blocks: Floats,
        mask: Mask,
        geometry: _MaskGeometry,
        variance: ModeVariance,
        threads: int | None,
        progress: Progress | None,
    ) -> None:
        self._mask, self._geometry = mask, geometry
        self._variance, self._threads = variance, threads
        self._progress, self._step_count = progress, itertools.count(1)
        first, second = np.triu_indices(math.isqrt(2 * len(blocks)))
        self._diagonal = np.flatnonzero(first == second)
        self._closed_form = blocks[self._diagonal]

    def refine(self) -> Floats:
        """Double the resolution until the correction converges, and return it."""
        mask, theta = self._mask, self._geometry.theta
        is_depleted = np.append(self._geometry.is_depleted[:-1], True)
        # A pixel, about 1 / nside across, must be a third of this angle or less.
        min_nside = 3 / theta[1 + is_depleted.argmax()]
        # A band limit that resolves the narrowest annulus near the boundary needs no refinement.
        width = np.diff(theta)[self._geometry.needs_trace].min()
        resolved_nside = _RESOLVED_PHASE / (MULTIPOLES_PER_NSIDE * width)
        nside = 4
        while 2 * nside < MAX_NSIDE and len(mask.resample(2 * nside)[0]) <= _INITIAL_PIXEL_COUNT:
            nside *= 2
        problem = self._make_problem(nside)
        trace = problem.compute_dense_trace()
        correction, change, sampling_error = trace - problem.compute_closed_form(), math.inf, 0.0
        while nside < MAX_NSIDE and (change > _REFINEMENT_TOLERANCE or nside < min_nside):
            nside *= 2
            # One refinement is always made, since it gives the error estimate.
            can_probe, is_first = nside <= _MAX_PROBE_NSIDE, change == math.inf
            if not (can_probe or is_first or 16 * problem.dense_bytes <= _MAX_DENSE_BYTES):
                break
            coarse_problem, problem = problem, self._make_problem(nside)
            if can_probe and problem.dense_bytes > _MAX_DENSE_BYTES:
                difference, error = self._sample_difference(problem, coarse_problem, correction)
                trace, sampling_error = trace + difference, math.hypot(sampling_error, error)
            else:
                trace = problem.compute_dense_trace()
            previous, correction = correction, trace - problem.compute_closed_form()
            change = self._measure_error(correction - previous, correction)
            is_sampled = len(problem.grid.pixels) >= _RESOLVED_PIXEL_COUNT
            if is_sampled and nside >= max(resolved_nside, min_nside):
                change = 0
        self._check_accuracy(correction, math.hypot(change / 2, sampling_error))
        return correction

    def _check_accuracy(self, correction: Floats, refinement_error: float) -> None:
        """Warn or raise if the estimated error in chi2 is large."""
        # The integral constraint fixes the pair-weighted sum of w over all angles. If the annuli
        # contain most pairs, the correction cancels nearly all of that sum's variance.
        ratio = np.linalg.eigvalsh(self._whiten(self._closed_form, correction)).max()
        total = self._normalise(self._closed_form + correction[self._diagonal])
        remedy = (
            "Exclude the widest annuli, or others with few pairs; the least pair fraction is "
            f"{self._geometry.fractions.min():.2g}."
        )
        if _CORRECTION_ERROR * ratio > _MAX_ERROR or np.linalg.eigvalsh(total).min() < -1e-4:
            raise AccuracyError(
                "the covariance on this mask is singular within its accuracy, as it is if the "
                f"annuli contain nearly all pairs of the footprint. {remedy}"
            )
        error = math.hypot(refinement_error, _CORRECTION_ERROR * ratio)
        if error > _WARNING_ERROR:
            warnings.warn(
                f"the covariance on this mask has an error of about {error:.0%} in chi2. {remedy}",
                stacklevel=5,
            )

    def _make_problem(self, nside: int) -> BandLimitedProblem:
        self._report_step()
        geometry = self._geometry
        return BandLimitedProblem(
            self._mask, nside, geometry.theta, geometry.fractions, self._variance, self._threads
        )

    def _sample_difference(
        self, fine: BandLimitedProblem, coarse: BandLimitedProblem, correction: Floats
    ) -> tuple[Floats, float]:
        """Return the mean difference of the traces for common probes, and its error in chi2."""
        rng = np.random.default_rng([_SEED, fine.grid.nside])
        is_shared = fine.grid.ell <= coarse.grid.max_ell
        cost = fine.transforms_per_probe * (fine.grid.nside / 256) ** 3
        max_count = min(max(_MAX_PROBE_WORK / cost, _MIN_PROBES), _MAX_PROBES)
        total, error = np.zeros_like(correction), math.inf
        samples: list[Floats] = []
        while len(samples) < _MIN_PROBES or (error > _PROBE_TOLERANCE and len(samples) < max_count):
            phases = draw_phases(rng, fine.grid)
            difference = fine.sample_trace(phases) - coarse.sample_trace(phases[is_shared])
            total += difference
            samples.append(difference[self._diagonal])
            self._report_step()
            if len(samples) >= _MIN_PROBES:
                whitened = self._whiten(
                    np.array(samples) - total[self._diagonal] / len(samples), correction
                )
                scatter = (whitened @ whitened).sum(axis=0) / (len(samples) * (len(samples) - 1))
                error = math.sqrt(np.linalg.eigvalsh(scatter).max())
        return total / len(samples), error

    def _measure_error(self, difference: Floats, correction: Floats) -> float:
        """Return the largest relative change that `difference` makes in the chi2 of one pair."""
        whitened = self._whiten(difference[self._diagonal], correction)
        return float(np.abs(np.linalg.eigvalsh(whitened)).max())

    def _whiten(self, blocks: Floats, correction: Floats) -> Floats:
        """Return diagonal `blocks` in the basis where the corrected covariance is the identity."""
        values, vectors = np.linalg.eigh(
            self._normalise(self._closed_form + correction[self._diagonal])
        )
        # Without shot noise, the covariance can be singular to rounding.
        basis = vectors / np.sqrt(np.abs(values).clip(1e-5))[:, None]
        whitened: Floats = basis.swapaxes(1, 2) @ self._normalise(blocks) @ basis
        return whitened

    def _normalise(self, blocks: Floats) -> Floats:
        sigma = np.sqrt(np.abs(np.einsum("fii->fi", self._closed_form))) + 1e-150
        normalised: Floats = blocks / (sigma[:, :, None] * sigma[:, None])
        return normalised

    def _report_step(self) -> None:
        if self._progress is not None:
            self._progress(next(self._step_count), None)
