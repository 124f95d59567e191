"""Layerwise training and inference, with one GEMM launch per layer.

Samples are processed in chunks, for one group of members at a time. No launch depends on which
members are active or on a mini-batch's rows, so a CUDA graph can replay a whole step. The kernels
are in kernels/layerwise*.cu.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from bpgpu.backends import protocol as p
from bpgpu.backends.cuda import driver, gemm, launch, source, workspace
from bpgpu.backends.cuda.design import Task
from bpgpu.backends.cuda.gemm import GemmShape, SplitK, TileConfig
from bpgpu.backends.cuda.launch import THREADS, Arguments, Launch
from bpgpu.backends.cuda.loaders import DeviceChunk
from bpgpu.backends.cuda.plans import Plan
from bpgpu.backends.cuda.reduction import Partials, PartialsInfo
from bpgpu.backends.cuda.source import ELEMENTWISE_FILE, GEMM_FILE
from bpgpu.backends.cuda.transfers import to_device
from bpgpu.backends.cuda.workspace import count_lanes, count_matrix_bytes
from bpgpu.backends.protocol import METRIC_SUM_COUNT, TRAINING, Array

Grid = tuple[int, int]
ChunkLaunches = tuple[int, list[list[Launch]]]
"""The split-K slice count of a chunk, and the launches of each group of members."""
MAX_CACHED_CHUNKS = 64
"""The maximum number of chunk sizes whose bound launches are cached."""


class LayerKernels:
    """A factory of launches for a chunk of up to `capacity` samples and a group of members.

    Each launch has its sizes bound. `run_launches` supplies the other arguments that it declares.
    """

    def __init__(self, gpu: driver.Gpu, task: Task, plan: Plan, params: Array) -> None:
        self.gpu, self.task, self.arch, self.tiles = gpu, task, task.arch, plan.tiles
        self.capacity, self.group = plan.chunk, min(plan.group, len(params))
        table, size = workspace.plan_workspace(task, plan.tiles[0], self.capacity, len(params))
        self._workspace_bytes, self._lanes = size, count_lanes(task.arch)
        self._args = {
            "layer_table": to_device(gpu, np.array(table, np.int64)),
            "params": params,
            "loss": task.loss_code,
            "target_width": task.target_width or task.arch.sizes[-1],
            "use_fast_prop": task.fast_prop,
        }

    def allocate_workspaces(self) -> Array:
        return self.gpu.allocate(self.group * self._workspace_bytes, np.uint8)

    def allocate_inputs(self, samples: int) -> Array:
        """Allocate the packed inputs of `samples` rows, shared by a group's members."""
        size = count_matrix_bytes(self.tiles[0], samples, self.arch.sizes[0])
        return self.gpu.allocate(size, np.uint8)

    def iter_groups(self) -> Iterator[tuple[int, int]]:
        """Yield (first member index, member count) for each group."""
        total = len(self._args["params"])
        return ((first, min(self.group, total - first)) for first in range(0, total, self.group))

    def bind(
        self, file: str, name: str, grid: Grid, tile: TileConfig | None = None, **args: Any
    ) -> Launch:
        """Bind kernel `name` of `file` to `grid` and `args`. Pass `tile` only for a GEMM kernel."""
        if tile:
            code, threads = source.get_gemm_source(file, tile), tile.threads
        else:
            code, threads = source.get_storage_source(file, self.tiles[0], self._lanes), THREADS
        shared_bytes = tile.shared_bytes if tile else source.METRIC_SHARED_BYTES
        kernel = launch.get_kernel(self.gpu, code, name, shared_bytes)
        return kernel.bind(grid, threads, **kernel.filter_args(self._args) | args)

    def bind_outputs(
        self, name: str, samples: int, members: int, file: str = ELEMENTWISE_FILE, **args: Any
    ) -> Launch:
        grid = -(-samples * self._lanes // THREADS), members
        return self.bind(file, name, grid, sample_count=samples, **args)

    def bind_packing(self, samples: int, members: int, inputs: bool, weights: bool) -> Launch:
        shapes = [(samples * inputs, self.arch.sizes[0]), *self.arch.shapes * weights]
        blocks = [-(-workspace.count_vectors(*shape) // THREADS) for shape in shapes]
        args: Arguments = {"sample_count": samples, "input_blocks": blocks[0]}
        return self.bind(ELEMENTWISE_FILE, "pack_operands", (sum(blocks), members), **args)

    def bind_forward(self, samples: int, members: int, backward: bool) -> Iterator[Launch]:
        for layer, shape in enumerate(self.arch.shapes, start=1):
            problem = GemmShape(samples, *shape, members)
            yield self._bind_layer("forward_layer", problem, layer=layer, needs_gradient=backward)

    def bind_backward(self, samples: int, members: int) -> Iterator[Launch]:
        sizes = self.arch.sizes
        for layer in range(len(sizes) - 2, 0, -1):
            problem = GemmShape(samples, sizes[layer], sizes[layer + 1], members)
            yield self._bind_layer("backward_layer", problem, layer=layer)

    def allocate_partials(self, members: int, group: int) -> tuple[Array, Partials]:
        """Allocate (members, slices, pitch) partial sums for the largest chunk.

        Return the array, and the `Partials` that wraps it for `Reduction`.
        """
        slice_count = self.choose_split_k(self.capacity, group, self.capacity).slice_count
        columns = self.arch.parameter_count + METRIC_SUM_COUNT
        if self.task.itemsize == 8:
            sums = self.gpu.allocate((members, slice_count, columns), np.float64)
            return sums, Partials(partials=sums)
        sums = self.gpu.allocate((members, slice_count, columns + columns % 2), np.float32)
        return sums, Partials(float_partials=sums)

    def choose_split_k(self, samples: int, group: int, max_count: int) -> SplitK:
        _, split = gemm.plan_wgrad(self.tiles, self.gpu.spec, self.arch, samples, group)
        return gemm.make_split_k(split.tile, samples, min(split.slice_count, max_count))

    def bind_gradients(
        self, samples: int, members: int, split: SplitK, backward: bool, slice_sums: Array
    ) -> Launch:
        blocks = 1 + backward * sum(split.tile.count_tiles(*shape) for shape in self.arch.shapes)
        args = {"sample_count": samples, "slice_sums": slice_sums, "pitch": slice_sums.shape[-1]}
        args |= {"slice_length": split.length, "blocks_per_slice": blocks}
        grid = split.slice_count * blocks, members
        return self.bind(GEMM_FILE, "sum_gradients", grid, split.tile, **args)

    def _bind_layer(self, name: str, problem: GemmShape, **args: Any) -> Launch:
        tile = gemm.choose_tile(self.tiles, self.gpu.spec, problem)
        grid = tile.count_tiles(problem.rows, problem.columns), problem.batch_count
        return self.bind(GEMM_FILE, name, grid, tile, sample_count=problem.rows, **args)


DEFAULT_ARGS: Arguments = {
    **dict.fromkeys(["step_parameters", "scales", "has_invalid_input", "sample_weights"]),
    **dict.fromkeys(["splits", "row_indices", "shuffle_keys", "batch_offset"]),
    **dict.fromkeys(["first_member", "batch", "batch_size"], 0),
    "subset": TRAINING,
}
"""Default kernel arguments, which disable the features that a caller does not use."""


def run_launches(launches: list[Launch], args: Arguments) -> None:
    args = DEFAULT_ARGS | args
    for call in launches:
        call(**call.kernel.filter_args(args))


class LayerwiseInference:
    """Chunked layerwise inference. The workspace is allocated per call.

    The kernels set the device boolean `flag` if they read a non-finite input.
    """

    def __init__(self, gpu: driver.Gpu, task: Task, plan: Plan, params: Array, flag: Array) -> None:
        self._kernels, self._flag = LayerKernels(gpu, task, plan, params), flag
        self._launch_cache: dict[int, list[Callable[..., None]]] = {}

    def run(self, inputs: Array, outputs: Array) -> None:
        """Write the (members, samples, outputs) predictions for `inputs` into `outputs`.

        Both arrays must be contiguous and have the dtype of the parameters.
        """
        kernels, row_count, capacity = self._kernels, len(inputs), self._kernels.capacity
        workspaces = kernels.allocate_workspaces()
        shared_inputs = kernels.allocate_inputs(capacity) if len(outputs) > 1 else None
        for start in range(0, row_count, capacity):
            samples = min(capacity, row_count - start)
            if samples not in self._launch_cache:
                if len(self._launch_cache) >= MAX_CACHED_CHUNKS:
                    self._launch_cache.clear()
                self._launch_cache[samples] = list(self._bind_chunk(samples))
            for call in self._launch_cache[samples]:
                call(inputs, outputs, row_count, start, workspaces, shared_inputs)

    def _bind_chunk(self, samples: int) -> Iterator[Callable[..., None]]:
        kernels = self._kernels
        names = "inputs", "outputs", "row_count", "start_index", "workspaces", "shared_inputs"
        for first, members in kernels.iter_groups():
            constants = DEFAULT_ARGS | {"has_invalid_input": self._flag, "first_member": first}
            for call in (
                kernels.bind_packing(samples, members, inputs=first == 0, weights=True),
                *kernels.bind_forward(samples, members, backward=False),
                kernels.bind_outputs("store_outputs", samples, members),
            ):
                args = call.bound_args | call.kernel.filter_args(constants)
                yield call._replace(bound_args=args).bind_positional(*names)


class LayerwisePass:
    """Compute each chunk's (members, slices, parameters + metrics) partial sums, layer by layer."""

    def __init__(self, gpu: driver.Gpu, task: Task, plan: Plan, buffers: dict[str, Array]) -> None:
        """Allocate the workspace and partial sums of `plan` for `task` on `gpu`.

        `buffers` maps kernel parameter names to the weights, step parameters and shuffle state.
        """
        params, arch = buffers["params"], task.arch
        self._kernels = kernels = LayerKernels(gpu, task, plan, params)
        self._args = {name: array for name, array in buffers.items() if name != "params"}
        self._args["workspaces"] = kernels.allocate_workspaces()
        self._scales = None
        if task.is_mixed:
            self._scales = to_device(gpu, np.zeros((kernels.group, len(arch.sizes), 3), "f"))
        self._slice_sums, self.partials = kernels.allocate_partials(len(params), kernels.group)
        self._packed_inputs: dict[tuple[int, int], Array] = {}
        self._launch_cache: dict[tuple[int, bool, bool], ChunkLaunches] = {}

    def cache_packed_inputs(self, data: DeviceChunk, free_bytes: int) -> None:
        """Pack the resident inputs of `data` once, for reuse in every full-batch pass.

        This applies only if all members have the same split and the result fits in `free_bytes`. A
        pass then reads at most half as many bytes, with bit-identical results.
        """
        kernels, split = self._kernels, data.host_splits[0]
        row_count = int(split[p.COUNT] + split[p.SPAN_LENGTH + p.COUNT])
        size = count_matrix_bytes(kernels.tiles[0], row_count + 16, kernels.arch.sizes[0])
        if size > free_bytes or (data.host_splits != split).any():
            return
        for subset, start, samples in self._iter_chunks(data, range(2)):
            packed = self._packed_inputs[subset, start] = kernels.allocate_inputs(samples)
            args = {"shared_inputs": packed, "subset": subset, "start_index": start}
            packing = kernels.bind_packing(samples, 1, inputs=True, weights=False)
            run_launches([packing], data._asdict() | args | {"workspaces": None})

    def run(self, data: DeviceChunk, subsets: range, backward: bool) -> Iterator[PartialsInfo]:
        """Launch the kernels on `data`, and yield after each chunk.

        The next chunk overwrites the partial sums.
        """
        chunks = list(self._iter_chunks(data, subsets))
        for subset, start, samples in chunks:
            needs_grad = backward and subset == TRAINING
            packed = None if data.batch_size else self._packed_inputs.get((subset, start))
            key = samples, needs_grad, packed is None
            if key not in self._launch_cache:
                if len(self._launch_cache) >= MAX_CACHED_CHUNKS:
                    self._launch_cache.clear()
                self._launch_cache[key] = self._bind_chunk(*key)
            slice_count, groups = self._launch_cache[key]
            args = data._asdict() | self._args | {"subset": subset, "start_index": start}
            args |= {"shared_inputs": packed, "scales": self._scales if needs_grad else None}
            for (first, _), launches in zip(self._kernels.iter_groups(), groups, strict=True):
                run_launches(launches, args | {"first_member": first})
            yield PartialsInfo(slice_count, needs_grad, len(chunks) == 1)

    def _iter_chunks(self, data: DeviceChunk, subsets: range) -> Iterator[tuple[int, int, int]]:
        """Yield (subset, start, sample count) for each chunk.

        The first subset has a chunk even if it has no rows, so that the sums are initialized.
        """
        capacity = self._kernels.capacity
        for subset in subsets:
            if data.batch_size:
                total = min(data.batch_size, int(data.host_splits[:, p.GLOBAL_COUNT].max()))
            else:
                total = int(data.host_splits[:, subset * p.SPAN_LENGTH + p.COUNT].max())
            total = max(total, int(subset == subsets[0]))
            for start in range(0, total, capacity):
                yield subset, start, min(capacity, total - start)

    def _bind_chunk(self, samples: int, backward: bool, packs_inputs: bool) -> ChunkLaunches:
        kernels, groups = self._kernels, []
        split = kernels.choose_split_k(samples, kernels.group, self._slice_sums.shape[1])
        for _, members in kernels.iter_groups():
            launches = [
                kernels.bind_packing(samples, members, packs_inputs, weights=True),
                *kernels.bind_forward(samples, members, backward),
                kernels.bind_outputs("evaluate_loss", samples, members, needs_gradient=backward),
            ]
            if backward and kernels.task.is_mixed:
                launches.append(kernels.bind_outputs("pack_output_deltas", samples, members))
            if backward:
                launches += kernels.bind_backward(samples, members)
            wgrad = kernels.bind_gradients(samples, members, split, backward, self._slice_sums)
            groups.append([*launches, wgrad])
        return split.slice_count, groups
