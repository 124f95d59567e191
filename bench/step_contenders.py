"""One Adam step on a new batch, in bpgpu, PyTorch and JAX, for `bench.steps` and `bench.gpu`.

Each factory returns a function that runs one step and returns its loss, whose `float` waits. All
start from the same weights and minimize the same loss: the mean squared error, plus for "eikonal"
0.1 times the mean of (|∇f| - 1)².
"""

from collections.abc import Callable
from functools import partial
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np

import bpgpu

LEARNING_RATE, BETAS, EPSILON, EIKONAL_WEIGHT = 1e-3, (0.9, 0.999), 1e-8, 0.1
BATCH_COUNT = 4
"""The number of distinct batches, which the steps use in turn."""


class StepProblem(NamedTuple):
    """`loss` is "squared" or "eikonal", and `device` is "cpu" or "cuda"."""

    loss: str
    batch_size: int
    device: str = "cpu"
    precision: str = "float32"
    layers: tuple[int, ...] = (3, 64, 64, 64, 1)
    activation: str = "softplus"

    def create_network(self) -> bpgpu.Network:
        return bpgpu.Network(self.layers, self.activation, seed=0)

    def create_batches(self, convert: Callable[[np.ndarray], Any]) -> list[tuple[Any, Any]]:
        shape = BATCH_COUNT, self.batch_size, self.layers[0]
        points = np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float32)
        distances = np.linalg.norm(points, axis=2, keepdims=True) - 0.5
        return [(convert(x), convert(y)) for x, y in zip(points, distances, strict=True)]


def _cycle_batches(
    run_step: Callable[..., Any], batches: list[tuple[Any, Any]]
) -> Callable[[], Any]:
    iterator = cycle(batches)
    return lambda: run_step(*next(iterator))


def create_trainer_step(problem: StepProblem, convert: Any = np.asarray) -> Callable[[], Any]:
    """Step a `Trainer` on the arrays that `convert` returns."""
    rule, schedule = bpgpu.Adam(*BETAS, EPSILON), bpgpu.Constant(LEARNING_RATE)
    settings = {"backend": problem.device, "precision": problem.precision}
    trainer = bpgpu.Trainer(problem.create_network(), rule=rule, schedule=schedule, **settings)
    return _cycle_batches(trainer.step, problem.create_batches(convert))


def create_torch_step(
    problem: StepProblem, is_fused: bool = False, mode: str = "eager", uses_autograd: bool = False
) -> Callable[[], Any]:
    """Step a `TorchModule` if `is_fused`, and otherwise a `Sequential`.

    `mode` is "eager" or "compiled", with the suffix "-graph" for a CUDA graph. The eikonal
    term uses `torch.autograd.grad` if `uses_autograd`, which `torch.compile` does not support.
    """
    import torch

    network, is_graph = problem.create_network(), mode.endswith("graph")
    model = (bpgpu.TorchModule if is_fused else bpgpu.to_torch)(network).to(problem.device)
    settings = {"fused": True, "capturable": is_graph}
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE, BETAS, EPSILON, **settings)

    def compute_normals(x: Any) -> tuple[Any, Any]:
        if uses_autograd:
            outputs = model(x := x.detach().requires_grad_())
            return outputs, torch.autograd.grad(outputs.sum(), x, create_graph=True)[0]
        if is_fused:
            outputs, jacobian = model.value_and_jacobian(x)
            return outputs, jacobian[:, 0]
        outputs, pull_back = torch.func.vjp(model, x)
        return outputs, pull_back(torch.ones_like(outputs))[0]

    def compute_loss(x: Any, y: Any) -> Any:
        if problem.loss == "squared":
            return torch.nn.functional.mse_loss(model(x), y)
        outputs, normals = compute_normals(x)
        penalty = (normals.square().sum(1).sqrt() - 1).square().mean()
        return torch.nn.functional.mse_loss(outputs, y) + EIKONAL_WEIGHT * penalty

    if mode.startswith("compiled"):
        compute_loss = torch.compile(compute_loss, dynamic=False)

    def run_step(x: Any, y: Any) -> Any:
        optimizer.zero_grad()
        if problem.precision == "mixed":
            with torch.autocast(problem.device, torch.bfloat16, cache_enabled=False):
                loss = compute_loss(x, y)
        else:
            loss = compute_loss(x, y)
        loss.backward()
        optimizer.step()
        return loss.detach()

    batches = problem.create_batches(partial(torch.asarray, device=problem.device))
    return _cycle_batches(_capture_step(run_step, batches[0]) if is_graph else run_step, batches)


