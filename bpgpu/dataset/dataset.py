"""Encoding of a table into samples, with its validation splits and sample weights.

The result does not depend on how the table is divided into chunks or among MPI processes.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np

from bpgpu.backends.mpi import Ranks
from bpgpu.backends.protocol import PRECISIONS, Dataset, Rows, Split
from bpgpu.config.settings import Recipe
from bpgpu.data.encoding import Encoding
from bpgpu.data.encoding.scaling import ONE_HOT_SCALINGS
from bpgpu.data.names import Lookup
from bpgpu.dataset.shard import Shard
from bpgpu.dataset.split_keys import add_split_keys, draw_large_holdout, resolve_split
from bpgpu.dataset.target_encoding import CODES_VERSION, TargetEncoder, add_code_features
from bpgpu.dataset.target_outliers import ClippedTarget, clip_target_outliers
from bpgpu.errors import InputError, format_count, format_names, format_option, quote_value, require
from bpgpu.inference.arrays import iter_row_chunks
from bpgpu.runtime.data_warnings import DataWarnings
from bpgpu.runtime.memory import allocate_array, fits_in_memory
from bpgpu.training.fingerprint import compute_validation_digest
from bpgpu.training.splits import HoldOut, SplitKeys, to_local_rows

MIN_VALIDATED_ROWS = 50
"""The minimum row count for a default validation split. Smaller tables train on all rows."""
MAX_FOLDED_ROWS = 200_000
"""The maximum row count for per-member validation folds.

On a larger table, all members share one validation set, and no index of all rows is built.
"""
VALIDATION_ROWS = 20_000
FOLDS, TIME_FOLDS = 10, 4
DEFAULT_FRACTION = 0.1
SAMPLE_ROWS, SAMPLE_VALUES, MAX_AXES = 20_000, 1 << 23, 1200
"""The size limits of a `RowSample`.

