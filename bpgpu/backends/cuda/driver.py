"""The only module that calls CuPy. The tests replace `Gpu` with an emulator.

Operations are enqueued on CuPy's current stream unless a `stream` is passed. They are asynchronous,
except for `synchronize` and `factorize_cholesky`.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from bpgpu.backends.cuda import kernel_cache
from bpgpu.backends.cuda.card import DeviceSpec
from bpgpu.backends.cuda.hopper import compile_for_sm_90a, needs_sm_90a
from bpgpu.backends.protocol import Array
from bpgpu.errors import BackendError, BpgpuError, InputError, NoGpuError

NVRTC_OPTIONS = ("--std=c++17",)

KernelFunction = Callable[[tuple[int, ...], int, int, tuple[Any, ...]], None]
"""A compiled kernel, called with (grid, threads per block, shared memory bytes, arguments)."""

_INSTALL_HINT = (
    'In the bpgpu source directory, run: pip install ".[cuda13]" (".[cuda12]" for CUDA 12).'
)
_FORTRAN_LOWER = 0  # CUBLAS_FILL_MODE_LOWER
_CACHE_HINT = "Set CUPY_CACHE_DIR to a writable directory."


class Gpu:
    """The CUDA device `index`, or by default CuPy's current device."""

    def __init__(self, index: int | None = None) -> None:
        count = self.count_devices()
        self._cupy = _import_cupy()
        if (index or 0) >= count:
            raise BackendError(f"Invalid GPU index {index}: expected 0 to {count - 1}.")
        with _wrap_errors("The GPU"):
            self.index: int = self._cupy.cuda.runtime.getDevice() if index is None else index
            self.spec = _query_device(self.index)

    @staticmethod
    def count_devices() -> int:
        """Return the device count. Raise BackendError if CuPy, the driver or NVRTC is missing."""
        cupy = _import_cupy()
        try:
            count = int(cupy.cuda.runtime.getDeviceCount())
        except RuntimeError as error:
            hint = "If nvidia-smi lists none, install or update the NVIDIA driver."
            raise NoGpuError(f"No NVIDIA GPU is available ({error}). {hint}") from error
        try:
            cupy.cuda.nvrtc.getVersion()
        except (RuntimeError, ImportError) as error:
            raise BackendError(f"The CUDA compiler NVRTC was not found. {_INSTALL_HINT}") from error
        return count

    @staticmethod
    def import_array(array: Any, dtype: DTypeLike) -> Array:
        """Return the device `array` as a contiguous, 16-byte aligned CuPy array of `dtype`.

        `array` can be from any library that supports DLPack. It is copied only if necessary.
        """
        cupy = _import_cupy()
        is_cupy = isinstance(array, cupy.ndarray)
        is_aligned = is_cupy and array.flags.c_contiguous and not array.data.ptr % 16
        if is_aligned and array.dtype == dtype:
            return array
        with _DeviceGuard(int(array.__dlpack_device__()[1])):
            result = array if is_cupy else cupy.from_dlpack(array)
            if result.dtype.kind == "c":
                raise TypeError(f"unsupported dtype {result.dtype}")
            result = result.astype(dtype, order="C", copy=False)
            return result.copy() if result.data.ptr % 16 else result

    @staticmethod
    def concatenate(arrays: Sequence[Array]) -> Array:
        with _DeviceGuard(arrays[0].device.id):
            return _import_cupy().concatenate(arrays)

    def make_current(self) -> AbstractContextManager[Any]:
        """Return a context manager that makes this device current, as the methods below require."""
        return _DeviceGuard(self.index)

    def get_free_memory(self) -> int:
        pooled = self._cupy.get_default_memory_pool().free_bytes()
        return int(self._cupy.cuda.runtime.memGetInfo()[0] + pooled)

    def allocate(self, shape: int | tuple[int, ...], dtype: DTypeLike) -> Array:
        return self._cupy.empty(shape, dtype)

    def allocate_pinned(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        """Allocate page-locked host memory, for asynchronous transfers."""
        import cupyx

        return cupyx.empty_pinned(shape, dtype)

    def allocate_mapped(
        self, shape: tuple[int, ...], dtype: DTypeLike
    ) -> tuple[NDArray[Any], Array]:
        """Allocate zeros in pinned memory, and return their host view and device view.

        With unified addressing both views have the same address, so the host reads a kernel's write
        after synchronizing, without a copy.
        """
        cuda, host = self._cupy.cuda, self.allocate_pinned(shape, dtype)
        host[...] = 0
        memory = cuda.UnownedMemory(host.ctypes.data, host.nbytes, host, self.index)
        return host, self._cupy.ndarray(host.shape, host.dtype, cuda.MemoryPointer(memory, 0))

    def upload(self, device: Array, host: NDArray[Any], stream: Any = None) -> None:
        """Copy `host` to `device`, which are contiguous arrays of equal shape.

        The copy is asynchronous if `host` is pinned.
        """
        device.set(host, self._get_stream(stream))

    def download(self, host: NDArray[Any], device: Array) -> None:
        """Copy the array `device` to the array `host`, asynchronously.

        This makes one CUDA runtime call, whereas CuPy's `ndarray.get` makes six.
        """
        runtime, addresses = self._cupy.cuda.runtime, (host.ctypes.data, device.data.ptr)
        is_matching = (host.shape, host.dtype) == (device.shape, device.dtype)
        if not (is_matching and host.flags.c_contiguous and device.flags.c_contiguous):
            actual = [(array.shape, array.dtype, array.strides) for array in (host, device)]
            requirement = "host and device must be contiguous, with equal shape and dtype"
            raise TypeError(f"{requirement}, got (shape, dtype, strides) {actual}.")
        stream = self._get_stream(None)
        runtime.memcpyAsync(*addresses, host.nbytes, runtime.memcpyDeviceToHost, stream.ptr)

    def create_stream(self) -> Any:
        return self._cupy.cuda.Stream(non_blocking=True)

    def get_stream(self, handle: int | None = None) -> Any:
        """Return the stream with another library's raw `handle`, or by default the current one."""
        return self._get_stream(None) if handle is None else _wrap_stream(handle, self.index)

    @contextmanager
    def use_stream(self, stream: Any) -> Iterator[None]:
        """Make `stream` current. `with stream` would not restore a stream that was set by `use`."""
        previous = self._get_stream(None)
        stream.use()
        try:
            yield
        finally:
            previous.use()

    def record_event(self, stream: Any = None) -> Any:
        """Record and return an event that completes after the work already enqueued on `stream`."""
        return self._get_stream(stream).record()

    def wait_event(self, event: Any, stream: Any = None) -> None:
        """Make later work on `stream` wait for `event`, without blocking the host."""
        self._get_stream(stream).wait_event(event)

    def synchronize(self, event: Any = None) -> None:
        """Block the host until `event` or a stream completes, by default the current stream."""
        (self._get_stream(None) if event is None else event).synchronize()

    def compile_kernel(self, code: str, name: str, shared_bytes: int) -> KernelFunction:
        try:
            load_kernel = _load_sm_90a if needs_sm_90a(code) else _load_raw_kernel
            kernel = load_kernel(code, name, shared_bytes)
        except (OSError, InputError) as error:
            raise BackendError(f"Cannot compile kernel {name}: {error}. {_CACHE_HINT}") from error
        kernel_cache.mark_compiled(self._hash_build(code))
        stream = self._get_stream
        return lambda grid, threads, size, args: kernel(grid, (threads,), args, size, stream(None))

    def is_cached(self, code: str) -> bool:
        """Return whether the kernel cache on disk has a build of `code`."""
        return kernel_cache.is_compiled(self._hash_build(code))

    def capture_graph(self, enqueue: Callable[[], None]) -> Callable[..., None]:
        """Capture the launches of `enqueue` in a CUDA graph, and return its launch function.

        That function takes an optional stream. The caller must keep the launches' arrays alive.
        """
        stream = self.create_stream()
        stream.begin_capture()
        try:
            with self.use_stream(stream):
                enqueue()
        finally:
            graph = stream.end_capture()
        return graph.launch

    def factorize_cholesky(self, matrix: Array) -> bool:
        """Overwrite the upper triangle of the C-order float64 `matrix` with its Cholesky factor.

        Synchronize, and return whether `matrix` was positive definite.
        """
        solver, size, status = _import_cusolver(), len(matrix), self.allocate(1, np.int32)
        handle = self._cupy.cuda.device.get_cusolver_handle()
        args = handle, _FORTRAN_LOWER, size, matrix.data.ptr, size
        workspace = self.allocate(solver.dpotrf_bufferSize(*args), np.float64)
        solver.dpotrf(*args, workspace.data.ptr, workspace.size, status.data.ptr)
        return bool(status.get()[0] == 0)

    def solve_cholesky(self, factor: Array, vectors: Array) -> None:
        """Solve in place for each right-hand side (row) of `vectors`, given a Cholesky `factor`."""
        (count, size), status = vectors.shape, self.allocate(1, np.int32)
        handle = self._cupy.cuda.device.get_cusolver_handle()
        matrices = factor.data.ptr, size, vectors.data.ptr, size
        _import_cusolver().dpotrs(handle, _FORTRAN_LOWER, size, count, *matrices, status.data.ptr)

    def _hash_build(self, code: str) -> str:
        versions = self._cupy.__version__, self._cupy.cuda.nvrtc.getVersion()
        return kernel_cache.hash_build(versions, self.spec.sm_version, code)

    def _get_stream(self, stream: Any) -> Any:
        return self._cupy.cuda.get_current_stream(self.index) if stream is None else stream


@cache
def _wrap_stream(handle: int, device_index: int) -> Any:
    """Wrap `handle` for the current device, whose `device_index` is part of the cache key.

    CuPy may bind the result to that device, and handle 0 is the default stream of every device.
    """
    return _import_cupy().cuda.Stream.from_external(
        SimpleNamespace(__cuda_stream__=lambda: (0, handle))
    )


def _load_raw_kernel(code: str, name: str, shared_bytes: int) -> Any:
    kernel = _import_cupy().RawKernel(code, name, NVRTC_OPTIONS)
    try:
        kernel.compile()
    except OSError:  # The cache directory is not writable: use CuPy's in-memory cache.
        os.environ["CUPY_CACHE_IN_MEMORY"] = "1"
        kernel.compile()
    if shared_bytes:
        kernel.max_dynamic_shared_size_bytes = shared_bytes
    return kernel.kernel


def _load_sm_90a(code: str, name: str, shared_bytes: int) -> Any:
    cuda = _import_cupy().cuda
    module = cuda.Module()
    module.load(compile_for_sm_90a(cuda.nvrtc, code, NVRTC_OPTIONS))
    kernel = module.get_function(name)
    attribute = cuda.driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    cuda.driver.funcSetAttribute(kernel.ptr, attribute, shared_bytes)
    return kernel


class _DeviceGuard:
    """Make device `index` current. On exit, restore the previous device if it had a context.

    `with Device(n)` always restores the previous device, and `cudaSetDevice` creates a context
    there. On GPU 0, the initial device, that consumes memory, or fails if another process has
    exclusive use. This is a class because a generator-based context manager would add 10% to the
    latency of a small inference call.
    """

    def __init__(self, index: int) -> None:
        self._index = index
        self._previous: int | None = None

    def __enter__(self) -> None:
        cuda = _import_cupy().cuda
        try:
            previous, had_context = cuda.runtime.getDevice(), cuda.driver.ctxGetCurrent()
            if previous != self._index or not had_context:
                cuda.runtime.setDevice(self._index)
                self._previous = previous if previous != self._index and had_context else None
        except RuntimeError as error:
            self.__exit__(type(error), error, None)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._previous is None and error is None:
            return
        with _wrap_errors(f"GPU {self._index}"):
            if self._previous is not None:
                _import_cupy().cuda.runtime.setDevice(self._previous)
            if error is not None:
                raise error


@contextmanager
def _wrap_errors(device_name: str) -> Iterator[None]:
    """Convert CuPy errors to BackendError. The driver, NVRTC and cuSOLVER raise RuntimeError."""
    cuda = _import_cupy().cuda
    try:
        yield
    except BpgpuError:
        raise
    except (RuntimeError, cuda.memory.OutOfMemoryError, cuda.compiler.CompileException) as error:
        reason = str(error).strip().rstrip(".")
        raise BackendError(f"{device_name} is unavailable: {reason}.") from error


def _import_cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        raise NoGpuError(f"The cuda backend requires CuPy and a GPU. {_INSTALL_HINT}") from error
    except OSError as error:
        raise BackendError(f"Cannot import CuPy: {error}. {_CACHE_HINT}") from error
    return cupy


@cache
def _import_cusolver() -> Any:
    try:
        from cupy_backends.cuda.libs import cusolver
    except ImportError as error:
        raise BackendError(f"Levenberg-Marquardt requires cuSOLVER. {_INSTALL_HINT}") from error
    return cusolver


@cache
def _query_device(index: int) -> DeviceSpec:
    cuda = _import_cupy().cuda
    properties, limits = cuda.runtime.getDeviceProperties(index), cuda.Device(index).attributes
    return DeviceSpec(
        properties["name"].decode(),
        10 * properties["major"] + properties["minor"],
        properties["totalGlobalMem"],
        limits["L2CacheSize"],
        limits["MultiProcessorCount"],
        limits["MaxSharedMemoryPerBlockOptin"],
        limits["MaxSharedMemoryPerMultiprocessor"],
        limits["MaxThreadsPerMultiProcessor"],
        limits["MaxBlocksPerMultiprocessor"],
    )
