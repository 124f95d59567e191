"""Conversion of the `validation` argument into a train/validation split for each member."""

from collections.abc import Sequence
from dataclasses import replace
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bpgpu.backends.mpi import Ranks
from bpgpu.backends.protocol import Dataset, Rows, Split
from bpgpu.errors import InputError, require
from bpgpu.inference.arrays import join_datasets, to_dataset, to_host
from bpgpu.network.architecture import Architecture
from bpgpu.network.loss import Loss
from bpgpu.training.member_settings import broadcast_setting
from bpgpu.training.splits import HoldOut, to_local_rows


class SplitAssignment(NamedTuple):
    """The dataset, its distinct splits, and each member's split index and validation flag."""

    dataset: Dataset
    splits: tuple[Split, ...]
    split_indices: NDArray[np.int64]
    has_validation: NDArray[np.bool_]


def assign_splits(
    arch: Architecture,
    loss: Loss,
    dataset: Dataset,
    validation: Any,
    seeds: Sequence[int],
    ranks: Ranks,
    budget: int | None,
) -> SplitAssignment:
    """Assign each member a split, from one `validation` request or a list with one per member."""
    count = len(dataset.inputs)
    is_pair = isinstance(validation, list | tuple) and len(validation) == 2
    if is_pair and all(hasattr(part, "__len__") for part in validation):
        with ranks.propagate_errors():
            dtype = dataset.inputs.dtype.type
            extra = to_dataset(arch, loss, Dataset(*validation), dtype, budget)
            dataset = join_datasets(dataset, extra, budget)
        message = "validation=(inputs, targets) must have at least 1 row, got 0."
        require(any(ranks.allgather(len(extra.inputs))), message)
        validation = Split(range(count), range(count, len(dataset.inputs)))
    indices: dict[HoldOut | Split | None, int] = {}
    if isinstance(validation, list | tuple):
        values = broadcast_setting("validation", validation, len(seeds))
        requests = map(_normalize_request, values, seeds)
        split_ids = np.array([indices.setdefault(key, len(indices)) for key in requests], np.int64)
    else:
        indices[_normalize_request(validation, seeds[0])] = 0
        split_ids = np.zeros(len(seeds), np.int64)
    local = [_build_split(request, loss, dataset, ranks) for request in indices]
    sizes = np.array(ranks.allgather([(len(s.training), len(s.validation)) for s in local]))
    require(sizes[:, :, 0].any(axis=0).all(), "Split.training must have at least 1 row, got 0.")
    before, after = sizes[: ranks.rank, :, 0].sum(axis=0), sizes[ranks.rank + 1 :, :, 0].sum(axis=0)
    shards = zip(local, before.tolist(), after.tolist(), strict=True)
    splits = tuple(replace(split, before=lower, after=higher) for split, lower, higher in shards)
    validated = sizes[:, :, 1].sum(axis=0)[split_ids] > 0
    return SplitAssignment(dataset, splits, split_ids, validated)


def _normalize_request(request: Any, seed: int) -> HoldOut | Split | None:
    if isinstance(request, Real):
        request = HoldOut(float(request)) if request else None
    if isinstance(request, HoldOut) and request.seed is None:
        return HoldOut(request.fraction, request.where, seed if request.where == "random" else 0)
    if request is None or isinstance(request, HoldOut | Split):
        return request
    expected = "a fraction such as 0.2, a HoldOut, a Split, or (inputs, targets)"
    raise InputError(f"validation must be {expected}, got {type(request).__name__}.")


def _build_split(
    request: HoldOut | Split | None, loss: Loss, dataset: Dataset, ranks: Ranks
) -> Split:
    count = len(dataset.inputs)
    if request is None:
        return Split(range(count))
    if isinstance(request, HoldOut):
        classes, (offset, total) = None, ranks.get_offset_and_total(count)
        if loss.has_classes:
            targets = to_host(dataset.targets)
            labels = targets[:, 0] if targets.shape[1] == 1 else targets.argmax(axis=1)
            classes = np.concatenate(ranks.allgather(labels))
        subsets = [to_local_rows(r, offset, count) for r in request.split_rows(total, classes)]
    else:
        subsets = [request.training, request.validation]
    with ranks.propagate_errors():
        return Split(_validate_rows(subsets[0], count), _validate_rows(subsets[1], count))


def _validate_rows(indices: Any, count: int) -> Rows:
    if len(indices) == 0:
        return range(0)
    if isinstance(indices, range) and indices.step == 1:
        rows: Rows = indices
        low, high = indices[0], indices[-1]
    else:
        array = to_host(indices)
        if array.ndim != 1 or array.dtype.kind not in "iu":
            raise InputError(f"Split takes 1-D integer indices, got {array.ndim}-D {array.dtype}.")
        rows, low, high = np.ascontiguousarray(array, np.int64), array.min(), array.max()
    require(low >= 0 and high < count, f"Split indices {low} to {high} are outside [0, {count}).")
    return rows
