"""Sample weights for training and scoring."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from bpgpu.data.encoding import Encoding
from bpgpu.data.names import ColumnIndex, ExactName
from bpgpu.data.table import GROUP_COLUMN, Table, to_table
from bpgpu.errors import require
from bpgpu.inference.arrays import to_finite_matrix
from bpgpu.network.activations import Floats


def apply_class_factors(weights: Floats | None, y_true: Any, factors: Sequence[float]) -> Any:
    """Multiply `weights` (1 if None) by the entry of `factors` for each class in `y_true`.

    An unknown class has factor 1.
    """
    if not factors:
        return weights
    return np.append(factors, 1.0)[y_true] * (1.0 if weights is None else weights)


def to_weights(values: Any, row_count: int) -> Floats:
    """Convert `values` to a float64 array of shape (`row_count`,)."""
    weights = to_finite_matrix("row weights", values, 1, np.float64)[:, 0]
    message = f"weights must have {row_count:,} values, one per row, got {len(weights):,}."
    require(len(weights) == row_count, message)
    return weights


def read_weights(table: Table, source: Any) -> Floats:
    """Return the validated sample weights for the rows of `table`.

    `source` is a column name, a 1-based column number, or an array with one weight per row.
    """
    is_column = isinstance(source, str | int)
    weights = table.get_numbers(source) if is_column else to_weights(source, len(table))
    require_nonnegative(table, weights)
    return weights


def require_nonnegative(table: Table, weights: Floats) -> None:
    """Raise `InputError`, naming the row of the minimum, if any of `weights` is negative."""
    if len(table):
        location = table.format_location(int(weights.argmin()))
        require(weights.min() >= 0, f"weights must be >= 0, got {weights.min():g} in {location}.")


def find_weight_column(table: Table, encoding: Encoding, column: str | int | None) -> str | None:
    """Return the name in `table` of the training table's weight `column`, or None if absent."""
    if column is None:
        return None
    if column not in encoding.names:
        (column,) = to_table(pd.DataFrame(columns=list(encoding.names))).select_columns(column)
    if encoding.has_names and table.has_names:
        name = ColumnIndex(table.names, table.origin).find_column(str(column))
    else:
        has_all_columns = len({*table.names, GROUP_COLUMN}) == len({*encoding.names, GROUP_COLUMN})
        name = table.names[encoding.names.index(column)] if has_all_columns else None
    return None if name is None else ExactName(name)
