"""Training one step at a time, on batches that the caller supplies."""

import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Never, Self

import numpy as np

from bpgpu.backends import cuda
from bpgpu.backends.cuda.dlpack import get_device_index
from bpgpu.backends.protocol import (
    PRECISIONS,
    Array,
    Backend,
    Dataset,
    Resources,
    Split,
    State,
)
from bpgpu.backends.selection import start_on_backend
from bpgpu.backends.workload import Workload
from bpgpu.config.declaration import parse_settings, raise_unknown_setting
from bpgpu.config.settings import ExecutionOptions, TrainingOptions
from bpgpu.errors import InputError, require
from bpgpu.inference.arrays import require_finite, to_matrix, use_device_of
from bpgpu.inference.predict import recall
from bpgpu.network.loss import resolve_loss
from bpgpu.network.network import Network
from bpgpu.network.serialization import pack_networks, read_networks
from bpgpu.network.stack import stack_networks, unstack_networks
from bpgpu.optim.optimizers import Adam
from bpgpu.optim.parsing import build_config, format_spec
from bpgpu.optim.schedules import Constant, StaticScheduler
from bpgpu.runtime.memory import require_training_memory
from bpgpu.storage.archive import Archive, write_archive
from bpgpu.storage.files import PathLike
from bpgpu.training.jobs import create_job
from bpgpu.training.member_settings import resolve_optimizers
from bpgpu.training.schema import STATE_ARRAYS
from bpgpu.training.stepping import (
    QueuedStepper,
    Stepper,
    StepRecord,
    compute_mean_losses,
    convert_batch,
)

ASSUMED_STEP_COUNT = 10_000
"""The number of steps for which backend="auto" compares the CPU's time with a GPU's."""
_STORED_SETTINGS = "loss", "reduction", "precision", "jacobian_weight"
_SETTINGS = *_STORED_SETTINGS, "rule", "schedule", "backend", "device", "threads"


class StepLoss:
    """The mean loss of one step's batch, at the weights before its update.

    `float(loss)` waits for the step, and raises the error of any failed step that has not been
    reported. For several networks it is their mean, and `numpy.asarray(loss)` has each one's loss.
    """

    __slots__ = "_has_jacobian", "_record", "_trainer"

    def __init__(self, trainer: "Trainer", record: StepRecord, has_jacobian: bool) -> None:
        self._trainer, self._record, self._has_jacobian = trainer, record, has_jacobian

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        (block, row), trainer = self._record, self._trainer
        with trainer._lock, np.errstate(invalid="ignore"):
            trainer.wait()
            losses = compute_mean_losses(trainer._job, block[0][row], self._has_jacobian)
        return np.asarray(losses.squeeze(), dtype)

    def __float__(self) -> float:
        return float(self.__array__().mean())

    def item(self) -> float:
        """Return `float(self)`, as for a scalar of NumPy or PyTorch."""
        return float(self)

    def __format__(self, spec: str) -> str:
        return format(float(self), spec)

    def __repr__(self) -> str:
        return f"StepLoss({self.__array__().tolist()})"


