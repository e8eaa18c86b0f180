"""The APM survey as Eisenstein & Zaldarriaga (2001) analyse it, for the demo and the examples.

The measured w is not available. `reconstructed_w` is G times the band powers of their Table 3, so
it spans only the 8 modes that they kept, of the 40 dimensions of the data.
"""

import numpy as np

from .._typing import Floats
from ..angular.gaussian import w_covariance
from ..angular.geometry import Survey, ThetaBins
from ..angular.limber import Limber
from .inversion import Inversion, invert

BINS = ThetaBins(np.linspace(0.25, 20.25, 41), "deg")
SURVEY = Survey(area_sr=1.31, density_sr=1e6)
TABLE_3_POWER = (
    6088, 3802, 6127, 9354, 12891, 15175, 14625, 11458, 7724, 5544,
    5077, 4331, 2394, 978, 936, 776, 206, 252, 401,
)  # fmt: skip


def build_limber(median: float = 0.129138, z_min: float = 0.0) -> Limber:
    """Return the projection for dN/dz = z^2 exp(-(1.412 z / median)^1.5) and Omega_m = 1."""
    z = np.linspace(z_min, 6 * median, 400)
    return Limber(z, z**2 * np.exp(-((1.412 * z / median) ** 1.5)), omega_m=1)


def build_k_edges(n_bands: int = 19) -> Floats:
    """Return the band edges of Table 1, in h/Mpc."""
    return np.append(0, np.geomspace(0.0125, 0.8, n_bands))


def compute_p2(K: Floats) -> Floats:
    """Return the angular power spectrum of eq. 27, in sr."""
    return 2e-4 * np.maximum(K / 20, 1) ** -1.35


def compute_p_norm(k: Floats) -> Floats:
    """Return the normalising spectrum of eq. 28, in (Mpc/h)^3."""
    return 1.5e4 / (1 + (k / 0.05) ** 2) ** 0.65


def reconstruct_w() -> Floats:
    """Return G times the band powers of Table 3, which is not the measured w."""
    return np.asarray(
        build_limber().matrix(BINS, build_k_edges()) @ np.array(TABLE_3_POWER, dtype=np.float64)
    )


def invert_reconstructed_w(n_bands: int = 19, n_modes: int = 8, sv_floor: float = 0.5) -> Inversion:
    """Return the paper's inversion, applied to the reconstructed w."""
    edges = build_k_edges(n_bands)
    return invert(
        reconstruct_w(), w_covariance(BINS, compute_p2, SURVEY),
        build_limber().matrix(BINS, edges), edges,
        p_norm=compute_p_norm, n_modes=n_modes, sv_floor=sv_floor,
    )  # fmt: skip
