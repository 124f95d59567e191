"""Benchmark each estimator feature against its scikit-learn equivalent.

Both use one hidden layer of 100 units and 20 epochs with a batch size of 200, so the work is
comparable. test_estimators.py benchmarks the default settings.
"""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.neural_network import MLPClassifier, MLPRegressor

import bpgpu
from bench.tables import make_mlp_pipeline, make_synthetic_table

pytestmark = [
    pytest.mark.filterwarnings("ignore:Stochastic Optimizer"),
    pytest.mark.parametrize("implementation", ["bpgpu", "scikit-learn"]),
    pytest.mark.parametrize("row_count", [700, 70_000]),
]
BPGPU_SETTINGS = {"hidden": 100, "members": 1, "epochs": 20, "batch_size": 200, "random_state": 0}
SKLEARN_SETTINGS = {"max_iter": 20, "n_iter_no_change": 20, "early_stopping": True}


def make_numeric_data(row_count):
    table = make_synthetic_table(row_count).to_numpy(np.float32)
    table = (table - table.mean(axis=0)) / table.std(axis=0)
    return table[:, :-1].copy(), table[:, -1].copy()


def make_regressor(implementation, **settings):
    is_bpgpu = implementation == "bpgpu"
    return (
        bpgpu.Regressor(**BPGPU_SETTINGS, **settings)
        if is_bpgpu
        else MLPRegressor(**SKLEARN_SETTINGS, **settings)
    )


def make_frame_regressor(implementation, inputs):
    return (
        make_regressor(implementation)
        if implementation == "bpgpu"
        else make_mlp_pipeline(inputs, False, **SKLEARN_SETTINGS)
    )


def test_fit_frame(timer, row_count, implementation):
    inputs = make_synthetic_table(row_count, True).drop(columns="y")
    y = make_synthetic_table(row_count, True).y
    model = make_frame_regressor(implementation, inputs)
    timer(f"fit, {row_count:,} rows", implementation, lambda: model.fit(inputs, y))


def test_predict_frame(timer, row_count, implementation):
    inputs = make_synthetic_table(10 * row_count, True).drop(columns="y")
    y = make_synthetic_table(10 * row_count, True).y
    model = make_frame_regressor(implementation, inputs).fit(inputs[:700], y[:700])
    timer(f"predict, {len(inputs):,} rows", implementation, lambda: model.predict(inputs))


def test_fit_poisson_loss(timer, row_count, implementation):
    (inputs, y) = make_numeric_data(row_count)
    model = make_regressor(implementation, loss="poisson")
    counts = np.random.default_rng(0).poisson(np.exp(y))
    timer(f"Poisson loss, {row_count:,} rows", implementation, lambda: model.fit(inputs, counts))


def test_fit_sparse_inputs(timer, row_count, implementation):
    inputs = sparse.random_array(
        (row_count, 400), density=0.02, format="csr", rng=0, dtype=np.float32
    )
    y, model = inputs @ np.sin(np.arange(400)), make_regressor(implementation)
    timer(
        f"400 sparse columns, {row_count:,} rows", implementation, lambda: model.fit(inputs, y), 2
    )


def test_fit_multilabel(timer, row_count, implementation):
    inputs = make_numeric_data(row_count)[0]
    labels = (inputs[:, :6] * inputs[:, 6:] > 0).astype(int)
    model = (
        bpgpu.Classifier(**BPGPU_SETTINGS)
        if implementation == "bpgpu"
        else MLPClassifier(**SKLEARN_SETTINGS)
    )
    timer(f"six labels, {row_count:,} rows", implementation, lambda: model.fit(inputs, labels))


def test_fit_with_groups(timer, row_count, implementation):
    (inputs, y) = make_numeric_data(row_count)
    groups = np.arange(row_count) // 7
    model = make_regressor(implementation)
    fit_params = {"groups": groups} if implementation == "bpgpu" else {}
    case = f"groups (the peer has none), {row_count:,} rows"
    timer(case, implementation, lambda: model.fit(inputs, y, **fit_params))


def test_fit_with_time_column(timer, row_count, implementation):
    inputs, y = make_synthetic_table(row_count).drop(columns="y"), make_synthetic_table(row_count).y
    model = make_frame_regressor(implementation, inputs)
    if implementation == "bpgpu":
        inputs = inputs.assign(when=pd.date_range("2020", periods=row_count, freq="h"))
    timer(
        f"by time (the peer has none), {row_count:,} rows",
        implementation,
        lambda: model.fit(inputs, y),
    )


def test_partial_fit(timer, row_count, implementation):
    inputs, y = make_numeric_data(row_count)

    def fit_batches():
        model = make_regressor(implementation) if implementation == "bpgpu" else MLPRegressor()
        for batch in np.array_split(np.arange(row_count), 35):
            model.partial_fit(inputs[batch], y[batch])

    timer(f"partial_fit, 35 batches of {row_count // 35:,}", implementation, fit_batches, 2)


def test_predict_interval(timer, row_count, implementation):
    (inputs, y), test_inputs = make_numeric_data(700), make_numeric_data(10 * row_count)[0]
    model = make_regressor(implementation).fit(inputs, y)
    run = model.predict_interval if implementation == "bpgpu" else model.predict
    timer(
        f"intervals (the peer only predicts), {len(test_inputs):,} rows",
        implementation,
        lambda: run(test_inputs),
    )
