"""Files that other libraries write, against the values that those libraries hold."""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import lsscov

h5py = pytest.importorskip("h5py")
fits = pytest.importorskip("astropy.io.fits")

FILES = Path(__file__).parent / "files"


def read_dataset(path, key):
    with h5py.File(path) as file:
        return file[key][()]


def test_pycorr_wedges():
    table = np.loadtxt(FILES / "pycorr_wedges.txt")
    data = lsscov.read_data(FILES / "pycorr_wedges.txt")
    assert np.array_equal(data.values, table[:, 2:].T.ravel())
    assert_allclose(data.edges, np.linspace(0, 100, 11))
    with tarfile.open(path := FILES / "pycorr_wedge_mocks.tar.gz") as archive:
        mocks = [np.loadtxt(archive.extractfile(m))[:, 2:].T.ravel() for m in archive if m.isfile()]
    assert_allclose(lsscov.estimate(path).covariance, np.cov(np.transpose(mocks)), atol=1e-12)


@pytest.mark.parametrize(
    ("name", "axis", "columns"),
    [
        ("pycorr_smu", "s,mu", [0, 2]),
        ("pycorr_rppi", "rp,pi", [0, 2]),
        ("pypower_wedges", "k,mu", [1, 3]),
    ],
)
def test_two_coordinates_reach_the_bins(name, axis, columns):
    table = np.loadtxt(FILES / f"{name}.txt", dtype=complex).real
    data = lsscov.read_data(FILES / f"{name}.txt")
    assert_allclose(data.values, table[:, -1])
    assert np.array_equal(data.x, table[:, columns])
    assert set(data.bins.axes) == {axis}


def test_pycorr_rounded_logarithmic_midpoints():
    data = lsscov.read_data(FILES / "pycorr_log_fmt6.txt")
    assert_allclose(data.edges, np.geomspace(0.1, 30, 11), rtol=1e-4)


@pytest.mark.parametrize("name", ["pypower_xi.txt", "pypower_xi_real.txt"])
def test_pypower_correlation_multipoles(name):
    table = np.loadtxt(FILES / name, dtype=complex).real
    for options in ({}, {"columns": ["xi0", "xi2"]}):
        data = lsscov.read_data(FILES / name, **options)
        assert np.array_equal(
            [data.x, data.values], [np.tile(table[:, 1], 2), table[:, 3:].T.ravel()]
        )


def test_lsstypes_leaves():
    path = FILES / "lsstypes_pole1.h5"
    assert np.array_equal(lsscov.read_data(path).values, read_dataset(path, "value").imag)
    data = lsscov.read_data(FILES / "lsstypes_no_edges.h5")
    assert (data.x.tolist(), data.values.tolist()) == ([1, 2, 3, 4], [1] * 4)


@pytest.mark.parametrize(("name", "axis"), [("theta", "theta"), ("smu", "s,mu")])
def test_lsstypes_pair_counts_give_the_correlation(name, axis):
    path = FILES / f"lsstypes_counts_{name}.h5"
    dd, rr = (read_dataset(path, f"{pair}/normalized_counts").ravel() for pair in ("DD", "RR"))
    data = lsscov.read_data(path)
    assert_allclose(data.values, dd / rr - 1)
    assert set(data.bins.axes) == {axis}


def test_lsstypes_jackknife_counts_with_shifted_randoms(tmp_path, rng):
    types = pytest.importorskip("lsstypes.types")
    limits = np.c_[:5, 1:6] * 10.0

    def generate_counts():
        return types.Count2(
            counts=rng.uniform(50, 100, 5), norm=np.full(5, rng.uniform(5, 6)),
            s=limits.mean(axis=1), s_edges=limits, coords=["s"],
        )  # fmt: skip

    counts = {
        name: types.Count2Jackknife(*({i: generate_counts() for i in range(3)} for _ in range(3)))
        for name in ("DD", "DS", "SD", "SS", "RR")
    }
    correlation = types.Count2JackknifeCorrelation(estimator="landyszalay", **counts)
    correlation.write(tmp_path / "xi.h5")
    assert_allclose(lsscov.read_data(tmp_path / "xi.h5").values, correlation.value())


