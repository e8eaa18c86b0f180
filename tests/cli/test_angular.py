import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from helpers import compute_chi2_error, load_reference, run_command, run_failing_command

import lsscov
from lsscov.inference import apm

SURVEY = ["--area-sr", 1.31, "--density-sr", 1e6]
PROJECTION = ["--nz", "nz.txt", "--omega-m", 1]
ANNULI = ["--unit", "deg", "--edges", "linear:0.25:20.25:40"]


@pytest.fixture
def directory(tmp_path):
    z, K, k = np.linspace(0, 0.8, 400), np.array([1e-3, 20, 1e7]), np.geomspace(1e-5, 1e3, 300)
    for name, columns in {
        "nz": [z, z**2 * np.exp(-((z / 0.129138 * 1.412) ** 1.5))],
        "p2": [K, apm.compute_p2(K)],
        "power": [k, apm.compute_p_norm(k)],
        "w": load_reference("apm_w_reconstructed.txt").T,
    }.items():
        np.savetxt(tmp_path / f"{name}.txt", np.transpose(columns))
    return tmp_path


def run_json(directory, *arguments):
    result = run_command(*arguments, "--json", cwd=directory)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_w_covariance(directory):
    run_json(
        directory,
        "w-covariance",
        *ANNULI,
        *SURVEY,
        "--p2",
        "p2.txt",
        "-o",
        "c.txt",
        "--plot",
        "c.png",
    )
    assert (
        compute_chi2_error(np.loadtxt(directory / "c.txt"), load_reference("apm_w_covariance.txt"))
        < 1e-5
    )
    assert "factors applied: none" in (directory / "c.txt").read_text()
    K = np.geomspace(0.01, 600, 99)
    table = 1e-11 * np.outer(np.exp(-((K / 99) ** 2)), np.exp(-((K / 99) ** 2)))
    np.savetxt(directory / "t4.txt", np.column_stack([K, table]))
    fields = run_json(
        directory, "w-covariance", *ANNULI, *SURVEY, *PROJECTION, "--power", "power.txt:0,1",
        "--r-a", 1, "--r-b", 2, "--q", 1, "--t4bar", "t4.txt", "--limber",
    )  # fmt: skip
    p2 = apm.build_limber().spectrum(apm.compute_p_norm)
    expected = lsscov.total_w_covariance(
        apm.BINS, p2, apm.SURVEY, r_a=1, r_b=2, q=1, t4bar=(K, table)
    )
    np.testing.assert_allclose(fields["bins"]["sigma"], np.sqrt(expected.diagonal()), rtol=1e-4)


def test_p2_covariance(directory):
    options = ["--p2", "p2.txt", "--edges", "log:5:500:6", "--r-a", 1, "--r-b", 1, "--q", 1]
    fields = run_json(directory, "p2-covariance", *options, *SURVEY, "--plot", "t.png")
    expected = lsscov.p2_covariance(
        np.geomspace(5, 500, 7), apm.compute_p2, apm.SURVEY, r_a=1, r_b=1, q=1
    )
    np.testing.assert_allclose(fields["bins"]["sigma"], np.sqrt(expected.diagonal()), rtol=1e-6)


