import pickle

import numpy as np
import pandas as pd
import pytest

import bpgpu
from bpgpu.dataset import dataset
from bpgpu.model.schema import serialize_config
from tests.fixtures.compare import assert_close, get_parameters


def test_defaults_fit_regression_and_classification(frame, class_frame):
    scores = bpgpu.fit(frame[:90], "y", seed=0).evaluate(frame[90:])
    assert scores.model.targets["y"].r2 > max(0.98, scores.linear.targets["y"].r2)
    assert (
        bpgpu.fit(class_frame[:90], "fruit", seed=0).evaluate(class_frame[90:]).model.accuracy
        > 0.85
    )


def test_stored_config_reproduces_unseeded_run(frame):
    model = bpgpu.fit(frame, "y", epochs=5)
    repeated = bpgpu.fit(frame, "y", **serialize_config(model.account.recipe))
    assert (get_parameters(repeated) == get_parameters(model)).all()
    assert (get_parameters(bpgpu.fit(frame, "y", epochs=5)) != get_parameters(model)).any()


def test_backend_matches_reference(backend, frame, small_config):
    table, config = frame.assign(r=frame.p**2), small_config | {"hidden": 5, "epochs": 5}
    actual, expected = (
        bpgpu.fit(table, ["y", "r"], drop="colour", backend=name, precision="float64", **config)
        for name in (backend, "reference")
    )
    assert actual.account.backend == backend
    assert_close(actual.predict(table), expected.predict(table), 1e-10)


def test_classic_is_one_sigmoid_network_with_qnet_scaling(frame):
    model = bpgpu.fit(frame, "y", classic=True, epochs=1500, seed=0, validation=0)
    (network,), config = model.networks, model.account.recipe
    assert set(network.transfers) == {"sigmoid"}
    assert (type(config.rule), type(config.schedule)) == (bpgpu.Momentum, bpgpu.LearnRateControl)
    for scaled in model.encode(frame), model.encoding.encode_targets(frame):
        assert_close([scaled.min(), scaled.max()], [0.15, 0.85], 1e-6)
    assert model.account.fitted.targets["y"].r2 > 0.9


def test_classic_classifier_has_probabilities(class_frame):
    model = bpgpu.fit(class_frame, "fruit", classic=True, epochs=1000, seed=0)
    assert_close(model.predict_proba(class_frame).sum(axis=1), 1, 1e-6)
    assert model.account.fitted.accuracy > 0.9


def test_ensemble_predicts_mean_and_std_of_members(frame, small_config):
    model = bpgpu.fit(frame, "y", **small_config | {"members": 3})
    predictions = [model.with_networks([network]).predict(frame) for network in model.networks]
    assert_close(model.predict(frame), np.mean(predictions, axis=0), 1e-9)
    assert_close(model.spread(frame), np.std(predictions, axis=0, ddof=1), 1e-9)


def test_restarts_keep_lowest_validation_loss(frame, small_config):
    config = small_config | {"validation": 0.2, "epochs": 20}
    ensemble = bpgpu.fit(frame, "y", **config | {"members": 5})
    losses = [member.history.validation_loss.min() for member in ensemble.account.members]
    best = bpgpu.fit(frame, "y", restarts=5, **config)
    assert (get_parameters(best) == get_parameters(ensemble)[np.argmin(losses)]).all()


def test_sample_weights_apply_and_are_not_an_input(small_config):
    table = pd.DataFrame({"x": [0.5, 1.5] * 2, "y": [0.0, 10, 4, 14], "w": [3, 3, 1, 1]})
    by_name = bpgpu.fit(table, "y", weights="w", **small_config)
    by_value = bpgpu.fit(table[["x", "y"]], "y", weights=table.w, **small_config)
    for model in by_name, by_value:
        assert_close(model.predict({"x": [0.5, 1.5]}), [1, 11], 1e-2)


