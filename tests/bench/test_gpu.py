import json
import os
from collections import defaultdict

import pytest

from bench import gpu, gpu_runner
from bench.gpu_fresh_batches import FRESH_BATCH_PROBLEMS
from bench.gpu_plans import INSTRUCTIONS
from bench.gpu_recorded import compare_with_recording, load_recording
from bench.gpu_runner import SANITIZERS, Case
from bench.gpu_summary import TIMED_KINDS, compute_cpu_ratios, compute_ratios, format_summary
from bench.problems import GPU_PROBLEMS, INFERENCE_PROBLEMS, STEP_PROBLEMS

PRECISIONS = ["float32", "float64", "mixed"]
SHAPES = list(gpu.SHAPES)
CHECKS = gpu.list_check_cases(SHAPES, PRECISIONS, INSTRUCTIONS, dry_run=False)
ALL_CASES = CHECKS + gpu.list_timed_cases(SHAPES, PRECISIONS)


@pytest.fixture
def run_command(fake_processes, monkeypatch, tmp_path, capsys):
    """A function that runs `gpu.main` on checks, returning the status, JSON and last line."""
    monkeypatch.setattr(os, "environ", os.environ.copy())

    def run_main(*checks):
        monkeypatch.setattr(gpu, "list_check_cases", lambda *args: list(checks))
        monkeypatch.setattr(gpu, "list_timed_cases", lambda *args: [Case("timed/pass", 30)])
        status = gpu.main(["--output", str(tmp_path / "gpu.json"), "--minutes", "1"])
        saved = json.loads((tmp_path / "gpu.json").read_text())
        return status, saved, capsys.readouterr().out.splitlines()[-1]

    return run_main


def test_main_with_missing_baseline_skips_case_and_passes(run_command):
    status, saved, verdict = run_command(
        Case("parity/a", 30, True), Case("f/b", 30, True, "absent")
    )
    assert (status, saved["failures"]) == (0, [])
    assert verdict.startswith("PASSED: 3 ok, 1 skipped")


def test_main_with_hung_case_fails_and_runs_remaining_cases(run_command):
    status, saved, verdict = run_command(Case("parity/hang", 0.2))
    assert (status, saved["failures"]) == (1, ["parity/hang"])
    assert saved["cases"]["timed/pass"]["status"] == "ok"
    assert verdict.startswith("FAILED")


def test_main_with_required_case_not_run_fails(run_command, monkeypatch):
    original = gpu_runner.run_concurrently
    monkeypatch.setattr(
        gpu_runner,
        "run_concurrently",
        lambda cases, deadline, worker_count: original(
            cases, deadline * (cases[0].name == "card"), worker_count
        ),
    )
    status, saved, _ = run_command(Case("parity/a", 30, True), Case("optional/b", 30))
    assert (status, saved["failures"]) == (1, ["parity/a"])


def test_main_without_sanitizer_fails(run_command, monkeypatch):
    monkeypatch.setattr(gpu_runner, "find_sanitizer", lambda: None)
    status, saved, _ = run_command(Case("memcheck/a", 30, True))
    assert (status, saved["failures"]) == (1, ["memcheck/a"])


def test_main_on_interrupt_saves_results_and_prints_summary(
    run_command, monkeypatch, tmp_path, capsys
):
    def run_until_interrupt(cases, deadline, worker_count):
        yield cases[0].name, {"status": "ok", "wall": 0, "precisions": []}
        if len(cases) > 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(gpu_runner, "run_concurrently", run_until_interrupt)
    with pytest.raises(KeyboardInterrupt):
        run_command(Case("parity/a", 30, True), Case("parity/b", 30, True))
    assert json.loads((tmp_path / "gpu.json").read_text())["failures"] == ["parity/b"]
    assert "parity: a ok, b not run" in capsys.readouterr().out


