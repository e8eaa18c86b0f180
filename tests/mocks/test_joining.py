import json

import numpy as np
import pytest
from helpers import compute_scaled_error, run_command, run_failing_command

import lsscov

K, S = np.arange(0.01, 0.13, 0.02), np.arange(35.0, 90, 10)


@pytest.fixture
def values(tmp_path, rng, monkeypatch):
    """60 realisations of P0, P2 and xi0, whose names differ in their zero padding."""
    monkeypatch.chdir(tmp_path)
    values = rng.normal(100, 5, (60, 18)) + rng.normal(0, 5, (60, 1))
    for number, row in enumerate(values, 1):
        np.savetxt(f"pk_z0.61_{number}.txt", np.c_[K, row[:6], row[6:12]], header="k P0 P2")
        np.savetxt(f"xi_{number:04}_v2.txt", np.c_[S, row[12:]], header="s xi0")
    return values


def test_mocks_are_matched_by_realisation_number(values, rng):
    power, xi, order = lsscov.read_mocks("pk_*"), lsscov.read_mocks("xi_*"), rng.permutation(60)
    shuffled = lsscov.MockSet(xi.values[order], bins=xi.bins, names=np.array(xi.names)[order])
    joint = lsscov.join_vectors({"P": power, "xi": shuffled})
    assert np.array_equal(joint.values, values)
    assert joint.labels[::6].tolist() == ["P:P0", "P:P2", "xi:xi0"]
    with pytest.raises(ValueError, match="different coordinates"):
        joint.cut(0.02, 0.1)
    cut = joint.cut({"P": (0.02, 1), "P:P2": (0, 0.08), "xi0": (50, 100)})
    assert np.array_equal(cut.values, values[:, np.r_[1:6, 7:10, 14:18]])


def test_missing_or_different_realisation_raises(values):
    power, xi = lsscov.read_mocks("pk_*"), lsscov.read_mocks("xi_*")
    for parts, message in [
        ({"P": power, "xi": xi.drop([6])}, r"'xi' has no mock .* as pk_z0\.61_7\.txt"),
        ({"P": power.drop([0]), "xi": xi.drop([59])}, r"pk_z0\.61_60\.txt"),
        ({"P": values, "xi": values[1:]}, "row 59"),
        ({"P": power.drop([3]), "xi": values[1:]}, "no counterpart"),
    ]:
        with pytest.raises(lsscov.AlignmentError, match=message):
            lsscov.join_vectors(parts)


def test_arrays_are_matched_by_row(values):
    joint = lsscov.join_vectors({"a": lsscov.read_mocks("pk_*"), "b": values[:, 12:]})
    assert np.array_equal(joint.values, values)
    first, second = (lsscov.MockSet(part).drop([4]) for part in np.split(values, 2, axis=1))
    joint = lsscov.join_vectors({"a": first, "b": second})
    assert np.array_equal(joint.values, np.delete(values, 4, axis=0))


def test_joint_measurement_is_aligned_with_stored_joint_covariance(values):
    parts = {"P": lsscov.read_mocks("pk_*"), "xi": lsscov.read_mocks("xi_*")}
    lsscov.join_vectors(parts).drop([0]).estimate().save("joint.npz")
    data = {"xi": lsscov.read_data("xi_0001_v2.txt"), "P": lsscov.read_data("pk_z0.61_1.txt")}
    likelihood = lsscov.load("joint.npz").likelihood(lsscov.join_vectors(data), 2)
    assert np.array_equal(likelihood.data, values[0])


def test_command_joins_and_cuts_per_block(values):
    options = ["--join", "P=pk_*", "--join", "xi=xi_*", "--json", "-o", "joint.npz"]
    result = run_command("mocks", *options, "--cut", "P2=0,0.08", "--cut", "xi=50,100")
    assert json.loads(result.stdout)["n_bins"] == 14
    expected = np.cov(values[:, np.r_[0:10, 14:18]].T)
    assert compute_scaled_error(lsscov.load("joint.npz").covariance, expected) < 1e-12
    assert "no bin lies" in run_failing_command("mocks", *options[:4], "--x-range", 0.02, 0.1)


@pytest.mark.parametrize("patterns", [["ngc*", "sgc*"], ["?gc*"], ["ngc.npy", "sgc.npy"]])
def test_groups_with_different_means_are_not_pooled(tmp_path, rng, monkeypatch, patterns):
    monkeypatch.chdir(tmp_path)
    values = rng.normal(100, 5, (2, 100, 6))

    def write_groups():
        for name, mocks in zip(["ngc", "sgc"], values, strict=True):
            if patterns[0].endswith(".npy"):
                np.save(name, mocks[:, :, None])
            for number, row in enumerate([] if patterns[0].endswith(".npy") else mocks):
                np.savetxt(f"{name}_{number}.txt", np.c_[K, row])

    write_groups()
    assert lsscov.estimate(patterns).n_mocks == 200
    values[1] += 7
    write_groups()
    with pytest.raises(lsscov.OutlierError, match=r"ngc.* and sgc.* are not one sample"):
        lsscov.estimate(patterns)
    assert "--join" in run_failing_command("mocks", *patterns)
    assert lsscov.estimate(patterns, outliers="keep").n_mocks == 200
