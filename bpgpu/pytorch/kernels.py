"""Calls of the backends' `NetworkFunctions` on tensors, outside of autograd."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bpgpu.backends import cuda
from bpgpu.backends.cuda.dlpack import get_stream_handle
from bpgpu.backends.derivatives import Cotangents, NetworkFunctions, ReferenceFunctions
from bpgpu.errors import BackendError
from bpgpu.network.architecture import Architecture

_DTYPES: dict[type, Any] = {
    np.float32: torch.float32,
    np.float64: torch.float64,
    np.int64: torch.int64,
    np.bool_: torch.bool,
    np.uint8: torch.uint8,
}


def format_spec(arch: Architecture, backend: str) -> str:
    """Describe a network as a string, which an operator's schema can hold.

    Appending " mixed" requests mixed precision.
    """
    return f"{arch} {','.join(arch.activations)} {backend}"


@lru_cache(256)
def parse_architecture(spec: str) -> Architecture:
    """Return the architecture in a result of `format_spec`."""
    sizes, activations, *_ = spec.split()
    return Architecture(tuple(map(int, sizes.split("-"))), tuple(activations.split(",")))


def compute_outputs(inputs: Tensor, params: Tensor, spec: str) -> Tensor:
    """Return the (n, outputs) outputs."""
    return _call_backend(lambda f, x, p: [f.compute_outputs(p, x)], spec, inputs, params)[0]


def compute_jacobian(inputs: Tensor, params: Tensor, spec: str) -> tuple[Tensor, Tensor]:
    """Return the (n, outputs) outputs and the (n, outputs, inputs) Jacobian."""

    def call_functions(functions: NetworkFunctions, x: Any, p: Any) -> list[Any]:
        return [array[0] for array in functions.compute_jacobian(p.reshape(1, -1), x)]

    outputs, jacobian = _call_backend(call_functions, spec, inputs, params)
    return outputs, jacobian


def compute_gradients(
    inputs: Tensor,
    params: Tensor,
    cotangent: Tensor | None,
    seeds: Tensor | None,
    directions: Tensor | None,
    spec: str,
    of_inputs: bool,
    of_params: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of `inputs`, `params` and `seeds`; empty tensors for those not needed.

    `cotangent`, `seeds` and `directions` are the fields of `backends.derivatives.Cotangents`.
    """

    def call_functions(functions: NetworkFunctions, x: Any, p: Any, *cotangents: Any) -> Any:
        return functions.compute_gradients(p, x, Cotangents(*cotangents), of_inputs, of_params)

    first, second, third = _call_backend(
        call_functions, spec, inputs, params, cotangent, seeds, directions
    )
    return first, second, third


def _call_backend(call: Callable[..., Any], spec: str, *tensors: Any) -> list[Tensor]:
    """Return `call(functions, *arrays)` as tensors with the first tensor's dtype and device."""
    first = tensors[0]
    functions, dtype = _open_functions(spec, first.dtype, first.device), first.dtype
    if not first.is_cuda:
        arrays = [x if x is None else x.contiguous().numpy(force=True) for x in tensors]
        results = [x if x is None else torch.from_numpy(x) for x in call(functions, *arrays)]
    else:
        results = _call_on_gpu(call, functions, tensors)
    return [
        first.new_empty(0) if x is None else x if x.dtype == dtype else x.to(dtype) for x in results
    ]


def _call_on_gpu(call: Callable[..., Any], functions: Any, tensors: tuple[Any, ...]) -> list[Any]:
    """Return `call(functions, *tensors)`, launched in PyTorch's current stream."""
    gpu = functions.gpu
    try:
        with (
            gpu.make_current(),
            gpu.use_stream(gpu.get_stream(get_stream_handle(tensors[0], gpu.index))),
        ):
            results = call(functions, *(x if x is None else _align_tensor(x) for x in tensors))
    except BackendError as error:
        # `make_current` wraps every RuntimeError, but callers catch this type to reduce the batch.
        if isinstance(error.__cause__, torch.cuda.OutOfMemoryError):
            raise error.__cause__ from None
        raise
    # Autograd forbids in-place operations on a view that a custom function returns.
    return [x if x is None or x._base is None else x.detach() for x in results]


def _align_tensor(tensor: Tensor) -> Tensor:
    tensor = tensor.resolve_neg().contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


@lru_cache(256)
def _open_functions(spec: str, dtype: torch.dtype, device: torch.device) -> Any:
    arch, precision = parse_architecture(spec), str(dtype).removeprefix("torch.")
    if spec.split()[2] == "reference":
        return ReferenceFunctions(arch)
    if device.type == "cpu":
        from bpgpu.backends.cpu.functions import CpuFunctions

        return CpuFunctions(arch, precision, torch.get_num_threads())
    from bpgpu.backends.cuda.functions import CudaFunctions

    class TensorFunctions(CudaFunctions):
        """Uses PyTorch's allocator, which follows its streams and its graph captures."""

        def allocate(self, shape: tuple[int, ...], dtype: Any) -> Tensor:
            return torch.empty(shape, dtype=_DTYPES[dtype], device=device)

        def to_argument(self, array: Tensor) -> int:
            return array.data_ptr()

    gpu = cuda.open_gpu(precision, device.index)
    is_mixed = spec.endswith(" mixed") and precision == "float32" and "mixed" in gpu.spec.precisions
    return TensorFunctions(gpu, arch, "mixed" if is_mixed else precision)
