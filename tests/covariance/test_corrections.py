import pytest

import lsscov


@pytest.mark.parametrize(
    ("counts", "hartlap", "m1", "m2", "digits"),
    [
        ((1000, 100, 10), 0.898899, 1.087002, 1.209259, 6),
        ((600, 70, 11), 0.8815, 1.0872, 1.2334, 4),
        ((600, 44, 5), 0.9249, 1.0590, 1.1450, 4),
    ],
)
def test_published_factors(counts, hartlap, m1, m2, digits):
    factors = lsscov.corrections(*counts)
    assert [round(value, digits) for value in (factors.hartlap, factors.m1, factors.m2)] == [
        hartlap,
        m1,
        m2,
    ]
    assert factors.hartlap == pytest.approx(1 - factors.D)
    assert (factors.m1_exact, factors.m2_exact) == pytest.approx((m1, m2), rel=3e-3)


def test_exact_factors_differ_from_the_expansion_with_few_mocks():
    factors = lsscov.corrections(50, 40, 10)
    assert pytest.approx((5.44, 2.667), abs=5e-3) == (1 + factors.B * 30, factors.V)
    assert factors.m1_exact == pytest.approx((48 / 18) / (19 / 8))


def test_too_few_mocks_raise():
    with pytest.raises(ValueError, match="50 mocks are too few for 60 bins"):
        lsscov.corrections(50, 60, 3)
    with pytest.raises(ValueError, match="at least 43 mocks"):
        lsscov.corrections(42, 40, 3)
    minimal = lsscov.corrections(43, 40, 3)
    assert minimal.hartlap == 1 / 42
    with pytest.raises(ValueError, match="at least 45 mocks"):
        _ = minimal.m1


@pytest.mark.parametrize("counts", [(100, 10, 11), (100, 0, 1), (100.5, 10, 1), (100, 10, -1)])
def test_invalid_counts_raise(counts):
    with pytest.raises(ValueError, match=r"whole number|integer|cannot be fitted"):
        lsscov.corrections(*counts)


@pytest.mark.parametrize(
    ("counts", "percent", "error"), [((600, 70, 11), 11.1, 0.018), ((600, 44, 5), 7.0, 0.017)]
)
def test_corrected_errors_match_section_6_2(counts, percent, error):
    corrected = lsscov.corrections(*counts).correct_errors(
        0.016, "likelihood", hartlap_applied=False
    )
    assert round(corrected, 3) == error
    factors = lsscov.corrections(*counts)
    assert round(100 * ((factors.m1 / factors.hartlap) ** 0.5 - 1), 1) == percent


def test_each_case_is_corrected_to_the_true_variance():
    factors, simulation = (
        lsscov.corrections(40, 20, 4),
        lsscov.monte_carlo(40, 20, 4, runs=50_000, rng=1),
    )
    for case, variance, applied in [
        ("independent", simulation.independent, True), ("likelihood", simulation.likelihood, True),
        ("likelihood", simulation.likelihood * factors.hartlap, False),
        ("same_mocks", simulation.same_mocks, False),
    ]:  # fmt: skip
        corrected = factors.correct_covariance([[variance]], case, hartlap_applied=applied)
        assert corrected[0, 0] == pytest.approx(simulation.independent, rel=0.01)
    with pytest.raises(ValueError, match="case is 'data'"):
        factors.correct_errors(1, "data", hartlap_applied=True)
