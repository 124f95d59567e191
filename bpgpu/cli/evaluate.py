"""The `bpgpu evaluate` command."""

from typing import TYPE_CHECKING, Annotated, Any

from bpgpu.cli import console, options
from bpgpu.cli.options import create_flag, create_option
from bpgpu.config.settings import parse_numbers
from bpgpu.errors import require

if TYPE_CHECKING:
    from bpgpu.metrics import Scores

MAX_PRINTED_CLASSES = 40
_TOLERANCE_HELP = "Acceptable error in target units: one, or one per target. Default: 5% of range."


def evaluate(
    model_file: options.ModelFile,
    data: options.DataPath,
    *,
    tolerance: Annotated[str | None, create_option(_TOLERANCE_HELP, "X")] = None,
    weights: options.WeightColumn = None,
    unweighted: Annotated[bool, create_flag("--unweighted", "Ignore all weights.")] = False,
    execution: options.BackendAndMemory,
    read_args: options.ReadSettings,
    json: options.JsonFlag = False,
) -> None:
    """Score a model, and compare it with a constant and a linear baseline."""
    message = f"--weights {weights!r} and --unweighted are mutually exclusive."
    require(not (weights and unweighted), message)
    model = options.load_model(model_file, **execution)
    tolerances = None if tolerance is None else parse_numbers("--tolerance", tolerance)
    chunks = options.iter_chunks(options.open_data(data, read_args, model), model, execution)
    evaluation = model.evaluate_chunks(chunks, tolerances, False if unweighted else weights)
    baselines = {name: value for name, value in vars(evaluation).items() if value}
    scores = baselines.pop("model")
    if json:
        pairs = scores.confusion.items()
        confusion = [{"true": true, "predicted": pred, "rows": n} for (true, pred), n in pairs]
        result = scores.to_json() | ({"confusion": confusion} if confusion else {})
        result["baselines"] = {name: baseline.to_json() for name, baseline in baselines.items()}
        return console.print_json(result)
    print(f"{scores.rows:,} rows" + ". The scores are weighted." * scores.weighted)
    scores_by_model = {"model": scores, **baselines}
    for name, metrics in scores.targets.items():
        tolerance_header = f"within {metrics.tolerance:.4g}"
        headers = "RMSE", "MAE", "bias", "max error", "correlation", "R²", tolerance_header
        rows = {label: _format_metrics(s.targets[name]) for label, s in scores_by_model.items()}
        console.print_table(name, headers, rows)
        if metrics.coverage is not None:
            print(f"The 90% intervals cover {metrics.coverage:.1%} of the rows.")
    if model.threshold is not None:
        print(f"The decision threshold is {model.threshold:.4g}.")
    if model.encoding.classes:
        _print_classes(model.encoding.target_names[0], scores_by_model)
        _print_confusion(scores, model.encoding.classes)


def _format_metrics(scores: Any) -> list[str]:
    errors = [f"{x:.6g}" for x in (scores.rms, scores.mae, scores.bias, scores.largest_error)]
    fit_metrics = map(_format_metric, (scores.correlation, scores.r2))
    return [*errors, *fit_metrics, f"{scores.within_tolerance:.1%}"]


def _format_metric(value: float | None, format_spec: str = "z.4f") -> str:
    return "undefined" if value is None else format(value, format_spec)


def _print_classes(target: str, scores_by_model: dict[str, "Scores"]) -> None:
    rows = {}
    for name, scores in scores_by_model.items():
        cells = f"{scores.accuracy:.2%}", f"{scores.log_loss:.4g}"
        rows[name] = *cells, f"{scores.balanced_accuracy:.2%}", _format_metric(scores.auc)
    console.print_table(target, ("accuracy", "log loss", "balanced accuracy", "AUC"), rows)
    if len(classes := scores_by_model["model"].classes) <= MAX_PRINTED_CLASSES:
        class_rows = {}
        for label, metrics in classes.items():
            rates = [_format_metric(rate, ".2%") for rate in (metrics.precision, metrics.recall)]
            areas = map(_format_metric, (metrics.auc, metrics.average_precision))
            class_rows[label] = f"{metrics.rows:,}", *rates, *areas
        headers = "rows", "precision", "recall", "AUC", "average precision"
        console.print_table("class", headers, class_rows)


def _print_confusion(scores: "Scores", classes: Any) -> None:
    if len(classes) > MAX_PRINTED_CLASSES:
        print(f"\nWith {len(classes):,} classes, use --json for class scores and confusion matrix.")
        return
    true_labels, rows = {true for true, _ in scores.confusion}, {}
    for true in filter(true_labels.__contains__, (*classes, None)):
        counts = [scores.confusion.get((true, predicted), 0) for predicted in classes]
        rows["(unknown)" if true is None else true] = counts
    console.print_table("true \\ predicted", classes, rows)
