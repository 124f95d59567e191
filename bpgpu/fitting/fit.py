"""Fitting a model to a table: the entry point of the command line and of the estimators."""

import logging
import os
from dataclasses import replace
from typing import Any

from bpgpu.automl.defaults import FitPlan, plan_fit
from bpgpu.automl.ensembles import continue_ensemble, revalidate_ensemble, train_ensembles
from bpgpu.automl.members import start_runs
from bpgpu.backends.mpi import Ranks
from bpgpu.config.declaration import to_tuple
from bpgpu.data.chunks import RowReader, TableReader, open_rows
from bpgpu.data.encoding import Encoding
from bpgpu.data.table import GROUP_COLUMN, join_targets, to_table
from bpgpu.dataset.column_warnings import warn_about_columns
from bpgpu.dataset.dataset import FitData, encode_dataset
from bpgpu.dataset.shard import Shard
from bpgpu.dataset.target_encoding import CODES_VERSION
from bpgpu.errors import InputError, format_count
from bpgpu.fitting.warm_start import load_initial_model, require_same_targets, resolve_warm_start
from bpgpu.model.config import Settings
from bpgpu.model.model import Model
from bpgpu.model.serialization import serialize_metadata
from bpgpu.model.training_log import TrainingLog
from bpgpu.network.network import resolve_seed
from bpgpu.optim.optimizers import LevenbergMarquardt
from bpgpu.optim.parsing import CONFIG_CLASSES, get_config_name
from bpgpu.postfit.finalize import finalize_model
from bpgpu.postfit.unseen_categories import score_unseen_categories
from bpgpu.storage.files import PathLike
from bpgpu.training.checkpoint import load_checkpoint, resolve_checkpoint

log = logging.getLogger(__name__)


def fit(
    data: Any,
    target: Any = None,
    *,
    weights: Any = None,
    validation_data: Any = None,
    start_from: Model | PathLike | None = None,
    **settings: Any,
) -> Model:
    """Fit an ensemble of multilayer perceptrons to a table.

    A text target selects classification. By default a portfolio of presets is compared on
    validation folds and combined into a weighted ensemble. Setting a hyperparameter such as
    `hidden` or `epochs` trains that one configuration instead.

    Parameters
    ----------
    data : DataFrame, dict of columns, array of shape (rows, columns), or path
        The table, with its input and target columns.
    target : str, int, or sequence of them, optional
        The columns to predict, by name or by 1-based number. By default, those of `start_from`, or
        the table's default target.
    weights : str, int, or array of shape (rows,), optional
        A column of sample weights, or one non-negative weight per row.
    validation_data : table or (X, y), optional
        Separate validation rows, which select the best epoch and are not trained on.
    start_from : Model or path, optional
        A model to continue training, with its columns, scaling and weights.
    **settings
        The settings in docs/training.md, such as `effort`, `hidden`, `epochs`, `members`, `seed`
        and `backend`. Those omitted are chosen from the table's size.

    Returns
    -------
    Model
        The fitted model. Its `account` holds the settings, histories and scores.

    Raises
    ------
    InputError
        If the table or a setting is invalid.
    DivergenceError
        If every network diverges before improving on its initial weights.

    Examples
    --------
    >>> import bpgpu
    >>> table = {"x": [i / 100 for i in range(100)], "y": [i / 50 for i in range(100)]}
    >>> model = bpgpu.fit(table, "y", hidden=[4], epochs=10, seed=0, backend="reference")
    >>> model.predict({"x": [0.25, 0.5]}).shape
    (2,)
    """
    parsed = Settings.from_keywords(settings)
    options, execution = parsed.columns, parsed.execution
    if isinstance(validation_data, tuple) and len(validation_data) == 2:
        validation_data = join_targets(*validation_data)[0]
    ranks = Ranks(execution.communicator)
    with ranks.propagate_errors():
        checkpoint = resolve_checkpoint(execution.checkpoint, ranks.rank == 0)
        execution = replace(execution, resume=load_checkpoint(execution.resume))
        saved = load_initial_model(execution.resume, start_from)
        encoding, account, initial = resolve_warm_start(parsed, saved)
        source = to_row_source(data, encoding)
        extra = None if validation_data is None else to_row_source(validation_data, encoding)
    recipe = replace(account.recipe, seed=ranks.broadcast(resolve_seed(account.recipe.seed)))
    if encoding is not None:
        require_same_targets(encoding, next(source.iter_chunks(0, 0)), target)
    if recipe.group == GROUP_COLUMN and GROUP_COLUMN not in next(source.iter_chunks(0, 0)).names:
        log.warning("The model was fitted with groups=, but data has none, so rows are ungrouped.")
        recipe = replace(recipe, group=None)
    if weights is None and account.weight_column is not None:
        weights = _find_weight_column(source, account.weight_column)
    options = replace(options, drop=(*options.drop, *to_tuple(recipe.group)))
    targets, memory = encoding or to_tuple(target), execution.memory
    shard = Shard(source, targets, options, weights, memory, execution.communicator)
    codes_version = CODES_VERSION
    if execution.resume:
        codes_version = execution.resume.archive.header["notes"].get("codes_version", 1)
    dataset = encode_dataset(shard, recipe, memory, encoding, extra, codes_version=codes_version)
    plan = plan_fit(dataset.recipe, dataset.encoding, dataset.total, dataset.is_validated)
    column, factors = weights if isinstance(weights, str | int) else None, dataset.class_factors
    account = replace(account, recipe=plan.recipe, weight_column=column, class_factors=factors)
    digest = dataset.compute_validation_digest()
    is_unseen = initial is None or _has_same_validation_rows(initial.account, dataset, digest)
    account = replace(account, validation_digest=digest * is_unseen)
    _log_plan(dataset, plan, initial)
    if encoding is None:
        warn_about_columns(dataset.encoding, dataset.total)
    if checkpoint is not None:
        metadata = serialize_metadata(dataset.encoding, account) | {"codes_version": codes_version}
        checkpoint = replace(checkpoint, metadata=metadata)
    runs = start_runs(dataset, replace(execution, checkpoint=checkpoint))
    if initial:
        result = continue_ensemble(dataset, plan.config, account, runs, initial)
    else:
        (result,) = train_ensembles(dataset, [plan], runs)
        result = revalidate_ensemble(dataset, result, runs)
    execution = execution.with_previous_backend(runs.execution.previous_backend)
    model = finalize_model(dataset, account, result, execution)
    model = replace(model, label_threshold=initial.label_threshold) if initial else model
    return score_unseen_categories(model, shard, runs) if dataset.has_holdout else model


