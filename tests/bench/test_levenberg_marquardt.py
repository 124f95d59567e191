import numpy as np
import pytest
from scipy.optimize import approx_fprime
from sklearn.datasets import make_friedman1

import bpgpu
from bench import functions
from bench.levenberg_marquardt import (
    OPTIMIZERS,
    Borehole,
    Outcome,
    format_comparison,
    make_scipy_solver,
    run_bpgpu,
)

PROBLEM = Borehole((8, 4, 3, 1), 200, 5, precision="float64")


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (functions.compute_borehole_flow, 70.8729),
        (functions.compute_piston_cycle_time, 0.464397),
        (functions.compute_otl_voltage, 5.31062),
    ],
)
def test_function_at_range_midpoint_matches_expected_value(function, expected):
    midpoint = {name: np.mean(bounds) for name, bounds in functions.RANGES[function].items()}
    assert function(**midpoint) == pytest.approx(expected, rel=1e-5)


def test_friedman_matches_scikit_learn():
    x, y = make_friedman1(20, 5, random_state=0)
    np.testing.assert_allclose(functions.compute_friedman(*x.T), y)


def test_baseline_initial_residuals_match_bpgpu_network():
    x, t = PROBLEM.test_data
    outputs = bpgpu.recall(PROBLEM.networks[0], x, backend="reference", precision="float64")
    np.testing.assert_allclose(
        PROBLEM.compute_residuals(PROBLEM.initial_params, x, t), (outputs - t)[:, 0]
    )


def test_baseline_jacobian_matches_finite_differences():
    x, t, _ = PROBLEM.data
    differences = approx_fprime(
        PROBLEM.initial_params, lambda params: PROBLEM.compute_residuals(params, x, t)
    )
    np.testing.assert_allclose(
        PROBLEM.compute_jacobian(PROBLEM.initial_params, x), differences, atol=1e-6
    )


def test_history_records_error_after_each_step():
    short, long = (run_bpgpu(PROBLEM, OPTIMIZERS["bpgpu"], 1, steps, 60) for steps in (2, 5))
    assert long.steps == len(long.history) == 5
    assert (long.history[1][1], long.history[4][1]) == (short.error, long.error)


@pytest.mark.parametrize("method", ["trf", "lm"])
def test_scipy_solver_stops_at_step_or_time_limit(method):
    solver = make_scipy_solver(PROBLEM, method)
    assert (solver(4, 60).steps, solver(4, 0).steps) == (4, 1)


def test_format_comparison_uses_first_step_reaching_baseline_error():
    outcome = Outcome(3, 3.0, 0.1, ((1.0, 0.5), (2.0, 0.2), (3.0, 0.1)))
    assert format_comparison(outcome, Outcome(3, 12.0, 0.3)) == ["4.00", "2 s", "6.0"]
    assert format_comparison(outcome, Outcome(3, 12.0, 0.01)) == ["4.00", "not reached", ""]
