"""The values that training returns."""

from dataclasses import dataclass
from enum import StrEnum

from bpgpu.network.activations import Floats
from bpgpu.network.network import Network


class StopReason(StrEnum):
    """The reason that a member stopped training. Each value compares equal to its string.

    Attributes
    ----------
    EPOCHS : "epochs"
        The epoch limit was reached.
    PATIENCE : "patience"
        Early stopping: the monitored error did not improve for `patience` epochs.
    GOAL : "goal"
        The training RMSE reached `goal`.
    TIME_LIMIT : "time_limit"
        `time_limit` seconds elapsed.
    CALLBACK : "callback"
        The callback returned True.
    INTERRUPTED : "interrupted"
        A callback returned this reason, as the command line's does on Ctrl-C.
    DIVERGED : "diverged"
        The error diverged or the outputs saturated. The best earlier weights are returned.
    CONVERGED : "converged"
        Levenberg-Marquardt found no step that reduces the error.

    Examples
    --------
    >>> import bpgpu
    >>> bpgpu.StopReason.GOAL == "goal"
    True
    """

    EPOCHS = "epochs"
    PATIENCE = "patience"
    GOAL = "goal"
    TIME_LIMIT = "time_limit"
    CALLBACK = "callback"
    INTERRUPTED = "interrupted"
    DIVERGED = "diverged"
    CONVERGED = "converged"

    @property
    def description(self) -> str:
        """The reason as a clause that follows "stopped because"."""
        return {
            StopReason.EPOCHS: "the epoch limit was reached",
            StopReason.PATIENCE: "the error had stopped improving",
            StopReason.GOAL: "the goal error was reached",
            StopReason.TIME_LIMIT: "the time limit was reached",
            StopReason.CALLBACK: "the callback requested a stop",
            StopReason.INTERRUPTED: "it was interrupted",
            StopReason.DIVERGED: "it diverged",
            StopReason.CONVERGED: "no step reduces the error further",
        }[self]


@dataclass(frozen=True, eq=False)
class History:
    """The metrics of one member, as float64 arrays with one entry per epoch.

    Each entry is measured before that epoch's update, so `rms[0]` is the error of the untrained
    network.

    Attributes
    ----------
    rms : numpy.ndarray
        Training root-mean-square error.
    loss : numpy.ndarray
        Mean training loss: by default the squared error, or cross-entropy for softmax outputs.
    validation_rms, validation_loss : numpy.ndarray or None
        The same metrics on the validation rows, or None without validation.
    learn_rate, momentum : numpy.ndarray
        The learning rate and momentum coefficient of each epoch.

    Examples
    --------
    >>> import bpgpu
    >>> network = bpgpu.Network([1, 1], seed=0)
    >>> history = bpgpu.train(network, [[0], [1]], [0.2, 0.8], epochs=20).history
    >>> len(history), bool(history.rms[-1] < history.rms[0])
    (20, True)
    """

    rms: Floats
    loss: Floats
    validation_rms: Floats | None
    validation_loss: Floats | None
    learn_rate: Floats
    momentum: Floats

    def __len__(self) -> int:
        return len(self.rms)


@dataclass(frozen=True, eq=False)
class Result:
    """The outcome of training one member.

    Attributes
    ----------
    network : Network
        The trained network, with the best or the last weights according to `keep`.
    history : History
        The metrics of each epoch.
    stop_reason : StopReason
        The reason that training stopped.
    epochs : int
        Number of completed epochs.
    kept_epoch : int
        Number of epochs that had been completed when the weights of `network` were recorded.
    rms, loss : float
        Training root-mean-square error and mean loss of `network`.
    validation_rms, validation_loss : float or None
        The same metrics on the validation rows, or None without validation.
    backend : str
        Name of the backend that ran the training.
    effective_weights : float or None
        With Bayesian regularization, the effective number of parameters at the last step.
    seed : int
        Seed of the initial weights and of the mini-batch order.

    Examples
    --------
    >>> import bpgpu
    >>> result = bpgpu.train(bpgpu.Network([1, 1], seed=0), [[0], [1]], [0.2, 0.8], epochs=20)
    >>> result.epochs, result.stop_reason.value
    (20, 'epochs')
    """

    network: Network
    history: History
    stop_reason: StopReason
    epochs: int
    kept_epoch: int
    rms: float
    loss: float
    validation_rms: float | None
    validation_loss: float | None
    backend: str
    effective_weights: float | None = None

    @property
    def seed(self) -> int:
        """The seed of the initial weights and of the mini-batch order."""
        return self.network.seed

    def __repr__(self) -> str:
        return (
            f"Result({self.network!r}, stop_reason='{self.stop_reason}', epochs={self.epochs}, "
            f"rms={self.rms:.6g}, validation_rms={self.validation_rms}, backend={self.backend!r})"
        )
