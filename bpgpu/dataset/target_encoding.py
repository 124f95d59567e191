"""Target encoding (Micci-Barreca, 2001) for columns with too many categories for one-hot encoding.

A category's codes are its mean targets, shrunk towards the global mean, and its row count. To
prevent target leakage, rows are divided into partitions and into ordered stages (training rows,
then validation rows). A row's codes are computed from the other partitions, and never from a later
stage. With random folds, each fold is a partition, and the network validated on a fold trains on
codes computed without it. A category that keeps a one-hot feature has only its count: from the
category and its leave-out mean, a network could recover the targets that were left out.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from bpgpu.backends.protocol import Rows, Split
from bpgpu.config import limits
from bpgpu.data.encoding import Encoding
from bpgpu.data.encoding.columns import CategoryColumn
from bpgpu.data.encoding.input_encoder import get_category_indices
from bpgpu.dataset.shard import Chunk, Shard
from bpgpu.dataset.split_keys import has_chance_duplicates, hash_inputs_and_targets
from bpgpu.network.activations import Floats
from bpgpu.runtime.data_warnings import DataWarnings
from bpgpu.training.splits import SplitKeys

PARTITIONS, MAX_MEANS = 10, 8
COMMON_FRACTION = 0.01
"""The minimum fraction of the rows for a category to keep its own one-hot feature."""
PRIOR_ROWS = 0.25, 100.0
"""The minimum and maximum weight, in rows, of the global mean in a category's mean."""
MIN_CATEGORY_ROWS = 3
"""The minimum row count of a target-encoded category.

A rarer category is encoded as unseen, because its mean would disclose individual targets.
"""
CODES_VERSION = 2
"""The version of the target encoding algorithm.

A checkpoint stores it, so that a resumed fit computes identical codes. Version 1 ignored the folds
and kept every category's statistics.
"""
_COUNT, _SQUARED_WEIGHT, _WEIGHT, _TARGETS = 0, 1, 2, slice(3, None)
"""Indices into the last axis of the sums. `_TARGETS` are weighted."""


def add_code_features(encoding: Encoding) -> Encoding:
    """Add zeroed code features to each column whose rare categories would share one feature."""
    inputs, start, code_count = [], 0, create_projection(encoding).shape[1] + 1
    for column in encoding.inputs:
        if column.kind == "category" and column.rare:
            column = _add_codes(column, code_count)
        inputs.append(replace(column, start=start))
        start += column.width
    limits.require_limit("input features", start, limits.MAX_UNITS)
    return replace(encoding, inputs=tuple(inputs))


