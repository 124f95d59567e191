"""Bounded-memory table statistics for fitting an encoding, mergeable across chunks of rows.

A summary stores counts and examples but no inferred types, so the chunking affects only the
rounding of means and standard deviations. Call `summarize_table` on each chunk, combine the results
in row order with `merge_summaries`, and pass the total to `Encoding.from_summary`.
"""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from bpgpu.config import limits
from bpgpu.data.cell_parsing import Cells, MissingCodes
from bpgpu.data.dates import LAST_YEARS, ORDERS, to_datetimes
from bpgpu.data.moments import Moments
from bpgpu.data.names import Label, format_label
from bpgpu.data.numerals import is_number, match_regex
from bpgpu.data.options import DATE_ORDERS, ColumnOptions, Selector
from bpgpu.data.table import Table
from bpgpu.errors import InputError, format_names, format_option, require
from bpgpu.runtime.parallel import map_in_threads

_CHUNK_ROWS = 1 << 18
_QUANTITY = r"^[-+<>~≤≥]? ?[0-9][0-9.,]*(?: [^\s0-9]{1,8}[23]?|[a-zµ°][^\s0-9]{0,3})$"
_ID_NAME = re.compile(
    r"(?i:(.*[ _.-])?(id|uuid|guid)|id[ _.-].*|index|idx|#|nr\.?|unnamed: \d+|row(name)?s?|"
    r"(row|sample|record|case|serial|obs|observation|entry|sr|sl|s)[ _.-]*(number|num|no|nr|id)\.?)"
    r"|.*[a-z](Id|ID)|[Nn]o\.?|column 1"
)
_TIME_UNIT = "t|date|day|time|step|period|second|minute|hour|week|month|year"
TIME_NAME = re.compile(rf"(?i:(?<![a-z])({_TIME_UNIT})(s|id)?(?![a-z]))|Date(?![a-z])")


@dataclass(frozen=True)
class ColumnRoles:
    """The role of each column as specified by the options. `table` has the schema and no rows."""

    table: Table
    targets: tuple[str, ...]
    inputs: tuple[str, ...]
    categories: frozenset[str]
    options: ColumnOptions

    @classmethod
    def from_options(
        cls, table: Table, targets: Sequence[Selector], options: ColumnOptions
    ) -> "ColumnRoles":
        """Resolve `targets` and the column selectors in `options` against `table`."""
        names = table.select_columns(targets) or list(table.default_targets)
        option = format_option("target")
        choices = format_names(table.names, 20)
        require(names, f"No target column is specified. Set {option} to one of: {choices}.")
        default_inputs = set(table.names) - set(table.default_targets)
        selected = set(table.select_columns(options.inputs)) or default_inputs
        selected -= {*names, *table.select_columns(options.drop)}
        inputs = tuple(name for name in table.names if name in selected)
        frame = pd.DataFrame(np.empty((0, len(table.names))), columns=table.frame.columns)
        categories = frozenset(table.select_columns(options.categories))
        return cls(replace(table, frame=frame), tuple(names), inputs, categories, options)

    @property
    def missing_markers(self) -> MissingCodes:
        """The missing-value markers that the options specify."""
        missing = tuple(format_label(code).strip() for code in self.options.missing)
        return MissingCodes(missing, tuple(map(format_label, self.options.not_missing)))

    def is_id_candidate(self, name: str) -> bool:
        """Return whether `name` suggests an ID or row number and was not explicitly selected."""
        is_eligible = self.table.has_names and not self.options.inputs and name not in self.targets
        return is_eligible and bool(_ID_NAME.fullmatch(name)) and not TIME_NAME.search(name)

    def is_declared_categorical(self, name: str) -> bool:
        """Return whether the options declare column `name` categorical, even if it is numeric."""
        is_class = self.options.task == "classification" and name in self.targets
        return is_class or name in self.categories


