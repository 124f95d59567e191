"""The rows of a table that one MPI process reads, in chunks. Without MPI, these are all rows."""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from bpgpu.backends.mpi import Ranks
from bpgpu.config.declaration import to_tuple
from bpgpu.data.chunks import CHUNK_ROWS, RowReader
from bpgpu.data.encoding import Encoding, get_target_mask
from bpgpu.data.options import ColumnOptions, Selector
from bpgpu.data.summary import Summary, merge_summaries, summarize_table
from bpgpu.data.table import Table
from bpgpu.errors import require
from bpgpu.model.sample_weights import require_nonnegative, to_weights
from bpgpu.network.activations import Floats
from bpgpu.runtime.data_warnings import DataWarnings
from bpgpu.training.splits import to_local_rows

_CHUNK_BYTES = 1 << 29
_BYTES_PER_CELL = 32
"""The peak bytes for reading, summarizing and encoding one cell."""


class Chunk(NamedTuple):
    """Consecutive usable rows of a table. `start` is the global index of the first one."""

    start: int
    table: Table
    weights: Floats | None

    def split_rows(self, validation_rows: Any) -> tuple[Any, Any]:
        """Return the chunk's training and validation indices, given sorted `validation_rows`."""
        is_training = np.ones(len(self.table), bool)
        rows = to_local_rows(validation_rows, self.start, len(self.table))
        is_training[np.asarray(rows, int)] = False
        return np.flatnonzero(is_training), np.flatnonzero(~is_training)


def get_chunk_size(column_count: int, budget: int | None) -> int:
    """Return the number of rows per chunk that fits `budget` bytes."""
    capacity = _CHUNK_BYTES if budget is None else min(_CHUNK_BYTES, budget // 2)
    return max(256, min(CHUNK_ROWS, capacity // (column_count * _BYTES_PER_CELL)))


def _validate_target_names(targets: Sequence[Any], row_count: int) -> None:
    """Raise InputError if `targets` holds one value per row instead of column selectors.

    Values such as 1, 2, 2, passed as in scikit-learn's fit(X, y), would be read as column numbers.
    """
    columns = {target for target in targets if isinstance(target, str | Integral)}
    problem = f"target must name columns, got a value for each of the {row_count:,} rows"
    advice = "Add the values to data as a column, or use bpgpu.Regressor or bpgpu.Classifier"
    require(len(targets) != row_count or len(columns) == row_count, f"{problem}. {advice}.")


class Shard:
    """This process's usable rows: those with a target and a positive weight.

    It has `row_count` rows, which start at `offset` among the `total` rows of all processes. Rows
    dropped for a missing target are reported in a warning.
    """

    def __init__(
        self,
        source: RowReader,
        targets: Sequence[Selector] | Encoding,
        options: ColumnOptions,
        weights: Any = None,
        budget: int | None = None,
        communicator: Any = None,
    ) -> None:
        """Select this process's rows of `source` that have a target and a positive weight.

        `weights` is a column name or number, an array with one weight per row of `source`, or None.
        `budget` is the memory limit in bytes.
        """
        self.ranks = ranks = Ranks(communicator)
        self._source, self._row_range = source, ranks.get_shard_range(source.row_count)
        self.header = header = next(source.iter_chunks(0, 0))
        self._chunk_size = get_chunk_size(len(header.names), budget)
        if isinstance(targets, Encoding):
            options, targets = targets.missing_options, targets.find_target_columns(header)
        _validate_target_names(targets, source.row_count)
        if isinstance(weights, str | int):
            options = replace(options, drop=(*options.drop, weights))
        elif weights is not None:
            weights = to_weights(weights, source.row_count)
        self.targets, self.options, self._weights = targets, options, weights
        self.is_weighted = weights is not None
        warnings = DataWarnings()
        with ranks.propagate_errors():
            self._indices = [self._filter_rows(*chunk, warnings) for chunk in self._read_chunks()]
        self.row_count = sum(map(len, self._indices))
        self.offset, self.total = ranks.get_offset_and_total(self.row_count)
        DataWarnings.merge(ranks.allgather(warnings)).emit()
        condition = " and a weight above zero" * self.is_weighted
        require(self.total, f"There are no rows with a target{condition} in {header.origin}.")

    def __iter__(self) -> Iterator[Chunk]:
        start = self.offset
        for (table, weights), indices in zip(self._read_chunks(), self._indices, strict=True):
            chunk_weights = None if weights is None else weights[indices]
            yield Chunk(start, table.take_rows(indices), chunk_weights)
            start += len(indices)

    def get_column_name(self, selector: Selector | None) -> str | None:
        """Return the name of the column that `selector` matches, or None if `selector` is None.

        Raise `InputError` if it matches more than one column.
        """
        names = self.header.select_columns(to_tuple(selector))
        require(
            len(names) <= 1, f"The selector {selector!r} must match 1 column, got {len(names)}."
        )
        return names[0] if names else None

    def compute_summary(self, excluded: Any = range(0)) -> Summary:
        """Summarize the rows of all processes, except the sorted row indices `excluded`."""
        tables = (chunk.table.take_rows(chunk.split_rows(excluded)[0]) for chunk in self)
        summaries = (summarize_table(table, self.targets, self.options) for table in tables)
        return merge_summaries(self.gather_results(lambda: merge_summaries(summaries)))

    def gather_results[T](self, function: Callable[[], T]) -> list[T]:
        """Call `function` on every MPI process, and return all the results in process order.

        An exception on one process is raised on all of them. `function` must make no MPI calls.
        """
        with self.ranks.propagate_errors():
            result = function()
        return self.ranks.allgather(result)

    def map_chunks[T](self, function: Callable[[Chunk], T]) -> list[T]:
        """Apply `function` to every chunk of the table, and return all results on every process."""
        parts = self.gather_results(lambda: [function(chunk) for chunk in self])
        return [result for part in parts for result in part]

    def select_rows(self, rows: Any) -> "Shard":
        """Return a shard of the subset `rows`, given as local indices or a boolean mask.

        This is a collective operation: every MPI process must call it.
        """
        mask = np.zeros(self.row_count, bool)
        mask[rows] = True
        shard, chunk_masks = copy(self), np.split(mask, np.cumsum([*map(len, self._indices)])[:-1])
        pairs = zip(self._indices, chunk_masks, strict=True)
        shard._indices = [np.asarray(indices, int)[chunk_mask] for indices, chunk_mask in pairs]
        shard.row_count = int(mask.sum())
        shard.offset, shard.total = self.ranks.get_offset_and_total(shard.row_count)
        return shard

    def _read_chunks(self) -> Iterator[tuple[Table, Any]]:
        start, weights = self._row_range.start, self._weights
        for table in self._source.iter_chunks(start, self._row_range.stop, self._chunk_size):
            if isinstance(weights, str | int):
                yield table, table.get_numbers(weights)
            else:
                yield table, None if weights is None else weights[start : start + len(table)]
            start += len(table)

    def _filter_rows(self, table: Table, weights: Any, warnings: DataWarnings) -> Any:
        """Return the indices of the rows of `table` that have a target and a positive weight."""
        mask = get_target_mask(table, self.targets, self.options, warnings)
        if weights is not None:
            require_nonnegative(table, weights)
            mask &= weights > 0
        return range(len(table)) if mask.all() else np.flatnonzero(mask).astype(np.int32)
