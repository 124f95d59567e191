"""Training passes and inference with the fused FMA and tensor-core kernels.

A float32 tensor-core plan launches both. The FMA kernel runs second, and each of its blocks exits
immediately unless the tensor-core block with the same index flagged out-of-range values.
"""

from collections.abc import Callable, Iterator

import numpy as np

from bpgpu.backends.cuda import driver, launch, source
from bpgpu.backends.cuda.launch import Arguments, Launch
from bpgpu.backends.cuda.loaders import DeviceChunk
from bpgpu.backends.cuda.plans import Plan
from bpgpu.backends.cuda.reduction import Partials, PartialsInfo
from bpgpu.backends.cuda.tensor_config import TensorConfig
from bpgpu.backends.protocol import METRIC_SUM_COUNT, Array

_UNUSED_ARGS: Arguments = {
    **dict.fromkeys(["seeds", "directions", "outputs", "jacobians"]),
    **{"output_tangents": None, "input_gradients": None, "sample_count": 0},
}
"""The arguments of `derivative_pass` that training does not use."""


class FusedPass:
    """Compute the (members, blocks, parameters + metrics) partial sums of a chunk in one kernel."""

    def __init__(self, gpu: driver.Gpu, plan: Plan, buffers: dict[str, Array]) -> None:
        """Bind the kernels of `plan` on `gpu`.

        `buffers` maps kernel parameter names to the weights, step parameters and shuffle state.
        """
        members, length = buffers["params"].shape
        self.partials = allocate_partials(gpu.allocate, plan, members, length)
        workspaces = gpu.allocate(members * plan.blocks * plan.block_workspace, np.uint8)
        args = buffers | self.partials._asdict() | {"workspaces": workspaces}
        self._launches = bind_kernels(gpu, plan, members, args | _UNUSED_ARGS)
        self._blocks = plan.blocks

    def run(self, chunk: DeviceChunk, subsets: range, backward: bool) -> Iterator[PartialsInfo]:
        """Launch the kernels on `chunk`, skipping inactive members, and yield one result."""
        mask = sum(1 << subset for subset in subsets)
        args = chunk._asdict() | {"needs_gradient": backward, "subset_mask": mask}
        for call in self._launches:
            call(**call.kernel.filter_args(args))
        yield PartialsInfo(self._blocks, backward, True)


class FusedInference:
    """Fused inference on device inputs. The workspace is allocated per call.

    The kernels set the device boolean `flag` if they read a non-finite input.
    """

    def __init__(self, gpu: driver.Gpu, plan: Plan, params: Array, flag: Array) -> None:
        flags = gpu.allocate((len(params), plan.blocks), np.bool_) if plan.fallback else None
        self._gpu, self._workspace_bytes = gpu, len(params) * plan.blocks * plan.block_workspace
        args = {"needs_fallback": flags, "has_invalid_input": flag}
        names = "inputs", "outputs", "sample_count", "workspaces"
        kernels = bind_kernels(gpu, plan, len(params), args | {"params": params})
        self._launches = [call.bind_positional(*names) for call in kernels]

    def run(self, inputs: Array, outputs: Array) -> None:
        """Write the (members, samples, outputs) predictions for `inputs` into `outputs`.

        Both arrays must be contiguous and have the dtype of the parameters.
        """
        size = self._workspace_bytes
        workspaces = self._gpu.allocate(size, np.uint8) if size else None
        for call in self._launches:
            call(inputs, outputs, len(inputs), workspaces)


def allocate_partials(
    allocate: Callable[..., Array], plan: Plan, members: int, length: int
) -> Partials:
    """Allocate the partial sums of a fused `plan`, for `members` with `length` parameters each."""
    shape = members, plan.blocks, length + METRIC_SUM_COUNT
    pitch = plan.config.partial_pitch if isinstance(plan.config, TensorConfig) else 0
    return Partials(
        allocate(shape, np.float64) if plan.fallback or not pitch else None,
        allocate((*shape[:2], pitch), np.float32) if pitch else None,
        allocate(shape[:2], np.bool_) if plan.fallback else None,
    )


def bind_kernels(gpu: driver.Gpu, plan: Plan, members: int, args: Arguments) -> list[Launch]:
    """Bind the kernel of `plan` and its fallback, if any. They share one workspace."""
    available = args | {"chunk_tiles": plan.chunk}
    launches = []
    for config in plan.configs:
        code = source.get_fused_source(config)
        kernel = launch.get_kernel(gpu, code, config.name, config.shared_bytes)
        subset_count = 2 if config.task.training and not isinstance(config, TensorConfig) else 1
        grid = plan.blocks, members, subset_count
        launches.append(kernel.bind(grid, config.threads, **kernel.filter_args(available)))
    return launches
