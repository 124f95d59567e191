"""Per-epoch weight snapshots, with which a backend runs many full-batch epochs per host call."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bpgpu.network.activations import Floats
from bpgpu.optim.step_parameters import StepParameters

MAX_EPOCHS = 256
HOST_BYTES = 1 << 25


class SnapshotBuffer(ABC):
    """Runs up to `capacity` epochs per call, and stores the weights that each epoch evaluated.

    `arrays` are the backend's state arrays that an update modifies, starting with the weights.
    `allocate(shape, dtype)` allocates on the same device, about `max_bytes` in total.
    `Backend.load_state` must not be called while the buffer is in use.
    """

    def __init__(self, arrays: Sequence[Any], allocate: Callable[..., Any], max_bytes: int) -> None:
        weights = arrays[0]
        epoch_bytes = weights.nbytes + 256 * len(weights)
        self.capacity = max(0, min(MAX_EPOCHS, max_bytes // epoch_bytes - 3))
        self.weights = allocate((self.capacity, *weights.shape), weights.dtype)
        self._backups = [(a, allocate(a.shape, a.dtype)) for a in arrays if self.capacity]

    def run_epochs(self, rates: Floats) -> Floats:
        """Run one epoch per row of the (epoch_count, member_count) learning rates `rates`.

        The copy and restore flags are ignored. Returns each epoch's metric sums, which are valid
        until the next call.
        """
        for array, backup in self._backups:
            backup[...] = array
        return self._run_epochs(rates)

    def restore_state(self) -> None:
        """Restore the state from before the last `run_epochs`."""
        for array, backup in self._backups:
            array[...] = backup

    @abstractmethod
    def copy_best_weights(self, epochs: NDArray[np.int64]) -> None:
        """Copy each member's snapshot at index `epochs[member]` to `best_weights`; -1 skips it."""

    @abstractmethod
    def _run_epochs(self, rates: Floats) -> Floats: ...


class HostSnapshotBuffer(SnapshotBuffer):
    """Snapshot buffer for a `State` of NumPy arrays, with metric sums of the shape of `sums`.

    `kernel(buffer, epoch_count)` runs the epochs at `buffer.rates`, and writes `buffer.metric_sums`
    and `buffer.weights`.
    """

    def __init__(
        self, state: Any, sums: Floats, params: StepParameters, kernel: Callable[[Any, int], None]
    ) -> None:
        weights, self._best_weights, _, *optimizer_state = state
        super().__init__([weights, *optimizer_state], np.empty, HOST_BYTES)
        self.rates = np.empty((self.capacity, len(sums)))
        self.metric_sums = np.empty((self.capacity, *sums.shape))
        self._step_params, self._run_kernel = params, kernel

    def copy_best_weights(self, epochs: NDArray[np.int64]) -> None:
        members = np.flatnonzero(epochs >= 0)
        self._best_weights[members] = self.weights[epochs[members], members]

    def _run_epochs(self, rates: Floats) -> Floats:
        self.rates[: len(rates)] = rates
        with self._step_params.suspend_copy_flags():
            self._run_kernel(self, len(rates))
        return self.metric_sums[: len(rates)]
