"""JᵀJ and trial evaluations on each backend, compared with a Jacobian from reference passes."""

from dataclasses import replace

import numpy as np
import pytest

import bpgpu
from bpgpu.backends import reference
from bpgpu.backends.cuda import linearization, plans
from bpgpu.backends.cuda.backend import CudaBackend
from bpgpu.backends.linearization import ArrayLinearization
from bpgpu.backends.parity import TOLERANCES, make_random_job
from bpgpu.backends.protocol import FLUSH_INTERVAL, Dataset, Resources, Split
from bpgpu.backends.selection import start_on_backend
from bpgpu.backends.workload import Workload
from bpgpu.config.settings import ExecutionOptions
from bpgpu.network.activations import ACTIVATIONS
from bpgpu.network.architecture import Architecture
from tests import emulator
from tests.fixtures.compare import assert_close, get_parameters

SOFTMAX = Architecture((3, 5, 4, 3), ("symmetric_tanh", "silu", "softmax"))


def compute_jacobian(arch, weights, inputs):
    """Return the (samples, outputs, parameters) Jacobian of the outputs, or of softmax's logits."""
    cache, rows = reference.run_forward_pass(arch, weights, inputs), []
    for output in np.eye(arch.sizes[-1]):
        e = reference.run_backward_pass(arch, weights, cache, output * cache.derivatives[-1])
        parts = []
        for deltas, x in zip(e[1:], cache.activations, strict=False):
            parts += [(deltas[:, :, None] * x[:, None]).reshape(len(inputs), -1), deltas]
        rows.append(np.hstack(parts))
    return np.stack(rows, axis=1)


def compute_expected(job, start, trial_weights):
    """Return the last member's JᵀJ, and its trial's gradient, absolute gradient terms and sums."""
    arch, rows = job.architecture, np.asarray(job.splits[job.split_indices[-1]].training)
    inputs, t, *w = (array[rows].astype(float) for array in job.dataset.arrays)
    w, outputs = w[0] if w else np.ones(len(rows)), arch.sizes[-1]
    t = t if t.shape[1] == outputs else 1.0 * (t == np.arange(outputs))
    j = hessian_product = compute_jacobian(arch, start, inputs)
    x, trial_outputs = (
        reference.run_forward_pass(arch, params, inputs).activations[-1]
        for params in (start, trial_weights)
    )
    if arch.has_softmax:
        hessian_product = x[:, :, None] * (j - np.einsum("pk,pkl->pl", x, j)[:, None])
    loss = -t * np.log(trial_outputs) if arch.has_softmax else (t - trial_outputs) ** 2 / 2
    terms, sums = (
        (w[:, None] * (t - trial_outputs))[:, :, None] * j,
        [w @ loss.sum(axis=1), w.sum()],
    )
    matrix = np.tensordot(w[:, None, None] * j, hessian_product, ([0, 1], [0, 1]))
    return np.tril(matrix), terms.sum((0, 1)), np.abs(terms).sum((0, 1)), sums


def assert_linearization_parity(name, job, step_params, state, to_device=np.asarray):
    device_job = replace(job, dataset=Dataset(*map(to_device, job.dataset.arrays)))
    workload = Workload(job.architecture, job.precision, 1, 1)
    backend = start_on_backend(
        ExecutionOptions(backend=name),
        workload,
        lambda backend_class, _: backend_class(device_job, step_params),
    )
    backend.load_state(state)
    linearized, start = backend.linearize(job.member_count - 1), state.weights[-1]
    backend.load_state(state._replace(weights=0 * state.weights))
    trial_weights = (start + 0.05 * np.sin(np.arange(len(start)))).astype(start.dtype).astype(float)
    matrix, gradient, scale, sums = compute_expected(job, start.astype(float), trial_weights)
    tolerance = min(TOLERANCES[job.precision], TOLERANCES["float32"])
    for _ in range(2):
        trial, actual = linearized.evaluate_trial(trial_weights), linearized.compute_matrix()
        assert actual.flags.f_contiguous
        roots = np.sqrt(matrix.diagonal())
        assert (np.abs(actual - matrix) <= tolerance * np.outer(roots, roots)).all()
        assert (np.abs(trial[:-2] - gradient) <= tolerance * scale).all()
        np.testing.assert_allclose(trial[-2:], sums, tolerance)


@pytest.fixture
def small_chunks(monkeypatch):
    """Limits that split J and a trial into several chunks, each with several split-K slices."""
    monkeypatch.setattr(linearization, "MAX_JACOBIAN_BYTES", 1 << 20)
    monkeypatch.setattr(plans, "MAX_CHUNK_BYTES", 1 << 22)
    monkeypatch.setattr(ArrayLinearization, "activations_per_chunk", 20_000)
    monkeypatch.setattr(ArrayLinearization, "max_cached_chunks", 1)


