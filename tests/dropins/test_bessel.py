import pickle
import subprocess
import sys

import numpy as np
import pytest
from scipy import special

import lsscov

pytestmark = [pytest.mark.kernels, pytest.mark.parametrize("name", ["j0", "j1"])]


def test_within_5e_15_of_scipy(name, rng):
    x = np.concatenate([
        np.linspace(-40, 40, 400_001), rng.uniform(0, 20, 100_000),
        np.geomspace(1e-300, 1e300, 9999),
        rng.choice([-1, 1], 100_000) * 10 ** rng.uniform(1, 9, 100_000), [np.nan, np.inf, -np.inf],
    ])  # fmt: skip
    function, scipy_function = getattr(lsscov, name), getattr(special, name)
    np.testing.assert_allclose(function(x), scipy_function(x), rtol=0, atol=5e-15)
    np.testing.assert_allclose(
        [function(v) for v in x[::997].tolist()], scipy_function(x[::997]), rtol=0, atol=5e-15
    )
    small_x = np.geomspace(1e-300, 1, 500)
    np.testing.assert_allclose(function(small_x), scipy_function(small_x), rtol=3e-15)


@pytest.mark.parametrize(
    "x",
    [0.0, 3, np.float32(2), [1, 2], (), np.array(2.0), np.arange(6, dtype="f4"),
     np.arange(6, dtype="i2"), np.arange(24.0).reshape(2, 3, 4).T, np.arange(12.0)[::-3],
     np.arange(24.0).reshape(2, 3, 4).transpose(1, 0, 2), np.arange(4, dtype=">f8"),
     np.broadcast_to(np.arange(3.0), (2, 3)), np.ma.masked_less([1.0, 9.0], 2)],
)  # fmt: skip
def test_type_shape_and_dtype_are_scipys(name, x):
    result, expected = getattr(lsscov, name)(x), getattr(special, name)(x)
    assert (type(result), result.shape, result.dtype) == (
        type(expected),
        expected.shape,
        expected.dtype,
    )
    np.testing.assert_allclose(result, expected, rtol=0, atol=10 * np.finfo(result.dtype).eps)


def test_out_and_where(name):
    x, out = np.arange(4.0), np.full(4, 9.0)
    assert getattr(lsscov, name)(x, out, where=x > 1) is out
    np.testing.assert_allclose(out, [9, 9, *getattr(special, name)(x[2:])])


def test_is_a_picklable_ufunc(name):
    function = getattr(lsscov, name)
    assert isinstance(function, np.ufunc)
    assert (function.__name__, function.types) == (name, getattr(special, name).types)
    assert pickle.loads(pickle.dumps(function)) is function


@pytest.mark.parametrize("shift", [0, 1, -1])
def test_threaded_output_may_overlap_the_input(name, rng, shift):
    values = rng.uniform(0, 50, 300_002)
    x, out = values[1:-1], values[1 + shift : len(values) - 1 + shift]
    expected = getattr(lsscov, name)(x)
    np.testing.assert_array_equal(getattr(lsscov, name)(x, out=out), expected)


def test_extreme_arguments_set_no_floating_point_flag(name):
    x = [0.0, 5e-324, 1e-200, 1e9, 1e300, np.inf, np.nan]
    with np.errstate(all="raise"):
        np.testing.assert_array_equal(getattr(lsscov, name)(x), list(map(getattr(lsscov, name), x)))


def test_huge_arguments_keep_relative_accuracy(name):
    mp = pytest.importorskip("mpmath")
    x = [4.1e8, -1e12, 1e15, 1e30, 1e300]
    with mp.workdps(400):
        expected = [float(getattr(mp, name)(value)) for value in x]
    np.testing.assert_allclose(getattr(lsscov, name)(x), expected, rtol=5e-15)


def test_scipy_is_not_imported(name):
    script = f"import sys, lsscov; lsscov.{name}([1, 1e99]); sys.exit('scipy' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
