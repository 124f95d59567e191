"""Cross-validation, and a grid search over hidden sizes and learning rates."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np

from bpgpu.automl.defaults import FitPlan, plan_fit
from bpgpu.automl.ensembles import train_ensembles
from bpgpu.automl.members import build_folds, drop_diverged, start_runs, to_ensemble
from bpgpu.backends.protocol import PRECISIONS, Split
from bpgpu.config.checks import raise_invalid_value, require_count, require_positive
from bpgpu.config.declaration import to_tuple
from bpgpu.config.settings import ExecutionOptions, Recipe, SearchOptions, validate_layers
from bpgpu.data.encoding import Encoding
from bpgpu.dataset.column_warnings import warn_about_columns
from bpgpu.dataset.dataset import FitData, encode_dataset
from bpgpu.dataset.shard import Shard
from bpgpu.dataset.split_keys import add_split_keys, resolve_split
from bpgpu.errors import DivergenceError, require
from bpgpu.fitting.fit import to_row_source
from bpgpu.metrics import Scores, merge_metrics
from bpgpu.model.config import Settings
from bpgpu.model.ensemble import Ensemble
from bpgpu.model.sample_weights import apply_class_factors
from bpgpu.network.loss import parse_loss
from bpgpu.network.network import resolve_seed
from bpgpu.postfit.calibration import select_threshold
from bpgpu.runtime.data_warnings import DataWarnings
from bpgpu.runtime.display import MAX_DISPLAY_ROWS, Row, format_html_table
from bpgpu.training.results import StopReason

DEFAULT_FOLDS = 5

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trial:
    """The cross-validation scores of one hyperparameter combination.

    The scored rows were not used for scaling, training or early stopping.

    Attributes
    ----------
    hidden : tuple of int or None
        The hidden layer sizes, or None if a portfolio search chose them.
    learn_rate : float or None
        The initial learning rate, or None if a portfolio search chose it.
    scores : Scores or None
        The scores pooled over all rows, or None if training diverged.
    folds : tuple of Scores
        The scores of each fold.
    chosen_loss : float or None
        The mean loss on the scaled targets, if a loss or a log target was requested.
    loss : float
        The value that `search` ranks by.
    """

    hidden: tuple[int, ...] | None
    learn_rate: float | None
    scores: Scores | None
    folds: tuple[Scores, ...]
    chosen_loss: float | None = None

    @property
    def loss(self) -> float:
        """The value by which trials are ranked, or inf if training diverged.

        It is `chosen_loss` if that is set, else the log loss for classes or the mean 1 - R².
        """
        if self.scores is None:
            return np.inf
        return self.scores.loss if self.chosen_loss is None else self.chosen_loss

    def __repr__(self) -> str:
        scores = repr(self.scores) if self.scores else "diverged"
        return f"Trial(hidden={self.hidden}, learn_rate={self.learn_rate}, {scores})"

    def _repr_html_(self) -> str:
        parts = [("all", self.scores), *enumerate(self.folds, 1)]
        rows = [{"fold": name, **row} for name, item in parts if item for row in item.to_rows()]
        caption = self.scores.format_caption("Cross-validation") if self.scores else "Diverged"
        return format_html_table(caption, rows)


class Trials(list[Trial]):
    """A list of trials that is displayed as a table."""

    def __repr__(self) -> str:
        more = [f"and {len(self) - MAX_DISPLAY_ROWS:,} more"] * (len(self) > MAX_DISPLAY_ROWS)
        return "[" + ",\n ".join([*map(repr, self[:MAX_DISPLAY_ROWS]), *more]) + "]"

    def _repr_html_(self) -> str:
        return format_html_table("Cross-validated settings", list(map(_summarize_trial, self)))


def cross_validate(
    data: Any, target: Any = None, folds: int = DEFAULT_FOLDS, **settings: Any
) -> Trial:
    """Score a fit by k-fold cross-validation.

    The whole fit, including scaling and early stopping, is repeated without each fold.

    Parameters
    ----------
    data : DataFrame, dict of columns, array of shape (rows, columns), or path
        The table, with its input and target columns.
    target : str, int, or sequence of them, optional
        The columns to predict, as for `fit`.
    folds : int, default 5
        The number of folds, at least 2.
    **settings
        `weights` and the settings of `fit`, except `communicator`, `checkpoint` and `resume`.

    Returns
    -------
    Trial
        The pooled `scores`, and the scores of each of the `folds`.

    Raises
    ------
    InputError
        If a setting is invalid, or there are too few rows, groups or times for `folds`.
    DivergenceError
        If training diverges.

    Examples
    --------
    >>> import bpgpu
    >>> table = {"x": [i / 120 for i in range(120)], "y": [i / 60 for i in range(120)]}
    >>> trial = bpgpu.cross_validate(table, "y", 2, epochs=5, seed=0, backend="reference")
    >>> len(trial.folds), trial.scores.rows
    (2, 120)
    """
    hidden, rate = settings.pop("hidden", None), settings.pop("learn_rate", None)
    return search(data, target, [hidden], [rate], folds, **settings)[0]


def search(
    data: Any,
    target: Any = None,
    hidden: Sequence[Any] = (None,),
    learn_rates: Sequence[float | None] = (None,),
    folds: int = DEFAULT_FOLDS,
    *,
    weights: Any = None,
    **settings: Any,
) -> list[Trial]:
    """Cross-validate each combination of hidden sizes and learning rate.

    Within a fold, all networks of one depth train together. The best of many scores is slightly
    optimistic (selection bias).

    Parameters
    ----------
    data : DataFrame, dict of columns, array of shape (rows, columns), or path
        The table, with its input and target columns.
    target : str, int, or sequence of them, optional
        The columns to predict, as for `fit`.
    hidden : sequence, default (None,)
        The hidden layer sizes to try, such as `[8, (32, 16)]`. None is the default.
    learn_rates : sequence of float, default (None,)
        The initial learning rates to try. None is the default.
    folds : int, default 5
        The number of folds, at least 2.
    weights : str, int, or array of shape (rows,), optional
        A column of sample weights, or one weight per row.
    **settings
        The settings of `fit`, except `communicator`, `checkpoint` and `resume`.

    Returns
    -------
    list of Trial
        One trial per combination, by increasing `loss`.

    Raises
    ------
    InputError
        If a setting is invalid, or there are too few rows, groups or times for `folds`.
    DivergenceError
        If training diverges for every combination.

    Examples
    --------
    >>> import bpgpu
    >>> table = {"x": [i / 120 for i in range(120)], "y": [i / 60 for i in range(120)]}
    >>> trials = bpgpu.search(table, "y", [2, 4], folds=2, epochs=5, seed=0, backend="reference")
    >>> sorted(trial.hidden for trial in trials)
    [(2,), (4,)]
    """
    parsed = Settings.from_keywords(settings)
    recipe, execution = parsed.recipe, parsed.execution
    require_count("folds", folds, 2)
    for name in "communicator", "checkpoint", "resume":
        if (value := getattr(execution, name)) is not None:
            raise_invalid_value(name, value, "None in cross_validate and search")
    recipe = replace(recipe, seed=resolve_seed(recipe.seed))
    pairs = list(product(to_tuple(hidden), to_tuple(learn_rates)))
    require(pairs, f"hidden and learn_rates must be nonempty, got {hidden!r} and {learn_rates!r}.")
    for rate in set(to_tuple(learn_rates)) - {None}:
        require_positive("learn_rate", rate)
    pairs = [(None if h is None else validate_layers("hidden", h), rate) for h, rate in pairs]
    recipes = [replace(recipe, hidden=h, learn_rate=rate or recipe.learn_rate) for h, rate in pairs]
    shard, overall, recipe, splits = _create_folds(data, target, weights, folds, parsed, recipe)
    warn_about_columns(overall, shard.total)
    fixed = [plan_fit(item, overall, shard.total, False) for item in recipes]
    metrics = [[overall.head.create_metrics() for _ in range(folds)] for _ in recipes]
    is_log_target = parsed.columns.target_scaling == "log"
    has_custom_loss = not overall.classes and (recipe.loss or is_log_target)
    loss, sums = parse_loss(recipe.loss or "squared"), np.zeros((len(recipes), 2))
    memory, dtype = execution.memory, PRECISIONS[recipe.precision]
    for fold, split in enumerate(splits):
        training, test = shard.select_rows(split.training), shard.select_rows(split.validation)
        dataset = encode_dataset(training, recipe, memory, overall, warn=False, refit=True)
        arguments, ensembles = (dataset.encoding, dataset.total, dataset.is_validated), {}
        plans = [plan_fit(item, *arguments) for item in recipes]
        plans = [a if a.recipe.effort else b for a, b in zip(plans, fixed, strict=True)]
        for index, ensemble, encoding in _train_fold(dataset, plans, execution):
            ensembles[index] = ensemble
            if encoding.threshold is not None:
                metrics[index][fold] = encoding.head.create_metrics()
        for _, table, weight in test:
            inputs = dataset.encoding.encode_inputs(table, dtype, DataWarnings())
            y_true = overall.read_targets(table)
            scaled_weight = apply_class_factors(weight, y_true, dataset.class_factors)
            for index, ensemble in ensembles.items():
                y_pred = ensemble.predict(inputs)
                metrics[index][fold].update(y_true, y_pred, scaled_weight)
                if has_custom_loss:
                    scaled = (overall.head.encode(item, np.float64) for item in (y_true, y_pred))
                    counts = np.ones(len(y_true)) if scaled_weight is None else scaled_weight
                    sums[index] += counts @ loss.compute_value(*scaled).mean(axis=1), counts.sum()
    trials = [_create_trial(*item) for item in zip(plans, metrics, sums.tolist(), strict=True)]
    if all(trial.scores is None for trial in trials):
        problem = f"Training diverged in every trial, with learn_rates={learn_rates!r}"
        raise DivergenceError(f"{problem}. Lower the learning rate.")
    return Trials(sorted(trials, key=lambda trial: trial.loss))


def require_folds(data: Any, target: Any, folds: int, weights: Any = None, **settings: Any) -> None:
    """Raise `InputError` if the table has too few rows, groups or times for `cross_validate`."""
    parsed = Settings.from_keywords(settings)
    _create_folds(data, target, weights, folds, parsed, parsed.recipe)


def select_best_settings(
    data: Any, target: Any, request: SearchOptions, settings: dict[str, Any]
) -> tuple[dict[str, Any], list[Trial]]:
    """Return `settings` updated with the best candidates in `request`, and the trials.

    If `request` has no candidates, return `settings` unchanged and no trials.
    """
    if not (request.try_hidden or request.try_rates):
        return settings, []
    others = {name: value for name, value in settings.items() if name != "hidden"}
    sizes, rates = request.try_hidden or [settings.get("hidden")], request.try_rates or [None]
    log.info("Cross-validating %d settings.", len(sizes) * len(rates))
    trials = search(data, target, sizes, rates, request.folds or DEFAULT_FOLDS, **others)
    best: dict[str, Any] = {"hidden": trials[0].hidden} if request.try_hidden else {}
    best |= {"learn_rate": trials[0].learn_rate} if request.try_rates else {}
    return settings | best, trials


def _create_folds(
    data: Any, target: Any, weights: Any, folds: int, settings: Settings, recipe: Recipe
) -> tuple[Shard, Encoding, Recipe, list[Split]]:
    """Split `data` into `folds` cross-validation folds.

    Return the shard, its encoding, `recipe` with its split settings resolved, and the splits.
    """
    options, memory = settings.columns, settings.execution.memory
    options = replace(options, drop=(*options.drop, *to_tuple(recipe.group)))
    shard = Shard(to_row_source(data), to_tuple(target), options, weights, memory)
    overall = Encoding.from_summary(shard.compute_summary())
    recipe, keys = resolve_split(shard, overall, recipe)
    keys = add_split_keys(keys, shard, overall, replace(recipe, hold_out="random"))
    return shard, overall, recipe, keys.make_folds(folds, recipe.seed)


def _train_fold(
    dataset: FitData, plans: Sequence[FitPlan], execution: ExecutionOptions
) -> Iterator[tuple[int, Ensemble, Encoding]]:
    """Yield the index, ensemble and final encoding of each of the `plans` that did not diverge."""
    runs = start_runs(dataset, execution)
    results = train_ensembles(dataset, plans, runs)
    if runs.stop_reason == StopReason.INTERRUPTED:
        raise KeyboardInterrupt
    for index, (members, validated, *_) in enumerate(results):
        with suppress(DivergenceError):
            if members:
                encoding = select_threshold(dataset, build_folds(validated, dataset, execution))
                yield index, to_ensemble(drop_diverged(members), dataset, execution), encoding


def _summarize_trial(trial: Trial) -> Row:
    hidden = "auto" if trial.hidden is None else ", ".join(map(str, trial.hidden)) or "none"
    metric_rows = trial.scores.to_rows() if trial.scores else []
    row = {"hidden": hidden, "learn rate": trial.learn_rate or "auto"}
    row |= {"loss": trial.loss if metric_rows else "diverged"}
    return {**row, **metric_rows[0]} if len(metric_rows) == 1 else row


def _create_trial(plan: FitPlan, folds: list[Any], sums: list[float]) -> Trial:
    """Pool the metrics of `folds` into a `Trial`.

    `sums` holds the weighted sum of the requested loss and the sum of the weights, or zeros.
    """
    recipe = plan.recipe
    hidden = None if recipe.hidden is None else tuple(recipe.hidden)
    rate = recipe.schedule.learn_rate if recipe.schedule else recipe.learn_rate
    if not all(metrics.row_count for metrics in folds):
        return Trial(hidden, rate, None, ())
    scores = tuple(metrics.compute_scores() for metrics in folds)
    return Trial(hidden, rate, merge_metrics(folds), scores, sums[0] / sums[1] if sums[1] else None)
