"""A diagram of one network's units and connections, including removed connections."""

from typing import TYPE_CHECKING, Any

import numpy as np

from bpgpu.analysis.naming import get_input_names, get_output_names
from bpgpu.model.model import Model
from bpgpu.network.network import Network
from bpgpu.report.text import format_label

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_UNITS = 16
_MAX_VECTOR_LINES = 1500
_MAX_LAYER_LABELS = 7
_STYLES: dict[str, dict[str, Any]] = {
    "positive": {"color": "C0", "alpha": 0.7},
    "negative": {"color": "C1", "alpha": 0.7},
    "removed": {"color": "0.72", "linestyle": ":", "zorder": 1},
}


def plot_network(ax: "Axes", model: Model, member: int = 0) -> None:
    """Draw one member's layers and connections.

    Line width shows a weight's magnitude relative to its layer, color shows its sign, and removed
    connections are dotted. A layer with more than 16 units shows the 16 with the largest weights.
    Derived features are labeled with the input that they are computed from.

    Parameters
    ----------
    ax : matplotlib.axes.Axes
        The axes to draw on.
    model : Model
        A model from `fit` or `load`.
    member : int, default 0
        The index of the ensemble member.

    Examples
    --------
    >>> import bpgpu
    >>> from bpgpu.report import plots
    >>> from matplotlib.figure import Figure
    >>> data = {"x": list(range(40)), "y": [0.5 * x for x in range(40)]}
    >>> model = bpgpu.fit(data, "y", hidden=4, epochs=5, members=1, seed=0, backend="reference")
    >>> ax = Figure().add_subplot()
    >>> plots.plot_network(ax, model)
    >>> ax.get_xlabel()
    'units'
    """
    from matplotlib.collections import LineCollection
    from matplotlib.lines import Line2D

    network = model.networks[member]
    units = _select_units(network)
    heights = [(np.arange(len(indices)) + 0.5) / len(indices) for indices in units]
    lines, widths, kinds = _compute_lines(network, units, heights)
    legend = {}
    for kind, style in _STYLES.items():
        if (mask := kinds == kind).any():
            collection = LineCollection(lines[mask], linewidths=widths[mask], label=kind, **style)
            collection.set_rasterized(len(lines) > _MAX_VECTOR_LINES)
            ax.add_collection(collection)
            legend[kind] = Line2D([], [], **style)
    for layer, y in enumerate(heights):
        ax.plot(np.full(len(y), layer), y, "o", color="0.2", markerfacecolor="w", zorder=3)
    features = model.features[member]
    inputs = features.source[units[0]] if features else units[0]
    _label_units(ax, model, [inputs, units[-1]], heights)
    _label_layers(ax, network, units)
    ax.set(xlim=(-0.06 * len(units), 1.06 * len(units) - 1), ylim=(1, 0), frame_on=False)
    ax.tick_params(length=0)
    anchor: dict[str, Any] = {"loc": "lower center", "bbox_to_anchor": (0.5, 1), "ncols": 3}
    ax.legend(legend.values(), legend, fontsize="small", frameon=False, columnspacing=1, **anchor)


def _select_units(network: Network) -> list[Any]:
    """Return, per layer of `network`, the indices of up to `MAX_UNITS` units to draw.

    They are the units with the largest outgoing weight norms, or incoming for the output layer.
    """
    norms = [np.linalg.norm(weights, axis=0) for weights in network.weights]
    norms.append(np.linalg.norm(network.weights[-1], axis=1))
    return [np.sort(np.argsort(-norm, kind="stable")[:MAX_UNITS]) for norm in norms]


def _compute_lines(network: Network, units: list[Any], heights: list[Any]) -> list[Any]:
    """Return the (lines, 2, 2) endpoints, widths and styles of the connections among `units`."""
    parts = []
    for layer, (all_weights, mask) in enumerate(zip(network.weights, network.masks, strict=True)):
        selection = np.ix_(units[layer + 1], units[layer])
        weights, active = all_weights[selection].ravel(), mask[selection].ravel()
        endpoints = np.empty((len(heights[layer + 1]), len(heights[layer]), 2, 2))
        endpoints[..., 0] = layer, layer + 1
        endpoints[..., 0, 1], endpoints[..., 1, 1] = heights[layer], heights[layer + 1][:, None]
        sizes = np.abs(weights) / (np.abs(weights).max() or 1)
        kinds = np.select([~active, weights < 0], ["removed", "negative"], "positive")
        widths = np.where(active, 0.15 + 2 * sizes**2, 0.5)
        parts.append((endpoints.reshape(-1, 2, 2), widths, kinds))
    return [np.concatenate(arrays) for arrays in zip(*parts, strict=True)]


def _label_units(ax: "Axes", model: Model, units: list[Any], heights: list[Any]) -> None:
    right_axis = ax.secondary_yaxis("right")
    for axis, end, get_names in (ax, 0, get_input_names), (right_axis, -1, get_output_names):
        names = get_names(model.encoding)
        labels = [format_label(names[i], 20) for i in units[end]]
        axis.set_yticks(heights[end], labels, size="small")
        axis.tick_params(length=0)
        axis.set_frame_on(False)


def _label_layers(ax: "Axes", network: Network, units: list[Any]) -> None:
    pairs = zip(map(len, units), network.layers, strict=True)
    names = [f"{size:,}" if count == size else f"{count} of\n{size:,}" for count, size in pairs]
    layers = range(0, len(names), -(-len(names) // _MAX_LAYER_LABELS))
    ax.set_xticks(layers, [names[layer] for layer in layers], size="small")
    ax.set_xlabel("units")
