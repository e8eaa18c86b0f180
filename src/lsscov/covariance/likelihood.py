"""Likelihoods that allow for the noise in a covariance."""

import copy
import math
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike

from .._kernels import simd
from .._typing import AnyArray, Floats
from .._utils.linalg import Whitener, compute_row_chi2
from .._utils.validation import as_finite_array, as_read_only, as_real_array, validate_float
from ..data.alignment import align_bins
from ..data.binned import Measurement
from ..data.bins import Bins
from .calibration import Calibration, LinearFit, compute_chi2_p_value, describe_t_distribution
from .corrections import Corrections

type LikelihoodKind = Literal["exact", "percival2022", "sellentin-heavens", "gaussian"]

# Below this bound on a residual in standard deviations, or on chi2, no square can overflow.
_OVERFLOW_BOUND = 1e100


class Likelihood:
    """ln L = -(m / 2) ln(1 + chi2 / (n_s - 1)), with chi2 = r' S^-1 r and no constant added.

    `Covariance.likelihood` makes it. Call it with one model of shape (n_bins,), or with a stack of
    shape (..., n_bins). A model is in the order of the covariance's bins, as `data` is here. A
    model that is not finite has ln L = -inf. An array of another library that follows the array
    API, such as JAX, is evaluated by that library in float64, so it can be traced and
    differentiated.

    Parameters
    ----------
    data : ndarray, shape (n_bins,)
        The measurement.
    whitener : Whitener
        The factorised covariance S.
    factors : Corrections
        The numbers of mocks, bins and parameters. For an exact covariance, every kind is Gaussian.
    kind : {"exact", "percival2022", "sellentin-heavens", "gaussian"}
        "exact" has m = n_s - n_b + 2 n_p - 1; its flat-prior intervals cover at any number of
        Gaussian mocks, for a locally linear model. "percival2022" has the m that matches the
        variance of eq. 12 of Percival et al. (2014). Neither needs a further factor.
        "sellentin-heavens" has m = n_s; its intervals are too narrow when mocks are few.
        "gaussian" is ln L = -hartlap chi2 / 2; its errors still need m1.
    threads : int, optional
        The number of threads for a stack.
    bins : Bins, optional
        The bins of the covariance.
    has_n_params : bool
        Whether the caller stated the number of parameters in `factors`.
    """

    def __init__(
        self,
        data: Floats,
        whitener: Whitener,
        factors: Corrections,
        kind: LikelihoodKind,
        threads: int | None = None,
        bins: Bins | None = None,
        has_n_params: bool = True,
    ) -> None:
        self.data, self.kind, self.corrections = as_read_only(data.copy()), kind, factors
        self.bins = Bins(n_bins=len(data)) if bins is None else bins
        self.m, self._scale = _choose_parameters(kind, factors)
        self._whitener, self._threads, self._has_n_params = whitener, threads, has_n_params
        self._kernel = simd.chi2.Chi2(whitener.matrix, self.data)

    def __call__(self, model: ArrayLike) -> Any:
        chi2 = self._kernel.compute_one(model)
        if not chi2 < math.inf:  # a stack, another type, or invalid input
            chi2 = self.chi2(model)
        if self.m is None:
            return self._scale * chi2
        # The two can differ in the last bit, so one model uses the same one whatever its type.
        log1p = math.log1p if isinstance(chi2, float) else chi2.__array_namespace__().log1p
        return -0.5 * self.m * log1p(self._scale * chi2)

    def chi2(self, model: ArrayLike) -> Any:
        """Return r' S^-1 r, with no factor applied.

        Parameters
        ----------
        model : array_like, shape (..., n_bins), or Measurement
            Predictions, in the unit of the data.

        Returns
        -------
        float or ndarray, shape (...)
            inf for a model that is not finite.
        """
        if (xp := _find_namespace(model)) is not None:
            residuals, is_finite = self._compute_residuals(model, xp)
            whitened = residuals @ xp.asarray(self._whitener.matrix.T)
            return xp.where(is_finite, xp.sum(whitened**2, axis=-1), math.inf)
        models = self._validate_models(model)
        chi2 = compute_row_chi2(self._kernel, models.reshape(-1, len(self.data)), self._threads)
        np.fmin(chi2, math.inf, out=chi2)  # replaces NaN
        return chi2.reshape(models.shape[:-1])[()]

    def discount_parameters(self, count: float) -> Self:
        """Return the likelihood for a fit in which some parameters are constrained otherwise.

        Tight priors, or other data in a joint fit, leave these data fewer parameters to constrain,
        and so more degrees of freedom that add noise. The exponent m falls by 2 `count`, as it
        would for that many fewer parameters. Only the kind "exact" changes.

        Parameters
        ----------
        count : float
            The number of such parameters, from 0 to n_params. It may be a fraction: a parameter
            that two data sets constrain equally counts 0.5 in each.

        Returns
        -------
        Likelihood
        """
        if validate_float(count, "count", 0) > self.corrections.n_params:
            raise ValueError(f"count is {count}, but n_params is {self.corrections.n_params}.")
        result = copy.copy(self)
        if self.m is not None and self.kind == "exact":
            result.m = self.m - 2 * count
        return result

    def compute_p_value(self, best_fit_model: ArrayLike) -> Any:
        """Return the probability that the true model's best fit is worse than this one.

        It includes the noise of the covariance, whatever the `kind`.

        Parameters
        ----------
        best_fit_model : array_like, shape (..., n_bins), or Measurement
            The prediction at the best fit of all the parameters.

        Returns
        -------
        float or ndarray, shape (...)
        """
        if not self._has_n_params:
            raise ValueError(
                "a p-value depends on the number of parameters; give likelihood n_params."
            )
        dof, scale = describe_t_distribution(self.corrections)
        chi2 = self.chi2(as_finite_array(self._validate_models(best_fit_model), "best_fit_model"))
        return compute_chi2_p_value(self._count_chi2_dof(), scale, dof, chi2)

    def _count_chi2_dof(self) -> int:
        if self.corrections.n_params == len(self.data):
            raise ValueError(
                f"{len(self.data)} parameters fit {len(self.data)} bins exactly, so there is no "
                "p-value. Use more bins."
            )
        return len(self.data) - self.corrections.n_params

    def _validate_models(self, model: ArrayLike) -> AnyArray:
        if isinstance(model, Measurement):
            model = model.values[align_bins(model.bins, self.bins, (model.name, "the covariance"))]
        models = as_real_array(model, "model")
        self._check_shape(models.shape)
        return models

    def _check_shape(self, shape: tuple[int, ...]) -> None:
        if shape[-1:] != self.data.shape:
            raise ValueError(
                f"model has shape {shape}, but the data have {len(self.data)} bins. Give one "
                "model, or a stack with one a row."
            )

    def _compute_residuals(self, model: Any, xp: Any) -> tuple[Any, Any]:
        """Return model - data in the namespace `xp`, and whether each row is finite.

        The other rows are set to 0, so that their gradients are 0 and not NaN.
        """
        self._check_shape(model.shape)
        if xp.isdtype(model.dtype, "complex floating"):
            raise ValueError(f"model must hold real numbers, but its dtype is {model.dtype}.")
        residuals = xp.astype(model, xp.float64) - xp.asarray(self.data)
        limits = xp.asarray(_OVERFLOW_BOUND * self._whitener.sigma)
        is_finite = xp.all(xp.abs(residuals) < limits, axis=-1)
        return xp.where(is_finite[..., None], residuals, 0.0), is_finite

    def __reduce__(self) -> tuple[Any, ...]:
        options = (self.kind, self._threads, self.bins, self._has_n_params)
        return Likelihood, (self.data, self._whitener, self.corrections, *options), {"m": self.m}

    def __repr__(self) -> str:
        return f"Likelihood({self.kind!r}, {self.corrections})"


