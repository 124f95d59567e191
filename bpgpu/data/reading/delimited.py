"""Delimited text. Arrow parses large, regular files; all others are parsed row by row."""

import io
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from bpgpu.config import limits
from bpgpu.data.numerals import MISSING_STRINGS, get_decimal_marks, match_regex
from bpgpu.data.options import MIXED, SPACES
from bpgpu.data.reading import dialect, table_builder
from bpgpu.data.reading.dialect import Row, count_cells, is_comment, is_numeric_line, split_line
from bpgpu.data.reading.header import PROBE_ROWS, find_header, log_skipped_rows
from bpgpu.data.reading.source import Bytes, ReadContext
from bpgpu.data.table import Table
from bpgpu.errors import InputError, format_count, format_option, quote_value
from bpgpu.runtime.parallel import map_in_threads

MIN_ARROW_BYTES = 1 << 16
"""For smaller files, Arrow's thread startup costs more time than it saves."""
_BLOCK_ROWS, _BLOCK_BYTES = 1 << 14, 1 << 18


def read_delimited(data: Bytes, context: ReadContext) -> Table:
    """Read a table from the UTF-8 text `data`.

    For a column that Arrow has converted, the decimal mark is inferred from its first rows'
    strings.
    """
    reader = _TextReader(data, context)
    result = reader.read_with_arrow() if len(data) > MIN_ARROW_BYTES else None
    columns, numbers = result or reader.read_by_row()
    pairs = zip(columns, reader.probe, strict=True)
    strings = [column if column.type == probe.type else probe for column, probe in pairs]
    indices, decimals = reader.infer_layout(strings, numbers)
    by_name = {name: columns[i] for name, i in indices.items()}
    return table_builder.build_table(by_name, reader.header is not None, numbers, decimals, context)


