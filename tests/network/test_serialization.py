"""Creating a network from weights, and reading its weights from a file or in a callback."""

import numpy as np
import pytest

import bpgpu
from bpgpu.model.loading import load_table_model
from bpgpu.network.stack import stack_networks

X = np.random.default_rng(0).normal(size=(20, 2))


def assert_networks_equal(a, b):
    assert repr(a) == repr(b)
    np.testing.assert_array_equal(stack_networks([a]).weights, stack_networks([b]).weights)
    np.testing.assert_array_equal(stack_networks([a]).masks, stack_networks([b]).masks)


def test_from_weights_returns_network_with_expected_output():
    network = bpgpu.Network.from_weights([[[1, 2], [-3, 0]], [[2, 5]]], [[1, 0], [-1]], "relu")
    assert bpgpu.recall(network, [[1, 2]], backend="reference").tolist() == [[11]]


@pytest.mark.parametrize(
    ("weights", "biases", "message"),
    [
        ([np.ones((2, 3)), np.ones((3, 1))], [np.ones(3), [0]], "Transpose"),
        (np.ones((2, 3)), [[0, 0]], r"weights\[0\] has shape \(3,\)"),
        ([[[1, 2]]], [[0, 0]], "biases of a 2-1 network"),
        ([[[1, 2]]], [[np.nan]], r"biases\[0\] contains NaN"),
        ([[[1j]]], [[0]], "finite numbers"),
        ([[[1]]], None, "biases must be a list"),
        ([], [], "it is empty"),
    ],
)
def test_from_weights_rejects_invalid_arrays(weights, biases, message):
    with pytest.raises(bpgpu.InputError, match=message):
        bpgpu.Network.from_weights(weights, biases, "linear")


def test_saved_network_round_trips_and_is_rejected_as_table_model(tmp_path):
    network, path = bpgpu.Network([2, 3, 2], ["sech", "softmax"], seed=7), tmp_path / "net.npz"
    network.masks[0][1, 0] = False
    network.save(path)
    loaded = bpgpu.load(path)
    assert_networks_equal(loaded, network)
    assert loaded.weights[0].flags.writeable
    with pytest.raises(bpgpu.InputError, match="contains a Network for arrays"):
        load_table_model(path)
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(bpgpu.ModelFileError):
        bpgpu.load(path)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize(
    "settings",
    [{}, {"batch_size": 8}, {"rule": bpgpu.FastProp()}, {"rule": bpgpu.LevenbergMarquardt()}],
)
def test_callback_weights_equal_weights_of_run_stopped_at_same_epoch(backend, settings):
    networks = [bpgpu.Network([2, width, 1], ["sigmoid", "linear"], seed=0) for width in (2, 4)]
    snapshots = []

    def train_until(last_epoch):
        def record_networks(progress):
            snapshots.append(progress.networks())
            return progress.epoch == last_epoch

        return bpgpu.train_many(
            networks,
            X,
            X.prod(axis=1),
            epochs=9,
            callback=record_networks,
            backend=backend,
            **settings,
        )

    train_until(4)
    for current, result in zip(snapshots[1], train_until(2), strict=True):
        assert_networks_equal(current, result.network)
