"""The exact Gaussian covariance on a mask, for a band-limited version of the problem.

With w_i = d' Q_i d, the covariance is a sum of traces tr(Q_i S Q_j S'). They are computed with
dense matrices on a coarse grid, and estimated with random probes on a fine one.
"""

import itertools
import math

import numpy as np

from .._typing import AnyArray, Floats, Indices
from .mask import Mask, MaskGrid, get_healpix
from .mask_coupling import ModeCoupling, compute_mode_counts, compute_taper, iterate_legendre
from .modes import CurvedSky, ModeVariance

MULTIPOLES_PER_NSIDE = 3
# Largest relative residuals of the low-rank bases for the annuli and for the spectra.
_KERNEL_TOLERANCE, _SPECTRUM_TOLERANCE = 3e-3, 2e-2
# Step of the tables of Legendre series, in radians of phase at the band limit.
_TABLE_PHASE_STEP = 1 / 16
_TILE_SIZE = 256


class BandLimitedProblem:
    """The annuli and spectra tapered to zero at l = 3 `nside`, on the mask at that `nside`.

    Power above the taper counts as shot noise. Each method returns blocks, ordered as
    `variance.terms`, without the diagonal N N term. `variance` is as for `apply_mask`.
    """

    def __init__(
        self,
        mask: Mask,
        nside: int,
        theta: Floats,
        fractions: Floats,
        variance: ModeVariance,
        threads: int | None,
    ) -> None:
        max_ell = MULTIPOLES_PER_NSIDE * nside
        self.grid, self._terms = MaskGrid(mask, nside, max_ell, threads), variance.terms
        taper, counts = compute_taper(max_ell), compute_mode_counts(max_ell)
        responses = CurvedSky().compute_responses(theta, max_ell) * taper
        mixing, self._kernels = _reduce_rank(responses, counts**0.5, _KERNEL_TOLERANCE)
        self._coupling = ModeCoupling(self.grid, mixing @ self._kernels, fractions / 3)
        self._mixing = mixing / self._coupling.fractions[:, None]

        spectra = variance.evaluate_spectra(np.arange(max_ell + 1.0))
        white_levels = spectra[:, -1]
        autos = spectra[variance.auto_rows]
        amplitudes = autos.max(axis=1) + 1e-300
        shape = (autos / amplitudes[:, None]).mean(axis=0) + 1e-9
        signals = (spectra - white_levels[:, None]) * taper
        scales = np.outer(amplitudes**0.5, amplitudes**0.5)[np.triu_indices(len(autos))]
        coefficients, self._basis = _reduce_rank(
            signals, counts**-0.5 / shape, _SPECTRUM_TOLERANCE, scales
        )
        noise = mask.mean_coverage * (variance.noise + white_levels)
        # Each spectrum as a combination of the basis and, last, of unit shot noise.
        self._coefficients = np.column_stack([coefficients, noise])
        self._probe_amplitudes = np.linalg.norm(coefficients @ self._basis, axis=0) ** 0.5
        # One non-negative spectrum is the variance of its own probes, which halves the transforms.
        self._is_own_variance = len(self._basis) == 1 and self._basis.min() > -1e-6
        if self._is_own_variance:
            self._probe_amplitudes = self._basis[0].clip(0) ** 0.5

    @property
    def dense_bytes(self) -> int:
        """The memory that `compute_dense_trace` needs for its matrices."""
        return 4 * (len(self._kernels) + len(self._basis) + 4) * len(self.grid.pixels) ** 2

    @property
    def transforms_per_probe(self) -> int:
        """The number of harmonic transforms in one call of `sample_trace`."""
        return 2 * (len(self._kernels) + 1) * (len(self._basis) + (not self._is_own_variance))

    def compute_closed_form(self) -> Floats:
        """Return the closed-form approximation, less the integral constraint on the noise."""
        coupling, noise = self._coupling, self._coefficients[:, -1, None, None]
        noise = noise / np.sqrt(coupling.fractions[:, None])
        signal = np.tensordot(self._coefficients[:, :-1], coupling.couple_spectra(self._basis), 1)
        blocks = coupling.sum_modes(signal + noise, self._terms)
        blocks -= coupling.sum_modes(noise, self._terms)
        # The closed form omits this term, which the traces also omit: the difference includes it.
        return blocks - self._combine_traces(self._compute_noise_constraint())

    def compute_dense_trace(self) -> Floats:
        """Return the exact blocks, from matrices over pairs of pixels."""
        kernel_count, basis_count = len(self._kernels), len(self._basis)
        series = np.vstack([self._kernels / self.grid.area_sr, self._basis])
        Q, S = np.split(_tabulate_pairs(self.grid, series), [kernel_count])
        unit = np.sqrt(self.grid.weights / np.float32(self.grid.area_sr))
        for matrix in Q:  # project out the mean density
            matrix -= np.outer(matrix @ unit, unit)
            matrix -= np.outer(unit, unit @ matrix)
        traces = np.zeros((kernel_count * (basis_count + 1),) * 2)
        tiles = [slice(start, start + _TILE_SIZE) for start in range(0, len(unit), _TILE_SIZE)]
        for rows, columns in itertools.combinations_with_replacement(tiles, 2):
            QS = Q[:, None, rows] @ S[None, :, columns].swapaxes(2, 3)
            SQ = QS.swapaxes(2, 3)
            if rows != columns:
                SQ = S[None, :, rows] @ Q[:, None, columns].swapaxes(2, 3)
            left, right = (
                np.concatenate([products, Q[:, None, rows, columns]], axis=1).reshape(
                    len(traces), -1
                )
                for products in (QS, SQ)
            )
            traces += (1 if rows == columns else 2) * (left @ right.T)
        tensor = traces.reshape((kernel_count, basis_count + 1) * 2).transpose(1, 3, 0, 2)
        tensor[-1, -1] = 0
        return self._combine_traces(tensor)

    def sample_trace(self, phases: AnyArray) -> Floats:
        """Return an unbiased estimate of `compute_dense_trace`, from a_lm of unit modulus."""
        grid, amplitudes, basis_count = self.grid, self._probe_amplitudes, len(self._basis)
        tensor = np.zeros((basis_count + 1,) * 2 + (len(self._kernels),) * 2)
        maps, alms = self._apply_estimators(phases, amplitudes)
        # Coefficients with m > 0 also stand for those with m < 0.
        multiplicity = np.where(np.arange(len(grid.ell)) > grid.max_ell, 2, 1).astype(np.float32)
        for s, spectrum in enumerate(self._basis):
            other_maps, other_alms = maps, alms
            if not self._is_own_variance:
                other_maps, other_alms = self._apply_estimators(
                    phases, spectrum / np.where(amplitudes > 0, amplitudes, np.inf)
                )
            tensor[s, -1] = tensor[-1, s] = (other_maps * grid.weights) @ maps.T
            for t, weights in enumerate(self._basis.astype(np.float32)):
                weighted = other_alms * (weights[grid.ell] * multiplicity)
                tensor[s, t] = weighted.view(np.float32) @ alms.view(np.float32).T
        return self._combine_traces(tensor)

    def _apply_estimators(self, phases: AnyArray, amplitudes: Floats) -> tuple[AnyArray, AnyArray]:
        """Return Q_i d for each kernel, as maps and as a_lm, where d_lm = amplitudes[l] phases."""
        grid = self.grid
        mean_weights = grid.weights / np.float32(grid.area_sr)
        field = grid.synthesise(phases, amplitudes)
        alm = grid.analyse(field - mean_weights @ field)
        maps = np.array([grid.synthesise(alm, kernel / grid.area_sr) for kernel in self._kernels])
        maps -= (maps @ mean_weights)[:, None]
        return maps, np.array([grid.analyse(values) for values in maps])

    def _compute_noise_constraint(self) -> Floats:
        """Return the change in tr(Q_i N Q_j N) from taking the mean density from the survey."""
        grid = self.grid
        maps = np.array([grid.synthesise(grid.alm, kernel) for kernel in self._kernels], np.float64)
        weighted = maps * grid.weights / grid.area_sr
        means = weighted.sum(axis=1)
        tensor = np.zeros((len(self._basis) + 1,) * 2 + (len(maps),) * 2)
        tensor[-1, -1] = (np.outer(means, means) - 2 * weighted @ maps.T) / grid.area_sr**2
        return tensor

    def _combine_traces(self, tensor: Floats) -> Floats:
        """Return blocks from tensor[s, t, i, j] = tr(Q_i S_s Q_j S_t), which is in the bases."""
        first, second = self._coefficients[self._terms.swapaxes(0, 1)]
        weights = np.einsum("nfs,nft->fst", first, second) / len(self._terms)
        blocks = np.tensordot(weights + weights.swapaxes(1, 2), tensor, 2)
        result: Floats = self._mixing @ ((blocks + blocks.swapaxes(1, 2)) / 2) @ self._mixing.T
        return result


