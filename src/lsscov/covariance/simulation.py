"""The Monte Carlo test of Percival et al. (2014), section 5."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np

from .._kernels import simd
from .._typing import Floats
from .._utils.notebook import format_html
from .._utils.threads import choose_task_count, limit_blas_threads, run_tasks
from .._utils.validation import check_memory, validate_integer
from .corrections import corrections

type Seed = int | np.random.SeedSequence | np.random.Generator | None

_VALUES_PER_BATCH = 1 << 19
_MAX_LANES = 8  # the kernel simulates this many runs at once with AVX-512
_MAX_VECTORISED_DESIGN_SIZE = 4000  # above this, the vectors of runs no longer fit the cache
_MAX_VECTORISED_BINS = 1000
_BATCHES_PER_ROUND = 128


@dataclass(frozen=True)
class MonteCarlo:
    """Mean parameter variances, each divided by the variance for the true covariance.

    Attributes
    ----------
    n_mocks, n_bins, n_params, runs : int
        The arguments of `monte_carlo`.
    independent : float
        The variance of fits to independent data. Its expectation is V of `Corrections`.
    likelihood : float
        The variance from the Gaussian likelihood with Hartlap's factor. Its expectation is L.
    same_mocks : float
        The variance of fits to the mocks of the covariance. Its expectation is (1 - D) L.
    independent_error, likelihood_error, same_mocks_error : float
        The standard errors of those three means.
    """

    n_mocks: int
    n_bins: int
    n_params: int
    runs: int
    independent: float
    likelihood: float
    same_mocks: float
    independent_error: float
    likelihood_error: float
    same_mocks_error: float

    def _repr_html_(self) -> str:
        return format_html("MonteCarlo", vars(self))


def monte_carlo(
    n_mocks: int,
    n_bins: int,
    n_params: int = 1,
    *,
    runs: int = 100_000,
    rng: Seed = None,
    threads: int | None = None,
    progress: Callable[[int, int | None], None] | None = None,
) -> MonteCarlo:
    """Fit a linear model to unit white noise, under `runs` simulated sample covariances.

    The first parameter is the mean of the bins, as in the paper, and any others are cosines.
    Each run draws the Cholesky factor of a Wishart matrix instead of the mocks, and averages
    over the data exactly. This is the test of Percival et al. (2014), section 5.

    Parameters
    ----------
    n_mocks : int
        The number of mocks in each sample covariance; more than `n_bins` + 2.
    n_bins : int
        The length of the data vector.
    n_params : int, default 1
        The number of fitted parameters; at most `n_bins`.
    runs : int, default 100000
        The number of simulated covariances.
    rng : int, SeedSequence or Generator, optional
        The random seed. A seed gives the same result on any number of threads.
    threads : int, optional
        The number of threads. The default is OMP_NUM_THREADS, or else all available CPUs.
    progress : callable, optional
        Called periodically as ``progress(completed_runs, runs)``.

    Returns
    -------
    MonteCarlo
        The dimensionless mean variances and their standard errors.
    """
    factors = corrections(n_mocks, n_bins, n_params)
    n_mocks, n_bins, n_params = int(factors.n_mocks), factors.n_bins, factors.n_params
    runs = validate_integer(runs, "runs", 2)
    check_memory(32 * n_bins**2, f"a run of {n_bins:,} bins", "Use fewer bins.")
    phases = np.outer(np.arange(n_bins) + 0.5, np.arange(n_params)) * (math.pi / n_bins)
    design = np.cos(phases) / np.linalg.norm(np.cos(phases), axis=0)
    if isinstance(rng, int | float):
        rng = validate_integer(rng, "rng", 0)
    entropy = np.random.default_rng(rng).integers(2**63, size=2).tolist()
    n_normals = max(1, n_bins * (n_bins - 1) // 2)
    is_vectorised = design.size <= _MAX_VECTORISED_DESIGN_SIZE and n_bins <= _MAX_VECTORISED_BINS
    lane_count = _MAX_LANES if is_vectorised else 1
    batch_size = lane_count * max(1, _VALUES_PER_BATCH // (n_normals + 8 * n_bins) // lane_count)
    dof = n_mocks - 1.0 - np.arange(n_bins)

    def simulate_batch(index: int) -> Floats:
        """Return the sums and sums of squares over batch `index`, which has its own seed."""
        run_count = min(batch_size, runs - index * batch_size)
        generator = np.random.Generator(np.random.SFC64([*entropy, index]))
        chi_squares = generator.chisquare(dof, (run_count, n_bins))
        variances = np.empty((run_count, 2))
        if is_vectorised:
            seeds = generator.bit_generator.random_raw((run_count, 4))
            simd.wishart.compute_fit_variances(chi_squares, seeds, design, variances)
        else:
            from .._kernels import wishart_blas

            normals = generator.standard_normal((run_count, n_normals))
            wishart_blas.compute_fit_variances(
                chi_squares, normals, np.asfortranarray(design), variances
            )
        return np.array([variances.sum(axis=0), (variances**2).sum(axis=0)])

    def simulate_round(indices: range) -> Floats:
        task_count = min(len(indices), choose_task_count(threads, runs * n_normals * 2e-3))
        sums = np.empty((len(indices), 2, 2))

        def run_task(task_index: int) -> None:
            sums[task_index::task_count] = [
                simulate_batch(index) for index in indices[task_index::task_count]
            ]

        run_tasks(run_task, task_count)
        return np.asarray(sums.sum(axis=0))

    totals, batch_indices = np.zeros((2, 2)), range(-(-runs // batch_size))
    with nullcontext() if is_vectorised else limit_blas_threads(1):
        for start in batch_indices[::_BATCHES_PER_ROUND]:
            totals += simulate_round(batch_indices[start : start + _BATCHES_PER_ROUND])
            if progress is not None:
                progress(min(runs, (start + _BATCHES_PER_ROUND) * batch_size), runs)
    # `likelihood` and `same_mocks` differ only in their scale.
    mean, mean_square = totals[:, [0, 1, 1]] / runs
    standard_errors = np.sqrt(np.maximum(mean_square - mean**2, 0) / (runs - 1))
    scale = np.array([1, 1 / factors.hartlap / (n_mocks - 1), 1 / (n_mocks - 1)]) / n_params
    results = [*(scale * mean).tolist(), *(scale * standard_errors).tolist()]
    return MonteCarlo(n_mocks, n_bins, n_params, runs, *results)
