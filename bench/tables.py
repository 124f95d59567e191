"""Synthetic tables, and the scikit-learn baseline pipeline for tabular data."""

import warnings
from functools import cache
from typing import Any

import numpy as np
import pandas as pd


@cache
def make_synthetic_table(row_count: int, mixed: bool = False) -> pd.DataFrame:
    """Generate Friedman's first problem with 12 inputs and `row_count` rows.

    With `mixed`, add a categorical column and missing values.
    """
    rng = np.random.default_rng(row_count)
    x = rng.random((row_count, 12)).round(5)
    y = 10 * np.sin(np.pi * x[:, 0] * x[:, 1]) + 20 * (x[:, 2] - 0.5) ** 2 + x[:, 3:5] @ [10, 5]
    frame = pd.DataFrame(x).add_prefix("x")
    if mixed:
        site = rng.integers(5, size=row_count)
        frame["site"], y = np.array(["north", "south", "east", "west", "centre"])[site], y + site
        frame.loc[rng.random(row_count) < 0.03, "x7"] = np.nan
    return frame.assign(y=(y + rng.normal(size=row_count)).round(4))


def make_mlp_pipeline(inputs: pd.DataFrame, is_classification: bool, **settings: Any) -> Any:
    """Return scikit-learn's MLP in a pipeline that imputes, scales and one-hot encodes `inputs`."""
    from sklearn.compose import ColumnTransformer, TransformedTargetRegressor
    from sklearn.impute import SimpleImputer
    from sklearn.neural_network import MLPClassifier, MLPRegressor
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder, StandardScaler

    warnings.filterwarnings("ignore", "Stochastic Optimizer")
    numeric_columns = inputs.select_dtypes("number").columns.tolist()
    preprocessor = ColumnTransformer(
        [("numeric", make_pipeline(SimpleImputer(), StandardScaler()), numeric_columns)],
        remainder=OneHotEncoder(handle_unknown="ignore", sparse_output=False),
    )
    if is_classification:
        return make_pipeline(preprocessor, MLPClassifier(random_state=0, **settings))
    network = MLPRegressor(random_state=0, **settings)
    return make_pipeline(
        preprocessor, TransformedTargetRegressor(network, transformer=StandardScaler())
    )
