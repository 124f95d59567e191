"""Ctrl-C and SIGTERM, raised in this process at a chosen epoch."""

import signal

import pytest

import bpgpu
from bpgpu.cli.console import TERMINATION_SIGNALS
from bpgpu.cli.progress import ProgressMonitor
from tests.fixtures.compare import assert_close, get_parameters

pytestmark = pytest.mark.parametrize("signum", TERMINATION_SIGNALS)


@pytest.fixture
def interrupt(monkeypatch, signum):
    """A function that raises `signum` `signal_count` times in the first run to reach `epoch`."""

    def schedule_signal(epoch, signal_count=1):
        pending, original_call = [signum] * signal_count, ProgressMonitor.__call__

        def raise_signals(monitor, progress):
            while progress.epoch == epoch and pending:
                signal.raise_signal(pending.pop())
            return original_call(monitor, progress)

        monkeypatch.setattr(ProgressMonitor, "__call__", raise_signals)

    return schedule_signal


def test_signal_saves_best_model_and_resumable_checkpoint(
    signum, interrupt, frame, train, cli, tmp_path
):
    options = "-t y --rule adam --batch-size 16 --epochs 30 --members 2 --json"
    train(frame, f"{options} -o uninterrupted.npz")
    interrupt(12)
    outcome = train(frame, options, status=128 + signum)
    summary = outcome.parse_json()
    assert (summary["stop_reason"], summary["epochs"]) == ("interrupted", 12)
    scores = cli("evaluate model.npz table.csv --json").parse_json()
    assert_close(scores["targets"]["y"]["rms"], summary["all_rows"]["targets"]["y"]["rms"], 1e-6)

    assert "--resume model.checkpoint.npz" in outcome.err
    cli("train table.csv --resume model.checkpoint.npz")
    assert (
        get_parameters(bpgpu.load("model.npz")) == get_parameters(bpgpu.load("uninterrupted.npz"))
    ).all()
    assert not (tmp_path / "model.checkpoint.npz").exists()


@pytest.mark.parametrize(
    "options",
    [
        "--classic --fast-prop 1 --momentum 0.5",
        "--rule adam:beta1=0.8 --schedule cosine:final=0.001 --learn-rate 0.02 --restarts 2",
        "--validation 0.2 --hold-out first --inputs 1-2 --transfer sigmoid,sigmoid",
        "--start-from first.npz --validation-file table.csv",
    ],
)
def test_resume_with_same_options_matches_uninterrupted_run(options, signum, interrupt, frame, cli):
    frame.to_csv("table.csv", index=False)
    command = "train table.csv -t y --hidden 4 --epochs 6 --seed 0"
    cli(f"{command} -o first.npz")
    cli(f"{command} {options} -o uninterrupted.npz")
    interrupt(3)
    cli(f"{command} {options}", status=128 + signum)
    cli(f"{command} {options} --resume model.checkpoint.npz")
    assert (
        get_parameters(bpgpu.load("model.npz")) == get_parameters(bpgpu.load("uninterrupted.npz"))
    ).all()


def test_second_signal_exits_immediately(signum, interrupt, frame, train, tmp_path):
    interrupt(12, signal_count=2)
    train(frame, status=128 + signum)
    assert (tmp_path / "model.npz").exists() == (signum.name == "SIGHUP")


def test_signal_after_last_epoch_sets_exit_status(signum, frame, train, monkeypatch):
    save = bpgpu.Model.save
    monkeypatch.setattr(
        bpgpu.Model, "save", lambda *args: (signal.raise_signal(signum), save(*args))
    )
    assert "Cross-validation" not in train(frame, "-t y --folds 3", status=128 + signum).out
    assert bpgpu.load("model.npz").account.members[0].epochs == 150


def test_interrupted_grid_search_saves_no_model(interrupt, frame, train, tmp_path):
    interrupt(12)
    train(frame, "-t y --try-rates 0.01,0.1", status=130)
    assert not (tmp_path / "model.npz").exists()


@pytest.mark.parametrize("command", ["train table.csv -t y", "prune first.npz table.csv"])
def test_interrupted_run_does_not_overwrite_existing_model(
    command, signum, interrupt, frame, train, cli, tmp_path
):
    train(frame, "-t y -o first.npz")
    original_bytes = (tmp_path / "first.npz").read_bytes()
    (tmp_path / "model.npz").write_bytes(original_bytes)
    for expected_name in "model.interrupted.npz", "model.interrupted-2.npz":
        interrupt(3)
        result = cli(f"{command} --epochs 20 -o model.npz", status=128 + signum)
        assert f"Saved {expected_name}" in result.out
        assert len(bpgpu.load(expected_name).predict(frame)) == len(frame)
    assert (tmp_path / "model.npz").read_bytes() == original_bytes
