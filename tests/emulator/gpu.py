"""An emulated `bpgpu.backends.cuda.driver.Gpu`, the only class that calls CuPy."""

import ctypes
import weakref
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
from scipy.linalg.lapack import dpotrf, dpotrs

from bpgpu.backends.cuda.card import CARDS, KIB
from bpgpu.backends.cuda.hopper import needs_sm_90a
from bpgpu.errors import BackendError
from tests.emulator import build
from tests.emulator.arrays import DeviceArray, Stream, allocate_poisoned

DEFAULT_SPEC = replace(CARDS[90], name="Emulator", sm_count=2)
"""An H100 with two SMs, so that a block processes several tiles even in a small test."""


class KernelFault(AssertionError):
    """An error that would cause a launch failure or silent corruption on a physical GPU."""


class Machine:
    """The state of the emulated devices. Tests may set any attribute, and inspect `counts`."""

    def __init__(self):
        self.spec, self.device_count, self.free_bytes = DEFAULT_SPEC, 2, 1 << 33
        self.reverse = False
        """Whether blocks, warps and lanes are scheduled in reverse order."""
        self.transform_source = lambda code: code
        """The function that transforms kernel source before compilation."""
        self.counts, self.launched = Counter(), []
        self.cached = set()
        """The kernel sources that have been compiled."""
        self.current_device, self.stream, self.captured = 0, Stream(), None
        self.pinned = weakref.WeakValueDictionary()

    def create_array(self, values, device_index=0):
        """Copy the NumPy array `values` to the emulated device `device_index`."""
        memory = allocate_poisoned(values.shape, values.dtype)
        memory[...] = values
        return DeviceArray(memory, self.stream, device_index)

    def enqueue(self, kind, operation, stream=None):
        if self.captured is None:
            self.counts[kind] += 1
            (stream or self.stream).enqueue(operation)
        elif kind == "launch":
            self.captured.append(operation)
        else:
            raise KernelFault(f"Operation {kind!r} is not permitted during graph capture.")


