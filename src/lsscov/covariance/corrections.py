"""The factors that correct for the noise in a covariance from mocks, and planning with them."""

import bisect
import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from .._typing import AnyArray, Floats
from .._utils.notebook import format_html
from .._utils.validation import as_finite_array, validate_float, validate_integer
from ..exceptions import TooFewBinsError, TooFewMocksError

type Case = Literal["independent", "likelihood", "same_mocks"]


@dataclass(frozen=True)
class Corrections:
    """The factors for n_s mocks, n_b bins and n_p parameters; see `corrections`.

    Equation numbers are those of Percival et al. (2014). `A`, `B`, `D`, `m1` and `m2` are the
    paper's expansions; all but `D` need n_s > n_b + 4. The other factors are exact for Gaussian
    mocks and a linear model (to about 1% for two overlapping sets), and need n_s > n_b + 2. All
    but `hartlap` and `D` scale the variance of a fit that was made with Hartlap's factor.

    Parameters
    ----------
    n_mocks : int or inf
        n_s; the size of one set, if two overlap. With inf, the covariance is exact.
    n_bins : int
        n_b, after every cut.
    n_params : int
        n_p, including nuisance parameters.
    overlap : float, optional
        The correlation r of two overlapping sets (eq. 23).
    """

    n_mocks: int | float
    n_bins: int
    n_params: int
    overlap: float | None = None

    @property
    def n_effective(self) -> float:
        """The number of independent mocks that give the same noise in each matrix element."""
        return compute_effective_count(self.n_mocks, self.overlap)

    @property
    def D(self) -> float:
        """Eq. 6: (n_b + 1) / (n_s - 1), with `n_effective` for n_s."""
        return (self.n_bins + 1) / (self.n_effective - 1)

    @property
    def hartlap(self) -> float:
        """The factor that makes the inverse sample covariance unbiased; 1 - D for one set."""
        return self._compute_schur_factor(self.n_bins + 1)

    @property
    def A(self) -> float:
        """Eq. 8."""
        check_mock_count(self.n_mocks, self.n_bins, 4, "A, B, m1 and m2 (not the exact factors)")
        excess = self.n_mocks - self.n_bins
        return 2 / ((excess - 1) * (excess - 4)) * _compute_noise_ratio(self.overlap)

    @property
    def B(self) -> float:
        """Eq. 8."""
        return self.A and self.A * (self.n_mocks - self.n_bins - 2) / 2

    @property
    def m1(self) -> float:
        """Eq. 18: the factor on a variance that was taken from the likelihood."""
        best_fit = 1 + self.B * (self.n_bins - self.n_params)
        return best_fit / (1 + self.A + self.B * (self.n_params + 1))

    @property
    def m2(self) -> float:
        """Eq. 22: the factor on the variance of fits to the mocks that gave the covariance."""
        return self.m1 / (1 - self.D)

    @property
    def V(self) -> float:
        """The variance of the best fit, over that with the true covariance."""
        return 1 / (1 - (self.n_bins - self.n_params) / (self._compute_wishart_dof() - 1))

    @property
    def L(self) -> float:
        """The mean variance from the likelihood, over that with the true covariance."""
        return self._compute_schur_factor(self.n_bins - self.n_params) / self.hartlap

    @property
    def m1_exact(self) -> float:
        """V / L, which `m1` approximates."""
        return self.V / self.L

    @property
    def m2_exact(self) -> float:
        """V / (L hartlap), which `m2` approximates."""
        return self.m1_exact / self.hartlap

    def _compute_schur_factor(self, count: int) -> float:
        """Return the mean fraction of a sample variance that regression on `count` bins leaves."""
        if self.n_mocks == math.inf:
            return 1.0
        remainder = (self.n_mocks - 1 - count) / (self.n_mocks - 1)
        if self.overlap is None:
            return remainder
        return (remainder + math.sqrt(1 - self.overlap**2 * (1 - remainder**2))) / 2

    def _compute_wishart_dof(self) -> float:
        """Return the degrees of freedom of the Wishart matrix that scatters a fit equally."""
        if self.overlap is None:
            return self.n_mocks - 1
        count = self.n_bins - self.n_params + 1
        scale = count / (self.n_mocks - 1) / self._compute_schur_factor(count) / 2
        u = [w / (1 + w) for w in (scale * (1 + self.overlap), scale * (1 - self.overlap))]
        return (self.n_mocks - 1) * (u[0] + u[1]) ** 2 / (u[0] ** 2 + u[1] ** 2)

    def compute_t_parameters(self) -> tuple[float, float]:
        """Return m and s of the likelihood -(m / 2) ln(1 + chi2 / s) whose intervals cover.

        Returns
        -------
        m, s : float
            For one set, n_s - n_b + 2 n_p - 1 and n_s - 1.
        """
        count, dof = self.n_bins - self.n_params, self._compute_wishart_dof()
        if self.overlap is None:
            return dof - count + self.n_params, dof
        mean_minimum_chi2 = count / self._compute_schur_factor(count + 1)
        scale = self.V * (dof - count) / self._compute_schur_factor(count) - mean_minimum_chi2
        return dof - count + self.n_params, scale

    def variance_factor(self, case: Case, *, hartlap_applied: bool) -> float:
        """Return the exact factor on a variance, in each of the three cases of section 7.

        Errors from lsscov's t likelihoods, or from an effective covariance, need no factor.

        Parameters
        ----------
        case : {"independent", "likelihood", "same_mocks"}
            The origin of the variance: the scatter of fits to mocks that did not enter the
            covariance; a Gaussian likelihood or its Fisher matrix; or the scatter of fits to the
            mocks that gave the covariance.
        hartlap_applied : bool
            Whether the fits used Hartlap's factor. It matters only for "likelihood".

        Returns
        -------
        float
        """
        if not isinstance(hartlap_applied, bool | np.bool_):
            raise ValueError(f"hartlap_applied must be True or False, not {hartlap_applied!r}.")
        factors = {
            "independent": 1.0,
            "likelihood": self.m1_exact if hartlap_applied else self.m1_exact / self.hartlap,
            "same_mocks": self.m2_exact,
        }
        if case not in factors:
            raise ValueError(f"case is {case!r}; use one of {list(factors)}.")
        return factors[case]

    def correct_errors(self, errors: ArrayLike, case: Case, *, hartlap_applied: bool) -> Floats:
        """Multiply standard deviations by the square root of `variance_factor`.

        Parameters
        ----------
        errors : array_like
            Uncorrected standard deviations, in any unit.
        case, hartlap_applied
            As for `variance_factor`.

        Returns
        -------
        ndarray
            With the shape of `errors`.
        """
        factor = self.variance_factor(case, hartlap_applied=hartlap_applied)
        check_uncorrected(errors, "errors")
        sigma = as_finite_array(errors, "errors")
        if sigma.ndim < 2 and (sigma < 0).any():
            raise ValueError(f"errors holds {sigma.min():g}; give magnitudes, without a sign.")
        if sigma.ndim > 1 and sigma.shape == (self.n_params, self.n_params):
            raise ValueError("errors is a square matrix; for a covariance, use correct_covariance.")
        return sigma * math.sqrt(factor)

    def correct_covariance(
        self, covariance: ArrayLike, case: Case, *, hartlap_applied: bool
    ) -> Floats:
        """Multiply a parameter covariance, or variances, by `variance_factor`.

        Parameters
        ----------
        covariance : array_like
            An uncorrected matrix of shape (n_params, n_params), or variances.
        case, hartlap_applied
            As for `variance_factor`.

        Returns
        -------
        ndarray
            With the shape of `covariance`.
        """
        factor = self.variance_factor(case, hartlap_applied=hartlap_applied)
        check_uncorrected(covariance, "covariance")
        return as_finite_array(covariance, "covariance") * factor

    def _repr_html_(self) -> str:
        names = ["n_mocks", "n_bins", "n_params", "overlap", "hartlap", "m1_exact", "m2_exact"]
        return format_html("Corrections", {name: getattr(self, name) for name in names})


