"""One-vs-rest ranking metrics (ROC, precision-recall, calibration) in bounded memory."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from bpgpu.network.activations import Floats

MAX_BINS, MIN_BINS_PER_CLASS = 1 << 18, 256
_CURVE_POINTS, _CALIBRATION_BINS = 200, 10
_CHUNK_VALUES = 1 << 20


@dataclass(frozen=True)
class ClassCurves:
    """The ROC, precision-recall and calibration curves of one class, downsampled for plotting.

    Attributes
    ----------
    false_positive_rate, recall, precision : tuple of float
        The rates at up to 200 decreasing decision thresholds.
    predicted : tuple of float
        Mean predicted probability in each decile of the rows, ordered by that probability.
    observed : tuple of float
        Frequency of the class in the same deciles.
    """

    false_positive_rate: tuple[float, ...]
    recall: tuple[float, ...]
    precision: tuple[float, ...]
    predicted: tuple[float, ...]
    observed: tuple[float, ...]


class Ranking(NamedTuple):
    """The distinct predicted odds of one class, in descending order.

    Each has the total sample weight of the positive rows and of the negative rows with those odds.
    """

    odds: Floats
    positives: Floats
    negatives: Floats

    def compute_areas(self) -> tuple[float | None, float | None]:
        """Compute the ROC AUC and the average precision. Each is None if it is undefined."""
        if not self.positives.any():
            return None, None
        fpr, recall, precision = self._compute_rates()
        auc = float(np.trapezoid(np.append(0, recall), np.append(0, fpr)))
        return auc if self.negatives.any() else None, float(np.diff(recall, prepend=0) @ precision)

    def compute_curves(self) -> ClassCurves:
        """Compute the ROC, precision-recall and calibration curves."""
        rates, total = self._compute_rates(), self.positives + self.negatives
        points = np.unique(np.searchsorted(rates[0] + rates[1], np.linspace(0, 2, _CURVE_POINTS)))
        points = np.minimum(points, len(total) - 1)
        bins = ((total.cumsum() - total / 2) / total.sum() * _CALIBRATION_BINS).astype(int)
        terms = total, total - total / (1 + self.odds), self.positives
        weight, *sums = (np.bincount(bins, term) for term in terms)
        means = (row[weight > 0] / weight[weight > 0] for row in sums)
        return ClassCurves(*(tuple(v.tolist()) for v in (*(row[points] for row in rates), *means)))

    def _compute_rates(self) -> tuple[Floats, Floats, Floats]:
        tp, fp = self.positives.cumsum(), self.negatives.cumsum()
        return fp / (fp[-1] or 1), tp / tp[-1], tp / (tp + fp)


class RankingSums:
    """A weighted histogram of the odds of each class. A key packs a class index and a float32.

    When there are too many bins, the low mantissa bits of the odds are dropped. The number of
    dropped bits depends only on the set of rows, not on their order or partitioning.
    """

    def __init__(self, classes: int) -> None:
        self._class_count, self._max_bins = classes, max(MAX_BINS, MIN_BINS_PER_CLASS * classes)
        self._keys, self._sums, self._dropped_bits = np.zeros(0, np.int64), np.zeros((2, 0)), 0

    def update(self, y_true: NDArray[Any], y_prob: Floats, weights: Floats) -> None:
        """Accumulate (rows,) class indices, (rows, classes) probabilities and (rows,) weights."""
        classes, step = np.arange(self._class_count), max(1, _CHUNK_VALUES // self._class_count)
        for start in range(0, len(y_true), step):
            rows = slice(start, start + step)
            with np.errstate(divide="ignore", over="ignore"):
                odds = (y_prob[rows] / (1 - y_prob[rows])).astype(np.float32)
            is_positive = y_true[rows, None] == classes
            sums = np.stack([is_positive, ~is_positive]) * weights[rows, None]
            self._insert_sums((classes << 32 | odds.view(np.int32)).ravel(), sums.reshape(2, -1))

    def merge(self, other: "RankingSums") -> None:
        """Add the histogram of `other` to this one."""
        self._dropped_bits = max(self._dropped_bits, other._dropped_bits)
        self._insert_sums(other._keys, other._sums)

    def iter_rankings(self) -> Iterator[Ranking]:
        """Yield the `Ranking` of each class, in class order."""
        order = np.argsort(self._keys)
        keys, sums = self._keys[order], self._sums[:, order]
        odds = keys.astype(np.int32).view(np.float32).astype(np.float64)
        for start, stop in pairwise(np.searchsorted(keys >> 32, np.arange(self._class_count + 1))):
            yield Ranking(odds[start:stop][::-1], *sums[:, start:stop][:, ::-1])

    def _insert_sums(self, keys: NDArray[Any], sums: Floats) -> None:
        keys, sums = np.concatenate([self._keys, keys]), np.hstack([self._sums, sums])
        while True:
            bins, keys = pd.factorize(keys >> self._dropped_bits << self._dropped_bits)
            sums = np.array([np.bincount(bins, row) for row in sums])
            if len(keys) <= self._max_bins:
                break
            ordered = np.sort(keys)
            while np.count_nonzero(np.diff(ordered >> self._dropped_bits)) >= self._max_bins:
                self._dropped_bits += 1
        self._keys, self._sums = keys, sums
