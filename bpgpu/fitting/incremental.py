"""Incremental learning from batches, with replay of a reservoir sample of the earlier rows.

A small first batch gives a poor encoding. The model is therefore refitted from the replay buffer
whenever the buffer size has doubled, and when rows arrive that the encoding cannot represent.
"""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from bpgpu.automl.defaults import ResolvedConfig, plan_fit
from bpgpu.backends.protocol import Dataset, count_loss_terms
from bpgpu.backends.selection import start_on_backend
from bpgpu.backends.workload import Workload
from bpgpu.config.declaration import to_tuple
from bpgpu.config.settings import ExecutionOptions
from bpgpu.data.chunks import TableReader
from bpgpu.data.encoding.heads import RegressionHead
from bpgpu.data.names import Lookup
from bpgpu.data.table import GROUP_COLUMN, Table, relabel_frame, to_table
from bpgpu.dataset.dataset import MIN_VALIDATED_ROWS, encode_dataset
from bpgpu.dataset.shard import Shard
from bpgpu.dataset.split_keys import hash_columns
from bpgpu.errors import InputError, format_names
from bpgpu.fitting.fit import fit
from bpgpu.fitting.line_search import limit_step
from bpgpu.fitting.warm_start import require_same_targets, resolve_warm_start
from bpgpu.model.config import Settings
from bpgpu.model.ensemble import MemberGroup
from bpgpu.model.member_spec import MemberSpec, iter_member_groups
from bpgpu.model.model import Model
from bpgpu.model.training_log import MemberLog
from bpgpu.network.activations import Floats
from bpgpu.network.loss import resolve_loss
from bpgpu.network.network import Network, resolve_seed
from bpgpu.optim.schedules import Constant
from bpgpu.runtime.data_warnings import DataWarnings
from bpgpu.training.results import History, StopReason
from bpgpu.training.trainer import Trainer

MAX_BUFFER_ROWS, MAX_BUFFER_CELLS = 10_000, 20_000_000
MIN_REPLAY_ROWS, REPLAY_RATIO = 256, 4
MAX_UNSEEN_FRACTION = 0.02
MEMBER_COUNT, MAX_LEARNING_RATE = 4, 0.002
NO_GROUP = -1
"""The group id of a row from a batch that was passed with `groups=None`."""
_EXECUTION = [item.name for item in fields(ExecutionOptions)]
_EPOCH_SETTINGS = {"rule": "adam", "epochs": 1, "monitor": "none", "validation": 0, "split": "rows"}

log = logging.getLogger(__name__)


class Batch(NamedTuple):
    """The rows of one `partial_fit` call, with their positive weights and optional group ids.

    The targets are the columns `table.default_targets`.
    """

    table: Table
    weights: Floats
    group_ids: NDArray[np.int64] | None = None
    weight_column: str | int | None = None
    """The column from which `weights` was read, if any. It is excluded from the inputs."""

    def select_rows(self, rows: Any) -> "Batch":
        """Return the rows at the indices `rows`."""
        group_ids = None if self.group_ids is None else self.group_ids[rows]
        return Batch(self.table.take_rows(rows), self.weights[rows], group_ids, self.weight_column)


