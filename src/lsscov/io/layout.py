"""The layout of a text table (header, separator, decimal mark), and the parsing of its rows."""

import codecs
import re
import sys
from dataclasses import dataclass
from typing import NamedTuple

from .._kernels import text as kernel
from .._typing import Floats
from .._utils.threads import choose_task_count, run_tasks
from .header import find_names

_COMMENT = b"#"
_FIELD = re.compile(rb'[^\s,;"]+')
_REAL = rb"((\d++\.?\d*+|\.\d++)([ed][+-]?\d++|[+-]\d{3}(?![\d.ej]))?|nan|infinity|inf)"
_NUMBER = re.compile(rb"[+-]?%b([+-]%bj)?" % (_REAL, _REAL), re.IGNORECASE)
_MISSING = re.compile(rb"\*+|-+|\?+|n/?a|null|none", re.IGNORECASE)
_THOUSANDS = re.compile(rb"[+-]?([1-9]\d{0,2}(,\d{3})+|\d{1,3})")
_INDEX_NAME = rb"(?i)(mock\w*|index|id|seed|reali[sz]ation)?[,;]"
_MAX_HEADER_LINES = 10_000
MAX_LINE_BYTES = 16 << 20
# The part of a line that is examined to distinguish a row from a title.
_SAMPLE_BYTES, _SAMPLE_FIELDS = 2048, 48


@dataclass(frozen=True)
class Layout:
    """The structure of a text table.

    `body` is the offset of the first row, and `header` the decoded text above it. `prefix` is the
    byte-order mark, if any. `header_lines` counts the lines up to the last uncommented one.
    `names_text` is the line, or the lines, from which `names` were read.
    """

    dialect: kernel.Dialect
    body: int
    width: int
    header_lines: int
    prefix: bytes
    header: str
    names: tuple[str, ...]
    names_text: bytes


@dataclass(frozen=True)
class TextForm:
    """What the batch parser checks in every other file.

    The header must contain `marker`. With `has_blocks`, the rows end at a line that starts with ##.
    """

    layout: Layout
    ending: kernel.Ending
    marker: bytes
    has_blocks: bool


class _Line(NamedTuple):
    offset: int
    text: bytes
    fields: list[bytes]


def decode_text(text: bytes) -> str:
    """Decode UTF-8. An invalid byte becomes U+FFFD, so that a name keeps its position."""
    return text.decode(errors="replace")


def get_line(text: bytes, start: int) -> bytes:
    """Return the text from `start` to the end of its line."""
    return text[start : kernel.skip_lines(text, start, 1)].rstrip(b"\r\n")


def format_location(path: str, text: bytes, offset: int) -> str:
    """Return 'path, line n' for a byte offset."""
    ends = text.count(b"\n", 0, offset) + text.count(b"\r", 0, offset)
    return f"{path}, line {1 + ends - text.count(b'\r\n', 0, offset)}"


def format_excerpt(text: bytes) -> str:
    """Return at most 60 bytes of a file, quoted for a message."""
    return repr(decode_text(text[:60]).strip() + ("..." if len(text) > 60 else ""))


