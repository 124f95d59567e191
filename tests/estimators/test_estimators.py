import pickle
import sys
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn import clone, config_context
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures, StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import bpgpu
from tests.fixtures.compare import get_parameters

SMALL_CONFIG = {"hidden": [8], "rule": "rprop", "epochs": 60, "members": 1, "random_state": 0}


EXPECTED_FAILURES = {
    f"check_sample_weight_equivalence_on_{kind}_data": (
        "Sample weights apply to the loss, but not to scaling or splitting."
    )
    for kind in ("dense", "sparse")
}


@parametrize_with_checks(
    [bpgpu.Regressor(**SMALL_CONFIG), bpgpu.Classifier(**SMALL_CONFIG)],
    expected_failed_checks=lambda _: EXPECTED_FAILURES,
)
def test_estimator_passes_sklearn_checks(estimator, check):
    check(estimator)


def test_classifier_works_in_pipeline_grid_search(class_frame):
    pipeline = make_pipeline(
        PolynomialFeatures(include_bias=False), bpgpu.Classifier(**SMALL_CONFIG)
    )
    grid = GridSearchCV(pipeline, {"classifier__epochs": [0, 60]}, cv=2)
    grid.fit(class_frame[["p", "q"]], class_frame.fruit)
    assert grid.best_params_ == {"classifier__epochs": 60}
    assert grid.best_score_ > 0.8


def test_pickle_and_save_preserve_predictions_on_mixed_frame(frame, tmp_path):
    inputs = frame.drop(columns="y").astype({"colour": "category"})
    inputs.loc[3, "p"] = inputs.loc[5, "colour"] = np.nan
    fitted = bpgpu.Regressor(**SMALL_CONFIG).fit(inputs, frame.y)
    assert fitted.score(inputs, frame.y) > 0.95
    fitted.save(tmp_path / "model.npz")
    for copy in pickle.loads(pickle.dumps(fitted)), bpgpu.load(tmp_path / "model.npz"):
        assert (copy.predict(inputs[["colour", "q", "p"]]) == fitted.predict(inputs)).all()


def test_estimator_and_cli_fit_identical_weights(frame, train):
    train(frame)
    fitted = bpgpu.Regressor(**SMALL_CONFIG).set_params(transfer="symmetric_tanh", epochs=150)
    fitted.fit(frame.drop(columns="y"), frame.y)
    assert (get_parameters(fitted.model_) == get_parameters(bpgpu.load("model.npz"))).all()


@pytest.mark.parametrize(
    "labels",
    [[10, 2], [False, True], ["NA", "none"], ["1.0", "1"], [" a", "a"], [-1.0, 3.0]],
    ids=str,
)
@pytest.mark.parametrize("container", [np.array, pd.Series, pd.Categorical])
def test_classifier_preserves_original_labels(labels, container, frame):
    y = container([labels[int(positive)] for positive in frame.p > 0])
    fitted = bpgpu.Classifier(**SMALL_CONFIG).fit(frame[["p"]], y)
    assert fitted.classes_.tolist() == sorted(labels)
    assert fitted.score(frame[["p"]], y) > 0.95


@pytest.mark.parametrize(
    "labels",
    [
        [-1, 2**63 + 1],
        [2**70, 2**70 + 1],
        [0.5, 1.5],
        [pd.Interval(0, 1), pd.Interval(1, 2)],
        [pd.Timestamp("2020-01-01"), pd.Timestamp("2021-01-01")],
    ],
    ids=str,
)
def test_classifier_preserves_large_and_non_numeric_labels(labels, frame):
    y = [labels[int(positive)] for positive in frame.p > 0]
    predictions = (
        bpgpu.Classifier(**SMALL_CONFIG).fit(frame[["p"]], y).predict(np.array([[-0.9], [0.9]]))
    )
    assert pd.Series(predictions).tolist() == labels


