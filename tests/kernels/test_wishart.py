import numpy as np
import pytest

from lsscov._kernels import simd, wishart_blas

pytestmark = pytest.mark.kernels


def draw_normals(seed, count):
    """Box-Muller on NumPy's SFC64: for each 64 pairs, the cosines and then the sines."""
    generator = np.random.SFC64()
    generator.state = generator.state | {"state": {"state": seed}}
    bits = generator.random_raw(((count + 1) // 2, 2))
    first, second = 1 - (bits.T >> 12) * 2.0**-52
    pairs = np.sqrt(-2 * np.log(first)) * np.exp(1j * np.pi * (second - 0.5))
    pairs *= np.where(bits[:, 1] % 2, -1, 1)
    blocks = np.split(pairs, range(64, len(pairs), 64))
    return np.concatenate([part for block in blocks for part in (block.real, block.imag)])[:count]


@pytest.mark.parametrize(
    ("n_bins", "n_params"), [(1, 1), (2, 2), (19, 19), *((23, count) for count in range(1, 12))]
)
def test_variances_match_dense_algebra(rng, n_bins, n_params):
    run_count, normal_count = 11, n_bins * (n_bins - 1) // 2
    chi_squares = rng.chisquare(60, (run_count, n_bins))
    seeds = rng.bit_generator.random_raw((run_count, 4))
    design = np.ascontiguousarray(np.linalg.qr(rng.normal(size=(n_bins, n_params)))[0])
    expected, column_major_normals = [], np.zeros((run_count, normal_count + 1))
    for run in range(run_count):
        factor = np.diag(np.sqrt(chi_squares[run]))
        factor[np.tril_indices(n_bins, -1)] = draw_normals(seeds[run], normal_count)
        column_major_normals[run, :-1] = factor.T[np.triu_indices(n_bins, 1)]
        weighted_design = np.linalg.solve(factor @ factor.T, design)
        covariance = np.linalg.inv(design.T @ weighted_design)
        weights = weighted_design @ covariance
        assert np.sum((factor.T @ weights) ** 2) == pytest.approx(np.trace(covariance))
        expected.append([np.sum(weights**2), np.trace(covariance)])
    result, blas_result = np.empty((2, run_count, 2))
    simd.wishart.compute_fit_variances(chi_squares, seeds, design, result)
    wishart_blas.compute_fit_variances(
        chi_squares, column_major_normals, np.asfortranarray(design), blas_result
    )
    np.testing.assert_allclose([result, blas_result], [expected, expected], rtol=1e-11)
