"""NumPy, CuPy, scikit-learn and PyTorch baselines. Timings exclude compilation and data upload."""

import warnings
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np

from bench.problems import MOMENTUM, Problem, Trainer, extract_first_layer

CHUNK_SIZE = 4096
"""Samples per chunk in the "chunked" baselines, chosen so that the activations stay in cache."""


def make_array_trainer(problem: Problem, xp: Any = np, chunk_size: int | None = None) -> Trainer:
    """Return a trainer in `xp` (NumPy or CuPy), using in-place operations where possible.

    It supports only the default problem: sigmoid, full batch and momentum.
    """
    x, t = (xp.asarray(array) for array in problem.data[:2])
    initial_params = [xp.asarray(array) for array in problem.get_parameters()]
    params = [array.copy() for array in initial_params]
    velocities = [array * 0 for array in initial_params]
    ones = xp.ones((1, chunk_size or len(x)), x.dtype)

    def run_epoch() -> None:
        for velocity in velocities:
            velocity *= MOMENTUM
        for start in range(0, len(x), chunk_size or len(x)):
            rows = slice(start, start + (chunk_size or len(x)))
            activations = _compute_activations(xp, params, x[rows])
            deltas = (t[rows] - activations[-1]) * (problem.learning_rate / len(x))
            for layer in reversed(range(len(activations) - 1)):
                y = activations.pop()
                deltas *= y
                deltas *= xp.subtract(1, y, out=y)
                velocities[2 * layer] += activations[-1].swapaxes(-1, -2) @ deltas
                velocities[2 * layer + 1] += ones[:, : deltas.shape[-2]] @ deltas
                if layer:
                    deltas = deltas @ params[2 * layer].swapaxes(-1, -2)
        for param, velocity in zip(params, velocities, strict=True):
            param += velocity

    def train_epochs(epochs: int) -> Any:
        for param, velocity, initial in zip(params, velocities, initial_params, strict=True):
            param[...], velocity[...] = initial, 0
        for _ in range(epochs):
            run_epoch()
        return extract_first_layer(params[0] if xp is np else params[0].get())

    return train_epochs


def make_array_predictor(problem: Problem, xp: Any) -> Callable[[], Any]:
    """Return a forward pass in `xp`. It reads the last output, which synchronizes the device."""
    x = xp.asarray(problem.data[0])
    params = [xp.asarray(array) for array in problem.get_parameters()]
    return lambda: float(_compute_activations(xp, params, x)[-1].ravel()[-1])


def _compute_activations(xp: Any, params: list[Any], x: Any) -> list[Any]:
    activations = [x]
    for w, b in zip(params[::2], params[1::2], strict=True):
        y = activations[-1] @ w
        y += b
        xp.exp(xp.negative(y, out=y), out=y)
        y += 1
        activations.append(xp.reciprocal(y, out=y))
    return activations


def make_sklearn_trainer(problem: Problem) -> Trainer:
    """Return an MLPRegressor trainer. Its output layer is linear, so it does slightly less work."""
    from sklearn.neural_network import MLPRegressor

    x, t, _ = problem.data

    def train_epochs(epochs: int) -> None:
        model = MLPRegressor(
            hidden_layer_sizes=problem.layers[1:-1],
            activation="logistic",
            solver="sgd",
            alpha=0,
            batch_size=len(x),
            learning_rate_init=problem.learning_rate / 10,
            momentum=MOMENTUM,
            nesterovs_momentum=False,
            max_iter=epochs,
            n_iter_no_change=epochs,
            shuffle=False,
        )
        with warnings.catch_warnings(action="ignore"):
            model.fit(x, t.squeeze())

    return train_epochs


class _TorchModel:
    """A problem's data and parameters on `device`, and its loss, compiled if `mode` is set."""

    def __init__(self, problem: Problem, device: str, mode: str | None) -> None:
        import torch

        torch.set_float32_matmul_precision("highest")
        torch.compiler.reset()
        mixed = problem.precision == "mixed"
        inputs, self._targets = (
            torch.as_tensor(array, device=device) for array in problem.data[:2]
        )
        self._inputs = inputs.bfloat16() if mixed else inputs
        self._initial = [
            torch.as_tensor(array, device=device) for array in problem.get_parameters()
        ]
        self.params = params = [array.clone().requires_grad_() for array in self._initial]
        self._torch, self._mode = torch, mode
        activations = _list_torch_activations(torch, problem)
        scale = 0.5 / (problem.batch_size or problem.sample_count)

        def compute_loss(y: Any, targets: Any) -> Any:
            with torch.autocast(device, torch.bfloat16) if mixed else nullcontext():
                y = _run_torch_forward(torch, activations, params, y)
            return (targets - y).square().sum() * scale

        self.compute_loss = torch.compile(compute_loss, dynamic=False) if mode else compute_loss

    def split_data(self, row_count: int) -> list[tuple[Any, Any]]:
        """Return views of the inputs and targets in chunks of `row_count` rows."""
        return list(zip(self._inputs.split(row_count), self._targets.split(row_count), strict=True))

    def make_trainer(
        self, run_epoch: Callable[[], None], list_state: Callable[[], list[Any]]
    ) -> Trainer:
        """Wrap `run_epoch` in a trainer that first zeroes the tensors from `list_state`."""
        replay = _capture_graph(self._torch, run_epoch) if self._mode == "graph" else run_epoch

        def train_epochs(epochs: int) -> Any:
            with self._torch.no_grad():
                self._torch._foreach_copy_(self.params, self._initial)
                if state := list_state():
                    self._torch._foreach_zero_(state)
            for _ in range(epochs):
                replay()
            return extract_first_layer(self.params[0].detach().cpu().numpy())

        return train_epochs


