"""The geometry of a measurement of w(theta): annuli, the survey, and the order of the points."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._typing import AnyArray, Floats, Indices, PathLike
from .._utils.validation import as_read_only, as_real_array, validate_float, validate_increasing
from ..data.binned import HasBins, find_cut_indices
from ..data.bins import W_LABEL, Bins
from ..data.edges import RADIANS, Unit
from .mask import Mask

MAX_BINS = 5000
# Beyond this angle, the flat-sky approximation has an error above 2% in sigma.
_FLAT_SKY_LIMIT = 30 * RADIANS["deg"]


class ThetaBins:
    """Adjoining annuli. Averages over them are weighted by theta dtheta.

    Parameters
    ----------
    edges : array_like, shape (n_annuli + 1,)
        Increasing, non-negative edges in `unit`, up to 180 deg.
    unit : {'rad', 'deg', 'arcmin', 'arcsec'}
        The unit of `edges`.

    Attributes
    ----------
    radians : ndarray, shape (n_annuli + 1,)
        The edges in radians.
    """

    def __init__(self, edges: ArrayLike, unit: Unit) -> None:
        if unit not in RADIANS:
            raise ValueError(f"unit is {unit!r}; use one of {list(RADIANS)}.")
        self.edges = as_read_only(validate_increasing(edges, "edges"))
        self.unit = unit
        self.radians = as_read_only(self.edges * RADIANS[unit])
        if self.radians[-1] > math.pi * (1 + 1e-12):
            raise ValueError(
                f"the last edge is {self.edges[-1]:g} {unit}, beyond pi radians (180 deg). "
                "Check the unit."
            )
        if len(self) > MAX_BINS:
            raise ValueError(f"there are {len(self)} annuli, and the limit is {MAX_BINS}.")

    @property
    def centres(self) -> Floats:
        """Midpoints of the annuli in `unit`, shaped (n_annuli,)."""
        return (self.edges[1:] + self.edges[:-1]) / 2

    @property
    def areas(self) -> Floats:
        """Flat-sky areas pi Delta[theta^2] in sr, shaped (n_annuli,)."""
        inner, outer = self.radians[:-1], self.radians[1:]
        return math.pi * (outer - inner) * (outer + inner)

    def require_flat_sky(self, remedy: str = "exclude the widest annuli") -> None:
        """Raise ValueError if the annuli extend beyond the range of the flat-sky approximation.

        Parameters
        ----------
        remedy : str
            The end of the error message.
        """
        if self.radians[-1] > _FLAT_SKY_LIMIT * (1 + 1e-12):
            raise ValueError(
                f"the last edge is {self.edges[-1]:g} {self.unit}, and beyond 30 deg the flat sky "
                f"is over 2% off in sigma. Check the unit, or {remedy}."
            )

    def __len__(self) -> int:
        return len(self.edges) - 1

    def __repr__(self) -> str:
        return f"ThetaBins({len(self)} annuli, {self.edges[0]:g} to {self.edges[-1]:g} {self.unit})"


def validate_theta_bins(bins: ThetaBins) -> ThetaBins:
    """Return `bins`; reject a plain array of edges, whose unit is unknown."""
    if not isinstance(bins, ThetaBins):
        raise ValueError(f"bins is a {type(bins).__name__}; give lsscov.ThetaBins(edges, unit).")
    return bins


class Survey:
    """The footprint of a survey and its density of galaxies.

    `len(survey)` is the number of redshift bins, and `survey[i]` selects one. Give exactly one of
    `area_sr`, `area_deg2` and `mask`.

    Parameters
    ----------
    area_sr, area_deg2 : float
        The area, in either unit.
    mask : array_like or path
        A HEALPix map of the observed fraction of each pixel, in [0, 1]: an array of 12 nside^2
        values, a .npy file, or a full-sky or partial-sky FITS file. UNSEEN and NaN mean no
        coverage. The area is the sum of the coverage. Needs the extra `masks`.
    nest : bool, optional
        Whether `mask` is in NESTED order; by default an array is in RING order. The ORDERING of a
        FITS header takes precedence.
    density_sr, density_arcmin2 : float or array_like, shape (n_redshift_bins,)
        Galaxies per unit of observed area, in exactly one of the two units. `inf` means no shot
        noise.
    """

    def __init__(
        self,
        *,
        area_sr: float | None = None,
        area_deg2: float | None = None,
        mask: ArrayLike | PathLike | Mask | None = None,
        nest: bool | None = None,
        density_sr: ArrayLike | None = None,
        density_arcmin2: ArrayLike | None = None,
    ) -> None:
        name, area = _get_exclusive_option(area_sr=area_sr, area_deg2=area_deg2, mask=mask)
        if mask is None and nest:
            raise ValueError("nest=True describes a mask; give mask= too.")
        self.mask = mask if mask is None or isinstance(mask, Mask) else Mask(mask, nest)
        if self.mask is not None:
            area = self.mask.area_sr
        self.area_sr = validate_float(area, name, 0, strict=True)
        if area_deg2 is not None:
            self.area_sr *= RADIANS["deg"] ** 2
        # The whole sky is often quoted rounded up: 41253 deg2, or 12.57 sr.
        if self.area_sr > 4 * math.pi * 1.0005:
            raise ValueError(
                f"{name} is {area:g}, more than the sphere's 4 pi sr (41253 deg2). Check the unit."
            )
        name, density = _get_exclusive_option(
            density_sr=density_sr, density_arcmin2=density_arcmin2
        )
        densities = as_real_array(density, name).astype(np.float64)
        if densities.ndim > 1 or not densities.size or not (densities > 0).all():
            raise ValueError(
                f"{name} must be a number above 0, or one for each redshift bin, not {density!r}."
            )
        densities /= 1 if density_arcmin2 is None else RADIANS["arcmin"] ** 2
        self.density_sr: Any = densities if densities.ndim else float(densities)

    @property
    def shot_noise(self) -> float:
        """1 / density in sr. Raises ValueError for more than one redshift bin."""
        if len(self) > 1:
            raise ValueError(f"this takes one redshift bin, not {len(self)}. Pass survey[i].")
        return float(1 / np.ravel(self.density_sr)[0])

    def drop_mask(self) -> Survey:
        """Return a survey with the same area and densities, and no mask.

        Returns
        -------
        Survey
            The survey for the area-only covariance.
        """
        return Survey(area_sr=self.area_sr, density_sr=self.density_sr)

    def compute_pair_fractions(self, bins: ThetaBins) -> Floats:
        """Compute the fraction of each annulus's pairs that lie in the mask.

        Parameters
        ----------
        bins : ThetaBins
            The annuli.

        Returns
        -------
        ndarray, shape (n_annuli,)
            The mean of m(x) m(y) over pairs in the annulus, divided by the mean of m. It is 1
            without a mask.
        """
        from .mask_coupling import choose_grid, compute_pair_fractions

        theta = validate_theta_bins(bins).radians
        if self.mask is None:
            return np.ones(len(bins))
        grid = choose_grid(self.mask, theta, None)
        return compute_pair_fractions(self.mask, grid, theta).clip(0)

    def __len__(self) -> int:
        return int(np.size(self.density_sr))

    def __getitem__(self, index: int) -> Survey:
        area_sr = self.area_sr if self.mask is None else None
        return Survey(area_sr=area_sr, mask=self.mask, density_sr=np.ravel(self.density_sr)[index])

    def __repr__(self) -> str:
        mask = "" if self.mask is None else f", mask=<nside {self.mask.nside}>"
        density = np.round(self.density_sr, 3).tolist()
        return f"Survey(area_sr={self.area_sr:g}{mask}, density_sr={density})"


def _get_exclusive_option(**options: Any) -> tuple[str, Any]:
    values = [(name, value) for name, value in options.items() if value is not None]
    if len(values) != 1:
        hint = " (inf for no shot noise)" if "density_sr" in options else ""
        *others, last = options
        raise ValueError(f"give exactly one of {', '.join(others)} and {last}{hint}.")
    return values[0]


type Cross = bool | Sequence[tuple[int, int]]
type Cuts = ArrayLike | Mapping[Any, ArrayLike]


class WPoints(HasBins):
    """The description of the rows of `w_covariance`, for `Covariance` and `write_covariance`.

    Parameters
    ----------
    bins, survey, cross, cuts
        The arguments that were given to `w_covariance`.

    Attributes
    ----------
    bins : Bins
        The rows. The block of redshift bins a and b has the label "w:a:b".
    pairs : ndarray of int, shape (n_pairs, 2)
        The pairs of redshift bins, in order.
    pair, annulus : ndarray of int, shape (n_bins,)
        Row i is annulus `annulus[i]` of `pairs[pair[i]]`.
    """

    def __init__(
        self,
        bins: ThetaBins,
        survey: Survey,
        *,
        cross: Cross = False,
        cuts: Cuts | None = None,
    ) -> None:
        self._theta, self.pairs = validate_theta_bins(bins), _list_pairs(cross, len(survey))
        is_selected = np.ones((len(self.pairs), len(bins)), dtype=bool)
        if cuts is not None:
            is_selected = _apply_cuts(cuts, build_annulus_bins(bins), self.pairs, len(survey))
        self.pair, self.annulus = np.nonzero(is_selected)

    @functools.cached_property
    def bins(self) -> Bins:  # type: ignore[override]
        """The rows, as `Bins`."""
        labels = np.array([f"{W_LABEL}:{a}:{b}" for a, b in self.pairs])[self.pair]
        annuli = build_annulus_bins(self._theta).take(self.annulus)
        return annuli.replace(blocks=self.pair, runs=self.pair, labels=labels)

    def __len__(self) -> int:
        return len(self.pair)


def build_annulus_bins(bins: ThetaBins) -> Bins:
    """Describe one w(theta) on the annuli `bins`."""
    return Bins(edges=bins.edges, unit=bins.unit, axis="theta")


def _list_pairs(cross: Cross, n: int) -> Indices:
    if isinstance(cross, bool | np.bool_):
        return np.column_stack(np.triu_indices(n) if cross else [np.arange(n)] * 2)
    pairs = np.asarray(cross)
    if (
        pairs.dtype.kind not in "iu"
        or pairs.shape[1:] != (2,)
        or not 0 <= pairs.min() <= pairs.max() < n
    ):
        raise ValueError(f"cross must be True, False or pairs of bins 0 to {n - 1}, not {cross!r}.")
    if len(np.unique(np.sort(pairs), axis=0)) < len(pairs):
        raise ValueError(f"cross lists a pair twice: {cross!r}. w_ab and w_ba are the same.")
    return pairs.astype(np.intp)


def _apply_cuts(cuts: Cuts, annuli: Bins, pairs: Indices, n: int) -> AnyArray:
    """Return a mask of shape (pairs, annuli). With cuts by redshift bin, both bins' cuts apply."""
    by_pair = None
    if isinstance(cuts, Mapping):
        by_pair = any(isinstance(key, tuple) for key in cuts)
        keys = list(map(tuple, pairs.tolist())) if by_pair else list(range(n))
        if set(cuts) != set(keys):
            raise ValueError(f"cuts has the keys {list(cuts)}; give a cut for each of {keys}.")
        cuts = np.array([cuts[key] for key in keys], dtype=object)
    values = np.array(cuts, dtype=object)
    if values.shape not in ((2,), (n, 2), pairs.shape):
        raise ValueError(
            f"cuts has shape {values.shape}; give (lo, hi) for all, for each of the {n} redshift "
            f"bins, or for each of the {len(pairs)} pairs."
        )
    if by_pair is None:
        by_pair = values.shape != (n, 2) or bool((np.arange(len(pairs)) == pairs.T).all())
        if not by_pair and values.shape == pairs.shape:
            raise ValueError(
                f"{n} cuts could be for the redshift bins or for the pairs. Give a dict, such as "
                "{0: (lo, hi), ...} or {(0, 1): (lo, hi), ...}."
            )
        by_pair = by_pair and values.shape in ((2,), pairs.shape)
    index = np.arange(len(annuli))
    masks = np.array(
        [np.isin(index, find_cut_indices(annuli, *ends)) for ends in values.reshape(-1, 2)]
    )
    is_selected = (
        np.broadcast_to(masks, (len(pairs), len(index))) if by_pair else masks[pairs].all(axis=1)
    )
    if not is_selected.any():
        raise ValueError("these cuts leave no pair with an annulus that both of its bins keep.")
    return np.asarray(is_selected)
