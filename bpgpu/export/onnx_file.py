"""Export a model as a float64 ONNX graph, from raw input columns to predictions in target units."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from bpgpu.analysis.naming import get_output_names
from bpgpu.config import limits
from bpgpu.data.encoding import Encoding
from bpgpu.data.encoding.columns import MAX_SCALED_VALUE, CategoryColumn, NumberColumn
from bpgpu.data.encoding.heads import MAX_EXPONENT, MIN_CLASS_SCORE
from bpgpu.data.encoding.scaling import MAX_TAIL_WIDTHS
from bpgpu.data.names import deduplicate_names
from bpgpu.export import common
from bpgpu.export.graph import Graph
from bpgpu.model.ensemble import MemberGroup
from bpgpu.model.model import Model
from bpgpu.network.network import Network
from bpgpu.storage.files import PathLike, write_atomically
from bpgpu.storage.table_writer import escape_controls

_MAX_WEIGHT_BYTES = 2_000_000_000
"""The size limit of the weights. An ONNX file is one protocol buffer, of less than 2 GiB."""

_PADDING_WORD = "\x01"
_OTHER_WHITESPACE = "\t", "\n", "\r", "\r\n", "\u00a0", "\u3000"

_INPUT_DOCS = {
    "number": "A number; NaN if missing.",
    "date": "Days since 1970-01-01 00:00 UTC; NaN if missing.",
    "category": "A category; empty if missing.",
}
_ACTIVATIONS: dict[str, Callable[[Graph, str], str]] = {
    "sigmoid": lambda g, y: g("Sigmoid", y),
    "gaussian": lambda g, y: g("Exp", g("Neg", g("Mul", y, y))),
    "tanh": lambda g, y: g("Sigmoid", g("Add", y, y)),
    "sech": lambda g, y: g("Div", 2.0, g("Add", g("Exp", y), g("Exp", g("Neg", y)))),
    "linear": lambda g, y: y,
    "relu": lambda g, y: g("Relu", y),
    "symmetric_tanh": lambda g, y: g("Tanh", y),
    "softmax": lambda g, y: g("Softmax", y, axis=-1),
    # ONNX Runtime 1.20 fuses y Sigmoid(y) into an operator that it lacks in float64.
    "silu": lambda g, y: g("Div", y, g("Add", g("Exp", g("Neg", y)), 1.0)),
    "softplus": lambda g, y: g("Sub", g("Max", y, 0.0), g("Log", g("Sigmoid", g("Abs", y)))),
}

Block = tuple[str, list[int]]
"""The name of an (n, k) tensor, and the input feature index of each of its columns."""


def export_onnx(model: Model | Network, path: PathLike, interval: float | None = None) -> None:
    """Export a model, including its preprocessing, as an ONNX graph that computes in float64.

    Each input column is an (n, 1) input of type double or string. The outputs are `predictions`
    and, for a classifier, `probabilities`. A `Network` has one (n, inputs) input, `inputs`, and one
    output, `outputs`. Requires the `onnx` extra. docs/export.md describes the interface in full.

    Parameters
    ----------
    model : Model or Network
        For an estimator, pass its `model_`; for a `Result`, its `network`.
    path : str or os.PathLike
        The output file, which is replaced atomically.
    interval : float, optional
        The level of a regression's prediction interval, in (0, 1). Adds the outputs `low` and
        `high`.

    Raises
    ------
    InputError
        If the weights exceed 2 GB, or `interval` is specified and the model has no intervals.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> import bpgpu, onnx
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     path = pathlib.Path(directory, "network.onnx")
    ...     bpgpu.export_onnx(bpgpu.Network([3, 4, 1], seed=0), path)
    ...     [output.name for output in onnx.load(path).graph.output]
    ['outputs']
    """
    wrapped = common.to_model(model, interval)
    weights = common.cast_weights(wrapped)
    byte_count = sum(params.nbytes for params in weights)
    limits.require_limit("weight bytes for an ONNX file", byte_count, _MAX_WEIGHT_BYTES)
    if isinstance(model, Network):
        content = _serialize_network(wrapped.ensemble.groups[0])
    else:
        content = _serialize_model(model, weights, interval)
    with write_atomically(path) as file:
        file.write(content)


def _serialize_network(group: MemberGroup) -> bytes:
    graph, sizes = Graph(["inputs"]), group.architecture.sizes
    graph.add_input("inputs", np.float64, "One row per sample.", sizes[0])
    outputs = graph("Squeeze", _add_forward_pass(graph, group, group.weights, "inputs"), [0])
    graph.add_output("outputs", outputs, np.float64, [sizes[-1]], "One column per output unit.")
    return graph.serialize({})


def _serialize_model(model: Model, weights: Sequence[Any], interval: float | None) -> bytes:
    encoding = model.encoding
    escaped = deduplicate_names(escape_controls(column.name) for column in encoding.inputs)
    names = {column.name: name for column, name in zip(encoding.inputs, escaped, strict=True)}
    graph = Graph(escaped)
    for column in encoding.inputs:
        dtype = object if column.kind == "category" else np.float64
        graph.add_input(names[column.name], dtype, _INPUT_DOCS[column.kind])
    samples = _assemble_samples(graph, _encode_inputs(graph, encoding, names), weights[0].dtype)
    mean = _add_ensemble_mean(graph, model, weights, samples)
    add_outputs = _add_class_outputs if encoding.classes else _add_regression_outputs
    predictions = add_outputs(graph, model, mean)
    if interval is not None:
        _add_interval(graph, model, interval, samples, predictions)
    return graph.serialize({"outputs": json.dumps(get_output_names(encoding))})


def _encode_inputs(g: Graph, encoding: Encoding, names: Mapping[str, str]) -> list[Block]:
    numbers, categories = common.split_columns(encoding)
    blocks = [_encode_category(g, column, names[column.name], encoding) for column in categories]
    for kind, codes in ("number", encoding.missing_markers.numbers.tolist()), ("date", []):
        if columns := [column for column in numbers if column.kind == kind]:
            values = g("Concat", *(names[column.name] for column in columns), axis=1)
            blocks += _encode_numbers(g, columns, values, codes)
    return blocks


def _encode_category(g: Graph, column: CategoryColumn, strings: str, encoding: Encoding) -> Block:
    lookup = common.build_category_lookup(column, encoding.missing_markers)
    # ONNX Runtime splits only at U+0020, so variants with other whitespace are enumerated.
    for category in column.categories + column.rare:
        padded = (category.strip() + suffix for suffix in _OTHER_WHITESPACE)
        lookup |= dict.fromkeys([category, *padded], lookup[common.normalize_whitespace(category)])
    word_count = 1 + max(len(text.split()) for text in lookup)
    lookup = {_create_key(text, word_count): row for text, row in lookup.items()}
    keys = _add_keys(g, g("Squeeze", strings, [1]), word_count)
    encoded_keys = [*map(common.encode_utf8, lookup)]
    table = {"keys_strings": encoded_keys, "values_int64s": [*lookup.values()]}
    rows = g("LabelEncoder", keys, domain="ai.onnx.ml", default_int64=column.unseen_index, **table)
    return g("Gather", column.feature_table, rows), [*range(column.start, column.slice.stop)]


def _create_key(category: str, word_count: int) -> str:
    """Return the first `word_count` words of `category`, padded and joined by single spaces."""
    words = [*filter(None, category.split(" ")), *[_PADDING_WORD] * word_count]
    return " ".join(words[:word_count])


def _add_keys(g: Graph, strings: str, word_count: int) -> str:
    """Add nodes that apply `_create_key` to the (n,) tensor `strings`.

    ONNX has no operator that trims or joins strings.
    """
    padded = g("StringConcat", strings, [f" {_PADDING_WORD}" * word_count])
    words = g.split_words(padded, word_count)
    slices = (g("Slice", words, [index], [index + 1], [1]) for index in range(word_count))
    keys, *other_words = (g("Reshape", word, [-1]) for word in slices)
    for word in other_words:
        keys = g("StringConcat", g("StringConcat", keys, [" "]), word)
    return keys


def _encode_numbers(
    g: Graph, columns: Sequence[NumberColumn], values: str, codes: list[float]
) -> list[Block]:
    fill, offset, scale = np.array([(c.fill_value, c.offset, c.scale) for c in columns]).T
    is_missing = g("IsNaN", values)
    for code in codes:
        is_missing = g("Or", is_missing, g("Equal", values, code))
    filled = g("Where", is_missing, fill, values)
    x = _compress_tails(g, columns, filled) if any(c.tails for c in columns) else filled
    # ONNX Runtime eliminates an Add or a Sub of a constant that is 0 in float32, but not a Sum.
    scaled = g("Clip", g("Div", g("Sum", x, -offset), scale), -MAX_SCALED_VALUE, MAX_SCALED_VALUE)
    blocks = [(scaled, [column.start for column in columns])]
    for i, column in enumerate(columns):
        if column.periods:
            blocks.append(_encode_cycles(g, column, g("Gather", filled, [i], axis=1)))
        if column.has_missing_flag:
            mask = g("Gather", is_missing, [i], axis=1)
            flag = g("Where", mask, float(column.on), float(column.off))
            blocks.append((flag, [column.slice.stop - 1]))
    return blocks


def _compress_tails(g: Graph, columns: Sequence[NumberColumn], values: str) -> str:
    lower, upper, width = np.array([common.get_tail_parameters(column) for column in columns]).T
    clipped = g("Min", g("Max", values, lower), upper)
    excess = g("Div", g("Sub", values, clipped), width)
    log_excess = g("Log", g("Add", g("Min", g("Abs", excess), MAX_TAIL_WIDTHS), 1.0))
    return g("Add", clipped, g("Mul", g("Mul", g("Sign", excess), log_excess), width))


def _encode_cycles(g: Graph, column: NumberColumn, days: str) -> Block:
    """Add the sine and cosine features of a date `column`.

    cos(x) is computed as sin(x + pi / 2), since not every runtime has Cos in float64.
    """
    frequencies = np.repeat(math.tau / np.array(column.periods), 2)
    phases = [0.0, math.pi / 2] * len(column.periods)
    sines = g("Sin", g("Add", g("Mul", days, frequencies), phases))
    values = g("Add", g("Mul", sines, (column.on - column.off) / 2), (column.on + column.off) / 2)
    return values, [column.start + 1 + i for i in range(len(frequencies))]


def _assemble_samples(g: Graph, blocks: list[Block], dtype: Any) -> str:
    """Assemble `blocks` into (n, inputs) encoded samples, rounded to `dtype` as in `predict`."""
    order = np.argsort([index for _, indices in blocks for index in indices])
    samples = g("Gather", g("Concat", *(value for value, _ in blocks), axis=1), order, axis=1)
    return g.add_cast(g.add_cast(samples, dtype), np.float64)


def _add_ensemble_mean(g: Graph, model: Model, weights: Sequence[Any], samples: str) -> str:
    """Add the (n, outputs) mean of the members' outputs, weighted by their ensemble weights."""
    ensemble, group_outputs = model.ensemble, []
    for group, params in zip(ensemble.groups, weights, strict=True):
        outputs = _add_forward_pass(g, group, params, samples)
        if model.encoding.classes and not group.architecture.has_softmax:
            outputs = _normalize_outputs(g, model.encoding, outputs)
        group_outputs.append(outputs)
    weighted = g("Mul", g("Concat", *group_outputs, axis=0), ensemble.weights[:, None, None])
    return g("ReduceSum", weighted, [0], keepdims=0)


