"""The planner: selects a kernel and launch configuration for a network, workload and device.

The ranking is a pure function of those three. It uses cost models in clock cycles: this module's
for the FMA kernels, `tensor_costs` for tensor cores, and `gemm` for the layerwise path.
docs/cuda.md describes how they were fitted. A plan stored by `bpgpu tune` takes precedence.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import NamedTuple, cast

from bpgpu.backends.cuda import gemm
from bpgpu.backends.cuda.card import DeviceSpec
from bpgpu.backends.cuda.derivative_config import iter_derivative_configs
from bpgpu.backends.cuda.design import FmaConfig, Task, iter_fma_configs
from bpgpu.backends.cuda.gemm import MAX_SLICE, GemmShape, TileConfig
from bpgpu.backends.cuda.stored_plans import find_stored_kernel
from bpgpu.backends.cuda.tensor_config import MAX_CHUNK_TILES, MAX_FLUSHES, TensorConfig
from bpgpu.backends.cuda.tensor_costs import estimate_pass_clocks
from bpgpu.backends.cuda.tensor_segments import iter_tensor_configs
from bpgpu.backends.cuda.tiling import WARP
from bpgpu.backends.cuda.workspace import plan_workspace
from bpgpu.backends.protocol import METRIC_SUM_COUNT
from bpgpu.errors import BackendError, InputError

PHASE_CLOCKS, FETCH_CLOCKS = 115, 275
"""The latency of a barrier, and of a global memory load."""
LAUNCH_CLOCKS, LAYER_LAUNCH_CLOCKS = 12_000, 4_000
"""The overhead of a launch in a CUDA graph: for a fused kernel, and for a layerwise one."""
FMA_CLOCKS, LONE_WARP_CLOCKS, UPDATE_CLOCKS = 0.97, 0.95, 10.0
"""Clocks per issue slot of a saturated scheduler and of a single warp; and per parameter update."""
HALF_RATE_SM_VERSIONS = 75, 80
"""The compute capabilities that have half as many float32 lanes per SM as the others."""
UNIT_SLOTS, OFFLOAD_SLOTS = 30, 35
"""Issue slots for a unit's activation, derivative and stores; and to offload or reload 16 bytes."""
FLUSH_CLOCKS = 70
"""Clocks per gradient accumulator that a thread flushes."""
MEMORY_BYTES, LAYER_MEMORY_BYTES = 6.4, 12.5
"""Global memory bandwidth in bytes per SM per clock: for the FMA kernel, and for layerwise ones."""
NEW_SHAPE_CLOCKS = 8e9
"""The cost of planning, compiling and self-testing a new shape: 4.5 s, measured on an H200."""
GLOBAL_OPERAND_FACTOR = 4
"""The assumed slowdown of a GEMM whose operands are in global memory."""
MAX_CHUNK_BYTES = 1 << 29
"""The maximum size of the layerwise workspace, and of the segments' activation checkpoints."""
CHECKPOINT_TILES = 32
"""Tiles per chunk, for a network with more than one segment."""

FmaCost = tuple[FmaConfig, float, float]
"""An FMA configuration, and a warp's issue slots and stall cycles per tile."""

_plan_filter: ContextVar[str] = ContextVar("plan_filter", default="")


