"""Bounded-memory column statistics that can be merged across chunks of rows."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

_MAX_BINS = 512


@dataclass(frozen=True, eq=False)
class Histogram:
    """The minimum, maximum and count of each bin, in ascending order.

    Values in one bin differ only in the lowest `shift` of their 64 bits, where `shift` is the
    smallest that limits the bin count to `_MAX_BINS`. The bins therefore adapt to any scale or
    offset, and an outlier occupies only one bin. The result is bitwise independent of the chunking.
    """

    lows: np.ndarray
    highs: np.ndarray
    counts: np.ndarray
    shift: int

    @classmethod
    def from_values(cls, values: np.ndarray) -> "Histogram":
        """Compute the histogram of one or more finite float64 `values`."""
        values = values + 0.0  # copies, and converts -0.0 to 0.0
        values.sort()
        edges, shift = _compute_bin_edges(values, 0)
        return cls(values[edges[:-1]], values[edges[1:] - 1], edges[1:] - edges[:-1], shift)

    def merge(self, other: "Histogram") -> "Histogram":
        """Return the histogram of the combined values of `self` and `other`."""
        order = np.argsort(np.append(self.lows, other.lows))
        pairs = (self.lows, other.lows), (self.highs, other.highs), (self.counts, other.counts)
        lows, highs, counts = (np.append(*pair)[order] for pair in pairs)
        edges, shift = _compute_bin_edges(lows, max(self.shift, other.shift))
        starts = edges[:-1]
        highs, counts = np.maximum.reduceat(highs, starts), np.add.reduceat(counts, starts)
        return Histogram(lows[starts], highs, counts, shift)

    @property
    def midpoints(self) -> np.ndarray:
        """The midpoint of each bin."""
        return self.lows + (self.highs - self.lows) / 2


def _compute_bin_edges(sorted_values: np.ndarray, shift: int) -> tuple[np.ndarray, int]:
    """Return the bins' boundary indices and the smallest sufficient shift of at least `shift`."""
    bits = sorted_values.view(np.uint64)
    xor_bits = bits[1:] ^ bits[:-1]
    nonzero_xor = xor_bits[xor_bits > 0]  # NumPy partitions mostly-zero arrays slowly.
    if len(nonzero_xor) >= _MAX_BINS:
        nonzero_xor.partition(-_MAX_BINS)
        shift = max(shift, int(nonzero_xor[-_MAX_BINS]).bit_length())
    return np.concatenate([[0], np.flatnonzero(xor_bits >= 1 << shift) + 1, [len(bits)]]), shift


@dataclass(frozen=True)
class Moments:
    """The count, range, mean and standard deviation of a column.

    No squared value is stored, so magnitudes such as 1e±200 neither overflow nor underflow.
    """

    count: int = 0
    min: float = math.inf
    max: float = -math.inf
    mean: float = 0.0
    deviation: float = 0.0
    histogram: Histogram | None = field(default=None, compare=False, repr=False)

    @classmethod
    def from_values(cls, values: np.ndarray) -> "Moments":
        """Compute the moments of finite float64 `values`."""
        if not len(values):
            return cls()
        bins = Histogram.from_values(values)
        low, high = float(bins.lows[0]), float(bins.highs[-1])
        return cls(len(values), low, high, *compute_mean_std(values), bins)

    def merge(self, other: "Moments") -> "Moments":
        """Return the moments of the combined values of `self` and `other`."""
        if self.histogram is None or other.histogram is None:
            return self if self.count else other
        count = self.count + other.count
        weight, other_weight = self.count / count, other.count / count
        half_delta = other.mean / 2 - self.mean / 2
        within = self.deviation * math.sqrt(weight), other.deviation * math.sqrt(other_weight)
        deviation = math.hypot(*within, half_delta * (2 * math.sqrt(weight * other_weight)))
        mean = self.mean + half_delta * other_weight + half_delta * other_weight
        low, high = min(self.min, other.min), max(self.max, other.max)
        return Moments(count, low, high, mean, deviation, self.histogram.merge(other.histogram))


def compute_mean_std(values: np.ndarray, weights: Any = None) -> tuple[float, float]:
    """Return the mean and standard deviation of `values`, with optional `weights`.

    Centering on the midrange preserves precision for values such as 1,700,000,000 + 0..49.
    """
    low, high = float(values.min()), float(values.max())
    if low == high:
        return low, 0.0
    midrange = low / 2 + high / 2
    radius = max(high - midrange, midrange - low)
    scaled = values - midrange
    scaled /= radius
    mean = float(np.average(scaled, weights=weights))
    scaled -= mean
    deviation = math.sqrt(np.average(np.square(scaled, out=scaled), weights=weights))
    return midrange + mean * radius, deviation * radius
