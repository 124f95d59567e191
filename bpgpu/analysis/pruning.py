"""Iterative pruning: remove the least salient connections, retrain, and check validation error."""

import logging
import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from bpgpu.analysis.connections import count_connections
from bpgpu.analysis.saliency import apply_features, compute_saliencies
from bpgpu.analysis.sampling import sample_table
from bpgpu.analysis.validation import require_model
from bpgpu.backends.protocol import Array
from bpgpu.config.checks import require_count, require_number
from bpgpu.errors import DivergenceError, InputError, format_option
from bpgpu.fitting.fit import fit, to_row_source
from bpgpu.metrics import Scores
from bpgpu.model.config import Settings
from bpgpu.model.model import Model
from bpgpu.model.training_log import TrainingLog
from bpgpu.network.network import Network
from bpgpu.runtime.data_warnings import DataWarnings, suppress_data_warnings
from bpgpu.training.results import StopReason

DEFAULT_TOLERANCE, DEFAULT_STEP, DEFAULT_ROUNDS = 0.01, 0.3, 12
_STOP_FACTOR = 1.2
"""The multiple of the error limit above which pruning stops. A smaller excess is often noise."""
_OPTIMIZER_SETTINGS = "rule schedule learn_rate momentum fast_prop weight_decay"
_INHERITED_SETTINGS = "reduction epochs batch_size patience goal time_limit class_weights"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PruningRound:
    """One round of pruning.

    Attributes
    ----------
    connections : int
        Number of remaining connections, summed over the members.
    scores : Scores
        Scores on the validation rows.
    within_tolerance : bool
        Whether the validation error is within `tolerance` of the original model's.
    """

    connections: int
    scores: Scores
    within_tolerance: bool


@dataclass(frozen=True, eq=False)
class PruningResult:
    """The result of `prune`.

    Attributes
    ----------
    model : Model
        The sparsest model within the tolerance, which may be the original model.
    rounds : tuple of PruningRound
        All rounds. `rounds[0]` describes the original model.
    selected_round : int
        Index of the round that produced `model`.
    removed : float
        Fraction of the original model's connections that `model` lacks.
    """

    model: Model
    rounds: tuple[PruningRound, ...]
    selected_round: int

    @property
    def removed(self) -> float:
        """The fraction of the original model's connections that were removed."""
        initial = self.rounds[0].connections
        return 1 - self.rounds[self.selected_round].connections / initial if initial else 0.0


def prune(
    model: Model,
    data: Any,
    *,
    tolerance: float = DEFAULT_TOLERANCE,
    step: float = DEFAULT_STEP,
    rounds: int = DEFAULT_ROUNDS,
    weights: Any = None,
    validation_data: Any = None,
    **settings: Any,
) -> PruningResult:
    """Repeatedly remove a model's least salient connections and retrain it.

    Pruning stops after two consecutive rounds whose validation error is more than 20% above the
    limit that `tolerance` sets.

    Parameters
    ----------
    model : Model
        The model to prune. It is not modified.
    data : path, DataFrame, dict of columns or array
        The data that `model` was trained on, so that the validation rows are the same.
    tolerance : float, default 0.01
        Maximum relative increase of the log loss, or of any target's RMSE.
    step : float, default 0.3
        Fraction of the remaining connections that each round removes.
    rounds : int, default 12
        Maximum number of rounds.
    weights : column or array_like, optional
        Sample weights, as for `fit`. By default, the weight column of `model`, if any.
    validation_data : optional
        Separate validation data, as for `fit`.
    **settings
        Settings of `fit` for retraining. `epochs`, `batch_size`, `patience`, `goal`, `time_limit`,
        `reduction` and `class_weights` default to the values of `model`. So do `rule`, `schedule`,
        `learn_rate`, `momentum`, `fast_prop` and `weight_decay`, unless `rule` is passed.

    Returns
    -------
    PruningResult
        The sparsest `model` within the tolerance, the fraction `removed`, and all `rounds`.

    Raises
    ------
    InputError
        If a parameter is invalid, or there are no validation rows.

    Examples
    --------
    >>> import bpgpu
    >>> import numpy as np
    >>> a, b = np.random.default_rng(0).normal(size=(2, 200))
    >>> data = {"a": a, "b": b, "y": 3 * a + b}
    >>> model = bpgpu.fit(data, "y", hidden=8, members=1, epochs=50, seed=0)
    >>> result = bpgpu.prune(model, data, rounds=1)
    >>> [entry.connections for entry in result.rounds]
    [24, 16]
    """
    require_model(model)
    require_number("tolerance", tolerance, 0)
    require_number("step", step, 0, 1, "()")
    require_count("rounds", rounds)
    settings = _resolve_retraining_settings(model, settings)
    source = to_row_source(data, model.encoding)
    validation = None if validation_data is None else to_row_source(validation_data, model.encoding)
    weights = model.account.weight_column if weights is None else weights
    retrain = partial(fit, source, weights=weights, validation_data=validation, **settings)
    untrained = retrain(start_from=model, epochs=0)
    baseline = _get_baseline_scores(model, untrained, validation is not None)
    inputs = model.encode(sample_table(model, source), DataWarnings())
    history = [PruningRound(count_connections(model.networks)[0], baseline, True)]
    best, best_round, limit = model, 0, _get_errors(baseline) * (1 + tolerance)
    while len(history) <= rounds and not _should_stop(history, limit):
        pairs = zip(model.networks, model.features, strict=True)
        pruned = [prune_network(net, apply_features(inputs, f), step) for net, f in pairs]
        try:
            with suppress_data_warnings():  # The baseline fit has already logged the data warnings.
                model = retrain(start_from=model.with_networks(pruned))
        except DivergenceError:
            log.warning("Retraining diverged in round %d, so pruning stops.", len(history))
            break
        scores = model.account.stopping
        if scores is None and _is_interrupted(model):
            break
        if scores is None or len(model.networks) < len(pruned):
            log.warning("A member diverged in round %d, so pruning stops.", len(history))
            break
        is_accepted, count = all(_get_errors(scores) <= limit), count_connections(model.networks)[0]
        history.append(PruningRound(count, scores, is_accepted))
        log.info("Round %d: %s connections, %s", len(history) - 1, f"{count:,}", scores)
        if is_accepted:
            best = replace(model, account=replace(model.account, origin="pruned"))
            best_round = len(history) - 1
        if _is_interrupted(model):
            break
    return PruningResult(best, tuple(history), best_round)


