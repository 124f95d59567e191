"""Per-epoch detection of each member's best epoch, divergence, goal and early stop.

An epoch of a small network takes a few microseconds, less than a dozen NumPy calls, so
`_update_members` is a scalar loop over members and epochs that Numba compiles.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from bpgpu.backends.protocol import (
    LOSS,
    METRIC_COUNT,
    SATURATED_ERROR,
    SQUARED_ERROR,
    TRAINING,
    VALIDATION,
)
from bpgpu.config.settings import TrainingOptions
from bpgpu.network.activations import Floats
from bpgpu.optim.schedules import Flags
from bpgpu.optim.step_parameters import ACTIVE, MOMENTUM, SAVE_BEST, StepParameters
from bpgpu.training.history_recorder import RATES, HistoryRecorder
from bpgpu.training.member_settings import broadcast_setting

DIVERGENCE_FACTOR = 1e3
"""A member has diverged when its RMSE, or other loss, exceeds this multiple of the initial one."""
SATURATION_FRACTION = 0.8
"""A member has saturated when newly saturated outputs cause this fraction of its squared error."""
SATURATION_SMOOTHING = 0.05
"""The rate of the saturated error's moving average. Slow saturation is part of normal learning."""

_MEMBER_DTYPE = np.dtype(
    [(name, float) for name in ("goal", "patience", "min_saturated", "max_loss", "baseline")]
    + [("best_value", float)]
    + [(name, np.int64) for name in ("loss", "subset", "metric", "best_epoch")]
    + [(name, bool) for name in ("diverged", "reached_goal", "stopped_early")],
    align=True,
)
"""The monitor's state of one member. It has diverged when its training loss reaches `max_loss`.
`baseline` is the moving average of the saturated error, and `best_value` is the minimum of the
monitored metric."""


class TrainingMonitor:
    """Monitors each member's validation loss, or its training loss if it has no validation rows."""

    def __init__(
        self,
        recorder: HistoryRecorder,
        step_params: StepParameters,
        config: TrainingOptions,
        variance: float,
        saturates: Flags,
    ) -> None:
        """Create the monitor for the members of `recorder`.

        `variance` is the variance of the targets. `saturates` marks the members whose training
        stalls on saturated outputs, which excludes those with a sign-based optimizer.
        """
        self._recorder, self._step_table = recorder, step_params.table
        self._variance, self._update_members = max(variance, 1e-4), _compile_update()
        state = self.members = np.zeros(len(saturates), _MEMBER_DTYPE).view(np.recarray)
        goals = broadcast_setting("goal", config.goal, len(state))
        patiences = broadcast_setting("patience", config.patience, len(state))
        state.goal = [-np.inf if goal is None else goal**2 for goal in goals]
        state.patience = [np.inf if patience is None else patience for patience in patiences]
        state.min_saturated = np.where(saturates, self._variance / 2, np.inf)
        state.loss, state.best_value = recorder.loss_column, np.inf
        state.subset = np.where(recorder.has_validation, VALIDATION, TRAINING)
        state.metric = SQUARED_ERROR if config.monitor == "rms" else recorder.loss_column

    def set_baseline(self, sums: Floats) -> None:
        """Set the divergence and saturation baselines from the metric `sums` before training."""
        self._recorder.set_normalization(sums)
        means, column = self._recorder.compute_means(sums)[:, TRAINING], self._recorder.loss_column
        floor, power = (self._variance, 2) if column == SQUARED_ERROR else (1.0, 1)
        initial_loss = np.maximum(np.abs(means[:, column]), floor)
        self.members.max_loss = initial_loss * DIVERGENCE_FACTOR**power
        self.members.baseline = means[:, SATURATED_ERROR]

    def record_epochs(self, epoch: int, sums: Floats, rates: Floats) -> int:
        """Record the metric `sums` and learning `rates` of one or more epochs, from `epoch` on.

        Return the number of epochs before the first one in which an active member diverged, reached
        its goal or met the early-stopping condition.
        """
        scale, means, table = self._recorder.scale, self._recorder.means, self._step_table
        rows = self._recorder.ensure_capacity(epoch, epoch + len(sums))
        return self._update_members(epoch, sums, rates, scale, means, rows, self.members, table)

    def get_early_stop_epoch(self) -> float:
        """Return the earliest epoch at which early stopping could stop an active member."""
        deadlines = self.members.best_epoch + self.members.patience
        return float(deadlines.min(where=self._step_table[ACTIVE] > 0, initial=np.inf))


def _update_members(
    first_epoch: int,
    all_sums: Floats,
    rates: Floats,
    scale: Floats,
    means: Floats,
    rows: Floats,
    members: Any,
    table: Floats,
) -> int:
    stable_count = len(all_sums)
    for member, state in enumerate(members):
        is_active, mean, factors = table[ACTIVE, member] > 0, means[member], scale[member]
        table[SAVE_BEST, member] = 0
        for i in range(len(all_sums)):
            epoch, row, sums = first_epoch + i, rows[member, first_epoch + i], all_sums[i, member]
            for subset in range(2):
                if is_active:
                    for metric in range(METRIC_COUNT):
                        mean[subset, metric] = sums[subset, metric] * factors[subset, metric]
                row[subset, 0], row[subset, 1] = mean[subset, SQUARED_ERROR], mean[subset, LOSS]
            row[RATES, 0], row[RATES, 1] = rates[i, member], table[MOMENTUM, member]
            if not is_active:
                continue

            mse, saturated = mean[TRAINING, SQUARED_ERROR], mean[TRAINING, SATURATED_ERROR]
            increase = saturated - state.baseline
            is_saturated = saturated > state.min_saturated and increase > SATURATION_FRACTION * mse
            state.diverged = is_saturated or not mean[TRAINING, state.loss] < state.max_loss
            if saturated > 0 and not state.diverged:
                state.baseline += SATURATION_SMOOTHING * increase

            value = mean[state.subset, state.metric]
            table[SAVE_BEST, member] = is_best = value < state.best_value and not state.diverged
            if is_best:
                state.best_value, state.best_epoch = value, epoch
            state.reached_goal = mse <= state.goal
            state.stopped_early = epoch >= state.best_epoch + state.patience
            if state.diverged or state.reached_goal or state.stopped_early:
                stable_count = min(stable_count, i)
    return stable_count


@cache
def _compile_update() -> Callable[..., Any]:
    from bpgpu.runtime.jit import compile_cached

    sums, rates = np.broadcast_to(0.0, (2, 2, 2, 2)), np.broadcast_to(0.0, (2, 2))  # any strides
    means, rows, table = (np.empty((0,) * axes) for axes in (3, 4, 2))
    members = np.empty(0, _MEMBER_DTYPE)
    return compile_cached(_update_members, 0, sums, rates, means, means, rows, members, table)
