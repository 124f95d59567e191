"""Training steps that the host does not wait for. The control kernels are in kernels/step.cu.

The device validates each batch, takes the learning rate from a table and logs the metrics. So no
launch argument changes between steps but the batch's addresses, and a step whose addresses recur,
as they do with a caching allocator, is one launch of a CUDA graph.
"""

from collections import deque
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from bpgpu.backends.cuda import dlpack, launch, source
from bpgpu.backends.cuda.batch_backend import BatchBackend
from bpgpu.backends.cuda.tiling import WARP
from bpgpu.backends.cuda.transfers import copy_to_device, to_device
from bpgpu.backends.protocol import METRIC_COUNT, Dataset, StepStatus
from bpgpu.network.activations import Floats
from bpgpu.network.loss import ROW_SUM_TOLERANCE

MAX_BLOCK_STEPS, MAX_BLOCK_ENTRIES = 256, 1 << 16
"""The limits on the steps, and on steps × members, in each of the log's two blocks."""
MAX_GRAPHS = 256
"""The maximum number of cached graphs. Batches at further addresses use plain launches."""
MAX_HELD_BATCHES = 8
"""The maximum number of unfinished steps on arrays whose library frees them in another stream."""


class StepQueue:
    """Enqueues the steps of `backend`, at most two blocks of steps ahead of the device.

    `compute_rates` maps an (n, 1) array of step indices to learning rates. A step returns a
    one-element list with its block of the log, and its row there. A row is (members, METRIC_COUNT +
    1): the training metric sums and a `StepStatus`. It is valid after `synchronize`.
    """

    def __init__(
        self, backend: BatchBackend, compute_rates: Callable[[Any], Floats], first_step: int
    ) -> None:
        self.failures: list[tuple[int, int, StepStatus]] = []
        """(step index, member, status) of each failure that was found and not yet reported."""
        self._backend, self._gpu, members = backend, backend.gpu, backend.job.member_count
        self._compute_rates, self._first_step = compute_rates, first_step
        self._block_steps = min(MAX_BLOCK_STEPS, MAX_BLOCK_ENTRIES // members + 1)
        self._step_count = self._checked_count = 0
        self._blocks: list[list[Floats]] = [[], []]
        self._block_events: list[Any] = [None, None]
        self._graphs: dict[Hashable, tuple[Callable[..., None], int] | None] = {}
        self._held: deque[tuple[Any, ...]] = deque()
        self._has_unfinished_launch = False
        with self._gpu.make_current():
            self._stream = self._gpu.get_stream()
            self._allocate_arrays()

    def replay_step(self, signature: Hashable, inputs: Any) -> tuple[list[Floats], int] | None:
        """Launch the graph of the batch with `signature`, or return None if there is none."""
        if (entry := self._graphs.get(signature)) is None:
            return None
        with self._gpu.make_current():
            stream, position = self._select_stream(inputs), self._step_count % self._block_steps
            if not position or entry[1] != self._backend.row_count or self._has_unfinished_launch:
                with self._gpu.use_stream(stream):
                    self._start_step()
                    self._backend.set_row_count(entry[1])
            self._has_unfinished_launch = True
            entry[0](stream)
        return self._finish_step()

    def enqueue_step(
        self, signature: Hashable, arrays: tuple[Any, ...], convert_batch: Callable[[], Dataset]
    ) -> tuple[list[Floats], int]:
        """Launch a step on the result of `convert_batch`, in the stream of the user's `arrays`.

        `signature` is from `dlpack.get_signature`. The second use of one captures a graph.
        """
        gpu, backend = self._gpu, self._backend
        with gpu.make_current(), gpu.use_stream(self._select_stream(arrays[0])):
            batch = convert_batch()
            backend.load_batch(batch)
            self._start_step()
            launch_step: Callable[..., None] = partial(self._launch_step, len(batch.inputs))
            is_reusable = signature is not None and dlpack.has_addresses(signature, batch.arrays)
            if is_reusable and signature in self._graphs:
                launch_step = gpu.capture_graph(launch_step)
                self._graphs[signature] = launch_step, len(batch.inputs)
            elif is_reusable:
                self._remember_signature(signature)
            self._has_unfinished_launch = True
            launch_step()
            backend.release_batch()
            if signature is None and not isinstance(batch.inputs, np.ndarray):
                # If `batch` is a copy, the conversion kernel may not have read `arrays` yet.
                self._held.append((gpu.record_event(), batch, arrays))
                if len(self._held) > MAX_HELD_BATCHES:
                    gpu.synchronize(self._held[0][0])
                    self._held.popleft()
        return self._finish_step()

    def synchronize(self) -> bool:
        """Wait for all steps, add to `failures`, and return whether an update has overflowed."""
        with self._gpu.make_current():
            self._gpu.synchronize(self._stream)
        self._held.clear()
        self._check_log(self._step_count)
        has_overflow, self._has_overflow[0] = bool(self._has_overflow[0]), False
        return has_overflow

    def __del__(self) -> None:
        """Wait, since the memory pools would give the arrays of unfinished steps to other users."""
        if self._checked_count < self._step_count or self._has_unfinished_launch:
            with suppress(Exception):  # The CUDA context may be gone at interpreter exit.
                self.synchronize()

    def _allocate_arrays(self) -> None:
        gpu, job = self._gpu, self._backend.job
        shape = 2, self._block_steps, job.member_count
        self._log, step_log = gpu.allocate_mapped((*shape, METRIC_COUNT + 1), np.float64)
        self._has_overflow, self._overflow_flag = gpu.allocate_mapped((1,), np.bool_)
        self._rates = gpu.allocate_pinned(shape, np.float64)
        self._args: dict[str, Any] = {
            "step_log": step_log,
            "rate_log": gpu.allocate(shape, np.float64),
            "step_counters": to_device(gpu, np.zeros(job.member_count, np.int64)),
            "invalid_step": to_device(gpu, np.zeros(1, np.int64)),
            "is_nonfinite": to_device(gpu, np.zeros(job.member_count, np.bool_)),
            "capacity": 2 * self._block_steps,
            "input_count": job.architecture.sizes[0],
            "jacobian_width": job.architecture.sizes[0] * job.architecture.sizes[-1],
            "has_classes": job.loss.has_classes,
            "is_mixed": job.precision == "mixed",
        }
        outputs = job.architecture.sizes[-1]
        bounds = {
            width: job.loss.get_target_bounds(job.architecture, width) for width in (1, outputs)
        }
        self._is_bounded = bool(np.isfinite(bounds[outputs]).any())
        self._bounds = {
            w: to_device(gpu, np.array([*b, ROW_SUM_TOLERANCE])) for w, b in bounds.items()
        }
        code = source.get_generic_source("step.cu", job.precision)
        self._validate = launch.get_kernel(gpu, code, "validate_batch")
        self._check = launch.get_kernel(gpu, code, "check_step").bind((1, job.member_count), WARP)

    def _launch_step(self, row_count: int) -> None:
        args = self._args | self._backend.launch_gradients(self._args["is_nonfinite"])
        width = args["targets"].shape[1]
        args |= {"sample_count": row_count, "target_width": width, "bounds": self._bounds[width]}
        if self._is_bounded or args["sample_weights"] is not None:
            self._validate.bind_elementwise(row_count, 1)(**self._validate.filter_args(args))
        self._check(**self._check.kernel.filter_args(args))
        self._backend.launch_update(self._overflow_flag)

    def _select_stream(self, inputs: Any) -> Any:
        """Return the stream of `inputs`, after making it wait for the previous step."""
        stream = self._gpu.get_stream(dlpack.get_stream_handle(inputs, self._gpu.index))
        if stream != self._stream:
            self._gpu.wait_event(self._gpu.record_event(self._stream), stream)
            self._stream = stream
        return stream

    def _start_step(self) -> None:
        """Before a block's first step, recycle its half of the log and upload its rates."""
        if self._has_unfinished_launch:
            self._reset_counters()
        index, position = divmod(self._step_count, self._block_steps)
        if position:
            return
        gpu, half = self._gpu, index % 2
        self._block_events[1 - half] = gpu.record_event()
        if self._blocks[half]:
            gpu.synchronize(self._block_events[half])
            self._check_log(self._step_count - self._block_steps)
            self._blocks[half][0] = self._log[half].copy()
        self._blocks[half] = [self._log[half]]
        steps = self._first_step + self._step_count + np.arange(self._block_steps)
        self._rates[half] = self._compute_rates(steps[:, None])
        gpu.upload(self._args["rate_log"][half], self._rates[half])

    def _reset_counters(self) -> None:
        """Make the device's step counters match the host's, after an exception during a launch.

        The device may have counted a step that the host did not, as after a `KeyboardInterrupt`.
        """
        values = {"step_counters": self._step_count, "invalid_step": 0, "is_nonfinite": False}
        for name, value in values.items():
            copy_to_device(self._gpu, self._args[name], np.full(self._args[name].shape, value))

    def _finish_step(self) -> tuple[list[Floats], int]:
        index, position = divmod(self._step_count, self._block_steps)
        self._step_count, self._has_unfinished_launch = self._step_count + 1, False
        return self._blocks[index % 2], position

    def _check_log(self, step_count: int) -> None:
        """Add the failures among the unchecked steps below `step_count`, which have finished."""
        steps = np.arange(self._checked_count, step_count)
        statuses = self._log[steps // self._block_steps % 2, steps % self._block_steps, :, -1]
        for row, member in np.argwhere(statuses).tolist():
            status = StepStatus(statuses[row, member])
            self.failures.append((self._first_step + int(steps[row]), member, status))
        self._checked_count = max(self._checked_count, step_count)

    def _remember_signature(self, signature: Hashable) -> None:
        if len(self._graphs) >= MAX_GRAPHS:
            oldest = next((key for key, entry in self._graphs.items() if entry is None), None)
            if oldest is None:
                return
            del self._graphs[oldest]
        self._graphs[signature] = None