def prune_network(network: Network, inputs: Array, fraction: float) -> Network:
    """Return a copy of `network` without the least salient `fraction` of its connections.

    Connections are ranked across all layers. The mean contribution of each removed connection on
    `inputs` is added to the bias of its unit.
    """
    saliencies, means = compute_saliencies(network, inputs)
    pruned = network.copy()
    candidates = np.concatenate([saliencies[i][mask] for i, mask in enumerate(network.masks)])
    keep = np.ones(len(candidates), bool)
    keep[np.argsort(candidates, kind="stable")[: math.ceil(fraction * len(candidates))]] = False
    ends = np.cumsum([mask.sum() for mask in network.masks])
    for layer, layer_keep in enumerate(np.split(keep, ends[:-1])):
        pruned.masks[layer][network.masks[layer]] = layer_keep
        pruned.biases[layer] += (network.weights[layer] * ~pruned.masks[layer]) @ means[layer]
    return pruned


def _is_interrupted(model: Model) -> bool:
    return any(member.stop_reason == StopReason.INTERRUPTED for member in model.account.members)


def _should_stop(history: list[PruningRound], limit: Array) -> bool:
    is_degraded = all(any(_get_errors(r.scores) > _STOP_FACTOR * limit) for r in history[-2:])
    return is_degraded or not history[-1].connections


def _resolve_retraining_settings(model: Model, overrides: dict[str, Any]) -> dict[str, Any]:
    """Return the training settings of `model`, updated with `overrides`.

    If `overrides` sets `rule`, the model's schedule and other optimizer settings are dropped.
    """
    overrides = {name: value for name, value in overrides.items() if value is not None}
    Settings.from_keywords(overrides)
    names = _INHERITED_SETTINGS.split()
    names += [] if "rule" in overrides else _OPTIMIZER_SETTINGS.split()
    return {name: getattr(model.account.recipe, name) for name in names} | overrides


def _get_baseline_scores(model: Model, untrained: Model, has_validation_data: bool) -> Scores:
    """Return the validation scores of `model`, taken from its zero-epoch refit `untrained`.

    Log a warning if the validation rows appear to differ from those of the original fit.
    """
    if (scores := untrained.account.stopping) is None:
        problem = "prune requires validation rows, but model has 0 and validation_data is None"
        advice = f"Pass validation data, or train with {format_option('validation', 0.2)}."
        raise InputError(f"{problem}. {advice}")
    is_comparable = not has_validation_data and untrained.account.initial_recipe is None
    if is_comparable and _have_scores_changed(model.account, untrained.account):
        log.warning(
            "The validation scores differ from those of the original fit, so the model may have "
            "been trained on these rows. Pass that fit's data, weights and validation data."
        )
    return scores


def _have_scores_changed(original: TrainingLog, refit: TrainingLog) -> bool:
    """Return whether the scores in `original` and `refit` imply different validation rows.

    A portfolio search scores its validation rows with different ensemble weights, so its scores on
    all rows are compared instead.
    """
    if not (original.stopping and refit.stopping):
        return False
    expected, actual = original.best_epoch_scores or original.stopping, refit.stopping
    if original.recipe.effort and original.fitted and refit.fitted:
        expected, actual = original.fitted, refit.fitted
    is_close = np.allclose(_get_errors(actual), _get_errors(expected), 0.01, 0)
    return original.stopping.rows != refit.stopping.rows or not is_close


def _get_errors(scores: Scores) -> Array:
    return np.array([t.rms for t in scores.targets.values()] or scores.log_loss, ndmin=1)
