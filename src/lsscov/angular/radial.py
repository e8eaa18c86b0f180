"""Functions of redshift for the line-of-sight integrals: n(z), distance and growth."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from .._kernels import simd
from .._kernels.quadrature import compute_gauss_legendre
from .._typing import Floats
from .._utils.validation import as_finite_array, validate_increasing

HUBBLE_DISTANCE = 2997.92458  # c / H0 in Mpc/h

_KNOT_COUNT = 128
_MAX_REDSHIFT = 1e4
_MAX_NEGATIVE_FRACTION = 0.05
_SUPPORT_THRESHOLD = 1e-11
_RESOLUTION_TOLERANCE = 3e-3
_INITIAL_SAMPLE_COUNT, _MAX_BISECTIONS, _LINEARITY_TOLERANCE = 1024, 16, 1e-4


class SquaredDistribution:
    """(dN/dz / N)^2, as a polynomial between each two `knots`, and 0 outside them.

    Samples that do not resolve n(z) are interpolated in their squares. A single tabulated bin
    then has the weight of a top hat of its width; interpolating n itself would lose a third.
    """

    def __init__(self, z: ArrayLike, nz: ArrayLike | Callable[[Floats], ArrayLike]) -> None:
        if np.size(z) == 1:
            raise ValueError("a single bin has no width; give its two edges as z.")
        knots = validate_increasing(z, "z")
        if knots[-1] > _MAX_REDSHIFT:
            raise ValueError(f"z reaches {knots[-1]:g}; check that z and nz are not swapped.")
        if callable(nz):
            knots, nz = _tabulate_function(nz, knots)
        counts = as_finite_array(nz, "nz")
        if counts.shape not in (knots.shape, (len(knots) - 1,)):
            raise ValueError(
                f"nz has shape {counts.shape}, and z has {len(knots)} values. Give one redshift "
                "bin: dN/dz at each z, or between each two."
            )
        if (
            not counts.max() > 0
            or counts.clip(None, 0).sum() < -_MAX_NEGATIVE_FRACTION * counts.sum()
        ):
            raise ValueError(
                f"nz runs from {counts.min():g} to {counts.max():g}; it must be positive, apart "
                "from small fluctuations. Check the column."
            )
        counts, steps = counts / counts.max(), knots[1:] - knots[:-1]
        self._exponent, self._samples = 1, (knots, counts)
        if len(counts) == len(steps):
            total = (counts * steps).sum()
            coefficients = np.outer(counts**2, [1.0, 1, 0, 0])
        else:
            slopes = _estimate_slopes(counts, steps)
            unsquared = _make_hermite_coefficients(counts, slopes, steps)
            coefficients = _make_hermite_coefficients(counts**2, 2 * counts * slopes, steps)
            total = (steps * (unsquared @ [1 / 2, 1 / 2, 1 / 12, -1 / 12])).sum()
            midpoints = [
                pieces @ [1 / 2, 1 / 2, 1 / 8, -1 / 8] for pieces in (unsquared, coefficients)
            ]
            if np.abs(midpoints[0] ** 2 - midpoints[1]).max() < _RESOLUTION_TOLERANCE:
                coefficients, self._exponent = unsquared, 2
        support = np.flatnonzero(
            np.abs(coefficients[:, :2]).sum(axis=1) ** self._exponent > _SUPPORT_THRESHOLD
        )
        self.knots = knots[support[0] : support[-1] + 2]
        self._coefficients = np.ascontiguousarray(coefficients[support[0] : support[-1] + 1])
        self._coefficients /= total ** (2 / self._exponent)

    def __call__(self, z: Floats) -> Floats:
        """Evaluate at increasing redshifts within the knots."""
        return simd.projection.evaluate_hermite(self.knots, self._coefficients, z) ** self._exponent

    def evaluate_root(self, z: Floats) -> Floats:
        """Return dN/dz / N at increasing redshifts; 0 outside the knots."""
        clipped_z = z.clip(self.knots[0], self.knots[-1])
        values: Floats = simd.projection.evaluate_hermite(
            self.knots, self._coefficients, clipped_z
        ) * (clipped_z == z)
        if self._exponent == 2:
            return values
        knots, counts = self._samples
        if len(counts) == len(knots):
            signs = np.interp(clipped_z, knots, counts)
        else:
            signs = counts[np.searchsorted(knots[1:-1], clipped_z)]
        roots: Floats = np.copysign(np.sqrt(np.abs(values)), signs)
        return roots


class MeanSquare:
    """The mean of several squared distributions, on the union of their knots."""

    def __init__(self, samples: list[SquaredDistribution]) -> None:
        self._samples = samples
        self.knots = np.unique(np.concatenate([sample.knots for sample in samples]))

    def __call__(self, z: Floats) -> Floats:
        mean: Floats = np.mean([sample.evaluate_root(z) ** 2 for sample in self._samples], axis=0)
        return mean


def _tabulate_function(function: Callable[[Floats], ArrayLike], z: Floats) -> tuple[Floats, Floats]:
    """Tabulate `function` over the range of `z`, bisecting where it is not locally linear."""

    def evaluate_function(points: Floats) -> Floats:
        values = as_finite_array(function(points), "the result of nz")
        if values.shape not in (points.shape, ()):
            raise ValueError(f"nz returned shape {values.shape} for {len(points)} redshifts.")
        return values * np.ones(len(points))

    subdivision_count = -(-_INITIAL_SAMPLE_COUNT // (len(z) - 1))
    z = np.interp(
        np.arange((len(z) - 1) * subdivision_count + 1) / subdivision_count, np.arange(len(z)), z
    )
    values = evaluate_function(z)
    for _ in range(_MAX_BISECTIONS):
        midpoints = (z[1:] + z[:-1]) / 2
        midpoint_values = evaluate_function(midpoints)
        scale = max(np.abs(values).max(), np.abs(midpoint_values).max())
        unresolved = np.flatnonzero(
            np.abs(midpoint_values - (values[1:] + values[:-1]) / 2) > _LINEARITY_TOLERANCE * scale
        )
        if not unresolved.size or len(z) > 200 * _INITIAL_SAMPLE_COUNT:
            break
        z = np.insert(z, unresolved + 1, midpoints[unresolved])
        values = np.insert(values, unresolved + 1, midpoint_values[unresolved])
    return z, values


def _estimate_slopes(values: Floats, steps: Floats) -> Floats:
    """Return the slope of the parabola through each value and its neighbours."""
    secants = (values[1:] - values[:-1]) / steps
    inner = (secants[:-1] * steps[1:] + secants[1:] * steps[:-1]) / (steps[1:] + steps[:-1])
    if not len(inner):
        return np.repeat(secants, 2)
    return np.concatenate([2 * secants[:1] - inner[:1], inner, 2 * secants[-1:] - inner[-1:]])


def _make_hermite_coefficients(values: Floats, slopes: Floats, steps: Floats) -> Floats:
    """Return (y0, y1, h y0', h y1') per interval, with slopes limited to prevent overshoot."""
    secants = np.abs(values[1:] - values[:-1]) / steps
    zero_crossing_slopes = np.abs(values[1:-1]) / np.where(slopes[1:-1] > 0, steps[:-1], steps[1:])
    inner = np.minimum(np.minimum(secants[:-1], secants[1:]), zero_crossing_slopes)
    limit = 3 * np.concatenate([secants[:1], inner, secants[-1:]])
    slopes = np.minimum(np.maximum(slopes, -limit), limit)
    return np.array([values[:-1], values[1:], slopes[:-1] * steps, slopes[1:] * steps]).T


class Distances:
    """The comoving angular diameter distance r, in Mpc/h, for redshifts up to `z_max`."""

    def __init__(self, omega_m: float, omega_lambda: float, z_max: float) -> None:
        self.omega_m, self.omega_lambda = omega_m, omega_lambda
        self.omega_k = 1 - omega_m - omega_lambda
        self.knots = z = np.expm1(np.arange(_KNOT_COUNT + 1) * (math.log1p(z_max) / _KNOT_COUNT))
        steps = z[1:] - z[:-1]
        with np.errstate(invalid="ignore", divide="ignore"):
            slopes = 1 / self.compute_inverse_hubble_length(z)
            midpoints = 1 / self.compute_inverse_hubble_length(z[:-1] + steps / 2)
        radial = np.append(0, np.cumsum(steps * (slopes[:-1] + 4 * midpoints + slopes[1:]) / 6))
        curvature = math.sqrt(abs(self.omega_k)) / HUBBLE_DISTANCE
        name = f"omega_m = {omega_m:g} and omega_lambda = {omega_lambda:g}"
        if not math.isfinite(radial[-1]):
            raise ValueError(f"a universe with {name} does not reach z = {z_max:g}. Check both.")
        if self.omega_k < 0 and curvature * radial[-1] >= math.pi / 2:
            raise ValueError(
                f"with {name}, z = {z_max:g} lies beyond the equator of a closed universe, where "
                "distances decrease. Check both, or truncate n(z)."
            )
        self._r = radial
        if abs(self.omega_k) > 1e-12:
            self._r = (np.sinh if self.omega_k > 0 else np.sin)(curvature * radial) / curvature
        slopes *= self.compute_volume_factor(self._r)
        self._coefficients = np.column_stack(
            [self._r[:-1], self._r[1:], steps * slopes[:-1], steps * slopes[1:]]
        )

    def compute_inverse_hubble_length(self, z: Floats) -> Floats:
        """Return H(z) / c in h/Mpc, the derivative of z by radial comoving distance."""
        a = 1 + z
        squared = (self.omega_m * a + self.omega_k) * (a * a) + self.omega_lambda
        return np.sqrt(squared) / HUBBLE_DISTANCE

    def compute_volume_factor(self, r: Floats) -> Floats:
        """Return F of eq. 7."""
        return np.sqrt(1 + self.omega_k * (r / HUBBLE_DISTANCE) ** 2)

    def compute_distance(self, z: Floats) -> Floats:
        """Return r at increasing redshifts."""
        return simd.projection.evaluate_hermite(self.knots, self._coefficients, z)

    def compute_redshift(self, r: Floats) -> Floats:
        """Return z at increasing distances, clamped to `z_max`."""
        r = np.minimum(r, self._r[-1])
        z: Floats = np.interp(r, self._r, self.knots)
        for _ in range(3):
            z += (
                (r - self.compute_distance(z))
                * self.compute_inverse_hubble_length(z)
                / self.compute_volume_factor(r)
            )
        return z


class GrowthHistory:
    """The linear growth of matter perturbations, over the redshifts of `distances`."""

    def __init__(self, distances: Distances) -> None:
        omega_m, omega_k, z = distances.omega_m, distances.omega_k, distances.knots
        # D is proportional to E I, with I the integral of da / (a E)^3 from 0 (Heath 1977).
        t, weights = compute_gauss_legendre(32)
        a = 1 / (1 + z)
        earlier = a[:, None] * t**2
        squared_rates = omega_m / earlier + omega_k + distances.omega_lambda * earlier**2
        if not omega_m > 0 or not squared_rates.min() > 0:
            raise ValueError(
                f"linear growth is not defined for omega_m = {omega_m:g} and omega_lambda = "
                f"{distances.omega_lambda:g}. Check both."
            )
        integrals = a * (squared_rates**-1.5 * (2 * t * weights)).sum(axis=1)
        E = HUBBLE_DISTANCE * distances.compute_inverse_hubble_length(z)
        self._z, factors = z, E * integrals / integrals[0]
        self._rates = (1 / (E * integrals) - 1.5 * omega_m / a - omega_k) / (a * E) ** 2
        slopes, steps = -self._rates * factors * a, np.diff(z)
        self._coefficients = np.column_stack(
            [factors[:-1], factors[1:], steps * slopes[:-1], steps * slopes[1:]]
        )

    def compute_factor(self, z: Floats) -> Floats:
        """Return D, which is 1 at z = 0, at increasing redshifts."""
        return simd.projection.evaluate_hermite(self._z, self._coefficients, z)

    def compute_rate(self, z: Floats) -> Floats:
        """Return f = d ln D / d ln a."""
        rates: Floats = np.interp(z, self._z, self._rates)
        return rates
