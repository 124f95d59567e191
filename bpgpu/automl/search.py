"""The default fit: successive elimination over a portfolio of presets, then a weighted ensemble.

Each round has its own validation folds. Its features are computed without them, so no validation
row leaks into the networks that it scores.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from bpgpu.automl.defaults import FitPlan, ResolvedConfig
from bpgpu.automl.ensemble_selection import EnsembleSelector
from bpgpu.automl.epoch_selection import SPAN_COUNT, select_epochs, set_epochs
from bpgpu.automl.feature_builder import FeatureBuilder
from bpgpu.automl.linear import fit_linear_models
from bpgpu.automl.members import Candidate, EnsembleResult, Member, create_candidate, train_members
from bpgpu.automl.portfolio import LINEAR, LM, RAW, Effort, Preset, Round
from bpgpu.automl.run_sequence import FitRuns
from bpgpu.automl.time_features import TimeChoice
from bpgpu.config.settings import Recipe
from bpgpu.data.encoding.columns import MAX_SCALED_VALUE
from bpgpu.dataset.dataset import FitData
from bpgpu.model.member_spec import PiecewiseLinearEncoding
from bpgpu.optim.optimizers import LevenbergMarquardt

SMALL_ROWS = 1500
"""The row count below which a fold's best epoch is mostly noise, and biases its score.

On such a table, later rounds use more folds, and train for a fixed epoch count that is selected in
the first round.
"""
SAMPLE_ROWS, SAMPLE_VALUES = 8000, 1 << 20
MIN_BINS, MAX_BINS, FEATURE_VALUES = 64, 1000, 1 << 25
MAX_LINEAR_ROWS = 5000
"""The maximum row count at which the linear model is an ensemble candidate.

