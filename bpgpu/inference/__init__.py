"""Inference on arrays: predictions, input Jacobians, and conversion of user arrays."""
