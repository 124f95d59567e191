"""The kernels as differentiable PyTorch operators: `bpgpu::forward`, `jacobian` and `backward`.

The derivative of `forward` and of `jacobian` is `backward`. So is that of a first-order `backward`
with respect to its gradient of the inputs. All other derivatives use `composite`.

A custom operator's dispatch costs more than a small network's kernel. So plain eager code calls the
same kernel and derivative through an `autograd.Function`, and tracers get the operator.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from bpgpu.pytorch import composite, kernels
from bpgpu.pytorch.kernels import parse_architecture

_PLAIN_TYPES = Tensor, torch.nn.Parameter


def is_transformed() -> bool:
    """Return whether `torch.func` or forward-mode AD is active, which operators do not support."""
    return (
        torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
    )


def _is_eager(tensor: Tensor) -> bool:
    """Return whether `tensor` has real data, and no tracer is recording."""
    if torch.compiler.is_compiling() or type(tensor) not in _PLAIN_TYPES:
        return False
    return not (tensor.is_meta or torch._C._len_torch_dispatch_stack())


def _register_operator(
    name: str, kernel: Callable[..., Any], fake: Callable[..., Any], derivative: Callable[..., Any]
) -> Callable[..., Any]:
    """Register `bpgpu::name`, and return a function that calls it or its eager equivalent."""

    def save_arguments(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.spec = next(value for value in inputs if isinstance(value, str))
        tensors = [value for value in inputs if not isinstance(value, str | bool)]
        ctx.save_for_backward(*tensors, *(output[1:] if name == "jacobian" else ()))
        ctx.set_materialize_grads(False)

    class Function(torch.autograd.Function):
        backward = staticmethod(derivative)

        @staticmethod
        def forward(ctx: Any, *args: Any) -> Any:
            output = kernel(*args)
            save_arguments(ctx, args, output)
            return output

    operator = torch.library.custom_op(f"bpgpu::{name}", kernel, mutates_args=())
    operator.register_fake(fake)
    operator.register_autograd(derivative, setup_context=save_arguments)

    def call_operator(*args: Any) -> Any:
        if not (_is_eager(args[0]) and type(args[1]) in _PLAIN_TYPES):
            return operator(*args)
        return Function.apply(*args) if torch.is_grad_enabled() else kernel(*args)

    return call_operator


def _fake_forward(inputs: Tensor, params: Tensor, spec: str) -> Tensor:
    return inputs.new_empty(inputs.shape[0], parse_architecture(spec).sizes[-1])


def _fake_jacobian(inputs: Tensor, params: Tensor, spec: str) -> tuple[Tensor, Tensor]:
    outputs = _fake_forward(inputs, params, spec)
    return outputs, inputs.new_empty(*outputs.shape, inputs.shape[1])


def _fake_backward(inputs: Tensor, params: Tensor, *args: Any) -> tuple[Tensor, ...]:
    _, seeds, _, _, of_inputs, of_params = args
    pairs = (inputs, of_inputs), (params, of_params), (seeds, seeds is not None)
    return tuple(inputs.new_empty(tensor.shape if is_needed else 0) for tensor, is_needed in pairs)


def _needs_gradient(ctx: Any, index: int, is_eager: bool) -> bool:
    """Return whether the running backward pass uses the gradient of the tensor argument `index`.

    `ctx.needs_input_grad` is True for the parameters even in `autograd.grad(outputs, inputs)`.
    """
    if not (ctx.needs_input_grad[index] and is_eager):
        return bool(ctx.needs_input_grad[index])
    try:
        return bool(torch._C._will_engine_execute_node(ctx.next_functions[index][0]))
    except RuntimeError:  # It rejects a leaf whose gradient `autograd.grad` returns.
        return True


def _run_backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
    """Return the gradients of the saved inputs and parameters, and of the seeds in `cotangents`."""
    inputs, params = ctx.saved_tensors[:2]
    given = [tensor for tensor in cotangents if tensor is not None]
    if not given:
        return None, None, None
    if is_transformed() or any(map(torch._C._functorch.is_legacy_batchedtensor, given)):
        arch = parse_architecture(ctx.spec)
        return (*composite.compute_gradients(arch, inputs, params, *cotangents), None)[:3]
    is_eager = _is_eager(given[0])
    flags = _needs_gradient(ctx, 0, is_eager), _needs_gradient(ctx, 1, is_eager)
    gradients = backward(inputs, params, *cotangents, ctx.spec, *flags)
    needed = *flags, cotangents[1] is not None
    return tuple(tensor if flag else None for tensor, flag in zip(gradients, needed, strict=True))


def _differentiate_forward(ctx: Any, cotangent: Tensor | None) -> tuple[Tensor | None, ...]:
    return *_run_backward(ctx, cotangent, None, None)[:2], None


def _differentiate_jacobian(ctx: Any, cotangent: Any, directions: Any) -> tuple[Tensor | None, ...]:
    is_first_order = directions is None and cotangent is not None
    if is_first_order and not _needs_gradient(ctx, 1, _is_eager(cotangent)):
        # A loss on this product reaches the saved Jacobian, so one `backward` serves both outputs.
        return (cotangent[:, :, None] * ctx.saved_tensors[2]).sum(1), None, None
    return *_run_backward(ctx, cotangent, None, directions)[:2], None


def _differentiate_backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    given = {i: g for i, g in enumerate(gradients) if g is not None and g.numel()}
    results: list[Tensor | None] = [None] * 8
    if saved[4] is None and list(given) == [0]:
        # The gradient of the inputs is uᵀJ, so its product with v is the scalar uᵀJv.
        results[:3] = _run_backward(ctx, None, saved[2], given[0][:, None])
    elif given:
        arch = parse_architecture(ctx.spec)
        indices = [index for index, tensor in enumerate(saved) if tensor is not None]

        def compute_scalar(*tensors: Tensor) -> Any:
            arguments = dict(zip(indices, tensors, strict=True))
            outputs = composite.compute_gradients(arch, *map(arguments.get, range(5)))
            return sum((outputs[index] * gradient).sum() for index, gradient in given.items())

        differentiate = torch.func.grad(compute_scalar, tuple(range(len(indices))))
        for index, gradient in zip(
            indices, differentiate(*(saved[i] for i in indices)), strict=True
        ):
            results[index] = gradient
    return tuple(results)


forward = _register_operator(
    "forward", kernels.compute_outputs, _fake_forward, _differentiate_forward
)
jacobian = _register_operator(
    "jacobian", kernels.compute_jacobian, _fake_jacobian, _differentiate_jacobian
)
backward = _register_operator(
    "backward", kernels.compute_gradients, _fake_backward, _differentiate_backward
)
