"""BAO and RSD fits to 1000 mocks, against NumPy on a grid and against a loop of optimisers."""

import glob
import itertools
import tempfile

import dense_fits
import numpy as np
from harness import compare_times, get_data_directory, measure_seconds, unpack_patchy
from numpy.polynomial import chebyshev
from scipy.fft import fht
from scipy.interpolate import CubicSpline
from scipy.special import eval_legendre

import lsscov

N_TIMED_FITS = 10
GREGORY_WEIGHTS = np.array([9, 28, 23, 23, 28, 9]) / 24


def fit_on_grid(rows, templates, broadband, axes, scaled=False, prior=0.0):
    """The same method: whiten, project, one product, and the moments of the likelihood."""
    n, n_bins = rows.shape
    W = np.linalg.inv(np.linalg.cholesky(np.cov(rows.T))) * ((n - n_bins - 2) / (n - 1)) ** 0.5
    if broadband is not None:
        W = np.linalg.qr(W @ broadband.T, "complete")[0][:, len(broadband) :].T @ W
    centre = 0 if scaled else rows.mean(axis=0)
    d, t = (rows - centre) @ W.T, (templates - centre) @ W.T
    norms = np.einsum("ij,ij->i", t, t)
    if scaled:
        log_like = np.maximum(d @ (t / np.sqrt(2 * norms)[:, None]).T, 0)
        log_like *= log_like
    else:
        log_like = d @ t.T
        log_like -= (norms + prior) / 2
    best = log_like.argmax(axis=1)
    log_like -= log_like[np.arange(n), best][:, None]
    points = np.array([p.ravel() for p in np.meshgrid(*axes, indexing="ij")])
    weights = np.ones([len(axis) for axis in axes])
    for axis in range(len(axes)):
        np.moveaxis(weights, axis, -1)[..., [0, 1, 2, -3, -2, -1]] *= GREGORY_WEIGHTS
    moment_weights = np.vstack([np.ones(len(t)), points, points**2]) * weights.ravel()
    sums = np.exp(np.maximum(log_like, -200, out=log_like), out=log_like) @ moment_weights.T
    mean, square = np.split(sums[:, 1:] / sums[:, :1], 2, axis=1)
    return points[:, best].T, mean, np.sqrt(square - mean**2)


def interpolate_model(predict, axes, node_counts):
    """The model on the grid, from a few Chebyshev points along each axis."""
    t = [chebyshev.chebpts1(node_count) for node_count in node_counts]
    nodes = [axis[0] + np.ptp(axis) * (u + 1) / 2 for axis, u in zip(axes, t, strict=True)]
    table = predict(*(p.ravel() for p in np.meshgrid(*nodes, indexing="ij"))).reshape(
        *node_counts, -1
    )
    for index, (axis, u) in enumerate(zip(axes, t, strict=True)):
        basis = chebyshev.chebvander(np.linspace(-1, 1, len(axis)), len(u) - 1)
        matrix = basis @ np.linalg.inv(chebyshev.chebvander(u, len(u) - 1))
        table = np.moveaxis(np.tensordot(matrix, table, (1, index)), 0, index)
    return table.reshape(-1, table.shape[-1])


K = np.geomspace(1e-5, 1e3, 1024)
S = 1 / K[::-1]


def split_spectrum(k, power):
    """The smooth spectrum and its wiggles, on the grid K."""
    log_power = CubicSpline(np.log(k), np.log(power))(np.log(K.clip(k[0], k[-1])))
    log_power += np.log(K / K.clip(k[0], k[-1])) * np.where(K < 1, 0.96, -2.6)
    fit_mask, wiggles = (K > 0.01) & (K < 1), np.zeros(len(K))
    octaves = np.log2(K[fit_mask] / 0.01)
    residual = log_power[fit_mask] - np.polyval(
        np.polyfit(octaves, log_power[fit_mask], 6), octaves
    )
    taper = np.sin(np.pi / 2 * np.minimum(octaves, np.log2(100) - octaves).clip(0, 1)) ** 2
    wiggles[fit_mask] = np.expm1(residual * taper)
    return np.exp(log_power) / (1 + wiggles), wiggles


