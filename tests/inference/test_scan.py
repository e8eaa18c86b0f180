import numpy as np
import pytest
import simulated_fits as simulated
from pytest import approx

import lsscov


@pytest.mark.parametrize("shot_noise", [10_000, 20_000])
def test_scan_of_sparse_sample_does_not_erase_bao(rng, shot_noise):
    for scan in simulated.simulate_scans(rng, 12, 84, shot_noise):
        assert scan.n_bins == [64, 32, 21, 16, 12, 10, 9, 8]
        assert scan.best_width <= 0.02
        assert scan.good_range[1] <= 0.025


@pytest.mark.parametrize("shot_noise", [3000, 20_000])
def test_merging_bins_never_lowers_true_error_with_many_mocks(rng, shot_noise):
    mocks = simulated.simulate_power_spectra(rng, 4000, shot_noise)
    scan = lsscov.scan_binning(lsscov.PkBAO(*simulated.SPECTRUM, sigma_nl=6), mocks)
    for narrow, wide in [(2, 4), (4, 8), (3, 6), (1, 7)]:
        assert scan.true_error[wide - 1] > scan.true_error[narrow - 1]


class SineModel:
    """A linear model with an amplitude of interest, and a slope that can be a parameter too."""

    def __init__(self, slope_is_parameter):
        self.parameters = [lsscov.Parameter("amplitude", -9, 9), lsscov.Parameter("slope", -1, 1)]
        del self.parameters[1 + slope_is_parameter :]

    def prepare(self, bins, reference):
        sine, x = bins.average(lambda x: [np.sin(x / 2), x / 4], power=0)
        if len(self.parameters) == 2:
            return lsscov.Templates(lambda a, b: np.outer(a, sine) + np.outer(b, x))
        return lsscov.Templates(lambda a: np.outer(a, sine), broadband=x)


@pytest.mark.parametrize("slope_is_parameter", [False, True])
def test_true_error_of_linear_model_matches_closed_form(rng, slope_is_parameter):
    mocks = lsscov.MockSet(rng.normal(size=(300, 24)), edges=np.arange(1.0, 26))
    scan = lsscov.scan_binning(SineModel(slope_is_parameter), mocks, widths=[1, 3, 6])
    expected = []
    for width in (1, 3, 6):
        rebinned = mocks.rebin(width, weight="x^2")
        edges = rebinned.edges
        design = np.array([-2 * np.diff(np.cos(edges / 2)), np.diff(edges**2) / 8]) / width
        fisher = design @ rebinned.estimate().precision() @ design.T
        factor = lsscov.corrections(300, 24 // width, 2).m1_exact
        expected.append(np.sqrt(factor * np.linalg.inv(fisher)[0, 0]))
    assert scan.true_error == approx(expected, rel=0.01)
