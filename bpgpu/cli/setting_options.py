"""Generate command-line options from the declarations of settings."""

from collections.abc import Callable, Iterator
from dataclasses import Field, fields
from functools import wraps
from inspect import Parameter, Signature, signature
from typing import Annotated, Any, NamedTuple, get_args, get_origin

from typer import Option

from bpgpu.config.declaration import get_declaration


class OptionGroup(NamedTuple):
    """Annotation that expands a command's parameter into one option per field of `settings_class`.

    The parameter receives a dict of the options that were specified. `only` and `exclude` are
    space-separated field names.
    """

    settings_class: Any
    only: str = ""
    exclude: str = ""

    def get_fields(self) -> list[Field[Any]]:
        exposed = [f for f in fields(self.settings_class) if get_declaration(f).metavar is not None]
        names = set(self.only.split() or (f.name for f in exposed)) - set(self.exclude.split())
        return [field for field in exposed if field.name in names]


def expand_setting_options(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap `command` so that Typer sees one parameter per option of each `OptionGroup`."""
    parameters: list[Parameter] = []
    groups = {}
    for name, parameter in signature(command).parameters.items():
        hint = parameter.annotation
        if get_origin(hint) is Annotated and isinstance(group := get_args(hint)[-1], OptionGroup):
            groups[name] = group.get_fields()
            parameters += map(_create_parameter, groups[name])
        else:
            parameters.append(parameter)

    @wraps(command)
    def run_command(**kwargs: Any) -> None:
        grouped = {name: dict(_pop_settings(kwargs, group)) for name, group in groups.items()}
        command(**kwargs, **grouped)

    run_command.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run_command


def _create_parameter(field: Field[Any]) -> Parameter:
    spec = get_declaration(field)
    scalar_type = next((cls for cls in (bool, int, float) if field.type in (cls, cls | None)), str)
    value_type: Any = list[str] if field.default == () else str if spec.parser else scalar_type
    flags = spec.flags or [_format_flag(field)]
    option = Option(*flags, help=spec.help, metavar=spec.metavar or None, show_default=False)
    annotation = Annotated[value_type | None, option]
    return Parameter(field.name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _pop_settings(kwargs: dict[str, Any], group: list[Field[Any]]) -> Iterator[tuple[str, Any]]:
    """Pop each field of `group` from `kwargs`, and yield (name, parsed value) if it is not None."""
    for field in group:
        value, parser = kwargs.pop(field.name), get_declaration(field).parser
        if value is not None:
            yield field.name, parser(_format_flag(field), value) if parser else value


def _format_flag(field: Field[Any]) -> str:
    return "--" + field.name.replace("_", "-")
