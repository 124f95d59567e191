"""Encoding of table columns as network inputs and targets, and decoding of network outputs."""

from bpgpu.data.encoding.table_encoding import Encoding, fit_encoding, get_target_mask

__all__ = ["Encoding", "fit_encoding", "get_target_mask"]
