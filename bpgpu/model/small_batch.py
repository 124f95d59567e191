"""A weighted ensemble's outputs for a small batch, in float64 and in one compiled call.

NumPy would be dominated by the overhead of a dozen calls per group. Here a layer accumulates the
weights of its nonzero inputs only. Features are offset by their values at the zero sample, which is
near the table's centre, so most bins and steps are 0, as are about half of the relu units.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import numba
import numpy as np

from bpgpu.model.member_spec import PiecewiseLinearEncoding
from bpgpu.network.activations import ACTIVATIONS, Floats
from bpgpu.network.architecture import Architecture
from bpgpu.network.packing import downcast_losslessly
from bpgpu.runtime.jit import JIT_OPTIONS, compile_cached

HIDDEN_ACTIVATIONS = ("linear", "relu", "symmetric_tanh")
_LINEAR, _RELU, _TANH = range(3)
_Group = tuple[PiecewiseLinearEncoding, Architecture, Floats]


def is_supported(architectures: Sequence[Architecture]) -> bool:
    """Return whether `architectures` use only `HIDDEN_ACTIVATIONS` and one output activation."""
    hidden = {name for item in architectures for name in item.activations[:-1]}
    outputs = {item.activations[-1] for item in architectures}
    return hidden <= set(HIDDEN_ACTIVATIONS) and len(outputs) == 1


class SmallBatchPredictor:
    """A compiled float64 forward pass of a weighted ensemble, for batches of a few rows.

    Each of `groups` is an (input encoding, architecture, parameters) tuple. They are packed into
    flat arrays for one kernel call.
    """

    def __init__(self, groups: Sequence[_Group]) -> None:
        counts, layers, bounds, weights, biases = (list[Any]() for _ in range(5))
        for features, layout, params in groups:
            counts.append((len(features), len(params), len(layout.shapes)))
            codes = [*map(HIDDEN_ACTIVATIONS.index, layout.activations[:-1]), _LINEAR]
            layers += [(*shape, code) for shape, code in zip(layout.shapes, codes, strict=True)]
            low, high, scale = features.low, features.high, features.scale
            middle = np.clip(0, low, high)
            bounds.append(np.column_stack([low, high, middle, scale]))
            matrices, (first, *rest) = layout.view_weights(params), layout.view_biases(params)
            offset = matrices[0] @ ((middle - features.shift) * scale)
            biases.append(np.hstack([first + offset, *rest]))
            weights.append(np.hstack([layer.mT.reshape(len(params), -1) for layer in matrices]))
        self._tables = (
            np.array(counts, np.int64),
            np.array(layers, np.int64),
            np.concatenate([features.source for features, _, _ in groups], dtype=np.int64),
            np.ascontiguousarray(np.concatenate(bounds), np.float64),
            downcast_losslessly(np.concatenate(weights, axis=None)),
            np.concatenate(biases, axis=None),
        )
        self._member_count, self._output_count = sum(map(len, weights)), layout.sizes[-1]
        self._max_width = max(max(layout.sizes) for _, layout, _ in groups)
        self._activation = ACTIVATIONS[layout.activations[-1]].compute_value
        self._kernel = _compile_kernel(self._tables[-2].dtype)

    def __call__(self, samples: Floats) -> Floats:
        """Return the (members, rows, outputs) outputs for `samples`."""
        logits = np.empty((self._member_count, len(samples), self._output_count))
        workspace = np.empty((3, self._max_width)), np.empty((2, self._max_width), np.int64)
        self._kernel(np.ascontiguousarray(samples, np.float64), *self._tables, *workspace, logits)
        return self._activation(logits)


@cache
def _compile_kernel(dtype: Any) -> Any:
    """Compile `_compute_logits` for weights of type `dtype`."""
    floats, integers = np.empty((0, 0)), np.empty((0, 0), np.int64)
    tables = integers, integers, integers.ravel(), floats, np.empty(0, dtype), floats.ravel()
    return compile_cached(_compute_logits, floats, *tables, floats, integers, np.empty((0, 0, 0)))


def _compute_logits(
    samples: Any,
    groups: Any,
    layers: Any,
    sources: Any,
    bounds: Any,
    weights: Any,
    biases: Any,
    floats: Any,
    integers: Any,
    logits: Any,
) -> None:
    """Write the (members, rows, outputs) output pre-activations for `samples` to `logits`.

    `weights` is ordered by member, layer, input and unit.
    """
    features, x, y, used, active = floats[0], floats[1], floats[2], integers[0], integers[1]
    for row in range(len(samples)):
        k = first = member = weight = bias = 0
        for group in range(len(groups)):
            used_count, depth = 0, groups[group, 2]
            for i in range(groups[group, 0]):
                clipped = min(max(samples[row, sources[k]], bounds[k, 0]), bounds[k, 1])
                features[used_count], used[used_count] = (clipped - bounds[k, 2]) * bounds[k, 3], i
                used_count += clipped != bounds[k, 2]
                k += 1
            for _ in range(groups[group, 1]):
                values, indices, count = features, used, used_count
                for layer in range(first, first + depth):
                    units, activation = layers[layer, 0], layers[layer, 2]
                    for j in range(units):
                        y[j] = biases[bias + j]
                    _add_inputs(y, units, weights[weight:], values, indices, count)
                    weight, bias = weight + units * layers[layer, 1], bias + units
                    values, indices, count = x, active, 0
                    for j in range(units):
                        x[count] = math.tanh(y[j]) if activation == _TANH else y[j]
                        active[count] = j
                        count += (activation != _RELU) | (not y[j] <= 0)
                for j in range(logits.shape[2]):
                    logits[member, row, j] = y[j]
                member += 1
            first += depth


@numba.njit(fastmath={"contract"}, **JIT_OPTIONS)
def _add_inputs(y: Any, units: int, weights: Any, values: Any, indices: Any, count: int) -> None:
    """Compute y[j] += Σ values[i] × weights[indices[i] × units + j], over i < `count`.

    The loop is unrolled by four to reduce loads and stores of `y`. An unsigned index needs no
    wraparound check, which lets the loops be vectorised.
    """
    for i in range(0, count - 3, 4):
        a, b, c, d = values[i], values[i + 1], values[i + 2], values[i + 3]
        p, q, r, s = indices[i], indices[i + 1], indices[i + 2], indices[i + 3]
        for j in range(units):
            total = y[j] + a * weights[np.uint64(p * units + j)]
            total += b * weights[np.uint64(q * units + j)]
            total += c * weights[np.uint64(r * units + j)]
            y[j] = total + d * weights[np.uint64(s * units + j)]
    for i in range(count - count % 4, count):
        a, p = values[i], indices[i]
        for j in range(units):
            y[j] += a * weights[np.uint64(p * units + j)]
