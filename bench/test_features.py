"""Benchmark each array training feature against a jitted JAX loop with the same feature."""

from dataclasses import replace

import pytest

from bench import peers, peers_jax
from bench.problems import CPU_PROBLEMS, make_bpgpu_trainer, require_parity

BASE = replace(CPU_PROBLEMS["small"], epochs=100)
ACTIVATIONS = ("sigmoid", "gaussian", "tanh", "sech", "relu", "symmetric_tanh", "silu", "softplus")
LOSSES = ("huber:0.1", "quantile:0.9", "poisson", "binary_cross_entropy")
FEATURES = {
    **{name: replace(BASE, activation=name) for name in ACTIVATIONS},
    **{f"loss {name}": replace(BASE, loss=name) for name in LOSSES},
    "softmax, 10 classes": replace(BASE, layers=(8, 32, 16, 10), softmax=True),
    "FAST-Prop (the peer has plain momentum)": replace(BASE, optimizer="fastprop"),
    "Rprop": replace(BASE, optimizer="rprop"),
    "Adam": replace(BASE, optimizer="adam"),
    "float64": replace(BASE, precision="float64"),
    "masks": replace(BASE, masked=True),
    "pattern weights": replace(BASE, weighted=True),
    "validation": replace(BASE, has_validation=True),
    "batches of 32": replace(BASE, batch_size=32, epochs=30),
    "batches of 256": replace(BASE, batch_size=256, epochs=30),
    "batches of 256, Adam, 50-128-64-1": replace(
        BASE, layers=(50, 128, 64, 1), batch_size=256, optimizer="adam", epochs=10
    ),
    "batches of 256, 784-256-10": replace(CPU_PROBLEMS["wide"], batch_size=256, epochs=3),
    "batches of 256, 784-256-10, validation": replace(
        CPU_PROBLEMS["wide"], batch_size=256, epochs=10, has_validation=True
    ),
    "64 members": CPU_PROBLEMS["many"],
    "640 members": replace(CPU_PROBLEMS["many"], members=640),
}


@pytest.mark.parametrize("implementation", ["bpgpu", "JAX", "JAX, chunked"])
@pytest.mark.parametrize("name", FEATURES)
def test_train_feature(timer, name, implementation):
    problem, chunk_size = FEATURES[name], peers.CHUNK_SIZE if "chunked" in implementation else None
    if chunk_size and (problem.batch_size or problem.sample_count < chunk_size):
        pytest.skip("Chunking requires a full batch of at least CHUNK_SIZE samples.")
    trainer = make_bpgpu_trainer(problem, "cpu")
    if implementation != "bpgpu":
        expected, trainer = trainer(3), peers_jax.make_trainer(problem, chunk_size)
        if problem.optimizer != "fastprop" and not problem.batch_size:
            require_parity(problem, trainer, expected)
    timer(name, implementation, lambda: trainer(problem.epochs))
