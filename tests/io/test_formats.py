import gzip
import json
import pickle
import shutil
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

import lsscov
from lsscov.io import batch

REPORTED = [
    "treecorr_nn.txt", "treecorr_nn_cov.txt", "treecorr_nn.fits", "pycorr_poles.txt",
    "pycorr_theta.txt", "pypower_poles.txt", "lsstypes_correlation_poles.h5",
    "lsstypes_spectrum_poles.h5", "cosmosis_2pt_wtheta.fits",
]  # fmt: skip


@pytest.fixture(autouse=True)
def require_h5py(request):
    """Skip the cases of HDF5 files without h5py."""
    if ".h5" in request.node.name or ".hdf5" in request.node.name:
        pytest.importorskip("h5py")


def as_floats(values):
    return np.array(values, dtype=float)


@pytest.mark.parametrize("name", REPORTED)
def test_each_file_reads_to_what_its_writer_reports(data, name, tmp_path):
    reported = json.loads((data / f"formats/{name}.json").read_text())
    (tmp_path / "no_suffix").write_bytes(gzip.compress((data / "formats" / name).read_bytes()))
    actual, rtol = (
        lsscov.read_data(tmp_path / "no_suffix"),
        1e-4 if "treecorr" in name and "txt" in name else 1e-11,
    )
    assert_allclose(actual.values, as_floats(reported["values"]).ravel(), rtol=rtol)
    mean = as_floats(reported.get("scale_mean", reported["scale"]))
    assert_allclose(actual.mean_x, np.resize(mean, len(actual.x)), rtol=rtol)
    if "scale_mean" in reported:
        assert_allclose(actual.x, np.resize(reported["scale"], len(actual.x)), rtol=rtol)
    edges = as_floats(
        reported.get("edges") or [*reported["edge_low"][:6], reported["edge_high"][5]]
    )
    assert_allclose(
        actual.edges, edges if edges.ndim == 1 else np.unique(edges), rtol=1e-10, atol=1e-12
    )
    assert actual.unit == (reported["units"] if reported["units"] in ("deg", "arcmin") else None)
    if "cov" in reported:
        assert_allclose(lsscov.read_covariance(data / "formats" / name), reported["cov"], rtol=rtol)


def test_nbodykit_and_quijote(data):
    path = data / "formats/nbodykit_pk_NGC.json"
    state = json.loads(path.read_text())
    poles = np.array(
        [
            [cell["__complex__"][0] for cell in row[1:4]]
            for row in state["poles"]["data"]["__data__"]
        ]
    )
    actual = lsscov.read_data(path)
    assert_allclose(
        actual.values, (poles - [state["attrs"]["shotnoise"], 0, 0]).T.ravel(), rtol=1e-14
    )
    assert_allclose(actual.edges, np.arange(40) / 100)
    assert np.array_equal(lsscov.read_data(path, columns="power_0").values, poles[:, 0])
    path = data / "formats/CF_m_1024_z=0.5.txt"
    assert np.array_equal(lsscov.read_data(path).values, np.loadtxt(path)[:, 1])


def test_sacc_in_both_containers(data, tmp_path):
    pytest.importorskip("h5py")
    sacc = pytest.importorskip("sacc")

    reference = sacc.Sacc.load(str(data / "des_y1/sacc_data.hdf5"))
    reference.save_fits(tmp_path / "y1.fits")
    for path in (data / "des_y1/sacc_data.hdf5", tmp_path / "y1.fits"):
        assert np.array_equal(lsscov.read_data(path).values, reference.mean)
        edges = np.geomspace(2.5, 250, 21)
        one = lsscov.read_data(path, columns="galaxy_density_xi:LENS1:lens1", edges=edges)
        assert np.array_equal(
            [one.x, one.values], reference.get_theta_xi("galaxy_density_xi", "lens1", "lens1")
        )
        assert (one.unit, one.edges.tolist()) == ("arcmin", edges[10:].tolist())
        block = lsscov.read_covariance(path, columns="galaxy_density_xi")
        assert np.array_equal(block, reference.covariance.dense[:54, :54])
        assert np.array_equal(lsscov.read_nz(path)[1][3], reference.tracers["lens3"].nz)


