"""The cost model of the tensor-core kernels, in clock cycles of one SM.

Operation counts follow the kernel source. The constants are estimates for an H100, not yet fitted
to measurements. Other devices differ only in their published tensor-core and memory throughput.
"""

import math
from dataclasses import dataclass
from functools import lru_cache

from bpgpu.backends.cuda.card import DeviceSpec
from bpgpu.backends.cuda.tensor_config import TensorConfig
from bpgpu.backends.cuda.tiling import WARP

INSTRUCTION_LATENCY, GEMM_LATENCY, TILE_LATENCY, MMA_LATENCY = 1.5, 150.0, 500.0, 1.0
"""A single block's latency per instruction, GEMM result, tile load and tensor-core clock."""
ISSUE_CLOCKS, WAVEFRONT_CLOCKS, GLOBAL_BYTE_CLOCKS = 1.2, 1.0, 0.07
"""Clocks per instruction issued, per 128 bytes of shared memory, and per byte of DRAM."""
LAYER_LOAD_CLOCKS, WEIGHT_CLOCKS, PARTIAL_BYTE_CLOCKS = 1000.0, 20.0, 0.1
"""Clock cycles per load or flush of a layer, per weight that one thread loads or flushes, and per
byte of partial sums.
"""
OVERLAP_NORM = 3.0
"""The order p of the p-norm that combines the times of concurrent hardware units."""

MMA_CLOCKS = {80: 2.0, 90: 1.54, 100: 1.54}
"""Clocks per m16n8k16 `mma`, by compute capability. `wgmma` takes 1."""
GEFORCE_MMA_CLOCKS, GEFORCE_MEMORY_SLOWDOWN = 8, 3
"""The `mma` clocks and per-SM memory slowdown of compute capabilities not in `MMA_CLOCKS`."""

ACTIVATION_COSTS: dict[str, tuple[float, int]] = {
    "linear": (0, 0),
    "relu": (1, 0),
    "sigmoid": (3, 2),
    "tanh": (4, 2),
}
"""Per element: the instruction count, and how many of those use the special function unit (SFU)."""
DEFAULT_ACTIVATION_COST = 18, 3
FAST_ACTIVATIONS = "sigmoid", "tanh", "symmetric_tanh"
"""The activations that take a single SFU instruction in mixed precision."""


@dataclass
class TileWork:
    """The operation counts of one warp for one tile. `mma_count` is in m16n8k16 operations."""

    instructions: float = 0
    sfu_ops: float = 0
    mma_count: float = 0
    wavefronts: float = 0
    global_bytes: float = 0
    gemms: int = 0
    stages: int = 0

    def add_gemm(self, config: TensorConfig, column_blocks: int, steps: int) -> None:
        """Count one GEMM. With `wgmma`, a warpgroup's four warps share the reads of operand B."""
        mma_count = (2 * config.parts - 1) * column_blocks * steps
        is_wgmma = config.instruction == "wgmma"
        self.gemms += 1
        self.mma_count += mma_count
        self.wavefronts += mma_count * (0.5 if is_wgmma else 2)
        self.instructions += mma_count * (3 / min(column_blocks, 8) if is_wgmma else 1.5)


@lru_cache(1024)
def count_tile_work(config: TensorConfig) -> TileWork:
    task, blocks, parts = config.task, config.column_blocks, config.parts
    last, directions = len(blocks) - 1, 1 + task.training
    work = TileWork()
    for bottom in (*config.sweep_bounds, *config.bounds[:-2] * task.training):
        _add_stage(work, config, bottom)
    work.global_bytes += 64 * task.arch.sizes[-1]
    work.global_bytes += (1 + 2 * task.training) * config.tile_workspace * WARP / config.threads
    for layer in config.sliced:
        for _ in range(config.choose_gradient_gemm(layer).passes - (layer == 1)):
            _add_stage(work, config, layer - 1)
        work.global_bytes += 128 * config.count_fragment_words(layer) * (layer > 1)
    for layer, name in enumerate(task.arch.activations, start=1):
        instructions, sfu_ops = ACTIVATION_COSTS.get(name, DEFAULT_ACTIVATION_COST)
        if task.is_mixed and name in FAST_ACTIVATIONS and layer < last:
            instructions, sfu_ops = 3, 1
        instructions += 4 * parts - 2.5 if layer < last else 10 * directions
        elements = min(4 * blocks[layer], 2 * task.arch.sizes[layer])
        is_recomputed = task.training and layer < config.bounds[-2] and layer not in config.bounds
        for _ in range(1 + is_recomputed):
            work.add_gemm(config, blocks[layer], config.k_steps[layer - 1])
            work.instructions += elements * instructions
            work.sfu_ops += elements * sfu_ops
            work.wavefronts += config.k_steps[layer]
        if task.training:
            _add_backward(work, config, layer)
    return work


