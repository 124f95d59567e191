"""GPU feature checks against the reference backend. Register each new feature in `FEATURES`."""

import tempfile
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from importlib import import_module
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import pandas as pd

import bpgpu
from bench.step_contenders import StepProblem, create_torch_step
from bpgpu.backends.cuda import driver, launch, linearization, plans
from bpgpu.backends.cuda.backend import CudaBackend
from bpgpu.backends.parity import (
    TOLERANCES,
    compute_curvature_error,
    compute_gradient_error,
    make_random_job,
)
from bpgpu.backends.reference import ReferenceBackend
from bpgpu.network.architecture import Architecture

TABLE_PATH = Path(__file__).parents[1] / "examples/penguins.csv"
LAYER_SIZES = (9, 21, 3)
REFERENCE_SETTINGS = {"backend": "reference", "precision": "float64"}

ArrayConverter = Callable[..., list[Any]]
"""Converts NumPy arrays to the array type and device under test."""


class Feature(NamedTuple):
    measure_error: Callable[[int], float]
    """Takes a sample count, and returns the relative error against the reference backend."""
    tolerance: float = 1e-4
    required_module: str = "bpgpu"
    sanitized: bool = False
    """Whether it also runs under memcheck."""
    needs_tensor_cores: bool = False


def measure_training_error(
    sample_count: int,
    activations: tuple[str, str] = ("sigmoid", "sigmoid"),
    to_device: ArrayConverter = lambda *arrays: list(arrays),
    seed: int = 0,
    **settings: Any,
) -> float:
    """Return the maximum relative error in two members' weight updates, losses and test outputs."""
    inputs, test_inputs = (
        np.random.default_rng(seed).uniform(-1, 1, (2, sample_count, LAYER_SIZES[0])).astype("f")
    )
    targets = np.eye(LAYER_SIZES[-1], dtype=np.float32)[inputs[:, : LAYER_SIZES[-1]].argmax(axis=1)]
    networks = [bpgpu.Network(LAYER_SIZES, activations, member) for member in range(2)]
    settings = {"epochs": 3, "schedule": bpgpu.Constant(0.1), "keep": "last"} | settings
    results = bpgpu.train_many(networks, *to_device(inputs, targets), backend="cuda", **settings)
    reference_results = bpgpu.train_many(
        networks, inputs, targets, **settings | REFERENCE_SETTINGS | {"memory": None}
    )
    errors = []
    for initial, actual, expected in zip(
        map(_flatten_params, networks), results, reference_results, strict=True
    ):
        errors.append(
            compute_relative_error(
                _flatten_params(actual.network) - initial,
                _flatten_params(expected.network) - initial,
            )
        )
        errors.append(compute_relative_error(actual.history.loss, expected.history.loss))
        if "validation" in settings:
            errors.append(
                compute_relative_error(
                    actual.history.validation_loss, expected.history.validation_loss
                )
            )
    [device_inputs] = to_device(test_inputs)
    outputs = bpgpu.recall(networks, device_inputs, backend="cuda", memory=settings.get("memory"))
    if type(outputs) is not type(device_inputs):
        raise AssertionError(
            f"recall() returned {type(outputs)} for inputs of {type(device_inputs)}."
        )
    return max(
        *errors,
        compute_relative_error(
            outputs.tolist(), bpgpu.recall(networks, test_inputs, **REFERENCE_SETTINGS)
        ),
    )


def measure_mini_batch_error(sample_count: int) -> float:
    """Measure mini-batch training. At full size, a CUDA graph is replayed within each epoch."""
    return _call_with_spy(
        "capture_graph", partial(measure_training_error, sample_count, batch_size=7, validation=0.1)
    )


def measure_streaming_error(sample_count: int, **settings: Any) -> float:
    """Measure streamed training, with a memory budget of about a fifth of the samples."""
    return _call_with_spy(
        "wait_event",
        partial(measure_training_error, sample_count, memory=10 * sample_count, **settings),
    )


