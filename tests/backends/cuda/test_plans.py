"""The planner. It requires neither a GPU nor a compiler."""

from itertools import groupby, pairwise, product

import numpy as np
import pytest

from bench import fit_planner
from bpgpu.backends.cuda import plans, self_test
from bpgpu.backends.cuda.card import CARDS
from bpgpu.backends.cuda.design import Task
from bpgpu.backends.cuda.tensor_config import MAX_CHUNK_TILES, MAX_FLUSHES, TensorConfig
from bpgpu.backends.cuda.tiling import GemmKind
from bpgpu.backends.parity import TOLERANCES, compute_gradient_error, make_random_job
from bpgpu.backends.protocol import FLUSH_INTERVAL
from bpgpu.errors import InputError
from tests.backends.cuda.jobs import ODD, create_backend, make_architecture

H100 = CARDS[90]
WORKLOAD_KEYS = "layers", "precision", "samples", "members"


@pytest.mark.parametrize("spec", CARDS.values(), ids=str)
@pytest.mark.parametrize(
    "arch", [make_architecture(1, 1), ODD, make_architecture(*[64] * 7)], ids=str
)
def test_every_candidate_is_within_device_limits(spec, arch):
    for precision in spec.precisions:
        for plan in plans.candidates(Task(arch, precision, True, True), spec, 100_003, 3):
            for config in plan.configs:
                assert config.shared_bytes <= spec.shared_per_block
                assert config.threads * config.registers <= 65_536
                if isinstance(config, TensorConfig):
                    continue
                assert (
                    config.get_constants()["REGISTER_ACCUMULATOR_COUNT"] * config.task.itemsize // 4
                    < config.registers
                )
                groups = min(
                    tiling.groups for row in config.tilings[1:] for tiling in row[GemmKind.WGRAD :]
                )
                assert 1 <= config.flush_tiles * config.tile // groups <= FLUSH_INTERVAL


def test_tall_benchmark_uses_8x8_thread_tiles_at_full_occupancy():
    with plans.forced("fused"):
        plan = plans.choose_plan(Task(make_architecture(16, 64, 64, 1)), H100, 1 << 24)
    assert "on-chip" in str(plan)
    assert [tiling[1:3] for tiling in plan.config.tilings[2][: GemmKind.BGRAD]] == [(8, 8)] * 3
    assert plan.blocks == H100.sm_count * plan.config.compute_occupancy(H100)


def test_narrow_ensemble_uses_one_small_block_per_member():
    plan = plans.choose_plan(Task(make_architecture(8, 16, 1)), H100, 1000, 4096)
    assert plan.blocks == 1
    assert plan.config.threads <= 64


def test_deep_network_is_fused_and_wide_network_is_layerwise():
    assert plans.choose_plan(Task(make_architecture(*[64] * 13)), H100, 1 << 17).config
    assert not plans.choose_plan(Task(make_architecture(784, 256, 10)), H100, 1 << 18).config


def test_plan_memory_is_bounded_for_largest_networks():
    for arch in (
        make_architecture(*[8] * 256),
        make_architecture(1_000_000, 100, 1),
        make_architecture(10_000, 10_000, 1),
    ):
        [plan] = plans.candidates(Task(arch), H100, 1 << 30)
        assert plan.chunk * max(arch.sizes) < 2**31
        parameter_bytes = (6 + 4) * arch.parameter_count  # Packed weights and gradient.
        assert plan.memory < 2 * plans.MAX_CHUNK_BYTES + parameter_bytes


def test_estimate_is_continuous_from_fma_to_layerwise():
    layouts = [make_architecture(32, width, width, 1) for width in range(64, 321, 16)]
    ranked = (plans.candidates(Task(arch), H100, 1 << 20) for arch in layouts)
    chosen = [next(plan for plan in options if "tensor" not in str(plan)) for options in ranked]
    assert chosen[0].config
    assert not chosen[-1].config
    clocks_per_parameter = [
        plan.clocks / arch.parameter_count for plan, arch in zip(chosen, layouts, strict=True)
    ]
    assert max(after / before for before, after in pairwise(clocks_per_parameter)) < 1.5


