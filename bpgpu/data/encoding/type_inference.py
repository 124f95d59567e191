"""Inference of each column's type and encoding from its summary.

The `UnusedColumn.reason` strings are stored in model files.
"""

from dataclasses import replace
from itertools import accumulate

import numpy as np

from bpgpu.config import limits
from bpgpu.data.cell_parsing import MissingCodes, Problem, create_cell_error
from bpgpu.data.dates import LAST_YEARS, ORDERS, YEAR, DateStyle, infer_date_orders, is_time_range
from bpgpu.data.encoding import columns
from bpgpu.data.encoding.columns import CategoryColumn, InputColumn, NumberColumn, UnusedColumn
from bpgpu.data.encoding.scaling import ONE_HOT_SCALINGS, find_sentinels, get_off_on_values
from bpgpu.data.encoding.targets import fit_number_target
from bpgpu.data.moments import Moments
from bpgpu.data.names import Label, format_label, merge_label_variants
from bpgpu.data.summary import TIME_NAME, Summary
from bpgpu.errors import InputError, format_names, format_option, quote_value, require

_FEW_LABELS, _MANY_LABELS, _MAX_ONE_HOT_LABELS = 20, 100, 10_000
_TYPE_ADVICE = ". Alternatively, use <categories> or <drop> to encode or exclude the column"
_OTHER_MARK = "which is a number only with the other decimal mark. Use <decimal> to select it"


def infer_inputs(summary: Summary) -> tuple[list[InputColumn], list[UnusedColumn]]:
    """Return the input columns in feature order, and the unused columns."""
    inputs = {name: _TypeInference(summary, name).fit_input() for name in summary.roles.inputs}
    candidates = [name for name, column in inputs.items() if not isinstance(column, UnusedColumn)]
    counters = [name for name in candidates if _TypeInference(summary, name).is_row_counter()]
    if counters != candidates:
        inputs |= {name: UnusedColumn(name, "a row counter") for name in counters}
    unused = [column for column in inputs.values() if isinstance(column, UnusedColumn)]
    used = [column for column in inputs.values() if not isinstance(column, UnusedColumn)]
    *starts, width = accumulate((column.width for column in used), initial=0)
    used = [replace(column, start=start) for column, start in zip(used, starts, strict=True)]
    reasons = "; ".join(f"{quote_value(column.name)}: {column.reason}" for column in unused[:6])
    origin = summary.roles.table.origin
    problem = f"No column of {origin} can be an input ({reasons or 'all are excluded'})"
    require(used, f"{problem}. At least 1 input column is required.")
    limits.require_limit("input features", width, limits.MAX_UNITS)
    dropped = (name for name in summary.roles.table.names if name not in summary.columns)
    return used, unused + [UnusedColumn(name, "as asked") for name in dropped]


def infer_targets(summary: Summary) -> list[columns.TargetColumn]:
    """Return one class column, or one or more numeric target columns."""
    targets = [_TypeInference(summary, name) for name in summary.roles.targets]
    classes = [target.name for target in targets if target.is_class_target()]
    if not classes or (len(targets) > 1 and all(target.is_binary_target() for target in targets)):
        return [replace(target.fit_numeric_target(), start=i) for i, target in enumerate(targets)]
    problem = f"Multiple targets must be numeric, got the class columns {format_names(classes)}"
    require(len(targets) == 1, f"{problem}. Train one model per class column.")
    return [targets[0].fit_class_target()]


