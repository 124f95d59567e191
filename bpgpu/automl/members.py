"""Training of candidates in shared runs, and selection of each member's best restart."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np

from bpgpu.automl.defaults import ResolvedConfig
from bpgpu.automl.run_sequence import FitRuns
from bpgpu.backends.protocol import Dataset, Rows, Split
from bpgpu.config.settings import ExecutionOptions, TrainingOptions
from bpgpu.dataset.dataset import FitData
from bpgpu.errors import DivergenceError
from bpgpu.model.ensemble import Ensemble
from bpgpu.model.member_spec import MemberSpec, PiecewiseLinearEncoding, pack_member_specs
from bpgpu.model.serialization import select_best_restarts
from bpgpu.network.architecture import Architecture
from bpgpu.network.network import Network
from bpgpu.runtime.memory import allocate_array, fits_in_memory, require_training_memory
from bpgpu.training.results import Result, StopReason

FeatureMap = PiecewiseLinearEncoding | None
"""The map from a sample's inputs to a network's inputs. None is the identity."""
_BLOCK_VALUES = 1 << 22
log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Candidate:
    """A resolved config and its initial networks, with each member's restarts adjacent.

    Member m trains on `splits[m % len(splits)]`.
    """

    config: ResolvedConfig
    networks: Sequence[Network]
    splits: Sequence[Split]
    features: FeatureMap = None


class Member(NamedTuple):
    """A trained network of `candidate`, with its split and its relative weight in the ensemble."""

    result: Result
    split: Split
    candidate: Candidate
    weight: float = 1.0

    @property
    def has_diverged(self) -> bool:
        """Whether training stopped because the loss diverged."""
        return self.result.stop_reason == StopReason.DIVERGED


class EnsembleResult(NamedTuple):
    """The final `members` of a model, and the `validated` members used for its scores.

    After a portfolio search, each fold's `validated` members have ensemble weights selected on the
    other folds, which removes the selection bias. After a time split, `members` are refitted on all
    rows. `choices` describes each automatic decision.
    """

    members: Sequence[Member]
    validated: Sequence[Member] = ()
    choices: tuple[str, ...] = ()
    ignored: Sequence[int] = ()
    """Indices of the time features that did not lower the error on later rows."""
    is_early_stopped: bool = False
    """Whether `revalidate_ensemble` may replace the `validated` members."""


def create_candidate(
    config: ResolvedConfig, dataset: FitData, ignored: Sequence[int], features: FeatureMap = None
) -> Candidate:
    """Create untrained networks that have no connections from the `ignored` input features."""
    input_count = len(features) if features else dataset.encoding.input_count
    sizes = input_count, *config.hidden, dataset.encoding.output_count
    count = config.members * config.restarts
    require_training_memory(count, Architecture(sizes, config.transfer).parameter_count)
    seeds = np.random.SeedSequence(config.seed).generate_state(count).tolist()
    networks = [Network(sizes, config.transfer, seed) for seed in seeds]
    for network in networks:
        network.masks[0][:, list(ignored)] = False
    return Candidate(config, networks, dataset.splits, features)


def start_runs(dataset: FitData, execution: ExecutionOptions) -> FitRuns:
    """Create the `FitRuns` of a fit, whose callback receives errors in the target's units."""
    scale, callback = _get_target_scale(dataset), execution.callback
    if callback is not None:
        execution = replace(execution, callback=lambda p: callback(p.with_rmse_scale(scale)))
    return FitRuns(execution, dataset.recipe.time_limit)


def train_members(
    dataset: FitData, candidates: Sequence[Candidate], runs: FitRuns
) -> list[list[Member]]:
    """Train the `candidates` and return the members of each.

    Candidates with equal activations, epoch count and features share a run. If `runs` stops before
    a candidate's run starts, the list for that candidate is empty.
    """
    groups, members = dict[object, list[Candidate]](), dict[Candidate, list[Member]]()
    for candidate in candidates:
        key = candidate.config.transfer, candidate.config.epochs, candidate.features
        groups.setdefault(key, []).append(candidate)
    for group in groups.values():
        for member in () if runs.stop_reason else _train_group(dataset, group, runs):
            members.setdefault(member.candidate, []).append(member)
    return [members.get(candidate, []) for candidate in candidates]


