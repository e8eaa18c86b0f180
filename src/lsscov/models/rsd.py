"""The Gaussian streaming model of redshift-space distortions (section 6.6 of Percival et al.)."""

import math
from collections.abc import Sequence
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from .._kernels import simd
from .._kernels.lapack import multiply_matrices
from .._kernels.spline import Spline
from .._typing import Floats
from .._utils.threads import choose_task_count, run_slices
from .._utils.validation import as_finite_array, validate_float, validate_increasing
from . import linear
from .angles import build_angular_quadrature, match_multipoles
from .bao import check_separation_range
from .cdm import SIGMA8_K, SIGMA8_WEIGHTS
from .protocol import Binning, Parameter, Templates

_TABLE_STEP = 0.1
_BAO_DAMPING = 7.5
# The real-space separations that contribute extend this far beyond the last bin, in Mpc/h.
_STREAMING_MARGIN = 60.0
_MAX_SIGMA_FOG2 = 900.0

type Range = tuple[float, float]


class StreamingRSD:
    """The Gaussian streaming model (section 6.6 of Percival et al. 2014).

    1 + xi_s = int dy (1 + xi(r)) Normal(s_par - y; v(r) y / r, S^2), with r^2 = s_perp^2 + y^2.
    xi, v and the dispersion come from linear theory, with the BAO damped by 7.5 Mpc/h, or from
    `from_tables`. The parameters are "b_sigma8", "f_sigma8" and "sigma_fog2", which is
    sigma_FOG^2 in (Mpc/h)^2 and adds to S^2. While it is free, the results `value` and `interval`
    are the best fit and its profile interval.

    Parameters
    ----------
    k : array_like, shape (n,)
        Increasing wavenumbers in h/Mpc, covering at least 0.001 to 2.
    linear_power : array_like, shape (n,)
        The linear P(k) of the fiducial cosmology, in (Mpc/h)^3.
    sigma_fog : float, optional
        A fixed sigma_FOG in Mpc/h. By default its square is a free parameter.
    multipoles : sequence of int, optional
        The multipole of each block of the data, from 0, 2 and 4. The default is what the data's
        labels state, or else (0, 2).
    wedges : sequence of float, optional
        Increasing edges in mu, from 0 to 1, for data in wedges. Excludes `multipoles`.
    b_sigma8_range, f_sigma8_range : (float, float), optional
        The ranges searched.
    sigma_fog2_range : (float, float), optional
        The range of sigma_FOG^2, in (Mpc/h)^2. A best fit at its upper limit sets `no_peak`.
    """

    judged_by = "f_sigma8"
    # Below this separation, in Mpc/h, fingers of God need the refined angular quadrature.
    _refine_below = 8.0

    def __init__(
        self,
        k: ArrayLike,
        linear_power: ArrayLike,
        *,
        sigma_fog: float | None = None,
        multipoles: Sequence[int] | None = None,
        wedges: Sequence[float] | None = None,
        b_sigma8_range: Range = (0.2, 3.0),
        f_sigma8_range: Range = (0.0, 1.2),
        sigma_fog2_range: Range = (0.0, 150.0),
    ) -> None:
        spectrum = linear.LinearPower(k, linear_power)
        delta_squared = (
            np.interp(SIGMA8_K, linear.K, spectrum.power) * SIGMA8_K**3 / (2 * math.pi**2)
        )
        power = spectrum.damp_wiggles(_BAO_DAMPING**2) * np.exp(-(linear.K**2))
        r, xi = linear.compute_correlation(power / (delta_squared @ SIGMA8_WEIGHTS))

        def integrate_radially(values: Floats, exponent: int) -> Floats:
            return linear.build_radial_integral(r, values[:, None], exponent)(r)[:, 0]

        # As integrals of xi, the velocity statistics avoid the cancellation in I[1] - I[j0].
        infall = integrate_radially(xi, 2) / r**2
        decorrelation = integrate_radially(infall, 0)
        transverse = integrate_radially(decorrelation, 2) / r**3
        columns = [xi, -2 * infall, 2 * (decorrelation - 2 * transverse), 2 * transverse]
        self._initialize_tables(r, columns, sigma_fog, multipoles, wedges)
        self._set_ranges(
            b_sigma8_range, f_sigma8_range, sigma_fog2_range if sigma_fog is None else None
        )

    @classmethod
    def from_tables(
        cls,
        r: ArrayLike,
        xi: ArrayLike,
        velocity: ArrayLike,
        variance_par: ArrayLike,
        variance_perp: ArrayLike,
        *,
        b_sigma8: float,
        f_sigma8: float,
        sigma_fog: float | None = None,
        multipoles: Sequence[int] | None = None,
        wedges: Sequence[float] | None = None,
        b_sigma8_range: Range = (0.2, 3.0),
        f_sigma8_range: Range = (0.0, 1.2),
        sigma_fog2_range: Range = (0.0, 150.0),
    ) -> Self:
        """Build the model from tabulated real-space statistics.

        Away from the given b sigma8 and f sigma8, xi scales as b^2, (1 + xi) v as b f, and the
        variances as f^2.

        Parameters
        ----------
        r : array_like, shape (n,)
            Increasing separations in Mpc/h, from at most 2 to at least 60 beyond the last bin.
        xi : array_like, shape (n,)
            The real-space correlation function.
        velocity : array_like, shape (n,)
            The mean radial pairwise velocity in Mpc/h; infall is negative.
        variance_par, variance_perp : array_like, shape (n,)
            Its variances parallel and perpendicular to r, in (Mpc/h)^2.
        b_sigma8, f_sigma8 : float
            The values at which the tables were computed.
        sigma_fog : float, optional
            A fixed sigma_FOG in Mpc/h. By default its square is a free parameter.
        multipoles : sequence of int, optional
            The multipole of each block of the data, from 0, 2 and 4. The default is what the
            data's labels state, or else (0, 2).
        wedges : sequence of float, optional
            Increasing edges in mu, from 0 to 1, for data in wedges. Excludes `multipoles`.
        b_sigma8_range, f_sigma8_range : (float, float), optional
            The ranges searched.
        sigma_fog2_range : (float, float), optional
            The range of sigma_FOG^2, in (Mpc/h)^2. A best fit at its upper limit sets `no_peak`.

        Returns
        -------
        StreamingRSD
        """
        radii = validate_increasing(r, "r")
        arguments = {
            "xi": xi,
            "velocity": velocity,
            "variance_par": variance_par,
            "variance_perp": variance_perp,
        }
        xi_table, velocity_table, par_table, perp_table = tables = [
            as_finite_array(values, name, 1) for name, values in arguments.items()
        ]
        if (
            any(len(table) != len(radii) for table in tables)
            or min(par_table.min(), perp_table.min()) < 0
        ):
            raise ValueError(
                f"xi, velocity, variance_par and variance_perp must each have {len(radii)} values, "
                "one for each r, and the variances must not be negative."
            )
        if radii[0] > 2:
            raise ValueError(
                f"r starts at {radii[0]:g}; the tables must start at or below 2 Mpc/h."
            )
        b, f = (
            validate_float(b_sigma8, "b_sigma8", 0, strict=True),
            validate_float(f_sigma8, "f_sigma8", 0, strict=True),
        )
        self = cls.__new__(cls)
        columns = [
            xi_table / b**2,
            (1 + xi_table) * velocity_table / (b * f),
            par_table / f**2,
            perp_table / f**2,
        ]
        self._initialize_tables(radii, columns, sigma_fog, multipoles, wedges)
        self._set_ranges(
            b_sigma8_range, f_sigma8_range, sigma_fog2_range if sigma_fog is None else None
        )
        self._refine_below = 40.0
        return self

    def _set_ranges(self, b: Range, f: Range, sigma_fog2: Range | None) -> None:
        self.parameters = (
            _build_parameter("b_sigma8", b, 10),
            _build_parameter("f_sigma8", f, 3),
        ) + (
            ()
            if sigma_fog2 is None
            else (_build_parameter("sigma_fog2", sigma_fog2, _MAX_SIGMA_FOG2),)
        )

    def _initialize_tables(
        self,
        r: Floats,
        columns: list[Floats],
        sigma_fog: float | None,
        multipoles: Sequence[int] | None,
        wedges: Sequence[float] | None,
    ) -> None:
        self._fixed_sigma_fog2 = (
            0.0 if sigma_fog is None else validate_float(sigma_fog, "sigma_fog", 0) ** 2
        )
        self._multipoles, self._wedges = multipoles, wedges
        self._quadrature = build_angular_quadrature(multipoles, wedges)
        self._spline, self._r_range = Spline(r, np.column_stack(columns)), (r[0], r[-1])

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
            The projected xi_s, with no linear parameters.
        """
        needs_refinement = bool(bins.lower.min() < self._refine_below)
        quadrature = self._quadrature
        if needs_refinement or bins.multipoles is not None:
            multipoles = match_multipoles(bins, self._multipoles, self._wedges)
            quadrature = build_angular_quadrature(multipoles, self._wedges, needs_refinement)
        mu, weights = quadrature.mu, quadrature.weights
        bins.require_columns(len(weights), quadrature.description)
        check_separation_range(bins, 1.2)
        bins.require_within(
            0, self._r_range[1] - _STREAMING_MARGIN, "the table of xi, minus the streaming margin,"
        )
        table = self._spline(
            np.arange(0, bins.upper.max() + 3 * _STREAMING_MARGIN, _TABLE_STEP).clip(*self._r_range)
        )
        # The model is smooth in s, so evaluate it on a coarse grid and interpolate.
        s = _build_separation_grid(float(bins.lower.min()), float(bins.upper.max()))
        nodes, node_weights = bins.nodes()
        radial_weights = np.einsum(
            "ij,ijk->ki", node_weights / nodes**2, Spline(s, np.diag(s**2))(nodes)
        )
        bin_matrix = np.ascontiguousarray(radial_weights[:, None] * weights[bins.column].T)
        bin_matrix = bin_matrix.reshape(-1, len(bins.lower))
        s_perp, s_par = np.outer(s, np.sqrt(1 - mu**2)).ravel(), np.outer(s, mu).ravel()

        def predict(b: Floats, f: Floats, sigma_fog2: Floats | None = None) -> Floats:
            fog_variances = (
                np.full(len(b), self._fixed_sigma_fog2) if sigma_fog2 is None else sigma_fog2
            )
            b, f, fog_variances = (
                np.ascontiguousarray(v, dtype=np.float64) for v in (b, f, fog_variances)
            )
            xi = np.empty((len(b), len(s_par)))

            def integrate_rows(rows: slice) -> None:
                simd.streaming.compute_redshift_space_xi(
                    table,
                    _TABLE_STEP,
                    s_perp,
                    s_par,
                    b[rows],
                    f[rows],
                    fog_variances[rows],
                    xi[rows],
                )

            run_slices(integrate_rows, len(b), choose_task_count(None, xi.size * 0.1))
            return multiply_matrices(xi, bin_matrix)

        return Templates(predict)


def _build_parameter(name: str, limits: Range, max_value: float) -> Parameter:
    bounds = validate_increasing(limits, f"{name}_range")
    if len(bounds) != 2 or bounds[1] > max_value:
        raise ValueError(
            f"{name}_range must be (low, high) within 0 to {max_value:g}, not {limits!r}."
        )
    return Parameter(name, float(bounds[0]), float(bounds[1]), nuisance=name == "sigma_fog2")


def _build_separation_grid(s_min: float, s_max: float) -> Floats:
    s = [max(s_min, 0.3)]
    while s[-1] < s_max or len(s) < 6:
        s.append(s[-1] + min(0.1 * s[-1] + 0.2, 4.5))
    return np.array(s)
