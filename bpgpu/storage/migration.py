"""Loading the pickles of earlier versions, which name internal classes.

Such a pickle refers to each class by its module and name at that time, and holds its `vars()`.
Those field names are the keys of today's schema, so two things suffice: resolve each old class
path to the current class, and restore instances by key. Current pickles need neither.
"""

import sys
from collections.abc import Mapping
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

_MOVED_MODULES = {
    **dict.fromkeys(["learning", "learning.rules"], "optim.optimizers"),
    "learning.rate_control": "optim.rate_control",
    "learning.schedules": "optim.schedules",
    "model.selection": "fitting.model_selection",
    "settings": "model.schema",
}
"""The current path of each old module that a pickle can import before `register_schema` has run."""


def install_module_stubs() -> None:
    """Make each key of `_MOVED_MODULES` importable, without importing its replacement yet."""
    for old_name, new_name in _MOVED_MODULES.items():
        stub = sys.modules.setdefault(f"bpgpu.{old_name}", ModuleType(f"bpgpu.{old_name}"))
        vars(stub)["__getattr__"] = partial(_import_class, f"bpgpu.{new_name}")


def _import_class(module_name: str, class_name: str) -> Any:
    # Tools that scan sys.modules probe lowercase attributes, which must not trigger an import.
    if not class_name[:1].isupper():
        raise AttributeError(class_name)
    return getattr(import_module(module_name), class_name)


def register_old_path(cls: type, path: str) -> None:
    """Make `bpgpu.<path>` resolve to `cls`, through a stub if that module no longer exists."""
    module_name, _, class_name = f"bpgpu.{path}".rpartition(".")
    try:
        module = import_module(module_name)
    except ModuleNotFoundError:
        module = sys.modules[module_name] = ModuleType(module_name)
    vars(module).setdefault(class_name, cls)


def install_setstate(cls: Any, field_names: Mapping[str, str]) -> None:
    """Add a `__setstate__` to the dataclass `cls` that maps stored keys through `field_names`.

    Fields that are absent from the state take their defaults, and cached properties are dropped.
    """
    current_names = {name: name for name in field_names.values()}

    def set_state(self: Any, state: dict[str, Any]) -> None:
        if type(self) is not cls:  # A user's subclass may have attributes of its own.
            return vars(self).update(state)
        names = current_names if state.keys() >= current_names.keys() else field_names
        self.__init__(**{name: state[key] for key, name in names.items() if key in state})

    cls.__setstate__ = set_state
