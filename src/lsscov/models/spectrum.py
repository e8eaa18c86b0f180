"""Validation and interpolation of power spectra given as functions or tables.

`Spectrum` wraps one spectrum, and `CrossSpectra` the auto and cross spectra of several redshift
bins. Both record the range of their table, so that an integral can check its extrapolation error.
"""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._kernels import simd
from .._kernels.spline import Spline
from .._typing import Floats
from .._utils.validation import as_finite_array, as_real_array, find_first_true, validate_increasing

type SpectrumLike = Callable[[Floats], ArrayLike] | tuple[ArrayLike, ArrayLike] | Floats

# Fractions of a result from outside a table above which to warn, and to raise.
WARNING_FRACTION = 3e-5
ERROR_FRACTION = 1e-3
# A spline interval that deviates this much from the log-log chord is kept only if Akima
# interpolation agrees; otherwise the deviation is ringing from a discontinuity.
_MAX_MIDPOINT_DEVIATION = 0.02
_MIN_AKIMA_POINTS = 8
# Codes that compute each cross spectrum separately can slightly exceed a correlation of 1.
_MAX_CORRELATION = 1.01
_MULTIPLE_BINS_HINT = " Only w_covariance takes several redshift bins, with a density for each."


@dataclass(frozen=True)
class Spectrum:
    """A spectrum whose values are validated; `function` extrapolates outside `table_range`."""

    function: Callable[[Floats], ArrayLike]
    name: str
    variable: str
    table_range: tuple[float, float] = (0.0, math.inf)
    multipoles: bool = False

    def __call__(self, x: Floats) -> Floats:
        flat = x.ravel()
        with np.errstate(all="ignore"):  # numpy.where evaluates the branch that it discards
            values = as_real_array(self.function(flat), f"the result of {self.name}")
        if values.shape != flat.shape:
            if values.ndim:
                raise ValueError(
                    f"{self.name} returned shape {values.shape} for {flat.size} wavenumbers; it "
                    "must return one value for each."
                    f"{_MULTIPLE_BINS_HINT if values.ndim == 3 else ''}"
                )
            values = np.full(flat.shape, values)
        _check_power_values(flat, values, self.name, self.variable)
        return values.astype(np.float64, copy=False).reshape(x.shape)

    def check_range(self, fraction: float, required_range: tuple[float, float]) -> None:
        """Warn or raise if extrapolation contributes `fraction` of a result."""
        check_table_range(self.name, self.variable, self.table_range, fraction, required_range)

    def require_range(self, x_min: float, x_max: float) -> None:
        """Raise ValueError unless the table covers `x_min` to `x_max`."""
        is_covered = self.table_range[0] <= x_min and x_max <= self.table_range[1]
        self.check_range(0.0 if is_covered else math.inf, (x_min, x_max))

    def warn_of_low_multipoles(self, fraction: float) -> None:
        """Warn if a large `fraction` comes from below a table that starts at l <= 2."""
        if fraction > ERROR_FRACTION:
            warnings.warn(
                f"about {min(fraction, 1):.1g} of the result comes from K below "
                f"{self.table_range[0]:g}, where {self.name} was extrapolated as a power law. "
                "Add a row for K = 0 to set it.",
                stacklevel=2,
            )


def check_table_range(
    name: str,
    variable: str,
    table_range: tuple[float, float],
    fraction: float,
    required_range: tuple[float, float],
) -> None:
    """Warn or raise if `fraction` of a result depends on values outside `table_range`."""
    if fraction <= WARNING_FRACTION:
        return
    amount = f"about {fraction:.1g}" if fraction < 0.5 else "part"
    message = (
        f"{name} is tabulated for {variable} from {table_range[0]:.3g} to {table_range[1]:.3g}, "
        f"and {amount} of the result depends on what lies outside. Extend the table to cover "
        f"{min(required_range[0], table_range[0]):.2g} to "
        f"{max(required_range[1], table_range[1]):.2g}."
    )
    if fraction > ERROR_FRACTION:
        raise ValueError(message)
    warnings.warn(message, stacklevel=2)


