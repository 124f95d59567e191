"""Serialization of records under explicit keys, to JSON values and to pickle state.

`register_schema` binds a class's fields, by position, to literal keys. So renaming or moving a
class or a field changes nothing that is stored, and adding a field without a key fails at import.
Reordering fields requires reordering their keys.
"""

import json
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from functools import cache
from typing import Any, TypedDict, get_args, get_origin, get_type_hints

from msgspec import ValidationError, convert

from bpgpu.errors import ModelFileError
from bpgpu.storage.migration import install_setstate, register_old_path

FIELD_NAMES: dict[type, dict[str, str]] = {}
"""For each registered class, the field name of each stored key."""
TAGS: dict[type, str] = {}
"""The literal that identifies each registered class in pickle state."""
VARIANTS: dict[Any, Mapping[str, type]] = {}
"""For a union of registered classes, the class of each value of the stored key "kind"."""
_CLASSES: dict[str, type] = {}
_TAG_KEY = "bpgpu class"
_SCALAR_TYPES = {str, int, float, bool, type(None)}


def register_schema(cls: type, tag: str, keys: str) -> None:
    """Register the stored form of a dataclass, a named tuple or an enum.

    `keys` has one space-separated key for each field, in order; an enum's one field is its value.
    `tag` must never change. It is the path below `bpgpu` by which old pickles name the class.
    """
    names = [f.name for f in fields(cls)] if is_dataclass(cls) else getattr(cls, "_fields", None)
    FIELD_NAMES[cls] = dict(zip(keys.split(), names or ["value"], strict=True))
    TAGS[cls], _CLASSES[tag] = tag, cls
    register_old_path(cls, tag)
    if is_dataclass(cls) and "__setstate__" not in vars(cls):
        install_setstate(cls, FIELD_NAMES[cls])


def get_fields(record: Any, cls: type | None = None) -> dict[str, Any]:
    """Return a dict of the field values of `record`, keyed by the stored keys of `cls`.

    `cls` defaults to the class of `record`.
    """
    return {key: getattr(record, name) for key, name in FIELD_NAMES[cls or type(record)].items()}


def serialize(value: Any) -> Any:
    """Convert `value` and the registered records in it to the dicts, lists and scalars of JSON."""
    if type(value) in FIELD_NAMES:
        value = get_fields(value)
    if isinstance(value, dict):
        return {key: serialize(item) for key, item in value.items()}
    return [serialize(item) for item in value] if isinstance(value, tuple) else value


def deserialize(annotation: Any, value: Any, description: str) -> Any:
    """Invert `serialize`, and check each field's type. A field with a default may be absent.

    Raise a `ModelFileError` that names `description` if `value` does not match `annotation`.
    """
    try:
        json.dumps(value, allow_nan=False)
        return _convert_json(annotation, value)
    except (KeyError, TypeError, ValueError, ValidationError) as error:
        raise create_corruption_error(description, repr(error)) from error


def create_corruption_error(
    description: str, reason: str = "inconsistent values"
) -> ModelFileError:
    """Create the error for the stored field `description`, which is invalid for `reason`."""
    problem = f"the stored field {description!r} is invalid ({reason})"
    return ModelFileError(f"The model file is corrupt: {problem}.")


def encode_state(value: Any, memo: dict[int, Any]) -> Any:
    """Replace each registered record in `value` by a dict of its tag and its fields.

    `memo` holds the dicts by the `id` of their records, so that shared records stay shared.
    """
    if type(value) not in TAGS:
        return _map_items(encode_state, value, memo)
    if id(value) not in memo:
        memo[id(value)] = encode_state(get_fields(value), memo) | {_TAG_KEY: TAGS[type(value)]}
    return memo[id(value)]


def decode_state(value: Any, memo: dict[int, Any]) -> Any:
    """Restore the records that `encode_state` replaced with dicts in `value`.

    `memo` caches the restored records, so that shared records stay shared.
    """
    if type(value) is not dict or _TAG_KEY not in value:
        return _map_items(decode_state, value, memo)
    if id(value) not in memo:
        values = _map_items(decode_state, value, memo)
        memo[id(value)] = create_record(_CLASSES[value[_TAG_KEY]], values)
    return memo[id(value)]


def _map_items(function: Any, value: Any, memo: dict[int, Any]) -> Any:
    if type(value) is dict:
        return {key: function(item, memo) for key, item in value.items()}
    if type(value) in (list, tuple) and not _SCALAR_TYPES.issuperset(map(type, value)):
        return type(value)([function(item, memo) for item in value])
    return value


def create_record(cls: type, values: dict[str, Any]) -> Any:
    """Create an instance of `cls` from `values`, a dict in the format of `get_fields`.

    Unknown keys are ignored, and absent fields take their defaults.
    """
    return cls(**{name: values[key] for key, name in FIELD_NAMES[cls].items() if key in values})


def _convert_json(annotation: Any, value: Any) -> Any:
    if annotation in VARIANTS:
        annotation = VARIANTS[annotation][value["kind"]]
    if annotation in FIELD_NAMES:
        stored_type, nested = _create_stored_type(annotation)
        values = convert(value, stored_type)
        values |= {key: _convert_json(nested[key], values[key]) for key in nested.keys() & values}
        return create_record(annotation, values)
    if not _has_record(annotation):
        return convert(value, annotation)
    first, last = get_args(annotation)
    if get_origin(annotation) is tuple:
        return tuple(_convert_json(first, item) for item in convert(value, list))
    if get_origin(annotation) is dict:
        return {key: _convert_json(last, item) for key, item in convert(value, dict).items()}
    return None if value is None else _convert_json(first, value)  # It is `Record | None`.


@cache
def _create_stored_type(cls: type) -> tuple[Any, dict[str, Any]]:
    """Create a TypedDict for msgspec to check, and list the fields that hold further records."""
    hints = get_type_hints(cls)
    types = {key: hints[name] for key, name in FIELD_NAMES[cls].items()}
    nested = {key: annotation for key, annotation in types.items() if _has_record(annotation)}
    types |= dict.fromkeys(nested, Any)
    return TypedDict("Stored", types, total=False), nested  # type: ignore[operator]


def _has_record(annotation: Any) -> bool:
    return annotation in FIELD_NAMES or any(map(_has_record, get_args(annotation)))
