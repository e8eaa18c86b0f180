import inspect
import pickle

import numpy as np
import pytest
import scipy.special
from helpers import run_command

import lsscov
from lsscov.dropins.patching import TARGETS, patch_libraries


def get_functions():
    return [getattr(np, name) for name in TARGETS["numpy"]] + [
        getattr(scipy.special, name) for name in TARGETS["scipy.special"]
    ]


def count_replaced(originals):
    return sum(a is not b for a, b in zip(get_functions(), originals, strict=True))


def test_patches_nest_and_undo_is_idempotent():
    originals = get_functions()
    with patch_libraries() as outer:
        assert count_replaced(originals) == 10
        inner = patch_libraries()
        inner.undo()
        inner.undo()
        assert count_replaced(originals) == 10
        assert scipy.special.j0 is lsscov.j0
    outer.undo()
    assert count_replaced(originals) == 0


def test_undo_keeps_a_later_replacement(monkeypatch):
    monkeypatch.setattr(np, "cov", np.cov)
    with patch_libraries():
        np.cov = print
    assert np.cov is print


def test_fallbacks_reach_the_originals():
    def call_each():
        return [
            np.loadtxt(["1 2"]), np.genfromtxt(["1 2"]), np.cov([1j, 2]), np.corrcoef([1j, 2]),
            scipy.special.jv(0.5, 1.0), scipy.special.spherical_jn(1, 1j),
        ]  # fmt: skip

    expected = call_each()
    with patch_libraries():
        np.testing.assert_equal(call_each(), expected)


def test_patched_functions_keep_metadata_and_pickle():
    original, expected_pickle = np.cov, pickle.dumps(np.cov)
    with patch_libraries():
        patched = np.cov
        assert (patched.__name__, patched.__doc__) == ("cov", original.__doc__)
        assert inspect.signature(patched) == inspect.signature(original)
        assert pickle.dumps(patched) == expected_pickle
        for function in get_functions():
            assert pickle.loads(pickle.dumps(function)) is function
    assert pickle.loads(pickle.dumps(patched)) is original


def test_array_function_table_built_while_patched():
    class Overriding:
        def __array_function__(self, function, types, args, kwargs):
            return table[function]

    with patch_libraries():
        table = {np.cov: "overridden"}
        assert np.cov(Overriding()) == "overridden"


@pytest.mark.parametrize(
    "first_import",
    ["import numpy", "import lsscov.dropins.text", "from lsscov import estimate, j0"],
)
def test_libraries_are_patched_on_import(first_import):
    script = f"""
import sys
from lsscov.dropins.patching import patch_libraries
patch = patch_libraries()
assert "numpy" not in sys.modules
{first_import}
import numpy, lsscov
assert numpy.loadtxt.func is lsscov.loadtxt and numpy.cov.func is lsscov.cov
assert "lsscov" in {first_import!r} or "scipy" not in sys.modules
assert type(numpy.__loader__).__name__ == "SourceFileLoader"
from scipy.special import j0
assert j0 is lsscov.j0
patch.undo()
import scipy.special
assert scipy.special.j0 is not j0
"""
    result = run_command(python=["-c", script])
    assert result.returncode == 0, result.stderr
