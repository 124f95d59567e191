"""Inference benchmarks for `bench.gpu`: the "recall" cases."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import bpgpu
from bench import peers
from bench.gpu_plans import list_candidates
from bench.gpu_runner import Result
from bench.gpu_timing import (
    describe_timing,
    generate_data_and_wait,
    time_median_call,
    warm_up_and_wait,
)
from bench.gpu_training import PARITY_SAMPLES
from bench.gpu_worker import (
    copy_to_device,
    get_torch_device,
    get_torch_graph_mode,
    import_array_library,
    import_jax_baselines,
)
from bench.problems import Problem
from bpgpu.backends import cuda
from bpgpu.backends.cuda.design import Task
from bpgpu.backends.cuda.inference import CudaPredictor
from bpgpu.network.stack import stack_networks

Predictor = Callable[[], Any]
"""Runs inference on all samples, and returns when the outputs are complete."""

PREDICTOR_FACTORIES: dict[str, Callable[[Problem], Predictor]] = {
    "cpu": lambda problem: _make_predictor(problem, problem.data[0], "cpu"),
    "cupy": lambda problem: peers.make_array_predictor(problem, import_array_library()),
    "torch": lambda problem: peers.make_torch_predictor(problem, get_torch_device()),
    "torch-graph": lambda problem: peers.make_torch_predictor(
        problem, get_torch_device(), get_torch_graph_mode()
    ),
    "jax": lambda problem: import_jax_baselines().make_predictor(problem),
}


def time_inference(problem: Problem, implementation: str) -> Result:
    """Measure the median time of a synchronous call, with inputs and outputs on the device.

    Baselines start with an ensemble's weights already stacked on the device, so for an ensemble
    bpgpu does too. Its public call, which checks every member for modified weights, is reported
    separately as "whole_call".
    """
    if implementation != "bpgpu":
        make_predictor = PREDICTOR_FACTORIES[implementation]
        sample_count = min(problem.sample_count, PARITY_SAMPLES)
        make_predictor(
            replace(problem, sample_count=sample_count, members=min(problem.members, 2))
        )()
        generate_data_and_wait(problem)
        return describe_timing(problem, time_median_call(make_predictor(problem)))
    inputs = copy_to_device(problem.data[0])
    predictor = _make_synchronous(_make_predictor(problem, inputs, "cuda"))
    result = warm_up_and_wait(predictor)
    seconds = time_median_call(predictor)
    if problem.members == 1:
        return result | describe_timing(problem, seconds)
    stacked_seconds = time_median_call(_make_synchronous(_make_stacked_predictor(problem, inputs)))
    return result | describe_timing(problem, stacked_seconds, whole_call=seconds)


def _make_predictor(problem: Problem, inputs: Any, backend: str) -> Predictor:
    networks = problem.networks if problem.members > 1 else problem.networks[0]
    return partial(bpgpu.recall, networks, inputs, backend=backend, precision=problem.precision)


def _make_stacked_predictor(problem: Problem, inputs: Any) -> Predictor:
    stacked = stack_networks(problem.networks)
    task, plan = Task(stacked.layout, problem.precision, False), list_candidates(problem, False)[0]
    predictor = CudaPredictor(cuda.open_gpu(problem.precision), task, plan, stacked.weights)
    return partial(predictor.predict, inputs)


def _make_synchronous(predictor: Predictor) -> Predictor:
    gpu = cuda.open_gpu("float32")

    def predict_and_synchronize() -> Any:
        outputs = predictor()
        gpu.synchronize()
        return outputs

    return predict_and_synchronize
