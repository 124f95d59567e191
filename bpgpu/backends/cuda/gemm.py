"""GEMM tile configurations for the layerwise path, and their cost model in clock cycles.

Tiles do not depend on the network, so a device needs at most two builds per precision.
"""

from collections.abc import Iterable, Sequence
from functools import cache
from typing import NamedTuple

from bpgpu.backends.cuda.card import KIB, DeviceSpec
from bpgpu.network.architecture import Architecture

SLICE_MULTIPLE, MIN_SLICE, MAX_SLICE = 64, 256, 8192
"""Samples per split-K slice of the weight gradient. The maximum bounds float32 summation error."""
FMA_RATES = {"wgmma": 2048.0, "mma": 768.0, "float64-mma": 100.0, "fma": 70.0}
"""Multiply-adds per SM per clock, by instruction."""
L2_BYTES_PER_CLOCK, EPILOGUE_RATE = 36.0, 8.0
"""Per SM per clock: the bytes read from the L2 cache, and the outputs that the epilogue writes."""
BLOCK_CLOCKS, STAGE_CLOCKS = 2500.0, 300.0
"""A block's latency before its first multiply, and per pipeline stage of 64 steps along K."""


class GemmShape(NamedTuple):
    """A batch of `batch_count` GEMMs of (rows, depth) by (depth, columns) matrices."""

    rows: int
    columns: int
    depth: int
    batch_count: int = 1


