"""Selection of the kernel plans that `bench.gpu` checks and times."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest import mock

from bench.problems import Problem
from bpgpu.backends import cuda
from bpgpu.backends.cuda import plans
from bpgpu.backends.cuda.design import Task
from bpgpu.backends.cuda.plans import Plan
from bpgpu.backends.cuda.tensor_config import TensorConfig

INSTRUCTIONS = ("wgmma", "mma")
CHECK_SAMPLES, REDUCED_CHECK_SAMPLES = 5003, 67
"""The sample counts of a check: by default, and on the emulator or under a sanitizer."""
CHUNK_TILES = 2
"""The chunk size of a tensor plan in a check."""


def get_kind(plan: Plan) -> str:
    """Return the kind of `plan`: "wgmma", "mma", "fma" or "layerwise"."""
    if isinstance(plan.config, TensorConfig):
        return plan.config.instruction
    return "fma" if plan.config else "layerwise"


def list_candidates(problem: Problem, is_training: bool = True) -> tuple[Plan, ...]:
    """Return the planner's ranking for `problem` on the current GPU, best plan first."""
    task = Task(problem.networks[0].layout, problem.precision, is_training)
    sample_count = (
        problem.sample_count if is_training else 1 << (problem.sample_count - 1).bit_length()
    )
    return plans.candidates(task, cuda.open_gpu("float32").spec, sample_count, problem.members)


def select_plans(candidates: tuple[Plan, ...], top_count: int) -> list[Plan]:
    """Return the first `top_count` candidates and the best mma, FMA and layerwise plans, if any."""
    best = {get_kind(plan): plan for plan in reversed(candidates)}
    others = [best[kind] for kind in ("mma", "fma", "layerwise") if kind in best]
    return list({str(plan): plan for plan in [*candidates[:top_count], *others]}.values())


def find_plan(candidates: tuple[Plan, ...], selector: str) -> Plan:
    """Return the best of `candidates` that matches `selector`.

    `selector` is "chosen" or a plan kind. A tensor-core kind may have the suffix "-single" or
    "-multi", which requires one segment or several.
    """
    kind, _, segments = selector.partition("-")
    for plan in candidates:
        if kind not in ("chosen", get_kind(plan)):
            continue
        if not segments or segments == ("single" if len(plan.config.segments) == 1 else "multi"):
            return plan
    raise LookupError(f"None of the {len(candidates)} candidate plans matches {selector!r}.")


def shrink_plan(plan: Plan, reduced: bool) -> tuple[Plan, int]:
    """Return `plan` with a small grid, and a sample count that needs a second tile or chunk.

    In a tensor-core plan, every block completes a chunk of several tiles and starts another.
    """
    sample_count = REDUCED_CHECK_SAMPLES if reduced else CHECK_SAMPLES
    if plan.config is None:
        return plan._replace(chunk=min(plan.chunk, 40 if reduced else 2048)), sample_count
    blocks = min(plan.blocks, 2 if reduced else 3)
    tile_count = blocks + 1
    if isinstance(plan.config, TensorConfig):
        plan, tile_count = plan._replace(chunk=CHUNK_TILES), blocks * (CHUNK_TILES + 1) - 1
    return plan._replace(blocks=blocks), max(sample_count, tile_count * plan.config.tile + 3)


def force_kernels(plan: Plan) -> AbstractContextManager[Any]:
    """Return a context in which any problem size uses the kernels of `plan` and compiles no others.

    `plans.forced` is insufficient for a fused plan, whose fallback depends on the sample count.
    """
    if plan.config is None:
        return plans.forced("layerwise")
    return mock.patch.object(plans, "choose_plan", return_value=shrink_plan(plan, reduced=False)[0])


@contextmanager
def record_plans() -> Iterator[Callable[[], str]]:
    """Yield a function that returns the text of the last plan chosen in this context."""
    choose_plan, chosen_plans = plans.choose_plan, []

    def record_choice(*args: Any, **kwargs: Any) -> Plan:
        chosen_plans.append(choose_plan(*args, **kwargs))
        return chosen_plans[-1]

    with mock.patch.object(plans, "choose_plan", record_choice):
        yield lambda: str(chosen_plans[-1])
