"""Parsing of formatted numbers: 1.5, 1,5, 1,234.5, 1 234,5, (12), 12-, $12, EUR 12, 45%, 1h 30m."""

import re
import unicodedata
from contextlib import suppress

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

MISSING_STRINGS = frozenset(
    ["", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "?"]
)
"""Missing-value markers in any column. They are case-sensitive: Na and Nan can be labels."""
MISSING_NUMBER_STRINGS = frozenset(map(str.lower, MISSING_STRINGS))
"""Case-insensitive missing-value markers that apply only to numeric and date columns."""
MISSING_NUMBER_STRINGS |= {".", "..", "-", "--", "---", "–", "—"}
MISSING_NUMBER_STRINGS |= {"none", "nil", "missing", "n.a.", "-nan", "nat", "\\n"}
MISSING_NUMBER_STRINGS |= {"#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"}

_SPACES = " \u00a0\u202f\u2009'\u2019"
_CURRENCY = (
    r"(?:(?:US|AU|CA|NZ|HK|[ACRS])?\$|[€£¥₹₩₽₺₪]|zł|Kč|(?:kr|Rs)\.?|USD|EUR|GBP|JPY|CHF|CNY|"
    "RMB|INR|CAD|AUD|NZD|HKD|SGD|SEK|NOK|DKK|PLN|CZK|HUF|RON|RUB|UAH|TRY|BRL|MXN|ZAR|KRW|AED|SAR|"
    "ILS|THB|IDR|MYR|PHP|VND|TWD|NGN|KES|EGP|PKR|ARS|CLP|COP)"
)


def _build_number_pattern(decimal: str, thousands: str) -> str:
    """Build a regular expression for numbers with the marks `decimal` and `thousands`.

    The pattern is valid in both `re` and Arrow's RE2.
    """
    grouped = rf"[1-9][0-9]{{0,2}}(?:[{thousands}{_SPACES}][0-9]{{3}})+"
    digits = rf"(?:(?:{grouped}|[0-9]+)(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+)"
    prefix = f"(?:{_CURRENCY}[\t{_SPACES}]?)?"
    number = rf"{prefix}{digits}(?:[eE][-+]?[0-9]+|[dD][-+][0-9]+)?"
    number += rf"(?:[{_SPACES}]?(?:{_CURRENCY}|%))?"
    return rf"^(?:{prefix}[-+−–]?{number}|{prefix}\({number}\)|{number}-)$"


_PATTERNS = {".": _build_number_pattern(".", ","), ",": _build_number_pattern(",", ".")}
_COMPILED = {decimal: re.compile(pattern) for decimal, pattern in _PATTERNS.items()}
_INFINITE = r"(?i)^[-+]?(?:inf|infinity|∞)$"
DURATION = (
    r"^(?:-?\d{1,5} days?(?:,? \+?\d\d?:\d\d:\d\d(?:\.\d+)?)?|"
    r"P(?:\d+D)?T(?:[\d.]+[HMS])+|(?:\d+ ?(?:h|min|m|s) ?){2,3})$"
)
_FULLWIDTH_DIGITS = "[\uff10-\uff19]"


def get_decimal_marks(cell: str) -> str:
    """Return the decimal marks with which `cell` parses as a number: ".", ",", both or none."""
    if not cell.isascii():
        cell = unicodedata.normalize("NFKC", cell)
    if re.match(_INFINITE, cell):
        return ".,"
    return "".join(decimal for decimal, pattern in _COMPILED.items() if pattern.match(cell))


def parse_numbers(cells: pa.Array, decimal: str) -> np.ndarray:
    """Parse trimmed strings as float64 with the mark `decimal`; NaN where parsing fails."""
    if decimal == ".":
        with suppress(pa.ArrowInvalid):
            pc.cast(cells[:16], pa.float64())  # probe first: a failed cast scans the whole array
            return pc.cast(cells, pa.float64()).to_numpy(zero_copy_only=False, writable=True)
    is_ascii = pc.all(pc.string_is_ascii(cells)).as_py()
    if not is_ascii and match_regex(cells, _FULLWIDTH_DIGITS).any():
        cells = pc.utf8_normalize(cells, "NFKC")
    values = np.full(len(cells), np.nan)
    is_match = is_number(cells, decimal)
    values[is_match] = _parse_formatted_numbers(cells.filter(is_match), decimal)
    values[match_regex(cells, _INFINITE)] = np.inf
    return values


def parse_durations(cells: pa.Array) -> np.ndarray:
    """Parse trimmed `cells` such as "2 days 03:00:00" or "1h 30m" as seconds; NaN if invalid."""
    seconds, is_match = np.full(len(cells), np.nan), match_regex(cells, DURATION)
    if is_match.any():
        is_match |= match_regex(cells, r"^\d\d?:\d\d:\d\d(?:\.\d+)?$")  # a timedelta below one day
        durations = pd.to_timedelta(cells.filter(is_match).to_pylist(), errors="coerce")
        seconds[is_match] = durations.total_seconds()
    return seconds


def is_number(cells: pa.Array, decimal: str) -> np.ndarray:
    """Return a mask of the trimmed `cells` that are finite numbers with the mark `decimal`."""
    return match_regex(cells, _PATTERNS[decimal])


def _parse_formatted_numbers(cells: pa.Array, decimal: str) -> np.ndarray:
    cells = pc.replace_substring_regex(cells, rf"{_CURRENCY}|[\t{_SPACES}]", "")
    negative, percent = match_regex(cells, "^[-−–(]|-$"), match_regex(cells, "%")
    digits = pc.replace_substring_regex(cells, rf"^[^0-9{decimal}]+|-$|[^-+0-9eEdD{decimal}]", "")
    digits = pc.replace_substring_regex(pc.replace_substring(digits, ",", "."), "[dD]", "e")
    values = pc.cast(digits, pa.float64()).to_numpy(zero_copy_only=False)
    return np.where(negative, -values, values) / np.where(percent, 100, 1)


def is_missing_marker(cells: pa.Array) -> np.ndarray:
    """Return a mask of the trimmed `cells` that denote a missing number or date."""
    return is_in_set(pc.ascii_lower(cells), MISSING_NUMBER_STRINGS)


def is_in_set(cells: pa.Array, strings: frozenset[str]) -> np.ndarray:
    """Return a mask of the `cells` that are in `strings`."""
    return pc.is_in(cells, pa.array(list(strings), cells.type)).to_numpy(zero_copy_only=False)


def match_regex(cells: pa.Array, pattern: str) -> np.ndarray:
    """Return a mask of the `cells` that contain a match of the regular expression `pattern`."""
    return pc.match_substring_regex(cells, pattern).fill_null(False).to_numpy(zero_copy_only=False)
