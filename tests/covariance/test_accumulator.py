import pickle

import numpy as np
import pytest
from helpers import compute_scaled_error
from hypothesis import given
from hypothesis import strategies as st

import lsscov

pytestmark = pytest.mark.kernels


@given(st.lists(st.tuples(st.sampled_from([0, 1, 1, 7, 250, 600]), st.booleans()), max_size=8))
def test_updates_and_merges_with_large_mean(steps):
    rng = np.random.default_rng(len(steps))
    values = 1e9 + rng.normal(size=(2 + sum(size for size, _ in steps), 13))
    accumulator, done = lsscov.Accumulator().update(values[0]).update(values[1]), 2
    for size, merged in steps:
        block = values[done : done + size]
        if merged:
            accumulator.merge(pickle.loads(pickle.dumps(lsscov.Accumulator().update(block))))
        else:
            accumulator.update(block)
        done += size
    result = accumulator.estimate()
    exact = values - 1e9  # no rounding: the operands are within a factor of two
    assert result.n_mocks == len(values)
    assert compute_scaled_error(result.covariance, np.cov(exact, rowvar=False)) < 1e-13
    np.testing.assert_allclose(result.mean - 1e9, exact.mean(axis=0), rtol=0, atol=2e-7)


def test_float32_is_summed_in_float64(rng):
    values = rng.normal(1000, 1, (5000, 9)).astype(np.float32)
    result = lsscov.Accumulator().update(values).estimate().covariance
    assert compute_scaled_error(result, np.cov(values.astype(float), rowvar=False)) < 1e-13


@pytest.mark.parametrize("shape", [(3, 4), (400, 4), (300, 701)])
@pytest.mark.parametrize("is_new", [False, True])
def test_rejected_block_changes_nothing(rng, shape, is_new):
    valid, invalid = rng.normal(size=(2, *shape))
    invalid[0 if is_new else 2, 3] = np.inf
    accumulator = lsscov.Accumulator() if is_new else lsscov.Accumulator().update(valid)
    with pytest.raises(ValueError, match=r"row [02] of the block has inf in bin 3"):
        accumulator.update(invalid)
    result = (accumulator.update(valid) if is_new else accumulator).estimate()
    assert result.n_mocks == shape[0]
    assert compute_scaled_error(result.covariance, np.cov(valid, rowvar=False)) < 1e-13


def test_update_after_estimate_copies_input(rng):
    values = rng.normal(size=(900, 5))
    accumulator, reused = lsscov.Accumulator(), np.empty(5)
    for index, row in enumerate(values):
        reused[:] = row
        accumulator.update(reused)
        if index == 99:
            early = accumulator.estimate()
    assert compute_scaled_error(early.covariance, np.cov(values[:100].T)) < 1e-13
    assert compute_scaled_error(accumulator.estimate().covariance, np.cov(values.T)) < 1e-13


def test_size_does_not_grow_with_mock_count(rng):
    accumulators = [lsscov.Accumulator().update(rng.normal(size=(n, 5))) for n in (5000, 200_000)]
    small, large = (len(pickle.dumps(accumulator)) for accumulator in accumulators)
    assert large == pytest.approx(small, abs=20)


def test_invalid_input_raises():
    accumulator = lsscov.Accumulator(x=[1, 2, 3]).update([1, 2, 3])
    for action, message in [
        (accumulator.estimate, "at least 2 mocks, and there is 1"),
        (lambda: accumulator.update([1, 2]), "has 2 bins, but the mocks so far have 3"),
        (lambda: accumulator.update([1j, 2, 3]), "real numbers"),
        (lambda: accumulator.update(np.ma.masked_less([1, 2, 3], 2)), "masked"),
        (lambda: accumulator.merge(accumulator), "twice"),
        (lambda: accumulator.merge(lsscov.Accumulator(x=[2, 3, 4]).update([1, 2, 3])), "x = 1"),
        (lambda: lsscov.Accumulator().update(np.ones(10**6)), "GB of memory"),
        (lambda: lsscov.estimate([[1e200], [-1e200]]), "overflows"),
    ]:
        with pytest.raises(ValueError, match=message):
            action()
    assert accumulator.n_mocks == 1
