import numpy as np
import pytest
import scipy.stats

import lsscov


def test_overlap_matches_table_1():
    areas = [(2584, 690, 28), (4817, 1345, 1006), (6308, 2069, 2069)]
    r = np.array([lsscov.overlap_from_areas(*row) for row in areas])
    np.testing.assert_allclose(r, [0.016, 0.33, 0.49], rtol=0, atol=0.005)
    assert ((1 + r**2) / 2).round(2).tolist() == [0.50, 0.55, 0.62]


def test_overlap_survives_cut_and_storage(rng, tmp_path):
    first, second = (lsscov.estimate(rng.normal(size=(300, 25)), x=np.arange(25)) for _ in range(2))
    lsscov.combine_overlapping(first, second, r=0.49).cut(3, 24).save(tmp_path / "c.npz")
    combined = lsscov.load(tmp_path / "c.npz")
    factors = combined.corrections(5)
    assert (round(factors.D, 5), round(factors.m1, 5)) == (0.04770, 1.02446)
    assert factors == lsscov.corrections(300, 22, 5, overlap=0.49)
    assert combined.likelihood(np.zeros(22), 5).m == factors.compute_t_parameters()[0]
    average = (first.covariance + second.covariance)[3:, 3:] / 2
    np.testing.assert_allclose(
        combined.precision() @ average, factors.hartlap * np.eye(22), atol=1e-12
    )


@pytest.mark.parametrize(
    ("counts", "r", "expected"),
    [
        ((40, 30, 3), 0.49, (0.541, 1.640, 2.751)),
        ((84, 76, 5), 0.49, (0.472, 1.881, 3.691)),
        ((40, 30, 3), 0.9, (0.339, 2.279, 5.531)),
    ],
)
def test_factors_match_a_numerical_solution_for_two_wishart_matrices(counts, r, expected):
    factors = lsscov.corrections(*counts, overlap=r)
    assert (factors.hartlap, factors.V, factors.m2_exact) == pytest.approx(expected, abs=1e-3)


def test_calibrated_errors_and_p_values_cover_for_correlated_sets(rng):
    derivatives, rates = rng.normal(size=(3, 30)), []
    for first, innovation, data in rng.normal(size=(500, 3, 40, 30)):
        combined = lsscov.combine_overlapping(
            *map(lsscov.estimate, (first, 0.6 * first + 0.8 * innovation)), r=0.6
        )
        errors = combined.calibrate_errors(derivatives)
        offsets = data @ errors.compression_matrix.T
        p_values = combined.likelihood(np.zeros(30), 3).compute_p_value(
            data - offsets @ derivatives
        )
        rates.append(
            [np.mean(np.abs(offsets) < errors.compute_intervals()), np.mean(p_values < 0.05)]
        )
    assert np.mean(rates, axis=0) == pytest.approx([0.6827, 0.05], abs=0.012)


def test_precision_is_unbiased_for_correlated_sets(rng):
    traces = []
    for first, innovation in rng.normal(size=(600, 2, 100, 12)):
        sets = map(lsscov.estimate, (first, 0.6 * first + 0.8 * innovation))
        traces.append(lsscov.combine_overlapping(*sets, r=0.6).precision().trace() / 12)
    assert np.mean(traces) == pytest.approx(1, abs=0.006)


def draw_overlapping_estimate(rng, n_mocks, n_bins, r):
    first, noise = rng.normal(size=(2, n_mocks, n_bins))
    sets = (first, r * first + np.sqrt(1 - r**2) * noise)
    return lsscov.Estimate(np.mean([np.cov(one.T) for one in sets], axis=0), n_mocks, overlap=r)


@pytest.mark.parametrize(
    ("n_mocks", "n_bins", "n_params", "r"), [(40, 30, 3, 0.49), (40, 30, 3, 0.9)]
)
def test_factors_and_likelihood_cover_with_few_mocks(rng, n_mocks, n_bins, n_params, r):
    traces, variances, reported, tails = [], [], [], []
    for _ in range(1500):
        estimate = draw_overlapping_estimate(rng, n_mocks, n_bins, r)
        precision, data = estimate.precision(), rng.normal(size=(40, n_bins))
        fisher_inverse = np.linalg.inv(precision[:n_params, :n_params])
        weights = fisher_inverse @ precision[:n_params]
        traces.append(precision.trace() / n_bins)
        variances.append((weights**2).sum() / n_params)
        reported.append(fisher_inverse.trace() / n_params)
        # The marginal posterior of a t likelihood is a t distribution about the best fit.
        m, scale = estimate.corrections(n_params).compute_t_parameters()
        best = data @ weights.T
        chi2 = ((data @ precision) * data).sum(axis=1) - (
            best @ precision[:n_params, :n_params] * best
        ).sum(axis=1)
        width = np.sqrt((scale * estimate.hartlap + chi2) * fisher_inverse[0, 0] / (m - n_params))
        tails.append(2 * scipy.stats.t.sf(np.abs(best[:, 0]) / width, m - n_params))
    factors, likelihood = estimate.corrections(n_params), estimate.likelihood(data[0], n_params)
    assert likelihood(0 * data[0]) == pytest.approx(
        -m / 2 * np.log1p(likelihood.chi2(0 * data[0]) / scale)
    )
    assert np.mean(traces) == pytest.approx(1, abs=0.02)
    assert np.mean(variances) == pytest.approx(factors.V, rel=0.02)
    assert np.mean(reported) * factors.m1_exact == pytest.approx(np.mean(variances), rel=0.03)
    assert np.mean(np.array(tails) > 0.3173) == pytest.approx(0.6827, abs=0.01)
    assert np.mean(np.array(tails) > 0.05) == pytest.approx(0.95, abs=0.006)


def test_fully_correlated_sets_have_the_factors_of_one():
    pair, single = lsscov.corrections(40, 30, 3, overlap=1), lsscov.corrections(40, 30, 3)
    assert (pair.hartlap, pair.V, pair.L) == pytest.approx((single.hartlap, single.V, single.L))
    assert pair.compute_t_parameters() == pytest.approx((40 - 30 + 2 * 3 - 1, 39))


def test_invalid_input_raises():
    first, second = lsscov.Estimate(np.eye(2), 30), lsscov.Estimate(2 * np.eye(2), 30)
    for estimates, options, message in [
        ((first, second), {}, "exactly one"),
        ((first, second), {"r": 1.5}, "between 0 and 1"),
        ((first, second), {"areas": (5, 2, 3)}, "more than the smaller"),
        ((first, first), {"r": 0.5}, "identical"),
        ((first, lsscov.Estimate(np.eye(2), 31)), {"r": 0.5}, "equal size"),
        ((first, lsscov.combine_overlapping(first, second, r=0)), {"r": 0.5}, "already"),
    ]:
        with pytest.raises(ValueError, match=message):
            lsscov.combine_overlapping(*estimates, **options)