class _TypeInference:
    """Type inference for one column of a summary."""

    def __init__(self, summary: Summary, name: str) -> None:
        self.name, self._roles, self._row_count = name, summary.roles, summary.row_count
        self._column, self._scaling = summary.columns[name], summary.roles.options.input_scaling
        is_category = "category" in self._column.kinds
        self._is_declared = is_category or self._roles.is_declared_categorical(name)
        self._unique_count = len(self._column.counts or ()) or self._column.valid_count
        self._subject = f"The target {quote_value(name)}"
        self._is_selected = bool(self._roles.options.inputs) or name in self._roles.categories

    def fit_input(self) -> InputColumn | UnusedColumn:
        if not self._column.valid_count:
            return UnusedColumn(self.name, "empty")
        if not self._is_declared and self._is_date():
            return self._fit_date()
        if not self._is_declared and self._is_numeric():
            return self._fit_number()
        reason = None if self._is_selected else self._get_exclusion_reason()
        return UnusedColumn(self.name, reason) if reason else self._fit_category()

    def is_row_counter(self) -> bool:
        """Return whether the column is a permutation of 0..n or 1..n.

        Also return True for distinct integers that start in [0, 10] and span at most
        `row_count * min(3, row_count / 20)`, since random values would not be distinct there.
        """
        moments, bins, rows = self._column.numbers, self._column.numbers.histogram, self._row_count
        if self._is_selected or bins is None or TIME_NAME.search(self.name) or self.name == "x":
            return False
        span = moments.max - moments.min + 1
        is_complete = self._column.is_integral and moments.count == rows
        is_dense = is_complete and span <= rows * min(3, rows / 20)
        is_distinct = is_dense and all(bins.counts <= bins.highs - bins.lows + 1)
        return is_distinct and 0 <= moments.min <= 1 + 9 * (span > rows) and 1 in np.diff(bins.lows)

    def is_class_target(self) -> bool:
        require(self._column.valid_count, f"{self._subject} is missing in every row.")
        if self._roles.options.task:
            return self._roles.options.task == "classification"
        if self._is_declared or self._column.kinds == {"bool"}:
            return True
        if self._is_date():
            advice = f"such as elapsed days, or set {format_option('task', 'classification')}"
            raise InputError(f"{self._subject} contains dates. Convert it to a number, {advice}.")
        return not self._is_numeric()

    def is_binary_target(self) -> bool:
        labels = set(map(format_label, self._column.counts or [""]))
        return labels <= {"0", "1"} and not self._roles.options.task

    def fit_numeric_target(self) -> NumberColumn:
        moments = self._column.numbers
        requirement = "but regression requires numeric values"
        require("date" not in self._column.kinds, f"{self._subject} contains dates, {requirement}.")
        self._reject_pattern("word", Problem.NOT_A_NUMBER)
        require(moments.count, f"{self._subject} contains no number, {requirement}.")
        self._reject_pattern("infinite", Problem.NOT_FINITE)
        valid_codes = MissingCodes(self._roles.missing_markers.not_missing)
        for code, row_count in find_sentinels(moments).items():
            if not np.isclose(valid_codes.numbers, float(code), 1e-7).any():
                description = f"{self._subject} is {code} in {row_count:,} rows"
                raise create_cell_error(description, Problem.SENTINEL.format(code))
        if max(-moments.min, moments.max) > limits.MAX_TARGET:
            raise InputError(
                f"{self._subject} must be within ±{limits.MAX_TARGET:g} to prevent overflow, got "
                f"{moments.min:g} to {moments.max:g}. Rescale it to larger units."
            )
        return fit_number_target(self.name, moments, self._roles.options.target_scaling)

    def fit_class_target(self) -> columns.ClassColumn:
        counts = self._get_label_counts(limits.MAX_CLASSES)
        if not self._column.pattern_counts["word"]:
            self._reject_pattern("infinite", Problem.NOT_FINITE)
        classes: list = list(counts)
        if not self._roles.table.is_typed and "text" in self._column.kinds:
            classes = list(merge_label_variants(counts))
        elif not self._roles.table.is_typed and self._column.kinds <= {"int", "float"}:
            classes = list(map(int if self._column.is_integral else float, classes))
        elif len({isinstance(label, str) for label in classes}) > 1:
            classes = list({format_label(label) for label in classes})
        problem = f"{self._subject} has only one class, {format_names(classes)}"
        require(len(classes) > 1, f"{problem}, but classification requires at least 2.")
        off, on = get_off_on_values(self._roles.options.target_scaling)
        return columns.ClassColumn(self.name, "class", tuple(sorted(classes)), off, on)

    def _is_date(self) -> bool:
        dates = max((moments.count for moments in self._column.dates.values()), default=0)
        words = self._column.pattern_counts["word"]
        return words > 0 and 2 * dates > words + self._column.numbers.count

    def _is_numeric(self) -> bool:
        """Return whether the column is purely numeric.

        Raise InputError if it is numeric except for a few invalid strings.
        """
        column, counts = self._column, self._column.pattern_counts
        numbers, words, distinct = column.numbers.count, counts["word"], self._unique_count
        padded = counts["leading zero"] >= (1 if len(column.widths) == 1 else max(numbers / 100, 1))
        if padded and column.is_integral and column.numbers.min >= 0:
            return False  # codes such as 01271, but not a single 007 in a numeric column
        if not words:
            return numbers > 0 or "infinite" in column.examples
        if counts["other mark"] == words and distinct > _FEW_LABELS:
            self._reject_pattern("word", _OTHER_MARK + _TYPE_ADVICE)
        is_text = 2 * (numbers + counts["quantity"]) < numbers + words
        is_code = counts["code"] >= max(_FEW_LABELS, numbers / 10)  # 21171 and "PC 17599"
        repeats = distinct <= min(_FEW_LABELS, column.valid_count / 2)  # 2, 3, 4 and "5more"
        if not (is_text or is_code or (repeats and words >= max(2, column.valid_count / 50))):
            self._reject_pattern("word", Problem.NOT_A_NUMBER + _TYPE_ADVICE)
        return False

    def _reject_pattern(self, pattern: str, problem: str) -> None:
        """Raise InputError with `problem` for the first cell that matches `pattern`, if any."""
        if example := self._column.examples.get(pattern):
            raise create_cell_error(example[1], problem)

    def _get_label_counts(self, limit: int) -> dict[Label, int]:
        if self._column.counts is not None and len(self._column.counts) <= limit:
            return self._column.counts
        problem = f"Column {quote_value(self.name)} has too many unique values to use as labels"
        count = "more" if self._column.counts is None else f"{len(self._column.counts):,}"
        raise InputError(f"{problem}: the limit is {limit:,}, got {count}.")

    def _is_mostly_distinct(self, fraction: float, min_rows: int) -> bool:
        count = self._column.valid_count
        max_labels = _MAX_ONE_HOT_LABELS if self._scaling in ONE_HOT_SCALINGS else count
        limit = min(max(_FEW_LABELS, fraction * count), max_labels)
        return self._unique_count == count >= min_rows or self._unique_count > limit

    def _is_id(self) -> bool:
        fraction = 1 / 3 if "id" in self.name.lower() else 1  # "index" may name a measurement
        return self._roles.is_id_candidate(self.name) and self._is_mostly_distinct(fraction, 3)

    def _get_exclusion_reason(self) -> str | None:
        if not self._is_declared and (self._is_id() or self._is_mostly_distinct(1 / 2, 10)):
            return "an id or free text, with few repeats"
        counts, count = self._get_label_counts(limits.MAX_CATEGORIES), self._column.valid_count
        if min(len(counts), self._column.pattern_counts["email"]) > _FEW_LABELS:
            return "email addresses"
        if len(counts) > _MANY_LABELS and sum(n for n in counts.values() if n < 5) > 0.6 * count:
            return "identifiers, with few rows each"
        is_prose = sum(len(format_label(label).split()) for label in counts) >= 4 * len(counts)
        is_sparse = not self._is_declared and 2 * count < self._row_count
        return "occasional free text" if is_prose and is_sparse else None

    def _fit_number(self) -> InputColumn | UnusedColumn:
        self._reject_pattern("infinite", Problem.NOT_FINITE)
        if self._column.is_integral and self._is_id():
            return UnusedColumn(self.name, "an id or row number")
        if (moments := self._column.numbers).min < moments.max:
            return self._fit_scaled_input(moments)
        if self._needs_missing_flag(moments.count):
            counts = {format_label(moments.min): moments.count}
            return CategoryColumn.from_counts(self.name, counts, self._row_count, self._scaling)
        return UnusedColumn(self.name, "constant", moments.min)

    def _fit_date(self) -> NumberColumn | UnusedColumn:
        """Fit a date encoding.

        A cyclic feature requires two full periods, without which it is indistinguishable from the
        trend.
        """
        column, examples = self._column, self._column.examples
        dates = {order: column.dates[LAST_YEARS[0], order] for order in ORDERS}
        requested = self._roles.table.date_order
        order, *alternatives = infer_date_orders(dates, "dotted" in examples, requested)
        self._reject_pattern(order, Problem.NOT_A_DATE + _TYPE_ADVICE)
        if alternatives:
            choices = " or ".join(f"<date_order={choice}>" for choice in (order, *alternatives))
            self._reject_pattern("ambiguous", Problem.AMBIGUOUS_DATE.format(choices))
        if "zoned" in examples:
            self._reject_pattern("naive", Problem.TIMEZONE.format("no", "others in the column"))
        last_year = min(LAST_YEARS, key=lambda year: _score_century(column.dates[year, order]))
        moments = column.dates[last_year, order]
        if moments.min == moments.max:
            return UnusedColumn(self.name, "constant")
        is_monthly = sum(key == order for key, _ in column.month_days) == 1
        varies = {1.0: "time of day" in examples, 7.0: not is_monthly, YEAR: True}
        scaled = self._fit_scaled_input(moments, is_date=True)
        span = 0 if is_time_range(moments.min, moments.max) else np.ptp(scaled.inlier_range)
        periods = tuple(period for period in varies if varies[period] and span >= 2 * period)
        style = DateStyle(None if alternatives else order, last_year, "zoned" in examples)
        return replace(scaled, kind="date", periods=periods, date_style=style)

    def _needs_missing_flag(self, count: int) -> bool:
        """Return whether enough values are missing to learn a missing-value indicator."""
        return self._row_count - count >= max(5, self._row_count / 100)

    def _fit_scaled_input(self, moments: Moments, is_date: bool = False) -> NumberColumn:
        column = NumberColumn.from_moments(self.name, moments, self._scaling, is_date)
        return replace(column, has_missing_flag=self._needs_missing_flag(moments.count))

    def _fit_category(self) -> CategoryColumn | UnusedColumn:
        counts = merge_label_variants(self._get_label_counts(limits.MAX_CATEGORIES))
        if len(counts) == 1 and self._column.valid_count == self._row_count:
            return UnusedColumn(self.name, "constant", next(iter(counts)))
        return CategoryColumn.from_counts(self.name, counts, self._row_count, self._scaling)


def _score_century(dates: Moments) -> tuple[int, bool]:
    """Return a sort key for the century of two-digit years; lower is more plausible.

    Prefer the smallest date range, and then dates at most 20 years in the future.
    """
    return round(dates.max - dates.min), 1970 + dates.max / YEAR > LAST_YEARS[1] + 20