def test_classes_exclude_missing_targets_and_survive_warm_start(frame, class_frame):
    y = (frame.p > 0).astype(object).mask(frame.index == 0)
    assert bpgpu.Classifier(**SMALL_CONFIG).fit(frame[["p"]], y).classes_.tolist() == [False, True]
    inputs, names = class_frame[["p", "q"]], class_frame.fruit.to_numpy(str)
    first, mask = bpgpu.Classifier(**SMALL_CONFIG).fit(inputs, names), names != "apple"
    continued = bpgpu.Classifier().fit(
        inputs[mask], list(names[mask]), start_from=first.model_, epochs=1
    )
    assert continued.classes_.tolist() == ["apple", "fig", "pear"]


def test_fit_aligns_rows_by_position(frame):
    y = frame.y.set_axis(frame.index[::-1])
    assert (
        bpgpu.Regressor(**SMALL_CONFIG).fit(frame[["p", "q", "colour"]], y).score(frame, frame.y)
        > 0.95
    )


def test_fit_uses_explicit_validation_data(frame):
    inputs, y = frame[["p", "q"]].to_numpy(), frame.y.to_numpy()
    fitted = bpgpu.Regressor(**SMALL_CONFIG).fit(
        inputs[:90], y[:90], validation_data=(inputs[90:], y[90:])
    )
    training_log = fitted.model_.account
    assert (training_log.fitted.rows, training_log.stopping.rows) == (90, 30)


def fit_in_batches(estimator, X, y, batch_size, **kwargs):
    for start in range(0, len(X), batch_size):
        estimator.partial_fit(
            X[start : start + batch_size], y[start : start + batch_size], **kwargs
        )
        assert len(estimator.predict(X[:2])) == 2
    return estimator


def test_partial_fit_adds_new_classes():
    X = np.random.default_rng(0).uniform(-1, 1, (600, 2))
    y = np.array(["a", "b", "c"])[np.digitize(X[:, 0], [-0.3, 0.3])]
    order = np.argsort(y[:400], kind="stable")
    fitted = bpgpu.Classifier(random_state=0, class_weight={"c": 1.1})
    fit_in_batches(fitted, X[order], y[order], 20, classes=["a", "ab", "b"])
    assert fitted.classes_.tolist() == ["a", "ab", "b", "c"]
    assert not fitted.predict_proba(X)[:, 1].any()
    assert fitted.score(X[400:], y[400:]) > 0.93


def test_partial_fit_handles_new_categories_and_negative_targets():
    p = np.random.default_rng(0).uniform(0, 1, 400)
    X = pd.DataFrame({"p": p, "shop": ["a", "b"] * 165 + ["c"] * 70})
    y = p + X.shop.map({"a": 1, "b": 2, "c": -3})
    fitted = fit_in_batches(bpgpu.Regressor(random_state=0), X, y, 10)
    assert fitted.score(X, y) > 0.98
    assert len(fitted.loss_curve_) == 40
    with pytest.raises(ValueError, match="the first batch's columns"):
        fitted.partial_fit(X[["p"]], y)


def test_partial_fit_improves_beyond_replay_buffer_size(monkeypatch):
    monkeypatch.setattr("bpgpu.fitting.incremental.MAX_BUFFER_ROWS", 30)
    X = np.random.default_rng(0).uniform(-1, 1, (3000, 6))
    y = X[:, 0] * X[:, 1] + X[:, 2] * X[:, 3]
    fitted = bpgpu.Regressor(random_state=0).partial_fit(X[:100], y[:100])
    before = fitted.score(X, y)
    assert 1 - fit_in_batches(fitted, X, y, 100).score(X, y) < (1 - before) / 2


def test_partial_fit_preserves_weighted_ensemble_after_rejected_batch(class_frame):
    X, y = class_frame[["p", "q"]], class_frame.fruit
    fitted = bpgpu.Classifier(effort="quick", random_state=0).fit(X, y, groups=np.arange(len(X)))
    assert fitted.loss_curve_[-1] < fitted.loss_curve_[0]
    with pytest.raises(ValueError, match="not one of the classes 'apple', 'fig', 'pear'"):
        fitted.partial_fit(X[:1], ["plum"])
    before = fitted.predict_proba(X)
    assert 0 < abs(fitted.partial_fit(X[:1], y[:1]).predict_proba(X) - before).mean() < 0.02


