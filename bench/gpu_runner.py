"""Run each `bench.gpu` case in its own process, with a timeout.

A case that hangs or corrupts its CUDA context therefore cannot affect another, and all output of a
process, including compute-sanitizer's reports, belongs to one case.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

ROOT = Path(__file__).parents[1]
WORKER_COMMAND = (sys.executable, "-m", "bench.gpu_cases")
READY_MARKER, RESULT_MARKER = "\nREADY\n", "\nRESULT "
"""The markers that a worker prints to request exclusive access, and before its JSON result."""
OK, FAILED, HUNG, NOT_RUN, SKIPPED = "ok", "failed", "hung", "not run", "skipped"
"""Case statuses. SKIPPED: an optional library is missing. NOT_RUN: the deadline was reached."""

TERMINATION_TIMEOUT = 3.0
"""Seconds to wait for a process to exit after a signal."""
LOG_EDGE_LENGTH = 10_000
"""The number of characters kept from each end of a long log."""

SANITIZERS = {"memcheck": ("--padding=256",), "racecheck": (), "synccheck": ()}
SANITIZER_OPTIONS = (
    "--error-exitcode=9",
    "--report-api-errors=no",  # CuPy probes optional attributes, and raises on other API errors.
    "--launch-timeout=0",  # Python's imports can exceed the default timeout.
    "--max-connections=64",  # Each sanitizer process needs a port; the default limit is 10.
    "--show-backtrace=device",
    "--print-limit=10",
)
_CLEAN_SUMMARY = re.compile(
    r"ERROR SUMMARY: 0 errors|RACECHECK SUMMARY: 0 hazards.*\(0 errors, 0 warn.*"
)
_EXIT_NOTICE = re.compile(
    r"Target application returned an error|Error: process didn't terminate successfully|"
    r"The application may have hit an error.*"
)

Result = dict[str, Any]


class Case(NamedTuple):
    """A check or benchmark. If `name` starts with a sanitizer's name, it runs under that tool."""

    name: str
    timeout: float
    """Seconds. For a timed case it applies separately to the setup and to the measurement."""
    required: bool = False
    """Whether the command fails if the deadline prevents this case from running."""
    required_module: str = "bpgpu"


class Worker:
    """The process of one case, terminated at the earlier of `case.timeout` and `deadline`."""

    def __init__(self, case: Case, deadline: float) -> None:
        self.case, self._deadline = case, deadline
        tool = case.name.partition("/")[0]
        self._sanitized = tool in SANITIZERS
        prefix = []
        if self._sanitized:
            prefix = [find_sanitizer(), f"--tool={tool}", *SANITIZER_OPTIONS, *SANITIZERS[tool]]
        self._log_file = tempfile.NamedTemporaryFile("ab")  # noqa: SIM115
        self._start_time = self._phase_start = time.monotonic()
        self._timeout_outcome: tuple[str, str] | None = None
        self._process = subprocess.Popen(
            [*prefix, *WORKER_COMMAND, case.name],
            cwd=ROOT,
            stdin=subprocess.PIPE,
            stdout=self._log_file,
            stderr=subprocess.STDOUT,
        )

    def wait_until_ready(self) -> bool:
        """Wait until the worker requests exclusive access. Return False if it exits instead."""
        while self._process.poll() is None and READY_MARKER not in self._read_log():
            if not self._poll_timeout():
                return False
        return self._process.poll() is None

    def run_measurement(self) -> Result:
        self._phase_start = time.monotonic()
        return self.collect_result()

    def collect_result(self) -> Result:
        """Close the worker's stdin to unblock it, wait for it to exit, and return its result."""
        if time.monotonic() < self._deadline and self._process.stdin:
            self._process.stdin.close()
        while self._process.poll() is None and self._poll_timeout():
            pass
        log = self._read_log()
        self._log_file.close()
        result = self._parse_result(log) | {"wall": round(time.monotonic() - self._start_time, 1)}
        if len(log) > 2 * LOG_EDGE_LENGTH:
            log = f"{log[:LOG_EDGE_LENGTH]}\n[...]\n{log[-LOG_EDGE_LENGTH:]}"
        return result | ({"log": log} if self._sanitized or result["status"] != OK else {})

    def _read_log(self) -> str:
        return Path(self._log_file.name).read_text(errors="replace")

    def _poll_timeout(self) -> bool:
        """Sleep for one polling interval. On timeout, terminate the process and return False."""
        now = time.monotonic()
        if not self._timeout_outcome and now < min(
            self._phase_start + self.case.timeout, self._deadline
        ):
            time.sleep(0.02)
            return True
        if not self._timeout_outcome:
            self._timeout_outcome = (
                NOT_RUN,
                f"Global deadline reached after {now - self._phase_start:.0f} s.",
            )
            if now >= self._phase_start + self.case.timeout:
                self._timeout_outcome = HUNG, f"Timed out after {self.case.timeout:g} s."
            self._terminate_process()
        return False

    def _terminate_process(self) -> None:
        """Terminate the process tree.

        Python is signaled first, so that it dumps its stack and a sanitizer flushes its reports.
        """
        processes = [psutil.Process(self._process.pid)]
        with suppress(psutil.NoSuchProcess, subprocess.TimeoutExpired):
            processes += processes[0].children(recursive=True)
            processes[-1 if self._sanitized else 0].terminate()
            self._process.wait(TERMINATION_TIMEOUT)
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(TERMINATION_TIMEOUT)

    def _parse_result(self, log: str) -> Result:
        match = re.search(RESULT_MARKER + r"(\{.*\})\n", log)
        result = json.loads(match[1]) if match else {}
        status, reason = self._timeout_outcome or (result.get("status", OK), result.get("reason"))
        if not self._timeout_outcome and (not match or self._process.returncode):
            status = FAILED
            reason = f"Exit status {self._process.returncode}. {_find_error_line(log)}"
        if self._sanitized:
            lines = [line.strip() for line in re.findall(r"^=========(.*)", log, re.MULTILINE)]
            if diagnostics := list(filter(_is_diagnostic, lines)):
                status = HUNG if status == HUNG else FAILED
                reason = " | ".join([*diagnostics[:4], *filter(None, [reason])])
            elif status == OK and not any(map(_CLEAN_SUMMARY.fullmatch, lines)):
                status, reason = FAILED, "compute-sanitizer printed no summary."
        return result | {"status": status} | ({"reason": reason} if reason else {})


