"""Partitioning of a pass over samples into tasks, and the arrays of their partial sums."""

from collections.abc import Sequence

import numpy as np

from bpgpu.backends.cpu import tasks
from bpgpu.backends.cpu.workers import Executor, get_row_stride, get_thread_count
from bpgpu.backends.protocol import METRIC_COUNT, PRECISIONS, Dataset, Split
from bpgpu.network.architecture import Architecture

MIN_SLOT_WORK = 1 << 17
"""Minimum work per task, as weight count × sample count."""
MAX_SLOT_BYTES = 1 << 28


def count_slots(member_count: int, row_count: int, param_count: int) -> int:
    """Return the number of partial sums (slots) per member, a power of two.

    Clearing and reducing a slot costs about as much as 20 samples, so up to 4 slots may have few
    rows, and more slots require at least 1,024 rows each.
    """
    total = min(tasks.MAX_SLOTS, max(4, member_count * row_count // 1024))
    total = min(total, MAX_SLOT_BYTES // (8 * param_count))
    limit = min(total // member_count, row_count // 96, row_count * param_count // MIN_SLOT_WORK)
    return 1 << max(limit, 1).bit_length() - 1


class GradientPass:
    """An executor with the `gradients` and `metrics` that its passes write.

    The partition depends only on the row counts, so results do not depend on earlier passes.
    """

    def __init__(
        self,
        arch: Architecture,
        precision: str,
        has_derivatives: bool,
        member_count: int = 1,
        max_threads: int | None = None,
    ) -> None:
        self.executor = Executor(arch, PRECISIONS[precision], has_derivatives=has_derivatives)
        self.metrics = np.zeros((member_count, 2, METRIC_COUNT))
        self.slot_count = self._forward_slots = self._row_count = 0
        self._param_count, self._max_threads = arch.parameter_count, get_thread_count(max_threads)
        self.executor.bind_arguments(member_count=member_count, metrics=self.metrics)

    def limit_threads(self, count: int) -> None:
        """Use at most `count` threads. This does not change the results."""
        self.executor.set_thread_count(min(self._max_threads, count))

    def write_dataset(self, dataset: Dataset) -> None:
        """Point the passes at the arrays of `dataset`, which the caller must keep alive."""
        inputs, targets, jacobian = dataset.inputs, dataset.targets, dataset.target_jacobian
        fields = vars(dataset) | {"input_stride": get_row_stride(inputs)}
        if targets is not None:
            fields |= {"target_stride": get_row_stride(targets), "target_width": targets.shape[1]}
        if jacobian is not None:
            fields["jacobian_stride"] = get_row_stride(jacobian)
        self.executor.write_arguments(fields)

    def bind_row_count(self, row_count: int) -> None:
        """Make the first `row_count` rows the training rows."""
        if row_count != self._row_count:
            self.bind_splits([Split(range(row_count))])
            self._row_count = row_count

    def bind_splits(self, splits: Sequence[Split], batch_size: int = 0) -> None:
        """Partition the rows of `splits`, whose index arrays the caller must keep alive."""
        members, bind = len(self.metrics), self.executor.bind_arguments
        row_count = max(len(split.training) for split in splits)
        slot_count = count_slots(
            members, min(row_count, batch_size or row_count), self._param_count
        )
        forward_slots = count_slots(members, row_count, self._param_count)
        if (slot_count, forward_slots) != (self.slot_count, self._forward_slots):
            self.slot_count, self._forward_slots = slot_count, forward_slots
            pitch = (self._param_count + 16) // 8 * 8  # Padding prevents false sharing.
            self.gradients = np.zeros((members, slot_count, pitch))
            bind(gradients=self.gradients, slots=slot_count, pitch=pitch)
            slot_metrics = np.zeros((members, 2, forward_slots, METRIC_COUNT))
            bind(slot_metrics=slot_metrics, forward_slots=forward_slots)
            self.limit_threads(members * forward_slots)
        bind(splits=np.array([split.pack_fields(lambda a: a.ctypes.data) for split in splits]))
        bind(subset_count=1 + any(len(split.validation) for split in splits))
        bind(sample_count=row_count)
