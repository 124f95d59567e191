"""Training of ensembles on an encoded dataset, for a fit and for each fold of a search."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from bpgpu.automl.defaults import FitPlan, ResolvedConfig, resolve_config
from bpgpu.automl.epoch_selection import SPAN_COUNT, has_selection_bias, truncate_at_common_epoch
from bpgpu.automl.members import Candidate, EnsembleResult, Member, create_candidate, train_members
from bpgpu.automl.portfolio import EFFORTS
from bpgpu.automl.run_sequence import FitRuns
from bpgpu.automl.search import SMALL_ROWS, PortfolioSearch
from bpgpu.automl.time_features import TimeChoice, get_masked_inputs, plan_refit, select_time_inputs
from bpgpu.backends.protocol import Split
from bpgpu.config.settings import Recipe
from bpgpu.dataset.dataset import FitData
from bpgpu.errors import quote_value
from bpgpu.model.member_spec import MemberSpec, iter_member_groups, pack_member_specs
from bpgpu.model.model import Model
from bpgpu.model.training_log import TrainingLog
from bpgpu.network.network import Network
from bpgpu.training.results import StopReason

_SURROGATE_MESSAGE = (
    "The saved networks may have been trained on the validation rows, so the score is that of "
    "networks retrained without them."
)


def train_ensembles(
    dataset: FitData, plans: Sequence[FitPlan], runs: FitRuns
) -> list[EnsembleResult]:
    """Train one ensemble from random weights for each of the `plans`."""
    efforts = [EFFORTS[recipe.effort] for recipe, _ in plans if recipe.effort]
    runs.run_count = max(1, sum(len(effort.presets) * len(effort.rounds) for effort in efforts))
    time = select_time_inputs(dataset, plans[0].config, runs)
    configs = [config for recipe, config in plans if not recipe.effort]
    candidates = [create_candidate(config, dataset, time.ignored) for config in configs]
    trained = iter(train_members(dataset, candidates, runs))
    results = [
        PortfolioSearch(dataset, plan, EFFORTS[plan.recipe.effort], runs, time).run()
        if plan.recipe.effort
        else EnsembleResult(next(trained), is_early_stopped=not dataset.is_time_split)
        for plan in plans
    ]
    return [_complete_result(dataset, result, runs, time, False) for result in results]


def continue_ensemble(
    dataset: FitData, config: ResolvedConfig, log: TrainingLog, runs: FitRuns, model: Model
) -> EnsembleResult:
    """Continue training `model`. Each network keeps its features, ensemble weight and fold.

    Surrogate networks are scored instead if `model` may have been trained on the validation rows:
    that is, if `log.validation_digest` is empty, or if either fit is split by time and the
    validation rows are not later than every row of the earlier fit.
    """
    start, last_time = dataset.validation_start, log.last_time
    is_later = start is not None and last_time is not None and start > last_time
    if dataset.has_holdout and log.initial_recipe and not is_later:
        return _continue_with_surrogates(dataset, config, log.initial_recipe, runs, model)
    runs.run_count = max(1, len(dict.fromkeys(spec.features for spec in model.roles)))
    time = TimeChoice(get_masked_inputs(dataset, model) if dataset.is_time_split else ())
    all_specs, members = model.roles or [MemberSpec(fold=i) for i in range(len(model.networks))], []
    if model.roles:
        runs.set_fallback(model.networks, pack_member_specs(model.roles))
    for networks, specs in iter_member_groups(model.networks, all_specs):
        splits = [dataset.splits[spec.fold % len(dataset.splits)] for spec in specs]
        # After a stop, the remaining groups are only evaluated.
        config = replace(config, epochs=0) if runs.stop_reason else config
        candidate = Candidate(config, networks, splits, specs[0].features)
        with runs.allow_run_after_stop():
            members += _copy_weights(train_members(dataset, [candidate], runs)[0], specs)
    result = _complete_result(dataset, EnsembleResult(members), runs, time, True)
    if dataset.has_holdout and not (log.validation_digest or log.initial_recipe):
        return _validate_with_surrogates(dataset, result, log.recipe, runs)
    return result


def _complete_result(
    dataset: FitData, result: EnsembleResult, runs: FitRuns, time: TimeChoice, is_warm: bool
) -> EnsembleResult:
    """Return `result` with its final members, stop reason and `choices` set.

    After a time split, the members are refitted on all rows: from their trained weights if
    `is_warm`, else from their initial weights.
    """
    members, validated = result.members or time.members, result.validated
    if dataset.is_time_split and not runs.stop_reason:
        refitted = _refit_members(dataset, result.members, runs, is_warm, time.has_trend)
        validated, members = validated or members, members if runs.stop_reason else refitted
    has_many_runs = result.choices or len({member.candidate for member in members}) > 1
    if runs.stop_reason and (has_many_runs or dataset.is_time_split):
        members = _set_stop_reason(members, runs.stop_reason)
    choices = *_describe_split(dataset), *time.descriptions, *result.choices
    choices += _describe_effective_weights(members)
    validated = validated or members
    return EnsembleResult(members, validated, choices, time.ignored, result.is_early_stopped)


def _continue_with_surrogates(
    dataset: FitData, config: ResolvedConfig, initial_recipe: Recipe, runs: FitRuns, model: Model
) -> EnsembleResult:
    """Continue training `model` on every row.

    Surrogate networks select the epoch count and are scored. They start from random weights, and
    repeat both `initial_recipe` and `config` without the validation rows.
    """
    shared = {name: getattr(config, name) for name in ("hidden", "transfer", "loss", "precision")}
    initial_recipe = replace(initial_recipe, restarts=1, **shared)
    initial_config = resolve_config(initial_recipe, dataset.encoding, dataset.total)
    all_specs = model.roles or [MemberSpec()] * len(model.networks)
    groups = list(iter_member_groups(model.networks, all_specs))
    runs.run_count = 4 * len(groups)
    runs.set_fallback(model.networks, pack_member_specs(model.roles))
    # A portfolio search computes features without the latest two folds, but may use earlier ones.
    splits = dataset.splits[: 2 if model.roles else None]
    validated, members = [], []
    for networks, specs in groups:
        surrogates = [_reinitialize_network(network) for network in networks]
        candidate = Candidate(initial_config, surrogates, splits, specs[0].features)
        surrogates = [m.result.network for m in train_members(dataset, [candidate], runs)[0]]
        candidate = replace(candidate, config=config, networks=surrogates)
        (continued,) = train_members(dataset, [candidate], runs)
        if not runs.stop_reason:
            candidate = plan_refit(dataset, continued, False)
            if dataset.is_time_split and dataset.total < SMALL_ROWS:
                # Retrain without validation rows, so that no fold selects its own epoch.
                subsets = [Split(member.split.training) for member in continued]
                (retrained,) = train_members(dataset, [replace(candidate, splits=subsets)], runs)
                pairs = zip(retrained, continued, strict=True)
                continued = [new._replace(split=old.split) for new, old in pairs]
        if not runs.stop_reason:
            validated += _copy_weights(continued, specs)
        else:
            all_rows = [Split(range(dataset.row_count))]
            candidate = replace(candidate, config=replace(config, epochs=0), splits=all_rows)
        with runs.allow_run_after_stop():
            (final,) = train_members(dataset, [replace(candidate, networks=networks)], runs)
        members += _copy_weights(final, specs)
    members = _set_stop_reason(members, runs.stop_reason) if runs.stop_reason else members
    validated = [] if len(validated) < len(members) else validated
    choices = *_describe_split(dataset), _SURROGATE_MESSAGE, *_describe_effective_weights(members)
    return EnsembleResult(members, validated, choices, get_masked_inputs(dataset, model))


def _validate_with_surrogates(
    dataset: FitData, result: EnsembleResult, recipe: Recipe, runs: FitRuns
) -> EnsembleResult:
    """Return `result` with surrogate networks as its `validated` members.

    The surrogates have the members' architectures, and are trained from random weights with default
    hyperparameters. `result.members` is unchanged. If `runs` is stopped before they finish,
    `validated` is empty.
    """
    names = "hidden", "transfer", "loss", "precision", "seed"
    defaults = Recipe(**{name: getattr(recipe, name) for name in names})
    config = resolve_config(defaults, dataset.encoding, dataset.total)
    forked, validated = runs.fork(callback=None), []
    for source, members in _group_by_candidate(result.members).items():
        if runs.stop_reason or forked.stop_reason:
            break
        networks = [_reinitialize_network(member.result.network) for member in members]
        candidate = Candidate(config, networks, [m.split for m in members], source.features)
        validated += _copy_weights(train_members(dataset, [candidate], forked)[0], members)
    if runs.stop_reason or forked.stop_reason:
        return result._replace(validated=[])
    return result._replace(validated=validated, choices=(*result.choices, _SURROGATE_MESSAGE))


def revalidate_ensemble(dataset: FitData, result: EnsembleResult, runs: FitRuns) -> EnsembleResult:
    """Return `result` with `validated` members that are retrained for a common epoch count.

    A fold's validation error at the epoch selected on that same fold is biased low. `result` is
    returned unchanged if `dataset` has at least `SMALL_ROWS` rows, or if the bias is small.
    """
    is_small, members = dataset.total < SMALL_ROWS and len(dataset.splits) > 1, result.members
    if runs.stop_reason or not (is_small and result.is_early_stopped):
        return result
    config = members[0].candidate.config
    has_choice = config.monitor != "none" and config.epochs >= SPAN_COUNT
    if not (has_choice and _has_valid_histories(members) and has_selection_bias(members)):
        return result
    networks = [_reinitialize_network(member.result.network) for member in members]
    if len(members) > 1:
        # A single network per fold would overstate the ensemble's error.
        networks += [_reinitialize_network(network) for network in networks]
    config = replace(truncate_at_common_epoch(members, config), restarts=1)
    forked, splits = runs.fork(callback=None), [member.split for member in members]
    (retrained,) = train_members(dataset, [Candidate(config, networks, splits)], forked)
    is_valid = not forked.stop_reason and _has_valid_histories(retrained)
    return result._replace(validated=retrained) if is_valid else result


def _has_valid_histories(members: Sequence[Member]) -> bool:
    return all(member.result.epochs > 0 and not member.has_diverged for member in members)


def _reinitialize_network(network: Network) -> Network:
    """Return a copy of `network` with its initial weights and its current masks.

    The copy has a different seed, because a checkpoint identifies networks by seed.
    """
    initial = Network(network.layers, network.transfers, network.seed)
    arrays = initial.weights, initial.biases, network.masks
    return Network.from_arrays(network.layout, *arrays, network.seed ^ 1)


def _copy_weights(members: list[Member], sources: Sequence[MemberSpec | Member]) -> list[Member]:
    return [m._replace(weight=source.weight) for m, source in zip(members, sources, strict=True)]


def _group_by_candidate(members: Sequence[Member]) -> dict[Candidate, list[Member]]:
    return {key: list(group) for key, group in groupby(members, lambda member: member.candidate)}


def _refit_members(
    dataset: FitData, members: Sequence[Member], runs: FitRuns, is_warm: bool, has_trend: bool
) -> list[Member]:
    """Retrain `members` on all rows of `dataset`.

    Start from their trained weights if `is_warm`, else from their initial weights.
    """
    refitted = []
    for group in _group_by_candidate(members).values():
        candidate = plan_refit(dataset, group, has_trend)
        if is_warm:
            candidate = replace(candidate, networks=[member.result.network for member in group])
        (trained,) = train_members(dataset, [candidate], runs)
        refitted += [member._replace(weight=group[0].weight) for member in trained]
    return refitted


def _describe_effective_weights(members: Sequence[Member]) -> tuple[str, ...]:
    counts = [count for member in members if (count := member.result.effective_weights)]
    if not counts or len(counts) < len(members):
        return ()
    mean, total = sum(counts) / len(counts), members[0].result.network.layout.parameter_count
    return (f"The effective number of weights is {mean:,.0f}, of {total:,} in a network.",)


def _set_stop_reason(members: Sequence[Member], reason: StopReason) -> list[Member]:
    """Return copies of `members` with `stop_reason` set to `reason`.

    A member's run may have ended normally before the fit as a whole was stopped.
    """
    return [m._replace(result=replace(m.result, stop_reason=reason)) for m in members]


def _describe_split(dataset: FitData) -> list[str]:
    recipe = dataset.recipe
    groups = f", with each group of {quote_value(recipe.group)} in one fold" if recipe.group else ""
    if dataset.is_time_split:
        method = "validated on later rows, then refitted on all rows"
        advice = "Set split to random to shuffle instead"
        return [f"Split by time in {quote_value(recipe.time)}{groups}: {method}. {advice}."]
    position = "at random" if recipe.hold_out == "random" else f"at the {recipe.hold_out} rows"
    return [f"Split {position}{groups}."] if dataset.has_holdout else []
