"""NVRTC builds of the kernels: compilation, spills and instruction mix. No GPU is required."""

import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from importlib.util import find_spec
from itertools import product
from pathlib import Path

import numpy as np
import pytest

from bpgpu.backends.cuda import driver, linearization, plans, source
from bpgpu.backends.cuda.card import CARDS
from bpgpu.backends.cuda.design import Task
from bpgpu.backends.cuda.gemm import list_tiles
from bpgpu.backends.cuda.tensor_segments import iter_tensor_configs
from bpgpu.network.architecture import Architecture
from bpgpu.network.loss import UpstreamGradient
from tests.emulator import build, require_tool

EVEN_AND_SOFTMAX = Architecture((5, 9, 6, 3), ("sech", "relu", "softmax"))


@pytest.fixture(scope="module")
def report():
    require_tool(find_spec("cuda") and find_spec("cuda.bindings"), "NVRTC, from the dev extra")
    from bench import kernel_report

    compile_code = kernel_report.compile_source
    settings = (
        version("nvidia-cuda-nvrtc"),
        driver.NVRTC_OPTIONS,
        Path(kernel_report.__file__).read_text(),
    )

    def build_cached(code, architecture):
        """Compile `text` through a disk cache, since a deep network takes ten seconds."""
        path = build.get_cache_path((code, architecture, settings), ".npz")
        if not path.exists():
            cubin, *figures = compile_code(code, architecture)
            with tempfile.NamedTemporaryFile(dir=build.CACHE_DIRECTORY, delete=False) as file:
                np.savez(file, cubin=np.frombuffer(cubin, np.uint8), figures=figures)
            os.replace(file.name, path)
        with np.load(path) as saved:
            return kernel_report.Build(saved["cubin"].tobytes(), *saved["figures"].tolist())

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernel_report, "compile_source", build_cached)
        yield kernel_report


def map_in_parallel(function, cases):
    with ThreadPoolExecutor(2) as pool:
        return dict(zip(cases, pool.map(function, cases), strict=True))


@pytest.mark.parametrize("spec", CARDS.values(), ids=lambda spec: f"sm_{spec.sm_version}")
def test_fused_and_update_kernels_compile(report, spec):
    sources = [source.get_generic_source("update.cu", name) for name in ("float32", "float64")]
    for precision in spec.precisions:
        for training, flags in (True, "streamed offloaded"), (False, "on-chip"):
            with plans.forced(f"threads=64 tile=16 {flags}"):
                plan = plans.choose_plan(
                    Task(EVEN_AND_SOFTMAX, precision, training, training), spec, 999
                )
            sources.append(source.get_fused_source(plan.config))
        for training, instruction in product((True, False), ("mma", "wgmma")):
            task = Task(EVEN_AND_SOFTMAX, precision, training, training)
            configs = iter_tensor_configs(task, spec)
            config = next((c for c in configs if c.instruction == instruction), None)
            sources += [source.get_fused_source(config)] if config else []
    builds = map_in_parallel(lambda code: report.compile_source(code, spec.sm_version), sources)
    assert all(result.cubin.startswith(b"\x7fELF") for result in builds.values())


@pytest.mark.parametrize("spec", CARDS.values(), ids=lambda spec: f"sm_{spec.sm_version}")
def test_derivative_and_step_kernels_compile(report, spec):
    arch = Architecture((3, 5, 2), ("silu", "sigmoid"))
    cases = [
        (Task(Architecture((3, 5, 2), ("silu", "softmax")), "float64", False, seed_count=2), ""),
        (Task(arch, "float32", False, seed_count=0), "global"),
        (Task(arch, "float32", loss=UpstreamGradient(), seed_count=0), "on-chip"),
        (Task(arch, "float64", loss=UpstreamGradient(), seed_count=1), "global"),
        (Task(arch, "float32", seed_count=2), "on-chip"),
    ]
    sources = [source.get_generic_source("step.cu", name) for name in ("float32", "float64")]
    for task, flags in cases:
        with plans.forced(flags):
            sources.append(source.get_fused_source(plans.choose_plan(task, spec, 999).config))
    builds = map_in_parallel(lambda code: report.compile_source(code, spec.sm_version), sources)
    assert all(result.cubin.startswith(b"\x7fELF") for result in builds.values())


def test_derivative_plans_of_a_distance_field_do_not_spill(report):
    arch = Architecture((3, 64, 64, 64, 1), ("softplus",) * 3 + ("linear",))
    tasks = [Task(arch, training=training, seed_count=1) for training in (False, True)]
    tasks += [Task(arch, loss=UpstreamGradient(), seed_count=count) for count in (0, 1)]

    def count_local_bytes(task):
        config = plans.choose_plan(task, CARDS[90], 262_144).config
        return report.compile_source(source.get_fused_source(config), 90).local_bytes

    assert map_in_parallel(count_local_bytes, tasks) == dict.fromkeys(tasks, 0)


def test_build_raises_on_syntax_error(report):
    with pytest.raises(RuntimeError, match="nonsense"):
        report.compile_source("nonsense", 90)


@pytest.mark.parametrize(
    ("shape", "precision"),
    [
        *product(["tiny", "small", "tall", "many", "untuned"], ["float32", "mixed"]),
        *product(["tall-relu", "relu-64x4", "relu-128x3", "deep-relu-1m"], ["mixed"]),
        ("relu-128x3", "float32"),
    ],
)
def test_benchmark_shapes_do_not_spill_or_serialize(report, shape, precision):
    def examine_build(spec):
        config = report.choose_shape_plan(shape, precision, spec).config
        return config, report.analyze_kernel(config, spec)

    for spec, (config, figures) in map_in_parallel(examine_build, [CARDS[80], CARDS[90]]).items():
        assert (figures.local_bytes, figures.is_serialized) == (0, False), spec
        assert (figures.mma > 0) == str(config).startswith("tensor")


@pytest.mark.parametrize("shape", ["small", "tall", "deep"])
def test_fma_kernel_has_no_spills_and_fma_bound_loops(report, shape):
    def examine_build(spec):
        with plans.forced("fused"):
            return report.analyze_kernel(
                report.choose_shape_plan(shape, "float32", spec).config, spec
            )

    for spec, figures in map_in_parallel(examine_build, [CARDS[80], CARDS[90]]).items():
        assert (figures.local_bytes, figures.mma) == (0, 0), spec
        assert figures.loop_share >= 0.75, spec


def test_update_kernel_does_not_spill(report):
    code = source.get_generic_source("update.cu", "float32")
    for architecture in 80, 90:
        assert report.compile_source(code, architecture).local_bytes == 0


@pytest.mark.parametrize("spec", CARDS.values(), ids=lambda spec: f"sm_{spec.sm_version}")
def test_layerwise_kernels_do_not_spill_or_serialize(report, spec):
    sources = {}
    for precision in spec.precisions:
        tiles, file_count = list_tiles(precision, spec), 1 if precision == "mixed" else 2
        for file in (source.ELEMENTWISE_FILE, linearization.JACOBIAN_FILE)[:file_count]:
            sources[file, precision] = source.get_storage_source(file, tiles[0], 8)
        for file, tile in product((source.GEMM_FILE, linearization.JTJ_FILE)[:file_count], tiles):
            sources[file, tile] = source.get_gemm_source(file, tile)
    builds = map_in_parallel(
        lambda key: report.compile_source(sources[key], spec.sm_version), sources
    )
    assert not {key: result[2:] for key, result in builds.items() if any(result[2:])}
