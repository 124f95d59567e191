"""Kernel source generation: host constants, followed by a file of kernels/ with includes inlined.

Includes are inlined because CuPy's kernel cache would not detect a change to a header.
"""

import re
from collections.abc import Mapping
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from bpgpu.backends import protocol as p
from bpgpu.backends.cuda.design import FmaConfig
from bpgpu.backends.cuda.gemm import TileConfig
from bpgpu.backends.cuda.launch import THREADS
from bpgpu.backends.cuda.memory_checks import FLOAT16_MAX
from bpgpu.backends.cuda.tensor_config import TensorConfig
from bpgpu.network.activations import ACTIVATION_CODES, ACTIVATIONS
from bpgpu.network.loss import KERNEL_LOSSES
from bpgpu.optim import shuffle, step_parameters
from bpgpu.optim.updates import UpdateKind

ELEMENTWISE_FILE, GEMM_FILE = "layerwise.cu", "layerwise_layers.cu"
METRIC_SHARED_BYTES = 8 * p.METRIC_COUNT * THREADS // 32
"""The shared memory size of the layerwise kernels that have no GEMM."""
JACOBIAN_SAMPLES = 64
"""The number of samples for which one thread builds a column of the Jacobian."""

_STORED_DERIVATIVES = [name for name, fn in ACTIVATIONS.items() if fn.stores_derivative]
_STEP_ROWS = (
    "LEARNING_RATE",
    "MOMENTUM",
    "FAST_PROP",
    "ACTIVE",
    "SAVE_BEST",
    "SAVE_ROLLBACK",
    "RESTORE",
)
_COMMON_CONSTANTS: dict[str, Any] = {
    **{"TRAINING": p.TRAINING, "VALIDATION": p.VALIDATION, "WEIGHT_SUM": p.WEIGHT},
    **{"SQUARED_ERROR_SUM": p.SQUARED_ERROR, "SATURATED_ERROR_SUM": p.SATURATED_ERROR},
    **{"LOSS_SUM": p.LOSS, "METRIC_COUNT": p.METRIC_COUNT, "METRIC_SUM_COUNT": p.METRIC_SUM_COUNT},
    **{"SATURATION_THRESHOLD": p.SATURATION_THRESHOLD, "MAX_FLOAT16": FLOAT16_MAX},
    **{name: getattr(step_parameters, name) for name in _STEP_ROWS},
    **{name.upper(): index for name, index in ACTIVATION_CODES.items()},
    **{loss.name.upper(): index for index, loss in enumerate(KERNEL_LOSSES)},
    **{f"OPTIMIZER_{kind.name}": kind.value for kind in UpdateKind},
    **{f"STEP_{status.name}": status.value for status in p.StepStatus},
    "OPTIMIZER_KIND": step_parameters.KIND,
    "WEIGHT_DECAY": step_parameters.DECAY,
    "OPTIMIZER_CONSTANTS": step_parameters.CONSTANTS,
    "OPTIMIZER_COLUMNS": step_parameters.CONSTANTS + 4,
    "SHUFFLE_ROUNDS": shuffle.ROUNDS,
    "SHUFFLE_INCREMENT": shuffle.GOLDEN_GAMMA,
    "SHUFFLE_MULTIPLIER": shuffle.MULTIPLIER,
    "STORED_DERIVATIVE_MASK": sum(1 << ACTIVATION_CODES[name] for name in _STORED_DERIVATIVES),
}


@cache
def get_generic_source(file: str, precision: str) -> str:
    """Return the source of `file`, whose kernels take sizes as arguments. "mixed" means float32."""
    return _build_source(file, precision, {}, {})


@cache
def get_storage_source(file: str, tile: TileConfig, lanes: int) -> str:
    """Return the source of a layerwise `file` with no GEMM. `tile` sets only the storage format."""
    constants = {"BLOCK_THREADS": THREADS, "THREADS_PER_SAMPLE": lanes}
    constants["JACOBIAN_SAMPLES"] = JACOBIAN_SAMPLES
    return _build_source(file, tile.precision, tile.get_storage_macros(), constants)


@cache
def get_gemm_source(file: str, tile: TileConfig) -> str:
    """Return the source of the GEMM kernels in `file`, specialized for `tile`."""
    constants = {"ACTIVATION_COUNT": len(ACTIVATIONS)}
    return _build_source(file, tile.precision, tile.get_macros(), constants)


@lru_cache(64)
def get_fused_source(config: FmaConfig | TensorConfig) -> str:
    """Return the source of the fused kernel for `config`."""
    file, precision = f"{config.name}.cu", config.task.precision
    return _build_source(file, precision, config.get_macros(), config.get_constants())


def _build_source(
    file: str, precision: str, macros: Mapping[str, object], constants: Mapping[str, int]
) -> str:
    macros = {"REAL": "double" if precision == "float64" else "float", **macros}
    lines = [f"#define {name} {_format_literal(value)}" for name, value in macros.items()]
    constants = {**_COMMON_CONSTANTS, **constants}
    lines += [f"constexpr auto {k} = {_format_literal(v)};" for k, v in constants.items()]
    return "\n".join([*lines, _inline_includes(file, set())])


def _format_literal(value: object) -> str:
    if isinstance(value, list):
        return "{" + ", ".join(map(_format_literal, value)) + "}"
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value}{'ull' * isinstance(value, type(shuffle.GOLDEN_GAMMA))}"


def _get_kernel_directory() -> Path:
    """Return the kernels/ directory: inside the package in a wheel, or next to it in a checkout."""
    package = Path(__file__).parents[2]
    return package / "kernels" if (package / "kernels").is_dir() else package.parent / "kernels"


def _inline_includes(file: str, seen: set[str]) -> str:
    """Return `file` with its includes inlined, skipping the headers in `seen`.

    Each header is inlined once, so a header inside an #if may include only headers already inlined.
    """
    if file in seen:
        return ""
    seen.add(file)
    code = (_get_kernel_directory() / file).read_text("utf-8").replace("#pragma once\n", "")
    return re.sub(r'(?m)^#include "(.+)"$', lambda match: _inline_includes(match[1], seen), code)
