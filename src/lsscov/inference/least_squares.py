"""A model and a covariance, reduced to least squares over the non-linear parameters."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .._kernels.lapack import multiply_matrices
from .._typing import Floats
from .._utils.validation import as_finite_array, find_first_true
from ..covariance.accumulator import check_finite_rows
from ..covariance.base import Covariance
from ..covariance.corrections import Corrections
from ..covariance.noise import NoiseModel
from ..data.alignment import align_bins, parse_multipole
from ..data.bins import Bins
from ..exceptions import TooFewBinsError
from ..mocks.mockset import MockSet
from ..models.protocol import Binning, Model, Parameter

MAX_PARAMETERS = 3
_DERIVATIVE_STEP = 1e-4  # as a fraction of a parameter's range


class WhitenedLeastSquares:
    """`rows` are the data, and `reduction` whitens a vector and projects out the broadband."""

    def __init__(self, model: Model, rows: Floats, bins: Bins, estimate: Covariance) -> None:
        self.parameters, self.bins = _validate_parameters(model.parameters), _build_binning(bins)
        self.rows, self.estimate, self.mean = rows, estimate, rows.mean(axis=0)
        templates = model.prepare(self.bins, self.mean)
        self.scaled, self._predict = templates.scaled, templates.predict
        n_bins = estimate.n_bins
        broadband = np.empty((0, n_bins)) if templates.broadband is None else templates.broadband
        self.broadband = np.atleast_2d(as_finite_array(broadband, "the model's broadband"))
        if self.broadband.shape[1:] != (n_bins,):
            raise ValueError(
                f"the model's broadband has shape {self.broadband.shape}; give a row of {n_bins} "
                "values for each term."
            )
        n_terms = len(self.broadband)
        # A covariance that has no factors is calibrated after the search, by `calibrate`.
        noise = NoiseModel() if estimate.noise.needs_derivatives else estimate.noise
        self.factors = noise.compute_corrections(
            n_bins, len(self.parameters) + self.scaled + n_terms
        )
        self.whitening = estimate.whitener.matrix * self.factors.hartlap**0.5
        self.reduction = self.whitening
        if n_terms:
            terms = multiply_matrices(self.whitening, self.broadband, True)
            norms = np.linalg.norm(terms, axis=0)
            Q, R = np.linalg.qr(terms / np.where(norms > 0, norms, 1), "complete")
            if np.abs(R.diagonal()).min() < 1e-11:
                raise TooFewBinsError(
                    "the model's broadband terms depend linearly on one another in these bins. "
                    "Give each column more bins than it has terms."
                )
            self.reduction = multiply_matrices(
                np.ascontiguousarray(Q[:, n_terms:].T), self.whitening
            )

    def predict(self, values: Sequence[Floats]) -> Floats:
        """Return the validated templates, with one row for each entry of the arrays in `values`."""
        templates = as_finite_array(self._predict(*values), "the model's prediction")
        if templates.shape != (len(values[0]), self.estimate.n_bins):
            raise ValueError(
                f"the model's predict returned shape {templates.shape}; for {len(values[0])} "
                f"values it must be {(len(values[0]), self.estimate.n_bins)}."
            )
        return templates

    def reduce(self, vectors: Floats) -> Floats:
        """Whiten `vectors`, minus `mean` unless `scaled`, and project out the broadband."""
        return multiply_matrices(
            vectors if self.scaled else vectors - self.mean, self.reduction, True
        )

    def compute_derivatives(self, point: Floats, data: Floats) -> Floats:
        """Return the derivatives at `point` of the model that fits `data`, one parameter a row.

        The non-linear parameters are first, then any amplitude, and then the broadband.
        """
        low, high = np.array([(entry.low, entry.high) for entry in self.parameters], dtype=float).T
        steps = _DERIVATIVE_STEP * (high - low)
        point = point.clip(low + steps, high - steps)
        points = np.vstack([point, point + np.diag(steps), point - np.diag(steps)])
        template, upper, lower = np.split(self.predict(list(points.T)), [1, 1 + len(point)])
        derivatives = (upper - lower) / (2 * steps[:, None])
        if not self.scaled:
            return np.vstack([derivatives, self.broadband])
        signal, target = self.reduce(np.vstack([template, data]))
        amplitude = abs(signal @ target) / (signal @ signal) or 1.0
        return np.vstack([amplitude * derivatives, template, self.broadband])

    def calibrate(self, point: Floats, data: Floats) -> FitCalibration:
        """Return the factors for the fit to `data` whose best parameters are `point`."""
        n_axes, factors = len(self.parameters), self.factors
        if not self.estimate.noise.needs_derivatives:
            dof = factors.n_effective - factors.n_bins + factors.n_params - 1
            return FitCalibration(np.full(n_axes, factors.m1_exact), np.ones(n_axes), dof, factors)
        derivatives = self.compute_derivatives(point, data)
        has_prior = np.zeros(len(derivatives), dtype=bool)
        has_prior[:n_axes] = [entry.nuisance and bool(entry.prior) for entry in self.parameters]
        sigma = [entry.prior[1] for entry in self.parameters if entry.nuisance and entry.prior]
        priors: dict[str, Any] = {
            "nuisance_derivatives": derivatives[has_prior],
            "nuisance_sigma": sigma,
        }
        errors = self.estimate.calibrate_errors(derivatives[~has_prior], **priors if sigma else {})
        ratios = errors.error_factors * errors.compute_intervals() / errors.sigma
        # A parameter that its prior constrains gets the factor of the first one.
        scales = np.full(len(derivatives), ratios[0])
        scales[~has_prior] = ratios
        return FitCalibration(scales[:n_axes] ** 2, scales[:n_axes], errors.dof, None)


class FitCalibration(NamedTuple):
    """The factor on each non-linear parameter's variance, and its degrees of freedom.

    `interval_scales` is the part of those factors, as a ratio of errors, that the search has not
    applied to its intervals. `corrections` is None if the covariance has no such factors.
    """

    variance_factors: Floats
    interval_scales: Floats
    dof: float
    corrections: Corrections | None

    def scale_intervals(self, intervals: Floats, centres: Floats) -> Floats:
        """Return `intervals`, of shape (..., n_parameters, 2), scaled about `centres`."""
        if self.corrections is not None:
            return intervals
        return centres[..., None] + (intervals - centres[..., None]) * self.interval_scales[:, None]


class FitInputs(NamedTuple):
    """The data and the covariance as a model is fitted to them, in the covariance's order.

    `source` and `source_rows` are the same before any logarithm that was taken of the covariance.
    """

    rows: Floats
    bins: Bins
    covariance: Covariance
    source: Covariance
    source_rows: Floats


def prepare_inputs(
    model: Model, sets: list[MockSet], source: Covariance | MockSet, threads: int | None
) -> FitInputs:
    """Align the data in `sets` with the covariance, and take logarithms if the model needs them."""
    if not isinstance(source, Covariance | MockSet):
        raise ValueError(
            f"covariance is a {type(source).__name__}, whose origin is unknown. Give a MockSet, "
            "lsscov.Estimate(matrix, n_mocks=..., x=...) or, if it is exact, "
            "lsscov.Covariance(matrix, x=...)."
        )
    aligned = []
    for mocks in sets:
        check_finite_rows(mocks.values, mocks.bins, mocks.get_name)
        order = align_bins(mocks.bins, source.bins, ("the data", "the covariance"))
        aligned.append(mocks if (order[1:] > order[:-1]).all() else mocks.select(order))
    bins = aligned[0].bins if source.bins.limits is None else source.bins
    rows = np.concatenate([apply_logarithm(model, mocks).values for mocks in aligned])
    if isinstance(source, MockSet):
        estimate = apply_logarithm(model, source).estimate(threads=threads)
        return FitInputs(rows, bins, estimate, estimate, rows)
    if not getattr(model, "logarithmic", False):
        return FitInputs(rows, bins, source, source, rows)
    source_rows = np.concatenate([mocks.values for mocks in aligned])
    mean = source_rows.mean(axis=0) if source.mean is None else source.mean
    if not mean.min() > 0:
        raise ValueError(
            "the covariance of ln P is C_ij / (mean_i mean_j), so it needs a positive mean. "
            "Choose the monopole, and cut the bins where it is not."
        )
    scaled = source.rescale(1 / mean)
    scaled = scaled.from_validated(scaled.covariance, np.log(mean), scaled.bins, scaled.noise)
    return FitInputs(rows, bins, scaled, source, source_rows)


def apply_logarithm(model: Model, mocks: MockSet) -> MockSet:
    """Return the logarithms of the mocks if the model is logarithmic, and else the mocks."""
    if not getattr(model, "logarithmic", False):
        return mocks
    if (mocks.values <= 0).any():
        row, index = find_first_true(mocks.values <= 0)
        element = mocks.bins.format_element(index)
        raise ValueError(
            f"{mocks.get_name(row)} has {mocks.values[row, index]:g} in bin {index}"
            f"{element and f' ({element})'}, which has no logarithm. Choose the monopole with "
            "columns=, cut that bin, or use wider ones."
        )
    return mocks.with_values(np.log(mocks.values))


def _build_binning(bins: Bins) -> Binning:
    if bins.limits is None:
        raise ValueError(
            "a model is averaged over the bins, and their edges are not known. Give edges=, or "
            "evenly spaced x=, with the mocks or the covariance."
        )
    lower, upper = bins.limits.T.copy()
    columns, blocks = np.empty(len(bins), dtype=np.intp), bins.split_blocks()
    for number, indices in enumerate(blocks):
        columns[indices] = number
    if bins.labels is None:
        return Binning(lower, upper, columns)
    names = [str(bins.labels[indices[0]]).casefold().rpartition(":")[2] for indices in blocks]
    orders = [int(order) for name in names if (order := parse_multipole(name)) in ("0", "2", "4")]
    return Binning(lower, upper, columns, tuple(orders) if len(orders) == len(names) else None)


def _validate_parameters(parameters: Sequence[Parameter]) -> tuple[Parameter, ...]:
    n_distinct = len({parameter.name for parameter in parameters})
    if not 1 <= n_distinct == len(parameters) <= MAX_PARAMETERS:
        raise ValueError(
            f"a model needs 1 to {MAX_PARAMETERS} parameters with distinct names, besides its "
            "linear ones. For more, sample Covariance.likelihood."
        )
    for parameter in parameters:
        is_ordered = -np.inf < parameter.low < parameter.high < np.inf
        if not is_ordered or (parameter.prior is not None and not parameter.prior[1] > 0):
            raise ValueError(f"{parameter} needs finite limits, low < high, and a prior width > 0.")
    return tuple(parameters)
