"""Benchmark the table API: reading, fitting, prediction, saving, analysis, reports and export."""

import pickle
from functools import cache

import numpy as np
import pandas as pd
import pytest
from sklearn.inspection import partial_dependence, permutation_importance
from sklearn.model_selection import cross_val_score
from sklearn.neural_network import MLPRegressor

import bpgpu
from bench.tables import make_mlp_pipeline, make_synthetic_table

IMPLEMENTATIONS = ["bpgpu", "scikit-learn"]


def make_xy(row_count, mixed=True):
    frame = make_synthetic_table(row_count, mixed)
    return frame.drop(columns="y"), frame["y"]


def make_estimator(implementation, inputs):
    return (
        bpgpu.Regressor(random_state=0)
        if implementation == "bpgpu"
        else make_mlp_pipeline(inputs, False)
    )


@cache
def get_fitted_estimator(implementation):
    inputs, y = make_xy(10_000)
    return make_estimator(implementation, inputs).fit(inputs, y)


@pytest.mark.parametrize("implementation", ["bpgpu", "pandas.read_csv alone"])
@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize("row_count", [100_000, 1_000_000])
def test_read_csv(timer, tmp_path, row_count, mixed, implementation):
    from bpgpu.dataset.dataset import encode_dataset
    from bpgpu.dataset.shard import Shard
    from bpgpu.fitting.fit import to_row_source
    from bpgpu.model.config import Settings

    path, (config, options, *_) = tmp_path / "table.csv", Settings.from_keywords({"seed": 0})
    make_synthetic_table(row_count, mixed).to_csv(path, index=False)

    def read_and_encode():
        return encode_dataset(Shard(to_row_source(path), ["y"], options), config, None)

    case = f"CSV to patterns, {row_count:,} rows" + " with labels and gaps" * mixed
    timer(
        case,
        implementation,
        read_and_encode if implementation == "bpgpu" else lambda: pd.read_csv(path),
        5,
    )


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("row_count", [300, 3000, 10_000, 100_000])
def test_default_fit(timer, row_count, implementation):
    inputs, y = make_xy(row_count)
    timer(
        f"default fit, {row_count:,} rows",
        implementation,
        lambda: make_estimator(implementation, inputs).fit(inputs, y),
        2,
    )


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_cross_validation(timer, implementation):
    inputs, y = make_xy(10_000)
    runs = {
        "bpgpu": lambda: bpgpu.cross_validate(make_synthetic_table(10_000, True), "y", seed=0),
        "scikit-learn": lambda: cross_val_score(
            make_estimator(implementation, inputs), inputs, y, n_jobs=-1
        ),
    }
    timer("5-fold cross-validation, 10,000 rows", implementation, runs[implementation], 1)


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("row_count", [1, 1_000_000])
def test_predict_frame(timer, row_count, implementation):
    inputs = make_xy(max(row_count, 300))[0][:row_count]
    model = get_fitted_estimator(implementation)
    iterations = 200 if row_count == 1 else 1
    timer(
        f"predict, DataFrame of {row_count:,}",
        implementation,
        lambda: model.predict(inputs),
        5,
        iterations,
    )


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("row_count", [1000, 10_000])
def test_predict_one_array_row(timer, row_count, implementation):
    inputs, y = (np.asarray(array) for array in make_xy(row_count, mixed=False))
    model = bpgpu.Regressor(epochs=5) if implementation == "bpgpu" else MLPRegressor(max_iter=5)
    model, row = model.fit(inputs, y), inputs[:1]
    timer(
        f"predict, one array row, fitted on {row_count:,}",
        implementation,
        lambda: model.predict(row),
        7,
        1000,
    )


@pytest.mark.parametrize("implementation", ["bpgpu", "pickle of scikit-learn"])
def test_save_and_load(timer, tmp_path, implementation):
    path = tmp_path / "model"
    model = get_fitted_estimator(IMPLEMENTATIONS[implementation != "bpgpu"])
    runs = {
        "bpgpu": lambda: (model.save(path), bpgpu.load(path)),
        "pickle of scikit-learn": lambda: (
            path.write_bytes(pickle.dumps(model)),
            pickle.loads(path.read_bytes()),
        ),
    }
    timer("save and load", implementation, runs[implementation], 7)


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("row_count", [300, 10_000])
def test_importance_and_curves(timer, row_count, implementation):
    (inputs, y), model = make_xy(row_count), get_fitted_estimator(implementation)

    def inspect_with_sklearn():
        permutation_importance(model, inputs, y)
        for name in inputs.columns[1:]:
            categorical = ["site"] if name == "site" else None
            partial_dependence(
                model,
                inputs[:500].dropna(),
                [name],
                grid_resolution=25,
                categorical_features=categorical,
            )

    run = (
        (lambda: bpgpu.analyse(model.model_, inputs).curves())
        if implementation == "bpgpu"
        else inspect_with_sklearn
    )
    timer(f"importance and curves, {row_count:,} rows", implementation, run, 2)


@pytest.mark.parametrize("row_count", [10_000, 1_000_000])
def test_write_report(timer, tmp_path, row_count):
    model, frame = get_fitted_estimator("bpgpu").model_, make_synthetic_table(row_count, True)
    timer(
        f"report, {row_count:,} rows",
        "bpgpu",
        lambda: bpgpu.write_report(model, frame, tmp_path / "r"),
        2,
    )


@pytest.mark.parametrize("kind", ["onnx", "c"])
def test_export_model(timer, tmp_path, kind):
    export, model = getattr(bpgpu, f"export_{kind}"), get_fitted_estimator("bpgpu").model_
    timer(f"export to {kind.upper()}", "bpgpu", lambda: export(model, tmp_path / f"model.{kind}"))
