"""The programs in examples/ run at a small size, are accurate and write a PNG."""

import runpy
import sys

import matplotlib.image
import pytest


@pytest.fixture
def run_example(repository_root, tmp_path, monkeypatch, capsys):
    """A function that runs an example, checks its PNG and returns the printed values by label."""

    def run_script(file_name, *options):
        output_path = tmp_path / "result.png"
        monkeypatch.setattr(sys, "argv", [file_name, "--output", str(output_path), *options])
        runpy.run_path(str(repository_root / "examples" / file_name), run_name="__main__")
        assert matplotlib.image.imread(output_path).std() > 0
        pairs = (line.split(": ") for line in capsys.readouterr().out.splitlines())
        return {label: float(value) for label, value in pairs}

    return run_script


def test_derivatives_reduce_borehole_error(run_example):
    metrics = run_example("borehole_surrogate.py", "--samples", "100", "--epochs", "1500")
    baseline_rmse = metrics["Test RMSE, values only"]
    sobolev_rmse = metrics["Test RMSE, with derivatives"]
    assert baseline_rmse < 2  # The flow's standard deviation is about 46.
    assert sobolev_rmse < baseline_rmse / 2
    assert metrics["Ratio"] == pytest.approx(sobolev_rmse / baseline_rmse, abs=0.01)


def test_poisson_pinn_matches_exact_solution(torch, run_example):
    metrics = run_example("poisson_pinn.py", "--steps", "300")
    assert metrics["Relative L2 error"] < 0.01
