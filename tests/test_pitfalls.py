"""Public API and CLI tests for inputs that commonly cause silent failures in ML libraries."""

import csv
import io

import numpy as np
import pandas as pd
import pytest

import bpgpu
from tests.fixtures.compare import assert_close, assert_same_bits, get_parameters

X = np.arange(50.0)
WAVE = np.sin(X / 8)
XOR = [[0, 0], [0, 1], [1, 0], [1, 1]], [0, 1, 1, 0]


@pytest.fixture
def stable_config(small_config):
    """Training settings whose result is insensitive to rounding errors in the inputs."""
    return small_config | {"rule": "adam", "batch_size": 0, "learn_rate": 0.05}


def test_constant_column_is_logged_and_ignored(frame, small_config, info_log):
    model = bpgpu.fit(frame.assign(level=0.7), "y", **small_config)
    assert "level" in info_log.text
    assert (model.predict(frame.assign(level=0.9)) == model.predict(frame.assign(level=0.7))).all()
    assert model.account.fitted.targets["y"].r2 > 0.99


@pytest.mark.parametrize("x", [(X + 1) * 1e-18, X + 1_700_000_000], ids=["tiny", "offset"])
def test_predictions_are_invariant_to_input_units(x, stable_config, tmp_path):
    bpgpu.fit({"x": x, "y": WAVE}, "y", **stable_config).save(tmp_path / "model.npz")
    baseline = bpgpu.fit({"x": X, "y": WAVE}, "y", **stable_config).predict({"x": X})
    assert_close(bpgpu.load(tmp_path / "model.npz").predict({"x": x}), baseline, 1e-4)


@pytest.mark.parametrize(("offset", "scale"), [(200_000, 100_000), (0, 1e-4)])
def test_target_scale_affects_only_error_scale(offset, scale, stable_config):
    baseline = bpgpu.fit({"x": X, "y": WAVE}, "y", goal=0.2, **stable_config).account
    table = {"x": X, "y": offset + scale * WAVE}
    actual = bpgpu.fit(table, "y", goal=0.2 * scale, **stable_config).account
    assert actual.members[0].stop_reason == "goal"
    assert actual.members[0].epochs == baseline.members[0].epochs
    assert_close(actual.fitted.targets["y"].rms / scale, baseline.fitted.targets["y"].rms, 1e-4)


def test_targets_outside_activation_range_raise(train):
    table = pd.DataFrame({"x": X, "y": np.linspace(-40, 40, 50)})
    options = "-t y --transfer sigmoid,sigmoid --target-scaling none"
    assert "sigmoid output is limited to 0..1" in train(table, options, status=1).err
    with pytest.raises(bpgpu.InputError, match="from -40 to 40"):
        bpgpu.train(bpgpu.Network([1, 2, 1]), table.x, table.y)


def test_predict_matches_columns_by_name(frame, train, cli):
    train(frame[["p", "q", "y"]])
    frame.assign(note="fine")[["q", "note", "p"]].to_csv("other.csv", index=False)
    assert cli("predict model.npz other.csv").out == cli("predict model.npz table.csv").out
    frame[["q", "y"]].to_csv("short.csv", index=False)
    assert "missing from short.csv: 'p'" in cli("predict model.npz short.csv", status=1).err


def test_predicted_labels_are_independent_of_training_row_order(class_frame, train, cli):
    train(class_frame.sort_values("fruit", ascending=False), "-t fruit")
    class_frame.to_csv("other.csv", index=False)
    assert (cli("predict model.npz other.csv").to_frame().fruit == class_frame.fruit).mean() > 0.9


def test_predict_accepts_single_and_unseen_categories(frame, small_config, info_log):
    model, red = bpgpu.fit(frame, "y", **small_config), frame.colour == "red"
    assert_close(model.predict(frame[red]), model.predict(frame)[red], 1e-6)
    assert np.isfinite(model.predict(frame.assign(colour="mauve"))).all()
    assert "mauve" in info_log.text


def test_missing_inputs_are_imputed_and_counted(frame, train, cli, tmp_path):
    train(frame)
    (tmp_path / "missing.csv").write_text("p,q,colour\n,0,red\nNA,0,red\n0.5,0,red\n?,0,red\n")
    outcome = cli("predict model.npz missing.csv")
    first, second, third, fourth = outcome.to_frame().y
    assert first == second == fourth != third
    assert "3" in outcome.err
    assert "'p'" in outcome.err


