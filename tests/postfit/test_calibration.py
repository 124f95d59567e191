"""Calibration of prediction intervals and of the decision threshold."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import balanced_accuracy_score, f1_score

import bpgpu
from bpgpu.model.intervals import ScaleNetwork
from bpgpu.postfit.calibration import _compute_conformal_quantiles
from bpgpu.postfit.group_coverage import Groups, correct_groups

QUICK = {"hidden": 8, "epochs": 30, "seed": 0}


def make_noisy_table(row_count, seed=0):
    """Return a table whose noise standard deviation rises from 0.1 to 1 with `b`."""
    rng = np.random.default_rng(seed)
    a, b = rng.random((2, row_count))
    return pd.DataFrame({"a": a, "b": b, "y": 5 * a + (0.1 + 0.9 * b) * rng.normal(size=row_count)})


def make_imbalanced_table(row_count, seed=0):
    table = make_noisy_table(row_count, seed)
    return table.assign(y=np.where(table.y + 3 * np.sin(99 * table.b) > 6, "yes", "no"))


@pytest.fixture(scope="module")
def model():
    return bpgpu.fit(make_noisy_table(3000), "y", **QUICK)


@pytest.mark.parametrize("level", [0.5, 0.9])
def test_intervals_cover_heteroscedastic_noise(model, level):
    test = make_noisy_table(9000, 1)
    covered = test.y.between(*model.predict_interval(test, level))
    assert covered.mean() == pytest.approx(level, abs=0.03)
    np.testing.assert_allclose(
        covered.groupby(pd.qcut(test.b, 3).cat.codes).mean(), level, atol=0.1
    )


def test_evaluation_and_report_show_coverage(model, tmp_path):
    test = make_noisy_table(500, 1)
    covered = test.y.between(*model.predict_interval(test))
    scores = model.evaluate(test, weights=test.b).model.targets["y"]
    assert scores.coverage == pytest.approx(np.average(covered, weights=test.b))
    bpgpu.write_report(model, test, tmp_path / "r.html")
    assert f"cover {covered.mean():.1%}" in (tmp_path / "r.html").read_text("utf-8")


def test_quantiles_are_order_statistics():
    ratios = np.arange(19.0, 0, -1)[:, None]
    assert _compute_conformal_quantiles(ratios, np.ones(19)).ravel().tolist() == [*range(1, 20)]


def test_outlying_inputs_have_bounded_width(model):
    inlier_widths = np.ptp(model.predict_interval(make_noisy_table(500)), axis=0)
    outlier_widths = np.ptp(
        model.predict_interval({"a": [1e6, -1e6, 0, 0], "b": [0, 0, 1e6, -1e6]}), axis=0
    )
    assert (outlier_widths > inlier_widths.min() / 3).all()
    assert (outlier_widths < inlier_widths.max() * 5).all()


def test_coverage_uses_sample_weights():
    table = make_noisy_table(2000)
    table.loc[::2, "y"] += np.random.default_rng(2).normal(0, 20, 1000)
    model = bpgpu.fit(table, "y", weights=np.tile([1e-4, 1], 1000), **QUICK)
    test = make_noisy_table(4000, 1)
    assert test.y.between(*model.predict_interval(test)).mean() == pytest.approx(0.9, abs=0.04)


def test_intervals_round_trip_through_file(model, tmp_path):
    test = make_noisy_table(5, 1)
    model.save(tmp_path / "m.npz")
    frame = bpgpu.load(tmp_path / "m.npz").predict_frame(test, interval=0.8)
    np.testing.assert_array_equal(frame[["y low", "y high"]].T, model.predict_interval(test, 0.8))


def test_interval_width_is_per_target():
    table = make_noisy_table(300)
    targets = pd.DataFrame({"y": table.y, "z": 1e9 + 1000 * table.pop("y"), "constant": 3.0})
    regressor = bpgpu.Regressor(8, epochs=30, random_state=0).fit(table, targets)
    y, z, constant = np.ptp(regressor.predict_interval(table), axis=0).mean(axis=0)
    assert z / y == pytest.approx(1000, rel=0.2)
    assert constant < y


def test_unavailable_intervals_raise(model):
    table = make_noisy_table(60)
    for candidate, level, message in [
        (model, 90, "below 1"),
        (bpgpu.fit(table, "y", **QUICK), 0.99, "more rows"),
        (model.with_networks(model.networks), 0.9, "edited"),
        (bpgpu.fit(table, "y", validation=0, **QUICK), 0.9, "validation fraction"),
        (bpgpu.fit(make_imbalanced_table(200), "y", **QUICK), 0.9, "got 'classification'"),
    ]:
        with pytest.raises(bpgpu.BpgpuError, match=message):
            candidate.predict_interval(table, level)


def test_threshold_is_saved_and_applied(tmp_path):
    table = make_imbalanced_table(600)
    default = bpgpu.fit(table, "y", **QUICK)
    default.with_threshold(0.1).save(tmp_path / "m.npz")
    expected = np.where(default.predict_proba(table)[:, 1] >= 0.1, "yes", "no")
    assert (expected != default.predict(table)).any()
    for model in bpgpu.load(tmp_path / "m.npz"), bpgpu.fit(table, "y", threshold=0.1, **QUICK):
        assert (model.predict(table) == expected).all()
        assert model.evaluate(table).model.accuracy == pytest.approx((expected == table.y).mean())
        assert (model.with_threshold(None).predict(table) == default.predict(table)).all()


@pytest.mark.parametrize(
    ("metric", "score"), [("balanced", balanced_accuracy_score), ("f1", f1_score)]
)
def test_tuned_threshold_is_optimal_on_validation_rows(metric, score):
    table, validation = make_imbalanced_table(600), make_imbalanced_table(200, 1)
    y, y_true = table.pop("y") == "yes", validation.pop("y") == "yes"
    classifier = bpgpu.Classifier(8, epochs=30, random_state=0, threshold=metric)
    classifier.fit(table, y, validation_data=(validation, y_true))
    probabilities = classifier.predict_proba(validation)[:, 1]
    best = max(score(y_true, probabilities >= item) for item in probabilities)
    assert score(y_true, classifier.predict(validation)) == pytest.approx(best)


@pytest.mark.parametrize("threshold", [0.05, "balanced"])
def test_cross_validation_uses_threshold(threshold):
    default, lowered = (
        bpgpu.cross_validate(make_imbalanced_table(600), "y", 2, threshold=item, **QUICK).scores
        for item in (None, threshold)
    )
    assert lowered.log_loss == default.log_loss
    assert lowered.classes["yes"].recall > default.classes["yes"].recall


@pytest.mark.parametrize(
    ("table", "settings", "message"),
    [
        (make_noisy_table(60), {"threshold": 0.3}, "two classes"),
        (make_imbalanced_table(200), {"threshold": 30}, "below 1"),
        (make_imbalanced_table(200), {"threshold": "best"}, "balanced"),
        (
            make_imbalanced_table(200),
            {"threshold": "f1", "validation": 0},
            "requires validation rows",
        ),
    ],
)
def test_invalid_threshold_raises(table, settings, message):
    with pytest.raises(bpgpu.BpgpuError, match=message):
        bpgpu.fit(table, "y", **settings)


def test_intervals_widen_past_last_time_of_nonlinear_trend():
    day = np.arange(900)
    y = day / 30 + (day / 200) ** 2 + 0.1 * np.random.default_rng(0).normal(size=900)
    table = pd.DataFrame({"day": day, "y": y})
    model = bpgpu.fit(table[:600], "y", time="day", seed=0)
    low, high = model.predict_interval(table)
    assert (high - low)[-1] > 3 * (high - low)[600]
    assert (high - low)[600] < 1.2 * (high - low)[550]


def make_orders(row_count, seed):
    """Return orders whose noise is proportional to a price that spans two orders of magnitude."""
    rng = np.random.default_rng(seed)
    price = rng.choice([6.0, 30.0, 150.0, 900.0], row_count, p=[0.45, 0.3, 0.15, 0.1])
    count = rng.integers(3, 15, row_count)
    total = price * count * rng.lognormal(0, 0.12, row_count)
    return pd.DataFrame({"price": price, "count": count, "y": total})


def test_intervals_cover_each_price():
    model, test = bpgpu.fit(make_orders(1500, 0), "y", seed=0, threads=1), make_orders(6000, 1)
    is_covered = test.y.between(*model.predict_interval(test, 0.9))
    assert is_covered.groupby(test.price).mean().min() >= 0.8
    assert is_covered.mean() <= 0.96


def test_group_corrections_are_in_scale_network():
    rng = np.random.default_rng(0)
    features, weights = rng.random((2000, 3)), np.ones(2000)
    is_noisy = (features[:, 1] > 0.4) & (features[:, 1] < 0.6)
    errors = np.abs(rng.normal(size=(2000, 1))) * np.where(is_noisy, 5, 1)[:, None]
    unit_scale = ScaleNetwork(*map(np.zeros, [(1, 3), 1, (1, 1), 1]), np.array([[-9.0], [0.0]]))
    for method in Groups.correct_mean, Groups.correct_undercoverage:
        scale, ratios = correct_groups(features, weights, [], unit_scale, errors, method)
        np.testing.assert_allclose(errors / scale(features), ratios)
        assert (ratios[is_noisy] <= np.quantile(ratios, 0.9)).mean() > 0.8
        unchanged, _ = correct_groups(features[:, ::-1], weights, [1], unit_scale, errors, method)
        assert not unchanged.hidden_weights[:, 1].any()
