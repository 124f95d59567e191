"""The `bpgpu prune` and `bpgpu connections` commands."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from bpgpu.cli import console, options
from bpgpu.cli.console import log
from bpgpu.cli.options import create_option, create_output_option
from bpgpu.cli.setting_options import OptionGroup
from bpgpu.config.settings import Recipe
from bpgpu.data.options import ReadOptions
from bpgpu.errors import require

if TYPE_CHECKING:
    from bpgpu.analysis.pruning import PruningResult

_TOLERANCE_HELP = "Allowed relative increase in validation error; default 0.01."
_STEP_HELP = "Fraction of the remaining connections that each round removes; default 0.3."


def prune(
    model_file: options.ModelFile,
    data: options.DataPath,
    *,
    output: options.ModelOutput = Path("pruned.npz"),
    tolerance: Annotated[float | None, create_option(_TOLERANCE_HELP, "FRACTION")] = None,
    step: Annotated[float | None, create_option(_STEP_HELP, "FRACTION")] = None,
    rounds: Annotated[int | None, create_option("Maximum round count; default 12.", "N")] = None,
    config: Annotated[dict[str, Any], OptionGroup(Recipe, only="epochs learn_rate")],
    weights: options.WeightColumn = None,
    validation_file: options.ValidationFile = None,
    execution: options.BackendAndMemory,
    read_args: options.ReadSettings,
    json: options.JsonFlag = False,
    quiet: options.QuietFlag = False,
) -> None:
    """Find the sparsest model whose validation error stays within a tolerance.

    DATA is the table that the model was trained on. Ctrl-C saves the sparsest model so far.
    """
    from bpgpu.analysis.pruning import prune
    from bpgpu.cli.progress import monitor_progress
    from bpgpu.data.chunks import open_rows

    if quiet:
        log.setLevel(logging.WARNING)
    inputs = model_file, data, read_args.get("targets_file"), validation_file
    options.require_model_output(output, *inputs)
    model = options.load_model(model_file, **execution)
    overrides = {"tolerance": tolerance, "step": step, "rounds": rounds, "weights": weights}
    settings: dict[str, Any] = {k: v for k, v in overrides.items() if v is not None}
    source = options.open_data(data, read_args, model)
    if validation_file:
        read_options = ReadOptions(**read_args).to_shared_options()
        settings |= {"validation_data": open_rows(validation_file, read_options, model.encoding)}
    with monitor_progress() as monitor, _suppress_fit_logging():
        pruning = prune(model, source, callback=monitor, **config | execution | settings)
        output = options.choose_interrupted_path(output) if monitor.pending_signal else output
        pruning.model.save(output)
        if not pruning.selected_round:
            log.warning("No sparser model is within tolerance. Increase --epochs or --tolerance.")
        monitor.clear()
        if json:
            console.print_json(_serialize_pruning(pruning, output))
        else:
            console.print_lines(*_format_summary(pruning, output))
    monitor.exit_if_signaled()


@contextmanager
def _suppress_fit_logging() -> Iterator[None]:
    """Suppress the INFO messages of `fit`: pruning scores its input model with a 0-epoch fit."""
    from bpgpu.fitting.fit import fit

    fit_logger = logging.getLogger(fit.__module__)
    fit_logger.setLevel(logging.WARNING)
    try:
        yield
    finally:
        fit_logger.setLevel(logging.NOTSET)


def _format_summary(pruning: "PruningResult", output: Path) -> list[str]:
    lines = ["Round  Connections  Validation rows"]
    for index, record in enumerate(pruning.rounds):
        suffix = "" if record.within_tolerance else "  (worse)"
        suffix = "  (kept)" if index == pruning.selected_round else suffix
        lines.append(f"{index:>5}  {record.connections:>11,}  {record.scores}{suffix}")
    return [*lines, f"Removed {pruning.removed:.1%} of the connections.", f"Saved {output}"]


def _serialize_pruning(pruning: "PruningResult", output: Path) -> dict[str, Any]:
    rounds = [
        {"connections": r.connections, "scores": r.scores.to_json(), "holds": r.within_tolerance}
        for r in pruning.rounds
    ]
    kept, removed = pruning.selected_round, pruning.removed
    return {"model": str(output), "removed": removed, "kept": kept, "rounds": rounds}


def connections(
    model_file: options.ModelFile,
    remove: Annotated[Path | None, create_option("Connections to remove.", "FILE")] = None,
    restore: Annotated[Path | None, create_option("Connections to restore.", "FILE")] = None,
    weights_from: Annotated[Path | None, create_option("Weights for --restore.", "MODEL")] = None,
    output: Annotated[Path | None, create_output_option("Output model file.")] = None,
) -> None:
    """List connections as CSV, or remove and restore them.

    Each FILE is a table with the columns layer, source, node and optionally member. --restore is
    applied after --remove.
    """
    from bpgpu.analysis import connections as editing
    from bpgpu.storage.table_writer import write_csv

    require(remove or restore or not output, f"--output {output} requires --remove or --restore.")
    edit = f"--remove {remove}" if remove else f"--restore {restore}"
    require(output or not (remove or restore), f"{edit} requires --output for the edited model.")
    require(restore or not weights_from, f"--weights-from {weights_from} requires --restore.")
    if output is None:
        table = editing.list_connections(options.load_model(model_file))
        return write_csv(table, console.get_binary_stdout())
    options.require_model_output(output, model_file, remove, restore, weights_from)
    model = original = options.load_model(model_file)
    if remove:
        model = editing.remove_connections(model, remove)
    if restore:
        weight_source = options.load_model(weights_from) if weights_from else original
        model = editing.restore_connections(model, restore, weight_source)
    model.save(output)
    active_count, total_count = editing.count_connections(model.networks)
    console.print_lines(f"Saved {output}, with {active_count:,} of {total_count:,} connections.")
