"""Listing, removing and restoring a model's connections. `remove_connections` gives the syntax."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from bpgpu.analysis.naming import get_input_names, get_output_names
from bpgpu.analysis.validation import require_model
from bpgpu.data.encoding import Encoding
from bpgpu.data.names import ColumnIndex, deduplicate_names
from bpgpu.data.options import ReadOptions
from bpgpu.data.reading import read_table
from bpgpu.data.reading.formats import PARQUET, detect_format
from bpgpu.data.reading.source import read_magic_bytes
from bpgpu.data.table import Table
from bpgpu.errors import InputError, format_names, quote_value, require
from bpgpu.model.member_spec import PiecewiseLinearEncoding
from bpgpu.model.model import Model
from bpgpu.network.network import Network
from bpgpu.storage.files import PathLike

type Connections = PathLike | pd.DataFrame | Iterable[Sequence[int | str]]
FIELDS = ("layer", "source", "node", "member", "feature")


def remove_connections(model: Model, connections: Connections) -> Model:
    """Return a copy of a model without the specified connections.

    A removed weight stays exactly 0 through saving and training.

    Parameters
    ----------
    model : Model
        The model to copy. It is not modified.
    connections : iterable of tuple, DataFrame or path
        Tuples (layer, source, node[, member[, feature]]), or a table or file with columns of those
        names. All indices start at 1, and layer 1 receives the inputs. "*" selects all, the name of
        an input column selects all its units, and the name of a target or class selects its output
        unit. In a weighted ensemble, an input selects all features derived from it, unless
        `feature` selects one.

    Returns
    -------
    Model
        The edited model, without the history and stored scores of `model`.

    Raises
    ------
    InputError
        If a connection is malformed or does not exist.

    Examples
    --------
    >>> import bpgpu
    >>> data = {"x": list(range(100)), "y": [2.0 * x for x in range(100)]}
    >>> model = bpgpu.fit(data, "y", hidden=4, members=1, epochs=5, seed=0)
    >>> edited = bpgpu.remove_connections(model, [(1, "x", 2)])
    >>> int(bpgpu.list_connections(edited).removed.sum())
    1
    """
    require_model(model)
    networks = [network.copy() for network in model.networks]
    for member, layer, index in _iter_weight_indices(model, connections):
        networks[member].masks[layer][index] = False
    return model.with_networks(networks)


def restore_connections(
    model: Model, connections: Connections, weights_from: Model | None = None
) -> Model:
    """Return a copy of a model in which the specified connections are present.

    Parameters
    ----------
    model : Model
        The model to copy. It is not modified.
    connections : iterable of tuple, DataFrame or path
        As for `remove_connections`.
    weights_from : Model, optional
        A model of the same architecture that supplies the restored weights. By default they are 0
        until the model is trained again.

    Returns
    -------
    Model
        The edited model, without the history and stored scores of `model`.

    Raises
    ------
    InputError
        If a connection is malformed or does not exist, or the architectures differ.

    Examples
    --------
    >>> import bpgpu
    >>> data = {"x": list(range(100)), "y": [2.0 * x for x in range(100)]}
    >>> model = bpgpu.fit(data, "y", hidden=4, members=1, epochs=5, seed=0)
    >>> edited = bpgpu.remove_connections(model, [(1, "x", 2)])
    >>> restored = bpgpu.restore_connections(edited, [(1, "x", 2)], weights_from=model)
    >>> bpgpu.list_connections(restored).equals(bpgpu.list_connections(model))
    True
    """
    require_model(model)
    require_model(source := weights_from or model)
    if _describe_structure(source) != _describe_structure(model):
        raise InputError(f"The architectures of weights_from={source!r} and {model!r} differ.")
    networks = [network.copy() for network in model.networks]
    for member, layer, index in _iter_weight_indices(model, connections):
        mask, weights = networks[member].masks[layer], networks[member].weights[layer]
        restored = source.networks[member].weights[layer][index]
        weights[index] = np.where(mask[index], weights[index], restored)
        mask[index] = True
    return model.with_networks(networks)


def list_connections(model: Model) -> pd.DataFrame:
    """List the connections of a model.

    Parameters
    ----------
    model : Model
        The result of `fit` or `load`, or the `model_` of a fitted estimator.

    Returns
    -------
    pandas.DataFrame
        One row per connection. The columns are the 1-based indices `layer`, `source`, `node`,
        `member` and, for a weighted ensemble, `feature`; `weight`; `removed`; and `input`, the name
        of the source in layer 1. Any subset of the rows is a valid argument of `remove_connections`
        and `restore_connections`.

    Examples
    --------
    >>> import bpgpu
    >>> data = {"x": list(range(100)), "y": [2.0 * x for x in range(100)]}
    >>> model = bpgpu.fit(data, "y", hidden=4, members=1, epochs=5, seed=0)
    >>> list(bpgpu.list_connections(model).columns)
    ['layer', 'source', 'node', 'member', 'weight', 'removed', 'input']
    """
    require_model(model)
    names, parts = np.array(get_input_names(model.encoding), object), []
    for member, network in enumerate(model.networks, 1):
        inputs = _get_feature_sources(network, model.features[member - 1])
        ranks = pd.Series(inputs).groupby(inputs).cumcount().to_numpy()
        for layer, mask in enumerate(network.masks, 1):
            node, source = np.indices(mask.shape).reshape(2, -1)
            source, feature = (inputs[source], ranks[source]) if layer == 1 else (source, 0)
            indices = layer, source + 1, node + 1, member, feature + 1
            columns = dict(zip(FIELDS if model.roles else FIELDS[:4], indices, strict=False))
            columns |= {"weight": network.weights[layer - 1].ravel(), "removed": ~mask.ravel()}
            parts.append(pd.DataFrame(columns | {"input": names[source] if layer == 1 else ""}))
    return pd.concat(parts, ignore_index=True)


def count_connections(networks: Sequence[Network]) -> tuple[int, int]:
    """Return the number of unmasked connections and the total number, both without biases."""
    masks = [mask for network in networks for mask in network.masks]
    return sum(int(mask.sum()) for mask in masks), sum(mask.size for mask in masks)


class _IndexResolver:
    """Resolves a 1-based index, a name or "*" to 0-based indices below `count`."""

    def __init__(self, noun: str, count: int, named: Mapping[str, slice] | None = None) -> None:
        self._noun, self._count, self._named_slices = noun, count, named or {}
        self._names = ColumnIndex(list(self._named_slices), "the model")

    def to_slice(self, key: Any) -> slice:
        if isinstance(key, Integral) and 1 <= int(key) <= self._count:
            return slice(int(key) - 1, int(key))
        if key == "*":
            return slice(0, self._count)
        if isinstance(key, str) and (name := self._names.find_column(key)) is not None:
            return self._named_slices[name]
        expected = f"an index from 1 to {self._count}, {'a name, ' * bool(self._named_slices)}or *"
        raise InputError(f"there is no {quote_value(key)} among the {self._noun}. Use {expected}.")

    def to_range(self, key: Any) -> range:
        return range(self._count)[self.to_slice(key)]


def _describe_structure(model: Model) -> list[Any]:
    tables = (f and [array.tolist() for array in vars(f).values()] for f in model.features)
    return [*(network.layout for network in model.networks), *tables]


def _get_feature_sources(network: Network, features: PiecewiseLinearEncoding | None) -> Any:
    """Return the index of the encoded input from which each input of `network` is derived."""
    return features.source if features else np.arange(network.layers[0])


def _iter_weight_indices(model: Model, connections: Connections) -> Iterator[tuple[int, int, Any]]:
    """Yield the member, the layer and the index into the weight matrix for each connection."""
    create_resolvers = cache(partial(_create_layer_resolvers, model.encoding))
    resolvers = [create_resolvers(network.layout.sizes) for network in model.networks]
    inputs = list(map(_get_feature_sources, model.networks, model.features))
    members = _IndexResolver("members", len(resolvers))
    layers = _IndexResolver("layers", max(map(len, resolvers)) - 1)

    def resolve_index(member: int, layer: int, source: Any, node: Any, feature: Any) -> Any:
        by_layer = resolvers[member]
        require(layer + 1 < len(by_layer), f"member {member + 1} has no layer {layer + 1}.")
        units, sources = by_layer[layer + 1].to_slice(node), by_layer[layer].to_slice(source)
        if layer:
            return units, sources
        origins = inputs[member]
        derived = np.flatnonzero((sources.start <= origins) & (origins < sources.stop))
        features = _IndexResolver("features of that input", len(derived))
        return units, derived[features.to_slice(feature)]

    for location, cells in _iter_connections(connections):
        try:
            if np.ndim(cells) != 1 or len(cells) not in (3, 4, 5):
                raise InputError(f"a connection must be (layer, source, node), got {cells!r}.")
            layer_key, source, node, member_key, feature = (*cells, "*", "*")[:5]
            for layer in layers.to_range(layer_key):
                # Members may differ in architecture, so only one needs to have the connection.
                selected, errors = members.to_range(member_key), []
                for member in selected:
                    try:
                        yield member, layer, resolve_index(member, layer, source, node, feature)
                    except InputError as error:
                        errors.append(error)
                if len(errors) == len(selected):
                    raise errors[0]
        except InputError as error:
            raise InputError(f"In {location}, {error}") from error


def _create_layer_resolvers(encoding: Encoding, sizes: Sequence[int]) -> list[_IndexResolver]:
    inputs, outputs = (
        {name: slice(i, i + 1) for i, name in enumerate(names(encoding))}
        for names in (get_input_names, get_output_names)
    )
    inputs |= {column.name: column.slice for column in encoding.inputs}
    resolvers = [_IndexResolver("inputs", encoding.input_count, inputs)]
    for layer, size in enumerate(sizes[1:-1], 1):
        resolvers.append(_IndexResolver(f"units of layer {layer}", size))
    return [*resolvers, _IndexResolver("outputs", encoding.output_count, outputs)]


def _iter_connections(connections: Connections) -> Iterator[tuple[str, Any]]:
    """Yield (location, cells) for each connection. The location is for error messages."""
    if isinstance(connections, str | os.PathLike):
        table = _read_connection_file(connections)
        rows = (list(map(_parse_cell, row)) for row in _extract_rows(table.frame, table.origin))
        return ((table.format_location(index), cells) for index, cells in enumerate(rows))
    if hasattr(connections, "columns"):
        connections = _extract_rows(connections, "the table")
    return ((f"connection {number}", cells) for number, cells in enumerate(connections, 1))


def _read_connection_file(path: PathLike) -> Table:
    """Read a table of connections from `path`.

    The header of a text file is read as a data row. Otherwise a row of "*" below it would be
    detected as a row of measurement units.
    """
    has_names = detect_format(read_magic_bytes(path)) == PARQUET
    table = read_table(path, None if has_names else ReadOptions(header=False))
    if table.has_names:
        return table
    names = deduplicate_names(map(str, table.frame.iloc[0]))
    return replace(table, frame=table.frame.iloc[1:].set_axis(names, axis=1))


def _extract_rows(frame: Any, origin: str) -> list[list[Any]]:
    columns = list(map(ColumnIndex(list(map(str, frame.columns)), origin).find_column, FIELDS))
    absent = format_names(
        name for name, column in zip(FIELDS[:3], columns, strict=False) if not column
    )
    require(
        not absent, f"{origin} must have the columns layer, source and node, but lacks {absent}."
    )
    require(columns[3] or not columns[4], f"{origin} has a feature column but no member column.")
    return frame[list(filter(None, columns))].to_numpy(object).tolist()


def _parse_cell(cell: Any) -> int | str:
    text = "" if pd.isna(cell) else str(cell).strip()
    return int(digits) if (digits := text.removesuffix(".0")).isdecimal() else text
