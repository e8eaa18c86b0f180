import argparse
import json

import numpy as np
import pytest
from helpers import compute_scaled_error, run_command, run_failing_command

import lsscov
from lsscov.cli.main import translate_arguments
from lsscov.cli.mocks import run_mocks
from lsscov.cli.parsing import add_arguments


def test_patchy(patchy_glob, patchy_covariance, tmp_path):
    result = run_command(
        "mocks", patchy_glob, "-p", 5, "--json", "-o", "c.npz", "-o", "c.txt", "--plot", "c.png",
        cwd=tmp_path,
    )  # fmt: skip
    fields = json.loads(result.stdout)
    assert (fields["n_mocks"], fields["n_bins"], fields["hartlap"]) == (2048, 234, 1812 / 2047)
    for matrix in (lsscov.load(tmp_path / "c.npz").covariance, np.loadtxt(tmp_path / "c.txt")):
        assert compute_scaled_error(matrix, patchy_covariance[:234, :234]) < 1e-12
    assert "# factors applied: none" in (tmp_path / "c.txt").read_text()
    assert (tmp_path / "c.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("matrix", ["precision", "effective"])
def test_text_matrix_records_factors(mock_files, tmp_path, matrix):
    pattern, values = mock_files
    run_command(
        "mocks", pattern, "--columns", "P0", "-p", 2, "--matrix", matrix, "-o", tmp_path / "m"
    )
    sample, hartlap = np.cov(values[:, :6].T), 22 / 29
    m1 = (28 / 24) / (25 / 22)
    expected = hartlap * np.linalg.inv(sample) if matrix == "precision" else sample * m1 / hartlap
    assert compute_scaled_error(np.loadtxt(tmp_path / "m"), expected) < 1e-12
    assert "factors applied: hartlap = 0.7586" in (tmp_path / "m").read_text()
    assert ("m1_exact =" in (tmp_path / "m").read_text()) == (matrix == "effective")


def test_too_few_mocks_still_give_an_estimate(mock_files, tmp_path):
    few = tmp_path / "pk_?.txt"
    assert (
        "9 mocks are too few for 12 bins"
        in run_command("mocks", few, "-o", tmp_path / "a.npz").stdout
    )
    assert lsscov.load(tmp_path / "a.npz").n_mocks == 9
    assert "9 mocks are too few" in run_failing_command(
        "mocks", few, "-p", 2, "-o", tmp_path / "b.npz"
    )
    assert not (tmp_path / "b.npz").exists()


def test_errors_are_short_messages(mock_files, tmp_path):
    pattern, _ = mock_files
    (tmp_path / "old.txt").write_text("keep")
    assert "[bold]x*" in run_failing_command("mocks", "[bold]x*")
    assert "--overwrite" in run_failing_command("mocks", pattern, "-o", tmp_path / "old.txt")
    assert "is an input" in run_failing_command(
        "mocks", pattern, "-o", tmp_path / "pk_2.txt", "--overwrite"
    )
    assert ".png" in run_failing_command("mocks", pattern, "--plot", tmp_path / "a.doc")
    assert (tmp_path / "old.txt").read_text() == "keep"


def test_demo_writes_under_working_directory(tmp_path):
    result = run_command("demo", cwd=tmp_path)
    assert "m1_exact" in result.stdout
    assert lsscov.load(tmp_path / "lsscov-demo/cov.npz").n_mocks == 500
    assert (tmp_path / "lsscov-demo/correlation.png").exists()


def test_output_cannot_replace_any_input(mock_files, tmp_path):
    edges = np.linspace(0, 0.12, 7)
    np.savetxt(tmp_path / "edges.txt", np.c_[edges[:-1], edges[1:]])
    content = (tmp_path / "edges.txt").read_bytes()
    for arguments in (
        ["mocks", mock_files[0]],
        ["w-covariance", "--unit", "deg", "--area-deg2", 100, "--density-arcmin2", 1],
    ):
        options = ["--edges", "edges.txt:0,1", "-o", "./edges.txt", "--overwrite"]
        assert "edges.txt is an input" in run_failing_command(*arguments, *options, cwd=tmp_path)
    assert (tmp_path / "edges.txt").read_bytes() == content
    joined = ["--join", "a=pk_*.txt", "-o", "pk_3.txt", "--overwrite"]
    assert "pk_3.txt is an input" in run_failing_command("mocks", *joined, cwd=tmp_path)


def test_export_of_foreign_matrix_needs_its_origin(tmp_path):
    np.savetxt(tmp_path / "c.txt", 4 * np.eye(3))
    arguments = ["export", "c.txt", "--matrix", "precision", "-o", "p.txt"]
    assert "--n-mocks, or --exact" in run_failing_command(*arguments, cwd=tmp_path)
    run_command(*arguments, "--exact", cwd=tmp_path)
    assert np.array_equal(np.loadtxt(tmp_path / "p.txt"), np.eye(3) / 4)


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Cut it with x_range, or give key=.", "Cut it with --x-range, or give --key."),
        ("Pass stacked=True or stacked=False.", "Pass --stacked or --no-stacked."),
        ("Pass x_column=None; give x= too", "Pass --x-column none; give --x-file too"),
        ("pass outliers='drop'.", "pass --outliers drop."),
        ("x_range.txt and a/key=3/b have x = 2 and columns", None),
    ],
)
def test_arguments_in_messages_become_flags(message, expected):
    options = add_arguments(argparse.ArgumentParser(), run_mocks)
    assert translate_arguments(message, options) == (expected or message)
