import numpy as np
import pytest

from lsscov.io.registry import read_table

ROWS = ["0.1 1.5e+03 -2.25", "0.2 2.5e+03 -3.25", "0.3 3.5e+03 -4.25", "0.4 4.5e+03 -5.25"]
CLEAN = "\n".join(ROWS) + "\n"
VALUES = [[float(field) for field in row.split()] for row in ROWS]


def read_text(tmp_path, text):
    (tmp_path / "t.txt").write_bytes(text.encode())
    return read_table(tmp_path / "t.txt")


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.rstrip(),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\ufeff" + CLEAN,
        CLEAN.replace(" ", "\t"),
        CLEAN.replace(" ", ","),
        CLEAN.replace(" ", " , ").replace("\n", ",\n,,,\n"),
        CLEAN.replace(" ", ";"),
        CLEAN.replace(" ", ";").replace(".", ","),
        CLEAN.replace(" ", "\t").replace(".", ","),
        "".join('"' + row.replace(" ", '","') + '"\n' for row in ROWS),
        CLEAN.replace("\n", "  # a, b; c\n\n"),
        CLEAN.replace("e", "D").replace("0.", "+0."),
        "2048 mocks\n2027-01-04\nLx = 1350.5\nshot noise: 3.5\n-----\nk P0 P2\n" + CLEAN,
        "1000 Patchy mocks at z = 0.61\n" + CLEAN,
    ],
)
def test_syntax_variants_give_equal_values(tmp_path, text):
    assert read_text(tmp_path, text).values.tolist() == VALUES


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("# only a header\n", "no rows of numbers"),
        (CLEAN + "0.5 1.0\n", "line 5 has 2 column.*first row has 3"),
        (CLEAN[:-2], "line 4: the file seems truncated, at '-5.2'"),
        (CLEAN.replace("2.5e", "2.5x"), r"line 2: '2.5x\+03' is not a number"),
        ("k P0 P2\n" + CLEAN.replace("1.5e", "1.5x"), "line 2: '1.5x"),
        (CLEAN.replace("0.1", "O.1"), "line 1: 'O.1'"),
        (CLEAN.replace("0.1", "oops"), "line 1: 'oops'"),
        (CLEAN.replace("1.5e+03", "N/A"), "line 1: 'N/A'"),
        (CLEAN.replace("1.5e+03", "*****"), "line 1.*Fortran"),
        (CLEAN.replace(" ", ",").replace("2.5e+03", ""), "line 2 has an empty field"),
        (CLEAN.replace(" ", ",").replace(".", ","), "separators or decimal commas"),
        (CLEAN.replace("0.2", "#DIV/0!"), "line 2: '#DIV/0!'"),
        (CLEAN.replace("0.2", "0,2"), "line 2: '0,2'"),
        ('k;a\n"+,1";1,5D+03;\n0,2;2,5\n', "line 2.*header or an invalid row"),
        ("oops 1.5\n0.2 2.5\n", "line 1.*header or an invalid row"),
        ("1x 5\n2 6\n", "line 1.*header or an invalid row"),
        ("O.1\n0.2\n", "line 1.*header or an invalid row"),
        ("1,234;5\n2,345;6\n", "decimals or thousands"),
        ("1\0002\n", "not plain text"),
    ],
)
def test_invalid_text_raises_with_line_number(tmp_path, text, message):
    with pytest.raises(ValueError, match=rf"t\.txt.*{message}"):
        read_text(tmp_path, text)


@pytest.mark.parametrize("header", ["# k P0 P2", "k, P0, P2", "# Format: k | P0 | P2\n####"])
def test_column_names(tmp_path, header):
    assert read_text(tmp_path, f"{header}\n{CLEAN}").names == ("k", "P0", "P2")


def test_error_line_number_in_large_file(tmp_path):
    lines = [" ".join(map(str, row)) for row in np.arange(300_000.0).reshape(-1, 3).tolist()]
    lines[77_776] = "1 2 three"
    with pytest.raises(ValueError, match="line 77777: 'three'"):
        read_text(tmp_path, "\n".join(lines))
