"""Self-tests of each kernel against the reference backend, before its first use on a device."""

import logging
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np

from bpgpu.backends.cuda import driver
from bpgpu.backends.cuda.card import DeviceSpec
from bpgpu.backends.cuda.compilation import compile_modules, list_modules
from bpgpu.backends.cuda.design import Task
from bpgpu.backends.cuda.linearization import JacobianPlan
from bpgpu.backends.cuda.plans import Plan, candidates
from bpgpu.backends.cuda.tensor_config import TensorConfig
from bpgpu.backends.cuda.transfers import to_device, to_host
from bpgpu.backends.cuda.workspace import MAX_NARROW_OUTPUTS
from bpgpu.backends.derivatives import Cotangents, NetworkFunctions, ReferenceFunctions
from bpgpu.backends.parity import (
    TOLERANCES,
    compute_curvature_error,
    compute_gradient_error,
    get_max_error,
    make_random_job,
)
from bpgpu.backends.protocol import Job, Resources, Split, State
from bpgpu.backends.reference import ReferenceBackend, run_forward_pass
from bpgpu.errors import BackendError, format_option
from bpgpu.network.activations import ACTIVATIONS, ELEMENTWISE, Floats
from bpgpu.network.architecture import Architecture
from bpgpu.optim.optimizers import Adam, Momentum, Rprop
from bpgpu.optim.step_parameters import StepParameters, build_optimizer_table

if TYPE_CHECKING:
    from bpgpu.backends.cuda.backend import CudaBackend
    from bpgpu.backends.cuda.functions import CudaFunctions
    from bpgpu.backends.cuda.inference import CudaPredictor

TOLERANCE_FACTOR = 10
"""The self-test tolerance, as a multiple of the test suite's. A faulty kernel far exceeds it."""

TEST_PREACTIVATION = 0.7
"""A pre-activation at which every activation has a large derivative, far from ReLU's kink."""

WIDE_UNITS = 267
"""A layer width that exceeds every GEMM tile, and the K extent of a GEMM's pipeline stages."""

RELU_OVERSAMPLING = 16
"""The number of random samples generated per sample used, for a network with ReLU."""

ErrorFunction = Callable[[Architecture, Plan, int], float]
"""Return the relative error of a plan on an architecture, for a given number of samples."""

_verified: set[tuple[object, ...]] = set()
log = logging.getLogger(__name__)


def check_training(gpu: driver.Gpu, task: Task, plan: Plan, backend: type["CudaBackend"]) -> None:
    """Raise BackendError unless a training step with `plan` matches the reference."""

    def measure_error(arch: Architecture, test_plan: Plan, samples: int) -> float:
        job, step_params, state = _make_test_job(gpu, task, arch, samples)
        actual, reference = backend(job, step_params, test_plan), ReferenceBackend(job, step_params)
        actual.load_state(state)
        reference.load_state(state)
        errors = [compute_gradient_error(actual)]
        if actual.count_fallback_blocks():
            message = "The self-test of a %s network on %s fell back from tensor cores to FMA."
            log.warning(f"{message} Results are correct, but may be slow.", arch, gpu.spec)
        reference.compute_gradients()
        metrics = actual.get_metric_sums()[..., :3], reference.get_metric_sums()[..., :3]
        errors.append(_compute_relative_error(*metrics))
        actual.set_gradient_sums(reference.get_gradient_sums())
        actual.apply_gradients()
        reference.apply_gradients()
        errors += map(_compute_relative_error, actual.get_state(), reference.get_state())
        return max(errors)

    _check_plan(gpu, task, plan, measure_error)


def check_inference(
    gpu: driver.Gpu, task: Task, plan: Plan, factory: type["CudaPredictor"]
) -> None:
    """Raise BackendError unless the predictions of `plan` match the reference."""

    def measure_error(arch: Architecture, test_plan: Plan, samples: int) -> float:
        job, _, state = _make_test_job(gpu, task, arch, samples)
        inputs, weights = job.dataset.inputs[:samples], state.weights
        expected = ReferenceBackend.predict(arch, weights, inputs, "float64", job.resources)
        predictor = factory(gpu, task._replace(arch=arch), test_plan, weights)
        return _compute_relative_error(predictor.predict(inputs), expected)

    _check_plan(gpu, task, plan, measure_error)


