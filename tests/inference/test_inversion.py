from pathlib import Path

import numpy as np
import pytest
from helpers import compute_scaled_error, load_reference

import lsscov
from lsscov.inference import apm

W = load_reference("apm_w_reconstructed.txt")[:, 1]
C = lsscov.w_covariance(apm.BINS, apm.compute_p2, apm.SURVEY)
EDGES = apm.build_k_edges()
G = apm.build_limber().matrix(apm.BINS, EDGES)
CSV = {"delimiter": ",", "skiprows": 1}


def invert_apm(w=W, covariance=C, **options):
    return lsscov.invert(
        w, covariance, G, EDGES, **{"p_norm": apm.compute_p_norm, "n_modes": 8} | options
    )


@pytest.mark.parametrize("n_bands", [13, 19, 25])
def test_table_1(n_bands):
    rows = load_reference("apm_table1.csv", dtype=str, **CSV)
    published = rows[rows[:, 0] == f"k{n_bands}", -1][:12]
    values = apm.invert_reconstructed_w(n_bands).singular_values[:12] * np.sqrt(n_bands / 19)
    for text, value in zip(published, values, strict=True):
        assert abs(value - float(text)) <= 0.6 * 10.0 ** -len(text.partition(".")[2])


def test_tables_2_3_and_4():
    result = invert_apm()
    overlaps = load_reference("apm_table2.csv", **CSV)[:8, 2]
    np.testing.assert_allclose(np.abs(result.overlaps[:8]), np.abs(overlaps), rtol=0, atol=0.06)
    power, marginal, conditional = load_reference("apm_table3.csv", **CSV)[:, -3:].T
    np.testing.assert_allclose(result.power, power, rtol=0.015)
    np.testing.assert_allclose(result.sigma, marginal, rtol=0.01)
    np.testing.assert_allclose(result.sigma_conditional, conditional, rtol=0.01)
    for matrix, name in [(result.covariance, "correlation"), (result.precision, "inverse")]:
        reduced = matrix / np.sqrt(np.outer(matrix.diagonal(), matrix.diagonal()))
        published = load_reference(f"apm_table4_{name}.csv", delimiter=",")
        np.testing.assert_allclose(reduced, published, rtol=0, atol=0.01)


@pytest.mark.parametrize("free_offset", [False, True])
def test_unfloored_modes_match_least_squares(rng, free_offset):
    edges = np.array([0, 0.03, 0.1, 0.3, 0.8])
    kernel, w = apm.build_limber().matrix(apm.BINS, edges), rng.multivariate_normal(W, C)
    design = np.column_stack([kernel, np.full(40, 1e-6)]) if free_offset else kernel
    covariance = np.linalg.inv(design.T @ np.linalg.solve(C, design))
    best = covariance @ design.T @ np.linalg.solve(C, w)
    result = lsscov.invert(
        w, C, kernel, edges, p_norm=[9e3, 1, 5e3, 7], n_modes=4, sv_floor=0,
        p_bias=apm.compute_p_norm,
        free_offset=free_offset,
    )  # fmt: skip
    np.testing.assert_allclose(result.power, best[:4], rtol=1e-7)
    np.testing.assert_allclose(result.w_fit, design @ best, rtol=0, atol=1e-9)
    assert compute_scaled_error(result.covariance, covariance[:4, :4]) < 1e-7
    assert result.chi2 == pytest.approx((w - design @ best) @ np.linalg.solve(C, w - design @ best))


def test_windows_chi2_and_bias_with_altered_modes(rng):
    truth, bias = rng.uniform(0, 2, (2, 19)) * apm.compute_p_norm(invert_apm().k)
    result = invert_apm(G @ truth, n_modes=11, p_bias=bias)
    np.testing.assert_allclose(result.power, bias + result.windows @ (truth - bias), rtol=1e-8)
    residual = G @ (truth - result.power)
    assert result.chi2 == pytest.approx(residual @ np.linalg.solve(C, residual))
    assert result.chi2 == pytest.approx((result.bias_significance**2).sum())
    assert not result.bias_significance[:9].any()
    assert invert_apm(n_modes=None).n_modes == 7


def test_more_bands_than_annuli():
    result = lsscov.invert(W[:5], C[:5, :5], G[:5], EDGES, p_norm=apm.compute_p_norm)
    identity = (result.precision * result.sigma[:, None]) @ (result.covariance / result.sigma)
    np.testing.assert_allclose(identity, np.eye(19), atol=1e-10)
    assert not result.singular_values[5:].any()