def _capture_step(run_step: Callable[..., Any], batch: tuple[Any, Any]) -> Callable[..., Any]:
    """Capture `run_step` in a CUDA graph, and return a function that replays it on a new batch."""
    import torch

    buffers, stream, graph = [x.clone() for x in batch], torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            run_step(*buffers)
    with torch.cuda.graph(graph):
        loss = run_step(*buffers)

    def replay_step(x: Any, y: Any) -> Any:
        torch._foreach_copy_(buffers, [x, y])
        graph.replay()
        return loss

    return replay_step


def create_jax_step(problem: StepProblem, chunk_size: int = 0) -> Callable[[], Any]:
    """Step a jitted function with donated state, which may scan over chunks that fit the cache."""
    import jax
    import jax.numpy as jnp

    network, activation = problem.create_network(), getattr(jax.nn, problem.activation)
    pairs = zip(network.weights, network.biases, strict=True)
    params = [(jnp.asarray(w.T, jnp.float32), jnp.asarray(b, jnp.float32)) for w, b in pairs]
    dtype = jnp.bfloat16 if problem.precision == "mixed" else jnp.float32

    def predict(params: Any, x: Any) -> Any:
        for index, (w, b) in enumerate(params):
            x = (activation(x) if index else x).astype(dtype) @ w.astype(dtype) + b.astype(dtype)
        return x.astype(jnp.float32)

    def compute_loss(params: Any, x: Any, y: Any) -> Any:
        if problem.loss == "squared":
            return jnp.mean((predict(params, x) - y) ** 2)
        outputs, pull_back = jax.vjp(partial(predict, params), x)
        norms = jnp.linalg.norm(pull_back(jnp.ones_like(outputs))[0], axis=1)
        return jnp.mean((outputs - y) ** 2) + EIKONAL_WEIGHT * jnp.mean((norms - 1) ** 2)

    @partial(jax.jit, donate_argnums=0)
    def update_state(state: Any, x: Any, y: Any) -> Any:
        params, m, v, count = state
        differentiate = partial(jax.value_and_grad(compute_loss), params)
        if 0 < chunk_size < len(x):
            chunks = [array.reshape(-1, chunk_size, array.shape[1]) for array in (x, y)]
            results = jax.lax.map(lambda chunk: differentiate(*chunk), chunks)
            loss, g = jax.tree.map(lambda values: values.mean(axis=0), results)
        else:
            loss, g = differentiate(x, y)
        m = jax.tree.map(lambda m, g: m + (1 - BETAS[0]) * (g - m), m, g)
        v = jax.tree.map(lambda v, g: v + (1 - BETAS[1]) * (g * g - v), v, g)
        first, second = (1 - beta ** (count + 1) for beta in BETAS)

        def update_weights(p: Any, m: Any, v: Any) -> Any:
            return p - LEARNING_RATE * m / first / (jnp.sqrt(v / second) + EPSILON)

        return (jax.tree.map(update_weights, params, m, v), m, v, count + 1), loss

    state = params, *(jax.tree.map(jnp.zeros_like, params) for _ in range(2)), jnp.zeros(())

    def run_step(x: Any, y: Any) -> Any:
        nonlocal state
        state, loss = update_state(state, x, y)
        return loss

    return _cycle_batches(run_step, problem.create_batches(jnp.asarray))


def list_contenders(problem: StepProblem) -> dict[str, Callable[[], Callable[[], Any]]]:
    """Return the factory of each CPU contender by name. The peers begin with torch or jax."""
    torch_step, is_eikonal = partial(create_torch_step, problem), problem.loss == "eikonal"
    factories = {
        "module": partial(torch_step, True),
        "torch-compiled": partial(torch_step, mode="compiled"),
        "torch-eager": partial(torch_step, uses_autograd=is_eikonal),
        "jax": partial(create_jax_step, problem),
    }
    if is_eikonal:
        factories["module-autograd"] = partial(torch_step, True, uses_autograd=True)
    else:
        factories["trainer"] = partial(create_trainer_step, problem)
    if problem.batch_size > 1024:
        factories["jax-chunked"] = partial(create_jax_step, problem, 1024)
    return factories
