"""A likelihood for cobaya, configured from its YAML file."""

import inspect
import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from cobaya.likelihood import Likelihood as BaseLikelihood
from cobaya.log import LoggedError
from cobaya.tools import get_external_function, str_to_list

from .._typing import Floats
from ..covariance.base import Covariance, align_covariance
from ..covariance.calibration import differentiate_model
from ..covariance.likelihood import Likelihood, LikelihoodKind
from ..data.binned import Measurement, align_vector, find_cut_indices
from ..mocks.estimators import estimate_jackknife, regularize_covariance
from ..mocks.joining import join_vectors
from ..mocks.reading import ReadOptions, estimate, read_data
from ..serialization import read_covariance

_ESTIMATORS: dict[str, Callable[..., Covariance]] = {
    "sample": estimate,
    "regularized": regularize_covariance,
    "jackknife": estimate_jackknife,
}
# Normalised derivatives that are independent by less than this differ only by numerical error.
_RANK_THRESHOLD = 1e-6


class CobayaLikelihood(BaseLikelihood):  # type: ignore[misc]
    """The likelihood of a measurement, including the noise of its covariance.

    The attributes are the options of its block in cobaya's input.

    Attributes
    ----------
    data : str or dict
        A file; or a dict with `path` and options of `read_data`; or a dict from names to either,
        for `join_vectors`.
    covariance : str or dict
        A file; or a dict with `path` and arguments of `read_covariance`; or a dict with `mocks`,
        an `estimator` ("sample", "regularized" or "jackknife") and options of `read_mocks`.
    cut : list or dict, optional
        [lo, hi] in the unit of the data's x, or a dict with such a list for each block.
    model : str or callable
        A function, in cobaya's notation. Its first argument receives the `Bins` after the cut, and
        it returns the prediction for them, shape (n_bins,). An argument named `provider` receives
        cobaya's provider. The others are parameters, which are optional if they have a default.
    requires : dict or list, optional
        The quantities that `model` obtains from cobaya's theory codes.
    fiducial : dict, optional
        A value near the best fit for each sampled parameter, at which `model` is differentiated.
        A regularised covariance requires it.
    kind : {"exact", "percival2022", "sellentin-heavens", "gaussian"}
        See `Likelihood`.
    """

    data: Any = None
    covariance: Any = None
    cut: Any = None
    model: Any = None
    requires: Any = None
    fiducial: Any = None
    kind: LikelihoodKind = "exact"
    # By default cobaya turns an exception into ln L = -inf, which would truncate the posterior.
    stop_at_error: bool = True

    def initialize(self) -> None:
        """Read the data and the covariance, and load the model."""
        for option in ("data", "covariance", "model"):
            if getattr(self, option) is None:
                raise ValueError(f"the likelihood {self.get_name()!r} needs the option {option!r}.")
        self.measurement, self.cut_covariance = _apply_cut(
            _read_measurement(self.data), _read_covariance(self.covariance), self.cut
        )
        self._function = get_external_function(self.model, name=self.get_name())
        arguments = list(inspect.signature(self._function).parameters.values())[1:]
        self._accepts_any = any(one.kind is one.VAR_KEYWORD for one in arguments)
        self._arguments = {
            one.name: one.default is one.empty
            for one in arguments
            if one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL)
        }
        self._needs_provider = self._arguments.pop("provider", None) is not None
        self.likelihood: Likelihood | None = None
        self._prediction: Any = None

    def get_requirements(self) -> dict[str, Any]:
        """Return the model's arguments that have no default, and the option `requires`."""
        required = [name for name, is_required in self._arguments.items() if is_required]
        if isinstance(self.requires, Mapping):
            return dict.fromkeys(required) | dict(self.requires)
        return dict.fromkeys([*required, *str_to_list(self.requires or [])])

    def get_can_support_params(self) -> list[str]:
        """Return the model's arguments that have a default."""
        return [name for name, is_required in self._arguments.items() if not is_required]

    def initialize_with_provider(self, provider: Any) -> None:
        """Count the sampled parameters, and build the likelihood.

        Parameters
        ----------
        provider : cobaya.theory.Provider
            It gives access to the other components of the run.
        """
        super().initialize_with_provider(provider)
        run, covariance = provider.model, self.cut_covariance
        likelihoods = set(run.likelihood.values())
        # The number of likelihoods that constrain each of this one's sampled parameters.
        likelihood_counts = {
            name: len(likelihoods.intersection(components))
            for name, components in run.sampled_dependence.items()
            if self in components
        }
        names = self.sampled_params = list(likelihood_counts)
        if not names or (self.fiducial is None and covariance.noise.needs_derivatives):
            raise ValueError(
                f"{self.get_name()!r} has a regularised covariance, so it needs the option "
                f"'fiducial', with a value near the best fit for each of {names}."
                if names
                else f"the model of {self.get_name()!r} depends on no sampled parameter. Its first "
                "argument receives the bins, and the parameters follow."
            )
        fractions = 1 / np.array(list(likelihood_counts.values()))
        derivatives, n_params = None, min(len(names), covariance.n_bins)
        if self.fiducial is None:
            fractions *= n_params / len(names)
        else:
            derivatives = self._differentiate(run)
            whitened = covariance.whitener.whiten(derivatives)
            whitened *= covariance.noise.compute_precision_factor(covariance.n_bins) ** 0.5
            priors = dict(zip(run.prior.params, run.prior.pdf, strict=True))
            fractions *= _compute_data_fractions(whitened, [priors[name].std() for name in names])
            derivatives = derivatives[_find_independent_rows(whitened)]
            n_params = len(derivatives)
        likelihood = covariance.likelihood(
            self.measurement, n_params, kind=self.kind, derivatives=derivatives
        )
        self.n_constrained = float(np.clip(fractions.sum(), 0, n_params))
        self.likelihood = likelihood.discount_parameters(n_params - self.n_constrained)
        self.set_cache_size(3)  # discards the placeholders that `logp` has returned so far
        self.mpi_info(
            "%r; sampled parameters %s, of which these data constrain %.2f.",
            covariance, names, self.n_constrained,
        )  # fmt: skip

    def logp(self, _derived: Any = None, **parameters: Any) -> float:
        """Return ln L, which is -inf if the prediction is not finite.

        Parameters
        ----------
        _derived : dict, optional
            Cobaya's output parameters; none is set.
        **parameters : float
            The values of the input parameters.

        Returns
        -------
        float
        """
        if not self._accepts_any:
            parameters = {k: value for k, value in parameters.items() if k in self._arguments}
        if self._needs_provider:
            parameters["provider"] = self.provider
        self._prediction = self._function(self.measurement.bins, **parameters)
        if np.shape(self._prediction) != (self.measurement.n_bins,):
            raise LoggedError(
                self.log,
                f"the model returned shape {np.shape(self._prediction)}, but there are "
                f"{self.measurement.n_bins} bins after the cut. Return one value for each element "
                "of its first argument.",
            )
        return 0.0 if self.likelihood is None else float(self.likelihood(self._prediction))

    def _differentiate(self, run: Any) -> Floats:
        """Return the derivatives for the sampled parameters, through any theory codes."""
        names, all_names = self.sampled_params, list(run.prior.params)
        is_mapping = isinstance(self.fiducial, Mapping)
        if not is_mapping or not set(names) <= set(self.fiducial) <= set(all_names):
            raise ValueError(
                f"fiducial is {self.fiducial!r}; give a value for each of the sampled parameters "
                f"{names}, by name."
            )
        # Cobaya may not have reached the other components yet. Repeating their call is allowed.
        for component in run.components:
            if isinstance(component, CobayaLikelihood):
                component.provider = self.provider
            else:
                component.initialize_with_provider(self.provider)
        start = run.prior.reference(warn_if_no_ref=False, random_state=np.random.default_rng(0))
        point = dict(zip(all_names, start, strict=True)) | dict(self.fiducial)

        def predict_vector(values: Floats) -> Floats:
            self._prediction, current = None, point | dict(zip(names, values.tolist(), strict=True))
            run.loglikes(current, return_derived=False, cached=False)
            if self._prediction is None:
                raise ValueError(f"another component failed at {current}. Change fiducial.")
            name = f"the model at {current}"
            return align_vector(self._prediction, self.measurement.bins, (name, "the data"))

        fiducial = [point[name] for name in names]
        derivatives = differentiate_model(predict_vector, fiducial, self.cut_covariance.sigma)
        # A theory code may have parameters that do not affect these data.
        is_zero = dict(zip(names, ~derivatives.any(axis=1), strict=True))
        constant = [name for name in names if is_zero[name] and name in self.input_params]
        if constant or not derivatives.any():
            raise ValueError(
                f"the model does not change with {constant or names} at fiducial="
                f"{self.fiducial!r}. Choose a point at which it does, or fix those parameters."
            )
        return derivatives


