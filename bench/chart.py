"""Plot the README's accuracy chart.

Usage: python -m bench.chart bench/results/suite.json docs/images/accuracy.svg
"""

import json
import sys
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure

BPGPU_LABELS = {"quick": "bpgpu, quick", "normal": "bpgpu", "thorough": "bpgpu, thorough"}


def plot_accuracy(results_path: Path, image_path: Path) -> None:
    """Plot each model's error and fit time relative to CatBoost, as geometric means over tables."""
    tables = list(json.loads(results_path.read_text()).values())
    figure = Figure(figsize=(7, 3), layout="constrained", facecolor="white")
    axes = figure.subplots()
    for name in tables[0]:
        ratios = [np.divide(table[name], table["CatBoost"]) for table in tables]
        error, time = np.exp(np.log(ratios).mean(axis=0))
        color = "#c2410c" if name in BPGPU_LABELS else "#475569"
        axes.plot(time, error, "o", color=color, markersize=9)
        label = BPGPU_LABELS.get(name, name)
        axes.annotate(label, (time, error), (9, -3), textcoords="offset points", color=color)
    axes.set(
        xscale="log", xlabel="time to fit, over CatBoost's", ylabel="test error, over CatBoost's"
    )
    axes.xaxis.set_major_formatter("{x:g}")
    axes.margins(0.2, 0.15)
    axes.grid(color="#e5e7eb")
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "bpgpu"}):
        figure.savefig(image_path, metadata={"Date": None})


if __name__ == "__main__":
    plot_accuracy(Path(sys.argv[1]), Path(sys.argv[2]))