With more than `MAX_AXES` inputs, it has at most `MAX_AXES` rows, because the cost of its
eigendecomposition is cubic in the smaller dimension.
"""

log = logging.getLogger(__name__)


class RowSample(NamedTuple):
    """Evenly spaced rows of a dataset. `is_training` has shape (rows, splits)."""

    inputs: Any
    targets: Any
    weights: Any
    is_training: Any


@dataclass(frozen=True, eq=False)
class FitData:
    """This process's encoded samples and splits, with the MPI collectives that combine them.

    The first `row_count` samples are from the table, and any others are the user's validation data.
    Member m uses `splits[m % len(splits)]`.
    """

    encoding: Encoding
    samples: Dataset
    splits: list[Split]
    row_count: int
    total: int
    """The number of usable rows of the table, over all processes."""
    recipe: Recipe
    """The requested settings, with `split`, `time` and `group` resolved."""
    class_factors: tuple[float, ...]
    """The factor applied to the sample weights of each class, or () without class weights."""
    has_holdout: bool
    """Whether any rows of the table are validation rows."""
    is_validated: bool
    """Whether there are validation rows, from the table or from the user."""
    ranks: Ranks
    fold_encoder: TargetEncoder | None
    """The target encoder if its codes differ by split, else None.

    If it is set, `samples` holds the codes that each row has as a validation row, and `get_rows`
    returns the codes for training.
    """
    validation_start: float | None
    """The earliest time of the table's validation rows, or None if there is no time column."""
    last_time: float | None
    """The latest time of the table's rows, or None if there is no time column."""
    clipped: tuple[ClippedTarget, ...]

    @property
    def is_time_split(self) -> bool:
        """Whether the validation rows are the latest rows of the table."""
        return self.has_holdout and self.recipe.split == "time"

    def get_rows(self, rows: Rows, held_out: Sequence[Split] = ()) -> tuple[Any, Any, Any]:
        """Return copies of the inputs, targets and weights (1 by default) of `rows`.

        The inputs are target-encoded without the validation rows of the splits `held_out`.
        """
        indices = np.asarray(rows, np.intp)
        inputs, targets, *weights = (array[indices] for array in self.samples.arrays)
        fold_indices = [index for index, split in enumerate(self.splits) if split in held_out]
        if self.fold_encoder and fold_indices:
            self.fold_encoder.exclude_folds(inputs, indices, fold_indices)
        return inputs, targets, weights[0] if weights else np.ones(len(indices))

    def sample_rows(self, splits: Sequence[Split], held_out: Sequence[Split] = ()) -> RowSample:
        """Return evenly spaced rows of all processes, with a training mask for each of `splits`.

        The result is identical on every process. `held_out` is as for `get_rows`.
        """
        input_count, output_count = self.samples.inputs.shape[1], self.samples.targets.shape[1]
        limit = min(SAMPLE_ROWS, max(256, SAMPLE_VALUES // max(input_count, 32 * output_count)))
        limit = min(limit, MAX_AXES) if input_count > MAX_AXES else limit
        rows = np.arange(0, self.row_count, -(-self.total // limit))
        is_training = np.zeros((len(rows), len(splits)), bool)
        for index, split in enumerate(splits):
            is_training[:, index] = _mask_rows(rows, split.training)
        return RowSample(*self.gather_rows(*self.get_rows(rows, held_out), is_training))

    def allgather[T](self, value: T) -> list[T]:
        """Return `value` from every MPI process, in process order."""
        return self.ranks.allgather(value)

    def broadcast[T](self, value: T) -> T:
        """Return `value` from the first MPI process."""
        return cast(T, self.ranks.broadcast(value))

    def gather_rows(self, *arrays: Any) -> list[Any]:
        """Concatenate each of the `arrays` across the MPI processes."""
        return [np.concatenate(parts) for parts in zip(*self.allgather(arrays), strict=True)]

    def compute_validation_digest(self) -> str:
        """Return a digest of each split's validation rows, or "" if the table has none."""
        arguments = self.samples, self.splits, self.ranks
        return compute_validation_digest(*arguments) if self.has_holdout else ""


def _mask_rows(rows: Any, others: Rows) -> Any:
    if isinstance(others, range):
        return (others.start <= rows) & (rows < others.stop)
    return np.isin(rows, others)


def encode_dataset(
    shard: Shard,
    recipe: Recipe,
    budget: int | None,
    encoding: Encoding | None = None,
    validation_source: Any = None,
    warn: bool = True,
    refit: bool = False,
    codes_version: int = CODES_VERSION,
) -> FitData:
    """Encode and split the rows of `shard`, within `budget` bytes of memory.

    An encoding is fitted if `encoding` is None. If `refit` is true, `encoding` is refitted on
    `shard`, but keeps its class labels.
    """
    is_new = encoding is None
    encoding = encoding or Encoding.from_summary(shard.compute_summary())
    is_explicit = bool(recipe.validation) or recipe.hold_out != "random"
    extra, holdout, folds = None, range(0), []
    recipe, keys = resolve_split(shard, encoding, recipe)
    if validation_source is not None:
        key = "validation" if recipe.validation else "hold_out"
        option = format_option(key, getattr(recipe, key))
        require(not is_explicit, f"Pass either separate validation data or {option}, not both.")
        communicator = shard.ranks.communicator
        extra = Shard(validation_source, encoding, shard.options, None, budget, communicator)
    elif is_explicit or (recipe.validation is None and shard.total > MAX_FOLDED_ROWS):
        if keys.times is None or keys.groups is None:
            holdout = _select_holdout(shard, encoding, recipe, keys, is_explicit)
        else:
            folds = [keys.split_by_time(recipe.validation or DEFAULT_FRACTION)]
    elif recipe.validation is None and shard.total < MIN_VALIDATED_ROWS:
        level, rows = logging.WARNING if warn else logging.DEBUG, format_count(shard.total, "row")
        message = "%s: too few for a validation split (minimum %d), so overfitting is not detected."
        log.log(level, message, rows, MIN_VALIDATED_ROWS)
    elif recipe.validation is None:
        split_keys = add_split_keys(keys, shard, encoding, recipe)
        count, key = split_keys.distinct_count, "time" if recipe.time else "group"
        option = format_option(key, recipe.time or recipe.group)
        problem = f"{option} must have at least 2 distinct values for a validation split"
        require(count > 1, f"{problem}, got {count}. Set {key} to another column, or omit it.")
        fold_count = min(FOLDS, count) if split_keys.times is None else min(TIME_FOLDS, count - 1)
        folds = split_keys.make_folds(fold_count, recipe.seed)
    option = format_option("validation", recipe.validation or DEFAULT_FRACTION)
    remaining = shard.total - len(holdout)
    problem = f"{option} must leave at least 2 training rows, got {remaining} of {shard.total:,}"
    require(not len(holdout) or remaining > 1, f"{problem}. Lower the validation fraction.")
    is_excluded = is_explicit and recipe.split != "time"
    if refit or (is_excluded and is_new):
        summary = shard.compute_summary(holdout if is_excluded else range(0))
        refitted = Encoding.from_summary(summary)
        encoding = replace(refitted, targets=encoding.targets) if encoding.classes else refitted
    is_plain = recipe.classic or shard.options.input_scaling in ONE_HOT_SCALINGS
    if (is_new or refit) and not is_plain:
        encoding = add_code_features(encoding)
    encoder = TargetEncoder(shard, encoding, keys, holdout, folds, codes_version)
    encoding = encoder.build_encoding(is_excluded)

    if recipe.threshold is not None:
        is_tuned = isinstance(recipe.threshold, str)
        encoding = encoding.with_threshold(0.5 if is_tuned else float(recipe.threshold))
        if is_tuned and not (extra or folds or len(holdout)):
            problem = f"{format_option('threshold', recipe.threshold)} requires validation rows"
            raise InputError(f"{problem}. Pass a number, or set {format_option('validation')}.")

    weighted = shard.is_weighted or bool(recipe.class_weights)
    count = shard.row_count + (extra.row_count if extra else 0)
    warnings = DataWarnings()
    with shard.ranks.propagate_errors():
        samples = _allocate_samples(count, encoding, PRECISIONS[recipe.precision], weighted, budget)
        training = _encode_shard(shard, encoding, holdout, samples, 0, warnings, encoder)
        if extra:
            _encode_shard(extra, encoding, range(0), samples, shard.row_count, warnings)
    if warn:
        DataWarnings.merge(shard.ranks.allgather(warnings)).emit()
    shards = [shard, extra] if extra else [shard]
    encoding, clipped = clip_target_outliers(encoding, samples, shards, warn)
    factors = _apply_class_weights(samples, shard, encoding, recipe.class_weights)
    to_local = partial(to_local_rows, start=shard.offset, count=shard.row_count)
    splits = [Split(to_local(fold.training), to_local(fold.validation)) for fold in folds]
    splits = splits or [Split(range(training), range(training, count))]
    has_holdout, start, last_time = bool(folds or len(holdout)), None, None
    if keys.times is not None:
        validation_rows = [fold.validation for fold in folds] or [holdout]
        start = min(keys.times[rows].min(initial=np.inf) for rows in validation_rows)
        last_time = float(keys.times.max())
    counts, flags = (shard.row_count, shard.total), (has_holdout, has_holdout or bool(extra))
    state: Any = shard.ranks, encoder if encoder.varies_by_fold else None, start, last_time, clipped
    return FitData(encoding, samples, splits, *counts, recipe, factors, *flags, *state)


def _select_holdout(
    shard: Shard, encoding: Encoding, recipe: Recipe, keys: SplitKeys, is_explicit: bool
) -> Any:
    """Return the sorted indices of the validation rows that all members share."""
    total, fraction = shard.total, recipe.validation or DEFAULT_FRACTION
    if total <= MAX_FOLDED_ROWS:
        keys = add_split_keys(keys, shard, encoding, recipe)
    elif recipe.hold_out == "random" and keys.groups is None and keys.times is None:
        count = min(max(round(total * fraction), 1), total - 1) if is_explicit else VALIDATION_ROWS
        return draw_large_holdout(shard, encoding, recipe, count)
    elif not is_explicit:
        fraction = max(fraction, 1 / keys.distinct_count)
    return keys.select_validation_rows(HoldOut(fraction, recipe.hold_out, recipe.seed))


def _allocate_samples(
    count: int, encoding: Encoding, dtype: Any, weighted: bool, budget: int | None
) -> Dataset:
    shapes = [(count, encoding.input_count), (count, encoding.output_count), (count,)]
    size = count * (encoding.input_count + encoding.output_count) * np.dtype(dtype).itemsize
    in_memory = fits_in_memory(size, budget)
    if not in_memory:
        log.info("The samples (%.2g GiB) are streamed from a temporary file.", size / 2**30)
    return Dataset(*(allocate_array(shape, dtype, in_memory) for shape in shapes[: 2 + weighted]))


def _encode_shard(
    shard: Shard,
    encoding: Encoding,
    holdout: Rows,
    samples: Dataset,
    start: int,
    warnings: DataWarnings,
    encoder: TargetEncoder | None = None,
) -> int:
    """Encode `shard` into `samples` from row `start`, and return its training row count.

    The validation rows `holdout` are written after the training rows.
    """
    training_count = shard.row_count - len(to_local_rows(holdout, shard.offset, shard.row_count))
    offsets, dtype = [start, start + training_count], samples.inputs.dtype
    for chunk in shard:
        targets = encoding.encode_targets(chunk.table, dtype)
        if encoding.classes and np.count_nonzero(targets > 0.5) < len(targets):
            location = chunk.table.format_location(int(targets.max(axis=1).argmin()))
            classes = format_names(encoding.classes)
            raise InputError(f"The target in {location} is not one of the classes {classes}.")
        weights = np.ones(len(targets), dtype) if chunk.weights is None else chunk.weights
        values = encoding.encode_inputs(chunk.table, dtype, warnings), targets, weights
        if encoder:
            encoder.write_codes(chunk, values[0])
        for subset, rows in enumerate(chunk.split_rows(holdout)):
            span = slice(offsets[subset], offsets[subset] + len(rows))
            for array, block in zip(samples.arrays, values, strict=False):
                block.astype(dtype, copy=False).take(rows, 0, array[span], mode="clip")
            offsets[subset] = span.stop
    return training_count


def _apply_class_weights(
    samples: Dataset, shard: Shard, encoding: Encoding, class_weights: Any
) -> tuple[float, ...]:
    """Multiply each sample's weight by the factor of its class, and return the factors."""
    if not class_weights:
        return ()
    message = (
        f"{format_option('class_weights')} requires a class target, got task={encoding.task!r}."
    )
    require(encoding.classes, message)
    weights: Any = samples.sample_weights
    factors = np.ones(encoding.output_count)
    if isinstance(class_weights, Mapping):
        lookup = Lookup(encoding.classes)
        for label, factor in class_weights.items():
            index, classes = lookup.find_index(label), format_names(encoding.classes)
            problem = f"{format_option('class_weights')} has the unknown class {quote_value(label)}"
            require(index >= 0, f"{problem}. The classes are {classes}.")
            factors[index] = factor
    else:
        totals = np.zeros(len(factors))
        for start, block in iter_row_chunks(samples.targets[: shard.row_count]):
            totals += weights[start : start + len(block)].astype(np.float64) @ (block > 0.5)
        totals = shard.ranks.allreduce(totals)
        np.divide(totals.mean(), totals, out=factors, where=totals > 0)
    for start, block in iter_row_chunks(samples.targets):
        weights[start : start + len(block)] *= factors[block.argmax(axis=1)]
    return tuple(factors.tolist())
