import io
import warnings
from decimal import Decimal

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lsscov


@pytest.fixture
def compiled(monkeypatch):
    """lsscov.loadtxt, with no NumPy to fall back on."""
    monkeypatch.setattr(np, "loadtxt", None)
    return lsscov.loadtxt


def assert_bitwise_equal(compiled, tokens):
    result = compiled(io.StringIO("\n".join(tokens)), ndmin=1)
    expected = np.array([float(token) for token in tokens])
    mismatches = np.flatnonzero(result.view("u8") != expected.view("u8"))
    assert [tokens[i] for i in mismatches[:3]] == []


@pytest.mark.parametrize("style", ["{!r}", "{:.18e}", "{:.8E}", "{:.14g}", "{:+.25e}", "{:.3f}"])
def test_rounding_matches_python_float(compiled, rng, style):
    random_bits = rng.integers(0, 2**64, 20_000, dtype=np.uint64).view(float)
    typical = rng.normal(size=20_000) * 10.0 ** rng.integers(-25, 25, 20_000)
    values = np.concatenate([random_bits[np.isfinite(random_bits)], typical])
    assert_bitwise_equal(compiled, [style.format(value) for value in values.tolist()])


def test_midpoints_between_doubles(compiled, rng):
    tokens = []
    for value in (rng.uniform(1, 2, 500) * 2.0 ** rng.integers(-40, 70, 500)).tolist():
        numerator, denominator = value.as_integer_ratio()
        above, scale = np.nextafter(value, np.inf).as_integer_ratio()
        digits = (numerator * scale + above * denominator) * 10**200 // (2 * scale * denominator)
        tokens += [f"{digits + step}e-200" for step in (-1, 0, 1)]
        tokens += [
            f"{Decimal(digits).scaleb(-200):.{decimals}e}" for decimals in (16, 17, 18, 19, 20)
        ]
    assert_bitwise_equal(compiled, tokens)


def test_corner_cases(compiled):
    assert_bitwise_equal(compiled, [
        "0", "-0.0", ".5", "5.", "1e400", "-1e-400", "4.9e-324", "2.4703282292062327e-324",
        "2.4703282292062328e-324", "2.2250738585072011e-308", "1.7976931348623158e308",
        "1.7976931348623159e308", "9007199254740993", "9007199254740993." + "0" * 900 + "1",
        "18446744073709551616", "0." + "0" * 400 + "1e401", "1" + "0" * 400 + "e-400", "0e999",
        "1e99999999999999999999999", "1e23", "nan", "-NaN", "inf", "-Infinity", "00012",
    ])  # fmt: skip


NUMBERS = st.sampled_from(["1", "-2.5", "+3e2", ".5", "1.25E-03", "nan", "12345.678901234"])
INVALID_FIELDS = st.sampled_from(
    ["", "x", "1d3", "1e", "1_0", "--1", '"1"', "\x0c", "é", "0x10", "1 2"]
)


@st.composite
def generate_files(draw):
    delimiter = draw(st.sampled_from([None, None, ",", "\t", " ", ";"]))
    width, lines = draw(st.integers(1, 4)), []
    for _ in range(draw(st.integers(0, 6))):
        fields = [draw(NUMBERS) for _ in range(width)]
        if draw(st.integers(0, 11)) == 0:
            fields.insert(draw(st.integers(0, width)), draw(INVALID_FIELDS))
            fields = fields[draw(st.integers(0, 1)) :]
        line = ((delimiter or " ") + draw(st.sampled_from(["", "", "", " "]))).join(fields)
        lines.append(draw(st.sampled_from(["{}"] * 6 + [" {} ", "{} # c", "#{}", "", " ", "%{}"])))
        lines[-1] = lines[-1].format(line)
    end = draw(st.sampled_from(["\n", "\r\n", "\r"]))
    options = {
        "comments": st.sampled_from([None, "%", ["#", "%"], "//"]),
        "skiprows": st.integers(0, 3),
        "usecols": st.sampled_from([0, -1, (1, 0), [0, 0], range(2), (5,)]),
        "unpack": st.booleans(),
        "ndmin": st.integers(0, 2),
        "max_rows": st.integers(0, 3),
        "dtype": st.sampled_from([np.float32, "f8", int, ">f8"]),
    }
    drawn_options = draw(st.fixed_dictionaries({}, optional=options))
    return end.join(lines) + draw(st.sampled_from([end, ""])), {
        "delimiter": delimiter,
        **drawn_options,
    }


@settings(max_examples=1000)
@given(generate_files(), st.booleans())
def test_equals_numpy(tmp_path_factory, file, opened):
    text, options = file
    path = tmp_path_factory.getbasetemp() / "table.txt"
    path.write_bytes(text.encode())
    results = []
    for function in (np.loadtxt, lsscov.loadtxt):
        with warnings.catch_warnings(), open(path) as handle:
            warnings.simplefilter("ignore")
            try:
                result = function(handle if opened else path, **options)
                results.append((result.shape, result.dtype, result.strides, result.tobytes()))
            except (ValueError, TypeError) as error:
                results.append(str(error))
    assert results[0] == results[1]


@pytest.mark.parametrize("options", [{}, {"skiprows": 3, "usecols": (4, 1)}, {"max_rows": 70_001}])
def test_file_with_several_chunks(tmp_path, rng, compiled, options):
    values = rng.normal(size=(90_000, 5))
    np.savetxt(tmp_path / "a.txt", values, newline="\r\n")
    expected = values[options.get("skiprows") : options.get("max_rows")]
    expected = expected[:, list(options.get("usecols", range(5)))]
    assert np.array_equal(compiled(tmp_path / "a.txt", **options), expected)


def test_unsupported_sources_fall_back_to_numpy(tmp_path):
    np.savetxt(tmp_path / "a.gz", [[1, 2], [3, 4]])
    assert lsscov.loadtxt(tmp_path / "a.gz").tolist() == [[1, 2], [3, 4]]
    assert lsscov.loadtxt(["1 2", "3 4"]).tolist() == [[1, 2], [3, 4]]
    with pytest.raises(FileNotFoundError):
        lsscov.loadtxt(tmp_path / "absent.txt")


@pytest.mark.parametrize("usecols", [(1, 0), -1])
def test_late_row_of_another_length(tmp_path, usecols):
    path = tmp_path / "a.txt"
    path.write_text("1 2 3\n" * 30_000 + "4 5\n" + "6 7 8\n" * 10)
    assert np.array_equal(lsscov.loadtxt(path, usecols=usecols), np.loadtxt(path, usecols=usecols))
    path.write_text("1 2 3\n" * 30_000 + "4 5\nx x x\n")
    with pytest.raises(ValueError, match="at row 30001"):
        lsscov.loadtxt(path, usecols=usecols)
