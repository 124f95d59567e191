"""The contribution of each unit and the saliency of each connection within one network."""

import numpy as np

from bpgpu.backends.protocol import Array
from bpgpu.backends.reference import run_forward_pass
from bpgpu.model.member_spec import PiecewiseLinearEncoding
from bpgpu.network.activations import Floats
from bpgpu.network.network import Network
from bpgpu.network.stack import stack_networks


def apply_features(inputs: Array, features: PiecewiseLinearEncoding | None) -> Array:
    """Return `inputs` transformed by the encoding `features`, or unchanged if it is None."""
    return features(inputs) if features else inputs


def compute_unit_contributions(network: Network, inputs: Array) -> list[Floats]:
    """Return each unit's fraction of its layer's contribution, for the input and hidden layers.

    A contribution is the standard deviation of the activation times the norm of the outgoing
    weights. A constant unit contributes 0, since it acts only as a bias.
    """
    x, _ = _run_network(network, inputs)
    return [
        normalize_sums((values - values[0]).std(axis=0) * np.linalg.norm(weights, axis=0))
        for values, weights in zip(x, network.weights, strict=True)
    ]


def compute_saliencies(network: Network, inputs: Array) -> tuple[list[Floats], list[Floats]]:
    """Return each layer's (units, inputs) connection saliencies, and the means of its inputs.

    A saliency is the first-order mean squared change of the outputs if the connection's input were
    replaced by its mean: w² mean((x - mean x)² (d output / d y)²). One backward pass of random
    signs estimates the sum over the outputs.
    """
    x, derivatives = _run_network(network, inputs)
    deltas: Array = np.random.default_rng(0).choice([-1.0, 1.0], derivatives[-1].shape)
    means, saliencies = [values.mean(axis=0) for values in x], []
    for layer in reversed(range(len(x))):
        deltas, weights = deltas * derivatives[layer], network.weights[layer]
        moments = (deltas**2).T @ (x[layer] - means[layer]) ** 2
        saliencies.append(weights**2 * moments / len(inputs))
        deltas = deltas @ weights
    return saliencies[::-1], means


def normalize_sums(values: Floats) -> Floats:
    """Scale `values` to sum to 1 along the last axis, leaving all-zero slices at 0."""
    totals = values.sum(axis=-1, keepdims=True)
    return values / np.where(totals > 0, totals, 1.0)


def _run_network(network: Network, inputs: Array) -> tuple[list[Floats], list[Floats]]:
    """Run the forward pass of `network` on `inputs`.

    Return each layer's (rows, inputs) input values and (rows, units) activation derivatives.
    """
    cache = run_forward_pass(network.layout, stack_networks([network]).weights[0], inputs)
    return cache.activations[:-1], cache.derivatives
