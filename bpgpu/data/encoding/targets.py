"""Numeric targets: scaling, prediction bounds and detection of a single outlier."""

from dataclasses import dataclass, replace

import numpy as np

from bpgpu.config import limits
from bpgpu.data.encoding.columns import NumberColumn
from bpgpu.data.moments import Histogram, Moments, compute_mean_std
from bpgpu.errors import InputError, quote_value

_TAIL_ROWS, _MIN_RATIO, _MIN_TAIL_INDICES = 30, 4, 12
_SCALING_LOSSES = {"unit": " (for binary cross-entropy)", "mean": " (for the Poisson loss)"}


@dataclass(frozen=True)
class NumberTarget(NumberColumn):
    """A numeric target column.

    If `shift` is set, log(value + shift) is scaled instead of the value. Predictions and intervals
    are clipped to `floor` and `ceiling`, or equal `min` if `is_constant`. `is_robust` allows
    outlier clipping.
    """

    floor: float | None = None
    ceiling: float | None = None
    shift: float | None = None
    is_robust: bool = False
    is_constant: bool = False

    def describe(self) -> str:
        """Describe the range, transform and prediction bounds."""
        clipping = f", predictions clipped to [0, {'1]' if self.ceiling == 1 else 'inf)'}"
        transform = ", log-transformed" * (self.shift is not None)
        return super().describe() + transform + clipping * (self.floor == 0)


def fit_number_target(name: str, moments: Moments, scaling: str) -> NumberTarget:
    """Fit the encoding of target `name` to its training `moments` with the method `scaling`."""
    is_affine = scaling in ("standard", "qnet", "none")
    column = NumberColumn.from_moments(name, moments, scaling if is_affine else "standard")
    target = NumberTarget(**vars(column), is_constant=moments.min == moments.max)
    if is_affine or (bins := moments.histogram) is None:
        return target
    if scaling != "robust" and (moments.min < 0 or (scaling == "unit" and moments.max > 1)):
        problem = f"The target {quote_value(name)} ranges from {moments.min:g} to {moments.max:g}"
        method = f"{scaling} scaling{_SCALING_LOSSES.get(scaling, '')}"
        expected = "from 0 to 1" if scaling == "unit" else "of at least 0"
        raise InputError(f"{problem}, but {method} requires values {expected}.")
    if scaling == "unit":
        return replace(target, offset=0.0, scale=1.0, floor=0.0, ceiling=1.0)
    if scaling == "log":
        shift = 0.0 if moments.min else float(next(iter(bins.lows[1:]), 1.0))
        offset, scale = compute_mean_std(np.log(bins.midpoints + shift), bins.counts)
        target = replace(target, floor=0.0, ceiling=limits.MAX_TARGET)
        return replace(target, offset=offset, scale=scale or 1.0, shift=shift)
    if not (inliers := find_inlier_bins(bins)).all():
        mean, std = compute_mean_std(bins.midpoints[inliers], bins.counts[inliers])
        bounds = float(bins.lows[inliers][0]), float(bins.highs[inliers][-1])
        target = replace(target, fill_value=mean, offset=mean, scale=std, inlier_bounds=bounds)
    if scaling == "mean":
        target = replace(target, offset=0.0, scale=target.fill_value or 1.0)
    floor = 0.0 if target.inlier_range[0] >= 0 else None
    is_binary = bins.lows[inliers].tolist() == bins.highs[inliers].tolist() == [0, 1]
    return replace(target, floor=floor, ceiling=1.0 if is_binary else None, is_robust=True)


def find_inlier_bins(bins: Histogram) -> np.ndarray:
    """Return a mask of `bins` that is False only for a single outlier row.

    The outlier must be over `_MIN_RATIO` times as far from the median as any other row. The log of
    that ratio must also exceed `_MIN_TAIL_INDICES` times the Hill tail index of the other rows,
    which occurs in 4 of 100,000 Pareto samples. A zero-inflated target has no outlier.
    """
    median = bins.counts.cumsum().searchsorted(half := bins.counts.sum() / 2)
    distances = np.abs(bins.midpoints - bins.midpoints[median])
    sorted_distances = np.sort(np.repeat(distances, np.minimum(bins.counts, _TAIL_ROWS)))
    logs = np.log(sorted_distances[sorted_distances > 0][-_TAIL_ROWS - 1 :])
    if len(logs) <= _TAIL_ROWS or bins.counts[median] > half:
        return np.ones(len(distances), bool)
    threshold = max(np.log(_MIN_RATIO), _MIN_TAIL_INDICES * (logs[:-1].mean() - logs[0]))
    return (distances <= sorted_distances[-2]) | (logs[-1] - logs[-2] <= threshold)
