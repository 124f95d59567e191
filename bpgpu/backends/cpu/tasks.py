"""The operations of an epoch, split into indexed tasks that any thread can run in any order.

Each task writes only its own slot of partial sums, and slots are reduced in a fixed order, so
results are bitwise independent of thread scheduling.
"""

from typing import Any

from bpgpu.backends import protocol as p
from bpgpu.backends.cpu import passes, update
from bpgpu.backends.cpu.arguments import Arguments
from bpgpu.backends.cpu.intrinsics import gep, njit_inline, njit_internal
from bpgpu.optim.step_parameters import ACTIVE, LEARNING_RATE

PREDICT, EVALUATE, FULL_BATCH, MINI_BATCH, EPOCH, APPLY, MULTI_EPOCH = range(7)
"""Operation codes (`op`), each with one integer `operand`:

    EVALUATE      1 to include the training rows
    MINI_BATCH    the batch index
    EPOCH         the batch count; one task runs a member's whole epoch, in one slot
    APPLY         the number of gradient slots to reduce; 0 makes the copies but no update
    MULTI_EPOCH   the number of epochs, each a FULL_BATCH and an APPLY; has no tasks of its own
"""

MAX_SLOTS = 64
APPLY_TASK_SIZE = 1 << 13
"""Number of weights in one APPLY task."""
ALIGNMENT = 64
"""A slot's row count is a multiple of this, so that only the last slot has a partial vector."""


@njit_internal
def count_tasks(job: Arguments, op: int) -> int:
    """Return the number of tasks per member for operation `op`."""
    if op == EPOCH:
        return 1
    if op == APPLY:
        return (job.param_count + APPLY_TASK_SIZE - 1) // APPLY_TASK_SIZE
    if op == MINI_BATCH:
        return job.slots
    return job.forward_slots if op == PREDICT else job.subset_count * job.forward_slots


@njit_inline
def run_task(job: Arguments, run_pass: Any, scratch: int, op: int, operand: int, task: int) -> None:
    """Run the task with index `task` of operation `op`, with the buffer at address `scratch`.

    `run_pass` is the function of that name in `passes` or in `derivative_pass`.
    """
    task_count = count_tasks(job, op)
    member, part = task // task_count, task % task_count
    if op == APPLY:
        start, stop = part * APPLY_TASK_SIZE, min((part + 1) * APPLY_TASK_SIZE, job.param_count)
        update.copy_weights(job, member, start, stop)
        if update.is_updated(job, member, operand):
            update.update_weights(job, member, start, stop, operand, scratch)
    elif op == PREDICT or update.get_param(job, ACTIVE, member) > 0:
        for batch in range(operand if op == EPOCH else 1):
            batch_index = batch if op == EPOCH else operand
            mode, subset, span, g, metrics = _plan_task(job, op, batch_index, member, part)
            previous_weight = metrics[p.WEIGHT] if op != PREDICT else 0.0
            run_pass(job, scratch, mode, member, subset, span, g, metrics)
            if mode >= passes.TRAIN:
                g[job.param_count] = metrics[p.WEIGHT] - previous_weight
            if op == EPOCH and g[job.param_count] > 0:
                update.update_weights(job, member, 0, job.param_count, 1, scratch)
                job.update_counts[member] += 1


@njit_internal
def advance_update_counts(job: Arguments, slot_count: int) -> None:
    """Advance or reset each member's update count, after all APPLY tasks have finished."""
    for member in range(job.member_count):
        if update.is_restored(job, member):
            job.update_counts[member] = 0
        elif update.is_updated(job, member, slot_count):
            job.update_counts[member] += 1


@njit_internal
def record_epoch(job: Arguments, epoch: int) -> None:
    """Record the metrics and weights of `epoch` and set its learning rates, before its update."""
    count, weight_count = job.member_count, job.member_count * job.param_count
    for i in range(p.METRIC_SUM_COUNT * count):
        job.epoch_metrics[epoch * p.METRIC_SUM_COUNT * count + i] = job.metrics[i]
    for i in range(weight_count):
        job.epoch_weights[epoch * weight_count + i] = job.weights[i]
    for member in range(count):
        job.step_params[LEARNING_RATE * count + member] = job.epoch_rates[epoch * count + member]


@njit_internal
def _plan_task(job: Arguments, op: int, operand: int, member: int, part: int) -> Any:
    """Return a task's pass mode, subset, position range, gradient pointer and metrics pointer."""
    subset, slot = p.TRAINING, part
    if op in (EVALUATE, FULL_BATCH):
        # Interleaved, since trailing empty tasks would make the last claims long and unbalanced.
        subset, slot = part % job.subset_count, part // job.subset_count
    g = gep(job.gradients, (member * job.slots + slot) * job.pitch)
    metrics_slot = (member * 2 + subset) * job.forward_slots + slot
    metrics = gep(job.slot_metrics, metrics_slot * p.METRIC_COUNT)
    if op == PREDICT:
        span = _get_slot_range(0, job.sample_count, slot, job.forward_slots)
        return passes.PREDICT, subset, span, g, metrics
    split = gep(job.splits, job.split_indices[member] * p.SPLIT_LENGTH)
    mode, slot_count = passes.EVALUATE, job.forward_slots
    start, stop = 0, split[subset * p.SPAN_LENGTH + p.COUNT]
    if op >= MINI_BATCH:
        mode, slot_count, start = passes.TRAIN_SHUFFLED, job.slots, operand * job.batch_size
        stop = min(start + job.batch_size, split[p.GLOBAL_COUNT])
    elif subset == p.TRAINING and op == FULL_BATCH and slot < job.slots:
        mode, slot_count = passes.TRAIN, job.slots
    elif subset != p.VALIDATION and (op == FULL_BATCH or not operand):
        stop = 0
    span = _get_slot_range(start, stop, slot, slot_count)
    if mode >= passes.TRAIN and span[0] >= span[1]:  # No tile overwrites the stale gradient.
        for index in range(job.param_count):
            g[index] = 0
    return mode, subset, span, g, metrics


@njit_internal
def _get_slot_range(start: int, stop: int, slot: int, slot_count: int) -> tuple[int, int]:
    block_count = (max(stop - start, 0) + ALIGNMENT - 1) // ALIGNMENT
    end = start + block_count * (slot + 1) // slot_count * ALIGNMENT
    return start + block_count * slot // slot_count * ALIGNMENT, min(end, stop)


@njit_internal
def reduce_metrics(job: Arguments, reset: bool) -> None:
    """Reduce `slot_metrics` into `metrics` and clear it, after all tasks of a pass finish."""
    for row in range(2 * job.member_count):
        for metric in range(p.METRIC_COUNT):
            total = 0.0 if reset else job.metrics[row * p.METRIC_COUNT + metric]
            for slot in range(row * job.forward_slots, (row + 1) * job.forward_slots):
                total += job.slot_metrics[slot * p.METRIC_COUNT + metric]
                job.slot_metrics[slot * p.METRIC_COUNT + metric] = 0
            job.metrics[row * p.METRIC_COUNT + metric] = total