def as_spectrum(value: Any, name: str, variable: str) -> Spectrum:
    """Convert a vectorised callable, a pair (x, y), or a two-column array to a Spectrum."""
    if isinstance(value, Spectrum):
        return value
    if callable(value):
        return Spectrum(value, name, variable)
    if isinstance(value, np.ndarray) and value.ndim == 2 and len(value) != 2:
        value = value.T
    if not isinstance(value, tuple | list | np.ndarray) or len(value) != 2:
        raise ValueError(f"{name} must be a vectorised function or a table ({variable}, power).")
    x = validate_increasing(value[0], f"{name}'s {variable}")
    y = as_finite_array(value[1], name)
    if y.shape != x.shape:
        raise ValueError(
            f"{name} has {len(x)} wavenumbers but power of shape {y.shape}."
            f"{_MULTIPLE_BINS_HINT if y.ndim == 3 else ''}"
        )
    _check_power_values(x, y, name, variable)
    end = get_unpadded_length(y)
    table = TabulatedPower(x[:end], y[None, :end])
    return Spectrum(table.evaluate_first_row, name, variable, (x[0], x[end - 1]), variable == "K")


def get_unpadded_length(y: Floats) -> int:
    """Return the length of `y` without trailing zeros that follow a discontinuous drop."""
    end = len(y) if y[-1] else len(np.trim_zeros(y, "b"))
    return end if end > 1 and y[end - 1] > 1e-12 * y.max() else len(y)


class TabulatedPower:
    """A log-log cubic spline of each row of y, extrapolated as a power law.

    Intervals adjacent to a zero are interpolated linearly.
    """

    def __init__(self, x: Floats, y: Floats) -> None:
        self.x, self.y = x, y
        positive = (x > 0) & (y > 0).all(axis=0)
        # One entry for each interval, and one for either side of the table.
        self.logarithmic = np.concatenate([[False], positive[1:] & positive[:-1], [False]])
        self.logarithmic[[0, -1]] = self.logarithmic[[1, -2]]
        if not self.logarithmic.any():
            return
        u, v = np.log(x[positive]), np.log(y[:, positive].T)
        self.spline, steps = Spline(u, v), (u[1:] - u[:-1])[:, None]
        slopes, coefficients = (v[1:] - v[:-1]) / steps, self.spline.coefficients
        deviation = -(coefficients[:, 2] + 1.5 * coefficients[:, 3] * steps) * steps**2 / 4
        is_coarse = np.abs(deviation) > _MAX_MIDPOINT_DEVIATION
        if is_coarse.any():
            if len(u) >= _MIN_AKIMA_POINTS:
                from scipy.interpolate import Akima1DInterpolator

                akima_deviation = (
                    Akima1DInterpolator(u, v)((u[1:] + u[:-1]) / 2) - (v[1:] + v[:-1]) / 2
                )
                is_coarse &= np.abs(akima_deviation - deviation) > np.abs(deviation) / 2
            coefficients[:, 1][is_coarse] = slopes[is_coarse]
            coefficients[:, 2][is_coarse] = coefficients[:, 3][is_coarse] = 0
        self.log_limits, self.end_slopes = (u[0], u[-1]), slopes[[0, -1]]

    def evaluate_first_row(self, x: Floats) -> Floats:
        """Evaluate a table that has one spectrum."""
        return self(x)[:, 0]

    def __call__(self, x: Floats) -> Floats:
        """Return the values, shaped (len(x), rows of y)."""
        if not self.logarithmic.any():
            return np.column_stack([np.interp(x, self.x, row) for row in self.y])
        u = np.log(np.maximum(x, 1e-300))
        clipped = u.clip(*self.log_limits)
        logs, extrapolated = self.spline(clipped), np.flatnonzero(u != clipped)
        if extrapolated.size:
            excess = (u - clipped)[extrapolated]
            log_increments = excess[:, None] * self.end_slopes[(excess > 0).astype(np.intp)]
            logs[extrapolated] = np.minimum(logs[extrapolated] + log_increments, 700)
        values = np.exp(logs, out=logs)
        if not self.logarithmic.all():
            linear_indices = np.flatnonzero(~self.logarithmic[np.searchsorted(self.x, x)])
            for column, row in enumerate(self.y if linear_indices.size else ()):
                values[linear_indices, column] = np.interp(x[linear_indices], self.x, row)
        return values


def _check_power_values(x: Floats, values: Floats, name: str, variable: str) -> None:
    if values.size and not (values.min() >= 0 and values.max() < math.inf):
        (i,) = find_first_true(~(np.isfinite(values) & (values >= 0)))
        raise ValueError(
            f"{name} is {values[i]:g} at {variable} = {x[i]:.6g}, but a spectrum must be finite "
            "and not negative. If it is defined only over a range, pass it as a table."
        )


