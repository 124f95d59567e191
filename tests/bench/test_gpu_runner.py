import time
from itertools import pairwise

import psutil
import pytest

from bench import gpu_runner
from bench.gpu_runner import Case, run_concurrently, run_exclusively

pytestmark = pytest.mark.usefixtures("fake_processes")


def run_cases(scheduler, *names, seconds=60, worker_count=8):
    cases = [Case(name, 1.5 if "hang" in name else 30) for name in names]
    return dict(scheduler(cases, time.monotonic() + seconds, worker_count))


@pytest.mark.parametrize("scheduler", [run_concurrently, run_exclusively])
def test_worker_fault_is_isolated_to_its_case(scheduler):
    faults = {
        "hang": ("hung", "Timed out after 1.5 s"),
        "timed/hang": ("hung", "Timed out after 1.5 s"),
        "timed/raise": ("failed", "RuntimeError: cudaErrorIllegalAddress"),
        "crash": ("failed", "Exit status -9"),
        "no-output": ("failed", "produced no output"),
        "nonzero-exit": ("failed", "Exit status 3"),
        "mismatch": ("failed", "exceeds the tolerance"),
    }
    results = run_cases(scheduler, *faults, "timed/pass", worker_count=4)
    assert results.pop("timed/pass")["status"] == "ok"
    for name, (status, reason) in faults.items():
        assert results[name]["status"] == status
        assert reason in results[name]["reason"]
    assert "Traceback" in results["timed/raise"]["log"]


def test_worker_ignoring_sigterm_is_killed_with_children(monkeypatch):
    monkeypatch.setattr(gpu_runner, "TERMINATION_TIMEOUT", 0.2)
    [result] = run_cases(run_concurrently, "ignore-sigterm/hang").values()
    assert result["status"] == "hung"
    child_processes = [
        process for process in psutil.process_iter(["status"]) if process.pid == int(result["log"])
    ]
    assert all(process.info["status"] == psutil.STATUS_ZOMBIE for process in child_processes)


@pytest.mark.parametrize("scheduler", [run_concurrently, run_exclusively])
def test_deadline_marks_case_not_run_and_starts_no_new_cases(scheduler):
    results = run_cases(scheduler, "hang", "pass", seconds=0.2, worker_count=1)
    assert {name: result["status"] for name, result in results.items()} == {"hang": "not run"}


def test_run_exclusively_does_not_overlap_measurements():
    results = list(run_cases(run_exclusively, "timed/a", "slow/timed/b", "timed/c").values())
    assert max(result["ready"] for result in results) <= results[0]["start"]
    assert all(first["end"] <= second["start"] for first, second in pairwise(results))


def test_sanitizer_report_is_attributed_to_case_even_after_timeout():
    faults = {
        "memcheck/overrun": ("failed", "Invalid __global__ write of size 4 bytes | at fused_pass"),
        "memcheck/overrun/hang": ("hung", "Invalid __global__ write"),
        "racecheck/race": ("failed", "Race reported"),
        "synccheck/barrier": ("failed", "Barrier error"),
        "memcheck/detached": ("failed", "no summary"),
        "memcheck/raise": ("failed", "cudaErrorIllegalAddress"),
    }
    results = run_cases(
        run_concurrently, *faults, "memcheck/pass", "racecheck/pass", worker_count=2
    )
    for name, (status, reason) in faults.items():
        assert results[name]["status"] == status
        assert reason in results[name]["reason"]
    assert "by thread (31,0,0)" in results["memcheck/overrun/hang"]["log"]
    for name in "memcheck/pass", "racecheck/pass":
        assert results[name]["status"] == "ok"
        assert "SUMMARY: 0" in results[name]["log"]
