import warnings

import numpy as np
import pytest
from scipy import special

from lsscov.dropins import fallback
from lsscov.dropins.bessel import jn, jv, spherical_jn

pytestmark = pytest.mark.kernels

FUNCTIONS = [(jv, special.jv), (spherical_jn, special.spherical_jn)]


def compute_exact_values(order, x, is_spherical):
    """Return the function and its derivative, correctly rounded."""
    mp = pytest.importorskip("mpmath")
    # Where mpmath's series is too slow, the upward recurrence is exact with enough digits.
    first_order = order if order < 500 or x > order**2 / 4 else 0
    with mp.workdps(50 if first_order == order else 700):
        x, shift = mp.mpf(x), mp.mpf(is_spherical) / 2
        factor, inverse = mp.sqrt(mp.pi / 2 / x) if is_spherical else 1, 2 / x
        previous, current = (
            factor * mp.besselj(first_order + k + shift, x, maxprec=10**5) for k in (-1, 0)
        )
        for k in range(first_order, order):
            previous, current = current, (k + shift) * inverse * current - previous
        return float(current), float(previous - (order + 2 * shift) / x * current)


@pytest.mark.parametrize("is_spherical", [False, True])
@pytest.mark.parametrize("order", [0, 1, 2, 3, 7, 30, 100, 201, 202, 203, 204, 1000, 10_000])
def test_accuracy_against_mpmath(rng, order, is_spherical):
    scale, count = max(order, 1), 8 if order < 200 else 1
    x = np.concatenate([
        scale * rng.uniform(0 if order < 500 else 0.9, 2, count),
        np.abs(scale + scale ** (1 / 3) * rng.normal(0, 2, count)),
        10 ** rng.uniform(-12 if order < 500 else 8, 13, count),
        [scale, scale**2 / 2, 1e30],
    ])  # fmt: skip
    expected, slopes = np.transpose([compute_exact_values(order, v, is_spherical) for v in x])
    result = (spherical_jn if is_spherical else jv)(order, x)
    np.testing.assert_allclose(result, expected, rtol=0, atol=1e-15)
    np.testing.assert_allclose(result[x < order], expected[x < order], rtol=2e-14, atol=1e-300)
    if is_spherical:
        np.testing.assert_allclose(spherical_jn(order, x, True), slopes, rtol=0, atol=1e-15)


@pytest.mark.parametrize("x", [0.5, 37.0, 2500.0, 9000.0])
def test_sums_over_all_orders(x):
    """DLMF 10.23.3 and 10.60.12."""
    orders = np.arange(10_001)
    assert np.sum(np.where(orders, 2, 1) * jv(orders, x) ** 2) == pytest.approx(1, abs=3e-14)
    assert np.sum((2 * orders + 1) * spherical_jn(orders, x) ** 2) == pytest.approx(1, abs=3e-14)


def test_signs_and_limits_match_scipy():
    sizes = np.array([0, 1e-310, 1e-100, 1e-10, 1e-9, 1e-3, 2, 30, 1e5, np.inf, np.nan])
    x, orders = np.concatenate([sizes, -sizes]), np.arange(-6, 7)[:, None]
    np.testing.assert_allclose(jv(orders, x), special.jv(orders, x), rtol=1e-12, atol=1e-290)
    x = x[np.abs(x) != 1e-310]  # SciPy overflows
    for derivative in (False, True):
        arguments = np.abs(orders), x, derivative
        np.testing.assert_allclose(
            spherical_jn(*arguments), special.spherical_jn(*arguments), rtol=1e-12, atol=1e-200
        )


@pytest.mark.parametrize("function", [jv, spherical_jn, lambda n, x: spherical_jn(n, x, True)])
def test_result_does_not_depend_on_other_elements(rng, function):
    orders, x = rng.integers(0, 300, 20_000), rng.uniform(-300, 300, 20_000)
    result = function(orders, x)
    assert result[::41].tolist() == list(map(function, orders[::41], x[::41], strict=True))
    assert np.array_equal(result[orders == 50], function(50, x[orders == 50]))


@pytest.mark.parametrize(("function", "scipy_function"), FUNCTIONS)
@pytest.mark.parametrize(
    "arguments",
    [(2, 3.0), (2, 3), (2.0, np.float32(3)), (np.int8(2), np.arange(3, dtype="f4")), ([1, 2], 3.0),
     ([[1], [2]], (1.0, 5.0)), (2, ()), (2, np.array(3.0)), (2, np.arange(12.0)[::-3]),
     (2, np.ma.masked_less([1.0, 9.0], 2)), (2, np.arange(3, dtype="u1")), (True, 2.0)],
)  # fmt: skip
def test_type_shape_and_dtype_match_scipy(function, scipy_function, arguments):
    result, expected = function(*arguments), scipy_function(*arguments)
    assert (type(result), result.shape) == (type(expected), expected.shape)
    assert result.dtype == expected.dtype
    np.testing.assert_allclose(result, expected, rtol=1e-6)


@pytest.mark.parametrize(("function", "scipy_function"), FUNCTIONS)
@pytest.mark.parametrize("order", [2.5, -0.5, 10_001, [0.5, 1.5]])
@pytest.mark.parametrize("x", [[2.0, -2e4], np.float32(3), 1 + 2j, np.complex64(1j)])
def test_fallback_is_identical_and_reported(function, scipy_function, order, x):
    if function is spherical_jn and isinstance(order, list):
        order = np.array([-1, 2])
    reasons = []
    fallback.listeners.append(reasons.append)
    try:
        result = function(order, x)
    finally:
        fallback.listeners.pop()
    np.testing.assert_array_equal(result, scipy_function(order, x), strict=True)
    assert len(reasons) == 1


def test_mixed_orders_in_place(rng):
    orders, x = rng.integers(0, 20, 50_000) / 2, rng.uniform(0, 20, 50_000)
    orders[[5, 6]] = np.nan, np.inf
    expected = special.jv(orders, x)
    assert jn(orders, x, out=x) is x
    np.testing.assert_allclose(x, expected, rtol=0, atol=5e-15)
    assert np.array_equal(x[np.rint(orders) > orders], expected[np.rint(orders) > orders])


def test_scipy_error_state_applies_to_the_fallback():
    with special.errstate(domain="raise"), pytest.raises(special.SpecialFunctionError):
        jv(0.5, -1.0)
    with special.errstate(all="warn"), warnings.catch_warnings(action="error"):
        jv([1, 0.5], [1e-8, 1.0])


def test_reductions_are_sequential():
    values = np.array([0.0, 0.0, 2.0, 3.0])
    np.testing.assert_allclose(jv.accumulate(values), special.jv.accumulate(values), rtol=1e-13)
    np.testing.assert_allclose(jv.reduce(values), special.jv.reduce(values), rtol=1e-13)
