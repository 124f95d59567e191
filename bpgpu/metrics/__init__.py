"""Regression and classification metrics, in the units of the targets.

Pickled estimators may refer to the score classes by this module, so it must export all of them.
"""

# ruff: noqa: F401
from bpgpu.metrics.accumulators import (
    MIN_PROBABILITY,
    ClassificationMetrics,
    RegressionMetrics,
    merge_metrics,
    select_classes,
)
from bpgpu.metrics.scores import ClassScores, Evaluation, Scores, TargetScores
