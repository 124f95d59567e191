"""The `bpgpu check` command."""

import platform
from collections.abc import Iterator
from typing import Any

import bpgpu
from bpgpu.errors import BackendError

ROW_COUNT = 301
MAX_CURVATURE_PARAMETERS = 2000
"""Up to this parameter count, the parity test also covers Levenberg-Marquardt's JᵀJ."""


def check() -> None:
    """Show the hardware and library versions, and test each backend against the reference."""
    import numba
    import numpy as np

    from bpgpu.backends import cuda
    from bpgpu.backends.cpu.backend import CpuBackend
    from bpgpu.backends.cpu.vector import VECTOR_BYTES
    from bpgpu.backends.cpu.workers import get_thread_count
    from bpgpu.backends.cuda import plans
    from bpgpu.backends.protocol import Resources

    versions = f"NumPy {np.__version__}, Numba {numba.__version__}"
    print(f"bpgpu {bpgpu.__version__}, Python {platform.python_version()}, {versions}")
    vector_bits = VECTOR_BYTES * 8
    print(f"CPU: {platform.machine()}, {get_thread_count()} threads, {vector_bits}-bit vectors")
    passed = [_test_parity(CpuBackend, *case) for case in _iter_cpu_cases()]
    try:
        backend = cuda.open_backend("float32", Resources())
    except BackendError as error:
        print(f"GPU: none in use. {error}")
    else:
        print(*cuda.describe_devices(), sep="\n")
        for label, arch, precision, kernel in cuda.iter_test_cases():
            with plans.forced(kernel):
                passed.append(_test_parity(backend, label, arch, precision))
        passed += _test_derivative_plans(backend)
    if not all(passed):
        problem = f"{passed.count(False)} of {len(passed)} parity tests exceed the error tolerance"
        raise BackendError(f"{problem}. Please report the output above.")


def _iter_cpu_cases() -> Iterator[tuple[str, Any, str]]:
    from bpgpu.network.activations import ACTIVATIONS
    from bpgpu.network.architecture import Architecture

    for name in ACTIVATIONS:
        hidden_name = "sigmoid" if name == "softmax" else name
        yield name, Architecture((13, 37, 21, 3), (hidden_name, hidden_name, name)), "float32"


def _test_derivative_plans(backend: Any) -> Iterator[bool]:
    """Test training on a target Jacobian, in the GPU's shared memory and in its global memory."""
    from bpgpu.backends.cuda import plans
    from bpgpu.network.architecture import Architecture

    arch = Architecture((5, 37, 21, 2), ("softplus", "symmetric_tanh", "linear"))
    for kernel in "derivatives on-chip", "derivatives global":
        with plans.forced(kernel):
            is_passed = _test_parity(backend, kernel, arch, "float32", with_jacobian=True)
        yield is_passed


def _test_parity(
    backend: Any, label: str, arch: Any, precision: str, with_jacobian: bool = False
) -> bool:
    """Print the gradient error of `backend` on one case; return whether it is within tolerance."""
    from bpgpu.backends import parity

    settings: dict[str, Any] = {"with_jacobian": True} if with_jacobian else {"fp": 0.5}
    job, controls, state = parity.make_random_job(
        arch, ROW_COUNT, precision, members=2, masked_fraction=0.2, **settings
    )
    instance = backend(job, controls)
    instance.load_state(state)
    error, tolerance = parity.compute_gradient_error(instance), parity.TOLERANCES[precision]
    if arch.parameter_count <= MAX_CURVATURE_PARAMETERS and not with_jacobian:
        error = max(error, parity.compute_curvature_error(instance))
    status = "ok" if error <= tolerance else f"FAILED, the limit is {tolerance:g}"
    print(f"  {label}, {arch}, {precision}: gradient error {error:.1e}, {status}", flush=True)
    return error <= tolerance
