"""Mixed precision: accuracy for small deltas, accumulation error, and training runs."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn.datasets import load_diabetes

import bpgpu
from bpgpu.backends.cuda import open_backend, plans
from bpgpu.backends.cuda.backend import CudaBackend
from bpgpu.backends.cuda.card import CARDS
from bpgpu.backends.parity import TOLERANCES, compute_gradient_error, make_random_job
from bpgpu.backends.protocol import Resources
from bpgpu.errors import BackendError, InputError
from tests.backends.cuda.jobs import SMALL, TENSOR_PLANS, create_backend, make_architecture

pytestmark = pytest.mark.usefixtures("gpu")

TOLERANCE = TOLERANCES["mixed"]


@pytest.mark.parametrize(
    ("arch", "plan"),
    [(make_architecture(16, 64, 64, 1), ""), (make_architecture(*[64] * 13), "tensor")],
    ids=["tall", "deep"],
)
def test_benchmark_shape_gradients_match_reference(arch, plan):
    assert (
        compute_gradient_error(create_backend(*make_random_job(arch, 300, "mixed"), plan))
        < TOLERANCE
    )


@pytest.mark.parametrize("plan", TENSOR_PLANS)
def test_gradient_is_accurate_for_deltas_below_float16_range(plan):
    arch = make_architecture(*[12] * 9)
    job, step_params, state = make_random_job(arch, 200, "mixed")
    state.weights[:] *= 0.05
    backend = create_backend(job, step_params, state, plan)
    assert compute_gradient_error(backend) < TOLERANCE
    assert 0 < np.abs(arch.view_weights(backend.get_gradient_sums()[0])[0]).max() < 1e-10


@pytest.mark.parametrize("factor", [1e-20, 1e12])
@pytest.mark.parametrize("plan", TENSOR_PLANS)
def test_gradient_is_accurate_for_extreme_output_deltas(factor, plan):
    job, step_params, state = make_random_job(SMALL, 200, "mixed", weighted=True)
    job.dataset.sample_weights[:] *= factor
    assert compute_gradient_error(create_backend(job, step_params, state, plan)) < TOLERANCE


@pytest.mark.parametrize("plan", TENSOR_PLANS)
def test_accumulation_error_does_not_grow_with_sample_count(plan):
    """The samples are repeated, so any change in the mean gradient is accumulation error."""
    means = []
    for repeats in 1, 2048:
        job, step_params, state = make_random_job(SMALL, 32 * repeats, "mixed")
        job.dataset.inputs[:] = np.tile(np.linspace(0.1, 1, 128).reshape(32, 4), (repeats, 1))
        job.dataset.targets[:] = 3.0
        backend = CudaBackend(
            job, step_params, create_backend(job, step_params, state, plan).plan._replace(blocks=1)
        )
        backend.load_state(state)
        backend.compute_gradients()
        means.append(backend.get_gradient_sums()[0] / repeats)
    np.testing.assert_allclose(means[1], means[0], rtol=2e-6)


def test_training_on_diabetes_dataset_matches_float32_rmse():
    inputs, targets = (
        (values - values.mean(axis=0)) / values.std(axis=0)
        for values in load_diabetes(return_X_y=True)
    )
    network = bpgpu.Network([10, 16, 1], ["symmetric_tanh", "linear"], seed=0)
    settings = {"rule": bpgpu.Adam(), "backend": "cuda"}
    with plans.forced("tensor"):
        single, mixed = (
            bpgpu.train(network, inputs, targets, 80, precision=precision, **settings).history.rms
            for precision in ("float32", "mixed")
        )
    assert single[-1] < 0.7 < single[0]
    assert mixed[-1] == pytest.approx(single[-1], rel=0.02)


def test_inputs_outside_float16_range_raise():
    job, step_params, state = make_random_job(SMALL, 20, "mixed")
    job.dataset.inputs[3, 1] = -7e4
    with pytest.raises(InputError, match=r"<= 65,504.*70000"):
        create_backend(job, step_params, state, "tensor")
    with pytest.raises(InputError, match="Scale the inputs"):
        CudaBackend.predict(SMALL, state.weights, job.dataset.inputs, "mixed", Resources())


def test_mixed_precision_raises_without_tensor_cores(machine):
    machine.spec = replace(CARDS[75], sm_count=2)
    with pytest.raises(BackendError, match=r"sm_80 or later, got T4"):
        open_backend("mixed", Resources())
    assert open_backend("float32", Resources()) is CudaBackend
