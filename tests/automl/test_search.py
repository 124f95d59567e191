"""The portfolio search: preset selection, user overrides and the weighted ensemble."""

import numpy as np
import pandas as pd
import pytest

import bpgpu
from bpgpu.automl.tree_importance import compute_split_gains
from bpgpu.errors import InputError


def make_table(row_count, column_count, compute_target, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(row_count, column_count))
    return pd.DataFrame(x).add_prefix("x").assign(y=compute_target(x, rng.normal(size=row_count)))


def compute_r2(model, table):
    return model.evaluate(table).model.targets["y"].r2


def test_highest_gain_split_is_true_threshold():
    x = np.random.default_rng(0).integers(0, 50, (400, 3)).astype(float)
    splits = compute_split_gains(x, 1.0 * (x[:, 1:2] > 17), np.ones(400))
    best = splits.gain.argmax()
    assert (splits.feature[best], splits.below[best], splits.above[best]) == (1, 17, 18)


def test_search_finds_one_informative_column_of_300():
    table = make_table(600, 300, lambda x, noise: x[:, 7] + 0.1 * noise)
    assert compute_r2(bpgpu.fit(table[:300], "y", seed=0, effort="quick"), table[300:]) > 0.9


def test_search_selects_steps_for_sharp_threshold():
    table = make_table(
        1500, 6, lambda x, noise: 3.0 * (x[:, 0] > 0.3) - (x[:, 1] > -1) + 0.01 * noise
    )
    model = bpgpu.fit(table[:1000], "y", seed=0, effort="quick")
    assert "kept: steps" in model.account.choices[-1]
    assert compute_r2(model, table[1000:]) > 0.99


def test_search_selects_levenberg_marquardt_for_smooth_target():
    table = make_table(1000, 2, lambda x, _: np.tanh(x[:, 0]) * np.cos(np.tanh(x[:, 1])))
    model = bpgpu.fit(table[:800], "y", seed=0)
    assert "kept: Levenberg-Marquardt" in " ".join(model.account.choices)
    assert compute_r2(model, table[800:]) > 0.9999


def test_preset_selection_is_unbiased_on_noise():
    tables = (make_table(400, 40, lambda _, noise: noise, seed) for seed in range(3))
    models = (bpgpu.fit(table, "y", seed=0, effort="normal", epochs=30) for table in tables)
    assert np.mean([model.account.stopping.targets["y"].r2 for model in models]) < 0.05


def test_explicit_settings_apply_to_every_preset(frame):
    model = bpgpu.fit(frame, "y", effort="normal", hidden=[5], transfer="sech", epochs=3, seed=0)
    architectures = {(*network.layers[1:], network.transfers[0]) for network in model.networks}
    assert architectures == {(5, 1, "sech")}
    assert {member.epochs for member in model.account.members} == {3}


@pytest.mark.parametrize("settings", [{"epochs": 3}, {"classic": True, "epochs": 3}])
def test_hyperparameter_without_effort_disables_search(frame, settings):
    assert not bpgpu.fit(frame, "y", **settings).roles


def test_levenberg_marquardt_with_effort_uses_raw_columns():
    table = np.random.default_rng(0).normal(size=(100, 21))
    model = bpgpu.fit(table, 21, effort="normal", rule="lm", epochs=1, seed=0)
    assert "Compared 1 preset, and kept: raw columns (100%)." in model.account.choices


def test_thorough_effort_builds_large_ensemble(frame):
    model = bpgpu.fit(frame, "y", effort="thorough", epochs=2, seed=0)
    assert len(model.networks) >= 44
    assert sum(spec.weight for spec in model.roles) == pytest.approx(1)


def test_search_is_deterministic_with_seed(frame):
    first, second = (bpgpu.fit(frame, "y", effort="normal", epochs=5, seed=3) for _ in range(2))
    np.testing.assert_array_equal(first.predict(frame), second.predict(frame))


def test_effort_with_members_raises(frame):
    with pytest.raises(InputError, match="sets the number of networks"):
        bpgpu.fit(frame, "y", effort="quick", members=3)


def test_linear_model_is_selected_and_saved(tmp_path):
    table = make_table(2150, 12, lambda x, noise: x.sum(axis=1) + noise)
    model = bpgpu.fit(table[:150], "y", seed=0, effort="quick")
    is_linear = np.array([len(network.layers) == 2 for network in model.networks])
    assert not is_linear[0]
    assert 0.5 < model.ensemble.weights[is_linear].sum() <= 0.95 + 1e-9
    evaluation = model.evaluate(table[150:])
    assert evaluation.model.targets["y"].rms < 1.02 * evaluation.linear.targets["y"].rms
    model.save(tmp_path / "model.npz")
    assert np.array_equal(bpgpu.load(tmp_path / "model.npz").predict(table), model.predict(table))


def test_penguins_log_loss_is_below_logistic_regression(repository_root):
    path = repository_root / "examples/penguins.csv"
    logs = [bpgpu.fit(path, "species", seed=seed).account for seed in range(5)]
    assert np.median([log.stopping.log_loss - log.linear.log_loss for log in logs]) < 0
