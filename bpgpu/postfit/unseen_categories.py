"""Estimation of the score on unseen categories of a predictive column, such as `patient_id`.

Rows of one category fall on both sides of a split, so the validation score applies only to known
categories. Other inputs may identify a category too, so masking the column is not enough: a smaller
fit is cross-validated with whole categories held out.
"""

import logging
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from bpgpu.automl.defaults import plan_fit, resolve_config
from bpgpu.automl.ensembles import train_ensembles
from bpgpu.automl.members import drop_diverged, to_ensemble
from bpgpu.automl.run_sequence import FitRuns
from bpgpu.backends.protocol import PRECISIONS
from bpgpu.data.encoding import Encoding
from bpgpu.data.table import Table
from bpgpu.dataset.dataset import encode_dataset
from bpgpu.dataset.shard import Chunk, Shard
from bpgpu.dataset.split_keys import hash_columns
from bpgpu.dataset.target_encoding import create_projection
from bpgpu.errors import DivergenceError, InputError, format_option, quote_value
from bpgpu.metrics import Scores, merge_metrics
from bpgpu.model.ensemble import Ensemble
from bpgpu.model.model import Model
from bpgpu.model.sample_weights import apply_class_factors
from bpgpu.network.activations import Floats
from bpgpu.runtime.data_warnings import DataWarnings, suppress_data_warnings
from bpgpu.training.splits import sample_by_hash

MIN_CATEGORIES, MIN_INTEGERS = 20, 40
"""The minimum number of distinct values in a categorical column, and in an integer column."""
MIN_SKILL = 0.05
"""The minimum loss reduction, as a fraction of the constant baseline's loss, for this check."""
FOLD_COUNT, MIN_SCORED_ROWS = 4, 1000
"""The remaining folds are skipped once `MIN_SCORED_ROWS` rows have been scored."""
_SAMPLE_ROWS, _SAMPLE_CELLS, _BIN_WIDTH = 50_000, 1 << 22, 4

log = logging.getLogger(__name__)


def score_unseen_categories(model: Model, shard: Shard, runs: FitRuns) -> Model:
    """Cross-validate `model` on unseen categories of its most predictive identifier column.

    If its skill is below the validation skill by a threshold of at least `MIN_SKILL`, log a warning
    and return a copy of `model` with `account.unseen_labels` set. Otherwise return `model`.
    """
    account = model.account
    if not account.stopping or account.origin or account.recipe.group or runs.stop_reason:
        return model
    if (skill := _compute_skill(account.stopping, model)) < MIN_SKILL:
        return model
    fractions = _estimate_explained_variance(shard, model.encoding)
    name = max(fractions, key=fractions.__getitem__, default=None)
    if name is None or fractions[name] < max(MIN_SKILL, min(skill, 1 - skill) / 2):
        return model
    try:
        with suppress_data_warnings():
            scores = _cross_validate_by_group(model, shard, name, runs.fork())
    except (InputError, DivergenceError) as error:
        log.debug("Unseen categories of %s were not scored: %s", quote_value(name), error)
        return model
    if scores is None:
        return model
    standard_error = (1 - skill) * (2 / account.stopping.rows + 2 / scores.rows) ** 0.5
    threshold = max(MIN_SKILL, min(skill / 2, max((1 - skill) / 4, 3 * standard_error)))
    if skill - _compute_skill(scores, model) < threshold:
        return model
    log.warning(
        "The validation score applies only to categories of %s that occur in training. On unseen "
        "categories: %s. If new rows will have new categories, pass %s.",
        quote_value(name),
        scores,
        format_option("group", name),
    )
    return replace(model, account=replace(account, unseen_labels={name: scores}))


def _compute_skill(scores: Scores, model: Model) -> float:
    """Return the relative loss reduction of `scores` over the constant baseline of `model`.

    It is the mean R² for a regression, and 1 - log loss / baseline log loss for classes.
    """
    if scores.log_loss is None:
        return 1 - scores.loss
    logits = model.baselines[0].biases[0]
    log_priors = logits - np.logaddexp.reduce(logits)
    return float(1 + scores.log_loss / (np.exp(log_priors) @ log_priors))


