"""Construction of a Table from text or worksheet columns: names, decimal marks and dtypes."""

import logging
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from bpgpu.config import limits
from bpgpu.data import numerals
from bpgpu.data.cell_parsing import create_cell_error, describe_cell
from bpgpu.data.names import deduplicate_names
from bpgpu.data.reading.source import ReadContext
from bpgpu.data.table import Table
from bpgpu.errors import InputError
from bpgpu.runtime.parallel import map_in_threads
from bpgpu.storage.table_writer import FORMULA_PATTERN

log = logging.getLogger(__name__)

_NUMERIC_ID = r"^[-+]?(?:0[0-9]|[0-9]{16,}$)"
"""Digit strings that float64 cannot preserve: leading zeros, or 16 or more digits."""
_AMBIGUOUS_MARK = "whose mark may separate decimals or thousands. Set <decimal=.> or <decimal=,>"
_TOTAL = re.compile(r"(?i)(grand |sub)?(totals?|sum|summe|gesamt):?")


def build_column_index(
    header: Sequence[str] | None, columns: Sequence, is_empty: Callable, context: ReadContext
) -> dict[str, int]:
    """Map each column's name to its index.

    Unnamed empty columns are omitted, unless the model matches them by position.
    """
    limits.require_limit("columns", width := len(columns), limits.MAX_COLUMNS)
    if header is None:
        widths = context.model.positions_by_width if context.model else {}
        while width > 1 and width not in widths and is_empty(columns[width - 1]):
            width -= 1
        return {name: index for index, name in enumerate(deduplicate_names([""] * width))}
    titles = pa.array([" ".join(title.strip().splitlines()) for title in header], pa.string())
    known_names = set(context.model.names if context.model else ())
    names = _unescape_formulas(titles, known_names).to_pylist()
    indices = [index for index in range(width) if names[index] or not is_empty(columns[index])]
    return dict(zip(deduplicate_names(names[index] for index in indices), indices, strict=True))


def parse_float_literals(cells: pa.Array, decimal: str) -> np.ndarray | None:
    """Parse `cells` as float64 with the decimal mark `decimal`.

    Return None unless every cell is missing or a plain numeric literal. Numeric IDs that float64
    cannot preserve, and formatted numbers such as $12, do not count as literals.
    """
    for part in (cells[:16], cells) if len(cells) > 1000 else (cells,):
        text = pc.utf8_trim_whitespace(part)
        if decimal == ",":
            if pc.any(pc.match_substring(text, ".")).as_py():
                return None
            text = pc.replace_substring(text, ",", ".")
        text = pc.if_else(numerals.is_in_set(text, numerals.MISSING_STRINGS), None, text)
        try:
            values = pc.cast(text, pa.float64())
        except pa.ArrowInvalid:
            return None
    if values.null_count == len(values) or numerals.match_regex(text, _NUMERIC_ID).any():
        return None
    return values.to_numpy(zero_copy_only=False)


def build_table(
    columns: dict, has_names: bool, row_numbers: pd.Index, decimals: tuple, context: ReadContext
) -> Table:
    """Build a Table from `columns`, which maps names to Arrow arrays of strings or floats.

    `row_numbers` is named "line" or "row". `decimals` is the result of `infer_decimal_marks`.

    A trailing totals row is dropped in training. At inference it receives a prediction, so its
    targets and its text in numeric or date columns are set to missing.
    """
    keep_text, (default, marks) = context.get_text_columns(list(columns), has_names), decimals
    known_labels = context.get_labels()

    def convert_column(name: str) -> np.ndarray | pd.Series:
        cells, decimal = columns[name], marks.get(name, default)
        if cells.type == pa.string() and name not in keep_text:
            if (values := parse_float_literals(cells, decimal)) is not None:
                return values
            if decimal != default:
                values = numerals.parse_numbers(text := pc.utf8_trim_whitespace(cells), decimal)
                if numerals.is_missing_marker(text.filter(np.isnan(values))).all():
                    return values
        if not pa.types.is_primitive(cells.type):
            return _unescape_formulas(cells, known_labels).to_pandas().array
        return cells.to_numpy(zero_copy_only=False)

    arrays = zip(columns, map_in_threads(convert_column, [*columns], len(row_numbers)), strict=True)
    frame = pd.DataFrame(dict(arrays), index=row_numbers.rename(None), copy=False)
    table = Table(frame, context.origin, has_names, row_noun=str(row_numbers.name), is_typed=False)
    table = replace(table, decimal=default, date_order=context.options.date_order)
    if (row := _find_totals_row(table)) is None:
        return table
    if context.model is None:
        log.warning("Dropped %s, which contains the column totals.", table.format_location(row))
        return table.take_rows(slice(row))
    labels = replace(context, as_text=()).get_text_columns(table.names, has_names)
    masked = {name for name in frame if frame[name].dtype.kind == "O"} - labels
    with suppress(InputError):
        masked.update(map(str, context.model.find_target_columns(table)))
    table = replace(table, raw_frame=frame.copy(deep=False))
    frame[list(masked)] = frame[list(masked)].iloc[:row]
    return table


