import pickle

import numpy as np
import pytest
from scipy.interpolate import CubicSpline

from lsscov._kernels.spline import Spline


@pytest.mark.parametrize("n", [2, 3, 4, 5, 200])
def test_spline_matches_scipy(rng, n):
    x, y = np.cumsum(10 ** rng.uniform(-2, 1, n)), rng.normal(size=(n, 3))
    points = rng.uniform(x[0] - 0.01, x[-1] + 0.01, (40, 5))
    actual, expected = pickle.loads(pickle.dumps(Spline(x, y))), CubicSpline(x, y)
    np.testing.assert_allclose(actual(points), expected(points), rtol=1e-8, atol=1e-9)
    np.testing.assert_allclose(
        actual.integrate(points), expected.antiderivative()(points), rtol=1e-8, atol=1e-9
    )
