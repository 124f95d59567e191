"""Validators for parameter values.

Each takes the parameter's `name` and its `value`, and raises `InputError` with both in the message.
"""

import math
from collections.abc import Callable
from numbers import Integral, Real
from typing import NoReturn

from bpgpu.errors import InputError, format_parameter, require_choice


def require_number(
    name: str, value: object, low: float, high: float = math.inf, brackets: str = "[)"
) -> None:
    """Require a real number between `low` and `high`.

    `brackets` is interval notation: "[" or "]" includes that bound, and "(" or ")" excludes it.
    """
    number = float(value) if isinstance(value, Real) else math.nan
    is_above_low = number >= low if brackets[0] == "[" else number > low
    if not (is_above_low and (number <= high if brackets[1] == "]" else number < high)):
        bounds = f"{'at least' if brackets[0] == '[' else 'above'} {low:g}"
        if high < math.inf:
            bounds += f" and {'at most' if brackets[1] == ']' else 'below'} {high:g}"
        raise_invalid_value(name, value, f"a finite number {bounds}")


def require_positive(name: str, value: object) -> None:
    """Require a finite number greater than 0."""
    require_number(name, value, 0, brackets="()")


def require_count(name: str, value: object, minimum: int = 1) -> None:
    """Require an integer of at least `minimum` and below 2**62."""
    if not (isinstance(value, Integral) and minimum <= int(value) < 2**62):
        raise_invalid_value(name, value, f"an integer of at least {minimum}")


def require_seed(name: str, value: object) -> None:
    """Require a non-negative integer that fits in 63 bits."""
    if not (isinstance(value, Integral) and 0 <= int(value) < 2**63):
        raise_invalid_value(name, value, "an integer from 0 to 2**63 - 1")


def require_callable(name: str, value: object) -> None:
    """Require a callable `value`."""
    if not callable(value):
        raise_invalid_value(name, value, "callable")


def create_choice_validator(*choices: str) -> Callable[[str, object], None]:
    """Return a validator that accepts only the strings in `choices`."""
    return lambda name, value: require_choice(name, value, choices)


def raise_invalid_value(name: str, value: object, expected: str) -> NoReturn:
    """Raise `InputError` with the parameter's `name`, what was `expected`, and its `value`."""
    raise InputError(f"{format_parameter(name)} must be {expected}, got {value!r}.")
