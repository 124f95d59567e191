"""The estimators' base class: parameters, input validation, fitting and pickling."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields, replace
from inspect import Parameter, Signature
from numbers import Integral
from typing import Any, ClassVar, Self, cast

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.sparse import issparse
from sklearn.base import BaseEstimator
from sklearn.utils import Tags, check_array, check_random_state, column_or_1d
from sklearn.utils.validation import check_consistent_length, check_is_fitted, validate_data

from bpgpu.config.declaration import raise_unknown_setting
from bpgpu.config.settings import ExecutionOptions, Recipe
from bpgpu.data.chunks import RowReader
from bpgpu.data.encoding import get_target_mask
from bpgpu.data.names import format_label
from bpgpu.data.options import ColumnOptions
from bpgpu.data.table import GROUP_COLUMN, Table, join_targets, to_table
from bpgpu.errors import InputError, format_names, require
from bpgpu.fitting.fit import fit
from bpgpu.fitting.incremental import Batch, IncrementalState
from bpgpu.model.model import Model
from bpgpu.model.sample_weights import find_weight_column, read_weights, to_weights
from bpgpu.runtime.conversion import convert_to_host, create_conversion_error, describe_type
from bpgpu.runtime.data_warnings import DataWarnings
from bpgpu.runtime.memory import fits_in_memory
from bpgpu.storage.files import PathLike
from bpgpu.storage.schema import decode_state, encode_state, register_schema
from bpgpu.training.progress_bar import ProgressBar

_SETTING_NAMES = {"random_state": "seed", "class_weight": "class_weights"}
_SKLEARN_NAMES = {name: alias for alias, name in _SETTING_NAMES.items()}
_PARAMETERS = [
    _SKLEARN_NAMES.get(field.name, field.name)
    for group in (Recipe, ColumnOptions, ExecutionOptions)
    for field in fields(group)
    if field.name not in ("task", "communicator", "callback", "checkpoint", "resume")
] + ["verbose"]
_DENSE_COPY_COUNT = 3
"""The number of dense copies of a sparse matrix: the array, the table and the encoded samples."""
_PICKLE_KEYS = {
    "_incremental_state": "_stream",
    "_model_classes": "_learned",
    "_multilabel_dtype": "_indicator",
}
"""The pickle key of each private attribute. The keys must not change, or old pickles break."""
_STATE_KEYS = "model kept weights seen basis strange group_ids prior_weight"
register_schema(IncrementalState, "model.incremental.Stream", _STATE_KEYS)


@contextmanager
def wrap_conversion_errors(name: str, value: Any) -> Iterator[None]:
    """Re-raise a conversion error as an `InputError` with `name` and the type of `value`."""
    try:
        yield
    except InputError:
        raise
    except (TypeError, ValueError, RuntimeError) as error:
        raise create_conversion_error(name, value, error) from error


def convert_argument(name: str, matrix: Any) -> Any:
    """Convert `matrix` to a dense NumPy or pandas object in host memory.

    It may be a sparse matrix or another library's array. `name` is used in error messages.
    """
    if not issparse(matrix):
        return convert_to_host(name, matrix)
    size = _DENSE_COPY_COUNT * 8 * np.prod(matrix.shape, dtype=float)
    require(
        fits_in_memory(int(size), None),
        f"{name} is sparse with the shape {matrix.shape}, and converting it to dense requires "
        f"{size / 2**30:,.1f} GiB, over half the free memory. Pass fewer rows at a time with "
        "partial_fit, or reduce the columns with TruncatedSVD.",
    )
    return matrix.toarray()


@contextmanager
def _show_progress(settings: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield `settings` with `verbose` replaced by a progress bar callback."""
    if not settings.pop("verbose"):
        yield settings
        return
    is_interactive = sys.stdout.isatty() or "ipykernel" in sys.modules
    bar = ProgressBar(sys.stdout if is_interactive else None, print)
    user_callback = settings.get("callback")

    def report_progress(progress: Any) -> object:
        bar(progress)
        return user_callback and user_callback(progress)

    try:
        yield settings | {"callback": report_progress}
    finally:
        bar.clear()


def _get_loss_curve(model: Model) -> list[float]:
    """Return the per-epoch training loss of the trained member with the largest ensemble weight."""
    members = model.account.members
    is_trained = [len(member.history) > 0 for member in members]
    weights = np.multiply([spec.weight for spec in model.roles] or 1, is_trained)
    return members[weights.argmax()].history.loss.tolist()


