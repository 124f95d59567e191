"""A `torch.nn.Module` on the fused kernels."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from bpgpu.config.checks import raise_invalid_value
from bpgpu.errors import InputError, require_choice
from bpgpu.network.architecture import Architecture
from bpgpu.network.network import Network
from bpgpu.network.stack import stack_networks
from bpgpu.pytorch import composite, operators
from bpgpu.pytorch.kernels import format_spec
from bpgpu.runtime.conversion import describe_type

MAX_FUSED_WIDTH, MAX_FUSED_PARAMETERS, MAX_FUSED_LAYERS = 256, 250_000, 24
"""The size of the largest network that a GPU holds on chip. Beyond it, cuBLAS is faster."""
MAX_DERIVATIVE_PARAMETERS = 36_000
"""The same limit for derivatives with respect to the inputs, which need more shared memory."""
MAX_FIELD_INPUTS = 8
"""With one output and at most this many inputs, inputs that require gradients are probably
coordinates. The forward pass then computes the Jacobian too, which saves a third of the work of a
loss on it."""


class TorchModule(torch.nn.Module):
    """A network as a PyTorch module, whose forward and backward passes are fused kernels.

    It runs on the device of its parameters. The backward pass recomputes the forward pass, so no
    activations are saved. A loss on the outputs and on their first derivatives with respect to the
    inputs runs fused. Higher derivatives, `torch.func` transforms, and on a GPU networks that are
    too large to stay on chip, use PyTorch's own operations.

    Parameters
    ----------
    network : Network
        The initial weights and masks, which are copied.
    backend : {"auto", "reference"}, default "auto"
        "auto" runs the CPU or CUDA kernels. "reference" runs NumPy in float64, on CPU tensors.
    device : torch.device or str, optional
    dtype : torch.dtype, optional
        Those of the parameters, by default PyTorch's defaults. The kernels compute in float64 for
        float64, and otherwise in float32, or in mixed precision under CUDA autocast.

    Attributes
    ----------
    params : torch.nn.Parameter of shape (parameter_count,)
        Each layer's row-major (units, fan_in) weights, followed by its biases.
    mask : torch.Tensor of bool, or None
        False for each removed connection, whose gradient is 0. None if there is none.

    Examples
    --------
    >>> import bpgpu
    >>> import torch
    >>> module = bpgpu.TorchModule(bpgpu.Network([3, 16, 1], "softplus", seed=0))
    >>> points = torch.rand(100, 3)
    >>> distances, jacobian = module.value_and_jacobian(points)
    >>> ((jacobian.norm(dim=-1) - 1) ** 2).mean().backward()
    >>> module.params.grad.shape
    torch.Size([81])
    """

    mask: Tensor | None

    def __init__(
        self, network: Network, *, backend: str = "auto", device: Any = None, dtype: Any = None
    ) -> None:
        super().__init__()
        if not isinstance(network, Network):
            raise InputError(f"network must be a bpgpu.Network, got {describe_type(network)}.")
        require_choice("backend", backend, ("auto", "reference"))
        if not (dtype is None or (isinstance(dtype, torch.dtype) and dtype.is_floating_point)):
            raise_invalid_value(
                "dtype", dtype, "a PyTorch floating-point type, such as torch.float64"
            )
        stacked, arch = stack_networks([network]), network.layout
        dtype = dtype or torch.get_default_dtype()
        self.params = torch.nn.Parameter(
            torch.tensor(stacked.weights[0], device=device, dtype=dtype)
        )
        mask = None if stacked.masks.all() else torch.tensor(stacked.masks[0], device=device)
        self.register_buffer("mask", mask)
        self.layers, self.transfers, self.seed = arch.sizes, arch.activations, network.seed
        # Softmax is not elementwise, so the kernels return its logits.
        self._activations = (
            (*arch.activations[:-1], "linear") if arch.has_softmax else arch.activations
        )
        self._spec = format_spec(Architecture(arch.sizes, self._activations), backend)
        is_narrow = max(arch.sizes) <= MAX_FUSED_WIDTH and len(arch.shapes) <= MAX_FUSED_LAYERS
        self._fuses_outputs = is_narrow and arch.parameter_count <= MAX_FUSED_PARAMETERS
        self._fuses_derivatives = is_narrow and arch.parameter_count <= MAX_DERIVATIVE_PARAMETERS
        self._is_reference = backend == "reference"

    def forward(self, inputs: Tensor) -> Tensor:
        """Map `inputs` of shape (..., inputs) to outputs of shape (..., outputs)."""
        rows, params, dtype = self._convert_arguments(inputs)
        has_derivatives = rows.requires_grad and torch.is_grad_enabled()
        if not self._can_fuse(rows, has_derivatives):
            outputs = composite.compute_outputs(self.layers, self._activations, rows, params)
        elif has_derivatives and self.layers[-1] == 1 and self.layers[0] <= MAX_FIELD_INPUTS:
            outputs = operators.jacobian(rows, params, self._spec)[0]
        else:
            is_mixed = rows.is_cuda and torch.is_autocast_enabled("cuda")
            outputs = operators.forward(rows, params, self._spec + " mixed" * is_mixed)
        if self.transfers[-1] == "softmax":
            outputs = outputs.softmax(-1)
        return _restore_batch(outputs, inputs, dtype)

    def value_and_jacobian(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Compute the outputs and their derivatives with respect to `inputs`, in one pass.

        This is faster than `torch.autograd.grad` with `create_graph=True`, and it also works under
        `torch.no_grad` and `torch.compile`. Both results are differentiable.

        Parameters
        ----------
        inputs : torch.Tensor of shape (..., inputs)

        Returns
        -------
        outputs : torch.Tensor of shape (..., outputs)
        jacobian : torch.Tensor of shape (..., outputs, inputs)
        """
        rows, params, dtype = self._convert_arguments(inputs)
        if self._can_fuse(rows, True):
            outputs, jacobian = operators.jacobian(rows, params, self._spec)
        else:
            outputs, jacobian = composite.compute_jacobian(
                self.layers, self._activations, rows, params
            )
        if self.transfers[-1] == "softmax":
            outputs = outputs.softmax(-1)
            mean = (outputs[..., None] * jacobian).sum(1, keepdim=True)
            jacobian = outputs[..., None] * (jacobian - mean)
        return _restore_batch(outputs, inputs, dtype), _restore_batch(jacobian, inputs, dtype)

    def to_network(self) -> Network:
        """Return a `Network` with a copy of the current weights and masks."""
        arch = Architecture(self.layers, self.transfers)
        params = self.params.detach().cpu().double()
        mask = np.ones(len(params), bool) if self.mask is None else self.mask.numpy(force=True)
        values = np.where(mask, params.numpy(), 0)
        layers = arch.view_weights(values), arch.view_biases(values), arch.view_weights(mask)
        return Network.from_arrays(arch, *layers, self.seed)

    def extra_repr(self) -> str:
        return f"layers={list(self.layers)}, transfer={list(self.transfers)}"

    def _convert_arguments(self, inputs: Tensor) -> tuple[Tensor, Tensor, torch.dtype]:
        """Return the kernels' (n, inputs) rows and masked parameters, and the result's dtype."""
        params, columns = self.params, self.layers[0]
        if not isinstance(inputs, Tensor):
            raise InputError(f"inputs must be a torch.Tensor, got {describe_type(inputs)}.")
        if inputs.layout != torch.strided:
            raise InputError(f"inputs must be a dense tensor, got layout {inputs.layout}.")
        if inputs.ndim == 0 or inputs.shape[-1] != columns:
            raise InputError(f"inputs must have shape (..., {columns}), got {tuple(inputs.shape)}.")
        if inputs.device != params.device:
            raise InputError(f"inputs is on {inputs.device}, but the module is on {params.device}.")
        if self._is_reference and inputs.is_cuda:
            raise InputError(
                f"backend='reference' requires inputs on the CPU, got {inputs.device}."
            )
        dtype = params.dtype
        if inputs.dtype != dtype and not (
            inputs.is_floating_point() and torch.is_autocast_enabled(inputs.device.type)
        ):
            raise InputError(f"inputs must have the module's dtype {dtype}, got {inputs.dtype}.")
        rows = inputs if inputs.ndim == 2 else inputs.reshape(-1, columns)
        mask, kernel_dtype = self.mask, torch.float64 if dtype == torch.float64 else torch.float32
        if mask is not None:
            params = params.where(mask, 0)
        if rows.dtype != kernel_dtype or dtype != kernel_dtype:
            rows, params = rows.to(kernel_dtype), params.to(kernel_dtype)
        return rows, params, dtype

    def _can_fuse(self, rows: Tensor, has_derivatives: bool) -> bool:
        if operators.is_transformed() or rows.shape[0] == 0:
            return False
        fits_on_chip = self._fuses_derivatives if has_derivatives else self._fuses_outputs
        return rows.is_cpu or (rows.is_cuda and fits_on_chip)


def _restore_batch(values: Tensor, inputs: Tensor, dtype: torch.dtype) -> Tensor:
    """Give the (n, ...) `values` the batch dimensions of `inputs`, and `dtype`."""
    values = values if values.dtype == dtype else values.to(dtype)
    return values if inputs.ndim == 2 else values.reshape(*inputs.shape[:-1], *values.shape[1:])
