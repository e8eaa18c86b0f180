"""The regularised estimator in plain NumPy with dense matrices: a reference and a baseline.

It handles equal blocks on one grid. Mocks have shape (n_mocks, n_blocks * len(x)), block by block.
"""

import numpy as np
from scipy import linalg, optimize, special
from scipy.linalg import lapack

SPLINE_VARIANCES = np.append(0, np.logspace(-3, 4, 15))
NUGGET_VARIANCES = np.append(0, np.logspace(-3, 2, 11))


class DenseRegularization:
    """`whiteners` has W, with precision W' W, for each fold and then for all mocks."""

    def __init__(self, mocks, x, n_folds=10):
        n_mocks, n_bins = mocks.shape
        self.n_positions, self.n_blocks = len(x), n_bins // len(x)
        complement = linalg.null_space(np.vander(np.log(x), 2).T)
        kernel = np.abs(np.subtract.outer(np.log(x), np.log(x))) ** 3
        eigenvalues, vectors = np.linalg.eigh(complement.T @ kernel @ complement)
        self.eigenvalues, self.modes = eigenvalues / eigenvalues.max(), complement @ vectors
        order = np.arange(n_bins).reshape(self.n_blocks, -1).T.ravel()
        self.residuals = mocks - mocks.mean(axis=0)
        ordered = self.residuals[:, order]
        self.folds = np.split(np.arange(n_mocks), n_mocks * np.arange(1, n_folds) // n_folds)
        trainings = [np.delete(ordered, fold, axis=0) for fold in self.folds] + [ordered]
        candidates = [self.build_candidates(training) for training in trainings]
        samples = [np.cov(training.T) for training in trainings]
        losses = []
        for ridge in (0.3, 1e-2, 1e-4, 1e-8):
            if n_mocks <= n_bins and len(losses) > 1 and losses[-1] > losses[-2]:
                break
            for matrices, sample in zip(candidates, samples, strict=True):
                matrices.append(factor_matrix(sample + np.diag(ridge * sample.diagonal())))
            outputs = [c[-1] @ ordered[f].T for f, c in zip(self.folds, candidates, strict=False)]
            losses.append(np.log((np.hstack(outputs) ** 2).sum(axis=1)).sum())
        grams = []
        for fold, matrices in zip(self.folds, candidates, strict=False):
            outputs = np.stack([T @ ordered[fold].T for T in matrices], axis=1)
            grams.append(outputs @ outputs.mT)
        total_gram = sum(grams)
        self.whiteners = []
        for training, matrices, gram in zip(trainings, candidates, [*grams, 0], strict=True):
            weights, sums_of_squares = solve_weights(total_gram - gram)
            dof = len(training) * (n_mocks - 1) / n_mocks
            variances = self.smooth_variances(sums_of_squares / dof, dof)
            whitener = sum(w * T for w, T in zip(weights, matrices, strict=True) if w)
            whitener /= np.sqrt(variances)[:, None]
            self.whiteners.append(whitener[:, np.argsort(order)])

    def smooth_variances(self, variances, dof):
        logs = np.log(variances).reshape(self.n_positions, self.n_blocks)
        amplitudes, noise = self.modes.T @ logs, special.polygamma(1, dof / 2)
        totals = SPLINE_VARIANCES[:, None, None] * self.eigenvalues + NUGGET_VARIANCES[:, None]
        totals = totals.reshape(-1, len(self.eigenvalues)) + noise
        deviances = np.log(totals).sum(axis=1)[:, None] + (1 / totals) @ amplitudes**2
        logs = logs - self.modes @ (amplitudes * noise / totals[deviances.argmin(axis=0)].T)
        return np.exp(logs + np.log(dof / 2) - special.digamma(dof / 2)).ravel()

    def build_candidates(self, mocks):
        """Return every candidate for T but the ridge-regularised ones."""
        centred, dof = mocks - mocks.mean(axis=0), len(mocks) - 1
        sigma = np.sqrt(self.smooth_variances(centred.var(axis=0, ddof=1), dof))
        pooled = [T * sigma[:, None] / sigma for T in self.build_pooled(centred / sigma)]
        innovations = centred @ pooled[3].T
        E = innovations.T @ innovations / dof
        shrunk = factor_matrix(E + np.diag(self.smooth_variances(E.diagonal(), dof))) @ pooled[3]
        return [np.eye(len(E)), *pooled, shrunk]

    def build_pooled(self, standardized):
        """Yield T for the bandwidths 2, 6 and infinity, each without and then with the tail."""
        n_x, n_blocks = self.n_positions, self.n_blocks
        z = standardized.reshape(-1, n_x, n_blocks).transpose(1, 2, 0)
        lags = np.subtract.outer(np.arange(n_x), np.arange(n_x))
        tail = np.where(lags > 2, np.exp(-(lags - 3) / (n_x / 4)), 0)
        padded = np.concatenate([np.zeros_like(z[:2]), z])
        features = np.hstack([np.tensordot(tail, z, 1), padded[:-2], padded[1:-1], z])
        grams = features @ features.transpose(0, 2, 1)
        is_pooled = np.arange(n_x) >= np.minimum(np.arange(n_x), 2)[:, None]
        for bandwidth in (2, 6, np.inf):
            pooled = np.tensordot(is_pooled * np.exp(-0.5 * (lags / bandwidth) ** 2), grams, 1)
            for has_tail in (False, True):
                T = np.zeros((n_x, n_blocks, n_x, n_blocks))
                for i in range(n_x):
                    n_lags = min(i, 2) + 1
                    start = 0 if has_tail and i > 2 else (4 - n_lags) * n_blocks
                    gram = pooled[i, start:, start:]
                    rows = factor_matrix(gram + 1e-9 * np.diag(gram.diagonal()))[-n_blocks:]
                    rows = rows.reshape(n_blocks, -1, n_blocks)
                    if start == 0:
                        T[i] = rows[:, :1] * tail[i, :, None]
                    T[i, :, i + 1 - n_lags : i + 1] = rows[:, -n_lags:]
                yield T.reshape(n_x * n_blocks, -1)

    def calibrate(self, derivatives):
        """Return the compression matrix, the offsets' covariance and the mocks' minimum chi2."""
        n_mocks, offsets, chi2 = len(self.residuals), [], []
        for fold, whitener in zip(self.folds, self.whiteners, strict=False):
            solution = np.linalg.lstsq(whitener @ derivatives.T, whitener @ self.residuals[fold].T)
            offsets.append(solution[0].T)
            chi2.append(solution[1] * n_mocks / (n_mocks - 1))
        offsets, whitener = np.vstack(offsets), self.whiteners[-1]
        compression = np.linalg.pinv(whitener @ derivatives.T) @ whitener
        return compression, offsets.T @ offsets / (n_mocks - 1), np.concatenate(chi2)


def factor_matrix(matrix):
    """Return the inverse Cholesky factor of `matrix`, scaled to a unit diagonal."""
    lower = lapack.dpotrf(matrix, lower=True)[0]
    return lapack.dtrtri(lower, lower=True)[0] * lower.diagonal()[:, None]


def solve_weights(grams):
    diagonals = grams.diagonal(axis1=1, axis2=2)
    sums_of_squares = diagonals[:, np.log(diagonals).sum(axis=0).argmin()]
    for _ in range(2):
        hessian = np.tensordot(1 / sums_of_squares, grams, 1) / len(grams)
        upper = linalg.cholesky(hessian + 1e-10 * np.diag(hessian.diagonal()))
        weights = optimize.nnls(upper, linalg.solve_triangular(upper, np.ones(len(upper)), "T"))[0]
        weights /= weights.sum()
        sums_of_squares = grams @ weights @ weights
    return weights, sums_of_squares
