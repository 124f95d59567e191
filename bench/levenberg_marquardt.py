"""Benchmark Levenberg-Marquardt on the borehole function: python -m bench.levenberg_marquardt

Each baseline runs a few trial steps, and the one with the fastest step then runs all steps. Nothing
is extrapolated: a run that reaches the time limit reports the steps that it completed.
"""

import argparse
import gc
import logging
import os
import time
import tracemalloc
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import psutil
from scipy.optimize import least_squares
from threadpoolctl import threadpool_limits

import bpgpu
from bench.functions import compute_borehole_flow, sample_function
from bench.machine import describe_machine
from bench.markdown import print_heading, print_row
from bench.problems import Problem

LAYERS = {100: (8, 10, 1), 500: (8, 20, 15, 1), 2000: (8, 40, 39, 1)}
"""The layer sizes, keyed by approximate weight count."""
OPTIMIZERS = {
    "bpgpu": bpgpu.LevenbergMarquardt(),
    "bpgpu, plain": bpgpu.LevenbergMarquardt(corrections=0),
}
TEST_ROWS = 2000
TRIAL_STEPS, TRIAL_SECONDS = 20, 1.0
MAX_MINPACK_WEIGHTS = 200
"""MINPACK does not use BLAS, so above this weight count one step takes seconds."""


class Borehole(Problem):
    """Borehole regression with standardized columns, tanh layers and a linear output.

    `epochs` is the number of steps.
    """

    def _sample_rows(self, row_count: int, seed: int) -> list[np.ndarray]:
        scale = sample_function(compute_borehole_flow, TEST_ROWS, 1)
        table = sample_function(compute_borehole_flow, row_count, seed)
        table = (table - scale.mean()) / scale.std(ddof=0)
        return [part.copy() for part in np.hsplit(table.to_numpy(self.dtype), [-1])]

    @cached_property
    def data(self) -> tuple[np.ndarray, np.ndarray, None]:
        return *self._sample_rows(self.sample_count, 0), None

    @cached_property
    def test_data(self) -> tuple[np.ndarray, ...]:
        return tuple(self._sample_rows(TEST_ROWS, 1))

    @cached_property
    def networks(self) -> list[bpgpu.Network]:
        activations = ["symmetric_tanh"] * (len(self.layers) - 2) + ["linear"]
        return [bpgpu.Network(self.layers, activations, 0)]

    @cached_property
    def initial_params(self) -> np.ndarray:
        """The arrays of `get_parameters`, flattened into one vector."""
        return np.concatenate(self.get_parameters(), axis=None)

    def iter_layers(self, params: Any, x: Any, xp: Any = np) -> Iterator[tuple[Any, Any, Any]]:
        """Yield each layer's inputs, weights and outputs."""
        end = 0
        for fan_in, fan_out in zip(self.layers, self.layers[1:], strict=False):
            start, end = end, end + (fan_in + 1) * fan_out
            weights = params[start : end - fan_out].reshape(fan_in, fan_out)
            y = x @ weights + params[end - fan_out : end]
            y = xp.tanh(y) if end < len(params) else y
            yield x, weights, y
            x = y

    def compute_residuals(self, params: Any, x: Any, t: Any, xp: Any = np) -> Any:
        return (list(self.iter_layers(params, x, xp))[-1][2] - t)[:, 0]

    def compute_jacobian(self, params: Any, x: Any, xp: Any = np) -> Any:
        """Compute the (samples, weights) Jacobian with one backward pass."""
        columns, deltas = [], xp.ones((len(x), 1), params.dtype)
        for y, weights, _ in reversed(list(self.iter_layers(params, x, xp))):
            columns[:0] = (y[:, :, None] * deltas[:, None]).reshape(len(x), -1), deltas
            deltas = deltas @ weights.T * (1 - y * y)
        return xp.concatenate(columns, axis=1)

    def compute_test_error(self, params: Any) -> float:
        """Compute the test RMSE as a fraction of the target's standard deviation."""
        residuals = self.compute_residuals(np.asarray(params, float), *self.test_data)
        return float(np.sqrt(np.mean(residuals**2)))


