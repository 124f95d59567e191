"""A backtracking line search for the step length of `partial_fit`.

Adam changes each weight by about the learning rate, regardless of the size of the error. An epoch
of Adam is therefore used only as a search direction.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from bpgpu.backends.protocol import PRECISIONS
from bpgpu.config.settings import ExecutionOptions
from bpgpu.dataset.dataset import FitData
from bpgpu.dataset.target_outliers import restore_targets
from bpgpu.model.ensemble import Ensemble
from bpgpu.model.model import Model
from bpgpu.model.training_log import TrainingLog
from bpgpu.network.activations import Floats
from bpgpu.network.loss import LOG_EPSILON, parse_loss
from bpgpu.network.network import Network
from bpgpu.postfit.diagnostics import check_outputs

STEP_LENGTHS = 1.0, 1 / 4, 1 / 16, 1 / 64


def limit_step(
    model: Model,
    stepped: Sequence[Network],
    dataset: FitData,
    account: TrainingLog,
    scale: float,
    execution: ExecutionOptions,
) -> Model:
    """Move the weights of `model` towards `stepped`, by the longest step that lowers the loss.

    The step is multiplied by `scale`, the fraction of the total training weight that `dataset`
    represents. The result has `account`, with its scores on `dataset`, and omits any target bound
    that `dataset` exceeds. The input encoding and the baselines remain those of `model`, which was
    fitted on more rows.
    """
    encoding, samples = model.encoding, dataset.samples
    if encoding.targets != dataset.encoding.targets:  # A copy would discard the cached encoder.
        encoding = replace(encoding, targets=dataset.encoding.targets)
    head, loss = encoding.head, parse_loss(account.recipe.loss or "squared")
    targets = restore_targets(samples.targets, range(dataset.row_count), dataset.clipped)
    y_true, dtype = head.decode_targets(targets), PRECISIONS[account.recipe.precision]

    @cache
    def evaluate_step(length: float) -> tuple[Sequence[Network], Ensemble, Floats]:
        networks = stepped if length else model.networks
        if 0 < length < 1:
            pairs = zip(model.networks, stepped, strict=True)
            networks = [_interpolate_network(start, end, length, dtype) for start, end in pairs]
        ensemble = Ensemble(networks, head, execution, model.roles)
        return networks, ensemble, ensemble.compute_mean(samples.inputs)

    def compute_loss(length: float) -> float:
        outputs = evaluate_step(length)[2]
        if encoding.classes:
            losses = -np.log(outputs[np.arange(len(y_true)), y_true] + LOG_EPSILON)
        else:
            losses = loss.compute_value(targets, outputs).sum(axis=1)
        return float(np.average(losses, weights=samples.sample_weights))

    initial_loss = compute_loss(0.0)
    length = scale * next((x for x in STEP_LENGTHS if compute_loss(x) < initial_loss), 0.0)
    networks, ensemble, outputs = evaluate_step(length)
    if loss.saturates:
        check_outputs(ensemble, networks[0].transfers[-1], head.names, samples.inputs, targets)
    metrics = head.create_metrics()
    metrics.update(y_true, head.decode(outputs), samples.sample_weights)
    account = replace(account, fitted=metrics.compute_scores())
    return replace(model, encoding=encoding, networks=networks, account=account, intervals=None)


def _interpolate_network(start: Network, end: Network, length: float, dtype: Any) -> Network:
    weights, biases = (
        [(a + length * (b - a)).astype(dtype) for a, b in zip(first, last, strict=True)]
        for first, last in ((start.weights, end.weights), (start.biases, end.biases))
    )
    return Network.from_arrays(start.layout, weights, biases, start.masks, start.seed)
