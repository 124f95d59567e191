"""Cold-start benchmarks for `bench.gpu`: a default fit with empty GPU kernel caches."""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import pandas as pd
from threadpoolctl import threadpool_limits

import bpgpu
from bench.gpu_runner import ROOT, Result, wait_for_exclusive_access
from bench.gpu_timing import time_call
from bench.gpu_worker import is_dry_run
from bench.tables import make_synthetic_table
from bpgpu.backends.cpu.workers import get_thread_count

ROW_COUNT, TOY_ROW_COUNT = 12_000, 40
TOY_SETTINGS = {"hidden": 4, "members": 1, "epochs": 2}
CACHE_VARIABLES = ("CUPY_CACHE_DIR", "BPGPU_PLAN_DIR", "CUDA_CACHE_PATH")
"""The cache directory variables. NVRTC caches its output in the driver's CUDA_CACHE_PATH."""


def time_fits(implementation: str) -> Result:
    """Time two fits of one table, and then a fit of a wider table.

    "seconds" is the first fit, which includes importing CuPy and creating the CUDA context.
    "modules" counts the files that a fit adds to CUPY_CACHE_DIR.
    """
    if "cupy" in sys.modules and not is_dry_run():
        raise AssertionError("CuPy was imported before CUPY_CACHE_DIR was set.")
    backend, (table, wider_table) = "cpu" if implementation == "cpu" else "cuda", make_tables()
    _fill_numba_cache()
    fits = {}
    with tempfile.TemporaryDirectory() as root:
        directories = {name: tempfile.mkdtemp(dir=root) for name in CACHE_VARIABLES}
        count_modules = partial(_count_files, directories["CUPY_CACHE_DIR"])
        # Workers start with one BLAS thread. The variable covers libraries that are loaded later.
        variables = {"CUPY_CACHE_IN_MEMORY": "0", "OPENBLAS_NUM_THREADS": str(get_thread_count())}
        with (
            mock.patch.dict(os.environ, directories | variables),
            threadpool_limits(get_thread_count(), "blas"),
        ):
            wait_for_exclusive_access()
            for name, frame in ("first", table), ("second", table), ("wider", wider_table):
                previous_count = count_modules()
                seconds = time_call(partial(fit_table, frame, backend))
                fits[name] = {"seconds": seconds, "modules": count_modules() - previous_count}
                print(name, fits[name], flush=True)  # Logged in case a later fit times out.
    return {} if is_dry_run() else {"seconds": fits["first"]["seconds"], "fits": fits}


def make_tables() -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return two tables, with 12 numeric + 1 categorical and 21 numeric + 2 categorical inputs."""
    row_count = TOY_ROW_COUNT if is_dry_run() else ROW_COUNT
    extra_columns = make_synthetic_table(row_count + 1, mixed=True).drop(
        columns=["x9", "x10", "x11", "y"]
    )
    table = make_synthetic_table(row_count, mixed=True)
    return table, table.join(extra_columns.add_prefix("other_"))


def fit_table(table: pd.DataFrame, backend: str) -> None:
    bpgpu.fit(table, "y", seed=0, backend=backend, **TOY_SETTINGS if is_dry_run() else {})


def _fill_numba_cache() -> None:
    """Populate Numba's disk cache, so that timings do not depend on which cases ran earlier.

    Both backends use Numba. A child process does the work, so that this process still starts its
    first fit with no compiled code loaded.
    """
    subprocess.run([sys.executable, "-m", "bench.gpu_fit"], cwd=ROOT, check=True)


def _count_files(directory: str) -> int:
    return sum(path.is_file() for path in Path(directory).iterdir())


if __name__ == "__main__":
    bpgpu.fit(make_synthetic_table(TOY_ROW_COUNT), "y", seed=0, backend="cpu", **TOY_SETTINGS)
