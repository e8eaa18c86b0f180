"""The accuracy of covariances from 50 mocks, by the protocol of docs/estimators.md."""

import os
from functools import partial

import numpy as np
import protocol
from harness import get_data_directory, print_header, print_row
from scipy import stats
from scipy.interpolate import CubicSpline
from sklearn.covariance import ledoit_wolf, oas

import lsscov

COLUMNS = ["set", "mocks", "bins, parameters", "V", "68%", "95%", "joint 95%", "p < 0.05", "goal V"]
DRAWS = int(os.environ.get("LSSCOV_DRAWS", "200"))
GOALS = {"patchy_pk": 1.035, "patchy_xi": 1.015, "mgs_xi": 1.075}


def report_scores(title, mocks, derivatives, n_mocks=50, goal="", estimator=None):
    V, *rates = protocol.run_protocol(mocks, derivatives, n_mocks, DRAWS, estimator)
    size = f"{mocks.n_bins}, {len(derivatives)}"
    print_row(title, n_mocks, size, f"{V:.3f}", *(f"{100 * rate:.1f}" for rate in rates), goal)


def build_derivatives(mocks):
    """Return an amplitude and a broadband term for each block, and a common dilation."""
    mean, sigma = mocks.values.mean(axis=0), mocks.values.std(axis=0)
    rows, dilation = [], np.zeros(mocks.n_bins)
    for indices in mocks.bins.split_blocks():
        dilation[indices] = np.gradient(mean[indices], np.log(mocks.x[indices]))
        if mocks.x[indices[0]] < 1:  # P(k) changes by -3 P - dP / dln k where xi(s) by dxi / dln s
            dilation[indices] = -3 * mean[indices] - dilation[indices]
        for template in (mean[indices], sigma[indices] * np.linspace(0, 1, len(indices)) ** 2):
            rows.append(np.bincount(indices, template, mocks.n_bins))
    return np.array([*rows, dilation])


def build_other_sets(data_directory):
    """Yield sets that have no accuracy goal."""
    pk, xi, mgs_pre, mgs_post = (
        protocol.read_tables(data_directory, name)
        for name in ("patchy_pk", "patchy_xi:pre_recon", "mgs_xi:pre_recon", "mgs_xi:post_recon")
    )
    select = protocol.select_mocks
    yield "Patchy P0, P2, k < 0.4", select(pk, [1, 2], 0, 0.4)
    unequal_cuts = {0: (0, 0.25), 1: (0, 0.2), 2: (0, 0.1)}
    yield "Patchy P0, P2, P4, unequal k_max", select(pk, [1, 2, 3], 0, 1).cut(unequal_cuts)
    yield "Patchy xi0, pre, 10-200", select(xi, [1], 10, 200)
    yield "MGS xi0, xi2, post, 16-200", select(mgs_post, [2, 3], 16, 200)
    parts = {"pre": select(mgs_pre, [2, 3], 24, 160), "post": select(mgs_post, [2, 3], 24, 160)}
    yield "MGS pre + post", lsscov.join_vectors(parts)
    parts = {"P": select(pk, [1, 2], 0, 0.2), "xi": select(xi, [1], 30, 200)}
    yield "Patchy P + xi of the same mocks", lsscov.join_vectors(parts)
    matrix, theta = np.loadtxt(data_directory / "des_y6/cov_COLA_DeltaTheta0.2.txt"), np.arange(24)
    mean = np.tile(1e-3 / (0.3 + 0.2 * theta), 6)
    values = np.random.default_rng(0).multivariate_normal(mean, matrix, 3000, method="cholesky")
    yield "Gaussian draws from DES Y6's w covariance", lsscov.MockSet(values, x=0.3 + 0.2 * theta)


def report_other_sets(data_directory):
    for title, mocks in build_other_sets(data_directory):
        derivatives = build_derivatives(mocks)
        report_scores(title, mocks, derivatives)
        if "P + xi" in title:
            target = np.cov(mocks.values[:500].T)
            estimator = partial(lsscov.regularize_covariance, target=target)
            title = "the same, with 500 other mocks as `target`"
            report_scores(title, mocks.drop(np.arange(500)), derivatives, estimator=estimator)


