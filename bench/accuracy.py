"""Measure test errors on public tables: python -m bench.accuracy DIRECTORY [PART...] [EFFORT...]

PART is suite, unseen, tables, race, proben1 or fastprop; EFFORT applies to the first two. DIRECTORY
contains suite/, tables/ and proben1/. docs/accuracy.md lists the sources of their files.
"""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn import datasets
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

import bpgpu
from bench.boosted_trees import Holdout, compare_with_trees, is_categorical
from bench.markdown import print_heading, print_row
from bench.tables import make_mlp_pipeline, make_synthetic_table
from bpgpu.automl.portfolio import EFFORTS
from bpgpu.errors import require_choice

PROBEN1 = {
    "cancer1": ([9, 4, 2, 2], 1.32, 0.13),
    "card1": ([51, 32, 2], 10.35, 0.29),
    "diabetes1": ([8, 32, 2], 16.99, 0.91),
    "glass1": ([9, 16, 8, 6], 9.24, 0.32),
    "heart1": ([35, 32, 2], 14.19, 0.64),
    "thyroid2": ([21, 8, 4, 3], 1.02, 0.11),
    "building3": ([14, 16, 8, 3], 0.26, 0.01),
    "soybean2": ([82, 32, 19], 0.79, 0.22),
}
"""The layer sizes, and the mean and standard deviation of the test error in Prechelt's report."""
SEED_COUNT, RESULTS_DIRECTORY = 20, Path(__file__).parent / "results"

Case = tuple[pd.DataFrame, pd.Series, list[np.ndarray]]
"""The inputs, the target, and the test row indices of each split."""


def make_standard_splits(row_count: int, split_count: int = 20) -> list[np.ndarray]:
    """Return the test indices of the 90/10 splits of Hernández-Lobato and Adams (2015)."""
    rng = np.random.RandomState(1)
    return [rng.permutation(row_count)[round(0.9 * row_count) :] for _ in range(split_count)]


def iter_cases(directory: Path) -> Iterator[tuple[str, Case]]:
    """Yield each dataset's name and case. A string target denotes classification."""

    def read_dataset(name: str, target: str | None = None) -> tuple[pd.DataFrame, pd.Series]:
        frame = bpgpu.read_table(directory / "tables" / name).frame.reset_index(drop=True)
        return frame, frame.pop(target or frame.columns[-1])

    file_names = {"concrete": "concrete.txt", "yacht": "yacht.txt", "wine": "winequality-red.csv"}
    for name, file_name in file_names.items():
        inputs, y = read_dataset(file_name)
        yield name, (inputs, y, make_standard_splits(len(y)))
    inputs, y = read_dataset("abalone.csv")
    yield "abalone", (inputs, y, make_standard_splits(len(y), 5))
    for name in ("diabetes", "breast_cancer", "digits"):
        inputs, y = getattr(datasets, f"load_{name}")(return_X_y=True, as_frame=True)
        yield (
            name,
            (inputs, y if name == "diabetes" else y.astype(str), make_standard_splits(len(y), 5)),
        )
    inputs, y = read_dataset("california_housing.csv", "median_house_value")
    yield "California", (inputs, y, [np.arange(0, len(y), 5)])
    yield "letter", (*read_dataset("letterdata.csv", "letter"), [np.arange(16_000, 20_000)])
    for row_count in (12_500, 125_000, 1_250_000):
        inputs = make_synthetic_table(row_count, True).copy()
        yield (
            f"synthetic, {row_count * 4 // 5:,}",
            (inputs, inputs.pop("y"), [np.arange(0, row_count, 5)]),
        )


def evaluate_model(model: Any, case: Case, test_rows: np.ndarray) -> tuple[float, float]:
    """Fit `model`, and return its RMSE or error rate on `test_rows` and the fit time in seconds."""
    inputs, y, _ = case
    inputs = inputs.astype(dict.fromkeys(inputs.select_dtypes(exclude="number"), "category"))
    train_inputs, start = inputs.drop(index=test_rows), time.perf_counter()
    model.fit(train_inputs, y.drop(index=test_rows))
    seconds = time.perf_counter() - start
    predictions, y_true = model.predict(inputs.loc[test_rows]), y[test_rows].to_numpy()
    if is_categorical(y):
        return np.mean(predictions != y_true), seconds
    return np.sqrt(np.mean((predictions - y_true) ** 2)), seconds


def make_estimator(y: pd.Series, **settings: Any) -> Any:
    return (bpgpu.Classifier if is_categorical(y) else bpgpu.Regressor)(**settings)


def format_error(error: float, y: pd.Series) -> str:
    if is_categorical(y):
        return f"{1 - error:.1%}"
    return f"{error:,.0f}" if error > 999 else f"{error:.3g}"


def parse_efforts() -> list[str]:
    return [name for name in EFFORTS if name in sys.argv] or ["quick", "normal"]


