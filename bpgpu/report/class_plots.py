"""ROC, precision-recall and calibration plots of a classifier's `Scores`."""

from typing import TYPE_CHECKING, Any

from bpgpu.errors import require
from bpgpu.metrics import Scores
from bpgpu.report.text import format_label

if TYPE_CHECKING:
    from matplotlib.axes import Axes

GUIDE_STYLE: dict[str, Any] = {"color": "0.35", "linewidth": 0.9, "linestyle": "--"}


def plot_roc(ax: "Axes", scores: Scores) -> None:
    """Plot recall against false positive rate (the ROC curve). The diagonal is chance.

    The plot shows the rarer of two classes, or the 8 most frequent, with each AUC in the legend.

    Parameters
    ----------
    ax : matplotlib.axes.Axes
        The axes to draw on.
    scores : Scores
        A classifier's scores, from `model.evaluate(data).model`.

    Raises
    ------
    InputError
        If `scores` has no curves: it is from a regression, or from rows of only one class.

    Examples
    --------
    >>> import bpgpu
    >>> from bpgpu.report import plots
    >>> from matplotlib.figure import Figure
    >>> data = {"x": list(range(40)), "y": ["low"] * 20 + ["high"] * 20}
    >>> model = bpgpu.fit(data, "y", hidden=4, epochs=5, members=1, seed=0, backend="reference")
    >>> ax = Figure().add_subplot()
    >>> plots.plot_roc(ax, model.evaluate(data).model)
    >>> ax.get_xlabel()
    'false positive rate'
    """
    curves = scores.curves.values()
    lines = [ax.plot((0, *curve.false_positive_rate), (0, *curve.recall))[0] for curve in curves]
    ax.plot((0, 1), (0, 1), **GUIDE_STYLE)
    _add_legend(ax, scores, lines, "auc", "AUC")
    ax.set(xlabel="false positive rate", ylabel="recall")


def plot_precision_recall(ax: "Axes", scores: Scores) -> None:
    """Plot precision against recall. Each curve ends at the frequency of its class.

    The plot shows the rarer of two classes, or the 8 most frequent, with each average precision in
    the legend.

    Parameters
    ----------
    ax : matplotlib.axes.Axes
        The axes to draw on.
    scores : Scores
        A classifier's scores, from `model.evaluate(data).model`.

    Raises
    ------
    InputError
        If `scores` has no curves: it is from a regression, or from rows of only one class.

    Examples
    --------
    >>> import bpgpu
    >>> from bpgpu.report import plots
    >>> from matplotlib.figure import Figure
    >>> data = {"x": list(range(40)), "y": ["low"] * 20 + ["high"] * 20}
    >>> model = bpgpu.fit(data, "y", hidden=4, epochs=5, members=1, seed=0, backend="reference")
    >>> ax = Figure().add_subplot()
    >>> plots.plot_precision_recall(ax, model.evaluate(data).model)
    >>> ax.get_ylabel()
    'precision'
    """
    curves = scores.curves.values()
    lines = [ax.step((0, *c.recall), (c.precision[0], *c.precision))[0] for c in curves]
    _add_legend(ax, scores, lines, "average_precision", "average precision")
    ax.set(xlabel="recall", ylabel="precision", ylim=(-0.05, 1.05))


def plot_calibration(ax: "Axes", scores: Scores) -> None:
    """Plot a reliability diagram: observed frequency against mean predicted probability.

    Each point is one decile of the rows, sorted by predicted probability. The plot shows the rarer
    of two classes, or the 8 most frequent.

    Parameters
    ----------
    ax : matplotlib.axes.Axes
        The axes to draw on.
    scores : Scores
        A classifier's scores, from `model.evaluate(data).model`.

    Raises
    ------
    InputError
        If `scores` has no curves: it is from a regression, or from rows of only one class.

    Examples
    --------
    >>> import bpgpu
    >>> from bpgpu.report import plots
    >>> from matplotlib.figure import Figure
    >>> data = {"x": list(range(40)), "y": ["low"] * 20 + ["high"] * 20}
    >>> model = bpgpu.fit(data, "y", hidden=4, epochs=5, members=1, seed=0, backend="reference")
    >>> ax = Figure().add_subplot()
    >>> plots.plot_calibration(ax, model.evaluate(data).model)
    >>> ax.get_ylabel()
    'observed frequency'
    """
    curves = scores.curves.values()
    lines = [ax.plot(curve.predicted, curve.observed, "o-", markersize=3)[0] for curve in curves]
    ax.axline((0, 0), slope=1, **GUIDE_STYLE)
    _add_legend(ax, scores, lines)
    ax.set(xlabel="predicted probability", ylabel="observed frequency")


def _add_legend(ax: "Axes", scores: Scores, lines: Any, metric: str = "", title: str = "") -> None:
    require(lines, "scores.curves is empty. Evaluate a classifier on rows of at least 2 classes.")
    names = [format_label(name, 14) for name in scores.curves]
    for index, name in enumerate(scores.curves if metric else ()):
        names[index] += f": {getattr(scores.classes[name], metric):.3f}"
    ax.legend(lines, names, title=title, fontsize="small", title_fontsize="small")
