"""Running blocks of epochs without host synchronization, for a static learning-rate schedule."""

import time
from functools import cached_property

import numpy as np

from bpgpu.backends.protocol import Backend
from bpgpu.backends.snapshots import SnapshotBuffer
from bpgpu.optim.schedules import StaticScheduler
from bpgpu.training.monitor import TrainingMonitor
from bpgpu.training.stopping import StopTracker

MAX_BLOCK_SECONDS = 0.02
"""The approximate maximum block duration, which bounds the delay of Ctrl-C and `time_limit`."""
MIN_BLOCK_EPOCHS = 8
"""The smallest block that is faster than single epochs. Its multiples fill whole CUDA graphs."""


class EpochBatcher:
    """Runs a block of full-batch epochs on the backend, then passes its metrics to the monitor.

    A block is truncated before the first epoch in which a member would stop, and the epoch loop
    runs that epoch itself. Results therefore do not depend on the block boundaries.
    """

    def __init__(
        self,
        backend: Backend,
        scheduler: StaticScheduler,
        monitor: TrainingMonitor,
        stopping: StopTracker,
    ) -> None:
        self._backend, self._scheduler = backend, scheduler
        self._monitor, self._stopping = monitor, stopping
        self._active_count = self._stable_since = self._last_epoch = 0
        self._last_time = time.perf_counter()

    def run_block(self, epoch: int, end: int) -> int:
        """Run a block from `epoch` up to at most `end`, and return its epoch count, possibly 0."""
        size = self._choose_block_size(epoch, end)
        if size < MIN_BLOCK_EPOCHS:
            return 0
        snapshots, monitor = self._snapshots, self._monitor
        if snapshots is None or snapshots.capacity < MIN_BLOCK_EPOCHS:
            return 0
        size = min(size, snapshots.capacity) // MIN_BLOCK_EPOCHS * MIN_BLOCK_EPOCHS
        rates = self._scheduler.compute_rates(np.arange(epoch, epoch + size)[:, None])
        rates = np.broadcast_to(rates, (size, len(monitor.members)))
        saved_state = monitor.members.view(np.uint8).copy()
        count = monitor.record_epochs(epoch, snapshots.run_epochs(rates), rates)
        if count < size:
            self._stable_since = epoch + count
            snapshots.restore_state()
            monitor.members.view(np.uint8)[:] = saved_state
            if count == 0:
                return 0
            monitor.record_epochs(epoch, snapshots.run_epochs(rates[:count]), rates)
        snapshots.copy_best_weights(np.maximum(monitor.members.best_epoch - epoch, -1))
        self._backend.step_params.learning_rate[:] = rates[count - 1]
        return count

    @cached_property
    def _snapshots(self) -> SnapshotBuffer | None:
        return self._backend.create_snapshot_buffer()

    def _choose_block_size(self, epoch: int, end: int) -> int:
        """Return a block size of at most the number of epochs since a member last stopped.

        This bounds the work that a truncated block wastes.
        """
        if self._active_count != self._stopping.active_count:
            self._active_count, self._stable_since = self._stopping.active_count, epoch
        now = time.perf_counter()
        epochs_per_second = (epoch - self._last_epoch) / max(now - self._last_time, 1e-9)
        self._last_epoch, self._last_time = epoch, now
        size = min(end - epoch, epoch - self._stable_since, MAX_BLOCK_SECONDS * epochs_per_second)
        if size < MIN_BLOCK_EPOCHS:
            return 0
        return int(min(size, self._monitor.get_early_stop_epoch() - epoch))
