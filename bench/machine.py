"""The hardware and software that a result was measured on."""

import os
import platform
from importlib import metadata

LIBRARIES = ("numpy", "numba", "pandas", "scikit-learn", "torch", "jax", "onnxruntime", "cupy")


def describe_machine() -> dict[str, object]:
    """Return the processor's properties and the versions of the installed libraries."""
    from llvmlite import binding

    from bpgpu.backends.cpu.vector import VECTOR_BYTES

    installed = {package.name.lower(): package.version for package in metadata.distributions()}
    return {
        "processor": binding.get_host_cpu_name(),
        "cores": os.cpu_count(),
        "vector_bits": 8 * VECTOR_BYTES,
        "python": platform.python_version(),
        **{n: v for n, v in sorted(installed.items()) if n in LIBRARIES or n.startswith("cupy")},
    }
