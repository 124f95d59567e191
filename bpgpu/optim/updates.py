"""Optimizer update equations, which run under both NumPy and Numba.

Each function takes the negative gradient `g`, the weight decay term `decay` (weight_decay × weight)
and two optimizer state values, which are 0 initially and after a restore. It returns the weight
update and the two new state values. Arguments may be arrays or scalars, so the code is branch-free:
it multiplies by a comparison instead of using `if`.
"""

from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np


class UpdateKind(IntEnum):
    """Identifier of a member's update function."""

    MOMENTUM = 0
    RPROP = 1
    ADAM = 2


class StepConfig(NamedTuple):
    """Hyperparameters of one member's update."""

    learning_rate: float
    momentum: float
    update_count: float
    """1-based index of this update."""
    constants: tuple[float, float, float, float]
    dtype: Any = np.float64
    """Scalar type of the weights. Constants are cast to it, to keep the arithmetic precision."""


def compute_momentum_update(g: Any, decay: Any, velocity: Any, v: Any, step: StepConfig) -> Any:
    """Compute a momentum update. `velocity` is the previous update, and `v` is unused."""
    update = step.dtype(step.learning_rate) * (g - decay) + step.dtype(step.momentum) * velocity
    return update, update, v


def compute_rprop_update(g: Any, decay: Any, last_sign: Any, size: Any, step: StepConfig) -> Any:
    """Compute an iRprop− update. The state is the previous sign of `g` and the step size."""
    increase, decrease, min_step, max_step = step.constants
    sign = 1.0 * (g > decay) - 1.0 * (g < decay)
    product = sign * last_sign
    size = size + (size == 0) * step.learning_rate
    size = size * ((product > 0) * increase + (product < 0) * decrease + (product == 0) * 1.0)
    size = np.minimum(np.maximum(size, min_step), max_step)
    sign = sign * (product >= 0)
    return sign * size, sign, size


def compute_adam_update(g: Any, decay: Any, m: Any, v: Any, step: StepConfig) -> Any:
    """Compute an AdamW update. The state is the moving averages `m` of g and `v` of g²."""
    beta1, beta2, epsilon, _ = step.constants
    dtype = step.dtype
    m = m + dtype(1 - beta1) * (g - m)
    v = v + dtype(1 - beta2) * (g * g - v)
    denominator = np.sqrt(v * dtype(1 / (1 - beta2**step.update_count))) + dtype(epsilon)
    rate = dtype(step.learning_rate / (1 - beta1**step.update_count))
    update = rate * m / denominator - dtype(step.learning_rate) * decay
    return update, m, v


UPDATE_FUNCTIONS = {
    UpdateKind.MOMENTUM: compute_momentum_update,
    UpdateKind.RPROP: compute_rprop_update,
    UpdateKind.ADAM: compute_adam_update,
}
