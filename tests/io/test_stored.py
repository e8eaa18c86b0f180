import os

import numpy as np
import pytest

import lsscov
from lsscov.io.matrices import write_text


@pytest.fixture
def estimate(rng):
    return lsscov.estimate(rng.normal(size=(50, 8)), x=[1, 2, 3, 4])


def test_round_trip_and_plain_numpy(tmp_path, estimate):
    estimate.cut(2, 3).save(tmp_path / "c.npz")
    loaded = lsscov.load(tmp_path / "c.npz")
    assert (loaded.n_mocks, loaded.x.tolist()) == (50, [2, 3, 2, 3])
    assert loaded.edges.tolist() == [1.5, 2.5, 3.5]
    assert np.array_equal(loaded.mean, estimate.mean[[1, 2, 5, 6]])
    assert np.array_equal(loaded.precision(), estimate.cut(2, 3).precision())
    with np.load(tmp_path / "c.npz", allow_pickle=False) as archive:
        fields = dict(archive)
    assert (fields["format_version"], fields["n_mocks"]) == (2, 50)
    assert np.array_equal(fields["covariance"], loaded.covariance)


def test_save_replaces_only_the_same_result(tmp_path, rng):
    values, path = rng.normal(size=(3000, 8)), tmp_path / "c.npz"
    for threads in (1, 2):
        lsscov.estimate(values, threads=threads).save(path)
    content = path.read_bytes()
    for other in (values[:50], values[:, :5], values * (1 + 1e-6)):
        with pytest.raises(FileExistsError, match=r"c\.npz"):
            lsscov.estimate(other).save(path)
    assert path.read_bytes() == content


def test_joint_bins_round_trip(tmp_path, rng):
    triangles = lsscov.Bins(rng.uniform(size=(5, 3)), edges=[0, 0.5, 1], axis="k1,k2,k3")
    angles = lsscov.Bins([1, 2, 3], labels=["w"], unit="deg")
    parts = {"B": triangles, "w": angles, "counts": lsscov.Bins(n_bins=2)}
    sets = {
        name: lsscov.MockSet(rng.normal(size=(20, len(b))), bins=b) for name, b in parts.items()
    }
    original = lsscov.join_vectors(sets).estimate()
    original.save(tmp_path / "c.npz")
    np.testing.assert_equal(vars(lsscov.load(tmp_path / "c.npz").bins), vars(original.bins))


def test_a_failed_write_leaves_the_old_file(tmp_path, estimate, monkeypatch):
    path = tmp_path / "c.npz"
    estimate.save(path)
    before = path.read_bytes()

    def raise_disk_full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match=r"No space.*c\.npz"):
        estimate.cut(1, 2).save(path, overwrite=True)
    assert path.read_bytes() == before
    assert os.listdir(tmp_path) == ["c.npz"]


def test_other_file_needs_overwrite(tmp_path, estimate):
    np.savez(tmp_path / "mocks.npz", values=np.ones(3))
    with pytest.raises(FileExistsError, match="overwrite=True"):
        estimate.save(tmp_path / "mocks.npz")
    estimate.save(tmp_path / "mocks.npz", overwrite=True)
    assert lsscov.load(tmp_path / "mocks.npz").n_bins == 8


def test_files_that_cannot_be_loaded(tmp_path, estimate):
    path = tmp_path / "c.npz"
    estimate.save(path)
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(ValueError, match=r"c\.npz is truncated"):
        lsscov.load(path)
    for fields, message in [
        ({"a": 1}, "not saved by lsscov"),
        ({"kind": "estimate", "format_version": 99}, "version 99.*Upgrade"),
        ({"kind": "estimate", "format_version": 1}, "corrupt.*covariance"),
        ({"kind": np.array([{}])}, "allow_pickle"),
    ]:
        np.savez(path, **fields)
        with pytest.raises(ValueError, match=message):
            lsscov.load(path)


def test_a_newline_cannot_escape_a_header(tmp_path):
    write_text(tmp_path / "m.txt", np.eye(2) / 3, ["name\n1 2\r3 4"], overwrite=False)
    assert np.array_equal(np.loadtxt(tmp_path / "m.txt"), np.eye(2) / 3)
