"""Chunked row access, for files larger than memory and for shards of one file."""

from bisect import bisect
from collections.abc import Iterable, Iterator
from itertools import accumulate

import pyarrow as pa

from bpgpu.data.encoding import Encoding
from bpgpu.data.options import ReadOptions, Selector
from bpgpu.data.reading.formats import PARQUET, build_parquet_table, detect_format, open_parquet
from bpgpu.data.reading.reader import read_table, read_targets
from bpgpu.data.reading.source import ReadContext, format_origin, read_magic_bytes, wrap_read_errors
from bpgpu.data.table import Table, join_targets
from bpgpu.errors import require
from bpgpu.storage.files import PathLike

CHUNK_ROWS = 1 << 20


def open_rows(
    path: PathLike,
    options: ReadOptions | None = None,
    encoding: Encoding | None = None,
    as_text: Iterable[Selector] = (),
) -> "RowReader":
    r"""Open a table file for reading in chunks.

    Parquet and .npy files remain on disk until their rows are requested. Other formats are loaded
    into memory, as by `read_table`.

    Parameters
    ----------
    path : str or path-like
        The file, or "-" for standard input.
    options : ReadOptions, optional
        Parsing options. By default they are detected from the content.
    encoding : Encoding, optional
        A trained model's encoding, used to resolve ambiguous headers, decimal marks and types.
    as_text : iterable of str or int, default ()
        Columns of a text file or worksheet to keep as strings.

    Returns
    -------
    RowReader
        A reader with a `row_count` attribute and an `iter_chunks(start, stop, chunk_rows)` method
        that yields tables.

    Raises
    ------
    InputError
        If the file is unreadable, empty, ambiguous or in an unsupported format.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> from bpgpu.data.chunks import open_rows
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     path = pathlib.Path(directory, "data.csv")
    ...     _ = path.write_text("x,y\n1,2\n3,5\n4,9\n")
    ...     print([len(chunk) for chunk in open_rows(path).iter_chunks(chunk_rows=2)])
    [2, 1]
    """
    if detect_format(read_magic_bytes(path)) == PARQUET:
        context = ReadContext(format_origin(path), options or ReadOptions(), encoding)
        return _ParquetReader(path, context)
    return TableReader(read_table(path, options, encoding, as_text))


class TableReader:
    """A chunked reader of an in-memory or memory-mapped table."""

    def __init__(self, table: Table) -> None:
        self.table, self.row_count = table, len(table)

    def iter_chunks(
        self, start: int = 0, stop: int | None = None, chunk_rows: int = CHUNK_ROWS
    ) -> Iterator[Table]:
        """Yield the rows from index `start` up to `stop`, in chunks of at most `chunk_rows`.

        Each chunk retains its row numbers in the file. An empty range yields one empty table.
        """
        row_range = _get_row_range(start, stop, chunk_rows, self.row_count)
        for offset in range(0, max(len(row_range), 1), chunk_rows):
            yield self.table.take_rows(row_range[offset : offset + chunk_rows])


class _ParquetReader:
    def __init__(self, path: PathLike, context: ReadContext) -> None:
        self._path, self._context = path, context
        context.reject_options(PARQUET)
        with wrap_read_errors(PARQUET, context.origin), open_parquet(path) as file:
            sizes = (file.metadata.row_group(i).num_rows for i in range(file.num_row_groups))
            *self._starts, self.row_count = accumulate(sizes, initial=0)
        context.require_rows(self.row_count)
        self._targets = read_targets(context.options, self.row_count, context.origin)

    def iter_chunks(
        self, start: int = 0, stop: int | None = None, chunk_rows: int = CHUNK_ROWS
    ) -> Iterator[Table]:
        row_range = _get_row_range(start, stop, chunk_rows, self.row_count)
        with wrap_read_errors(PARQUET, self._context.origin), open_parquet(self._path) as file:
            if not row_range:
                yield self._build_table(file.schema_arrow.empty_table(), row_range.start, file)
                return
            group = bisect(self._starts, row_range.start) - 1
            offset = self._starts[group]
            for batch in file.iter_batches(chunk_rows, range(group, file.num_row_groups)):
                if rows := batch[max(row_range.start - offset, 0) : row_range.stop - offset]:
                    yield self._build_table(pa.table(rows), max(offset, row_range.start), file)
                if (offset := offset + len(batch)) >= row_range.stop:
                    return

    def _build_table(self, rows: pa.Table, start: int, file: object) -> Table:
        table = build_parquet_table(rows, file, start, self._context)
        if self._targets is None:
            return table
        return join_targets(table, self._targets.take_rows(slice(start, start + len(table))))[0]


RowReader = TableReader | _ParquetReader
"""A reader of `row_count` rows, whose `iter_chunks` can be called any number of times."""


def _get_row_range(start: int, stop: int | None, chunk_rows: int, row_count: int) -> range:
    require(chunk_rows >= 1, f"chunk_rows must be at least 1, got {chunk_rows}.")
    return range(row_count)[start:stop]
