"""Sensitivity: the mean derivative of each output with respect to each numeric column."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from bpgpu.analysis.naming import get_output_names
from bpgpu.data.table import Table
from bpgpu.model.jacobian import get_numeric_inputs, iter_jacobians
from bpgpu.model.model import Model
from bpgpu.network.activations import Floats
from bpgpu.runtime.data_warnings import DataWarnings

_SECANT_INTERVALS = 40


@dataclass(frozen=True, eq=False)
class Sensitivity:
    """Mean derivatives of the outputs with respect to the numeric input columns.

    Attributes
    ----------
    columns : tuple of str
        Names of the numeric columns, excluding dates.
    outputs : tuple of str
        Names of the targets or classes.
    mean : numpy.ndarray of shape (columns, outputs)
        Mean derivative over the rows in which the column is not missing. For y = 3 a - b, it is 3
        for a and -1 for b.
    mean_absolute : numpy.ndarray of shape (columns, outputs)
        Mean absolute derivative. It exceeds `abs(mean)` if the sign of the derivative varies.
    """

    columns: tuple[str, ...]
    outputs: tuple[str, ...]
    mean: Floats
    mean_absolute: Floats

    def to_json(self) -> dict[str, Any]:
        """Return a JSON-serializable dict with each output's columns, in table order."""
        values = np.dstack([self.mean.T, self.mean_absolute.T]).tolist()
        return {
            output: {
                column: {"mean": mean, "mean_absolute": absolute}
                for column, (mean, absolute) in zip(self.columns, entries, strict=True)
            }
            for output, entries in zip(self.outputs, values, strict=True)
        }


def compute_sensitivity(model: Model, table: Table) -> Sensitivity:
    """Compute the sensitivity of `model` on the rows of `table`.

    Date columns are excluded, because the derivatives of their periodic features mask the trend.
    """
    encoding, columns = model.encoding, get_numeric_inputs(model.encoding)
    sums, counts = np.zeros((2, encoding.output_count, len(columns))), np.zeros(len(columns))
    exact = iter_jacobians(encoding, model.ensemble, table, DataWarnings())
    for part, missing in _iter_secant_slopes(model, table) if model.roles else exact:
        sums += part.sum(axis=0), np.abs(part).sum(axis=0)
        counts += (~missing).sum(axis=0)
    selected = [i for i, column in enumerate(columns) if column.kind == "number" and counts[i]]
    mean, absolute = sums[:, :, selected] / counts[selected]
    names = tuple(columns[i].name for i in selected)
    return Sensitivity(names, get_output_names(encoding), mean.T, absolute.T)


def _iter_secant_slopes(model: Model, table: Table) -> Iterator[tuple[Floats, Any]]:
    """Yield a finite-difference Jacobian and the (rows, columns) mask of missing values.

    The differences are taken between nearby values of each column. A weighted ensemble can have
    step features between the observed values, which exact derivatives at those values miss.
    """
    inputs, columns = model.encode(table, DataWarnings()), get_numeric_inputs(model.encoding)
    slopes = np.zeros((len(table), model.encoding.output_count, len(columns)))
    missing = np.ones((len(table), len(columns)), bool)
    for i, values in enumerate(model.encoding.read_numeric_inputs(table) if columns else ()):
        rows, span = np.flatnonzero(~np.isnan(values)), columns[i].slice
        levels, first, rank = np.unique(values[rows], return_index=True, return_inverse=True)
        if columns[i].kind != "number" or len(levels) < 2:
            continue
        stride, batch, outputs = max(1, len(levels) // _SECANT_INTERVALS), inputs[rows], []
        low, high = np.clip([rank - stride, rank + stride], 0, len(levels) - 1)
        for end in low, high:
            batch[:, span] = inputs[rows[first[end]], span]
            outputs.append(model.ensemble.predict(batch))
        slopes[rows, :, i] = (outputs[1] - outputs[0]) / (levels[high] - levels[low])[:, None]
        missing[rows, i] = False
    yield slopes, missing
