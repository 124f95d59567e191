import math

import numpy as np
import pytest

import bpgpu
from bpgpu.network.activations import ACTIVATIONS
from bpgpu.network.stack import stack_networks, unstack_networks
from tests.fixtures.compare import assert_close, get_parameters

FORMULAS = {
    "sigmoid": lambda y: 1 / (1 + math.exp(-y)),
    "gaussian": lambda y: math.exp(-y * y),
    "tanh": lambda y: (math.tanh(y) + 1) / 2,
    "sech": lambda y: 1 / math.cosh(y),
    "linear": lambda y: y,
    "relu": lambda y: max(y, 0),
    "symmetric_tanh": math.tanh,
    "silu": lambda y: y / (1 + math.exp(-y)),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_activation_matches_formula(name):
    preactivations = np.array([-7.0, -0.4, 0.0, 1e-9, 1.3, 20.0])
    assert_close(
        ACTIVATIONS[name].function(preactivations)[0], [*map(FORMULAS[name], preactivations)], 1e-15
    )


def test_network_arrays_have_documented_shapes():
    network = bpgpu.Network([8, 32, 1], seed=0)
    assert [w.shape for w in network.weights] == [m.shape for m in network.masks]
    assert [w.shape for w in network.weights] == [(32, 8), (1, 32)]
    assert [b.shape for b in network.biases] == [(32,), (1,)]


def test_unseeded_network_is_random_and_reproducible_from_recorded_seed():
    first, second = bpgpu.Network([3, 4, 1]), bpgpu.Network([3, 4, 1])
    assert (get_parameters(first) != get_parameters(second)).any()
    assert (
        get_parameters(bpgpu.Network([3, 4, 1], seed=first.seed)) == get_parameters(first)
    ).all()


@pytest.mark.parametrize("name", ["gaussian", "sech"])
def test_even_activation_has_nonzero_initial_derivative(name):
    network = bpgpu.Network([4, 50, 1], name, seed=0)
    assert np.abs(ACTIVATIONS[name].function(network.biases[0])[1]).min() > 0.3


def test_stack_round_trips_networks_of_different_widths():
    networks = [bpgpu.Network([3, width, 2], seed=width) for width in (5, 2)]
    stacked = stack_networks(networks)
    assert stacked.masks.sum(axis=1).tolist() == [32, 14]
    restored = unstack_networks(stacked.layout, stacked.weights, networks)
    assert [get_parameters(item).tolist() for item in restored] == [
        get_parameters(item).tolist() for item in networks
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([3],), "must include an input and an output size"),
        (([3, 0, 1],), "must have at least 1 unit"),
        (([3, 2.5, 1],), "integer unit counts"),
        ((3,), "integer unit counts"),
        (([3, 1], "sigmod"), "Did you mean 'sigmoid'"),
        (([3, 2, 1], ["sigmoid"]), "requires 2 activations"),
        (([3, 2, 2], "softmax"), "Only the output layer"),
        (([3, 1], "softmax"), "at least 2 units"),
        (([3, 1], "linear", -1), "seed must be"),
        (([2] * 257,), "Too many layers"),
        (([2, 1_000_001, 1],), "Too many units"),
        (([20_000, 20_000, 1],), "Too many connections"),
    ],
)
def test_network_rejects_invalid_arguments(arguments, message):
    with pytest.raises(bpgpu.InputError, match=message):
        bpgpu.Network(*arguments)


@pytest.mark.parametrize("activation", [np.sin, None, [np.sin, np.sin]])
def test_network_rejects_non_string_activation(activation):
    with pytest.raises(bpgpu.InputError, match="Unknown activation"):
        bpgpu.Network([4, 3, 1], activation)


def test_from_weights_applies_masks():
    network = bpgpu.Network([2, 3, 1], seed=0)
    network.masks[0][1, 0] = False
    parts = network.weights, network.biases, network.transfers
    rebuilt = bpgpu.Network.from_weights(*parts, masks=network.masks)
    assert np.array_equal(stack_networks([rebuilt]).weights, stack_networks([network]).weights)
    with pytest.raises(bpgpu.InputError, match="masks"):
        bpgpu.Network.from_weights(*parts, masks=network.masks[:1])


@pytest.mark.parametrize("name", ["relu", "silu", "softplus"])
def test_single_unbounded_activation_implies_linear_output(name, tmp_path):
    assert bpgpu.Network([2, 4, 4, 1], name).transfers == [name, name, "linear"]
    assert bpgpu.Network([2, 1], name).transfers == ["linear"]
    explicit = bpgpu.Network([2, 4, 1], [name, name])
    explicit.save(tmp_path / "network.npz")
    rebuilt = bpgpu.Network.from_weights(explicit.weights, explicit.biases, name)
    for network in explicit, rebuilt, bpgpu.load(tmp_path / "network.npz"):
        assert network.transfers == [name, name]


@pytest.mark.parametrize("name", ["sigmoid", "symmetric_tanh", "gaussian"])
def test_single_bounded_activation_applies_to_all_layers(name):
    assert bpgpu.Network([2, 4, 1], name).transfers == [name, name]
