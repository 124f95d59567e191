"""Parsing of date and time strings into days since 1970-01-01."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from bpgpu.data.moments import Moments
from bpgpu.data.numerals import DURATION, match_regex
from bpgpu.data.options import DATE_ORDERS

MICROSECONDS_PER_DAY, YEAR, CENTURY = 86_400e6, 365.2425, 36_525
LAST_YEARS = (2068, date.today().year)
"""Candidate pivots for two-digit years: the latest year of `strptime`, and the current year."""

_MONTHS = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
_MONTH_SUFFIX = "(?:r?uary|ch|il|t?ember|ober|ust|[ety])?"
_NAME, _DAY, _YEAR = rf"(?:(?:{_MONTHS}){_MONTH_SUFFIX}\.?)", r"\d\d?(?:st|nd|rd|th)?", r"\d{4}"
_DATE = (
    rf"{_YEAR}[-/.](?:\d\d?|{_NAME})[-/.]\d\d?|\d\d?(?:[-/]\d\d?[-/]|\.\d\d?\.){_YEAR}|"
    rf"\d\d?[-/]\d\d?[-/]\d\d|\d\d\.\d\d\.\d\d|"
    rf"(?:{_DAY}\.?[-/ ]?{_NAME},?[-/ ]?|{_NAME} {_DAY},? )\d\d(?:\d\d)?|"
    rf"(?:19|20)\d\d(?:[-/][01]\d|[- ]?q[1-4]|[- ]{_NAME})|"
    rf"(?:[01]\d[-/]|(?:q[1-4]|{_NAME}),?[-/ ])(?:19|20)\d\d|{_NAME}-\d\d|"
    rf"{_YEAR}(?:-?w[0-5]\d(?:-?[1-7])?|[年년] ?\d\d?[月월](?: ?\d\d?[日일])?)"
)
_ZONES = {"edt": -4, "est": -5, "cdt": -5, "cst": -6, "mdt": -6, "mst": -7, "pdt": -7, "pst": -8}
"""UTC offsets in hours. The North American abbreviations are those of RFC 2822."""
_ZONES |= {"bst": 1, "cet": 1, "cest": 2, "eet": 2, "eest": 3, "jst": 9, "aest": 10, "aedt": 11}
_YEAR_LAST = r"^((?:\w+ )?\w+) +(\d\d?) (\d\d?:\d\d.*) (\d{4})$", r"\1 \2 \4 \3"  # C's ctime format
_DATETIME = (
    rf"(?i)^(?:(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?(?P<date>{_DATE})"
    r"(?:/\d{4}-\d\d-\d\d$|$|[t:]|,? +))?"  # pandas formats a weekly period as start/end
    r"(?:(?P<hour>\d{1,3})[:.](?P<minute>[0-5]\d)(?:[:.](?P<second>[0-6]\d(?:\.\d+)?))?"
    rf" ?(?P<half>[ap]m)? ?(?P<zone>z|utc|gmt|{'|'.join(_ZONES)}|"
    r"(?:utc|gmt)?(?P<hours>[-+]\d\d):?(?P<minutes>\d\d)?)?)?$"
)
_NOT_A_DATE = r"^$|^\d+\.\d+(?:$|[^.\d])|^(?:\d|\d{3})\.\d+\.\d\d$|^(?:\d+\.){3}\d"  # 1.25, 1.10.12
_NORMALIZATIONS = {
    f"({_MONTHS}){_MONTH_SUFFIX}": r" \1 ",
    **{f"q{n}": f" {month} " for n, month in enumerate(["jan", "apr", "jul", "oct"], 1)},
    r"(\d)(?:st|nd|rd|th)": r"\1",
    r"w(\d\d)$": r"w\1-1",
    r"w(\d\d)": r" w\1 ",
    "[-/., 年月日년월일]+": " ",
}
_FORMATS = (
    *("%Y %m %d", "%Y %b %d", "%d %b %Y", "%b %d %Y", "%d %b %y", "%b %d %y"),
    *("%Y %m", "%Y %b", "%m %Y", "%b %Y", "%b %y", "%G w%V %u"),
)
_ORDERED_FORMATS = {
    "day-first": ("%d %m %Y", "%d %m %y"),
    "month-first": ("%m %d %Y", "%m %d %y"),
    "year-first": ("%y %m %d",),
}
ORDERS = (*DATE_ORDERS, "hour-first")
"""The date orders plus "hour-first", because 18.10.05 may also be a time of day."""


@dataclass(frozen=True)
class DateStyle:
    """A column's date format in the training data. `order` is None if it was undetermined."""

    order: str | None
    last_year: int
    has_timezone: bool


