"""CuPy's kernel cache directory, and a record of the sources that were compiled into it.

CuPy has no API to query its cache, so each compiled source gets an empty marker file.
"""

import hashlib
import os
from contextlib import suppress
from pathlib import Path


def get_cache_directory() -> Path | None:
    """Return CuPy's cache directory, or None if CuPy caches kernels in memory only."""
    if os.environ.get("CUPY_CACHE_IN_MEMORY") == "1":
        return None
    return Path(os.environ.get("CUPY_CACHE_DIR", "~/.cupy/kernel_cache")).expanduser()


def hash_build(*inputs: object) -> str:
    return hashlib.sha256(repr(inputs).encode()).hexdigest()


def mark_compiled(key: str) -> None:
    if path := _locate_marker(key):
        with suppress(OSError):  # Kernels can still be loaded from a read-only cache.
            path.parent.mkdir(exist_ok=True)
            path.touch()


def is_compiled(key: str = "") -> bool:
    """Return whether the build identified by `key` is cached.

    Without a `key`, return whether any bpgpu kernel is cached.
    """
    path = _locate_marker(key)
    return path is not None and os.path.exists(path)


def _locate_marker(key: str) -> Path | None:
    directory = get_cache_directory()
    return directory and directory / "bpgpu-compiled" / key
