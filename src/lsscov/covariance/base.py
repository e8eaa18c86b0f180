"""`Covariance`: a matrix, the bins that it describes, and its noise model."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from .._typing import Floats, Indices, PathLike
from .._utils.linalg import SINGULAR_THRESHOLD, Whitener, check_nonconstant, check_symmetric
from .._utils.notebook import format_html
from .._utils.validation import as_finite_array, as_read_only
from ..data.alignment import align_bins
from ..data.binned import BinnedData, align_vector
from ..data.bins import Bins, encode_bins, resolve_bins
from ..data.rebinning import Rebinning
from .calibration import (
    CalibratedErrors,
    Calibration,
    DenseWeights,
    Design,
    LinearFit,
    build_design,
    build_effective_matrix,
    differentiate_model,
)
from .corrections import Corrections, EffectiveCovariance, check_uncorrected
from .likelihood import CalibratedLikelihood, Likelihood, LikelihoodKind
from .noise import NoiseModel
from .provenance import ProvenanceRecord

# A vector equals a mock if no bin differs by this many standard deviations.
_EQUAL_SIGMAS = 1e-3


class Covariance(BinnedData):
    """A covariance matrix with its bins and its noise model.

    Made directly, it is known exactly, as an analytic matrix is, and gets no finite-mock factor.
    Its subclasses, such as `Estimate`, have other noise models. The arrays are read-only, and
    every method returns a new object.

    Parameters
    ----------
    covariance : array_like, shape (n_bins, n_bins)
        The matrix, with no correction factor in it.
    mean : array_like, shape (n_bins,), optional
        The mean data vector.
    x, edges : array_like, optional
        The coordinates or edges of all the bins, or of one of several equal blocks; see `Bins`.
    bins : Bins, optional
        The full description, in place of `x` and `edges`.

    Attributes
    ----------
    bins : Bins
    noise : NoiseModel
        How the matrix was obtained. It supplies the correction factors and the likelihood.
    provenance : ProvenanceRecord or None
        The mocks that it was estimated from, if they are known.
    """

    _STORED_KIND = "covariance"

    def __init__(
        self,
        covariance: ArrayLike,
        *,
        mean: ArrayLike | None = None,
        x: ArrayLike | None = None,
        edges: ArrayLike | None = None,
        bins: Bins | None = None,
    ) -> None:
        check_uncorrected(covariance, "covariance")
        matrix = as_finite_array(covariance, "covariance", 2).copy()
        if matrix.shape[0] != matrix.shape[1] or not matrix.size:
            raise ValueError(
                f"covariance must be square, but its shape is {matrix.shape}. For an array of "
                "mocks, use lsscov.estimate."
            )
        bins = resolve_bins(bins, x, edges, len(matrix))
        if mean is not None:
            mean = align_vector(mean, bins, ("mean", "the covariance")).copy()
        self._initialize(matrix, mean, bins, NoiseModel(), None)

    def _initialize(
        self,
        matrix: Floats,
        mean: Floats | None,
        bins: Bins,
        noise: NoiseModel,
        provenance: ProvenanceRecord | None,
    ) -> None:
        self._matrix, self._mean = matrix, mean
        self.bins, self.noise, self.provenance = bins, noise, provenance

    @classmethod
    def from_validated(
        cls,
        matrix: Floats,
        mean: Floats | None,
        bins: Bins,
        noise: NoiseModel,
        provenance: ProvenanceRecord | None = None,
    ) -> Self:
        """Wrap the output of an estimator, without checking or copying it.

        Parameters
        ----------
        matrix : ndarray, shape (n_bins, n_bins)
            A finite, contiguous float64 matrix, which nothing else may modify.
        mean : ndarray, shape (n_bins,), or None
            The mean data vector.
        bins, noise, provenance
            The attributes of the result.

        Returns
        -------
        Self
        """
        result = cls.__new__(cls)
        cls._initialize(result, matrix, mean, bins, noise, provenance)
        return result

    @property
    def covariance(self) -> Floats:
        """The matrix with no factor applied, shape (n_bins, n_bins)."""
        return as_read_only(self._matrix)

    @property
    def mean(self) -> Floats | None:
        """The mean data vector, shape (n_bins,), if it is known."""
        return None if self._mean is None else as_read_only(self._mean)

    @property
    def sigma(self) -> Floats:
        """The standard deviation of each bin, shape (n_bins,)."""
        return np.sqrt(self._matrix.diagonal())

    @property
    def correlation(self) -> Floats:
        """C_ij / (sigma_i sigma_j), shape (n_bins, n_bins); NaN for a constant bin."""
        with np.errstate(invalid="ignore", divide="ignore"):
            return self._matrix / self.sigma[:, None] / self.sigma

    @property
    def hartlap(self) -> float:
        """The factor on the inverse, for the current bins; 1 for an exact covariance."""
        return self.corrections(1).hartlap

    @cached_property
    def whitener(self) -> Whitener:
        """The factorisation of the matrix, which is checked and computed on first use."""
        if self._mean is not None:
            check_nonconstant(self._matrix.diagonal(), self._mean)
        return Whitener(self._matrix)

    def corrections(self, n_params: int) -> Corrections:
        """Return the correction factors for a fit to the current bins.

        Parameters
        ----------
        n_params : int
            The number of parameters, including nuisance parameters.

        Returns
        -------
        Corrections
        """
        return self.noise.compute_corrections(self.n_bins, n_params)

    def calibrate_errors(
        self,
        derivatives: ArrayLike,
        *,
        nuisance_derivatives: ArrayLike | None = None,
        nuisance_sigma: ArrayLike | None = None,
    ) -> CalibratedErrors:
        """Return the best-fit compression of a linear model, and errors for it that cover.

        The compression is t = (D C^-1 D')^-1 D C^-1 r, for derivatives D and a residual r. For an
        `Estimate` this is MOPED (Heavens et al. 2000), with the noise of its weights included.

        Parameters
        ----------
        derivatives : array_like, shape (n_params, n_bins)
            The derivative of the model with respect to each free parameter, nuisance included, in
            the order of the bins. For a non-linear model, take them near the best fit.
        nuisance_derivatives : array_like, shape (n_nuisance, n_bins), optional
            The derivatives for linear parameters that have Gaussian priors. They are marginalised;
            residuals must be taken with them at the centres of their priors. Priors that are
            applied to the result afterwards would not be calibrated.
        nuisance_sigma : float or array_like, shape (n_nuisance,), optional
            The standard deviation of each of those priors.

        Returns
        -------
        CalibratedErrors
        """
        design = build_design(derivatives, nuisance_derivatives, nuisance_sigma, self.n_bins)
        fit, calibration = self._calibrate(design)
        return CalibratedErrors(
            fit.compression,
            calibration.parameter_covariance,
            calibration.dof,
            fit.covariance,
        )

    def precision(self, *, derivatives: ArrayLike | None = None) -> Floats:
        """Return the unbiased inverse, hartlap C^-1 (eq. 6 of Percival et al. 2014).

        Parameters
        ----------
        derivatives : array_like, shape (n_params, n_bins), optional
            If given, the result is instead the inverse of `effective_covariance`, whose Fisher
            errors need no further factor. A regularised covariance requires them.

        Returns
        -------
        ndarray, shape (n_bins, n_bins)
        """
        if derivatives is not None:
            return Whitener(
                self.effective_covariance(derivatives=derivatives).matrix
            ).compute_inverse()
        hartlap = self.hartlap
        inverse = self.whitener.compute_inverse()
        inverse *= hartlap
        return inverse

    def likelihood(
        self,
        data: ArrayLike,
        n_params: int | None = None,
        *,
        kind: LikelihoodKind = "exact",
        threads: int | None = None,
        derivatives: ArrayLike | None = None,
        model: Callable[[Floats], ArrayLike] | None = None,
        fiducial: ArrayLike | None = None,
        nuisance_derivatives: ArrayLike | None = None,
        nuisance_sigma: ArrayLike | None = None,
    ) -> Likelihood:
        """Return ln L of a model for `data`, as a function of the model vector.

        Parameters
        ----------
        data : array_like, shape (n_bins,), or Measurement
            The measurement, which must not be one of the mocks. A `Measurement` is aligned with
            the covariance; models are always in the covariance's order.
        n_params : int, optional
            The number of parameters, including nuisance parameters. A sample covariance needs it,
            or `derivatives`, for the kinds "exact" and "percival2022".
        kind : {"exact", "percival2022", "sellentin-heavens", "gaussian"}
            See `Likelihood`. A regularised covariance, and priors, allow only the default.
        threads : int, optional
            The number of threads for a stack of models.
        derivatives : array_like, shape (n_params, n_bins), optional
            As for `calibrate_errors`. A regularised covariance requires them, or `model`.
        model : callable, optional
            In place of `derivatives`, a function from an array of parameters to a model vector.
            It is differentiated numerically, with about 2 to 4 calls for each parameter.
        fiducial : array_like, shape (n_params,), optional
            The parameters at which to differentiate `model`, near the best fit.
        nuisance_derivatives, nuisance_sigma : array_like, optional
            Linear parameters to marginalise under Gaussian priors, as for `calibrate_errors`.

        Returns
        -------
        Likelihood
        """
        vector = align_vector(data, self.bins, ("data", "the covariance"))
        check_independent(self, vector, "data")
        if model is not None or fiducial is not None:
            if model is None or fiducial is None or derivatives is not None:
                raise ValueError("give either derivatives, or both model and fiducial.")
            derivatives = differentiate_model(model, fiducial, self.whitener.sigma)
        design, n_params = self._resolve_design(
            n_params, derivatives, nuisance_derivatives, nuisance_sigma
        )
        if design is not None:
            if kind != "exact":
                raise ValueError(
                    f"kind is {kind!r}, but a regularised covariance or nuisance_sigma allows only "
                    "the calibrated likelihood. Omit kind, or use effective_covariance."
                )
            return CalibratedLikelihood(
                vector, self.whitener, *self._calibrate(design), threads, self.bins
            )
        factors = self.corrections(1 if n_params is None else n_params)
        if n_params is None and self.noise.n_mocks and kind in ("exact", "percival2022"):
            raise ValueError(
                f"the {kind!r} likelihood depends on the number of parameters fitted, nuisance "
                "included. Give n_params."
            )
        has_n_params = n_params is not None
        return Likelihood(vector, self.whitener, factors, kind, threads, self.bins, has_n_params)

    def effective_covariance(
        self,
        n_params: int | None = None,
        *,
        derivatives: ArrayLike | None = None,
        nuisance_derivatives: ArrayLike | None = None,
        nuisance_sigma: ArrayLike | None = None,
    ) -> EffectiveCovariance:
        """Return the matrix that gives corrected errors in a plain Gaussian likelihood.

        For a regularised covariance, or with priors, it is valid only for the model of
        `derivatives`: it gives the best fit and the variance of `calibrate_errors`.

        Parameters
        ----------
        n_params : int, optional
            The number of parameters, including nuisance parameters; or give `derivatives`.
        derivatives : array_like, shape (n_params, n_bins), optional
            As for `calibrate_errors`. A regularised covariance requires them.
        nuisance_derivatives, nuisance_sigma : array_like, optional
            Linear parameters to marginalise in the matrix, as for `calibrate_errors`.

        Returns
        -------
        EffectiveCovariance
        """
        design, n_params = self._resolve_design(
            n_params, derivatives, nuisance_derivatives, nuisance_sigma
        )
        if design is not None:
            matrix = build_effective_matrix(self._matrix, *self._calibrate(design))
            return EffectiveCovariance(as_read_only(_symmetrize(matrix)), None)
        factors = self.corrections(1 if n_params is None else n_params)
        if n_params is None:
            raise ValueError("the effective covariance needs n_params or derivatives.")
        _ = self.whitener  # the other code will invert it, and may not notice if it is singular
        return EffectiveCovariance(as_read_only(self._matrix * factors.m2_exact), factors)

    def rescale(self, factors: ArrayLike) -> Self:
        """Return the covariance of the vector `factors` * d, on the same bins.

        Parameters
        ----------
        factors : array_like, shape (n_bins,)
            The factor on each bin, such as a change of unit, or 1 / mean for a logarithm.

        Returns
        -------
        Self
        """
        scales = align_vector(factors, self.bins, ("factors", "the covariance"))
        mean = None if self._mean is None else self._mean * scales
        noise = self.noise.transform(lambda rows: rows * scales, (self.n_bins,) * 2, True)
        matrix = self._matrix * np.outer(scales, scales)
        return self._derive(matrix, mean, self.bins, noise, np.arange(0))

    def transform(self, matrix: ArrayLike, *, independent: bool | None = None) -> Self:
        """Return the covariance of the vector M d, which has no x.

        Parameters
        ----------
        matrix : array_like, shape (n_new_bins, n_bins)
            M.
        independent : bool, optional
            Whether M was chosen without using these mocks. Correction factors for fewer bins than
            `n_bins` exist only if this is stated to be True.

        Returns
        -------
        Self
        """
        from .._kernels.lapack import multiply_matrices

        rows = np.atleast_2d(as_finite_array(matrix, "matrix"))
        if rows.ndim != 2 or rows.shape[1] != self.n_bins or not rows.size:
            raise ValueError(f"matrix must have shape (new bins, {self.n_bins}), not {rows.shape}.")
        check_symmetric(self._matrix, "the covariance")
        result = _symmetrize(multiply_matrices(multiply_matrices(rows, self._matrix), rows, True))
        # A combination that cancels has only rounding error left, which is not a variance.
        threshold = SINGULAR_THRESHOLD * (np.abs(rows) @ self.sigma) ** 2
        is_constant = np.abs(result.diagonal()) < threshold
        result[is_constant] = result[:, is_constant] = 0
        mean = (
            None if self._mean is None else multiply_matrices(rows, self._mean[None], True).ravel()
        )
        noise = self.noise.transform(lambda vectors: vectors @ rows.T, rows.shape, independent)
        return self._derive(result, mean, Bins(n_bins=len(rows)), noise, np.arange(0))

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write an .npz file for `lsscov.load` or `numpy.load`, atomically.

        Parameters
        ----------
        path : str or os.PathLike
            The file to write.
        overwrite : bool
            Whether to replace a file that holds anything other than this same result.
        """
        from ..io.stored import write_result

        fields: dict[str, Any] = {"covariance": self._matrix, "mean": self._mean}
        fields |= {"factors_applied": "none"} | self.noise.encode_stored() | encode_bins(self.bins)
        if self.provenance is not None:
            fields |= self.provenance.encode(full_paths=False)
        write_result(path, self._STORED_KIND, fields, overwrite)

    def _calibrate(self, design: Design) -> tuple[LinearFit, Calibration]:
        factor = self.noise.compute_precision_factor(self.n_bins)
        weights = self.noise.get_weights() or DenseWeights(self.whitener, factor)
        fit = LinearFit(design, weights, factor)
        return fit, self.noise.calibrate(fit)

    def _resolve_design(
        self,
        n_params: int | None,
        derivatives: ArrayLike | None,
        nuisance_derivatives: ArrayLike | None,
        nuisance_sigma: ArrayLike | None,
    ) -> tuple[Design | None, int | None]:
        """Return the design, unless factors for n_params suffice; and n_params."""
        if derivatives is None:
            if nuisance_derivatives is not None or nuisance_sigma is not None:
                raise ValueError("priors on nuisance parameters also need derivatives.")
            return None, n_params
        design = build_design(derivatives, nuisance_derivatives, nuisance_sigma, self.n_bins)
        if n_params not in (None, design.n_params):
            raise ValueError(
                f"n_params is {n_params}, but the derivatives are for {design.n_params} "
                "parameters. Differentiate every free parameter, and omit n_params."
            )
        is_needed = self.noise.needs_derivatives or design.n_nuisance
        return design if is_needed else None, design.n_params

    def _take(self, indices: Indices, bins: Bins) -> Self:
        mean = None if self._mean is None else self._mean[indices]
        matrix = self._matrix[np.ix_(indices, indices)]
        return self._derive(matrix, mean, bins, self.noise.select_bins(indices), indices)

    def _apply_rebinning(self, rebinning: Rebinning) -> Self:
        check_symmetric(self._matrix, "the covariance")
        matrix = _symmetrize(rebinning.apply(rebinning.apply(self._matrix).T))
        mean = None if self._mean is None else rebinning.apply(self._mean)
        noise = self.noise.transform(rebinning.apply, (len(matrix), self.n_bins), True)
        return self._derive(matrix, mean, rebinning.bins, noise, np.arange(0))

    def _derive(
        self, matrix: Floats, mean: Floats | None, bins: Bins, noise: NoiseModel, kept: Indices
    ) -> Self:
        """Return a covariance from the same mocks, whose values in the bins `kept` remain."""
        provenance = self.provenance and self.provenance.select_bins(kept)
        return self.from_validated(matrix, mean, bins, noise, provenance)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(n_bins={self.n_bins})"

    def _repr_html_(self) -> str:
        fields = {
            "noise": self.noise.name,
            "n_mocks": self.noise.n_mocks,
            "overlap": self.noise.overlap,
        }
        fields |= {"n_bins": self.n_bins, "unit of x": self.unit}
        with np.errstate(invalid="ignore"):
            elements = {"block": self.labels, "x": self.x, "mean": self.mean, "sigma": self.sigma}
        return format_html(type(self).__name__, fields, bins=elements)


def align_covariance[T: Covariance](
    covariance: T, bins: Bins, names: tuple[str, str], *, subset: bool = False
) -> T:
    """Return `covariance` in the order of `bins`; with `subset`, only its block for them."""
    indices = align_bins(covariance.bins, bins, names, subset=subset)
    is_identity = np.array_equal(indices, np.arange(covariance.n_bins))
    return covariance if is_identity else covariance.select(indices)


def find_training_mocks(covariance: Covariance, rows: Floats) -> Indices | None:
    """Return each row's index among the mocks that `covariance` holds, if any; -1 if absent."""
    residuals = covariance.noise.compute_residuals()
    if residuals is None or covariance.mean is None:
        return None
    scale = residuals.std(axis=0)
    training, queries = residuals / scale, (rows - covariance.mean) / scale
    nearest = (np.vecdot(training, training) - 2 * queries @ training.T).argmin(axis=1)
    is_equal = np.abs(queries - training[nearest]).max(axis=1) < _EQUAL_SIGMAS
    return np.where(is_equal, nearest, -1)


def check_independent(covariance: Covariance, vector: Floats, name: str) -> None:
    """Raise if `vector` is one of the mocks of `covariance`, whose factors assume it is not."""
    record = covariance.provenance
    found = None if record is None else record.find_sampled_mocks(vector[None])
    if record is not None and found is not None:
        if found[0] < 0:
            return
        mock_name = record.format_sampled_mock(found[0])
    else:  # a record has no values after rebinning; in one or two bins, chance can explain a match
        found = find_training_mocks(covariance, vector[None]) if len(vector) > 2 else None
        if found is None or found[0] < 0:
            return
        mock_name = f"mock {found[0]}"
    raise ValueError(
        f"{name} equals {mock_name}, one of the mocks that gave the covariance, so its chi2 and "
        "its errors would be biased. Estimate the covariance without that mock, as with "
        "MockSet.drop; fit_mocks fits every mock correctly."
    )


def _symmetrize(matrix: Floats) -> Floats:
    return np.ascontiguousarray((matrix + matrix.T) / 2)
