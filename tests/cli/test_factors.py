import json
import shutil

import numpy as np
import pytest
from helpers import run_command, run_failing_command

import lsscov


def run_json(*arguments, cwd=None):
    result = run_command(*arguments, "--json", cwd=cwd)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_factors_and_plan(tmp_path):
    counts = ["--n-mocks", 600, "--n-bins", 70, "-p", 11]
    correction = ["--errors", "0.016", "--case", "likelihood", "--no-hartlap-applied"]
    fields = run_json("factors", *counts, *correction, "--plot", tmp_path / "f.png")
    assert (round(fields["m1"], 4), round(fields["errors"]["corrected"][0], 3)) == (1.0872, 0.018)
    assert "--case" in run_failing_command("factors", *counts, "--errors", "0.016")
    assert "too few" in run_failing_command("factors", "--n-mocks", 50, "--n-bins", 60, "-p", 3)
    plan = run_json("plan", "--n-bins", 70, "-p", 11, "--percent", 5, "--plot", tmp_path / "p.png")
    assert plan["n_mocks"] == 637
    assert run_json("plan", "--n-mocks", 637, "-p", 11, "--percent", 5)["n_bins"] == 70


def test_monte_carlo(tmp_path):
    options = ["--n-mocks", "30,90", "--n-bins", "5,10", "--runs", 20_000]
    table = run_json("monte-carlo", *options, "--plot", tmp_path / "m.png")["variances"]
    assert table["independent"] == pytest.approx(table["independent_exact"], rel=0.01)


def test_suspects_and_duplicates_are_named(mock_files, tmp_path):
    table = np.loadtxt(tmp_path / "pk_7.txt")
    table[2, 1] += 500
    np.savetxt(tmp_path / "pk_7.txt", table)
    shutil.copy(tmp_path / "pk_2.txt", tmp_path / "pk_31.txt")
    assert "--outliers drop" in run_failing_command("mocks", "pk_*.txt", cwd=tmp_path)
    assert "same values as" in run_failing_command(
        "mocks", "pk_*.txt", "--outliers", "drop", cwd=tmp_path
    )
    fields = run_json("mocks", "pk_*.txt", "--outliers", "keep", cwd=tmp_path)
    assert (fields["n_mocks"], fields["suspects"]["mock"]) == (31, ["pk_7.txt"])
    fields = run_json("check", "pk_*.txt", "--plot", "c.png", cwd=tmp_path)
    assert fields["outliers"]["mock"] == ["pk_7.txt"]
    assert fields["duplicates"] == {"mock": ["pk_31.txt"], "same_as": ["pk_2.txt"]}


def test_overlap(tmp_path):
    for name, scale in [("a.npz", 1), ("b.npz", 3)]:
        lsscov.Estimate(scale * np.eye(2), 300).save(tmp_path / name)
    run_json("overlap", "a.npz", "b.npz", "--areas", 6308, 2069, 2069, "-o", "c.npz", cwd=tmp_path)
    both = lsscov.load(tmp_path / "c.npz")
    assert (both.covariance[0, 0], round(both.overlap, 2)) == (2, 0.49)
