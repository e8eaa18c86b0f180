import pickle
import tracemalloc

import numpy as np
import protocol
import pytest
from dense_regularization import DenseRegularization
from helpers import compute_chi2_error, compute_scaled_error

import lsscov
from lsscov.covariance import stacking
from lsscov.exceptions import IndefiniteError, OutlierError, SingularError, TooFewMocksError

X = np.arange(20) + 0.5


def build_true_covariance(x=X, n_blocks=3):
    within = 0.6 ** np.abs(np.subtract.outer(x, x)) + 0.1
    return np.kron(0.5 + 0.5 * np.eye(n_blocks), within / np.outer(x, x))


def draw_mocks(rng, n_mocks, x=X, n_blocks=3):
    root = np.linalg.cholesky(build_true_covariance(x, n_blocks))
    return lsscov.MockSet(5 + rng.standard_normal((n_mocks, len(root))) @ root.T, x=x)


def compute_variance_ratio(covariance, true_matrix, derivatives):
    """Return V: the mean variance of the best fits, over that with the true covariance."""
    compression = covariance.calibrate_errors(derivatives).compression_matrix
    optimal = np.linalg.inv(derivatives @ np.linalg.solve(true_matrix, derivatives.T))
    return np.mean((compression @ true_matrix @ compression.T).diagonal() / optimal.diagonal())


@pytest.fixture
def mocks(rng):
    return draw_mocks(rng, 40)


@pytest.fixture
def derivatives(rng):
    return rng.standard_normal((3, 60)) / np.tile(X, 3)


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("n_mocks", "n_positions", "n_blocks"),
    [(10, 9, 1), (23, 31, 3), (50, 38, 3), (33, 90, 1), (200, 13, 2), (41, 5, 16), (27, 14, 5)],
)
def test_estimator_matches_dense_numpy(rng, n_mocks, n_positions, n_blocks):
    x = np.arange(n_positions) + 0.5
    mocks = draw_mocks(rng, n_mocks, x, n_blocks)
    derivatives = rng.standard_normal((4, mocks.n_bins))
    covariance, dense = lsscov.regularize_covariance(mocks), DenseRegularization(mocks.values, x)
    expected = np.linalg.inv(dense.whiteners[-1].T @ dense.whiteners[-1])
    assert compute_chi2_error(covariance.covariance, expected) < 1e-5
    compression, parameter_covariance, _ = dense.calibrate(derivatives)
    errors = covariance.calibrate_errors(derivatives)
    assert compute_scaled_error(errors.parameter_covariance, parameter_covariance) < 1e-5
    assert np.abs(errors.compression_matrix - compression).max() < 1e-5 * np.abs(compression).max()


@pytest.mark.kernels
@pytest.mark.parametrize(("n_mocks", "n_folds"), [(25, 10), (58, 10), (66, 44)])
def test_small_ridges_match_dense_numpy(n_mocks, n_folds):
    mocks, derivatives = protocol.make_unstructured_set(60, 14 if n_mocks < 60 else 6, 3, n_mocks)
    errors = lsscov.regularize_covariance(mocks, outliers="keep").calibrate_errors(derivatives)
    expected = DenseRegularization(mocks.values, mocks.x, n_folds).calibrate(derivatives)[1]
    assert compute_scaled_error(errors.parameter_covariance, expected) < 1e-5


def test_no_subset_of_few_mocks_gives_unstable_weights(data):
    mocks, derivatives = protocol.load_reference_set(data, "patchy_pk")
    for training, residuals, optimal in protocol.draw_splits(mocks, derivatives, 20, 60):
        errors = lsscov.regularize_covariance(training).calibrate_errors(derivatives)
        assert np.mean((residuals @ errors.compression_matrix.T).var(axis=0) / optimal) < 1.3


