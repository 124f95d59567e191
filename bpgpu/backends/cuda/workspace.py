"""The memory layout of one member's workspace on the layerwise path."""

from typing import NamedTuple

from bpgpu.backends.cuda.design import Arena, Task
from bpgpu.backends.cuda.gemm import TileConfig
from bpgpu.backends.cuda.launch import THREADS
from bpgpu.backends.protocol import METRIC_COUNT
from bpgpu.network.activations import ACTIVATION_CODES, ACTIVATIONS
from bpgpu.network.architecture import Architecture

MAX_NARROW_OUTPUTS = 64


class Workspace(NamedTuple):
    """A workspace layout of `size` bytes.

    `table` holds the `Header` and `Layer` structs of kernels/layerwise_chunk.cuh.
    """

    table: list[int]
    size: int


def count_lanes(arch: Architecture) -> int:
    """Return the number of threads that process one sample's outputs."""
    return 8 if arch.sizes[-1] <= MAX_NARROW_OUTPUTS else 32


def count_vectors(rows: int, columns: int) -> int:
    """Return the number of 8-element vectors in a packed `rows` × `columns` matrix."""
    return -(-rows // 8) * -(-columns // 8) * 8


def count_matrix_bytes(tile: TileConfig, rows: int, columns: int) -> int:
    return 8 * count_vectors(rows, columns) * tile.element_bytes


def plan_workspace(task: Task, tile: TileConfig, capacity: int, members: int = 1) -> Workspace:
    """Lay out the workspace for chunks of `capacity` samples. Inference alternates two buffers."""
    arch, arena, capacity = task.arch, Arena(128), -(-capacity // 8) * 8
    sizes, last = arch.sizes, len(arch.shapes)
    layer_bytes = [count_matrix_bytes(tile, capacity, units) for units in sizes]
    if task.training:
        activations = [arena.allocate(size) for size in layer_bytes[:-1]]
    else:
        buffers = [arena.allocate(max(layer_bytes[parity:-1:2], default=0)) for parity in range(2)]
        activations = [buffers[layer % 2] for layer in range(last)]
    layers = [sizes[0], 0, 0, 0, activations[0], 0, 0]
    for layer, name in enumerate(arch.activations, start=1):
        delta_bytes = task.training * layer_bytes[layer]
        layers += [
            *(sizes[layer], ACTIVATION_CODES[name], arch.offsets[layer - 1]),
            arena.allocate(count_matrix_bytes(tile, *arch.shapes[layer - 1])),
            activations[layer] if layer < last else 0,
            arena.allocate(delta_bytes * (layer < last and ACTIVATIONS[name].stores_derivative)),
            arena.allocate(delta_bytes),
        ]
    logits = arena.allocate(capacity * sizes[-1] * task.itemsize)
    block_samples = THREADS // count_lanes(arch)
    metrics = arena.allocate(-(-capacity // block_samples) * METRIC_COUNT * task.itemsize)
    header = [members, last, arch.parameter_count, arena.size, logits, metrics, block_samples]
    return Workspace(header + layers, arena.size)
