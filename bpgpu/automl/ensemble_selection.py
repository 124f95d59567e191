"""Greedy ensemble selection: pruning and weighting of presets by their validation errors."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bpgpu.automl.members import EnsembleResult, Member, to_ensemble
from bpgpu.automl.portfolio import LINEAR, Preset
from bpgpu.config.settings import ExecutionOptions
from bpgpu.dataset.dataset import FitData
from bpgpu.errors import format_count
from bpgpu.network.activations import Floats
from bpgpu.network.loss import parse_loss

SELECTION_STEPS = 20
"""Ensemble weights are multiples of 1 / `SELECTION_STEPS`."""
KEEP_RATIO, MAX_RATIO = 1.02, 1.35
"""A preset is kept if its error is at most `KEEP_RATIO` times the lowest, or at most `MAX_RATIO`
times the lowest if it was selected more than once.
"""
MAX_SCORED_VALUES = 1 << 18


class EnsembleSelector:
    """Selects presets and their ensemble weights from their outputs on the validation rows.

    `rounds` maps each preset to its list of trained members in each search round.
    """

    def __init__(self, dataset: FitData, loss: str | None, execution: ExecutionOptions) -> None:
        self._dataset, self._execution = dataset, execution
        self._loss = parse_loss(loss or "squared")
        self.rounds: dict[Preset, list[list[Member]]] = {}
        self._outputs: dict[tuple[Preset, int], Floats] = {}
        self._targets: dict[int, list[Floats]] = {}

    @property
    def folds(self) -> list[int]:
        """Indices of the folds used for validation so far."""
        return list(self._targets)

    def add_round(self, trained: dict[Preset, list[Member]], folds: Sequence[int]) -> list[Preset]:
        """Record the `trained` members of each preset, and their outputs on the `folds`.

        A preset with a diverged member is skipped. Return the presets that were recorded.
        """
        dataset = self._dataset
        presets = [p for p, members in trained.items() if not any(m.has_diverged for m in members)]
        for preset in presets:
            self.rounds.setdefault(preset, []).append(trained[preset])
        for fold in folds:
            rows = dataset.splits[fold].validation
            value_count = sum(dataset.allgather(len(rows))) * dataset.encoding.output_count
            stride = 1 + value_count // MAX_SCORED_VALUES
            inputs, targets, weights = dataset.get_rows(rows[::stride])
            self._targets[fold] = dataset.gather_rows(targets, weights)
            for preset in presets:
                ensemble = to_ensemble(self._get_members(preset, fold), dataset, self._execution)
                (self._outputs[preset, fold],) = dataset.gather_rows(ensemble.compute_mean(inputs))
        return presets

    def prune_presets(self, presets: Sequence[Preset]) -> list[Preset]:
        """Return the `presets` that advance to the next round."""
        weights, errors = self._select_weights(presets, self.folds)
        ratios = errors / (errors.min() or 1)
        is_kept = (ratios <= KEEP_RATIO) | ((weights > 1 / SELECTION_STEPS) & (ratios <= MAX_RATIO))
        return [presets[index] for index in np.flatnonzero(is_kept).tolist()]

    def has_error_below(self, fraction: float, presets: Sequence[Preset]) -> bool:
        """Return whether any of `presets` has a validation error < `fraction` × target variance."""
        targets = np.concatenate([targets for targets, _ in self._targets.values()])
        _, errors = self._select_weights(presets, self.folds)
        return bool(errors.min() < fraction * targets.var(axis=0).sum())

    def select_ensemble(self, presets: Sequence[Preset]) -> EnsembleResult:
        """Select the weighted ensemble, ordered by decreasing weight with the linear model last.

        Each fold's `validated` members get weights that are selected on the other folds.
        """
        members, validated, names, folds = [], [], [], self.folds
        pairs = zip(presets, self._select_weights(presets, folds)[0], strict=True)
        for preset, weight in sorted(pairs, key=lambda pair: (pair[0] is LINEAR, -pair[1])):
            member_weight = weight / sum(map(len, self.rounds[preset]))
            for group in self.rounds[preset]:
                members += _divide_weight(group, member_weight * len(group))
            names += [f"{preset.name} ({weight:.0%})"] if weight else []
        for fold in folds:
            weights, _ = self._select_weights(presets, [f for f in folds if f != fold] or folds)
            for preset, weight in zip(presets, weights, strict=True):
                validated += _divide_weight(self._get_members(preset, fold), weight)
        summary = f"Compared {format_count(len(self.rounds), 'preset')}, and kept: "
        return EnsembleResult(members, validated, (f"{summary}{', '.join(names)}.",))

    def _get_members(self, preset: Preset, fold: int) -> list[Member]:
        split = self._dataset.splits[fold]
        return [m for members in self.rounds[preset] for m in members if m.split is split]

    def _select_weights(self, presets: Sequence[Preset], folds: list[int]) -> tuple[Floats, Floats]:
        """Return the ensemble weight and the individual error of each preset on `folds`.

        Each step adds the preset that gives the lowest ensemble error (Caruana et al., 2004).
        """
        outputs = np.array([np.concatenate([self._outputs[p, f] for f in folds]) for p in presets])
        targets, weights = map(np.concatenate, zip(*map(self._targets.get, folds), strict=True))

        def compute_errors(means: Floats) -> Any:
            losses = self._loss.compute_value(targets, means).sum(axis=2)
            return losses @ weights / (weights.sum() or 1)

        is_linear = np.array([preset is LINEAR for preset in presets])
        counts, total = np.zeros(len(presets)), np.zeros(targets.shape)
        for step in range(1, SELECTION_STEPS + 1):
            errors = compute_errors((total + outputs) / step)
            # At least one step selects a network, so that there is one to analyse or continue.
            best = np.where(is_linear & (counts == SELECTION_STEPS - 1), np.inf, errors).argmin()
            counts[best] += 1
            total += outputs[best]
        return counts / SELECTION_STEPS, compute_errors(outputs)


def _divide_weight(members: Sequence[Member], weight: float) -> list[Member]:
    return [member._replace(weight=weight / len(members)) for member in members if weight]
