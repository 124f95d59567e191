"""A trained model of a table."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import product, zip_longest
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from bpgpu.config.checks import require_number
from bpgpu.config.declaration import parse_settings
from bpgpu.config.settings import ExecutionOptions
from bpgpu.data.encoding import Encoding, get_target_mask
from bpgpu.data.reading import read_table
from bpgpu.data.table import Table, join_targets, to_table
from bpgpu.errors import InputError, format_names, require
from bpgpu.inference.arrays import copy_like
from bpgpu.metrics import MIN_PROBABILITY, Evaluation, select_classes
from bpgpu.model.ensemble import Ensemble
from bpgpu.model.intervals import DEFAULT_LEVEL, Coverage, Intervals
from bpgpu.model.jacobian import compute_jacobian, get_numeric_inputs
from bpgpu.model.member_spec import MemberSpec, PiecewiseLinearEncoding
from bpgpu.model.sample_weights import apply_class_factors, find_weight_column, read_weights
from bpgpu.model.serialization import ModelContents, write_model
from bpgpu.model.training_log import TrainingLog
from bpgpu.model.unused_inputs import add_absent_columns, find_unused_inputs
from bpgpu.network.activations import Floats
from bpgpu.network.network import Network
from bpgpu.runtime.data_warnings import DataWarnings
from bpgpu.runtime.display import format_html_table
from bpgpu.storage import schema
from bpgpu.storage.files import PathLike

DEFAULT_LABEL_THRESHOLD = 0.5
_NO_PROBABILITIES_MESSAGE = "Class probabilities require task='classification', got 'regression'."
_CHUNK_VALUE_COUNT = 1 << 21
"""The maximum number of outputs in memory when only labels or scores are returned."""


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """An ensemble of one or more networks, with the encoding of a table's columns.

    `bpgpu.fit` and `bpgpu.load` create models. A model is immutable: its networks are read-only,
    and `with_networks` creates a new one from edited copies.

    The `data` of every method is a DataFrame, a dict of columns, an array, a list of rows or a file
    path. Columns are matched by name if both `data` and the training table have names, and
    otherwise by position.

    Attributes
    ----------
    encoding : Encoding
        The mapping from columns to features, and from outputs to targets.
    networks : tuple of Network
        The members of the ensemble.
    account : TrainingLog
        The configuration, histories and scores of the fit.
    baselines : sequence of Network
        The best constant predictor and a linear model; empty if they were not fitted.
    intervals : Intervals or None
        The calibration of `predict_interval`.
    roles : sequence of MemberSpec
        Each member's input encoding, ensemble weight and fold; empty for an unweighted ensemble.
    label_threshold : float or None
        In a multi-label model, the minimum probability at which a target is predicted as 1.
    backend : str, default "auto"
        The inference backend. It is not saved to a model file.

    Examples
    --------
    >>> import bpgpu
    >>> table = {"x": [i / 10 for i in range(60)], "y": [i / 5 for i in range(60)]}
    >>> model = bpgpu.fit(table, "y", hidden=[4], members=1, seed=0, backend="reference")
    >>> model.predict({"x": [1.0, 2.0]}).shape
    (2,)
    """

    encoding: Encoding
    networks: Sequence[Network]
    account: TrainingLog
    baselines: Sequence[Network] = ()
    intervals: Intervals | None = None
    roles: Sequence[MemberSpec] = ()
    label_threshold: float | None = None
    backend: str = field(default="auto", kw_only=True)

    def __post_init__(self) -> None:
        layouts, width = {network.layout for network in self.networks}, self.encoding.input_count
        if count := len(self.roles):
            message = f"networks must have {count} items, as roles has, got {len(self.networks)}."
            require(len(self.networks) == count, message)
        elif len(layouts) != 1:
            actual_layouts = [f"{layout} {list(layout.activations)}" for layout in layouts]
            raise InputError(f"networks must share one architecture, got {sorted(actual_layouts)}.")
        for network, spec in zip_longest((*self.networks, *self.baselines), self.roles):
            input_count = len(spec.features) if spec and spec.features else width
            expected = input_count, self.encoding.output_count
            actual = network.layout.sizes[0], network.layout.sizes[-1]
            message = f"networks must have the (input, output) sizes {expected}, got {actual}."
            require(actual == expected, message)
        if self.is_multilabel:
            problem = f"label_threshold={self.label_threshold} requires a multi-label model"
            require(not self.encoding.classes, f"{problem}, got one with a single class target.")
            require_number("threshold", self.label_threshold, 0, 1, "()")
        object.__setattr__(self, "networks", tuple(map(_copy_read_only, self.networks)))

    @property
    def classes(self) -> NDArray[Any]:
        """The labels, in the order of `predict_proba`'s columns. Empty for a regression."""
        return getattr(self.encoding.head, "labels", np.array([]))

    @property
    def is_multilabel(self) -> bool:
        """Whether each target is a label, predicted as 0 or 1."""
        return self.label_threshold is not None

    @property
    def threshold(self) -> float | None:
        """The decision threshold, or None if it was not set.

        It is the minimum probability at which the second of two classes, or each label of a
        multi-label model, is predicted.
        """
        return self.label_threshold or self.encoding.threshold

    @property
    def numeric_columns(self) -> tuple[str, ...]:
        """The numeric and date input columns, in the order of the last axis of `jacobian`."""
        return tuple(column.name for column in get_numeric_inputs(self.encoding))

    @property
    def features(self) -> tuple[PiecewiseLinearEncoding | None, ...]:
        """Each member's input encoding; None for a member that reads the samples directly."""
        return tuple(spec.features for spec in self.roles) or (None,) * len(self.networks)

    def predict(self, data: Any) -> NDArray[Any]:
        """Predict the targets.

        Parameters
        ----------
        data : DataFrame, dict, array_like or path
            The input rows.

        Returns
        -------
        ndarray of shape (rows,) or (rows, targets)
            Class labels or target values; 2-D only if there are several targets.
        """
        return _squeeze_single_column(self._map_predictions(self._apply_decision_rule, data))

    def predict_class_indices(self, data: Any) -> NDArray[np.intp]:
        """Predict each row's class as an index into `classes`.

        Parameters
        ----------
        data : DataFrame, dict, array_like or path
            The input rows.

        Returns
        -------
        ndarray of shape (rows,)
        """
        message = "predict_class_indices requires task='classification', got 'regression'."
        require(self.encoding.classes, message)
        return self._map_predictions(partial(select_classes, threshold=self.threshold), data)

    def predict_interval(self, data: Any, level: float = DEFAULT_LEVEL) -> tuple[Floats, Floats]:
        """Predict conformal intervals, valid for rows distributed like the validation rows.

        Parameters
        ----------
        data : DataFrame, dict, array_like or path
            The input rows.
        level : float, default 0.9
            The expected fraction of rows whose target is within the interval.

        Returns
        -------
        low, high : ndarray
            The bounds, each with the shape that `predict` returns.

        Raises
        ------
        InputError
            If the model has no intervals, or had too few validation rows for `level`.
        """
        intervals, samples = self.require_intervals(), self.encode(data)
        y_pred = self.ensemble.predict(samples)
        low, high = intervals.compute_bounds(self.encoding.head, samples, y_pred, level)
        return _squeeze_single_column(low), _squeeze_single_column(high)

    def require_intervals(self) -> Intervals:
        """Return `intervals`. Raise `InputError` for a classifier, or if `intervals` is None."""
        message = "Prediction intervals require task='regression', got 'classification'."
        require(not self.encoding.classes, message)
        if self.intervals is None:
            raise InputError(
                "This model has no intervals (intervals=None): it had too few validation rows, was "
                "edited or updated by partial_fit, is a checkpoint, or was saved by bpgpu 0.1. "
                "Retrain it, with a validation fraction if the table has under 50 rows."
            )
        return self.intervals

    def predict_proba(self, data: Any) -> Floats:
        """Predict class probabilities.

        Parameters
        ----------
        data : DataFrame, dict, array_like or path
            The input rows.

        Returns
        -------
        ndarray of shape (rows, classes)
            In the order of `classes`. A multi-label model has one column per target.
        """
        require(self.encoding.classes or self.is_multilabel, _NO_PROBABILITIES_MESSAGE)
        return self._clip_probabilities(self.ensemble.predict(self.encode(data)))

    def jacobian(self, data: Any, *, on_device: bool = False) -> Any:
        """Compute the derivatives of the targets or class probabilities with respect to the inputs.

        Parameters
        ----------
        data : DataFrame, dict, array_like or path
            The input rows.
        on_device : bool, default False
            Whether a GPU array `data` gets a result of its own library, on its device.

        Returns
        -------
        ndarray of shape (rows, outputs, len(numeric_columns))
            In the columns' original units, with dates in days. It is 0 for a missing value.
        """
        data, warnings = self._read_if_path(data), DataWarnings()
        jacobian = compute_jacobian(self.encoding, self.ensemble, data, warnings)
        warnings.emit()
        return copy_like(jacobian, data) if on_device else jacobian

    def spread(self, data: Any) -> Floats:
        """Compute the standard deviation of the members' predictions.

        Parameters
        ----------
        data : DataFrame, dict, array_like or path
            The input rows.

        Returns
        -------
        ndarray
            With the shape of `predict` for regression, and of `predict_proba` for classification.
        """
        return _squeeze_single_column(self.ensemble.predict_std(self.encode(data)))

    def predict_frame(
        self,
        data: Any,
        probabilities: bool = False,
        spread: bool = False,
        notes: DataWarnings | None = None,
        interval: float | None = None,
    ) -> pd.DataFrame:
        """Predict the targets, and optionally their uncertainty, as a DataFrame.

        Parameters
        ----------
        data : DataFrame, dict, array_like or path
            The input rows.
        probabilities : bool, default False
            Whether to add a column with each class's probability.
        spread : bool, default False
            Whether to add the members' standard deviation; for classification, that of the
            predicted class's probability.
        notes : DataWarnings, optional
            Collects warnings about `data`, which are otherwise logged.
        interval : float, optional
            The level of the prediction intervals to add.

        Returns
        -------
        DataFrame
            One column named after each target, followed by the requested columns.
        """
        if probabilities:
            require(self.encoding.classes or self.is_multilabel, _NO_PROBABILITIES_MESSAGE)
        chunks = self._iter_chunks(self.encode(data, notes))
        frames = [self._predict_chunk(chunk, probabilities, spread, interval) for chunk in chunks]
        return pd.concat(frames, ignore_index=True)

    def _predict_chunk(
        self, samples: NDArray[Any], probabilities: bool, spread: bool, interval: float | None
    ) -> pd.DataFrame:
        names, classes = self.encoding.target_names, self.encoding.classes
        outputs = self.ensemble.predict(samples)
        parts = [pd.DataFrame(self._apply_decision_rule(outputs), columns=names)]
        if probabilities:
            headers = [f"P({label})" for label in classes or names]
            parts.append(pd.DataFrame(self._clip_probabilities(outputs), columns=headers))
        if spread:
            values = self.ensemble.predict_std(samples)
            if classes:
                values = values[np.arange(len(values)), select_classes(outputs, self.threshold)]
            parts.append(pd.DataFrame(values, columns=[f"{name} spread" for name in names]))
        if interval is not None:
            intervals, head = self.require_intervals(), self.encoding.head
            bounds = np.dstack(intervals.compute_bounds(head, samples, outputs, interval))
            headers = [f"{name} {end}" for name in names for end in ("low", "high")]
            parts.append(pd.DataFrame(bounds.reshape(-1, len(headers)), columns=headers))
        return pd.concat(parts, axis=1)

    def evaluate(
        self, data: Any, targets: Any = None, tolerance: Any = None, weights: Any = None
    ) -> Evaluation:
        """Score the model and its baselines.

        Parameters
        ----------
        data : DataFrame, dict, array_like or path
            The input rows, including the target columns unless `targets` is passed.
        targets : array_like, optional
            The true targets.
        tolerance : float or sequence of float, optional
            The error tolerance in target units, for all targets or for each. By default it is 5%
            of the training range.
        weights : str, int, array_like or False, optional
            A column of sample weights, or one weight per row; by default the training table's
            weight column, if present. Class weights also apply. False disables both.

        Returns
        -------
        Evaluation
            The `Scores` of the `model`, and of the `constant` and `linear` baselines.
        """
        data = self._read_if_path(data)
        table = to_table(data) if targets is None else self._join_targets(data, targets)
        return self.evaluate_chunks([table], tolerance, weights)

    def evaluate_chunks(
        self, tables: Iterable[Table], tolerance: Any = None, weights: Any = None
    ) -> Evaluation:
        """Compute `evaluate` for a table that is read as an iterable of chunks, `tables`."""
        encoding, head = self.encoding, self.encoding.head
        linear = (Ensemble([net], head, ExecutionOptions()) for net in self.baselines)
        scored = [(item, head.create_metrics(tolerance)) for item in (self.ensemble, *linear)]
        warnings, coverage = DataWarnings(), Coverage(self.intervals, head)
        for table in tables:
            targets = encoding.find_target_columns(table)
            usable = get_target_mask(table, targets, encoding.missing_options, warnings)
            weight = self._get_sample_weights(table, weights)
            usable = usable if weight is None else usable & (weight > 0)
            table = table.take_rows(np.flatnonzero(usable))
            weight = None if weight is None else weight[usable]
            samples, y_true = self.encode(table, warnings), encoding.read_targets(table)
            if weights is not False:
                weight = apply_class_factors(weight, y_true, self.account.class_factors)
            for rows, (ensemble, metrics) in product(self._split_rows(len(y_true)), scored):
                y_pred = ensemble.predict(samples[rows])
                chunk_weights = None if weight is None else weight[rows]
                metrics.update(y_true[rows], y_pred, chunk_weights)
                if ensemble is self.ensemble:
                    coverage.add_rows(samples[rows], y_true[rows], y_pred, chunk_weights)
        warnings.emit()
        if not scored[0][1].row_count:
            raise InputError("data must have at least 1 row with a target and a weight > 0, got 0.")
        scores, *baselines = (metrics.compute_scores() for _, metrics in scored)
        return Evaluation(coverage.add_to_scores(scores), *baselines)

    def encode(self, data: Any, notes: DataWarnings | None = None) -> NDArray[Any]:
        """Encode `data` as (rows, features) samples.

        Warnings are collected in `notes`, or logged if `notes` is None.

        Small batches are always float64, so that an optimizer's finite differences are nonzero.
        """
        dtype = np.float64 if self.account.recipe.precision == "float64" else None
        data = add_absent_columns(self._read_if_path(data), self.encoding, self._unused_inputs)
        return self.encoding.encode_inputs(data, dtype, notes)

    @cached_property
    def _unused_inputs(self) -> list[str]:
        return find_unused_inputs(self.encoding, self.networks, self.roles)

    @cached_property
    def ensemble(self) -> Ensemble:
        """The `Ensemble` of `networks`, which predicts from encoded samples on `backend`."""
        (execution,) = parse_settings({"backend": self.backend}, ExecutionOptions)
        return Ensemble(self.networks, self.encoding.head, execution, self.roles)

    def with_networks(self, networks: Sequence[Network]) -> "Model":
        """Return a copy with `networks` as its members, and without scores or intervals.

        Parameters
        ----------
        networks : sequence of Network
            The new members. Copies of a weighted ensemble's members keep their `roles`, in any
            subset and order.

        Returns
        -------
        Model
        """
        log, roles = self.account, self.roles
        specs = {net.seed: spec for net, spec in zip(self.networks, roles, strict=False)}
        if len(specs) == len(roles) and all(net.seed in specs for net in networks):
            roles = tuple(specs[net.seed] for net in networks)
        elif len(networks) != len(roles):
            roles = ()
        names = "recipe", "options", "weight_column", "class_factors", "last_time", "initial_recipe"
        account = TrainingLog(origin="edited", **{name: getattr(log, name) for name in names})
        return replace(self, networks=networks, account=account, intervals=None, roles=roles)

    def with_threshold(self, threshold: float | None) -> "Model":
        """Return a model with another decision threshold.

        The stored scores of a binary classifier no longer apply, and are dropped. A multi-label
        model keeps its scores, which do not depend on the threshold.

        Parameters
        ----------
        threshold : float or None
            The minimum probability at which the second of two classes, or each label of a
            multi-label model, is predicted. None selects the more probable outcome.

        Returns
        -------
        Model
        """
        if self.is_multilabel:
            threshold = DEFAULT_LABEL_THRESHOLD if threshold is None else threshold
            return replace(self, label_threshold=threshold)
        encoding = self.encoding.with_threshold(threshold)
        recipe = replace(self.account.recipe, threshold=threshold)
        account = replace(self.account, recipe=recipe, fitted=None, stopping=None, linear=None)
        return replace(self, encoding=encoding, account=account)

    def save(self, path: PathLike) -> None:
        """Write the model atomically to an .npz file, which `bpgpu.load` reads.

        Parameters
        ----------
        path : str or path-like
            The output file.
        """
        write_model(ModelContents(*list(schema.get_fields(self, Model).values())[:-1]), path)

    def __getstate__(self) -> dict[str, Any]:
        return schema.encode_state(schema.get_fields(self, Model), {})

    def __setstate__(self, state: dict[str, Any]) -> None:
        # An old pickle calls the constructor by position, and its state is only the backend.
        if "encoding" in state:
            state = vars(schema.create_record(Model, schema.decode_state(state, {})))
        vars(self).update(state)

    def __repr__(self) -> str:
        targets, layout = format_names(self.encoding.target_names), self.networks[0].layout
        count = len(self.networks)
        networks = f"an ensemble of {count} networks" if self.roles else f"{count} × {layout}"
        return f"Model({self.encoding.task} of [{targets}], {networks})"

    def _repr_html_(self) -> str:
        encoding, stopping = self.encoding, self.account.stopping
        cells = [(column.name, "target", column.describe()) for column in encoding.targets]
        cells += [(column.name, "input", column.describe()) for column in encoding.inputs]
        cells += [(column.name, "left out", column.reason) for column in encoding.unused]
        rows = [{"column": name, "use": use, "holds": text} for name, use, text in cells]
        page = format_html_table(repr(self), rows)
        if stopping:
            caption = stopping.format_caption("Scores") + " used for early stopping, so optimistic"
            page += format_html_table(caption, stopping.to_rows())
        return page

    def _split_rows(self, row_count: int) -> Iterator[slice]:
        """Split `row_count` rows into slices of at most `_CHUNK_VALUE_COUNT` output values.

        For 0 rows, return one empty slice.
        """
        step = max(1, _CHUNK_VALUE_COUNT // self.encoding.output_count)
        return (slice(start, start + step) for start in range(0, max(row_count, 1), step))

    def _iter_chunks(self, samples: NDArray[Any]) -> Iterator[NDArray[Any]]:
        return (samples[rows] for rows in self._split_rows(len(samples)))

    def _map_predictions(self, function: Callable[[Floats], Any], data: Any) -> NDArray[Any]:
        chunks = self._iter_chunks(self.encode(data))
        parts = [function(self.ensemble.predict(chunk)) for chunk in chunks]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def _apply_decision_rule(self, outputs: Floats) -> NDArray[Any]:
        if self.label_threshold is None:
            return self.encoding.head.to_predictions(outputs)
        return (outputs >= self.label_threshold).astype(np.int64)

    def _clip_probabilities(self, outputs: Floats) -> Floats:
        return outputs.clip(MIN_PROBABILITY, 1 - MIN_PROBABILITY) if self.is_multilabel else outputs

    def _read_if_path(self, data: Any) -> Any:
        is_path = isinstance(data, str | os.PathLike)
        return read_table(data, None, self.encoding) if is_path else data

    def _get_sample_weights(self, table: Table, weights: Any) -> Floats | None:
        if weights is None:
            weights = find_weight_column(table, self.encoding, self.account.weight_column)
        return None if weights is None or weights is False else read_weights(table, weights)

    def _join_targets(self, inputs: Any, targets: Any) -> Table:
        table = to_table(inputs, "the inputs")
        present = [name for name in self.encoding.target_names if name in table.names]
        if table.has_names and present:
            table = replace(table, frame=table.frame.drop(columns=present))
        return join_targets(table, targets)[0]


_MODEL_KEYS = "encoding networks account baselines intervals roles label_threshold backend"
schema.register_schema(Model, "model.model.Model", _MODEL_KEYS)


def _squeeze_single_column(values: NDArray[Any]) -> NDArray[Any]:
    return values[:, 0] if values.shape[1] == 1 else values


def _copy_read_only(network: Network) -> Network:
    """Return a read-only copy of `network` with its masked weights set to 0."""
    network.validate_shapes()
    copy = network.copy()
    for weights, mask in zip(copy.weights, copy.masks, strict=True):
        weights[~mask] = 0.0
    for array in (*copy.weights, *copy.biases, *copy.masks):
        array.flags.writeable = False
    return copy
