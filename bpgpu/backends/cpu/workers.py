"""Multithreaded execution of a job's tasks.

The calling thread enqueues each operation and runs its tasks too. Worker threads claim tasks from
the same queue, and spin briefly for the next operation, so that short epochs incur no wake-up
latency. The caller never waits for a worker to start, so this is safe with threads, joblib and
fork.
"""

import functools
import os
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from bpgpu.backends.cpu import arguments, derivative_pass, intrinsics, passes, tasks
from bpgpu.backends.cpu.intrinsics import atomic_add, atomic_cas, atomic_load, gep
from bpgpu.backends.cpu.update import CHUNK_SIZE
from bpgpu.backends.cpu.vector import VECTOR_BYTES
from bpgpu.network.architecture import Architecture
from bpgpu.runtime.jit import compile_cached

END, FIRST, OPERATION, OPERAND, KEEP_ALIVE = range(5)
NEXT, DONE, EXITED, QUEUE_LENGTH = 16, 32, 48, 64
"""Field indices of the queue, with the counters on separate cache lines. Tickets increase
monotonically: [FIRST, END) are the tasks of the current operation, and those below NEXT are
claimed. KEEP_ALIVE stops workers from exiting during MULTI_EPOCH, which cannot resubmit them."""

WORKER_LOOP = -1
SPIN_LIMIT, YIELD_LIMIT = 20_000, 400
"""Number of idle polls before a thread yields the CPU, and of yields before a worker exits."""
MIN_PARALLEL_WEIGHTS = 1 << 13
"""An update of fewer weights than this is faster on a single thread."""


class Executor:
    """Runs operations on one architecture, and keeps the arrays that they read alive.

    With `has_derivatives`, passes are those of `derivative_pass`, which is compiled separately.
    """

    def __init__(
        self, arch: Architecture, dtype: Any, column_count: int = 0, has_derivatives: bool = False
    ) -> None:
        self._kernel, self._worker_count = _compile_kernel(dtype, has_derivatives), 0
        length = passes.get_scratch_length(arch, column_count)
        length = derivative_pass.get_scratch_length(arch) if has_derivatives else length
        self._scratch = np.empty(max(length, 3 * CHUNK_SIZE) + 16, dtype)  # Padded for alignment.
        self._table = np.zeros(len(arguments.FIELD_INDICES), np.int64)
        self._table_view = self._table.data  # Its item assignment is faster than NumPy's.
        self._queue = np.zeros(QUEUE_LENGTH, np.int64)
        self._arrays: dict[str, Any] = {}
        self._free_buffers: list[NDArray[Any]] = []
        self._submitted_count = 0
        self.bind_arguments(param_count=arch.parameter_count, unit_count=sum(arch.sizes))
        self.bind_arguments(layer_count=len(arch.shapes), layers=arguments.build_layer_table(arch))
        self.bind_arguments(column_count=column_count, thread_count=1, queue=self._queue)

    def set_thread_count(self, thread_count: int) -> None:
        """Set the number of threads for later operations, including the calling thread."""
        self._worker_count = thread_count - 1
        self.write_arguments({"thread_count": thread_count})

    def bind_arguments(self, **fields: int | NDArray[Any] | None) -> None:
        """Set fields of `Arguments`, and keep references to the arrays. None is a null pointer."""
        self._arrays.update(fields)
        self.write_arguments(fields)

    def write_arguments(self, fields: dict[str, Any]) -> None:
        """Set fields of `Arguments`. The caller must keep the arrays alive during `run`."""
        table, indices = self._table_view, arguments.FIELD_INDICES
        for name, value in fields.items():
            table[indices[name]] = (
                value.ctypes.data if isinstance(value, np.ndarray) else value or 0
            )

    def run(self, op: int, operand: int = 0) -> None:
        """Run all tasks of operation `op` (see `tasks`), and return when they have finished."""
        if self._worker_count:
            # queue[EXITED] is the number of submitted workers that have exited.
            for _ in range(self._worker_count - self._submitted_count + self._queue[EXITED]):
                self._submitted_count += 1
                with suppress(RuntimeError):  # Raised during interpreter shutdown.
                    _get_thread_pool().submit(_start_worker, weakref.ref(self))
        self._kernel(self._table, self._scratch, op, operand)

    def run_worker_loop(self) -> None:
        """Run tasks on a worker thread until the idle timeout expires."""
        try:
            scratch = self._free_buffers.pop()
        except IndexError:
            scratch = np.empty_like(self._scratch)
        self._kernel(self._table, scratch, WORKER_LOOP, 0)
        self._free_buffers.append(scratch)


def _start_worker(reference: "weakref.ref[Executor]") -> None:
    """Run the worker loop if the executor is alive.

    `reference` is weak so that a call that waits in the pool's queue does not retain the job's
    arrays.
    """
    if executor := reference():
        executor.run_worker_loop()


