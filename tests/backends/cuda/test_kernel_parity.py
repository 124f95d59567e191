"""Parity of gradients, metric sums and predictions with the reference, on every kernel path."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from bpgpu.backends.cuda import plans
from bpgpu.backends.cuda.backend import CudaBackend
from bpgpu.backends.cuda.self_test import avoid_relu_kinks, make_test_architecture
from bpgpu.backends.parity import TOLERANCES, compute_gradient_error, make_random_job
from bpgpu.backends.protocol import SATURATED_ERROR, TRAINING, Batch, Dataset, Resources, State
from bpgpu.backends.reference import ReferenceBackend
from bpgpu.network.architecture import Architecture
from bpgpu.optim.shuffle import compute_epoch_keys
from tests.backends.cuda.jobs import (
    FUSED,
    ODD,
    OFFLOADED,
    PATHS,
    PLANS_AND_PRECISIONS,
    SMALL,
    TENSOR_PLANS,
    WGMMA,
    assert_close,
    create_backend,
    create_backend_pair,
    create_backend_with_plan,
    make_architecture,
    make_split_job,
)

pytestmark = pytest.mark.usefixtures("gpu")

ALL_ACTIVATIONS = make_test_architecture("softmax")
HIGHEST_PRECISIONS = [*product(PATHS, ["float64"]), *product(TENSOR_PLANS, ["float32"])]
HIDDEN_AND_OUTPUT = ("sigmoid", "gaussian", "tanh", "sech", "relu", "symmetric_tanh")


@pytest.mark.parametrize(("plan", "precision"), PLANS_AND_PRECISIONS)
def test_all_activations_with_masks_sample_weights_and_fast_prop_match_reference(plan, precision):
    settings = {"members": 2, "fp": 0.7, "masked_fraction": 0.2, "weighted": True}
    job, step_params, state = make_random_job(ALL_ACTIVATIONS, 400, precision, **settings)
    job = avoid_relu_kinks(job, state, 331) if precision == "mixed" else job
    cuda_backend, reference = create_backend_pair(
        job, step_params, state, plan.removesuffix(" on-chip")
    )
    assert compute_gradient_error(cuda_backend) < TOLERANCES[precision]
    assert not cuda_backend.get_gradient_sums()[:, :-1][~cuda_backend.job.masks].any()
    reference.compute_gradients()
    assert_close(cuda_backend.get_metric_sums(), reference.get_metric_sums(), TOLERANCES[precision])


@pytest.mark.parametrize("fp", [0, 0.7])
def test_streamed_offloaded_and_spilled_plan_matches_reference(fp):
    arch = Architecture((9, 40, 33, 48, 5), ("relu", "gaussian", "tanh", "linear"))
    assert (
        compute_gradient_error(create_backend(*make_random_job(arch, 700, fp=fp), OFFLOADED)) < 1e-5
    )


@pytest.mark.parametrize(
    "arch",
    [
        make_architecture(1, 1),
        make_architecture(2, 1, 2, 5),
        make_architecture(8, 32, 16, 1),
        make_architecture(16, 64, 64, 1),
    ],
    ids=str,
)
def test_default_plan_matches_reference(arch):
    assert compute_gradient_error(create_backend(*make_random_job(arch, 1500), "")) < 1e-5


@pytest.mark.parametrize("plan", PATHS + TENSOR_PLANS)
@pytest.mark.parametrize("sample_count", [1, 31, 32, 33, 63, 64, 65, 1024, 1025])
def test_sample_counts_at_tile_and_slice_boundaries_match_reference(plan, sample_count):
    assert compute_gradient_error(create_backend(*make_random_job(ODD, sample_count), plan)) < 1e-5


@pytest.mark.parametrize("plan", PATHS + TENSOR_PLANS)
def test_long_float32_accumulation_is_flushed(plan):
    """Without flushes, a float32 sum of 100,003 equal terms has an error of at least 1e-4."""
    job, step_params, state = make_random_job(SMALL, 100_003)
    job.dataset.inputs[:], job.dataset.targets[:] = 0.7, 0.1
    one_block = create_backend(job, step_params, state, plan).plan._replace(blocks=1)
    backend = CudaBackend(job, step_params, one_block)
    backend.load_state(state)
    assert compute_gradient_error(backend) < 1e-5


def test_layerwise_chunks_and_member_groups_match_reference():
    job, step_params, state = make_split_job()
    step_params.active[3] = 0
    reference = ReferenceBackend(job, step_params)
    cuda_backend = create_backend_with_plan(job, step_params, state, "layerwise", chunk=24, group=2)
    for backend in cuda_backend, reference:
        backend.load_state(state)
        backend.compute_gradients()
    assert_close(cuda_backend.get_gradient_sums(), reference.get_gradient_sums())
    assert_close(cuda_backend.get_metric_sums(), reference.get_metric_sums())


@pytest.mark.parametrize(("plan", "precision"), HIGHEST_PRECISIONS)
@pytest.mark.parametrize("memory", [None, 2000], ids=["resident", "streamed"])
def test_splits_metrics_and_mini_batches_match_reference(plan, precision, memory):
    batch_size = 70 if plan in TENSOR_PLANS else 37  # Slightly more than one tile.
    job, step_params, state = make_split_job(
        precision, batch_size, resources=Resources(memory=memory)
    )
    step_params.active[4] = 0
    cuda_backend, reference = create_backend_pair(job, step_params, state, plan)
    keys = compute_epoch_keys(np.arange(5, dtype=np.uint64), 3)
    steps = [lambda backend: backend.compute_gradients()]
    steps += [lambda b, n=n: b.compute_gradients(Batch(keys, n)) for n in range(job.batch_count)]
    steps += [lambda backend: backend.evaluate(), lambda backend: backend.evaluate(training=False)]
    for step in steps:
        step(cuda_backend), step(reference)
        assert_close(
            cuda_backend.get_metric_sums(), reference.get_metric_sums(), TOLERANCES[precision]
        )
        assert_close(
            cuda_backend.get_gradient_sums(), reference.get_gradient_sums(), TOLERANCES[precision]
        )


@pytest.mark.parametrize("plan", PATHS)
def test_batch_size_far_above_sample_count_matches_reference(plan):
    cuda_backend, reference = create_backend_pair(*make_split_job(batch_size=10**15), plan)
    for backend in cuda_backend, reference:
        backend.compute_gradients(Batch(np.arange(5, dtype=np.uint64), 0))
    assert_close(cuda_backend.get_gradient_sums(), reference.get_gradient_sums())


@pytest.mark.parametrize(("plan", "precision"), HIGHEST_PRECISIONS)
def test_empty_shard_has_zero_sums(plan, precision):
    job, step_params, state = make_split_job(precision)
    empty_dataset = Dataset(job.dataset.inputs[:0], job.dataset.targets[:0])
    split = replace(job.splits[3], validation=range(0))
    job = replace(job, dataset=empty_dataset, splits=(split,), split_indices=np.zeros(5, np.int64))
    backend = create_backend(job, step_params, state, plan)
    backend.compute_gradients()
    assert not backend.get_gradient_sums().any()
    assert not backend.get_metric_sums().any()


@pytest.mark.parametrize("plan", [FUSED, WGMMA])
@pytest.mark.parametrize("name", HIDDEN_AND_OUTPUT)
def test_saturated_outputs_are_finite_and_counted(name, plan):
    sums = np.array([-1e30, -200, -20, -3, -1e-3, 0.5, 3, 20, 200, 1e30 * (name != "relu")])
    job, step_params, _ = make_random_job(Architecture((1, 1), (name,)), len(sums))
    job.dataset.inputs[:, 0] = sums
    cuda_backend, reference = create_backend_pair(
        job, step_params, State.from_weights(np.array([[1.0, 0.0]])), plan
    )
    assert compute_gradient_error(cuda_backend) < 1e-5
    reference.compute_gradients()
    assert reference.get_metric_sums()[0, TRAINING, SATURATED_ERROR] > 0
    assert_close(cuda_backend.get_metric_sums(), reference.get_metric_sums(), 1e-5)


@pytest.mark.parametrize("plan", PATHS)
def test_diverged_member_does_not_affect_other_members(plan):
    job, step_params, state = make_split_job()
    finite = create_backend(job, step_params, state, plan)
    state.weights[1] = np.nan
    diverged = create_backend(job, step_params, state, plan)
    finite.compute_gradients(), diverged.compute_gradients()
    assert np.isnan(diverged.get_metric_sums()[1]).any()
    assert np.array_equal(
        np.delete(finite.get_gradient_sums(), 1, 0), np.delete(diverged.get_gradient_sums(), 1, 0)
    )


@pytest.mark.parametrize(("plan", "precision"), PLANS_AND_PRECISIONS)
def test_inference_matches_reference(plan, precision):
    job, _, state = make_random_job(ALL_ACTIVATIONS, 203, precision, members=3)
    args = ALL_ACTIVATIONS, state.weights, job.dataset.inputs, precision, Resources()
    with plans.forced(plan):
        actual = CudaBackend.predict(*args)
    assert_close(actual, ReferenceBackend.predict(*args), TOLERANCES[precision])


@pytest.mark.parametrize("precision", ["float32", "mixed"])
def test_vectorized_weight_loads_match_reference(precision):
    arch = Architecture((12, 36, 4), ("sigmoid", "linear"))
    job, _, state = make_random_job(arch, 70, precision, members=2)
    args = arch, state.weights, job.dataset.inputs, precision, Resources()
    with plans.forced("threads=32 tile=64 streamed"):
        actual = CudaBackend.predict(*args)
    assert_close(actual, ReferenceBackend.predict(*args), TOLERANCES[precision])


def test_vectorized_softmax_loads_match_reference():
    arch = Architecture((6, 12), ("softmax",))
    job, step_params, state = make_random_job(arch, 70)
    state.weights[:] *= 30
    cuda_backend, reference = create_backend_pair(job, step_params, state)
    assert compute_gradient_error(cuda_backend) < 1e-5
    reference.compute_gradients()
    assert_close(cuda_backend.get_metric_sums(), reference.get_metric_sums(), 1e-5)
    args = arch, state.weights, job.dataset.inputs, "float32", Resources()
    assert_close(CudaBackend.predict(*args), ReferenceBackend.predict(*args), 1e-5)


def test_first_layerwise_inference_after_self_test_matches_reference(fresh_machine):
    job, _, state = make_random_job(ODD, 50)
    args = ODD, state.weights, job.dataset.inputs, "float32", Resources()
    with plans.forced("layerwise"):
        assert_close(CudaBackend.predict(*args), ReferenceBackend.predict(*args), 1e-5)


def test_chunked_inference_with_streamed_weights_matches_reference():
    job, _, state = make_random_job(ODD, 203, members=2)
    inputs = np.hstack([job.dataset.inputs] * 2)[:, :13]
    args = ODD, state.weights, inputs, "float32", Resources(memory=10_000)
    with plans.forced("threads=32 tile=64 streamed"):
        assert_close(CudaBackend.predict(*args), ReferenceBackend.predict(*args), 1e-5)
        assert CudaBackend.predict(*args[:2], inputs[:0], *args[3:]).shape == (2, 0, 3)
