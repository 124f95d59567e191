"""Declarations of the training settings. File and column settings are in `data.options`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

from bpgpu.config import checks, limits
from bpgpu.config.checks import require_count, require_number, require_positive
from bpgpu.config.declaration import setting, split_commas, to_tuple
from bpgpu.errors import InputError, format_parameter, require_choice

BACKENDS = ("auto", "cuda", "cpu", "reference")
HOLD_OUT_POSITIONS = ("random", "first", "last")

_require_precision = checks.create_choice_validator("float32", "float64", "mixed")
_require_monitor = checks.create_choice_validator("loss", "rms", "none")
_require_effort = checks.create_choice_validator("quick", "normal", "thorough")
_require_fraction = partial(require_number, low=0, high=1)
_require_folds = partial(require_count, minimum=2)
_require_unsigned = partial(require_count, minimum=0)
_require_nonnegative = partial(require_number, low=0)
_require_backend = checks.create_choice_validator(*BACKENDS)
_require_position = checks.create_choice_validator(*HOLD_OUT_POSITIONS)


def parse_numbers(option: str, text: str, number_type: type = float) -> list[Any]:
    """Parse comma-separated `text`, such as "32,16", as `number_type`. Errors name `option`."""
    try:
        return [number_type(part) for part in text.split(",")]
    except ValueError as error:
        expected = "integers" if number_type is int else "numbers"
        raise InputError(f"{option} must be comma-separated {expected}, got {text!r}.") from error


def parse_layers(option: str, text: str) -> list[int]:
    """Parse hidden layer sizes such as "32,16". "none" and "" give an empty list."""
    return [] if text.strip().lower() in ("", "none") else parse_numbers(option, text, int)


def validate_layers(name: str, value: Any) -> tuple[int, ...]:
    """Validate hidden layer sizes and return them as a tuple. A single 0 means no hidden layers."""
    hidden = () if to_tuple(value) == (0,) else to_tuple(value)
    for size in hidden:
        require_count(f"Each layer size in {format_parameter(name)}", size)
    limits.require_limit("layers", len(hidden) + 2, limits.MAX_LAYERS)
    return tuple(map(int, hidden))


def _parse_activations(option: str, text: str) -> str | list[str]:
    names = split_commas(option, [text.lower().replace("-", "_")])
    return names if len(names) > 1 else names[0]


def _parse_class_weights(option: str, text: str) -> Any:
    if "=" not in text:
        return {} if text == "none" else text
    pairs = (pair.rpartition("=") for pair in split_commas(option, [text]))
    return {label: parse_numbers(option, weight)[0] for label, _, weight in pairs}


def _require_class_weights(name: str, value: Any) -> None:
    if not isinstance(value, Mapping):
        return require_choice(name, value, ["balanced"])
    for label, weight in value.items():
        require_number(f"The weight of class {label!r} in {format_parameter(name)}", weight, 0)


def _parse_threshold(option: str, text: str) -> str | float:
    return text if text[:1].isalpha() else parse_numbers(option, text.replace(",", "."))[0]


def _require_threshold(name: str, value: Any) -> None:
    if isinstance(value, str):
        return require_choice(name, value, ("balanced", "f1"))
    require_number(name, value, 0, 1, "()")


def _require_column(name: str, value: Any) -> None:
    if not isinstance(value, str | int):
        problem = f"{name} must be a column name or number, got a {type(value).__name__}."
        raise InputError(f"{problem} Add the values to the table as a column, and pass its name.")


def _parse_bytes(option: str, size: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *([KMGT]?)(?:I?B)?", size.strip().upper())
    if not match:
        checks.raise_invalid_value(option, size, "a size such as 500M or 2G")
    return int(float(match[1]) * 1024 ** " KMGT".index(match[2] or " "))


@dataclass(frozen=True, kw_only=True)
class TrainingOptions:
    """Training settings that the array API and the table API share."""

    loss: str | None = setting(
        None,
        "Loss function: squared, huber, huber:0.5, quantile:0.9, poisson or binary_cross_entropy.",
        "NAME",
    )
    rule: Any = setting(
        None,
        "The optimizer: adam, lm (Levenberg-Marquardt), rprop, momentum or fastprop, with "
        "optional parameters: adam:beta1=0.8.",
        "NAME",
    )
    schedule: Any = setting(
        None, "Learning rate schedule: cosine, constant, control or accelerating.", "NAME"
    )
    reduction: str = setting(
        "mean", "Gradient: mean or sum.", "NAME", checks.create_choice_validator("mean", "sum")
    )
    epochs: int | None = setting(None, "Maximum epoch count.", "N", _require_unsigned)
    batch_size: int | None = setting(None, "Rows per update; 0 for all.", "N", _require_unsigned)
    patience: int | None = setting(
        None, "Stop early after N epochs without improvement.", "N", require_count, per_member=True
    )
    monitor: str | None = setting(
        None, "Best-epoch metric: loss, rms, or none for the last epoch.", "NAME", _require_monitor
    )
    goal: float | None = setting(
        None, "Stop at this unscaled training RMSE.", "X", _require_nonnegative, per_member=True
    )
    time_limit: float | None = setting(None, "Training time limit.", "SECONDS", require_positive)
    precision: str = setting(
        "float32", "float32, float64, or mixed (GPU float16 GEMMs).", "NAME", _require_precision
    )


@dataclass(frozen=True, kw_only=True)
class Recipe(TrainingOptions):
    """The training configuration of a table model. A field that is None is chosen from the data.

    Each field is a keyword argument of `bpgpu.fit` and an option of `bpgpu train`.
    """

    METHOD_FIELDS: ClassVar = (
        *("hidden", "transfer", "rule", "schedule", "epochs", "batch_size"),
        *("learn_rate", "momentum", "fast_prop", "weight_decay"),
    )
    """The fields that, like `members`, disable the portfolio search when they are set."""

    effort: str | None = setting(
        None, "Portfolio and ensemble size: quick, normal or thorough.", "LEVEL", _require_effort
    )
    classic: bool = setting(False, "Qnet's setup: one sigmoid MLP, momentum, rate control.", "")
    hidden: Sequence[int] | None = setting(
        None, "Hidden layer sizes, e.g. 32,16; 0 for none.", "SIZES", validate_layers, parse_layers
    )
    transfer: str | Sequence[str] | None = setting(
        None,
        "The activation, such as relu or sigmoid. tanh is Qnet's, from 0 to 1, and symmetric_tanh "
        "is the standard tanh. One name sets the hidden layers; a list sets every layer.",
        "NAMES",
        lambda _, value: value if isinstance(value, str) else to_tuple(value),
        _parse_activations,
    )
    learn_rate: float | None = setting(None, "Initial learning rate.", "X", require_positive)
    momentum: float | None = setting(None, "Momentum coefficient, in [0, 1).", "X")
    fast_prop: float | None = setting(None, "FAST-Prop coefficient, in [0, 3].", "X")
    weight_decay: float | None = setting(None, "Weight decay (regularization) coefficient.", "X")
    members: int | None = setting(
        None, "Ensemble size.", "N", require_count, flags=("--members", "--committee")
    )
    restarts: int = setting(1, "Keep the best of N random restarts.", "N", require_count)
    validation: float | None = setting(
        None, "Validation fraction for all members; 0 for none.", "FRACTION", _require_fraction
    )
    hold_out: str = setting(
        "random", "Validation rows: random, first or last.", "WHERE", _require_position
    )
    split: str | None = setting(
        None,
        "Validation split: time (latest rows; the default with a date column), random (duplicate "
        "rows kept together) or rows (each row independently).",
        "METHOD",
        checks.create_choice_validator("time", "random", "rows"),
    )
    time: str | int | None = setting(None, "Time column to sort by.", "COLUMN", _require_column)
    group: str | int | None = setting(
        None, "Group column: no split separates rows with equal values.", "COLUMN", _require_column
    )
    class_weights: str | Mapping[Any, float] | None = setting(
        None, "balanced, none, or a=5,b=1.", "WEIGHTS", _require_class_weights, _parse_class_weights
    )
    threshold: float | str | None = setting(
        None,
        "Decision threshold for the probability of the second of two classes; balanced or f1 "
        "tunes it on the validation rows.",
        "P",
        _require_threshold,
        _parse_threshold,
    )
    seed: int | None = setting(None, "Seed for bitwise reproducibility.", "N", checks.require_seed)


@dataclass(frozen=True, kw_only=True)
class ExecutionOptions:
    """Execution settings: backend, resources, MPI communicator, callback and checkpointing."""

    backend: str = setting("auto", "auto, cuda, cpu or reference.", "NAME", _require_backend)
    device: int | None = setting(None, "GPU device index.", "N", _require_unsigned)
    threads: int | None = setting(None, "Maximum CPU thread count.", "N", require_count)
    memory: int | None = setting(
        None, "Row memory limit, such as 2G; more is streamed.", "SIZE", require_count, _parse_bytes
    )
    communicator: Any = setting(None, "An mpi4py communicator; rows are sharded across its ranks.")
    callback: Any = setting(
        None, "Gets a `Progress` each epoch; True stops the run.", None, checks.require_callable
    )
    checkpoint: Any = setting(None, "A path or a `Checkpoint`, to save the run periodically.")
    resume: Any = setting(None, "Resume from a checkpoint, with its settings.", "FILE")

    previous_backend = ""  # Unannotated, so that it is not a dataclass field or a setting.

    def with_previous_backend(self, name: str) -> "ExecutionOptions":
        """Return a copy of these settings for continuing a run that used the backend `name`."""
        return replace(_ContinuedExecution(**vars(self)), previous_backend=name)


@dataclass(frozen=True, kw_only=True)
class _ContinuedExecution(ExecutionOptions):
    """Execution settings of a continued run.

    `backend="auto"` selects the backend of the previous run, regardless of which kernels are
    cached.
    """

    previous_backend: str = ""


@dataclass(frozen=True, kw_only=True)
class SearchOptions:
    """Cross-validation and grid search options of `bpgpu train`.

    The Python equivalents are `cross_validate` and `search`.
    """

    folds: int | None = setting(
        None, "Also run K-fold cross-validation.", "K", _require_folds, flags=("--folds", "--cv")
    )
    try_hidden: tuple[list[int], ...] = setting(
        (),
        "Grid search: hidden layer sizes. Repeat the option for each candidate.",
        "SIZES",
        parser=lambda option, values: [parse_layers(option, text) for text in values],
    )
    try_rates: tuple[float, ...] = setting(
        (),
        "Grid search: learning rates.",
        "RATES",
        parser=lambda option, values: parse_numbers(option, ",".join(values)),
    )
