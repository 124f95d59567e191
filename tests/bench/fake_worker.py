"""A fake `bench.gpu` worker whose behavior is selected by the components of its case name."""

import json
import os
import signal
import subprocess
import sys
import time

from bench.gpu_runner import RESULT_MARKER, wait_for_exclusive_access

name_parts, result = sys.argv[1].split("/"), {}
if "card" in name_parts:
    result = {"cards": ["Fake GPU"], "precisions": ["float32"]}
if "slow" in name_parts:
    time.sleep(0.3)
if "timed" in name_parts:
    result["ready"] = time.time()
    wait_for_exclusive_access()
    result["start"] = time.time()
    time.sleep(0.05)
    result["end"] = time.time()
if "ignore-sigterm" in name_parts:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    print(subprocess.Popen(["sleep", "60"]).pid, flush=True)
if "hang" in name_parts:
    time.sleep(60)
if "raise" in name_parts:
    raise RuntimeError("cudaErrorIllegalAddress")
if "crash" in name_parts:
    os.kill(os.getpid(), signal.SIGKILL)
if "mismatch" in name_parts:
    result = {"status": "failed", "reason": "Error 1 exceeds the tolerance."}
if "no-output" not in name_parts:
    print(f"{RESULT_MARKER}{json.dumps(result)}", flush=True)
sys.exit(3 * ("nonzero-exit" in name_parts))