@dataclass(frozen=True)
class CrossSpectra:
    """Spectra shaped (n, n, len(K)); `function` extrapolates outside `table_range`."""

    function: Callable[[Floats], ArrayLike]
    n: int
    name: str = "p2"
    table_range: tuple[float, float] = (0.0, math.inf)
    tabulated: bool = False

    def __call__(self, K: Floats) -> Floats:
        if self.tabulated:
            return np.asarray(self.function(K))
        with np.errstate(all="ignore"):
            return _validate_cross_spectra(
                self.function(K), K, self.n, f"the result of {self.name}"
            )

    def combine_spectra(self, weights: Floats) -> Spectrum:
        """Return the sum of weights[a, b] C_ab, for positive definite `weights`."""

        def compute_weighted_sum(K: Floats) -> Floats:
            sums: Floats = np.einsum("ab,abk->k", weights, self(K))
            return np.maximum(sums, 0)

        return Spectrum(compute_weighted_sum, self.name, "K", self.table_range, self.tabulated)


def as_cross_spectra(value: Any, n: int) -> CrossSpectra:
    """Convert a function of K, or a pair (K, C), with C shaped (n, n, len(K))."""
    if isinstance(value, CrossSpectra) and value.n == n:
        return value
    if callable(value):
        return CrossSpectra(value, n)
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise ValueError(f"p2 must be a function, or (K, C), with C shaped ({n}, {n}, len(K)).")
    K = validate_increasing(value[0], "p2's K")
    C = _validate_cross_spectra(value[1], K, n, "p2")
    end = min(map(get_unpadded_length, np.einsum("aak->ak", C)))
    return CrossSpectra(
        _TabulatedCrossSpectra(K[:end], C[..., :end]), n, "p2", (K[0], K[end - 1]), True
    )


def is_cross_spectra(value: Any, K: float) -> bool:
    """Return whether `value` gives spectra with three dimensions, such as (1, 1, len(K))."""
    if isinstance(value, CrossSpectra | Spectrum):
        return isinstance(value, CrossSpectra)
    if callable(value):
        with np.errstate(all="ignore"):
            return np.ndim(value(np.array([K, 2 * K]))) == 3
    return isinstance(value, tuple | list) and len(value) == 2 and np.ndim(value[1]) == 3


class _TabulatedCrossSpectra:
    """Interpolates the auto spectra and the correlation coefficients, since C_ab changes sign."""

    def __init__(self, K: Floats, C: Floats) -> None:
        a, b = np.triu_indices(len(C))
        autos = np.einsum("aak->ak", C)
        # Zeros in one spectrum must not force linear interpolation of the others.
        same_support = ((autos > 0) == (autos[0] > 0)).all()
        self._autos = [
            TabulatedPower(K, rows) for rows in ([autos] if same_support else autos[:, None])
        ]
        self._span = (K[0], K[-1])
        self._offset = 0.0 if K[0] else K[1]
        scales = np.sqrt(autos[a] * autos[b])
        ratios = np.where(scales > 0, C[a, b] / np.maximum(scales, 1e-300), (a == b)[:, None])
        self._ratios = Spline(np.log(K + self._offset), ratios.T)

    def __call__(self, K: Floats) -> Floats:
        ratios = self._ratios(np.log(K.clip(*self._span) + self._offset))
        autos = np.hstack([table(K) for table in self._autos])
        return simd.annuli.assemble_cross_spectra(np.sqrt(autos, out=autos), ratios)


def _validate_cross_spectra(value: ArrayLike, K: Floats, n: int, name: str) -> Floats:
    C = as_finite_array(value, name)
    if C.shape != (n, n, len(K)):
        raise ValueError(
            f"{name} has shape {C.shape}, but the survey has {n} redshift bins, so for {len(K)} "
            f"wavenumbers it must be {(n, n, len(K))}."
        )
    autos = np.einsum("aak->ak", C)
    roots = np.sqrt(np.abs(autos))
    bound = roots[:, None] * roots
    for violations, requirement in [
        (np.eye(n, dtype=bool)[..., None] & (C < 0), "an auto spectrum must not be negative"),
        (np.abs(C - C.transpose(1, 0, 2)) > 1e-4 * bound, "C_ab must equal C_ba; fill both"),
        (
            np.abs(C) > _MAX_CORRELATION * bound,
            "it must not exceed sqrt(C_aa C_bb); check the order",
        ),
    ]:
        if violations.any():
            a, b, k = find_first_true(violations)
            raise ValueError(
                f"{name}[{a}, {b}] is {C[a, b, k]:g} at K = {K[k]:g}, but {requirement}."
            )
    return C
