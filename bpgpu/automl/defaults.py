"""Default hyperparameters by table size, and their resolution. docs/training.md lists them."""

import math
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

from bpgpu.config.settings import Recipe, TrainingOptions
from bpgpu.data.encoding import Encoding
from bpgpu.data.encoding.heads import Head
from bpgpu.dataset.dataset import MIN_VALIDATED_ROWS
from bpgpu.errors import InputError, format_option, require
from bpgpu.network.loss import BinaryCrossEntropy, parse_loss
from bpgpu.network.network import resolve_seed
from bpgpu.optim.optimizers import Adam, FastProp, LevenbergMarquardt, Momentum, OptimizerConfig
from bpgpu.optim.parsing import CONFIG_CLASSES, parse_spec
from bpgpu.optim.schedules import Cosine, Schedule
from bpgpu.training.member_settings import get_default_schedule, resolve_optimizers

FULL_BATCH_EPOCHS = 2000
CLASSIC_EPOCHS = 5000
ADAM_BETA2 = 0.99
LM_PATIENCE = 30


@dataclass(frozen=True, kw_only=True)
class ResolvedConfig(TrainingOptions):
    """A candidate's configuration, with every default applied and every string spec parsed.

    An inherited setting such as `patience` or `goal` is None only if it is disabled.
    """

    rule: OptimizerConfig = field()
    schedule: Schedule = field()
    epochs: int = field()
    batch_size: int = field()
    hidden: tuple[int, ...]
    transfer: tuple[str, ...]
    members: int
    restarts: int
    seed: int


class FitPlan(NamedTuple):
    """The `recipe` that a model records, and the `config` that it resolves to.

    If `recipe.effort` is set, a portfolio search resolves one config per preset, and `config` only
    selects the time features.
    """

    recipe: Recipe
    config: ResolvedConfig


class Defaults(NamedTuple):
    """The default hyperparameters for one optimizer and table size."""

    members: int
    hidden: tuple[int, ...]
    learning_rate: float
    weight_decay: float
    batch_size: int
    epochs: int


def get_defaults(row_count: int) -> Defaults:
    """Return Adam's default hyperparameters for `row_count` rows.

    A small table gets more members and epochs, and a large one gets more hidden layers.
    """
    decay, root = round(min(0.1, 0.5 / row_count ** (1 / 3)), 4), math.sqrt(row_count)
    if row_count < 8000:
        batch_size = 0 if row_count < MIN_VALIDATED_ROWS else 2 ** int(math.log2(row_count / 6))
        batch_size = batch_size and min(128, max(32, batch_size))
        return Defaults(8, (64, 64), 0.02, decay, batch_size, min(400, round(12_000 / root)))
    if row_count < 50_000:
        return Defaults(4, (64, 48, 32), 0.007, decay, 128, round(10_000 / root))
    members, batch_size = (4, 256) if row_count < 200_000 else (2, 512)
    return Defaults(members, (64, 48, 32), 0.01, decay, batch_size, max(3, round(8000 / root)))