@pytest.fixture(autouse=True)
def layerwise_plan():
    """The layerwise plan, which needs no kernel per architecture. The passes are not under test."""
    with plans.forced("layerwise"):
        yield


@pytest.mark.parametrize("activation", ["sigmoid", "gaussian", "silu"])
def test_reference_jacobian_matches_central_differences(activation):
    job, _, state = make_random_job(Architecture((2, 3, 2), (activation,) * 2), 4, "float64")
    weights, inputs = state.weights[0], job.dataset.inputs
    steps = 1e-6 * np.eye(len(weights))
    plus, minus = (
        np.stack(
            [
                reference.run_forward_pass(job.architecture, params, inputs).activations[-1]
                for params in trial_weights
            ],
            axis=2,
        )
        for trial_weights in (weights + steps, weights - steps)
    )
    assert_close(compute_jacobian(job.architecture, weights, inputs), (plus - minus) / 2e-6, 1e-8)


@pytest.mark.parametrize("precision", ["float32", "float64"])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_linearization_matches_reference_for_every_activation(activation, precision, backend):
    arch = Architecture((3, 5, 4, 2), (*[activation.replace("softmax", "tanh")] * 2, activation))
    assert_linearization_parity(
        backend, *make_random_job(arch, 67, precision, members=2, weighted=True)
    )


@pytest.mark.parametrize("count", [1, FLUSH_INTERVAL])
def test_linearization_of_single_layer_network_matches_reference(count, backend):
    assert_linearization_parity(backend, *make_random_job(Architecture((1, 1), ("linear",)), count))


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("memory", [None, 60_000])
@pytest.mark.parametrize("rows", [range(9, 6900), np.arange(7000)[:9:-1].copy()])
def test_chunked_row_subset_with_class_indices_matches_reference(rows, memory, backend):
    resources = Resources(memory=memory)
    job, *rest = make_random_job(
        SOFTMAX, 7000, members=2, weighted=True, width=1, resources=resources
    )
    splits = Split(np.arange(5)), Split(rows, range(9))
    assert_linearization_parity(
        backend, replace(job, splits=splits, split_indices=np.arange(2)), *rest
    )


def test_mixed_precision_linearization_has_float32_accuracy(monkeypatch):
    emulator.use_cuda(monkeypatch)
    assert_linearization_parity(
        "cuda", *make_random_job(SOFTMAX, 67, "mixed"), emulator.copy_to_gpu
    )


@pytest.mark.usefixtures("small_chunks")
def test_linearization_synchronizes_only_for_results_on_selected_gpu(monkeypatch):
    machine = emulator.emulate_gpu(monkeypatch)
    job, step_params, state = make_random_job(SOFTMAX, 7000, resources=Resources(device=1))
    backend = CudaBackend(job, step_params)
    backend.load_state(state)
    linearized = backend.linearize(0)
    machine.counts.clear()
    linearized.evaluate_trial(state.weights[0])
    linearized.compute_matrix()
    assert machine.counts["wait"] == 3


def test_oversized_matrix_is_rejected_before_any_kernel_launch(monkeypatch, samples):
    machine = emulator.emulate_gpu(monkeypatch)
    network, machine.free_bytes = bpgpu.Network([3, 500, 2], seed=0), 30_000_000
    with pytest.raises(bpgpu.BackendError, match=r"0\.2\d GiB required for 1 × 3,002 parameters"):
        bpgpu.train(network, *samples, 1, rule=bpgpu.LevenbergMarquardt(), backend="cuda")
    assert not machine.launched
    assert bpgpu.train(network, *samples, 1, backend="cuda").stop_reason == "epochs"


@pytest.mark.parametrize(
    ("backend", "min_gpu_size"), [("cpu", 0), ("cuda", 0), ("cuda", 512)], indirect=["backend"]
)
def test_levenberg_marquardt_run_matches_reference(backend, min_gpu_size, samples, monkeypatch):
    monkeypatch.setattr(linearization, "MIN_GPU_FACTORIZATION", min_gpu_size)
    settings = {"rule": bpgpu.LevenbergMarquardt(bayesian=True), "precision": "float64"}
    networks = [bpgpu.Network([3, 5, 2], seed=seed) for seed in range(2)]
    networks[1].masks[0][2, 1] = False
    actual, expected = (
        bpgpu.train_many(networks, *samples, 5, validation=[0.2, 0.3], backend=name, **settings)
        for name in (backend, "reference")
    )
    for result, reference_result in zip(actual, expected, strict=True):
        assert_close(get_parameters(result), get_parameters(reference_result), 1e-9)
