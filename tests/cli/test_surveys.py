import json

import dense
import numpy as np
import pytest
from helpers import compute_chi2_error, run_command, run_failing_command

import lsscov


def run_json(directory, *arguments):
    result = run_command(*arguments, "--json", cwd=directory)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_des_y1_sacc_to_a_new_sacc(data, tmp_path):
    sacc = pytest.importorskip("sacc")

    like, k = data / "des_y1/sacc_data.hdf5", np.geomspace(1e-5, 1e4, 500)
    np.savetxt(tmp_path / "pk.txt", np.column_stack([k, lsscov.cdm_power(k, 0.2, 0.62)]))
    fields = run_json(
        tmp_path, "w-covariance", "--like", like, "--edges", "log:2.5:250:20", "--area-deg2", 1321,
        "--density-arcmin2", "0.0134,0.0343,0.0505,0.0301,0.0089", "--power", "pk.txt",
        "--omega-m", 0.3, "--bias", "1.45,1.55,1.65,1.8,2.0", "--curved", "-o", "w.fits",
        "--plot", "w.png", "--limber",
    )  # fmt: skip
    assert (fields["points_written"], fields["points_left_out"]) == (54, 403)
    original, ell = sacc.Sacc.load(str(like)), np.arange(60_000.0)
    nz = [original.tracers[f"lens{i}"].nz for i in range(5)]
    limber = lsscov.Limber(
        original.tracers["lens0"].z, nz, omega_m=0.3, bias=[1.45, 1.55, 1.65, 1.8, 2]
    )
    C = limber.p2(lambda k: lsscov.cdm_power(k, 0.2, 0.62), np.maximum(ell, 1e-3))
    arcmin, edges = np.pi / 10800, np.geomspace(2.5, 250, 21)
    noise = arcmin**2 / np.array([0.0134, 0.0343, 0.0505, 0.0301, 0.0089])
    autos = [(i, i) for i in range(5)]
    exact = dense.compute_curved_covariance(
        edges * arcmin, C, noise, autos, 1321 * 3600 * arcmin**2
    )
    written = sacc.Sacc.load(str(tmp_path / "w.fits"))
    rows = [
        20 * int(p.tracers[0][-1]) + np.searchsorted(edges, p["theta"]) - 1 for p in written.data
    ]
    assert np.array_equal(written.mean, original.mean[:54])
    assert compute_chi2_error(written.covariance.dense, exact[np.ix_(rows, rows)]) < 1e-4


def test_des_y6_from_its_own_files(data, des_y6, tmp_path):
    directory, densities = data / "des_y6", des_y6[2].density_sr
    survey = ["--area-deg2", 4273.42, "--density-sr"]
    run_json(
        tmp_path, "w-covariance", "--p2", directory / "model_cl.txt", "--edges", "linear:0.2:5:24",
        "--unit", "deg", *survey, ",".join(map(str, densities)), "--curved", "-o", "c.npy",
    )  # fmt: skip
    reference = np.loadtxt(data.parent / "reference/des_y6_w_covariance_curved.txt")
    assert compute_chi2_error(np.load(tmp_path / "c.npy"), reference) < 1e-3
    fields = run_json(
        tmp_path, "invert", directory / "wtheta_data_bin2_DeltaTheta0.2_weights1_fstar.txt",
        "--unit", "rad", "--nz", f"{next(directory.glob('nz_*'))}:3", "--omega-m", 0.31,
        *survey, densities[2], "-o", "pk.npz",
    )  # fmt: skip
    assert 0.7 < fields["effective_redshift"] < 0.95
    assert fields["chi2"] < 3 * fields["dof"]
    assert lsscov.load(tmp_path / "pk.npz").covariance.shape == (len(fields["bands"]["power"]),) * 2


