"""The network and its gradients as PyTorch's own operations, differentiable to any order."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from bpgpu.network.architecture import Architecture

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "sigmoid": torch.sigmoid,
    "gaussian": lambda y: torch.exp(-y * y),
    "tanh": lambda y: torch.sigmoid(2 * y),
    "sech": lambda y: 2 * torch.exp(y - functional.softplus(2 * y, threshold=40)),
    "linear": lambda y: y,
    "relu": torch.relu,
    "symmetric_tanh": torch.tanh,
    "silu": lambda y: y * torch.sigmoid(y),
    "softplus": partial(functional.softplus, threshold=40),  # From 40 it is y, even in float64.
}


def compute_outputs(
    sizes: tuple[int, ...], activations: tuple[str, ...], inputs: Tensor, params: Tensor
) -> Tensor:
    """Return the outputs of the network with the flat `params`, for `inputs` of any batch shape."""
    lengths = [n for i, units in enumerate(sizes[1:]) for n in (units * sizes[i], units)]
    parts = params.split(lengths)
    for weights, biases, name in zip(parts[::2], parts[1::2], activations, strict=True):
        inputs = _ACTIVATIONS[name](
            functional.linear(inputs, weights.view(len(biases), -1), biases)
        )
    return inputs


def compute_jacobian(
    sizes: tuple[int, ...], activations: tuple[str, ...], inputs: Tensor, params: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the (n, outputs) outputs and the (n, outputs, inputs) Jacobian."""
    outputs, pull_back = torch.func.vjp(
        lambda x: compute_outputs(sizes, activations, x, params), inputs
    )[:2]
    seeds = torch.eye(sizes[-1], dtype=outputs.dtype, device=outputs.device)
    return outputs, torch.stack([pull_back(seed.expand_as(outputs))[0] for seed in seeds], dim=1)


def compute_gradients(
    arch: Architecture,
    inputs: Tensor,
    params: Tensor,
    cotangent: Tensor | None,
    seeds: Tensor | None,
    directions: Tensor | None,
) -> tuple[Tensor, ...]:
    """Return the gradients of the scalar of `backends.derivatives.Cotangents`.

    They are those of `inputs`, of `params` and, if it is not None, of `seeds`.
    """
    network = arch.sizes, arch.activations

    def compute_scalar(inputs: Tensor, params: Tensor, seeds: Tensor | None = None) -> Tensor:
        if directions is None:
            outputs, total = compute_outputs(*network, inputs, params), 0
        elif seeds is None:
            outputs, jacobian = compute_jacobian(*network, inputs, params)
            total = (jacobian * directions).sum()
        else:
            outputs, pull_back = torch.func.vjp(
                lambda x: compute_outputs(*network, x, params), inputs
            )[:2]
            total = (pull_back(seeds)[0] * directions[:, 0]).sum()
        return total if cotangent is None else total + (outputs * cotangent).sum()

    primals = (inputs, params) if seeds is None else (inputs, params, seeds)
    return torch.func.grad(compute_scalar, tuple(range(len(primals))))(*primals)