class Plan(NamedTuple):
    """A kernel choice and its launch configuration.

    Attributes
    ----------
    clocks : float
        The estimated duration of one pass, in GPU clock cycles.
    memory : int
        The workspace size, in bytes.
    config : FmaConfig, TensorConfig or None
        The fused kernel, or None for the layerwise path.
    blocks : int
        The fused kernel's blocks per member.
    chunk : int
        Samples per chunk on the layerwise path; tiles per block and chunk on tensor cores.
    group : int
        The members that the layerwise path processes together.
    fallback : FmaConfig or None
        For float32 on tensor cores, the kernel that recomputes blocks with out-of-range values.
    tiles : tuple of TileConfig
        The GEMM tiles of the layerwise path.
    """

    clocks: float
    memory: int
    config: FmaConfig | TensorConfig | None = None
    blocks: int = 1
    chunk: int = 0
    group: int = 0
    fallback: FmaConfig | None = None
    tiles: tuple[TileConfig, ...] = ()

    @property
    def configs(self) -> list[FmaConfig | TensorConfig]:
        """The fused kernel configurations, in launch order."""
        return [config for config in (self.config, self.fallback) if config]

    @property
    def block_workspace(self) -> int:
        """The global memory per block of a fused plan, in bytes."""
        if isinstance(self.config, TensorConfig):
            fallback = self.fallback.workspace_bytes if self.fallback else 0
            return max(self.chunk * self.config.tile_workspace, fallback)
        return self.config.workspace_bytes if self.config else 0

    @property
    def kernel(self) -> str:
        """The plan text, without the fields that depend on the workload size."""
        return str(self.config or "layerwise")

    def __str__(self) -> str:
        if self.config is None:
            tiles = ",".join(map(str, self.tiles))
            return f"layerwise tiles={tiles} chunk={self.chunk} group={self.group}"
        return f"{self.config} blocks={self.blocks}"


