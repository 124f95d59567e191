"""Validation splits that respect time order, groups and duplicate rows."""

import numpy as np
import pandas as pd
import pytest

import bpgpu
from bpgpu.errors import InputError
from bpgpu.training.splits import MISSING_TIME, SplitKeys

SETTINGS = {"hidden": [16], "members": 4, "epochs": 80, "seed": 0}


def get_r2(scores):
    return scores.targets["y"].r2


def make_series(make_drift, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=500)
    days = pd.date_range("2020-01-01", periods=500)
    return pd.DataFrame({"day": days, "x": x, "y": x + make_drift(rng)})


@pytest.fixture
def trend_frame():
    return make_series(lambda _: np.arange(500) / 50)


@pytest.fixture
def noise_frame():
    return pd.DataFrame(np.random.default_rng(0).normal(size=(500, 6)), columns=list("abcdey"))


def test_time_folds_train_only_on_earlier_rows():
    times = np.random.default_rng(0).integers(0, 40, 300)
    folds = SplitKeys(300, times=times).make_folds(4, 0)
    assert all(times[fold.training].max() < times[fold.validation].min() for fold in folds)
    assert times[folds[0].validation].max() == times.max()


def test_undated_rows_do_not_shift_time_folds():
    times = np.concatenate([np.full(200, MISSING_TIME), np.arange(100.0)])
    assert times[SplitKeys(300, times=times).make_folds(4, 0)[-1].training].max() == 49


