"""Fits, scans, inversions, files and commands with a regularised covariance."""

import json

import numpy as np
import pytest
import simulated_fits
from helpers import run_command, run_failing_command
from pytest import approx

import lsscov
from lsscov.mocks import synthetic

MODEL = lsscov.XiBAO(
    *synthetic.build_linear_power(), sigma_nl=1.5
)  # the damping of the synthetic mocks


@pytest.fixture(scope="module")
def mocks():
    return synthetic.simulate_correlation_functions(2000).rebin(2, weight="x^2")


def take_mocks(mocks, start, stop):
    return lsscov.MockSet(mocks.values[start:stop], bins=mocks.bins)


def test_errors_cover_with_fewer_mocks_than_bins(mocks):
    measurements = take_mocks(mocks, 1000, 2000)
    optimal = lsscov.fit_mocks(MODEL, measurements, take_mocks(mocks, 0, 1000))
    subsets = [take_mocks(mocks, start, start + 30) for start in range(0, 900, 30)]
    fits = [lsscov.fit_mocks(MODEL, measurements, lsscov.regularize_covariance(s)) for s in subsets]

    def compute_coverage(result):
        lower, upper = result.interval["alpha"].T - optimal.average["alpha"]
        return np.mean((lower < 0) & (upper > 0))

    # The likelihood is not Gaussian, so the intervals of the true covariance are the reference.
    assert np.mean([*map(compute_coverage, fits)]) == approx(compute_coverage(optimal), abs=0.03)
    assert np.mean([entry.scatter["alpha"] for entry in fits]) < 1.05 * optimal.scatter["alpha"]


def test_fit_is_calibrated_at_its_best_point(mocks):
    covariance = lsscov.regularize_covariance(take_mocks(mocks, 0, 40))
    result = lsscov.fit(MODEL, mocks.values.mean(axis=0), covariance, x=mocks.x)
    errors = covariance.calibrate_errors(result.derivatives)
    assert result.corrections is None
    assert result.error["alpha"] == approx(errors.compute_intervals()[0], rel=0.1)
    assert np.abs(errors.compression_matrix @ (result.data - result.prediction))[0] < 1e-4


def test_p_value_of_sample_covariance_is_hotelling(mocks):
    from scipy.stats import f

    result = lsscov.fit(MODEL, mocks.values[-1], take_mocks(mocks, 0, 60), x=mocks.x)
    dof, chi2 = result.dof, result.chi2 / result.corrections.hartlap
    expected = f.sf(chi2 * (60 - dof) / (59 * dof), dof, 60 - dof)
    assert result.compute_p_value() == approx(expected, rel=1e-3)


def test_own_mocks_are_fitted_with_the_other_folds(mocks):
    training = take_mocks(mocks, 0, 30)
    covariance = lsscov.regularize_covariance(training)
    fits = lsscov.fit_mocks(MODEL, training, covariance)
    fold, matrix = next(covariance.noise.build_fold_matrices())
    held_out = lsscov.fit_mocks(MODEL, training, lsscov.Covariance(matrix, bins=mocks.bins))
    assert fits.scatter_factor == 1
    assert fits.best["alpha"][fold] == approx(held_out.best["alpha"][fold], abs=1e-4)
    with pytest.raises(ValueError, match="30 of these mocks are among"):
        lsscov.fit_mocks(MODEL, training, covariance, same_mocks=False)
    with pytest.raises(ValueError, match="mock"):
        lsscov.fit(MODEL, training.values[3], covariance, x=mocks.x)


def test_scan_includes_widths_with_more_bins_than_mocks(mocks):
    training = take_mocks(mocks, 0, 30)
    scan = lsscov.scan_binning(MODEL, lsscov.regularize_covariance(training), widths=[4, 8, 20])
    assert np.isfinite(scan.true_error).all()
    assert scan.best_width < 20
    assert np.isnan(lsscov.scan_binning(MODEL, training, widths=[4, 8, 20]).true_error[0])


def test_inversion_errors_cover():
    rng, x = np.random.default_rng(0), np.arange(40.0)
    true_covariance = 0.7 ** np.abs(x[:, None] - x)
    kernel = np.exp(-((x[:, None] - [5, 15, 25, 35]) ** 2) / 60) * 30
    pulls = []
    for _ in range(150):
        w, *values = rng.multivariate_normal(kernel.sum(axis=1), true_covariance, 31)
        covariance = lsscov.regularize_covariance(lsscov.MockSet(values, x=x + 1))
        result = lsscov.invert(w, covariance, kernel, [1, 2, 3, 4, 5], p_norm=np.ones(4))
        pulls.append((result.power - 1) / np.sqrt(result.covariance.diagonal()))
    assert np.std(pulls) == approx(1, abs=0.1)


def test_files_never_hold_uncalibrated_weights(mocks, tmp_path):
    covariance = lsscov.regularize_covariance(take_mocks(mocks, 0, 40))
    derivatives = lsscov.fit(MODEL, mocks.values[-1], covariance, x=mocks.x).derivatives
    with pytest.raises(ValueError, match="do not cover"):
        lsscov.write_covariance(tmp_path / "a.txt", covariance)
    lsscov.write_covariance(
        tmp_path / "a.txt", covariance, matrix="effective", derivatives=derivatives
    )
    fisher = derivatives @ np.linalg.solve(np.loadtxt(tmp_path / "a.txt"), derivatives.T)
    errors = covariance.calibrate_errors(derivatives)
    expected = errors.sigma * np.sqrt(errors.dof / (errors.dof - 2))
    assert np.sqrt(np.linalg.inv(fisher).diagonal()) == approx(expected, rel=1e-5)


