"""Epochs of first-order optimizers: one update on the full batch, or one per mini-batch."""

import numpy as np

from bpgpu.backends.protocol import METRIC_COUNT, TRAINING, Backend
from bpgpu.network.activations import Floats
from bpgpu.optim.shuffle import Keys, compute_epoch_keys
from bpgpu.training.strategies.base import EpochStrategy


class FullBatch(EpochStrategy):
    """Computes the metrics and the gradient in a single pass, and updates once per epoch."""

    def evaluate_metrics(self, epoch: int) -> Floats:
        self.backend.compute_gradients()
        return self.backend.get_metric_sums()

    def step(self, epoch: int) -> None:
        self.backend.apply_gradients()


class MiniBatch(EpochStrategy):
    """Runs an epoch of mini-batches, in a new random order each time.

    With `exact`, an extra pass measures the training error. Otherwise it is approximated by the
    running sums of the previous epoch.
    """

    def __init__(self, backend: Backend, seeds: Keys, exact: bool) -> None:
        super().__init__(backend)
        self.has_exact_metrics, self._seeds = exact, seeds
        self._keys: dict[int, Keys] = {}
        self._running_sums = self.state["running"] = np.zeros((len(seeds), METRIC_COUNT))

    def evaluate_metrics(self, epoch: int) -> Floats:
        exact = self.has_exact_metrics or epoch == 0
        self.backend.evaluate(training=exact)
        metric_sums = self.backend.get_metric_sums().copy()
        if not exact:
            metric_sums[:, TRAINING] = self._running_sums
        return metric_sums

    def step(self, epoch: int) -> None:
        self.backend.apply_gradients(update=False)
        with self.backend.step_params.suspend_copy_flags():
            self.backend.run_epoch(self._get_shuffle_keys(epoch))
        if not self.has_exact_metrics:
            self._running_sums[:] = self.backend.get_metric_sums()[:, TRAINING]

    def _get_shuffle_keys(self, epoch: int) -> Keys:
        """Return the shuffle keys of `epoch`, computing 64 epochs at once to amortize overhead."""
        if epoch not in self._keys:
            epochs = np.arange(epoch, epoch + 64)
            keys = compute_epoch_keys(self._seeds, epochs[:, None])
            self._keys = dict(zip(epochs.tolist(), keys, strict=True))
        return self._keys[epoch]
