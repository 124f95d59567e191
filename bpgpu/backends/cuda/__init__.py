"""The CUDA backend. Importing this package loads neither CuPy nor the planner."""

from bpgpu.backends.cuda import driver
from bpgpu.backends.cuda.devices import describe_devices, iter_test_cases, open_backend, open_gpu
from bpgpu.backends.cuda.dlpack import export_array, get_device_index, import_array

__all__ = ["describe_devices", "driver", "iter_test_cases", "open_backend", "open_gpu"]
__all__ += ["export_array", "get_device_index", "import_array"]
