import numpy as np
import pytest

import lsscov


@pytest.fixture
def matrix(rng):
    return np.cov(rng.normal(size=(12, 50)))


def test_exact_covariance_gets_no_factor(matrix, rng):
    covariance, data = lsscov.Covariance(matrix, x=np.arange(12)), rng.normal(size=12)
    np.testing.assert_allclose(covariance.precision(), np.linalg.inv(matrix))
    expected = -data @ np.linalg.solve(matrix, data) / 2
    assert covariance.likelihood(data)(np.zeros(12)) == pytest.approx(expected)
    factors = covariance.cut(2, 9).corrections(3)
    assert [factors.hartlap, factors.m1, factors.m2, factors.m1_exact, factors.m2_exact] == [1] * 5
    assert np.array_equal(covariance.effective_covariance(3).matrix, matrix)
    assert covariance.transform(np.ones(12)).precision() == pytest.approx(1 / matrix.sum())
    assert issubclass(lsscov.Estimate, lsscov.Covariance)


@pytest.mark.parametrize("name", ["c.npz", "c.txt"])
def test_exact_covariance_round_trip(matrix, tmp_path, name):
    lsscov.write_covariance(tmp_path / name, lsscov.Covariance(matrix, x=np.arange(12)))
    loaded = lsscov.read_covariance(tmp_path / name)
    assert type(loaded) is lsscov.Covariance
    assert np.array_equal(loaded.covariance, matrix)
    assert loaded.x.tolist() == list(range(12))
    with pytest.raises(ValueError, match="not from mocks"):
        lsscov.read_covariance(tmp_path / name, n_mocks=100)


@pytest.mark.parametrize("independent", [None, False])
def test_transform_to_fewer_bins_needs_independence(rng, tmp_path, independent):
    estimate = lsscov.estimate(rng.normal(size=(60, 40)))
    moped = rng.normal(size=(2, 40)) @ estimate.precision()
    estimate.transform(moped, independent=independent).save(tmp_path / "compressed.npz")
    rotated = estimate.transform(np.linalg.eigh(estimate.covariance)[1].T, independent=independent)
    assert rotated.hartlap == estimate.hartlap
    for compressed in (lsscov.load(tmp_path / "compressed.npz"), rotated.select(slice(2))):
        with pytest.raises(ValueError, match="independent=True"):
            compressed.precision()
        with pytest.raises(ValueError, match="calibrate_errors"):
            compressed.likelihood(np.zeros(2), 2)


def test_independent_transform_covers(rng):
    weights, runs, covered = rng.normal(size=(3, 30)), 1500, 0
    for _ in range(runs):
        compressed = lsscov.estimate(rng.normal(size=(15, 30))).transform(weights, independent=True)
        likelihood = compressed.likelihood(weights @ rng.normal(size=30), 1)
        amplitudes = np.linspace(-60, 60, 1201)
        posterior = np.exp(likelihood(amplitudes[:, None] * np.ones(3)))
        covered += abs(np.average(amplitudes < 0, weights=posterior) - 0.5) < 0.6827 / 2
    assert covered / runs == pytest.approx(0.6827, abs=3 * np.sqrt(0.6827 * 0.3173 / runs))


def test_data_that_are_one_of_the_mocks_raise(rng, tmp_path):
    mocks = rng.normal(1000, 30, (200, 60))
    lsscov.estimate(mocks, x=np.arange(60)).save(tmp_path / "c.npz")
    estimate = lsscov.load(tmp_path / "c.npz").cut(10, 39)
    for data in (mocks[17, 10:40], mocks[17, 10:40].round(3)):
        with pytest.raises(ValueError, match="data equals row 17, one of the mocks"):
            estimate.likelihood(data, 2)
    others = rng.normal(1000, 30, (300, 30))
    assert all(np.isfinite(estimate.likelihood(data, 2)(estimate.mean)) for data in others)


def test_counts_that_equal_a_mock_by_chance_are_accepted(rng):
    counts = rng.poisson(2, (500, 3))
    assert lsscov.estimate(counts).likelihood(counts[0], 1).chi2(counts[0]) == 0
