"""Host side of the CPU backend."""

from typing import Any

import numpy as np

from bpgpu.backends.cpu import tasks
from bpgpu.backends.cpu.gradient_pass import GradientPass
from bpgpu.backends.cpu.predictor import Predictor
from bpgpu.backends.linearization import ArrayLinearization
from bpgpu.backends.protocol import (
    PRECISIONS,
    Array,
    Backend,
    Batch,
    Dataset,
    Job,
    Resources,
    State,
)
from bpgpu.backends.snapshots import HostSnapshotBuffer
from bpgpu.network.activations import Floats
from bpgpu.network.architecture import Architecture
from bpgpu.optim.shuffle import Keys
from bpgpu.optim.step_parameters import StepParameters


class CpuBackend(Backend):
    """The multithreaded CPU backend.

    It reads samples without copying them, so the operating system pages in a memory-mapped file.
    """

    name = "cpu"
    propagates_nan = True

    def __init__(self, job: Job, step_params: StepParameters) -> None:
        super().__init__(job, step_params)
        dtype, self._batch_count = PRECISIONS[job.precision], job.batch_count
        self._keys = np.zeros(job.member_count, np.uint64)
        self._state = State.from_weights(np.zeros(job.masks.shape, dtype)).copy(dtype)
        self._constants: dict[str, Any] = self._state._asdict() | {
            "loss": job.loss.code,
            "loss_parameter": np.array(job.loss_parameters, dtype),
            "split_indices": np.ascontiguousarray(job.split_indices, np.int64),
            "batch_size": job.batch_size,
            "keys": self._keys,
            "mean_reduction": job.mean_reduction,
            "masks": np.ascontiguousarray(job.masks),
            "is_weight": job.architecture.create_weight_mask(),
            "optimizers": np.ascontiguousarray(job.optimizer_table),
            "step_params": step_params.table,
        }
        self._passes: dict[bool, GradientPass] = {}
        self._predictor: Predictor | None = None
        self._bind_dataset(job.dataset)
        self._pass.bind_splits(job.splits, job.batch_size)
        self._filled_count = self._pass.slot_count

    def load_batch(self, batch: Dataset) -> None:
        self._bind_dataset(batch)
        self._pass.bind_row_count(len(batch.inputs))

    def get_weights(self) -> Floats:
        return self._state.weights

    def predict_current(self, inputs: Array) -> tuple[Array, bool]:
        if self._predictor is None:
            job, weights = self.job, self._state.weights
            threads = job.resources.threads
            self._predictor = Predictor(job.architecture, weights, job.precision, threads)
        outputs = self._predictor(inputs)
        return outputs, bool(np.isnan(outputs[0, :, 0]).any())

    def _bind_dataset(self, dataset: Dataset) -> None:
        job, has_jacobian = self.job, dataset.target_jacobian is not None
        if has_jacobian not in self._passes:
            sizes = job.member_count, job.resources.threads
            created = GradientPass(job.architecture, job.precision, has_jacobian, *sizes)
            seed_count = has_jacobian * job.architecture.sizes[-1]
            created.executor.bind_arguments(**self._constants, seed_count=seed_count)
            self._passes[has_jacobian] = created
        self._pass, self._dataset = self._passes[has_jacobian], dataset
        self._executor = self._pass.executor
        self._pass.write_dataset(dataset)

    def load_state(self, state: State) -> None:
        for destination, source in zip(self._state, state, strict=True):
            destination[...] = source

    def get_state(self) -> State:
        return self._state.copy(PRECISIONS[self.job.precision])

    def compute_gradients(self, batch: Batch | None = None) -> None:
        self._filled_count = self._pass.slot_count
        if batch is None:
            self._executor.run(tasks.FULL_BATCH)
        else:
            self._keys[:] = batch.keys
            self._executor.run(tasks.MINI_BATCH, batch.batch_index)

    def evaluate(self, training: bool = True) -> None:
        self._executor.run(tasks.EVALUATE, int(training))

    def get_metric_sums(self) -> Floats:
        return self._pass.metrics

    def get_gradient_sums(self) -> Floats:
        length = self.job.architecture.parameter_count + 1
        sums = self._pass.gradients[:, : self._filled_count, :length].sum(axis=1)
        sums[:, :-1][~self.job.masks] = 0
        sums[self.step_params.active == 0] = 0
        return sums

    def set_gradient_sums(self, sums: Floats) -> None:
        self._pass.gradients[:, 0, : sums.shape[1]], self._filled_count = sums, 1

    def apply_gradients(self, update: bool = True) -> None:
        self._executor.run(tasks.APPLY, self._filled_count * update)

    def linearize(self, member: int) -> ArrayLinearization:
        return ArrayLinearization(self.job, member, self._state.weights[member].copy())

    def run_epoch(self, keys: Keys) -> None:
        if self._pass.slot_count > 1:
            return super().run_epoch(keys)
        self._keys[:] = keys
        self._executor.run(tasks.EPOCH, self._batch_count)

    def create_snapshot_buffer(self) -> HostSnapshotBuffer:
        def run_kernel(_: HostSnapshotBuffer, epoch_count: int) -> None:
            self._executor.run(tasks.MULTI_EPOCH, epoch_count)

        buffer = HostSnapshotBuffer(self._state, self._pass.metrics, self.step_params, run_kernel)
        self._executor.bind_arguments(epoch_rates=buffer.rates, epoch_weights=buffer.weights)
        self._executor.bind_arguments(epoch_metrics=buffer.metric_sums)
        return buffer

    @staticmethod
    def predict(
        arch: Architecture, weights: Floats, inputs: Array, precision: str, resources: Resources
    ) -> Array:
        return Predictor(arch, weights, precision, resources.threads)(inputs)
