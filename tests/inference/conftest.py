import numpy as np
import pytest

import lsscov


@pytest.fixture(scope="session")
def linear(data):
    return {
        name: np.loadtxt(data / f"linear_pk/{name}.txt").T for name in ("patchy", "dr11", "mgs")
    }


@pytest.fixture(scope="session")
def patchy_xi(data):
    path = data / "patchy_xi/patchy_z061_ngc_xi0.npz"
    return lsscov.read_mocks(path, key="post_recon", x_range=(30, 200)).drop([594])


@pytest.fixture(scope="session")
def patchy_pk(patchy_glob):
    return lsscov.read_mocks(patchy_glob, columns="P0", x_range=(0.02, 0.3))


@pytest.fixture(scope="session")
def mgs(data):
    path = data / "mgs_xi/mgs_xi.npz"
    return lsscov.read_mocks(path, key="pre_recon", columns=[2, 3], x_range=(24, 160))


@pytest.fixture(scope="session")
def dr12(data, linear):
    """The model, the measurement and its covariance."""
    pattern = "boss_dr12_xi/Ross_2016_COMBINEDDR12_zbin3_{}_post_recon_bincent0.dat"
    multipoles = [
        np.loadtxt(data / pattern.format(f"correlation_function_{name}pole"))
        for name in ("mono", "quadru")
    ]
    s = multipoles[0][:, 0]
    estimate = lsscov.read_covariance(
        data / pattern.format("covariance_monoquad"), 1000, x=s, x_range=(50, 150)
    )
    model = lsscov.AnisotropicBAO(
        *linear["patchy"], beta=0.4, sigma_par=4, sigma_perp=2.5, sigma_s=4, reconstructed=True
    )
    return (
        model,
        np.concatenate([multipole[(s > 50) & (s < 150), 1] for multipole in multipoles]),
        estimate,
    )
