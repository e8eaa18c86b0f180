"""Synthetic spectra and mocks, for the demonstration, tests and benchmarks."""

from pathlib import Path

import numpy as np

from .._typing import Floats
from .mockset import MockSet


def write_power_spectra(output_directory: Path, n_mocks: int) -> None:
    """Write files of k, P0 and P2, with correlated adjacent bins and a random common amplitude."""
    rng = np.random.default_rng(1)
    k = np.arange(0.005, 0.4, 0.01)
    mean = np.outer([1, 0.5], 6e4 / (1 + (k / 0.03) ** 1.3))
    white_noise = rng.standard_normal((n_mocks, 2, len(k) + 1))
    noise = (white_noise[..., 1:] + 0.4 * white_noise[..., :-1]) * mean[0] * 0.002 / k
    noise[:, 1] = 0.6 * noise[:, 0] + 2 * noise[:, 1]
    amplitude = 1 + 0.008 * rng.standard_normal((n_mocks, 1, 1))
    for realisation, multipoles in enumerate(amplitude * mean + noise, 1):
        np.savetxt(
            output_directory / f"pk_{realisation}.txt",
            np.column_stack([k, *multipoles]),
            header="k P0 P2",
        )


def build_linear_power() -> tuple[Floats, Floats]:
    """Return k in h/Mpc and a linear CDM spectrum with BAO at a scale of 105 Mpc/h."""
    from ..models.cdm import cdm_power

    k = np.geomspace(1e-4, 30, 1200)
    wiggles = (
        0.5
        * np.sinc(105 * k / np.pi)
        * np.exp(-((7 * k) ** 1.4))
        * (k / 0.06)
        / np.hypot(1, k / 0.2)
    )
    return k, cdm_power(k, 0.18, 0.8, nonlinear=False) * (1 + wiggles)


def simulate_correlation_functions(n_mocks: int) -> MockSet:
    """Simulate Gaussian xi(s) in shells of 2 Mpc/h, for a survey of 3 (Gpc/h)^3."""
    from scipy.special import spherical_jn

    k, edges = np.arange(0.001, 3, 0.002), np.arange(30.0, 182, 2)
    power = 2 * np.interp(k, *build_linear_power())
    shell_kernel = np.diff(edges**2 * spherical_jn(1, np.outer(k, edges)), axis=1)
    shell_kernel *= 3 / k[:, None] / np.diff(edges**3)
    weights = k**2 * 0.002 / (2 * np.pi**2)
    noise = np.random.default_rng(1).standard_normal((n_mocks, len(k)))
    spectra = power * np.exp(-(k**2)) + noise * (power + 3000) * np.sqrt(2 / (3e9 * weights))
    return MockSet(spectra * weights @ shell_kernel, edges=edges)
