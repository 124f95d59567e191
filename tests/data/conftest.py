"""Fixtures that write, read and encode small tables."""

import logging
import tempfile
from pathlib import Path

import numpy as np
import pytest

from bpgpu.data.encoding import fit_encoding, get_target_mask
from bpgpu.data.options import ColumnOptions, ReadOptions
from bpgpu.data.reading import read_table
from bpgpu.runtime.data_warnings import DataWarnings


@pytest.fixture
def write_file(tmp_path):
    """A function that writes the text or bytes `content` to file `name` and returns its path."""

    def write_file(content, name="table.csv"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write_file


@pytest.fixture
def read_content(write_file, tmp_path):
    """A function that writes `content` to a new file and reads it with `read_table`."""

    def read_content(content, model=None, as_text=(), **options):
        # Use a new directory: Windows cannot overwrite a file that is still memory-mapped.
        path = write_file(content, Path(tempfile.mkdtemp(dir=tmp_path), "table.csv"))
        return read_table(path, ReadOptions(**options), model, as_text)

    return read_content


@pytest.fixture
def fit_table(read_content):
    """A function that fits an encoding to the rows of a Table or CSV string that have `target`."""

    def fit_table(table, target="last", **options):
        table = read_content(table) if isinstance(table, str) else table
        options = ColumnOptions(**options)
        row_indices = np.flatnonzero(get_target_mask(table, [target], options, DataWarnings()))
        return fit_encoding(table.take_rows(row_indices), [target], options)

    return fit_table


@pytest.fixture
def caplog(caplog):
    """pytest's log capture, with the level of the bpgpu logger set to INFO."""
    caplog.set_level(logging.INFO, "bpgpu")
    return caplog
