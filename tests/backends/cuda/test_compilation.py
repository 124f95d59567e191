"""The modules that the first `fit` on a GPU compiles, and the kernel cache markers."""

import logging
import sys
import time

import numpy as np
import pandas as pd
import pytest

import bpgpu
from bpgpu.backends.cuda import compilation, kernel_cache, plans
from bpgpu.backends.cuda.card import CARDS
from bpgpu.backends.cuda.design import Task
from bpgpu.backends.workload import Workload
from tests.backends.cuda.jobs import make_architecture
from tests.emulator.gpu import EmulatedGpu

SETTINGS = {"effort": "quick", "epochs": 2, "hidden": 4, "seed": 0}


def make_table(column_count):
    table = pd.DataFrame(np.random.default_rng(0).random((60, column_count))).add_prefix("x")
    return table.assign(y=table.sum(axis=1))


def test_fit_with_different_column_count_reuses_compiled_modules(fresh_machine):
    bpgpu.fit(make_table(2), "y", backend="cuda", **SETTINGS)
    compiled = set(fresh_machine.cached)
    assert len(compiled) == 3
    bpgpu.fit(make_table(5), "y", backend="cuda", **SETTINGS)
    assert fresh_machine.cached == compiled


@pytest.mark.parametrize("backend", ["cpu", "cuda"])
def test_fit_keeps_initial_backend_and_is_reproducible(machine, monkeypatch, backend):
    expected = bpgpu.fit(make_table(2), "y", backend=backend, **SETTINGS)

    def estimate_cpu_seconds(workload, threads):
        """Return a time that selects `backend` for the first run, and the other backend later."""
        architectures.append(workload.architecture)
        return 1e6 * ((workload.architecture == architectures[0]) == (backend == "cuda"))

    architectures = []
    monkeypatch.setattr(Workload, "estimate_cpu_seconds", estimate_cpu_seconds)
    actual = bpgpu.fit(make_table(2), "y", **SETTINGS)
    assert actual.account.backend == backend
    actual, expected = (model.predict(make_table(2)) for model in (actual, expected))
    assert np.array_equal(actual, expected)


def test_one_off_shape_uses_fused_kernel_only_if_compilation_amortizes():
    args = Task(make_architecture(60, 64, 32, 1)), CARDS[90], 128, 2
    assert plans.choose_plan(*args, pass_count=10_000).tiles
    assert plans.choose_plan(*args, pass_count=1_000_000) == plans.choose_plan(*args)
    assert plans.choose_plan(*args).config
    with plans.forced("fused"):
        assert plans.choose_plan(*args, pass_count=1).config


def test_slow_compilation_is_logged(fresh_machine, monkeypatch, caplog):
    monkeypatch.setattr(compilation, "LOG_DELAY_SECONDS", 0)
    monkeypatch.setattr(EmulatedGpu, "compile_kernel", lambda *_: time.sleep(0.05))
    task = Task(make_architecture(4, 8, 1))
    modules = compilation.list_modules(task, plans.plan_layerwise(task, fresh_machine.spec, 10, 1))
    with caplog.at_level(logging.INFO, "bpgpu"):
        compilation.compile_modules(EmulatedGpu(), modules)
    assert "of 3 GPU modules" in caplog.text


def test_cache_markers_use_cupy_cache_directory(monkeypatch, tmp_path):
    monkeypatch.setenv("CUPY_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("CUPY_CACHE_IN_MEMORY", raising=False)
    assert not kernel_cache.is_compiled()
    kernel_cache.mark_compiled("first")
    assert [kernel_cache.is_compiled(key) for key in ("", "first", "other")] == [True, True, False]
    monkeypatch.setenv("CUPY_CACHE_IN_MEMORY", "1")
    assert not kernel_cache.is_compiled("first")


def test_gpu_fit_does_not_import_cpu_kernels(machine, monkeypatch):
    for name in "backend", "predictor":
        monkeypatch.setitem(sys.modules, f"bpgpu.backends.cpu.{name}", None)
    monkeypatch.setattr("bpgpu.postfit.calibration.MIN_TRAINING_ROWS", 8)
    assert bpgpu.fit(make_table(2), "y", backend="cuda", **SETTINGS).intervals
