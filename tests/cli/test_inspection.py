import json

import numpy as np
import pytest
from helpers import run_command

from lsscov.cli.arguments import parse_grid, read_two_columns, read_window


def test_inspect_lists_the_columns(mock_files):
    lines = run_command("inspect", mock_files[0], "--columns", "P2").stdout.splitlines()
    assert lines[:2] == ["format: text", "mocks: 30 (one mock a file)"]
    assert lines[-2].split() == ["P0", "measurement", "not", "data", "not", "in", "columns"]
    fields = json.loads(run_command("inspect", mock_files[0], "--json").stdout)
    assert fields["edges"] == pytest.approx(0.02 * np.arange(7))
    assert [column["is_used"] for column in fields["columns"]] == [False, True, True]


def test_commands_print_one_line_for_each_source(mock_files, tmp_path):
    result = run_command("mocks", mock_files[0], "-o", "c.txt", "--json", cwd=tmp_path)
    assert result.stderr == (
        f"lsscov: read {mock_files[0]}: text, 30 mocks, one mock a file; 12 bins, k from 0.01 to "
        "0.11 (edges 0 to 0.12); using P0, P2\n"
    )
    result = run_command("export", "c.txt", "-o", "c.h5", cwd=tmp_path)
    assert result.stderr.startswith(
        "lsscov: read c.txt: lsscov sample covariance, 30 mocks; 12 bins"
    )


def test_option_files_are_read_by_role(tmp_path):
    edges = np.geomspace(1, 16, 5)
    table = np.c_[np.arange(4), 1 / edges[1:], edges[:-1], edges[1:], np.ones(4)]
    np.savetxt(path := tmp_path / "p.txt", table, header="bin P k_lo k_hi error")
    np.testing.assert_allclose(parse_grid(str(path), "--edges"), edges)
    expected = [np.sqrt(edges[1:] * edges[:-1]), table[:, 1]]
    np.testing.assert_allclose(read_two_columns(str(path), "--power"), expected)


def test_window_from_text_or_arrays(tmp_path, rng):
    expected = np.linspace(0, 0.3, 4), np.arange(0.5, 8) / 20, rng.uniform(size=(3, 8))
    np.savetxt(text := tmp_path / "w.txt", expected[2])
    np.savetxt(tmp_path / "k.txt", expected[1])
    np.savez(tmp_path / "w.npz", **dict(zip(["edges", "k", "matrix"], expected, strict=True)))
    for source in (
        f"{tmp_path}/w.npz",
        f"{text},edges=0,0.1,0.2,0.3,k={tmp_path}/k.txt",
        f"{text},k=linear:0:0.4:8,edges=linear:0:0.3:3",
    ):
        for actual, array in zip(read_window(source), expected, strict=True):
            np.testing.assert_allclose(actual, array)
    with pytest.raises(ValueError, match=r"shape \(3, 8\), without its edges"):
        read_window(str(text))
