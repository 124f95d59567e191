"""Inference on the CPU."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bpgpu.backends.cpu import tasks
from bpgpu.backends.cpu.workers import Executor, get_row_stride, get_thread_count
from bpgpu.backends.protocol import PRECISIONS, Array
from bpgpu.network.activations import Floats
from bpgpu.network.architecture import Architecture

MIN_THREAD_WORK = 1 << 23
"""Minimum work per thread, as weight count × sample count."""


class Predictor:
    """Thread-safe inference with fixed `weights`. Reuse an instance for repeated small batches.

    `features` holds five arrays: each input feature's column index, low, high, shift and scale. If
    it is not empty, features are computed per tile and never materialized.
    """

    def __init__(
        self,
        architecture: Architecture,
        weights: Floats,
        precision: str,
        threads: int | None = None,
        features: Sequence[Array] = (),
    ) -> None:
        self._architecture, self._dtype = architecture, PRECISIONS[precision]
        self._weights = np.ascontiguousarray(weights, self._dtype)
        self._thread_count, self._column_count = get_thread_count(threads), 0
        self._fixed_args: dict[str, Any] = {"member_count": len(weights), "weights": self._weights}
        if features:
            columns, *params = features
            self._fixed_args["feature_columns"] = np.ascontiguousarray(columns, np.int64)
            self._fixed_args["features"] = np.column_stack(params).astype(self._dtype)
            self._column_count = int(columns.max()) + 1
        self._idle_executors: list[Executor] = []
        """Single-threaded executors, reused for small batches."""

    def __call__(self, inputs: Array) -> Array:
        """Return the (member_count, n, output_count) outputs for the n rows of `inputs`."""
        shape = len(self._weights), len(inputs), self._architecture.sizes[-1]
        outputs = np.empty(shape, self._dtype)
        task_count = self._weights.size * len(inputs) // MIN_THREAD_WORK
        arguments = {"inputs": inputs, "outputs": outputs}
        arguments |= {"input_stride": get_row_stride(inputs), "sample_count": len(inputs)}
        if task_count > 1:
            executor = self._create_executor(task_count)
            executor.bind_arguments(**arguments)
            executor.run(tasks.PREDICT)
            return outputs
        try:
            executor = self._idle_executors.pop()
        except IndexError:
            executor = self._create_executor(1)
        executor.write_arguments(arguments)
        executor.run(tasks.PREDICT)
        self._idle_executors.append(executor)
        return outputs

    def __getstate__(self) -> dict[str, Any]:
        """Omit the cached executors, whose raw addresses are invalid in a copy."""
        return vars(self) | {"_idle_executors": []}

    def _create_executor(self, task_count: int) -> Executor:
        executor = Executor(self._architecture, self._dtype, self._column_count)
        executor.set_thread_count(min(self._thread_count, task_count))
        executor.bind_arguments(**self._fixed_args, forward_slots=min(task_count, tasks.MAX_SLOTS))
        return executor
