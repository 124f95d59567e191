"""Fit the planner's cost-model constants to measured times: python -m bench.fit_planner

No GPU is required. Read bench/results/plan-times.json, print the estimation error with the current
constants, and then print the constants that minimize it.
"""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np
from scipy.optimize import least_squares

from bpgpu.backends.cuda import gemm, plans, tensor_costs
from bpgpu.backends.cuda.card import CARDS
from bpgpu.backends.cuda.design import Task
from bpgpu.backends.workload import CLOCK_RATE
from bpgpu.network.architecture import Architecture

TIMES_PATH = Path(__file__).parent / "results/plan-times.json"
CONSTANTS = [
    *(
        (vars(plans), name)
        for name in vars(plans)
        if re.fullmatch("(?!NEW_).*_(CLOCKS|SLOTS)", name)
    ),
    *((vars(plans), name) for name in ("MEMORY_BYTES", "LAYER_MEMORY_BYTES")),
    (gemm.FMA_RATES, "wgmma"),
    *(
        (vars(module), name)
        for module in (tensor_costs, gemm)
        for name, value in vars(module).items()
        if type(value) is float
    ),
]
"""The (namespace, name) of each constant to fit."""
PRIOR_WEIGHT = 0.1
"""The regularization toward the current values, which fixes otherwise undetermined constants."""


def read_times() -> list[dict[str, Any]]:
    return json.loads(TIMES_PATH.read_text())["times"]


def estimate_microseconds(row: dict[str, Any]) -> float:
    sizes = tuple(row["layers"])
    task = Task(Architecture(sizes, (row["transfer"],) * (len(sizes) - 1)), row["precision"])
    with plans.forced(row["kernel"]):
        plan = plans.choose_plan(task, CARDS[90], row["samples"], row["members"])
    return 1e6 * plan.clocks / CLOCK_RATE


def compute_log_errors(rows: list[dict[str, Any]]) -> np.ndarray:
    return np.log([estimate_microseconds(row) / row["microseconds"] for row in rows])


def main() -> None:
    rows = read_times()
    initial_values = np.array([namespace[name] for namespace, name in CONSTANTS])

    def compute_residuals(log_factors: np.ndarray) -> np.ndarray:
        for (namespace, name), value in zip(
            CONSTANTS, initial_values * np.exp(log_factors), strict=True
        ):
            namespace[name] = float(value)
        plans.candidates.cache_clear()
        plans._estimate_fma_costs.cache_clear()
        return np.concatenate([compute_log_errors(rows), PRIOR_WEIGHT * log_factors])

    def print_errors(title: str) -> None:
        errors = np.expm1(np.abs(compute_log_errors(rows)))
        print(f"{title}: median error {np.median(errors):.1%}, largest {errors.max():.1%}")

    print_errors(f"{len(rows)} times, current constants")
    compute_residuals(least_squares(compute_residuals, np.zeros(len(initial_values)), max_nfev=6).x)
    print_errors("Fitted constants")
    for (namespace, name), initial in zip(CONSTANTS, initial_values, strict=True):
        print(f"{name}: {initial:.3g} -> {namespace[name]:.3g}")


if __name__ == "__main__":
    main()
