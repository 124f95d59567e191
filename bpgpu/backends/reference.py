"""The reference backend: NumPy code in float64 that defines the results of the other backends."""

import numpy as np

from bpgpu.backends import protocol as p
from bpgpu.backends.derivatives import DerivativePass
from bpgpu.backends.linearization import ArrayLinearization
from bpgpu.backends.propagation import ForwardCache, propagate_backward, propagate_forward
from bpgpu.backends.protocol import Array, Backend, Batch, Dataset, Job, Resources, Rows, State
from bpgpu.backends.snapshots import HostSnapshotBuffer
from bpgpu.network.activations import Floats, log_softmax
from bpgpu.network.architecture import Architecture
from bpgpu.network.loss import Loss
from bpgpu.optim.step_parameters import CONSTANTS, DECAY, KIND, StepParameters
from bpgpu.optim.updates import UPDATE_FUNCTIONS, StepConfig, UpdateKind

CHUNK_ROWS = 8192
"""The number of samples per pass, which bounds memory use."""


def gather_rows(dataset: Dataset, rows: Array) -> tuple[Dataset, Floats]:
    """Return `rows` of `dataset` in float64, and their sample weights, which are 1 by default."""
    part = dataset.replace_arrays(array[rows].astype(np.float64) for array in dataset.arrays)
    return part, np.ones(len(rows)) if part.sample_weights is None else part.sample_weights


def run_forward_pass(arch: Architecture, params: Floats, inputs: Array) -> ForwardCache:
    """Run the forward pass on (n, inputs) `inputs` in float64."""
    return propagate_forward(arch.list_layers(params), np.asarray(inputs, np.float64))


def evaluate_loss(loss: Loss, cache: ForwardCache, targets: Floats) -> tuple[Floats, Floats]:
    """Return the output deltas, and the (3, n, outputs) terms of the metric sums.

    The terms are the squared error, the loss, and the squared error of saturated outputs.
    """
    x, derivative, y = cache.activations[-1], cache.derivatives[-1], cache.output_preactivations
    if targets.shape != x.shape:
        targets = 1.0 * (targets == np.arange(x.shape[1]))
    value, deltas = loss.evaluate(targets, x, derivative, log_softmax(y) if loss.has_classes else y)
    squared = (targets - x) ** 2
    is_saturated = np.abs(derivative) < p.SATURATION_THRESHOLD
    return deltas, np.array([squared, value, squared * is_saturated])


def run_backward_pass(
    arch: Architecture, params: Floats, cache: ForwardCache, deltas: Floats
) -> list[Floats]:
    """Backpropagate the output `deltas`. `e[l]` belongs to `x[l]`, and `e[0]` is all zeros."""
    layer_deltas = propagate_backward(arch.view_weights(params), cache, deltas)
    return [np.zeros_like(cache.activations[0]), *layer_deltas]


def compute_gradient_sums(x: list[Floats], e: list[Floats], weights: Floats, fp: float) -> Floats:
    """Compute the summed negative gradient G as one flat vector.

    G[l] = Σ_p w e[l] (x[l-1] + fp e[l-1])ᵀ for the weights and Σ_p w e[l] for the biases, where w
    is the sample `weights` and `fp` is the FAST-Prop coefficient.
    """
    parts = []
    for layer in range(1, len(x)):
        weighted = weights[:, None] * e[layer]
        parts += [(weighted.T @ (x[layer - 1] + fp * e[layer - 1])).ravel(), weighted.sum(axis=0)]
    return np.concatenate(parts)


