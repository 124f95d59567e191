import numpy as np
import pytest

from bpgpu.backends.cuda import driver
from bpgpu.backends.cuda.functions import CudaFunctions
from tests.emulator import emulate_gpu, has_gpu


class EmulatedFunctions:
    """The CUDA kernels on the emulator, behind the host arrays of CPU tensors."""

    def __init__(self, machine, arch, precision):
        self._machine, self._functions = machine, CudaFunctions(driver.Gpu(), arch, precision)

    def __getattr__(self, name):
        method = getattr(self._functions, name)
        return lambda *args: self._copy_arrays(method(*map(self._copy_arrays, args)))

    def _copy_arrays(self, value):
        """Copy the host arrays in `value` to the device, and its device arrays to the host."""
        if isinstance(value, tuple):
            return getattr(value, "_make", tuple)(map(self._copy_arrays, value))
        if isinstance(value, np.ndarray):
            return self._machine.create_array(value)
        return value.get() if hasattr(value, "get") else value


@pytest.fixture(params=["reference", "cpu", "cuda"])
def options(request, torch, monkeypatch):
    """The keywords that put a float64 `TorchModule` on each backend. "cuda" may be emulated."""
    from bpgpu.pytorch import kernels

    torch.manual_seed(0)
    options = {"dtype": torch.float64, "device": "cpu"}
    if request.param == "reference":
        options["backend"] = "reference"
    elif request.param == "cuda" and has_gpu():
        options["device"] = "cuda"
    elif request.param == "cuda":
        machine, opened = emulate_gpu(monkeypatch), {}

        def open_functions(spec, dtype, device):
            if (spec, dtype) not in opened:
                arch, precision = kernels.parse_architecture(spec), str(dtype).split(".")[1]
                opened[spec, dtype] = EmulatedFunctions(machine, arch, precision)
            return opened[spec, dtype]

        monkeypatch.setattr(kernels, "_open_functions", open_functions)
    return options
