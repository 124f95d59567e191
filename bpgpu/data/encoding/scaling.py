"""Column scaling and outlier handling: tail compression of inputs, and sentinel detection."""

import math
import re
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from bpgpu.data.moments import Histogram, Moments, compute_mean_std

QNET_LOW, QNET_HIGH = 0.15, 0.85
ONE_HOT_SCALINGS = "qnet", "none"
"""The input scalings that disable target encoding."""
MAX_TAIL_WIDTHS = 1e300
"""The upper bound on a tail distance in widths, which keeps its logarithm finite."""

_MIN_VALUES = 10
_INLIER_RADIUS = 30
"""The inlier radius, in lower quartiles of the distance from the median (10 sigma if normal)."""
_INFLATION = 4
"""The minimum factor by which tails must inflate the standard deviation to be compressed.

It increases by 1 for each 1% of rows in the tails, excluding their most frequent value.
"""
_MAX_CONCENTRATION = 100
"""A bound on the inliers' standard deviation divided by the width of their densest decile.

The ratio is 4 for a normal distribution and 10 for an exponential one.
"""
_SENTINEL = re.compile(
    r"-?(99+(\.9+|\.25)?|9\.99+|99+[78]|32767|65535|214748364[78])|-([19]|[1-9]00+|32768)|"
    r"-?(1|9\.9+|9\.9692\d*|3\.4(0\d*)?|1\.79\d*)e\+\d+"  # netCDF's fill, and the largest floats
)


@dataclass(frozen=True)
class Tails:
    """The bounds of a column's linear range.

    A distance d beyond `below` or `above` is mapped to width × log(1 + d / width). A bound of None
    leaves that side linear.
    """

    below: float | None
    above: float | None
    width: float

    @property
    def parameters(self) -> tuple[float, float, float]:
        """The `below`, `above` and `width` arguments of `compress_tails`."""
        below = -math.inf if self.below is None else self.below
        return below, math.inf if self.above is None else self.above, self.width


@np.errstate(over="ignore")
def compress_tails(values: np.ndarray, below: Any, above: Any, width: Any) -> np.ndarray:
    """Compress `values` logarithmically beyond `below` and `above`, as defined by `Tails`."""
    clipped = np.minimum(np.maximum(values, below), above)
    excess = (values - clipped) / width
    magnitude = np.log1p(np.minimum(np.abs(excess), MAX_TAIL_WIDTHS))
    return clipped + width * np.copysign(magnitude, excess)


def fit_scaling(moments: Moments, scaling: str) -> tuple[float, float]:
    """Return the offset and scale of the transform (value - offset) / scale for `scaling`."""
    if scaling == "none":
        return 0.0, 1.0
    if moments.min == moments.max:
        scale = abs(moments.min) or 1.0
        return moments.min - (scale / 2 if scaling == "qnet" else 0.0), scale
    if scaling != "qnet":
        return moments.mean, max(moments.deviation, math.ulp(0.0))
    scale = min((moments.max - moments.min) / (QNET_HIGH - QNET_LOW), sys.float_info.max)
    return max(moments.min - QNET_LOW * scale, -sys.float_info.max), scale


def get_off_on_values(scaling: str) -> tuple[float, float]:
    """Return the values of a binary feature for false and true under `scaling`."""
    return (QNET_LOW, QNET_HIGH) if scaling == "qnet" else (0.0, 1.0)


