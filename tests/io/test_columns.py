"""The roles of columns, from headers as people write them."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import lsscov
from lsscov.io.registry import parse_table
from lsscov.io.schema import get_schema, infer_rounded_limits

K = 0.0225 + 0.005 * np.arange(12)
ROLE_CODES = {
    "coordinate": "x", "lower edge": "l", "upper edge": "u", "mean coordinate": "m", "index": "i",
    "measurement": "D", "error": "e", "count": "n", "weight": "w", "auxiliary": "a", "unknown": "?",
}  # fmt: skip


@pytest.fixture
def multipoles(rng, tmp_path, monkeypatch):
    """Shape (mocks, multipoles, bins) = (20, 2, 12). The working directory becomes tmp_path."""
    monkeypatch.chdir(tmp_path)
    return 1e3 / K * ([[1], [0.5]] + 0.05 * rng.normal(size=(20, 2, 12)))


def write_tables(tables, header="", **options):
    for index, table in enumerate(tables):
        np.savetxt(f"pk_{index}.txt", table, header=header, **options)


@pytest.mark.parametrize(
    ("header", "expected", "axis", "unit"),
    [
        ("k P0 P2 P4", "xDDD", "k", ""),
        ("# P0 k", "Dx", "k", ""),
        ("# k [h/Mpc] P0 [(Mpc/h)^3] P2 [(Mpc/h)^3]", "xDD", "k", "h/Mpc"),
        ("# k(1/Mpc) P0(k)[Mpc^3] sigma_P0", "xDe", "k", "1/Mpc"),
        ("# k h/Mpc P0 P2", "xDD", "k", "h/Mpc"),
        (r"# $k\,[h\,{\rm Mpc}^{-1}]$ $P_0(k)$ $\sigma_{P_0}$", "xDe", "k", "h/Mpc"),
        ("# θ [arcmin] w(θ) \N{GREEK SMALL LETTER SIGMA}_w weight", "xDew", "theta", "arcmin"),
        ("# 1:k 2:P0 3:P2 4:Nmodes", "xDDn", "k", ""),
        ("# (1) r (2) xi(r) (3) dxi", "xDe", "r", ""),
        ("# [0] k_cen, [1] Re{pk0}, [2] Im{pk0}, [3] Re{pk0_shot}", "xDaa", "k", ""),
        ("# kcen(1) kmin(2) kmax(3) kavg(4) nmod(5) P_0(6) P_2(7)", "xlumnDD", "k", ""),
        ("# Column 1: wavenumber\n# Column 2: monopole\n# Column 3: its error", "xDe", "k", ""),
        ("# columns are bin center (Mpc/h) xi err_xi", "xDe", "", "Mpc/h"),
        ("# k power spectrum number of modes", "xDn", "k", ""),
        ("# k P0 P2\n# shot noise = 3000\n# norm = 2", "xDD", "k", ""),
        ("## bin # - low-edge - mean theta - high-edge - w", "ilmuD", "theta", ""),
        ("# theta_min(deg) theta_max(deg) w(theta) err", "luDe", "theta", "deg"),
        ("# k Pmono Pquad Pshot", "xDDa", "k", ""),
        ("# k P0-shotnoise P2 shot_noise", "xDDa", "k", ""),
        ("# r_mid <r> xi DD", "xmDn", "r", ""),
        ("# R DeltaSigma DeltaSigma_err", "xDe", "r", ""),
        ("# r xi xi_lo xi_hi", "xDee", "r", ""),
        ("# kmean P0 errP0 P0err varP0", "mDeee", "k", ""),
        ("# k mean std", "xDe", "k", ""),
        ("# k f0 f2 f4", "xDDD", "k", ""),
        ("# k ell=0 ell=2", "xDD", "k", ""),
        ("# k foo bar", "x??", "k", ""),
        ("# k1 k2 k3 B Ntri", "xxxDn", "k1,k2,k3", ""),
        ("# i k P0", "ixD", "k", ""),
        (",k,P0,P2", "ixDD", "k", ""),
        ('"k" "P0"', "ixD", "k", ""),
        ("# Power spectrum multipoles", "xDD", "", ""),
        ("# BOSS DR12 NGC", "xDD", "", ""),
        ("# FKP weights used", "xDD", "", ""),
        ("# no shot noise", "xDD", "", ""),
        ("# z=0.5 seed=3 L=1000", "xDD", "", ""),
        ("# mock12 seed36", "xD", "", ""),
        ("# wavenum P0 sigma", "xDe", "", ""),
        ("# k P0 sigma", "x???", "", ""),
        ("# The columns are k, P0 and the error on P0", "x??", "", ""),
        (r"# k P_0(k) \Delta P_0(k)", "xDe", "k", ""),
        ("# k P0 P0_jk", "xD?", "k", ""),
        ("# s xi D1D2 R1R2", "xDnn", "s", ""),
        ("# Redshift space multipoles", "xDD", "", ""),
    ],
)
def test_header_gives_roles(header, expected, axis, unit):
    separator, rows = "," if header.startswith(",") else " ", range(6)
    offsets = {"l": -0.05, "u": 0.05, "x": 0, "m": 0.001}
    columns = [
        [str(row) if code == "i" else f"{0.1 * row + 1 + offsets.get(code, 7 + j)}" for row in rows]
        for j, code in enumerate(expected)
    ]
    text = "\n".join([header, *map(separator.join, zip(*columns, strict=True)), ""])
    schema = get_schema(parse_table(text.encode(), "table.txt"))
    assert "".join(ROLE_CODES[info.role] for info in schema.columns) == expected
    assert (schema.grid.axis, schema.grid.unit) == (axis, unit)


@pytest.mark.parametrize("name", ["sigma0", "P0_std", "P0_sigma", "shotnoise", "dP0", "weight"])
def test_auxiliary_column_is_not_data(multipoles, name):
    write_tables((np.c_[K, p0, p2] for p0, p2 in multipoles), f"k P0 {name}")
    assert np.array_equal(lsscov.read_mocks("pk_*.txt").values, multipoles[:, 0])


def test_unknown_name_raises_and_lists_the_columns(multipoles):
    write_tables((np.c_[K, p0, p2] for p0, p2 in multipoles), "k P0 alpha")
    with pytest.raises(ValueError, match=r"P0 \(measurement\), alpha \(unknown\).*columns="):
        lsscov.read_mocks("pk_*.txt")
    mocks = lsscov.read_mocks("pk_*.txt", columns=["p_0", "ALPHA"])
    assert np.array_equal(mocks.values, multipoles.reshape(20, -1))


@pytest.mark.parametrize("header", ["k k_eff nmodes P0 shot", ""])
def test_mean_count_and_shot_noise_are_not_data(multipoles, rng, header):
    means = K * (1 + 1e-3 * rng.normal(size=(20, 12)))
    tables = [
        np.c_[K, mean, np.round(1e6 * K**2), p0, np.full(12, rng.uniform(3e3, 4e3))]
        for mean, p0 in zip(means, multipoles[:, 0], strict=True)
    ]
    write_tables(tables, header)
    for source in ("pk_*.txt", np.array(tables), tables):
        assert np.array_equal(lsscov.read_mocks(source).values, multipoles[:, 0])
    assert np.array_equal(lsscov.read_data("pk_3.txt").mean_x, means[3])


def test_constant_column_is_verified_in_every_mock(multipoles):
    write_tables(np.c_[K, p0, K * (index == 15)] for index, (p0, _) in enumerate(multipoles))
    with pytest.raises(ValueError, match=r"pk_15\.txt has column 2 = .*constant in the first"):
        lsscov.read_mocks("pk_*.txt")


def test_nearly_constant_column_without_a_name_raises(multipoles, rng):
    write_tables(np.c_[K, p0, rng.normal(1 / K, 1e-3)] for p0, _ in multipoles)
    with pytest.raises(ValueError, match=r"column 2 of pk_0\.txt varies by at most"):
        lsscov.read_mocks("pk_*.txt")


def test_mean_coordinate_may_vary_within_its_bin(multipoles, rng):
    write_tables((np.c_[rng.normal(K, 1e-4), p0] for p0, _ in multipoles), "k_eff P0")
    assert np.array_equal(lsscov.read_mocks("pk_*.txt").values, multipoles[:, 0])
    np.savetxt("pk_7.txt", np.c_[K + 0.0025, multipoles[7, 0]], header="k_eff P0")
    with pytest.raises(ValueError, match=r"pk_7\.txt has x = "):
        lsscov.read_mocks("pk_*.txt")


def test_headers_are_compared_across_files(multipoles):
    write_tables((np.c_[K, p0, p2] for p0, p2 in multipoles), "k [h/Mpc] P0 P2")
    np.savetxt("pk_12.txt", np.c_[multipoles[12, ::-1].T, K], header="$P_2$ $P_0$ k [h/Mpc]")
    mocks = lsscov.read_mocks("pk_*.txt")
    assert np.array_equal(mocks.values, multipoles.reshape(20, -1))
    assert (mocks.unit, mocks.bins.axes[0]) == ("h/Mpc", "k")
    for header, message in [("k [1/Mpc] P0 P2", "same unit"), ("k P0 P4", "has the columns")]:
        np.savetxt("pk_12.txt", np.c_[K, multipoles[12].T], header=header)
        with pytest.raises(ValueError, match=rf"pk_12\.txt.*{message}"):
            lsscov.read_mocks("pk_*.txt")


def test_headers_are_compared_if_the_first_file_has_none(multipoles):
    write_tables((np.c_[K, p0, p2] for p0, p2 in multipoles), "k P0 P2")
    np.savetxt("pk_0.txt", np.c_[K, multipoles[0].T])
    np.savetxt("pk_12.txt", np.c_[K, multipoles[12, ::-1].T], header="k P2 P0")
    with pytest.raises(ValueError, match=r"pk_12\.txt has the columns"):
        lsscov.read_mocks("pk_*.txt")


def test_latin_1_byte_keeps_the_other_names(multipoles):
    header = "k \N{MICRO SIGN} sigma"
    for encoding in ("utf-8", "latin-1"):
        np.savetxt("pk.txt", np.c_[K, multipoles[0].T], header=header, encoding=encoding)
        assert np.array_equal(lsscov.read_data("pk.txt").values, multipoles[0, 0])


@pytest.mark.parametrize("header", ["k1 k2 k3 B", ""])
def test_bispectrum_has_three_coordinates(multipoles, rng, header):
    triangles = np.array([(a, b, c) for a in K[:4] for b in K[:4] for c in K[:4] if a <= b <= c])
    values = rng.normal(size=(20, len(triangles)))
    write_tables((np.c_[triangles, row] for row in values), header)
    mocks = lsscov.read_mocks("pk_*.txt")
    assert np.array_equal(mocks.x, triangles)
    assert np.array_equal(mocks.cut(0, K[2]).values, values[:, triangles[:, 2] <= K[2]])
    data = lsscov.read_data("pk_0.txt", **({} if header else {"x_column": [0, 1, 2]}))
    assert np.array_equal(data.x, triangles)
    if not header:
        with pytest.raises(ValueError, match="further coordinates"):
            lsscov.read_data("pk_0.txt")


def test_column_of_words_labels_the_rows(multipoles):
    def write_mock(index, labels):
        pairs = zip(labels, multipoles[index], strict=True)
        rows = [f"{label},{k},{p},ok," for label, pk in pairs for k, p in zip(K, pk, strict=True)]
        Path(f"pk_{index}.csv").write_text("\n".join(["pole,k,P,remark,unused", *rows, ""]))

    for index in range(20):
        write_mock(index, ["P0", "P2"])
    mocks = lsscov.read_mocks("pk_*.csv")
    assert np.array_equal(mocks.values, multipoles.reshape(20, -1))
    assert mocks.labels[::12].tolist() == ["P:P0", "P:P2"]
    write_mock(15, ["P2", "P0"])
    with pytest.raises(ValueError, match=r"pk_15\.csv has pole"):
        lsscov.read_mocks("pk_*.csv")


def test_multipole_column_labels_the_rows(multipoles):
    table = np.c_[np.repeat([0, 2], 12), np.tile(K, 2), multipoles[0].ravel()]
    np.savetxt("pk.txt", table, header="ell k P")
    data = lsscov.read_data("pk.txt")
    assert np.array_equal(data.x, np.tile(K, 2))
    assert np.array_equal(data.cut({"ell2": (0, K[3])}).values, table[:16, 2])


@pytest.mark.parametrize("edges", [np.geomspace(0.05, 5, 11), np.linspace(0.2, 5, 11)])
@pytest.mark.parametrize(
    ("header", "columns"),
    [
        ("theta_min theta_max w", [0, 1]), ("theta_hi theta_lo w", [1, 0]), ("", [0, 1]),
        ("theta1 theta2 w", [0, 1]), ("theta_left w", [0]), ("upper_edge w", [1]),
    ],
)  # fmt: skip
def test_edge_columns_give_the_edges(tmp_path, edges, header, columns):
    limits = np.c_[edges[:-1], edges[1:]]
    np.savetxt(tmp_path / "w.txt", np.c_[limits[:, columns], 1 / edges[1:]], header=header)
    data = lsscov.read_data(tmp_path / "w.txt")
    assert_allclose(data.edges, edges)
    assert np.array_equal(data.values, 1 / edges[1:])


def test_one_edge_of_irregular_bins_raises(tmp_path):
    np.savetxt(tmp_path / "w.txt", np.c_[[1, 2, 5, 10, 12], np.ones(5)], header="theta_min w")
    with pytest.raises(ValueError, match="outermost edge is unknown"):
        lsscov.read_data(tmp_path / "w.txt")


@pytest.mark.parametrize("number_format", ["%.3g", "%.2e", "%.2f"])
def test_rounded_logarithmic_centres_give_edges(number_format):
    edges = np.geomspace(0.05, 5, 11)
    centres = np.array([float(number_format % x) for x in np.sqrt(edges[1:] * edges[:-1])])
    assert_allclose(infer_rounded_limits(centres), np.c_[edges[:-1], edges[1:]], rtol=0.01)


@pytest.mark.parametrize(
    "centres", [[1, 2, 5, 10, 20, 50], [0.1, 0.2, 0.3, 0.5, 0.8, 1.3], [1.01, 2.02, 4.35, 8.08]]
)
def test_irregular_centres_give_no_edges(centres):
    assert np.isnan(infer_rounded_limits(np.array(centres, float))).all()


@pytest.mark.parametrize(
    ("header", "offsets"),
    [
        ("z nz", [0.5]), ("z_bin_left n_of_z", [0]), ("# binstart, density", [0]),
        ("zmax dNdz", [1]), ("z is the lower edge of each bin\nz n(z)", [0]),
        ("bin z nz", [None, 0.5]), ("", [None, 0.5]), ("z_mid z_lo z_hi BIN1", [0.5, 0, 1]),
        ("i zlow zhigh N", [None, 0, 1]),
    ],
)  # fmt: skip
def test_nz_is_read_at_bin_centres(tmp_path, header, offsets):
    index = np.arange(30)
    nz = np.round(1e4 * np.exp(-(((index - 14) / 4) ** 2)))
    columns = [index + 1 if offset is None else 0.05 * (index + offset) for offset in offsets]
    np.savetxt(tmp_path / "nz.txt", np.column_stack([*columns, nz]), header=header)
    z, actual = lsscov.read_nz(tmp_path / "nz.txt")
    assert_allclose(z, 0.05 * (index + 0.5))
    assert np.array_equal(actual, nz)


def test_nz_ignores_errors_and_rejects_a_comoving_density(tmp_path):
    table = np.c_[K, np.sin(40 * K), np.cos(K)]
    np.savetxt(tmp_path / "nz.txt", table, header="z nz nz_err")
    assert np.array_equal(lsscov.read_nz(tmp_path / "nz.txt")[1], table[:, 1])
    np.savetxt(tmp_path / "nz.txt", table, header="z nbar wfkp")
    with pytest.raises(ValueError, match="not a comoving density"):
        lsscov.read_nz(tmp_path / "nz.txt")


def test_fortran_three_digit_exponent(tmp_path):
    (tmp_path / "nz.txt").write_text("0.1 0.12345-120\n0.5 0.25000E+00\n0.6 0.50000+101\n")
    assert lsscov.read_nz(tmp_path / "nz.txt")[1].tolist() == [0.12345e-120, 0.25, 0.5e101]
