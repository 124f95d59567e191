"""The `bpgpu train` command: read, optionally run a grid search, fit, save and summarize."""

import logging
from pathlib import Path
from typing import Annotated, Any

from typer import Exit

from bpgpu.cli import console, options
from bpgpu.cli.console import log
from bpgpu.cli.options import create_flag, create_option
from bpgpu.cli.setting_options import OptionGroup
from bpgpu.config.declaration import parse_settings
from bpgpu.config.settings import ExecutionOptions, Recipe, SearchOptions
from bpgpu.data.options import ColumnOptions, ReadOptions
from bpgpu.errors import InputError, format_option, require

_TARGET_HELP = "The columns to predict: names, numbers from 1, ranges such as 9-10, or last."
_TARGET_OPTION = create_option(_TARGET_HELP, "COLUMNS", "--target", "-t")
_CHECKPOINT_OPTION = create_option("Checkpoint file, which is kept after training.", "FILE")
_CHECKPOINT_SECONDS_OPTION = create_option("Checkpoint interval in seconds; default 60.", "SECONDS")


def train(
    data: options.DataPath,
    *,
    target: Annotated[list[str] | None, _TARGET_OPTION] = None,
    output: options.ModelOutput = Path("model.npz"),
    columns: Annotated[dict[str, Any], OptionGroup(ColumnOptions)],
    weights: Annotated[str | None, create_option("Sample weight column.", "COLUMN")] = None,
    config: Annotated[dict[str, Any], OptionGroup(Recipe)],
    validation_file: options.ValidationFile = None,
    search_args: Annotated[dict[str, Any], OptionGroup(SearchOptions)],
    checkpoint: Annotated[Path | None, _CHECKPOINT_OPTION] = None,
    checkpoint_epochs: Annotated[int | None, create_option("Save every N epochs.", "N")] = None,
    checkpoint_seconds: Annotated[float | None, _CHECKPOINT_SECONDS_OPTION] = None,
    start_from: Annotated[Path | None, create_option("Model to warm-start from.", "MODEL")] = None,
    execution: Annotated[dict[str, Any], OptionGroup(ExecutionOptions)],
    mpi: Annotated[bool, create_flag("--mpi", "Shard the rows across MPI ranks.")] = False,
    read_args: options.ReadSettings,
    json: options.JsonFlag = False,
    quiet: options.QuietFlag = False,
) -> None:
    """Train a model on a table.

    Only --target is required; the other settings are chosen from the data. Ctrl-C saves the best
    model so far.
    """
    from bpgpu.backends.mpi import Ranks
    from bpgpu.cli import train_summary
    from bpgpu.cli.progress import monitor_progress
    from bpgpu.fitting.fit import fit
    from bpgpu.fitting.model_selection import cross_validate, require_folds, select_best_settings
    from bpgpu.fitting.warm_start import load_initial_model
    from bpgpu.model.config import Settings
    from bpgpu.training.checkpoint import Autosave, load_checkpoint

    if quiet:
        log.setLevel(logging.WARNING)
    resume, settings = execution.pop("resume", None), columns | config | execution
    with console.open_mpi_job(mpi) as communicator, monitor_progress() as monitor:
        Settings.from_keywords(settings)
        search = _parse_search(search_args, config, mpi or resume or start_from or validation_file)
        ranks, files = Ranks(communicator), (data, read_args.get("targets_file"), validation_file)
        autosave = Autosave(output, checkpoint, resume, checkpoint_epochs, checkpoint_seconds)
        if ranks.rank == 0:
            options.require_model_output(output, *files, autosave.path, resume)
            options.require_model_output(autosave.path, *files, start_from)
        with ranks.propagate_errors():
            resume = load_checkpoint(resume)
            initial_model = load_initial_model(resume, start_from)
        text_columns = [*columns.get("categories", ())]
        if columns.get("task") == "classification" and "targets_file" not in read_args:
            text_columns += target or ()
        encoding = initial_model and initial_model.encoding
        tables = _open_tables(data, validation_file, read_args, encoding, text_columns, ranks)
        source, validation_data = tables
        folds = search.folds or 0
        if folds > source.row_count:
            raise InputError(f"--folds {folds} exceeds the row count, {source.row_count:,}.")
        settings |= {"weights": weights, "callback": monitor}
        if folds and not (search.try_hidden or search.try_rates):
            require_folds(source, target, folds, **settings)
        settings, trials = select_best_settings(source, target, search, settings)
        kwargs = {"checkpoint": autosave.checkpoint, "resume": resume, "communicator": communicator}
        kwargs |= {"validation_data": validation_data, "start_from": initial_model}
        model = fit(source, target, **settings | kwargs)
        monitor.clear()
        interrupted = any(member.stop_reason == "interrupted" for member in model.account.members)
        if ranks.rank == 0:
            if interrupted or monitor.pending_signal:
                output = options.choose_interrupted_path(output)
            model.save(output)
            if interrupted:
                hint = "omit --folds and any search, and " * bool(search_args)
                log.warning("To resume, %sadd: --resume %s", hint, autosave.path)
            else:
                autosave.discard()
            if not json:
                summary = train_summary.format_summary(model, output)
                console.print_lines(*train_summary.format_ranking(trials), *summary)
        if folds and not (trials or interrupted or monitor.pending_signal):
            cv_settings = settings | {"seed": model.account.recipe.seed}
            trials = [cross_validate(source, target, folds, **cv_settings)]
            monitor.clear()
            if not json:
                console.print_lines(f"Cross-validation, {folds} folds: {trials[0].scores}")
        if json and ranks.rank == 0:
            console.print_json(train_summary.serialize_summary(model, output, trials))
    monitor.exit_if_signaled()
    if interrupted:  # Another rank received the signal.
        raise Exit(130)


def _parse_search(options: dict[str, Any], config: Any, has_conflict: object) -> SearchOptions:
    """Validate the cross-validation and grid search `options` against the training `config`.

    Both train from scratch on one table in one process; `has_conflict` is true if another option
    prevents that.
    """
    conflicts = "--mpi, --resume, --start-from or --validation-file"
    names = ", ".join(map(format_option, options))
    message = f"{names} cannot be combined with {conflicts}."
    require(not (options and has_conflict), message)
    for name, grid_name in ("hidden", "try_hidden"), ("learn_rate", "try_rates"):
        message = f"--{name} and --{grid_name} are mutually exclusive.".replace("_", "-")
        require(not (name in config and grid_name in options), message)
    return parse_settings(options, SearchOptions)[0]


def _open_tables(
    data: str, validation_file: str | None, read_args: Any, encoding: Any, as_text: Any, ranks: Any
) -> tuple[Any, Any]:
    """Open the training rows and, if specified, the rows of `validation_file`.

    `encoding` is that of the warm-start model or None, and the columns in `as_text` are read as
    strings. Only rank 0 can read standard input, so it broadcasts those rows.
    """
    from bpgpu.data.chunks import open_rows

    options, is_stdin = ReadOptions(**read_args), data == "-"
    with ranks.propagate_errors():
        source = None if is_stdin and ranks.rank else open_rows(data, options, encoding, as_text)
        options = options.to_shared_options()
        validation = validation_file and open_rows(validation_file, options, encoding, as_text)
    return ranks.broadcast(source) if is_stdin else source, validation
