"""A HEALPix coverage map, and spherical harmonic transforms over its footprint."""

import math
import os
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._typing import AnyArray, Floats, Indices, PathLike
from .._utils.threads import get_thread_count
from .._utils.validation import as_real_array, find_first_true, import_optional

_UNSEEN = -1.6375e30
# Sums of float32 sub-pixel fractions can exceed 1 by rounding.
_MAX_COVERAGE = 1 + 1e-6
_MAX_INPUT_NSIDE = 2**29
_PIXEL_BATCH_SIZE = 1 << 20


def import_ducc() -> Any:
    """Import ducc0, which the extra `masks` installs."""
    return import_optional("ducc0", "a survey mask")


def get_healpix(nside: int, scheme: str = "NEST") -> Any:
    """Return ducc0's pixel geometry for `scheme`, "NEST" or "RING"."""
    return import_ducc().healpix.Healpix_Base(nside, scheme)


class Mask:
    """The covered pixels of a HEALPix map. Coverage is constant within a pixel.

    `pixels` are increasing NESTED indices at `nside`, and `coverage` their values in (0, 1].
    `mean_coverage` is sum m^2 / sum m, the pair fraction at zero separation.
    """

    def __init__(self, source: ArrayLike | PathLike, nest: bool | None) -> None:
        name, pixels, nside = "mask", None, None
        if isinstance(source, str | os.PathLike):
            from ..io.healpix import read_healpix_map

            name = os.fspath(source)
            source, nest, pixels, nside = read_healpix_map(name, nest)
        values = as_real_array(np.ma.filled(source, 0) if hasattr(source, "mask") else source, name)
        self.nside = _validate_nside(values, pixels, nside, bool(nest), name)
        pixels, coverage = _select_covered(values, pixels, name)
        self.area_sr = math.pi / (3 * self.nside**2) * float(coverage.sum())
        self.mean_coverage = float(np.square(coverage).sum() / coverage.sum())
        if self.nside.bit_count() > 1:
            self.nside, pixels, coverage = _sample_on_nested_grid(self.nside, pixels, coverage)
        elif not nest:
            pixels = get_healpix(self.nside).ring2nest(pixels)
        order = np.argsort(pixels)
        self.pixels: Indices = pixels[order]
        self.coverage: Floats = coverage[order]
        # The spectrum-independent terms of the last covariance, keyed by its annuli.
        self.cache: dict[bytes, Any] = {}

    def resample(self, nside: int) -> tuple[Indices, Floats]:
        """Return the NESTED pixels and their mean coverage at `nside`, a power of 2."""
        if nside >= self.nside:
            ratio = (nside // self.nside) ** 2
            pixels = (ratio * self.pixels[:, None] + np.arange(ratio)).ravel()
            return pixels, np.repeat(self.coverage, ratio)
        ratio = (self.nside // nside) ** 2
        parents = self.pixels >> (ratio.bit_length() - 1)
        starts = np.append(0, np.flatnonzero(parents[1:] != parents[:-1]) + 1)
        return parents[starts], np.add.reduceat(self.coverage, starts) / ratio

    def project_image(self, size: int) -> tuple[Floats, float, tuple[float, float]]:
        """Return an image of the coverage in Lambert's azimuthal equal-area projection.

        Also returns its half-width, and the longitude and latitude of its centre, all in degrees.
        The image is indexed [north, east], and is NaN beyond the antipode.
        """
        nside = min(self.nside, 256)
        vectors = get_healpix(nside).pix2vec(self.resample(nside)[0])
        x, y, z = vectors.sum(axis=0)
        longitude, latitude = math.atan2(y, x) % math.tau, math.atan2(z, math.hypot(x, y))
        east = np.array([-math.sin(longitude), math.cos(longitude), 0])
        centre = np.append(math.cos(latitude) * east[[1, 0]] * [1, -1], math.sin(latitude))
        radius = min(1.05 * np.linalg.norm(vectors - centre, axis=1).max() + 1 / nside, 2)
        u, v = np.meshgrid(*[np.linspace(-radius, radius, size)] * 2)
        squared = (u**2 + v**2)[..., None]
        offsets = u[..., None] * east + v[..., None] * np.cross(centre, east)
        directions = (1 - squared / 2) * centre + np.sqrt((1 - squared / 4).clip(0)) * offsets
        nside = min(self.nside, 1 << math.ceil(math.log2(size / (2 * radius))))
        (pixels, coverage), samples = self.resample(nside), get_healpix(nside).vec2pix(directions)
        indices = np.searchsorted(pixels, samples).clip(0, len(pixels) - 1)
        image = np.where(
            squared[..., 0] > 4, np.nan, coverage[indices] * (pixels[indices] == samples)
        )
        return image, math.degrees(radius), (math.degrees(longitude), math.degrees(latitude))

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"cache": {}}


def _validate_nside(
    values: AnyArray, pixels: AnyArray | None, stated_nside: Any, nest: bool, name: str
) -> int:
    """Return the map's nside, after checking it against the length or the pixel indices."""
    if values.ndim != 1:
        raise ValueError(f"{name} has shape {values.shape}; give one map of 12 nside^2 pixels.")
    nside = max(1, round(math.sqrt(len(values) / 12))) if stated_nside is None else stated_nside
    if not isinstance(nside, int) or not 1 <= nside <= _MAX_INPUT_NSIDE:
        raise ValueError(f"{name} has NSIDE = {nside!r}; it must be an integer from 1 to 2^29.")
    pixel_count = 12 * nside**2
    if pixels is None and len(values) != pixel_count:
        raise ValueError(
            f"{name} has {len(values)} pixels, but a HEALPix map has 12 nside^2, which is "
            f"{pixel_count} for nside {nside}. Give the full sky, with 0 outside the footprint."
        )
    if pixels is not None and len(pixels):
        if pixels.dtype.kind not in "iu" or not 0 <= pixels.min() <= pixels.max() < pixel_count:
            raise ValueError(
                f"{name} has pixel indices from {pixels.min()} to {pixels.max()}, but for nside "
                f"{nside} they must be integers from 0 to {pixel_count - 1}."
            )
        ordered = np.sort(pixels)
        duplicates = ordered[1:][ordered[1:] == ordered[:-1]]
        if duplicates.size:
            raise ValueError(f"{name} lists pixel {duplicates[0]} more than once.")
    if nest and nside.bit_count() > 1:
        raise ValueError(f"{name} has nside {nside}, but NESTED order requires a power of 2.")
    return nside


def _select_covered(values: AnyArray, pixels: AnyArray | None, name: str) -> tuple[Indices, Floats]:
    """Return the pixels with coverage above 0, and that coverage. UNSEEN and NaN count as 0."""
    indices = np.flatnonzero((values > 0) | (values < 0))
    indices = indices[~np.isclose(values[indices], _UNSEEN)]
    coverage = values[indices].astype(np.float64)
    pixels = indices if pixels is None else pixels[indices].astype(np.intp)
    invalid = (coverage < 0) | (coverage > _MAX_COVERAGE)
    if invalid.any():
        (i,) = find_first_true(invalid)
        raise ValueError(
            f"{name} is {coverage[i]:g} at pixel {pixels[i]}, but coverage must lie in [0, 1] "
            f"({invalid.sum()} pixels do not). Give the observed fraction of each pixel."
        )
    if not len(pixels):
        raise ValueError(f"{name} is empty: all of its {len(values)} pixels are 0, NaN or UNSEEN.")
    return pixels, coverage


def _sample_on_nested_grid(
    nside: int, pixels: Indices, coverage: Floats
) -> tuple[int, Indices, Floats]:
    """Sample a RING map, whose `nside` is not a power of 2, on a finer NESTED grid."""
    fine_nside = max(1 << nside.bit_length(), min(8 << nside.bit_length(), 1024))
    source, target = get_healpix(nside, "RING"), get_healpix(fine_nside)
    full_map = np.zeros(source.npix())
    full_map[pixels] = coverage
    batches = []
    for start in range(0, target.npix(), _PIXEL_BATCH_SIZE):
        indices = np.arange(start, min(start + _PIXEL_BATCH_SIZE, target.npix()))
        values = full_map[source.vec2pix(target.pix2vec(indices))]
        batches.append((indices[values > 0], values[values > 0]))
    fine_pixels, fine_coverage = map(np.concatenate, zip(*batches, strict=True))
    return fine_nside, fine_pixels, fine_coverage


class MaskGrid:
    """A mask at one `nside`, with single-precision transforms up to `max_ell`.

    Maps contain only the covered pixels, and the transforms visit only their rings.
    """

    def __init__(self, mask: Mask, nside: int, max_ell: int, threads: int | None) -> None:
        self.nside, self.max_ell, self.area_sr = nside, max_ell, mask.area_sr
        self.pixels, coverage = mask.resample(nside)
        self.max_coverage = float(coverage.max())
        # The observed area of each pixel, in sr.
        self.weights = (coverage * (mask.area_sr / coverage.sum())).astype(np.float32)
        rings = get_healpix(nside, "RING").sht_info()
        ring_pixels = get_healpix(nside).nest2ring(self.pixels)
        ring_starts = rings["ringstart"].astype(np.intp)
        ring_indices = np.searchsorted(ring_starts, ring_pixels, "right") - 1
        is_used = np.bincount(ring_indices, minlength=len(ring_starts)) > 0
        lengths = rings["nphi"].astype(np.intp) * is_used
        offsets = np.cumsum(lengths) - lengths
        self._positions = ring_pixels + (offsets - ring_starts)[ring_indices]
        self._buffer_size = int(lengths.sum())
        self._options = {key: rings[key][is_used] for key in ("theta", "nphi", "phi0")} | {
            "ringstart": offsets[is_used].astype(np.uintp),
            "lmax": max_ell,
            "spin": 0,
            "theta_interpol": True,
            "nthreads": get_thread_count(threads),
        }
        # The l of each coefficient, for m = 0, 1, ... in turn.
        multipoles = np.arange(max_ell + 1)
        self.ell: Indices = np.concatenate([multipoles[m:] for m in range(max_ell + 1)])
        self.alm = self.analyse(np.float32(1))
        # c_l W_l, whose Legendre series is the pair fraction.
        self.power = self.compute_mask_cross_power(self.alm)

    def analyse(self, values: Any) -> AnyArray:
        """Return the a_lm of the coverage times `values`."""
        buffer = np.zeros((1, self._buffer_size), np.float32)
        buffer[0, self._positions] = self.weights * values
        alm: AnyArray = import_ducc().sht.adjoint_synthesis(map=buffer, **self._options)[0]
        return alm

    def synthesise(self, alm: AnyArray, response: Floats) -> AnyArray:
        """Return the map of response[l] a_lm on the covered pixels."""
        filtered = alm * response.astype(np.float32)[self.ell]
        buffer: AnyArray = import_ducc().sht.synthesis(alm=filtered[None], **self._options)[0]
        values: AnyArray = buffer[self._positions]
        return values

    def compute_mask_cross_power(self, alm: AnyArray) -> Floats:
        """Return Re sum over all m of a_lm m*_lm / A, for each l."""
        products = alm.real * self.alm.real + alm.imag * self.alm.imag
        sums: Floats = 2 * np.bincount(self.ell, products) - products[: self.max_ell + 1]
        return sums / self.area_sr
