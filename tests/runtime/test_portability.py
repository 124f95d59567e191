"""Windows and macOS behavior, simulated on any operating system."""

import errno
import os
import shutil
import subprocess
import sys

import psutil
import pytest

import bpgpu
from bpgpu.backends import mpi
from bpgpu.backends.cuda import source
from bpgpu.cli import main
from bpgpu.runtime import memory
from bpgpu.storage.files import require_writable, write_atomically

NON_POSIX_SCRIPT = """
import os, pkgutil, signal, sys
import numba, pandas, psutil, sklearn.neural_network  # These detect the platform at import.

for name in (
    "fork register_at_fork sched_yield sched_getaffinity posix_fallocate posix_fadvise "
    "mkfifo fchmod getuid sysconf statvfs pread pwrite"
).split():
    vars(os).pop(name, None)
for name in "SIGHUP", "SIGPIPE", "SIGALRM", "SIGKILL":
    vars(signal).pop(name, None)
sys.modules.update(dict.fromkeys(["fcntl", "resource", "pwd", "termios"]))

import bpgpu
for module in pkgutil.walk_packages(bpgpu.__path__, "bpgpu."):
    if not module.name.startswith(("bpgpu.__main__", "bpgpu.pytorch")):  # PyTorch is optional.
        __import__(module.name)
bpgpu.cli.main()
"""


def test_import_and_streaming_work_without_posix_functions(frame, cli, repository_root):
    frame.to_parquet("table.parquet")
    command = "train table.parquet -t y --hidden 4 --epochs 3 --seed 0 --memory 1K"
    cli(f"{command} -o native.npz")
    process = subprocess.run(
        [sys.executable, "-c", NON_POSIX_SCRIPT, *command.split()],
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(repository_root), *sys.path])},
        capture_output=True,
        text=True,
    )
    assert (process.returncode, "streamed" in process.stderr) == (0, True), process.stderr
    assert cli("predict model.npz table.parquet").out == cli("predict native.npz table.parquet").out


@pytest.mark.parametrize("size", [1, 1 << 20, (2 << 20) + 7])
def test_allocate_array_works_without_fallocate(size, monkeypatch):
    monkeypatch.delattr(os, "posix_fallocate", raising=False)
    array = memory.allocate_array((size,), "uint8", in_memory=False)
    array[-1] = 5
    assert (len(array), array.sum()) == (size, 5)


def test_write_atomically_works_without_o_tmpfile(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    path = tmp_path / "file"
    for content in b"old", b"new":
        require_writable(path)
        with write_atomically(path) as file:
            file.write(content)
    assert [entry.read_bytes() for entry in tmp_path.iterdir()] == [b"new"]


def test_cpu_affinity_defaults_to_all_cpus(monkeypatch):
    monkeypatch.delattr(psutil.Process, "cpu_affinity", raising=False)
    assert mpi._get_cpu_affinity() == set(range(os.cpu_count()))


def test_locked_output_is_rejected_before_training(frame, train, cli, monkeypatch):
    def open_unless_locked(path, *args):
        if str(path) == "model.npz":
            raise PermissionError(errno.EACCES, "Permission denied")
        return original_open(path, *args)

    train(frame)
    original_open = os.open
    monkeypatch.setattr(os, "open", open_unless_locked)
    monkeypatch.setattr(bpgpu.Model, "save", None)
    assert "Close any program that has the file open" in train("table.csv", status=1).err


def test_main_passes_wildcards_unexpanded(monkeypatch):
    calls = []
    monkeypatch.setattr(sys, "argv", ["bpgpu", "train", "--target", "*"])
    monkeypatch.setattr("bpgpu.cli.application.app", lambda arguments, **_: calls.append(arguments))
    main()
    assert calls == [["train", "--target", "*"]]


@pytest.mark.parametrize("directory", ["kernels", "bpgpu/kernels"], ids=["checkout", "wheel"])
def test_kernel_directory_is_found_without_symlink(
    directory, repository_root, tmp_path, monkeypatch
):
    shutil.copytree(repository_root / "kernels", tmp_path / directory, copy_function=shutil.copy)
    monkeypatch.setattr(source, "__file__", tmp_path / "bpgpu/backends/cuda/source.py")
    assert source._get_kernel_directory() == tmp_path / directory
