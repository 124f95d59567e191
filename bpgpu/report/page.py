"""The report: a self-contained HTML page with its plots embedded as SVG."""

import io
import warnings
from importlib.resources import files
from itertools import pairwise
from pathlib import PurePath
from typing import Any

import bpgpu
from bpgpu.analysis.analysis import Analysis
from bpgpu.analysis.connections import count_connections
from bpgpu.analysis.sampling import sample_table
from bpgpu.analysis.validation import require_model
from bpgpu.dataset.shard import get_chunk_size
from bpgpu.errors import import_extra
from bpgpu.fitting.fit import to_row_source
from bpgpu.model.model import Model
from bpgpu.report.command import format_training_command
from bpgpu.report.sections import MAX_LAYERS, MAX_TARGETS, Plot, choose_plots
from bpgpu.storage.files import PathLike, require_writable, write_atomically
from bpgpu.storage.table_writer import escape_controls

# Text stays SVG text, so that the browser renders any writing system and can search the page.
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "bpgpu",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.limits": (-4, 7),
    "savefig.dpi": 150,
}
_NO_METADATA = dict.fromkeys(["Creator", "Date", "Format", "Type"])


def write_report(model: Model, data: Any, path: PathLike) -> None:
    """Write a self-contained HTML report of a model's scores, plots and settings.

    Scores use every row of `data`, and plots use a random sample. Requires the `report` extra.

    Parameters
    ----------
    model : Model
        A model from `fit` or `load`.
    data : path, DataFrame or other table
        Rows with the model's input and target columns, in any form that `fit` accepts.
    path : str or os.PathLike
        The output file, which is replaced atomically.

    Raises
    ------
    InputError
        If `data` lacks a required column, or `path` is not writable.
    ImportError
        If Jinja2 or Matplotlib is not installed.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> import bpgpu
    >>> data = {"x": list(range(40)), "y": [0.5 * x for x in range(40)]}
    >>> model = bpgpu.fit(data, "y", hidden=4, epochs=5, members=1, seed=0, backend="reference")
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     path = pathlib.Path(directory, "report.html")
    ...     bpgpu.write_report(model, data, path)
    ...     "A model of y" in path.read_text("utf-8")
    True
    """
    require_model(model)
    jinja, _ = (import_extra(name, "report") for name in ("jinja2", "matplotlib"))
    require_writable(path)
    encoding, source = model.encoding, to_row_source(data, model.encoding)
    chunk_size = get_chunk_size(len(encoding.names) + encoding.output_count, None)
    evaluation = model.evaluate_chunks(source.iter_chunks(chunk_rows=chunk_size))
    analysis = Analysis(model, sample_table(model, source), notes=False)
    sections = choose_plots(analysis, evaluation.model)
    environment = jinja.Environment(
        autoescape=True, trim_blocks=True, undefined=jinja.StrictUndefined, finalize=_finalize_value
    )
    template = environment.from_string((files("bpgpu.report") / "page.html").read_text("utf-8"))
    page = template.render(
        model=model,
        analysis=analysis,
        origin=PurePath(analysis.sample.origin).name,
        evaluated={name: scores for name, scores in vars(evaluation).items() if scores},
        plots={name: [(p.title, _render_svg(p)) for p in sections[name]] for name in sections},
        training_log=model.account,
        stop_messages=model.account.format_stop_reasons("Training stopped"),
        connections=count_connections(model.networks),
        command=format_training_command(model),
        limits={"targets": MAX_TARGETS, "layers": MAX_LAYERS},
        version=bpgpu.__version__,
    )
    with write_atomically(path) as file:
        file.write(page.encode())


def _finalize_value(value: Any) -> Any:
    """Return markup unchanged, and any other `value` with control characters escaped."""
    return value if hasattr(value, "__html__") else escape_controls(value)


def _render_svg(plot: Plot) -> str:
    from matplotlib import style
    from matplotlib.figure import Figure

    with style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font|Matplotlib currently does")
        figure, buffer = Figure(plot.size, layout="constrained"), io.StringIO()
        plot.draw(figure.add_subplot())
        _separate_tick_labels(figure)
        figure.savefig(buffer, format="svg", metadata=_NO_METADATA)
    svg = buffer.getvalue()
    return svg[svg.index("<svg") :]


def _separate_tick_labels(figure: Any) -> None:
    """Resolve overlapping x tick labels: use fewer numeric ticks, or rotate text labels."""
    from matplotlib.ticker import MaxNLocator

    ax = figure.axes[0]
    for bin_count in 5, 3, 2:
        figure.get_layout_engine().execute(figure)
        boxes = [label.get_window_extent().padded(1) for label in ax.get_xticklabels()]
        if not any(left.overlaps(right) for left, right in pairwise(boxes)):
            return
        if not isinstance(ax.xaxis.get_major_locator(), MaxNLocator):
            ax.tick_params("x", labelrotation=90)
            return
        ax.locator_params("x", nbins=bin_count)
