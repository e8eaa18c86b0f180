"""Direct NumPy and SciPy versions of the integrals: references for tests, baselines for bench."""

import numpy as np
from scipy import special


def build_panels(breaks, order):
    t, weights = np.polynomial.legendre.leggauss(order)
    half = np.diff(breaks)[:, None] / 2
    return (breaks[:-1, None] + half * (1 + t)).ravel(), (half * weights).ravel()


def build_half_period_panels(theta, K_max, kinks=()):
    return np.union1d(np.arange(0, K_max, np.pi / theta[-1]), [K_max, *kinks])


def compute_jbar(theta, K):
    edges = theta[:, None] * special.j1(theta[:, None] * K)
    return 2 * np.diff(edges, axis=0) / (np.diff(theta**2)[:, None] * K)


def compute_w_covariance(theta, p2, area, density, K_max, order=5, kinks=(), tail=False):
    K, weights = build_panels(build_half_period_panels(theta, K_max, kinks), order)
    weights *= K * p2(K) * (p2(K) + 2 / density) / np.pi
    total = np.diag(2 / (density**2 * np.pi * np.diff(theta**2)))
    for start in range(0, len(K), 4096):
        rows = compute_jbar(theta, K[start : start + 4096]) * np.sqrt(weights[start : start + 4096])
        total += rows @ rows.T
    if tail:
        logs, weights = build_panels(np.arange(0, 200, 0.5), 8)
        K = K_max * np.exp(logs)
        rest = np.sum(weights * p2(K) * (p2(K) + 2 / density) / K) / np.pi**2
        differences = 2 * np.diff(np.eye(len(theta)), axis=0) / np.diff(theta**2)[:, None]
        total += rest * (differences * theta) @ differences.T
    return total / area


def compute_limber_matrix(theta, k, r, f_dr):
    H = (1 - special.j0(np.outer(theta, k)[..., None] * r)) @ (f_dr / r**2)
    return np.diff(np.diff(H, axis=0), axis=1) / (np.pi * np.diff(theta**2))[:, None]


def compute_t4bar(p2, K, K_prime, r_a, r_b, q=0, density=np.inf, n_angles=48):
    """With Gauss-Legendre angles, which crowd where the wavevectors cancel."""
    phi, weights = build_panels(np.array([0, np.pi]), n_angles)
    a, b = K[..., None], K_prime[..., None]
    mean = p2(np.sqrt((a - b) ** 2 + a * b * (2 - 2 * np.cos(phi)))) @ weights / np.pi
    P, P_prime = p2(K), p2(K_prime)
    result = 2 * r_a * (P + P_prime) ** 2 * mean + 2 * r_b * P * P_prime * (P + P_prime)
    return result + 4 * q * (P * P_prime + (P + P_prime) * mean) / density + 2 * mean / density**2


def compute_four_point(theta, p2, area, K, weights, **options):
    B = compute_jbar(theta, K) * K * weights / (2 * np.pi)
    half = np.zeros((len(B), len(B)))
    for i in range(len(K)):  # the lower triangle, a row at a time
        row = compute_t4bar(p2, K[i : i + 1], K[: i + 1], **options)
        row[-1] /= 2
        half += np.outer(B[:, i], B[:, : i + 1] @ row)
    return (half + half.T) / area


def compute_transfer(k, gamma):
    q = k * (2.728 / 2.7) ** 2 / gamma
    L = np.log(2 * np.e + 1.8 * q)
    return L / (L + (14.2 + 731 / (1 + 62.5 * q)) * q**2)


def compute_cdm_power(k, gamma, sigma8, nonlinear=True, n_points=20_000):
    grid = np.geomspace(1e-4, 100, n_points)
    linear = grid**4 * compute_transfer(grid, gamma) ** 2
    x = 8 * grid
    window = 3 * (np.sin(x) - x * np.cos(x)) / x**3
    linear *= sigma8**2 / (np.sum(linear * window**2) * np.log(grid[1] / grid[0]))
    delta = linear
    if nonlinear:
        ratio = compute_transfer(grid / 2 * 1.001, gamma) / compute_transfer(
            grid / 2 / 1.001, gamma
        )
        y = 1 + (1 + np.log(ratio) / np.log(1.001)) / 3
        A, B, V = 0.482 * y**-0.947, 0.226 * y**-1.778, 11.55 * y**-0.423
        alpha, beta = 3.310 * y**-0.244, 0.862 * y**-0.287
        rise = (A * linear) ** alpha
        top, bottom = 1 + B * beta * linear + rise**beta, 1 + (rise / V / np.sqrt(linear)) ** beta
        delta = linear * (top / bottom) ** (1 / beta)
        grid = grid * np.cbrt(1 + delta)
    return 2 * np.pi**2 * np.exp(np.interp(np.log(k), np.log(grid), np.log(delta))) / k**3


def compute_legendre_means(theta, ell_max):
    """The mean of P_l over each annulus, for l from 0."""
    x, ell = np.cos(theta), np.arange(1, ell_max + 1)
    P = special.legendre_p_all(ell_max + 1, x)[0]
    B = np.diff(P[2:] - P[:-2], axis=1) / ((2 * ell[:, None] + 1) * np.diff(x))
    return np.vstack([np.ones(len(x) - 1), B]).T


def compute_binned_covariance(B, measure, C, noise, pairs, area, annuli):
    """Several redshift bins, from each annulus's response B and the measure K dK of each mode."""
    N, blocks = np.diag(noise), {}
    for p, (a, b) in enumerate(pairs):
        for q, (c, d) in enumerate(pairs[p:], p):
            F, white = 0, 0
            for i, j in [((a, c), (b, d)), ((a, d), (b, c))][: 1 + (a != b)]:
                F, white = F + C[i] * (C[j] + N[j]) + N[i] * C[j], white + N[i] * N[j]
            block = (B * (measure * F)) @ B.T / (2 * np.pi) + np.diag(white / annuli)
            blocks[p, q] = blocks[q, p] = block * (1 + (a == b)) / area
    return np.block([[blocks[p, q] for q in range(len(pairs))] for p in range(len(pairs))])


def compute_curved_covariance(theta, C, noise, pairs, area):
    """C holds every l from 0."""
    ell = np.arange(C.shape[-1])
    B, annuli = compute_legendre_means(theta, ell[-1]), -2 * np.pi * np.diff(np.cos(theta))
    return compute_binned_covariance(B, ell + 0.5, C, noise, pairs, area, annuli)


def compute_growth(z, omega_m):
    """Return D and f in a flat universe, from the hypergeometric solution."""

    def compute_factor(a):
        return a * special.hyp2f1(1 / 3, 1, 11 / 6, a**3 * (1 - 1 / omega_m))

    a = 1 / (1 + z)
    rate = np.log(compute_factor(a * 1.0001) / compute_factor(a / 1.0001)) / (2 * np.log(1.0001))
    return compute_factor(a) / compute_factor(1.0), rate


def compute_distance(z, omega_m):
    t, weights = build_panels(np.array([0.0, 1]), 30)
    return 2997.92458 * z * ((omega_m * (1 + z[:, None] * t) ** 3 + 1 - omega_m) ** -0.5 @ weights)


def compute_exact_kernels(ell, k, r, density, velocity):
    """Return Delta(l, k) for each row of the quadrature weights at `r`."""
    x = np.outer(r, k)
    j = special.spherical_jn(ell, x)
    second = (ell * (ell - 1) / x**2 - 1) * j + 2 / x * special.spherical_jn(ell + 1, x)
    return density @ j - velocity @ second