class CalibratedLikelihood(Likelihood):
    """ln L = -(dof + q) / 2 ln(1 + t' Sigma^-1 t / dof) - X / (2 s), with no constant added.

    `Covariance.likelihood` makes it for a regularised covariance, or for priors. The residual is
    split into t, the offsets of the q parameters in a linear fit, and the minimum chi2 X of that
    fit. Sigma and dof are those of `calibrate_errors`, and s is `chi2_scale`, the mean of X per
    degree of freedom. X keeps the information of a non-linear model that t omits. It is called as
    any `Likelihood` is, and its `corrections` apply no factor.
    """

    def __init__(
        self,
        data: Floats,
        whitener: Whitener,
        fit: LinearFit,
        calibration: Calibration,
        threads: int | None,
        bins: Bins,
    ) -> None:
        n_params = fit.design.n_params
        factors = Corrections(math.inf, len(data), n_params)
        super().__init__(data, whitener, factors, "exact", threads, bins)
        self.chi2_scale, self._fit, self._calibration = calibration.chi2_scale, fit, calibration
        if calibration.dof < math.inf:
            self.m = calibration.dof + n_params
        # The rows of the projection give the whitened offsets, and then the fitted part of chi2.
        offsets = Whitener(calibration.parameter_covariance).matrix @ fit.compression
        self._projection = np.vstack([offsets, fit.projection]).T.copy()
        self._sum_matrix = np.repeat(np.eye(2), [n_params, len(fit.projection)], axis=0)

    def __call__(self, model: ArrayLike) -> Any:
        distance, minimum_chi2 = self._split_chi2(model)
        if self.m is not None:
            xp = math if isinstance(distance, float) else distance.__array_namespace__()
            distance = self.m * xp.log1p(distance / self._calibration.dof)
        return -0.5 * (distance + minimum_chi2 / self.chi2_scale)

    def compute_p_value(self, best_fit_model: ArrayLike) -> Any:
        """Return the probability that the true model has a larger minimum chi2 X.

        Parameters
        ----------
        best_fit_model : array_like, shape (..., n_bins), or Measurement
            The prediction at the best fit, with any marginalised parameters at their priors' means.

        Returns
        -------
        float or ndarray, shape (...)
        """
        self._count_chi2_dof()
        models = as_finite_array(self._validate_models(best_fit_model), "best_fit_model")
        return self._calibration.compute_p_value(self._split_chi2(models)[1])

    def _split_chi2(self, model: ArrayLike) -> tuple[Any, Any]:
        """Return t' Sigma^-1 t and X."""
        chi2, factor = self._kernel.compute_one(model), self._fit.precision_factor
        if chi2 < _OVERFLOW_BOUND:  # one valid model, which cannot overflow
            projected = (np.asarray(model) - self.data) @ self._projection
            distance, fitted = (projected**2 @ self._sum_matrix).tolist()
            return distance, max(factor * chi2 - fitted, 0.0)
        if (xp := _find_namespace(model)) is None:
            xp, models = np, self._validate_models(model)
            chi2 = self.chi2(models)
            residuals = np.where((chi2 < _OVERFLOW_BOUND)[..., None], models - self.data, 0)
        else:
            chi2, residuals = self.chi2(model), self._compute_residuals(model, xp)[0]
        sums = (residuals @ xp.asarray(self._projection)) ** 2 @ xp.asarray(self._sum_matrix)
        minimum_chi2 = factor * chi2 - sums[..., 1]
        # Clipping its rounding error would change the derivatives where the model equals the data.
        return sums[..., 0], np.maximum(minimum_chi2, 0) if xp is np else minimum_chi2

    def __reduce__(self) -> tuple[Any, ...]:
        options = (self._calibration, self._threads, self.bins)
        return type(self), (self.data, self._whitener, self._fit, *options), {"m": self.m}

    def __repr__(self) -> str:
        n_params, dof = self.corrections.n_params, self._calibration.dof
        return f"CalibratedLikelihood(n_bins={len(self.data)}, n_params={n_params}, dof={dof:.1f})"


