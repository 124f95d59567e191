"""The metric values that evaluation returns, and their text, HTML and JSON formats."""

from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from bpgpu.errors import format_count
from bpgpu.metrics.ranking import ClassCurves
from bpgpu.runtime.display import Row, format_html_table


@dataclass(frozen=True)
class TargetScores:
    """Regression metrics of one target, in the target's units.

    Attributes
    ----------
    rms : float
        Root-mean-square error.
    bias : float
        Mean of prediction minus target.
    largest_error : float
        Maximum absolute error.
    correlation : float or None
        Pearson correlation of predictions and targets. None if either is constant.
    r2 : float or None
        Coefficient of determination. None if the target is constant.
    tolerance : float
        The error threshold of `within_tolerance`. By default, 5% of the target's training range.
    within_tolerance : float
        Fraction of rows whose absolute error is at most `tolerance`.
    coverage : float or None
        Fraction of rows inside their 90% prediction interval. None unless a model with intervals
        was evaluated.
    mae : float or None
        Mean absolute error. None in scores that were saved by an earlier version.
    """

    rms: float
    bias: float
    largest_error: float
    correlation: float | None
    r2: float | None
    tolerance: float
    within_tolerance: float
    coverage: float | None = None
    mae: float | None = None


@dataclass(frozen=True)
class ClassScores:
    """One-vs-rest metrics of one class. A metric is None if it is undefined.

    Attributes
    ----------
    rows : int
        Number of rows of this class.
    precision : float or None
        Fraction of the rows predicted as this class that belong to it.
    recall : float or None
        Fraction of the rows of this class that are predicted as it.
    auc : float or None
        Area under the ROC curve.
    average_precision : float or None
        Area under the precision-recall curve.
    """

    rows: int
    precision: float | None
    recall: float | None
    auc: float | None
    average_precision: float | None


@dataclass(frozen=True)
class Scores:
    """Metrics of a set of predictions.

    Regression sets `targets`. Classification sets `accuracy` and the attributes that follow it.

    Attributes
    ----------
    rows : int
        Number of rows scored.
    targets : dict[str, TargetScores]
        Regression metrics by target name.
    weighted : bool
        Whether the metrics use sample weights. Row counts are never weighted.
    accuracy : float or None
        Fraction of rows that are classified correctly.
    log_loss : float or None
        Mean negative log probability of the true class.
    confusion : dict[tuple, int]
        Row counts by (true, predicted) class. A true class that was absent in training is None.
    balanced_accuracy : float or None
        Mean of the per-class recalls.
    auc : float or None
        Mean of the per-class ROC AUCs.
    average_precision : float or None
        That of the second class in binary classification; otherwise the mean over the classes.
    classes : dict[str, ClassScores]
        Metrics by class name.
    curves : dict[str, ClassCurves]
        Curves of the minority class in binary classification; otherwise of the 8 most frequent
        classes.

    Examples
    --------
    >>> import bpgpu
    >>> data = {"x": list(range(100)), "y": [2.0 * x for x in range(100)]}
    >>> scores = bpgpu.fit(data, "y", epochs=20, seed=0).evaluate(data).model
    >>> scores.rows, list(scores.targets)
    (100, ['y'])
    """

    rows: int
    targets: dict[str, TargetScores] = field(default_factory=dict)
    accuracy: float | None = None
    log_loss: float | None = None
    confusion: dict[tuple[Any, Any], int] = field(default_factory=dict, repr=False)
    balanced_accuracy: float | None = None
    auc: float | None = None
    average_precision: float | None = None
    classes: dict[str, ClassScores] = field(default_factory=dict, repr=False)
    curves: dict[str, ClassCurves] = field(default_factory=dict, repr=False)
    weighted: bool = False

    @property
    def loss(self) -> float:
        """The model selection criterion: the log loss, or the mean of 1 - R² over the targets."""
        if self.log_loss is not None:
            return self.log_loss
        return float(np.mean([1 - (target.r2 or 0.0) for target in self.targets.values()]))

    @property
    def rarest_class(self) -> str | None:
        """The name of the least frequent class that has at least one row."""
        present = [name for name, scores in self.classes.items() if scores.rows]
        return min(reversed(present), key=lambda name: self.classes[name].rows, default=None)

    def to_json(self) -> dict[str, Any]:
        """Return the metrics as a JSON-serializable dict, without `confusion` and `curves`."""
        common = {"rows": self.rows, "weighted": self.weighted}
        if self.targets:
            return common | {"targets": {k: asdict(v) for k, v in self.targets.items()}}
        names = "accuracy", "log_loss", "balanced_accuracy", "auc", "average_precision"
        classes = {name: asdict(scores) for name, scores in self.classes.items()}
        return common | {name: getattr(self, name) for name in names} | {"classes": classes}

    def __str__(self) -> str:
        return self._format_metrics() + " (weighted)" * self.weighted

    def __repr__(self) -> str:
        count = len(self.targets)
        metrics = f"{count} targets, mean R² {1 - self.loss:z.4f}" if count > 3 else self
        return f"Scores({format_count(self.rows, 'row')}: {metrics})"

    def _repr_html_(self) -> str:
        classes = [
            {"class": name, "rows": c.rows, "precision": c.precision, "recall": c.recall}
            for name, c in self.classes.items()
        ]
        summary = format_html_table(self.format_caption("Scores"), self.to_rows())
        return summary + (format_html_table("By class", classes) if classes else "")

    def format_caption(self, subject: str) -> str:
        """Format a table caption from `subject` and the row count."""
        return f"{subject} on {format_count(self.rows, 'row')}" + " (weighted)" * self.weighted

    def to_rows(self) -> list[Row]:
        """Return the main metrics as table rows: one per target, or one for a classifier."""
        if not self.targets:
            metrics = {"accuracy": self.accuracy, "balanced accuracy": self.balanced_accuracy}
            return [metrics | {"log loss": self.log_loss, "AUC": self.auc}]
        return [
            {"target": name, "RMS": t.rms, "MAE": t.mae, "R²": t.r2, "bias": t.bias}
            | {"largest error": t.largest_error, "within 90% interval": t.coverage}
            for name, t in self.targets.items()
        ]

    def _format_metrics(self) -> str:
        if not self.targets:
            text = f"accuracy {self.accuracy:.2%}, log loss {self.log_loss:.4g}"
            if self.auc is None or self.balanced_accuracy is None:
                return text
            return f"{text}, balanced accuracy {self.balanced_accuracy:.2%}, AUC {self.auc:.4f}"
        return "; ".join(
            f"{name!r} " * (len(self.targets) > 1)
            + f"RMS {t.rms:.6g}, R² {'undefined' if t.r2 is None else f'{t.r2:z.4f}'}"
            for name, t in self.targets.items()
        )


@dataclass(frozen=True)
class Evaluation:
    """The scores of a model and of two baselines that were fitted to its training rows.

    Attributes
    ----------
    model : Scores
        Scores of the model.
    constant : Scores or None
        Scores of the constant baseline, if the model has one.
    linear : Scores or None
        Scores of the linear baseline, if the model has one.
    """

    model: Scores
    constant: Scores | None = None
    linear: Scores | None = None

    def _repr_html_(self) -> str:
        tables = [[{"": name, **row} for row in s.to_rows()] for name, s in vars(self).items() if s]
        rows = [row for group in zip(*tables, strict=True) for row in group]
        return format_html_table(self.model.format_caption("The model and its baselines"), rows)
