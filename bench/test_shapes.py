"""Benchmark array training on the standard and odd-sized shapes, against every baseline."""

from dataclasses import replace
from functools import cache, partial

import numpy as np
import pytest

import bpgpu
from bench import peers, peers_jax
from bench.problems import CPU_PROBLEMS, Problem, make_bpgpu_trainer, require_parity

SHAPES = CPU_PROBLEMS | {
    "tiny, constant rate": replace(CPU_PROBLEMS["tiny"], schedule=bpgpu.Constant),
    "tiny, cosine rate": replace(CPU_PROBLEMS["tiny"], schedule=bpgpu.Cosine),
    "small, odd": Problem((9, 31, 17, 1), 20_011, 200),
    "tall, odd": Problem((17, 61, 67, 1), 200_003, 20),
    "deep, odd": Problem((61, *[67] * 11, 59), 20_011, 10),
    "wide, odd": Problem((771, 251, 11), 20_011, 10),
    "13-37-21-3": Problem((13, 37, 21, 3), 100_003, 40),
    "512-1024-1024-10": Problem((512, 1024, 1024, 10), 4096, 3),
}
BASELINES = {
    "JAX": peers_jax.make_trainer,
    "JAX, chunked": partial(peers_jax.make_trainer, chunk_size=peers.CHUNK_SIZE),
    "NumPy": peers.make_array_trainer,
    "NumPy, chunked": partial(peers.make_array_trainer, chunk_size=peers.CHUNK_SIZE),
    "scikit-learn": peers.make_sklearn_trainer,
    "PyTorch": peers.make_torch_trainer,
    "PyTorch, chunked": partial(peers.make_torch_trainer, chunk_size=peers.CHUNK_SIZE),
    "PyTorch, compiled": partial(peers.make_torch_trainer, mode="compile"),
    "PyTorch, compiled and chunked": partial(
        peers.make_torch_trainer, mode="compile", chunk_size=peers.CHUNK_SIZE
    ),
}
CASES = [
    (name, implementation)
    for name, problem in SHAPES.items()
    for implementation in ("bpgpu", *BASELINES)
    if not ("chunked" in implementation and problem.sample_count <= peers.CHUNK_SIZE)
    and not (implementation == "scikit-learn" and problem.members > 1)
]


@cache
def compute_expected_weights(name):
    return make_bpgpu_trainer(replace(SHAPES[name], schedule=bpgpu.Constant), "cpu")(3)


def test_sgemm_throughput(timer):
    """Measure the processor's peak throughput with a large matrix multiplication."""
    a = np.random.default_rng(0).random((3000, 3000), np.float32)
    timer("a product of 3,000-square matrices", "NumPy", lambda: a @ a, 10, flop=2 * 3000**3)


@pytest.mark.parametrize(("name", "implementation"), CASES)
def test_train_shape(timer, name, implementation):
    problem = SHAPES[name]
    trainer = (
        make_bpgpu_trainer(problem, "cpu")
        if implementation == "bpgpu"
        else BASELINES[implementation](problem)
    )
    if implementation not in ("bpgpu", "scikit-learn"):
        require_parity(problem, trainer, compute_expected_weights(name))
    rounds = 2 if implementation != "bpgpu" and problem.flop * problem.epochs > 5e10 else 5
    rounds *= 5 if rounds > 2 and implementation == "JAX" else 1  # Its timing variance is high.
    timer(
        name,
        implementation,
        lambda: trainer(problem.epochs),
        rounds,
        flop=problem.flop * problem.epochs,
    )
