import gzip
import io
import random
import runpy
from pathlib import Path

import numpy as np
import pytest

from lsscov.dropins.text_output import savetxt

FUZZER = Path(__file__).parents[2] / "tools/fuzz_formatting.py"
VALUES = np.random.default_rng(0).normal(size=(7, 3)) * [1e-7, 1, 1e9]
EDGE_VALUES = [0.0, -0.0, 0.5, 1.5, 2.5, 0.125, 999999.5, 9.9999995, 1e-5, 1e22, 1e23, 5e-324]


def write_to_each_destination(function, path, *arguments, **options):
    streams = [io.StringIO(), io.BytesIO()]
    for destination in [path, *streams]:
        function(destination, *arguments, **options)
    return [path.read_bytes(), *(stream.getvalue() for stream in streams)]


def test_formatter_equals_percent_operator():
    check_format, rng = runpy.run_path(str(FUZZER))["check_format"], random.Random(0)
    assert sum(check_format(rng) for _ in range(2000)) > 80_000


@pytest.mark.parametrize(
    ("values", "options"),
    [
        (VALUES, {}),
        (VALUES.T, {"fmt": "% .16e", "delimiter": ",", "newline": "%\r\n"}),
        (VALUES[::-2, 1], {"fmt": "%-12.4f|", "header": "a\nb", "footer": "é", "comments": "% "}),
        (VALUES, {"fmt": ["%+G", "%08.3f", "%d"], "delimiter": "\t", "encoding": "latin1"}),
        (VALUES, {"fmt": "x=%g é y=%5.1f z=%i", "header": "é"}),
        (VALUES.astype(">f4"), {"fmt": "%.9g"}),
        (VALUES.astype(np.int64), {"fmt": "%.3d"}),
        (VALUES > 0, {"fmt": "%d"}),
        ([2**63 - 1, -(2**63)], {"fmt": "%d"}),
        ([[np.nan, -np.nan, np.inf, -np.inf]], {"fmt": "%+06F"}),
        (np.ma.masked_less(VALUES, 0), {}),
        *[(EDGE_VALUES, {"fmt": fmt}) for fmt in ["%.0f", "%.2f", "%g", "%#g", "%.0e", "%.30g"]],
    ],
)
def test_kernel_writes_numpy_bytes(tmp_path, monkeypatch, values, options):
    expected = write_to_each_destination(np.savetxt, tmp_path / "a.txt", values, **options)
    monkeypatch.setattr(np, "savetxt", None)
    assert write_to_each_destination(savetxt, tmp_path / "a.txt", values, **options) == expected


@pytest.mark.parametrize(
    ("values", "options"),
    [
        (VALUES, {"fmt": "%s"}),
        (VALUES, {"encoding": "utf-16", "header": "a"}),
        (VALUES * 1j, {}),
        (VALUES.astype(np.longdouble), {}),
        (np.array([2**64 - 1], np.uint64), {"fmt": "%d"}),
        (np.zeros(2, "i4,f8"), {"fmt": "%d %f"}),
        (np.zeros((0, 3)), {"header": "a"}),
        (np.zeros((2, 0)), {}),
    ],
)
def test_fallback_writes_numpy_bytes(tmp_path, values, options):
    expected = write_to_each_destination(np.savetxt, tmp_path / "a.txt", values, **options)
    assert write_to_each_destination(savetxt, tmp_path / "a.txt", values, **options) == expected


@pytest.mark.parametrize(
    ("values", "options"),
    [
        ([1.0, np.nan], {"fmt": "%d"}),
        (VALUES, {"fmt": "%f %f"}),
        (VALUES, {"fmt": ["%f"]}),
        (VALUES, {"fmt": "%x"}),
        ([1.0], {"fmt": "%", "newline": "f"}),
        (1.0, {}),
    ],
)
def test_errors_equal_numpy(values, options):
    errors = []
    for function in (np.savetxt, savetxt):
        with pytest.raises((ValueError, TypeError, AttributeError)) as caught:
            function(io.StringIO(), values, **options)
        errors.append(repr(caught.value))
    assert errors[0] == errors[1]


@pytest.mark.parametrize("fmt", ["%.18e", "%60.3f"])
def test_blocks_from_several_threads_stay_in_order(tmp_path, rng, monkeypatch, fmt):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    values = rng.normal(size=(20_011, 7))
    np.savetxt(tmp_path / "expected.txt", values, fmt, header="a", footer="b")
    savetxt(tmp_path / "actual.txt", values, fmt, header="a", footer="b")
    assert (tmp_path / "actual.txt").read_bytes() == (tmp_path / "expected.txt").read_bytes()


def test_compressed_suffix_compresses(tmp_path):
    savetxt(tmp_path / "a.gz", [1, 2], "%d")
    assert gzip.decompress((tmp_path / "a.gz").read_bytes()) == b"1\n2\n"