def _estimate_explained_variance(shard: Shard, encoding: Encoding) -> dict[str, float]:
    """Return the fraction of target variance explained by each candidate column's categories.

    For an integer column, the fraction explained by bins of `_BIN_WIDTH` adjacent values is
    subtracted, since a network can interpolate between those.
    """
    sources, is_integer = encoding.find_input_columns(shard.header), dict[str, bool]()
    for column in encoding.inputs:
        if column.kind == "category" and len(column.categories + column.rare) >= MIN_CATEGORIES:
            is_integer[sources[column.name]] = False
        elif column.kind == "number":
            is_integral = column.min % 1 == column.max % 1 == 0
            if is_integral and column.max - column.min >= MIN_INTEGERS - 1:
                is_integer[sources[column.name]] = True
    # Other inputs can determine the value of an identifier that was excluded automatically.
    for unused in encoding.unused:
        if unused.reason not in ("as asked", "constant", "empty") and unused.name in sources:
            is_integer[sources[unused.name]] = False
    if not is_integer:
        return {}

    def read_keys(table: Table, name: str) -> Any:
        if is_integer[name]:
            return table.get_cells(name, encoding.missing_markers).to_numbers()
        return hash_columns(table, [name], True)

    fraction = min(_SAMPLE_ROWS, _SAMPLE_CELLS // len(is_integer)) / shard.total
    projection = create_projection(encoding)

    def sample_chunk(chunk: Chunk) -> list[Any]:
        start, table, _ = chunk
        indices = np.arange(start, start + len(table), dtype=np.uint64)
        table = table if fraction >= 1 else table.take_rows(sample_by_hash(indices, fraction, 0))
        targets = encoding.encode_targets(table, np.float64) @ projection
        return [targets, *(read_keys(table, name) for name in is_integer)]

    targets, *columns = map(np.concatenate, zip(*shard.map_chunks(sample_chunk), strict=True))
    fractions = {}
    for (name, has_order), keys in zip(is_integer.items(), columns, strict=True):
        categories, indices = np.unique(keys, return_inverse=True)
        has_many = len(categories) >= (MIN_INTEGERS if has_order else MIN_CATEGORIES)
        repeat_count = len(keys) - len(categories)
        if has_many and repeat_count >= max(MIN_CATEGORIES, len(keys) * min(fraction, 1) / 4):
            smooth = _compute_adjusted_r2(indices // _BIN_WIDTH, targets) if has_order else 0.0
            fractions[name] = round(_compute_adjusted_r2(indices, targets) - smooth, 9)
    return fractions


def _compute_adjusted_r2(indices: Any, targets: Floats) -> float:
    """Return the adjusted R² of a one-way ANOVA of `targets` by the category `indices`.

    Its expectation is 0 for unrelated categories.
    """
    counts, centred = np.bincount(indices), targets - targets.mean(axis=0)
    total = float((centred**2).sum())
    between = sum((np.bincount(indices, column) ** 2 / counts).sum() for column in centred.T)
    inflation = (len(targets) - 1) / (len(targets) - len(counts))
    return float(1 - (1 - between / total) * inflation) if total else 0.0


def _cross_validate_by_group(model: Model, shard: Shard, name: str, runs: FitRuns) -> Scores | None:
    """Cross-validate the settings of `model` on `shard`, with the column `name` as the group.

    Return the pooled scores, or None if `runs` is stopped before they are complete.
    """
    recipe, execution = replace(model.account.recipe, threshold=None), runs.execution
    config = resolve_config(recipe, model.encoding, shard.total)
    cheaper: Any = {"effort": "quick"} if recipe.effort else {"members": min(config.members, 2)}
    recipe = replace(recipe, **cheaper)
    hashes = np.concatenate([hash_columns(chunk.table, [name], True) for chunk in shard])
    folds = pd.util.hash_array(hashes ^ np.uint64(config.seed)) % np.uint64(FOLD_COUNT)
    metrics, dtype = model.encoding.head.create_metrics(), PRECISIONS[recipe.precision]
    gathered = [metrics]

    def score_rows(ensemble: Ensemble, encoding: Encoding, rows: Shard) -> Any:
        for _, table, weights in rows:
            predictions = ensemble.predict(encoding.encode_inputs(table, dtype, DataWarnings()))
            y_true, factors = model.encoding.read_targets(table), model.account.class_factors
            metrics.update(y_true, predictions, apply_class_factors(weights, y_true, factors))
        return metrics

    for fold in range(FOLD_COUNT):
        training, test = shard.select_rows(folds != fold), shard.select_rows(folds == fold)
        if not (training.total and test.total):
            continue
        encoding, memory = model.encoding, execution.memory
        dataset = encode_dataset(training, recipe, memory, encoding, warn=False, refit=True)
        plan = plan_fit(dataset.recipe, dataset.encoding, dataset.total, dataset.is_validated)
        (result,) = train_ensembles(dataset, [plan], runs)
        if runs.stop_reason:
            return None
        fitted = to_ensemble(drop_diverged(result.members), dataset, execution)
        gathered = shard.gather_results(partial(score_rows, fitted, dataset.encoding, test))
        if sum(part.row_count for part in gathered) >= MIN_SCORED_ROWS:
            break
    return merge_metrics(gathered)
