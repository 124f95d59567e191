"""Permutation importance of each input column for each output."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from bpgpu.analysis.naming import get_output_names
from bpgpu.analysis.saliency import normalize_sums
from bpgpu.analysis.sampling import limit_rows
from bpgpu.backends.protocol import Array
from bpgpu.model.model import Model
from bpgpu.network.activations import Floats

_MIN_PAIRS = 4000


@dataclass(frozen=True, eq=False)
class Importance:
    """Permutation importance of the input columns.

    Attributes
    ----------
    columns : tuple of str
        Names of the input columns.
    outputs : tuple of str
        Names of the targets or classes.
    change : numpy.ndarray of shape (columns, outputs)
        RMS change of an output when a column is permuted, divided by √2, in the output's units. For
        y = 3 a + b, it is 3 std(a) for a and std(b) for b.
    share : numpy.ndarray of shape (columns, outputs)
        `change`, normalized to sum to 1 for each output.
    ranking : list of str
        The column names, by decreasing mean `share`.
    """

    columns: tuple[str, ...]
    outputs: tuple[str, ...]
    change: Floats

    @property
    def share(self) -> Floats:
        """The (columns, outputs) `change`, normalized to sum to 1 for each output."""
        return normalize_sums(self.change.T).T

    @property
    def order(self) -> list[int]:
        """The column indices, by decreasing mean `share`."""
        return np.argsort(-self.share.mean(axis=1), kind="stable").tolist()

    @property
    def ranking(self) -> list[str]:
        """The column names, by decreasing mean `share`."""
        return [self.columns[i] for i in self.order]

    def to_json(self) -> dict[str, Any]:
        """Return a JSON-serializable dict with each output's columns, by decreasing importance."""
        return {
            output: {
                self.columns[i]: {"share": float(share[i]), "change": float(change[i])}
                for i in np.argsort(-change, kind="stable")
            }
            for output, share, change in zip(self.outputs, self.share.T, self.change.T, strict=True)
        }


def compute_importance(model: Model, inputs: Array) -> Importance:
    """Compute the importance on encoded `inputs`, whose rows must be shuffled.

    All features of a column are permuted together.
    """
    columns, ensemble = model.encoding.inputs, model.ensemble
    rows, partners = _pair_rows(len(inputs))
    batch = limit_rows(model, inputs[rows], len(columns))
    rows, partners = rows[: len(batch)], partners[: len(batch)]
    baseline, changes = ensemble.predict(batch), []
    for column in columns:
        batch[:, column.slice] = inputs[partners, column.slice]
        changes.append(np.hypot.reduce(ensemble.predict(batch) - baseline) / np.sqrt(2 * len(rows)))
        batch[:, column.slice] = inputs[rows, column.slice]
    names = tuple(column.name for column in columns)
    return Importance(names, get_output_names(model.encoding), np.abs(changes))


def _pair_rows(row_count: int) -> tuple[Array, Array]:
    """Return two arrays of row indices, whose elements form pairs of distinct rows.

    Row i is paired with row (i + 1) % `row_count`. If that gives fewer than `_MIN_PAIRS` pairs, the
    offsets 2, 3 and so on are also used.
    """
    pair_count = max(row_count, min(_MIN_PAIRS, row_count * (row_count - 1)))
    offset, rows = np.divmod(np.arange(pair_count), row_count)
    return rows, (rows + offset + 1) % row_count