def _hash_groups(groups: Any, row_count: int) -> NDArray[np.int64]:
    """Hash each row's group to an id that is stable across batches and exact in float64."""
    with wrap_conversion_errors("groups", groups):
        labels = column_or_1d(np.asarray(convert_argument("groups", groups), object))
        codes, distinct = pd.factorize(labels, use_na_sentinel=False)
    require(len(labels) == row_count, f"groups has {len(labels)} values for {row_count} rows.")
    hashes = pd.util.hash_array(np.array([format_label(label) for label in distinct], object))
    return (hashes >> np.uint64(11)).astype(np.int64)[codes]


def _get_validation_data(validation_data: Any, X_val: Any, y_val: Any) -> Any:
    if X_val is not None or y_val is not None:
        arguments = {"X_val": X_val, "y_val": y_val, "validation_data": validation_data}
        names = [name for name, value in arguments.items() if value is not None]
        advice = "Pass either both X_val and y_val, or validation_data=(X, y)"
        require(names == ["X_val", "y_val"], f"{advice}, got {format_names(names)}.")
        return to_table(convert_argument("X_val", X_val), "X_val"), convert_argument("y_val", y_val)
    if isinstance(validation_data, list | tuple) and len(validation_data) == 2:
        inputs, y = (convert_argument("validation_data", part) for part in validation_data)
        return to_table(inputs, "validation_data"), y
    if isinstance(validation_data, str | os.PathLike | RowReader | None):
        return validation_data
    return to_table(validation_data, "validation_data")


def _get_weights(table: Table, sample_weight: Any, model: Model | None) -> tuple[Any, Any]:
    """Return the sample weights of `table`, and their source column or None for an array.

    If `sample_weight` is None, use the weight column of `model` if `table` has it, else 1.
    """
    if sample_weight is None and model is not None:
        sample_weight = find_weight_column(table, model.encoding, model.account.weight_column)
    if sample_weight is None:
        return np.ones(len(table)), None
    column = sample_weight if isinstance(sample_weight, str | int) else None
    return read_weights(table, sample_weight), column


