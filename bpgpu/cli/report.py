"""The `bpgpu report` command."""

from pathlib import Path
from typing import Annotated

from bpgpu.cli import options
from bpgpu.cli.console import log


def report(
    model_file: options.ModelFile,
    data: options.DataPath,
    *,
    output: Annotated[Path, options.create_output_option("Output file.")] = Path("report.html"),
    execution: options.Backend,
    read_args: options.ReadSettings,
) -> None:
    """Write an HTML report of a model's scores, plots and settings."""
    options.require_output(output, model_file, data, read_args.get("targets_file"))
    options.reject_suffixes(output, f"{options.TABLE_SUFFIXES} .npz .pdf", "Use .html.")
    from bpgpu.report.page import write_report

    model = options.load_model(model_file, **execution)
    write_report(model, options.open_data(data, read_args, model), output)
    log.info("Saved %s", output)
