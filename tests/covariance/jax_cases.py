"""test_array_api.py runs these in their own process: after JAX starts, forking is unsafe."""

import jax
import numpy as np
import pytest
from likelihoods import build_invalid_stack, build_likelihood  # noqa: F401

jax.config.update("jax_enable_x64", True)


def test_jit_and_vmap_match_the_kernel(likelihood, rng):
    models, is_finite = build_invalid_stack(rng)
    for function in (likelihood, jax.jit(likelihood), jax.jit(jax.vmap(likelihood))):
        result = function(jax.numpy.asarray(models))
        assert isinstance(result, jax.Array)
        np.testing.assert_allclose(result, likelihood(models), rtol=1e-12)
    gradients = np.asarray(jax.jit(jax.vmap(jax.grad(likelihood)))(models))
    assert not gradients[~is_finite].any()
    steps = np.eye(12) / 2**13
    expected = (likelihood(models[0] + steps) - likelihood(models[0] - steps)) * 2**12
    np.testing.assert_allclose(gradients[0], expected, atol=1e-7)


def test_hessian_at_the_data_matches_finite_differences(likelihood):
    expected = 2 * likelihood(likelihood.data + np.eye(12) / 2**10) * 2**20
    hessian = jax.jit(jax.hessian(likelihood))(likelihood.data)
    np.testing.assert_allclose(hessian.diagonal(), expected, rtol=1e-6)


def test_float32_is_never_used(likelihood, rng):
    model = (1e6 + rng.normal(size=12)).astype(np.float32)
    expected = likelihood(model.astype(np.float64))
    assert jax.jit(likelihood)(model) == pytest.approx(expected, rel=1e-12)
    with jax.enable_x64(False):
        assert likelihood(jax.numpy.asarray(model)) == pytest.approx(expected, rel=1e-12)
        for transform in (jax.jit, jax.grad, jax.vmap):
            with pytest.raises(ValueError, match="jax_enable_x64"):
                transform(likelihood)(model[None] if transform is jax.vmap else model)


def test_invalid_jax_input_raises(likelihood):
    for model, message in [(np.zeros(1), r"shape \(1,\)"), (np.zeros(12, complex), "real numbers")]:
        with pytest.raises(ValueError, match=message):
            jax.jit(likelihood)(model)