class Outcome(NamedTuple):
    steps: int
    seconds: float
    error: float
    history: tuple[tuple[float, float], ...] = ()
    """The elapsed seconds and the test error after each step. Recorded only for bpgpu."""

    @property
    def step_seconds(self) -> float:
        return self.seconds / self.steps


Solver = Callable[[int, float], Outcome]
"""Trains from the initial weights, given a maximum step count and an approximate time limit."""


def train_network(
    problem: Problem, optimizer: Any, threads: int, steps: int, **settings: Any
) -> Any:
    settings |= {"backend": "cpu", "precision": problem.precision, "threads": threads}
    return bpgpu.train(problem.networks[0], *problem.data[:2], steps, rule=optimizer, **settings)


def run_bpgpu(
    problem: Borehole, optimizer: Any, threads: int, steps: int, seconds: float
) -> Outcome:
    """Time a complete `bpgpu.train` call.

    Unlike the baselines, it evaluates the test set after every step.
    """
    settings = {"validation": problem.test_data, "keep": "last", "time_limit": seconds}
    settings["callback"] = lambda _: times.append(time.perf_counter() - start)
    _, times, start = problem.data, [], time.perf_counter()
    result = train_network(problem, optimizer, threads, steps, **settings)
    elapsed, error = time.perf_counter() - start, result.validation_rms
    errors = [*result.history.validation_rms[1:], error]
    return Outcome(result.epochs, elapsed, error, tuple(zip(times, errors, strict=False)))


def make_iterative_solver(problem: Borehole, iter_params: Callable[[], Iterator[Any]]) -> Solver:
    """Build a solver from `iter_params`, which yields the parameters after setup and every step."""

    def run_solver(steps: int, seconds: float) -> Outcome:
        iterates = iter_params()
        next(iterates)
        start = time.perf_counter()
        for step_count, params in enumerate(iterates, 1):
            elapsed = time.perf_counter() - start
            if step_count == steps or elapsed > seconds:
                return Outcome(step_count, elapsed, problem.compute_test_error(params))
        return Outcome(step_count, elapsed, problem.compute_test_error(params))

    run_solver(1, 0)  # Warm-up: triggers compilation.
    return run_solver


def make_torch_solver(
    problem: Borehole, threads: int, chunk_size: int | None = None, device: str = "cpu"
) -> Solver:
    """Return a torch-levenberg-marquardt solver with a vmap Jacobian and Cholesky instead of QR."""
    import torch
    from torch_levenberg_marquardt.training import LevenbergMarquardtModule

    torch.set_num_threads(threads)
    x, t = (torch.as_tensor(array, device=device) for array in problem.data[:2])

    def iter_params() -> Iterator[Any]:
        params, layers = list(map(torch.as_tensor, problem.get_parameters())), []
        for weights, biases in zip(params[::2], params[1::2], strict=True):
            layers += [torch.nn.Linear(*weights.shape, dtype=x.dtype), torch.nn.Tanh()]
            layers[-2].load_state_dict({"weight": weights.T, "bias": biases[0]})
        model, stopped = torch.nn.Sequential(*layers[:-1]).to(device), False
        module = LevenbergMarquardtModule(model, solve_method="cholesky", max_batch_size=chunk_size)
        yield problem.initial_params
        while not stopped:
            stopped = module.training_step(x, t)[2]
            yield np.concatenate([p.numpy(force=True).T for p in model.parameters()], axis=None)

    return make_iterative_solver(problem, iter_params)


def make_optimistix_solver(problem: Borehole) -> Solver:
    """Return a jitted optimistix solver with the analytic Jacobian and Cholesky.

    A rejected trial counts as a step.
    """
    import equinox
    import jax
    import jax.numpy as jnp
    import lineax
    import optimistix

    jax.config.update("jax_enable_x64", problem.precision == "float64")
    x, t, initial_params = map(jnp.asarray, (*problem.data[:2], problem.initial_params))
    residuals = jax.custom_jvp(lambda params: problem.compute_residuals(params, x, t, jnp))
    residuals.defjvps(lambda tangent, _, params: problem.compute_jacobian(params, x, jnp) @ tangent)
    solver = optimistix.LevenbergMarquardt(0, 0, linear_solver=lineax.Normal(lineax.Cholesky()))
    solver_args = {"fn": lambda y, _: (residuals(y), None), "args": None, "options": {}}
    solver_args["tags"] = frozenset()
    shape = jax.eval_shape(residuals, initial_params)
    initial_state = solver.init(y=initial_params, f_struct=shape, aux_struct=None, **solver_args)
    step = equinox.filter_jit(partial(solver.step, **solver_args))
    # Compile twice, since the initial state's types differ from those of later states.
    step(y=initial_params, state=step(y=initial_params, state=initial_state)[1])

    def iter_params() -> Iterator[Any]:
        params, state = initial_params, initial_state
        while True:
            yield jax.block_until_ready((params, state))[0]
            params, state, _ = step(y=params, state=state)

    return make_iterative_solver(problem, iter_params)


