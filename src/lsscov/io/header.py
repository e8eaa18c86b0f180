"""The column names in the header of a text table."""

import re
from collections.abc import Iterator, Sequence

from .columns import GRID_ROLES, Role, classify_name, is_prose, split_unit

_MAX_LINES_SEARCHED = 12
_COMMENT_MARKS = "#%! \t"
# Words that form one name with the next word, or with the words on both sides.
_PREFIXES = frozenset((
    "mean", "average", "effective", "lower", "upper", "left", "right", "central", "bin", "shot",
    "standard", "angular", "comoving", "number", "log", "delta", "\\delta",
))  # fmt: skip
_SUFFIXES = frozenset((
    "spectrum", "function", "edge", "center", "centre", "noise", "deviation", "min", "max",
))  # fmt: skip
_CONNECTORS = frozenset(("of", "on", "in", "per"))


def find_names(lines: Sequence[str], width: int, has_index: bool) -> tuple[tuple[str, ...], range]:
    """Return a name for each of `width` columns, and the indices of the lines that give them.

    `has_index` says that the first column may be a row number, which R and pandas do not name.
    Both results are empty if no line names the columns.
    """
    best: tuple[tuple[str, ...], range] = (), range(0)
    best_score = -1.0
    for index in reversed(range(max(0, len(lines) - _MAX_LINES_SEARCHED), len(lines))):
        for names, line_count in _generate_candidates(lines, index, width, has_index):
            score = _score_names(names)
            if score > best_score:
                best, best_score = (names, range(index + 1 - line_count, index + 1)), score
            if score > 1.5:
                return best
    return best


def _score_names(names: Sequence[str]) -> float:
    """Return the fraction of names that are recognised, plus 1 if one is a coordinate."""
    sample = names[:64]
    roles = [classify_name(name).role for name in sample]
    if is_prose(sample):
        return 0
    return 1 - roles.count(Role.UNKNOWN) / len(roles) + any(role in GRID_ROLES for role in roles)


def _generate_candidates(
    lines: Sequence[str], index: int, width: int, has_index: bool
) -> Iterator[tuple[tuple[str, ...], int]]:
    """Yield each reading of the header that ends at line `index`, with its number of lines."""
    is_commented = lines[index].lstrip(" \t").startswith(("#", "%", "!"))
    line = lines[index].lstrip(_COMMENT_MARKS if is_commented else "").rstrip(" \t#")
    if not line:
        return
    if width > 1 and any(map(str.isdigit, line[:12])) and index + 1 >= width:
        block = [one.lstrip(_COMMENT_MARKS) for one in lines[index + 1 - width : index + 1]]
        if (names := _split_numbered("\n".join(block), r"^", width)) is not None:
            yield tuple(re.split(r"\s{2,}|\s-\s|:|,\s", name)[0] for name in names), width
    if (names := _split_numbered(line, r"(?<![^\s,;|])", width)) is not None:
        yield names, 1
    prefix_match = re.match(
        r"(?i).*?\bcolumns?\s+(are|is)\b:?|[^:(\[]*:|(columns?|format)\b\s*=?", line
    )
    without_index = []
    for text in [line[prefix_match.end() :], line] if prefix_match else [line]:
        for fields in _split_fields(text, width):
            if len(fields) == width and _are_names(fields, is_commented):
                yield tuple(fields), 1
            elif has_index and not is_commented and fields and len(fields) == width - 1:
                without_index.append(fields)
    for fields in without_index:
        if _are_names(fields, is_commented) and _score_names(fields) > 1.5:
            yield ("", *fields), 1


def _are_names(fields: Sequence[str], is_commented: bool) -> bool:
    pattern = r"[^\W\d]|[$\\<⟨\ufffd]" if is_commented else r"[\w$\\<⟨\ufffd]"
    named = fields[1:] if len(fields) > 1 and not fields[0] else fields
    return all(re.match(pattern, name) for name in named) and (
        is_commented or not any(name.replace(".", "", 1).isdigit() for name in fields[:1])
    )


def _split_numbered(text: str, boundary: str, width: int) -> tuple[str, ...] | None:
    """Return the names in '1:k 2:P0', '(1) k (2) P0' or 'Column 1: k', if all are numbered."""
    if width < 2 or str(width - 1) not in text:
        return None
    pattern = rf"(?im){boundary}(?:col(?:umn)?[. ]*)?[(\[]?(\d+)(?:[)\]]| *[:=.-](?!\d)| ) *:? *"
    _, *parts = re.split(pattern, text)
    numbers = list(map(int, parts[::2])) if len(parts) == 2 * width else []
    names = tuple(part.strip(" \t\n,;|") for part in parts[1::2])
    is_numbered = numbers in (list(range(width)), list(range(1, width + 1)))
    return names if is_numbered and _are_names(names, True) else None


def _split_fields(text: str, width: int) -> Iterator[list[str]]:
    """Yield `text` split at delimiters, at wide gaps and at blanks, never inside brackets."""
    mask = _mask_brackets(text)
    for separator in (r"[,;|\t]", r"\s-\s", r"\s{2,}", r"[\s,;|]"):
        starts = [0, *(match.end() for match in re.finditer(separator, mask))]
        stops = [*(match.start() for match in re.finditer(separator, mask)), len(text)]
        fields = [text[start:stop].strip(" \"'") for start, stop in zip(starts, stops, strict=True)]
        names = list(filter(None, fields))
        has_unnamed_index = separator[1] == "," and not fields[0] and len(names) == width - 1
        yield ["", *names] if has_unnamed_index else _attach_units(names, width)
    yield _join_phrases(_attach_units(names, width), width)


def _mask_brackets(text: str) -> str:
    """Replace each character inside brackets, quotes or $...$ with 'x'."""
    previous = None
    while text != previous and any(character in text for character in '([{"$'):
        previous = text
        text = re.sub(
            r'\([^()]*\)|\[[^\[\]]*\]|\{[^{}]*\}|"[^"]*"|\$[^$]*\$', lambda m: "x" * len(m[0]), text
        )
    return text


def _attach_units(fields: list[str], width: int) -> list[str]:
    """Join a field in brackets, or a bare unit, to the name before it."""
    names: list[str] = []
    for field in fields:
        is_unit = len(fields) > width and "/" in field and split_unit(f"x [{field}]")[1] != ""
        if names and (
            field[0] in "([" or (is_unit and field.lower().startswith(("h", "mpc", "1")))
        ):
            names[-1] += f" {field}" if field[0] in "([" else f" [{field}]"
        else:
            names.append(field)
    return names


def _join_phrases(words: list[str], width: int) -> list[str]:
    """Join phrases such as 'bin centre' and 'number of modes', if there are too many words."""
    if len(words) <= width:
        return []
    names: list[str] = []
    previous = ""
    for word in words:
        first = word.partition(" ")[0].lower()
        is_continuation = previous in _PREFIXES or previous in _CONNECTORS or previous == "the"
        if names and (is_continuation or first in _SUFFIXES or first in _CONNECTORS):
            names[-1] += f" {word}"
        else:
            names.append(word)
        previous = word.lower()
    return names if len(names) == width and _score_names(names) > 1.5 else []
