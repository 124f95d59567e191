"""Local mpiexec jobs, compared with the same commands in a single process."""

import os
import shutil
import subprocess
import sys
import sysconfig
import time
from contextlib import contextmanager

import numpy as np
import pandas as pd
import psutil
import pytest

import bpgpu
from bpgpu.training.checkpoint import load_checkpoint
from tests.emulator import require_tool
from tests.fixtures import mpi_job
from tests.fixtures.compare import assert_close, get_parameters

COMMON = "--hidden 4 --transfer sigmoid --members 2 --seed 0 --precision float64"
COMMANDS = {
    "regression": "table.csv -t y --rule rprop",
    "mini-batch": "table.parquet -t y --rule adam --batch-size 50 --validation 0.2 --memory 2K",
    "classification": "table.csv -t colour --rule adam --batch-size 0 --class-weights balanced",
    "validation-file": "table.csv -t y --rule momentum --validation-file two.csv --weights w",
    "lm": "table.csv -t y --rule lm --weights w --validation 0.2",
    "lm-two-rows": "two.csv -t y --rule lm",
    "two-rows": "two.csv -t y --rule rprop",
}


@pytest.fixture
def mpiexec(repository_root, tmp_path):
    """A context manager that runs a Python module on `ranks` ranks, and kills the job on exit."""
    search_path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    launcher = shutil.which("mpiexec", path=search_path)
    require_tool(launcher, "mpiexec")
    options = {
        "cwd": tmp_path,
        "env": os.environ | {"PYTHONPATH": str(repository_root)},
        "text": True,
    }

    @contextmanager
    def start_job(ranks, *arguments):
        command = [launcher, "-n", str(ranks), sys.executable, "-m", *arguments]
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen(command, **pipes, **options) as job:
            try:
                yield job
            finally:
                if job.poll() is None:
                    for process in psutil.Process(job.pid).children(recursive=True):
                        process.kill()
                    job.kill()

    return start_job


@pytest.fixture
def table(frame, tmp_path):
    """A table saved as files. Only the last shard has the category mauve and missing values."""
    table = frame[:119].assign(w=np.arange(119) % 4)
    table.loc[112:, "colour"] = "mauve"
    table.loc[110, "q"] = table.loc[111, "y"] = np.nan
    table.to_csv(tmp_path / "table.csv", index=False)
    table.to_parquet(tmp_path / "table.parquet", row_group_size=25)
    table[:2].to_csv(tmp_path / "two.csv", index=False)
    return table


@pytest.mark.parametrize("ranks", [2, 3])
def test_multi_rank_results_match_single_process(ranks, mpiexec, table, cli, tmp_path):
    commands = {name: f"train {options} {COMMON} --epochs 5" for name, options in COMMANDS.items()}
    arguments = [f"{command} -o {name}.npz" for name, command in commands.items()]
    with mpiexec(ranks, "tests.fixtures.mpi_job", *arguments) as job:
        out, err = job.communicate(timeout=120)
    assert job.returncode == 0, err

    first, *others = (np.load(tmp_path / f"rank{rank}.npz") for rank in range(ranks))
    assert_close(first["figures"], mpi_job.train_on_shard(), 1e-10)
    assert f"On rank {ranks - 1}: The inputs must be finite" in first["refusal"].item()
    for other in others:
        assert all(other[name].tobytes() == first[name].tobytes() for name in first)

    for name, command in commands.items():
        cli(command)
        actual, expected = bpgpu.load(f"{name}.npz"), bpgpu.load("model.npz")
        assert_close(get_parameters(actual), get_parameters(expected), 1e-10)
        assert_close(actual.encode(table), expected.encode(table), 1e-10)
        assert str(actual.account.stopping) == str(expected.account.stopping)
        assert out.count(f"Saved {name}.npz") == 1
    assert err.count("Dropped 1 row") == 4
    assert "Imputed 1 missing value" in err


