"""Per-member hyperparameters and flags, in one table that the host writes and a backend reads."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter

import numpy as np
from numpy.typing import ArrayLike

from bpgpu.network.activations import Floats
from bpgpu.network.bulk import tabulate_members
from bpgpu.optim.optimizers import OptimizerConfig

LEARNING_RATE, MOMENTUM, FAST_PROP, ACTIVE, SAVE_BEST, SAVE_ROLLBACK, RESTORE = range(7)
"""Row indices of `StepParameters.table`."""

KIND, DECAY, CONSTANTS = range(3)
"""Column indices of `build_optimizer_table`. Four constants start at column `CONSTANTS`."""


class StepParameters:
    """A (7, member_count) float64 `table`, and a view of each row. Flags are 0 or 1:

        active          the member is still training; a pass skips inactive members
        save_best       copy the weights to `best_weights`, even if the member is inactive
        save_rollback   copy an active member's weights to `rollback_weights`
        restore         instead of updating an active member, restore its `rollback_weights` and
                        reset its optimizer state; overrides `save_rollback`

    Copies are made before the update, so they hold the weights that were just evaluated.
    """

    def __init__(self, optimizers: Sequence[OptimizerConfig], learning_rates: ArrayLike) -> None:
        self.table = np.zeros((7, len(optimizers)))
        self.learning_rate, self.momentum, self.fast_prop, self.active = self.table[:SAVE_BEST]
        self.save_best, self.save_rollback, self.restore = self.table[SAVE_BEST:]
        self.learning_rate[:] = learning_rates
        self.momentum[:] = tabulate_members(attrgetter("momentum"), optimizers)
        self.fast_prop[:] = tabulate_members(attrgetter("fast_prop"), optimizers)
        self.active[:] = 1

    @contextmanager
    def suspend_copy_flags(self) -> Iterator[None]:
        """Clear the `save_best`, `save_rollback` and `restore` flags inside the context."""
        flags = self.table[SAVE_BEST:].copy()
        self.table[SAVE_BEST:] = 0
        yield
        self.table[SAVE_BEST:] = flags


def build_optimizer_table(optimizers: Sequence[OptimizerConfig]) -> Floats:
    """Return the (member_count, 6) table of optimizer settings that are constant during a run."""
    return tabulate_members(lambda opt: (opt.kind, opt.weight_decay, *opt.constants), optimizers)
