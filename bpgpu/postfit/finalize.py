"""Construction of the final `Model` from a trained ensemble, with its scores and baselines."""

import logging
from dataclasses import replace

from bpgpu.automl.linear import fit_linear_models
from bpgpu.automl.members import EnsembleResult, build_folds, drop_diverged, get_specs, to_ensemble
from bpgpu.config.settings import ExecutionOptions
from bpgpu.dataset.dataset import FitData
from bpgpu.dataset.target_outliers import restore_targets
from bpgpu.errors import format_names
from bpgpu.metrics import Scores, merge_metrics
from bpgpu.model.ensemble import Ensemble
from bpgpu.model.model import Model
from bpgpu.model.training_log import MemberLog, TrainingLog
from bpgpu.network.loss import Quantile, parse_loss
from bpgpu.postfit import diagnostics
from bpgpu.postfit.calibration import Folds, fit_intervals, select_threshold
from bpgpu.runtime.data_warnings import are_warnings_suppressed, suppress_data_warnings

_BLOCK_VALUES = 1 << 21

log = logging.getLogger(__name__)


def finalize_model(
    dataset: FitData, account: TrainingLog, trained: EnsembleResult, execution: ExecutionOptions
) -> Model:
    """Score and calibrate the `trained` ensemble, and return the same model on every process."""
    members = drop_diverged(trained.members)
    validated = members if trained.validated is trained.members else trained.validated
    results = [member.result for member in members]
    ensemble = to_ensemble(members, dataset, execution)
    folds = build_folds(validated, dataset, execution)
    encoding = select_threshold(dataset, folds) if folds else dataset.encoding
    dataset = replace(dataset, encoding=encoding)
    account = replace(
        account,
        backend=results[0].backend,
        members=tuple(MemberLog(r.history, r.stop_reason, r.epochs, r.kept_epoch) for r in results),
        choices=trained.choices,
        fitted=_compute_scores(dataset, [(ensemble, range(dataset.row_count))]),
        stopping=_drop_unsupported_scores(_compute_scores(dataset, folds), dataset),
        last_time=_get_last_time(dataset, account),
    )
    if trained.is_early_stopped and validated is not members:
        best_folds = build_folds(members, dataset, execution)
        account = replace(account, best_epoch_scores=_compute_scores(dataset, best_folds))
    networks = [item.network for item in results]
    used = [split for split in dataset.splits if any(item.split is split for item in validated)]
    splits = used if account.stopping else []
    sample, head, output = dataset.sample_rows(splits), encoding.head, networks[0].transfers[-1]
    loss = parse_loss(account.recipe.loss or "squared")
    if loss.saturates:
        diagnostics.check_outputs(ensemble, output, head.names, sample.inputs, sample.targets)
    # The baselines and scale networks are too small to justify compiling the CPU kernels.
    backend = "cpu" if account.backend == "cpu" else "reference"
    on_host = ExecutionOptions(backend=backend, threads=execution.threads)
    fold_models, problem = fit_linear_models(dataset, sample, splits, trained.ignored)
    baselines = [problem.fit_constant_model(), problem.fit_model()]
    pairs = zip(fold_models, splits, strict=True)
    linear_folds = [(Ensemble([n], head, on_host), split.validation) for n, split in pairs]
    with suppress_data_warnings():
        linear = _drop_unsupported_scores(_compute_scores(dataset, linear_folds), dataset)
    account = replace(account, linear=linear)
    is_unchanged = account.recipe.epochs and not any(r.kept_epoch for r in results)
    if account.origin and is_unchanged and not are_warnings_suppressed():
        message = "No epoch improved on the initial weights (epochs=%d). Lower the learning rate."
        log.warning(message, account.recipe.epochs)
    if account.origin is None:
        diagnostics.check_targets(encoding, "task" in account.options, sample.targets)
        if not isinstance(loss, Quantile):  # R² does not measure a quantile fit.
            diagnostics.check_skill(account.stopping, baselines[0].biases[0])
    intervals = fit_intervals(dataset, folds, on_host, trained.ignored) if folds else None
    return Model(encoding, networks, account, baselines, intervals, get_specs(members, dataset))


def _compute_scores(dataset: FitData, parts: Folds) -> Scores | None:
    """Score each (ensemble, rows) pair in `parts`, and return the pooled scores.

    Return None if `parts` has no rows.
    """
    head, samples = dataset.encoding.head, dataset.samples
    metrics = head.create_metrics()
    step = max(1, _BLOCK_VALUES // (samples.inputs.shape[1] + samples.targets.shape[1]))
    for ensemble, rows in parts:
        for block in (rows[start : start + step] for start in range(0, len(rows), step)):
            index = slice(block.start, block.stop) if isinstance(block, range) else block
            weights = None if samples.sample_weights is None else samples.sample_weights[index]
            targets = restore_targets(samples.targets[index], block, dataset.clipped)
            y_pred = ensemble.predict(samples.inputs[index])
            metrics.update(head.decode_targets(targets), y_pred, weights)
    return merge_metrics(dataset.allgather(metrics))


def _drop_unsupported_scores(scores: Scores | None, dataset: FitData) -> Scores | None:
    """Return `scores` without its class-averaged metrics if a class has no validation row.

    Those metrics are `balanced_accuracy`, `auc` and `average_precision`. Return None if only one
    class has validation rows and `hold_out` is "random".
    """
    if scores is None or not (absent := diagnostics.find_unscored_classes(scores)):
        return scores
    is_usable = len(scores.classes) - len(absent) > 1
    if not are_warnings_suppressed():
        log.warning(
            "No validation row has the class %s, so %s. Use cross-validation with a random split, "
            "or a validation file that has every class.",
            format_names(absent),
            "the score covers only the other classes" if is_usable else "no score is printed",
        )
    if not is_usable and dataset.recipe.hold_out == "random":
        return None
    return replace(scores, balanced_accuracy=None, auc=None, average_precision=None)


def _get_last_time(dataset: FitData, account: TrainingLog) -> float | None:
    """Return the maximum time over the rows of `dataset` and of any fit that it continues.

    Return None if either has no time column.
    """
    if account.origin is None:
        return dataset.last_time
    if account.last_time is None or dataset.last_time is None:
        return None
    return max(account.last_time, dataset.last_time)
