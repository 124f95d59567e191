"""`partial_fit`: the line search, and the same handling of weights and groups as `fit`."""

import numpy as np
import pandas as pd
import pytest

import bpgpu
from bpgpu.data.table import GROUP_COLUMN

SETTINGS = {"hidden": 8, "epochs": 30, "members": 1, "threads": 1, "random_state": 0}
X = np.random.default_rng(0).uniform(-1, 1, (600, 2))
NOISE = np.random.default_rng(1).normal(size=600)
LABELS = (X[:, 0] + 0.5 * NOISE > 0.6).astype(int)


def compute_rmse(estimator, inputs, targets):
    return np.sqrt(np.mean((estimator.predict(inputs) - targets) ** 2))


@pytest.mark.parametrize("batch_size", [1, 10, 100])
def test_noiseless_batches_preserve_accuracy(batch_size):
    y = np.tanh(X[:, 0] - X[:, 1]) + X[:, 1] ** 2 / 4
    fitted = bpgpu.Regressor(**SETTINGS | {"rule": "lm", "epochs": 100}).fit(X[:200], y[:200])
    initial_rmse = compute_rmse(fitted, X[500:], y[500:])
    assert initial_rmse < 1e-4
    for rows in np.arange(200, 200 + 3 * batch_size).reshape(3, -1):
        fitted.partial_fit(X[rows], y[rows])
        assert compute_rmse(fitted, X[500:], y[500:]) < 1.2 * initial_rmse


def test_batches_after_fit_track_shifted_target():
    y = X.sum(axis=1)
    fitted = bpgpu.Regressor(**SETTINGS).fit(X[:200], y[:200])
    for _ in range(25):
        fitted.partial_fit(X[200:], y[200:] + 0.3)
    assert compute_rmse(fitted, X, y + 0.3) < 0.1


@pytest.mark.parametrize("initial_targets", [np.abs(X[:, 0]), np.zeros(600)])
def test_batches_after_fit_widen_target_bounds(initial_targets):
    fitted = bpgpu.Regressor(**SETTINGS).fit(X, initial_targets)
    assert fitted.predict(X).min() >= 0
    for _ in range(10):
        fitted.partial_fit(X, initial_targets - 1)
    assert fitted.predict(X).min() < 0


def test_history_records_weighted_errors_before_update():
    weights, fitted = 1 + np.arange(600) % 3, bpgpu.Classifier(**SETTINGS).fit(X, LABELS)
    probabilities = fitted.predict_proba(X)[np.arange(600), LABELS]
    account = fitted.partial_fit(X, LABELS, sample_weight=weights).model_.account
    history = account.members[0].history
    assert history.loss == pytest.approx([np.average(-np.log(probabilities), weights=weights)])
    assert history.rms**2 == pytest.approx([np.average((1 - probabilities) ** 2, weights=weights)])
    assert (account.origin, account.stopping, account.fitted.rows) == ("continued", None, 600)


def test_batch_preserves_masks():
    fitted = bpgpu.Regressor(**SETTINGS).fit(X, X[:, 0])
    network = fitted.model_.networks[0].copy()
    network.masks[0][:, 1] = False
    fitted.fit(X, X[:, 0], start_from=fitted.model_.with_networks([network]))
    initial = fitted.model_.networks[0]
    (updated,) = fitted.partial_fit(X, X.sum(axis=1) + 0.5).model_.networks
    np.testing.assert_array_equal(updated.masks[0], network.masks[0])
    assert (updated.weights[0] != initial.weights[0]).any(axis=0).tolist() == [True, False]


def test_divergence_leaves_state_unchanged():
    fitted = bpgpu.Regressor(**SETTINGS).fit(X, X[:, 0])
    initial = fitted.model_
    with pytest.raises(bpgpu.DivergenceError):
        fitted.set_params(weight_decay=1e30).partial_fit(X, X[:, 0])
    assert fitted.model_ is initial


