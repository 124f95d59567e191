"""Ridge and logistic regression, for the baselines and for the portfolio's linear model."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bpgpu.backends.protocol import Split
from bpgpu.dataset.dataset import FitData, RowSample
from bpgpu.network.activations import Floats
from bpgpu.network.network import Network

MAX_STEPS, _HISTORY_SIZE, _TOLERANCE = 200, 8, 1e-8
_MIN_LOGISTIC_PENALTY, _LOGISTIC_BIAS_PENALTY = 1.0, 0.01


class LinearProblem:
    """A weighted ridge or logistic regression of `targets` on `inputs`.

    The inputs are rotated to their principal axes, so that L-BFGS converges quickly on any subset
    of the rows.

    The penalty is selected by generalized cross-validation of a ridge regression. For classes,
    `targets` are 0 or 1, and the penalty is scaled by the log loss's curvature at the constant
    model.
    """

    def __init__(self, inputs: Floats, targets: Floats, weights: Floats, has_classes: bool) -> None:
        self._weights = weights = weights / weights.mean()
        self._targets, self._has_classes, rows = targets.T.copy(), has_classes, len(inputs)
        self._centre, means = weights @ inputs / rows, weights @ targets / rows
        self._constant = np.log(np.maximum(means, 0.5 / rows)) if has_classes else means
        centred, root = inputs - self._centre, np.sqrt(weights)[:, None]
        self._scale = _compute_scales(inputs, np.sqrt(weights @ centred**2 / rows))
        centred /= self._scale
        squares, self._axes = _compute_axes(centred * root)
        rotated, residuals = centred @ self._axes, (targets - means) * root
        penalty = _select_penalty(squares, (rotated * root).T @ residuals, residuals)
        curvature, bias_penalty = 1.0, 0.0
        if has_classes:
            curvature = max(1 - float(means @ means), 1 / rows) / max(len(means) - 1, 1)
            penalty = max(penalty * curvature, _MIN_LOGISTIC_PENALTY)
            bias_penalty = _LOGISTIC_BIAS_PENALTY
        self.penalty = penalty
        penalties = np.append(np.full(len(squares), penalty), bias_penalty)
        self._scaling = (np.append(squares, rows) * curvature + penalties) ** -0.5
        self._design = np.column_stack([rotated, np.ones(rows)]) * self._scaling
        self._penalties = penalties * self._scaling**2
        self._zero = np.zeros((len(means), len(penalties)))
        self._best = _run_lbfgs(lambda x: self._compute_loss(x, weights), self._zero)

    def fit_constant_model(self) -> Network:
        """Return the best constant predictor."""
        return self._to_network(self._zero)

    def fit_model(self, row_mask: Any = None) -> Network:
        """Return the linear model of all rows, or of the rows where `row_mask` is True."""
        if row_mask is None:
            return self._to_network(self._best)
        weights = self._weights * row_mask
        return self._to_network(_run_lbfgs(lambda x: self._compute_loss(x, weights), self._best))

    def _compute_loss(self, x: Floats, weights: Floats) -> tuple[float, Floats]:
        logits = x @ self._design.T + self._constant[:, None]
        if self._has_classes:
            logits -= logits.max(axis=0)
            exps = np.exp(logits)
            totals = exps.sum(axis=0)
            losses = np.log(totals) - (logits * self._targets).sum(axis=0)
            errors = exps / totals - self._targets
        else:
            errors = logits - self._targets
            losses = (errors**2).sum(axis=0) / 2
        decay = self._penalties * x
        return losses @ weights + np.vdot(decay, x) / 2, (errors * weights) @ self._design + decay

    def _to_network(self, x: Floats) -> Network:
        params, activation = x * self._scaling, "softmax" if self._has_classes else "linear"
        network = Network([len(self._centre), len(params)], activation, seed=0)
        network.weights[0][:] = params[:, :-1] @ self._axes.T / self._scale
        network.biases[0][:] = self._constant + params[:, -1] - network.weights[0] @ self._centre
        return network


def fit_linear_models(
    dataset: FitData, sample: RowSample, splits: Sequence[Split], ignored: Sequence[int]
) -> tuple[list[Network], LinearProblem]:
    """Fit a linear model to each split's training rows, without the `ignored` features.

    With target encoding, each split's inputs are encoded without its validation rows. Return the
    networks, and the `LinearProblem` of all the rows of `sample`.
    """
    problem, is_training = _create_problem(dataset, sample, ignored)
    if not dataset.fold_encoder:
        return list(map(problem.fit_model, is_training.T)), problem
    samples = (dataset.sample_rows([split], [split]) for split in splits)
    subsets = (RowSample(*(array[rows.is_training[:, 0]] for array in rows)) for rows in samples)
    return [_create_problem(dataset, rows, ignored)[0].fit_model() for rows in subsets], problem


def _create_problem(
    dataset: FitData, sample: RowSample, ignored: Sequence[int]
) -> tuple[LinearProblem, Any]:
    """Create the `LinearProblem` of the rows of `sample` that have a positive weight.

    Return it with the rows of `sample.is_training` that correspond to them.
    """
    has_classes = bool(dataset.encoding.classes)
    weights = sample.weights if sample.weights.any() else np.ones(len(sample.weights))
    arrays = sample.inputs, sample.targets > 0.5 if has_classes else sample.targets, weights
    inputs, targets, positive = (array[weights > 0].astype(np.float64) for array in arrays)
    inputs[:, list(ignored)] = 0
    return LinearProblem(inputs, targets, positive, has_classes), sample.is_training[weights > 0]


def _compute_scales(inputs: Floats, deviations: Floats) -> Floats:
    """Return the divisor that normalizes each column of `inputs`.

    It is the column's entry in `deviations`, or infinity for a constant column. A binary column is
    scaled by its range instead, so that a rare flag is still penalized.
    """
    low, high = inputs.min(axis=0), inputs.max(axis=0)
    is_flag = ((inputs == low) | (inputs == high)).all(axis=0)
    return np.where(high > low, np.where(is_flag, high - low, deviations), np.inf)


def _compute_axes(rows: Floats) -> tuple[Floats, Floats]:
    """Return the nonzero eigenvalues of `rows.T @ rows`, and their eigenvectors as columns."""
    is_wide = rows.shape[1] > len(rows)
    squares, axes = np.linalg.eigh(rows @ rows.T if is_wide else rows.T @ rows)
    kept = squares > 1e-12 * squares[-1]
    squares, axes = squares[kept], axes[:, kept]
    return squares, rows.T @ axes / np.sqrt(squares) if is_wide else axes


def _select_penalty(squares: Floats, products: Floats, residuals: Floats) -> float:
    """Return the ridge penalty with the lowest generalized cross-validation error.

    `products` are the inner products of each axis with the weighted, centred targets.
    """
    penalties, explained = np.logspace(-6, 6, 49), (products**2).sum(axis=1) / squares
    shrinkage = penalties[:, None] / (squares + penalties[:, None])
    errors = max(np.vdot(residuals, residuals) - explained.sum(), 0) + shrinkage**2 @ explained
    # Counting each fitted parameter 1.4 times guards against too small a penalty on few rows.
    dof = np.maximum(len(residuals) - 1 - 1.4 * (1 - shrinkage).sum(axis=1), 1e-9)
    return float(penalties[np.argmin(errors / dof**2)])


def _run_lbfgs(loss: Callable[[Floats], tuple[float, Floats]], x: Floats) -> Floats:
    """Minimize the convex `loss` by L-BFGS, starting at `x`.

    SciPy's implementation is avoided because importing it takes longer than most fits.
    """
    value, gradient = loss(x)
    history: deque[tuple[Floats, Floats, float]] = deque(maxlen=_HISTORY_SIZE)
    for _ in range(MAX_STEPS):
        step, alphas = -gradient, []
        for s, y, product in reversed(history):
            alphas.append(np.vdot(s, step) / product)
            step -= alphas[-1] * y
        if history:
            step *= history[-1][2] / np.vdot(history[-1][1], history[-1][1])
        for s, y, product in history:
            step += (alphas.pop() - np.vdot(y, step) / product) * s
        while (decrease := -np.vdot(gradient, step)) > _TOLERANCE * value:
            new_value, new_gradient = loss(x + step)
            if new_value < value - 1e-4 * decrease:
                break
            step /= 2
        else:
            break
        if (product := float(np.vdot(step, new_gradient - gradient))) > 0:
            history.append((step, new_gradient - gradient, product))
        x, value, gradient = x + step, new_value, new_gradient
    return x