def report_stress_tests(reference_sets):
    for name in ("patchy_pk", "mgs_xi"):
        mocks, derivatives = reference_sets[name]
        order = np.random.default_rng(0).permutation(mocks.n_bins)
        report_scores(f"`{name}`", mocks, derivatives, 20)
        report_scores(f"`{name}`, no x", lsscov.MockSet(mocks.values), derivatives)
        shuffled = lsscov.MockSet(mocks.values[:, order])
        report_scores(f"`{name}`, shuffled", shuffled, derivatives[:, order])
        for dof in (5, 10):
            heavy_tailed = protocol.add_heavy_tails(mocks, dof)
            report_scores(f"`{name}`, Student t tails, {dof} dof", heavy_tailed, derivatives)


def report_unstructured_sets():
    for decades in (2, 6):
        mocks, derivatives = protocol.make_unstructured_set(40, decades)
        for n_mocks in (43, 50, 100, 400) if decades == 6 else (50, 400):
            sample_scores = protocol.run_protocol(
                mocks, derivatives, n_mocks, DRAWS, lsscov.estimate
            )
            goal = f"1.05 x {sample_scores.V:.3f}"
            title = f"no structure, eigenvalues over {decades} decades"
            report_scores(title, mocks, derivatives, n_mocks, goal)


