"""Adaptive quadrature of a spectrum: Chebyshev series on panels, and the range to cover.

`OctaveSamples` finds the range of K that contributes to an integral. `PiecewiseChebyshev`
subdivides that range around discontinuities and oscillations, and supplies the quadrature nodes.
"""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from .._kernels.quadrature import Window, compute_windowed_nodes
from .._typing import Floats
from ..exceptions import AccuracyError
from ..models.spectrum import WARNING_FRACTION, Spectrum

type Function = Callable[[Floats], Floats]
# Maps a panel's lower edge, upper edge and mean magnitude to its absolute error tolerance.
type ToleranceFunction = Callable[[Floats, Floats, Floats], Floats]

_DEGREE = 16
_SPLIT_COUNT = 4
_MAX_PANELS = 400_000
MAX_NODES = 3e7
# A converged panel wider than this phase has no component at the given frequency.
_SMOOTH_PHASE = 48
# Width in phase of a window's transition; its transform at that frequency is below 1e-8.
_STEP_PHASE = 70

_ANGLES = np.pi * np.arange(_DEGREE, -1, -1) / _DEGREE
# The points include both endpoints, so a discontinuity between panels is detected.
POINTS = (1 + np.cos(_ANGLES)) / 2
_TO_SERIES = np.linalg.inv(np.cos(np.outer(np.arange(_DEGREE + 1), _ANGLES)))
WEIGHTS = _TO_SERIES[:, ::2] @ (1 / (1 - np.arange(0, _DEGREE + 1, 2) ** 2))

FULL_WINDOW = Window(np.array([[0, np.inf]]), 1)
EMPTY_WINDOW = Window(np.empty((0, 2)), 1)


def compute_panel_points(lo: Floats, hi: Floats) -> Floats:
    """Return the Chebyshev points of each panel [lo, hi], one panel per row."""
    points: Floats = lo[:, None] + (hi - lo)[:, None] * POINTS
    return points


class PiecewiseChebyshev:
    """A function as Chebyshev series on adaptively subdivided panels.

    `values` are the samples on the initial panels, between `root_edges`.
    """

    def __init__(
        self,
        function: Function,
        root_edges: Floats,
        values: Floats,
        tolerance: ToleranceFunction,
        name: str,
    ) -> None:
        self.root_edges, self.name = root_edges, name
        lo, hi = root_edges[:-1], root_edges[1:]
        starts, series, levels = [], [], []
        while True:
            coefficients = values @ _TO_SERIES
            error = np.abs(coefficients[:, -3:]).max(axis=1)
            levels.append(np.array([lo, hi, np.abs(values) @ WEIGHTS, error]))
            split = (error > tolerance(lo, hi, levels[-1][2])) & (hi - lo > 1e-13 * hi)
            starts.append(lo[~split])
            series.append(coefficients[~split])
            if not split.any():
                break
            if sum(map(len, starts)) + _SPLIT_COUNT * split.sum() > _MAX_PANELS:
                raise AccuracyError(
                    f"{name} is too noisy or oscillates too fast to integrate accurately, from "
                    f"{lo[split].min():.3g} to {hi[split].max():.3g}. Smooth it, or tabulate it."
                )
            subpanel_edges = lo[split, None] + (hi - lo)[split, None] * (
                np.arange(_SPLIT_COUNT + 1) / _SPLIT_COUNT
            )
            lo, hi = subpanel_edges[:, :-1].ravel(), subpanel_edges[:, 1:].ravel()
            values = function(compute_panel_points(lo, hi))
        lo = np.concatenate(starts)
        order = np.argsort(lo)
        self.breaks = np.append(lo[order], root_edges[-1])
        self.coefficients = np.concatenate(series)[order]
        self._all_panels = np.concatenate(levels, axis=1)

    def find_nonsmooth_window(
        self, frequency: float, tolerance: ToleranceFunction, inner: Window
    ) -> Window:
        """Return a window over `inner` and the function's components at `frequency` or above.

        Outside the window, the integral of the function against such an oscillation is negligible.
        """
        lo, hi, magnitude, error = self._all_panels
        nonsmooth = (hi - lo < _SPLIT_COUNT * _SMOOTH_PHASE / frequency) & (
            error > tolerance(lo, hi, magnitude)
        )
        first_wide = np.count_nonzero(
            self.root_edges[1:] - self.root_edges[:-1] < _SMOOTH_PHASE / frequency
        )
        spans: list[ArrayLike] = [
            [[0, self.root_edges[first_wide]]],
            self._all_panels[:2, nonsmooth].T,
            inner.intervals,
        ]
        return Window(np.ascontiguousarray(np.concatenate(spans)), _STEP_PHASE / frequency)

    def compute_nodes(
        self, outer: Window, inner: Window, frequency: float, weights_only: bool = False
    ) -> tuple[Floats, Floats]:
        """Return nodes, and weights times (outer - inner) and the function.

        `weights_only` omits the function's values.
        """
        series = (
            np.tile(np.eye(1, _DEGREE + 1), (len(self.breaks) - 1, 1))
            if weights_only
            else self.coefficients
        )
        nodes = compute_windowed_nodes(self.breaks, series, outer, inner, frequency, MAX_NODES)
        if nodes is None:
            raise AccuracyError(
                f"{self.name} cannot be integrated accurately over these bins in "
                f"{MAX_NODES:.0e} nodes. Widen the narrowest bins, or smooth its oscillations."
            )
        return nodes


