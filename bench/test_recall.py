"""Benchmark array inference and input gradients against ONNX Runtime and JAX."""

from functools import partial

import numpy as np
import pytest

import bpgpu
from bench import peers, peers_jax
from bench.problems import Problem

PROBLEMS = {
    "small, 1,000 rows": Problem((8, 32, 16, 1), 1000, 0),
    "small, a million rows": Problem((8, 32, 16, 1), 1_000_000, 0),
    "tall, a million rows": Problem((16, 64, 64, 1), 1_000_000, 0),
    "13-37-21-3 sech, a million rows": Problem((13, 37, 21, 3), 1_000_003, 0, activation="sech"),
    "wide, 20,000 rows": Problem((784, 256, 10), 20_000, 0),
}


def make_onnx_predictor(problem, chunk_size=None):
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    network, x, nodes, constants = problem.networks[0], problem.data[0], [], []
    activation_ops = {"sigmoid": ["Sigmoid"], "sech": ["Cosh", "Reciprocal"]}[problem.activation]
    for layer, (w, b) in enumerate(zip(network.weights, network.biases, strict=True)):
        names = [f"w{layer}", f"b{layer}"]
        constants += map(numpy_helper.from_array, (np.float32(w.T), np.float32(b)), names)
        for operation, operands in [("Gemm", names), *((op, []) for op in activation_ops)]:
            nodes.append(
                helper.make_node(operation, [f"x{len(nodes)}", *operands], [f"x{len(nodes) + 1}"])
            )
    graph_input, graph_output = (
        helper.make_tensor_value_info(f"x{index}", TensorProto.FLOAT, [None, None])
        for index in (0, len(nodes))
    )
    graph = helper.make_graph(nodes, "network", [graph_input], [graph_output], constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    parts = np.array_split(x, -(-len(x) // (chunk_size or len(x))))
    return lambda: np.concatenate([session.run(None, {"x0": part})[0] for part in parts])


IMPLEMENTATIONS = {
    "bpgpu": lambda problem: lambda: bpgpu.recall(problem.networks[0], problem.data[0]),
    "ONNX Runtime": make_onnx_predictor,
    "ONNX Runtime, chunked": lambda problem: make_onnx_predictor(problem, peers.CHUNK_SIZE),
    "JAX": peers_jax.make_predictor,
    "JAX, chunked": lambda problem: peers_jax.make_predictor(problem, peers.CHUNK_SIZE),
}


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("name", PROBLEMS)
def test_inference(timer, name, implementation):
    problem = PROBLEMS[name]
    run = IMPLEMENTATIONS[implementation](problem)
    expected = bpgpu.recall(problem.networks[0], problem.data[0][:500], backend="reference")
    np.testing.assert_allclose(np.asarray(run())[:500], expected, atol=1e-5)
    timer(name, implementation, run, rounds=7, iterations=1 if problem.sample_count > 1000 else 100)


@pytest.mark.parametrize("implementation", ["bpgpu", "JAX", "JAX, chunked"])
@pytest.mark.parametrize("row_count", [10, 200_003])
def test_input_gradient(timer, row_count, implementation):
    problem = Problem((13, 37, 21, 3), row_count, 0, precision="float64")
    run = partial(bpgpu.gradient, problem.networks[0], problem.data[0])
    if implementation != "bpgpu":
        expected = run()
        run = peers_jax.make_jacobian_function(
            problem, 512 if "chunked" in implementation else None
        )
        np.testing.assert_allclose(run(), expected, atol=1e-12)
    timer(
        f"gradient of 13-37-21-3, {row_count:,} rows",
        implementation,
        run,
        7,
        1 if row_count > 10 else 100,
    )
