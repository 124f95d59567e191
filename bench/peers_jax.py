"""JAX baselines for training and inference. They support every benchmarked feature."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bench.problems import MOMENTUM, Problem, Trainer, extract_first_layer

_LOSSES = {
    None: lambda t, y: 0.5 * (t - y) ** 2,
    "huber:0.1": lambda t, y: (clipped := jnp.clip(t - y, -0.1, 0.1)) * (t - y - clipped / 2),
    "quantile:0.9": lambda t, y: jnp.where(t < y, -0.1, 0.9) * (t - y),
    "poisson": lambda t, y: y - t * jnp.log(y),
    "binary_cross_entropy": lambda t, y: -t * jnp.log(y) - (1 - t) * jnp.log1p(-y),
}


def make_trainer(problem: Problem, chunk_size: int | None = None) -> Trainer:
    """Return a trainer that runs all epochs in one jitted loop, under vmap if `members` > 1."""
    jax.config.update("jax_enable_x64", problem.precision == "float64")
    jax.config.update("jax_default_matmul_precision", "highest")
    training_count = problem.sample_count - problem.validation_count
    data = [
        None if array is None else jnp.asarray(array[:training_count]) for array in problem.data
    ]
    validation_data = [jnp.asarray(array[training_count:]) for array in problem.data[:2]]
    initial_params = [jnp.asarray(array) for array in problem.get_parameters()]
    masks = [jnp.asarray(array[0].T) for array in problem.stack_arrays("masks")]
    if problem.precision == "mixed":
        data[0] = data[0].astype(jnp.bfloat16)
    weight_sum = training_count if data[2] is None else float(data[2].sum())

    def compute_loss(params: Any, x: Any, t: Any, w: Any = None) -> Any:
        if problem.masked:
            params = [
                v * masks[index // 2] if index % 2 == 0 else v for index, v in enumerate(params)
            ]
        y = _run_forward(problem, params, x, logits=True)
        losses = -t * jax.nn.log_softmax(y) if problem.softmax else _LOSSES[problem.loss](t, y)
        loss_sum = jnp.sum(losses if w is None else losses * w[:, None])
        return loss_sum / (problem.batch_size or weight_sum)

    def compute_gradient(params: Any, rows: Any) -> Any:
        if not chunk_size:
            return jax.grad(compute_loss)(params, *rows)
        chunked_count = training_count // chunk_size * chunk_size
        chunks = jax.tree.map(
            lambda x: x[:chunked_count].reshape(-1, chunk_size, *x.shape[1:]), rows
        )
        remainder = jax.tree.map(lambda x: x[chunked_count:], rows)
        remainder_gradient = jax.grad(compute_loss)(params, *remainder)

        def accumulate_gradient(sums: Any, chunk: Any) -> Any:
            return jax.tree.map(jnp.add, sums, jax.grad(compute_loss)(params, *chunk)), None

        return jax.lax.scan(accumulate_gradient, remainder_gradient, chunks)[0]

    def update_params(state: Any, rows: Any) -> Any:
        params, moment1, moment2, step_count, best_loss = state
        per_tensor = zip(params, compute_gradient(params, rows), moment1, moment2, strict=True)
        updates = [_apply_optimizer(problem, *tensors, step_count) for tensors in per_tensor]
        params, moment1, moment2 = map(list, zip(*updates, strict=True))
        return (params, moment1, moment2, step_count + 1, best_loss), None

    def train_epochs(params: Any, rows: Any, validation_data: Any, epochs: Any) -> Any:
        def run_epoch(epoch_index: Any, state: Any) -> Any:
            if problem.has_validation:
                validation_loss = compute_loss(state[0], *validation_data)
                state = (*state[:4], jnp.minimum(state[4], validation_loss))
            if not problem.batch_size:
                return update_params(state, rows)[0]
            order = jax.random.permutation(jax.random.key(epoch_index), training_count)
            batched_count = training_count - training_count % problem.batch_size
            order = order[:batched_count].reshape(-1, problem.batch_size)
            return jax.lax.scan(update_params, state, jax.tree.map(lambda x: x[order], rows))[0]

        zeros, one = jax.tree.map(jnp.zeros_like, params), jnp.ones((), problem.dtype)
        state = jax.lax.fori_loop(0, epochs, run_epoch, (params, zeros, zeros, one, one))
        return state[0], state[4]

    jitted = jax.jit(
        jax.vmap(train_epochs, (0, None, None, None)) if problem.members > 1 else train_epochs
    )
    return lambda epochs: extract_first_layer(
        np.asarray(jitted(initial_params, data, validation_data, epochs)[0][0])
    )


def _run_forward(problem: Problem, params: Any, x: Any, logits: bool = False) -> Any:
    """Compute the outputs for `x`. With `logits`, a softmax layer returns its pre-activations."""
    activations = {
        "sigmoid": jax.nn.sigmoid,
        "gaussian": lambda y: jnp.exp(-y * y),
        "tanh": lambda y: (jnp.tanh(y) + 1) / 2,
        "sech": lambda y: 1 / jnp.cosh(y),
        "linear": lambda y: y,
        "relu": jax.nn.relu,
        "symmetric_tanh": jnp.tanh,
        "silu": jax.nn.silu,
        "softplus": jax.nn.softplus,
        "softmax": (lambda y: y) if logits else jax.nn.softmax,
    }
    for w, b, name in zip(params[::2], params[1::2], problem.networks[0].transfers, strict=True):
        x = activations[name](x @ w.astype(x.dtype) + b.astype(x.dtype))
    return x


def make_predictor(problem: Problem, chunk_size: int | None = None) -> Callable[[], Any]:
    """Return a jitted, synchronous forward pass over the inputs of `problem`."""
    jax.config.update("jax_enable_x64", False)
    jax.config.update("jax_default_matmul_precision", "highest")
    x = jnp.asarray(problem.data[0])
    params = [jnp.asarray(array) for array in problem.get_parameters()]
    x = x.astype(jnp.bfloat16) if problem.precision == "mixed" else x

    def predict_outputs(params: Any, x: Any) -> Any:
        forward = partial(_run_forward, problem, params)
        if not chunk_size:
            return forward(x)
        return jax.lax.map(lambda row: forward(row)[0], x, batch_size=chunk_size)

    jitted = jax.jit(predict_outputs)
    return lambda: jitted(params, x).block_until_ready()


def make_jacobian_function(problem: Problem, chunk_size: int | None = None) -> Callable[[], Any]:
    """Return a jitted function that computes the input-output Jacobian in float64."""
    jax.config.update("jax_enable_x64", True)
    x = jnp.asarray(problem.data[0])
    params = [jnp.asarray(array) for array in problem.get_parameters()]
    row_jacobian = jax.jacrev(lambda row: _run_forward(problem, params, row)[0])
    jitted = jax.jit(lambda x: jax.lax.map(row_jacobian, x, batch_size=chunk_size or len(x)))
    return lambda: jitted(x).block_until_ready()


def _apply_optimizer(problem: Problem, param: Any, g: Any, a: Any, b: Any, step_count: Any) -> Any:
    """Return `param` and its optimizer state (`a`, `b`) after one step with gradient `g`."""
    optimizer, rate = problem.optimizer, problem.learning_rate
    if optimizer == "adam":
        a, b = 0.9 * a + 0.1 * g, 0.999 * b + 0.001 * g * g
        step = a / (1 - 0.9**step_count) / (jnp.sqrt(b / (1 - 0.999**step_count)) + 1e-8)
        return param - rate * step, a, b
    if optimizer == "rprop":
        sign_product = jnp.sign(g) * a
        factor = jnp.where(sign_product > 0, 1.2, jnp.where(sign_product < 0, 0.5, 1.0))
        b = jnp.clip(jnp.where(b == 0, rate, b) * factor, 1e-6, 50).astype(param.dtype)
        a = jnp.where(sign_product < 0, 0, jnp.sign(g))
        return param - a * b, a, b
    a = MOMENTUM * a - rate * g
    return param + a, a, b