def measure_layerwise_error(sample_count: int) -> float:
    with plans.forced("layerwise"):
        function = partial(
            measure_training_error, sample_count, ("tanh", "softmax"), batch_size=sample_count // 3
        )
        return _call_with_spy("capture_graph", partial(function, validation=0.2))


def measure_curvature_error(sample_count: int) -> float:
    """Measure JᵀJ in float32, with several tiles and, at full size, several split-K slices."""
    architecture = Architecture((*LAYER_SIZES[:-1], 19, 3), ("symmetric_tanh", "silu", "softmax"))
    job, step_params, state = make_random_job(architecture, sample_count, weighted=True, width=1)
    with plans.forced("layerwise"):
        backend = CudaBackend(job, step_params)
    backend.load_state(state)
    return compute_curvature_error(backend)


def measure_fallback_error(sample_count: int) -> float:
    """Measure a float32 tensor-core plan on input columns whose scales differ by 1e8.

    Small columns underflow in float16, which is visible only in their own weights' gradients. Large
    columns overflow; their weights are scaled down so that the hidden layer does not saturate.
    """
    architecture, errors = Architecture(LAYER_SIZES, ("sigmoid", "sigmoid")), []
    for min_scale in 1e-8, 1:
        scales = np.geomspace(min_scale, 1e8 * min_scale, LAYER_SIZES[0], dtype=np.float32)
        job, step_params, state = make_random_job(architecture, sample_count)
        job = replace(job, dataset=replace(job.dataset, inputs=job.dataset.inputs * scales))
        architecture.view_weights(state.weights[0])[0][...] /= np.maximum(scales, 1)
        predict_args = architecture, state.weights, job.dataset.inputs
        with plans.forced("tensor"):
            backend = CudaBackend(job, step_params)
            outputs = CudaBackend.predict(*predict_args, "float32", job.resources)
        errors.append(
            compute_relative_error(
                outputs, ReferenceBackend.predict(*predict_args, "float64", job.resources)
            )
        )
        reference = ReferenceBackend(replace(job, precision="float64"), step_params)
        for engine in backend, reference:
            engine.load_state(state)
        errors.append(compute_gradient_error(backend))
        reference.compute_gradients()
        gradients = [
            architecture.view_weights(engine.get_gradient_sums()[0, :-1])[0]
            for engine in (backend, reference)
        ]
        errors += map(compute_relative_error, *(gradient.T for gradient in gradients))
    return max(errors)


def measure_lm_error(sample_count: int, **settings: Any) -> float:
    """Measure Levenberg-Marquardt in float64, since the linear solve amplifies rounding error."""
    settings |= {"rule": bpgpu.LevenbergMarquardt(), "schedule": None, "precision": "float64"}
    with mock.patch.object(linearization, "MIN_GPU_FACTORIZATION", 0):
        return _call_with_spy(
            "solve_cholesky",
            partial(measure_training_error, sample_count, validation=0.2, **settings),
        )


def measure_table_error(sample_count: int) -> float:
    """Measure `bpgpu train` and `bpgpu predict` on a file with categories and missing values."""
    actual = _call_with_spy("compile_kernel", partial(_predict_table, sample_count, "cuda"))
    return compute_relative_error(actual, _predict_table(sample_count, "reference"))


def measure_mixed_table_error(sample_count: int) -> float:
    """Measure the same commands with `--precision mixed`, which must select tensor cores.

    Both runs keep their last epoch, since rounding can change which of two close epochs is best.
    """
    options = "--monitor", "none"
    with mock.patch.object(launch, "get_kernel", wraps=launch.get_kernel) as spy:
        actual = _predict_table(sample_count, "cuda", *options, "--precision", "mixed")
    names = {call.args[2] for call in spy.call_args_list}
    if "tensor_pass" not in names or "fused_pass" in names:
        raise AssertionError(f"Expected training on tensor_pass alone; kernels: {sorted(names)}.")
    return compute_relative_error(actual, _predict_table(sample_count, "reference", *options))


