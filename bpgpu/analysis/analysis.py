"""The analysis of a model on a sample of rows."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from itertools import zip_longest
from typing import Any

import numpy as np

from bpgpu.analysis.curves import Curve, compute_partial_dependence
from bpgpu.analysis.importance import Importance, compute_importance
from bpgpu.analysis.saliency import apply_features, compute_unit_contributions
from bpgpu.analysis.sampling import DEFAULT_SAMPLE_ROWS, limit_rows, sample_table
from bpgpu.analysis.sensitivity import Sensitivity, compute_sensitivity
from bpgpu.analysis.validation import require_model
from bpgpu.config.declaration import to_tuple
from bpgpu.data.encoding.columns import InputColumn
from bpgpu.data.names import ColumnIndex
from bpgpu.data.options import Selector
from bpgpu.data.table import Table
from bpgpu.errors import require
from bpgpu.model.model import Model
from bpgpu.network.activations import Floats
from bpgpu.runtime.data_warnings import DataWarnings
from bpgpu.runtime.display import format_html_table

DEFAULT_CURVE_COUNT = 12


class Analysis:
    """The result of `analyse`. Each statistic is computed on first access, and cached.

    Attributes
    ----------
    model : Model
        The analysed model.
    sample : Table
        The sampled rows.
    importance : Importance
        Permutation importance of each input column for each output.
    sensitivity : Sensitivity
        Mean derivative of each output with respect to each numeric column.
    node_shares : list of numpy.ndarray
        For each hidden layer, the (members, units) relative contributions of its units.
    """

    def __init__(self, model: Model, sample: Table, warn: bool = True) -> None:
        require(len(sample) > 1, f"data must have at least 2 rows, got {len(sample)}.")
        self.model, self.sample = model, sample
        self.inputs = model.encode(sample, None if warn else DataWarnings())

    @cached_property
    def importance(self) -> Importance:
        """The permutation importance of each input column for each output."""
        return compute_importance(self.model, self.inputs)

    @cached_property
    def sensitivity(self) -> Sensitivity:
        """The mean derivative of each output with respect to each numeric column."""
        model = self.model
        passes = 2 * len(model.numeric_columns) if model.roles else 4 * model.encoding.output_count
        row_count = len(limit_rows(model, self.inputs, passes or 1))
        return compute_sensitivity(self.model, self.sample.take_rows(range(row_count)))

    @cached_property
    def node_shares(self) -> list[Floats]:
        """For each hidden layer, the (members, units) fractions of the layer's contribution.

        A unit's contribution is its standard deviation times the norm of its outgoing weights. In a
        weighted ensemble, narrower members are padded with 0.
        """
        pairs = zip(self.model.networks, self.model.features, strict=True)
        members = [
            compute_unit_contributions(net, apply_features(self.inputs, features))[1:]
            for net, features in pairs
        ]
        layers: Any = zip_longest(*members, fillvalue=())
        return [np.array(list(zip_longest(*layer, fillvalue=0.0))).T for layer in layers]

    def curves(self, columns: Selector | Iterable[Selector] | None = None) -> dict[str, Curve]:
        """Compute partial dependence curves.

        Parameters
        ----------
        columns : str, int or iterable of them, optional
            Input columns, by name or by number from 1. By default, the 12 most important.

        Returns
        -------
        dict[str, Curve]
            The curves by column name.
        """
        inputs = {column.name: column for column in self.model.encoding.inputs}
        if columns is None:
            names = self.importance.ranking[:DEFAULT_CURVE_COUNT]
        else:
            index = ColumnIndex(list(inputs), "the model's inputs")
            names = index.select_columns(to_tuple(columns))
        return {name: self._compute_curve(inputs[name]) for name in names}

    def _compute_curve(self, column: InputColumn) -> Curve:
        """Compute the partial dependence curve of `column`.

        The category for missing values is labeled with the markers found in the sample, because a
        marker such as `NA` may be intended as a real category.
        """
        curve = compute_partial_dependence(self.model, self.inputs, column)
        has_missing_category = curve.kind == "category" and column.has_missing_flag
        if not (has_missing_category and column.name in self.sample.names):
            return curve
        cells = self.sample.get_cells(column.name, self.model.encoding.missing_markers)
        markers = cells.unique_strings.filter(cells.is_missing()).to_pylist()
        text = ", ".join(sorted(set(markers) - {""}))
        values = np.append(curve.values[:-1], f"{text} (missing)") if text else curve.values
        return replace(curve, values=values)

    def __repr__(self) -> str:
        return f"Analysis({self.model!r}, {len(self.sample):,} rows)"

    def _repr_html_(self) -> str:
        columns, means = self.importance.columns, self.importance.share.mean(axis=1)
        rows = [{"column": columns[i], "share": f"{means[i]:.1%}"} for i in self.importance.order]
        return format_html_table(f"Importance of the inputs on {len(self.sample):,} rows", rows)


def analyse(model: Model, data: Any, rows: int = DEFAULT_SAMPLE_ROWS) -> Analysis:
    """Analyse how a model's predictions depend on its inputs.

    Parameters
    ----------
    model : Model
        The result of `fit` or `load`, or the `model_` of a fitted estimator.
    data : path, DataFrame, dict of columns or array
        The rows to analyse. Target columns are not required.
    rows : int, default 4000
        Maximum number of rows to use, at least 2. Longer data are sampled with a fixed seed.

    Returns
    -------
    Analysis
        Provides `importance`, `sensitivity`, `node_shares` and `curves()`.

    Raises
    ------
    InputError
        If `model` is not a `Model`, or `data` has fewer than 2 rows or lacks an input column.

    Examples
    --------
    >>> import bpgpu
    >>> import numpy as np
    >>> a, b = np.random.default_rng(0).normal(size=(2, 200))
    >>> data = {"a": a, "b": b, "y": 3 * a + b}
    >>> model = bpgpu.fit(data, "y", epochs=50, seed=0)
    >>> bpgpu.analyse(model, data).importance.ranking
    ['a', 'b']
    """
    require_model(model)
    return Analysis(model, sample_table(model, data, rows))
