"""Partial dependence: the mean predictions as one input column varies over its range."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bpgpu.analysis.naming import get_category_names, get_output_names
from bpgpu.analysis.sampling import limit_rows
from bpgpu.backends.protocol import Array
from bpgpu.data.dates import to_datetimes
from bpgpu.data.encoding.columns import CategoryColumn, InputColumn, NumberColumn, Scaler
from bpgpu.data.encoding.scaling import compress_tails
from bpgpu.model.model import Model
from bpgpu.network.activations import Floats

GRID_POINTS = 33
_MAX_ROWS = 500
_BUDGETED_CURVES = 12
_MIN_POINTS_PER_PERIOD = 4


@dataclass(frozen=True, eq=False)
class Curve:
    """The partial dependence of all outputs on one input column.

    Attributes
    ----------
    column : str
        Name of the input column.
    kind : {"number", "date", "category"}
        Type of the column.
    values : numpy.ndarray of shape (points,)
        The grid: numbers, datetime64 values or category names.
    outputs : tuple of str
        Names of the targets or classes.
    answers : numpy.ndarray of shape (points, outputs)
        Mean prediction when `column` is set to each grid value in all rows, and the other columns
        are unchanged.
    """

    column: str
    kind: str
    values: NDArray[Any]
    outputs: tuple[str, ...]
    answers: Floats

    def to_json(self) -> dict[str, Any]:
        """Return the curve as a JSON-serializable dict."""
        values = self.values.astype(str) if self.kind == "date" else self.values
        means = dict(zip(self.outputs, self.answers.T.tolist(), strict=True))
        return {"kind": self.kind, "values": values.tolist(), "outputs": means}


def compute_partial_dependence(model: Model, inputs: Array, column: InputColumn) -> Curve:
    """Compute the curve of `column` on encoded `inputs`, whose rows must be shuffled."""
    if isinstance(column, CategoryColumn):
        values = np.array(get_category_names(column))
        encoded_grid = column.feature_table[: column.unseen_index]
    else:
        values = _make_grid(column, inputs[:, column.start])
        encoded_grid = _encode_grid(column, values)
    batch = limit_rows(model, inputs[:_MAX_ROWS], GRID_POINTS * _BUDGETED_CURVES)
    means = []
    for encoded in encoded_grid:
        np.copyto(batch[:, column.slice], encoded, where=~np.isnan(encoded))
        means.append(model.ensemble.predict(batch).mean(axis=0))
    values = to_datetimes(values).astype("datetime64[s]") if column.kind == "date" else values
    outputs = get_output_names(model.encoding)
    return Curve(column.name, column.kind, values, outputs, np.array(means))


def _make_grid(column: NumberColumn, encoded: Array) -> Floats:
    """Return a grid that is evenly spaced in the `encoded` feature, in the units of `column`.

    It spans the central 98% of the values, excluding outliers. If those values are all equal, it
    spans the column's inlier range.
    """
    values, bounds = encoded.astype(np.float64) * column.scale + column.offset, column.inlier_range
    if column.tails:
        bounds = tuple(compress_tails(np.array(bounds), *column.tails.parameters))
        values = values.clip(*bounds)
    low, high = np.quantile(values, [0.01, 0.99])
    if low == high:
        low, high = bounds
    grid = np.linspace(low, high, GRID_POINTS)
    if column.tails:
        return _decompress_tails(grid, *column.tails.parameters).clip(*column.inlier_range)
    return grid


def _decompress_tails(values: Floats, below: float, above: float, width: float) -> Floats:
    """Invert the logarithmic compression of the values outside [`below`, `above`]."""
    inner = values.clip(below, above)
    return inner + width * np.copysign(np.expm1(np.abs(values - inner) / width), values - inner)


def _encode_grid(column: NumberColumn, values: Floats) -> Floats:
    """Encode the grid `values` as a (points, features) array.

    Periodic features that the grid would alias are NaN, which leaves each row's value unchanged.
    """
    scaled = Scaler([column])(values[:, None].copy())[:, 0]
    encoded = np.vstack([scaled, *column.encode_extra_features(values)]).T
    for i, period in enumerate(column.periods):
        if period < _MIN_POINTS_PER_PERIOD * np.diff(values).min():
            encoded[:, 1 + 2 * i : 3 + 2 * i] = np.nan
    return encoded
