"""A fixture with every kind of likelihood."""

import numpy as np
import pytest

import lsscov

X = np.linspace(1, 2, 12)
TEMPLATES = np.array([np.ones(12), X])
KINDS = ["exact", "percival2022", "sellentin-heavens", "gaussian"]


@pytest.fixture(
    name="likelihood",
    scope="module",
    params=[*KINDS, "analytic", "regularized", "priors", "analytic priors"],
)
def build_likelihood(request):
    """The data are 1e6 times their errors, so that float32 would be off by 0.06 sigma a bin."""
    rng = np.random.default_rng(3)
    mocks = 1e6 + rng.normal(size=(41, 12)) @ (np.eye(12) + rng.uniform(size=(12, 12)) / 9)
    data, estimate = mocks[0], lsscov.estimate(mocks[1:], x=X)
    priors = {"derivatives": TEMPLATES, "nuisance_derivatives": X**2, "nuisance_sigma": 0.5}
    match request.param:
        case "analytic":
            return lsscov.Covariance(estimate.covariance).likelihood(data, 2)
        case "regularized":
            covariance = lsscov.regularize_covariance(mocks[1:], x=X)
            return covariance.likelihood(data, derivatives=TEMPLATES)
        case "priors":
            return estimate.likelihood(data, **priors)
        case "analytic priors":
            return lsscov.Covariance(estimate.covariance).likelihood(data, **priors)
    return estimate.likelihood(data, 2, kind=request.param)


def build_invalid_stack(rng):
    models = 1e6 + rng.normal(size=(7, 12))
    models[[1, 2, 4, 5], [0, 11, 3, 7]] = np.nan, np.inf, -np.inf, 1e300
    return models, np.array([True, False, False, True, False, False, True])
