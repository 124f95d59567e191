"""Selection of an epoch count from validated runs, for runs that do not use early stopping."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from bpgpu.automl.defaults import ResolvedConfig
from bpgpu.automl.members import Member
from bpgpu.network.activations import Floats
from bpgpu.optim.schedules import Cosine

SPAN_COUNT = 12
MAX_SELECTION_BIAS = 0.02


def select_epochs(members: Sequence[Member], config: ResolvedConfig) -> int:
    """Return the epoch count for a refit, from the validation curves of `members`.

    The epochs are divided into `SPAN_COUNT` geometric spans. The result is the end of the last span
    whose mean log error is within 0.01 of the minimum. Errors are averaged over spans because, with
    few validation rows or a time split, the error of a single epoch is too noisy.
    """
    max_epochs, curves = config.epochs, _get_monitored_curves(members, config)
    if max_epochs < SPAN_COUNT or set(map(len, curves)) != {max_epochs}:
        mean_epoch = np.mean([member.result.kept_epoch for member in members])
        return min(max(round(mean_epoch), 1), max_epochs)
    ends = np.unique(np.geomspace(1, max_epochs, SPAN_COUNT).round().astype(int))
    curve = np.log(np.add(curves, 1e-30)).mean(axis=0)
    losses = np.array([span.mean() for span in np.split(curve, ends[:-1])])
    return int(ends[losses <= np.nanmin(losses) + 0.01][-1])


def truncate_at_common_epoch(members: Sequence[Member], config: ResolvedConfig) -> ResolvedConfig:
    """Return `config` truncated at the epoch with the lowest mean error of `members`.

    The schedule is unchanged, and the weights of the last epoch are kept.
    """
    mean_curve = _pad_curves(_get_monitored_curves(members, config)).mean(axis=0)
    epochs, schedule = max(int(mean_curve.argmin()), 1), config.schedule
    if isinstance(schedule, Cosine):
        schedule = replace(schedule, epochs=schedule.epochs or config.epochs)
    return replace(config, epochs=epochs, schedule=schedule, monitor="none", patience=None)


def has_selection_bias(members: Sequence[Member]) -> bool:
    """Return whether selecting an epoch per member biases the validation RMSE.

    It does if the mean RMSE at the best common epoch exceeds the mean of the members' minima by
    more than the fraction `MAX_SELECTION_BIAS`.
    """
    curves = _pad_curves([member.result.history.validation_rms for member in members])
    # A single curve has no other fold to be compared with.
    limit = (1 + MAX_SELECTION_BIAS) * curves.min(axis=1).mean()
    return len(curves) == 1 or bool(curves.mean(axis=0).min() > limit)


def _pad_curves(curves: Sequence[Any]) -> Floats:
    """Stack `curves` as a (members, epochs) array, padding each with its last value."""
    length = max(map(len, curves))
    return np.array([np.pad(curve, (0, length - len(curve)), "edge") for curve in curves])


def _get_monitored_curves(members: Sequence[Member], config: ResolvedConfig) -> list[Floats]:
    name = "validation_rms" if config.monitor == "rms" else "validation_loss"
    return [getattr(member.result.history, name) for member in members]


def set_epochs(config: ResolvedConfig, epochs: int) -> ResolvedConfig:
    """Return `config` with `epochs` epochs, and with its schedule rescaled to that count."""
    schedule = config.schedule
    schedule = replace(schedule, epochs=None) if isinstance(schedule, Cosine) else schedule
    return replace(config, epochs=epochs, schedule=schedule)
