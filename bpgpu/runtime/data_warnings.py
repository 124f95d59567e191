"""Warnings about input rows, aggregated over chunks and MPI ranks so that each is logged once."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from bpgpu.errors import format_count, format_names, quote_value

_MAX_COLUMNS, _MAX_LINES, _MAX_CATEGORIES = 6, 10, 1000

log = logging.getLogger(__name__)
_is_suppressed = ContextVar("is_suppressed", default=False)


@contextmanager
def suppress_data_warnings() -> Iterator[None]:
    """Suppress data warnings inside the context, for a repeated pass over the same rows."""
    token = _is_suppressed.set(True)
    try:
        yield
    finally:
        _is_suppressed.reset(token)


def are_warnings_suppressed() -> bool:
    return _is_suppressed.get()


def _log_counts(message: str, noun: str, counts: Counter[str]) -> None:
    """Log `message` with the total of `counts` as a count of `noun`, and the per-column counts."""
    if entries := [f"{count:,} in {quote_value(name)}" for name, count in counts.items() if count]:
        omitted_count = len(entries) - _MAX_COLUMNS
        suffix = f" and {omitted_count:,} more columns" * (omitted_count > 0)
        columns = ", ".join(entries[:_MAX_COLUMNS]) + suffix
        log.warning(message, format_count(counts.total(), noun), columns)


class DataWarnings:
    """Per-column counts of missing values, outliers, changed constants and unseen categories."""

    def __init__(self) -> None:
        self.missing_counts: Counter[str] = Counter()
        self.outlier_counts: Counter[str] = Counter()
        self.changed_constant_counts: Counter[str] = Counter()
        self._unseen: Counter[str] = Counter()
        self._categories: dict[str, dict[object, None]] = {}
        self._fallbacks: dict[str, str] = {}
        self._dropped, self._example = 0, ("", "")

    def add_unseen_categories(
        self, column: str, count: int, categories: Iterable, fallback: str
    ) -> None:
        """Record `count` rows of `column` with `categories` that were absent from training.

        `fallback` describes the encoding that is used for them.
        """
        self._fallbacks[column] = fallback
        self._unseen[column] += count
        recorded = self._categories.setdefault(column, {})
        if len(recorded) < _MAX_CATEGORIES:
            recorded.update(dict.fromkeys(categories))

    def add_dropped_rows(self, row_count: int, targets: Sequence[str], location: str) -> None:
        """Record `row_count` rows dropped for missing `targets`, the first at `location`."""
        if not self._dropped:
            self._example = format_names(targets), location
        self._dropped += row_count

    @classmethod
    def merge(cls, parts: Iterable["DataWarnings"]) -> "DataWarnings":
        """Return the sum of `parts`, which are the warnings of consecutive chunks of rows."""
        merged = cls()
        for part in parts:
            merged.missing_counts += part.missing_counts
            merged.outlier_counts += part.outlier_counts
            merged.changed_constant_counts += part.changed_constant_counts
            for column, count in part._unseen.items():
                categories, fallback = part._categories[column], part._fallbacks[column]
                merged.add_unseen_categories(column, count, categories, fallback)
            merged._example = merged._example if merged._dropped else part._example
            merged._dropped += part._dropped
        return merged

    def emit(self) -> None:
        """Log one message per kind of warning, unless warnings are suppressed."""
        if are_warnings_suppressed():
            return
        if self._dropped:
            rows = format_count(self._dropped, "row")
            log.warning("Dropped %s with no value for %s; the first is %s.", rows, *self._example)
        message = "Imputed %s with the training average: %s."
        _log_counts(message, "missing value", self.missing_counts)
        message = "Found %s far outside the training range (extrapolation): %s."
        _log_counts(message, "value", self.outlier_counts)
        message = "Ignored %s in columns that were constant in training: %s."
        _log_counts(message, "value", self.changed_constant_counts)
        for column in list(self._unseen)[:_MAX_LINES]:
            message = "Column %s has a category not seen in training in %s, treated as %s: %s."
            rows = format_count(self._unseen[column], "row")
            categories = format_names(self._categories[column])
            log.warning(message, quote_value(column), rows, self._fallbacks[column], categories)
        if len(self._unseen) > _MAX_LINES:
            log.warning("%d more columns have unseen categories.", len(self._unseen) - _MAX_LINES)