@dataclass(frozen=True)
class ParsedDates:
    """Cells parsed as days under each date order: NaN if invalid, UTC where `has_timezone`."""

    days: Mapping[str, np.ndarray]
    has_timezone: np.ndarray
    has_short_year: np.ndarray
    is_dotted: bool = False

    @classmethod
    def from_days(cls, days: np.ndarray, has_timezone: bool = False) -> "ParsedDates":
        """Create an instance with the same `days` since 1970-01-01 under every date order."""
        all_false = np.zeros(len(days), bool)
        return cls(dict.fromkeys(ORDERS, days), all_false | has_timezone, all_false)

    def resolve_century(self, last_year: int = LAST_YEARS[0]) -> "ParsedDates":
        """Return a copy with two-digit years after `last_year` shifted back one century."""
        if not (is_short := self.has_short_year).any():
            return self
        end = np.floor((last_year - 1969) * 365.25 + 0.25)
        shifted = self.map_orders(lambda days: days - CENTURY * (is_short & (days >= end)))
        return replace(self, days=shifted)

    def map_orders(self, function: Callable[[np.ndarray], Any]) -> dict[str, Any]:
        """Apply `function` to each order's days, once per distinct array."""
        distinct = {id(days): days for days in self.days.values()}
        results = {key: function(days) for key, days in distinct.items()}
        return {order: results[id(days)] for order, days in self.days.items()}

    def find_ambiguous(self, orders: list[str]) -> np.ndarray:
        """Return a mask of the cells whose parsed dates differ between `orders`."""
        days = [self.days[order] for order in orders]
        return reduce(np.fmax, days) > reduce(np.fmin, days)


def is_date_like(cell: str) -> bool:
    """Return whether `cell` matches the pattern of a date, a time of day or a duration."""
    is_date = re.match(_DATETIME, re.sub(*_YEAR_LAST, cell)) and not re.match(_NOT_A_DATE, cell)
    return bool(is_date or re.match(DURATION, cell))


def parse_dates(cells: pa.Array, mask: np.ndarray) -> ParsedDates:
    """Parse the trimmed strings `cells[mask]` under every date order."""
    has_timezone, short_year = np.zeros((2, len(cells)), bool)
    days = np.full(len(cells), np.nan)
    for zone in (None, "UTC"):
        with suppress(pa.ArrowInvalid):
            iso, dtype = cells.filter(mask), pa.timestamp("us", zone)
            pc.cast(iso[:16], dtype)  # probe first: a failed cast scans the whole array
            days[mask] = to_epoch_days(pc.cast(iso, dtype).to_numpy(zero_copy_only=False))
            return ParsedDates.from_days(days, bool(zone))
    cells = pc.replace_substring_regex(cells, *_YEAR_LAST)
    is_match = mask & match_regex(cells, _DATETIME)
    if not is_match.any() or not (is_match := is_match & ~match_regex(cells, _NOT_A_DATE)).any():
        return ParsedDates.from_days(days)
    cells = pc.ascii_lower(cells.filter(is_match))
    parts = pc.extract_regex(cells, _DATETIME)
    distinct = parts.field("date").dictionary_encode()
    text, codes = distinct.dictionary, distinct.indices.to_numpy()
    parsed, time_us = {order: days.copy() for order in ORDERS}, _parse_time_of_day(parts)
    for order, starts in _parse_calendar_dates(text).items():
        microseconds = starts[codes] * MICROSECONDS_PER_DAY + time_us
        parsed[order][is_match] = microseconds / MICROSECONDS_PER_DAY
    is_time = match_regex(cells, r"^(?:[01]\d|2[0-4])\.[0-5]\d\.[0-5]\d$")
    times = pc.extract_regex(pc.replace_substring(cells.filter(is_time), ".", ":"), _DATETIME)
    time_us[is_time] = _parse_time_of_day(times)
    is_time |= match_regex(text, "^$")[codes]
    parsed["hour-first"][is_match] = np.where(is_time, time_us / MICROSECONDS_PER_DAY, np.nan)
    has_timezone[is_match] = match_regex(parts.field("zone"), ".")
    short_year[is_match] = ~match_regex(text, _YEAR)[codes]
    is_dotted = bool(match_regex(text, r"^\d\d?\.\d").any())
    return ParsedDates(parsed, has_timezone, short_year, is_dotted)


