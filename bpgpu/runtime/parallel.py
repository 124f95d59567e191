"""Thread-parallel map for operations on large tables."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa

_MIN_PARALLEL_ROWS = 1 << 17


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], row_count: int
) -> list[Result]:
    """Apply `function` to each of `items`, and return the results in order.

    Runs serially if `row_count`, the length of the table, is below `_MIN_PARALLEL_ROWS`.
    """
    thread_count = min(pa.cpu_count(), len(items), 8)
    if row_count < _MIN_PARALLEL_ROWS or thread_count < 2:
        return [function(item) for item in items]
    with ThreadPoolExecutor(thread_count) as pool:
        return list(pool.map(function, items))