@pytest.mark.parametrize("container", [np.array, pd.DataFrame, sparse.csr_array])
def test_multilabel_classifier_accepts_sparse_inputs(container):
    X = sparse.csr_array(np.random.default_rng(0).uniform(-1, 1, (200, 3)).clip(0))
    y = X.toarray() > [0.2, 0.5, 2]
    for method in "fit", "partial_fit":
        fitted = getattr(bpgpu.Classifier(**SMALL_CONFIG), method)(X, container(y))
        assert (fitted.predict(X) == y).all(axis=1).mean() == fitted.score(X, container(y)) > 0.9


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_multilabel_classifier_rejects_class_weight(method):
    with pytest.raises(ValueError, match="class_weight must be None for a multi-label y"):
        getattr(bpgpu.Classifier(class_weight="balanced"), method)(np.eye(3), np.eye(3))


def test_predict_interval_error_names_partial_fit(frame):
    X, y = frame[["p"]], frame.y
    fitted = bpgpu.Regressor(**SMALL_CONFIG).fit(X, y).partial_fit(X[:1], y[:1])
    with pytest.raises(ValueError, match="updated by partial_fit"):
        fitted.predict_interval(X)


def test_oversized_sparse_matrix_is_rejected():
    with pytest.raises(ValueError, match="GiB"):
        bpgpu.Regressor().fit(sparse.coo_array((10**7, 10**5)), np.zeros(1))


def test_verbose_redraws_progress_bar_in_notebook(frame, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "ipykernel", sys)
    monkeypatch.setattr("bpgpu.training.progress_bar.REDRAW_SECONDS", 0)
    fitted = bpgpu.Regressor(**SMALL_CONFIG, verbose=True)
    fitted.fit(frame[["p"]], frame.y, callback=lambda progress: progress.epoch == 30)
    (line,) = capsys.readouterr().out.split("\n")[:-1]
    assert "\rEpoch 30/60 [########        ]" in line
    assert fitted.n_iter_ == 30


@pytest.mark.parametrize("kind", [list, set, tuple, np.array])
@pytest.mark.parametrize("container", [list, pd.Series])
@pytest.mark.parametrize("last", [["a"], ["a", "c"]])
def test_classifier_rejects_label_lists(kind, container, last):
    with pytest.raises(bpgpu.InputError, match="MultiLabelBinarizer"):
        bpgpu.Classifier().fit(np.eye(4), container([kind(["a", "b"]), kind(last)] * 2))


def test_partial_fit_rejects_mixed_label_types_without_state_change():
    X, classifier = np.eye(4), bpgpu.Classifier(**SMALL_CONFIG, backend="reference")
    with pytest.raises(bpgpu.InputError, match="labels of one type"):
        classifier.partial_fit(X, [0, 1, 0, 1], classes=["0", "1"])
    assert not classifier.__sklearn_is_fitted__()
    before = pickle.dumps(classifier.partial_fit(X, [0, 1, 0, 1]))
    with pytest.raises(bpgpu.InputError, match="labels of one type"):
        classifier.partial_fit(X, list("abab"))
    assert pickle.dumps(classifier) == before


def test_subclass_with_custom_parameters_can_be_cloned(frame):
    class SingleLayerRegressor(bpgpu.Regressor):
        def __init__(self, width=3):
            self.width = width
            super().__init__(**SMALL_CONFIG | {"hidden": [width]})

    for method in "fit", "partial_fit":
        fitted = getattr(clone(SingleLayerRegressor(5)), method)(frame[["p"]], frame.y)
        assert fitted.model_.networks[0].layers == [1, 5, 1]


