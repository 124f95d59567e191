"""`NetworkFunctions` on a GPU.

A call allocates its workspace, launches on the current stream and never waits. Once a batch size
has been used, it touches no other memory, so it is safe on any stream and in a CUDA graph capture.
"""

from typing import Any

import numpy as np

from bpgpu.backends.cuda import driver, launch, plans, self_test, source
from bpgpu.backends.cuda.backend import CudaBackend
from bpgpu.backends.cuda.design import Task
from bpgpu.backends.cuda.fused import allocate_partials, bind_kernels
from bpgpu.backends.cuda.inference import CudaPredictor
from bpgpu.backends.cuda.launch import Arguments, Launch
from bpgpu.backends.cuda.plans import Plan
from bpgpu.backends.cuda.reduction import bind_reduction
from bpgpu.backends.derivatives import Cotangents, Gradients, NetworkFunctions
from bpgpu.backends.protocol import METRIC_SUM_COUNT, PRECISIONS, SPLIT_LENGTH, TRAINING, Array
from bpgpu.network.architecture import Architecture
from bpgpu.network.loss import UpstreamGradient
from bpgpu.optim.step_parameters import RESTORE


class CudaFunctions(NetworkFunctions):
    """The functions on CuPy arrays, whose addresses must be multiples of 16.

    `gpu` must be current. Derivatives with respect to the inputs never use mixed precision. An
    explicit `plan` is used for every call, and is not verified.
    """

    def __init__(
        self, gpu: driver.Gpu, arch: Architecture, precision: str, plan: Plan | None = None
    ) -> None:
        self.gpu, self._arch, self._precision, self._plan = gpu, arch, precision, plan
        self._dtype = PRECISIONS[precision]
        self._cache: dict[tuple[Any, ...], tuple[Plan, list[Launch]]] = {}

    def allocate(self, shape: tuple[int, ...], dtype: Any) -> Array:
        """Allocate an array for the current stream. Override it to use another library's memory."""
        return self.gpu.allocate(shape, dtype)

    def to_argument(self, array: Array) -> Any:
        """Convert an array of the type that `allocate` returns to a kernel argument."""
        return array

    def compute_outputs(self, params: Array, inputs: Array) -> Array:
        outputs = self.allocate((len(inputs), self._arch.sizes[-1]), self._dtype)
        args = {"params": params, "inputs": inputs, "outputs": outputs}
        self._launch(False, None, 1, args | {"has_invalid_input": self.allocate((1,), np.bool_)})
        return outputs

    def compute_jacobian(self, params: Array, inputs: Array) -> tuple[Array, Array]:
        shape = len(params), len(inputs), self._arch.sizes[-1]
        outputs = self.allocate(shape, self._dtype)
        jacobians = self.allocate((*shape, self._arch.sizes[0]), self._dtype)
        args = {"params": params, "inputs": inputs, "outputs": outputs, "jacobians": jacobians}
        self._launch(False, shape[-1], len(params), args)
        return outputs, jacobians

    def compute_gradients(
        self, params: Array, inputs: Array, cotangents: Cotangents, of_inputs: bool, of_params: bool
    ) -> Gradients:
        (outputs, seeds, directions), count = cotangents, self._arch.parameter_count
        args = {"params": params, "inputs": inputs, "targets": outputs, "seeds": seeds}
        args |= {"directions": directions, "subset_mask": 1 << TRAINING, "members": 1}
        args |= {"needs_gradient": int(of_params), "parameter_count": count}
        args["splits"] = self.allocate((SPLIT_LENGTH,), np.int64)
        args["step_parameters"] = self.allocate((RESTORE + 1,), np.float64)
        if of_inputs:
            args["input_gradients"] = self.allocate(tuple(inputs.shape), self._dtype)
        if seeds is not None:
            args["output_tangents"] = self.allocate(tuple(seeds.shape), self._dtype)
        if of_params:
            args["gradient_sums"] = self.allocate((count + 1,), np.float64)
            args["metric_sums"] = self.allocate((METRIC_SUM_COUNT,), np.float64)
        is_plain = directions is None and not of_inputs
        self._launch(True, None if is_plain else cotangents.count_seeds(self._arch), 1, args)
        gradient = args["gradient_sums"][:count] if of_params else None
        return Gradients(args.get("input_gradients"), gradient, args.get("output_tangents"))

    def _launch(
        self, training: bool, seed_count: int | None, members: int, args: Arguments
    ) -> None:
        sample_count = len(args["inputs"])
        key = training, seed_count, members, plans.round_batch_size(sample_count)
        if (entry := self._cache.get((*key, plans.get_plan_filter()))) is None:
            entry = self._cache[*key, plans.get_plan_filter()] = self._bind_kernels(*key)
        plan, launches = entry
        if training:
            count = self._arch.parameter_count
            args |= allocate_partials(self.allocate, plan, 1, count)._asdict()
        elif plan.fallback:
            args["needs_fallback"] = self.allocate((members, plan.blocks), np.bool_)
        if size := members * plan.blocks * plan.block_workspace:
            args["workspaces"] = self.allocate((size,), np.uint8)
        values = {
            name: value if value is None or type(value) is int else self.to_argument(value)
            for name, value in args.items()
        }
        values["sample_count"] = sample_count
        skips_reduction = training and not args["needs_gradient"]
        for call in launches[: len(launches) - skips_reduction]:
            call.launch_unchecked(values)

    def _bind_kernels(
        self, training: bool, seed_count: int | None, members: int, samples: int
    ) -> tuple[Plan, list[Launch]]:
        gpu, loss = self.gpu, UpstreamGradient() if training else None
        precision = self._precision if seed_count is None else np.dtype(self._dtype).name
        task = Task(self._arch, precision, training, loss=loss, seed_count=seed_count)
        if not (plan := self._plan or plans.choose_fused_plan(task, gpu.spec, samples, members)):
            return self._bind_kernels(training, 0, members, samples)
        if self._plan is None and seed_count is not None:
            self_test.check_derivatives(gpu, task, plan, CudaFunctions)
        elif self._plan is None and training:
            self_test.check_training(gpu, task, plan, CudaBackend)
        elif self._plan is None:
            self_test.check_inference(gpu, task, plan, CudaPredictor)
        launches = bind_kernels(gpu, plan, members, {})
        if training:
            setup = launch.get_kernel(
                gpu, source.get_generic_source("step.cu", precision), "write_splits"
            )
            reduction = bind_reduction(
                gpu, precision, (1, self._arch.parameter_count), plan.blocks, True
            )
            launches = [setup.bind_elementwise(1, 1), *launches, reduction]
        return plan, launches
