"""pandas, xarray and astropy objects as sources."""

import numpy as np
import pytest

import lsscov

pd = pytest.importorskip("pandas")
xr = pytest.importorskip("xarray")
tables = pytest.importorskip("astropy.table")

K = np.linspace(0.025, 0.275, 6)
VALUES = np.random.default_rng(5).normal(100, 5, (30, 12))
P0, P2, CUBE = VALUES[:, :6], VALUES[:, 6:], VALUES.reshape(30, 2, 6)
DATA = lsscov.Measurement("data", np.arange(12.0) + 90, None, lsscov.Bins(K, labels=["P0", "P2"]))
INDEX = pd.MultiIndex.from_product([["P0", "P2"], K], names=["statistic", "k"])
ARRAY = xr.DataArray(CUBE, {"ell": [0, 2], "k": K}, ("mock", "ell", "k"), name="power")
DATASET = xr.Dataset(
    {
        "P0": (("sim", "k"), P0),
        "P2": (("k", "sim"), P2.T),
        "sigma_P0": (("sim", "k"), P0 / 10),
        "omega_m": ("sim", P0[:, 0]),
    },
    {"k": ("k", K, {"units": "h/Mpc"}), "nmodes": ("k", np.arange(6) ** 2)},
)
FRAMES = [pd.DataFrame({"k": K, "P0": a, "err": K, "P2": b}) for a, b in zip(P0, P2, strict=True)]
LONG = pd.concat([frame.assign(mock=number) for number, frame in enumerate(FRAMES)])
TIDY = pd.DataFrame(VALUES, columns=INDEX).rename_axis("mock").stack([0, 1]).rename("value")

MULTIPOLES = {
    "columns with levels": pd.DataFrame(VALUES, columns=INDEX),
    "index with levels": pd.DataFrame(VALUES.T, INDEX),
    "nullable": pd.DataFrame(VALUES, columns=INDEX).convert_dtypes(),
    "long": LONG,
    "long, indexed": LONG.set_index(["mock", "k"]),
    "long series": TIDY,
    "long with words": TIDY.reset_index(),
    "list of frames": FRAMES,
    "list of series": [pd.Series(row, INDEX) for row in VALUES],
    "list of tables": list(map(tables.Table.from_pandas, FRAMES)),
    "array": ARRAY,
    "array, transposed": ARRAY.transpose("k", "mock", "ell"),
    "array, by elimination": ARRAY.rename(mock="box").transpose("k", "ell", "box"),
    "array, stacked": ARRAY.stack(bin=("ell", "k")),
    "list of arrays": list(ARRAY),
    "list of blocks": [ARRAY[:29], ARRAY[29:]],
    "dataset": DATASET,
    "vector columns": tables.Table({"k": np.tile(K, (30, 1)), "P0": P0, "P2": P2}),
    "vector columns, transposed": tables.QTable({"k": K, "P0": P0.T, "P2": P2.T}),
}


@pytest.mark.parametrize("name", MULTIPOLES)
def test_multipoles_keep_their_bins(name):
    mocks = lsscov.read_mocks(MULTIPOLES[name])
    np.testing.assert_array_equal(mocks.values, VALUES)
    np.testing.assert_array_equal(mocks.x, np.tile(K, 2))
    np.testing.assert_allclose(mocks.edges, np.linspace(0, 0.3, 7), atol=1e-12)
    estimate = lsscov.estimate(MULTIPOLES[name])
    np.testing.assert_allclose(estimate.covariance, np.cov(VALUES.T), atol=1e-11)
    swapped = DATA.select(np.roll(np.arange(12), 6))
    np.testing.assert_array_equal(estimate.likelihood(swapped, 1).data, DATA.values)