def to_row_source(data: Any, encoding: Encoding | None = None) -> RowReader:
    """Return a `RowReader` for `data`: a path, a table or an existing reader."""
    if isinstance(data, str | os.PathLike):
        return open_rows(data, None, encoding)
    return data if hasattr(type(data), "iter_chunks") else TableReader(to_table(data))


def _find_weight_column(source: RowReader, column: str | int) -> str | int | None:
    try:
        next(source.iter_chunks(0, 0)).select_columns(column)
    except InputError:
        log.warning("The model's weight column %r is missing, so all sample weights are 1.", column)
        return None
    return column


def _has_same_validation_rows(saved: TrainingLog, dataset: FitData, digest: str) -> bool:
    """Return whether the fit logged in `saved` used the same validation rows as `dataset`.

    `digest` is the validation digest of `dataset`. If `saved` has no digest, the row counts and
    split settings are compared instead.
    """
    if saved.validation_digest is not None:
        return saved.validation_digest == digest
    names = "seed", "group", "split", "validation", "hold_out"
    is_same = all(getattr(saved.recipe, name) == getattr(dataset.recipe, name) for name in names)
    return is_same and (saved.fitted is None or saved.fitted.rows == dataset.total)


def _log_plan(dataset: FitData, plan: FitPlan, initial_model: Model | None) -> None:
    if not log.isEnabledFor(logging.INFO):
        return
    (recipe, config), encoding, rows = plan, dataset.encoding, format_count(dataset.total, "row")
    for line in encoding.describe():
        log.info("%s", line)
    if recipe.effort:
        log.info("Searching with %s effort on %s, seed %d.", recipe.effort, rows, config.seed)
        return
    sizes = "-".join(map(str, [encoding.input_count, *config.hidden, encoding.output_count]))
    method = " with ".join(get_config_name(kind, getattr(config, kind)) for kind in CONFIG_CLASSES)
    method = "Levenberg-Marquardt" if isinstance(config.rule, LevenbergMarquardt) else method
    shape = "a weighted ensemble" if initial_model and initial_model.roles else sizes
    networks = format_count(config.members * config.restarts, "network")
    subject = f"{networks} of {shape} ({', '.join(config.transfer)}) on {rows}"
    batches = f"batches of {config.batch_size:,}" if config.batch_size else "full batch"
    epochs = format_count(config.epochs, "epoch")
    log.info("%s: %s, %s, %s, seed %d.", subject, method, batches, epochs, config.seed)
