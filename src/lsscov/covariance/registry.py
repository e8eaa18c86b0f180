"""The class of each noise model that a stored file can name."""

from collections.abc import Mapping

from .._typing import AnyArray, Floats
from ..data.bins import Bins, decode_bins
from .base import Covariance
from .estimate import Estimate
from .noise import JackknifeNoise, NoiseModel, WishartNoise
from .provenance import ProvenanceRecord
from .regularized import CrossFittedNoise, RegularizedCovariance

STORED_KINDS = ("covariance", "estimate", "regularized covariance")

_CLASSES: dict[str, tuple[type[Covariance], type[NoiseModel]]] = {
    NoiseModel.name: (Covariance, NoiseModel),
    WishartNoise.name: (Estimate, WishartNoise),
    JackknifeNoise.name: (Estimate, JackknifeNoise),
    CrossFittedNoise.name: (RegularizedCovariance, CrossFittedNoise),
}


def build_covariance(
    matrix: Floats,
    mean: Floats | None,
    bins: Bins,
    fields: Mapping[str, AnyArray | str],
    provenance: ProvenanceRecord | None = None,
) -> Covariance:
    """Return the covariance whose noise model `fields` record, as arrays or as text."""
    name = str(fields.get("noise", WishartNoise.name if "n_mocks" in fields else NoiseModel.name))
    if name not in _CLASSES:
        raise ValueError(f"its noise model is {name!r}, which this lsscov does not know; upgrade")
    covariance_class, noise_class = _CLASSES[name]
    checked, noise = Covariance(matrix, mean=mean, bins=bins), noise_class.decode(fields)
    return covariance_class.from_validated(
        checked.covariance, checked.mean, bins, noise, provenance
    )


def decode_covariance(fields: Mapping[str, AnyArray]) -> Covariance:
    """Return the covariance that `Covariance.save` stored in `fields`."""
    matrix = fields["covariance"]
    bins, provenance = decode_bins(fields, len(matrix)), ProvenanceRecord.decode(fields)
    return build_covariance(matrix, fields.get("mean"), bins, fields, provenance)
