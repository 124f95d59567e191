"""The pytest-benchmark timing fixture, and the summary table of speedups."""

import json
import os
from collections import defaultdict
from pathlib import Path

import pytest

from bench.machine import describe_machine
from bench.table import format_results

RESULTS = defaultdict(dict)


def pytest_addoption(parser):
    parser.addoption("--save", type=Path, help="Merge the results into this JSON file.")


def pytest_configure():
    if {"OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"} & set(os.environ):
        raise pytest.UsageError(
            "Unset OPENBLAS_CORETYPE and OPENBLAS_L2_SIZE: they slow down the baselines."
        )


@pytest.fixture
def timer(benchmark, request):
    """A function that records the minimum time of an implementation, after one warm-up round."""

    def record_timing(case, implementation, function, rounds=3, iterations=1, **metadata):
        benchmark.group = case
        benchmark.pedantic(function, rounds=rounds, iterations=iterations, warmup_rounds=1)
        section = request.module.__name__.rpartition("test_")[2]
        entry = RESULTS[section].setdefault(case, {"seconds": {}})
        entry["seconds"][implementation] = float(f"{benchmark.stats.stats.min:.4g}")
        entry.update(metadata)

    return record_timing


def pytest_terminal_summary(terminalreporter, config):
    terminalreporter.write(format_results(RESULTS))
    if path := config.getoption("--save"):
        previous = json.loads(path.read_text())["results"] if path.exists() else {}
        results = {key: previous.get(key, {}) | RESULTS[key] for key in {**previous, **RESULTS}}
        path.write_text(json.dumps({"machine": describe_machine(), "results": results}, indent=1))
