"""Write CSV, Parquet and Excel tables, escaping formulas and control characters in user text."""

import io
import json
import math
import re
import zipfile
from collections.abc import Iterable
from datetime import date
from decimal import Decimal
from itertools import chain
from typing import IO, TYPE_CHECKING, Any

from bpgpu.config import limits
from bpgpu.errors import InputError, quote_value

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa

# Text that a spreadsheet would evaluate as a formula gets a leading apostrophe.
FORMULA_PATTERN = r"(?:[\t\r]|\s*[-=+@][\s\S])"

_NUMBER_PATTERN = r"^[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?$"
_CONTROL_PATTERN = re.compile("[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# Characters that are invalid in XML, and underscores that Excel would parse as an _xHHHH_ escape.
_XML_ESCAPE_PATTERN = re.compile("[\0-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
_CHUNK_ROWS = 1 << 16


def escape_controls(text: object) -> str:
    """Return `str(text)` with control characters escaped, so a terminal cannot execute them."""
    return _CONTROL_PATTERN.sub(lambda match: match[0].encode("unicode_escape").decode(), str(text))


def write_csv(frame: "pd.DataFrame", file: IO[Any], header: bool = True) -> None:
    """Write `frame` as UTF-8 CSV to a binary or text `file`, with floats at full precision."""
    import pandas as pd

    if header:
        _write_rows([pd.Series([str(name)]) for name in frame.columns], file)
    for start in range(0, len(frame), _CHUNK_ROWS):
        _write_rows([column for _, column in frame.iloc[start : start + _CHUNK_ROWS].items()], file)
    file.flush()


def write_parquet(frames: Iterable["pd.DataFrame"], file: IO[bytes]) -> None:
    """Write `frames`, one or more chunks of a table, to `file` as Parquet."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    frames = map(_cast_object_columns, frames)
    tables = (pa.Table.from_pandas(frame, preserve_index=False) for frame in frames)
    first = next(tables)
    # pandas cannot parse its own metadata for a type with parameters, such as list<item: int64>.
    if any("<" in str(arrow_type) for arrow_type in first.schema.types):
        first = first.replace_schema_metadata()
    with pq.ParquetWriter(file, first.schema) as writer:
        for table in chain([first], tables):
            writer.write_table(table.cast(first.schema))


def write_workbook(frames: Iterable["pd.DataFrame"], file: IO[bytes]) -> None:
    """Write `frames`, the chunks of a table, to `file` as an Excel sheet with no formula cells."""
    import openpyxl
    from openpyxl.writer.excel import ExcelWriter

    workbook = openpyxl.Workbook(write_only=True)
    sheet = workbook.create_sheet()
    try:
        for index, frame in enumerate(frames):
            limits.require_limit("Excel columns", frame.shape[1], limits.MAX_SHEET_COLUMNS)
            values = frame.apply(_format_compound).astype(object).where(frame.notna(), None)
            for row in chain([frame.columns] * (index == 0), values.to_numpy()):
                sheet.append([_create_cell(value, sheet) for value in row])
    finally:
        sheet.close()
    # Workbook.save leaves its archive open after a failed write, and its finalizer then raises.
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        ExcelWriter(workbook, archive).write_data()


def _cast_object_columns(frame: "pd.DataFrame") -> "pd.DataFrame":
    """Cast object and category columns to str, since their Arrow type can vary between chunks."""
    names = (name for name, dtype in frame.dtypes.items() if dtype in ("object", "category"))
    return frame.astype(dict.fromkeys(names, "str"))


def _format_compound(column: "pd.Series") -> "pd.Series":
    """Convert an Arrow-backed `column` to scalar Python values; lists and structs become JSON."""
    import pandas as pd
    import pyarrow as pa

    def format_value(value: Any) -> Any:
        if isinstance(value, list | dict):
            return json.dumps(value, ensure_ascii=False, default=str)
        if isinstance(value, bytes):
            return value.decode(errors="backslashreplace")
        return value if isinstance(value, int | float | Decimal | date | None) else str(value)

    if not isinstance(column.dtype, pd.ArrowDtype):
        return column
    return pd.Series(map(format_value, pa.array(column).to_pylist()), column.index, object)


def _create_cell(value: Any, sheet: Any) -> Any:
    """Return a text cell of `sheet` if `value` is a string or Excel cannot represent it.

    Excel cannot represent numbers of over 15 digits, infinities, timezone-aware times or dates
    before March 1900. Any other `value` is returned unchanged.
    """
    from openpyxl.cell import WriteOnlyCell

    exceeds_precision = isinstance(value, int) and abs(value) >= 10**15
    if isinstance(value, Decimal):
        exceeds_precision = abs(value) >= 10**15 or value != Decimal(f"{value:.15g}")
    is_infinite = isinstance(value, float) and math.isinf(value)
    is_early = isinstance(value, date) and (value.year, value.month) < (1900, 3)
    has_timezone = getattr(value, "tzinfo", None)
    if not (isinstance(value, str) or exceeds_precision or is_infinite or is_early or has_timezone):
        return value
    text = _XML_ESCAPE_PATTERN.sub(lambda match: f"_x{ord(match[0]):04X}_", str(value))
    if len(text) > limits.MAX_CELL_LENGTH:
        raise InputError(
            f"{quote_value(text)} is too long for an Excel cell: it has {len(text):,} characters, "
            f"and the limit is {limits.MAX_CELL_LENGTH:,}. Use .csv or .parquet."
        )
    cell = WriteOnlyCell(sheet, text)
    cell.data_type = "s"
    return cell


def _write_rows(columns: list["pd.Series"], file: IO[Any]) -> None:
    import pyarrow.compute as pc

    lines = pc.binary_join_element_wise(*map(_format_csv_fields, columns), ",").to_pylist()
    if file.isatty():
        lines = [escape_controls(line) for line in lines]
    text = "\n".join(line or '""' for line in lines) + "\n"
    file.write(text if isinstance(file, io.TextIOBase) else text.encode())


def _format_csv_fields(column: "pd.Series") -> "pa.Array":
    import pyarrow as pa
    import pyarrow.compute as pc

    if column.dtype.kind in "iuf":
        return pc.cast(pa.array(column), pa.string()).fill_null("")
    text = pc.cast(pa.array(_format_compound(column).astype("str")), pa.string()).fill_null("")
    match_regex, join = pc.match_substring_regex, pc.binary_join_element_wise
    is_number = match_regex(text, _NUMBER_PATTERN)
    is_formula = pc.and_not(match_regex(text, f"^{FORMULA_PATTERN}"), is_number)
    text = pc.if_else(is_formula, join("'", text, ""), text)
    quoted_text = join('"', pc.replace_substring(text, '"', '""'), '"', "")
    return pc.if_else(match_regex(text, r'[",;|\t\r\n]|^\s*#|^```'), quoted_text, text)