def infer_date_orders(
    dates: Mapping[str, Moments], is_dotted: bool, requested: str | None, default: str | None = None
) -> list[str]:
    """Return the candidate date orders, given the parsed `dates` under each order.

    Use `requested` if it applies. Otherwise keep the orders that parse the most cells, and of those
    prefer `default`. Year-first is excluded if it scatters the dates over decades, which indicates
    days of the month parsed as years. Month-first is rare for dot-separated dates, so day-first
    takes precedence if `is_dotted`.
    """
    day, year = dates["day-first"], dates["year-first"]
    counts = {order: dates[order].count for order in ORDERS}
    if requested and counts[requested] >= max(counts["hour-first"], 1) and default != "hour-first":
        return [requested]
    is_scattered = year.max - year.min > max(20 * YEAR, 2 * (day.max - day.min))
    if default != "year-first" and (default or (is_scattered and 2 * day.count > year.count)):
        del counts["year-first"]
    best = [order for order, count in counts.items() if count == max(counts.values())]
    if default in best:
        return [default]
    unlikely = ["hour-first"] + ["month-first"] * (is_dotted and "day-first" in best)
    return [order for order in best if order not in unlikely] or best


def is_time_range(first: float, last: float) -> bool:
    """Return whether the days `first` to `last` are all times without a date.

    Such a time can be at most 999:59 (hours:minutes).
    """
    return first > -1 and last < 1000 / 24


def to_epoch_days(datetimes: np.ndarray) -> np.ndarray:
    """Convert datetime64 values to float64 days since 1970-01-01, with NaN for NaT."""
    microseconds = datetimes.astype("datetime64[us]").view(np.int64)
    return np.where(np.isnat(datetimes), np.nan, microseconds / MICROSECONDS_PER_DAY)


def to_datetimes(days: np.ndarray) -> np.ndarray:
    """Convert `days` since 1970-01-01 to datetime64, the inverse of `to_epoch_days`."""
    return np.rint(days * MICROSECONDS_PER_DAY).astype("datetime64[us]")


def _parse_calendar_dates(text: pa.Array) -> dict[str, np.ndarray]:
    """Parse date-only strings into days under each order. An empty string is day 0."""
    for pattern, replacement in _NORMALIZATIONS.items():
        text = pc.replace_substring_regex(text, pattern, replacement)
    strings = pc.utf8_trim_whitespace(text).to_numpy(zero_copy_only=False)

    def parse_remaining(days: np.ndarray, formats: tuple[str, ...]) -> np.ndarray:
        for date_format in formats:
            if (mask := np.isnan(days)).any():
                datetimes = pd.to_datetime(strings[mask], format=date_format, errors="coerce")
                days[mask] = to_epoch_days(datetimes.to_numpy())
        return days

    days = parse_remaining(np.where(strings == "", 0, np.nan), _FORMATS)
    return {order: parse_remaining(days.copy(), fmts) for order, fmts in _ORDERED_FORMATS.items()}


def _parse_time_of_day(parts: pa.StructArray) -> np.ndarray:
    """Return microseconds since midnight, converted to UTC where `parts` includes a time zone."""
    fields = map(parts.field, ("hour", "minute", "second", "hours", "minutes"))
    numbers = (pc.cast(pc.utf8_lpad(field, 1, "0"), pa.float64()).to_numpy() for field in fields)
    hour, minute, second, hours, minutes = numbers
    meridiem, zone = parts.field("half"), pc.index_in(parts.field("zone"), pa.array(list(_ZONES)))
    hour = np.where(match_regex(meridiem, "."), hour % 12 + 12 * match_regex(meridiem, "p"), hour)
    hour = hour - np.array([*_ZONES.values(), 0])[zone.fill_null(-1).to_numpy()]
    minute = (hour - hours) * 60 + minute - np.copysign(minutes, hours)
    return np.rint((minute * 60 + second) * 1e6)