def test_rows_with_missing_target_are_dropped_and_logged_once(frame, small_config, info_log):
    model = bpgpu.fit(frame.assign(y=frame.y.drop([4, 9])), "y", **small_config)
    assert info_log.text.count("Dropped 2 rows") == 1
    assert (
        get_parameters(model) == get_parameters(bpgpu.fit(frame.drop([4, 9]), "y", **small_config))
    ).all()


@pytest.mark.parametrize("cell", ["inf", "12,5 kg"])
def test_invalid_numeric_cell_error_reports_location(cell, train):
    table = pd.DataFrame({"mass": np.arange(500) / 7, "y": np.arange(500)}, dtype=object)
    table.loc[41, "mass"] = cell
    message = train(table, status=1).err
    assert all(part in message for part in ("'mass'", "43", cell))


def test_vector_and_column_targets_train_identically():
    network = bpgpu.Network([1, 3, 1], ["sigmoid", "linear"], seed=0)
    assert_same_bits(*(bpgpu.train(network, X / 50, y, 5) for y in (WAVE, WAVE[:, None])))


def test_transposed_row_error_reports_both_shapes(samples, small_config):
    with pytest.raises(bpgpu.InputError, match=r"\(samples, 3\).*\(3, 1\)"):
        bpgpu.recall(bpgpu.Network([3, 1]), np.zeros((3, 1)))
    model = bpgpu.fit(np.hstack(samples), [4, 5], **small_config)
    with pytest.raises(bpgpu.InputError, match=r"\(3, 1\).*\(3, 3\)"):
        model.predict(np.zeros((3, 1)))


def test_table_sorted_by_class_gets_stratified_holdout(class_frame, small_config):
    table = class_frame.sort_values("fruit")
    model = bpgpu.fit(table, "fruit", validation=0.25, **small_config)
    for label, count in table.fruit.value_counts().items():
        validation_count = sum(
            n for (true, _), n in model.account.stopping.confusion.items() if true == label
        )
        assert abs(validation_count - count / 4) <= 1
    last = bpgpu.fit(table, "fruit", validation=0.1, hold_out="last", **small_config)
    assert {true for true, _ in last.account.stopping.confusion} == {"pear"}


def test_validation_outlier_does_not_affect_scaling(frame, small_config):
    validation_frame = frame[:10].assign(p=1000.0, y=1000.0)
    actual = bpgpu.fit(frame, "y", validation_data=validation_frame, **small_config)
    assert actual.encoding == bpgpu.fit(frame, "y", **small_config).encoding


def test_tiny_table_skips_holdout_and_has_undefined_r2(train, cli, tmp_path):
    assert "too few for a validation" in train(pd.DataFrame({"x": [1, 2, 3], "y": [2, 4, 7]})).err
    (tmp_path / "one.csv").write_text("x,y\n1,2\n")
    assert "undefined" in cli("evaluate model.npz one.csv").out
    assert cli("evaluate model.npz one.csv --json").parse_json()["targets"]["y"]["r2"] is None


def test_saved_model_has_best_weights_and_reported_rmse(frame, train, cli):
    frame.assign(y=frame.y / 2 + 11).to_csv("validation.csv", index=False)
    training_json = train(frame, "-t y --validation-file validation.csv --json").parse_json()
    member = bpgpu.load("model.npz").account.members[0]
    assert member.kept_epoch == member.history.validation_loss.argmin() < 100
    actual = cli("evaluate model.npz validation.csv --json").parse_json()
    assert_close(
        actual["targets"]["y"]["rms"], training_json["stopping_rows"]["targets"]["y"]["rms"], 1e-6
    )


def test_xor_plateau_does_not_stop_training(cli, tmp_path):
    networks = [bpgpu.Network([2, 4, 1], seed=seed) for seed in range(5)]
    for layer in (layer for network in networks for layer in network.weights + network.biases):
        layer *= 0.1
    assert max(result.rms for result in bpgpu.train_many(networks, *XOR, 2000)) < 0.05
    (tmp_path / "xor.csv").write_text("a,b,y\n0,0,0\n0,1,1\n1,0,1\n1,1,0\n")
    assert " because " in cli("train xor.csv -t y --seed 0").out
    assert cli("predict model.npz xor.csv").to_frame().y.round().tolist() == XOR[1]


