"""Calibration on out-of-fold predictions: prediction intervals and the decision threshold."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from bpgpu.backends.protocol import Rows, Split
from bpgpu.config.settings import ExecutionOptions
from bpgpu.data.encoding import Encoding
from bpgpu.dataset.dataset import FitData
from bpgpu.dataset.target_outliers import restore_targets
from bpgpu.errors import InputError, format_option, quote_value
from bpgpu.model.ensemble import Ensemble
from bpgpu.model.intervals import Intervals, ScaleNetwork
from bpgpu.network.activations import Floats
from bpgpu.network.network import Network
from bpgpu.optim.optimizers import Adam
from bpgpu.optim.schedules import Cosine
from bpgpu.postfit.group_coverage import Groups, correct_groups
from bpgpu.training.train import train_many

MAX_ROWS, MAX_VALUES, MAX_LEVELS = 6000, 1 << 20, 999
MIN_TRAINING_ROWS = 100
"""The minimum number of validation rows for training the scale network."""
MIN_ROWS_FOR_GROUPS = 40
FOLD_COUNT, UNITS, EPOCHS, BATCHES = 4, 8, 25, 8
DOUBLINGS = 5
"""The number of doublings of the forecast horizon over which intervals widen.

They stop widening about 2 ** DOUBLINGS validation periods after the last training time.
"""
_LOG_OFFSET = 0.1
"""The offset added to an error before its logarithm, as a fraction of the typical error.

It keeps the logarithm of a zero error finite.
"""
_RIDGE = 0.05
_OPTIMISM = 6
"""The increase in the ratio of test error to validation error per unit of leverage.

