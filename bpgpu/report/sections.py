"""Select the plots of each report section, with limits that keep the page small."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from bpgpu.analysis.analysis import DEFAULT_CURVE_COUNT, Analysis
from bpgpu.metrics import Scores
from bpgpu.report import plots

MAX_TARGETS, MAX_LAYERS = 4, 4
_DEFAULT_SIZE = 3.9, 2.9


class Plot(NamedTuple):
    """A plot's `draw` function of an `Axes`, its accessible `title` and its `size` in inches."""

    draw: Callable[[Any], None]
    title: str
    size: tuple[float, float] = _DEFAULT_SIZE


def choose_plots(analysis: Analysis, scores: Scores) -> dict[str, list[Plot]]:
    """Return the plots of each section of the report, keyed by section name."""
    layers = range(min(len(analysis.model.networks[0].layers) - 2, MAX_LAYERS))
    draw_units = partial(plots.plot_node_shares, analysis=analysis)
    return {
        "errors": list(_iter_error_plots(analysis, scores)),
        "history": list(_iter_history_plots(analysis)),
        "importance": list(_iter_importance_plots(analysis)),
        "curves": list(_iter_curve_plots(analysis)),
        "network": [Plot(partial(plots.plot_network, model=analysis.model), "Network", (5.6, 4.4))],
        "units": [Plot(partial(draw_units, layer=layer), "Unit contributions") for layer in layers],
    }


def _select_outputs(analysis: Analysis) -> list[int | None]:
    """Return the indices of the targets to plot, or [None] for a classifier's combined plots."""
    encoding = analysis.model.encoding
    return [None] if encoding.classes else [*range(min(encoding.output_count, MAX_TARGETS))]


def _iter_error_plots(analysis: Analysis, scores: Scores) -> Iterator[Plot]:
    for output in _select_outputs(analysis):
        if output is None:
            side = 3.4 if len(analysis.model.classes) <= 6 else 4.8
            draw = partial(plots.plot_confusion, scores=scores)
            yield Plot(draw, "Confusion matrix", (side + 0.5, side))
            if scores.curves:
                yield Plot(partial(plots.plot_roc, scores=scores), "ROC curve")
                yield Plot(partial(plots.plot_precision_recall, scores=scores), "Precision-recall")
                yield Plot(partial(plots.plot_calibration, scores=scores), "Calibration")
        else:
            kwargs: dict[str, Any] = {"analysis": analysis, "output": output}
            yield Plot(partial(plots.plot_outputs, **kwargs), "Predictions against targets")
            yield Plot(partial(plots.plot_residuals, **kwargs), "Residuals")


def _iter_history_plots(analysis: Analysis) -> Iterator[Plot]:
    model = analysis.model
    if any(len(member.history) for member in model.account.members):
        yield Plot(partial(plots.plot_errors, model=model), "Error by epoch")
        yield Plot(partial(plots.plot_learn_rate, model=model), "Learning rate by epoch")


def _iter_importance_plots(analysis: Analysis) -> Iterator[Plot]:
    height = 0.6 + 0.22 * min(len(analysis.importance.columns), plots.MAX_BARS)
    for output in _select_outputs(analysis):
        draw = partial(plots.plot_importance, analysis=analysis, output=output)
        yield Plot(draw, "Importance", (_DEFAULT_SIZE[0], height))


def _iter_curve_plots(analysis: Analysis) -> Iterator[Plot]:
    """Yield response curves of each target's most important columns, with a shared y range.

    The shared range keeps a nearly constant curve from being magnified.
    """
    outputs, importance = _select_outputs(analysis), analysis.importance
    for output in outputs:
        order = importance.order if output is None else np.argsort(-importance.change[:, output])
        names = [importance.columns[i] for i in order[: DEFAULT_CURVE_COUNT // len(outputs)]]
        curves = analysis.curves(names).values()
        selection = slice(None) if output is None else output
        y_values = np.concatenate([curve.answers[:, selection] for curve in curves])
        for curve in curves:
            draw = partial(_plot_scaled_curve, curve=curve, output=output, y_values=y_values)
            yield Plot(draw, "Response curve")


def _plot_scaled_curve(ax: Any, curve: Any, output: int | None, y_values: Any) -> None:
    plots.plot_curve(ax, curve, output)
    ax.update_datalim([(0, y_values.min()), (0, y_values.max())], updatex=False)
    ax.autoscale(axis="y")
    if output is None:
        ax.set_ylabel("probability")
