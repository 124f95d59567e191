"""Checks of device memory and of the float16 range, made before any kernel is launched."""

import math

from bpgpu.backends.cuda import driver
from bpgpu.backends.cuda.card import GIB
from bpgpu.backends.cuda.design import Task
from bpgpu.backends.protocol import Array
from bpgpu.errors import BackendError, InputError

USABLE_FRACTION = 0.9
"""The usable fraction of free memory. The rest is for kernel code, cuSOLVER and fragmentation."""

FLOAT16_MAX = 65_504


def require_memory(gpu: driver.Gpu, task: Task, members: int, required: int) -> int:
    """Return the usable bytes of device memory that remain after allocating `required` bytes.

    Raise BackendError if `required` exceeds the usable memory of `gpu`.
    """
    free = int(USABLE_FRACTION * gpu.get_free_memory())
    if required > free:
        raise BackendError(
            f"Out of memory on {gpu.spec}: {required / GIB:,.2f} GiB required for {members:,} × "
            f"{task.arch.parameter_count:,} parameters, {free / GIB:,.2f} GiB available. "
            "Use fewer members or smaller layers."
        )
    return free - required


def require_float16_range(task: Task, inputs: Array) -> None:
    """Raise InputError if finite `inputs` would overflow float16 in a mixed-precision `task`."""
    if task.is_mixed and len(inputs):
        amax = max(-inputs.min().tolist(), inputs.max().tolist())
        if FLOAT16_MAX < amax < math.inf:
            limit = f"Mixed precision requires |inputs| <= {FLOAT16_MAX:,}, got {amax:g}."
            raise InputError(f"{limit} Scale the inputs, or use float32.")
