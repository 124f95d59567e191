"""Readers for the supported table file formats."""

from bpgpu.data.reading.reader import read_table as read_table
