"""Inference on a GPU, for device or host inputs."""

from functools import partial

import numpy as np

from bpgpu.backends.cuda import driver, plans, self_test
from bpgpu.backends.cuda.design import Task
from bpgpu.backends.cuda.fused import FusedInference
from bpgpu.backends.cuda.layerwise import LayerwiseInference
from bpgpu.backends.cuda.loaders import get_chunk_capacity
from bpgpu.backends.cuda.memory_checks import require_float16_range, require_memory
from bpgpu.backends.cuda.plans import Plan
from bpgpu.backends.cuda.transfers import DoubleBuffer, to_device, to_host
from bpgpu.backends.protocol import PRECISIONS, Array
from bpgpu.network.activations import Floats


class InferenceSession:
    """An inference session that caches (members, parameters) `weights` on the current device.

    It is not thread-safe.
    """

    def __init__(
        self, gpu: driver.Gpu, task: Task, weights: Floats, pass_count: int | None = None
    ) -> None:
        self.gpu, self.task, self._pass_count = gpu, task, pass_count
        require_memory(gpu, task, len(weights), weights.size * task.itemsize)
        self._params = to_device(gpu, weights, PRECISIONS[task.precision])
        self._predictor: CudaPredictor | None = None
        self._plan_key: tuple[int, str] | None = None

    def predict(self, inputs: Array, memory: int | None) -> tuple[Array, bool]:
        """Return the outputs for `inputs`, and whether an input may be NaN or infinite.

        This synchronizes the stream. `memory` limits the bytes used to stream host inputs. The row
        count is rounded up to a power of two for planning, so that cached plans are reused.
        """
        gpu, task, predictor = self.gpu, self.task, self._predictor
        samples = plans.round_batch_size(len(inputs))
        plan_key = samples, plans.get_plan_filter()
        if predictor is None or plan_key != self._plan_key:
            plan = plans.choose_plan(task, gpu.spec, samples, len(self._params), self._pass_count)
            self_test.check_inference(gpu, task, plan, CudaPredictor)
            predictor, self._plan_key = CudaPredictor(gpu, task, plan, self._params), plan_key
        self._predictor = None  # Discard the predictor after an error or a non-finite input.
        outputs = predictor.predict(inputs, memory)
        if predictor.has_nonfinite_input():
            require_float16_range(task, inputs)
            return outputs, True
        self._predictor = predictor
        return outputs, False


class CudaPredictor:
    """Inference with one `plan` and (members, parameters) `weights`, on the current device."""

    def __init__(self, gpu: driver.Gpu, task: Task, plan: Plan, weights: Array) -> None:
        self.plan, self._gpu, self._dtype = plan, gpu, PRECISIONS[task.precision]
        self._members, self._output_count = len(weights), task.arch.sizes[-1]
        params = to_device(gpu, weights, self._dtype)
        self._get_free_bytes = partial(require_memory, gpu, task, len(weights), plan.memory)
        self._get_free_bytes()
        self._host_flag, device_flag = gpu.allocate_mapped((1,), np.bool_)
        args = plan, params, device_flag
        self._executor = (
            FusedInference(gpu, *args) if plan.config else LayerwiseInference(gpu, task, *args)
        )

    def has_nonfinite_input(self) -> bool:
        """Synchronize, and return whether any input so far may have caused a NaN output."""
        self._gpu.synchronize()
        return bool(self._host_flag[0])

    def predict(self, inputs: Array, memory: int | None = None) -> Array:
        """Return the (members, samples, outputs) predictions, in the memory space of `inputs`."""
        if not isinstance(inputs, np.ndarray):
            return self._predict_on_device(self._gpu.import_array(inputs, self._dtype))
        shape = self._members, len(inputs), self._output_count
        if not len(inputs):
            return np.empty(shape, self._dtype)
        output_bytes = self._members * self._output_count * np.dtype(self._dtype).itemsize
        row_bytes = inputs[0].nbytes + output_bytes
        capacity = get_chunk_capacity(row_bytes, self._get_free_bytes(), memory)
        if len(inputs) <= capacity:  # A single chunk has no transfer to overlap.
            outputs = self._predict_on_device(to_device(self._gpu, inputs, self._dtype))
            return to_host(self._gpu, outputs)
        return self._predict_streamed(inputs, np.empty(shape, self._dtype), capacity)

    def _predict_on_device(self, inputs: Array) -> Array:
        outputs = self._gpu.allocate((self._members, len(inputs), self._output_count), self._dtype)
        if len(inputs):
            self._executor.run(inputs, outputs)
        return outputs

    def _predict_streamed(self, inputs: Floats, outputs: Floats, capacity: int) -> Floats:
        """Fill `outputs` in chunks of `capacity` rows, overlapping uploads with the kernels."""
        buffer = DoubleBuffer(self._gpu, [((capacity, inputs.shape[1]), self._dtype)])

        def upload_chunk(start: int) -> Array:
            rows = inputs[start : start + capacity]
            buffer.acquire()[0][: len(rows)] = rows
            return buffer.upload([len(rows)])[0]

        chunk = upload_chunk(0)
        for start in range(0, len(inputs), capacity):
            predictions = self._predict_on_device(chunk)
            buffer.release()
            if start + capacity < len(inputs):
                chunk = upload_chunk(start + capacity)
            outputs[:, start : start + capacity] = to_host(self._gpu, predictions)
        return outputs
