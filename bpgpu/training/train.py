"""Training on arrays, of one network or of many in one run."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from bpgpu.backends.mpi import DistributedBackend, Ranks
from bpgpu.backends.protocol import PRECISIONS, Backend, Dataset, Job, Resources
from bpgpu.backends.selection import start_on_backend
from bpgpu.backends.workload import Workload
from bpgpu.config.declaration import parse_settings
from bpgpu.config.settings import ExecutionOptions, TrainingOptions
from bpgpu.errors import require, require_choice
from bpgpu.inference.arrays import is_on_gpu, sum_targets, to_dataset, use_device_of
from bpgpu.network.loss import resolve_loss
from bpgpu.network.network import Network
from bpgpu.network.stack import get_common_architecture, stack_networks
from bpgpu.optim.optimizers import LevenbergMarquardt
from bpgpu.optim.step_parameters import StepParameters
from bpgpu.runtime.memory import require_curvature_memory, require_training_memory
from bpgpu.training.checkpoint import (
    CheckpointWriter,
    load_checkpoint,
    resolve_checkpoint,
    restore_run,
)
from bpgpu.training.fingerprint import compute_fingerprint
from bpgpu.training.jobs import create_job, require_jacobian_support
from bpgpu.training.loop import TrainingRun
from bpgpu.training.member_settings import resolve_optimizers
from bpgpu.training.progress import Callback, Progress
from bpgpu.training.results import Result, StopReason
from bpgpu.training.validation import assign_splits

log = logging.getLogger(__name__)


def train(
    network: Network, inputs: Any, targets: Any, epochs: int = 1000, **settings: Any
) -> Result:
    """Train a copy of one network on arrays.

    The arrays are used unchanged: there is no scaling, validation split or early stopping unless a
    setting requests it.

    Parameters
    ----------
    network : Network
        The initial network. It is not modified.
    inputs : array_like of shape (samples, inputs)
        Finite values, on the host or on a GPU.
    targets : array_like of shape (samples, outputs) or (samples,)
        The second shape is for one output, or for the class indices of a softmax output.
    epochs : int, default 1000
        Maximum number of passes over the samples, including those before a `resume`.
    **settings
        The keyword settings that `train_many` documents.

        - Objective: `loss`, `reduction`, `pattern_weights`.
        - Optimization: `rule`, `schedule`, `batch_size`.
        - Stopping: `validation`, `keep`, `monitor`, `patience`, `goal`, `time_limit`, `callback`.
        - Checkpoints: `checkpoint`, `resume`.
        - Execution: `precision`, `backend`, `device`, `threads`, `memory`, `communicator`.

    Returns
    -------
    Result
        The trained network, its history and its final metrics.

    Raises
    ------
    InputError
        If an array or a setting is invalid.
    BackendError
        If the requested backend is unavailable.

    Examples
    --------
    >>> import bpgpu
    >>> inputs, targets = [[0, 0], [0, 1], [1, 0], [1, 1]], [0.15, 0.85, 0.85, 0.15]
    >>> network = bpgpu.Network([2, 6, 1], seed=0)
    >>> result = bpgpu.train(network, inputs, targets, rule=bpgpu.Rprop())
    >>> result.rms < 0.01
    True
    """
    return train_many([network], inputs, targets, epochs, **settings)[0]


def train_many(
    networks: Sequence[Network],
    inputs: Any,
    targets: Any,
    epochs: int = 1000,
    *,
    pattern_weights: Any = None,
    target_jacobian: Any = None,
    jacobian_weight: float = 1.0,
    validation: Any = None,
    keep: str | None = None,
    **settings: Any,
) -> list[Result]:
    """Train copies of several networks in one run, over one copy of the data.

    The arrays are used unchanged: there is no scaling, validation split or early stopping unless a
    setting requests it. `rule`, `schedule`, `validation`, `patience` and `goal` accept one value
    for all members, or a list with one per member.

    Parameters
    ----------
    networks : sequence of Network
        The initial networks, which may differ in weights, masks and hidden widths. They are not
        modified.
    inputs : array_like of shape (samples, inputs)
        Finite values, on the host or on a GPU.
    targets : array_like of shape (samples, outputs) or (samples,)
        The second shape is for one output, or for the class indices of a softmax output.
    epochs : int, default 1000
        Maximum number of passes over the samples, including those before a `resume`.
    pattern_weights : array_like of shape (samples,), optional
        Non-negative sample weights.
    target_jacobian : array_like of shape (samples, outputs, inputs), optional
        The derivatives of the targets with respect to the inputs, to be fitted too.
    jacobian_weight : float, default 1.0
        The weight of their squared error in the training loss.
    validation : float, HoldOut, Split or (inputs, targets), optional
        The validation set: a fraction to hold out, a split, or separate arrays.
    keep : {"best", "last"}, optional
        Which weights to return. By default "best" with validation, and otherwise "last".

    Other Parameters
    ----------------
    loss : str, optional
        "squared", "huber", "huber:0.5", "quantile:0.9", "poisson" or "binary_cross_entropy". By
        default cross-entropy for softmax outputs, and otherwise the squared error.
    rule : Momentum, FastProp, Adam, Rprop or LevenbergMarquardt, default Momentum()
        The optimizer.
    schedule : Constant, Cosine, Accelerating or LearnRateControl, optional
        The learning-rate schedule, of one type for all members. By default `Constant` for Rprop and
        Levenberg-Marquardt, `Cosine` for Adam or mini-batches, and otherwise `LearnRateControl`.
    reduction : {"mean", "sum"}, default "mean"
        How the gradient is reduced over the samples.
    batch_size : int, optional
        Samples per update. By default, or with 0, the full batch.
    monitor : {"loss", "rms", "none"}, default "loss"
        The metric that selects the best epoch. "none" keeps the last epoch.
    patience : int, optional
        Stop a member after this many epochs without improvement.
    goal : float, optional
        Stop a member when its training RMSE is at most this value.
    time_limit : float, optional
        Stop after this many seconds.
    callback : callable, optional
        Called with a `Progress` after each epoch. It returns True or a `StopReason` to stop.
    checkpoint : path or Checkpoint, optional
        Where and how often to save the state of the run.
    resume : path, optional
        A checkpoint to continue from.
    precision : {"float32", "float64", "mixed"}, default "float32"
        "mixed" multiplies matrices in float16, and needs a GPU.
    backend : {"auto", "cuda", "cpu", "reference"}, default "auto"
        "auto" uses a GPU if one is available and is expected to be faster.
    device : int, optional
        Index of the GPU.
    threads : int, optional
        Maximum number of CPU threads.
    memory : int, optional
        Memory budget for the samples, in bytes. Larger data are streamed.
    communicator : mpi4py.MPI.Comm, optional
        Each rank passes its shard of the samples. All ranks start from the networks of rank 0, and
        return the same results.

    Returns
    -------
    list of Result
        One per network, in the order of `networks`.

    Raises
    ------
    InputError
        If an array or a setting is invalid.
    BackendError
        If the requested backend is unavailable.

    Examples
    --------
    >>> import bpgpu
    >>> inputs, targets = [[0, 0], [0, 1], [1, 0], [1, 1]], [0.15, 0.85, 0.85, 0.15]
    >>> networks = [bpgpu.Network([2, width, 1], seed=0) for width in (4, 8)]
    >>> results = bpgpu.train_many(networks, inputs, targets, epochs=50, rule=bpgpu.Adam())
    >>> [result.epochs for result in results]
    [50, 50]
    """
    message = f"networks must be a sequence of Network objects, got {type(networks).__name__}."
    require(isinstance(networks, Sequence), message)
    require(epochs is not None, "epochs must be an integer, got None.")
    if keep is not None:
        require_choice("keep", keep, ("best", "last"))
    names = "pattern_weights", "target_jacobian", "jacobian_weight", "validation", "keep"
    settings["epochs"] = epochs
    config, execution = parse_settings(
        settings, TrainingOptions, ExecutionOptions, extra_names=names, allow_lists=True
    )
    dataset = Dataset(inputs, targets, pattern_weights, target_jacobian)
    return run_training(networks, dataset, validation, config, execution, keep, 1, jacobian_weight)


def run_training(
    networks: Sequence[Network],
    data: Dataset,
    validation: Any,
    config: TrainingOptions,
    execution: ExecutionOptions,
    keep: str | None,
    run_count: int = 1,
    jacobian_weight: float = 1.0,
) -> list[Result]:
    """Run `train_many` with settings that are already validated.

    `run_count` is the approximate number of consecutive runs, each with a different architecture,
    of which this is one. It informs the choice of backend.
    """
    arch, members, memory = get_common_architecture(networks), len(networks), execution.memory
    loss = resolve_loss(config.loss, arch.activations[-1])
    rules, schedules = resolve_optimizers(config, members)
    ranks = Ranks(execution.communicator)
    require_training_memory(members, arch.parameter_count)
    if isinstance(rules[0], LevenbergMarquardt):
        problem = f"Levenberg-Marquardt requires a loss with curvature, got loss={loss.name!r}"
        require(loss.has_curvature, f"{problem}. Use Adam.")
        require_curvature_memory(arch.parameter_count)
    networks = ranks.broadcast(networks)
    with ranks.propagate_errors(), use_device_of(data.inputs):
        checkpoint = resolve_checkpoint(execution.checkpoint, ranks.rank == 0)
        saved, stacked = load_checkpoint(execution.resume), stack_networks(networks)
        dataset = to_dataset(arch, loss, data, PRECISIONS[config.precision], memory)
    seeds = saved.seeds if saved else [network.seed for network in networks]
    require(len(seeds) == members, f"The checkpoint has {len(seeds)} networks, expected {members}.")
    with use_device_of(data.inputs):
        counts, sums, squares = np.sum(ranks.allgather(sum_targets(dataset.targets)), axis=0)
        require(counts.all(), "inputs must have at least one row, got 0.")
        assignment = assign_splits(arch, loss, dataset, validation, seeds, ranks, memory)

    job, step_params = create_job(stacked, loss, rules, schedules, config, jacobian_weight)
    if dataset.target_jacobian is not None:
        require_jacobian_support(job)
    rows: Any = {"splits": assignment.splits, "split_indices": assignment.split_indices}
    job = replace(job, dataset=assignment.dataset, **rows)
    if saved:
        execution = execution.with_previous_backend(saved.backend)
    backend = _open_backend(job, step_params, config, execution, ranks, run_count)
    variance = float(np.mean(squares / counts - (sums / counts) ** 2))
    validated = assignment.has_validation
    keep_best = validated if keep is None else np.full(members, keep == "best")
    keep_best = keep_best & (config.monitor != "none")
    run = TrainingRun(backend, config, rules, schedules, seeds, validated, keep_best, variance)
    fingerprint = cache(lambda: compute_fingerprint(job, [*rules, *schedules], ranks))
    if checkpoint and ranks.count > 1:
        fingerprint()  # A collective call, so it cannot be deferred to rank 0's first save.
    if saved:
        restore_run(run, saved, fingerprint())
    else:
        run.strategy.load_weights(stacked.weights)

    saver = CheckpointWriter(checkpoint, fingerprint) if checkpoint and ranks.rank == 0 else None
    hook = _create_epoch_hook(run, networks, config.time_limit, execution.callback, saver, ranks)
    with np.errstate(all="ignore"):  # The metrics of a diverged member are inf or NaN.
        interval = checkpoint.every_epochs if checkpoint else None
        reason = run.run_epochs(hook, 1 if execution.callback else interval)
        if saver and (saver.checkpoint.at_end or reason == StopReason.INTERRUPTED):
            saver.save(run)
        results = run.collect_results(reason, networks)
    _log_divergence(results)
    return results


def _open_backend(
    job: Job,
    step_params: StepParameters,
    config: TrainingOptions,
    execution: ExecutionOptions,
    ranks: Ranks,
    run_count: int,
) -> Backend:
    def create_backend(backend_class: type[Backend], resources: Resources) -> Backend:
        return backend_class(replace(job, resources=resources), step_params)

    inputs, local_batch_size = job.dataset.inputs, -(-job.batch_size // ranks.count)
    workload = Workload(job.architecture, job.precision, len(inputs), job.member_count)._replace(
        epoch_count=config.epochs,
        batch_size=local_batch_size,
        second_order=job.second_order,
        run_count=run_count,
        is_shape_reused=run_count == 1,
        fast_prop=job.fast_prop,
        loss=job.loss,
        target_width=job.dataset.targets.shape[1],
        seed_count=None if job.dataset.target_jacobian is None else job.architecture.sizes[-1],
    )
    backend = start_on_backend(execution, workload, create_backend, is_on_gpu(inputs), ranks)
    if execution.backend == "auto":
        log.info("Training on the %s backend.", backend.name)
    return DistributedBackend(backend, ranks) if ranks.count > 1 else backend


def _create_epoch_hook(
    run: TrainingRun,
    networks: Sequence[Network],
    time_limit: float | None,
    callback: Callback | None,
    saver: CheckpointWriter | None,
    ranks: Ranks,
) -> Callable[[], StopReason | None] | None:
    """Return a per-epoch hook that saves checkpoints and decides whether to stop `run`.

    Return None if there is no `time_limit`, `callback` or `saver`. A stop on any MPI rank stops all
    ranks.
    """
    can_stop = any(ranks.allgather(bool(callback or time_limit)))
    if not can_stop and saver is None:
        return None
    progress, deadline = Progress(run, networks), time.perf_counter() + (time_limit or np.inf)

    def finish_epoch() -> StopReason | None:
        if saver and saver.is_due(run.epoch):
            saver.save(run)
        response = callback(progress) if callback else None
        reason = StopReason.TIME_LIMIT if time.perf_counter() >= deadline else None
        if isinstance(response, StopReason):
            reason = response
        elif response is True or response is np.True_:
            reason = StopReason.CALLBACK
        return next(filter(None, ranks.allgather(reason)), None) if can_stop else None

    return finish_epoch


def _log_divergence(results: list[Result]) -> None:
    if diverged := [result for result in results if result.stop_reason == StopReason.DIVERGED]:
        log.warning(
            "Training diverged at epoch %d%s, so the best earlier weights were restored. Lower the "
            "learning rate, or scale the data.",
            min(result.epochs for result in diverged),
            f" for {len(diverged)} of {len(results)} members" if len(results) > 1 else "",
        )
