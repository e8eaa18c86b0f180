import numpy as np
import pytest
import scipy.stats

import lsscov
from lsscov.covariance import diagnostics


@pytest.mark.kernels
def test_leave_one_out_chi2_matches_direct_computation(rng):
    values, expected = rng.normal(3, 2, (30, 7)), []
    for index, mock in enumerate(values):
        others = np.delete(values, index, axis=0)
        residual = mock - others.mean(axis=0)
        expected.append(residual @ np.linalg.solve(np.cov(others.T), residual))
    np.testing.assert_allclose(lsscov.MockSet(values).leave_one_out_chi2(), expected, rtol=1e-10)


@pytest.mark.parametrize("shape", [(25, 18), (400, 5)])
def test_false_alarm_rate_is_per_set(rng, shape):
    alarms = [lsscov.MockSet(rng.normal(size=shape)).outliers(0.1).size > 0 for _ in range(1500)]
    assert np.mean(alarms) == pytest.approx(0.1, abs=0.025)


@pytest.mark.parametrize("scale", [30, 1e12])
def test_extreme_outlier_does_not_mask_smaller_one(rng, scale):
    values = rng.normal(size=(200, 6))
    values[150], values[20] = scale * np.ones(6), 4 * np.ones(6)
    mocks = lsscov.MockSet(values)
    assert mocks.outliers().tolist() == [20, 150]
    assert (mocks.n_mocks, mocks.drop([20, 150]).names[20]) == (200, "row 21")
    assert lsscov.check_mocks(mocks).leave_one_out_chi2[150] > 3 * scale**2


def test_patchy_mock_594(data):
    tables = np.load(data / "patchy_xi/patchy_z061_ngc_xi0.npz")["post_recon"]
    mocks = lsscov.read_mocks(tables, x_range=(30, 200))
    assert 594 in mocks.outliers()
    assert len(mocks.outliers()) <= 4
    assert mocks.leave_one_out_chi2().argmax() == 594


def test_check_mocks_detects_injected_faults(rng):
    values = rng.normal(size=(3000, 40))
    clean = lsscov.check_mocks(lsscov.MockSet(values))
    assert not (clean.outliers.size or clean.duplicates or clean.non_gaussian_bins.size)
    steps = clean.convergence
    np.testing.assert_allclose(steps.sigma_change, steps.expected_change, rtol=0.35)
    np.testing.assert_allclose(steps.held_out_chi2, 1, atol=0.15)
    values[:, 7] = rng.uniform(size=3000)
    values[1500:] *= 1.1
    values[[11, 2900]] = values[5]
    corrupted = lsscov.check_mocks(lsscov.MockSet(values))
    assert (corrupted.duplicates, corrupted.non_gaussian_bins.tolist()) == ([[5, 11, 2900]], [7])
    assert corrupted.convergence.held_out_chi2[-2] > 1.15


def test_invalid_input_raises(rng):
    with pytest.raises(ValueError, match="10 mocks are too few for 9 bins"):
        lsscov.MockSet(rng.normal(size=(10, 9))).outliers()
    with pytest.raises(ValueError, match="depend linearly"):
        lsscov.MockSet(np.repeat(rng.normal(size=(50, 2)), 2, axis=1)).outliers()


def test_non_gaussian_bin_false_alarm_rate(rng):
    sets = (lsscov.MockSet(rng.normal(size=(60, 30))) for _ in range(150))
    assert sum(len(lsscov.check_mocks(mocks, 0.02).non_gaussian_bins) > 0 for mocks in sets) <= 7


@pytest.mark.parametrize("shape", [(12, 1), (25, 18), (400, 5), (2000, 200)])
@pytest.mark.parametrize("false_alarm", [0.01, 0.5])
def test_outlier_threshold_matches_f_distribution(shape, false_alarm):
    n, p = shape
    quantile = scipy.stats.f.isf(1 - (1 - false_alarm) ** (1 / n), p, n - p - 1)
    limit = quantile * p * n * (n - 2) / ((n - 1) * (n - p - 1))
    assert diagnostics.compute_chi2_limit(n, p, false_alarm) == pytest.approx(limit)
    for ratio in (0.5, 0.9, 0.99, 0.9999, 1.0001, 1.01, 1.1, 2):
        odds = ratio * limit * (n - 1) / (n * (n - 2))
        found = diagnostics._find_significant(np.array([odds / (1 + odds)]), n, p, false_alarm)
        assert len(found) == (ratio > 1)
