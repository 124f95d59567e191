"""The view of a training run that callbacks receive."""

from collections.abc import Callable, Sequence

import numpy as np

from bpgpu.backends.protocol import SQUARED_ERROR, TRAINING, VALIDATION
from bpgpu.network.network import Network
from bpgpu.network.stack import unstack_networks
from bpgpu.training.loop import TrainingRun
from bpgpu.training.results import History


class Progress:
    """A live view of a training run, passed to `callback` after each epoch.

    With several members, each metric is their median. The errors are measured before the update of
    the epoch that has just ended.

    Attributes
    ----------
    epoch : int
        Number of completed epochs.
    epochs : int
        Maximum number of epochs.
    active : int
        Number of members that are still training.
    rms : float
        Training root-mean-square error (RMSE).
    validation_rms : float or None
        Validation RMSE, or None without validation rows.
    learn_rate : float
        Current learning rate.

    Examples
    --------
    >>> import bpgpu
    >>> network = bpgpu.Network([1, 1], seed=0)
    >>> def stop_early(progress):
    ...     return progress.epoch == 3
    >>> bpgpu.train(network, [[0], [1]], [0.2, 0.8], callback=stop_early).epochs
    3
    """

    def __init__(self, run: TrainingRun, networks: Sequence[Network], scale: float = 1.0) -> None:
        self._run, self._initial_networks, self._scale = run, networks, scale

    def with_rmse_scale(self, scale: float) -> "Progress":
        """Return a view whose `rms` and `validation_rms` are multiplied by `scale`."""
        return Progress(self._run, self._initial_networks, scale)

    @property
    def epoch(self) -> int:
        """The number of completed epochs."""
        return self._run.epoch

    @property
    def epochs(self) -> int:
        """The maximum number of epochs."""
        return self._run.epochs

    @property
    def active(self) -> int:
        """The number of members still training."""
        return self._run.stopping.active_count

    @property
    def rms(self) -> float:
        """The median training RMSE."""
        mse = self._run.recorder.means[:, TRAINING, SQUARED_ERROR]
        return float(np.median(np.sqrt(mse))) * self._scale

    @property
    def validation_rms(self) -> float | None:
        """The median validation RMSE, or None without validation rows."""
        recorder = self._run.recorder
        mse = recorder.means[recorder.has_validation, VALIDATION, SQUARED_ERROR]
        return float(np.median(np.sqrt(mse))) * self._scale if len(mse) else None

    @property
    def learn_rate(self) -> float:
        """The median learning rate."""
        return float(np.median(self._run.step_params.learning_rate))

    def networks(self) -> list[Network]:
        """Copy the members' networks.

        Returns
        -------
        list of Network
            One per member, with its weights after the epoch that has just ended.
        """
        backend, seeds = self._run.backend, self._run.seeds.tolist()
        arch, weights = backend.job.architecture, backend.get_state().weights
        return unstack_networks(arch, weights, self._initial_networks, seeds)

    def history(self, member: int = 0) -> History:
        """Return the history of one member up to the current epoch.

        Parameters
        ----------
        member : int, default 0
            Index of the member.

        Returns
        -------
        History
        """
        return self._run.recorder.list_histories([member], [self.epoch])[0]


Callback = Callable[[Progress], object]
"""A function that returns True or a `StopReason` to end the run."""
