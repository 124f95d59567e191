"""The keys that a table's splits must respect: time order, groups and duplicate rows."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from bpgpu.backends.protocol import Rows
from bpgpu.config.settings import Recipe
from bpgpu.data.encoding import Encoding
from bpgpu.data.names import normalize_label
from bpgpu.data.table import Table
from bpgpu.dataset.shard import Chunk, Shard
from bpgpu.errors import format_option, require
from bpgpu.optim.shuffle import MULTIPLIER
from bpgpu.training.splits import MISSING_TIME, SplitKeys, sample_by_hash, sample_rows

MIN_TIMES = 10
"""The minimum number of distinct dates for an automatic time split."""
MIN_DISTINCT_ROWS, MAX_GRID_LEVELS = 50, 32
_SAMPLE_ROWS = 100_000


def resolve_split(shard: Shard, encoding: Encoding, recipe: Recipe) -> tuple[Recipe, SplitKeys]:
    """Return `recipe` with `split`, `time` and `group` resolved, and each row's group and time."""
    group, time = shard.get_column_name(recipe.group), shard.get_column_name(recipe.time)
    groups, times, targets = None, None, encoding.find_target_columns(shard.header)
    for setting, name in ("group", group), ("time", time):
        message = f"{format_option(setting, name)} must name a column other than the target."
        require(name not in targets, message)
    if group is not None:
        hashes = _map_tables(shard, lambda table: hash_columns(table, [group], True))
        groups, _ = pd.factorize(hashes)
    if time is None and recipe.split in (None, "time"):
        time = _find_time_column(shard, encoding)
        problem = f"{format_option('split', 'time')} requires a time column, but no input has dates"
        require(time or not recipe.split, f"{problem}. Name one with {format_option('time')}.")
    if time is not None:
        times = _map_tables(shard, lambda table: _read_times(table, time, encoding))
    keys = SplitKeys(shard.total, None, groups, times)
    if time is None or not (recipe.split or recipe.time or keys.distinct_count >= MIN_TIMES):
        split = recipe.split or "random"
        return replace(recipe, split=split, group=group), replace(keys, times=None)
    return replace(recipe, split="time", time=time, group=group), keys


def add_split_keys(keys: SplitKeys, shard: Shard, encoding: Encoding, recipe: Recipe) -> SplitKeys:
    """Add to `keys` the classes for stratification, and a group for each set of duplicate rows."""
    if encoding.classes:
        keys = replace(keys, classes=_map_tables(shard, encoding.read_targets))
    if keys.groups is None and recipe.split == recipe.hold_out == "random":
        groups, hashes = pd.factorize(_map_tables(shard, lambda t: _hash_rows(t, encoding)))
        if len(hashes) < keys.row_count and not _expect_duplicates(shard, encoding, len(hashes)):
            keys = replace(keys, groups=groups)
    return keys


def draw_large_holdout(shard: Shard, encoding: Encoding, recipe: Recipe, count: int) -> Rows:
    """Sample about `count` validation rows and their duplicates, without indexing all rows."""
    if recipe.split == "random":

        def draw_chunk_rows(chunk: Chunk) -> tuple[Any, Any]:
            hashes = _hash_rows(chunk.table, encoding)
            indices = sample_by_hash(hashes, count / shard.total, recipe.seed)
            return chunk.start + indices, hashes[indices]

        rows, hashes = map(np.concatenate, zip(*shard.map_chunks(draw_chunk_rows), strict=True))
        if len(pd.unique(hashes)) >= max(count / MIN_DISTINCT_ROWS, 2) and len(rows) < 2 * count:
            return rows
    return sample_rows(count, shard.total, recipe.seed)


def hash_inputs_and_targets(table: Table, encoding: Encoding) -> Any:
    """Return the (2, rows) hashes of each row's inputs and of its targets."""
    inputs, targets = _find_input_names(table, encoding), encoding.find_target_columns(table)
    return np.array([hash_columns(table, inputs), hash_columns(table, targets)])