@pytest.mark.parametrize(
    "source",
    [
        pd.DataFrame(P0, columns=K),
        pd.DataFrame(P0, columns=[f"{k:.3f}" for k in K]),
        pd.DataFrame(P0.T, pd.Index(K, name="k")),
        pd.DataFrame(P0.T, K, [f"mock_{i}" for i in range(30)]),
        tables.Table({"k": K} | {f"mock{i}": row for i, row in enumerate(P0)}),
        DATASET.P0.T,
    ],
)
def test_mocks_are_along_the_axis_that_is_not_x(source):
    mocks = lsscov.read_mocks(source, x_range=(0.05, 1))
    np.testing.assert_array_equal(mocks.values, P0[:, 1:])
    np.testing.assert_allclose(mocks.x, K[1:])


@pytest.mark.parametrize("convert", [pd.DataFrame, xr.DataArray])
def test_without_labels_rows_are_mocks(convert):
    np.testing.assert_array_equal(lsscov.read_mocks(convert(VALUES)).values, VALUES)
    np.testing.assert_array_equal(lsscov.read_mocks(convert(VALUES.T), mock_axis=1).values, VALUES)
    assert lsscov.read_mocks(convert(VALUES)).x is None


@pytest.mark.parametrize("convert", [pd.DataFrame, tables.Table])
def test_named_quantities_are_aligned_by_name(convert):
    names = ["alpha_par", "alpha_perp", "fs8"]
    source = convert({"seed": np.arange(30) * 7} | dict(zip(names, VALUES.T, strict=False)))
    estimate = lsscov.estimate(source)
    assert estimate.labels.tolist() == names
    np.testing.assert_allclose(estimate.covariance, np.cov(VALUES.T[:3]))
    data = lsscov.read_data(pd.Series([3.0, 2, 1], names[::-1]))
    assert estimate.likelihood(data, 1).data.tolist() == [1, 2, 3]
    selected = lsscov.read_mocks(source, columns=["fs8", "alpha_par"])
    np.testing.assert_array_equal(selected.values, VALUES[:, [2, 0]])
    assert lsscov.estimate(source, x=K[:3]).labels is None


def test_blocks_of_rows_must_have_the_same_columns():
    frame = pd.DataFrame(VALUES[:, :3], columns=["a", "b", "c"])
    blocks = [frame[:29], frame[29:]]
    np.testing.assert_array_equal(lsscov.read_mocks(iter(blocks)).values, VALUES[:, :3])
    with pytest.raises(lsscov.AlignmentError, match="item 1"):
        lsscov.estimate([blocks[0], blocks[1][["b", "a", "c"]]])


def test_the_index_matches_realisations():
    numbers = np.arange(30) + 100
    first = lsscov.read_mocks(pd.DataFrame(P0, numbers, K))
    second = lsscov.read_mocks(
        DATASET.P2.assign_coords(sim=numbers).isel(sim=slice(None, None, -1))
    )
    np.testing.assert_array_equal(lsscov.join_vectors({"a": first, "b": second}).values, VALUES)
    assert first.names[0] == "mock 100"


@pytest.mark.parametrize(
    "source",
    [
        FRAMES[0],
        FRAMES[0].set_index("k"),
        pd.Series(VALUES[0], INDEX),
        TIDY[0].reset_index(),
        ARRAY[0].T,
        DATASET.isel(sim=0),
        tables.Table.from_pandas(FRAMES[0]),
    ],
)
def test_measurements(source):
    data = lsscov.read_data(source).select(np.roll(np.arange(12), 6))
    likelihood = lsscov.Covariance(np.eye(12), bins=DATA.bins).likelihood(data)
    np.testing.assert_array_equal(likelihood.data, VALUES[0])
    assert lsscov.read_data(source, x_range=(0, 0.2)).n_bins == 8


def test_units_edges_and_several_coordinates():
    assert lsscov.estimate(DATASET).unit == "h/Mpc"
    table = tables.QTable({"theta": K, "w": P0[0]}, units={"theta": "arcmin"})
    assert lsscov.read_data(table).unit == "arcmin"
    edges = np.array([0, 1, 3, 4, 8, 9, 20.0])
    coordinates = {"s_min": ("bin", edges[:-1]), "s_max": ("bin", edges[1:])}
    array = xr.DataArray(P0, coordinates, ("mock", "bin"))
    np.testing.assert_array_equal(lsscov.estimate(array).edges, edges)
    wedges = xr.DataArray(CUBE, {"s": [10.0, 20], "mu": K}, ("mock", "s", "mu"))
    np.testing.assert_array_equal(lsscov.estimate(wedges).x[7], [20, K[1]])


