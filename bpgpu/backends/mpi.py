"""Data-parallel training over MPI: each rank holds a shard, and gradient sums are all-reduced."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np

from bpgpu.backends.protocol import Array, Backend, Batch, Linearization, Resources, State
from bpgpu.errors import BackendError, BpgpuError, InputError, import_extra
from bpgpu.network.activations import Floats
from bpgpu.network.architecture import Architecture


def get_world_communicator() -> Any:
    """Import mpi4py and return `MPI.COMM_WORLD`."""
    try:
        return import_extra("mpi4py.MPI", "mpi").COMM_WORLD
    except RuntimeError as error:
        message = 'mpi4py cannot load an MPI library. Install one with: pip install ".[mpi]"'
        raise BackendError(message) from error


class Ranks:
    """Collectives on an mpi4py communicator. `communicator=None` means a single process."""

    def __init__(self, communicator: Any = None) -> None:
        if communicator is not None and not hasattr(communicator, "Allreduce"):
            expected = "an mpi4py communicator, such as MPI.COMM_WORLD"
            raise InputError(f"communicator must be {expected}, got {type(communicator).__name__}.")
        self.communicator = communicator
        self.rank: int = 0 if communicator is None else communicator.rank
        self.count: int = 1 if communicator is None else communicator.size

    def allgather(self, value: Any) -> list[Any]:
        """Return the `value` of every rank, in rank order."""
        return [value] if self.count == 1 else self.communicator.allgather(value)

    def allgather_list(self, items: list[Any]) -> list[Any]:
        """Return the concatenation of every rank's `items`, in rank order."""
        return [item for rank_items in self.allgather(items) for item in rank_items]

    def broadcast(self, value: Any) -> Any:
        """Return the `value` of rank 0."""
        return value if self.count == 1 else self.communicator.bcast(value)

    def allreduce(self, values: Floats) -> Floats:
        """Return the sum of `values` over ranks, bitwise identical on every rank."""
        if self.count == 1:
            return values
        total = np.empty_like(values)
        self.communicator.Allreduce(values, total)
        return total

    def get_offset_and_total(self, count: int) -> tuple[int, int]:
        """Return the exclusive prefix sum of `count` at this rank, and its sum over all ranks."""
        counts = self.allgather(count)
        return sum(counts[: self.rank]), sum(counts)

    def get_shard_range(self, count: int) -> range:
        """Return this rank's part of an even partition of `range(count)`."""
        return range(count * self.rank // self.count, count * (self.rank + 1) // self.count)

    def propagate_errors(self) -> AbstractContextManager[None]:
        """Return a context that raises on all ranks if its body raises on any rank.

        It propagates `BpgpuError`, `MemoryError` and `OSError`. The body must not call a
        collective.
        """
        return nullcontext() if self.count == 1 else self._propagate_errors()

    @contextmanager
    def _propagate_errors(self) -> Iterator[None]:
        local_error = None
        try:
            yield
        except (BpgpuError, MemoryError, OSError) as error:
            error_class = type(error) if isinstance(error, BpgpuError) else BackendError
            local_error = error_class(f"On rank {self.rank}: {error}")
        for rank_error in self.allgather(local_error):
            if rank_error is not None:
                raise rank_error

    def get_local_rank_and_threads(self) -> tuple[int, int | None]:
        """Return the node-local rank and the CPU count per local rank, or (0, None) without MPI."""
        if self.count == 1:
            return 0, None
        from mpi4py import MPI

        node = self.communicator.Split_type(MPI.COMM_TYPE_SHARED)
        local_rank, local_size = node.rank, node.size
        cpu_count = len(set().union(*node.allgather(_get_cpu_affinity())))
        node.Free()
        return local_rank, max(1, cpu_count // local_size)


def _get_cpu_affinity() -> set[int]:
    """Return the CPU indices in this process's affinity mask, or all CPUs on macOS."""
    import psutil

    process = psutil.Process()
    has_affinity = hasattr(process, "cpu_affinity")
    return set(process.cpu_affinity() if has_affinity else range(psutil.cpu_count()))


class _DistributedLinearization(Linearization):
    def __init__(self, local: Linearization, ranks: Ranks) -> None:
        self._local, self._ranks = local, ranks

    def compute_matrix(self) -> Floats:
        return self._ranks.allreduce(self._local.compute_matrix().T).T

    def evaluate_trial(self, weights: Floats) -> Floats:
        return self._ranks.allreduce(self._local.evaluate_trial(weights))


class DistributedBackend(Backend):
    """Wraps a rank's backend, with one all-reduce between computing and applying the gradients.

    All ranks apply the same gradient sums to the same weights, so weights are never communicated.
    """

    def __init__(self, local: Backend, ranks: Ranks) -> None:
        super().__init__(local.job, local.step_params)
        self.name = local.name  # type: ignore[misc]
        self._local, self._ranks = local, ranks

    def load_state(self, state: State) -> None:
        self._local.load_state(state)

    def get_state(self) -> State:
        return self._local.get_state()

    def compute_gradients(self, batch: Batch | None = None) -> None:
        self._local.compute_gradients(batch)
        metrics = self._local.get_metric_sums()
        buffer = np.hstack([self._local.get_gradient_sums(), metrics.reshape(len(metrics), -1)])
        buffer = self._ranks.allreduce(buffer)
        self._local.set_gradient_sums(buffer[:, : -metrics[0].size])
        self._metric_sums = buffer[:, -metrics[0].size :].reshape(metrics.shape)

    def evaluate(self, training: bool = True) -> None:
        self._local.evaluate(training)
        self._metric_sums = self._ranks.allreduce(np.array(self._local.get_metric_sums()))

    def get_metric_sums(self) -> Floats:
        return self._metric_sums

    def get_gradient_sums(self) -> Floats:
        return self._local.get_gradient_sums()

    def set_gradient_sums(self, sums: Floats) -> None:
        self._local.set_gradient_sums(sums)

    def apply_gradients(self, update: bool = True) -> None:
        self._local.apply_gradients(update)

    def linearize(self, member: int) -> Linearization:
        return _DistributedLinearization(self._local.linearize(member), self._ranks)

    @staticmethod
    def predict(
        arch: Architecture, weights: Floats, inputs: Array, precision: str, resources: Resources
    ) -> Array:
        raise NotImplementedError(
            "DistributedBackend does not support predict. Use the local backend."
        )
