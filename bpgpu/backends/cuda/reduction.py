"""The reduction of a pass's partial sums, by the `reduce_partials` in kernels/update.cu."""

from functools import partial
from typing import NamedTuple

import numpy as np

from bpgpu.backends.cuda import driver, launch, source
from bpgpu.backends.cuda.tiling import WARP
from bpgpu.backends.protocol import METRIC_COUNT, METRIC_SUM_COUNT, Array

MIN_WARPS, MAX_WARPS = 8, 32
"""The limits on warps per block. Up to all of a block's warps reduce one column together."""
PARTIALS_PER_WARP = 8
"""The maximum number of partial sums per column and warp, until a block has `MAX_WARPS` warps."""


class PartialsInfo(NamedTuple):
    """The number and content of the partial sums that an executor has written to its `Partials`.

    `is_complete` is True if these `part_count` partial sums cover the whole device chunk.
    """

    part_count: int
    has_gradient: bool
    is_complete: bool


class Partials(NamedTuple):
    """(members, parts, parameters + metrics) partial sums in float64, float32 or both.

    If both exist, `needs_fallback` selects the float64 sums for each part. The field names are
    kernel parameter names.
    """

    partials: Array = None
    float_partials: Array = None
    needs_fallback: Array = None


class Reduction:
    """Reduces `partials` to the float64 `gradient_sums` and `metric_sums`.

    `masks` is the (members, parameters) pruning mask, and `table` the step parameter table.
    """

    def __init__(
        self, gpu: driver.Gpu, precision: str, partials: Partials, masks: Array, table: Array
    ) -> None:
        self._members, self._length = masks.shape
        self.gradient_sums = gpu.allocate((self._members, self._length + 1), np.float64)
        self.metric_sums = gpu.allocate((self._members, 2, METRIC_COUNT), np.float64)
        self._bind = partial(bind_reduction, gpu, precision, masks.shape, is_nonfinite=None)
        self.args = partials._asdict() | {"masks": masks, "parameter_count": self._length}
        """The arguments that `reduce_partials` has in common with `update_parameters`."""
        self.args |= {"gradient_sums": self.gradient_sums, "metric_sums": self.metric_sums}
        self.args["step_parameters"] = table
        self._launches: dict[tuple[int, bool], launch.Launch] = {}

    def add_partials(self, part_count: int, has_gradient: bool, **args: object) -> None:
        """Reduce `part_count` partial sums: only the metrics, unless `has_gradient`.

        `args` holds the kernel's `accumulate_gradients` and `accumulate_metrics` flags, and
        optionally another `metric_sums` array to write to.
        """
        if (part_count, has_gradient) not in self._launches:
            self._launches[part_count, has_gradient] = self._bind(
                part_count, has_gradient, **self.args
            )
        self._launches[part_count, has_gradient](**args)


def bind_reduction(
    gpu: driver.Gpu,
    precision: str,
    shape: tuple[int, int],
    part_count: int,
    has_gradient: bool,
    **args: object,
) -> launch.Launch:
    """Bind `reduce_partials` for `part_count` partial sums of (members, parameters) `shape`."""
    code, (members, length) = source.get_generic_source("update.cu", precision), shape
    kernel = launch.get_kernel(gpu, code, "reduce_partials", 8 * WARP * MAX_WARPS)
    column_warps = min(-(-part_count // PARTIALS_PER_WARP), MAX_WARPS)
    block_columns = WARP * -(-MIN_WARPS // column_warps)
    grid = -(-(has_gradient * length + METRIC_SUM_COUNT) // block_columns), members
    start = 0 if has_gradient else length
    args |= {"partial_count": part_count, "column_warps": column_warps, "start_index": start}
    return kernel.bind(grid, block_columns * column_warps, **args)
