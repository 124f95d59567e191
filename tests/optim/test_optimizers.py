"""Optimizer updates, compared with hand-computed values."""

import math
import pickle

import pytest

import bpgpu
from bpgpu.optim.parsing import build_config
from tests.fixtures.compare import assert_close


@pytest.fixture
def trace_weight(backend):
    """A function that trains y = w x + b, and returns w after each epoch.

    The samples are x = ±1 with t = ±target, so G = target - w for the weight, and -b for the bias.
    """

    def trace_weight(optimizer, rate, epochs, start=0.0, target=1.0):
        network = bpgpu.Network([1, 1], "linear")
        network.weights[0][:], network.biases[0][:] = start, 0
        settings = {"rule": optimizer, "schedule": bpgpu.Constant(rate), "precision": "float64"}
        results = [
            bpgpu.train(network, [1, -1], [target, -target], count, backend=backend, **settings)
            for count in range(1, epochs + 1)
        ]
        return [result.network.weights[0].item() for result in results]

    return trace_weight


def test_momentum_matches_hand_computed_weights(trace_weight):
    # The updates are 0.1 * 1, then 0.1 * 0.9 + 0.5 * 0.1, then 0.1 * 0.76 + 0.5 * 0.14.
    assert_close(trace_weight(bpgpu.Momentum(0.5), 0.1, 3), [0.1, 0.24, 0.386], 1e-14)


def test_rprop_skips_update_after_gradient_sign_change(trace_weight):
    # Steps of 0.5 and 0.6 overshoot. The step size halves to 0.3 and one update is skipped. The
    # next update, 0.3, overshoots again. After another skip, the updates are 0.15 and 0.18.
    expected = [0.5, 1.1, 1.1, 0.8, 0.8, 0.95, 1.13]
    assert_close(trace_weight(bpgpu.Rprop(), 0.5, 7), expected, 1e-14)


def test_rprop_clamps_step_size_to_bounds(trace_weight):
    optimizer = bpgpu.Rprop(min_step=0.4, max_step=0.55)
    assert_close(trace_weight(optimizer, 0.5, 4), [0.5, 1.05, 1.05, 0.65], 1e-14)


def test_adam_matches_hand_computed_weights(trace_weight):
    # With G = 1 and then 1/2: m = 0.1 and 0.14, and v = 0.01 and 0.0124.
    # Epsilon is 1, so the first step is 1 / (1 + 1).
    second_update = (0.14 / 0.19) / (math.sqrt(0.0124 / 0.0199) + 1)
    assert_close(
        trace_weight(bpgpu.Adam(0.9, 0.99, epsilon=1), 1.0, 2), [0.5, 0.5 + second_update], 1e-14
    )


@pytest.mark.parametrize(
    ("optimizer", "expected"),
    [
        (bpgpu.Momentum(weight_decay=2), 2 + 0.1 * (3 - 4)),
        (bpgpu.Rprop(weight_decay=2), 2 - 0.1),
        (bpgpu.Adam(epsilon=1, weight_decay=2), 2 + 0.1 * (3 / 4 - 4)),
    ],
    ids=["momentum", "rprop", "adam"],
)
def test_weight_decay_matches_hand_computed_update(trace_weight, optimizer, expected):
    # G is 5 - 2, and the decay term is 2 * 2.
    assert_close(trace_weight(optimizer, 0.1, 1, start=2, target=5), [expected], 1e-14)


def test_weight_decay_excludes_biases(backend):
    network = bpgpu.Network([1, 1], "linear")
    network.weights[0][:], network.biases[0][:] = 0, 3
    optimizer = bpgpu.Momentum(weight_decay=1)
    result = bpgpu.train(network, [1, -1], [3, 3], 2, rule=optimizer, backend=backend)
    assert result.network.biases[0].tolist() == [3]


@pytest.mark.parametrize(
    ("config_class", "settings"),
    [
        (bpgpu.Momentum, {"alpha": 1}),
        (bpgpu.Momentum, {"weight_decay": -1}),
        (bpgpu.FastProp, {"fp": 3.1}),
        (bpgpu.Rprop, {"decrease": 1}),
        (bpgpu.Adam, {"epsilon": 0}),
        (bpgpu.Adam, {"beta1": math.nan}),
        (bpgpu.Constant, {"learn_rate": math.inf}),
        (bpgpu.Constant, {"learn_rate": "0.1"}),
        (bpgpu.Accelerating, {"maximum": 0.001}),
        (bpgpu.Cosine, {"epochs": 0}),
    ],
)
def test_invalid_setting_error_names_parameter(config_class, settings):
    with pytest.raises(bpgpu.InputError, match=f"{next(iter(settings))} must be"):
        config_class(**settings)


@pytest.mark.parametrize(
    "create_optimizer",
    [
        lambda: bpgpu.Adam(3e-4),
        lambda: bpgpu.Adam(0.1, 0.9, 0.999),
        lambda: bpgpu.Adam(learning_rate=0.01),
        lambda: bpgpu.Momentum(0.01),
        lambda: bpgpu.Momentum(lr=0.01),
        lambda: bpgpu.FastProp(0.01),
        lambda: bpgpu.Rprop(0.01),
        lambda: bpgpu.LevenbergMarquardt(learn_rate=0.01),
        lambda: build_config("rule", "adam:lr=0.01"),
        lambda: build_config("rule", "adam:0.01"),
    ],
)
def test_optimizer_rejects_learning_rate_argument(create_optimizer):
    with pytest.raises(bpgpu.InputError, match=r"learn_rate=.*schedule="):
        create_optimizer()


def test_adam_accepts_small_beta1_by_keyword():
    optimizer = bpgpu.Adam(beta1=0.01)
    assert (
        pickle.loads(pickle.dumps(optimizer))
        == build_config("rule", "adam:beta1=0.01")
        == optimizer
    )
