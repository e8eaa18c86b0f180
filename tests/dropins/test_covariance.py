import inspect
import tracemalloc
import warnings

import numpy as np
import pytest
from helpers import compute_scaled_error
from hypothesis import given, settings
from hypothesis import strategies as st

import lsscov

pytestmark = pytest.mark.kernels

LAYOUTS = {
    "C": lambda a: a,
    "F": np.asfortranarray,
    "strided": lambda a: np.repeat(np.repeat(a, 2, 0), 3, 1)[::2, ::3],
    "reversed": lambda a: a[::-1, ::-1].copy()[::-1, ::-1],
    "swapped": lambda a: a.astype(a.dtype.newbyteorder()),
    "unaligned": lambda a: np.frombuffer(b" " + a.tobytes(), a.dtype, offset=1).reshape(a.shape),
    "list": np.ndarray.tolist,
}
DTYPES = ["f8", "f8", "f4", "f2", "i8", "i2", "u1", "?", "c16", "g"]


def call_and_catch(function, *args, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return function(*args, **options)
        except Exception as error:
            return type(error)


def assert_matches_numpy(name, *args, **options):
    expected = call_and_catch(getattr(np, name), *args, **options)
    result = call_and_catch(getattr(lsscov, name), *args, **options)
    if isinstance(expected, type):
        assert result is expected
        return
    assert (type(result), result.shape, result.dtype) == (
        type(expected), expected.shape, expected.dtype,
    )  # fmt: skip
    scale = np.abs(np.nan_to_num(expected, posinf=0, neginf=0)).max(initial=1)
    tolerance = 1e-4 if options.get("dtype") == "f4" else 1e-12
    np.testing.assert_allclose(result, expected, rtol=0, atol=tolerance * scale)


@st.composite
def generate_calls(draw):
    rng = np.random.default_rng(draw(st.integers(0, 10**6)))
    n_rows, rowvar = draw(st.sampled_from([1, 2, 3, 17, 126, 127, 300])), draw(st.booleans())

    def draw_array():
        values = rng.uniform(0, 50, (n_rows, draw(st.integers(1, 35)))).round(2) // 0.5
        values = (values.T if rowvar else values).astype(draw(st.sampled_from(DTYPES)), order="C")
        if draw(st.integers(0, 5)) == 0:
            return values[0] if rowvar else values[:, 0]
        return LAYOUTS[draw(st.sampled_from(sorted(LAYOUTS)))](values)

    arrays = [draw_array() for _ in range(draw(st.integers(1, 2)))]
    weights = {}
    if draw(st.booleans()):
        weights["fweights"] = rng.integers(0, 4, n_rows) + (n_rows < 4)
    if draw(st.booleans()):
        weights["aweights"] = rng.uniform(0.5, 1, n_rows)
    return arrays, {"rowvar": rowvar, "dtype": draw(st.sampled_from([None, "f8", "f4"]))}, weights


@settings(max_examples=400)
@given(generate_calls(), st.booleans(), st.sampled_from([None, 0, 1, 5, 1.0, -1]))
def test_cov_equals_numpy(call, bias, ddof):
    arrays, options, weights = call
    effective_ddof = int(not bias) if ddof is None else ddof
    if effective_ddof == 1 and np.size(weights.get("aweights", [])) == 1:
        return  # the divisor is then rounding error
    assert_matches_numpy("cov", *arrays, bias=bias, ddof=ddof, **options, **weights)


@settings(max_examples=200)
@given(generate_calls())
def test_corrcoef_equals_numpy(call):
    assert_matches_numpy("corrcoef", *call[0], **call[1])


@pytest.mark.parametrize("name", ["cov", "loadtxt"])
def test_signature_matches_numpy(name):
    actual, expected = (
        inspect.signature(getattr(module, name)).parameters for module in (lsscov, np)
    )
    assert [(p.name, p.kind) for p in actual.values()] == [
        (p.name, p.kind) for p in expected.values()
    ]


@pytest.mark.parametrize("shape", [(50_001, 7), (9000, 101), (700, 731), (40, 1203), (3000, 410)])
@pytest.mark.parametrize("order", "CF")
def test_threaded_cov_matches_numpy(rng, shape, order):
    values = np.asarray(rng.normal(5, 1, shape), order=order)
    for options in ({}, {"aweights": rng.uniform(0, 1, len(values))}):
        result = lsscov.cov(values, rowvar=False, **options)
        assert compute_scaled_error(result, np.cov(values, rowvar=False, **options)) < 1e-13
        assert np.array_equal(result, result.T)


@pytest.mark.parametrize("non_finite", [np.nan, np.inf])
@pytest.mark.parametrize("row", [0, 200])
def test_nan_propagates_only_to_its_variable(rng, non_finite, row):
    values = rng.normal(size=(300, 11))
    values[row, 10] = non_finite
    assert_matches_numpy("cov", values, rowvar=False)


def test_zero_weight_rows_are_ignored(rng):
    values, weights = rng.normal(size=(3, 90_000)), np.ones(90_000)
    values[:, :50_000], weights[:50_000] = 1e25, 0
    assert (
        compute_scaled_error(lsscov.cov(values, fweights=weights), np.cov(values[:, 50_000:]))
        < 1e-13
    )


@pytest.mark.parametrize(
    "options",
    [{"ddof": 0.5}, {"fweights": [1.5, 1, 1]}, {"aweights": [1, -1, 1]}, {"aweights": [1, 1]},
     {"aweights": [0, 0, 0]}, {"y": [1, 2]}, {"y": np.ones((1, 1, 3))}],
)  # fmt: skip
def test_exceptions_match_numpy(options):
    assert isinstance(call_and_catch(np.cov, [1, 2, 4], **options), type)
    assert_matches_numpy("cov", [1, 2, 4], **options)


@pytest.mark.parametrize("dtype", ["f8", "f4", "i4"])
def test_memmap_is_not_copied(tmp_path, rng, dtype):
    np.save(tmp_path / "a.npy", rng.normal(0, 99, (200_000, 20)).astype(dtype))
    values = np.load(tmp_path / "a.npy", mmap_mode="r")
    lsscov.cov(values[:999], rowvar=False)
    tracemalloc.start()
    lsscov.cov(values, rowvar=False)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < values.nbytes / 3


def record_warnings(function, *args, **options):
    with warnings.catch_warnings(record=True, action="always") as records:
        function(*args, **options)
    return [(record.category, str(record.message)) for record in records]


@pytest.mark.parametrize("name", ["cov", "corrcoef"])
@pytest.mark.parametrize("dtype", [None, "f4"])
@pytest.mark.parametrize("rows", [[0], [200], slice(None)])
@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan, 2.0**100, 2.0**600, 2.0**1023, 0.0])
@pytest.mark.parametrize("columns", [[3], slice(None)])
@pytest.mark.parametrize("row_count", [256, 2048])
def test_warnings_match_numpy(rng, name, dtype, rows, value, columns, row_count):
    values = rng.normal(size=(row_count, 6))
    values[np.ix_(np.arange(row_count)[rows], np.arange(6)[columns])] = value
    arguments = values[:, :2], values[:, 2:], False
    expected = record_warnings(getattr(np, name), *arguments, dtype=dtype)
    assert record_warnings(getattr(lsscov, name), *arguments, dtype=dtype) == expected


def test_error_state_applies_to_overflow():
    with np.errstate(over="raise"), pytest.raises(FloatingPointError):
        lsscov.cov([1e200, -1e200, 0])


@pytest.mark.parametrize("outlier_row", [0, 126, 5000])
def test_large_mean_drift_and_outlier_lose_no_digits(rng, outlier_row):
    values = 1e9 + rng.normal(size=(6000, 5))
    values[:, 1] += np.linspace(0, 1e6, 6000)
    values[126:, 2] += 1e7
    values[outlier_row, 3] += 1e5
    expected = np.cov(values - 1e9, rowvar=False)  # the subtraction is exact
    assert compute_scaled_error(lsscov.cov(values, rowvar=False), expected) < 1e-13
