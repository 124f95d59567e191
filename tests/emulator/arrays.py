"""Emulated streams and device arrays.

A stream executes its operations lazily, at the latest point that CUDA allows. A missing
synchronization therefore reads NaN, and overwriting a pinned buffer in flight corrupts the copy.
"""

from collections import deque
from functools import partial
from types import SimpleNamespace

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin


class Stream:
    def __init__(self):
        self.queue, self.enqueued_count, self.completed_count = deque(), 0, 0

    def enqueue(self, operation):
        self.queue.append(operation)
        self.enqueued_count += 1

    def synchronize(self, position=None):
        while self.completed_count < (self.enqueued_count if position is None else position):
            self.completed_count += 1
            self.queue.popleft()()


def allocate_poisoned(shape, dtype):
    """Allocate a 256-byte aligned array of 0xFF bytes: NaN as floats, and -1 as integers."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    raw = np.full(size + 256, 0xFF, np.uint8)
    start = -raw.ctypes.data % 256
    return raw[start : start + size].view(dtype).reshape(shape)


class DeviceArray(NDArrayOperatorsMixin):
    """The subset of `cupy.ndarray` that bpgpu uses. NumPy array operands raise TypeError."""

    def __init__(self, memory, stream, device_index=0):
        self.memory, self.stream, self.device_index = memory, stream, device_index

    def __getattr__(self, name):
        if name in ("shape", "ndim", "dtype", "nbytes", "size", "flags", "strides", "itemsize"):
            return getattr(self.memory, name)
        if name in ("min", "max", "sum", "any", "astype", "copy"):
            return partial(self._apply, getattr(np.ndarray, name), self)
        if name == "data":
            return SimpleNamespace(ptr=self.memory.ctypes.data)
        if name == "T":
            return self._wrap_memory(self.memory.T)
        raise AttributeError(name)

    def __array__(self, *args, **kwargs):
        raise TypeError("A GPU array cannot be converted to NumPy without .get().")

    def __array_ufunc__(self, ufunc, method, *args, out=None):
        return self._apply(ufunc, *args, out=out and out[0].memory)

    def __array_function__(self, function, types, args, kwargs):
        if function not in (np.where, np.ones_like):
            return NotImplemented
        return self._apply(function, *args, **kwargs)

    def __bool__(self):
        return bool(self.get())

    def __dlpack_device__(self):
        return 2, self.device_index

    def __len__(self):
        return len(self.memory)

    def __getitem__(self, index):
        if isinstance(index, DeviceArray):
            return self._apply(np.ndarray.__getitem__, self, index)
        return self._wrap_memory(self.memory[index])

    def __setitem__(self, index, values):
        self._apply(np.ndarray.__setitem__, self, index, values)

    def reshape(self, *shape):
        return self._wrap_memory(
            (self.memory if self.flags.c_contiguous else self.get()).reshape(*shape)
        )

    def get(self):
        self.stream.synchronize()
        return self.memory.copy()

    def tolist(self):
        return self.get().tolist()

    def _apply(self, function, *args, **kwargs):
        if any(isinstance(arg, np.ndarray) for arg in args):
            raise TypeError("A GPU array cannot be combined with a NumPy array.")
        self.stream.synchronize()
        args = [arg.memory if isinstance(arg, DeviceArray) else arg for arg in args]
        return self._wrap_memory(function(*args, **kwargs))

    def _wrap_memory(self, memory):
        return DeviceArray(np.asarray(memory), self.stream, self.device_index)
