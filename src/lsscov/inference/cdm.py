"""CDM fits to inverted band powers, the turnover test, and forecasts (sections 5.2 and 5.4)."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import chdtrc

from .._kernels import lapack
from .._typing import Floats
from .._utils.linalg import Whitener
from .._utils.notebook import format_html
from .._utils.validation import validate_float
from ..angular.gaussian import w_covariance
from ..angular.geometry import Survey, ThetaBins
from ..angular.limber import Limber, validate_band_edges
from ..models.cdm import cdm_power
from ..models.spectrum import SpectrumLike
from .cdm_surface import GAMMA_RANGE, SIGMA8_RANGE, CDMFit, make_grid_axis
from .inversion import Inversion

_LOG_K_STEP = 0.01
_N_BANDS = 48


def fit_cdm(
    inversion: Inversion,
    k_max: float = 0.2,
    *,
    nonlinear: bool = True,
    gamma_range: tuple[float, float] = GAMMA_RANGE,
    sigma8_range: tuple[float, float] = SIGMA8_RANGE,
    grid: int | None = None,
    diagonal: bool = False,
    own_covariance: tuple[ThetaBins, Limber, Survey] | None = None,
    threads: int | None = None,
    progress: Callable[[int, int | None], None] | None = None,
) -> CDMFit:
    """Fit `cdm_power` to the bands below `k_max`, marginalising over the rest (section 5.2).

    Parameters
    ----------
    inversion : Inversion
        The result of `invert` or `deproject`.
    k_max : float, optional
        Upper limit of the fitted bands, in h/Mpc.
    nonlinear : bool, optional
        Apply the non-linear mapping of Peacock & Dodds (1996) for Omega = 1.
    gamma_range, sigma8_range : tuple of float, optional
        (low, high) limits of the logarithmic grid in each parameter.
    grid : int, optional
        Grid points per parameter: by default 100, or 24 with `own_covariance`.
    diagonal : bool, optional
        Zero the off-diagonal covariance of w, to show how that underestimates the errors (Fig. 9).
    own_covariance : tuple of (ThetaBins, Limber, Survey), optional
        Recompute the Gaussian covariance of w, and the inversion, for each model.
    threads : int, optional
        Thread count. By default OMP_NUM_THREADS, or else the available CPUs.
    progress : callable, optional
        Called as progress(completed, total) after each unit of work.

    Returns
    -------
    CDMFit
        The best fit and the chi2 surface.
    """
    n = count_bands_below(inversion, k_max, "k_max", 2)
    grid_size = grid or (100 if own_covariance is None else 24)
    gammas = make_grid_axis(gamma_range, grid_size, "gamma_range")
    sigma8s = make_grid_axis(sigma8_range, grid_size, "sigma8_range")
    models = cdm_power(
        inversion.k[:n], gammas[:, None, None], sigma8s[:, None], nonlinear, threads=threads
    )

    def compute_chi2(bands: Inversion, predictions: Floats) -> Floats:
        if diagonal:
            bands = bands.repeated(np.diag(bands.m1 * bands.w_covariance.diagonal()))
        whitener = Whitener(bands.covariance[:n, :n], "the covariance of the bands")
        residuals = whitener.whiten(predictions - bands.power[:n])
        return np.asarray(np.einsum("...i,...i", residuals, residuals))

    if own_covariance is None:
        return CDMFit(gammas, sigma8s, compute_chi2(inversion, models), n)
    bins, limber, survey = own_covariance
    surface = np.empty((grid_size, grid_size))
    for i, j in np.ndindex(grid_size, grid_size):
        power = partial(cdm_power, gamma=gammas[i], sigma8=sigma8s[j], nonlinear=nonlinear)
        matrix = w_covariance(
            bins, limber.spectrum(power), survey, curved=limber.curved, threads=threads
        )
        surface[i, j] = compute_chi2(inversion.repeated(matrix), models[i, j])
        if progress is not None:
            progress(i * grid_size + j + 1, grid_size**2)
    return CDMFit(gammas, sigma8s, surface, n)


def count_bands_below(inversion: Inversion, k: float, name: str, min_count: int) -> int:
    """Return the number of bands that end at or below `k`; raise if it is under `min_count`."""
    count = int(np.count_nonzero(inversion.k_edges[1:] <= validate_float(k, name) * (1 + 1e-6)))
    if count < min_count:
        upper_edges = ", ".join(f"{edge:.3g}" for edge in inversion.k_edges[1:6])
        raise ValueError(
            f"{name} = {k:g} leaves {count} band(s), and at least {min_count} are needed. "
            f"The bands end at {upper_edges}...; increase it."
        )
    return count


@dataclass(frozen=True)
class Turnover:
    """The result of `turnover_test`: a test of P = `level` in the first `n_bands` bands.

    Attributes
    ----------
    n_bands : int
        Number of bands tested.
    level : float
        The constant power tested, in (Mpc/h)^3.
    error, error_fixed : float
        Error on a constant added to those bands, in (Mpc/h)^3, with smaller scales marginalised or
        fixed.
    significance, significance_fixed : float
        Square root of the chi2 of the hypothesis, with smaller scales marginalised or fixed.
    p_value : float
        Probability of a larger marginalised chi2, for either sign of the slope.
    slope, slope_error : float
        Fitted dP / dk and its error, in (Mpc/h)^4. A turnover gives a positive slope.
    """

    n_bands: int
    level: float
    error: float
    significance: float
    error_fixed: float
    significance_fixed: float
    p_value: float
    slope: float
    slope_error: float

    def _repr_html_(self) -> str:
        return format_html("Turnover", vars(self))


def turnover_test(
    inversion: Inversion, k_turn: float = 0.04, level: float | None = None
) -> Turnover:
    """Test the hypothesis of a constant spectrum below `k_turn` (section 5.2).

    Parameters
    ----------
    inversion : Inversion
        The result of `invert` or `deproject`.
    k_turn : float, optional
        Upper limit of the tested bands, in h/Mpc.
    level : float, optional
        The constant power in (Mpc/h)^3; by default the best fit.

    Returns
    -------
    Turnover
        The significance and the fitted slope.
    """
    n = count_bands_below(inversion, k_turn, "k_turn", 2 if level is None else 1)
    power = inversion.power[:n]
    dof = n - (level is None)
    inverse = Whitener(inversion.covariance[:n, :n]).compute_inverse()
    best = float((inverse @ power).sum() / inverse.sum())
    level = best if level is None else validate_float(level, "level")

    def evaluate_hypothesis(precision: Floats) -> tuple[float, float]:
        return 1 / math.sqrt(precision.sum()), math.sqrt(
            (level - power) @ precision @ (level - power)
        )

    marginal = evaluate_hypothesis(inverse)
    p_value = float(chdtrc(dof, marginal[1] ** 2))
    k = inversion.k[:n] - (inverse @ inversion.k[:n]).sum() / inverse.sum()
    weight = float(k @ inverse @ k) if n > 1 else math.nan
    slope = float(k @ inverse @ power) / weight, weight**-0.5
    return Turnover(
        n, level, *marginal, *evaluate_hypothesis(inversion.precision[:n, :n]), p_value, *slope
    )


def best_precision(
    limber: Limber, survey: Survey, power: SpectrumLike, k_edges: ArrayLike
) -> Floats:
    """Compute the upper bound on the inverse covariance of band powers (eq. 33).

    chi2 = dP' F dP is a plain sum over bands (eq. 34). The bound assumes Gaussian errors, no
    boundary, every K from 1 up, and known power outside the bands. Shot noise adds to P2.

    Parameters
    ----------
    limber : Limber or ExactProjection
        The projection, for one redshift bin.
    survey : Survey
        The area and the density of galaxies.
    power : callable or tuple of array_like
        P(k) in (Mpc/h)^3: a vectorised function of k in h/Mpc, or a table (k, P).
    k_edges : array_like, shape (n_bands + 1,)
        Increasing band edges in h/Mpc.

    Returns
    -------
    ndarray, shape (n_bands, n_bands)
        F in (h/Mpc)^6.
    """
    edges = validate_band_edges(k_edges)
    K_max = max(2.0, edges[-1] * limber.max_distance)
    # A band's width in ln K is the larger of its width in ln k and that of the kernel.
    min_log_width = max(float((np.diff(edges) / edges[1:]).min()), limber.log_width)
    step = min(max(min_log_width / 20, 1e-4), _LOG_K_STEP)
    K = np.exp(np.arange(step / 2, math.log(K_max), step))
    arguments = K - 0.5 if limber.curved else K  # a multipole l has K = l + 1/2
    total = limber.p2(power, arguments) + survey.shot_noise
    if not total.min() > 0:
        raise ValueError(
            f"P2 is 0 at K = {K[total.argmin()]:.3g} and there is no shot noise, so the errors "
            "would be 0. Give the survey's density."
        )
    rows = np.ascontiguousarray(limber.p2_matrix(arguments, edges).T * (K / total))
    return survey.area_sr / (4 * math.pi) * step * lapack.multiply_matrices(rows, rows, True)


def forecast_cdm(
    limber: Limber,
    survey: Survey,
    *,
    gamma: float = 0.25,
    sigma8: float = 0.89,
    k_max: float = 0.2,
    nonlinear: bool = True,
    gamma_range: tuple[float, float] = GAMMA_RANGE,
    sigma8_range: tuple[float, float] = SIGMA8_RANGE,
    grid: int = 100,
    threads: int | None = None,
) -> CDMFit:
    """Forecast the tightest possible constraints on Gamma and sigma8 (eq. 36).

    Parameters
    ----------
    limber : Limber or ExactProjection
        The projection, for one redshift bin.
    survey : Survey
        The area and the density of galaxies.
    gamma, sigma8 : float, optional
        The fiducial parameters.
    k_max : float, optional
        Largest wavenumber used, in h/Mpc.
    nonlinear : bool, optional
        Apply the non-linear mapping of Peacock & Dodds (1996) for Omega = 1.
    gamma_range, sigma8_range : tuple of float, optional
        (low, high) limits of the logarithmic grid in each parameter.
    grid : int, optional
        Grid points per parameter.
    threads : int, optional
        Thread count. By default OMP_NUM_THREADS, or else the available CPUs.

    Returns
    -------
    CDMFit
        The expected chi2 surface.
    """
    k_max = validate_float(k_max, "k_max", 0, strict=True)
    gammas = make_grid_axis(gamma_range, grid, "gamma_range")
    sigma8s = make_grid_axis(sigma8_range, grid, "sigma8_range")
    for name, value, axis in [("gamma", gamma, gammas), ("sigma8", sigma8, sigma8s)]:
        if not axis[0] < validate_float(value, name) < axis[-1]:
            raise ValueError(f"{name} = {value:g} lies outside {name}_range; widen the range.")
    edges = k_max * np.linspace(0, 1, _N_BANDS + 1) ** 1.7
    k = (edges[1:] + edges[:-1]) / 2
    true_power = partial(cdm_power, gamma=gamma, sigma8=sigma8, nonlinear=nonlinear)
    models = cdm_power(k, gammas[:, None, None], sigma8s[:, None], nonlinear, threads=threads)
    offsets = (models - true_power(k)).reshape(-1, _N_BANDS)
    weighted = lapack.multiply_matrices(offsets, best_precision(limber, survey, true_power, edges))
    chi2 = np.einsum("ij,ij->i", weighted, offsets).reshape(grid, grid)
    return CDMFit(gammas, sigma8s, chi2, _N_BANDS)