class EmulatedGpu:
    machine = Machine()

    def __init__(self, device_index=None):
        self.index = self.machine.current_device if device_index is None else device_index
        self.spec = self.machine.spec
        if self.index >= self.count_devices():
            raise BackendError(f"Invalid GPU index {device_index}.")

    @classmethod
    def count_devices(cls):
        return cls.machine.device_count

    @classmethod
    def import_array(cls, array, dtype):
        is_aligned = array.flags.c_contiguous and array.memory.ctypes.data % 16 == 0
        if is_aligned and array.dtype == dtype:
            return array
        return cls.machine.create_array(
            array.get().astype(dtype, casting="same_kind"), array.device_index
        )

    @classmethod
    def concatenate(cls, arrays):
        return cls.machine.create_array(
            np.concatenate([a.get() for a in arrays]), arrays[0].device_index
        )

    @contextmanager
    def make_current(self):
        previous, self.machine.current_device = self.machine.current_device, self.index
        try:
            yield
        finally:
            self.machine.current_device = previous

    def get_free_memory(self):
        return self.machine.free_bytes

    def allocate(self, shape, dtype):
        self.machine.counts["allocation"] += 1
        return DeviceArray(
            allocate_poisoned(shape, dtype), self.machine.stream, self.machine.current_device
        )

    def allocate_pinned(self, shape, dtype):
        self.machine.counts["allocation"] += 1
        array = allocate_poisoned(shape, dtype)
        self.machine.pinned[id(array.base)] = array.base
        return array

    def allocate_mapped(self, shape, dtype):
        host = self.allocate_pinned(shape, dtype)
        host[...] = 0
        return host, DeviceArray(host, self.machine.stream, self.index)

    def upload(self, device, host, stream=None):
        self._check_copy(device, host)
        if id(host.base) not in self.machine.pinned:
            host = host.copy()  # CUDA has read pageable memory by the time the call returns.
        self.machine.enqueue("upload", lambda: np.copyto(device.memory, host), stream)

    def download(self, host, device):
        self._check_copy(device, host)
        self.machine.enqueue("download", lambda: np.copyto(host, device.memory))

    def create_stream(self):
        return Stream()

    def get_stream(self, handle=None):
        return self.machine.stream

    @contextmanager
    def use_stream(self, stream):
        previous, self.machine.stream = self.machine.stream, stream
        try:
            yield
        finally:
            self.machine.stream = previous

    def record_event(self, stream=None):
        stream = stream or self.machine.stream
        return stream, stream.enqueued_count

    def wait_event(self, event, stream=None):
        self.machine.enqueue("wait_event", lambda: event[0].synchronize(event[1]), stream)

    def synchronize(self, event=None):
        self.machine.counts["wait"] += 1
        stream, position = event if isinstance(event, tuple) else self.record_event(event)
        stream.synchronize(position)

    def compile_kernel(self, code, name, max_shared_bytes):
        uses_tensor_cores = "mma_m16n8k16" in code and "#define TENSOR_CORES 0" not in code
        if uses_tensor_cores and self.spec.sm_version < 80:
            raise KernelFault("mma_m16n8k16 requires sm_80 or later.")
        if needs_sm_90a(code) and self.spec.sm_version != 90:
            raise KernelFault("wgmma requires sm_90.")
        self.machine.cached.add(code)
        entry = getattr(build.load_kernels(self.machine.transform_source(code)), f"run_{name}")

        def launch_kernel(grid, threads, shared_bytes, arguments):
            self._check_launch(grid, threads, shared_bytes, max_shared_bytes, arguments)
            self.machine.launched.append(name)
            options = grid, threads, shared_bytes, self.machine.reverse
            self.machine.enqueue("launch", lambda: run_kernel(entry, arguments, *options))

        return launch_kernel

    def is_cached(self, code):
        return code in self.machine.cached

    def capture_graph(self, enqueue_launches):
        machine = self.machine
        machine.captured = launches = []
        try:
            enqueue_launches()
        finally:
            machine.captured = None
        return lambda stream=None: machine.enqueue(
            "graph", lambda: [call() for call in launches], stream
        )

    def factorize_cholesky(self, matrix):
        self.synchronize()
        matrix.memory[...], status = dpotrf(matrix.memory, clean=0)
        return status == 0

    def solve_cholesky(self, factor, vectors):
        def solve_in_place():
            vectors.memory[...] = dpotrs(factor.memory, vectors.memory.T)[0].T

        self.machine.enqueue("cusolver", solve_in_place)

    def _check_copy(self, device, host):
        is_contiguous = host.flags.c_contiguous and device.flags.c_contiguous
        if not is_contiguous or (host.dtype, host.shape) != (device.dtype, device.shape):
            raise KernelFault("host and device must be contiguous, with equal shape and dtype.")

    def _check_launch(self, grid, threads, shared_bytes, max_shared_bytes, arguments):
        if not (0 < grid[0] < 2**31 and all(0 < size < 2**16 for size in grid[1:])):
            raise KernelFault(f"grid={grid} is out of range.")
        if not 0 < threads <= 1024 or threads % 32:
            raise KernelFault(f"threads must be a multiple of 32 up to 1,024, got {threads}.")
        if (
            shared_bytes > max(48 * KIB, max_shared_bytes)
            or max_shared_bytes > self.spec.shared_per_block
        ):
            raise KernelFault(f"shared_bytes={shared_bytes} exceeds the limit per block.")
        devices = {arg.device_index for arg in arguments if isinstance(arg, DeviceArray)}
        if devices | {self.machine.current_device} != {self.index}:
            raise KernelFault("The kernel and its arrays must be on the current device.")


def run_kernel(entry, arguments, grid, threads, shared_bytes, reverse):
    slots, regions = np.zeros(len(arguments), np.int64), []
    for index, value in enumerate(arguments):
        if isinstance(value, DeviceArray):
            slots[index] = start = value.memory.ctypes.data
            regions.append((start, start + value.nbytes))
        elif value is not None:
            slots[index] = np.array(value).view(np.int64)
    bounds = np.array([*regions, (slots.ctypes.data, slots.ctypes.data + slots.nbytes)], np.int64)
    pointers = ctypes.cast(entry, ctypes.c_void_p), slots.ctypes.data, bounds.ctypes.data
    grid = (ctypes.c_uint * 3)(*(*grid, 1)[:3])
    if fault := build.load_runtime().emulate_launch(
        *pointers, len(bounds), grid, threads, shared_bytes, reverse
    ):
        raise KernelFault(f"{entry.__name__}: {fault.decode()}")
