"""A closed-form approximation to the coupling of modes by a mask.

Each annulus i sees an effective spectrum E_il, the transform of the correlation function times a
weight g_i(theta). That weight follows from the mask's three-point function, integrated over the
annulus. docs/methods.md gives the formulae.
"""

import math
from collections.abc import Iterator

import numpy as np

from .._kernels import lapack, simd
from .._kernels.spline import Spline
from .._typing import Floats, Indices, Progress
from .mask import Mask, MaskGrid, import_ducc
from .modes import CurvedSky

MAX_NSIDE = 2048
_MIN_PIXEL_COUNT = 4000
# The fraction of the mask's power allowed above l = 2 nside, divided by nside. Power at high l
# affects fewer modes, so the allowed fraction grows with the resolution.
_MAX_UNRESOLVED_POWER = 0.08 / 512
# Multipoles above this many radians across the narrowest annulus contribute negligibly.
_RESOLVED_PHASE = 4 * math.pi
# Spacing in ln theta of the annuli between which g_i is interpolated.
_NODE_SPACING = 0.5
# Relative to the pair fraction at zero separation.
_MIN_DENOMINATOR = 0.01
_LEGENDRE_BATCH_SIZE = 1 << 19


def compute_taper(max_ell: int) -> Floats:
    """Return T_l, which is 1 up to max_ell / 2 and decreases to 0 at `max_ell`."""
    taper: Floats = np.cos(math.pi * (np.arange(max_ell + 1) / max_ell - 0.5).clip(0)) ** 2
    return taper


def compute_mode_counts(max_ell: int) -> Floats:
    """Return c_l = (2l + 1) / (4 pi)."""
    return np.arange(0.5, max_ell + 1, dtype=np.float64) / (2 * math.pi)


