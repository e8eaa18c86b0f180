"""The bin width that minimises the true parameter error (section 6 of Percival et al. 2014)."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr

from .._typing import Floats
from .._utils.notebook import format_html
from .._utils.validation import as_finite_array, validate_float
from ..covariance.base import Covariance
from ..covariance.corrections import compute_effective_count
from ..data.rebinning import Weight
from ..exceptions import OutlierError
from ..mocks.mockset import MockSet
from ..models.protocol import Model
from .least_squares import prepare_inputs
from .mock_fits import (
    MockFits,
    Mocks,
    SolvedProblem,
    decide_same_mocks,
    fit_inputs,
    prepare_own_covariance,
    validate_mock_sets,
)

_MAX_DEFAULT_REBIN_FACTOR = 8
_DERIVATIVE_STEP = 1e-4  # as a fraction of a parameter's range
_MIN_OFFSET = 0.2  # as a fraction of the parameter's error
_LOG_OFFSET_STEP = 0.25
_RIDGE = 1e-3  # the chi2 added over a parameter's range, in case the data do not constrain it


@dataclass(frozen=True, eq=False)
class BinningScan:
    """The result of `scan_binning`, with one row for each bin width and offset.

    Arrays have shape (n_rows,), and are NaN in the rows that could not be fitted.

    Attributes
    ----------
    parameter : str
        The parameter that the rows describe.
    width, offset : ndarray
        The bin width, and the distance from the mocks' first edge to the first edge used, in the
        unit of x.
    n_bins : list of int
        The length of the rebinned data vector.
    raw_error, error : ndarray
        The median likelihood error, before and after the finite-mock correction.
    raw_scatter, scatter : ndarray
        The standard deviation of the mocks' estimates, before and after the correction.
    true_error : ndarray
        The measure that ranks the rows: the Ziv-Zakai bound on the error, with the finite-mock
        correction. All rows are scaled by one factor, such that the best equals the geometric mean
        of its `error` and `scatter`.
    bias, bias_error : ndarray
        The mean estimate minus `truth`, or minus that of the first fitted row; its standard error.
    good : list of bool
        True where `true_error` is within twice its sampling noise of the minimum.
    notes : list of str
        The reason that a row was not fitted, or "".
    fits : list of MockFits or None
        The fits of each row.
    """

    parameter: str
    width: Floats
    offset: Floats
    n_bins: list[int]
    raw_error: Floats
    error: Floats
    raw_scatter: Floats
    scatter: Floats
    true_error: Floats
    bias: Floats
    bias_error: Floats
    good: list[bool]
    notes: list[str]
    fits: list[MockFits | None]

    @property
    def best_width(self) -> float:
        """The width with the smallest true error."""
        return float(self.width[np.nanargmin(self.true_error)])

    @property
    def best_offset(self) -> float:
        """The offset of the row with the smallest true error."""
        return float(self.offset[np.nanargmin(self.true_error)])

    @property
    def good_range(self) -> tuple[float, float]:
        """The smallest and largest width among the rows marked `good`."""
        return float(self.width[self.good].min()), float(self.width[self.good].max())

    def __repr__(self) -> str:
        low, high = self.good_range
        widths = f"best width {self.best_width:g}, good {low:g} to {high:g}"
        return f"BinningScan({self.parameter}: {widths})"

    def _repr_html_(self) -> str:
        fields = {name: getattr(self, name) for name in ("parameter", "best_width", "good_range")}
        names = [
            "width",
            "offset",
            "n_bins",
            "error",
            "scatter",
            "true_error",
            "bias",
            "good",
            "notes",
        ]
        return format_html(
            "BinningScan", fields, rows={name: getattr(self, name) for name in names}
        )


def scan_binning(
    model: Model,
    mocks: Mocks | Covariance,
    *,
    covariance: Covariance | None = None,
    same_mocks: bool | None = None,
    widths: Sequence[float] | None = None,
    offsets: bool = False,
    weight: Weight = "x^2",
    parameter: str | None = None,
    truth: float | None = None,
    overlap: float | None = None,
    threads: int | None = None,
    progress: Callable[[int, int | None], None] | None = None,
) -> BinningScan:
    """Rebin the mocks to each width, estimate their covariance, and fit every mock.

    This follows section 6 of Percival et al. (2014), except that the widths are ranked by the
    Ziv-Zakai bound on the error, which grows whenever information is lost. The scatter does not:
    if wide bins erase the signal, the fits cluster at the centre of the prior.

    Parameters
    ----------
    model : Model
        The model to fit.
    mocks : MockSet, (MockSet, MockSet) or RegularizedCovariance
        Mocks in bins of one width, or two overlapping sets of equal size. A regularised
        covariance is both `covariance` and the mocks that it holds.
    covariance : Covariance, optional
        A covariance on the mocks' bins, which is rebinned with them. By default, the sample
        covariance of the mocks at each width.
    same_mocks : bool, optional
        As for `fit_mocks`.
    widths : sequence of float, optional
        Multiples of the mocks' bin width, in the unit of x. The default is 1 to 8 times that width.
    offsets : bool, optional
        Also try every shift of the merged bins by a whole number of original bins.
    weight : str or array_like, optional
        The weight of each bin in a merged bin, as for `MockSet.rebin`.
    parameter : str, optional
        The parameter to rank by. The default is the model's `judged_by`, or else its first.
    truth : float, optional
        The true value of that parameter, the reference of `BinningScan.bias`.
    overlap : float, optional
        The correlation r of two sets of mocks (eq. 23).
    threads : int, optional
        The maximum number of threads.
    progress : callable, optional
        Called with the number of rows completed and the total.

    Returns
    -------
    BinningScan
        Rows ordered by width, then by offset.
    """
    if isinstance(mocks, Covariance):
        if covariance is not None or (residuals := mocks.noise.compute_residuals()) is None:
            raise ValueError(f"mocks is {mocks!r}; give a MockSet, and this as covariance=.")
        covariance = mocks
        mocks = MockSet(residuals + np.asarray(covariance.mean), bins=covariance.bins)
    sets = validate_mock_sets(mocks, overlap, covariance is None)
    is_same = covariance is None or decide_same_mocks(covariance, sets, same_mocks)
    names = [entry.name for entry in model.parameters]
    name = parameter or str(getattr(model, "judged_by", names[0]))
    if name not in names:
        raise ValueError(f"parameter is {name!r}, but the model has {names}.")
    base_width = _get_bin_width(sets[0])
    rebin_factors = (
        range(1, _MAX_DEFAULT_REBIN_FACTOR + 1)
        if widths is None
        else _compute_rebin_factors(widths, base_width)
    )
    binnings = [
        (factor, shift) for factor in rebin_factors for shift in range(factor if offsets else 1)
    ]

    rows: dict[int, SolvedProblem] = {}
    n_bins, notes = [0] * len(binnings), [""] * len(binnings)
    for index, (factor, shift) in enumerate(binnings):
        try:
            rebinned = [mock_set.rebin(factor, weight=weight, offset=shift) for mock_set in sets]
            n_bins[index] = rebinned[0].n_bins
            if covariance is None:
                inputs = prepare_own_covariance(model, rebinned, overlap, threads, bool(rows))
            else:
                merged = covariance.rebin(factor, weight=weight, offset=shift)
                inputs = prepare_inputs(model, rebinned, merged, threads)
            rows[index] = fit_inputs(model, inputs, len(sets), is_same, threads)
        except OutlierError:
            raise
        except ValueError as exception:
            notes[index] = str(exception)
        if progress is not None:
            progress(index + 1, len(binnings))
    if not rows:
        message = f"no width can be fitted. The narrowest: {notes[0]} The widest: {notes[-1]}"
        raise ValueError(notes[0] if len(set(notes)) == 1 else message)

    columns = np.full((8, len(binnings)), np.nan)
    error, scatter, raw_scatter, average, error_factor, n_mocks, bound, noise = columns
    for index, (fits, _, calibration) in rows.items():
        columns[:6, index] = (
            fits.median_error[name], fits.scatter[name], fits.raw_scatter[name],
            fits.average[name], calibration.variance_factors[names.index(name)],
            len(fits.chi2) if overlap is None else compute_effective_count(len(sets[0]), overlap),
        )  # fmt: skip
    bound[list(rows)], noise[list(rows)] = _compute_error_bounds(
        list(rows.values()), names.index(name)
    )
    best = np.nanargmin(bound)
    reference = average[min(rows)] if truth is None else validate_float(truth, "truth")
    factors, shifts = np.array(binnings).T
    return BinningScan(
        parameter=name,
        width=factors * base_width,
        offset=shifts * base_width,
        n_bins=n_bins,
        raw_error=error / np.sqrt(error_factor),
        error=error,
        raw_scatter=raw_scatter,
        scatter=scatter,
        true_error=bound / bound[best] * math.sqrt(error[best] * scatter[best]),
        bias=average - reference,
        bias_error=raw_scatter / np.sqrt(n_mocks),
        good=(np.log(bound / bound[best]) <= 2 * noise).tolist(),
        notes=notes,
        fits=[rows[index].fits if index in rows else None for index in range(len(binnings))],
    )


def _get_bin_width(mocks: MockSet) -> float:
    limits = mocks.bins.limits
    if limits is None or np.ptp(np.diff(limits)) > 1e-3 * np.diff(limits).min():
        raise ValueError(
            "a scan needs mocks in bins of one width. Pass evenly spaced x= or edges=."
        )
    return float(f"{np.diff(limits).mean():.7g}")


def _compute_rebin_factors(widths: Sequence[float], base_width: float) -> list[int]:
    ratios = np.unique(as_finite_array(widths, "widths", 1)) / base_width
    if not len(ratios) or ratios.min() < 0.5 or np.abs(ratios - ratios.round()).max() > 1e-3:
        raise ValueError(
            f"widths must be multiples of the mocks' width, {base_width:g}, not {widths!r}."
        )
    return [round(ratio) for ratio in ratios.tolist()]


def _compute_error_bounds(rows: list[SolvedProblem], index: int) -> tuple[Floats, Floats]:
    """Return each row's Ziv-Zakai bound on the error of parameter `index`, and its sampling noise.

    The squared bound is half the integral over offsets h of |h| Q(d(h) / 2). Q is the upper tail
    of the normal distribution, and d^2 the corrected chi2 between the fiducial model and the best
    one at offset h, with the other parameters linearised. Merging bins can only reduce d, since
    all rows share the fiducial model. The noise is the standard deviation of
    ln(bound / smallest bound), for rows that share their mocks.
    """
    fits, problem, _ = min(rows, key=lambda row: row.fits.n_no_peak + row.fits.n_failed)
    parameters = problem.parameters
    low, high = np.array([(entry.low, entry.high) for entry in parameters], dtype=float).T
    steps = _DERIVATIVE_STEP * (high - low)
    fiducial = np.array([np.median(values[fits.converged]) for values in fits.best.values()])
    fiducial = fiducial.clip(low + 2 * steps, high - 2 * steps)
    offsets, weights = _build_offset_quadrature(
        fits.median_error[parameters[index].name],
        low[index] - fiducial[index],
        high[index] - fiducial[index],
    )
    n_axes, identity = len(parameters), np.eye(len(parameters))
    shifts = np.vstack([0 * steps, np.diag(steps), np.outer(offsets, identity[index])])
    points = list((fiducial + shifts).T)
    amplitude = 1.0
    if problem.scaled:
        template, mean = problem.reduce(
            np.vstack([problem.predict([*fiducial[:, None]]), problem.mean])
        )
        amplitude = abs(template @ mean) / (template @ template)
    is_other = np.arange(n_axes) != index
    prior_precision = np.diag(
        [entry.prior[1] ** -2.0 if entry.prior else 0 for entry in parameters]
    )

    chi2, estimates = np.empty((len(rows), len(offsets))), []
    for position, (_, problem, calibration) in enumerate(rows):
        vectors = problem.reduce(problem.predict(points)) * (
            amplitude / calibration.variance_factors[index] ** 0.5
        )
        signal, shifted = vectors[0], vectors[1 + n_axes :]
        derivatives = (vectors[1 : 1 + n_axes] - signal) / steps[:, None]
        # For each offset: the residual, and its derivatives by the other parameters.
        terms = np.empty((len(offsets), n_axes, len(signal)))
        terms[:, 0], terms[:, 1:] = signal - shifted, derivatives[is_other]
        if problem.scaled:
            terms[:, 0] = signal
            shifted *= (shifted @ signal > 0)[:, None]  # the amplitude cannot be negative
            terms, derivatives = _project_out(terms, shifted), _project_out(derivatives, signal)
        gram = terms @ terms.mT
        gram[:, 1:, 1:] += prior_precision[is_other][:, is_other]
        chi2[position] = _minimise_in_box(
            gram, (low - fiducial)[is_other], (high - fiducial)[is_other]
        )
        score = (
            np.linalg.pinv(derivatives @ derivatives.T + prior_precision)[index]
            if n_axes > 1
            else [1]
        )
        estimates.append(problem.rows @ (score @ derivatives @ problem.reduction))
    z = np.sqrt(chi2.clip(0)) / 2
    variances = ndtr(-z) @ weights
    # d ln(bound) / d ln(noise of the data), which is 1 for a linear model and 0 without a signal.
    sensitivity = (z * np.exp(-(z**2) / 2)) @ weights / (math.sqrt(8 * math.pi) * variances)
    best = int(variances.argmin())
    noise = sensitivity[best] * _compute_ranking_noise(rows, np.array(estimates), best)
    return np.sqrt(variances), noise


def _project_out(vectors: Floats, direction: Floats) -> Floats:
    """Remove from `vectors` (..., m, n) their components along `direction` (..., n)."""
    row = direction[..., None, :]
    return np.asarray(vectors - vectors @ row.mT / (row @ row.mT).clip(1e-300) * row)


def _minimise_in_box(gram: Floats, low: Floats, high: Floats) -> Floats:
    """Minimise |r - c @ D|^2 over up to two coefficients c between `low` and `high`.

    `gram` is a stack of the Gram matrices of (r, *D). The optimum is the unconstrained one or lies
    on a limit that it violates, so it suffices to clip each coefficient and refit the other.
    """
    minimum, gradient, curvature = gram[:, 0, 0], gram[:, 0, 1:], gram[:, 1:, 1:]
    if not len(low):
        return minimum
    curvature = curvature + np.diag(_RIDGE / (high - low) ** 2)
    unconstrained = np.linalg.solve(curvature, gradient[..., None])[..., 0]
    for i in range(len(low)):
        c = unconstrained.clip(low, high)
        c[:, i] += (gradient[:, i] - np.vecdot(curvature[:, i], c)) / curvature[:, i, i]
        c = c.clip(low, high)
        minimum = np.minimum(
            minimum, gram[:, 0, 0] + np.vecdot(c, np.matvec(curvature, c) - 2 * gradient)
        )
    return minimum


def _build_offset_quadrature(
    error: float, min_offset: float, max_offset: float
) -> tuple[Floats, Floats]:
    """Return offsets h from `lowest` < 0 to `highest` > 0, and weights |h| dh / 2.

    The rule is the midpoint rule in ln |h|, from a fraction of `error` outwards.
    """
    offsets, weights = [], []
    for limit in (min_offset, max_offset):
        log_range = max(math.log(abs(limit) / (_MIN_OFFSET * error)), _LOG_OFFSET_STEP)
        count = math.ceil(log_range / _LOG_OFFSET_STEP)
        offsets.append(limit * np.exp(-(np.arange(count) + 0.5) * log_range / count))
        weights.append(offsets[-1] ** 2 * log_range / count / 2)
    return np.concatenate(offsets), np.concatenate(weights)


def _compute_ranking_noise(rows: list[SolvedProblem], estimates: Floats, best: int) -> Floats:
    """Return the standard deviation of ln(error of a row / error of row `best`).

    `estimates` holds each row's linearised estimate from each mock. A squared error is a chi2
    variable with n_s - n_b + n_p - 1 degrees of freedom. Two of them correlate as the squared
    correlation of their estimates, which the sample understates by the ratio of those counts.
    """
    dof = np.minimum([row.calibration.dof for row in rows], 1e12)  # inf for an exact covariance
    estimates -= estimates.mean(axis=1, keepdims=True)
    norms = np.einsum("ij,ij->i", estimates, estimates).clip(1e-150)
    min_dof, max_dof = np.minimum(dof, dof[best]), np.maximum(dof, dof[best])
    correlation = (estimates @ estimates[best]) ** 2 / (norms * norms[best]) * max_dof / min_dof
    return np.asarray(
        np.sqrt((1 / min_dof - 1 / max_dof) / 2 + (1 - correlation.clip(max=1)) / max_dof)
    )
