"""Splitting of text lines into cells, and separator detection."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, compress
from typing import NamedTuple

from bpgpu.data.numerals import get_decimal_marks
from bpgpu.data.options import MIXED, SPACES
from bpgpu.errors import InputError, format_option, quote_value

_SEPARATORS = ("\t", ";", "|", ",", SPACES, MIXED)
"""Candidates in priority order: commas and spaces are the most likely to occur in a cell."""
_QUOTED = re.compile(r'(?<![^,;|\s])"[^"]*(?:""[^"]*)*"(?![^,;|\s])')
_ADJACENT_NUMBERS = re.compile(r"(?:^|[ \t,])[-+]?[0-9.]+[ \t,]+[-+]?[0-9.]+(?:$|[ \t,])")


class Row(NamedTuple):
    """A row's number in its file, its cells and, for a text file, its first raw line."""

    number: int
    cells: list[str]
    line: str = ""


@dataclass(frozen=True)
class Dialect:
    """The cell count of a table's rows: `width`, or `min_width` without trailing separators."""

    width: int
    min_width: int

    @classmethod
    def from_rows(cls, rows: Sequence[list[str]]) -> "Dialect":
        """Use the most frequent width in `rows`. Ties go to the width that occurs last."""
        rows = [row for row in reversed(rows) if count_cells(row)] or [[""]]
        width = Counter(map(len, rows)).most_common(1)[0][0]
        return cls(width, max(count_cells(row) for row in rows if len(row) == width))

    def matches_width(self, row: list[str]) -> bool:
        """Return whether `row` has the table's width, ignoring trailing empty cells."""
        length = len(row)
        return length == self.width or (length >= self.min_width and count_cells(row) <= self.width)


def split_line(line: str, separator: str, next_lines: Iterable[str] = ()) -> tuple[list[str], int]:
    """Return a row's cells and its line count. A quoted cell may continue in `next_lines`."""
    if separator == MIXED:
        line, separator = re.sub(r"[ \t]*,[ \t]*|[ \t]+", ",", line.strip()), ","
    elif separator == SPACES:
        line = line.strip().replace("\t", " ")
    is_open = bool(line.count('"') % 2 and next_lines)
    lines = chain([line], next_lines if is_open else ())
    is_padded = separator == SPACES or '"' in line
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=is_padded, strict=is_open)
    return next(reader), reader.line_num


def split_rows(lines: Iterator[str], separator: str, number: int, origin: str) -> Iterator[Row]:
    """Yield the rows in `lines`, numbered from `number`. A blank line has no cells."""
    for raw_line in lines:
        line, cells, line_count = raw_line.rstrip("\r\n"), list[str](), 1
        try:
            if line.strip(" \x1a"):
                next_lines = () if is_comment(line) else lines
                cells, line_count = split_line(raw_line, separator, next_lines)
        except csv.Error as error:
            problem = f"Unclosed quote or oversized cell in line {number} of {origin}"
            advice = "Escape a quote inside a quoted cell by doubling it."
            raise InputError(f"{problem}: {quote_value(line)}. {advice}") from error
        yield Row(number, cells, line)
        number += line_count


def is_comment(line: str) -> bool:
    """Return whether `line` is unambiguously a comment. "#N/A" and "#7" may be cells."""
    return line.lstrip().startswith(("# ", "#\t", "##", "```")) or line.strip() == "#"


def count_cells(row: Sequence[str]) -> int:
    """Count the cells of `row` up to and including the last non-empty one."""
    return next((count for count in range(len(row), 0, -1) if row[count - 1].strip()), 0)


def is_numeric_line(line: str) -> bool:
    """Return whether most tokens of `line` are numbers, regardless of the separator."""
    tokens = re.findall(r"[^\s,;|]+", line[:400])
    return 2 * sum(bool(get_decimal_marks(token.strip('"'))) for token in tokens) > len(tokens)


def detect_separator(lines: Sequence[str], origin: str) -> str:
    """Return the separator that gives the most `lines` the same cell count."""
    lines = re.split("[\r\n]+", _QUOTED.sub("text", "".join(lines)).replace('"', ""))
    lines = [line for line in lines if line.strip() and not is_comment(line)] or [""]
    name, *cells = (line.strip() for line in lines)
    is_name = not re.search("[,;|\t]", name) and not is_numeric_line(name)
    if is_name and cells and all("," in get_decimal_marks(cell) for cell in cells):
        return ";"  # a single named column of numbers such as 12,5
    scores = _score_separators(lines)
    best = min(scores, key=scores.__getitem__, default=",")
    is_uneven = best in (SPACES, MIXED) and scores[best][0]
    if is_uneven and not any(map(get_decimal_marks, split_line(lines[-1], best)[0])):
        return ","  # a single column of labels such as New York
    is_tied = best == SPACES and scores.get(MIXED) == scores[best]
    if not is_tied or any("." in cell for cell in cells):
        return best
    problem = f"the commas in {quote_value(lines[-1])} may be decimal commas or separators"
    space, mixed = format_option("separator", "space"), format_option("separator", MIXED)
    raise InputError(f"In {origin}, {problem}. Set {space} or {mixed}, respectively.")


def _score_separators(lines: Sequence[str]) -> dict[str, tuple[int, bool]]:
    """Score each candidate separator: (mismatched line count, whether a cell has several numbers).

    A separator that yields the same cells as a higher-priority one is skipped, because it could
    score better only on titles and footnotes.
    """
    scores, seen = {}, list[tuple[int, list[str], int]]()
    for separator in _SEPARATORS:
        with suppress(csv.Error, IndexError):
            rows = [[cell.strip() for cell in split_line(line, separator)[0]] for line in lines]
            dialect = Dialect.from_rows(rows)
            matches = [_is_regular_row(row, dialect, separator) for row in rows]
            middle = list(compress(range(len(rows)), matches))[sum(matches) // 2]
            errors = sum(is_numeric_line(line) for i, line in enumerate(lines) if not matches[i])
            if dialect.width > 1 and not any(rows[i] == row and n <= errors for i, row, n in seen):
                is_merged = any(map(_has_several_numbers, rows[middle]))
                scores[separator] = matches.count(False), is_merged
                seen.append((middle, rows[middle], errors))
    return scores


def _has_several_numbers(cell: str) -> bool:
    return bool(_ADJACENT_NUMBERS.search(cell)) and not get_decimal_marks(cell)


def _is_regular_row(row: list[str], dialect: Dialect, separator: str) -> bool:
    """Return whether `row` has the dialect's width and, if split at spaces, no other separator."""
    has_separator = (re.search("[,;|]", cell) and not get_decimal_marks(cell) for cell in row[:20])
    return dialect.matches_width(row) and not (separator == SPACES and any(has_separator))
