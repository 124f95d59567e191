"""Device selection and enumeration. The rest of the backend is imported on first use."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from bpgpu.backends.cuda import dlpack, driver
from bpgpu.backends.cuda.card import MIN_SM_VERSION
from bpgpu.backends.protocol import Backend, Resources
from bpgpu.errors import BackendError, InputError, format_option
from bpgpu.network.architecture import Architecture


def open_backend(precision: str, resources: Resources) -> type[Backend]:
    """Return the backend class. Raise BackendError if the device does not support `precision`."""
    open_gpu(precision, resources.device)
    from bpgpu.backends.cuda.backend import CudaBackend

    return CudaBackend


def open_gpu(precision: str, index: int | None = None, *arrays: Any) -> driver.Gpu:
    """Open device `index`, and check that it supports `precision`.

    By default `index` is the device of `arrays`, or the current device if they are host arrays.
    """
    for owner in (dlpack.get_device_index(x) for x in arrays if not isinstance(x, np.ndarray)):
        if index not in (None, owner):
            problem = (
                f"All arrays must be on the selected device, GPU {index}, got one on GPU {owner}"
            )
            raise InputError(f"{problem}. Copy that array to GPU {index}.")
        index = owner
    gpu = driver.Gpu(index)
    if gpu.spec.sm_version < MIN_SM_VERSION:
        raise BackendError(f"{gpu.spec} is unsupported: sm_{MIN_SM_VERSION} or later is required.")
    if precision not in gpu.spec.precisions:
        option = format_option("precision", precision)
        raise BackendError(f"{option} requires sm_80 or later, got {gpu.spec}. Use float32.")
    return gpu


def describe_devices() -> list[str]:
    """Return one line of text per device. Raise BackendError if CUDA is unavailable."""
    return [f"GPU {index}: {driver.Gpu(index).spec}" for index in range(driver.Gpu.count_devices())]


def iter_test_cases() -> Iterable[tuple[str, Architecture, str, str]]:
    """Yield (label, architecture, precision, kernel) for each kernel path of the current device."""
    from bpgpu.backends.cuda import self_test

    return self_test.iter_test_cases(open_gpu("float32").spec)
