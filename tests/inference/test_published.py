"""Fits to real mocks and to BOSS, against values from an independent calculation."""

import numpy as np
import pytest
from pytest import approx

import lsscov

pytestmark = pytest.mark.kernels


def assert_alpha_statistics(fits, mean, scatter, error):
    assert fits.n_failed == 0
    assert fits.average["alpha"] == approx(mean, abs=0.001)
    assert fits.scatter["alpha"] == approx(scatter, rel=0.02)
    assert fits.error["alpha"].mean() == approx(error, rel=0.03)


@pytest.mark.parametrize(
    ("n", "expected"), [(1, (1.0013, 0.0137, 0.0145)), (2, (1.0009, 0.0138, 0.0149))]
)
def test_patchy_xi(patchy_xi, linear, n, expected):
    model = lsscov.XiBAO(*linear["patchy"], sigma_nl=5)
    assert_alpha_statistics(lsscov.fit_mocks(model, patchy_xi.rebin(n, weight="x^2")), *expected)


def test_patchy_pk(patchy_pk, linear):
    fits = lsscov.fit_mocks(lsscov.PkBAO(*linear["patchy"], sigma_nl=8), patchy_pk)
    assert_alpha_statistics(fits, 1.0043, 0.0218, 0.0220)
    assert fits.corrections.n_params == 8


def test_boss_dr11(data, linear):
    measured = lsscov.read_data(data / "boss_dr11_xi/xi0ACbossv1NScombreconbs8st2.dat")
    paths = sorted(data.glob("boss_dr11_xi/cov*"))
    sets = (lsscov.read_covariance(path, 300, x=measured.x, x_range=(26, 202)) for path in paths)
    model = lsscov.XiBAO(*linear["dr11"], sigma_nl=5)
    fit = lsscov.fit(model, measured.cut(26, 202), lsscov.combine_overlapping(*sets, r=0.49))
    assert fit.mean["alpha"] == approx(1.0214, abs=0.001)
    assert fit.error["alpha"] == approx(0.0093, rel=0.03)
    assert (fit.dof, fit.no_peak, fit.converged) == (17, False, True)
    assert fit.error["alpha"] == approx(fit.raw_error["alpha"] * fit.corrections.m1_exact**0.5)


def test_boss_dr12(dr12):
    fit = lsscov.fit(*dr12)
    assert list(fit.mean.values()) == approx([0.9622, 0.9915], abs=0.002)
    assert list(fit.raw_error.values()) == approx([0.0216, 0.0136], rel=0.05)
    residual = fit.data - fit.prediction
    assert residual @ dr12[2].precision() @ residual == approx(fit.chi2, abs=0.02)


def test_mgs(mgs, linear):
    best = lsscov.fit(lsscov.StreamingRSD(*linear["mgs"]), mgs.values.mean(axis=0), mgs).best
    assert [best["b_sigma8"], best["f_sigma8"]] == approx([1.160, 0.437], abs=0.005)
    assert best["sigma_fog2"] == approx(5.8, abs=0.5)
    fits = lsscov.fit_mocks(lsscov.StreamingRSD(*linear["mgs"], sigma_fog=3), mgs)
    assert fits.average["f_sigma8"] == approx(0.449, abs=0.005)
    assert fits.scatter["f_sigma8"] == approx(0.0747, rel=0.03)


def test_subsets_of_100_mocks(patchy_xi, linear):
    model, rng = lsscov.XiBAO(*linear["patchy"], sigma_nl=5), np.random.default_rng(0)
    rows, best = [], []
    for _ in range(300):
        order = rng.permutation(999)
        training_mocks, test_mocks = patchy_xi.drop(order[100:]), patchy_xi.drop(order[:100])
        scan = lsscov.scan_binning(model, training_mocks, widths=[5, 10, 15, 20])
        rebinned = (
            [mock_set.rebin(n, weight="x^2") for mock_set in (test_mocks, training_mocks)]
            for n in (1, 2, 3, 4)
        )
        true_scatter = [lsscov.fit_mocks(model, *pair).scatter["alpha"] for pair in rebinned]
        rows.append([true_scatter, scan.raw_scatter, scan.scatter, scan.raw_error, scan.error])
        best.append(scan.best_width)
    true_scatter, *estimates = np.mean(rows, axis=0)
    assert true_scatter == approx([0.0164, 0.0147, 0.0159, 0.0205], rel=0.03)
    assert np.array(estimates)[:, 0] / true_scatter[0] == approx(
        [0.695, 0.997, 0.877, 1.012], rel=0.03
    )
    assert best.count(10) > 240
