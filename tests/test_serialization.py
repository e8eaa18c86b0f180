import numpy as np
import pytest
from helpers import compute_scaled_error

import lsscov

EDGES = np.geomspace(2.5, 250, 21)
Y1 = lsscov.Survey(area_deg2=1321, density_arcmin2=[0.0134, 0.0343, 0.0505, 0.0301, 0.0089])


def generate_covariance(rng, n):
    return np.cov(rng.normal(size=(n, 3 * n)))


@pytest.mark.parametrize("suffix", [".txt", ".csv", ".h5"])
@pytest.mark.parametrize("matrix", ["sample", "precision", "effective"])
def test_count_labels_and_factors_survive_a_round_trip(mock_files, tmp_path, suffix, matrix):
    estimate, path = lsscov.estimate(mock_files[0]), tmp_path / f"c{suffix}"
    lsscov.write_covariance(path, estimate, matrix=matrix, n_params=3)
    restored = lsscov.read_covariance(path)
    assert restored.n_mocks == 30
    assert compute_scaled_error(restored.covariance, estimate.covariance) < 1e-13
    for name in ("x", "edges", "mean", "labels"):
        assert np.array_equal(getattr(restored, name), getattr(estimate, name))
    assert lsscov.read_covariance(path, x_range=(0.02, 0.08)).n_bins == 6
    with pytest.raises(FileExistsError):
        lsscov.write_covariance(path, estimate)


def test_other_libraries_read_our_matrices(rng, tmp_path):
    h5py = pytest.importorskip("h5py")

    estimate = lsscov.Estimate(generate_covariance(rng, 4), 300, overlap=0.5)
    for name in ("c.npy", "c.h5", "c.txt", "c.npz"):
        lsscov.write_covariance(tmp_path / name, estimate)
    with h5py.File(tmp_path / "c.h5") as file:
        assert (file.attrs["n_mocks"], file.attrs["factors_applied"]) == ("300", "none")
        for matrix in (
            file["matrix"][()],
            np.load(tmp_path / "c.npy"),
            np.loadtxt(tmp_path / "c.txt"),
        ):
            assert np.array_equal(matrix, estimate.covariance)
    assert {
        lsscov.read_covariance(tmp_path / f"c.{end}").overlap for end in ("h5", "txt", "npz")
    } == {0.5}
    assert lsscov.read_covariance(tmp_path / "c.npy", 50).n_mocks == 50


@pytest.mark.parametrize("name", ["out.fits", "out.hdf5", "out.sacc"])
def test_sacc_keeps_its_own_order_and_cuts(data, rng, tmp_path, name):
    sacc = pytest.importorskip("sacc")

    original = sacc.Sacc.load(str(data / "des_y1/sacc_data.hdf5"))
    original.reorder(rng.permutation(457))
    original.save_fits(like := tmp_path / "shuffled.fits")
    before, matrix = like.read_bytes(), generate_covariance(rng, 100)
    points = lsscov.WPoints(lsscov.ThetaBins(EDGES / 60, "deg"), Y1)
    assert lsscov.write_covariance(tmp_path / name, matrix, points=points, like=like) == 54
    written = sacc.Sacc.load(str(tmp_path / name))
    w_indices = [
        i for i, point in enumerate(original.data) if point.data_type == "galaxy_density_xi"
    ]
    assert np.array_equal(written.mean, original.mean[w_indices])
    rows = [
        20 * int(p.tracers[0][-1]) + np.searchsorted(EDGES, p["theta"]) - 1 for p in written.data
    ]
    assert np.array_equal(written.covariance.dense, matrix[np.ix_(rows, rows)])

    options = {"points": points, "like": like, "keep_others": True, "overwrite": True}
    with pytest.raises(lsscov.IndefiniteError, match="Drop keep_others"):
        lsscov.write_covariance(tmp_path / name, matrix, **options)
    expected, scale = original.covariance.dense, np.ones(457)
    scale[w_indices] = rng.uniform(0.5, 2, 54)
    expected = expected * np.outer(scale, scale)
    matrix = np.eye(100)
    matrix[np.ix_(rows, rows)] = expected[np.ix_(w_indices, w_indices)]
    lsscov.write_covariance(tmp_path / name, matrix, **options)
    assert (
        compute_scaled_error(sacc.Sacc.load(str(tmp_path / name)).covariance.dense, expected)
        < 1e-12
    )
    assert like.read_bytes() == before


def test_mocks_into_sacc_get_the_factors_of_the_points_written(data, rng, tmp_path):
    sacc = pytest.importorskip("sacc")

    mocks, like = rng.normal(size=(200, 100)), data / "des_y1/sacc_data.hdf5"
    estimate, path = lsscov.estimate(mocks, edges=EDGES), tmp_path / "out.fits"
    options = {"like": like, "matrix": "effective", "n_params": 4}
    tracers = [f"lens{i}" for i in (4, 3, 2, 1, 0)]
    with pytest.raises(ValueError, match="does not say which tracers"):
        lsscov.write_covariance(path, estimate, **options)
    with pytest.raises(ValueError, match="unit="):
        lsscov.write_covariance(path, estimate, tracers=tracers, **options)
    lsscov.write_covariance(path, estimate, tracers=tracers, unit="arcmin", **options)
    written, factor = sacc.Sacc.load(str(path)), lsscov.corrections(200, 54, 4).m2_exact
    assert written.covariance.dense[0, 0] == pytest.approx(mocks[:, 92].var(ddof=1) * factor)
    assert written.metadata["lsscov_n_mocks"] == "200"
    restored = lsscov.read_covariance(path, columns="galaxy_density_xi:lens0")
    assert compute_scaled_error(restored.covariance, np.cov(mocks[:, 92:].T)) < 1e-13