def test_lsstypes_covariance_has_its_bins():
    path = FILES / "lsstypes_cov.h5"
    covariance = lsscov.read_covariance(path, 100, columns="ell2")
    assert np.array_equal(covariance.covariance, read_dataset(path, "value")[10:, 10:])
    assert_allclose(covariance.x, read_dataset(path, "observable/2/k_edges").mean(axis=1))
    with pytest.raises(ValueError, match="not a measurement"):
        lsscov.read_data(path)


@pytest.mark.parametrize("options", [{"lsstypes": True}, {"like": FILES / "lsstypes_cov.h5"}])
def test_lsstypes_covariance_is_written(tmp_path, rng, options):
    limits = read_dataset(FILES / "lsstypes_cov.h5", "observable/0/k_edges")
    bins = lsscov.Bins(edges=limits, labels=["P0", "P2"], axis="k")
    estimate = lsscov.estimate(rng.normal(size=(60, 20))).with_bins(bins).select(np.r_[:8, 10:15])
    path = tmp_path / "covariance.h5"
    if "like" in options:
        options = {"like": shutil.copy(options["like"], tmp_path / "template.h5")}
        with h5py.File(options["like"], "a") as file:  # the observable alone is a measurement
            for name in ("name", "value"):
                del file[name]
            for name in list(file["observable"]):
                file.move(f"observable/{name}", name)
            del file["observable"]
        with pytest.raises(ValueError, match="trim=True"):
            lsscov.write_covariance(path, estimate, **options)
    lsscov.write_covariance(path, estimate, matrix="effective", n_params=2, trim=True, **options)
    effective = estimate.effective_covariance(2).matrix
    assert np.array_equal(read_dataset(path, "value"), effective)
    assert np.array_equal(read_dataset(path, "observable/2/k_edges"), limits[:5])
    restored = lsscov.read_covariance(path)
    assert_allclose(restored.covariance, estimate.covariance)
    assert restored.n_mocks == 60
    written = pytest.importorskip("lsstypes").read(path)
    assert np.array_equal(written.at.observable.get(ells=2).value(), effective[8:, 8:])


@pytest.mark.parametrize("suffix", ["txt", "hdf5", "fits"])
@pytest.mark.parametrize("letters", ["NN", "NK", "KK", "NG", "KG", "GG", "NV", "KT", "NQ", "ZZ"])
def test_every_treecorr_type(tmp_path, rng, letters, suffix):
    treecorr = pytest.importorskip("treecorr")
    if suffix == "fits":
        pytest.importorskip("fitsio")
    fields = dict(zip(["x", "y", "k"], rng.uniform(size=(3, 300)), strict=True))
    fields |= {f"{name}{index}": rng.normal(size=300) for name in "gvtqz" for index in (1, 2)}
    catalogue = treecorr.Catalog(**fields, npatch=4, rng=rng)
    settings = {"min_sep": 1e-7, "max_sep": 0.5, "nbins": 4, "num_threads": 1}
    correlation = getattr(treecorr, f"{letters}Correlation")(
        var_method="jackknife", cross_patch_weight="match", **settings
    )
    correlation.process(*[catalogue] * len(set(letters)))
    options = {"write_cov": True, "write_patch_results": True}
    weights = correlation.weight
    if letters == "NN":
        options["rr"] = treecorr.NNCorrelation(**settings)
        x, y = rng.uniform(size=(2, 600))
        options["rr"].process(treecorr.Catalog(x=x, y=y, patch_centers=catalogue.patch_centers))
        correlation.calculateXi(rr=options["rr"])
        weights = options["rr"].weight
    correlation.write(path := str(tmp_path / f"xi.{suffix}"), precision=12, **options)
    data, expected = lsscov.read_data(path), correlation.getStat()
    is_empty = np.resize(weights == 0, len(expected))
    assert is_empty[0]
    assert_allclose(data.values, np.where(is_empty, np.nan, expected), rtol=1e-10)
    assert_allclose(data.edges, np.geomspace(1e-7, 0.5, 5))
    covariance, kept = lsscov.read_covariance(path, x_range=(0.01, 1)), data.x > 0.01
    assert_allclose(covariance.covariance, correlation.cov[np.ix_(kept, kept)], rtol=1e-10)
    assert (covariance.noise.name, covariance.n_mocks) == ("jackknife", 4)