def test_timed_cases_list_headline_benchmarks_first():
    names = [case.name for case in gpu.list_timed_cases(SHAPES, PRECISIONS)]
    groups = ["/".join(benchmark) for benchmark in gpu.HEADLINE_BENCHMARKS]
    expected = [f"{group}/bpgpu" for group in groups]
    others = [
        f"{group}/{implementation}"
        for group in groups
        for implementation in gpu.PRIORITY_IMPLEMENTATIONS[1:]
    ]
    expected += [name for name in others if name in names]
    assert names[: len(expected)] == expected
    assert len({case.name for case in ALL_CASES}) == len(ALL_CASES)


def test_benchmarks_include_both_backends_and_a_baseline_except_fit():
    implementations = defaultdict(set)
    for case in gpu.list_timed_cases(SHAPES, PRECISIONS):
        if not case.name.startswith("sweep/"):
            group, _, implementation = case.name.rpartition("/")
            implementations[group].add(implementation)
    assert implementations.pop("fit/table/float32") == {"bpgpu", "cpu"}
    assert all(names > {"bpgpu", "cpu"} for names in implementations.values())


def test_relu_shapes_run_only_in_headline_precisions():
    name_parts = [case.name.split("/") for case in ALL_CASES if not case.name.startswith("step/")]
    relu_shapes = {shape for shape, problem in GPU_PROBLEMS.items() if problem.activation == "relu"}
    pairs = {(parts[1], parts[2]) for parts in name_parts if parts[1] in relu_shapes}
    assert pairs == {pair for pair in gpu.HEADLINE_PAIRS if pair[0] in relu_shapes}
    assert set(SHAPES) == {
        *GPU_PROBLEMS,
        *STEP_PROBLEMS,
        *INFERENCE_PROBLEMS,
        *FRESH_BATCH_PROBLEMS,
        "lm",
        "table",
    }


@pytest.mark.parametrize("instructions", [INSTRUCTIONS, ("mma",), ()])
def test_sanitizer_cases_cover_each_supported_plan_kind(instructions):
    names = [
        case.name for case in gpu.list_check_cases(SHAPES, PRECISIONS, instructions, dry_run=False)
    ]
    expected = {f"{kind}-{segments}" for kind in instructions for segments in ("single", "multi")}
    for tool in SANITIZERS:
        selectors = {name.split("/")[-1] for name in names if name.startswith(f"{tool}/parity")}
        assert selectors == expected | {"fma", "layerwise"}
    assert ("feature/fallback" in names) == bool(instructions)


@pytest.fixture
def results_directory(monkeypatch, tmp_path):
    """Redirect the default output paths. Every case passes; timed cases report 1e9 samples/s."""

    def run_cases(cases, deadline, worker_count):
        gpu_result = {"precisions": PRECISIONS, "instructions": INSTRUCTIONS}
        for case in cases:
            metrics = make_timing(1) if case.name.startswith(TIMED_KINDS) else {}
            yield (
                case.name,
                {"status": "ok", "wall": 0} | (gpu_result if case.name == "card" else metrics),
            )

    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(gpu_runner, "run_concurrently", run_cases)
    monkeypatch.setattr(gpu_runner, "run_exclusively", run_cases)
    monkeypatch.setattr(gpu_runner, "find_sanitizer", lambda: "compute-sanitizer")
    monkeypatch.setattr(gpu, "OUTPUT_PATH", tmp_path / gpu.OUTPUT_PATH.name)
    monkeypatch.setattr(gpu, "QUICK_OUTPUT_PATH", tmp_path / gpu.QUICK_OUTPUT_PATH.name)
    monkeypatch.setattr(gpu, "SELECTED_OUTPUT_PATH", tmp_path / gpu.SELECTED_OUTPUT_PATH.name)
    return tmp_path