class _TextReader:
    """A delimited text reader. The constructor detects the dialect, header and first data line."""

    def __init__(self, data: Bytes, context: ReadContext) -> None:
        self._data, self._context, self._origin = data, context, context.origin
        self._first_line, lines, count, size = context.options.skip_lines + 1, [], 0, 0
        for line in self._iter_lines(self._first_line):
            lines.append(line)
            count, size = count + bool(line.strip() and not is_comment(line)), size + len(line)
            if count >= PROBE_ROWS or (count > 8 and size > _BLOCK_BYTES):
                break
        self._context.require_rows(count)
        hint = re.fullmatch(r'"?sep=([\t -!#-~])"?\r?\n?', lines[0])
        explicit = context.options.separator or (hint and hint[1])
        self._separator = explicit or dialect.detect_separator(lines, self._origin)
        self._first_line += bool(hint)
        top_rows = list(islice(self._iter_rows(), len(lines)))
        rows = [row for row in top_rows if row.cells and not is_comment(row.line)]
        self._hash_is_data = 2 * sum(row.line[0] == "#" for row in rows[1:]) > len(rows[1:])
        self._dialect = dialect.Dialect.from_rows([row.cells for row in rows])
        limits.require_limit("columns", self._dialect.width, limits.MAX_COLUMNS)
        self.header: list[str] | None = None
        non_empty_rows = [row for row in top_rows if count_cells(row.cells)]
        self.probe = self._to_columns(self._find_data_start(non_empty_rows))

    def infer_layout(self, columns: list[pa.Array], numbers: pd.Index) -> tuple[dict, tuple]:
        """Return the column indices by name, and the decimal marks of `columns`."""
        indices = table_builder.build_column_index(self.header, columns, _is_blank, self._context)
        by_name = {name: columns[i] for name, i in indices.items()}
        marks = table_builder.infer_decimal_marks(by_name, numbers, self._context, self._separator)
        return indices, marks

    def read_by_row(self) -> tuple[list[pa.Array], pd.Index]:
        """Return the columns and line numbers, or raise InputError with the invalid line.

        Trailing empty rows, which spreadsheets export, are dropped in training. They are kept at
        inference, where every row needs a prediction.
        """
        rows, numbers, blocks, end = self._iter_data_rows(), list[int](), [], 0
        while block := list(islice(rows, _BLOCK_ROWS)):
            is_row = len if self._context.model or self._dialect.width == 1 else count_cells
            ends = (i for i in range(len(block), 0, -1) if is_row(block[i - 1].cells))
            end = len(numbers) + last if (last := next(ends, 0)) else end
            numbers += [row.number for row in block]
            blocks.append(self._to_columns(block))
        self._context.require_rows(end)
        columns = [pa.concat_arrays(parts)[:end] for parts in zip(*blocks, strict=True)]
        return columns, pd.Index(numbers[:end], name="line")

    def read_with_arrow(self) -> tuple[list[pa.Array], pd.Index] | None:
        """Parse the text with Arrow's CSV reader, and return the columns and row numbers.

        Return None if Arrow would misparse the text, for example because it contains comments.
        """
        data, separator = self._data, self._separator
        skipped_lines = islice(self._iter_lines(1), self._first_line - 1)
        start = sum(len(line.encode()) for line in skipped_lines)
        has_quotes, is_spaced = data.find(b'"', start) >= 0, separator in (SPACES, MIXED)
        has_hashes = data.find(b"#", start) >= 0 and not self._hash_is_data
        if (
            self._dialect.width == 1
            or (has_hashes and re.compile(rb"[\r\n] *#").search(data, max(start - 1, 0)))
            or (has_quotes and (is_spaced or data.find(f'{separator} "'.encode(), start) >= 0))
            or (separator == MIXED and re.search(rb"(?m)^[ \t]*,|,[ \t]*(,|\r?$)", data))
        ):
            return None
        if is_spaced:
            body = data[start:].replace(b",", b" ") if separator == MIXED else data[start:]
            data = b"\n".join([b"\t".join(line.split()) for line in body.splitlines()])
            start, separator = 0, "\t"
        text = pa.py_buffer(data)[start : self._find_data_end(data, separator)]
        types, decimal = self._infer_types()
        lines, has_leading_zeros = _scan_text(text, separator)
        if has_leading_zeros:
            types = [pa.string() if dtype == pa.float64() else dtype for dtype in types]
        options = pa.csv.ParseOptions(delimiter=separator, quote_char='"' if has_quotes else False)
        table = _parse_csv(text, options, types, decimal)
        table = table or _parse_csv(text, options, [pa.string()] * len(types), ".")
        if not table or (has_quotes and len(table) != lines):
            return None  # an unclosed quote may have merged several lines
        columns = map_in_threads(lambda column: column.combine_chunks(), table.columns, len(table))
        first, noun = (self._first_line, "line") if len(table) == lines else (1, "data row")
        return columns, pd.RangeIndex(first, first + len(table), name=noun)

    def _iter_lines(self, first: int) -> Iterator[str]:
        text = io.TextIOWrapper(pa.BufferReader(pa.py_buffer(self._data)), "utf-8", newline="")
        return islice(text, first - 1, None)

    def _iter_rows(self) -> Iterator[Row]:
        lines = self._iter_lines(self._first_line)
        return dialect.split_rows(lines, self._separator, self._first_line, self._origin)

    def _find_data_start(self, top_rows: list[Row]) -> list[Row]:
        """Set the header and the first data line from `top_rows`, and return the data rows."""
        content_rows = [row for row in top_rows if not self._is_comment_row(row)]
        regular = (row for row in content_rows if self._dialect.matches_width(row.cells))
        table = [row._replace(cells=self._pad_cells(row.cells)) for row in regular]
        self._context.require_rows(table)
        preamble, context = [row for row in top_rows if row.number < table[0].number], self._context
        if preamble and context.options.header is not False:
            header_row = Row(preamble[-1].number, self._extract_header(preamble[-1], table))
            auto_context = replace(context, options=replace(context.options, header=None))
            if header_row.cells and find_header(table, auto_context)[0] is None:
                table = [header_row, *table]
                context = replace(context, options=replace(context.options, header=True))
        header, start = find_header(table, context)
        first_line = table[header or 0].number
        titles = [row for row in content_rows if row.number < first_line]
        if header is None:
            if titles:
                raise self._create_width_error(titles[-1])
            if preamble or not self._context.model:
                self._first_line = first_line
        else:
            self.header, last = table[header].cells, table[start - 1]
            self._first_line = last.number + 1 + len(re.findall("\r\n?|\n", "".join(last.cells)))
            log_skipped_rows(table[header + 1 : start], "line", self._origin, "units")
        log_skipped_rows(titles, "line", self._origin, "above the table")
        return table[start:]

    def _extract_header(self, row: Row, table: list[Row]) -> list[str]:
        """Extract column names from an irregular header `row`, or return an empty list.

        This handles a header in a comment (NumPy), a space-separated header above tab-separated
        data, and a header that is one cell short (R).
        """
        is_commented = row.line[0] == "#"
        names = split_line(row.line.lstrip("# \t"), self._separator)[0] if is_commented else []
        if self._separator == "\t" and len(names or row.cells) == 1:
            names = split_line(row.line.lstrip("#"), SPACES)[0]
        if self._dialect.matches_width(names) and not any(map(get_decimal_marks, names)):
            return self._pad_cells(names)
        keys = [data_row.cells[0] for data_row in table]
        is_quoted = table[0].line[0] == '"'
        are_keys = keys[:2] == ["1", "2"] or is_quoted or not get_decimal_marks(keys[0])
        is_short = len(row.cells) == self._dialect.width - 1 and not is_numeric_line(row.line)
        is_distinct = len(set(keys)) == len(keys) and not self._is_comment_row(row)
        return ["", *row.cells] if is_short and are_keys and is_distinct else []

    def _iter_data_rows(self) -> Iterator[Row]:
        comments, footer, after_blank = [], list[Row](), False
        for row in self._iter_rows():
            if not row.cells:
                yield from [row] * (self._dialect.width == 1)  # a blank line is a missing value
            elif self._is_comment_row(row):
                comments.append(row)
            elif self._dialect.matches_width(row.cells) and not footer:
                yield row
            elif (footer or after_blank) and _is_footnote(row.cells):
                footer.append(row)
            elif count_cells(row.cells):
                raise self._create_width_error(footer[0] if footer else row)
            after_blank = not row.cells
        log_skipped_rows(comments, "line", self._origin, "comments")
        log_skipped_rows(footer, "line", self._origin, "below the table")

    def _is_comment_row(self, row: Row) -> bool:
        """Return whether `row` is a comment or a commented-out row of numbers."""
        if not row.line.lstrip().startswith(("#", "```")):
            return False
        is_number = not self._hash_is_data and bool(get_decimal_marks(row.cells[0].strip()[1:]))
        return is_number or is_comment(row.line) or not self._dialect.matches_width(row.cells)

    def _pad_cells(self, cells: list[str]) -> list[str]:
        width = self._dialect.width
        return cells if len(cells) == width else (cells + [""] * width)[:width]

    def _to_columns(self, rows: Sequence[Row]) -> list[pa.Array]:
        columns = list(zip(*(self._pad_cells(row.cells) for row in rows), strict=True))
        return [pa.array(column, pa.string()) for column in columns or [()] * self._dialect.width]

    def _create_width_error(self, row: Row) -> InputError:
        names = {SPACES: "spaces", MIXED: "spaces and commas"}
        separator = names.get(self._separator, repr(self._separator))
        cell_count = format_count(len(row.cells), "cell")
        return InputError(
            f"Line {row.number} of {self._origin} has {cell_count} where most have "
            f"{self._dialect.width}: {quote_value(row.line)}. Correct it, or use "
            f"{format_option('separator')} if the separator is not {separator}, or "
            f"{format_option('skip_lines')} if the line precedes the table."
        )

    def _find_data_end(self, data: Bytes, separator: str) -> int:
        """Return the byte offset at which the last row ends. Empty rows count only at inference."""
        end, padding = len(data), f" \r\n{'' if self._context.model else separator}".encode()
        while end > 0 and not (tail := data[max(end - 4096, 0) : end].rstrip(padding)):
            end -= 4096
        match = re.compile(rb"[\r\n]").search(data, max(end - 4096, 0) + len(tail))
        return match.start() if match else len(data)

    def _infer_types(self) -> tuple[list[pa.DataType], str]:
        """Infer the column types and the decimal mark from the first rows."""
        types, decimal = [pa.string()] * len(self.probe), "."
        with suppress(InputError):  # later rows may resolve an ambiguous decimal mark
            numbers = pd.RangeIndex(len(self.probe[0]))
            indices, (decimal, _) = self.infer_layout(self.probe, numbers)
            keep_text = self._context.get_text_columns(list(indices), self.header is not None)
            for name, i in indices.items():
                types[i] = _infer_arrow_type(self.probe[i], decimal, name in keep_text)
        return types, decimal


