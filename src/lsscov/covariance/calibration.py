"""Linear fits under a covariance, and the calibrated distribution of their parameter offsets."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from .._typing import Floats
from .._utils.linalg import Whitener
from .._utils.notebook import format_html
from .._utils.validation import as_finite_array, validate_float, validate_integer
from ..exceptions import TooFewBinsError
from .corrections import Corrections

# The smallest singular value of the whitened derivatives, each normalised to unit length.
_RANK_THRESHOLD = 1e-10
# The accepted range of a finite difference's change in the model, in standard deviations.
_MIN_MODEL_CHANGE, _MAX_MODEL_CHANGE = 1e-3, 0.3


@dataclass(frozen=True, eq=False)
class CalibratedErrors:
    """The best fit of a linear model, and its errors including the noise of the covariance.

    `Covariance.calibrate_errors` makes it. For a measurement that is independent of the mocks,
    the offset ``compression_matrix @ (data - fiducial_model)`` of each parameter scatters about
    its true value as `sigma` times a Student t variable with `dof` degrees of freedom.

    Parameters
    ----------
    compression_matrix : ndarray, shape (n_params, n_bins)
        The map from residuals to best-fit parameter offsets, in the order of the derivatives.
    parameter_covariance : ndarray, shape (n_params, n_params)
        The scale matrix of the offsets, in the units of the parameters.
    dof : float
        The degrees of freedom of that matrix; inf for an exact covariance.
    weight_covariance : ndarray, shape (n_params, n_params)
        The inverse Fisher matrix under the weights of the fit, which is not calibrated. A fit
        with those weights must multiply its errors by `error_factors`.
    """

    compression_matrix: Floats
    parameter_covariance: Floats
    dof: float
    weight_covariance: Floats

    @property
    def sigma(self) -> Floats:
        """The scale of each parameter's Student t, shape (n_params,)."""
        return np.sqrt(self.parameter_covariance.diagonal())

    @property
    def error_factors(self) -> Floats:
        """`sigma` over the uncalibrated Fisher error, shape (n_params,)."""
        return np.asarray(self.sigma / np.sqrt(self.weight_covariance.diagonal()))

    def compute_intervals(self, level: float = 0.6827) -> Floats:
        """Return the half-width of each parameter's central interval.

        Parameters
        ----------
        level : float
            The coverage probability, between 0 and 1.

        Returns
        -------
        ndarray, shape (n_params,)
            In the units of the parameters.
        """
        return self.sigma * math.sqrt(self.compute_joint_threshold(level, 1))

    def compute_joint_threshold(self, level: float = 0.95, n_params: int | None = None) -> float:
        """Return the value of t' Sigma^-1 t that bounds a joint region (Hotelling's T^2).

        Sigma is the block of `parameter_covariance` for the parameters of the region, and t their
        offsets. With few mocks the threshold is well above the quantile of chi2.

        Parameters
        ----------
        level : float
            The coverage probability, between 0 and 1.
        n_params : int, optional
            The number of parameters of the region; by default, all.

        Returns
        -------
        float
        """
        from scipy.special import chdtri, fdtri

        total = len(self.parameter_covariance)
        count = total if n_params is None else validate_integer(n_params, "n_params")
        if count > total:
            raise ValueError(f"n_params is {count}, but only {total} parameters were calibrated.")
        if not 0 < validate_float(level, "level") < 1:
            raise ValueError(f"level is {level!r}; give a probability between 0 and 1, as 0.95.")
        if self.dof == math.inf:
            return float(chdtri(count, 1 - level))
        residual_dof = self.dof - count + 1
        return float(count * self.dof / residual_dof * fdtri(count, residual_dof, level))

    def _repr_html_(self) -> str:
        columns = {"parameter": range(len(self.sigma)), "sigma": self.sigma}
        columns |= {"68% half-width": self.compute_intervals(), "error factor": self.error_factors}
        return format_html("CalibratedErrors", {"dof": self.dof}, parameters=columns)


@dataclass(frozen=True)
class Design:
    """A linear model. `templates` has one row per parameter, and one column per bin.

    The first `n_nuisance` rows belong to nuisance parameters with unit Gaussian priors.
    """

    templates: Floats
    n_nuisance: int

    @property
    def n_params(self) -> int:
        """The number of free parameters."""
        return len(self.templates) - self.n_nuisance


def build_design(
    derivatives: ArrayLike,
    nuisance_derivatives: ArrayLike | None,
    nuisance_sigma: ArrayLike | None,
    n_bins: int,
) -> Design:
    """Validate the arguments of `Covariance.calibrate_errors`."""
    templates = _as_derivatives(derivatives, "derivatives", n_bins)
    if len(templates) > n_bins:
        raise TooFewBinsError(
            f"derivatives has {len(templates)} parameters, which cannot be fitted to {n_bins} "
            "bins. Fit fewer, give some of them priors, or use more bins."
        )
    if nuisance_derivatives is None and nuisance_sigma is None:
        return Design(templates, 0)
    if nuisance_derivatives is None or nuisance_sigma is None:
        raise ValueError(
            "give both nuisance_derivatives and nuisance_sigma. A nuisance parameter without a "
            "prior belongs in derivatives."
        )
    nuisance = _as_derivatives(nuisance_derivatives, "nuisance_derivatives", n_bins)
    sigma = as_finite_array(nuisance_sigma, "nuisance_sigma")
    if sigma.shape not in ((), (len(nuisance),)) or (sigma < 0).any():
        raise ValueError(
            f"nuisance_sigma is {sigma.tolist()}; give one standard deviation of at least 0 for "
            f"each of the {len(nuisance)} rows of nuisance_derivatives."
        )
    return Design(np.vstack([nuisance * sigma.reshape(-1, 1), templates]), len(nuisance))