def benchmark_suite(directory: Path) -> None:
    """Benchmark the portfolio search's tuning tables. The last 25% of rows are the test set."""

    def read_holdout(path: Path) -> Holdout:
        inputs = pd.read_csv(path)
        y = inputs.pop(inputs.columns[-1])
        return path.name.split(".")[0], inputs, y, np.arange(3 * len(y) // 4, len(y))

    paths = sorted((directory / "suite").glob("*.csv.gz"))
    compare_with_trees(map(read_holdout, paths), parse_efforts(), RESULTS_DIRECTORY / "suite.json")


def benchmark_unseen(directory: Path) -> None:
    """Benchmark the tables that were not used to tune the portfolio search."""
    real_cases = (
        (name, case) for name, case in iter_cases(directory) if not name.startswith("synthetic")
    )
    holdouts = ((name, x, y, splits[0]) for name, (x, y, splits) in real_cases)
    compare_with_trees(holdouts, parse_efforts(), RESULTS_DIRECTORY / "unseen.json")


def benchmark_defaults(directory: Path) -> None:
    """Compare bpgpu with scikit-learn's MLP and gradient boosting, all with default settings."""
    print_heading("table", "bpgpu", "scikit-learn MLP", "HistGradientBoosting")
    for name, case in iter_cases(directory):
        inputs, y, splits = case
        tree_class = (
            HistGradientBoostingClassifier if is_categorical(y) else HistGradientBoostingRegressor
        )
        results = []
        for seed, test_rows in enumerate(splits):
            mlp = make_mlp_pipeline(inputs, is_categorical(y))
            models = make_estimator(y, random_state=seed), mlp, tree_class(random_state=seed)
            results.append([evaluate_model(model, case, test_rows) for model in models])
        means = np.mean(results, axis=0)
        print_row(
            name, *(f"{format_error(error, y)} in {seconds:.2g} s" for error, seconds in means)
        )


def benchmark_time_to_error(directory: Path) -> None:
    """Increase one network's epoch count until it matches the test error of scikit-learn's MLP."""
    print_heading("table", "MLP", "one network", "fraction of MLP's time")
    for name, case in iter_cases(directory):
        inputs, y, (test_rows, *_) = case
        if len(y) < 10_000:
            continue
        target_error, baseline_seconds = evaluate_model(
            make_mlp_pipeline(inputs, is_categorical(y)), case, test_rows
        )
        for epochs in (1, 2, 3, 5, 8, 12, 20, 30, 50, 80):
            error, seconds = evaluate_model(
                make_estimator(y, members=1, epochs=epochs, random_state=0), case, test_rows
            )
            if error <= target_error:
                break
        fraction = f"{seconds / baseline_seconds:.1%}" if error <= target_error else "not reached"
        bpgpu_cell = f"{format_error(error, y)} in {seconds:.2g} s ({epochs} epochs)"
        print_row(
            name,
            f"{format_error(target_error, y)} in {baseline_seconds:.2g} s",
            bpgpu_cell,
            fraction,
        )


def measure_proben1_error(
    directory: Path, name: str, output: str, hidden: str, epochs: int, **settings: Any
) -> float:
    """Return the median over seeds of 100 × the test MSE, at the best validation epoch."""
    lines = (directory / "proben1" / f"{name}.dt").read_text().splitlines()
    counts = [int(line.partition("=")[2]) for line in lines[4:6]]
    layers = PROBEN1[name][0]
    training, validation, test = (
        np.hsplit(block, [layers[0]])
        for block in np.split(np.loadtxt(lines[7:]), np.cumsum(counts))
    )
    activations = [hidden] * (len(layers) - 2) + [output]
    networks = [bpgpu.Network(layers, activations, seed) for seed in range(SEED_COUNT)]
    results = bpgpu.train_many(
        networks, *training, epochs, validation=tuple(validation), **settings
    )
    outputs = bpgpu.recall([result.network for result in results], test[0])
    return float(np.median(100 * ((outputs - test[1]) ** 2).mean(axis=(1, 2))))


def benchmark_proben1(directory: Path) -> None:
    """Train the published architectures with Rprop and with the classic configuration."""
    print_heading("problem", "published + 2 s.d.", "Rprop", "classic")
    for name, (_, mean, deviation) in PROBEN1.items():
        rprop = measure_proben1_error(directory, name, "linear", "tanh", 3000, rule=bpgpu.Rprop())
        classic = measure_proben1_error(directory, name, "sigmoid", "sigmoid", 3000)
        print_row(name, f"{mean + 2 * deviation:.2f}", f"{rprop:.2f}", f"{classic:.2f}")


def benchmark_fast_prop(directory: Path) -> None:
    """Compare the classic configuration's test error with and without FAST-Prop, by epoch count."""
    configs = "plain", "fp 1, controlled", "constant rate", "fp 1, left on"
    print_heading("problem", "epochs", *configs)
    for name in ("cancer1", "glass1", "building3", "soybean2"):
        for epochs in (50, 3000):
            measure_error = partial(
                measure_proben1_error, directory, name, "sigmoid", "sigmoid", epochs
            )
            errors = [
                measure_error(rule=bpgpu.FastProp(fp), schedule=schedule)
                for schedule in (bpgpu.LearnRateControl(), bpgpu.Constant(1.0))
                for fp in (0, 1)
            ]
            print_row(name, epochs, *(f"{value:.2f}" for value in errors))


def select_benchmarks(arguments: list[str]) -> list[Callable[[Path], None]]:
    """Return the benchmark functions named in `arguments`, or all of them if none is named."""
    benchmarks = {
        "suite": benchmark_suite,
        "unseen": benchmark_unseen,
        "tables": benchmark_defaults,
        "race": benchmark_time_to_error,
        "proben1": benchmark_proben1,
        "fastprop": benchmark_fast_prop,
    }
    for argument in arguments:
        require_choice("part or effort", argument, [*benchmarks, *EFFORTS])
    return [benchmark for name, benchmark in benchmarks.items() if name in arguments] or list(
        benchmarks.values()
    )


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    bpgpu.Regressor(epochs=1).fit(np.eye(3), [1, 2, 3])  # Loads the compiled code.
    for benchmark in select_benchmarks(sys.argv[2:]):
        print()
        benchmark(Path(sys.argv[1]))
