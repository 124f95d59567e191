"""Plots of training history, prediction errors and analyses. Each draws on a Matplotlib `Axes`.

`output` is the name or zero-based index of a target or class. `member` and the hidden `layer` are
zero-based indices.
"""

from collections import Counter
from typing import TYPE_CHECKING, Any

import numpy as np

from bpgpu.analysis.analysis import Analysis
from bpgpu.analysis.curves import Curve
from bpgpu.analysis.naming import get_output_names
from bpgpu.data.encoding import get_target_mask
from bpgpu.errors import require, require_choice
from bpgpu.metrics import Scores
from bpgpu.model.model import Model
from bpgpu.model.training_log import MemberLog
from bpgpu.network.activations import Floats
from bpgpu.report.class_plots import GUIDE_STYLE, plot_calibration, plot_precision_recall, plot_roc
from bpgpu.report.diagram import plot_network
from bpgpu.report.text import format_label
from bpgpu.runtime.data_warnings import DataWarnings

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["plot_errors", "plot_learn_rate", "plot_outputs", "plot_residuals"]
__all__ += ["plot_calibration", "plot_confusion", "plot_precision_recall", "plot_roc"]
__all__ += ["plot_curve", "plot_importance", "plot_network", "plot_node_shares"]

MAX_MEMBERS, MAX_LINES, MAX_BARS, MAX_CLASSES = 8, 8, 20, 30
_MAX_POINTS = 600
_MAX_ANNOTATED_CLASSES = 12


def plot_errors(ax: "Axes", model: Model) -> None:
    """Plot training and validation error by epoch, for up to 8 members.

    A dashed line marks the epoch whose weights each member kept. The error is the log loss for a
    classifier, the loss if one was specified, and otherwise the RMSE.

    Parameters
    ----------
    ax : matplotlib.axes.Axes
        The axes to draw on.
    model : Model
        A model from `fit` or `load`.

    Raises
    ------
    InputError
        If `model` has no history: it is a checkpoint, or was edited after training.

    Examples
    --------
    >>> import bpgpu
    >>> from bpgpu.report import plots
    >>> from matplotlib.figure import Figure
    >>> data = {"x": list(range(40)), "y": [0.5 * x for x in range(40)]}
    >>> model = bpgpu.fit(data, "y", hidden=4, epochs=5, members=1, seed=0, backend="reference")
    >>> ax = Figure().add_subplot()
    >>> plots.plot_errors(ax, model)
    >>> ax.get_ylabel()
    'RMSE of y'
    """
    members, (series, scale, title) = _get_member_logs(model), _choose_metric(model)
    style: dict[str, Any] = {"linewidth": 1, "alpha": 1 if len(members) == 1 else 0.55}
    legend: dict[str, Any] = {}
    for member in members:
        for name, prefix, color in ("training", "", "C0"), ("validation", "validation_", "C1"):
            if (errors := getattr(member.history, prefix + series)) is not None:
                epochs = _subsample_epochs(len(errors), member.kept_epoch)
                (legend[name],) = ax.plot(epochs, scale * errors[epochs], color, **style)
        legend["best epoch"] = ax.axvline(member.kept_epoch, **GUIDE_STYLE | style)
    ax.set(xlabel="epoch", ylabel=title)
    ax.locator_params("x", integer=True)
    _use_log_scale(ax)
    ax.legend(legend.values(), legend, loc="upper center", fontsize="small")


def plot_learn_rate(ax: "Axes", model: Model) -> None:
    """Plot the learning rate by epoch, for up to 8 members.

    Parameters
    ----------
    ax : matplotlib.axes.Axes
        The axes to draw on.
    model : Model
        A model from `fit` or `load`.

    Raises
    ------
    InputError
        If `model` has no history: it is a checkpoint, or was edited after training.

    Examples
    --------
    >>> import bpgpu
    >>> from bpgpu.report import plots
    >>> from matplotlib.figure import Figure
    >>> data = {"x": list(range(40)), "y": [0.5 * x for x in range(40)]}
    >>> model = bpgpu.fit(data, "y", hidden=4, epochs=5, members=1, seed=0, backend="reference")
    >>> ax = Figure().add_subplot()
    >>> plots.plot_learn_rate(ax, model)
    >>> ax.get_ylabel()
    'learning rate'
    """
    for member in _get_member_logs(model):
        epochs = _subsample_epochs(len(member.history), 0)
        ax.plot(epochs, member.history.learn_rate[epochs], "C0", linewidth=1)
    ax.set(xlabel="epoch", ylabel="learning rate")
    ax.locator_params("x", integer=True)


