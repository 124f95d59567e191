"""The Jacobian of a network's outputs with respect to its inputs."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from bpgpu.backends import cuda
from bpgpu.backends.cuda.transfers import to_device, to_host
from bpgpu.backends.derivatives import NetworkFunctions, ReferenceFunctions
from bpgpu.backends.protocol import PRECISIONS, Array, Backend, Resources
from bpgpu.backends.selection import start_on_backend
from bpgpu.backends.workload import Workload
from bpgpu.config.declaration import parse_settings
from bpgpu.config.settings import ExecutionOptions
from bpgpu.errors import require_choice
from bpgpu.inference.arrays import is_on_gpu, to_finite_matrix, use_device_of
from bpgpu.inference.predict import SMALL_MAX_PARAMETERS, SMALL_MAX_WORK
from bpgpu.network.activations import Floats
from bpgpu.network.architecture import Architecture
from bpgpu.network.network import Network
from bpgpu.network.stack import NetworkStack, snapshot_networks, stack_networks

_CHUNK_VALUES = 1 << 24
"""The approximate number of values that a chunk of rows may occupy."""
_DEFAULT_EXECUTION = ExecutionOptions()
_stack_cache: list[Any] = [(None, None)]


def gradient(
    network: Network | Sequence[Network],
    inputs: Any,
    *,
    precision: str = "float64",
    on_device: bool = False,
    **settings: Any,
) -> Array:
    """Compute the Jacobian of the outputs of `recall` with respect to the inputs.

    Parameters
    ----------
    network : Network or sequence of Network
        One network, or several that differ only in weights, masks and hidden widths.
    inputs : array_like of shape (samples, inputs)
        Finite values, on the host or on a GPU.
    precision : {"float64", "float32"}, default "float64"
        The dtype of the arithmetic and of the result. "float32" is faster.
    on_device : bool, default False
        Whether GPU `inputs` get a result of their own library, on their device.
    **settings
        `backend`, `device` and `threads`, as in `train`.

    Returns
    -------
    array
        Shape (samples, outputs, inputs), or (members, samples, outputs, inputs) for a sequence of
        networks. It is a NumPy array unless `on_device` applies.

    Raises
    ------
    InputError
        If `inputs` has the wrong shape or is not finite.

    Examples
    --------
    >>> import bpgpu
    >>> network = bpgpu.Network([2, 4, 3], seed=0)
    >>> bpgpu.gradient(network, [[0.0, 1.0]]).shape
    (1, 3, 2)
    """
    require_choice("precision", precision, ("float64", "float32"))
    names = "precision", "on_device"
    execution = (
        parse_settings(settings, ExecutionOptions, extra_names=names)[0]
        if settings
        else _DEFAULT_EXECUTION
    )
    stacked = _stack_cached(network if isinstance(network, Sequence) else [network])
    arch, stays_on_gpu = stacked.layout, on_device and is_on_gpu(inputs)
    with use_device_of(inputs):
        rows = to_finite_matrix("inputs", inputs, arch.sizes[0], PRECISIONS[precision])
        if is_on_gpu(rows) and execution.backend in ("cpu", "reference") and not on_device:
            rows = rows.get()
        jacobians = compute_jacobians(arch, stacked.weights, rows, execution, stays_on_gpu)[1]
        result = jacobians if isinstance(network, Sequence) else jacobians[0]
        return cuda.export_array(result, inputs) if stays_on_gpu else result


def compute_jacobians(
    arch: Architecture,
    params: Floats,
    rows: Array,
    execution: ExecutionOptions,
    on_gpu: bool = False,
) -> tuple[Array, Array]:
    """Return the outputs and the Jacobians of the (members, parameter_count) `params` at `rows`.

    They are (members, rows, outputs) and (members, rows, outputs, inputs), in the dtype of `rows`.
    They are on the host, unless `on_gpu` is set for `rows` that are on a GPU.
    """
    precision = "float64" if rows.itemsize == 8 else "float32"

    def run_on_cpu(threads: int | None) -> tuple[Array, Array]:
        functions = _get_cpu_functions(arch, precision, threads)
        return functions.compute_jacobian(np.ascontiguousarray(params, rows.dtype), rows)

    def run_on_backend(backend: type[Backend], resources: Resources) -> tuple[Array, Array]:
        if backend.name == "cuda":
            return _compute_on_gpu(arch, params, rows, resources.device, on_gpu)
        if backend.name == "cpu" and len(rows):
            return run_on_cpu(resources.threads)
        compute = partial(ReferenceFunctions(arch).compute_jacobian, params)
        return _compute_in_chunks(compute, arch, len(params), rows, sum(arch.sizes))

    may_use_cpu = execution.backend in ("auto", "cpu") and execution.device is None
    is_small = 0 < params.size * len(rows) * arch.sizes[-1] < SMALL_MAX_WORK
    if may_use_cpu and is_small and isinstance(rows, np.ndarray):
        return run_on_cpu(execution.threads)
    workload = Workload(arch, precision, len(rows), len(params), seed_count=arch.sizes[-1])
    return start_on_backend(execution, workload, run_on_backend, is_on_gpu(rows))


def _compute_on_gpu(
    arch: Architecture, params: Floats, rows: Array, device: int | None, on_gpu: bool
) -> tuple[Array, Array]:
    from bpgpu.backends.cuda.functions import CudaFunctions

    gpu, precision = cuda.open_gpu(rows.dtype.name, device, rows), rows.dtype.name
    with gpu.make_current():
        weights = to_device(gpu, params, rows.dtype)
        compute = partial(CudaFunctions(gpu, arch, precision).compute_jacobian, weights)
        if on_gpu and len(rows):
            results = compute(rows)
            gpu.synchronize()  # The caller's library may free `rows` in another stream.
            return results

        def compute_chunk(chunk: Array) -> list[Array]:
            return [to_host(gpu, array) for array in compute(to_device(gpu, chunk))]

        outputs, jacobians = _compute_in_chunks(compute_chunk, arch, len(params), rows, 1)
        return (outputs, to_device(gpu, jacobians) if on_gpu else jacobians)


def _compute_in_chunks(
    compute: Callable[[Array], Any], arch: Architecture, members: int, rows: Array, unit_count: int
) -> tuple[Array, Array]:
    """Join the results of `compute` on chunks of `rows`, where it stores `unit_count` per row."""
    shape = members, len(rows), arch.sizes[-1], arch.sizes[0]
    outputs, jacobians = np.empty(shape[:3], rows.dtype), np.empty(shape, rows.dtype)
    step = max(1, _CHUNK_VALUES // (members * shape[2] * shape[3] + 8 * unit_count))
    for start in range(0, len(rows), step):
        chunk = slice(start, start + step)
        outputs[:, chunk], jacobians[:, chunk] = compute(rows[chunk])
    return outputs, jacobians


def _stack_cached(networks: Sequence[Network]) -> NetworkStack:
    """Stack `networks`, or reuse the previous result if they are small and unchanged."""
    if (
        len(networks) != 1
        or not isinstance(networks[0], Network)
        or networks[0].layout.parameter_count >= SMALL_MAX_PARAMETERS
    ):
        return stack_networks(networks)
    contents, (cached_contents, stacked) = snapshot_networks(networks), _stack_cache[0]
    if contents != cached_contents:
        stacked = stack_networks(networks)
        _stack_cache[0] = contents, stacked
    return stacked


@lru_cache(16)
def _get_cpu_functions(arch: Architecture, precision: str, threads: int | None) -> NetworkFunctions:
    from bpgpu.backends.cpu.functions import CpuFunctions

    return CpuFunctions(arch, precision, threads)
