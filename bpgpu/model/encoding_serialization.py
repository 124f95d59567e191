"""Serialization of a table's encoding, and validation of one that is read from a file."""

from itertools import accumulate, chain
from typing import Any

from bpgpu.config import limits
from bpgpu.data.dates import ORDERS
from bpgpu.data.encoding import Encoding
from bpgpu.data.encoding.columns import MAX_ONE_HOT_CATEGORIES, MAX_SCALED_VALUE, Column
from bpgpu.data.encoding.targets import NumberTarget
from bpgpu.data.options import DATE_ORDERS
from bpgpu.model import schema as _registered  # noqa: F401 (registers the stored keys)
from bpgpu.storage import schema


def serialize_encoding(encoding: Encoding) -> Any:
    """Convert `encoding` to values that `json.dumps` accepts."""
    return schema.serialize(encoding)


def deserialize_encoding(values: Any) -> Encoding:
    """Create an `Encoding` from the JSON `values` that `serialize_encoding` returns.

    Raise `ModelFileError` if a field has the wrong type, is out of range or is inconsistent.
    """
    encoding: Encoding = schema.deserialize(Encoding, values, "encoding")
    if not _is_valid_encoding(encoding):
        raise schema.create_corruption_error(
            "encoding", "invalid column names, positions or ranges"
        )
    return encoding


def _is_valid_encoding(encoding: Encoding) -> bool:
    columns = (*encoding.inputs, *encoding.targets)
    names = [column.name for column in (*columns, *encoding.unused)]
    numbers = [target for target in encoding.targets if target.kind == "number"]
    starts = list(accumulate((column.width for column in encoding.inputs), initial=0))
    inputs = {column.name for column in encoding.inputs}
    styles = [x.date_style for x in encoding.inputs if x.kind == "date" and x.date_style]
    return (
        bool(encoding.inputs and encoding.targets)
        and all(map(_is_valid_column, columns))
        and len(set(names)) == len(names) <= limits.MAX_COLUMNS
        and sorted(names) == sorted(encoding.names)
        and names[: len(inputs)] == [name for name in encoding.names if name in inputs]
        and [column.start for column in encoding.inputs] == starts[:-1]
        and starts[-1] <= limits.MAX_UNITS
        and len(encoding.classes) <= limits.MAX_CLASSES
        and (len(numbers) == len(encoding.targets) or len(encoding.targets) == 1)
        and all((target.start, target.width) == (i, 1) for i, target in enumerate(numbers))
        and encoding.decimal in (".", ",")
        and encoding.date_order in (None, *DATE_ORDERS)
        and all(style.order in (None, *ORDERS) for style in styles)
        and all(1970 <= style.last_year <= 9999 for style in styles)
    )


def _is_valid_column(column: Column) -> bool:
    """Return whether the stored parameters of `column` are consistent and in range."""
    means = chain(column.fallback, *column.codes) if column.kind == "category" else ()
    if max(map(abs, (column.off, column.on, *means))) > MAX_SCALED_VALUE:
        return False
    if column.kind == "class":
        if column.threshold is not None and not (column.width == 2 and 0 < column.threshold < 1):
            return False
        are_labels = all(isinstance(item, str) or abs(item) < 1e308 for item in column.classes)
        return are_labels and len(set(column.classes)) == len(column.classes) >= 2
    if column.kind == "category":
        labels = column.categories + column.rare
        is_valid = 0 < len(column.categories) <= MAX_ONE_HOT_CATEGORIES
        is_valid = is_valid and len(column.fallback) == column.unseen_index
        rows = column.unseen_index + 1 + len(column.rare)
        is_valid = is_valid and all(column.rare and len(item) == rows for item in column.codes)
        return is_valid and len(set(labels)) == len(labels)
    if isinstance(column, NumberTarget):
        is_log = column.shift is None or (column.shift >= 0 and column.min + column.shift > 0)
        if column.is_constant and column.min != column.max:
            return False
        if not is_log or column.floor not in (None, 0) or (column.ceiling or 1) < 1:
            return False
    below, above, width = column.tails.parameters if column.tails else (0, 0, 1)
    is_ordered = column.min <= column.max and below <= above
    return is_ordered and min(column.scale, width, *column.periods) > 0