def test_a_two_point_file_supplies_its_annuli_and_nz(data, tmp_path):
    path = data / "formats/cosmosis_2pt_wtheta.fits"
    options = [
        "--nz",
        f"{path}:1",
        "--omega-m",
        0.3,
        "--area-deg2",
        100,
        "--density-arcmin2",
        0.0083,
    ]
    fields = run_json(tmp_path, "invert", f"{path}:wtheta:1:1", *options)
    assert fields["annuli_arcmin"] == pytest.approx([2, 60])
    assert "wtheta:2:2" in run_failing_command("invert", path, *options)


def test_fit_scan_and_export(data, patchy_glob, tmp_path):
    model = ["--linear-power", data / "linear_pk/patchy.txt", "--model"]
    pk = [*model, "pk-bao", "--set", "sigma_nl=8", "--columns", "P0", "--x-range", 0.02, 0.3]
    boss = data / "patchy_pk/pk_boss_ngc_z3_fkp.txt"
    direct = run_json(tmp_path, "fit", boss, "--mocks", patchy_glob, *pk, "--plot", "fit.png")
    run_json(tmp_path, "mocks", patchy_glob, "--columns", "P0", "-o", "c.npz")
    run_json(tmp_path, "export", "c.npz", "--matrix", "effective", "-p", 3, "-o", "c.h5")
    stored = run_json(tmp_path, "fit", boss, "--covariance", "c.h5", *pk)
    assert (direct["n_params"], direct["n_bins"], stored["n_mocks"]) == (8, 56, 2048)
    assert stored["parameters"]["error"] == pytest.approx(direct["parameters"]["error"], rel=0.02)
    fits = run_json(tmp_path, "fit-mocks", patchy_glob, *pk, "--plot", "fits.png")
    assert fits["parameters"]["scatter"][0] == pytest.approx(0.0218, rel=0.02)
    assert len(fits["mocks"]["mean"]["alpha"]) == 2048
    scan = run_json(tmp_path, "scan", patchy_glob, *pk, "--plot", "scan.png")
    assert scan["binnings"]["scatter"][0] == pytest.approx(fits["parameters"]["scatter"][0])
    assert len(list(tmp_path.glob("*.png"))) == 3
    assert "['sigma_nl']" in run_failing_command("scan", patchy_glob, *model, "xi-bao")


def test_fit_joins_the_files_of_dr12(data, tmp_path):
    directory = data / "boss_dr12_xi"
    settings = ["beta=0.4", "sigma_par=4", "sigma_perp=2.5", "sigma_s=4", "reconstructed=true"]
    fields = run_json(
        tmp_path, "fit", *sorted(directory.glob("*function*")), "--columns", 1,
        "--x-range", 50, 150,
        "--covariance", next(directory.glob("*covariance*")), "--n-mocks", 1000, "--plot", "a.png",
        "--model", "anisotropic-bao", "--linear-power", data / "linear_pk/patchy.txt",
        *(f"--set={setting}" for setting in settings),
    )  # fmt: skip
    assert fields["parameters"]["mean"] == pytest.approx([0.9622, 0.9915], abs=0.002)


def test_factors_use_the_number_of_points_written(data, tmp_path, rng):
    options = [
        "--like",
        data / "des_y1/sacc_data.hdf5",
        "--unit",
        "arcmin",
        "-p",
        5,
        "-o",
        "o.fits",
    ]
    options += ["--tracers", "lens0,lens1,lens2,lens3,lens4"]
    for n in (25, 40, 60, 20):
        edges = np.geomspace(2.5, 250, n + 1)
        lsscov.estimate(rng.normal(size=(90, 5 * n)), edges=edges).save(
            tmp_path / "e.npz", overwrite=True
        )
        if n != 20:
            assert "narrower or shifted" in run_failing_command(
                "export", "e.npz", *options, cwd=tmp_path
            )
    fields = run_json(tmp_path, "export", "e.npz", *options)
    assert (fields["n_bins"], fields["hartlap"]) == (54, pytest.approx(34 / 89))
