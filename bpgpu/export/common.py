"""Model data that the C and ONNX exporters share."""

from itertools import chain
from math import inf
from typing import Any

from numpy.typing import NDArray

from bpgpu.analysis.validation import require_model
from bpgpu.backends.protocol import PRECISIONS
from bpgpu.config.settings import Recipe
from bpgpu.data.cell_parsing import MissingCodes
from bpgpu.data.encoding import Encoding
from bpgpu.data.encoding.columns import CategoryColumn, ClassColumn, NumberColumn
from bpgpu.data.encoding.scaling import Tails
from bpgpu.data.encoding.targets import NumberTarget
from bpgpu.data.names import format_label, normalize_label
from bpgpu.errors import require
from bpgpu.model.jacobian import get_numeric_inputs
from bpgpu.model.model import Model
from bpgpu.model.training_log import TrainingLog
from bpgpu.network.network import Network
from bpgpu.training.results import Result


def to_model(model: Model | Network, interval: float | None) -> Model:
    """Return `model` if it is a `Model`, or wrap a `Network` as a float64 model with no scaling."""
    require(not isinstance(model, Result), "model is a training Result. Pass result.network.")
    if not isinstance(model, Network):
        require_model(model)
        return model
    require(interval is None, f"interval={interval} requires a Model from fit, got a Network.")
    input_count, *_, output_count = model.layers
    # A missing value is imputed with infinity, so that it is rejected like an infinite input.
    kwargs: Any = {"kind": "number", "fill_value": inf, "min": -inf, "max": inf}
    kwargs |= {"offset": 0, "scale": 1}
    inputs = tuple(NumberColumn(f"x{i + 1}", start=i, **kwargs) for i in range(input_count))
    targets: Any = tuple(NumberTarget(f"y{i + 1}", start=i, **kwargs) for i in range(output_count))
    if model.layout.has_softmax:
        targets = (ClassColumn("class", "class", tuple(range(output_count))),)
    names = tuple(column.name for column in inputs + targets)
    encoding = Encoding(inputs, targets, (), names, False, MissingCodes(), ".", None)
    return Model(encoding, [model], TrainingLog(Recipe(precision="float64")))


def split_columns(encoding: Encoding) -> tuple[list[NumberColumn], list[CategoryColumn]]:
    """Return the numeric (including date) and the categorical input columns, in training order."""
    categorical = [column for column in encoding.inputs if isinstance(column, CategoryColumn)]
    return get_numeric_inputs(encoding), categorical


def get_tail_parameters(column: NumberColumn) -> tuple[float, float, float]:
    """Return the (lower threshold, upper threshold, width) of the tail compression of `column`.

    A threshold is infinite if that tail is not compressed.
    """
    return (column.tails or Tails(None, None, 1.0)).parameters


def cast_weights(model: Model) -> list[NDArray[Any]]:
    """Return each group's (members, parameters) weights, cast to the dtype that `predict` uses."""
    dtype = PRECISIONS[model.account.recipe.precision]
    return [group.weights.astype(dtype) for group in model.ensemble.groups]


def build_category_lookup(column: CategoryColumn, markers: MissingCodes) -> dict[str, int]:
    """Map each recognized category string or missing-value marker to its encoding table row.

    The C and ONNX exports cannot case-fold text as `predict` does, so the common variants are
    enumerated. Whitespace in the keys is normalized, and the exported model normalizes its inputs
    in the same way.
    """
    categories = column.categories + column.rare
    variants = [*chain.from_iterable(map(_list_variants, categories)), *categories]
    pairs = ((text, column.get_index(text)) for text in variants)
    rows = {normalize_whitespace(text): row for text, row in pairs if row != column.unseen_index}
    codes = [text for code in markers.numbers.tolist() for text in (format_label(code), str(code))]
    missing_keys = sorted(map(normalize_whitespace, [*markers.strings, *codes]))
    return rows | dict.fromkeys(missing_keys, column.missing_index)


def normalize_whitespace(text: str) -> str:
    """Strip `text`, and collapse each inner run of whitespace to one space."""
    return " ".join(text.split())


def encode_utf8(text: str) -> bytes:
    """Encode `text` as UTF-8, with unpaired surrogates backslash-escaped."""
    return text.encode(errors="backslashreplace")


def _list_variants(category: str) -> list[str]:
    folded = normalize_label(category)
    variants = [category, folded, *{"0": ["false"], "1": ["true"]}.get(folded, [])]
    if folded.removeprefix("-").isdecimal():
        variants.append(f"{folded}.0")
    cases = str, str.lower, str.upper, str.title, str.capitalize
    return [case(text) for text in variants for case in cases]
