"""Report the fused kernels' resource usage under NVRTC, per benchmark shape and GPU architecture.

No GPU is required. Every value is a static estimate from the compiled code, not a measurement.

    python bench/kernel_report.py [--architectures 80 90] [--shapes tall deep] [--json]
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import replace
from importlib.metadata import files
from pathlib import Path
from typing import Any, NamedTuple

from cuda.bindings import nvrtc

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from bench.markdown import print_heading, print_row
from bench.problems import GPU_PROBLEMS
from bpgpu.backends.cuda import driver, hopper, plans, source
from bpgpu.backends.cuda.card import CARDS, KIB, DeviceSpec
from bpgpu.backends.cuda.design import FmaConfig, Task
from bpgpu.backends.cuda.tensor_config import TensorConfig

SHAPES = list(GPU_PROBLEMS)

ARITHMETIC_OPCODES = ("FFMA", "DFMA", "HMMA")
MMA_OPCODES = ("HMMA", "HGMMA")


class Build(NamedTuple):
    """A compiled module. `registers` and `local_bytes` are maxima over its kernels."""

    cubin: bytes
    registers: int
    local_bytes: int
    is_serialized: bool
    """Whether ptxas serialized the asynchronous `wgmma` instructions."""


class KernelStats(NamedTuple):
    """Statistics of a fused kernel. `loop_share` is the FMA or MMA fraction of its GEMM loops."""

    registers: int
    local_bytes: int
    shared_bytes: int
    warps: int
    instructions: int
    mma: int
    loop_share: float | None
    is_serialized: bool


def compile_source(code: str, sm_version: int) -> Build:
    """Compile `code` for `sm_version` with CuPy's options.

    The local memory is the stack frame size, which includes register spills.
    """
    target = f"-arch=sm_{sm_version}{'a' * hopper.needs_sm_90a(code)}"
    options = [*driver.NVRTC_OPTIONS, *hopper.CUPY_OPTIONS, target, "--ptxas-options=-v"]
    _, program = nvrtc.nvrtcCreateProgram(code.encode(), b"kernel.cu", 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
    log = _read_nvrtc_output(
        nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog, program
    ).decode()
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise RuntimeError(log)
    cubin = _read_nvrtc_output(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN, program)
    nvrtc.nvrtcDestroyProgram(program)
    registers, stack_sizes = (
        re.findall(rf"(\d+) {label}", log) for label in ("registers", "bytes stack")
    )
    return Build(
        cubin, max(map(int, registers)), max(map(int, stack_sizes)), "are serialized" in log
    )


def disassemble_cubin(cubin: bytes) -> str:
    tool = next(f for f in files("nvidia-cuda-nvdisasm") or [] if f.stem == "nvdisasm").locate()
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "kernel.cubin")
        path.write_bytes(cubin)
        return subprocess.check_output([tool, "--print-code", path], text=True)


def parse_inner_loops(sass: str) -> tuple[list[str], list[Counter[str]]]:
    """Return all opcodes in `sass`, and the opcode counts of each innermost loop."""
    opcodes: list[str] = []
    labels, loops, last_end = {}, [], 0
    for line in sass.splitlines():
        if label := re.match(r"(\.L_x_\d+):", line):
            labels[label[1]] = len(opcodes)
        elif instruction := re.match(r"\s+/\*\w+\*/\s+(?:@\S+\s+)?([A-Z0-9]+)", line):
            opcodes.append(instruction[1])
            target = re.search(r"\.L_x_\d+", line)
            if instruction[1] == "BRA" and target and target[0] in labels:
                if labels[target[0]] >= last_end:
                    loops.append(Counter(opcodes[labels[target[0]] :]))
                last_end = len(opcodes)
    return opcodes, loops


def is_gemm_loop(loop: Counter[str]) -> bool:
    """Return whether `loop` multiplies shared-memory operands, with no epilogue or flush."""
    multiplies = any(loop[name] for name in ARITHMETIC_OPCODES) and (loop["LDS"] or loop["LDSM"])
    return bool(multiplies) and not any(loop[name] for name in ("STS", "STG", "MUFU", "BAR"))


def analyze_kernel(config: FmaConfig | TensorConfig, spec: DeviceSpec) -> KernelStats:
    compiled = compile_source(source.get_fused_source(config), spec.sm_version)
    opcodes, loops = parse_inner_loops(disassemble_cubin(compiled.cubin))
    gemm_opcodes = sum(filter(is_gemm_loop, loops), Counter())
    fraction = (
        sum(gemm_opcodes[name] for name in ARITHMETIC_OPCODES) / gemm_opcodes.total()
        if gemm_opcodes
        else None
    )
    blocks = spec.compute_occupancy(config.threads, compiled.registers, config.shared_bytes)
    warps = blocks * config.threads // 32
    sizes = compiled.registers, compiled.local_bytes, config.shared_bytes
    mma_count = sum(map(opcodes.count, MMA_OPCODES))
    return KernelStats(*sizes, warps, len(opcodes), mma_count, fraction, compiled.is_serialized)


def choose_shape_plan(
    shape: str, precision: str, spec: DeviceSpec, is_training: bool = True
) -> plans.Plan:
    problem = GPU_PROBLEMS[shape]
    architecture = replace(problem, members=1).networks[0].layout
    task = Task(architecture, precision, is_training)
    return plans.choose_plan(task, spec, problem.sample_count, problem.members)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--architectures", nargs="+", type=int, choices=CARDS, default=[*CARDS])
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=SHAPES)
    parser.add_argument("--precisions", nargs="+", default=["float32", "mixed"])
    parser.add_argument("--recall", action="store_true", help="report the inference kernel")
    parser.add_argument("--json", action="store_true", help="print one JSON object per line")
    options = parser.parse_args()
    if not options.json:
        print("Static estimates from the compiled code. Nothing here was timed.\n")
        sizes = "registers", "local bytes", "shared KiB", "occupancy"
        arithmetic = "MMA instructions", "FMA or MMA in loops"
        print_heading("shape", "precision", "sm", "plan", *sizes, *arithmetic)
    for spec in (CARDS[sm_version] for sm_version in options.architectures):
        for precision in (name for name in options.precisions if name in spec.precisions):
            for shape in options.shapes:
                plan = choose_shape_plan(shape, precision, spec, not options.recall)
                stats = analyze_kernel(plan.config, spec) if plan.config else None
                row = {"shape": shape, "precision": precision, "sm": spec.sm_version}
                _print_stats({**row, "plan": str(plan)}, stats, spec, options.json)


def _print_stats(
    row: dict[str, object], stats: KernelStats | None, spec: DeviceSpec, as_json: bool
) -> None:
    if as_json:
        print(json.dumps(row | (stats._asdict() if stats else {})), flush=True)
        return
    cells: list[object] = ["–"] * 6
    if stats:
        fraction = "–" if stats.loop_share is None else f"{stats.loop_share:.0%}"
        occupancy = f"{32 * stats.warps / spec.threads_per_sm:.0%}"
        cells = [*stats[:2], round(stats.shared_bytes / KIB), occupancy, stats.mma, fraction]
    print_row(*row.values(), *cells)


def _read_nvrtc_output(get_size: Any, read_into: Any, program: Any) -> bytes:
    buffer = b" " * get_size(program)[1]
    read_into(program, buffer)
    return buffer


if __name__ == "__main__":
    main()