def _normalize_outputs(g: Graph, encoding: Encoding, outputs: str) -> str:
    target = encoding.targets[0]
    scores = g("Div", g("Sub", outputs, float(target.off)), float(target.on - target.off))
    scores = g("Max", scores, MIN_CLASS_SCORE)
    return g("Div", scores, g("ReduceSum", scores, [2]))


def _add_forward_pass(g: Graph, group: MemberGroup, params: Any, values: str) -> str:
    """Add the forward pass of `group` on `values`, and return the (members, n, outputs) tensor."""
    architecture, features = group.architecture, group.features
    if features:
        values = g("Max", g("Gather", values, features.source, axis=1), features.low)
        values = g("Min", values, features.high)
        values = g("Mul", g("Sum", values, -features.shift), features.scale)
    for weights, biases, name in architecture.list_layers(params):
        products = g("MatMul", values, g.add_cast(weights.mT, np.float64))
        values = _ACTIVATIONS[name](g, g("Add", products, g.add_cast(biases[:, None], np.float64)))
    return values


def _add_regression_outputs(g: Graph, model: Model, mean: str) -> str:
    head: Any = model.encoding.head
    values = g("Sum", g("Mul", mean, head.scale), head.offset)
    if head.is_log:
        values = g("Sum", g("Exp", g("Min", values, MAX_EXPONENT)), -head.shift)
    values = _clip_predictions(g, head, values)
    shape = [len(head.names)]
    if model.label_threshold is None:
        g.add_output("predictions", values, np.float64, shape, "A column for each target.")
        return values
    labels = g.add_cast(g("GreaterOrEqual", values, float(model.label_threshold)), np.int64)
    g.add_output("predictions", labels, np.int64, shape, "0 or 1 for each label.")
    g.add_output("probabilities", values, np.float64, shape, "A column for each label.")
    return values