def check_derivatives(
    gpu: driver.Gpu, task: Task, plan: Plan, factory: type["CudaFunctions"]
) -> None:
    """Raise BackendError unless the Jacobian or the gradients of `plan` match the reference."""

    def measure_error(arch: Architecture, test_plan: Plan, samples: int) -> float:
        job, _, state = _make_test_job(gpu, task, arch, samples)
        data, rows = job.dataset, job.splits[0].training
        seeds = data.targets[rows] if task.seed_count == 1 else None
        shape = samples, -1, arch.sizes[0]
        directions = data.target_jacobian[rows].reshape(shape)[:, : task.seed_count]  # type: ignore[index]
        cotangents = data.targets[rows], seeds, directions if task.seed_count else None

        def compute_results(functions: NetworkFunctions, convert: Callable[..., Any]) -> Any:
            inputs = convert(data.inputs[rows])
            if not task.training:
                return functions.compute_jacobian(convert(state.weights), inputs)[
                    : 1 + bool(task.seed_count)
                ]
            arrays = Cotangents(*(x if x is None else convert(x) for x in cotangents))
            return functions.compute_gradients(
                convert(state.weights[0]), inputs, arrays, True, True
            )

        actual = compute_results(
            factory(gpu, arch, task.precision, test_plan), partial(to_device, gpu)
        )
        pairs = zip(actual, compute_results(ReferenceFunctions(arch), np.asarray), strict=True)
        return max(_compute_relative_error(to_host(gpu, a), b) for a, b in pairs if b is not None)

    _check_plan(gpu, task, plan, measure_error)


def check_curvature(gpu: driver.Gpu, plan: JacobianPlan, backend: type["CudaBackend"]) -> None:
    """Raise BackendError unless JᵀJ, computed with `plan.tile`, matches the reference."""
    task, outputs = plan.task, _count_test_outputs(plan.task)
    sizes = 13, 9 if outputs < 9 else 2, outputs
    arch = Architecture(sizes, ("silu", task.arch.activations[-1]))

    def measure_error() -> float:
        job, step_params, state = _make_test_job(gpu, task, arch, 19)
        actual = backend(job, step_params, plan.layers._replace(chunk=24, memory=0))
        actual.load_state(state)
        actual.linearize(0, plan.tile)
        return compute_curvature_error(actual)

    key = plan.tile, task._replace(arch=arch, target_width=0)
    _check_once(gpu, task, key, f"JᵀJ on {plan.tile}", measure_error)


def iter_test_cases(spec: DeviceSpec) -> Iterator[tuple[str, Architecture, str, str]]:
    """Yield (label, architecture, precision, kernel) for each kernel path that `spec` supports.

    `kernel` is a filter for `plans.forced`. The FMA kernel runs a narrow network on chip, and a
    deep one with spills to global memory. The tensor-core kernel runs the narrow network in one
    segment, and a wider one in several. The widest network runs layerwise.
    """
    narrow = Architecture((13, 37, 21, 3), ("sech", "symmetric_tanh", "softmax"))
    medium = Architecture((24, 48, 48, 48, 3), ("sigmoid", "sigmoid", "silu", "linear"))
    deep = Architecture((64,) * 13, ("symmetric_tanh",) * 11 + ("linear",))
    paths = [
        ("narrow", narrow, "fused .* on-chip"),
        ("deep", deep, "fused .* spilled"),
        ("narrow on tensor cores", narrow, "tensor .* segments=1"),
        ("in segments", medium, "tensor .* segments=[2-9]"),
        ("wide", Architecture((784, 256, 10), ("sigmoid", "sigmoid")), "layerwise"),
    ]
    for precision, (label, arch, pattern) in product(spec.precisions, paths):
        if precision == "mixed" and "fused" in pattern:  # The FMA kernel computes in float32.
            continue
        ranked = candidates(Task(arch, precision, True, True), spec, 1 << 20)
        if plan := next((plan for plan in ranked if re.match(pattern, plan.kernel)), None):
            yield label, arch, precision, plan.kernel


def make_test_architecture(
    output_activation: str, first_width: int = 13, outputs: int = 3
) -> Architecture:
    """Build a test architecture that uses every elementwise activation.

    It represents any network on the layerwise path, whose kernels do not depend on the
    architecture.
    """
    sizes = np.resize([7, 13, 9, 5, 11, 6, 10, 8], len(ELEMENTWISE) + 1).tolist()
    sizes[1] = first_width
    return Architecture((*sizes, outputs), (*ELEMENTWISE, output_activation))


def avoid_relu_kinks(job: Job, state: State, samples: int) -> Job:
    """Restrict `job` to the `samples` rows whose ReLU pre-activations are furthest from 0.

    Rounding can flip the sign of a pre-activation near 0. That changes the derivative by 1, without
    indicating a kernel fault.
    """
    arch, margins = job.architecture, np.full(len(job.dataset.inputs), np.inf)
    for params in state.weights.astype(np.float64):
        activations = run_forward_pass(arch, params, job.dataset.inputs).activations
        for x, (w, b, name) in zip(activations, arch.list_layers(params), strict=False):
            if name == "relu":
                relative = np.abs(x @ w.T + b) / (np.abs(x) @ np.abs(w.T) + np.abs(b) + 1e-300)
                margins = np.minimum(margins, relative.min(axis=1))
    return replace(job, splits=(Split(np.argsort(-margins, kind="stable")[:samples]),))