def iterate_legendre(theta: Floats, max_ell: int) -> Iterator[tuple[slice, Floats]]:
    """Yield slices of `theta`, and P_l(cos theta) there, shaped (max_ell + 1, angles)."""
    step = max(64, _LEGENDRE_BATCH_SIZE // max_ell // 8 * 8)
    for start in range(0, len(theta), step):
        batch = slice(start, start + step)
        yield batch, simd.annuli.tabulate_legendre(2 * np.sin(theta[batch] / 2) ** 2, max_ell)


def choose_grid(mask: Mask, theta: Floats, threads: int | None) -> MaskGrid:
    """Return the coarsest grid that resolves either the mask or the annuli with edges `theta`."""
    nside = 32
    while nside < MAX_NSIDE and 3 * nside**2 * mask.area_sr < math.pi * _MIN_PIXEL_COUNT:
        nside *= 2
    while True:
        grid = MaskGrid(mask, nside, 2 * nside, threads)
        if (
            1 - grid.power.sum() / mask.mean_coverage < _MAX_UNRESOLVED_POWER * nside
            or grid.max_ell * np.diff(theta).min() > _RESOLVED_PHASE
            or nside == MAX_NSIDE
        ):
            return grid
        nside *= 2


def compute_pair_fractions(mask: Mask, grid: MaskGrid, theta: Floats) -> Floats:
    """Return the fraction of each annulus's pairs that lie in the mask."""
    inner, outer = np.sin(theta[:-1] / 2), np.sin(theta[1:] / 2)
    mean_sine = 2 / 3 * (inner**2 + inner * outer + outer**2) / (inner + outer)
    responses = CurvedSky().compute_responses(theta, grid.max_ell)
    power, slope = _continue_power(grid.power[None], mask.mean_coverage)
    fractions: Floats = responses @ power[0] + slope[0] * mean_sine
    return fractions


def _continue_power(power: Floats, totals: Floats | float) -> tuple[Floats, Floats]:
    """Continue Legendre series beyond their band limit, so that they equal `totals` at theta = 0.

    Sharp edges give a spectrum proportional to l^-3, such as that of sin(theta / 2), whose
    coefficients are -2 / ((2l - 1)(2l + 3)). Returns new series, and the multiple of
    sin(theta / 2) to add to each.
    """
    ell, taper = np.arange(power.shape[1]), compute_taper(power.shape[1] - 1)
    sine_power, tapered = -2 * taper / ((2 * ell - 1) * (2 * ell + 3)), power * taper
    slopes = (tapered.sum(axis=1) - totals)[:, None] / sine_power.sum()
    return tapered - slopes * sine_power, slopes


class ModeCoupling:
    """The weights g_i(theta) / sqrt(f_i), for annuli whose mean Legendre polynomials are B_il.

    `responses` holds B_il up to the largest l to couple, and `min_fractions` bounds the
    band-limited pair fractions from below. With `mean_coverage`, the mask's spectra are continued
    beyond the band limit of `grid`. With `centres`, in radians, the weights are computed for a few
    annuli and interpolated to the others.
    """

    def __init__(
        self,
        grid: MaskGrid,
        responses: Floats,
        min_fractions: Floats,
        mean_coverage: float | None = None,
        centres: Floats | None = None,
        progress: Progress | None = None,
    ) -> None:
        self.responses, self.max_ell = responses, responses.shape[1] - 1
        self._area_sr, self._mask_power = grid.area_sr, grid.power
        responses = responses[:, : grid.max_ell + 1]
        self.fractions: Floats = np.maximum(responses @ grid.power, min_fractions)
        misc, node_count = import_ducc().misc, 3 * self.max_ell // 2
        self._theta, self._weights = misc.GL_thetas(node_count), misc.GL_weights(node_count, 1)
        nodes, self._interpolation = _choose_nodes(len(responses), centres, 2 / grid.nside)

        triple_power = np.empty((len(nodes), grid.max_ell + 1))
        for index, response in enumerate(responses[nodes]):
            neighbours = grid.synthesise(grid.alm, response)
            triple_power[index] = grid.compute_mask_cross_power(grid.analyse(neighbours))
            if progress is not None:
                progress(index + 1, len(nodes))
        root_spectrum = np.zeros(grid.max_ell + 1)
        for batch, legendre in iterate_legendre(self._theta, grid.max_ell):
            roots = np.sqrt(lapack.multiply_matrices(grid.power[None], legendre).clip(0))
            root_spectrum += lapack.multiply_matrices(roots * self._weights[batch], legendre, True)[
                0
            ]
        root_power = responses[nodes] * root_spectrum * compute_mode_counts(grid.max_ell)
        roots = np.sqrt(self.fractions[nodes, None])
        root_power *= roots
        slopes = np.zeros((len(nodes), 1))
        if mean_coverage is not None:
            triple_power, slopes = _continue_power(
                triple_power, mean_coverage * root_power.sum(axis=1)
            )
        series = np.vstack([triple_power, root_power])
        values = [
            lapack.multiply_matrices(series, P)
            for _, P in iterate_legendre(self._theta, grid.max_ell)
        ]
        numerators, denominators = np.split(np.hstack(values), 2)
        numerators += slopes * np.sin(self._theta / 2)
        denominators = np.maximum(denominators, _MIN_DENOMINATOR * grid.power.sum())
        self._g = (numerators / denominators).clip(0, grid.max_coverage) / roots

    def couple_spectra(self, spectra: Floats) -> Floats:
        """Return the transform of (xi - I) g_i / sqrt(f_i), shaped (spectra, annuli, l).

        xi is the correlation function of each row of `spectra`, and I its integral constraint.
        """
        power = spectra * compute_mode_counts(self.max_ell)
        constraints = (spectra[:, : len(self._mask_power)] @ self._mask_power)[
            :, None
        ] / self._area_sr
        coupled = np.zeros((len(spectra) * len(self._g), self.max_ell + 1))
        for batch, legendre in iterate_legendre(self._theta, self.max_ell):
            correlations = (
                lapack.multiply_matrices(power, legendre) - constraints
            ) * self._weights[batch]
            weighted = correlations[:, None] * self._g[:, batch]
            coupled += lapack.multiply_matrices(weighted.reshape(len(coupled), -1), legendre, True)
        by_spectrum = coupled.reshape(len(spectra), len(self._g), -1)
        if self._interpolation is None:
            return by_spectrum
        return np.array(
            [lapack.multiply_matrices(self._interpolation, rows) for rows in by_spectrum]
        )

    def sum_modes(self, effective: Floats, terms: Indices) -> Floats:
        """Return 2 sum_l c_l B_il B_jl E_il E'_jl / A, symmetrised, for each block of `terms`.

        `effective` broadcasts to (spectra, annuli, l). Block f averages over the pairs of spectra
        (E, E') with indices terms[:, :, f].
        """
        scale = np.sqrt(compute_mode_counts(self.max_ell) / self._area_sr)
        rows = effective * (self.responses * scale)
        blocks = np.zeros((terms.shape[2], len(self.responses), len(self.responses)))
        for term in terms:
            for block, (first, second) in zip(blocks, term.T, strict=True):
                block += lapack.multiply_matrices(rows[first], rows[second], True)
        return (blocks + blocks.transpose(0, 2, 1)) / len(terms)


def _choose_nodes(
    count: int, centres: Floats | None, resolution: float
) -> tuple[Indices, Floats | None]:
    """Return the annuli to compute, and the matrix that interpolates from them to all."""
    if centres is not None:
        positions = np.log(centres + resolution)
        node_count = max(4, 1 + math.ceil((positions[-1] - positions[0]) / _NODE_SPACING))
        targets = np.linspace(positions[0], positions[-1], node_count)
        nodes = np.unique(np.abs(positions - targets[:, None]).argmin(axis=1))
        if 4 <= len(nodes) < count:
            return nodes, Spline(positions[nodes], np.eye(len(nodes)))(positions)
    return np.arange(count), None
