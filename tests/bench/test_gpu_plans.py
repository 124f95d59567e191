import pytest

from bench import gpu
from bench.gpu_plans import find_plan, force_kernels, get_kind, select_plans, shrink_plan
from bench.problems import GPU_PROBLEMS
from bpgpu.backends.cuda import plans
from bpgpu.backends.cuda.card import CARDS
from bpgpu.backends.cuda.design import Task


def list_h100_candidates(shape, precision="float32"):
    problem = GPU_PROBLEMS[shape]
    task = Task(problem.networks[0].layout, precision)
    return plans.candidates(task, CARDS[90], problem.sample_count, problem.members)


@pytest.mark.parametrize("top_count", [1, 3])
@pytest.mark.parametrize("step", [1, -1])
def test_select_plans_includes_best_plan_of_each_kind(top_count, step):
    candidates = list_h100_candidates("tall")[::step]
    selected = [str(plan) for plan in select_plans(candidates, top_count)]
    prefixes = "tensor mma", "fused", "layerwise"
    texts = [str(plan) for plan in candidates]
    best = [next(text for text in texts if text.startswith(prefix)) for prefix in prefixes]
    assert selected[0] == texts[0]
    assert sorted(selected) == sorted({*texts[:top_count], *best})


@pytest.mark.parametrize(("shape", "precision", "selector"), gpu.SANITIZER_CASES)
def test_find_plan_resolves_each_sanitizer_case_on_h100(shape, precision, selector):
    plan = find_plan(list_h100_candidates(shape, precision), selector)
    kind, _, segments = selector.partition("-")
    assert get_kind(plan) == kind
    assert ("segments=1" in str(plan).split()) == (segments == "single")


def test_find_plan_with_unmatched_selector_raises():
    with pytest.raises(LookupError, match="mma-single"):
        find_plan(list_h100_candidates("deep"), "mma-single")


@pytest.mark.parametrize("reduced", [False, True])
def test_shrink_plan_requires_second_tile_and_chunk_per_block(reduced):
    for plan in list_h100_candidates("small"):
        small_plan, sample_count = shrink_plan(plan, reduced)
        if get_kind(plan) == "layerwise":
            assert sample_count > small_plan.chunk
        elif get_kind(plan) == "fma":
            assert sample_count > (small_plan.blocks + 1) * plan.config.tile
        else:
            tile_count = -(-sample_count // plan.config.tile)
            assert tile_count // small_plan.blocks > small_plan.chunk > 1


def test_force_kernels_preserves_config_and_fallback_for_small_problem():
    plan = find_plan(list_h100_candidates("tall"), "mma")
    with force_kernels(plan):
        chosen = plans.choose_plan(plan.config.task, CARDS[90], 100)
    assert (chosen.config, chosen.fallback) == (plan.config, plan.fallback)