def test_any_candidate_can_be_forced():
    task = Task(ODD)
    ranked = plans.candidates(task, H100, 5000)
    for plan in ranked[::7]:
        with plans.forced(plan):
            assert plans.choose_plan(task, H100, 5000) == plan
    assert plans.choose_plan(task, H100, 5000) == ranked[0]
    with plans.forced("tile=17"), pytest.raises(InputError, match="matches 'tile=17'"):
        plans.choose_plan(task, H100, 5000)


@pytest.mark.parametrize("spec", CARDS.values(), ids=str)
def test_self_test_cases_cover_every_kernel_path(spec):
    cases = list(self_test.iter_test_cases(spec))
    assert {precision for _, _, precision, _ in cases} == set(spec.precisions)
    for sample_count in 100, 5000:
        words = set()
        for _, arch, precision, forced in cases:
            with plans.forced(forced):
                plan = plans.choose_plan(Task(arch, precision, True, True), spec, sample_count, 2)
            words |= {(precision, word) for word in str(plan).split()}
        assert set(product(spec.precisions, ["layerwise"])) <= words
        assert set(product(["float32", "float64"], ["on-chip"])) <= words
        assert {"streamed", "spilled"} <= {word for _, word in words}
        for precision in ("float32", "mixed") if "mixed" in spec.precisions else ():
            segments = {word for name, word in words if name == precision and "segments" in word}
            assert "segments=1" in segments
            assert len(segments) == 2


@pytest.mark.parametrize(
    ("architecture", "precision", "start"),
    [
        (75, "float32", "fused"),
        (80, "float32", "tensor mma"),
        (90, "float32", "tensor wgmma"),
        (90, "mixed", "tensor wgmma"),
        (90, "float64", "fused"),
        (120, "float32", "fused"),
        (120, "mixed", "tensor mma"),
    ],
)
def test_tall_benchmark_uses_tensor_cores_where_faster(architecture, precision, start):
    task = Task(make_architecture(16, 64, 64, 1), precision)
    assert str(plans.choose_plan(task, CARDS[architecture], 1 << 24)).startswith(start)


def test_estimates_match_measured_times():
    rows = fit_planner.read_times()
    errors = np.abs(fit_planner.compute_log_errors(rows))
    assert np.median(errors) < 0.06
    assert errors.max() < 0.3
    for _, group in groupby(rows, lambda row: [row[name] for name in WORKLOAD_KEYS]):
        times = list(group)
        chosen = min(times, key=fit_planner.estimate_microseconds)
        assert chosen["microseconds"] < 1.05 * min(row["microseconds"] for row in times)


@pytest.mark.parametrize("width", [16, 63, 65, 128, 129, 200, 256])
def test_mixed_precision_has_tensor_plan_up_to_256_units(width):
    task = Task(make_architecture(width, width, width, 2), "mixed")
    best_fused = next(plan for plan in plans.candidates(task, H100, 1 << 22) if plan.config)
    assert str(best_fused).startswith("tensor")


@pytest.mark.parametrize(
    "arch", [make_architecture(4, 8, 1), make_architecture(*[64] * 13)], ids=str
)
@pytest.mark.parametrize(("sample_count", "members"), [(1, 1), (1 << 32, 1), (1 << 24, 100)])
def test_float32_partial_sum_has_bounded_term_count(arch, sample_count, members):
    with plans.forced("tensor"):
        plan = plans.choose_plan(Task(arch, "mixed"), H100, sample_count, members)
    assert 1 <= plan.chunk <= MAX_CHUNK_TILES
    assert plan.blocks * plan.chunk * plan.config.tile * MAX_FLUSHES >= sample_count


@pytest.mark.parametrize("precision", ["float32", "mixed"])
@pytest.mark.parametrize("words", ["threads=32 tile=16", "threads=256 tile=512", "threads=512"])
def test_extreme_block_sizes_match_reference(gpu, words, precision):
    job = make_random_job(make_architecture(3, 20, 2), 1100, precision)
    assert compute_gradient_error(create_backend(*job, words)) < TOLERANCES[precision]