class TileConfig(NamedTuple):
    """A block tile of `rows` × `columns` outputs, with `occupancy` resident blocks per SM."""

    precision: str
    instruction: str
    rows: int
    columns: int
    shared_bytes: int = 0
    occupancy: int = 1

    def __str__(self) -> str:
        return f"{self.rows}x{self.columns}"

    @property
    def threads(self) -> int:
        return 2 * self.rows

    @property
    def has_tensor_cores(self) -> bool:
        return self.instruction in ("wgmma", "mma")

    @property
    def parts(self) -> int:
        return 3 if self.has_tensor_cores and self.precision == "float32" else 1

    @property
    def itemsize(self) -> int:
        """The size of an accumulator, in bytes."""
        return 8 if self.precision == "float64" else 4

    @property
    def element_bytes(self) -> int:
        """The size of one element of a packed matrix, in bytes."""
        return 2 * self.parts if self.has_tensor_cores else self.itemsize

    @property
    def max_depth(self) -> int:
        """The maximum K extent of a pipeline stage."""
        return 64 if self.has_tensor_cores else 32

    @property
    def sum_parts(self) -> int:
        """The 16-bit parts per operand in a GEMM that reduces over samples.

        With the large tile the reduction has enough terms to average out the rounding to two parts.
        """
        return min(self.parts, 2 if self.rows > 64 else 3)

    def count_tiles(self, rows: int, columns: int) -> int:
        return -(-rows // self.rows) * -(-columns // self.columns)

    def get_storage_macros(self) -> dict[str, int]:
        """Return the macros of kernels/layerwise_matrix.cuh, common to both tile sizes."""
        is_mixed = self.precision == "mixed"
        return {"TENSOR_CORES": +self.has_tensor_cores, "PARTS": self.parts, "MIXED": +is_mixed}

    def get_macros(self) -> dict[str, int]:
        return self.get_storage_macros() | {
            "WGMMA": int(self.instruction == "wgmma"),
            "FLOAT64_MMA": int(self.instruction == "float64-mma"),
            "TILE_ROWS": self.rows,
            "TILE_COLUMNS": self.columns,
            "BLOCK_THREADS": self.threads,
            "MIN_BLOCKS_PER_SM": self.occupancy,
            "SHARED_BYTES": self.shared_bytes,
            "MAX_STAGE_K": self.max_depth,
            "WGRAD_PARTS": self.sum_parts,
        }

    def estimate_clocks(
        self, spec: DeviceSpec, problems: Iterable[GemmShape], is_gradient: bool = False
    ) -> float:
        """Estimate the clock cycles of one launch that computes all `problems` on `spec`."""
        parts = self.sum_parts if is_gradient else self.parts
        terms = parts * (parts + 1) // 2
        arithmetic = self.rows * self.columns * terms / FMA_RATES[self.instruction]
        epilogue = self.rows * self.columns / EPILOGUE_RATE
        blocks, busy, max_latency = 0, 0.0, 0.0
        for rows, columns, depth, batch_count in problems:
            copied = (min(rows, self.rows) + min(columns, self.columns)) * self.element_bytes
            stages, tile_count = -(-depth // 64), self.count_tiles(rows, columns) * batch_count
            work = 64 * stages * max(arithmetic, copied / L2_BYTES_PER_CLOCK) + epilogue
            max_latency = max(max_latency, BLOCK_CLOCKS + stages * STAGE_CLOCKS + work)
            blocks, busy = blocks + tile_count, busy + tile_count * work
        waves = -(-blocks // (self.occupancy * spec.sm_count))
        return max(waves * max_latency, busy / spec.sm_count)


class SplitK(NamedTuple):
    """A split-K reduction over samples: `slice_count` slices of `length` samples each."""

    tile: TileConfig
    slice_count: int
    length: int


@cache
def list_tiles(precision: str, spec: DeviceSpec) -> tuple[TileConfig, ...]:
    """Return a small tile, for narrow layers or small batches, and a large one if it fits."""
    instruction = "wgmma" if spec.sm_version == 90 else "mma"
    if precision == "float64":
        instruction = "float64-mma"
    if spec.sm_version < 80:
        instruction = "fma"

    def fit_tile(rows: int, columns: int, occupancy: int) -> TileConfig | None:
        tile = TileConfig(precision, instruction, rows, columns, occupancy=occupancy)
        budget = min(spec.shared_per_sm // occupancy - KIB, spec.shared_per_block)
        stage, sums = (rows + columns) * tile.max_depth * tile.element_bytes, rows * (columns + 4)
        if max(sums * tile.itemsize, stage) > budget:
            return None
        return tile._replace(shared_bytes=max(sums * tile.itemsize, min(4 * stage, budget)))

    shapes = [(128, 128, 1), (128, 64, 1)]
    if precision == "mixed":  # One set of accumulators leaves registers for a larger tile.
        shapes.insert(0, (128, 256, 1) if instruction == "wgmma" else (128, 128, 2))
    small = fit_tile(64, 32, 2) or fit_tile(64, 32, 1)
    large = next(filter(None, (fit_tile(*shape) for shape in shapes)), None)
    return tuple(filter(None, (small, large)))


def choose_tile(tiles: Iterable[TileConfig], spec: DeviceSpec, problem: GemmShape) -> TileConfig:
    return min(tiles, key=lambda tile: tile.estimate_clocks(spec, [problem]))


def make_split_k(tile: TileConfig, samples: int, slice_count: int) -> SplitK:
    """Split `samples` into about `slice_count` slices, within the slice length limits."""
    slice_count = max(1, -(-samples // MAX_SLICE), min(slice_count, samples // MIN_SLICE))
    length = -(-samples // (slice_count * SLICE_MULTIPLE)) * SLICE_MULTIPLE
    return SplitK(tile, -(-samples // length), length)


def plan_wgrad(
    tiles: Sequence[TileConfig], spec: DeviceSpec, arch: Architecture, samples: int, members: int
) -> tuple[float, SplitK]:
    """Return the estimated clocks and the split-K configuration of the fastest weight gradient.

    The large tile is considered only if `samples` is at least `MIN_SLICE`.
    """
    options = []
    for tile in tiles if samples >= MIN_SLICE else tiles[:1]:
        blocks = members * sum(tile.count_tiles(*shape) for shape in arch.shapes)
        split = make_split_k(tile, samples, 2 * tile.occupancy * spec.sm_count // blocks)
        batch_count = members * split.slice_count
        problems = (GemmShape(*shape, split.length, batch_count) for shape in arch.shapes)
        options.append((tile.estimate_clocks(spec, problems, is_gradient=True), split))
    return min(options)
