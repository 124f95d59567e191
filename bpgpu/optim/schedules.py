"""Schedules, which set the learning rate and momentum of each epoch.

A `Schedule` holds immutable settings. Its `Scheduler` updates all members at once, each with its
own settings, and stores the arrays that a checkpoint must save in `state`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from bpgpu.config.checks import require_count, require_number, require_positive
from bpgpu.network.activations import Floats
from bpgpu.network.bulk import tabulate_members
from bpgpu.optim.optimizers import OptimizerConfig
from bpgpu.optim.step_parameters import StepParameters

Flags = NDArray[np.bool_]


class Scheduler:
    """Base scheduler, which leaves the step parameters unchanged."""

    uses_loss: ClassVar[bool] = False
    depends_on_epoch_count = False
    """Whether the learning rates depend on the total number of epochs in the run."""

    def __init__(self, schedules: Sequence[Any], params: StepParameters, epoch_count: int) -> None:
        self.step_params = params
        self.state: dict[str, NDArray[Any]] = {}

    def step(self, epoch: int, loss: Floats, failed: Flags | None) -> None:
        """Set the step parameters for the update that follows the evaluation of `loss`.

        `loss` is each member's mean training loss, which is non-negative. `failed` marks the
        members that diverged or saturated; they stop unless their `restore` flag is set.
        """


class StaticScheduler(Scheduler):
    """Open-loop scheduler that sets only the learning rates, as a function of the epoch index.

    This lets a backend run several epochs per host call.
    """

    def step(self, epoch: int, loss: Floats, failed: Flags | None) -> None:
        self.step_params.learning_rate[:] = self.compute_rates(epoch)

    def compute_rates(self, epochs: Any) -> Floats:
        """Return each member's learning rate at `epochs`, an index or an (n, 1) array of indices.

        The result is broadcastable to (n, member_count).
        """
        return self.step_params.learning_rate


@dataclass(frozen=True)
class Schedule:
    """Base class of schedules. `learn_rate=None` selects the optimizer's default learning rate."""

    learn_rate: float | None = None

    scheduler_class: ClassVar[type[Scheduler]] = Scheduler

    def __post_init__(self) -> None:
        if self.learn_rate is not None:
            require_positive("learn_rate", self.learn_rate)

    def get_initial_rate(self, optimizer: OptimizerConfig) -> float:
        """Return the initial learning rate: `learn_rate`, or else the default of `optimizer`."""
        return self.learn_rate or optimizer.default_learning_rate


def tabulate_setting(schedules: Sequence[Schedule], name: str) -> Floats:
    """Return the attribute `name` of each schedule, as a (member_count,) array."""
    return tabulate_members(attrgetter(name), schedules)


@dataclass(frozen=True)
class Constant(Schedule):
    """Schedule with a constant learning rate and momentum.

    Parameters
    ----------
    learn_rate : float or None, default=None
        Learning rate, > 0. None selects the optimizer's default: 0.1 for `Momentum` and
        `FastProp`, and 0.01 for `Adam` and `Rprop`.

    Examples
    --------
    >>> import bpgpu
    >>> x, y = [[0.0], [1.0]], [0.2, 0.8]
    >>> schedule = bpgpu.Constant(0.5)
    >>> bpgpu.train(bpgpu.Network([1, 3, 1], seed=0), x, y, 20, schedule=schedule).epochs
    20
    """

    scheduler_class = StaticScheduler


class _AcceleratingScheduler(Scheduler):
    uses_loss = True

    def __init__(self, schedules: Sequence[Any], params: StepParameters, epoch_count: int) -> None:
        super().__init__(schedules, params, epoch_count)
        self.omega = tabulate_setting(schedules, "omega")
        self.maximum = tabulate_setting(schedules, "maximum")
        self.max_loss_ratio = 1 + tabulate_setting(schedules, "tolerance")
        self.alpha = params.momentum.copy()
        self.state["previous"] = np.full(len(schedules), np.inf)

    def step(self, epoch: int, loss: Floats, failed: Flags | None) -> None:
        params, previous = self.step_params, self.state["previous"]
        if epoch:
            np.minimum(params.learning_rate * self.omega, self.maximum, out=params.learning_rate)
        np.copyto(params.momentum, 0.0, where=loss > previous * self.max_loss_ratio)
        np.copyto(params.momentum, self.alpha, where=loss < previous)
        previous[:] = loss