On larger tables, the networks are at least as accurate.
"""
MAX_LM_INPUTS, MAX_LM_ROWS = 30, 30_000


class PortfolioSearch:
    """Trains the presets of `effort` on `dataset` in rounds, and selects a weighted ensemble."""

    def __init__(
        self, dataset: FitData, plan: FitPlan, effort: Effort, runs: FitRuns, time: TimeChoice
    ) -> None:
        recipe, self._seed, self._ignored = plan.recipe, plan.config.seed, time.ignored
        # Binned features are constant past the last time, and too many for a curvature matrix.
        if time.has_trend or isinstance(plan.config.rule, LevenbergMarquardt):
            rounds = tuple(Round(folds, 2 * members) for folds, members in effort.rounds)
            effort = Effort((RAW,), rounds, effort.epoch_factor, 0.0)
        self._dataset, self._recipe, self._runs, self._effort = dataset, recipe, runs, effort
        self._is_default = all(getattr(recipe, f) is None for f in (*Recipe.METHOD_FIELDS, "loss"))
        has_spans = recipe.epochs is None or recipe.epochs >= SPAN_COUNT
        is_small = dataset.total < SMALL_ROWS and len(dataset.splits) > 1
        can_fix_epochs = recipe.monitor is None and not dataset.is_time_split
        self._has_small_folds = has_spans and is_small and can_fix_epochs
        self._rounds, last = effort.rounds, effort.rounds[-1]
        if self._has_small_folds and len(effort.rounds) <= 2:
            self._rounds = effort.rounds[0], Round(2 * last.fold_count, 2 * last.member_count)
        self._selector = EnsembleSelector(dataset, recipe.loss, runs.execution)
        self._run_count = self._used_fold_count = 0

    def run(self) -> EnsembleResult:
        """Run every round, and return the selected ensemble.

        If the fit is stopped early, the selection uses only the completed rounds.
        """
        (first, *later), selector = self._rounds, self._selector
        dataset, runs = self._dataset, self._runs
        folds, builder = self._start_round(first)
        trained = self._train_presets(self._effort.presets, folds, builder, first.member_count)
        presets = selector.add_round(trained, folds)
        if presets and self._can_use_lm(presets):
            lm_trained = self._train_presets([LM], folds, builder, first.member_count)
            presets += selector.add_round(lm_trained, folds)
        while presets and not runs.stop_reason and (later or self._can_add_round(len(presets))):
            presets = selector.prune_presets(presets) if later else presets
            stage = later.pop(0) if later else self._effort.rounds[-1]
            folds, builder = self._start_round(stage)
            trained = self._train_presets(presets, folds, builder, stage.member_count)
            if not self._runs.stop_reason:
                presets = selector.add_round(trained, folds)
        if not presets:
            return EnsembleResult([member for members in trained.values() for member in members])
        if self._is_default and dataset.total <= MAX_LINEAR_ROWS and not dataset.is_time_split:
            folds = selector.folds
            presets += selector.add_round({LINEAR: self._fit_linear_members(folds)}, folds)
        return selector.select_ensemble(presets)

    def _can_add_round(self, preset_count: int) -> bool:
        """Return whether enough runs and folds remain for a round of `preset_count` presets."""
        effort, unused_folds = self._effort, len(self._dataset.splits) - self._used_fold_count
        has_runs = self._run_count + preset_count <= len(self._rounds) * len(effort.presets)
        return has_runs and effort.rounds[-1].fold_count <= unused_folds

    def _can_use_lm(self, presets: Sequence[Preset]) -> bool:
        encoding = self._dataset.encoding
        is_small = encoding.input_count <= MAX_LM_INPUTS and self._dataset.total <= MAX_LM_ROWS
        is_eligible = self._is_default and is_small and not encoding.classes
        return is_eligible and self._selector.has_error_below(self._effort.lm_threshold, presets)

    def _start_round(self, stage: Round) -> tuple[list[int], FeatureBuilder]:
        """Return the fold indices for the round `stage`, and its `FeatureBuilder`.

        The builder uses no validation rows of those folds.
        """
        dataset, start = self._dataset, self._used_fold_count
        self._used_fold_count = stop = start + stage.fold_count
        folds = list(dict.fromkeys(index % len(dataset.splits) for index in range(start, stop)))
        splits = [dataset.splits[fold] for fold in folds]
        sample = dataset.sample_rows(splits, splits)
        usable = np.flatnonzero(sample.is_training.all(axis=1) & (sample.weights > 0))
        usable = usable if len(usable) else np.arange(len(sample.weights))
        limit = min(SAMPLE_ROWS, max(256, SAMPLE_VALUES // sample.inputs.shape[1]))
        rows = usable[np.linspace(0, len(usable) - 1, min(limit, len(usable))).astype(int)]
        max_bins = int(np.clip(FEATURE_VALUES // dataset.total, MIN_BINS, MAX_BINS))
        arrays = sample.inputs[rows], sample.targets[rows], sample.weights[rows] + 1e-30
        return folds, FeatureBuilder(dataset.encoding, arrays, self._ignored, max_bins)

    def _train_presets(
        self, presets: Sequence[Preset], folds: Sequence[int], builder: FeatureBuilder, count: int
    ) -> dict[Preset, list[Member]]:
        """Train `count` members of each preset across `folds`."""
        dataset, trained = self._dataset, {}
        for preset in presets:
            if self._runs.stop_reason:
                break
            self._run_count += 1
            config = replace(self._resolve_config(preset), members=count)
            candidate = create_candidate(config, dataset, (), preset.build_features(builder))
            candidate = replace(candidate, splits=[dataset.splits[fold] for fold in folds])
            (trained[preset],) = train_members(dataset, [candidate], self._runs)
        return trained

    def _fit_linear_members(self, folds: Sequence[int]) -> list[Member]:
        """Solve a ridge or logistic regression per fold, and evaluate it in a run of 0 epochs."""
        dataset, config = self._dataset, self._resolve_config(RAW)
        splits = [dataset.splits[fold] for fold in folds]
        networks, _ = fit_linear_models(dataset, dataset.sample_rows(splits), splits, self._ignored)
        config = replace(config, hidden=(), transfer=networks[0].layout.activations, epochs=0)
        input_count = dataset.encoding.input_count
        features = PiecewiseLinearEncoding.create_identity(input_count, MAX_SCALED_VALUE)
        candidate = Candidate(config, networks, splits, features)
        return train_members(dataset, [candidate], self._runs.fork(callback=None))[0]

    def _resolve_config(self, preset: Preset) -> ResolvedConfig:
        """Return the config of `preset` for the current run, with a seed unique to that run."""
        dataset, rounds = self._dataset, self._selector.rounds.get(preset)
        epoch_factor = self._effort.epoch_factor
        config = preset.resolve_config(self._recipe, dataset.encoding, dataset.total, epoch_factor)
        if rounds and preset is not LM and self._has_small_folds:
            config = set_epochs(replace(config, monitor="none"), select_epochs(rounds[0], config))
        seed = np.random.SeedSequence([self._seed, self._run_count]).generate_state(1).item()
        return replace(config, seed=seed)
