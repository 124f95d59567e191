"""The fused pass: each tile of samples runs forward and backward through all layers in cache.

A thread's scratch buffer consists of rows of PITCH floats:

    x         one row of activations per unit of each layer, starting with the inputs
    e         as many rows of deltas; a layer with stored derivatives holds them here first
    targets   one row per output, and as many for the outputs' pre-activations y
    one row for the sample weights w, one for the FAST-Prop coefficient fp, two for row indices

These are followed by a panel of packed weights or, for inference with feature expansion, by one row
per raw input column. As in `tile`, `m` and `k` are a layer's output and input widths, and `n` is
the number of vectors in use per row.
"""

from typing import Any

import numpy as np
from numba.extending import register_jitable

from bpgpu.backends import protocol as p
from bpgpu.backends.cpu import arguments as s
from bpgpu.backends.cpu import tile
from bpgpu.backends.cpu.activation import apply_activation, apply_look_ahead
from bpgpu.backends.cpu.arguments import Arguments
from bpgpu.backends.cpu.intrinsics import (
    gep,
    is_null,
    njit_inline,
    njit_internal,
    sizeof,
    to_pointer,
)
from bpgpu.backends.cpu.loss import encode_one_hot, evaluate_loss
from bpgpu.backends.cpu.vector import PITCH, TILE_SIZE, VECTOR_BYTES
from bpgpu.network.activations import ACTIVATION_CODES
from bpgpu.network.architecture import Architecture
from bpgpu.optim.shuffle import permute_bits
from bpgpu.optim.step_parameters import FAST_PROP

PREDICT, EVALUATE, TRAIN, TRAIN_SHUFFLED = range(4)
"""Pass modes. TRAIN_SHUFFLED reads the rows in mini-batch order."""
RELU = ACTIVATION_CODES["relu"]
MAX_UNPACKED_WEIGHTS = 1 << 18
"""Layers with more weights exceed the L2 cache, so their columns are packed before being read."""

register_jitable(permute_bits)


def get_scratch_length(architecture: Architecture, column_count: int) -> int:
    """Return the number of floats in one thread's scratch buffer."""
    rows = 2 * sum(architecture.sizes) + 2 * architecture.sizes[-1] + 4 + column_count
    return rows * PITCH + max(architecture.sizes) * tile.PANEL


@njit_internal
def run_pass(
    job: Arguments, scratch: int, mode: int, member: int, subset: int, span: Any, g: Any, sums: Any
) -> None:
    """Process positions span[0] to span[1] of the training or validation `subset` of `member`.

    `scratch` is the address of the thread's buffer. Writes the gradient to `g` and adds the metrics
    to `sums`, if `mode` computes them.
    """
    x, size = to_pointer(scratch, job.inputs), sizeof(job.inputs)
    last = gep(job.layers, (job.layer_count - 1) * s.LAYER_FIELDS)
    e, m = gep(x, job.unit_count * PITCH), last[s.OUT_WIDTH]
    aux_row = 2 * (job.unit_count + m)
    rows = to_pointer(scratch + (aux_row + 2) * PITCH * size, job.layers)
    weights, lanes = gep(job.weights, member * job.param_count), VECTOR_BYTES // size
    position, stop = span
    while position < stop:
        accumulate = position > span[0]
        count, position, contiguous = select_rows(job, mode, member, subset, position, stop, rows)
        n = (count + lanes - 1) // lanes
        for i in range(count, n * lanes):
            rows[i] = rows[0]
        targets, w = gep(e, job.unit_count * PITCH), gep(x, aux_row * PITCH)
        raw, k = gep(w, 4 * PITCH) if job.column_count else x, job.layers[s.IN_WIDTH]
        tile.gather_rows(job.inputs, job.input_stride, job.column_count or k, rows, raw, n)
        if job.column_count:
            tile.expand_features(job.feature_columns, job.features, k, raw, x, n)
        output, deltas = gep(x, last[s.ROW] * PITCH), gep(e, last[s.DELTA_ROW] * PITCH)
        y = output if mode == PREDICT else gep(targets, m * PITCH)
        _run_forward(job, weights, x, e, y, n, mode, w)
        if mode == PREDICT:
            index = (member * job.sample_count + rows[0]) * m
            store_outputs(output, w, m, count, gep(job.outputs, index))
            continue
        gather_targets(job, rows, count, contiguous, targets, n, lanes)
        if job.target_width < m:
            encode_one_hot(m, targets, n)
        load_sample_weights(job, rows, count, n * lanes, w)
        evaluate_loss(job.loss, job.loss_parameter, m, y, output, deltas, targets, w, n, sums)
        if mode >= TRAIN:
            fp = gep(w, PITCH)
            fp[0] = job.step_params[FAST_PROP * job.member_count + member]
            _run_backward(job, weights, x, e, w, fp, n, g, accumulate)


