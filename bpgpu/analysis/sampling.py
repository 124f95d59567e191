"""Seeded row sampling, which makes the cost of an analysis independent of the table's length."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from bpgpu.backends.protocol import Array
from bpgpu.config.checks import require_count
from bpgpu.data.table import Table
from bpgpu.dataset.shard import get_chunk_size
from bpgpu.errors import require
from bpgpu.fitting.fit import to_row_source
from bpgpu.model.model import Model

DEFAULT_SAMPLE_ROWS = 4000
_MIN_ROWS = 100
_MULTIPLY_BUDGET = 2e10


def sample_table(model: Model, data: Any, rows: int = DEFAULT_SAMPLE_ROWS) -> Table:
    """Sample at most `rows` rows of `data` without replacement, shuffled with a fixed seed."""
    require_count("rows", rows, 2)
    source = to_row_source(data, model.encoding)
    require(source.row_count, "data must have at least 2 rows, got 0.")
    rng = np.random.default_rng(0)
    indices = np.sort(rng.choice(source.row_count, min(rows, source.row_count), replace=False))
    parts, start = [], 0
    for table in source.iter_chunks(chunk_rows=get_chunk_size(len(model.encoding.names), None)):
        first, stop = np.searchsorted(indices, [start, start + len(table)])
        parts.append(table.frame.take(indices[first:stop] - start))
        start += len(table)
    return replace(table, frame=pd.concat(parts).take(rng.permutation(len(indices))))


def limit_rows(model: Model, inputs: Array, passes: int) -> Array:
    """Return a copy of the leading rows of `inputs`, limited to bound the cost of an analysis.

    `passes` forward passes of `model` on them take at most `_MULTIPLY_BUDGET` multiplications, but
    the limit is never below `_MIN_ROWS`.
    """
    row_cost = passes * sum(network.layout.parameter_count for network in model.networks)
    return inputs[: max(_MIN_ROWS, int(_MULTIPLY_BUDGET / row_cost))].copy()
