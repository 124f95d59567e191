"""The reference backend, compared with hand computation, central differences and scikit-learn."""

import numpy as np
import pytest

import bpgpu
from bpgpu.network.activations import ACTIVATIONS
from tests.fixtures.compare import assert_close, get_parameters

REFERENCE_SETTINGS = {"backend": "reference", "precision": "float64"}


def create_scalar_network():
    """Return a 1-1-1 sigmoid network whose activations at input 2 are 1/2, with derivative 1/4."""
    network = bpgpu.Network([1, 1, 1], seed=0)
    network.weights[0][:], network.biases[0][:] = 0.5, -1
    network.weights[1][:], network.biases[1][:] = 2, -1
    return network


def run_gradient_descent(network, inputs, targets, epochs=1, rate=1.0, **settings):
    schedule = bpgpu.Constant(rate)
    return bpgpu.train(
        network, inputs, targets, epochs, schedule=schedule, **REFERENCE_SETTINGS | settings
    )


def test_single_step_matches_hand_computed_weights():
    # Output delta (1 - 1/2) / 4 = 1/8; hidden delta 2 * 1/8 / 4 = 1/16; learning rate 1/2.
    result = run_gradient_descent(create_scalar_network(), [[2.0]], [1.0], rate=0.5)
    assert get_parameters(result).tolist() == [[0.5 + 1 / 16, -1 + 1 / 32, 2 + 1 / 32, -1 + 1 / 16]]
    assert result.history.rms.tolist() == [0.5]


def test_fast_prop_step_matches_hand_computed_weights():
    # Only the output weight's input has a delta: G = 1/8 * (1/2 + 2 * 1/16) = 5/64.
    # The sample weight cancels in the mean only if it is excluded from that delta.
    result = run_gradient_descent(
        create_scalar_network(), [[2.0]], [1.0], rule=bpgpu.FastProp(2.0), pattern_weights=[3.0]
    )
    assert get_parameters(result).tolist() == [[0.5 + 1 / 8, -1 + 1 / 16, 2 + 5 / 64, -1 + 1 / 8]]


def test_sum_reduction_scales_gradient_by_sample_count():
    result = run_gradient_descent(create_scalar_network(), [[2.0]] * 4, [1.0] * 4, reduction="sum")
    assert get_parameters(result).tolist() == [[0.5 + 1 / 2, -1 + 1 / 4, 2 + 1 / 4, -1 + 1 / 2]]


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_gradient_matches_central_differences(name, samples):
    inputs, targets = samples
    is_softmax = name == "softmax"
    targets = np.eye(2)[targets.argmax(axis=1)] if is_softmax else targets
    network = bpgpu.Network([3, 4, 3, 2], ["sech" if is_softmax else name] * 2 + [name], seed=3)
    network.biases[-1] += 0.1  # ReLU is not differentiable at a pre-activation of exactly 0.
    weights = np.linspace(0.5, 2, len(inputs))

    def compute_loss():
        outputs = bpgpu.recall(network, inputs, **REFERENCE_SETTINGS)
        losses = -targets * np.log(outputs) if is_softmax else (targets - outputs) ** 2 / 2
        return np.average(losses.sum(axis=1), weights=weights)

    def estimate_derivative(array, index, step=1e-6):
        original = array[index]
        array[index] = original + step
        loss_plus = compute_loss()
        array[index] = original - step
        loss_minus = compute_loss()
        array[index] = original
        return (loss_plus - loss_minus) / (2 * step)

    updated = run_gradient_descent(network, inputs, targets, pattern_weights=weights).network
    arrays = zip(network.weights + network.biases, updated.weights + updated.biases, strict=True)
    for before, after in arrays:
        gradient = np.array(
            [estimate_derivative(before, index) for index in np.ndindex(before.shape)]
        )
        assert np.linalg.norm((before - after).ravel() - gradient) < 1e-6 * np.linalg.norm(gradient)


@pytest.mark.filterwarnings("ignore:Stochastic Optimizer")
@pytest.mark.parametrize(
    ("activation", "sklearn_activation"),
    [("sigmoid", "logistic"), ("symmetric_tanh", "tanh"), ("relu", "relu")],
)
def test_momentum_training_matches_scikit_learn(activation, sklearn_activation, samples):
    from sklearn.neural_network import MLPRegressor

    network = bpgpu.Network([3, 5, 4, 2], [activation, activation, "linear"], seed=0)
    regressor = MLPRegressor(
        hidden_layer_sizes=(5, 4),
        activation=sklearn_activation,
        solver="sgd",
        alpha=0,
        batch_size=len(samples[0]),
        learning_rate_init=0.05,
        momentum=0.8,
        nesterovs_momentum=False,
        shuffle=False,
        max_iter=1,
        n_iter_no_change=100,
        warm_start=True,
    ).fit(*samples)
    regressor.coefs_ = [layer.T.copy() for layer in network.weights]
    regressor.intercepts_ = [layer.copy() for layer in network.biases]
    regressor.set_params(max_iter=50).fit(*samples)

    trained = run_gradient_descent(network, *samples, 50, 0.05, rule=bpgpu.Momentum(0.8)).network
    for layer in range(3):
        assert_close(trained.weights[layer], regressor.coefs_[layer].T, 1e-12)
        assert_close(trained.biases[layer], regressor.intercepts_[layer], 1e-12)