@pytest.mark.parametrize(
    ("class_weights", "prior"), [(None, 0.2), ("balanced", 0.5), ({"yes": 12}, 0.75)]
)
def test_class_weights_set_prior(class_weights, prior, small_config):
    table = {"x": [0.5, 1.5] * 5, "y": ["yes"] * 2 + ["no"] * 8}
    model = bpgpu.fit(table, "y", class_weights=class_weights, **small_config)
    assert_close(model.predict_proba(table)[:, 1], prior, 1e-2)


def test_scores_match_scikit_learn(frame, class_frame, small_config):
    from sklearn import metrics

    model = bpgpu.fit(frame, "y", **small_config | {"epochs": 8})
    scores, y_pred = model.evaluate(frame, tolerance=1).model.targets["y"], model.predict(frame)
    residual = y_pred - frame.y
    assert_close(scores.rms, metrics.root_mean_squared_error(frame.y, y_pred), 1e-9)
    assert_close(scores.r2, metrics.r2_score(frame.y, y_pred), 1e-9)
    assert_close(scores.correlation, np.corrcoef(frame.y, y_pred)[0, 1], 1e-9)
    assert_close([scores.bias, scores.largest_error], [residual.mean(), residual.abs().max()], 1e-9)
    assert scores.within_tolerance == (residual.abs() <= 1).mean()

    model = bpgpu.fit(class_frame, "fruit", **small_config | {"epochs": 8})
    scores = model.evaluate(class_frame[["p", "q"]], class_frame.fruit).model
    assert scores.accuracy == metrics.accuracy_score(class_frame.fruit, model.predict(class_frame))
    probabilities = model.predict_proba(class_frame).astype("float32")
    assert_close(scores.log_loss, metrics.log_loss(class_frame.fruit, probabilities), 1e-6)


def test_explicit_holdout_does_not_affect_scaling(frame, small_config):
    table = frame.assign(p=frame.p.mask(frame.index == 119, 1000))
    model = bpgpu.fit(table, "y", validation=0.1, hold_out="last", **small_config)
    assert model.encoding == bpgpu.fit(frame[:108], "y", **small_config).encoding


def test_large_table_shares_one_validation_set(frame, small_config, monkeypatch):
    monkeypatch.setattr(dataset, "MAX_FOLDED_ROWS", 100)
    monkeypatch.setattr(dataset, "VALIDATION_ROWS", 20)
    account = bpgpu.fit(frame, "y", **small_config | {"members": 2, "split": "rows"}).account
    assert (account.stopping.rows, account.fitted.rows) == (20, 120)
    assert account.stopping.targets["y"].r2 > 0.95


def test_warm_start_accepts_new_rows_and_settings(frame, small_config):
    initial = bpgpu.fit(frame[:60], "y", **small_config | {"epochs": 10})
    assert (
        get_parameters(bpgpu.fit(frame, start_from=initial, epochs=0)) == get_parameters(initial)
    ).all()
    continued = bpgpu.fit(frame, start_from=initial, rule="adam", epochs=300)
    assert continued.encoding == initial.encoding
    assert (
        continued.account.fitted.targets["y"].rms
        < initial.evaluate(frame).model.targets["y"].rms / 2
    )


@pytest.mark.parametrize(
    "change", [{"hidden": [9]}, {"members": 2}, {"target": "p"}, {"drop": "q"}], ids=str
)
def test_warm_start_rejects_changed_fixed_settings(change, frame, small_config):
    initial = bpgpu.fit(frame, "y", **small_config)
    with pytest.raises(bpgpu.InputError, match="cannot change"):
        bpgpu.fit(frame, start_from=initial, **change)


