"""Timing functions for `bench.gpu`."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from bench.gpu_plans import record_plans
from bench.gpu_runner import NOT_RUN, Result, wait_for_exclusive_access
from bench.gpu_worker import is_dry_run
from bench.problems import Problem, Trainer

MIN_TIMED_SECONDS = 0.25
"""The minimum duration of a timed training run, and of a series of timed calls."""
MIN_CALL_COUNT = 5


def generate_data_and_wait(problem: Problem) -> None:
    """Generate the data of `problem`, then wait for exclusive access to the machine.

    A baseline compiles and autotunes for the full size afterwards, on an idle GPU.
    """
    _ = problem.data, problem.networks
    wait_for_exclusive_access()


def warm_up_and_wait(function: Callable[[], Any]) -> Result:
    """Call `function`, wait for exclusive access, and return the plan that `function` used.

    bpgpu does no autotuning at run time, so its upload and warm-up can overlap other workers'.
    """
    with record_plans() as get_plan_text:
        function()
    wait_for_exclusive_access()
    return {"plan": get_plan_text()}


def time_bpgpu_epochs(problem: Problem, trainer: Trainer) -> Result:
    return warm_up_and_wait(partial(trainer, 1)) | time_epochs(problem, trainer)


def time_epochs(problem: Problem, trainer: Trainer) -> Result:
    """Time one epoch by subtracting a one-epoch call from a longer call of `trainer`.

    The epoch count grows until the epochs dominate the per-call overhead, whose noise would
    otherwise distort the difference. The result's "whole_call" is the one-epoch call's time.
    """
    trainer(1)
    short_seconds = min(time_call(partial(trainer, 1)) for _ in range(2))
    epochs, threshold = 2, short_seconds + max(short_seconds, MIN_TIMED_SECONDS)
    while True:
        long_seconds = time_call(partial(trainer, 1 + epochs))
        # Repeat the measurement, so that one slow outlier cannot end the loop.
        if long_seconds >= threshold or epochs >= problem.epochs:
            long_seconds = min(long_seconds, time_call(partial(trainer, 1 + epochs)))
        if long_seconds >= threshold or epochs >= problem.epochs:
            break
        epochs = min(4 * epochs, problem.epochs)
    if long_seconds <= short_seconds and not is_dry_run():
        reason = f"{epochs} epochs are too short to measure: a call takes {short_seconds:.3g} s."
        return {"status": NOT_RUN, "reason": reason}
    return describe_timing(
        problem, (long_seconds - short_seconds) / epochs, whole_call=short_seconds
    )


def time_median_call(function: Callable[[], Any]) -> float:
    """Return the median duration of `function` over MIN_TIMED_SECONDS, after one warm-up call."""
    function()
    durations, deadline = [], time.perf_counter() + MIN_TIMED_SECONDS
    while len(durations) < MIN_CALL_COUNT or time.perf_counter() < deadline:
        durations.append(time_call(function))
    return statistics.median(durations)


def time_call(function: Callable[[], Any]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def describe_timing(problem: Problem, seconds: float, **other_seconds: float) -> Result:
    """Return the metrics of a pass over all samples that took `seconds`; empty in a dry run.

    With mini-batches, the result's "seconds" is the time per step.
    """
    if is_dry_run():
        return {}
    step_count = problem.sample_count // (problem.batch_size or problem.sample_count)
    return {
        "seconds": seconds / step_count,
        "patterns_per_second": problem.sample_count * problem.members / seconds,
        "patterns": problem.sample_count,
        "members": problem.members,
        **other_seconds,
    }
