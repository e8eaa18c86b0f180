import numpy as np
import pytest
from helpers import compute_scaled_error

import lsscov

pytestmark = pytest.mark.kernels


@pytest.fixture
def mocks(rng):
    return 1e3 * np.geomspace(1, 0.1, 40) * rng.normal(1, 0.04, (600, 40))


def accumulate_rows(values, **options):
    accumulator = lsscov.Accumulator(**options)
    for row in values:
        accumulator.update(row)
    return accumulator.estimate()


ROUTES = {
    "array": lsscov.estimate,
    "float32": lambda values, **options: lsscov.estimate(values.astype("f4"), **options),
    "iterable": lambda values, **options: lsscov.estimate(iter(values), **options),
    "mock set": lambda values, **options: lsscov.MockSet(values).estimate(**options),
    "read_mocks": lambda values, **options: lsscov.read_mocks(values, **options).estimate(),
    "accumulator": accumulate_rows,
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("rows", [[0], [599], [595, 596, 597, 598, 599]])
def test_unfilled_rows_raise_or_are_dropped(mocks, route, rows):
    mocks[rows] = 0
    with pytest.raises(lsscov.OutlierError, match=f"row {rows[0]} is an extreme outlier"):
        ROUTES[route](mocks)
    dropped = ROUTES[route](mocks, outliers="drop")
    assert dropped.n_mocks == 600 - len(rows)
    assert compute_scaled_error(dropped.covariance, np.cov(np.delete(mocks, rows, axis=0).T)) < 1e-5
    assert (
        compute_scaled_error(ROUTES[route](mocks, outliers="keep").covariance, np.cov(mocks.T))
        < 1e-5
    )


@pytest.mark.parametrize("n_mocks", [15, 40, 600])
@pytest.mark.parametrize("scale", [1e3, 1e12, 1e200])
def test_one_corrupt_bin_raises_with_any_number_of_mocks(mocks, n_mocks, scale):
    mocks[7, 20] *= scale
    with pytest.raises(lsscov.OutlierError, match="row 7"):
        lsscov.estimate(mocks[:n_mocks])


def test_summary_file_is_named(tmp_path, mocks):
    k = np.arange(0.005, 0.4, 0.01)
    for name, values in [*enumerate(mocks[:50]), ("std", mocks.std(axis=0))]:
        np.savetxt(tmp_path / f"pk_{name}.txt", np.c_[k, values])
    for options in ({}, {"part": (16, 17)}, {"checkpoint": tmp_path / "state"}):
        with pytest.raises(lsscov.OutlierError, match=r"pk_std\.txt is an extreme outlier"):
            lsscov.estimate(tmp_path / "pk_*", **options)
    for _ in range(2):
        result = lsscov.estimate(tmp_path / "pk_*", outliers="drop", checkpoint=tmp_path / "state")
        assert (result.n_mocks, result.dropped) == (50, [str(tmp_path / "pk_std.txt")])
    assert compute_scaled_error(result.covariance, np.cov(mocks[:50].T)) < 1e-12
    with pytest.raises(ValueError, match="made with outliers='drop'"):
        lsscov.estimate(tmp_path / "pk_*", checkpoint=tmp_path / "state")


@pytest.mark.parametrize("shape", [(8, 40), (30, 100), (200, 1), (1000, 30)])
def test_skewed_and_discrete_mocks_pass(rng, shape):
    rates = np.geomspace(0.003, 300, shape[1])
    for _ in range(5):
        common, own = rng.normal(size=(shape[0], 1)), rng.normal(size=shape)
        for values in (
            np.exp(own),
            np.exp(2 * own),
            np.exp(0.8 * common + 0.6 * own),
            rng.poisson(rates, shape),
            rng.poisson(0.1, shape),
            rng.poisson(rates * np.exp(common / 2)),
        ):
            assert lsscov.estimate(values).n_mocks == shape[0]


def test_public_mocks_pass_except_patchy_594(data, patchy_glob):
    patchy = np.load(data / "patchy_xi/patchy_z061_ngc_xi0.npz")
    mgs = np.load(next(data.glob("mgs_xi/*.npz")))
    for source in (patchy_glob, patchy["pre_recon"], mgs["pre_recon"], mgs["post_recon"]):
        assert lsscov.estimate(source, outliers="drop").dropped == []
    for x_range in (None, (30, 200)):
        result = lsscov.estimate(patchy["post_recon"], x_range=x_range, outliers="drop")
        assert result.dropped == ["row 594"]


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("n_bins", [3, 40])
def test_duplicate_raises(mocks, route, n_bins):
    mocks[412] = mocks[5]
    with pytest.raises(
        lsscov.OutlierError, match=r"row (412|5) has the same values as row (5|412)"
    ):
        ROUTES[route](mocks[:, :n_bins])
    assert ROUTES[route](mocks[:, :n_bins], outliers="keep").n_mocks == 600


def test_duplicate_counts_raise_only_if_chance_cannot_explain_them(rng):
    counts = rng.poisson(100, (500, 30))
    counts[9] = counts[3]
    assert lsscov.estimate(counts[:, :2]).n_mocks == 500
    with pytest.raises(lsscov.OutlierError, match="same values"):
        lsscov.estimate(counts)


def test_invalid_policy_raises(mocks):
    with pytest.raises(ValueError, match="outliers is 'ignore'"):
        lsscov.estimate(mocks, outliers="ignore")
