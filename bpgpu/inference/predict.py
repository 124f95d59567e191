"""Inference: the outputs of one or more networks for an array of inputs."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from bpgpu.backends import cuda
from bpgpu.backends.protocol import PRECISIONS, Array, Backend, Resources
from bpgpu.backends.selection import start_on_backend
from bpgpu.backends.workload import Workload
from bpgpu.config.declaration import parse_settings
from bpgpu.config.settings import ExecutionOptions
from bpgpu.errors import require_choice
from bpgpu.inference.arrays import require_finite, to_matrix, use_device_of
from bpgpu.network.network import Network
from bpgpu.network.stack import get_common_architecture, snapshot_networks, stack_networks

SMALL_MAX_PARAMETERS, SMALL_MAX_WORK = 1 << 16, 1 << 23
"""Below this many parameters, and parameters × rows, packing the weights dominates inference."""
_DEFAULT_EXECUTION = ExecutionOptions()
_cpu_cache: list[Any] = [(None, None)]
"""The `snapshot_networks` result and the CPU predictor of the most recent small-batch call."""
MAX_RESIDENT_PARAMETERS = 1 << 23
"""The maximum number of parameters cached on a GPU. A host copy detects changes to them."""
_gpu_cache: WeakKeyDictionary[Network, tuple[Any, Any]] = WeakKeyDictionary()
"""Maps the first network of a GPU call to the cache key and the uploaded weights."""


def recall(
    network: Network | Sequence[Network],
    inputs: Any,
    *,
    precision: str = "float32",
    **settings: Any,
) -> Array:
    """Compute the outputs of one or more networks (inference).

    Parameters
    ----------
    network : Network or sequence of Network
        One network, or several that differ only in weights, masks and hidden widths.
    inputs : array_like of shape (samples, inputs)
        Finite values. A CuPy, PyTorch or JAX array on a GPU is processed on that GPU.
    precision : {"float32", "float64", "mixed"}, default "float32"
        "mixed" multiplies matrices in float16, and needs a GPU.
    backend : {"auto", "cuda", "cpu", "reference"}, default "auto"
        "auto" uses a GPU if one is available and is expected to be faster.
    device : int, optional
        Index of the GPU.
    threads : int, optional
        Maximum number of CPU threads.
    memory : int, optional
        Memory budget for the inputs, in bytes. Larger inputs are streamed.

    Returns
    -------
    array
        Shape (samples, outputs), or (members, samples, outputs) for a sequence of networks. It is a
        NumPy array unless `inputs` is on a GPU, in which case it has the array type of `inputs`.

    Raises
    ------
    InputError
        If `inputs` has the wrong shape or is not finite, or a setting is invalid.
    BackendError
        If the requested backend is unavailable.

    Examples
    --------
    >>> import bpgpu
    >>> network = bpgpu.Network([2, 4, 3], seed=0)
    >>> bpgpu.recall(network, [[0.0, 1.0]]).shape
    (1, 3)
    >>> bpgpu.recall([network, network], [[0.0, 1.0]]).shape
    (2, 1, 3)
    """
    require_choice("precision", precision, PRECISIONS)
    is_list = not isinstance(network, Network) and isinstance(network, Sequence)
    networks: Any = network if is_list else [network]
    execution = _parse_execution(settings) if settings else _DEFAULT_EXECUTION
    input_device = cuda.get_device_index(inputs)
    if input_device is not None or execution.backend == "cuda" or precision == "mixed":
        return _predict_on_gpu(networks, inputs, input_device, precision, execution, is_list)
    if _is_small_batch(networks, inputs, execution):
        columns = networks[0].layout.sizes[0]
        rows = to_matrix("inputs", inputs, columns, PRECISIONS[precision], None)
        outputs = _validate_outputs(_get_cached_predictor(networks, precision)(rows), rows)
        return outputs if is_list else outputs[0]
    stacked = stack_networks(networks)
    arch = stacked.layout
    rows = to_matrix("inputs", inputs, arch.sizes[0], PRECISIONS[precision], execution.memory)

    def predict_on(backend: type[Backend], resources: Resources) -> Array:
        if not backend.propagates_nan:
            require_finite("inputs", rows)
        outputs = backend.predict(arch, stacked.weights, rows, precision, resources)
        return _validate_outputs(outputs, rows) if backend.propagates_nan else outputs

    workload = Workload(arch, precision, len(rows), len(stacked.weights))
    outputs = start_on_backend(execution, workload, predict_on)
    return outputs if is_list else outputs[0]


def _parse_execution(settings: dict[str, Any]) -> ExecutionOptions:
    """Validate `settings` and return them as `ExecutionOptions`.

    The result is cached only for str, int and None values: others may be unhashable or hold
    resources.
    """
    if {str, int, type(None)}.issuperset(map(type, settings.values())):
        return _parse_execution_cached(**settings)
    return parse_settings(settings, ExecutionOptions)[0]


@lru_cache(16)
def _parse_execution_cached(**settings: str | int | None) -> ExecutionOptions:
    return parse_settings(settings, ExecutionOptions)[0]


def _predict_on_gpu(
    networks: Sequence[Network],
    inputs: Any,
    input_device: int | None,
    precision: str,
    execution: ExecutionOptions,
    is_list: bool,
) -> Any:
    """Run inference on a GPU, reusing the uploaded weights if `networks` are unchanged.

    `input_device` is the index of the GPU that holds `inputs`, or None if they are on the host.
    """
    is_single = len(networks) == 1 and isinstance(networks[0], Network)
    arch = networks[0].layout if is_single else get_common_architecture(networks)
    rows = to_matrix("inputs", inputs, arch.sizes[0], PRECISIONS[precision], execution.memory)
    is_small = arch.parameter_count * len(networks) <= MAX_RESIDENT_PARAMETERS
    has_gpu_inputs = input_device is not None
    contents = snapshot_networks(networks) if is_small else None
    key = precision, execution.backend, execution.device, input_device, contents
    # The entry is removed while it is in use, so a concurrent call uploads a separate copy.
    previous_key, resident = _gpu_cache.pop(networks[0], (None, None))
    is_valid = is_small and key == previous_key
    if is_valid and not has_gpu_inputs:  # The current device may have changed.
        is_valid = resident.gpu.index == cuda.driver.Gpu(execution.device).index
    if not is_valid:
        del resident, previous_key
        with use_device_of(rows):
            workload = Workload(arch, precision, len(rows), len(networks))
            upload = partial(_upload_networks, networks, rows, precision)
            resident = start_on_backend(execution, workload, upload, has_gpu_inputs)
    with resident.gpu.make_current():
        outputs, may_be_invalid = resident.predict(rows, execution.memory)
        if is_small:
            _gpu_cache[networks[0]] = key, resident
        if may_be_invalid:
            require_finite("inputs", rows)
        outputs = outputs if is_list else outputs[0]
        return cuda.export_array(outputs, inputs) if has_gpu_inputs else outputs


def _upload_networks(
    networks: Sequence[Network], rows: Array, precision: str, _: type[Backend], resources: Resources
) -> Any:
    from bpgpu.backends.cuda.design import Task
    from bpgpu.backends.cuda.inference import InferenceSession

    gpu, stacked = cuda.open_gpu(precision, resources.device, rows), stack_networks(networks)
    with gpu.make_current():
        return InferenceSession(gpu, Task(stacked.layout, precision, False), stacked.weights)


def _validate_outputs(outputs: Array, rows: Array) -> Array:
    """Return `outputs`, or raise InputError if a NaN in them is due to non-finite `rows`."""
    if np.isnan(outputs[0, :, 0]).any():
        require_finite("inputs", rows)
    return outputs


def _is_small_batch(networks: Sequence[Any], inputs: Any, execution: ExecutionOptions) -> bool:
    size = 0
    for network in networks:
        if not isinstance(network, Network):
            return False
        size += network.layout.parameter_count
        if size >= SMALL_MAX_PARAMETERS:
            return False
    if not (size and isinstance(inputs, np.ndarray)):
        return False
    is_small = inputs.ndim == 2 and size * len(inputs) < SMALL_MAX_WORK
    may_use_cpu = execution.backend in ("auto", "cpu") and execution.device is None
    return is_small and may_use_cpu


def _get_cached_predictor(networks: Sequence[Network], precision: str) -> Any:
    """Return a CPU predictor for `networks`, reusing the previous one if they are unchanged."""
    contents = precision, snapshot_networks(networks)
    cached_contents, predictor = _cpu_cache[0]
    if contents != cached_contents:
        from bpgpu.backends.cpu.predictor import Predictor

        stacked = stack_networks(networks)
        predictor = Predictor(stacked.layout, stacked.weights, precision)
        _cpu_cache[0] = contents, predictor
    return predictor
