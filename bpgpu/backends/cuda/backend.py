"""Training on a GPU. The dataset and state stay on the device; the host reads only metrics."""

import logging
from collections.abc import Callable
from functools import partial, wraps
from typing import Any, cast

import numpy as np

from bpgpu.backends import protocol as p
from bpgpu.backends.cuda import devices, launch, plans, self_test, source
from bpgpu.backends.cuda.compilation import compile_modules, list_modules
from bpgpu.backends.cuda.design import Task
from bpgpu.backends.cuda.fused import FusedPass
from bpgpu.backends.cuda.gemm import TileConfig
from bpgpu.backends.cuda.inference import InferenceSession
from bpgpu.backends.cuda.layerwise import LayerwisePass
from bpgpu.backends.cuda.linearization import CudaLinearization, JacobianKernels, JacobianPlan
from bpgpu.backends.cuda.loaders import ResidentLoader, create_loader
from bpgpu.backends.cuda.memory_checks import require_float16_range, require_memory
from bpgpu.backends.cuda.plans import Plan
from bpgpu.backends.cuda.reduction import PARTIALS_PER_WARP, Reduction
from bpgpu.backends.cuda.snapshots import CudaSnapshotBuffer
from bpgpu.backends.cuda.transfers import StagingBuffer, copy_to_device, to_device, to_host
from bpgpu.backends.protocol import PRECISIONS, Array, Backend, Batch, Job, Resources, State
from bpgpu.network.activations import Floats
from bpgpu.network.architecture import Architecture
from bpgpu.optim.shuffle import Keys
from bpgpu.optim.step_parameters import ACTIVE, LEARNING_RATE, StepParameters

GRAPH_BATCHES = 256
"""The maximum mini-batches per CUDA graph of a fused plan. Layerwise plans use fewer."""

_ALL_SUBSETS = range(p.TRAINING, p.VALIDATION + 1)
_STATE_ARGS = "params", "best_params", "rollback_params", "moment1", "moment2"

log = logging.getLogger(__name__)


def run_on_device[Method: Callable[..., Any]](method: Method) -> Method:
    @wraps(method)
    def call_on_device(self: "CudaBackend", /, *args: Any, **kwargs: Any) -> Any:
        with self.gpu.make_current():
            return method(self, *args, **kwargs)

    return cast(Method, call_on_device)


