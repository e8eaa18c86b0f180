"""Which axis of a file or an array holds the mocks."""

import numpy as np
import pytest

import lsscov

K = 0.0225 + 0.005 * np.arange(40)


@pytest.fixture
def multipoles(rng, tmp_path, monkeypatch):
    """Shape (mocks, multipoles, bins) = (60, 3, 40). The working directory becomes tmp_path."""
    monkeypatch.chdir(tmp_path)
    return 1e3 / K * ([[1], [0.5], [0.1]] + 0.04 * rng.normal(size=(60, 3, 40)))


def save_table(name, table):
    (np.save if name.endswith("npy") else np.savetxt)(name, table)


@pytest.mark.parametrize("name", ["stack.txt", "stack.npy"])
@pytest.mark.parametrize("has_x", [False, True])
def test_mocks_as_columns_need_mock_axis(multipoles, name, has_x):
    p0 = multipoles[:, 0]
    save_table(name, np.c_[K, p0.T] if has_x else p0.T)
    for options in ({}, {"stacked": True}):
        with pytest.raises(ValueError, match=rf"rows of {name} are not mocks.*mock_axis=1"):
            lsscov.estimate(name, **options)
    mocks = lsscov.read_mocks(name, mock_axis=1)
    assert np.array_equal(mocks.values, p0)
    assert np.array_equal(mocks.x, K) if has_x else mocks.x is None


def test_mock_axis_of_arrays(multipoles):
    assert np.array_equal(
        lsscov.read_mocks(multipoles[:, 0].T, mock_axis=1).values, multipoles[:, 0]
    )
    mocks = lsscov.read_mocks(np.moveaxis(multipoles, 0, 2), mock_axis=-1, x=K)
    assert np.array_equal(mocks.values, multipoles.reshape(60, -1))
    with pytest.raises(ValueError, match=r"mock_axis is 3"):
        lsscov.read_mocks(multipoles, mock_axis=3)


def test_header_names_the_mock_columns(multipoles):
    header = "k_min k_max " + " ".join(f"mock_{index}" for index in range(60))
    np.savetxt("stack.txt", np.c_[K - 0.0025, K + 0.0025, multipoles[:, 0].T], header=header)
    mocks = lsscov.read_mocks("stack.txt", x_range=(0, 0.1))
    assert np.array_equal(mocks.values, multipoles[:, 0, :16])
    np.testing.assert_allclose(mocks.edges, 0.02 + 0.005 * np.arange(17))


def test_mocks_listed_one_under_another(multipoles):
    rows = [np.c_[np.full(40, index), K, mock.T] for index, mock in enumerate(multipoles)]
    np.savetxt("all.csv", np.vstack(rows), delimiter=",", header="mock,k,P0,P2,P4", comments="")
    mocks = lsscov.read_mocks("all.csv", columns=["P0", "P4"])
    assert np.array_equal(mocks.values, multipoles[:, ::2].reshape(60, -1))
    np.savetxt("all.csv", np.vstack(rows)[:-1], header="mock k P0 P2 P4")
    with pytest.raises(ValueError, match="39 rows for mock59"):
        lsscov.read_mocks("all.csv")


@pytest.mark.parametrize("name", ["stack.txt", "stack.npy"])
@pytest.mark.parametrize("second_x", [K, K[:30], 10.0 + 5 * np.arange(30)])
def test_first_row_of_x_is_not_a_mock(multipoles, name, second_x):
    values, x = np.c_[multipoles[:, 0], multipoles[:, 1, : len(second_x)]], np.r_[K, second_x]
    save_table(name, np.vstack([x, values]))
    mocks = lsscov.read_mocks(name)
    assert np.array_equal(mocks.values, values)
    assert np.array_equal(mocks.x, x)


@pytest.mark.parametrize(
    "header", ["mock,b1,b2,b3,b4", "seed,a,b,c,d", ",k0,k1,k2,k3", ",0,1,2,3", ",0.1,0.2,0.3,0.4"]
)
def test_header_names_the_mock_numbers(multipoles, rng, header):
    numbers = rng.permutation(1000)[:60] if header[0] != "," else np.arange(60)
    table = np.c_[numbers, multipoles[:, 0, :4]]
    np.savetxt("stack.csv", table, ["%d"] + ["%.18e"] * 4, ",", header=header, comments="")
    mocks = lsscov.read_mocks("stack.csv")
    assert np.array_equal(mocks.values, multipoles[:, 0, :4])
    assert mocks.x.tolist() == [0.1, 0.2, 0.3, 0.4] if "." in header else mocks.x is None


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("a,b,mock", "{1},{2},{0}"),
        ("name,a,b,weight", "run_{0},{1},{2},0.5"),
        ("", "run_{0},{1},{2}"),
    ],
)
def test_labels_and_mock_numbers_in_any_column(multipoles, header, row):
    values = multipoles[:, 0, :2]
    with open("stack.csv", "w") as file:
        print(header, *(row.format(i, *mock) for i, mock in enumerate(values)), sep="\n", file=file)
    assert np.array_equal(lsscov.read_mocks("stack.csv").values, values)


