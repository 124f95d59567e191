"""Commands never overwrite their inputs, and save their results if a standard stream fails."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import bpgpu
from tests.fixtures.systems import requires_posix


@pytest.fixture
def shell(repository_root, frame, train):
    """A shell command runner. $B is bpgpu, and the directory has table.csv and model.npz."""
    train(frame.assign(colour=frame.colour + "\u732b"))
    environment = os.environ | {
        "PYTHONPATH": str(repository_root),
        "B": f"{sys.executable} -m bpgpu",
    }

    def run_command(command):
        process = subprocess.run(
            command, shell=True, env=environment, capture_output=True, text=True
        )
        assert "Traceback" not in process.stdout + process.stderr
        return process

    return run_command


@requires_posix
@pytest.mark.parametrize("redirection", ["2>&1 | true", "<&- >&- 2>&-"])
def test_train_saves_model_with_closed_standard_streams(shell, redirection):
    shell(f"$B train table.csv -t y --epochs 2 -o new.npz {redirection}")
    assert bpgpu.load("new.npz").account.members[0].epochs == 2


@requires_posix
def test_unencodable_output_is_escaped(shell):
    process = shell("PYTHONIOENCODING=ascii $B analyse model.npz table.csv --curve colour")
    assert (process.returncode, "red\\u732b" in process.stdout) == (0, True)


@requires_posix
def test_shell_redirection_preserves_existing_data(shell):
    table = Path("table.csv").read_bytes()
    shell("echo earlier > log; $B predict model.npz table.csv -o /dev/stdout >> log")
    assert Path("log").read_text().split()[:2] == ["earlier", "y"]
    assert "must differ" in shell("$B predict model.npz - -o table.csv < table.csv").stderr
    assert Path("table.csv").read_bytes() == table
    assert "output is closed" in shell("$B predict model.npz table.csv >&-").stderr


@pytest.mark.parametrize("name", ["other.csv", "other.dat"])
@pytest.mark.parametrize(
    "command",
    [
        "prune model.npz table.csv -o",
        "connections model.npz --remove connections.csv -o",
        "train table.csv -t y --checkpoint",
        "train table.csv -t y -o",
    ],
)
def test_model_output_never_overwrites_table(command, name, frame, train, cli):
    train(frame)
    Path(name).write_text("a,b\n1,2\n")
    cli(command, name, status=1)
    with pytest.raises(bpgpu.InputError, match="Cannot overwrite"):
        bpgpu.load("model.npz").save(name)
    assert Path(name).read_text() == "a,b\n1,2\n"


@requires_posix
@pytest.mark.parametrize(
    ("environment", "arguments", "output_name"),
    [
        ("PYTHONUNBUFFERED=1", "predict model.npz table.csv > out", "standard output"),
        ("PYTHONUNBUFFERED=", "predict model.npz table.csv > out", "standard output"),
        ("PYTHONUNBUFFERED=1", "train --help > out", "standard output"),
        ("PYTHONUNBUFFERED=", "connections model.npz > out", "standard output"),
        ("", "predict model.npz table.csv -o /dev/stdout > out", "/dev/stdout"),
        ("", "predict model.npz table.csv -o out.parquet", "out.parquet"),
        ("", "predict model.npz table.csv -o out.xlsx", "out.xlsx"),
        ("", "train table.csv -t y --epochs 1 --members 1 --quiet -o out.npz", "out.npz"),
    ],
)
def test_short_write_prints_one_error(shell, environment, arguments, output_name):
    result = shell(f"ulimit -f 1; PYTHONDONTWRITEBYTECODE=1 {environment} $B {arguments}")
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1] == f"Error: Cannot write {output_name}: File too large."
    assert result.stderr.count("Error") == 1


@pytest.mark.parametrize("option", ["--checkpoint-seconds 1e-6", "--checkpoint-epochs 1"])
def test_checkpoint_is_kept_only_with_explicit_path(option, frame, train):
    train(frame, f"-t y --epochs 3 {option}")
    train(frame, f"-t y --epochs 3 {option} --checkpoint run.npz")
    assert sorted(path.name for path in Path().glob("*.npz")) == ["model.npz", "run.npz"]
