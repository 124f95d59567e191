"""float32 on tensor cores meets the float32 tolerance at any scale, with FMA as the fallback."""

from dataclasses import replace

import numpy as np
import pytest

from bpgpu.backends.cuda import plans
from bpgpu.backends.cuda.backend import CudaBackend
from bpgpu.backends.cuda.self_test import avoid_relu_kinks
from bpgpu.backends.cuda.tensor_config import MAX_CHUNK_TILES, MAX_FLUSHES
from bpgpu.backends.parity import TOLERANCES, compute_gradient_error, make_random_job
from bpgpu.backends.protocol import Resources, Split
from bpgpu.backends.reference import ReferenceBackend, run_forward_pass
from bpgpu.network.architecture import Architecture
from tests.backends.cuda.jobs import (
    SMALL,
    assert_close,
    create_backend,
    create_backend_pair,
    create_backend_with_plan,
    make_architecture,
)
from tests.backends.cuda.mutations import inject_fault

pytestmark = pytest.mark.usefixtures("gpu")

TOLERANCE = TOLERANCES["float32"]
ARCH = Architecture((6, 20, 12, 2), ("relu", "symmetric_tanh", "linear"))
PLAN = "tensor threads=128 registers=255"


def create_job(count=400, **settings):
    """Build a job with zero biases, so that the scale of the inputs propagates to every layer."""
    job, step_params, state = make_random_job(ARCH, count, **settings)
    for biases in ARCH.view_biases(state.weights[0]):
        biases[:] = 0
    return job, step_params, state


def measure_inference_error(job, state):
    args = job.architecture, state.weights, job.dataset.inputs, "float32", Resources()
    expected = ReferenceBackend.predict(*args)
    with plans.forced(PLAN):
        return np.abs(CudaBackend.predict(*args) - expected).max() / np.abs(expected).max()


@pytest.mark.parametrize(
    ("scale", "falls_back"),
    [
        (1e-20, True),
        (1e-6, True),
        (1e-3, True),
        (0.03, False),
        (3, False),
        (1e3, True),
        (1e20, True),
    ],
)
def test_tensor_plan_is_accurate_at_any_input_scale(scale, falls_back):
    job, step_params, state = create_job()
    job.dataset.inputs[:] *= scale
    if scale > 1:  # Otherwise tanh saturates, and its derivative is 0 in float32.
        ARCH.view_weights(state.weights[0])[1][:] /= scale
    backend = create_backend(job, step_params, state, PLAN)
    assert compute_gradient_error(backend) < TOLERANCE
    assert backend.count_fallback_blocks() == falls_back * backend.plan.blocks
    assert measure_inference_error(job, state) < TOLERANCE


@pytest.mark.parametrize("compensated", [False, True])
@pytest.mark.parametrize("scales", [(1e-8, 1), (1e-4, 1e4), (1e-6, 1e2)])
def test_tensor_plan_is_accurate_per_column_for_scale_ratio_1e8(scales, compensated):
    job, step_params, state = create_job()
    column_scales = np.array([1, 1, 1, scales[0], scales[1], 1], np.float32)
    job.dataset.inputs[:] *= column_scales
    ARCH.view_weights(state.weights[0])[0][:] /= np.maximum(column_scales, 1 - compensated)
    cuda_backend, reference = create_backend_pair(job, step_params, state, PLAN)
    assert compute_gradient_error(cuda_backend) < TOLERANCE
    reference.compute_gradients()
    actual, expected = (
        ARCH.view_weights(b.get_gradient_sums()[0])[0] for b in (cuda_backend, reference)
    )
    assert (np.abs(actual - expected).max(axis=0) < TOLERANCE * np.abs(expected).max(axis=0)).all()
    assert measure_inference_error(job, state) < TOLERANCE


def test_tensor_plan_needs_no_fallback_for_zero_columns():
    job, step_params, state = create_job()
    job.dataset.inputs[:, ::2] = 0
    backend = create_backend(job, step_params, state, PLAN)
    assert compute_gradient_error(backend) < TOLERANCE
    assert backend.count_fallback_blocks() == 0


@pytest.mark.parametrize("scale", [1e-12, 1e-5, 1e4])
@pytest.mark.parametrize("layer", range(3))
def test_tensor_plan_is_accurate_at_any_weight_scale(layer, scale):
    job, step_params, state = create_job()
    weights = ARCH.view_weights(state.weights[0])
    weights[layer][:] *= scale
    if scale > 1 and layer < 2:
        weights[1 - layer][:] /= scale
    assert compute_gradient_error(create_backend(job, step_params, state, PLAN)) < TOLERANCE
    assert measure_inference_error(job, state) < TOLERANCE


@pytest.mark.parametrize("unit", [1, 9])
def test_tensor_inference_is_accurate_with_out_of_range_output_weight(unit):
    arch = Architecture((6, 20, 10), ("sigmoid", "linear"))
    job, _, state = make_random_job(arch, 100)
    arch.view_weights(state.weights[0])[1][unit, 3] = 600
    assert measure_inference_error(job, state) < TOLERANCE


@pytest.mark.parametrize("nan_bits", ["0x7FFFFFFF", "0xFFC00000"])
def test_tensor_relu_propagates_nan_of_either_sign(fresh_machine, nan_bits):
    old = "sum = sum * FACTOR + bias;"
    inject_fault(fresh_machine, old, f"{old} if (sum != sum) sum = __uint_as_float({nan_bits});")
    job, _, state = make_random_job(Architecture((5, 19, 11, 2), ("relu", "relu", "linear")), 100)
    job.dataset.inputs[99, 0] = 600
    assert measure_inference_error(job, state) < TOLERANCE