def _split_options(value: Any, name: str, allowed: tuple[str, ...]) -> dict[str, Any]:
    """Return a block as a dict, given its own keys: first that of its source, then the others."""
    options = dict(value) if isinstance(value, Mapping) else {allowed[0]: value}
    known = [*allowed, *ReadOptions.__annotations__]
    if allowed[0] not in options or not set(options) <= set(known):
        raise ValueError(
            f"{name} has the keys {list(options)}; give {allowed[0]!r}, and any of {known[1:]}."
        )
    return options


def _read_measurement(value: Any) -> Measurement:
    is_joint = isinstance(value, Mapping) and "path" not in value
    if is_joint and ReadOptions.__annotations__.keys().isdisjoint(value):
        parts: dict[str, Measurement] = {k: _read_measurement(part) for k, part in value.items()}
        return join_vectors(parts)
    return read_data(**_split_options(value, "data", ("path",)))


def _read_covariance(value: Any) -> Covariance:
    if isinstance(value, Mapping) and "mocks" in value:
        options = _split_options(value, "covariance", ("mocks", "estimator", "outliers"))
        estimator = options.pop("estimator", "sample")
        if estimator not in _ESTIMATORS:
            raise ValueError(f"estimator is {estimator!r}; use one of {list(_ESTIMATORS)}.")
        return _ESTIMATORS[estimator](options.pop("mocks"), **options)
    options = _split_options(value, "covariance", ("path", "n_mocks", "exact"))
    covariance = read_covariance(**options)
    if not isinstance(covariance, Covariance):
        raise ValueError(
            f"{os.fspath(options['path'])} does not record how its matrix was obtained. Give "
            "covariance as a block with 'path', and either 'n_mocks' or 'exact: true'."
        )
    return covariance


