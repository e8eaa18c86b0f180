import os
import tarfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings

import lsscov

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def data():
    if "LSSCOV_DATA" not in os.environ:
        pytest.skip("LSSCOV_DATA does not name the directory of public data")
    return Path(os.environ["LSSCOV_DATA"])


@pytest.fixture(scope="session")
def patchy_glob(data, tmp_path_factory):
    directory = tmp_path_factory.mktemp("patchy")
    with tarfile.open(data / "patchy_pk/patchy_ngc_z3.tar.gz") as archive:
        archive.extractall(directory, filter="data")
    return str(directory / "patchy_ngc_z3/pk_patchy*.txt")


@pytest.fixture(scope="session")
def patchy_covariance(data):
    return np.loadtxt(data / "patchy_pk/boss_cov_ngc_z3.dat")


@pytest.fixture
def rng():
    return np.random.default_rng(2014)


@pytest.fixture
def mock_files(tmp_path, rng):
    """30 files of (k, P0, P2) in tmp_path, and their (30, 12) values."""
    values = rng.normal(100, 5, (30, 12))
    k = 0.01 + 0.02 * np.arange(6)
    for number, row in enumerate(values, 1):
        table = np.column_stack([k, row[:6], row[6:]])
        np.savetxt(tmp_path / f"pk_{number}.txt", table, header="k P0 P2")
    return str(tmp_path / "pk_*.txt"), values


@pytest.fixture(scope="session")
def des_y6(data):
    """The annuli, the spectra and the survey."""
    table, (a, b) = np.loadtxt(data / "des_y6/model_cl.txt"), np.triu_indices(6)
    C = np.empty((6, 6, len(table)))
    C[a, b] = C[b, a] = table[:, 1:].T
    counts = np.array([2854542, 3266097, 3898672, 3404744, 1752169, 761332])
    survey = lsscov.Survey(area_deg2=4273.42, density_arcmin2=counts / 4273.42 / 3600)
    return lsscov.ThetaBins(np.linspace(0.2, 5, 25), "deg"), (table[:, 0], C), survey
