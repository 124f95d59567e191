"""Device selection in a `bench.gpu` worker: a GPU, or the emulator in a dry run (--rehearse)."""

import os
from dataclasses import replace
from types import ModuleType
from typing import Any

import numpy as np

from bench.problems import Problem

DRY_RUN_VARIABLE = "BPGPU_DRY_RUN"
"""The environment variable that selects toy sizes, the emulator, and baselines on the CPU."""


def is_dry_run() -> bool:
    return DRY_RUN_VARIABLE in os.environ


def configure_problem(problem: Problem, precision: str) -> Problem:
    """Return `problem` in `precision`, reduced to toy sizes in a dry run."""
    problem = replace(problem, precision=precision)
    if not is_dry_run():
        return problem
    members, batch_size = min(problem.members, 2), problem.batch_size and 20
    return replace(problem, sample_count=40, epochs=2, members=members, batch_size=batch_size)


def copy_to_device(array: np.ndarray) -> Any:
    if is_dry_run():
        from tests import emulator

        return emulator.copy_to_gpu(array)
    return import_array_library().asarray(array)


def import_array_library() -> ModuleType:
    return np if is_dry_run() else __import__("cupy")


def import_jax_baselines() -> ModuleType:
    from bench import peers_jax

    return peers_jax


def get_torch_device() -> str:
    return "cpu" if is_dry_run() else "cuda"


def get_torch_graph_mode() -> str:
    """Return the `mode` for "torch-graph". A dry run compiles but cannot capture a CUDA graph."""
    return "compile" if is_dry_run() else "graph"
