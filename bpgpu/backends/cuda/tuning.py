"""Autotuning: benchmark the planner's best candidates on a device, and store the fastest."""

import logging
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bpgpu.backends.cuda import devices, driver, plans, self_test, stored_plans
from bpgpu.backends.cuda.backend import CudaBackend
from bpgpu.backends.cuda.design import Task
from bpgpu.backends.cuda.inference import CudaPredictor
from bpgpu.backends.cuda.transfers import to_device
from bpgpu.backends.parity import make_random_job
from bpgpu.backends.protocol import PRECISIONS, Dataset, Job, Resources, Split, State
from bpgpu.config.checks import require_count
from bpgpu.config.declaration import parse_settings
from bpgpu.config.settings import ExecutionOptions
from bpgpu.errors import require, require_choice
from bpgpu.network.network import Network
from bpgpu.optim.shuffle import compute_epoch_keys
from bpgpu.optim.step_parameters import StepParameters

MAX_DATA_BYTES = 1 << 30
"""The maximum size of a benchmark's inputs and outputs. Longer passes give the same ranking."""
RANDOM_SAMPLES = 4099
"""The number of distinct random samples. Larger benchmarks repeat them."""
EPOCH_BATCHES = 16
"""The number of mini-batches in a timed epoch."""
MIN_SECONDS, REPEAT_COUNT = 0.02, 3
"""Each timing is the minimum of `REPEAT_COUNT` runs that last at least `MIN_SECONDS`."""
MIN_SPEEDUP = 1.02
"""The speedup required to replace the planner's default. It exceeds the timing noise."""

log = logging.getLogger(__name__)


class TuningResult(NamedTuple):
    """The result of `tune` for one mode.

    Attributes
    ----------
    work : {"training", "inference"}
        The mode that was timed.
    samples_per_second : dict of str to float
        The throughput of each kernel, summed over members. The planner's default is first.
    kernel : str
        The kernel that was stored.
    path : pathlib.Path
        The file in which it was stored.
    """

    work: str
    samples_per_second: dict[str, float]
    kernel: str
    path: Path


def tune(
    network: Network,
    samples: int,
    *,
    precision: str = "float32",
    members: int = 1,
    batch_size: int | None = None,
    device: int | None = None,
    plan_count: int = 5,
) -> list[TuningResult]:
    """Benchmark the best-ranked GPU plans for a network's architecture, and store the fastest.

    Later training and inference use the stored plans if they have the same layer sizes, hidden
    activations, precision and GPU model, and a workload size within a factor of 4. The plans are
    stored in `~/.bpgpu/plans`, or in the directory `BPGPU_PLAN_DIR`.

    Parameters
    ----------
    network : Network
        The network to tune for. Only its layer sizes and activations are used.
    samples : int
        The number of training samples, and of samples in one inference call.
    precision : {"float32", "float64", "mixed"}, default "float32"
        The arithmetic precision.
    members : int, default 1
        The number of networks that run together.
    batch_size : int, optional
        The number of samples per mini-batch. The default is full-batch training.
    device : int, optional
        The index of the GPU. The default is CuPy's current device.
    plan_count : int, default 5
        The number of best-ranked plans to time, in addition to the best of each kernel type.

    Returns
    -------
    list of TuningResult
        The results for training and for inference, in that order. Each has the mode (`work`), the
        throughput by kernel (`samples_per_second`), the stored `kernel` and its file `path`.

    Raises
    ------
    InputError
        If an argument is invalid, or the plan directory is not writable.
    BackendError
        If no GPU that supports `precision` is available.

    Examples
    --------
    >>> import bpgpu
    >>> network = bpgpu.Network([16, 64, 64, 1], seed=0)
    >>> training, inference = bpgpu.tune(network, 1_000_000)  # doctest: +SKIP
    >>> training.work  # doctest: +SKIP
    'training'
    """
    require(isinstance(network, Network), f"network must be a Network, got {network!r}.")
    require_choice("precision", precision, PRECISIONS)
    for name, value in {"samples": samples, "members": members, "plan_count": plan_count}.items():
        require_count(name, value)
    if batch_size is not None:
        require_count("batch_size", batch_size)
    execution = parse_settings({"device": device}, ExecutionOptions)[0]
    gpu = devices.open_gpu(precision, execution.device)
    stored_plans.create_plan_directory()
    results = []
    with gpu.make_current():
        for mode, is_training in ("training", True), ("inference", False):
            batch = batch_size if is_training and batch_size and batch_size < samples else 0
            task = Task(network.layout, precision, is_training)
            pass_size = int(batch or samples)
            rates = dict(_time_plans(gpu, task, pass_size, int(members), bool(batch), plan_count))
            default, fastest = next(iter(rates)), max(rates, key=rates.__getitem__)
            kernel = fastest if rates[fastest] > MIN_SPEEDUP * rates[default] else default
            path = stored_plans.store_plan(task, gpu.spec, pass_size, int(members), kernel)
            results.append(TuningResult(mode, rates, kernel, path))
    return results