def _as_derivatives(value: ArrayLike, name: str, n_bins: int) -> Floats:
    array = as_finite_array(value, name)
    if array.ndim not in (1, 2) or array.shape[-1] != n_bins or not array.size:
        is_transposed = array.ndim == 2 and len(array) == n_bins
        remedy = "Transpose it." if is_transposed else "Apply the same cuts as to the covariance."
        raise ValueError(
            f"{name} has shape {array.shape}, but must have shape (n_params, {n_bins}), with one "
            f"row per parameter. {remedy}"
        )
    return np.atleast_2d(array)


class Weights(Protocol):
    """A matrix W such that W' W is the precision of a fit. Both methods map each row."""

    def whiten(self, vectors: Floats) -> Floats: ...
    def apply_transpose(self, whitened: Floats) -> Floats: ...


@dataclass(frozen=True)
class DenseWeights:
    """The `Weights` for `precision_factor` times the inverse of a factorised covariance."""

    whitener: Whitener
    precision_factor: float

    def whiten(self, vectors: Floats) -> Floats:
        return math.sqrt(self.precision_factor) * self.whitener.whiten(vectors)

    def apply_transpose(self, whitened: Floats) -> Floats:
        from .._kernels.lapack import multiply_matrices

        scaled = np.multiply(whitened, math.sqrt(self.precision_factor), order="C")
        return multiply_matrices(scaled, self.whitener.matrix)


def factor_templates(whitened_templates: Floats, n_nuisance: int) -> tuple[Floats, Floats]:
    """Return Q and R of the least-squares problem of each (n_templates, n_bins) matrix.

    Q has a row for each bin and then for each prior. With B its rows for the bins, a whitened
    residual z has the offsets R^-1 B' z and the minimum chi2 |z|^2 - |B' z|^2.
    """
    *stack_shape, n_templates, _ = whitened_templates.shape
    priors = np.broadcast_to(
        np.eye(n_nuisance, n_templates), (*stack_shape, n_nuisance, n_templates)
    )
    return np.linalg.qr(np.concatenate([whitened_templates.mT, priors], axis=-2))


class LinearFit:
    """The least-squares fit of `design` under `weights`, which include `precision_factor`."""

    def __init__(self, design: Design, weights: Weights, precision_factor: float) -> None:
        k, n_bins = design.n_nuisance, design.templates.shape[1]
        basis, triangle = factor_templates(weights.whiten(design.templates), k)
        _check_rank(triangle[k:, k:], np.linalg.norm(triangle[:, k:], axis=0))
        inverse = np.linalg.inv(triangle)
        self.design, self.precision_factor = design, precision_factor
        # The part of a residual r's chi2 that the fit removes is |projection @ r|^2.
        self.projection = weights.apply_transpose(basis[:n_bins].T)
        self.compression: Floats = inverse[k:] @ self.projection
        self.covariance: Floats = inverse[k:] @ inverse[k:].T
        whitened_compression = inverse[k:] @ basis[:n_bins].T
        self.noise_covariance: Floats = whitened_compression @ whitened_compression.T
        self._prior_basis, self._inverse = basis[n_bins:], inverse[k:]
        # The number of nuisance parameters that the data constrain, rather than their priors.
        self.n_constrained = k - float((inverse[:k] ** 2).sum())

    def propagate_priors(self) -> tuple[Floats, float, float]:
        """Return what draws from the priors add to Sigma, and to the mean and variance of chi2."""
        # Shifting a parameter is equivalent to shifting its prior, which avoids any cancellation.
        offsets = self._inverse @ self._prior_basis.T
        chi2_form = np.eye(len(self._prior_basis)) - self._prior_basis @ self._prior_basis.T
        return offsets @ offsets.T, float(np.trace(chi2_form)), 2 * float((chi2_form**2).sum())


def _check_rank(triangle: Floats, norms: Floats) -> None:
    if not norms.all():
        raise ValueError(
            f"rows {np.flatnonzero(norms == 0).tolist()} of derivatives are zero, so the data do "
            "not constrain those parameters. Remove them, or use another fiducial point."
        )
    _, values, vectors = np.linalg.svd(triangle / norms)
    if values[-1] < _RANK_THRESHOLD:
        rows = np.flatnonzero(np.abs(vectors[-1]) > 1e-3).tolist()
        raise ValueError(
            f"derivatives has rank {(values >= _RANK_THRESHOLD).sum()} for {len(values)} "
            f"parameters: rows {rows} are linearly dependent. Remove one of them, or give it a "
            "prior through nuisance_derivatives."
        )


