"""The HTML form of results, which Jupyter displays through `_repr_html_`."""

from collections.abc import Iterable, Mapping
from typing import Any

_MAX_ROWS = 30


def format_html(title: str, fields: Mapping[str, Any], **tables: Mapping[str, Any]) -> str:
    """Return `title`, the `fields` that are not None, and `tables`, each a dict of columns.

    Every text is escaped. A long table shows its first and last rows.
    """
    rows = [
        f"<tr><th>{_format_cell(name)}</th><td>{_format_cell(value)}</td></tr>"
        for name, value in fields.items()
        if value is not None
    ]
    parts = [f"<strong>{_format_cell(title)}</strong>", f"<table>{''.join(rows)}</table>"]
    parts += [_format_table(name, columns) for name, columns in tables.items()]
    # MathJax would otherwise typeset the text between two dollar signs in labels.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _format_table(caption: str, columns: Mapping[str, Any]) -> str:
    columns = {name: list(values) for name, values in columns.items() if values is not None}
    rows = list(zip(*columns.values(), strict=True))
    if not rows:
        return ""
    if len(rows) > _MAX_ROWS:
        caption += f" ({len(rows)} rows)"
        rows[_MAX_ROWS // 2 : -_MAX_ROWS // 2] = [("...",) * len(columns)]
    body = "".join(_format_row(row, "td") for row in rows)
    header = (
        f"<caption>{_format_cell(caption)}</caption><thead>{_format_row(columns, 'th')}</thead>"
    )
    return f"<table>{header}<tbody>{body}</tbody></table>"


def _format_row(cells: Iterable[Any], tag: str) -> str:
    return f"<tr>{''.join(f'<{tag}>{_format_cell(cell)}</{tag}>' for cell in cells)}</tr>"


def _format_cell(value: Any) -> str:
    import html  # only a notebook needs it

    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        omitted = [f"and {len(value) - _MAX_ROWS} more"] if len(value) > _MAX_ROWS else []
        return ", ".join([*map(_format_cell, value[:_MAX_ROWS]), *omitted]) or "none"
    return html.escape(f"{value:.5g}" if isinstance(value, float) else str(value))
