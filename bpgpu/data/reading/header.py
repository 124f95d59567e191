"""Header detection: locate the first data row, then classify the rows above it."""

import logging
import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise

from bpgpu.data.dates import is_date_like
from bpgpu.data.names import normalize_column_name, normalize_name
from bpgpu.data.numerals import MISSING_NUMBER_STRINGS, get_decimal_marks
from bpgpu.data.reading.dialect import Row
from bpgpu.data.reading.source import ReadContext
from bpgpu.errors import InputError, format_names, format_option

log = logging.getLogger(__name__)

PROBE_ROWS, _MAX_COLUMNS = 100, 100
_MISSING, _WORD, _NUMBER, _DATE = range(4)
_QUANTITY = re.compile(r"(?!1/|10\^|1,?000\b)[-+.~]?[0-9]")  # matches "5 kg" but not a unit
_YEAR = r"(18|19|20)\d\d"
_TYPE = re.compile(
    r"(?i)|[cdimstw]|class|meta|ignore|weight|discrete|continuous|nominal|categor(y|ical)|factor|"
    r"<\w+>|str(ing)?|text|object|(var)?char(acter)?(\(\d+\))?|bool(ean)?|date|(date)?time|"
    r"(int|float)\d*|integer|double|real|numeric|number"
)
_UNIT = re.compile(
    r"(?i)[(\[].+[)\]]|.*[°%µ²³$€£].*|[kmcu]?(m|g|s|l|n|w|wh|v|a|j|pa|hz|mol|bar)(/\w+|\^?\d)?|"
    r"[cdfhkt]|deg.*|sec\w*|(hour|day|year|unit|lb)s?|min|avg|ft|pp[mb]|[rm]p[mh]|psi|usd|eur|"
    r"hpa|(int|float)\d*|integer|double|real|numeric|number|continuous"
)


def find_header(rows: Sequence[Row], context: ReadContext) -> tuple[int | None, int]:
    """Return the index in `rows` of the header, and of the first row after its unit rows.

    The first index is None if there is no header. `rows` must be non-empty and of equal width. A
    sparsely populated row may be a title, as may rows above a blank line. Of the remaining
    candidates, the one with the most unique words is chosen, because column names vary more than
    units do.
    """
    if context.options.header is False:
        return None, 0
    probe = _HeaderProbe(rows[:PROBE_ROWS], context)
    populated = [i for i in range(len(probe.cells)) if probe.is_populated(i)] or [0]
    data_start = next(filter(probe.is_data, populated), len(probe.cells))
    candidates = [i for i in populated if i < data_start and probe.is_text_row(i)]
    named = [i for i in range(min(data_start + 1, len(probe.cells))) if probe.has_input_names(i)]
    if named or candidates:
        after_blank = [i for i in candidates[1:] if rows[i].number > rows[i - 1].number + 1]
        candidates = [i for i in candidates if i >= max(after_blank, default=0)]
        header = named[0] if named else max(candidates, key=lambda i: len(probe.get_words(i)))
    elif context.options.header or probe.is_header(populated[0]):
        header = populated[0]
    else:
        return None, 0
    start = header + 1
    while start < len(probe.cells) - 1 and probe.is_units(start):
        start += 1
    return header, start


def log_skipped_rows(rows: Sequence[Row], noun: str, origin: str, reason: str) -> None:
    """Log the `rows` of `origin` that were not read as data, with the `reason`."""
    if rows:
        emit = log.warning if reason == "units" else log.info
        numbers = format_names(row.number for row in rows)
        emit("Skipped %s%s %s of %s: %s.", noun, "s" * (len(rows) > 1), numbers, origin, reason)


@lru_cache(maxsize=4096)
def _classify_cell(cell: str) -> int:
    if cell.lower() in MISSING_NUMBER_STRINGS:
        return _MISSING
    if get_decimal_marks(cell.lstrip("<>=≤≥ ")):
        return _NUMBER
    return _DATE if is_date_like(cell) else _WORD