@lru_cache(256)
def candidates(task: Task, card: DeviceSpec, patterns: int, members: int = 1) -> tuple[Plan, ...]:
    """Return every feasible plan for one pass, in order of increasing estimated time.

    This needs no GPU, and the result is cached.

    Parameters
    ----------
    task : Task
        The architecture, precision and mode (training or inference).
    card : DeviceSpec
        The device to plan for, such as `CARDS[90]`.
    patterns : int
        The number of samples per member in one pass.
    members : int, default 1
        The number of networks that run together.

    Returns
    -------
    tuple of Plan
        At least one plan. `str(plan)` describes it, and `plan.clocks` is its estimated time in GPU
        clock cycles.

    Examples
    --------
    >>> import bpgpu
    >>> from bpgpu.backends.cuda import plans
    >>> from bpgpu.backends.cuda.card import CARDS
    >>> from bpgpu.backends.cuda.design import Task
    >>> task = Task(bpgpu.Network([4, 8, 1], seed=0).layout, "float32")
    >>> ranked = plans.candidates(task, CARDS[90], patterns=1 << 20)
    >>> ranked[0].clocks <= ranked[-1].clocks
    True
    """
    samples = max(patterns, 1)
    costs = _estimate_fma_costs(task, card)
    fused = [_plan_fma_pass(cost, card, samples, members) for cost in costs]
    if task.seed_count is None:
        fused += _iter_tensor_plans(task, card, samples, members)
        plans = [plan for plan in fused if plan.memory <= card.memory // 4]
        plans.append(plan_layerwise(task, card, samples, members))
    else:
        plans = [_limit_blocks(plan, card.memory // 8) for plan in fused]
    update = task.training * UPDATE_CLOCKS * task.arch.parameter_count * members / card.sm_count
    plans = [plan._replace(clocks=plan.clocks + update) for plan in plans]
    return tuple(sorted(plans, key=lambda plan: plan.clocks))


def get_top_plans(
    task: Task, spec: DeviceSpec, samples: int, members: int, count: int
) -> list[Plan]:
    """Return the `count` best-ranked candidates, plus the best of each kernel type."""
    ranked = candidates(task, spec, samples, members)
    best_of_kind = {plan.kernel.partition(" threads")[0]: plan for plan in reversed(ranked)}
    return [plan for plan in ranked if plan in (*ranked[:count], *best_of_kind.values())]


def choose_plan(
    task: Task, spec: DeviceSpec, samples: int, members: int = 1, pass_count: int | None = None
) -> Plan:
    """Return the forced or stored plan if there is one, or else the best-ranked candidate.

    Pass `pass_count` for a shape that will not be reused. If that many passes cannot amortize
    compiling a fused kernel, the layerwise plan is returned, regardless of the kernel cache.
    """
    query = _plan_filter.get()
    kernel = query or find_stored_kernel(task, spec, max(samples, 1), members)
    if pass_count is not None and not kernel and task.seed_count is None:
        plan = plan_layerwise(task, spec, max(samples, 1), members)
        if pass_count * plan.clocks < NEW_SHAPE_CLOCKS:
            return plan
    ranked = candidates(task, spec, samples, members)
    tokens = set(query.split())
    allowed = [plan for plan in ranked if tokens <= set(str(plan).split())] if tokens else ranked
    if not ranked:
        raise BackendError(f"A {task.arch} network is too large for derivatives on a GPU.")
    if not allowed:
        raise InputError(f"No plan for {task.arch} on {spec} matches {query!r}.")
    return next((plan for plan in allowed if kernel and plan.kernel == kernel), allowed[0])


def choose_fused_plan(task: Task, spec: DeviceSpec, samples: int, members: int) -> Plan | None:
    """Return the plan of `choose_plan` if it is fused, and otherwise the best fused one, if any."""
    ranked = choose_plan(task, spec, samples, members), *candidates(task, spec, samples, members)
    return next((plan for plan in ranked if plan.config), None)


def round_batch_size(samples: int) -> int:
    """Round `samples` up to a power of two, so that batches of similar size share a plan."""
    return 1 << (samples - 1).bit_length()


@contextmanager
def forced(words: str | Plan) -> Iterator[None]:
    """Restrict the planner to matching plans, within a `with` block.

    A backend created in the block uses the best-ranked plan whose text contains all of `words`.

    Parameters
    ----------
    words : str or Plan
        Space-separated tokens of a plan's text, such as "layerwise", "fused offloaded",
        "tensor mma" or "threads=128 tile=64"; or a plan from `candidates`.

    Raises
    ------
    InputError
        When a backend is created in the block and no plan matches.

    Examples
    --------
    >>> import bpgpu
    >>> from bpgpu.backends.cuda import plans
    >>> network = bpgpu.Network([2, 8, 1], seed=0)
    >>> with plans.forced("layerwise"):
    ...     outputs = bpgpu.recall(network, [[0.0, 1.0]], backend="cuda")  # doctest: +SKIP
    """
    token = _plan_filter.set(str(words))
    try:
        yield
    finally:
        _plan_filter.reset(token)


def get_plan_filter() -> str:
    return _plan_filter.get()


@lru_cache(64)
def _estimate_fma_costs(task: Task, spec: DeviceSpec) -> list[FmaCost]:
    """Estimate the per-tile cost of each FMA configuration for `task` that fits `spec`."""
    layer_count, directions = len(task.arch.activations), 1 + task.training
    costs: list[FmaCost] = []
    iter_configs = iter_fma_configs if task.seed_count is None else iter_derivative_configs
    for config in iter_configs(task, spec):
        unit_slots = sum(config.widths[1:]) * UNIT_SLOTS + config.widths[0] * 4
        streamed = config.streams_weights * task.arch.parameter_count * task.itemsize
        offloaded = directions * (streamed + sum(config.offload_bytes))
        slots = sum(entry.cost for row in config.tilings for entry in row)
        slots += (unit_slots * config.tile + OFFLOAD_SLOTS * offloaded / 16) / config.threads + 100
        loads = directions * config.streams_weights + config.offloads + (config.spill_count > 0)
        fetches = 2 + layer_count * loads
        stalls = PHASE_CLOCKS * layer_count * (1 + 2 * task.training) + FETCH_CLOCKS * fetches
        is_global = task.seed_count is not None and config.offloads
        factor = config.sweep_count * (GLOBAL_OPERAND_FACTOR if is_global else 1)
        costs.append((config, factor * slots, factor * stalls))
    return costs


def _plan_fma_pass(
    cost: FmaCost, spec: DeviceSpec, samples: int, members: int, blocks: int = 0
) -> Plan:
    """Plan a pass of the FMA kernel with `blocks` per member, by default the fastest count."""
    config, slots, stalls = cost
    task, occupancy = config.task, config.compute_occupancy(spec)
    tiles, max_blocks = -(-samples // config.tile), occupancy * spec.sm_count
    slot_clocks = FMA_CLOCKS * (1 + (spec.sm_version in HALF_RATE_SM_VERSIONS))
    partial_bytes = task.training * 8 * task.arch.parameter_count
    setup = stalls + 10 * task.arch.parameter_count / config.threads
    flush = task.training * (FLUSH_CLOCKS * task.arch.parameter_count / config.threads + stalls)

    def estimate_clocks(blocks: int) -> float:
        resident = min(occupancy, -(-blocks * members // spec.sm_count))
        waves = -(-blocks * members // (resident * spec.sm_count))
        # A round is bound by issue throughput over all warps, or by the latency of one warp.
        busy = slot_clocks * resident * config.threads / WARP * slots / 4
        latency = LONE_WARP_CLOCKS * slots + stalls
        # The workspace is written and read once per round, from DRAM if it exceeds the L2 cache.
        offloaded = resident * config.workspace_bytes
        uncached = 2 * offloaded / MEMORY_BYTES * (2 * offloaded * spec.sm_count > spec.l2_bytes)
        per_round = math.hypot(busy, latency, uncached) + stalls / resident
        rounds = -(-tiles // blocks)
        flushes = -(-rounds // config.flush_tiles)
        traffic = 2 * blocks * members * partial_bytes / (MEMORY_BYTES * spec.sm_count)
        return waves * (rounds * per_round + flushes * flush + setup) + traffic

    counts = {min(tiles, max(1, waves * max_blocks // members)) for waves in (1, 2, 4)}
    blocks = blocks or min(sorted(counts), key=estimate_clocks)
    total = estimate_clocks(blocks) + (1 + task.training) * LAUNCH_CLOCKS
    return Plan(total, blocks * members * (partial_bytes + config.workspace_bytes), config, blocks)


def _limit_blocks(plan: Plan, max_bytes: int) -> Plan:
    """Reduce the blocks of `plan`, to no fewer than 1, until its memory is at most `max_bytes`."""
    blocks = max(1, min(plan.blocks, plan.blocks * max_bytes // max(plan.memory, 1)))
    clocks, memory = plan.clocks * plan.blocks / blocks, plan.memory // plan.blocks * blocks
    return plan._replace(clocks=clocks, memory=memory, blocks=blocks)


def _iter_tensor_plans(task: Task, spec: DeviceSpec, samples: int, members: int) -> Iterator[Plan]:
    """Yield the tensor-core plans.

    In float32, each has a fallback: the fastest FMA kernel with the same tile and block count.
    """
    partial_bytes = task.training * task.arch.parameter_count * (4 if task.is_mixed else 12)
    for config in iter_tensor_configs(task, spec):
        plan = _plan_tensor_pass(config, spec, samples, members)
        if not task.is_mixed:
            costs = (c for c in _estimate_fma_costs(task, spec) if c[0].tile == config.tile)
            fallbacks = [_plan_fma_pass(c, spec, samples, members, plan.blocks) for c in costs]
            if not fallbacks:
                continue
            fallback = cast(FmaConfig, min(fallbacks, key=lambda option: option.clocks).config)
            plan = plan._replace(clocks=plan.clocks + LAUNCH_CLOCKS, fallback=fallback)
        yield plan._replace(memory=plan.blocks * members * (partial_bytes + plan.block_workspace))


def _plan_tensor_pass(config: TensorConfig, spec: DeviceSpec, samples: int, members: int) -> Plan:
    training, tiles = config.task.training, -(-samples // config.tile)
    max_chunk = CHECKPOINT_TILES if config.tile_workspace else MAX_CHUNK_TILES

    def create_plan(blocks: int) -> Plan:
        capacity = MAX_CHUNK_BYTES // max(1, blocks * members * config.tile_workspace)
        chunk = max(1, min(max_chunk, -(-tiles // blocks), capacity))
        blocks = max(blocks, training * -(-tiles // (chunk * MAX_FLUSHES)))
        clocks = estimate_pass_clocks(config, spec, tiles, blocks, members, chunk)
        return Plan(clocks + (1 + training) * LAUNCH_CLOCKS, 0, config, blocks, chunk)

    # Fewer blocks produce fewer partial sums; more blocks reduce the tail effect of the last wave.
    occupancy = config.compute_occupancy(spec)
    totals = [n * spec.sm_count for n in (*range(1, occupancy + 1), 2 * occupancy, 4 * occupancy)]
    counts = {min(tiles, max(1, total // members)) for total in totals}
    return min(map(create_plan, sorted(counts)), key=lambda plan: plan.clocks)


def enlarge_chunk(plan: Plan, task: Task, spec: DeviceSpec, samples: int, members: int) -> Plan:
    """Enlarge the chunk of a layerwise mini-batch `plan`, to evaluate `samples` in few chunks."""
    larger = plan_layerwise(task, spec, samples, members, plan.group)
    return plan._replace(chunk=max(plan.chunk, larger.chunk), memory=plan.memory + larger.memory)


def plan_layerwise(
    task: Task, spec: DeviceSpec, samples: int, members: int, group: int = 0
) -> Plan:
    """Plan a layerwise pass. `group` defaults to the maximum that fits with one slice each."""
    arch, tiles = task.arch, gemm.list_tiles(task.precision, spec)
    partial_bytes = task.training * task.itemsize * (arch.parameter_count + METRIC_SUM_COUNT + 1)

    def count_bytes(chunk: int) -> int:
        return plan_workspace(task, tiles[0], chunk).size

    budget = min(MAX_CHUNK_BYTES, spec.memory // 16)
    slice_bytes = count_bytes(MAX_SLICE) - count_bytes(0)
    group = group or max(1, min(members, budget // count_bytes(min(samples, MAX_SLICE))))
    chunk = max(1, MAX_SLICE * budget // (group * slice_bytes))
    if chunk > MAX_SLICE:  # Each additional slice needs one gradient buffer per member.
        total_bytes = group * slice_bytes + members * partial_bytes
        chunk = max(MAX_SLICE, MAX_SLICE * budget // total_bytes)
    chunk = min(samples, chunk // 128 * 128 or chunk)

    chunk_count = -(-samples // chunk)
    rows = -(-samples // chunk_count)
    problems = [GemmShape(rows, *shape, group) for shape in arch.shapes]
    problems += [GemmShape(rows, k, n, group) for n, k in arch.shapes[1:] * task.training]
    chosen = [gemm.choose_tile(tiles, spec, problem) for problem in problems]
    pairs = zip(chosen, problems, strict=True)
    clocks = [tile.estimate_clocks(spec, [problem]) for tile, problem in pairs]
    slice_count = 0
    if task.training:
        gradient_clocks, split = gemm.plan_wgrad(tiles, spec, arch, rows, group)
        chosen, clocks = [*chosen, split.tile], [*clocks, gradient_clocks]
        slice_count = gemm.plan_wgrad(tiles, spec, arch, chunk, group)[1].slice_count
    elements = 2 * arch.sizes[0] + (2 + 5 * task.training) * sum(arch.sizes[1:])
    traffic = group * tiles[0].element_bytes * (rows * elements + 3 * arch.parameter_count)
    gpu_clocks = max(sum(clocks), traffic / (LAYER_MEMORY_BYTES * spec.sm_count))
    launches = len(clocks) + 2 + task.training * (2 + task.is_mixed)
    total = chunk_count * -(-members // group) * (gpu_clocks + launches * LAYER_LAUNCH_CLOCKS)
    memory = group * count_bytes(chunk) + members * slice_count * partial_bytes
    tiles = tiles if tiles[-1] in chosen else tiles[:1]
    return Plan(total, memory, chunk=chunk, group=group, tiles=tiles)