def test_spline_knots_approximate_the_exact_smoother(rng):
    x = np.arange(300) + 0.5
    mocks = draw_mocks(rng, 20, x, 1)
    mocks = mocks.with_values(mocks.values * (2 + np.sin(x / 25)))
    whitener = DenseRegularization(mocks.values, x).whiteners[-1]
    expected = np.linalg.inv(whitener.T @ whitener)
    assert compute_chi2_error(lsscov.regularize_covariance(mocks).covariance, expected) < 1e-2


@pytest.mark.parametrize(
    ("name", "max_variance_ratio"), [("patchy_pk", 1.035), ("patchy_xi", 1.015), ("mgs_xi", 1.075)]
)
def test_accuracy_on_public_mocks(data, name, max_variance_ratio):
    scores = protocol.run_protocol(*protocol.load_reference_set(data, name), 50, 200)
    assert max_variance_ratio >= scores.V
    assert 0.665 <= scores.coverage_68 <= 0.705
    assert 0.94 <= scores.coverage_95 <= 0.96
    assert 0.935 <= scores.joint_coverage_95 <= 0.965
    assert 0.04 <= scores.rejection_rate <= 0.06


@pytest.mark.parametrize("n_mocks", [24, 30, 60, 200])
def test_unstructured_covariance_is_as_accurate_as_the_sample_covariance(n_mocks):
    mocks, derivatives = protocol.make_unstructured_set(20, 6, 3, 2000)
    scores = protocol.run_protocol(mocks, derivatives, n_mocks, 60)
    sample_scores = protocol.run_protocol(mocks, derivatives, n_mocks, 60, lsscov.estimate)
    assert scores.V < 1.05 * sample_scores.V
    assert scores.coverage_68 > 0.665
    assert scores.coverage_95 > 0.94
    assert scores.joint_coverage_95 > 0.93


def test_joint_regions_cover_with_heavy_tails(rng):
    mocks = protocol.add_heavy_tails(draw_mocks(rng, 2000, X, 2), 5)
    scores = protocol.run_protocol(mocks, rng.standard_normal((8, 40)), 50, 80)
    assert 0.93 < scores.joint_coverage_95 < 0.97


def test_result_is_deterministic_on_any_number_of_threads(rng):
    mocks = draw_mocks(rng, 60, np.arange(200) + 0.5)
    first, second = (lsscov.regularize_covariance(mocks, threads=n) for n in (1, 3))
    assert np.array_equal(first.covariance, second.covariance)
    assert np.array_equal(first.covariance, first.covariance.T)


def test_result_scales_with_the_units_of_each_block(mocks):
    scales = np.repeat([1e-30, 1, 1e12], 20)
    scaled = lsscov.regularize_covariance(mocks.with_values(mocks.values * scales))
    expected = lsscov.regularize_covariance(mocks).covariance * np.outer(scales, scales)
    assert compute_scaled_error(scaled.covariance, expected) < 1e-7


def test_element_order_follows_x_and_not_storage(rng, mocks):
    order = np.arange(60).reshape(3, 20).T[::-1].ravel()
    reordered = lsscov.regularize_covariance(mocks.select(order))
    expected = lsscov.regularize_covariance(mocks).select(order)
    assert compute_scaled_error(reordered.covariance, expected.covariance) < 1e-7


def test_blocks_are_inferred_without_x(mocks):
    expected = lsscov.regularize_covariance(mocks.values, x=np.arange(20) + 1.0)
    assert (
        compute_scaled_error(
            lsscov.regularize_covariance(mocks.values).covariance, expected.covariance
        )
        < 1e-9
    )


