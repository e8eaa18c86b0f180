"""Files that release 0.1.0 wrote, from the synthetic mocks in expected.npz."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import compute_scaled_error

import lsscov

DIRECTORY = Path(__file__).parents[1] / "stored/format_1"
with np.load(DIRECTORY / "expected.npz") as archive:
    EXPECTED = dict(archive)
MOCKS = EXPECTED["mocks"]


def assert_sample_covariance(result):
    assert result.n_mocks == 40
    assert compute_scaled_error(result.covariance, np.cov(MOCKS.T)) < 1e-12
    np.testing.assert_allclose(result.mean, MOCKS.mean(axis=0))


@pytest.mark.parametrize("name", ["estimate.npz", "sample.csv", "precision.txt", "effective.h5"])
def test_covariance_opens_with_its_bins(name):
    if name.endswith(".h5"):
        pytest.importorskip("h5py")
    result = lsscov.read_covariance(DIRECTORY / name)
    assert_sample_covariance(result)
    np.testing.assert_allclose(result.edges, np.linspace(0, 0.12, 7), atol=1e-15)
    assert result.cut({1: (0.02, 0.08)}).n_bins == 9
    if name.endswith((".npz", ".h5")):
        assert result.labels[::6].tolist() == ["P0", "P2"]


def test_parts_merge_once(tmp_path):
    parts = [lsscov.load(DIRECTORY / f"part_{index}.npz") for index in range(2)]
    lsscov.merge_estimates(parts).save(tmp_path / "merged.npz")
    assert_sample_covariance(lsscov.load(tmp_path / "merged.npz"))
    for other in (lsscov.load(DIRECTORY / "estimate.npz"), lsscov.estimate(MOCKS[15:25])):
        with pytest.raises(ValueError, match="counted twice"):
            lsscov.merge_estimates([parts[0], other])


def test_overlap_opens():
    result = lsscov.load(DIRECTORY / "overlap.npz")
    assert (result.n_mocks, result.overlap) == (20, 0.4)
    expected = (np.cov(MOCKS[:20].T) + np.cov(MOCKS[20:].T)) / 2
    assert compute_scaled_error(result.covariance, expected) < 1e-12


def test_checkpoint_resumes(tmp_path):
    path, reports = shutil.copy(DIRECTORY / "checkpoint_first_25_rows.npz", tmp_path), []
    result = lsscov.estimate(MOCKS, checkpoint=path, progress=lambda *args: reports.append(args))
    assert_sample_covariance(result)
    assert reports == [(40, 40)]


def test_inversion_opens():
    result = lsscov.load(DIRECTORY / "inversion.npz")
    np.testing.assert_allclose(result.power, EXPECTED["inversion_power"])
    np.testing.assert_allclose(result.covariance, EXPECTED["inversion_covariance"])
    expected_power = result.expected(lambda k: lsscov.cdm_power(k, 0.2, 0.9))
    np.testing.assert_allclose(expected_power, EXPECTED["inversion_expected"])
    assert lsscov.fit_cdm(result).gamma == pytest.approx(EXPECTED["inversion_gamma"], rel=1e-4)
