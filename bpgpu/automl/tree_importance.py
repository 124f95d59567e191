"""Feature importances and thresholds, from the split gains of a few small boosted trees.

The trees are discarded. They identify a sharp threshold, or one informative column among hundreds,
in a fraction of a network's training time.
"""

from typing import Any, NamedTuple

import numpy as np

from bpgpu.network.activations import Floats

TREE_COUNT, DEPTH, SHRINKAGE, MAX_SPLITS = 12, 4, 0.5, 1024
PRIOR_ROWS = 3
"""The pseudo-count added to a leaf's row count, which shrinks its mean towards 0."""


class SplitCandidates(NamedTuple):
    """Candidate tree splits, as parallel arrays.

    Each split lies between the adjacent values `below` and `above` of `feature`. `gain` is its
    total reduction in squared error.
    """

    feature: np.ndarray
    below: Floats
    above: Floats
    gain: Floats


def compute_split_gains(inputs: Floats, targets: Floats, weights: Floats) -> SplitCandidates:
    """Return the total gain of each split of the (rows, features) `inputs`.

    Even-numbered trees fit each output in turn. Odd-numbered trees fit the output with the largest
    residual.
    """
    codes, splits = _bin_inputs(inputs)
    first, rows = np.searchsorted(splits.feature, splits.feature), np.arange(len(inputs))
    weights = weights / weights.mean()
    residuals = targets - np.average(targets, 0, weights)
    counts = None if np.ptp(weights) == 0 else np.tile(weights, len(codes))

    def sum_left_child(indices: np.ndarray, values: Floats | None, leaf_count: int) -> Floats:
        sums = np.bincount(indices, values, leaf_count * len(first)).reshape(leaf_count, -1)
        running = sums.cumsum(axis=1)
        return running - (running - sums)[:, first]

    for tree in range(TREE_COUNT):
        output = (weights @ residuals**2).argmax() if tree % 2 else tree // 2 % len(residuals.T)
        residual = residuals[:, output]
        leaf, gradients = np.zeros(len(rows), np.intp), np.tile(weights * residual, len(codes))
        for leaf_count in (2**level for level in range(DEPTH)):
            indices = (codes + leaf * len(first)).ravel()
            left = [sum_left_child(indices, values, leaf_count) for values in (gradients, counts)]
            terms = weights * residual, weights
            totals: Any = [np.bincount(leaf, term, leaf_count)[:, None] for term in terms]
            right = totals[0] - left[0], totals[1] - left[1]
            gains = _compute_gain(*left) + _compute_gain(*right) - _compute_gain(*totals)
            best = gains.argmax(axis=1)
            np.add.at(splits.gain, best, gains.max(axis=1).clip(0))
            leaf = 2 * leaf + (codes[splits.feature[best][leaf], rows] > best[leaf])
        means = np.bincount(leaf, weights * residual) / (np.bincount(leaf, weights) + PRIOR_ROWS)
        residual -= SHRINKAGE * means[leaf]
    splits.gain[splits.above == splits.below] = 0
    return splits


def _compute_gain(total: Floats, count: Floats) -> Floats:
    return total * total / (count + PRIOR_ROWS)


def _bin_inputs(inputs: Floats) -> tuple[np.ndarray, SplitCandidates]:
    """Return the (features, rows) index of the first split above each value, and the splits.

    Each feature's last split is a sentinel.
    """
    limit = int(np.clip(32 * MAX_SPLITS // inputs.shape[1], 16, MAX_SPLITS))
    codes, parts, start = [], [], 0
    for feature, values in enumerate(inputs.T):
        distinct = below = np.unique(values)
        if len(distinct) > limit:
            below = np.unique(np.sort(values)[np.linspace(0, len(values) - 1, limit).astype(int)])
        above = distinct[np.minimum(np.searchsorted(distinct, below) + 1, len(distinct) - 1)]
        codes.append(start + np.searchsorted(below, values))
        parts.append((np.full(len(below), feature), below, above, np.zeros(len(below))))
        start += len(below)
    return np.array(codes), SplitCandidates(*map(np.concatenate, zip(*parts, strict=True)))
