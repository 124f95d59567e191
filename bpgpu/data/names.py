"""Normalization of column names and labels, and column lookup by name or number."""

import difflib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from bpgpu.data.options import Selector
from bpgpu.errors import InputError, format_names, quote_value

Label = bool | int | float | str

_NUMERAL = re.compile(r"([-+]?)0*([0-9]+)(?:[.,]([0-9]*))?")
_LONG_FRACTION = re.compile(r"-?(?=[0-9.]{9})[0-9]+\.[0-9]+(?:e[-+][0-9]+)?")
_NONPRINTING = re.compile("[\0\u200b\ufeff]|\x1b\\[[0-9;]*m")
_BOOLEAN_DIGITS = {"true": "1", "false": "0"}


def deduplicate_names(names: Iterable[str]) -> list[str]:
    """Make `names` unique: name each empty one by its position and number each duplicate."""
    names = [name or f"column {number}" for number, name in enumerate(names, 1)]
    used_names, counts, result = set(names), defaultdict[str, int](int), []
    for name in names:
        counts[name] += 1
        while counts[name] > 1 and f"{name} ({counts[name]})" in used_names:
            counts[name] += 1
        result.append(name if counts[name] == 1 else f"{name} ({counts[name]})")
        used_names.add(result[-1])
    return result


def normalize_column_name(name: str) -> str:
    """Apply `normalize_name`, also equating "body_mass", "#body mass" and "Body Mass"."""
    return normalize_name(name.replace("_", " ").removeprefix("#"))


def to_pandas_label(name: str) -> str:
    """Convert a generated column `name` to pandas' default label: "column 1" becomes "0"."""
    return str(int(name[7:]) - 1) if re.fullmatch(r"column [0-9]+", name) else name


class ExactName(str):
    """A column name that was read from a table, and is never interpreted as a position."""


class ColumnIndex:
    """A lookup of one table's columns by name or number.

    `labels` are the user's original column labels, if they differ from the column names.
    """

    def __init__(self, names: Sequence[str], origin: str, labels: Iterable[str] = ()) -> None:
        self._label_numbers = {label: number for number, label in enumerate(labels or names, 1)}
        self._names, self._exact, self._origin = names, set(names), origin
        self._normalized: dict[str, list[str]] = defaultdict(list)
        for name in names:
            self._normalized[normalize_column_name(name)].append(name)

    def find_column(self, name: str) -> str | None:
        """Return the column name that matches `name`, ignoring case and extra whitespace.

        Return None if no column matches, and raise InputError if several do.
        """
        if name in self._exact:
            return name
        matches = self._normalized.get(normalize_column_name(name), [])
        if len(matches) > 1:
            problem = f"In {self._origin}, column name {quote_value(name)} is ambiguous"
            raise InputError(f"{problem}: it matches {format_names(matches)}. Use the exact name.")
        return matches[0] if matches else None

    def select_columns(self, selectors: Iterable[Selector]) -> list[str]:
        """Resolve `selectors` to unique column names, in selector order."""
        names = (name for selector in selectors for name in self._resolve_selector(selector))
        return list(dict.fromkeys(names))

    def _resolve_selector(self, selector: Selector) -> Sequence[str]:
        text = str(selector)
        is_number = re.fullmatch(r"-?[0-9]{1,18}", text.strip())
        if (isinstance(selector, ExactName) or not is_number) and (name := self.find_column(text)):
            return [name]
        bound = r"(last|-?[0-9]{1,18})"
        if match := re.fullmatch(rf"(columns? )?{bound}(?: ?- ?{bound})?", normalize_name(text)):
            bounds = match[2], match[3] or match[2]
            first, last = (self._resolve_number(number, not match[1]) for number in bounds)
            if 1 <= first <= last <= len(self._names):
                return self._names[first - 1 : last]
            valid_range = f"its columns are numbered 1 to {len(self._names)}"
            raise InputError(f"There is no column {text} in {self._origin}: {valid_range}.")
        if "," in text.strip(","):
            return self.select_columns(part for part in text.split(",") if part.strip())
        suggestions = difflib.get_close_matches(text, self._names, n=1)
        hint = f" Did you mean {quote_value(suggestions[0])}?" if suggestions else ""
        advice = f".{hint} Its columns are {format_names(self._names, 20)}"
        if list(self._names[:2]) in (["column 1"], ["column 1", "column 2"]):
            advice = f", which has no header. Use a number from 1 to {len(self._names)}, or last"
        raise InputError(f"There is no column {quote_value(text)} in {self._origin}{advice}.")

    def _resolve_number(self, number: str, may_be_label: bool) -> int:
        """Return the 1-based position of the column whose label or position is `number`."""
        count = len(self._names)
        if number == "last":
            return count
        position = int(number) + (count + 1) * number.startswith("-")
        labeled = self._label_numbers.get(number, position) if may_be_label else position
        if labeled == position or not 1 <= position <= count:
            return labeled
        advice = f"Use 'column {labeled}' for the label, or 'column {position}' for the position."
        problem = f"column selector {number} is ambiguous: it is both a label and a position"
        raise InputError(f"In {self._origin}, {problem}. {advice}")


