"""Run the GPU checks and benchmarks: python -m bench.gpu

Within --minutes, check parity and features, run compute-sanitizer, and time bpgpu, its baselines
and its kernel plans. Save bench/results/gpu.json after each case, and print a summary at the end.

--quick checks only the chosen plans and times only bpgpu, on the headline cases. It prints the
baselines' recorded rates for comparison, and saves bench/results/gpu-quick.json.
--cases runs only the cases whose names match a glob, as in --cases 'step/*' '*/lm/*'.
--rehearse is a dry run without a GPU: it uses toy sizes on the emulator, and records no timings.
"""

import argparse
import hashlib
import json
import os
import sys
import time
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from importlib.util import find_spec
from itertools import chain, product
from pathlib import Path
from typing import Any

from bench import gpu_runner as runner
from bench.gpu_features import FEATURES
from bench.gpu_fresh_batches import FRESH_BATCH_PROBLEMS
from bench.gpu_plans import INSTRUCTIONS
from bench.gpu_recorded import Recording, compare_with_recording, load_recording
from bench.gpu_runner import FAILED, NOT_RUN, OK, ROOT, SANITIZERS, SKIPPED, Case, Result
from bench.gpu_summary import compute_cpu_ratios, compute_ratios, format_summary, list_failures
from bench.gpu_worker import DRY_RUN_VARIABLE
from bench.problems import GPU_PROBLEMS, INFERENCE_PROBLEMS
from bpgpu.backends.cpu.workers import get_thread_count
from bpgpu.backends.protocol import PRECISIONS
from bpgpu.errors import BpgpuError
from bpgpu.storage.files import require_writable, write_atomically

HEADLINE_PAIRS = [
    ("tall-relu", "mixed"),
    ("tall", "mixed"),
    ("tall", "float32"),
    ("relu-64x4", "mixed"),
    ("relu-128x3", "mixed"),
    ("relu-128x3", "float32"),
    ("deep-relu-1m", "mixed"),
    ("deep-relu-128k", "mixed"),
    ("relu-256x3", "mixed"),
    ("relu-256x3", "float32"),
    ("wide-relu", "mixed"),
    ("untuned", "mixed"),
    ("untuned", "float32"),
    *product(("small", "many", "wide"), ["float32"]),
]
"""The (shape, precision) pairs that have a performance target, and are therefore timed first."""
PAIRS = [
    *HEADLINE_PAIRS,
    *product(("deep", "odd"), ("mixed", "float32", "float64")),
    *product(("small", "many", "wide", "tiny"), ["mixed"]),
    ("wide", "float64"),
    ("tiny", "float32"),
]
"""Every (shape, precision) pair that is checked. The float64 pairs are not timed."""
HEADLINE_BENCHMARKS = [
    *(("train", shape, precision) for shape, precision in HEADLINE_PAIRS),
    ("train", "lm", "float32"),
    ("step", "wide-relu", "float32"),
    ("step", "relu-400", "float32"),
    ("step", "tall-relu", "mixed"),
    *product(["step"], ("trainer-16k", "trainer-256k", "tensors-16k"), ["mixed"]),
    *product(["step"], ("module", "module-graph"), ("float32", "mixed")),
    *product(["step"], ("eikonal", "eikonal-graph"), ["float32"]),
    *product(["recall"], INFERENCE_PROBLEMS, ["mixed"]),
    ("recall", "many", "float32"),
    ("fit", "table", "float32"),
]
"""The (kind, shape, precision) of every benchmark that has a performance target."""
SHAPES = tuple(dict.fromkeys([*(s for s, _ in PAIRS), *(s for _, s, _ in HEADLINE_BENCHMARKS)]))
SANITIZER_CASES = [
    *product(["deep"], ("float32", "mixed"), ("wgmma-multi", "mma-multi")),
    *product(["odd"], ("float32", "mixed"), ("wgmma-single", "mma-single")),
    *product(("deep", "odd"), ["float32"], ["fma"]),
    *product(["wide"], ("float32", "mixed"), ["layerwise"]),
]
"""(shape, precision, plan selector). The FMA kernel offloads on "deep" and is on-chip on "odd"."""
IMPLEMENTATIONS = {
    "train": ("bpgpu", "jax", "jax-chunked", "torch-graph", "torch", "cupy", "cpu"),
    "lm": ("bpgpu", "torch-lm", "cpu"),
    "step": ("bpgpu", "torch-graph", "cpu"),
    "fresh": ("bpgpu", "torch", "jax", "cpu"),
    "fresh-graph": ("bpgpu", "torch-graph", "cpu"),
    "recall": ("bpgpu", "jax", "torch-graph", "torch", "cupy", "cpu"),
    "fit": ("bpgpu", "cpu"),
}
"""The implementations per benchmark kind. Levenberg-Marquardt is kind "train", shape "lm".

The "fresh" entries are for steps on new batches, without and with a CUDA graph of the caller."""
PRIORITY_IMPLEMENTATIONS = ("bpgpu", "jax", "torch-graph", "torch-lm", "cpu")
"""The bpgpu backends and the baselines that are usually fastest. These are timed first."""
REQUIRED_MODULES = {
    **dict.fromkeys(("jax", "jax-chunked"), "jax"),
    **dict.fromkeys(("torch", "torch-graph"), "torch"),
    "torch-lm": "torch_levenberg_marquardt",
}
"""The optional module that each implementation requires."""
RECORDED_ONLY = ("tiny-cuda-nn",)
"""The baselines that have recorded results but that this command cannot run."""
CHECK_TIMEOUT, BENCHMARK_TIMEOUT, COMPILE_TIMEOUT = 120, 60, 100
"""Seconds for a check, a timed case, and a sweep or a case that PyTorch or Numba compiles."""
FIT_TIMEOUT = 150
"""Seconds for three fits, two of which may compile kernels."""
CHECK_FRACTION, QUICK_CHECK_FRACTION = 0.45, 0.6
"""The maximum fraction of the time budget for the checks."""
MINUTES, QUICK_MINUTES = 7.7, 1.8
OUTPUT_PATH = ROOT / "bench/results/gpu.json"
QUICK_OUTPUT_PATH = ROOT / "bench/results/gpu-quick.json"
SELECTED_OUTPUT_PATH = ROOT / "bench/results/gpu-cases.json"
"""The output for --cases without --quick, so that a partial run does not overwrite full results."""


