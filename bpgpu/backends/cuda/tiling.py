"""Thread tilings for the FMA kernel's GEMMs. kernels/plan.cuh defines the operands.

Costs are estimates, in issue slots per warp per tile of samples.
"""

from collections.abc import Sequence
from enum import IntEnum
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

WARP = 32

LOAD_SLOTS = 8
"""A 16-byte load occupies shared memory for two clocks, or eight issue slots of four schedulers."""
SPILL_SLOTS, FLUSH_SLOTS, SETUP_SLOTS = 16, 1.5, 30
"""Issue slots to spill and reload one accumulator through L2, to flush one accumulator, and to set
up one thread tile.
"""
GROUP_SLOTS = 0.2
"""Issue slots per sample added to an accumulator, since more samples mean more frequent flushes."""


class GemmKind(IntEnum):
    """The GEMMs of a layer: forward, data gradient, weight gradient and bias gradient."""

    FPROP = 0
    DGRAD = 1
    WGRAD = 2
    BGRAD = 3


class LayerGemm(NamedTuple):
    """One GEMM of a layer with padded sizes, for `tile` samples and a block of `threads`."""

    kind: GemmKind
    units: int
    fan_in: int
    tile: int
    threads: int

    @property
    def extents(self) -> tuple[int, int, int]:
        """The GEMM dimensions (M, N, K)."""
        return (
            (self.tile, self.units, self.fan_in),
            (self.tile, self.fan_in, self.units),
            (self.units, self.fan_in, self.tile),
            (self.units, 1, self.tile),
        )[self.kind]


class Tiling(NamedTuple):
    """A thread tile of `rows` × `columns` outputs, with K split among `groups` thread groups.

    `accumulators` is the count per thread over all passes. If `spills`, they are stored in global
    memory between tiles.
    """

    cost: float
    rows: int
    columns: int
    groups: int
    accumulators: int
    spills: bool = False

    @property
    def registers(self) -> int:
        """The number of accumulators that stay in registers between tiles."""
        return 0 if self.spills else self.accumulators


NO_TILING = Tiling(0.0, 0, 0, 0, 0)


def pad_width(units: int) -> int:
    """Return the padded width in shared memory of a layer with `units` units."""
    step = 1 if units <= 2 else 4 if units <= 28 else 8
    return -(-units // step) * step


@lru_cache(4096)
def choose_tiling(gemm: LayerGemm, max_sums: int) -> Tiling:
    """Return the fastest tiling of an FPROP or DGRAD `gemm` with up to `max_sums` accumulators."""
    return min(_list_tilings(gemm, max_sums))


def allocate_registers(gemms: Sequence[LayerGemm], max_sums: int, budget: int) -> list[Tiling]:
    """Choose a tiling for each of `gemms`, with at most `budget` accumulators in registers overall.

    Start from the fastest tilings, and greedily free the registers with the lowest marginal cost.
    """
    frontiers = [_list_pareto_tilings(gemm, max_sums) for gemm in gemms]
    chosen = [frontier[0] for frontier in frontiers]
    used = sum(tiling.registers for tiling in chosen)
    steps = (
        (_get_marginal_cost(larger, smaller), -smaller.registers, index, smaller)
        for index, frontier in enumerate(frontiers)
        for larger, smaller in pairwise(frontier)
    )
    for *_, index, smaller in sorted(steps):
        if used <= budget:
            break
        used -= chosen[index].registers - smaller.registers
        chosen[index] = smaller
    return chosen


def _get_marginal_cost(larger: Tiling, smaller: Tiling) -> float:
    return (smaller.cost - larger.cost) / (larger.registers - smaller.registers)


@lru_cache(4096)
def _list_pareto_tilings(gemm: LayerGemm, max_sums: int) -> list[Tiling]:
    """List tilings by decreasing registers and increasing marginal cost.

    The last tiling spills all of its accumulators.
    """
    tilings = _list_tilings(gemm, max_sums)
    tilings = [t._replace(cost=t.cost + FLUSH_SLOTS * t.accumulators) for t in tilings]
    spilled = min(t._replace(cost=t.cost + SPILL_SLOTS * (t.accumulators + 8)) for t in tilings)
    tilings.append(spilled._replace(spills=True))
    frontier = [min(tilings)]
    while options := [tiling for tiling in tilings if tiling.registers < frontier[-1].registers]:
        frontier.append(min(options, key=lambda tiling: _get_marginal_cost(frontier[-1], tiling)))
    return frontier


def _list_tilings(gemm: LayerGemm, max_sums: int) -> list[Tiling]:
    height, width, depth = gemm.extents
    threads, tilings = gemm.threads, []
    for rows, columns in _list_tile_shapes(gemm):
        if rows * columns > max_sums:
            continue
        tile_count, groups = height // rows * (width // columns), 1
        step_cost = _estimate_step_cost(gemm, rows, columns)
        while True:
            passes = -(-tile_count * groups // threads)
            cost = passes * (depth // groups * step_cost + SETUP_SLOTS)
            cost += (gemm.kind >= GemmKind.WGRAD) * GROUP_SLOTS * gemm.tile / groups
            tilings.append(Tiling(cost, rows, columns, groups, passes * rows * columns))
            groups *= 2
            if gemm.kind < GemmKind.WGRAD or tile_count * groups > threads or groups > depth:
                break
    return tilings


def _list_tile_shapes(gemm: LayerGemm) -> list[tuple[int, int]]:
    height, width, _ = gemm.extents
    columns = [4, 8, 12, 16, 20]
    rows = columns if gemm.kind >= GemmKind.WGRAD else [1, 2, 4, 8]
    rows = [size for size in rows if height % size == 0] or [height]
    columns = [size for size in columns if width % size == 0] or [width]
    return [(m, n) for m in rows for n in columns]


def _estimate_step_cost(gemm: LayerGemm, rows: int, columns: int) -> float:
    """Estimate the issue slots per K step: max(FMA time, shared memory time) plus overhead."""
    b_elements = columns * (gemm.kind != GemmKind.BGRAD)
    if gemm.kind >= GemmKind.WGRAD:
        loads: float = -(-rows // 4) + -(-b_elements // 4)
    else:
        loads = (rows + b_elements) / min(4, gemm.extents[2])
    return max(rows * columns + loads, LOAD_SLOTS * loads) + 2 * loads
