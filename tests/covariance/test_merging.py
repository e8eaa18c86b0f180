import numpy as np
import pytest
from helpers import compute_scaled_error

import lsscov


@pytest.fixture
def values(rng):
    return rng.normal(size=(300, 8))


def test_missing_part_raises(values, tmp_path):
    for index in range(4):
        lsscov.estimate(values, part=(index, 4)).save(tmp_path / f"{index}.npz")
    parts = [lsscov.load(tmp_path / f"{index}.npz") for index in range(4)]
    with pytest.raises(ValueError, match=r"1 of the 4 parts .* missing: \[2\]"):
        lsscov.merge_estimates([parts[0], parts[1], parts[3]])
    halves = [lsscov.merge_estimates(half, partial=True) for half in (parts[:2], parts[2:])]
    assert compute_scaled_error(lsscov.merge_estimates(halves).covariance, np.cov(values.T)) < 1e-12


@pytest.mark.parametrize("start", [100, 199])
def test_overlapping_arrays_raise(values, start):
    parts = [lsscov.estimate(values[:200]), lsscov.MockSet(values[start:]).estimate()]
    for estimates in (parts, [part.select(slice(3)) for part in parts]):
        with pytest.raises(ValueError, match="counted twice"):
            lsscov.merge_estimates(estimates)


def test_overlapping_parts_are_named(values):
    parts = [lsscov.estimate(values, part=(1, count)) for count in (4, 3)]
    with pytest.raises(ValueError, match=r"rows 75 to 149 of an array.*rows 100 to 199"):
        lsscov.merge_estimates(parts)
    with pytest.raises(ValueError, match="3 bins in estimate 1 and 8 in estimate 0"):
        lsscov.merge_estimates([parts[0], lsscov.estimate(values[200:, :3])])


def test_counts_that_repeat_by_chance_merge(rng):
    counts = rng.poisson(1, (400, 2))
    merged = lsscov.merge_estimates([lsscov.estimate(half) for half in np.split(counts, 2)])
    assert compute_scaled_error(merged.covariance, np.cov(counts.T)) < 1e-12


def test_estimates_without_provenance_merge_but_not_with_a_copy(values):
    halves = np.split(values, 2)
    parts = [lsscov.Estimate(np.cov(half.T), 150, mean=half.mean(axis=0)) for half in halves]
    assert compute_scaled_error(lsscov.merge_estimates(parts).covariance, np.cov(values.T)) < 1e-12
    with pytest.raises(ValueError, match="counted twice"):
        lsscov.merge_estimates([parts[0], parts[0]])
