"""Fuzz the formatter against Python's %, and genfromtxt against NumPy's.

`tools/fuzz.sh` runs this under the sanitizers. Usage: fuzz_formatting.py SECONDS [SEED].
A failure prints the input that caused it.
"""

import io
import math
import random
import struct
import sys
import time
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from lsscov._kernels.formatting import RowFormat
from lsscov.dropins.text_missing import genfromtxt

VALUES_PER_FORMAT = 50
EDGE_VALUES = [0.0, math.inf, math.nan, 5e-324, sys.float_info.min, sys.float_info.max, 2.0**64]
FORMAT_FRAGMENTS = [*"%%%%-+ 0#.19deEfFgGilsx*(\0é", "999", "1001", "9" * 30]
FIELDS = ["1", "-2.5", "+3e2", ".5", "nan", "-inf", "1.25E-03", "1234.5678901234567891", "", "x"]
TEXT_FRAGMENTS = [*"0123456789+-.eE_,;# \t\r\n\0\x0cxé\xa0", "nan", "infinity", "\r\n", "9" * 400]


def generate_float(rng):
    """Often at or next to a decimal tie or a power of ten, where rounding is hardest."""
    match rng.randrange(7):
        case 0:
            value = struct.unpack("d", rng.randbytes(8))[0]
        case 1:
            value = rng.getrandbits(rng.randrange(1, 54)) * 2.0 ** rng.randrange(-70, 20)
        case 2:
            exponent = rng.choice([rng.randrange(-25, 8), rng.randrange(-340, 290)])
            value = float(f"{rng.randrange(10 ** rng.randrange(20))}5e{exponent}")
        case 3:
            exponent = rng.choice([rng.randrange(-25, 8), rng.randrange(-340, 290)])
            value = float(f"{'9' * rng.randrange(20)}{rng.choice('1459')}e{exponent}")
        case 4:
            value = rng.choice(EDGE_VALUES)
        case _:
            value = rng.random() * 10.0 ** rng.randrange(-8, 21)
    if rng.random() < 0.2:
        value = math.nextafter(value, rng.choice([0, math.inf]))
    return rng.choice([value, -value])


def generate_format(rng):
    if rng.random() < 0.1:
        return "".join(rng.choices(FORMAT_FRAGMENTS, k=rng.randrange(1, 7)))
    flags = "".join(rng.choices("-+ 0#", k=rng.choice([0, 0, 1, 2, 4])))
    width = rng.choice(["", "", rng.randrange(1, 40), rng.randrange(1, 1001)])
    precision = rng.choice([rng.randrange(27)] * 9 + [rng.randrange(1001)])
    precision = rng.choice([f".{precision}"] * 8 + ["", "."])
    literal = rng.choice(["", " ", "%% é", "a literal of more than eight bytes"])
    return f"{literal}%{flags}{width}{precision}{rng.choice('eeeffFgggGEdi')}\n"


def check_format(rng):
    """Return the number of values that were compared."""
    text_format = generate_format(rng)
    row_format = RowFormat(text_format, 1)
    if not row_format.is_supported:
        return 0
    if is_integer := rng.random() < 0.15:
        values = [
            rng.randrange(-(2**63), 2**63) >> rng.randrange(64) for _ in range(VALUES_PER_FORMAT)
        ] + [-(2**63), 2**63 - 1, 10 ** rng.randrange(19) - rng.randrange(2)]
    else:
        values = [generate_float(rng) for _ in range(VALUES_PER_FORMAT)]
        values = [v for v in values if math.isfinite(v) or not row_format.has_integer_field]
    bits = np.array(values, np.int64 if is_integer else float).view(np.int64)[:, None]
    expected = [text_format % value for value in values]
    if row_format.format_rows(bits, is_integer).decode() != "".join(expected):
        for index, value in enumerate(values):
            actual = row_format.format_rows(bits[index : index + 1], is_integer).decode()
            assert actual == expected[index], f"{text_format!r} % {value!r} gave {actual!r}"
        raise AssertionError(f"{text_format!r} on {values!r}")
    return len(values)


def generate_table(rng):
    """Return a text with a few random mutations, and options for reading it."""
    delimiter, width = rng.choice([None, None, ",", ",", " ", "\t", ";"]), rng.randrange(1, 5)
    rows = [rng.choices(FIELDS, k=width) for _ in range(rng.randrange(1, 6))]
    names = rng.choices(["a", "b", "c", "d", "P(k)", " e f", "file", "0"], k=width)
    choices = {
        "names": [True, True, names, ",".join(names[1:])],
        "comments": [None, ";"],
        "skip_header": [1, 2],
        "skip_footer": [1, 2],
        "usecols": [0, -1, (1, 0), [0, 0], range(2), (3,), "b", ("a", "b"), ()],
        "filling_values": [0, -9.5],
        "missing_values": ["x", "1"],
        "max_rows": [1, 3],
        "unpack": [True],
        "autostrip": [True],
        "invalid_raise": [False],
        "ndmin": [1, 2],
        "dtype": [np.float32],
    }
    options = {key: rng.choice(values) for key, values in choices.items() if rng.random() < 0.2}
    has_header = options.get("names") is True
    separator = delimiter or " "
    lines = [separator.join(field or ("" if delimiter else "0") for field in row) for row in rows]
    header = [rng.choice(["", "#", "# "]) + separator.join(names)] if has_header else []
    text = rng.choice(["\n", "\r\n"]).join([*header, *lines, *rng.choice([[], [""]])])
    for _ in range(rng.randrange(3)):
        start = rng.randrange(len(text) + 1)
        text = text[:start] + rng.choice(TEXT_FRAGMENTS) + text[start + rng.randrange(2) :]
    return text, options | {"delimiter": delimiter}


def describe_result(function, source, options):
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            result = function(source, **options)
    except Exception as error:
        return type(error)
    arrays = result if isinstance(result, list) else [result]
    return [(a.shape, a.dtype, a.tobytes()) for a in arrays], {w.category for w in caught}


def check_table(rng, path):
    text, options = generate_table(rng)
    path.write_bytes(text.encode())
    open_source = rng.choice(
        [lambda: path, lambda: io.StringIO(text), lambda: io.BytesIO(text.encode())]
    )
    actual, expected = (
        describe_result(function, open_source(), options)
        for function in (genfromtxt, np.genfromtxt)
    )
    assert actual == expected, f"{open_source()}, {text!r}, {options}: {actual} != {expected}"


def main(seconds, seed=0):
    rng, end, value_count, table_count = random.Random(seed), time.monotonic() + seconds, 0, 0
    with TemporaryDirectory() as directory:
        while time.monotonic() < end:
            value_count += sum(check_format(rng) for _ in range(3))
            check_table(rng, Path(directory, "table.txt"))
            table_count += 1
    print(f"{value_count:,} formatted values and {table_count:,} tables, no failure")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