def test_columns_choose_variables_or_blocks():
    for source, name in [(DATASET, "P2"), (ARRAY, "ell2"), (LONG, "P2"), (FRAMES, "P2")]:
        np.testing.assert_array_equal(lsscov.read_mocks(source, columns=name).values, P2)


def test_a_column_of_paths_is_not_data(mock_files, tmp_path):
    paths = pd.Series([str(path) for path in tmp_path.glob("pk_*.txt")])
    np.testing.assert_allclose(lsscov.read_mocks(paths).values, mock_files[1])


def test_a_cluster_receives_the_mocks_along_axis_0():
    distributed = pytest.importorskip("distributed")
    with distributed.Client(processes=False, n_workers=1, dashboard_address=None) as client:
        for source, axis in [(DATASET.chunk(sim=7), None), (VALUES.T, 1)]:
            estimate = lsscov.estimate(source, mock_axis=axis, client=client)
            np.testing.assert_allclose(estimate.covariance, np.cov(VALUES.T), atol=1e-11)


UNNAMED = xr.DataArray(CUBE, {"k": K}, ("box", "tracer", "k"))


def test_mock_axis_resolves_an_ambiguity():
    mocks = lsscov.read_mocks(UNNAMED.transpose("k", "tracer", "box"), mock_axis="box")
    np.testing.assert_array_equal(mocks.values, VALUES)
    assert mocks.labels[[0, 6]].tolist() == ["tracer0", "tracer1"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (UNNAMED, "as mock_axis"),
        (ARRAY[0], "use read_data"),
        (pd.DataFrame(CUBE[0], ["P0", "P2"], K), "use read_data"),
        (pd.Series(P0[0], K), "one vector"),
        (FRAMES[0], "read_data|files of all mocks"),
        (TIDY[:-1], "11 rows for mock 29"),
        (DATASET.assign(other=DATASET.P0), "columns="),
        (tables.Table({"k": K + np.eye(30, 6), "P0": P0}), "k = .* in mock 1"),
        ([FRAMES[0], FRAMES[1].assign(k=K + 1)], "item 1"),
        ([FRAMES[0], VALUES[0]], "item 1 is a ndarray"),
        (tables.Table({"P0": np.ma.masked_greater(P0, 110)}), "nan"),
        (pd.DataFrame(P0, columns=K).convert_dtypes().mask(P0 > 110), "nan"),
        (pd.DataFrame(P0 + 1j, columns=K), "real numbers"),
        (pd.DataFrame(), "no column of numbers"),
    ],
)
def test_invalid_sources_raise(source, message):
    with pytest.raises(ValueError, match=message):
        lsscov.estimate(source)


def test_mocks_are_not_a_measurement():
    for source in (ARRAY, TIDY, LONG):
        with pytest.raises(ValueError, match="mock"):
            lsscov.read_data(source)


def test_a_long_table_with_few_bins_is_read_alike_from_a_file(tmp_path):
    LONG.to_csv(tmp_path / "long.csv", index=False)
    np.testing.assert_allclose(lsscov.read_mocks(tmp_path / "long.csv").values, VALUES)


def test_a_quantity_named_like_an_error_is_not_dropped():
    frame = pd.DataFrame(VALUES[:, :3], columns=["alpha", "epsilon", "f_sigma8"])
    for source in (frame, frame.rename_axis("mock").to_xarray()):
        with pytest.raises(ValueError, match=r"f_sigma8.*columns="):
            lsscov.estimate(source)
        mocks = lsscov.read_mocks(source, columns=["f_sigma8", "alpha"])
        np.testing.assert_array_equal(mocks.values, VALUES[:, [2, 0]])
        assert mocks.labels.tolist() == ["f_sigma8", "alpha"]
