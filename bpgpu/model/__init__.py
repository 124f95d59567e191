"""Trained models of tabular data: inference in the targets' units, and serialization."""