@dataclass(frozen=True, eq=False)
class IncrementalState:
    """The model and replay buffer that `partial_fit` keeps between batches.

    If the state is initialized from a fitted model, that model is never refitted from scratch.
    """

    model: Model | None = None
    """The current model; None until a target and an input each have 2 non-missing values."""
    buffer: Table | None = None
    """The replay buffer: a uniform sample of the rows so far, in random order."""
    weights: Floats | None = None
    row_count: int = 0
    refit_rows: Table | None = None
    """The rows of the last refit from scratch."""
    unseen_count: int = 0
    """The number of values since the last refit that the model's encoding cannot represent."""
    group_ids: NDArray[np.int64] | None = None
    """The group id of each row of `buffer`, once any batch has had groups."""
    prior_weight: float = 0.0
    """The total weight of the rows of the initial `fit`, which are not replayed."""

    def learn_batch(self, batch: Batch, settings: dict[str, Any]) -> "IncrementalState":
        """Return the state after training on `batch`."""
        rng = np.random.default_rng([resolve_seed(settings["seed"]), self.row_count])
        count, total = len(batch.table), self.row_count + len(batch.table)
        rows = self._join_buffer(batch)
        capacity = min(total, MAX_BUFFER_ROWS, MAX_BUFFER_CELLS // len(rows.table.names))
        new_count = rng.hypergeometric(count, min(self.row_count, 10**9 - 1), capacity)
        indices = np.r_[rng.permutation(count)[:new_count], count : count + capacity - new_count]
        sample = rows.select_rows(rng.permutation(indices))
        state = replace(self, buffer=sample.table, weights=sample.weights)
        state = replace(state, group_ids=sample.group_ids, row_count=total)

        model, refit_rows = self.model, self.refit_rows
        if model is None:
            return state._refit_model(rows, settings)
        if refit_rows is not None:
            table = rows.table.take_rows(range(count))
            unseen_count = self.unseen_count + _count_unseen(model, refit_rows, table)
            state = replace(state, unseen_count=unseen_count)
            has_new_class = (
                model.encoding.classes and (model.encoding.read_targets(table) < 0).any()
            )
            has_many_unseen = state.unseen_count > MAX_UNSEEN_FRACTION * capacity
            if has_new_class or has_many_unseen or capacity >= 2 * len(refit_rows):
                return state._refit_model(rows, settings)
        replay = rows.select_rows(slice(count + max(MIN_REPLAY_ROWS, REPLAY_RATIO * count)))
        settings = settings | {"seed": int(rng.integers(2**31))}
        streamed_weight = total * sample.weights.mean()
        fraction = streamed_weight / (streamed_weight + self.prior_weight)
        class_weights = state._get_class_weights(model, settings)
        return replace(state, model=_update_model(model, replay, class_weights, fraction, settings))

    def _join_buffer(self, batch: Batch) -> Batch:
        """Return the rows of `batch` followed by those of `buffer`.

        The rows of `batch` are copied, because the caller may reuse its arrays.
        """
        if self.buffer is None or self.weights is None:
            return batch._replace(table=replace(batch.table, frame=batch.table.frame.copy()))
        group_ids = None
        if batch.group_ids is not None or self.group_ids is not None:
            parts = (batch.group_ids, len(batch.table)), (self.group_ids, len(self.buffer))
            filled = [np.full(length, NO_GROUP) if ids is None else ids for ids, length in parts]
            group_ids = np.concatenate(filled)
        table, weights = _join_tables(batch.table, self.buffer), np.r_[batch.weights, self.weights]
        return Batch(table, weights, group_ids, batch.weight_column)

    def _refit_model(self, rows: Batch, settings: dict[str, Any]) -> "IncrementalState":
        table, targets = rows.table, list(rows.table.default_targets)
        options = {name: value for name, value in settings.items() if value is not None}
        if rows.weight_column is not None:
            options["drop"] = (*to_tuple(settings["drop"]), rows.weight_column)
        if not _can_learn(table, options):
            return self
        defaults: dict[str, Any] = {"validation": 0} if len(table) < MIN_VALIDATED_ROWS else {}
        if not any(settings[name] for name in ("effort", "classic", "restarts")):
            defaults["members"] = MEMBER_COUNT
        if settings["time"] is None:
            defaults["split"] = "random"
        if rows.group_ids is not None:
            ids = np.where(rows.group_ids == NO_GROUP, ~np.arange(len(table)), rows.group_ids)
            table = replace(table, frame=table.frame.assign(**{GROUP_COLUMN: ids}))
            options["group"] = GROUP_COLUMN
        group = table.select_columns(options.get("group", ()))
        if group and len(pd.unique(hash_columns(table, group, True))) == 1:
            options["validation"] = 0  # No group can be held out until there are two.
        if isinstance(class_weights := options.get("class_weights"), Mapping):
            labels = table.get_cells(targets[0]).get_labels(verbatim=True)
            options["class_weights"] = _select_class_weights(class_weights, labels)
            if absent := [key for key in class_weights if key not in options["class_weights"]]:
                log.warning(
                    "class_weight has keys in no batch's y so far: %s.", format_names(absent)
                )
        model = fit(table, targets, weights=_drop_unit_weights(rows.weights), **defaults | options)
        model = replace(model, account=replace(model.account, weight_column=rows.weight_column))
        return replace(self, model=model, refit_rows=rows.table, unseen_count=0)

    def _get_class_weights(self, model: Model, settings: dict[str, Any]) -> Any:
        """Return the weight of each class of `model`, according to `settings["class_weights"]`.

        "balanced" uses the class frequencies of the replay buffer or of the initial fit, and not
        those of the current batch.
        """
        requested, classes = settings["class_weights"], model.encoding.classes
        is_after_fit, factors = self.refit_rows is None, model.account.class_factors
        if requested is None and is_after_fit:
            return dict(zip(classes, factors, strict=False))
        if isinstance(requested, Mapping) and not is_after_fit:
            return _select_class_weights(requested, classes)
        if requested != "balanced" or not classes:
            return requested or {}
        if not (is_after_fit and model.account.recipe.class_weights == "balanced"):
            indices = model.encoding.read_targets(self.buffer)
            totals = np.bincount(indices + 1, self.weights, len(classes) + 1)[1:]
            ones = np.ones(len(classes))
            factors = np.divide(totals.mean(), totals, out=ones, where=totals > 0).tolist()
        return dict(zip(classes, factors, strict=True))


def _can_learn(table: Table, settings: dict[str, Any]) -> bool:
    """Return whether a target and an input each have at least two non-missing values."""
    targets = list(table.default_targets)
    dropped = [*to_tuple(settings.get("drop")), *to_tuple(settings.get("group"))]
    excluded = {*targets, *table.select_columns(dropped)}
    inputs = set(table.select_columns(settings.get("inputs", ())) or table.names) - excluded

    def has_values(name: str) -> bool:
        return bool(np.count_nonzero(~table.get_cells(name).is_missing(verbatim=True)) > 1)

    return any(map(has_values, targets)) and any(has_values(n) for n in table.names if n in inputs)


def _select_class_weights(weights: Mapping[Any, float], labels: Sequence[Any]) -> dict[Any, float]:
    """Return the entries of `weights` whose keys match one of `labels`.

    Keys are matched with `Lookup`, as in `fit`.
    """
    lookup = Lookup(labels)
    return {key: weight for key, weight in weights.items() if lookup.find_index(key) >= 0}


def _join_tables(batch: Table, buffer: Table) -> Table:
    """Concatenate `batch` and `buffer`.

    Inputs are matched by name if both tables have names, and otherwise by position.
    """
    count, names = len(buffer.default_targets), buffer.names
    columns, inputs = batch.names[: -len(batch.default_targets)], names[:-count]
    by_name = batch.has_names and buffer.has_names
    has_same_inputs = set(columns) == set(inputs) if by_name else len(columns) == len(inputs)
    if not has_same_inputs or len(batch.names) != len(names):
        actual, expected = format_names(batch.names), format_names(names)
        raise InputError(f"X and y must have the first batch's columns {expected}, got {actual}.")
    has_same_targets = set(batch.default_targets) == set(buffer.default_targets)
    targets = (batch.names if has_same_targets else names)[-count:]
    labels = [*(columns if by_name else inputs), *targets]
    frame = relabel_frame(batch.frame, labels, batch.frame.index)
    frame = pd.concat([frame if labels == names else frame[names], buffer.frame], ignore_index=True)
    return replace(buffer, frame=to_table(frame).frame)


def _count_unseen(model: Model, refit_rows: Table, batch: Table) -> int:
    """Count the values of `batch` that the encoding fitted on `refit_rows` cannot represent.

    These are unseen categories, outliers, changes in a constant column and out-of-bounds targets.
    """
    encoding, warnings = model.encoding, DataWarnings()
    encoding.encode_inputs(batch, None, warnings)
    count = warnings.outlier_counts.total() + warnings.changed_constant_counts.total()
    names = [column.name for column in encoding.inputs if column.kind == "category"]
    for name in names + [column.name for column in encoding.unused if column.reason == "empty"]:
        count += (~batch.frame[name].dropna().isin(refit_rows.frame[name].unique())).sum()
    if isinstance(encoding.head, RegressionHead):
        y_true = encoding.read_targets(batch)
        count += (encoding.head.clip_values(y_true) != y_true).sum()
    return int(count)


def _update_model(
    model: Model, rows: Batch, class_weights: Any, scale: float, settings: dict[str, Any]
) -> Model:
    """Train `model` on `rows` for one epoch of Adam, and limit that step with `limit_step`."""
    options = {name: settings.get(name) for name in ("seed", "weight_decay", *_EXECUTION)}
    options["learn_rate"] = min(settings["learn_rate"] or MAX_LEARNING_RATE, MAX_LEARNING_RATE)
    options |= {"class_weights": class_weights, "hold_out": "random"}
    parsed = Settings.from_keywords(options | _EPOCH_SETTINGS)
    encoding, execution, previous = model.encoding, parsed.execution, model.account
    account = resolve_warm_start(parsed, model).account
    recipe = replace(account.recipe, group=None, threshold=encoding.threshold)
    require_same_targets(encoding, rows.table, rows.table.default_targets)
    weights = _drop_unit_weights(rows.weights)
    shard = Shard(TableReader(rows.table), encoding, parsed.columns, weights, execution.memory)
    dataset = encode_dataset(shard, recipe, execution.memory, encoding)
    recipe, config = plan_fit(recipe, encoding, dataset.total, False)

    # With backend="auto", `Trainer` would select the backend for a long run, not for one epoch.
    workload = Workload(model.networks[0].layout, config.precision, shard.total, config.members, 1)
    backend = start_on_backend(execution, workload, lambda selected, _: selected.name)
    execution = replace(execution, backend=backend)
    groups = iter_member_groups(model.networks, model.roles or [MemberSpec()] * config.members)
    results = (_train_epoch(*group, dataset.samples, config, execution) for group in groups)
    stepped, logs = zip(*chain.from_iterable(results), strict=True)

    if not isinstance(settings["class_weights"], Mapping):
        recipe = replace(recipe, class_weights=previous.recipe.class_weights)
    account = replace(account, recipe=recipe, backend=backend, members=logs, validation_digest="")
    account = replace(account, initial_recipe=previous.initial_recipe, last_time=None)
    account = replace(account, class_factors=dataset.class_factors)
    if any(column.kind == "category" and column.codes for column in encoding.inputs):
        # Training uses out-of-fold target encodings, but the step is scored with the model's own.
        inputs = np.vstack([encoding.encode_inputs(c.table, None, DataWarnings()) for c in shard])
        dataset = replace(dataset, samples=replace(dataset.samples, inputs=inputs))
    return limit_step(model, stepped, dataset, account, scale, execution)


def _train_epoch(
    networks: Sequence[Network],
    specs: Sequence[MemberSpec],
    samples: Dataset,
    config: ResolvedConfig,
    execution: ExecutionOptions,
) -> Iterator[tuple[Network, MemberLog]]:
    """Yield each of `networks` after one epoch on `samples`, and a log of its initial errors."""
    group, rate = MemberGroup(networks, specs, execution), config.schedule.learn_rate
    options = {name: getattr(execution, name) for name in ("backend", "device", "threads")}
    options |= {name: getattr(config, name) for name in ("rule", "loss", "precision")}
    trainer = Trainer(networks, schedule=Constant(rate), **options)
    order = np.random.default_rng([config.seed, networks[0].seed]).permutation(len(samples.inputs))
    for indices in np.split(order, range(0, len(order), config.batch_size or len(order))[1:]):
        inputs, targets, *weights = (array[indices] for array in samples.arrays)
        inputs = group.features(inputs) if group.features else inputs
        trainer.step(inputs, targets, pattern_weights=weights[0] if weights else None)
    loss, targets = resolve_loss(config.loss, group.output_activation), samples.targets
    for network, outputs in zip(trainer.network, group(samples.inputs), strict=True):
        errors = (outputs - targets) ** 2, loss.compute_value(targets, outputs.astype(float))
        mse, losses = np.average(errors, 1, samples.sample_weights)
        mean_loss = losses.sum() / count_loss_terms(loss, network.layout)
        rms, mean_loss, *rates = np.vstack([mse.mean() ** 0.5, mean_loss, rate or 0, 0])
        history = History(rms, mean_loss, None, None, *rates)
        yield network, MemberLog(history, StopReason.EPOCHS, 1, 1)


def _drop_unit_weights(weights: Floats) -> Floats | None:
    return None if (weights == 1).all() else weights
