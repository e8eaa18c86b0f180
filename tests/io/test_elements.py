"""Covariances in the layouts in which they are published."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import lsscov

MATRIX = np.cov(np.random.default_rng(0).normal(size=(6, 20)))
ELL, K = np.repeat([0, 2], 3), np.tile([0.01, 0.03, 0.05], 2)
FULL = list(np.ndindex(6, 6))
UPPER = [(i, j) for i, j in FULL if i <= j]
FLAT = list(map(str, MATRIX.ravel().tolist()))


def read_lines(tmp_path, lines, **options):
    (tmp_path / "covariance.txt").write_text("".join(f"{line}\n" for line in lines))
    return lsscov.read_covariance(tmp_path / "covariance.txt", **options)


@pytest.mark.parametrize(
    "lines",
    [
        [f"{i} {j} {MATRIX[i, j]}" for i, j in FULL],
        ["i,j,cov", *(f"{j + 1},{i + 1},{MATRIX[i, j]}" for i, j in reversed(UPPER))],
        [f"{i} {j} {K[i]} {K[j]} {MATRIX[i, j]}" for i, j in FULL],
        [f"{ELL[i]} {K[i]} {ELL[j]} {K[j]} {MATRIX[i, j]}" for i, j in UPPER],
        [f"{ELL[i]} {ELL[j]} {K[i]} {K[j]} {MATRIX[i, j]}" for i, j in FULL],
        ["# i j corr cov", *(f"{i} {j} 0.5 {MATRIX[i, j]}" for i, j in FULL)],
        [
            f"{i} {j} {K[i]} {K[j]} 0 0 0 0 {0.9 * MATRIX[i, j]} {0.1 * MATRIX[i, j]}"
            for i, j in UPPER
        ],
        [f"P{ELL[i]} {K[i]} P{ELL[j]} {K[j]} {MATRIX[i, j]}" for i, j in UPPER],
        ["cov j i", *(f"{MATRIX[i, j]} {j} {i}" for i, j in FULL)],
        FLAT,
        [" ".join(FLAT)],
        ["6", *(" ".join(FLAT[i : i + 5]) for i in range(0, 36, 5))],
        ["6 6", *(" ".join(FLAT[i : i + 6]) for i in range(0, 36, 6))],
        [",a,b,c,d,e,f", *(",".join(["abcdef"[i], *FLAT[6 * i : 6 * i + 6]]) for i in range(6))],
        [" ".join([str(K[i]), *FLAT[6 * i : 6 * i + 6]]) for i in range(6)],
    ],
)
def test_layouts_give_the_matrix(tmp_path, lines):
    assert_allclose(read_lines(tmp_path, lines), MATRIX, rtol=1e-14)


def test_coordinates_label_the_elements(tmp_path):
    lines = [f"{ELL[i]} {K[i]} {ELL[j]} {K[j]} {MATRIX[i, j]}" for i, j in FULL]
    covariance = read_lines(
        tmp_path, ["ell1 k1 ell2 k2 cov", *lines], exact=True, x_range=(0.02, 1)
    )
    assert np.array_equal(covariance.covariance, MATRIX[np.ix_(K > 0.02, K > 0.02)])
    assert covariance.labels.tolist() == ["ell0", "ell0", "ell2", "ell2"]


def test_onecovariance_list_is_ordered_by_observable_and_redshift_bins(tmp_path):
    """Its loops over angles are outermost, and it lists one triangle of observables."""
    points = [
        (name, tomo, theta)
        for name, tomo in [("gg", 1), ("gg", 2), ("xip", 1)]
        for theta in (2.5, 7.5)
    ]
    pairs = [(i, j) for i, j in FULL if points[i][0] <= points[j][0]]
    lines = ["#obs\ttheta1\ttheta2\t\ts1\ts2\ttomoi\ttomoj\ttomok\ttomol\tcov\t\tcovg sva\tcovng"]
    for i, j in sorted(
        pairs, key=lambda p: [points[index][field] for field in (0, 2, 1) for index in p]
    ):
        (a, tomo_a, theta_a), (b, tomo_b, theta_b) = points[i], points[j]
        lines.append(
            f"{a}{b}\t{theta_a}\t{theta_b}\t1\t1\t1\t{tomo_a}\t1\t{tomo_b}\t{MATRIX[i, j]}\t0.5\t0"
        )
    covariance = read_lines(tmp_path, lines, exact=True)
    assert np.array_equal(covariance.covariance, MATRIX)
    assert covariance.labels[::2].tolist() == ["gg:1:1", "gg:1:2", "xip:1:1"]


def test_several_values_need_a_key(tmp_path):
    lines = [f"{i} {j} {0.25 * MATRIX[i, j]} {0.75 * MATRIX[i, j]}" for i, j in FULL]
    with pytest.raises(ValueError, match=r"several values.*key="):
        read_lines(tmp_path, lines)
    assert_allclose(read_lines(tmp_path, lines, key="2+3"), MATRIX)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (
            [f"{i} {j} {MATRIX[i, j]}" for i, j in UPPER if (i, j) != (1, 4)],
            "no value for the elements 1 and 4",
        ),
        ([f"{i} {j} {n * MATRIX[i, j]}" for n in (1, 2) for i, j in FULL], "different values"),
        ([MATRIX[i, j] for i, j in UPPER], "is not a square matrix"),
    ],
)
def test_incomplete_or_ambiguous_lists_raise(tmp_path, lines, message):
    with pytest.raises(ValueError, match=rf"covariance\.txt.*{message}"):
        read_lines(tmp_path, lines)


def test_error_columns_are_a_diagonal_covariance(tmp_path):
    lines = ["k P0 P2 P4 sigma2 var_P0", "0.1 5 6 7 2 9", "0.2 4 5 6 3 16", "0.3 3 4 5 4 25"]
    covariance = read_lines(tmp_path, lines, exact=True)
    assert np.array_equal(covariance.covariance, np.diag([9, 16, 25, 4, 9, 16]))
    assert covariance.labels[::3].tolist() == ["P0", "P2"]
    with pytest.raises(ValueError, match="no covariance for columns='P4'"):
        read_lines(tmp_path, lines, columns="P4")
