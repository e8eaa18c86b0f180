"""A chi2 surface over Gamma and sigma8, with its minimum, profile intervals and contours."""

import math
from typing import NamedTuple

import numpy as np
from scipy.interpolate import RectBivariateSpline
from scipy.optimize import brentq, minimize_scalar
from scipy.special import ndtri

from .._typing import Floats
from .._utils.notebook import format_html
from .._utils.validation import validate_increasing, validate_integer

GAMMA_RANGE = (0.05, 1.5)
SIGMA8_RANGE = (0.2, 3.0)

_REFINEMENT = 8
# With fewer points, spline overshoot can create a spurious minimum.
_MIN_GRID_SIZE = 24


class Interval(NamedTuple):
    """A confidence interval.

    Attributes
    ----------
    low, high : float
        The limits. One that reaches the edge of the grid is open, and is -inf or inf.
    """

    low: float
    high: float

    @property
    def is_open(self) -> bool:
        """Whether either end is open."""
        return not (math.isfinite(self.low) and math.isfinite(self.high))


def make_grid_axis(limits: tuple[float, float], size: int, name: str) -> Floats:
    """Return `size` logarithmically spaced values between `limits`."""
    bounds = validate_increasing(limits, name)
    if len(bounds) != 2 or bounds[0] == 0:
        raise ValueError(f"{name} must be (low, high), both above 0, not {limits!r}.")
    size = validate_integer(size, "grid", _MIN_GRID_SIZE)
    if size > 1000:
        raise ValueError(f"grid is {size}; the limit is 1000, and 100 is sufficient.")
    return np.geomspace(bounds[0], bounds[1], size)


