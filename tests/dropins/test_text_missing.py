import inspect
import io
import random
import runpy
from pathlib import Path

import numpy as np
import pytest

from lsscov.dropins.text_missing import genfromtxt

FUZZER = Path(__file__).parents[2] / "tools/fuzz_formatting.py"


def test_defaults_equal_numpy():
    actual, expected = (
        [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]
        for function in (genfromtxt, np.genfromtxt)
    )
    assert actual == expected


def test_mutated_tables_equal_numpy(tmp_path):
    check_table, rng = runpy.run_path(str(FUZZER))["check_table"], random.Random(0)
    for _ in range(3000):
        check_table(rng, tmp_path / "table.txt")


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("k,P\n1,\n,4\r\n5,N/A # é\n", {"delimiter": ","}),
        ("1,\n,4", {"delimiter": ",", "filling_values": -9, "dtype": np.float32}),
        ("title\n# k P(k) err\n1 2 3\n4 -- 6\n", {"skip_header": 1, "names": True}),
        ("a b c\n1 2 3\n4 5 6\n", {"names": True, "usecols": ("c", "a"), "unpack": True}),
        ("1 2 3\n4 5 6 7\n", {"usecols": (0, -1)}),
        ("1 2\n3 4\nend of the table\n\n# comment\n", {"skip_footer": 1}),
    ],
)
def test_kernel_equals_numpy(monkeypatch, text, options):
    expected = np.genfromtxt(io.StringIO(text), **options)
    monkeypatch.setattr(np, "genfromtxt", None)
    actual = genfromtxt(io.StringIO(text), **options)
    assert type(actual) is type(expected)
    assert repr(actual) == repr(expected)


@pytest.mark.parametrize("options", [{}, {"max_rows": 70_001}, {"skip_footer": 30_000}])
def test_file_with_several_chunks(tmp_path, rng, monkeypatch, options):
    values = rng.normal(size=(90_000, 2))
    values[rng.random(values.shape) < 0.1] = np.nan
    lines = (f"{a!r},{b!r}\n".replace("nan", "") for a, b in values.tolist())
    (tmp_path / "a.csv").write_text("".join(lines))
    monkeypatch.setattr(np, "genfromtxt", None)
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    row_count = options.get("max_rows", len(values) - options.get("skip_footer", 0))
    actual = genfromtxt(tmp_path / "a.csv", delimiter=",", **options)
    np.testing.assert_array_equal(actual, values[:row_count])


def test_long_stream_and_late_invalid_row(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    text = "".join(f"{index} 0.5\n" for index in range(300_000))
    np.testing.assert_array_equal(genfromtxt(io.StringIO(text))[:, 0], np.arange(300_000))
    monkeypatch.setattr(np, "genfromtxt", lambda stream, *_, **__: stream.tell())
    assert genfromtxt(io.StringIO(text + "1\n" + text)) == 0


def test_fallback_reads_stream_from_its_initial_offset():
    stream = io.StringIO("title\n1_000 2\n")
    stream.readline()
    assert genfromtxt(stream).tolist() == [1000, 2]
