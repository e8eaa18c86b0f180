"""`RegularizedCovariance`, and the cross-fitted noise model that calibrates its errors."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from .._typing import AnyArray, Floats, Indices
from .._utils.linalg import Whitener, check_nonconstant
from .._utils.validation import as_finite_array
from ..data.bins import Bins, decode_bins, encode_bins
from ..exceptions import SingularError, TooFewMocksError
from .base import Covariance, align_covariance
from .calibration import Calibration, LinearFit, Weights, factor_templates
from .corrections import Corrections
from .layout import build_layout
from .noise import LinearMap, NoiseModel
from .provenance import ProvenanceRecord
from .stacking import CACHE_BYTES, N_FOLDS, StackedWhitener, fit_whiteners, split_folds

# A mock is an outlier if its held-out chi2 exceeds _CHI2_RATIO * median + _CHI2_OFFSET, and also
# _GAP_RATIO times that of the next mock.
_CHI2_RATIO, _CHI2_OFFSET, _GAP_RATIO = 18, 100, 3


class RegularizedCovariance(Covariance):
    """A covariance from few mocks, as `regularize_covariance` returns it.

    Its matrix gives nearly optimal weights, but not errors that cover. Those come from
    `calibrate_errors`, `likelihood`, `precision` and `effective_covariance`, which all need the
    derivatives of the model. It includes the mocks, so cuts and stored files keep the calibration.

    Parameters
    ----------
    values : ndarray, shape (n_mocks, n_bins)
        Finite, distinct mocks. `regularize_covariance` reads and checks them; call that instead.
    bins : Bins
        The bins of each mock.
    target, threads
        As for `regularize_covariance`.
    provenance : ProvenanceRecord, optional
        The record of the mocks.
    """

    _STORED_KIND = "regularized covariance"
    noise: CrossFittedNoise

    def __init__(
        self,
        values: Floats,
        bins: Bins,
        *,
        target: Covariance | ArrayLike | None = None,
        threads: int | None = None,
        provenance: ProvenanceRecord | None = None,
    ) -> None:
        check_fold_count(len(values))
        self._mean = mean = values.mean(axis=0)
        _check_variances(values, mean, bins)
        training = TrainingSet(values - mean, bins, _validate_target(target, bins), threads)
        self.bins, self.noise, self.provenance = bins, CrossFittedNoise(training), provenance

    @cached_property
    def _matrix(self) -> Floats:  # type: ignore[override]
        """The dense matrix, which `calibrate_errors` does not need."""
        return self.noise.training.whiteners[-1].build_covariance()

    @property
    def n_mocks(self) -> int:
        """The number of mocks."""
        return self.noise.n_mocks

    @property
    def dropped(self) -> list[str]:
        """The names of the mocks that ``outliers="drop"`` excluded."""
        return [] if self.provenance is None else list(self.provenance.dropped)

    @property
    def held_out_chi2(self) -> Floats:
        """Each mock's chi2 under the covariance of the other folds, shape (n_mocks,).

        It is for the bins that were regularised, before any later cut.
        """
        return self.noise.training.compute_held_out_chi2()

    def __repr__(self) -> str:
        return f"RegularizedCovariance(n_mocks={self.n_mocks}, n_bins={self.n_bins})"


def check_fold_count(n_mocks: int) -> None:
    """Raise unless every fold has a mock."""
    if n_mocks < N_FOLDS:
        raise TooFewMocksError(
            f"{n_mocks} mocks are too few to regularise: each of the {N_FOLDS} folds needs one. "
            f"Use at least {N_FOLDS} mocks, and preferably 30 or more."
        )


def find_held_out_outliers(chi2: Floats) -> Indices:
    """Return the indices of mocks whose held-out `chi2` is far above that of all the others."""
    order = np.argsort(-chi2)
    largest, limit = chi2[order], _CHI2_RATIO * np.median(chi2) + _CHI2_OFFSET
    is_gap = (largest[:-1] > limit) & (largest[:-1] > _GAP_RATIO * largest[1:])
    return np.sort(order[: np.flatnonzero(is_gap).max(initial=-1) + 1])


def _check_variances(values: Floats, mean: Floats, bins: Bins) -> None:
    """Raise if a bin is constant in the training mocks of any fold."""
    starts = [fold.start for fold in split_folds(len(values))]
    minima, maxima = np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
    is_constant = np.zeros(len(mean), dtype=bool)
    for others in ~np.eye(N_FOLDS, dtype=bool):
        is_constant |= minima[others].min(axis=0) == maxima[others].max(axis=0)
    if is_constant.any():
        index = int(is_constant.argmax())
        value, description = np.median(values[:, index]), bins.format_element(index)
        raise SingularError(
            f"bin {index}{f' ({description})' if description else ''} is constant: it is "
            f"{value:.8g} in {np.count_nonzero(values[:, index] == value)} of the {len(values)} "
            f"mocks. Cut the {np.count_nonzero(is_constant)} constant bin(s), as with select."
        )
    check_nonconstant(values.var(axis=0), mean)


def _validate_target(target: Covariance | ArrayLike | None, bins: Bins) -> Floats | None:
    """Return `target` as a positive definite matrix in the order of `bins`."""
    if target is None:
        return None
    if isinstance(target, Covariance):
        target = align_covariance(target, bins, ("target", "the mocks"), subset=True).covariance
    matrix = as_finite_array(target, "target")
    if matrix.shape != (len(bins), len(bins)):
        raise ValueError(
            f"target has shape {matrix.shape}, but the mocks have {len(bins)} bins. Give a square "
            "matrix with the same cuts; for cheap mocks, give their lsscov.estimate."
        )
    Whitener(matrix, "target")
    return np.ascontiguousarray((matrix + matrix.T) / 2)


MIN_EXCESS_MOCKS = 4  # mocks beyond the number of parameters; fewer give a Student t no variance
_SOURCE_PREFIX = "mock_bins_"


@dataclass(eq=False)
class TrainingSet:
    """The inputs of the estimator: the mocks minus their mean, their bins, and the target."""

    residuals: Floats
    bins: Bins
    target: Floats | None
    threads: int | None = None

    @cached_property
    def whiteners(self) -> list[StackedWhitener]:
        """The whitener of each fold, and then that of all mocks."""
        layout = build_layout(self.bins, self.residuals)
        return fit_whiteners(self.residuals, layout, self.target, self.threads)

    def compute_held_out_chi2(self) -> Floats:
        """Return each mock's chi2 about the mean, under the covariance of the other folds."""
        whitened = np.vstack([whitener.held_out for whitener in self.whiteners])
        return np.asarray(np.vecdot(whitened, whitened) * len(whitened) / (len(whitened) - 1))


