"""Per-column encodings, stored as scalar and tuple fields that exporters can copy."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, Self

import numpy as np

from bpgpu.data.dates import DateStyle, is_time_range, to_datetimes
from bpgpu.data.encoding.scaling import (
    Tails,
    compress_tails,
    fit_robust_scaling,
    fit_scaling,
    get_off_on_values,
)
from bpgpu.data.moments import Moments
from bpgpu.data.names import Label, Lookup
from bpgpu.errors import format_names

MAX_SCALED_VALUE = 1e30
"""The bound on scaled values, which prevents extreme inputs from overflowing float32."""
MAX_ONE_HOT_CATEGORIES = 100
CYCLES = {1: "day", 7: "week", 365: "year"}
_MISSING_FLAG_TEXT = ", with a missing-value indicator"


@dataclass(frozen=True)
class NumberColumn:
    """A numeric column, or a date column as days since 1970-01-01.

    With x the value, or `fill_value` if it is missing, the features from index `start` are:

    - (x - offset) / scale, after compression of the `tails`;
    - for each of `periods`, sin and cos of 2π x / period, mapped from -1..1 to off..on;
    - if `has_missing_flag`, `on` for a missing value and `off` otherwise.

    `inlier_bounds` is the range of the training inliers, or None if there were no outliers.
    """

    name: str
    kind: Literal["number", "date"]
    start: int
    fill_value: float
    offset: float
    scale: float
    min: float
    max: float
    has_missing_flag: bool = False
    periods: tuple[float, ...] = ()
    off: float = 0.0
    on: float = 1.0
    tails: Tails | None = None
    inlier_bounds: tuple[float, float] | None = None
    date_style: DateStyle | None = None

    @classmethod
    def from_moments(cls, name: str, moments: Moments, scaling: str, is_date: bool = False) -> Self:
        """Fit the encoding of column `name` to its training `moments` with `scaling`."""
        numbers = moments.mean, *fit_scaling(moments, scaling), moments.min, moments.max
        off, on = get_off_on_values(scaling)
        column = cls(name, "number", 0, *numbers, off=off, on=on)
        overrides = fit_robust_scaling(moments, is_date) if scaling == "robust" else {}
        return replace(column, **overrides)

    @property
    def inlier_range(self) -> tuple[float, float]:
        """The range of the training values, excluding outliers."""
        return self.inlier_bounds or (self.min, self.max)

    @property
    def width(self) -> int:
        """The number of encoded features."""
        return 1 + 2 * len(self.periods) + self.has_missing_flag

    @property
    def slice(self) -> slice:
        """The index range of the encoded features."""
        return slice(self.start, self.start + self.width)

    def describe(self) -> str:
        """Describe the inferred type, range and encoding."""
        suffix = _MISSING_FLAG_TEXT * self.has_missing_flag
        if self.kind == "number":
            digits = next((n for n in (6, 12) if f"{self.min:.{n}g}" != f"{self.max:.{n}g}"), 6)
            return f"numbers from {self.min:.{digits}g} to {self.max:.{digits}g}{suffix}"
        first, last = np.datetime_as_string(to_datetimes(np.array([self.min, self.max])), "s")
        if is_time_range(self.min, self.max) and not self.periods:
            return f"times from {_format_time(self.min)} to {_format_time(self.max)}{suffix}"
        if first[:10] == last[:10]:
            return f"times from {first[11:]} to {last[11:]}{suffix}"
        cycles = " and ".join(CYCLES.get(int(period), "cycle") for period in self.periods)
        text = f"dates from {first[:10]} to {last[:10]}, as elapsed time"
        return text + (f" and phase of the {cycles}" if cycles else "") + suffix

    def encode_extra_features(self, values: np.ndarray) -> np.ndarray:
        """Compute the (width - 1, rows) features after the first. NaN in `values` is missing."""
        is_missing, features = np.isnan(values), []
        for period in self.periods:
            turns = np.where(is_missing, self.fill_value, values) / period
            angle = (turns - np.floor(turns)) * math.tau
            features += [(np.sin(angle) + 1) / 2, (np.cos(angle) + 1) / 2]
        if self.has_missing_flag:
            features.append(is_missing)
        return self.off + (self.on - self.off) * np.array(features)


def _format_time(days: float) -> str:
    minutes, seconds = divmod(round(days * 86_400), 60)
    return f"{minutes // 60:02}:{minutes % 60:02}:{seconds:02}"


class Scaler:
    """Vectorized computation of the first feature of several numeric columns."""

    def __init__(self, columns: Sequence[NumberColumn]) -> None:
        self.offset = np.array([column.offset for column in columns])
        self.scale = np.array([column.scale for column in columns])
        self._tailed = np.flatnonzero([column.tails is not None for column in columns])
        self._tails = tuple(np.array([c.tails.parameters for c in columns if c.tails]).T)

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """Scale the float64 (rows, columns) array `values` in place."""
        if self._tails:
            values[:, self._tailed] = compress_tails(values[:, self._tailed], *self._tails)
        values -= self.offset
        values /= self.scale
        return values


@dataclass(frozen=True)
class CategoryColumn:
    """A one-hot encoded categorical column.

    There is one feature for each of `categories`, one shared by the `rare` categories if there are
    any, and one for missing values if `has_missing_flag`. One feature is `on` and the rest are
    `off`.

    An unseen category, or a missing value if training had none, is encoded as `fallback`: each
    feature's mean over the training rows. With target encoding it is treated as a rare category
    instead, and one more feature follows for each of `codes`, which has one value per row of
    `feature_table`.
    """

    name: str
    kind: Literal["category"]
    start: int
    categories: tuple[str, ...]
    rare: tuple[str, ...]
    has_missing_flag: bool
    fallback: tuple[float, ...]
    off: float = 0.0
    on: float = 1.0
    codes: tuple[tuple[float, ...], ...] = ()

    @classmethod
    def from_counts(cls, name: str, counts: dict[str, int], row_count: int, scaling: str) -> Self:
        by_count = sorted(counts, key=lambda label: (-counts[label], label))
        top = sorted(by_count[:MAX_ONE_HOT_CATEGORIES])
        rare = sorted(by_count[MAX_ONE_HOT_CATEGORIES:])
        missing, (off, on) = row_count - sum(counts.values()), get_off_on_values(scaling)
        sizes = [*(counts[label] for label in top), sum(counts[label] for label in rare), missing]
        fallback = tuple(off + (on - off) * size / row_count for size in sizes if size)
        return cls(name, "category", 0, tuple(top), tuple(rare), missing > 0, fallback, off, on)

    @property
    def width(self) -> int:
        """The number of encoded features."""
        return self.unseen_index + len(self.codes)

    @property
    def unseen_index(self) -> int:
        """The `feature_table` row of an unseen category; also the one-hot feature count."""
        return len(self.categories) + bool(self.rare) + self.has_missing_flag

    @property
    def slice(self) -> slice:
        """The index range of the encoded features."""
        return slice(self.start, self.start + self.width)

    def describe(self) -> str:
        """Describe the categories and their encoding."""
        count = len(self.categories) + len(self.rare)
        noun = "category" if count == 1 else "categories"
        text = f"{count:,} {noun} ({format_names(self.categories, 4)})"
        method = "target-encoded" if self.codes else "merged into one feature"
        rare = f", the rarest {len(self.rare):,} {method}" if self.rare else ""
        return text + rare + _MISSING_FLAG_TEXT * self.has_missing_flag

    @cached_property
    def feature_table(self) -> np.ndarray:
        """The one-hot rows, then `fallback` and, with `codes`, one row per rare category."""
        rows = np.vstack([np.where(np.eye(self.unseen_index), self.on, self.off), self.fallback])
        rare = rows[[len(self.categories)] * len(self.rare) * bool(self.codes)]
        return np.column_stack([np.vstack([rows, rare]), *self.codes])

    @property
    def missing_index(self) -> int:
        """The `feature_table` row of a missing value."""
        return self.unseen_index - self.has_missing_flag

    def get_index(self, label: Label) -> int:
        """Return the `feature_table` row of the category `label`."""
        index, rare_index = self._lookup.find_index(label), len(self.categories)
        if index < rare_index:
            return self.unseen_index if index < 0 else index
        return self.unseen_index + 1 + index - rare_index if self.codes else rare_index

    @cached_property
    def _lookup(self) -> Lookup:
        return Lookup(self.categories + self.rare)


@dataclass(frozen=True)
class ClassColumn:
    """A classification target, with one output unit per class."""

    name: str
    kind: Literal["class"]
    classes: tuple[Label, ...]
    off: float = 0.0
    on: float = 1.0
    threshold: float | None = None
    """The minimum probability at which the second of two classes is predicted."""

    @property
    def width(self) -> int:
        """The number of output units."""
        return len(self.classes)

    def describe(self) -> str:
        """Describe the classes."""
        return f"{len(self.classes):,} classes ({format_names(self.classes, 4)})"


@dataclass(frozen=True)
class UnusedColumn:
    """A column excluded from the inputs for `reason`. `constant` is its value, if constant."""

    name: str
    reason: str
    constant: float | str | None = None


InputColumn = NumberColumn | CategoryColumn
TargetColumn = NumberColumn | ClassColumn
Column = InputColumn | TargetColumn
