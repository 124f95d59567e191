"""The tensor-core kernel's configuration: block size, segments and shared memory layout.

kernels/tensor_plan.cuh defines segments, sweeps and stages.
"""

from collections import ChainMap
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

from bpgpu.backends.cuda.card import DeviceSpec
from bpgpu.backends.cuda.design import Arena, Task
from bpgpu.backends.cuda.tiling import WARP
from bpgpu.backends.protocol import METRIC_COUNT, METRIC_SUM_COUNT
from bpgpu.network.activations import ACTIVATIONS

MAX_CHUNK_TILES = 128
"""The maximum number of tiles that a thread accumulates in float32 between flushes."""
MAX_FLUSHES = 256
"""The maximum number of flushes into one float32 partial sum. Longer passes use more blocks."""


class SharedLayout(NamedTuple):
    """Byte offsets in shared memory."""

    buffers: tuple[dict[int, int], ...]
    """Offsets by layer of the weights and, in a segment, activations, deltas and derivatives."""
    size: int


class GradientGemm(NamedTuple):
    """A layer's weight-gradient GEMM: `passes` of `tile` rows by `column_blocks` × 8 columns."""

    transposed: bool
    passes: int
    column_blocks: int
    accumulators: int
    """The registers per thread that hold the gradient."""

    @property
    def gemm_count(self) -> int:
        return self.passes * max(1, (self.column_blocks + 6) // 8)


@dataclass(frozen=True)
class TensorConfig:
    """The compile-time configuration of the tensor-core kernel.

    A block has `threads` threads with `registers` registers each, and `instruction` is "wgmma" or
    "mma". Segment s contains layers `bounds[s] + 1` to `bounds[s + 1]`. Each layer in `sliced` is a
    segment of its own, whose gradient is computed for `tile` units at a time.
    """

    task: Task
    instruction: str
    threads: int
    registers: int
    bounds: tuple[int, ...] = ()
    sliced: tuple[int, ...] = ()

    def __str__(self) -> str:
        sizes = f"threads={self.threads} registers={self.registers} segments={len(self.segments)}"
        return f"tensor {self.instruction} {sizes}{' sliced' * bool(self.sliced)}"

    @property
    def name(self) -> str:
        return "tensor_pass" if self.task.training else "tensor_inference"

    @property
    def tile(self) -> int:
        return self.threads // 2

    @property
    def parts(self) -> int:
        """The number of float16 values that represent one operand."""
        return 1 if self.task.is_mixed else 2

    @property
    def segments(self) -> list[tuple[int, int]]:
        return list(pairwise(self.bounds))

    @cached_property
    def column_blocks(self) -> list[int]:
        return [-(-units // 8) for units in self.task.arch.sizes]

    @cached_property
    def k_steps(self) -> list[int]:
        return [-(-units // 16) for units in self.task.arch.sizes]

    @cached_property
    def shared_bytes(self) -> int:
        return max(self.plan_segment(*segment).size for segment in self.segments)

    @property
    def tile_workspace(self) -> int:
        """The global memory for one tile's activation checkpoints, in bytes."""
        return 4 * self.threads * sum(self._list_checkpoint_words())

    @property
    def partial_pitch(self) -> int:
        """The length of a block's partial sums, rounded up to even for two-float vector stores."""
        columns = self.task.arch.parameter_count + METRIC_SUM_COUNT
        return columns + columns % 2

    @cached_property
    def sweep_bounds(self) -> list[int]:
        """The layer bounds of the forward sweeps, which merge lower segments whose weights fit."""
        sweep_bounds = list(self.bounds[:-1])
        for bound in self.bounds[1:-2]:
            index = sweep_bounds.index(bound)
            bottom, top = sweep_bounds[index - 1], sweep_bounds[index + 1]
            if self.plan_sweep(bottom, top).size <= self.shared_bytes:
                sweep_bounds.remove(bound)
        return sweep_bounds

    def compute_occupancy(self, spec: DeviceSpec) -> int:
        return spec.compute_occupancy(self.threads, self.registers, self.shared_bytes)

    def stores_derivatives(self, layer: int) -> bool:
        activations = self.task.arch.activations
        needs_derivative = self.task.training and 0 < layer < len(activations)
        return needs_derivative and ACTIVATIONS[activations[layer - 1]].stores_derivative

    def count_fragment_words(self, layer: int) -> int:
        """Return the registers per thread that hold the activations or deltas of `layer`."""
        return 4 * self.parts * self.k_steps[layer]

    def choose_gradient_gemm(self, layer: int) -> GradientGemm:
        """Return the weight-gradient GEMM of `layer`.

        An output layer's GEMM is transposed if that requires fewer registers.
        """
        fan_in, units = self.task.arch.sizes[layer - 1 : layer + 1]
        in_blocks, out_blocks = self.column_blocks[layer - 1 : layer + 1]
        passes, transposed_passes = -(-units // self.tile), -(-fan_in // self.tile)
        gemms = [GradientGemm(False, passes, in_blocks + 1, passes * (4 * in_blocks + 2))]
        if layer == len(self.column_blocks) - 1:
            accumulators = (2 * transposed_passes + 1) * min(2 * out_blocks, units)
            gemms.append(GradientGemm(True, transposed_passes, out_blocks, accumulators))
        return min(gemms, key=lambda gemm: gemm.accumulators)

    def plan_segment(self, bottom: int, top: int) -> SharedLayout:
        """Lay out shared memory for layers `bottom + 1` to `top`.

        Operands precede the weights, because a gradient GEMM reads whole passes of columns and may
        overrun its operand.
        """
        if top in self.sliced:
            return self._plan_sliced_layer(top)
        arena, training = self._plan_fixed_buffers()[0], self.task.training
        layers = range(bottom + 1, top + 1)
        stored = filter(self.stores_derivatives, layers[:-1])
        derivatives = {layer: arena.allocate(self._get_operand_bytes(layer)) for layer in stored}
        operands = {
            layer: arena.allocate(training * self._get_operand_bytes(layer))
            for layer in range(bottom, top + 1)
        }
        weights = {layer: arena.allocate(self._get_weight_bytes(layer)) for layer in layers}
        size = arena.size
        for layer in layers if training else ():
            gemm = self.choose_gradient_gemm(layer)
            operand = layer - gemm.transposed
            last_part = self._get_operand_bytes(operand) // self.parts * (self.parts - 1)
            size = max(size, operands[operand] + last_part + 2 * gemm.passes * self.tile**2)
        activations = {layer - 1: operands[layer - 1] for layer in layers}
        deltas = {layer: operands[layer] for layer in layers}
        return SharedLayout((weights, activations, deltas, derivatives), size)

    def plan_sweep(self, bottom: int, top: int) -> SharedLayout:
        arena = self._plan_fixed_buffers()[0]
        layers = range(bottom + 1, top + 1)
        weights = {layer: arena.allocate(self._get_weight_bytes(layer)) for layer in layers}
        return SharedLayout((weights,), arena.size)

    def get_macros(self) -> dict[str, object]:
        """Return the tables and switches of kernels/tensor_plan.cuh."""
        arch = self.task.arch
        buffers = [self.plan_segment(*segment).buffers for segment in self.segments]
        sweeps = (self.plan_sweep(*pair).buffers[0] for pair in pairwise(self.sweep_bounds))
        offsets = [ChainMap(*maps) for maps in (sweeps, *zip(*buffers, strict=True))]
        checkpoints = list(accumulate(self._list_checkpoint_words(), initial=0))
        table = [
            [
                *(units, ("linear", *arch.activations)[layer].upper(), (0, *arch.offsets)[layer]),
                *(mapping.get(layer, 0) for mapping in offsets),
                checkpoints[layer] if layer in self.bounds[1:-1] else -1,
                layer > 0 and self.choose_gradient_gemm(layer).transposed,
                layer in self.sliced,
            ]
            for layer, units in enumerate(arch.sizes)
        ]
        return {
            "WGMMA": int(self.instruction == "wgmma"),
            "LAYER_TABLE": table,
            "SEGMENT_TABLE": list(self.bounds),
            "SWEEP_TABLE": self.sweep_bounds,
        }

    def get_constants(self) -> dict[str, int]:
        return {
            **self.task.get_constants(self.threads, self.registers),
            **self._plan_fixed_buffers()[1],
            "PARTS": self.parts,
            "PARTIAL_PITCH": self.partial_pitch,
            "CHECKPOINT_WORDS": sum(self._list_checkpoint_words()),
        }

    def _plan_sliced_layer(self, layer: int) -> SharedLayout:
        """Lay out a sliced `layer`. Its weights alias its operands, which another stage uses."""
        arena, weights = self._plan_fixed_buffers()[0], self.plan_sweep(layer - 1, layer)
        activations = {layer - 1: arena.allocate(self._get_operand_bytes(layer - 1))}
        deltas = {layer: arena.allocate(self.parts * (self.tile + 8) * 2 * self.tile)}
        size = max(arena.size, weights.size)
        return SharedLayout((*weights.buffers, activations, deltas, {}), size)

    def _plan_fixed_buffers(self) -> tuple[Arena, dict[str, int]]:
        """Allocate the buffers whose offsets are the same in every segment."""
        arena, warps = Arena(128), self.threads // WARP
        mask_words = (len(self.column_blocks) + self.column_blocks[0] + 15) // 16
        return arena, {
            "AMAX_OFFSET": arena.allocate(2 * warps * 4),
            "METRIC_SUMS_OFFSET": arena.allocate(warps * METRIC_COUNT * 8),
            "INVERSE_SCALES_OFFSET": arena.allocate(MAX_CHUNK_TILES * 4),
            "RANGE_MASKS_OFFSET": arena.allocate((self.parts - 1) * 2 * mask_words * warps * 16),
        }

    def _get_weight_bytes(self, layer: int) -> int:
        matrix_bytes = 512 * self.k_steps[layer] * self.k_steps[layer - 1]
        return self.parts * matrix_bytes + 64 * self.k_steps[layer]

    def _get_operand_bytes(self, layer: int) -> int:
        return self.parts * (self.column_blocks[layer] + 1) * 16 * self.tile

    def _list_checkpoint_words(self) -> list[int]:
        return [
            (layer in self.bounds[1:-1])
            * self.count_fragment_words(layer)
            * (1 + self.stores_derivatives(layer))
            for layer in range(len(self.column_blocks))
        ]