def test_quick_option_runs_only_bpgpu_and_compares_recorded_rates(results_directory, capsys):
    assert gpu.main(["--quick"]) == 0
    [output] = results_directory.iterdir()
    saved, recording = json.loads(output.read_text()), load_recording()
    assert output.name == "gpu-quick.json"
    assert list(saved["cases"]) == [
        "card",
        *(f"parity/{shape}/{precision}/chosen" for shape, precision in gpu.HEADLINE_PAIRS),
        *("/".join([*benchmark, "bpgpu"]) for benchmark in gpu.HEADLINE_BENCHMARKS),
    ]
    assert saved["ratios"] == {}
    assert saved["recorded"]["card"] == recording["card"]
    assert saved["recorded"]["rates"].keys() == recording["rates"].keys()
    rate = recording["rates"]["train/small/float32"]["JAX"]["patterns_per_second"]
    ratio = saved["recorded"]["rates"]["train/small/float32"]["JAX"]["ratio"]
    assert ratio == round(1e9 / rate, 2)
    expected = f"bpgpu 1.00e+09; recorded on {recording['card']}: JAX {rate:.2e} -> {ratio} times"
    assert f"train/small/float32: {expected}" in capsys.readouterr().out


def test_full_run_reports_only_recorded_only_baselines(results_directory):
    assert gpu.main([]) == 0
    saved = json.loads((results_directory / "gpu.json").read_text())
    baselines = {
        baseline for by_baseline in saved["recorded"]["rates"].values() for baseline in by_baseline
    }
    assert baselines == saved["recorded"]["method"].keys() == {"tiny-cuda-nn"}


@pytest.mark.parametrize(
    ("options", "file_name", "implementations"),
    [
        ([], "gpu-cases.json", ["bpgpu", "torch-graph", "cpu"]),
        (["--quick"], "gpu-quick.json", ["bpgpu"]),
    ],
)
def test_cases_option_selects_by_glob(
    results_directory, capsys, options, file_name, implementations
):
    arguments = [*options, "--cases", "step/relu-4*", "parity/wide-relu/*"]
    assert gpu.main([*arguments, "--list"]) == 0
    check, *timed_names = capsys.readouterr().out.split()
    assert check.startswith("parity/wide-relu/mixed")
    assert timed_names == [
        f"step/relu-400/float32/{implementation}" for implementation in implementations
    ]
    assert not list(results_directory.iterdir())
    assert gpu.main(arguments) == 0
    [output] = results_directory.iterdir()
    assert output.name == file_name
    assert list(json.loads(output.read_text())["cases"]) == ["card", check, *timed_names]


def test_quick_dry_run_writes_no_file(results_directory):
    assert gpu.main(["--quick", "--rehearse"]) == 0
    assert not list(results_directory.iterdir())


def test_quick_option_rejects_full_output_path_and_empty_selection(results_directory, capsys):
    for options, message in [
        (["--output", str(gpu.OUTPUT_PATH)], "must not overwrite"),
        (["--shapes", "tiny"], "only headline cases"),
        (["--cases", "step/*", "*/cpu"], "No case matches --cases ['*/cpu']"),
    ]:
        with pytest.raises(SystemExit):
            gpu.main(["--quick", *options])
        assert message in capsys.readouterr().err


def test_compare_with_recording_omits_ratio_for_failed_case():
    cases = {"train/small/float32/bpgpu": make_timing(1) | {"status": "failed"}}
    recording = load_recording()
    expected = {"train/small/float32": recording["rates"]["train/small/float32"]}
    assert compare_with_recording(cases, recording)["rates"] == expected


def make_timing(seconds):
    return {"status": "ok", "seconds": seconds, "patterns_per_second": 1e9 / seconds}


def test_compute_ratios_lists_unfinished_baselines():
    results = {
        "bpgpu": make_timing(1),
        "cpu": make_timing(2),
        "cupy": make_timing(8),
        "torch": make_timing(4),
        "jax": {"status": "not run", "required": False},
        "torch-graph": make_timing(0.5) | {"status": "failed"},
    }
    cases = {f"train/tall/float32/{name}": result for name, result in results.items()}
    assert compute_ratios(cases) == {
        "train/tall/float32": {
            "ratio": 4,
            "fastest_peer": "torch",
            "unfinished": ["jax", "torch-graph"],
        }
    }
    assert "-> 4.0 times torch, WITHOUT jax torch-graph" in format_summary(cases, "")


