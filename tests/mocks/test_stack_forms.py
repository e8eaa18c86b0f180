import tarfile

import numpy as np
import pytest
from numpy.testing import assert_allclose

import lsscov

S = np.arange(4.0, 100, 8)


@pytest.fixture
def values(rng, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return rng.normal(size=(80, 24))


def test_a_first_row_of_x_is_not_a_mock(values):
    for x, rows in [(np.tile(S, 2), values), (S[:4], values[:, :4]), (S, values[:, :12] + 9 * S)]:
        np.savetxt("stack.txt", np.vstack([x, rows]))
        mocks = lsscov.read_mocks("stack.txt", stacked=True)
        assert np.array_equal(mocks.values, rows)
        assert np.array_equal(mocks.x, x)
    np.savetxt("stack.txt", np.vstack([100 + 50 * values[0], values]))
    with pytest.raises(ValueError, match=r"stack\.txt: row 0 is more than 30 standard"):
        lsscov.read_mocks("stack.txt")


def test_mock_numbers_are_not_a_bin(values):
    numbered = np.column_stack([np.delete(np.arange(1, 82), 7), values])
    np.save("stack.npy", numbered)
    np.savetxt("stack.txt", numbered)
    header = "," + ",".join(map(str, range(24)))
    np.savetxt("pandas.csv", numbered, delimiter=",", header=header, comments="")
    for name in ("stack.npy", "stack.txt", "pandas.csv"):
        assert np.array_equal(lsscov.read_mocks(name).values, values)
    for index, batch in enumerate(np.split(values, 4)):
        np.savetxt(f"batch{index}", np.column_stack([range(20), batch]))
    with pytest.raises(ValueError, match="counts its rows"):
        lsscov.read_mocks("batch?")
    assert np.array_equal(lsscov.read_mocks("batch?", stacked=True).values, values)


def test_arrays_that_are_not_mocks_raise(values):
    np.save("poles.npy", values.reshape(80, 2, 12))
    with pytest.raises(ValueError, match="each row must be a bin"):
        lsscov.estimate("poles.npy")
    assert np.array_equal(lsscov.read_mocks("poles.npy", x=S).values, values)
    with pytest.raises(ValueError, match="x has shape"):
        lsscov.estimate("poles.npy", x=S, x_column=None, columns=range(12))
    np.savez("data.npz", s=S, xi=values[0, :12], cov=np.cov(values[:, :12].T))
    for read in (lsscov.read_data, lsscov.estimate):
        with pytest.raises(ValueError, match="symmetric matrix"):
            read("data.npz")
    assert np.array_equal(lsscov.read_data("data.npz", key="xi", x="s").x, S)
    assert np.array_equal(lsscov.read_covariance("data.npz", 80, key="cov", x="s").x, S)
    np.savetxt("upper.txt", np.triu(np.cov(values.T)), header="rows follow r_nom")
    with pytest.raises(ValueError, match=r"upper\.txt is asymmetric"):
        lsscov.read_covariance("upper.txt")


def test_every_file_has_the_same_grid_and_columns(values):
    np.savez("a.npz", s=S, xi=values[:40, :12])
    np.savez("b.npz", s=S + 4, xi=values[40:, :12])
    with pytest.raises(ValueError, match=r"b\.npz has x = 8"):
        lsscov.estimate("?.npz", x="s", stacked=True)
    for index, row in enumerate(values[:6]):
        header = f"s xi0 xi{2 if index < 4 else 4}"
        np.savetxt(f"{index}.txt", np.column_stack([S, row[:12], row[12:]]), header=header)
    with pytest.raises(ValueError, match=r"4\.txt has the columns"):
        lsscov.estimate("?.txt")
    assert lsscov.estimate("?.txt", columns=[1, 2]).n_mocks == 6
    lsscov.estimate("[0-3].txt").save("cov.npz")
    selected = lsscov.read_covariance("cov.npz", columns="xi2")
    assert_allclose(selected.covariance, np.cov(values[:4, 12:].T))
    with tarfile.open("mocks.tar", "w") as archive:
        for name in ("0.txt", "1.txt", "2.txt", "1.txt"):
            archive.add(name)
    with pytest.raises(ValueError, match=r"1\.txt is in the archive twice"):
        lsscov.estimate("mocks.tar")


@pytest.mark.parametrize("n", [100, 30_000])
def test_stacks_that_share_mocks_raise(values, rng, n):
    rows = rng.normal(size=(n, 5))
    for name, part in [("a", rows[: n // 2 + n // 50]), ("b", rows[n // 2 :])]:
        np.save(name, part)
        lsscov.estimate(f"{name}.npy").save(f"{name}.npz")
    with pytest.raises(ValueError, match="counted twice"):
        lsscov.merge_estimates([lsscov.load("a.npz"), lsscov.load("b.npz")])
    with pytest.raises(lsscov.OutlierError, match="counted twice"):
        lsscov.estimate("?.npy", stacked=True)


def test_checkpoint_records_the_key(values):
    np.savez("both.npz", pre=values[:40], post=values[40:])
    lsscov.estimate("both.npz", key="pre", checkpoint="state.npz")
    with pytest.raises(ValueError, match="made with key='pre'"):
        lsscov.estimate("both.npz", key="post", checkpoint="state.npz")
    with pytest.raises(ValueError, match="Use fewer parts"):
        lsscov.estimate(values, part=(0, 41))
