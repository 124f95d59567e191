"""The update kernel and complete epochs, compared with the reference."""

from dataclasses import replace

import numpy as np
import pytest

from bpgpu.backends.parity import make_random_job
from bpgpu.optim.optimizers import Adam, Momentum, Rprop
from bpgpu.optim.shuffle import compute_epoch_keys
from bpgpu.optim.step_parameters import StepParameters, build_optimizer_table
from tests.backends.cuda.jobs import (
    ODD,
    PATHS,
    TENSOR_PLANS,
    assert_close,
    create_backend,
    create_backend_pair,
    make_split_job,
)

pytestmark = pytest.mark.usefixtures("gpu")

OPTIMIZERS = [
    Momentum(weight_decay=0.1),
    Rprop(max_step=0.06, min_step=0.02),
    Adam(weight_decay=0.1),
    Adam(),
    Rprop(weight_decay=0.01),
]


def assign_optimizers(job, _, state, **changes):
    return (
        replace(job, optimizer_table=build_optimizer_table(OPTIMIZERS), **changes),
        StepParameters(OPTIMIZERS, [0.04] * 5),
        state,
    )


@pytest.mark.parametrize("mean", [True, False])
def test_optimizer_steps_and_copy_flags_match_reference(mean):
    """ODD has enough weights for several blocks, each with its own step counter."""
    initial = make_random_job(ODD, 9, "float64", members=5, masked_fraction=0.3)
    job, step_params, state = assign_optimizers(*initial, mean_reduction=mean)
    backends, rng = (
        create_backend_pair(job, step_params, state, "layerwise"),
        np.random.default_rng(0),
    )
    for _ in range(25):
        sums = rng.normal(size=(5, ODD.parameter_count + 1))
        sums[:, :-1] *= job.masks
        sums[:, -1] = rng.choice([0, 1.5, 7], 5)
        step_params.table[3:] = rng.random((4, 5)) < [[0.9], [0.3], [0.3], [0.15]]
        update = rng.random() < 0.8
        for backend in backends:
            backend.set_gradient_sums(sums)
            backend.apply_gradients(update)
        for actual, expected in zip(*(backend.get_state() for backend in backends), strict=True):
            assert_close(actual, expected)
    assert not backends[0].get_state().weights[~job.masks].any()


@pytest.mark.parametrize("plan", PATHS)
def test_mini_batch_epochs_match_reference(plan, monkeypatch):
    monkeypatch.setattr("bpgpu.backends.cuda.backend.GRAPH_BATCHES", 3)
    job, step_params, state = assign_optimizers(*make_split_job(batch_size=16))
    cuda_backend, reference = create_backend_pair(job, step_params, state, plan)
    for epoch in range(4):
        step_params.learning_rate[:] /= 2
        step_params.active[0] = epoch < 2
        for backend in cuda_backend, reference:
            backend.run_epoch(compute_epoch_keys(np.arange(5, dtype=np.uint64), epoch))
    assert_close(cuda_backend.get_metric_sums(), reference.get_metric_sums(), 1e-10)
    for actual, expected in zip(cuda_backend.get_state(), reference.get_state(), strict=True):
        assert_close(actual, expected, 1e-10)


@pytest.mark.parametrize("plan", PATHS + TENSOR_PLANS)
def test_resuming_from_state_is_bit_identical(plan):
    job, step_params, state = assign_optimizers(*make_split_job("float32"))

    def run_epochs(epochs, initial):
        backend = create_backend(job, step_params, initial, plan)
        for _ in range(epochs):
            backend.compute_gradients()
            backend.apply_gradients()
        return backend.get_state()

    for resumed, uninterrupted in zip(
        run_epochs(3, run_epochs(2, state)), run_epochs(5, state), strict=True
    ):
        assert np.array_equal(resumed, uninterrupted)
