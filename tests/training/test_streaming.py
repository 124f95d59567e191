"""Data streamed from disk gives the same results as data in memory."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest

import bpgpu
from tests.fixtures.compare import assert_close, get_parameters


@pytest.mark.parametrize("batch_size", [None, 500])
def test_memory_mapped_arrays_match_resident_arrays(batch_size, backend, samples, tmp_path):
    table = np.tile(np.hstack(samples), (25, 1))
    np.save(tmp_path / "table.npy", table)
    mapped = np.load(tmp_path / "table.npy", mmap_mode="r")
    network = bpgpu.Network([3, 5, 2], seed=0)
    settings = {"validation": 0.2, "batch_size": batch_size, "backend": backend}
    streamed = bpgpu.train(network, mapped[:, :3], mapped[:, 3:], 2, memory=16_000, **settings)
    resident = bpgpu.train(network, table[:, :3], table[:, 3:], 2, **settings)
    assert_close(get_parameters(streamed), get_parameters(resident), 1e-6)
    assert_close(
        bpgpu.recall(network, mapped[:, :3], memory=16_000, backend=backend),
        bpgpu.recall(network, table[:, :3], backend=backend),
        1e-6,
    )


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_memory_mapped_file_is_not_copied(dtype, samples, tmp_path):
    network = bpgpu.Network([3, 5, 2], seed=0)
    bpgpu.train(network, *samples, 1)
    np.save(tmp_path / "table.npy", np.tile(np.hstack(samples).astype(dtype), (25_000, 1)))
    mapped = np.load(tmp_path / "table.npy", mmap_mode="r")
    tracemalloc.start()
    bpgpu.train(network, mapped[:, :3], mapped[:, 3:], 1, memory=1 << 20)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 << 20


@pytest.mark.parametrize("extension", ["parquet", "npy"])
@pytest.mark.parametrize("options", ["", "--validation 0.2", "--rule adam --batch-size 100"])
def test_streamed_table_matches_resident_table(extension, options, frame, train, cli, tmp_path):
    table = pd.concat([frame.assign(p=frame.p + offset) for offset in range(8)], ignore_index=True)
    table.loc[[3, 700], "y"], table.loc[[5, 900], "q"] = np.nan, np.nan
    table.loc[950:, "colour"] = "only in the last chunk"
    path = f"table.{extension}"
    if extension == "parquet":
        table.to_parquet(path, row_group_size=300)
    else:
        np.save(path, table[["p", "q", "y"]].to_numpy())
    common = f"-t last --epochs 5 --precision float64 {options}"
    assert "streamed" in train(path, f"{common} -o streamed.npz --memory 4K").err
    assert "streamed" not in train(path, f"{common} -o resident.npz").err
    streamed = cli(f"predict streamed.npz {path} --memory 4K").to_frame()
    assert len(streamed) == len(table)
    assert_close(streamed, cli(f"predict resident.npz {path}").to_frame(), 1e-9)