class Trainer:
    """Trains copies of one or more networks, one batch at a time.

    The weights and the optimizer state stay on the device between steps. With the same batches, a
    run repeats bit for bit on one backend and device, also across `save` and `bpgpu.load`. Calls
    from several threads run one at a time.

    Parameters
    ----------
    network : Network or sequence of Network
        The initial weights and masks. Several networks may differ in their hidden widths, and all
        learn from the same batches. They are not modified.
    rule : Adam, Momentum, FastProp or Rprop, or one per network, default Adam()
        The optimizer.
    schedule : Constant, Cosine, Accelerating or LearnRateControl, or one per network
        By default `Constant()`. Its epochs are steps, so `Cosine` needs `epochs`. The last two read
        each step's loss, so every step waits, and they need batches whose losses are comparable.
    loss : str, optional
        As in `train`. By default cross-entropy for softmax outputs, and otherwise squared error.
    reduction : {"mean", "sum"}, default "mean"
        How the gradient is reduced over the samples of a batch.
    jacobian_weight : float, default 1.0
        The weight of the squared error of the Jacobian, in steps that have a `target_jacobian`.
    precision : {"float32", "float64", "mixed"}, default "float32"
        "mixed" multiplies matrices in float16, and needs a GPU.
    backend : {"auto", "cuda", "cpu", "reference"}, default "auto"
        "auto" decides at the first step: the GPU that holds the batch, or for a batch on the host
        whichever is expected to be faster.
    device, threads : int, optional
        The index of the GPU, and the maximum number of CPU threads.

    Examples
    --------
    >>> import numpy as np
    >>> import bpgpu
    >>> network = bpgpu.Network([1, 16, 1], "silu", seed=0)
    >>> trainer = bpgpu.Trainer(network, schedule=bpgpu.Constant(0.01))
    >>> rng = np.random.default_rng(0)
    >>> for _ in range(300):
    ...     x = rng.uniform(-1, 1, (64, 1))
    ...     loss = trainer.step(x, x**2)
    >>> float(loss) < 0.001
    True
    >>> trainer.predict([[0.5]]).shape
    (1, 1)
    """

    def __init__(
        self,
        network: Network | Sequence[Network],
        *,
        rule: Any = None,
        schedule: Any = None,
        loss: str | None = None,
        reduction: str = "mean",
        jacobian_weight: float = 1.0,
        precision: str = "float32",
        backend: str = "auto",
        device: int | None = None,
        threads: int | None = None,
        **unknown: Never,
    ) -> None:
        for name in unknown:
            raise_unknown_setting(name, _SETTINGS)
        settings: dict[str, Any] = {
            "rule": Adam() if rule is None else rule,
            "schedule": Constant() if schedule is None else schedule,
            "loss": loss,
            "reduction": reduction,
            "precision": precision,
            "backend": backend,
            "device": device,
            "threads": threads,
        }
        groups = TrainingOptions, ExecutionOptions
        config, self._execution = parse_settings(settings, *groups, allow_lists=True)
        self._is_list = isinstance(network, Sequence)
        networks: Any = network if self._is_list else [network]
        stacked = stack_networks(networks)
        require_training_memory(len(networks), stacked.layout.parameter_count)
        self._templates = [member.copy() for member in networks]
        rules, schedules = self._methods = resolve_optimizers(config, len(networks))
        objective = resolve_loss(config.loss, stacked.layout.activations[-1])
        job, params = create_job(stacked, objective, rules, schedules, config, jacobian_weight)
        require(
            not job.second_order, "Trainer requires a first-order rule, got LevenbergMarquardt."
        )
        self._job, self._loss_name = job, config.loss
        self._scheduler = schedules[0].scheduler_class(schedules, params, 0)
        if self._scheduler.depends_on_epoch_count:
            raise InputError(
                "schedule=Cosine() needs the number of steps, as in Cosine(epochs=1000)."
            )
        params.save_rollback[:] = 1
        self._initial_state: State | None = State.from_weights(stacked.weights)
        self._initial_step_count = 0
        self._stepper: Stepper | None = None
        self._lock = threading.RLock()

    def step(
        self,
        inputs: Any,
        targets: Any,
        *,
        pattern_weights: Any = None,
        target_jacobian: Any = None,
        **unknown: Never,
    ) -> StepLoss:
        """Update the weights once, from a batch of any size.

        The arrays are from NumPy, CuPy, PyTorch or JAX, all on the host or all on one GPU. They are
        not copied if they are contiguous and have the dtype of `precision`. On a GPU the step runs
        in the arrays' current stream, and this method returns without waiting for it.

        Parameters
        ----------
        inputs : array_like of shape (samples, inputs)
        targets : array_like of shape (samples, outputs) or (samples,)
            The second shape is for one output, or for the class indices of a softmax output.
        pattern_weights : array_like of shape (samples,), optional
            Non-negative sample weights.
        target_jacobian : array_like of shape (samples, outputs, inputs), optional
            The derivatives of the targets with respect to the inputs.

        Returns
        -------
        StepLoss
            The loss before the update. `float(loss)` waits for it.

        Raises
        ------
        InputError
            If an array has an invalid shape, dtype, device or value. The weights do not change.
        DivergenceError
            If the loss or a weight is no longer finite. The last weights whose loss was finite are
            restored, and the optimizer state is reset.

        Notes
        -----
        On a GPU, an invalid value or a divergence is raised later: at the next `float(loss)`,
        `predict`, `network` or `save`, or by a step at most 512 steps later, which is then not run.
        """
        for name in unknown:
            raise_unknown_setting(name, ("pattern_weights", "target_jacobian"))
        arrays = inputs, targets, pattern_weights, target_jacobian
        with self._lock:
            record = (self._stepper or self._start_backend(Dataset(*arrays))).run_step(arrays)
        return StepLoss(self, record, target_jacobian is not None)

    def predict(self, inputs: Any) -> Array:
        """Compute the outputs at the current weights, after waiting for all steps.

        Parameters
        ----------
        inputs : array_like of shape (samples, inputs)
            Finite values. GPU arrays get a result of their own library, on their device.

        Returns
        -------
        array of shape (samples, outputs), or (networks, samples, outputs) for a sequence
        """
        job, execution = self._job, self._execution
        if self._stepper is None:
            settings = {name: getattr(execution, name) for name in ("backend", "device", "threads")}
            return recall(self.network, inputs, precision=job.precision, **settings)
        self._stepper.require_device(inputs)
        with self._lock, use_device_of(inputs):
            self.wait()
            columns, dtype = job.architecture.sizes[0], PRECISIONS[job.precision]
            rows = to_matrix("inputs", inputs, columns, dtype, None)
            outputs, may_be_invalid = self._stepper.backend.predict_current(rows)
            if may_be_invalid:
                require_finite("inputs", rows)
            outputs = outputs if self._is_list else outputs[0]
            return outputs if isinstance(rows, np.ndarray) else cuda.export_array(outputs, inputs)

    def wait(self) -> None:
        """Wait for all steps, and raise the error of any failed step that is not yet reported."""
        with self._lock:
            if self._stepper:
                self._stepper.wait()

    @property
    def network(self) -> Any:
        """A copy of the network with the current weights, or a list if a sequence was given."""
        networks = self._create_networks(self._get_state())
        return networks if self._is_list else networks[0]

    @property
    def step_count(self) -> int:
        """The number of steps so far, which is the position in the schedule."""
        return self._stepper.step_count if self._stepper else self._initial_step_count

    @property
    def backend(self) -> str:
        """The backend's name. It is "auto" until the first step has chosen one."""
        return self._stepper.backend.name if self._stepper else self._execution.backend

    def save(self, path: PathLike) -> None:
        """Write the weights, settings and optimizer state atomically, for `bpgpu.load`.

        Parameters
        ----------
        path : str or path-like
            The output .npz file.
        """
        write_archive(path, Archive("trainer", *self.__getstate__()))

    @classmethod
    def from_archive(cls, archive: Archive) -> Self:
        """Create the trainer that `save` wrote. `bpgpu.load` calls this."""
        trainer = cls.__new__(cls)
        trainer.__setstate__((archive.header, archive.arrays))
        return trainer

    def __getstate__(self) -> tuple[dict[str, Any], dict[str, Any]]:
        job, (rules, schedules) = self._job, self._methods
        with self._lock:
            state, step_count = self._get_state(), self.step_count
            schedule_arrays = {key: a.copy() for key, a in self._get_schedule_arrays().items()}
        header, arrays = pack_networks(self._create_networks(state))
        reduction = "mean" if job.mean_reduction else "sum"
        values = self._loss_name, reduction, job.precision, job.jacobian_weight
        header |= dict(zip(_STORED_SETTINGS, values, strict=True))
        header["rule"] = [format_spec("rule", rule) for rule in rules]
        header["schedule"] = [format_spec("schedule", schedule) for schedule in schedules]
        backend = self._execution.previous_backend if self.backend == "auto" else self.backend
        header |= {"steps": step_count, "is_list": self._is_list, "backend": backend}
        arrays |= {
            key: value
            for key, value in zip(STATE_ARRAYS, state, strict=True)
            if key not in ("weights", "best")
        }
        return header, arrays | schedule_arrays

    def __setstate__(self, state: tuple[dict[str, Any], Any]) -> None:
        archive = Archive("trainer", *state)
        header, networks = archive.header, read_networks(archive, "weights")
        settings = {name: header[name] for name in _STORED_SETTINGS}
        for name in "rule", "schedule":
            settings[name] = [build_config(name, spec) for spec in header[name]]
        settings["backend"] = "reference" if header["backend"] == "reference" else "auto"
        Trainer.__init__(self, networks if header["is_list"] else networks[0], **settings)
        self._execution = self._execution.with_previous_backend(header["backend"])
        require(type(header["steps"]) is int and header["steps"] >= 0, "its 'steps' is not a count")
        self._initial_step_count, initial = header["steps"], self._get_state()
        restored = [
            archive.get_array(key, array.shape, array.dtype.kind)
            for key, array in zip(STATE_ARRAYS[2:], initial[2:], strict=True)
        ]
        self._initial_state = State(*initial[:2], *restored)
        for key, array in self._get_schedule_arrays().items():
            array[...] = archive.get_array(key, array.shape)

    def __repr__(self) -> str:
        members = f"{len(self._templates)} × " * self._is_list
        return (
            f"Trainer({members}{self._job.architecture}, {self.step_count} steps, {self.backend})"
        )

    def _get_state(self) -> State:
        with self._lock:
            self.wait()
            state = self._stepper.backend.get_state() if self._stepper else self._initial_state
        assert state is not None
        return state

    def _get_schedule_arrays(self) -> dict[str, Any]:
        arrays = {f"schedule.{name}": array for name, array in self._scheduler.state.items()}
        # A static schedule's step parameters follow from the step count.
        return arrays | (
            {"controls": self._scheduler.step_params.table} if self._scheduler.uses_loss else {}
        )

    def _create_networks(self, state: State) -> list[Network]:
        return unstack_networks(self._job.architecture, state.weights, self._templates)

    def _start_backend(self, data: Dataset) -> Stepper:
        """Choose the backend for the first batch `data`, and move the state to it."""
        job, scheduler, device = self._job, self._scheduler, get_device_index(data.inputs)
        with use_device_of(data.inputs):
            batch = convert_batch(job, data, False)
        placeholder = batch.replace_arrays(
            np.zeros((1, *a.shape[1:]), a.dtype) for a in batch.arrays
        )

        def create_backend(backend_class: type[Backend], resources: Resources) -> Backend:
            row_count = 1
            if backend_class.name == "cuda":
                from bpgpu.backends.cuda import batch_backend, plans

                gpu = cuda.open_gpu(job.precision, resources.device, batch.inputs)
                backend_class, resources = (
                    batch_backend.BatchBackend,
                    replace(resources, device=gpu.index),
                )
                row_count = plans.round_batch_size(len(batch.inputs))
            changes: Any = {"dataset": placeholder, "splits": (Split(range(row_count)),)}
            return backend_class(
                replace(job, resources=resources, **changes), scheduler.step_params
            )

        sizes = len(batch.inputs), job.member_count, ASSUMED_STEP_COUNT
        workload = Workload(
            job.architecture, job.precision, *sizes, fast_prop=job.fast_prop, loss=job.loss
        )
        seed_count = None if batch.target_jacobian is None else job.architecture.sizes[-1]
        workload = workload._replace(target_width=batch.targets.shape[1], seed_count=seed_count)
        backend = start_on_backend(self._execution, workload, create_backend, device is not None)
        backend.load_state(self._get_state())
        is_queued = backend.name == "cuda" and isinstance(scheduler, StaticScheduler)
        self._stepper = (QueuedStepper if is_queued else Stepper)(
            backend, scheduler, self.step_count
        )
        self._initial_state = None
        return self._stepper
