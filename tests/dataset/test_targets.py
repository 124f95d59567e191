"""Numeric targets: losses, log scaling, bounds and outliers."""

import numpy as np
import pandas as pd
import pytest

import bpgpu
from bpgpu.config.settings import Recipe
from bpgpu.data.encoding.targets import find_inlier_bins
from bpgpu.data.moments import Histogram
from bpgpu.data.options import ColumnOptions
from bpgpu.dataset.dataset import encode_dataset
from bpgpu.dataset.shard import Shard
from bpgpu.fitting.fit import to_row_source

QUICK_SETTINGS = {"effort": "quick", "seed": 0}
SETTINGS = {"hidden": [8], "members": 2, "epochs": 40, "seed": 0}


def make_table(draw_target, row_count=1000, seed=0):
    rng = np.random.default_rng(seed)
    a, b = rng.normal(size=(2, row_count))
    return pd.DataFrame({"a": a, "b": b, "y": draw_target(a, b, rng)})


def draw_smooth_target(a, b, rng):
    return 100 + 8 * a + 5 * np.sin(2 * b) + rng.normal(size=len(a))


def draw_prices(a, b, rng):
    return 1000 * np.exp(a + rng.normal(0, 0.1, len(a)))


def draw_counts(a, b, rng):
    return rng.poisson(np.exp(a))


def test_quantile_loss_is_calibrated():
    model = bpgpu.fit(make_table(draw_smooth_target), "y", loss="quantile:0.9", **QUICK_SETTINGS)
    test_frame = make_table(draw_smooth_target, seed=1)
    assert (test_frame.y < model.predict(test_frame)).mean() == pytest.approx(0.9, abs=0.05)


def test_quantile_loss_with_negative_r2_does_not_warn(caplog):
    noisy = make_table(lambda a, b, rng: a + rng.normal(size=len(a)))
    model = bpgpu.fit(noisy, "y", loss="quantile:0.95", **SETTINGS)
    assert model.account.stopping.targets["y"].r2 < 0
    assert not caplog.records


def test_negative_log_target_warns(caplog):
    frame = make_table(draw_prices, 200)
    bpgpu.fit(frame, "y", target_scaling="log", validation_data=frame.assign(y=-1.0), **SETTINGS)
    assert "'y' is log-scaled, but" in caplog.text


def test_poisson_loss_recovers_rate():
    model = bpgpu.fit(make_table(draw_counts, 3000), "y", loss="poisson", **QUICK_SETTINGS)
    test_frame = make_table(draw_counts, seed=1)
    assert np.median(np.abs(model.predict(test_frame) / np.exp(test_frame.a) - 1)) < 0.12


def test_binary_cross_entropy_accepts_multiple_targets(caplog):
    frame = make_table(lambda a, b, _: a > 0).astype(float).assign(z=lambda f: (f.b > 1) * 1)
    model = bpgpu.fit(frame, ["y", "z"], loss="binary_cross_entropy", **QUICK_SETTINGS)
    actual = model.predict(frame)
    assert 0 <= actual.min() < actual.max() <= 1
    assert (actual.round() == frame[["y", "z"]]).mean(axis=None) > 0.98
    assert not caplog.records


def test_loss_incompatible_with_target_raises():
    frame = make_table(lambda a, b, _: np.where(a > 0, "yes", "no"))
    assert bpgpu.fit(frame, "y", loss="bce", **SETTINGS).evaluate(frame).model.accuracy > 0.95
    with pytest.raises(bpgpu.InputError, match="does not apply to a classification target"):
        bpgpu.fit(frame, "y", loss="huber")
    for settings in {"loss": "poisson"}, {"loss": "bce"}, {"target_scaling": "log"}:
        with pytest.raises(bpgpu.InputError, match="target 'a' ranges from -"):
            bpgpu.fit(frame, "a", **settings)


def test_loss_is_stored_and_inherited(tmp_path):
    frame, path = make_table(draw_counts), tmp_path / "run.npz"
    model = bpgpu.fit(frame, "y", loss="poisson", checkpoint=path, **SETTINGS)
    model.save(tmp_path / "model.npz")
    derived_models = (
        bpgpu.fit(frame, start_from=tmp_path / "model.npz", epochs=2),
        bpgpu.fit(frame, resume=path, epochs=40),
        bpgpu.prune(model, frame, epochs=2).model,
    )
    assert [model.account.recipe.loss for model in derived_models] == ["poisson"] * 3


