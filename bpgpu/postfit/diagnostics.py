"""Warnings about a completed fit: degenerate targets, low skill and saturated outputs."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from bpgpu.data.encoding import Encoding
from bpgpu.data.encoding.columns import NumberColumn
from bpgpu.errors import format_names, format_option, quote_value
from bpgpu.metrics import Scores
from bpgpu.model.ensemble import Ensemble
from bpgpu.network.activations import ACTIVATIONS

_SAMPLE_ROWS = 200
_MIN_SPAN = 0.01
"""The minimum difference between scaled values that a network can reliably resolve."""

log = logging.getLogger(__name__)


def check_targets(encoding: Encoding, has_task: bool, targets: Any) -> None:
    """Warn about target columns that are constant, or whose scaling is dominated by outliers.

    `targets` holds encoded values. Unless `has_task` is true, also suggest classification for a
    single numeric target with two distinct values.
    """
    if compressed := _find_compressed_columns(encoding.targets, targets):
        log.warning(
            "A few extreme values in %s make the others almost equal after scaling. If they mark "
            "missing values, pass them to %s; otherwise correct them, or use the logarithm.",
            format_names(compressed),
            format_option("missing"),
        )
    numeric = [item for item in encoding.targets if isinstance(item, NumberColumn)]
    if constant := [item.name for item in numeric if item.min == item.max]:
        log.warning("The target %s is constant, so it cannot be learned.", format_names(constant))
    elif len(numeric) == 1 and not has_task and _has_two_values(targets):
        message = "The target %s has two values and was fitted as numeric. For classes, pass %s."
        log.info(message, quote_value(numeric[0].name), format_option("task", "classification"))


def check_skill(scores: Scores | None, constant: Any) -> None:
    """Warn if the validation `scores` are no better than those of the constant baseline.

    `constant` holds the baseline's biases, which for classes are the log priors.
    """
    if scores is None:
        return
    if scores.accuracy is None or scores.log_loss is None:
        failed = all(item.r2 is not None and item.r2 < 0.01 for item in scores.targets.values())
    else:
        priors = np.exp(constant)
        is_inaccurate = 1 - scores.accuracy >= 0.95 * (1 - priors.max())
        failed = is_inaccurate and scores.log_loss >= -0.99 * priors @ constant
    if failed:
        log.warning(
            "On the validation rows the model is little or no better than a constant. The inputs "
            "may be uninformative. Otherwise add rows, increase epochs or change learn_rate."
        )


def find_unscored_classes(scores: Scores) -> list[str]:
    """Return the classes that occur in none of the scored rows."""
    return [name for name, item in scores.classes.items() if not item.rows]


def check_outputs(
    ensemble: Ensemble, activation: str, names: Sequence[Any], inputs: Any, targets: Any
) -> None:
    """Warn about outputs that are saturated for all `inputs` in any member."""
    if activation in ("linear", "softmax"):
        return
    rows, is_saturated = inputs[:: 1 + len(inputs) // 1000], np.zeros(len(names), bool)
    outputs = np.concatenate([group(rows) for group in ensemble.groups])
    for bound in (ACTIVATIONS[activation].low, ACTIVATIONS[activation].high):
        is_at_bound = (np.abs(outputs - bound) < 0.01).all(axis=1).any(axis=0)
        is_saturated |= is_at_bound & (np.abs(targets - bound) > 0.05).any(axis=0)
    if is_saturated.any():
        log.warning(
            "The output for %s is saturated and has stopped learning. Lower the learning rate, or "
            "use linear outputs.",
            format_names(names[index] for index in np.flatnonzero(is_saturated).tolist()),
        )


def _find_compressed_columns(columns: Sequence[Any], samples: Any) -> list[str]:
    """Return the `columns` in which 96% of `samples` span under a thousandth of the range."""
    numeric = [item for item in columns if isinstance(item, NumberColumn)]
    indices = [column.start for column in numeric]
    rows = np.sort(samples[:: 1 + len(samples) // _SAMPLE_ROWS, indices], 0)
    tail = -(-len(rows) // 50)
    spans = (rows[-1 - tail] - rows[tail]).tolist() if len(rows) >= 20 else []
    return [
        item.name
        for item, span in zip(numeric, spans, strict=False)
        if span < _MIN_SPAN and 0 < _get_inlier_range(item, span) < (item.max - item.min) / 1000
    ]


def _get_inlier_range(column: NumberColumn, span: float) -> float:
    """Convert the scaled inlier `span` to the units of `column`.

    If `span` was rounded to 0, return 1000 × min(|column.min|, |column.max|). That distinguishes a
    column compressed by outliers from one whose values are mostly 0.
    """
    return span * column.scale or 1000 * min(abs(column.min), abs(column.max))


def _has_two_values(targets: Any) -> bool:
    return len(targets) > 2 and bool(np.isin(targets, (targets.min(), targets.max())).all())