def plot_outputs(ax: "Axes", analysis: Analysis, output: int | str = 0) -> None:
    """Plot a regression target's predictions against its true values.

    Parameters
    ----------
    ax : matplotlib.axes.Axes
        The axes to draw on.
    analysis : Analysis
        The result of `bpgpu.analyse`.
    output : int or str, default 0
        The target's index or name.

    Raises
    ------
    InputError
        If the model is a classifier, or has no such `output`.

    Examples
    --------
    >>> import bpgpu
    >>> from bpgpu.report import plots
    >>> from matplotlib.figure import Figure
    >>> data = {"x": list(range(40)), "y": [0.5 * x for x in range(40)]}
    >>> model = bpgpu.fit(data, "y", hidden=4, epochs=5, members=1, seed=0, backend="reference")
    >>> ax = Figure().add_subplot()
    >>> plots.plot_outputs(ax, bpgpu.analyse(model, data))
    >>> ax.get_xlabel()
    'true y'
    """
    name, y_true, y_pred = _predict_target(analysis, output)
    _draw_scatter(ax, y_true, y_pred)
    ax.axline((y_true.mean(), y_true.mean()), slope=1, **GUIDE_STYLE)
    ax.set(xlabel=f"true {name}", ylabel="predicted")


def plot_residuals(ax: "Axes", analysis: Analysis, output: int | str = 0) -> None:
    """Plot a regression target's residuals (predicted minus true) against its predictions.

    Parameters
    ----------
    ax : matplotlib.axes.Axes
        The axes to draw on.
    analysis : Analysis
        The result of `bpgpu.analyse`.
    output : int or str, default 0
        The target's index or name.

    Raises
    ------
    InputError
        If the model is a classifier, or has no such `output`.

    Examples
    --------
    >>> import bpgpu
    >>> from bpgpu.report import plots
    >>> from matplotlib.figure import Figure
    >>> data = {"x": list(range(40)), "y": [0.5 * x for x in range(40)]}
    >>> model = bpgpu.fit(data, "y", hidden=4, epochs=5, members=1, seed=0, backend="reference")
    >>> ax = Figure().add_subplot()
    >>> plots.plot_residuals(ax, bpgpu.analyse(model, data), "y")
    >>> ax.get_xlabel()
    'predicted y'
    """
    name, y_true, y_pred = _predict_target(analysis, output)
    _draw_scatter(ax, y_pred, y_pred - y_true)
    ax.axhline(0, **GUIDE_STYLE)
    ax.set(xlabel=f"predicted {name}", ylabel="predicted − true")


def plot_confusion(ax: "Axes", scores: Scores) -> None:
    """Plot the confusion matrix, with each cell shaded by its fraction of the true class.

    The 30 most frequent classes are shown, and any others are merged into one.

    Parameters
    ----------
    ax : matplotlib.axes.Axes
        The axes to draw on.
    scores : Scores
        A classifier's scores, from `model.evaluate(data).model`.

    Raises
    ------
    InputError
        If `scores` is from a regression.

    Examples
    --------
    >>> import bpgpu
    >>> from bpgpu.report import plots
    >>> from matplotlib.figure import Figure
    >>> data = {"x": list(range(40)), "y": ["low"] * 20 + ["high"] * 20}
    >>> model = bpgpu.fit(data, "y", hidden=4, epochs=5, members=1, seed=0, backend="reference")
    >>> ax = Figure().add_subplot()
    >>> plots.plot_confusion(ax, model.evaluate(data).model)
    >>> [label.get_text() for label in ax.get_yticklabels()]
    ['high', 'low']
    """
    names, counts = _build_confusion_matrix(scores)
    fractions = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    ax.imshow(fractions, cmap="Blues", vmin=0, vmax=1, interpolation="none")
    size = "medium" if len(names) <= _MAX_ANNOTATED_CLASSES // 2 else "x-small"
    ax.set_xticks(range(len(names)), names, rotation=_choose_rotation(names), size=size)
    ax.set_yticks(range(len(names)), names, size=size)
    ax.set(xlabel="predicted", ylabel="true")
    for true, predicted in np.argwhere(counts) if len(names) <= _MAX_ANNOTATED_CLASSES else ():
        color = "white" if fractions[true, predicted] > 0.55 else "black"
        text = f"{counts[true, predicted]:,}"
        ax.text(predicted, true, text, ha="center", va="center", color=color, size=size)