def _is_footnote(cells: list[str]) -> bool:
    return count_cells(cells) == 1 and " " in cells[0].strip()


def _is_blank(cells: pa.Array) -> bool:
    parts = cells[:8], cells
    return cells.type == pa.string() and not any(match_regex(part, r"\S").any() for part in parts)


def _infer_arrow_type(cells: pa.Array, decimal: str, keep_text: bool) -> pa.DataType:
    """Return the Arrow type for `cells`: float64, dictionary, timestamp or string.

    Dictionary encoding is for a few frequently repeated strings, and timestamp for ISO 8601.
    """
    if not keep_text and table_builder.parse_float_literals(cells, decimal) is not None:
        return pa.float64()
    strings = {cell.strip() for cell in cells.to_pylist()} - MISSING_STRINGS
    if 0 < 2 * len(strings) < len(cells) and not any(map(get_decimal_marks, strings)):
        return pa.dictionary(pa.int32(), pa.string())
    with suppress(pa.ArrowInvalid):
        if strings and not keep_text:
            return cells.cast(pa.timestamp("us")).type
    return pa.string()


def _scan_text(text: pa.Buffer, separator: str) -> tuple[int, bool]:
    """Return the line count of `text`, and whether any cell has a leading zero, as in 01."""
    array, lf_count, cr_count, has_codes = np.frombuffer(text, np.uint8), 0, 0, False
    for i in range(0, len(array), _BLOCK_BYTES):
        block = np.append(array[i : i + _BLOCK_BYTES + 3], np.uint8(0))
        lf_count += int(np.count_nonzero(block[:_BLOCK_BYTES] == ord("\n")))
        cr_count += 0 if lf_count else int(np.count_nonzero(block[:_BLOCK_BYTES] == ord("\r")))
        before, zero, digit, after = block[:-3], block[1:-2], block[2:-1], block[3:]
        is_zero = (zero == ord("0")) & ((before <= ord('"')) | (before == ord(separator)))
        has_codes = has_codes or (is_zero & (digit - ord("0") < 10) & (after != ord(":"))).any()
    return (lf_count or cr_count) + 1, bool(has_codes)


def _parse_csv(
    text: pa.Buffer, options: pa.csv.ParseOptions, types: Sequence[pa.DataType], decimal: str
) -> pa.Table | None:
    schema = {str(i): dtype for i, dtype in enumerate(types)}
    block_size = max(1 << 20, len(schema) << 12)
    read_options = pa.csv.ReadOptions(column_names=list(schema), block_size=block_size)
    convert_options = pa.csv.ConvertOptions(
        column_types=schema, null_values=[*MISSING_STRINGS], decimal_point=decimal, check_utf8=False
    )
    with suppress(pa.ArrowInvalid, pa.ArrowCapacityError):
        return pa.csv.read_csv(pa.BufferReader(text), read_options, options, convert_options)
    return None
