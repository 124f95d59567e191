"""Summarize `bench.gpu` results within a character limit, for reading without the JSON file."""

from collections import Counter, defaultdict
from itertools import product
from typing import Any

from bench.gpu_recorded import Recording, compute_speedup, has_time
from bench.gpu_runner import FAILED, HUNG, NOT_RUN, OK, SANITIZERS, Result

MAX_CHARACTERS = 11_500
MIN_REASON_LENGTH = 160
RESERVED_REASON_COUNT = 6
"""The number of failure reasons that take priority over optional lines."""
OPTIONAL_KINDS = ("recall", "sweep")
"""The case kinds whose lines may be omitted, in order of omission."""
TIMED_KINDS = ("train", "step", "recall", "fit")


def list_failures(cases: dict[str, Result]) -> list[str]:
    """Return the names of the `cases` that failed, hung, or were required but did not run."""
    return [
        name
        for name, result in cases.items()
        if result["status"] in (FAILED, HUNG)
        or (result["status"] == NOT_RUN and result["required"])
    ]


def compute_ratios(cases: dict[str, Result]) -> dict[str, dict[str, Any]]:
    """Return bpgpu's speedup over the fastest GPU baseline per group, and the unfinished ones."""
    speedups = {}
    for group, results in _group_cases(cases).items():
        seconds = {n: r["seconds"] for n, r in results.items() if has_time(r) and n != "cpu"}
        if (bpgpu_seconds := seconds.pop("bpgpu", None)) and seconds:
            baseline = min(seconds, key=seconds.__getitem__)
            speedups[group] = {
                "ratio": round(seconds[baseline] / bpgpu_seconds, 2),
                "fastest_peer": baseline,
                "unfinished": [n for n in results if n not in ("bpgpu", "cpu", *seconds)],
            }
    return speedups


def compute_cpu_ratios(cases: dict[str, Result]) -> dict[str, float]:
    """Return the CUDA backend's speedup over the CPU backend for each benchmark."""
    return {
        group: compute_speedup(results["bpgpu"], results["cpu"])
        for group, results in _group_cases(cases).items()
        if all(name in results and has_time(results[name]) for name in ("bpgpu", "cpu"))
    }


def format_summary(
    cases: dict[str, Result], kernel_digest: str, recorded: Recording | None = None
) -> str:
    """Format each case's metric or status, the `recorded` rates, the failures and the verdict."""
    gpu_result, speedups = cases.get("card", {}), compute_ratios(cases)
    machine = ", ".join(f"{name} {value}" for name, value in gpu_result.get("machine", {}).items())
    lines = [
        "",
        "; ".join(gpu_result.get("cards", ["No GPU"]))[:400],
        machine,
        f"kernels {kernel_digest[:16]}",
    ]
    lines.append("Checks show relative error; training shows samples per second. (f32) is float32.")
    cpu_ratios = compute_cpu_ratios(cases)
    for group, results in _group_cases(cases).items():
        text = _format_sanitized(results) if group in SANITIZERS else _format_group(group, results)
        lines.append(
            f"{group}: {text}{_format_speedups(speedups.get(group), cpu_ratios.get(group))}"
        )
    lines += _format_recorded(cases, recorded) if recorded and recorded["rates"] else []
    failed, counts = list_failures(cases), Counter(result["status"] for result in cases.values())
    totals = ", ".join(f"{count} {status}" for status, count in counts.items())
    verdict = f"{'FAILED' if failed else 'PASSED'}: {totals}. Failures: {len(failed)}."
    reserved = len(verdict) + MIN_REASON_LENGTH * (1 + min(len(failed), RESERVED_REASON_COUNT))
    lines = _drop_optional_lines(lines, cases, MAX_CHARACTERS - reserved)
    remaining_length = MAX_CHARACTERS - len("\n".join([*lines, verdict]))
    return "\n".join([*lines, *_format_reasons(cases, failed, remaining_length), verdict])


def _group_cases(cases: dict[str, Result]) -> dict[str, dict[str, Result]]:
    """Group benchmarks by name without the implementation, sweeps by shape, and checks by kind."""
    groups: dict[str, dict[str, Result]] = defaultdict(dict)
    for name, result in cases.items():
        is_timed = name.startswith((*TIMED_KINDS, "sweep"))
        group, _, rest = name.rpartition("/") if is_timed else name.partition("/")
        if rest:
            groups[group][rest] = result
    return groups


def _format_group(group: str, results: dict[str, Result]) -> str:
    statuses = {result["status"] for result in results.values()}
    if len(statuses) == 1 and OK not in statuses:
        return f"all {len(results)} {statuses.pop()}"
    return ", ".join(f"{name} {_format_result(group, result)}" for name, result in results.items())


