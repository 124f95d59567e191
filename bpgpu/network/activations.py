"""Activation functions for NumPy and CuPy. Each returns its value and its derivative.

Every formula stays finite and keeps its relative accuracy for any pre-activation `y`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]


def sigmoid(y: Floats) -> tuple[Floats, Floats]:
    """f = 1 / (1 + exp(-y)), f' = f (1 - f)."""
    z = np.exp(-np.abs(y))
    return np.where(y < 0, z, 1.0) / (1 + z), z / (1 + z) ** 2


def gaussian(y: Floats) -> tuple[Floats, Floats]:
    """f = exp(-y²), f' = -2 y f."""
    value = np.exp(-y * y)
    return value, -2 * y * value


def tanh(y: Floats) -> tuple[Floats, Floats]:
    """f = (tanh y + 1) / 2, which is the sigmoid of 2y; f' = 2 f (1 - f)."""
    value, derivative = sigmoid(2 * y)
    return value, 2 * derivative


def sech(y: Floats) -> tuple[Floats, Floats]:
    """f = 1 / cosh y, f' = -f tanh y."""
    z = np.exp(-np.abs(y))
    value = 2 * z / (1 + z * z)
    return value, -value * np.tanh(y)


def linear(y: Floats) -> tuple[Floats, Floats]:
    """f = y, f' = 1."""
    return y, np.ones_like(y)


def relu(y: Floats) -> tuple[Floats, Floats]:
    """f = max(y, 0); f' is 1 above 0, and 0 elsewhere."""
    return np.maximum(y, 0.0), (y > 0).astype(np.float64)


def symmetric_tanh(y: Floats) -> tuple[Floats, Floats]:
    """f = tanh y, f' = 1 - f²."""
    return np.tanh(y), sech(y)[0] ** 2


def silu(y: Floats) -> tuple[Floats, Floats]:
    """f = y s, where s is the sigmoid of y; f' = s + y s'."""
    value, derivative = sigmoid(y)
    return y * value, value + y * derivative


def softplus(y: Floats) -> tuple[Floats, Floats]:
    """f = log(1 + exp(y)), and f' is the sigmoid of y."""
    return np.maximum(y, 0.0) + np.log1p(np.exp(-np.abs(y))), sigmoid(y)[0]


def softmax(y: Floats) -> tuple[Floats, Floats]:
    """f = exp(y) / Σ exp(y). With cross-entropy the delta is t - f, so f' is returned as 1."""
    return np.exp(log_softmax(y)), np.ones_like(y)


def log_softmax(y: Floats) -> Floats:
    """Compute the logarithm of softmax, accurately even where softmax underflows to 0."""
    shifted: Floats = y - y.max(axis=-1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    return shifted


@dataclass(frozen=True)
class Activation:
    """An activation function, its output range, and its weight initialization parameters."""

    function: Callable[[Floats], tuple[Floats, Floats]]
    low: float
    high: float
    gain: float = 1.0
    steepest_input: float = 0.0
    """The |y| that maximizes |f'|. Biases are initialized there, since an even f has f'(0) = 0."""
    stores_derivative: bool = True
    """False if the CUDA kernels recompute the derivative from the output, which saves memory."""

    def compute_value(self, y: Floats) -> Floats:
        """Compute only the value, which for common activations is much faster than `function`."""
        if self.function in (relu, linear):
            return y if self.function is linear else np.maximum(y, 0.0)
        return np.tanh(y) if self.function is symmetric_tanh else self.function(y)[0]


ACTIVATIONS = {
    "sigmoid": Activation(sigmoid, 0.0, 1.0, gain=3.0, stores_derivative=False),
    "gaussian": Activation(gaussian, 0.0, 1.0, steepest_input=0.71),
    "tanh": Activation(tanh, 0.0, 1.0, gain=1.5, stores_derivative=False),
    "sech": Activation(sech, 0.0, 1.0, gain=1.5, steepest_input=0.88),
    "linear": Activation(linear, -np.inf, np.inf, stores_derivative=False),
    "relu": Activation(relu, 0.0, np.inf, stores_derivative=False),
    "symmetric_tanh": Activation(symmetric_tanh, -1.0, 1.0, stores_derivative=False),
    "softmax": Activation(softmax, 0.0, 1.0),
    "silu": Activation(silu, -0.278465, np.inf),
    "softplus": Activation(softplus, 0.0, np.inf),
}
ACTIVATION_CODES = {name: code for code, name in enumerate(ACTIVATIONS)}
ELEMENTWISE = tuple(name for name in ACTIVATIONS if name != "softmax")

SECOND_DERIVATIVES: dict[str, Callable[..., Any]] = {
    "sigmoid": lambda y, x, df, sigmoid: df * (1 - 2 * x),
    "gaussian": lambda y, x, df, sigmoid: -2 * (x + y * df),
    "tanh": lambda y, x, df, sigmoid: 2 * df * (1 - 2 * x),
    "sech": lambda y, x, df, sigmoid: x * (1 - 2 * x * x),
    "symmetric_tanh": lambda y, x, df, sigmoid: -2 * x * df,
    "silu": lambda y, x, df, sigmoid: (s := sigmoid(y))[1] * (2 + y * (1 - 2 * s[0])),
    "softplus": lambda y, x, df, sigmoid: df * (1 - df),
}
"""f'' from y, x = f(y) and df = f'(y), for the elementwise activations where it is not 0.

The formulas run on NumPy arrays and on the CPU backend's vectors, each with its own `sigmoid`.
"""
