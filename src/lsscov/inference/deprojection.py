"""Band powers from w(theta), n(z) and the survey alone, using a smooth spectrum fitted to w."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._typing import Floats, Progress
from .._utils.linalg import Whitener
from .._utils.validation import as_finite_array
from ..angular.double_bessel import Trispectrum
from ..angular.geometry import Survey, ThetaBins, build_annulus_bins, validate_theta_bins
from ..angular.limber import Limber, validate_band_edges
from ..angular.radial import Distances, GrowthHistory
from ..angular.trispectrum import total_w_covariance
from ..covariance.base import Covariance, align_covariance
from ..data.binned import align_vector
from ..exceptions import AccuracyError
from ..models.cdm import cdm_power, compute_transfer
from .inversion import Inversion, invert, whiten_rows

_GUARD_BANDS = 3
# Adding a constant to P leaves w unchanged. If the guard bands end below this multiple of k_max,
# that degeneracy is broken artificially, which biases a precise survey by over 2 sigma.
_GUARD_RANGE_FACTOR = 10
_GUARD_RATIO = 1.6
_FINE_LOG_STEP = 0.05

# The BAO scales, relative to the fiducial one, over which the error of the bands is averaged.
_BAO_DILATIONS = np.linspace(0.85, 1.15, 13)
# The default covariance is rejected if chi2 violates both limits.
_MIN_P_VALUE, _MAX_REDUCED_CHI2 = 1e-6, 2.0
# The matter spectrum at z = 0 that `implied_bias` refers to.
_FIDUCIAL_GAMMA, _FIDUCIAL_SIGMA8 = 0.16, 0.81

# ln Gamma, the small-scale tilt g, ln of the k where the tilt starts, and the large-scale slope s.
_PRIOR_MEAN = np.array([math.log(0.16), 0.55, math.log(0.3), 0.0])
_PRIOR_SIGMA = np.array([0.3, 0.25, 0.7, 0.8])

_Q = np.linspace(0.05, 0.2, 1501)
_PEAK_Q = float(_Q[(_Q * compute_transfer(_Q, 1.0) ** 2).argmax()])
_MIN_SLOPE = 0.1
_MAX_ITERATIONS = 100
_STEP_TOLERANCE = 0.01


def deproject(
    w: ArrayLike,
    bins: ThetaBins,
    limber: Limber,
    survey: Survey,
    *,
    k_edges: ArrayLike | None = None,
    n_modes: int | None = None,
    sv_floor: float = 0.5,
    free_offset: bool = True,
    covariance: ArrayLike | Covariance | None = None,
    r_a: float | None = None,
    r_b: float | None = None,
    q: float | None = None,
    t4bar: Trispectrum | None = None,
    rank_one: float | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Inversion:
    """Estimate band powers and their covariance from w(theta).

    A smooth spectrum is fitted to w. It gives the covariance of w, and is `p_norm` and `p_bias` of
    `invert` (eqs. 24 and 26 of Eisenstein & Zaldarriaga 2001). Each band power is P at the band's
    centre; between centres, the ratio of P to the smooth spectrum is linear in ln k. Guard bands,
    which are not reported, marginalise the power at higher k. The covariance of the bands includes
    the error from BAO that the bands do not resolve.

    Parameters
    ----------
    w : array_like, shape (n_annuli,)
        The angular correlation function, averaged over each annulus.
    bins : ThetaBins
        The annuli.
    limber : Limber or ExactProjection
        The projection, for one redshift bin.
    survey : Survey
        The area or mask, and the galaxy density.
    k_edges : array_like, shape (n_bands + 1,), optional
        Band edges in h/Mpc, from 0. The default bands are as narrow as the annuli and the survey's
        depth resolve.
    n_modes : int, optional
        The number of modes in the power. The default is those with singular value above 1.
    sv_floor : float, optional
        SV_C, to which smaller singular values are raised.
    free_offset : bool, optional
        Marginalise over a constant in w: the integral constraint, or power on scales far larger
        than the annuli.
    covariance : array_like of shape (n_annuli, n_annuli) or Covariance, optional
        The covariance of w. The default is computed from the smooth spectrum.
    r_a, r_b, q, t4bar, rank_one : optional
        Four-point terms of the default covariance, as in `total_w_covariance`.
    threads : int, optional
        The maximum number of threads.
    progress : callable, optional
        With a mask, called as progress(completed, total) after each step of its covariance.

    Returns
    -------
    Inversion
        Band powers in (Mpc/h)^3, in order of increasing k.

    Raises
    ------
    ValueError
        If the default covariance does not describe w: chi2 has a p-value below 1e-6, and exceeds
        twice its degrees of freedom.
    """
    data = as_finite_array(w, "w", 1)
    if len(data) != len(validate_theta_bins(bins)) or len(data) < 3:
        raise ValueError(
            f"w has {len(data)} values and there are {len(bins)} annuli; pass one for each, and at "
            "least 3."
        )
    data = align_vector(w, build_annulus_bins(bins), ("w", "the annuli"))
    if isinstance(covariance, Covariance):
        names = ("the covariance", "the annuli")
        covariance = align_covariance(covariance, build_annulus_bins(bins), names)
    if covariance is not None and any(term is not None for term in (r_a, r_b, q, t4bar, rank_one)):
        raise ValueError(
            "covariance= excludes r_a, r_b, q, t4bar and rank_one; add those terms to the matrix."
        )
    theta, distance = bins.radians, limber.mean_distance
    k_min, k_max = (
        math.pi / (theta[-1] * distance),
        math.pi / (theta[:2].mean() * distance),
    )
    edges, n_guard = _build_band_edges(k_edges, k_min, k_max, limber.log_width)

    fine_k_max = 2 * edges[-1]
    fine_edges = np.union1d(
        edges, np.exp(np.arange(math.log(k_min / 100), math.log(fine_k_max), _FINE_LOG_STEP))
    )
    fine_edges = np.union1d(fine_edges, [0])
    fine_k = (fine_edges[1:] + fine_edges[:-1]) / 2
    fine_kernel = limber.matrix(bins, fine_edges, threads=threads)

    compute_covariance = partial(total_w_covariance, bins, curved=limber.curved, threads=threads)

    def compute_gaussian_covariance(template: SmoothSpectrum) -> Floats:
        # This only weights the fit of the smooth spectrum, so the area is sufficient.
        return compute_covariance(limber.spectrum(template), survey.drop_mask())

    template, matrix = fit_template(
        data, fine_kernel, fine_k, k_min / 6, compute_gaussian_covariance
    )
    has_four_point = any(term is not None for term in (r_a, r_b, q, t4bar, rank_one))
    if covariance is None and (has_four_point or survey.mask is not None):
        matrix = compute_covariance(
            limber.spectrum(template), survey,
            r_a=r_a, r_b=r_b, q=q, t4bar=t4bar, rank_one=rank_one, progress=progress,
        )  # fmt: skip

    invert_bands = partial(_invert_bands, data, template, fine_k, fine_kernel)
    result = invert_bands(
        edges, n_guard, matrix if covariance is None else covariance,
        n_modes=n_modes, sv_floor=sv_floor, free_offset=free_offset,
    )  # fmt: skip
    if covariance is None and _is_rejected(result):
        # Wide bands, dropped modes and unresolved BAO also raise chi2, so exclude those causes.
        default_bands = _build_band_edges(None, k_min, k_max, limber.log_width)
        retest = invert_bands(*default_bands, matrix, free_offset=True)
        assert retest.unresolved_w is not None
        retest = retest.repeated(matrix + retest.unresolved_w.T @ retest.unresolved_w)
        if _is_rejected(retest):
            raise ValueError(
                f"the covariance computed from the survey does not describe w: chi2 = "
                f"{retest.chi2:.4g} for {retest.dof} degrees of freedom (p = "
                f"{retest.p_value:.1e}), so the errors of P would be too small. Pass covariance= "
                "from mocks or a jackknife; add four-point terms with r_a=, r_b= and q=; or drop "
                "the smallest angles. Also check the unit of the angles, the survey's area and "
                "density, and that w has enough digits."
            )
    return dataclasses.replace(
        result,
        effective_redshift=0.0 if limber.evolution else limber.effective_redshift,
        implied_bias=_compute_implied_bias(result.w, matrix, fine_k, fine_kernel, limber),
    )


def _invert_bands(
    w: Floats,
    template: SmoothSpectrum,
    fine_k: Floats,
    fine_kernel: Floats,
    edges: Floats,
    n_guard: int,
    covariance: ArrayLike | Covariance,
    **options: Any,
) -> Inversion:
    """Invert `w` on the bands `edges`, between whose centres P / `template` is linear in ln k."""
    k = (edges[1:] + edges[:-1]) / 2
    template_power = template(k)
    hat_functions = np.array([np.interp(np.log(fine_k), np.log(k), row) for row in np.eye(len(k))])
    weighted_kernel = fine_kernel * template(fine_k)
    kernel = weighted_kernel @ hat_functions.T / template_power
    result = invert(
        w, covariance, kernel, edges, p_norm=template_power, p_bias=template_power, **options
    )
    unresolved_bao = _compute_bao(fine_k) - _compute_bao(k) @ hat_functions
    return dataclasses.replace(
        result,
        n_guard=n_guard,
        fine_k=fine_k,
        fine_kernel=fine_kernel,
        unresolved_w=unresolved_bao @ weighted_kernel.T / math.sqrt(len(_BAO_DILATIONS)),
    )


def _compute_bao(k: Floats) -> Floats:
    """Return P / P_smooth - 1 of the fiducial cosmology, with a row for each of its dilations."""
    x = np.outer(_BAO_DILATIONS, k)
    # A fit to the linear spectrum for Omega_m = 0.31, accurate to 0.01 rms.
    return np.asarray(0.27 * np.sin(104 * x) * np.exp(-((x / 0.13) ** 1.4)) * x / np.hypot(x, 0.2))


def _is_rejected(result: Inversion) -> bool:
    return result.p_value < _MIN_P_VALUE and result.chi2 > _MAX_REDUCED_CHI2 * result.dof


def _compute_implied_bias(
    w: Floats, covariance: Floats, k: Floats, kernel: Floats, limber: Limber
) -> float:
    """Return the root of the amplitude of `w` relative to a fiducial matter spectrum."""
    z = limber.effective_redshift
    distances = Distances(max(limber.omega_m, 1e-3), limber.omega_lambda, z)
    growth = float(GrowthHistory(distances).compute_factor(np.array([z]))[0])
    matter_w = kernel @ cdm_power(k, _FIDUCIAL_GAMMA, _FIDUCIAL_SIGMA8 * growth, threads=1)
    # `kernel` includes the bias and the evolution that the user gave; remove both.
    evolution = growth**2 if limber.evolution == "linear" else (1 + z) ** -limber.evolution
    matter_w /= evolution * limber.bias.mean() ** 2
    # The amplitude is fitted with the variances alone, since its shape is only approximate.
    rows = np.array([w, matter_w])
    weights = 1 / covariance.diagonal()
    data, model = rows - (rows @ weights / weights.sum())[:, None]
    return math.sqrt(max((weights * model) @ data / ((weights * model) @ model), 0))


def _build_band_edges(
    k_edges: ArrayLike | None, k_min: float, k_max: float, log_width: float
) -> tuple[Floats, int]:
    """Return the band edges, guard bands included, and the number of guard bands."""
    relative_width = math.expm1(max(0.23, 1.5 * log_width))
    edges = [0.0] if k_edges is None else validate_band_edges(k_edges).tolist()
    if edges[0] > 0:
        raise ValueError(
            f"k_edges start at {edges[0]:g}, but w responds to all larger scales. Start them at 0."
        )

    def append_band() -> None:
        edges.append(edges[-1] + max(k_min, edges[-1] * relative_width))

    while k_edges is None and edges[-1] < k_max:
        append_band()
    n_reported_edges = len(edges)
    while edges[-1] < k_max:
        append_band()
    for _ in range(_GUARD_BANDS):
        append_band()
    while edges[-1] < _GUARD_RANGE_FACTOR * k_max:
        edges.append(_GUARD_RATIO * edges[-1])
    return np.array(edges), len(edges) - n_reported_edges


@dataclass(frozen=True)
class SmoothSpectrum:
    """A k T^2(k / Gamma) (1 + (k / k_break)^2)^g, constant below its peak, times k^-s.

    The last factor allows a pure power law from the peak down to `k_flat`.
    """

    parameters: Floats  # ln A, then the shape parameters in units of their priors
    k_flat: float

    def __call__(self, k: Floats) -> Floats:
        log_gamma, g, log_k_break, s = _PRIOR_MEAN + _PRIOR_SIGMA * self.parameters[1:].clip(-6, 6)
        gamma, k_break = math.exp(log_gamma), math.exp(log_k_break)
        # The slope stays positive: underestimating large-scale power would underestimate errors.
        slope = (math.hypot(s, 2 * _MIN_SLOPE) + s) / 2
        clipped_k = np.maximum(k, _PEAK_Q * gamma)
        log_factor = self.parameters[0] + min(g, 1.3) * np.log1p((clipped_k / k_break) ** 2)
        log_factor += slope / 2 * np.log1p((3 * _PEAK_Q * gamma) ** 2 / (k**2 + self.k_flat**2))
        result: Floats = np.exp(log_factor) * clipped_k * compute_transfer(clipped_k, gamma) ** 2
        return result


def fit_template(
    w: Floats,
    kernel: Floats,
    k: Floats,
    k_flat: float,
    compute_covariance: Callable[[SmoothSpectrum], Floats],
) -> tuple[SmoothSpectrum, Floats]:
    """Fit w = kernel @ P(k) iteratively; return the spectrum and its covariance of w.

    The covariance is fixed within each iteration, since varying it would bias the power high.
    """
    from scipy.optimize import least_squares

    def compute_residuals(parameters: Floats, data: Floats, response: Floats) -> Floats:
        return np.append(response @ SmoothSpectrum(parameters, k_flat)(k) - data, parameters[1:])

    parameters = np.zeros(1 + len(_PRIOR_MEAN))
    unit_w = kernel @ SmoothSpectrum(parameters, k_flat)(k)
    amplitude = np.cov(w, unit_w)[0, 1] / np.var(unit_w, ddof=1)
    if not amplitude > 0:
        raise ValueError(
            "w does not fall with angle, so no spectrum can be fitted to it. Check w, or "
            "supply a spectrum and call invert."
        )
    parameters[0] = math.log(amplitude)
    damping, previous_step = 1.0, np.zeros(len(parameters))
    for _ in range(_MAX_ITERATIONS):
        template = SmoothSpectrum(parameters, k_flat)
        matrix = compute_covariance(template)
        whitener = Whitener(matrix, "the covariance of w")
        rows = whiten_rows(whitener, np.vstack([w, kernel.T]), free_offset=True)
        solution = least_squares(
            compute_residuals, parameters, args=(rows[0], rows[1:].T), method="lm"
        )
        jacobian = np.asarray(solution.jac)
        step = jacobian @ (solution.x - parameters)
        if damping * np.linalg.norm(step) < _STEP_TOLERANCE:
            return template, matrix
        # More power gives larger errors and so a lower fit; undamped, the iteration can oscillate.
        is_oscillating = step @ (jacobian @ previous_step) < -0.3 * (step @ step)
        damping /= 2 if is_oscillating else 1
        previous_step = solution.x - parameters
        parameters = parameters + damping * previous_step.clip(-2, 2)
    raise AccuracyError(
        "no smooth spectrum fits w under its own covariance; w may be mostly noise. Supply a "
        "spectrum to w_covariance, and call invert."
    )
