"""Display names of the encoded input features and of the outputs."""

from collections.abc import Sequence

from bpgpu.data.encoding import Encoding
from bpgpu.data.encoding.columns import CategoryColumn, InputColumn
from bpgpu.data.names import format_label


def get_output_names(encoding: Encoding) -> tuple[str, ...]:
    """Return the class names of a classifier, or otherwise the target names."""
    return tuple(map(format_label, encoding.classes or encoding.target_names))


def get_input_names(encoding: Encoding) -> tuple[str, ...]:
    """Return the name of each encoded input feature."""
    return tuple(name for column in encoding.inputs for name in _get_feature_names(column))


def get_category_names(column: CategoryColumn) -> tuple[str, ...]:
    """Return the name of each one-hot feature of `column`."""
    rare = ("(rare)",) if column.rare else ()
    missing = ("(empty)",) if column.has_missing_flag else ()
    return (*column.categories, *rare, *missing)


def _get_feature_names(column: InputColumn) -> Sequence[str]:
    if isinstance(column, CategoryColumn):
        means = [f"(target mean {number})" for number in range(1, len(column.codes))]
        parts = [*get_category_names(column), *means, *["(count)"] * bool(column.codes)]
        return [f"{column.name}: {part}" for part in parts]
    periodic = [f"{function} {days:g} d" for days in column.periods for function in ("sin", "cos")]
    parts = [*periodic, *["(empty)"] * column.has_missing_flag]
    return [column.name, *(f"{column.name}: {part}" for part in parts)]
