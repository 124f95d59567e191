"""Bulk creation of per-member arrays and objects, without a Python call per member."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from itertools import repeat
from operator import is_
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bpgpu.network.activations import Floats

MAX_SHARED_BYTES = 1 << 16
"""The maximum size of a buffer that rows from `split_rows` share.

It bounds the memory that a reference to a single row keeps alive.
"""


def is_shared(values: Sequence[object]) -> bool:
    """Return whether all `values` are the same object."""
    return all(map(is_, values, repeat(values[0])))


def tabulate_members(function: Callable[..., Any], *columns: Sequence[Any]) -> Floats:
    """Map `function` over the per-member `columns` into a float array with one row per member.

    It is called only once if all members share the same objects.
    """
    if all(map(is_shared, columns)):
        row = np.array([function(*(column[0] for column in columns))], float)
        return row.repeat(len(columns[0]), axis=0)
    return np.array(list(map(function, *columns)), float)


def split_rows(block: NDArray[Any], dtype: type[np.generic]) -> list[NDArray[Any]]:
    """Return a contiguous, writable copy of each `block[i]`.

    Small rows are disjoint views of a shared buffer.
    """
    step = max(1, MAX_SHARED_BYTES // max(1, block[0].size * np.dtype(dtype).itemsize))
    rows: list[NDArray[Any]] = []
    for start in range(0, len(block), step):
        rows.extend(block[start : start + step].astype(dtype, order="C"))
    return rows


def create_instances[T](cls: type[T], count: int, **columns: Iterable[Any]) -> list[T]:
    """Create `count` instances of `cls` with one attribute per column, bypassing `__init__`."""
    iterators = {name: iter(column) for name, column in columns.items()}
    # CPython stores attributes inline only if an early instance has been given all of them.
    first = object.__new__(cls)
    for name, values in iterators.items():
        object.__setattr__(first, name, next(values))
    others: list[T] = list(map(object.__new__, repeat(cls, count - 1)))
    for name, values in iterators.items():
        deque(map(object.__setattr__, others, repeat(name), values), maxlen=0)
    return [first, *others]
