import json

import numpy as np
import pytest
from helpers import run_command, run_failing_command
from pytest import approx

import lsscov
from lsscov.mocks import synthetic


def run_json(*arguments, cwd):
    result = run_command(*arguments, "--json", cwd=cwd)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_error_column_is_not_data(data, tmp_path):
    xi0, xi2, matrix = (
        next(data.glob(f"boss_dr12_xi/*{name}*")) for name in ("monopole", "quadrupole", "covar")
    )
    options = ["--covariance", matrix, "--n-mocks", 1000, "--x-range", 50, 150]
    options += ["--linear-power", data / "linear_pk/patchy.txt"]
    settings = ["beta=0.4", "sigma_par=4", "sigma_perp=2.5", "sigma_s=4", "reconstructed=true"]
    anisotropic_options = [
        *options,
        "--model",
        "anisotropic-bao",
        *(f"--set={setting}" for setting in settings),
    ]
    report = run_json("fit", xi0, xi2, *anisotropic_options, cwd=tmp_path)
    assert report["parameters"]["mean"] == approx([0.9622, 0.9915], abs=0.002)
    assert "20 bins in the data" in run_failing_command("fit", xi0, *anisotropic_options)
    monopole_options = [*options, "--model", "xi-bao", "--set", "sigma_nl=5", "--rows", 0, 36]
    assert run_json("fit", xi0, *monopole_options, cwd=tmp_path)["n_bins"] == 20


def test_covariance_of_other_multipole_is_rejected(data, patchy_glob, tmp_path):
    boss, power = data / "patchy_pk/pk_boss_ngc_z3_fkp.txt", data / "linear_pk/patchy.txt"
    lsscov.estimate(patchy_glob).save(tmp_path / "all.npz")
    lsscov.estimate(patchy_glob, columns="P2").save(tmp_path / "p2.npz")
    np.savetxt(tmp_path / "bare.txt", lsscov.estimate(patchy_glob, columns="P0").covariance)
    fit = ["fit", boss, "--columns", "P0", "--x-range", 0.02, 0.3, "--model", "pk-bao"]
    fit += ["--linear-power", power, "--set", "sigma_nl=8"]
    assert "the covariance is P2" in run_failing_command(*fit, "--covariance", tmp_path / "p2.npz")
    expected = run_json(*fit, "--mocks", patchy_glob, cwd=tmp_path)["parameters"]
    for source in (["all.npz"], ["bare.txt", "--n-mocks", 2048]):
        report = run_json(*fit, "--covariance", *source, cwd=tmp_path)["parameters"]
        assert report["mean"][0] == approx(expected["mean"][0], abs=0.1 * expected["error"][0])


@pytest.mark.parametrize("name", ["fit-mocks", "scan"])
def test_outliers_are_named_and_dropped_on_request(data, tmp_path, name):
    options = [data / "patchy_xi/patchy_z061_ngc_xi0.npz", "--key", "post_recon", "--model"]
    options += ["xi-bao", "--linear-power", data / "linear_pk/patchy.txt", "--set", "sigma_nl=5"]
    options += ["--x-range", 30, 200]
    assert "row 594 " in run_failing_command(name, *options)
    kept = run_json(name, *options, "--outliers", "keep", cwd=tmp_path)["outliers_kept"]
    assert any(mock.startswith("row 594 ") for mock in kept)
    dropped = run_json(name, *options, "--drop-outliers", "--plot", "a.png", cwd=tmp_path)
    assert dropped["outliers_dropped"] == kept
    if name == "fit-mocks":
        assert dropped["n_mocks"] == 1000 - len(kept)


def test_invert_des_y6_with_block_of_mock_covariance(data, tmp_path):
    w, nz, matrix = (next(data.glob(f"des_y6/{name}*")) for name in ("wt*bin2", "nz", "cov"))
    invert = ["invert", w, "--unit", "rad", "--nz", f"{nz}:0,3", "--omega-m", 0.31]
    invert += ["--area-deg2", 4273.42, "--density-arcmin2", 0.2534, "--covariance", matrix]
    assert "--n-mocks" in run_failing_command(*invert)
    assert "--rows" in run_failing_command(*invert, "--exact")
    assert "hartlap" not in run_json(*invert, "--rows", 48, 72, "--exact", cwd=tmp_path)
    report = run_json(*invert, "--rows", 48, 72, "--n-mocks", 1952, "-o", "pk.npz", cwd=tmp_path)
    assert report["hartlap"] == approx(1926 / 1951)
    assert 0.05 < report["p_value"] < 1
    assert 1.4 < report["implied_bias"] < 2.3
    assert "--bias is only for" in run_failing_command(
        "fit-cdm", "pk.npz", "--bias", 2, cwd=tmp_path
    )


