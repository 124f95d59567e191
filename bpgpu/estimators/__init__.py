"""scikit-learn estimators, as a thin layer over `bpgpu.fit`."""

from bpgpu.estimators.classifier import Classifier
from bpgpu.estimators.regressor import Regressor

__all__ = ["Classifier", "Regressor"]