@dataclass(frozen=True, eq=False)
class CrossFittedNoise(NoiseModel):
    """The noise of a covariance that was regularised on `training` and then mapped linearly.

    `mapping` is None, the indices of the kept bins, or a matrix of shape (n_bins, n_mock_bins).
    `is_dependent` records a compression that may depend on the mocks.
    """

    name: ClassVar[str] = "cross-fitted"
    needs_derivatives: ClassVar[bool] = True

    training: TrainingSet
    mapping: AnyArray | None = None
    is_dependent: bool = False

    @property
    def n_mocks(self) -> int:
        return len(self.training.residuals)

    def compute_precision_factor(self, n_bins: int) -> float:
        return 1.0

    def get_weights(self) -> Weights | None:
        return self.training.whiteners[-1] if self.mapping is None else None

    def compute_corrections(self, n_bins: int, n_params: int) -> Corrections:
        raise ValueError(
            "a regularised covariance has no correction factors, and its plain inverse gives "
            "uncalibrated errors (68% intervals that cover 61 to 77%). Pass the model's "
            "derivatives, of shape (n_params, n_bins), to calibrate_errors, likelihood, precision "
            "or effective_covariance."
        )

    def select_bins(self, indices: Indices) -> Self:
        if self.mapping is None and np.array_equal(indices, np.arange(len(self.training.bins))):
            return self
        mapping = indices.copy() if self.mapping is None else self.mapping[indices]
        return dataclasses.replace(self, mapping=mapping)

    def transform(
        self, apply_map: LinearMap, matrix_shape: tuple[int, ...], independent: bool | None
    ) -> Self:
        current = self._map_rows(np.eye(len(self.training.bins)))
        mapping = np.ascontiguousarray(apply_map(current).T)
        is_compression = not independent and matrix_shape[0] < matrix_shape[1]
        return type(self)(self.training, mapping, self.is_dependent or is_compression)

    def compute_residuals(self) -> Floats:
        return self._map_rows(self.training.residuals)

    def build_fold_matrices(self) -> Iterator[tuple[slice, Floats]]:
        if self.is_dependent:
            raise ValueError(
                "these bins come from a transform of a regularised covariance, whose calibration "
                "holds only if the matrix does not depend on these mocks. If so, pass "
                "independent=True to transform. If it does, use calibrate_errors on the original."
            )
        for whitener in self.training.whiteners[:-1]:
            yield whitener.fold, self._map_rows(self._map_rows(whitener.build_covariance()).T)

    def calibrate(self, fit: LinearFit) -> Calibration:
        n_mocks, design = self.n_mocks, fit.design
        if n_mocks < design.n_params + MIN_EXCESS_MOCKS:
            raise TooFewMocksError(
                f"{n_mocks} mocks are too few to calibrate {design.n_params} parameters: use at "
                f"least {design.n_params + MIN_EXCESS_MOCKS} mocks, or move linear nuisance "
                "parameters to nuisance_derivatives, with priors."
            )
        templates, held_out = zip(*self._whiten_folds(design.templates), strict=True)
        bases, triangles = factor_templates(np.array(templates), design.n_nuisance)
        amplitudes = [z @ basis[: z.shape[1]] for z, basis in zip(held_out, bases, strict=True)]
        inverses = np.linalg.inv(triangles)[:, design.n_nuisance :]
        offsets = np.vstack(
            [a @ inverse.T for a, inverse in zip(amplitudes, inverses, strict=True)]
        )
        chi2 = (np.vstack(held_out) ** 2).sum(axis=1) - (np.vstack(amplitudes) ** 2).sum(axis=1)
        prior_covariance, prior_chi2, prior_chi2_variance = fit.propagate_priors()
        chi2 = chi2 * n_mocks / (n_mocks - 1) + prior_chi2
        dof = _estimate_dof(offsets, self._map_rows(self.training.residuals) @ fit.compression.T)
        chi2_dof = design.templates.shape[1] - design.n_params
        if self.training.whiteners[-1].is_nearly_sample_covariance:
            dof = min(dof, n_mocks - chi2_dof - 1)
        return Calibration(
            offsets.T @ offsets / (n_mocks - 1) + prior_covariance,
            max(dof, 3),
            float(chi2.mean()) / chi2_dof if chi2_dof else 1.0,
            partial(_compute_p_value, chi2, chi2_dof, prior_chi2_variance),
        )

    def _whiten_folds(self, templates: Floats) -> Iterator[tuple[Floats, Floats]]:
        """Yield `templates` and the fold's own mocks, whitened with each fold's covariance."""
        if self.mapping is None:
            for stacked in self.training.whiteners[:-1]:
                yield stacked.whiten(templates), stacked.held_out
            return
        residuals = self._map_rows(self.training.residuals)
        for fold, whitener in self._get_dense_whiteners(residuals.shape[1]):
            yield whitener.whiten(templates), whitener.whiten(residuals[fold])

    def _get_dense_whiteners(self, n_bins: int) -> Iterator[tuple[slice, Whitener]]:
        if 8 * len(self.training.whiteners) * n_bins**2 < CACHE_BYTES:
            return iter(self._dense_whiteners)
        return ((fold, Whitener(matrix)) for fold, matrix in self.build_fold_matrices())

    @cached_property
    def _dense_whiteners(self) -> list[tuple[slice, Whitener]]:
        return [(fold, Whitener(matrix)) for fold, matrix in self.build_fold_matrices()]

    def _map_rows(self, rows: Floats) -> Floats:
        """Map vectors on the mocks' bins to the current bins."""
        if self.mapping is None:
            return rows
        return np.take(rows, self.mapping, 1) if self.mapping.ndim == 1 else rows @ self.mapping.T

    def encode(self) -> dict[str, Any]:
        raise ValueError(
            "only an .npz file keeps the calibration of a regularised covariance. For another "
            "code, write effective_covariance(derivatives=...).matrix, which is calibrated."
        )

    def encode_stored(self) -> dict[str, Any]:
        bins = encode_bins(self.training.bins)
        return super().encode() | {
            "mock_residuals": self.training.residuals,
            "target": self.training.target,
            "mapping": self.mapping,
            "is_dependent": self.is_dependent,
            **{_SOURCE_PREFIX + key: value for key, value in bins.items()},
        }

    @classmethod
    def decode(cls, fields: Mapping[str, AnyArray | str]) -> Self:
        residuals = as_finite_array(fields["mock_residuals"], "mock_residuals", 2)
        bin_fields = {
            key.removeprefix(_SOURCE_PREFIX): np.asarray(value)
            for key, value in fields.items()
            if key.startswith(_SOURCE_PREFIX)
        }
        target = as_finite_array(fields["target"], "target", 2) if "target" in fields else None
        training = TrainingSet(residuals, decode_bins(bin_fields, residuals.shape[1]), target)
        mapping = np.asarray(fields["mapping"]) if "mapping" in fields else None
        return cls(training, mapping, bool(fields["is_dependent"]))


