import numpy as np
import pytest

import lsscov

EDGES = np.linspace(0, 0.2, 21)
K = (EDGES[1:] + EDGES[:-1]) / 2


def build_measurement(values, *arguments, **options):
    return lsscov.Measurement("data.txt", values, None, lsscov.Bins(*arguments, **options))


@pytest.fixture
def covariance(rng):
    matrix = np.cov(rng.normal(size=(40, 200)))
    return lsscov.Covariance(matrix, bins=lsscov.Bins(edges=EDGES, labels=["P0", "P2"]))


@pytest.mark.parametrize(
    "labels",
    [["P2", "P0"], ["p2", "p0"], ["P2(k)", "P0(k)"], ["ell2", "ell0"], ["quadrupole", "monopole"]],
)
def test_blocks_are_reordered_by_label(covariance, rng, labels):
    values = rng.normal(size=40)
    likelihood = covariance.likelihood(build_measurement(np.roll(values, 20), K, labels=labels))
    expected = values @ np.linalg.solve(covariance.covariance, values)
    assert likelihood.chi2(np.zeros(40)) == pytest.approx(expected)
    assert np.array_equal(likelihood.data, values)
    assert likelihood.chi2(build_measurement(np.roll(values, 20), K, labels=labels)) == 0


def test_elements_are_reordered_by_coordinate(covariance, rng):
    values, order = rng.normal(size=40), rng.permutation(40)
    shuffled = build_measurement(
        values[order], np.tile(K, 2)[order], labels=covariance.labels[order]
    )
    assert np.array_equal(covariance.likelihood(shuffled).data, values)


@pytest.mark.parametrize("first_bin", [0, 12])
def test_effective_k_matches_enclosing_bin(covariance, rng, first_bin):
    effective_k = (0.75 * np.diff(EDGES**4) / np.diff(EDGES**3))[first_bin:]
    values = rng.normal(size=2 * len(effective_k))
    data = build_measurement(values, effective_k, labels=["P0", "P2"])
    assert np.array_equal(covariance.cut(EDGES[first_bin]).likelihood(data).data, values)


@pytest.mark.parametrize(
    ("x", "labels", "message"),
    [
        (K + 0.1, ["P0", "P2"], r"bin 0 of the covariance \(P0 at x = 0.005.*data\.txt"),
        (K + 0.004, ["P0", "P2"], "matches no bin"),
        (2 * K, ["P0", "P2"], "matches no bin"),
        (K, ["P0", "P4"], r"bin 20 of the covariance is P2.*\['P0', 'P4'\]"),
        (K, ["red", "blue"], "plain array"),
        (K[:-1], ["P0", "P2"], r"38 bins in data\.txt and 40 in the covariance"),
    ],
)
def test_mismatch_names_first_differing_element(covariance, x, labels, message):
    with pytest.raises(lsscov.AlignmentError, match=message):
        covariance.likelihood(build_measurement(np.zeros(2 * len(x)), x, labels=labels))


def test_unlabelled_blocks_and_bare_arrays_match_in_order(covariance, rng):
    values = rng.normal(size=40)
    for data in (
        values,
        build_measurement(values, K, n_bins=40),
        build_measurement(values, K, labels=["column 2", "column 1"]),
    ):
        assert np.array_equal(covariance.likelihood(data).data, values)


def test_angles_are_compared_in_one_unit():
    edges = np.geomspace(3, 300, 9)
    covariance = lsscov.Covariance(np.eye(8), bins=lsscov.Bins(edges=edges, unit="arcmin"))
    values = np.arange(8.0)
    for unit in ("deg", None):
        data = build_measurement(values, edges=edges / 60, unit=unit)
        assert np.array_equal(covariance.likelihood(data).data, values)
    with pytest.raises(lsscov.AlignmentError, match="deg"):
        covariance.likelihood(build_measurement(values, edges=edges, unit="deg"))


@pytest.mark.parametrize(
    ("label", "other", "is_match"),
    [("xi", "w", True), ("xi", "corr0(s)", True), ("xi", "xi2", False), ("xip", "xim", False)],
)
def test_single_block_labels(label, other, is_match):
    covariance = lsscov.Covariance(np.eye(20), bins=lsscov.Bins(K, labels=[label]))
    data = build_measurement(np.ones(20), K, labels=[other])
    if is_match:
        assert covariance.likelihood(data).chi2(np.zeros(20)) == pytest.approx(20)
    else:
        with pytest.raises(lsscov.AlignmentError, match=other):
            covariance.likelihood(data)


def test_bispectrum_triangles_are_reordered(rng):
    triangles = np.array([(a, b, c) for a in K[:5] for b in K[:5] for c in K[:5] if a >= b >= c])
    covariance = lsscov.Covariance(np.eye(len(triangles)), x=triangles, edges=EDGES)
    values, order = rng.normal(size=len(triangles)), rng.permutation(len(triangles))
    data = build_measurement(values[order], triangles[order] + 0.002)
    assert np.array_equal(covariance.likelihood(data).data, values)
