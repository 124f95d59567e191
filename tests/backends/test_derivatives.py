"""`NetworkFunctions`: the reference against central differences, and the kernels against it."""

import numpy as np
import pytest

import bpgpu
from bpgpu.backends.cpu.functions import CpuFunctions
from bpgpu.backends.cuda import driver, plans
from bpgpu.backends.cuda.functions import CudaFunctions
from bpgpu.backends.derivatives import Cotangents, ReferenceFunctions
from bpgpu.backends.parity import TOLERANCES
from bpgpu.network.activations import ELEMENTWISE
from bpgpu.network.stack import stack_networks
from tests.emulator import copy_to_gpu, emulate_gpu, use_cuda

ALL_ACTIVATIONS = [3, 7, 5, 9, 4, 6, 5, 8, 7, 2], ELEMENTWISE


def make_problem(sizes, activations, row_count, dtype=np.float64):
    """Return the architecture, two members' parameters, inputs and each kind of `Cotangents`."""
    stacked = stack_networks([bpgpu.Network(sizes, activations, seed) for seed in range(2)])
    rng, (k, *_, m) = np.random.default_rng(0), sizes
    x, y, u, v = (rng.normal(size=(row_count, *s)).astype(dtype) for s in ([k], [m], [m], [m, k]))
    kinds = [Cotangents(y), Cotangents(None, u, v[:, :1].copy()), Cotangents(y, None, v)]
    return stacked.layout, stacked.weights.astype(dtype), x, kinds


def assert_parity(functions, problem, precision, upload=np.asarray, download=np.asarray):
    arch, params, inputs, kinds = problem
    results = []
    for backend, convert in (functions, upload), (ReferenceFunctions(arch), np.asarray):
        arrays, x = [], convert(inputs)
        arrays += backend.compute_jacobian(convert(params), x)
        for cotangents in [] if arch.has_softmax else kinds:
            converted = Cotangents(*(a if a is None else convert(a) for a in cotangents))
            for flags in (True, True), (False, True), (True, False):
                arrays += backend.compute_gradients(convert(params[0]), x, converted, *flags)
            arrays.append(backend.compute_outputs(convert(params[0]), x))
        results.append(arrays)
    for actual, expected in zip(*results, strict=True):
        assert (actual is None) == (expected is None)
        if expected is not None:
            error = np.linalg.norm(download(actual) - expected)
            assert error <= TOLERANCES[precision] * np.linalg.norm(expected)


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_reference_gradients_match_central_differences(name):
    arch, params, inputs, kinds = make_problem([3, 4, 2], [name, name], 5)
    functions = ReferenceFunctions(arch)
    for outputs, seeds, directions in kinds:

        def compute_scalar(x, p, u, outputs=outputs, directions=directions):
            (y,), (jacobian,) = functions.compute_jacobian(p[None], x)
            jacobian = jacobian if u is None else u[:, None] @ jacobian
            return sum(
                np.vdot(a, b) for a, b in ((y, outputs), (jacobian, directions)) if b is not None
            )

        arrays = inputs, params[0], seeds
        gradients = functions.compute_gradients(
            params[0], inputs, Cotangents(outputs, seeds, directions), True, True
        )
        for array, gradient in zip(arrays, gradients, strict=True):
            for index in () if array is None else np.ndindex(array.shape):
                value, scalars = array[index], []
                for array[index] in value + 1e-6, value - 1e-6, value:
                    scalars.append(compute_scalar(*arrays))
                assert gradient[index] == pytest.approx((scalars[0] - scalars[1]) / 2e-6, abs=1e-7)


@pytest.mark.parametrize("precision", ["float32", "float64"])
@pytest.mark.parametrize("row_count", [1, 131, 5000])
@pytest.mark.parametrize(
    "network",
    [
        ALL_ACTIVATIONS,
        ([4, 1], ["sech"]),
        ([3, 37, 4], ["silu", "softmax"]),
        ([2, 70, 3], ["gaussian", "sigmoid"]),
    ],
)
def test_cpu_matches_the_reference(network, row_count, precision):
    problem = make_problem(*network, row_count, np.dtype(precision).type)
    assert_parity(CpuFunctions(problem[0], precision), problem, precision)


def test_cpu_gradients_do_not_depend_on_the_thread_count():
    arch, params, inputs, kinds = make_problem([3, 40, 2], ["silu", "linear"], 9000, np.float32)
    first, second = (
        CpuFunctions(arch, "float32", threads).compute_gradients(
            params[0], inputs, kinds[2], True, True
        )
        for threads in (1, 2)
    )
    np.testing.assert_equal(first, second)


@pytest.mark.parametrize(
    ("network", "precision", "plan", "row_count"),
    [
        (ALL_ACTIVATIONS, "float64", "", 77),
        (([4, 1], ["sech"]), "float32", "tile=16", 2500),
        (([3, 37, 4], ["silu", "softmax"]), "float32", "", 77),
        (([2, 33, 40, 3], ["sigmoid", "softplus", "linear"]), "float32", "threads=32 tile=64", 150),
    ],
)
def test_cuda_matches_the_reference(network, precision, plan, row_count, monkeypatch):
    use_cuda(monkeypatch)
    problem = make_problem(*network, row_count, np.dtype(precision).type)
    with plans.forced(plan):
        functions = CudaFunctions(driver.Gpu(), problem[0], precision)
        assert_parity(functions, problem, precision, copy_to_gpu, lambda array: array.get())


def test_cuda_uses_global_memory_for_a_network_that_exceeds_shared_memory(monkeypatch):
    machine = emulate_gpu(monkeypatch)
    machine.reverse = True
    problem = make_problem([2, 300, 300, 2], ["silu", "sigmoid", "linear"], 5)
    functions = CudaFunctions(driver.Gpu(), problem[0], "float64")
    assert_parity(
        functions, (*problem[:3], problem[3][1:2]), "float64", copy_to_gpu, lambda a: a.get()
    )
    assert any("#define GLOBAL_BLOCK_MEMORY" in code for code in machine.cached)
