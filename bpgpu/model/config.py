"""Parsing and validation of the keyword settings of `fit`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from bpgpu.config import limits
from bpgpu.config.declaration import parse_settings, to_tuple
from bpgpu.config.settings import ExecutionOptions, Recipe
from bpgpu.data.options import ColumnOptions
from bpgpu.errors import InputError, format_option
from bpgpu.network.architecture import require_activation
from bpgpu.network.loss import parse_loss
from bpgpu.optim.optimizers import LevenbergMarquardt
from bpgpu.optim.parsing import CONFIG_CLASSES, build_config, parse_spec


class Settings(NamedTuple):
    """The validated keyword settings of `fit`.

    `recipe` holds the hyperparameters, `columns` the column options and `execution` the backend
    options. `explicit_names` are the keywords whose value was not None.
    """

    recipe: Recipe
    columns: ColumnOptions
    execution: ExecutionOptions
    explicit_names: frozenset[str]

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> "Settings":
        """Validate and group `keywords`. A value of None counts as not set."""
        groups = Recipe, ColumnOptions, ExecutionOptions
        recipe, columns, execution = parse_settings(keywords, *groups, extra_names=("weights",))
        validate_config(recipe)
        names = frozenset(name for name, value in keywords.items() if value is not None)
        if "hold_out" in names and recipe.split is None and recipe.time is None:
            recipe = replace(recipe, split="random")
        optimizer_class = parse_spec("rule", recipe.rule)[0] if recipe.rule else None
        if optimizer_class is LevenbergMarquardt and "precision" not in names:
            recipe = replace(recipe, precision="float64")
        has_other_split = recipe.split not in (None, "time")
        if recipe.time is not None and (has_other_split or recipe.hold_out == "first"):
            name = "split" if has_other_split else "hold_out"
            time, other = format_option("time", recipe.time), format_option(name, keywords[name])
            raise InputError(f"{time} holds out the latest rows, which conflicts with {other}.")
        scalings = {"input_scaling": recipe.classic, "target_scaling": _has_bounded_outputs(recipe)}
        implied = {name: "qnet" for name, use in scalings.items() if use and name not in names}
        required = recipe.loss and parse_loss(recipe.loss).target_scaling
        if required and "target_scaling" not in names:
            implied["target_scaling"] = required
        elif required and columns.target_scaling not in (required, "none"):
            loss, expected = format_option("loss", recipe.loss), f"{required!r} or 'none'"
            actual = columns.target_scaling
            raise InputError(f"{loss} requires the target scaling {expected}, got {actual!r}.")
        return cls(recipe, replace(columns, **implied), execution, names)


def validate_config(recipe: Recipe) -> None:
    """Raise `InputError` if `recipe` is invalid.

    It is invalid if it names an unknown activation, loss, optimizer or schedule, or if two settings
    conflict.
    """
    for name in to_tuple(recipe.transfer):
        require_activation(name)
    if recipe.loss is not None:
        parse_loss(recipe.loss)
    for kind in CONFIG_CLASSES:
        if getattr(recipe, kind) is not None:
            build_config(kind, getattr(recipe, kind))
    if recipe.effort and (recipe.classic or recipe.members or recipe.restarts > 1):
        name = "classic" if recipe.classic else "members" if recipe.members else "restarts"
        effort, other = (format_option(key, getattr(recipe, key)) for key in ("effort", name))
        raise InputError(f"{effort} sets the number of networks, so it conflicts with {other}.")
    limits.require_limit("members", (recipe.members or 1) * recipe.restarts, limits.MAX_MEMBERS)
    if recipe.hold_out != "random" and recipe.validation == 0:
        hold_out, actual = (
            format_option("hold_out", recipe.hold_out),
            format_option("validation", 0),
        )
        raise InputError(f"{hold_out} requires a positive validation fraction, got {actual}.")


def _has_bounded_outputs(recipe: Recipe) -> bool:
    if recipe.transfer is None or isinstance(recipe.transfer, str):
        return recipe.classic
    return not {"linear", "softmax"} & set(recipe.transfer[-1:])
