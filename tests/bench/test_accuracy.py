import pytest

from bench import accuracy
from bpgpu.errors import InputError


def test_select_benchmarks_with_only_effort_returns_all():
    assert accuracy.select_benchmarks(["quick"]) == accuracy.select_benchmarks([])
    assert len(accuracy.select_benchmarks([])) == 6
    assert accuracy.select_benchmarks(["race", "suite", "quick"]) == [
        accuracy.benchmark_suite,
        accuracy.benchmark_time_to_error,
    ]


def test_select_benchmarks_with_misspelled_name_raises():
    with pytest.raises(InputError, match="Did you mean 'suite'"):
        accuracy.select_benchmarks(["suit"])
