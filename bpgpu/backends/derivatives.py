"""Derivatives with respect to the inputs, in NumPy. These equations define every backend's results.

A seed u, of one value per output, selects the combination uᵀJ of the rows of the Jacobian J. For a
direction v of one value per input, the gradient of uᵀJv takes two sweeps after the forward pass:

    adjoints   a[L] = u      e[l] = f'(y[l]) a[l]          a[l-1] = W[l]ᵀ e[l]     uᵀJ = a[0]
    tangents   t[0] = v      s[l] = W[l] t[l-1]            t[l] = f'(y[l]) s[l]    J v = t[L]

Each seed adds e[l] t[l-1]ᵀ to G[l], and f''(y[l]) a[l] s[l] to the source of layer l. One backward
sweep, shared by all seeds and by the loss on the outputs, then adds each source to its layer's
deltas. For one seed, that is twice the arithmetic of plain backpropagation.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from bpgpu.backends.propagation import propagate_forward
from bpgpu.backends.protocol import Array
from bpgpu.network.activations import SECOND_DERIVATIVES, Floats, sigmoid
from bpgpu.network.architecture import Architecture


class Cotangents(NamedTuple):
    """The coefficients of the scalar Σ over samples of (outputsᵀ y + Σ over seeds of uᵀJv).

    `outputs` is (n, output_count), and `directions` is v, (n, seed_count, input_count). None omits
    the term. `seeds` is (n, output_count), the one seed u; if None, each output has a one-hot seed.
    """

    outputs: Array | None = None
    seeds: Array | None = None
    directions: Array | None = None

    def count_seeds(self, architecture: Architecture) -> int:
        """Return the number of seeds, which is 0 without `directions`."""
        if self.directions is None:
            return 0
        return architecture.sizes[-1] if self.seeds is None else 1


class Gradients(NamedTuple):
    """The gradients of the scalar of `Cotangents`. Those that were not requested are None."""

    inputs: Array | None
    params: Array | None
    """(parameter_count,), in float64."""
    seeds: Array | None


class NetworkFunctions(ABC):
    """Stateless, thread-safe operations on the caller's parameters, for one architecture.

    All arrays are contiguous, have the dtype of the precision, and have at least one row. The
    output activation may be softmax only in `compute_jacobian`.
    """

    @abstractmethod
    def compute_outputs(self, params: Array, inputs: Array) -> Array:
        """Return the (n, output_count) outputs for the (parameter_count,) `params`."""

    @abstractmethod
    def compute_jacobian(self, params: Array, inputs: Array) -> tuple[Array, Array]:
        """Return the outputs and the Jacobian for the (members, parameter_count) `params`.

        They are (members, n, output_count) and (members, n, output_count, input_count).
        """

    @abstractmethod
    def compute_gradients(
        self, params: Array, inputs: Array, cotangents: Cotangents, of_inputs: bool, of_params: bool
    ) -> Gradients:
        """Recompute the forward pass, and return the requested gradients and that of the seeds."""


class DerivativePass:
    """The sweeps of one network over the samples `inputs`, in float64."""

    def __init__(self, arch: Architecture, params: Floats, inputs: Array) -> None:
        self._arch, self._layers = arch, arch.list_layers(np.asarray(params, np.float64))
        self.cache = propagate_forward(self._layers, np.asarray(inputs, np.float64))
        self._sources = [np.zeros_like(derivative) for derivative in self.cache.derivatives]
        self.gradient = np.zeros(arch.parameter_count)
        """G so far."""

    def make_seed(self, output: int) -> Floats:
        """Return the seed that selects row `output` of the Jacobian."""
        x = self.cache.activations[-1]
        one_hot = np.arange(x.shape[1]) == output
        return x[:, [output]] * (one_hot - x) if self._arch.has_softmax else one_hot + 0 * x

    def sweep_adjoints(self, seed: Floats) -> list[Floats]:
        """Return a[0], ..., a[L]."""
        adjoints = [seed]
        for (w, _, _), df in zip(self._layers[::-1], self.cache.derivatives[::-1], strict=True):
            adjoints.insert(0, (df * adjoints[0]) @ w)
        return adjoints

    def sweep_tangents(self, adjoints: list[Floats], direction: Floats) -> Floats:
        """Add one seed's terms to `gradient` and to the sources, and return J v."""
        x, tangent = self.cache.activations, direction
        weight_gradients = self._arch.view_weights(self.gradient)
        for layer, (w, b, name) in enumerate(self._layers):
            df, adjoint, s = self.cache.derivatives[layer], adjoints[layer + 1], tangent @ w.T
            weight_gradients[layer] += (df * adjoint).T @ tangent
            if name in SECOND_DERIVATIVES:
                ddf = SECOND_DERIVATIVES[name](x[layer] @ w.T + b, x[layer + 1], df, sigmoid)
                self._sources[layer] += ddf * adjoint * s
            tangent = df * s
        return tangent

    def sweep_backward(self, output_deltas: Floats) -> Floats:
        """Backpropagate `output_deltas` and the sources, and return the gradient of the inputs."""
        arch, deltas = self._arch, output_deltas
        for layer in reversed(range(len(self._layers))):
            deltas = deltas + self._sources[layer]
            arch.view_weights(self.gradient)[layer] += deltas.T @ self.cache.activations[layer]
            arch.view_biases(self.gradient)[layer] += deltas.sum(axis=0)
            deltas = deltas @ self._layers[layer][0]
            deltas = deltas * self.cache.derivatives[layer - 1] if layer else deltas
        return deltas

    def fit_jacobian(self, target_jacobian: Floats, weights: Floats) -> float:
        """Add the terms of the loss Σ `weights` (target_jacobian - J)² / 2, and return twice it."""
        outputs, total = self._arch.sizes[-1], 0.0
        for output, targets in enumerate(np.split(target_jacobian, outputs, axis=1)):
            adjoints = self.sweep_adjoints(self.make_seed(output))
            residuals = targets - adjoints[0]
            self.sweep_tangents(adjoints, weights[:, None] * residuals)
            total += float(weights @ (residuals**2).sum(axis=1))
        return total


