"""Jacobian products for Levenberg-Marquardt, using kernels/jacobian.cu and the layerwise kernels.

J is built one chunk of samples at a time. JᵀJ is accumulated in float64, with a split-K reduction
over each chunk.
"""

from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from bpgpu.backends import protocol as p
from bpgpu.backends.cuda import driver, gemm, plans, source
from bpgpu.backends.cuda.card import DeviceSpec
from bpgpu.backends.cuda.compilation import Module, list_modules
from bpgpu.backends.cuda.design import Task
from bpgpu.backends.cuda.gemm import MAX_SLICE, MIN_SLICE, GemmShape, TileConfig
from bpgpu.backends.cuda.launch import THREADS, Arguments, Launch
from bpgpu.backends.cuda.layerwise import LayerKernels, run_launches
from bpgpu.backends.cuda.loaders import Loader
from bpgpu.backends.cuda.plans import Plan
from bpgpu.backends.cuda.reduction import Reduction
from bpgpu.backends.cuda.source import JACOBIAN_SAMPLES, METRIC_SHARED_BYTES
from bpgpu.backends.cuda.transfers import copy_to_device, to_device, to_host
from bpgpu.backends.cuda.workspace import count_lanes, count_matrix_bytes
from bpgpu.backends.curvature import Curvature
from bpgpu.backends.protocol import PRECISIONS, TRAINING, Array, Job, Linearization
from bpgpu.network.activations import Floats
from bpgpu.network.loss import SquaredError
from bpgpu.optim.step_parameters import ACTIVE

JACOBIAN_FILE, JTJ_FILE = "jacobian.cu", "jacobian_gemm.cu"
MAX_JACOBIAN_BYTES = 1 << 29
"""The maximum size of one chunk of J."""
WAVES = 8
"""The target number of waves of JᵀJ blocks, which makes a partial last wave cheap."""
MIN_GPU_FACTORIZATION = 512
"""Below this parameter count, factorizing on the host is faster than loading cuSOLVER."""


