"""Format benchmark results as Markdown tables: python -m bench.table bench/results/cpu.json"""

import json
import sys
from pathlib import Path
from typing import Any


def find_fastest_baseline(seconds: dict[str, float]) -> tuple[str, float] | None:
    """Return the name and time of the fastest implementation other than bpgpu, if any."""
    baselines = [(name, time) for name, time in seconds.items() if name != "bpgpu"]
    return min(baselines, key=lambda baseline: baseline[1], default=None)


def format_results(results: dict[str, dict[str, Any]]) -> str:
    """Return a Markdown table per section of `results`. A ratio above 1 means bpgpu is faster."""
    lines = []
    for section, cases in results.items():
        lines += ["", f"| {section} | bpgpu | fastest other | its time | ratio |", "|---" * 5 + "|"]
        for case, entry in cases.items():
            seconds, flop = entry["seconds"].get("bpgpu"), entry.get("flop")
            name, baseline_seconds = find_fastest_baseline(entry["seconds"]) or (None, None)
            if seconds is not None:
                cells = "| |"
                if name:
                    speedup = baseline_seconds / seconds
                    cells = f"{name} | {_format_duration(baseline_seconds)} | {speedup:.2f}"
                lines.append(f"| {case} | {_format_duration(seconds, flop)} | {cells} |")
            elif name and flop:
                lines.append(
                    f"| {case} | | {name} | {_format_duration(baseline_seconds, flop)} | |"
                )
    return "\n".join(lines) + "\n"


def _format_duration(seconds: float, flop: int | None = None) -> str:
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    throughput = f" ({flop / seconds / 1e9:.0f} GFLOP/s)" if flop else ""
    return f"{seconds * scale:.3g} {unit}{throughput}"


if __name__ == "__main__":
    print(format_results(json.loads(Path(sys.argv[1]).read_text())["results"]))