def run_concurrently(
    cases: Sequence[Case], deadline: float, worker_count: int
) -> Iterator[tuple[str, Result]]:
    """Run untimed `cases` in `worker_count` processes, yielding each result on completion."""

    def run_worker(case: Case) -> Result | None:
        return Worker(case, deadline).collect_result() if time.monotonic() < deadline else None

    pool = ThreadPoolExecutor(worker_count)
    try:
        names = {pool.submit(run_worker, case): case.name for case in cases}
        for future in as_completed(names):
            if result := future.result():
                yield names[future], result
    finally:
        pool.shutdown(cancel_futures=True)


def run_exclusively(
    cases: Sequence[Case], deadline: float, worker_count: int
) -> Iterator[tuple[str, Result]]:
    """Set up timed `cases` `worker_count` at a time, then measure each with exclusive access."""
    for start in range(0, len(cases), worker_count):
        if time.monotonic() >= deadline:
            return
        ready_workers = []
        for worker in [Worker(case, deadline) for case in cases[start : start + worker_count]]:
            if worker.wait_until_ready():
                ready_workers.append(worker)
            else:
                yield worker.case.name, worker.collect_result()
        for worker in ready_workers:
            yield worker.case.name, worker.run_measurement()


def wait_for_exclusive_access() -> None:
    """Block the calling worker until every other worker is idle."""
    print(READY_MARKER, end="", flush=True)
    sys.stdin.read()


def find_sanitizer() -> str | None:
    directories = os.environ["PATH"], f"{os.environ.get('CUDA_PATH', '/usr/local/cuda')}/bin"
    return shutil.which("compute-sanitizer", path=os.pathsep.join(directories))


def _is_diagnostic(line: str) -> bool:
    is_routine = line in ("", "COMPUTE-SANITIZER") or _CLEAN_SUMMARY.fullmatch(line)
    return not (is_routine or _EXIT_NOTICE.fullmatch(line))


def _find_error_line(log: str) -> str:
    lines = [line.strip() for line in log.splitlines() if not line.startswith("=========")]
    errors = [line for line in lines if re.match(r"Fatal Python|[\w.]+(Error|Exception)\b", line)]
    return (errors or list(filter(None, lines)) or ["The worker produced no output."])[-1][:1000]