def test_unnamed_column_of_distinct_integers_raises(multipoles, rng):
    np.save("stack.npy", np.c_[rng.permutation(10**5)[:60], multipoles[:, 0]])
    with pytest.raises(ValueError, match="could number the mocks or be a bin"):
        lsscov.estimate("stack.npy")
    np.save("stack.npy", np.c_[rng.permutation(60), multipoles[:, 0]])
    assert np.array_equal(lsscov.read_mocks("stack.npy").values, multipoles[:, 0])


def test_other_positions_of_x_and_mock_numbers(multipoles):
    p0 = multipoles[:, 0]
    for name in ("stack.txt", "stack.npy"):
        for table in (np.c_[p0, np.arange(60)], np.vstack([K[::-1], p0])):
            save_table(name, table)
            assert np.array_equal(lsscov.read_mocks(name).values, p0)
        save_table(name, p0.T[:6])
        with pytest.raises(ValueError, match="mock_axis=1"):
            lsscov.estimate(name)
    for array in (np.c_[K, p0.T], np.c_[np.arange(60), p0]):
        with pytest.raises(ValueError, match="regular grid and not a bin"):
            lsscov.estimate(array)


def test_stacks_of_counts(multipoles, rng):
    counts = rng.poisson([0.004, 3, 12, 40, 120, 300], size=(500, 6))
    np.save("counts.npy", counts)
    np.savetxt("counts.csv", counts, "%d", ",", header="a,b,c,d,e,f", comments="")
    for name in ("counts.npy", "counts.csv"):
        assert np.array_equal(lsscov.read_mocks(name).values, counts)


@pytest.mark.parametrize("n_mocks", [4, 8, 12, 30])
def test_random_stack_is_read_or_rejected(multipoles, rng, n_mocks):
    rejected_count = 0
    for _ in range(100):
        values = rng.normal(size=(n_mocks, 7))
        np.save("stack.npy", values)
        try:
            assert np.array_equal(lsscov.read_mocks("stack.npy").values, values)
        except ValueError:
            rejected_count += 1
    assert rejected_count <= (12 if n_mocks == 4 else 0)  # 1 in 24 has an increasing column


def test_list_of_multipole_arrays(multipoles):
    for convert in (list, iter):
        for options in ({}, {"stacked": True}):
            with pytest.raises(ValueError, match=r"are not mocks.*stacked=False"):
                lsscov.estimate(convert(multipoles), x=K, **options)
        mocks = lsscov.read_mocks(convert(multipoles), x=K, stacked=False)
        assert np.array_equal(mocks.values, multipoles.reshape(60, -1))
    for index, mock in enumerate(multipoles):
        np.save(f"{index}.npy", mock)
    with pytest.raises(ValueError, match="are not mocks"):
        lsscov.estimate("*.npy", stacked=True)
    assert np.array_equal(lsscov.read_mocks("*.npy", x=K).values, multipoles.reshape(60, -1))


def test_list_of_equal_blocks(multipoles):
    p0 = multipoles[:, 0]
    assert np.array_equal(lsscov.read_mocks(np.split(p0, 3)).values, p0)
    with pytest.raises(ValueError, match="stacked=False if each array"):
        lsscov.estimate(np.split(p0, 20))
    assert np.array_equal(lsscov.read_mocks(np.split(p0, 20), stacked=True).values, p0)


def test_advice_for_a_varying_x_gives_no_wrong_result(multipoles, rng):
    for index, mock in enumerate(multipoles):
        np.savetxt(f"{index}.txt", np.c_[rng.normal(K, 1e-4), mock.T])
    with pytest.raises(ValueError, match="x_column=None and list the measurements"):
        lsscov.estimate("*.txt")
    for options in ({"x_column": None}, {"stacked": True}):
        with pytest.raises(ValueError, match=r"0\.txt"):
            lsscov.estimate("*.txt", **options)
    mocks = lsscov.read_mocks("*.txt", x_column=None, columns=[1, 2, 3])
    assert np.array_equal(mocks.values, multipoles.reshape(60, -1))


def test_inspect_source_reports_every_column(multipoles):
    for index, (p0, p2, p4) in enumerate(multipoles):
        np.savetxt(f"{index}.txt", np.c_[K, p0, p2, p4], header="k [h/Mpc] P0 P2 sigma")
    report = lsscov.inspect_source("*.txt", columns="P0")
    assert (report.format, report.n_mocks, report.bins.unit) == ("text", 60, "h/Mpc")
    np.testing.assert_allclose(report.bins.edges, 0.02 + 0.005 * np.arange(41))
    assert report.columns == (
        ("k", "coordinate", False, "by name"),
        ("P0", "measurement", True, "in columns"),
        ("P2", "measurement", False, "not in columns"),
        ("sigma", "error", False, "by name"),
    )
    assert "k from 0.0225 to 0.2175 h/Mpc (edges 0.02 to 0.22)" in str(report)
    np.savetxt("data.dat", np.c_[K, multipoles[0].T])
    assert len(lsscov.inspect_source("data.dat").bins) == 120


def test_parameters_named_sigma_are_data_in_a_stack(tmp_path, rng):
    values, path = rng.normal(1, 0.1, (50, 5)), tmp_path / "fits.csv"
    header = "alpha,sigma_alpha,f_sigma8,f_sigma8_err,sigma_nl"
    np.savetxt(path, values, delimiter=",", header=header, comments="")
    np.testing.assert_array_equal(lsscov.read_mocks(path).values, values[:, ::2])
