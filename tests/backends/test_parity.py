"""Parity of complete training runs on each backend with the reference backend."""

import numpy as np
import pytest

import bpgpu
from bpgpu.backends import cuda
from bpgpu.backends.protocol import Resources
from bpgpu.optim.updates import UpdateKind
from tests.fixtures.compare import assert_close, assert_same_bits, get_parameters

METHODS = {
    "momentum": {"rule": bpgpu.Momentum(weight_decay=0.01), "schedule": bpgpu.Constant(0.5)},
    "fastprop": {"rule": bpgpu.FastProp(1.0), "schedule": bpgpu.LearnRateControl(500.0)},
    "sum_reduction": {"schedule": bpgpu.Accelerating(), "reduction": "sum"},
    "rprop": {"rule": bpgpu.Rprop()},
    "adam": {"rule": bpgpu.Adam(weight_decay=0.1)},
    "mini_batch": {"rule": bpgpu.Adam(), "batch_size": 13},
}
OPTIMIZERS = [bpgpu.Momentum(), bpgpu.FastProp(2.0), bpgpu.Rprop(), bpgpu.Adam(weight_decay=0.1)]


def test_optimizer_list_covers_every_update_kind():
    assert {optimizer.kind for optimizer in OPTIMIZERS} == set(UpdateKind)


def create_masked_network(seed=0):
    network = bpgpu.Network([3, 5, 2], seed=seed)
    network.masks[0][1, 2] = network.masks[1][0, 3] = False
    return network


@pytest.mark.parametrize("backend", ["cpu", "cuda"], indirect=True)
@pytest.mark.parametrize("method", METHODS)
def test_training_run_matches_reference(method, backend, samples):
    def train_on(name):
        return bpgpu.train_many(
            [create_masked_network(0), create_masked_network(1)],
            *samples,
            10,
            validation=[0.2, 0.3],
            pattern_weights=np.linspace(0, 2, 40),
            precision="float64",
            backend=name,
            **METHODS[method],
        )

    for actual, expected in zip(train_on(backend), train_on("reference"), strict=True):
        assert (actual.backend, actual.kept_epoch) == (backend, expected.kept_epoch)
        assert_close(get_parameters(actual), get_parameters(expected), 1e-10)
        for name, series in vars(expected.history).items():
            assert_close(getattr(actual.history, name), series, 1e-10)


def test_masked_weight_stays_zero_for_every_optimizer(backend, samples):
    settings = {"rule": OPTIMIZERS, "schedule": bpgpu.Constant(), "backend": backend}
    for result in bpgpu.train_many(
        [create_masked_network()] * len(OPTIMIZERS), *samples, 1000, **settings
    ):
        first, second = result.network.weights
        assert first[1, 2] == second[0, 3] == 0
        assert np.count_nonzero(first) + np.count_nonzero(second) == 23


def test_inference_ignores_value_of_masked_weight(backend, samples):
    zeroed, with_nan = bpgpu.Network([3, 5, 2], seed=0), create_masked_network()
    zeroed.weights[0][1, 2] = zeroed.weights[1][0, 3] = 0
    with_nan.weights[0][1, 2] = np.nan
    actual, expected = (bpgpu.recall(n, samples[0], backend=backend) for n in (with_nan, zeroed))
    assert actual.tobytes() == expected.tobytes()


def test_seeded_runs_are_bit_identical(backend, samples):
    settings = {"batch_size": 16, "validation": 0.2, "backend": backend}
    assert_same_bits(
        *(bpgpu.train(create_masked_network(), *samples, 5, **settings) for _ in range(2))
    )


@pytest.mark.parametrize("precision", ["float32", "float64"])
@pytest.mark.parametrize(
    ("name", "limits"),
    [("sigmoid", [0, 1]), ("gaussian", [0, 0]), ("tanh", [0, 1]), ("sech", [0, 0])],
)
def test_activations_and_derivatives_are_finite_for_extreme_inputs(
    name, limits, precision, backend
):
    network, settings = bpgpu.Network([1, 1], name), {"precision": precision, "backend": backend}
    network.weights[0][:], network.biases[0][:] = 1, 0
    assert_close(bpgpu.recall(network, [-1e30, 1e30], **settings)[:, 0], limits, 1e-30)
    result = bpgpu.train(network, [-1e30, 1e30], [0.5, 0.5], 2, **settings)
    assert result.stop_reason == "epochs"
    assert_close(get_parameters(result), [[1, 0]], 1e-6)


def test_cuda_without_gpu_raises_and_auto_selects_cpu(samples, info_log):
    try:
        cuda.open_backend("float32", Resources())
    except bpgpu.BackendError:
        with pytest.raises(bpgpu.BackendError, match=r"[Ii]nstall"):
            bpgpu.train(create_masked_network(), *samples, 1, backend="cuda")
    assert bpgpu.train(create_masked_network(), *samples, 1).backend == "cpu"
    assert "on the cpu backend" in info_log.text