def test_summary_formats_units_per_case_kind():
    fits = {"first": {"seconds": 2.8, "modules": 7}, "second": {"seconds": 1.9, "modules": 0}}
    cases = {
        "step/tall-relu/mixed/bpgpu": make_timing(37.65e-6 + 1e-9),
        "step/tall-relu/mixed/cpu": make_timing(37.65e-4) | {"precision": "float32"},
        "recall/many/float32/bpgpu": make_timing(117e-6) | {"whole_call": 0.0388, "members": 4096},
        "fit/table/float32/bpgpu": {"status": "ok", "seconds": 2.8, "fits": fits},
    }
    text = format_summary(cases, "", compare_with_recording(cases, load_recording()))
    assert "mixed: bpgpu 37.7 us, cpu 3765 us (f32) -> 100.0 times cpu\n" in text
    assert "tiny-cuda-nn 75.3 us -> 2.0 times\n" in text
    assert "bpgpu 117 us (whole call 38.8 ms)\n" in text
    assert "bpgpu [first 2.8 s (7 compiled), second 1.9 s (0 compiled)]\n" in text
    assert "bpgpu-cpu 5.6 s -> 2.0 times\n" in text


def test_cpu_ratio_with_different_sample_counts_compares_throughput():
    cases = {
        "train/a/mixed/bpgpu": make_timing(1),
        "train/a/mixed/cpu": make_timing(50) | {"seconds": 1},
    }
    cases |= {"train/b/mixed/bpgpu": make_timing(1), "train/b/mixed/cpu": {"status": "not run"}}
    assert compute_cpu_ratios(cases) == {"train/a/mixed": 50}


def test_summary_counts_passed_sanitizer_cases_and_lists_failures():
    statuses = {"a": "ok", "b": "ok", "c": "hung", "d": "failed"}
    cases = {f"memcheck/{name}": {"status": status} for name, status in statuses.items()}
    assert "\nmemcheck: 2 of 4 ok; c hung, d failed\n" in format_summary(cases, "")


@pytest.mark.parametrize("failure_interval", [1, 2, 7, 1000])
def test_summary_with_many_failures_is_complete_within_length_limit(failure_interval):
    plan = "fused threads=256 tile=256 registers=255 streamed offloaded spilled blocks=13{}"
    passing_results = {
        "sweep": {"status": "ok", "plans": {plan.format(n): make_timing(9 - n) for n in range(6)}}
    }
    fits = {name: {"seconds": 38.6, "modules": 12} for name in ("first", "second", "wider")}
    passing_results |= {
        "train": make_timing(3),
        "step": make_timing(3e-4),
        "fit": make_timing(3) | {"fits": fits},
    }
    passing_results |= {"recall": make_timing(3e-3)}
    cases = {"card": {"status": "ok", "cards": ["GPU 0: " + "H" * 60] * 8}}
    for case_number, case in enumerate(ALL_CASES, 1):
        result = passing_results.get(case.name.partition("/")[0], {"status": "ok", "error": 1e-7})
        failure = {"status": "failed", "reason": f"Reason {case_number}. " * 100}
        if "/many/" in case.name:
            result = result | {"whole_call": 0.123, "members": 4096}
        if case.name.endswith("/mixed/cpu"):
            result = result | {"precision": "float32"}
        cases[case.name] = (result if case_number % failure_interval else failure) | {
            "required": case.required
        }
    recorded = compare_with_recording(cases, load_recording(gpu.RECORDED_ONLY))
    text = format_summary(cases, "0" * 64, recorded)
    assert len(text) < 12_000
    assert text.endswith(f"Failures: {len(ALL_CASES) // failure_interval}.")
    assert all(f"train/{shape}/mixed: " in text for shape in GPU_PROBLEMS)
    assert all(f"{'/'.join(benchmark)}: " in text for benchmark in gpu.HEADLINE_BENCHMARKS)
    assert (
        failure_interval > len(ALL_CASES)
        or f"! {ALL_CASES[failure_interval - 1].name}: Reason {failure_interval}." in text
    )