class TargetEncoder:
    """Computes target encodings from each category's sums by stage and partition.

    The sums cover the rows of all MPI processes.
    """

    def __init__(
        self,
        shard: Shard,
        encoding: Encoding,
        keys: SplitKeys,
        holdout: Rows,
        folds: list[Split],
        version: int = CODES_VERSION,
    ) -> None:
        """Accumulate the category sums of `shard` for each target-encoded column of `encoding`.

        `keys.groups` must hold only the user's groups, and not the groups of duplicate rows.
        """
        self._is_current = version == CODES_VERSION
        self._encoding, self._keys, self._holdout = encoding, keys, holdout
        self._columns = [c for c in encoding.inputs if c.kind == "category" and c.codes]
        if not self._columns:
            return
        times, self._projection = keys.times, create_projection(encoding)
        self._starts = [] if times is None else sorted(times[f.validation].min() for f in folds)
        self._row_folds = None
        if folds and times is None and self._is_current:
            self._row_folds = np.zeros(shard.total, np.intp)
            for index, fold in enumerate(folds):
                self._row_folds[fold.validation] = index
        self._compute_codes = _compute_safe_codes if self._is_current else _compute_all_codes
        self._by_row = keys.groups is None and has_chance_duplicates(shard, encoding)
        self._row_offset, self._categories = shard.offset, list[Any]()
        sums, totals = self._accumulate_sums(shard)
        # Standardize the targets by the first stage, and normalize its weights to a mean of 1.
        rows, weight = totals[_COUNT], totals[_WEIGHT]
        mean, square = totals[_TARGETS].reshape(2, -1) / weight
        deviation = np.sqrt(np.maximum(square - mean**2, 0))
        self._sums, self._priors = sums, []
        for column, array in zip(self._columns, sums, strict=True):
            array[..., _TARGETS] -= array[..., _WEIGHT, None] * mean
            array[..., _TARGETS] /= np.where(deviation > 0, deviation, np.inf)
            array[..., _WEIGHT:] *= rows / weight
            array[..., _SQUARED_WEIGHT] *= (rows / weight) ** 2
            array[:, :, : len(column.categories), _COUNT + 1 :] = 0
            array[:, :, len(column.categories) : column.unseen_index + 1] = 0
            self._priors.append(_estimate_prior(array[0].sum(axis=0)))
        self._tables = list(map(self._compute_codes, map(_sum_complement, sums), self._priors))

    @property
    def varies_by_fold(self) -> bool:
        """Whether the codes of the training rows differ by fold, and require `exclude_folds`."""
        return bool(self._columns) and self._row_folds is not None

    def build_encoding(self, exclude_holdout: bool) -> Encoding:
        """Return the encoding for inference, with the codes of every category.

        With `exclude_holdout`, only the first stage is used. A category keeps its existing codes if
        they were computed from more rows.
        """
        inputs = {column.name: column for column in self._encoding.inputs}
        for index, column in enumerate(self._columns):
            sums = self._sums[index][: 1 if exclude_holdout else None].sum(axis=0)
            new = self._compute_codes(sums.sum(axis=0), self._priors[index])
            old = column.feature_table[:, column.unseen_index :]
            if self._is_current:
                # Rows that are all in one partition may be one group, or duplicates of one row.
                new[np.count_nonzero(sums[..., _COUNT], axis=0) < 2] = 0
                old = old * (old[:, -1:] > _encode_counts(MIN_CATEGORY_ROWS - 0.5))
            codes = np.where(new[:, -1:] >= old[:, -1:], new, old)
            inputs[column.name] = replace(column, codes=tuple(map(tuple, codes.T.tolist())))
        return replace(self._encoding, inputs=tuple(inputs.values()))

    def write_codes(self, chunk: Chunk, samples: Any) -> None:
        """Write the codes of the rows of `chunk` into the encoded inputs `samples`.

        A row's codes are computed without that row's target.
        """
        if self._columns:
            (stages, parts), categories = self._assign_partitions(chunk), self._get_indices(chunk)
            for column, table, indices in zip(self._columns, self._tables, categories, strict=True):
                codes = table[np.maximum(stages - 1, 0), parts, indices]
                samples[:, column.start + column.unseen_index : column.slice.stop] = codes

    def exclude_folds(self, inputs: Any, rows: Any, fold_indices: Sequence[int]) -> None:
        """Overwrite the codes in `inputs` with codes computed without the folds `fold_indices`.

        `inputs` are the samples of the local row indices `rows`.
        """
        assert self._row_folds is not None
        parts = self._row_folds[self._row_offset + rows]
        categories = np.concatenate(self._categories, axis=1)[:, rows]
        for index, column in enumerate(self._columns):
            remaining, prior, ids = self._sums[index].copy(), self._priors[index], categories[index]
            remaining[:, list(fold_indices)] = 0
            codes = _compute_safe_codes(_sum_complement(remaining)[0, parts, ids], prior)
            inputs[:, column.start + column.unseen_index : column.slice.stop] = codes

    def _accumulate_sums(self, shard: Shard) -> tuple[list[Floats], Floats]:
        """Return each column's (stages, partitions, categories, terms) sums, and their totals.

        The totals cover the first stage. They hold the same terms, followed by the weighted squared
        targets.
        """
        stages = 1 + (len(self._starts) or bool(len(self._holdout)))
        means = self._projection.shape[1]
        sizes = [len(column.feature_table) for column in self._columns]
        sums = [np.zeros((stages, PARTITIONS, size, 3 + means)) for size in sizes]
        totals = np.zeros(3 + 2 * means)
        with shard.ranks.propagate_errors():
            for chunk in shard:
                targets = self._encoding.encode_targets(chunk.table, np.float64) @ self._projection
                ones, positions = np.ones(len(targets)), self._assign_partitions(chunk)
                weights = ones if chunk.weights is None else chunk.weights
                terms = np.column_stack([ones, weights**2, weights, weights[:, None] * targets])
                totals += (positions[0] == 0) @ np.hstack([terms, terms[:, _TARGETS] * targets])
                categories = np.array(self._get_indices(chunk), np.int32)
                if self.varies_by_fold:
                    self._categories.append(categories)
                for indices, array in zip(categories, sums, strict=True):
                    flat = np.ravel_multi_index((*positions, indices), array.shape[:3])
                    for index, term in enumerate(terms.T):
                        np.add.at(array.reshape(-1, 3 + means)[:, index], flat, term)
        return list(map(shard.ranks.allreduce, sums)), shard.ranks.allreduce(totals)

    def _assign_partitions(self, chunk: Chunk) -> tuple[Any, Any]:
        """Return the stage and the partition of each row of `chunk`.

        The rows of a group, or duplicate rows, share a partition.
        """
        rows, keys = np.arange(chunk.start, chunk.start + len(chunk.table)), self._keys
        stages = np.zeros(len(rows), np.intp)
        if self._row_folds is not None:
            return stages, self._row_folds[rows]
        if keys.times is not None:
            stages = np.searchsorted(self._starts, keys.times[rows], "right")
        stages[chunk.split_rows(self._holdout)[1]] = 1
        units = rows if keys.groups is None else keys.groups[rows]
        if keys.groups is None and not self._by_row:
            units = hash_inputs_and_targets(chunk.table, self._encoding).sum(axis=0)
        return stages, (pd.util.hash_array(units) % np.uint64(PARTITIONS)).astype(np.intp)

    def _get_indices(self, chunk: Chunk) -> list[Any]:
        """Return the category index of each row of `chunk`, for each target-encoded column."""
        names = self._encoding.find_input_columns(chunk.table)
        get_cells, markers = chunk.table.get_cells, self._encoding.missing_markers
        pairs = ((column, get_cells(names[column.name], markers)) for column in self._columns)
        return [get_category_indices(column, cells, DataWarnings()) for column, cells in pairs]