def test_treecorr_two_dimensional_and_three_point(tmp_path, rng):
    treecorr = pytest.importorskip("treecorr")
    x, y, k = rng.uniform(size=(3, 100))
    catalogue = treecorr.Catalog(x=x, y=y, k=k)
    two_d = treecorr.KKCorrelation(max_sep=0.4, nbins=4, bin_type="TwoD", num_threads=1)
    three = treecorr.KKKCorrelation(min_sep=0.1, max_sep=0.5, nbins=2, nphi_bins=3, num_threads=1)
    two_d.process(catalogue)
    three.process(catalogue, algo="triangle")
    for correlation, coordinates in [
        (
            two_d,
            [
                (two_d.left_edges + two_d.right_edges) / 2,
                (two_d.top_edges + two_d.bottom_edges) / 2,
            ],
        ),
        (three, [three.d2nom, three.d3nom, three.phi]),
    ]:
        correlation.write(str(tmp_path / "xi.txt"), precision=12)
        data = lsscov.read_data(tmp_path / "xi.txt")
        assert_allclose(data.values, correlation.getStat(), rtol=1e-10)
        assert_allclose(data.x, np.reshape(coordinates, (len(coordinates), -1)).T, rtol=1e-10)


@pytest.mark.parametrize("suffix", ["txt", "hdf5"])
def test_treecorr_mock_with_an_empty_bin_raises(tmp_path, rng, suffix):
    columns = {"r_nom": 2.0 ** np.arange(4), "meanr": 2.0 ** np.arange(4)}
    values = rng.normal(size=(20, 4))
    for index, xi in enumerate(values):
        is_filled = (np.arange(4) > 0) | (index != 15)
        columns |= {"xi": xi * is_filled, "weight": rng.uniform(10, 20, 4) * is_filled}
        if suffix == "txt":
            np.savetxt(
                tmp_path / f"{index}.txt",
                np.transpose([*columns.values()]),
                header=" ".join(columns),
            )
        else:
            with h5py.File(tmp_path / f"{index}.hdf5", "w") as file:
                file.update(columns)
    assert np.array_equal(lsscov.read_mocks(tmp_path, x_range=(1.5, 9)).values, values[:, 1:])
    with pytest.raises(ValueError, match=rf"15\.{suffix} has nan in bin 0"):
        lsscov.estimate(tmp_path)


@pytest.mark.parametrize("name", ["treecorr_kg.txt", "treecorr_nv.txt"])
def test_treecorr_covariance_without_patch_count(name, tmp_path):
    expected = np.loadtxt(FILES / name, usecols=range(4))[4:]
    (tmp_path / name).write_bytes((FILES / name).read_bytes().replace(b"\n", b"\r"))
    assert np.array_equal(lsscov.read_covariance(tmp_path / name), expected)
    assert np.array_equal(lsscov.read_covariance(FILES / name), expected)
    assert lsscov.read_covariance(FILES / name, 16).noise.name == "jackknife"


def test_nbodykit_results(tmp_path):
    path = FILES / "nbodykit_2pcf.json"
    rows = json.loads(path.read_text())["corr"]["__data__"]
    assert lsscov.read_data(path).values.tolist() == [row[0] for row in rows]
    path = FILES / "nbodykit_no_shotnoise.json"
    state = json.loads(path.read_text())
    expected = [row[1]["__complex__"][0] for row in state["data"]["__data__"]]
    assert lsscov.read_data(path).values.tolist() == expected
    state["dims"], state["attrs"] = ["k", "mu"], {"shotnoise": 100}
    state["edges"].append({"__data__": [0, 0.5, 1]})
    state["data"] |= {
        "__shape__": [5, 2],
        "__data__": [[row, row] for row in state["data"]["__data__"]],
    }
    (tmp_path / "wedges.json").write_text(json.dumps({"power": state, "poles": None}))
    wedges = lsscov.read_data(tmp_path / "wedges.json")
    assert_allclose(wedges.values, np.repeat(expected, 2) - 100)
    assert_allclose(wedges.x[:3], [[0.01, 0.25], [0.01, 0.75], [0.03, 0.25]])