@pytest.mark.parametrize(
    "settings",
    [
        {"members": 3},
        {"restarts": 2, "validation": 0.2},
        {"class_weights": "balanced"},
        {"class_weights": {"fig": 3}, "weights": np.arange(120)},
        {"classic": True, "fast_prop": 1.0},
        {"drop": "q", "missing": [0.024], "precision": "float64"},
    ],
    ids=lambda settings: "-".join(settings),
)
def test_resume_uses_saved_settings(settings, class_frame, tmp_path):
    path, config = tmp_path / "run.npz", {"hidden": [4], "epochs": 6, "seed": 1, **settings}
    bpgpu.fit(
        class_frame,
        "fruit",
        checkpoint=path,
        callback=lambda progress: progress.epoch == 3,
        **config,
    )
    assert len(bpgpu.load(path).predict(class_frame)) == len(class_frame)
    resumed = bpgpu.fit(class_frame, resume=path, weights=settings.get("weights"))
    assert (
        get_parameters(resumed) == get_parameters(bpgpu.fit(class_frame, "fruit", **config))
    ).all()


def test_target_values_as_column_numbers_raise(samples):
    with pytest.raises(bpgpu.InputError, match="a value for each of"):
        bpgpu.fit(samples[0], np.arange(40) % 2 + 1)


def test_model_is_read_only_and_picklable(frame, small_config):
    model = bpgpu.fit(frame, "y", **small_config)
    copy = pickle.loads(pickle.dumps(model))
    assert (copy.predict(frame) == model.predict(frame)).all()
    with pytest.raises(ValueError, match="read-only"):
        copy.networks[0].weights[0][0, 0] = 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"hiden": [3]}, "Did you mean 'hidden'"),
        ({"hidden": [8, 0]}, "Each layer size in hidden"),
        ({"hidden": [2] * 300}, "Too many layers"),
        ({"members": 70_000}, "Too many members"),
        ({"members": 60_000, "hidden": [3000, 3000]}, "GiB of memory"),
        ({"rule": "adam", "momentum": 0.5}, "Adam does not accept momentum"),
        ({"rule": "adam:beta=1"}, "Unknown setting of adam"),
        ({"rule": "rprop", "batch_size": 8}, "cannot use mini-batches"),
        ({"hidden": [3], "transfer": ["relu", "softmax"]}, "softmax requires a class target"),
        ({"hidden": [3], "transfer": ["relu"] * 3}, "requires 2 activations"),
        ({"class_weights": "balanced"}, "requires a class target"),
        ({"validation": 0, "hold_out": "last"}, "positive validation fraction, got validation=0"),
        ({"weights": [1, 2]}, "120 values, one per row, got 2"),
        ({"weights": "p"}, "weights must be >= 0"),
        ({"callback": 3}, "callback must be"),
    ],
)
def test_invalid_settings_raise(settings, message, frame):
    with pytest.raises(bpgpu.InputError, match=message):
        bpgpu.fit(frame, "y", **settings)


def test_setting_at_default_value_is_explicit(frame, small_config):
    initial = bpgpu.fit(frame, "y", **small_config, precision="float64", input_scaling="qnet")
    continued = bpgpu.fit(frame, start_from=initial, epochs=1, precision="float32")
    assert continued.account.recipe.precision == "float32"
    with pytest.raises(bpgpu.InputError, match="input_scaling cannot change"):
        bpgpu.fit(frame, start_from=initial, input_scaling="standard")


def test_warm_start_keeps_weight_column(frame, small_config, info_log):
    corrupted = frame.assign(w=1e-6, y=-frame.y)
    table = pd.concat([frame.assign(w=1.0), corrupted])
    initial = bpgpu.fit(table, "y", weights="w", **small_config)
    continued = bpgpu.fit(table, start_from=initial, epochs=50)
    assert continued.evaluate(frame).model.targets["y"].r2 > 0.95
    assert bpgpu.fit(frame, start_from=initial, epochs=1).account.weight_column is None
    assert "weight column 'w' is missing" in info_log.text


def test_predict_and_evaluate_accept_path(frame, small_config, tmp_path):
    frame.to_csv(path := tmp_path / "table.csv", index=False)
    model = bpgpu.fit(path, "y", **small_config)
    assert (model.predict(path) == model.predict(frame)).all()
    assert model.evaluate(str(path)) == model.evaluate(frame)