@dataclass(frozen=True, eq=False)
class EffectiveCovariance:
    """S m1_exact / hartlap, for a code that accepts only a Gaussian likelihood.

    Invert it as it is, and apply no further factor to the errors. NumPy converts it to `matrix`.
    `Covariance` and `Estimate` reject it, so that it cannot be corrected twice.

    Parameters
    ----------
    matrix : ndarray, shape (n_bins, n_bins)
        The corrected covariance.
    corrections : Corrections or None
        The factors for the fit that it is valid for; None if the matrix was instead calibrated
        for the derivatives of one model.
    """

    matrix: Floats
    corrections: Corrections | None

    @property
    def factors(self) -> dict[str, float]:
        """The factors that the matrix includes, by name; a calibration is not one number."""
        if self.corrections is None:
            return {"calibration": math.nan}
        return {"hartlap": self.corrections.hartlap, "m1_exact": self.corrections.m1_exact}

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> AnyArray:
        return np.array(self.matrix, dtype=dtype, copy=copy)


def corrections(
    n_mocks: int | float, n_bins: int, n_params: int, *, overlap: float | None = None
) -> Corrections:
    """Return the factors that correct a fit for the noise in a sample covariance.

    Parameters
    ----------
    n_mocks : int or inf
        The number of mocks; of one set, if two overlap.
    n_bins : int
        The length of the data vector, after every cut.
    n_params : int
        The number of parameters, including nuisance parameters.
    overlap : float, optional
        The correlation r of two overlapping sets (eq. 23 of Percival et al. 2014).

    Returns
    -------
    Corrections
    """
    if n_mocks != math.inf:
        n_mocks = validate_integer(n_mocks, "n_mocks")
    n_bins, n_params = validate_integer(n_bins, "n_bins"), validate_integer(n_params, "n_params")
    if n_params > n_bins:
        raise TooFewBinsError(
            f"{n_params} parameters cannot be fitted to {n_bins} bins. Fit fewer, or use more bins."
        )
    check_mock_count(n_mocks, n_bins, 2, "a precision matrix or a correction")
    return Corrections(n_mocks, n_bins, n_params, validate_overlap(overlap))