@dataclass(frozen=True, eq=False)
class Calibration:
    """What a noise model says of a `LinearFit` to independent data.

    `chi2_scale` is the mean minimum chi2 per degree of freedom, and `compute_p_value` maps a
    minimum chi2 to the probability of a larger one.
    """

    parameter_covariance: Floats
    dof: float
    chi2_scale: float
    compute_p_value: Callable[[Any], Any]


def describe_t_distribution(factors: Corrections) -> tuple[float, float]:
    """Return the best fit's degrees of freedom, and the mean minimum r' S^-1 r per its own."""
    if factors.n_mocks == math.inf:
        return math.inf, 1.0
    exponent, scale = factors.compute_t_parameters()
    dof = exponent - factors.n_params
    return dof, scale / (dof - 1)


def compute_chi2_p_value(chi2_dof: int, scale: float, dof: float, chi2: Any) -> Any:
    """Return the tail probability of a minimum chi2 whose mean is `scale` * `chi2_dof`.

    Under a sample covariance it follows an F distribution; `dof` is that of the best fit.
    """
    from scipy.special import chdtrc, fdtrc

    if dof == math.inf:
        return chdtrc(chi2_dof, chi2 / scale)
    return fdtrc(chi2_dof, dof + 1, chi2 / (scale * chi2_dof) * (dof + 1) / (dof - 1))


def calibrate_from_factors(
    fit: LinearFit, compute_corrections: Callable[[int, int], Corrections]
) -> Calibration:
    """Calibrate `fit` with the factors of an exact or a sample covariance.

    A parameter with a prior counts by the fraction that the data constrain, so the factors are
    interpolated in the number of parameters. They are exact for very tight and very wide priors.
    """
    n_bins, n_params = fit.design.templates.shape[1], fit.design.n_params
    count = min(n_params + max(fit.n_constrained, 0), n_bins)
    lower, upper = (compute_corrections(n_bins, n) for n in (math.floor(count), math.ceil(count)))
    values = np.array([(c.m1_exact, *describe_t_distribution(c)) for c in (lower, upper)])
    weights = np.array([1 - count % 1, count % 1]) if count % 1 else np.full(2, 0.5)
    error_factor, dof, scale = (weights @ values).tolist()
    chi2_dof = n_bins - n_params
    mean_chi2 = (n_bins - count) * scale * fit.precision_factor + count - n_params
    chi2_scale = mean_chi2 / chi2_dof if chi2_dof else 1.0
    return Calibration(
        error_factor * fit.noise_covariance + fit.propagate_priors()[0],
        dof,
        chi2_scale,
        partial(compute_chi2_p_value, chi2_dof, chi2_scale, dof),
    )


def build_effective_matrix(matrix: Floats, fit: LinearFit, calibration: Calibration) -> Floats:
    """Return the matrix under which a Gaussian fit has the calibrated variance and mean chi2."""
    nuisance, derivatives = np.split(fit.design.templates, [fit.design.n_nuisance])
    variance = calibration.parameter_covariance / (1 - 2 / calibration.dof)
    excess = variance - calibration.chi2_scale * fit.covariance
    total = matrix / fit.precision_factor + nuisance.T @ nuisance
    return np.asarray(calibration.chi2_scale * total + derivatives.T @ excess @ derivatives)


def differentiate_model(
    model: Callable[[Floats], ArrayLike], fiducial: ArrayLike, sigma: Floats
) -> Floats:
    """Return the central differences of `model`, with steps that change it by under 0.3 `sigma`."""
    parameters = np.atleast_1d(as_finite_array(fiducial, "fiducial"))
    if parameters.ndim != 1 or not parameters.size:
        raise ValueError(f"fiducial has shape {parameters.shape}; give one value per parameter.")

    def evaluate_model(point: Floats) -> Floats:
        name = f"model({point.tolist()})"
        vector = as_finite_array(model(point), name).copy()
        if vector.shape != sigma.shape:
            raise ValueError(
                f"{name} has shape {vector.shape}, but the covariance has {len(sigma)} bins. "
                "Return one vector, with the same cuts."
            )
        return vector

    derivatives = np.empty((len(parameters), len(sigma)))
    for index, (value, direction) in enumerate(
        zip(parameters, np.eye(len(parameters)), strict=True)
    ):
        step, max_step = 1e-4 * (abs(value) or 1), max(0.1 * abs(value), 1)
        for _ in range(8):
            upper, lower = (evaluate_model(parameters + s * direction) for s in (step, -step))
            derivatives[index] = (upper - lower) / (2 * step)
            change = float(np.linalg.norm((upper - lower) / sigma))
            is_too_small = change < _MIN_MODEL_CHANGE and step < max_step
            if not is_too_small and change <= _MAX_MODEL_CHANGE:
                break
            step = min(step * 0.01 / max(change, 1e-6), max_step)
    return derivatives
