import sys
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from bench import gpu, gpu_cases, gpu_features, gpu_timing, problems
from bench.gpu_training import make_small_copy
from bench.problems import GPU_PROBLEMS, Problem
from bpgpu.backends.cuda import launch, plans
from bpgpu.backends.cuda.backend import CudaBackend
from bpgpu.network.stack import stack_networks


@pytest.mark.parametrize(
    "name", ["mini-batches", "streaming", "layer-by-layer", "curvature", "fallback"]
)
def test_feature_check_exercises_code_path_and_matches_reference(dry_run, name):
    result = gpu_cases.run_case(f"feature/{name}")
    assert result["error"] < 1e-4
    assert "status" not in result


def test_feature_check_with_dropped_mini_batch_fails(dry_run, monkeypatch):
    original = CudaBackend._launch_batches
    monkeypatch.setattr(
        CudaBackend, "_launch_batches", lambda self, k, n: original(self, k, n[:-1])
    )
    assert gpu_cases.run_case("feature/mini-batches")["status"] == "failed"


def test_call_with_spy_raises_if_method_not_called(dry_run):
    with pytest.raises(AssertionError, match="capture_graph was never called"):
        gpu_features._call_with_spy(
            "capture_graph", lambda: gpu_features.measure_training_error(20)
        )


def test_relative_error_of_nan_is_infinite():
    assert gpu_features.compute_relative_error(np.array([np.nan, 1]), np.ones(2)) == np.inf


def test_sanitized_case_disables_memory_pool_first(monkeypatch):
    cupy = mock.Mock()
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setattr(gpu_cases, "check_feature", lambda *args: list(cupy.mock_calls))
    assert gpu_cases.run_case("feature/streaming") == []
    assert gpu_cases.run_case("memcheck/feature/streaming") == [mock.call.cuda.set_allocator(None)]


def test_fallback_check_without_fma_kernel_fails(dry_run, monkeypatch):
    original_call = launch.Launch.__call__

    def skip_fma_pass(self, **arguments):
        if self.kernel.name != "fused_pass":
            original_call(self, **arguments)

    assert "status" not in gpu_cases.run_case("feature/fallback")  # Runs the kernel self-tests.
    monkeypatch.setattr(launch.Launch, "__call__", skip_fma_pass)
    assert gpu_cases.run_case("feature/fallback")["status"] == "failed"


def test_mixed_table_check_without_tensor_cores_raises(dry_run, monkeypatch):
    def predict_table(*arguments):
        launch.get_kernel(None, "", "fused_pass")

    monkeypatch.setattr(launch, "get_kernel", mock.Mock())
    monkeypatch.setattr(gpu_features, "_predict_table", predict_table)
    with pytest.raises(AssertionError, match="Expected training on tensor_pass"):
        gpu_cases.run_case("feature/mixed-table")


def test_parity_check_uses_selected_plan_kind_for_training_and_inference(dry_run):
    result = gpu_cases.run_case("parity/tiny/mixed/mma-single")
    training, inference = result["errors"]
    assert "status" not in result
    assert {"tensor", "mma", "segments=1"} <= set(training.split())
    assert inference.startswith("recall tensor mma")


def compute_min_abs_preactivation(architecture, params, inputs):
    weights, biases, _ = next(iter(architecture.list_layers(params)))
    return np.abs(inputs @ weights.T + biases).min()


def test_relu_parity_samples_have_no_preactivation_near_zero():
    problem = Problem((8, 8, 1), 1000, 1, activation="relu")
    job, _, state = gpu_cases.make_parity_job(problem, problem.sample_count)
    small_problem = replace(make_small_copy(problem, problem.sample_count), precision="mixed")
    params = stack_networks(problem.networks).weights[0]
    assert len(job.dataset.inputs) == len(small_problem.data[0]) == problem.sample_count
    assert compute_min_abs_preactivation(job.architecture, params, problem.data[0]) < 1e-3
    assert compute_min_abs_preactivation(job.architecture, params, small_problem.data[0]) > 1e-2
    for params in state.weights:
        assert compute_min_abs_preactivation(job.architecture, params, job.dataset.inputs) > 1e-2


def test_timed_result_records_executed_plan(dry_run, monkeypatch):
    backends, original = [], CudaBackend.__init__

    def record_plan(self, *arguments):
        original(self, *arguments)
        backends.append(self)

    monkeypatch.setattr(CudaBackend, "__init__", record_plan)
    with plans.forced("layerwise"):
        result = gpu_cases.run_case("train/tiny/float32/bpgpu")
    assert result["plan"] == str(backends[-1].plan)
    assert result["plan"].startswith("layerwise")


def test_trainer_raises_on_divergence():
    with pytest.raises(AssertionError, match="Training diverged"):
        problems.make_bpgpu_trainer(
            Problem((4, 8, 1), 20, 1, activation="linear", learning_rate=1e6), "reference"
        )(50)


@pytest.mark.parametrize(("shape", "precision"), gpu.HEADLINE_PAIRS)
def test_time_epochs_with_one_outlier_reaches_minimum_duration(monkeypatch, shape, precision):
    problem, throughput, durations = replace(GPU_PROBLEMS[shape], precision=precision), 2e10, []

    def simulate_seconds(function):
        delay = 1.0 * (len(durations) == 2)  # The first long run.
        durations.append(function() * problem.sample_count * problem.members / throughput + delay)
        return 0.01 + durations[-1]

    monkeypatch.setattr(gpu_timing, "time_call", simulate_seconds)
    result = gpu_timing.time_epochs(problem, lambda epochs: epochs)
    assert result["patterns_per_second"] == pytest.approx(throughput)
    assert durations[-1] >= gpu_timing.MIN_TIMED_SECONDS
