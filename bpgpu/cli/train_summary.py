"""Format the result of `bpgpu train` as text or JSON."""

from collections import Counter
from pathlib import Path
from typing import Any

from bpgpu.errors import format_names, quote_value
from bpgpu.fitting.model_selection import Trial
from bpgpu.metrics import Scores
from bpgpu.model.model import Model
from bpgpu.model.schema import serialize_config
from bpgpu.postfit.diagnostics import find_unscored_classes

RARE_FRACTION = 0.2
"""The maximum fraction of the rows at which the rarest class has its own summary line."""


def format_ranking(trials: list[Trial]) -> list[str]:
    """Format the `trials` of a grid search as the lines of a table."""
    if not trials:
        return []
    rows = [("Rank", "Hidden", "Learning rate", "Cross-validated")]
    for rank, trial in enumerate(trials, 1):
        hidden = "auto" if trial.hidden is None else ",".join(map(str, trial.hidden)) or "0"
        rate = "auto" if trial.learn_rate is None else f"{trial.learn_rate:g}"
        rows.append((str(rank), hidden, rate, str(trial.scores or "diverged")))
    width = max(len(row[1]) for row in rows)
    return [f"{a:>4}  {b:<{width}}  {c:<13}  {d}" for a, b, c, d in rows]


def format_summary(model: Model, path: Path) -> list[str]:
    """Return the summary lines of `model`, saved at `path`: choices, stop reasons and scores."""
    training_log = model.account
    lines, scores = [*training_log.choices], training_log.stopping
    if model.encoding.threshold is not None:
        label = quote_value(model.encoding.classes[1])
        lines.append(f"The decision threshold is {model.threshold:.4g}, for the class {label}.")
    lines += training_log.format_stop_reasons()
    absent = find_unscored_classes(scores) if scores else []
    if scores and len(scores.classes) - len(absent) != 1:
        name = "Later" if training_log.is_time_split_refit else "Validation"
        caveat = f", none of the class {format_names(absent)}" if absent else ""
        lines.append(f"{name} rows ({scores.rows:,}{caveat}): {scores}")
        lines += _format_rare_class(scores) + _format_baseline(model, scores)
        for column, unseen in training_log.unseen_labels.items():
            lines.append(f"Rows with an unseen {quote_value(column)} ({unseen.rows:,}): {unseen}")
    if training_log.fitted:
        lines.append(f"All rows ({training_log.fitted.rows:,}): {training_log.fitted}")
    return [*lines, f"Saved {path}"]


def _format_rare_class(scores: Scores) -> list[str]:
    rare = None if scores.rarest_class is None else scores.classes[scores.rarest_class]
    if rare is None or rare.rows > RARE_FRACTION * scores.rows:
        return []
    label = f"{quote_value(scores.rarest_class)} ({rare.rows / scores.rows:.1%} of the rows)"
    precision = "never predicted" if rare.precision is None else f"precision {rare.precision:.2%}"
    metrics = f"recall {rare.recall:.2%}, average precision {rare.average_precision:.4f}"
    return [f"  The rarest class, {label}: {precision}, {metrics}"]


def _format_baseline(model: Model, scores: Scores) -> list[str]:
    linear = model.account.linear
    if linear is None or linear.loss >= scores.loss:
        return []
    kind = "linear" if scores.targets else "logistic"
    has_no_skill = linear.targets and all((t.r2 or 0) <= 0 for t in linear.targets.values())
    has_hidden_layers = any(len(network.layers) > 2 for network in model.networks)
    hint = " Try --hidden 0." * (has_hidden_layers and not has_no_skill)
    return [f"  A {kind} regression does better on these rows: {linear}.{hint}"]


def serialize_summary(model: Model, path: Path, trials: list[Trial]) -> dict[str, Any]:
    """Return the `--json` result: settings, members, scores and cross-validation `trials`."""
    training_log, members, weights = model.account, model.account.members, model.ensemble.weights
    return {
        "model": str(path),
        "task": model.encoding.task,
        "targets": model.encoding.target_names,
        "layers": model.networks[0].layers,
        "backend": training_log.backend,
        "seed": training_log.recipe.seed,
        "settings": serialize_config(training_log.recipe),
        "stop_reason": Counter(member.stop_reason for member in members).most_common(1)[0][0],
        "epochs": max(member.epochs for member in members),
        "members": [
            {"stop_reason": log.stop_reason, "epochs": log.epochs, "kept_epoch": log.kept_epoch}
            | {"layers": network.layers, "share": float(weight)}
            for log, network, weight in zip(members, model.networks, weights, strict=True)
        ],
        "choices": training_log.choices,
        "all_rows": training_log.fitted and training_log.fitted.to_json(),
        "stopping_rows": training_log.stopping and training_log.stopping.to_json(),
        "linear_on_stopping_rows": training_log.linear and training_log.linear.to_json(),
        "unseen_labels": {name: s.to_json() for name, s in training_log.unseen_labels.items()},
        "cross_validation": [
            {"hidden": trial.hidden, "learn_rate": trial.learn_rate}
            | {"scores": trial.scores and trial.scores.to_json()}
            | {"folds": [fold.to_json() for fold in trial.folds]}
            for trial in trials
        ],
    }
