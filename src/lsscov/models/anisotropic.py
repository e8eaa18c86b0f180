"""The anisotropic BAO model (section 6.5 of Percival et al. 2014)."""

from collections.abc import Sequence

import numpy as np
from numpy.polynomial import chebyshev
from numpy.typing import ArrayLike

from .._typing import Floats
from .._utils.validation import validate_float
from . import linear
from .angles import build_angular_quadrature, match_multipoles
from .bao import build_dilation_parameter, build_xi_broadband, check_separation_range
from .protocol import Binning, Templates

_ELLS = (0, 2, 4)
_DEGREE_PER_UNIT_ALPHA = 80


class AnisotropicBAO:
    """The anisotropic BAO model of xi (section 6.5 of Percival et al. 2014).

    xi(s, mu) = B^2 sum over l = 0, 2, 4 of xi_l(g s) L_l(alpha_par mu / g), plus a broadband, with
    g^2 = alpha_par^2 mu^2 + alpha_perp^2 (1 - mu^2). xi_l are the transforms of

        P = (1 + beta mu^2 R)^2 / (1 + k^2 mu^2 sigma_s^2 / 2)^2
            P_smooth [1 + (O - 1) exp(-k^2 (mu^2 sigma_par^2 + (1 - mu^2) sigma_perp^2) / 2)].

    There is one B^2 >= 0, and three broadband terms for each block of the data.

    Parameters
    ----------
    k : array_like, shape (n,)
        Increasing wavenumbers in h/Mpc, covering at least 0.001 to 2.
    linear_power : array_like, shape (n,)
        The linear P(k) of the fiducial cosmology, in (Mpc/h)^3.
    beta : float
        The growth rate over the linear bias.
    sigma_par, sigma_perp : float
        The BAO damping scales parallel and perpendicular to the line of sight, in Mpc/h.
    sigma_s : float
        The finger-of-God scale in Mpc/h.
    reconstructed : bool
        If true, R = 1 - exp(-(k smoothing)^2 / 2); otherwise R = 1.
    smoothing : float, optional
        The smoothing scale of the reconstruction, in Mpc/h.
    multipoles : sequence of int, optional
        The multipole of each block of the data, from 0, 2 and 4. The default is what the data's
        labels state, or else (0, 2).
    wedges : sequence of float, optional
        Increasing edges in mu, from 0 to 1, for data in wedges. Excludes `multipoles`.
    alpha_range : (float, float), optional
        The limits of the flat prior on alpha_par and on alpha_perp, within 0.3 to 2.
    """

    def __init__(
        self,
        k: ArrayLike,
        linear_power: ArrayLike,
        *,
        beta: float,
        sigma_par: float,
        sigma_perp: float,
        sigma_s: float,
        reconstructed: bool,
        smoothing: float = 15.0,
        multipoles: Sequence[int] | None = None,
        wedges: Sequence[float] | None = None,
        alpha_range: tuple[float, float] = (0.8, 1.2),
    ) -> None:
        self.parameters = (
            build_dilation_parameter("alpha_par", alpha_range),
            build_dilation_parameter("alpha_perp", alpha_range),
        )
        self._multipoles, self._wedges = multipoles, wedges
        self._quadrature = build_angular_quadrature(multipoles, wedges)
        damping_scales = {"sigma_par": sigma_par, "sigma_perp": sigma_perp, "sigma_s": sigma_s}
        sigma_par2, sigma_perp2, sigma_s2 = (
            validate_float(value, name, 0) ** 2 for name, value in damping_scales.items()
        )
        K, quadrature = linear.K, build_angular_quadrature(_ELLS, None)
        mu2 = quadrature.mu[:, None] ** 2
        R = (
            -np.expm1(-((K * validate_float(smoothing, "smoothing", 0)) ** 2) / 2)
            if reconstructed
            else 1
        )
        power = linear.LinearPower(k, linear_power).damp_wiggles(
            mu2 * sigma_par2 + (1 - mu2) * sigma_perp2
        )
        power *= (
            (1 + validate_float(beta, "beta") * mu2 * R) / (1 + K**2 * mu2 * sigma_s2 / 2)
        ) ** 2
        transforms = [
            linear.compute_correlation(multipole, ell)
            for multipole, ell in zip(quadrature.weights @ power, _ELLS, strict=True)
        ]
        self._radial_integral = linear.build_radial_integral(
            transforms[0][0], np.column_stack([xi for _, xi in transforms])
        )

    def prepare(self, bins: Binning, reference: Floats) -> Templates:
        """Return the model on the bins of a data vector.

        Parameters
        ----------
        bins : Binning
            Bins in s, in Mpc/h, with one block for each multipole or wedge.
        reference : ndarray, shape (n_bins,)
            Unused; part of the `Model` protocol.

        Returns
        -------
        Templates
            The projected xi with a free amplitude, and three broadband terms for each block.
        """
        quadrature = self._quadrature
        if bins.multipoles is not None:
            multipoles = match_multipoles(bins, self._multipoles, self._wedges)
            quadrature = build_angular_quadrature(multipoles, None)
        mu, weights = quadrature.mu, quadrature.weights
        low, high = self.parameters[0].low, self.parameters[0].high
        bins.require_columns(len(weights), quadrature.description)
        check_separation_range(bins, high)
        # Each bin's xi_l depends on the parameters only through g, so expand it in T_n(g).
        degree = 8 + int(_DEGREE_PER_UNIT_ALPHA * (high - low))
        t = chebyshev.chebpts1(degree + 1)
        shell_means = linear.compute_shell_means(
            self._radial_integral, bins.lower, bins.upper, low + (high - low) * (t + 1) / 2
        )
        series = np.linalg.solve(chebyshev.chebvander(t, degree), shell_means.reshape(len(t), -1))
        series = series.reshape(shell_means.shape).transpose(2, 0, 1).reshape(-1, len(bins.lower))

        def predict(alpha_par: Floats, alpha_perp: Floats) -> Floats:
            g2_par = np.outer(alpha_par, mu) ** 2
            g2 = g2_par + np.outer(alpha_perp**2, 1 - mu**2)
            nu2 = g2_par / g2
            legendre = np.stack(
                [np.ones_like(nu2), (3 * nu2 - 1) / 2, ((35 * nu2 - 30) * nu2 + 3) / 8], 1
            )
            chebyshev_basis = chebyshev.chebvander(
                2 * (np.sqrt(g2) - low) / (high - low) - 1, degree
            )
            result = np.empty((len(g2), len(bins.lower)))
            for column, mu_weights in enumerate(weights):
                basis_weights = ((legendre * mu_weights) @ chebyshev_basis).reshape(len(g2), -1)
                result[:, bins.column == column] = basis_weights @ series[:, bins.column == column]
            return result

        return Templates(predict, build_xi_broadband(bins), scaled=True)
