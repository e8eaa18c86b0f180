"""Isotropic BAO models (sections 6.3 and 6.4 of Percival et al. 2014)."""

import numpy as np
from numpy.typing import ArrayLike

from .._kernels.spline import Spline
from .._typing import Floats
from .._utils.validation import as_finite_array, validate_float, validate_increasing
from . import linear
from .angles import match_multipoles
from .protocol import Binning, Parameter, Templates

type Window = tuple[ArrayLike, ArrayLike, ArrayLike]

_GAUSS_NEWTON_STEPS = 4


def build_dilation_parameter(name: str, limits: tuple[float, float]) -> Parameter:
    """Return the parameter `name`, after validating `limits` as the argument `alpha_range`."""
    bounds = validate_increasing(limits, "alpha_range")
    if len(bounds) != 2 or bounds[0] < 0.3 or bounds[1] > 2:
        raise ValueError(f"alpha_range must be (low, high) within 0.3 to 2, not {limits!r}.")
    return Parameter(name, float(bounds[0]), float(bounds[1]), nodes=round(30 * np.ptp(bounds)))


def build_xi_broadband(bins: Binning) -> Floats:
    """Return bin averages of 1 / s^2, 1 / s and 1 in each block, shaped (3 n_blocks, n_bins)."""
    terms = bins.average(lambda s: [s**-2, 1 / s, np.ones_like(s)])
    return np.concatenate([terms * (bins.column == i) for i in range(bins.column.max() + 1)])


class XiBAO:
    """The BAO model of the correlation function's monopole (eq. 26 of Percival et al. 2014).

    xi(s) = B^2 xi_mod(alpha s) + a1 / s^2 + a2 / s + a3, with B^2 >= 0 and s in Mpc/h. xi_mod is
    the transform of the linear spectrum with damped BAO. There are 5 parameters in all.

    Parameters
    ----------
    k : array_like, shape (n,)
        Increasing wavenumbers in h/Mpc, covering at least 0.001 to 2.
    linear_power : array_like, shape (n,)
        The linear P(k) of the fiducial cosmology, in (Mpc/h)^3.
    sigma_nl : float
        The BAO damping scale in Mpc/h.
    alpha_range : (float, float), optional
        The limits of the flat prior on alpha, within 0.3 to 2.
    """

    def __init__(
        self,
        k: ArrayLike,
        linear_power: ArrayLike,
        *,
        sigma_nl: float,
        alpha_range: tuple[float, float] = (0.8, 1.2),
    ) -> None:
        self.parameters = (build_dilation_parameter("alpha", alpha_range),)
        power = linear.LinearPower(k, linear_power).damp_wiggles(
            validate_float(sigma_nl, "sigma_nl", 0) ** 2
        )
        s, xi = linear.compute_correlation(power)
        self._radial_integral = linear.build_radial_integral(s, xi[:, None])

    def prepare(self, bins: Binning, reference: Floats) -> Templates:
        """Return the model on the bins of a data vector.

        Parameters
        ----------
        bins : Binning
            One block of bins in s, in Mpc/h.
        reference : ndarray, shape (n_bins,)
            Unused; part of the `Model` protocol.

        Returns
        -------
        Templates
            xi_mod(alpha s) with a free amplitude, and the three broadband terms.
        """
        bins.require_columns(1, "the monopole")
        match_multipoles(bins, [0])
        check_separation_range(bins, self.parameters[0].high)
        return Templates(
            lambda alpha: linear.compute_shell_means(
                self._radial_integral, bins.lower, bins.upper, alpha
            )[..., 0],
            build_xi_broadband(bins),
            scaled=True,
        )


def check_separation_range(bins: Binning, max_dilation: float) -> None:
    """Raise ValueError if the bins exceed the transform's range, or are too small for Mpc/h."""
    bins.require_within(0, linear.MAX_SEPARATION / max_dilation, "the template")
    if bins.upper.max() < 10:
        raise ValueError(
            f"the bins end at {bins.upper.max():g}, but this model is for xi(s) with s in Mpc/h. "
            "Check the unit, or use PkBAO for a power spectrum."
        )


