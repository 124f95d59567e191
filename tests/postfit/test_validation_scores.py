"""Validation scores estimate the error on unseen rows, without leakage."""

import json

import numpy as np
import pandas as pd
import pytest

import bpgpu
from tests.fixtures.compare import get_parameters

SETTINGS = {"hidden": [32], "members": 4, "epochs": 80, "seed": 0, "threads": 1}


def create_table(row_count, seed=0):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(size=(row_count, 12))).add_prefix("x")
    return table.assign(y=table.x0 + table.x1 + rng.normal(size=row_count))


def create_dated_table(row_count):
    return create_table(row_count).assign(day=pd.date_range("2021-01-01", periods=row_count))


def create_patient_table(patient_count, visit_count, effect=1.0):
    """Return visits where m0 to m2 identify the patient, whose effect is independent of them."""
    rng = np.random.default_rng(0)
    indices = np.repeat(np.arange(patient_count), visit_count)
    noise = rng.normal(size=(len(indices), 5))
    table = pd.DataFrame(rng.normal(size=(patient_count, 3))[indices] + noise[:, :3] / 50)
    y = effect * rng.normal(size=patient_count)[indices] + (1 - effect) * noise[:, 3]
    return table.add_prefix("m").assign(dose=noise[:, 3], patient=indices, y=y + noise[:, 4] / 10)


def compute_rmse(model, table):
    return np.sqrt(np.mean((model.predict(table) - table.y) ** 2))


def compute_rmse_ratio(model, table):
    return model.account.stopping.targets["y"].rms / compute_rmse(model, table)


def test_small_table_validation_error_is_unbiased():
    ratios = []
    for seed in range(6):
        table = create_table(2200, seed)
        model = bpgpu.fit(table[:200], "y", members=8, epochs=150, seed=seed, threads=1)
        ratios.append(compute_rmse_ratio(model, table[200:]))
    assert 0.97 < np.mean(ratios) < 1.12


@pytest.mark.parametrize("settings", [{}, {"split": "random"}])
def test_warm_start_after_time_split_has_no_leakage(settings, tmp_path):
    table = create_dated_table(1400)
    training, future = table[:400], table[400:]
    model = bpgpu.fit(training, "y", **SETTINGS, monitor="none")
    for _ in range(2):
        model.save(tmp_path / "model.npz")
        model = bpgpu.fit(
            training, start_from=tmp_path / "model.npz", epochs=20, threads=1, **settings
        )
        low, high = model.predict_interval(future, 0.9)
        assert compute_rmse_ratio(model, future) > 0.85
        assert ((low <= future.y) & (future.y <= high)).mean() > 0.85


def test_warm_start_retrains_only_if_times_overlap():
    table = create_dated_table(600)
    model = bpgpu.fit(table[:300], "y", **SETTINGS)
    for rows, is_retrained in (table[300:], False), (table[:400], True):
        account = bpgpu.fit(rows, start_from=model, epochs=3, threads=1).account
        assert any("retrained" in line for line in account.choices) == is_retrained


def test_pruning_after_time_split_has_no_leakage():
    table = create_dated_table(1400)
    model = bpgpu.fit(table[:400], "y", **SETTINGS, monitor="none")
    pruning = bpgpu.prune(model, table[:400], rounds=2, tolerance=0.5, threads=1)
    assert pruning.selected_round == 2
    assert compute_rmse_ratio(pruning.model, table[400:]) > 0.85
    assert pruning.rounds[0].scores.targets["y"].rms > 0.85 * compute_rmse(model, table[400:])


@pytest.mark.parametrize("settings", [{"members": 2}, {"effort": "quick"}])
@pytest.mark.parametrize("callback_count", [3, 9])
def test_interrupted_warm_start_keeps_saved_networks(settings, callback_count, tmp_path):
    table, path, calls = create_dated_table(200), tmp_path / "checkpoint.npz", []
    model = bpgpu.fit(table, "y", epochs=20, seed=0, threads=1, **settings)

    def interrupt(progress):
        calls.append(progress)
        return bpgpu.StopReason.INTERRUPTED if len(calls) == callback_count else None

    stopped = bpgpu.fit(table, start_from=model, epochs=6, callback=interrupt, checkpoint=path)
    assert stopped.account.stopping is None
    for item in stopped, bpgpu.load(path):
        np.testing.assert_allclose(item.predict(table), model.predict(table), atol=1e-5)
    resumed, expected = bpgpu.fit(table, resume=path), bpgpu.fit(table, start_from=model, epochs=6)
    assert np.array_equal(resumed.predict_interval(table), expected.predict_interval(table))


@pytest.mark.parametrize("class_count", [2, 3])
def test_class_absent_from_validation_warns(class_count, train):
    table = create_dated_table(200)[["day", "x0"]]
    labels = np.where((table.x0 > 0) | (class_count == 2), "high", "low")
    output = train(table.assign(y=np.where(table.index < 10, "early", labels)))
    assert "No validation row has the class 'early'" in output.err
    scores = bpgpu.load("model.npz").account.stopping
    if class_count == 2:
        assert scores is None
        assert "Later rows" not in output.out
    else:
        assert scores.balanced_accuracy is None
        assert "none of the class 'early'" in output.out


def test_single_class_holdout_prints_no_score(train, class_frame):
    output = train(class_frame.sort_values("fruit"), "-t fruit --validation 0.1 --hold-out last")
    assert "No validation row has the class 'apple', 'fig'" in output.err
    assert "Validation rows" not in output.out


@pytest.mark.parametrize(
    ("patient_count", "visit_count", "convert"),
    [(50, 8, "P{}".format), (130, 6, "P{}".format), (50, 12, int)],
)
def test_category_leakage_is_reported(patient_count, visit_count, convert, info_log):
    table = create_patient_table(patient_count, visit_count)
    model = bpgpu.fit(table.assign(patient=table.patient.map(convert)), "y", **SETTINGS)
    assert model.account.stopping.targets["y"].r2 > 0.6
    assert model.account.unseen_labels["patient"].targets["y"].r2 < 0.15
    assert "pass group='patient'" in info_log.text


def test_unseen_category_score_is_printed_and_saved(train):
    table = create_patient_table(40, 10)
    table = table.assign(patient=table.patient.map("P{}".format), y=np.where(table.y > 0, "a", "b"))
    assert "Rows with an unseen 'patient' (400): accuracy" in train(table).out
    scores = bpgpu.load("model.npz").account.unseen_labels["patient"]
    assert scores.accuracy < 0.7
    assert json.loads(train(table, "-t y --json").out)["unseen_labels"]["patient"]["rows"] == 400


def test_unseen_category_check_is_independent_of_chunks():
    table = create_patient_table(60, 10).astype({"patient": "category"})
    expected, actual = (bpgpu.fit(table, "y", **SETTINGS, memory=size) for size in (None, 1))
    assert np.allclose(get_parameters(actual), get_parameters(expected))
    assert str(actual.account.unseen_labels) == str(expected.account.unseen_labels) != "{}"


def test_no_unseen_category_score_with_group_or_generalizing_inputs():
    table = create_patient_table(50, 8).astype({"patient": "category"})
    assert not bpgpu.fit(table, "y", group="patient", **SETTINGS).account.unseen_labels
    table["y"] = table.m0 + np.random.default_rng(1).normal(size=len(table))
    assert not bpgpu.fit(table, "y", **SETTINGS).account.unseen_labels