def make_torch_trainer(
    problem: Problem, device: str = "cpu", mode: str | None = None, chunk_size: int | None = None
) -> Trainer:
    """Return a full-batch PyTorch trainer.

    `mode` is None for eager execution, "compile" for torch.compile, or "graph" to replay a compiled
    epoch as a CUDA graph.
    """
    import torch

    model = _TorchModel(problem, device, mode)
    velocities = [torch.zeros_like(array) for array in model.params]
    chunks = model.split_data(chunk_size or problem.sample_count)

    def run_epoch() -> None:
        torch._foreach_mul_(velocities, MOMENTUM)
        for rows in chunks:
            gradients = torch.autograd.grad(model.compute_loss(*rows), model.params)
            torch._foreach_add_(velocities, gradients, alpha=-problem.learning_rate)
        with torch.no_grad():
            torch._foreach_add_(model.params, velocities)

    return model.make_trainer(run_epoch, lambda: velocities)


def make_torch_adam_trainer(problem: Problem, device: str, mode: str | None = None) -> Trainer:
    """Return a mini-batch trainer with fused Adam. `mode` is as in `make_torch_trainer`.

    A CUDA graph covers a whole epoch. The batches are views in a fixed order, shared by all
    members; both choices favor PyTorch.
    """
    import torch

    model = _TorchModel(problem, device, mode)
    optimizer = torch.optim.Adam(
        model.params, problem.learning_rate, fused=True, capturable=mode == "graph"
    )
    batches = model.split_data(problem.batch_size)

    def run_epoch() -> None:
        for batch in batches:
            optimizer.zero_grad(set_to_none=True)
            model.compute_loss(*batch).backward()
            optimizer.step()

    def list_state() -> list[Any]:
        return [tensor for state in optimizer.state.values() for tensor in state.values()]

    return model.make_trainer(run_epoch, list_state)


def make_torch_predictor(
    problem: Problem, device: str, mode: str | None = None
) -> Callable[[], None]:
    """Return a synchronous forward pass. `mode` is as in `make_torch_trainer`."""
    import torch

    torch.compiler.reset()
    x = torch.as_tensor(problem.data[0], device=device)
    x = x.bfloat16() if problem.precision == "mixed" else x
    params = [
        torch.as_tensor(array, device=device).to(x.dtype) for array in problem.get_parameters()
    ]
    forward = partial(_run_torch_forward, torch, _list_torch_activations(torch, problem), params)
    forward = partial(torch.compile(forward, dynamic=False) if mode else forward, x)
    replay = _capture_graph(torch, forward) if mode == "graph" else forward
    stream = torch.cuda.current_stream() if device == "cuda" else None

    def predict_and_synchronize() -> None:
        replay()
        if stream is not None:
            stream.synchronize()

    return predict_and_synchronize


def _list_torch_activations(torch: Any, problem: Problem) -> list[Callable[[Any], Any]]:
    functions = {
        "sigmoid": torch.sigmoid,
        "sech": lambda y: 1 / torch.cosh(y),
        "relu": torch.relu,
        "linear": lambda y: y,
    }
    return [functions[name] for name in problem.networks[0].transfers]


def _run_torch_forward(torch: Any, activations: list[Any], params: list[Any], y: Any) -> Any:
    for w, b, activation in zip(params[::2], params[1::2], activations, strict=True):
        y = activation(torch.addmm(b, y, w) if w.ndim == 2 else y @ w + b)
    return y


def _capture_graph(torch: Any, function: Callable[[], Any]) -> Callable[[], None]:
    side_stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side_stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side_stream):
        for _ in range(3):
            function()
    torch.cuda.current_stream().wait_stream(side_stream)
    with torch.cuda.graph(graph):
        function()

    def replay_graph() -> None:
        graph.replay()

    # The graph holds only the addresses of the tensors that `function` refers to.
    replay_graph.function = function
    return replay_graph