def test_search_ranks_by_requested_loss():
    frame = make_table(draw_smooth_target, 400)
    trials = bpgpu.search(frame, "y", [0, [16]], folds=2, loss="quantile:0.9", members=1, seed=0)
    assert [trial.hidden for trial in trials] == [(16,), ()]
    assert [trial.loss for trial in trials] == [trial.chosen_loss for trial in trials]
    assert 0.01 < trials[0].loss < trials[1].loss < 0.1


def test_log_target_predicts_in_original_units():
    model = bpgpu.fit(make_table(draw_prices), "y", target_scaling="log", **SETTINGS)
    test_frame = make_table(draw_prices, seed=1)
    actual, scores = model.predict(test_frame), model.evaluate(test_frame).model.targets["y"]
    assert np.median(np.abs(actual / test_frame.y - 1)) < 0.09
    assert scores.rms == pytest.approx(np.sqrt(np.mean((actual - test_frame.y) ** 2)))
    assert scores.coverage == pytest.approx(0.9, abs=0.06)
    assert np.median(model.spread(test_frame) / actual) < 0.05
    rows = test_frame[:5]
    upper, lower = (model.predict(rows.assign(a=rows.a + step)) for step in (1e-6, -1e-6))
    assert model.jacobian(rows)[:, 0, 0] == pytest.approx((upper - lower) / 2e-6, 1e-5)


@pytest.mark.parametrize("scaling", ["robust", "log"])
def test_counts_and_intervals_are_nonnegative(scaling):
    model = bpgpu.fit(make_table(draw_counts), "y", target_scaling=scaling, **SETTINGS)
    rows = make_table(draw_counts, seed=1) * 5
    assert model.predict(rows).min() == model.predict_interval(rows)[0].min() == 0
    assert not model.jacobian(rows)[model.predict(rows) == 0].any()


def test_binary_target_predictions_are_in_unit_interval():
    frame = make_table(lambda a, b, _: (a > b) * 1)
    model = bpgpu.fit(frame, "y", **QUICK_SETTINGS)
    for actual in model.predict(frame), np.array(model.predict_interval(frame)):
        assert (actual.min(), actual.max()) == (0, 1)


def test_decreasing_target_extrapolates_below_zero():
    frame = make_table(lambda a, b, _: 5 - a)
    shifted = make_table(lambda a, b, _: -3 - a).eval("a = a + 8")
    settings = SETTINGS | {"hidden": []}
    unbounded = bpgpu.fit(frame, "y", target_scaling="standard", **settings)
    continued = bpgpu.fit(
        pd.concat([frame, shifted]), start_from=bpgpu.fit(frame, "y", **settings), epochs=40
    )
    for model in unbounded, continued:
        assert model.predict(shifted) == pytest.approx(shifted.y, abs=0.1)


@pytest.mark.parametrize(
    ("value", "settings"),
    [(5000, {}), (1000, {}), (-1e12, {}), (5000, {"validation": 0.1, "hold_out": "last"})],
)
def test_target_outlier_is_reported_and_clipped(caplog, value, settings):
    frame, test_frame = make_table(draw_smooth_target), make_table(draw_smooth_target, seed=1)
    frame.loc[989, "y"] = value
    model = bpgpu.fit(frame, "y", **QUICK_SETTINGS, **settings)
    assert model.evaluate(test_frame).model.targets["y"].r2 > 0.97
    assert f"{value:g} in row 990 of" in caplog.text


def test_heavy_tails_have_no_outlier():
    rng = np.random.default_rng(0)
    for draw in (
        lambda: rng.lognormal(0, 2, 1000),
        lambda: rng.pareto(1.5, 1000),
        lambda: rng.standard_t(2, 1000),
        lambda: rng.lognormal(8, 1, 1000) * (rng.random(1000) < 0.05),
    ):
        assert all(find_inlier_bins(Histogram.from_values(draw())).all() for _ in range(100))