def mocks_needed(
    n_bins: int, n_params: int, percent: float, *, overlap: float | None = None
) -> int:
    """Return the fewest mocks for which sqrt(V) <= 1 + percent / 100.

    Parameters
    ----------
    n_bins, n_params, overlap
        As for `corrections`.
    percent : float
        The largest acceptable growth of the parameter errors, in per cent.

    Returns
    -------
    int
        The number of mocks; of each set, if two overlap.
    """
    fewest = corrections(validate_integer(n_bins, "n_bins") + 3, n_bins, n_params, overlap=overlap)
    counts, limit = range(int(fewest.n_mocks), 2**62), _compute_variance_limit(percent)

    def is_sufficient(n_mocks: int) -> bool:
        return limit >= Corrections(n_mocks, fewest.n_bins, fewest.n_params, fewest.overlap).V

    return counts[bisect.bisect_left(counts, True, key=is_sufficient)]


def bins_allowed(
    n_mocks: int, n_params: int, percent: float, *, overlap: float | None = None
) -> int:
    """Return the most bins for which sqrt(V) <= 1 + percent / 100.

    Parameters
    ----------
    n_mocks, n_params, overlap
        As for `corrections`.
    percent : float
        The largest acceptable growth of the parameter errors, in per cent.

    Returns
    -------
    int
    """
    n_mocks, n_params = validate_integer(n_mocks, "n_mocks"), validate_integer(n_params, "n_params")
    overlap = corrections(n_mocks, n_params, n_params, overlap=overlap).overlap
    counts = range(n_params, n_mocks - 2)
    limit = _compute_variance_limit(percent)
    index = bisect.bisect(counts, limit, key=lambda n: Corrections(n_mocks, n, n_params, overlap).V)
    return counts[index - 1]


def check_uncorrected(value: object, name: str) -> None:
    """Raise if `value` is marked as including correction factors."""
    if hasattr(value, "factors"):
        raise ValueError(
            f"{name} already includes the factors {value.factors}, which would be applied again. "
            "Pass the uncorrected one."
        )


def check_mock_count(n_mocks: float, n_bins: int, margin: int, purpose: str) -> None:
    """Raise unless n_mocks > n_bins + margin."""
    if n_mocks <= n_bins + margin:
        max_bins = n_mocks - margin - 1
        alternative = f", or cut or rebin to at most {max_bins} bins" if max_bins > 0 else ""
        raise TooFewMocksError(
            f"{n_mocks} mocks are too few for {n_bins} bins: for {purpose}, use at least "
            f"{n_bins + margin + 1} mocks{alternative}. For fits, regularize_covariance works "
            "with fewer mocks than bins."
        )


def validate_overlap(overlap: float | None) -> float | None:
    """Return the correlation r of two sets, as a float in [0, 1]."""
    if overlap is None:
        return None
    if not (math.isfinite(overlap) and 0 <= overlap <= 1):
        raise ValueError(f"overlap is a correlation between 0 and 1, not {overlap!r}.")
    return float(overlap)


def compute_effective_count(n_mocks: float, overlap: float | None) -> float:
    """Return n_s, where two overlapping sets have n_s - 1 = 2 (n_mocks - 1) / (1 + r^2)."""
    return 1 + (n_mocks - 1) / _compute_noise_ratio(overlap)


def _compute_noise_ratio(overlap: float | None) -> float:
    return 1.0 if overlap is None else (1 + overlap**2) / 2


def _compute_variance_limit(percent: float) -> float:
    """Return the largest acceptable V, allowing for rounding."""
    return (1 + validate_float(percent, "percent", 1e-9) / 100) ** 2 * (1 + 1e-15)
