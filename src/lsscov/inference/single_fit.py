"""Fitting a model to one data vector."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from .._typing import Floats
from .._utils.notebook import format_html
from .._utils.threads import limit_blas_threads
from .._utils.validation import as_finite_array
from ..covariance.base import Covariance, check_independent
from ..covariance.corrections import Corrections
from ..data.binned import Measurement
from ..mocks.mockset import MockSet
from ..models.protocol import Binning, Model
from .grid import Posteriors
from .least_squares import WhitenedLeastSquares, prepare_inputs
from .search import needs_profile, search_posteriors


@dataclass(frozen=True, eq=False)
class Fit:
    """The result of `fit`, from the Gaussian likelihood with Hartlap's factor.

    Parameters
    ----------
    value : dict of str to float
        The result to quote for each parameter: `mean`, or `best` if the model has a nuisance
        parameter with a flat prior.
    interval : dict of str to (float, float)
        Its 68% interval: `mean` +- `error`, or the profile interval at Delta chi2 = `factor`. An
        end that only the parameter's range would set is infinite.
    best, mean : dict of str to float
        The peak and the mean of the likelihood (eq. 13 of Percival et al. 2014), by parameter.
    error, raw_error : dict of str to float
        Its standard deviation (eq. 14), with and without `factor`.
    covariance : ndarray, shape (n_parameters, n_parameters)
        The parameters' covariance, with `factor`.
    factor : float
        The factor on the variances: m1_exact. For a regularised covariance, each parameter has its
        own, and this is the first one's.
    corrections : Corrections or None
        All the factors for this fit; None for a regularised covariance.
    chi2 : float
        Its minimum, including any prior.
    dof : int
        The degrees of freedom of `chi2`.
    no_peak : bool
        Whether chi2 at the end of a range is within 4 of its minimum, so that the mean and the
        error depend on that range.
    converged : bool
        Whether the grid resolved a single peak. If not, the values and errors are NaN, except
        `best`.
    axes : dict of str to ndarray
        The values of each parameter on the last grid.
    chi2_grid : ndarray
        chi2 on that grid, with one dimension for each parameter.
    bins : Binning
        The bins, in the order of the covariance.
    data, sigma, prediction : ndarray, shape (n_bins,)
        The data, their standard deviations and the best model; in logarithms if `logarithmic`.
    logarithmic : bool
        Whether the model was fitted to the logarithm of the data.
    derivatives : ndarray, shape (n_params, n_bins)
        The model's derivatives at the best fit: by `best`, then by any amplitude and broadband
        terms. They are in the units of the measurement, even if `logarithmic`, as
        `Covariance.calibrate_errors` takes them.
    data_covariance : Covariance
        The covariance of `data`.
    """

    best: dict[str, float]
    mean: dict[str, float]
    error: dict[str, float]
    raw_error: dict[str, float]
    covariance: Floats
    factor: float
    corrections: Corrections | None
    chi2: float
    dof: int
    no_peak: bool
    converged: bool
    axes: dict[str, Floats]
    chi2_grid: Floats
    bins: Binning
    data: Floats
    sigma: Floats
    prediction: Floats
    logarithmic: bool
    value: dict[str, float]
    interval: dict[str, tuple[float, float]]
    derivatives: Floats
    data_covariance: Covariance

    def compute_p_value(self) -> float:
        """Return the probability of a worse fit, including the noise of the covariance.

        It treats every parameter as free, including those with a prior.
        """
        derivatives = self.derivatives / _get_data_scale(self.data_covariance, self.logarithmic)
        likelihood = self.data_covariance.likelihood(self.data, derivatives=derivatives)
        return float(likelihood.compute_p_value(self.prediction))

    def __repr__(self) -> str:
        parts = [format_result(self, name) for name in self.value]
        parts.append(f"chi2={self.chi2:.4g}/{self.dof}")
        flags = {"no peak": self.no_peak, "not converged": not self.converged}
        return f"Fit({', '.join([*parts, *filter(flags.get, flags)])})"

    def _repr_html_(self) -> str:
        fields = {
            name: getattr(self, name) for name in ("chi2", "dof", "factor", "no_peak", "converged")
        }
        columns = {
            "name": self.value,
            "value": self.value.values(),
            "68% interval": self.interval.values(),
        }
        return format_html("Fit", fields, parameters=columns)


def format_result(result: Fit, name: str) -> str:
    """Return the value and the interval of the parameter `name` as text."""
    value, (lower, upper) = result.value[name], result.interval[name]
    if lower == -math.inf and upper == math.inf:
        return f"{name} unconstrained"
    below, above = f"{value - lower:.2g}", f"{upper - value:.2g}"
    errors = f"+- {above}" if above == below else f"+{above} -{below}"
    return f"{name}={value:.5g} {errors}"


def fit(
    model: Model,
    data: ArrayLike | Measurement | MockSet,
    covariance: Covariance | MockSet,
    *,
    x: ArrayLike | None = None,
    threads: int | None = None,
) -> Fit:
    """Fit a model to one data vector, and correct the errors for the noise in the covariance.

    Parameters
    ----------
    model : Model
        Such as `XiBAO`, or your own.
    data : array_like, shape (n_bins,), Measurement, or MockSet of one mock
        The measurement, which must not be one of the covariance's mocks. If it has bins, it is
        aligned with the covariance.
    covariance : Covariance or MockSet
        Any covariance, or the mocks to estimate one from. A bare array is rejected, since its
        origin decides the corrections. A regularised covariance is calibrated at the best fit.
    x : array_like, shape (n_bins,), optional
        The coordinates of `data`, if that is a plain array.
    threads : int, optional
        The number of threads.

    Returns
    -------
    Fit
    """
    if isinstance(data, Measurement):
        data = MockSet(data.values[None], names=[data.name], bins=data.bins)
    elif not isinstance(data, MockSet):
        data = MockSet(as_finite_array(data, "data", 1)[None], x=x, names=["data"])
    if len(data) != 1:
        raise ValueError(f"data holds {len(data)} vectors; for more than one, use fit_mocks.")
    inputs = prepare_inputs(model, [data], covariance, threads)
    check_independent(inputs.source, inputs.source_rows[0], data.get_name(0))
    with limit_blas_threads(1):
        problem = WhitenedLeastSquares(model, inputs.rows, inputs.bins, inputs.covariance)
        posteriors = search_posteriors(problem, threads)
    prediction = _compute_best_model(problem, posteriors.best[0])
    logarithmic = bool(getattr(model, "logarithmic", False))
    if logarithmic and (source := inputs.source).mean is None:
        # Dividing the covariance by noisy data biases the fit, so repeat it with the best model.
        mean = np.exp(prediction)
        with_mean = source.from_validated(source.covariance, mean, source.bins, source.noise)
        return fit(model, data, with_mean, threads=threads)
    factors, names = problem.factors, [parameter.name for parameter in problem.parameters]
    calibration = problem.calibrate(posteriors.best[0], problem.rows[0])
    scales = np.sqrt(calibration.variance_factors)
    raw_errors = np.sqrt(posteriors.covariance[0].diagonal())
    best, mean_values, error, raw_error = (
        dict(zip(names, values.tolist(), strict=True))
        for values in (
            posteriors.best[0],
            posteriors.mean[0],
            raw_errors * scales,
            raw_errors,
        )
    )
    prior_count = sum(parameter.prior is not None for parameter in problem.parameters)
    value = best if needs_profile(problem.parameters) and posteriors.converged[0] else mean_values
    intervals = np.array(_compute_intervals(problem, posteriors))
    intervals = calibration.scale_intervals(intervals, np.array(list(value.values())))
    derivatives = problem.compute_derivatives(posteriors.best[0], problem.rows[0])
    return Fit(
        value=dict(value),
        interval={name: (lo, hi) for name, (lo, hi) in zip(names, intervals.tolist(), strict=True)},
        best=best,
        mean=mean_values,
        error=error,
        raw_error=raw_error,
        covariance=posteriors.covariance[0] * np.outer(scales, scales),
        factor=float(calibration.variance_factors[0]),
        corrections=calibration.corrections,
        chi2=float(posteriors.chi2[0]),
        dof=factors.n_bins + prior_count - factors.n_params,
        no_peak=bool(posteriors.no_peak[0]),
        converged=bool(posteriors.converged[0]),
        axes=dict(zip(names, posteriors.axes, strict=True)),
        chi2_grid=posteriors.surface,
        bins=problem.bins,
        data=problem.rows[0],
        sigma=inputs.covariance.sigma,
        prediction=prediction,
        logarithmic=logarithmic,
        derivatives=derivatives * _get_data_scale(inputs.covariance, logarithmic),
        data_covariance=inputs.covariance,
    )


def _get_data_scale(covariance: Covariance, logarithmic: bool) -> Floats | float:
    """Return the derivative of the measurement by the fitted data, which may be its logarithm."""
    return np.exp(covariance.mean) if logarithmic and covariance.mean is not None else 1.0


def _compute_intervals(
    problem: WhitenedLeastSquares, posteriors: Posteriors
) -> list[tuple[float, float]]:
    """Return each parameter's interval, with infinity for an end that depends on a range."""
    intervals = posteriors.interval[0].copy()
    # The lower limit of a nuisance parameter is physical, as that of a variance is.
    limits = np.array(
        [(-math.inf if entry.nuisance else entry.low, entry.high) for entry in problem.parameters]
    )
    margins = [1e-9 * (entry.high - entry.low) for entry in problem.parameters]
    is_open = np.abs(intervals - limits) < np.c_[margins]
    is_best_at_limit = (np.abs(posteriors.best[0, :, None] - limits) < np.c_[margins]).any()
    if posteriors.converged[0] and posteriors.no_peak[0]:
        is_open |= is_best_at_limit or not needs_profile(problem.parameters)
    lower, upper = np.where(is_open, [-math.inf, math.inf], intervals).T.tolist()
    return list(zip(lower, upper, strict=True))


def _compute_best_model(problem: WhitenedLeastSquares, best: Floats) -> Floats:
    """Return the model at `best`, with its linear terms fitted."""
    template, data = problem.predict(list(best[:, None])), problem.rows[0]
    if problem.scaled:
        (signal,), (target,) = problem.reduce(template), problem.reduce(problem.rows)
        template = template * max(signal @ target, 0) / max(signal @ signal, 1e-300)
    # The reduced residual, converted back to the units of the data.
    reduced = problem.reduction @ (data - template[0])
    residual = problem.estimate.covariance @ (reduced @ problem.reduction) / problem.factors.hartlap
    result: Floats = data - residual
    return result