def test_batch_keeps_input_encoding_and_baselines():
    inputs = pd.DataFrame({"x": X[:, 0], "shop": [f"s{index % 120}" for index in range(600)]})
    y = X[:, 0] + np.arange(600) % 120 / 60
    fitted = bpgpu.Regressor(**SETTINGS).fit(inputs, y)
    initial = fitted.model_
    fitted.partial_fit(inputs[119::120], y[119::120])
    assert fitted.model_.encoding.inputs == initial.encoding.inputs
    assert fitted.model_.evaluate(inputs, y).linear == initial.evaluate(inputs, y).linear


@pytest.mark.parametrize(
    ("class_weight", "y"),
    [
        ({"1": 4}, LABELS),
        ({1.0: 4}, LABELS.astype(str)),
        ({"true": 4}, LABELS == 1),
        ({" SPAM": 4}, np.where(LABELS, "spam", "ham")),
        ("balanced", LABELS),
    ],
)
def test_class_weights_match_fit(class_weight, y):
    fitted = bpgpu.Classifier(class_weight=class_weight, **SETTINGS).fit(X, y)
    streamed = bpgpu.Classifier(class_weight=class_weight, **SETTINGS).partial_fit(X, y)
    np.testing.assert_array_equal(streamed.predict_proba(X), fitted.predict_proba(X))
    expected, rows = fitted.model_.account.class_factors, np.flatnonzero(LABELS)[:3]
    assert fitted.partial_fit(X[rows], y[rows]).model_.account.class_factors == expected
    streamed.partial_fit(X[rows], y[rows])
    assert streamed.model_.account.class_factors == pytest.approx(expected, rel=0.03)


def test_class_weight_for_unseen_label_warns(info_log):
    bpgpu.Classifier(class_weight={"typo": 4}, **SETTINGS).partial_fit(X, LABELS)
    assert "class_weight has keys in no batch's y so far: 'typo'" in info_log.text


@pytest.mark.parametrize("is_column", [False, True])
def test_sample_weights_match_fit(is_column):
    weights, inputs = np.arange(600) % 3, pd.DataFrame(X, columns=["a", "b"])
    y = np.where(weights == 0, 7, LABELS)
    inputs, sample_weight = (inputs.assign(w=weights), "w") if is_column else (inputs, weights)
    fitted = bpgpu.Classifier(**SETTINGS).fit(inputs, y, sample_weight)
    streamed = bpgpu.Classifier(**SETTINGS).partial_fit(inputs, y, sample_weight=sample_weight)
    expected = fitted.predict_proba(inputs)
    np.testing.assert_array_equal(streamed.predict_proba(inputs), expected)
    for estimator in fitted, streamed:
        estimator.partial_fit(
            inputs[::3], y[::3], sample_weight=None if is_column else weights[::3]
        )
        np.testing.assert_array_equal(estimator.predict_proba(inputs), expected)
        assert estimator.classes_.tolist() == [0, 1]


def test_groups_match_fit():
    y, groups = X[:, 0] + NOISE, np.array([f"site {index // 60}" for index in range(600)])
    fitted = bpgpu.Regressor(**SETTINGS).fit(X, y, groups=groups)
    streamed = bpgpu.Regressor(**SETTINGS).partial_fit(X, y, groups=groups)
    np.testing.assert_array_equal(streamed.predict(X), fitted.predict(X))


def test_group_can_span_batches():
    y, groups = X[:, 0] + NOISE, np.arange(600) // 100
    streamed = bpgpu.Regressor(**SETTINGS)
    for rows in slice(60), slice(60, 300):
        streamed.partial_fit(X[rows], y[rows], groups=groups[rows])
    account = streamed.model_.account
    assert (account.recipe.group, account.stopping.rows) == (GROUP_COLUMN, 100)
    assert streamed.partial_fit(X[300:], y[300:]).model_.account.fitted.rows == 600
