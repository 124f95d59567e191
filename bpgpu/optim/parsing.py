"""Parsing and formatting of optimizer and schedule strings, such as "cosine:final=0.001"."""

from dataclasses import fields
from typing import Any

from bpgpu.errors import InputError, require, require_choice
from bpgpu.optim import optimizers
from bpgpu.optim.optimizers import LEARNING_RATE_HINT
from bpgpu.optim.rate_control import LearnRateControl
from bpgpu.optim.schedules import Accelerating, Constant, Cosine

CONFIG_CLASSES: dict[str, dict[str, Any]] = {
    "rule": {
        "momentum": optimizers.Momentum,
        "fastprop": optimizers.FastProp,
        "rprop": optimizers.Rprop,
        "adam": optimizers.Adam,
        "lm": optimizers.LevenbergMarquardt,
    },
    "schedule": {
        "constant": Constant,
        "control": LearnRateControl,
        "accelerating": Accelerating,
        "cosine": Cosine,
    },
}


def parse_spec(option: str, spec: Any) -> tuple[Any, dict[str, Any]]:
    """Return the config class and the keyword arguments that `spec` describes.

    `option` is "rule" or "schedule". `spec` is a "name:key=value,..." string or a config object.
    """
    classes = CONFIG_CLASSES[option]
    if type(spec) in classes.values():
        return type(spec), dict(vars(spec))
    require(isinstance(spec, str), f"{option} must be a string or a bpgpu {option}, got {spec!r}.")
    name, _, arguments = spec.partition(":")
    name = name.strip().lower().replace("-", "").replace("_", "")
    name = next((key for key, cls in classes.items() if cls.__name__.lower() == name), name)
    require_choice(option, name, classes)
    settings = {}
    for setting in filter(str.strip, arguments.split(",")):
        key, _, value = (part.strip() for part in setting.partition("="))
        key, choices = key.replace("-", "_"), [field.name for field in fields(classes[name])]
        if option == "rule":
            if key[:1] in set(".0123456789"):
                problem = f"rule={spec!r} has an unnamed value, expected key=value"
                raise InputError(f"{problem}. {LEARNING_RATE_HINT}")
            optimizers.require_optimizer_setting(name, key, choices)
        require_choice(f"setting of {name}", key, choices)
        try:
            settings[key] = int(value) if value.isdecimal() else float(value)
        except ValueError as error:
            raise InputError(f"{key} in {spec!r} must be a number, got {value!r}.") from error
    return classes[name], settings


def build_config(option: str, spec: Any) -> Any:
    """Construct the optimizer or schedule config that `spec` describes."""
    cls, settings = parse_spec(option, spec)
    return cls(**settings)


def get_config_name(option: str, config: Any) -> str:
    """Return the key of the class of `config` in `CONFIG_CLASSES[option]`."""
    return next(name for name, cls in CONFIG_CLASSES[option].items() if type(config) is cls)


def format_spec(option: str, config: Any) -> str:
    """Format `config` as a string from which `build_config` constructs an equal object."""
    settings = [f"{key}={value + 0}" for key, value in vars(config).items() if value is not None]
    return ":".join(filter(None, [get_config_name(option, config), ",".join(settings)]))
