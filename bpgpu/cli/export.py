"""The `bpgpu export` command."""

from pathlib import Path
from typing import Annotated

from bpgpu.cli import options
from bpgpu.cli.console import log
from bpgpu.cli.options import create_option, create_output_option
from bpgpu.errors import require


def export(
    model_file: options.ModelFile,
    output: Annotated[Path, create_output_option("Output file: .onnx or .c.")],
    name: Annotated[str | None, create_option("C prefix; default: file stem.", "PREFIX")] = None,
    interval: options.IntervalLevel = None,
) -> None:
    """Export a model, with its preprocessing, as ONNX or C."""
    suffix = output.suffix.lower()
    require(suffix in (".onnx", ".c"), f"--output must end in .onnx or .c, got {output}.")
    require(name is None or suffix == ".c", f"--name requires a .c file as --output, got {output}.")
    options.require_output(output, model_file)
    from bpgpu.export.c_file import export_c
    from bpgpu.export.onnx_file import export_onnx

    model = options.load_model(model_file)
    if suffix == ".c":
        export_c(model, output, name, interval)
    else:
        export_onnx(model, output, interval)
    log.info("Saved %s", output)
