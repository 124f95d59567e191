"""The scikit-learn classifier."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any, Self, cast

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.base import ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils import Tags, column_or_1d

from bpgpu.config.checks import require_number
from bpgpu.data.encoding import get_target_mask
from bpgpu.data.table import Table, to_table
from bpgpu.errors import InputError, format_names, require
from bpgpu.estimators.base import Estimator, convert_argument, wrap_conversion_errors
from bpgpu.metrics import MIN_PROBABILITY
from bpgpu.model.model import DEFAULT_LABEL_THRESHOLD
from bpgpu.model.sample_weights import apply_class_factors
from bpgpu.runtime.conversion import create_series
from bpgpu.runtime.data_warnings import DataWarnings
from bpgpu.storage.files import PathLike

_BINARIZE_HINT = "Convert label lists to 0/1 columns with scikit-learn's MultiLabelBinarizer."


class Classifier(ClassifierMixin, Estimator):
    """A scikit-learn classifier for binary, multiclass or multi-label targets.

    A `y` with several columns of 0 and 1 is multi-label.

    Parameters
    ----------
    hidden : sequence of int, optional
        The hidden layer sizes. If no network or optimizer setting is passed, a portfolio search
        selects a weighted ensemble.
    class_weight : "balanced" or dict, optional
        The factor on the sample weights of each class.
    threshold : float, "balanced" or "f1", optional
        The minimum probability at which the second of two classes is predicted, or the metric
        that selects it on the validation rows.
    random_state : int or RandomState, optional
        The seed that makes a fit reproducible.
    verbose : bool, optional
        Whether to show a progress bar and the scores.
    **settings
        Any other setting of `bpgpu.fit`, such as `effort`, `epochs`, `rule` or `backend`. None
        selects the default, which may depend on the data.

    Attributes
    ----------
    model_ : Model
        The fitted model.
    classes_ : ndarray of shape (classes,)
        The class labels, in the order of the columns of `predict_proba`.
    loss_curve_ : list of float
        The training loss per epoch of the member with the largest ensemble weight.
    n_iter_ : int
        The maximum number of epochs of any member.
    n_features_in_ : int
        The number of columns of `X`.

    Examples
    --------
    >>> import numpy as np
    >>> import bpgpu
    >>> X = np.random.default_rng(0).normal(size=(100, 2))
    >>> classifier = bpgpu.Classifier([8], members=1, random_state=0, backend="reference")
    >>> classifier.fit(X, X[:, 0] > 0).predict([[2.0, 0.0]]).tolist()
    [True]
    """

    classes_: NDArray[Any]
    _multilabel_dtype: np.dtype | None = None
    """The dtype of a multi-label y."""

    def partial_fit(
        self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None, groups: Any = None
    ) -> Self:
        """Train on one more batch, together with a replay sample of earlier rows.

        Parameters
        ----------
        X, y, sample_weight, groups
            One batch, in the forms that `fit` accepts.
        classes : array_like, optional
            Labels to include in `classes_`. A label that has not occurred yet has probability 0.
            A batch may also contain undeclared labels.

        Returns
        -------
        self
        """
        with wrap_conversion_errors("classes", classes):
            classes = None if classes is None else list(convert_argument("classes", classes))
        refit_rows = self._incremental_state.refit_rows if self.__sklearn_is_fitted__() else None
        labels = self._fit_batch(
            X, y, sample_weight, groups, lambda new: self._merge_classes(new, classes)
        )
        if labels.ndim == 2:
            self._record_multilabel_classes(labels)
            return self
        self.classes_ = self._merge_classes(labels, classes)
        if (table := self._incremental_state.refit_rows) is not None and table is not refit_rows:
            refit_labels = table.frame[table.default_targets[0]]
            self._model_classes = self._get_original_labels(table, refit_labels)
        return self

    def predict(self, X: Any) -> NDArray[Any]:
        """Predict the class labels of the (rows, columns) inputs `X`.

        Returns
        -------
        ndarray of shape (rows,) or (rows, labels)
            Labels from `classes_`, or 0 and 1 for a multi-label y.
        """
        if (dtype := self._multilabel_dtype) is not None:
            return (self.predict_proba(X) >= self._get_label_threshold()).astype(dtype)
        inputs = self._validate_inputs(X)
        if not hasattr(self, "model_"):
            return self.classes_[np.full(len(inputs), self._get_class_priors().argmax())]
        labels = self._model_classes
        if labels is not self.classes_:
            labels = self.classes_[pd.Index(self.classes_).get_indexer(labels)]
        return labels[self.model_.predict_class_indices(inputs)]

    def predict_proba(self, X: Any) -> NDArray[Any]:
        """Predict the class probabilities of the (rows, columns) inputs `X`.

        Returns
        -------
        ndarray of shape (rows, classes)
            In the order of `classes_`.
        """
        inputs = self._validate_inputs(X)
        if self._multilabel_dtype is not None:
            return self._predict_values(inputs).clip(MIN_PROBABILITY, 1 - MIN_PROBABILITY)
        if not hasattr(self, "model_"):
            return np.tile(self._get_class_priors(), (len(inputs), 1))
        probabilities = self.model_.predict_proba(inputs)
        if self._model_classes is self.classes_:
            return probabilities
        expanded = np.zeros((len(probabilities), len(self.classes_)))
        expanded[:, pd.Index(self.classes_).get_indexer(self._model_classes)] = probabilities
        return expanded

    def predict_log_proba(self, X: Any) -> NDArray[Any]:
        """Return the logarithm of `predict_proba(X)`, which is -inf for a probability of 0."""
        with np.errstate(divide="ignore"):
            return np.log(self.predict_proba(X))

    def save(self, path: PathLike) -> None:
        """Write `model_` to `path`. A multi-label model is saved with the current `threshold`."""
        model = self._model
        if self._multilabel_dtype is not None:
            model = replace(model, label_threshold=self._get_label_threshold())
        model.save(path)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy of `predict(X)`, weighted by `sample_weight` and the class weights.

        A multi-label row is correct only if all its labels are.
        """
        y, predictions, weights = self._select_scored_rows(y, self.predict(X), sample_weight)
        if self._multilabel_dtype is None and hasattr(self, "model_"):
            y_true = pd.Index(self._model_classes).get_indexer(column_or_1d(y))
            weights = apply_class_factors(weights, y_true, self.model_.account.class_factors)
        return float(accuracy_score(y, predictions, sample_weight=weights))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def _get_fit_settings(self, y: Any) -> dict[str, Any]:
        config = super()._get_fit_settings(y)
        if y.ndim == 1:
            return config | {"task": "classification"}
        require(
            not self.class_weight,
            f"class_weight must be None for a multi-label y, got {self.class_weight!r}. Pass "
            "sample_weight, for example from scikit-learn's compute_sample_weight.",
        )
        if self.threshold is not None:
            require_number("For a multi-label y, threshold", self.threshold, 0, 1, "()")
        return config | {"loss": self.loss or "binary_cross_entropy", "threshold": None}

    def _validate_targets(self, y: Any) -> Any:
        array = np.asarray(y, object if isinstance(y, list | tuple) else None)
        types = set(map(type, array.flat)) if array.dtype == object and array.ndim else ()
        if any(issubclass(cls, Collection) and not issubclass(cls, str | bytes) for cls in types):
            names = format_names(sorted(cls.__name__ for cls in types))
            raise InputError(f"y must hold scalar labels, got the types {names}. {_BINARIZE_HINT}")
        if array.ndim == 2 and array.shape[1] > 1:
            if not (is_binary := pd.DataFrame(array).isin([0, 1])).all(axis=None):
                raise InputError(
                    f"y of shape {array.shape} is multi-label and must hold only 0 and 1, got "
                    f"other values in column {is_binary.all().argmin()}. For multiclass columns, "
                    f"use scikit-learn's MultiOutputClassifier. {_BINARIZE_HINT}"
                )
            return y if isinstance(y, pd.DataFrame) else np.asarray(y)
        if isinstance(y, pd.DataFrame) and y.shape[1] == 1:
            y = y.iloc[:, 0]
        elif isinstance(y, list | tuple | pd.Categorical) and np.asarray(y, object).ndim == 1:
            y = create_series(y)
        elif not isinstance(y, pd.Series):
            y = pd.Series(column_or_1d(y, warn=True))
        if y.dtype.kind == "f" and y.nunique() > max(20, len(y) / 2) and (y % 1).any():
            raise InputError(
                f"Unknown label type: continuous. y must hold class labels, got {y.nunique():,} "
                f"distinct floats in {len(y):,} rows. Use bpgpu.Regressor."
            )
        return y

    def _get_label_threshold(self) -> float:
        return self.threshold or DEFAULT_LABEL_THRESHOLD

    def _get_class_priors(self) -> NDArray[Any]:
        """Return each class's fraction of the replay buffer's total sample weight."""
        state = self._incremental_state
        buffer = cast("Table", state.buffer)
        labels = buffer.frame[buffer.default_targets[0]].to_numpy()
        totals = pd.Series(state.weights).groupby(labels).sum()
        return (totals / totals.sum()).reindex(self.classes_, fill_value=0.0).to_numpy()

    def _merge_classes(self, labels: Any, classes: Any) -> NDArray[Any]:
        """Return the sorted union of `classes_`, the declared `classes` and a batch's `labels`."""
        existing, declared = getattr(self, "classes_", ()), () if classes is None else classes
        unique = dict.fromkeys([*existing, *declared, *labels.unique()])
        try:
            return pd.Series(sorted(unique)).to_numpy()
        except TypeError as error:
            types = sorted({type(label).__name__ for label in unique})
            raise InputError(
                "classes and the y of every batch must have labels of one type, got the types "
                f"{format_names(types)}."
            ) from error

    def _record_classes(self, table: Table, y: Any) -> None:
        if y.ndim == 2:
            self._record_multilabel_classes(y)
        else:
            self._multilabel_dtype = None
            self.classes_ = self._model_classes = self._get_original_labels(table, y)

    def _record_multilabel_classes(self, y: Any) -> None:
        self._multilabel_dtype = to_table(y).frame.to_numpy().dtype
        self.classes_ = np.arange(y.shape[1])

    def _get_original_labels(self, table: Table, y: Any) -> NDArray[Any]:
        """Return the model's classes as the original values in `y`, with their original dtype.

        If `y` does not contain every class, return `model_.classes` instead.
        """
        encoding = self.model_.encoding
        rows = np.flatnonzero(~y.duplicated())
        options = replace(encoding.missing_options, task="classification")
        sample = table.take_rows(rows)
        rows = rows[get_target_mask(sample, table.default_targets, options, DataWarnings())]
        indices, first = np.unique(encoding.read_targets(table.take_rows(rows)), return_index=True)
        labels = y.iloc[rows[first[indices >= 0]]].infer_objects().to_numpy()
        return labels if len(labels) == len(encoding.classes) else self.model_.classes
