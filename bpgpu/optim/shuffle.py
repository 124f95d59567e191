"""Sample order of a mini-batch epoch.

The permutation is a pure function of a key and a position, so it is never stored or copied to a
device, and it is identical on every backend and rank.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Keys = NDArray[np.uint64]

ROUNDS = 4
GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)
MULTIPLIER = np.uint64(0xBF58476D1CE4E5B9)


def compute_epoch_keys(seeds: Keys, epoch: Any) -> Keys:
    """Return each member's shuffle key for `epoch`, an index or an (n, 1) array of indices."""
    mixed = permute_uint64(seeds, np.full_like(seeds, GOLDEN_GAMMA))
    return permute_uint64(np.array(epoch, np.uint64, ndmin=1), mixed)


def permute_uint64(values: Keys, keys: Keys) -> Keys:
    """Permute the 64-bit `values` by `keys`. The two arrays are broadcast together."""
    return np.asarray(permute_bits(values, keys, np.uint64(2**64 - 1), np.uint64(32)))


def get_mask_and_shift(count: int) -> tuple[np.uint64, np.uint64]:
    """Return the `mask` and `shift` with which `permute_bits` covers `count` positions."""
    bits = 2
    while 1 << bits < count:
        bits += 1
    return np.uint64((1 << bits) - 1), np.uint64((bits + 1) // 2)


def permute_bits(value: Any, key: Any, mask: Any, shift: Any) -> Any:
    """Apply a keyed permutation of 0..mask to `value`, in wrapping 64-bit arithmetic.

    This function must also compile under Numba.
    """
    for _ in range(ROUNDS):
        value = (value * MULTIPLIER + (key ^ (key >> np.uint64(32)))) & mask
        value = value ^ (value >> shift)
        key = key * MULTIPLIER + GOLDEN_GAMMA
    return value


def permute_indices(positions: NDArray[Any], count: int, key: np.uint64) -> NDArray[np.int64]:
    """Map `positions` to sample indices in [0, count), by cycle-walking `permute_bits`."""
    indices, (mask, shift) = positions.astype(np.uint64), get_mask_and_shift(count)
    pending = np.ones(len(indices), dtype=bool)
    while pending.any():
        indices[pending] = permute_bits(indices[pending], np.array([key]), mask, shift)
        pending = indices >= count
    return indices.astype(np.int64)
