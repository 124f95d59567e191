"""The `bpgpu predict` command."""

from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from bpgpu.cli import console, options
from bpgpu.cli.options import create_flag, create_option, create_output_option
from bpgpu.config import limits
from bpgpu.errors import InputError

if TYPE_CHECKING:
    from bpgpu.data.table import Table


def predict(
    model_file: options.ModelFile,
    data: options.DataPath,
    *,
    output: Annotated[Path | None, create_output_option("A CSV, .xlsx or .parquet file.")] = None,
    probabilities: Annotated[bool, create_flag("--probabilities", "Add probabilities.")] = False,
    spread: Annotated[bool, create_flag("--spread", "Add ensemble standard deviation.")] = False,
    interval: options.IntervalLevel = None,
    carry: Annotated[list[str] | None, create_option("Columns to copy through.", "COLUMNS")] = None,
    execution: options.BackendAndMemory,
    read_args: options.InputReadSettings,
) -> None:
    """Write a prediction for each row, in input order."""
    import pandas as pd

    from bpgpu.runtime.data_warnings import DataWarnings
    from bpgpu.storage.files import write_atomically
    from bpgpu.storage.table_writer import write_csv, write_parquet, write_workbook

    if output:
        options.require_output(output, model_file, data)
        unsupported = ".xls .xlsm .xlsb .ods .json .npy .npz .gz .zip"
        options.reject_suffixes(output, unsupported, "Use .csv, .xlsx or .parquet.")
    model, warnings = options.load_model(model_file, **execution), DataWarnings()
    source = options.open_data(data, read_args, model, carry or ())
    suffix = output.suffix.lower() if output else ""
    if suffix == ".xlsx" and source.row_count > limits.MAX_SHEET_ROWS:
        problem = f"{source.row_count:,} rows exceed Excel's limit of {limits.MAX_SHEET_ROWS:,}"
        raise InputError(f"{problem} data rows. Use .csv or .parquet.")

    def predict_chunk(table: "Table") -> pd.DataFrame:
        frame = model.predict_frame(table, probabilities, spread, warnings, interval)
        copied = table.get_raw_columns(table.select_columns(carry or ())).reset_index(drop=True)
        copied = copied.rename(columns={name: f"{name} (given)" for name in frame.columns})
        return pd.concat([copied, frame], axis=1)

    frames = map(predict_chunk, options.iter_chunks(source, model, execution))
    with write_atomically(output) if output else nullcontext(console.get_binary_stdout()) as file:
        if write := {".xlsx": write_workbook, ".parquet": write_parquet}.get(suffix):
            write(frames, file)
        else:
            for index, frame in enumerate(frames):
                write_csv(frame, file, header=index == 0)
    warnings.emit()
