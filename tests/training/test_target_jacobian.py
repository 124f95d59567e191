"""Training on the derivatives of the targets."""

import numpy as np
import pytest

import bpgpu
from tests.fixtures.compare import get_parameters

RNG = np.random.default_rng(0)
INPUTS, TARGETS, JACOBIAN = (RNG.normal(size=(50, *shape)) for shape in ((3,), (2,), (2, 3)))
WEIGHTS = RNG.uniform(0, 2, 50)
NETWORK = bpgpu.Network([3, 5, 4, 2], ["silu", "gaussian", "linear"], seed=0)
PLAIN_DESCENT = {"rule": bpgpu.Momentum(0), "schedule": bpgpu.Constant(0.1), "precision": "float64"}


def compute_objective(network):
    """Return the loss with jacobian_weight=0.3, using only `recall` and central differences."""

    def predict(inputs):
        return bpgpu.recall(network, inputs, precision="float64", backend="reference")

    columns = [
        (predict(INPUTS + step) - predict(INPUTS - step)) / 2e-4 for step in 1e-4 * np.eye(3)
    ]
    errors = (predict(INPUTS) - TARGETS) ** 2 + 0.3 * ((np.stack(columns, 2) - JACOBIAN) ** 2).sum(
        2
    )
    return np.average(errors.mean(axis=1), weights=WEIGHTS)


def test_step_descends_the_documented_objective(backend):
    trainer = bpgpu.Trainer(NETWORK, jacobian_weight=0.3, backend=backend, **PLAIN_DESCENT)
    loss = trainer.step(INPUTS, TARGETS, pattern_weights=WEIGHTS, target_jacobian=JACOBIAN)
    assert float(loss) == pytest.approx(compute_objective(NETWORK), rel=1e-7)
    probe, stepped = NETWORK.copy(), trainer.network
    for array, after in zip(
        probe.weights + probe.biases, stepped.weights + stepped.biases, strict=True
    ):
        for index in np.ndindex(array.shape):
            value, objectives = array[index], []
            for step in 1e-4, -1e-4, 0:
                array[index] = value + step
                objectives.append(compute_objective(probe))
            # G is that of half the sum over the 2 outputs, which equals their mean.
            expected = -0.1 * (objectives[0] - objectives[1]) / 2e-4
            assert after[index] - value == pytest.approx(expected, abs=1e-7)


@pytest.mark.parametrize(
    "settings",
    [
        {"validation": 0.2},
        {"validation": (INPUTS[:7], TARGETS[:7]), "loss": "huber:0.2"},
        {"batch_size": 16, "memory": 2000},
    ],
)
@pytest.mark.parametrize("backend", ["cpu", "cuda"], indirect=True)
def test_train_matches_the_reference(backend, settings):
    settings = settings | PLAIN_DESCENT | {"target_jacobian": JACOBIAN, "pattern_weights": WEIGHTS}
    actual, expected = (
        bpgpu.train(NETWORK, INPUTS, TARGETS, 4, backend=name, jacobian_weight=0.3, **settings)
        for name in (backend, "reference")
    )
    assert get_parameters(actual) == pytest.approx(get_parameters(expected), abs=1e-12)
    assert actual.history.loss == pytest.approx(expected.history.loss, rel=1e-12)
    assert (actual.validation_loss or 0) == pytest.approx(expected.validation_loss or 0, rel=1e-12)


def test_steps_with_and_without_a_jacobian_share_the_optimizer_state(backend):
    results = []
    for name in backend, "reference":
        trainer = bpgpu.Trainer(NETWORK, precision="float64", backend=name)
        for jacobian in None, JACOBIAN, None, JACOBIAN:
            trainer.step(INPUTS, TARGETS, target_jacobian=jacobian)
        results.append(get_parameters(trainer.network))
    assert results[0] == pytest.approx(results[1], abs=1e-12)


def test_resuming_with_another_jacobian_weight_raises(tmp_path):
    arguments = NETWORK, INPUTS, TARGETS
    bpgpu.train(*arguments, 2, target_jacobian=JACOBIAN, checkpoint=tmp_path / "run.npz")
    with pytest.raises(bpgpu.InputError, match="settings"):
        bpgpu.train(
            *arguments, 4, target_jacobian=JACOBIAN, jacobian_weight=2, resume=tmp_path / "run.npz"
        )


@pytest.mark.parametrize("rule", [bpgpu.FastProp(0.5), bpgpu.LevenbergMarquardt()])
def test_unsupported_optimizers_raise(rule):
    with pytest.raises(bpgpu.InputError, match="target_jacobian requires rule"):
        bpgpu.train(NETWORK, INPUTS, TARGETS, target_jacobian=JACOBIAN, rule=rule)


def test_softmax_outputs_raise():
    trainer = bpgpu.Trainer(bpgpu.Network([3, 2], "softmax"))
    with pytest.raises(bpgpu.InputError, match=r"target_jacobian .* softmax"):
        trainer.step(INPUTS, np.zeros(50), target_jacobian=JACOBIAN)
