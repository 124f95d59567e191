"""The scikit-learn regressor."""

from typing import Any, Self

import pandas as pd
from numpy.typing import NDArray
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils import Tags, check_array

from bpgpu.estimators.base import Estimator
from bpgpu.model.intervals import DEFAULT_LEVEL


class Regressor(RegressorMixin, Estimator):
    """A scikit-learn regressor for one or several numeric targets.

    Parameters
    ----------
    hidden : sequence of int, optional
        The hidden layer sizes. If no network or optimizer setting is passed, a portfolio search
        selects a weighted ensemble.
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
    >>> regressor = bpgpu.Regressor([8], members=1, random_state=0, backend="reference")
    >>> regressor.fit(X, X.sum(axis=1)).score(X, X.sum(axis=1)) > 0.9
    True
    """

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Train on one more batch, together with a replay sample of earlier rows.

        Parameters
        ----------
        X, y, sample_weight, groups
            One batch, in the forms that `fit` accepts.

        Returns
        -------
        self
        """
        self._fit_batch(X, y, sample_weight, groups)
        return self

    def predict(self, X: Any) -> NDArray[Any]:
        """Predict the targets of the (rows, columns) inputs `X`.

        Returns
        -------
        ndarray of shape (rows,) or (rows, targets)
        """
        return self._predict_values(self._validate_inputs(X))

    def predict_interval(self, X: Any, level: float = DEFAULT_LEVEL) -> tuple[Any, Any]:
        """Predict conformal intervals.

        Parameters
        ----------
        X : array_like or DataFrame of shape (rows, columns)
            The inputs.
        level : float, default 0.9
            The expected fraction of rows whose target is within the interval.

        Returns
        -------
        low, high : ndarray
            The bounds, each with the shape that `predict` returns.
        """
        inputs = self._validate_inputs(X)
        return self._model.predict_interval(inputs, level)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the R² of `predict(X)`, weighted by `sample_weight`, where `y` is not missing."""
        y, predictions, weights = self._select_scored_rows(y, self.predict(X), sample_weight)
        return float(r2_score(y, predictions, sample_weight=weights))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _validate_targets(self, y: Any) -> Any:
        if isinstance(y, pd.Series | pd.DataFrame):
            return y
        return check_array(y, ensure_2d=False, ensure_all_finite="allow-nan", input_name="y")