@dataclass
class ColumnSummary:
    """Statistics of one column.

    `valid_count` is the number of non-missing cells. `counts` is None if there are too many labels,
    or if the column is numeric and nothing indicates that it is categorical.

    `pattern_counts` counts the cells that match each pattern, such as "word" (neither a number nor
    a missing-value marker such as "-"), and `examples` stores the first match. `widths` holds the
    string lengths of numbers stored as text. `dates` is keyed by latest two-digit year and date
    order, and `month_days` holds pairs of date order and day of the month.
    """

    kinds: frozenset[str]
    valid_count: int
    counts: Counter[Label] | None
    numbers: Moments = field(default_factory=Moments)
    is_integral: bool = True
    pattern_counts: Counter[str] = field(default_factory=Counter)
    widths: frozenset[int] = frozenset()
    dates: dict[tuple[int, str], Moments] = field(default_factory=dict)
    month_days: frozenset[tuple[str, int]] = frozenset()
    examples: dict[str, tuple[int, str]] = field(default_factory=dict)

    def add_pattern_counts(self, cells: Cells, masks: dict[str, np.ndarray]) -> None:
        """Record the row count and first row of each pattern's unique-value mask in `masks`."""
        for pattern, mask in masks.items():
            if example := cells.find_first_row(cells.get_row_mask(mask)):
                self.pattern_counts[pattern] = int(cells.counts[mask].sum())
                self.examples[pattern] = example

    def merge(self, other: "ColumnSummary") -> "ColumnSummary":
        """Return the summary of the combined rows of `self` and `other`."""
        counts = None if self.counts is None or other.counts is None else self.counts + other.counts
        dates = {key: m.merge(other.dates.get(key, Moments())) for key, m in self.dates.items()}
        pairs = [*self.examples.items(), *other.examples.items()]
        return ColumnSummary(
            kinds=self.kinds | other.kinds,
            valid_count=self.valid_count + other.valid_count,
            counts=counts if counts is None or len(counts) <= limits.MAX_CATEGORIES else None,
            numbers=self.numbers.merge(other.numbers),
            is_integral=self.is_integral and other.is_integral,
            pattern_counts=self.pattern_counts + other.pattern_counts,
            widths=self.widths | other.widths,
            dates=other.dates | dates,
            month_days=self.month_days | other.month_days,
            examples=dict(sorted(pairs, reverse=True)),  # keeps the lowest row number
        )


@dataclass(frozen=True)
class Summary:
    """Statistics of the input and target columns over a set of rows.

    Attributes
    ----------
    roles : ColumnRoles
        The resolved input, target and categorical columns.
    row_count : int
        The number of rows summarized.
    columns : dict of str to ColumnSummary
        The statistics of each input and target column.
    """

    roles: ColumnRoles
    row_count: int
    columns: dict[str, ColumnSummary]

    def merge(self, other: "Summary") -> "Summary":
        """Return the summary of the combined rows of `self` and `other`."""
        if (names := self.roles.table.names) != (others := other.roles.table.names):
            schemas = f"[{format_names(names)}] and [{format_names(others)}]"
            raise InputError(f"All summaries must have the same columns, got {schemas}.")
        if not (self.row_count and other.row_count):
            return self if self.row_count else other
        columns = {name: column.merge(other.columns[name]) for name, column in self.columns.items()}
        return Summary(self.roles, self.row_count + other.row_count, columns)


def summarize_table(
    table: Table, targets: Sequence[Selector], options: ColumnOptions | None = None
) -> Summary:
    """Compute the column statistics of a table or of one chunk.

    Parameters
    ----------
    table : Table
        The rows to summarize. It may be empty.
    targets : sequence of str or int
        Target column names or 1-based numbers. If empty, the file's default targets are used.
    options : ColumnOptions, optional
        Column selection, column types and missing-value markers.

    Returns
    -------
    Summary

    Raises
    ------
    InputError
        If there is no target, or a selector matches no column.

    Examples
    --------
    >>> from bpgpu.data.summary import summarize_table
    >>> from bpgpu.data.table import to_table
    >>> summarize_table(to_table({"x": [1, 2, 6], "y": [0, 1, 1]}), ["y"]).columns["x"].numbers.max
    6.0
    """
    roles = ColumnRoles.from_options(table, targets, options or ColumnOptions())
    starts = range(0, max(len(table), 1), _CHUNK_ROWS)
    chunks = [table.take_rows(slice(start, start + _CHUNK_ROWS)) for start in starts]
    summaries = map_in_threads(lambda chunk: _summarize_chunk(chunk, roles), chunks, len(table))
    return merge_summaries(summaries)


def merge_summaries(summaries: Iterable[Summary]) -> Summary:
    """Merge the summaries of consecutive chunks.

    Parameters
    ----------
    summaries : iterable of Summary
        One or more summaries with identical columns, in row order.

    Returns
    -------
    Summary

    Raises
    ------
    InputError
        If the chunks have different columns.

    Examples
    --------
    >>> from bpgpu.data.summary import merge_summaries, summarize_table
    >>> from bpgpu.data.table import to_table
    >>> chunks = [to_table({"x": [1, 2], "y": [0, 1]}), to_table({"x": [6], "y": [1]})]
    >>> merge_summaries(summarize_table(chunk, ["y"]) for chunk in chunks).row_count
    3
    """
    return reduce(Summary.merge, summaries)


def _summarize_chunk(table: Table, roles: ColumnRoles) -> Summary:
    markers, columns = roles.missing_markers, {}
    for name in roles.inputs + roles.targets:
        cells = table.get_cells(name, markers)
        summarize = _summarize_text if cells.is_text else _summarize_non_text
        columns[name] = summarize(cells, name, roles)
    return Summary(roles, len(table), columns)