def has_chance_duplicates(shard: Shard, encoding: Encoding) -> bool:
    """Return whether duplicate rows in `shard` are coincidences rather than copied records.

    They are coincidences if many rows have equal targets, and if equal inputs either occur with
    different targets or cover the Cartesian product of their categories. Excluding a row's
    duplicates from its target encoding would then leak its target through the remaining rows.
    """
    fraction = min(_SAMPLE_ROWS / shard.total, 1.0)
    hashes = (hash_inputs_and_targets(chunk.table, encoding) for chunk in shard)
    sampled = (pair[:, sample_by_hash(pair[0], fraction, 0)] for pair in hashes)
    inputs, targets = both = np.hstack(shard.gather_results(lambda: np.hstack(list(sampled))))
    distinct, rows = len(pd.unique(inputs)), len(pd.unique(both.sum(axis=0)))
    columns = encoding.inputs
    sizes = (len(c.categories + c.rare) if c.kind == "category" else math.inf for c in columns)
    grid = math.prod(map(float, sizes))
    has_repeats = 20 * (rows - distinct) > len(inputs) - rows or grid * fraction <= 1.25 * distinct
    counts = np.unique(targets, return_counts=True)[1]
    return bool(has_repeats and 50 * (counts @ counts) >= len(targets) ** 2)


def has_dates(column: Any) -> bool:
    """Return whether `column` is a date column with calendar dates, rather than times of day."""
    return bool(column.kind == "date" and (column.min < 0 or column.max > 1))


def _find_time_column(shard: Shard, encoding: Encoding) -> str | None:
    """Return the name of the date input with the latest mean, or None if there is none.

    That column is more likely to hold an event date than a birth date.
    """
    dates: list[Any] = list(filter(has_dates, encoding.inputs))
    latest = max(dates, key=lambda column: column.fill_value, default=None)
    return latest and encoding.find_input_columns(shard.header)[latest.name]


def _read_times(table: Table, name: str, encoding: Encoding) -> NDArray[Any]:
    """Return each row's time from the column `name`.

    A missing time, or a sentinel such as 9999-12-31, becomes `MISSING_TIME`, which sorts first and
    is not scored.
    """
    cells = table.get_cells(name, encoding.missing_markers)
    column = next((column for column in encoding.inputs if column.name == name), None)
    style, inliers = getattr(column, "date_style", None), getattr(column, "inlier_bounds", None)
    if cells.kind == "date" or (cells.is_text and np.isnan(cells.parsed_numbers).all()):
        values = cells.to_days(table.date_order, encoding.date_order, style)
        values = np.where(values > inliers[1], np.nan, values) if inliers else values
    else:
        values = cells.to_numbers()
    return np.nan_to_num(values.astype(np.float64), nan=MISSING_TIME)


def _expect_duplicates(shard: Shard, encoding: Encoding, distinct_count: int) -> bool:
    """Return whether unseen rows are expected to duplicate training rows as well.

    This is true if `distinct_count` is below `MIN_DISTINCT_ROWS`, if the rows cover the Cartesian
    product of their values, or if they coincide by chance in a target-encoded table.
    """
    if distinct_count < MIN_DISTINCT_ROWS:
        return True
    has_rare = any(column.kind == "category" and column.rare for column in encoding.inputs)
    if has_rare and has_chance_duplicates(shard, encoding):
        return True
    cardinalities = []
    for name in _find_input_names(shard.header, encoding):
        values = _map_tables(shard, lambda table, name=name: pd.unique(hash_columns(table, [name])))
        cardinalities.append(len(pd.unique(values)))
        if cardinalities[-1] > MAX_GRID_LEVELS or math.prod(cardinalities) > 1.25 * distinct_count:
            return False
    return True


def _hash_rows(table: Table, encoding: Encoding) -> NDArray[np.uint64]:
    names = _find_input_names(table, encoding) + encoding.find_target_columns(table)
    return hash_columns(table, names)


def _find_input_names(table: Table, encoding: Encoding) -> list[str]:
    sources = encoding.find_input_columns(table)
    return [sources[column.name] for column in encoding.inputs]


def hash_columns(table: Table, names: Sequence[Any], casefold: bool = False) -> NDArray[np.uint64]:
    """Return a uint64 hash of each row's cells in the columns `names` of `table`.

    If `casefold` is true, text is normalized with `normalize_label` before it is hashed.
    """
    hashes = np.zeros(len(table), np.uint64)
    for cells in map(table.get_cells, names):
        if cells.is_text:
            labels = list(map(normalize_label if casefold else str, cells.get_labels()))
            hashes ^= pd.util.hash_array(np.array(labels, object))[cells.codes]
        else:
            hashes ^= np.add(cells.get_stored_numbers(), 0.0, dtype=np.float64).view(np.uint64)
        hashes ^= hashes >> np.uint64(29)
        hashes *= MULTIPLIER
    return hashes


def _map_tables(shard: Shard, function: Callable[..., NDArray[Any]]) -> NDArray[Any]:
    """Apply `function` to each chunk's table in `shard`, and concatenate the results.

    The result covers the rows of all MPI processes, in row order.
    """
    return np.concatenate(shard.map_chunks(lambda chunk: function(chunk.table)))
