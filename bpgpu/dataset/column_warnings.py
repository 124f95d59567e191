"""Warnings about the input columns of a newly fitted encoding."""

import logging
import math
from collections import defaultdict

from bpgpu.data.encoding import Encoding
from bpgpu.data.encoding.columns import InputColumn
from bpgpu.data.summary import TIME_NAME
from bpgpu.errors import format_names, format_option
from bpgpu.runtime.data_warnings import are_warnings_suppressed

_MIN_COUNTER_ROWS = 20

log = logging.getLogger(__name__)


def warn_about_columns(encoding: Encoding, row_count: int) -> None:
    """Warn about each column that was excluded automatically, and each possible row counter."""
    if are_warnings_suppressed():
        return
    names_by_reason = defaultdict(list)
    for column in encoding.unused:
        names_by_reason[column.reason].append(column.name)
    names_by_reason.pop("as asked", None)
    for reason, names in names_by_reason.items():
        advice = _get_advice(reason)
        log.warning("Excluded %s: %s.%s", format_names(names, len(names)), reason, advice)
    counters = [column.name for column in encoding.inputs if _is_consecutive(column, row_count)]
    if counters and len(encoding.inputs) > 1:
        message = "The input %s holds consecutive integers. If it is a row index, add it to %s."
        log.warning(message, format_names(counters), format_option("drop"))


def _get_advice(reason: str) -> str:
    if reason in ("constant", "empty"):
        return ""
    if reason in ("a row counter", "an id or row number"):
        return f" To use such a column, list it with the other inputs in {format_option('inputs')}."
    return f" To use such a column, and store its values, add it to {format_option('categories')}."


def _is_consecutive(column: InputColumn, row_count: int) -> bool:
    """Return whether the range and mean of `column` are those of `row_count` consecutive integers.

    Time columns are exempt, as are counters from 0 or 1, which type inference already excludes.
    """
    return (
        column.kind == "number"
        and column.min not in (0, 1)
        and column.min % 1 == 0
        and column.max - column.min + 1 == row_count >= _MIN_COUNTER_ROWS
        and math.isclose(column.fill_value - column.min, (row_count - 1) / 2, abs_tol=1e-3)
        and not TIME_NAME.search(column.name)
    )
