import dense
import numpy as np
import pytest

import lsscov

pytestmark = pytest.mark.kernels


@pytest.mark.parametrize("nonlinear", [False, True])
def test_grid_matches_individual_models(nonlinear):
    k = np.geomspace(2e-4, 50, 40)
    gammas = np.array([0.06, 0.25, 0.9])
    sigma8s = np.array([0.3, 2.5])
    grid = lsscov.cdm_power(k, gammas[:, None, None], sigma8s[:, None], nonlinear)
    expected = [[dense.compute_cdm_power(k, g, s, nonlinear) for s in sigma8s] for g in gammas]
    np.testing.assert_allclose(grid, expected, rtol=1e-5)


def test_extreme_and_invalid_arguments():
    power = lsscov.cdm_power([0, 1e-40, 1e-6, 1e12, 1e40], 0.25, 0.9)
    np.testing.assert_allclose(power[:3], lsscov.cdm_power([0, 1e-40, 1e-6], 0.25, 0.9, False))
    assert power[2] > power[3] > power[4] > 0
    for arguments, message in [
        ((-1, 0.2, 1), "k must"),
        ((1, 0, 1), "gamma"),
        (([1, 2], [1, 2, 3], 1), "grid"),
    ]:
        with pytest.raises(ValueError, match=message):
            lsscov.cdm_power(*arguments)
