"""Exception classes, and helpers that validate input and format error messages."""

import difflib
import importlib
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType

# None outside the CLI. A global and not a ContextVar, because worker threads also format messages.
_command_line_options: set[str] | None = None


class BpgpuError(Exception):
    """Base class of the exceptions that bpgpu raises deliberately.

    Any other exception type indicates a bug in bpgpu or a failure of the operating system.

    Examples
    --------
    >>> import bpgpu
    >>> try:
    ...     bpgpu.Network([3, 0, 1])
    ... except bpgpu.BpgpuError as error:
    ...     print(type(error).__name__)
    InputError
    """


class InputError(BpgpuError, ValueError):
    """Invalid data or settings. Also a `ValueError`.

    The message names the parameter and its value, or the file, row and column.

    Examples
    --------
    >>> import bpgpu
    >>> try:
    ...     bpgpu.Adam(beta1=2)
    ... except bpgpu.InputError as error:
    ...     print(error)
    beta1 must be a finite number at least 0 and below 1, got 2.
    """


class ModelFileError(InputError):
    """A model or checkpoint file that is corrupt, in another format, or from a newer version.

    Raised by `load` and when resuming from a checkpoint.

    Examples
    --------
    >>> import bpgpu
    >>> issubclass(bpgpu.ModelFileError, bpgpu.InputError)
    True
    """


class BackendError(BpgpuError, RuntimeError):
    """A backend is unavailable, lacks a feature, or fails its comparison with the reference.

    Also a `RuntimeError`. Catch it to fall back from `backend="cuda"` to `backend="cpu"`.

    Examples
    --------
    >>> import bpgpu
    >>> issubclass(bpgpu.BackendError, RuntimeError)
    True
    """


class NoGpuError(BackendError):
    """No NVIDIA GPU is available, or CuPy is not installed."""


class DivergenceError(BpgpuError, ArithmeticError):
    """Training diverged before producing usable weights. Also an `ArithmeticError`.

    Lower the learning rate, or scale the inputs and targets.

    Examples
    --------
    >>> import bpgpu
    >>> issubclass(bpgpu.DivergenceError, ArithmeticError)
    True
    """


class MissingLibraryError(BpgpuError, ImportError):
    """An optional dependency is not installed. Also an `ImportError`."""


def require(condition: object, message: str) -> None:
    """Raise `InputError(message)` if `condition` is false."""
    if not condition:
        raise InputError(message)


def require_choice(name: str, value: object, choices: Collection[str], note: str = "") -> None:
    """Require `value` to be one of `choices`; the error suggests the closest match.

    `name` is the parameter's name, and `note` is appended to the list of choices.
    """
    if isinstance(value, str) and value in choices:
        return
    matches = difflib.get_close_matches(str(value), choices, n=1)
    hint = f" Did you mean {matches[0]!r}?" if matches else ""
    label = name if (option := format_parameter(name)) == name else f"{option} value"
    raise InputError(f"Unknown {label} {value!r}. Choose from: {', '.join(choices)}{note}.{hint}")


def import_extra(module: str, extra: str) -> ModuleType:
    """Import the optional `module`, or raise `MissingLibraryError` with the `extra` to install."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        hint = f'Install it from bpgpu\'s source directory with: pip install ".[{extra}]"'
        raise MissingLibraryError(f"Cannot import {module.partition('.')[0]}. {hint}") from error


def format_names(names: Iterable[object], max_count: int = 6) -> str:
    """Join up to `max_count` of `names` for a message, quoted to escape control characters."""
    names = list(names)
    text = ", ".join(quote_value(name) for name in names[:max_count])
    return text + (f" and {len(names) - max_count:,} more" if len(names) > max_count else "")


def quote_value(value: object) -> str:
    """Return `repr(value)` for a message, truncating a string to 60 characters."""
    return repr(value[:57] + "..." if isinstance(value, str) and len(value) > 60 else value)


def format_count(count: int, noun: str) -> str:
    """Return `count` with `noun` pluralized as needed: "1 row" or "2 rows"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_option(name: str, value: object = None) -> str:
    """Format a setting, and optionally its value, in the caller's syntax.

    The result is `--target-scaling standard` on the command line, and `target_scaling='standard'`
    in Python. Without a value it is `--target-scaling` or `target_scaling=`. On the command line,
    True and False give the flags `--header` and `--no-header`.
    """
    if _command_line_options is None:
        return f"{name}={'' if value is None else quote_value(value)}"
    option = "--" + name.replace("_", "-")
    if value is None or isinstance(value, bool):
        return option.replace("--", "--no-", 1) if value is False else option
    return f"{option} {value if re.fullmatch(r'[\w.,:=+-]+', str(value)) else quote_value(value)}"


def format_parameter(name: str) -> str:
    """Return `name` as an option, such as `--batch-size`, if the command line has that option.

    Any other `name`, such as a field of `--rule` or of a model file, is returned unchanged.
    """
    option = "--" + re.sub("[_ ]", "-", name)
    return option if option in (_command_line_options or ()) else name


@contextmanager
def use_command_line_syntax(options: Iterable[str] = ()) -> Iterator[None]:
    """Format settings as command-line options inside the context.

    `options` are those on the command line, such as "--epochs", for `format_parameter`.
    """
    global _command_line_options
    _command_line_options = set(options)
    try:
        yield
    finally:
        _command_line_options = None