LAYOUTS = {
    "unequal cuts": lambda m: m.cut({0: (0, 20), 1: (3, 14), 2: (0, 8)}),
    "gaps": lambda m: m.select(np.delete(np.arange(60), [3, 30, 31, 56])),
    "one element": lambda m: m.select([4]),
    "short blocks": lambda m: m.cut(0, 3),
    "different grids": lambda m: m.with_bins(lsscov.Bins(np.r_[X, X, 1e3 + 7 * X])),
    "mean x per block": lambda m: m.with_bins(lsscov.Bins(np.r_[X, X + 0.02, X - 0.03])),
    "negative x": lambda m: m.with_bins(lsscov.Bins(np.tile(X - 9.5, 3))),
    "three coordinates": lambda m: m.with_bins(
        lsscov.Bins(np.column_stack([X // 4 + 1, X % 4 + 1, X]), n_bins=60)
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_nearly_optimal_weights(rng, layout):
    all_mocks = draw_mocks(rng, 50)
    mocks = LAYOUTS[layout](all_mocks)
    true_matrix = LAYOUTS[layout](lsscov.Covariance(build_true_covariance(), x=X)).covariance
    derivatives = rng.standard_normal((min(3, mocks.n_bins), mocks.n_bins))
    covariance = lsscov.regularize_covariance(mocks)
    # These two lose the regression of one block on another.
    limit = 1.35 if layout in ("different grids", "short blocks") else 1.1
    assert compute_variance_ratio(covariance, true_matrix, derivatives) < limit


def test_many_blocks_are_split_into_several_regressions(rng):
    x = np.arange(6) + 0.5
    covariance = lsscov.regularize_covariance(draw_mocks(rng, 60, x, 40))
    derivatives = rng.standard_normal((3, 240))
    assert compute_variance_ratio(covariance, build_true_covariance(x, 40), derivatives) < 1.8


def test_target_supplies_structure_that_the_mocks_cannot():
    mocks, derivatives = protocol.make_unstructured_set(40, 4)
    true_matrix = np.cov(mocks.values[30:].T)
    scales = 3 * np.linspace(1, 1.02, 40)

    def compute_ratio(target):
        covariance = lsscov.regularize_covariance(mocks.values[:30], x=mocks.x, target=target)
        return compute_variance_ratio(covariance, true_matrix, derivatives)

    assert compute_ratio(None) > 3
    assert compute_ratio(true_matrix * np.outer(scales, scales)) < 1.1


@pytest.mark.kernels
@pytest.mark.parametrize("n_mocks", [20, 45])
@pytest.mark.parametrize("layout", ["gaps", "different grids"])
def test_compression_with_a_target_is_the_fit_under_the_dense_matrix(
    rng, derivatives, layout, n_mocks
):
    mocks = LAYOUTS[layout](draw_mocks(rng, n_mocks))
    target = np.cov(LAYOUTS[layout](draw_mocks(rng, 400)).values.T)
    covariance, rows = (
        lsscov.regularize_covariance(mocks, target=target),
        derivatives[:, : mocks.n_bins],
    )
    weights = np.linalg.solve(covariance.covariance, rows.T)
    expected = np.linalg.solve(rows @ weights, weights.T)
    np.testing.assert_allclose(
        covariance.calibrate_errors(rows).compression_matrix, expected, atol=1e-9
    )


def test_wrong_target_costs_little(mocks, derivatives):
    target = np.cov(protocol.make_unstructured_set(60, 3)[0].values.T)
    without, wrong = (
        compute_variance_ratio(
            lsscov.regularize_covariance(mocks, target=t), build_true_covariance(), derivatives
        )
        for t in (None, target)
    )
    assert wrong < 1.02 * without


def test_target_covariance_is_aligned_and_cut(mocks):
    target = lsscov.Covariance(build_true_covariance(), x=X)
    aligned, explicit = (
        lsscov.regularize_covariance(mocks.cut(2, 15), target=t)
        for t in (target, target.cut(2, 15).covariance)
    )
    assert np.array_equal(aligned.covariance, explicit.covariance)


def rescale_bins(binned, factors):
    if isinstance(binned, lsscov.MockSet):
        return binned.with_values(binned.values * factors)
    return binned.rescale(factors)


DERIVATIONS = {
    "none": lambda c: c,
    "cut": lambda c: c.cut({0: (0, 12)}).cut(1, 18),
    "rescale": lambda c: rescale_bins(c, 1 + c.x).cut(0, 15),
    "rebin": lambda c: c.cut(0, 18).rebin(2, weight="x^2").cut(0, 12),
}


@pytest.mark.parametrize("derivation", DERIVATIONS)
def test_derived_covariance_calibrates_with_the_marginal_fold_covariances(rng, mocks, derivation):
    derive, dense = DERIVATIONS[derivation], DenseRegularization(mocks.values, X)
    covariance = derive(lsscov.regularize_covariance(mocks))
    derivatives = rng.standard_normal((2, covariance.n_bins))
    residuals, offsets = derive(mocks.with_values(dense.residuals)).values, []
    for fold, whitener in zip(dense.folds, dense.whiteners, strict=False):
        matrix = derive(lsscov.Covariance(np.linalg.inv(whitener.T @ whitener), x=X)).covariance
        weights = np.linalg.solve(matrix, derivatives.T)
        offsets += list(residuals[fold] @ weights @ np.linalg.inv(derivatives @ weights))
    expected = np.transpose(offsets) @ offsets / 39
    assert (
        compute_scaled_error(
            covariance.calibrate_errors(derivatives).parameter_covariance, expected
        )
        < 1e-6
    )


@pytest.mark.parametrize("derivation", DERIVATIONS)
def test_stored_and_pickled_covariances_keep_their_calibration(tmp_path, rng, mocks, derivation):
    target = build_true_covariance() if derivation == "cut" else None
    covariance = DERIVATIONS[derivation](lsscov.regularize_covariance(mocks, target=target))
    derivatives = rng.standard_normal((2, covariance.n_bins))
    expected = covariance.calibrate_errors(derivatives)
    covariance.save(tmp_path / "covariance.npz")
    for copy in (lsscov.load(tmp_path / "covariance.npz"), pickle.loads(pickle.dumps(covariance))):
        assert repr(copy) == repr(covariance)
        assert np.array_equal(copy.x, covariance.x)
        errors = copy.calibrate_errors(derivatives)
        assert (
            compute_scaled_error(errors.parameter_covariance, expected.parameter_covariance) < 1e-12
        )
        assert errors.dof == pytest.approx(expected.dof)


def test_released_candidates_are_refitted_identically(monkeypatch, mocks, derivatives):
    expected = lsscov.regularize_covariance(mocks).calibrate_errors(derivatives)
    monkeypatch.setattr(stacking, "CACHE_BYTES", 0)
    errors = lsscov.regularize_covariance(mocks).calibrate_errors(derivatives)
    assert np.array_equal(errors.parameter_covariance, expected.parameter_covariance)


def test_compression_needs_a_statement_of_independence(mocks, derivatives):
    covariance = lsscov.regularize_covariance(mocks)
    with pytest.raises(ValueError, match="independent=True"):
        covariance.transform(derivatives).calibrate_errors(np.eye(3))
    errors = covariance.transform(derivatives, independent=True).calibrate_errors(np.eye(3))
    assert (
        compute_scaled_error(errors.parameter_covariance, np.cov(derivatives @ mocks.values.T))
        < 1e-10
    )


def test_no_method_gives_uncalibrated_errors(tmp_path, mocks):
    covariance, data = lsscov.regularize_covariance(mocks), np.zeros(60)
    for call in (
        covariance.precision,
        lambda: covariance.likelihood(data),
        lambda: covariance.likelihood(data, 3),
        lambda: covariance.likelihood(data, kind="gaussian"),
        lambda: covariance.effective_covariance(3),
        lambda: covariance.corrections(3),
        lambda: lsscov.write_covariance(tmp_path / "matrix.txt", covariance),
    ):
        with pytest.raises(ValueError, match="derivatives"):
            call()


def test_outlier_along_a_precise_direction_is_found(rng):
    mocks, _ = protocol.make_unstructured_set(12, 6, n_mocks=60)
    values = mocks.values.copy()
    values[17] += 0.1 * np.linalg.eigh(np.cov(values.T))[1][:, 0]
    with pytest.raises(OutlierError, match="row 17 has a held-out chi2"):
        lsscov.regularize_covariance(values)
    covariance = lsscov.regularize_covariance(values, outliers="drop")
    assert (covariance.dropped, covariance.n_mocks) == (["row 17"], 59)
    expected = lsscov.regularize_covariance(np.delete(values, 17, axis=0))
    assert np.array_equal(covariance.covariance, expected.covariance)
    assert lsscov.regularize_covariance(values, outliers="keep").held_out_chi2.argmax() == 17


def test_extreme_outlier_is_dropped_by_name(mocks):
    values = mocks.values.copy()
    values[3] *= 1e6
    assert lsscov.regularize_covariance(values, x=X, outliers="drop").dropped == ["row 3"]


def test_invalid_input_raises_with_the_values(mocks):
    values = mocks.values.copy()
    with pytest.raises(TooFewMocksError, match=r"9 mocks .* at least 10"):
        lsscov.regularize_covariance(values[:9])
    with pytest.raises(TooFewMocksError, match=r"12 mocks .* 12 parameters: use at least 16"):
        lsscov.regularize_covariance(values[:12]).calibrate_errors(np.eye(12, 60))
    with pytest.raises(IndefiniteError, match="target is indefinite"):
        lsscov.regularize_covariance(mocks, target=np.eye(60) - 0.1)
    with pytest.raises(ValueError, match=r"target has shape \(5, 5\).* 60 bins"):
        lsscov.regularize_covariance(mocks, target=np.eye(5))
    with pytest.raises(OutlierError, match="same values"):
        lsscov.regularize_covariance(np.vstack([values, values[:1]]))
    with pytest.raises(SingularError, match=r"from \[60, 61"):
        lsscov.regularize_covariance(np.hstack([values, values[:, :20] - values[:, 20:40]]), x=X)
    values[:, 7] = 2.5
    with pytest.raises(SingularError, match=r"bin 7 \(x = 7.5\) is constant: it is 2.5 in 40 of"):
        lsscov.regularize_covariance(values, x=X)
    values[0, 7] = 2.6
    with pytest.raises(SingularError, match="in 39 of the 40"):
        lsscov.regularize_covariance(values, x=X, outliers="keep")


def test_too_few_mocks_for_the_sample_covariance_names_the_estimator(mocks):
    with pytest.raises(TooFewMocksError, match="regularize_covariance"):
        mocks.estimate().precision()


def test_1000_bins_need_under_150_mb(rng):
    mocks = draw_mocks(rng, 100, np.arange(250) + 0.5, 4)
    derivatives = rng.standard_normal((10, 1000))
    tracemalloc.start()
    lsscov.regularize_covariance(mocks).calibrate_errors(derivatives)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 150e6


def test_files_are_read_with_the_options_of_read_mocks(mock_files):
    pattern, values = mock_files
    covariance = lsscov.regularize_covariance(pattern, columns="P2")
    expected = lsscov.regularize_covariance(values[:, 6:], x=covariance.x)
    assert np.array_equal(covariance.covariance, expected.covariance)


def test_jackknife_of_a_mean_is_its_standard_error(tmp_path, rng):
    patches = rng.standard_normal((30, 4))
    jackknife = lsscov.estimate_jackknife((patches.sum(axis=0) - patches) / 29, x=np.arange(4.0))
    assert compute_scaled_error(jackknife.covariance, np.cov(patches.T) / 30) < 1e-12
    assert jackknife.hartlap == pytest.approx((30 - 4 - 2) / 29)
    jackknife.cut(1, 3).save(tmp_path / "jackknife.npz")
    assert "jackknife" in repr(lsscov.load(tmp_path / "jackknife.npz"))
    with pytest.raises(ValueError, match="sample covariance"):
        lsscov.merge_estimates([jackknife, jackknife])