def list_check_cases(
    shapes: list[str], precisions: list[str], instructions: Sequence[str], dry_run: bool
) -> list[Case]:
    """List the parity, feature and sanitizer cases, in that order.

    `instructions` are the GPU's tensor-core instructions. A dry run supports only emulated GPU
    arrays, and runs the sanitizer cases without a sanitizer.
    """
    features = {
        name: feature
        for name, feature in FEATURES.items()
        if (feature.required_module == "bpgpu" or not dry_run)
        and (instructions or not feature.needs_tensor_cores)
    }
    pairs, kinds = _filter_pairs(PAIRS, shapes, precisions), (*instructions, "fma", "layerwise")
    cases = [Case(f"parity/{s}/{p}", CHECK_TIMEOUT, True) for s, p in pairs]
    cases += [
        Case(f"feature/{n}", CHECK_TIMEOUT, True, feature.required_module)
        for n, feature in features.items()
    ]
    names = [
        f"parity/{s}/{p}/{selector}"
        for s, p, selector in SANITIZER_CASES
        if (s, p) in pairs and selector.partition("-")[0] in kinds
    ]
    if not dry_run:
        names = [f"{tool}/{name}" for tool, name in product(SANITIZERS, names)]
        names += [
            f"memcheck/feature/{name}" for name, feature in features.items() if feature.sanitized
        ]
    return cases + [Case(name, CHECK_TIMEOUT, True) for name in names]


def list_timed_cases(shapes: list[str], precisions: list[str]) -> list[Case]:
    """List the timed cases: bpgpu's headline benchmarks, then their baselines, then the rest."""
    pairs = [(s, p) for s, p in _filter_pairs(PAIRS, shapes, precisions) if p != "float64"]
    headline_pairs = [pair for pair in pairs if pair in HEADLINE_PAIRS]
    other_pairs = [pair for pair in pairs if pair not in HEADLINE_PAIRS]
    headlines = [(k, s, p) for k, s, p in HEADLINE_BENCHMARKS if s in shapes and p in precisions]
    others = [("train", *pair) for pair in other_pairs]
    cases = []
    for benchmarks, group in (headlines, headline_pairs), (others, other_pairs):
        entries = [case for benchmark in benchmarks for case in _iter_benchmark_cases(*benchmark)]
        cases += [
            case for case in entries if case.name.rpartition("/")[2] in PRIORITY_IMPLEMENTATIONS
        ]
        cases += [Case(f"sweep/{s}/{p}", COMPILE_TIMEOUT) for s, p in group]
        cases += entries
        cases += [case for pair in group for case in _iter_benchmark_cases("recall", *pair)]
    return sorted(dict.fromkeys(cases), key=lambda case: not case.required)


