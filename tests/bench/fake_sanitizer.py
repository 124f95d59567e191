"""A fake compute-sanitizer. Like the real one, it buffers its report until the target exits."""

import subprocess
import sys

REPORTS = {
    "overrun": [
        "Invalid __global__ write of size 4 bytes",
        "    at fused_pass+0x70",
        "    by thread (31,0,0) in block (1,0,0)",
    ],
    "race": [
        "Warning: Race reported between Write access at fused_pass+0xb0",
        "    and Read access at fused_pass+0xc0 [1024 hazards]",
    ],
    "barrier": ["Barrier error detected. Divergent thread(s) in warp.", "    at reduce+0xd0"],
}

command = [part for part in sys.argv[1:] if not part.startswith("--")]
name_parts, status = command[-1].split("/"), subprocess.call(command)
lines = [line for part in name_parts for line in REPORTS.get(part, [])]
error_count = int(bool(lines))
if status:
    lines.append("Target application returned an error")
if "--tool=racecheck" in sys.argv:
    lines.append(
        f"RACECHECK SUMMARY: {error_count} hazards displayed (0 errors, {error_count} warnings)"
    )
elif "detached" not in name_parts:
    lines.append(f"ERROR SUMMARY: {error_count} error{'s' * (error_count != 1)}")
print(*(f"========= {line}" for line in ["COMPUTE-SANITIZER", *lines]), sep="\n")
sys.exit(abs(status) or 9 * (error_count and "race" not in name_parts))
