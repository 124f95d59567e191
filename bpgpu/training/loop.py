"""The epoch loop, shared by all backends, optimizers, schedules and member counts."""

from collections.abc import Callable, Sequence
from itertools import repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bpgpu.backends.protocol import LOSS, SQUARED_ERROR, TRAINING, VALIDATION, Backend, State
from bpgpu.config.settings import TrainingOptions
from bpgpu.network.activations import Floats
from bpgpu.network.bulk import create_instances, tabulate_members
from bpgpu.network.network import Network
from bpgpu.network.stack import unstack_networks
from bpgpu.optim.optimizers import LevenbergMarquardt, Rprop
from bpgpu.optim.schedules import Flags, Schedule, StaticScheduler
from bpgpu.training.epoch_batcher import EpochBatcher
from bpgpu.training.history_recorder import RATES, HistoryRecorder
from bpgpu.training.monitor import TrainingMonitor
from bpgpu.training.results import Result, StopReason
from bpgpu.training.stopping import STOP_REASONS, StopTracker
from bpgpu.training.strategies.base import EpochStrategy
from bpgpu.training.strategies.first_order import FullBatch, MiniBatch
from bpgpu.training.strategies.levenberg_marquardt import DampedGaussNewton


class TrainingRun:
    """The state of one training run.

    Each epoch evaluates the weights, sets the step parameters from the metrics, and updates the
    weights.
    """

    def __init__(
        self,
        backend: Backend,
        config: TrainingOptions,
        optimizers: Sequence[Any],
        schedules: Sequence[Schedule],
        seeds: Sequence[int],
        validated: Flags,
        keep_best: Flags,
        variance: float,
    ) -> None:
        job, self.backend, self.step_params = backend.job, backend, backend.step_params
        self.epoch, self.epochs, self.seeds = 0, config.epochs or 0, np.array(seeds, np.uint64)
        self.scheduler = schedules[0].scheduler_class(schedules, self.step_params, self.epochs)
        self.recorder = HistoryRecorder(job, self.step_params, validated, self.epochs)
        exempt = tabulate_members(lambda o: isinstance(o, Rprop | LevenbergMarquardt), optimizers)
        saturates = (exempt == 0) & job.loss.saturates
        self.monitor = TrainingMonitor(self.recorder, self.step_params, config, variance, saturates)
        self.stopping = StopTracker(self.step_params)
        self._rates = self.step_params.learning_rate[None]
        has_goal, self.keep_best = (self.monitor.members.goal >= 0).any(), keep_best
        # Without validation, the training error selects the weights to restore after divergence.
        exact = self.scheduler.uses_loss or has_goal or not validated.all()
        self.strategy: EpochStrategy = FullBatch(backend)
        if isinstance(optimizers[0], LevenbergMarquardt):
            self.strategy = DampedGaussNewton(backend, optimizers)
        elif job.batch_size:
            self.strategy = MiniBatch(backend, self.seeds, bool(exact))

    def get_state_arrays(self) -> dict[str, NDArray[Any]]:
        """Return writable views of the host state, except the history, by checkpoint array name."""
        members = self.monitor.members
        return {
            "controls": self.step_params.table,
            "means": self.recorder.means,
            "scale": self.recorder.scale,
            "seeds": self.seeds,
            **self.strategy.state,
            **{f"schedule.{name}": array for name, array in self.scheduler.state.items()},
            "watch.alarm": members["max_loss"],
            "watch.settled": members["baseline"],
            "stopping.lowest": members["best_value"],
            "stopping.best_epoch": members["best_epoch"],
            "stopping.last_epoch": self.stopping.last_epoch,
            "stopping.reason": self.stopping.reason,
        }

    def run_epochs(
        self, after_epoch: Callable[[], StopReason | None] | None, interval: int | None = None
    ) -> StopReason:
        """Run epochs until all members have stopped or the run ends, and return the stop reason.

        `after_epoch` is called after each epoch or block of epochs, and may return a reason to
        stop. Blocks end at each multiple of `interval`.
        """
        batcher, interval, scheduler = None, interval or self.epochs, self.scheduler
        is_full_batch = isinstance(self.strategy, FullBatch)
        if is_full_batch and isinstance(scheduler, StaticScheduler) and interval > 1:
            batcher = EpochBatcher(self.backend, scheduler, self.monitor, self.stopping)
        while (epoch := self.epoch) < self.epochs and self.stopping.active_count:
            end = min(self.epochs, epoch + interval - epoch % interval)
            if not (count := batcher and batcher.run_block(epoch, end)):
                self._run_epoch(epoch)
            self.epoch += count or 1
            if after_epoch is not None and (reason := after_epoch()):
                return reason
        return StopReason.EPOCHS

    def collect_results(self, reason: StopReason, networks: Sequence[Network]) -> list[Result]:
        """Finish the run, and return a `Result` with the selected weights for each member."""
        stopping, recorder = self.stopping, self.recorder
        stopped_early = self.step_params.active == 0
        weights, kept_epochs = self._select_final_weights(reason)
        rmse, loss = recorder.compute_rmse_and_loss(self._evaluate_weights(weights, kept_epochs))
        # The history of a member that stopped early includes the epoch that triggered the stop.
        histories = recorder.list_histories(slice(None), stopping.last_epoch + stopped_early)
        counts, none = self.strategy.effective_weights, np.array(None)
        effective = repeat(None) if counts is None else [count or None for count in counts.tolist()]
        arch, has_validation = self.backend.job.architecture, recorder.has_validation
        return create_instances(
            Result,
            len(networks),
            network=unstack_networks(arch, weights, networks, self.seeds.tolist()),
            history=histories,
            stop_reason=map(STOP_REASONS.__getitem__, stopping.reason.tolist()),
            epochs=stopping.last_epoch.tolist(),
            kept_epoch=kept_epochs.tolist(),
            rms=rmse[:, TRAINING].tolist(),
            loss=loss[:, TRAINING].tolist(),
            validation_rms=np.where(has_validation, rmse[:, VALIDATION], none).tolist(),
            validation_loss=np.where(has_validation, loss[:, VALIDATION], none).tolist(),
            backend=repeat(self.backend.name),
            effective_weights=effective,
        )

    def _run_epoch(self, epoch: int) -> None:
        if not self._update_step_params(epoch, self.strategy.evaluate_metrics(epoch)):
            self.stopping.stop_finished_members(epoch, self.monitor.members)
        if self.strategy.converged is not None:
            self.stopping.stop_members(self.strategy.converged, epoch, StopReason.CONVERGED)
        self.strategy.step(epoch)

    def _update_step_params(self, epoch: int, metric_sums: Floats) -> int:
        """Record the metrics of the current weights, and step the scheduler.

        Return 0 if a member diverged or met a stopping condition, and otherwise 1.
        """
        if epoch == 0:
            self.monitor.set_baseline(metric_sums)
        stable_count = self.monitor.record_epochs(epoch, metric_sums[None], self._rates)
        diverged = None if stable_count else self.monitor.members.diverged
        self.scheduler.step(epoch, self.recorder.loss, diverged)
        self.recorder.write_rates(epoch)
        return stable_count

    def _select_final_weights(self, reason: StopReason) -> tuple[Floats, NDArray[np.int64]]:
        """Evaluate the last update, and return each member's selected weights and their epoch."""
        stopping, members = self.stopping, self.monitor.members
        rolled_back = np.zeros_like(self.keep_best)
        if stopping.active_count:
            self.backend.evaluate()
            self._update_step_params(self.epoch, self.backend.get_metric_sums())
            self.backend.apply_gradients(update=False)
            rolled_back = self.step_params.restore > 0
            stopping.stop_members(members.diverged & ~rolled_back, self.epoch, StopReason.DIVERGED)
            stopping.stop_members(True, self.epoch, reason)
        diverged = stopping.reason == STOP_REASONS.index(StopReason.DIVERGED)
        state, use_best = self.backend.get_state(), self.keep_best | rolled_back | diverged
        state.weights[use_best] = state.best_weights[use_best]
        return state.weights, np.where(use_best, members.best_epoch, stopping.last_epoch)

    def _evaluate_weights(self, weights: Floats, epochs: NDArray[np.int64]) -> Floats:
        """Return the (members, 2, 2) MSE and loss of `weights`, which date from `epochs`.

        The second axis is training and validation.
        """
        if self.strategy.has_exact_metrics or (epochs == self.epoch).all():  # Already evaluated.
            return self.recorder.rows[np.arange(len(epochs)), epochs, :RATES]
        self.step_params.active[:] = 1
        self.backend.load_state(State.from_weights(weights))
        self.backend.evaluate()
        means = self.recorder.compute_means(self.backend.get_metric_sums())
        return means[..., [SQUARED_ERROR, LOSS]]