def _clip_predictions(g: Graph, head: Any, values: str) -> str:
    return g("Min", g("Max", values, head.floor), head.ceiling)


def _add_interval(g: Graph, model: Model, level: float, samples: str, values: str) -> None:
    intervals, head = model.require_intervals(), model.encoding.head
    scale, factor = intervals.scale, intervals.get_factors(level)
    products = g("MatMul", g("Concat", samples, values, axis=1), scale.hidden_weights.T)
    hidden = g("Tanh", g("Sum", products, scale.hidden_biases))
    log_scales = g("Sum", g("MatMul", hidden, scale.output_weights.T), scale.output_biases)
    log_scales = g("Min", g("Max", log_scales, scale.bounds[0]), scale.bounds[1])
    half_width = g("Mul", g("Exp", log_scales), factor)
    for name, operator in ("low", "Sub"), ("high", "Add"):
        bound = _clip_predictions(g, head, g(operator, values, half_width))
        doc = f"The {name} bound of each target's interval at level {level}."
        g.add_output(name, bound, np.float64, [len(factor)], doc)


def _add_class_outputs(g: Graph, model: Model, mean: str) -> str:
    classes = model.classes
    if model.threshold is None:
        indices = g("ArgMax", mean, axis=1, keepdims=0)
    else:
        is_positive = g("GreaterOrEqual", g("Gather", mean, 1, axis=1), model.threshold)
        indices = g.add_cast(is_positive, np.int64)
    labels = g("Gather", classes, indices)
    dtype = object if classes.dtype.kind == "U" else classes.dtype
    g.add_output("predictions", labels, dtype, [], "The predicted class.")
    g.add_output("probabilities", mean, np.float64, [len(classes)], "A column for each class.")
    return mean
