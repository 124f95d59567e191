import numpy as np
import pandas as pd
import pytest
from scipy.optimize import least_squares

import bpgpu
from bpgpu import LevenbergMarquardt, Network
from bpgpu.errors import InputError
from bpgpu.network.activations import ELEMENTWISE
from bpgpu.network.stack import stack_networks

UNCORRECTED = LevenbergMarquardt(corrections=0)
rng = np.random.default_rng(0)
X = rng.uniform(-1, 1, (300, 2))
Y = np.sin(2 * X[:, 0]) * X[:, 1]


def create_network(seed=0, activation="symmetric_tanh"):
    return Network([2, 6, 1], [activation, "linear"], seed=seed)


def get_params(network):
    return stack_networks([network]).weights[0]


def compute_outputs(network, weights):
    hidden_weights, output_weights = network.layout.view_weights(weights)
    hidden_bias, output_bias = network.layout.view_biases(weights)
    return (np.tanh(X @ hidden_weights.T + hidden_bias) @ output_weights.T + output_bias)[:, 0]


def compute_jacobian(network, weights):
    """Compute the (samples, parameters) Jacobian by complex-step differentiation."""
    perturbations = 1e-30j * np.eye(len(weights))
    return (
        np.array([compute_outputs(network, weights + item).imag for item in perturbations]).T * 1e30
    )


def train_network(network, epochs, optimizer=UNCORRECTED, targets=Y, **settings):
    return bpgpu.train(
        network, X, targets, epochs, rule=optimizer, **{"precision": "float64"} | settings
    )


def test_two_steps_match_hand_computed_weights(backend):
    """JᵀJ is the identity, and G is (2, 0) minus the weights.

    The first gain ratio is 1, so the damping decreases from 1 to 1/3. The steps are therefore 1/2
    and 3/4 of the remaining distance to the optimum.
    """
    network = Network([1, 1], "linear", seed=0)
    network.weights[0][:] = network.biases[0][:] = 0
    optimizer = LevenbergMarquardt(damping=1, corrections=0)
    for epochs, weight in (1, 1.0), (2, 1.75):
        result = bpgpu.train(
            network, [[-1.0], [1.0]], [-2.0, 2.0], epochs, rule=optimizer, backend=backend
        )
        assert get_params(result.network) == pytest.approx([weight, 0], abs=1e-5)


@pytest.mark.parametrize("corrections", [0, 1])
def test_step_matches_exact_jacobian_solution(corrections):
    network, damping = create_network(0), 0.03
    start = get_params(network)
    jacobian, step = compute_jacobian(network, start), 0
    matrix = jacobian.T @ jacobian / len(X) + damping * np.eye(len(start))
    for _ in range(corrections + 1):
        residuals = Y - compute_outputs(network, start + step)
        step = step + np.linalg.solve(matrix, jacobian.T @ residuals / len(X) - damping * step)
    result = train_network(network, 1, LevenbergMarquardt(damping, corrections))
    np.testing.assert_allclose(get_params(result.network), start + step, atol=1e-9)


def test_converged_weights_match_scipy_least_squares():
    noisy, decay = Y + np.random.default_rng(1).normal(0, 0.1, len(Y)), 1e-4
    result = train_network(create_network(), 2000, LevenbergMarquardt(weight_decay=decay), noisy)
    network, params = result.network, get_params(result.network)
    penalty = np.sqrt(decay * len(X)) * network.layout.create_weight_mask()
    refined = least_squares(
        lambda w: np.r_[compute_outputs(network, w) - noisy, penalty * w], params
    )
    assert result.stop_reason == "converged"
    np.testing.assert_allclose(refined.x, params, atol=1e-4)


def test_effective_weights_equal_rank_of_design_matrix():
    inputs = np.column_stack([X, X, X])
    targets = X @ [1.0, -2.0] + np.random.default_rng(1).normal(0, 0.1, len(X))
    optimizer = LevenbergMarquardt(bayesian=True)
    result = bpgpu.train(Network([6, 1], "linear", seed=0), inputs, targets, 20, rule=optimizer)
    assert result.effective_weights == pytest.approx(3, abs=0.05)


