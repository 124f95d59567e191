import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from sklearn.linear_model import LogisticRegression

import bpgpu
from bpgpu.automl.linear import LinearProblem
from bpgpu.cli.train_summary import format_summary
from bpgpu.metrics import ClassificationMetrics, RegressionMetrics, merge_metrics, ranking


def make_predictions(class_count, row_count=600):
    rng = np.random.default_rng(0)
    y_true = rng.integers(class_count, size=row_count)
    odds = np.exp(rng.normal(size=(row_count, class_count)) + np.eye(class_count)[y_true])
    probabilities = odds / odds.sum(axis=1, keepdims=True)
    probabilities[:50] = probabilities[50:100]
    return y_true, probabilities, rng.exponential(size=row_count)


def compute_scores(y_true, probabilities, weights, chunk_count):
    labels, accumulators = range(probabilities.shape[1]), []
    for rows in np.array_split(np.arange(len(y_true)), chunk_count):
        accumulators.append(ClassificationMetrics(labels, [*map(str, labels)]))
        accumulators[-1].update(
            y_true[rows], probabilities[rows], None if weights is None else weights[rows]
        )
    return merge_metrics(accumulators)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("class_count", [2, 4])
def test_class_scores_match_scikit_learn(class_count, weighted):
    y_true, probabilities, weights = make_predictions(class_count)
    kwargs = {"sample_weight": weights if weighted else None}
    scores = compute_scores(y_true, probabilities, kwargs["sample_weight"], 3)
    y_pred = probabilities.argmax(1)
    y_score = probabilities[:, 1] if class_count == 2 else probabilities
    assert scores.weighted == weighted
    assert scores.auc == pytest.approx(
        metrics.roc_auc_score(y_true, y_score, multi_class="ovr", **kwargs)
    )
    assert scores.average_precision == pytest.approx(
        metrics.average_precision_score(y_true, y_score, **kwargs)
    )
    assert scores.balanced_accuracy == pytest.approx(
        metrics.balanced_accuracy_score(y_true, y_pred, **kwargs)
    )
    assert scores.log_loss == pytest.approx(metrics.log_loss(y_true, probabilities, **kwargs))
    precision, recall, *_ = metrics.precision_recall_fscore_support(
        y_true, y_pred, average=None, **kwargs
    )
    assert [item.precision for item in scores.classes.values()] == pytest.approx(precision)
    assert [item.recall for item in scores.classes.values()] == pytest.approx(recall)


def test_rounded_rankings_are_independent_of_chunks(monkeypatch):
    monkeypatch.setattr(ranking, "MAX_BINS", 2000)
    y_true, probabilities, _ = make_predictions(2, 20_000)
    full = compute_scores(y_true, probabilities, None, 1)
    assert full.classes == compute_scores(y_true, probabilities, None, 7).classes
    assert full.auc == pytest.approx(metrics.roc_auc_score(y_true, probabilities[:, 1]), abs=1e-4)


def test_sample_weights_apply_to_every_score(cli, tmp_path):
    x = np.random.default_rng(0).normal(size=400)
    is_heavy = np.arange(400) % 4 == 0
    table = pd.DataFrame({"x": x, "w": np.where(is_heavy, 1, 1e-4), "y": np.where(is_heavy, x, -x)})
    model = bpgpu.fit(table, "y", weights=2, epochs=60, seed=0)
    actual, y_pred = model.evaluate(table), model.predict(table)
    r2 = metrics.r2_score(table.y, y_pred, sample_weight=table.w)
    assert actual.model.targets["y"].r2 == pytest.approx(r2) == model.account.fitted.targets["y"].r2
    assert model.evaluate(table[["y", "x", "w"]]) == actual
    assert model.evaluate(table[["x"]], table.y, weights=table.w) == actual
    trial = bpgpu.cross_validate(table, "y", 2, weights="w", epochs=60, seed=0)
    for scores in actual.linear, model.account.linear, model.account.stopping, trial.scores:
        assert scores.loss < 0.1
        assert "weighted" in str(scores)
    assert model.evaluate(table, weights=False) == model.evaluate(table[["x", "y"]]) != actual
    with pytest.raises(bpgpu.BpgpuError, match="weights must be >= 0, got -1"):
        model.evaluate(table, weights=-table.w)
    model.save(tmp_path / "model.npz")
    table.to_csv(tmp_path / "rows.csv", index=False)
    assert bpgpu.load(tmp_path / "model.npz").account.linear == model.account.linear
    assert cli("evaluate model.npz rows.csv --json").parse_json()["targets"]["y"][
        "r2"
    ] == pytest.approx(r2)
    assert not cli("evaluate model.npz rows.csv --unweighted --json").parse_json()["weighted"]