def test_invalid_data_on_one_rank_aborts_job_with_one_error(mpiexec, table, tmp_path):
    table.loc[115, "w"] = -1
    table.to_parquet(tmp_path / "table.parquet")
    command = ["train", "table.parquet", "-t", "y", "--weights", "w", "--mpi"]
    with mpiexec(2, "bpgpu", *command) as job:
        _, err = job.communicate(timeout=30)
    assert job.returncode != 0
    message = "weights must be >= 0, got -1 in row 116 of table.parquet"
    assert err.count(f"Error: On rank 1: {message}") == 1
    assert "Traceback" not in err
    assert not (tmp_path / "model.npz").exists()


def test_killed_rank_aborts_job_and_checkpoint_resumes_on_other_rank_counts(
    mpiexec, table, cli, tmp_path
):
    command = f"train table.csv -t y {COMMON} --rule adam --schedule constant --batch-size 60"
    checkpoint_options = "--mpi --epochs 1000000 --checkpoint run.npz --checkpoint-epochs 3"
    with mpiexec(2, "bpgpu", *f"{command} {checkpoint_options}".split()) as job:
        deadline = time.monotonic() + 120
        while not (tmp_path / "run.npz").exists():
            assert job.poll() is None
            assert time.monotonic() < deadline
            time.sleep(0.005)
        children = psutil.Process(job.pid).children(recursive=True)
        next(child for child in children if child.environ().get("PMI_RANK") == "1").kill()
        job.communicate(timeout=10)
    assert job.returncode != 0

    epochs = load_checkpoint("run.npz").archive.header["epoch"] + 4
    cli(f"{command} --epochs {epochs} -o uninterrupted.npz")
    resume = f"train table.csv --resume run.npz --checkpoint next.npz --epochs {epochs}"
    cli(f"{resume} -o one.npz")
    with mpiexec(3, "bpgpu", *f"{resume} -o three.npz --mpi".split()) as job:
        _, err = job.communicate(timeout=60)
    assert job.returncode == 0, err
    for name in ("one.npz", "three.npz"):
        assert_close(
            get_parameters(bpgpu.load(name)), get_parameters(bpgpu.load("uninterrupted.npz")), 1e-9
        )


def test_target_encoding_and_unseen_labels_match_single_process(mpiexec, cli):
    indices = np.arange(720) // 6
    targets = np.random.default_rng(0).normal(size=120)[indices] + np.arange(720) % 7 / 50
    columns = {"patient": [f"P{index}" for index in indices], "x": np.sin(np.arange(720))}
    pd.DataFrame(columns).assign(y=targets).to_csv("visits.csv", index=False)
    command = f"train visits.csv -t y {COMMON} --epochs 15"
    with mpiexec(2, "bpgpu", *command.split(), "--mpi", "-o", "distributed.npz") as job:
        _, err = job.communicate(timeout=120)
    assert job.returncode == 0, err
    cli(command)
    actual, expected = bpgpu.load("distributed.npz"), bpgpu.load("model.npz")
    assert_close(get_parameters(actual), get_parameters(expected), 1e-8)
    assert str(actual.account.stopping) == str(expected.account.stopping)
    assert str(actual.account.unseen_labels) == str(expected.account.unseen_labels) != "{}"


def test_portfolio_search_matches_single_process(mpiexec, table, cli):
    command = "train table.csv -t y --effort normal --epochs 3 --seed 0 --precision float64"
    with mpiexec(2, "bpgpu", *command.split(), "--mpi", "-o", "distributed.npz") as job:
        _, err = job.communicate(timeout=120)
    assert job.returncode == 0, err
    cli(command)
    actual, expected = bpgpu.load("distributed.npz"), bpgpu.load("model.npz")
    assert_close(actual.predict(table), expected.predict(table), 1e-8)
    assert str(actual.account.stopping) == str(expected.account.stopping)