def list_cases(
    options: argparse.Namespace, precisions: list[str], instructions: Sequence[str]
) -> tuple[list[Case], list[Case]]:
    """Return the checks and the timed cases that `options` selects for a GPU."""
    timed_cases = list_timed_cases(options.shapes, precisions)
    if options.quick:
        pairs = _filter_pairs(HEADLINE_PAIRS, options.shapes, precisions)
        check_cases = [Case(f"parity/{s}/{p}/chosen", CHECK_TIMEOUT, True) for s, p in pairs]
        timed_cases = [case for case in timed_cases if case.required]
    else:
        check_cases = list_check_cases(options.shapes, precisions, instructions, options.dry_run)
    return _filter_cases(check_cases, options.cases), _filter_cases(timed_cases, options.cases)


def _filter_cases(cases: list[Case], globs: list[str]) -> list[Case]:
    return [case for case in cases if any(fnmatchcase(case.name, glob) for glob in globs)]


def _filter_pairs(
    pairs: list[tuple[str, str]], shapes: list[str], precisions: list[str]
) -> list[tuple[str, str]]:
    return [(s, p) for s, p in pairs if s in shapes and p in precisions]


def _iter_benchmark_cases(kind: str, shape: str, precision: str) -> Iterator[Case]:
    """Yield one case per implementation. The CuPy baseline supports only float32 and sigmoid."""
    is_sigmoid = shape in GPU_PROBLEMS and GPU_PROBLEMS[shape].activation == "sigmoid"
    key, is_fresh = "lm" if shape == "lm" else kind, shape in FRESH_BATCH_PROBLEMS
    needs_torch = is_fresh and not shape.startswith("trainer")
    for implementation in IMPLEMENTATIONS[
        "fresh" + "-graph" * ("graph" in shape) if is_fresh else key
    ]:
        if implementation != "cupy" or (is_sigmoid and precision == "float32"):
            timeout = (
                COMPILE_TIMEOUT
                if is_fresh or implementation in ("torch-graph", "cpu")
                else BENCHMARK_TIMEOUT
            )
            yield Case(
                f"{kind}/{shape}/{precision}/{implementation}",
                FIT_TIMEOUT if kind == "fit" else timeout,
                implementation == "bpgpu" and (kind, shape, precision) in HEADLINE_BENCHMARKS,
                REQUIRED_MODULES.get(implementation, "torch" if needs_torch else "bpgpu"),
            )


class Report:
    """The results of all cases. Pending cases are NOT_RUN, so a partial file lists them too."""

    def __init__(self, output_path: Path | None, recording: Recording) -> None:
        sources = b"".join(path.read_bytes() for path in sorted((ROOT / "kernels").glob("*.cu*")))
        self.output_path, self.kernel_digest = output_path, hashlib.sha256(sources).hexdigest()
        self.cases: dict[str, Result] = {}
        self._recording = recording

    def register_cases(self, cases: list[Case]) -> list[Case]:
        """Register `cases`, and return those whose dependencies are available."""
        for case in cases:
            result = {"status": NOT_RUN}
            if not find_spec(case.required_module):
                result = {"status": SKIPPED, "reason": f"{case.required_module} is not installed."}
            elif case.name.startswith(tuple(SANITIZERS)) and not runner.find_sanitizer():
                reason = "compute-sanitizer was not found. Add CUDA's bin directory to PATH."
                result = {"status": FAILED, "reason": reason}
            self.cases[case.name] = result | {"required": case.required}
        self._save_json()
        return [case for case in cases if self.cases[case.name]["status"] == NOT_RUN]

    def record_results(self, results: Iterator[tuple[str, Result]]) -> None:
        for name, result in results:
            self.cases[name] |= result
            self._save_json()
            print(f"{result['status']:<8}{name} ({result['wall']:.0f} s)", flush=True)

    def format_summary(self) -> str:
        return format_summary(self.cases, self.kernel_digest, self._compare_with_recording())

    def _compare_with_recording(self) -> Recording:
        return compare_with_recording(self.cases, self._recording)

    def _save_json(self) -> None:
        content: dict[str, Any] = {
            "kernels": self.kernel_digest,
            "failures": list_failures(self.cases),
        }
        content |= {
            "ratios": compute_ratios(self.cases),
            "cpu_ratios": compute_cpu_ratios(self.cases),
        }
        content |= {"recorded": self._compare_with_recording(), "cases": self.cases}
        if self.output_path:
            with write_atomically(self.output_path) as file:
                file.write(json.dumps(content, indent=1).encode())


