"""Comparison of bpgpu's throughput with baseline results recorded in an earlier run."""

import json
from collections.abc import Collection
from typing import Any

from bench.gpu_runner import OK, ROOT, Result

RECORDING_PATH = ROOT / "bench/results/recorded-peers.json"

Recording = dict[str, Any]
"""The GPU name, library versions, each baseline's method, and "rates" by case group and baseline.

An entry has "patterns_per_second" for full-batch training, and "seconds" for any other kind.
"""


def load_recording(baselines: Collection[str] | None = None) -> Recording:
    """Load the recorded rates of `baselines`, or of all baselines if it is None."""
    recording = json.loads(RECORDING_PATH.read_text(encoding="utf-8"))

    def select_baselines(by_baseline: dict[str, Any]) -> dict[str, Any]:
        return {
            baseline: value
            for baseline, value in by_baseline.items()
            if baselines is None or baseline in baselines
        }

    rates = {
        group: select_baselines(by_baseline) for group, by_baseline in recording["rates"].items()
    }
    rates = {group: by_baseline for group, by_baseline in rates.items() if by_baseline}
    return recording | {"method": select_baselines(recording["method"]), "rates": rates}


def compare_with_recording(cases: dict[str, Result], recording: Recording) -> Recording:
    """Filter `recording` to the groups in `cases`, adding a "ratio" where bpgpu has a timing."""
    rates = {}
    for group, by_baseline in recording["rates"].items():
        if result := cases.get(f"{group}/bpgpu"):
            rates[group] = {
                baseline: _add_ratio(entry, result) for baseline, entry in by_baseline.items()
            }
    return recording | {"rates": rates}


def compute_speedup(result: Result, baseline: Result) -> float:
    """Return the speedup of `result` over `baseline`.

    Throughput is compared where available, since the sample counts may differ.
    """
    if "patterns_per_second" in baseline:
        return round(result["patterns_per_second"] / baseline["patterns_per_second"], 2)
    return round(baseline["seconds"] / result["seconds"], 2)


def has_time(result: Result) -> bool:
    return result["status"] == OK and "seconds" in result


def _add_ratio(entry: dict[str, float], result: Result) -> dict[str, float]:
    return entry | {"ratio": compute_speedup(result, entry)} if has_time(result) else entry
