"""Simulations that draw every mock explicitly, for tests and benchmarks."""

import numpy as np

import lsscov


def simulate_direct_run(rng, n_mocks, design):
    """Return the three variances of `monte_carlo`, summed over parameters, for one random draw."""
    mocks, data = rng.standard_normal((2, n_mocks, len(design)))
    weighted_design = np.linalg.solve(np.atleast_2d(np.cov(mocks.T)), design)
    covariance = np.linalg.inv(design.T @ weighted_design)
    compression = weighted_design @ covariance
    hartlap = (n_mocks - len(design) - 2) / (n_mocks - 1)
    variances = (
        np.var(data @ compression, axis=0, ddof=1),
        np.var(mocks @ compression, axis=0, ddof=1),
    )
    return variances[0].sum(), np.trace(covariance) / hartlap, variances[1].sum()


def measure_coverage(rng, n_mocks, n_bins, n_params, runs, kinds=("exact",)):
    """Return, per kind, the coverage of the first parameter's 68.27% and 95% intervals."""
    design = rng.standard_normal((n_bins, n_params))
    angles = (np.arange(400) + 0.5) * np.pi / 400 - np.pi / 2
    quantiles = np.empty((runs, len(kinds)))
    for run in range(runs):
        estimate = lsscov.estimate(rng.standard_normal((n_mocks, n_bins)))
        data, weighted_design = (
            rng.standard_normal(n_bins),
            np.linalg.solve(estimate.covariance, design),
        )
        covariance = np.linalg.inv(design.T @ weighted_design)
        best_fit = covariance @ weighted_design.T @ data
        # Sample the first parameter's profile over the whole real line.
        profile = best_fit + np.outer(3 * np.tan(angles), covariance[0] / np.sqrt(covariance[0, 0]))
        for index, kind in enumerate(kinds):
            likelihood = estimate.likelihood(data, n_params, kind=kind)
            # Integrating a t distribution over each other parameter lowers its exponent by 1.
            log_density = likelihood(profile @ design.T) * (1 - (n_params - 1) / likelihood.m)
            density = np.exp(log_density - log_density.max()) / np.cos(angles) ** 2
            quantiles[run, index] = (
                np.interp(0, profile[:, 0], np.cumsum(density) - density / 2) / density.sum()
            )
    return [
        [np.mean(np.abs(2 * column - 1) < level) for level in (0.6827, 0.95)]
        for column in quantiles.T
    ]
