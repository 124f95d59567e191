"""HTML tables for notebook output (`_repr_html_`)."""

from collections.abc import Mapping, Sequence
from html import escape

from bpgpu.storage.table_writer import escape_controls

MAX_DISPLAY_ROWS = 12
_MAX_CELL_LENGTH = 100

Row = Mapping[str, object]


def format_html_table(caption: str, rows: Sequence[Row]) -> str:
    """Format the first `MAX_DISPLAY_ROWS` of `rows` as a table, with their keys as headers.

    HTML and TeX in `caption` and in the cells are escaped.
    """
    head, omitted_count = rows[:MAX_DISPLAY_ROWS], len(rows) - MAX_DISPLAY_ROWS
    keys = dict.fromkeys(key for row in head for key in row)
    headers = [key for key in keys if any(row.get(key) is not None for row in head)]
    lines = [_format_row("td", [row.get(key) for key in headers]) for row in head]
    lines += [_format_row("td", [f"and {omitted_count:,} more"])] * (omitted_count > 0)
    header, body = _format_row("th", headers), "".join(lines)
    table = f"<table><thead>{header}</thead><tbody>{body}</tbody></table>"
    return f'<div class="tex2jax_ignore mathjax_ignore"><p>{_format_cell(caption)}</p>{table}</div>'


def _format_row(tag: str, values: Sequence[object]) -> str:
    return "<tr>" + "".join(f"<{tag}>{_format_cell(value)}</{tag}>" for value in values) + "</tr>"


def _format_cell(value: object) -> str:
    value = f"{value:.4g}" if isinstance(value, float) else value
    text = escape_controls("" if value is None else value)
    text = escape(text if len(text) <= _MAX_CELL_LENGTH else text[: _MAX_CELL_LENGTH - 3] + "...")
    # A span around each TeX delimiter blocks MathJax in viewers that drop the ignore classes.
    return text.replace("\\", "<span>\\</span>").replace("$", "<span>$</span>")