def test_invert_rejects_unit_that_contradicts_header(data, tmp_path):
    z = np.linspace(0, 1, 101)
    np.savetxt(tmp_path / "nz.txt", np.column_stack([z, z**2 * np.exp(-((z / 0.3) ** 2))]))
    options = [data / "formats/treecorr_nn.txt", "--nz", tmp_path / "nz.txt", "--omega-m", 0.3]
    options += ["--area-deg2", 10, "--density-arcmin2", 0.1]
    assert "states that its angles are in arcmin" in run_failing_command(
        "invert", *options, "--unit", "deg"
    )
    assert "p_value" in run_json("invert", *options, "--unit", "arcmin", cwd=tmp_path)


def test_rsd_fit_prints_best_fit_and_interval(data, tmp_path):
    path = data / "mgs_xi/mgs_xi.npz"
    table = np.load(path)["pre_recon"][..., [0, 2, 3]]
    np.save(tmp_path / "mocks.npy", table)
    np.savetxt(tmp_path / "mean.txt", table.mean(axis=0))
    options = ["fit", "mean.txt", "--mocks", "mocks.npy", "--columns", "1,2", "--x-range", 24, 160]
    options += ["--model", "streaming-rsd", "--linear-power", data / "linear_pk/mgs.txt"]
    lines = run_command(*options, cwd=tmp_path).stdout.replace(",", "").splitlines()
    ((_, value, lower, upper),) = [line.split() for line in lines if "f_sigma8" in line]
    assert float(value) == approx(0.437, abs=0.005)
    assert 0.3 < float(lower) < 0.437 < float(upper) < 0.65


def test_fit_takes_exact_cut_and_join(tmp_path):
    mocks = synthetic.simulate_correlation_functions(200).rebin(3, weight="x^2")
    noise = np.random.default_rng(0).multivariate_normal(0 * mocks.x, np.cov(mocks.values.T), 200)
    parts = {"xi0": mocks.values, "xi2": noise}
    for name, values in parts.items():
        np.save(tmp_path / f"{name}.npy", np.stack(np.broadcast_arrays(mocks.x, values), axis=-1))
        np.savetxt(tmp_path / f"{name}.txt", np.column_stack([mocks.x, values.mean(axis=0)]))
    np.savetxt(tmp_path / "linear.txt", np.column_stack(synthetic.build_linear_power()))
    np.savetxt(tmp_path / "matrix.txt", np.cov(mocks.values.T))
    options = ["--linear-power", "linear.txt", "--model"]

    monopole = ["fit", "xi0.txt", *options, "xi-bao", "--set", "sigma_nl=5"]
    report = run_json(*monopole, "--covariance", "matrix.txt", "--exact", cwd=tmp_path)
    exact = lsscov.Covariance(np.cov(mocks.values.T), x=mocks.x)
    model = lsscov.XiBAO(*synthetic.build_linear_power(), sigma_nl=5)
    expected = lsscov.fit(model, mocks.values.mean(axis=0), exact)
    assert (report["hartlap"], report["m1_exact"]) == (1, 1)
    assert report["parameters"]["error"] == approx([expected.error["alpha"]])

    settings = ["beta=0", "sigma_par=5", "sigma_perp=5", "sigma_s=0", "reconstructed=false"]
    joint = ["fit", "xi0.txt", "xi2.txt", "--join", "xi0=xi0.npy", "--join", "xi2=xi2.npy"]
    joint += [*options, "anisotropic-bao", *(f"--set={setting}" for setting in settings)]
    report = run_json(*joint, "--cut", "xi2=60,150", cwd=tmp_path)
    assert report["n_bins"] == 25 + 15
    assert report["parameters"]["value"] == approx([1, 1], abs=0.01)
