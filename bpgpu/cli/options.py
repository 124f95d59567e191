"""Options that several commands share, and helpers that load inputs and validate output paths."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain, count
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from bpgpu.cli.console import log
from bpgpu.cli.setting_options import OptionGroup
from bpgpu.config.settings import ExecutionOptions
from bpgpu.data.options import ReadOptions
from bpgpu.errors import require

if TYPE_CHECKING:
    from bpgpu.data.chunks import RowReader
    from bpgpu.data.table import Table
    from bpgpu.model.model import Model


def create_option(help: str, metavar: str, *names: str) -> Any:
    """Return a Typer option with `help` and `metavar`, whose default is hidden in `--help`."""
    return Option(*names, help=help, metavar=metavar, show_default=False)


def create_flag(name: str, help: str) -> Any:
    """Return a boolean option that defaults to false."""
    return Option(name, help=help, show_default=False)


def create_output_option(help: str) -> Any:
    """Return the `--output` option, whose default, if any, is shown in `--help`."""
    return Option("--output", "-o", help=help, metavar="FILE")


ModelFile = Annotated[Path, Argument(metavar="MODEL", help="A model file, or a checkpoint.")]
_DATA_HELP = "Text, Excel, Parquet, .npy or FANN; - is standard input."
DataPath = Annotated[str, Argument(metavar="DATA", help=_DATA_HELP)]
ModelOutput = Annotated[Path, create_output_option("Output model file.")]
ValidationFile = Annotated[str | None, create_option("A separate validation table.", "FILE")]
WeightColumn = Annotated[str | None, create_option("Row weights; default as trained.", "COLUMN")]
IntervalLevel = Annotated[float | None, create_option("Prediction interval, e.g. 0.9.", "LEVEL")]
JsonFlag = Annotated[bool, create_flag("--json", "Write the result as JSON.")]
QuietFlag = Annotated[bool, create_flag("--quiet", "Log only warnings and errors.")]

ReadSettings = Annotated[dict[str, Any], OptionGroup(ReadOptions)]
InputReadSettings = Annotated[dict[str, Any], OptionGroup(ReadOptions, exclude="targets_file")]
Backend = Annotated[dict[str, Any], OptionGroup(ExecutionOptions, only="backend")]
BackendAndMemory = Annotated[dict[str, Any], OptionGroup(ExecutionOptions, only="backend memory")]

TABLE_SUFFIXES = ".csv .tsv .txt .xlsx .xls .ods .parquet .json .npy .gz"


def load_model(path: Path, backend: str = "auto", **_: Any) -> "Model":
    """Load the model at `path`, set to predict on `backend`."""
    from bpgpu.model.loading import load_table_model

    return replace(load_table_model(path), backend=backend)


def open_data(data: str, read_args: Any, model: "Model", as_text: Any = ()) -> "RowReader":
    """Open the table `data` with the options in `read_args` and the column types of `model`."""
    from bpgpu.data.chunks import open_rows

    return open_rows(data, ReadOptions(**read_args), model.encoding, as_text)


def iter_chunks(source: "RowReader", model: "Model", execution: Any) -> Iterator["Table"]:
    """Yield the rows of `source` in chunks that fit the memory limit in `execution`."""
    from bpgpu.dataset.shard import get_chunk_size

    cells_per_row = len(model.encoding.names) + model.encoding.output_count
    return source.iter_chunks(chunk_rows=get_chunk_size(cells_per_row, execution.get("memory")))


def require_output(path: Path, *sources: Any) -> None:
    """Raise `InputError` if `path` is not writable, or is the same file as one of `sources`."""
    from bpgpu.storage.files import require_writable

    require_writable(path)
    for source in filter(None, sources):
        name = "standard input" if source == "-" else source
        message = f"The output path {path} must differ from {name}, which this command also uses."
        require(not _is_same_file(source, path), message)


def require_model_output(path: Path, *sources: Any) -> None:
    """Apply `require_output` to the `path` of a model or checkpoint.

    Also reject another format's suffix, and an existing file that is not a model or checkpoint.
    """
    from bpgpu.storage.archive import require_replaceable

    require_output(path, *sources)
    hint = "Models are saved as .npz; `bpgpu export` converts them to ONNX or C."
    reject_suffixes(path, f"{TABLE_SUFFIXES} .onnx .c .html", hint)
    require_replaceable(path)


def choose_interrupted_path(output: Path) -> Path:
    """Return the model path for an interrupted run: `output`, or a new name if that file exists."""
    from bpgpu.storage.files import is_nonempty_file

    if not is_nonempty_file(output):
        return output
    tags = chain(["interrupted"], (f"interrupted-{number}" for number in count(2)))
    paths = (output.with_name(f"{output.stem}.{tag}{output.suffix}") for tag in tags)
    path = next(path for path in paths if not path.exists())
    log.warning("Training was interrupted. Saving to %s, to avoid overwriting %s.", path, output)
    return path


def _is_same_file(source: Any, path: Path) -> bool:
    if source != "-" and Path(source).resolve() == path.resolve():
        return True
    with suppress(OSError):
        source_stat = os.fstat(sys.stdin.fileno()) if source == "-" else os.stat(source)
        return path.is_file() and os.path.samestat(source_stat, path.stat())
    return False


def reject_suffixes(path: Path, suffixes: str, hint: str) -> None:
    """Raise `InputError` with `hint` if `path` has one of the space-separated `suffixes`."""
    message = f"The output path {path} has the unsupported suffix {path.suffix}. {hint}"
    require(path.suffix.lower() not in suffixes.split(), message)
