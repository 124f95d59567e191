"""A network's architecture, and the offset of each layer in its flat parameter vector."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bpgpu.config import limits
from bpgpu.errors import InputError, require, require_choice
from bpgpu.network.activations import ACTIVATIONS


def require_activation(name: object) -> None:
    """Raise `InputError` unless `name` is the name of an activation function."""
    require_choice("activation", name, ACTIVATIONS, " (tanh is Qnet's, from 0 to 1)")


@dataclass(frozen=True)
class Architecture:
    """The layer sizes from input to output, and the activation of each layer after the input.

    The parameter vector holds, for each layer in turn, the (units, fan_in) weights in row-major
    order and then the biases.
    """

    sizes: tuple[int, ...]
    activations: tuple[str, ...]

    def __post_init__(self) -> None:
        sizes = list(self.sizes)
        require(len(sizes) >= 2, f"layers must include an input and an output size, got {sizes}.")
        limits.require_limit("layers", len(sizes), limits.MAX_LAYERS)
        require(min(sizes) >= 1, f"Every layer must have at least 1 unit, got layers={sizes}.")
        limits.require_limit("units in a layer", max(sizes), limits.MAX_UNITS)
        limits.require_limit("connections", self.parameter_count, limits.MAX_CONNECTIONS)
        require(
            len(self.activations) == len(sizes) - 1,
            f"layers={sizes} requires {len(sizes) - 1} activations in transfer, one per layer "
            f"after the input layer, got {len(self.activations)}.",
        )
        for name in self.activations:
            require_activation(name)
        if "softmax" in self.activations[:-1]:
            problem = "Only the output layer can be softmax"
            raise InputError(f"{problem}, got transfer={list(self.activations)}.")
        if self.has_softmax and sizes[-1] < 2:
            raise InputError(f"A softmax output requires at least 2 units, got layers={sizes}.")

    def __str__(self) -> str:
        return "-".join(map(str, self.sizes))

    @cached_property
    def shapes(self) -> tuple[tuple[int, int], ...]:
        """The (units, fan_in) shape of each layer's weight matrix."""
        return tuple((units, fan_in) for fan_in, units in pairwise(self.sizes))

    @cached_property
    def offsets(self) -> tuple[int, ...]:
        """The offset of each layer in the parameter vector, followed by the vector's length."""
        return (0, *accumulate(units * (fan_in + 1) for units, fan_in in self.shapes))

    @property
    def parameter_count(self) -> int:
        """The number of weights and biases."""
        return self.offsets[-1]

    @property
    def has_softmax(self) -> bool:
        """Whether the output activation is softmax."""
        return self.activations[-1] == "softmax"

    def view_weights(self, params: NDArray[Any]) -> list[NDArray[Any]]:
        """Return each layer's (..., units, fan_in) view of the (..., parameter_count) `params`."""
        return [
            params[..., start : start + units * fan_in].reshape(*params.shape[:-1], units, fan_in)
            for start, (units, fan_in) in zip(self.offsets, self.shapes, strict=False)
        ]

    def view_biases(self, params: NDArray[Any]) -> list[NDArray[Any]]:
        """Return each layer's (..., units) bias view of the (..., parameter_count) `params`."""
        layers = zip(self.offsets[1:], self.sizes[1:], strict=True)
        return [params[..., end - units : end] for end, units in layers]

    def list_layers(self, params: NDArray[Any]) -> list[tuple[NDArray[Any], NDArray[Any], str]]:
        """Return the weight view, bias view and activation name of each layer of `params`."""
        weights, biases = self.view_weights(params), self.view_biases(params)
        return list(zip(weights, biases, self.activations, strict=True))

    def create_weight_mask(self) -> NDArray[np.bool_]:
        """Return a mask of the parameter vector that is True for weights and False for biases."""
        mask = np.zeros(self.parameter_count, dtype=bool)
        for layer in self.view_weights(mask):
            layer[...] = True
        return mask
