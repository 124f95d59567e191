"""Reconstruct the `bpgpu train` command that reproduces a model."""

import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from bpgpu.data.options import ColumnOptions
from bpgpu.model.model import Model
from bpgpu.model.schema import serialize_config


def format_training_command(model: Model) -> list[str]:
    """Return the command and its options for `model`, quoted for a POSIX shell.

    DATA is a placeholder for the training table.
    """
    training_log, defaults = model.account, ColumnOptions()
    config = serialize_config(training_log.recipe)
    # The scalings are always explicit, since other settings change their defaults.
    scalings = {name: getattr(defaults, name) for name in ("input_scaling", "target_scaling")}
    settings = {
        "target": model.encoding.target_names,
        **scalings | training_log.options,
        **{name: _format_value(value) for name, value in config.items()},
        "weights": training_log.weight_column,
        "backend": training_log.backend,
    }
    options = (text for name, value in settings.items() for text in _format_options(name, value))
    return ["bpgpu train DATA", *options]


def _format_value(value: Any) -> Any:
    if isinstance(value, Mapping):
        return ",".join(f"{label}={weight}" for label, weight in value.items())
    return ",".join(map(str, value)) or "0" if isinstance(value, list) else value


def _format_options(name: str, value: Any) -> Iterator[str]:
    option = "--" + name.replace("_", "-")
    for item in value if isinstance(value, list | tuple) else [value]:
        if item is not None:
            yield option if item is True else f"{option} {shlex.quote(str(item))}"
