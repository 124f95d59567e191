"""Seeded, stratified validation splits and cross-validation folds, for arrays and tables."""

from bisect import bisect_left
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from bpgpu.backends.protocol import Array, Rows, Split
from bpgpu.config.checks import require_number, require_seed
from bpgpu.config.settings import HOLD_OUT_POSITIONS
from bpgpu.errors import InputError, format_option, require, require_choice
from bpgpu.optim.shuffle import compute_epoch_keys, permute_indices, permute_uint64

MISSING_TIME = np.finfo(np.float64).min
"""The sentinel time of a row whose time is missing."""
_GROUP_STRIDE = 4
"""A fold uses one in this many groups for validation, if groups span both sides of a time split."""


@dataclass(frozen=True)
class HoldOut:
    """A request to hold out a fraction of the samples for validation.

    Parameters
    ----------
    fraction : float, default 0.2
        Fraction of the samples to hold out, strictly between 0 and 1.
    where : {"random", "first", "last"}, default "random"
        Which samples to hold out. A random split is stratified by class.
    seed : int, optional
        Seed of a random split. By default, the seed of the network.

    Raises
    ------
    InputError
        If a parameter is invalid.

    Examples
    --------
    >>> import bpgpu
    >>> inputs = [[i / 10] for i in range(10)]
    >>> network, validation = bpgpu.Network([1, 1], seed=0), bpgpu.HoldOut(0.3, "last")
    >>> result = bpgpu.train(network, inputs, inputs, epochs=5, validation=validation)
    >>> result.validation_rms is not None
    True
    """

    fraction: float = 0.2
    where: str = "random"
    seed: int | None = None

    def __post_init__(self) -> None:
        require_number("HoldOut.fraction", self.fraction, 0, 1, "()")
        require_choice("HoldOut.where", self.where, HOLD_OUT_POSITIONS)
        require_seed("seed", self.seed or 0)

    def split_rows(self, count: int, classes: np.ndarray | None = None) -> tuple[Rows, Rows]:
        """Return the sorted training and validation indices for `count` rows.

        A random split is stratified by the (count,) labels in `classes`. Every class keeps at least
        one training row.
        """
        size = min(int(count * self.fraction + 0.5), count - 1)
        problem = f"{count} rows are too few for a validation fraction of {self.fraction:g}"
        message = f"{problem}: at least 4 rows, and 1 validation row, are required."
        require(size >= 1 and count > 3, message)
        if self.where != "random":
            return self._split_contiguously(count, size, classes)
        rng = np.random.default_rng(self.seed)
        order = _shuffle_by_class(count, rng, classes)
        if classes is not None:
            # The first row of each class is excluded, so that it stays in training.
            ordered = np.asarray(classes)[order]
            order = order[1:][ordered[1:] == ordered[:-1]]
            size = min(size, len(order))
            require(size >= 1, f"{problem}: no class has more than 1 row.")
        mask = np.zeros(count, bool)
        # Systematic sampling of the rows sorted by class stratifies the split.
        mask[order[(np.arange(size) * len(order) + rng.integers(len(order))) // size]] = True
        return np.flatnonzero(~mask), np.flatnonzero(mask)

    def _split_contiguously(self, count: int, size: int, classes: Array) -> tuple[range, range]:
        training, validation = range(count - size), range(count - size, count)
        if self.where == "first":
            training, validation = range(size, count), range(size)
        rows = slice(training.start, training.stop)
        if classes is not None and len(np.unique(classes[rows])) < len(np.unique(classes)):
            problem = (
                f"Using the {self.where} {size} rows for validation removes a class from training"
            )
            raise InputError(f"{problem}. Use a random validation split instead.")
        return training, validation


@dataclass(frozen=True, eq=False)
class SplitKeys:
    """The class labels, groups and times of a table's rows, which constrain its splits.

    `groups` are numbered from 0 in order of first appearance.
    """

    row_count: int
    classes: np.ndarray | None = None
    groups: np.ndarray | None = None
    times: np.ndarray | None = None

    @cached_property
    def distinct_count(self) -> int:
        """The number of distinct times, groups or rows, which a split cannot subdivide."""
        if self.times is not None:
            return len(np.unique(self.times))
        return self.row_count if self.groups is None else int(self.groups.max()) + 1

    def make_folds(self, folds: int, seed: int | None) -> list[Split]:
        """Return `folds` cross-validation splits.

        With `times`, the validation sets are consecutive blocks of the later half, latest first,
        and each fold trains on earlier rows only. Otherwise every row is in exactly one validation
        set.
        """
        count = self.distinct_count
        if self.times is not None:
            message = f"folds must be below the number of distinct times ({count}), got {folds}."
            require(count > folds, message)
            starts = self._find_time_boundaries(0.5 + 0.5 * np.arange(folds) / folds)
            block = np.searchsorted(starts, self.times, "right")
            return [self._separate_groups(block < k, block == k, k) for k in range(folds, 0, -1)]
        noun = "rows" if self.groups is None else "groups"
        require(
            count >= folds, f"folds must be at most the number of {noun} ({count}), got {folds}."
        )
        fold = assign_folds(count, folds, seed, self._get_strata())
        fold = fold if self.groups is None else fold[self.groups]
        return [Split(np.flatnonzero(fold != k), np.flatnonzero(fold == k)) for k in range(folds)]

    def split_by_time(self, fraction: float) -> Split:
        """Return a split whose validation rows are the latest `fraction` of the rows."""
        later = self.times >= self._find_time_boundaries(np.array([1 - fraction]))
        return self._separate_groups(~later, later, 0)

    def select_validation_rows(self, request: HoldOut) -> Rows:
        """Return the sorted validation indices for `request`. With `times`, they are the latest."""
        if self.times is not None:
            return self.split_by_time(request.fraction).validation
        if self.groups is None:
            return request.split_rows(self.row_count, self.classes)[1]
        count = self.distinct_count
        if count <= 3 or count * request.fraction < 0.5:
            problem = (
                f"{count} groups are too few for a validation fraction of {request.fraction:g}"
            )
            raise InputError(f"{problem}: at least 4 groups, and 1 validation group, are required.")
        selected = request.split_rows(count, self._get_strata())[1]
        return np.flatnonzero(np.isin(self.groups, selected))

    def _separate_groups(self, earlier: np.ndarray, later: np.ndarray, fold: int) -> Split:
        """Build a split from the masks `earlier` and `later` with no group on both sides.

        A group that occurs on both sides keeps only its earlier rows. If that leaves few later
        rows, some such groups, rotated by `fold`, keep only their later rows instead.
        """
        if self.groups is not None:
            trained = np.unique(self.groups[earlier])
            overlaps = np.isin(self.groups[later], trained)
            if overlaps.mean() > 1 - 1 / _GROUP_STRIDE and len(trained) > 1:
                shared = np.unique(self.groups[later][overlaps])
                step = min(_GROUP_STRIDE, len(shared))
                trained = np.setdiff1d(trained, shared[fold % step :: step])
            is_trained = np.isin(self.groups, trained)
            earlier, later = earlier & is_trained, later & ~is_trained
            if not later.any():
                advice = f"Omit {format_option('group')}, or use {format_option('split', 'random')}"
                problem = "A time split requires at least 2 distinct values in the group column"
                raise InputError(f"{problem}, got 1. {advice}.")
        return Split(np.flatnonzero(earlier), np.flatnonzero(later))

    def _find_time_boundaries(self, quantiles: np.ndarray) -> np.ndarray:
        """Return distinct times near the `quantiles` of the known times, never the earliest one."""
        times: Any = self.times
        distinct, steps = np.unique(times), np.arange(len(quantiles))
        requirement = "A time split requires at least 2 distinct values in the time column"
        require(len(distinct) > 1, f"{requirement}, got {len(distinct)}.")
        boundaries = np.quantile(times[times > MISSING_TIME], quantiles, method="higher")
        ranks = np.searchsorted(distinct, boundaries) - steps
        return distinct[np.maximum.accumulate(ranks).clip(1, len(distinct) - len(steps)) + steps]

    def _get_strata(self) -> np.ndarray | None:
        if self.classes is None or self.groups is None:
            return self.classes
        return self.classes[np.unique(self.groups, return_index=True)[1]]


def sample_by_hash(hashes: np.ndarray, fraction: float, seed: int | None) -> np.ndarray:
    """Return the indices of about `fraction` of `hashes`.

    The choice depends only on the hash and `seed`, so equal hashes agree across chunks.
    """
    key = compute_epoch_keys(np.array([seed], np.uint64), 2**62)
    return np.flatnonzero(permute_uint64(hashes, key) < fraction * 2**64)


def sample_rows(count: int, population: int, seed: int | None) -> Rows:
    """Sample `count` distinct, sorted indices below `population`, in O(`count`) memory."""
    key = compute_epoch_keys(np.array([seed], np.uint64), 2**62)[0]
    return np.sort(permute_indices(np.arange(count), population, key))


def to_local_rows(rows: Rows, start: int, count: int) -> Rows:
    """Return the sorted `rows` that lie in [`start`, `start` + `count`), relative to `start`."""
    low, high = bisect_left(rows, start), bisect_left(rows, start + count)
    if isinstance(rows, range):
        return range(rows.start + low - start, rows.start + high - start)
    return rows[low:high] - start


def assign_folds(count: int, folds: int, seed: int | None, classes: Array = None) -> np.ndarray:
    """Return a fold index per row. Fold sizes differ by at most 1, overall and per class."""
    require(folds >= 2, f"folds must be at least 2, got {folds}.")
    require(count >= folds, f"folds must be at most the number of rows ({count}), got {folds}.")
    fold = np.empty(count, np.int32)
    fold[_shuffle_by_class(count, np.random.default_rng(seed), classes)] = np.arange(count) % folds
    return fold


def _shuffle_by_class(count: int, rng: np.random.Generator, classes: Array | None) -> np.ndarray:
    order = rng.permutation(count)
    if classes is None:
        return order
    require(len(classes) == count, f"classes must have {count} labels, got {len(classes)}.")
    return order[np.argsort(np.asarray(classes)[order], kind="stable")]