def find_layout(text: bytes, path: str) -> Layout:
    """Skip comments, titles and headers, up to the first line that is mostly numbers."""
    if b"\0" in text[:4096]:
        raise ValueError(
            f"{path} is not plain text: it contains zero bytes. Save it as UTF-8 text."
        )
    position = len(text) - len(text.removeprefix(codecs.BOM_UTF8))
    lines: list[_Line] = []
    while position < len(text) and len(lines) <= _MAX_HEADER_LINES:
        line = get_line(text, position)
        if len(line) > MAX_LINE_BYTES:
            raise ValueError(
                f"{format_location(path, text, position)} is longer than the limit of "
                f"{MAX_LINE_BYTES >> 20} MiB. Check the line ends, or store it as .npy."
            )
        fields = _FIELD.findall(line[:_SAMPLE_BYTES].partition(_COMMENT)[0])[:_SAMPLE_FIELDS]
        lines.append(_Line(position, line, fields))
        position = kernel.skip_lines(text, position, 1)
        if fields and _is_row(fields) and not _is_pandas_header(line, get_line(text, position)):
            return _build_layout(text, path, lines)
    # Rows with several columns of words: at least three lines with numbers in the same columns.
    patterns = [[bool(_NUMBER.fullmatch(field)) for field in line.fields] for line in lines]
    last = next(filter(None, reversed(patterns)), [])
    if any(last) and patterns.count(last) > 2:
        return _build_layout(text, path, lines[: patterns.index(last) + 1])
    state = "has no rows of numbers" if text.strip() else "is empty"
    if position < len(text):
        state += f" in its first {_MAX_HEADER_LINES:,} lines"
    raise ValueError(f"{path} {state}. Regenerate it, or exclude it.")


def _is_pandas_header(line: bytes, next_line: bytes) -> bool:
    """Return whether a line has a name for the index, perhaps empty, and numbers as other names."""
    if not line[:1].isalpha() and line[:1] not in (b",", b";"):
        return False
    has_index = re.match(rb"[01](\.0*(e\+0+)?)?[,;]", next_line)
    return bool(
        re.match(rb"[A-Za-z_]*[,;]0[,;]1[,;]2\b", line)
        or (has_index and re.match(_INDEX_NAME, line))
    )


def _build_layout(text: bytes, path: str, lines: list[_Line]) -> Layout:
    """Return the layout of a table whose first row is the last of `lines`."""
    *header, (body, row, fields) = lines
    header_texts = [line.text for line in header]
    dialect = _detect_dialect(text, body, path, header_texts)
    width = _count_fields(row, dialect)
    count = max((number for number, line in enumerate(header, 1) if line.fields), default=0)
    if count and _resembles_row(header_texts[count - 1], row, dialect):
        raise ValueError(
            f"{path}, line {count}: {format_excerpt(header_texts[count - 1])} could be a header or "
            "an invalid row. Fix it, or put # before it."
        )
    decoded = list(map(decode_text, header_texts))
    names, indices = find_names(decoded, width, has_index=fields[0] in (b"0", b"1"))
    if not names and dialect.separator:  # the last columns may be named, but empty
        names, indices = find_names(decoded, row.count(dialect.separator) + 1, has_index=False)
    names_text = b"\n".join(header_texts[indices.start : indices.stop])
    prefix = text[: lines[0].offset]
    return Layout(
        dialect, body, width, count, prefix, "\n".join(decoded), names[:width], names_text
    )


def _is_row(fields: list[bytes]) -> bool:
    """Return whether a line is data. An invalid row is data, so that it raises an error."""
    numbers = [bool(_NUMBER.fullmatch(field)) for field in fields]
    words = [
        not number and not _MISSING.fullmatch(field) and _is_word(field)
        for field, number in zip(fields, numbers, strict=True)
    ]
    if not any(words):
        # Without a number it is a rule or a date, unless it starts as a mistyped one would.
        return any(numbers) or bool(fields and re.match(rb"[+-]?\d*\.\d[^.]*$", fields[0]))
    if words[0]:
        return sum(words) == 1 and len(fields) > 2 and b"." in b"".join(fields[1:]) and not (
            fields[0].endswith((b":", b"=")) or fields[1] in (b":", b"=")
        )  # fmt: skip
    # "2048 mocks" is a title; "0.01 oops" is not.
    return sum(words) <= sum(numbers) and (sum(numbers) > sum(words) or b"." in fields[0])


