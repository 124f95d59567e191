"""Loss values and deltas, and class indices as targets."""

import numpy as np
import pytest

import bpgpu
from bpgpu.backends.cuda import plans
from bpgpu.network.activations import ACTIVATIONS
from bpgpu.network.loss import parse_loss
from tests import emulator
from tests.fixtures.compare import get_parameters

INPUTS = np.random.default_rng(0).normal(size=(70, 6))
CLASSES = INPUTS.argmax(axis=1)
NETWORK = bpgpu.Network([6, 6], "softmax", seed=0)
PROBABILITIES = (1 + np.tanh(INPUTS[:, :2] * 2).round(1)) / 2
OUTPUT_ACTIVATIONS = {
    "huber:0.3": "linear",
    "quantile:0.9": "linear",
    "poisson": "softplus",
    "binary_cross_entropy": "sigmoid",
}


@pytest.mark.parametrize(
    ("backend", "plan"), [("reference", ""), ("cpu", ""), ("cuda", "fused"), ("cuda", "layerwise")]
)
def test_class_indices_are_bit_identical_to_one_hot_targets(monkeypatch, backend, plan):
    if backend == "cuda":
        emulator.use_cuda(monkeypatch)
    with plans.forced(plan):
        one_hot, indexed = (
            bpgpu.train(NETWORK, INPUTS, targets, 3, backend=backend, validation=0.2)
            for targets in (np.eye(6)[CLASSES], CLASSES)
        )
    assert (get_parameters(one_hot.network) == get_parameters(indexed.network)).all()
    assert (one_hot.rms, one_hot.validation_loss) == (indexed.rms, indexed.validation_loss)
    assert indexed.loss < indexed.history.loss[0]


@pytest.mark.parametrize("class_index", [-1, 0.5, 6])
def test_invalid_class_index_is_rejected(class_index):
    with pytest.raises(bpgpu.InputError, match="integers from 0 to 5"):
        bpgpu.train(NETWORK, INPUTS, [*CLASSES[1:], class_index], 1)


def test_validation_targets_must_match_training_target_format():
    with pytest.raises(bpgpu.InputError, match="both be class indices or one-hot"):
        bpgpu.train(NETWORK, INPUTS, CLASSES, 1, validation=(INPUTS, np.eye(6)[CLASSES]))


@pytest.mark.parametrize(
    ("output", "loss", "message"),
    [
        ("softmax", "squared", "incompatible with the output activation 'softmax'"),
        ("relu", "cross_entropy", "incompatible with the output activation 'relu'"),
        ("linear", "poisson", "requires 'softplus'"),
        ("softplus", "poisson", "at least 0"),
        ("sigmoid", "bce", "from 0 to 1"),
        ("linear", "quantile:90", "level of a quantile"),
        ("linear", "huber:x", "needs a numeric parameter"),
        ("linear", "huber:0", "delta"),
        ("linear", "squared:2", "takes no parameter"),
        ("linear", "hubber", "huber"),
    ],
)
def test_invalid_loss_configuration_is_rejected(output, loss, message):
    with pytest.raises(bpgpu.InputError, match=message):
        bpgpu.train(bpgpu.Network([6, 6], [output]), INPUTS, INPUTS, 1, loss=loss)


@pytest.mark.parametrize(
    ("name", "t", "y", "expected"),
    [
        ("huber:0.3", 2.0, 1.0, 0.255),
        ("quantile:0.9", 0.0, 2.0, 0.2),
        ("poisson", 2.0, np.log(np.e - 1), 2 * np.log(2) - 1),
        ("binary_cross_entropy", 0.0, np.log(3), np.log(4)),
    ],
)
def test_loss_matches_hand_computed_value_and_central_differences(name, t, y, expected):
    loss, activation = parse_loss(name), ACTIVATIONS[OUTPUT_ACTIVATIONS[name]].function

    def evaluate_loss(t, y):
        return loss.evaluate(t, *activation(y), y)

    t, y = np.array([t]), np.array([y])
    assert evaluate_loss(t, y)[0] == pytest.approx(expected)
    assert loss.compute_value(t, activation(y)[0]) == pytest.approx(expected)
    t, y = PROBABILITIES, INPUTS[:, 2:4]
    assert evaluate_loss(t, y)[1] == pytest.approx(
        (evaluate_loss(t, y - 1e-6)[0] - evaluate_loss(t, y + 1e-6)[0]) / 2e-6, abs=1e-8
    )