def transform_multipole(power, ell=0):
    """A spline through the FFTLog transform."""
    transform = fht(K**1.5 * power * np.exp(-0.01 * K**2), np.log(K[1] / K[0]), ell + 0.5)
    output_mask = (S > 10) & (S < 300)
    return CubicSpline(
        S[output_mask],
        (-1) ** (ell // 2) * transform[output_mask] / (2 * np.pi * S[output_mask]) ** 1.5,
    )


def build_shell_quadrature(edges):
    s, w = dense_fits.build_bin_quadrature(edges[:-1], edges[1:], 3)
    return s, w, np.array([(w / s**2).sum(1), (w / s).sum(1), w.sum(1)])


def fit_xi_with_numpy(xi, rows, edges):
    (s, w, broadband), alpha = build_shell_quadrature(edges), np.linspace(0.8, 1.2, 161)
    templates = np.einsum("aij,ij->ai", xi(alpha[:, None, None] * s), w)
    return fit_on_grid(rows, templates, broadband, [alpha], scaled=True)


def build_damped_xi(spectrum):
    smooth, wiggles = split_spectrum(*spectrum)
    return transform_multipole(smooth * (1 + wiggles * np.exp(-12.5 * K**2)))


def fit_pk_with_numpy(spectrum, mocks):
    (k, w, _), rows = build_shell_quadrature(mocks.edges), np.log(mocks.values)
    smooth, wiggles = (CubicSpline(np.log(K), y) for y in split_spectrum(*spectrum))
    terms = np.array([smooth(np.log(k)), k, k**0, 1 / k, k**-2, k**-3])
    binned = (terms * (1 + wiggles(np.log(k)) * np.exp(-32 * k**2)) * w).sum(axis=-1)
    fitted = np.exp(target := rows.mean(axis=0))
    for _ in range(3):
        design = (binned * k[:, 1] / fitted).T
        scales = np.linalg.norm(design, axis=0)
        solution = np.linalg.lstsq(design / scales, k[:, 1] * (1 + target - np.log(fitted)))[0]
        fitted = solution / scales @ binned
    axes = alpha, sigma = np.linspace(0.8, 1.2, 61), np.linspace(0, 18, 15)
    weighted_smooth = np.tensordot(solution / scales, terms, 1) * w
    dilated_wiggles = wiggles(np.log(k / alpha[:, None, None])) * weighted_smooth
    damping = np.exp(-0.5 * (k * sigma[:, None, None]) ** 2)
    power = weighted_smooth.sum(axis=1) + np.einsum("aij,sij->asi", dilated_wiggles, damping)
    prior = np.tile(((sigma - 8) / 2) ** 2, 61)
    return fit_on_grid(rows, np.log(power).reshape(-1, len(k)), binned / fitted, axes, prior=prior)


def fit_anisotropic_with_numpy(spectrum, mocks):
    (s, w, broadband), (smooth, wiggles) = (
        build_shell_quadrature(mocks.edges),
        split_spectrum(*spectrum),
    )
    mu, projection = dense_fits.build_multipole_quadrature()
    m = mu[:, None] ** 2
    P = smooth * (1 + wiggles * np.exp(-(K**2) * (16 * m + 6.25 * (1 - m)) / 2))
    P *= ((1 + 0.4 * m * -np.expm1(-((15 * K) ** 2) / 2)) / (1 + 8 * K**2 * m)) ** 2
    dilations, multipoles = np.linspace(0.8, 1.2, 41), {}
    for ell in (0, 2, 4):
        xi = transform_multipole((2 * ell + 1) * eval_legendre(ell, mu) * projection[0] @ P, ell)
        multipoles[ell] = CubicSpline(
            dilations, (xi(dilations[:, None, None] * s) * w).sum(axis=-1)
        )

    def predict(alpha_par, alpha_perp):
        g = np.sqrt(np.outer(alpha_par, mu) ** 2 + np.outer(alpha_perp**2, 1 - mu**2))
        xi = sum(
            f(g) * eval_legendre(ell, np.outer(alpha_par, mu) / g)[..., None]
            for ell, f in multipoles.items()
        )
        return projection @ xi

    axes = [np.linspace(0.8, 1.2, 61)] * 2
    templates = interpolate_model(predict, axes, (18, 18))
    return fit_on_grid(mocks.values, templates, np.kron(np.eye(2), broadband), axes, scaled=True)


def fit_streaming_with_numpy(spectrum, mocks, axes, node_counts, sigma_fog):
    tables = lsscov.StreamingRSD(*spectrum)._spline  # the baseline reuses lsscov's faster tables
    s, w = dense_fits.build_bin_quadrature(mocks.edges[:-1], mocks.edges[1:], 2)
    mu, projection = dense_fits.build_multipole_quadrature()
    offsets = np.linspace(-55, 55, 31) if sigma_fog else np.linspace(-80, 80, 57)
    y = (s[..., None] * mu)[..., None] + offsets
    r = np.sqrt((s[..., None] ** 2 * (1 - mu**2))[..., None] + y**2)
    (xi, infall, par, perp), m = np.moveaxis(tables(r), -1, 0), y / r
    infall, dispersion = m * infall, perp + m * m * (par - perp)

    def predict(*values):
        b, f, sigma_fog2 = (np.reshape(v, (-1, 1, 1, 1, 1)) for v in (*values, sigma_fog**2)[:3])
        density, variance = 1 + b * b * xi, f * f * dispersion + sigma_fog2
        terms = density * np.exp(-((offsets + b * f * infall / density) ** 2) / (2 * variance))
        total = (terms / np.sqrt(variance)).sum(axis=-1) * (offsets[1] - offsets[0])
        return np.einsum("ij,pijm,lm->pli", w, total / np.sqrt(2 * np.pi) - 1, projection)

    return fit_on_grid(mocks.values, interpolate_model(predict, axes, node_counts), None, axes)


def build_projected_fit(dense_model, n_axes, is_scaled, mean, whitening, **options):
    """Return a `least_squares` fit of the non-linear parameters, with the others projected out."""
    predict, initial_values = dense_model
    point, _ = dense_fits.run_least_squares(predict, initial_values, mean, whitening, **options)
    steps = 1e-5 * np.eye(len(point))[n_axes + is_scaled :]
    terms = np.reshape([predict(point + s) - predict(point - s) for s in steps], (-1, len(mean)))
    reduction = np.linalg.qr(whitening @ terms.T, "complete")[0][:, len(terms) :].T @ whitening

    def fit_vector(vector):
        target = reduction @ vector

        def predict_reduced(values):
            template = reduction @ predict(np.append(values, point[n_axes:]))
            return template * (template @ target) / (template @ template) if is_scaled else template

        identity = np.eye(len(target))
        return dense_fits.run_least_squares(
            predict_reduced, point[:n_axes], target, identity, **options
        )[0]

    return fit_vector


def compare_fits(name, build_model, mocks, fit_with_numpy, dense_model, rows=None, **options):
    def fit_with_lsscov():
        return lsscov.fit_mocks(build_model(), mocks)

    fits, (_, mean, _) = fit_with_lsscov(), fit_with_numpy()
    first_name = next(iter(fits.mean))
    difference = np.median(np.abs(mean[:, 0] - fits.mean[first_name]) / fits.error[first_name])
    assert difference < 0.02, difference
    compare_times(
        f"`fit_mocks`, {name}",
        fit_with_numpy,
        fit_with_lsscov,
        "2x",
        f"NumPy; differ by {difference:.0e} sigma",
    )
    rows = mocks.values if rows is None else rows
    whitening = dense_fits.compute_whitening(lsscov.estimate(rows))
    is_scaled = name in ("`XiBAO`", "`AnisotropicBAO`")
    fit_vector = build_projected_fit(
        dense_model, len(fits.best), is_scaled, rows.mean(axis=0), whitening, **options
    )

    def run_optimiser_loop():
        return np.array([fit_vector(row)[0] for row in rows[:N_TIMED_FITS]])

    offsets = run_optimiser_loop() - fits.best[first_name][:N_TIMED_FITS]
    difference = np.median(np.abs(offsets) / fits.error[first_name][:N_TIMED_FITS])
    assert difference < 0.05, difference
    loop_seconds = measure_seconds(run_optimiser_loop)
    compare_times(
        "the same",
        loop_seconds * len(rows) / N_TIMED_FITS,
        fit_with_lsscov,
        "100x",
        f"`least_squares`, timed on {N_TIMED_FITS}; differ by {difference:.0e} sigma",
    )


def run():
    data = get_data_directory()
    patchy, mgs = (np.loadtxt(data / f"linear_pk/{name}.txt").T for name in ("patchy", "mgs"))
    path = data / "patchy_xi/patchy_z061_ngc_xi0.npz"
    xi = lsscov.read_mocks(path, key="post_recon", x_range=(30, 200)).drop([594])
    with tempfile.TemporaryDirectory() as directory:
        paths = sorted(glob.glob(unpack_patchy(directory)))[:1000]
        pk = lsscov.read_mocks(paths, columns="P0", x_range=(0.02, 0.3))
    multipoles = lsscov.read_mocks(data / "mgs_xi/mgs_xi.npz", key="pre_recon", columns=[2, 3]).cut(
        24, 160
    )

    def get_bin_limits(mocks):
        return mocks.edges[:-1], mocks.edges[1:]

    def build_xi_model():
        return lsscov.XiBAO(*patchy, sigma_nl=5)

    def run_xi_baseline():
        return fit_xi_with_numpy(build_damped_xi(patchy), xi.values, xi.edges)

    compare_fits(
        "`XiBAO`",
        build_xi_model,
        xi,
        run_xi_baseline,
        dense_fits.build_xi_bao(*patchy, 5, *get_bin_limits(xi)),
    )

    large_set = lsscov.MockSet(
        np.random.default_rng(0).multivariate_normal(xi.values.mean(0), np.cov(xi.values.T), 10**4),
        x=xi.x,
    )
    expected = fit_xi_with_numpy(build_damped_xi(patchy), large_set.values, xi.edges)[1][:, 0]
    actual = lsscov.fit_mocks(build_xi_model(), large_set).mean["alpha"]
    assert np.median(np.abs(actual - expected)) < 0.02 * expected.std()
    compare_times(
        "`fit_mocks`, `XiBAO`, 10,000 mocks",
        lambda: fit_xi_with_numpy(build_damped_xi(patchy), large_set.values, xi.edges),
        lambda: lsscov.fit_mocks(build_xi_model(), large_set),
        "",
        "NumPy",
    )

    def build_pk_model():
        return lsscov.PkBAO(*patchy, sigma_nl=8)

    def run_pk_baseline():
        return fit_pk_with_numpy(patchy, pk)

    compare_fits(
        "`PkBAO`",
        build_pk_model,
        pk,
        run_pk_baseline,
        dense_fits.build_pk_bao(*patchy, *get_bin_limits(pk)),
        np.log(pk.values),
        prior=(1, 8, 2),
    )

    def build_anisotropic_model():
        return lsscov.AnisotropicBAO(
            *patchy, beta=0.4, sigma_par=4, sigma_perp=2.5, sigma_s=4, reconstructed=True
        )

    covariance = lsscov.read_covariance(
        next(data.glob("boss_dr12_xi/*covariance*")), 1000, x=np.arange(2.5, 180, 5)
    ).cut(50, 150)
    dense_model = dense_fits.build_anisotropic_bao(*patchy, *get_bin_limits(covariance))
    draws = np.random.default_rng(0).multivariate_normal(
        dense_model[0](np.array(dense_model[1])), covariance.covariance, 1000
    )
    dr12 = lsscov.MockSet(draws, x=covariance.x)
    compare_fits(
        "`AnisotropicBAO`",
        build_anisotropic_model,
        dr12,
        lambda: fit_anisotropic_with_numpy(patchy, dr12),
        dense_model,
    )

    # The baseline is given a box that contains the peaks; lsscov has to search for it.
    box = [(0.5, 1.65), (0, 1.2), (0, 150)]
    for fixed_sigma_fog, size, node_counts in [(3, 61, (8, 8)), (None, 25, (7, 7, 7))]:
        axes = list(
            itertools.starmap(np.linspace, [(*limits, size) for limits in box[: len(node_counts)]])
        )
        compare_fits(
            f"`StreamingRSD`, {len(node_counts)} parameters",
            lambda fixed_sigma_fog=fixed_sigma_fog: lsscov.StreamingRSD(
                *mgs, sigma_fog=fixed_sigma_fog
            ),
            multipoles,
            lambda a=(mgs, multipoles, axes, node_counts, fixed_sigma_fog or 0): (
                fit_streaming_with_numpy(*a)
            ),
            dense_fits.build_streaming_rsd(*mgs, *get_bin_limits(multipoles), fixed_sigma_fog),
            bounds=(0, np.inf),
        )

    def scan_with_numpy():
        volumes, template = np.diff(xi.edges**3), build_damped_xi(patchy)
        for n in range(1, 7):
            n_used = xi.n_bins // n * n
            sums = (xi.values * volumes)[:, :n_used].reshape(len(xi), -1, n).sum(axis=2)
            yield fit_xi_with_numpy(
                template,
                sums / volumes[:n_used].reshape(-1, n).sum(axis=1),
                xi.edges[: n_used + 1 : n],
            )

    widths = np.arange(1, 7) * (xi.edges[1] - xi.edges[0])
    expected = [mean.std(ddof=1) for _, mean, _ in scan_with_numpy()]
    actual = lsscov.scan_binning(build_xi_model(), xi, widths=widths).raw_scatter
    np.testing.assert_allclose(actual, expected, rtol=0.01)
    compare_times(
        "`scan_binning`, `XiBAO`, 6 widths",
        lambda: list(scan_with_numpy()),
        lambda: lsscov.scan_binning(build_xi_model(), xi, widths=widths),
        "2x",
        "NumPy",
    )
    whitening, dense_model = (
        dense_fits.compute_whitening(xi.drop([0]).estimate()),
        dense_fits.build_xi_bao(*patchy, 5, *get_bin_limits(xi)),
    )
    model, estimate = build_xi_model(), xi.drop([0]).estimate()
    fit_vector = build_projected_fit(dense_model, 1, True, estimate.mean, whitening)
    result = lsscov.fit(model, xi.values[0], estimate)
    assert abs(fit_vector(xi.values[0])[0] - result.best["alpha"]) < 0.05 * result.error["alpha"]
    compare_times(
        "`fit`, one vector",
        lambda: fit_vector(xi.values[0]),
        lambda: lsscov.fit(model, xi.values[0], estimate),
        "",
        "`least_squares`, with no error",
    )
