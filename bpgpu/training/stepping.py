"""One training step at a time on a backend, with detection of invalid batches and divergence."""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from bpgpu.backends import protocol as p
from bpgpu.backends.cuda import dlpack
from bpgpu.backends.protocol import PRECISIONS, Backend, Dataset, Job, State, StepStatus
from bpgpu.errors import DivergenceError, InputError, format_count
from bpgpu.inference.arrays import is_on_gpu, to_dataset, use_device_of
from bpgpu.network.activations import Floats
from bpgpu.optim.schedules import Scheduler
from bpgpu.training.jobs import require_jacobian_support


class StepRecord(NamedTuple):
    """Where a step's metric sums are: `block[0][row]`, after `Stepper.wait` has returned."""

    block: list[Floats]
    row: int


def convert_batch(job: Job, data: Dataset, checks_device_values: bool = True) -> Dataset:
    """Validate and convert the user's arrays in `data`, for a step of `job`.

    Without `checks_device_values`, the values in GPU arrays are not read, so nothing waits.
    """
    if data.target_jacobian is not None:
        require_jacobian_support(job)
    checks_values = checks_device_values or not is_on_gpu(data.inputs)
    dtype = PRECISIONS[job.precision]
    batch = to_dataset(job.architecture, job.loss, data, dtype, None, checks_values)
    if not len(batch.inputs):
        raise InputError("inputs must have at least one row, got 0.")
    return batch


def compute_mean_losses(job: Job, sums: Floats, has_jacobian: bool) -> Floats:
    """Return each member's mean loss from its training metric `sums`, or 0 if it has no weight."""
    counts = sums[:, p.WEIGHT] * p.count_loss_terms(job.loss, job.architecture)
    return sums[:, p.get_loss_column(job.loss, has_jacobian)] / np.where(counts, counts, 1)