class PkBAO:
    """The BAO model of ln P for the monopole (eqs. 24 and 25 of Percival et al. 2014).

    P = P_sm [1 + (O(k / alpha) - 1) exp(-k^2 sigma_nl^2 / 2)], where
    P_sm = B^2 P_smooth + A1 k + A2 + A3 / k + A4 / k^2 + A5 / k^3 is linearised about its fit to
    the mean of the data. There are 8 parameters in all, or 7 if `sigma_nl` is fixed.

    Parameters
    ----------
    k : array_like, shape (n,)
        Increasing wavenumbers in h/Mpc, covering at least 0.001 to 2.
    linear_power : array_like, shape (n,)
        The linear P(k) of the fiducial cosmology, in (Mpc/h)^3.
    sigma_nl : float
        The mean of the Gaussian prior on the BAO damping scale, in Mpc/h.
    sigma_nl_error : float, optional
        The standard deviation of that prior, in Mpc/h. 0 fixes `sigma_nl`.
    window : (edges, k, matrix), optional
        `matrix`, shaped (len(edges) - 1, len(k)), maps P at `k` to the data's bins before any
        rebinning, which have these `edges`. Both are in h/Mpc.
    alpha_range : (float, float), optional
        The limits of the flat prior on alpha, within 0.3 to 2.
    """

    logarithmic = True

    def __init__(
        self,
        k: ArrayLike,
        linear_power: ArrayLike,
        *,
        sigma_nl: float,
        sigma_nl_error: float = 2.0,
        window: Window | None = None,
        alpha_range: tuple[float, float] = (0.8, 1.2),
    ) -> None:
        self._sigma_nl = prior_mean = validate_float(sigma_nl, "sigma_nl", 0)
        prior_sigma = validate_float(sigma_nl_error, "sigma_nl_error", 0)
        self.parameters: tuple[Parameter, ...] = (build_dilation_parameter("alpha", alpha_range),)
        if prior_sigma:
            limits = (max(0, prior_mean - 5 * prior_sigma), prior_mean + 5 * prior_sigma)
            self.parameters += (
                Parameter("sigma_nl", *limits, (prior_mean, prior_sigma), nuisance=True),
            )
        self._linear = linear.LinearPower(k, linear_power)
        self._wiggles = Spline(np.log(linear.K), self._linear.wiggles[:, None])
        self._window = None if window is None else _validate_window(window)

    def prepare(self, bins: Binning, reference: Floats) -> Templates:
        """Return the model on the bins of a data vector.

        Parameters
        ----------
        bins : Binning
            One block of bins in k, in h/Mpc.
        reference : ndarray, shape (n_bins,)
            The mean of ln P, about which the broadband is linearised.

        Returns
        -------
        Templates
            ln P, and its derivatives by the six coefficients of P_sm.
        """
        bins.require_columns(1, "the monopole")
        match_multipoles(bins, [0])
        bins.require_within(0, 2, "the template")
        k, bin_matrix = self._build_bin_matrix(bins)
        log_k = np.log(k)
        smooth = np.exp(np.interp(log_k, np.log(linear.K), np.log(self._linear.smooth + 1e-300)))
        terms = np.array([smooth, k, np.ones_like(k), 1 / k, k**-2, k**-3])

        def compute_bao_factor(alpha: Floats, sigma_nl: Floats) -> Floats:
            result: Floats = self._wiggles(log_k - np.log(alpha)[:, None])[..., 0]
            result *= np.exp(np.outer(sigma_nl**2, -0.5 * k**2))
            result += 1
            return result

        binned_terms = (
            terms * compute_bao_factor(np.ones(1), np.array([self._sigma_nl]))
        ) @ bin_matrix
        coefficients, fitted_power = _fit_logarithm(binned_terms, reference, bins)
        smooth_bin_matrix = (coefficients @ terms)[:, None] * bin_matrix

        def predict(alpha: Floats, sigma_nl: Floats | None = None) -> Floats:
            sigmas = np.full(len(alpha), self._sigma_nl) if sigma_nl is None else sigma_nl
            log_power: Floats = np.log(compute_bao_factor(alpha, sigmas) @ smooth_bin_matrix)
            return log_power

        return Templates(predict, binned_terms / fitted_power)

    def _build_bin_matrix(self, bins: Binning) -> tuple[Floats, Floats]:
        """Return k, and the (len(k), n_bins) matrix that maps P(k) to the data vector."""
        if self._window is None:
            k, weights = bins.nodes(order=4 if (bins.upper - bins.lower).max() < 0.012 else 8)
            return k.ravel(), np.repeat(np.eye(len(k)), k.shape[1], axis=0) * weights.reshape(-1, 1)
        edges, k, matrix = self._window
        centres = (edges[1:] + edges[:-1]) / 2
        membership = (bins.lower[:, None] < centres) & (centres < bins.upper[:, None])
        volumes = bins.upper**3 - bins.lower**3
        weights = membership * np.diff(edges**3) / volumes[:, None]
        if not np.allclose(weights.sum(axis=1), 1, rtol=0, atol=1e-3):
            raise ValueError(
                f"the window's bins ({len(centres)}, from {edges[0]:g} to {edges[-1]:g}) do not "
                f"tile the data's bins, from {bins.lower[0]:g} to {bins.upper[-1]:g}. Pass the "
                "window for the data's unmerged bins."
            )
        return k, (weights @ matrix).T


def _validate_window(window: Window) -> tuple[Floats, Floats, Floats]:
    if len(window) != 3:
        raise ValueError(f"window must be (edges, k, matrix), but has {len(window)} items.")
    edges, k = (
        validate_increasing(window[0], "the window's edges"),
        validate_increasing(window[1], "the window's k"),
    )
    matrix = as_finite_array(window[2], "the window's matrix")
    if matrix.shape != (len(edges) - 1, len(k)):
        raise ValueError(
            f"the window's matrix has shape {matrix.shape}; it must be {(len(edges) - 1, len(k))}, "
            "a row for each bin and a column for each k."
        )
    # P vanishes at k = 0, where the broadband terms diverge.
    return edges, k[k > 0], matrix[:, k > 0]


def _fit_logarithm(terms: Floats, log_data: Floats, bins: Binning) -> tuple[Floats, Floats]:
    """Fit ln(coefficients @ terms) to `log_data`; return the coefficients and that product."""
    # The weights are the root of the mode count. The normal equations are numerically singular.
    weights = np.sqrt(bins.upper**3 - bins.lower**3)
    fitted_power = np.exp(log_data)
    for _ in range(_GAUSS_NEWTON_STEPS):
        design = (terms * (weights / fitted_power)).T
        norms = np.linalg.norm(design, axis=0)
        target = weights * (1 + log_data - np.log(fitted_power))
        solution = np.linalg.lstsq(design / norms, target)[0]
        coefficients = np.asarray(solution / norms, dtype=np.float64)
        fitted_power = coefficients @ terms
        if not fitted_power.min() > 0:
            raise ValueError(
                f"the smooth spectrum that fits the data is not positive near k = "
                f"{bins.upper[fitted_power.argmin()]:g}, so it has no logarithm. Cut those bins."
            )
    return coefficients, fitted_power