def _check_plan(gpu: driver.Gpu, task: Task, plan: Plan, compute_error: ErrorFunction) -> None:
    if plan.config:
        # On tensor cores, three tiles cover one full chunk and part of a second.
        tile_count = 2 if isinstance(plan.config, TensorConfig) else 1
        arch, samples = task.arch, tile_count * plan.config.tile + 3
        test_plan = plan._replace(blocks=1, chunk=tile_count)
    else:
        outputs = _count_test_outputs(task)
        arch = make_test_architecture(task.arch.activations[-1], WIDE_UNITS, outputs)
        test_plan, samples = plan._replace(chunk=72, group=2, tiles=plan.tiles[-1:]), 75

    def measure_error() -> float:
        compile_modules(gpu, list_modules(task, plan))
        if plan.fallback:
            _check_plan(gpu, task, Plan(0, 0, plan.fallback), compute_error)
        if len(plan.tiles) > 1:
            _check_plan(gpu, task, plan._replace(tiles=plan.tiles[:1]), compute_error)
        return compute_error(arch, test_plan._replace(memory=0), samples)

    test_task = task._replace(arch=arch, target_width=task.target_width == 1)
    key = tuple(plan.configs) or (test_plan.tiles, test_task)
    _check_once(gpu, task, key, str(plan), measure_error)


def _count_test_outputs(task: Task) -> int:
    """Return a small output count that selects the same kernel variants as `task`."""
    return 3 if task.arch.sizes[-1] <= MAX_NARROW_OUTPUTS else MAX_NARROW_OUTPUTS + 3


def _check_once(
    gpu: driver.Gpu, task: Task, key: object, plan: str, measure_error: Callable[[], float]
) -> None:
    if (full_key := (type(gpu), gpu.index, gpu.spec, key)) in _verified:
        return
    error, tolerance = measure_error(), TOLERANCE_FACTOR * TOLERANCES[task.precision]
    if error > tolerance:
        raise BackendError(
            f"On {gpu.spec}, the {task.precision} kernels for a {task.arch} network ({plan}) "
            f"disagree with the reference by {error:.1e} (tolerance {tolerance:.0e}). Use "
            f"{format_option('backend', 'cpu')}, and report this with the output of `bpgpu check`."
        )
    _verified.add(full_key)


def _make_test_job(
    gpu: driver.Gpu, task: Task, arch: Architecture, samples: int
) -> tuple[Job, StepParameters, State]:
    """Build a random, well-conditioned job of `samples` rows, with one member per optimizer."""
    optimizers = [kind(weight_decay=0.01) for kind in (Momentum, Rprop, Adam)]
    job, step_params, state = make_random_job(
        arch,
        samples * (RELU_OVERSAMPLING if "relu" in arch.activations else 1),
        task.precision,
        members=len(optimizers),
        fp=0.5 * task.fast_prop,
        weighted=True,
        resources=Resources(device=gpu.index),
        loss=task.loss,
        width=task.target_width,
        with_jacobian=task.seed_count is not None,
    )
    for params in state.weights:
        _condition_params(arch, params, job.dataset.inputs)
    job = replace(job, optimizer_table=build_optimizer_table(optimizers))
    return avoid_relu_kinks(job, state, samples), step_params, state


def _condition_params(arch: Architecture, params: Floats, inputs: Floats) -> None:
    """Adjust random `params` in place so that the network does not amplify rounding errors.

    Narrow layers can otherwise be ill-conditioned. Afterwards no unit is saturated, each weight
    matrix has spectral norm 1, and the deltas that reach the first unit of a layer sum without
    cancellation. A single comparison then suffices to verify a kernel.
    """
    centers = [TEST_PREACTIVATION * np.resize([1, -1, 1], units) for units in arch.sizes[1:]]
    layers = list(zip(arch.list_layers(params), centers, strict=True))
    deltas = centers[-1]
    for (weights, _, name), center in reversed(layers):
        deltas = deltas * ACTIVATIONS[name].function(center)[1]
        weights[:, 0] = np.copysign(np.abs(weights).max(), deltas)
        weights /= np.linalg.norm(weights, 2)
        deltas = deltas @ weights
    for (weights, biases, name), center in layers:
        biases[:] = center - weights @ inputs.mean(axis=0)
        inputs = ACTIVATIONS[name].function(inputs @ weights.T + biases)[0]


def _compute_relative_error(actual: Floats, expected: Floats) -> float:
    """Return max|actual - expected| / max(max|expected|, 1). NaN is reported as inf."""
    return get_max_error(np.abs(actual - expected) / max(np.abs(expected).max(), 1.0))
