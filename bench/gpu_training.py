"""Full-batch training benchmarks for `bench.gpu`."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import numpy as np

import bpgpu
from bench import peers
from bench.gpu_plans import force_kernels, list_candidates, select_plans
from bench.gpu_runner import Result, wait_for_exclusive_access
from bench.gpu_timing import (
    MIN_TIMED_SECONDS,
    describe_timing,
    generate_data_and_wait,
    time_bpgpu_epochs,
    time_epochs,
)
from bench.gpu_worker import (
    copy_to_device,
    get_torch_device,
    get_torch_graph_mode,
    import_array_library,
    import_jax_baselines,
    is_dry_run,
)
from bench.problems import Problem, Trainer, make_bpgpu_trainer, require_parity
from bpgpu.backends.cpu.workers import get_thread_count
from bpgpu.backends.cuda import plans
from bpgpu.backends.cuda.self_test import RELU_OVERSAMPLING, avoid_relu_kinks
from bpgpu.backends.parity import make_random_job
from bpgpu.backends.protocol import Dataset, State
from bpgpu.network.stack import stack_networks

TOP_PLAN_COUNT = 3
"""The number of top-ranked plans that a sweep times."""
GPU_CHUNK_SIZE = 1 << 16
PARITY_SAMPLES = 4000
"""The sample count of the parity check that precedes each timing."""
MAX_CPU_FLOP = 5e10
"""The maximum floating-point operations per epoch in a CPU timing."""
LM_SAMPLES, LM_CPU_SAMPLES = 1_000_000, 100_000

TRAINER_FACTORIES: dict[str, Callable[[Problem], Trainer]] = {
    "bpgpu": partial(make_bpgpu_trainer, backend="cuda", to_device=copy_to_device),
    "cpu": partial(make_bpgpu_trainer, backend="cpu"),
    "cupy": lambda problem: peers.make_array_trainer(problem, import_array_library()),
    "torch": lambda problem: peers.make_torch_trainer(problem, get_torch_device()),
    "torch-graph": lambda problem: peers.make_torch_trainer(
        problem, get_torch_device(), get_torch_graph_mode()
    ),
    "jax": lambda problem: import_jax_baselines().make_trainer(problem),
    "jax-chunked": lambda problem: import_jax_baselines().make_trainer(
        problem, min(GPU_CHUNK_SIZE, problem.sample_count // 2)
    ),
}


def time_plans(problem: Problem) -> Result:
    """Time the selected plans for `problem`, and return each time with the planner's estimate."""
    selected = select_plans(list_candidates(problem), 1 if is_dry_run() else TOP_PLAN_COUNT)
    trainer, timings = TRAINER_FACTORIES["bpgpu"](problem), {}
    for plan in selected:
        with plans.forced(plan):
            trainer(1)  # Kernels compile here, in parallel with other workers.
    wait_for_exclusive_access()
    for plan in selected:
        with plans.forced(plan):
            timings[str(plan)] = {"clocks": plan.clocks, **time_epochs(problem, trainer)}
    return {"plans": timings}


def time_training(problem: Problem, implementation: str) -> Result:
    """Time one epoch, after checking a small copy of `problem` against the reference backend."""
    small_problem = make_small_copy(
        problem, count_parity_samples(problem.sample_count, implementation)
    )
    return check_and_time(
        problem,
        implementation,
        TRAINER_FACTORIES[implementation],
        small_problem,
        run_reference(small_problem),
    )


def time_levenberg_marquardt(precision: str, implementation: str) -> Result:
    """Time one step with about 2,000 weights, with the samples already on the device."""
    from bench import levenberg_marquardt as lm

    sample_count = LM_CPU_SAMPLES if implementation == "cpu" else LM_SAMPLES
    weight_count, sample_count, steps = (100, 200, 2) if is_dry_run() else (2000, sample_count, 8)
    problem = lm.Borehole(lm.LAYERS[weight_count], sample_count, steps, precision=precision)
    settings = {"rule": lm.OPTIMIZERS["bpgpu"], "precision": precision}
    train = partial(bpgpu.train, problem.networks[0], **settings)
    if implementation == "bpgpu":
        arrays = map(copy_to_device, problem.data[:2])
        return time_bpgpu_epochs(problem, partial(train, *arrays, backend="cuda"))
    generate_data_and_wait(problem)
    if implementation == "cpu":
        # A worker's BLAS has one thread unless `threads` is given.
        trainer = partial(train, *problem.data[:2], backend="cpu", threads=get_thread_count())
        return time_epochs(problem, trainer)
    solver = lm.make_torch_solver(problem, 1, GPU_CHUNK_SIZE, get_torch_device())
    return describe_timing(problem, solver(steps, 20 * MIN_TIMED_SECONDS).step_seconds)


def check_and_time(
    problem: Problem,
    implementation: str,
    make_trainer: Callable[[Problem], Trainer],
    small_problem: Problem,
    expected: np.ndarray,
) -> Result:
    """Check that `small_problem` trains to the `expected` weights, then time `problem`."""
    kernel_context = nullcontext()
    if implementation == "bpgpu":
        single_batch = (
            replace(problem, sample_count=problem.batch_size) if problem.batch_size else problem
        )
        kernel_context = force_kernels(list_candidates(single_batch)[0])
    with kernel_context:
        require_parity(small_problem, make_trainer(small_problem), expected)
    if implementation == "bpgpu":
        return time_bpgpu_epochs(problem, make_trainer(problem))
    problem = limit_cpu_work(problem) if implementation == "cpu" else problem
    generate_data_and_wait(problem)
    return time_epochs(problem, make_trainer(problem))


def limit_cpu_work(problem: Problem) -> Problem:
    """Return `problem` with its sample count capped by MAX_CPU_FLOP, in whole batches."""
    unit = problem.batch_size or 1
    unit_count = max(1, int(problem.sample_count * MAX_CPU_FLOP / problem.flop) // unit)
    return replace(problem, sample_count=min(problem.sample_count, unit_count * unit))


def run_reference(problem: Problem, epochs: int = 3) -> np.ndarray:
    return make_bpgpu_trainer(replace(problem, precision="float32"), "reference")(epochs)


def count_parity_samples(sample_count: int, implementation: str) -> int:
    """Return the sample count for the parity check of `implementation`.

    A dry run's `sample_count` is too small to average out a baseline's bfloat16 rounding error.
    """
    needs_full_count = is_dry_run() and implementation != "bpgpu"
    return PARITY_SAMPLES if needs_full_count else min(sample_count, PARITY_SAMPLES)


def make_small_copy(problem: Problem, sample_count: int) -> Problem:
    """Return `problem` with at most two members and `sample_count` samples.

    For ReLU networks, samples with an initial pre-activation near zero are excluded.
    """
    small_problem = replace(problem, sample_count=sample_count, members=min(problem.members, 2))
    if problem.activation == "relu":
        pool = replace(small_problem, sample_count=RELU_OVERSAMPLING * sample_count)
        stacked = stack_networks(small_problem.networks)
        job, _, _ = make_random_job(stacked.layout, 1)
        job = replace(job, dataset=Dataset(*pool.data))
        job = avoid_relu_kinks(job, State.from_weights(stacked.weights), sample_count)
        rows = job.splits[0].training
        return replace(small_problem, fixed_data=(pool.data[0][rows], pool.data[1][rows], None))
    return small_problem
