import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import threadpoolctl

import lsscov
from lsscov._utils.threads import get_thread_count

pytestmark = pytest.mark.kernels


def compute_precision(seed):
    values = np.random.default_rng(seed).normal(size=(20_000, 60))
    return lsscov.estimate(values, threads=2).precision()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_gets_the_same_result():
    expected = compute_precision(1)
    with multiprocessing.get_context("fork").Pool(2) as pool:
        for result in pool.map_async(compute_precision, [1, 1]).get(timeout=60):
            np.testing.assert_allclose(result, expected, rtol=0, atol=1e-13)


def test_concurrent_callers_restore_blas_threads():
    expected = compute_precision(1)
    before = threadpoolctl.threadpool_info()
    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(compute_precision, [1] * 8):
            np.testing.assert_allclose(result, expected, rtol=0, atol=1e-13)
    assert threadpoolctl.threadpool_info() == before


def test_thread_count(monkeypatch):
    monkeypatch.setitem(os.environ, "OMP_NUM_THREADS", "3,1")
    assert (get_thread_count(None), get_thread_count(5)) == (3, 5)
    with pytest.raises(ValueError, match=r"threads must be .* not 0"):
        get_thread_count(0)
