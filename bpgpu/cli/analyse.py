"""The `bpgpu analyse` command."""

import math
from typing import TYPE_CHECKING, Annotated, Any

from bpgpu.cli import console, options
from bpgpu.cli.options import create_flag, create_option

if TYPE_CHECKING:
    from bpgpu.analysis.curves import Curve
    from bpgpu.analysis.importance import Importance
    from bpgpu.analysis.sensitivity import Sensitivity


def analyse(
    model_file: options.ModelFile,
    data: options.DataPath,
    *,
    curve: Annotated[list[str] | None, create_option("Add response curves.", "COLUMNS")] = None,
    nodes: Annotated[bool, create_flag("--nodes", "Add hidden unit contributions.")] = False,
    execution: options.Backend,
    read_args: options.InputReadSettings,
    json: options.JsonFlag = False,
) -> None:
    """Show each input column's importance and sensitivity for each output.

    --curve adds response (partial dependence) curves. The JSON always includes the hidden unit
    contributions and the curves of the most important columns.
    """
    from bpgpu.analysis.analysis import analyse

    model = options.load_model(model_file, **execution)
    analysis = analyse(model, options.open_data(data, read_args, model))
    curves = analysis.curves(curve or None) if curve or json else {}
    if json:
        result = {
            "rows": len(analysis.sample),
            "importance": analysis.importance.to_json(),
            "sensitivity": analysis.sensitivity.to_json(),
            "curves": {name: response.to_json() for name, response in curves.items()},
            "node_shares": [layer.tolist() for layer in analysis.node_shares],
        }
        return console.print_json(result)
    _print_importance(analysis.importance)
    if analysis.sensitivity.columns:
        _print_sensitivity(analysis.sensitivity)
    for response in curves.values():
        _print_curve(response)
    for layer, contributions in enumerate(analysis.node_shares if nodes else (), 1):
        _print_contributions(layer, contributions)


def _print_importance(importance: "Importance") -> None:
    print("Permutation importance: each column's fraction of the change in each output")
    fractions = importance.share
    rows = {importance.columns[i]: [f"{x:.1%}" for x in fractions[i]] for i in importance.order}
    console.print_table("column", importance.outputs, rows)


def _print_sensitivity(sensitivity: "Sensitivity") -> None:
    print("\nSensitivity: the mean change in each output per unit increase in a column")
    rows = ([f"{x:+z.4g}" for x in means] for means in sensitivity.mean)
    rows_by_column = dict(zip(sensitivity.columns, rows, strict=True))
    console.print_table("column", sensitivity.outputs, rows_by_column)


def _print_curve(curve: "Curve") -> None:
    values = curve.to_json()["values"]
    names = _format_numbers(values) if curve.kind == "number" else values
    rows = zip(*map(_format_numbers, curve.answers.T.tolist()), strict=True)
    console.print_table(curve.column, curve.outputs, dict(zip(names, rows, strict=True)))


def _format_numbers(values: list[float]) -> list[str]:
    """Format `values` with enough significant digits to resolve their range at their magnitude."""
    magnitude, span = max(map(abs, values)), max(values) - min(values)
    digits = 4 + math.ceil(math.log10(magnitude / span)) if span else 0
    return [f"{value:.{min(max(digits, 6), 17)}g}" for value in values]


def _print_contributions(layer: int, fractions: Any) -> None:
    headers = [f"member {index + 1}" for index in range(len(fractions))]
    rows = {f"unit {i}": [f"{x:.1%}" for x in row] for i, row in enumerate(fractions.T, 1)}
    console.print_table(f"layer {layer}", headers, rows)