def test_paper_inversion_and_fits(directory):
    fields = run_json(
        directory, "invert", "w.txt", "--unit", "deg", *SURVEY, *PROJECTION, "--p2", "p2.txt",
        "--p-norm", "power.txt", "--k-edges", "0,log:0.0125:0.8:18", "--n-modes", 8,
        "-o", "i.npz", "-o", "i.txt", "--figures", "figures",
    )  # fmt: skip
    np.testing.assert_allclose(fields["bands"]["power"], apm.TABLE_3_POWER, rtol=0.015)
    assert np.array_equal(
        np.loadtxt(directory / "i.txt")[:, 5:], lsscov.load(directory / "i.npz").covariance
    )
    assert len(list((directory / "figures").glob("*.png"))) == 4
    fit = run_json(directory, "fit-cdm", "i.npz", "--compare-diagonal", "--plot", "f.png")
    assert fit["gamma_68"] == pytest.approx([0.19, 0.37], abs=0.012)
    assert np.ptp(fit["diagonal_gamma_68"]) < 0.09
    assert run_json(directory, "fit-cdm", "i.npz", "--k-max", 0.1)["gamma_95"][1] is None
    own = run_json(
        directory, "fit-cdm", "i.npz", "--own-covariance", "--limber", *ANNULI, *SURVEY, *PROJECTION
    )
    assert own["gamma"] == pytest.approx(0.26, abs=0.02)
    test = run_json(directory, "turnover", "i.npz", "--level", 15000, "--plot", "t.png")
    assert test["significance"] == pytest.approx(1.21, abs=0.01)
    bound = run_json(directory, "forecast", *SURVEY, *PROJECTION, "--plot", "b.png")
    assert bound["gamma_68"] == pytest.approx([0.19, 0.35], abs=0.015)


def test_a_covariance_from_mocks_is_corrected_once(directory, rng):
    covariance = load_reference("apm_w_covariance.txt")
    np.save(directory / "mocks.npy", rng.multivariate_normal(np.zeros(40), covariance, 200))
    run_json(directory, "mocks", "mocks.npy", "-o", "c.npz", "-o", "c.txt")
    run_json(directory, "mocks", "mocks.npy", "-o", "e.txt", "-p", 5, "--matrix", "effective")
    invert = ["invert", "w.txt", "--unit", "deg", *SURVEY, *PROJECTION, "--covariance"]
    stored, text = run_json(directory, *invert, "c.npz"), run_json(directory, *invert, "c.txt")
    assert stored["hartlap"] == text["hartlap"] == 158 / 199
    effective = run_json(directory, *invert, "e.txt")
    np.testing.assert_allclose(effective["bands"]["sigma"], stored["bands"]["sigma"], rtol=1e-7)
    assert "is from 200 mocks" in run_failing_command(
        *invert, "e.txt", "--n-mocks", 300, cwd=directory
    )


def test_invalid_options_are_rejected(directory):
    invert = ["invert", "w.txt", *SURVEY, *PROJECTION]
    assert "Check the unit" in run_failing_command(*invert, "--unit", "rad", cwd=directory)
    assert "in its unit" in run_failing_command(
        *invert, "--unit", "deg", "--edges", "linear:1.5:121.5:40", cwd=directory
    )
    assert "log:0:1:5" in run_failing_command(
        *invert, "--unit", "deg", "--k-edges", "log:0:1:5", cwd=directory
    )


def test_apm_example(tmp_path):
    script = Path(__file__).parents[2] / "examples/apm.py"
    subprocess.run([sys.executable, script], cwd=tmp_path, check=True, capture_output=True)
    power = np.loadtxt(tmp_path / "apm-paper/table3.txt")[:, 2]
    np.testing.assert_allclose(power, apm.TABLE_3_POWER, rtol=0.015)
    assert len(list((tmp_path / "apm-paper").glob("fig*.png"))) == 7