@dataclass(frozen=True)
class Accelerating(Schedule):
    """Schedule with an exponentially increasing learning rate.

    The learning rate of the 0-based epoch t is::

        eta(t) = min(learn_rate omega^t, maximum)

    If the total squared error increased by more than the fraction `tolerance` in the last epoch,
    momentum is 0 until the error decreases. The defaults are the published values. They assume
    `reduction="sum"`, which suits a few hundred samples and diverges on thousands.

    Parameters
    ----------
    learn_rate : float or None, default=0.01
        Initial learning rate, > 0. None selects the optimizer's default.
    omega : float, default=1.001
        Growth factor per epoch, > 0.
    maximum : float, default=0.75
        Upper bound of the learning rate, >= `learn_rate`.
    tolerance : float, default=0.01
        Relative error increase above which momentum is set to 0.

    Examples
    --------
    >>> import bpgpu
    >>> x, y = [[0.0], [1.0]], [0.2, 0.8]
    >>> settings = {"schedule": bpgpu.Accelerating(omega=1.002), "reduction": "sum"}
    >>> bpgpu.train(bpgpu.Network([1, 3, 1], seed=0), x, y, 20, **settings).epochs
    20
    """

    learn_rate: float | None = 0.01
    omega: float = 1.001
    maximum: float = 0.75
    tolerance: float = 0.01

    scheduler_class = _AcceleratingScheduler

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive("omega", self.omega)
        require_positive("maximum", self.maximum)
        require_number("maximum", self.maximum, self.learn_rate or 0)
        require_number("tolerance", self.tolerance, 0)


class _CosineScheduler(StaticScheduler):
    def __init__(self, schedules: Sequence[Any], params: StepParameters, epoch_count: int) -> None:
        super().__init__(schedules, params, epoch_count)
        self.depends_on_epoch_count = None in map(attrgetter("epochs"), schedules)
        final = tabulate_setting(schedules, "final")
        self.amplitude = (params.learning_rate - final) / 2
        self.midpoint = final + self.amplitude
        spans = tabulate_members(lambda schedule: schedule.epochs or max(epoch_count, 1), schedules)
        self.frequency = np.pi / spans

    def compute_rates(self, epochs: Any) -> Floats:
        return self.midpoint + self.amplitude * np.cos(np.minimum(self.frequency * epochs, np.pi))


@dataclass(frozen=True)
class Cosine(Schedule):
    """Cosine annealing of the learning rate to `final`.

    The learning rate of the 0-based epoch t is::

        eta(t) = final + (learn_rate - final) (1 + cos(π min(t / epochs, 1))) / 2

    Parameters
    ----------
    learn_rate : float or None, default=None
        Initial learning rate, > 0. None selects the optimizer's default.
    final : float, default=0.0
        Learning rate from epoch `epochs` onward, >= 0.
    epochs : int or None, default=None
        Length of the decay. None is the whole run. Set it if the run may be resumed with a larger
        epoch count.

    Examples
    --------
    >>> import bpgpu
    >>> x, y = [[0.0], [1.0]], [0.2, 0.8]
    >>> settings = {"rule": bpgpu.Adam(), "schedule": bpgpu.Cosine(0.03, final=0.001)}
    >>> bpgpu.train(bpgpu.Network([1, 3, 1], seed=0), x, y, 20, **settings).epochs
    20
    """

    final: float = 0.0
    epochs: int | None = None

    scheduler_class = _CosineScheduler

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("final", self.final, 0)
        if self.epochs is not None:
            require_count("epochs", self.epochs)
