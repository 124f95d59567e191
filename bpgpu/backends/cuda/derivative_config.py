"""The configuration of kernels/derivative_pass.cu."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from bpgpu.backends.cuda.card import DeviceSpec
from bpgpu.backends.cuda.design import Arena, FmaConfig, SharedOffsets, Task, iter_block_shapes
from bpgpu.network.activations import ACTIVATIONS

MAX_BLOCK_BYTES = 1 << 30
"""The limit on a block's working memory, whose offsets are 32-bit integers."""
GLOBAL_SHAPES = (256, 64, 168), (256, 32, 255)
"""(threads, tile, registers) of the blocks whose working memory is global."""


@dataclass(frozen=True)
class DerivativeConfig(FmaConfig):
    """With `offloads`, the weights and all planes are in global memory ("global" in the plan text).

    That is several times slower than shared memory, but fits any network.
    """

    def __str__(self) -> str:
        text = super().__str__().replace("offloaded", "global")
        return text.replace("fused", "derivatives")

    @property
    def name(self) -> str:
        return "derivative_pass"

    @property
    def offsets(self) -> SharedOffsets:
        return self._layout[0]

    @property
    def shared_bytes(self) -> int:
        return 16 if self.offloads else self.offsets.size

    @property
    def offload_bytes(self) -> list[int]:
        return [0] * len(self.widths)

    @property
    def workspace_bytes(self) -> int:
        subset_count = 2 if self.task.training else 1
        return super().workspace_bytes + self.offloads * subset_count * self.offsets.size

    @property
    def sweep_count(self) -> float:
        """The GEMMs per layer, relative to one each of FPROP, DGRAD and (in training) WGRAD."""
        seeds = self.task.seed_count or 0
        return 1 + seeds if self.task.training else (1 + seeds) / 2

    def has_dgrad(self, layer: int) -> bool:
        return True

    def get_macros(self) -> dict[str, object]:
        macros = super().get_macros() | {"PLANE_TABLE": self._layout[1]}
        return macros | ({"GLOBAL_BLOCK_MEMORY": 1} if self.offloads else {})

    def get_constants(self) -> dict[str, int]:
        constants = {"SEED_COUNT": self.task.seed_count or 0, "HAS_TANGENTS": self._has_tangents}
        constants["BLOCK_MEMORY_OFFSET"] = super().workspace_bytes
        constants["BLOCK_MEMORY_BYTES"] = self.offsets.size
        return super().get_constants() | constants

    @property
    def _has_tangents(self) -> bool:
        return self.task.training and bool(self.task.seed_count)

    @cached_property
    def _layout(self) -> tuple[SharedOffsets, list[list[int]]]:
        """The offsets of `plan.cuh`, and each layer's `PlaneOffsets` of `derivative_sweeps.cuh`."""
        task, arena, widths = self.task, Arena(), self.widths
        weights = [0, *map(arena.allocate, map(self._get_weight_bytes, widths[1:], widths))]
        biases = [0, *(arena.allocate(width * task.itemsize) for width in widths[1:])]
        hidden = [ACTIVATIONS[name].stores_derivative for name in task.arch.activations[:-1]]
        start, activations, deltas, planes = arena.size, [], [], []
        for layer, stores_y in enumerate([False, *hidden, False]):
            size = self._get_activation_bytes(widths[layer])
            x, e = arena.allocate(size), arena.allocate(size)
            has_tangents = self._has_tangents and layer > 0
            y = arena.allocate(size) if stores_y else x
            tangents = arena.allocate(size) if has_tangents else e
            sources = arena.allocate(size) if has_tangents and task.seed_count != 1 else e
            activations.append(x)
            deltas.append(e)
            planes.append([y, tangents, sources])
        scratch = range(start, arena.size)
        return SharedOffsets(
            weights, biases, activations, deltas, [], scratch, 0, arena.size
        ), planes


def iter_derivative_configs(task: Task, spec: DeviceSpec) -> Iterator[DerivativeConfig]:
    """Yield every configuration for `task` that fits the limits of `spec`."""
    for shape in iter_block_shapes(task):
        configs = [DerivativeConfig(task, *shape, False, False)]
        configs += [DerivativeConfig(task, *shape, False, True)] * (shape in GLOBAL_SHAPES)
        for config in configs:
            if config.compute_occupancy(spec) and config.offsets.size <= MAX_BLOCK_BYTES:
                yield config