class Estimator(BaseEstimator):
    """The base class of `Regressor` and `Classifier`. Parameters default to None."""

    model_: Model
    _incremental_state: IncrementalState
    __metadata_request__fit: ClassVar = {"groups": True}
    __metadata_request__partial_fit: ClassVar = {"groups": True}

    def __init__(self, hidden: Any = None, **settings: Any) -> None:
        for name in settings.keys() - set(_PARAMETERS):
            raise_unknown_setting(name, _PARAMETERS)
        self.__dict__.update(dict.fromkeys(_PARAMETERS) | settings, hidden=hidden)

    # scikit-learn finds the parameters here.
    __init__.__signature__ = Signature(  # type: ignore[attr-defined]
        [Parameter("self", Parameter.POSITIONAL_ONLY)]
        + [Parameter("hidden", Parameter.POSITIONAL_OR_KEYWORD, default=None)]
        + [Parameter(n, Parameter.KEYWORD_ONLY, default=None) for n in _PARAMETERS if n != "hidden"]
    )

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        groups: Any = None,
        *,
        validation_data: Any = None,
        X_val: Any = None,
        y_val: Any = None,
        **settings: Any,
    ) -> Self:
        """Fit a new model.

        Parameters
        ----------
        X : array_like, sparse matrix or DataFrame of shape (rows, columns)
            The inputs. A DataFrame may contain categories, dates and missing values.
        y : array_like of shape (rows,) or (rows, targets)
            The targets. Rows with a missing target are skipped.
        sample_weight : array_like of shape (rows,), str or int, optional
            The sample weights, or the column of `X` that holds them.
        groups : array_like of shape (rows,), optional
            Group labels. The rows of a group stay on one side of every split, as with `group`.
        validation_data : tuple of (X, y), optional
            The validation set, instead of rows held out from `X`.
        X_val, y_val : array_like, optional
            An alternative to `validation_data`, with which a Pipeline's `transform_input` can
            transform `X_val`.
        **settings
            Other settings of `bpgpu.fit`, such as `callback` or `checkpoint`.

        Returns
        -------
        self
        """
        table, labels = self._create_table(X, y, reset=True)
        if groups is not None:
            frame = table.frame.assign(**{GROUP_COLUMN: _hash_groups(groups, len(table))})
            table, settings["group"] = replace(table, frame=frame), GROUP_COLUMN
        require(len(table) != 1, "X has only 1 sample, but fit requires at least 2.")
        settings["validation_data"] = _get_validation_data(validation_data, X_val, y_val)
        sample_weight = convert_argument("sample_weight", sample_weight)
        with _show_progress(self._get_fit_settings(labels) | settings) as options:
            model = fit(table, list(table.default_targets), weights=sample_weight, **options)
        weights = _get_weights(table, sample_weight, model)[0]
        self._incremental_state = IncrementalState(model, prior_weight=float(weights.sum()))
        self.loss_curve_ = _get_loss_curve(model)
        self._set_model(model, labels)
        self.n_iter_ = max(member.epochs for member in model.account.members)
        self._record_classes(table, labels)
        if self.verbose:
            scores = model.account.stopping
            print(f"Validation: {scores}" if scores else f"Training: {model.account.fitted}")
        return self

    def _fit_batch(self, X: Any, y: Any, sample_weight: Any, groups: Any, check: Any = None) -> Any:
        """Update the incremental state with one batch, and return its validated, usable targets.

        `check` is called with those targets, and may raise, before any state changes.
        """
        is_first, warnings = not self.__sklearn_is_fitted__(), DataWarnings()
        table, labels = self._create_table(X, y, is_first)
        with _show_progress(config := self._get_fit_settings(labels)) as settings:
            options = ColumnOptions(missing=config["missing"] or (), task=config["task"])
            options = replace(options, not_missing=config["not_missing"] or ())
            usable = get_target_mask(table, table.default_targets, options, warnings)
            require(usable.any(), "y must have at least 1 non-missing target in a batch, got 0.")
            state = IncrementalState() if is_first else self._incremental_state
            sample_weight = convert_argument("sample_weight", sample_weight)
            weights, weight_column = _get_weights(table, sample_weight, state.model)
            usable = usable & (weights > 0)
            message = (
                "sample_weight is zero for every row of the first batch; one must be positive."
            )
            require(usable.any() or not is_first, message)
            if check and labels.ndim == 1:
                check(labels[usable])
            group_ids = None if groups is None else _hash_groups(groups, len(table))[usable]
            if not usable.any():
                return labels[usable]
            rows = table.take_rows(np.flatnonzero(usable))
            batch = Batch(rows, weights[usable], group_ids, weight_column)
            self._incremental_state = state.learn_batch(batch, settings)
        warnings.emit()
        if is_first:
            self.loss_curve_, self.n_iter_ = [], 0
        if model := self._incremental_state.model:
            self._set_model(model, labels)
            self.loss_curve_ += _get_loss_curve(model)[-1:]
            self.n_iter_ += max(member.epochs for member in model.account.members)
            if self.verbose:
                print(f"After {self._incremental_state.row_count:,} rows: {model.account.fitted}")
        return labels[usable]

    def spread(self, X: Any) -> NDArray[Any]:
        """Compute the standard deviation of the members' predictions or class probabilities.

        Parameters
        ----------
        X : array_like or DataFrame of shape (rows, columns)
            The inputs.

        Returns
        -------
        ndarray
            With the shape of `predict` for a regressor, and of `predict_proba` for a classifier.
        """
        inputs = self._validate_inputs(X)
        return self._model.spread(inputs)

    def save(self, path: PathLike) -> None:
        """Write `model_` to the .npz file `path`, which `bpgpu.load` and the command line read."""
        self._model.save(path)

    def __getstate__(self) -> dict[str, Any]:
        state = encode_state(vars(self), {})
        return {_PICKLE_KEYS.get(name, name): value for name, value in state.items()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        names = {key: name for name, key in _PICKLE_KEYS.items()}
        self.__dict__.update({names.get(k, k): v for k, v in decode_state(state, {}).items()})
        old = state.get("_stream")
        if not isinstance(old, IncrementalState) or old.prior_weight:
            return
        if old.model and old.refit_rows is None:
            # An old pickle has no `prior_weight`, so each row of its fit gets a weight of 1.
            row_count = old.model.account.fitted.rows if old.model.account.fitted else 0
            self._incremental_state = replace(old, prior_weight=float(row_count))

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_") or hasattr(self, "_incremental_state")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = tags.input_tags.sparse = True
        return tags

    @property
    def _model(self) -> Model:
        check_is_fitted(self)
        if not hasattr(self, "model_"):
            raise InputError(
                "model_ is not fitted yet: X and y must each have a column with at least 2 "
                "non-missing values. Pass more rows to partial_fit."
            )
        return self.model_

    def _set_model(self, model: Model, y: Any) -> None:
        threshold = self._get_label_threshold() if y.ndim == 2 else None
        self.model_ = replace(model, label_threshold=threshold, backend=self.backend or "auto")

    def _get_label_threshold(self) -> float | None:
        """Return the decision threshold of a multi-label y, or None for a regressor."""
        return None

    def _select_scored_rows(self, y: Any, predictions: Any, sample_weight: Any) -> tuple[Any, ...]:
        """Convert `y`, `predictions` and `sample_weight`, dropping rows with a missing target."""
        y, weights = convert_argument("y", y), convert_argument("sample_weight", sample_weight)
        with wrap_conversion_errors("y", y):
            require(np.ndim(y), f"y must be an array or a sequence, got {describe_type(y)}.")
            frame = to_table(y if np.ndim(y) == 2 else {"y": y}, "y").frame
        weights = None if weights is None else to_weights(weights, len(frame))
        check_consistent_length(frame, predictions)
        usable = frame.notna().all(axis=1).to_numpy()
        if np.ndim(y) == 2:
            y = to_table(frame[usable]).frame.to_numpy()
        elif not usable.all():
            y = pd.Series(y, dtype=object)[usable].infer_objects()
        return y, predictions[usable], None if weights is None else weights[usable]

    def _create_table(self, X: Any, y: Any, reset: bool) -> tuple[Table, Any]:
        require(y is not None, "This estimator requires y to be passed, but the target y is None.")
        inputs = self._validate_inputs(X, reset)
        with wrap_conversion_errors("y", y):
            labels = self._validate_targets(convert_argument("y", y))
        return join_targets(inputs, labels)[0], labels

    def _get_fit_settings(self, y: Any) -> dict[str, Any]:
        # Not get_params, which in a subclass lists only the parameters of its own constructor.
        config = {_SETTING_NAMES.get(name, name): getattr(self, name, None) for name in _PARAMETERS}
        if not isinstance(config["seed"], Integral | None):
            config["seed"] = int(check_random_state(config["seed"]).randint(2**31 - 1))
        return config | {"task": "regression"}

    def _predict_values(self, inputs: Any) -> NDArray[Any]:
        """Predict the targets of `inputs` with `model_`.

        If `partial_fit` has too few rows to create `model_`, return the buffer's mean target.
        """
        if hasattr(self, "model_"):
            model = self.model_
            return model.predict_proba(inputs) if model.is_multilabel else model.predict(inputs)
        buffer = cast("Table", self._incremental_state.buffer)
        targets = buffer.frame[list(buffer.default_targets)].to_numpy(float)
        means = np.average(targets, axis=0, weights=self._incremental_state.weights)
        return np.tile(means, len(inputs) if len(means) == 1 else (len(inputs), 1))

    def _validate_targets(self, y: Any) -> Any:
        raise NotImplementedError

    def _record_classes(self, table: Table, y: Any) -> None:
        pass

    def _validate_inputs(self, X: Any, reset: bool = False) -> Any:
        """Convert `X` to the model's input. A DataFrame's columns are matched by name."""
        if not reset and not self.__sklearn_is_fitted__():
            check_is_fitted(self)
        original, X = X, convert_argument("X", X)
        if isinstance(X, Mapping) or (isinstance(X, np.ndarray) and X.dtype.names):
            X = to_table(X, "X").frame
        is_numeric = type(X) is np.ndarray and X.ndim == 2 and X.dtype.kind in "fiu"
        has_columns = hasattr(X, "columns")
        if not reset and (has_columns or (is_numeric and X.shape[1] == self.n_features_in_)):
            return X
        if not has_columns:
            with wrap_conversion_errors("X", original):
                dtype = None if hasattr(X, "dtype") else object
                X = check_array(X, dtype=dtype, ensure_all_finite=False)
        return validate_data(self, X, reset=reset, skip_check_array=True)