def test_class_weights_apply_to_every_score():
    x = np.random.default_rng(0).normal(size=(300, 2))
    table = pd.DataFrame({"x": x[:, 0], "y": np.where(x.sum(axis=1) > 1.6, "yes", "no")})
    fitted = bpgpu.Classifier(class_weight="balanced", epochs=20, random_state=0)
    model = fitted.fit(table[["x"]], table.y).model_
    balanced = pytest.approx(metrics.balanced_accuracy_score(table.y, model.predict(table)))
    actual = model.evaluate(table)
    assert actual.model.accuracy == balanced == model.account.fitted.accuracy
    assert fitted.score(table[["x"]], table.y) == balanced
    assert actual.constant.log_loss == pytest.approx(np.log(2))
    assert "rarest class, 'yes'" in "".join(format_summary(model, "model.npz"))


def test_logistic_baseline_converges():
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(300, 4))
    inputs = (inputs - inputs.mean(axis=0)) / inputs.std(axis=0)
    y_true = (inputs[:, :3] + 0.1 * rng.normal(size=(300, 3))).argmax(axis=1)
    problem = LinearProblem(inputs, np.eye(3)[y_true], np.ones(300), True)
    expected = LogisticRegression(alpha=problem.penalty, tol=1e-10).fit(inputs, y_true)
    assert problem.fit_model().weights[0] == pytest.approx(expected.coef_, abs=0.01)


@pytest.mark.parametrize("column_count", [60, 400])
def test_linear_baseline_does_not_overfit_noise(column_count):
    noise = np.random.default_rng(0).normal(size=(100, column_count))
    model = bpgpu.fit(noise, column_count, epochs=1, seed=0)
    assert 0.9 < model.account.linear.loss < 1.3


def test_summary_reports_better_linear_baseline(frame):
    for target, is_better in (2 * frame.p - frame.q, True), (frame.p**2, False):
        model = bpgpu.fit(frame[["p", "q"]].assign(y=target), "y", epochs=100, seed=0)
        assert (
            "linear regression does better" in "".join(format_summary(model, "model.npz"))
        ) == is_better


def test_linear_baseline_uses_time_split_and_selected_features():
    days = pd.date_range("2020-01-01", periods=300)
    step = np.arange(300) >= 270
    noise = np.random.default_rng(0).normal(size=(2, 300))
    table = pd.DataFrame({"day": days, "x": noise[0], "y": noise[0] + noise[1] + 3 * step})
    model = bpgpu.fit(table, "y", epochs=20, seed=0)
    assert model.account.linear.rows == model.account.stopping.rows < 300
    ignored = ~model.networks[0].masks[0].any(axis=0)
    assert ignored.any()
    assert not model.baselines[1].weights[0][:, ignored].any()


def test_mean_absolute_error_is_weighted():
    accumulator = RegressionMetrics(["y"], np.array([5.0]), np.array([10.0]), None)
    accumulator.update(np.array([[1.0], [2.0]]), np.array([[4.0], [1.0]]), np.array([1.0, 3.0]))
    assert accumulator.compute_scores().targets["y"].mae == pytest.approx(1.5)