class JacobianPlan(NamedTuple):
    """The layerwise plan `layers`, and the `tile`, `chunk` size and `slice_count` of JᵀJ.

    `memory` is the total device memory that both require, in bytes.
    """

    task: Task
    layers: Plan
    tile: TileConfig
    chunk: int
    slice_count: int
    memory: int

    @classmethod
    def from_job(cls, job: Job, spec: DeviceSpec) -> Self:
        """Plan `job` from the total memory of `spec`, not the free memory, for reproducibility."""
        precision = job.precision.replace("mixed", "float32")
        task = Task.from_job(job)._replace(precision=precision, fast_prop=False)
        length = task.arch.parameter_count
        max_rows = max(1, *(len(split.training) for split in job.splits))
        layers = plans.plan_layerwise(task, spec, max_rows, 2, group=2)
        tiles = gemm.list_tiles(precision, spec)[: 1 + (max_rows >= MIN_SLICE)]
        problem = GemmShape(length, length, MIN_SLICE, -(-max_rows // MIN_SLICE))
        tile = gemm.choose_tile(tiles, spec, problem)
        row_bytes = count_matrix_bytes(tile, length, 8) // 8
        capacity = min(MAX_JACOBIAN_BYTES, spec.memory // 64) // (row_bytes * MIN_SLICE) * MIN_SLICE
        chunk = min(max(MIN_SLICE, capacity), layers.chunk, max_rows)
        blocks = WAVES * tile.occupancy * spec.sm_count
        slice_count = min(2 * blocks // tile.count_tiles(length, length), chunk // MIN_SLICE)
        slice_count = max(slice_count, -(-chunk // MAX_SLICE))
        memory = layers.memory + (chunk + 8) * row_bytes + 8 * length**2 * (slice_count + 2)
        return cls(task, layers, tile, chunk, slice_count, memory)

    def list_modules(self) -> list[Module]:
        code = source.get_storage_source(JACOBIAN_FILE, self.tile, count_lanes(self.task.arch))
        gemm_code = source.get_gemm_source(JTJ_FILE, self.tile)
        return [
            *list_modules(self.task, self.layers),
            Module(code, "seed_curvature_root", METRIC_SHARED_BYTES),
            Module(gemm_code, "multiply_jacobian", self.tile.shared_bytes),
        ]


class JacobianKernels:
    """The device buffers and launches of a job, used by one linearization at a time."""

    def __init__(self, gpu: driver.Gpu, loader: Loader, job: Job, plan: JacobianPlan) -> None:
        self.gpu, self.job, self._loader, self._plan = gpu, job, loader, plan
        self._tile, length = plan.tile, job.architecture.parameter_count
        self.params = gpu.allocate((2, length), PRECISIONS[job.precision])
        """Row 0 is the point of linearization, and row 1 the trial parameters."""
        self._layers = layers = LayerKernels(gpu, plan.task, plan.layers, self.params)
        self._arrays = {"workspaces": layers.allocate_workspaces()}
        self._arrays["shared_inputs"] = layers.allocate_inputs(layers.capacity)
        self._slice_sums, partials = layers.allocate_partials(1, 1)
        masks = to_device(gpu, np.ones((1, length), bool))
        step_table = to_device(gpu, np.ones((ACTIVE + 1, 1)))
        self._reduction = Reduction(gpu, job.precision, partials, masks, step_table)
        self._jacobian = gpu.allocate(count_matrix_bytes(self._tile, length, plan.chunk), np.uint8)
        self._jtj_slices = gpu.allocate((plan.slice_count, length, length), np.float64)

    def evaluate_trial(self, member: int, trial_index: int) -> Floats:
        """Return the gradient sums, loss and total sample weight at `params[trial_index]`.

        The gradient uses the Jacobian at `params[0]` and the training rows of `member`.
        """
        layers, reduction = self._layers, self._reduction
        for index, (samples, args) in enumerate(self._iter_chunks(member, layers.capacity)):
            split = layers.choose_split_k(samples, 1, self._slice_sums.shape[1])
            launches = [
                *self._bind_forward(samples, 1 + trial_index),
                layers.bind_outputs("evaluate_trial", samples, 1, JACOBIAN_FILE),
                *layers.bind_backward(samples, 1),
                layers.bind_gradients(samples, 1, split, True, self._slice_sums),
            ]
            run_launches(launches, args | {"trial_member": trial_index})
            flags = {"accumulate_gradients": index > 0, "accumulate_metrics": index > 0}
            reduction.add_partials(split.slice_count, True, **flags)
        metrics = to_host(self.gpu, reduction.metric_sums)[0, TRAINING]
        is_squared = isinstance(self.job.loss, SquaredError)
        loss = metrics[p.SQUARED_ERROR] / 2 if is_squared else metrics[p.LOSS]
        gradient = to_host(self.gpu, reduction.gradient_sums)[0, :-1]
        return np.append(gradient, [loss, metrics[p.WEIGHT]])

    def compute_jtj(self, member: int) -> None:
        """Accumulate JᵀJ over the training rows of `member`, for `assemble_matrix`."""
        arch, layers, tile, plan = self.job.architecture, self._layers, self._tile, self._plan
        length, accumulate = arch.parameter_count, False
        gemm_grid = tile.count_tiles(length, length), plan.slice_count
        for samples, args in self._iter_chunks(member, plan.chunk):
            args |= {"sample_count": samples, "jacobian": self._jacobian, "parameter_count": length}
            run_launches(self._bind_forward(samples, 1), args)
            grid = -(-samples // JACOBIAN_SAMPLES), -(-length // THREADS)
            split = gemm.make_split_k(tile, samples, plan.slice_count)
            gemm_args = {"slice_sums": self._jtj_slices, "slice_length": split.length}
            launches = [
                layers.bind_outputs("seed_curvature_root", samples, 1, JACOBIAN_FILE),
                *layers.bind_backward(samples, 1),
                layers.bind(JACOBIAN_FILE, "build_jacobian", grid, part_count=tile.sum_parts),
                layers.bind(JTJ_FILE, "multiply_jacobian", gemm_grid, tile, **gemm_args),
            ]
            for root in range(arch.sizes[-1] - arch.has_softmax):
                run_launches(launches, args | {"root_index": root, "accumulate_slices": accumulate})
                accumulate = True

    def assemble_matrix(self, scales: Floats, damping: Floats, matrix: Array) -> None:
        """Write JᵀJ ⊙ (scales scalesᵀ) + diag(damping) to the upper triangle of `matrix`."""
        length, slice_count = len(scales), self._plan.slice_count
        call = self._layers.bind(JACOBIAN_FILE, "assemble_matrix", (-(-length // THREADS), length))
        arrays = {"factors": to_device(self.gpu, scales), "diagonal": to_device(self.gpu, damping)}
        arrays |= {"slice_sums": self._jtj_slices, "matrix": matrix}
        call(parameter_count=length, slice_count=slice_count, **arrays)

    def _iter_chunks(self, member: int, capacity: int) -> Iterator[tuple[int, Arguments]]:
        """Yield (sample count, kernel arguments) per chunk. Empty data has one masked chunk."""
        is_member = np.arange(self.job.member_count) == member
        for data in self._loader.iter_chunks(is_member, range(TRAINING, TRAINING + 1), None):
            total = max(1, int(data.host_splits[member, p.COUNT]))
            args = data._asdict() | self._arrays | {"splits": data.splits[member:]}
            for start in range(0, total, capacity):
                yield min(capacity, total - start), args | {"start_index": start}

    def _bind_forward(self, samples: int, members: int) -> list[Launch]:
        packing = self._layers.bind_packing(samples, members, inputs=True, weights=True)
        return [packing, *self._layers.bind_forward(samples, members, backward=True)]


class CudaLinearization(Linearization):
    """A linearization of one member, valid until the backend creates the next one.

    Only the download of a result synchronizes with the device.
    """

    def __init__(self, kernels: JacobianKernels, member: int, weights: Floats) -> None:
        self._kernels, self._gpu, self._member = kernels, kernels.gpu, member
        self._weights = weights
        copy_to_device(self._gpu, kernels.params[0], weights)

    def compute_matrix(self) -> Floats:
        length = len(self._weights)
        with self._gpu.make_current():
            self._kernels.compute_jtj(self._member)
            matrix = self._gpu.allocate((length, length), np.float64)
            self._kernels.assemble_matrix(np.ones(length), np.zeros(length), matrix)
            return to_host(self._gpu, matrix).T

    def evaluate_trial(self, weights: Floats) -> Floats:
        has_moved = not np.array_equal(weights, self._weights)
        with self._gpu.make_current():
            if has_moved:
                copy_to_device(self._gpu, self._kernels.params[1], weights)
            return self._kernels.evaluate_trial(self._member, int(has_moved))

    def compute_curvature(self, weight_sum: float, mask: NDArray[np.bool_]) -> Curvature:
        if len(mask) < MIN_GPU_FACTORIZATION:
            return super().compute_curvature(weight_sum, mask)
        with self._gpu.make_current():
            self._kernels.compute_jtj(self._member)
            return CudaCurvature(self._kernels, mask / np.sqrt(weight_sum))


class CudaCurvature(Curvature):
    """The matrix JᵀJ ⊙ (scales scalesᵀ) in device memory, factorized in float64 by cuSOLVER."""

    def __init__(self, kernels: JacobianKernels, scales: Floats) -> None:
        self._kernels, self._gpu, self._factors = kernels, kernels.gpu, scales
        self._matrix = self._gpu.allocate((len(scales),) * 2, np.float64)
        kernels.assemble_matrix(scales, 0 * scales, self._matrix)
        self.diagonal = self._read_diagonal(self._matrix)

    def factorize(self, damping: Floats) -> bool:
        with self._gpu.make_current():
            self._kernels.assemble_matrix(self._factors, damping, self._matrix)
            return self._gpu.factorize_cholesky(self._matrix)

    def solve(self, vector: Floats) -> Floats:
        with self._gpu.make_current():
            solution = to_device(self._gpu, vector[None])
            self._gpu.solve_cholesky(self._matrix, solution)
            return to_host(self._gpu, solution)[0]

    def compute_inverse_diagonal(self) -> Floats:
        zeros = np.zeros(len(self._factors))
        with self._gpu.make_current():
            inverse = self._gpu.allocate(self._matrix.shape, np.float64)
            self._kernels.assemble_matrix(zeros, zeros + 1, inverse)
            self._gpu.solve_cholesky(self._matrix, inverse)
            return self._read_diagonal(inverse)

    def _read_diagonal(self, matrix: Array) -> Floats:
        return to_host(self._gpu, to_device(self._gpu, matrix.reshape(-1)[:: len(matrix) + 1]))