def measure_trainer_error(
    sample_count: int, to_device: ArrayConverter = lambda *arrays: list(arrays), seed: int = 0
) -> float:
    """Measure unawaited `Trainer` steps on new batches, every third with a target Jacobian."""
    rng, (input_count, *_, output_count) = np.random.default_rng(seed), LAYER_SIZES
    network = bpgpu.Network(LAYER_SIZES, "silu", seed)
    settings = {"rule": bpgpu.Momentum(), "schedule": bpgpu.Cosine(0.05, epochs=9)}
    actual = bpgpu.Trainer(network, backend="cuda", **settings)
    expected = bpgpu.Trainer(network, **settings, **REFERENCE_SETTINGS)
    for step in range(9):
        widths = input_count, output_count, output_count * input_count
        arrays = [rng.uniform(0, 1, (sample_count, width)).astype("f") for width in widths]
        for trainer, (x, y, jacobian) in (actual, to_device(*arrays)), (expected, arrays):
            jacobian = None if step % 3 else jacobian.reshape(-1, output_count, input_count)
            trainer.step(x, y, target_jacobian=jacobian)
    updates = (_flatten_params(t.network) - _flatten_params(network) for t in (actual, expected))
    return compute_relative_error(*updates)


def measure_jacobian_error(sample_count: int) -> float:
    network = bpgpu.Network(LAYER_SIZES, ["silu", "softmax"], 0)
    inputs = np.random.default_rng(0).uniform(-1, 1, (sample_count, LAYER_SIZES[0]))
    actual = bpgpu.gradient(network, inputs, backend="cuda", precision="float32")
    return compute_relative_error(actual, bpgpu.gradient(network, inputs, **REFERENCE_SETTINGS))


def measure_module_error(sample_count: int) -> float:
    """Measure the losses of `TorchModule` steps, eager and in a CUDA graph, against PyTorch's."""
    errors = []
    for loss, suffix in product(("squared", "eikonal"), ("", "-graph")):
        problem = StepProblem(loss, sample_count, "cuda")
        steps = (create_torch_step(problem, fused, "eager" + suffix) for fused in (True, False))
        losses = (np.array([float(run_step()) for _ in range(8)]) for run_step in steps)
        errors.append(compute_relative_error(*losses))
    return max(errors)