def test_commands(mocks, tmp_path):
    training = take_mocks(mocks, 0, 30)
    for index, values in enumerate([mocks.values[-1], *training.values]):
        name = f"xi_{index}.txt" if index else "data.txt"
        np.savetxt(tmp_path / name, np.c_[mocks.x, values], header="s xi0")
    np.savetxt(tmp_path / "linear.txt", np.transpose(synthetic.build_linear_power()))
    expected = lsscov.fit(
        MODEL, mocks.values[-1], lsscov.regularize_covariance(training), x=mocks.x
    )
    np.savetxt(tmp_path / "derivatives.txt", expected.derivatives)
    model = ["--model", "xi-bao", "--linear-power", "linear.txt", "--set", "sigma_nl=1.5"]

    def run_json(*arguments):
        result = run_command(*arguments, "--json", cwd=tmp_path)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    assert "--regularize" in run_failing_command(
        "fit", "data.txt", "--mocks", "xi_*.txt", *model, cwd=tmp_path
    )
    run_json(
        "mocks", "xi_*.txt", "--regularize", "-o", "cov.npz", "--derivatives", "derivatives.txt",
        "--forecast", "forecast.png",
    )  # fmt: skip
    assert (tmp_path / "forecast.png").stat().st_size
    for source in (["--mocks", "xi_*.txt", "--regularize"], ["--covariance", "cov.npz"]):
        report = run_json("fit", "data.txt", *source, *model)
        assert report["parameters"]["error"] == approx([expected.error["alpha"]], rel=1e-6)
        assert report["p_value"] == approx(expected.compute_p_value(), rel=1e-4)
    assert run_json("fit-mocks", "xi_*.txt", "--regularize", *model)["scatter_factor"] == 1
    assert 4 in run_json("scan", "xi_*.txt", "--regularize", *model)["binnings"]["width"]


def test_jackknife_command(tmp_path):
    samples = np.random.default_rng(0).standard_normal((40, 5))
    np.save(tmp_path / "jk.npy", (samples.sum(axis=0) - samples) / 39)
    result = run_command("mocks", "jk.npy", "--jackknife", "-o", "cov.npz", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert lsscov.load(tmp_path / "cov.npz").covariance == approx(np.cov(samples.T) / 40)


def test_calibrated_file_cannot_be_reused(mocks, tmp_path):
    training = take_mocks(mocks, 0, 60)
    estimate, path = training.estimate(), tmp_path / "a.txt"
    derivatives = lsscov.fit(MODEL, mocks.values[-1], estimate, x=mocks.x).derivatives
    options = {"matrix": "effective", "derivatives": derivatives, "overwrite": True}
    lsscov.write_covariance(path, estimate, **options)
    restored = lsscov.read_covariance(path)
    assert restored.n_mocks == 60
    assert restored.covariance == approx(estimate.covariance)
    lsscov.write_covariance(path, lsscov.regularize_covariance(training), **options)
    with pytest.raises(ValueError, match="calibration for one model of 5 parameters"):
        lsscov.read_covariance(path)


def test_rebinned_covariance_recognises_its_mocks(mocks):
    training = take_mocks(mocks, 0, 30)
    covariance = lsscov.regularize_covariance(training).rebin(2, weight="x^2")
    with pytest.raises(ValueError, match="equals mock 3"):
        lsscov.fit(MODEL, training.rebin(2, weight="x^2").values[3], covariance)


def test_derivatives_of_logarithmic_model_are_in_units_of_the_data():
    spectra = simulated_fits.simulate_power_spectra(np.random.default_rng(0), 41, 300, 1e10)
    covariance = lsscov.regularize_covariance(take_mocks(spectra, 1, 41))
    model = lsscov.PkBAO(*simulated_fits.SPECTRUM, sigma_nl=6)
    result = lsscov.fit(model, spectra.values[0], covariance)
    error = covariance.calibrate_errors(result.derivatives).compute_intervals()[0]
    assert error == approx(result.error["alpha"], rel=0.1)
    assert 1e-3 < result.compute_p_value() < 1 - 1e-3


def test_inversion_p_value_is_calibrated():
    rng, x = np.random.default_rng(0), np.arange(40.0)
    modes = rng.standard_normal((40, 15))
    factor = np.linalg.cholesky(0.2 * 0.7 ** np.abs(x[:, None] - x) + modes @ modes.T / 15)
    kernel, p_values = 30 * np.exp(-((x[:, None] - [5, 15, 25, 35]) ** 2) / 60), []
    for _ in range(60):
        values = kernel.sum(axis=1) + rng.standard_normal((40, 40)) @ factor.T
        covariance = lsscov.regularize_covariance(lsscov.MockSet(values[:30], x=x + 1))
        for w in values[30:]:
            result = lsscov.invert(w, covariance, kernel, [1, 2, 3, 4, 5], p_norm=np.ones(4))
            p_values.append(result.p_value)
    assert np.mean(np.array(p_values) < 0.05) == approx(0.05, abs=0.03)
    with pytest.raises(ValueError, match="pass the regularised covariance again"):
        result.repeated(n_modes=2)
