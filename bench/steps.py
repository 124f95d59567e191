"""Time one training step on the CPU, beside PyTorch and JAX: python -m bench.steps

For each case, the contenders first take the same steps and must agree on the loss. They then run
in turn for several rounds, and each one's best round counts. Peak memory needs Linux.
"""

import argparse
import ctypes
import gc
import itertools
import json
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bench.step_contenders import StepProblem, list_contenders

ROUND_COUNT, ROUND_SECONDS, CHECK_STEPS = 7, 0.15, 5


def time_steps(run_step: Callable[[], Any], step_count: int) -> tuple[float, float]:
    """Return the seconds per step until the last loss is ready, and until the last call returns."""
    start = time.perf_counter()
    for _ in range(step_count):
        loss = run_step()
    host_seconds = time.perf_counter() - start
    float(loss)
    return (time.perf_counter() - start) / step_count, host_seconds / step_count


def measure_peak_bytes(run_step: Callable[[], Any]) -> int:
    """Return by how much one step raises the resident memory, after freed memory is released."""

    def read_status(name: str) -> int:
        return 1024 * int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = read_status("VmRSS")
    float(run_step())
    return read_status("VmHWM") - before


def run_case(problem: StepProblem) -> dict[str, dict[str, float]]:
    """Return each contender's seconds per step and peak bytes."""
    steps = {name: create() for name, create in list_contenders(problem).items()}
    losses = {name: [float(step()) for _ in range(CHECK_STEPS)][-1] for name, step in steps.items()}
    if max(losses.values()) > 1.001 * min(losses.values()):
        raise AssertionError(f"The losses after {CHECK_STEPS} steps differ: {losses}")
    seconds = {name: time_steps(step, 2)[0] for name, step in steps.items()}
    for _, (name, step) in itertools.product(range(ROUND_COUNT), steps.items()):
        time.sleep(0.03)  # The previous contender's threads stop spinning.
        step_count = max(2, int(ROUND_SECONDS / seconds[name]))
        seconds[name] = min(seconds[name], time_steps(step, step_count)[0])
    return {
        name: {"seconds": seconds[name], "bytes": measure_peak_bytes(step)}
        for name, step in steps.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs="+", default=[3, 64, 64, 64, 1])
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[256, 65_536])
    parser.add_argument("--activations", nargs="+", default=["relu", "softplus"])
    parser.add_argument("--losses", nargs="+", default=["squared", "eikonal"])
    parser.add_argument("--output", type=Path, help="a JSON file for all results")
    options, results = parser.parse_args(), {}
    for loss, activation, size in itertools.product(
        options.losses, options.activations, options.batch_sizes
    ):
        problem = StepProblem(loss, size, layers=tuple(options.layers), activation=activation)
        case = results[f"{loss} {activation} {size}"] = run_case(problem)
        peers = [name for name in case if name.startswith(("torch", "jax"))]
        best = min(case[name]["seconds"] for name in peers)
        print(f"{loss} loss, {activation}, batch {size:,}")
        for name, result in sorted(case.items(), key=lambda item: item[1]["seconds"]):
            seconds, megabytes = result["seconds"], result["bytes"] / 1e6
            print(
                f"  {name:16}{seconds * 1e6:12,.0f} µs{best / seconds:7.2f} ×{megabytes:8.1f} MB",
                flush=True,
            )
    if options.output:
        options.output.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
