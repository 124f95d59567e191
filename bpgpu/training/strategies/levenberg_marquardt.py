"""Levenberg-Marquardt, with Bayesian regularization. docs/method.md gives the formulas."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from bpgpu.backends.curvature import Curvature
from bpgpu.backends.protocol import Backend, Linearization
from bpgpu.network.activations import Floats
from bpgpu.network.loss import SquaredError
from bpgpu.optim.optimizers import LevenbergMarquardt
from bpgpu.training.strategies.base import EpochStrategy

MIN_DAMPING, MAX_DAMPING = 1e-20, 1e6
MIN_THREADED_WORK = 1e10
"""Below this rows × parameters², BLAS threads gain little and are costly on a loaded machine."""
JITTER_EPSILONS = 8
"""The relative jitter of the diagonal, in epsilons, that keeps the matrix positive definite."""
MIN_CORRECTION_GAIN = 0.05
"""The minimum predicted reduction of a correction, as a fraction of that of the initial step."""


class Point(NamedTuple):
    """Weights with their mean `loss`, the penalized `objective`, and its negative gradient."""

    weights: Floats
    loss: float
    objective: float
    negative_gradient: Floats
    weight_sum: float


class Objective:
    """A member's mean loss plus ½ Σ decay w². All its gradients use one fixed Jacobian."""

    def __init__(self, linearization: Linearization, mask: Any, decay: Floats, dtype: Any) -> None:
        self.linearization, self.mask, self.decay, self._dtype = linearization, mask, decay, dtype

    def evaluate_point(self, weights: Floats) -> Point:
        """Evaluate the objective at `weights`, after rounding them to the backend's dtype."""
        weights = weights.astype(self._dtype).astype(np.float64)
        sums, penalty = self.linearization.evaluate_trial(weights), self.decay * weights
        total = sums[-1]
        loss, direction = sums[-2] / total, sums[:-2] / total * self.mask
        return Point(weights, loss, loss + float(penalty @ weights) / 2, direction - penalty, total)


class DampedGaussNewton(EpochStrategy):
    """Levenberg-Marquardt steps, one member at a time so that only one matrix is in memory."""

    converged: Any
    effective_weights: Any

    def __init__(self, backend: Backend, configs: Sequence[LevenbergMarquardt]) -> None:
        super().__init__(backend)
        job, self._configs = backend.job, configs
        self._damping = self.state["damping"] = np.array([c.damping for c in configs], float)
        self._decay = self.state["decay"] = np.zeros(job.member_count)
        self.converged = self.state["converged"] = np.zeros(job.member_count, bool)
        self.effective_weights = self.state["effective_weights"] = np.zeros(job.member_count)
        self._is_weight = job.architecture.create_weight_mask()

    def evaluate_metrics(self, epoch: int) -> Floats:
        self.backend.evaluate()
        return self.backend.get_metric_sums()

    def step(self, epoch: int) -> None:
        backend = self.backend
        backend.apply_gradients(update=False)
        state = backend.get_state()
        work = backend.job.splits[0].global_row_count * len(self._is_weight) ** 2
        threads = backend.job.resources.threads if work >= MIN_THREADED_WORK else 1
        with _get_threadpool_controller().limit(limits=threads, user_api="blas"):
            for member in np.flatnonzero(backend.step_params.active).tolist():
                state.weights[member] = self._step_member(member, state.weights[member])
        backend.load_state(state)

    def _step_member(self, member: int, weights: Floats) -> Floats:
        """Return the weights of `member` after one step.

        The damping is increased until the objective decreases, and is then updated from the gain
        ratio (Nielsen, 1999).
        """
        config, mask = self._configs[member], self.backend.job.masks[member]
        decay = (self._decay[member] + config.weight_decay * self._is_weight) * mask
        objective = Objective(self.backend.linearize(member), mask, decay, weights.dtype)
        start = objective.evaluate_point(weights)
        curvature, growth = objective.linearization.compute_curvature(start.weight_sum, mask), 2.0
        jitter = JITTER_EPSILONS * np.finfo(weights.dtype).eps * curvature.diagonal
        while self._damping[member] < MAX_DAMPING:
            damping = self._damping[member] + jitter
            if curvature.factorize(decay + damping):
                best, gain = _search_step(objective, start, curvature, damping, config.corrections)
                if gain > 0:
                    factor = max(1 / 3, 1 - (2 * min(gain, 1) - 1) ** 3)
                    self._damping[member] = max(self._damping[member] * factor, MIN_DAMPING)
                    if config.bayesian:
                        shift = decay + (jitter + 1e-30 if self._decay[member] else damping)
                        self._update_bayesian_decay(member, best, curvature, shift)
                    return best.weights
            self._damping[member] *= growth
            growth *= 2
        self.converged[member] = True
        return weights

    def _update_bayesian_decay(
        self, member: int, point: Point, curvature: Curvature, shift: Floats
    ) -> None:
        """Update the weight decay by MacKay's evidence formula. `shift` is added to diag(JᵀJ)."""
        if not curvature.factorize(shift):
            return
        job = self.backend.job
        effective = max(len(shift) - float(curvature.compute_inverse_diagonal() @ shift), 0.0)
        rows, noise = job.splits[job.split_indices[member]].global_row_count, 1.0
        if isinstance(job.loss, SquaredError):
            noise = 2 * point.loss * rows / max(rows * job.architecture.sizes[-1] - effective, 1.0)
        self._decay[member] = effective * noise / (rows * (point.weights @ point.weights) + 1e-30)
        self.effective_weights[member] = effective


def _search_step(
    objective: Objective, start: Point, curvature: Curvature, damping: Floats, corrections: int
) -> tuple[Point, float]:
    """Return the best trial point, and its gain ratio (actual over predicted reduction).

    Each of the `corrections` solves the same damped system for the residuals at the previous trial
    point. The first is geodesic acceleration by finite differences, and the later ones add
    higher-order terms.
    """
    best, point, previous, predicted = start, start, np.inf, 0.0
    for _ in range(corrections + 1):
        direction = point.negative_gradient - damping * (point.weights - start.weights)
        step = curvature.solve(direction)
        if predicted and step @ direction / 2 < MIN_CORRECTION_GAIN * predicted:
            break
        predicted = predicted or float(step @ (direction + damping * step)) / 2
        point = objective.evaluate_point(point.weights + step)
        if not point.objective < previous:
            break
        best, previous = point if point.objective < best.objective else best, point.objective
    return best, (start.objective - best.objective) / predicted if predicted > 0 else 0.0


@cache
def _get_threadpool_controller() -> Any:
    import scipy.linalg  # noqa: F401  The controller detects only loaded libraries.
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()