def test_bayesian_regularization_reduces_overfitting():
    noisy = Y + np.random.default_rng(1).normal(0, 0.2, len(Y))
    network = Network([2, 16, 8, 1], ["symmetric_tanh"] * 2 + ["linear"], seed=0)
    fits = (
        train_network(network, 60, LevenbergMarquardt(bayesian=bayesian), noisy)
        for bayesian in (True, False)
    )
    regularized, unregularized = (np.std(bpgpu.recall(item.network, X)[:, 0] - Y) for item in fits)
    assert regularized < 0.07 < unregularized / 1.5


@pytest.mark.parametrize("activation", ELEMENTWISE)
def test_loss_decreases_monotonically_for_every_activation(activation):
    losses = train_network(create_network(0, activation), 15, LevenbergMarquardt()).history.loss
    assert (np.diff(losses) <= 1e-15).all()
    assert losses[-1] < (0.1 * Y.var() if activation != "linear" else losses[0])


def test_classification_loss_converges():
    classes = (X[:, 0] > 0) + 1.0 * (X[:, 1] ** 2 > 0.3)
    network = Network([2, 6, 3], ["symmetric_tanh", "softmax"], seed=0)
    assert train_network(network, 30, LevenbergMarquardt(), classes).loss < 0.01


def test_members_match_separate_runs_and_preserve_masks():
    networks = [
        create_network(0),
        create_network(1),
        Network([2, 3, 1], ["symmetric_tanh", "linear"], seed=2),
    ]
    networks[1].masks[0][2:, 0] = False
    results = bpgpu.train_many(networks, X, Y, 5, rule=UNCORRECTED, precision="float64")
    for network, result in zip(networks, results, strict=True):
        np.testing.assert_allclose(
            get_params(result.network), get_params(train_network(network, 5).network), atol=1e-8
        )
    assert not results[1].network.weights[0][2:, 0].any()


def test_sample_weight_of_two_equals_duplicated_row():
    weighted = train_network(
        create_network(), 4, pattern_weights=np.r_[np.full(100, 2.0), np.ones(200)]
    )
    inputs, targets = np.r_[X, X[:100]], np.r_[Y, Y[:100]]
    duplicated = bpgpu.train(
        create_network(), inputs, targets, 4, rule=UNCORRECTED, precision="float64"
    )
    np.testing.assert_allclose(
        get_params(weighted.network), get_params(duplicated.network), atol=1e-8
    )


def test_singular_matrix_increases_damping():
    optimizer = LevenbergMarquardt(damping=1e-30)
    result = bpgpu.train(create_network(), 0 * X[:5], np.full(5, 3.0), 20, rule=optimizer)
    assert result.rms < 1e-5


def test_resumed_run_is_bit_identical(tmp_path):
    optimizer, path = LevenbergMarquardt(bayesian=True), tmp_path / "run.npz"
    train_network(create_network(), 4, optimizer, checkpoint=path, validation=0.2)
    resumed = train_network(create_network(), 9, optimizer, resume=path, validation=0.2)
    assert (
        get_params(resumed.network)
        == get_params(train_network(create_network(), 9, optimizer, validation=0.2).network)
    ).all()


@pytest.mark.parametrize(
    ("sizes", "settings", "message"),
    [
        ([2, 200, 200, 1], {}, "GiB for 41,001 parameters.*Adam"),
        ([2, 1], {"batch_size": 8}, "takes no learning rate, schedule or batch size"),
        (
            [2, 1],
            {"schedule": bpgpu.Constant(0.1)},
            "takes no learning rate, schedule or batch size",
        ),
    ],
)
def test_unsupported_configuration_is_rejected(sizes, settings, message):
    with pytest.raises(InputError, match=message):
        train_network(Network(sizes, "linear", seed=0), 1, **settings)


def test_cli_rule_lm_selects_bayesian_config(cli):
    pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "y": Y}).to_csv("table.csv", index=False)
    stdout = cli("train table.csv -t y --rule lm --epochs 40 --members 2 --seed 0").out
    training_log = bpgpu.load("model.npz").account
    assert "effective number of weights" in stdout
    assert training_log.recipe.rule.bayesian
    assert training_log.stopping.targets["y"].rms < 1e-3 * Y.std()