def test_tensor_range_check_detects_training_underflow_despite_validation_rows():
    job, step_params, state = create_job(512)
    job.dataset.inputs[:256] *= 1e-6
    job = replace(job, splits=(Split(range(256), range(256, 512)),))
    assert compute_gradient_error(create_backend(job, step_params, state, PLAN)) < TOLERANCE


def test_tensor_truncation_does_not_bias_gradient_for_small_residuals():
    """A residual of 1% of the outputs amplifies their relative error by a factor of 100."""
    arch = Architecture((16, 64, 64, 1), ("relu", "relu", "linear"))
    job, step_params, state = make_random_job(arch, 2000)
    outputs = run_forward_pass(
        arch, state.weights[0].astype(float), job.dataset.inputs
    ).activations[-1]
    noise = np.random.default_rng(0).normal(size=outputs.shape)
    job.dataset.targets[:] = outputs + 0.01 * np.sqrt(np.mean(outputs**2)) * noise
    backend = create_backend(avoid_relu_kinks(job, state, 1900), step_params, state, "tensor")
    assert compute_gradient_error(backend) < TOLERANCE


def test_tensor_plan_is_accurate_when_hidden_activations_underflow():
    arch = Architecture((6, 20, 2), ("sigmoid", "linear"))
    job, step_params, state = make_random_job(arch, 300)
    arch.view_biases(state.weights[0])[0][:] = -25
    assert compute_gradient_error(create_backend(job, step_params, state, PLAN)) < TOLERANCE


@pytest.mark.parametrize(("factor", "falls_back"), [(1e-31, True), (1e-20, False), (1e25, False)])
def test_tensor_plan_is_accurate_at_any_delta_scale(factor, falls_back):
    job, step_params, state = create_job(weighted=True)
    job.dataset.sample_weights[:] *= factor
    backend = create_backend(job, step_params, state, PLAN)
    assert compute_gradient_error(backend) < TOLERANCE
    assert bool(backend.count_fallback_blocks()) == falls_back


def test_tensor_plan_needs_no_fallback_for_vanishing_deltas():
    arch = make_architecture(*[16] * 13)
    job, step_params, state = make_random_job(arch, 300)
    state.weights[:] *= 0.05
    backend = create_backend(job, step_params, state, PLAN)
    assert compute_gradient_error(backend) < TOLERANCE
    assert 0 < np.abs(arch.view_weights(backend.get_gradient_sums()[0])[0]).max() < 1e-15
    assert backend.count_fallback_blocks() == 0


def test_tensor_truncation_is_within_tolerance_for_same_sign_terms():
    arch = Architecture((64,) * 13, ("relu",) * 11 + ("linear",))
    job, step_params, state = make_random_job(arch, 130)
    state.weights[:] = np.abs(state.weights) / (64 * np.abs(state.weights).mean())
    job.dataset.inputs[:], job.dataset.targets[:] = np.abs(job.dataset.inputs), -1
    backend = create_backend_with_plan(
        avoid_relu_kinks(job, state, 130), step_params, state, "tensor"
    )
    assert compute_gradient_error(backend) < TOLERANCE
    assert backend.count_fallback_blocks() == 0


@pytest.mark.parametrize("memory", [None, 6000], ids=["resident", "streamed"])
def test_tensor_fallback_recomputes_only_the_block_with_an_outlier(memory):
    job, step_params, state = create_job(members=2, resources=Resources(memory=memory))
    job.dataset.inputs[70, 2] = 1e3
    cuda_backend, reference = create_backend_pair(job, step_params, state, PLAN)
    cuda_backend.compute_gradients(), reference.compute_gradients()
    assert_close(
        cuda_backend.get_gradient_sums(),
        reference.get_gradient_sums(),
        TOLERANCE * np.abs(reference.get_gradient_sums()).max(),
    )
    assert_close(cuda_backend.get_metric_sums(), reference.get_metric_sums(), TOLERANCE)
    assert cuda_backend.plan.blocks > 1
    assert cuda_backend.count_fallback_blocks() == (0 if memory else job.member_count)


@pytest.mark.parametrize(("chunk", "flushes"), [(MAX_CHUNK_TILES, 2), (1, MAX_FLUSHES)])
def test_tensor_longest_float32_sums_are_within_half_the_tolerance(chunk, flushes):
    """A pass has only these two float32 sums, so the bound also holds for 2^24 samples."""
    job, step_params, state = make_random_job(SMALL, 64 * chunk * flushes)
    job.dataset.inputs[:], job.dataset.targets[:] = 0.7, 0.1
    backend = create_backend_with_plan(job, step_params, state, PLAN, blocks=1, chunk=chunk)
    assert compute_gradient_error(backend) < TOLERANCE / 2
    assert backend.count_fallback_blocks() == 0


def test_tensor_fallback_flags_are_reset_between_passes():
    job, step_params, state = create_job()
    fresh = create_backend(job, step_params, state, PLAN)
    used = create_backend(
        replace(job), step_params, state._replace(weights=1e4 * state.weights), PLAN
    )
    used.compute_gradients()
    assert used.count_fallback_blocks()
    used.load_state(state)
    fresh.compute_gradients(), used.compute_gradients()
    assert np.array_equal(used.get_gradient_sums(), fresh.get_gradient_sums())