def test_covariance_from_mocks_is_corrected_once():
    factors = lsscov.corrections(100, 40, 8)
    result, uncorrected = (
        invert_apm(covariance=lsscov.Estimate(C, 100)),
        invert_apm(covariance=C / factors.hartlap),
    )
    np.testing.assert_allclose(result.power, uncorrected.power)
    assert (
        compute_scaled_error(result.covariance, uncorrected.covariance * factors.m1_exact) < 1e-12
    )
    assert compute_scaled_error(result.repeated().covariance, result.covariance) < 1e-12
    with pytest.raises(ValueError, match="42 mocks are too few for 40 bins"):
        invert_apm(covariance=lsscov.Estimate(C, 42))


def test_angular_spectrum_is_inverted():
    K_edges, edges = np.geomspace(2, 400, 41), np.array([0, 0.03, 0.1, 0.3, 1, 1e4])
    K, truth = np.sqrt(K_edges[1:] * K_edges[:-1]), np.array([9e3, 1e4, 3e3, 600, 50])
    p2 = apm.build_limber().p2(lambda k: truth[np.searchsorted(edges[1:-1], k)], K)
    covariance = lsscov.p2_covariance(K_edges, apm.compute_p2, apm.SURVEY)
    kernel = apm.build_limber().p2_matrix(K, edges)
    result = lsscov.invert(p2, covariance, kernel, edges, p_norm=truth, n_modes=5, sv_floor=0)
    np.testing.assert_allclose(result.power, truth, rtol=0.02)


def test_save_and_load(tmp_path):
    for result in (invert_apm(), lsscov.deproject(W, apm.BINS, apm.build_limber(), apm.SURVEY)):
        result.save(tmp_path / "i.npz", overwrite=True)
        loaded = lsscov.load(tmp_path / "i.npz")
        for name in ("power", "precision", "windows", "chi2", "dof", "effective_redshift", "w_fit"):
            assert np.array_equal(getattr(loaded, name), getattr(result, name))
        with np.load(tmp_path / "i.npz") as archive:
            assert np.array_equal(archive["covariance"], result.covariance)


def test_invalid_input_raises():
    for options, message in [
        ({"w": W[:-1]}, r"w has 39 values.*\(40, 40\)"),
        ({"covariance": C - 2e-8 * np.eye(40)}, "indefinite"),
        ({"p_norm": np.ones(5)}, "p_norm has shape"),
        ({"p_norm": np.zeros(19)}, "must be positive"),
        ({"p_norm": ([0.1, 1], [1, 1])}, "Extend the table"),
        ({"p_norm": 1e-3, "n_modes": None}, "no mode is measured"),
        ({"n_modes": 20}, "only 19 modes"),
    ]:
        with pytest.raises(ValueError, match=message):
            invert_apm(**options)


def test_format_1_inversion_keeps_its_stored_numbers():
    path = Path(__file__).parents[1] / "stored/format_1/inversion.npz"
    loaded = lsscov.load(path)
    with np.load(path) as archive:
        np.testing.assert_allclose(loaded.power, archive["power"], rtol=1e-12)
        assert compute_scaled_error(loaded.covariance, archive["covariance"]) < 1e-12
        assert compute_scaled_error(loaded.precision, archive["precision"]) < 1e-12
    assert loaded.implied_bias is None


@pytest.mark.parametrize("n_mocks", [None, 50])
def test_p_value_is_uniform(rng, n_mocks):
    noise = rng.multivariate_normal(0 * W, C, (400, 51), method="cholesky")
    p_values = []
    for draws in noise:
        covariance = lsscov.Estimate(np.cov(draws[1:].T), n_mocks) if n_mocks else C
        p_values.append(invert_apm(draws[0], covariance, n_modes=6).p_value)
    assert np.mean(np.less(p_values, 0.1)) == pytest.approx(0.1, abs=0.04)
    assert np.mean(p_values) == pytest.approx(0.5, abs=0.04)


def test_covariance_object_is_exact_and_aligned(tmp_path):
    exact = lsscov.Covariance(C, x=apm.BINS.centres)
    np.testing.assert_array_equal(invert_apm(covariance=exact).covariance, invert_apm().covariance)
    np.savetxt(tmp_path / "w.txt", np.column_stack([3 * apm.BINS.centres, W]))
    with pytest.raises(ValueError, match="matches no bin"):
        invert_apm(lsscov.read_data(tmp_path / "w.txt"), exact)
