"""The forward and backward passes in NumPy. Every array has one row per sample."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from bpgpu.network.activations import ACTIVATIONS, Floats


class ForwardCache(NamedTuple):
    """The intermediate values of a forward pass.

    `activations[0]` is the inputs, and `derivatives[l]` belongs to `activations[l + 1]`.
    `output_preactivations` is y of the last layer.
    """

    activations: list[Floats]
    derivatives: list[Floats]
    output_preactivations: Floats


def propagate_forward(
    layers: Sequence[Any], inputs: Floats, matmul: Any = np.matmul, with_derivatives: bool = True
) -> ForwardCache:
    """Compute y[l] = W[l] x[l-1] + b[l] and x[l] = f(y[l]), where x[0] is `inputs`.

    `layers` holds the (weights, biases, activation name) of each layer. The results have the dtype
    and memory order that `matmul` returns. `with_derivatives=False` skips f'(y), which is faster.
    """
    x, derivatives = [inputs], []
    for w, b, name in layers:
        y = matmul(x[-1], w.T) + b
        if with_derivatives:
            value, derivative = ACTIVATIONS[name].function(y)
            derivatives.append(derivative.astype(y.dtype, copy=False))
        x.append(value if with_derivatives else ACTIVATIONS[name].compute_value(y))
    return ForwardCache(x, derivatives, y)


def propagate_backward(
    weights: Sequence[Floats], cache: ForwardCache, output_deltas: Floats, matmul: Any = np.matmul
) -> list[Floats]:
    """Compute the deltas e[l] = f'(y[l]) W[l+1]ᵀ e[l+1] of every layer after the inputs."""
    deltas = [output_deltas]
    for w, derivative in zip(weights[:0:-1], cache.derivatives[-2::-1], strict=True):
        deltas.insert(0, derivative * matmul(deltas[0], w))
    return deltas
