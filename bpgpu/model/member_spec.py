"""The input encoding and the ensemble weight of each member of a weighted ensemble."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from itertools import groupby
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from bpgpu.errors import InputError, require
from bpgpu.network.activations import Floats
from bpgpu.network.network import Network
from bpgpu.runtime.parallel import map_in_threads
from bpgpu.storage.archive import Archive

_CHUNK_VALUE_COUNT = 1 << 17


@dataclass(frozen=True, eq=False)
class PiecewiseLinearEncoding:
    """A piecewise-linear map from encoded features to a network's inputs.

    Input i is (clip(x[source[i]], low[i], high[i]) - shift[i]) × scale[i] for a sample x. It can
    thus be a scaled feature, one bin of a piecewise-linear encoding, or a step function.
    """

    source: NDArray[np.int64]
    low: Floats
    high: Floats
    shift: Floats
    scale: Floats

    def __post_init__(self) -> None:
        """Round the bounds and shifts to float32, since a narrow step magnifies rounding errors."""
        for name in (field.name for field in fields(self)[1:4]):  # low, high and shift
            object.__setattr__(self, name, getattr(self, name).astype(np.float32).astype(float))

    @classmethod
    def create_identity(cls, feature_count: int, bound: float = np.inf) -> Self:
        """Create the identity encoding, clipped to ±`bound`. Only finite bounds can be saved."""
        ones = np.ones(feature_count)
        return cls(np.arange(feature_count), -bound * ones, bound * ones, 0 * ones, ones)

    def __len__(self) -> int:
        return len(self.source)

    def __call__(self, samples: Any, out: Any = None) -> NDArray[Any]:
        """Encode `samples` as (rows, inputs) values of the same dtype, optionally into `out`."""
        dtype, step = samples.dtype, max(1, _CHUNK_VALUE_COUNT // len(self))
        values = np.empty((len(samples), len(self)), dtype) if out is None else out
        low, high, shift, scale = np.array([self.low, self.high, self.shift, self.scale], dtype)

        def encode_chunk(start: int) -> None:
            chunk = values[start : start + step]
            samples[start : start + step].take(self.source, 1, chunk, mode="clip")
            np.maximum(chunk, low, out=chunk)
            np.minimum(chunk, high, out=chunk)
            chunk -= shift
            chunk *= scale

        map_in_threads(encode_chunk, range(0, len(samples), step), values.size // 8)
        return values

    def compute_derivatives(self, samples: Any) -> Floats:
        """Return the (rows, inputs) derivative of each input at `samples`.

        Each derivative is with respect to the input's `source` feature.
        """
        x = samples[:, self.source]
        return ((self.low <= x) & (x < self.high)) * self.scale


class MemberSpec(NamedTuple):
    """A member's input encoding, ensemble weight and fold.

    If `features` is None, the member's inputs are the samples themselves.
    """

    features: PiecewiseLinearEncoding | None = None
    weight: float = 1.0
    """The ensemble weight, relative to those of the other members."""
    fold: int = 0
    """The index of the split on which the member was trained."""


def iter_member_groups(
    networks: Sequence[Network], specs: Sequence[MemberSpec]
) -> Iterator[tuple[Sequence[Network], Sequence[MemberSpec]]]:
    """Yield (networks, specs) for each group of consecutive `networks` and their `specs`.

    The networks of a group have the same architecture and input encoding.
    """
    pairs = zip(networks, specs, strict=True)
    for _, members in groupby(pairs, lambda pair: (pair[0].layout, pair[1].features)):
        group, group_specs = zip(*members, strict=True)
        yield group, group_specs


def pack_member_specs(specs: Sequence[MemberSpec]) -> dict[str, Any]:
    """Convert member specs to named arrays. An encoding that members share is stored once."""
    if not specs:
        return {}
    unique = list(dict.fromkeys(spec.features for spec in specs if spec.features))
    rows = [(unique.index(item) if item else -1, weight, fold) for item, weight, fold in specs]
    tables = (np.column_stack([getattr(item, f.name) for f in fields(item)]) for item in unique)
    return {"roles": np.array(rows, float), **{f"features.{n}": t for n, t in enumerate(tables)}}


def require_elements(name: str, values: Floats, is_valid: Any, expected: str) -> None:
    """Raise `InputError` with the first of `values` for which the mask `is_valid` is False.

    `name` is the stored array that holds `values`, and `expected` describes the constraint.
    """
    if not is_valid.all():
        raise InputError(f"its array {name!r} must hold {expected}, got {values[~is_valid][0]}")


def read_member_specs(
    archive: Archive, member_count: int, feature_count: int
) -> tuple[MemberSpec, ...]:
    """Read and validate the `member_count` specs that `pack_member_specs` stored in `archive`.

    `feature_count` is the number of encoded features. Return () if there is no "roles" array.
    """
    if "roles" not in archive.arrays:
        return ()
    indices, weights, folds = archive.get_array("roles", (member_count, 3)).T
    limit = member_count + 100
    for name, values, low in ("encoding indices", indices, -1), ("folds", folds, 0):
        expected = f"{name} in range({low}, {low + limit})"
        require_elements("roles", values, np.isin(values, np.arange(limit) + low), expected)
    require_elements("roles", weights, (weights > 0) & (weights < np.inf), "finite weights > 0")
    encodings: dict[float, PiecewiseLinearEncoding | None] = {-1: None}
    for index in set(indices) - {-1}:
        name = f"features.{index:.0f}"
        table = archive.get_array(name, (len(archive.arrays[name]), 5))
        source, low, high, shift, scale = table.T.copy()
        require(len(table), f"its array {name!r} must have at least 1 row, got 0")
        require_elements(name, table, np.isfinite(table), "finite values")
        is_source = np.isin(source, np.arange(feature_count))
        require_elements(name, source, is_source, f"source indices in range({feature_count})")
        require_elements(name, table[:, 1:3], low <= high, "bounds [low, high] with low <= high")
        encodings[index] = PiecewiseLinearEncoding(source.astype(np.int64), low, high, shift, scale)
    rows = zip(indices, weights, folds, strict=True)
    return tuple(MemberSpec(encodings[n], float(weight), int(fold)) for n, weight, fold in rows)
