import numpy as np
import pytest

import lsscov


def build_mocks(n, **bins):
    return lsscov.MockSet(np.ones((2, n)), **bins)


def test_edges_are_inferred_from_regular_centres():
    assert build_mocks(3, x=[2.5, 7.5, 12.5]).edges.tolist() == [0, 5, 10, 15]
    np.testing.assert_allclose(build_mocks(6, x=[2, 8, 32]).edges, [1, 4, 16, 64])
    assert build_mocks(3, x=[1, 2, 5]).edges is None
    assert build_mocks(3, edges=[1, 4, 16, 64]).x.tolist() == [2, 8, 32]
    assert build_mocks(3, edges=[0, 2, 3, 9]).x.tolist() == [1, 2.5, 6]


def test_cut_includes_limits_in_every_block():
    mocks = lsscov.MockSet([np.arange(8)], x=np.float32([0.1, 0.2, 0.3, 0.4])).cut(0.2, 0.3)
    assert mocks.values.tolist() == [[1, 2, 5, 6]]
    with pytest.raises(ValueError, match=r"no bin lies between 20 and 30: x runs from 0\.2"):
        mocks.cut(20, 30)


def test_rebinning_gives_the_average_over_the_wider_bin():
    def compute_mean_s(edges):
        return np.diff(edges**4 / 4) / np.diff(edges**3 / 3)

    edges = np.arange(10.0, 50, 5)
    mocks = lsscov.MockSet([np.r_[compute_mean_s(edges), -compute_mean_s(edges)]], edges=edges)
    for offset, merged_edges in [(0, edges[0:7:3]), (1, edges[1:8:3])]:
        merged = mocks.rebin(3, weight="x^2", offset=offset)
        np.testing.assert_allclose(
            merged.values[0], np.r_[compute_mean_s(merged_edges), -compute_mean_s(merged_edges)]
        )
        assert merged.edges.tolist() == merged_edges.tolist()


def test_rebinning_by_mode_counts_and_in_logarithms():
    mocks = lsscov.MockSet([[np.nan, 2, 3, 7]], edges=[1, 2, 4, 8, 16])
    merged = mocks.rebin(2, weight=[0, 1, 3, 1])
    assert merged.values.tolist() == [[2, 4]]
    assert merged.x.tolist() == [2, 8]


def test_invalid_input_raises():
    for action, message in [
        (lambda: build_mocks(5, x=[1, 2]), "x describes 2 bins, but the data have 5"),
        (lambda: build_mocks(2, edges=[1, 3, 2]), "bin 1 runs from 3 to 2"),
        (lambda: build_mocks(2, x=[1, 9], edges=[0, 2, 4]), "outside its edges"),
        (lambda: build_mocks(3, x=[1, 2, 5]).rebin(2, weight="x"), "edges are not known"),
        (lambda: build_mocks(3, x=[1, 2, 3]).rebin(4, weight="x"), "only 3"),
        (lambda: build_mocks(3, x=[1, 2, 3]).select([0, 2]).rebin(2, weight="x"), "gaps"),
        (lambda: build_mocks(4).rebin(2, weight=[1, 2, 3]), "weight has 3 values"),
    ]:
        with pytest.raises(ValueError, match=message):
            action()


def test_blocks_without_x_are_rebinned_separately(rng, tmp_path):
    stack = rng.normal(size=(9, 5, 2))
    mocks = lsscov.read_mocks(stack, x_column=None)
    expected = stack[:, :4].reshape(9, 2, 2, 2).mean(axis=2).transpose(0, 2, 1).reshape(9, 4)
    np.testing.assert_allclose(mocks.rebin(2, weight="uniform").values, expected)
    mocks.estimate().save(tmp_path / "a.npz")
    stored = lsscov.load(tmp_path / "a.npz")
    assert stored.x is None
    np.testing.assert_allclose(stored.rebin(2, weight="uniform").mean, expected.mean(axis=0))


def test_bins_are_not_merged_across_a_gap_even_without_edges():
    mocks = lsscov.MockSet(np.arange(14.0).reshape(2, 7), x=[1, 2, 4, 5, 9, 11, 20])
    merged = mocks.select([0, 1, 2, 4, 5, 6]).rebin(2, weight="uniform")
    np.testing.assert_allclose(merged.values[0], [0.5, 4.5])
    assert len(mocks.drop(np.zeros(2, dtype=bool))) == 2


K, S = np.arange(0.005, 0.3, 0.01), np.arange(32.5, 150, 5)


def test_cut_per_block_keeps_unnamed_blocks(rng):
    values, bins = rng.normal(size=(200, 90)), lsscov.Bins(K, labels=["P0", "P2", "P4"])
    mocks, cuts = lsscov.MockSet(values, bins=bins), {"P0": (0.02, 0.2), "p2": (None, 0.15)}
    expected = np.r_[2:20, 30:45, 60:90]
    assert np.array_equal(mocks.cut(cuts).values, values[:, expected])
    assert np.array_equal(mocks.cut({0: (0.02, 0.2), 1: (0, 0.15)}).values, values[:, expected])
    np.testing.assert_allclose(mocks.estimate().cut(cuts).covariance, np.cov(values[:, expected].T))
    measurement = lsscov.Measurement("data", values[0], None, bins)
    assert np.array_equal(measurement.cut(cuts).values, values[0, expected])
    with pytest.raises(ValueError, match=r"no block 'P1'.*\['P0', 'P2', 'P4'\]"):
        mocks.cut({"P1": (0, 1)})
    with pytest.raises(ValueError, match="no bin of 'P2' lies between 30 and 40"):
        mocks.cut({"P2": (30, 40)})


def test_cut_applies_to_every_side_of_a_triangle():
    triangles = np.array([[0.05, 0.05, 0.01], [0.05, 0.04, 0.03], [0.12, 0.08, 0.05]])
    assert lsscov.MockSet([[1, 2, 3]], x=triangles).cut(0.02, 0.1).values.tolist() == [[2]]
    wedges = lsscov.Bins([[20, 0.25], [20, 0.75], [40, 0.25]], axis="s,mu")
    assert lsscov.MockSet([[1, 2, 3]], bins=wedges).cut(10, 30).values.tolist() == [[1, 2]]


@pytest.mark.parametrize("x", [np.r_[K, S], np.r_[S, K]])
def test_single_range_over_different_coordinates_raises(x):
    mocks = build_mocks(len(x), x=x)
    with pytest.raises(ValueError, match="different coordinates"):
        mocks.cut(0.02, 0.2)
    assert mocks.cut({int(x[0] > 1): (0.02, 0.2)}).n_bins == 18 + len(S)


def test_single_range_over_different_named_axes_raises():
    bins = lsscov.Bins(np.r_[S, S], axis=np.repeat(["theta", "ell"], len(S)))
    with pytest.raises(ValueError, match="different coordinates"):
        build_mocks(2 * len(S), bins=bins).cut(40, 100)


def test_decreasing_x_is_one_block():
    assert build_mocks(len(K), x=K[::-1]).cut(0.02, 0.2).n_bins == 18
