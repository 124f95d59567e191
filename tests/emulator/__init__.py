"""A CUDA emulator for the tests, which runs the real kernels and host code on the CPU."""

import os
import shutil
import sys
from functools import cache
from weakref import WeakKeyDictionary

import pytest

from bpgpu.backends.cuda import driver
from bpgpu.errors import BackendError
from tests.emulator.gpu import EmulatedGpu, Machine

_PHYSICAL_GPU = driver.Gpu


def use_cuda(monkeypatch):
    """Enable backend="cuda" for one test: on a physical GPU if available, otherwise emulated."""
    if not has_gpu():
        emulate_gpu(monkeypatch)


def emulate_gpu(monkeypatch):
    """Replace `driver.Gpu` with the emulator for one test, and return the emulated `Machine`."""
    require_tool(sys.platform == "linux" and shutil.which("g++"), "g++ on Linux")
    machine = Machine()
    monkeypatch.setattr(EmulatedGpu, "machine", machine)
    monkeypatch.setattr(driver, "Gpu", EmulatedGpu)
    monkeypatch.setattr("bpgpu.inference.predict._gpu_cache", WeakKeyDictionary())
    return machine


def copy_to_gpu(values):
    """Copy the NumPy array `values` to the active GPU, physical or emulated."""
    if driver.Gpu is EmulatedGpu:
        return EmulatedGpu.machine.create_array(values)
    import cupy

    return cupy.asarray(values)


def require_tool(is_available, description):
    """Skip the test unless `is_available`. In CI, where every test must run, fail it instead."""
    if not is_available:
        abort = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        abort(f"This test requires {description}.")


@cache
def has_gpu():
    try:
        return _PHYSICAL_GPU.count_devices() > 0
    except BackendError:
        return False
