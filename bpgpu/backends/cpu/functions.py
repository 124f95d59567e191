"""`NetworkFunctions` on the CPU."""

from collections import defaultdict
from typing import Any

import numpy as np

from bpgpu.backends.cpu import tasks
from bpgpu.backends.cpu.gradient_pass import GradientPass
from bpgpu.backends.cpu.predictor import MIN_THREAD_WORK
from bpgpu.backends.derivatives import Cotangents, Gradients, NetworkFunctions
from bpgpu.backends.protocol import PRECISIONS, Array, Dataset
from bpgpu.network.architecture import Architecture
from bpgpu.network.loss import UpstreamGradient
from bpgpu.optim.optimizers import Momentum
from bpgpu.optim.step_parameters import StepParameters


class CpuFunctions(NetworkFunctions):
    """Each call takes an idle `GradientPass` from a pool, so that calls may run concurrently."""

    def __init__(self, arch: Architecture, precision: str, threads: int | None = None) -> None:
        self._arch, self._precision, self._threads = arch, precision, threads
        self._dtype = PRECISIONS[precision]
        self._idle: defaultdict[tuple[bool, int], list[GradientPass]] = defaultdict(list)

    def compute_outputs(self, params: Array, inputs: Array) -> Array:
        outputs = np.empty((len(inputs), self._arch.sizes[-1]), self._dtype)
        self._run(tasks.PREDICT, (False, 1), Dataset(inputs, None), weights=params, outputs=outputs)
        return outputs

    def compute_jacobian(self, params: Array, inputs: Array) -> tuple[Array, Array]:
        outputs = np.empty((len(params), len(inputs), self._arch.sizes[-1]), self._dtype)
        jacobians = np.empty((*outputs.shape, inputs.shape[1]), self._dtype)
        args = {"outputs": outputs, "jacobians": jacobians, "seed_count": outputs.shape[-1]}
        args |= dict.fromkeys(["seeds", "input_gradients", "output_tangents"])
        self._run(tasks.PREDICT, (True, len(params)), Dataset(inputs, None), weights=params, **args)
        return outputs, jacobians

    def compute_gradients(
        self, params: Array, inputs: Array, cotangents: Cotangents, of_inputs: bool, of_params: bool
    ) -> Gradients:
        outputs, seeds, directions = cotangents
        op, dataset = tasks.FULL_BATCH if of_params else tasks.EVALUATE, Dataset(inputs, outputs)
        if directions is None and not of_inputs:
            return Gradients(None, self._run(op, (False, 1), dataset, weights=params), None)
        input_gradients = np.empty_like(inputs) if of_inputs else None
        tangents = None if seeds is None else np.empty_like(seeds)
        args = {"weights": params, "seeds": seeds, "directions": directions}
        args |= {"input_gradients": input_gradients, "output_tangents": tangents}
        gradient = self._run(
            op, (True, 1), dataset, seed_count=cotangents.count_seeds(self._arch), **args
        )
        return Gradients(input_gradients, gradient, tangents)

    def _run(self, op: int, key: tuple[bool, int], dataset: Dataset, **args: Any) -> Array | None:
        """Run `op` on a pass for `key`, (has_derivatives, member_count). Return G, if any."""
        idle = self._idle[key]
        try:
            gradient_pass = idle.pop()
        except IndexError:
            gradient_pass = self._create_pass(*key)
        gradient_pass.write_dataset(dataset)
        gradient_pass.bind_row_count(len(dataset.inputs))
        gradient_pass.executor.write_arguments(args)
        # Unlike in a training loop, the worker threads are asleep, or compete with the caller's.
        work = self._arch.parameter_count * len(dataset.inputs) * key[1]
        gradient_pass.limit_threads(max(1, work // MIN_THREAD_WORK))
        gradient_pass.executor.run(op, 1)
        partial_sums = gradient_pass.gradients[0, :, : self._arch.parameter_count]
        gradient = partial_sums.sum(axis=0) if op == tasks.FULL_BATCH else None
        idle.append(gradient_pass)
        return gradient

    def _create_pass(self, has_derivatives: bool, member_count: int) -> GradientPass:
        variant = self._precision, has_derivatives
        created = GradientPass(self._arch, *variant, member_count, self._threads)
        created.executor.bind_arguments(
            loss=UpstreamGradient().code,
            loss_parameter=np.zeros(3, self._dtype),
            split_indices=np.zeros(member_count, np.int64),
            step_params=StepParameters([Momentum()] * member_count, 0).table,
        )
        return created
