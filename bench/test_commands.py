"""Benchmark the CLI from start to exit, against a pandas and scikit-learn script."""

import subprocess
import sys
from pathlib import Path

import pytest

from bench.tables import make_synthetic_table

ROOT = Path(__file__).parents[1]
IMPLEMENTATIONS = ["bpgpu", "a scikit-learn script"]
TRAIN_SCRIPT = """
import pickle, sys, pandas
from bench.tables import make_mlp_pipeline
inputs = pandas.read_csv(sys.argv[1])
y = inputs.pop(sys.argv[2])
model = make_mlp_pipeline(inputs, y.dtype.kind != "f").fit(inputs, y)
print(model.score(inputs, y))
pickle.dump(model, open(sys.argv[3], "wb"))
"""
PREDICT_SCRIPT = """
import pickle, sys, pandas
predictions = pickle.load(open(sys.argv[1], "rb")).predict(pandas.read_csv(sys.argv[2]))
file_format = sys.argv[-1].rpartition(".")[2].replace("xlsx", "excel")
getattr(pandas.DataFrame({"y": predictions}), f"to_{file_format}")(sys.argv[-1], index=False)
"""


def make_python_runner(*arguments):
    command = [sys.executable, *map(str, arguments)]
    return lambda: subprocess.run(command, check=True, capture_output=True, cwd=ROOT)


def make_train_runner(implementation, data, target, model):
    if implementation == "bpgpu":
        return make_python_runner("-m", "bpgpu", "train", data, "--target", target, "-o", model)
    return make_python_runner("-c", TRAIN_SCRIPT, data, target, model)


def write_csv(directory, row_count):
    make_synthetic_table(row_count, True).to_csv(directory / f"{row_count}.csv", index=False)
    return directory / f"{row_count}.csv"


@pytest.mark.parametrize("implementation", ["bpgpu", "import numpy"])
def test_help_command(timer, implementation):
    run = (
        make_python_runner("-m", "bpgpu", "--help")
        if implementation == "bpgpu"
        else make_python_runner("-c", implementation)
    )
    timer("--help", implementation, run, 10)


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_train_command_penguins(timer, tmp_path, implementation):
    run = make_train_runner(implementation, "examples/penguins.csv", "species", tmp_path / "model")
    timer("train, penguins", implementation, run, 5)


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_train_command_synthetic(timer, tmp_path, implementation):
    run = make_train_runner(implementation, write_csv(tmp_path, 100_000), "y", tmp_path / "model")
    timer("train, 100,000 rows", implementation, run, 1)


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize(
    ("row_count", "extension"),
    [(300, "csv"), (1_000_000, "csv"), (1_000_000, "parquet"), (100_000, "xlsx")],
)
def test_predict_command(timer, tmp_path, row_count, extension, implementation):
    model = tmp_path / "model"
    make_train_runner(implementation, write_csv(tmp_path, 10_000), "y", model)()
    prefix = ("-m", "bpgpu", "predict") if implementation == "bpgpu" else ("-c", PREDICT_SCRIPT)
    run = make_python_runner(
        *prefix, model, write_csv(tmp_path, row_count), "-o", tmp_path / f"predictions.{extension}"
    )
    timer(f"predict, {row_count:,} rows to .{extension}", implementation, run)


@pytest.mark.parametrize("command", ["evaluate", "analyse", "report"])
def test_evaluation_commands(timer, tmp_path, command):
    model, data = tmp_path / "model", write_csv(tmp_path, 10_000)
    make_train_runner("bpgpu", data, "y", model)()
    output = ("-o", tmp_path / "report.html") if command == "report" else ()
    timer(
        f"{command}, 10,000 rows",
        "bpgpu",
        make_python_runner("-m", "bpgpu", command, model, data, *output),
        2,
    )
