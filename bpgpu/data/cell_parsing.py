"""Parsing of one column as numbers, dates or labels. Each unique string is parsed once."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from bpgpu.config import limits
from bpgpu.data import numerals
from bpgpu.data.dates import DateStyle, ParsedDates, infer_date_orders, parse_dates, to_epoch_days
from bpgpu.data.moments import Moments
from bpgpu.data.names import Label, format_label, normalize_column_name
from bpgpu.errors import InputError, format_option, quote_value

CONTAINER_TYPES = list, tuple, set, frozenset, dict, np.ndarray, pd.Series


class Problem:
    """Templates for `create_cell_error` that state why a cell is invalid and how to fix it."""

    NOT_A_NUMBER = "which is not a number. Correct it, or use <missing> to declare it missing"
    NOT_A_DATE = "which is not a date. Write it as 2024-01-31, or declare it with <missing>"
    NOT_FINITE = "which is not finite. Correct it, or declare it missing with <missing=inf>"
    AMBIGUOUS_DATE = "which is an ambiguous date. Set {}"
    SENTINEL = "far from its other values. Set <missing={0}> or, if it is valid, <not_missing={0}>"
    TIMEZONE = (
        "which has {} time zone, unlike {}. Specify a time zone for every timestamp (as in "
        "09:00+01:00, or with pandas' tz_localize), or remove all time zones"
    )


@dataclass(frozen=True)
class MissingCodes:
    """User-specified additions to, and exclusions from, the default missing-value markers."""

    missing: tuple[str, ...] = ()
    not_missing: tuple[str, ...] = ()

    @cached_property
    def strings(self) -> frozenset[str]:
        """The strings that denote a missing value in any column."""
        return (numerals.MISSING_STRINGS | set(self.missing)) - (set(self.not_missing) - {""})

    @cached_property
    def numbers(self) -> np.ndarray:
        """The numeric sentinels that denote a missing value."""
        if not self.missing:
            return np.empty(0)
        codes = pa.array(self.missing, pa.string())
        point, comma = numerals.parse_numbers(codes, "."), numerals.parse_numbers(codes, ",")
        numbers = np.where(np.isnan(point), comma, point)
        numbers = np.append(numbers, -numbers[np.isinf(numbers)])
        return numbers[~np.isnan(numbers)]

    def is_sentinel(self, values: np.ndarray) -> np.ndarray:
        """Return a mask of the sentinels in `values`, compared in the precision of `values`."""
        with np.errstate(over="ignore"):
            codes = self.numbers.astype(values.dtype if values.dtype.kind == "f" else np.float64)
        return np.isin(values, codes)


def describe_cell(name: str, location: str, cell: object) -> str:
    """Format the column `name`, the `cell` value and its `location` for an error message."""
    if normalize_column_name(str(cell).lstrip("\ufeff")) == normalize_column_name(str(name)):
        location += " (a repeated header: delete that row)"
    return f"Column {quote_value(name)} contains {quote_value(cell)} in {location}"


def create_cell_error(description: str, problem: str) -> InputError:
    """Create the error for an invalid cell from its `description` and a `problem` template.

    Each `<name>` or `<name=value>` in `problem` is expanded with `format_option`.
    """
    problem = re.sub(r"<(\w+)(?:=(.+?))?>", lambda match: format_option(*match.groups()), problem)
    return InputError(f"{description}, {problem}.")


class Cells:
    """One table column, with methods that parse it as numbers, dates or labels.

    `kind` is "bool", "int", "float", "date", "category" or "text". `locate` formats the source
    location of a row index for error messages.
    """

    def __init__(
        self, column: pd.Series, markers: MissingCodes, decimal: str, locate: Callable, typed: bool
    ) -> None:
        self._has_timezone = isinstance(column.dtype, pd.DatetimeTZDtype)
        column = column.dt.tz_convert(None) if self._has_timezone else column
        self._column, self._markers, self._decimal = column, markers, decimal
        self._format_location = locate
        kinds = {"b": "bool", "i": "int", "u": "int", "f": "float", "M": "date"}
        self.kind = kinds.get(column.dtype.kind, "text")
        if typed and isinstance(column.dtype, pd.CategoricalDtype):
            self.kind = "category"
        elif column.dtype == object and pd.api.types.infer_dtype(column) == "integer":
            self.kind = "int"  # exceeds the int64 range
        elif column.dtype == object:
            for index, cell in enumerate(column):
                if isinstance(cell, CONTAINER_TYPES):
                    problem = f"has a cell of type {type(cell).__name__} in {locate(index)}"
                    advice = "Each cell must be a scalar: expand the column, or drop it."
                    raise InputError(f"Column {quote_value(column.name)} {problem}. {advice}")
        self.is_text = self.kind in ("text", "category")

    @cached_property
    def _factorization(self) -> tuple[np.ndarray, pd.Index]:
        """Each row's code and the unique values that the codes index.

        A column with too many unique values to be categorical and few duplicates is not
        deduplicated, because hashing it would save nothing.
        """
        if isinstance(self._column.dtype, pd.CategoricalDtype):
            codes, values = self._column.array.codes.astype(np.intp), self._column.dtype.categories
            if len(codes) and codes.min() >= 0 and np.bincount(codes, minlength=len(values)).all():
                return codes, values
        limit = 2 * limits.MAX_CATEGORIES
        if len(self._column) > limit and self._column.iloc[:limit].nunique() > 0.9 * limit:
            return np.arange(len(self._column)), pd.Index(self._column)
        return pd.factorize(self._column, use_na_sentinel=False)

    @property
    def codes(self) -> np.ndarray:
        """Each row's index into the unique values."""
        return self._factorization[0]

    @cached_property
    def counts(self) -> np.ndarray:
        """The row count of each unique value."""
        return np.bincount(self.codes)

    def get_row_mask(self, value_mask: np.ndarray) -> np.ndarray:
        """Expand `value_mask`, a mask over the unique values, to a mask over the rows."""
        if value_mask.all() or not value_mask.any():
            return np.full(len(self._column), value_mask.any())
        return value_mask[self.codes]

    @cached_property
    def unique_strings(self) -> pa.Array:
        """The unique values as trimmed strings, with "" for null."""
        text = pa.chunked_array(pa.array(self._factorization[1].astype("str"), pa.large_string()))
        return pc.utf8_trim_whitespace(text.combine_chunks().fill_null(""))

    def get_labels(self, verbatim: bool = False) -> list[Label]:
        """Return the unique values in their original type, with text trimmed unless `verbatim`."""
        if (self.kind == "text" and not verbatim) or self.kind == "date":
            return self.unique_strings.to_pylist()
        labels = self._factorization[1].tolist()
        return [label if isinstance(label, Label) else str(label) for label in labels]

    def is_missing(self, verbatim: bool = False) -> np.ndarray:
        """Return a mask of the unique values that are missing.

        With `verbatim`, default markers such as "NA" are treated as labels.
        """
        if not self.is_text:
            values = self._factorization[1]
            return values.isna() if self.kind == "date" else np.isnan(self._mask_sentinels(values))
        markers = frozenset(["", *self._markers.missing]) if verbatim else self._markers.strings
        mask = numerals.is_in_set(self.unique_strings, markers)
        has_sentinels = len(self._markers.numbers)
        return mask | self._markers.is_sentinel(self.parsed_numbers) if has_sentinels else mask

    @cached_property
    def parsed_numbers(self) -> np.ndarray:
        """The unique strings parsed as numbers, or else as durations; NaN where parsing fails."""
        values = numerals.parse_numbers(strings := self.unique_strings, self._decimal)
        is_numeric = ~np.isnan(values) & ~self._markers.is_sentinel(values)
        return values if is_numeric.any() else np.fmax(values, numerals.parse_durations(strings))

    @cached_property
    def dates(self) -> ParsedDates:
        """The unique values parsed as dates."""
        if self.is_text:
            return parse_dates(self.unique_strings, ~self.is_missing_number)
        days = to_epoch_days(self._factorization[1].to_numpy())
        return ParsedDates.from_days(days, self._has_timezone)

    @cached_property
    def is_missing_number(self) -> np.ndarray:
        """A mask of the unique values that count as missing in a numeric or date column."""
        is_marker = self.is_text and numerals.is_missing_marker(self.unique_strings)
        return self.is_missing() | is_marker

    def get_stored_numbers(self) -> np.ndarray:
        """Return the values of a non-text column, with NaN for missing and dates as days."""
        if self.kind == "date":
            return to_epoch_days(self._column.to_numpy())
        return self._mask_sentinels(self._column)

    def to_numbers(self) -> np.ndarray:
        """Convert every row to a number of any numeric dtype, with NaN for missing values."""
        if self.kind == "date":
            self.reject_rows(self._column.notna().to_numpy(), Problem.NOT_A_NUMBER)
        if not self.is_text:
            return self.get_stored_numbers()
        values = np.where(self.is_missing_number, np.nan, self.parsed_numbers)
        lowercase = pc.ascii_lower(self.unique_strings)
        for number, literal in enumerate(["false", "true"]):
            values[numerals.is_in_set(lowercase, frozenset([literal]))] = number
        self._reject_values(np.isnan(values) & ~self.is_missing_number, Problem.NOT_A_NUMBER)
        return values[self.codes]

    def to_finite_numbers(self) -> np.ndarray:
        """Convert every row to float64. Raise InputError for a missing or non-finite value."""
        values = self.to_numbers().astype(np.float64)
        self.reject_rows(~np.isfinite(values), "but a finite number is required. Correct it")
        return values

    def to_days(
        self, order: str | None, default: str | None, style: DateStyle | None
    ) -> np.ndarray:
        """Convert every row to days since 1970-01-01.

        If `order` and the cells do not determine the date order, use the column's training `style`
        and then the training table's `default` order.
        """
        if not self.is_text and self.kind != "date":
            self.reject_rows(~np.isnan(values := self.get_stored_numbers()), Problem.NOT_A_DATE)
            return values
        dates, is_missing = self.dates, self.is_missing_number
        default = (style and style.order) or (None if dates.is_dotted else default)
        moments = dates.map_orders(lambda days: Moments.from_values(days[~np.isnan(days)]))
        if style is None:
            moments["year-first"] = Moments()  # format 1 models never parse year-first dates
        orders = infer_date_orders(moments, dates.is_dotted, order, default)
        ambiguity = Problem.AMBIGUOUS_DATE.format(" or ".join(f"<date_order={x}>" for x in orders))
        self._reject_values(dates.find_ambiguous(orders), ambiguity)
        resolved = dates.resolve_century(style.last_year) if style else dates.resolve_century()
        values = resolved.days[orders[0]]
        self._reject_values(np.isnan(values) & ~is_missing, Problem.NOT_A_DATE)
        if style is not None:
            article = "no" if style.has_timezone else "a"
            problem = Problem.TIMEZONE.format(article, "those in training")
            self._reject_values((dates.has_timezone != style.has_timezone) & ~is_missing, problem)
        return values[self.codes]

    def find_first_row(self, row_mask: np.ndarray) -> tuple[int, str] | None:
        """Return the row number and description of the first cell that `row_mask` selects.

        Return None if `row_mask` selects no row.
        """
        if not row_mask.any():
            return None
        cell = self._column.iloc[index := int(row_mask.argmax())]
        cell = "" if pd.isna(cell) else format_label(cell)
        description = describe_cell(self._column.name, self._format_location(index), cell)
        return int(self._column.index[index]), description

    def reject_rows(self, row_mask: np.ndarray, problem: str) -> None:
        """Raise InputError with `problem` for the first row in `row_mask`, if there is one."""
        if example := self.find_first_row(row_mask):
            raise create_cell_error(example[1], problem)

    def _reject_values(self, value_mask: np.ndarray, problem: str) -> None:
        self.reject_rows(self.get_row_mask(value_mask), problem)

    def _mask_sentinels(self, column: pd.Series | pd.Index) -> np.ndarray:
        """Return the values of `column`, with NaN for nulls and missing-value sentinels."""
        is_numpy = isinstance(column.dtype, np.dtype) and column.dtype != object
        values = column.to_numpy() if is_numpy else column.to_numpy(np.float64, na_value=np.nan)
        if not len(self._markers.numbers):
            return values
        return np.where(self._markers.is_sentinel(values), np.nan, values)
