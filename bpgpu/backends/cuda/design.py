"""The kernel problem (`Task`), and the FMA kernel's block size, tile size and memory layout."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import compress, product
from typing import NamedTuple, Self

from bpgpu.backends.cuda import tiling
from bpgpu.backends.cuda.card import SM_REGISTERS, DeviceSpec
from bpgpu.backends.cuda.tiling import NO_TILING, GemmKind, LayerGemm, Tiling
from bpgpu.backends.protocol import FLUSH_INTERVAL, Dataset, Job
from bpgpu.network.activations import ACTIVATIONS
from bpgpu.network.architecture import Architecture
from bpgpu.network.loss import Loss, get_default_loss

MAX_FUSED_LAYERS = 24
"""Fused kernels instantiate code per layer, so compile time grows with the layer count."""

RESERVED_REGISTERS, LAYER_REGISTERS = 34, 4
"""Registers per thread for row indices and metric sums; and for each layer's addresses."""

UNROLL_FMAS = 512
"""FMAs in the unrolled body of a GEMM loop. Deep networks use fewer, to limit code size."""


class Task(NamedTuple):
    """The problem that a kernel is specialized for.

    Parameters
    ----------
    arch : Architecture
        The layer sizes and activations, as in `Network.layout`.
    precision : {"float32", "float64", "mixed"}, default "float32"
        The arithmetic precision.
    training : bool, default True
        True for training (forward and backward), False for inference.
    fast_prop : bool, default False
        Whether the gradient includes the FAST-Prop term.
    loss : Loss, optional
        The loss function. The default follows from the output activation.
    target_width : int, default 0
        The number of target columns. 0 means the number of outputs.
    seed_count : int, optional
        If not None, the pass has derivatives with respect to the inputs, for this many seeds.

    Examples
    --------
    >>> import bpgpu
    >>> from bpgpu.backends.cuda.design import Task
    >>> task = Task(bpgpu.Network([16, 64, 1], seed=0).layout, "float64")
    >>> task.precision, task.training
    ('float64', True)
    """

    arch: Architecture
    precision: str = "float32"
    training: bool = True
    fast_prop: bool = False
    loss: Loss | None = None
    target_width: int = 0
    seed_count: int | None = None

    @classmethod
    def from_job(cls, job: Job, dataset: Dataset | None = None) -> Self:
        """Return the training task of `job`, on `dataset` or by default on its own."""
        arch, dataset = job.architecture, dataset or job.dataset
        seed_count = None if dataset.target_jacobian is None else arch.sizes[-1]
        target_width = dataset.targets.shape[1]
        return cls(arch, job.precision, True, job.fast_prop, job.loss, target_width, seed_count)

    @property
    def is_mixed(self) -> bool:
        return self.precision == "mixed"

    @property
    def itemsize(self) -> int:
        """The size of a weight, a bias or an accumulator, in bytes."""
        return 8 if self.precision == "float64" else 4

    @property
    def loss_code(self) -> int:
        return (self.loss or get_default_loss(self.arch.activations[-1])).code

    def get_constants(self, threads: int, registers: int) -> dict[str, int]:
        """Return the compile-time constants common to the FMA and tensor-core kernels."""
        return {
            "BLOCK_THREADS": threads,
            "MIN_BLOCKS_PER_SM": min(SM_REGISTERS // (threads * registers), 1024 // threads, 16),
            "IS_TRAINING": self.training,
            "FAST_PROP_ENABLED": self.fast_prop,
            "LOSS_KIND": self.loss_code,
            "TARGET_WIDTH": self.target_width or self.arch.sizes[-1],
            "PARAMETER_COUNT": self.arch.parameter_count,
        }


class Arena:
    """A bump allocator whose offsets are multiples of `alignment`."""

    def __init__(self, alignment: int = 16) -> None:
        self.size, self._alignment = 0, alignment

    def allocate(self, size: int) -> int:
        start = self.size
        self.size += -(-size // self._alignment) * self._alignment
        return start


class SharedOffsets(NamedTuple):
    """Byte offsets into shared memory. Each list has one entry per layer, including the inputs."""

    weights: list[int]
    biases: list[int]
    activations: list[int]
    deltas: list[int]
    layer_bytes: list[int]
    scratch: range
    fast_prop: int
    size: int


@dataclass(frozen=True)
class FmaConfig:
    """The compile-time configuration of the FMA kernel.

    A block of `threads` threads, with `registers` registers each, processes `tile` samples at a
    time. With `streams_weights` ("streamed" in the plan text), weights are loaded from global
    memory one layer at a time. With `offloads` ("offloaded"), activations are stored in global
    memory between the forward and backward passes. "spilled" means that `spill_count` is positive.
    """

    task: Task
    threads: int
    tile: int
    registers: int
    streams_weights: bool
    offloads: bool

    def __str__(self) -> str:
        flags = self.streams_weights, self.offloads, self.spill_count > 0
        modes = list(compress(("streamed", "offloaded", "spilled"), flags)) or ["on-chip"]
        sizes = f"threads={self.threads} tile={self.tile} registers={self.registers}"
        return " ".join(["fused", sizes, *modes])

    @property
    def name(self) -> str:
        return "fused_pass" if self.task.training else "fused_inference"

    @cached_property
    def widths(self) -> list[int]:
        return [tiling.pad_width(units) for units in self.task.arch.sizes]

    @cached_property
    def offsets(self) -> SharedOffsets:
        task, arena, widths = self.task, Arena(), self.widths
        matrices = [0, *map(self._get_weight_bytes, widths[1:], widths)]
        weights = [arena.allocate(0 if self.streams_weights else size) for size in matrices]
        arena.allocate(self.streams_weights * max(matrices))
        biases = [0, *(arena.allocate(width * task.itemsize) for width in widths[1:])]
        fast_prop = arena.allocate(task.fast_prop * self.tile * task.itemsize)

        start, sizes = arena.size, [self._get_activation_bytes(width) for width in widths]
        hidden = task.arch.activations[:-1]
        flags = [0, *(task.fast_prop or ACTIVATIONS[name].stores_derivative for name in hidden), 0]
        extras = [task.training * flag * size for flag, size in zip(flags, sizes, strict=True)]
        totals = [size + extra for size, extra in zip(sizes, extras, strict=True)]
        if self.offloads or not task.training:  # Odd and even layers alternate between two buffers.
            buffers = arena.allocate(max(totals[::2])), arena.allocate(max(totals[1::2]))
            activations = [buffers[layer % 2] for layer in range(len(totals))]
        else:
            activations = [arena.allocate(size) for size in totals]
        deltas = [offset + extra for offset, extra in zip(activations, extras, strict=True)]
        scratch = range(start, arena.size)
        per_layer = weights, biases, activations, deltas, totals
        return SharedOffsets(*per_layer, scratch, fast_prop, arena.size)

    @cached_property
    def tilings(self) -> list[list[Tiling]]:
        """The thread tilings, indexed by layer and `GemmKind`.

        Larger thread tiles leave fewer registers for the gradient accumulators.
        """
        unreserved = self.registers - _count_reserved_registers(self.task)
        usable, choices = unreserved // (self.task.itemsize // 4), []
        for max_sums in 64, 32, 16:
            operands = max_sums // 2 + 16
            if (budget := usable - max_sums - operands) >= 0:
                choices.append(self._choose_tilings(max_sums, budget))
        return min(choices, key=lambda table: sum(entry.cost for row in table for entry in row))

    @property
    def shared_bytes(self) -> int:
        return self.offsets.size

    @property
    def spill_count(self) -> int:
        """The number of gradient accumulators per thread that are spilled to the workspace."""
        return sum(entry.accumulators for row in self.tilings for entry in row if entry.spills)

    @property
    def offload_bytes(self) -> list[int]:
        """The bytes that each layer offloads to global memory. The last two layers stay on chip."""
        return [*(self.offloads * size for size in self.offsets.layer_bytes[:-2]), 0, 0]

    @property
    def workspace_bytes(self) -> int:
        """The global memory per block, in bytes."""
        return self.spill_count * self.threads * self.task.itemsize + sum(self.offload_bytes)

    @property
    def flush_tiles(self) -> int:
        """The number of tiles between flushes of the float32 accumulators to float64.

        A thread accumulates samples sequentially, so it flushes at half the backend's sample limit:
        the sum of 1,024 equal terms can have a relative error of 1.2e-5.
        """
        entries = (entry for row in self.tilings for entry in row[GemmKind.WGRAD :])
        groups = (entry.groups for entry in entries if entry.groups)
        return FLUSH_INTERVAL // 2 * min([self.threads, self.tile, *groups]) // self.tile

    @property
    def sweep_count(self) -> float:
        """How many times a tile runs each GEMM of `tilings`."""
        return 1

    def has_dgrad(self, layer: int) -> bool:
        """Return whether the kernel backpropagates through the weights of `layer`."""
        return self.task.training and layer > 1

    def compute_occupancy(self, spec: DeviceSpec) -> int:
        return spec.compute_occupancy(self.threads, self.registers, self.shared_bytes)

    def get_macros(self) -> dict[str, object]:
        return {"MIXED": int(self.task.is_mixed), "LAYER_TABLE": list(self._iter_layer_table())}

    def get_constants(self) -> dict[str, int]:
        """Return the compile-time constants of kernels/plan.cuh, except for the layer table."""
        task, offsets = self.task, self.offsets
        gradients = (entry for row in self.tilings for entry in row[GemmKind.WGRAD :])
        unrolled = max(UNROLL_FMAS // 4, UNROLL_FMAS >> len(self.widths) // 6)
        return {
            **task.get_constants(self.threads, self.registers),
            "TILE_SAMPLES": self.tile,
            "STREAM_WEIGHTS": self.streams_weights,
            "REGISTER_ACCUMULATOR_COUNT": sum(entry.registers for entry in gradients),
            "WORKSPACE_BYTES": self.workspace_bytes,
            "FLUSH_TILES": self.flush_tiles,
            "MAX_UNROLLED_FMAS": unrolled * 4 // task.itemsize,
            "SCRATCH_OFFSET": offsets.scratch.start,
            "SCRATCH_ELEMENTS": len(offsets.scratch) // task.itemsize,
            "FAST_PROP_FACTORS_OFFSET": offsets.fast_prop,
        }

    def _iter_layer_table(self) -> Iterator[list[object]]:
        """Yield the initializer of each `Layer` struct in kernels/plan.cuh."""
        arch, offsets, used = self.task.arch, self.offsets, {False: 0, True: 0}
        offload_offset = self.spill_count * self.threads * self.task.itemsize
        for layer, (row, size) in enumerate(zip(self.tilings, self.offload_bytes, strict=True)):
            entries = []
            for kind, entry in enumerate(row):
                start = used[entry.spills]
                entries.append([entry.rows, entry.columns, entry.groups, entry.spills, start])
                used[entry.spills] += entry.accumulators * (kind >= GemmKind.WGRAD)
            activation = ("linear", *arch.activations)[layer].upper()
            yield [
                *(arch.sizes[layer], self.widths[layer], activation, (0, *arch.offsets)[layer]),
                *(column[layer] for column in offsets[:4]),
                *(offload_offset, size, entries),
            ]
            offload_offset += size

    def _choose_tilings(self, max_sums: int, budget: int) -> list[list[Tiling]]:
        def make_gemm(kind: GemmKind, layer: int) -> LayerGemm:
            units, fan_in = self.widths[layer], self.widths[layer - 1]
            return LayerGemm(kind, units, fan_in, self.tile, self.threads)

        layers = range(1, len(self.widths))
        table = [[NO_TILING] * len(GemmKind) for _ in self.widths]
        for kind, layer in product((GemmKind.FPROP, GemmKind.DGRAD), layers):
            if kind == GemmKind.FPROP or self.has_dgrad(layer):
                table[layer][kind] = tiling.choose_tiling(make_gemm(kind, layer), max_sums)
        if self.task.training:
            keys = list(product((GemmKind.WGRAD, GemmKind.BGRAD), layers))
            chosen = tiling.allocate_registers([make_gemm(*key) for key in keys], max_sums, budget)
            for (kind, layer), entry in zip(keys, chosen, strict=True):
                table[layer][kind] = entry
        return table

    def _get_weight_bytes(self, units: int, fan_in: int) -> int:
        return self.task.itemsize * units * (fan_in + (fan_in % 4 == 0))

    def _get_activation_bytes(self, width: int) -> int:
        return self.tile * self.task.itemsize * (width + 4 * (width % 8 == 0))


def _count_reserved_registers(task: Task) -> int:
    return RESERVED_REGISTERS + LAYER_REGISTERS * min(len(task.arch.activations), 12)


def iter_fma_configs(task: Task, spec: DeviceSpec) -> Iterator[FmaConfig]:
    """Yield every FMA configuration for `task` that fits the limits of `spec`."""
    layer_count = len(task.arch.activations)
    if layer_count > MAX_FUSED_LAYERS:
        return
    stream_options = (False, True) if layer_count > 1 else (False,)
    offload_options = (False, True) if layer_count > 2 and task.training else (False,)
    for shape, *options in product(iter_block_shapes(task), stream_options, offload_options):
        if (config := FmaConfig(task, *shape, *options)).compute_occupancy(spec):
            yield config


def iter_block_shapes(task: Task) -> Iterator[tuple[int, int, int]]:
    """Yield the (threads, tile, registers) that the FMA kernels support for `task`."""
    min_registers = _count_reserved_registers(task) + 12 * task.itemsize
    register_limits = [limit for limit in (128, 168, 255) if limit >= min_registers]
    for threads, tile in product((32, 64, 128, 256, 512), (16, 32, 64, 128, 256, 512)):
        if threads // 8 <= tile <= 2 * threads:
            yield from ((threads, tile, registers) for registers in register_limits)
