"""Stacking of networks into one array. Narrower layers are zero-padded and masked."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from operator import attrgetter, countOf
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bpgpu.config import limits
from bpgpu.errors import InputError, require
from bpgpu.network.activations import Floats
from bpgpu.network.architecture import Architecture
from bpgpu.network.bulk import create_instances, split_rows
from bpgpu.network.network import Network

BATCH_MEMBERS = 256
"""Members are processed in batches, so that their arrays stay in the CPU cache between passes."""
_ARCHITECTURE_FIELDS = attrgetter(*(f"layout.{field.name}" for field in fields(Architecture)))
_SHAPE, _DTYPE = attrgetter("shape"), attrgetter("dtype")


@dataclass(frozen=True)
class NetworkStack:
    """The (members, parameter_count) parameters and masks of one architecture.

    A masked weight is 0.
    """

    layout: Architecture
    weights: Floats
    masks: NDArray[np.bool_]


def get_common_architecture(networks: Sequence[Network]) -> Architecture:
    """Return the narrowest architecture that contains each of the `networks`."""
    require(len(networks) > 0, "networks is empty; pass at least one Network.")
    limits.require_limit("members", len(networks), limits.MAX_MEMBERS)
    for cls in set(map(type, networks)):
        if not issubclass(cls, Network):
            raise InputError(f"networks must contain only Network objects, got {cls.__name__}.")
    first, *others = _group_by_architecture(networks)
    for other in others:
        require(
            (other.activations, other.sizes[0], other.sizes[-1])
            == (first.activations, first.sizes[0], first.sizes[-1]),
            "networks may differ only in the width of their hidden layers, got "
            f"{first} {list(first.activations)} and {other} {list(other.activations)}.",
        )
    if not others:
        return first
    sizes = map(max, first.sizes, *(other.sizes for other in others))
    return Architecture(tuple(sizes), first.activations)


def stack_networks(networks: Sequence[Network]) -> NetworkStack:
    """Stack the parameters and masks of `networks`, padded to their common architecture."""
    arch = get_common_architecture(networks)
    params = np.zeros((len(networks), arch.parameter_count))
    masks = np.zeros(params.shape, bool)
    views = [view(a) for a in (params, masks) for view in (arch.view_weights, arch.view_biases)]
    for unpadded, members in _iter_batches(networks):
        group = [networks[member] for member in members]
        layers = [_gather_layers(unpadded, group, name) for name in ("weights", "biases", "masks")]
        layers.append([np.ones((1, units), bool) for units in unpadded.sizes[1:]])
        for layer_views, blocks in zip(views, layers, strict=True):
            for view, block in zip(layer_views, blocks, strict=True):
                view[:, *map(slice, block.shape[1:])][members] = block
    if not masks.all():
        params[~masks] = 0.0
    if not np.isfinite(params).all():
        member, index = np.argwhere(~np.isfinite(params))[0]
        actual = f"{params[member, index]} in networks[{member}]"
        raise InputError(f"Weights and biases must not be NaN or infinite, got {actual}.")
    return NetworkStack(arch, params, masks)


def unstack_networks(
    arch: Architecture,
    params: NDArray[Any],
    templates: Sequence[Network],
    seeds: Sequence[int] | None = None,
) -> list[Network]:
    """Create networks from `params`, with the sizes, masks and default seeds of `templates`."""
    networks: dict[int, Network] = {}
    for unpadded, members in _iter_batches(templates):
        rows, group = params[members], [templates[member] for member in members]
        layers = zip(arch.view_weights(rows), unpadded.shapes, strict=True)
        weights = [w[:, :units, :fan_in] for w, (units, fan_in) in layers]
        biases = [b[:, :n] for b, n in zip(arch.view_biases(rows), unpadded.sizes[1:], strict=True)]
        created = create_instances(
            Network,
            len(members),
            layout=[unpadded] * len(members),
            seed=[templates[member].seed if seeds is None else seeds[member] for member in members],
            weights=_split_members(weights, np.float64),
            biases=_split_members(biases, np.float64),
            masks=_split_members(_gather_layers(unpadded, group, "masks"), np.bool_),
        )
        networks.update(zip(members, created, strict=True))
    return [networks[member] for member in range(len(templates))]


def snapshot_networks(networks: Sequence[Network]) -> list[object]:
    """Copy everything that the outputs of `networks` depend on, to detect later modification."""
    contents: list[object] = []
    arrays: list[Any] = []
    for count, network in enumerate(networks, 1):
        weights, biases, masks = network.weights, network.biases, network.masks
        contents += network.layout, len(weights), len(biases), len(masks)
        arrays += *weights, *biases, *masks
        if count % BATCH_MEMBERS == 0 or count == len(networks):
            try:
                contents += _snapshot_arrays(arrays)
            except (AttributeError, TypeError):  # One is not a C-contiguous ndarray.
                contents += _snapshot_arrays([np.asarray(array, order="C") for array in arrays])
            arrays.clear()
    return contents


def _group_by_architecture(networks: Sequence[Network]) -> dict[Architecture, list[int]]:
    """Return the indices of `networks`, grouped by architecture.

    Hashing an `Architecture` is slow, so it is not done once per network.
    """
    first_key = _ARCHITECTURE_FIELDS(networks[0])
    if countOf(map(_ARCHITECTURE_FIELDS, networks), first_key) == len(networks):
        return {networks[0].layout: list(range(len(networks)))}
    groups = defaultdict(list)
    for member, key in enumerate(map(_ARCHITECTURE_FIELDS, networks)):
        groups[key].append(member)
    return {networks[members[0]].layout: members for members in groups.values()}


def _iter_batches(networks: Sequence[Network]) -> Iterator[tuple[Architecture, list[int]]]:
    """Yield each architecture with up to BATCH_MEMBERS indices of its networks at a time."""
    for arch, members in _group_by_architecture(networks).items():
        for start in range(0, len(members), BATCH_MEMBERS):
            yield arch, members[start : start + BATCH_MEMBERS]


def _snapshot_arrays(arrays: list[Any]) -> list[object]:
    """Return the bytes, dtype and dimensions of each of `arrays`, in one flat list.

    The shapes are flattened because retaining thousands of tuples would trigger garbage
    collections.
    """
    contents: list[object] = [b"".join(arrays)]
    for array in arrays:
        contents.append(array.dtype)
        contents += array.shape
    return contents


def _gather_layers(arch: Architecture, networks: list[Network], name: str) -> list[NDArray[Any]]:
    """Stack the attribute `name` ("weights", "biases" or "masks") into one array per layer."""
    shapes = [shape[:1] if name == "biases" else shape for shape in arch.shapes]
    lists = list(map(attrgetter(name), networks))
    dtype = np.dtype(bool if name == "masks" else np.float64)
    if countOf(map(len, lists), len(shapes)) == len(lists):
        layers = [[item[index] for item in lists] for index in range(len(shapes))]
        with suppress(AttributeError, TypeError):
            return [_join_arrays(*item, dtype) for item in zip(layers, shapes, strict=True)]
    for network in networks:
        network.validate_shapes()
    blocks = map(np.array, zip(*lists, strict=True))
    casting: Any = "unsafe" if name == "masks" else "same_kind"
    return [block.astype(dtype, casting=casting, copy=False) for block in blocks]


def _join_arrays(arrays: list[Any], shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Compute `np.array(arrays)` faster, for C-contiguous arrays of this `shape` and `dtype`."""
    count = len(arrays)
    if not countOf(map(_SHAPE, arrays), shape) == countOf(map(_DTYPE, arrays), dtype) == count:
        actual = next((a.shape, a.dtype) for a in arrays if (a.shape, a.dtype) != (shape, dtype))
        raise TypeError(f"arrays must all have shape {shape} and dtype {dtype}, got {actual}.")
    return np.frombuffer(b"".join(arrays), dtype).reshape(count, *shape)


def _split_members(blocks: list[NDArray[Any]], dtype: type[np.generic]) -> list[list[Any]]:
    """Split the per-layer (members, ...) `blocks` into per-member copies of type `dtype`."""
    return list(map(list, zip(*(split_rows(block, dtype) for block in blocks), strict=True)))