@pytest.mark.parametrize("name", ["sacc_interleaved", "sacc_counts", "sacc_xi_and_cl"])
def test_sacc_keeps_the_file_order(name):
    stored = pytest.importorskip("sacc").Sacc.load_fits(str(path := FILES / f"{name}.fits"))
    assert np.array_equal(lsscov.read_data(path).values, stored.mean)
    if stored.has_covariance():
        assert np.array_equal(lsscov.read_covariance(path), stored.covariance.dense)


def test_sacc_statistics_keep_their_own_units():
    stored = pytest.importorskip("sacc").Sacc.load_fits(str(path := FILES / "sacc_cl_only.fits"))
    tracer = stored.tracers["lens_0"]
    assert np.array_equal(lsscov.read_nz(path, "lens_0"), [tracer.z, tracer.nz])
    data = lsscov.read_data(FILES / "sacc_xi_and_cl.fits", columns="galaxy_density_xi")
    assert data.unit == "arcmin"
    assert_allclose(data.edges, np.geomspace(2.5, 250, 6))
    assert set(lsscov.read_data(FILES / "sacc_xi_and_cl.fits").bins.axes) == {"theta", "ell"}


def test_two_point_variants(tmp_path):
    path = FILES / "2pt_tscal.fits"
    assert_allclose(lsscov.read_data(path).values, fits.getdata(path, "wtheta")["VALUE"])
    path = FILES / "2pt_float_bins.fits"
    values = lsscov.read_data(path, columns="wtheta:1:1").values
    assert np.array_equal(values, fits.getdata(path, "wtheta")["VALUE"][:5])
    assert np.array_equal(lsscov.read_nz(path)[1], lsscov.read_nz(FILES / "2pt_checksum.fits")[1])
    path = FILES / "2pt_covmat_jk.fits"
    assert np.array_equal(lsscov.read_covariance(path), fits.getdata(path, "COVMAT_JK"))
    for name in ("2pt_checksum.fits", "2pt_tscal.fits"):
        points = lsscov.read_data(FILES / name).cut(5, 200)
        lsscov.write_covariance(
            tmp_path / name, np.eye(8), points=points, like=FILES / name, trim=True
        )
        assert_allclose(lsscov.read_data(tmp_path / name).values, points.values)
        with fits.open(tmp_path / name) as hdus:  # 0 is a mismatch
            assert all(hdu.verify_checksum() and hdu.verify_datasum() for hdu in hdus)


def test_byte_offsets_do_not_bypass_scaling(tmp_path, rng):
    """In the first file, the scaled values equal the stored values of another column."""
    stored = rng.normal(size=(12, 5))
    for index, row in enumerate(stored):
        records = np.rec.fromarrays([np.arange(5.0), row, 2 * stored[0]], names="k,P0,sigma")
        fits.BinTableHDU(records).writeto(path := tmp_path / f"{index}.fits")
        fits.setval(path, "TSCAL2", value=2.0, ext=1)
    assert_allclose(lsscov.read_mocks(tmp_path).values, 2 * stored)


def test_byte_offsets_do_not_bypass_links(tmp_path, rng):
    values = rng.normal(size=(12, 5))
    for index, row in enumerate(values):
        (directory := tmp_path / f"{index:02}").mkdir()
        with h5py.File(directory / "source.h5", "w") as file:
            file["xi"] = row
        with h5py.File(directory / "mock.h5", "w") as file:
            file["xi"], file["template"] = h5py.ExternalLink("source.h5", "xi"), values[0]
    assert np.array_equal(lsscov.read_mocks(tmp_path / "*/mock.h5", key="xi").values, values)


def test_hdf5_virtual_dataset_and_user_block(tmp_path):
    expected = read_dataset(FILES / "src.h5", "xi")
    assert np.array_equal(lsscov.read_data(FILES / "virtual.h5").values, expected)
    with pytest.raises((OSError, ValueError), match=r"src\.h5 does not exist"):
        lsscov.read_data(shutil.copy(FILES / "virtual.h5", tmp_path))
    path = FILES / "userblock.h5"
    assert np.array_equal(lsscov.read_mocks(path).values, read_dataset(path, "xi"))


