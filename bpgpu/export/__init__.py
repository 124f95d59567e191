"""Export to ONNX and C, and conversion to and from PyTorch and from scikit-learn."""
