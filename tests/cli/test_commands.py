import io
import os
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import bpgpu
from tests.fixtures.compare import assert_close, get_parameters


def test_example_table_trains_predicts_and_evaluates(cli, repository_root, tmp_path):
    shutil.copy(repository_root / "examples/penguins.csv", tmp_path)
    trained = cli("train penguins.csv --target species --seed 0")
    assert "Saved model.npz" in trained.out
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.npz", "penguins.csv"]
    predictions = cli("predict model.npz penguins.csv").to_frame()
    accuracy = (predictions.species == pd.read_csv("penguins.csv").species).mean()
    assert cli("evaluate model.npz penguins.csv --json").parse_json()["accuracy"] == accuracy > 0.97
    assert "true \\ predicted" in cli("evaluate model.npz penguins.csv").out


def test_predict_output_matches_model_and_includes_requested_columns(frame, train, cli):
    ids = [f"{index:04}" for index in range(len(frame))]
    train(frame.assign(id=ids), "-t y,q --members 2 --drop id")
    cli("predict model.npz table.csv --spread --carry id,y -o out.csv")
    actual = pd.read_csv("out.csv", dtype={"id": str})
    assert list(actual) == ["id", "y (given)", "y", "q", "y spread", "q spread"]
    assert actual.id.tolist() == ids
    assert_close(actual[["y", "q"]], bpgpu.load("model.npz").predict(frame), 1e-6)


def test_predict_reads_standard_input(frame, train, cli, monkeypatch):
    train(frame)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(frame.to_csv().encode())))
    assert cli("predict model.npz -").out == cli("predict model.npz table.csv").out


def test_declared_categories_preserve_numeric_strings(train, cli):
    table = pd.DataFrame({"code": ["1.1", "1.10", "1.2"] * 10, "y": [1, 5, 9] * 10})
    train(table, "-t y --categories code")
    assert_close(cli("predict model.npz table.csv").to_frame().y, table.y, 0.01)
    table.to_csv("validation.csv", index=False)
    summary = train(
        table, "-t y --categories code --validation-file validation.csv --json"
    ).parse_json()
    assert summary["stopping_rows"]["targets"]["y"]["rms"] < 0.1


def test_declared_classes_preserve_numeric_strings(train, cli):
    train(
        pd.DataFrame({"x": [1, 5, 9] * 10, "y": ["1.1", "1.10", "1.2"] * 10}),
        "-t y --task classification",
    )
    assert cli("predict model.npz table.csv").out.split()[1:4] == ["1.1", "1.10", "1.2"]


def test_train_preserves_existing_model_on_write_error(frame, train, tmp_path):
    resource = pytest.importorskip("resource")
    train(frame, "-t y --epochs 1")
    before = (tmp_path / "model.npz").read_bytes()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        assert "Cannot write model.npz" in train("table.csv", status=1).err
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (tmp_path / "model.npz").read_bytes() == before
    assert len(list(tmp_path.iterdir())) == 2


def test_task_option_treats_numeric_target_as_classes(frame, train, cli):
    table = frame.assign(y=np.where(frame.p > 0, 7, 3))
    summary = train(table, "-t y --task classification --class-weights 7=2,3=1 --json").parse_json()
    assert summary["task"] == "classification"
    assert set(cli("predict model.npz table.csv").out.split()) == {"y", "3", "7"}


def test_train_prints_validation_and_cross_validation_scores(frame, train):
    lines = train(frame, "-t y --folds 2").out.splitlines()
    assert sum(line.startswith(("Validation rows", "Cross-validation")) for line in lines) == 2


def test_grid_search_prints_ranking_and_saves_best_model(frame, cli):
    frame.to_csv("table.csv", index=False)
    command = "train table.csv -t y --rule rprop --epochs 80 --members 1 --seed 0 --folds 2"
    lines = cli(f"{command} --try-hidden 0 --try-hidden 6 --try-rates 0.01,0.02").out.splitlines()
    assert [line.split()[1] for line in lines[:5]] == ["Hidden", "6", "6", "0", "0"]
    assert bpgpu.load("model.npz").networks[0].layers[1] == 6