def plot_importance(ax: "Axes", analysis: Analysis, output: int | str | None = None) -> None:
    """Plot the normalized permutation importance of the 20 most important columns.

    Parameters
    ----------
    ax : matplotlib.axes.Axes
        The axes to draw on.
    analysis : Analysis
        The result of `bpgpu.analyse`.
    output : int or str, optional
        The index or name of a target or class. By default, the mean over all outputs.

    Examples
    --------
    >>> import bpgpu
    >>> from bpgpu.report import plots
    >>> from matplotlib.figure import Figure
    >>> data = {"x": list(range(40)), "y": [0.5 * x for x in range(40)]}
    >>> model = bpgpu.fit(data, "y", hidden=4, epochs=5, members=1, seed=0, backend="reference")
    >>> ax = Figure().add_subplot()
    >>> plots.plot_importance(ax, bpgpu.analyse(model, data), "y")
    >>> ax.get_xlabel()
    'importance for y'
    """
    importance, title = analysis.importance, "mean permutation importance"
    fractions = importance.share.mean(axis=1)
    if output is not None:
        i = _find_output(importance.outputs, output)
        fractions = importance.share[:, i]
        title = f"importance for {format_label(importance.outputs[i], 20)}"
    order = np.argsort(-fractions, kind="stable")[:MAX_BARS]
    bars = ax.barh(range(len(order)), 100 * fractions[order], color="C0")
    ax.bar_label(bars, fmt="%.1f%%", padding=2, size="small")
    ax.set_yticks(range(len(order)), [format_label(importance.columns[i], 22) for i in order])
    suffix = f"\n({len(order)} of {len(fractions):,} columns)" * (len(order) < len(fractions))
    ax.set(xlabel=title + suffix, xticks=[], xlim=(0, 120 * fractions.max() or 1))
    ax.set_ylim(len(order) - 0.5, -0.5)


def plot_curve(ax: "Axes", curve: Curve, output: int | str | None = None) -> None:
    """Plot a response (partial dependence) curve. A categorical column shows up to 20 categories.

    Parameters
    ----------
    ax : matplotlib.axes.Axes
        The axes to draw on.
    curve : Curve
        A value of the dict that `Analysis.curves` returns.
    output : int or str, optional
        The index or name of a target or class. By default, the 8 outputs with the largest range.

    Examples
    --------
    >>> import bpgpu
    >>> from bpgpu.report import plots
    >>> from matplotlib.figure import Figure
    >>> data = {"x": list(range(40)), "y": [0.5 * x for x in range(40)]}
    >>> model = bpgpu.fit(data, "y", hidden=4, epochs=5, members=1, seed=0, backend="reference")
    >>> ax = Figure().add_subplot()
    >>> plots.plot_curve(ax, bpgpu.analyse(model, data).curves("x")["x"])
    >>> ax.get_xlabel(), ax.get_ylabel()
    ('x', 'y')
    """
    top_outputs = np.sort(np.argsort(-np.ptp(curve.answers, axis=0), kind="stable")[:MAX_LINES])
    outputs = top_outputs.tolist() if output is None else [_find_output(curve.outputs, output)]
    names, y_pred = [format_label(curve.outputs[i], 20) for i in outputs], curve.answers[:, outputs]
    if curve.kind == "category":
        labels = [format_label(category, 14) for category in curve.values[:MAX_BARS]]
        lines = ax.plot(y_pred[:MAX_BARS], "o")
        ax.set_xticks(range(len(labels)), labels, rotation=_choose_rotation(labels))
        ax.set_xlim(-0.5, len(labels) - 0.5)
    else:
        lines = ax.plot(curve.values, y_pred)
        ax.tick_params("x", labelrotation=90 if curve.kind == "date" else 0)
    for line, i in zip(lines, outputs, strict=True):
        line.set_color(f"C{i if len(curve.outputs) <= MAX_LINES else outputs.index(i)}")
    is_truncated = curve.kind == "category" and len(curve.values) > MAX_BARS
    suffix = f" ({MAX_BARS} of {len(curve.values)})" * is_truncated
    ax.set_xlabel(format_label(curve.column) + suffix)
    if len(names) == 1:
        ax.set_ylabel(names[0])
    else:
        ax.legend(lines, names, fontsize="small")


def plot_node_shares(ax: "Axes", analysis: Analysis, layer: int = 0, member: int = 0) -> None:
    """Plot each unit's percentage contribution to the output of a hidden layer.

    The dashed line marks equal contributions.

    Parameters
    ----------
    ax : matplotlib.axes.Axes
        The axes to draw on.
    analysis : Analysis
        The result of `bpgpu.analyse`.
    layer : int, default 0
        The index of the hidden layer.
    member : int, default 0
        The index of the ensemble member.

    Raises
    ------
    InputError
        If the member has no such hidden `layer`.

    Examples
    --------
    >>> import bpgpu
    >>> from bpgpu.report import plots
    >>> from matplotlib.figure import Figure
    >>> data = {"x": list(range(40)), "y": [0.5 * x for x in range(40)]}
    >>> model = bpgpu.fit(data, "y", hidden=4, epochs=5, members=1, seed=0, backend="reference")
    >>> ax = Figure().add_subplot()
    >>> plots.plot_node_shares(ax, bpgpu.analyse(model, data))
    >>> ax.get_xlabel()
    'unit of layer 1'
    """
    sizes = analysis.model.networks[member].layers[1:-1]
    require(0 <= layer < len(sizes), f"layer must be in range({len(sizes)}), got {layer}.")
    percentages = 100 * analysis.node_shares[layer][member, : sizes[layer]]
    ax.stairs(percentages, np.arange(len(percentages) + 1) + 0.5, fill=True, color="C0")
    ax.axhline(100 / len(percentages), **GUIDE_STYLE)
    ax.locator_params("x", integer=True)
    ax.set(xlabel=f"unit of layer {layer + 1}", ylabel="contribution, %", xmargin=0)


