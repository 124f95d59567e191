"""Correction of the interval scale for groups of validation rows that the scale network underfits.

A group is a range of one input feature or of the prediction. Each correction adds two tanh units to
the scale network, which form a step at each end of the range. Groups are corrected greedily, the
most significant first.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from bpgpu.model.intervals import DEFAULT_LEVEL, ScaleNetwork
from bpgpu.network.activations import Floats

_BIN_COUNT, _MAX_GROUPS_PER_TARGET, _MAX_GROUPS = 20, 6, 32
_MIN_GROUP_ROWS, _MIN_MISS_RATE = 5, 0.15
_MAX_LOG_FACTOR, _MAX_LEVEL, _MIN_SHRINK = 5.0, 0.94, 0.7
_MEAN_MARGIN, _MISS_PENALTY = 3.0, 0.6
"""A log-likelihood ratio is significant above log(test count) + `_MEAN_MARGIN` for a mean, and
above log(test count) × `_MISS_PENALTY` for undercoverage, where a false positive costs little."""
_STARTS, _STOPS = np.triu_indices(_BIN_COUNT + 1, 1)


class _Correction(NamedTuple):
    """A scale factor of exp(`log_factor`) for rows whose `feature` bin is in [`start`, `stop`)."""

    feature: int
    start: int
    stop: int
    log_factor: float


class Groups:
    """The candidate groups of rows: every contiguous range of bins of each feature.

    `bins` holds the (rows, features) bin indices, and `weights` the sample weights.
    """

    def __init__(self, bins: np.ndarray, weights: Floats) -> None:
        self._bins, self._weights = bins, weights
        self._sizes = self._sum_by_group(weights)
        self._other_sizes = weights.sum() - self._sizes
        bin_counts = (self._sizes[:, _STOPS - _STARTS == 1] > 0).sum(axis=1, keepdims=True)
        # Bonferroni's correction for each feature's distinct groups and for all the features.
        self._log_test_counts = np.log(np.maximum(bin_counts**2 / 2, 1) * bins.shape[1])

    @np.errstate(divide="ignore", invalid="ignore")
    def correct_mean(self, ratios: Floats) -> _Correction | None:
        """Return the correction for the group whose mean log ratio has the largest z-score.

        `ratios` are the positive error-to-scale ratios. Return None if no group is significant.
        """
        logs = np.log(ratios)
        logs -= np.average(logs, weights=self._weights)
        variance = np.average(logs**2, weights=self._weights)
        sums = self._sum_by_group(logs * self._weights)
        differences = sums / self._sizes + sums / self._other_sizes
        statistics = sums * differences / (2 * variance)
        if not (worst := self._find_worst(statistics - self._log_test_counts - _MEAN_MARGIN)):
            return None
        feature, index = worst
        return _Correction(feature, _STARTS[index], _STOPS[index], differences[worst])

    @np.errstate(divide="ignore", invalid="ignore")
    def correct_undercoverage(self, ratios: Floats) -> _Correction | None:
        """Return the correction for the group with the greatest undercoverage, by a G-test.

        `ratios` are the error-to-scale ratios. Return None if no group is significant.
        """
        factor = self._get_quantile(ratios, slice(None), DEFAULT_LEVEL)
        is_missed = ratios > factor
        rates = np.minimum(self._sum_by_group(is_missed * self._weights) / self._sizes, 1 - 1e-9)
        divergences = rates * np.log(rates / (1 - DEFAULT_LEVEL))
        divergences += (1 - rates) * np.log((1 - rates) / DEFAULT_LEVEL)
        statistics = np.where(rates > _MIN_MISS_RATE, self._sizes * divergences, 0)
        if not (worst := self._find_worst(statistics - self._log_test_counts * _MISS_PENALTY)):
            return None
        feature, start, stop = worst[0], _STARTS[worst[1]], _STOPS[worst[1]]
        is_member = (start <= self._bins[:, feature]) & (self._bins[:, feature] < stop)
        # One standard error above the default level, as a margin for a small group.
        level = DEFAULT_LEVEL + np.sqrt(DEFAULT_LEVEL * (1 - DEFAULT_LEVEL) / self._sizes[worst])
        inside = self._get_quantile(ratios, is_member, min(level, _MAX_LEVEL))
        # Errors of exactly 0, as at a bound, must not collapse the other rows' intervals.
        outside = self._get_quantile(ratios, ~is_member, DEFAULT_LEVEL)
        outside = max(outside, factor * _MIN_SHRINK)
        log_factor = np.minimum(np.log(inside / outside), _MAX_LOG_FACTOR)
        return _Correction(feature, start, stop, log_factor)

    def _get_quantile(self, ratios: Floats, rows: slice | np.ndarray, level: float) -> np.float64:
        return np.quantile(ratios[rows], level, weights=self._weights[rows], method="inverted_cdf")

    def _sum_by_group(self, values: Floats) -> Floats:
        sums = np.cumsum([np.bincount(b + 1, values, _BIN_COUNT + 1) for b in self._bins.T], axis=1)
        return sums[:, _STOPS] - sums[:, _STARTS]

    def _find_worst(self, statistics: Floats) -> tuple[int, int] | None:
        """Return the (feature, group) index of the maximum of `statistics`; None if <= 0."""
        is_testable = np.minimum(self._sizes, self._other_sizes) > _MIN_GROUP_ROWS - 0.5
        # Rounded, so that ties between equal groups do not depend on the order of summation.
        statistics = np.where(is_testable & np.isfinite(statistics), statistics, 0).round(6)
        feature, index = divmod(int(statistics.argmax()), statistics.shape[1])
        return (feature, index) if statistics[feature, index] > 0 else None


def correct_groups(
    features: Floats,
    weights: Floats,
    ignored: Sequence[int],
    scale: ScaleNetwork,
    ratios: Floats,
    find_correction: Callable[[Groups, Floats], _Correction | None],
) -> tuple[ScaleNetwork, Floats]:
    """Return the corrected `scale` network and out-of-fold `ratios` of error to scale.

    `features` holds each row's encoded inputs, followed by its predictions.
    """
    input_count = features.shape[1] - ratios.shape[1]
    inputs = np.setdiff1d(np.arange(input_count), ignored)
    ordered = np.sort(features, axis=0)
    edges = ordered[np.arange(1, _BIN_COUNT) * len(features) // _BIN_COUNT]
    bins = np.zeros(features.shape, np.int8, order="F")
    for edge in edges:
        bins += features > edge
    weights = weights * (weights.sum() / (weights @ weights))  # Kish's effective sample size
    ratios, group_count = ratios.copy(), 0
    for target, is_target in enumerate(np.eye(ratios.shape[1])):
        candidates = np.append(inputs, input_count + target)
        groups = Groups(bins[:, candidates], weights)
        for _ in range(min(_MAX_GROUPS_PER_TARGET, _MAX_GROUPS - group_count)):
            if not (correction := find_correction(groups, ratios[:, target])):
                break
            feature, log_factor = candidates[correction.feature], correction.log_factor
            ends = correction.start, correction.stop
            units = [_make_step(ordered[:, feature], edges[:, feature], end) for end in ends]
            slopes, biases = np.transpose(units)
            step_weights = np.array([log_factor, -log_factor]) / 2
            steps = np.tanh(features[:, feature, None] * slopes + biases)
            ratios[:, target] /= np.exp(steps @ step_weights)
            is_feature = np.arange(features.shape[1]) == feature
            scale = ScaleNetwork(
                np.vstack([scale.hidden_weights, np.outer(slopes, is_feature)]),
                np.append(scale.hidden_biases, biases),
                np.hstack([scale.output_weights, np.outer(is_target, step_weights)]),
                scale.output_biases,
                scale.bounds + np.outer([0, max(log_factor, 0)], is_target),
            )
            group_count += 1
    return scale, ratios


def _make_step(ordered: Floats, edges: Floats, bin_index: int) -> tuple[float, float]:
    """Return the slope and bias of a tanh unit that approximates a step at `bin_index`.

    Its output is -1 for lower bins, and 1 for the others. `ordered` holds the feature's sorted
    values, and `edges` its bin edges.
    """
    if bin_index == 0:
        return 0.0, 20.0
    if bin_index == _BIN_COUNT or edges[bin_index - 1] == ordered[-1]:
        return 0.0, -20.0
    below = edges[bin_index - 1]
    index = ordered.searchsorted(below, "right")
    spacing = ordered[index] - below
    # Among continuous values the step spans about 1% of the rows, so that it is not a jump.
    half_width = len(ordered) // 100
    lower = ordered[max(index - 1 - half_width, 0)]
    upper = ordered[min(index + half_width, len(ordered) - 1)]
    slope = 6 / max(spacing, min(below - lower, upper - below))
    return slope, -slope * (below + spacing / 2)
