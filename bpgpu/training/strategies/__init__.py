"""Epoch strategies: the sequences of backend calls that make up one epoch."""