class _HeaderProbe:
    """The first rows of a table, with each column's type inferred from their lower half."""

    def __init__(self, rows: Sequence[Row], context: ReadContext) -> None:
        self._rows, self._context = rows, context
        columns = [cells for cells in zip(*(row.cells for row in rows), strict=True) if any(cells)]
        del columns[_MAX_COLUMNS // 2 : -_MAX_COLUMNS // 2]
        self._columns = [[cell.strip() for cell in column] for column in columns]
        self.cells = list(zip(*self._columns, strict=True))
        self._kinds = {}
        for i, column in enumerate(self._columns):
            kinds = [kind for cell in column[len(rows) // 2 :] if (kind := _classify_cell(cell))]
            if (kind := max((_NUMBER, _DATE, _WORD), key=kinds.count)) != _WORD and kinds:
                self._kinds[i] = kind

    def count_matches(self, i: int) -> tuple[int, int]:
        """Count the cells of row `i` that match and that mismatch their numeric or date column."""
        kinds = [(_classify_cell(self.cells[i][j]), kind) for j, kind in self._kinds.items()]
        return sum(a == b for a, b in kinds), sum(a not in (b, _MISSING) for a, b in kinds)

    def get_words(self, i: int) -> set[str]:
        return {cell for cell in self.cells[i] if _classify_cell(cell) == _WORD}

    def is_populated(self, i: int) -> bool:
        cells = self.cells[i][not self.cells[i][0] :]  # a row-number column is unnamed
        return 2 * sum(map(bool, cells)) > len(cells)

    def is_data(self, i: int) -> bool:
        matches, mismatches = self.count_matches(i)
        return matches > 0 and not mismatches

    def is_text_row(self, i: int) -> bool:
        matches, mismatches = self.count_matches(i)
        return mismatches > max(matches, self._count_labels(i) > 0)

    def has_input_names(self, i: int) -> bool:
        """Return whether row `i` names most of the model's inputs (all, for numeric names)."""
        if not ((model := self._context.model) and model.has_names):
            return False
        expected = {normalize_column_name(column.name) for column in model.inputs}
        present = expected.intersection(map(normalize_column_name, self._rows[i].cells))
        is_majority = 2 * len(present) > len(expected)
        return present == expected or (is_majority and _WORD in map(_classify_cell, present))

    def is_header(self, i: int) -> bool:
        """Return whether row `i` is a header, given that its numeric columns have little or no
        text.

        Raise InputError if the row could be either a header or data.
        """
        if not self._kinds:
            return 2 * self._count_labels(i) < len(self._columns)
        columns = [self._columns[column][i:] for column in self._kinds]
        columns = [cells for cells in columns if cells[0].replace(".", "", 1).isdecimal()]
        steps = {float(b[0]) - float(a[0]) for a, b in pairwise(columns)}
        are_years = bool(columns) and all(re.fullmatch(_YEAR, cells[0]) for cells in columns)
        is_series = 0 not in steps and (are_years or (len(columns) > 2 and len(steps) == 1))
        has_mismatches = self.count_matches(i)[1] > 0
        if not (has_mismatches or (is_series and _is_first_row_distinct(columns, are_years))):
            return False
        if are_years and steps and self.get_words(i) and not self._count_labels(i):
            return True
        row = f"The first row of {self._context.origin} ({format_names(self.cells[i])})"
        options = " or ".join(format_option("header", value) for value in (True, False))
        raise InputError(f"{row} may be a header or data. Set {options}.")

    def is_units(self, i: int) -> bool:
        """Return whether row `i`, below the header, contains units or types and no data.

        At inference a word such as "err" may be data, so only recognized units are skipped.
        """
        cells, labels = self.cells[i], self._count_labels(i)
        matches, mismatches = self.count_matches(i)
        words = [cells[column] for column in self._kinds]
        if not matches and set(self.cells[i + 1]) - {"meta", "ignore"} == {"", "class"}:
            return True  # In Orange files, the type row above the role row may list labels.
        if len(cells) > 1 and all(map(_TYPE.fullmatch, cells)):
            return mismatches > 0 or 2 * labels < sum(map(bool, cells))
        is_data = self._context.model and mismatches and not any(map(_UNIT.fullmatch, words))
        if matches or labels or is_data or any(map(_QUANTITY.match, words)):
            return False
        is_divider = (set(cells) == {"", "-"} and len(cells) > 2) or set(cells) == {"---"}
        rest = (c for column, c in enumerate(cells) if column not in self._kinds and len(c) > 1)
        return is_divider or mismatches > 1 or (mismatches == 1 and all(map(_TYPE.fullmatch, rest)))

    def _count_labels(self, i: int) -> int:
        """Count the words of row `i` that are labels: known to the model, or repeated below."""
        known = set(map(normalize_name, self._context.get_labels()))
        columns = (cells for j, cells in enumerate(self._columns) if j not in self._kinds)
        pairs = ((c[i], c[i + 1 :]) for c in columns if _classify_cell(c[i]) == _WORD)
        return sum(word in below or normalize_name(word) in known for word, below in pairs)


def _is_first_row_distinct(columns: list[list[str]], are_years: bool) -> bool:
    """Return whether the first numbers of `columns` differ in format from most below them."""
    pattern = _YEAR if are_years else rf"\d{{{len(columns[-1][0])}}}"
    below = [cell for column in columns for cell in column[1:]]
    is_integral = not are_years and all(map(str.isdecimal, below)) and len(columns) < 5
    count = sum(bool(re.fullmatch(pattern, cell)) for cell in below)
    return len(columns[0]) > (1 if are_years else 5) and not is_integral and 2 * count < len(below)
