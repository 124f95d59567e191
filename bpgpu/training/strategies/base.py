"""The interface between the epoch loop and an epoch strategy."""

from abc import ABC, abstractmethod
from typing import Any

from numpy.typing import NDArray

from bpgpu.backends.protocol import Backend, State
from bpgpu.network.activations import Floats
from bpgpu.optim.schedules import Flags


class EpochStrategy(ABC):
    """Defines the passes of one epoch.

    The loop calls `evaluate_metrics`, sets the step parameters from the result, and calls `step`. A
    step may run any number of passes, and may load trial weights.
    """

    has_exact_metrics = True
    """Whether `evaluate_metrics` measures the training error at the current weights."""
    converged: Flags | None = None
    """A mask of the converged members, or None if the strategy does not detect convergence."""
    effective_weights: Floats | None = None

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.state: dict[str, NDArray[Any]] = {}
        """The arrays that a checkpoint saves, and restores in place."""

    def load_weights(self, weights: Floats) -> None:
        """Initialize the backend state from (members, parameters) `weights`."""
        self.backend.load_state(State.from_weights(weights))

    @abstractmethod
    def evaluate_metrics(self, epoch: int) -> Floats:
        """Return the backend's metric sums for the current weights."""

    @abstractmethod
    def step(self, epoch: int) -> None:
        """Apply the requested snapshots and rollbacks, and update the active members' weights."""