def _add_stage(work: TileWork, config: TensorConfig, bottom: int) -> None:
    """Add to `work` the cost of loading a stage's input: the samples, or a checkpoint."""
    work.stages += 1
    work.instructions += 80
    if bottom:
        work.global_bytes += 128 * config.count_fragment_words(bottom)
    else:
        work.global_bytes += 64 * config.task.arch.sizes[0]
        work.instructions += 4 * config.column_blocks[0] * (3 * config.parts - 1)


def _add_backward(work: TileWork, config: TensorConfig, layer: int) -> None:
    in_blocks, out_blocks = config.column_blocks[layer - 1], config.column_blocks[layer]
    gemm, warps = config.choose_gradient_gemm(layer), config.threads // WARP
    work.wavefronts += 2 * config.parts * (out_blocks + in_blocks * (1 + (layer > 1)))
    work.instructions += gemm.accumulators + 30
    if layer > 1:
        work.add_gemm(config, in_blocks, config.k_steps[layer])
        work.instructions += 4 * in_blocks * (3.5 * config.parts + 6 * config.task.fast_prop)
    for _ in range(gemm.gemm_count):
        work.add_gemm(config, gemm.column_blocks * gemm.passes // gemm.gemm_count, warps)
        work.wavefronts += 4 * warps * (2 * config.parts - 1)


def estimate_pass_clocks(
    config: TensorConfig, spec: DeviceSpec, tiles: int, blocks: int, members: int, chunk_tiles: int
) -> float:
    """Estimate the clock cycles for `tiles` tiles per member, divided among `blocks` blocks."""
    task, total_blocks = config.task, blocks * members
    resident = min(config.compute_occupancy(spec), -(-total_blocks // spec.sm_count))
    waves = -(-total_blocks // (resident * spec.sm_count))
    rounds = -(-tiles // blocks)
    layer_count, length = len(task.arch.activations), task.arch.parameter_count
    transfers = 1 + task.training * (2 - 1 / len(config.segments))
    chunk_clocks = LAYER_LOAD_CLOCKS * layer_count + WEIGHT_CLOCKS * length / config.threads
    chunks = -(-rounds // chunk_tiles)
    partial_bytes = task.training * 4 * length * total_blocks * chunks / spec.sm_count
    round_clocks = _estimate_round_clocks(config, spec, resident)
    block_clocks = rounds * round_clocks + chunks * transfers * chunk_clocks
    return waves * block_clocks + PARTIAL_BYTE_CLOCKS * partial_bytes


def _estimate_round_clocks(config: TensorConfig, spec: DeviceSpec, resident: int) -> float:
    """Estimate the clock cycles in which each of `resident` blocks processes one tile."""
    work, warps = count_tile_work(config), config.threads // WARP
    tensor_clocks = work.mma_count * warps
    if config.instruction == "mma":
        tensor_clocks *= MMA_CLOCKS.get(spec.sm_version, GEFORCE_MMA_CLOCKS)
    latency = INSTRUCTION_LATENCY * work.instructions + MMA_LATENCY * tensor_clocks
    latency += GEMM_LATENCY * work.gemms * (config.instruction == "wgmma")
    latency += TILE_LATENCY * work.stages
    memory_slowdown = 1 if spec.sm_version in MMA_CLOCKS else GEFORCE_MEMORY_SLOWDOWN
    busy = (
        ISSUE_CLOCKS * work.instructions * warps / 4,
        WAVEFRONT_CLOCKS * work.wavefronts * warps,
        GLOBAL_BYTE_CLOCKS * work.global_bytes * warps * memory_slowdown,
        2 * work.sfu_ops * warps,
        tensor_clocks,
    )
    times = latency, *(resident * clocks for clocks in busy)
    return math.pow(sum(clocks**OVERLAP_NORM for clocks in times), 1 / OVERLAP_NORM)
