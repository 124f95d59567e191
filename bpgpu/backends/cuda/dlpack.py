"""Zero-copy exchange of device arrays with CuPy, PyTorch and JAX, through DLPack."""

import importlib
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from bpgpu.backends.cuda import driver
from bpgpu.backends.protocol import Array
from bpgpu.errors import InputError

_CUDA_DEVICE_TYPES = (2, 13)  # kDLCUDA and kDLCUDAManaged


def get_device_index(array: Any) -> int | None:
    """Return the index of the CUDA device that holds `array`, or None for any other object."""
    if type(array) is np.ndarray:
        return None
    if type(array).__module__ == "cupy":  # CuPy's `__dlpack_device__` makes a driver call.
        return int(array.device.id)
    try:
        kind, index = array.__dlpack_device__() if hasattr(array, "__dlpack_device__") else (0, 0)
    except (TypeError, ValueError, BufferError):  # Arrow booleans, or PyTorch's meta device.
        return None
    return int(index) if kind in _CUDA_DEVICE_TYPES else None


def import_array(array: Any, dtype: type[np.floating]) -> Array:
    """Convert a CuPy, PyTorch or JAX `array` to a contiguous CuPy array on the same device."""
    try:
        return driver.Gpu.import_array(array, dtype)
    except (BufferError, TypeError) as error:
        problem = f"Cannot convert the GPU array to real numbers of dtype {dtype.__name__}"
        raise InputError(f"{problem}: {error}") from error


def export_array(result: Array, like: Any) -> Any:
    """Convert the CuPy array `result` to the array library of `like`, without a copy."""
    if isinstance(result, type(like)):
        return result
    if hasattr(like, "__array_namespace__"):
        return like.__array_namespace__().from_dlpack(result)
    base = type(like).__mro__[-2]  # A user-defined subclass belongs to a different module.
    return importlib.import_module(base.__module__.partition(".")[0]).from_dlpack(result)


def get_signature(arrays: Sequence[Any]) -> tuple[Any, ...] | None:
    """Return each array's address, shape, strides and dtype, or True where the array is None.

    The result is None unless all are PyTorch tensors or all are CuPy arrays. Those two allocators
    free in stream order, so a kernel in the arrays' stream needs no reference to them.
    """
    array_type = type(arrays[0])
    if hasattr(array_type, "data_ptr"):
        signature = [
            (x.data_ptr(), x.shape, x.stride(), x.dtype)
            if type(x) is array_type
            else x is None or 0
            for x in arrays
        ]
    elif array_type is not np.ndarray and hasattr(getattr(arrays[0], "data", None), "ptr"):
        signature = [
            (x.data.ptr, x.shape, x.strides, x.dtype) if type(x) is array_type else x is None or 0
            for x in arrays
        ]
    else:
        return None
    return None if 0 in signature else tuple(signature)


def has_addresses(signature: Any, arrays: Sequence[Array]) -> bool:
    """Return whether the imported `arrays` are the device arrays of `signature`, and not copies."""
    addresses = [entry[0] for entry in signature if entry is not True]
    return not isinstance(arrays[0], np.ndarray) and addresses == [x.data.ptr for x in arrays]


def get_stream_handle(array: Any, device_index: int) -> int | None:
    """Return PyTorch's current stream if `array` is one of its GPU tensors, and otherwise None."""
    if not getattr(array, "is_cuda", False):
        return None
    # `torch.cuda.current_stream` would take a third of a step's time on the host.
    return int(sys.modules["torch"]._C._cuda_getCurrentRawStream(device_index))
