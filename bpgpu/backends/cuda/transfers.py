"""Host-to-device and device-to-host transfers."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from bpgpu.backends.cuda import driver
from bpgpu.backends.protocol import Array

MAX_COPY_BYTES = 1 << 26
"""The maximum size of one transfer. It bounds the host copy of a memory-mapped or strided array."""


def to_device(gpu: driver.Gpu, array: Array, dtype: DTypeLike | None = None) -> Array:
    """Return `array` as a contiguous device array of `dtype`, copying only if necessary."""
    dtype = dtype or array.dtype
    if not isinstance(array, np.ndarray):
        return gpu.import_array(array, dtype)
    device = gpu.allocate(array.shape, dtype)
    copy_to_device(gpu, device, array)
    return device


def copy_to_device(gpu: driver.Gpu, device: Array, host: NDArray[Any]) -> None:
    """Copy the array `host` into the array `device`, which has the same shape."""
    step = max(1, MAX_COPY_BYTES // (8 * math.prod(host.shape[1:])))
    for start in range(0, len(host), step):
        chunk = np.ascontiguousarray(host[start : start + step], device.dtype)
        gpu.upload(device[start : start + step], chunk)


def to_host(gpu: driver.Gpu, device: Array) -> NDArray[Any]:
    host = np.empty(device.shape, device.dtype)
    gpu.download(host, device)
    gpu.synchronize()
    return host


class StagingBuffer:
    """A pinned host array and its device copy, for repeated small asynchronous uploads."""

    def __init__(self, gpu: driver.Gpu, shape: tuple[int, ...], dtype: DTypeLike) -> None:
        self.gpu, self.device = gpu, gpu.allocate(shape, dtype)
        self.host = gpu.allocate_pinned(shape, dtype)
        self.in_flight = False
        """Whether an asynchronous copy may still read `host`. Clear it after synchronizing."""
        self._is_empty = True

    def upload(self, table: NDArray[Any]) -> None:
        if not self._is_empty and np.array_equal(table, self.host):
            return
        if self.in_flight:
            self.gpu.synchronize()
        self.host[...] = table
        self.gpu.upload(self.device, self.host)
        self.in_flight, self._is_empty = True, False


class DoubleBuffer:
    """Two sets of pinned and device buffers, to overlap uploads with kernel execution.

    For each chunk: fill the pinned arrays that `acquire` returns, call `upload`, launch the kernels
    that read its result, and call `release`.
    """

    def __init__(self, gpu: driver.Gpu, specs: Sequence[tuple[tuple[int, ...], DTypeLike]]) -> None:
        self._gpu, self._stream, self._slot = gpu, gpu.create_stream(), 0
        self._pinned = [[gpu.allocate_pinned(*spec) for spec in specs] for _ in range(2)]
        self._device = [[gpu.allocate(*spec) for spec in specs] for _ in range(2)]
        # New allocations may come from the memory pool while earlier kernels still use them.
        self._read_events = [gpu.record_event()] * 2
        self._copy_events: list[Any] = [None] * 2

    def acquire(self) -> list[NDArray[Any]]:
        if self._copy_events[self._slot] is not None:
            self._gpu.synchronize(self._copy_events[self._slot])
        return self._pinned[self._slot]

    def upload(self, counts: Sequence[int]) -> list[Array]:
        """Upload the first `counts[i]` rows of array i, and return the device views.

        Later work on the current stream waits for the copies.
        """
        gpu, slot = self._gpu, self._slot
        gpu.wait_event(self._read_events[slot], self._stream)
        devices = [array[:count] for array, count in zip(self._device[slot], counts, strict=True)]
        for device, host in zip(devices, self._pinned[slot], strict=True):
            if len(device):
                gpu.upload(device, host[: len(device)], self._stream)
        self._copy_events[slot] = gpu.record_event(self._stream)
        gpu.wait_event(self._copy_events[slot])
        return devices

    def release(self) -> None:
        self._read_events[self._slot] = self._gpu.record_event()
        self._slot = 1 - self._slot