def draw_phases(rng: np.random.Generator, grid: MaskGrid) -> AnyArray:
    """Return a_lm of unit modulus and random phase, which are real for m = 0."""
    angles = rng.random(len(grid.ell), np.float32) * np.float32(2 * math.pi)
    phases: AnyArray = np.cos(angles) + 1j * np.sin(angles)
    phases[: grid.max_ell + 1] = np.copysign(1, phases[: grid.max_ell + 1].real)
    return phases


def _reduce_rank(
    rows: Floats, weights: Floats, tolerance: float, scales: Floats | None = None
) -> tuple[Floats, Floats]:
    """Return (coefficients, basis), whose product approximates `rows` in the norm of `weights`.

    The residual of each row is below `tolerance`, relative to its norm or to its entry in `scales`.
    """
    weighted = rows * weights
    norms = np.linalg.norm(weighted, axis=1)
    scales = (norms if scales is None else scales * (norms / scales).max()) + 1e-300
    left, singular_values, right = np.linalg.svd(weighted / scales[:, None], full_matrices=False)
    components = left * singular_values
    residuals = np.sqrt(np.cumsum(components[:, ::-1] ** 2, axis=1)).max(axis=0)
    rank = max(1, int(np.count_nonzero(residuals > tolerance)))
    basis = right[:rank] / weights
    # Rows whose extreme value is 1 keep single-precision products in range.
    magnitudes = basis[np.arange(rank), np.abs(basis).argmax(axis=1)]
    return components[:, :rank] * scales[:, None] * magnitudes, basis / magnitudes[:, None]