def _train_group(dataset: FitData, group: Sequence[Candidate], runs: FitRuns) -> Iterator[Member]:
    config, features, budget = group[0].config, group[0].features, runs.execution.memory
    pairs = [(candidate, index) for candidate in group for index in range(len(candidate.networks))]
    owners, networks = [c for c, _ in pairs], [c.networks[index] for c, index in pairs]
    splits = run_splits = [c.splits[index // config.restarts % len(c.splits)] for c, index in pairs]
    goal = config.goal and config.goal / _get_target_scale(dataset)
    training: TrainingOptions = replace(config, goal=goal)
    training = replace(training, rule=[owner.config.rule for owner in owners])
    training = replace(training, schedule=[owner.config.schedule for owner in owners])
    samples = partial(_expand_features, dataset.samples, features, budget)
    if dataset.fold_encoder:
        offsets = {s: i * dataset.row_count for i, s in enumerate(dict.fromkeys(splits))}
        shifted = {split: _shift_split(split, offset) for split, offset in offsets.items()}
        run_splits = [shifted[split] for split in splits]
        samples = partial(_stack_fold_samples, dataset, list(offsets), features, budget)
    specs = pack_member_specs([MemberSpec(features)] * len(networks)) if features else {}
    results = runs.run(networks, samples, run_splits, training, specs, restarts=config.restarts)
    losses = [r.loss if r.validation_loss is None else r.validation_loss for r in results]
    for index in select_best_restarts(losses, config.restarts):
        yield Member(results[index], splits[index], owners[index])


def _expand_features(samples: Dataset, features: FeatureMap, budget: int | None) -> Dataset:
    if features is None:
        return samples
    inputs, shape = samples.inputs, (len(samples.inputs), len(features))
    in_memory = fits_in_memory(math.prod(shape) * inputs.itemsize, budget)
    return replace(samples, inputs=features(inputs, allocate_array(shape, inputs.dtype, in_memory)))


def _stack_fold_samples(
    dataset: FitData, splits: Sequence[Split], features: FeatureMap, budget: int | None
) -> Dataset:
    """Stack one copy of the samples per split, target-encoded without its validation rows."""
    source, row_count = dataset.samples, dataset.row_count
    total, dtype = len(splits) * row_count, source.inputs.dtype
    width = len(features) if features else source.inputs.shape[1]
    shapes = [(total, width), *((total, *array.shape[1:]) for array in source.arrays[1:])]
    in_memory = fits_in_memory(sum(map(math.prod, shapes)) * dtype.itemsize, budget)
    arrays = [allocate_array(shape, dtype, in_memory) for shape in shapes]
    step = max(1, _BLOCK_VALUES // max(width, source.inputs.shape[1]))
    for (index, split), start in product(enumerate(splits), range(0, row_count, step)):
        inputs, *others = dataset.get_rows(range(start, min(start + step, row_count)), [split])
        blocks = features(inputs) if features else inputs, *others
        for array, block in zip(arrays, blocks, strict=False):
            array[index * row_count + start :][: len(block)] = block
    return Dataset(*arrays)


def _shift_split(split: Split, offset: int) -> Split:
    training, validation = (np.asarray(r, np.int64) for r in (split.training, split.validation))
    return Split(training + offset, validation + offset)


def _get_target_scale(dataset: FitData) -> float:
    """Return the maximum scale of the targets of `dataset`.

    A scaled RMSE multiplied by it is an upper bound on the RMSE in the targets' units.
    """
    return float(dataset.encoding.head.scale.max())


def drop_diverged(members: Sequence[Member]) -> list[Member]:
    """Return the `members` that did not diverge.

    If all diverged, return those that improved on their initial weights before diverging, and raise
    `DivergenceError` if there is none.
    """
    valid = [member for member in members if not member.has_diverged]
    valid = valid or [member for member in members if member.result.kept_epoch > 0]
    if not valid:
        epoch = min(member.result.epochs for member in members)
        rate = members[0].candidate.config.schedule.learn_rate
        problem = f"Training diverged at epoch {epoch}, before improving on the initial weights"
        raise DivergenceError(f"{problem}, with learn_rate={rate}. Lower the learning rate.")
    if len(valid) < len(members):
        message = "The ensemble keeps %d of its %d members, because the others diverged."
        log.warning(message, len(valid), len(members))
    return valid


def to_ensemble(members: list[Member], dataset: FitData, execution: ExecutionOptions) -> Ensemble:
    """Create the `Ensemble` of `members` on the requested backend, or on the CPU under MPI."""
    if execution.communicator is not None:
        execution = replace(execution, backend="cpu", device=None)
    networks = [member.result.network for member in members]
    return Ensemble(networks, dataset.encoding.head, execution, get_specs(members, dataset))


def get_specs(members: Sequence[Member], dataset: FitData) -> tuple[MemberSpec, ...]:
    """Return each member's features, weight and fold, or () if the ensemble is unweighted."""
    if not any(member.candidate.features for member in members):
        return ()
    folds = {split: index for index, split in enumerate(dataset.splits)}
    return tuple(MemberSpec(m.candidate.features, m.weight, folds.get(m.split, 0)) for m in members)


def build_folds(
    members: Sequence[Member], dataset: FitData, execution: ExecutionOptions
) -> list[tuple[Ensemble, Rows]]:
    """Return, for each split in use, the ensemble trained on it and its validation rows."""
    groups = filter(None, ([m for m in members if m.split is split] for split in dataset.splits))
    return [(to_ensemble(g, dataset, execution), g[0].split.validation) for g in groups]
