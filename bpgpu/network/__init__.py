"""Architectures, activation functions, losses, connection masks and weight initialization."""
