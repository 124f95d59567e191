"""Table reading, with the file format detected from the content."""

from collections.abc import Iterable

from bpgpu.config.declaration import to_tuple
from bpgpu.data.encoding import Encoding
from bpgpu.data.options import ReadOptions, Selector
from bpgpu.data.reading import formats, source
from bpgpu.data.reading.delimited import read_delimited
from bpgpu.data.reading.formats import ARFF, JSON, NUMPY, WORKBOOK, detect_format
from bpgpu.data.reading.source import ReadContext, format_origin, read_magic_bytes
from bpgpu.data.table import Table, join_targets
from bpgpu.errors import InputError
from bpgpu.storage.files import PathLike


def read_table(
    path: PathLike,
    options: ReadOptions | None = None,
    encoding: Encoding | None = None,
    as_text: Iterable[Selector] = (),
) -> Table:
    r"""Read a table from a file, detecting its format from the content.

    The formats are delimited text, Qnet, FANN, Excel, OpenDocument, Parquet, NumPy .npy, JSON
    records, Feather, Arrow, Stata, SAS, ARFF and MATLAB. The file may be compressed.

    Parameters
    ----------
    path : str or path-like
        The file, or "-" for standard input.
    options : ReadOptions, optional
        Parsing options. By default they are detected from the content.
    encoding : Encoding, optional
        A trained model's encoding, used to resolve what is ambiguous in the file: whether it has a
        header, its decimal mark, and which columns are categorical.
    as_text : iterable of str or int, default ()
        Columns of a text file or worksheet to keep as strings.

    Returns
    -------
    Table
        The table, which `fit` and `Model.predict` accept. Its `frame` attribute is a DataFrame.

    Raises
    ------
    InputError
        If the file is unreadable, empty, ambiguous or in an unsupported format, or if an option
        does not apply to its format.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> import bpgpu
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     path = pathlib.Path(directory, "data.csv")
    ...     _ = path.write_text("x;y\n1,5;2\n3,5;4\n")
    ...     table = bpgpu.read_table(path, bpgpu.ReadOptions(decimal=","))
    >>> table.frame["x"].tolist()
    [1.5, 3.5]
    """
    options = options or ReadOptions()
    context = ReadContext(format_origin(path), options, encoding, to_tuple(as_text))
    table = _read_file(path, context)
    context.require_rows(len(table))
    targets = read_targets(options, len(table), table.origin)
    return table if targets is None else join_targets(table, targets)[0]


def read_targets(options: ReadOptions, row_count: int, origin: str) -> Table | None:
    """Read `options.targets_file`, which must have `row_count` rows. Return None if unset."""
    if (path := options.targets_file) is None:
        return None
    shared = ReadOptions(decimal=options.decimal, encoding=options.encoding, header=options.header)
    targets = read_table(path, None if detect_format(read_magic_bytes(path)) else shared)
    if len(targets) != row_count:
        counts = f"{row_count:,} rows in {origin} but {len(targets):,} in {targets.origin}"
        raise InputError(f"There are {counts}. The targets file must have one row per input row.")
    return targets


def _read_file(path: PathLike, context: ReadContext) -> Table:
    if detect_format(read_magic_bytes(path)) == NUMPY:
        return formats.read_typed_format(NUMPY, path, context)
    data = source.read_bytes(path)
    if (file_format := detect_format(data)) in (None, JSON, ARFF):
        data = source.to_utf8(data, context)
        file_format = detect_format(data)
    if file_format == WORKBOOK:
        from bpgpu.data.reading.workbook import read_workbook

        return read_workbook(data[:], context)
    if file_format:
        return formats.read_typed_format(file_format, data, context)
    context.reject_options("text", "sheet")
    return formats.read_fann(data, context) or read_delimited(data, context)