def test_named_vectors_are_a_table(tmp_path, rng):
    k, (p0, p2) = np.arange(1, 7) / 100, rng.normal(size=(2, 6))
    columns = {"P0": p0, "P2": p2, "k": k, "nmodes": np.arange(6)}
    np.savez(tmp_path / "pk.npz", **columns)
    with h5py.File(tmp_path / "pk.h5", "w") as file:
        file.update(columns)
    for name in ("pk.npz", "pk.h5"):
        data = lsscov.read_data(tmp_path / name)
        assert np.array_equal([data.x, data.values], [np.tile(k, 2), np.r_[p0, p2]])


def write_euclid_table(path, name, columns, **header):
    hdu = fits.BinTableHDU(
        np.rec.fromarrays(list(columns.values()), names=list(columns)), name=name
    )
    hdu.header.update(TELESCOP="EUCLID", **header)
    hdu.writeto(path)
    return path


def test_euclid_power_spectrum_and_covariance(tmp_path, rng):
    k, values = np.arange(1, 7) / 100, rng.normal(size=(5, 6))
    columns = {"K": k, "K_EFF": 1.01 * k} | {f"PK{ell}": values[ell] for ell in range(5)}
    path = write_euclid_table(
        tmp_path / "pk.fits", "SPECTRUM", columns | {"NUM_MOD": np.arange(6.0)},
        TUNIT1="Center of the k bin [h/Mpc]",
    )  # fmt: skip
    assert np.isnan(lsscov.read_data(path).values[::6]).all()
    data = lsscov.read_data(path, columns=["PK0", "PK2"], x_range=(0.015, 1))
    assert np.array_equal(data.values, values[[0, 2], 1:].ravel())
    assert (data.unit, data.mean_x[0]) == ("h/Mpc", 1.01 * k[1])
    assert_allclose(data.edges, np.arange(1.5, 7) / 100)
    matrix, (i, j) = (
        np.cov(rng.normal(size=(12, 40))),
        rng.permutation(np.indices((12, 12)).reshape(2, -1), axis=1),
    )
    elements = {
        "KI": k[i % 6],
        "MULTIPOLE-I": i // 6 * 2,
        "KJ": k[j % 6],
        "MULTIPOLE-J": j // 6 * 2,
    }
    path = write_euclid_table(
        tmp_path / "cov.fits", "COVARIANCE", elements | {"COVARIANCE": matrix[i, j]}
    )
    assert np.array_equal(lsscov.read_covariance(path), matrix)
    covariance = lsscov.read_covariance(path, exact=True, x_range=(0.015, 1))
    chi2 = data.values @ np.linalg.solve(covariance.covariance, data.values)
    assert covariance.likelihood(data).chi2(np.zeros(10)) == pytest.approx(chi2)


def test_euclid_correlations_and_nz(tmp_path, rng):
    s, mu = np.repeat([5.0, 15, 25], 2), np.tile([0.25, 0.75], 3)
    xi = rng.normal(size=6)
    columns = {"SCALE_1D": s, "SCALE_2D": mu, "XI": xi}
    data = lsscov.read_data(
        write_euclid_table(tmp_path / "a.fits", "CORRELATION", columns, STAT="TWO_DIM_POL")
    )
    assert (data.bins.axes[0], data.x.tolist()) == ("s,mu", np.c_[s, mu].tolist())
    assert np.array_equal(data.cut(10, 30).values, xi[2:])
    columns = {"THETA": np.arange(1.0, 7), "WTHETA": xi, "WEIGHT": np.ones(6)}
    fits.setval(
        path := write_euclid_table(tmp_path / "b.fits", "POSPOS2D_1_2", columns),
        "THUNIT",
        value="arcmin",
    )
    data = lsscov.read_data(path)
    assert (data.unit, data.labels[0], data.values.tolist()) == (
        "arcmin",
        "WTHETA:1:2",
        xi.tolist(),
    )
    rows = np.zeros(2, [("BIN_ID", "i4"), ("N_Z", "f8", 3000)])
    rows["BIN_ID"], rows["N_Z"] = [1, 2], rng.uniform(size=(2, 3000))
    fits.BinTableHDU(rows).writeto(tmp_path / "nz.fits")
    z, nz = lsscov.read_nz(tmp_path / "nz.fits", 2)
    assert_allclose([z, nz], [0.001 + 0.002 * np.arange(3000), rows["N_Z"][1]])
