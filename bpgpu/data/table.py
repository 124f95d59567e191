"""A table of unencoded values that tracks the source location of each row."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from bpgpu.config import limits
from bpgpu.config.declaration import to_tuple
from bpgpu.data.cell_parsing import CONTAINER_TYPES, Cells, MissingCodes
from bpgpu.data.names import ColumnIndex, deduplicate_names, to_pandas_label
from bpgpu.data.options import Selector
from bpgpu.errors import InputError, quote_value, require
from bpgpu.runtime.conversion import convert_to_array, convert_to_host, create_series, describe_type

GROUP_COLUMN = "(groups)"  # An estimator's `groups`; excluded from positional matching.


@dataclass(frozen=True, eq=False)
class Table:
    """Uniquely named columns of numbers, booleans, dates, strings or pandas categories.

    Attributes
    ----------
    frame : pandas.DataFrame
        The values. The index holds each row's 1-based number in `origin`.
    origin : str
        The name of the data source in messages.
    has_names : bool
        Whether the source has column names. The default labels 0, 1, 2 ... do not count.
    default_targets : tuple of str
        The target columns that the file format or a targets file specifies.
    row_noun : str
        What the index counts, such as "row" or "line".
    is_typed : bool
        False for text files and spreadsheets. Their labels may have inconsistent spelling, and a
        categorical dtype in them is only compact string storage.
    decimal : str
        The decimal mark of numbers stored as text.
    date_order : str or None
        The date order that the user specified.
    has_integer_labels : bool
        Whether the source is a DataFrame or dict with integer column labels.
    raw_frame : pandas.DataFrame or None
        The file's unconverted columns, indexed by row number, if `frame` converts them.
    """

    frame: pd.DataFrame
    origin: str = "the table"
    has_names: bool = True
    default_targets: tuple[str, ...] = ()
    row_noun: str = "row"
    is_typed: bool = True
    decimal: str = "."
    date_order: str | None = None
    has_integer_labels: bool = False
    raw_frame: pd.DataFrame | None = None

    def __len__(self) -> int:
        return len(self.frame)

    @property
    def names(self) -> list[str]:
        """The column names, in order."""
        return self.frame.columns.tolist()

    def take_rows(self, rows: np.ndarray | range | slice | list[int]) -> "Table":
        """Return the rows at the indices `rows`. A contiguous range is not copied."""
        if isinstance(rows, np.ndarray) and len(rows) and rows.dtype.kind in "iu":
            is_contiguous = rows[0] >= 0 and rows[-1] - rows[0] == len(rows) - 1
            if is_contiguous and (rows[1:] > rows[:-1]).all():
                rows = range(rows[0], rows[-1] + 1)
        if isinstance(rows, range) and rows.step > 0:
            rows = slice(rows.start, rows.stop, rows.step)
        return replace(self, frame=self.frame.iloc[rows])

    def select_columns(self, selectors: Selector | Iterable[Selector]) -> list[str]:
        """Resolve names, 1-based numbers, ranges such as "2-5" and "last" to column names."""
        if not (selectors := to_tuple(selectors)):
            return []
        labels = map(to_pandas_label, self.names) if self.has_integer_labels else ()
        return ColumnIndex(self.names, self.origin, labels).select_columns(selectors)

    def get_cells(self, name: str, markers: MissingCodes | None = None) -> Cells:
        """Return column `name` for parsing as numbers, dates or labels."""
        markers = markers or MissingCodes()
        return Cells(self.frame[name], markers, self.decimal, self.format_location, self.is_typed)

    def get_numbers(self, name: Selector) -> np.ndarray:
        """Return column `name` as float64. Raise InputError unless every cell is finite."""
        names = self.select_columns(name)
        require(len(names) == 1, f"{quote_value(name)} must select 1 column, got {len(names)}.")
        return self.get_cells(names[0]).to_finite_numbers()

    def get_raw_columns(self, names: list[str]) -> pd.DataFrame:
        """Return the columns `names` with the file's types and values; "" becomes missing."""
        frame = self.frame[names]
        if self.raw_frame is not None:
            for name in self.raw_frame.columns.intersection(names):
                frame[name] = self.raw_frame[name]
        for name in frame.columns[frame.dtypes.map(pd.api.types.is_object_dtype).astype(bool)]:
            if pd.api.types.infer_dtype(frame[name]) != "integer":
                frame[name] = frame[name].astype("str")  # The writers reject list cells.
        return frame if self.is_typed else frame.mask(frame == "")

    def format_location(self, index: int) -> str:
        """Format the source location of row `index` for a message, as in "line 12 of a.csv"."""
        return f"{self.row_noun} {self.frame.index[index]} of {self.origin}"


def to_table(data: Any, origin: str = "the table") -> Table:
    """Convert `data`, a DataFrame, 2-D array, list of rows or dict of columns, to a `Table`.

    Numeric data is not copied. `origin` names the data in error messages.
    """
    if isinstance(data, Table):
        return data
    frame = _to_frame(data, origin)
    limits.require_limit("columns", frame.shape[1], limits.MAX_COLUMNS)
    is_integer = frame.columns.inferred_type == "integer"
    has_names = not (is_integer and frame.columns.equals(pd.RangeIndex(frame.shape[1])))
    is_numbered = is_integer and isinstance(data, pd.DataFrame | Mapping)
    names = deduplicate_names(map(str, frame.columns) if has_names else [""] * frame.shape[1])
    frame = relabel_frame(frame, names, pd.RangeIndex(1, len(frame) + 1))
    for name, dtype in zip(names, frame.dtypes, strict=True):
        if not (isinstance(dtype, np.dtype) and dtype.kind in "biufM"):
            frame[name] = _normalize_dtype(frame[name])
    return Table(frame, origin, has_names, has_integer_labels=is_numbered)


