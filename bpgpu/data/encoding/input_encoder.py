"""Encoding of rows as input samples, in cache-sized blocks."""

from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from bpgpu.data.cell_parsing import Cells, MissingCodes, Problem, create_cell_error, describe_cell
from bpgpu.data.encoding.columns import MAX_SCALED_VALUE, CategoryColumn, InputColumn, Scaler
from bpgpu.data.names import Label, Lookup
from bpgpu.data.table import Table
from bpgpu.runtime.data_warnings import DataWarnings
from bpgpu.runtime.parallel import map_in_threads

_BLOCK_VALUES = 1 << 17
_BLOCKS_PER_TASK = 8
SMALL_BATCH_ROWS = 32


class InputEncoder:
    """An encoder that stores the parameters of all input columns as arrays.

    A value is out of range if it is more than half the inlier range beyond either end of that
    range, or too large to scale.
    """

    def __init__(
        self, inputs: Sequence[InputColumn], constants: dict, markers: MissingCodes, date_order: Any
    ) -> None:
        self._width, self._date_order = sum(column.width for column in inputs), date_order
        self.names, self._constants, self._markers = [c.name for c in inputs], constants, markers
        self._numbers = [column for column in inputs if column.kind != "category"]
        self._categories = [column for column in inputs if column.kind == "category"]
        self._feature_tables: dict[np.dtype, list[np.ndarray]] = {}
        self._scaler = scaler = Scaler(self._numbers)
        low, high = np.reshape([column.inlier_range for column in self._numbers], (-1, 2)).T
        with np.errstate(over="ignore"):
            radius = np.minimum(MAX_SCALED_VALUE * scaler.scale, np.finfo(np.float64).max / 4)
            self._low = np.maximum(low - (high / 2 - low / 2), scaler.offset - radius)
            self._high = np.minimum(high + (high / 2 - low / 2), scaler.offset + radius)
        self._starts = np.array([column.start for column in self._numbers], np.intp)
        self._runs = _find_contiguous_runs(self._starts.tolist())
        self._off = np.array([[c.off for c in inputs for _ in range(c.width)]])
        self._wide = [(i, column) for i, column in enumerate(self._numbers) if column.width > 1]
        self._is_simple = not markers.missing and all(c.kind != "date" for c in self._numbers)
        self.accepts_arrays = self._is_simple and not self._categories

    def encode_small_array(self, rows: np.ndarray, dtype: DTypeLike) -> np.ndarray | None:
        """Encode a small array of exactly the input columns (the fastest path).

        Return None if a value is missing or out of range, or the encoding needs the general path.
        """
        is_supported = self.accepts_arrays and not self._wide and rows.shape[1] == self._width
        if not (is_supported and len(rows) <= SMALL_BATCH_ROWS and self._is_in_range(rows)):
            return None
        return self._scaler(rows.astype(np.float64, order="C")).astype(dtype, copy=False)

    def encode_small_rows(
        self, rows: list[list], indices: Mapping[str, int], dtype: DTypeLike
    ) -> np.ndarray | None:
        """Encode a few `rows`, with `indices` mapping each column name to its index.

        Return None unless all cells are in-range numbers and known categories.
        """
        if not (self._is_simple and all(map(indices.__contains__, self.names))):
            return None
        samples = self._off.repeat(len(rows), axis=0)
        for i, row in enumerate(rows):
            for column in self._categories:
                cell = row[indices[column.name]]
                is_label = type(cell) in (str, int, bool) and cell not in self._markers.strings
                if not is_label or (index := column.get_index(cell)) == column.unseen_index:
                    return None
                if column.codes:
                    samples[i, column.slice] = column.feature_table[index]
                else:
                    samples[i, column.start + index] = column.on
            for name, constant in self._constants.items():
                cell = row[indices[name]] if name in indices else constant
                if not isinstance(cell, Label) or cell != constant:
                    return None
        cells = [row[indices[column.name]] for row in rows for column in self._numbers]
        values = [x if type(x) in (float, int) and abs(x) < 1e308 else np.nan for x in cells]
        numbers = np.array(values, np.float64).reshape(len(rows), -1)
        if not self._is_in_range(numbers):
            return None
        samples[:, self._starts] = self._scaler(numbers)
        return samples.astype(dtype, copy=False)

    def _is_in_range(self, numbers: np.ndarray) -> bool:
        return np.count_nonzero((numbers >= self._low) & (numbers <= self._high)) == numbers.size

    def encode_array(
        self, rows: NDArray, positions: Mapping[str, int], dtype: DTypeLike, warnings: DataWarnings
    ) -> np.ndarray:
        """Encode the numeric array `rows`, with `positions` mapping column names to indices."""
        indices = [positions[column.name] for column in self._numbers]
        sources = slice(None) if len(indices) == rows.shape[1] else indices

        def load_block(block: np.ndarray, part: slice) -> None:
            block[:] = rows[part, sources].T

        def reject_cell(i: int, row: int) -> None:
            cell, name = str(rows[row, indices[i]]), self._numbers[i].name
            description = describe_cell(name, f"row {row + 1} of the inputs", cell)
            raise create_cell_error(description, Problem.NOT_FINITE)

        for name, constant in self._constants.items():
            if name in positions and isinstance(constant, float):
                changed_count = _count_changed_values(rows[:, positions[name]], constant)
                warnings.changed_constant_counts[name] += changed_count
        return self._encode_blocks(len(rows), load_block, reject_cell, [], dtype, warnings)

    def read_columns(self, table: Table, sources: Mapping[str, str]) -> tuple[dict, list]:
        """Return the `Cells` of `table` by column name, and its numeric and date values."""
        names = (name for name in (*self.names, *self._constants) if name in sources)
        cells = {name: table.get_cells(sources[name], self._markers) for name in names}
        return cells, [
            cells[column.name].to_days(table.date_order, self._date_order, column.date_style)
            if column.kind == "date"
            else cells[column.name].to_numbers()
            for column in self._numbers
        ]

    def encode_table(
        self, table: Table, sources: Mapping[str, str], dtype: DTypeLike, warnings: DataWarnings
    ) -> np.ndarray:
        """Encode `table`, with `sources` mapping training column names to its column names."""
        cells, values = self.read_columns(table, sources)

        def load_block(block: np.ndarray, part: slice) -> None:
            for target, source in zip(block, values, strict=True):
                target[:] = source[part]

        def reject_cell(i: int, row: int) -> None:
            cells[self._numbers[i].name].reject_rows(np.isinf(values[i]), Problem.NOT_FINITE)

        codes = [get_category_indices(c, cells[c.name], warnings) for c in self._categories]
        for name, constant in self._constants.items():
            if name in cells:
                changed_count = _count_changed_cells(cells[name], constant)
                warnings.changed_constant_counts[name] += changed_count
        return self._encode_blocks(len(table), load_block, reject_cell, codes, dtype, warnings)

    def _encode_blocks(
        self,
        n: int,
        load_block: Callable[[np.ndarray, slice], None],
        reject_cell: Callable[[int, int], None],
        codes: list,
        dtype: DTypeLike,
        warnings: DataWarnings,
    ) -> np.ndarray:
        """Encode `n` rows block by block.

        `load_block` fills a (columns, rows) float64 block from the numeric columns, and
        `reject_cell` raises the error for an infinite value. `codes` holds the feature table
        indices of each categorical column. A row's categorical features are copied as one
        void-dtype item, which is much faster than a short inner loop.
        """
        samples = np.empty((n, self._width), dtype)
        step = max(_BLOCK_VALUES // self._width, 1024)
        if (tables := self._feature_tables.get(samples.dtype)) is None:
            arrays = (column.feature_table.astype(dtype, "C") for column in self._categories)
            tables = [rows.view(f"V{rows[0].nbytes}")[:, 0] for rows in arrays]
            self._feature_tables[samples.dtype] = tables

        def encode_rows(first: int) -> np.ndarray:
            buffer = np.empty((len(self._numbers), min(step, n)))
            anomalies = np.zeros((2, len(self._numbers)), np.int64)
            for start in range(first, min(first + _BLOCKS_PER_TASK * step, n), step):
                row_slice = slice(start, start + step)
                out = samples[row_slice]
                block = buffer[:, : len(out)]
                load_block(block, row_slice)
                is_flagged = ~((block.min(axis=1) >= self._low) & (block.max(axis=1) <= self._high))
                flagged = np.flatnonzero(is_flagged)
                for i, row in np.argwhere(np.isinf(block[flagged]))[:1]:
                    reject_cell(flagged[i], start + row)
                self._write_numbers(block, flagged, out, anomalies)
                for column, rows, table in zip(self._categories, codes, tables, strict=True):
                    out[:, column.slice].view(table.dtype)[:, 0] = table.take(rows[row_slice])
            return anomalies

        task_starts = range(0, max(n, 1), _BLOCKS_PER_TASK * step)
        anomalies = np.sum(map_in_threads(encode_rows, task_starts, n), axis=0)
        for column, missing, outliers in zip(self._numbers, *anomalies.tolist(), strict=True):
            warnings.missing_counts[column.name] += missing
            warnings.outlier_counts[column.name] += outliers
        return samples

    def _write_numbers(
        self, block: np.ndarray, flagged: np.ndarray, out: np.ndarray, anomalies: np.ndarray
    ) -> None:
        for i, column in self._wide:
            extra_features = column.encode_extra_features(block[i])
            for feature, values in enumerate(extra_features, column.start + 1):
                out[:, feature] = values
        for i in flagged:
            values = block[i]
            missing = np.flatnonzero(np.isnan(values))
            values[missing] = self._numbers[i].fill_value
            outliers = np.count_nonzero((values < self._low[i]) | (values > self._high[i]))
            anomalies[:, i] += len(missing), outliers
        with np.errstate(over="ignore"):
            self._scaler(block.T)
        for i in flagged[anomalies[1, flagged] > 0]:
            block[i].clip(-MAX_SCALED_VALUE, MAX_SCALED_VALUE, out=block[i])
        for columns, features in self._runs:
            out[:, features] = block[columns].T


def _find_contiguous_runs(starts: list[int]) -> list[tuple[slice, slice]]:
    """Return (columns, features) slices of runs with adjacent `starts`, each copied in one step."""
    breaks = [i for i, start in enumerate(starts) if i == 0 or start != starts[i - 1] + 1]
    runs = pairwise([*breaks, len(starts)])
    return [(slice(i, stop), slice(starts[i], starts[stop - 1] + 1)) for i, stop in runs]


def get_category_indices(column: CategoryColumn, cells: Cells, warnings: DataWarnings) -> NDArray:
    """Return each row's index into `column.feature_table`. Count anomalies in `warnings`."""
    labels, is_missing = cells.get_labels(), cells.is_missing()
    rows = np.array([column.get_index(label) for label in labels], np.intp)
    is_unseen = (rows == column.unseen_index) & ~is_missing
    rows[is_missing] = column.missing_index
    if not column.has_missing_flag and is_missing.any():
        warnings.missing_counts[column.name] += int(cells.counts[is_missing].sum())
    if is_unseen.any():
        unseen = (labels[i] for i in np.flatnonzero(is_unseen))
        substitute = "a rare category with count 0" if column.codes else "the category mean"
        row_count = int(cells.counts[is_unseen].sum())
        warnings.add_unseen_categories(column.name, row_count, unseen, substitute)
    return rows.astype(np.min_scalar_type(len(column.feature_table)))[cells.codes]


def _count_changed_values(values: np.ndarray, constant: float) -> int:
    """Count the `values` that differ from `constant` by more than float32 rounding error."""
    tolerance = abs(constant) * 1e-7
    low, high = np.float64(constant - tolerance), np.float64(constant + tolerance)
    return int(np.count_nonzero((values < low) | (values > high)))


def _count_changed_cells(cells: Cells, constant: float | str) -> int:
    if isinstance(constant, float) and not cells.is_text:
        return _count_changed_values(cells.get_stored_numbers(), constant)
    lookup = Lookup([constant])
    differs = np.array([lookup.find_index(label) < 0 for label in cells.get_labels()], bool)
    return int(cells.counts[differs & ~cells.is_missing()].sum())