class ReferenceBackend(Backend):
    """Processes one member and one chunk of samples at a time. It is deliberately not optimized."""

    name = "reference"

    def __init__(self, job: Job, step_params: StepParameters) -> None:
        super().__init__(job, step_params)
        self._gradient_sums = np.zeros((job.member_count, job.architecture.parameter_count + 1))
        self._metric_sums = np.zeros((job.member_count, 2, p.METRIC_COUNT))
        self._is_weight = job.architecture.create_weight_mask()

    def load_state(self, state: State) -> None:
        self._state = state.copy(np.float64)

    def get_state(self) -> State:
        return self._state.copy(np.float64)

    def compute_gradients(self, batch: Batch | None = None) -> None:
        self._gradient_sums[:] = 0
        if batch is None:
            self.evaluate(training=False)
        elif batch.batch_index == 0:
            self._metric_sums[:] = 0
        for member in np.flatnonzero(self.step_params.active).tolist():
            split = self.job.splits[self.job.split_indices[member]]
            rows = split.training
            if batch is not None and (size := self.job.batch_size):
                rows = split.get_batch_rows(batch.keys[member], batch.batch_index, size)
            self._run_pass(member, rows, p.TRAINING, with_gradients=True)
        self._gradient_sums[:, :-1][~self.job.masks] = 0

    def evaluate(self, training: bool = True) -> None:
        self._metric_sums[:] = 0
        for member in np.flatnonzero(self.step_params.active).tolist():
            split = self.job.splits[self.job.split_indices[member]]
            self._run_pass(member, split.validation, p.VALIDATION)
            if training:
                self._run_pass(member, split.training, p.TRAINING)

    def get_metric_sums(self) -> Floats:
        return self._metric_sums

    def get_gradient_sums(self) -> Floats:
        return self._gradient_sums.copy()

    def set_gradient_sums(self, sums: Floats) -> None:
        self._gradient_sums[:] = sums

    def apply_gradients(self, update: bool = True) -> None:
        state, flags = self._state, self.step_params
        active, save_best = flags.active > 0, flags.save_best > 0
        restore = active & (flags.restore > 0)
        save_rollback = active & ~restore & (flags.save_rollback > 0)
        state.best_weights[save_best] = state.weights[save_best]
        state.rollback_weights[save_rollback] = state.weights[save_rollback]
        state.weights[restore] = state.rollback_weights[restore]
        state.moment1[restore] = state.moment2[restore] = state.update_counts[restore] = 0
        if update:
            has_samples = self._gradient_sums[:, -1] > 0
            for member in np.flatnonzero(active & ~restore & has_samples).tolist():
                self._update_member(member)

    def linearize(self, member: int) -> ArrayLinearization:
        return ArrayLinearization(self.job, member, self._state.weights[member].copy())

    def create_snapshot_buffer(self) -> HostSnapshotBuffer:
        state, sums = self._state, self._metric_sums
        return HostSnapshotBuffer(state, sums, self.step_params, self._run_epochs)

    @staticmethod
    def predict(
        arch: Architecture, weights: Floats, inputs: Array, precision: str, resources: Resources
    ) -> Array:
        outputs = np.empty((len(weights), len(inputs), arch.sizes[-1]))
        for params, predictions in zip(weights, outputs, strict=True):
            for start in range(0, len(inputs), CHUNK_ROWS):
                rows = slice(start, start + CHUNK_ROWS)
                predictions[rows] = run_forward_pass(arch, params, inputs[rows]).activations[-1]
        return outputs

    def _run_epochs(self, snapshots: HostSnapshotBuffer, epochs: int) -> None:
        for epoch in range(epochs):
            self.compute_gradients()
            snapshots.metric_sums[epoch] = self._metric_sums
            snapshots.weights[epoch] = self._state.weights
            self.step_params.learning_rate[:] = snapshots.rates[epoch]
            self.apply_gradients()

    @np.errstate(all="ignore")  # Divergence is detected from the metric sums.
    def _run_pass(self, member: int, rows: Rows, subset: int, with_gradients: bool = False) -> None:
        arch, params = self.job.architecture, self._state.weights[member]
        for start in range(0, len(rows), CHUNK_ROWS):
            chunk = np.asarray(rows[start : start + CHUNK_ROWS])
            part, w = gather_rows(self.job.dataset, chunk)
            cache = run_forward_pass(arch, params, part.inputs)
            deltas, terms = evaluate_loss(self.job.loss, cache, part.targets)
            sums = np.array([w.sum(), *(w @ t.sum(axis=1) for t in terms)])
            if part.target_jacobian is not None:
                sums[p.LOSS] = sums[p.get_loss_column(self.job.loss, False)]
            self._metric_sums[member, subset] += sums
            if part.target_jacobian is not None and subset == p.TRAINING:
                _, weight, metric_factor = self.job.loss_parameters
                sweeps = DerivativePass(arch, params, part.inputs)
                penalty = sweeps.fit_jacobian(part.target_jacobian, weight * w)
                self._metric_sums[member, subset, p.LOSS] += metric_factor * penalty
                if with_gradients:
                    sweeps.sweep_backward(w[:, None] * deltas)
                    self._gradient_sums[member] += np.append(sweeps.gradient, w.sum())
            elif with_gradients:
                e = run_backward_pass(arch, params, cache, deltas)
                fp = self.step_params.fast_prop[member]
                gradient = compute_gradient_sums(cache.activations, e, w, fp)
                self._gradient_sums[member] += np.append(gradient, w.sum())

    @np.errstate(all="ignore")
    def _update_member(self, member: int) -> None:
        state, sums = self._state, self._gradient_sums[member]
        config = self.job.optimizer_table[member]
        state.update_counts[member] += 1
        rate, momentum = self.step_params.learning_rate[member], self.step_params.momentum[member]
        step = StepConfig(rate, momentum, state.update_counts[member], tuple(config[CONSTANTS:]))
        g = sums[:-1] / (sums[-1] if self.job.mean_reduction else 1.0)
        decay = config[DECAY] * state.weights[member] * self._is_weight
        m, v = state.moment1[member], state.moment2[member]
        update, m[:], v[:] = UPDATE_FUNCTIONS[UpdateKind(config[KIND])](g, decay, m, v, step)
        state.weights[member] += np.where(self.job.masks[member], update, 0.0)
