"""Scale-invariant CDM, as in section 5.2 of Eisenstein & Zaldarriaga (2001)."""

import math

import numpy as np
from numpy.typing import ArrayLike

from .._kernels import simd
from .._typing import Floats
from .._utils.threads import choose_task_count, run_slices
from .._utils.validation import as_finite_array

_Q_PER_K = (2.728 / 2.7) ** 2
# Outside this range of q the spectrum is linear, or continued at a constant Delta^2.
_Q_RANGE = (1e-30, 1e30)

# The top hat of sigma8, at x = 8 k. Its oscillations beyond x = 60 enter through their mean.
_X = np.exp(np.arange(-6, 10, 1 / 50))
_TOP_HAT = (3 * (np.sin(_X) - _X * np.cos(_X)) / _X**3) ** 2
_TOP_HAT += (4.5 * (1 + _X**2) / _X**6 - _TOP_HAT) * -np.expm1(-((_X / 50) ** 4))
# sigma8^2 is the sum of these weights times Delta^2 at these k.
SIGMA8_K, SIGMA8_WEIGHTS = _X / 8, _TOP_HAT / 50


def compute_transfer(k: Floats, gamma: float | Floats) -> Floats:
    """Return the zero-baryon transfer function of Eisenstein & Hu (1998); k is in h/Mpc."""
    q = np.asarray(k * (_Q_PER_K / gamma), order="C")
    result = np.empty_like(q)
    simd.cdm.fill_transfer(q.ravel(), result.ravel())
    return result


def cdm_power(
    k: ArrayLike,
    gamma: ArrayLike,
    sigma8: ArrayLike,
    nonlinear: bool = True,
    *,
    threads: int | None = None,
) -> Floats:
    """Compute P(k) = A k T^2(k / Gamma), with A set by the linear sigma8 (section 5.2).

    The three arrays broadcast: `cdm_power(k, gammas[:, None, None], sigmas[:, None])` is a grid.

    Parameters
    ----------
    k : array_like
        Non-negative wavenumbers in h/Mpc.
    gamma : array_like
        Shape parameter, from 1e-3 to 100.
    sigma8 : array_like
        Linear rms in spheres of 8 Mpc/h, from 1e-6 to 100.
    nonlinear : bool, optional
        Apply the non-linear mapping of Peacock & Dodds (1996) for Omega = 1.
    threads : int, optional
        Thread count. By default OMP_NUM_THREADS, or else the available CPUs.

    Returns
    -------
    ndarray
        P in (Mpc/h)^3, with the broadcast shape.
    """
    wavenumber, shape, rms = (
        as_finite_array(k, "k"), as_finite_array(gamma, "gamma"), as_finite_array(sigma8, "sigma8")
    )  # fmt: skip
    for name, values, lo, hi in [
        ("k", wavenumber, 0, math.inf), ("gamma", shape, 1e-3, 100), ("sigma8", rms, 1e-6, 100),
    ]:  # fmt: skip
        if values.size and not lo <= values.min() <= values.max() <= hi:
            invalid = values.min() if values.min() < lo else values.max()
            raise ValueError(f"{name} must lie between {lo:g} and {hi:g}, not at {invalid:g}.")
    try:
        np.broadcast_shapes(wavenumber.shape, shape.shape, rms.shape)
    except ValueError:
        raise ValueError(
            f"k, gamma and sigma8 have shapes {wavenumber.shape}, {shape.shape} and {rms.shape}, "
            "which do not broadcast. For a grid, pass gamma[:, None, None] and sigma8[:, None]."
        ) from None
    # Delta^2 = k^3 P / (2 pi^2) = amplitude q^4 T^2.
    amplitude, q_per_k = rms**2 / _compute_unit_variance(shape), _Q_PER_K / shape
    q = np.clip(wavenumber * q_per_k, *_Q_RANGE)
    if not nonlinear:
        linear = 2 * math.pi**2 * q_per_k**4 * wavenumber * compute_transfer(wavenumber, shape) ** 2
        power: Floats = amplitude * linear
        return power
    flat_q, flat_amplitude = (array.ravel() for array in np.broadcast_arrays(q, amplitude))
    result = np.empty(np.broadcast_shapes(q.shape, amplitude.shape))
    flat = result.ravel()

    def solve_slice(task_slice: slice) -> bool:
        return simd.cdm.solve_nonlinear(
            flat_q[task_slice], flat_amplitude[task_slice], flat[task_slice]
        )

    if not all(run_slices(solve_slice, flat.size, choose_task_count(threads, flat.size * 0.05))):
        raise ValueError("the non-linear mapping did not converge; check gamma, sigma8 and k.")
    clipped_k = q / q_per_k
    factor = np.minimum(wavenumber / clipped_k, 1) / np.maximum(wavenumber, clipped_k) ** 3
    nonlinear_power: Floats = result * (2 * math.pi**2 * factor)
    return nonlinear_power


def _compute_unit_variance(gamma: Floats) -> Floats:
    """Return sigma8^2 for Delta^2 = q^4 T^2."""
    distinct, inverse = np.unique(gamma, return_inverse=True)
    variance = np.empty(len(distinct))
    for start in range(0, len(distinct), 64):
        column = distinct[start : start + 64, None]
        squares = compute_transfer(SIGMA8_K, column) ** 2
        variance[start : start + 64] = np.einsum("ij,j", squares, SIGMA8_WEIGHTS * SIGMA8_K**4)
    return (variance * (_Q_PER_K / distinct) ** 4)[inverse].reshape(gamma.shape)