class CDMFit:
    """A chi2 surface over Gamma and sigma8, from `fit_cdm` or `forecast_cdm`.

    Parameters
    ----------
    gammas, sigma8s : ndarray
        The increasing grid axes.
    chi2_grid : ndarray, shape (len(gammas), len(sigma8s))
        chi2 on the grid.
    n_bands : int
        Number of bands fitted.

    Attributes
    ----------
    gamma, sigma8, chi2 : float
        The best fit and its chi2.
    at_edge : bool
        Whether the best fit lies on the edge of the grid, and so is only a limit.
    """

    def __init__(self, gammas: Floats, sigma8s: Floats, chi2_grid: Floats, n_bands: int) -> None:
        self.gammas, self.sigma8s, self.chi2_grid = gammas, sigma8s, chi2_grid
        self.n_bands = n_bands
        self._axes = (np.log(gammas), np.log(sigma8s))
        self._spline = RectBivariateSpline(*self._axes, chi2_grid, kx=5, ky=5)
        axis = self._axes[0]
        nearest = int(self._compute_profile(0, axis)[0].argmin())
        best = minimize_scalar(
            lambda x: self._compute_profile(0, np.array([x]))[0][0],
            bounds=(axis[max(nearest - 1, 0)], axis[min(nearest + 1, len(axis) - 1)]),
            options={"xatol": 1e-5},
        )
        self._best = (float(best.x), float(self._compute_profile(0, np.array([best.x]))[1][0]))
        self._min_chi2 = float(best.fun)
        self.gamma, self.sigma8 = map(math.exp, self._best)
        self.chi2 = max(self._min_chi2, 0.0)
        self.at_edge = self._is_on_edge(0, self._best[0]) or self._is_on_edge(1, self._best[1])

    def gamma_interval(self, level: float = 0.68) -> Interval:
        """Return the profile interval of Gamma: Delta chi2 is 1 at 68.27%, and 3.84 at 95%.

        Parameters
        ----------
        level : float, optional
            Confidence level, between 0 and 1.

        Returns
        -------
        Interval
            (low, high); an open limit is infinite.
        """
        return self._find_interval(0, level)

    def sigma8_interval(self, level: float = 0.68) -> Interval:
        """Return the profile interval of sigma8.

        Parameters
        ----------
        level : float, optional
            Confidence level, between 0 and 1.

        Returns
        -------
        Interval
            (low, high); an open limit is infinite.
        """
        return self._find_interval(1, level)

    def contour_level(self, level: float) -> float:
        """Return the chi2 that bounds the joint confidence region.

        Delta chi2 is 5.99 at 95%, not the paper's 5.41.

        Parameters
        ----------
        level : float
            Confidence level, between 0 and 1.

        Returns
        -------
        float
            The minimum chi2 plus Delta chi2.
        """
        return self._min_chi2 - 2 * math.log1p(-_validate_level(level))

    def chi2_on(self, gammas: Floats, sigma8s: Floats) -> Floats:
        """Interpolate the surface onto another grid.

        Parameters
        ----------
        gammas, sigma8s : ndarray
            Increasing grid axes.

        Returns
        -------
        ndarray, shape (len(gammas), len(sigma8s))
            The interpolated chi2.
        """
        return np.asarray(self._spline(np.log(gammas), np.log(sigma8s)), dtype=np.float64)

    def _compute_profile(self, parameter: int, values: Floats) -> tuple[Floats, Floats]:
        """Return chi2 minimised over the other parameter, and its location; both axes are logs."""
        axis = self._axes[1 - parameter]
        other_values = np.linspace(axis[0], axis[-1], _REFINEMENT * len(axis))
        rows = (
            self._spline(other_values, values).T
            if parameter
            else self._spline(values, other_values)
        )
        middle = rows.argmin(axis=1).clip(1, len(other_values) - 2)
        left, centre, right = (rows[np.arange(len(rows)), middle + i] for i in (-1, 0, 1))
        shift = ((left - right) / 2 / np.maximum(left + right - 2 * centre, 1e-300)).clip(-1, 1)
        location = other_values[middle] + shift * (other_values[1] - other_values[0])
        return self._spline.ev(*((location, values) if parameter else (values, location))), location

    def _is_on_edge(self, parameter: int, value: float) -> bool:
        axis = self._axes[parameter]
        return not axis[0] + 1e-4 < value < axis[-1] - 1e-4

    def _find_interval(self, parameter: int, level: float) -> Interval:
        limit = self._min_chi2 + float(ndtri((1 + _validate_level(level)) / 2)) ** 2
        values = np.union1d(self._axes[parameter], [self._best[parameter]])
        accepted = np.flatnonzero(self._compute_profile(parameter, values)[0] <= limit)

        def find_limit(inner: int, outer: int, open_value: float) -> float:
            if not 0 <= outer < len(values):
                return open_value
            root = brentq(
                lambda x: self._compute_profile(parameter, np.array([x]))[0][0] - limit,
                values[inner], values[outer], xtol=1e-7,
            )  # fmt: skip
            # If the other parameter is at its bound, the profile is overestimated.
            is_constrained = self._is_on_edge(
                1 - parameter, self._compute_profile(parameter, np.array([root]))[1][0]
            )
            return open_value if is_constrained else math.exp(root)

        first, last = int(accepted[0]), int(accepted[-1])
        return Interval(
            find_limit(first, first - 1, -math.inf), find_limit(last, last + 1, math.inf)
        )

    def __repr__(self) -> str:
        edge = ", at the edge of the range" if self.at_edge else ""
        return (
            f"CDMFit(gamma={self.gamma:.4g}, sigma8={self.sigma8:.4g}, chi2={self.chi2:.4g}{edge})"
        )

    def _repr_html_(self) -> str:
        columns = {
            "name": ["gamma", "sigma8"],
            "best fit": [self.gamma, self.sigma8],
            "68% interval": [self.gamma_interval(), self.sigma8_interval()],
        }
        fields = {"chi2": self.chi2, "n_bands": self.n_bands, "at_edge": self.at_edge}
        return format_html("CDMFit", fields, parameters=columns)


def _validate_level(level: float) -> float:
    if not 0 < level < 1:
        raise ValueError(f"level is a probability such as 0.68, not {level!r}.")
    return level
