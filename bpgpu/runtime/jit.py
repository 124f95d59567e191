"""Numba JIT compilation with an on-disk cache."""

import hashlib
import logging
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core import event

JIT_OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
"""Numba options that disable array allocation and select NumPy's semantics for division by zero."""
_SOURCE_GLOBS = (
    *("runtime/jit.py", "backends/cpu/*.py", "backends/protocol.py"),
    *("optim/*.py", "network/*.py", "training/history_recorder.py"),
)

log = logging.getLogger(__name__)


def compile_cached(
    function: Any, *example_args: Any, title: str = "", variant: int = 0
) -> Callable[..., Any]:
    """Compile `function` for the exact types of `example_args`, or load it from the disk cache.

    The returned callable does not check its argument types. If `title` is not empty, a cache miss
    logs a warning that names it. Each `variant` has a separate cache entry.
    """
    # Numba keys its cache by function name, and does not detect changes to other source files.
    signature = tuple(map(numba.typeof, example_args))
    digest = hashlib.sha256(_compute_source_digest() + repr((signature, variant)).encode())
    function.__qualname__ = f"{function.__name__}_{digest.hexdigest()[:12]}"
    dispatcher = numba.njit(nogil=True, **JIT_OPTIONS)(function)
    cache_status = "No cache directory is writable: set NUMBA_CACHE_DIR to cache the result."
    with suppress(RuntimeError):
        dispatcher.enable_caching()
        cache_status = "The result is cached for later runs."
    message = title and f"Compiling {title}, which takes several seconds. {cache_status}"
    with event.install_listener("numba:compile", _CompileLogger(dispatcher, message)):
        try:
            _compile_or_reset_cache(dispatcher, signature)
        except OSError as error:
            advice = "Set NUMBA_CACHE_DIR to a writable directory."
            log.warning("Cannot use Numba's cache: %s. %s", error.strerror or error, advice)
            # Numba registers an overload before it writes the cache, so only a read error lacks it.
            if not dispatcher.overloads:
                dispatcher = numba.njit(signature, nogil=True, **JIT_OPTIONS)(function)
    return dispatcher.get_overload(signature)


def _compile_or_reset_cache(dispatcher: Any, signature: tuple[Any, ...]) -> None:
    try:
        dispatcher.compile(signature)
    except OSError:
        raise
    except Exception:  # Unpickling a corrupt cache entry can raise any exception.
        dispatcher.recompile()  # Clears the cache.
        dispatcher.compile(signature)


@cache
def _compute_source_digest() -> bytes:
    package = Path(__file__).parents[1]
    files = sorted(path for pattern in _SOURCE_GLOBS for path in package.glob(pattern))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).digest()


class _CompileLogger(event.Listener):
    def __init__(self, dispatcher: Any, message: str) -> None:
        self._dispatcher, self._message = dispatcher, message

    def on_start(self, start_event: event.Event) -> None:
        if self._message and start_event.data["dispatcher"] is self._dispatcher:
            log.warning(self._message)

    def on_end(self, end_event: event.Event) -> None:
        pass