def measure_gpu_array_error(library: str, sample_count: int, side_stream: bool = False) -> float:
    """Measure training on arrays from `library` while the kernels that write them are pending.

    The first run includes compilation, during which those kernels finish. The second run uses
    different values, so that a premature read cannot return correct stale data.
    """
    module = import_module("jax.numpy" if library == "jax" else library)
    to_array, stream = module.asarray, nullcontext()
    if library == "torch":
        to_array = partial(to_array, device="cuda")
    if side_stream and library == "torch":
        stream = module.cuda.stream(module.cuda.Stream())
    elif side_stream:
        stream = module.cuda.Stream(non_blocking=True)

    def enqueue_copies(*arrays: np.ndarray) -> list[Any]:
        device_arrays = list(map(to_array, arrays))
        ones = to_array(np.ones((sample_count, 1), "f")) * to_array(
            np.ones((1, 4 * sample_count), "f")
        )
        for _ in range(sample_count // 16):
            ones = ones * ones
        return [array * ones[:1, :1] for array in device_arrays]

    with stream:
        settings = {"batch_size": sample_count // 3, "validation": 0.2}
        measures = partial(measure_training_error, **settings), measure_trainer_error
        return max(
            measure(sample_count, to_device=enqueue_copies, seed=seed)
            for measure, seed in product(measures, range(2))
        )


def compute_relative_error(actual: Any, expected: np.ndarray) -> float:
    """Return ||`actual` - `expected`|| / ||`expected`||, with NaN mapped to infinity."""
    if np.shape(actual) != expected.shape:
        raise AssertionError(f"Expected shape {expected.shape}, got {np.shape(actual)}.")
    error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    return float(np.nan_to_num(error, nan=np.inf, posinf=np.inf))


def _predict_table(sample_count: int, backend: str, *train_options: str) -> np.ndarray:
    """Train a model on TABLE_PATH through the CLI, and return its class probabilities."""
    from bpgpu.cli import main

    def run_command(*args: object) -> None:
        try:
            main(list(map(str, args)))
        except SystemExit as error:
            if error.code:
                raise

    with tempfile.TemporaryDirectory() as directory:
        model_path, output_path = Path(directory, "model.npz"), Path(directory, "predictions.csv")
        options = "--target", "species", "--seed", 0, "--epochs", 1 + sample_count // 1000
        run_command(
            "train", TABLE_PATH, *options, *train_options, "--backend", backend, "-o", model_path
        )
        run_command(
            "predict",
            model_path,
            TABLE_PATH,
            "--probabilities",
            "--backend",
            backend,
            "-o",
            output_path,
        )
        return pd.read_csv(output_path).to_numpy()[:, -3:].astype(float)


def _call_with_spy(method_name: str, function: Callable[[], Any]) -> Any:
    """Return `function()`, and raise AssertionError unless it called `Gpu.<method_name>`."""
    original = getattr(driver.Gpu, method_name)
    with mock.patch.object(driver.Gpu, method_name, autospec=True, side_effect=original) as spy:
        result = function()
    if not spy.called:
        raise AssertionError(
            f"Gpu.{method_name} was never called, so the feature was not exercised."
        )
    return result


def _flatten_params(network: bpgpu.Network) -> np.ndarray:
    return np.concatenate([*network.weights, *network.biases], axis=None)


FEATURES = {
    "mini-batches": Feature(measure_mini_batch_error, sanitized=True),
    "validation": Feature(partial(measure_training_error, validation=0.2), sanitized=True),
    # Rounding can flip the sign of a ReLU pre-activation, and with it that sample's derivative.
    "relu": Feature(partial(measure_training_error, activations=("relu", "linear")), 1e-3),
    "softmax": Feature(partial(measure_training_error, activations=("symmetric_tanh", "softmax"))),
    "layer-by-layer": Feature(measure_layerwise_error),
    "streaming": Feature(partial(measure_streaming_error, validation=0.2), sanitized=True),
    "streamed-batches": Feature(
        lambda sample_count: measure_streaming_error(sample_count, batch_size=sample_count // 3)
    ),
    "curvature": Feature(measure_curvature_error, TOLERANCES["float32"], sanitized=True),
    "lm": Feature(measure_lm_error),
    "streamed-lm": Feature(
        lambda sample_count: measure_lm_error(sample_count, memory=20 * sample_count)
    ),
    # Adam amplifies the rounding error of small gradients.
    "table": Feature(measure_table_error, 1e-3),
    "mixed-table": Feature(measure_mixed_table_error, 1e-2, needs_tensor_cores=True),
    "fallback": Feature(measure_fallback_error, sanitized=True, needs_tensor_cores=True),
    "trainer": Feature(measure_trainer_error, sanitized=True),
    "jacobian": Feature(measure_jacobian_error),
    "module": Feature(measure_module_error, 1e-3, required_module="torch"),
    "cupy": Feature(partial(measure_gpu_array_error, "cupy"), required_module="cupy"),
    "cupy-stream": Feature(
        partial(measure_gpu_array_error, "cupy", side_stream=True), required_module="cupy"
    ),
    "torch": Feature(partial(measure_gpu_array_error, "torch"), required_module="torch"),
    "torch-stream": Feature(
        partial(measure_gpu_array_error, "torch", side_stream=True), required_module="torch"
    ),
    "jax": Feature(partial(measure_gpu_array_error, "jax"), required_module="jax"),
}
