"""Export a model as one C99 file, by substituting its tables into the template model.c.in.

User text appears only in string literals, never in a comment or an identifier.
"""

import math
import re
from collections.abc import Iterable, Sequence
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

import numpy as np

from bpgpu.analysis.naming import get_output_names
from bpgpu.config.checks import raise_invalid_value
from bpgpu.data.cell_parsing import MissingCodes
from bpgpu.data.encoding import Encoding
from bpgpu.data.encoding.columns import MAX_SCALED_VALUE, CategoryColumn, NumberColumn
from bpgpu.data.encoding.heads import MAX_EXPONENT, MIN_CLASS_SCORE
from bpgpu.data.encoding.scaling import MAX_TAIL_WIDTHS
from bpgpu.errors import format_count
from bpgpu.export import common
from bpgpu.model.intervals import Intervals
from bpgpu.model.member_spec import PiecewiseLinearEncoding
from bpgpu.model.model import Model
from bpgpu.network.network import Network
from bpgpu.storage.files import PathLike, write_atomically

_ACTIVATIONS = {
    "sigmoid": "1 / (1 + exp(-y))",
    "gaussian": "exp(-y * y)",
    "tanh": "(tanh(y) + 1) / 2",
    "sech": "1 / cosh(y)",
    "linear": "y",
    "relu": "y > 0 ? y : 0",
    "symmetric_tanh": "tanh(y)",
    "softmax": "y",
    "silu": "y / (1 + exp(-y))",
    "softplus": "fmax(y, 0) + log1p(exp(-fabs(y)))",
}
_IDENTIFIER = re.compile("[A-Za-z][A-Za-z0-9_]*")
# A question mark could begin a trigraph.
_ESCAPES = [chr(n) if 32 <= n < 127 and n not in b'"\\?' else f"\\{n:03o}" for n in range(256)]
_CHUNK_SIZE = 256
"""The number of weights per string literal, whose portable limit in C99 is 4,095 characters."""


def export_c(
    model: Model | Network, path: PathLike, name: str | None = None, interval: float | None = None
) -> None:
    """Export a model, including its preprocessing, as one C99 file that needs only math.h.

    The file defines `int <name>_predict(numbers, labels, outputs)`, which is stateless and
    thread-safe. docs/export.md describes the interface in full.

    Parameters
    ----------
    model : Model or Network
        For an estimator, pass its `model_`; for a `Result`, its `network`.
    path : str or os.PathLike
        The output file, which is replaced atomically.
    name : str, optional
        The prefix of the C identifiers. By default it is derived from the stem of `path`.
    interval : float, optional
        The level of a regression's prediction interval, in (0, 1). Adds `<name>_interval`.

    Raises
    ------
    InputError
        If `name` is not a C identifier, or `interval` is specified and the model has no intervals.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> import bpgpu
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     path = pathlib.Path(directory, "demo.c")
    ...     bpgpu.export_c(bpgpu.Network([3, 4, 1], seed=0), path)
    ...     "int demo_predict(" in path.read_text()
    True
    """
    model = common.to_model(model, interval)
    if name is None:
        name = "_".join(_IDENTIFIER.findall(Path(path).stem)) or "model"
    if not _IDENTIFIER.fullmatch(name):
        raise_invalid_value("name", name, "a letter followed by letters, digits or underscores")
    encoding = model.encoding
    numbers, categories = common.split_columns(encoding)
    filenames = ["model.c.in"] if interval is None else ["model.c.in", "interval.c.in"]
    template = "".join((files("bpgpu.export") / f).read_text("ascii") for f in filenames)
    source = Template(template).substitute(
        {} if interval is None else _build_interval_tables(model.require_intervals(), interval),
        threshold=encoding.threshold or 0,
        label_threshold=_declare_label_threshold(model, name),
        name=name,
        NAME=name.upper(),
        **_build_number_tables(numbers, encoding.missing_markers),
        **_build_category_tables(categories, encoding.missing_markers),
        **_build_network_tables(model),
        **_build_output_tables(encoding),
    )
    with write_atomically(path) as file:
        file.write(source.encode("ascii"))


def _declare_label_threshold(model: Model, name: str) -> str:
    if model.label_threshold is None:
        return ""
    comment = "/* A label is predicted if its output probability is at least this threshold. */"
    value = _format_double(model.label_threshold)
    return f"\n{comment}\nconst double {name}_threshold = {value};\n"


def _build_number_tables(columns: Sequence[NumberColumn], markers: MissingCodes) -> dict[str, Any]:
    entries: list[str] = []
    periods: list[float] = []
    for c in columns:
        counts = c.start, c.kind == "date", c.has_missing_flag, len(periods), len(c.periods)
        scaling = c.fill_value, c.offset, c.scale, c.off, c.on, *common.get_tail_parameters(c)
        entries.append(_format_struct(counts, scaling))
        periods += c.periods
    return {
        "number_count": len(columns),
        "number_names": _format_name_array(column.name for column in columns),
        "numbers": _format_array([*entries, _format_struct([0] * 5, [0] * 8)]),
        "periods": _format_doubles([*periods, 0]),
        "missing_codes": _format_doubles([*markers.numbers, 0]),
        "missing_code_count": len(markers.numbers),
        "max_input": MAX_SCALED_VALUE,
        "max_excess": MAX_TAIL_WIDTHS,
    }