def _find_namespace(model: Any) -> Any:
    """Return the array API namespace in which to evaluate `model`, or None for NumPy's kernel."""
    if isinstance(model, np.ndarray | np.generic) or not hasattr(model, "__array_namespace__"):
        return None
    xp = model.__array_namespace__()
    if xp.asarray(np.zeros(1)).dtype == xp.float64:
        return xp
    # The library truncates to float32. NumPy can take over, unless the array is being traced.
    try:
        np.asarray(model)
    except TypeError as error:
        raise ValueError(
            f"model is an array of {xp.__name__}, in which float64 is disabled, and float32 can "
            "lose every digit of chi2. For JAX, call jax.config.update('jax_enable_x64', True) "
            "before creating any array."
        ) from error
    return None


def _choose_parameters(kind: LikelihoodKind, factors: Corrections) -> tuple[float | None, float]:
    """Return the exponent m, or None for a Gaussian, and the coefficient of chi2."""
    if kind not in ("exact", "percival2022", "sellentin-heavens", "gaussian"):
        raise ValueError(
            f"kind is {kind!r}; use 'exact', 'percival2022', 'sellentin-heavens' or 'gaussian'."
        )
    n_s, n_b, n_p = factors.n_effective, factors.n_bins, factors.n_params
    if kind == "gaussian" or n_s == math.inf:
        return None, -factors.hartlap / 2
    if kind == "exact":
        m, scale = factors.compute_t_parameters()
        return m, 1 / scale
    if kind == "percival2022":
        b = factors.B * (n_b - n_p)
        return n_p + 2 + (n_s - 1 + b) / (1 + b), 1 / (n_s - 1)
    return n_s, 1 / (n_s - 1)
