"""Plain text tables, and the row parser that the other text formats share."""

import dataclasses
import re
import zlib
from collections.abc import Collection, Sequence

import numpy as np

from ..._kernels import text as kernel
from ..._typing import AnyArray
from ..files import Document
from ..layout import (
    Layout,
    TextForm,
    decode_text,
    format_excerpt,
    format_location,
    get_line,
    parse_rows,
)
from ..table import Table, TableCovariance

# These start with the comment mark, so their rows would be skipped.
_SPREADSHEET_ERROR = re.compile(rb"#(N/A\b|NAME\?|(DIV/0|NULL|NUM|REF|VALUE)!)")


def is_match(document: Document) -> bool:
    """Return True: any text that no other format matches is a plain table."""
    return True


def read_table(document: Document) -> Table:
    """Return the table."""
    return parse_text(document)


def read_covariance(document: Document) -> TableCovariance:
    """Return the matrix, the element list or the error columns."""
    from ..elements import interpret_covariance, reshape_flat_matrix

    try:
        table = parse_text(document)
    except ValueError:
        # A flattened matrix may have lines of different lengths.
        layout = document.handle
        body = re.sub(rb"#[^\r\n]*", b"", document.content[layout.body :])
        column = b"\n".join(body.replace(layout.dialect.separator or b" ", b" ").split())
        numbers = parse_rows(column, 0, layout.dialect, 1)
        flat = None if isinstance(numbers, int) else reshape_flat_matrix(np.vstack(numbers)[:, 0])
        if flat is None:
            raise
        return flat
    return interpret_covariance(table, document.key)


def parse_text(
    document: Document,
    *,
    imaginary_columns: Sequence[int] | None = None,
    has_blocks: bool = False,
    marker: bytes = b"",
) -> Table:
    """Parse the rows, or raise an error that gives the line, the value and the remedy.

    With `imaginary_columns`, fields may be complex: those columns give their imaginary part, and
    the others their real part. `has_blocks` and `marker` are as in `TextForm`.
    """
    text, name, layout = document.content, document.name, document.handle
    if error := _SPREADSHEET_ERROR.search(text):
        raise ValueError(
            f"{format_location(name, text, error.start())}: {format_excerpt(error[0])} is a "
            "spreadsheet's error, not a number. Fix that cell."
        )
    if has_blocks and (end := re.compile(rb"[\r\n]##").search(text, layout.body)):
        text = text[: end.start() + 1]
    if imaginary_columns is not None:
        dialect = layout.dialect.enable_complex(list(imaginary_columns))
        layout = dataclasses.replace(layout, dialect=dialect)
    blocks = parse_rows(text, layout.body, layout.dialect, layout.width)
    labels = _read_label_columns(text, layout) if isinstance(blocks, int) else {}
    if labels:
        mask = bytes(column not in labels for column in range(layout.width))
        blocks = parse_rows(text, layout.body, layout.dialect, layout.width, column_mask=mask)
    if isinstance(blocks, int):
        raise _build_row_error(name, text, blocks, layout, labels.keys())
    ending = kernel.classify_ending(text, layout.body, layout.dialect)
    if ending == kernel.Ending.TRUNCATED:
        raise ValueError(
            f"{format_location(name, text, len(text))}: the file seems truncated, at "
            f"{format_excerpt(text[-30:].split()[-1])}. Regenerate it; if it is complete, append "
            "a newline."
        )
    values, form = np.concatenate(blocks), TextForm(layout, ending, marker, has_blocks)
    for column, words in labels.items():
        unique_words, inverse = np.unique(words, return_inverse=True)
        values[:, column] = np.array([zlib.crc32(word.encode()) for word in unique_words])[inverse]
    return Table(name, values, layout.names, text=form, labels=labels)


def _read_label_columns(text: bytes, layout: Layout) -> dict[int, AnyArray]:
    """Return the columns that have a word in every row. A word among numbers is an error."""
    separator = layout.dialect.separator
    lines = [line.partition(b"#")[0] for line in text[layout.body :].splitlines()]
    lines = [line for line in lines if line.strip(b" \t" + separator)]
    labels, is_word = (
        {},
        re.compile(rb'(?i)[ "]*(?!(nan|inf|infinity|n/?a|null|none)\W*$)[a-z]').match,
    )
    for column, first in enumerate(lines[0].split(separator or None) if len(lines) > 1 else []):
        if is_word(first):
            fields = [
                b"".join(line.split(separator or None, column + 1)[column:][:1]) for line in lines
            ]
            words = {field: decode_text(field.strip(b' "')) for field in set(fields)}
            if all(map(is_word, words)):
                labels[column] = np.array(list(map(words.get, fields)))
    return labels if len(labels) < layout.width else {}


def _build_row_error(
    path: str, text: bytes, line: int, layout: Layout, label_columns: Collection[int]
) -> ValueError:
    location = format_location(path, text, line)
    if label_columns:
        return ValueError(
            f"{location}: {format_excerpt(get_line(text, line))} must have {layout.width} fields, "
            f"with words only in the columns {list(label_columns)}. Fix it, or put # before it."
        )
    count, stop = kernel.inspect_row(text, line, layout.dialect, len(get_line(text, line)) + 1)
    if count >= 0:
        cause = "ragged" if text[stop:].strip() else "truncated or ragged"
        return ValueError(
            f"{location} has {count} column(s), but the first row has {layout.width}: "
            f"{format_excerpt(get_line(text, line))}. The file is {cause}; fix it, "
            "or put # before lines that are not data."
        )
    field = get_line(text, stop).split(layout.dialect.separator or None, 1)[:1]
    if not field or not field[0].strip():
        return ValueError(f"{location} has an empty field. Write a number there, or nan.")
    if set(field[0].strip()) == set(b"*"):
        return ValueError(
            f"{location}: {format_excerpt(field[0])} is a number that overflowed its Fortran "
            "format. Write the file with a wider one."
        )
    return ValueError(
        f"{location}: {format_excerpt(field[0])} is not a number. Fix it, or put # before lines "
        "that are not data."
    )
