"""Prediction with an ensemble of networks, in the targets' units."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import astuple
from functools import cached_property
from typing import Any

import numpy as np

from bpgpu.backends.protocol import Array, Backend, Resources
from bpgpu.backends.selection import start_on_backend
from bpgpu.backends.workload import Workload
from bpgpu.config.settings import ExecutionOptions
from bpgpu.data.encoding.heads import Head
from bpgpu.data.encoding.input_encoder import SMALL_BATCH_ROWS
from bpgpu.errors import require
from bpgpu.inference.jacobian import compute_jacobians
from bpgpu.model.member_spec import MemberSpec, iter_member_groups
from bpgpu.network.activations import ACTIVATIONS, Floats
from bpgpu.network.network import Network
from bpgpu.network.stack import stack_networks

_JACOBIAN_VALUES = 1 << 18
_BLOCK_VALUES = 1 << 21
_OVERFLOW_MESSAGE = (
    "The outputs overflow to inf or NaN: data has inputs far outside the training range."
)


class Ensemble:
    """A predictor of target values or class probabilities: the weighted mean of its members."""

    def __init__(
        self,
        networks: Sequence[Network],
        head: Head,
        execution: ExecutionOptions,
        specs: Sequence[MemberSpec] = (),
    ) -> None:
        self._head, self.execution, specs = head, execution, specs or [MemberSpec()] * len(networks)
        self.groups = [
            MemberGroup(*item, execution) for item in iter_member_groups(networks, specs)
        ]
        self.weights = np.array([spec.weight for spec in specs], float)
        self.weights /= math.fsum(self.weights)
        self._block_rows = max(1, _BLOCK_VALUES // (len(networks) * len(head.names)))

    def compute_mean(self, samples: Array) -> Floats:
        """Return the (rows, outputs) weighted mean of the members' outputs for `samples`.

        The outputs are not yet decoded to the targets' units.
        """
        if len(samples) > self._block_rows:
            blocks = _iter_blocks(samples, self._block_rows)
            return np.concatenate([self.compute_mean(block) for block in blocks])
        mean = np.einsum("m,mro->ro", self.weights, self._compute_outputs(samples))
        require(np.isfinite(mean).all(), _OVERFLOW_MESSAGE)
        return mean

    def predict(self, samples: Array) -> Floats:
        """Return the (rows, outputs) decoded predictions for the encoded `samples`."""
        return self._head.decode(self.compute_mean(samples))

    def compute_jacobian(self, samples: Array) -> Floats:
        """Return the (rows, outputs, features) Jacobian of the predictions at `samples`."""
        head, shape = self._head, (len(samples), len(self._head.names))
        mean, jacobian = np.zeros(shape), np.zeros((*shape, samples.shape[1]))
        members = ((group, params) for group in self.groups for params in group.weights)
        for weight, (group, params) in zip(self.weights, members, strict=True):
            step = max(1, _JACOBIAN_VALUES // (shape[1] * group.architecture.sizes[0]))
            activation = group.output_activation
            for start in range(0, len(samples), step):
                rows = slice(start, start + step)
                outputs, partials = group.compute_jacobian(params, samples[rows])
                mean[rows] += weight * head.normalize_outputs(outputs, activation)
                jacobian[rows] += weight * head.normalize_jacobian(outputs, partials, activation)
        require(np.isfinite(mean).all(), _OVERFLOW_MESSAGE)
        return head.decode_jacobian(mean, jacobian)

    def predict_std(self, samples: Array) -> Floats:
        """Return the (rows, outputs) standard deviation across members for encoded `samples`."""
        weights = self.weights
        require(len(weights) > 1, "spread requires at least 2 networks, but the model has 1.")
        parts = []
        for outputs in map(self._compute_outputs, _iter_blocks(samples, self._block_rows)):
            mean = np.tensordot(weights, outputs, 1)
            variance = np.tensordot(weights, (outputs - mean) ** 2, 1) / (1 - weights @ weights)
            parts.append(np.sqrt(variance) * self._head.get_output_scale(mean))
        return np.concatenate(parts)

    def _compute_outputs(self, samples: Array) -> Array:
        normalize = self._head.normalize_outputs
        if _is_small_batch(samples, self.execution) and self._small_batch:
            return normalize(self._small_batch(samples), self.groups[0].output_activation)
        parts = [normalize(group(samples), group.output_activation) for group in self.groups]
        return np.concatenate(parts) if len(parts) > 1 else parts[0]

    @cached_property
    def _small_batch(self) -> Callable[[Floats], Floats] | None:
        """The compiled small-batch predictor, if this is a supported weighted ensemble.

        It is None if a member has no input encoding or has an unsupported activation. Such models
        use NumPy, which avoids Numba's startup time.
        """
        if not all(group.features for group in self.groups):
            return None
        from bpgpu.model.small_batch import SmallBatchPredictor, is_supported

        groups = [(g.features, g.architecture, g.weights) for g in self.groups if g.features]
        architectures = [group.architecture for group in self.groups]
        return SmallBatchPredictor(groups) if is_supported(architectures) else None


class MemberGroup:
    """Ensemble members that share one architecture and one input encoding."""

    def __init__(
        self, networks: Sequence[Network], specs: Sequence[MemberSpec], execution: ExecutionOptions
    ) -> None:
        stacked, features = stack_networks(networks), specs[0].features
        self.architecture, self.weights, self.features = stacked.layout, stacked.weights, features
        self.execution, self._predictors = execution, dict[str, Any]()
        self.output_activation = self.architecture.activations[-1]

    def __call__(self, samples: Array) -> Array:
        """Return the (members, rows, outputs) outputs, in float64 if `samples` are float64."""
        if _is_small_batch(samples, self.execution):
            return self._predict_on_host(self.features(samples) if self.features else samples)
        precision = "float64" if samples.dtype == np.float64 else "float32"
        settings, features = (self.architecture, self.weights), self.features

        def predict_on_backend(backend: type[Backend], resources: Resources) -> Array:
            if backend.name == "cpu":
                predictor = self._get_predictor(precision, resources.threads)
                return predictor(np.ascontiguousarray(samples))
            step = max(1, _BLOCK_VALUES // len(features)) if features else len(samples)
            parts = map(features, _iter_blocks(samples, step)) if features else [samples]
            return np.hstack([backend.predict(*settings, x, precision, resources) for x in parts])

        shape = len(samples), len(self.weights)
        workload = Workload(self.architecture, precision, *shape, is_shape_reused=False)
        return start_on_backend(self.execution, workload, predict_on_backend)

    def compute_jacobian(self, params: Floats, samples: Floats) -> tuple[Floats, Floats]:
        """Return one member's outputs and (rows, outputs, features) Jacobian at `samples`.

        `params` is that member's flat parameter vector.
        """
        features = self.features
        inputs = features(samples) if features else samples
        rows = np.ascontiguousarray(inputs, np.float64)
        (outputs,), (partials,) = compute_jacobians(
            self.architecture, params[None], rows, self.execution
        )
        if features is None:
            return outputs, partials
        chained = partials * features.compute_derivatives(samples)[:, None]
        by_column = np.zeros((*outputs.shape, samples.shape[1]))
        order, starts, columns = self._feature_groups
        by_column[..., columns] = np.add.reduceat(chained[..., order], starts, axis=2)
        return outputs, by_column

    @cached_property
    def _feature_groups(self) -> tuple[Array, Array, Array]:
        """The features' order by source column, and each group's start and column."""
        assert self.features is not None
        order = np.argsort(self.features.source, kind="stable")
        columns, starts = np.unique(self.features.source[order], return_index=True)
        return order, starts, columns

    def _get_predictor(self, precision: str, threads: int | None) -> Callable[[Array], Array]:
        if precision not in self._predictors:
            from bpgpu.backends.cpu.predictor import Predictor

            arrays = astuple(self.features) if self.features else ()
            predictor = Predictor(self.architecture, self.weights, precision, threads, arrays)
            self._predictors[precision] = predictor
        return self._predictors[precision]

    def _predict_on_host(self, samples: Floats) -> Floats:
        """Run the forward pass on `samples` in NumPy.

        This avoids compiling a float64 kernel for a small batch.
        """
        x = samples
        for weights, biases, activation in self._layers:
            x = x @ weights
            x += biases
            x = activation(x)
        return x

    @cached_property
    def _layers(self) -> list[tuple[Floats, Floats, Any]]:
        return [
            (weights.swapaxes(1, 2).copy(), biases[:, None].copy(), ACTIVATIONS[name].compute_value)
            for weights, biases, name in self.architecture.list_layers(self.weights)
        ]


def _iter_blocks(samples: Array, step: int) -> Iterator[Array]:
    return (samples[start : start + step] for start in range(0, max(len(samples), 1), step))


def _is_small_batch(samples: Array, execution: ExecutionOptions) -> bool:
    is_small = len(samples) <= SMALL_BATCH_ROWS and samples.dtype == np.float64
    is_auto = execution.backend == "auto" and execution.previous_backend != "cuda"
    return is_small and (is_auto or execution.backend == "cpu")
