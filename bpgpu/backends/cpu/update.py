"""Optimizer step on a range of one member's weights, with the functions of `optim.updates`."""

from typing import Any

from bpgpu.backends.cpu.arguments import Arguments
from bpgpu.backends.cpu.intrinsics import gep, njit_inline, njit_internal, to_pointer
from bpgpu.optim import step_parameters as c
from bpgpu.optim.updates import UPDATE_FUNCTIONS, StepConfig, UpdateKind

CHUNK_SIZE = 2048
"""Number of weights updated per chunk. The gradient buffers need 3 × CHUNK_SIZE scratch floats."""


@njit_internal
def get_param(job: Arguments, row: int, member: int) -> float:
    """Return the entry of `step_params` at `row` and `member`."""
    return job.step_params[row * job.member_count + member]


@njit_internal
def is_restored(job: Arguments, member: int) -> bool:
    """Return whether `member` is active and flagged to restore its `rollback_weights`."""
    return get_param(job, c.ACTIVE, member) > 0 and get_param(job, c.RESTORE, member) > 0


@njit_internal
def is_updated(job: Arguments, member: int, slot_count: int) -> bool:
    """Return whether `member` is active, is not restored, and has a sample weight sum > 0."""
    is_training = get_param(job, c.ACTIVE, member) > 0 and get_param(job, c.RESTORE, member) == 0
    return is_training and _sum_sample_weights(job, member, slot_count) > 0


@njit_internal
def _sum_sample_weights(job: Arguments, member: int, slot_count: int) -> float:
    weight = 0.0
    for slot in range(slot_count):
        weight += job.gradients[(member * job.slots + slot) * job.pitch + job.param_count]
    return weight


@njit_internal
def copy_weights(job: Arguments, member: int, start: int, stop: int) -> None:
    """Perform the copies and the restore flagged in `step_params`, on weights `start` to `stop`."""
    start, stop = member * job.param_count + start, member * job.param_count + stop
    if get_param(job, c.SAVE_BEST, member) > 0:
        for index in range(start, stop):
            job.best_weights[index] = job.weights[index]
    if is_restored(job, member):
        for index in range(start, stop):
            job.weights[index] = job.rollback_weights[index]
            job.moment1[index] = job.moment2[index] = 0
    elif get_param(job, c.ACTIVE, member) > 0 and get_param(job, c.SAVE_ROLLBACK, member) > 0:
        for index in range(start, stop):
            job.rollback_weights[index] = job.weights[index]


@njit_internal
def update_weights(
    job: Arguments, member: int, start: int, stop: int, slots: int, scratch: int
) -> None:
    """Update weights `start` to `stop` with the gradient summed over the first `slots` slots.

    The caller must then increment `update_counts[member]`.
    """
    config = gep(job.optimizers, member * (c.CONSTANTS + 4))
    k = gep(config, c.CONSTANTS)
    step = StepConfig(
        get_param(job, c.LEARNING_RATE, member),
        get_param(job, c.MOMENTUM, member),
        job.update_counts[member] + 1.0,
        (k[0], k[1], k[2], k[3]),
        type(job.weights[0]),
    )
    sums = gep(job.gradients, member * job.slots * job.pitch)
    masks = gep(job.masks, member * job.param_count)
    scale = 1 / _sum_sample_weights(job, member, slots) if job.mean_reduction else 1.0
    reduced = to_pointer(scratch, job.gradients)
    g = to_pointer(scratch + 8 * CHUNK_SIZE, job.weights)
    for offset in range(start, stop, CHUNK_SIZE):
        count, total = min(CHUNK_SIZE, stop - offset), gep(sums, offset)
        if slots > 1:
            for i in range(count):
                reduced[i] = total[i]
            for slot in range(1, slots):
                for i in range(count):
                    reduced[i] += total[slot * job.pitch + i]
            total = reduced
        # A separate loop, so that float64 does not halve the vector width of the optimizer loop.
        for i in range(count):
            gradient = step.dtype(total[i] * scale)
            g[i] = gradient if masks[offset + i] else step.dtype(0)
        if config[c.KIND] == UpdateKind.MOMENTUM.value:
            _apply_momentum(job, member, offset, count, g, config[c.DECAY], step)
        elif config[c.KIND] == UpdateKind.RPROP.value:
            _apply_rprop(job, member, offset, count, g, config[c.DECAY], step)
        else:
            _apply_adam(job, member, offset, count, g, config[c.DECAY], step)


def _make_update_loop(kind: UpdateKind) -> Any:
    compute_update = njit_inline(UPDATE_FUNCTIONS[kind])

    @njit_internal
    def update_chunk(
        job: Arguments, member: int, start: int, count: int, g: Any, decay: float, step: StepConfig
    ) -> None:
        base, zero = member * job.param_count + start, step.dtype(0)
        weights, m, v = gep(job.weights, base), gep(job.moment1, base), gep(job.moment2, base)
        masks, is_weight = gep(job.masks, base), gep(job.is_weight, start)
        for i in range(count):
            weight = weights[i]
            decay_term = step.dtype(decay) * weight if is_weight[i] else zero
            update, m[i], v[i] = compute_update(g[i], decay_term, m[i], v[i], step)
            weights[i] = weight + update if masks[i] else zero

    return update_chunk


_apply_momentum, _apply_rprop, _apply_adam = map(_make_update_loop, UpdateKind)
