"""Benchmark problem definitions, and the trainer that runs one through bpgpu."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

import bpgpu
from bpgpu.training.results import StopReason

LEARNING_RATE, MOMENTUM = 0.05, 0.8
OPTIMIZERS = {
    "momentum": bpgpu.Momentum(MOMENTUM),
    "fastprop": bpgpu.FastProp(0.5, MOMENTUM),
    "rprop": bpgpu.Rprop(),
    "adam": bpgpu.Adam(),
}

Data = tuple[np.ndarray, np.ndarray, np.ndarray | None]
Trainer = Callable[[int], Any]
"""Trains the initial weights for an epoch count, and returns member 0's layer-0 weights."""


@dataclass(frozen=True)
class Problem:
    """A training workload. The defaults are sigmoid, float32, full batch, momentum, random data."""

    layers: tuple[int, ...]
    sample_count: int
    epochs: int
    members: int = 1
    activation: str = "sigmoid"
    softmax: bool = False
    optimizer: str = "momentum"
    precision: str = "float32"
    masked: bool = False
    weighted: bool = False
    has_validation: bool = False
    batch_size: int | None = None
    loss: str | None = None
    learning_rate: float = LEARNING_RATE
    schedule: Any = bpgpu.Constant
    """The learning-rate schedule class for bpgpu. Baselines always use a constant rate."""
    fixed_data: Data | None = field(default=None, compare=False, repr=False)
    """If set, replaces the random data."""

    @property
    def dtype(self) -> type:
        return np.float64 if self.precision == "float64" else np.float32

    @property
    def flop(self) -> int:
        """The floating-point operations in one epoch's matrix multiplications."""
        products = [a * b for a, b in zip(self.layers, self.layers[1:], strict=False)]
        return 2 * (3 * sum(products) - products[0]) * self.sample_count * self.members

    @property
    def validation_count(self) -> int:
        """The number of trailing samples in the validation set."""
        return self.sample_count // 5 * self.has_validation

    @cached_property
    def data(self) -> Data:
        """The inputs, targets and sample weights."""
        if self.fixed_data:
            return self.fixed_data
        rng = np.random.default_rng(0)
        inputs = rng.random((self.sample_count, self.layers[0]), self.dtype) * 2 - 1
        targets = rng.random((self.sample_count, self.layers[-1]), self.dtype) * 0.7 + 0.15
        if self.softmax:
            targets = np.eye(self.layers[-1], dtype=self.dtype)[targets.argmax(axis=1)]
        weights = rng.random(self.sample_count, self.dtype) + 0.5 if self.weighted else None
        return inputs, targets, weights

    @cached_property
    def networks(self) -> list[bpgpu.Network]:
        output_activations = {"relu": "linear", "poisson": "softplus"}
        output = output_activations.get(self.loss or self.activation, self.activation)
        output = "softmax" if self.softmax else output
        activations = [self.activation] * (len(self.layers) - 2) + [output]
        networks = [bpgpu.Network(self.layers, activations, seed) for seed in range(self.members)]
        for weights, mask in zip(networks[0].weights, networks[0].masks, strict=True):
            if self.masked:
                mask[...] = np.random.default_rng(0).random(mask.shape) < 0.7
                weights *= mask
        return networks

    def stack_arrays(self, part: str) -> list[np.ndarray]:
        """Stack the members' `part` ("weights", "biases" or "masks") into one array per layer."""
        layers = zip(*(getattr(network, part) for network in self.networks), strict=True)
        return [np.array(layer, self.dtype) for layer in layers]

    def get_parameters(self) -> list[np.ndarray]:
        """Return each layer's (fan_in, fan_out) weights and (1, fan_out) biases.

        The arrays have a leading member axis if `members` > 1.
        """
        arrays = []
        for weights, biases in zip(
            self.stack_arrays("weights"), self.stack_arrays("biases"), strict=True
        ):
            arrays += [weights.swapaxes(1, 2), biases[:, None]]
        return [np.ascontiguousarray(array if self.members > 1 else array[0]) for array in arrays]