def _time_plans(
    gpu: driver.Gpu, task: Task, samples: int, members: int, is_batch: bool, plan_count: int
) -> Iterator[tuple[str, float]]:
    """Yield (kernel, samples per second) for each top plan, after its self-test passes."""
    sizes, batch_count = task.arch.sizes, EPOCH_BATCHES if is_batch else 1
    row_bytes = task.itemsize * (sizes[0] + sizes[-1] * (1 if task.training else members))
    timed_rows = max(1, min(samples, MAX_DATA_BYTES // (row_bytes * batch_count)))
    job, step_params, state = _create_job(gpu, task, timed_rows * batch_count, members)
    job, inputs = replace(job, batch_size=timed_rows * is_batch), job.dataset.inputs
    for candidate in plans.get_top_plans(task, gpu.spec, samples, members, plan_count):
        log.info("Timing %s: %s", "training" if task.training else "inference", candidate.kernel)
        with plans.forced(candidate.kernel):
            if task.training:
                run = _prepare_training(job, step_params, state)
            else:
                plan = plans.choose_plan(task, gpu.spec, timed_rows, members)
                self_test.check_inference(gpu, task, plan, CudaPredictor)
                run = partial(CudaPredictor(gpu, task, plan, state.weights).predict, inputs)
        yield candidate.kernel, len(inputs) * members / _measure_seconds(gpu, run)
        del run  # Release its device memory before the next plan.


def _create_job(
    gpu: driver.Gpu, task: Task, samples: int, members: int
) -> tuple[Job, StepParameters, State]:
    """Build a job of `samples` random device rows, with learning rate 0 to avoid divergence."""
    resources, random_count = Resources(device=gpu.index), min(samples, RANDOM_SAMPLES)
    job, step_params, state = make_random_job(
        task.arch, random_count, task.precision, members=members, resources=resources
    )
    step_params.learning_rate[:] = 0
    arrays = (np.resize(array, (samples, array.shape[1])) for array in job.dataset.arrays)
    dataset = Dataset(*(to_device(gpu, array) for array in arrays))
    return replace(job, dataset=dataset, splits=(Split(range(samples)),)), step_params, state


def _prepare_training(job: Job, step_params: StepParameters, state: State) -> Callable[[], object]:
    """Create a backend for `job`, and return a function that enqueues one epoch."""
    backend = CudaBackend(job, step_params)
    backend.load_state(state)
    if job.batch_size:
        keys = compute_epoch_keys(np.arange(job.member_count, dtype=np.uint64), 0)
        return partial(backend.run_epoch, keys)
    return lambda: (backend.compute_gradients(), backend.apply_gradients())


def _measure_seconds(gpu: driver.Gpu, run: Callable[[], object]) -> float:
    def time_calls(call_count: int) -> float:
        start = time.perf_counter()
        for _ in range(call_count):
            run()
        gpu.synchronize()
        return (time.perf_counter() - start) / call_count

    time_calls(1)
    call_count = int(MIN_SECONDS / time_calls(1)) + 1
    return min(time_calls(call_count) for _ in range(REPEAT_COUNT))
