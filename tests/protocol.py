"""The accuracy protocol for covariances from few mocks, and its data sets; for tests and bench.

Each draw trains on a random subset of the mocks, and fits the others about the mean of all.
"""

import tarfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

import lsscov

DERIVATIVES_PATH = Path(__file__).parent / "reference/few_mocks_derivatives.npz"


class Scores(NamedTuple):
    """V is the variance of the fits over that with the true covariance; the others are rates."""

    V: float
    coverage_68: float
    coverage_95: float
    joint_coverage_95: float
    rejection_rate: float


def read_tables(data_directory, name):
    """Return the (mocks, rows, columns) array of a public set, with x in column 0."""
    if name == "patchy_pk":
        with tarfile.open(data_directory / "patchy_pk/patchy_ngc_z3.tar.gz") as archive:
            tables = {m.name: np.loadtxt(archive.extractfile(m)) for m in archive if m.isfile()}
        return np.array([tables[key] for key in sorted(tables, key=lambda k: (len(k), k))])
    directory, _, key = name.partition(":")
    tables = np.load(next((data_directory / directory).glob("*.npz")))[key].astype(float)
    return np.delete(tables, 594, axis=0) if name == "patchy_xi:post_recon" else tables


def select_mocks(tables, columns, lo, hi):
    values = tables[:, :, columns].transpose(0, 2, 1).reshape(len(tables), -1)
    return lsscov.MockSet(values, x=tables[0, :, 0]).cut(lo, hi)


def load_reference_set(data_directory, name):
    """Return the mocks and derivatives of "patchy_pk", "patchy_xi" or "mgs_xi"."""
    source, *selection = {
        "patchy_pk": ("patchy_pk", [1, 2, 3], 0, 0.2),
        "patchy_xi": ("patchy_xi:post_recon", [1], 30, 200),
        "mgs_xi": ("mgs_xi:pre_recon", [2, 3, 4], 24, 160),
    }[name]
    mocks = select_mocks(read_tables(data_directory, source), *selection)
    return mocks, np.load(DERIVATIVES_PATH)[name]


def make_unstructured_set(n_bins, decades, n_params=5, n_mocks=4000):
    """Return mocks whose covariance has random eigenvectors, and random derivatives."""
    rng = np.random.default_rng([n_bins, decades])
    rotation = np.linalg.qr(rng.standard_normal((n_bins, n_bins)))[0]
    values = rng.standard_normal((n_mocks, n_bins)) * np.logspace(0, -decades / 2, n_bins)
    mocks = lsscov.MockSet(values @ rotation, x=np.arange(n_bins) + 1.0)
    return mocks, rng.standard_normal((n_params, n_bins))


def add_heavy_tails(mocks, dof):
    """Scale each mock's residual so that Gaussian mocks become multivariate Student t."""
    scales = np.sqrt(dof / np.random.default_rng(dof).chisquare(dof, (len(mocks), 1)))
    return mocks.with_values((mocks.values - mocks.values.mean(axis=0)) * scales)


def draw_splits(mocks, derivatives, n_mocks, n_draws):
    """Yield the training MockSet, the other mocks' residuals and their optimal fits' variances."""
    rng, residuals = np.random.default_rng(n_mocks), mocks.values - mocks.values.mean(axis=0)
    for _ in range(n_draws):
        training, test = np.split(rng.permutation(len(mocks)), [n_mocks])
        fisher = derivatives @ np.linalg.solve(np.cov(residuals[test].T), derivatives.T)
        bias = (len(test) - mocks.n_bins + len(derivatives)) / len(test)
        subset = lsscov.MockSet(mocks.values[training], bins=mocks.bins, outliers="keep")
        yield subset, residuals[test], np.linalg.inv(fisher).diagonal() / bias


def run_protocol(mocks, derivatives, n_mocks, n_draws, estimator=None):
    """Return the mean `Scores` of `estimator`, which maps a MockSet to a Covariance."""
    scores, estimator = [], estimator or lsscov.regularize_covariance
    for training, residuals, optimal in draw_splits(mocks, derivatives, n_mocks, n_draws):
        covariance = estimator(training)
        errors = covariance.calibrate_errors(derivatives)
        offsets = residuals @ errors.compression_matrix.T
        distances = np.vecdot(offsets @ np.linalg.inv(errors.parameter_covariance), offsets)
        # With zero data, minus a residual is a model that has that residual.
        log_like = covariance.likelihood(np.zeros(mocks.n_bins), derivatives=derivatives)
        p_values = log_like.compute_p_value(offsets @ derivatives - residuals)
        scores.append(
            [
                np.mean(offsets.var(axis=0, ddof=1) / optimal),
                np.mean(np.abs(offsets) < errors.compute_intervals(0.6827)),
                np.mean(np.abs(offsets) < errors.compute_intervals(0.95)),
                np.mean(distances < errors.compute_joint_threshold(0.95)),
                np.mean(p_values < 0.05),
            ]
        )
    return Scores(*np.mean(scores, axis=0))