@njit_internal
def select_rows(
    job: Arguments, mode: int, member: int, subset: int, position: int, stop: int, rows: Any
) -> tuple[int, int, bool]:
    """Write the next tile's row indices to `rows`.

    Returns their count, the next position, and whether they are contiguous.
    """
    count = min(TILE_SIZE, stop - position)
    if mode != TRAIN_SHUFFLED:
        for i in range(count):
            rows[i] = position + i
        position += count
    if mode == PREDICT:
        return count, position, True
    split = gep(job.splits, job.split_indices[member] * p.SPLIT_LENGTH)
    span = gep(split, subset * p.SPAN_LENGTH)
    if mode == TRAIN_SHUFFLED:
        key, mask, shift = job.keys[member], np.uint64(split[p.MASK]), np.uint64(split[p.SHIFT])
        count = 0
        while count < TILE_SIZE and position < stop:
            index = permute_bits(np.uint64(position), key, mask, shift)
            while np.int64(index) >= split[p.GLOBAL_COUNT]:
                index = permute_bits(index, key, mask, shift)
            rows[count] = np.int64(index) - split[p.RANK_OFFSET]
            count += 0 <= rows[count] < span[p.COUNT]
            position += 1
    start = span[p.START]
    if span[p.IS_INDEXED]:
        indices = to_pointer(start, rows)
        for i in range(count):
            rows[i] = indices[rows[i]]
    else:
        for i in range(count):
            rows[i] += start
    return count, position, mode != TRAIN_SHUFFLED and not span[p.IS_INDEXED]


@njit_inline
def gather_targets(
    job: Arguments, rows: Any, count: int, is_contiguous: bool, targets: Any, n: int, lanes: int
) -> None:
    if is_contiguous and job.target_stride == job.target_width == 1:
        source = gep(job.targets, rows[0])
        for i in range(count):
            targets[i] = source[i]
        for i in range(count, n * lanes):
            targets[i] = source[0]
    else:
        tile.gather_rows(job.targets, job.target_stride, job.target_width, rows, targets, n)


@njit_inline
def _run_forward(
    job: Arguments, weights: Any, x: Any, e: Any, y: Any, n: int, mode: int, nan_row: Any
) -> None:
    for depth in range(job.layer_count):
        layer = gep(job.layers, depth * s.LAYER_FIELDS)
        m, k, row = layer[s.OUT_WIDTH], layer[s.IN_WIDTH], layer[s.ROW]
        x_in, x_out = gep(x, (row - k) * PITCH), gep(x, row * PITCH)
        is_last, check_finite = depth == job.layer_count - 1, mode == PREDICT and depth == 0
        z, fuse_relu = y if is_last else x_out, layer[s.DERIVATIVE] == RELU and not check_finite
        tile.run_forward_gemm(gep(weights, layer[s.OFFSET]), m, k, x_in, z, fuse_relu, n)
        if check_finite:
            # A first-layer pre-activation is finite only if all inputs of its sample are finite.
            for i in range(TILE_SIZE):
                nan_row[i] = x_out[i] - x_out[i]
        if not fuse_relu:
            store_df = layer[s.DERIVATIVE] < 0 and mode >= (EVALUATE if is_last else TRAIN)
            df = gep(e, layer[s.DELTA_ROW] * PITCH)
            apply_activation(layer[s.ACTIVATION], m, z, x_out, df, store_df, n)


@njit_inline
def _run_backward(
    job: Arguments, weights: Any, x: Any, e: Any, w: Any, fp: Any, n: int, g: Any, beta: bool
) -> None:
    for depth in range(job.layer_count - 1, -1, -1):
        layer = gep(job.layers, depth * s.LAYER_FIELDS)
        m, k, offset = layer[s.OUT_WIDTH], layer[s.IN_WIDTH], layer[s.OFFSET]
        deltas, x_in = gep(e, layer[s.DELTA_ROW] * PITCH), gep(x, (layer[s.ROW] - k) * PITCH)
        if depth > 0:
            previous = gep(layer, -s.LAYER_FIELDS)
            e_in, panel = gep(e, previous[s.DELTA_ROW] * PITCH), gep(w, 4 * PITCH)
            _run_dgrad(gep(weights, offset), m, previous, deltas, x_in, e_in, panel, n)
            if fp[0] > 0:
                apply_look_ahead(fp, k, x_in, e_in, w, n)
        tile.compute_wgrad(gep(g, offset), beta, m, k, deltas, x_in, True, n)


@njit_inline
def _run_dgrad(
    weights: Any, m: int, layer_in: Any, e: Any, x: Any, e_in: Any, panel: Any, n: int
) -> None:
    k, code = layer_in[s.OUT_WIDTH], layer_in[s.DERIVATIVE]
    is_packed = m * k > MAX_UNPACKED_WEIGHTS
    stride = tile.PANEL if is_packed else k
    for start in range(0, k, stride):
        count = min(stride, k - start)
        if is_packed:
            tile.pack_panel(gep(weights, start), k, m, count, panel)
        w, source = panel if is_packed else weights, gep(e_in if code < 0 else x, start * PITCH)
        tile.compute_dgrad(w, stride, m, count, e, code, source, gep(e_in, start * PITCH), n)


@njit_internal
def load_sample_weights(job: Arguments, rows: Any, count: int, padded_count: int, w: Any) -> None:
    """Fill `w` with the sample weights. Padding lanes duplicate a sample and have weight 0."""
    for i in range(padded_count):
        w[i] = i < count
    if not is_null(job.sample_weights):
        for i in range(count):
            w[i] = job.sample_weights[rows[i]]


@njit_internal
def store_outputs(x: Any, nan_row: Any, m: int, count: int, destination: Any) -> None:
    for unit in range(m):
        for i in range(count):
            destination[i * m + unit] = x[unit * PITCH + i] + nan_row[i]