def compute_nercome(z):
    """Joachimi (2017): eigenvectors from two thirds of the mocks, eigenvalues from the others."""
    rng, total = np.random.default_rng(0), 0
    for _ in range(50):
        first, second = np.split(rng.permutation(z), [2 * len(z) // 3])
        vectors = np.linalg.eigh(np.cov(first.T))[1]
        total += vectors * (second @ vectors).var(axis=0, ddof=1) @ vectors.T
    return total / 50


def compute_tapered_precision(z, x, scale):
    """Paz & Sanchez (2015): (S o K)^-1 o K, for Wendland's function K of the separation in x."""
    distances = np.abs(np.subtract.outer(x, x)) / (scale * np.ptp(x))
    taper = np.maximum(1 - distances, 0) ** 4 * (4 * distances + 1)
    return np.linalg.inv(np.cov(z.T) * taper) * taper


def report_alternatives(name, mocks, derivatives):
    """Each alternative receives standardised mocks; the taper has its best scale in hindsight."""
    estimators = {
        "Ledoit-Wolf": lambda z: np.linalg.inv(ledoit_wolf(z)[0]),
        "OAS": lambda z: np.linalg.inv(oas(z)[0]),
        "NERCOME": lambda z: np.linalg.inv(compute_nercome(z)),
    } | {
        scale: lambda z, scale=scale: compute_tapered_precision(z, mocks.x, scale)
        for scale in (0.05, 0.1, 0.2, 0.4, 0.8, 1.6)
    }
    scores = {key: [] for key in estimators}
    for training, residuals, optimal in protocol.draw_splits(mocks, derivatives, 50, DRAWS):
        sigma = training.values.std(axis=0, ddof=1)
        for key, estimator in estimators.items():
            weights = derivatives / sigma @ estimator(training.values / sigma) / sigma
            covariance = np.linalg.inv(weights @ derivatives.T)
            offsets = residuals @ weights.T @ covariance
            coverage = np.mean(offsets**2 < covariance.diagonal())
            scores[key].append([np.mean(offsets.var(axis=0, ddof=1) / optimal), coverage])
    means = [tuple(np.mean(values, axis=0)) for values in scores.values()]
    means = [protocol.run_protocol(mocks, derivatives, 50, DRAWS)[:2], *means[:3], min(means[3:])]
    print_row(f"`{name}`", *(f"{V:.3f}; {100 * coverage:.0f}" for V, coverage in means))


def build_nonlinear_model(mocks):
    """Return a model of 12 parameters for three multipoles, which is their mean at zero."""
    k, means = mocks.x[: mocks.n_bins // 3], mocks.values.mean(axis=0).reshape(3, -1)
    template = CubicSpline(k, means, axis=1, bc_type="natural")

    def compute_model(parameters):
        p, u = np.moveaxis(parameters, -1, 0)[..., None], k / 0.2
        monopole = template(k * np.exp(p[0]))[0] * np.exp(p[1] + p[2] * np.log(u) - p[3] * u**2)
        quadrupole = template(k * np.exp(p[4]))[1] * np.exp(p[5] + p[1] - p[6] * u**2)
        hexadecapole = means[2] * (1 + p[7]) + 0.1 * p[8] * monopole
        poles = monopole + 100 * p[9] * np.sin(105 * k), quadrupole + 100 * p[10] * np.sin(105 * k)
        return np.concatenate([*poles, hexadecapole + 100 * p[11] * u**2], axis=-1)

    return compute_model


def compute_posterior_ranks(log_like, model, start, scale_matrix, rng):
    """Return the posterior probability that each parameter is below 0, by importance sampling."""
    for n_samples in (1000, 1000, 4000):
        proposal = stats.multivariate_t(start, 1.3 * scale_matrix, df=8, seed=rng)
        samples = proposal.rvs(n_samples)
        log_weights = log_like(model(samples)) - proposal.logpdf(samples)
        weights = np.exp(log_weights - log_weights.max())
        start = np.average(samples, axis=0, weights=weights)
        scale_matrix = (scale_matrix + np.cov(samples.T, aweights=weights, ddof=0)) / 2
    return np.average(samples < 0, axis=0, weights=weights), start


def report_nonlinear_fit(mocks):
    model, rng = build_nonlinear_model(mocks), np.random.default_rng(0)
    derivatives = (model(1e-5 * np.eye(12)) - model(-1e-5 * np.eye(12))) / 2e-5
    reference = lsscov.Covariance(np.cov(mocks.values.T))
    errors, truth = reference.calibrate_errors(derivatives), model(np.zeros(12))
    results = {"all mocks": [], "50 mocks, regularised": []}
    for training, residuals, _ in protocol.draw_splits(mocks, derivatives, 50, DRAWS):
        # The fiducial point misses the truth as much as a best fit does.
        fiducial = errors.compression_matrix @ residuals[-1]
        covariances = reference, lsscov.regularize_covariance(training)
        for residual in residuals[:5]:
            start = errors.compression_matrix @ residual
            for covariance, collected in zip(covariances, results.values(), strict=True):
                log_like = covariance.likelihood(truth + residual, model=model, fiducial=fiducial)
                collected.append(
                    compute_posterior_ranks(
                        log_like, model, start, errors.parameter_covariance, rng
                    )
                )
    reference_variances = np.var([mean for _, mean in results["all mocks"]], axis=0)
    for title, collected in results.items():
        ranks, means = np.transpose(collected, (1, 0, 2))
        rates = (f"{100 * np.mean(np.abs(2 * ranks - 1) < level):.1f}" for level in (0.6827, 0.95))
        print_row(title, f"{np.mean(means.var(axis=0) / reference_variances):.3f}", *rates)


def run():
    reference_sets = {
        name: protocol.load_reference_set(get_data_directory(), name) for name in GOALS
    }
    for name, (mocks, derivatives) in reference_sets.items():
        report_scores(f"`{name}`", mocks, derivatives, goal=GOALS[name])
    report_other_sets(get_data_directory())
    report_stress_tests(reference_sets)
    report_unstructured_sets()
    columns = ["set", "lsscov", "Ledoit-Wolf", "OAS", "NERCOME", "taper"]
    print_header(
        "V, and the coverage of each estimator's own 68% intervals, from 50 mocks.", columns
    )
    for name, (mocks, derivatives) in reference_sets.items():
        report_alternatives(name, mocks, derivatives)
    columns = ["covariance", "relative variance of the posterior mean", "68%", "95%"]
    print_header("Posteriors of a non-linear model of 12 parameters, on `patchy_pk`.", columns)
    report_nonlinear_fit(reference_sets["patchy_pk"][0])
