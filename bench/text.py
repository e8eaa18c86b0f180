"""Reading and writing text, against NumPy, polars and pyarrow."""

import io
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.csv
from harness import compare_times

import lsscov

rng = np.random.default_rng(0)


def describe_job(function_name, shape, details):
    return f"`{function_name}`, {shape[0]:,} x {shape[1]:,}, {details}"


def benchmark_savetxt(directory, shape, number_format, goal="10x"):
    values = rng.normal(size=shape)
    if number_format == "%d":
        values = (1e4 * values).astype(int)
    paths = [directory / "numpy.txt", directory / "lsscov.txt"]
    calls = [
        partial(module.savetxt, path, values, number_format)
        for module, path in zip((np, lsscov), paths, strict=True)
    ]
    for call in calls:
        call()
    assert paths[0].read_bytes() == paths[1].read_bytes()
    compare_times(describe_job("savetxt", shape, f"`{number_format}`"), *calls, goal)


def benchmark_writing_peers(directory, shape):
    """The peers write the shortest digits that round-trip, and start from their own tables."""
    values, path = rng.normal(size=shape), directory / "table.csv"
    frame = pl.DataFrame(values, orient="row")
    options = pyarrow.csv.WriteOptions(include_header=False)
    calls = {
        "lsscov": partial(lsscov.savetxt, path, values, "%.17g", ","),
        "polars": partial(frame.write_csv, path, include_header=False),
        "pyarrow": partial(pyarrow.csv.write_csv, frame.to_arrow(), path, options),
    }
    for call in calls.values():
        call()
        assert np.array_equal(np.loadtxt(path, delimiter=","), values)
    for peer in ("polars", "pyarrow"):
        job = describe_job("savetxt", shape, f"`%.17g`, against {peer}")
        compare_times(job, calls[peer], calls["lsscov"], notes="both round-trip every value")


def benchmark_reading(directory, name, shape, number_format, goal="", missing_fraction=0):
    path, values = directory / "table.csv", rng.normal(size=shape)
    values[rng.random(shape) < missing_fraction] = np.nan
    lsscov.savetxt(path, values, number_format, "," if missing_fraction else " ")
    path.write_bytes(path.read_bytes().replace(b"nan", b""))
    options = {"delimiter": ","} if missing_fraction else {}
    baseline, candidate = (partial(getattr(m, name), path, **options) for m in (np, lsscov))
    assert baseline().tobytes() == candidate().tobytes()
    details = f", {missing_fraction:.0%} missing" if missing_fraction else ""
    compare_times(
        describe_job(name, shape, f"`{number_format}`{details}"), baseline, candidate, goal
    )


def benchmark_reading_peers(directory, shape, number_format):
    """Each peer gets the column types, and returns one NumPy array."""
    path = directory / "table.csv"
    lsscov.savetxt(path, rng.normal(size=shape), number_format, ",")
    names = [f"c{index}" for index in range(shape[1])]
    read_options = pyarrow.csv.ReadOptions(column_names=names)
    convert_options = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.float64()))

    def read_with_polars():
        schema = dict.fromkeys(names, pl.Float64)
        return pl.read_csv(path, has_header=False, schema=schema).to_numpy()

    def read_with_pyarrow():
        table = pyarrow.csv.read_csv(path, read_options, convert_options=convert_options)
        return np.array([column.to_numpy() for column in table.columns]).T

    for name in ("loadtxt", "genfromtxt"):
        candidate = partial(getattr(lsscov, name), path, delimiter=",")
        for peer, baseline in [("polars", read_with_polars), ("pyarrow", read_with_pyarrow)]:
            assert np.array_equal(baseline(), candidate())
            compare_times(
                describe_job(name, shape, f"`{number_format}`, against {peer}"), baseline, candidate
            )


def write_to_string(module, *arguments):
    stream = io.StringIO()
    module.savetxt(stream, *arguments)
    return stream.getvalue()


def benchmark_small_calls(directory):
    """Tiny inputs and fallbacks, where only the overhead of a call counts."""
    path, ragged_path, row = directory / "tiny.txt", directory / "ragged.txt", np.ones((1, 2))
    path.write_text("1 2\n")
    ragged_path.write_text("1.25 2.5 3.75\n" * 30_000 + "1 2\n")
    for job, call in {
        "`loadtxt`, a file of 2 values": lambda m: m.loadtxt(path),
        "`loadtxt`, a stream of 2 values": lambda m: m.loadtxt(io.StringIO("1 2")),
        "`loadtxt`, the first row of a file": lambda m: m.loadtxt(ragged_path, max_rows=1),
        "`loadtxt`, a short last row": lambda m: m.loadtxt(ragged_path, usecols=(0, 1)),
        "`loadtxt`, fallback, 2 integers in a file": lambda m: m.loadtxt(path, dtype=int),
        "`loadtxt`, fallback, a list of 1 line": lambda m: m.loadtxt(["1 2"]),
        "`genfromtxt`, a file of 2 values": lambda m: m.genfromtxt(path),
        "`genfromtxt`, a stream of 2 values": lambda m: m.genfromtxt(io.StringIO("1 2")),
        "`genfromtxt`, fallback, `dtype=None`": lambda m: m.genfromtxt(path, dtype=None),
        "`genfromtxt`, fallback, a list of 1 line": lambda m: m.genfromtxt(["1 2"]),
        "`savetxt`, 2 values to a stream": lambda m: write_to_string(m, row),
        "`savetxt`, fallback, `%s`": lambda m: write_to_string(m, row, "%s"),
        "`savetxt`, fallback, complex": lambda m: write_to_string(m, [1j]),
    }.items():
        np.testing.assert_equal(call(lsscov), call(np))
        compare_times(job, partial(call, np), partial(call, lsscov), "0.95x")


def run():
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        benchmark_savetxt(directory, (1500, 1500), "%.18e")
        for number_format in ("%.8e", "%12.6f", "%g", "%d"):
            benchmark_savetxt(directory, (100_003, 7), number_format)
        benchmark_savetxt(directory, (700, 5), "%.18e")
        benchmark_writing_peers(directory, (200_003, 10))
        for number_format in ("%.18e", "%.8e", "%g"):
            benchmark_reading(directory, "loadtxt", (700, 5), number_format, "6x")
        benchmark_reading(directory, "loadtxt", (2000, 1000), "%.18e")
        benchmark_reading(directory, "loadtxt", (500_003, 3), "%.6f")
        benchmark_reading(directory, "genfromtxt", (700, 5), "%.8e", "25x")
        benchmark_reading(directory, "genfromtxt", (1000, 1000), "%.18e", "25x")
        benchmark_reading(directory, "genfromtxt", (200_003, 5), "%.6f", "25x")
        benchmark_reading(directory, "genfromtxt", (200_003, 5), "%g", "25x", 0.05)
        benchmark_reading_peers(directory, (200_003, 10), "%.18e")
        benchmark_reading_peers(directory, (500_003, 3), "%.6f")
        benchmark_small_calls(directory)