DEEP_LAYERS = (64,) * 13
CPU_PROBLEMS = {
    "tiny": Problem((8, 8, 1), 500, 2000, schedule=bpgpu.LearnRateControl),
    "small": Problem((8, 32, 16, 1), 20_000, 200),
    "tall": Problem((16, 64, 64, 1), 1_000_000, 10),
    "deep": Problem(DEEP_LAYERS, 20_000, 20),
    "wide": Problem((784, 256, 10), 20_000, 10),
    "many": Problem((8, 16, 1), 1000, 300, members=64),
}
GPU_PROBLEMS = {
    "tiny": Problem((8, 8, 1), 500, 2000),
    "small": Problem((8, 32, 16, 1), 2**20, 8192),
    "tall": Problem((16, 64, 64, 1), 2**24, 512),
    "deep": Problem(DEEP_LAYERS, 2**17, 2048),
    "wide": Problem((784, 256, 10), 2**18, 32_768),
    "many": Problem((8, 16, 1), 1000, 2048, members=4096),
    "odd": Problem((13, 37, 21, 3), 1_000_003, 8192, activation="sech"),
    "tall-relu": Problem((16, 64, 64, 1), 2**24, 512, activation="relu"),
    "relu-64x4": Problem((32, 64, 64, 64, 64, 3), 2**22, 2048, activation="relu"),
    "relu-128x3": Problem((32, 128, 128, 128, 3), 2**21, 4096, activation="relu"),
    "deep-relu-128k": Problem(DEEP_LAYERS, 2**17, 65_536, activation="relu"),
    "deep-relu-1m": Problem(DEEP_LAYERS, 2**20, 8192, activation="relu"),
    "relu-256x3": Problem((64, 256, 256, 256, 1), 2**20, 8192, activation="relu"),
    "wide-relu": Problem((784, 256, 10), 2**18, 32_768, activation="relu"),
    "untuned": Problem((19, 48, 80, 5), 3_000_017, 2048, activation="relu"),
}
"""Here `epochs` is only an upper bound: `gpu_timing.time_epochs` chooses the epoch count.

No kernel or cost model may be tuned on "untuned".
"""
_ADAM = {"activation": "relu", "optimizer": "adam", "learning_rate": 1e-3}
STEP_PROBLEMS = {
    "wide-relu": Problem((784, 256, 10), 2**16, 512, batch_size=256, **_ADAM),
    "relu-400": Problem((400, 128, 64, 1), 2**14, 512, members=2, batch_size=128, **_ADAM),
    "tall-relu": Problem((16, 64, 64, 1), 2**24, 512, batch_size=2**18, **_ADAM),
}
"""Mini-batch problems. In each, `sample_count` is a multiple of `batch_size`."""
INFERENCE_PROBLEMS = {
    "tall-relu-4k": replace(GPU_PROBLEMS["tall-relu"], sample_count=2**12),
    "tall-relu-4m": replace(GPU_PROBLEMS["tall-relu"], sample_count=2**22),
}
"""Problems that are timed for inference only."""


def make_bpgpu_trainer(
    problem: Problem, backend: str, to_device: Callable[[Any], Any] = np.asarray
) -> Trainer:
    """Return a trainer that calls `bpgpu.train_many`, including input checks and evaluation."""
    inputs, targets, weights = (
        None if array is None else to_device(array) for array in problem.data
    )

    def train_epochs(epochs: int) -> Any:
        results = bpgpu.train_many(
            problem.networks,
            inputs,
            targets,
            epochs,
            rule=OPTIMIZERS[problem.optimizer],
            schedule=problem.schedule(problem.learning_rate),
            loss=problem.loss,
            batch_size=problem.batch_size,
            pattern_weights=weights,
            validation=bpgpu.HoldOut(0.2, "last") if problem.has_validation else None,
            keep="last",
            backend=backend,
            precision=problem.precision,
        )
        # A run that stops early would be timed as if it had finished.
        if diverged := [result for result in results if result.stop_reason == StopReason.DIVERGED]:
            raise AssertionError(f"Training diverged at epoch {diverged[0].epochs} of {epochs}.")
        return results[0].network.weights[0]

    return train_epochs


def extract_first_layer(weights: np.ndarray) -> np.ndarray:
    """Convert the first array of `Problem.get_parameters` to a `Trainer`'s return format."""
    return (weights[0] if weights.ndim == 3 else weights).T.copy()


def require_parity(
    problem: Problem, trainer: Trainer, expected: np.ndarray, epochs: int = 3
) -> None:
    """Raise AssertionError unless `trainer` reaches the `expected` layer-0 weights in `epochs`."""
    initial = problem.networks[0].weights[0]
    error = np.linalg.norm(np.asarray(trainer(epochs), np.float64) - expected)
    relative_tolerance = 0.1 if problem.precision == "mixed" else 0.01
    tolerance = relative_tolerance * np.linalg.norm(expected - initial) + 2e-7 * np.linalg.norm(
        initial
    )
    if not error <= tolerance:
        raise AssertionError(
            f"Weight error {error:.2g} exceeds the parity tolerance {tolerance:.2g}."
        )
