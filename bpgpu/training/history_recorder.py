"""The metrics of every member, for the current epoch and as a history of all epochs."""

from dataclasses import fields
from itertools import repeat

import numpy as np
from numpy.typing import ArrayLike

from bpgpu.backends import protocol as p
from bpgpu.backends.protocol import Job
from bpgpu.errors import InputError, require
from bpgpu.network.activations import Floats
from bpgpu.network.bulk import create_instances, split_rows
from bpgpu.optim.schedules import Flags
from bpgpu.optim.step_parameters import FAST_PROP, StepParameters
from bpgpu.training.results import History

RATES = 2
"""The index of the (learning rate, momentum) row in an epoch's (3, 2) history entry.

The first two rows are the (mean squared error, loss) of the training and validation sets.
"""
MAX_INITIAL_EPOCHS, MAX_INITIAL_BYTES = 4096, 1 << 28
"""The limits on a history buffer's initial capacity."""


class HistoryRecorder:
    """A recorder of each member's metrics.

    `means` holds the latest metric sums as means, and `rows` is the (members, capacity, 3, 2)
    history.
    """

    def __init__(self, job: Job, params: StepParameters, validated: Flags, epochs: int) -> None:
        members, outputs = len(validated), job.architecture.sizes[-1]
        self.has_validation, self._epochs = validated, epochs
        self.means, self.scale = np.zeros((2, members, 2, p.METRIC_COUNT))
        self._term_counts = [1, outputs, p.count_loss_terms(job.loss, job.architecture), outputs]
        self.loss_column = p.get_loss_column(job.loss, job.dataset.target_jacobian is not None)
        self.loss = self.means[:, p.TRAINING, self.loss_column]
        self._rates = params.table[:FAST_PROP].T
        self.rows = np.zeros((members, 0, 3, 2))

    def set_normalization(self, metric_sums: Floats) -> None:
        """Set `scale` from each member's total sample weight in a full pass's `metric_sums`."""
        weight = metric_sums[:, :, p.WEIGHT, None]
        advice = "At least one must be positive."
        require(weight[:, p.TRAINING].all(), f"The training sample weights are all zero. {advice}")
        if not weight[self.has_validation, p.VALIDATION].all():
            raise InputError(f"The validation sample weights are all zero. {advice}")
        counts = weight * self._term_counts
        np.divide(1, counts, out=self.scale, where=counts > 0)

    def compute_means(self, metric_sums: Floats) -> Floats:
        """Normalize a backend's `metric_sums` to means per sample and output."""
        return metric_sums * self.scale

    def ensure_capacity(self, used_count: int, min_capacity: int) -> Floats:
        """Return `rows`, grown to hold `min_capacity` epochs, keeping the first `used_count`."""
        if min_capacity > self.rows.shape[1]:
            initial_capacity = min(MAX_INITIAL_EPOCHS, MAX_INITIAL_BYTES // (48 * len(self.rows)))
            capacity = min(max(2 * min_capacity, initial_capacity), self._epochs + 1)
            rows = np.empty((len(self.rows), capacity, 3, 2))
            rows[:, :used_count] = self.rows[:, :used_count]
            self.rows = rows
        return self.rows

    def write_rates(self, epoch: int) -> None:
        """Record the learning rate and momentum of `epoch`, after the scheduler has set them."""
        self.rows[:, epoch, RATES] = self._rates

    def list_histories(self, members: slice | list[int], epoch_counts: ArrayLike) -> list[History]:
        """Return the history of each of `members` over its first `epoch_counts` epochs."""
        rows = self.rows[members]
        histories: dict[int, History] = {}
        keys = 2 * np.asarray(epoch_counts) + self.has_validation[members]
        for key in set(keys.tolist()):
            count, is_validated = divmod(key, 2)
            indices = np.flatnonzero(keys == key)
            created = self._create_histories(rows[indices, :count], bool(is_validated))
            histories.update(zip(indices.tolist(), created, strict=True))
        return [histories[index] for index in range(len(keys))]

    @np.errstate(invalid="ignore")
    def _create_histories(self, rows: Floats, is_validated: bool) -> list[History]:
        """Create the histories of members that have the same number of epochs."""
        pairs = rows[:, :, p.VALIDATION]
        validation = self.compute_rmse_and_loss(pairs) if is_validated else (None, None)
        rates = rows[:, :, RATES, 0], rows[:, :, RATES, 1]
        series = *self.compute_rmse_and_loss(rows[:, :, p.TRAINING]), *validation, *rates
        columns = {
            field.name: repeat(None) if block is None else split_rows(block, np.float64)
            for field, block in zip(fields(History), series, strict=True)
        }
        return create_instances(History, len(rows), **columns)

    def compute_rmse_and_loss(self, pairs: Floats) -> tuple[Floats, Floats]:
        """Compute the RMSE and loss from `pairs` of MSE and loss on the last axis."""
        return np.sqrt(pairs[..., 0]), pairs[..., self.loss_column - p.SQUARED_ERROR].copy()
