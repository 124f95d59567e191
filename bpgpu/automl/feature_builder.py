"""Construction of a network's features from the encoded inputs, using a sample of training rows."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from bpgpu.automl.tree_importance import SplitCandidates, compute_split_gains
from bpgpu.data.encoding import Encoding
from bpgpu.data.encoding.columns import MAX_SCALED_VALUE
from bpgpu.model.member_spec import PiecewiseLinearEncoding
from bpgpu.network.activations import Floats

MANY_CATEGORIES, RARE_FRACTION = 30, 0.01
"""The thresholds for excluding a one-hot feature from the bin and step encodings.

It is excluded if its column has over `MANY_CATEGORIES` features, and its category occurs in under
`RARE_FRACTION` of the rows. `build_raw_inputs` still includes it.
"""
MIN_WEIGHT = 0.04
"""The minimum scale of a raw input. Inputs with no split gain can still be jointly predictive."""
MIN_BIN_WIDTH = 1e-4
"""The minimum width of a bin or step, as a fraction of the input's range, that float32 resolves."""

Ramp = tuple[int, float, float, float, float]
"""The source index, low, high, shift and scale of one `PiecewiseLinearEncoding` feature."""


class FeatureBuilder:
    """Builds piecewise-linear encodings with at most `max_bins` bins over all inputs."""

    def __init__(
        self, encoding: Encoding, sample: Sequence[Any], ignored: Sequence[int], max_bins: int
    ) -> None:
        """Initialize from `sample`, the (inputs, targets, weights) arrays of some training rows.

        The input features with the indices `ignored` are excluded from every encoding.
        """
        # Rounded, so that ties between thresholds break identically on any number of ranks.
        rounded = (np.asarray(array, np.float32).astype(float) for array in sample[:2])
        self._inputs, self._targets, self._weights = *rounded, np.asarray(sample[2], float)
        self._sorted, self._max_bins = np.sort(self._inputs, axis=0), max_bins
        changes = np.diff(self._sorted, axis=0) > 0
        self._is_numeric = changes.sum(axis=0) > 1
        self._usable = np.setdiff1d(np.arange(encoding.input_count), ignored)
        is_rare = (self._inputs > self._sorted[0]).mean(axis=0) < RARE_FRACTION
        for column in encoding.inputs:
            is_rare[column.slice] &= column.kind == "category" and column.width > MANY_CATEGORIES
        self._common = self._usable[~is_rare[self._usable] | self._is_numeric[self._usable]]

    @property
    def numeric_count(self) -> int:
        """The number of numeric inputs that can be binned, or 1 if there is none."""
        return max(int(self._is_numeric[self._common].sum()), 1)

    def build_raw_inputs(self, power: float = 0.0) -> PiecewiseLinearEncoding:
        """Return each input unbinned, weighted by its importance raised to `power`."""
        weights = np.maximum(self._compute_importance(power), MIN_WEIGHT) * (1 + power)
        return self._stack_ramps([_get_raw_ramp(index, weights[index]) for index in self._usable])

    def build_bins(self, count: int, power: float, raw_weight: float) -> PiecewiseLinearEncoding:
        """Encode each numeric input as up to `count` linear bins.

        Inputs are weighted by importance raised to `power`, and also included unbinned with
        `raw_weight`. The encoding is that of Gorishniy, Rubachev and Babenko (2022).
        """
        weights, rows = self._compute_importance(power), list[Ramp]()
        count = min(count, self._max_bins // self.numeric_count)
        for index in self._common[weights[self._common] > 0]:
            weight = weights[index]
            if not self._is_numeric[index] or count < 2:
                rows.append(_get_raw_ramp(index, weight))
                continue
            edges = _compute_bin_edges(self._sorted[:, index], max(2, int(count * weight)))
            rows += self._create_ramps(index, edges[:-1], edges[1:], weight)
            rows += [_get_raw_ramp(index, raw_weight * weight)] * bool(raw_weight)
        return self._stack_ramps(rows)

    def build_steps(self, count: int, power: float, raw_weight: float) -> PiecewiseLinearEncoding:
        """Return a step feature at each of the `count` thresholds with the highest split gain.

        Steps are weighted by gain raised to `power`. Inputs of nonzero importance are also included
        unbinned, the numeric ones with `raw_weight`.
        """
        splits, weights, rows = self._splits, self._compute_importance(power), list[Ramp]()
        gains = splits.gain * self._is_numeric[splits.feature]
        for i in np.argsort(-gains, kind="stable")[: min(count, np.count_nonzero(gains))]:
            index, below, above = splits.feature[i], splits.below[i], splits.above[i]
            half = max((above - below) / 2, MIN_BIN_WIDTH * np.ptp(self._sorted[:, index])) / 2
            middle, weight = np.array([below + above]) / 2, (gains[i] / splits.gain.max()) ** power
            rows += self._create_ramps(index, middle - half, middle + half, 2 * weight)
        for i in np.flatnonzero(weights):
            rows.append(_get_raw_ramp(i, weights[i] * (raw_weight if self._is_numeric[i] else 2)))
        return self._stack_ramps(rows)

    @cached_property
    def _splits(self) -> SplitCandidates:
        indices = self._common if len(self._common) else np.arange(1)
        splits = compute_split_gains(self._inputs[:, indices], self._targets, self._weights)
        gain = splits.gain * bool(len(self._common))
        return splits._replace(feature=indices[splits.feature], gain=gain)

    def _compute_importance(self, power: float) -> Floats:
        if not power:
            return np.ones(len(self._is_numeric))
        gains = np.bincount(self._splits.feature, self._splits.gain, len(self._is_numeric))
        return (gains / (gains.max() or 1)) ** power

    def _create_ramps(self, index: int, lows: Floats, highs: Floats, height: float) -> list[Ramp]:
        means = self._inputs[:, index, None].clip(lows, highs).mean(axis=0)
        slopes = height / (highs - lows)
        return list(zip([index] * len(lows), lows, highs, means, slopes, strict=True))

    def _stack_ramps(self, rows: Sequence[Ramp]) -> PiecewiseLinearEncoding:
        source, *numbers = np.array(rows or [_get_raw_ramp(0, 0.0)]).T.copy()
        return PiecewiseLinearEncoding(source.astype(np.int64), *numbers)


def _get_raw_ramp(index: Any, weight: float) -> Ramp:
    return index, -MAX_SCALED_VALUE, MAX_SCALED_VALUE, 0.0, weight


def _compute_bin_edges(values: Floats, count: int) -> Floats:
    """Return up to `count` bin edges for the sorted `values`.

    Half of the edges are quantiles of `values`, and half are quantiles of its distinct values,
    because row quantiles coincide in a column that is mostly 0.
    """
    edges = np.unique(values)
    if len(edges) > count:
        levels = np.linspace(0, 1, count // 2 + 1)
        by_row = values[np.rint(levels * (len(values) - 1)).astype(int)]
        by_value = edges[np.rint((levels[:-1] + 1 / count) * (len(edges) - 1)).astype(int)]
        edges = np.union1d(by_row, by_value)
    return edges[np.diff(edges, prepend=-np.inf) >= MIN_BIN_WIDTH * np.ptp(edges)]
