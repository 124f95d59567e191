"""Streaming computation of metrics, from sums that can be merged across chunks and MPI ranks."""

import copy
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bpgpu.config.checks import require_number
from bpgpu.errors import InputError
from bpgpu.metrics.ranking import RankingSums
from bpgpu.metrics.scores import ClassScores, Scores, TargetScores
from bpgpu.network.activations import Floats

MIN_PROBABILITY = 1e-15
MAX_CURVES = 8


class RegressionMetrics:
    """Accumulates moments of the targets and residuals.

    Targets are centered on their training mean, to avoid catastrophic cancellation.
    """

    def __init__(self, names: Sequence[str], center: Floats, scale: Floats, tolerance: Any) -> None:
        """Create an empty accumulator for the targets `names`.

        `center` and `scale` are the training mean and range of each target. `tolerance` defaults to
        5% of `scale`.
        """
        self._names, self._center, self._scale = names, center, scale
        tolerance = scale / 20 if tolerance is None else tolerance
        if (count := np.size(tolerance)) not in (1, len(scale)):
            expected = f"1 value or one per target ({len(scale)})"
            raise InputError(f"tolerance must have {expected}, got {count} values.")
        for value in np.ravel(tolerance):
            require_number("tolerance", value, 0)
        self._tolerance = np.zeros(len(names)) + tolerance
        self.row_count, self._sums = 0, np.zeros((7, len(names)))
        self._weight_sum, self._weighted = 0.0, False
        self._maxima = np.full((3, len(names)), -np.inf)

    def update(self, y_true: Floats, y_pred: Floats, weights: Floats | None = None) -> None:
        """Accumulate (rows, targets) `y_true` and `y_pred`, with optional (rows,) `weights`."""
        self._weighted |= weights is not None
        y_true, y_pred, weights = _drop_zero_weight_rows(y_true, y_pred, weights)
        if len(y_true):
            errors = np.ascontiguousarray((y_pred - y_true).T)
            t = np.ascontiguousarray((y_true - self._center).T) / self._scale[:, None]
            d, within = errors / self._scale[:, None], np.abs(errors) <= self._tolerance[:, None]
            self.row_count += len(y_true)
            self._weight_sum += float(weights.sum())
            terms = t, d, t * t, d * d, t * d, within, np.abs(d)
            self._sums += [(term * weights).sum(1) for term in terms]
            maxima = [v.max(axis=1) for v in (abs(errors), t, -t)]
            np.maximum(self._maxima, maxima, out=self._maxima)

    def merge(self, other: "RegressionMetrics") -> None:
        """Add the sums of `other` to this accumulator."""
        self.row_count += other.row_count
        self._sums += other._sums
        self._weight_sum += other._weight_sum
        self._weighted |= other._weighted
        np.maximum(self._maxima, other._maxima, out=self._maxima)

    def compute_scores(self) -> Scores:
        """Compute the metrics of all accumulated rows."""
        targets = {name: self._compute_target_scores(i) for i, name in enumerate(self._names)}
        return Scores(self.row_count, targets, weighted=self._weighted)

    def _compute_target_scores(self, target: int) -> TargetScores:
        t, d, tt, dd, td, within, absolute = (self._sums[:, target] / self._weight_sum).tolist()
        max_error, t_max, minus_t_min = self._maxima[:, target].tolist()
        variance = tt - t * t if t_max > -minus_t_min else 0.0
        covariance = variance + td - t * d
        pred_variance = 2 * covariance - variance + dd - d * d
        correlation = None
        if variance > 0 and pred_variance > 1e-12 * (tt + dd):
            correlation = min(1.0, max(-1.0, covariance / (variance * pred_variance) ** 0.5))
        scale, r2 = float(self._scale[target]), 1 - dd / variance if variance > 0 else None
        tolerance = float(self._tolerance[target])
        values = dd**0.5 * scale, d * scale, max_error, correlation, r2, tolerance, within
        return TargetScores(*values, mae=absolute * scale)


def select_classes(probabilities: Floats, threshold: float | None) -> NDArray[np.intp]:
    """Return the predicted class index of each row of `probabilities`.

    Without a `threshold` it is the argmax. With one, it is 1 where the probability of the second
    class is at least `threshold`, and 0 elsewhere.
    """
    if threshold is None:
        return probabilities.argmax(axis=1)
    return (probabilities[:, 1] >= threshold).astype(np.intp)