def run_cases(report: Report, options: argparse.Namespace, seconds: float) -> None:
    """Run the selected cases within `seconds`.

    Only worker processes use the GPU, so a GPU fault cannot crash or block this process.
    """
    start, worker_count = time.monotonic(), get_thread_count()
    deadline = start + seconds
    check_deadline = start + (QUICK_CHECK_FRACTION if options.quick else CHECK_FRACTION) * seconds
    report.record_results(
        runner.run_concurrently(report.register_cases([Case("card", 60, True)]), check_deadline, 1)
    )
    if (gpu_result := report.cases["card"])["status"] == OK:
        cases = list_cases(options, gpu_result["precisions"], gpu_result.get("instructions", ()))
        check_cases, timed_cases = map(report.register_cases, cases)
        report.record_results(
            runner.run_concurrently(
                check_cases, check_deadline if timed_cases else deadline, worker_count
            )
        )
        report.record_results(runner.run_exclusively(timed_cases, deadline, worker_count))


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--output", type=Path, help="the JSON file to write")
    parser.add_argument(
        "--minutes",
        type=float,
        help=f"time budget (default {MINUTES}, or {QUICK_MINUTES} with --quick)",
    )
    parser.add_argument(
        "--shapes", nargs="+", choices=SHAPES, default=list(SHAPES), help="run only these shapes"
    )
    parser.add_argument(
        "--cases", nargs="+", metavar="GLOB", default=["*"], help="run only matching cases"
    )
    parser.add_argument("--list", action="store_true", help="print the case names and exit")
    parser.add_argument("--quick", action="store_true", help="run only bpgpu's headline cases")
    parser.add_argument(
        "--rehearse",
        action="store_true",
        dest="dry_run",
        help="dry run at toy sizes on the emulator",
    )
    options = parser.parse_args(arguments)
    if options.quick and options.output and options.output.resolve() == OUTPUT_PATH.resolve():
        parser.error(f"--quick must not overwrite {OUTPUT_PATH}. Pass a different --output.")
    if options.quick and not any(shape in options.shapes for _, shape, _ in HEADLINE_BENCHMARKS):
        parser.error(f"--quick runs only headline cases, and --shapes {options.shapes} has none.")
    selected = list(chain(*list_cases(options, list(PRECISIONS), INSTRUCTIONS)))
    if unmatched := [glob for glob in options.cases if not _filter_cases(selected, [glob])]:
        parser.error(f"No case matches --cases {unmatched}. Use --list to print the names.")
    if options.list:
        print(*(case.name for case in selected), sep="\n")
        return 0
    minutes, output_path = (
        (QUICK_MINUTES, QUICK_OUTPUT_PATH) if options.quick else (MINUTES, OUTPUT_PATH)
    )
    minutes = minutes if options.minutes is None else options.minutes
    output_path = output_path if options.quick or options.cases == ["*"] else SELECTED_OUTPUT_PATH
    output_path = options.output or (None if options.dry_run else output_path)
    if output_path:
        require_writable(output_path)
    # Workers share GPU memory and CPU cores. JAX must fail rather than fall back to the CPU.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    os.environ |= {"OPENBLAS_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "4"}
    os.environ |= {DRY_RUN_VARIABLE: "1"} if options.dry_run else {"JAX_PLATFORMS": "cuda"}
    report = Report(output_path, load_recording(None if options.quick else RECORDED_ONLY))
    try:
        run_cases(report, options, 60 * minutes)
    finally:
        print(report.format_summary(), flush=True)
    return int(bool(list_failures(report.cases)))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except BpgpuError as error:
        sys.exit(f"Error: {error}")