def test_resumed_training_matches_uninterrupted_training(frame, train):
    train(frame, "-t y --epochs 40 -o uninterrupted.npz")
    train(frame, "-t y --epochs 20 --checkpoint run.npz")
    train(frame, "-t y --epochs 40 --resume run.npz")
    assert (
        get_parameters(bpgpu.load("model.npz")).tobytes()
        == get_parameters(bpgpu.load("uninterrupted.npz")).tobytes()
    )


@pytest.mark.parametrize("output", ["sigmoid", "linear"])
@pytest.mark.parametrize("batch_size", [None, 8])
def test_excessive_learning_rate_is_reported_as_divergence(output, batch_size, samples, info_log):
    network = bpgpu.Network([3, 5, 2], ["sigmoid", output], seed=0)
    settings = {"schedule": bpgpu.Constant(1e6), "batch_size": batch_size}
    result = bpgpu.train(network, *samples, 50, **settings)
    assert result.stop_reason == "diverged"
    assert "diverged at epoch 1" in info_log.text
    assert_close(get_parameters(result), get_parameters(network), 1e-7)
    assert result.rms == result.history.rms[0]


@pytest.mark.parametrize("rule", ["momentum", "adam", "rprop"])
def test_diverged_run_preserves_existing_model_file(rule, frame, train, tmp_path):
    train(frame)
    original_bytes = (tmp_path / "model.npz").read_bytes()
    options = f"-t y --rule {rule} --schedule constant --learn-rate 1e6 --transfer relu"
    assert "diverged at epoch" in train(frame, options + " --hidden 8,8", status=1).err
    assert (tmp_path / "model.npz").read_bytes() == original_bytes


def test_saturated_output_is_logged(frame, info_log):
    table, config = frame.assign(z=frame.q**2), {"classic": True, "epochs": 20, "seed": 0}
    model = bpgpu.fit(table, ["y", "z"], **config)
    assert "saturated" not in info_log.text
    network = model.networks[0].copy()
    network.biases[-1][1] = 60
    bpgpu.fit(table, start_from=model.with_networks([network]), **config)
    assert "output for 'z' is saturated" in info_log.text


@pytest.mark.parametrize("count", [1, 127, 129, 65_537])
def test_tile_padding_does_not_affect_gradient(count, backend):
    network, row = bpgpu.Network([3, 5, 2], seed=0), ([[0.5, -1, 2]], [[0.25, 0.75]])
    settings = {"schedule": bpgpu.Constant(1.0), "precision": "float64"}
    single_result = bpgpu.train(network, *row, 1, backend="reference", **settings)
    copies = (np.repeat(part, count, axis=0) for part in row)
    repeated_result = bpgpu.train(network, *copies, 1, backend=backend, **settings)
    assert_close(get_parameters(repeated_result), get_parameters(single_result), 1e-12)
    assert_close(repeated_result.history.rms, single_result.history.rms, 1e-12)


def test_mean_gradient_is_accurate_above_2_pow_24_samples():
    inputs, targets = np.float32([np.linspace(-1, 2, 8), np.linspace(0.1, 0.9, 8) ** 2])
    network = bpgpu.Network([1, 2, 1], seed=0)
    settings = {"schedule": bpgpu.Constant(20.0)}

    def compute_update(copies, backend):
        data = np.tile(inputs, copies), np.tile(targets, copies)
        return get_parameters(
            bpgpu.train(network, *data, 1, backend=backend, **settings)
        ) - get_parameters(network)

    expected = compute_update(1, "reference")
    assert np.linalg.norm(expected) > 0.1
    assert np.linalg.norm(compute_update(2**21 + 1000, "cpu") - expected) < 1e-5 * np.linalg.norm(
        expected
    )


def test_special_characters_in_labels_are_escaped(class_frame, train, cli):
    names = {"pear": "=1+1", "apple": "<b>", "fig": "[red]\x1b[2Jfig"}
    table = class_frame.assign(fruit=class_frame.fruit.map(names)).rename(columns={"fruit": "=A1"})
    output = train(table, "-t last").err + cli("evaluate model.npz table.csv").out
    assert "\x1b" not in output
    assert all(name in output for name in ("=1+1", "<b>", "[red]"))
    rows = csv.reader(io.StringIO(cli("predict model.npz table.csv --probabilities").out))
    cells = {cell for row in rows for cell in row}
    assert not any(cell.startswith("=") for cell in cells)
    assert any("=1+1" in cell for cell in cells)
