import io
import os
import sys
from pathlib import Path

import pytest

from bench import gpu_runner
from bench.gpu_worker import DRY_RUN_VARIABLE
from tests.emulator import emulate_gpu

TEST_DIRECTORY = Path(__file__).parent


@pytest.fixture
def dry_run(monkeypatch):
    """Run cases in this process at toy sizes on the emulator, without waiting on stdin."""
    emulate_gpu(monkeypatch)
    monkeypatch.setenv(DRY_RUN_VARIABLE, "1")
    monkeypatch.setattr(sys, "stdin", io.StringIO())


@pytest.fixture
def fake_processes(monkeypatch, tmp_path, repository_root):
    """Install a fake worker and compute-sanitizer that inject the faults in a case's name."""
    if sys.platform != "linux":
        pytest.skip("bench.gpu requires Linux.")
    program = tmp_path / "compute-sanitizer"
    program.write_text(f"#!{sys.executable}\n{(TEST_DIRECTORY / 'fake_sanitizer.py').read_text()}")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("PYTHONPATH", str(repository_root))
    monkeypatch.setattr(
        gpu_runner, "WORKER_COMMAND", (sys.executable, str(TEST_DIRECTORY / "fake_worker.py"))
    )