def test_start_from_continues_from_saved_weights(frame, train, cli):
    train(frame, "-t y --epochs 5")
    cli("train table.csv --start-from model.npz --epochs 0 -o same.npz")
    assert (get_parameters(bpgpu.load("same.npz")) == get_parameters(bpgpu.load("model.npz"))).all()
    cli("train table.csv --start-from model.npz --epochs 100 --rule rprop")
    assert bpgpu.load("model.npz").account.fitted.targets["y"].r2 > 0.99


def test_resume_rejects_different_data_and_keeps_checkpoint(frame, train, tmp_path):
    train(frame, "-t y --epochs 5 --checkpoint run.npz")
    before = (tmp_path / "run.npz").read_bytes()
    changed = frame.assign(q=frame.q.mask(frame.index == 77, 0.5))
    assert "different data" in train(changed, "--resume run.npz", status=1).err
    assert (tmp_path / "run.npz").read_bytes() == before


def test_resume_restores_settings_from_checkpoint(frame, train, cli):
    table, options = frame.assign(w=np.arange(120)), "-t y --weights w --missing 0.024"
    train(table, f"{options} --epochs 9 -o uninterrupted.npz")
    train(table, f"{options} --epochs 4 --checkpoint run.npz")
    cli("train table.csv --resume run.npz --epochs 9")
    assert (
        get_parameters(bpgpu.load("model.npz")) == get_parameters(bpgpu.load("uninterrupted.npz"))
    ).all()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train absent.csv -t y", "absent.csv"),
        ("train empty.csv -t y", "empty.csv"),
        ("train table.csv", "--target"),
        ("train table.csv -t color", "colour"),
        ("train table.csv -t y --rule adamm", "Did you mean 'adam'"),
        ("train table.csv -t y --hidden 3,x", "--hidden must be comma-separated integers"),
        ("train table.csv -t y --memory lots", "--memory must be a size"),
        ("train table.csv -t y --learn-rate nan", "--learn-rate must be"),
        ("train table.csv -t y --checkpoint-epochs 0", "every_epochs must be"),
        (
            "train table.csv -t y --class-weights a=b",
            "--class-weights must be comma-separated numbers",
        ),
        ("train table.csv -t y --folds 500", "--folds 500 exceeds the row count"),
        ("train table.csv -t y --folds 2 --start-from model.npz", "cannot be combined with"),
        ("train table.csv -t y -o absent/model.npz", "Cannot write"),
        ("train table.csv -t y -o .", "it is a directory"),
        ("train table.csv -t y -o table.csv", "must differ from"),
        ("train table.csv -t y --checkpoint model.npz", "must differ from"),
        ("train table.csv --resume model.npz -o new.npz", "not a checkpoint"),
        ("predict table.csv model.npz", "not a bpgpu file"),
        ("predict absent.npz table.csv", "Cannot read absent.npz"),
        ("predict model.npz table.csv -o model.npz", "must differ from"),
        (
            "predict model.npz table.csv --probabilities",
            "Class probabilities require task='classification'",
        ),
        ("predict model.npz table.csv --spread", "requires at least 2 networks"),
        ("predict model.npz table.csv --backend gpu", "Unknown --backend value"),
        ("evaluate model.npz table.csv --tolerance 1,2", "one per target"),
    ],
)
def test_invalid_input_prints_one_error_and_modifies_no_file(
    command, message, frame, train, cli, tmp_path
):
    train(frame, "-t y --epochs 1")
    (tmp_path / "empty.csv").touch()
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    outcome = cli(command, status=1)
    assert outcome.err.count("Error: ") == 1
    assert message in outcome.err.partition("Error: ")[2]
    assert not outcome.out
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_train_accepts_null_device_as_output(frame, train, tmp_path):
    assert "All rows" in train(frame, "-t y -o", os.devnull).out
    assert [path.name for path in tmp_path.iterdir()] == ["table.csv"]


def test_quiet_option_suppresses_info_messages(frame, train):
    assert not train(frame, "-t y --quiet").err


def test_check_command_passes_on_cpu(cli):
    assert cli("check").out.count(", ok") >= 8


def test_module_entry_point_shows_help_without_slow_imports():
    command = [sys.executable, "-X", "importtime", "-m", "bpgpu", "train", "--help"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "Usage: bpgpu train" in process.stdout
    assert not any(name in process.stderr for name in ("numba", "pandas", "sklearn"))