def make_scipy_solver(problem: Borehole, method: str) -> Solver:
    """Return a SciPy solver with the analytic Jacobian, evaluated once per accepted step."""
    x, t, _ = problem.data
    residuals = partial(problem.compute_residuals, x=x, t=t)

    def run_solver(steps: int, seconds: float) -> Outcome:
        iterates, start = [problem.initial_params], time.perf_counter()

        def compute_jacobian(params: np.ndarray) -> np.ndarray:
            if not np.array_equal(params, iterates[-1]):
                iterates.append(params.copy())
                if len(iterates) > steps or time.perf_counter() - start > seconds:
                    raise StopIteration
            return problem.compute_jacobian(params, x)

        tolerances = dict.fromkeys(("ftol", "xtol", "gtol"), 1e-15)
        with suppress(StopIteration):
            least_squares(
                residuals, iterates[0], compute_jacobian, method=method, x_scale=1.0, **tolerances
            )
        elapsed = time.perf_counter() - start
        return Outcome(len(iterates) - 1, elapsed, problem.compute_test_error(iterates[-1]))

    return run_solver


def run_lbfgs(problem: Borehole, seconds: float) -> Outcome:
    """Run scikit-learn's L-BFGS for about `seconds`, since its steps are small and cheap."""
    from sklearn.neural_network import MLPRegressor

    def run_solver(steps: int) -> Outcome:
        settings = {"solver": "lbfgs", "alpha": 0, "tol": 0, "max_fun": 10 * steps}
        model = MLPRegressor(
            hidden_layer_sizes=problem.layers[1:-1], activation="tanh", max_iter=steps, **settings
        )
        values, (x, t, _) = iter(problem.get_parameters()), problem.data
        model._init_coef = lambda *_: (next(values), next(values)[0])
        start = time.perf_counter()
        with warnings.catch_warnings(action="ignore"):
            model.fit(x, t[:, 0])
        elapsed = time.perf_counter() - start
        layers = zip(model.coefs_, model.intercepts_, strict=True)
        params = np.concatenate([array for layer in layers for array in layer], axis=None)
        return Outcome(model.n_iter_, elapsed, problem.compute_test_error(params))

    return run_solver(max(TRIAL_STEPS, int(seconds / run_solver(TRIAL_STEPS).step_seconds)))


def iter_baselines(problem: Borehole, threads: int) -> Iterator[tuple[str, Solver]]:
    """Yield each Levenberg-Marquardt baseline that supports `problem.precision`."""
    yield "torch-levenberg-marquardt", make_torch_solver(problem, threads)
    yield "torch-levenberg-marquardt, chunked", make_torch_solver(problem, threads, 1024)
    yield "optimistix", make_optimistix_solver(problem)
    if problem.precision == "float64":
        yield "SciPy, trf", make_scipy_solver(problem, "trf")
        if len(problem.initial_params) <= MAX_MINPACK_WEIGHTS:
            yield "SciPy, MINPACK", make_scipy_solver(problem, "lm")