def write_sacc_mock(path, values, angles, order, windows=False):
    sacc = pytest.importorskip("sacc")

    mock = sacc.Sacc()
    for name in "ab":
        mock.add_tracer("NZ", name, np.linspace(0, 1, 5), np.ones(5))
    for index in order:
        name, theta = "ab"[index // 3], angles[index % 3]
        window = (
            {"window": sacc.TopHatWindow(*[(0.5, 1.5), (1.5, 3), (3, 6)][index % 3])}
            if windows
            else {}
        )
        mock.add_data_point("galaxy_density_xi", (name, name), values[index], theta=theta, **window)
    (mock.save_fits if path.suffix == ".fits" else mock.save_hdf5)(path)


@pytest.mark.parametrize("suffix", [".fits", ".hdf5"])
@pytest.mark.parametrize("windows", [False, True])
def test_sacc_mocks_are_matched_by_tracer_and_angle(tmp_path, rng, suffix, windows):
    values = rng.normal(size=(4, 6))
    for i, row in enumerate(values):
        angles = np.array([1, 2, 4]) * rng.uniform(0.99, 1.01, 3)
        write_sacc_mock(
            tmp_path / f"{i}{suffix}", row, angles, rng.permutation(6) if i else range(6), windows
        )
    mocks = lsscov.read_mocks(tmp_path)
    assert np.array_equal(mocks.values, values)
    assert mocks.edges.tolist() == [0.5, 1.5, 3, 6] if windows else mocks.edges is None
    write_sacc_mock(tmp_path / f"9{suffix}", values[0], [1, 2, 4], [0, 1, 2, 2, 4, 5], windows)
    with pytest.raises(ValueError, match="has a point of"):
        lsscov.read_mocks(tmp_path)


@pytest.mark.parametrize("options", [
    {"min_sep": 1, "max_sep": 30, "nbins": 5, "sep_units": "arcmin"},
    {"min_sep": 0.1, "bin_size": 0.4, "nbins": 4, "sep_units": "degrees"},
    {"min_sep": 0, "max_sep": 0.01, "bin_size": 0.003, "bin_type": "Linear"},
])  # fmt: skip
def test_treecorr_output_matches_its_objects(tmp_path, rng, options, monkeypatch):
    treecorr = pytest.importorskip("treecorr")

    results = []
    for i in range(3):
        ra, dec, g1, g2 = rng.uniform(0, 1, (4, 500))
        catalogue = treecorr.Catalog(
            ra=ra, dec=dec, g1=g1, g2=g2, ra_units="deg", dec_units="deg", npatch=4, rng=rng
        )
        results.append(
            treecorr.GGCorrelation(
                var_method="jackknife", cross_patch_weight="match", num_threads=1, **options
            )
        )
        results[-1].process(catalogue)
        results[-1].write(
            str(tmp_path / f"{i}.txt"), write_patch_results=True, write_cov=True, precision=12
        )
    monkeypatch.setattr(batch, "parse_table", None)  # every file takes the compiled path
    mocks = lsscov.read_mocks(tmp_path)
    assert_allclose(mocks.values, [[*one.xip, *one.xim] for one in results], rtol=1e-11)
    assert_allclose(mocks.edges, [*results[0].left_edges, results[0].right_edges[-1]], atol=1e-12)
    assert mocks.unit == options.get("sep_units", "rad").removesuffix("rees")
    n = results[0].nbins
    jackknife = lsscov.read_covariance(tmp_path / "0.txt", columns="xim")
    assert (jackknife.noise.name, jackknife.n_mocks) == ("jackknife", 4)
    assert_allclose(
        jackknife.covariance,
        results[0].cov[n:, n:],
        rtol=1e-11,
    )


def test_pypower_mocks(tmp_path, monkeypatch):
    for i in range(1, 4):
        rows = [
            f"{n} {k} {k * (1 + i / 99)} {i}e3+1e-9j  1e-9-{k * i}j"
            for n, k in enumerate([1, 3, 5, 7], 1)
        ]
        (tmp_path / f"{i}.txt").write_text(
            f"# a = {i}\n# nmodes{' ' * i}kmid kavg P0(k) P1(k)\n" + "\n".join(rows) + "\n"
        )
    monkeypatch.setattr(batch, "parse_table", None)
    mocks = lsscov.read_mocks(tmp_path, columns=["p0", "P1(k)"])
    assert mocks.values[1].tolist() == [2000] * 4 + [-2, -6, -10, -14]
    assert mocks.edges.tolist() == [0, 2, 4, 6, 8]


def test_mocks_with_different_units_raise(data, tmp_path):
    text = (data / "formats/treecorr_nn.txt").read_text()
    (tmp_path / "1.txt").write_text(text)
    (tmp_path / "2.txt").write_text(text.replace("arcmin", "arcsec"))
    with pytest.raises(ValueError, match=r"2\.txt has another format or unit"):
        lsscov.estimate(tmp_path)


@pytest.mark.parametrize("name", [*REPORTED, "nbodykit_pk_NGC.json"])
def test_truncated_file_raises(data, tmp_path, name):
    content = (data / "formats" / name).read_bytes()
    (tmp_path / name).write_bytes(
        content[: 8700 if name == "treecorr_nn.fits" else len(content) * 13 // 21]
    )
    with pytest.raises(ValueError, match=name):
        lsscov.read_data(tmp_path / name)


def test_pickles_are_rejected(tmp_path):
    np.save(tmp_path / "a.npy", {"k": 1}, allow_pickle=True)
    np.savez(tmp_path / "b.npz", np.array({"k": 1}))
    (tmp_path / "c.dat").write_bytes(pickle.dumps([1.0]))
    shutil.copy(tmp_path / "a.npy", tmp_path / "d.npy")
    for pattern in ("a.npy", "b.npz", "c.dat", "*.npy"):
        with pytest.raises(ValueError, match=r"contains a pickle.*save_txt"):
            lsscov.estimate(tmp_path / pattern)


def test_a_missing_extra_gives_the_command(data, monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(ValueError, match=r'needs h5py.*pip install "\.\[formats\]"'):
        lsscov.read_data(data / "formats/lsstypes_spectrum_poles.h5")


def test_nz_column_conventions(tmp_path, data):
    low = np.arange(30) * 0.05
    nz = np.exp(-(((low - [[0.5], [0.8]]) / 0.1) ** 2)) - 1e-4
    for header, z, options in [
        ("", [low + 0.025], {}), ("Z_LOW a b", [low], {}), ("", [low], {"lower_edges": True}),
        ("", [low, low + 0.025, low + 0.05], {}), ("", [low, low + 0.05], {}),
    ]:  # fmt: skip
        np.savetxt(tmp_path / "nz", np.vstack([z, nz]).T, header=header)
        centres, actual = lsscov.read_nz(tmp_path / "nz", **options)
        assert_allclose(centres, low + 0.025)
        assert np.array_equal(actual, nz)
    z, actual = lsscov.read_nz(data / "des_y1/DES_1YR_final_nz_lens.dat", "bin2")
    assert_allclose([z, actual], np.loadtxt(data / "des_y1/DES_1YR_final_nz_lens.dat")[:, [1, 4]].T)
    assert lsscov.read_nz(data / "formats/cosmosis_2pt_wtheta.fits")[1].shape == (2, 30)


@pytest.mark.parametrize("name", [name for name in REPORTED if not name.endswith("txt")])
def test_binary_mocks_of_one_layout_are_read_without_their_library(
    data, tmp_path, rng, name, monkeypatch
):
    content, options = (data / "formats" / name).read_bytes(), {"x_range": (0.01, 99)}
    first, order = (
        lsscov.read_data(data / "formats" / name, **options),
        ">" if "fits" in name else "<",
    )

    def replace_values(old, new):
        text = content
        for pair in zip(old, new, strict=True):
            text = text.replace(*(np.array(value, f"{order}f8").tobytes() for value in pair))
        return text

    values = first.values * rng.uniform(1, 2, (6, len(first.values)))
    for i, row in enumerate(values):
        (tmp_path / str(i)).write_bytes(replace_values([*first.values, first.mean_x[1]], [*row, i]))
    with monkeypatch.context() as patch:
        patch.setattr(batch, "parse_table", None)
        assert np.array_equal(lsscov.read_mocks(tmp_path, **options).values, values)
    grid = first.x[2] if "treecorr" in name else first.edges[2]
    (tmp_path / "7").write_bytes(replace_values([grid], [1.01 * grid]))
    with pytest.raises(ValueError, match="7 has x = "):
        lsscov.read_mocks(tmp_path, **options)


def test_a_histogram_with_steps_keeps_its_edges(tmp_path):
    edges = np.linspace(0.4, 0.6, 5)
    low, high = edges[:-1], edges[1:]
    for z in ([low, high], [(low + high) / 2, low, high], [low, high, (low + high) / 2]):
        np.savetxt(tmp_path / "nz", np.column_stack([*z, np.ones(4)]))
        z, nz = lsscov.read_nz(tmp_path / "nz")
        assert_allclose(z, edges)
        assert nz.tolist() == [1] * 4