class ClassificationMetrics:
    """Accumulates the confusion matrix, the log loss, and the sums for ranking metrics."""

    def __init__(
        self, classes: Sequence[Any], names: Sequence[str], threshold: float | None = None
    ) -> None:
        self._classes, self._names, self._threshold = classes, names, threshold
        self._confusion_counts: Counter[int] = Counter()
        self._ranking = RankingSums(len(classes))
        # Per-class weights of the actual, predicted and correct rows; the unknown class is last.
        self._sums = np.zeros((3, len(classes) + 1))
        self.row_count, self._loss, self._weighted = 0, 0.0, False

    def update(self, y_true: NDArray[Any], y_prob: Floats, weights: Floats | None = None) -> None:
        """Accumulate (rows,) class indices, -1 if unknown, and (rows, classes) probabilities."""
        self._weighted |= weights is not None
        y_true, y_prob, weights = _drop_zero_weight_rows(y_true, y_prob, weights)
        p_true = np.where(y_true < 0, 0.0, y_prob[np.arange(len(y_true)), y_true])
        self._loss -= float((weights * np.log(np.maximum(p_true, MIN_PROBABILITY))).sum())
        y_pred, width = select_classes(y_prob, self._threshold), len(self._classes) + 1
        parts = (y_true % width, weights), (y_pred, weights), (y_pred, weights * (y_true == y_pred))
        self._sums += [np.bincount(i, w, width) for i, w in parts]
        codes, counts = np.unique(y_true * len(self._classes) + y_pred, return_counts=True)
        self._confusion_counts.update(dict(zip(codes.tolist(), counts.tolist(), strict=True)))
        self._ranking.update(y_true, y_prob, weights)
        self.row_count += len(y_true)

    def merge(self, other: "ClassificationMetrics") -> None:
        """Add the sums of `other` to this accumulator."""
        self._confusion_counts += other._confusion_counts
        self._sums += other._sums
        self._weighted |= other._weighted
        self._ranking.merge(other._ranking)
        self.row_count, self._loss = self.row_count + other.row_count, self._loss + other._loss

    def compute_scores(self) -> Scores:
        """Compute the metrics of all accumulated rows."""
        labels, rows, confusion = [*self._classes, None], [0] * (len(self._classes) + 1), {}
        for code, count in sorted(self._confusion_counts.items()):
            y_true, y_pred = divmod(code, len(self._classes))
            confusion[labels[y_true], labels[y_pred]] = count
            rows[y_true] += count
        actual, predicted, correct = self._sums.tolist()
        precisions, recalls = (list(map(_divide_or_none, correct, c)) for c in (predicted, actual))
        rankings = list(self._ranking.iter_rankings())
        classes = [
            ClassScores(rows[i], precisions[i], recalls[i], *ranking.compute_areas())
            for i, ranking in enumerate(rankings)
        ]
        ranked = [i for i, c in enumerate(classes) if c.auc is not None]
        ranked.sort(key=lambda i: -rows[i])
        is_binary = len(classes) == 2
        plotted = ranked[-1:] if is_binary else ranked[:MAX_CURVES]
        return Scores(
            self.row_count,
            accuracy=sum(correct) / sum(actual),
            log_loss=self._loss / sum(actual),
            confusion=confusion,
            balanced_accuracy=_average_defined(recalls),
            auc=_average_defined(c.auc for c in classes),
            average_precision=_average_defined(c.average_precision for c in classes[is_binary:]),
            classes=dict(zip(self._names, classes, strict=True)),
            curves={self._names[i]: rankings[i].compute_curves() for i in plotted},
            weighted=self._weighted,
        )


def _drop_zero_weight_rows(y_true: Any, y_pred: Floats, weights: Any) -> tuple[Any, Floats, Floats]:
    """Return the rows with a positive weight, and their weights (all 1 if `weights` is None)."""
    if weights is None:
        return y_true, y_pred, np.ones(len(y_true))
    return y_true[weights > 0], y_pred[weights > 0], weights[weights > 0].astype(np.float64)


def _divide_or_none(numerator: float, denominator: float) -> float | None:
    return numerator / denominator if denominator else None


def _average_defined(values: Iterable[float | None]) -> float | None:
    defined = [value for value in values if value is not None]
    return _divide_or_none(sum(defined), len(defined))


def merge_metrics(parts: Sequence[Any]) -> Scores | None:
    """Merge the accumulators in `parts` and return their scores, or None if they have no rows."""
    total = copy.deepcopy(parts[0])
    for part in parts[1:]:
        total.merge(part)
    return total.compute_scores() if total.row_count else None
