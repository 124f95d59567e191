import os
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest

import bpgpu
from bench import gpu_cases, gpu_fit, gpu_inference, gpu_timing
from bench.gpu_training import MAX_CPU_FLOP, limit_cpu_work
from bench.problems import GPU_PROBLEMS, INFERENCE_PROBLEMS, STEP_PROBLEMS
from bench.step_contenders import StepProblem, list_contenders
from bpgpu.backends.cuda.backend import CudaBackend


@pytest.fixture
def toy_shapes(dry_run, monkeypatch):
    """Give every step and inference problem the layer sizes of "tiny"."""
    for problems in STEP_PROBLEMS, INFERENCE_PROBLEMS:
        for name, problem in problems.items():
            monkeypatch.setitem(
                problems, name, replace(problem, layers=GPU_PROBLEMS["tiny"].layers)
            )
    monkeypatch.setattr(gpu_timing, "MIN_TIMED_SECONDS", 0)


def test_step_case_passes_parity_and_records_plan(toy_shapes):
    assert gpu_cases.run_case("step/relu-400/float32/bpgpu").keys() == {"plan"}


def test_step_case_with_dropped_mini_batch_raises(toy_shapes, monkeypatch):
    original = CudaBackend._launch_batches
    monkeypatch.setattr(
        CudaBackend, "_launch_batches", lambda self, k, n: original(self, k, n[:-1])
    )
    with pytest.raises(AssertionError, match="exceeds the parity tolerance"):
        gpu_cases.run_case("step/relu-400/float32/bpgpu")


def test_step_time_is_epoch_time_divided_by_batch_count(monkeypatch):
    problem = STEP_PROBLEMS["relu-400"]
    monkeypatch.setattr(gpu_timing, "time_call", lambda function: 0.01 + function())
    result = gpu_timing.time_epochs(problem, lambda epochs: epochs * 128 * 40e-6)
    assert result["seconds"] == pytest.approx(40e-6)
    assert result["patterns_per_second"] == pytest.approx(2 * 128 / 40e-6)
    assert result["whole_call"] == pytest.approx(0.01 + 128 * 40e-6)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("train/tiny/mixed/cpu", {"precision": "float32"}),
        ("step/tall-relu/mixed/cpu", {"precision": "float32"}),
        ("recall/tall-relu-4k/mixed/cpu", {"precision": "float32"}),
        ("recall/many/float32/cpu", {}),
        ("train/lm/float32/cpu", {}),
    ],
)
def test_cpu_case_records_float32_substitution(toy_shapes, name, expected):
    assert gpu_cases.run_case(name) == expected


@pytest.mark.parametrize("problem", [*GPU_PROBLEMS.values(), *STEP_PROBLEMS.values()])
def test_limit_cpu_work_caps_flop_at_whole_batches(problem):
    limited = limit_cpu_work(problem)
    assert min(problem.flop, MAX_CPU_FLOP / 2) <= limited.flop <= MAX_CPU_FLOP
    assert limited.sample_count % (problem.batch_size or 1) == 0


def test_time_median_call_ignores_outliers(monkeypatch):
    monkeypatch.setattr(gpu_timing, "MIN_TIMED_SECONDS", 0)
    monkeypatch.setattr(gpu_timing, "time_call", mock.Mock(side_effect=[900, 1, 40, 41, 39]))
    assert gpu_timing.time_median_call(lambda: None) == 40


def test_inference_case_with_one_network_times_public_api(toy_shapes, monkeypatch):
    monkeypatch.setattr(bpgpu, "recall", mock.Mock(wraps=bpgpu.recall))
    assert gpu_cases.run_case("recall/tall-relu-4k/mixed/bpgpu").keys() == {"plan"}
    assert bpgpu.recall.call_count > gpu_timing.MIN_CALL_COUNT
    assert isinstance(bpgpu.recall.call_args.args[0], bpgpu.Network)
    assert bpgpu.recall.call_args.kwargs == {"backend": "cuda", "precision": "mixed"}


def test_inference_case_with_ensemble_times_stacked_and_public_calls(dry_run, monkeypatch):
    outputs = []

    def count_public_calls(function):
        spy.reset_mock()
        outputs.append(function().tolist())
        return 1.0 + spy.call_count

    spy = mock.Mock(wraps=bpgpu.recall)
    monkeypatch.setattr(bpgpu, "recall", spy)
    monkeypatch.setattr(gpu_inference, "time_median_call", count_public_calls)
    monkeypatch.setattr(
        gpu_inference, "describe_timing", lambda _, s, **extra: {"seconds": s} | extra
    )
    result = gpu_cases.run_case("recall/many/float32/bpgpu")
    assert result == {"plan": mock.ANY, "seconds": 1, "whole_call": 2}
    assert outputs[0] == outputs[1]


def test_fit_case_dry_run_succeeds_on_emulator(dry_run, monkeypatch):
    monkeypatch.setattr(gpu_fit, "_fill_numba_cache", lambda: None)
    assert gpu_cases.run_case("fit/table/float32/bpgpu") == {}


def test_fit_case_starts_with_empty_caches_and_counts_compiled_modules(monkeypatch):
    calls = []

    def simulate_fit(table, target, **settings):
        directories = [Path(os.environ[name]) for name in gpu_fit.CACHE_VARIABLES]
        calls.append(
            (table.shape, settings, sum(len(os.listdir(directory)) for directory in directories))
        )
        for name in "update", f"pass-{table.shape[1]}":
            (directories[0] / name).touch()

    monkeypatch.delitem(sys.modules, "cupy", raising=False)
    monkeypatch.setattr(bpgpu, "fit", simulate_fit)
    monkeypatch.setattr(gpu_fit, "_fill_numba_cache", lambda: None)
    monkeypatch.setattr(gpu_fit, "wait_for_exclusive_access", lambda: None)
    result = gpu_cases.run_case("fit/table/float32/bpgpu")
    settings = {"seed": 0, "backend": "cuda"}
    assert calls == [
        ((12_000, 14), settings, 0),
        ((12_000, 14), settings, 2),
        ((12_000, 24), settings, 2),
    ]
    modules = {name: fit["modules"] for name, fit in result["fits"].items()}
    assert modules == {"first": 2, "second": 0, "wider": 1}
    assert result["seconds"] == result["fits"]["first"]["seconds"]


def test_fit_case_with_cupy_already_imported_raises(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", mock.Mock())
    with pytest.raises(AssertionError, match="CUPY_CACHE_DIR"):
        gpu_cases.run_case("fit/table/float32/bpgpu")


@pytest.mark.parametrize("loss", ["squared", "eikonal"])
def test_step_contenders_minimize_the_same_loss(torch, loss):
    factories = list_contenders(StepProblem(loss, 50, layers=(3, 8, 1)))
    steps = [
        create()
        for name, create in factories.items()
        if name.startswith(("module", "trainer", "torch-eager"))
    ]
    losses = [[float(run_step()) for _ in range(5)] for run_step in steps]
    assert losses[1:] == [pytest.approx(losses[0], rel=1e-5)] * 2