It was fitted on synthetic tables whose noise level differs by group.
"""
_ROWS_FOR_SPREAD, _MIN_ROWS_PER_GAIN = 500, 60

Folds = Sequence[tuple[Ensemble, Rows]]


class OutOfFold(NamedTuple):
    """Validation rows in fold order, with their out-of-fold predictions `y_pred`.

    Each row is predicted by the ensemble that was not trained on it.
    """

    samples: Any
    y_pred: Floats
    y_true: Any
    weights: Floats
    fold: Any


def fit_intervals(
    dataset: FitData, parts: Folds, execution: ExecutionOptions, ignored: Sequence[int]
) -> Intervals | None:
    """Calibrate prediction intervals on `parts`, the (ensemble, validation rows) of each fold.

    The `ignored` input features do not affect the intervals. Return None for a classification, or
    if there are fewer than `FOLD_COUNT` validation rows.
    """
    if dataset.encoding.classes:
        return None
    width = dataset.encoding.input_count + dataset.encoding.output_count
    oof = _predict_out_of_fold(dataset, parts, min(MAX_ROWS, max(1200, MAX_VALUES // width)))
    if len(oof.weights) < FOLD_COUNT or not oof.weights.any():
        return None
    features, errors = np.hstack([oof.samples, oof.y_pred]), np.abs(oof.y_pred - oof.y_true)
    scale, oof_scales = dataset.broadcast(_fit_scale(oof, features, ignored, execution))
    # A group of past times does not predict later errors, which get a separate correction.
    times = [c.start for c in dataset.encoding.inputs if c.name == dataset.recipe.time]
    times = [feature for feature in times if dataset.is_time_split and feature not in ignored]
    has_groups, weights = len(errors) >= MIN_ROWS_FOR_GROUPS, oof.weights
    correct_scale = partial(correct_groups, features, weights, [*ignored, *times])
    raw_ratios = errors / oof_scales
    scale, oof_scales = _calibrate_slope(scale, oof_scales, errors, weights)
    ratios = errors / oof_scales
    if has_groups:
        shifted = ratios + _LOG_OFFSET * _compute_typical_error(ratios, weights)
        scale, corrected = correct_scale(scale, shifted, Groups.correct_mean)
        ratios *= corrected / shifted
    oof_scales = scale(features)
    ratios *= _estimate_optimism(oof, oof_scales)
    if len(parts) > 2 and not dataset.is_time_split:
        ratios *= _estimate_averaging_gain(oof, oof_scales, parts)
    if has_groups:
        scale, ratios = correct_scale(scale, ratios, Groups.correct_undercoverage)
    factors = _compute_conformal_quantiles(ratios, weights)
    for feature in times:
        scale = _widen_over_time(scale, feature, oof, raw_ratios)
    return Intervals(scale, factors)


def select_threshold(dataset: FitData, parts: Folds) -> Encoding:
    """Return `dataset.encoding`, with its decision threshold tuned on the folds `parts`.

    The encoding is unchanged unless `dataset.recipe.threshold` is "balanced" or "f1".
    """
    metric = dataset.recipe.threshold
    if not isinstance(metric, str):
        return dataset.encoding
    oof = _predict_out_of_fold(dataset, parts, None)
    values, indices = np.unique(oof.y_pred[:, 1], return_inverse=True)
    # The weighted false and true positives, with each probability as the threshold.
    histograms = (np.bincount(indices, oof.weights * (oof.y_true == k)) for k in (0, 1))
    fp, tp = (histogram[::-1].cumsum()[::-1] for histogram in histograms)
    if not (fp[0] and tp[0]):
        option, label = format_option("threshold", metric), dataset.encoding.classes[bool(fp[0])]
        problem = f"{option} requires both classes in the validation rows"
        raise InputError(f"{problem}, got 0 rows of {quote_value(label)}. Pass a number instead.")
    gain = tp / (tp + fp + tp[0]) if metric == "f1" else tp / tp[0] - fp / fp[0]
    best = int(gain.argmax())
    midpoint = (values[best] + (values[best - 1] if best else 0)) / 2
    return dataset.encoding.with_threshold(float(np.clip(midpoint, 1e-12, 1 - 1e-12)))


def _predict_out_of_fold(dataset: FitData, folds: Folds, max_rows: int | None) -> OutOfFold:
    """Predict about `max_rows` evenly spaced validation rows, identically on every process.

    If `max_rows` is None, predict all of them and omit their samples.
    """
    encoding, gathered = dataset.encoding, []
    total = sum(dataset.allgather(sum(len(rows) for _, rows in folds)))
    step = 1 + total // max_rows if max_rows else 1
    for fold, (ensemble, rows) in enumerate(folds):
        indices, blocks = np.asarray(rows[::step], np.intp), []
        block_count = 1 + len(indices) * encoding.input_count // MAX_VALUES
        for block in np.array_split(indices, block_count):
            samples, targets, weights = dataset.get_rows(block)
            targets = restore_targets(targets, block, dataset.clipped)
            y_pred, y_true = ensemble.predict(samples), encoding.head.decode_targets(targets)
            features = samples if max_rows else np.empty((len(block), 0))
            blocks.append(
                (features, y_pred, y_true, weights.astype(float), np.full(len(block), fold))
            )
        gathered.append(dataset.gather_rows(*map(np.concatenate, zip(*blocks, strict=True))))
    return OutOfFold(*map(np.concatenate, zip(*gathered, strict=True)))


def _fit_scale(
    oof: OutOfFold, features: Floats, ignored: Sequence[int], execution: ExecutionOptions
) -> tuple[ScaleNetwork, Floats]:
    """Fit one scale network per fold to the log errors of `oof`, with `features` as inputs.

    Return the average of the networks, and each row's out-of-fold scale.
    """
    errors, weights = np.abs(oof.y_pred - oof.y_true), oof.weights
    count, centre, unit = len(errors), features.mean(axis=0), np.ptp(features, axis=0) / 5
    unit[unit == 0] = unit[list(ignored)] = np.inf
    typical = _compute_typical_error(errors, weights)
    logs = np.log(errors / typical + _LOG_OFFSET)
    mean_log = np.average(logs, 0, weights)
    folds = [slice(*ends) for ends in pairwise(np.arange(FOLD_COUNT + 1) * count // FOLD_COUNT)]
    sizes, rows = (features.shape[1], UNITS, errors.shape[1]), np.arange(count)
    networks = [Network(sizes, ("symmetric_tanh", "linear"), seed) for seed in range(FOLD_COUNT)]
    for network in networks:
        network.weights[1][:] = network.biases[1][:] = 0
    if count >= MIN_TRAINING_ROWS:
        results = train_many(
            networks,
            (features - centre) / unit,
            logs - mean_log,
            EPOCHS,
            pattern_weights=weights / weights.mean(),
            validation=[Split(np.delete(rows, fold), rows[fold]) for fold in folds],
            rule=Adam(),
            schedule=Cosine(0.02),
            batch_size=count // BATCHES,
            backend=execution.backend,
            threads=execution.threads,
        )
        networks = [result.network for result in results]
    mean_log += np.log(typical)
    bounds = np.log(typical) + np.array([logs.min(axis=0), np.quantile(logs, 0.999, axis=0)])

    def average_networks(group: Sequence[Network]) -> ScaleNetwork:
        hidden_weights = np.vstack([net.weights[0] for net in group]) / unit
        hidden_biases = np.concatenate([net.biases[0] for net in group]) - hidden_weights @ centre
        output_weights = np.hstack([net.weights[1] for net in group]) / len(group)
        output_biases = np.mean([net.biases[1] for net in group], axis=0) + mean_log
        return ScaleNetwork(hidden_weights, hidden_biases, output_weights, output_biases, bounds)

    scales = [average_networks([n])(features[f]) for n, f in zip(networks, folds, strict=True)]
    return average_networks(networks), np.concatenate(scales)


def _compute_typical_error(errors: Floats, weights: Floats) -> Floats:
    """Return a robust, positive magnitude for each column of the (rows, targets) `errors`.

    It is the weighted median, but at least a tenth of the weighted mean, because errors are about 0
    where predictions are clipped to a bound. It is 1 if all the errors are 0.
    """
    median = np.quantile(errors, 0.5, axis=0, weights=weights, method="inverted_cdf")
    size = np.maximum(median, np.average(errors, 0, weights) / 10)
    return np.where(size > 0, size, 1.0)


def _calibrate_slope(
    scale: ScaleNetwork, oof_scales: Floats, errors: Floats, weights: Floats
) -> tuple[ScaleNetwork, Floats]:
    """Return `scale` and `oof_scales` raised to the exponent in [1, 2] that best fits `errors`.

    Early stopping and `_LOG_OFFSET` shrink the log scales towards their mean.
    """
    ratios, centre = errors / oof_scales, np.average(np.log(oof_scales), 0, weights)
    logs = np.log(oof_scales) - centre
    residuals = np.log(ratios + _LOG_OFFSET * _compute_typical_error(ratios, weights))
    # The ridge term keeps the power at 1 where the scales barely vary.
    slope = weights @ (logs * residuals) / (weights @ (logs**2 + _RIDGE))
    power = 1 + slope.clip(0, 1)
    biases = centre + (scale.output_biases - centre) * power
    bounds = np.maximum(scale.bounds, centre + (scale.bounds - centre) * power)
    scale = scale._replace(output_weights=scale.output_weights * power[:, None], bounds=bounds)
    return scale._replace(output_biases=biases), np.exp(np.clip(centre + logs * power, *bounds))


def _estimate_optimism(oof: OutOfFold, scales: Floats) -> Floats:
    """Return the (rows, targets) ratio of expected test error to validation error, in [1, 2].

    A few rows with large `scales` dominate a fold's loss, so epoch and preset selection overfit
    them. The ratio is 1 + `_OPTIMISM` × leverage, where a row's leverage is its fraction of the
    fold's expected squared error minus its fraction of the fold's sample weight.
    """
    leverages = np.zeros(scales.shape)
    for fold in np.unique(oof.fold[oof.weights > 0]):
        rows = oof.fold == fold
        fractions = oof.weights[rows, None] / oof.weights[rows].sum()
        variances = fractions * (scales[rows] / scales[rows].max(axis=0)) ** 2
        leverages[rows] = variances / variances.sum(axis=0) - fractions
    return (1 + _OPTIMISM * leverages).clip(1, 2)


def _widen_over_time(
    scale: ScaleNetwork, feature: int, oof: OutOfFold, ratios: Floats
) -> ScaleNetwork:
    """Return `scale` with added units that widen the intervals after the last training time.

    `feature` is the index of the time feature. An error in the trend gives a squared error of a + b
    d² at a time d after the training rows, and a and b are fitted to the error-to-scale `ratios` of
    `oof`. The added tanh units approximate that curve with one step per doubling of d, starting at
    half a validation period.
    """
    times = oof.samples[:, feature].astype(float)
    starts = np.full(oof.fold.max() + 1, np.inf)
    np.minimum.at(starts, oof.fold, times)
    elapsed = times - starts[oof.fold]
    if not elapsed.any():
        return scale
    period, roots = elapsed.max(), np.sqrt(oof.weights)[:, None]
    terms = roots * (elapsed[:, None] / period) ** [0, 2]
    a, b = np.linalg.lstsq(terms, roots * ratios**2)[0].clip(1e-30)
    typical = np.average(ratios**2, 0, oof.weights).clip(1e-30)
    distances = 2.0 ** np.arange(-1, DOUBLINGS)
    growth = np.log(np.maximum((a + b * 2 * distances[:, None] ** 2) / typical, 1)) / 2
    steps = np.diff(growth, axis=0, prepend=0).T / 2
    slopes = np.zeros((len(distances), scale.hidden_weights.shape[1]))
    slopes[:, feature] = 3 / (period * distances)
    return ScaleNetwork(
        np.vstack([scale.hidden_weights, slopes]),
        np.concatenate([scale.hidden_biases, -3 - slopes[:, feature] * times.max()]),
        np.hstack([scale.output_weights, steps]),
        scale.output_biases + steps.sum(axis=1),
        scale.bounds + np.outer([0, 1], growth[-1]),
    )


def _compute_conformal_quantiles(ratios: Floats, weights: Floats) -> Floats:
    """Return the conformal quantiles of `ratios`, using Kish's effective sample size n.

    The ratio of a new row is at most the k-th smallest of n ratios with probability k / (n + 1).
    """
    fractions = weights / weights.sum()
    count = int(1 / (fractions @ fractions) + 1e-6)
    levels = min(count, MAX_LEVELS)
    quantiles = np.arange(1, levels + 1) / (levels + 1) * (count + 1) / count - 1e-12
    return np.quantile(ratios, quantiles, axis=0, weights=fractions, method="inverted_cdf")


def _estimate_averaging_gain(oof: OutOfFold, scales: Floats, parts: Folds) -> Floats:
    """Return the (rows, targets) ratio of the full ensemble's error to a single fold's error.

    A fold's squared error equals the full ensemble's squared error plus the variance across folds.
    That variance is measured over the folds trained on a row, and is lower there than on new rows,
    so the estimate is conservative. Averaging does not reduce noise, so the ratio is estimated
    separately in each quantile bin of `scales`.
    """
    rows = slice(None, None, 1 + len(scales) // _ROWS_FOR_SPREAD)
    y_pred = np.array([ensemble.predict(oof.samples[rows]) for ensemble, _ in parts])
    is_training = np.arange(len(parts))[:, None, None] != oof.fold[rows, None]
    spread = (y_pred / scales[rows]).std(axis=0, ddof=1, where=is_training)
    errors, weights = np.abs(oof.y_pred - oof.y_true) / scales, oof.weights + 1e-300
    bin_count = int(np.clip(len(spread) // _MIN_ROWS_PER_GAIN, 1, 5))
    fractions = np.zeros(scales.shape)
    for target, column in enumerate(scales.T):
        bins = np.quantile(column[rows], np.arange(1, bin_count) / bin_count).searchsorted(column)
        for index in np.unique(bins[rows]):
            is_member, is_sampled = bins == index, bins[rows] == index
            # Mean distances, since squares would leave it to a few rows.
            deviation = np.average(spread[is_sampled, target], 0, weights[rows][is_sampled])
            error = np.average(errors[is_member, target], 0, weights[is_member])
            fractions[is_member, target] = deviation * np.sqrt(2 / np.pi) / max(error, 1e-30)
    return np.sqrt(1 - np.minimum(fractions, np.sqrt(0.5)) ** 2 * (1 - 1 / len(parts)))
