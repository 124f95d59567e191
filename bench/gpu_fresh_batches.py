"""The `bench.gpu` cases for `Trainer` and `TorchModule`: one Adam step on a new batch."""

import statistics
from functools import partial

from bench import step_contenders as contenders
from bench.gpu_runner import Result, wait_for_exclusive_access
from bench.gpu_worker import copy_to_device, get_torch_device, is_dry_run
from bench.step_contenders import StepProblem
from bench.steps import time_steps

_TRAINER = partial(StepProblem, "squared", layers=(16, 64, 64, 1), activation="relu")
FRESH_BATCH_PROBLEMS = {
    "trainer-16k": _TRAINER(16_384),
    "trainer-256k": _TRAINER(262_144),
    "tensors-16k": _TRAINER(16_384),
    "module": StepProblem("squared", 262_144),
    "module-graph": StepProblem("squared", 262_144),
    "eikonal": StepProblem("eikonal", 262_144),
    "eikonal-graph": StepProblem("eikonal", 262_144),
}
"""A `Trainer` on CuPy arrays or on tensors, and a `TorchModule` without and with a CUDA graph."""
STEP_COUNT, ROUND_COUNT = 200, 5
"""A round is shorter than the queue of `Trainer`, so its host time includes no wait."""


def time_fresh_batches(shape: str, precision: str, implementation: str) -> Result:
    """Return the median seconds per step, and those that the host spends on enqueuing it.

    "torch" is compiled. "torch-graph" is that in a CUDA graph, as is bpgpu's step for a shape that
    ends in "-graph".
    """
    problem = FRESH_BATCH_PROBLEMS[shape]._replace(device=get_torch_device(), precision=precision)
    problem = problem._replace(batch_size=20) if is_dry_run() else problem
    if implementation == "cpu":
        problem = problem._replace(device="cpu", precision="float32")
    has_graph = "graph" in (shape if implementation == "bpgpu" else implementation)
    suffix = "-graph" * (has_graph and not is_dry_run())
    if implementation == "jax":
        run_step = contenders.create_jax_step(problem)
    elif implementation.startswith("torch"):
        run_step = contenders.create_torch_step(problem, mode="compiled" + suffix)
    elif shape.startswith(("module", "eikonal")):
        run_step = contenders.create_torch_step(problem, True, "eager" + suffix)
    elif implementation == "cpu":
        run_step = contenders.create_trainer_step(problem)
    elif shape.startswith("tensors"):
        import torch

        convert = partial(torch.asarray, device=problem.device)
        run_step = contenders.create_trainer_step(problem._replace(device="cuda"), convert)
    else:
        run_step = contenders.create_trainer_step(problem._replace(device="cuda"), copy_to_device)
    time_steps(run_step, 3 * contenders.BATCH_COUNT)
    wait_for_exclusive_access()
    if is_dry_run():
        return {}
    step_count = 2 if implementation == "cpu" else STEP_COUNT
    rounds = [time_steps(run_step, step_count) for _ in range(ROUND_COUNT)]
    seconds, host_seconds = map(statistics.median, zip(*rounds, strict=True))
    result: Result = {"seconds": seconds, "batch_size": problem.batch_size}
    return result | (
        {"precision": "float32"} if implementation == "cpu" else {"host_seconds": host_seconds}
    )