def _unescape_formulas(cells: pa.Array, known: set[str]) -> pa.Array:
    """Strip the apostrophe that escapes a formula if only the unescaped string is in `known`."""
    escaped = frozenset(f"'{label}" for label in known if re.match(FORMULA_PATTERN, label)) - known
    if not escaped:
        return cells
    cells = cells.cast(pa.string())
    return pc.if_else(numerals.is_in_set(cells, escaped), pc.utf8_slice_codeunits(cells, 1), cells)


def _find_totals_row(table: Table) -> int | None:
    """Return the index of the last non-empty row if it is a totals row, or else None.

    The row must have a label such as "Total" and at least one value equal to its column's sum.
    """
    row, labels = len(table), list[str]()
    while not any(labels) and (row := row - 1) > 1:
        labels = [str(cell).strip() for cell in table.frame.iloc[row, :3].dropna()]
    if not any(map(_TOTAL.fullmatch, labels)):
        return None
    for cells in map(table.get_cells, table.names):
        values = cells.parsed_numbers[cells.codes] if cells.is_text else cells.get_stored_numbers()
        if values[row] and np.isclose(np.nansum(values[:row]), values[row], rtol=1e-3, atol=0):
            return row
    return None


def infer_decimal_marks(
    columns: dict[str, pa.Array], row_numbers: pd.Index, context: ReadContext, separator: str = ""
) -> tuple[str, dict[str, str]]:
    """Infer the table's default decimal mark, and per-column marks from cells such as 12,5.

    Raise InputError for 1,234 if neither the other cells nor the model determine the mark, and
    likewise for 1.234 in a semicolon-separated file.
    """
    is_semicolon = separator == ";"
    if context.options.decimal:
        return context.options.decimal, {}
    model_mark = context.model.decimal if context.model else None
    commas = (pc.any(pc.match_substring(cells, ",")).as_py() for cells in columns.values())
    if not (is_semicolon or model_mark == "," or any(commas)):
        return ".", {}
    labels = {column.name for column in context.columns if column.kind == "category"}
    detected = {name: _detect_decimal_mark(columns[name]) for name in columns if name not in labels}
    marks = {name: mark for name, (mark, _) in detected.items() if mark}
    votes = list(marks.values())
    default = max(",." if is_semicolon else ".,", key=votes.count) if votes else model_mark or "."
    if len(set(votes)) != 1 and (votes or not model_mark):
        for name, (_, ambiguous) in detected.items():
            if ambiguous and ("," in ambiguous or is_semicolon or default == ","):
                row = pc.index(pc.utf8_trim_whitespace(columns[name]), ambiguous).as_py()
                location = f"{row_numbers.name} {row_numbers[row]} of {context.origin}"
                raise create_cell_error(describe_cell(name, location, ambiguous), _AMBIGUOUS_MARK)
    return default, marks


def _detect_decimal_mark(cells: pa.Array) -> tuple[str | None, str | None]:
    """Return the pair (decimal mark, ambiguous cell) for the numeric strings `cells`.

    The ambiguous cell, such as "1,234", is returned only if no cell determines the mark. Regex
    matching is slow, so the first 1,000 unique cells are tested before the whole column.
    """
    has_mark = numerals.match_regex(cells, "[.,]")
    candidates = pc.utf8_trim_whitespace(pc.unique(cells.filter(has_mark)))
    for part in (candidates[:1000], candidates):
        point, comma = numerals.is_number(part, "."), numerals.is_number(part, ",")
        if 2 * (point | comma).sum() <= len(part):
            return None, None
        points, commas = (point & ~comma).sum(), (comma & ~point).sum()
        if points or commas:
            return ("." if points >= commas else ","), None
    return None, part[int(point.argmax())].as_py()