@np.errstate(over="ignore")
def fit_robust_scaling(moments: Moments, is_date: bool) -> dict[str, Any]:
    """Return the NumberColumn fields to override if outliers dominate the standard deviation."""
    bins = moments.histogram
    if bins is None or moments.count < _MIN_VALUES or len(bins.counts) < 3:
        return {}
    values, weights = bins.midpoints, _cap_mode_count(bins)
    distances = np.abs(values - _compute_quantile(values, weights, 1 / 2))
    order = np.argsort(distances, kind="stable")[1:]
    radius = _INLIER_RADIUS * _compute_quantile(distances[order], weights[order], 1 / 4)
    is_core = distances <= radius
    deviation = compute_mean_std(values[is_core], weights[is_core])[1]
    mode_count = bins.counts[~is_core & (bins.lows == bins.highs)].max(initial=0)
    inflation = _INFLATION + 100 * (bins.counts[~is_core].sum() - mode_count) / moments.count
    if is_core.all() or not 0 < deviation < moments.deviation / inflation:
        return {}
    outer_rows = np.minimum(bins.counts.cumsum(), bins.counts[::-1].cumsum()[::-1])
    min_rows = math.inf if is_date else max(moments.count / 100, 5)  # Outlier dates are sentinels.
    inliers = is_core | (outer_rows >= min_rows)
    bounds = float(bins.lows[inliers][0]), float(bins.highs[inliers][-1])
    below, above = _find_densest_decile(values[is_core], weights[is_core])
    if (width := above - below) < deviation / _MAX_CONCENTRATION:
        bounds = moments.min, moments.max  # Values span orders of magnitude: compress early.
    else:
        spread = compute_mean_std(values[inliers], bins.counts[inliers])[1]
        log_bins = (20 * np.log(distances[~is_core]).clip(max=710) + 15_000).astype(int)  # 5% wide
        is_cluster = np.bincount(log_bins, bins.counts[~is_core]).max() >= min_rows
        if is_cluster and spread < _MAX_CONCENTRATION * deviation and not find_sentinels(moments):
            if spread >= moments.deviation / _INFLATION:
                return {}
            is_core, deviation = inliers, spread
        low, high = float(bins.lows[is_core][0]), float(bins.highs[is_core][-1])
        margin, width = high / 2 - low / 2, deviation / 4
        below, above = max(low - margin, moments.min), min(high + margin, moments.max)
    tails = Tails(None if is_core[0] else below, None if is_core[-1] else above, width)
    offset, scale = compute_mean_std(compress_tails(bins.midpoints, *tails.parameters), bins.counts)
    fill_value = _compute_quantile(values[is_core], bins.counts[is_core], 1 / 2)
    transform = {"offset": offset, "scale": scale or moments.deviation, "tails": tails}
    return transform | {"fill_value": fill_value, "inlier_bounds": bounds}


def find_sentinels(moments: Moments) -> dict[str, int]:
    """Return the counts of sentinels such as -999 that repeat far outside the other values.

    Non-integers are formatted with seven digits, which removes the float32 rounding error of -99.9.
    """
    if (bins := moments.histogram) is None:
        return {}
    repeated = {i: bins.lows[i] for i in np.where((bins.lows == bins.highs) & (bins.counts > 1))[0]}
    texts = {i: f"{x:.{7 if x % 1 or abs(x) >= 1e15 else 15}g}" for i, x in repeated.items()}
    codes = {i: repeated[i] for i, text in texts.items() if _SENTINEL.fullmatch(text)}
    values, counts = (np.delete(array, list(codes)) for array in (bins.midpoints, bins.counts))
    if len(values) < 3:
        return {}
    deviation = compute_mean_std(values, counts)[1]

    def is_outlier(code: float, count: int) -> bool:
        margin = (0.1 if code <= -99 and values[0] >= 0 else 3) * (1 if count > 2 else 3)
        return max(values[0] - code, code - values[-1]) > deviation * margin

    names = {i: str(x) if abs(x) >= 1e15 else texts[i] for i, x in codes.items()}
    return {names[i]: int(bins.counts[i]) for i in codes if is_outlier(codes[i], bins.counts[i])}


def _cap_mode_count(bins: Histogram) -> np.ndarray:
    """Return the count of each of `bins`, with the count of the most frequent bin capped.

    The most frequent value may be a sentinel, or the zero of a zero-inflated column.
    """
    counts, mode = bins.counts.astype(np.float64), bins.counts.argmax()
    if bins.lows[mode] == bins.highs[mode]:
        counts[mode] = 0
        counts[mode] = min(bins.counts[mode], max(counts.max(), counts.sum() / 4))
    return counts


def _compute_quantile(values: np.ndarray, weights: np.ndarray, fraction: float) -> float:
    totals = weights.cumsum()
    return float(values[totals.searchsorted(fraction * totals[-1])])


def _find_densest_decile(values: np.ndarray, weights: np.ndarray) -> list[float]:
    """Return the bounds of the shortest interval with 10% of `weights` and at least ten values."""
    totals = np.minimum(weights, weights.sum() / 50).cumsum()
    ends = totals.searchsorted(totals + max(totals[-1] / 10, _MIN_VALUES))
    pairs = np.column_stack([values[ends < len(ends)], values[ends[ends < len(ends)]]])
    return (pairs[np.diff(pairs).argmin()] if len(pairs) else values[[0, -1]]).tolist()
