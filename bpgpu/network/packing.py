"""The stored form of network parameters. docs/model-file.md specifies the format."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bpgpu.network.activations import Floats
from bpgpu.network.architecture import Architecture


def format_group_suffix(index: int) -> str:
    """Format the suffix of the array names of the group of networks at `index`."""
    return f".{index}" if index else ""


def pack_groups(
    groups: Sequence[tuple[Architecture, Floats, NDArray[np.bool_]]], seeds: Sequence[int]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the JSON header and the arrays of consecutive groups of networks.

    Each group is an architecture with its (members, parameter_count) parameters and masks.
    """
    headers = []
    arrays: dict[str, Any] = {"seeds": np.array(seeds, np.uint64)}
    for index, (arch, params, masks) in enumerate(groups):
        suffix = format_group_suffix(index)
        headers.append({"layers": arch.sizes, "transfers": arch.activations})
        arrays |= {f"weights{suffix}": downcast_losslessly(params), f"masks{suffix}": masks}
    return {**headers[0], "other_layouts": headers[1:]}, arrays


@np.errstate(over="ignore")
def downcast_losslessly(params: Floats) -> NDArray[Any]:
    """Return `params` as float32 if that is exact, and otherwise unchanged."""
    downcast = params.astype(np.float32)
    return downcast if np.array_equal(downcast, params) else params
