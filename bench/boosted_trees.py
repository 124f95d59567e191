"""Compare bpgpu's defaults with boosted trees: python -m bench.accuracy DIRECTORY suite|unseen

The error is the RMSE, or for classification the square root of the Brier score. Every model uses
one thread.
"""

import importlib
import json
import sys
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import bpgpu
from bench.markdown import print_heading, print_row

Holdout = tuple[str, pd.DataFrame, pd.Series, np.ndarray]
"""A table's name, inputs, target and test row indices."""


def is_categorical(y: pd.Series) -> bool:
    return y.dtype.kind not in "iuf"


def fit_bpgpu(effort: str, inputs: pd.DataFrame, y: pd.Series, is_classification: bool) -> Any:
    estimator_class = bpgpu.Classifier if is_classification else bpgpu.Regressor
    return estimator_class(effort=effort, random_state=0, threads=1).fit(inputs, y)


def fit_baseline(
    module: str, name: str, inputs: pd.DataFrame, y: pd.Series, is_classification: bool
) -> Any:
    """Fit a baseline with default settings, declaring the categorical columns of `inputs`."""
    categorical_columns = list(inputs.select_dtypes("category"))
    settings: dict[str, Any] = {
        "catboost": {
            "thread_count": 1,
            "cat_features": categorical_columns,
            "allow_writing_files": False,
        },
        "lightgbm": {"n_jobs": 1},
        "pytabkit": {"n_threads": 1, "device": "cpu"},
    }[module]
    settings |= {"catboost": {"verbose": 0}, "lightgbm": {"verbose": -1}}.get(module, {})
    name += "Classifier" if is_classification else "Regressor"
    return getattr(importlib.import_module(module), name)(**settings).fit(inputs, y)


BASELINES = {
    "CatBoost": ("catboost", "CatBoost"),
    "LightGBM": ("lightgbm", "LGBM"),
    "RealMLP": ("pytabkit", "RealMLP_TD_"),
}


def is_importable(module: str) -> bool:
    """Return whether `module` imports. Installed pytabkit 1.8, for one, fails with PyTorch 2.16."""
    try:
        importlib.import_module(module)
    except ImportError as error:
        print(f"Skipping {module}, which failed to import: {error}", file=sys.stderr)
        return False
    return True


def evaluate_fit(fit: Callable[..., Any], case: Holdout, name: str) -> tuple[float, float]:
    """Return the test error of `fit` on `case`, and the fit time in seconds."""
    _, inputs, y, test_rows = case
    is_classification = is_categorical(y)
    categorical_columns = list(inputs.select_dtypes(exclude="number"))
    if name == "RealMLP":  # It does not accept missing numeric values.
        inputs = inputs.fillna(inputs.drop(index=test_rows).median(numeric_only=True))
    if name in BASELINES:
        inputs = inputs.assign(
            **{c: inputs[c].fillna("").astype("category") for c in categorical_columns}
        )
        inputs = inputs.set_axis([f"x{index}" for index in range(inputs.shape[1])], axis=1)
    start = time.perf_counter()
    model = fit(inputs.drop(index=test_rows), y.drop(index=test_rows), is_classification)
    seconds = time.perf_counter() - start
    test_inputs = inputs.loc[test_rows]
    y_true = y[test_rows].to_numpy()
    if is_classification:
        residuals = model.predict_proba(test_inputs) - (
            y_true[:, None] == np.asarray(model.classes_)
        )
    else:
        residuals = (model.predict(test_inputs) - y_true)[:, None]
    return float(np.sqrt((residuals**2).sum(axis=1).mean())), seconds


def compare_with_trees(cases: Iterable[Holdout], efforts: list[str], output_path: Path) -> None:
    """Print a row per table and the geometric mean ratios to CatBoost, and save them as JSON."""
    importlib.import_module("catboost")  # Required: all ratios are relative to CatBoost.
    fits = {
        name: partial(fit_baseline, *spec)
        for name, spec in BASELINES.items()
        if is_importable(spec[0])
    }
    fits |= {effort: partial(fit_bpgpu, effort) for effort in efforts}
    print_heading("table", *fits)
    ratios, results = [], {}
    for case in cases:
        metrics = np.array([evaluate_fit(fit, case, name) for name, fit in fits.items()])
        results[case[0]] = dict(zip(fits, metrics.round(5).tolist(), strict=True))
        ratios.append(metrics / metrics[0])
        (error, seconds), others = metrics[0], zip(ratios[-1][1:, 0], metrics[1:, 1], strict=True)
        cells = [f"{error:.4g} in {seconds:.3g} s", *(f"{r:.3f} in {s:.2g} s" for r, s in others)]
        print_row(case[0], *cells)
    output_path.write_text(json.dumps(results) + "\n")
    errors, times = np.exp(np.log(ratios).mean(axis=0)).T
    wins = (np.array(ratios)[:, :, 0] < 1).sum(axis=0)
    print_row("**error**", *(f"{ratio:.3f}" for ratio in errors))
    print_row("**time**", *(f"{ratio:.2f}" for ratio in times))
    print_row("**wins**", *wins)
