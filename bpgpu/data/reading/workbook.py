"""Reading of Excel and OpenDocument workbooks."""

import io
import logging
import re
import zipfile
from collections.abc import Sequence
from dataclasses import replace
from typing import Any
from xml.etree import ElementTree

import pandas as pd
import pyarrow as pa
from python_calamine import CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from bpgpu.config import limits
from bpgpu.data.names import format_label, normalize_name
from bpgpu.data.reading.dialect import Row
from bpgpu.data.reading.formats import WORKBOOK
from bpgpu.data.reading.header import PROBE_ROWS, find_header, log_skipped_rows
from bpgpu.data.reading.source import ReadContext, wrap_read_errors
from bpgpu.data.reading.table_builder import build_column_index, build_table, infer_decimal_marks
from bpgpu.data.table import Table
from bpgpu.errors import InputError, format_names, format_option, quote_value

log = logging.getLogger(__name__)

Worksheet = dict[int, list[Any]]
"""The non-empty rows, keyed by row number."""


def read_workbook(data: bytes, context: ReadContext) -> Table:
    """Read the worksheet that the `sheet` option selects, or else the first with a table.

    Only string cells are used to infer the decimal mark, because numeric cells do not store one.
    """
    context.reject_options(WORKBOOK, "separator", "encoding")
    with wrap_read_errors(WORKBOOK, context.origin):
        name, rows = _choose_worksheet(data, context)
    context = replace(context, origin=f"sheet {quote_value(name)} of {context.origin}")
    context.require_rows(rows)
    numbers = list(rows)
    top_rows = [Row(i, [_format_cell(cell, ".") for cell in rows[i]]) for i in numbers[:PROBE_ROWS]]
    header, start = find_header(top_rows, context)
    skipped = [row for i, row in enumerate(top_rows[:start]) if i != header]
    log_skipped_rows(skipped, "row", context.origin, "above the data")
    context.require_rows(numbers[start:])
    first = numbers[start] if header is None else numbers[start - 1] + 1
    numbers = list(range(first, numbers[-1] + 1)) if context.model else numbers[start:]
    empty = [""] * len(top_rows[0].cells)
    cells = list(zip(*(rows.get(i, empty) for i in numbers), strict=True))
    widths = context.model.positions_by_width if context.model else {}
    while header is None and len(cells) not in widths and _is_empty(cells[0]):
        del cells[0]  # an empty leading column
    names = None if header is None else top_rows[header].cells
    indices = build_column_index(names, cells, _is_empty, context)
    columns, index = {}, pd.Index(numbers, name="row")
    for name, i in indices.items():
        columns[name] = pa.array([cell if isinstance(cell, str) else "" for cell in cells[i]])
    default, marks = infer_decimal_marks(columns, index, context)
    for name, i in indices.items():
        decimal = marks.get(name, default)
        columns[name] = pa.array([_format_cell(cell, decimal) for cell in cells[i]])
    return build_table(columns, bool(names), index, (default, marks), context)


def _choose_worksheet(data: bytes, context: ReadContext) -> tuple[str, Worksheet]:
    book = CalamineWorkbook.from_filelike(io.BytesIO(data))
    visible = SheetTypeEnum.WorkSheet, SheetVisibleEnum.Visible
    names = [sheet.name for sheet in book.sheets_metadata if (sheet.typ, sheet.visible) == visible]
    if (requested := context.options.sheet) is not None:
        choices = {str(number): name for number, name in enumerate(book.sheet_names, 1)}
        if isinstance(requested, str):
            choices |= {normalize_name(name): name for name in book.sheet_names}
        if (key := normalize_name(str(requested))) not in choices:
            problem = f"There is no sheet {quote_value(requested)} in {context.origin}"
            raise InputError(f"{problem}. Its sheets are {format_names(book.sheet_names)}.")
        names = [choices[key]]
    sparse = {name: corner for name in names if (corner := _find_sparse_extent(data, name))}
    sheets = {name: _load_worksheet(book, name, context) for name in names if name not in sparse}
    tables = [name for name in names if name in sparse or _is_table(sheets[name])]
    selected, *alternatives = tables or [name for name in names if sheets[name]] or names[:1]
    sheet, option = f"{quote_value(selected)} of {context.origin}", format_option("sheet")
    if selected in sparse:
        problem = f"is mostly empty and exceeds {limits.MAX_SPARSE_SHEET_CELLS:,} cells"
        advice = f"Delete the cells outside the table, or set {option}."
        raise InputError(f"Sheet {sheet} extends to {sparse[selected]}: it {problem}. {advice}")
    if alternatives:
        message = "Read sheet %s, the first of several with data. Use %s to read %s instead."
        log.warning(message, sheet, option, format_names(alternatives))
    return selected, sheets[selected]


def _find_sparse_extent(data: bytes, name: str) -> str | None:
    """Return the last cell reference of .xlsx worksheet `name` if it is too sparse to load.

    Return None if the worksheet can be loaded. Loading allocates memory for every cell in the
    range, including empty ones.
    """
    if not data.startswith(b"PK") or b"xl/workbook.xml" not in data:
        return None
    with zipfile.ZipFile(io.BytesIO(data)) as file:
        sheets = ElementTree.fromstring(file.read("xl/workbook.xml")).iter()
        links = ElementTree.fromstring(file.read("xl/_rels/workbook.xml.rels")).iter()
        sheet = next(node for node in sheets if node.get("name") == name and node.get("sheetId"))
        key = next(value for key, value in sheet.items() if key.endswith("}id"))
        part = next(node.attrib["Target"] for node in links if node.get("Id") == key)
        text = file.read(part[1:] if part.startswith("/") else f"xl/{part}")
    column, row = b"  A", 1
    for match in re.finditer(rb' r="([A-Z]+)(\d+)"[^>]*+(?<!/)>', text):
        column, row = max(column, match[1].rjust(3)), max(row, int(match[2]))
    width = sum((letter - 64) * 26**i for i, letter in enumerate(column.strip()[::-1]))
    is_sparse = width * row > max(limits.MAX_SPARSE_SHEET_CELLS, len(text))
    return f"{column.decode().strip()}{row}" if is_sparse else None


def _load_worksheet(book: CalamineWorkbook, name: str, context: ReadContext) -> Worksheet:
    rows = book.get_sheet_by_name(name, load_merged_cells=False).to_python(skip_empty_area=False)
    skip = context.options.skip_lines
    return {number: row for number, row in enumerate(rows[skip:], skip + 1) if not _is_empty(row)}


def _is_empty(cells: Sequence[Any]) -> bool:
    return all(isinstance(cell, str) and not cell.strip() for cell in cells)


def _is_table(rows: Worksheet) -> bool:
    return sum(len(row) - row.count("") > 1 for row in rows.values()) > 1


def _format_cell(cell: Any, decimal: str) -> str:
    value = cell.total_seconds() if hasattr(cell, "total_seconds") else cell
    return format_label(value).replace(".", decimal) if isinstance(value, float) else str(value)
