"""Checks of the encoded targets for violated bounds, and for a single outlier such as a typo.

An outlier would dominate the loss and the epoch selection, so it is clipped for training. Scores
and intervals use the original value.
"""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from bpgpu.backends.mpi import Ranks
from bpgpu.backends.protocol import Dataset, Rows
from bpgpu.data.encoding import Encoding
from bpgpu.data.encoding.targets import find_inlier_bins
from bpgpu.data.moments import Histogram
from bpgpu.dataset.shard import Shard
from bpgpu.errors import format_option, quote_value
from bpgpu.inference.arrays import iter_row_chunks

_MAX_LEARNABLE_TARGET = 1e7
"""The largest outlier that may stay unclipped, in standard deviations of the inliers.

With a larger one, float32 cannot resolve the errors of the inliers.
"""
_LOG_RANGE_MESSAGE = (
    "The target %s is log-scaled, but some values are negative or far below the fitted range. They "
    "are treated as nearly 0. Correct them, or train a new model with another scaling."
)
_OUTLIER_MESSAGE = "The target %s has an outlier: %s. %s"
_CLIPPED = (
    "It is not predictable from the inputs, so training clips it to the range of the inliers; "
    "scores and intervals use the original value. If it is correct, pass {}."
)
_KEPT = "The inputs of that row are unique too, so it is not clipped. Check that it is correct."

log = logging.getLogger(__name__)


class ClippedTarget(NamedTuple):
    """The index of a clipped value in this process's encoded targets, and its original value."""

    row: int
    column: int
    original: float


def restore_targets(targets: Any, rows: Rows, clipped: Sequence[ClippedTarget]) -> Any:
    """Return the encoded `targets` of `rows`, copied with each `clipped` value restored."""
    for row, column, original in clipped:
        targets = np.array(targets)
        targets[np.asarray(rows) == row, column] = original
    return targets


def clip_target_outliers(
    encoding: Encoding, samples: Dataset, shards: Sequence[Shard], warn: bool
) -> tuple[Encoding, tuple[ClippedTarget, ...]]:
    """Clip each target's single outlier in `samples`, unless its row also has unique inputs.

    Return `encoding` without the bounds that these rows violate, and the clipped values.
    """
    if encoding.classes:
        return encoding, ()
    targets: Any = samples.targets
    columns: list[Any] = list(encoding.targets)
    ranks, clipped = shards[0].ranks, []
    for index, column in enumerate(columns):
        if not (column.is_robust or column.is_constant or column.shift is not None):
            continue
        values = np.column_stack([[-np.inf, 0.0, 1.0, *column.inlier_range]] * len(columns))
        minimum, zero, one, *known = encoding.head.encode(values, targets.dtype)[:, index]
        chunks = iter_row_chunks(targets)
        parts = [Histogram.from_values(block[:, index].astype(float)) for _, block in chunks]
        parts = [reduce(Histogram.merge, parts)] if parts else []
        bins = reduce(Histogram.merge, ranks.allgather_list(parts))
        if warn and column.shift is not None and bins.lows[0] <= minimum:
            log.warning(_LOG_RANGE_MESSAGE, quote_value(column.name))
        if not bins.lows[0] == bins.highs[-1] == known[0]:
            columns[index] = replace(column, is_constant=False)
        if not column.is_robust:
            continue
        # A value within the range that the model was fitted on is an inlier in a later batch.
        is_inlier = find_inlier_bins(bins) | ((known[0] <= bins.lows) & (bins.highs <= known[1]))
        low, high = bins.lows[is_inlier][0], bins.highs[is_inlier][-1]
        for outlier in bins.lows[~is_inlier].tolist():
            rows = np.flatnonzero(targets[:, index] == outlier)
            is_learnable = abs(outlier) < _MAX_LEARNABLE_TARGET
            is_kept = is_learnable and _has_unique_inputs(encoding, samples.inputs, rows, ranks)
            if warn:
                cells = _iter_outlier_cells(encoding, index, outlier, shards, targets.dtype)
                locations = ", ".join(ranks.allgather_list(list(cells)))
                option = format_option("target_scaling", "standard")
                action = _KEPT if is_kept else _CLIPPED.format(option)
                log.warning(_OUTLIER_MESSAGE, quote_value(column.name), locations, action)
            if is_kept:
                low, high = bins.lows[0], bins.highs[-1]
            else:
                targets[rows, index] = np.clip(outlier, low, high)
                clipped += [ClippedTarget(row, index, outlier) for row in rows.tolist()]
        floor = column.floor if low >= zero else None
        ceiling = column.ceiling if zero <= low and high <= one else None
        columns[index] = replace(columns[index], floor=floor, ceiling=ceiling)
    return replace(encoding, targets=tuple(columns)), tuple(clipped)


def _has_unique_inputs(encoding: Encoding, inputs: Any, rows: Any, ranks: Ranks) -> bool:
    """Return whether the row `inputs[rows]` is distinguishable from all others by its inputs.

    This is true if the row has the only minimum or maximum of a feature, a rare category, or a
    unique combination of categories and flags. `rows` is empty on all processes but one.
    """
    (sample,) = ranks.allgather_list(list(inputs[rows]))
    is_discrete = np.zeros(len(sample), bool)
    for column in encoding.inputs:
        if column.kind == "category":
            is_discrete[column.start : column.start + column.unseen_index] = True
            if column.rare and sample[column.start + len(column.categories)] > 0.5:
                return True
    counts = np.zeros((3, len(sample)))
    for _, block in iter_row_chunks(inputs):
        counts += [test(block, sample).sum(axis=0) for test in (np.less, np.equal, np.greater)]
    below, equal, above = ranks.allreduce(counts)
    is_extreme = (below == 0) | (above == 0)
    if (is_extreme & (equal == 1)).any():
        return True
    is_discrete |= is_extreme
    blocks = (block[:, is_discrete] for _, block in iter_row_chunks(inputs))
    match_count = sum(int((block == sample[is_discrete]).all(axis=1).sum()) for block in blocks)
    return sum(ranks.allgather(match_count)) == 1


def _iter_outlier_cells(
    encoding: Encoding, index: int, outlier: float, shards: Sequence[Shard], dtype: Any
) -> Iterator[str]:
    """Yield the value and location of each cell of target `index` that encodes to `outlier`."""
    for table in (chunk.table for shard in shards for chunk in shard):
        values = encoding.read_targets(table)
        for row in np.flatnonzero(encoding.head.encode(values, dtype)[:, index] == outlier):
            yield f"{values[row, index]:g} in {table.format_location(int(row))}"
