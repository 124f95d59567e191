"""Input columns that no network uses, and which prediction therefore does not require."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from bpgpu.data.encoding import Encoding
from bpgpu.data.names import ColumnIndex
from bpgpu.data.table import to_table
from bpgpu.model.member_spec import MemberSpec
from bpgpu.network.network import Network


def find_unused_inputs(
    encoding: Encoding, networks: Sequence[Network], specs: Sequence[MemberSpec]
) -> list[str]:
    """Return the names of the input columns with no nonzero weight in any of `networks`.

    Such columns result from feature selection or pruning.
    """
    is_used = np.zeros(encoding.input_count, bool)
    for index, network in enumerate(networks):
        mapping = specs[index].features if specs else None
        is_connected = ((network.weights[0] != 0) & network.masks[0]).any(axis=0)
        indices = mapping.source[is_connected & (mapping.scale != 0)] if mapping else is_connected
        is_used[indices] = True
    return [column.name for column in encoding.inputs if not is_used[column.slice].any()]


def add_absent_columns(data: Any, encoding: Encoding, unused: Sequence[str]) -> Any:
    """Return `data` with a column of NaN for each of the `unused` inputs that it lacks."""
    if not (unused and encoding.has_names) or isinstance(data, np.ndarray):
        return data
    if isinstance(data, pd.DataFrame) and all(name in data for name in unused):
        return data
    table = to_table(data, "the inputs")
    if not table.has_names or table.has_integer_labels:
        return data
    names = ColumnIndex(table.names, table.origin)
    absent = [name for name in unused if not names.find_column(name)]
    missing = pd.DataFrame(np.nan, table.frame.index, absent)
    return replace(table, frame=pd.concat([table.frame, missing], axis=1))