def compute_rmse(model, frame):
    return np.sqrt(np.mean((model.predict(frame) - frame.y) ** 2))


def test_scores_use_unclipped_targets(caplog):
    frame = make_table(draw_smooth_target, 400)
    frame.loc[7, "y"] = 5000
    model = bpgpu.fit(frame, "y", threads=1, **SETTINGS | {"members": 10})
    assert "training clips it" in caplog.text
    assert model.account.fitted.targets["y"].rms == pytest.approx(compute_rmse(model, frame), 1e-4)
    assert model.account.stopping.targets["y"].rms == pytest.approx(4900 / 20, 0.02)


def test_rare_targets_explained_by_category_are_learned():
    frame = make_table(draw_smooth_target, 2000)
    is_wholesale = frame.index % 333 == 5
    frame["channel"] = np.where(is_wholesale, "wholesale", "shop")
    frame["y"] += 7000 * is_wholesale
    model = bpgpu.fit(frame, "y", threads=1, **QUICK_SETTINGS)
    assert model.predict(frame[is_wholesale]).mean() == pytest.approx(7100, 0.05)


@pytest.mark.parametrize(
    "cells", [{"a": 600.0}, {"size": "huge"}, {"size": "large", "site": "north"}]
)
def test_outlier_with_unique_inputs_is_not_clipped(caplog, cells):
    frame = make_table(draw_smooth_target, 300)
    frame["size"] = np.where(frame.index % 3, "small", "large")
    frame["site"] = np.where(frame.index % 3 == 1, "north", "south")
    frame.loc[7, [*cells, "y"]] = [*cells.values(), 5000]
    shard = Shard(to_row_source(frame), ["y"], ColumnOptions())
    dataset = encode_dataset(shard, Recipe(seed=0), None)
    targets = dataset.encoding.head.decode_targets(dataset.samples.targets)
    assert targets.max() == pytest.approx(5000)
    assert "5000 in row 8 of the table. The inputs of that row are unique" in caplog.text


def test_zero_inflated_pareto_claims_keep_mean():
    def draw_claims(a, b, rng):
        has_claim = rng.random(len(a)) < 0.05 * np.exp(0.3 * a)
        return has_claim * 800 * (1 + rng.pareto(1.5, len(a)))

    frame = make_table(draw_claims, 2000)
    frame.loc[11, "y"] = 20 * frame.y.max()
    model = bpgpu.fit(frame, "y", hidden=[], validation=0, epochs=100, seed=0, threads=1)
    assert model.baselines[0].biases[0] == pytest.approx(0, abs=1e-6)
    assert model.encoding.targets[0].offset == pytest.approx(frame.y.mean())
    assert model.account.fitted.targets["y"].rms == pytest.approx(compute_rmse(model, frame), 1e-4)


@pytest.mark.parametrize(
    ("value", "scaling"), [(-273.15, "robust"), (0, "robust"), (9.81, "log"), (7, "qnet")]
)
def test_constant_target_is_predicted_exactly(tmp_path, value, scaling):
    frame = make_table(draw_smooth_target, 200).assign(z=value)
    bpgpu.fit(frame, ["y", "z"], target_scaling=scaling, **SETTINGS).save(tmp_path / "model.npz")
    model, rows = bpgpu.load(tmp_path / "model.npz"), frame * 3
    for actual in model.predict(rows), *model.predict_interval(rows):
        assert (np.asarray(actual)[:, 1] == value).all()
    assert not np.asarray(model.spread(rows))[:, 1].any()
    bpgpu.export_onnx(model, tmp_path / "model.onnx")
    session = pytest.importorskip("onnxruntime").InferenceSession(tmp_path / "model.onnx")
    inputs = {name: rows[[name]].to_numpy() for name in "ab"}
    assert (session.run(["predictions"], inputs)[0][:, 1] == value).all()


def test_constant_target_can_vary_after_warm_start():
    frame = make_table(draw_smooth_target, 200)
    initial = bpgpu.fit(frame.assign(y=100.0), "y", **SETTINGS)
    assert np.ptp(bpgpu.fit(frame, start_from=initial, epochs=5).predict(frame)) > 0
