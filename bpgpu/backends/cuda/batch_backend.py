"""Training on a GPU with a new batch of any size at each step."""

from typing import Any

import numpy as np

from bpgpu.backends import protocol as p
from bpgpu.backends.cuda import launch, plans, self_test, source
from bpgpu.backends.cuda.backend import CudaBackend, run_on_device
from bpgpu.backends.cuda.design import Task
from bpgpu.backends.cuda.inference import InferenceSession
from bpgpu.backends.cuda.loaders import ResidentLoader
from bpgpu.backends.cuda.memory_checks import require_memory
from bpgpu.backends.cuda.transfers import DoubleBuffer, to_host
from bpgpu.backends.protocol import Array, Batch, Dataset, Job, State
from bpgpu.optim.step_parameters import StepParameters

_TRAINING_ONLY = range(p.TRAINING, p.TRAINING + 1)


class BatchBackend(CudaBackend):
    """A backend whose job has a placeholder dataset, which `load_batch` must replace.

    A batch's plan depends only on its shapes, with the row count rounded by `round_batch_size`. All
    plans share the state, and each keeps its workspace.
    """

    _loader: ResidentLoader

    def __init__(self, job: Job, step_params: StepParameters) -> None:
        super().__init__(job, step_params)
        key = self.task, len(job.splits[0].training)
        self._bindings = {key: (self.plan, self._executor, self._reduction, self._update)}
        self._staging: dict[tuple[Any, ...], tuple[int, DoubleBuffer]] = {}
        """The row capacity and upload buffers, by the column shapes and dtypes of a host batch."""
        self._active_buffer: DoubleBuffer | None = None
        self._session: InferenceSession | None = None
        self.row_count = 0
        with self.gpu.make_current():
            code = source.get_generic_source("step.cu", job.precision)
            kernel = launch.get_kernel(self.gpu, code, "write_splits")
        args = {"splits": self._loader.chunk.splits, "step_parameters": None}
        self._write_splits = kernel.bind_elementwise(
            job.member_count, 1, members=job.member_count, **args
        )

    @run_on_device
    def load_state(self, state: State) -> None:
        """Upload `state` and wait, since the next step may run in another stream."""
        super().load_state(state)
        self.gpu.synchronize()

    @run_on_device
    def load_batch(self, batch: Dataset) -> None:
        """Select the plan for `batch`, and upload it asynchronously if it is on the host."""
        row_count = len(batch.inputs)
        capacity = plans.round_batch_size(row_count)
        self._select_plan(Task.from_job(self.job, batch), capacity)
        is_on_host = isinstance(batch.inputs, np.ndarray)
        arrays = vars(self._upload_batch(batch, capacity) if is_on_host else batch)
        self._loader.chunk = self._loader.chunk._replace(**arrays)
        self._loader.chunk.host_splits[:, p.COUNT] = row_count
        self.set_row_count(row_count)

    def set_row_count(self, row_count: int) -> None:
        """Write the device's table of splits, if `row_count` has changed."""
        if row_count != self.row_count:
            self._write_splits(sample_count=row_count)
            self.row_count = row_count

    @run_on_device
    def compute_gradients(self, batch: Batch | None = None) -> None:
        self.launch_gradients()
        self.release_batch()

    def launch_gradients(self, is_nonfinite: Array = None) -> dict[str, Array]:
        """Launch the pass and its reduction, and return the arrays that they use, by parameter."""
        self._launch_pass(_TRAINING_ONLY, True, None, is_nonfinite=is_nonfinite)
        return self._loader.chunk._asdict() | self._reduction.args

    def launch_update(self, has_overflow: Array) -> None:
        """Launch the optimizer step with the step parameters that are on the device."""
        self._update(needs_gradient=True, has_overflow=has_overflow)

    def release_batch(self) -> None:
        """Drop the batch after the last launch that reads it, so that its memory can be reused."""
        self._loader.chunk = self._loader.chunk._replace(**vars(Dataset(None, None)))
        if self._active_buffer:
            self._active_buffer.release()
            self._active_buffer = None

    @run_on_device
    def get_weights(self) -> Array:
        return to_host(self.gpu, self._state[0])

    @run_on_device
    def predict_current(self, inputs: Array) -> tuple[Array, bool]:
        if self._session is None:
            task = Task(self.job.architecture, self.job.precision, False)
            self._session = InferenceSession(self.gpu, task, self._state[0])
        return self._session.predict(inputs, self.job.resources.memory)

    def _bind_executor(self, budget: int = 0) -> None:
        super()._bind_executor(0)  # Packed inputs would not be reused.

    def _select_plan(self, task: Task, capacity: int) -> None:
        if (task, capacity) not in self._bindings:
            gpu, members = self.gpu, self.job.member_count
            plan = plans.choose_plan(task, gpu.spec, capacity, members)
            require_memory(gpu, task, members, plan.memory)
            self_test.check_training(gpu, task, plan, CudaBackend)
            self.task, self.plan = task, plan
            self._bind_executor()
            self._bindings[task, capacity] = plan, self._executor, self._reduction, self._update
        self.task, binding = task, self._bindings[task, capacity]
        self.plan, self._executor, self._reduction, self._update = binding

    def _upload_batch(self, batch: Dataset, capacity: int) -> Dataset:
        arrays, row_count = batch.arrays, len(batch.inputs)
        columns = tuple((array.shape[1:], array.dtype) for array in arrays)
        if columns not in self._staging or self._staging[columns][0] < capacity:
            self.gpu.synchronize()  # A copy may still be reading the old pinned buffers.
            specs = [((capacity, *shape), dtype) for shape, dtype in columns]
            self._staging[columns] = capacity, DoubleBuffer(self.gpu, specs)
        buffer = self._active_buffer = self._staging[columns][1]
        for pinned, array in zip(buffer.acquire(), arrays, strict=True):
            pinned[:row_count] = array
        return batch.replace_arrays(buffer.upload([row_count] * len(arrays)))