def compare_solvers(problem: Borehole, threads: int, time_limit: float) -> Iterator[list[str]]:
    """Yield a row per implementation. Ratios are to the bold baseline; above 1, bpgpu is faster."""
    solvers = dict(iter_baselines(problem, threads))
    gc.freeze()  # Garbage-collecting the baselines' imported objects would dominate a short run.
    outcomes = {
        name: solver(min(TRIAL_STEPS, problem.epochs), TRIAL_SECONDS)
        for name, solver in solvers.items()
    }
    fastest = min(outcomes, key=lambda name: outcomes[name].step_seconds)
    baseline = outcomes[fastest] = solvers[fastest](problem.epochs, time_limit)
    for name, optimizer in OPTIMIZERS.items():
        warm_up_problem = replace(problem, sample_count=100)
        run_bpgpu(warm_up_problem, optimizer, threads, 1, time_limit)  # Loads the compiled code.
        outcome = run_bpgpu(problem, optimizer, threads, problem.epochs, time_limit)
        yield [name, *_format_outcome(outcome), *format_comparison(outcome, baseline)]
    if problem.precision == "float64":
        outcomes["scikit-learn, L-BFGS"] = run_lbfgs(problem, min(baseline.seconds, time_limit / 4))
    for name, other in outcomes.items():
        yield [f"**{name}**" if name == fastest else name, *_format_outcome(other), "", "", ""]


def format_comparison(outcome: Outcome, baseline: Outcome) -> list[str]:
    """Format the step-time ratio, and the time to reach `baseline.error` with its speedup."""
    reached = next((seconds for seconds, error in outcome.history if error <= baseline.error), None)
    step_ratio = f"{baseline.step_seconds / outcome.step_seconds:.2f}"
    if not reached:
        return [step_ratio, "not reached", ""]
    return [step_ratio, f"{reached:.3g} s", f"{baseline.seconds / reached:.1f}"]


def measure_scaling(problem: Problem, threads: int, time_limit: float) -> Iterator[list[str]]:
    """Yield the default optimizer's step time and peak memory at 1× and 10× the sample count."""
    steps, times, peaks = min(TRIAL_STEPS, problem.epochs), [], []
    for scaled_problem in replace(problem, sample_count=10 * problem.sample_count), problem:
        trainer = partial(train_network, scaled_problem, OPTIMIZERS["bpgpu"], threads)
        _ = scaled_problem.data  # Generate the data before tracing allocations.
        tracemalloc.start()
        trainer(1)
        peaks.insert(0, tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        start = time.perf_counter()
        steps = trainer(steps, time_limit=min(time_limit, TRIAL_SECONDS)).epochs
        times.insert(0, (time.perf_counter() - start) / steps)
    cells = [f"{1e3 * seconds:,.1f} ms" for seconds in times]
    yield [*cells, f"{times[1] / times[0]:.1f}", *(f"{peak / 1e6:.2f} MB" for peak in peaks)]


def _format_outcome(outcome: Outcome) -> list[str]:
    return [
        f"{1e3 * outcome.step_seconds:,.2f} ms",
        str(outcome.steps),
        f"{outcome.seconds:.3g} s",
        f"{outcome.error:.1e}",
    ]


def main(arguments: list[str] | None = None) -> None:
    parser, precisions = argparse.ArgumentParser(description=__doc__), ["float32", "float64"]
    parser.add_argument("--weights", nargs="+", type=int, choices=LAYERS, default=list(LAYERS))
    parser.add_argument("--precisions", nargs="+", choices=precisions, default=precisions)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=300, help="the time limit per run")
    parser.add_argument("--rows", type=int, default=5000)
    parser.add_argument("--steps", type=int, default=200)
    options, process = parser.parse_args(arguments), psutil.Process()
    if any(name in os.environ for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")):
        parser.error("Unset OPENBLAS_CORETYPE and OPENBLAS_L2_SIZE: they slow down BLAS.")
    process.cpu_affinity(process.cpu_affinity()[: options.threads])  # JAX ignores thread limits.
    threadpool_limits(options.threads)
    print(describe_machine(), vars(options))
    sizes = f"{options.rows:,} rows | {10 * options.rows:,} rows"
    headings = {
        compare_solvers: "implementation | step time | steps | time | test error | step ratio "
        "| time to the bold baseline's error | time ratio",
        measure_scaling: f"step time, {sizes} | ratio | peak memory, {sizes}",
    }
    for benchmark, heading in headings.items():
        print()
        print_heading("weights", "precision", *heading.split(" | "))
        for weights, precision in product(options.weights, options.precisions):
            problem = Borehole(LAYERS[weights], options.rows, options.steps, precision=precision)
            for cells in benchmark(problem, options.threads, options.seconds):
                print_row(f"{len(problem.initial_params):,}", precision, *cells)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    main()