# Relative size of the integral beyond either limit, which is added as a geometric series.
_REMAINDER_TOLERANCE = 1e-6
_MAX_OCTAVES = 280
# Offset that keeps panel edges away from round values of K, where discontinuities are common.
_GRID_ORIGIN = 0.8346


class OctaveSamples:
    """F(K) sampled on panels a factor of 2 wide, for annuli out to `theta_max`.

    The integral of K F must converge at small K, and that of F / K^decay at large K, where the part
    above `nyquist` sets the scale. `white_noise` is a constant that is integrated separately. The
    contribution from beyond a table oscillates, and is weighted by (nyquist / K)^cancellation.
    """

    def __init__(
        self,
        function: Function,
        spectrum: Spectrum,
        theta_max: float,
        nyquist: float,
        decay: float,
        white_noise: float = 0.0,
        cancellation: float = 0.0,
    ) -> None:
        self._function = function
        self._spectrum = spectrum
        self._decay = decay
        self._white_noise = white_noise
        self._lowest_resolved_K, self._nyquist = 2 / theta_max, nyquist
        self._first_octave = math.floor(math.log2(self._lowest_resolved_K / _GRID_ORIGIN)) - 11
        self._last_octave = math.ceil(math.log2(nyquist / _GRID_ORIGIN)) + 8
        self.values = self._sample_octaves(self._first_octave, self._last_octave)
        while True:
            self.edges = _GRID_ORIGIN * np.exp2(
                np.arange(self._first_octave, self._last_octave + 1)
            )
            K, widths = compute_panel_points(self.edges[:-1], self.edges[1:]), self.edges[:-1]
            self._low_integrals = (self.values * K) @ WEIGHTS * widths
            self._high_integrals = (self.values * K**-decay) @ WEIGHTS * widths
            self.low_remainder, extra_low_octaves = _estimate_remainder(
                self._low_integrals[2::-1], self._estimate_low_scale()
            )
            self.high_remainder, extra_high_octaves = _estimate_remainder(
                self._high_integrals[-3:], self.estimate_tail(nyquist)
            )
            if not (extra_low_octaves or extra_high_octaves):
                break
            self._extend_range(extra_low_octaves, extra_high_octaves)
        if spectrum.table_range != (0, math.inf):
            self._check_table_range(cancellation)

    def estimate_tail(self, K: float) -> float:
        """Estimate the integral of (F + white_noise) / K^decay from `K` to infinity.

        A rounding-error term from lower K keeps the result above zero.
        """
        start = int(np.searchsorted(self.edges, K))
        rounding = 1e-11 * self._low_integrals[:start].sum() * K ** -(self._decay + 1)
        noise = self._white_noise * K ** (1 - self._decay)
        return float(self._high_integrals[max(start - 1, 0) :].sum() + noise + rounding)

    def _estimate_low_scale(self) -> float:
        # Power at any K contributes to the widest annulus, with Jbar^2 decaying as K^-3.
        response = np.minimum(1, self._lowest_resolved_K / self.edges[:-1] / 2) ** 3
        return float(
            self._low_integrals @ response + self._white_noise * self._lowest_resolved_K**2 / 2
        )

    def _sample_octaves(self, first: int, last: int) -> Floats:
        lo = _GRID_ORIGIN * np.exp2(np.arange(first, last))
        with np.errstate(over="ignore"):
            values = self._function(compute_panel_points(lo, 2 * lo))
        if not values.max() < 1e120:
            raise self._make_divergence_error(first < self._first_octave)
        return values

    def _extend_range(self, low_count: int, high_count: int) -> None:
        if self._last_octave - self._first_octave + low_count + high_count > _MAX_OCTAVES:
            raise self._make_divergence_error(low_count > 0)
        blocks = (
            [self._sample_octaves(self._first_octave - low_count, self._first_octave)]
            if low_count
            else []
        )
        blocks.append(self.values)
        if high_count:
            blocks.append(self._sample_octaves(self._last_octave, self._last_octave + high_count))
        self.values = np.concatenate(blocks)
        self._first_octave = self._first_octave - low_count
        self._last_octave = self._last_octave + high_count

    def _make_divergence_error(self, at_small_K: bool) -> ValueError:
        spectrum = self._spectrum
        end_points = _GRID_ORIGIN * np.exp2(
            np.arange(2) + (self._first_octave if at_small_K else self._last_octave - 1)
        )
        slope = float(np.diff(np.log2(np.maximum(spectrum(end_points), 1e-300)))[0])
        is_tabulated = spectrum.table_range != (0, math.inf)
        note = " (extrapolated from its table, which is too short)" if is_tabulated else ""
        return ValueError(
            f"the integral over {spectrum.name} diverges, or converges too slowly, at "
            f"{'small' if at_small_K else 'large'} K, where it goes as K^{slope:.2f}{note}. "
            + (
                "It must be finite at K = 0, and defined down to "
                f"{self._lowest_resolved_K / 300:.2g}."
                if at_small_K
                else f"It must decrease, and be defined up to {self._nyquist * 100:.2g}; "
                "check that it is not multiplied by l (l + 1)."
            )
        )

    def _check_table_range(self, cancellation: float) -> None:
        table_min, table_max = self._spectrum.table_range
        low_fractions = np.cumsum(np.append(self.low_remainder, self._low_integrals)) / (
            self._estimate_low_scale() or 1
        )
        high_fractions = np.cumsum(np.append(self.high_remainder, self._high_integrals[::-1]))[::-1]
        high_fractions *= np.minimum(1, self._nyquist / self.edges) ** cancellation
        high_fractions /= self.estimate_tail(self._nyquist) or 1
        log_edges = np.log(self.edges)
        fractions = [
            math.exp(np.interp(math.log(max(end, 1e-300)), log_edges, np.log(outside + 1e-300)))
            for end, outside in [(table_min, low_fractions), (table_max, high_fractions)]
        ]
        # Tables of C_l start at l = 2 and cannot be extended downwards, so only warn.
        if table_min <= 2 and self._spectrum.multipoles:
            self._spectrum.warn_of_low_multipoles(fractions[0])
            fractions[0] = 0
        low = self.edges[max(int((low_fractions <= WARNING_FRACTION).sum()) - 1, 0)]
        high = self.edges[
            min(int((high_fractions > WARNING_FRACTION).sum()), len(high_fractions) - 1)
        ]
        self._spectrum.check_range(max(fractions), (low, high))


def _estimate_remainder(last_octaves: Floats, scale: float) -> tuple[float, int]:
    """Return the extrapolated sum beyond `last_octaves`, and the number of octaves to add."""
    last = float(last_octaves[-1])
    if last <= 1e-6 * _REMAINDER_TOLERANCE * scale:
        return 0.0, 0
    ratio = math.sqrt(last / last_octaves[0]) if last_octaves[0] > 0 else math.inf
    if ratio >= 1:
        return math.inf, 16
    remainder = last * ratio / (1 - ratio)
    if remainder <= _REMAINDER_TOLERANCE * scale:
        return remainder, 0
    return remainder, min(
        16, 1 + math.ceil(math.log(_REMAINDER_TOLERANCE * scale / remainder, ratio))
    )
