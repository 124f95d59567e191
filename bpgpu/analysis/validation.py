"""Validation of the `model` argument of analyses, reports and exports."""

from bpgpu.errors import InputError
from bpgpu.model.model import Model


def require_model(model: object) -> None:
    """Raise InputError unless `model` is a `Model`, rather than an estimator, path or network."""
    if not isinstance(model, Model):
        advice = "Pass the result of bpgpu.fit or bpgpu.load, or a fitted estimator's model_."
        raise InputError(f"model must be a bpgpu.Model, got {type(model).__name__}. {advice}")