class ReferenceFunctions(NetworkFunctions):
    """The NumPy implementation, which computes in float64 and is deliberately not optimized."""

    def __init__(self, arch: Architecture) -> None:
        self._arch = arch

    def compute_outputs(self, params: Array, inputs: Array) -> Array:
        return DerivativePass(self._arch, params, inputs).cache.activations[-1]

    def compute_jacobian(self, params: Array, inputs: Array) -> tuple[Array, Array]:
        outputs, jacobians = [], []
        for member_params in params:
            sweeps = DerivativePass(self._arch, member_params, inputs)
            seeds = map(sweeps.make_seed, range(self._arch.sizes[-1]))
            outputs.append(sweeps.cache.activations[-1])
            jacobians.append(np.stack([sweeps.sweep_adjoints(seed)[0] for seed in seeds], axis=1))
        return np.array(outputs), np.array(jacobians)

    def compute_gradients(
        self, params: Array, inputs: Array, cotangents: Cotangents, of_inputs: bool, of_params: bool
    ) -> Gradients:
        sweeps = DerivativePass(self._arch, params, inputs)
        outputs, seeds, directions = cotangents
        tangents = None
        for index, direction in enumerate(() if directions is None else directions.swapaxes(0, 1)):
            adjoints = sweeps.sweep_adjoints(sweeps.make_seed(index) if seeds is None else seeds)
            tangents = sweeps.sweep_tangents(adjoints, direction.astype(np.float64))
        deltas = sweeps.cache.derivatives[-1] * (0 if outputs is None else outputs)
        input_gradients = sweeps.sweep_backward(deltas)
        return Gradients(
            input_gradients if of_inputs else None,
            sweeps.gradient if of_params else None,
            None if seeds is None else tangents,
        )