def test_pipeline_routes_and_transforms_validation_data(frame):
    X, y = frame[["p", "q"]].to_numpy(), frame.y.to_numpy()
    scaled = StandardScaler().fit(X[:90]).transform(X)
    expected = bpgpu.Regressor(**SMALL_CONFIG).fit(
        scaled[:90], y[:90], validation_data=(scaled[90:], y[90:])
    )
    with config_context(enable_metadata_routing=True):
        estimator = bpgpu.Regressor(**SMALL_CONFIG)
        estimator.set_fit_request(X_val=True, y_val=True, validation_data=True)
        pipeline = make_pipeline(StandardScaler(), estimator, transform_input=["X_val"])
        for metadata in (
            {"X_val": X[90:], "y_val": y[90:]},
            {"validation_data": (scaled[90:], y[90:])},
        ):
            pipeline.fit(X[:90], y[:90], **metadata)
            np.testing.assert_array_equal(pipeline.predict(X), expected.predict(scaled))
    with pytest.raises(bpgpu.InputError, match="both X_val and y_val"):
        estimator.fit(X, y, X_val=X)


def test_predict_log_proba_includes_declared_classes(frame):
    X = frame[["p"]]
    fitted = bpgpu.Classifier(**SMALL_CONFIG).partial_fit(X, (frame.p > 0) * 2, classes=[0, 1, 2])
    np.testing.assert_allclose(np.exp(fitted.predict_log_proba(X)), fitted.predict_proba(X))
    assert set(fitted.predict(X)) == {0, 2}


@pytest.mark.parametrize("threshold", [None, 0.2])
@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_saved_multilabel_model_preserves_threshold(frame, tmp_path, threshold, method):
    X = frame[["p", "q"]]
    y = (X > 0).astype(int).add_prefix("is_")
    fitted = bpgpu.Classifier(**SMALL_CONFIG | {"epochs": 6}, threshold=threshold)
    getattr(fitted, method)(X, y).partial_fit(X[:9], y[:9]).save(tmp_path / "model.npz")
    loaded = bpgpu.load(tmp_path / "model.npz")
    assert loaded.threshold == (threshold or 0.5)
    np.testing.assert_array_equal(loaded.predict(X), fitted.predict(X))
    np.testing.assert_array_equal(loaded.predict_proba(X), fitted.predict_proba(X))
    np.testing.assert_array_equal(loaded.predict_frame(X), fitted.predict(X))
    assert bpgpu.fit(X.join(y), start_from=loaded, epochs=1).threshold == loaded.threshold
    fitted.set_params(threshold=0.7).save(tmp_path / "model.npz")
    for model in bpgpu.load(tmp_path / "model.npz"), loaded.with_threshold(0.7):
        np.testing.assert_array_equal(model.predict(X), fitted.predict(X))


@pytest.mark.parametrize("has_groups", [(True, True), (True, False), (False, True)])
def test_groups_preserve_array_column_indices(frame, has_groups):
    X, y = frame[["p", "q"]].to_numpy(), frame.y.to_numpy()
    first, second = (np.arange(len(X)) // 4 if flag else None for flag in has_groups)
    fitted = bpgpu.Regressor(**SMALL_CONFIG).fit(X, y, groups=first, validation_data=(X[:9], y[:9]))
    assert fitted.model_.evaluate(X, y).model.rows == len(X)
    assert fitted.model_.evaluate(np.c_[X, y]).model.rows == len(X)
    continued = bpgpu.Regressor(epochs=1).fit(X, y, groups=second, start_from=fitted.model_)
    assert (continued.model_.account.recipe.group is not None) == has_groups[1]
    assert fitted.partial_fit(X, y, groups=second).score(X, y) > 0.7


def test_predict_with_many_classes_has_bounded_memory(monkeypatch):
    monkeypatch.setattr("bpgpu.model.model._CHUNK_VALUE_COUNT", 20_000)
    X, y = np.random.default_rng(0).normal(size=(10_000, 2)), np.arange(10_000) % 200
    fitted = bpgpu.Classifier(**SMALL_CONFIG | {"epochs": 1}).fit(X[:600], y[:600])
    expected = fitted.predict_proba(X).argmax(axis=1)
    for predict in fitted.predict, fitted.model_.predict, fitted.model_.predict_frame:
        tracemalloc.start()
        try:
            labels, peak_bytes = predict(X), tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        np.testing.assert_array_equal(np.ravel(labels), expected)
        assert peak_bytes < len(X) * 200
    assert fitted.model_.evaluate(X, y).model.accuracy == pytest.approx((expected == y).mean())
