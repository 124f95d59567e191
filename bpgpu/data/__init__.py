"""Tabular data: `reading` parses files into tables, and `encoding` converts them to samples."""
