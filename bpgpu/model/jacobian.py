"""The Jacobian of a model's predictions with respect to its numeric and date columns."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from bpgpu.data.encoding import Encoding
from bpgpu.data.encoding.columns import MAX_SCALED_VALUE, NumberColumn
from bpgpu.data.table import Table, to_table
from bpgpu.model.ensemble import Ensemble
from bpgpu.network.activations import Floats
from bpgpu.runtime.data_warnings import DataWarnings

_BLOCK_VALUES = 1 << 20


def get_numeric_inputs(encoding: Encoding) -> list[NumberColumn]:
    """Return the numeric and date input columns of `encoding`, which are differentiable."""
    return [column for column in encoding.inputs if isinstance(column, NumberColumn)]


def compute_jacobian(
    encoding: Encoding, ensemble: Ensemble, data: Any, warnings: DataWarnings
) -> Floats:
    """Return the (rows, outputs, numeric inputs) Jacobian at `data`.

    If `data` fits in one block, it is not converted to a `Table`.
    """
    is_rows = isinstance(data, list | np.ndarray | pd.DataFrame) and getattr(data, "ndim", 2) == 2
    if is_rows and len(data) <= _get_block_rows(encoding):
        return _compute_block(encoding, ensemble, data, warnings)[0]
    table, start = to_table(data, "the inputs"), 0
    result = np.empty((len(table), encoding.output_count, len(get_numeric_inputs(encoding))))
    for part, _ in iter_jacobians(encoding, ensemble, table, warnings):
        result[start : start + len(part)] = part
        start += len(part)
    return result


def iter_jacobians(
    encoding: Encoding, ensemble: Ensemble, table: Table, warnings: DataWarnings
) -> Iterator[tuple[Floats, NDArray[np.bool_]]]:
    """Yield each block's Jacobian and its (rows, numeric inputs) mask of missing values.

    The derivative with respect to a missing value is 0.
    """
    rows, step = range(len(table)), _get_block_rows(encoding)
    for start in range(0, max(len(rows), 1), step):
        block = table.take_rows(rows[start : start + step])
        yield _compute_block(encoding, ensemble, block, warnings)


def _get_block_rows(encoding: Encoding) -> int:
    return max(1, _BLOCK_VALUES // (encoding.input_count * encoding.output_count))


def _compute_block(
    encoding: Encoding, ensemble: Ensemble, rows: Any, warnings: DataWarnings
) -> tuple[Floats, NDArray[np.bool_]]:
    samples = encoding.encode_inputs(rows, np.float64, warnings)
    columns = get_numeric_inputs(encoding)
    by_feature = ensemble.compute_jacobian(samples)
    result = np.empty((*by_feature.shape[:2], len(columns)))
    for index, column in enumerate(columns):
        derivatives = _differentiate_encoding(column, samples[:, column.slice])
        result[:, :, index] = np.einsum("ron,rn->ro", by_feature[:, :, column.slice], derivatives)
    is_missing = np.zeros((len(samples), len(columns)), bool)
    if any(warnings.missing_counts[column.name] for column in columns):
        is_missing = np.isnan(encoding.read_numeric_inputs(rows)).T
        np.copyto(result, 0.0, where=is_missing[:, None])
    return result, is_missing


def _differentiate_encoding(column: NumberColumn, features: Floats) -> Floats:
    """Return the derivatives of (rows, width) `features` with respect to the raw `column`."""
    derivatives = np.zeros(features.shape)
    derivatives[:, 0] = (np.abs(features[:, 0]) < MAX_SCALED_VALUE) / column.scale
    if column.tails:
        below, above, width = column.tails.parameters
        compressed = features[:, 0] * column.scale + column.offset
        derivatives[:, 0] *= np.exp(-np.abs(compressed - compressed.clip(below, above)) / width)
    for index, period in enumerate(column.periods):
        pair = slice(1 + 2 * index, 3 + 2 * index)
        sine, cosine = (features[:, pair] - (column.off + column.on) / 2).T
        derivatives[:, pair] = np.column_stack([cosine, -sine]) * (math.tau / period)
    return derivatives