def _build_category_tables(columns: list[CategoryColumn], markers: MissingCodes) -> dict[str, Any]:
    entries: list[str] = []
    keys: list[str] = []
    means: list[float] = []
    for c in columns:
        lookup = common.build_category_lookup(c, markers).items()
        pairs = sorted((common.encode_utf8(text), row) for text, row in lookup if "\0" not in text)
        counts = c.start, c.unseen_index, len(c.categories), len(c.codes), len(keys), len(pairs)
        entries.append(_format_struct((*counts, len(means)), (c.off, c.on)))
        keys += [f"{{{_format_string(text)}, {row}}}" for text, row in pairs]
        means += [*c.fallback, *c.feature_table[:, c.unseen_index :].ravel()]
    return {
        "label_count": len(columns),
        "label_names": _format_name_array(column.name for column in columns),
        "categories": _format_array([*entries, _format_struct([0] * 7, [0] * 2)]),
        "keys": _format_array([*keys, '{"", 0}'], 4),
        "means": _format_doubles([*means, 0]),
    }


def _build_network_tables(model: Model) -> dict[str, Any]:
    groups, input_count = model.ensemble.groups, model.encoding.input_count
    weights = np.concatenate(common.cast_weights(model), axis=None)
    weights = weights.astype(weights.dtype.newbyteorder("<"), copy=False)
    chunks = (weights[i : i + _CHUNK_SIZE].tobytes() for i in range(0, len(weights), _CHUNK_SIZE))
    activations = sorted({name for group in groups for name in group.architecture.activations})
    entries, layers, features = list[str](), list[str](), list[str]()
    for group in groups:
        arch = group.architecture
        encoder = group.features or PiecewiseLinearEncoding.create_identity(input_count)
        counts = len(group.weights), arch.parameter_count, len(features), len(encoder), len(layers)
        entries.append(_format_struct((*counts, len(arch.activations), arch.has_softmax)))
        for shape, name in zip(arch.shapes, arch.activations, strict=True):
            layers.append(_format_struct((*shape, activations.index(name))))
        arrays = encoder.source, encoder.low, encoder.high, encoder.shift, encoder.scale
        features += [_format_struct(row[:1], row[1:]) for row in zip(*arrays, strict=True)]
    cases = [f"case {i}: return {_ACTIVATIONS[n]}; /* {n} */" for i, n in enumerate(activations)]
    return {
        "summary": format_count(len(model.networks), "network"),
        "real": "float" if weights.itemsize == 4 else "double",
        "chunk_size": _CHUNK_SIZE,
        "weights": _format_array(list(map(_format_string, chunks))),
        "ensemble_weights": _format_doubles(model.ensemble.weights),
        "groups": _format_array(entries),
        "group_count": len(groups),
        "layers": _format_array(layers),
        "features": _format_array(features),
        "input_count": input_count,
        "max_features": max(group.architecture.sizes[0] for group in groups),
        "max_width": max(max(group.architecture.sizes[1:]) for group in groups),
        "activations": "\n    ".join(cases),
    }


def _build_output_tables(encoding: Encoding) -> dict[str, Any]:
    targets: Any = encoding.targets
    head: Any = encoding.head
    count, has_classes = encoding.output_count, bool(encoding.classes)
    decoding: Any = [(1, 0, 0, -np.inf, np.inf)] * count
    if not has_classes:
        decoding = np.column_stack([head.scale, head.offset, head.shift, head.floor, head.ceiling])
    return {
        "output_count": count,
        "output_names": _format_name_array(get_output_names(encoding)),
        "outputs": _format_array([_format_struct((), row) for row in decoding]),
        "is_log": int(not has_classes and head.is_log),
        "max_exponent": MAX_EXPONENT,
        "has_classes": int(has_classes),
        "off": _format_double(targets[0].off),
        "on": _format_double(targets[0].on),
        "min_probability": MIN_CLASS_SCORE,
    }


def _build_interval_tables(intervals: Intervals, level: float) -> dict[str, Any]:
    arrays = intervals.scale._asdict() | {"factors": intervals.get_factors(level)}
    tables = {name: _format_doubles(array.ravel()) for name, array in arrays.items()}
    return tables | {"level": float(level), "unit_count": len(intervals.scale.hidden_biases)}


def _format_struct(integers: Iterable[int], doubles: Iterable[float] = ()) -> str:
    return "{" + ", ".join([*(str(int(n)) for n in integers), *map(_format_double, doubles)]) + "}"


def _format_name_array(names: Iterable[str]) -> str:
    return _format_array([*(_format_string(common.encode_utf8(name)) for name in names), "0"])


def _format_string(text: bytes) -> str:
    return '"' + text.decode("latin-1").translate(_ESCAPES) + '"'


def _format_double(value: float) -> str:
    return repr(float(value)) if math.isfinite(value) else "-" * (float(value) < 0) + "INFINITY"


def _format_doubles(values: Iterable[float]) -> str:
    return _format_array(list(map(_format_double, values)), 4)


def _format_array(items: Sequence[str], row_length: int = 1) -> str:
    rows = (", ".join(items[i : i + row_length]) for i in range(0, len(items), row_length))
    return "".join(f"\n    {row}," for row in rows) + "\n"
