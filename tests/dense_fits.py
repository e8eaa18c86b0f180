"""Direct NumPy implementations of the BAO and RSD models, and a least-squares fit of them.

Each `build_` function for a model returns its prediction function and initial parameters.
"""

import numpy as np
from scipy import interpolate, optimize, special

from lsscov.models import linear

K = np.linspace(5e-4, 12, 12_000)


def build_bin_quadrature(lower, upper, order=6):
    """Return nodes in each bin, and weights x^2 dx that sum to 1."""
    t, w = special.roots_legendre(order)
    x = (lower + upper)[:, None] / 2 + np.outer(upper - lower, t) / 2
    return x, w * x**2 / (w * x**2).sum(axis=1, keepdims=True)


def split_spectrum(k, power, k_output):
    """Return lsscov's smooth spectrum and BAO at `k_output`; fits barely depend on the split."""
    spectrum = linear.LinearPower(k, power)
    smooth = np.exp(
        interpolate.CubicSpline(np.log(linear.K), np.log(spectrum.smooth))(np.log(k_output))
    )
    return smooth, interpolate.CubicSpline(np.log(linear.K), spectrum.wiggles)(np.log(k_output))


def transform_multipole(power, ell, s_max=260):
    """Return xi_l as a spline, by direct summation over K."""
    s = np.arange(10, s_max, 1.0)
    weights = K**2 * power * np.exp(-((K / 5) ** 4 + 0.01 * K**2)) * (K[1] - K[0])
    xi = (-1) ** (ell // 2) * special.spherical_jn(ell, np.outer(s, K)) @ weights / (2 * np.pi**2)
    return interpolate.CubicSpline(s, xi)


def build_xi_bao(k, power, sigma, lower, upper):
    smooth, wiggles = split_spectrum(k, power, K)
    xi = transform_multipole(smooth * (1 + wiggles * np.exp(-((K * sigma) ** 2) / 2)), 0)
    s, w = build_bin_quadrature(lower, upper)

    def predict(p):
        alpha, B, a1, a2, a3 = p
        return ((B * B * xi(alpha * s) + a1 / s**2 + 1e-2 * a2 / s + 1e-4 * a3) * w).sum(axis=1)

    return predict, [1, 1.3, 0, 0, 0]


def build_pk_bao(k, power, lower, upper):
    """The parameters are alpha, sigma_nl and six coefficients of the smooth spectrum."""
    x, w = build_bin_quadrature(lower, upper, 4)
    smooth, fine_k = split_spectrum(k, power, x)[0], np.geomspace(5e-3, 1, 2000)
    wiggles = interpolate.CubicSpline(fine_k, split_spectrum(k, power, fine_k)[1])
    terms = 1e3 * (x / 0.1) ** np.array([1, 0, -1, -2, -3])[:, None, None]

    def predict(p):
        broadband = p[2] * smooth + np.tensordot(p[3:], terms, 1)
        binned = (broadband * (1 + wiggles(x / p[0]) * np.exp(-((x * p[1]) ** 2) / 2)) * w).sum(
            axis=1
        )
        return np.log(np.maximum(binned, 1))

    return predict, [1, 8, 3, 0, 0, 0, 0, 0]


def build_anisotropic_bao(k, power, lower, upper):
    """After reconstruction, with beta = 0.4 and the damping of DR12; xi0 and then xi2."""
    smooth, wiggles = split_spectrum(k, power, K)
    mu, dmu = special.roots_legendre(16)
    m = mu[:, None] ** 2
    P = smooth * (1 + wiggles * np.exp(-(K**2) * (16 * m + 6.25 * (1 - m)) / 2))
    P *= ((1 + 0.4 * m * (1 - np.exp(-((15 * K) ** 2) / 2))) / (1 + 8 * K**2 * m)) ** 2
    projection = {ell: (ell + 0.5) * special.eval_legendre(ell, mu) * dmu for ell in (0, 2, 4)}
    multipoles = {ell: transform_multipole(weights @ P, ell) for ell, weights in projection.items()}
    s, w = build_bin_quadrature(lower, upper, 4)
    broadband = np.array([(w / s**2).sum(1), 1e-2 * (w / s).sum(1), 1e-4 * w.sum(1)])

    def predict(p):
        g = np.sqrt(p[0] ** 2 * mu**2 + p[1] ** 2 * (1 - mu**2))
        xi = sum(
            f(s[..., None] * g) * special.eval_legendre(ell, p[0] * mu / g)
            for ell, f in multipoles.items()
        )
        binned = p[2] ** 2 * np.einsum("ij,ijm->im", w, xi)
        return np.concatenate(
            [
                binned @ projection[0] + p[3:6] @ broadband,
                binned @ projection[2] + p[6:] @ broadband,
            ]
        )

    return predict, [1, 1, 1.3, 0, 0, 0, 0, 0, 0]


def build_multipole_quadrature():
    """Return mu in (0, 1), and the weights that project onto xi0 and xi2."""
    mu, dmu = (values[8:] for values in special.roots_legendre(16))
    return mu, np.array([dmu, 5 * special.eval_legendre(2, mu) * dmu])


def build_streaming_rsd(k, power, lower, upper, sigma_fog=None):
    """xi0 and then xi2, for b sigma8, f sigma8 and, unless it is fixed, sigma_FOG^2."""
    q = np.linspace(2.5e-4, 5, 10_000)
    smooth, wiggles = split_spectrum(k, power, q)
    top_hat = 3 * special.spherical_jn(1, 8 * q) / (8 * q)
    p = smooth * (1 + wiggles * np.exp(-((7.5 * q) ** 2) / 2)) * np.exp(-(q**2))
    p /= (smooth * (1 + wiggles)) @ (q * top_hat) ** 2
    r = np.arange(0.25, 260, 0.5)
    j0, j1 = (special.spherical_jn(ell, np.outer(r, q)) for ell in (0, 1))
    psi_perp = j1 @ (p / q) / r
    columns = [
        j0 @ (p * q**2),
        j1 @ (p * q),
        p.sum() / 3 - j0 @ p + 2 * psi_perp,
        p.sum() / 3 - psi_perp,
    ]
    table_spline = interpolate.CubicSpline(r, np.array(columns), axis=1)
    s, w = build_bin_quadrature(lower, upper, 3)
    mu, projection = build_multipole_quadrature()
    offsets = np.linspace(-45, 45, 61)
    y = (s[..., None] * mu)[..., None] + offsets
    radius = np.sqrt((s[..., None] ** 2 * (1 - mu**2))[..., None] + y**2)
    (xi, infall, par, perp), m = table_spline(radius), y / radius

    def predict(parameters):
        b, f, sigma_fog2 = (*parameters, sigma_fog**2) if sigma_fog else parameters
        variance = 2 * f * f * (m * m * par + (1 - m * m) * perp) + sigma_fog2
        residual = -offsets + m * 2 * b * f * infall / (1 + b * b * xi)
        terms = (
            (1 + b * b * xi)
            * np.exp(-(residual**2) / (2 * variance))
            / np.sqrt(2 * np.pi * variance)
        )
        return np.einsum("ij,ijm,lm->li", w, terms.sum(axis=-1) * 1.5 - 1, projection).ravel()

    return predict, [1.1, 0.45] if sigma_fog else [1.1, 0.45, 8]


def run_least_squares(
    predict, initial_values, vector, whitening, prior=None, bounds=(-np.inf, np.inf), **options
):
    """Return the best parameters and chi2. `prior` is (index, mean, sigma)."""

    def compute_residuals(p):
        whitened = whitening @ (predict(p) - vector)
        return (
            whitened if prior is None else np.append(whitened, (p[prior[0]] - prior[1]) / prior[2])
        )

    result = optimize.least_squares(compute_residuals, initial_values, bounds=bounds, **options)
    return result.x, 2 * result.cost


def compute_whitening(estimate):
    return np.linalg.cholesky(estimate.precision()).T
