"""The fitted mapping between table columns and network inputs and outputs."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import DTypeLike

from bpgpu.config.checks import require_number
from bpgpu.data.cell_parsing import MissingCodes
from bpgpu.data.encoding.columns import Column, InputColumn, TargetColumn, UnusedColumn
from bpgpu.data.encoding.heads import ClassificationHead, Head, RegressionHead
from bpgpu.data.encoding.input_encoder import SMALL_BATCH_ROWS, InputEncoder
from bpgpu.data.encoding.type_inference import infer_inputs, infer_targets
from bpgpu.data.names import ColumnIndex, ExactName, Label, to_pandas_label
from bpgpu.data.options import DATE_ORDERS, ColumnOptions, Selector, Task
from bpgpu.data.summary import ColumnRoles, Summary, summarize_table
from bpgpu.data.table import GROUP_COLUMN, Table, to_table
from bpgpu.errors import InputError, format_names, format_option, quote_value, require
from bpgpu.runtime.data_warnings import DataWarnings

_TWO_CAPITALS = re.compile("[A-Z]{2}")
_MAX_LINES = 16
_PLURALS = {"number": "numbers", "date": "dates", "category": "categories"}


@dataclass(frozen=True)
class Encoding:
    """The fitted mapping from table columns to network inputs and targets, and back.

    Create one with `fit_encoding`, or read it from `Model.encoding`.

    Attributes
    ----------
    inputs : tuple of NumberColumn or CategoryColumn
        The input columns, in feature order.
    targets : tuple of NumberColumn or ClassColumn
        The target columns.
    unused : tuple of UnusedColumn
        The excluded columns, each with its reason.
    names : tuple of str
        All column names of the training table.
    has_names : bool
        Whether `names` came from the data rather than being generated.
    missing_markers : MissingCodes
        The user-specified missing-value markers.
    decimal : str
        The decimal mark of the training table, used when a later file is ambiguous.
    date_order : str or None
        The date order of the training table, used likewise.
    has_integer_labels : bool
        Whether the training table was a DataFrame with integer column labels.

    Examples
    --------
    >>> from bpgpu.data.encoding import fit_encoding
    >>> encoding = fit_encoding({"x": [1.5, 2.5, 4.0], "y": ["a", "b", "a"]}, ["y"])
    >>> encoding.task, encoding.classes
    ('classification', ('a', 'b'))
    """

    inputs: tuple[InputColumn, ...]
    targets: tuple[TargetColumn, ...]
    unused: tuple[UnusedColumn, ...]
    names: tuple[str, ...]
    has_names: bool
    missing_markers: MissingCodes
    decimal: str
    date_order: str | None
    has_integer_labels: bool = False

    @classmethod
    def from_summary(cls, summary: Summary) -> "Encoding":
        """Infer the type and scaling of every column from `summary`.

        Parameters
        ----------
        summary : Summary
            The statistics of the training rows; see `bpgpu.data.summary`.

        Returns
        -------
        Encoding

        Raises
        ------
        InputError
            If `summary` has no rows or no usable input column, or a column has invalid values.
        """
        roles, table = summary.roles, summary.roles.table
        if not summary.row_count:
            target_names = format_names(roles.targets)
            raise InputError(f"No row of {table.origin} has a value for the target {target_names}.")
        targets = infer_targets(summary)
        inputs, unused = infer_inputs(summary)
        styles = (c.date_style for c in inputs if c.kind == "date")
        explicit = (style.order for style in styles if style and style.order in DATE_ORDERS)
        return cls(
            inputs=tuple(inputs),
            targets=tuple(targets),
            unused=tuple(unused),
            names=tuple(table.names),
            has_names=table.has_names,
            missing_markers=roles.missing_markers,
            decimal=table.decimal,
            date_order=table.date_order or next(explicit, None),
            has_integer_labels=table.has_integer_labels,
        )

    @property
    def target_names(self) -> tuple[str, ...]:
        """The names of the target columns."""
        return tuple(target.name for target in self.targets)

    @property
    def classes(self) -> tuple[Label, ...]:
        """The sorted class labels, one per output unit. Empty for regression."""
        return self.targets[0].classes if self.targets[0].kind == "class" else ()

    @property
    def threshold(self) -> float | None:
        """The decision threshold for binary classification, or None if none is set."""
        return getattr(self.targets[0], "threshold", None)

    @cached_property
    def head(self) -> Head:
        """The head that encodes, decodes and scores the targets."""
        targets: Any = self.targets
        return ClassificationHead(targets[0]) if self.classes else RegressionHead(targets)

    @property
    def task(self) -> Task:
        """The task: "regression" or "classification"."""
        return self.head.task

    @property
    def missing_options(self) -> ColumnOptions:
        """Column options that apply the same missing-value markers to another table."""
        markers = self.missing_markers
        return ColumnOptions(missing=markers.missing, not_missing=markers.not_missing)

    @property
    def input_count(self) -> int:
        """The number of encoded input features."""
        return self.inputs[-1].slice.stop

    @property
    def output_count(self) -> int:
        """The number of output units."""
        return len(self.classes or self.targets)

    def with_threshold(self, threshold: float | None) -> "Encoding":
        """Return a copy with the binary decision `threshold`, in (0, 1). None removes it."""
        actual = len(self.classes) or f"numeric values (see {format_option('task')})"
        require(len(self.classes) == 2, f"threshold requires two classes; the target has {actual}.")
        if threshold is not None:
            require_number("threshold", threshold, 0, 1, "()")
        target: Any = self.targets[0]
        return replace(self, targets=(replace(target, threshold=threshold and float(threshold)),))

    def encode_inputs(
        self, data: Any, dtype: DTypeLike | None = np.float32, warnings: DataWarnings | None = None
    ) -> np.ndarray:
        """Encode the input columns of `data` as network inputs.

        Columns are matched by name if both `data` and the training table have names, and otherwise
        by position.

        Parameters
        ----------
        data : Table, DataFrame, dict of columns, list of rows or 2-D array
            The rows to encode.
        dtype : numpy dtype or None, default numpy.float32
            The result type. None selects float64 for up to 32 rows, and float32 for more.
        warnings : DataWarnings, optional
            A collector for counts of missing values, unseen categories and out-of-range values. By
            default they are logged as warnings.

        Returns
        -------
        numpy.ndarray of shape (rows, input_count)
            The encoded samples, all finite.

        Raises
        ------
        InputError
            If an input column is absent, or a cell is infinite or cannot be parsed.

        Examples
        --------
        >>> from bpgpu.data.encoding import fit_encoding
        >>> encoding = fit_encoding({"x": [1.5, 3.5], "y": ["a", "b"]}, ["y"])
        >>> encoding.encode_inputs({"x": [2.5, 3.5]}).tolist()
        [[0.0], [1.0]]
        """

        def get_dtype(rows: Any) -> DTypeLike:
            return dtype or (np.float64 if len(rows) <= SMALL_BATCH_ROWS else np.float32)

        encoder, is_array = self._encoder, type(data) in (np.ndarray, np.memmap)
        is_array = is_array and data.ndim == 2 and data.dtype.kind in "fiub"
        samples = encoder.encode_small_array(data, get_dtype(data)) if is_array else None
        if samples is None and (batch := self._to_small_rows(data)):
            samples = encoder.encode_small_rows(*batch, get_dtype(data))
        if samples is not None:
            return samples
        collector = warnings or DataWarnings()
        if is_array and encoder.accepts_arrays:
            positions = self._get_positions(data.shape)
            samples = encoder.encode_array(data, positions, get_dtype(data), collector)
        else:
            sources = self.find_input_columns(table := to_table(data, "the inputs"))
            samples = encoder.encode_table(table, sources, get_dtype(table), collector)
        if warnings is None:
            collector.emit()
        return samples

    def read_numeric_inputs(self, data: Any) -> list[np.ndarray]:
        """Return the values of each numeric or date input in `data`, with NaN for missing."""
        table = to_table(data, "the inputs")
        return self._encoder.read_columns(table, self.find_input_columns(table))[1]

    def read_targets(self, data: Any) -> np.ndarray:
        """Return the targets of `data` in their original units.

        The result is float64 (rows, targets) for regression, or (rows,) class indices with -1 for a
        class unseen in training.
        """
        names = self.find_target_columns(table := to_table(data))
        cells = [table.get_cells(name, self.missing_markers) for name in names]
        return self.head.read_targets(cells, table.is_typed)

    def encode_targets(self, data: Any, dtype: DTypeLike = np.float32) -> np.ndarray:
        """Encode the target columns of `data` as expected network outputs.

        Parameters
        ----------
        data : Table, DataFrame, dict of columns, list of rows or 2-D array
            Rows that include the target columns.
        dtype : numpy dtype, default numpy.float32
            The result type.

        Returns
        -------
        numpy.ndarray of shape (rows, output_count)
            Scaled values for regression, or one-hot rows for classification.

        Raises
        ------
        InputError
            If a target column is absent, or a target value is missing or cannot be parsed.

        Examples
        --------
        >>> from bpgpu.data.encoding import fit_encoding
        >>> data = {"x": [1.5, 3.5], "y": ["a", "b"]}
        >>> fit_encoding(data, ["y"]).encode_targets(data).tolist()
        [[1.0, 0.0], [0.0, 1.0]]
        """
        return self.head.encode(self.read_targets(data), dtype)

    def find_target_columns(self, table: Table) -> list[str]:
        """Return the names that the target columns have in `table`."""
        if len(table.default_targets) == len(self.targets):
            names = ColumnIndex(table.names, table.origin)
            if not all(map(names.find_column, self.target_names)):
                return list(map(ExactName, table.default_targets))
        sources = self._match_columns(table, self.target_names)
        return [ExactName(sources[name]) for name in self.target_names]

    def find_input_columns(self, table: Table) -> Mapping[str, str]:
        """Map each input column's training name to its name in `table`."""
        return self._match_columns(table, [column.name for column in self.inputs])

    def describe(self) -> list[str]:
        """Describe the inferred type and encoding of each column.

        Returns
        -------
        list of str
            Lines for the targets, the inputs and the excluded columns. More than 16 inputs or
            targets are grouped by type.

        Examples
        --------
        >>> from bpgpu.data.encoding import fit_encoding
        >>> fit_encoding({"x": [1.5, 3.5], "y": ["a", "b"]}, ["y"]).describe()
        ["Target 'y': 2 classes ('a', 'b')", "Input 'x': numbers from 1.5 to 3.5"]
        """
        reasons = defaultdict(list)
        for column in self.unused:
            reasons[column.reason].append(column.name)
        lines = _describe_columns("Target", self.targets) + _describe_columns("Input", self.inputs)
        lines += [f"Excluded {format_names(names)}: {reason}" for reason, names in reasons.items()]
        return lines

    @cached_property
    def positions_by_width(self) -> dict[int, dict[str, int]]:
        """The column indices by name, for each accepted column count of an unnamed table."""
        used, targets = [column.name for column in self.inputs], set(self.target_names)
        eligible = {*used, *(column.name for column in self.unused if column.reason != "as asked")}
        all_names = [name for name in self.names if name != GROUP_COLUMN]
        others = [name for name in all_names if name not in targets]
        choices = used, [name for name in all_names if name in eligible], others, all_names
        return {len(names): {name: index for index, name in enumerate(names)} for names in choices}

    def __getstate__(self) -> dict[str, Any]:
        """Return only the fields, so that cached properties do not change the pickle."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @cached_property
    def _encoder(self) -> InputEncoder:
        return InputEncoder(self.inputs, self._constants, self.missing_markers, self.date_order)

    @cached_property
    def _constants(self) -> dict[str, float | str]:
        return {c.name: c.constant for c in self.unused if c.constant is not None}

    def _to_small_rows(self, data: Any) -> tuple[list[list], Mapping[str, int]] | None:
        """Return the rows of a small batch `data` as lists, and a map of column names to indices.

        Return None if the type or size of `data` requires the general encoding path.
        """
        is_rows = type(data) in (list, pd.DataFrame, np.ndarray) and getattr(data, "ndim", 2) == 2
        if not (is_rows and 0 < len(data) <= SMALL_BATCH_ROWS):
            return None
        if type(data) is pd.DataFrame:
            indices = {name: index for index, name in enumerate(data.columns.tolist())}
            is_supported = self.has_names and len(indices) == len(data.columns)
            return (data.to_numpy().tolist(), indices) if is_supported else None
        rows = data if type(data) is list else data.tolist()
        if any(type(row) is not list or len(row) != len(rows[0]) for row in rows):
            return None
        return rows, self.positions_by_width.get(len(rows[0]), {})

    def _get_positions(self, shape: tuple[int, ...], origin: str = "the inputs") -> dict[str, int]:
        if shape[1] in self.positions_by_width:
            return self.positions_by_width[shape[1]]
        expected = [name for name in self.names if name not in (*self.target_names, GROUP_COLUMN)]
        problem = f"The shape of {origin} is {shape}, but the model expects"
        expected_shape = shape[0], len(expected)
        raise InputError(f"{problem} {expected_shape}: columns {format_names(expected)}.")

    def _match_columns(self, table: Table, required: Sequence[str]) -> Mapping[str, str]:
        """Map training column names to their names in `table`, which must have all of `required`.

        Integer labels are treated as positions unless they are the model's own labels. A column "X"
        cannot substitute for "x" if the training table had both.
        """
        names, by_label = [name for name in table.names if name != GROUP_COLUMN], {}
        if table.has_integer_labels:
            table_names = {to_pandas_label(name): name for name in names}
            matches = ((name, table_names.get(to_pandas_label(name))) for name in self.names)
            by_label = {name: match for name, match in matches if match is not None}
        is_complete = self.has_names and all(name in by_label for name in required)
        uses_labels = is_complete or (self.has_integer_labels and table.has_names)
        if table.has_integer_labels and uses_labels:
            sources = by_label
        elif self.has_names and table.has_names and not table.has_integer_labels:
            index, reserved = ColumnIndex(names, table.origin), set(self.names)
            matches = ((name, index.find_column(name)) for name in [*required, *self._constants])
            sources = {a: b for a, b in matches if b is not None and (a == b or b not in reserved)}
        else:
            positions = self._get_positions((len(table), len(names)), table.origin)
            sources = {name: names[index] for name, index in positions.items()}
        if missing_names := [name for name in required if name not in sources]:
            columns = format_names(missing_names, 20)
            problem = f"Required columns are missing from {table.origin}: {columns}"
            raise InputError(f"{problem}. Its columns are {format_names(names, 20)}.")
        return sources


def fit_encoding(
    table: Any, targets: Sequence[Selector], options: ColumnOptions | None = None
) -> Encoding:
    """Infer the type of each column and fit its scaling.

    Parameters
    ----------
    table : Table, DataFrame, dict of columns, list of rows or 2-D array
        The training rows only, so that the statistics do not leak validation data.
    targets : sequence of str or int
        Target column names or 1-based numbers.
    options : ColumnOptions, optional
        Column selection, column types, missing-value markers and scaling methods.

    Returns
    -------
    Encoding

    Raises
    ------
    InputError
        If a target does not exist, no column is usable as an input, or a column has invalid values.

    Examples
    --------
    >>> from bpgpu.data.encoding import fit_encoding
    >>> data = {"x": [1.5, 2.5, 4.0], "color": ["red", "blue", "red"], "y": [0.1, 0.4, 0.3]}
    >>> fit_encoding(data, ["y"]).encode_inputs(data).shape
    (3, 3)
    """
    return Encoding.from_summary(summarize_table(to_table(table), targets, options))


def get_target_mask(
    table: Table, targets: Sequence[Selector], options: ColumnOptions, warnings: DataWarnings
) -> np.ndarray:
    """Return a mask of the rows of `table` that have all `targets`.

    The other rows are counted in `warnings`.
    """
    roles = ColumnRoles.from_options(table, targets, options)
    is_missing = np.any([_find_missing_targets(table, roles, name) for name in roles.targets], 0)
    if is_missing.any():
        location = table.format_location(int(is_missing.argmax()))
        warnings.add_dropped_rows(int(is_missing.sum()), roles.targets, location)
    return ~is_missing


def _find_missing_targets(table: Table, roles: ColumnRoles, name: str) -> np.ndarray:
    """Return a mask of the rows whose target `name` is missing.

    Among two-letter uppercase codes, "NA" is a valid label (North America or Namibia).
    """
    cells = table.get_cells(name, markers := roles.missing_markers)
    if not cells.is_text:
        return np.isnan(cells.get_stored_numbers())
    expects_labels = roles.is_declared_categorical(name) or cells.kind == "category"
    values = cells.parsed_numbers[~cells.is_missing_number]
    if not expects_labels and len(values) and np.isfinite(values).all():
        return cells.get_row_mask(cells.is_missing_number)
    verbatim = table.is_typed and roles.options.task == "classification"
    is_missing = cells.is_missing(verbatim)
    labels = cells.unique_strings.filter(~is_missing)[:100].to_pylist()
    if "NA" not in markers.missing and labels and all(map(_TWO_CAPITALS.fullmatch, labels)):
        is_missing = is_missing & (np.array(cells.get_labels(), object) != "NA")
    return cells.get_row_mask(is_missing)


def _describe_columns(role: str, columns: Sequence[Column]) -> list[str]:
    """Return one line per column or, for more than `_MAX_LINES` columns, per column type."""
    if len(columns) <= _MAX_LINES:
        return [f"{role} {quote_value(column.name)}: {column.describe()}" for column in columns]
    lines = []
    for kind, plural in _PLURALS.items():
        group = [column for column in columns if column.kind == kind]
        summary = f"{role}s {format_names(column.name for column in group)}: {plural}"
        lines += [summary] if len(group) > 4 else _describe_columns(role, group)
    return lines
