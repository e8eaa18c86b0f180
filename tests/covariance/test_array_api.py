"""Every likelihood on the arrays of other libraries, and on models that are not finite."""

import importlib.util
from pathlib import Path

import numpy as np
import pytest
from helpers import run_command
from likelihoods import X, build_invalid_stack, build_likelihood  # noqa: F401

import lsscov


def test_a_model_that_is_not_finite_affects_only_its_row(likelihood, rng):
    models, is_finite = build_invalid_stack(rng)
    expected = np.full(7, -np.inf)
    expected[is_finite] = likelihood(models[is_finite])
    assert np.isfinite(expected[is_finite]).all()
    measurements = [lsscov.Measurement("model", row, None, lsscov.Bins(X)) for row in models]
    np.testing.assert_allclose(likelihood(models), expected, rtol=1e-12)
    for rows in (models, models.tolist(), measurements):
        np.testing.assert_allclose(list(map(likelihood, rows)), expected, rtol=1e-12)
    assert (likelihood.chi2(models)[~is_finite] == np.inf).all()
    with pytest.raises(ValueError, match=r"best_fit_model\[1, 0\] is nan"):
        likelihood.compute_p_value(models)


def test_only_the_standard_is_used(likelihood, rng):
    xp = pytest.importorskip("array_api_strict")
    models = build_invalid_stack(rng)[0]
    for array in (models, models[0]):
        result = np.from_dlpack(likelihood(xp.asarray(array)))
        np.testing.assert_allclose(result, likelihood(array), rtol=1e-12)


@pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="jax is not installed")
def test_jax_transformations():
    result = run_command(Path(__file__).with_name("jax_cases.py"), python=("-m", "pytest", "-q"))
    assert result.returncode == 0, result.stdout
