"""The initial state of a fit (seed, checkpoint or model), and the settings that it fixes."""

from dataclasses import replace
from typing import Any, NamedTuple

from bpgpu.config.declaration import to_tuple
from bpgpu.config.settings import Recipe
from bpgpu.data.encoding import Encoding
from bpgpu.data.names import ColumnIndex
from bpgpu.data.options import ColumnOptions
from bpgpu.data.table import Table
from bpgpu.errors import InputError, format_option, format_parameter, require
from bpgpu.model.config import Settings
from bpgpu.model.loading import deserialize_model, load_table_model
from bpgpu.model.model import Model
from bpgpu.model.training_log import TrainingLog
from bpgpu.network.architecture import Architecture
from bpgpu.optim.parsing import parse_spec
from bpgpu.storage.files import PathLike
from bpgpu.training.checkpoint import LoadedCheckpoint


class WarmStart(NamedTuple):
    """The encoding, training log and initial model with which a fit starts.

    `encoding` and `initial_model` are None for a fit from random weights.
    """

    encoding: Encoding | None
    account: TrainingLog
    initial_model: Model | None


def load_initial_model(
    resume: LoadedCheckpoint | None, start_from: Model | PathLike | None
) -> Model | None:
    """Return the model in `resume` or `start_from`, or None if both are None."""
    if resume is not None:
        return deserialize_model(*resume)
    return start_from if isinstance(start_from, Model | None) else load_table_model(start_from)


def resolve_warm_start(settings: Settings, model: Model | None) -> WarmStart:
    """Merge `settings` into the settings saved in `model`, which is None for a new fit.

    Raise `InputError` if a setting that the saved model fixes, such as `hidden`, differs.
    """
    recipe, resume, names = settings.recipe, settings.execution.resume, settings.explicit_names
    requested, defaults = _serialize_options(settings.columns), _serialize_options(ColumnOptions())
    if model is None:
        options = {name: value for name, value in requested.items() if value != defaults[name]}
        return WarmStart(None, TrainingLog(recipe, options), None)
    overrides = {name: value for name, value in vars(recipe).items() if name in names}
    saved = defaults | {"task": model.encoding.task, **model.account.options}
    for name in requested.keys() & names:
        _require_unchanged(name, requested[name], saved[name], "saved run")
    previous, architecture = model.account.recipe, model.networks[0].layout
    # A resumed fit recreates its initial networks from the seed, unless it was a warm start.
    is_from_seed = resume is not None and model.account.origin is None
    if is_from_seed and previous.effort:
        updates = _merge_overrides(overrides, previous)
        frozen = {*Recipe.METHOD_FIELDS, "effort", "classic", "members", "restarts", "seed"}
        for name in sorted(updates.keys() & frozen):
            _require_unchanged(name, updates[name], getattr(previous, name), "resumed search")
        account = replace(model.account, recipe=replace(previous, **updates))
        return WarmStart(model.encoding, account, None)
    effort = format_option("effort", recipe.effort)
    require(not recipe.effort, f"{effort} searches new networks, so it cannot continue saved ones.")
    members, restarts = len(model.networks), 1
    if is_from_seed and previous.members:
        members, restarts = previous.members, previous.restarts
    if recipe.members not in (None, previous.members):
        _require_unchanged("members", recipe.members, members, "saved model")
    _require_unchanged("restarts", overrides.get("restarts", restarts), restarts, "saved model")
    for network in model.networks:
        _require_same_architecture(recipe, network.layout)
    hidden, activations = architecture.sizes[1:-1], architecture.activations
    fixed: dict[str, Any] = {"hidden": hidden, "transfer": activations, "members": members}
    if resume is not None:
        if recipe.seed is not None:
            _require_unchanged("seed", recipe.seed, previous.seed, "checkpoint")
        updates = _merge_overrides(overrides, previous) | fixed
        account = replace(model.account, recipe=replace(previous, **updates))
    else:
        # The same seed holds out the same rows, so no training row becomes a validation row.
        inherited = "seed", "classic", "precision", "validation", "hold_out", "class_weights"
        ordering = recipe if recipe.split or recipe.time is not None else previous
        retained = {
            key: getattr(previous, key) for key in (*inherited, "group", "threshold", "loss")
        }
        fixed |= {"split": ordering.split, "time": ordering.time}
        merged = Recipe(**retained | overrides | fixed)
        inputs = ColumnIndex([item.name for item in model.encoding.inputs], "the model's inputs")
        group_names = [name for name in to_tuple(recipe.group) if isinstance(name, str)]
        require(
            not any(map(inputs.find_column, group_names)),
            f"group={recipe.group!r} is an input of the saved networks, which were trained on its "
            "categories. Train a new model with that group.",
        )
        saved_log = model.account
        account = TrainingLog(merged, saved_log.options, weight_column=saved_log.weight_column)
        account = replace(account, origin="continued")
        uses_time = "time" in (previous.split, merged.split) or merged.time is not None
        if saved_log.initial_recipe or uses_time:
            last_time = saved_log.last_time if merged.time in (None, previous.time) else None
            initial_recipe = saved_log.initial_recipe or previous
            account = replace(account, last_time=last_time, initial_recipe=initial_recipe)
    return WarmStart(model.encoding, account, None if is_from_seed else model)


def require_same_targets(encoding: Encoding, header: Table, target: Any) -> None:
    """Raise `InputError` if `target` differs from the targets of the saved `encoding`."""
    if to_tuple(target) and header.select_columns(target) != encoding.find_target_columns(header):
        names = list(encoding.target_names)
        raise InputError(f"target cannot change: the saved model has {names}, got {target!r}.")


def _merge_overrides(overrides: dict[str, Any], previous: Recipe) -> dict[str, Any]:
    """Return `overrides`, merged with the optimizer and schedule parameters of `previous`.

    A parameter is inherited if `overrides` leaves it unset and names the same class as `previous`.
    """
    for key in overrides.keys() & {"rule", "schedule"}:
        if getattr(previous, key) is None:
            continue
        kind, settings = parse_spec(key, overrides[key])
        saved_kind, saved = parse_spec(key, getattr(previous, key))
        if kind is saved_kind:
            overrides[key] = kind(**saved | {k: v for k, v in settings.items() if v is not None})
    return overrides


def _require_unchanged(name: str, value: object, saved: object, source: str) -> None:
    """Raise `InputError` if `value` of the setting `name` differs from `saved` in `source`."""
    if value != saved:
        problem = f"{format_parameter(name)} cannot change: the {source} has {saved!r}"
        raise InputError(f"{problem}, got {value!r}. Omit {format_parameter(name)}.")


def _require_same_architecture(recipe: Recipe, architecture: Architecture) -> None:
    saved = architecture.activations
    activations = recipe.transfer or saved
    if isinstance(activations, str):
        activations = [activations] * (len(saved) - 1) + [saved[-1]]
    if recipe.hidden is not None:
        _require_unchanged("hidden", recipe.hidden, architecture.sizes[1:-1], "saved model")
    _require_unchanged("transfer", tuple(activations), saved, "saved model")


def _serialize_options(options: ColumnOptions) -> dict[str, object]:
    """Return `options` as JSON values."""
    return {
        name: [_format_item(item, name) for item in value] if isinstance(value, tuple) else value
        for name, value in vars(options).items()
    }


def _format_item(value: object, option: str) -> str:
    """Format `value`, an item of the column option `option`, as text.

    A column index becomes a range, since a bare number could be a column's name.
    """
    is_index = option in ("inputs", "drop", "categories") and isinstance(value, int) and value > 0
    return f"{value}-{value}" if is_index else str(value)