def _format_sanitized(results: dict[str, Result]) -> str:
    """Format the number of passed `results`, and the status of each remaining one."""
    failed_results = {name: result for name, result in results.items() if result["status"] != OK}
    passed = f"{len(results) - len(failed_results)} of {len(results)} {OK}"
    listed = ", ".join(f"{name} {result['status']}" for name, result in failed_results.items())
    return f"{passed}; {listed}" if failed_results else passed


def _drop_optional_lines(
    lines: list[str], cases: dict[str, Result], max_characters: int
) -> list[str]:
    """Drop OPTIONAL_KINDS lines until `lines` fits in `max_characters`, or none remain.

    Within a kind, later lines are dropped first. A group with a required case is never dropped.
    """
    required = {name.rpartition("/")[0] for name, result in cases.items() if result.get("required")}
    kept = list(lines)
    for kind, line in product(OPTIONAL_KINDS, reversed(lines)):
        is_optional = line.startswith(f"{kind}/") and line.partition(":")[0] not in required
        if is_optional and len("\n".join(kept)) > max_characters:
            kept.remove(line)
    dropped = len(lines) - len(kept)
    notice = f"{dropped} recall or sweep lines omitted; see the JSON file."
    return kept + [notice] * (dropped > 0)


def _format_result(group: str, result: Result) -> str:
    if result["status"] != OK:
        return result["status"]
    if "error" in result:
        return f"{result['error']:.0e}"
    if "fits" in result:
        return f"[{', '.join(_format_fit(*item) for item in result['fits'].items())}]"
    if "seconds" in result:
        text = _format_speed(group, result) + " (f32)" * (result.get("precision") == "float32")
        if "host_seconds" in result:
            text += f" (host {1e6 * result['host_seconds']:.0f})"
        if "whole_call" in result and result["members"] > 1 and not group.startswith("step/"):
            text += f" (whole call {1e3 * result['whole_call']:.1f} ms)"
        return text
    timings = {
        plan: timing for plan, timing in result.get("plans", {}).items() if "seconds" in timing
    }
    if not timings:
        return OK
    best, chosen = min(timings, key=lambda plan: timings[plan]["seconds"]), next(iter(timings))
    rates = " ".join(f"{timing['patterns_per_second']:.2e}" for timing in timings.values())
    return f"[{rates}]" if best == chosen else f"[{rates}; best {best}]"


def _format_speed(group: str, metrics: Result) -> str:
    if group.startswith("train/"):
        return f"{metrics['patterns_per_second']:.2e}"
    if group.startswith("fit/"):
        return f"{metrics['seconds']:.1f} s"
    microseconds = 1e6 * metrics["seconds"]
    return f"{microseconds:.{1 if microseconds < 100 else 0}f} us"


def _format_fit(name: str, fit: Result) -> str:
    return f"{name} {fit['seconds']:.1f} s ({fit['modules']} compiled)"


def _format_speedups(ratio: dict[str, Any] | None, cpu_ratio: float | None) -> str:
    parts = []
    if ratio:
        unfinished = f", WITHOUT {' '.join(ratio['unfinished'])}" if ratio["unfinished"] else ""
        parts.append(f"{ratio['ratio']} times {ratio['fastest_peer']}{unfinished}")
    if cpu_ratio is not None:
        parts.append(f"{cpu_ratio} times cpu")
    return f" -> {'; '.join(parts)}" if parts else ""


def _format_recorded(cases: dict[str, Result], recorded: Recording) -> list[str]:
    lines = [f"Recorded rates are from an earlier run on {recorded['card']}, not from this one."]
    for group, by_baseline in recorded["rates"].items():
        baselines = ", ".join(
            f"{baseline} {_format_speed(group, entry)}"
            + (f" -> {entry['ratio']} times" if "ratio" in entry else "")
            for baseline, entry in by_baseline.items()
        )
        bpgpu_text = _format_result(group, cases[f"{group}/bpgpu"])
        lines.append(f"{group}: bpgpu {bpgpu_text}; recorded on {recorded['card']}: {baselines}")
    return lines


def _format_reasons(cases: dict[str, Result], failed: list[str], max_characters: int) -> list[str]:
    """Format one line per distinct failure reason, truncated to `max_characters` in total.

    The JSON file has the full text.
    """
    names = defaultdict(list)
    for name in failed:
        names[cases[name].get("reason", "Not started before the global deadline.")].append(name)
    lines = [
        f"! {case_names[0]}{f' and {len(case_names) - 1} more' * (len(case_names) > 1)}: {reason}"
        for reason, case_names in names.items()
    ]
    visible_lines = lines[: max(0, max_characters // MIN_REASON_LENGTH - 1)]
    visible_lines = [
        line[: max_characters // (len(visible_lines) + 1) - 1] for line in visible_lines
    ]
    omitted_count = len(lines) - len(visible_lines)
    return visible_lines + [f"! {omitted_count} failure reasons omitted; see the JSON file."] * (
        omitted_count > 0
    )
