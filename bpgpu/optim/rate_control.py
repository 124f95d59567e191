"""Adaptive learning-rate control: the rate follows the ratio of consecutive training losses.

Qnet describes the behaviour; the formula is bpgpu's own.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from bpgpu.config.checks import require_count, require_number, require_positive
from bpgpu.network.activations import Floats
from bpgpu.optim import step_parameters as c
from bpgpu.optim.optimizers import OptimizerConfig
from bpgpu.optim.schedules import Flags, Schedule, Scheduler, tabulate_setting
from bpgpu.optim.step_parameters import StepParameters

FAST_LOSS_RATIO = 0.98
"""The learning rate does not grow while loss / previous loss is at most this ratio."""
MIN_INCREASE_RATIO = 1 + 1e-6
"""A loss / previous loss ratio up to this value is treated as rounding error."""
ROLLBACK_RATIO = 1.5
"""An update is rolled back if the loss exceeds this multiple of the last accepted loss."""

RATE_GROWTH = 1.1
RATE_DECAY = 0.7
ROLLBACK_DECAY = 0.25
CEILING_DECAY = 0.9
CEILING_GROWTH = 1.01
FLOOR_FRACTION = 1e-4
"""Lower bound of the learning rate as a fraction of its ceiling, so that both decrease together."""
FAST_PROP_MAX_INCREASES = 3
"""Number of loss increases after which FAST-Prop is disabled. It only helps early in training."""

_SETTINGS = "minimum", "maximum", "warm_up"
_STATE_FIELDS = "previous", "accepted_loss", "ceiling", "is_increasing", "increase_count"
_STATE_KEYS = "previous", "good_loss", "ceiling", "rising", "rises"
"""The checkpoint's name for each of `_STATE_FIELDS`."""
_RECORD = np.dtype([(name, float) for name in (*_SETTINGS, "alpha", *_STATE_FIELDS)])


class _AdaptiveScheduler(Scheduler):
    uses_loss = True

    def __init__(self, schedules: Sequence[Any], params: StepParameters, epoch_count: int) -> None:
        super().__init__(schedules, params, epoch_count)
        records = self._records = np.zeros(len(schedules), _RECORD)
        for name in _SETTINGS:
            records[name] = tabulate_setting(schedules, name)
        records["alpha"], records["ceiling"] = params.momentum, records["maximum"]
        records["previous"] = records["accepted_loss"] = np.inf
        self.state = {k: records[name] for k, name in zip(_STATE_KEYS, _STATE_FIELDS, strict=True)}
        self._adapt_rates, self._no_failures = _compile_step(), np.zeros(len(records), bool)

    def step(self, epoch: int, loss: Floats, failed: Flags | None) -> None:
        failed = self._no_failures if failed is None else failed
        self._adapt_rates(epoch, loss, failed, self._records, self.step_params.table)


def _adapt_rates(epoch: int, losses: Floats, failed: Flags, records: Any, table: Floats) -> None:
    for member, state in enumerate(records):
        loss, params = losses[member], table[:, member]
        rate, ratio = params[c.LEARNING_RATE], loss / state.previous
        is_diverging = failed[member] or loss > ROLLBACK_RATIO * state.accepted_loss
        roll_back = is_diverging and rate > state.minimum and epoch > 0
        increased = roll_back or not (ratio <= MIN_INCREASE_RATIO or loss == state.previous)
        if increased:
            if roll_back or not state.is_increasing:
                state.ceiling = max(rate * CEILING_DECAY, state.minimum)
            floor = max(state.ceiling * FLOOR_FRACTION, state.minimum)
            rate = max(rate * (ROLLBACK_DECAY if roll_back else RATE_DECAY), min(floor, rate))
            state.increase_count += not roll_back
        else:
            state.accepted_loss = loss
            is_slow = FAST_LOSS_RATIO < ratio <= MIN_INCREASE_RATIO
            if is_slow and epoch >= state.warm_up and not params[c.RESTORE]:
                rate *= RATE_GROWTH
        if state.increase_count >= FAST_PROP_MAX_INCREASES and params[c.FAST_PROP] > 0:
            params[c.FAST_PROP], state.ceiling = 0, state.maximum  # FAST-Prop may be the cause.
        state.is_increasing = increased and (state.is_increasing > 0 or not roll_back)
        state.previous = state.accepted_loss if roll_back else loss
        state.ceiling = min(state.ceiling * CEILING_GROWTH, state.maximum)
        params[c.LEARNING_RATE] = min(rate, state.ceiling)
        params[c.MOMENTUM] = state.alpha * (not increased)
        params[c.SAVE_ROLLBACK], params[c.RESTORE] = not increased, roll_back


@cache
def _compile_step() -> Callable[..., Any]:
    """JIT-compile `_adapt_rates` with Numba.

    A NumPy implementation would take as long per call as several epochs of a small network.
    """
    from bpgpu.runtime.jit import compile_cached

    losses, failed = np.empty(4)[::2], np.empty(4, bool)[::2]
    return compile_cached(_adapt_rates, 0, losses, failed, np.empty(0, _RECORD), np.empty((0, 0)))


@dataclass(frozen=True)
class LearnRateControl(Schedule):
    """Learning-rate schedule that adapts to the training loss of each epoch.

    With r = loss / previous loss:

    - r <= 0.98: the rate is unchanged.
    - 0.98 < r <= 1 + 1e-6: after `warm_up` epochs, the rate is multiplied by 1.1.
    - r > 1 + 1e-6: the rate is multiplied by 0.7, momentum is 0 for that epoch, and a ceiling is
      set to 0.9 times the rate that failed. The ceiling then grows by 1% per epoch.

    An update that diverges, saturates the outputs or exceeds 1.5 times the last accepted loss is
    rolled back, and the rate is multiplied by 0.25. FAST-Prop is disabled at the third increase.

    Parameters
    ----------
    learn_rate : float or None, default=None
        Initial learning rate, in [`minimum`, `maximum`]. None selects the optimizer's default.
    minimum : float, default=1e-12
        Lower bound of the learning rate, > 0.
    maximum : float, default=1e6
        Upper bound of the learning rate, >= `minimum`.
    warm_up : int, default=5
        Number of initial epochs in which the rate does not grow.

    Examples
    --------
    >>> import bpgpu
    >>> x, y = [[0.0], [1.0]], [0.2, 0.8]
    >>> schedule = bpgpu.LearnRateControl(maximum=10)
    >>> bpgpu.train(bpgpu.Network([1, 3, 1], seed=0), x, y, 20, schedule=schedule).epochs
    20
    """

    minimum: float = 1e-12
    maximum: float = 1e6
    warm_up: int = 5

    scheduler_class = _AdaptiveScheduler

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive("minimum", self.minimum)
        require_number("maximum", self.maximum, self.minimum)
        require_count("warm_up", self.warm_up, minimum=0)
        if self.learn_rate is not None:
            require_number("learn_rate", self.learn_rate, self.minimum, self.maximum, "[]")

    def get_initial_rate(self, optimizer: OptimizerConfig) -> float:
        return min(max(super().get_initial_rate(optimizer), self.minimum), self.maximum)
