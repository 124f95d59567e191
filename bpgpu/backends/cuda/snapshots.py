"""Execution of many epochs per host call, with one upload, one download and one synchronization."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from bpgpu.backends.cuda import driver, launch
from bpgpu.backends.cuda.transfers import StagingBuffer
from bpgpu.backends.protocol import METRIC_COUNT, Array
from bpgpu.backends.snapshots import SnapshotBuffer
from bpgpu.network.activations import Floats
from bpgpu.optim.step_parameters import SAVE_BEST, StepParameters

MAX_SNAPSHOT_BYTES = 1 << 28
GRAPH_EPOCHS = 8
"""The number of epochs per CUDA graph.

A graph's device addresses are fixed, so each range of snapshots requires a separate graph.
"""


class CudaSnapshotBuffer(SnapshotBuffer):
    """Per-epoch weight snapshots in device memory.

    `launch_epoch(rates, metric_sums, weights)` enqueues one epoch with these learning rates and
    output arrays. The update kernel writes each snapshot as if it were the best weights.
    `copy_best` is the launch that copies a snapshot to the actual best weights.
    `arrays` is the state that an epoch modifies, and `tables` holds the step parameters on the host
    and on the device.
    """

    def __init__(
        self,
        gpu: driver.Gpu,
        arrays: Sequence[Array],
        tables: tuple[StepParameters, StagingBuffer],
        launch_epoch: Callable[[Array, Array, Array], None],
        copy_best: launch.Launch,
        can_capture: bool,
    ) -> None:
        super().__init__(arrays, gpu.allocate, min(MAX_SNAPSHOT_BYTES, gpu.get_free_memory() // 4))
        self._gpu, self._launch_epoch, self._copy_best = gpu, launch_epoch, copy_best
        (self._step_params, self._staging), self._can_capture = tables, can_capture
        shape = max(self.capacity, 1), len(arrays[0])
        self._rates = gpu.allocate(shape, np.float64)
        self._host_rates = gpu.allocate_pinned(shape, np.float64)
        self._metrics = gpu.allocate((*shape, 2, METRIC_COUNT), np.float64)
        self._host_metrics = gpu.allocate_pinned(self._metrics.shape, np.float64)
        self._best_epochs = StagingBuffer(gpu, shape[1:], np.int64)
        self._graphs: dict[range, Callable[[], None]] = {}

    def run_epochs(self, rates: Floats) -> Floats:
        with self._gpu.make_current():
            return super().run_epochs(rates)

    def restore_state(self) -> None:
        with self._gpu.make_current():
            super().restore_state()

    def copy_best_weights(self, epochs: NDArray[np.int64]) -> None:
        with self._gpu.make_current():
            self._best_epochs.upload(epochs)
            self._copy_best(snapshots=self.weights, epochs=self._best_epochs.device)

    def _run_epochs(self, rates: Floats) -> Floats:
        gpu, epoch_count = self._gpu, len(rates)
        with self._step_params.suspend_copy_flags():
            self._step_params.table[SAVE_BEST] = 1
            self._staging.upload(self._step_params.table)
        self._host_rates[:epoch_count] = rates
        gpu.upload(self._rates[:epoch_count], self._host_rates[:epoch_count])
        for start in range(0, epoch_count, GRAPH_EPOCHS):
            self._enqueue_epochs(range(start, min(start + GRAPH_EPOCHS, epoch_count)))
        gpu.download(self._host_metrics[:epoch_count], self._metrics[:epoch_count])
        gpu.synchronize()
        self._staging.in_flight = self._best_epochs.in_flight = False
        return self._host_metrics[:epoch_count]

    def _enqueue_epochs(self, indices: range) -> None:
        run = partial(self._launch_epochs, indices)
        if self._can_capture and len(indices) == GRAPH_EPOCHS and indices not in self._graphs:
            self._graphs[indices] = self._gpu.capture_graph(run)
        self._graphs.get(indices, run)()

    def _launch_epochs(self, indices: range) -> None:
        for index in indices:
            self._launch_epoch(self._rates[index], self._metrics[index], self.weights[index])
