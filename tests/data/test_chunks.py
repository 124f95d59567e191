"""Chunked reading gives the same encoding and samples as reading the full table."""

import pickle
import tracemalloc
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest

from bpgpu.data.chunks import open_rows
from bpgpu.data.encoding import Encoding, fit_encoding
from bpgpu.data.options import ReadOptions
from bpgpu.data.reading import read_table
from bpgpu.data.summary import merge_summaries, summarize_table
from bpgpu.errors import InputError
from bpgpu.model.encoding_serialization import serialize_encoding

INDICES = np.arange(90)
FRAME = pd.DataFrame(
    {
        "id": INDICES,
        "x": np.where(INDICES < 20, np.nan, 1.7e9 + np.sin(INDICES)),
        "count": pd.array([None if index > 70 else index % 7 for index in INDICES], "Int64"),
        "color": ["red", "blue"] * 44 + [None, "rare"],
        "grade": ["2"] * 40 + ["3"] * 40 + ["5more"] * 10,
        "flag": [None] * 30 + [True, False] * 30,
        "day": pd.date_range("2024-01-01", periods=90),
        "late": [0.7] * 89 + [0.9],
        "y": ["a"] * 60 + ["b"] * 29 + ["c"],
    }
)
NUMBERS = np.column_stack([np.sin(INDICES), INDICES % 3, INDICES**2])
WRITERS = {
    "csv": lambda path: FRAME.to_csv(path, index=False),
    "parquet": lambda path: FRAME.to_parquet(path, row_group_size=25),
    "npy": lambda path: np.save(path, NUMBERS),
}


def flatten_values(value):
    if not isinstance(value, dict | list):
        return [value]
    parts = value.values() if isinstance(value, dict) else value
    return [leaf for part in parts for leaf in flatten_values(part)]


@pytest.mark.parametrize("file_format", WRITERS)
@pytest.mark.parametrize(
    ("boundaries", "chunk_rows"), [([0, 90], 1000), ([0, 0, 31, 31, 89, 90, 90], 17)]
)
def test_chunked_summaries_match_full_table(tmp_path, file_format, boundaries, chunk_rows):
    path = tmp_path / f"table.{file_format}"
    WRITERS[file_format](path)
    full_table, reader = read_table(path), open_rows(path)
    shards = [
        list(reader.iter_chunks(start, stop, chunk_rows)) for start, stop in pairwise(boundaries)
    ]
    chunks = [chunk for shard in shards for chunk in shard]
    assert reader.row_count == 90
    assert max(map(len, chunks)) <= chunk_rows
    assert [
        index for chunk in chunks for index in chunk.frame.index
    ] == full_table.frame.index.tolist()

    payloads = [
        pickle.dumps(merge_summaries(summarize_table(chunk, [-1]) for chunk in shard))
        for shard in shards
    ]
    merged = Encoding.from_summary(merge_summaries(map(pickle.loads, payloads)))
    expected = fit_encoding(full_table, [-1])
    leaves = (flatten_values(serialize_encoding(encoding)) for encoding in (merged, expected))
    for actual, value in zip(*leaves, strict=True):
        assert actual == (pytest.approx(value, rel=1e-7) if isinstance(value, float) else value)
    for encode in (expected.encode_inputs, expected.encode_targets):
        np.testing.assert_array_equal(
            np.vstack([encode(chunk) for chunk in chunks]), encode(full_table)
        )


def test_infinite_cell_error_reports_file_row_number(tmp_path):
    FRAME.assign(late=np.where(INDICES == 61, np.inf, INDICES)).to_parquet(tmp_path / "a.parquet")
    chunks = open_rows(tmp_path / "a.parquet").iter_chunks(50, 90, 7)
    with pytest.raises(InputError, match="'late' contains 'inf' in row 62 of"):
        Encoding.from_summary(merge_summaries(summarize_table(chunk, ["y"]) for chunk in chunks))


@pytest.mark.parametrize("file_format", ["parquet", "npy"])
def test_targets_file_is_sliced_with_each_chunk(tmp_path, file_format):
    WRITERS[file_format](tmp_path / f"a.{file_format}")
    np.save(tmp_path / "y.npy", INDICES)
    reader = open_rows(tmp_path / f"a.{file_format}", ReadOptions(targets_file=tmp_path / "y.npy"))
    target_values = [
        chunk.get_numbers(chunk.default_targets[0]) for chunk in reader.iter_chunks(40, 60, 8)
    ]
    assert np.concatenate(target_values).tolist() == list(range(40, 60))


def test_npy_files_are_memory_mapped(tmp_path):
    np.save(tmp_path / "x.npy", np.ones((500_000, 4), np.float32))
    np.save(tmp_path / "y.npy", np.ones(500_000, np.float32))
    tracemalloc.start()
    reader = open_rows(tmp_path / "x.npy", ReadOptions(targets_file=tmp_path / "y.npy"))
    row_count = sum(
        summarize_table(chunk, []).row_count for chunk in reader.iter_chunks(0, 30_000, 10_000)
    )
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert row_count == 30_000
    assert peak_bytes < 1_000_000