def _apply_cut(
    data: Measurement, covariance: Covariance, cut: Any
) -> tuple[Measurement, Covariance]:
    """Return both on the same bins. The covariance is for all the data, or includes those kept."""
    names = ("the covariance", data.name)
    has_all_bins = covariance.n_bins == data.n_bins
    if has_all_bins:
        covariance = align_covariance(covariance, data.bins, names)
        data = data if data.x is not None else data.with_bins(covariance.bins)
    if cut is not None:
        if not isinstance(cut, Mapping) and np.shape(cut) != (2,):
            raise ValueError(f"cut is {cut!r}; give [lo, hi], or such a list for each block.")
        kept = find_cut_indices(data.bins, *([cut] if isinstance(cut, Mapping) else cut))
        data, covariance = (
            data.select(kept),
            covariance.select(kept) if has_all_bins else covariance,
        )
    if not has_all_bins:
        covariance = align_covariance(covariance, data.bins, names, subset=True)
    return data, covariance.with_bins(data.bins)


def _compute_data_fractions(whitened: Floats, prior_sigma: list[float]) -> Floats:
    """Return the fraction of each parameter that the data constrain, as opposed to its prior.

    This is the diagonal of F (F + P)^-1, for the Fisher matrix F and the priors' precision P.
    """
    scales = np.linalg.norm(whitened, axis=1)
    scales[scales == 0] = 1
    fisher = (whitened @ whitened.T) / np.outer(scales, scales)
    precision = np.nan_to_num(1 / (np.array(prior_sigma) * scales) ** 2)
    inverse = np.linalg.pinv(fisher + np.diag(precision), _RANK_THRESHOLD**2, hermitian=True)
    return np.asarray((fisher @ inverse).diagonal())


def _find_independent_rows(whitened: Floats) -> list[int]:
    """Return rows that span the others, which suffice to compress the data."""
    from scipy.linalg import qr

    norms = np.linalg.norm(whitened, axis=1)
    triangle, pivots = qr(whitened.T / np.where(norms > 0, norms, 1), mode="r", pivoting=True)
    return sorted(pivots[: np.count_nonzero(np.abs(triangle.diagonal()) > _RANK_THRESHOLD)])
