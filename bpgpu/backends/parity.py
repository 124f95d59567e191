"""Parity checks: the relative error of a backend's sums against the reference backend."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bpgpu.backends import reference
from bpgpu.backends.derivatives import DerivativePass
from bpgpu.backends.linearization import ArrayLinearization
from bpgpu.backends.protocol import PRECISIONS, Backend, Dataset, Job, Resources, Split, State
from bpgpu.network.activations import Floats
from bpgpu.network.architecture import Architecture
from bpgpu.network.loss import Loss, get_default_loss
from bpgpu.network.network import Network
from bpgpu.network.stack import stack_networks
from bpgpu.optim.optimizers import FastProp
from bpgpu.optim.step_parameters import StepParameters, build_optimizer_table

TOLERANCES = {"float64": 1e-12, "float32": 1e-5, "mixed": 2e-3}


def make_random_job(
    arch: Architecture,
    row_count: int,
    precision: str = "float32",
    *,
    members: int = 1,
    fp: float = 0.0,
    masked_fraction: float = 0.0,
    weighted: bool = False,
    resources: Resources | None = None,
    loss: Loss | None = None,
    width: int = 0,
    with_jacobian: bool = False,
) -> tuple[Job, StepParameters, State]:
    """Return a deterministic job on `row_count` random samples, its step parameters and its state.

    `masked_fraction` is the probability that a connection is masked. For a classification loss,
    `width=1` gives class indices instead of one-hot targets.
    """
    rng, dtype = np.random.default_rng(row_count), PRECISIONS[precision]
    networks = [Network(arch.sizes, arch.activations, seed) for seed in range(members)]
    for mask in (mask for network in networks for mask in network.masks):
        mask[...] = rng.random(mask.shape) >= masked_fraction
    targets: NDArray[np.generic] = rng.uniform(0.15, 0.85, (row_count, arch.sizes[-1]))
    loss = loss or get_default_loss(arch.activations[-1])
    if loss.has_classes:
        classes = targets.argmax(axis=1, keepdims=True)
        targets = classes if width == 1 else classes == np.arange(arch.sizes[-1])
    inputs = rng.uniform(-1, 1, (row_count, arch.sizes[0])).astype(dtype)
    sample_weights = rng.uniform(0.1, 2, row_count).astype(dtype) if weighted else None
    jacobian_shape = row_count, arch.sizes[-1] * arch.sizes[0]
    target_jacobian = rng.uniform(0, 1, jacobian_shape).astype(dtype) if with_jacobian else None
    dataset = Dataset(inputs, targets.astype(dtype), sample_weights, target_jacobian)
    stacked, optimizers = stack_networks(networks), [FastProp(fp)] * members
    splits, split_indices = (Split(range(row_count)),), np.zeros(members, np.int64)
    table = build_optimizer_table(optimizers)
    state = State.from_weights(stacked.weights.astype(dtype))
    job = Job(arch, loss, dataset, stacked.masks, table, splits, split_indices)
    job = replace(job, fast_prop=fp > 0, precision=precision, resources=resources or Resources())
    return job, StepParameters(optimizers, [0.1] * members), state


def compute_gradient_error(backend: Backend) -> float:
    """Return the maximum relative error of a loaded backend's full-batch G, or inf for NaN.

    The maximum is over members and over each layer's weights and biases separately, since the first
    layer of a deep network can be 1e-7 of the total norm. Errors are relative to the norm of
    Σ |e| |x|ᵀ, since G itself converges to 0.
    """
    job, weights = backend.job, backend.get_state().weights.astype(np.float64)
    backend.compute_gradients()
    errors = [0.0]
    for member, actual in enumerate(backend.get_gradient_sums()[:, :-1]):
        fp = backend.step_params.fast_prop[member]
        expected, scale = _compute_reference_gradient(job, member, weights[member], fp)
        layer_errors = _compute_layer_norms(job, actual - expected)
        for error, norm in zip(layer_errors, _compute_layer_norms(job, scale), strict=True):
            errors.append(error / max(norm, 1e-300))
    return get_max_error(errors)


def compute_curvature_error(backend: Backend) -> float:
    """Return the relative Frobenius error of member 0's JᵀJ, or inf for NaN."""
    params = backend.get_state().weights[0].astype(np.float64)
    expected = ArrayLinearization(backend.job, 0, params).compute_matrix()
    actual = backend.linearize(0).compute_matrix()
    return get_max_error(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def get_max_error(errors: ArrayLike) -> float:
    """Return the maximum of `errors`, with NaN mapped to inf so that it exceeds any tolerance."""
    return float(np.nan_to_num(np.asarray(errors).max(), nan=np.inf, posinf=np.inf))


def _compute_reference_gradient(
    job: Job, member: int, params: Floats, fp: float
) -> tuple[Floats, Floats]:
    """Return the reference backend's masked G, and the corresponding sum of absolute values."""
    rows, dataset = job.splits[job.split_indices[member]].training, job.dataset
    expected, scale = np.zeros((2, job.architecture.parameter_count))
    for start in range(0, len(rows), reference.CHUNK_ROWS):
        chunk = np.asarray(rows[start : start + reference.CHUNK_ROWS])
        part, weights = reference.gather_rows(dataset, chunk)
        cache = reference.run_forward_pass(job.architecture, params, part.inputs)
        output_deltas, _ = reference.evaluate_loss(job.loss, cache, part.targets)
        e = reference.run_backward_pass(job.architecture, params, cache, output_deltas)
        expected += reference.compute_gradient_sums(cache.activations, e, weights, fp)
        abs_x, abs_e = [*map(np.abs, cache.activations)], [*map(np.abs, e)]
        scale += reference.compute_gradient_sums(abs_x, abs_e, weights, fp)
        if part.target_jacobian is not None:
            sweeps = DerivativePass(job.architecture, params, part.inputs)
            sweeps.fit_jacobian(part.target_jacobian, job.jacobian_weight * weights)
            sweeps.sweep_backward(0 * output_deltas)
            expected, scale = expected + sweeps.gradient, scale + np.abs(sweeps.gradient)
    return expected * job.masks[member], scale * job.masks[member]


def _compute_layer_norms(job: Job, params: NDArray[np.float64]) -> list[float]:
    parts = job.architecture.view_weights(params) + job.architecture.view_biases(params)
    return [float(np.linalg.norm(part)) for part in parts]