def format_label(label: Label) -> str:
    """Format `label` as a string. Integral floats have no fraction: 3.0 becomes "3"."""
    if isinstance(label, float) and label.is_integer() and abs(label) < 2**53:
        return str(int(label))
    return str(label)


def _shorten_float32(text: str) -> str:
    """Return the shortest form of a widened float32: "0.10000000149011612" becomes "0.1"."""
    if not _LONG_FRACTION.fullmatch(text) or abs(value := float(text)) > 1e38:
        return text
    float32_value = np.float32(value)
    return format_label(float(str(float32_value))) if float(float32_value) == value else text


def normalize_name(name: str) -> str:
    """Normalize the case, whitespace and Unicode form of `name`."""
    return " ".join(unicodedata.normalize("NFKC", _NONPRINTING.sub("", name)).casefold().split())


def normalize_label(label: Label) -> str:
    """Apply `normalize_name`, also mapping "yes." to "yes", and "01", "1.0" and "true" to "1"."""
    key = _shorten_float32(normalize_name(format_label(label)))
    if numeral := _NUMERAL.fullmatch(key):
        sign, integer, fraction = numeral.groups("")
        return f"{sign.strip('+')}{integer}.{fraction}".rstrip("0").removesuffix(".")
    key = key.removesuffix(".") or key
    return _BOOLEAN_DIGITS.get(key, key)


def merge_label_variants(counts: Mapping[Label, int]) -> dict[str, int]:
    """Sum the `counts` of labels that normalize equally under their most frequent variant."""
    groups: dict[str, dict[str, int]] = defaultdict(lambda: defaultdict(int))
    for label, count in counts.items():
        variant = unicodedata.normalize("NFC", _shorten_float32(format_label(label)))
        groups[normalize_label(label)][variant] += count
    merged: dict[str, int] = {}
    for key, group in groups.items():
        canonical, *variants = sorted(group, key=lambda variant: (-group[variant], variant))
        total = sum(group.values())
        frequent = (v for v in variants if group[v] >= max(2, total / 20))
        distinct = {v: group[v] for v in frequent if _is_distinct_code(key, canonical, v)}
        merged |= {canonical: total - sum(distinct.values()), **distinct}
    return merged


def _is_distinct_code(key: str, canonical: str, variant: str) -> bool:
    """Return whether the labels `canonical` and `variant` may denote different categories.

    Both normalize to `key`. Examples are "AA" and "Aa", or "1.1" and "1.10".
    """
    if _NUMERAL.fullmatch(canonical) and _NUMERAL.fullmatch(variant):
        return not {canonical, variant} <= {key, key + ".0"}
    return len(canonical) == len(variant) <= 2 and key not in ("no", "ok", "y", "n")


class Lookup:
    """An index of labels that tries an exact match first and then a normalized match."""

    def __init__(self, labels: Sequence[Label]) -> None:
        self._exact = {format_label(label): index for index, label in enumerate(labels)}
        self._folded = {normalize_label(label): i for i, label in reversed([*enumerate(labels)])}

    def find_index(self, label: Label) -> int:
        """Return the index of `label`, or -1 if it is unknown."""
        index = self._exact.get(format_label(label))
        return self._folded.get(normalize_label(label), -1) if index is None else index
