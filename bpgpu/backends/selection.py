"""Backend selection. All MPI ranks select the same backend."""

import logging
from collections.abc import Callable
from dataclasses import replace

from bpgpu.backends import cuda
from bpgpu.backends.mpi import Ranks
from bpgpu.backends.protocol import Backend, Resources
from bpgpu.backends.reference import ReferenceBackend
from bpgpu.backends.workload import MIN_RUN_SECONDS, Workload
from bpgpu.config.settings import ExecutionOptions
from bpgpu.errors import BackendError, NoGpuError, format_option, require

_SINGLE_RANK = Ranks()

log = logging.getLogger(__name__)


def start_on_backend[T](
    execution: ExecutionOptions,
    workload: Workload,
    start: Callable[[type[Backend], Resources], T],
    on_gpu: bool = False,
    ranks: Ranks = _SINGLE_RANK,
) -> T:
    """Select a backend, and return `start(backend_class, resources)` with this rank's resources.

    `backend="auto"` selects a GPU if the preceding run used one, or if its estimated time for
    `workload` is lower, and falls back to the CPU if the GPU fails to start. `on_gpu` indicates
    that the arrays are in GPU memory.
    """
    name, previous = execution.backend, execution.previous_backend
    device = execution.device
    resources = Resources(device, execution.threads, execution.memory, workload.pass_count)
    start_seconds = workload.estimate_start_seconds()  # Must precede GPU initialization.
    reason = max(ranks.allgather(_get_gpu_requirement(workload.precision, resources, on_gpu)))
    use_gpu = name == "cuda" or reason or previous == "cuda"
    local_rank, thread_count = ranks.get_local_rank_and_threads()
    if thread_count and not resources.threads:
        resources = replace(resources, threads=thread_count)
    if name in ("cpu", "reference"):
        require(not reason, f"{reason}, so backend must be 'cuda' or 'auto', got {name!r}.")
    elif use_gpu or (previous != "cpu" and _may_benefit_from_gpu(workload, resources, ranks)):
        try:
            with ranks.propagate_errors():
                if ranks.count > 1 and device is None and not on_gpu:
                    device = local_rank % cuda.driver.Gpu.count_devices()
                gpu_resources = replace(resources, device=device)
                backend = cuda.open_backend(workload.precision, gpu_resources)
            if use_gpu or _is_gpu_faster(workload, start_seconds, gpu_resources, ranks):
                with ranks.propagate_errors():
                    return start(backend, gpu_resources)
        except BackendError as error:
            if name == "cuda":
                raise
            if reason:
                raise BackendError(f"{reason}. {error}") from error
            level = logging.DEBUG if isinstance(error, NoGpuError) else logging.WARNING
            log.log(level, "Falling back from the GPU to the CPU backend. %s", error)
    with ranks.propagate_errors():
        if name == "reference":
            return start(ReferenceBackend, resources)
        from bpgpu.backends.cpu.backend import CpuBackend

        return start(CpuBackend, resources)


def _get_gpu_requirement(precision: str, resources: Resources, on_gpu: bool) -> str:
    if on_gpu:
        return "The arrays are on a GPU"
    if precision == "mixed":
        return "Mixed precision requires an NVIDIA GPU with tensor cores"
    if resources.device is not None:
        return f"{format_option('device', resources.device)} selects a GPU"
    return ""


def _estimate_cpu_seconds(workload: Workload, resources: Resources, ranks: Ranks) -> float:
    from bpgpu.backends.cpu.workers import get_thread_count

    local_seconds = workload.estimate_cpu_seconds(get_thread_count(resources.threads))
    return float(max(ranks.allgather(local_seconds)))


def _may_benefit_from_gpu(workload: Workload, resources: Resources, ranks: Ranks) -> bool:
    cpu_seconds = _estimate_cpu_seconds(workload, resources, ranks)
    if cpu_seconds <= MIN_RUN_SECONDS:  # Avoids the kernel cache lookup for short workloads.
        return False
    return bool(cpu_seconds > max(ranks.allgather(workload.estimate_min_gpu_seconds())))


def _is_gpu_faster(
    workload: Workload, start_seconds: float, resources: Resources, ranks: Ranks
) -> bool:
    with ranks.propagate_errors():
        gpu = cuda.open_gpu(workload.precision, resources.device)
        local_seconds = start_seconds + workload.estimate_gpu_seconds(gpu)
    gpu_seconds = max(ranks.allgather(local_seconds))
    cpu_seconds = _estimate_cpu_seconds(workload, resources, ranks)
    log.debug("Estimated run time: %.3g s on the GPU, %.3g s on the CPU.", gpu_seconds, cpu_seconds)
    return bool(gpu_seconds < cpu_seconds)