def get_row_stride(array: NDArray[Any]) -> int:
    """Return the row stride of `array`, in elements."""
    return array.strides[0] // array.itemsize


def get_thread_count(max_threads: int | None = None) -> int:
    """Return NUMBA_NUM_THREADS, limited to `max_threads`.

    NUMBA_NUM_THREADS defaults to the number of CPUs available to the process, and joblib sets it.
    """
    available: int = numba.config.NUMBA_NUM_THREADS
    return min(available, max_threads or available)


@functools.cache
def _get_thread_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(get_thread_count(), "bpgpu")


if hasattr(os, "register_at_fork"):  # Windows has no fork.
    os.register_at_fork(after_in_child=_get_thread_pool.cache_clear)


@intrinsics.njit_internal
def _claim_tasks(job: arguments.Arguments) -> tuple[int, int]:
    """Claim tickets, and return the first and their count.

    The count decreases with the number remaining, and is 0 if the compare-and-swap fails.
    """
    ticket = atomic_load(gep(job.queue, NEXT))
    remaining = atomic_load(gep(job.queue, END)) - ticket
    claimed = max(1, remaining // (4 * job.thread_count))
    if remaining > 0 and atomic_cas(gep(job.queue, NEXT), ticket, ticket + claimed):
        return ticket, claimed
    return ticket, 0


@intrinsics.njit_inline
def _run_task_loop(table: Any, buffer: Any, run_pass: Any, op: int, operand: int) -> None:
    """Enqueue `op` and run tasks until it completes, or until the idle timeout for WORKER_LOOP."""
    job = arguments.unpack_arguments(table, buffer)
    scratch = (np.int64(buffer.ctypes.data) + 63) & -64
    queue, is_caller, polls = job.queue, op != WORKER_LOOP, 0
    count = job.member_count * tasks.count_tasks(job, op) if is_caller else 0
    is_small = op == tasks.APPLY and job.member_count * job.param_count < MIN_PARALLEL_WEIGHTS
    is_serial = is_caller and (job.thread_count == 1 or is_small)
    if is_caller and not is_serial:
        queue[FIRST], queue[OPERATION], queue[OPERAND] = queue[END], op, operand
        atomic_add(gep(queue, END), count)
    while True:
        first, claimed = (0, count) if is_serial else _claim_tasks(job)
        if claimed and not is_serial:
            first, op, operand = first - queue[FIRST], queue[OPERATION], queue[OPERAND]
            job = arguments.unpack_arguments(table, buffer)  # They may change between operations.
        for task in range(first, first + claimed):
            tasks.run_task(job, run_pass, scratch, op, operand, task)
        if is_serial:
            return
        polls = 0 if claimed else polls + 1
        timed_out = polls > SPIN_LIMIT + YIELD_LIMIT and not atomic_load(gep(queue, KEEP_ALIVE))
        if claimed:
            atomic_add(gep(queue, DONE), claimed)
        elif atomic_load(gep(queue, DONE)) == queue[END] if is_caller else timed_out:
            return
        elif polls > SPIN_LIMIT:
            intrinsics.yield_processor()


@functools.cache
def _compile_kernel(dtype: type[np.floating], has_derivatives: bool) -> Any:
    """Compile the single kernel entry point for `dtype`, or load it from Numba's cache."""

    def run_kernel(table: NDArray[np.int64], scratch: NDArray[Any], op: int, operand: int) -> None:
        job = arguments.unpack_arguments(table, scratch)
        mode = intrinsics.update_float_mode(-1, intrinsics.FLUSH_SUBNORMALS)
        run_pass = derivative_pass.run_pass if has_derivatives else passes.run_pass
        is_multi_epoch = op == tasks.MULTI_EPOCH
        if is_multi_epoch:
            job.queue[KEEP_ALIVE] = 1
        # A single call site of `_run_task_loop` reduces compilation time.
        for i in range(2 * operand if is_multi_epoch else 1):
            if is_multi_epoch:
                op, operand = (tasks.APPLY, job.slots) if i % 2 else (tasks.FULL_BATCH, 0)
            _run_task_loop(table, scratch, run_pass, op, operand)
            if op == tasks.APPLY:
                tasks.advance_update_counts(job, operand)
            elif op != WORKER_LOOP and op != tasks.PREDICT:
                tasks.reduce_metrics(job, op != tasks.MINI_BATCH or operand == 0)
                if is_multi_epoch:
                    tasks.record_epoch(job, i // 2)
        if is_multi_epoch:
            job.queue[KEEP_ALIVE] = 0
        elif op == WORKER_LOOP:
            atomic_add(gep(job.queue, EXITED), 1)
        intrinsics.update_float_mode(0, mode)

    example_args = np.empty(0, np.int64), np.empty(0, dtype), 0, 0
    title = "the CPU kernels" + " for derivatives" * has_derivatives
    variant = VECTOR_BYTES + has_derivatives
    return compile_cached(run_kernel, *example_args, title=title, variant=variant)
