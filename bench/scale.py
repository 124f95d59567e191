"""Benchmark memory use, streaming and MPI: python -m bench.scale DIRECTORY

Up to 4 GB of files are written to DIRECTORY.
"""

import gc
import os
import resource
import shutil
import subprocess
import sys
import threading
import timeit
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil

import bpgpu
from bench.problems import CPU_PROBLEMS, make_bpgpu_trainer
from bpgpu.backends.cpu.backend import CpuBackend
from bpgpu.backends.parity import compute_gradient_error, make_random_job
from bpgpu.backends.protocol import Dataset, Split

NETWORK = bpgpu.Network([8, 32, 16, 1], seed=0)
EPOCHS = 3


def measure_best_time(function: Callable[[], object], rounds: int = 2) -> float:
    return min(timeit.repeat(function, setup=gc.enable, repeat=rounds, number=1))


def benchmark_peak_memory() -> None:
    make_bpgpu_trainer(CPU_PROBLEMS["tiny"], "cpu")(1)
    initial_rss, problem = psutil.Process().memory_info().rss, CPU_PROBLEMS["tall"]
    make_bpgpu_trainer(problem, "cpu")(3)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - initial_rss
    print(f"tall: peak memory is {peak / sum(a.nbytes for a in problem.data[:2]):.2f} × the data")


def benchmark_streaming(directory: Path) -> None:
    path, sample_count = directory / "samples.npy", 10**8
    table = np.lib.format.open_memmap(path, "w+", np.float32, (sample_count, 9))
    for start in range(0, sample_count, 10**6):
        table[start : start + 10**6] = np.random.default_rng(start).random((10**6, 9), np.float32)
    table.flush()
    table, peak, done = np.load(path, mmap_mode="r"), [0], threading.Event()

    def monitor_memory() -> None:
        while not done.wait(0.1):
            memory = psutil.Process().memory_info()
            peak[0] = max(peak[0], memory.rss - memory.shared)

    def time_training(rows: np.ndarray) -> float:
        return measure_best_time(
            lambda: bpgpu.train(NETWORK, rows[:, :8], rows[:, 8], EPOCHS, backend="cpu")
        )

    threading.Thread(target=monitor_memory, daemon=True).start()
    tenth_seconds, mapped_seconds = time_training(table[: sample_count // 10]), time_training(table)
    time_ratio = mapped_seconds / tenth_seconds
    print(f"10^8 mapped samples: {peak[0] / 1e9:.2f} GB anonymous, {time_ratio:.1f} × 10^7")
    elapsed = measure_best_time(
        lambda: bpgpu.fit(path, "last", hidden=16, members=1, epochs=1, memory=1 << 29), 1
    )
    done.set()
    print(f"  as a table, scaling and one epoch: {elapsed:.0f} s, {peak[0] / 1e9:.2f} GB anonymous")
    print(f"  {time_training(np.array(table)) / mapped_seconds:.0%} of the resident rate")
    job, step_params, state = make_random_job(NETWORK.layout, 1)
    dataset = Dataset(table[:, :8], table[:, 8:])
    job = replace(job, dataset=dataset, splits=(Split(range(sample_count)),))
    backend = CpuBackend(job, step_params)
    backend.load_state(state)
    print(f"  gradient error against float64: {compute_gradient_error(backend):.1e}")
    path.unlink()


def time_mpi_rank() -> None:
    from mpi4py.MPI import COMM_WORLD as world

    problem = CPU_PROBLEMS["tall"]
    inputs, targets = (np.array_split(a, world.size)[world.rank] for a in problem.data[:2])
    settings = {"backend": "cpu", "threads": 1, "communicator": world}
    elapsed = measure_best_time(
        lambda: bpgpu.train(problem.networks[0], inputs, targets, 10, **settings), 4
    )
    if world.rank == 0:
        print(elapsed)


def benchmark_mpi() -> None:
    launcher = shutil.which(
        "mpiexec", path=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    )
    program = [sys.executable, "-c", "from bench.scale import time_mpi_rank; time_mpi_rank()"]
    seconds = [float(subprocess.check_output([launcher, "-n", n, *program])) for n in "12"]
    print(f"tall: two one-thread ranks are {seconds[0] / seconds[1]:.2f} × as fast as one")


if __name__ == "__main__":
    benchmark_peak_memory()
    benchmark_mpi()
    benchmark_streaming(Path(sys.argv[1]))