@pytest.mark.parametrize(
    ("backend", "plan", "precision"),
    [
        ("cpu", "", "float32"),
        ("cpu", "", "float64"),
        ("cuda", "fused", "float32"),
        ("cuda", "layerwise", "float64"),
    ],
)
@pytest.mark.parametrize("loss", OUTPUT_ACTIVATIONS)
def test_backend_matches_reference_for_every_loss(monkeypatch, loss, backend, plan, precision):
    if backend == "cuda":
        emulator.use_cuda(monkeypatch)
    network = bpgpu.Network([6, 5, 2], ["sigmoid", OUTPUT_ACTIVATIONS[loss]], seed=0)
    settings = {
        "loss": loss,
        "validation": 0.2,
        "pattern_weights": 1 + CLASSES,
        "precision": precision,
    }
    expected = bpgpu.train(network, INPUTS, PROBABILITIES, 4, backend="reference", **settings)
    with plans.forced(plan):
        actual = bpgpu.train(network, INPUTS, PROBABILITIES, 4, backend=backend, **settings)
    tolerance = 1e-5 if precision == "float32" else 1e-12
    assert get_parameters(actual.network) == pytest.approx(
        get_parameters(expected.network), abs=tolerance
    )
    for series in "loss", "validation_loss", "rms":
        assert getattr(actual.history, series) == pytest.approx(
            getattr(expected.history, series), tolerance
        )


@pytest.mark.parametrize("backend", ["cpu", "cuda"])
@pytest.mark.parametrize("loss", ["huber:0.3", "poisson", "binary_cross_entropy"])
def test_levenberg_marquardt_reaches_same_minimum_as_rprop(monkeypatch, loss, backend):
    if backend == "cuda":
        emulator.use_cuda(monkeypatch)
    network = bpgpu.Network([6, 2], [OUTPUT_ACTIVATIONS[loss]], seed=0)
    settings = {"loss": loss, "precision": "float64"}
    actual = bpgpu.train(
        network,
        INPUTS,
        PROBABILITIES,
        15,
        rule=bpgpu.LevenbergMarquardt(),
        backend=backend,
        **settings,
    )
    expected = bpgpu.train(network, INPUTS, PROBABILITIES, 1000, rule=bpgpu.Rprop(), **settings)
    assert actual.loss == pytest.approx(expected.loss, 1e-5)


def test_levenberg_marquardt_rejects_quantile_loss():
    with pytest.raises(bpgpu.InputError, match="requires a loss with curvature"):
        bpgpu.train(
            bpgpu.Network([6, 2], "linear"),
            INPUTS,
            PROBABILITIES,
            loss="quantile",
            rule=bpgpu.LevenbergMarquardt(),
        )


def test_rate_control_reaches_goal_with_poisson_loss():
    counts = 20 + 3 * INPUTS[:, 0]
    result = bpgpu.train(
        bpgpu.Network([6, 1], ["softplus"], seed=0), INPUTS, counts, 3000, loss="poisson", goal=0.1
    )
    assert result.stop_reason == "goal"
    assert 0.05 < result.rms <= 0.1


@pytest.mark.parametrize("name", ["mae", "L1", "absolute-error"])
def test_absolute_error_alias_suggests_quantile_loss(name):
    with pytest.raises(bpgpu.InputError, match=r"use quantile:0\.5"):
        bpgpu.train(bpgpu.Network([1, 1]), [[0.0]], [0.5], loss=name)
