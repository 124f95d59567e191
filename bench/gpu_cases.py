"""The `bench.gpu` worker: run the case named on the command line, and print its JSON result.

A case name is "card", "feature/name", or "kind/shape/precision", followed by "/implementation" for
a benchmark. A parity case may end with a selector for `gpu_plans.find_plan`. A check may be
prefixed with a sanitizer's name. The "cpu" implementation has no mixed precision, so it runs
float32 and records that in its result.
"""

import faulthandler
import json
import signal
import sys
from dataclasses import replace
from functools import partial

import numpy as np

import bpgpu
from bench.gpu_features import FEATURES, REFERENCE_SETTINGS, compute_relative_error
from bench.gpu_fit import time_fits
from bench.gpu_fresh_batches import FRESH_BATCH_PROBLEMS, time_fresh_batches
from bench.gpu_inference import time_inference
from bench.gpu_plans import (
    CHECK_SAMPLES,
    INSTRUCTIONS,
    REDUCED_CHECK_SAMPLES,
    find_plan,
    force_kernels,
    get_kind,
    list_candidates,
    select_plans,
    shrink_plan,
)
from bench.gpu_runner import FAILED, RESULT_MARKER, SANITIZERS, Result
from bench.gpu_steps import time_steps
from bench.gpu_training import time_levenberg_marquardt, time_plans, time_training
from bench.gpu_worker import configure_problem, is_dry_run
from bench.machine import describe_machine
from bench.problems import GPU_PROBLEMS, INFERENCE_PROBLEMS, STEP_PROBLEMS, Problem
from bpgpu.backends import cuda
from bpgpu.backends.cuda.backend import CudaBackend
from bpgpu.backends.cuda.self_test import RELU_OVERSAMPLING, avoid_relu_kinks
from bpgpu.backends.parity import TOLERANCES, compute_gradient_error, make_random_job
from bpgpu.backends.protocol import Dataset, Job, Split, State
from bpgpu.optim.step_parameters import StepParameters


def describe_gpu() -> Result:
    devices = ["None: a dry run on the emulator"] if is_dry_run() else cuda.describe_devices()
    precisions = list(cuda.open_gpu("float32").spec.precisions)
    kinds = set(map(get_kind, list_candidates(GPU_PROBLEMS["odd"])))
    return {
        "cards": devices,
        "precisions": precisions,
        "instructions": [kind for kind in INSTRUCTIONS if kind in kinds],
        "machine": describe_machine(),
    }


def check_parity(
    problem: Problem, selector: str | None = None, *, sanitized: bool = False
) -> Result:
    """Check gradients and inference against the reference. This also fills the kernel cache.

    If `selector` is None, check the chosen plan and the best plan of each other kind.
    """
    candidates = list_candidates(problem)
    selected = [find_plan(candidates, selector)] if selector else select_plans(candidates, 1)
    small_plans, sample_counts = zip(
        *(shrink_plan(p, sanitized or is_dry_run()) for p in selected), strict=True
    )
    job, step_params, state = make_parity_job(problem, max(sample_counts))
    errors = {}
    for plan, small_plan in zip(selected, small_plans, strict=True):
        backend = CudaBackend(job, step_params, small_plan)
        backend.load_state(state)
        errors[str(plan)] = compute_gradient_error(backend)
        if count := backend.count_fallback_blocks():  # A fallback would mask a kernel bug.
            raise AssertionError(f"{count} blocks of {plan} fell back to the FMA kernel.")
        backend.apply_gradients()
        backend.get_state()
        print(plan, errors[str(plan)], flush=True)  # Logged in case a later plan hangs.
    kind = (selector or "chosen").partition("-")[0]
    plan = find_plan(list_candidates(problem, is_training=False), kind)
    predict = partial(bpgpu.recall, problem.networks[:2], job.dataset.inputs)
    with force_kernels(plan):
        outputs = predict(backend="cuda", precision=problem.precision)
    errors[f"recall {plan}"] = compute_relative_error(outputs, predict(**REFERENCE_SETTINGS))
    return _compare_with_tolerance(errors, TOLERANCES[problem.precision])


def make_parity_job(problem: Problem, sample_count: int) -> tuple[Job, StepParameters, State]:
    """Build a two-member job with `sample_count` samples and no ReLU pre-activation near zero.

    One member has a row range and the other an index list, since the kernels load these
    differently.
    """
    architecture = problem.networks[0].layout
    pool_size = sample_count * (RELU_OVERSAMPLING if "relu" in architecture.activations else 1)
    job, step_params, state = make_random_job(
        architecture, pool_size, problem.precision, members=2, masked_fraction=0.2, weighted=True
    )
    rows = avoid_relu_kinks(job, state, sample_count).splits[0].training
    dataset = Dataset(*(array[rows] for array in job.dataset.arrays))
    splits = Split(range(sample_count)), Split(np.random.default_rng(0).permutation(sample_count))
    job = replace(job, dataset=dataset, splits=splits, split_indices=np.arange(2))
    return job, step_params, state


def check_feature(name: str, sanitized: bool) -> Result:
    error = FEATURES[name].measure_error(
        REDUCED_CHECK_SAMPLES if is_dry_run() else 1003 if sanitized else CHECK_SAMPLES
    )
    return _compare_with_tolerance({name: error}, FEATURES[name].tolerance)


def _compare_with_tolerance(errors: dict[str, float], tolerance: float) -> Result:
    worst = max(errors, key=errors.__getitem__)
    result: Result = {"error": errors[worst], "errors": errors}
    if errors[worst] > tolerance:
        reason = f"{worst}: relative error {errors[worst]:.1e} exceeds tolerance {tolerance:.0e}."
        result |= {"status": FAILED, "reason": reason}
    return result


def run_case(name: str) -> Result:
    kind, *parts = name.split("/")
    if sanitized := kind in SANITIZERS:
        import cupy

        cupy.cuda.set_allocator(None)  # The memory pool would mask out-of-bounds accesses.
        kind, *parts = parts
    if kind == "card":
        return describe_gpu()
    if kind == "feature":
        return check_feature(parts[0], sanitized)
    shape, precision, *options = parts
    if kind == "fit":
        return time_fits(*options)
    if shape in FRESH_BATCH_PROBLEMS:
        return time_fresh_batches(shape, precision, *options)
    if (kind, shape) == ("train", "lm"):
        return time_levenberg_marquardt(precision, *options)
    function, problems = {
        "parity": (partial(check_parity, sanitized=sanitized), GPU_PROBLEMS),
        "sweep": (time_plans, GPU_PROBLEMS),
        "train": (time_training, GPU_PROBLEMS),
        "step": (time_steps, STEP_PROBLEMS),
        "recall": (time_inference, GPU_PROBLEMS | INFERENCE_PROBLEMS),
    }[kind]
    overrides = {"precision": "float32"} if (precision, *options) == ("mixed", "cpu") else {}
    problem = configure_problem(problems[shape], overrides.get("precision", precision))
    return function(problem, *options) | overrides


if __name__ == "__main__":
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)  # Log the stack trace on timeout.
    if is_dry_run():
        import pytest

        from tests.emulator import emulate_gpu

        emulate_gpu(pytest.MonkeyPatch())
    print(f"{RESULT_MARKER}{json.dumps(run_case(sys.argv[1]))}\n", end="", flush=True)