class CudaBackend(Backend):
    """The training backend for one CUDA device.

    With a fused plan, a full-batch epoch is three launches: the forward and backward pass, a
    reduction and the optimizer step. float32 on tensor cores adds a fourth, for the FMA fallback.

    An explicit `plan` is not verified. A plan that the planner chooses is first tested against the
    reference backend.
    """

    name = "cuda"
    propagates_nan = True

    def __init__(self, job: Job, step_params: StepParameters, plan: Plan | None = None) -> None:
        super().__init__(job, step_params)
        self.gpu = devices.open_gpu(job.precision, job.resources.device, *job.dataset.arrays)
        self.task = Task.from_job(job)
        self.plan = plan or self._choose_plan()
        self._graphs: list[Callable[[], None]] = []
        self._pass_graphs: dict[tuple[range, bool], Callable[[], None] | None] = {}
        self._jacobian: JacobianKernels | None = None
        self._init_device(is_verified=plan is not None)

    @run_on_device
    def load_state(self, state: State) -> None:
        *arrays, step_counts = state
        for destination, values in zip(self._state, arrays, strict=True):
            copy_to_device(self.gpu, destination, values)
        step_counts = np.broadcast_to(step_counts[:, None], self._step_counts.shape)
        copy_to_device(self.gpu, self._step_counts, step_counts)
        self._step_table.upload(self.step_params.table)

    @run_on_device
    def get_state(self) -> State:
        weights, best, rollback, moment1, moment2 = map(partial(to_host, self.gpu), self._state)
        step_counts = to_host(self.gpu, self._step_counts)[:, 0].copy()
        return State(weights, best, rollback, moment1, moment2, step_counts)

    @run_on_device
    def compute_gradients(self, batch: Batch | None = None) -> None:
        if batch is None:
            self._replay_pass(_ALL_SUBSETS, True)
        else:
            self._keys.upload(batch.keys)
            self._launch_pass(_ALL_SUBSETS[:1], True, batch)

    @run_on_device
    def evaluate(self, training: bool = True) -> None:
        self._replay_pass(_ALL_SUBSETS if training else _ALL_SUBSETS[1:], False)

    @run_on_device
    def get_metric_sums(self) -> Floats:
        self.gpu.download(self._host_metrics, self._reduction.metric_sums)
        self.gpu.synchronize()
        self._step_table.in_flight = self._keys.in_flight = False
        return self._host_metrics

    @run_on_device
    def get_gradient_sums(self) -> Floats:
        return to_host(self.gpu, self._reduction.gradient_sums)

    @run_on_device
    def count_fallback_blocks(self) -> int:
        """Count the active members' blocks that fell back to the FMA kernel in the last chunk."""
        flags, is_active = self._executor.partials.needs_fallback, self.step_params.active > 0
        return 0 if flags is None else int(to_host(self.gpu, flags)[is_active].sum())

    @run_on_device
    def set_gradient_sums(self, sums: Floats) -> None:
        copy_to_device(self.gpu, self._reduction.gradient_sums, sums)

    @run_on_device
    def apply_gradients(self, update: bool = True) -> None:
        self._step_table.upload(self.step_params.table)
        self._update(needs_gradient=update)

    @run_on_device
    def linearize(self, member: int, tile: TileConfig | None = None) -> CudaLinearization:
        """Linearize `member` at its current weights.

        On the first call, `tile` overrides the planned GEMM tile of JᵀJ.
        """
        if self._jacobian is None:
            plan = JacobianPlan.from_job(self.job, self.gpu.spec)
            plan = plan._replace(tile=tile or plan.tile)
            self._jacobian = JacobianKernels(self.gpu, self._loader, self.job, plan)
        return CudaLinearization(self._jacobian, member, to_host(self.gpu, self._state[0][member]))

    @run_on_device
    def run_epoch(self, keys: Keys) -> None:
        """Run one mini-batch epoch, shuffled by `keys`.

        One CUDA graph runs the first batches, and a second is replayed for the rest. The kernels
        read the shuffle keys and step parameters from device memory, so both graphs are valid for
        every epoch. Batch indices past the end of the epoch are no-ops.
        """
        self._step_table.upload(self.step_params.table)
        self._keys.upload(keys)
        batch_count = self.job.batch_count
        if not self._is_resident:
            self._launch_batches(keys, range(batch_count))
            return
        layer_count = 1 if self.plan.config else len(self.job.architecture.sizes)
        replay_count = -(-batch_count // max(1, GRAPH_BATCHES // layer_count))
        graph_size = -(-batch_count // replay_count)
        if not self._graphs:
            ranges = [range(graph_size), range(graph_size, 2 * graph_size)][:replay_count]
            calls = (partial(self._launch_batches, keys, indices) for indices in ranges)
            self._graphs = [self.gpu.capture_graph(call) for call in calls]
        for graph in self._graphs:
            graph()
        for replay in range(2, replay_count):
            self.gpu.upload(self._batch_offset, np.array([(replay - 1) * graph_size], np.int64))
            self._graphs[1]()
        if replay_count > 2:
            self.gpu.upload(self._batch_offset, np.zeros(1, np.int64))

    @run_on_device
    def create_snapshot_buffer(self) -> CudaSnapshotBuffer:
        gpu, (weights, best, _, moment1, moment2) = self.gpu, self._state
        code = source.get_generic_source("update.cu", self.job.precision)
        kernel, (members, length) = launch.get_kernel(gpu, code, "copy_best_weights"), best.shape
        copy = kernel.bind_elementwise(length, members, best_params=best, parameter_count=length)
        arrays = weights, moment1, moment2, self._step_counts
        tables = self.step_params, self._step_table
        return CudaSnapshotBuffer(gpu, arrays, tables, self._launch_epoch, copy, self._is_resident)

    @staticmethod
    def predict(
        arch: Architecture, weights: Floats, inputs: Array, precision: str, resources: Resources
    ) -> Array:
        gpu = devices.open_gpu(precision, resources.device, inputs)
        task = Task(arch, precision, False)
        with gpu.make_current():
            session = InferenceSession(gpu, task, weights, resources.pass_count)
            return session.predict(inputs, resources.memory)[0]

    def _choose_plan(self) -> Plan:
        job, task, spec = self.job, self.task, self.gpu.spec
        max_rows = max(len(split.training) for split in job.splits)
        samples = min(max_rows, job.batch_size or max_rows)
        plan = plans.choose_plan(task, spec, samples, job.member_count, job.resources.pass_count)
        eval_rows = max(max_rows, *(len(split.validation) for split in job.splits))
        if plan.config or eval_rows <= samples:
            return plan
        return plans.enlarge_chunk(plan, task, spec, eval_rows, job.member_count)

    @run_on_device
    def _init_device(self, is_verified: bool) -> None:
        gpu, job, plan = self.gpu, self.job, self.plan
        state_bytes = job.masks.size * (5 * self.task.itemsize + 9)
        jacobian = JacobianPlan.from_job(job, gpu.spec) if job.second_order else None
        state_bytes += jacobian.memory if jacobian else 0
        free_bytes = require_memory(gpu, self.task, job.member_count, state_bytes + plan.memory)
        require_float16_range(self.task, job.dataset.inputs)
        if not is_verified:
            log.debug("Plan for %s on %s: %s.", job.architecture, gpu.spec, plan)
            if jacobian:
                compile_modules(gpu, list_modules(self.task, plan) + jacobian.list_modules())
                self_test.check_training(gpu, jacobian.task, jacobian.layers, CudaBackend)
                self_test.check_curvature(gpu, jacobian, CudaBackend)
            self_test.check_training(gpu, self.task, plan, CudaBackend)
        self._loader = create_loader(gpu, job, free_bytes)
        self._is_resident = isinstance(self._loader, ResidentLoader)
        self._state = [gpu.allocate(job.masks.shape, PRECISIONS[job.precision]) for _ in range(5)]
        self._step_table = StagingBuffer(gpu, self.step_params.table.shape, np.float64)
        self._keys = StagingBuffer(gpu, (job.member_count,), np.uint64)
        self._batch_offset = to_device(gpu, np.zeros(1, np.int64))
        """The offset that the kernels add to each mini-batch index."""
        self._allocate_update_args()
        self._bind_executor(min(free_bytes, job.resources.memory or free_bytes))

    def _create_executor(self, budget: int) -> FusedPass | LayerwisePass:
        """Create the plan's executor. `budget` limits the raw plus packed data, in bytes."""
        job = self.job
        buffers = {"params": self._state[0], "step_parameters": self._step_table.device}
        buffers |= {"shuffle_keys": self._keys.device, "batch_offset": self._batch_offset}
        if self.plan.config:
            return FusedPass(self.gpu, self.plan, buffers)
        executor = LayerwisePass(self.gpu, self.task, self.plan, buffers)
        if isinstance(self._loader, ResidentLoader) and not (job.batch_size or job.second_order):
            free_bytes = budget - sum(array.nbytes for array in job.dataset.arrays)
            executor.cache_packed_inputs(self._loader.chunk, free_bytes // 2)
        return executor

    def _allocate_update_args(self) -> None:
        gpu, job, (members, length) = self.gpu, self.job, self.job.masks.shape
        self._host_metrics = gpu.allocate_pinned((members, 2, p.METRIC_COUNT), np.float64)
        self._step_counts = gpu.allocate((members, -(-length // launch.THREADS)), np.int64)
        args = self._update_args = dict(zip(_STATE_ARGS, self._state, strict=True))
        args |= {"partial_count": 0, "accumulate_metrics": False, "has_overflow": None}
        args |= {"step_counts": self._step_counts, "use_mean_gradient": job.mean_reduction}
        args["masks"] = to_device(gpu, job.masks)
        args["optimizer_table"] = to_device(gpu, job.optimizer_table)
        args["learning_rates"] = self._step_table.device[LEARNING_RATE]
        args["is_weight"] = to_device(gpu, job.architecture.create_weight_mask())

    def _bind_executor(self, budget: int) -> None:
        """Create the pass, the reduction and the optimizer step of `self.plan`."""
        gpu, precision, (members, length) = self.gpu, self.job.precision, self.job.masks.shape
        self._executor = self._create_executor(budget)
        partials, masks = self._executor.partials, self._update_args["masks"]
        self._reduction = Reduction(gpu, precision, partials, masks, self._step_table.device)
        code = source.get_generic_source("update.cu", precision)
        kernel = launch.get_kernel(gpu, code, "update_parameters")
        args = self._reduction.args | self._update_args
        self._update = kernel.bind_elementwise(length, members, **args)

    def _launch_pass(
        self, subsets: range, backward: bool, batch: Batch | None, update: Any = None, **out: Array
    ) -> None:
        """Launch a pass over `subsets`, and reduce its partial sums.

        If `update`, a dict of kernel arguments, is given, the optimizer step follows. The step
        performs the reduction itself when there are at most `PARTIALS_PER_WARP` partial sums.
        `out` overrides the reduction's output arrays.
        """
        is_first, is_later_batch = True, batch is not None and batch.batch_index > 0
        for chunk in self._loader.iter_chunks(self._step_table.host[ACTIVE], subsets, batch):
            for info in self._executor.run(chunk, subsets, backward):
                args = out | {"accumulate_metrics": is_later_batch or not is_first}
                is_full_pass = info.is_complete and self._is_resident
                if update and is_full_pass and info.part_count <= PARTIALS_PER_WARP:
                    return self._update(partial_count=info.part_count, **update | args)
                args["accumulate_gradients"], is_first = not is_first, False
                self._reduction.add_partials(info.part_count, info.has_gradient, **args)
        if update:
            self._update(**update)

    def _replay_pass(self, subsets: range, backward: bool) -> None:
        """Launch a full-batch pass. A layerwise pass becomes a CUDA graph on its second use."""
        run_pass: Callable[[], None] = partial(self._launch_pass, subsets, backward, None)
        key = subsets, backward
        if key in self._pass_graphs:
            run_pass = self._pass_graphs[key] or self.gpu.capture_graph(run_pass)
            self._pass_graphs[key] = run_pass
        elif self._is_resident and not self.plan.config:
            self._pass_graphs[key] = None
        run_pass()

    def _launch_epoch(self, rates: Array, metric_sums: Array, weights: Array) -> None:
        update = {"needs_gradient": True, "learning_rates": rates, "best_params": weights}
        self._launch_pass(_ALL_SUBSETS, True, None, update, metric_sums=metric_sums)

    def _launch_batches(self, keys: Keys, indices: range) -> None:
        for index in indices:
            self._launch_pass(_ALL_SUBSETS[:1], True, Batch(keys, index), {"needs_gradient": True})