def _summarize_non_text(cells: Cells, name: str, roles: ColumnRoles) -> ColumnSummary:
    values = np.ascontiguousarray(cells.get_stored_numbers(), np.float64)
    summary = _summarize_numbers(cells, values)
    if not summary.valid_count:
        return replace(summary, counts=Counter())
    is_categorical = cells.kind == "bool" or roles.is_declared_categorical(name)
    may_be_labels, limit = is_categorical or roles.is_id_candidate(name), limits.MAX_CATEGORIES
    if may_be_labels and len(pd.unique(values[: 2 * limit])) <= limit + 1:
        summary.counts = _count_labels(cells, cells.is_missing())
    if cells.kind == "date":
        summary.numbers, summary.pattern_counts["word"] = Moments(), summary.valid_count
        _add_date_statistics(summary, cells)
    return summary


def _summarize_numbers(cells: Cells, values: np.ndarray) -> ColumnSummary:
    finite, examples, count = np.isfinite(values), {}, len(values)
    if not finite.all():
        examples = {"infinite": first} if (first := cells.find_first_row(np.isinf(values))) else {}
        count -= int(np.count_nonzero(np.isnan(values)))
        values = values[finite]
    is_integral = cells.kind == "int" or all((np.rint(v) == v).all() for v in (values[:64], values))
    kinds = frozenset([cells.kind] if count else [])
    moments = Moments.from_values(values)
    return ColumnSummary(kinds, count, None, moments, is_integral, examples=examples)


def _summarize_text(cells: Cells, name: str, roles: ColumnRoles) -> ColumnSummary:
    """Summarize a text column.

    Rows with a missing target were dropped earlier, so all remaining target values are labels.
    """
    is_target, text = name in roles.targets, cells.unique_strings
    is_missing = cells.is_missing(verbatim=is_target)
    numbers = np.where(cells.is_missing_number, np.nan, cells.parsed_numbers)
    is_parsed = ~np.isnan(numbers)
    summary = _summarize_numbers(cells, numbers[cells.codes] if is_parsed.any() else numbers[:0])
    summary.kinds = frozenset([] if is_missing.all() else [cells.kind])
    summary.valid_count = int(cells.counts[~is_missing].sum())
    summary.counts = _count_labels(cells, is_missing, is_target and roles.table.is_typed)
    summary.widths = frozenset(pc.binary_length(text.filter(is_parsed)).unique().to_pylist())
    is_word = ~is_parsed & ~cells.is_missing_number
    is_quantity = is_word & match_regex(text, _QUANTITY)
    masks = {
        "word": is_word,
        "quantity": is_quantity,
        "code": is_word & ~is_quantity & match_regex(text, "[0-9]"),
        "email": is_word & match_regex(text, r"\S@[^\s@]+\.[A-Za-z]{2}"),
        "other mark": is_word & is_number(text, ".,".replace(roles.table.decimal, "")),
        "leading zero": ~is_missing & match_regex(text, "^0[0-9]+$"),
    }
    summary.add_pattern_counts(cells, masks)
    _add_date_statistics(summary, cells)
    return summary


def _add_date_statistics(summary: ColumnSummary, cells: Cells) -> None:
    dates, is_valid = cells.dates, ~cells.is_missing_number
    is_unparsed = dates.map_orders(lambda days: np.isnan(days) & is_valid)
    summary.add_pattern_counts(cells, is_unparsed)
    is_date = is_valid & ~np.all(list(is_unparsed.values()), axis=0)
    if not is_date.any():
        return

    def compute_moments(days: np.ndarray) -> Moments:
        return Moments.from_values(days.repeat(cells.counts * ~np.isnan(days)))

    for year in LAST_YEARS:
        if not summary.dates or dates.has_short_year.any():
            moments = dates.resolve_century(year).map_orders(compute_moments)
        summary.dates |= {(year, order): value for order, value in moments.items()}
    has_time = dates.map_orders(lambda days: days > np.floor(days))
    masks = {
        "ambiguous": dates.find_ambiguous(list(DATE_ORDERS)),
        "zoned": is_date & dates.has_timezone,
        "naive": is_date & ~dates.has_timezone,
        "dotted": is_date & dates.is_dotted,
        "time of day": np.any([has_time[order] for order in DATE_ORDERS], axis=0),
    }
    summary.add_pattern_counts(cells, masks)
    month_days = dates.map_orders(_get_month_days)
    summary.month_days = frozenset((order, day) for order in ORDERS for day in month_days[order])


def _get_month_days(days: np.ndarray) -> list[int]:
    """Return the unique days of the month in `days`, with days 28 to 31 merged into 28."""
    datetimes = pd.DatetimeIndex(to_datetimes(pd.unique(np.floor(days[~np.isnan(days)]))))
    return np.unique(np.minimum(datetimes.day, 28)).tolist()


def _count_labels(cells: Cells, is_missing: np.ndarray, verbatim: bool = False) -> Counter | None:
    if np.count_nonzero(~is_missing) > limits.MAX_CATEGORIES:
        return None
    labels, counts = cells.get_labels(verbatim), Counter[Label]()
    for index in np.flatnonzero(~is_missing):
        counts[labels[index]] += int(cells.counts[index])
    return counts