def _get_member_logs(model: Model) -> list[MemberLog]:
    members = [member for member in model.account.members if len(member.history)]
    require(members, "model has no history: it is a checkpoint, or was edited after training.")
    return members[:MAX_MEMBERS]


def _choose_metric(model: Model) -> tuple[str, float, str]:
    """Return the `History` series to plot, its scale factor to target units, and the axis label."""
    target: Any = model.encoding.targets[0]
    if model.networks[0].layout.has_softmax:
        return "loss", 1.0, "log loss"
    if loss := model.account.recipe.loss:
        return "loss", 1.0, f"{format_label(loss, 30)} loss of the scaled outputs"
    if model.encoding.output_count == 1:
        name = "log " * (target.shift is not None) + format_label(target.name, 20)
        return "rms", target.scale, f"RMSE of {name}"
    return "rms", 1.0, "RMSE of the scaled outputs"


def _use_log_scale(ax: "Axes") -> None:
    """Use a logarithmic y axis if the errors are positive and span more than a factor of 10."""
    low, high = ax.dataLim.intervaly
    if 0 < 10 * low < high:
        ax.set_yscale("log")


def _subsample_epochs(epoch_count: int, kept_epoch: int) -> Any:
    """Return up to `_MAX_POINTS` evenly spaced epochs below `epoch_count`, plus `kept_epoch`."""
    epochs = np.linspace(0, epoch_count - 1, min(epoch_count, _MAX_POINTS)).round().astype(int)
    return np.union1d(epochs, min(kept_epoch, epoch_count - 1))


def _find_output(names: tuple[str, ...], output: int | str) -> int:
    if isinstance(output, str):
        require_choice("output", output, names)
        return names.index(output)
    require(0 <= output < len(names), f"output must be from 0 to {len(names) - 1}, got {output}.")
    return output


def _predict_target(analysis: Analysis, output: int | str) -> tuple[str, Floats, Floats]:
    """Return a target's label, true values and predictions, for the rows where it is present."""
    encoding, sample = analysis.model.encoding, analysis.sample
    message = (
        "analysis.model must have task='regression', got 'classification'. Use plot_confusion."
    )
    require(not encoding.classes, message)
    i = _find_output(get_output_names(encoding), output)
    has_target = get_target_mask(
        sample, encoding.find_target_columns(sample), encoding.missing_options, DataWarnings()
    )
    rows = np.flatnonzero(has_target)
    y_true = encoding.read_targets(sample.take_rows(rows))
    y_pred = analysis.model.ensemble.predict(analysis.inputs[rows])
    return format_label(encoding.target_names[i]), y_true[:, i], y_pred[:, i]


def _draw_scatter(ax: "Axes", x: Floats, y: Floats) -> None:
    size, alpha = (4, 0.6) if len(x) < 1000 else (2.5, 0.3)
    ax.plot(x, y, "C0o", markersize=size, markeredgewidth=0, alpha=alpha, rasterized=True)


def _build_confusion_matrix(scores: Scores) -> tuple[list[str], Any]:
    require(scores.confusion, "scores.confusion is empty. Pass the scores of a classifier.")
    totals: Counter[Any] = Counter()
    for pair, count in scores.confusion.items():
        for label in pair:
            totals[label] += count
    most_frequent = [label for label, _ in totals.most_common(MAX_CLASSES)]
    labels = sorted(most_frequent, key=lambda label: (label is None, label))
    names = ["(unknown)" if label is None else format_label(label, 14) for label in labels]
    names += ["(other)"] * (len(totals) > len(labels))
    indices, counts = {label: i for i, label in enumerate(labels)}, np.zeros([len(names)] * 2, int)
    for (true, predicted), count in scores.confusion.items():
        counts[indices.get(true, -1), indices.get(predicted, -1)] += count
    return names, counts


def _choose_rotation(labels: list[str]) -> int:
    return 0 if max(map(len, labels)) * len(labels) <= 32 else 90
