"""Layer partitioning into segments that fit a tensor-core block's registers and shared memory."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from bpgpu.backends.cuda.card import SM_REGISTERS, DeviceSpec
from bpgpu.backends.cuda.design import MAX_FUSED_LAYERS, Task
from bpgpu.backends.cuda.tensor_config import TensorConfig

MAX_SPLIT_STEPS = 64
"""The maximum k16 GEMM steps in a float32 forward pass, since each step truncates its sum."""

RESIDENT_BLOCKS = {128: (8, 6, 5, 4, 3, 2, 1), 256: (2, 1)}
"""The candidate numbers of resident blocks per SM, by block size."""
RESERVED_REGISTERS = {False: 30, True: 44}
"""Registers for addresses, row indices and metric sums, indexed by `Task.training`."""
RANGE_CHECK_REGISTERS, MMA_REGISTERS = 4, 28
"""Registers for the float32 range check, and for prefetched `mma` operands."""


def iter_tensor_configs(task: Task, spec: DeviceSpec) -> Iterator[TensorConfig]:
    """Yield the config with the fewest segments for each feasible block size and occupancy."""
    sizes = task.arch.sizes
    if spec.sm_version < 80 or task.precision == "float64" or len(sizes) - 1 > MAX_FUSED_LAYERS:
        return
    if not task.is_mixed and sum(-(-units // 16) for units in sizes[:-1]) > MAX_SPLIT_STEPS:
        return
    instructions = ("wgmma", "mma") if spec.sm_version == 90 else ("mma",)
    for instruction, threads in product(instructions, RESIDENT_BLOCKS):
        configs: dict[str, TensorConfig] = {}
        for block_count in RESIDENT_BLOCKS[threads]:
            registers = min(255, SM_REGISTERS // (block_count * threads) // 8 * 8)
            base = TensorConfig(task, instruction, threads, registers)
            if config := _partition_layers(base, spec, block_count):
                configs.setdefault(str(config), config)
        yield from configs.values()


def estimate_registers(config: TensorConfig, bottom: int, top: int) -> int:
    """Estimate the registers per thread that run layers `bottom + 1` to `top` without spills."""
    training, last = config.task.training, len(config.column_blocks) - 1
    accumulators, working = 0, 0
    for layer in range(bottom + 1, top + 1):
        in_words, out_words = map(config.count_fragment_words, (layer - 1, layer))
        sums, dgrad_sums = 4 * config.column_blocks[layer], 4 * config.column_blocks[layer - 1]
        # Registers for the targets in training, or for the compiler's prefetching in inference.
        extra = sums // 2 * (layer == last) if training else sums // 16
        peaks = [in_words + sums + extra, out_words * (1 + config.stores_derivatives(layer))]
        peaks.append(dgrad_sums * (layer == 1))
        if training:
            gemm = config.choose_gradient_gemm(layer)
            tile_sums = 4 * min(gemm.column_blocks, 9)
            if layer > 1:
                peaks += max(out_words, in_words) + dgrad_sums, in_words + tile_sums
            if layer in config.sliced:
                peaks.append(gemm.accumulators // gemm.passes + tile_sums)
            else:
                peaks.append(tile_sums + dgrad_sums * (layer == 1 and dgrad_sums <= 16))
                accumulators += gemm.accumulators
        working = max(working, *peaks)
    reserved = RESERVED_REGISTERS[training] + RANGE_CHECK_REGISTERS * (config.parts - 1)
    return accumulators + working + reserved + MMA_REGISTERS * (config.instruction == "mma")


def _partition_layers(
    config: TensorConfig, spec: DeviceSpec, block_count: int
) -> TensorConfig | None:
    """Partition the layers for `block_count` resident blocks per SM, or return None if impossible.

    Segments grow greedily from the output down, because the top segment is never recomputed. A
    hidden layer that does not fit alone is sliced. With FAST-Prop only the first layer can be
    sliced, because its gradient needs the deltas of the layer below.
    """
    task, last = config.task, len(config.task.arch.activations)

    def is_feasible(config: TensorConfig, bottom: int, top: int) -> bool:
        if bottom < 0 or estimate_registers(config, bottom, top) > config.registers:
            return False
        size = config.plan_segment(bottom, top).size
        return spec.compute_occupancy(config.threads, config.registers, size) >= block_count

    bounds = [last]
    while (top := bounds[0]) > 0:
        bottom = top
        while is_feasible(config, bottom - 1, top):
            bottom -= 1
        if bottom == top:
            bottom, config = top - 1, replace(config, sliced=(top, *config.sliced))
            can_slice = task.training and top < last and (top == 1 or not task.fast_prop)
            if not (can_slice and is_feasible(config, bottom, top)):
                return None
        bounds.insert(0, bottom)
    return replace(config, bounds=tuple(bounds))
