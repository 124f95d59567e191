"""Automatic configuration: defaults, portfolio search and ensemble selection."""
