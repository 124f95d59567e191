"""Storage for `bpgpu tune` results: one JSON file per device, architecture and workload size."""

import hashlib
import logging
import math
import os
from functools import lru_cache
from pathlib import Path

import msgspec

from bpgpu.backends.cuda.card import DeviceSpec
from bpgpu.backends.cuda.design import Task
from bpgpu.errors import InputError
from bpgpu.storage.files import require_writable, write_atomically

MAX_SIZE_RATIO = 4
"""The maximum size ratio between a workload and a stored plan that applies to it.

The size ratio is the product of the sample count ratio and the member count ratio.
"""

log = logging.getLogger(__name__)


class StoredPlan(msgspec.Struct, frozen=True, rename={"key": "subject", "samples": "patterns"}):
    """The `Plan.kernel` that was fastest for `members` members and `samples` samples per pass."""

    key: str
    samples: int
    members: int
    kernel: str

    def __post_init__(self) -> None:
        if min(self.samples, self.members) < 1:
            actual = f"patterns={self.samples} and members={self.members}"
            raise ValueError(f"the fields patterns and members must be at least 1, got {actual}")


def get_plan_directory() -> Path:
    return _resolve_directory(os.environ.get("BPGPU_PLAN_DIR"))


@lru_cache(8)
def _resolve_directory(override: str | None) -> Path:
    return Path(override or os.path.expanduser("~/.bpgpu/plans"))


def create_plan_directory() -> None:
    """Create the plan directory. Raise InputError if it is not writable."""
    directory = get_plan_directory()
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        hint = "Set BPGPU_PLAN_DIR to another directory."
        raise InputError(f"Cannot create {directory}: {error.strerror}. {hint}") from error
    require_writable(directory / "plan.json")


def store_plan(task: Task, spec: DeviceSpec, samples: int, members: int, kernel: str) -> Path:
    """Store `kernel` as the plan for this task, device and workload, and return the file's path."""
    key = _format_key(task, spec)
    path = get_plan_directory() / f"{_hash_key(key)}-{samples}-{members}.json"
    with write_atomically(path) as file:
        file.write(msgspec.json.encode(StoredPlan(key, samples, members, kernel)))
    _read_plans.cache_clear()
    return path


def find_stored_kernel(task: Task, spec: DeviceSpec, samples: int, members: int) -> str | None:
    """Return the stored kernel for the nearest workload within `MAX_SIZE_RATIO`, or None."""
    distances = []
    for plan in _read_plans(get_plan_directory(), task, spec):
        ratios = plan.samples / samples, plan.members / members
        distances.append((sum(abs(math.log2(ratio)) for ratio in ratios), plan.kernel))
    distance, kernel = min(distances, default=(math.inf, None))
    return kernel if distance <= math.log2(MAX_SIZE_RATIO) else None


@lru_cache(256)
def _read_plans(directory: Path, task: Task, spec: DeviceSpec) -> list[StoredPlan]:
    stored = []
    for path in directory.glob(f"{_hash_key(_format_key(task, spec))}-*.json"):
        try:
            stored.append(msgspec.json.decode(path.read_bytes(), type=StoredPlan))
        except (OSError, ValueError, msgspec.DecodeError) as error:
            log.warning("Ignoring the tuned plan %s: %s. Run bpgpu tune again.", path, error)
    return stored


def _format_key(task: Task, spec: DeviceSpec) -> str:
    """Format the lookup key, without the output activation and loss, whose cost is negligible."""
    mode = "training" if task.training else "inference"
    network = f"{task.arch.sizes} {task.arch.activations[:-1]}"
    return f"{mode} of {network} in {task.precision} on {spec.name} ({spec.sm_count} SMs)"


def _hash_key(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()[:16]