def _add_codes(column: CategoryColumn, code_count: int) -> CategoryColumn:
    """Return `column` with `code_count` zeroed codes.

    An unseen category is then encoded as a rare category with a row count of 0.
    """
    fractions = dict(zip(column.categories, column.fallback, strict=False))
    threshold = min(COMMON_FRACTION, max(fractions.values()))
    common = tuple(category for category, fraction in fractions.items() if fraction >= threshold)
    common = common if threshold == COMMON_FRACTION else common[:1]
    rare = tuple(sorted({*column.categories, *column.rare} - set(common)))
    fallback = (column.off,) * len(common) + (column.on,) + (column.off,) * column.has_missing_flag
    codes = ((0.0,) * (len(fallback) + 1 + len(rare)),) * code_count
    return replace(column, categories=common, rare=rare, fallback=fallback, codes=codes)


def create_projection(encoding: Encoding) -> Floats:
    """Return the (outputs, means) matrix that projects the targets before they are averaged.

    It selects one output for two classes, and is a random projection for over `MAX_MEANS` outputs.
    """
    count = encoding.output_count
    if count > MAX_MEANS:
        hashes = pd.util.hash_array(np.arange(count * MAX_MEANS))
        return hashes.reshape(count, MAX_MEANS) / 2.0**63 - 1
    return np.eye(count)[:, int(len(encoding.classes) == 2) :]


def _sum_complement(sums: Floats) -> Floats:
    """Return, for each stage and partition, the sums of the other partitions up to that stage."""
    cumulative = sums[: max(len(sums) - 1, 1)].cumsum(axis=0)
    return cumulative.sum(axis=1, keepdims=True) - cumulative


def _compute_all_codes(sums: Floats, prior: Floats) -> Floats:
    """Return the shrunk means followed by the log count, each with a standard deviation near 1.

    They are rounded, because a checkpoint's fingerprint of the samples must not depend on BLAS.
    """
    counts, weights = sums[..., _COUNT, None], sums[..., _WEIGHT, None]
    means = 2 * sums[..., _TARGETS] / (weights + prior)
    return np.concatenate([means, _encode_counts(counts)], axis=-1).round(6)


def _compute_safe_codes(sums: Floats, prior: Floats) -> Floats:
    """Return the codes for `sums` and `prior`, with unreliable ones set to 0.

    A code is unreliable if it is estimated from fewer than `MIN_CATEGORY_ROWS` effective rows.
    """
    codes, weights = _compute_all_codes(sums, prior), sums[..., _WEIGHT, None]
    # Kish's effective sample size: one heavily weighted row would otherwise be the mean.
    codes[..., :-1] *= weights**2 > (MIN_CATEGORY_ROWS - 0.99) * sums[..., _SQUARED_WEIGHT, None]
    return np.where(sums[..., _COUNT, None] >= MIN_CATEGORY_ROWS, codes, 0) + 0.0


def _encode_counts(counts: Any) -> Any:
    return np.log1p(counts) / 2


def _estimate_prior(sums: Floats) -> Floats:
    """Estimate the within-category to between-category variance ratio by the method of moments."""
    rows, _, weights, targets = np.split(sums[sums[:, _WEIGHT] > 0], [1, 2, 3], axis=1)
    chance = (weights / rows).sum()
    between = ((targets**2 / weights).sum(axis=0) - chance) / max(weights.sum() - chance, 1)
    return (1 / between.clip(1e-9) - 1).clip(*PRIOR_ROWS)