# twopoint leaves its file open.
@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_two_point(data, rng, tmp_path):
    twopoint = pytest.importorskip("twopoint")

    like, path = data / "formats/cosmosis_2pt_wtheta.fits", tmp_path / "out.fits"
    edges, mocks = np.geomspace(2, 60, 7), rng.normal(size=(90, 12))
    estimate = lsscov.estimate(mocks, edges=edges, x_range=(4, 60))
    options = {
        "like": like,
        "tracers": [2, 1],
        "unit": "arcmin",
        "matrix": "effective",
        "n_params": 2,
    }
    with pytest.raises(ValueError, match=r"wtheta:1:1 at 2.857.*trim=True"):
        lsscov.write_covariance(path, estimate, **options)
    lsscov.write_covariance(path, estimate, trim=True, **options)
    written = twopoint.TwoPointFile.from_fits(path)
    expected = np.cov(mocks[:, [7, 8, 9, 10, 11, 1, 2, 3, 4, 5]].T)
    assert (
        compute_scaled_error(written.covmat, expected * lsscov.corrections(90, 10, 2).m2_exact)
        < 1e-13
    )
    assert written.spectra[0].angular_bin.tolist() == [1, 2, 3, 4, 5] * 2
    assert (written.spectra[0].angle_unit, written.kernels[0].nbin) == ("arcmin", 2)
    assert compute_scaled_error(lsscov.read_covariance(path).covariance, expected) < 1e-13
    with pytest.raises(ValueError, match="is an input"):
        lsscov.write_covariance(path, lsscov.read_covariance(path), like=path, overwrite=True)
    with pytest.raises(ValueError, match="has no bin of its own"):
        lsscov.write_covariance(
            tmp_path / "b.fits", lsscov.estimate(mocks, edges=edges * 1.1), **options
        )


def test_unit_of_w_beside_a_statistic_without_unit(data, tmp_path, rng):
    fits = pytest.importorskip("astropy.io.fits")

    original, mixed = data / "formats/cosmosis_2pt_wtheta.fits", tmp_path / "mixed.fits"
    names = ["BIN1", "BIN2", "VALUE", "ANG"]
    spectrum = fits.BinTableHDU(np.rec.fromrecords([(1, 1, 0.5, 100.0)], names=names), name="cl")
    spectrum.header["2PTDATA"] = True
    with fits.open(original) as hdus:
        fits.HDUList([hdus[0], spectrum, hdus["wtheta"]]).writeto(mixed)
    estimate = lsscov.estimate(
        rng.normal(size=(50, 12)), edges=lsscov.read_data(original).edges / 60
    )
    lsscov.write_covariance(tmp_path / "o.fits", estimate, like=mixed, tracers=[1, 2], unit="deg")
    assert np.array_equal(fits.getdata(tmp_path / "o.fits", "COVMAT"), estimate.covariance)


@pytest.mark.parametrize("matrix", ["precision", "effective"])
def test_npy_records_its_factors_after_the_matrix(mock_files, tmp_path, matrix):
    estimate, path = lsscov.estimate(mock_files[0]), tmp_path / "c.npy"
    lsscov.write_covariance(path, estimate, matrix=matrix, n_params=3)
    expected = (
        estimate.precision() if matrix == "precision" else estimate.effective_covariance(3).matrix
    )
    assert np.array_equal(np.load(path), expected)
    assert np.array_equal(np.load(path, mmap_mode="r"), expected)
    restored = lsscov.read_covariance(path, n_mocks=30)
    assert compute_scaled_error(restored.covariance, estimate.covariance) < 1e-13


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: "# LRG, NGC\n# lsscov covariance\n# n_mocks: 7\n" + text,
        lambda text: "\ufeffMy title\n\n" + text.replace("\n", "\r\n"),
        lambda text: text.replace("# n_bins", "# note: checked\n# n_bins"),
    ],
)
def test_record_survives_added_comments(rng, tmp_path, edit):
    bins = lsscov.Bins(
        [1, 2, 4], labels=["P0 (a b)", "\N{GREEK SMALL LETTER XI}"], axis="k", unit="h/Mpc"
    )
    estimate, path = lsscov.estimate(rng.normal(size=(30, 6))).with_bins(bins), tmp_path / "c.txt"
    lsscov.write_covariance(path, estimate, matrix="precision")
    path.write_text(edit(path.read_text()))
    restored = lsscov.read_covariance(path, n_mocks=30)
    assert compute_scaled_error(restored.covariance, estimate.covariance) < 1e-13
    for name in ("labels", "axes", "units", "coordinates", "bounds"):
        np.testing.assert_array_equal(getattr(restored.bins, name), getattr(bins, name))
    path.write_text(path.read_text().replace("# lsscov", "#"))
    with pytest.raises(ValueError, match="records factors, but has no line"):
        lsscov.read_covariance(path, n_mocks=30)