@pytest.mark.parametrize("groups", [np.arange(400) % 20, np.arange(400) % 2, np.arange(400) // 7])
def test_folds_respect_groups_and_time(groups):
    times = np.arange(400) // 4
    keys = SplitKeys(400, groups=groups, times=times)
    for fold in [*keys.make_folds(4, 0), keys.split_by_time(0.2)]:
        assert times[fold.training].max() < times[fold.validation].min()
        assert not set(groups[fold.training]) & set(groups[fold.validation])


@pytest.mark.parametrize("convert", [np.asarray, pd.DataFrame])
def test_estimators_accept_scikit_learn_groups(noise_frame, convert):
    X, sites = noise_frame.drop(columns="y"), np.arange(500) // 25
    explicit = bpgpu.Regressor(epochs=3, random_state=0)
    explicit.fit(convert(X), noise_frame.y, groups=sites)
    named = bpgpu.Regressor(epochs=3, random_state=0, group="site")
    named.fit(X.assign(site=sites), noise_frame.y)
    assert explicit.predict(convert(X)).tolist() == named.predict(X).tolist()


def test_cycle_does_not_replace_trend():
    trend = np.arange(900) / 50
    y = trend + np.random.default_rng(0).normal(size=900)
    table = pd.DataFrame({"day": pd.date_range("2020", periods=900), "y": y})
    assert bpgpu.fit(table[:810], "y", seed=0).predict(table)[-1] == pytest.approx(18, abs=0.7)


def test_group_folds_are_disjoint():
    groups = pd.factorize(np.random.default_rng(0).integers(0, 30, 300))[0]
    folds = SplitKeys(300, groups=groups).make_folds(5, 0)
    assert not any(set(groups[fold.training]) & set(groups[fold.validation]) for fold in folds)
    assert sorted(np.concatenate([fold.validation for fold in folds])) == list(range(300))


def test_trend_is_extrapolated_from_shuffled_rows(trend_frame):
    model = bpgpu.fit(trend_frame[:450].sample(frac=1, random_state=0), "y", **SETTINGS)
    assert model.account.is_time_split_refit
    assert "Selected time features: elapsed time" in " ".join(model.account.choices)
    assert model.evaluate(trend_frame[450:]).model.targets["y"].rms < 0.4


def test_date_features_do_not_worsen_random_walk():
    ratios = []
    for seed in range(6):
        table = make_series(lambda rng: rng.normal(size=500).cumsum() / 10, seed)
        models = (bpgpu.fit(table[:400], "y", drop=drop, **SETTINGS) for drop in ([], ["day"]))
        scores = (model.evaluate(table[400:]).model for model in models)
        with_dates, without_dates = (score.targets["y"].rms for score in scores)
        ratios.append(with_dates / without_dates)
    assert np.log(ratios).mean() <= 0


def test_cli_output_describes_split(trend_frame, train):
    assert "Split by time in 'day'" in train(trend_frame, "-t y --epochs 8").out
    assert "Split at random" in train(trend_frame, "-t y --epochs 8 --split random").out


def test_duplicate_rows_do_not_leak(noise_frame):
    duplicated = pd.concat([noise_frame, noise_frame])
    settings = SETTINGS | {"hidden": [64, 64], "epochs": 150}
    assert get_r2(bpgpu.fit(duplicated, "y", **settings).account.stopping) < 0.05
    assert get_r2(bpgpu.cross_validate(duplicated, "y", folds=3, **settings).scores) < 0.05
    assert get_r2(bpgpu.fit(duplicated, "y", split="rows", **settings).account.stopping) > 0.5


def test_group_column_prevents_leakage_and_is_not_an_input(noise_frame):
    near_duplicates = pd.concat([noise_frame, noise_frame + 0.001]).assign(site=[*range(500)] * 2)
    model = bpgpu.fit(
        near_duplicates, "y", group="site", **SETTINGS | {"hidden": [64, 64], "epochs": 150}
    )
    assert get_r2(model.account.stopping) < 0.05
    assert [column.name for column in model.encoding.inputs] == list("abcde")


def test_few_distinct_rows_are_learned():
    xor = pd.DataFrame({"a": [0, 0, 1, 1], "b": [0, 1, 0, 1], "y": [0.0, 1, 1, 0]})
    assert get_r2(bpgpu.fit(pd.concat([xor] * 100), "y", **SETTINGS).account.stopping) > 0.99


@pytest.mark.parametrize("settings", [{}, {"split": "random"}, {"group": "site"}])
def test_splits_are_independent_of_chunks(trend_frame, settings):
    table = pd.concat([trend_frame, trend_frame]).assign(site=np.arange(1000) % 500 // 5)
    settings = SETTINGS | {"epochs": 4, "batch_size": 0} | settings
    unchunked, chunked = (bpgpu.fit(table, "y", memory=m, **settings) for m in (None, 10_000))
    np.testing.assert_allclose(
        chunked.predict(table), unchunked.predict(table), rtol=1e-3, atol=1e-3
    )


@pytest.mark.parametrize("call_count", [3, 30, 110, 150])
def test_time_split_fit_resumes_from_any_run(trend_frame, tmp_path, call_count):
    path, reports = tmp_path / "run.npz", []

    def interrupt(progress):
        reports.append(progress)
        return len(reports) == call_count and bpgpu.StopReason.INTERRUPTED

    bpgpu.fit(trend_frame, "y", checkpoint=path, callback=interrupt, **SETTINGS)
    assert len(reports) == call_count
    resumed = bpgpu.fit(trend_frame, resume=path)
    expected = bpgpu.fit(trend_frame, "y", **SETTINGS)
    np.testing.assert_array_equal(resumed.predict(trend_frame), expected.predict(trend_frame))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"group": "sight"}, "sight"),
        ({"time": "when"}, "when"),
        ({"group": "one"}, "group='one' must have at least 2 distinct values"),
        ({"time": "one"}, "time='one' must have at least 2 distinct values"),
        ({"split": "time"}, "no input has dates"),
        ({"time": "a", "split": "random"}, "holds out the latest rows"),
    ],
)
def test_invalid_split_raises(noise_frame, settings, message):
    with pytest.raises(InputError, match=message):
        bpgpu.fit(noise_frame.assign(one=1), "y", **settings)
