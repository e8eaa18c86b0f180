"""Fuzz the text kernel against Python's float. `tools/fuzz.sh` runs this under the sanitizers.

Usage: fuzz_text.py SECONDS [SEED]. A failure prints the input that caused it.
"""

import math
import random
import struct
import sys
import time
from fractions import Fraction

import numpy as np

from lsscov._kernels import text as kernel
from lsscov._kernels.ordering import compute_natural_key
from lsscov.io.batch import BatchTableReader, TableRequest
from lsscov.io.registry import parse_table

PLAIN = kernel.Dialect(b"", b"#")
FRAGMENTS = [
    *(bytes([byte]) for byte in b'0123456789+-.eEdDj,;"# \t\r\n\0*_'),
    b"nan", b"inf", b"infinity", b"\xef\xbb\xbf", b"\xff", b"\n##", b"0" * 30, b"9" * 400, b"e308",
]  # fmt: skip
TABLES = [
    b"# k P0 P2\n0.1 1.5e+03 -2.25\n0.2 2.5e+03 -3.25\n0.3 3.5e+03 -4.25\n0.4 1.0e+00 -5.25\n",
    b'title\r\nk;a\r\n"0,1";1,5D+03;\r\n;;\r\n0,2;2,5\r\n',
    b"## {'sep_units': 'deg'}\n# r_nom meanr xi\n1.0 1.1 0.5\n2.0 2.1 0.2\n## cov\n1 2\n",
    b"k [h/Mpc],P0,remark\n0.1,0.12345-120,ok\n0.2,2.5,ok\n",
    b"# nmodes kmid kavg P0(k) P1(k)\n0 0.5 nan nan+nanj nan+nanj\n6 1.5 1.6 1e5+0j 2e-9-3.5j\n",
]


def generate_number(rng):
    """Mostly valid, and often halfway between two doubles, where rounding is hardest."""
    value = abs(struct.unpack("d", rng.randbytes(8))[0])
    style = rng.randrange(4)
    if style == 0 and math.isfinite(above := math.nextafter(value, math.inf)):
        half = (Fraction(value) + Fraction(above)) / 2
        decimals = half.denominator.bit_length() - 1
        digits = str(half.numerator * 5**decimals + rng.choice([-1, 0, 1]))
        prefix = digits[: rng.choice([17, 19, 20, 40, 2000])]
        return f"{prefix}e{len(digits) - len(prefix) - decimals}".encode()
    if style == 1:
        form = f".{rng.randrange(25)}{rng.choice('efg')}"
        return format(rng.choice([value, rng.gauss(0, 99)]), form).encode()
    if style == 2:
        return f"{rng.randrange(10 ** rng.randrange(1, 25))}e{rng.randrange(-360, 330)}".encode()
    return b"".join(rng.choices(FRAGMENTS, k=rng.randrange(1, 8)))


def check_number(token):
    if token.split() != [token] or b"#" in token:
        return
    actual = kernel.parse_block(token, 0, len(token), PLAIN, 1, None, 1)
    try:
        expected = None if b"_" in token else float(token)
    except ValueError:
        expected = None
    assert isinstance(actual, int) == (expected is None)
    assert expected is None or actual.tobytes() == struct.pack("d", expected)


def mutate_text(rng, text):
    for _ in range(rng.randrange(1, 4)):
        start = rng.randrange(len(text) + 1)
        stop = len(text) if rng.random() < 0.05 else start + rng.randrange(3)
        text = text[:start] + rng.choice([b"", *FRAGMENTS]) + text[stop:]
    return text


def check_table(original, text):
    """Check that the batch reader and the single-file reader give the same values."""
    first = parse_table(original, "first")
    out = np.empty((1, first.values.size))
    compute_natural_key(text.decode(errors="surrogateescape"))
    try:
        expected = parse_table(text, "other")
        tables = BatchTableReader(first, original, TableRequest(np.arange(out.size)), None)
        tables.read(["other"], [text], out, 1)
    except ValueError:
        return
    if expected.names == first.names:
        np.testing.assert_array_equal(out[0], expected.values.ravel())


def main(seconds, seed=0):
    rng, end, count = random.Random(seed), time.monotonic() + seconds, 0
    while time.monotonic() < end:
        count += 1
        original = rng.choice(TABLES)
        case = generate_number(rng) if count % 20 else mutate_text(rng, original)
        try:
            check_number(case) if count % 20 else check_table(original, case)
        except Exception:
            print(f"failure on {case!r}")
            raise
    print(f"{count:,} cases, no failure")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
