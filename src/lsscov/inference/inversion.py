"""From w to band powers by singular value decomposition (section 4)."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._kernels import lapack
from .._typing import AnyArray, Floats, PathLike
from .._utils.linalg import Whitener
from .._utils.notebook import format_html
from .._utils.validation import as_finite_array, find_first_true, validate_float, validate_integer
from ..angular.limber import validate_band_edges
from ..covariance.base import Covariance, align_covariance
from ..data.binned import Measurement
from ..models.spectrum import SpectrumLike, as_spectrum

# The fields that `deproject` adds, which depend on neither the covariance nor the options.
_DEPROJECTION_FIELDS = (
    "n_guard", "effective_redshift", "fine_k", "fine_kernel", "unresolved_w", "implied_bias",
)  # fmt: skip


@dataclass(frozen=True, eq=False)
class Inversion:
    """Band powers and their singular modes: the result of `invert` and `deproject`.

    k is in h/Mpc and P in (Mpc/h)^3. Modes are in order of decreasing singular value. `power` and
    its matrices cover the reported bands, with the guard bands marginalised.

    Attributes
    ----------
    w : ndarray, shape (n_annuli,)
        The data.
    w_covariance : ndarray, shape (n_annuli, n_annuli)
        Their covariance, divided by `hartlap`.
    kernel : ndarray, shape (n_annuli, n_all_bands)
        G (eq. 22 of Eisenstein & Zaldarriaga 2001).
    all_edges : ndarray, shape (n_all_bands + 1,)
        The band edges, including those of the last `n_guard` bands, which are not reported.
    p_norm, p_bias : ndarray, shape (n_all_bands,)
        The normalisation of the bands, and the spectrum that dropped modes default to.
    singular_values, overlaps : ndarray, shape (n_all_bands,)
        W, and U' (w - G P_bias) after whitening: each mode's significance in the data.
    modes : ndarray, shape (n_all_bands, n_all_bands)
        V', with one mode in each row.
    chi2 : float
        That of `w_fit`; see `dof` and `p_value`.
    n_modes, sv_floor, free_offset
        As in `invert`.
    hartlap, m1 : float
        The factors applied for a covariance from mocks, else 1.
    n_guard : int
        The number of guard bands, which marginalise the power at higher k.
    effective_redshift : float or None
        The redshift at which P is measured.
    fine_k, fine_kernel : ndarray or None
        `fine_kernel`, shaped (n_annuli, len(fine_k)), maps P at `fine_k` to w.
    unresolved_w : ndarray of shape (n, n_annuli), or None
        Its Gram matrix is the covariance of the part of w that is due to BAO which the bands do
        not resolve.
    implied_bias : float or None
        The approximate galaxy bias: the root of the amplitude of w relative to matter with
        Gamma = 0.16 and sigma8 = 0.81 at z = 0. A value far from 1 to 3 suggests a wrong unit.
    calibrated_p_value : float or None
        For a regularised covariance, `p_value`. `w_covariance` is then the effective matrix for
        these modes.
    """

    w: Floats
    w_covariance: Floats
    kernel: Floats
    all_edges: Floats
    p_norm: Floats
    p_bias: Floats
    singular_values: Floats
    modes: Floats
    overlaps: Floats
    chi2: float
    n_modes: int
    sv_floor: float
    hartlap: float = 1.0
    m1: float = 1.0
    free_offset: bool = False
    n_guard: int = 0
    effective_redshift: float | None = None
    fine_k: Floats | None = None
    fine_kernel: Floats | None = None
    unresolved_w: Floats | None = None
    implied_bias: float | None = None
    calibrated_p_value: float | None = None

    @property
    def k_edges(self) -> Floats:
        """The edges of the bands reported, in h/Mpc."""
        return self.all_edges[: self._n_bands + 1]

    @property
    def k(self) -> Floats:
        """Each band's arithmetic centre."""
        return (self.k_edges[1:] + self.k_edges[:-1]) / 2

    @property
    def power(self) -> Floats:
        """P_bias plus the first `n_modes` modes."""
        return self.power_with(self.n_modes)

    @property
    def covariance(self) -> Floats:
        """The covariance of `power` about P at `k`: statistical, plus that of unresolved BAO."""
        if self._unresolved_offsets is None:
            return self.statistical_covariance
        return self.statistical_covariance + _compute_gram_matrix(self._unresolved_offsets)

    @property
    def statistical_covariance(self) -> Floats:
        """The covariance about `expected`: P_norm V W^-2 V' P_norm, with W at least `sv_floor`."""
        scaled = (self.modes * self.p_norm / self._floored_singular_values[:, None])[
            :, : self._n_bands
        ]
        return self.m1 * _compute_gram_matrix(scaled)

    @property
    def precision(self) -> Floats:
        """The inverse of `covariance`, from the modes and not by inverting it."""
        scaled = self.modes * self._floored_singular_values[:, None] / self.p_norm
        reported = scaled[:, : self._n_bands]
        if self.n_guard:
            guard_basis = np.linalg.qr(scaled[:, self._n_bands :])[0]
            reported = reported - guard_basis @ (guard_basis.T @ reported)
        precision = _compute_gram_matrix(reported) / self.m1
        if (offsets := self._unresolved_offsets) is not None:  # Woodbury's identity
            weighted = offsets @ precision
            factor = np.linalg.cholesky(np.eye(len(offsets)) + weighted @ offsets.T)
            precision -= _compute_gram_matrix(np.linalg.solve(factor, weighted))
        return precision

    @property
    def sigma(self) -> Floats:
        """Each band's error with all others free. Neighbours are strongly anti-correlated."""
        return np.sqrt(self.covariance.diagonal())

    @property
    def sigma_conditional(self) -> Floats:
        """Each band's error with all others fixed."""
        return 1 / np.sqrt(self.precision.diagonal())

    @property
    def dof(self) -> int:
        """The degrees of freedom of `chi2`: the data points minus the modes and any offset.

        It is 0 if a precise survey measures every mode; `chi2` then tests nothing.
        """
        return len(self.w) - self.n_modes - self.free_offset

    @property
    def p_value(self) -> float:
        """The probability of a larger `chi2` if the covariance describes w; NaN if `dof` is 0.

        For a covariance from mocks, chi2 / hartlap follows Hotelling's T^2 distribution.
        """
        from scipy.special import chdtrc, fdtrc

        if self.dof <= 0:
            return math.nan
        if self.calibrated_p_value is not None:
            return self.calibrated_p_value
        if self.hartlap >= 1:
            return float(chdtrc(self.dof, self.chi2))
        mock_dof = (len(self.w) + 1) / (1 - self.hartlap)  # n_s - 1
        residual_dof = mock_dof - self.dof + 1
        statistic = self.chi2 / self.hartlap * residual_dof / (mock_dof * self.dof)
        return float(fdtrc(self.dof, residual_dof, statistic))

    @property
    def w_fit(self) -> Floats:
        """G P, plus the best offset if that is free."""
        model = self.kernel @ self._compute_all_powers(self.n_modes)
        if self.free_offset:
            ones, residual = Whitener(self.w_covariance).whiten(
                np.array([model * 0 + 1, self.w - model])
            )
            model += (ones @ residual) / (ones @ ones)
        return np.asarray(model)

    @property
    def bias_significance(self) -> Floats:
        """(1 - W / W_used) abs(overlap): each mode's bias, in sigma, if floored or dropped."""
        return (1 - self._mode_response) * np.abs(self.overlaps)

    @property
    def windows(self) -> Floats:
        """R in <power> = P_bias + R (P - P_bias), shaped (bands reported, all bands)."""
        relative = (self.modes.T * self._mode_response) @ self.modes
        return np.asarray((self.p_norm[:, None] * relative / self.p_norm)[: self._n_bands])

    def power_with(self, n_modes: int) -> Floats:
        """Return the band powers from another number of modes.

        Parameters
        ----------
        n_modes : int
            The number of modes to sum; 0 gives `p_bias`.

        Returns
        -------
        ndarray, shape (n_bands,)
        """
        return self._compute_all_powers(validate_integer(n_modes, "n_modes", 0))[: self._n_bands]

    def expected(self, power: SpectrumLike) -> Floats:
        """Return the mean of `power` over realisations of w, for a given true spectrum.

        Parameters
        ----------
        power : callable or tuple of array_like
            P(k) in (Mpc/h)^3: a vectorised function of k in h/Mpc, or a table (k, P).

        Returns
        -------
        ndarray, shape (n_bands,)
            To compare with `power` under `statistical_covariance`.
        """
        k, kernel = (self.all_edges[1:] + self.all_edges[:-1]) / 2, self.kernel
        if self.fine_k is not None and self.fine_kernel is not None:
            k, kernel = self.fine_k, self.fine_kernel
        spectrum = as_spectrum(power, "power", "k")
        spectrum.require_range(self.k[0], self.k[-1])
        return dataclasses.replace(self, w=kernel @ spectrum(k)).repeated().power

    def repeated(
        self, covariance: ArrayLike | Covariance | None = None, **options: Any
    ) -> Inversion:
        """Repeat the inversion with another covariance of w or other options.

        Parameters
        ----------
        covariance : array_like of shape (n_annuli, n_annuli) or Covariance, optional
            The default is the covariance of this inversion.
        **options
            Keyword arguments of `invert`; the others keep their values.

        Returns
        -------
        Inversion
        """
        names = ("p_norm", "n_modes", "sv_floor", "p_bias", "free_offset")
        result = invert(
            self.w, self.w_covariance if covariance is None else covariance, self.kernel,
            self.all_edges, **{name: getattr(self, name) for name in names} | options,
        )  # fmt: skip
        result = dataclasses.replace(
            result, **{name: getattr(self, name) for name in _DEPROJECTION_FIELDS}
        )
        if covariance is None and self.calibrated_p_value is not None:
            if options.keys() - {"p_bias"}:
                raise ValueError(
                    "its calibration depends on the modes; pass the regularised covariance again."
                )
            p_value = math.nan if options else self.calibrated_p_value
            return dataclasses.replace(result, calibrated_p_value=p_value)
        if covariance is not None or self.hartlap == 1:
            return result
        if (result.n_modes, result.free_offset) != (self.n_modes, self.free_offset):
            raise ValueError("m1 depends on the modes kept, so pass the Estimate again.")
        return dataclasses.replace(result, hartlap=self.hartlap, m1=self.m1)

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write an .npz file for `lsscov.load` or `numpy.load`, atomically.

        Parameters
        ----------
        path : str or os.PathLike
            The file to write.
        overwrite : bool, optional
            Whether to replace a file that holds anything other than this same result.
        """
        from ..io.stored import write_result

        names = [field.name for field in dataclasses.fields(self)]
        names += ["k_edges", "power", "covariance", "precision"]
        write_result(path, "inversion", {name: getattr(self, name) for name in names}, overwrite)

    @property
    def _n_bands(self) -> int:
        return len(self.p_norm) - self.n_guard

    @property
    def _floored_singular_values(self) -> Floats:
        return np.maximum(self.singular_values, self.sv_floor)

    @property
    def _mode_response(self) -> Floats:
        kept = np.arange(len(self.overlaps)) < self.n_modes
        return np.where(kept, self.singular_values / self._floored_singular_values, 0)

    @cached_property
    def _unresolved_offsets(self) -> Floats | None:
        """The change in `power` from each row of `unresolved_w`."""
        if self.unresolved_w is None:
            return None
        rows = np.vstack([self.unresolved_w, (self.kernel * self.p_norm).T])
        rows = whiten_rows(Whitener(self.w_covariance), rows, self.free_offset)
        changes, design = np.split(rows, [len(self.unresolved_w)])
        modes, count = self.modes[: self.n_modes], self.n_modes
        # U = design' V / W, and a mode's amplitude is its overlap over its floored W.
        divisors = (self.singular_values * self._floored_singular_values)[:count].clip(1e-8)
        offsets = changes @ (modes @ design).T / divisors @ modes * self.p_norm
        return np.asarray(offsets[:, : self._n_bands])

    def _compute_all_powers(self, n_modes: int) -> Floats:
        amplitudes = (self.overlaps / self._floored_singular_values)[:n_modes]
        return np.asarray(self.p_bias + self.p_norm * (amplitudes @ self.modes[:n_modes]))

    def __repr__(self) -> str:
        bias = "" if self.implied_bias is None else f", implied_bias={self.implied_bias:.3g}"
        return (
            f"Inversion({self._n_bands} bands, {self.n_modes} modes, "
            f"chi2={self.chi2:.4g}/{self.dof}, p_value={self.p_value:.2g}{bias})"
        )

    def _repr_html_(self) -> str:
        names = ["n_modes", "chi2", "dof", "p_value", "effective_redshift", "implied_bias"]
        bands = {"k [h/Mpc]": self.k, "power [(Mpc/h)^3]": self.power, "sigma": self.sigma}
        return format_html("Inversion", {name: getattr(self, name) for name in names}, bands=bands)


def decode_inversion(fields: Mapping[str, AnyArray]) -> Inversion:
    """Return the inversion that `Inversion.save` stored in `fields`."""
    values: dict[str, Any] = {}
    for field in dataclasses.fields(Inversion):
        if field.name in fields or field.default is not None:
            array = fields[field.name]
            values[field.name] = array if array.ndim else array.item()
    return Inversion(**values)


def invert(
    w: ArrayLike,
    covariance: ArrayLike | Covariance,
    kernel: ArrayLike,
    k_edges: ArrayLike,
    *,
    p_norm: ArrayLike | SpectrumLike,
    n_modes: int | None = None,
    sv_floor: float = 0.5,
    p_bias: ArrayLike | SpectrumLike | None = None,
    free_offset: bool = False,
) -> Inversion:
    """Solve w = G P for band powers, by the SVD of C^-1/2 G P_norm.

    This is eq. 24 of Eisenstein & Zaldarriaga (2001). Eq. 26 is read as
    P = P_bias + invert(w - G P_bias).

    Parameters
    ----------
    w : array_like of shape (n_annuli,), or Measurement
        The angular correlation function, or an angular spectrum. A `Covariance` is aligned with a
        `Measurement`.
    covariance : array_like of shape (n_annuli, n_annuli), or Covariance
        The covariance of w; an array is taken as exact. For one from mocks, Hartlap's factor and
        `m1_exact` are applied, with the modes counted as parameters.
    kernel : array_like, shape (n_annuli, n_bands)
        G, from `matrix` of a `Limber` or `ExactProjection`; or from its `p2_matrix`, if w is an
        angular spectrum.
    k_edges : array_like, shape (n_bands + 1,)
        Increasing band edges in h/Mpc.
    p_norm : array_like of shape (n_bands,), callable or tuple of array_like
        An approximate P in (Mpc/h)^3: for each band, or a spectrum to evaluate at the band centres.
    n_modes : int, optional
        The number of modes in the power. The default is those with singular value above 1.
    sv_floor : float, optional
        SV_C, to which smaller singular values are raised.
    p_bias : array_like of shape (n_bands,), callable or tuple of array_like, optional
        The spectrum that dropped and floored modes default to, given as `p_norm` is. The default
        is 0.
    free_offset : bool, optional
        Marginalise over a constant in w, such as the integral constraint.

    Returns
    -------
    Inversion
    """
    data, edges = as_finite_array(w, "w", 1).copy(), validate_band_edges(k_edges)
    labelled_covariance = covariance if isinstance(covariance, Covariance) else None
    if labelled_covariance is not None and isinstance(w, Measurement):
        labelled_covariance = align_covariance(
            labelled_covariance, w.bins, ("the covariance", w.name)
        )
    matrix_argument: Any = (
        covariance if labelled_covariance is None else labelled_covariance.covariance
    )
    matrix = as_finite_array(matrix_argument, "covariance", 2)
    G = as_finite_array(kernel, "kernel", 2).copy()
    n, n_bands = len(data), len(edges) - 1
    if not n or matrix.shape != (n, n):
        raise ValueError(
            f"w has {n} values, so its covariance must have shape {(n, n)}, not {matrix.shape}. "
            "Select its block for this w."
        )
    if G.shape != (n, n_bands):
        raise ValueError(
            f"w has {n} values and k_edges give {n_bands} bands, so kernel must have shape "
            f"{(n, n_bands)}, not {G.shape}."
        )
    norm = _evaluate_at_bands(p_norm, edges, "p_norm")
    if norm.min() <= 0:
        (band,) = find_first_true(norm <= 0)
        raise ValueError(f"p_norm is {norm[band]:g} in band {band}; it must be positive.")
    bias = np.zeros(n_bands) if p_bias is None else _evaluate_at_bands(p_bias, edges, "p_bias")
    sv_floor = validate_float(sv_floor, "sv_floor", 0)

    if labelled_covariance is not None and labelled_covariance.noise.needs_derivatives:
        options: dict[str, Any] = {
            "p_norm": norm,
            "p_bias": bias,
            "sv_floor": sv_floor,
            "free_offset": free_offset,
        }
        first = invert(data, matrix, G, edges, n_modes=n_modes, **options)
        # The parameters to calibrate are the amplitudes of the kept modes, and any offset.
        templates = (first.modes[: first.n_modes] * norm) @ G.T
        derivatives = np.vstack([templates, np.ones((int(free_offset), n))])
        calibrated = labelled_covariance.effective_covariance(derivatives=derivatives).matrix
        result = invert(data, calibrated, G, edges, n_modes=first.n_modes, **options)
        likelihood = labelled_covariance.likelihood(data, derivatives=derivatives)
        p_value = float(likelihood.compute_p_value(result.w_fit)) if result.dof > 0 else math.nan
        return dataclasses.replace(result, calibrated_p_value=p_value)
    hartlap = 1.0 if labelled_covariance is None else labelled_covariance.hartlap
    matrix = matrix / hartlap
    whitener = Whitener(matrix, "the covariance of w")
    rows = whiten_rows(whitener, np.vstack([data - G @ bias, (G * norm).T]), free_offset)
    residual = rows[0]
    U, values, modes = lapack.compute_svd(rows[1:].T)
    # Normalise the arbitrary sign of each mode, so that it does not depend on LAPACK.
    signs = np.sign(modes[np.arange(n_bands), np.abs(modes).argmax(axis=1)])
    rank = len(values)
    overlaps = np.pad(residual @ U, (0, n_bands - rank)) * signs
    singular_values = np.pad(values, (0, n_bands - rank))
    n_modes = _choose_mode_count(n_modes, values[: max(1, n - free_offset)])
    if max(sv_floor, singular_values[-1]) <= 1e-14 * values[0]:
        raise ValueError("some singular values are 0, so sv_floor must be above 0.")

    amplitudes = (
        (overlaps * signs)[:n_modes] * values[:n_modes] / np.maximum(values[:n_modes], sv_floor)
    )
    chi2 = math.fsum((residual - U[:, :n_modes] @ amplitudes) ** 2)
    m1 = (
        1.0
        if labelled_covariance is None
        else float(labelled_covariance.corrections(n_modes + free_offset).m1_exact)
    )
    return Inversion(
        data, matrix, G, edges, norm, bias, singular_values, modes * signs[:, None], overlaps,
        chi2, n_modes, sv_floor, hartlap, m1, bool(free_offset),
    )  # fmt: skip


def whiten_rows(whitener: Whitener, rows: Floats, free_offset: bool) -> Floats:
    """Whiten each row; with `free_offset`, also subtract its best-fitting constant."""
    whitened = whitener.whiten(rows)
    if free_offset:
        ones = whitener.whiten(np.ones(rows.shape[1]))
        whitened -= np.outer(whitened @ ones, ones / (ones @ ones))
    return whitened


def _choose_mode_count(n_modes: int | None, singular_values: Floats) -> int:
    if n_modes is None:
        if singular_values[0] <= 1:
            raise ValueError(
                f"no mode is measured: the largest singular value is {singular_values[0]:.3g}, "
                "below 1. Check the unit of the angles, the density, and any covariance or p_norm "
                "argument; or pass n_modes."
            )
        return int(np.count_nonzero(singular_values > 1))
    n_modes = validate_integer(n_modes, "n_modes")
    if n_modes > len(singular_values):
        raise ValueError(f"n_modes is {n_modes}, but there are only {len(singular_values)} modes.")
    return n_modes


def _evaluate_at_bands(value: Any, edges: Floats, name: str) -> Floats:
    k_centres = (edges[1:] + edges[:-1]) / 2
    if callable(value) or (np.iterable(value) and np.iterable(next(iter(value), 0))):
        spectrum = as_spectrum(value, name, "k")
        spectrum.require_range(k_centres[0], k_centres[-1])
        return spectrum(k_centres)
    values = as_finite_array(value, name)
    if values.shape not in ((), k_centres.shape):
        raise ValueError(f"{name} has shape {values.shape}, but there are {len(k_centres)} bands.")
    return values * np.ones(len(k_centres))


def _compute_gram_matrix(rows: Floats) -> Floats:
    columns = np.ascontiguousarray(rows.T)
    product = lapack.multiply_matrices(columns, columns, True)
    return (product + product.T) / 2