def _resembles_row(header: bytes, row: bytes, dialect: kernel.Dialect) -> bool:
    """Return whether the last header line has the width of `row`, and is half numeric."""
    if re.search(rb"[=:]", header) or _is_pandas_header(header, row):
        return False
    content = header.partition(_COMMENT)[0].rstrip(b" \t" + dialect.separator)
    fields = [
        f.strip(b' \t"').replace(b",", b".") for f in content.split(dialect.separator or None)
    ]
    integers = not re.search(rb"\d[.,eEdD]", row.replace(dialect.separator or b" ", b" "))
    numbers = [f for f in fields if _NUMBER.fullmatch(f) and (integers or not f.isdigit())]
    width, others = _count_fields(row, dialect), [f for f in fields if f not in numbers]
    if width == 1:
        return len(fields) == 1 and bool(re.search(rb"\.\d", fields[0]))
    has_merged_fields = len(fields) == width - 1 and all(re.search(rb"\d", f) for f in others)
    return (len(fields) == width or has_merged_fields) and len(numbers) >= max(1, len(others))


def _is_word(field: bytes) -> bool:
    letters = sum(chr(byte).isalpha() or byte > 127 for byte in field)
    digits = sum(chr(byte).isdigit() for byte in field)
    return letters >= digits or (field[:1].isalpha() and b"." not in field)


def _detect_dialect(text: bytes, body: int, path: str, header: list[bytes]) -> kernel.Dialect:
    sample = re.sub(rb"#[^\r\n]*", b"", text[body : body + (1 << 16)])
    separator, mark = b";" if b";" in sample else b"", b"."
    if b"," in sample:
        spaced = re.search(rb'[\d"][ \t]+[-+\d"]', sample)
        if not separator and not spaced:
            separator = b","
        elif b"." not in sample:
            mark = b","
        fields = re.findall(rb'[^\s;"]+', sample)
        # A header with as many commas as the first row shows that they are separators.
        comma_count = get_line(text, body).rstrip(b", \t").count(b",")
        has_header = any(line.rstrip(b", \t").count(b",") == comma_count for line in header[-2:])
        is_ambiguous = separator == b"," and b"." not in sample and not has_header
        if is_ambiguous and _has_digit_comma_digit(fields):
            raise ValueError(
                f"{format_location(path, text, body)}: the commas in "
                f"{format_excerpt(get_line(text, body))} could be "
                "separators or decimal commas. Write decimal points, or separate with semicolons."
            )
        if mark == b"," and all(_THOUSANDS.fullmatch(field) for field in fields):
            raise ValueError(
                f"{format_location(path, text, body)}: the commas in "
                f"{format_excerpt(get_line(text, body))} could "
                "mark decimals or thousands. Write decimal points, and no thousands marks."
            )
    return kernel.Dialect(separator, _COMMENT, mark, lenient=True)


def _has_digit_comma_digit(fields: list[bytes]) -> bool:
    return any(re.search(rb"(^|,)[+-]?\d+,\d", field) for field in fields)


def _count_fields(line: bytes, dialect: kernel.Dialect) -> int:
    content = line.partition(_COMMENT)[0]
    if dialect.separator:
        return content.rstrip(b" \t" + dialect.separator).count(dialect.separator) + 1
    return len(content.split())


def parse_rows(
    text: bytes,
    start: int,
    dialect: kernel.Dialect,
    width: int,
    *,
    column_mask: bytes | None = None,
    max_rows: int = sys.maxsize,
    threads: int | None = None,
) -> list[Floats] | int:
    """Return blocks of the rows from `start`, or the offset of the first invalid line."""
    size = len(text) - start
    task_count = choose_task_count(threads, size * 5e-4) if max_rows > size else 1
    if task_count == 1:
        block = kernel.parse_block(text, start, len(text), dialect, width, column_mask, max_rows)
        return block if isinstance(block, int) else [block]
    offsets = [
        kernel.skip_lines(text, start + size * i // task_count, 1) for i in range(1, task_count)
    ]
    offsets = [start, *offsets, len(text)]
    blocks = []
    for block in run_tasks(
        lambda i: kernel.parse_block(
            text, offsets[i], offsets[i + 1], dialect, width, column_mask, max_rows
        ),
        task_count,
    ):
        if isinstance(block, int):
            return block
        blocks.append(block)
    return blocks
