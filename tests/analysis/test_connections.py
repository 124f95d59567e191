"""Removing and restoring single connections."""

import numpy as np
import pytest

import bpgpu


@pytest.fixture
def model(frame, small_config):
    return bpgpu.fit(frame, "y", **small_config | {"members": 2, "epochs": 20})


def list_removed(model):
    table = bpgpu.list_connections(model)
    return table[table.removed][["layer", "source", "node", "member"]].to_numpy().tolist()


def test_remove_connections_accepts_indices_names_and_wildcards(model):
    assert list_removed(bpgpu.remove_connections(model, [(1, 2, 3, 2)])) == [[1, 2, 3, 2]]
    assert list_removed(bpgpu.remove_connections(model, [(2, 8, "y")])) == [
        [2, 8, 1, 1],
        [2, 8, 1, 2],
    ]
    edited = bpgpu.remove_connections(model, [(1, "Colour", 4, 1)])
    assert np.argwhere(~edited.networks[0].masks[0]).tolist() == [[3, 2], [3, 3], [3, 4]]
    assert len(list_removed(bpgpu.remove_connections(model, [(1, "colour: red", "*")]))) == 16
    assert list_removed(model) == []


def test_removed_weight_stays_zero_after_save_and_training(model, frame, tmp_path):
    bpgpu.remove_connections(model, [(1, "q", "*")]).save(tmp_path / "edited.npz")
    trained = bpgpu.fit(frame, start_from=tmp_path / "edited.npz", epochs=20)
    assert not any(network.weights[0][:, 1].any() for network in trained.networks)
    np.testing.assert_array_equal(trained.predict(frame), trained.predict(frame.assign(q=0.5)))


def test_restore_connections_uses_zero_or_source_weights(model, frame):
    edited = bpgpu.remove_connections(model, [(1, "p", "*")])
    zeroed = bpgpu.restore_connections(edited, [("*", "*", "*")])
    assert list_removed(zeroed) == []
    np.testing.assert_array_equal(zeroed.predict(frame), edited.predict(frame))
    table = bpgpu.list_connections(edited)
    restored = bpgpu.restore_connections(edited, table[table.removed], weights_from=model)
    np.testing.assert_array_equal(restored.predict(frame), model.predict(frame))
    with pytest.raises(bpgpu.InputError, match=r"The architectures of .* differ"):
        bpgpu.restore_connections(edited, [], model.with_networks(model.networks[:1]))


@pytest.mark.parametrize(
    ("connection", "message"),
    [
        ((0, 1, 1), "no 0 among the layers"),
        ((1, "r", 1), "no 'r' among the inputs"),
        ((1, 1, 9), "no 9 among the units of layer 1. Use an index from 1 to 8"),
        ((2, 1, 1, 3), "no 3 among the members"),
        ((1, 1), "a connection must be"),
        (1, "a connection must be"),
    ],
)
def test_invalid_connection_error_names_its_index(model, connection, message):
    with pytest.raises(bpgpu.InputError, match=f"In connection 2, .*{message}"):
        bpgpu.remove_connections(model, [(1, 1, 1), connection])


@pytest.mark.parametrize(
    "text",
    [
        "layer,source,node\n1,q,3\n2,5,*\n",
        "\ufeffNode;Layer;Source\r\n*;2;5\r\n3;1;2\r\n\r\n",
        "# comment\nlayer source node member\n1 q 3 *\n2 5 y *\n",
    ],
)
def test_connection_file_accepts_delimiters_bom_and_comments(model, tmp_path, text):
    (tmp_path / "connections.csv").write_bytes(text.encode())
    expected = list_removed(bpgpu.remove_connections(model, [(1, 2, 3), (2, 5, 1)]))
    assert list_removed(bpgpu.remove_connections(model, tmp_path / "connections.csv")) == expected


def test_connection_file_keeps_leading_wildcard_row(model, tmp_path):
    (tmp_path / "connections.csv").write_text("layer,source,node\n*,*,*\n1,1,1\n1,2,1\n1,3,1\n")
    assert len(list_removed(bpgpu.remove_connections(model, tmp_path / "connections.csv"))) == 96


def test_connections_command_lists_removes_and_restores(cli, model, tmp_path):
    model.save("model.npz")
    listing = cli("connections model.npz").to_frame()
    assert listing.weight[1] == model.networks[0].weights[0][0, 1]
    listing[listing.input == "q"].to_csv("connections.csv", index=False)
    assert "80 of 96" in cli("connections model.npz --remove connections.csv -o edited.npz").out
    cli("connections edited.npz --restore connections.csv --weights-from model.npz -o restored.npz")
    assert cli("connections restored.npz").to_frame().equals(listing)
    (tmp_path / "bad.csv").write_text("layer,source,node\n1,1,1\n1,1,99\n")
    assert "line 3 of bad.csv" in cli("connections model.npz --remove bad.csv -o x", status=1).err
    (tmp_path / "headerless.csv").write_text("1,1,1\n1,2,1\n")
    assert "header" in cli("connections model.npz --remove headerless.csv -o x", status=1).err
    assert "-o" in cli("connections model.npz --remove connections.csv", status=1).err
    assert not (tmp_path / "x").exists()