def _estimate_dof(offsets: Floats, in_sample_offsets: Floats) -> float:
    """Return the degrees of freedom of the covariance of the cross-fitted `offsets`.

    It is n_mocks - 1 for independent Gaussian offsets, and lower in two cases. Weights that overfit
    correlate the offsets, because each mock enters the weights of the others; the optimism, the
    fraction by which `in_sample_offsets` are smaller, measures that. Heavy tails show in Mardia's
    kurtosis. The coefficients were chosen in simulations so that joint 95% regions cover.
    """
    n, q = offsets.shape
    basis, triangle = np.linalg.qr(offsets)
    optimism = 1 - float(np.trace(np.linalg.solve(triangle.T, in_sample_offsets.T @ basis))) / q
    leverages = (basis**2).sum(axis=1)
    kurtosis = n * float(leverages @ leverages) / (q * (q + 2)) * (n + 1) / (n - 1) - 1
    kurtosis_error = math.sqrt(8 / (q * (q + 2) * n)) * (1 - q / n)
    tail_weight = min(max(kurtosis - kurtosis_error, 0), 0.3)
    inflation = 1 + 3 * min(max(optimism, 0), 1) ** 2 + tail_weight * (5 + 0.12 * n)
    return float(q - 1 + (n - q) / inflation)


def _compute_p_value(mock_chi2: Floats, chi2_dof: int, extra_variance: float, chi2: Any) -> Any:
    """Test a power of `chi2` against the mocks' values, by a Student t prediction interval.

    The power is that which removes the skewness of an F distribution with the mocks' dispersion:
    1/3 for a chi2 distribution, and lower for noisy weights or heavy tails. `extra_variance` is the
    variance that priors add to chi2 in data, and not in the mocks.
    """
    from scipy.special import boxcox, stdtr, zeta

    n_mocks, mean = len(mock_chi2), mock_chi2.mean()
    dispersion = np.log(mock_chi2).var(ddof=1) / zeta(2, chi2_dof / 2)
    power = (2 / max(dispersion, 1) - 1) / 3 if chi2_dof > 4 else 1 / 3
    transformed = boxcox(mock_chi2 / mean, power)
    variance = transformed.var(ddof=1) + extra_variance / mean**2
    scatter = math.sqrt(variance * (1 + 1 / n_mocks))
    return stdtr(n_mocks - 1, (transformed.mean() - boxcox(chi2 / mean, power)) / scatter)
