"""Noise models: how a covariance was obtained, and so which corrections it needs."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from .._typing import AnyArray, Floats, Indices
from .._utils.validation import validate_integer
from .calibration import Calibration, LinearFit, Weights, calibrate_from_factors
from .corrections import Corrections, corrections, validate_overlap

type LinearMap = Callable[[Floats], Floats]


class NoiseModel:
    """The noise model of a covariance that is known exactly, and the base of all others."""

    name: ClassVar[str] = "exact"
    # Whether errors depend on the model's derivatives, so that `compute_corrections` raises.
    needs_derivatives: ClassVar[bool] = False

    @property
    def n_mocks(self) -> int | None:
        """The number of mocks that the covariance was estimated from, if any."""
        return None

    @property
    def overlap(self) -> float | None:
        """The correlation r, if the mocks are two overlapping sets."""
        return None

    def compute_corrections(self, n_bins: int, n_params: int) -> Corrections:
        """Return the precision factor and the error factors, which also define the likelihood."""
        return corrections(self.n_mocks or math.inf, n_bins, n_params, overlap=self.overlap)

    def compute_precision_factor(self, n_bins: int) -> float:
        """Return the factor on the inverse matrix that gives the weights of a fit."""
        return self.compute_corrections(n_bins, 1).hartlap

    def get_weights(self) -> Weights | None:
        """Return the weights of a fit, if they are known without factorising the matrix."""
        return None

    def calibrate(self, fit: LinearFit) -> Calibration:
        """Return the distribution of `fit` for data that are independent of the mocks."""
        return calibrate_from_factors(fit, self.compute_corrections)

    def compute_residuals(self) -> Floats | None:
        """Return the mocks minus their mean, on the current bins, if the model holds them."""
        return None

    def build_fold_matrices(self) -> Iterator[tuple[slice, Floats]]:
        """Yield the mocks of each cross-fitting fold, and the covariance that excludes them."""
        return iter(())

    def select_bins(self, indices: Indices) -> NoiseModel:
        """Return the model of the bins at `indices`."""
        return self

    def transform(
        self, apply_map: LinearMap, matrix_shape: tuple[int, ...], independent: bool | None
    ) -> NoiseModel:
        """Return the model after `apply_map` maps each row; the map may depend on the mocks."""
        return self

    def encode(self) -> dict[str, Any]:
        """Return the values that a file records; those that do not apply are None."""
        return {"noise": self.name, "n_mocks": self.n_mocks, "overlap": self.overlap}

    def encode_stored(self) -> dict[str, Any]:
        """Return the values that an .npz file records, which may include arrays."""
        return self.encode()

    @classmethod
    def decode(cls, fields: Mapping[str, AnyArray | str]) -> Self:
        """Return the model that `encode` recorded in `fields`, as arrays or as text."""
        return cls()


@dataclass(frozen=True)
class WishartNoise(NoiseModel):
    """The noise of a sample covariance, or of the mean of two with the correlation `correlation`.

    `source_bins` is the length of the vector before a transform that may depend on the mocks.
    """

    name: ClassVar[str] = "wishart"

    count: int
    correlation: float | None = None
    source_bins: int = 0

    @property
    def n_mocks(self) -> int:
        return self.count

    @property
    def overlap(self) -> float | None:
        return self.correlation

    def compute_corrections(self, n_bins: int, n_params: int) -> Corrections:
        if n_bins < self.source_bins:
            raise ValueError(
                f"these {n_bins} bins come from a transform of {self.source_bins}, and the factors "
                "for the smaller number hold only if its matrix does not depend on these mocks. "
                "If so, pass independent=True to transform. If it does, as in MOPED or a PCA of "
                "the same mocks, use calibrate_errors on the original estimate."
            )
        return super().compute_corrections(n_bins, n_params)

    def transform(
        self, apply_map: LinearMap, matrix_shape: tuple[int, ...], independent: bool | None
    ) -> NoiseModel:
        if independent:
            return self
        return type(self)(self.count, self.correlation, max(self.source_bins, matrix_shape[1]))

    def encode(self) -> dict[str, Any]:
        return super().encode() | {"source_bins": self.source_bins or None}

    @classmethod
    def decode(cls, fields: Mapping[str, AnyArray | str]) -> Self:
        overlap = validate_overlap(float(fields["overlap"])) if "overlap" in fields else None
        return cls(
            validate_integer(int(fields["n_mocks"]), "n_mocks", 2),
            overlap,
            int(fields.get("source_bins", "0")),
        )


class JackknifeNoise(WishartNoise):
    """The noise of a jackknife over `count` patches, approximated as that of as many mocks."""

    name: ClassVar[str] = "jackknife"