def join_targets(inputs: Any, targets: Any) -> tuple[Table, list[str]]:
    """Join `inputs` and `targets` by row position. Return the table and the target names."""
    table = to_table(inputs, "the inputs")
    require(targets is not None, "The targets are missing: y is None.")
    targets = convert_to_host("the targets", targets)
    if isinstance(targets, pd.Series | pd.Index | pd.api.extensions.ExtensionArray):
        targets = pd.Series(targets)
        targets = targets.to_frame(targets.name if isinstance(targets.name, str) else 0)
    elif not isinstance(targets, Table | pd.DataFrame | Mapping):
        targets = convert_to_array("the targets", targets)
        targets = targets[:, None] if targets.ndim == 1 else targets
    y = to_table(targets, "the targets")
    if len(y) != len(table):
        shapes = " and ".join(f"{part.frame.shape} in {part.origin}" for part in (table, y))
        raise InputError(f"Inputs and targets must have the same row count, got shapes {shapes}.")
    names = y.names if y.has_names else [name.replace("column", "target") for name in y.names]
    names = ["target"] if len(names) == 1 and not y.has_names else names
    names = deduplicate_names(table.names + names)[len(table.names) :]
    frame = pd.concat([table.frame, relabel_frame(y.frame, names, table.frame.index)], axis=1)
    return replace(table, frame=frame, default_targets=tuple(names)), names


def relabel_frame(frame: pd.DataFrame, names: list[str], rows: pd.Index) -> pd.DataFrame:
    """Return a shallow copy of `frame` with the column `names` and the index `rows`.

    The names have object dtype, which is faster than pandas' string dtype.
    """
    frame = frame.copy(deep=False)
    frame.columns, frame.index = pd.Index(names, object), rows
    return frame


def _to_frame(data: Any, origin: str) -> pd.DataFrame:
    """Convert `data` to a DataFrame. Series in a dict are joined by position, not by index."""
    if isinstance(data := convert_to_host(origin, data), pd.DataFrame):
        return data
    if hasattr(data, "tocsr"):
        raise InputError(f"Cannot use a sparse matrix as {origin}: call its toarray().")
    try:
        if isinstance(data, Mapping):
            return pd.DataFrame({key: _drop_index(key, column) for key, column in data.items()})
        if isinstance(data, list | tuple) and data and isinstance(data[0], Mapping):
            return pd.DataFrame(list(data), dtype=object)
    except (ValueError, TypeError) as error:
        raise InputError(f"Cannot convert {origin} to columns: {error}.") from error
    array = convert_to_array(origin, data)
    if array.dtype.names and array.ndim == 1:
        return pd.DataFrame(array)
    if array.ndim == 2:
        return pd.DataFrame(array, copy=False)
    problem = f"Expected a 2-D array for {origin}, got {describe_type(data)} of shape {array.shape}"
    raise InputError(f"{problem}. Reshape your data: (1, -1) for one row, (-1, 1) for one column.")


def _drop_index(name: object, column: Any) -> Any:
    column = convert_to_host(f"column {quote_value(name)}", column)
    if isinstance(column, pd.Series | list | tuple):
        return column.array if isinstance(column, pd.Series) else create_series(column).array
    return [column] if column is None or np.isscalar(column) else column


def _normalize_dtype(column: pd.Series) -> pd.Series:
    """Convert `column` to one of the dtypes that `Cells` supports.

    A column with a single dict cell becomes text, as scikit-learn's estimator checks require.
    """
    if isinstance(column.dtype, pd.StringDtype | pd.CategoricalDtype | pd.DatetimeTZDtype):
        return column
    arrow_type = column.dtype.pyarrow_dtype if isinstance(column.dtype, pd.ArrowDtype) else None
    if isinstance(arrow_type, pa.DictionaryType | pa.TimestampType):
        return pa.array(column).to_pandas().set_axis(column.index)
    if isinstance(column.dtype, pd.SparseDtype):
        return _normalize_dtype(column.sparse.to_dense())
    if (inferred := pd.api.types.infer_dtype(column)) == "complex":
        raise InputError(
            f"Complex data not supported: column {quote_value(column.name)} must be real."
        )
    is_complete = not column.hasnans
    try:
        if inferred == "boolean":
            return column.astype(bool if is_complete else "boolean")
        if inferred == "integer":
            if (abs(column.to_numpy(np.float64, na_value=0)) >= 2.0**63).any():
                return column.astype(object)
            return column.astype(np.int64 if is_complete else "Int64")
        if inferred in ("floating", "mixed-integer-float", "integer-na", "decimal"):
            return pd.Series(column.to_numpy(np.float64, na_value=np.nan), column.index)
        if inferred in ("datetime", "datetime64", "date"):
            tz_flags = {getattr(value, "tzinfo", None) is not None for value in column.dropna()}
            is_mixed = len(tz_flags) > 1  # strings preserve which cells have a time zone
            return column.astype("str") if is_mixed else pd.to_datetime(column, utc=any(tz_flags))
        if inferred == "bytes":
            return column.astype(object).str.decode("utf-8", "backslashreplace").astype("str")
        if inferred in ("timedelta", "timedelta64"):
            return pd.to_timedelta(column).dt.total_seconds()
        cells = () if inferred == "string" else column
        nested_types = [type(cell) for cell in cells if isinstance(cell, CONTAINER_TYPES)]
        return column.astype("str" if nested_types in ([], [dict]) else object)
    except (ValueError, TypeError, OverflowError) as error:
        problem = f"Cannot convert column {quote_value(column.name)} of dtype {column.dtype}"
        raise InputError(f"{problem}: {error}.") from error
