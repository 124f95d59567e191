"""Time-ordered data: forward selection of date features, and the final refit on all rows."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bpgpu.automl.defaults import ResolvedConfig
from bpgpu.automl.epoch_selection import select_epochs, set_epochs
from bpgpu.automl.members import Candidate, Member, create_candidate, train_members
from bpgpu.automl.run_sequence import FitRuns
from bpgpu.backends.protocol import Split
from bpgpu.data.encoding.columns import CYCLES
from bpgpu.dataset.dataset import FitData
from bpgpu.dataset.split_keys import has_dates
from bpgpu.errors import quote_value
from bpgpu.model.model import Model

TRIAL_FRACTION, MAX_ROUNDS = 0.25, 3
"""The fraction of the epochs for each trial, and the maximum number of selection rounds."""
MAX_CYCLE_RATIO, MAX_TREND_RATIO = 0.99, 0.8
"""The maximum ratio of the loss with a cycle, or with elapsed time, to the loss without it."""


class TimeFeature(NamedTuple):
    """A trend or cycle of a time column, whose feature `indices` are selected together."""

    name: str
    indices: range
    is_trend: bool

    def has_gain(self, ratios: np.ndarray) -> bool:
        """Return whether the feature lowers the validation loss enough to be selected.

        `ratios` holds each fold's loss with the feature divided by its loss without it. A trend
        must improve every fold: a random walk has a spurious trend in some folds, and the
        extrapolation error is unbounded.
        """
        mean_ratio, win_rate = np.exp(np.log(ratios).mean()), np.mean(ratios < 1)
        if self.is_trend:
            return bool(mean_ratio < MAX_TREND_RATIO and win_rate == 1)
        return bool(mean_ratio < MAX_CYCLE_RATIO and win_rate > 0.5)


class TimeChoice(NamedTuple):
    """The result of `select_time_inputs`.

    `ignored` holds the indices of the rejected features, and `descriptions` the summary lines.
    `members` are the best trial networks, which become the model if the fit is stopped before any
    others are trained. `has_trend` is whether elapsed time was selected.
    """

    ignored: Sequence[int] = ()
    descriptions: Sequence[str] = ()
    members: Sequence[Member] = ()
    has_trend: bool = False


def select_time_inputs(dataset: FitData, config: ResolvedConfig, runs: FitRuns) -> TimeChoice:
    """For a time split, greedily add the time features that lower the error on later rows."""
    if not dataset.is_time_split:
        return TimeChoice()
    unused, used = _list_time_features(dataset), list[TimeFeature]()
    # Some features are constant, such as the day of the week in weekly data.
    inputs = dataset.samples.inputs[: dataset.row_count]
    spans = inputs.max(axis=0, initial=-np.inf) - inputs.min(axis=0, initial=np.inf)
    varies = np.any(dataset.allgather(spans > 1e-3), axis=0)
    epochs = config.epochs and max(1, round(config.epochs * TRIAL_FRACTION))
    trial = set_epochs(replace(config, members=len(dataset.splits), restarts=1), epochs)
    members: Sequence[Member] = ()
    for _ in range(MAX_ROUNDS):
        untried = [feature for feature in unused if varies[feature.indices].any()]
        if not untried or runs.stop_reason:
            break
        exclusions = [unused, *([f for f in unused if f != feature] for feature in untried)]
        candidates = [create_candidate(trial, dataset, _get_indices(e)) for e in exclusions]
        trained = train_members(dataset, candidates, runs)
        losses = np.array([[m.result.validation_loss for m in group] for group in trained]) + 1e-30
        members = trained[losses.mean(axis=1).argmin()]
        pairs = zip(untried, losses[1:], strict=True)
        selected = [feature for feature, loss in pairs if feature.has_gain(loss / losses[0])]
        if not selected:
            break
        # A cycle can approximate part of a missing trend, so it is tested again with the trend.
        used += [feature for feature in selected if feature.is_trend] or selected
        unused = [feature for feature in unused if feature not in used]
    parts = {"Selected time features": used, "Time features with no validation gain": unused}
    texts = [f"{title}: {', '.join(f.name for f in fs)}." for title, fs in parts.items() if fs]
    return TimeChoice(_get_indices(unused), texts, members, any(f.is_trend for f in used))


def get_masked_inputs(dataset: FitData, model: Model) -> list[int]:
    """Return the indices of the time features that are masked in every network of `model`."""
    used = set[int]()
    for network, features in zip(model.networks, model.features, strict=True):
        connected = np.flatnonzero(network.masks[0].any(axis=0))
        used.update((features.source[connected] if features else connected).tolist())
    return [index for index in _get_indices(_list_time_features(dataset)) if index not in used]


def plan_refit(dataset: FitData, members: Sequence[Member], has_trend: bool) -> Candidate:
    """Return the candidate of `members`, set to train on all rows for the validated epoch count.

    If `has_trend`, the count is at least a third of the configured epochs, because a very short run
    can fit a trend by chance.
    """
    candidate, config = members[0].candidate, members[0].candidate.config
    config = set_epochs(config, max(select_epochs(members, config), has_trend * config.epochs // 3))
    return replace(candidate, config=config, splits=[Split(range(dataset.row_count))])


def _get_indices(features: Sequence[TimeFeature]) -> list[int]:
    return [index for feature in features for index in feature.indices]


def _list_time_features(dataset: FitData) -> list[TimeFeature]:
    features = []
    for column in dataset.encoding.inputs:
        if has_dates(column) or (column.kind == "number" and column.name == dataset.recipe.time):
            name, start = quote_value(column.name), column.start
            features.append(TimeFeature(f"elapsed time in {name}", range(start, start + 1), True))
            for i, period in enumerate(getattr(column, "periods", ())):
                cycle, offset = f"phase in the {CYCLES[int(period)]} of {name}", start + 2 * i + 1
                features.append(TimeFeature(cycle, range(offset, offset + 2), False))
    return features
