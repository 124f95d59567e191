"""Conformal prediction intervals: prediction ± factor × scale.

The scale is a small network's estimate of a row's error. The factor is a quantile of |error| /
scale over the validation rows.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from bpgpu.config.checks import require_number
from bpgpu.errors import InputError
from bpgpu.metrics import Scores
from bpgpu.network.activations import Floats

DEFAULT_LEVEL = 0.9
_BLOCK_VALUES = 1 << 17


class ScaleNetwork(NamedTuple):
    """A network with one tanh hidden layer that estimates each target's error scale.

    Its inputs are a row's encoded features and predictions, and its outputs are log scales.
    """

    hidden_weights: Floats
    hidden_biases: Floats
    output_weights: Floats
    output_biases: Floats
    bounds: Floats
    """The (2, targets) minimum and maximum to which the predicted log scales are clipped."""

    def __call__(self, features: Floats, dtype: Any = np.float64) -> Floats:
        """Return the (rows, targets) scales for `features`, with tanh evaluated in `dtype`.

        Pre-activations are float64, since the predictions in `features` are unscaled.
        """
        hidden = np.tanh(features @ self.hidden_weights.T + self.hidden_biases, dtype=dtype)
        return np.exp(np.clip(hidden @ self.output_weights.T + self.output_biases, *self.bounds))


@dataclass(frozen=True, eq=False)
class Intervals:
    """The calibration of conformal prediction intervals: a `scale` network and `factors`.

    `factors` has shape (n, targets). Its row k, counted from 1, multiplies the scale for the
    coverage level k / (n + 1).
    """

    scale: ScaleNetwork
    factors: Floats

    def supports_level(self, level: float) -> bool:
        """Return whether `factors` has enough rows for the coverage `level`."""
        return self._get_rank(level) <= len(self.factors)

    def get_factors(self, level: float) -> Floats:
        """Return each target's factor for the coverage `level`."""
        require_number("The interval level", level, 0, 1, "()")
        if not self.supports_level(level):
            limit = math.floor(1000 * len(self.factors) / (len(self.factors) + 1)) / 1000
            advice = " For a higher level, train on more rows." * (limit < 0.999)
            raise InputError(f"level must be at most {limit} for this model, got {level}.{advice}")
        return self.factors[self._get_rank(level) - 1]

    def compute_bounds(
        self, head: Any, samples: Any, y_pred: Floats, level: float
    ) -> tuple[Floats, Floats]:
        """Return the (rows, targets) lower and upper bounds around `y_pred` at `level`.

        `samples` are the encoded inputs. The bounds are clipped to the target range of `head`.
        """
        radius, step = np.empty(y_pred.shape), max(1, _BLOCK_VALUES // (samples.shape[1] + 32))
        factor = self.get_factors(level)
        for start in range(0, len(radius), step):
            rows = slice(start, start + step)
            features = np.hstack([samples[rows], y_pred[rows]])
            radius[rows] = factor * self.scale(features, samples.dtype)
        return head.clip_values(y_pred - radius), head.clip_values(y_pred + radius)

    def _get_rank(self, level: float) -> int:
        return max(1, math.ceil(level * (len(self.factors) + 1) - 1e-9))


class Coverage:
    """An accumulator of the weighted fraction of rows inside their `DEFAULT_LEVEL` intervals."""

    def __init__(self, intervals: Intervals | None, head: Any) -> None:
        self._head, self._total = head, 0.0
        is_supported = intervals and intervals.supports_level(DEFAULT_LEVEL)
        self._intervals = intervals if is_supported else None
        self._covered: Any = 0.0

    def add_rows(self, samples: Any, y_true: Any, y_pred: Floats, weights: Floats | None) -> None:
        """Accumulate the `weights` of the rows whose `y_true` is in the interval of `y_pred`."""
        if self._intervals:
            low, high = self._intervals.compute_bounds(self._head, samples, y_pred, DEFAULT_LEVEL)
            weights = np.ones(len(y_true)) if weights is None else weights
            self._covered += weights @ ((low <= y_true) & (y_true <= high))
            self._total += weights.sum()

    def add_to_scores(self, scores: Scores) -> Scores:
        """Return a copy of `scores` with each target's `coverage` set.

        `scores` must be computed on the rows passed to `add_rows`. It is returned unchanged if the
        model has no intervals at `DEFAULT_LEVEL`.
        """
        if not self._intervals:
            return scores
        pairs = zip(scores.targets.items(), (self._covered / self._total).tolist(), strict=True)
        return replace(scores, targets={name: replace(s, coverage=c) for (name, s), c in pairs})