class Stepper:
    """Runs each step to completion, so that `scheduler` can read its loss before the update."""

    def __init__(self, backend: Backend, scheduler: Scheduler, step_count: int) -> None:
        self.backend, self.scheduler, self.step_count = backend, scheduler, step_count
        job, outputs = backend.job, backend.job.architecture.sizes[-1]
        self._no_failures = np.zeros(job.member_count, bool)
        self._widths, self._dtype = (job.architecture.sizes[0], outputs), PRECISIONS[job.precision]
        self._has_bounds = math.isfinite(job.loss.get_target_bounds(job.architecture, outputs)[0])

    def run_step(self, arrays: tuple[Any, ...]) -> StepRecord:
        """Train on the user's `arrays`, which are the fields of a `Dataset`."""
        backend, params = self.backend, self.backend.step_params
        batch = Dataset(*arrays)
        if not self._is_ready(batch):
            with use_device_of(batch.inputs):
                batch = self._convert_batch(batch)
        backend.load_batch(batch)
        backend.compute_gradients()
        sums = backend.get_metric_sums()[:, p.TRAINING].copy()
        has_failures = not math.isfinite(sums.max())  # NaN propagates, and no sum is negative.
        failed = ~np.isfinite(sums).all(axis=1) if has_failures else self._no_failures
        losses: Any = None
        if self.scheduler.uses_loss:
            with np.errstate(invalid="ignore"):
                losses = compute_mean_losses(backend.job, sums, batch.target_jacobian is not None)
        self.scheduler.step(self.step_count, losses, failed)
        if has_failures:
            failed &= params.restore == 0  # `LearnRateControl` recovers from a failure by itself.
            params.restore[failed] = 1
        backend.apply_gradients()
        self.step_count += 1
        if has_failures or not np.isfinite(backend.get_weights()).all():
            params.restore[failed] = 0
            members = np.flatnonzero(failed | self._roll_back_overflows()).tolist()
            self._raise_failures([(self.step_count - 1, i, StepStatus.DIVERGED) for i in members])
        return StepRecord([sums[None]], 0)

    def wait(self) -> None:
        """Wait for all steps, and raise the error of any failed step that is not yet reported."""

    def _is_ready(self, batch: Dataset) -> bool:
        """Return whether `batch` is valid and needs no conversion, in the commonest case.

        The general conversion would be a tenth of a small network's step.
        """
        inputs, targets = batch.inputs, batch.targets
        if (
            self._has_bounds
            or batch.sample_weights is not None
            or batch.target_jacobian is not None
        ):
            return False
        for array, width in zip((inputs, targets), self._widths, strict=True):
            is_matrix = type(array) is np.ndarray and array.ndim == 2 and array.shape[1] == width
            if not (is_matrix and array.dtype == self._dtype and array.flags.carray):
                return False
        is_finite = np.isfinite(inputs).all() and np.isfinite(targets).all()
        return bool(is_finite and 0 < len(inputs) == len(targets))

    def _convert_batch(self, data: Dataset, checks_device_values: bool = True) -> Dataset:
        self.require_device(data.inputs)
        return convert_batch(self.backend.job, data, checks_device_values)

    def require_device(self, inputs: Any) -> None:
        """Raise `InputError` if `inputs` is on a GPU other than the backend's."""
        index, device = dlpack.get_device_index(inputs), self.backend.job.resources.device
        if index is not None and (self.backend.name != "cuda" or index != device):
            location = f"GPU {device}" if self.backend.name == "cuda" else "the host"
            raise InputError(
                f"inputs is on GPU {index}, but this Trainer's state is on {location}."
            )

    def _roll_back_overflows(self) -> Any:
        """Roll back the members that have a non-finite weight, and return their mask."""
        state: State = self.backend.get_state()
        overflowed = ~np.isfinite(state.weights).all(axis=1)
        state.weights[overflowed] = state.rollback_weights[overflowed]
        for array in state.moment1, state.moment2, state.update_counts:
            array[overflowed] = 0
        self.backend.load_state(state)
        return overflowed

    def _raise_failures(self, failures: list[tuple[int, int, StepStatus]]) -> None:
        """Raise one error for all of the (step index, member, status) `failures`, if any."""
        invalid = sorted({step for step, _, status in failures if status == StepStatus.INVALID})
        diverged = [failure for failure in failures if failure[2] == StepStatus.DIVERGED]
        messages = []
        if invalid:
            limit = ", inputs within ±65,504" * (self.backend.job.precision == "mixed")
            messages.append(
                f"Skipped {format_count(len(invalid), 'step')} with an invalid batch, first at "
                f"step index {invalid[0]}. inputs, targets, pattern_weights and target_jacobian "
                f"must be finite, with pattern_weights >= 0{limit}, and targets in the range of "
                "the output activation."
            )
        if diverged:
            members = sorted({member for _, member, _ in diverged})
            has_several = self.backend.job.member_count > 1
            subject = f" for the networks at indices {members[:10]}" if has_several else ""
            messages.append(
                f"Training diverged at step index {diverged[0][0]}{subject}. The last weights "
                "with a finite loss were restored, and the optimizer state was reset. Lower the "
                "learning rate, or scale the data."
            )
        if messages:
            raise (DivergenceError if diverged else InputError)(" ".join(messages))


class QueuedStepper(Stepper):
    """Enqueues steps on a GPU without waiting. `scheduler` must be a `StaticScheduler`."""

    def __init__(self, backend: Any, scheduler: Any, step_count: int) -> None:
        from bpgpu.backends.cuda.step_queue import StepQueue

        super().__init__(backend, scheduler, step_count)
        self._queue = StepQueue(backend, scheduler.compute_rates, step_count)

    def run_step(self, arrays: tuple[Any, ...]) -> StepRecord:
        queue, signature = self._queue, dlpack.get_signature(arrays)
        if queue.failures:
            self.wait()
        if not (location := queue.replay_step(signature, arrays[0])):
            convert = partial(self._convert_batch, Dataset(*arrays), False)
            location = queue.enqueue_step(signature, arrays, convert)
        self.step_count += 1
        return StepRecord(*location)

    def wait(self) -> None:
        has_overflow = self._queue.synchronize()
        failures, self._queue.failures = self._queue.failures, []
        members = np.flatnonzero(self._roll_back_overflows()).tolist() if has_overflow else []
        failures += [(self.step_count - 1, member, StepStatus.DIVERGED) for member in members]
        self._raise_failures(failures)
