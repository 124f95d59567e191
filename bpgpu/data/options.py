"""Options for file parsing and column handling. Each field is also a command-line option."""

import os
from dataclasses import dataclass, fields, replace
from typing import Literal

from bpgpu.config.declaration import setting, split_commas, to_tuple
from bpgpu.errors import InputError, format_option, require_choice
from bpgpu.storage.files import PathLike

Selector = str | int
Task = Literal["regression", "classification"]

TASKS = ("regression", "classification")
SCALINGS = ("standard", "qnet", "none")
TARGET_SCALINGS = ("robust", "log", "mean", "unit", *SCALINGS)
DATE_ORDERS = ("day-first", "month-first", "year-first")

SPACES = " "
MIXED = "mixed"
_SEPARATOR_NAMES = {"comma": ",", "semicolon": ";", "tab": "\t", "\\t": "\t", "space": SPACES}


@dataclass(frozen=True)
class ReadOptions:
    """Options for parsing a table file. An option that is None is detected from the content.

    Parameters
    ----------
    separator : str, optional
        The field delimiter: one ASCII character, or "comma", "semicolon", "tab", "space" (runs of
        whitespace) or "mixed" (any mix of spaces, commas and tabs).
    decimal : {".", ","}, optional
        The decimal mark.
    encoding : str, optional
        The character encoding, such as "cp1251". By default, text must be UTF-8, or UTF-16 with a
        byte order mark.
    header : bool, optional
        Whether the first row contains column names.
    sheet : str or int, optional
        The worksheet's name or 1-based number. The default is the first visible worksheet that
        contains a table.
    targets_file : str or path-like, optional
        A second file with one row of targets for each input row.
    date_order : {"day-first", "month-first", "year-first"}, optional
        The field order of ambiguous dates such as 01/02/2024.
    skip_lines : int, default 0
        The number of lines to skip at the start of the file.

    Attributes
    ----------
    separator, decimal, encoding, header, sheet, targets_file, date_order, skip_lines
        The parameters, read-only. A separator name is converted to its character, and
        `targets_file` to a string.

    Raises
    ------
    InputError
        If `separator`, `decimal`, `date_order` or `skip_lines` is invalid.

    Examples
    --------
    >>> import bpgpu
    >>> bpgpu.ReadOptions(separator="semicolon", decimal=",").separator
    ';'
    """

    separator: str | None = setting(
        None, "One character, or comma, semicolon, tab, space or mixed.", "SEP"
    )
    decimal: str | None = setting(None, "The decimal mark: . or ,", "MARK")
    encoding: str | None = setting(None, "The character encoding, such as cp1251.", "NAME")
    header: bool | None = setting(
        None, "Whether the first row is a header.", "", flags=("--header/--no-header",)
    )
    sheet: str | int | None = setting(None, "A worksheet name or 1-based number.", "SHEET")
    targets_file: PathLike | None = setting(None, "A second file with the targets.", "FILE")
    date_order: str | None = setting(None, "day-first, month-first or year-first.", "ORDER")
    skip_lines: int = setting(0, "Lines to skip at the top of the file.", "N")

    def __post_init__(self) -> None:
        if self.separator is not None:
            separator = _SEPARATOR_NAMES.get(self.separator, self.separator)
            is_valid = len(separator) == 1 and separator.isascii() and separator not in '"\r\n\0'
            if not is_valid and separator != MIXED:
                expected = "one ASCII character, or comma, semicolon, tab, space or mixed"
                raise InputError(f"{format_option('separator', separator)} must be {expected}.")
            object.__setattr__(self, "separator", separator)
        if self.decimal not in (None, ".", ","):
            raise InputError(f"{format_option('decimal', self.decimal)} must be '.' or ','.")
        if self.skip_lines < 0:
            raise InputError(f"{format_option('skip_lines', self.skip_lines)} cannot be negative.")
        if self.date_order is not None:
            require_choice("date order", self.date_order, DATE_ORDERS)
        if self.targets_file is not None:
            object.__setattr__(self, "targets_file", os.fspath(self.targets_file))

    def to_shared_options(self) -> "SharedOptions":
        """Return these options for a second file that contains its own targets."""
        return replace(SharedOptions(**vars(self)), targets_file=None)


class SharedOptions(ReadOptions):
    """Options inherited from another file. Those that do not apply to the format are ignored."""


@dataclass(frozen=True)
class ColumnOptions:
    """Column selection, column types and scaling.

    `inputs`, `drop` and `categories` contain names, 1-based numbers, ranges such as "2-5", or
    "last". `missing` adds missing-value markers, and `not_missing` makes default markers such as
    "NA" valid labels. `task` is inferred from the targets if None. `input_scaling` and
    `target_scaling` name the scaling methods.
    """

    inputs: tuple[Selector, ...] = setting((), "Use only these columns.", "COLUMNS")
    drop: tuple[Selector, ...] = setting((), "Exclude these columns.", "COLUMNS")
    categories: tuple[Selector, ...] = setting((), "Treat these as categorical.", "COLUMNS")
    missing: tuple[str | float, ...] = setting(
        (), "Codes for a missing value, such as -200.", "CODES", parser=split_commas
    )
    task: Task | None = setting(None, "regression or classification; inferred if unset.", "TASK")
    input_scaling: str = setting("robust", "robust, standard, qnet (0.15..0.85) or none.", "NAME")
    target_scaling: str = setting(
        "robust", "robust, log, standard (no bounds or clipping), mean, unit, qnet or none.", "NAME"
    )
    not_missing: tuple[str, ...] = setting(
        (), "Codes, such as NA, to treat as valid values.", "CODES", parser=split_commas
    )

    def __post_init__(self) -> None:
        for name in (field.name for field in fields(self) if field.default == ()):
            object.__setattr__(self, name, to_tuple(getattr(self, name)))
        if self.task is not None:
            require_choice("task", self.task, TASKS)
        require_choice("input scaling", self.input_scaling, ("robust", *SCALINGS))
        require_choice("target scaling", self.target_scaling, TARGET_SCALINGS)