def _tabulate_pairs(grid: MaskGrid, spectra: Floats) -> AnyArray:
    """Return sqrt(w_p w_q) xi(theta_pq) for each spectrum, shaped (spectra, pixels, pixels)."""
    vectors, step = get_healpix(grid.nside).pix2vec(grid.pixels), _TABLE_PHASE_STEP / grid.max_ell
    offsets = (np.arccos((vectors @ vectors.T).clip(-1, 1)) / step).astype(np.float32)
    cells: Indices = offsets.astype(np.intp)
    offsets -= cells
    is_used = np.bincount(cells.ravel()) > 0
    used = np.flatnonzero(np.append(is_used, False) | np.append(False, is_used))
    tables = np.zeros((len(spectra), used[-1] + 1), np.float32)
    power = spectra * compute_mode_counts(grid.max_ell)
    for batch, legendre in iterate_legendre(step * used.astype(np.float64), grid.max_ell):
        tables[:, used[batch]] = power @ legendre
    matrices, roots = np.empty((len(spectra), *cells.shape), np.float32), np.sqrt(grid.weights)
    for matrix, table in zip(matrices, tables, strict=True):
        np.multiply(np.diff(table)[cells], offsets, out=matrix)
        matrix += table[cells]
        matrix *= roots
        matrix *= roots[:, None]
    return matrices
