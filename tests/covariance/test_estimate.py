import pickle

import numpy as np
import pytest
from helpers import compute_scaled_error

import lsscov


def test_hartlap_factor_uses_the_current_bin_count(rng):
    values = rng.normal(size=(30, 40))
    estimate = lsscov.estimate(values, x=np.arange(20))
    with pytest.raises(ValueError, match="30 mocks are too few for 40 bins"):
        estimate.precision()
    matrix = rng.normal(size=(5, 40))
    for derived, derived_values in [
        (estimate.cut(3, 5), values[:, [3, 4, 5, 23, 24, 25]]),
        (estimate.select([9, 2]), values[:, [9, 2]]),
        (estimate.select(np.arange(40) < 4), values[:, :4]),
        (estimate.transform(matrix, independent=True), values @ matrix.T),
        (estimate.rebin(10, weight="uniform"), values.reshape(30, 4, 10).mean(axis=2)),
    ]:
        expected = (28 - derived_values.shape[1]) / 29 * np.linalg.inv(np.cov(derived_values.T))
        derived.precision()
        assert (
            compute_scaled_error(pickle.loads(pickle.dumps(derived)).precision(), expected) < 1e-12
        )
        np.testing.assert_allclose(derived.mean, derived_values.mean(axis=0), atol=1e-14)
    assert estimate.transform(matrix).x is None


def test_precision_is_unbiased(rng):
    traces = [lsscov.estimate(rng.normal(size=(25, 10))).precision().trace() for _ in range(2000)]
    assert np.mean(traces) / 10 == pytest.approx(1, abs=4 * np.std(traces) / 10 / np.sqrt(2000))


def test_bins_may_span_twenty_decades(rng):
    values, scale = (
        rng.normal(size=(200, 21)) @ rng.uniform(size=(21, 21)),
        np.logspace(-10, 10, 21),
    )
    result = lsscov.estimate(values * scale).precision() * np.outer(scale, scale)
    assert compute_scaled_error(result, 177 / 199 * np.linalg.inv(np.cov(values.T))) < 1e-8


@pytest.mark.parametrize("seed", range(10))
def test_dependent_bins_raise(seed):
    values = np.random.default_rng(seed).normal(50, 1, (100, 6))
    values[:, 4] = values[:, 0] - values[:, 2] / 2
    with pytest.raises(ValueError, match=r"bins \[0, 2, 4\] depend linearly"):
        lsscov.estimate(values).precision()


def test_published_singular_matrix_raises(patchy_covariance):
    estimate = lsscov.Estimate(patchy_covariance[:312, :312], n_mocks=2048)
    with pytest.raises(ValueError, match="singular"):
        estimate.precision()
    derived = estimate.select(slice(234))
    identity = (derived.precision() / derived.hartlap * derived.sigma[:, None]) @ (
        derived.covariance / derived.sigma
    )
    np.testing.assert_allclose(identity, np.eye(234), atol=1e-10)


@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        ([[1, 0], [0, 0]], "bin 1 is constant"),
        ([[1, 0.5], [0.2, 1]], r"asymmetric: element \(0, 1\) is 0.5"),
        ([[1, 2], [2, 1]], "indefinite.*-1"),
        ([[1, 0], [0, -1]], "indefinite"),
        ([[1, np.nan], [0, 1]], r"covariance\[0, 1\] is nan"),
        ([[1, 2, 3]], "square"),
    ],
)
def test_invalid_matrices_raise(matrix, message):
    with pytest.raises(ValueError, match=message):
        lsscov.Estimate(matrix, n_mocks=100).precision()


def test_constant_bin_has_zero_variance(rng):
    values = rng.normal(size=(999, 3))
    values[:, 1] = 0.1
    with pytest.raises(ValueError, match="bin 1 is constant"):
        lsscov.estimate(values).precision()


def test_estimate_is_read_only_and_validates_indices():
    matrix = np.eye(3)
    estimate = lsscov.Estimate(matrix, n_mocks=10)
    matrix[0, 0] = 5
    assert estimate.covariance[0, 0] == 1
    for action, message in [
        (lambda: estimate.covariance.fill(0), "read-only"),
        (lambda: estimate.select([0, 0]), "twice"),
        (lambda: estimate.select([3]), "below 3"),
        (lambda: estimate.cut(0, 1), "no x"),
        (lambda: estimate.transform(np.ones((2, 4))), r"\(new bins, 3\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            action()


def test_rebin_and_transform_reject_an_asymmetric_matrix():
    estimate = lsscov.Estimate(np.tril(np.full((4, 4), 0.3)) + np.eye(4), 100, x=np.arange(4))
    with pytest.raises(ValueError, match="asymmetric"):
        estimate.rebin(2, weight="uniform")
    with pytest.raises(ValueError, match="asymmetric"):
        estimate.transform(np.eye(4))


def test_bins_that_vary_only_by_rounding_are_not_inverted(rng):
    values = rng.normal(size=(200, 3))
    dependent = lsscov.estimate(np.column_stack([values, values @ [0.3, 0.7, 1.1]]))
    with pytest.raises(ValueError, match="bin 1 is constant"):
        dependent.transform([[1, 0, 0, 0], [0.3, 0.7, 1.1, -1]], independent=True).precision()
    values[:, 2] = (np.abs(values[:, 0]) + 1) * 0.1 / (np.abs(values[:, 0]) + 1)
    with pytest.raises(ValueError, match="bin 2 is constant"):
        lsscov.estimate(values).precision()


def test_masked_model_raises(rng):
    log_like = lsscov.estimate(rng.normal(size=(50, 3))).likelihood(np.zeros(3), 1)
    with pytest.raises(ValueError, match="masked"):
        log_like(np.ma.masked_less([1.0, 2.0, 3.0], 2))