def test_projection_is_chosen_by_its_effect_on_sigma(directory):
    z, power = np.linspace(0.4, 1, 121), np.loadtxt(directory / "power.txt")
    nz = np.exp(-(((z - 0.7) / 0.04) ** 2) / 2)
    np.savetxt(directory / "slice.txt", np.column_stack([z, nz]))
    arguments = ["w-covariance", *SURVEY, "--power", "power.txt", "--unit", "deg"]
    narrow = [*arguments, "--nz", "slice.txt", "--omega-m", 0.3, "--edges", "linear:1:5:4"]
    narrow += ["--bias", 2, "--evolution", "linear"]
    bins, options = lsscov.ThetaBins([1, 2, 3, 4, 5], "deg"), {"bias": 2, "evolution": "linear"}
    for flags, description, projection in [
        ([], "exact, with RSD; --limber would", lsscov.ExactProjection),
        (["--no-rsd"], "exact, without RSD", partial(lsscov.ExactProjection, rsd=False)),
        (["--limber"], "Limber", lsscov.Limber),
        (["--omega-lambda", 0.6], "Limber, since", partial(lsscov.Limber, omega_lambda=0.6)),
    ]:
        fields = run_json(directory, *narrow, *flags)
        assert fields["projection"].startswith(description)
        spectrum = projection(z, nz, omega_m=0.3, **options).spectrum(power)
        expected = lsscov.w_covariance(bins, spectrum, apm.SURVEY, curved="exact" in description)
        np.testing.assert_allclose(fields["bins"]["sigma"], expected.diagonal() ** 0.5, rtol=1e-9)
    broad = run_json(directory, *arguments, *PROJECTION, "--edges", "linear:0.1:1:4")
    assert broad["projection"].startswith("Limber; it changes sigma by at most 0.")
    assert "drop --limber or --rsd" in run_failing_command(
        *narrow, "--limber", "--rsd", cwd=directory
    )


def test_des_y6_from_nz_and_mask_to_sacc(data, des_y6, tmp_path):
    pytest.importorskip("ducc0")
    sacc, fits = pytest.importorskip("sacc"), pytest.importorskip("astropy.io.fits")
    mask = np.load(Path(__file__).parents[1] / "reference/masks/des_outline_with_holes.npz")["mask"]
    fits.PrimaryHDU(mask, fits.Header({"ORDERING": "RING"})).writeto(tmp_path / "mask.fits")
    nz_path, power_path = next((data / "des_y6").glob("nz_*")), data / "linear_pk/patchy.txt"
    bins, bias, density = des_y6[0], [1.789, 1.729, 1.875, 2.02, 2.148, 2.457], des_y6[2].density_sr
    fields = run_json(
        tmp_path, "w-covariance", "--nz", nz_path, "--power", power_path, "--mask", "mask.fits",
        "--omega-m", 0.31, "--evolution", "linear", "--bias", ",".join(map(str, bias)),
        "--density-sr", ",".join(map(str, density)), "--edges", "linear:0.2:5:24", "--unit", "deg",
        "-o", "w.sacc", "--plot", "w.png",
    )  # fmt: skip
    assert fields["projection"].startswith("exact, with RSD")
    z, *nz = np.loadtxt(nz_path).T
    projection = lsscov.ExactProjection(z, nz, omega_m=0.31, bias=bias, evolution="linear")
    survey = lsscov.Survey(mask=mask, density_sr=density)
    expected = lsscov.w_covariance(bins, projection.spectrum(np.loadtxt(power_path)), survey)
    written = sacc.Sacc.load_fits(str(tmp_path / "w.sacc"))
    assert compute_chi2_error(written.covariance.dense, expected) < 1e-6
    assert (written.data[25].tracers, written.data[25]["theta"]) == (
        ("lens1",) * 2,
        pytest.approx(30),
    )
    np.testing.assert_allclose(written.tracers["lens2"].nz, nz[2])
    assert (tmp_path / "w.png").read_bytes().startswith(b"\x89PNG")


def test_invalid_mask_options_are_rejected(directory):
    pytest.importorskip("ducc0")
    np.save(directory / "mask.npy", np.arange(12288) < 60)
    arguments = [
        "w-covariance",
        *ANNULI,
        "--density-sr",
        1e6,
        "--p2",
        "p2.txt",
        "--mask",
        "mask.npy",
    ]
    assert "deg has no pairs in the mask" in run_failing_command(*arguments, cwd=directory)
    assert "--area-sr and --mask" in run_failing_command(*arguments, "--area-sr", 1, cwd=directory)
    assert "do not give --pair-fraction" in run_failing_command(
        *arguments, "--pair-fraction", 0.9, cwd=directory
    )
    assert "is an input" in run_failing_command(
        *arguments, "-o", "mask.npy", "--overwrite", cwd=directory
    )
