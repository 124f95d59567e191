"""Parallel compilation of a plan's modules, each of which takes seconds."""

import logging
from concurrent.futures import ThreadPoolExecutor, wait
from typing import NamedTuple

from bpgpu.backends.cuda import driver, launch, source, workspace
from bpgpu.backends.cuda.design import Task
from bpgpu.backends.cuda.plans import Plan
from bpgpu.backends.cuda.tensor_config import TensorConfig

LAYER_SECONDS, MAX_LAYERS_SECONDS, SEGMENT_SECONDS = 1.0, 8.0, 4.0
"""Compile time of a fused kernel: per layer, the cap for all layers, and per additional segment."""
LAYERWISE_SECONDS, UPDATE_SECONDS = 2.0, 0.5
LOG_DELAY_SECONDS = 1.0
"""Compilation that lasts longer than this is logged."""

log = logging.getLogger(__name__)


class Module(NamedTuple):
    """A translation unit, one of its kernels, and that kernel's dynamic shared memory size."""

    code: str
    kernel_name: str
    shared_bytes: int = 0
    compile_seconds: float = LAYERWISE_SECONDS


def list_modules(task: Task, plan: Plan) -> list[Module]:
    modules = []
    for config in plan.configs:
        seconds = min(LAYER_SECONDS * len(task.arch.shapes), MAX_LAYERS_SECONDS)
        if isinstance(config, TensorConfig):
            seconds += SEGMENT_SECONDS * (len(config.segments) - 1)
        code = source.get_fused_source(config)
        modules.append(Module(code, config.name, config.shared_bytes, seconds))
    for tile in plan.tiles:
        code = source.get_gemm_source(source.GEMM_FILE, tile)
        modules.append(Module(code, "forward_layer", tile.shared_bytes))
    if plan.tiles:
        lanes = workspace.count_lanes(task.arch)
        code = source.get_storage_source(source.ELEMENTWISE_FILE, plan.tiles[0], lanes)
        modules.append(Module(code, "pack_operands", source.METRIC_SHARED_BYTES))
    if task.training:
        code = source.get_generic_source("update.cu", task.precision)
        modules.append(Module(code, "update_parameters", 0, UPDATE_SECONDS))
    return modules


def compile_modules(gpu: driver.Gpu, modules: list[Module]) -> None:
    def compile_module(module: Module) -> None:
        with gpu.make_current():
            launch.get_kernel(gpu, module.code, module.kernel_name, module.shared_bytes)

    with ThreadPoolExecutor() as pool:
        futures = [pool.submit(compile_module, module) for module in dict.fromkeys(modules)]
        if pending := wait(futures, LOG_DELAY_SECONDS).not_done:
            log.info("Compiling and caching %d of %d GPU modules.", len(pending), len(futures))
        for future in futures:
            future.result()
