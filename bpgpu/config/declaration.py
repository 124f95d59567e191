"""Declare settings as dataclass fields, and validate keyword arguments against them.

The Python functions, the estimators and the CLI options are all derived from these fields. This
module has no slow imports, so that `--help` starts quickly.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import Field, field, fields
from typing import Any, NamedTuple

from bpgpu.errors import InputError, require_choice

SETTING_SYNONYMS = {
    "transfer": "activation activations activation_function nonlinearity",
    "learn_rate": "lr learning_rate learning_rate_init eta",
    "loss": "objective criterion loss_function",
    "rule": "optimizer optimiser solver",
    "schedule": "scheduler lr_scheduler",
    "hidden": "hidden_layer_sizes hidden_layers hidden_sizes layers units",
    "epochs": "max_iter max_epochs n_epochs num_epochs iterations",
    "members": "ensemble ensemble_size n_estimators",
    "weight_decay": "alpha l2 regularization regularisation",
    "patience": "early_stopping n_iter_no_change",
    "validation": "validation_fraction validation_split",
    "weights": "sample_weight sample_weights",
    "pattern_weights": "sample_weight sample_weights",
    "class_weights": "class_weight",
    "missing": "na_values missing_values",
    "categories": "cat_features categorical_features",
    "seed": "random_state random_seed",
    "threads": "n_jobs num_threads",
    "precision": "dtype",
}
"""For each setting, the space-separated names that other libraries use for it."""

_ARRAY_EQUIVALENTS = {
    "transfer": "a Network's 'transfer'",
    "learn_rate": "a schedule's 'learn_rate', as in schedule=bpgpu.Constant(0.01)",
    "weight_decay": "a rule's 'weight_decay', as in rule=bpgpu.Adam(weight_decay=0.01)",
}
"""The equivalents, in the array API, of settings that only the table API accepts."""


class Declaration(NamedTuple):
    """A setting's metadata, other than its name, type and default."""

    help: str
    metavar: str | None = None
    """The value's placeholder in `--help`: "" for a flag, None if the setting has no option."""
    validator: Callable[[str, Any], object] | None = None
    """Takes (name, value) and raises if the value is invalid. May return a normalized value."""
    parser: Callable[[str, Any], object] | None = None
    """Takes (option, text) from the command line and returns the value."""
    flags: tuple[str, ...] = ()
    """The option's names, if they are not derived from the setting's name."""
    per_member: bool = False
    """Whether `train_many` accepts a list with one value per member."""


def setting(default: Any, *args: Any, **kwargs: Any) -> Any:
    """Return a dataclass field with `default`; the other arguments go to its `Declaration`.

    Like `dataclasses.field`, this is a field specifier.
    """
    return field(default=default, metadata={Declaration: Declaration(*args, **kwargs)})


def get_declaration(setting_field: Field[Any]) -> Declaration:
    """Return the `Declaration` in the metadata of `setting_field`."""
    return setting_field.metadata[Declaration]


def parse_settings(
    settings: Mapping[str, Any],
    *groups: Any,
    extra_names: tuple[str, ...] = (),
    allow_lists: bool = False,
) -> list[Any]:
    """Validate `settings` and return one instance of each dataclass in `groups`.

    A value of None selects the default. `extra_names` are the caller's other parameters, which an
    error may suggest. `allow_lists` permits one value per member where the declaration supports it.
    """
    names = [item.name for group in groups for item in fields(group)]
    for name in settings.keys() - set(names):
        raise_unknown_setting(name, [*names, *extra_names])
    instances = []
    for group in groups:
        specified = (f for f in fields(group) if settings.get(f.name) is not None)
        values = {f.name: _validate_value(f, settings[f.name], allow_lists) for f in specified}
        instances.append(group(**values))
    return instances


def resolve_synonym(name: str, choices: Any) -> str | None:
    """Return the setting in `choices` that other libraries call `name`; None if none matches."""
    return next((key for key in choices if name in SETTING_SYNONYMS.get(key, "").split()), None)


def raise_unknown_setting(name: str, choices: Any) -> None:
    """Raise `InputError` for a `name` not in `choices`, and suggest the intended setting."""
    canonical = resolve_synonym(name, choices) or resolve_synonym(name, SETTING_SYNONYMS) or name
    for synonym in canonical, *SETTING_SYNONYMS.get(canonical, "").split():
        if synonym in choices:
            raise InputError(f"Unknown setting {name!r}. In bpgpu it is {synonym!r}.")
    if equivalent := _ARRAY_EQUIVALENTS.get(canonical):
        raise InputError(f"Unknown setting {name!r}. For arrays, use {equivalent}.")
    require_choice("setting", name, choices)


def _validate_value(setting_field: Field[Any], value: Any, allow_lists: bool) -> Any:
    spec = get_declaration(setting_field)
    if type(value).__module__ == "numpy":
        value = value.tolist()
    if spec.validator is None:
        return value
    if allow_lists and spec.per_member and isinstance(value, list | tuple):
        return [None if x is None else _validate_value(setting_field, x, False) for x in value]
    normalized = spec.validator(setting_field.name, value)
    return value if normalized is None else normalized


def to_tuple(value: object) -> tuple:
    """Convert `value` to a tuple: empty for None, and with one item for a scalar or a string."""
    if value is None:
        return ()
    return tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)


def split_commas(option: str, values: Iterable[str]) -> list[str]:
    """Split each of a repeated option's `values` at commas, and return the stripped parts."""
    return [part.strip() for value in values for part in value.split(",")]
