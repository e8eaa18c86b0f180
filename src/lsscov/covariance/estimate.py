"""`Estimate`, the sample covariance, and the mean of two from overlapping sets of mocks."""

import numpy as np
from numpy.typing import ArrayLike

from .._utils.validation import validate_float, validate_integer
from ..data.alignment import check_same_bins
from ..data.bins import Bins
from .base import Covariance
from .corrections import compute_effective_count, validate_overlap
from .noise import WishartNoise
from .provenance import ProvenanceRecord


class Estimate(Covariance):
    """The sample covariance S of `n_mocks` mocks (eq. 4 of Percival et al. 2014).

    It is a `Covariance` with Wishart noise. No correction is applied to the matrix itself.

    Parameters
    ----------
    covariance : array_like, shape (n_bins, n_bins)
        S, normalised by n_mocks - 1, with no correction factor in it.
    n_mocks : int
        The number of mocks; of one set, if S is the mean of two that overlap (eq. 23).
    mean : array_like, shape (n_bins,), optional
        The mean of the mocks.
    x, edges, bins
        As for `Covariance`.
    overlap : float, optional
        The correlation r of two overlapping sets.
    """

    _STORED_KIND = "estimate"
    noise: WishartNoise

    def __init__(
        self,
        covariance: ArrayLike,
        n_mocks: int,
        *,
        mean: ArrayLike | None = None,
        x: ArrayLike | None = None,
        edges: ArrayLike | None = None,
        overlap: float | None = None,
        bins: Bins | None = None,
    ) -> None:
        super().__init__(covariance, mean=mean, x=x, edges=edges, bins=bins)
        self.noise = WishartNoise(
            validate_integer(n_mocks, "n_mocks", 2), validate_overlap(overlap)
        )

    @property
    def n_mocks(self) -> int:
        """The number of mocks; of one set, if there are two that overlap."""
        return self.noise.n_mocks

    @property
    def overlap(self) -> float | None:
        """The correlation r of two overlapping sets, or None for a single set."""
        return self.noise.overlap

    @property
    def n_effective(self) -> float:
        """The number of independent mocks that give the same noise in each matrix element."""
        return compute_effective_count(self.n_mocks, self.overlap)

    @property
    def dropped(self) -> list[str]:
        """The names of the mocks that ``outliers="drop"`` excluded."""
        return [] if self.provenance is None else list(self.provenance.dropped)

    def __repr__(self) -> str:
        overlap = "" if self.overlap is None else f", overlap={self.overlap:g}"
        origin = "" if self.noise.name == WishartNoise.name else f", noise={self.noise.name!r}"
        return f"Estimate(n_mocks={self.n_mocks}, n_bins={self.n_bins}{overlap}{origin})"


def overlap_from_areas(north: float, south: float, shared: float) -> float:
    """Return r = 2 shared / (north + south) (Table 1 of Percival et al. 2014).

    Parameters
    ----------
    north, south : float
        The areas of two survey regions that are cut from the same simulation box, in any unit.
    shared : float
        The area of the box that both use, in the same unit.

    Returns
    -------
    float
        The correlation of the two sets of mocks.
    """
    north = validate_float(north, "north", 0, strict=True)
    south = validate_float(south, "south", 0, strict=True)
    if validate_float(shared, "shared", 0) > min(north, south):
        raise ValueError(
            f"shared is {shared:g}, more than the smaller region's {min(north, south):g}. Give "
            "the two areas and then their overlap."
        )
    return 2 * shared / (north + south)


def combine_overlapping(
    first: Estimate,
    second: Estimate,
    *,
    r: float | None = None,
    areas: tuple[float, float, float] | None = None,
) -> Estimate:
    """Average the estimates from two overlapping sets (eq. 23 of Percival et al. 2014).

    The factors that the result applies are those of a weighted sum of two Wishart matrices, which
    are good to about 1%. The paper's rule, in `m1` and `m2`, fails when mocks are few.

    Parameters
    ----------
    first, second : Estimate
        Estimates from equal numbers of mocks, on the same bins.
    r : float, optional
        The correlation between the sets, from 0 to 1.
    areas : (float, float, float), optional
        In place of `r`, the arguments of `overlap_from_areas`.

    Returns
    -------
    Estimate
        Its `n_mocks` is the size of one set, and its `overlap` is r.
    """
    if (r is None) == (areas is None):
        raise ValueError("give exactly one of r and areas=(north, south, shared).")
    if areas is not None and np.shape(areas) != (3,):
        raise ValueError(f"areas must be (north, south, shared), not {areas!r}.")
    if not isinstance(first, Estimate) or not isinstance(second, Estimate):
        raise ValueError("first and second must be estimates; see lsscov.estimate.")
    if {first.noise.name, second.noise.name} != {WishartNoise.name}:
        raise ValueError(f"eq. 23 is for sample covariances, not {first!r} and {second!r}.")
    if first.overlap is not None or second.overlap is not None:
        raise ValueError("one of the estimates is already the average of two sets.")
    if (first.n_mocks, first.n_bins) != (second.n_mocks, second.n_bins):
        raise ValueError(
            f"eq. 23 is for sets of equal size and bins, not {first!r} and {second!r}. Cut them "
            "to match."
        )
    check_same_bins(second.bins, first.bins, ("the second estimate", "the first"))
    overlap = validate_overlap(r) if areas is None else overlap_from_areas(*areas)
    if np.array_equal(first.covariance, second.covariance) and overlap != 1:
        raise ValueError("the two estimates are identical, so the second adds no mocks.")
    provenance = None
    if first.provenance is not None and second.provenance is not None:
        provenance = ProvenanceRecord(first.n_bins)
        provenance.merge(first.provenance)
        provenance.merge(second.provenance)
    source_bins = max(first.noise.source_bins, second.noise.source_bins)
    return Estimate.from_validated(
        (first.covariance + second.covariance) / 2,
        None if first.mean is None or second.mean is None else (first.mean + second.mean) / 2,
        second.bins if first.x is None else first.bins,
        WishartNoise(first.n_mocks, overlap, source_bins),
        provenance,
    )
