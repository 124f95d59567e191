"""Serialization of networks. docs/model-file.md specifies the format."""

from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bpgpu.config import limits
from bpgpu.errors import require
from bpgpu.network.architecture import Architecture
from bpgpu.network.network import Network, resolve_seed
from bpgpu.network.packing import format_group_suffix, pack_groups
from bpgpu.network.stack import stack_networks
from bpgpu.storage.archive import Archive


def read_network(archive: Archive) -> Network:
    """Read the file of a single network, as written by `Network.save`."""
    networks = read_networks(archive, "weights")
    require(len(networks) == 1, f"a network file must contain 1 network, got {len(networks)}")
    return networks[0]


def pack_networks(networks: Sequence[Network]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the architectures of `networks` as a JSON header, and their arrays by name."""
    stacks = [stack_networks(list(group)) for _, group in groupby(networks, attrgetter("layout"))]
    groups = [(stacked.layout, stacked.weights, stacked.masks) for stacked in stacks]
    return pack_groups(groups, [network.seed for network in networks])


def read_networks(archive: Archive, name: str) -> list[Network]:
    """Read the networks that `pack_networks` stored in `archive`.

    `name` is the prefix of the names of the parameter arrays.
    """
    member_count, networks = len(archive.arrays["seeds"]), list[Network]()
    limits.require_limit("members", member_count, limits.MAX_MEMBERS)
    seeds = archive.get_array("seeds", (member_count,), "u").tolist()
    headers = [archive.header, *archive.header.get("other_layouts", [])]
    for index, header in enumerate(headers):
        suffix = format_group_suffix(index)
        arch = Architecture(tuple(header["layers"]), tuple(header["transfers"]))
        shape = len(archive.arrays[f"masks{suffix}"]), arch.parameter_count
        params = archive.get_array(name + suffix, shape)
        masks = archive.get_array(f"masks{suffix}", shape, "b")
        networks += create_networks(arch, params, masks, seeds[len(networks) :][: shape[0]])
    message = f"array 'seeds' must have one entry per network ({len(networks)}), got {len(seeds)}"
    require(len(networks) == len(seeds), message)
    return networks


def create_networks(
    arch: Architecture, weights: NDArray[Any], masks: NDArray[Any], seeds: Sequence[int]
) -> list[Network]:
    """Create a network from each row of the (members, parameter_count) `weights` and `masks`."""
    count = np.count_nonzero(~np.isfinite(weights))
    require(not count, f"the stored weights must be finite, got {count:,} NaN or infinite values")
    networks = []
    for params, mask, seed in zip(weights, masks, seeds, strict=True):
        arrays = arch.view_weights(params), arch.view_biases(params), arch.view_weights(mask)
        networks.append(Network.from_arrays(arch, *arrays, resolve_seed(seed)))
    return networks
