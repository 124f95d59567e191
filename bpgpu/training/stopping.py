"""Tracking of the active members, and of the epoch and reason at which the others stopped."""

from typing import Any

import numpy as np

from bpgpu.optim.schedules import Flags
from bpgpu.optim.step_parameters import StepParameters
from bpgpu.training.results import StopReason

STOP_REASONS = list(StopReason)


class StopTracker:
    """Holds each member's `last_epoch`, and its `reason` as an index into `STOP_REASONS`."""

    def __init__(self, step_params: StepParameters) -> None:
        self._step_params = step_params
        self.last_epoch, self.reason = np.zeros((2, len(step_params.active)), np.int64)
        self.update_active_count()

    def update_active_count(self) -> None:
        """Recompute `active_count` from the members' active flags."""
        self.active_count = int(np.count_nonzero(self._step_params.active))

    def stop_finished_members(self, epoch: int, status: Any) -> None:
        """Stop the members that diverged without a rollback, met their goal or stopped early."""
        diverged = status.diverged & (self._step_params.restore == 0)
        self.stop_members(diverged, epoch, StopReason.DIVERGED)
        self.stop_members(status.reached_goal, epoch, StopReason.GOAL)
        self.stop_members(status.stopped_early, epoch, StopReason.PATIENCE)

    def stop_members(self, mask: Flags | bool, epoch: int, reason: StopReason) -> None:
        """Stop the active members that `mask` selects, and record `epoch` and `reason` for them."""
        if not np.count_nonzero(mask):
            return
        stopped = mask & (self._step_params.active > 0)
        self._step_params.active[stopped] = 0
        self.last_epoch[stopped], self.reason[stopped] = epoch, STOP_REASONS.index(reason)
        self.update_active_count()