def get_lm_defaults(row_count: int, encoding: Encoding) -> Defaults:
    """Return the defaults for Levenberg-Marquardt.

    A step takes rows × weights² operations, so a table with many inputs gets a narrow first layer.
    """
    width = min(24, max(4, 600 // (encoding.input_count + 1)))
    return Defaults(4 if row_count < 50_000 else 1, (width, 12), 0.0, 0.0, 0, 150)


def resolve_config(recipe: Recipe, encoding: Encoding, row_count: int) -> ResolvedConfig:
    """Return `recipe` with the defaults for `row_count` rows applied.

    The shorthands `learn_rate`, `momentum`, `fast_prop` and `weight_decay` become parameters of the
    optimizer and the schedule.
    """
    recipe = replace(recipe, loss=_resolve_loss(recipe, encoding))
    kind, settings = parse_optimizer(recipe)
    defaults = get_defaults(row_count)
    if kind is LevenbergMarquardt:
        defaults = get_lm_defaults(row_count, encoding)
        settings["bayesian"] = settings.get("bayesian") in (None, True)
        epochs = defaults.epochs if recipe.epochs is None else recipe.epochs
        recipe = replace(recipe, epochs=epochs, patience=recipe.patience or LM_PATIENCE)
        if not (recipe.transfer or recipe.classic):
            recipe = replace(recipe, transfer="symmetric_tanh")
    head, hidden = encoding.head, _resolve_hidden_sizes(recipe, defaults)
    batch_size = recipe.batch_size
    if batch_size is None:
        batch_size = defaults.batch_size if kind is Adam else 0
    full_batch_epochs = CLASSIC_EPOCHS if recipe.classic else FULL_BATCH_EPOCHS
    epochs = defaults.epochs if batch_size else full_batch_epochs
    if kind is Adam:
        settings = {"beta2": ADAM_BETA2, "weight_decay": defaults.weight_decay} | settings
    optimizer = kind(**settings)
    kind, settings = get_default_schedule(optimizer, batch_size), {}
    if recipe.schedule is not None:
        kind, settings = parse_spec("schedule", recipe.schedule)
    if recipe.learn_rate is not None:
        settings["learn_rate"] = recipe.learn_rate
    elif isinstance(optimizer, Adam) and kind is Cosine and not settings.get("learn_rate"):
        settings["learn_rate"] = defaults.learning_rate
    schedule = kind(**settings)
    members = recipe.members or (1 if recipe.classic or recipe.restarts > 1 else defaults.members)
    values = {setting.name: getattr(recipe, setting.name) for setting in fields(ResolvedConfig)}
    values |= {"hidden": hidden, "transfer": _resolve_activations(recipe, head, len(hidden))}
    values |= {"rule": optimizer, "batch_size": batch_size, "seed": resolve_seed(recipe.seed)}
    values |= {"schedule": replace(schedule, learn_rate=schedule.get_initial_rate(optimizer))}
    values |= {"epochs": epochs if recipe.epochs is None else recipe.epochs, "members": members}
    config = ResolvedConfig(**values)
    resolve_optimizers(config, 1)
    return config


def plan_fit(recipe: Recipe, encoding: Encoding, row_count: int, can_search: bool) -> FitPlan:
    """Plan a portfolio search if `can_search` and `recipe` allows it, else a single config."""
    config = resolve_config(recipe, encoding, row_count)
    is_default = all(getattr(recipe, name) is None for name in (*Recipe.METHOD_FIELDS, "members"))
    is_default = is_default and not recipe.classic and recipe.restarts == 1
    if can_search and (recipe.effort or is_default):
        names = [name for name in CONFIG_CLASSES if getattr(recipe, name) is not None]
        parsed = {name: getattr(config, name) for name in names}
        return FitPlan(replace(recipe, effort=recipe.effort or "normal", **parsed), config)
    consumed = "effort", "learn_rate", "momentum", "fast_prop", "weight_decay"
    values: dict[str, Any] = vars(config) | dict.fromkeys(consumed)
    return FitPlan(replace(recipe, **values), config)


def _resolve_loss(recipe: Recipe, encoding: Encoding) -> str | None:
    """Validate `recipe.loss` against the target, and return it, or None for the default loss.

    Binary cross-entropy with two classes equals the default loss, so it also returns None.
    """
    if recipe.loss is None:
        return None
    loss, class_count = parse_loss(recipe.loss), len(encoding.classes)
    if isinstance(loss, BinaryCrossEntropy) and class_count == 2:
        return None
    if loss.has_classes != bool(class_count) and not encoding.head.is_bounded:
        problem = f"{format_option('loss', loss.name)} does not apply to a {encoding.task} target"
        raise InputError(f"{problem}. Omit loss, or set {format_option('task')}.")
    return recipe.loss


def _resolve_hidden_sizes(recipe: Recipe, defaults: Defaults) -> tuple[int, ...]:
    if recipe.hidden is not None:
        return tuple(recipe.hidden)
    sizes = (16,) if recipe.classic else defaults.hidden
    if recipe.transfer is None or isinstance(recipe.transfer, str):
        return sizes
    return (*sizes, *[sizes[-1]] * len(recipe.transfer))[: len(recipe.transfer) - 1]


def _resolve_activations(recipe: Recipe, head: Head, depth: int) -> tuple[str, ...]:
    if recipe.transfer is not None and not isinstance(recipe.transfer, str):
        message = f"softmax requires a class target, got transfer={recipe.transfer} for regression."
        require(head.default_activation == "softmax" or "softmax" not in recipe.transfer, message)
        return tuple(recipe.transfer)
    is_bounded = head.is_bounded or (recipe.classic and head.task == "regression")
    output = "sigmoid" if is_bounded else head.default_activation
    if recipe.loss and (loss := parse_loss(recipe.loss)).target_scaling:
        output = loss.output_activations[0]
    return (*[recipe.transfer or ("sigmoid" if recipe.classic else "relu")] * depth, output)


def parse_optimizer(recipe: Recipe) -> tuple[Any, dict[str, Any]]:
    """Return the optimizer class of `recipe`, and its keyword arguments.

    If `recipe.rule` is None, `fast_prop` selects FastProp, and `momentum`, `classic` or an adaptive
    schedule selects Momentum. The default is Adam.
    """
    schedule_class = recipe.schedule and parse_spec("schedule", recipe.schedule)[0]
    is_adaptive = schedule_class and schedule_class.scheduler_class.uses_loss
    has_momentum = recipe.classic or is_adaptive or recipe.momentum is not None
    kind: Any = FastProp if recipe.fast_prop is not None else Momentum if has_momentum else Adam
    kind, settings = (kind, {}) if recipe.rule is None else parse_spec("rule", recipe.rule)
    for name, key in ("momentum", "alpha"), ("fast_prop", "fp"), ("weight_decay", "weight_decay"):
        if getattr(recipe, name) is not None:
            option = format_option(name, getattr(recipe, name))
            require(hasattr(kind, key), f"The optimizer {kind.__name__} does not accept {option}.")
            settings[key] = getattr(recipe, name)
    return kind, settings
